"""Known answers and properties of the ranking operators, on every library."""

import functools

import numpy as np
import pytest
from reference import entropic, slope
from scipy.special import expit
from scipy.stats import rankdata

import otxp

X = [6.5, 0.4, 1.5, 3.8]
WORKED = {"squash": None, "targets": [0.4, 2.025, 3.65, 5.275]}
HARD = [4, 1, 2, 3], [0.4, 1.5, 3.8, 6.5]
# Ranks and sorts from a published float32 run, by (eps, iters).
PUBLISHED = {
    (1, 10): (
        [3.9968197, 1.1420645, 1.8819754, 3.0264604],
        [0.5554942, 1.3809326, 3.6119864, 6.6515865],
    ),
    (1, 3): (
        [3.9989045, 1.1250924, 1.8521441, 3.0912457],
        [0.5925583, 1.3958678, 3.2627218, 6.948852],
    ),
    (1, 1): (
        [3.9995468, 1.0959185, 1.8018403, 3.2095122],
        [0.67236686, 1.3496025, 2.7493656, 7.428665],
    ),
    (0.5, 10): (
        [3.9999995, 1.0188777, 1.9609721, 3.0395494],
        [0.45122853, 1.4556235, 3.635775, 6.6573734],
    ),
    (0.5, 3): (
        [3.9999998, 1.0119616, 1.9392414, 3.0985882],
        [0.48653013, 1.4220234, 3.4080822, 6.883364],
    ),
    (0.5, 1): (
        [3.9999995, 1.009408, 1.923769, 3.167692],
        [0.51072514, 1.3990191, 3.1431415, 7.1471143],
    ),
    (0.1, 10): ([3.9999998, 1, 1.9999944, 3.001144], [0.40000835, 1.4999917, 3.7956526, 6.504347]),
    (0.1, 3): ([4, 1, 1.9999944, 3.0011625], [0.40000835, 1.4999917, 3.7955813, 6.5044184]),
    (0.1, 1): ([3.9999998, 1, 1.9999944, 3.0011683], [0.40000835, 1.4999917, 3.7955613, 6.5044384]),
} | {(eps, iters): HARD for eps in (0.02, 0.01) for iters in (10, 3, 1)}


@pytest.mark.parametrize("iters", [1, 3, 10])
def test_the_worked_example(xp, iters):
    for eps in (1, 0.5, 0.1, 0.02, 0.01):
        ranks, values = PUBLISHED[eps, iters]
        xp.close(otxp.soft_rank(xp(X), eps=eps, iters=iters, **WORKED), ranks, 1e-5)
        xp.close(otxp.soft_sort(xp(X), eps=eps, iters=iters, **WORKED), values, 1e-5)


def test_a_row_of_a_batch_is_that_row_alone(xp64):
    ranks = otxp.soft_rank(
        xp64(np.transpose([X, [9, 1, 5, 3]])), axis=0, eps=0.1, iters=10, **WORKED
    )
    xp64.close(ranks[:, 0], PUBLISHED[0.1, 10][0], 1e-5)


@pytest.mark.parametrize("descending", [False, True])
def test_the_formulas_with_weights(xp64, descending):
    x, a = np.array(X), np.array([0.1, 0.2, 0.3, 0.4])
    z = expit((x - a @ x) / np.sqrt(a @ (x - a @ x) ** 2))
    y, b = np.linspace(0, 1, 3)[:: -1 if descending else 1], np.full(3, 1 / 3)
    plan = entropic((z[:, None] - y) ** 2, a, b, 0.1)[0]
    options = {"weights": 7 * a, "targets": 3, "eps": 0.1, "descending": descending, "tol": 1e-8}
    xp64.close(otxp.soft_rank(xp64(x), **options), 4 * plan @ np.cumsum(b) / a)
    xp64.close(otxp.soft_sort(xp64(x), **options), plan.T @ x / b)


