"""NumPy's faster ways for some shapes give what its plain functions give."""

import numpy as np
import pytest

from otxp._backend import library


@pytest.mark.parametrize("shape", [(300, 5), (3, 300, 20), (40, 10, 100), (5, 5)])
@pytest.mark.parametrize("transposed", [False, True])
def test_extremes_of_rows(shape, transposed):
    x = np.random.default_rng(0).normal(size=shape)
    x[..., 0, 1], x[..., 1, 2], x[..., 2, :] = np.nan, -np.inf, np.inf
    x = x.mT if transposed else x
    np.testing.assert_array_equal(library(x).least(x), x.min(-1, keepdims=True), strict=True)
    np.testing.assert_array_equal(library(x).largest(x), x.max(-1, keepdims=True), strict=True)
