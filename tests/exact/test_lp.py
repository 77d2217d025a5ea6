"""The LP reference against closed forms and SciPy's assignment solver."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment, linprog
from scipy.stats import wasserstein_distance

from otxp._errors import InfeasibleError
from otxp._exact import lp
from otxp._exact.lp import solve_lp

INF, BIG = np.inf, 1e30
SENTINELS = np.array([[2, 1, BIG], [1, 2, BIG], [BIG, BIG, 0]])


def solve(cost, a=None, b=None):
    """Return the value and the plan, after checking the marginals and the duals."""
    cost = np.array(cost, float)
    n, m = cost.shape
    a = np.full(n, 1 / n) if a is None else np.array(a, float)
    b = np.full(m, 1 / m) if b is None else np.array(b, float)
    cost.flags.writeable = a.flags.writeable = b.flags.writeable = False
    rows, columns, masses, f, g = solve_lp(cost, a, b)
    assert rows.shape == columns.shape == masses.shape == (n + m - 1,)
    plan = np.zeros((n, m))
    np.add.at(plan, (rows, columns), masses)
    value = plan[plan > 0] @ cost[plan > 0]
    np.testing.assert_allclose(plan.sum(1), a, rtol=1e-11)
    np.testing.assert_allclose(plan.sum(0), b, rtol=1e-11)
    assert (f[:, None] + g <= cost + 1e-15 * (abs(f[:, None]) + abs(g))).all()
    assert a @ f + b @ g == pytest.approx(value, rel=1e-11, abs=0 if value else 1e-15)
    return value, plan


@pytest.mark.parametrize(
    ("cost", "a", "b", "expected"),
    [
        ([[0, 3], [2, 0]], [0.25, 0.75], None, 0.5),
        (SENTINELS, None, None, 2 / 3),
        (SENTINELS * 1e-20, None, None, 2e-20 / 3),
        ([[1, INF], [2, 3]], None, None, 2),
        ([[1, 4], [2, 0]], [1, 0], [0, 1], 4),
        ([[1, BIG], [2, 3]], [0.75, 0.25], None, BIG / 4),
        ([[-5]], [3e-200], [3e-200], -15e-200),
        (np.full((3, 4), 7), None, None, 7),
    ],
)
def test_known_values(cost, a, b, expected):
    assert solve(cost, a, b)[0] == pytest.approx(expected, rel=1e-14, abs=0)


@pytest.mark.parametrize("cost", [[[INF, INF], [2, 3]], [[1, INF, INF], [1, INF, INF], [1, 1, 1]]])
def test_no_plan(cost):
    with pytest.raises(InfeasibleError, match="forbidden"):
        solve(cost)


@pytest.mark.parametrize("kind", ["normal", "ties", "sentinel", "offset", "wide"])
def test_uniform_weights_give_the_best_permutation(kind):
    rng = np.random.default_rng(0)
    for n in rng.integers(2, 12, 20):
        cost = {
            "normal": rng.normal(size=(n, n)),
            "ties": rng.integers(3, size=(n, n)),
            "sentinel": np.where(np.eye(n, k=1), BIG, rng.random((n, n))),
            "offset": 1e9 + rng.random((n, n)),
            "wide": 10 ** rng.uniform(-15, 15, (n, n)),
        }[kind]
        value, plan = solve(cost)
        assert value == pytest.approx(cost[linear_sum_assignment(cost)].mean(), rel=1e-12, abs=0)
        assert np.count_nonzero(plan) == n


def test_a_line_with_zero_weights():
    rng = np.random.default_rng(1)
    for n, m in rng.integers(2, 15, (30, 2)):
        x, y, a, b = rng.normal(size=n), rng.normal(size=m), rng.random(n), rng.random(m)
        a[0] = b[-1] = 0
        value, _ = solve(abs(x[:, None] - y), a / a.sum(), b / b.sum())
        assert value == pytest.approx(wasserstein_distance(x, y, a, b), rel=1e-12)


@pytest.mark.parametrize("wall", [INF, BIG])
def test_blocks_whose_masses_agree_only_to_rounding(wall):
    cost = [[1, wall], [1, wall], [wall, 2]]
    assert solve(cost, [0.1, 0.2, 0.7], [0.3, 0.7])[0] == pytest.approx(1.7, rel=1e-14)


def test_a_wrong_optimum_is_refused(monkeypatch):
    def maximise(cost, **constraints):
        return SimpleNamespace(**linprog(-cost, **constraints))

    monkeypatch.setattr(lp, "linprog", maximise)
    with pytest.raises(RuntimeError, match="duality gap"):
        solve([[0, 1], [1, 0]])
