"""Find each point's best partners by descending through the other side's `Boxes`.

Neighbours want the same boxes, so a tile of them descends together, in vector registers. A box is
skipped only if its bound shows that it betters nothing, so the minima are those over all pairs.
"""

from typing import NamedTuple, Self

import numpy as np

from ..._compiled.numba_ import helper, jit
from ..._compiled.threads import split_over_threads
from ..vertex import Floats, Indices
from .boxes import AXES, LEAF, MARGIN, Boxes, bound, coordinates, cost_of, lay_planes
from .rows import plain, two_sum

# Points that descend together. With half as many, starting the vector loops makes a search slower.
_TILE = 64
# A box waits on each level of the tree at most.
_MOST_LEVELS = 64
# If ties let no box be skipped, a pair takes as long as this many entries of a matrix.
_ENTRIES_PER_PAIR = 4


class Lanes(NamedTuple):
    """For each point, its best partner j in each lane j mod k, as in a `Sweep`."""

    partner: Indices
    value: Floats  # C - g there, or inf if the whole lane is hidden.
    cost: Floats

    @classmethod
    def single(cls, count: int) -> Self:
        return cls(np.empty((count, 1), np.int64), *np.empty((2, count, 1)))


class Cloud(NamedTuple):
    boxes: Boxes
    taken: Floats  # (levels, points) The duals that `refine` has taken off the cost, if any.


def search(own: Cloud, other: Cloud, g: Floats, found: Lanes) -> None:
    """Fill ``found`` for the points of ``own``. A g of -inf hides its point of ``other``."""
    lay_planes(other.boxes, g + _sum_rounded_up(other.taken))
    count = len(own.boxes.points)
    tiles = 1 << ((count - 1) // _TILE).bit_length()  # So each is a part of `spatial_order`.
    given = tiles, _TILE, own, other, _sum_rounded_up(own.taken), plain(g), found
    split_over_threads(_descend, tiles, _ENTRIES_PER_PAIR * count * len(g), *given)


def _sum_rounded_up(taken: Floats) -> Floats:
    return np.asarray(np.sum(taken + MARGIN * np.abs(taken), axis=0))


@jit()
def _descend(
    lo: int, hi: int, tiles: int, size: int, own: Cloud, other: Cloud, allowance: Floats, g: Floats,
    found: Lanes,
) -> None:  # fmt: skip
    """Depth first, and the more promising child first.

    ``size`` is an argument because the compiler would unroll loops of a known length, and then not
    vectorise them.
    """
    boxes, (count, lanes), levels = other.boxes, found.value.shape, len(own.taken)
    leaves = len(boxes.height) // 2
    x, taken = np.empty((AXES, size)), np.empty((levels, size))
    values, partners = np.empty((lanes, size)), np.empty((lanes, size), np.int64)
    costs, block, lost = np.empty((lanes, size)), np.empty((LEAF, size)), np.empty(size)
    worst, spare = np.empty(size), np.empty(size)
    waiting, bounds = np.empty(_MOST_LEVELS, np.int64), np.empty((_MOST_LEVELS, size))
    for tile in range(lo, hi):
        start, stop = tile * count // tiles, (tile + 1) * count // tiles
        for i in range(size):
            point = min(start + i, stop - 1)
            for p in range(AXES):
                x[p, i] = own.boxes.points[point, p]
            for level in range(levels):
                taken[level, i] = own.taken[level, point]
            for lane in range(lanes):
                values[lane, i], costs[lane, i], partners[lane, i] = np.inf, np.inf, lane
            worst[i], bounds[0, i], spare[i] = np.inf, -np.inf, allowance[point]
        waiting[0], top = 1, 0
        while top >= 0:
            k, wanted = waiting[top], False
            for i in range(size):
                wanted |= not bounds[top, i] >= worst[i]
            if wanted and k < leaves:
                _wait_for_children(boxes, k, x, waiting[top:], bounds[top], bounds[top + 1])
                top += 1
                continue
            top -= 1
            if wanted:
                first, end = (k - leaves) * len(g) // leaves, (k - leaves + 1) * len(g) // leaves
                _write_costs(x, boxes.points[first:end], boxes.squared, boxes.single, block)
                if levels:
                    _take_off(taken, other.taken, first, block[: end - first], lost)
                _offer(block, g, first, end, partners, values, costs)
                _write_worst(values, spare, worst)
        for i in range(stop - start):
            for lane in range(lanes):
                found.partner[start + i, lane] = partners[lane, i]
                found.value[start + i, lane] = values[lane, i]
                found.cost[start + i, lane] = costs[lane, i]


@helper
def _wait_for_children(
    boxes: Boxes, k: int, x: Floats, waiting: Indices, later: Floats, sooner: Floats
) -> None:
    bound(boxes, 2 * k, x, later)
    bound(boxes, 2 * k + 1, x, sooner)
    swap = later[len(later) // 2] < sooner[len(later) // 2]
    for i in range(len(later) if swap else 0):
        later[i], sooner[i] = sooner[i], later[i]
    waiting[0], waiting[1] = 2 * k + swap, 2 * k + 1 - swap


@helper
def _write_costs(x: Floats, y: Floats, squared: bool, single: bool, block: Floats) -> None:
    for j in range(len(y)):
        y0, y1, y2, y3 = coordinates(y, j)
        for i in range(x.shape[1]):
            d0, d1, d2, d3 = x[0, i] - y0, x[1, i] - y1, x[2, i] - y2, x[3, i] - y3
            if single:  # A difference of float32s that is rounded twice is as if rounded once.
                block[j, i] = cost_of(_narrow(d0), _narrow(d1), _narrow(d2), _narrow(d3), squared)
            else:
                block[j, i] = cost_of(d0, d1, d2, d3, squared)


@helper
def _narrow(x: float) -> float:
    return np.float32(x)  # type: ignore[return-value]


@helper
def _take_off(f: Floats, g: Floats, first: int, block: Floats, lost: Floats) -> None:
    """What `reduced` does, to the costs of the points from ``first`` on."""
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
    """The bound from which a box can better no lane of a point."""
    for i in range(len(worst)):
        worst[i] = values[0, i]
    for lane in range(1, len(values)):
        for i in range(len(worst)):
            worst[i] = max(worst[i], values[lane, i])
    for i in range(len(worst)):
        worst[i] += allowance[i] + MARGIN * abs(worst[i])
