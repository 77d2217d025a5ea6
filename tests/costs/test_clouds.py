"""Point clouds, stored as a matrix and streamed, against SciPy's distances."""

import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from backends import assert_same_plan
from reference import entropic, histogram, marginal_error, objective, slope
from scipy.spatial.distance import cdist

import otxp
from otxp._backend import library
from otxp._costs.cloud import is_better_streamed


@pytest.fixture
def small_tiles(xp, monkeypatch):
    """Tiles of the fewest rows, so that small problems have several and a remainder."""
    monkeypatch.setattr(type(library(xp(0.0))), "tile", lambda *_: 1)


def clouds(seed, d, n=70, m=11):
    rng = np.random.default_rng(seed)
    return (
        rng.normal(size=(n, d)),
        rng.normal(size=(m, d)) + 1,
        histogram(rng, n),
        histogram(rng, m),
    )


NAMES = ["sqeuclidean", "euclidean", "cityblock", "cosine", "correlation"]


@pytest.mark.parametrize("metric", NAMES)
@pytest.mark.long_compile("correlation")
def test_the_matrix_of_a_batch(xp, metric):
    x, y, _, _ = clouds(0, 6, 10, 4)
    x = x.reshape(2, 5, 6)
    matrix = otxp.PointCloud(xp(x), xp(y), metric=metric, stream=True).matrix()
    xp.close(matrix, [cdist(part, y, metric) for part in x])
    within = xp.numpy(otxp.PointCloud(xp(y), metric=metric).matrix())
    assert not within.diagonal().any()


@pytest.mark.parametrize("metric", [*NAMES, lambda p, q: p @ q.mT])
@pytest.mark.long_compile("correlation")
def test_the_gradient_of_the_matrix(ad64, metric):
    x, y, _, _ = clouds(1, 6, 5, 4)
    weights, step = np.random.default_rng(0).normal(size=(2, 5, 6))

    def loss(x):
        matrix = otxp.PointCloud(x, y, metric=metric).matrix()
        matrix *= ad64(weights[:, :4])  # The caller may write to the result.
        return matrix.sum()

    def expected(x):
        return np.sum(weights[:, :4] * (x @ y.T if callable(metric) else cdist(x, y, metric)))

    change = (expected(x + 1e-6 * step) - expected(x - 1e-6 * step)) / 2e-6
    assert np.sum(ad64.numpy(ad64.grad(loss, x)[0]) * step) == pytest.approx(change, abs=1e-6)


@pytest.mark.parametrize("d", [2, 9])
@pytest.mark.long_compile
def test_a_large_matrix_keeps_the_digits_of_near_pairs(xp, d):
    x = (100 + clouds(2, d, 300)[0]).astype(xp.dtype)
    y = x + xp.dtype.type(1e-3)
    matrix = otxp.PointCloud(xp(x), xp(y), metric="euclidean").matrix()
    np.testing.assert_allclose(xp.numpy(matrix), cdist(x, y), rtol=1e-4 if xp.single else 1e-11)


def test_the_matrix_refuses_bad_points():
    with pytest.raises(ValueError, match=r"y\[1\] is \[nan\].*leave it out"):
        otxp.PointCloud([0, 1], [2, np.nan]).matrix()
    with pytest.raises(ValueError, match="batch axes do not broadcast"):
        otxp.PointCloud(np.ones((2, 4, 1)), np.ones((3, 4, 1))).matrix()


@pytest.mark.parametrize("stream", [False, True])
def test_the_correlation_in_every_solver(stream):
    x, y, a, b = clouds(5, 4, 9, 7)
    x += 1e3 * np.arange(9)[:, None]  # A point's own mean does not count.
    cost = cdist(x, y, "correlation")
    cloud = otxp.PointCloud(x, y, metric="correlation", stream=stream)
    assert otxp.emd(cloud, a, b).value == pytest.approx(otxp.emd(cost, a, b, method="lp").value)
    np.testing.assert_array_equal(otxp.assign(cloud), otxp.assign(cost))
    solution = pickle.loads(pickle.dumps(otxp.sinkhorn(cloud, a, b, eps=0.3, tol=1e-10)))
    moved = entropic(cost, a, b, 0.3)[0] @ y / a[:, None]
    np.testing.assert_allclose(solution.transport(3 * x - 5), moved, atol=1e-7)
    spaces = [otxp.PointCloud(p, metric="correlation", stream=stream) for p in (x, y)]
    matrices = [cdist(p, p, "correlation") for p in (x, y)]
    values = [otxp.gromov_wasserstein(*both, eps=2.0).value for both in (spaces, matrices)]
    assert values[0] == pytest.approx(values[1], rel=1e-5)


