"""`gromov_wasserstein` against POT, brute force and the definition of its energy."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from backends import assert_same_plan
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import kl_div, logsumexp
from soak.references.gromov import energy, gradient, within

import otxp
from otxp import PointCloud, gromov_wasserstein

FORMS = ["matrices", "clouds", "streamed", "mixed"]
# The default tol in float64.
TOL = 1e-6
# tol bounds the move of the next plain step. If each step is at most RATE times the last, all the
# remaining steps together move the plan by at most ALL_STEPS times tol. `by_plain_steps` checks the
# rate for each problem.
RATE = 0.9
ALL_STEPS = 1 / (1 - RATE)
PLAN_TOL = ALL_STEPS * TOL
# A vertex of n + m entries is computed without iterations, so it is off only by rounding.
VERTEX_TOL = 1000 * np.finfo(float).eps


def shapes(seed=0, n=9, m=7):
    """Two clouds of different dimensions, and their weights."""
    rng = np.random.default_rng(seed)
    x, y = rng.exponential(size=(n, 2)) * (0.8, 0.4), rng.exponential(size=(m, 3)) * (0.7, 0.4, 0.2)
    return x, y, rng.dirichlet(np.full(n, 5)), rng.dirichlet(np.full(m, 5))


def squares(x):
    steps = x[..., :, None, :] - x[..., None, :, :]
    return sum(steps[..., k] ** 2 for k in range(x.shape[-1]))


def spaces(form, x, y):
    if form == "matrices":
        return squares(x), squares(y)
    if form == "mixed":
        return PointCloud(x), squares(y)
    return PointCloud(x, stream=form == "streamed"), PointCloud(y)


def by_plain_steps(cx, cy, a, b, eps, rho=(np.inf, np.inf), cost=0, alpha=1):
    """Halfway to Sinkhorn's plan for the gradient, again and again; and the objective."""
    plan, g, moves = np.outer(a, b), np.zeros(len(b)), []
    for _ in range(1000):
        step = alpha * gradient(cx, cy, plan) + (1 - alpha) * cost
        for _ in range(4):
            f = -eps * logsumexp((g - step) / eps, 1, b) / (1 + eps / rho[0])
            g = -eps * logsumexp((f - step.T) / eps, 1, a) / (1 + eps / rho[1])
        move = np.outer(a, b) * np.exp((f[:, None] + g - step) / eps) - plan
        plan = plan + move / 2
        moves.append(np.abs(move).sum())
        if moves[-1] < 1e-10:
            break
    else:
        pytest.fail("The reference has not converged.")
    assert 2 * moves[-1] / moves[-2] - 1 <= RATE  # A half step has the rate (1 + RATE) / 2.
    value = alpha * energy(cx, cy, plan) + (1 - alpha) * np.sum(plan * cost)
    value += eps * kl_div(plan, np.outer(a, b)).sum()
    sides = zip(rho, (plan.sum(1), plan.sum(0)), (a, b), strict=True)
    return plan, value + sum(r * kl_div(p, w).sum() for r, p, w in sides if r < np.inf)


def quick(xp, request, slow):
    """JAX compiles each variant for many seconds, so most of them run only with the slow tests."""
    if xp.library == "jax" and slow and "not slow" in request.config.option.markexpr:
        pytest.skip("slow")


def cycle(n):
    return np.roll(np.eye(n), 1, 0) + np.roll(np.eye(n), -1, 0)


@pytest.fixture(scope="module")
def pot():
    return pytest.importorskip("ot").gromov


@pytest.fixture(scope="module")
def expected():
    x, y, a, b = shapes()
    return by_plain_steps(within(x), within(y), a, b, 1.0)


@pytest.mark.parametrize("form", FORMS)
def test_every_library_and_form(xp, form, expected, request):
    quick(xp, request, slow=form != "matrices")
    x, y, a, b = shapes()
    solution = gromov_wasserstein(*spaces(form, xp(x), xp(y)), xp(a), xp(b), eps=1.0)
    assert xp.numpy(solution.converged)
    xp.same_plan(pickle.loads(pickle.dumps(solution.T)).T.plan, expected[0], ALL_STEPS * xp.tol)
    xp.close(solution.value, expected[1], ALL_STEPS * xp.tol)
    xp.close(
        solution.value_quadratic, energy(within(x), within(y), expected[0]), ALL_STEPS * xp.tol
    )