@pytest.mark.parametrize("power", [1.5, 2, 4])
def test_proposition_2_holds_for_the_lp(power):
    rng = np.random.default_rng(0)
    x = rng.normal(size=9)
    for y in (np.arange(9.0), np.sort(rng.normal(size=9)), -1 / np.arange(1.0, 10)):
        plan = otxp.emd(np.abs(y - x[:, None]) ** power, method="lp").plan
        np.testing.assert_allclose(81 * plan @ np.cumsum(np.full(9, 1 / 9)), rankdata(x))
        np.testing.assert_allclose(9 * plan.T @ x, np.sort(x))


def test_scale_sign_and_constants(xp):
    x = np.array([30.0, 10, 20])
    rows = [x, 1000 * x + 7, 1e-6 * x, 1e30 * x, [-1, -3, -2], [6, 6, 6]]
    ranks = xp.numpy(otxp.soft_rank(xp(rows)))
    np.testing.assert_allclose(ranks, [[3, 1, 2]] * 5 + [[2, 2, 2]], atol=1e-3)
    np.testing.assert_allclose(ranks[:4], ranks[[0] * 4], atol=10 * xp.tol)
    np.testing.assert_allclose(ranks.sum(-1), 6, atol=6 * xp.tol)
    assert 1 <= ranks.min() <= ranks.max() <= 3


def test_ties(xp):
    for eps in (1, 0.01, 1e-4):
        ranks = xp.numpy(otxp.soft_rank(xp([2, 5, 2, 9]), eps=eps))
        assert ranks[0] == pytest.approx(ranks[2], rel=1e-6)
    xp.close(otxp.soft_rank(xp([2, 5, 2, 9]), eps=0), [1.5, 3, 1.5, 4], 0)


def test_an_offset_moves_the_sort(xp):
    x = np.round(np.random.default_rng(1).normal(size=100) * 512) / 512
    near, far = xp.numpy(otxp.soft_sort(xp([x, x + 10_000]), tol=1e-4))
    np.testing.assert_allclose(far - near, 10_000, atol=2e-3, rtol=0)


def test_the_exact_limit(xp):
    x = np.random.default_rng(2).integers(12, size=(9, 3)).astype(float)
    x[:, 2] += np.arange(9) / 16
    options = {"eps": 0, "axis": 0}
    xp.close(otxp.soft_rank(xp(x), descending=True, **options), rankdata(-x, axis=0), 0)
    xp.close(otxp.soft_sort(xp(x), **options), np.sort(x, axis=0), 0)
    q = [[0.3, 1], [0, 0.5]]
    xp.close(otxp.soft_quantile(xp(x), q, **options), np.quantile(x, q, axis=0), 1e-5)
    xp.close(otxp.soft_topk_mask(xp([2, 5, 2, 9]), 3, eps=0), [0.5, 1, 0.5, 1], 0)


@pytest.mark.long_compile
def test_small_eps_tends_to_the_hard_operators(xp):
    x, q = np.array([0.3, -1.0, 2.0, 0.9, -0.2]), [1, 0.1, 0.5, 0]
    xp.close(
        otxp.soft_permutation(xp(x), eps=1e-4, descending=True), np.eye(5)[[2, 4, 0, 1, 3]], 1e-3
    )
    xp.close(otxp.soft_quantile(xp(x), q, eps=1e-4), np.quantile(x, q), 1e-3)
    masks = [[0, 0, 0, 0, 0], [0, 0, 1, 1, 0], [1, 1, 1, 1, 1]]
    xp.close(otxp.soft_topk_mask(xp([x] * 3), [0, 2, 5], eps=1e-4), masks, 1e-3)


OPERATORS = {
    "rank": otxp.soft_rank,
    "sort": otxp.soft_sort,
    "descending sort": lambda x, **k: otxp.soft_sort(x, descending=True, **k),
    "permutation": otxp.soft_permutation,
    "top 2": lambda x, **k: otxp.soft_topk_mask(x, 2, **k),
    "quantile": lambda x, **k: otxp.soft_quantile(x, [0.3], **k),
}


