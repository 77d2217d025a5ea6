"""A cost given by a regular grid."""

from typing import Any

from .._arrays import Array, Record, library, peek, register_records
from .base import reach
from .metrics import sqeuclidean
from .separable import Separable, block_size


class Grid(Record):
    """The squared Euclidean cost between the cells of a grid, for images and volumes.

    Weights, potentials and `Solution.apply` use the grid's own shape. A pass over N cells takes
    N times the sum of the axes' lengths, and no N x N matrix is formed unless `Solution.plan` is
    asked for, which is in C order.

    Parameters
    ----------
    *axes : one-dimensional arrays
        The coordinates of the cells along each dimension. They need not be evenly spaced.

    Examples
    --------
    >>> import numpy as np, otxp
    >>> a, b = np.zeros((2, 4, 5))
    >>> a[0, 0] = b[3, 4] = 1
    >>> grid = otxp.Grid(np.arange(4.0), np.arange(5.0))
    >>> round(float(otxp.sinkhorn(grid, a, b, eps=0.1).value_linear), 6)
    25.0
    """

    axes: tuple[Any, ...]

    def __init__(self, *axes: Any) -> None:
        if not axes:
            raise ValueError("Grid has no axes. Pass one vector of coordinates for each dimension.")
        register_records()
        vars(self).update(axes=axes)

    def __repr__(self) -> str:
        return f"Grid({len(self.axes)} axes)"


def on_grid(axes: tuple[Array, ...], a: Array, b: Array) -> Separable:
    """The cost for checked axes (n_k,) and flat weights (..., N)."""
    lib = library(a)
    xp, batch = lib.xp, a.shape[:-1]
    points = xp.stack([xp.reshape(x, (-1,)) for x in xp.meshgrid(*axes, indexing="ij")], axis=-1)
    points = xp.broadcast_to(points, (*batch, *points.shape))
    centre = lib.constant(lib.vecmat(b / lib.total(b), points))[..., None, :]
    axes = tuple(xp.broadcast_to(lib.snapshot(x), (*batch, x.shape[0])) for x in axes)
    sizes = (1,) * len(axes)  # Right for any eps; `tuned` finds faster ones.
    return Separable(points, points, centre, sqeuclidean, False, axes, sizes, a > 0, b > 0)


def tuned(cost: Separable, grid: Grid, eps: Any) -> Separable:
    """``cost`` with the largest blocks that are safe down to ``eps``, if the values are known."""
    lib = library(cost.x)
    eps, axes = peek(eps), [peek(axis) for axis in grid.axes]
    if eps is None or eps.size == 0:
        return cost
    span = 2 * reach(lib.xp.astype(cost.centre, lib.floats(cost.x)[1]))
    sizes = (
        1 if x is None or x.ndim > 1 else block_size(x.astype(float), eps.min(), span) for x in axes
    )
    return cost.replace(sizes=tuple(sizes))
