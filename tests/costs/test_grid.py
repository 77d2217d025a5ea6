"""Grids, against the matrix of their cost."""

import tracemalloc

import lattices
import numpy as np
import pytest
from reference import entropic, histogram, marginal_error, objective, slope
from scipy.spatial.distance import cdist

import otxp
from otxp._backend import library
from otxp._costs import grid, grid_sums
from otxp._costs.grid import on_grid


def images(seed, *shape):
    """Uneven axes, the matrix of their cost, and two histograms with mostly empty cells."""
    rng = np.random.default_rng(seed)
    axes = [np.sort(rng.random(n)) + 100 * k for k, n in enumerate(shape)]
    axes = [np.round(axis * 1024) / 1024 for axis in axes]  # Exact in float32.
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))
    a, b = rng.random((2, *shape)) * (rng.random((2, *shape)) < 0.5)
    a[: shape[0] // 2] = b[shape[0] // 2 :] = 0
    return axes, cdist(points, points, "sqeuclidean"), a / a.sum(), b / b.sum()


def pass_rounding(xp, cost, eps):
    """The share of the mass by which a grid's passes may be off, for potentials of size ``cost``.

    The passes round an exponent, cost / eps, about four times in the device's widest float. That is
    float32 only in JAX without x64, and negligible everywhere else.
    """
    lib = library(xp(0.0))
    return 4 * lib.ulp(lib.floats(xp(0.0))[1]) * cost / eps


def test_fields_use_the_shape_of_the_grid(xp):
    axes, cost, a, b = images(0, 7, 5)
    plan, f, g = entropic(cost, a.ravel(), b.ravel(), 0.01)
    tol = xp.tol / 10 + 2 * pass_rounding(xp, np.sum(plan * cost), 0.01)
    solution = otxp.sinkhorn(otxp.Grid(*axes), xp(a), xp(b), eps=0.01, tol=tol)
    v = np.random.default_rng(0).normal(size=(7, 5, 2))
    xp.same_plan(solution.plan, plan)
    xp.close(solution.f, (f - (a.ravel() @ f - b.ravel() @ g) / 2).reshape(7, 5))
    xp.close(solution.marginal_b, b)
    xp.close(solution.value, objective(plan, cost, a.ravel(), b.ravel(), 0.01))
    xp.close(solution.value_linear, np.sum(plan * cost))
    xp.close(solution.apply(v), (plan @ v.reshape(35, 2)).reshape(7, 5, 2))
    xp.close(solution.apply_transpose(v[..., 0]), (v[..., 0].ravel() @ plan).reshape(7, 5))


@pytest.mark.parametrize(
    ("shape", "eps"), [((7, 5), 3e-3), ((4, 3), 1e-4), ((3, 2, 2, 2, 2), 1e-4)]
)
@pytest.mark.long_compile
def test_the_error_is_that_of_the_plan(xp, shape, eps):
    """The costs are up to thousands of eps, so that rounding them to float32 moves the plan."""
    if xp.library == "strict" and eps < 1e-3:
        pytest.skip("This library is too slow for a small eps.")
    axes, cost, a, b = images(0, *shape)
    if eps < 1e-3:  # No cell is empty.
        a, b = histogram(np.random.default_rng(0), 2, len(cost)).reshape(2, *shape)
    tol = 1e-5
    solution = otxp.sinkhorn(otxp.Grid(*axes), xp(a), xp(b), eps=eps, tol=tol, warn=False)
    plan, error = xp.numpy(solution.plan), float(xp.numpy(solution.error))
    # The solver's weights are ours rounded to the dtype, and b is then rescaled to the mass of a.
    assert marginal_error(plan, a.ravel(), b.ravel()) <= error + 2 * np.finfo(xp.dtype).eps
    # Without x64, JAX has no wider float for its passes, which then round as the largest cost does.
    size = cost.max() if xp.library == "jax" and xp.single else np.sum(plan * cost)
    assert error <= tol + 2 * pass_rounding(xp, size, eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cached", [0, 2**22])
@pytest.mark.parametrize("shape", [(40,), (9, 11), (4, 1, 5, 3)])
def test_against_the_matrix(shape, cached, dtype, monkeypatch):
    monkeypatch.setattr(grid_sums, "CACHED_ENTRIES", cached)
    axes, cost, a, b = images(1, *shape)
    tol = 1e-4 if dtype == np.float32 else 1e-6
    exact = otxp.emd(cost, a.ravel(), b.ravel(), method="lp").value
    for eps in (None, 2e-3, 5e-5):
        solution = otxp.sinkhorn(otxp.Grid(*axes), a.astype(dtype), b.astype(dtype), eps=eps)
        dense = otxp.sinkhorn(cost, a.ravel(), b.ravel(), eps=eps, tol=1e-9)
        assert solution.eps == pytest.approx(dense.eps, rel=tol)
        # A mass of at most tol is misplaced, and pays at most the largest cost.
        assert solution.value_linear == pytest.approx(dense.value_linear, abs=tol * cost.max())
        assert np.abs(solution.marginal_b - b).sum() <= tol + 2 * np.finfo(dtype).eps
        bounds = otxp.certify(solution)
        assert bounds.lower <= exact <= bounds.upper
    assert otxp.emd(otxp.Grid(*axes), a, b).value == pytest.approx(exact)
    resumed = otxp.sinkhorn(otxp.Grid(*axes), a, b, eps=5e-5, init=solution, tol=1e-2)
    assert resumed.n_iter == 1


@pytest.mark.long_compile
def test_derivatives_for_empty_cells_and_axes(ad64):
    (axes, cost, a, b), tol, step = images(2, 4, 3), 1e-12, 1e-6

    def loss(a, first, eps):
        solution = otxp.sinkhorn(otxp.Grid(first, axes[1]), a / a.sum(), b, eps=eps, tol=tol)
        return solution.value_linear + solution.value

    args = [a, axes[0], np.array(0.05)]
    for k, gradient in enumerate(ad64.grad(loss, *args)):
        direction = np.random.default_rng(k).random(args[k].shape)
        # An empty cell cannot lose weight, so these second-order differences are one-sided.
        losses = [loss(*args[:k], args[k] + t * step * direction, *args[k + 1 :]) for t in range(3)]
        expected = np.dot(losses, [-1.5, 2, -0.5]) / step
        # Each loss is two values, which are off by at most tol times the largest cost.
        allowed = (1.5 + 2 + 0.5) * 2 * tol * cost.max() / step
        assert np.sum(ad64.numpy(gradient) * direction) == pytest.approx(expected, abs=allowed)


@pytest.mark.parametrize("form", ["grid", "lattice"])
@pytest.mark.long_compile
def test_the_gradient_of_a_plan_that_is_computed_in_tiles(ad64, form):
    """A grid and a lattice share the code that computes it."""
    (axes, _, _, _), rng = images(2, 4, 3), np.random.default_rng(0)
    (a, b), score, direction = histogram(rng, 2, 12), rng.normal(size=(12, 12)), rng.normal(size=4)
    others = np.tile(axes[1], 4)[:, None] * [0, 1]
    to_points = np.repeat(np.eye(4), 3, axis=0)

    def ours(first):
        if form == "grid":
            problem = otxp.Grid(first, axes[1]), a.reshape(4, 3), b.reshape(4, 3)
        else:
            x = (ad64(to_points) @ first)[:, None] * ad64([1, 0]) + ad64(others)
            problem = otxp.PointCloud(x, x, stream=True), a, b
        with lattices.preferred():
            solution = otxp.sinkhorn(*problem, eps=0.1, tol=1e-9)
            assert lattices.used(solution) == (form == "lattice")
            return (solution.plan * ad64(score)).sum()

    def plain(first):
        x = (to_points @ first)[:, None] * [1, 0] + others
        return np.sum(entropic(cdist(x, x, "sqeuclidean"), a, b, 0.1)[0] * score)

    found = ad64.numpy(ad64.grad(ours, axes[0])[0]) @ direction
    assert found == pytest.approx(slope(plain, axes[0], direction), abs=1e-6)


@pytest.mark.parametrize("rho", [None, 0.5])
@pytest.mark.long_compile
def test_a_start_from_a_coarser_grid_changes_nothing(xp, rho, monkeypatch):
    monkeypatch.setattr(grid, "FEWEST_CELLS", 100)
    axes, _, a, b = images(3, 40, 3)
    axes[0] = axes[0] + np.arange(40) / 1024  # No two cells in one place.
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    cost = cdist(points, points, "sqeuclidean")
    pair = np.stack([a, b])
    solution = otxp.sinkhorn(
        otxp.Grid(*axes), xp(pair), xp(b), eps=[0.05, 0.01], rho=rho, tol=xp.tol / 10
    )
    dense = otxp.sinkhorn(cost, pair.reshape(2, -1), b.ravel(), eps=[0.05, 0.01], rho=rho, tol=1e-9)
    xp.same_plan(solution.plan, dense.plan)


@pytest.mark.parametrize("order", [1, -1])
def test_a_coarser_grid_saves_passes(order, monkeypatch):
    t = np.linspace(0, 1, 100)[::order] ** 1.2
    a, b = np.random.default_rng(0).random((2, 100, 100)) * [np.outer(t, t), 1 - np.outer(t, t)]
    a, b = a / a.sum(), b / b.sum()
    pooled = otxp.sinkhorn(otxp.Grid(t, t), a, b, eps=0.01, tol=1e-3)
    monkeypatch.setattr(grid, "FEWEST_CELLS", np.inf)
    plain = otxp.sinkhorn(otxp.Grid(t, t), a, b, eps=0.01, tol=1e-3)
    assert 2 * pooled.n_iter < plain.n_iter
    assert pooled.value == pytest.approx(plain.value, rel=1e-4)


@pytest.mark.long_compile
def test_traced_axes_and_eps_choose_safe_blocks(on_jax):
    import jax

    (axes, cost, a, b), tol = images(4, 16, 4), 1e-9

    def value(eps, first):
        cells = otxp.Grid(first, axes[1])
        return otxp.sinkhorn(cells, on_jax(a), on_jax(b), eps=eps, tol=tol).value

    mapped = jax.jit(jax.vmap(jax.value_and_grad(value), (0, None)))
    for eps in ([0.1, 0.05], [0.1, 2e-5]):  # Blocks of several cells are safe, and then not.
        dense = otxp.sinkhorn(cost, a.ravel(), b.ravel(), eps=eps, tol=tol)
        found, slope = mapped(on_jax(eps), on_jax(axes[0]))
        # Each of the two solves may misplace a mass of tol. The slope divides their values by eps.
        allowed = 2 * tol * cost.max()
        on_jax.close(found, dense.value, allowed)
        on_jax.close(slope * on_jax(eps), dense.value - dense.value_linear, allowed)


def test_bad_grids():
    with pytest.raises(MemoryError, match="axis of 3000000 cells"):
        otxp.sinkhorn(otxp.Grid(np.arange(3e6)))
    with pytest.raises(ValueError, match="no axes"):
        otxp.Grid()
    with pytest.raises(ValueError, match=r"axis 1 .* shape \(\)"):
        otxp.sinkhorn(otxp.Grid([0, 1], 64))
    with pytest.raises(ValueError, match=r"axis 0\[1\]"):
        otxp.sinkhorn(otxp.Grid([0, np.nan]))
    with pytest.raises(ValueError, match=r"a has shape \(3, 2\).*\(2, 3\)"):
        otxp.sinkhorn(otxp.Grid([0, 1], [0, 1, 2]), np.ones((3, 2)) / 6)


def test_an_offset_in_an_axis_survives_float32_weights():
    a, b = np.eye(50, dtype=np.float32)[[5, 15]]
    solution = otxp.sinkhorn(otxp.Grid(1.7e9 + np.arange(50)), a, b, eps=1)
    assert solution.value_linear == pytest.approx(100)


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


@pytest.mark.parametrize("eps", [1e-3, 1e-5, 1e-7])
def test_a_float32_grid_plan_is_the_one_that_was_measured_at_any_eps(eps):
    """The terms of an exponent are up to 1e9, which float32 would round by dozens."""
    axis, (a, b) = np.arange(12, dtype=np.float32) * 1.37, np.zeros((2, 12, 12), np.float32)
    a[:3, :3] = b[7:10, 7:10] = 1 / 9
    solution = otxp.sinkhorn(otxp.Grid(axis, axis), a, b, eps=eps)
    assert marginal_error(solution.plan, a.ravel(), b.ravel()) <= solution.error <= 1e-4
    assert marginal_error(np.exp(solution.log_plan), a.ravel(), b.ravel()) <= 1e-5


@pytest.mark.parametrize("eps", [1e-1, 2e-4, 1e-6], ids=["four", "root", "single cells"])
def test_equal_axes_of_an_unknown_block_size_give_the_sums_of_the_matrix(xp64, eps):
    """JAX takes such axes in one loop. They are unevenly spaced, and one is not sorted."""
    rng = np.random.default_rng(0)
    axes = np.linspace(0, 1, 25) ** 1.1 * 0.8, 0.03 * rng.random(25)
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    G, v, costs = rng.random(625), rng.random((625, 2)), np.sum((points[:, None] - points) ** 2, -1)
    F = -(G - costs).max(1)
    matrix, ones = np.exp((G - costs + F[:, None]) / eps), xp64(np.ones(625))
    cost, given = on_grid(tuple(map(xp64, axes)), ones, ones), (xp64(F), xp64(G), xp64([eps]))
    xp64.close(cost.kernel(*given).times(xp64(v)), matrix @ v, 1e-8)
    xp64.close(cost.transport_cost(*given, ones, ones), [np.sum(matrix * costs)], 1e-7)


@pytest.mark.parametrize("eps", [1e-2, 1e-4, 1e-5], ids=["four", "eight", "single cells"])
def test_blocks_of_an_unknown_size_give_the_sums_of_the_matrix(eps):
    axes, rng = (np.linspace(0, 1, 64), np.linspace(0, 0.01, 3)), np.random.default_rng(0)
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    G, v, eps = rng.random(192), rng.random((192, 2)), np.array([eps])
    excess = G - np.sum((points[:, None] - points) ** 2, -1)
    F = -excess.max(1)
    kernel = on_grid(axes, v[:, 0], v[:, 0]).kernel(F, G, eps)
    np.testing.assert_allclose(kernel.times(v), np.exp((excess + F[:, None]) / eps) @ v, rtol=1e-9)
