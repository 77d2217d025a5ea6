"""The scale of a cost. tests/sinkhorn/test_default_eps.py has the cases that users meet most."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import otxp

RNG = np.random.default_rng(0)
UNIFORM, MASK = RNG.random((2, 60, 60))
# The difference of four uniform costs has the variance 4 / 12. The scale is the root of half that.
EPS = 0.05 * (1 / 6) ** 0.5


def default_eps(*problem, **options):
    return otxp.sinkhorn(*problem, iters=1, **options).eps


def test_a_minority_of_large_and_varied_costs_does_not_count():
    cost = np.where(MASK < 0.3, 100 + 3000 * MASK, UNIFORM)
    assert default_eps(cost) == pytest.approx(EPS, rel=0.25)


@pytest.mark.parametrize("heavy", [0.9, 0.999])
def test_one_point_with_nearly_all_the_weight_does_not_hide_the_sentinels(heavy):
    a = np.append(heavy, np.full(59, (1 - heavy) / 59))
    assert EPS / 2 < default_eps(np.where(MASK < 0.1, 1e6, UNIFORM), a, a) < 2 * EPS


@pytest.mark.parametrize("mass", [0.6, 0.05])
def test_far_points_count_less_if_they_need_not_move(mass):
    x, y = np.random.default_rng(0).normal(size=(2, 100, 2))
    x[:30] *= 6
    y[:30] *= 6
    cost = cdist(x, y, "sqeuclidean")
    assert 0 < default_eps(cost, mass=mass) < default_eps(cost) / 2