@pytest.mark.parametrize(
    "options", [{}, {"iters": 1}, {"eps": 0}, {"squash": None, "eps": 1}], ids=str
)
@pytest.mark.parametrize("name", OPERATORS)
def test_padding_changes_nothing(name, options):
    alone = OPERATORS[name](X, **options)
    padded = OPERATORS[name]([*X, -np.inf, np.nan], weights=[1, 1, 1, 1, 0, 0], **options)
    np.testing.assert_allclose(
        padded, alone if name == "quantile" else np.pad(alone, (0, 2)), atol=2e-5
    )


@pytest.mark.parametrize("name", ["rank", "sort", "permutation", "top 2", "quantile"])
@pytest.mark.long_compile
def test_gradients(ad64, name):
    """With 40 values, ranks and sorts take the path through quadrature."""
    rng = np.random.default_rng(3)
    x, weights = rng.normal(size=(2, 40)), rng.uniform(0.5, 1.5, (2, 40))
    x[1, 5:], weights[1, 5:] = np.nan, 0

    def loss(x, weights):
        return (OPERATORS[name](x, weights=weights, eps=0.1, tol=1e-10) ** 3).sum()

    by_x, by_weights = map(ad64.numpy, ad64.grad(loss, x, weights))
    d = rng.normal(size=x.shape) * weights
    assert not by_x[1, 5:].any()
    assert np.sum(by_x * d) == pytest.approx(
        slope(lambda x: loss(x, weights), x, d, 1e-4), rel=1e-4
    )
    assert np.sum(by_weights * d) == pytest.approx(
        slope(lambda w: loss(x, w), weights, d, 1e-4), rel=1e-4
    )


@pytest.mark.parametrize(
    ("x", "eps", "ranks"),
    [([6, 6, 6], 0.01, [2, 2, 2]), ([4, -2, 1], 1e-4, [3, 1, 2]), ([4, -2, 1], 0, [3, 1, 2])],
)
def test_gradients_stay_finite(ad, x, eps, ranks):
    ad.close(otxp.soft_rank(ad(x), eps=eps), ranks, 1e-3)
    assert np.isfinite(ad.numpy(ad.grad(lambda x: otxp.soft_rank(x, eps=eps)[0], x)[0])).all()


def test_a_small_k_among_many_sums_to_k():
    x = np.random.default_rng(4).normal(size=200_000).astype(np.float32)
    assert otxp.soft_topk_mask(x, 3).sum(dtype=float) == pytest.approx(3, rel=2e-4)


def test_one_value():
    for name in ("rank", "sort", "permutation", "quantile"):
        assert OPERATORS[name]([1.0]).item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("fn", "x", "options", "message"),
    [
        (otxp.soft_rank, [[1, 2], [3, np.nan]], {"axis": 0}, r"x\[1, 1\] is nan"),
        (otxp.soft_sort, [1, np.nan], {"weights": [0, 1]}, r"x\[1\] is nan"),
        (otxp.soft_rank, [], {}, "no values"),
        (otxp.soft_rank, X, {"axis": 1}, "axis 1"),
        (otxp.soft_rank, X, {"eps": -1}, "eps is -1"),
        (otxp.soft_rank, X, {"eps": [1, 2]}, "eps has shape"),
        (otxp.soft_rank, X, {"weights": [1, 1]}, "weights has shape"),
        (otxp.soft_rank, [X, X], {"weights": [[0] * 4, [1, -1, 0, 0]]}, r"weights\[1, 1\] is -1"),
        (otxp.soft_rank, X, {"squash": "tanh"}, "squash"),
        (otxp.soft_rank, [0, 1e200], {"squash": None}, "small enough to square"),
        (otxp.soft_sort, X, {"targets": [0, 2, 1]}, r"targets\[2\] is 1"),
        (otxp.soft_sort, X, {"targets": 0}, "targets is 0"),
        (otxp.soft_topk_mask, X, {"k": 5}, "k is 5.* 4 values"),
        (otxp.soft_quantile, X, {"q": [0.5, 50]}, r"q\[1\] is 50"),
    ],
)
def test_bad_input(fn, x, options, message):
    with pytest.raises(ValueError, match=message):
        fn(x, **options)


