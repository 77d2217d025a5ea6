"""Build the cost on a grid, and fit its passes to the axes and to eps."""

import math
from collections.abc import Sequence

import numpy as np

from .._arrays import Array, Host, library, replace, tree_map
from .pooling import BLUR, FEWEST_CELLS, Pooling, coarse_axis
from .separable import CACHED_ENTRIES, UNKNOWN, Line, Separable, block_size, span
from .squares import LOW_DIMENSION, centre_of, sqeuclidean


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
    count = points.shape[-2]
    long_line = count**2 > CACHED_ENTRIES and any(x.shape[-1] == count for x in axes)
    kind = Line if long_line and len(axes) <= LOW_DIMENSION else Separable
    return kind(points, points, centre, sqeuclidean, False, axes, sizes, a > 0, b > 0)


def tuned(cost: Separable, axes: Sequence[Host], eps: float) -> Separable:
    """``cost`` made faster for these axes, and for this eps or a larger one."""
    if isinstance(cost, Line):
        return cost
    return _tuned(cost, axes, math.sqrt(span(cost.centre) * eps))


def _tuned(cost: Separable, axes: Sequence[Host], longest: float) -> Separable:
    cost = replace(cost, sizes=tuple(block_size(axis, longest) for axis in axes))
    if cost.shape[0] < FEWEST_CELLS:
        return cost
    axes, shares = zip(*map(coarse_axis, axes), strict=True)
    gaps = [np.abs(np.diff(x)).max() for x, s in zip(axes, shares, strict=True) if s is not None]
    if not gaps:
        return cost
    like = cost.centre
    lib, batch = library(like), like.shape[:-2]

    def batched(x: Host) -> Array:
        return lib.xp.broadcast_to(lib.from_numpy(x, like, like.dtype), (*batch, *x.shape))

    everywhere = batched(np.ones(math.prod(map(len, axes))))
    on_device = tuple(lib.from_numpy(x - x[0], like, like.dtype) for x in axes)
    coarse = _tuned(lib.compiled(on_grid, on_device, everywhere, everywhere), axes, longest)
    least_eps = batched(np.array([(BLUR * max(gaps)) ** 2]))
    return replace(cost, coarser=Pooling(coarse, least_eps, tree_map(batched, shares)))
