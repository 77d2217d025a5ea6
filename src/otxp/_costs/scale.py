"""How much the costs differ in ways that matter to a plan. The default eps is a share of that.

A constant added to a row or a column changes no balanced plan. What does is the difference
C_ij + C_kl - C_il - C_kj around a rectangle: the price of letting rows i and k swap partners. Its
root mean square over sqrt(2) is our measure. For two Gaussian clouds of one distribution that is
the standard deviation of their squared distances.

It is found in two ways. Centring the rows and columns of the matrix gives it exactly, whatever the
order of the points. A few hundred rectangles give it roughly, but without the sentinels and
outliers. The first is used unless those have inflated it.
"""

import functools
import math
from typing import NamedTuple

from .._backend import Array, library, ulp
from .._core.arithmetic import root_mean_square, safe_divide
from .._core.cost import Cost
from .._core.entries import at_quantiles, drawn, drawn_columns, every_index, pair_costs
from .dense import Dense
from .metrics import LOW_DIMENSION
from .streamed import Quadratic

# A side with more points is represented by this many, which gives the result to a few percent.
POINTS = 512
# A problem gets one rectangle for each of its pairs, within these bounds.
FEWEST_RECTANGLES, MOST_RECTANGLES = 96, 512
# With fewer rectangles whose difference is not 0, the costs are taken for rows plus columns.
ENOUGH = 4
# Differences below this many roundings of their costs count as 0.
ROUNDINGS = 8
# Costs above a gap of this factor are left out, if the share below it is at least the second number
# or if they are all alike, as in a mask. Otherwise they may be the costs between clusters.
GAP, MAJORITY = 20.0, 0.6
# Above a gap of this factor, large numbers are sentinels however many and however varied they are.
WIDE_GAP = 1e4
# Outliers are told from this quantile of the differences. Two equal clusters make a quarter of
# those large, and must not count as outliers. Partial transport lowers it, down to the second.
QUANTILE, LOWEST_QUANTILE = 0.8, 0.25
# Differences are cut off where an exponential distribution with that quantile has this log tail.
TAIL = 6.5
# The exact figure is used up to this multiple of the rough one.
AGREEMENT = 1.5
# Multiples of these numbers, modulo the last, fill the unit cube in four dimensions evenly.
STEPS, MODULUS = (56133, 48078, 41180, 35271), 65537
GOLDEN = (math.sqrt(5) - 1) / 2


class Scale(NamedTuple):
    value: Array  # 0 if the costs are all equal.
    size: Array  # The typical magnitude of a cost, which decides how much it is rounded.
    additive: Array  # Whether the costs are a row's plus a column's, as far as rounding shows.


def cost_scale(cost: Cost, a: Array, b: Array, moved: Array | float = 1.0) -> Scale:
    """The spread under a x b, for a and b of mass 1, as (..., 1). It reads few of the costs.

    ``moved`` is the product of the shares of a and of b that the plan moves. If the costs are
    additive, the spread is that of the costs themselves.
    """
    lib, a, b = library(a), _without_majority(a), _without_majority(b)
    xp, (rows, few_a), (columns, few_b) = lib.xp, _representatives(a), _representatives(b)
    sample, levels = _between(cost, rows, columns), _levels(few_a, few_b)
    corners = _independent_rectangles(sample, few_a, few_b, levels)
    limit = _largest_ordinary(corners)
    allowed = xp.count_nonzero(_flat(xp.abs(corners)) <= limit, axis=-1, keepdims=True)
    scarce = allowed < 4 * xp.count_nonzero(levels.used, axis=-1, keepdims=True)

    def along_allowed_pairs(old: tuple[Array, Array]) -> tuple[Array, Array]:
        # A sample of a sparse cost's points would have next to no pairs.
        within = (cost, a, b) if cost.pairs < math.prod(cost.shape) else (sample, few_a, few_b)
        corners = _connected_rectangles(*within, levels, limit)
        return lib.select(scarce, (corners, _largest_ordinary(corners)), old)

    corners, limit = lib.when(xp.any(scarce), along_allowed_pairs, (corners, limit))
    quantile = lib.at_least(QUANTILE * moved**2 * xp.ones_like(limit), LOWEST_QUANTILE)
    ij, il, kj, kl = (corners[..., k, :] for k in range(4))
    sizes = xp.max(xp.abs(corners), axis=-2)
    rough = _trimmed(((ij + kl) - (il + kj)) / math.sqrt(2), sizes, limit, quantile)

    def along_the_sides(old: Scale) -> Scale:
        first, others = xp.concat([ij, ij], axis=-1), xp.concat([il, kj], axis=-1)
        sides = _trimmed(first - others, xp.maximum(xp.abs(first), xp.abs(others)), limit, quantile)
        return lib.select(old.additive, sides._replace(additive=old.additive), old)

    rough = lib.when(xp.any(rough.additive), along_the_sides, rough)
    exact = _exact(sample, few_a, few_b)
    usable = (exact > ROUNDINGS * ulp(a) * rough.size) & (exact < math.inf)
    # Past the agreement, this falls back to the rough figure without a jump.
    bound = xp.maximum(rough.value, 2 * AGREEMENT * rough.value - exact)
    exact = xp.where(bound > 0, xp.minimum(exact, bound), exact)
    return Scale(xp.where(usable, exact, rough.value), rough.size, rough.additive & ~usable)


