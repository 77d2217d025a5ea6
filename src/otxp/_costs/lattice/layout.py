"""One problem's two clouds in tiles, the time that a pass over them takes, and that pass."""

import dataclasses
import math
from typing import Self

import numpy as np

from ..._arrays import Array, Host, library, replace
from ..streamed import Quadratic
from .frame import Framed, framed
from .sums import NOTHING, Side, log_sums
from .tiles import Tiling, leaves_of, tiling
from .windows import ROUNDED, Boxes, Region, padding_for, regions, spacing_for

# Nanoseconds on one core: for a tile, a point, a node of a window, a point with a node, and a pair
# of tiles. Only their ratios to `Quadratic.pass_time` matter.
PER_TILE, PER_POINT, PER_NODE, PER_FEATURE, PER_PAIR = 1e5, 200.0, 15.0, 0.13, 30.0
# A window's midpoints span about this many sqrt(eps) more than its tile, unless the clouds end.
WINDOW = 8.0
# Beyond this many tiles, bounding their pairs alone takes many seconds.
MOST_TILES = 2**15
# So does finding this many, lonely ones included. Streaming some points pays only from the second.
MOST_LEAVES, MANY_LONELY = 2**18, 256
# What an exponent may be off by, as a share of the terms in it: a few hundred ulps of float64.
ROUNDING = 2.0**-45


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    rows: Tiling
    columns: Tiling
    centre: Host  # Of the columns for which it was made.

    @classmethod
    def of(
        cls, x: Host, y: Host, a: Host, b: Host, eps: float, error: float, *, within: float
    ) -> Self | None:
        """None if so many tiles are needed that a pass cannot end ``within`` this time."""
        clouds = framed(x, y, a, b, eps)
        rows, columns = (_tiled(cloud, eps, error, within) for cloud in clouds)
        return cls(rows, columns, clouds[1].centre) if rows and columns else None

    @property
    def transposed(self) -> Self:
        return type(self)(self.columns, self.rows, self.centre)

    @property
    def tiles(self) -> float:
        """How many equal tiles would be as crowded, on the side where that is fewer."""
        counts = (np.diff(side.starts) for side in (self.rows, self.columns))
        return min(float(count.sum() ** 2 / (count @ count)) for count in counts)

    @property
    def stray_share(self) -> float:
        """Of the pairs, those that are streamed all the same."""
        return sum(len(side.strays) / len(side.order) for side in (self.rows, self.columns))

    def expected_time(self, eps: float, error: float) -> float:
        """Before any potential is known, and so without the windows."""
        sides, d = (self.rows, self.columns), self.rows.centres.shape[1]
        boxes = [Boxes.of(side, eps) for side in sides]
        extent = sum(np.ptp(np.concatenate([c - r, c + r]), axis=0) for c, r in boxes) / 2
        time = PER_PAIR * len(self.rows.centres) * len(self.columns.centres)
        for side, (_, radii) in zip(sides, boxes, strict=True):
            widths = np.minimum(extent, 2 * radii + WINDOW) + 2 * padding_for(error, d)
            time += _time(np.diff(side.starts), widths / spacing_for(error, d))
        return time

    def time(self, found: list[Region]) -> float:
        counts = np.diff(self.rows.starts), np.diff(self.columns.starts)
        return sum(
            _time(count[windows.tiles], windows.high - windows.low)
            for region in found
            for count, windows in zip(counts, region, strict=True)
        )


def _tiled(cloud: Framed, eps: float, error: float, streaming: float) -> Tiling | None:
    """Where there are many lonely points, as in a heavy tail, it is faster to stream those."""
    most = min(MOST_LEAVES, int(streaming / PER_TILE))
    leaves = leaves_of(cloud, eps, ROUNDED * error / ROUNDING, most)
    few = (PER_TILE + PER_PAIR * len(leaves)) / (streaming / len(cloud.extra))
    crowded = [leaf for leaf in leaves if len(leaf.index_of) > few]
    leaves = crowded if len(leaves) - len(crowded) > MANY_LONELY else leaves
    return tiling(cloud, leaves) if 0 < len(leaves) <= MOST_TILES else None


def _time(counts: Host, widths: Host) -> float:
    nodes = np.prod(widths, axis=1, dtype=np.float64)
    return float(np.sum(PER_TILE + PER_POINT * counts + nodes * (PER_NODE + PER_FEATURE * counts)))


def soft_sums(
    cost: Quadratic, layout: Layout | None, logs: Array, guides: Array, eps: float, error: float
) -> Array:
    """log sum_j exp(logs_j - C_ij / eps) for each row of logs (k, m), in one problem in float64.

    All k are sums over one matrix. For each row of ``guides`` in their place, the result would be
    right to the share ``error``, and lower logs are off by no more than that.
    """
    lib = library(logs)
    xp, k, seen = lib.xp, logs.shape[0], lib.to_numpy(guides)
    largest = seen.max(axis=0)
    if not (largest < math.inf).all():
        return lib.full((k, cost.shape[0]), math.nan, logs)
    if layout is None and np.isfinite(largest).any():
        x, y, within = lib.to_numpy(cost.x), lib.to_numpy(cost.y), cost.pass_time(1)
        layout = Layout.of(x, y, np.ones(len(x)), largest > -math.inf, eps, error, within=within)
    if layout is None:
        return _streamed(cost, logs, eps)
    rows, columns = layout.rows, layout.columns
    found = regions(rows, columns, seen[:, columns.tiled] - columns.extra / eps, eps, error)
    # Streaming is slower in float64, but hardly so for more vectors.
    if layout.time(found) * k > cost.pass_time(layout.tiles) * (8 + k / 4):
        return _streamed(cost, logs, eps)

    def take(x: Array, index: Host, axis: int) -> Array:
        return xp.take(x, lib.from_numpy(index, x), axis=axis)

    x_side, y_side = Side.of(rows, eps, logs), Side.of(columns, eps, logs)
    tiled = take(logs, columns.tiled, 1) - lib.from_numpy(columns.extra / eps, logs)
    sums = log_sums(x_side, y_side, tiled, found, spacing_for(error, cost.x.shape[-1]))
    sums -= lib.from_numpy(rows.extra / eps, logs)
    if len(strays := columns.strays[np.isfinite(largest[columns.strays])]):
        far = replace(cost, x=take(cost.x, rows.tiled, 0), y=take(cost.y, strays, 0))
        sums = xp.logaddexp(sums, _streamed(far, take(logs, strays, 1), eps))
    if len(rows.strays):
        far = replace(cost, x=take(cost.x, rows.strays, 0))
        sums = xp.concat([sums, _streamed(far, logs, eps)], axis=1)
    return take(xp.where(sums > NOTHING / 2, sums, -math.inf), rows.places, 1)


def _streamed(cost: Quadratic, logs: Array, eps: float) -> Array:
    lib = library(logs)
    xp, largest = lib.xp, lib.xp.max(logs, axis=0)
    F, v = cost.minima(eps * largest), xp.exp(logs - lib.at_least(largest, NOTHING))
    F = xp.where(math.inf > F, F, 0.0)
    sums = cost.kernel(F, eps * largest, lib.full((1,), eps, logs)).times(v.mT)
    return xp.log(sums.mT) - F / eps