@pytest.mark.parametrize("form", ["matrices", "streamed"])
def test_exact_steps_on_every_library(xp, form, request):
    quick(xp, request, slow=form == "matrices")
    x = shapes()[0]
    order = np.random.default_rng(1).permutation(len(x))
    turned = x[order] @ np.array([[0.6, 0.8], [0.8, -0.6]])
    solution = gromov_wasserstein(*spaces(form, xp(turned), xp(x)), eps=0)
    np.testing.assert_array_equal(xp.numpy(solution.assignment()), order)
    xp.close(pickle.loads(pickle.dumps(solution)).value, 0.0)
    assert solution.sparse_plan()[2].shape == (2 * len(x) - 1,)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_against_pot(pot, seed, fused, symmetric):
    x, y, a, b = shapes(seed, 14, 17)
    rng = np.random.default_rng(seed)
    cx, cy = (cdist(p, p) + (not symmetric) * 0.3 * rng.random((len(p),) * 2) for p in (x, y))
    cost = rng.random((14, 17))
    options = {"cost": cost, "alpha": 0.7} if fused else {}
    if fused:
        soft = pot.entropic_fused_gromov_wasserstein(cost, cx, cy, a, b, epsilon=0.1, alpha=0.7)
        hard = pot.fused_gromov_wasserstein(cost, cx, cy, a, b, alpha=0.7)
    else:
        soft = pot.entropic_gromov_wasserstein(cx, cy, a, b, epsilon=0.1)
        hard = pot.gromov_wasserstein(cx, cy, a, b)
    assert_same_plan(gromov_wasserstein(cx, cy, a, b, eps=0.1, **options).plan, soft, PLAN_TOL)
    exact = gromov_wasserstein(cx, cy, a, b, eps=0, init=np.outer(a, b), **options)
    assert_same_plan(exact.plan, hard, VERTEX_TOL)
    assert exact.value_quadratic == pytest.approx(energy(cx, cy, hard))
    assert exact.value_linear == pytest.approx(fused * np.sum(hard * cost))


def test_exact_steps_take_pots_path_among_many_near_ties(pot):
    cx, cy = (cdist(p, p) for p in np.random.default_rng(1).normal(size=(2, 400, 3)))
    found = gromov_wasserstein(cx, cy, eps=0, init=np.ones((400, 400)))
    assert_same_plan(found.plan, pot.gromov_wasserstein(cx, cy), VERTEX_TOL)


def test_the_default_start_of_exact_steps_ends_lower_than_pots(pot):
    rng, ratios = np.random.default_rng(0), []
    for _ in range(20):
        cx, cy = (cdist(p, p) for p in (rng.normal(size=(20, 2)), rng.normal(size=(24, 3))))
        theirs = energy(cx, cy, pot.gromov_wasserstein(cx, cy))
        ratios.append(gromov_wasserstein(cx, cy, eps=0).value / theirs)
    assert np.mean(ratios) < 0.97


@pytest.mark.parametrize("seed", range(4))
def test_the_best_of_many_starts_is_the_best_permutation(seed):
    """Between clouds the energy is concave, so a permutation attains its minimum."""
    x, y, *_ = shapes(seed, 5, 5)
    plans = np.eye(5)[list(itertools.permutations(range(5)))] / 5
    energies = np.array([energy(within(x), within(y), plan) for plan in plans])
    many = np.broadcast_to(x, (24, 5, 2))
    found = gromov_wasserstein(PointCloud(many), PointCloud(y), eps=0, init=plans[::5]).value
    assert np.all(found <= energies[::5] + 1e-12)
    assert found.min() == pytest.approx(energies.min())


@pytest.mark.parametrize("form", ["matrices", "streamed"])
@pytest.mark.parametrize("rho", [(3.0, 3.0), (2.0, np.inf)])
def test_unbalanced(form, rho):
    x, y, a, b = shapes()
    plan, value = by_plain_steps(within(x), within(y), a, 1.5 * b, 1.0, rho)
    solution = gromov_wasserstein(*spaces(form, x, y), a, 1.5 * b, eps=1.0, rho=rho)
    assert_same_plan(solution.plan, plan, PLAN_TOL)
    assert solution.value == pytest.approx(value, TOL)
    assert solution.mass == pytest.approx(plan.sum(), PLAN_TOL)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("rho", [np.inf, 4.0])
