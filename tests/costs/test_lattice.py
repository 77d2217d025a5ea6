"""Linear-time passes over large clouds, against sums over all pairs in float64."""

import pickle

import lattices
import numpy as np
import pytest
import reference
from backends import assert_same_plan
from devices import fetch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import otxp
from otxp._costs import lattice, lattice_layout, lattice_sums
from otxp._costs.lattice import Lattice
from otxp._costs.streamed import Quadratic


@pytest.fixture
def preferred():
    with lattices.preferred():
        yield


def costs(x, y):
    return cdist(x, y, "sqeuclidean")


def awkward_clouds(shape, d, rng, n=300):
    x, y = rng.normal(size=(n, d)), rng.normal(size=(n + 50, d)) * 0.7 + 0.5
    if shape == "outliers":
        x[:3] *= [[30], [1e3], [1e9]]
        y[:3] *= [[50], [2e3], [1e12]]
    elif shape == "clusters":
        x, y = (
            0.2 * p + 40 * rng.normal(size=(4, d))[rng.integers(4, size=len(p))] for p in (x, y)
        )
    elif shape == "lines":
        x, y = x[:, :1] * rng.normal(size=d), y[:, :1] * rng.normal(size=d)
    elif shape == "duplicates":
        x, y = np.round(x), np.zeros_like(y) + rng.integers(2, size=(len(y), 1))
    elif shape == "unlike":
        x, y = x / 30 + 5, y * 30
    return x, y


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize(
    "shape", ["plain", "outliers", "clusters", "lines", "duplicates", "unlike"]
)
@pytest.mark.parametrize("kernels", ["none", "all"])
def test_every_row_is_within_the_bound(preferred, monkeypatch, kernels, shape, d):
    """For a smooth potential, a rough one, and one with holes and a single huge term."""
    monkeypatch.setenv("OTXP_KERNELS", kernels)
    rng = np.random.default_rng(d)
    (x, y), eps = awkward_clouds(shape, d, rng), 0.3
    exponents, centre = -costs(x, y) / eps, np.zeros((1, d))
    smooth, rough = -logsumexp(exponents, axis=0), 30 * rng.normal(size=len(y))
    smooth -= 1e-12 * np.abs(smooth)  # Or a far column's rounding would decide the sums.
    holes = np.where(rng.random(len(y)) < 0.5, -np.inf, smooth)
    holes[7] = smooth[7] + 300
    for logs, error in (smooth, 1e-3), (smooth, 1e-8), (rough, 1e-5), (holes, 1e-5):
        cost = Lattice(**vars(Quadratic.of(x, y, centre)), error=error)
        with np.errstate(all="ignore"):
            found = cost.log_sums(logs[None], np.array([eps]))[0]
        exact = logsumexp(exponents + logs, axis=1)
        lead = np.argmax(exponents + logs, axis=1)
        rounding = 1e-15 * (np.abs(logs[lead]) + np.abs(exact))  # Of a far point's own exponent.
        assert np.all(np.abs(found - exact) <= error + rounding)


def test_awkward_clouds_take_few_nodes(preferred, monkeypatch):
    sizes, regions = [], lattice_layout.regions

    def counted(*arguments):
        found = regions(*arguments)
        sizes.append(sum(np.prod(r.rows.high.max(0) - r.rows.corner) for r in found))
        return found

    monkeypatch.setattr(lattice_sums, "regions", counted)
    for shape in "outliers", "clusters", "lines", "duplicates", "unlike":
        x, y = awkward_clouds(shape, 3, np.random.default_rng(0))
        cost = Lattice(**vars(Quadratic.of(x, y, np.zeros((1, 3)))), error=1e-4)
        with np.errstate(all="ignore"):
            cost.log_sums(-logsumexp(-costs(x, y) / 0.3, axis=0)[None], np.array([0.3]))
    # One box around the points would have from 1e7 to 1e30.
    assert len(sizes) == 5
    assert max(sizes) < 1e6


def problem(d=2, n=60, m=50, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(n, d)), rng.normal(size=(m, d)) * 0.6 + 0.4
    x, y = (p.astype("f").astype(float) for p in (x, y))
    return x, y, reference.histogram(rng, n), reference.histogram(rng, m)


