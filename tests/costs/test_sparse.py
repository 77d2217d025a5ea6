"""Sparse costs, against references for the matrix that is +inf at the missing pairs."""

import pickle
import tracemalloc

import numpy as np
import pytest
import reference
import scipy.sparse
import scipy.sparse.linalg
from reference import slope
from scipy.optimize import linear_sum_assignment, linprog
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

import otxp

EPS, HELD = 0.3, (np.inf, np.inf)


def problem(n=5, m=7):
    """Shuffled pairs with their costs, and the marginals of a plan on them."""
    rng = np.random.default_rng(0)
    allowed = (rng.random((n, m)) < 0.4) | (np.arange(n)[:, None] == np.arange(m) % n)
    rows, columns = rng.permutation(np.argwhere(allowed)).T
    plan = allowed * rng.uniform(0.5, 1.5, (n, m))
    plan /= plan.sum()
    return rows, columns, rng.normal(size=len(rows)), plan.sum(1), plan.sum(0)


ROWS, COLUMNS, VALUES, A, B = problem()


def dense(values, fill=np.inf):
    matrix = np.full((5, 7), fill)
    matrix[ROWS, COLUMNS] = values
    return matrix


def on_pattern(values):
    return otxp.Sparse(ROWS, COLUMNS, values, (5, 7))