def test_fused_with_a_cloud_of_features(stream, rho):
    x, y, a, b = shapes()
    u, v = x[::-1] + 100, y[:, :2] + 100
    cost = cdist(u, v, "sqeuclidean")
    plan, value = by_plain_steps(within(x), within(y), a, b, 1.0, (rho, rho), cost, 0.4)
    solution = gromov_wasserstein(
        PointCloud(x, stream=stream), PointCloud(y), a, b,
        eps=1.0, cost=PointCloud(u, v), alpha=0.4, rho=rho,
    )  # fmt: skip
    assert_same_plan(solution.plan, plan, PLAN_TOL)
    assert solution.value == pytest.approx(value, TOL)
    assert solution.value_linear == pytest.approx(np.sum(plan * cost), PLAN_TOL)


def test_the_ends_of_alpha_and_forbidden_pairs():
    x, y, a, b = shapes()
    cost = cdist(x, y[:, :2])
    cost[0, 1] = cost[3, 2] = np.inf
    given = within(x), within(y), a, b
    for eps, linear in (0.5, otxp.sinkhorn(cost, a, b, eps=0.5)), (0, otxp.emd(cost, a, b)):
        ends = gromov_wasserstein(*given, eps=eps, cost=cost, alpha=[0, 1])
        assert ends.value[0] == pytest.approx(linear.value, TOL)
        assert not ends.plan[:, np.isinf(cost)].any()
        with pytest.raises(otxp.InfeasibleError):
            gromov_wasserstein(
                *given, eps=eps, cost=cost + np.where(a > a.min(), 0, np.inf)[:, None]
            )


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine"])
def test_other_metrics(metric):
    x, y, a, b = shapes()
    plan = by_plain_steps(cdist(x, x, metric), cdist(y, y, metric), a, b, 0.5)[0]
    clouds = (PointCloud(p, metric=metric) for p in (x, y))
    assert_same_plan(gromov_wasserstein(*clouds, a, b, eps=0.5).plan, plan, PLAN_TOL)


def test_a_convex_energy_where_plain_steps_cycle():
    x, y, a, b = shapes()
    cx, cy = cdist(x, x), -cdist(y, y)
    soft, hard = (gromov_wasserstein(cx, cy, a, b, eps=eps) for eps in (0.02, 0))
    following = otxp.sinkhorn(gradient(cx, cy, soft.plan), a, b, eps=0.02, tol=1e-9).plan
    assert np.abs(following - soft.plan).sum() <= soft.error <= TOL
    step = gradient(cx, cy, hard.plan)
    assert np.sum(step * hard.plan) - otxp.emd(step, a, b, method="lp").value < TOL * hard.value
    rows, columns, masses = hard.sparse_plan()
    assert len(masses) > len(a) + len(b) - 1
    np.testing.assert_array_equal(hard.plan[rows, columns], masses)
    assert hard.value <= soft.value_quadratic


@pytest.mark.parametrize("eps", [0.01, 0])
def test_the_objective_never_rises(eps):
    rng = np.random.default_rng(3)
    cx, cy = rng.random((10, 10)), rng.random((12, 12))
    solutions = [gromov_wasserstein(cx, cy, eps=eps, max_iter=k, warn=False) for k in range(1, 26)]
    values = np.array([solution.value for solution in solutions])
    assert np.diff(values).max() < TOL * (eps or values[0])
    assert values[-1] < values[0] - 1e-3


@pytest.mark.parametrize("eps", [0.003, 0])
def test_two_regular_graphs(eps):
    """The gradient at the product of the weights is constant, so plain steps never leave it."""
    order = np.random.default_rng(0).permutation(8)
    cx = np.minimum(steps := np.abs(np.arange(8) - np.arange(8)[:, None]), 8 - steps) / 4
    assert gromov_wasserstein(cx, cx[order][:, order], eps=eps).value_quadratic < 1e-6
    stuck, product = energy(cycle(8), cycle(8), np.full((8, 8), 1 / 64)), np.ones((8, 8))
    found = gromov_wasserstein(cycle(8), cycle(8)[order][:, order], eps=eps, init=product)
    assert found.value_quadratic < stuck / 2


@pytest.mark.parametrize("eps", [0.05, 0.005])
@pytest.mark.parametrize("seed", range(3))
def test_bipartite_and_directed_graphs(seed, eps):
    """Here a perturbation points uphill, and plain steps alternate between equally good plans."""
    corners = np.arange(16)
    cube = np.bitwise_count(corners ^ corners[:, None]) == 1
    for graph in cube, cycle(6), np.roll(np.eye(9), 1, 0):
        order = np.random.default_rng(seed).permutation(len(graph))
        found = gromov_wasserstein(graph, graph[order][:, order], eps=eps, relative="std")
        assert found.value_quadratic < 0.9 * 2 * graph.var()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", ["matrices", "clouds"])
