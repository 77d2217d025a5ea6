"""Price a large cloud in a few dimensions by searching a tree of boxes around its points.

The cost is convex, so about the centre c of a box it has a lower bound:

    C(x, y) >= C(x, c) + <gradient, y - c> + curvature |y - c|^2,

where the curvature is 1 for squared distances and 0 for any other power. Each box also holds a
plane that lies below curvature |y - c|^2 - g(y) at all its points. The sum of the two bounds is
linear in y, so it is least at a corner of the box. Near the best partners of x the two slopes
cancel, and the bound errs only by the square of the box's size. A bound from the largest g in the
box would err by the first power, and rule out far fewer boxes.

A box is skipped only if its bound shows that it improves no lane, so the minima are exactly those
over all pairs. Neighbours need the same boxes, so a tile of them descends together.
"""

import math
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from ..._compiled.numba_ import exp, helper, jit
from ..._compiled.threads import split_over_threads, stop_if_interrupted
from ..._core.cost import Cost
from ..._core.entries import pair_costs
from ..vertex import Floats, Indices
from .pricing import Change, Costs, Levels, Rows, Selective, plain, reduced, two_sum
from .state import Lanes

# Candidate arcs for each node. Sweeps are cheap here, so it pays to pivot on fewer than otherwise.
_ARCS_PER_NODE = 7
# Points are padded with zeros to this many coordinates, so that one unrolled loop serves all.
_AXES = 4
# A box with up to this many points is not split. Half as many make a search slower.
_LEAF = 32
# Points that descend together. With half as many, starting the vector loops makes a search slower.
_TILE = 64
# At most one box waits on each level of the tree.
_MOST_LEVELS = 64
# If ties let no box be skipped, a pair takes as long as this many entries of a matrix.
_ENTRIES_PER_PAIR = 4
# Ulps of its terms by which a bound is lowered, for its own rounding and that of C - g.
_ULPS = 16.0
_MARGIN = _ULPS * 2.0**-52
# The slope of a plane is fitted to about this many points of its box. More hardly improve it.
_FITTED = 16
# Along an axis with less than this share of a box's variance, rounding would decide the slope.
_RIDGE = 1e-9
# A general power is exp(z), where z is below 710 and right to a few ulps. So a bound on it allows
# for this many times the usual rounding, for each unit of p.
_POWER_ROUNDING = 256.0
_LEAST_NORMAL = 2.0**-1022
_BITS_OF_ROOT_HALF = int(np.sqrt(0.5).view(np.int64))


