"""The projections on a permutahedron, against SciPy's isotonic regression."""

import functools

import numpy as np
import pytest
from reference import slope
from scipy.optimize import isotonic_regression
from scipy.special import expit
from scipy.stats import iqr, rankdata

import otxp

rank = functools.partial(otxp.soft_rank, method="isotonic", squash=None)
sort = functools.partial(otxp.soft_sort, method="isotonic", squash=None)


def ranks_of(x, eps):
    order, ranks = np.argsort(x), np.empty(len(x))
    u = (x[order] - np.median(x)) / eps
    ranks[order] = u - isotonic_regression(u - np.arange(1, len(x) + 1)).x
    return ranks


def sort_of(x, eps):
    u = np.arange(len(x)) / eps
    return u - isotonic_regression(u - np.sort(x)).x


OPERATORS = {"rank": (rank, ranks_of), "sort": (sort, sort_of)}


def rounding(xp):
    return 20 * np.finfo(xp.dtype).eps


def test_a_pair_in_closed_form():
    assert rank([0.25, 0.0, 5.0], eps=1).tolist() == [1.625, 1.375, 3]
    assert sort([4.0, 0.0], eps=1).tolist() == [1.5, 2.5]
    assert (rank([7.0]).item(), sort([7.0]).item()) == (1, 7)


@pytest.mark.parametrize("name", OPERATORS)
def test_rows_with_ties_padding_and_an_eps_each(xp, name):
    """With 150 values, the last rounds of the portable path take the way that sorts."""
    (operator, reference), rng, n = OPERATORS[name], np.random.default_rng(0), 150
    x = rng.normal(size=(7, n)).astype(xp.dtype).astype(float)
    x[1], x[2] = np.round(x[1] * 4), np.round(x[2] ** 3 * 64) / 64
    eps = 2.0 ** np.array([-5, 0, -4, 8, -12, -2, 0])
    eps = eps if name == "rank" else 1 / eps
    mask = rng.random((7, n)) < np.array([1, 1, 0.7, 1, 1, 0.05, 0])[:, None]
    expected = np.zeros((7, n))
    for k in range(6):
        places = mask[k] if name == "rank" else slice(mask[k].sum())
        expected[k, places] = reference(x[k, mask[k]], eps[k])
    found = operator(xp(np.where(mask, x, np.nan).T), eps=xp(eps), weights=3 * mask.T, axis=0)
    own = 1e-15 * n / eps.min()  # The reference subtracts numbers as large as n / eps.
    xp.close(found, expected.T, 10 * rounding(xp) * np.abs(expected).max() + own)


@pytest.mark.parametrize("kernels", ["none", "all"])
@pytest.mark.parametrize("n", [2, 3, 8, 65, 1000])
def test_descending_at_every_softness(n, kernels, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", kernels)
    x = np.random.default_rng(n).standard_t(3, size=n)
    for gap in np.array([0.3, 3, 30]) / n:
        found = rank(x, eps=gap, descending=True), sort(x, eps=1 / gap, descending=True)
        expected = ranks_of(-x, gap), -sort_of(-x, 1 / gap)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 * n)


@pytest.mark.long_compile
def test_offsets_and_huge_values_cost_no_digits(xp):
    near = np.array([0.25, 0, 0.125, 2, 0.25])
    rows = [[*(near + 2**20), 0, 2**21], [*near, -3e38, 3e38], [*near, -1e9, 1e9]]
    expected = [*(1 + ranks_of(near, 0.3)), 1, 7]
    ranks = rank(xp(rows), eps=0.3)
    xp.close(ranks, [expected] * 3, 7 * rounding(xp))
    assert (xp.numpy(ranks)[:, 0] == xp.numpy(ranks)[:, 4]).all()
    values = xp.numpy(sort(xp(rows), eps=2.0**-123))[1]
    expected = sort_of(np.array(rows[1]) / 2.0**123, 1)
    np.testing.assert_allclose(values / 2.0**123, expected, atol=30 * rounding(xp))


def test_the_exact_limit_and_integers_beyond_float32():
    x = np.array([3, 1, 3, 2])
    assert rank(x, eps=0).tolist() == rankdata(x).tolist()
    assert sort(x, eps=0, descending=True).tolist() == [3, 3, 2, 1]
    torch = pytest.importorskip("torch")
    np.testing.assert_allclose(rank(torch.tensor(x + 2**40), eps=2), ranks_of(x, 2), rtol=1e-6)


def squashed(name, x, eps, squash):
    centre, unit = (x.mean(), x.std()) if squash == "sigmoid" else (np.median(x), iqr(x))
    if name == "rank":
        return ranks_of(expit((x - centre) / unit), 50 * eps / len(x))
    return sort_of(x, 50 * eps * len(x) / (4 * unit))


@pytest.mark.parametrize("squash", ["sigmoid", "robust"])
@pytest.mark.parametrize("name", OPERATORS)
def test_with_a_squash_neither_scale_nor_padding_matters(name, squash):
    x = np.random.default_rng(1).normal(size=30)
    call = functools.partial(OPERATORS[name][0], squash=squash, weights=np.arange(32) < 30)
    expected = squashed(name, x, 0.01, squash)
    assert np.abs(expected - call([*x, 0, 0], eps=0)[:30]).max() > 0.1
    for scale in 1, 1e-200, 1e200:
        found = call([*(scale * (x + 3)), np.nan, 0])[:30]
        np.testing.assert_allclose(found if name == "rank" else found / scale - 3, expected)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.long_compile
