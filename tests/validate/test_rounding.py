"""Input that misses a requirement only by its own rounding is accepted."""

import numpy as np
import pytest

import otxp


def test_a_cost_that_is_symmetric_but_for_rounding():
    cost = np.array([[1e-16, 0.3], [0.1 * 3, 0.0]])
    assert cost[0, 1] != cost[1, 0]
    assert otxp.sinkhorn_divergence(cost, [1, 0], [0, 1], eps=0.1) == pytest.approx(0.3)


def test_a_singular_covariance_that_was_computed_in_float32_and_scaled_in_float64():
    above_one = 1 + float(np.finfo(np.float32).eps)
    cov, mean = np.array([[1, above_one], [above_one, 1]]) / 3, np.zeros(2)
    distance = otxp.gaussian_transport(mean, cov, mean, 0 * cov).distance
    assert distance == pytest.approx(np.sqrt(np.trace(cov)), 1e-6)


def test_a_half_precision_covariance_that_is_asymmetric_by_one_rounding():
    cov, mean = np.float16([[1, 0.75], [0.75 + 2**-11, 1]]), np.zeros(2, np.float16)
    distance = otxp.gaussian_transport(mean, cov, mean, 0 * cov).distance
    assert distance == pytest.approx(np.sqrt(2), 1e-5)


def test_a_float32_variance_that_is_the_rounding_of_its_mean_cannot_be_stretched():
    mean = np.float32([0, 1000])
    source, target = (np.diag(np.float32([1, v])) for v in (np.spacing(mean[1]) ** 2, 1))
    assert not otxp.gaussian_transport(mean, source, mean, target).has_map
