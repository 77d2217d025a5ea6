"""Known answers and properties of `sinkhorn`, on every library."""

import numpy as np
import pytest
from backends import assert_same_plan
from reference import P_STAR, S, entropic, histogram, marginal_error, objective, problem
from scipy.spatial.distance import cdist
from scipy.special import xlogy

import otxp

INF, NAN = np.inf, np.nan


def test_three_values(xp):
    solution = otxp.sinkhorn(xp(S), eps=1)
    xp.same_plan(solution.plan, P_STAR)
    xp.close(solution.value_linear, 0.268941)
    xp.close(solution.value, 0.379885)
    xp.close(solution.value_entropy, -2.006409)
    assert xp.numpy(solution.converged)


def test_offset_does_not_underflow(xp):
    solution = otxp.sinkhorn(xp(S + 1000), eps=1)
    xp.same_plan(solution.plan, P_STAR)
    xp.close(solution.value_linear, 1000.268941)


@pytest.mark.parametrize("padding", [7, 1e30, INF, -INF, NAN])
def test_zero_weights_hide_what_stands_there(xp, padding):
    cost = np.array([[0, 1, padding], [padding] * 3, [1, 0, padding]])
    solution = otxp.sinkhorn(xp(cost), [0.5, 0, 0.5], [0.5, 0.5, 0], eps=1)
    plan = xp.numpy(solution.plan)
    assert not plan[1].any()
    assert not plan[:, 2].any()
    assert_same_plan(plan[::2, :2], P_STAR, 3 * xp.tol)
    xp.close(solution.value, 0.379885)
    xp.close(solution.value_linear, 0.268941)
    xp.close(solution.apply([1, 2, NAN]), np.insert(P_STAR @ [1, 2], 1, 0))
    assert np.isfinite([xp.numpy(solution.f), xp.numpy(solution.g)]).all()


def test_forbidden_pairs(xp):
    solution = otxp.sinkhorn(xp([[0, 1, INF], [1, 0, INF], [INF, INF, 0]]), eps=1)
    plan = xp.numpy(solution.plan)
    assert not plan[2, :2].any()
    assert not plan[:2, 2].any()
    xp.close(solution.value_linear, 0.179294)


def test_huge_sentinels_act_as_forbidden_pairs(xp):
    cost = [[0, 1, 1e30], [1, 0, 1e30], [1e30, 1e30, 0]]
    xp.close(otxp.sinkhorn(xp(cost), eps=1).value_linear, 0.179294)


def test_status_is_honest(xp):
    solution = otxp.sinkhorn(xp(S), [0.9, 0.1], [0.1, 0.9], eps=0.01, iters=1)
    assert not xp.numpy(solution.converged)
    assert xp.numpy(solution.n_iter) == 1
    xp.close(solution.error, 1.6)


@pytest.mark.parametrize("shape", [(7, 5), (5, 7)])
@pytest.mark.long_compile("shape0")
def test_every_field(xp, shape):
    cost, a, b = problem(0, *shape)
    a, b, eps = 3 * a, 3 * b, 0.2
    plan, f, g = entropic(cost, a, b, eps)
    shift = (a @ f - b @ g) / 6
    solution = otxp.sinkhorn(xp(cost), xp(a), xp(b), eps=eps, tol=xp.tol / 10)
    v, u = np.arange(2.0 * len(b)).reshape(-1, 2) / 10, np.arange(len(a)) / 5
    expected = {
        "plan": plan,
        "f": f - shift,
        "g": g + shift,
        "marginal_a": a,
        "marginal_b": b,
        "value": objective(plan, cost, a, b, eps),
        "value_linear": np.sum(plan * cost),
        "value_entropy": np.sum(plan * cost + eps * (xlogy(plan, plan) - plan)),
        "eps": eps,
    }
    for name, value in expected.items():
        xp.close(getattr(solution, name), value)
    xp.close(solution.apply(xp(v)), plan @ v)
    xp.close(solution.apply_transpose(u), plan.T @ u)
    xp.close(solution.project(v), plan @ v / a[:, None])


def test_iters_are_plain_iterations(xp):
    cost, a, b = problem(1)
    plan, f, g = entropic(cost, a, b, 0.05, iters=3)
    solution = otxp.sinkhorn(xp(cost), a, b, eps=0.05, iters=3)
    xp.same_plan(solution.plan, plan)
    xp.close(solution.value, objective(plan, cost, a, b, 0.05))
    xp.close(solution.error, marginal_error(plan, a, b))
    resumed = otxp.sinkhorn(xp(cost), a, b, eps=0.05, iters=3, init=(f, g))
    xp.same_plan(resumed.plan, entropic(cost, a, b, 0.05, iters=6)[0])


