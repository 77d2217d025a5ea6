import numpy as np
import pytest
from reference import S, histogram, problem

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
