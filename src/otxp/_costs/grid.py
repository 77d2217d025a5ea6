"""A cost given by a regular grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Array, in_parts, library, peek, register_records, tree_map
from .._storage.format import Stored
from .pooling import BLUR, FEWEST_CELLS, Pooling, coarse_axis
from .separable import CACHED_ENTRIES, UNKNOWN, Line, Separable, block_size, span
from .squares import LOW_DIMENSION, centre_of, sqeuclidean


class Grid(Stored):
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
    """The cost for checked axes (..., n_k) and flat weights (..., N)."""
    lib = library(a)
    xp, batch = lib.xp, a.shape[:-1]
    cells = xp.meshgrid(*(lib.arange(x.shape[-1], a) for x in axes), indexing="ij")
    columns = (xp.take(x, xp.reshape(i, (-1,)), axis=-1) for x, i in zip(axes, cells, strict=True))
    points = xp.stack(xp.broadcast_arrays(*columns), axis=-1)
    points = xp.broadcast_to(points, (*batch, *points.shape[-2:]))
    centre = centre_of(points, b)
    axes = tuple(xp.broadcast_to(lib.snapshot(x), (*batch, x.shape[-1])) for x in axes)
    sizes = (UNKNOWN,) * len(axes)  # Right for any eps; `tuned` finds faster ones.
    cells = points.shape[-2]
    long_line = cells**2 > CACHED_ENTRIES and any(x.shape[-1] == cells for x in axes)
    kind = Line if long_line and len(axes) <= LOW_DIMENSION else Separable
    return kind(points, points, centre, sqeuclidean, False, axes, sizes, a > 0, b > 0)


def tuned(cost: Separable, grid: Grid, eps: Any) -> Separable:
    """``cost`` made faster by what is known of its axes and of eps."""
    if isinstance(cost, Line):
        return cost
    eps, axes = peek(eps), [peek(axis) for axis in grid.axes]
    if eps is None or eps.size == 0 or any(x is None or x.ndim > 1 for x in axes):
        return cost
    return _tuned(cost, [_from_first(x) for x in axes], math.sqrt(span(cost.centre) * eps.min()))


def _from_first(axis: Any) -> Any:
    high, low = in_parts(axis, axis)
    return (high - high[0]) + (low - low[0])


def _tuned(cost: Separable, axes: Sequence[Any], longest: float) -> Separable:
    cost = cost.replace(sizes=tuple(block_size(axis, longest) for axis in axes))
    if cost.shape[0] < FEWEST_CELLS:
        return cost
    axes, shares = zip(*map(coarse_axis, axes), strict=True)
    gaps = [np.abs(np.diff(x)).max() for x, s in zip(axes, shares, strict=True) if s is not None]
    if not gaps:
        return cost
    like = cost.centre
    lib, batch = library(like), like.shape[:-2]

    def batched(x: Any) -> Array:
        return lib.xp.broadcast_to(lib.from_numpy(x, like, like.dtype), (*batch, *x.shape))

    everywhere = batched(np.ones(math.prod(map(len, axes))))
    on_device = tuple(lib.from_numpy(x - x[0], like, like.dtype) for x in axes)
    coarse = _tuned(lib.compiled(on_grid, on_device, everywhere, everywhere), axes, longest)
    least_eps = batched(np.array([(BLUR * max(gaps)) ** 2]))
    return cost.replace(coarser=Pooling(coarse, tree_map(batched, shares), least_eps))