def test_init_resumes(xp):
    cost, a, b = problem(2, 5, 7)
    first = otxp.sinkhorn(xp(cost), a, b, eps=0.05, tol=xp.tol / 10)
    assert xp.numpy(otxp.sinkhorn(xp(cost), a, b, eps=0.05, init=first).n_iter) == 1
    far = otxp.sinkhorn(xp(cost), a, b, eps=0.05, init=(30 * np.arange(5), -30 * np.arange(7)))
    xp.same_plan(far.plan, entropic(cost, a, b, 0.05)[0])


def test_invariance(xp):
    cost, a, b = problem(4)
    plan, rng = entropic(cost, a, b, 0.05)[0], np.random.default_rng(4)
    shifted = cost + 5 * rng.normal(size=(7, 1)) - 5 * rng.normal(size=5)
    xp.same_plan(otxp.sinkhorn(xp(shifted), a, b, eps=0.05).plan, plan)
    for scale in (1e-12, 1e12):
        xp.same_plan(otxp.sinkhorn(xp(scale * cost), a, b, eps=0.05 * scale).plan, plan)
    i, j = rng.permutation(7), rng.permutation(5)
    xp.same_plan(otxp.sinkhorn(xp(cost[i][:, j]), a[i], b[j], eps=0.05).plan, plan[i][:, j])


def test_a_batch_is_its_problems(xp):
    rng = np.random.default_rng(5)
    cost, a, eps = rng.random((4, 1, 7, 5)), histogram(rng, 3, 7), np.array([0.03, 0.2, 5])
    plans = [
        [entropic(c[0], w, np.full(5, 0.2), e)[0] for w, e in zip(a, eps, strict=True)]
        for c in cost
    ]
    xp.same_plan(otxp.sinkhorn(xp(cost), xp(a), eps=xp(eps)).plan, plans)


@pytest.mark.parametrize("shape", [(20, 24, 24), (130, 120)], ids=["batch", "single"])
def test_reported_error_is_that_of_the_plan(xp, shape):
    """Both sizes take L-BFGS steps, through all stages of annealing."""
    rng, (*batch, n, m) = np.random.default_rng(6), shape
    x, y = rng.normal(size=(*batch, n, 1, 2)), rng.normal(size=(*batch, 1, m, 2))
    a, b = histogram(rng, n), histogram(rng, m)
    for eps in (0.2, 4e-4):
        solution = otxp.sinkhorn(xp(np.sum((x - y) ** 2, axis=-1)), a, b, eps=eps)
        error = marginal_error(xp.numpy(solution.plan), a, b)
        assert error.max() <= 1.02 * xp.tol
        assert (error <= xp.numpy(solution.error) + 1e-15).all()
        # It may be above the truth by its allowance for rounding, which is at most 32 ulps.
        xp.close(solution.error, error, max(xp.tol / 50, 32 * np.finfo(xp.dtype).eps))


@pytest.mark.parametrize("max_iter", [1, 2, 5])
def test_an_early_stop_warns_and_reports_the_wanted_eps(xp64, max_iter):
    cost, a, b = problem(7)
    with pytest.warns(otxp.ConvergenceWarning, match=r"error .* max_iter") as caught:
        solution = otxp.sinkhorn(xp64(cost), a, b, eps=1e-3, max_iter=max_iter)
    # On CuPy, the caller is the fixture's function that changes the current device.
    assert caught[0].filename == __file__ or xp64.library == "cupy"
    plan, f, g = map(xp64.numpy, (solution.plan, solution.f, solution.g))
    np.testing.assert_allclose(
        plan, np.outer(a, b) * np.exp((f[:, None] + g - cost) / 1e-3), atol=1e-9
    )
    xp64.close(solution.error, marginal_error(plan, a, b))
    assert xp64.numpy(solution.n_iter) == max_iter


@pytest.mark.parametrize(
    "cost",
    [
        [[INF, INF, INF], [1, 2, 3], [1, 2, 3]],
        [[INF, 1, 2], [INF, 2, 1], [INF, 2, 2]],
        [[1, INF, INF], [2, INF, INF], [1, 2, 3]],
    ],
    ids=["row", "column", "two rows for one column"],
)
def test_infeasible(xp, cost):
    with pytest.raises(otxp.InfeasibleError, match="forbidden pairs"):
        otxp.sinkhorn(xp(cost), eps=1, max_iter=100)