def solve(xp, x, y, a, b, **options):
    solution = otxp.sinkhorn(otxp.PointCloud(xp(x), xp(y), stream=True), xp(a), xp(b), **options)
    assert lattices.used(solution)
    return solution


def test_members(preferred, xp):
    x, y, a, b = problem(d=2 if xp.single else 3, n=40)
    a[:2], b[:3], x[0], y[0] = 0, 0, np.nan, np.inf
    a, b, eps = a / a.sum(), b / b.sum(), 0.4
    solution, cost = solve(xp, x, y, a, b, eps=eps), costs(x[2:], y[3:])
    plan = np.zeros((40, 50))
    plan[2:, 3:] = reference.entropic(cost, a[2:], b[3:], eps)[0]
    ours, v = xp.numpy(solution.plan).astype(float), np.cos(np.arange(100.0)).reshape(50, 2)
    assert_same_plan(ours, plan, 3 * xp.tol)
    marginal_error = np.abs(ours.sum(1) - a).sum() + np.abs(ours.sum(0) - b).sum()
    assert marginal_error <= xp.numpy(solution.error) <= xp.tol
    xp.close(solution.value, reference.entropic_value(cost, a[2:], b[3:], eps))
    xp.close(solution.value_linear, np.sum(cost * plan[2:, 3:]), 10 * xp.tol)
    xp.close(solution.apply(xp(v)), plan @ v)
    if xp.library == "jax":  # It compiles each member, and these take the same products.
        return
    xp.close(solution.apply_transpose(xp(v[:40, 0])), v[:40, 0] @ plan)
    means = plan[2:, 3:] @ y[3:] / a[2:, None]
    np.testing.assert_allclose(xp.numpy(solution.transport())[2:], means, atol=30 * xp.tol)
    np.testing.assert_allclose(xp.numpy(solution.transport(xp(x[2:]))), means, atol=30 * xp.tol)
    lower, upper = map(xp.numpy, otxp.certify(solution))
    assert lower <= reference.exact_value(cost, a[2:], b[3:]) <= upper < lower + 3 * eps


@pytest.mark.parametrize(
    "options", [{"rho": (0.5, 0.5)}, {"rho": (np.inf, 0.1)}, {"iters": 3}], ids=str
)
@pytest.mark.long_compile
def test_batches_with_other_marginals(preferred, xp64, options):
    if xp64.library == "jax" and "iters" in options:
        pytest.skip("With iters, JAX streams the cost.")
    problems, eps = [problem(seed=seed) for seed in range(2)], [0.2, 0.5]
    solution = solve(xp64, *map(np.stack, zip(*problems, strict=True)), eps=eps, **options)
    plans = [
        reference.entropic(costs(x, y), a, b, one, **options)[0]
        for (x, y, a, b), one in zip(problems, eps, strict=True)
    ]
    xp64.same_plan(solution.plan, plans)


def test_a_part_of_the_mass(preferred):
    x, y, a, b = problem()
    dense = otxp.sinkhorn(costs(x, y), a, b, eps=0.3, mass=0.6)
    assert_same_plan(solve(np.array, x, y, a, b, eps=0.3, mass=0.6).plan, dense.plan, 5e-6)


@pytest.mark.parametrize("eps", [0.01, 300.0])
def test_values_at_either_end_of_eps(preferred, eps):
    x, y, a, b = problem()
    solution = solve(lambda p: p.astype("f"), x, y, a, b, eps=eps)
    assert solution.converged
    # At a large eps a few iterations converge, but rounding keeps the reference from stopping.
    expected = reference.entropic_value(costs(x, y), a, b, eps, iters=20 if eps > 1 else None)
    assert solution.value == pytest.approx(expected, 1e-4)


def test_a_huge_eps_does_not_swamp_the_costs(preferred):
    """The plan is then a x b, and the value is the mean cost."""
    x, y, a, b = problem()
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), a, b, eps=1e10)
    assert solution.value == pytest.approx(a @ costs(x, y) @ b, abs=1e-6)


