"""The scale of a cost: how much its entries differ in ways that matter to a plan.

The default eps is a share of that scale. A constant added to a row or a column changes no balanced
plan. What matters is the difference C_ij + C_kl - C_il - C_kj around a rectangle, which is the
price of letting the rows i and k swap partners. The scale is its root mean square over sqrt(2). For
two Gaussian clouds of one distribution, that is the standard deviation of their squared distances.

It is found in two ways. Centring the rows and columns of the matrix gives it exactly, whatever the
order of the points. A sample of a few hundred rectangles gives it roughly, but robustly: without
outliers, and without sentinels, the huge finite costs with which users forbid pairs. The exact
figure is used unless it is so much larger that those must have inflated it.
"""

import functools
import math
from typing import NamedTuple

from .._backend import Array, arange, library, matvec, ulp, vecmat
from .._core.arithmetic import root_mean_square, safe_divide
from .._core.cost import Cost
from .._core.entries import at_quantiles, drawn, drawn_columns, every_index, pair_costs
from .dense import Dense
from .metrics import LOW_DIMENSION
from .streamed import Quadratic

# A side with more points is represented by a sample of this many, which is good to a few percent.
POINTS = 512
# The sample has one rectangle for each pair of the problem, within these bounds.
FEWEST_RECTANGLES, MOST_RECTANGLES = 96, 512
# If fewer rectangles than this have a nonzero difference, the cost counts as additive: each entry
# is a term of its row plus a term of its column.
ENOUGH = 4
# A difference within this many ulps of its costs is only rounding, and counts as 0.
ROUNDINGS = 8
# The costs above a gap of this factor are sentinels if the share of the costs below it is at least
# the second number, or if they are all alike, as in a mask. Otherwise they may be real costs
# between clusters.
GAP, MAJORITY = 20.0, 0.6
# Above a gap of this factor, costs are sentinels however many and however varied they are.
WIDE_GAP = 1e4
# Outliers are measured against this quantile of the differences. It is above 0.75 because two equal
# clusters make a quarter of the differences large, and those are no outliers. Partial transport
# ignores more of the costs, so it lowers the quantile, down to the second number.
QUANTILE, LOWEST_QUANTILE = 0.8, 0.25
# A difference is an outlier if an exponential distribution with that quantile would exceed it with
# a probability below exp(-TAIL), which is about once in a sample.
TAIL = 6.5
# The exact figure is used while it is at most this multiple of the robust one.
AGREEMENT = 1.5
# The multiples of these four numbers, modulo the last, fill the unit cube in four dimensions
# evenly. They choose the rectangles, so that no random generator is needed.
STEPS, MODULUS = (56133, 48078, 41180, 35271), 65537
GOLDEN = (math.sqrt(5) - 1) / 2


class Scale(NamedTuple):
    value: Array  # 0 if the costs are all equal.
    size: Array  # The typical magnitude of a cost, which decides how much it is rounded.
    additive: Array  # Whether the costs are a row's plus a column's, as far as rounding shows.