def test_gradients_for_x_and_eps(ad64, name):
    rng, eps = np.random.default_rng(2), np.array(0.02)
    x, probe, direction = rng.normal(size=(3, 12))
    x[10:] = np.nan

    def loss(x, eps):
        found = OPERATORS[name][0](x, eps=eps, weights=np.arange(12) < 10, squash="sigmoid")
        return (found**2 * ad64(probe)).sum()

    def reference(x, eps):
        return squashed(name, x[:10], eps, "sigmoid") ** 2 @ probe[:10]

    by_x, by_eps = map(ad64.numpy, ad64.grad(loss, x, eps))
    assert not by_x[10:].any()
    assert by_x @ direction == pytest.approx(slope(lambda x: reference(x, eps), x, direction))
    assert by_eps == pytest.approx(slope(lambda e: reference(x, e), eps, 1.0), rel=1e-5)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # torch's forward mode.
@pytest.mark.parametrize("name", OPERATORS)
def test_torch_in_every_mode(on_torch, name):
    import torch

    import otxp.nn

    (operator, reference), x = OPERATORS[name], np.random.default_rng(3).normal(size=(2, 4))
    inputs = on_torch(x).requires_grad_(), on_torch(1.5).requires_grad_()
    checks = {"fast_mode": True}
    assert torch.autograd.gradcheck(
        lambda x, eps: operator(x, eps=eps), inputs, check_forward_ad=True, **checks
    )
    assert torch.autograd.gradgradcheck(lambda x, eps: operator(x, eps=eps), inputs, **checks)
    module = getattr(otxp.nn, f"Soft{name.title()}")(method="isotonic", squash=None, eps=1.5)
    on_torch.close(torch.func.vmap(module)(on_torch(x)), [reference(row, 1.5) for row in x], 1e-12)
    expected = [[slope(lambda x: reference(x, 1.5), row, d) for d in np.eye(4)] for row in x]
    for jacobian in torch.func.jacfwd, torch.func.jacrev:
        on_torch.close(torch.func.vmap(jacobian(module))(on_torch(x)).mT, expected, 1e-6)


def test_jax_traces_it_and_gives_nan_only_in_the_bad_rows(on_jax):
    import jax

    x, direction = np.random.default_rng(4).normal(size=(2, 4, 4))
    weights = np.ones((4, 4))
    x[1, 2], weights[2, 1], x[3, 0] = np.nan, 2, -np.inf

    def both(x, weights, direction):
        return jax.jvp(lambda x: rank(x, eps=2.0, weights=weights), (x,), (direction,))

    ranks, moves = map(np.asarray, jax.jit(jax.vmap(both))(x, weights, direction))
    np.testing.assert_allclose(ranks[0], ranks_of(x[0], 2))
    np.testing.assert_allclose(moves[0], slope(lambda x: ranks_of(x, 2), x[0], direction[0]))
    assert np.isnan([ranks[1:3], moves[1:3]]).all()
    np.testing.assert_allclose(ranks[3], [1, *(1 + ranks_of(x[3, 1:], 2))])
    inner = slope(lambda x: ranks_of(x, 2), x[3, 1:], direction[3, 1:])
    np.testing.assert_allclose(moves[3], [0, *inner], atol=1e-8)


def test_a_module_from_before_the_option_takes_the_default():
    pytest.importorskip("torch")
    import otxp.nn

    state = otxp.nn.SoftRank(eps=0.1).__getstate__()
    del state["module"]["method"]
    module = otxp.nn.SoftRank.__new__(otxp.nn.SoftRank)
    module.__setstate__(state)
    assert module.method == "sinkhorn"


def test_the_portable_path_reads_no_value():
    torch = pytest.importorskip("torch")
    from otxp._ranking.isotonic import pool

    x = torch.empty(3, 200, device="meta")
    assert pool(x, x[:, :1]).values.shape == pool(x, x[:, :1], ranks=False).values.shape == x.shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "pav"}, "method is 'pav'"),
        ({"targets": 3}, "targets was given"),
        ({"iters": 3}, "iters was given"),
        ({"weights": [1, 0, 2]}, r"weights\[0\] is 1.0.*only a mask"),
        ({"weights": [1, 0, -1]}, "not negative"),
        ({"eps": -1}, "eps is -1"),
        ({"squash": "tanh"}, "squash is 'tanh'"),
    ],
)
def test_bad_input(options, message):
    for operator in rank, sort:
        with pytest.raises(ValueError, match=message):
            operator([1.0, 2.0, 3.0], **options)


@pytest.mark.parametrize("kernels", ["none", "all"])
def test_a_gap_beyond_the_largest_float_is_narrowed(kernels, monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", kernels)
    np.testing.assert_allclose(sort([1.5e308, -1.5e308], eps=1e-307), [-5e306, 5e306])
