"""Ranks and sorts as projections on a permutahedron (Blondel, Teboul, Berthet and Djolonga, 2020).

To project an increasing u on the permutahedron of an increasing v, subtract from u the isotonic
regression of u - v. That regression is constant on blocks of neighbours. `pool` finds it by merging
halves, in log2(n) rounds whose operations depend on no value.

Given its blocks, a projection is linear in x. So `pool` returns constants, and the derivatives of
every order come from terms that are added afterwards and whose value is 0.
"""

import math
from typing import NamedTuple

from .._backend import Array, arange, library, may_differentiate
from .._core.arithmetic import safe_divide
from .sample import UNITS, Sample, Squash, run_if_many

# With a squash, the spacing is SOFTNESS x eps / n of the squashed range, so that eps means the same
# at every n. At the default eps, ranks are then about as far from hard ones as Sinkhorn's are.
SOFTNESS = 50.0
# The logistic function has the slope 1 / 4 at 0, so its range corresponds to this many deviations.
DEVIATIONS = 4.0
# For halves up to this size, trying every pair of ends takes fewer operations than a sort, and
# about as much memory as the rest of a round.
ALL_PAIRS = 32
# Values are divided by this, so that no difference overflows and no inverse of one is subnormal.
SHRINK = 16


def rank(
    sample: Sample, eps: Array, padding: Array | None, *, squash: Squash, descending: bool
) -> Array:
    spacing = eps * (SOFTNESS / sample.size) if squash else eps
    z = -sample.z if descending else sample.z
    return library(z).compiled(_ranks, z, spacing, padding)


def sort(
    sample: Sample, eps: Array, padding: Array | None, *, squash: Squash, descending: bool
) -> Array:
    lib, spacing = library(sample.x), 1 / eps
    if squash:
        unit = lib.compiled(UNITS[squash], sample.x, sample.weights, sample.size)
        spacing = unit * (spacing * (DEVIATIONS / SOFTNESS) / sample.size)
        spacing = lib.at_most(spacing, float(lib.xp.finfo(spacing.dtype).max))
    if descending:  # Subtracting from 0 leaves the padding at 0, where negating would give -0.
        return 0.0 - lib.compiled(_sorted, -sample.x, spacing, padding)
    return lib.compiled(_sorted, sample.x, spacing, padding)


def _ranks(x: Array, spacing: Array, padding: Array | None) -> Array:
    """In a block, rank = mean position + (x - mean x) / spacing."""
    lib, pooled = library(x), _pooled(x, spacing, padding, ranks=True)
    ranks = pooled.values
    if may_differentiate(x):
        move = x - lib.constant(x)
        ranks = ranks + (move - _block_means(move, pooled)) / spacing
    if may_differentiate(spacing):
        offsets = pooled.values - _block_means(pooled.values, pooled)
        ranks = ranks + offsets * ((lib.constant(spacing) - spacing) / spacing)
    return ranks


def _sorted(x: Array, spacing: Array, padding: Array | None) -> Array:
    """In a block, value = mean x + (position - mean position) x spacing."""
    lib, pooled = library(x), _pooled(x, spacing, padding, ranks=False)
    values = pooled.values
    if may_differentiate(x):
        values = values + _block_means(x - lib.constant(x), pooled)
    if may_differentiate(spacing):
        position = lib.xp.astype(arange(x.shape[-1], x) - pooled.output_blocks, x.dtype)
        values = values + (position - (pooled.sizes - 1) / 2) * (spacing - lib.constant(spacing))
    return values


class Pooled(NamedTuple):
    """A projection and its blocks. A block is named by the sorted position at which it starts."""

    values: Array  # Ranks in the order of x, or sorted values.
    input_blocks: Array  # The block of each entry of x.
    output_blocks: Array | None  # That of each sorted value. Ranks have the blocks of x.
    sizes: Array  # The size of the block of each of the values.


def _pooled(x: Array, spacing: Array, padding: Array | None, *, ranks: bool) -> Pooled:
    lib = library(x)
    x = x if padding is None else lib.xp.where(padding, math.inf, x)
    return lib.detached(pool, x, spacing, ranks=ranks)


def _block_means(x: Array, pooled: Pooled) -> Array:
    """For each of the pooled values, the mean of the entries of ``x`` that are in its block."""
    lib = library(x)
    blocks = pooled.input_blocks if pooled.output_blocks is None else pooled.output_blocks
    return lib.take(lib.scatter_add_in_rows(pooled.input_blocks, x), blocks) / pooled.sizes