def test_a_mirrored_shape(form, dtype):
    half = shapes(2, 10)[0] + (0.2, 0)
    x = np.concatenate([half, half * (-1, 1)]).astype(dtype)
    y = x[np.random.default_rng(0).permutation(20)]
    for eps in 0.05, 0:
        assert gromov_wasserstein(*spaces(form, x, y), eps=eps).value_quadratic < 0.05


@pytest.mark.parametrize("steps", [1, 2])
def test_a_tie_that_is_cut_short_warns(steps):
    with pytest.warns(otxp.ConvergenceWarning, match="max_iter"):
        gromov_wasserstein(cycle(8), cycle(8), eps=0.003, max_iter=steps)


def test_a_loosely_solved_step_does_not_stall_the_rest():
    """A little misplaced mass at a far point gives a plan an objective below the least one."""
    x = np.random.default_rng(0).exponential(size=(300, 2))
    assert gromov_wasserstein(PointCloud(x), PointCloud(2 * x), tol=1e-2).n_iter < 20


def test_a_loosely_solved_plan_is_solved_again_after_a_rejected_step():
    x = np.random.default_rng(3).exponential(size=(150, 2)) ** 1.5
    assert gromov_wasserstein(PointCloud(x), PointCloud(2 * x[::-1]), tol=1e-3).n_iter < 20


def test_the_potentials_of_a_nearly_sparse_plan_are_those_of_its_gradient():
    """Such a plan stops moving before its cost does."""
    for seed in range(8):
        x, y, a, b = shapes(seed, 3, 5)
        cx, cy = within(x), within(y)
        found = gromov_wasserstein(cx, cy, a, b, eps=0.003, relative="std")
        step = gradient(cx, cy, found.plan)
        exponents = (found.f[:, None] + found.g - step) / found.eps
        logs = np.log(np.outer(a, b)) + exponents
        allowed = PLAN_TOL * (1 + np.abs(step).max() / found.eps)
        assert np.abs(logs - found.log_plan)[found.plan > TOL].max() <= allowed


def test_a_tighter_solve_is_not_taken_for_a_step_that_gains_nothing():
    x, y = np.random.default_rng(2).normal(size=(2, 600, 3)) * (1, 0.8, 0.6)
    clouds = (PointCloud((p - p.mean(0)) / np.sqrt(2 * p.var(0).sum())) for p in (x, y))
    assert gromov_wasserstein(*clouds, eps=0.05, max_iter=50).converged


def test_a_start_that_was_stable_at_a_larger_eps():
    blurred = gromov_wasserstein(cycle(6), cycle(6), eps=10)
    assert_same_plan(blurred.plan, np.full((6, 6), 1 / 36), PLAN_TOL)
    assert gromov_wasserstein(cycle(6), cycle(6), eps=0.02, init=blurred).value_quadratic < 0.01


@pytest.mark.parametrize("form", ["matrices", "streamed"])
def test_init(form):
    x, y, a, b = shapes()
    given = *spaces(form, x, y), a, b
    first = gromov_wasserstein(*given, eps=0.3)
    again = gromov_wasserstein(*given, eps=0.3, init=first)
    assert again.n_iter <= 2 < first.n_iter
    for init in first, 7 * first.plan, gromov_wasserstein(*given, eps=0):
        assert_same_plan(gromov_wasserstein(*given, eps=0.3, init=init).plan, first.plan, PLAN_TOL)
    line = np.array([0.0, 1.0, 2.1, 3.0])[:, None]
    for order in [0, 1, 2, 3], [3, 2, 1, 0]:
        found = gromov_wasserstein(*spaces(form, line, line), eps=0, init=np.eye(4)[order])
        assert list(found.assignment()) == order


