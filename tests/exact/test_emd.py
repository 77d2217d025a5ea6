"""`emd` as users call it, against known answers, the LP, SciPy and finite differences."""

import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

import otxp
from otxp._exact import presolve, solve

INF, NAN, BIG = np.inf, np.nan, 1e30
S = np.array([[0.0, 1], [1, 0]])
SENTINELS = np.array([[2, 1, BIG], [1, 2, BIG], [BIG, BIG, 0]])
HALVES = [0.5, 0.5]
# A 3 x 3 problem with one optimal plan, which has five entries and so fixes the duals too.
COST = np.array([[0.3, 1.1, 2.0], [1.4, 0.2, 0.9], [2.5, 1.3, 0.1]])
A, B = np.array([0.5, 0.3, 0.2]), np.array([0.25, 0.35, 0.4])
PLAN = np.array([[0.25, 0.25, 0], [0, 0.1, 0.2], [0, 0, 0.2]])
VALUE = np.sum(PLAN * COST)

both_methods = pytest.mark.parametrize("method", ["simplex", "lp"])


@pytest.fixture
def n(monkeypatch):
    """A size at which a problem gets a presolve and a thread of its own."""
    monkeypatch.setattr(presolve, "FEWEST_POINTS", 100)
    monkeypatch.setattr(solve, "TASK_PAIRS", 100 * 100)
    return 150


def differences(fn, x, step=1e-6):
    moves = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([fn(x + move) - fn(x - move) for move in moves], x.shape) / (2 * step)


def weights(rng, *shape):
    w = rng.uniform(0.5, 1.5, shape)
    return w / w.sum(axis=-1, keepdims=True)


def best_permutation(cost):
    return cost[linear_sum_assignment(cost)].mean()


@both_methods
def test_every_field(xp, method):
    sol = otxp.emd(xp(COST), xp(A), xp(B), method=method)
    xp.same_plan(sol.plan, PLAN)
    for value in sol.value, sol.value_linear, *otxp.certify(sol):
        xp.close(value, VALUE)
    xp.close(sol.marginal_a, A)
    xp.close(sol.marginal_b, B)
    xp.close(sol.error, 0)
    assert xp.numpy(sol.converged)
    f, g = xp.numpy(sol.f), xp.numpy(sol.g)
    assert (f[:, None] + g <= COST + 1e-6).all()
    assert [A @ f, B @ g] == pytest.approx([VALUE / 2] * 2, abs=1e-6)
    rows, columns, masses = sol.sparse_plan()
    xp.close(rows, [0, 0, 1, 1, 2])
    xp.close(columns, [0, 1, 1, 2, 2])
    xp.close(masses, PLAN[PLAN > 0])


def test_apply_broadcasts(xp64):
    sol = otxp.emd(xp64([COST, COST.T]), xp64([A, B]), xp64([B, A]))
    plans, v = np.array([PLAN, PLAN.T]), np.array([1.0, -2, 4])
    xp64.close(sol.apply(xp64(v)), plans @ v)
    xp64.close(sol.apply_transpose(xp64([COST])), plans.mT @ COST)
    xp64.close(sol.project(xp64([[COST]] * 4)), [plans @ COST / [A[:, None], B[:, None]]] * 4)


@both_methods
def test_rounding_in_masses(xp64, method):
    cost = abs(np.arange(10.0)[:, None] - [0, 9])
    sol = otxp.emd(xp64(cost), xp64([0.1] * 10, "float32"), xp64(HALVES), method=method)
    xp64.close(sol.value, 2, 1e-6)


@both_methods
def test_integers(xp, method):
    sol = otxp.emd(xp([[0, 3], [2, 0]], "int32"), [0.25, 0.75], method=method)
    assert float(sol.value) == 0.5
    assert [float(sol.plan[i]) for i in np.ndindex(2, 2)] == [0.25, 0, 0.25, 0.5]


@both_methods
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_huge_sentinels(xp, method, scale):
    sol = otxp.emd(xp(SENTINELS * scale), xp([1 / 3] * 3), xp([1 / 3] * 3), method=method)
    for value in sol.value, *otxp.certify(sol):
        xp.close(value, 2 / 3 * scale, 1e-6 * scale)