def test_a_long_cloud_on_a_line_has_a_frame():
    """Its covariance is singular, and eps is lost in the rounding of that."""
    for length in 3e5, 3e6, 3e7:
        x, ones = np.random.default_rng(0).normal(size=(300, 1)) * [length, length], np.ones(300)
        rows, columns = lattice_layout.in_common_frame(x, x[::-1], ones, ones, 1e-4)
        found = costs(rows.points.T, columns.points.T) + rows.extra[:, None] + columns.extra
        np.testing.assert_allclose(found, costs(x, x[::-1]), atol=1e-12 * length**2)


def test_light_mass_that_must_go_far(preferred):
    x = np.repeat([[0.0], [100.0]], 20, axis=0) + np.linspace(0, 0.1, 40)[:, None]
    a, b = (np.repeat([1 - light, light], 20) / 20 for light in (4e-5, 8e-5))
    solution = solve(np.array, x, x, a, b, eps=0.1)
    assert solution.converged
    assert solution.value_linear == pytest.approx(0.4, abs=0.01)


READ = {
    "value": (lambda s: s.value, lambda c, plan, y: None),
    "value_linear": (lambda s: s.value_linear, lambda c, plan, y: np.sum(c * plan)),
    "transport": (
        lambda s: (s.transport() ** 2).sum(),
        lambda c, plan, y: np.sum((plan @ y / plan.sum(1, keepdims=True)) ** 2),
    ),
}


@pytest.mark.parametrize("member", READ)
@pytest.mark.long_compile
def test_gradients(preferred, monkeypatch, ad64, member):
    if ad64.library == "jax" and member != "value":
        pytest.skip("JAX takes those of the streamed cost")
    given, rng = (*problem(n=20, m=15), np.array(0.4)), np.random.default_rng(1)
    directions = [rng.normal(size=p.shape) * (0.01 if p.ndim == 1 else 1) for p in given]
    directions = [p - p.mean() if p.ndim == 1 else p for p in directions]

    def ours(x, y, a, b, eps):
        solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), a, b, eps=eps, tol=1e-8)
        assert lattices.used(solution)
        return READ[member][0](solution)

    def plain(x, y, a, b, eps):
        if member == "value":
            return reference.entropic_value(costs(x, y), a, b, eps)
        return READ[member][1](costs(x, y), reference.entropic(costs(x, y), a, b, eps)[0], y)

    if ad64.library == "torch":  # No first derivative may go through all pairs.
        monkeypatch.setattr(Quadratic, "kernel", None)
    for k, gradient in enumerate(ad64.grad(ours, *given)):
        rate = reference.slope(
            lambda p, k=k: plain(*given[:k], p, *given[k + 1 :]), given[k], directions[k]
        )
        assert np.sum(ad64.numpy(gradient) * directions[k]) == pytest.approx(rate, 1e-4, 1e-6)