class Searched(Selective):
    """The cost |x - y|**p between points that stand in `spatial_order`.

    If ``cost`` has one more row and column than there are points, those are a border.
    """

    few_lanes = True

    def __init__(self, cost: Cost, x: Floats, y: Floats, *, p: float) -> None:
        self.cost, self.shape = cost, cost.shape
        self.boxes = Boxes.around(x, p), Boxes.around(y, p)
        self.levels: Levels = ()

    @property
    def lanes(self) -> int:
        n, m = self.shape
        return min(len(self.boxes[1].points), (_ARCS_PER_NODE * (n + m) // n) | 1)

    def find(self, duals: Floats, found: Lanes, *, side: int) -> None:
        own, other = self._cloud(side), self._cloud(1 - side)
        n, m = len(own.boxes.points), len(other.boxes.points)
        search(own, other, duals[:m], Lanes(*(x[:n] for x in found)))
        if len(duals) > m:
            self._price_border(duals, found, side)

    def at(self, rows: Indices, columns: Indices) -> Floats:
        costs = np.asarray(pair_costs(self.cost, rows, columns), np.float64)
        return reduced(self.levels, costs, rows, columns)

    def changed(self, change: Change) -> Costs:
        """No bound holds after an arbitrary change, so all pairs have to be read."""
        return Rows.of(self.cost).minus(self.levels).changed(change)

    def minus(self, levels: Levels) -> Self:
        other = copy(self)
        other.levels = self.levels + levels
        return other

    def _cloud(self, side: int) -> "Cloud":
        count = len(self.boxes[side].points)
        subtracted = np.array([level[side][:count] for level in self.levels])
        return Cloud(self.boxes[side], subtracted.reshape(-1, count))

    def _price_border(self, duals: Floats, found: Lanes, side: int) -> None:
        """Offer the other side's border to this side's points, and price this side's border."""
        (count, lanes), last = found.value.shape, len(duals) - 1

        def costs_between(own: Indices, other: Indices) -> Floats:
            ends = np.broadcast_arrays(own, other)
            return self.at(*(ends[::-1] if side else ends))

        costs, lane = costs_between(np.arange(count - 1), np.array([last])), last % lanes
        better = np.flatnonzero(costs - duals[last] < found.value[:-1, lane])
        found.partner[better, lane], found.cost[better, lane] = last, costs[better]
        found.value[better, lane] = costs[better] - duals[last]

        costs = costs_between(np.array([count - 1]), np.arange(len(duals)))
        values = np.pad(costs - duals, (0, -len(duals) % lanes), constant_values=np.inf)
        best = values.reshape(-1, lanes).argmin(axis=0) * lanes + np.arange(lanes)
        found.partner[-1], found.value[-1], found.cost[-1] = best, values[best], costs[best]


def spatial_order(points: Floats) -> Indices:
    """The order of a k-d tree, in which each half, each quarter and so on is compact.

    Each part is sorted along its longest side and halved, down to parts of two to four points.
    """
    count = len(points)
    ranks = np.stack([np.argsort(np.argsort(along)) for along in points.T], axis=1)
    order = np.arange(count)
    for level in range(count.bit_length() - 2):
        stop_if_interrupted()
        (starts, part), placed = equal_parts(count, level), points[order]
        extent = np.maximum.reduceat(placed, starts) - np.minimum.reduceat(placed, starts)
        order = order[np.argsort(part * count + ranks[order, extent.argmax(axis=1)[part]])]
    return order


def equal_parts(count: int, level: int) -> tuple[Indices, Indices]:
    """Cut ``count`` points into 2**level parts: the first point of each, and each point's part."""
    ends = (np.arange(2**level + 1) * count) >> level
    return ends[:-1], np.repeat(np.arange(2**level), np.diff(ends))


class Boxes(NamedTuple):
    """A binary tree over points in `spatial_order`. Box k has the children 2k and 2k + 1."""

    points: Floats  # (m, _AXES)
    centre: Floats  # (boxes, _AXES)
    half: Floats  # (boxes, _AXES) How far the points lie from the centre at most.
    slope: Floats  # (boxes, _AXES) Of the plane.
    height: Floats  # (boxes,) Of the plane at the centre, or inf if all points are hidden.
    p: float  # The power of the distance that is the cost.
    single: bool  # Whether it is computed in float32. A flag saves compiling for a second dtype.
    error: float  # The share of a cost that rounding may take off.
    underflow: float  # What a cost may lose beside that.

    @classmethod
    def around(cls, given: Floats, p: float) -> Self:
        points = np.zeros((len(given), _AXES))
        points[:, : given.shape[1]] = given
        starts, _ = equal_parts(len(points), ((len(points) - 1) // _LEAF).bit_length())
        low, high = np.zeros((2, 2 * len(starts), _AXES))
        for ends, extreme in (low, np.minimum), (high, np.maximum):
            ends[len(starts) :] = extreme.reduceat(points, starts)
            for level in reversed(range(len(starts).bit_length() - 1)):
                children = ends[2 << level : 4 << level]
                ends[1 << level : 2 << level] = extreme(children[::2], children[1::2])
        centre, info = (low + high) / 2, np.finfo(given.dtype)
        tiny = float(info.smallest_normal)
        return cls(
            points=points,
            centre=centre,
            half=np.maximum(high - centre, centre - low),
            slope=np.zeros_like(centre),
            height=np.zeros(len(centre)),
            p=float(p),
            single=info.bits == 32,
            error=_ULPS * float(info.eps) * (1.0 if p in (1, 2) else _POWER_ROUNDING * p),
            underflow=_AXES * tiny ** min(p / 2, 1.0),
        )


class Cloud(NamedTuple):
    boxes: Boxes
    subtracted: Floats  # (levels, points) The duals that `refine` has subtracted from the cost.


def search(own: Cloud, other: Cloud, g: Floats, found: Lanes) -> None:
    """Fill ``found`` for the points of ``own``. A g of -inf hides its point of ``other``."""
    _fit_planes(other.boxes, g + _sum_rounded_up(other.subtracted))
    count = len(own.boxes.points)
    # With a power of two, each tile is one of the compact parts of `spatial_order`.
    tiles = 1 << ((count - 1) // _TILE).bit_length()
    given = tiles, _TILE, own, other, _sum_rounded_up(own.subtracted), plain(g), found
    split_over_threads(_descend, tiles, _ENTRIES_PER_PAIR * count * len(g), *given)


def _sum_rounded_up(levels: Floats) -> Floats:
    return np.asarray(np.sum(levels + _MARGIN * np.abs(levels), axis=0))


@jit()
def _fit_planes(boxes: Boxes, g: Floats) -> None:
    """Write each box's slope and height. A g of -inf hides its point.

    Any slope gives a true bound once the height is low enough, and least squares give a close one.
    """
    sums, terms = np.empty((_AXES + 1, _AXES + 2)), np.empty(_AXES + 2)
    count = 1  # Of the boxes on the level of box k.
    for k in range(1, len(boxes.height)):
        count *= 2 if k == 2 * count else 1
        lo, hi = (k - count) * len(g) // count, (k - count + 1) * len(g) // count
        for p in range(_AXES + 1):
            for q in range(_AXES + 2):
                sums[p, q] = 0.0
        for j in range(lo, hi, (hi - lo) // _FITTED | 1):
            _write_terms(boxes, k, j, g[j], terms)
            for p in range(_AXES + 1 if g[j] > -np.inf else 0):
                for q in range(_AXES + 2):
                    sums[p, q] += terms[p] * terms[q]
        _solve_for_slope(sums, boxes.slope[k])
        boxes.height[k] = np.inf
        for j in range(lo, hi):
            _write_terms(boxes, k, j, g[j], terms)
            height, size = terms[-1], abs(terms[-1]) + abs(g[j])
            for p in range(_AXES):
                height -= boxes.slope[k, p] * terms[1 + p]
                size += abs(boxes.slope[k, p]) * boxes.half[k, p]
            if g[j] > -np.inf:
                lowered = height - _MARGIN * size if math.isfinite(size) else -np.inf
                boxes.height[k] = min(boxes.height[k], lowered)


@helper
def _write_terms(boxes: Boxes, k: int, j: int, g: float, terms: Floats) -> None:
    """The fit's regressors 1 and y - c for point j, and its target curvature |y - c|^2 - g."""
    terms[0], terms[-1] = 1.0, -g
    for p in range(_AXES):
        terms[1 + p] = boxes.points[j, p] - boxes.centre[k, p]
        terms[-1] += terms[1 + p] * terms[1 + p] * (boxes.p == 2)


@helper
def _solve_for_slope(sums: Floats, slope: Floats) -> None:
    """Gauss-Jordan elimination on the normal equations, whose right side is the last column."""
    variance = 0.0
    for p in range(1, _AXES + 1):
        variance += sums[p, p]
    for p in range(_AXES + 1):
        sums[p, p] += _RIDGE * variance if p else 0.0
        for row in range(_AXES + 1):
            factor = sums[row, p] / sums[p, p] if row != p else 0.0
            for q in range(_AXES + 2):
                sums[row, q] -= factor * sums[p, q]
    for p in range(_AXES):
        fitted = sums[1 + p, -1] / sums[1 + p, 1 + p]
        slope[p] = fitted if math.isfinite(fitted) else 0.0


@jit()
def _descend(
    lo: int, hi: int, tiles: int, size: int, own: Cloud, other: Cloud, allowance: Floats, g: Floats,
    found: Lanes,
) -> None:  # fmt: skip
    """Search for the tiles from lo up to hi: depth first, and the more promising child first.

    ``allowance`` is what `refine` has subtracted for each point of ``own``, rounded up. The tiles'
    ``size`` is an argument because the compiler would unroll loops of a known length, and then not
    vectorise them.
    """
    boxes, (count, lanes), levels = other.boxes, found.value.shape, len(own.subtracted)
    leaves = len(boxes.height) // 2
    x, subtracted = np.empty((_AXES, size)), np.empty((levels, size))
    values, partners = np.empty((lanes, size)), np.empty((lanes, size), np.int64)
    costs, block, lost = np.empty((lanes, size)), np.empty((_LEAF, size)), np.empty(size)
    worst, allowed = np.empty(size), np.empty(size)
    stack, bounds = np.empty(_MOST_LEVELS, np.int64), np.empty((_MOST_LEVELS, size))
    for tile in range(lo, hi):
        start, stop = tile * count // tiles, (tile + 1) * count // tiles
        for i in range(size):
            point = min(start + i, stop - 1)
            for p in range(_AXES):
                x[p, i] = own.boxes.points[point, p]
            for level in range(levels):
                subtracted[level, i] = own.subtracted[level, point]
            for lane in range(lanes):
                values[lane, i], costs[lane, i], partners[lane, i] = np.inf, np.inf, lane
            worst[i], bounds[0, i], allowed[i] = np.inf, -np.inf, allowance[point]
        stack[0], top = 1, 0
        while top >= 0:
            k, wanted = stack[top], False
            for i in range(size):
                wanted |= not bounds[top, i] >= worst[i]
            if wanted and k < leaves:
                _push_children(boxes, k, x, stack[top:], bounds[top], bounds[top + 1])
                top += 1
                continue
            top -= 1
            if wanted:
                first, end = (k - leaves) * len(g) // leaves, (k - leaves + 1) * len(g) // leaves
                _write_costs(x, boxes.points[first:end], boxes.p != 1, boxes.single, block)
                for j in range(end - first if boxes.p != 1 and boxes.p != 2 else 0):
                    _raise_squares(block[j], boxes.p)
                if levels:
                    _subtract_levels(
                        subtracted, other.subtracted, first, block[: end - first], lost
                    )
                _offer(block, g, first, end, partners, values, costs)
                _write_worst(values, allowed, worst)
        for i in range(stop - start):
            for lane in range(lanes):
                found.partner[start + i, lane] = partners[lane, i]
                found.value[start + i, lane] = values[lane, i]
                found.cost[start + i, lane] = costs[lane, i]


@helper
def _push_children(
    boxes: Boxes, k: int, x: Floats, stack: Indices, later: Floats, sooner: Floats
) -> None:
    """Replace box k on the stack by its children, each with its bounds, the better one on top."""
    _write_bounds(boxes, 2 * k, x, later)
    _write_bounds(boxes, 2 * k + 1, x, sooner)
    swap = later[len(later) // 2] < sooner[len(later) // 2]
    for i in range(len(later) if swap else 0):
        later[i], sooner[i] = sooner[i], later[i]
    stack[0], stack[1] = 2 * k + swap, 2 * k + 1 - swap


@helper
def _write_costs(x: Floats, y: Floats, squared: bool, single: bool, block: Floats) -> None:
    """The distances or their squares from a leaf's points y to a tile's x, which are columns."""
    for j in range(len(y)):
        y0, y1, y2, y3 = _coordinates(y, j)
        for i in range(x.shape[1]):
            d0, d1, d2, d3 = x[0, i] - y0, x[1, i] - y1, x[2, i] - y2, x[3, i] - y3
            if single:  # Rounding a float64 difference of float32s gives their float32 difference.
                block[j, i] = _cost_of(
                    _to_float32(d0), _to_float32(d1), _to_float32(d2), _to_float32(d3), squared
                )
            else:
                block[j, i] = _cost_of(d0, d1, d2, d3, squared)


@helper
def _raise_squares(squares: Floats, p: float) -> None:
    """Replace each square by its power p / 2. This is vectorised, and the C library's is not."""
    for i in range(len(squares)):
        # The square is 2**k m, with m between the roots of 1/2 and 2.
        bits = np.float64(squares[i]).view(np.int64)
        k = (bits - _BITS_OF_ROOT_HALF) >> 52
        m = np.int64(bits - (k << 52)).view(np.float64)
        # log m = 2 atanh t, whose series is below the rounding after ten terms.
        t, series = (m - 1) / (m + 1), 0.0
        for term in range(10):
            series = series * (t * t) + 2 / (19 - 2 * term)
        z = p / 2 * (k * math.log(2) + t * series)
        is_normal = (squares[i] >= _LEAST_NORMAL) & (z >= math.log(_LEAST_NORMAL) + 0.1)
        squares[i] = exp(z) if is_normal else 0.0


@helper
def _to_float32(x: float) -> float:
    return np.float32(x)  # type: ignore[return-value]


@helper
def _subtract_levels(f: Floats, g: Floats, first: int, block: Floats, lost: Floats) -> None:
    """What `pricing.reduced` does, for the block of a leaf that begins at point ``first``."""
    for j in range(len(block)):
        for level in range(len(f)):
            dual = g[level, first + j]
            for i in range(len(lost)):
                block[j, i], error = two_sum(block[j, i], -(f[level, i] + dual))
                lost[i] = lost[i] + error if level else error
        for i in range(len(lost)):
            block[j, i] += lost[i]


@helper
def _offer(
    block: Floats, g: Floats, first: int, end: int, partners: Indices, values: Floats, costs: Floats
) -> None:
    """Let each point of a leaf replace the best partner in its lane, wherever it is better."""
    lane = first % len(values)
    for j in range(first, end):
        row, dual, k = np.uint64(j - first), g[j], np.uint64(lane)
        for i in range(block.shape[1]):
            value = block[row, i] - dual
            if value < values[k, i]:
                partners[k, i], values[k, i], costs[k, i] = j, value, block[row, i]
        lane = lane + 1 if lane + 1 < len(values) else 0


@helper
def _write_worst(values: Floats, allowance: Floats, worst: Floats) -> None:
    """For each point, the bound at or above which a box can improve none of its lanes."""
    for i in range(len(worst)):
        worst[i] = values[0, i]
    for lane in range(1, len(values)):
        for i in range(len(worst)):
            worst[i] = max(worst[i], values[lane, i])
    for i in range(len(worst)):
        worst[i] += allowance[i] + _MARGIN * abs(worst[i])


@helper
def _cost_of(d0: float, d1: float, d2: float, d3: float, squared: bool) -> float:
    """The length of these differences or its square, rounded as the metric does in their dtype."""
    square = d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
    return np.float64(square if squared else np.sqrt(square))


@helper
def _coordinates(points: Floats, k: int) -> tuple[float, float, float, float]:
    return points[k, 0], points[k, 1], points[k, 2], points[k, 3]


@helper
def _write_bounds(boxes: Boxes, k: int, x: Floats, bounds: Floats) -> None:
    """For each column of x, a lower bound on C - g in box k that allows for rounding."""
    c0, c1, c2, c3 = _coordinates(boxes.centre, k)
    h0, h1, h2, h3 = _coordinates(boxes.half, k)
    s0, s1, s2, s3 = _coordinates(boxes.slope, k)
    p, error, general = boxes.p, boxes.error, boxes.p != 1 and boxes.p != 2
    to_corner = _cost_of(h0, h1, h2, h3, p != 1)
    to_corner = to_corner ** (p / 2) if general else to_corner
    height = boxes.height[k] - (error * to_corner + 2 * boxes.underflow)
    for i in range(len(bounds) if general else 0):
        bounds[i] = _cost_of(c0 - x[0, i], c1 - x[1, i], c2 - x[2, i], c3 - x[3, i], True)
    if general:
        _raise_squares(bounds, p)
    for i in range(len(bounds)):
        d0, d1, d2, d3 = c0 - x[0, i], c1 - x[1, i], c2 - x[2, i], c3 - x[3, i]
        cost = bounds[i] if general else _cost_of(d0, d1, d2, d3, p != 1)
        # The gradient is the difference times this rate. Where that underflows, it errs towards 0.
        rate = 2.0 if p == 2 else p * cost / max(_cost_of(d0, d1, d2, d3, True), _LEAST_NORMAL)
        drop = h0 * abs(rate * d0 + s0) + h1 * abs(rate * d1 + s1)
        drop += h2 * abs(rate * d2 + s2) + h3 * abs(rate * d3 + s3)
        bounds[i] = height + (cost * (1 - error) - drop)
