"""The exact barycenter, against closed forms and the dual of its linear program."""

import numpy as np
import pytest
from soak.references.barycenter import least_mean_cost, mean_cost

import otxp

T = np.arange(7.0)
COST = (T[:, None] - T) ** 2
SHIFTED = np.array([[1, 3, 0, 0, 0, 0, 0], [0, 0, 0, 0, 2, 6, 0]])
HALFWAY = np.array([0, 0, 1, 3, 0, 0, 0]) / 4


@pytest.mark.long_compile
def test_a_padded_batch_of_shifts(xp):
    measures, weights = xp(np.vstack([SHIFTED, np.nan * T])), [[1, 1, 0], [1, 3, 0]]
    for cost in xp(COST), otxp.Grid(xp(T)), otxp.PointCloud(xp(T), xp(T), stream=True):
        found = otxp.barycenter(cost, measures, weights=weights, eps=0)
        xp.close(found, [HALFWAY, np.roll(HALFWAY, 1)], 1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_any_cost_against_the_dual(seed):
    rng = np.random.default_rng(seed)
    cost, weights = rng.random((9, 9)), rng.dirichlet(np.ones(4))
    measures = rng.dirichlet(np.full(9, 0.2), 4)
    found = otxp.barycenter(cost, measures, weights=weights, eps=0)
    value = mean_cost(cost, measures, weights, found)
    assert value == pytest.approx(least_mean_cost(cost, measures, weights), abs=1e-8)


SCALED = {
    "tiny": 1e-200 * COST,
    "huge": 1e306 * COST,
    "offsets": COST + 1e12 * (T[:, None] - 1),
    "sentinel": np.where(COST > 9, 1e18, COST),
    "forbidden": np.where(COST > 9, np.inf, COST),
}


@pytest.mark.parametrize("name", SCALED)
def test_the_scale_of_the_costs_does_not_matter(name):
    np.testing.assert_allclose(otxp.barycenter(SCALED[name], SHIFTED, eps=0), HALFWAY, atol=1e-9)


def test_costs_far_above_the_typical_one():
    """The typical cost is that to a twin cell, so all others are capped at first."""
    t = np.concatenate([T, T + 1e-9, T + 2e-9])
    found = otxp.barycenter((t[:, None] - t) ** 2, np.pad(SHIFTED, ((0, 0), (0, 14))), eps=0)
    np.testing.assert_allclose(found.reshape(3, 7).sum(0), HALFWAY, atol=1e-9)


def test_a_sentinel_that_is_paid_hides_no_other_cost():
    cost = np.pad(COST, (0, 1), constant_values=1e30)
    cost[7, 7] = 0
    measures = np.column_stack([SHIFTED / SHIFTED.sum(1, keepdims=True), [0, 0]])
    measures = np.vstack([measures, np.eye(8)[7]])
    found = otxp.barycenter(cost, measures, weights=[2, 2, 1], eps=0)
    np.testing.assert_allclose(found[:7], HALFWAY, atol=1e-9)


def test_what_is_refused():
    t = np.arange(32.0)
    with pytest.raises(ValueError, match="at most 1024 cells"):
        otxp.barycenter(
            otxp.Grid(np.arange(1000), np.arange(1000)), np.ones((2, 1000, 1000)), eps=0
        )
    with pytest.raises(ValueError, match="2048 entries"):
        otxp.barycenter(otxp.Grid(t, t), np.ones((2, 32, 32)), eps=0)
    with pytest.raises(otxp.InfeasibleError, match="No barycenter"):
        otxp.barycenter(np.where(COST > 1, np.inf, COST), SHIFTED, eps=0)
    with pytest.raises(ValueError, match="iters needs a positive eps"):
        otxp.barycenter(COST, SHIFTED, eps=0, iters=3)
    with pytest.raises(ValueError, match="the plain number 0"):
        otxp.barycenter(COST, SHIFTED, eps=[0, 1])


def test_sparse_images_count_only_their_entries():
    t, dots = np.arange(32.0), np.zeros((2, 32, 32))
    dots[0, 2, 4] = dots[1, 30, 10] = 1
    assert otxp.barycenter(otxp.Grid(t, t), dots, eps=0)[16, 7] == pytest.approx(1)


def test_a_derivative_is_refused(ad64):
    with pytest.raises(NotImplementedError, match="exact barycenter"):
        ad64.grad(lambda x: otxp.barycenter(COST, x, eps=0)[2], SHIFTED)


def test_a_traced_batch_marks_its_bad_problems(on_jax):
    import jax

    costs = np.stack([COST, np.where(COST > 1, np.inf, COST), np.nan * COST])
    solve = jax.jit(jax.vmap(lambda cost: otxp.barycenter(cost, SHIFTED, eps=0)))
    found = on_jax.numpy(solve(on_jax(costs)))
    np.testing.assert_allclose(found, [HALFWAY, np.nan * T, np.nan * T], atol=1e-9)
