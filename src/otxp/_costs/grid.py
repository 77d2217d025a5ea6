"""Build the cost on a grid, and fit its passes to the axes and to eps."""

import functools
import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from .._arrays import Array, Host, Shape, library, replace
from .._core.cost import Cost
from .axis import UNKNOWN, block_size, span
from .pooling import BLUR, FEWEST_CELLS, SHORTEST_AXIS, Pooling, coarse_axis, interpolation
from .separable import CACHED_ENTRIES, Line, Separable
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


def layout_of(cost: Cost) -> Shape | None:
    """The shape in which users give and get vectors, if it is not flat."""
    return cost.layout if isinstance(cost, Separable) else None


def supported_on(cost: Cost, a: Array, b: Array) -> Cost:
    """The same cost for use with other weights. Only a grid records where they are positive."""
    if not isinstance(cost, Separable):
        return cost
    return replace(cost, row_support=a > 0, column_support=b > 0)


def pooling_for(axes: tuple[Array, ...]) -> Pooling:
    """A chain of coarser grids. Their shapes follow from those of the axes, which may be traced."""
    lib, batch = library(axes[0]), axes[0].shape[:-1]
    xp, axes = lib.xp, lib.constant(axes)
    coarse = tuple(map(coarse_axis, axes))
    pairs = list(zip(axes, coarse, strict=True))
    shares = tuple(None if x is few else interpolation(x, few) for x, few in pairs)
    gaps = [lib.largest(few[..., 1:] - few[..., :-1]) for x, few in pairs if x is not few]
    least_eps = (BLUR * functools.reduce(xp.maximum, gaps)) ** 2
    everywhere = lib.full((*batch, math.prod(x.shape[-1] for x in coarse)), 1.0, axes[0])
    small = on_grid(coarse, everywhere, everywhere)
    return Pooling(with_pooling(small), least_eps, shares, small.layout)


def with_pooling(cost: Separable) -> Separable:
    if cost.shape[0] < FEWEST_CELLS or max(cost.layout) < SHORTEST_AXIS or isinstance(cost, Line):
        return cost
    return replace(cost, coarser=library(cost.x).compiled(pooling_for, cost.axes))


def tuned(cost: Separable, axes: Sequence[Host], eps: float) -> Separable:
    """``cost`` with the largest blocks that suit these axes, at this eps or a larger one."""
    if isinstance(cost, Line):
        return cost
    longest = math.sqrt(span(cost.centre) * eps)
    cost = replace(cost, sizes=tuple(block_size(axis, longest) for axis in axes))
    if cost.coarser is None:
        return cost
    small = tuned(
        cast(Separable, cost.coarser.cost), [np.asarray(coarse_axis(x)) for x in axes], eps
    )
    return replace(cost, coarser=replace(cost.coarser, cost=small))