@both_methods
def test_one_sentinel_is_as_good_as_forbidden(method):
    costs = np.random.default_rng(0).random((8, 8)) + np.zeros((8, 1, 1))
    costs[:, 0] = np.where(np.eye(8), BIG, costs[:, 0])
    expected = [best_permutation(np.where(cost == BIG, INF, cost)) for cost in costs]
    assert otxp.emd(costs, method=method).value == pytest.approx(expected, rel=1e-14)


@both_methods
def test_inf_and_nan(xp, method):
    xp.close(otxp.emd(xp([[1, INF], [2, 3]]), xp(HALVES), xp(HALVES), method=method).value, 2)
    with pytest.raises(otxp.InfeasibleError, match="forbidden"):
        otxp.emd(xp([[INF, INF], [2, 3]]), method=method)
    with pytest.raises(ValueError, match=r"cost\[0, 1\] is nan"):
        otxp.emd(xp([[1, NAN], [2, 3]]), method=method)


@both_methods
@pytest.mark.parametrize(
    ("cost", "a", "b", "message"),
    [
        (S, HALVES, [0.5, 0.6], r"a sums to 1\.0 but b sums to 1\.1"),
        (COST, HALVES, None, r"a has shape \(2,\), but the cost has 3 rows"),
        (np.zeros((0, 3)), None, None, r"cost has shape \(0, 3\)"),
        (S, [0, 0], [0, 0], "a sums to 0"),
        (S, [1.5, -0.5], None, r"a\[1\] is -0.5"),
    ],
)
def test_bad_input(cost, a, b, message, method):
    with pytest.raises(ValueError, match=message):
        otxp.emd(cost, a, b, method=method)


def test_bad_methods():
    with pytest.raises(ValueError, match="method is 'sinkhorn'"):
        otxp.emd(S, method="sinkhorn")
    with pytest.raises(ValueError, match="Use method='simplex'"):
        otxp.emd(np.zeros((501, 500)), method="lp")


@both_methods
def test_views(method):
    wide = np.repeat(COST.T, 2, axis=1)
    cost, a, b = wide[::-1, ::2].T, np.repeat(A, 3)[::3], B[::-1]
    cost.flags.writeable = a.flags.writeable = b.flags.writeable = False
    np.testing.assert_allclose(otxp.emd(cost, a, b, method=method).plan, PLAN[:, ::-1], atol=1e-15)


@both_methods
def test_duals_at_zero_weights(xp, method):
    cost = np.array([[1, 4], [2, 0]])
    sol = otxp.emd(xp(cost), xp([1, 0]), xp([0, 1]), method=method)
    xp.close(sol.value, 4)
    assert (xp.numpy(sol.f)[:, None] + xp.numpy(sol.g) <= cost).all()