def pool(x: Array, spacing: Array, *, ranks: bool = True) -> Pooled:
    """Project x / spacing on the ranks 1..n, or else spacing x (1..n) on the values of x.

    ``spacing`` is (..., 1). Padding is +inf in x: it joins no block, and its value is 0.
    """
    if found := run_if_many("pooling.pool", x, spacing, values=x, ranks=ranks):
        return Pooled(*found)
    lib, n = library(x), x.shape[-1]
    xp, dtype, wide = lib.xp, x.dtype, lib.floats(x)[1]
    order = xp.argsort(x, axis=-1, stable=True)
    x, spacing = xp.astype(lib.take(x, order), wide), xp.astype(spacing, wide)
    padding = x == math.inf
    x = xp.where(padding, 0.0, x) / SHRINK
    gaps = x[..., 1:] - x[..., :-1]
    steps = SHRINK * (gaps / spacing) - 1 if ranks else spacing / SHRINK - gaps
    rises, residuals = _isotonic_regression(xp.where(padding[..., 1:], math.inf, steps))

    starts = xp.astype(xp.concat([xp.ones_like(padding[..., :1]), rises], axis=-1), order.dtype)
    block = xp.cumulative_sum(starts, axis=-1) - 1
    index = xp.broadcast_to(arange(n, order, order.dtype), order.shape)
    sums = lib.scatter_add(block, xp.stack([index * starts, xp.ones_like(index)], axis=-1), n)
    first, sizes = lib.take(sums[..., 0], block), lib.take(sums[..., 1], block)

    # Each value is counted from the first of its block, so that ties get the very same one.
    if ranks:
        values = lib.take(arange(n, x, wide) + 1 + residuals, first)
        values = values + SHRINK * ((x - lib.take(x, first)) / spacing)
    else:
        offsets = xp.astype(index - first, wide) * (spacing / SHRINK)
        values = SHRINK * (lib.take(x + residuals, first) + offsets)
    values, sizes = xp.astype(xp.where(padding, 0.0, values), dtype), xp.astype(sizes, dtype)

    positions = lib.scatter_add(order, index[..., None], n)[..., 0]  # The inverse of the order.
    input_blocks = lib.take(first, positions)
    if ranks:
        return Pooled(lib.take(values, positions), input_blocks, None, lib.take(sizes, positions))
    return Pooled(values, input_blocks, first, sizes)


def _isotonic_regression(steps: Array) -> tuple[Array, Array]:
    """From the n - 1 differences of a vector: where its regression rises, and the n residuals.

    The regression too is kept as its differences, and never as values. So an offset costs no
    digits, and neither does a value that is far from a block.
    """
    lib, (*batch, count) = library(steps), steps.shape
    xp, levels = lib.xp, count.bit_length()
    whole = (*batch, 2**levels)
    steps = xp.concat([steps, lib.full((*batch, 2**levels - count), math.inf, steps)], axis=-1)
    residuals = xp.zeros_like(steps)
    for level in range(1, levels + 1):
        shape = (*batch, 2 ** (levels - level), 2**level)
        merged = _merge_halves(xp.reshape(steps, shape), xp.reshape(residuals, shape))
        steps, residuals = (xp.reshape(x, whole) for x in merged)
    return steps[..., :count] > 0, residuals[..., : count + 1]


def _merge_halves(steps: Array, residuals: Array) -> tuple[Array, Array]:
    """Join the regressions of the two halves of the last axis. Return the new steps and residuals.

    If the left one ends above the start of the right one, its top is cut off and the bottom of the
    other is filled up, by equal areas, until they are level.
    """
    lib, half = library(steps), steps.shape[-1] // 2
    xp = lib.xp
    # The step between the halves is still that of the data. Make it that of the two regressions.
    between = (steps + residuals)[..., half - 1 : half] - residuals[..., half : half + 1]
    steps = xp.concat([steps[..., : half - 1], between, steps[..., half:]], axis=-1)
    overlap = lib.at_least(-between, 0.0)[..., None]
    # Both sides are read outwards from the middle, and start with the step between them.
    sides = xp.stack([xp.flip(steps[..., :half], axis=-1), steps[..., half - 1 : -1]], axis=-2)
    sides = lib.at_least(sides, 0.0)
    depths = xp.cumulative_sum(sides, axis=-1)
    shares = safe_divide(xp.minimum(depths, overlap), overlap)
    # The left side gives up this share of the overlap, and the right side the rest.
    balance = _balance_by_pairs if half <= ALL_PAIRS else _balance_by_sorting
    share = balance(shares[..., 0, :], 1 - shares[..., 1, :])
    beyond = depths - xp.stack([share, 1 - share], axis=-2) * overlap
    sides, moves = xp.minimum(lib.at_least(beyond, 0.0), sides), lib.at_least(-beyond, 0.0)
    left, right = xp.flip(sides[..., 0, :], axis=-1), sides[..., 1, 1:]
    moves = xp.concat([xp.flip(moves[..., 0, :], axis=-1), -moves[..., 1, :]], axis=-1)
    return xp.concat([left, right, steps[..., -1:]], axis=-1), residuals + moves


def _balance_by_pairs(p: Array, q: Array) -> Array:
    """The t with sum max(t - p, 0) = sum max(q - t, 0), as p rises from 0 and q falls from 1.

    By the min-max formula of isotonic regression, it is the mean of some first entries of both.
    """
    lib = library(p)
    xp, terms = lib.xp, arange(p.shape[-1], p, p.dtype) + 1
    p, q = (xp.cumulative_sum(part, axis=-1) for part in (p, q))
    means = (p[..., :, None] + q[..., None, :]) / (terms[:, None] + terms)
    return lib.least(xp.max(means, axis=-1))


def _balance_by_sorting(p: Array, q: Array) -> Array:
    """The same t, from the fact that both sums are linear between the sorted entries."""
    lib, half = library(p), p.shape[-1]
    xp, knots = lib.xp, lib.xp.concat([p, q], axis=-1)
    order = xp.argsort(knots, axis=-1)
    knots = lib.take(knots, order)
    widths = knots[..., 1:] - knots[..., :-1]
    below = xp.cumulative_sum(xp.astype(order[..., :-1] < half, p.dtype), axis=-1)
    above = below + (half - 1 - arange(2 * half - 1, p, p.dtype))
    left = xp.cumulative_sum(below * widths, axis=-1, include_initial=True)[..., :-1]
    right = xp.flip(xp.cumulative_sum(xp.flip(above * widths, axis=-1), axis=-1), axis=-1)
    return lib.total(xp.minimum(lib.at_least((right - left) / (below + above), 0.0), widths))
