"""``relative="median"`` against NumPy's median, and ``relative=`` on the divergence."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from reference import entropic, histogram, objective
from scipy.spatial.distance import cdist

import otxp
from otxp._core import median
from otxp._costs import streamed

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(9, 2)), rng.normal(size=(6, 2)) + 1


def found(cost, a=None, b=None):
    return otxp.sinkhorn(cost, a, b, eps=1, iters=1, relative="median").eps


def by_repeating(cost, a, b):
    """The median in which each point occurs as often as its integer weight says."""
    repeated = np.repeat(np.repeat(cost, a, axis=0), b, axis=1)
    return np.median(repeated[np.isfinite(repeated)])


def awkward(rng, n, m):
    plain = rng.random((n, m))
    return [
        plain,
        rng.normal(size=(n, m)) + 3,
        np.ceil(4 * plain),
        np.ones((n, m)),
        10 ** rng.uniform(-30, 30, (n, m)),
        np.where(rng.random((n, m)) < 0.3, 1e30, plain),
        np.where(plain > np.quantile(plain, 0.7), np.inf, plain),
        plain + 100 * (plain > np.median(plain)),  # The median lies in the gap.
        1 + plain * 1e-6,
    ]


@pytest.mark.long_compile
def test_a_batch_with_weights_padding_and_forbidden_pairs(xp):
    rng = np.random.default_rng(1)
    costs = np.array(awkward(rng, 8, 6) * 2, xp.dtype)
    a, b = rng.integers(1, 4, (18, 8)), rng.integers(1, 4, (18, 6))
    a[:9], b[:9] = 1, 1
    a[9:, 2], b[9:, 0], costs[9:, 2], costs[9:, :, 0] = 0, 0, np.nan, 0.5
    expected = [by_repeating(*problem) for problem in zip(costs, a, b, strict=True)]
    shares = (xp(w / w.sum(1, keepdims=True)) for w in (a, b))
    np.testing.assert_array_equal(xp.numpy(found(xp(costs), *shares)), expected)


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (3, 1), (5, 7), (300, 250), (301, 251)])
def test_it_is_numpys_median_after_few_passes(shape, monkeypatch):
    split, passes = median._split, []
    monkeypatch.setattr(median, "_split", lambda *x, **y: passes.append(1) or split(*x, **y))
    for cost in awkward(np.random.default_rng(2), *shape):
        passes.clear()
        solution = otxp.sinkhorn(cost, eps=1, iters=1, relative="median", check=False)
        assert solution.eps == np.median(cost[np.isfinite(cost)])
        assert len(passes) < 50


@pytest.mark.long_compile
def test_every_form_of_cost(xp):
    costs = cdist(X, Y, "cityblock")
    cloud = otxp.PointCloud(xp(X), xp(Y), metric="cityblock", stream=True)
    xp.close(found(cloud), np.median(costs))
    pairs = scipy.sparse.coo_array(np.where(costs < 4, costs, 0))
    sparse = otxp.Sparse(pairs.row, pairs.col, xp(pairs.data), pairs.shape)
    xp.close(found(sparse), np.median(pairs.data))
    grid = otxp.Grid(xp(X[:3, 0]), xp(X[:2, 1]))
    cells = np.stack(np.meshgrid(X[:3, 0], X[:2, 1], indexing="ij"), -1).reshape(6, 2)
    xp.close(found(grid), np.median(cdist(cells, cells, "sqeuclidean")))


@pytest.mark.long_compile
def test_a_large_streamed_cost_is_sampled(xp, monkeypatch):
    monkeypatch.setattr(streamed, "MANY_PAIRS", 0)
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(400, 2)), rng.normal(size=(300, 2))
    a, b = rng.integers(0, 3, 400), rng.integers(0, 3, 300)
    expected = by_repeating(cdist(x, y, "sqeuclidean"), a, b)
    x[a == 0] = np.nan
    cloud = otxp.PointCloud(xp(x), xp(y), stream=True)
    assert xp.numpy(found(cloud, a / a.sum(), b / b.sum())) == pytest.approx(expected, rel=0.01)


def test_it_scales_eps_and_rho_as_waddington_ot_does():
    cost, a, b = cdist(X, Y, "sqeuclidean"), np.full(9, 1 / 9), np.full(6, 1 / 6)
    solution = otxp.sinkhorn(otxp.PointCloud(X, Y), rho=(1, 50), relative="median", tol=1e-10)
    plan = entropic(cost / np.median(cost), a, b, 0.05, (1, 50))[0]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(solution)).plan, plan, atol=1e-8)
    spaces = cdist(X, X), cdist(Y, Y)
    eps = otxp.gromov_wasserstein(*spaces, eps=2, relative="median").eps
    assert eps == pytest.approx(2 * np.median(spaces[0]) * np.median(spaces[1]))


def test_a_median_that_is_no_unit():
    with pytest.raises(ValueError, match=r"median of the finite costs is 0\.0"):
        found(np.eye(3))


def test_an_unchecked_call_cannot_search(on_torch):
    with pytest.raises(ValueError, match="has to read the costs"):
        otxp.sinkhorn(on_torch(1 - np.eye(3)), iters=1, check=False, relative="median")


@pytest.mark.parametrize("relative", ["median", "max"])
@pytest.mark.long_compile("median")
def test_the_terms_of_a_divergence_share_one_unit(ad64, relative):
    eps = 0.1 * getattr(np, relative)(cdist(X, Y, "sqeuclidean"))

    def expected(x):
        def value(x, y):
            problem = cdist(x, y, "sqeuclidean"), *(np.full(len(p), 1 / len(p)) for p in (x, y))
            return objective(entropic(*problem, eps)[0], *problem, eps)

        return value(x, Y) - (value(x, x) + value(Y, Y)) / 2

    def loss(x):
        return otxp.sinkhorn_divergence(otxp.PointCloud(x, Y), eps=0.1, relative=relative)

    value, gradient = ad64.value_and_grad(loss, X)
    ad64.close(value, expected(X), 1e-5)
    step = 1e-5 * np.random.default_rng(4).normal(size=X.shape)
    change = (expected(X + step) - expected(X - step)) / 2
    assert np.sum(ad64.numpy(gradient) * step) == pytest.approx(change, rel=1e-4)


def test_a_relative_divergence_follows_the_scale_of_the_costs(on_torch):
    import otxp.nn

    options, a = {"eps": 0.1, "rho": 2.0, "relative": "median"}, histogram(rng, 9)
    result = otxp.debiased_sinkhorn(otxp.PointCloud(X, Y), a, **options)
    assert result.within_a.eps == result.within_b.eps == result.across.eps
    loss = otxp.nn.SinkhornLoss(**options)(on_torch(100 * X), on_torch(100 * Y), on_torch(a))
    on_torch.close(loss / 100**2, result.value, 1e-5)