@pytest.mark.parametrize(
    ("metric", "d"), [(name, d) for name in NAMES for d in (1 + (name == "correlation"), 3, 7)]
)
@pytest.mark.parametrize("stream", [False, True])
def test_metrics(metric, d, stream):
    x, y, a, b = clouds(0, d)
    cost = cdist(x, y, metric)
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, metric=metric, stream=stream), a, b, tol=1e-10)
    assert solution.eps == pytest.approx(otxp.sinkhorn(cost, a, b, iters=1).eps)
    assert_same_plan(solution.plan, entropic(cost, a, b, solution.eps)[0], 1e-9)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(("metric", "d"), [("sqeuclidean", 2), ("euclidean", 6)])
@pytest.mark.long_compile("sqeuclidean-2")
def test_streamed_fields(xp, metric, d):
    x, y, a, b = clouds(1, d)
    cost = cdist(x, y, metric)
    plan = entropic(cost, a, b, 0.5)[0]
    cloud = otxp.PointCloud(xp(x), xp(y), metric=metric, stream=True)
    solution = otxp.sinkhorn(cloud, a, b, eps=0.5, tol=xp.tol / 10)
    xp.close(solution.value, objective(plan, cost, a, b, 0.5))
    xp.close(solution.value_linear, np.sum(plan * cost))
    xp.close(solution.apply_transpose(x), plan.T @ x)
    bounds = otxp.certify(solution)
    assert (
        xp.numpy(bounds.lower) <= otxp.emd(cost, a, b, method="lp").value <= xp.numpy(bounds.upper)
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_metric_of_ones_own(xp64, stream):
    """It is asymmetric, and has NaN at a point of zero weight."""
    x, y, a, b = clouds(2, 1, 5, 8)
    x, y = np.abs(x), np.abs(y)
    x[0], a[0] = -1, 0
    a /= a.sum()

    def metric(p, q):
        assert type(p) is type(xp64(0.0)) or xp64.library == "jax"
        return p**0.5 * q.mT**2

    cloud = otxp.PointCloud(xp64(x), xp64(y), metric=metric, stream=stream)
    cost = np.abs(x) ** 0.5 * y.T**2
    xp64.same_plan(otxp.sinkhorn(cloud, a, b, eps=0.5).plan, entropic(cost, a, b, 0.5)[0])
    xp64.close(otxp.emd(cloud, a, b).value, otxp.emd(cost, a, b, method="lp").value)
    with pytest.raises(ValueError, match=r"cost\[0, \d\] is nan"):
        otxp.sinkhorn(cloud, eps=0.5)


def test_a_metric_with_parameters(ad64):
    x, y, a, b = clouds(3, 1, 5, 8)

    def value(scale, stream):
        cloud = otxp.PointCloud(
            ad64(x), y, metric=lambda p, q: scale * (p - q.mT) ** 2, stream=stream
        )
        return otxp.sinkhorn(cloud, a, b, eps=0.5).value

    cost = (x - y.T) ** 2
    ad64.close(
        ad64.grad(lambda s: value(s, None), 1.0)[0],
        np.sum(entropic(cost, a, b, 0.5)[0] * cost),
        1e-4,
    )
    with pytest.raises(ValueError, match="stream=False"):
        ad64.grad(lambda s: value(s, True), 1.0)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine", "correlation"])
def test_padded_points_change_nothing(ad64, metric):
    x, y, a, b = clouds(4, 6, 5, 4)
    padded = np.concatenate([x, np.full((4, 6), [[np.nan], [np.inf], [1e100], [0]])])

    def loss(x, a):
        return otxp.sinkhorn(otxp.PointCloud(x, y, metric=metric), a, b, eps=0.5, tol=1e-10).value

    step = 1e-6 * np.eye(30)[7].reshape(5, 6)
    gradient = ad64.numpy(ad64.grad(lambda x: loss(x, np.pad(a, (0, 4))), padded)[0])
    assert not gradient[5:].any()
    assert gradient[1, 1] == pytest.approx((loss(x + step, a) - loss(x - step, a)) / 2e-6, abs=1e-7)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ([[0, 1]], [[0, 1, 2]], {}, "differ in dimension"),
        ([], [1], {}, r"x has shape \(0,\)"),
        ([0, 1], [2, np.nan], {}, r"y\[1\] is \[nan\]"),
        (np.float32([0, 1e25]), np.float32([1]), {}, "small enough to square"),
        ([[0, 0]], [[1, 0]], {"metric": "cosine"}, "nonzero"),
        ([[0.1, 0.1, 0.1]], [[1, 0, 2]], {"metric": "correlation"}, "0.1].*not constant"),
        ([0], [1], {"metric": "manhattan"}, "cityblock"),
        ([0, 1], [1], {"metric": lambda p, q: p[:, 0]}, r"must return shape \(2, 1\)"),
    ],
)
def test_bad_clouds(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        otxp.sinkhorn(otxp.PointCloud(x, y, **options))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("d", "n", "m"), [(1, 300, 1100), (3, 1100, 1050), (4, 9000, 30), (6, 600, 500)]
)
def test_compiled_loops_match_the_portable_code(dtype, d, n, m, monkeypatch):
    """Large enough for compiled passes, and at an eps where most columns are skipped."""
    x, y, a, b = clouds(5, d, n, m)
    a[::7] = b[::5] = 0
    a, b, tol = a / a.sum(), b / b.sum(), 1e-4 if dtype == np.float32 else 1e-6
    for stream in (True, False):
        cloud = otxp.PointCloud(x.astype(dtype), y.astype(dtype), stream=stream)
        solution = otxp.sinkhorn(cloud, a, b, eps=0.05 * d)

        def fields(s=solution):
            return s.plan, s.project(y), s.apply_transpose(x), s.value_linear, *otxp.certify(s)

        fused = fields()
        with monkeypatch.context() as patch:
            patch.setenv("OTXP_KERNELS", "none")
            portable = fields()
        for ours, theirs in zip(fused, portable, strict=True):
            np.testing.assert_allclose(
                ours, theirs, atol=200 * np.finfo(dtype).eps * np.abs(theirs).max()
            )
        assert marginal_error(portable[0], a, b) < 1.05 * tol


