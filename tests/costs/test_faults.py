"""Faults of the costs: cancellation, a kernel that is rounded in two ways, and memory."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from reference import entropic, histogram, marginal_error, slope
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import otxp
from otxp._core.statistics import bilinear, deviation
from otxp._costs.cloud import between


def far(xp):
    """So far that its square hides a 1, though a half is still exact beside it."""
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


def sharp_cloud(d, n=150, m=130):
    """At an eps of 3e-5, rounding a float32 cost in another way moves the plan by many tol."""
    x, y = np.random.default_rng(0).random((2, n, d))
    return x, y[:m] ** 2


@pytest.mark.parametrize(("d", "stream"), [(3, True), (3, False), (8, True)])
def test_the_error_is_that_of_the_plan_and_of_its_products(xp, d, stream):
    if not xp.single or xp.library == "strict":
        pytest.skip("float64 rounds far below tol, and this library is slow.")
    skip_unless(xp, stream)
    x, y = sharp_cloud(d)
    solution = otxp.sinkhorn(otxp.PointCloud(xp(x), xp(y), stream=stream), eps=3e-5)
    a, b = np.full(len(x), 1 / len(x)), np.full(len(y), 1 / len(y))
    rows, columns = (
        solution.apply(xp(np.ones_like(b))),
        solution.apply_transpose(xp(np.ones_like(a))),
    )
    by_products = np.abs(xp.numpy(rows) - a).sum() + np.abs(xp.numpy(columns) - b).sum()
    reported = float(xp.numpy(solution.error))
    assert marginal_error(xp.numpy(solution.plan), a, b) < reported + 3e-6
    assert by_products < reported + 3e-6


def test_the_error_is_the_plans_with_an_empty_compile_cache(tmp_path):
    program = """
import numpy as np, otxp
x, y = np.random.default_rng(0).random((2, 150, 3), dtype=np.float32)
solution = otxp.sinkhorn(otxp.PointCloud(x, y**2, stream=True), eps=3e-5)
plan = solution.plan.astype(float)
assert sum(np.abs(plan.sum(k) - 1 / 150).sum() for k in (0, 1)) < solution.error + 3e-6
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "OTXP_KERNELS": "all"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize(("kernels", "n"), [("none", 2100), ("all", 10_000)])
def test_a_grid_of_one_long_axis_takes_no_matrix(kernels, n, monkeypatch):
    """Gaussians of equal width: the entropic plan costs the squared shift plus a known blur."""
    monkeypatch.setenv("OTXP_KERNELS", kernels)
    t, variance, eps = np.linspace(0, 1, n), 0.05**2, 0.02
    a, b = (np.float32(np.exp(-((t - mean) ** 2) / (2 * variance))) for mean in (0.4, 0.6))
    otxp.sinkhorn(otxp.PointCloud(a[:20], b[:20], stream=True))  # Loads the loops.
    tracemalloc.start()
    solution = otxp.sinkhorn(otxp.Grid(t), a / a.sum(), b / b.sum(), eps=eps)
    value, peak = solution.value_linear, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    covariance = np.hypot(variance, eps / 4) - eps / 4
    assert value == pytest.approx(0.2**2 + 2 * (variance - covariance), rel=1e-3)
    assert solution.f.shape == (n,)
    assert peak < 4 * n**2 / 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("rho", [None, (0.7, 2.0)])
def test_rho_and_the_backward_pass_on_every_path(on_torch, stream, rho, monkeypatch):
    """The linear system of the derivative is solved by passes, as that of a large problem is."""
    monkeypatch.setattr("otxp._sinkhorn.derivative.DIRECT", 0)
    rng = np.random.default_rng(0)
    x, y, direction = rng.normal(size=(3, 21, 2))
    y, a, b, score = y[:14], histogram(rng, 21), histogram(rng, 14), rng.random(14)

    def plan(x):
        return entropic(cdist(x, y, "sqeuclidean"), a, b, 0.5, rho or (np.inf, np.inf))[0]

    def solve(x):
        return otxp.sinkhorn(
            otxp.PointCloud(x, y, stream=stream), a, b, eps=0.5, rho=rho, tol=1e-11
        )

    on_torch.close(solve(on_torch(x)).plan, plan(x), 1e-10)
    (gradient,) = on_torch.grad(lambda x: (solve(x).apply(score) ** 2).sum(), x)
    expected = slope(lambda x: np.sum((plan(x) @ score) ** 2), x, direction)
    assert np.sum(on_torch.numpy(gradient) * direction) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(4, 3), (3, 2, 2, 2, 2)])
def test_the_error_on_a_grid_is_that_of_its_plan(xp, shape):
    """The costs are thousands of eps, so that rounding them to float32 would move the plan."""
    if not xp.single or xp.library in ("strict", "jax"):
        pytest.skip("It takes passes in a wider float than the input's, and a fast library.")
    rng = np.random.default_rng(0)
    axes = [np.sort(rng.random(n)) for n in shape]
    a, b = (histogram(rng, np.prod(shape)) for _ in "ab")
    weights = xp(a.reshape(shape)), xp(b.reshape(shape))
    solution = otxp.sinkhorn(otxp.Grid(*axes), *weights, eps=1e-4, tol=1e-5)
    assert marginal_error(xp.numpy(solution.plan), a, b) < float(xp.numpy(solution.error)) + 5e-7


@pytest.mark.parametrize("eps", [1e-3, 1e-5, 1e-7])
def test_a_float32_grid_plan_is_the_one_that_was_measured_at_any_eps(eps):
    """The exponents' terms reach 1e9, far beyond the whole numbers that float32 holds."""
    axis, (a, b) = np.arange(12, dtype=np.float32) * 1.37, np.zeros((2, 12, 12), np.float32)
    a[:3, :3] = b[7:10, 7:10] = 1 / 9
    solution = otxp.sinkhorn(otxp.Grid(axis, axis), a, b, eps=eps)
    assert marginal_error(solution.plan, a.ravel(), b.ravel()) <= solution.error <= 1e-4
    assert marginal_error(np.exp(solution.log_plan), a.ravel(), b.ravel()) <= 1e-5


def test_a_far_row_is_not_skipped_for_its_rounding(xp):
    x = [[0.11352437, -0.030352022], [-0.16215746, 0.15453696], [418292.53, -214231.84]]
    y = [[-0.18877411, -0.11130263], [0.3947085, -0.1987549], [0.15556279, -0.124800414]]
    if xp.library == "jax":
        pytest.skip("JAX skips no pairs")
    for eps in np.linspace(9, 11, 9):
        cloud = otxp.PointCloud(xp(x), xp(y), stream=True)
        solution = otxp.sinkhorn(cloud, b=xp([0.7, 0.2, 0.1]), eps=float(eps), iters=6)
        xp.close(solution.marginal_b, xp.numpy(solution.plan).sum(0))