def cost_scale(cost: Cost, a: Array, b: Array, moved: Array | float = 1.0) -> Scale:
    """The scale under a x b, for a and b of mass 1, as (..., 1). It reads only some of the costs.

    ``moved`` is the product of the fractions of a and of b that the plan moves. If the cost is
    additive, the scale comes from the differences between the costs themselves.
    """
    lib, a, b = library(a), _without_majority(a), _without_majority(b)
    xp, (rows, sample_a), (columns, sample_b) = lib.xp, _representatives(a), _representatives(b)
    sample, levels = _between(cost, rows, columns), _levels(sample_a, sample_b)
    corners = _independent_rectangles(sample, sample_a, sample_b, levels)
    limit = _largest_ordinary(corners)
    allowed = xp.count_nonzero(_flat(xp.abs(corners)) <= limit, axis=-1, keepdims=True)
    scarce = allowed < 4 * xp.count_nonzero(levels.used, axis=-1, keepdims=True)

    # If under half of the corners are ordinary costs, few rectangles are of use, so draw others.
    def along_allowed_pairs(old: tuple[Array, Array]) -> tuple[Array, Array]:
        # A sample of a sparse cost's points would have next to no pairs.
        within = (
            (cost, a, b) if cost.pairs < math.prod(cost.shape) else (sample, sample_a, sample_b)
        )
        corners = _connected_rectangles(*within, levels, limit)
        return lib.select(scarce, (corners, _largest_ordinary(corners)), old)

    corners, limit = lib.when(xp.any(scarce), along_allowed_pairs, (corners, limit))
    quantile = lib.at_least(QUANTILE * moved**2 * xp.ones_like(limit), LOWEST_QUANTILE)
    ij, il, kj, kl = (corners[..., k, :] for k in range(4))
    sizes = xp.max(xp.abs(corners), axis=-2)
    robust = _trimmed(((ij + kl) - (il + kj)) / math.sqrt(2), sizes, limit, quantile)

    # An additive cost has no difference around any rectangle, so compare along their sides.
    def along_the_sides(old: Scale) -> Scale:
        first, others = xp.concat([ij, ij], axis=-1), xp.concat([il, kj], axis=-1)
        sides = _trimmed(first - others, xp.maximum(xp.abs(first), xp.abs(others)), limit, quantile)
        return lib.select(old.additive, sides._replace(additive=old.additive), old)

    robust = lib.when(xp.any(robust.additive), along_the_sides, robust)
    exact = _exact(sample, sample_a, sample_b)
    usable = (exact > ROUNDINGS * ulp(a) * robust.size) & (exact < math.inf)
    # Beyond `AGREEMENT`, the result falls back to the robust figure, without a jump.
    bound = xp.maximum(robust.value, 2 * AGREEMENT * robust.value - exact)
    exact = xp.where(bound > 0, xp.minimum(exact, bound), exact)
    return Scale(xp.where(usable, exact, robust.value), robust.size, robust.additive & ~usable)


def _without_majority(shares: Array) -> Array:
    """The shares with none above half. Otherwise most rectangles would have one point twice."""
    lib = library(shares)
    others = lib.total(lib.xp.where(shares > 0.5, 0.0, shares))
    shares = lib.xp.where(others > 0, lib.at_most(shares, others), shares)
    return shares / lib.total(shares)


def _representatives(shares: Array) -> tuple[Array, Array]:
    """A sample of at most `POINTS` indices, and their shares. Padding does not change it."""
    lib, n = library(shares), shares.shape[-1]
    if n <= POINTS:
        return every_index(n, shares), shares
    xp, wide = lib.xp, lib.floats(shares)[1]
    present, slots = xp.astype(shares > 0, wide), arange(POINTS, shares, wide)
    count = lib.total(present)
    # Evenly spaced levels would all fall on the same few columns of an image.
    levels = xp.where(count <= POINTS, (slots + 0.5) / count, (slots + slots * GOLDEN % 1) / POINTS)
    index = drawn(xp.where(count <= POINTS, present, xp.astype(shares, wide)), levels)
    index = xp.where(index < 0, 0, index)  # Weights that are NaN give no index.
    own = xp.where(slots < count, lib.take(shares, index), 0.0)
    return index, xp.where(count <= POINTS, own, 1 / POINTS)


def _between(cost: Cost, rows: Array, columns: Array) -> Dense | Quadratic:
    """The cost between the sampled points.

    A low-dimensional cloud or grid is not stored as a matrix, since those come in large batches.
    """
    if isinstance(cost, Quadratic) and cost.x.shape[-1] <= LOW_DIMENSION:
        return Quadratic.of(*cost.points_at(rows, columns), cost.centre)
    if isinstance(cost, Dense) and max(cost.shape) <= POINTS:
        return cost
    return Dense(cost.submatrix(rows, columns))


