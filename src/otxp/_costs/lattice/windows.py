"""Which nodes of the lattice each tile needs, for every row's sum to a given relative error.

A pair of points needs the nodes near its midpoint. A pair of tiles is dropped if bounds show that
it adds next to nothing to the sum of any of its rows. A tile's window is the box around the nodes
that its other pairs need. All this is small work on the host, with lengths in units of sqrt(eps).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._arrays import Host
from .tiles import Tiling

# Shares of the error: the lattice's spacing, the nodes beyond a pair's padding, the dropped pairs,
# and rounding. Nodes grow fastest with the first.
ALIASED, CUT, DROPPED, ROUNDED = 0.7, 0.1, 0.05, 0.1
# Points of a tile from which the slope of its potential is estimated. A poor one costs only time.
PROBES = 24
# Pairs of tiles that are bounded at once, which stay in cache.
PAIRS_AT_ONCE = 2**15
# Rates at which the tails of a window are bounded. The best is 8 times the distance to their start.
RATES = (8.0, 16.0)
# A tile's features span exp(+-4 x its range). Up to this, all terms that count fit in float64.
LARGEST_RANGE = 100.0
# Nodes that are held at once.
MOST_NODES = 2**20


class Boxes(NamedTuple):
    centres: Host
    radii: Host

    @classmethod
    def of(cls, tiling: Tiling, eps: float) -> "Boxes":
        return cls(tiling.centres / eps**0.5, tiling.radii / eps**0.5)


class Windows(NamedTuple):
    """For some tiles, the nodes from ``low`` up to ``high`` (tiles, d), in steps of the lattice."""

    tiles: Host
    low: Host
    high: Host
    corner: Host  # The first node of their region.

    @property
    def within(self) -> Host:
        return self.low - self.corner

    def apart(self, boxes: Boxes, spacing: float) -> Host:
        """From the middle of each to the centre of its tile."""
        return boxes.centres[self.tiles] - (self.low + self.high - 1) * (spacing / 2)  # type: ignore[no-any-return]

    def ranges(self, boxes: Boxes, spacing: float) -> Host:
        """The most that <offset of a point, offset of a node> can be in each."""
        return np.vecdot(boxes.radii[self.tiles], self.high - 1 - self.low) * (spacing / 2)  # type: ignore[no-any-return]


class Region(NamedTuple):
    """A box of nodes that no other region shares, and the windows in it."""

    rows: Windows
    columns: Windows


def spacing_for(error: float, d: int) -> float:
    """By Poisson's formula, each axis is off by 2 exp(-(pi / 2 spacing)^2)."""
    return math.pi / (2 * math.sqrt(math.log(2 * d / (ALIASED * error))))


def padding_for(error: float, d: int) -> float:
    """On either side, the nodes beyond it hold less than exp(-4 padding^2) of a pair's sum."""
    return math.sqrt(math.log(2 * d / (CUT * error))) / 2


def regions(rows: Tiling, columns: Tiling, logs: Host, eps: float, error: float) -> list[Region]:
    """For the sums over the tiled columns of exp(logs - |x - y|^2), for each row of ``logs``."""
    x, y, d = Boxes.of(rows, eps), Boxes.of(columns, eps), rows.centres.shape[1]
    summaries = (_summary(columns, y, one, eps) for one in logs)
    parts = zip(*(some for one in summaries for some in _pairs(x, y, *one, error)), strict=True)
    i, j, first, last = (np.concatenate(part, axis=-1) for part in parts)
    spacing = spacing_for(error, d)
    low, high = np.ceil(first / spacing), np.floor(last / spacing) + 1
    some = np.flatnonzero((low < high).all(axis=0))
    low, high = (end.take(some, axis=1).astype(np.int64) for end in (low, high))
    found, pending = [], [(i[some], j[some], low, high)] * (len(some) > 0)
    while pending:
        i, j, low, high = pending.pop()
        first, last = low.min(axis=1), high.max(axis=1)
        if math.prod(map(int, last - first)) <= MOST_NODES:
            region = Region(_hulls(i, low, high), _hulls(j, low, high))
            ranges = region.rows.ranges(x, spacing), region.columns.ranges(y, spacing)
            if max(map(np.max, ranges)) <= LARGEST_RANGE:
                found.append(region)
                continue
        axis = np.argmax(last - first)
        cut = (first[axis] + last[axis]) // 2
        for lo, hi in (first[axis], cut), (cut, last[axis]):
            inside = np.flatnonzero((high[axis] > lo) & (low[axis] < hi))
            ends = low.take(inside, axis=1), high.take(inside, axis=1)
            for end in ends:
                end[axis] = end[axis].clip(lo, hi)
            pending.append((i[inside], j[inside], *ends))
    return found


