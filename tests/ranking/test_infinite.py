"""Infinite values stand at the ends, and the others are ranked among themselves."""

import functools

import numpy as np
import pytest
from reference import entropic, slope
from scipy.special import expit
from scipy.stats import rankdata

import otxp

INF = np.inf
ROWS = np.array(
    [
        [0.5, -INF, 2, INF, -INF, -1],
        [INF, INF, -INF, INF, -INF, -INF],
        [3, 1, 2, 6, 5, 4],
        [-INF, -INF, 7, -INF, -INF, -INF],
        [INF] * 6,
    ]
)


def hard_permutation(x):
    same = x[:, :, None] == np.sort(x)[:, None]
    return same / same.sum(-1, keepdims=True)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"eps": 0}, {"eps": 1e-3}, {"eps": 1e-3, "squash": "robust"}, {"eps": 1e-2, "squash": None}],
    ids=str,
)
def test_near_the_hard_limit_every_operator_is_that_of_numpy(options, descending):
    x, sign = np.pad(ROWS, ((0, 0), (1, 0)), constant_values=-INF), -1 if descending else 1
    options = options | {"weights": np.arange(7) > 0}
    close = functools.partial(np.testing.assert_allclose, atol=1e-3)
    ordered, shares = options | {"descending": descending}, hard_permutation(sign * ROWS)
    for method in "sinkhorn", "isotonic":
        ranks = otxp.soft_rank(x, method=method, **ordered)
        close(ranks, np.pad(rankdata(sign * ROWS, axis=1), ((0, 0), (1, 0))))
        values = otxp.soft_sort(x, method=method, **ordered)
        close(values, np.pad(sign * np.sort(sign * ROWS), ((0, 0), (0, 1))))
    padded = np.pad(shares, ((0, 0), (1, 0), (0, 1)))
    close(otxp.soft_permutation(x, **ordered), padded)
    close(np.exp(otxp.soft_permutation(x, log=True, **ordered)), padded)
    for k in range(7):
        expected = np.pad(hard_permutation(-ROWS)[..., :k].sum(-1), ((0, 0), (1, 0)))
        close(otxp.soft_topk_mask(x, k, **options), expected)
        close(np.exp(otxp.soft_topk_mask(x, k, log=True, **options)), expected)
    close(otxp.soft_quantile(x, np.arange(6) / 5, **options), np.sort(ROWS).T)


def test_a_quantile_between_two_places():
    found = otxp.soft_quantile(ROWS[:2], [0.3, 0.45, 0.55, 0.9], eps=0).T
    np.testing.assert_allclose(found, [[-INF, -0.625, 0.125, INF], [-INF, -INF, INF, INF]])


def finite_ranks(x):
    n, z = len(x), expit((x - x.mean()) / x.std())
    even = np.full(n, 1 / n)
    plan = entropic((z[:, None] - np.linspace(0, 1, n)) ** 2, even, even, 0.01)[0]
    return n * plan @ np.arange(1, n + 1)


@pytest.mark.long_compile
def test_the_others_keep_their_ranks_and_gradients(ad):
    """There are enough values for the quadrature. JAX traces this, so it sees no values."""
    rng = np.random.default_rng(0)
    x, probe, direction = rng.normal(size=(3, 2, 90))
    x[0, :4] = -INF, INF, -INF, -INF
    found = []

    def loss(x):
        found.append(otxp.soft_rank(x))
        return (found[-1] * ad(probe)).sum()

    gradient = ad.numpy(ad.grad(loss, x)[0])
    assert not gradient[0, :4].any()
    for row, start in (0, 4), (1, 0):
        part = row, slice(start, None)
        moves = slope(finite_ranks, x[part], direction[part])
        assert gradient[part] @ direction[part] == pytest.approx(moves @ probe[part], rel=2e-3)
    if ad.library == "torch":
        ad.close(found[0][0], [2, 90, 2, 2, *(3 + finite_ranks(x[0, 4:]))], 0.01)


@pytest.mark.parametrize("method", ["sinkhorn", "isotonic"])
def test_on_every_library(xp, method):
    if xp.library == "jax" and method == "sinkhorn":
        pytest.skip("JAX compiles for seconds, and both methods place infinities by one code")
    options = {"eps": 1e-3, "axis": 0, "method": method}
    xp.close(otxp.soft_rank(xp(ROWS.T), **options), rankdata(ROWS.T, axis=0), 1e-3)
    xp.close(otxp.soft_sort(xp(ROWS.T), **options), np.sort(ROWS).T, 1e-3)


@pytest.mark.parametrize("options", [{}, {"iters": 3}, {"eps": 0}], ids=str)
def test_no_operator_gives_the_ends_a_gradient(on_torch, options):
    operators = [otxp.soft_rank, otxp.soft_sort]
    operators.append(functools.partial(otxp.soft_quantile, q=[0.1, 0.5]))
    for log in False, True:
        operators.append(functools.partial(otxp.soft_permutation, log=log))
        operators.append(functools.partial(otxp.soft_topk_mask, k=2, log=log))
    for operator in operators:
        x = on_torch(ROWS).requires_grad_()
        found = operator(x, **{"eps": 0.1} | options)
        found.backward(on_torch(np.random.default_rng(0).normal(size=found.shape)))
        assert x.grad.isfinite().all()
        assert not x.grad[x.isinf()].any()
        assert x.grad[0].any() or options == {"eps": 0}


def test_what_is_refused():
    with pytest.raises(ValueError, match=r"Row \[0\] of x has an infinite value.*targets"):
        otxp.soft_sort(ROWS, targets=3)
    with pytest.raises(ValueError, match=r"x\[1\] is nan"):
        otxp.soft_rank([INF, np.nan])
    with pytest.raises(ValueError, match=r"k is 3.* 2 values"):
        otxp.soft_topk_mask([INF, 1, 2], 3, weights=[1, 1, 0])
    torch = pytest.importorskip("torch")
    assert otxp.soft_rank([INF, 1.0], weights=torch.ones(2)).tolist() == [2, 1]
    with pytest.raises(ValueError, match=r"x\[2\] is too large for float32"):
        otxp.soft_rank([INF, 1, 1e300], weights=torch.ones(3))