def _exact(cost: Dense | Quadratic, a: Array, b: Array) -> Array:
    """The scale over all rectangles. It is not finite if a pair is forbidden."""
    if isinstance(cost, Quadratic):
        return math.sqrt(2) * cost.interaction(a, b)
    lib = library(a)
    matrix = lib.xp.where((a > 0)[..., :, None] & (b > 0)[..., None, :], cost.matrix, 0.0)
    matrix = matrix - vecmat(a, matrix)[..., None, :]
    matrix = matrix - matvec(matrix, b)[..., None]
    matrix = matrix - vecmat(a, matrix)[..., None, :]  # The first means were rounded.
    unit = lib.largest(lib.largest(lib.xp.abs(matrix))[..., 0])  # Squares must not overflow.
    matrix = matrix * safe_divide(1.0, unit)[..., None]
    return unit * lib.xp.sqrt(2 * lib.dot(a, matvec(matrix * matrix, b)))


class _Levels(NamedTuple):
    """The quantiles of the weights at which rectangles have their corners.

    Each set of four is used twice, with rows and columns exchanged, so that a transposed problem
    gets the same scale.
    """

    quantiles: tuple[Array, ...]  # Four of (..., count)
    # (..., count): the rectangles that count. Their number follows the points with weight, so that
    # padding changes nothing.
    used: Array