def test_weights_of_any_size_have_potentials(xp):
    t = np.linspace(0, 1, 40)
    a, b = (np.exp(-((t - centre) ** 2) / 0.006) for centre in (0.2, 0.7))
    a, b = (np.where(w > 1e-36, w, 0) / w.sum() for w in (a, b))
    cost = (t[:, None] - t) ** 2
    _, f, g = entropic(cost, a, b, 0.02)
    solution = otxp.sinkhorn(xp(cost), a, b, eps=0.02, tol=xp.tol / 10)
    xp.close(solution.f, f - (a @ f - b @ g) / 2, 30 * xp.tol)
    xp.close(solution.g, g + (a @ f - b @ g) / 2, 30 * xp.tol)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_problems_converge(dtype):
    rng = np.random.default_rng(8)
    for _ in range(60):
        n, m, batch = *rng.integers(1, 50, 2), rng.choice([1, 12])
        cost = rng.choice([rng.random, rng.standard_normal, rng.standard_exponential])(
            (batch, n, m)
        )
        cost = np.round(4 * cost) if rng.random() < 0.3 else cost
        a, b = (rng.random(k) ** rng.choice([0, 1, 10]) * (rng.random(k) < 0.8) for k in (n, m))
        a[0], b[0] = 1, 1
        a, b = a / a.sum(), b / b.sum()
        solution = otxp.sinkhorn(cost.astype(dtype), a, b, eps=10 ** rng.uniform(-3.5, 0.5))
        assert marginal_error(solution.plan, a, b).max() < (
            1.1e-4 if dtype == np.float32 else 1.1e-6
        )


def test_small_eps_takes_few_passes():
    rng = np.random.default_rng(9)
    cost = cdist(rng.normal(size=(300, 2)), rng.normal(size=(300, 2)) * [1.5, 0.5], "sqeuclidean")
    assert otxp.sinkhorn(cost, eps=1e-3 * cost.mean()).n_iter <= 800


def test_plain_iterations_leave_a_small_max_iter_to_accelerated_steps():
    cost = np.random.default_rng(0).random((60, 50))
    for max_iter in range(24, 80, 2):
        solution = otxp.sinkhorn(cost, eps=0.001, max_iter=max_iter)
        assert solution.n_iter <= max_iter
        assert marginal_error(solution.plan, np.full(60, 1 / 60), np.full(50, 1 / 50)) <= 1e-6


def test_progress(xp64, capsys):
    cost, a, b = problem(10)
    otxp.sinkhorn(xp64(cost), a, b, eps=0.01, progress=True).plan.shape  # noqa: B018
    if xp64.library == "jax":
        pytest.importorskip("jax").effects_barrier()
    assert "100%" in capsys.readouterr().err


def test_a_constant_in_init_costs_no_digits():
    init = np.full(2, 1e6), np.full(2, -1e6)
    assert otxp.sinkhorn(np.float32(S), eps=1, init=init).value == pytest.approx(0.379885, abs=1e-6)


def shares(*counts):
    return np.array(counts) / sum(counts)


def test_plain_iterations_that_drift_leave_a_mix_that_can_be_solved_for():
    cost = np.array([[5.0, 8], [2, 3], [6, 7], [7, 7]])
    a, b = shares(8, 125, 64, 27), shares(1, 46656)
    plan = otxp.sinkhorn(cost, a, b, eps=0.001).plan
    assert np.abs(plan - otxp.emd(cost, a, b).plan).sum() < 1e-5


@pytest.mark.filterwarnings("ignore::otxp.ConvergenceWarning")
def test_a_warm_start_stays_within_max_iter():
    cost, init = [[4.0, 9, 0], [0, 0, 9], [9, 3, 5]], (np.zeros(3), np.zeros(3))
    a, b = shares(512, 729, 8), shares(343, 1, 729)
    for max_iter in 1, 2, 12, 50, 200:
        assert otxp.sinkhorn(cost, a, b, eps=0.01, max_iter=max_iter, init=init).n_iter <= max_iter


def test_iterations_on_a_coarse_cost_of_the_same_size_are_counted_and_shown(monkeypatch):
    shown, rng = [], np.random.default_rng(0)
    monkeypatch.setattr("otxp._sinkhorn.progress._show", lambda *_: shown.append(None))
    cloud = otxp.PointCloud(*rng.random((2, 1500, 8), np.float32), stream=True)
    cold = otxp.sinkhorn(cloud, eps=0.02, progress=True)
    assert len(shown) > cold.n_iter / 2 > 5
    stale = otxp.sinkhorn(cloud, eps=0.02, init=(np.zeros(1500), 5 * rng.random(1500)))
    assert abs(stale.n_iter - cold.n_iter) <= 3


@pytest.mark.parametrize("rho", [None, 1e7])
@pytest.mark.parametrize("kind", ["matrix", "grid"])
@pytest.mark.long_compile("matrix-None", "matrix-10000000.0")
def test_huge_eps(xp, kind, rho):
    line, third = np.arange(3.0), xp(np.full(3, 1 / 3))
    cost = xp(np.abs(line[:, None] - line)) if kind == "matrix" else otxp.Grid(line)
    mean = 8 / 9 if kind == "matrix" else 4 / 3
    xp.close(otxp.sinkhorn(cost, third, third, eps=1e8, rho=rho).value, mean, 1e-4)


def test_counts_that_differ_by_one_are_refused(xp):
    a, b = xp([500_000, 500_000], np.int32), xp([500_000, 500_001], np.int32)
    with pytest.raises(ValueError, match="sums to 1000001"):
        otxp.sinkhorn(xp(np.eye(2)), a, b)
