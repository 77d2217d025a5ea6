"""Unbalanced transport: marginals that are relaxed by rho."""

import numpy as np
import pytest
from backends import assert_same_plan
from reference import entropic, objective, problem
from scipy.spatial.distance import cdist

import otxp

INF = np.inf


@pytest.mark.parametrize("rho", [(0.5, 0.5), (INF, 0.3), (2.0, INF)])
@pytest.mark.long_compile
def test_against_plain_iterations(xp, rho):
    cost, a, b = problem(0)
    a[1] = b[2] = 0
    b = 1.7 * b
    plan, f, g = entropic(cost, a, b, 0.1, rho)
    solution = otxp.sinkhorn(xp(cost), a, b, eps=0.1, rho=rho, tol=xp.tol / 10)
    xp.same_plan(solution.plan, plan)
    xp.close(solution.f, f)
    xp.close(solution.g, g)
    xp.close(solution.value, objective(plan, cost, a, b, 0.1, rho))


def test_iters(xp64):
    cost, a, b = problem(1)
    plan, _, g = entropic(cost, a, 2 * b, 0.1, (0.5, 0.7), iters=2)
    solution = otxp.sinkhorn(xp64(cost), a, 2 * b, eps=0.1, rho=(0.5, 0.7), iters=2)
    xp64.same_plan(solution.plan, plan)
    xp64.close(solution.value, objective(plan, cost, a, 2 * b, 0.1, (0.5, 0.7)))
    xp64.close(solution.error, np.abs(plan.sum(0) - 2 * b * np.exp(-g / 0.7)).sum() / 1.5)


def test_two_diracs(xp):
    """The mass p minimises p c + eps KL(p | a b) + rho KL(p | a) + rho KL(p | b)."""
    a, b, c, eps, rho = 2.0, 0.5, 9.0, 0.3, np.array([0.5, 4.0, 100.0])
    mass = np.exp(((eps + rho) * np.log(a * b) - c) / (eps + 2 * rho))
    solution = otxp.sinkhorn(xp([[c]]), [a], [b], eps=eps, rho=xp(rho))
    xp.same_plan(solution.plan, mass[:, None, None])
    xp.close(solution.value, eps * a * b + rho * (a + b) - (eps + 2 * rho) * mass, 100 * xp.tol)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_rho_is_fast_and_balanced(dtype):
    cost, a, b = problem(2, 150, 140)
    balanced = otxp.sinkhorn(cost.astype(dtype), a, b, eps=0.003)
    for rho in (1e3, 1e6):
        solution = otxp.sinkhorn(cost.astype(dtype), a, b, eps=0.003, rho=rho)
        assert solution.n_iter < 1.5 * balanced.n_iter
        assert np.abs(solution.plan - balanced.plan).sum() < 2e-3
        assert otxp.sinkhorn(cost.astype(dtype), a, 2 * b, eps=0.003, rho=rho).converged


def test_far_and_stranded_points_keep_their_mass(xp):
    cost, a, b = problem(3)
    cost[:, 2] += 300
    cost[0] = cost[:, 1] = INF
    near = np.where(np.isinf(cost), 300, cost)
    plan = entropic(near, a, b, 0.1, (0.5, 0.5))[0]
    solution = otxp.sinkhorn(xp(cost), a, b, eps=0.1, rho=(0.5, 0.5))
    xp.same_plan(solution.plan, plan)
    xp.close(solution.value, objective(plan, near, a, b, 0.1, (0.5, 0.5)))
    with pytest.raises(otxp.InfeasibleError):
        otxp.sinkhorn(xp(cost), a, b, eps=0.1, rho=(INF, 0.5))


def test_against_peers():
    ot = pytest.importorskip("ot")
    cost, a, b = problem(4)
    theirs = ot.solve(cost, a, 2 * b, reg=0.1, unbalanced=0.7, max_iter=5000, tol=1e-14)
    ours = otxp.sinkhorn(cost, a, 2 * b, eps=0.1, rho=0.7)
    assert_same_plan(ours.plan, theirs.plan, 1e-5)


