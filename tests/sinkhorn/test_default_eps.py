"""The default eps follows the differences between costs that decide the plan, and nothing else."""

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.spatial.distance import cdist

import otxp
from otxp import PointCloud

X, Y = np.random.default_rng(0).normal(size=(2, 100, 2))
COST = cdist(X, Y, "sqeuclidean")


def default(cost, *weights, **options):
    return otxp.sinkhorn(cost, *weights, iters=1, **options).eps


def by_definition(cost, a, b):
    """0.05 times the root mean square of C_ij + C_kl - C_il - C_kj, over sqrt(2)."""
    rows = cost[:, None, :] - cost[None, :, :]
    squares = (rows[..., :, None] - rows[..., None, :]) ** 2
    return 0.05 * float(np.einsum("ikjl,i,k,j,l", squares, a, a, b, b) / 2) ** 0.5


def is_near(eps, expected, factor):
    return expected / factor < float(eps) < expected * factor


def test_its_value_on_every_library_and_form(xp):
    rng = np.random.default_rng(1)
    x, y, a, b = X[:12], Y[:9], rng.dirichlet(np.ones(12) * 3), rng.dirichlet(np.ones(9) * 3)
    expected = by_definition(cost := COST[:12, :9], a, b)
    xp.close(default(xp(cost), a, b) / expected, 1.0, 1e-5)
    xp.close(default(PointCloud(xp(x), xp(y + 3), stream=True), a, b) / expected, 1.0, 1e-5)
    cost = cost.copy()
    cost[3, 4], cost[5, 0] = 1e30, np.inf
    assert is_near(xp.numpy(default(xp(cost), a, b)), expected, 1.5)
    xp.close(default(xp(np.full((12, 9), 0.3)), a, b), 1.0, 0)


@pytest.mark.parametrize("n", [300, 700])
@pytest.mark.parametrize("stream", [False, True])
def test_a_shift_leaves_the_plan(n, stream):
    x, y = np.random.default_rng(0).normal(size=(2, n, 2))
    here, there = (otxp.sinkhorn(PointCloud(x, y + s, stream=stream)) for s in (0, 100))
    assert is_near(here.eps, 0.05 * cdist(x, y, "sqeuclidean").std(), 1.2)
    np.testing.assert_allclose(there.transport() - 100, here.transport(), atol=1e-4)


def ordinary():
    rng = np.random.default_rng(2)
    for d in 1, 3, 50:
        for metric in "sqeuclidean", "euclidean", "cityblock", "cosine":
            yield cdist(*rng.normal(size=(2, 150, d)), metric)
    for k, width in (2, 1.0), (2, 0.01), (3, 0.1), (8, 1.0):
        centres = rng.uniform(-10, 10, (k, 2))[rng.integers(k, size=(2, 200))]
        yield cdist(*(centres + width * rng.normal(size=(2, 200, 2))), "sqeuclidean")
    yield from (rng.random((5, 6)), rng.random((600, 40)), rng.integers(0, 3, (30, 30)) + 0.0)
    yield from (1 - np.eye(2), 1 - np.eye(300), np.arange(7.0)[None])


@pytest.mark.parametrize("cost", list(ordinary()))
def test_on_ordinary_costs_it_is_near_a_twentieth_of_their_deviation(cost):
    assert is_near(default(cost), 0.05 * cost.std(), 2)


@pytest.mark.parametrize("sentinel", [1e4, 1e9, 1e300, np.inf])
@pytest.mark.parametrize("share", [0.001, 0.05, 0.4, 0.85])
def test_sentinels_do_not_count(sentinel, share):
    masked = np.where(np.random.default_rng(3).random(COST.shape) < share, sentinel, COST)
    assert is_near(default(masked), 0.05 * COST.std(), 1.6)


def test_sentinels_of_many_sizes_do_not_count():
    cost, classes = np.random.default_rng(0).random((200, 200)), np.arange(200) % 10
    for masked in (
        cost + 1e6 * np.abs(classes[:, None] - classes),
        cost + 1e6 * (1 + cost.T) * (cost.T > 0.5),
    ):
        assert is_near(default(masked), 0.05 * cost.std(), 2)


def test_the_divergence_from_a_collapsed_cloud_is_quiet():
    value = otxp.sinkhorn_divergence(PointCloud(np.float32(1e-5 * X), np.float32(Y)))
    assert value == pytest.approx((Y**2).sum(1).mean(), rel=1e-3)


def test_one_sentinel_in_a_tiny_matrix_does_not_count():
    cost = np.array([[0.2, 1e9, 0.9], [0.7, 0.1, 0.4], [0.5, 0.8, 0.3]])
    assert is_near(default(cost), 0.05 * cost[cost < 1].std(), 2)


