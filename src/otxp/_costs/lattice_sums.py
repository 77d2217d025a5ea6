"""One problem's two clouds in tiles, the time that a pass over them takes, and that pass."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from .._backend import Array, Host, library, replace
from .._compiled import run_compiled
from .streamed import Quadratic

# Coordinates in which two clouds have the same centre and the same spread along each axis.
#
# Apart from terms in one point alone, the cost is -2 <x, y>. A shift of either cloud changes only
# those terms, and so does any linear map of x together with its inverse transpose of y. In the
# right such frame mass moves little, and thin clouds lie along the axes, so that boxes fit them.

# Points that are sampled for a cloud's shape. It decides only the speed.
SAMPLE = 2048
# A point this many times farther from the median than nine in ten is left out of that shape.
OUTLYING = 4.0
# No cloud counts as thinner than this share of its variance, or the map would cost digits.
THINNEST = 1e-3


class Framed(NamedTuple):
    """One of two clouds whose costs are |x - y|^2 in the frame, plus the extra of each point."""

    points: Host  # (d, n), in float64, with the widest axis first.
    extra: Host
    centre: Host  # Where its origin was.


def framed(x: Host, y: Host, a: Host, b: Host, eps: float) -> tuple[Framed, Framed]:
    """For points (n, d) and (m, d), of which only those with weight have a say."""
    (centre_x, root_x), (centre_y, root_y) = _shape(x, a, eps), _shape(y, b, eps)
    _, spread, axes = np.linalg.svd(root_x.T @ root_y)
    for_x = (axes @ root_y.T) / np.sqrt(spread)[:, None]
    apart = centre_x - centre_y

    def side(points: Host, centre: Host, matrix: Host, apart: Host) -> Framed:
        centred = np.subtract(points.T, centre[:, None], order="C")
        moved = matrix @ centred
        extra = squares(centred) - squares(moved) + (2 * apart @ centred + apart @ apart / 2)
        return Framed(moved, extra, centre)

    return side(x, centre_x, for_x, apart), side(y, centre_y, np.linalg.inv(for_x).T, -apart)


def squares(points: Host) -> Host:
    return np.einsum("dn,dn->n", points, points)  # type: ignore[no-any-return]


def _shape(points: Host, weights: Host, eps: float) -> tuple[Host, Host]:
    """A centre, and a square root of the covariance as the kernel blurs it."""
    present = np.flatnonzero(weights)
    # At random, since even steps could all fall in one column of an image.
    sample = points[np.random.default_rng(0).choice(present, SAMPLE)].astype(np.float64)
    distances = np.linalg.norm(sample - np.median(sample, axis=0), axis=1)
    sample = sample[distances <= OUTLYING * np.quantile(distances, 0.9)]
    covariance = np.atleast_2d(np.cov(sample.T))
    floor = eps + THINNEST * np.trace(covariance)
    return sample.mean(axis=0), np.linalg.cholesky(covariance + floor * np.eye(len(covariance)))


# A cloud in tiles: the leaves of a k-d tree, which is built once, on the host.

# By dimension, and in units of sqrt(eps): no tile is wider than the first number. One with more
# points than the third is split down to the second, since a narrow tile needs fewer nodes.
SIZES = {1: (12.0, 4.0, 8192), 2: (8.0, 3.0, 4096), 3: (5.0, 2.0, 1024)}


class Tiling(NamedTuple):
    """Lengths and extras are in the units of the cost, so that it serves any eps."""

    order: Host  # The points of each tile in turn, and then the strays.
    places: Host  # Where each point stands in that order.
    starts: Host  # Of each tile in that order, and then of the strays.
    centres: Host  # (tiles, d), of their boxes.
    radii: Host  # (tiles, d)
    offsets: Host  # (d, points in tiles), from the centre of their tile.
    extra: Host

    @property
    def strays(self) -> Host:
        """Points that are streamed: lonely ones, and those whose exponents would be too coarse."""
        return self.order[self.starts[-1] :]

    @property
    def tiled(self) -> Host:
        return self.order[: self.starts[-1]]


class Leaf(NamedTuple):
    index_of: Host  # Its points.
    centre: Host
    radii: Host
    offsets: Host


def leaves_of(cloud: Framed, eps: float, largest_exponent: float, most: int) -> list[Leaf]:
    """None at all if there would be more than ``most``."""
    near = squares(cloud.points) + np.abs(cloud.extra) <= largest_exponent * eps
    widest, narrowest, fullest = SIZES[len(cloud.points)]
    pending = [(np.flatnonzero(near), np.compress(near, cloud.points, axis=1))] * bool(near.any())
    leaves: list[Leaf] = []
    while pending:
        index, points = pending.pop()
        low, high = points.min(axis=1), points.max(axis=1)
        axis, middle = np.argmax(high - low), (low + high) / 2
        if high[axis] - low[axis] <= (narrowest if len(index) > fullest else widest) * eps**0.5:
            leaves.append(Leaf(index, middle, (high - low) / 2, points - middle[:, None]))
        elif len(leaves) + len(pending) >= most:
            return []
        else:
            below = points[axis] < middle[axis]
            for part in np.flatnonzero(below), np.flatnonzero(~below):
                pending.append((index.take(part), points.take(part, axis=1)))
    return leaves


def tiling(cloud: Framed, leaves: list[Leaf]) -> Tiling:
    indices, centres, radii, offsets = zip(*leaves, strict=True)
    tiled, starts = np.concatenate(indices), np.cumsum([0, *map(len, indices)])
    places = np.zeros(len(cloud.extra), np.int64)
    places[tiled] = 1
    order = np.append(tiled, np.flatnonzero(places == 0))
    places[order] = np.arange(len(order))
    boxes = np.array(centres), np.array(radii)
    return Tiling(order, places, starts, *boxes, np.concatenate(offsets, 1), cloud.extra[tiled])


# Which nodes of the lattice each tile needs, for every row's sum to a given relative error.
#
# A pair of points needs the nodes near its midpoint. A pair of tiles is dropped if bounds show that
# it adds next to nothing to the sum of any of its rows. A tile's window is the box around the nodes
# that its other pairs need. All this is small work on the host, with lengths in units of sqrt(eps).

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


# Spread the columns on the lattice and gather at the rows, by matrix products in float64.
#
# For a point at the offset p from the centre c of its tile, and a node s at the offset t from the
# middle w of the tile's window,
#
#     -2 |c + p - s|^2 = -2 |c - s|^2 + 4 <p, t> - 2 <p, p + 2 (c - w)>.
#
# The first term belongs to the node and the last to the point, and both stay in the log domain. The
# exp of the one in between is a product over the axes, and of a bounded size.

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
