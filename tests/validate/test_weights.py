"""Two total masses may differ by rounding, and by no more."""

import numpy as np
import pytest

import otxp


@pytest.mark.parametrize("dtype", [np.int32, None], ids=["integers", "whole floats"])
def test_unequal_counts_are_refused(xp, dtype):
    a, b = np.full((2, 1000), 100)
    b[:10] += 1
    with pytest.raises(ValueError, match=r"a sums to 100000\.0 but b sums to 100010\.0"):
        otxp.sinkhorn(xp(np.ones((1000, 1000))), xp(a, dtype), xp(b, dtype))


def test_the_dtype_of_the_cost_does_not_excuse_unequal_masses(xp):
    a = np.full(1000, 1e-3)
    with pytest.raises(ValueError, match=r"a sums to 1\.0001 but b sums to 1\.0\b"):
        otxp.emd(xp(np.ones((1000, 1000))), a * 1.0001)


def test_weights_of_six_decimals_pass_in_float32():
    a = np.full(1000, 1e-3)
    a[:30] += 1e-6
    solution = otxp.sinkhorn(np.ones((1000, 5), np.float32), a)
    assert solution.marginal_b.sum() == pytest.approx(1.00003, abs=1e-5)


def test_weights_normalised_by_a_long_float32_sum_still_pass():
    a = np.full(20_000, 0.1, np.float32)
    a /= np.cumsum(a)[-1]
    assert abs(a.sum(dtype=float) - 1) > 1e-4
    assert otxp.sinkhorn(np.ones((20_000, 2), np.float32), a).converged


def test_masses_may_differ_by_rounding():
    a = np.full(10, 0.1, np.float32)
    solution = otxp.sinkhorn(np.ones((10, 2)), a, [0.5, 0.5], tol=1e-12)
    assert solution.marginal_b.sum() == pytest.approx(a.sum(dtype=float), abs=1e-14)


def test_many_terms_do_not_excuse_any_difference():
    a = np.full(50_000, 1.002 / 50_000, np.float32)
    with pytest.raises(ValueError, match=r"a sums to 1\.002"):
        otxp.sinkhorn(np.ones((50_000, 2), np.float32), a)


def test_a_mass_too_small_to_divide_by_is_refused():
    with pytest.raises(ValueError, match="at least 1e-30 of the weights' totals"):
        otxp.sinkhorn(np.ones((2, 2), np.float32), [100, 100], [100, 100], mass=1e-37)
