"""Points that lie far apart must not cancel the small distances between their neighbours."""

import numpy as np
import pytest
from reference import P_STAR, entropic, histogram
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import otxp
from otxp._core.statistics import bilinear, deviation
from otxp._costs.cloud import between


def far(xp):
    """A coordinate whose square rounds a 1 away, although it can still hold a half exactly."""
    return 1e5 if xp.single else 1e9


def on_first_axis(values, d=5):
    return np.pad(np.array(values, float)[:, None], ((0, 0), (0, d - 1)))


def two_clusters(xp, d, n=6):
    """Two clouds, each with half its points near the origin and half far away. Both are exact."""
    points = np.random.default_rng(d).integers(0, 16, (2, 2 * n, d)) / 8
    points[:, n:] += far(xp)
    return points[0], points[1]


def by_cluster(x, y, eps, metric="sqeuclidean"):
    """The cost and the plan for `two_clusters`, between which no mass moves."""
    cost, half = cdist(x, y, metric), len(x) // 2
    plan, weights = np.zeros_like(cost), np.full(half, 1 / half)
    for part in slice(half), slice(half, None):
        plan[part, part] = entropic(cost[part, part], weights, weights, eps)[0] / 2
    return cost, plan


def skip_unless(xp, wanted_on_jax):
    if xp.library == "jax" and not wanted_on_jax:
        pytest.skip("JAX compiles for seconds, so it takes only the hardest cases.")


@pytest.mark.parametrize("d", [1, 6])
def test_an_offset_does_not_cancel(xp, d):
    points = np.full((3, d), 10000.0)
    points[1, 0], points[2] = 10001, 0
    weights = [0.5, 0.5, 0]
    plan = otxp.sinkhorn(otxp.PointCloud(xp(points), xp(points)), weights, weights, eps=1).plan
    xp.same_plan(plan, np.pad(P_STAR, (0, 1)))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("metric", "expected"), [("sqeuclidean", 1 / 6), ("euclidean", 1 / 3), ("cityblock", 1 / 3)]
)
def test_one_far_point_cancels_nothing_in_emd(xp, metric, expected, stream):
    skip_unless(xp, xp.single and metric != "cityblock")
    x, y = (xp(on_first_axis([*near, far(xp)])) for near in ([0, 1], [1.5, 0.5]))
    xp.close(otxp.emd(otxp.PointCloud(x, y, metric=metric, stream=stream)).value, expected, 1e-7)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_far_points_cancel_nothing_in_wasserstein_distance(xp, p):
    skip_unless(xp, p == 1)
    x, y = (on_first_axis([*near, far(xp)]) for near in ([0, 1], [1.5, 0.5]))
    xp.close(otxp.wasserstein_distance(xp(x), xp(y), p=p), 0.5 * (2 / 3) ** (1 / p), 1e-7)
    x, y = two_clusters(xp, 5)
    cost = cdist(x, y) ** p
    blocks = cost[:6, :6], cost[6:, 6:]
    expected = sum(block[linear_sum_assignment(block)].sum() for block in blocks) / 12
    xp.close(otxp.wasserstein_distance(xp(x), xp(y), p=p), expected ** (1 / p), 1e-6)


@pytest.mark.parametrize(
    ("metric", "stream", "d"),
    [("sqeuclidean", True, 2), ("sqeuclidean", True, 5), ("sqeuclidean", False, 5),
     ("sqeuclidean", True, 30), ("euclidean", True, 5), ("euclidean", False, 5)],
)  # fmt: skip
@pytest.mark.long_compile
def test_two_tight_clusters_far_apart(xp, metric, stream, d):
    skip_unless(xp, xp.single and stream and d > 2 and metric == "sqeuclidean")
    x, y = two_clusters(xp, d)
    cost, plan = by_cluster(x, y, d / 4, metric)
    cloud = otxp.PointCloud(xp(x), xp(y), metric=metric, stream=stream)
    solution = otxp.sinkhorn(cloud, eps=d / 4, tol=xp.tol / 10)
    xp.close(solution.plan, plan, xp.tol)
    xp.close(solution.value_linear, np.sum(plan * cost), d * xp.tol)