@pytest.mark.parametrize("form", ["matrices", "streamed"])
@pytest.mark.parametrize("eps", [0.3, 0])
def test_batches_padding_and_transposition(form, eps):
    problems = [shapes(seed, 5 + seed % 4, 8 - seed % 3) for seed in range(9)]
    x, y = np.full((9, 8, 2), np.nan), np.full((9, 8, 3), 1e30)
    a, b = np.zeros((9, 8)), np.zeros((9, 8))
    for k, (p, q, u, v) in enumerate(problems):
        x[k, : len(p)], y[k, -len(q) :], a[k, : len(p)], b[k, -len(q) :] = p, q, u, v
    together = gromov_wasserstein(*spaces(form, x, y), a, b, eps=eps)
    for k, (p, q, u, v) in enumerate(problems[:4]):
        alone = gromov_wasserstein(*spaces(form, q, p), v, u, eps=eps).T
        assert_same_plan(together.plan[k, : len(p), -len(q) :], alone.plan, PLAN_TOL)
        assert together.value[k] == pytest.approx(alone.value, TOL)
    assert not together.plan[a == 0].any()


def test_an_offset_that_both_spaces_share_costs_no_digits(expected):
    x, y, a, b = shapes()
    cx, cy = (np.round(within(p) * 1024) / 1024 for p in (x, y))  # float32 holds these plus 4096.
    plan, value = by_plain_steps(cx, cy, a, b, 1.0)
    tol = 1e-4  # The default in float32.
    for offset in 0, 4096:
        found = gromov_wasserstein(np.float32(cx + offset), np.float32(cy + offset), a, b, eps=1)
        assert_same_plan(found.plan, plan, ALL_STEPS * tol)
        assert found.value == pytest.approx(value, tol)
    clouds = PointCloud(np.float32(x)), PointCloud(y + 1e9)
    assert gromov_wasserstein(*clouds, a, b, eps=1).value == pytest.approx(expected[1], tol)


@pytest.mark.parametrize("form", ["matrices", "clouds"])
def test_relative(form):
    x, y, *_ = shapes()
    for name, statistic in ("mean", np.mean), ("std", np.std), ("max", np.max):
        found = gromov_wasserstein(*spaces(form, x, y), eps=0.1, relative=name)
        assert found.eps == pytest.approx(0.1 * statistic(within(x)) * statistic(within(y)))
    default = gromov_wasserstein(*spaces(form, x, y))
    assert default.eps == pytest.approx(0.05 * within(x).std() * within(y).std())
    assert_same_plan(gromov_wasserstein(*spaces(form, 1e3 * x, y / 7)).plan, default.plan, PLAN_TOL)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("matrices", {"eps": 0.5}),
        ("clouds", {"eps": 0}),
        ("streamed", {"eps": 0.5}),
        ("streamed", {"eps": 0, "cost": PointCloud(np.arange(7.0), np.arange(9.0) / 2)}),
        ("streamed", {"eps": 0.5, "rho": (2.0, 5.0)}),
        ("mixed", {"eps": 0.5, "cost": np.arange(63.0).reshape(7, 9) % 4}),
    ],
)
def test_members(form, options):
    x, y, a, b = shapes(0, 7, 9)
    solved = gromov_wasserstein(*spaces(form, x, y), a, b, **options)
    plan, stored = solved.plan, pickle.loads(pickle.dumps(solved))
    flipped = pickle.loads(pickle.dumps(solved.T))
    assert_same_plan(flipped.plan, plan.T, 1e-12)
    for solution in solved, stored, flipped.T:
        np.testing.assert_allclose(solution.apply(y), plan @ y)
        np.testing.assert_allclose(solution.apply_transpose(x), plan.T @ x)
        np.testing.assert_allclose(solution.T.project(x), plan.T @ x / plan.sum(0)[:, None])
        np.testing.assert_allclose(solution.rows([4, 1]), plan[[4, 1]])
        np.testing.assert_allclose(solution.top_k(1)[1][:, 0], plan.max(1))
        np.testing.assert_allclose(solution.marginal_b, plan.sum(0))
        np.testing.assert_allclose(solution.log_plan[plan > 1e-99], np.log(plan[plan > 1e-99]))
        assert plan[solution.sample(20, 0)].all()
        assert solution.T.value_quadratic == pytest.approx(energy(within(x), within(y), plan))
        assert solution.T.value == pytest.approx(solved.value)
        np.testing.assert_allclose(solution.T.g, solved.f)
    alpha, eps = 0.5 if "cost" in options else 1, options["eps"]
    both = alpha * solved.value_quadratic + (1 - alpha) * solved.value_linear
    entropy = eps * (kl_div(plan, 1) - 1).sum()
    assert solved.value_entropy == pytest.approx(both + entropy, PLAN_TOL)
    if form in ("clouds", "streamed"):
        np.testing.assert_allclose(stored.transport(), plan @ y / plan.sum(1)[:, None])