def band(n, width, seed=0):
    """Each row with the columns that follow its own, round a circle, under shuffled names."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(n), width)
    columns = rng.permutation(n)[(rows + np.tile(np.arange(width), n)) % n]
    return rows, columns, rng.random(n * width)


@pytest.mark.parametrize(
    "options", [{}, {"rho": (0.5, 2.0)}, {"iters": 3}], ids=["balanced", "rho", "iters"]
)
@pytest.mark.long_compile
def test_sinkhorn_on_a_batch_of_values(xp, options):
    values = np.stack([VALUES, VALUES**2])
    cost = otxp.Sparse(xp(ROWS, "int32"), xp(COLUMNS, "int32"), xp(values), (5, 7))
    solution = otxp.sinkhorn(cost, A, B, eps=EPS, **options)
    plans = np.stack([reference.entropic(dense(x), A, B, EPS, **options)[0] for x in values])
    linear = [np.sum(plan * dense(x, 0.0)) for plan, x in zip(plans, values, strict=True)]
    v = np.random.default_rng(0).random((2, 7, 3))
    xp.same_plan(solution.plan, plans, 10 * xp.tol)
    xp.close(solution.value_linear, linear, 10 * xp.tol)
    xp.close(solution.apply(v), plans @ v, 10 * xp.tol)
    assert np.array_equal(np.isinf(xp.numpy(solution.log_plan)), plans == 0)


@pytest.mark.parametrize("method", ["simplex", "lp"])
@pytest.mark.long_compile
def test_emd_on_pairs_and_its_certificate(xp, method):
    solution = otxp.emd(on_pattern(xp(VALUES)), A, B, method=method)
    value = reference.exact_value(dense(VALUES, 1e3), A, B)
    bounds = otxp.certify(solution)
    xp.close(solution.value, value)
    assert value - 1e-3 < xp.numpy(bounds.lower) <= value + 1e-7 * xp.single + 1e-12
    assert value - 1e-7 * xp.single - 1e-12 <= xp.numpy(bounds.upper) < value + 1e-3
    assert reference.marginal_error(xp.numpy(solution.plan), A, B) < xp.tol


def test_an_entropic_certificate_is_finite_only_if_no_pair_is_missing():
    bounds = otxp.certify(otxp.sinkhorn(on_pattern(VALUES), A, B, eps=0.02))
    value = reference.exact_value(dense(VALUES, 1e3), A, B)
    assert value - 0.02 < bounds.lower <= value < bounds.upper == np.inf
    full = scipy.sparse.csr_array(dense(VALUES, 3.0))
    bounds = otxp.certify(otxp.sinkhorn(full, A, B, eps=0.02))
    assert bounds.lower <= reference.exact_value(full.toarray(), A, B) <= bounds.upper < value + 0.1


@pytest.mark.parametrize("flipped", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.long_compile
def test_heaviest_entries_rows_and_samples(xp, flipped):
    solution = otxp.sinkhorn(on_pattern(xp(VALUES)), A, B, eps=EPS)
    plan = reference.entropic(dense(VALUES), A, B, EPS)[0]
    solution, plan = (solution.T, plan.T) if flipped else (solution, plan)
    columns, masses = map(xp.numpy, solution.top_k(4))
    assert (np.diff(np.sort(columns)) > 0).all()
    for found in masses, np.take_along_axis(plan, columns, 1):
        np.testing.assert_allclose(found, -np.sort(-plan)[:, :4], atol=10 * xp.tol)
    xp.close(solution.rows([3, 0, 3]), plan[[3, 0, 3]], 10 * xp.tol)
    counts = np.zeros(plan.shape)
    np.add.at(counts, tuple(map(xp.numpy, solution.sample(20_000, 0))), 1)
    assert np.all(np.abs(counts - 20_000 * plan) <= 5 * np.sqrt(20_000 * plan))


@pytest.mark.long_compile
def test_a_part_of_the_mass(xp):
    solution = otxp.emd(on_pattern(xp(VALUES)), A, B, mass=0.6)
    sums = np.vstack([np.arange(5)[:, None] == ROWS, np.arange(7)[:, None] == COLUMNS])
    value = linprog(VALUES, sums, np.append(A, B), np.ones((1, len(VALUES))), [0.6]).fun
    xp.close(solution.value, value)
    xp.close(otxp.certify(solution).upper, value, 1e-3)
    blurred = otxp.sinkhorn(on_pattern(xp(VALUES)), A, B, eps=0.01, mass=0.6)
    xp.close(blurred.value_linear, value, 0.01)


def test_too_large_a_part_is_refused_before_any_iteration():
    cost = otxp.Sparse([0, 1, 2], [0, 0, 1], [1.0, 2.0, 3.0], (3, 3))
    assert otxp.sinkhorn(cost, mass=0.66).converged
    with pytest.raises(otxp.InfeasibleError):
        otxp.sinkhorn(cost, mass=0.67, max_iter=1)


def test_the_units_of_eps_are_those_of_the_stored_costs():
    units = {"mean": np.average(VALUES**2, weights=A[ROWS] * B[COLUMNS]), "max": max(VALUES**2)}
    for name, unit in units.items():
        solution = otxp.sinkhorn(on_pattern(VALUES**2), A, B, eps=0.5, relative=name)
        assert solution.eps == pytest.approx(0.5 * unit)
    variance = np.cov(VALUES, aweights=A[ROWS] * B[COLUMNS], bias=True)
    solution = otxp.sinkhorn(on_pattern(VALUES), A, B, relative="std")
    assert solution.eps == pytest.approx(0.05 * variance**0.5)


@pytest.mark.parametrize("options", [{}, {"rho": (0.5, 2.0)}, {"iters": 3}], ids=str)
@pytest.mark.long_compile
def test_gradients_on_pairs(ad64, options):
    """Under `jit`, and with pairs that are traced too."""
    direction = np.random.default_rng(1).normal(size=len(VALUES) + 5)
    direction[-5:] -= direction[-5:].mean()
    x = np.append(VALUES, A)

    def ours(x):
        rows = ad64(ROWS, "int64") + (x[0] > np.inf)
        cost = otxp.Sparse(rows, COLUMNS, x[:-5], (5, 7))
        solution = otxp.sinkhorn(cost, x[-5:], B, eps=EPS, tol=1e-11, **options)
        return solution.value_linear + solution.value

    def plain(x):
        cost, a = dense(x[:-5], 1e3), x[-5:]
        plan = reference.entropic(cost, a, B, EPS, **options)[0]
        rho = options.get("rho", HELD)
        return np.sum(plan * cost) + reference.objective(plan, cost, a, B, EPS, rho)

    value, gradient = ad64.value_and_grad(ours, x)
    ad64.close(value, plain(x), 1e-8)
    assert ad64.numpy(gradient) @ direction == pytest.approx(slope(plain, x, direction), abs=1e-5)


def test_the_exact_gradient_is_the_plan(ad64):
    def plain(values):
        return reference.exact_value(dense(values, 1e3), A, B)

    direction = np.random.default_rng(1).normal(size=len(VALUES))
    gradient = ad64.value_and_grad(lambda x: otxp.emd(on_pattern(x), A, B).value, VALUES)[1]
    assert ad64.numpy(gradient) @ direction == pytest.approx(slope(plain, VALUES, direction))


def test_jit_takes_it_as_an_argument_and_bad_pairs_give_nan(on_jax):
    import jax

    value = jax.jit(jax.vmap(lambda cost: otxp.emd(cost, A, B).value))
    rows, columns = np.tile(ROWS, (3, 1)), np.tile(COLUMNS, (3, 1))
    rows[1, 0], rows[2, 0], columns[2, 0] = 5, rows[2, 1], columns[2, 1]
    values = np.asarray(value(otxp.Sparse(rows, columns, np.tile(VALUES, (3, 1)), (5, 7))))
    assert values[0] == pytest.approx(reference.exact_value(dense(VALUES, 1e3), A, B))
    assert np.isnan(values[1:]).all()


def test_torch_maps_over_values(on_torch):
    import torch

    def value(values):
        return otxp.sinkhorn(on_pattern(values), A, B, eps=EPS).value

    values = np.stack([VALUES, VALUES**2])
    plans = [reference.entropic(dense(x), A, B, EPS)[0][ROWS, COLUMNS] for x in values]
    on_torch.close(torch.vmap(torch.func.grad(value))(on_torch(values)), plans)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr", "dok", "lil"])
def test_scipy_keeps_its_stored_zeros(form, kind):
    make = getattr(scipy.sparse, f"{form}_{kind}")
    # The only plan is the diagonal, whose first pair costs nothing.
    pairs = [0, 4, 1, 1, 1], ([0, 1, 2, 0, 1], [0, 1, 2, 1, 2])
    assert otxp.emd(make(scipy.sparse.coo_array(pairs))).value == pytest.approx(5 / 3)


def test_zeros_that_only_fill_a_block_or_a_diagonal_are_refused():
    cost = scipy.sparse.csr_array([[5, 0, 0], [0, 5, 1], [0, 1, 5.0]])
    for filled in cost.todia(), cost.tobsr((3, 3)):
        with pytest.raises(ValueError, match="just padding"):
            otxp.emd(filled)
    assert (
        otxp.emd(scipy.sparse.diags_array([1.0, 2, 3], offsets=[-1, 0, 1], shape=(4, 4))).value == 2
    )


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        (([0, 1, 0], [1, 0, 1], [1, 2, 3]), ValueError, r"pair \(0, 1\) is stored twice"),
        (([0, 2], [0, 1], [1, 2]), ValueError, r"rows\[1\] is 2, but must be from 0 to 1"),
        (([0, 1], [-1, 1], [1, 2]), ValueError, r"columns\[0\] is -1"),
        (([0, 1], [0, 2**32 + 1], [1, 2]), ValueError, r"columns\[1\] is 4294967297"),
        (([0.0, 1.0], [0, 1], [1, 2]), TypeError, "rows has dtype float64"),
        (([0, 1], [0, 1], [1]), ValueError, "must all end in the number of pairs"),
        ((0, 0, [1]), ValueError, "must all end in the number of pairs"),
        (([1, 0], [0, 1], [np.nan, 2]), ValueError, r"cost\[1, 0\] is nan"),
        (([], [], []), otxp.InfeasibleError, "No plan"),
        (([0, 1], [0, 0], [1, 2]), otxp.InfeasibleError, "No plan"),
    ],
)
@pytest.mark.parametrize("solve", [otxp.sinkhorn, otxp.emd])
def test_bad_pairs(solve, parts, error, message):
    with pytest.raises(error, match=message):
        solve(otxp.Sparse(*parts, (2, 2)))


def test_what_else_is_refused():
    twice = scipy.sparse.csr_array(([1.0, 2.0], [0, 0], [0, 2]), shape=(1, 1))
    with pytest.raises(ValueError, match="stored twice"):
        otxp.emd(twice)
    assert twice.nnz == 2
    with pytest.raises(TypeError, match="must be a pair"):
        otxp.Sparse([0], [0], [0], (1, 1, 1))
    square = otxp.Sparse([0], [0], [0.0], (1, 1))
    with pytest.raises(TypeError, match="cost is sparse"):
        otxp.barycenter(square, [[1.0]])
    with pytest.raises(TypeError, match="cost is sparse"):
        otxp.sinkhorn_divergence(square)
    with pytest.raises(ValueError, match="at most 250,000 pairs"):
        otxp.emd(otxp.Sparse(*band(25_001, 10), (25_001, 25_001)), method="lp")


def test_an_infeasible_pattern_is_refused_before_any_iteration():
    """Every point has a partner, but the first three rows have only two columns between them."""
    rows, columns, values = band(500, 3)
    columns[:9] = np.tile([0, 1, 2], 3)
    values = np.stack([values, values])
    values[1, 2:9:3] = np.inf
    columns[9:] = (rows[9:] + np.tile([-1, 0, 1], 497)) % 500
    with pytest.raises(otxp.InfeasibleError, match=r"problem \[1\]"):
        otxp.sinkhorn(otxp.Sparse(rows, columns, values, (500, 500)), max_iter=1)


@pytest.mark.parametrize("solve", [otxp.sinkhorn, otxp.emd])
def test_padding_may_hold_anything(solve):
    rows, columns = np.append(ROWS, [5, 5, 6, 0]), np.append(COLUMNS, [0, 3, 1, 7])
    cost = otxp.Sparse(rows, columns, np.append(VALUES, [np.nan, 2, -np.inf, np.nan]), (7, 8))
    padded, alone = solve(cost, np.pad(A, (0, 2)), np.pad(B, (0, 1))), solve(dense(VALUES), A, B)
    np.testing.assert_allclose(padded.plan, np.pad(alone.plan, [(0, 2), (0, 1)]), atol=1e-5)
    assert padded.project(np.arange(8.0))[5] == pytest.approx(3)  # Its only partner.


@pytest.mark.long_compile
def test_one_full_row_and_column_cost_no_digits_in_float32(xp):
    if not xp.single:
        pytest.skip("float64 needs no care")
    n = 30_000
    hub, others = np.zeros(n, int), np.arange(1, n + 1)
    cost = otxp.Sparse(np.r_[hub, others], np.r_[others, hub], xp(np.ones(2 * n)), (n + 1, n + 1))
    weights = np.r_[0.5, np.full(n, 0.5 / n)]
    solution = otxp.sinkhorn(cost, weights, weights, eps=1.0)
    # A vector of ones would repeat the solver's own sums, and so hide their rounding.
    xp.close(solution.apply(np.full(n + 1, 1.1))[0], 0.55, 1e-5)
    xp.close(solution.apply_transpose(np.full(n + 1, 1.1))[0], 0.55, 1e-5)


@pytest.mark.parametrize("scale", ["plain", "huge", "far apart"])
def test_the_simplex_finds_the_best_matching(scale, monkeypatch):
    """With its points renumbered and a guess, and where it must shrink the costs or refine."""
    monkeypatch.setattr("otxp._exact.solve.FEWEST_SPARSE_POINTS", 100)
    rows, columns, values = band(300, 6)
    matrix = np.full((300, 300), np.inf)
    matrix[rows, columns] = values
    best = linear_sum_assignment(matrix)[1]
    if scale != "plain":  # Neither a factor nor a constant for each column changes the plan.
        values = values * 1e305 if scale == "huge" else values + 2.0**34 * (columns % 7)
    solution = otxp.emd(otxp.Sparse(rows, columns, values, (300, 300)))
    assert np.array_equal(solution.assignment(), best)
    slack = values - solution.f[rows] - solution.g[columns]
    assert slack.min() > -1e-12 * np.abs(values).max()


def test_memory_follows_the_pairs(monkeypatch):
    monkeypatch.setenv("OTXP_KERNELS", "none")
    n = 20_000
    rows, columns, values = band(n, 3)
    cost = scipy.sparse.csr_array((values + 1, (rows, columns)))
    otxp.emd(on_pattern(VALUES), A, B)  # Loading the simplex takes memory too.
    # A tile of a matrix would fit, but not the time for all of them.
    monkeypatch.delattr("otxp._costs.computed.Computed.scan")
    tracemalloc.start()
    try:
        exact = otxp.emd(cost)
        for solution in exact, otxp.sinkhorn(cost, eps=0.5, rho=1.0), otxp.sinkhorn(cost, iters=2):
            for name in "value", "value_linear", "value_entropy", "f", "g", "marginal_b":
                assert np.isfinite(getattr(solution, name)).all()
            for side in solution, solution.T:
                side.project(np.ones((n, 2))), side.top_k(2), side.rows([1, 5]), side.sample(n, 0)
        for part in otxp.emd(cost, mass=0.5), otxp.sinkhorn(cost, eps=0.5, mass=0.5):
            assert otxp.certify(part).lower <= part.value_linear
        assert otxp.certify(solution).lower <= otxp.certify(exact).lower
        assert tracemalloc.get_traced_memory()[1] < 1000 * len(values)
    finally:
        tracemalloc.stop()
    assert exact.value == pytest.approx(cost[min_weight_full_bipartite_matching(cost)].mean())


@pytest.mark.parametrize("solve", [otxp.sinkhorn, otxp.emd])
def test_pickles(solve):
    cost = on_pattern(np.stack([VALUES, VALUES**2]))
    solution = solve(cost, A, B)
    for found in (
        pickle.loads(pickle.dumps(solution)),
        solve(pickle.loads(pickle.dumps(cost)), A, B),
    ):
        assert np.array_equal(found.plan, solution.plan)
        assert np.array_equal(found.value, solution.value)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(solution.T)).plan, solution.plan.mT)
    assert b"otxp._" not in pickle.dumps((cost, solution))


def nearest(n, kind="normal"):
    """The rows, columns and costs from points in the plane to their ten nearest targets."""
    x, y = getattr(np.random.default_rng(0), kind)(size=(2, n, 2))
    distances, columns = KDTree(y).query(x, 10)
    return np.repeat(np.arange(n), 10), columns.ravel(), distances.ravel() ** 2


@pytest.mark.parametrize("mass", [0.5, 0.8])
def test_a_part_of_the_mass_takes_few_steps_on_local_pairs(xp, mass):
    if xp.library == "jax" or xp.on_gpu:
        pytest.skip("JAX and GPUs have no sparse factors")
    n, eps, (rows, columns, values) = 600, 1e-3, nearest(600)
    a = np.where(np.arange(n) < 5, 0, 1 / n)
    cost = otxp.Sparse(xp(rows, "int32"), xp(columns, "int32"), xp(values), (n, n))
    solution = otxp.sinkhorn(cost, a, eps=eps, mass=mass)
    assert xp.numpy(solution.n_iter) < 100
    # The plan of f and g is optimal if it fills all points below the highest potential.
    f, g = (xp.numpy(x).astype(float) for x in (solution.f, solution.g))
    plan = a[rows] / n * np.exp((f[rows] + g[columns] - values) / eps)
    assert plan.sum() == pytest.approx(mass, 1e-3 if xp.single else 1e-6)
    for index, potential, weights in (rows, f, a), (columns, g, np.full(n, 1 / n)):
        room, full = weights - np.bincount(index, plan, n), potential < f[5:].max() - 0.1 * eps
        assert np.abs(room[full | (room < 0)]).sum() < (1e-3 if xp.single else 3e-6)


@pytest.mark.parametrize("rho", [(1.0, 1.0), (1.0, np.inf)])
def test_rho_far_above_the_costs_takes_few_passes_on_local_pairs(xp64, rho):
    """L-BFGS alone takes over 1,500."""
    if xp64.library == "jax" or xp64.on_gpu:
        pytest.skip("JAX and GPUs have no sparse factors")
    n, eps, (rows, columns, values) = 2000, 3e-5, nearest(2000, "random")
    a = np.where(np.arange(n) < 5, 0, 1 / n)
    b = np.where(np.bincount(columns, a[rows], n) > 0, 1 / n, 0)
    cost = otxp.Sparse(xp64(rows, "int32"), xp64(columns, "int32"), xp64(values), (n, n))
    solution = otxp.sinkhorn(cost, a, b, eps=eps, rho=rho)
    assert xp64.numpy(solution.n_iter) < 600
    f, g = np.where(a > 0, xp64.numpy(solution.f), 0), np.where(b > 0, xp64.numpy(solution.g), 0)
    kept = a[rows] > 0
    rows, columns, values = rows[kept], columns[kept], values[kept]
    plan = a[rows] * b[columns] * np.exp((f[rows] + g[columns] - values) / eps)
    for index, targets in (rows, a * np.exp(-f / rho[0])), (columns, b * np.exp(-g / rho[1])):
        assert np.abs(np.bincount(index, plan, n) - targets).sum() < 1.1e-6


def test_a_balanced_chain_takes_few_passes():
    """A change spreads along a chain by a few points a pass, so L-BFGS alone takes thousands."""
    n, rng = 3000, np.random.default_rng(0)
    rows, columns = np.repeat(np.arange(n), 9), (np.arange(n)[:, None] + np.arange(-4, 5)).ravel()
    rows, columns = (x[(columns >= 0) & (columns < n)] for x in (rows, columns))
    values = (rows - columns + rng.normal(size=n)[rows]) ** 2
    solution = otxp.sinkhorn(otxp.Sparse(rows, columns, values, (n, n)), eps=1.0)
    assert solution.n_iter < 400
    plan = np.exp(solution.f[rows] + solution.g[columns] - values) / n**2
    assert sum(np.abs(np.bincount(k, plan) - 1 / n).sum() for k in (rows, columns)) < 1.1e-6


def test_an_easy_problem_is_not_factored(monkeypatch):
    monkeypatch.setattr(scipy.sparse.linalg, "splu", None)
    assert otxp.sinkhorn(otxp.Sparse(*nearest(2000), (2000, 2000)), rho=0.01).converged
