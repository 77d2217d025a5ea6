"""The extremes of a cost, which exact solvers, certificates and proofs of infeasibility need."""

import functools
import math

from .._arrays import Array, library, namespace
from .cost import Cost


@functools.singledispatch
def may_forbid(cost: Cost) -> bool:
    """Whether an entry can be +inf."""
    return True


@functools.singledispatch
def entry_error(cost: Cost) -> float:
    """The share by which entries, if none is negative, may be off beyond a few ulps."""
    return 0.0


@functools.singledispatch
def partners(cost: Cost, g: Array) -> Array:
    """The column at which each row takes its `Cost.minima`, or -1 if all are forbidden."""
    return cost.map_rows(_partners, shared=(g[..., None, :],))[..., 0]


def _partners(block: Array, g: Array) -> Array:
    xp, reduced = namespace(block), block - g
    allowed = xp.min(reduced, axis=-1, keepdims=True) < math.inf
    return xp.where(allowed, xp.argmin(reduced, axis=-1, keepdims=True), -1)


@functools.singledispatch
def row_maxima(cost: Cost, b: Array) -> Array:
    """Each row's largest finite cost among the columns with weight, or -inf."""
    return cost.map_rows(_row_maxima, shared=(b[..., None, :],))[..., 0]


def _row_maxima(block: Array, b: Array) -> Array:
    lib = library(block)
    return lib.largest(lib.xp.where(lib.xp.isfinite(block) & (b > 0), block, -lib.xp.inf))


@functools.singledispatch
def magnitudes(cost: Cost, b: Array) -> Array:
    """For each row, (..., n, 2): a bound on its finite |costs|, and 1 if any is +inf.

    Only the columns with weight count.
    """
    return cost.map_rows(_magnitudes, shared=(b[..., None, :],))


def _magnitudes(block: Array, b: Array) -> Array:
    lib = library(block)
    xp = lib.xp
    block = xp.where(b > 0, xp.abs(block), 0.0)
    forbidden = block == xp.inf
    parts = xp.where(forbidden, 0.0, block), xp.astype(forbidden, block.dtype)
    return xp.concat([lib.largest(part) for part in parts], axis=-1)