@pytest.mark.parametrize("stream", [True, False])
def test_a_shift_leaves_the_gradients_for_eps_alone(preferred, on_torch, stream):
    """It changes no plan, but makes the potentials span thousands of eps."""
    x, y, a, b = problem()
    weights = np.random.default_rng(1).normal(size=len(b))

    def solved(eps):
        cloud = otxp.PointCloud(on_torch(x), on_torch(y + 3000), stream=stream)
        solution = otxp.sinkhorn(cloud, on_torch(a), on_torch(b), eps=eps, tol=1e-3)
        assert lattices.used(solution) == stream
        return solution

    def slope(fn):
        return reference.slope(fn, np.array(0.3), np.array(1.0))

    (found,) = on_torch.grad(lambda eps: solved(eps).value, np.array(0.3))
    expected = slope(lambda eps: reference.entropic_value(costs(x, y), a, b, eps))
    assert float(found) == pytest.approx(expected, 1e-2)
    (found,) = on_torch.grad(lambda eps: solved(eps).apply(on_torch(weights))[0], np.array(0.3))
    expected = slope(lambda eps: reference.entropic(costs(x, y), a, b, eps)[0][0] @ weights)
    assert float(found) == pytest.approx(expected, 1e-2)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`:DeprecationWarning")
def test_second_and_forward_derivatives(preferred, on_torch):
    import torch

    x, y, a, b = problem(n=8, m=6)
    direction = np.cos(np.arange(16.0)).reshape(8, 2)

    def ours(x, iters=None):
        return solve(lambda p: p, x, on_torch(y), a, b, eps=0.5, tol=1e-9, iters=iters).value

    def plain(t, iters=None):
        return reference.entropic_value(costs(x + t * direction, y), a, b, 0.5, iters=iters)

    _, curved = torch.autograd.functional.vhp(ours, on_torch(x), on_torch(direction))
    expected = (plain(1e-3) - 2 * plain(0) + plain(-1e-3)) / 1e-6
    assert np.sum(on_torch.numpy(curved) * direction) == pytest.approx(expected, 1e-4)
    with torch.autograd.forward_ad.dual_level():
        dual = ours(torch.autograd.forward_ad.make_dual(on_torch(x), on_torch(direction)), 2)
        rate = torch.autograd.forward_ad.unpack_dual(dual).tangent
    on_torch.close(rate, (plain(1e-5, 2) - plain(-1e-5, 2)) / 2e-5)


@pytest.mark.parametrize("rho", [None, 0.5])
def test_the_divergence(preferred, rho):
    x, y, a, b = problem(n=50)
    result = otxp.debiased_sinkhorn(otxp.PointCloud(x, y, stream=True), a, b, eps=0.3, rho=rho)
    assert all(map(lattices.used, (result.across, result.within_a, result.within_b)))
    both, zeros = np.concatenate([x, y]), np.zeros(50)
    expected = otxp.sinkhorn_divergence(
        costs(both, both), np.append(a, zeros), np.append(zeros, b), eps=0.3, rho=rho, tol=1e-10
    )
    assert result.converged
    assert result.value == pytest.approx(expected, abs=3e-6)


def test_a_stored_solution_and_new_points_stay_linear(preferred, monkeypatch):
    x, y, a, b = problem(n=40)
    again = pickle.loads(pickle.dumps(solve(np.array, x, y, a, b, eps=0.3)))
    monkeypatch.setattr(Quadratic, "kernel", None)
    plan = reference.entropic(costs(x, y), a, b, 0.3)[0]
    for moved in again.transport(), again.transport(x):
        np.testing.assert_allclose(moved, plan @ y / a[:, None], atol=1e-5)
    np.testing.assert_allclose(again.T.transport(y), plan.T @ x / b[:, None], atol=1e-5)


@pytest.mark.parametrize("n", [60, pytest.param(4200, marks=pytest.mark.slow)])
def test_a_traced_solution_is_streamed_and_has_the_same_structure(preferred, on_jax, n):
    import jax

    def solved(x):
        solution = otxp.sinkhorn(
            otxp.PointCloud(x, x, stream=n < 100 or None), eps=1.0, max_iter=1, warn=False
        )
        seen.append((lattices.used(solution), jax.tree.structure(solution)))

    seen, x = [], on_jax(problem(n=n)[0])
    solved(x)
    jax.eval_shape(solved, x)
    assert seen == [(n < 100, seen[0][1]), (False, seen[0][1])]


def sampled_error(x, y, a, b, solution, eps, rows=100):
    f, g = np.asarray(solution.f, float), np.asarray(solution.g, float)
    sides = (x, y, b, f, g), (y, x, a, g, f)
    return sum(
        np.abs(np.exp((f[:rows, None] + g - costs(x[:rows], y)) / eps) @ b - 1).mean()
        for x, y, b, f, g in sides
    )


@pytest.mark.parametrize("kernels", ["none", "all"])
@pytest.mark.parametrize("n", [5000, 30_000])
def test_a_large_cloud_takes_the_lattice_and_few_passes(monkeypatch, kernels, n):
    monkeypatch.setenv("OTXP_KERNELS", kernels)
    x, y, a, b = problem(n=n, m=n + 1)
    solution = otxp.sinkhorn(otxp.PointCloud(x.astype("f"), y.astype("f")), a, b, eps=0.1, tol=1e-3)
    assert lattices.used(solution)
    assert solution.converged
    assert solution.n_iter <= 4
    assert sampled_error(x, y, a, b, solution, 0.1) < 1e-3


def test_what_has_no_use_for_a_lattice():
    x, y, *_ = problem(n=3000, m=3000)
    for cloud, options in (
        (otxp.PointCloud(x, y, stream=False), {"eps": 0.1}),
        (otxp.PointCloud(x, y, stream=True), {"eps": 1e-7}),
        (otxp.PointCloud(x, y, stream=True), {"eps": 0.1, "tol": 1e-13}),
        (otxp.PointCloud(x, y[:3], stream=True), {"eps": 0.1}),
    ):
        assert not lattices.used(otxp.sinkhorn(cloud, max_iter=1, warn=False, **options))


def test_a_batch_starts_from_cells_of_its_own():
    (x, y, a, b), eps = problem(n=4200, m=4100), np.array([0.1, 0.03])
    x, a = np.stack([x, x * [2, 0.1]]), np.stack([a, np.where(x[:, 0] > 0, a, 0)])
    x[1, a[1] == 0] = np.inf
    a /= a.sum(1, keepdims=True)
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), a, b, eps=eps, tol=1e-3)
    assert np.all(solution.n_iter <= 5)
    for k, kept in enumerate(a > 0):
        exponents = solution.f[k, kept, None] + solution.g[k] - costs(x[k, kept], y)
        assert b @ np.abs(a[k, kept] @ np.exp(exponents / eps[k]) - 1) < 1e-3


@pytest.mark.parametrize("shift", [0.0, 0.1])
def test_a_start_of_the_callers_costs_no_more_passes(shift):
    x, y, a, b = problem(n=6000, m=6000)
    first = otxp.sinkhorn(otxp.PointCloud(x + shift, y), a, b, eps=0.1, tol=1e-3)
    again = otxp.sinkhorn(otxp.PointCloud(x, y), a, b, eps=0.1, tol=1e-3, init=first)
    assert again.n_iter <= (4 if shift else 1)
    assert sampled_error(x, y, a, b, again, 0.1) < 1e-3


def test_progress_shows_at_once_and_ends_with_ctrl_c(preferred, monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(lattice_sums, "regions", interrupted)
    with pytest.raises(KeyboardInterrupt):
        solve(np.array, *problem(), eps=0.3, progress=True)
    shown = capsys.readouterr().err
    assert "sinkhorn:   0%" in shown
    assert shown.endswith("\n")


def test_far_outliers_are_settled_among_the_cells():
    x, y, a, b = problem(n=8000, m=8000)
    x[:3] *= 40
    y[:3] *= 25
    solution = otxp.sinkhorn(otxp.PointCloud(x, y), a, b, eps=0.1, tol=1e-3)
    assert solution.converged
    assert solution.n_iter < 30
    assert sampled_error(x, y, a, b, solution, 0.1, rows=3) < 0.01


def test_the_lonely_points_of_a_heavy_tail_are_streamed():
    x, y = np.random.default_rng(0).standard_t(2, size=(2, 12_000, 3)) * 3
    tiled = lattice_layout.Layout.of(x, y, *np.ones((2, 12_000)), 1.0, 1e-4, within=3e8)
    assert min(len(tiled.rows.strays), len(tiled.columns.strays)) > 300
    assert len(tiled.rows.centres) < len(tiled.rows.strays)
    cost = Lattice(**vars(Quadratic.of(x, y, np.zeros((1, 3)))), error=1e-4, tiled=tiled)
    with lattices.preferred(), np.errstate(all="ignore"):
        found = cost.log_sums(y[None, :, 0], np.ones(1))[0, :300]
    assert np.abs(found - logsumexp(y[:, 0] - costs(x[:300], y), axis=1)).max() < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_certificates_by_tree_and_box(preferred, monkeypatch, dtype):
    monkeypatch.setenv("OTXP_KERNELS", "all")
    monkeypatch.setattr("otxp._compiled.streamed.FEWEST_TO_GROUP", 1)
    monkeypatch.setattr("otxp._costs.streamed.MANY_PAIRS", 1)
    x, y, a, b = problem(n=70, m=90)
    b[:5] = 0
    b /= b.sum()
    exact = reference.exact_value(costs(x, y), a, b)
    cloud = otxp.PointCloud(x.astype(dtype), y.astype(dtype), stream=True)
    for solution, gap in (otxp.sinkhorn(cloud, a, b, eps=0.05), 0.1), (otxp.emd(cloud, a, b), 1e-3):
        lower, upper = otxp.certify(solution)
        assert lower - 1e-12 <= exact <= upper + 1e-12 < lower + gap


@pytest.mark.parametrize(("far", "rho"), [(1e3, None), (1e7, None), (1e7, 1.0)])
def test_a_far_point_leaves_the_transport_cost_alone(preferred, far, rho):
    x, y, *_ = problem(m=60)
    y[0], a = far, np.full(60, 1 / 60)
    x[0] = x[0] if rho else far
    rest, rhos = costs(x[not rho :], y[1:]), (rho or np.inf,) * 2
    plan = reference.entropic(rest, a[not rho :], a[1:], 0.3, rhos)[0]
    solution = solve(np.array, x, y, a, a, eps=0.3, rho=rho)
    assert solution.value_linear == pytest.approx(np.sum(rest * plan), abs=3e-6)


def test_a_huge_or_nan_vector_leaves_the_others_alone(preferred):
    x, y, a, b = problem(n=200, m=150)
    solution = solve(np.array, x, y, a, b, eps=0.05)
    steep, spiked, with_nan = np.exp(5 * y[:, 0]), y[:, 1].copy(), np.ones(150)
    spiked[np.argmax(y[:, 0])], with_nan[3] = 1e15, np.nan
    v = np.stack([steep, spiked, with_nan, y[:, 0] > 1, y[:, 1] * 1e-30, -steep, 0 * steep], axis=1)
    found, plan = solution.apply(v), solution.plan
    assert np.isnan(found[:, 2]).all()
    close = np.abs(found - plan @ v) <= 2e-7 * (plan @ np.abs(v)) + 1e-13 * (np.arange(7) == 3)
    assert np.delete(close, 2, axis=1).all()
    assert solution.apply(v[:, :0]).shape == (200, 0)


def test_all_members_are_of_one_plan_where_float32_rounds_the_costs(preferred):
    x, y, a, b = problem()
    solution = solve(lambda p: p.astype("f"), x + 100, y, a, b, eps=0.1)
    plan, (columns, masses) = solution.plan, solution.top_k(3)
    for other in np.exp(solution.log_plan), solution.rows(slice(None)):
        assert_same_plan(other, plan, 1e-5)
    np.testing.assert_array_equal(columns, np.argsort(-plan)[:, :3])
    np.testing.assert_allclose(masses, -np.sort(-plan)[:, :3], rtol=1e-5)


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_a_row_whose_potential_is_rounded_by_many_eps(preferred, weight):
    x, y, a, b = problem(n=5, m=4)
    x[0], a[0] = (4e5, -2e5), weight * a[0]
    cloud = otxp.PointCloud(x.astype("f"), y.astype("f"), stream=True)
    solution = otxp.sinkhorn(cloud, a / a.sum(), b, eps=10.0, iters=6)
    assert np.abs(solution.plan.sum(0) - b).sum() <= solution.error + 1e-6
    np.testing.assert_allclose(solution.transport()[0], y[np.argmax(y @ x[0])], atol=1e-5)


def narrow_clouds(xp, shift=0.0, far=None):
    """Clouds in float32, and their exact costs."""
    if xp.library not in ("numpy", "torch") or not xp.single or xp.on_gpu:
        pytest.skip("only float32 is widened, and not under JAX or on a GPU")
    x, y, a, b = problem(n=40, m=50)
    x[0] = x[0] if far is None else far
    x, y = x.astype("f"), (y + shift).astype("f")
    return x, y, a, b, costs(x, y)


def test_float32_clouds_that_are_far_apart_keep_their_lattice(preferred, xp):
    x, y, a, b, cost = narrow_clouds(xp, shift=5000.0)
    plan = reference.entropic(-2 * x.astype(float) @ (y - y.mean(0)).T, a, b, 0.3)[0]
    solution = otxp.sinkhorn(otxp.PointCloud(xp(x), xp(y), stream=True), a, b, eps=0.3)
    for found in solution, pickle.loads(pickle.dumps(solution)), solution.T.T:
        assert lattices.used(found)
        assert reference.marginal_error(xp.numpy(found.plan), a, b) <= xp.numpy(found.error) <= 1e-4
        xp.same_plan(found.plan, plan)
        xp.same_plan(found.rows(slice(None)), plan)
        xp.close(found.value_linear, np.sum(plan * cost), 20.0)
        xp.close(found.transport(), plan @ y / a[:, None], 2e-3)
        xp.close(found.transport(xp(x)), plan @ y / a[:, None], 2e-3)
        members = found.f, found.eps, found.error, found.top_k(2)[1], found.apply(xp(b))
        assert {member.dtype for member in members} == {xp(x).dtype}
    lower, upper = map(xp.numpy, otxp.certify(solution))
    assert lower <= reference.exact_value(cost, a, b) <= upper


def test_a_widened_solve_has_gradients(preferred, on_torch):
    import torch

    if on_torch.on_gpu:
        pytest.skip("a GPU does not widen")
    x, y, a, b = problem(n=40, m=50)
    x, y = x.astype("f"), (y + 5000).astype("f")
    plan = reference.entropic(-2 * x.astype(float) @ (y - y.mean(0)).T, a, b, 0.3)[0]
    points = on_torch(x, np.float32).requires_grad_()
    solution = otxp.sinkhorn(otxp.PointCloud(points, y, stream=True), a, b, eps=0.3)
    with torch.no_grad():  # Members are read in the grad mode of the solve.
        value = solution.value
    value.backward()
    np.testing.assert_allclose(fetch(points.grad), 2 * (a[:, None] * x - plan @ y), rtol=1e-5)


@pytest.mark.parametrize("n", [10, 30, 40, 50])
def test_widening_sends_no_rounding_of_the_mass_to_an_outlier(preferred, n):
    x, y = np.random.default_rng(0).normal(size=(2, n, 2)).astype("f")
    x[0], mass, even = -9999, 1 - 1 / n, np.full(n, 1 / n)
    solution = otxp.sinkhorn(otxp.PointCloud(x, y, stream=True), eps=0.3, mass=mass)
    without = otxp.sinkhorn(costs(x[1:], y), even[1:], even, eps=0.3, mass=mass)
    assert lattices.used(solution)
    assert solution.value_linear == pytest.approx(without.value_linear, 1e-3)


def test_a_far_new_point_keeps_the_others_linear(preferred, monkeypatch, xp):
    x, y, a, b, _ = narrow_clouds(xp)
    solution = otxp.sinkhorn(otxp.PointCloud(xp(x), xp(y), stream=True), a, b, eps=0.3)
    expected, streamed, kernel = xp.numpy(solution.transport()), [], Quadratic.kernel
    x[0], expected[0] = 9999, y[np.argmax(y.sum(1))]
    monkeypatch.setattr(
        Quadratic, "kernel", lambda cost, *rest: streamed.append(cost.shape) or kernel(cost, *rest)
    )
    xp.close(solution.transport(xp(x)), expected)
    assert set(streamed) == {(1, 50)}


def test_draws_through_parts_of_the_columns_follow_the_running_sums(preferred, monkeypatch, xp64):
    x, y, a, b = problem(n=700, m=600)
    b[:90] = 0
    b /= b.sum()
    solution = solve(xp64, np.stack([x, 2 * x]), y, a, b, eps=0.1)
    monkeypatch.setattr(lattice, "DRAWN_DIRECTLY", 2000)
    rows, columns = map(xp64.numpy, solution.sample(200, rng=0))
    uniforms = np.random.default_rng(0).random((2, 2, 200))[:, 1, :, None]
    running = np.take_along_axis(xp64.numpy(solution.plan), rows[..., None], 1).cumsum(-1)
    np.testing.assert_array_equal(columns, np.sum(running <= uniforms * running[..., -1:], -1))
