"""`certify`: its bounds hold the exact value, and are tight where they can be."""

import numpy as np
import pytest
from reference import S, histogram, problem
from scipy.optimize import linear_sum_assignment

import otxp


@pytest.mark.parametrize("options", [{}, {"iters": 1}, {"max_iter": 2, "warn": False}], ids=str)
def test_the_lp_lies_between_the_bounds(xp, options):
    rng = np.random.default_rng(0)
    cost = rng.normal(size=(12, 6, 9)).astype(xp.dtype)
    a, b = histogram(rng, 12, 6), histogram(rng, 9) * [1, 1, 0, 1, 1, 1, 1, 1, 1]
    b, eps = b / b.sum(), np.geomspace(1e-4, 3, 12)
    exact = otxp.emd(cost.astype(float), a, b, method="lp").value
    bounds = otxp.certify(otxp.sinkhorn(xp(cost), a, b, eps=eps, **options))
    assert (xp.numpy(bounds.lower) <= exact).all()
    assert (exact <= xp.numpy(bounds.upper)).all()


def test_the_interval_and_the_linear_value_close_on_the_lp():
    cost, a, b = problem(1, 20, 25)
    exact, eps = otxp.emd(cost, a, b, method="lp").value, np.array([1e-1, 1e-2, 1e-3, 1e-4, 1e-5])
    solution = otxp.sinkhorn(cost, a, b, eps=eps, tol=1e-9)
    gap = otxp.certify(solution).gap
    assert (np.diff(gap) < 0).all()
    assert (gap < eps * np.log(25)).all()
    assert (np.abs(solution.value_linear - exact) < eps * np.log(25)).all()


def test_forbidden_pairs_never_give_nan(xp):
    cost = xp([[0, 1, np.inf], [1, 0, np.inf], [3, np.inf, 2]])
    bounds = otxp.certify(otxp.sinkhorn(cost, eps=1, iters=1))
    assert 0 < xp.numpy(bounds.lower) <= 2 / 3 <= xp.numpy(bounds.upper)


def test_what_cannot_be_certified():
    with pytest.raises(ValueError, match="unbalanced"):
        otxp.certify(otxp.sinkhorn(S, rho=1.0))
    with pytest.raises(TypeError, match="ndarray"):
        otxp.certify(S)


def test_bounds_have_no_derivative(ad64):
    with pytest.raises(NotImplementedError, match="certificate"):
        ad64.grad(lambda cost: otxp.certify(otxp.sinkhorn(cost, eps=1)).lower, S)


def test_a_certificate_on_a_grid_allows_for_its_exponents():
    rng = np.random.default_rng(3)
    axes, a, b = np.sort(rng.random((3, 2))), np.eye(8)[2], rng.dirichlet(np.ones(8), 200)
    cells = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(8, 3)
    values = b @ ((cells - cells[2]) ** 2).sum(1)
    a, b = a.reshape(2, 2, 2), b.reshape(-1, 2, 2, 2)
    solution = otxp.sinkhorn(otxp.Grid(*axes), a, b, eps=1e-6, max_iter=3, warn=False)
    lower, upper = otxp.certify(solution)
    assert (lower <= values).all()
    assert (values <= upper).all()
    assert (upper <= values * (1 + 1e-6)).all()


@pytest.mark.parametrize("sentinel", [1e9, 1e30, np.inf])
def test_sentinels_that_can_be_avoided_leave_a_certificate_tight(sentinel):
    rng = np.random.default_rng(0)
    cost = np.where(rng.random((60, 50)) < 0.02, sentinel, rng.random((60, 50)))
    copies = np.repeat(np.repeat(np.minimum(cost, 1e3), 5, 0), 6, 1)
    value = copies[linear_sum_assignment(copies)].mean()
    lower, upper = otxp.certify(otxp.emd(cost))
    assert value - 1e-12 < lower <= value <= upper < value + 1e-12


def test_a_sentinel_that_no_rounding_can_reach_leaves_a_certificate_tight(xp):
    bounds = otxp.certify(otxp.emd(xp([[1, 1e30], [2, 3]]), xp([0.3, 0.7]), xp([0.6, 0.4])))
    for bound in bounds:
        xp.close(bound, 0.3 + 0.6 + 1.2, 2e-5)
