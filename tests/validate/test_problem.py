"""Bad values, bad types and problems too large for memory are refused, with the cause named."""

import numpy as np
import pytest
import scipy.sparse
from reference import S

import otxp

NAN = np.nan


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cost": [0, 1]}, r"cost has shape \(2,\)"),
        ({"cost": np.zeros((0, 3))}, r"cost has shape \(0, 3\)"),
        ({"cost": [[0, 1], [NAN, 0]]}, r"cost\[1, 0\] is nan"),
        ({"cost": [[0, -np.inf], [1, 0]]}, r"cost\[0, 1\] is -inf"),
        ({"a": [0.2, 0.3, 0.5]}, r"a has shape \(3,\), but the cost has 2 rows"),
        ({"a": np.ones((5, 2)), "cost": np.ones((3, 2))}, r"pass otxp.PointCloud\(x, y\)"),
        ({"b": [1.5, -0.5]}, r"b\[1\] is -0.5"),
        ({"a": [[0.5, 0.5], [NAN, 1]]}, r"a\[1, 0\] is nan"),
        ({"a": [0, 0]}, "a sums to 0"),
        ({"a": [0.5, 0.5], "b": [0.5, 0.6]}, r"a sums to 1.0 but b sums to 1.1\. .*rho"),
        ({"a": np.full((3, 2), 0.5), "eps": [1, 2]}, "batch axes do not broadcast"),
        ({"eps": 0}, "eps is 0.0.*emd"),
        ({"eps": [1, NAN]}, r"eps\[1\] is nan"),
        ({"rho": -1}, "rho is -1"),
        ({"rho": (1, 2, 3)}, "rho is a tuple of 3"),
        ({"tol": 0}, "tol is 0"),
        ({"max_iter": 0}, "max_iter is 0"),
        ({"iters": 0}, "iters is 0"),
        ({"init": ([0, 0, 0], [0, 0])}, r"init's f has shape \(3,\)"),
        ({"init": ([0, 0], [0, NAN])}, r"init's g\[1\]"),
    ],
)
def test_bad_values(xp64, arguments, message):
    arguments = {"eps": 1} | arguments
    with pytest.raises(ValueError, match=message):
        otxp.sinkhorn(xp64(arguments.pop("cost", S)), **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cost": None}, "cost is None"),
        ({"cost": "S"}, "cost must be a dense array"),
        ({"cost": [[0, 1], [1]]}, "cost must be an array"),
        ({"cost": S + 0j}, "complex"),
        ({"a": scipy.sparse.csr_array(S)}, "dense"),
        ({"cost": np.ma.masked_equal(S, 1)}, "masked"),
        ({"iters": 2.5}, "iters is 2.5"),
        ({"tol": "small"}, "tol is 'small'"),
        ({"init": S}, "init is a ndarray"),
        ({"rho": (1, None)}, "inf"),
    ],
)
def test_bad_types(arguments, message):
    with pytest.raises(TypeError, match=message):
        otxp.sinkhorn(**{"cost": S} | arguments)


def test_nan_is_found_in_a_large_cost(xp):
    """XLA's minimum finds it only in a small one."""
    cost = np.random.default_rng(0).random((123, 116))
    cost[3, 4] = np.nan
    with pytest.raises(ValueError, match=r"cost\[3, 4\] is nan"):
        otxp.sinkhorn(xp(cost))


def test_too_large_is_refused_at_once():
    points = np.zeros((10**6, 1))
    with pytest.raises(MemoryError, match=r"\(1000000, 1000000\).*streamed"):
        otxp.sinkhorn(otxp.PointCloud(points, points, stream=False))
    with pytest.raises(MemoryError, match="GB"):
        otxp.sinkhorn(np.broadcast_to(1.0, (10**6, 10**6)))


@pytest.mark.parametrize("operator", [otxp.soft_rank, otxp.soft_sort])
def test_a_quadrature_that_cannot_fit_is_refused_at_once(xp, operator, monkeypatch):
    x = xp(np.arange(100_000))
    monkeypatch.setattr(type(otxp._backend.library(x)), "memory", lambda *_: 8e9)
    with pytest.raises(MemoryError, match=r"nodes needs about [\d.]+ GB.*eps=0"):
        operator(x, eps=1e-8)
