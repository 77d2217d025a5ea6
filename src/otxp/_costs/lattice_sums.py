"""One pass on the lattice: spread the columns onto the nodes, and gather at the rows.

`lattice` has the formula, and `lattice_layout` the tiles, windows and regions. Lengths are in units
of sqrt(eps), h is the spacing of the nodes, and all sums are in float64.

Take a point at the offset p from the centre c of its tile, and a node s at the offset t from the
middle w of the tile's window. Then

    -2 |c + p - s|^2 = -2 |c - s|^2 + 4 <p, t> - 2 <p, p + 2 (c - w)>.

The first term belongs to the node and the last to the point, so both can stay in the log domain.
The middle term is bounded, and its exp is a product over the axes. So the sums over a tile are
matrix products.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, library, replace
from .._compiled import run_compiled
from .lattice_layout import Boxes, Layout, Region, Tiling, Windows, regions, spacing_for
from .streamed import Quadratic

# Stands for log 0. Unlike -inf, it can be subtracted from itself.
NOTHING = -1e300
# The log to which the largest term of a sum is scaled. It is near the top of float64, so that the
# least terms stay clear of the slow subnormal numbers, but leaves room for the sum itself.
HIGHEST = 680.0
# A term whose log is this far below the largest one changes no sum in float64.
LOST = 50.0

# A streamed pass in float64 over k vectors takes about STREAMED_FIRST + k x STREAMED_EACH times
# `Quadratic.pass_time`.
STREAMED_FIRST, STREAMED_EACH = 8.0, 0.25


def soft_sums(
    cost: Quadratic, layout: Layout | None, logs: Array, sizes: Array, eps: float, error: float
) -> Array:
    """log sum_j exp(logs_j - C_ij / eps) for each row of ``logs`` (k, m), in a single problem.

    The nodes are chosen so that these sums would have the relative ``error`` if ``logs`` were any
    row of ``sizes``. Logs that are lower than that are off by no more in absolute terms. All k sums
    use the same nodes. Stray points are streamed, and so is everything if a lattice would be
    slower.
    """
    lib = library(logs)
    xp, k, seen = lib.xp, logs.shape[0], lib.to_numpy(sizes)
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
    # Potentials that vary quickly may need so many nodes that streaming is faster after all.
    if layout.time(found) * k > cost.pass_time(layout.tiles) * (STREAMED_FIRST + k * STREAMED_EACH):
        return _streamed(cost, logs, eps)

    def take(x: Array, index: Host, axis: int) -> Array:
        return xp.take(x, lib.from_numpy(index, x), axis=axis)

    x_side, y_side = Side.of(rows, eps, logs), Side.of(columns, eps, logs)
    tiled = take(logs, columns.tiled, 1) - lib.from_numpy(columns.extra / eps, logs)
    sums = log_sums(x_side, y_side, tiled, found, spacing_for(error, cost.x.shape[-1]))
    sums -= lib.from_numpy(rows.extra / eps, logs)
    if len(strays := columns.strays[np.isfinite(largest[columns.strays])]):
        part = replace(cost, x=take(cost.x, rows.tiled, 0), y=take(cost.y, strays, 0))
        sums = xp.logaddexp(sums, _streamed(part, take(logs, strays, 1), eps))
    if len(rows.strays):
        part = replace(cost, x=take(cost.x, rows.strays, 0))
        sums = xp.concat([sums, _streamed(part, logs, eps)], axis=1)
    return take(xp.where(sums > NOTHING / 2, sums, -math.inf), rows.places, 1)


def _streamed(cost: Quadratic, logs: Array, eps: float) -> Array:
    """`soft_sums` over all pairs."""
    lib = library(logs)
    xp, largest = lib.xp, lib.xp.max(logs, axis=0)
    F, v = cost.minima(eps * largest), xp.exp(logs - lib.at_least(largest, NOTHING))
    F = xp.where(math.inf > F, F, 0.0)
    sums = cost.kernel(F, eps * largest, lib.full((1,), eps, logs)).times(v.mT)
    return xp.log(sums.mT) - F / eps


class Side(NamedTuple):
    """One cloud's tiling in units of sqrt(eps), with its offsets on the device."""

    starts: Host
    boxes: Boxes
    offsets: Array

    @classmethod
    def of(cls, tiling: Tiling, eps: float, like: Array) -> "Side":
        offsets = library(like).from_numpy(tiling.offsets, like) * eps**-0.5
        return cls(tiling.starts, Boxes.of(tiling, eps), offsets)