def test_a_large_cloud_takes_linear_memory():
    x, shift = clouds(6, 2, 9000)[0], np.array([3, 4])
    cloud = otxp.PointCloud(np.float32(x), np.float32(x + shift))
    otxp.certify(otxp.sinkhorn(cloud, tol=1e-3))  # Compiling takes memory too.
    tracemalloc.start()
    solution = otxp.sinkhorn(cloud, tol=1e-3)
    value, bounds = solution.value_linear, otxp.certify(solution)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert bounds.lower <= 25 <= bounds.upper < 26  # A shift is its own optimal map.
    assert value == pytest.approx(25 + solution.eps, abs=0.2)
    assert peak < 9000**2 * 4 / 10


@pytest.mark.parametrize(
    ("n", "d", "metric", "gigabytes", "streamed"),
    [
        (8192, 2, "sqeuclidean", 1, False),
        (9000, 2, "sqeuclidean", 64, True),
        (9000, 2, "euclidean", 64, False),
        (9000, 30, "sqeuclidean", 64, False),
        (9000, 30, "sqeuclidean", 4, True),
        (30_000, 30, "sqeuclidean", 1000, True),
    ],
)
def test_by_default_a_cloud_is_streamed_for_speed_or_for_memory(
    n, d, metric, gigabytes, streamed, monkeypatch
):
    x = np.zeros((n, d), np.float32)
    monkeypatch.setattr(type(library(x)), "memory", lambda *_: gigabytes * 1e9)
    assert is_better_streamed(x, x, metric) == streamed


def test_by_default_a_large_cloud_is_streamed_where_memory_has_no_bound(ad):
    x, chosen = np.zeros((9000, 16)), []

    def look(x):
        chosen.append(is_better_streamed(x, x, "cityblock"))
        return x.sum()

    ad.grad(look, x)
    assert chosen == [True]
    x = np.float32(x)
    assert is_better_streamed(x, x, cdist)
    assert is_better_streamed(x, x, "cityblock", few_passes=True)


def test_a_plan_that_cannot_fit_points_to_apply(monkeypatch):
    x, y, _, _ = clouds(7, 2, 500, 500)
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True))
    monkeypatch.setattr(type(library(x)), "memory", lambda *_: 1e6)
    with pytest.raises(MemoryError, match="apply"):
        solution.plan  # noqa: B018


def test_float32_at_awkward_scales():
    x, y, _, _ = clouds(8, 8)
    apart = np.float32(x + 300 * (np.arange(70) % 2)[:, None])
    assert abs(otxp.emd(otxp.PointCloud(apart, apart)).value) < 1e-8
    for scale in (1e-11, 1e10):
        cloud = otxp.PointCloud(np.float32(scale * x), np.float32(scale * y), stream=True)
        covariances = np.cov(x.T, bias=True) * np.cov(y.T, bias=True)
        expected = 0.05 * scale**2 * np.sqrt(8 * covariances.sum())
        np.testing.assert_allclose(otxp.sinkhorn(cloud).eps, expected, rtol=1e-4)