@pytest.mark.parametrize("far", [15, 100, 1e6])
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_outliers_do_not_count(far, metric):
    x, y = X.copy(), Y.copy()
    x[:2], y[:5] = x[:2] - far, y[:5] + far
    expected = 0.05 * cdist(X, Y, metric).std()
    for stream in False, True:
        assert is_near(default(PointCloud(x, y, metric=metric, stream=stream)), expected, 1.6)


def test_partial_transport_that_leaves_outliers_behind():
    y = Y + 100 * (np.arange(100) < 5)[:, None]
    solution = otxp.sinkhorn(PointCloud(X, y), mass=0.9)
    assert 0.113 < solution.value_linear < 0.113 + 0.9 * solution.eps < 0.3  # The LP has 0.113.


@pytest.mark.parametrize("sentinel", [5.0, 1e9, np.inf])
@pytest.mark.parametrize("shape", [(7, 5), (40, 600)])
def test_constants_transposition_padding_and_batches_change_nothing(sentinel, shape):
    rng, (n, m) = np.random.default_rng(4), shape
    cost, a, b = rng.random(shape), rng.dirichlet(np.ones(n)), rng.dirichlet(np.ones(m))
    cost[rng.random(shape) < 0.03] = sentinel
    padded = np.insert(np.pad(cost, ((0, 530), (0, 0)), constant_values=np.nan), 2, 1e20, axis=1)
    others = (
        default(cost + 10 + 3 * rng.random((n, 1)) + 3 * rng.random(m), a, b),
        default(cost.T, b, a),
        default(padded, np.pad(a, (0, 530)), np.insert(b, 2, 0)),
        default(np.stack([np.ones(shape), cost]), a, b)[1],
        default(1e-6 * cost, 7 * a, 7 * b) / 1e-6,
    )
    np.testing.assert_allclose(others, default(cost, a, b), rtol=1e-9)


def test_the_order_of_a_few_hundred_points_changes_nothing():
    order = np.random.default_rng(5).permutation(100)
    assert default(COST[order][:, ::-1]) == pytest.approx(default(COST), rel=1e-12)


def test_a_sparse_cost_of_neighbours():
    rng = np.random.default_rng(6)
    cost = cdist(*rng.random((2, 900, 2)), "sqeuclidean")
    i, j = np.nonzero((cost <= np.sort(cost)[:, [10]]) | (cost <= np.sort(cost, 0)[[3]]))
    eps, (u, v) = default(coo_array((cost[i, j], (i, j))), rho=1.0), rng.random((2, 900))
    assert is_near(eps, 0.05 * cost[i, j].std(), 2)
    moved = coo_array((cost[i, j] + 1 + u[i] + v[j], (i, j)))
    assert default(moved, rho=1.0) == pytest.approx(eps, rel=1e-6)


def test_a_streamed_cost_is_not_read_whole():
    x, y, pairs = *np.random.default_rng(7).normal(size=(2, 3000, 2)), []

    def metric(x, y):
        pairs.append(x.shape[-2] * y.shape[-2])
        return np.abs(x[..., :, None, :] - y[..., None, :, :]).sum(-1)

    eps, with_default = default(PointCloud(x, y, metric=metric, stream=True)), sum(pairs)
    default(PointCloud(x, y, metric=metric, stream=True), eps=eps)
    assert 2 * with_default - sum(pairs) < 3000**2 / 20


def test_the_divergence_and_a_barycenter_ignore_an_outlier_too():
    y = Y + 1e3 * (np.arange(100) == 0)[:, None]
    assert is_near(otxp.debiased_sinkhorn(PointCloud(X, y)).across.eps, 0.05 * COST.std(), 1.5)
    t = np.append(np.linspace(0, 1, 40), 1e3)
    measures = np.exp(-((t - [[0.3], [0.7]]) ** 2) / 0.02) + 0.02 * (t > 1)
    found = otxp.barycenter(PointCloud(t, t), measures, debias=False)
    assert np.sqrt(np.average((t[:40] - 0.5) ** 2, weights=found[:40])) < 0.12  # Theirs is 0.1.


def test_a_rho_far_below_the_costs_is_told():
    x, y = np.random.default_rng(0).random((2, 64, 3072), np.float32)
    for call in otxp.sinkhorn, otxp.sinkhorn_divergence:
        for options in {}, {"iters": 5}:
            with pytest.warns(UserWarning, match="almost no mass moves.*relative="):
                call(PointCloud(x, y), eps=0.05, rho=1, **options)
    assert otxp.sinkhorn(PointCloud(x, y), eps=0.05, rho=1, warn=False).mass == 0
    assert otxp.sinkhorn(PointCloud(x, y), eps=0.05, rho=1, relative="mean").mass > 0.5