class _Tile(NamedTuple):
    """The terms of the formula above, for one tile and its window."""

    points: slice
    # The window's place within its region, after an axis for the k vectors.
    window: tuple[slice, ...]
    offsets: Array
    steps: list[Array]  # 4 t for each axis, as a column.
    of_nodes: Array  # The first term.
    of_points: Array  # The last term.
    range: float  # The largest <p, t>.


def log_sums(rows: Side, columns: Side, logs: Array, regions: list[Region], h: float) -> Array:
    """log sum_j exp(logs_j - |x_i - y_j|^2) for logs (k, m). Points are in the order of tiles."""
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
    """The points of the given tiles, as the fewest possible slices."""
    for run in np.split(tiles, np.flatnonzero(np.diff(tiles) > 1) + 1):
        yield slice(int(starts[run[0]]), int(starts[run[-1] + 1]))


def _compiled(
    name: str, logs: Array, side: Side, windows: Windows, h: float, **options: Host
) -> Array | None:
    """The result of a compiled pass over the tiles, at any size; or None if there is none."""
    tiles = (
        side.starts[windows.tiles], np.diff(side.starts)[windows.tiles], windows.within,
        windows.high - windows.low, windows.apart(side.boxes, h), windows.ranges(side.boxes, h),
    )  # fmt: skip
    found: Array | None = run_compiled(
        name, logs, side.offsets, entries=1, least=1, host=True, tiles=tiles, h=h, **options
    )
    return found


def spread(logs: Array, *, side: Side, windows: Windows, shape: Host, h: float) -> Array:
    """log sum_j exp(logs_j - 2 |y_j - s|^2) at the nodes s of a region of this shape."""
    if (found := _compiled("lattice.spread", logs, side, windows, h, shape=shape)) is not None:
        return found
    lib, size = library(logs), (logs.shape[0], *map(int, shape))
    top, sums = lib.full(size, NOTHING, logs), lib.full(size, 0.0, logs)
    for tile in _tiles(side, windows, h):
        new, old = _spread(tile, logs[:, tile.points]), top[tile.window]
        higher = lib.xp.maximum(old, new)
        sums[tile.window] *= lib.bounded_exp(old - higher, LOST)
        sums[tile.window] += lib.bounded_exp(new - higher, LOST)
        top[tile.window] = higher
    return top + lib.xp.log(sums)


def gather(nodes: Array, *, side: Side, windows: Windows, h: float) -> Array:
    """log sum_s exp(nodes_s - 2 |x_i - s|^2) at the points of the tiles that have a window."""
    if (sums := _compiled("lattice.gather", nodes, side, windows, h)) is not None:
        return sums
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
    """For each slice of the points, exp(4 <p, t>) along the first axis and over the others."""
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
    """exp(logs - shift) and the shift of each row, which makes the most of float64's range.

    It overwrites ``logs``.
    """
    lib, highest = library(logs), HIGHEST - 4 * tile.range
    top = lib.at_least(lib.largest(logs), NOTHING)
    logs -= top
    logs = lib.at_least(logs, -8 * tile.range - LOST)
    logs += highest
    return lib.xp.exp(logs), top - highest


def _spread(tile: _Tile, logs: Array) -> Array:
    """`spread` from one tile onto its window."""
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
    """`gather` from a window at the points of its tile."""
    lib, (k, width, *_) = library(logs), logs.shape
    xp, (values, shift) = lib.xp, _scaled(lib.xp.reshape(logs + tile.of_nodes, (k, -1)), tile)
    values = xp.reshape(values, (k * width, -1))
    sums = [
        xp.sum(xp.reshape(lib.matmul(values, others), (k, width, -1)) * first, axis=1)
        for _, first, others in _features(tile)
    ]
    return xp.log(xp.concat(sums, axis=1)) + shift + tile.of_points