def test_a_streamed_solution_can_be_pickled():
    x, y, _, _ = clouds(9, 2)
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, metric=cdist, stream=True))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(solution)).plan, solution.plan)


def placed_metric(x, y):
    """Squares whose rounding follows the size of the block, as that of a BLAS may."""
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1) * (1 + 1e-4 * x.shape[-2])


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("metric", "d", "least_eps"), [("sqeuclidean", 70, 1e-3), (placed_metric, 2, 0.1)]
)
def test_the_error_is_that_of_the_plan_however_tiles_round(library, metric, d, least_eps):
    """A solve drops the finished problems of a batch, and works on NumPy views of tensors."""
    put = pytest.importorskip(library).asarray
    x, y = np.random.default_rng(0).normal(size=(2, 9, 150, d)).astype(np.float32)
    cloud = otxp.PointCloud(put(x), put(y[:, :131]), metric=metric, stream=True)
    solution = otxp.sinkhorn(cloud, eps=[9.0] * 8 + [least_eps])
    plans = np.asarray(solution.plan, np.float64)
    errors = np.abs(plans.sum(1) - 1 / 131).sum(1) + np.abs(plans.sum(2) - 1 / 150).sum(1)
    assert (errors <= np.asarray(solution.error)).all()


@pytest.mark.parametrize(("d", "stream"), [(3, True), (3, False), (8, True)])
@pytest.mark.long_compile("3-True", "8-True")
def test_the_error_is_that_of_the_plan_and_of_its_products(xp, d, stream):
    """At this eps, rounding a float32 cost in another way would move the plan by many tol."""
    if not xp.single or xp.library == "strict":
        pytest.skip("float64 rounds far below tol, and this library is slow.")
    n, m, ulp = 150, 130, np.finfo(np.float32).eps
    x, y = np.random.default_rng(0).random((2, n, d))
    solution = otxp.sinkhorn(otxp.PointCloud(xp(x), xp(y[:m] ** 2), stream=stream), eps=3e-5)
    a, b, reported = np.full(n, 1 / n), np.full(m, 1 / m), float(xp.numpy(solution.error))
    # The solver's weights are rounded to float32, and a product also rounds its sums.
    assert marginal_error(xp.numpy(solution.plan), a, b) <= reported + ulp
    rows, columns = solution.apply(xp(np.ones(m))), solution.apply_transpose(xp(np.ones(n)))
    by_products = np.abs(xp.numpy(rows) - a).sum() + np.abs(xp.numpy(columns) - b).sum()
    assert by_products <= reported + ulp * (n**0.5 + m**0.5)


def test_the_error_is_the_plans_with_an_empty_compile_cache(tmp_path):
    program = """
import numpy as np, otxp
x, y = np.random.default_rng(0).random((2, 150, 3), dtype=np.float32)
solution = otxp.sinkhorn(otxp.PointCloud(x, y**2, stream=True), eps=3e-5)
plan = solution.plan.astype(float)
assert sum(np.abs(plan.sum(k) - 1 / 150).sum() for k in (0, 1)) <= solution.error + 2**-23
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "OTXP_KERNELS": "all"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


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


def test_a_far_row_is_not_skipped_for_its_rounding(xp):
    x = [[0.11352437, -0.030352022], [-0.16215746, 0.15453696], [418292.53, -214231.84]]
    y = [[-0.18877411, -0.11130263], [0.3947085, -0.1987549], [0.15556279, -0.124800414]]
    for eps in np.linspace(9, 11, 9):
        cloud = otxp.PointCloud(xp(x), xp(y), stream=True)
        solution = otxp.sinkhorn(cloud, b=xp([0.7, 0.2, 0.1]), eps=float(eps), iters=6)
        xp.close(solution.marginal_b, xp.numpy(solution.plan).sum(0))


@pytest.mark.long_compile
def test_a_cast_keeps_what_the_correlation_sees(xp):
    """float32 cannot hold these integers, but it can hold each point less its own mean."""
    counts = np.random.default_rng(0).integers(0, 9, (5, 6))
    offset = counts + 10**8 * np.arange(5)[:, None]
    cloud = otxp.PointCloud(xp(counts), offset, metric="correlation")
    cost, even = cdist(counts, counts, "correlation"), np.full(5, 0.2)
    xp.close(cloud.matrix(), cost)
    shares = otxp.sinkhorn(cloud, eps=0.5).project(np.eye(5), at=offset)
    xp.close(shares, 5 * entropic(cost, even, even, 0.5)[0], 10 * xp.tol)
