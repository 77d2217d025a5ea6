"""A minimum by scattering is exact, though CuPy's own rounds float64 to float32."""

import numpy as np
import pytest

import otxp
from otxp._backend import library
from otxp._backend.floats import as_keys, from_keys


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_keys_have_the_order_of_their_floats(dtype):
    kind, tenth = np.finfo(dtype), np.array(0.1, dtype)
    sizes = np.array(
        [0, kind.smallest_subnormal, tenth, np.nextafter(tenth, 1), kind.max, np.inf], dtype
    )
    rising = np.concatenate([np.array([np.copysign(np.nan, -1)], dtype), -sizes[::-1], sizes])
    keys = as_keys(rising)
    assert (keys[1:] > keys[:-1]).all()
    assert from_keys(keys).tobytes() == rising.tobytes()


def test_a_scattered_minimum_keeps_every_digit(xp):
    values = np.array([0.7, 0.1, -0.1, -0.7, 0.1 + 1e-12, np.nan, 1], xp.dtype)
    index = xp([0, 0, 1, 1, 0, 3, 3], "int32" if xp.library == "jax" else "int64")
    with np.errstate(invalid="ignore"):
        least = library(index).scatter_min(index, xp(values), 4, np.inf)
    np.testing.assert_array_equal(xp.numpy(least), [values[1], values[3], np.inf, np.nan])


def test_a_sparse_certificate_brackets_the_value(xp):
    if xp.library == "jax":
        pytest.skip("JAX compiles for seconds, and its minimum is tested above")
    rows, columns = (xp(index, "int64") for index in ([0, 0, 1, 1], [0, 1, 0, 1]))
    cost = otxp.Sparse(rows, columns, xp([0.1, 0.7, 0.7, 0.1]), shape=(2, 2))
    bounds = otxp.certify(otxp.sinkhorn(cost, eps=0.01))
    assert 0.099 < xp.numpy(bounds.lower) <= xp.dtype.type(0.1) <= xp.numpy(bounds.upper)
