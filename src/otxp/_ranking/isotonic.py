"""Ranks and sorts as projections on a permutahedron, with their derivatives.

Given its blocks, a projection is linear in x. So `pool` finds blocks and values as constants, and
the terms that are added here are 0 and carry the derivatives of every order.
"""

import math
from typing import NamedTuple

from .._backend import Array, library
from .._compiled import replaceable
from .._core.arithmetic import safe_divide
from .call import Call
from .squash import SPREADS

# The projection on a permutahedron, as blocks of neighbours and their values.
#
# To project an increasing u on the permutahedron of an increasing v, subtract from u the isotonic
# regression of u - v (Blondel, Teboul, Berthet and Djolonga, 2020). That regression is constant on
# blocks. It is found here by merging halves, in log2(n) rounds whose operations depend on no value.
#
# Only the `slack` between neighbours is kept, which is how much the regression rises there. So an
# offset costs no digits, and neither does a value that is far from a block.

# For halves up to this size, trying every pair of ends takes fewer operations than a sort, and
# about as much memory as the rest of a round.
ALL_PAIRS = 32
# Values are divided by this, so that no difference overflows and no inverse of one is subnormal.
SHRINK = 16


class Pooled(NamedTuple):
    values: Array
    inputs: Array  # For each entry of x, the position in order at which its block starts.
    outputs: Array | None  # The same for each sorted value. Ranks have the places of x.
    sizes: Array  # Of the blocks of the values.


@replaceable("pooling.pool_adjacent_violators", lambda *_: 1, least=1)
def pool(x: Array, spacing: Array, *, ranks: bool = True) -> Pooled:
    """Project x / spacing on the ranks 1..n, or else spacing x (1..n) on the values of x.

    ``spacing`` is (..., 1). Padding is +inf in x: it joins no block, and its value is 0.
    """
    lib, n = library(x), x.shape[-1]
    xp, dtype, wide = lib.xp, x.dtype, lib.floats(x)[1]
    order = xp.argsort(x, axis=-1, stable=True)
    x, spacing = xp.astype(xp.take_along_axis(x, order, axis=-1), wide), xp.astype(spacing, wide)
    padding, place = x == math.inf, lib.arange(n, x, wide)
    x = xp.where(padding, 0.0, x) / SHRINK
    gaps = x[..., 1:] - x[..., :-1]
    slack = SHRINK * (gaps / spacing) - 1 if ranks else spacing / SHRINK - gaps
    apart, shift = _regressed(xp.where(padding[..., 1:], math.inf, slack))

    starts = xp.concat([xp.ones_like(padding[..., :1]), apart], axis=-1)
    block = xp.cumulative_sum(xp.astype(starts, order.dtype), axis=-1) - 1
    index = xp.broadcast_to(lib.arange(n, order, order.dtype), order.shape)
    counts = xp.stack([index * xp.astype(starts, order.dtype), xp.ones_like(index)], axis=-1)
    counts = lib.scatter_add(block, counts, n)
    first, sizes = (xp.take_along_axis(counts[..., k], block, axis=-1) for k in range(2))

    # Each value is taken from the first of its block, so that ties get the very same one.
    def at_first(values: Array) -> Array:
        return xp.take_along_axis(values, first, axis=-1)

    if ranks:
        values = at_first(place + 1 + shift) + SHRINK * ((x - at_first(x)) / spacing)
    else:
        values = SHRINK * (
            at_first(x + shift) + xp.astype(index - first, wide) * (spacing / SHRINK)
        )
    values, sizes = xp.astype(xp.where(padding, 0.0, values), dtype), xp.astype(sizes, dtype)

    places = lib.scatter_add(order, index[..., None], n)[..., 0]
    inputs = xp.take_along_axis(first, places, axis=-1)
    if not ranks:
        return Pooled(values, inputs, first, sizes)
    values, sizes = (xp.take_along_axis(part, places, axis=-1) for part in (values, sizes))
    return Pooled(values, inputs, None, sizes)


