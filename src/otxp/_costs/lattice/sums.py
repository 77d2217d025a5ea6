"""Spread the columns on the lattice and gather at the rows, by matrix products in float64.

For a point at the offset p from the centre c of its tile, and a node s at the offset t from the
middle w of the tile's window,

    -2 |c + p - s|^2 = -2 |c - s|^2 + 4 <p, t> - 2 <p, p + 2 (c - w)>.

The first term belongs to the node and the last to the point, and both stay in the log domain. The
exp of the one in between is a product over the axes, and of a bounded size.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._arrays import Array, Host, library
from ..._kernels import replaceable
from .tiles import Tiling
from .windows import Boxes, Region, Windows

# The log of nothing. Unlike -inf, it can be subtracted from itself.
NOTHING = -1e300
# The log of the largest term, which leaves float64 room for sums. Starting from the top keeps the
# least terms clear of the subnormal numbers, which are many times slower.
HIGHEST = 680.0
# A term this far below the largest, in logs, is lost in any sum.
LOST = 50.0


class Side(NamedTuple):
    """A tiling in units of sqrt(eps), with the offsets on the device."""

    starts: Host
    boxes: Boxes
    offsets: Array

    @classmethod
    def of(cls, tiling: Tiling, eps: float, like: Array) -> "Side":
        offsets = library(like).from_numpy(tiling.offsets, like) * eps**-0.5
        return cls(tiling.starts, Boxes.of(tiling, eps), offsets)


class _Tile(NamedTuple):
    points: slice
    window: tuple[slice, ...]  # Within the region, behind an axis for the vectors.
    offsets: Array
    steps: list[Array]  # 4 t for each axis, as a column.
    of_nodes: Array
    of_points: Array
    range: float


def log_sums(rows: Side, columns: Side, logs: Array, regions: list[Region], h: float) -> Array:
    """log sum_j exp(logs_j - |x_i - y_j|^2), for several vectors (k, m) in the order of tiles."""
    lib, d = library(logs), rows.offsets.shape[0]
    total = lib.full((logs.shape[0], rows.offsets.shape[1]), NOTHING, logs)
    for region in regions:
        shape = region.columns.high.max(axis=0) - region.columns.corner
        nodes = spread(logs, side=columns, windows=region.columns, shape=shape, h=h)
        found, done = gather(nodes, side=rows, windows=region.rows, h=h), 0
        for points in _runs(rows.starts, region.rows.tiles):
            new = found[:, done : (done := done + points.stop - points.start)]
            total[:, points] = lib.xp.logaddexp(total[:, points], new) if regions[1:] else new
    return total + d * math.log(2 * h / math.sqrt(math.pi))


def _runs(starts: Host, tiles: Host) -> Iterator[slice]:
    """The points of some tiles, in as few stretches as can be."""
    for run in np.split(tiles, np.flatnonzero(np.diff(tiles) > 1) + 1):
        yield slice(int(starts[run[0]]), int(starts[run[-1] + 1]))


@replaceable(lambda logs: 1, least=1)
def spread(logs: Array, *, side: Side, windows: Windows, shape: Host, h: float) -> Array:
    """log sum_j exp(logs_j - 2 |y_j - s|^2) at the nodes s of a region of this shape."""
    lib, size = library(logs), (logs.shape[0], *map(int, shape))
    top, sums = lib.full(size, NOTHING, logs), lib.full(size, 0.0, logs)
    for tile in _tiles(side, windows, h):
        new, old = _spread(tile, logs[:, tile.points]), top[tile.window]
        higher = lib.xp.maximum(old, new)
        sums[tile.window] *= lib.bounded_exp(old - higher, LOST)
        sums[tile.window] += lib.bounded_exp(new - higher, LOST)
        top[tile.window] = higher
    return top + lib.xp.log(sums)


@replaceable(lambda nodes: 1, least=1)
def gather(nodes: Array, *, side: Side, windows: Windows, h: float) -> Array:
    """log sum_s exp(nodes_s - 2 |x_i - s|^2) at the points of the tiles that have a window."""
    found = [_gather(tile, nodes[tile.window]) for tile in _tiles(side, windows, h)]
    return library(nodes).xp.concat(found, axis=1)


def _tiles(side: Side, windows: Windows, h: float) -> Iterator[_Tile]:
    lib, sizes = library(side.offsets), windows.high - windows.low
    gaps = windows.apart(side.boxes, h)[..., None]
    t = (np.arange(sizes.max()) - (sizes[..., None] - 1) / 2) * h
    of_nodes, steps, apart = (
        lib.from_numpy(x, side.offsets) for x in (-2 * (gaps - t) ** 2, 4 * t[..., None], 2 * gaps)
    )
    ranges, lows = windows.ranges(side.boxes, h).tolist(), windows.within.tolist()
    for k, (tile, size) in enumerate(zip(windows.tiles.tolist(), sizes.tolist(), strict=True)):
        points = slice(int(side.starts[tile]), int(side.starts[tile + 1]))
        offsets, nodes = side.offsets[:, points], of_nodes[k, 0, : size[0]]
        for axis in range(1, len(size)):
            nodes = nodes[..., None] + of_nodes[k, axis, : size[axis]]
        yield _Tile(
            points,
            (slice(None), *(slice(lo, lo + n) for lo, n in zip(lows[k], size, strict=True))),
            offsets,
            [steps[k, axis, :n, :] for axis, n in enumerate(size)],
            nodes,
            -2 * lib.xp.sum(offsets * (offsets + apart[k, ...]), axis=0),
            ranges[k],
        )


def _features(tile: _Tile) -> Iterator[tuple[slice, Array, Array]]:
    """For some points at a time, exp(4 <p, t>) along the first axis, and over all the others."""
    lib, count = library(tile.offsets), tile.offsets.shape[1]
    nodes = tile.steps[0].shape[0] + math.prod(t.shape[0] for t in tile.steps[1:])
    parts = math.ceil(count * nodes / lib.tile(tile.offsets))
    step = math.ceil(count / parts)
    for lo in range(0, count, step):
        some = slice(lo, min(lo + step, count))
        first, *others = (lib.xp.exp(t * tile.offsets[k, some]) for k, t in enumerate(tile.steps))
        if len(others) == 2:
            others = [lib.xp.reshape(others[0][:, None, :] * others[1], (-1, first.shape[1]))]
        yield some, first, others[0] if others else lib.xp.ones_like(first[:1, :])


def _scaled(logs: Array, tile: _Tile) -> tuple[Array, Array]:
    """exp(logs - shift) for rows of logs, which are overwritten; and the shift."""
    lib, highest = library(logs), HIGHEST - 4 * tile.range
    top = lib.at_least(lib.largest(logs), NOTHING)
    logs -= top
    logs = lib.at_least(logs, -8 * tile.range - LOST)
    logs += highest
    return lib.xp.exp(logs), top - highest


def _spread(tile: _Tile, logs: Array) -> Array:
    lib, k = library(logs), logs.shape[0]
    xp, (weights, shift) = lib.xp, _scaled(logs + tile.of_points, tile)
    sums: Array | None = None
    for some, first, others in _features(tile):
        weighted = xp.reshape(weights[:, None, some] * first, (-1, first.shape[1]))
        term = lib.matmul(weighted, others.mT)
        sums = term if sums is None else sums + term
    assert sums is not None
    spread = xp.log(xp.reshape(sums, (k, -1)))
    spread += shift
    spread = xp.reshape(spread, (k, *tile.of_nodes.shape))
    spread += tile.of_nodes
    return spread


def _gather(tile: _Tile, logs: Array) -> Array:
    lib, (k, width, *_) = library(logs), logs.shape
    xp, (values, shift) = lib.xp, _scaled(lib.xp.reshape(logs + tile.of_nodes, (k, -1)), tile)
    values = xp.reshape(values, (k * width, -1))
    sums = [
        xp.sum(xp.reshape(lib.matmul(values, others), (k, width, -1)) * first, axis=1)
        for _, first, others in _features(tile)
    ]
    return xp.log(xp.concat(sums, axis=1)) + shift + tile.of_points