@pytest.mark.filterwarnings("ignore:rho is so far below")
def test_the_plan_is_right_when_little_mass_moves():
    cost, a, b = problem(5)
    plan = entropic(cost + 2, a, b, 0.01, (0.05, 0.05))[0]
    ours = otxp.sinkhorn(cost + 2, a, b, eps=0.01, rho=0.05).plan
    assert plan.sum() < 1e-8
    assert_same_plan(ours, plan, 1e-5)


def test_a_large_rho_does_not_magnify_rounding():
    cost, a, b = problem(6)
    value = otxp.sinkhorn(np.float32(cost), a, b, eps=0.1, rho=1e7, iters=100).value
    assert value == pytest.approx(
        objective(entropic(cost, a, b, 0.1)[0], cost, a, b, 0.1), abs=1e-4
    )


@pytest.mark.parametrize("far", [1e5, 1e9])
def test_annealing_sends_no_mass_along_a_far_pair(far):
    cost = np.array([[0.0, 1.0, np.inf], [1.0, 0.2, np.inf], [np.inf, np.inf, far]])
    solution = otxp.sinkhorn(cost, eps=0.001, rho=1.0)
    third = np.full(2, 1 / 3)
    assert solution.n_iter < 200
    np.testing.assert_allclose(
        solution.plan[:2, :2], entropic(cost[:2, :2], third, third, 0.001, (1, 1))[0], atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:rho is so far below")
@pytest.mark.long_compile
def test_rho_with_zero_weights(xp):
    solution = otxp.sinkhorn(xp([[4, 0], [0, 4]]), [1, 0], [1, 0], eps=0.001, rho=0.02)
    xp.close(solution.value, 0.041, 1e-6)  # No mass moves, which costs 2 rho + eps.
    cost, weights = [[1000, 1001, 0], [1001, 1000, 0], [0, 0, 0]], [0.5, 0.5, 0]
    xp.close(otxp.sinkhorn(xp(cost), weights, weights, eps=0.1, rho=1).value, 2.1, 1e-5)


def test_a_row_whose_mass_underflows_still_has_a_destination(xp):
    solution = otxp.sinkhorn(otxp.PointCloud(xp([1, 51]), xp([1, 100])), eps=0.1, rho=1)
    xp.close(solution.project([1, 100]), [1, 100], 1e-3)


@pytest.mark.filterwarnings("ignore:rho is so far below")
@pytest.mark.long_compile
def test_a_stale_start_costs_little(xp):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 2))

    def solve(x, init=None):
        return otxp.sinkhorn(otxp.PointCloud(xp(x), xp(y)), eps=0.05, rho=0.1, init=init)

    cold, stale = solve(x), solve(x, solve(x + 5))
    xp.close(stale.value, 0.175893, 3e-5)
    assert xp.numpy(stale.n_iter) <= 30 + 2 * xp.numpy(cold.n_iter)


def test_rho_far_below_eps(xp):
    rng = np.random.default_rng(0)
    cost = cdist(rng.normal(size=(300, 30)), rng.normal(size=(50, 30)), "sqeuclidean")
    solution = otxp.sinkhorn(xp(cost), eps=10, rho=0.001)
    a, b = np.full(300, 1 / 300), np.full(50, 1 / 50)
    xp.same_plan(solution.plan, entropic(cost, a, b, 10, (0.001, 0.001))[0])
    assert xp.numpy(solution.n_iter) < (70 if xp.on_gpu else 10)  # There one launch takes 64.


@pytest.mark.long_compile
def test_a_held_side_keeps_its_digits_beside_one_far_point(xp):
    cost, a, b = np.array([[0.3, -1, 2e5], [0.1, 0.5, 2e5]]), [0.6, 0.4], [0.3, 0.4, 0.3]
    solution = otxp.sinkhorn(xp(cost), a, b, eps=0.5, rho=(0.1, np.inf), warn=False)
    g = entropic(cost - [0, 0, 2e5], np.array(a), np.array(b), 0.5, (0.1, np.inf))[2]
    np.testing.assert_allclose(xp.numpy(solution.g)[:2], g[:2], atol=5e-3)