def test_members_without_a_meaning():
    x, y, *_ = shapes()
    solution = gromov_wasserstein(PointCloud(x), PointCloud(y))
    with pytest.raises(TypeError, match="not convex"):
        otxp.certify(solution.T)
    with pytest.raises(TypeError, match="cannot place new points"):
        solution.transport(x)
    with pytest.raises(TypeError, match="eps=0"):
        solution.assignment()
    with pytest.raises(TypeError, match="PointCloud for both"):
        gromov_wasserstein(within(x), within(y)).transport()
    with pytest.raises(AttributeError, match="Use value_linear"):
        _ = otxp.emd(within(x)).value_quadratic


SQUARE = within(np.arange(3.0)[:, None])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cx": np.ones((3, 2))}, ValueError, r"cx has shape \(3, 2\).*PointCloud\(x\)"),
        ({"cy": SQUARE + np.array([0, np.nan, 0])}, ValueError, r"cy\[0\] has a cost of nan"),
        ({"cy": SQUARE + np.array([0, np.inf, 0])}, ValueError, "must be finite"),
        ({"cx": SQUARE * 1e160}, ValueError, "small enough to square"),
        ({"cx": PointCloud([0, 1, 1e100])}, ValueError, "small enough to square"),
        ({"cx": PointCloud([0, 1, np.nan])}, ValueError, r"\[2\] is \[nan\]"),
        ({"cx": PointCloud([0, 1, 2], [1, 2, 3])}, ValueError, "without y"),
        ({"cx": PointCloud([0, 1, 2], stream=True)}, ValueError, "cy has to be stored"),
        ({"cx": otxp.Grid([0, 1, 2])}, TypeError, "dense matrix"),
        ({"a": [0.5, 0.5]}, ValueError, "cx has 3 points"),
        ({"b": [1, 1, 1]}, ValueError, "sums to"),
        ({"cost": np.ones((3, 4))}, ValueError, "cost is 3 x 4"),
        ({"cost": SQUARE, "alpha": 1.5}, ValueError, "alpha is 1.5"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"eps": [0, 1]}, ValueError, "only some"),
        ({"eps": 0, "rho": 1}, ValueError, "rho needs a positive eps"),
        ({"relative": "mode"}, ValueError, "relative is"),
        ({"cx": 0 * SQUARE, "relative": "max"}, ValueError, "needs it to be positive"),
        ({"init": np.ones((3, 4))}, ValueError, "init has shape"),
        ({"init": -SQUARE}, ValueError, "is not a valid plan"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        gromov_wasserstein(**{"cx": SQUARE, "cy": SQUARE} | changes)


def test_a_solve_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="sqeuclidean"):
        gromov_wasserstein(*[PointCloud(np.arange(1e6), metric="euclidean")] * 2)


@pytest.mark.parametrize("eps", [0.1, 0])
def test_too_few_steps_warn(eps, capsys):
    x, y, a, b = shapes(1, 30, 20)
    cx, cy = within(x), within(y)
    options = {"eps": eps, "max_iter": 1, "progress": True, "init": np.outer(a, b)}
    with pytest.warns(otxp.ConvergenceWarning, match="Gromov-Wasserstein stopped.*max_iter"):
        solution = gromov_wasserstein(cx, cy, a, b, **options)
    assert not solution.converged
    assert solution.n_iter == 1
    assert "error=" in capsys.readouterr().err
    if eps:
        following = otxp.sinkhorn(gradient(cx, cy, solution.plan), a, b, eps=eps).plan
        assert solution.error >= np.abs(following - solution.plan).sum()


def test_loose_steps_lead_to_a_stationary_plan():
    x, y, a, b = shapes(0, 200, 150)
    cx, cy = cdist(x, x), cdist(y, y)
    solution = gromov_wasserstein(cx, cy, a, b, eps=0.02)
    following = otxp.sinkhorn(-4 * cx @ solution.plan @ cy, a, b, eps=0.02, tol=1e-9).plan
    assert np.abs(following - solution.plan).sum() <= solution.error <= TOL


@pytest.mark.parametrize("scale", [1, 1e-20])
def test_first_steps_in_float32_leave_no_trace(scale):
    x, y, a, b = shapes(0, 520, 510)
    cx, cy = cdist(x, x), cdist(y, y)
    solution = gromov_wasserstein(scale * cx, cy / scale, a, b, eps=0.1, tol=1e-9)
    following = otxp.sinkhorn(-4 * cx @ solution.plan @ cy, a, b, eps=0.1, tol=1e-11).plan
    assert np.abs(following - solution.plan).sum() <= solution.error <= 1e-9