@both_methods
@pytest.mark.parametrize("wall", [INF, BIG])
@pytest.mark.parametrize("single", ["cost", "weights"])
@pytest.mark.parametrize("size", [3, 50])
def test_blocks_whose_masses_agree_to_float32(method, wall, single, size):
    rng, shares = np.random.default_rng(1), np.array([0.1, 0.2, 0.7])
    same = np.kron(np.eye(3), np.ones((size, size))) > 0
    for _ in range(60 // size):
        (x, y), (a, b) = rng.random((2, 3, size)), weights(rng, 2, 3, size) * shares[:, None]
        expected = shares @ list(map(wasserstein_distance, x, y, a, b))
        cost, a, b = np.where(same, abs(x.reshape(-1, 1) - y.ravel()), wall), a.ravel(), b.ravel()
        if single == "cost":
            cost = np.float32(cost)
        else:
            a, b = np.float32(a), np.float32(b)
        sol = otxp.emd(cost, a, b, method=method)
        lower, upper = otxp.certify(sol)
        assert sol.value == pytest.approx(expected, abs=3e-6)
        assert expected - 2e-5 < lower <= sol.value
        # Taken to the last bit, these weights do send their rounding across a finite wall.
        assert sol.value <= upper < (expected + 1e-3 if wall == INF else 1e-5 * BIG)


@both_methods
def test_a_real_imbalance_is_not_taken_for_float32_rounding(method):
    b = np.float32([0.5 + 2**-17, 0.5 - 2**-17])
    assert otxp.emd(BIG * S, b=b, method=method).value == pytest.approx(BIG * 2**-17)
    with pytest.raises(otxp.InfeasibleError):
        otxp.emd(np.where(S, INF, 0), b=b, method=method)


@pytest.mark.parametrize("shape", [(1, 4), (2, 2), (3, 7), (6, 6), (9, 4)])
def test_the_simplex_equals_the_lp_and_closes_the_gap(shape):
    rng, count = np.random.default_rng(2), 100
    size = (count, *shape)
    costs = np.concatenate(
        [
            rng.normal(size=size),
            rng.integers(3, size=size),
            abs(rng.integers(4, size=(*size[:2], 1)) - rng.integers(4, size=(count, 1, shape[1]))),
            np.where(rng.random(size) < 0.3, 1e3, rng.random(size)),
        ]
    )
    # Half are twelfths, which gives zero weights and ties among their partial sums.
    a, b = (
        np.where(
            np.arange(len(costs))[:, None] % 2,
            weights(rng, len(costs), k),
            rng.multinomial(12, np.full(k, 1 / k), len(costs)) / 12,
        )
        for k in shape
    )
    sol = otxp.emd(costs, a, b)
    np.testing.assert_allclose(sol.value, otxp.emd(costs, a, b, method="lp").value, atol=1e-11)
    gap = otxp.certify(sol).gap  # It allows for the rounding of the costs.
    assert ((gap >= 0) & (gap <= 5e-14 * np.maximum(abs(costs).max((1, 2)), 1))).all()
    np.testing.assert_allclose(sol.plan.sum(axis=-1), a, atol=1e-14)
    np.testing.assert_allclose(sol.plan.sum(axis=-2), b, atol=1e-14)


@pytest.mark.parametrize(
    "change",
    [
        lambda cost: cost,
        lambda cost: np.float32(cost),
        lambda cost: cost.T,
        lambda cost: cost * 1e200,
        lambda cost: cost * 1e-200,
        lambda cost: cost * 1e-37,
        lambda cost: cost + 1e9,
        lambda cost: np.where(cost > 4, INF, cost) * (1 - np.eye(len(cost)) / 2),
        lambda cost: np.where(cost > 2, BIG, cost),
        lambda cost: np.zeros_like(cost),
    ],
)
def test_problems_large_enough_for_a_presolve(change, n):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(n, 2))
    cost = change(cdist(x, x + rng.uniform(0, 0.5, (n, 2)), "sqeuclidean"))
    expected = best_permutation(np.float64(cost))
    tol = 10 * float(np.finfo(cost.dtype).eps)
    assert otxp.emd(cost).value == pytest.approx(expected, rel=tol, abs=0)


def test_distances_get_a_presolve_and_noise_does_not(monkeypatch, n):
    guesses = []
    monkeypatch.setattr(
        solve, "guess_duals", lambda *one: guesses.append(presolve.guess_duals(*one))
    )
    rng = np.random.default_rng(5)
    otxp.emd(cdist(*rng.normal(size=(2, n + 1, 2)))[1:])
    otxp.emd(rng.random((n, n + 1)))
    assert [guess is not None for guess in guesses] == [True, False]


def test_a_large_infeasible_problem_raises_without_a_warning(n):
    x = np.linspace(0, 1, n)
    cost = (x[:, None] - x) ** 2
    cost[:20, 10:] = INF
    with pytest.raises(otxp.InfeasibleError):
        otxp.emd(cost)


def test_a_batch_of_large_clouds_with_padding(n):
    rng = np.random.default_rng(4)
    x, y = rng.normal(size=(2, 1, n + 1, 3)), rng.normal(size=(2, n, 3))
    x[..., -1, :] = NAN
    sol = otxp.emd(otxp.PointCloud(x, y), np.append(np.full(n, 1 / n), 0))
    for i, j in np.ndindex(2, 2):
        columns = linear_sum_assignment(cdist(x[i, 0, :n], y[j], "sqeuclidean"))[1]
        assert sol.assignment()[i, j].tolist() == [*columns, -1]


@pytest.mark.parametrize(
    ("metric", "d"),
    [("sqeuclidean", 2), ("sqeuclidean", 6), ("cityblock", 2), (cdist, 2)],
)
def test_streamed_clouds(metric, d, n):
    x, y = np.random.default_rng(6).normal(size=(2, n, d))
    expected = best_permutation(cdist(x, y, "euclidean" if metric is cdist else metric))
    sol = otxp.emd(otxp.PointCloud(x, y, metric=metric, stream=True))
    assert [sol.value, *otxp.certify(sol)] == pytest.approx([expected] * 3, rel=1e-13)


