"""A short way through validation, for one small exact problem in plain NumPy arrays.

The general checks take several times as long as such a problem takes to solve. Each function here
accepts only input that they would accept as it is. It returns None for all else, valid or not, and
so has no errors of its own.
"""

from typing import TypeGuard

import numpy as np

from .._backend import Host, ulp
from .._core.checksum import is_copied
from .._core.marginal import Fixed
from .._core.problem import Problem
from .._costs.dense import Dense
from .._distances.wasserstein import small_squares
from .members import Side, Support
from .points import Points
from .weights import SAME_MASS

# With more differences of coordinates than this, the general way to the costs is as fast.
MOST_DIFFERENCES = 2**16
# The same for the number of points on a line.
MOST_ON_A_LINE = 2**12
# Points whose squares add up to less than this have finite distances in float32.
LARGEST_SQUARES = 1e37
# A total weight between this and its inverse is far from overflow and underflow in float32.
LARGEST_MASS = 1e18


def plain_problem(
    cost: object, a: object, b: object
) -> tuple[Problem, Host, Support | None] | None:
    """What `check_problem` makes of a balanced problem, its unrounded costs, and `Support.of`."""
    support = None
    if (precise := plain_matrix(cost)) is not None:
        assert isinstance(cost, Points)
        support = Support(_side(cost.x), _side(cost._second), cost.metric)
        dtype = np.asarray(cost.x).dtype
    # `argmin` finds a NaN too, and has less overhead than `min`.
    elif _is_plain(cost) and cost.ndim == 2 and is_copied(cost.shape):
        precise = np.array(cost) if cost.item(cost.argmin()) > -np.inf else None
        dtype = cost.dtype
    if precise is None:
        return None
    (n, m), matrix = precise.shape, precise.astype(dtype, copy=False)
    a = np.full(n, 1 / n, dtype) if a is None else a
    b = np.full(m, 1 / m, dtype) if b is None else b
    if not (_are_weights(a, n, matrix) and _are_weights(b, m, matrix)):
        return None
    source, b = Fixed.of(a.astype(dtype)), b.astype(dtype, copy=False)
    mass, other = source.mass[0], np.add.reduce(b)
    if not abs(mass - other) < min((n + m) * ulp(matrix), SAME_MASS) * mass:
        return None
    return Problem(Dense(matrix), source, Fixed.of(b * (mass / other))), precise, support


def plain_matrix(cost: object) -> Host | None:
    """The costs of a `PointCloud` under the Euclidean metric or its square.

    They are in float64, which takes less time than to judge whether float32 would do.
    """
    if not isinstance(cost, Points) or cost.stream:
        return None
    if cost.metric not in ("sqeuclidean", "euclidean"):
        return None
    if (points := _plain_points(cost.x, cost._second)) is None:
        return None
    x, y = points
    if x.size * len(y) > MOST_DIFFERENCES:
        return None
    x, y = x.astype(np.float64, copy=False), y.astype(np.float64, copy=False)
    if cost.metric == "euclidean" and x.shape[1] == 1:  # A square could underflow.
        return np.asarray(np.abs(x - y.T))
    squares = small_squares(x, y)
    return squares if cost.metric == "sqeuclidean" else np.sqrt(squares)


def plain_clouds(
    x: object, y: object, a: object, b: object
) -> tuple[Host, Host, Host | None, Host | None] | None:
    """The points as rows, and weights of mass 1 in float64, or None where they are uniform."""
    if (points := _plain_points(x, y)) is None:
        return None
    (n, d), m = points[0].shape, len(points[1])
    if n + m > MOST_ON_A_LINE if d == 1 else n * m * d > MOST_DIFFERENCES:
        return None
    shares: list[Host | None] = [None, None]
    for side, (weights, rows) in enumerate(zip((a, b), points, strict=True)):
        if weights is not None:
            if not _are_weights(weights, len(rows), rows):
                return None
            if not 1 / LARGEST_MASS < (mass := np.add.reduce(weights, dtype=float)) < LARGEST_MASS:
                return None
            shares[side] = weights / mass
    return *points, shares[0], shares[1]


def _plain_points(x: object, y: object) -> tuple[Host, Host] | None:
    if not (_is_plain(x) and _is_plain(y) and x.dtype == y.dtype):
        return None
    if x.ndim == y.ndim == 1:
        x, y = x[:, None], y[:, None]
    if not (x.ndim == y.ndim == 2 and x.shape[1] == y.shape[1]):
        return None
    if max(x.size, y.size) > MOST_DIFFERENCES:  # The next test would be a pass for nothing.
        return None
    return (x, y) if np.vdot(x, x) + np.vdot(y, y) < LARGEST_SQUARES else None


def _side(points: object) -> Side:
    copy = np.array(points)
    return Side(copy.reshape(len(copy), -1), None, copy.ndim == 1)


def _are_weights(x: object, size: int, like: Host) -> TypeGuard[Host]:
    """Weights with fewer digits than ``like`` need the wider margins of the general checks."""
    return (
        _is_plain(x) and x.shape == (size,) and x.itemsize >= like.itemsize and x[x.argmin()] >= 0
    )


def _is_plain(x: object) -> TypeGuard[Host]:
    return type(x) is np.ndarray and x.size > 0 and x.dtype.char in "df" and x.dtype.isnative
