"""Exact problems with a few points on one side, which have pivots and a presolve of their own."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

import otxp
from otxp._exact.vertex import TALL_POINTS, is_tall

COSTS = {
    "normal": lambda rng, n, k: rng.normal(size=(n, k)),
    "points": lambda rng, n, k: cdist(rng.normal(size=(n, 2)), rng.normal(size=(k, 2))) ** 2,
    "ties": lambda rng, n, k: 0.1 * rng.integers(3, size=(n, k)),
    "constant": lambda rng, n, k: np.full((n, k), 0.3),
    "sentinels": lambda rng, n, k: with_one_way_out(rng, n, k, 1e30),
    "forbidden": lambda rng, n, k: with_one_way_out(rng, n, k, np.inf),
}
WEIGHTS = {
    "even": lambda rng, size: np.ones(size),
    "uneven": lambda rng, size: rng.uniform(0.5, 1.5, size),
    "zeros": lambda rng, size: np.append(1.0, rng.integers(3, size=size - 1)),
}


def with_one_way_out(rng, n, k, barrier):
    """One pair in twenty is barred, but none in the first column, which always has weight."""
    barred = (rng.random((n, k)) < 0.05) & (np.arange(k) > 0)
    return np.where(barred, barrier, rng.random((n, k)))


def assert_optimal(cost, a, b):
    """By duality: the plan and the duals are feasible, and their values are equal."""
    assert is_tall(*cost.shape)
    solution = otxp.emd(cost, a, b)
    plan, f, g = solution.plan, solution.f, solution.g
    assert (plan >= 0).all()
    assert np.count_nonzero(plan) < sum(cost.shape)
    assert np.abs(plan.sum(1) - a).sum() + np.abs(plan.sum(0) - b).sum() < 1e-12
    assert (f[:, None] + g <= cost + 1e-12).all()
    assert solution.value == pytest.approx(plan[plan > 0] @ cost[plan > 0], abs=1e-12)
    assert solution.value == pytest.approx(a @ f + b @ g, abs=1e-11)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("kind", COSTS)
@pytest.mark.parametrize(("n", "k"), [(TALL_POINTS, 1), (1200, 3), (1500, 20), (9000, 2)])
def test_the_duals_prove_the_plan_either_way_round(n, k, kind, weights):
    rng = np.random.default_rng(n + k)
    cost, a, b = COSTS[kind](rng, n, k), WEIGHTS[weights](rng, n), WEIGHTS[weights](rng, k)
    assert_optimal(cost, a / a.sum(), b / b.sum())
    assert_optimal(cost.T, b / b.sum(), a / a.sum())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("order", [np.sort, np.copy])
def test_points_on_a_line_give_the_distance_of_scipy(order, stream):
    """With 70,000 points the sample is itself started from a sample."""
    rng = np.random.default_rng(0)
    x, y, b = order(rng.normal(size=70_000)), rng.normal(size=4), rng.dirichlet(np.ones(4))
    expected = pytest.approx(wasserstein_distance(x, y, None, b), rel=1e-11)
    assert otxp.emd(otxp.PointCloud(x, y, metric="euclidean", stream=stream), b=b).value == expected
    assert otxp.emd(otxp.PointCloud(y, x, metric="euclidean", stream=stream), a=b).value == expected


def test_a_sample_without_a_plan_says_nothing_of_the_whole():
    """Only the last row may serve the last column, and a sample of the rows misses it."""
    n = 16 * TALL_POINTS
    cost, a = np.tile([1.0, np.inf], (n, 1)), np.append(np.ones(n - 1), 2.0**-10)
    cost[-1, 1] = 3.0
    assert otxp.emd(cost, a, [n - 1, a[-1]]).value == pytest.approx(n - 1 + 3 * a[-1], rel=1e-13)


def test_a_tall_problem_without_a_plan_is_refused():
    cost = np.tile([1.0, np.inf], (2 * TALL_POINTS, 1))
    cost[:10, 1] = 0
    for either in cost, cost.T:
        with pytest.raises(otxp.InfeasibleError):
            otxp.emd(either)