@both_methods
def test_a_streamed_batch(xp64, method):
    sol = otxp.emd(otxp.PointCloud(xp64([A, B])[..., None], xp64(B), stream=True), method=method)
    xp64.close(sol.value, [np.mean((np.sort(A) - B) ** 2), 0], 1e-15)


def test_a_shifted_image(n):
    image = weights(np.random.default_rng(8), n).reshape(10, -1)
    a, b = np.pad(image, [(0, 2), (1, 0)]), np.pad(image, [(2, 0), (0, 1)])
    grid = otxp.Grid(*map(np.arange, a.shape))
    assert otxp.emd(grid, a, b).value == pytest.approx(2**2 + 1**2, rel=1e-13)


def test_streaming_forms_no_matrix():
    x, y = np.random.default_rng(7).random((2, 3000, 2))
    otxp.emd(otxp.PointCloud(x, y, stream=True)).apply(y)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        otxp.emd(otxp.PointCloud(x, y, stream=True)).apply(y)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(x) * len(y) / 2
    finally:
        tracemalloc.stop()


def test_an_empty_batch():
    assert otxp.emd(np.zeros((0, 2, 3))).plan.shape == (0, 2, 3)


def test_a_failure_cancels_the_rest_of_its_batch(monkeypatch):
    calls = []

    def interrupted(self, problems):
        calls.append(problems)
        if problems.start == 0:
            raise KeyboardInterrupt
        time.sleep(0.01)

    monkeypatch.setattr(solve._Problems, "solve_task", interrupted)
    with pytest.raises(KeyboardInterrupt):
        otxp.emd(np.broadcast_to(0.0, (300, 400, 400)))
    assert len(calls) < 300


@both_methods
def test_assignment(xp, method):
    cost = [[NAN, NAN, NAN], [5, 0, 1], [1, 0, 5]]
    sol = otxp.emd(xp(cost), xp([0, 0.5, 0.5]), xp([0.5, 0, 0.5]), method=method)
    xp.close(sol.assignment(), [-1, 2, 0])
    xp.close(sol.sparse_plan()[2], [0.5, 0.5, 0, 0, 0])


def test_what_has_no_assignment():
    with pytest.raises(ValueError, match=r"plan\[1\] is not a permutation: row 1 has 2 partners"):
        otxp.emd(S, [HALVES, [0.25, 0.75]]).assignment()
    with pytest.raises(ValueError, match="column 0 has 2 partners"):
        otxp.emd([[1], [2]]).assignment()
    for name in "assignment", "sparse_plan":
        with pytest.raises(TypeError, match=rf"{name}\(\) needs a solution of otxp\.emd"):
            getattr(otxp.sinkhorn(S, eps=1), name)()


@pytest.mark.parametrize("form", ["matrix", "cloud", "streamed"])
def test_a_row_of_zero_weight_goes_where_it_would(xp, form):
    x, y = np.array([0, 10, 12, -3]), np.array([1, 11, 10])
    cost = xp((x[:, None] - y) ** 2)
    if form != "matrix":
        cost = otxp.PointCloud(xp(x), xp(y), stream=form == "streamed")
    solution = otxp.emd(cost, xp([0.5, 0, 0.5, 0]), xp([0.5, 0.5, 0]))
    xp.close(solution.project(xp(y)), [1, 11, 11, 1])
    xp.close(solution.apply(xp(y)), [0.5, 0, 5.5, 0])


def test_an_empty_cell_of_a_grid_goes_where_it_would(xp):
    axis = xp([0, 1, 2, 3, 4])
    solution = otxp.emd(otxp.Grid(axis), xp([0, 1, 0, 1, 0]), xp([0, 1, 0, 1, 0]))
    assert xp.numpy(solution.project(axis))[[0, 1, 3, 4]].tolist() == [1, 1, 3, 3]


def test_a_row_of_zero_weight_with_no_allowed_pair_goes_nowhere(xp):
    solution = otxp.emd(xp([[1, 2], [np.nan, np.inf]]), xp([1, 0]))
    xp.close(solution.project(xp([3, 5])), [4, 0])


def test_rows_of_zero_weight_under_jit_and_vmap(on_jax):
    import jax

    def project(a):
        y = on_jax([1, 11])
        return otxp.emd(otxp.PointCloud(on_jax([0, 10, 12]), y), a).project(y)

    weights = on_jax([[0.5, 0, 0.5], [0.5, 0.25, 0.25]])
    on_jax.close(jax.jit(jax.vmap(project))(weights), [[1, 11, 11]] * 2)