def test_nearly_parallel_points_keep_their_cosine_cost(xp):
    """The angles are tiny beside that to the last point."""
    skip_unless(xp, xp.single)
    angle = 2.0**-14 if xp.single else 2.0**-30
    x, y = on_first_axis([1, 1, -1]), on_first_axis([1, 1, -1])
    x[:2, 1], y[:2, 1] = [0, angle], [1.5 * angle, 0.5 * angle]
    value = otxp.emd(otxp.PointCloud(xp(x), xp(y), metric="cosine", stream=True)).value
    xp.close(value / angle**2, 1 / 12, 1e-6)


@pytest.mark.parametrize(
    ("solver", "stream", "d"),
    [("sinkhorn", True, 5), ("sinkhorn", False, 5), ("sinkhorn", True, 2), ("sinkhorn", False, 2),
     ("emd", True, 5), ("emd", False, 5)],
)  # fmt: skip
def test_gradients_in_clusters_far_apart(ad, solver, stream, d):
    skip_unless(ad, ad.single and d == 5 and solver == "sinkhorn")
    x, y = two_clusters(ad, d)
    options = {"eps": 1.0, "tol": ad.tol / 10} if solver == "sinkhorn" else {}

    def solve(x, y):
        return getattr(otxp, solver)(otxp.PointCloud(x, y, stream=stream), **options)

    plan = by_cluster(x, y, 1.0)[1] if options else ad.numpy(solve(ad(x), ad(y)).plan)
    moves = 2 * plan[..., None] * (x[:, None] - y)
    for_x, for_y = ad.grad(lambda x, y: solve(x, y).value, x, y)
    ad.close(for_x, moves.sum(1), ad.tol / 100 if ad.single and not options else ad.tol)
    ad.close(for_y, -moves.sum(0), ad.tol)


@pytest.mark.parametrize("d", [2, 5])
def test_closed_forms_ignore_a_far_point_of_no_weight_and_see_a_far_cloud(xp, d):
    x, y = two_clusters(xp, d)
    near, away = np.repeat(np.eye(2), 6, axis=1) * histogram(np.random.default_rng(0), 12)
    near, away = near / near.sum(), away / away.sum()
    cost = between(xp(x), xp(y), xp(near + away), metric="sqeuclidean", stream=True)
    matrix = cdist(x, y, "sqeuclidean")
    for a, b in (near, near), (away, away), (near, away):
        mean = a @ matrix @ b
        std = np.sqrt(a @ (matrix - mean) ** 2 @ b)
        xp.close(bilinear(cost, xp(a), xp(b)) / float(mean), [1.0], 1e-5)
        xp.close(deviation(cost, xp(a), xp(b)) / float(std), [1.0], 1e-5)


def test_a_grid_with_cells_far_apart(xp):
    skip_unless(xp, xp.single)
    axes = np.array([0, 0.5, 1, far(xp), far(xp) + 0.5, far(xp) + 1]), np.array([0, 0.75])
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    a, b = np.array([[4, 1, 1, 1, 1, 0], [0, 1, 2, 1, 1, 3]]) / 8
    cost = cdist(points, points, "sqeuclidean")[:6, :6]
    plan = entropic(cost, a, b, 0.3)[0]
    a, b = (xp(np.tile(w / 2, 2).reshape(6, 2)) for w in (a, b))
    solution = otxp.sinkhorn(otxp.Grid(*axes), a, b, eps=0.3, tol=xp.tol / 10)
    xp.close(solution.value_linear, np.sum(plan * cost), xp.tol)


@pytest.mark.parametrize("offset", [0, 0.5, 30, 1000])
def test_few_points_in_many_dimensions_keep_their_digits_at_any_offset(xp, offset):
    """Near the origin they are not centred. A close pair and a far point without weight are in."""
    x, y = np.round(64 * np.random.default_rng(0).normal(size=(2, 20, 200))) / 64 + offset
    x[0], y[-1] = y[0] + np.eye(200)[0] / 64, 1e6
    b = np.append(np.full(19, 1 / 19), 0)
    found = xp.numpy(between(xp(x), xp(y), xp(b), metric="sqeuclidean", stream=False).matrix)
    np.testing.assert_allclose(found, cdist(x, y, "sqeuclidean"), rtol=3e-6 if xp.single else 1e-14)
