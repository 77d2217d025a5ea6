import numpy as np
import pytest
from reference import entropic, objective
from scipy.spatial.distance import cdist

import otxp
from otxp._costs import grid
from otxp._costs import grid as separable


def images(seed, *shape):
    """Uneven axes, the matrix of their cost, and two histograms with mostly empty cells."""
    rng = np.random.default_rng(seed)
    axes = [np.sort(rng.random(n)) + 100 * k for k, n in enumerate(shape)]
    axes = [np.round(axis * 1024) / 1024 for axis in axes]  # Exact in float32.
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(shape))
    a, b = rng.random((2, *shape)) * (rng.random((2, *shape)) < 0.5)
    a[: shape[0] // 2] = b[shape[0] // 2 :] = 0
    return axes, cdist(points, points, "sqeuclidean"), a / a.sum(), b / b.sum()


def test_fields_use_the_shape_of_the_grid(xp):
    axes, cost, a, b = images(0, 7, 5)
    plan, f, g = entropic(cost, a.ravel(), b.ravel(), 0.01)
    tol = xp.tol / (2 if xp.single else 10)
    solution = otxp.sinkhorn(otxp.Grid(*axes), xp(a), xp(b), eps=0.01, tol=tol)
    v = np.random.default_rng(0).normal(size=(7, 5, 2))
    xp.same_plan(solution.plan, plan)
    xp.close(solution.f, (f - (a.ravel() @ f - b.ravel() @ g) / 2).reshape(7, 5))
    xp.close(solution.marginal_b, b)
    xp.close(solution.value, objective(plan, cost, a.ravel(), b.ravel(), 0.01))
    xp.close(solution.value_linear, np.sum(plan * cost))
    xp.close(solution.apply(v), (plan @ v.reshape(35, 2)).reshape(7, 5, 2))
    xp.close(solution.apply_transpose(v[..., 0]), (v[..., 0].ravel() @ plan).reshape(7, 5))


@pytest.mark.long_compile
def test_the_error_allows_for_passes_that_round_otherwise_than_the_plan(xp):
    axes, _, a, b = images(0, 7, 5)
    solution = otxp.sinkhorn(otxp.Grid(*axes), xp(a), xp(b), eps=0.003, tol=1e-5, warn=False)
    plan = np.float64(xp.numpy(solution.plan))
    miss = np.abs(plan.sum(1) - a.ravel()).sum() + np.abs(plan.sum(0) - b.ravel()).sum()
    assert miss <= xp.numpy(solution.error) * 1.01 < 1e-4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cached", [0, 2**22])
@pytest.mark.parametrize("shape", [(40,), (9, 11), (4, 1, 5, 3)])
def test_against_the_matrix(shape, cached, dtype, monkeypatch):
    monkeypatch.setattr(separable, "CACHED_ENTRIES", cached)
    axes, cost, a, b = images(1, *shape)
    tol = 1e-4 if dtype == np.float32 else 1e-6
    for eps in (None, 2e-3, 5e-5):
        solution = otxp.sinkhorn(otxp.Grid(*axes), a.astype(dtype), b.astype(dtype), eps=eps)
        dense = otxp.sinkhorn(cost, a.ravel(), b.ravel(), eps=eps, tol=1e-9)
        assert solution.eps == pytest.approx(dense.eps, rel=tol)
        assert solution.value_linear == pytest.approx(dense.value_linear, abs=3 * tol)
        assert np.abs(solution.marginal_b - b).sum() < 1.5 * tol
        bounds, exact = (
            otxp.certify(solution),
            otxp.emd(cost, a.ravel(), b.ravel(), method="lp").value,
        )
        assert bounds.lower <= exact <= bounds.upper
    assert otxp.emd(otxp.Grid(*axes), a, b).value == pytest.approx(exact)
    resumed = otxp.sinkhorn(otxp.Grid(*axes), a, b, eps=5e-5, init=solution, tol=1e-2)
    assert resumed.n_iter == 1


@pytest.mark.long_compile
def test_derivatives_for_empty_cells_and_axes(ad64):
    axes, _, a, b = images(2, 4, 3)

    def loss(a, first, eps):
        solution = otxp.sinkhorn(otxp.Grid(first, axes[1]), a / a.sum(), b, eps=eps, tol=1e-12)
        return solution.value_linear + solution.value

    args, step = [a, axes[0], np.array(0.05)], 1e-7
    for k, gradient in enumerate(ad64.grad(loss, *args)):
        direction = np.random.default_rng(k).random(args[k].shape)
        moved = [x + step * direction if i == k else x for i, x in enumerate(args)]
        expected = (loss(*moved) - loss(*args)) / step
        assert np.sum(ad64.numpy(gradient) * direction) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("rho", [None, 0.5])
@pytest.mark.long_compile
def test_a_start_from_a_coarser_grid_changes_nothing(xp, rho, monkeypatch):
    if rho and xp.library == "jax":
        pytest.skip("One compilation is enough.")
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

    axes, cost, a, b = images(4, 16, 4)

    def value(eps, first):
        return otxp.sinkhorn(otxp.Grid(first, axes[1]), on_jax(a), on_jax(b), eps=eps).value

    mapped = jax.jit(jax.vmap(jax.value_and_grad(value), (0, None)))
    for eps in ([0.1, 0.05], [0.1, 2e-5]):  # Blocks of several cells are safe, and then not.
        dense = otxp.sinkhorn(cost, a.ravel(), b.ravel(), eps=eps, tol=1e-9)
        found, slope = mapped(on_jax(eps), on_jax(axes[0]))
        on_jax.close(found, dense.value)
        np.testing.assert_allclose(slope, (dense.value - dense.value_linear) / eps, rtol=0.02)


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
