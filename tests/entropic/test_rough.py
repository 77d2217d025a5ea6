"""Steps in float32 leave no trace in a float64 result, whatever float32 makes of the problem."""

import numpy as np
import pytest
from reference import entropic, histogram, marginal_error
from scipy.spatial.distance import cdist

import otxp
from otxp._entropic.rough import first_stages
from otxp._kernels import catalogue, gate, narrow  # noqa: F401

RNG, EPS = np.random.default_rng(0), 0.01
COST = cdist(RNG.random((60, 2)), 2 * RNG.random((50, 2)), "sqeuclidean") * 3
A, B = histogram(RNG, 60), histogram(RNG, 50)
PLAN = entropic(COST, A, B, EPS)[0]


@pytest.fixture(autouse=True)
def resumed(monkeypatch):
    """Take small problems for large ones, and list the runs that go on from float32."""
    runs = []

    def watched(task, run, **options):
        further = narrow.in_float32(task, run, **options)
        runs.extend([further] * (further is not run))
        return further

    monkeypatch.setenv("OTXP_KERNELS", "all")
    monkeypatch.setattr("otxp._entropic.thin.TILES", 0)
    monkeypatch.setitem(gate.TWINS, first_stages, gate.TWINS[first_stages]._replace(kernel=watched))
    return runs


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-12])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_error_is_that_of_the_float64_plan(resumed, tol, transposed):
    cost, a, b, plan = (COST.T, B, A, PLAN.T) if transposed else (COST, A, B, PLAN)
    solution = otxp.sinkhorn(np.stack([cost, cost + 1]), a, b, eps=EPS, tol=tol)
    assert resumed
    assert solution.plan.dtype == np.float64
    np.testing.assert_allclose(marginal_error(solution.plan, a, b), solution.error, atol=1e-14)
    assert np.abs(solution.plan - plan).sum() < 100 * tol + 1e-9


@pytest.mark.parametrize(
    ("scale", "offset"), [(1e60, 0), (1e-60, 0), (1, 1e7), (1, 1e7 * A[:, None])]
)
def test_what_float32_cannot_hold_is_solved_without_it(resumed, scale, offset):
    solution = otxp.sinkhorn(scale * COST + offset, A, B, eps=scale * EPS)
    assert not resumed
    assert np.abs(solution.plan - PLAN).sum() < 1e-4


def test_a_mass_that_float32_cannot_hold_changes_nothing(resumed):
    solution = otxp.sinkhorn(COST, 1e-60 * A, 1e-60 * B, eps=EPS)
    assert resumed
    assert np.abs(solution.plan / 1e-60 - PLAN).sum() < 1e-4


@pytest.mark.parametrize("weight", [0, 1e-12])
def test_a_light_column_gets_its_potential(weight):
    b = np.r_[weight, B[1:] / B[1:].sum() * (1 - weight)]
    g, expected = otxp.sinkhorn(COST, A, b, eps=EPS, tol=1e-10).g, entropic(COST, A, b, EPS)[2]
    np.testing.assert_allclose(g - g[-1], expected - expected[-1], atol=1e-6)


@pytest.mark.parametrize("huge", [1e30, 1e100])
def test_an_empty_column_may_cost_anything(huge):
    solution = otxp.sinkhorn(np.c_[COST, np.full(60, huge)], A, np.r_[B, 0], eps=EPS)
    assert np.abs(solution.plan[:, :-1] - PLAN).sum() < 1e-4
