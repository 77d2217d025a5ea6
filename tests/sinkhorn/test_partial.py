"""Partial transport, against HiGHS, Dykstra's projections, POT and closed forms."""

import functools
import pickle

import numpy as np
import pytest
from reference import slope
from scipy.optimize import linprog
from scipy.spatial.distance import cdist

import otxp

EPS, MASS = 0.3, 0.95
SOLVERS = {"sinkhorn": functools.partial(otxp.sinkhorn, eps=EPS), "emd": otxp.emd}
MEMBERS = ["value", "value_linear", "value_entropy", "plan", "f", "g", "marginal_a", "marginal_b"]


def problem(n=5, m=6, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(0.3, 1, n), rng.uniform(0.3, 1, m)
    cost = cdist(rng.normal(size=(n, 2)), rng.normal(size=(m, 2)), "sqeuclidean")
    return cost, a / a.sum(), 1.3 * b / b.sum()


def by_highs(cost, a, b, mass):
    n, m = cost.shape
    sums = np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])
    found = linprog(cost.ravel(), sums, np.concatenate([a, b]), np.ones((1, n * m)), [mass])
    return found.x.reshape(n, m)


def by_dykstra(cost, a, b, mass, eps):
    """Project in turn on the three constraints (Benamou and others, 2015). Returns all members."""
    kernel, u, v, w = np.outer(a, b) * np.exp(-cost / eps), 1 + 0 * a, 1 + 0 * b, 1.0
    for _ in range(20_000):
        u, old = np.minimum(a / (w * kernel @ v), 1), w * v
        v = np.minimum(b / (w * u @ kernel), 1)
        w = mass / (u @ kernel @ v)
        if np.abs(w * v / old - 1).max() < 1e-15:
            break
    plan, product = w * u[:, None] * kernel * v, np.outer(a, b)
    linear, half = np.sum(plan * cost), np.sqrt(w * u.max() * v.max())
    return {
        "plan": plan,
        "f": eps * np.log(u / u.max() * half),
        "g": eps * np.log(v / v.max() * half),
        "marginal_a": plan.sum(1),
        "marginal_b": plan.sum(0),
        "value": linear + eps * np.sum(plan * np.log(plan / product) - plan + product),
        "value_linear": linear,
        "value_entropy": linear + eps * np.sum(plan * (np.log(plan) - 1)),
    }


@pytest.mark.long_compile
def test_partial_batch_of_masses_with_padding(xp):
    cost, a, b = problem()
    masses, padded = [1e-3, MASS, 1.0], np.pad(cost, (0, 1), constant_values=np.nan)
    given = xp(padded), xp(np.append(a, 0)), xp(np.append(b, 0))
    soft, hard = (solve(*given, mass=xp(masses)) for solve in SOLVERS.values())
    assert xp.numpy(soft.converged).all()
    truths = [by_dykstra(cost, a, b, mass, EPS) for mass in masses]
    xp.same_plan(soft.plan, [np.pad(truth["plan"], (0, 1)) for truth in truths])
    xp.close(soft.value, [truth["value"] for truth in truths])
    plans = np.stack([by_highs(cost, a, b, mass) for mass in masses])
    xp.same_plan(hard.plan, np.pad(plans, [(0, 0), (0, 1), (0, 1)]))
    if xp.library == "jax":  # Each member is a program to compile.
        return
    values = (plans * cost).sum((1, 2))
    for solution, gap in (soft, 0.5), (hard, 1e-3):
        xp.close(solution.mass, masses)
        lower, upper = map(xp.numpy, otxp.certify(solution))
        assert np.all((lower <= values) & (values <= upper) & (upper - lower < gap))
        xp.close(pickle.loads(pickle.dumps(solution.T)).g, xp.numpy(solution.f))


