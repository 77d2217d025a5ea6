"""Ranks and sorts as projections on a permutahedron, with their derivatives.

Given its blocks, a projection is linear in x. So `pool` finds blocks and values as constants, and
the terms that are added here are 0 and carry the derivatives of every order.
"""

import math

from .._arrays import Array, library
from .._input.squash import SPREADS
from .call import Call
from .pooling import Pooled, pool

# With a squash, the spacing is SOFTNESS x eps / n of the squashed range, so that eps means the same
# at every n. At the default eps, ranks are then about as far from hard ones as Sinkhorn's are.
SOFTNESS = 50.0
# The tangent of the logistic function crosses its range in this many deviations.
DEVIATIONS = 4.0


def rank(call: Call, descending: bool) -> Array:
    sample, spacing = call.sample, call.how.eps
    assert spacing is not None
    if call.squash:
        spacing = spacing * (SOFTNESS / sample.size)
    z = -sample.z if descending else sample.z
    return library(z).compiled(_ranks, z, spacing, _padding(call))


def sort(call: Call, descending: bool) -> Array:
    sample, eps, lib = call.sample, call.how.eps, library(call.sample.x)
    assert eps is not None
    spacing = 1 / eps
    if call.squash:
        spread = lib.compiled(SPREADS[call.squash], sample.x, sample.weights, sample.size)
        spacing = spread * (spacing * (DEVIATIONS / SOFTNESS) / sample.size)
        spacing = lib.at_most(spacing, float(lib.xp.finfo(spacing.dtype).max))
    if descending:
        return 0.0 - lib.compiled(_sorted, -sample.x, spacing, _padding(call))
    return lib.compiled(_sorted, sample.x, spacing, _padding(call))


def _padding(call: Call) -> Array | None:
    return call.sample.weights == 0 if call.padded else None


def _pooled(x: Array, spacing: Array, padding: Array | None, *, ranks: bool) -> Pooled:
    lib = library(x)
    x = x if padding is None else lib.xp.where(padding, math.inf, x)
    return lib.detached(pool, x, spacing, ranks=ranks)


def _means(x: Array, pooled: Pooled) -> Array:
    """For each of the pooled values, the mean of the entries of ``x`` that are in its block."""
    lib = library(x)
    outputs = pooled.inputs if pooled.outputs is None else pooled.outputs
    return lib.take(lib.sums_at(pooled.inputs, x), outputs) / pooled.sizes


def _ranks(x: Array, spacing: Array, padding: Array | None) -> Array:
    """In a block, rank = mean position + (x - mean x) / spacing."""
    lib, pooled = library(x), _pooled(x, spacing, padding, ranks=True)
    ranks = pooled.values
    if lib.may_differentiate(x):
        move = x - lib.constant(x)
        ranks = ranks + (move - _means(move, pooled)) / spacing
    if lib.may_differentiate(spacing):
        offsets = pooled.values - _means(pooled.values, pooled)
        ranks = ranks + offsets * ((lib.constant(spacing) - spacing) / spacing)
    return ranks


def _sorted(x: Array, spacing: Array, padding: Array | None) -> Array:
    """In a block, value = mean x + (position - mean position) x spacing."""
    lib, pooled = library(x), _pooled(x, spacing, padding, ranks=False)
    values = pooled.values
    if lib.may_differentiate(x):
        values = values + _means(x - lib.constant(x), pooled)
    if lib.may_differentiate(spacing):
        inside = lib.xp.astype(lib.arange(x.shape[-1], x) - pooled.outputs, x.dtype)
        values = values + (inside - (pooled.sizes - 1) / 2) * (spacing - lib.constant(spacing))
    return values