def _levels(a: Array, b: Array) -> _Levels:
    lib = library(a)
    xp, pairs = lib.xp, a.shape[-1] * b.shape[-1]
    index = arange((min(max(pairs, FEWEST_RECTANGLES), MOST_RECTANGLES) + 1) // 2, a)
    n, m = (xp.count_nonzero(x, axis=-1, keepdims=True) for x in (a, b))
    used = (2 * index < n * m) | (2 * index < FEWEST_RECTANGLES)
    # The irrational offset keeps a quantile from falling exactly between two points of equal
    # weight.
    whole = (xp.astype((index + 1) * step % MODULUS, lib.floats(a)[1]) for step in STEPS)
    return _Levels(tuple(xp.broadcast_to((k + GOLDEN) / MODULUS, used.shape) for k in whole), used)


def _corners(cost: Cost, rows: Array, columns: Array) -> Array:
    """C_ij, C_il, C_kj and C_kl as (..., 4, count), or +inf at an index of -1.

    The two halves of ``rows`` are i and k, and those of ``columns`` are j and l.
    """
    xp, (i, k) = library(rows).xp, _halves(rows)
    rows, columns = xp.concat([i, i, k, k], axis=-1), xp.concat([columns, columns], axis=-1)
    entries = pair_costs(cost, xp.where(rows < 0, 0, rows), xp.where(columns < 0, 0, columns))
    entries = xp.where((rows < 0) | (columns < 0), math.inf, entries)
    return xp.reshape(entries, (*entries.shape[:-1], 4, i.shape[-1]))


def _only_used(corners: Array, levels: _Levels) -> Array:
    xp = library(corners).xp
    return xp.where(xp.concat([levels.used] * 2, axis=-1)[..., None, :], corners, math.inf)


def _independent_rectangles(cost: Cost, a: Array, b: Array, levels: _Levels) -> Array:
    """The corners of rectangles whose four points are drawn independently, by weight."""
    p, q, r, s = levels.quantiles
    rows = at_quantiles(a, library(a).xp.concat([p, r, q, s], axis=-1))
    columns = at_quantiles(b, library(b).xp.concat([r, p, s, q], axis=-1))
    return _only_used(_corners(cost, rows, columns), levels)


def _connected_rectangles(cost: Cost, a: Array, b: Array, levels: _Levels, limit: Array) -> Array:
    """The corners of rectangles that follow allowed pairs, for a cost that forbids most pairs.

    From a row it draws two allowed columns, and from one of those an allowed row. So at least three
    corners are allowed.
    """
    lib, (p, q, r, s) = library(a), levels.quantiles
    xp = lib.xp
    # At this eps, the kernel is near 1 at the ordinary costs and near 0 at the sentinels.
    eps = lib.at_most(limit, math.sqrt(xp.finfo(a.dtype).max))

    def partners(cost: Cost, a: Array, b: Array, rows: Array, levels: Array) -> Array:
        found = drawn_columns(cost, 0 * a, 0 * b, eps, b, xp.where(rows < 0, 0, rows), levels)
        return xp.where(rows < 0, -1, found)

    def from_rows(cost: Cost, a: Array, b: Array) -> Array:
        i, join = at_quantiles(a, p), functools.partial(xp.concat, axis=-1)
        columns = partners(cost, a, b, join([i, i]), join([q, r]))
        k = partners(cost.transposed, b, a, _halves(columns)[0], s)
        corners, (j, other) = _corners(cost, join([i, k]), columns), _halves(columns)
        # With few partners to choose from, the same one is often drawn twice.
        last = xp.where((i == k) | (j == other), math.inf, corners[..., 3, :])
        return xp.concat([corners[..., :3, :], last[..., None, :]], axis=-2)

    both = from_rows(cost, a, b), from_rows(cost.transposed, b, a)
    return _only_used(xp.concat(both, axis=-1), levels)


def _largest_ordinary(corners: Array) -> Array:
    """A magnitude between the ordinary costs and the sentinels, or the largest float if none.

    It is taken at the lowest gap in the sorted magnitudes that has only sentinels above it.
    """
    lib = library(corners)
    xp, sizes = lib.xp, lib.xp.sort(lib.xp.abs(_flat(corners)), axis=-1, stable=False)
    below, above = sizes[..., :-1], sizes[..., 1:]
    finite = xp.count_nonzero(sizes < math.inf, axis=-1, keepdims=True)
    rank = arange(below.shape[-1], sizes) + 1
    mostly_below = xp.astype(rank, sizes.dtype) >= MAJORITY * xp.astype(finite, sizes.dtype)
    # The costs above a gap are alike if the lowest third of them spans less than those below it.
    alike_above = lib.take(sizes, (2 * rank + finite) // 3) - above <= below
    # A cost that should be 0, such as that between equal vectors, may be left as a rounding error.
    # The gap above that is no sign of sentinels.
    beyond_rounding = below > ROUNDINGS * ulp(sizes) * lib.at_most(above, 1.0)
    wide_gap = above > WIDE_GAP * lib.at_least(below, 0.1)
    gaps = (
        beyond_rounding
        & (above > GAP * below)
        & (above < math.inf)
        & (mostly_below | alike_above | wide_gap)
    )
    return lib.least(xp.where(gaps, 2 * below, float(xp.finfo(sizes.dtype).max)))


def _trimmed(differences: Array, sizes: Array, limit: Array, quantile: Array) -> Scale:
    """The root mean square of the differences, without outliers and without sentinels.

    ``sizes`` holds the largest cost in each difference, which is a sentinel if it is above
    ``limit``.
    """
    lib = library(sizes)
    xp, differences = lib.xp, lib.xp.abs(differences)
    allowed = (sizes <= limit) & (differences < math.inf)
    nonzero = allowed & (differences > ROUNDINGS * ulp(sizes) * sizes)
    count = lib.total(xp.astype(nonzero, sizes.dtype))
    rising = xp.sort(xp.where(nonzero, differences, math.inf), axis=-1, stable=False)
    rank = xp.astype(xp.where(count > 0, quantile * count, 0.0), arange(0, sizes).dtype)
    cutoff = lib.take(rising, rank) * TAIL / -xp.log1p(-quantile)
    kept = xp.astype(allowed & (differences <= cutoff), sizes.dtype)
    kept = safe_divide(kept, lib.total(kept))
    value = root_mean_square(xp.where(nonzero, kept, 0.0), differences)
    return Scale(value, lib.dot(kept, xp.where(allowed, sizes, 0.0)), count < ENOUGH)


def _halves(x: Array) -> tuple[Array, Array]:
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def _flat(corners: Array) -> Array:
    return library(corners).xp.reshape(corners, (*corners.shape[:-2], 4 * corners.shape[-1]))