@pytest.mark.parametrize("rho", [None, 3.0])
def test_the_shortcuts_for_large_problems_on_a_small_batch(xp64, rho, monkeypatch, request):
    quick(xp64, request, slow=True)
    monkeypatch.setattr("otxp._gromov.start.SMALLEST_SAMPLE", 2)
    monkeypatch.setattr("otxp._gromov.entropic.FLOAT32_PAIRS", 1)
    monkeypatch.setattr("otxp._gromov.entropic.FEW_PAIRS", 1)
    x, y, a, b = shapes(0, 18, 16)
    cost, rhos = cdist(x, y[:, :2], "sqeuclidean"), (rho or np.inf,) * 2
    plan = by_plain_steps(within(x), within(y), a, b, 1.0, rhos, cost, 0.5)[0]
    clouds = spaces("streamed", xp64([x, x + 1]), xp64(y))
    solution = gromov_wasserstein(*clouds, a, b, eps=1.0, rho=rho, cost=PointCloud(x, y[:, :2]))
    xp64.same_plan(solution.plan, [plan, plan], PLAN_TOL)


@pytest.mark.parametrize(
    ("n", "sides"), [(4000, (2, 1, 0.5)), (12_000, (2, 1))], ids=["streamed", "lattice"]
)
def test_large_clouds_take_linear_memory(n, sides):
    x = np.float32(np.random.default_rng(0).random((n, len(sides))) ** 2 * sides)

    def solve():
        solution = gromov_wasserstein(PointCloud(x), PointCloud(x[::-1, ::-1]), eps=0.2, tol=0.05)
        return solution.value_quadratic, solution.transport()

    solve()  # Compiling takes memory too.
    tracemalloc.start()
    try:
        quadratic, moved = solve()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < n * n / 2
    assert quadratic < 0.3 * 2 * within(x[:500]).var()
    assert np.corrcoef(moved[:, -1], x[:, 0])[0, 1] > 0.9


def test_a_cloud_alone_is_its_own_target(xp):
    x = shapes()[0]
    alone = otxp.emd(PointCloud(xp(x)), xp(shapes()[2]))
    xp.close(alone.value, otxp.emd(within(x), shapes()[2], method="lp").value)
    cloud = pickle.loads(pickle.dumps(PointCloud(x)))
    assert repr(cloud) == "PointCloud(x: (9, 2), metric='sqeuclidean')"
    assert_same_plan(otxp.sinkhorn(cloud).plan, otxp.sinkhorn(within(x)).plan, PLAN_TOL)
    assert otxp.sinkhorn_divergence(cloud) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("stream", [None, True])
def test_a_good_match_keeps_its_energy_beside_a_far_point(xp, stream):
    x, y = np.random.default_rng(0).normal(size=(2, 12, 2)).astype("f").astype(float)
    x[0] = y[0] = 100
    clouds = (otxp.PointCloud(xp(p), stream=stream) for p in (x, y))
    solution = otxp.gromov_wasserstein(*clouds, eps=0)
    plan, (cx, cy) = xp.numpy(solution.plan), (cdist(p, p, "sqeuclidean") for p in (x, y))
    terms = (cx[:, None, :, None] - cy[None, :, None, :]) ** 2
    energy = np.einsum("ijkl,ij,kl", terms, plan, plan)
    # Each cost is known to a few of its own roundings, and the energy is a mean squared difference.
    rounding = 4 * np.finfo(plan.dtype).eps * np.sqrt(np.mean(cx**2))
    # It is computed in float64, as a difference of sums of squared costs.
    cancellation = 4 * np.finfo(float).eps * np.mean(cx**2)
    xp.close(solution.value, energy, 2 * np.sqrt(energy) * rounding + cancellation)


@pytest.mark.parametrize("seed", range(6))
def test_padding_and_order_do_not_decide_the_ties_of_graphs(seed):
    upper = np.triu(np.random.default_rng(seed).random((2, 15, 15)) < 0.3, 1) * 1.0
    (A, B), a = upper + upper.mT, np.append(np.full(15, 1 / 15), [0, 0, 0])
    calls = (A, B), (B, A), (np.pad(A, (0, 3)), B, a)
    assert np.ptp([otxp.gromov_wasserstein(*call, eps=0).value for call in calls]) < 1e-9