def _summary(tiling: Tiling, y: Boxes, logs: Host, eps: float) -> tuple[Host, Host, Host]:
    """Each tile of columns as seen from the place where its terms are most even.

    That is the place, the log of the sum of exp(logs - |y|^2 + 2 <place, offset>), and the mean
    offset under those terms.
    """
    starts, counts, scale = tiling.starts[:-1], np.diff(tiling.starts), eps**-0.5
    probes = starts[:, None] + counts[:, None] * np.arange(PROBES) // PROBES
    seen = np.isfinite(logs[probes])[..., None]
    sample = np.where(seen, np.stack([*tiling.offsets[:, probes] * scale, logs[probes]], -1), 0.0)
    sample = seen * (sample - sample.sum(1, keepdims=True) / seen.sum(1, keepdims=True).clip(1))
    moments = sample[..., :-1].mT @ sample
    ridge = 1e-4 * np.eye(moments.shape[1])  # For tiles that are flat, or one point.
    slopes = np.linalg.solve(moments[..., :-1] + ridge, moments[..., -1:])[..., 0]

    for offsets, slope in zip(tiling.offsets, slopes.T, strict=True):
        logs = logs - offsets * (offsets / eps + np.repeat(slope * scale, counts))
    top = np.maximum.reduceat(logs, starts).clip(np.finfo(np.float64).min)
    terms = np.exp(logs - np.repeat(top, counts))
    sums = np.add.reduceat(terms, starts)
    means = np.add.reduceat(tiling.offsets * terms, starts, axis=1) * (scale / sums.clip(1))
    return y.centres - slopes / 2, top + np.log(sums) - np.vecdot(y.centres, y.centres), means.T


def _pairs(
    x: Boxes, y: Boxes, places: Host, log_sums: Host, means: Host, error: float
) -> Iterator[tuple[Host, Host, Host, Host]]:
    """For some rows at a time, the pairs of tiles that count, and the box (d, pairs) each needs.

    Apart from exp(-|x|^2), a tile adds exp(log_sum + 2 <x, centre>) times the mean of
    exp(2 <x - place, offset>) to the row x. Its box bounds that mean from above, and Jensen's
    inequality from below. The log of the sum of the lower bounds is convex in x, so its tangent at
    the centre of a tile of rows is below all their sums.
    """
    least = math.log(DROPPED * error / len(places))
    step, by_means = 1 + PAIRS_AT_ONCE // len(places), log_sums - 2 * np.vecdot(places, means)
    for first in range(0, len(x.centres), step):
        centres, radii = x.centres[first : first + step], x.radii[first : first + step]
        lower = by_means + 2 * centres @ (y.centres + means).T
        top = lower.max(axis=1, keepdims=True)
        shares = np.exp((lower - top).clip(-100))
        total = shares.sum(axis=1, keepdims=True)
        targets = shares @ (y.centres + means) / total
        margins = log_sums + 2 * centres @ y.centres.T - (top + np.log(total) + least)
        for k in range(centres.shape[1]):
            apart, tilt = centres[:, k, None] - places[:, k], y.centres[:, k] - targets[:, k, None]
            margins += _most(radii[:, k, None], y.radii[:, k], tilt, apart)
        i, j = np.nonzero(margins > 0)
        box = radii[i].T, y.radii[j].T, (y.centres[j] - targets[i]).T, (centres[i] - places[j]).T
        middles, (below, above) = (
            (centres[i] + y.centres[j]).T / 2,
            _reach(margins[i, j], *box, error),
        )
        yield i + first, j, middles - below, middles + above


def _most(row_radius: Host, radius: Host, tilt: Host, apart: Host) -> Host:
    """The largest 2 (p tilt + q apart + p q) for |p| <= row_radius and |q| <= radius."""
    tilt = row_radius * tilt
    return 2 * np.maximum(  # type: ignore[no-any-return]
        np.abs(apart + row_radius) * radius + tilt, np.abs(apart - row_radius) * radius - tilt
    )


def _reach(
    margins: Host, row_radius: Host, radius: Host, tilt: Host, apart: Host, error: float
) -> Iterator[Host]:
    """How far below, and then above, the midpoint of its centres a pair of tiles needs nodes.

    Padding all midpoints is enough. But a pair that only just counts needs far less, since
    exp(-4 z^2) <= exp(rate^2 / 16 - rate z) is one more tilt in the bound on what it adds.
    """
    rest = margins + math.log(2 * len(radius)) - _most(row_radius, radius, tilt, apart)
    for sign in -1, 1:
        reach = (row_radius + radius) / 2 + padding_for(error, len(radius))
        for rate in RATES:
            tilted = _most(row_radius, radius, tilt + sign * rate / 4, apart + sign * rate / 4)
            reach = np.minimum(reach, (rest + tilted) / rate + rate / 16)
        yield reach


def _hulls(tiles: Host, low: Host, high: Host) -> Windows:
    order = np.argsort(tiles.astype(np.uint16), kind="stable")
    starts = np.flatnonzero(np.diff(tiles[order], prepend=-1))
    low = np.minimum.reduceat(low.take(order, axis=1), starts, axis=1)
    high = np.maximum.reduceat(high.take(order, axis=1), starts, axis=1)
    return Windows(tiles[order[starts]], low.T, high.T, low.min(axis=1))