def _without_majority(shares: Array) -> Array:
    """No point keeps more than half, or most rectangles would have it twice and tell nothing."""
    lib = library(shares)
    others = lib.total(lib.xp.where(shares > 0.5, 0.0, shares))
    shares = lib.xp.where(others > 0, lib.at_most(shares, others), shares)
    return shares / lib.total(shares)


def _representatives(shares: Array) -> tuple[Array, Array]:
    """At most `POINTS` indices, and their shares. Points without weight do not change them."""
    lib, n = library(shares), shares.shape[-1]
    if n <= POINTS:
        return every_index(n, shares), shares
    xp, wide = lib.xp, lib.floats(shares)[1]
    present, slots = xp.astype(shares > 0, wide), lib.arange(POINTS, shares, wide)
    count = lib.total(present)
    # Evenly spaced levels would all fall on the same few columns of an image.
    levels = xp.where(count <= POINTS, (slots + 0.5) / count, (slots + slots * GOLDEN % 1) / POINTS)
    index = drawn(xp.where(count <= POINTS, present, xp.astype(shares, wide)), levels)
    index = xp.where(index < 0, 0, index)  # Weights that are NaN give no index.
    own = xp.where(slots < count, lib.take(shares, index), 0.0)
    return index, xp.where(count <= POINTS, own, 1 / POINTS)


def _between(cost: Cost, rows: Array, columns: Array) -> Dense | Quadratic:
    """The cost between these points. Grids come in large batches, and so are not formed."""
    if isinstance(cost, Quadratic) and cost.x.shape[-1] <= LOW_DIMENSION:
        return Quadratic.of(*cost.points_at(rows, columns), cost.centre)
    if isinstance(cost, Dense) and max(cost.shape) <= POINTS:
        return cost
    return Dense(cost.submatrix(rows, columns))


def _exact(cost: Dense | Quadratic, a: Array, b: Array) -> Array:
    """The spread over all rectangles. It is not finite if a pair is forbidden."""
    if isinstance(cost, Quadratic):
        return math.sqrt(2) * cost.interaction(a, b)
    lib = library(a)
    matrix = lib.xp.where((a > 0)[..., :, None] & (b > 0)[..., None, :], cost.matrix, 0.0)
    matrix = matrix - lib.vecmat(a, matrix)[..., None, :]
    matrix = matrix - lib.matvec(matrix, b)[..., None]
    matrix = matrix - lib.vecmat(a, matrix)[..., None, :]  # The first means were rounded.
    unit = lib.largest(lib.largest(lib.xp.abs(matrix))[..., 0])  # Squares must not overflow.
    matrix = matrix * safe_divide(1.0, unit)[..., None]
    return unit * lib.xp.sqrt(2 * lib.dot(a, lib.matvec(matrix * matrix, b)))


class _Levels(NamedTuple):
    """Quantiles that choose rectangles. Each serves twice, with rows and columns exchanged."""

    quantiles: tuple[Array, ...]  # Four of (..., count)
    used: Array  # (..., count). Their number follows the points that have weight, not the padding.


