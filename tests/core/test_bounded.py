"""The water-filling of partial transport, beside costs that would magnify its rounding."""

import numpy as np
import pytest
import reference
from backends import assert_same_plan

import otxp

COST = np.random.default_rng(0).random((8, 7))


@pytest.mark.parametrize(
    ("dtype", "n", "k"),
    [(np.float32, 13, 11), (np.float32, 100, 99), (np.float64, 3000, 1700), (np.float64, 900, 500)],
)
def test_moving_k_of_n_equal_weights_leaves_nothing_for_the_outliers(dtype, n, k):
    cost = np.where(np.arange(n)[:, None] < k, 1, 1 / np.finfo(dtype).eps).astype(dtype)
    solution = otxp.sinkhorn(cost, eps=0.1, mass=k / n)
    assert not solution.plan[k:].any()
    assert solution.value_linear == pytest.approx(k / n, rel=1e-6)


def test_padding_that_would_fill_long_before_the_others_changes_nothing():
    """Its term in a cumulative sum is 0 times the exp of thousands."""
    cost, a = COST.copy(), np.append(0, np.full(7, 1 / 7))
    cost[:2] -= [[8], [30]]
    alone = otxp.sinkhorn(cost[1:], eps=0.01, mass=0.6).plan
    padded = otxp.sinkhorn(cost, a, eps=0.01, mass=0.6).plan
    assert_same_plan(padded, np.pad(alone, [(1, 0), (0, 0)]), 3e-6)


def test_a_cost_that_overflows_over_eps_leaves_the_gradient_for_eps_alone(on_torch):
    def loss(eps, last_row):
        cost = np.vstack([COST[:7], np.full(7, last_row)])
        return (otxp.sinkhorn(cost, eps=eps, mass=0.6, tol=1e-10).plan ** 2).sum()

    expected = reference.slope(lambda eps: loss(eps, np.inf), 0.01, 1.0, step=1e-5)
    on_torch.close(on_torch.grad(lambda eps: loss(eps, 1e306), 0.01)[0], expected, 1e-10 / 1e-5)