@pytest.mark.parametrize("eps", [None, 0])
def test_costs_whose_squares_underflow_are_refused(eps):
    x = np.random.default_rng(0).random((5, 5), dtype=np.float32)
    for tiny in otxp.PointCloud(x * 1e-10), otxp.PointCloud(x * 1e-30), x * 1e-25:
        with pytest.raises(ValueError, match=r"cy has costs of only.*smaller unit"):
            otxp.gromov_wasserstein(x, tiny, eps=eps)


def test_a_streamed_start_drops_its_mass_at_zero_weights():
    rng, a = np.random.default_rng(0), np.repeat([0, 1 / 6], 6)
    x, y = rng.normal(size=(12, 2)), otxp.PointCloud(rng.normal(size=(10, 3)))
    first = otxp.gromov_wasserstein(otxp.PointCloud(x), y)
    expected = otxp.gromov_wasserstein(otxp.PointCloud(x), y, a, init=first.plan).value
    x[:6] = np.nan
    streamed = otxp.gromov_wasserstein(otxp.PointCloud(x, stream=True), y, a, init=first)
    assert streamed.value == pytest.approx(expected, TOL)


def gain_of_a_step(slopes, plan):
    return np.sum(slopes * plan) - slopes[linear_sum_assignment(slopes)].mean()


@pytest.mark.parametrize("sentinel", [1e9, 1e12, 1e30])
def test_a_sentinel_in_the_cost_acts_as_infinity(sentinel):
    rng = np.random.default_rng(0)
    cx, cy = (cdist(x, x) for x in rng.normal(size=(2, 40, 3)))
    cost = np.where(rng.random((40, 40)) < 0.1, np.inf, rng.random((40, 40)) / 10)
    found = gromov_wasserstein(cx, cy, cost=np.minimum(cost, sentinel), eps=0)
    assert gain_of_a_step(gradient(cx, cy, found.plan) + np.minimum(cost, 1e3), found.plan) < 1e-9
    assert_same_plan(found.plan, gromov_wasserstein(cx, cy, cost=cost, eps=0).plan, 1e-12)


def test_large_costs_between_components_do_not_loosen_the_tolerance():
    cx, cy = np.random.default_rng(0).random((2, 30, 30))
    for costs in cx, cy:
        costs[:10, 10:] = costs[10:, :10] = 1e3
    cx, cy = cx + 3 * np.eye(30), cy - 3 * np.eye(30)  # The best plan then mixes many vertices.
    found = gromov_wasserstein(cx, cy, eps=0, tol=1e-3)
    gain = gain_of_a_step(gradient(cx, cy, found.plan), found.plan)
    assert gain <= 1e-3 * energy(cx, cy, found.plan)


def test_a_streamed_float32_energy_is_that_of_its_plan():
    x = (np.random.default_rng(0).gamma(4, size=(2000, 2)) * (1, 0.6)).astype(np.float32)
    clouds = PointCloud(x, stream=True), PointCloud(x[::-1])
    found = gromov_wasserstein(*clouds, eps=0.01, relative="std")
    plan, cx = found.plan.astype(float), cdist(x, x, "sqeuclidean")
    p, q = plan.sum(1), plan.sum(0)[::-1]
    expected = p @ cx**2 @ p + q @ cx**2 @ q - 2 * np.vdot(cx @ plan[:, ::-1] @ cx, plan[:, ::-1])
    # The energy is a difference of sums of squared costs, each from float32 sums over the plan.
    rounding = 4 * np.finfo(np.float32).eps * np.mean(cx**2)
    assert found.value_quadratic == pytest.approx(expected, abs=rounding)


@pytest.mark.parametrize(
    ("d", "options", "memory", "streamed"),
    [
        (3, {}, 2**30, True),
        (4, {}, 2**30, False),
        (3, {"rho": 1e3}, 2**30, False),
        (4, {}, 0, True),
    ],
)
def test_large_steps_are_streamed_only_if_that_is_fast_or_saves_memory(
    monkeypatch, d, options, memory, streamed
):
    monkeypatch.setattr("otxp._validate.gromov.STORED_UP_TO", 10)
    monkeypatch.setattr("otxp._costs.cloud.MOST_BYTES", memory)
    x = np.random.default_rng(0).normal(size=(9, 5))
    solution = gromov_wasserstein(PointCloud(x), PointCloud(x[:, :d]), tol=1e-2, **options)
    assert solution._coupling.gromov.streamed == streamed