def test_the_upstream_factor_reaches_the_gradient(ad):
    ad.close(*ad.grad(lambda cost: -3 * otxp.emd(cost).value, S), -1.5 * np.eye(2))


def test_the_gradient_for_cost_and_weights(ad64):
    def value(cost, a, b, method="simplex"):
        return otxp.emd(cost, a, b * (a.sum() / b.sum()), method=method).value

    for_cost, for_a, for_b = ad64.grad(value, COST, A, B)
    ad64.close(for_cost, PLAN)
    ad64.close(for_a, differences(lambda a: value(COST, a, B, "lp"), A))
    ad64.close(for_b, differences(lambda b: value(COST, A, b, "lp"), B))


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_the_gradient_for_points_is_zero_at_padding(ad64, metric):
    x, y = np.random.default_rng(5).normal(size=(2, 3, 2))
    expected = differences(lambda x: otxp.emd(cdist(x, y, metric), HALVES, B).value, x[1:])
    x[0] = NAN

    def value(x):
        return otxp.emd(otxp.PointCloud(x, y, metric=metric), [0, 0.5, 0.5], B).value

    ad64.close(*ad64.grad(value, x), [[0, 0], *expected])


@pytest.mark.parametrize(
    "read",
    [
        lambda a, cost: otxp.emd(COST, a, B).plan[0, 1] + cost.sum(),
        lambda a, cost: otxp.emd(COST, a, B).sparse_plan()[2][1] + cost.sum(),
        lambda a, cost: otxp.emd(cost, A, B).f[0] + a.sum(),
    ],
)
def test_derivatives_that_are_not_offered_raise(ad64, read):
    with pytest.raises(NotImplementedError, match="derivative"):
        ad64.grad(read, A, COST)


def test_the_hessian_for_points(ad64):
    def value(x):
        return otxp.emd(otxp.PointCloud(x, B), A, B).value

    if ad64.library == "jax":
        from jax import hessian
    else:
        from torch.autograd.functional import hessian
    found = hessian(value)(ad64(A)) if ad64.library == "jax" else hessian(value, ad64(A))
    ad64.close(found, np.diag(2 * A))


@both_methods
def test_tracing_gives_nan_for_problems_without_an_answer(on_jax, method):
    import jax

    @jax.jit
    @jax.vmap
    def fields_of(cost, a):
        sol = otxp.emd(cost, a, method=method)
        gradient = jax.grad(lambda cost: otxp.emd(cost, a, method=method).value)(cost)
        return sol.converged, sol.assignment(), sol.value, sol.plan, sol.f, sol.apply(a), gradient

    costs = [1 - S, S, [[INF, INF], [2, 3]], [[1, NAN], [2, 3]], S]
    a = [HALVES, [0.25, 0.75], HALVES, HALVES, [1.5, -0.5]]
    converged, assignment, *fields = map(on_jax.numpy, fields_of(on_jax(costs), on_jax(a)))
    assert converged.tolist() == [True, True, False, False, False]
    assert assignment.tolist() == [[1, 0]] + [[-1, -1]] * 4
    assert fields[0][:2].tolist() == [0, 0.25]
    assert (fields[-1][0] == S / 2).all()
    assert all(np.isnan(field[2:]).all() for field in fields[:-1])
    assert np.isnan(fields[-1][2:]).any(axis=(1, 2)).all()


def test_torch_func(on_torch):
    from torch.func import grad, vmap

    costs = on_torch([S, 1 - S])
    on_torch.close(vmap(grad(lambda cost: otxp.emd(cost).value))(costs), [(1 - S) / 2, S / 2])
    on_torch.close(vmap(lambda cost: otxp.emd(cost).assignment())(costs), [[0, 1], [1, 0]])


def test_solvers_are_imported_on_first_need():
    program = (
        "import sys, numpy as np, otxp\n"
        "assert not {'numba', 'scipy.optimize'} & set(sys.modules)\n"
        "otxp.wasserstein_distance([0], [1])\n"
        "otxp.emd([[1]], method='lp')\n"
        "x, y = np.random.default_rng(0).normal(size=(2, 400, 2))\n"
        "otxp.certify(otxp.sinkhorn(otxp.PointCloud(x[:300], y + 3), eps=0.05))\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