@pytest.mark.parametrize("shape", [(6, 5), (5, 6), (150, 140)])
def test_every_member(shape):
    cost, a, b = problem(*shape)
    solution = otxp.sinkhorn(cost, a, b, eps=EPS, mass=MASS, tol=1e-11)
    truth = by_dykstra(cost, a, b, MASS, EPS)
    for name, expected in truth.items():
        np.testing.assert_allclose(getattr(solution, name), expected, atol=1e-8, err_msg=name)
    plan = truth["plan"]
    for sums, weights in (plan.sum(1), a), (plan.sum(0), b):  # Some points are full, and some free.
        assert 0 < np.isclose(sums, weights).sum() < len(weights)
    np.testing.assert_allclose(solution.log_plan, np.log(plan), atol=1e-7)
    np.testing.assert_allclose(solution.project(b), plan @ b / plan.sum(1), atol=1e-8)
    np.testing.assert_allclose(solution.T.project(a), a @ plan / plan.sum(0), atol=1e-8)
    np.testing.assert_allclose(solution.rows([2, 0]), plan[[2, 0]], atol=1e-8)
    assert (solution.top_k(1)[0][:, 0] == plan.argmax(1)).all()
    assert otxp.sinkhorn(cost, a, b, eps=EPS, mass=MASS, init=solution).n_iter == 1


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_form_of_cost(solver):
    axes, rng = (np.linspace(0, 1, 4), np.linspace(0, 2, 3)), np.random.default_rng(0)
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(12, 2)
    cost, (a, b) = cdist(points, points, "sqeuclidean"), rng.random((2, 12)) ** 3
    mass = 0.9 * min(a.sum(), b.sum())
    plan = (
        by_highs(cost, a, b, mass) if solver == "emd" else by_dykstra(cost, a, b, mass, EPS)["plan"]
    )
    forms = {otxp.PointCloud(points, points, stream=s): (12,) for s in (False, True)}
    for form, shape in (forms | {otxp.Grid(*axes): (4, 3)}).items():
        solution = SOLVERS[solver](form, a.reshape(shape), b.reshape(shape), mass=mass)
        assert solution.value_linear == pytest.approx(np.sum(plan * cost), rel=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_sparse_cost_with_a_point_that_has_no_pair(solver):
    cost, a, b = problem()
    rows, columns = np.nonzero((cost < 3) & (np.arange(5)[:, None] > 0))
    expensive = np.full_like(cost, 60.0)  # So far above the others that no mass goes there.
    expensive[rows, columns] = cost[rows, columns]
    plans = [
        by_highs(expensive, a, b, mass)
        if solver == "emd"
        else by_dykstra(expensive, a, b, mass, EPS)["plan"]
        for mass in (0.2, 0.5)
    ]
    sparse = otxp.Sparse(rows, columns, cost[rows, columns], cost.shape)
    np.testing.assert_allclose(
        SOLVERS[solver](sparse, a, b, mass=[0.2, 0.5]).plan, plans, atol=1e-6
    )


@pytest.mark.parametrize("options", [{"max_iter": 1}, {"max_iter": 4}, {"iters": 1}, {"iters": 3}])
def test_the_error_is_the_distance_from_the_best_marginal(options):
    cost, a, b = problem(30, 25)
    b = b / 1.3
    start = 0 * a, -np.arange(25.0) / 10
    solution = otxp.sinkhorn(cost, a, b, eps=EPS, mass=MASS, init=start, warn=False, **options)
    columns, g = solution.plan.sum(0), solution.g
    # The columns' best answer to f, by bisection for the level.
    low, high = -50.0, 50.0
    for _ in range(80):
        best = np.minimum(b, columns * np.exp(((low + high) / 2 - g) / EPS))
        low, high = ((low + high) / 2, high) if best.sum() < MASS else (low, (low + high) / 2)
    assert solution.error == pytest.approx(np.abs(best - columns).sum() / MASS, abs=1e-12)
    assert solution.error > 1e-6


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_outliers_are_left_out(dtype):
    rng = np.random.default_rng(0)
    x, order = rng.normal(size=(30, 2)), rng.permutation(30)
    y = x[order] + 1e-3
    x[27:], y[order >= 27] = x[27:] + 1e3, y[order >= 27] - 1e3
    cloud = otxp.PointCloud(x.astype(dtype), y.astype(dtype))
    partners = np.where(np.arange(30) < 27, np.argsort(order), -1)
    assert (otxp.emd(cloud, mass=0.9).assignment() == partners).all()
    soft = otxp.sinkhorn(cloud, mass=0.9, eps=0.01)
    np.testing.assert_allclose(soft.marginal_a, (partners >= 0) / 30, atol=1e-5)
    assert soft.value_linear < 0.01
    assert otxp.certify(otxp.sinkhorn(cloud, mass=0.8, eps=0.01)).gap < 0.01


@pytest.mark.parametrize("eps", [0.3, 1e9])
def test_all_of_equal_totals_is_the_balanced_problem(eps):
    cost, a, b = problem()
    options = {"eps": eps, "tol": 1e-10}
    whole, balanced = (otxp.sinkhorn(cost, a, b / 1.3, mass=m, **options) for m in ("max", None))
    np.testing.assert_allclose(whole.plan, balanced.plan, atol=1e-9)
    assert whole.value == pytest.approx(balanced.value, rel=1e-9)
    assert whole.n_iter == balanced.n_iter


def test_relative_leaves_the_mass_alone():
    cost, a, b = problem()
    solution = otxp.sinkhorn(cost, a, b, eps=EPS / cost.max(), relative="max", mass=MASS)
    np.testing.assert_allclose(solution.plan, by_dykstra(cost, a, b, MASS, EPS)["plan"], atol=1e-6)


@pytest.mark.parametrize("method", ["simplex", "lp"])
@pytest.mark.parametrize("mass", [0.0, 1e-12, 0.4, 1.0])
def test_the_duals_prove_the_exact_value(method, mass):
    cost, a, b = problem()
    solution = otxp.emd(cost - 1, a, b, mass=mass, method=method)
    f, g, (rows, columns, masses) = solution.f, solution.g, solution.sparse_plan()
    assert (f[:, None] + g <= cost - 1 + 1e-14).all()
    dual = a @ (f - f.max()) + b @ (g - g.max()) + mass * (f.max() + g.max())
    assert solution.value == pytest.approx(dual, abs=1e-14)
    assert solution.value == pytest.approx(masses @ (cost - 1)[rows, columns], rel=1e-14, abs=0)
    assert masses.sum() == pytest.approx(mass, rel=1e-14, abs=0)
    assert len(masses) == 10


@pytest.mark.parametrize("shape", [(420, 410), (1300, 6)], ids=["from a guess", "tall"])
def test_against_pot(shape):
    ot = pytest.importorskip("ot")
    cost, a, b = problem(*shape)
    expected = np.sum(ot.partial.partial_wasserstein(a, b, cost, 0.8) * cost)
    assert otxp.emd(cost, a, b, mass=0.8).value == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("solver", SOLVERS)
def test_forbidden_pairs_limit_the_mass(solver):
    cost = [[1.0, np.inf, np.inf], [2.0, np.inf, np.inf], [np.inf] * 3]
    assert SOLVERS[solver](cost, mass=1 / 3).marginal_b == pytest.approx([1 / 3, 0, 0], abs=1e-6)
    with pytest.raises(otxp.InfeasibleError, match="lower mass"):
        SOLVERS[solver](cost, mass=0.4, **{"max_iter": 50} if solver == "sinkhorn" else {})


@pytest.mark.parametrize("solver", SOLVERS)
def test_bad_masses(solver):
    solve, (cost, a, b) = SOLVERS[solver], problem()
    for mass in -0.1, 1.001, np.nan, np.inf:
        with pytest.raises(ValueError, match=r"mass\[1\] is .* must lie between 0 and"):
            solve(cost, a, b, mass=[0.5, mass])
    with pytest.raises(ValueError, match="a number, an array or 'max'"):
        solve(cost, a, b, mass="all")
    with pytest.raises(ValueError, match=r"rho=.*mass="):
        solve(cost, a, b)
    assert solve(cost, a, b, mass=1 + 1e-15).mass == pytest.approx(1)


def test_what_only_sinkhorn_refuses():
    with pytest.raises(ValueError, match="mass and rho are both given"):
        otxp.sinkhorn(*problem(), mass=0.5, rho=1.0)
    with pytest.raises(ValueError, match="takes a mass of 0"):
        otxp.sinkhorn(*problem(), mass=0)


@pytest.mark.parametrize("shape", [(5, 6), (135, 130)], ids=["direct", "iterative"])
@pytest.mark.long_compile
def test_partial_gradients(ad64, shape):
    if ad64.library == "jax" and shape[0] > 5:
        pytest.skip("JAX compiles for seconds, and the libraries share the code")
    inputs, rng = [*problem(*shape), np.array(MASS), np.array(EPS)], np.random.default_rng(1)
    truth = by_dykstra(*inputs)
    probes = {name: rng.normal(size=np.shape(truth[name])) for name in MEMBERS}

    def ours(cost, a, b, mass, eps):
        solution = otxp.sinkhorn(cost, a, b, mass=mass, eps=eps, tol=1e-11)
        return sum((getattr(solution, name) * ad64(x)).sum() for name, x in probes.items())

    def plain(k, x):
        found = by_dykstra(*inputs[:k], x, *inputs[k + 1 :])
        return sum(np.sum(found[name] * x) for name, x in probes.items())

    for k, gradient in enumerate(ad64.grad(ours, *inputs)):
        direction = rng.normal(size=inputs[k].shape) * inputs[k] / 10
        rate = slope(functools.partial(plain, k), inputs[k], direction)
        assert np.sum(ad64.numpy(gradient) * direction) == pytest.approx(rate, rel=1e-5, abs=1e-6)


def test_second_derivatives_and_those_of_iterations(on_torch):
    import torch

    inputs = [on_torch(x).requires_grad_() for x in (*problem(3, 3), MASS, EPS)]

    def read(name, cost, a, b, mass, eps, **options):
        return getattr(otxp.sinkhorn(cost, a, b, mass=mass, eps=eps, **options), name)

    for name in "value", "value_linear":
        assert torch.autograd.gradgradcheck(
            functools.partial(read, name, tol=1e-13), inputs, fast_mode=True
        )
    for name in "value", "plan", "log_plan":
        assert torch.autograd.gradcheck(
            functools.partial(read, name, iters=2), inputs, fast_mode=True
        )


@pytest.mark.long_compile
def test_partial_exact_gradients(ad64):
    inputs, rng = [*problem(), np.array(MASS)], np.random.default_rng(1)

    def ours(cost, a, b, mass):
        solution = otxp.emd(cost, a, b, mass=mass)
        return solution.value + solution.mass

    def plain(k, x):
        near = [*inputs[:k], x, *inputs[k + 1 :]]
        return np.sum(by_highs(*near) * near[0]) + near[3]

    for k, gradient in enumerate(ad64.grad(ours, *inputs)):
        direction = rng.normal(size=inputs[k].shape)
        rate = slope(functools.partial(plain, k), inputs[k], direction)
        assert np.sum(ad64.numpy(gradient) * direction) == pytest.approx(rate, abs=1e-6)
    with pytest.raises(NotImplementedError, match="exact plan"):
        ad64.grad(lambda mass: otxp.emd(ad64(inputs[0]), mass=mass).marginal_a[0], MASS)


@pytest.mark.filterwarnings("ignore::otxp.ConvergenceWarning")
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.long_compile("emd")
def test_partial_traced_masses(on_jax, solver):
    import jax

    cost, a, b = problem()

    def solve(mass):
        solution = SOLVERS[solver](on_jax(cost), a, b, mass=mass)
        return solution.plan, solution.converged, otxp.certify(solution)

    plans, converged, bounds = jax.jit(jax.vmap(solve))(on_jax([MASS, 2.0, -1.0]))
    exact = by_highs(cost, a, b, MASS)
    on_jax.same_plan(
        plans[0], exact if solver == "emd" else by_dykstra(cost, a, b, MASS, EPS)["plan"]
    )
    assert bounds.lower[0] <= np.sum(exact * cost) <= bounds.upper[0]
    assert converged.tolist() == [True, False, False]
    assert np.isnan(plans[1:]).all()


@pytest.mark.parametrize("method", ["simplex", "lp"])
def test_weight_on_a_useless_column_is_worth_nothing(method):
    solution = otxp.emd([[1, 2, 9], [2, 1.5, 9]], [1, 1], [1, 1, 0], mass=1.5, method=method)
    assert solution.g[2] == solution.g.max()


def test_a_mass_that_float32_has_rounded_up_is_the_whole():
    solution = otxp.emd(np.eye(4), np.full(4, 0.025), np.ones(4), mass=np.float32(0.1))
    assert solution.mass == pytest.approx(0.1, rel=1e-12)


def test_a_partial_gradient_for_eps_on_a_grid_with_an_empty_cell(ad):
    grid, a = otxp.Grid([0.0, 35.7, 63.7, 76.7]), np.array([0.386, 0.198, 0.416, 0])

    def first_column(eps):
        return otxp.sinkhorn(grid, ad(a), ad(6.1 * a), eps=eps, mass=0.7).marginal_b[0]

    expected = (float(first_column(303.0)) - float(first_column(297.0))) / 6
    ad.close(ad.grad(first_column, 300.0)[0], expected, 2e-6)