def _regressed(slack: Array) -> tuple[Array, Array]:
    """For the n - 1 differences of y: where its regression rises, and y less that regression."""
    lib, (*batch, count) = library(slack), slack.shape
    xp, levels = lib.xp, count.bit_length()
    whole = (*batch, 2**levels)
    slack = xp.concat([slack, lib.full((*batch, 2**levels - count), math.inf, slack)], axis=-1)
    shift = xp.zeros_like(slack)
    for level in range(1, levels + 1):
        pairs = (xp.reshape(x, (*batch, 2 ** (levels - level), 2**level)) for x in (slack, shift))
        slack, shift = (xp.reshape(x, whole) for x in _merged(*pairs))
    return slack[..., :count] > 0, shift[..., : count + 1]


def _merged(slack: Array, shift: Array) -> tuple[Array, Array]:
    """Join two regressions, each half of the last axis. Return the new slack and shift.

    Where the left one ends above the start of the right one, its top is cut off and the bottom of
    the other is filled up, by equal areas, until they are level.
    """
    lib, half = library(slack), slack.shape[-1] // 2
    xp = lib.xp
    # Between the halves stands the difference of y itself, from which both ends have been shifted.
    between = (slack + shift)[..., half - 1 : half] - shift[..., half : half + 1]
    slack = xp.concat([slack[..., : half - 1], between, slack[..., half:]], axis=-1)
    excess = lib.at_least(-between, 0.0)[..., None]
    # Both sides run outwards, and start with the slack between them.
    sides = xp.stack([xp.flip(slack[..., :half], axis=-1), slack[..., half - 1 : -1]], axis=-2)
    sides = lib.at_least(sides, 0.0)
    depths = xp.cumulative_sum(sides, axis=-1)
    shares = safe_divide(xp.minimum(depths, excess), excess)
    balance = _balance_by_pairs if half <= ALL_PAIRS else _balance_by_sorting
    share = balance(shares[..., 0, :], 1 - shares[..., 1, :])
    beyond = depths - xp.stack([share, 1 - share], axis=-2) * excess
    sides, moves = xp.minimum(lib.at_least(beyond, 0.0), sides), lib.at_least(-beyond, 0.0)
    return (
        xp.concat(
            [xp.flip(sides[..., 0, :], axis=-1), sides[..., 1, 1:], slack[..., -1:]], axis=-1
        ),
        shift + xp.concat([xp.flip(moves[..., 0, :], axis=-1), -moves[..., 1, :]], axis=-1),
    )


def _balance_by_pairs(p: Array, q: Array) -> Array:
    """The t with sum max(t - p, 0) = sum max(q - t, 0), as p rises from 0 and q falls from 1."""
    lib = library(p)
    xp, terms = lib.xp, lib.arange(p.shape[-1], p, p.dtype) + 1
    p, q = (xp.cumulative_sum(part, axis=-1) for part in (p, q))
    means = (p[..., :, None] + q[..., None, :]) / (terms[:, None] + terms)
    return lib.least(xp.max(means, axis=-1))


def _balance_by_sorting(p: Array, q: Array) -> Array:
    """The same t. Both sums are linear between the sorted entries, and neither cancels."""
    lib, half = library(p), p.shape[-1]
    xp, knots = lib.xp, lib.xp.concat([p, q], axis=-1)
    order = xp.argsort(knots, axis=-1)
    knots = xp.take_along_axis(knots, order, axis=-1)
    widths = knots[..., 1:] - knots[..., :-1]
    below = xp.cumulative_sum(xp.astype(order[..., :-1] < half, p.dtype), axis=-1)
    above = below + (half - 1 - lib.arange(2 * half - 1, p, p.dtype))
    left = xp.cumulative_sum(below * widths, axis=-1, include_initial=True)[..., :-1]
    right = xp.flip(xp.cumulative_sum(xp.flip(above * widths, axis=-1), axis=-1), axis=-1)
    return lib.total(xp.minimum(lib.at_least((right - left) / (below + above), 0.0), widths))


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