def test_outliers_and_offsets_cost_no_digits():
    quartile = otxp.soft_quantile(np.float32([1e8, 1, 2, 3]), 0.25, eps=1e-3)
    assert quartile == pytest.approx(1.75, abs=0.01)
    x = np.array([0.375, 0.125, 0.25, 0.3125])
    far = otxp.soft_rank(np.float32(x + 1000), squash=None)
    plan = entropic((x[:, None] - np.linspace(0, 1, 4)) ** 2, *np.full((2, 4), 0.25), 0.01)[0]
    np.testing.assert_allclose(far, 4 * plan @ [1, 2, 3, 4], atol=1e-3)
    with pytest.raises(ValueError, match=r"x\[1\] is an integer too large"):
        otxp.soft_rank([0, 2**60, 2**60 + 1])


def test_second_derivatives_of_ranks_agree_with_differences_of_the_first(on_torch):
    """The first has a closed form, and the second comes from the general rule."""
    import torch

    x, probe, direction = on_torch(np.random.default_rng(5).normal(size=(3, 7)))

    def gradient(x, **options):
        ranks = otxp.soft_rank(x.requires_grad_(), eps=0.05, tol=1e-12)
        return torch.autograd.grad(ranks**2 @ probe, x, **options)[0]

    (second,) = torch.autograd.grad(gradient(leaf := x.clone(), create_graph=True), leaf, direction)
    expected = (gradient(x + 1e-5 * direction) - gradient(x - 1e-5 * direction)) / 2e-5
    on_torch.close(second, on_torch.numpy(expected), 1e-4)


@pytest.mark.parametrize("eps", [0, 1e-3])
def test_a_row_without_weight_gives_zeros(xp, eps):
    x, options = [[np.nan, 7, np.inf], [3, 1, 2]], {"weights": [[0] * 3, [1] * 3], "eps": eps}
    results = {
        "rank": [3, 1, 2],
        "sort": [1, 2, 3],
        "permutation": np.eye(3)[[2, 0, 1]],
        "top 2": [1, 0, 1],
        "quantile": 1.6,
    }
    # JAX compiles each operator for seconds, and the other libraries take the same code.
    for name in ["rank"] if xp.library == "jax" else results:
        call = functools.partial(OPERATORS[name], **options)
        expected = np.array([np.zeros_like(results[name]), results[name]])
        xp.close(call(xp(x)), expected[None] if name == "quantile" else expected, 1e-3)
        if xp.library == "torch":
            (gradient,) = xp.grad(lambda x, call=call: (call(x) ** 2).sum(), x)
            assert xp.numpy(gradient)[0].tolist() == [0, 0, 0]


def test_a_sort_at_a_tiny_eps_asks_for_no_more_digits_than_float32_has():
    x = np.random.default_rng(6).permutation(9).astype(np.float32)
    np.testing.assert_allclose(otxp.soft_sort(x, eps=1e-5), np.arange(9), atol=8e-3)


def test_an_exact_average_of_the_largest_floats_does_not_overflow():
    x = np.full(5, np.finfo(float).max)
    np.testing.assert_allclose(otxp.soft_sort(x, eps=0, targets=2), x[:2])


def test_no_log_share_is_above_zero():
    x, weights = np.random.default_rng(7).random((2, 50, 5), np.float32)
    assert otxp.soft_permutation(x, weights=weights, eps=1e-3, log=True).max() <= 0