def _levels(a: Array, b: Array) -> _Levels:
    lib = library(a)
    xp, pairs = lib.xp, a.shape[-1] * b.shape[-1]
    index = lib.arange((min(max(pairs, FEWEST_RECTANGLES), MOST_RECTANGLES) + 1) // 2, a)
    n, m = (xp.count_nonzero(x, axis=-1, keepdims=True) for x in (a, b))
    used = (2 * index < n * m) | (2 * index < FEWEST_RECTANGLES)
    # The offset keeps the levels off the fractions at which equal weights end.
    whole = (xp.astype((index + 1) * step % MODULUS, lib.floats(a)[1]) for step in STEPS)
    return _Levels(tuple(xp.broadcast_to((k + GOLDEN) / MODULUS, used.shape) for k in whole), used)


def _corners(cost: Cost, rows: Array, columns: Array) -> Array:
    """C_ij, C_il, C_kj and C_kl as (..., 4, count), for the rows (i, k) and the columns (j, l)."""
    xp, (i, k) = library(rows).xp, _halves(rows)
    rows, columns = xp.concat([i, i, k, k], axis=-1), xp.concat([columns, columns], axis=-1)
    entries = pair_costs(cost, xp.where(rows < 0, 0, rows), xp.where(columns < 0, 0, columns))
    entries = xp.where((rows < 0) | (columns < 0), math.inf, entries)
    return xp.reshape(entries, (*entries.shape[:-1], 4, i.shape[-1]))


def _only_used(corners: Array, levels: _Levels) -> Array:
    xp = library(corners).xp
    return xp.where(xp.concat([levels.used] * 2, axis=-1)[..., None, :], corners, math.inf)


def _independent_rectangles(cost: Cost, a: Array, b: Array, levels: _Levels) -> Array:
    p, q, r, s = levels.quantiles
    rows = at_quantiles(a, library(a).xp.concat([p, r, q, s], axis=-1))
    columns = at_quantiles(b, library(b).xp.concat([r, p, s, q], axis=-1))
    return _only_used(_corners(cost, rows, columns), levels)


def _connected_rectangles(cost: Cost, a: Array, b: Array, levels: _Levels, limit: Array) -> Array:
    """Rectangles of which three corners are allowed, for a cost that forbids most pairs."""
    lib, (p, q, r, s) = library(a), levels.quantiles
    xp = lib.xp
    # At this eps, the kernel is near 1 at the ordinary costs and near 0 at the sentinels.
    eps = lib.at_most(limit, math.sqrt(xp.finfo(a.dtype).max))

    def partners(cost: Cost, a: Array, b: Array, rows: Array, levels: Array) -> Array:
        found = drawn_columns(cost, 0 * a, 0 * b, eps, b, xp.where(rows < 0, 0, rows), levels)
        return xp.where(rows < 0, -1, found)

    def from_rows(cost: Cost, a: Array, b: Array) -> Array:
        i, join = drawn(a, p), functools.partial(xp.concat, axis=-1)
        columns = partners(cost, a, b, join([i, i]), join([q, r]))
        k = partners(cost.transposed, b, a, _halves(columns)[0], s)
        corners, (j, other) = _corners(cost, join([i, k]), columns), _halves(columns)
        # With few partners to choose from, the same one is often drawn twice.
        last = xp.where((i == k) | (j == other), math.inf, corners[..., 3, :])
        return xp.concat([corners[..., :3, :], last[..., None, :]], axis=-2)

    both = from_rows(cost, a, b), from_rows(cost.transposed, b, a)
    return _only_used(xp.concat(both, axis=-1), levels)


def _largest_ordinary(corners: Array) -> Array:
    """A magnitude between those of the ordinary costs and of the sentinels, if there are any."""
    lib = library(corners)
    xp, sizes = lib.xp, lib.xp.sort(lib.xp.abs(_flat(corners)), axis=-1, stable=False)
    below, above = sizes[..., :-1], sizes[..., 1:]
    finite = xp.count_nonzero(sizes < math.inf, axis=-1, keepdims=True)
    rank = lib.arange(below.shape[-1], sizes) + 1
    few = xp.astype(rank, sizes.dtype) >= MAJORITY * xp.astype(finite, sizes.dtype)
    alike = lib.take(sizes, (2 * rank + finite) // 3) - above <= below
    # What rounding leaves of a cost of 0, such as that between equal vectors, is no ordinary cost.
    real = below > ROUNDINGS * ulp(sizes) * lib.at_most(above, 1.0)
    huge = above > WIDE_GAP * lib.at_least(below, 0.1)
    gaps = real & (above > GAP * below) & (above < math.inf) & (few | alike | huge)
    return lib.least(xp.where(gaps, 2 * below, float(xp.finfo(sizes.dtype).max)))


def _trimmed(differences: Array, sizes: Array, limit: Array, quantile: Array) -> Scale:
    """The root mean square, without the outliers and where no cost's size is above ``limit``."""
    lib = library(sizes)
    xp, differences = lib.xp, lib.xp.abs(differences)
    allowed = (sizes <= limit) & (differences < math.inf)
    telling = allowed & (differences > ROUNDINGS * ulp(sizes) * sizes)
    count = lib.total(xp.astype(telling, sizes.dtype))
    rising = xp.sort(xp.where(telling, differences, math.inf), axis=-1, stable=False)
    rank = xp.astype(xp.where(count > 0, quantile * count, 0.0), lib.arange(0, sizes).dtype)
    cutoff = lib.take(rising, rank) * TAIL / -xp.log1p(-quantile)
    kept = xp.astype(allowed & (differences <= cutoff), sizes.dtype)
    kept = safe_divide(kept, lib.total(kept))
    value = root_mean_square(xp.where(telling, kept, 0.0), differences)
    return Scale(value, lib.dot(kept, xp.where(allowed, sizes, 0.0)), count < ENOUGH)


def _halves(x: Array) -> tuple[Array, Array]:
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def _flat(corners: Array) -> Array:
    return library(corners).xp.reshape(corners, (*corners.shape[:-2], 4 * corners.shape[-1]))
