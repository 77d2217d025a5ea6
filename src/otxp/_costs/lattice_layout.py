"""Which nodes of the lattice each point needs, and how long a pass will take.

A lattice over the box of both clouds could have any number of nodes. Four steps, all in NumPy on
the host, keep only those that matter:

1. `in_common_frame` maps both clouds to coordinates in which they have the same shape, so that
   mass moves over short distances.
2. `leaves_of` cuts each cloud into tiles, the leaves of a k-d tree. A point that fits no tile is a
   stray, and is streamed. A `Layout` holds the tiles of both clouds, and serves a whole solve.
3. For each pass, `_pairs` drops the pairs of tiles that add next to nothing to any row's sum. A
   pair of points needs only the nodes near its midpoint, so each remaining pair needs a small box.
4. A tile's window is the box around the boxes of its pairs. `regions` splits the lattice into
   parts that are small enough to hold in memory, and lists the windows in each.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from .._backend import Host

# The points that are sampled to find a cloud's shape. A poor estimate costs only time.
SAMPLE = 2048
# A sampled point is left out of that shape if it is this many times farther from the median than
# nine in ten points are.
OUTLYING = 4.0
# In each direction, a cloud counts as having at least this share of its variance. Otherwise the map
# to the common frame would be ill-conditioned.
THINNEST = 1e-3
# For each dimension, (widest, narrowest, fullest), with widths in units of sqrt(eps). No tile is
# wider than the first. A tile with more points than the third is split down to the second, since a
# narrow tile needs fewer nodes for each point.
SIZES = {1: (12.0, 4.0, 8192), 2: (8.0, 3.0, 4096), 3: (5.0, 2.0, 1024)}
# How the allowed error is shared among its four sources: the spacing of the nodes, the nodes that
# are cut off around a pair, the dropped pairs of tiles, and rounding. The spacing gets most, since
# the number of nodes depends most on it.
ALIASED, CUT, DROPPED, ROUNDED = 0.7, 0.1, 0.05, 0.1
# The points of a tile from which the slope of its potential is fitted. A poor fit costs only time.
PROBES = 24
# The pairs of tiles that are bounded at once, so that their arrays stay in the cache.
PAIRS_AT_ONCE = 2**15
# The rates of the exponential bounds on a Gaussian's tail, in `_extents`. The best rate is 8 times
# the distance at which the tail starts. In three dimensions they save about 40 % of the work.
RATES = (8.0, 16.0)
# The largest <offset of a point, offset of a node> in a window. `lattice_sums` takes the exp of 4
# times that, and up to this value all terms that matter fit into float64.
LARGEST_RANGE = 100.0
# The most nodes in a region, which take 8 MB for each vector.
MOST_NODES = 2**20
# Nanoseconds on one core for: a tile, a point, a node of a window, a point with a node, and a pair
# of tiles. Only their ratios to `Quadratic.pass_time` matter.
PER_TILE, PER_POINT, PER_NODE, PER_FEATURE, PER_PAIR = 1e5, 200.0, 15.0, 0.13, 30.0
# The operations that the portable code takes for a tile. On a device each is a launch.
LAUNCHES_PER_TILE = 30
# Before any potential is known, a window is expected to be this many sqrt(eps) wider than its tile.
WINDOW = 8.0
# With more tiles than this, bounding their pairs alone would take many seconds.
MOST_TILES = 2**15
# So would building a tree with more leaves than the first number. Leaves with very few points
# become strays only if there are more than the second, since streaming has a cost of its own.
MOST_LEAVES, MANY_LONELY = 2**18, 256
# The error of an exponent as a share of the terms in it, which is about a hundred ulps of float64.
ROUNDING = 2.0**-45
# The term for the distance between the clouds is only added and subtracted, so its error is this
# share of that.
SHIFT_ROUNDING = 1 / 32


class Framed(NamedTuple):
    """A cloud in the common frame, where the cost is |x - y|^2 plus each point's ``extra``."""

    points: Host  # (d, n), in float64, with the widest axis first.
    extra: Host
    # The frame's origin for this cloud, in the original coordinates.
    centre: Host
    # The part of ``extra`` that all points share: half the squared distance between the centres.
    shift: float


def in_common_frame(x: Host, y: Host, a: Host, b: Host, eps: float) -> tuple[Framed, Framed]:
    """The clouds (n, d) and (m, d) in coordinates where they have the same centre and covariance.

    Apart from terms in one point alone, the cost is -2 <x, y>. Shifting either cloud changes only
    those terms. So does applying any linear map to x and its inverse transpose to y. The map chosen
    here also makes the covariance diagonal, so that boxes fit elongated clouds. Points without
    weight have no influence on it.
    """
    (centre_x, root_x), (centre_y, root_y) = _shape(x, a, eps), _shape(y, b, eps)
    _, spread, axes = np.linalg.svd(root_x.T @ root_y)
    for_x = (axes @ root_y.T) / np.sqrt(spread)[:, None]
    apart = centre_x - centre_y
    shift = float(apart @ apart) / 2

    def side(points: Host, centre: Host, matrix: Host, apart: Host) -> Framed:
        centred = np.subtract(points.T, centre[:, None], order="C")
        moved = matrix @ centred
        extra = squares(centred) - squares(moved) + (2 * apart @ centred + shift)
        return Framed(moved, extra, centre, shift)

    return side(x, centre_x, for_x, apart), side(y, centre_y, np.linalg.inv(for_x).T, -apart)


def squares(points: Host) -> Host:
    """The squared lengths of points (d, n)."""
    return np.einsum("dn,dn->n", points, points)  # type: ignore[no-any-return]


def _shape(points: Host, weights: Host, eps: float) -> tuple[Host, Host]:
    """A cloud's centre, and a square root of its covariance once the kernel has blurred it."""
    present = np.flatnonzero(weights)
    # At random, since even steps could all fall in one column of an image.
    sample = points[np.random.default_rng(0).choice(present, SAMPLE)].astype(np.float64)
    distances = np.linalg.norm(sample - np.median(sample, axis=0), axis=1)
    sample = sample[distances <= OUTLYING * np.quantile(distances, 0.9)]
    covariance = np.atleast_2d(np.cov(sample.T))
    floor = eps + THINNEST * np.trace(covariance)
    return sample.mean(axis=0), np.linalg.cholesky(covariance + floor * np.eye(len(covariance)))


class Tiling(NamedTuple):
    """A cloud in tiles. Its lengths are in the units of the points, so it serves any eps."""

    order: Host  # The points of each tile in turn, and then the strays.
    places: Host  # Where each point stands in that order.
    # Where each tile starts in that order, and then where the strays do.
    starts: Host
    centres: Host  # (tiles, d), of their boxes.
    radii: Host  # (tiles, d)
    offsets: Host  # (d, points in tiles), from the centre of their tile.
    extra: Host

    @property
    def strays(self) -> Host:
        """The points that are streamed: isolated ones, and those too far out for float64."""
        return self.order[self.starts[-1] :]

    @property
    def tiled(self) -> Host:
        return self.order[: self.starts[-1]]


class Leaf(NamedTuple):
    members: Host  # The indices of its points.
    centre: Host
    radii: Host
    offsets: Host


def leaves_of(cloud: Framed, eps: float, largest_exponent: float, most: int) -> list[Leaf]:
    """The leaves of a k-d tree that halves the widest axis, or none if there are over ``most``.

    Points whose terms are above ``largest_exponent`` x eps are left out.
    """
    terms = squares(cloud.points) + np.abs(cloud.extra - cloud.shift)
    near = terms + SHIFT_ROUNDING * cloud.shift <= largest_exponent * eps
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
    """The tiling whose tiles are these leaves. All other points are strays."""
    indices, centres, radii, offsets = zip(*leaves, strict=True)
    tiled, starts = np.concatenate(indices), np.cumsum([0, *map(len, indices)])
    places = np.zeros(len(cloud.extra), np.int64)
    places[tiled] = 1
    order = np.append(tiled, np.flatnonzero(places == 0))
    places[order] = np.arange(len(order))
    boxes = np.array(centres), np.array(radii)
    return Tiling(order, places, starts, *boxes, np.concatenate(offsets, 1), cloud.extra[tiled])


class Boxes(NamedTuple):
    """The boxes of a cloud's tiles, in units of sqrt(eps)."""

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
        """The first node of each window, counted from the corner of the region."""
        return self.low - self.corner

    def apart(self, boxes: Boxes, spacing: float) -> Host:
        """The vector from the middle of each window to the centre of its tile."""
        return boxes.centres[self.tiles] - (self.low + self.high - 1) * (spacing / 2)  # type: ignore[no-any-return]

    def ranges(self, boxes: Boxes, spacing: float) -> Host:
        """For each window, the largest <offset of a point, offset of a node>."""
        return np.vecdot(boxes.radii[self.tiles], self.high - 1 - self.low) * (spacing / 2)  # type: ignore[no-any-return]


class Region(NamedTuple):
    """A box of nodes that overlaps no other region, with the windows of both clouds in it."""

    rows: Windows
    columns: Windows


def spacing_for(error: float, d: int) -> float:
    """The spacing h of the nodes. By Poisson summation, each axis is off by 2 exp(-(pi / 2h)^2)."""
    return math.pi / (2 * math.sqrt(math.log(2 * d / (ALIASED * error))))


def padding_for(error: float, d: int) -> float:
    """A distance r from a pair's midpoint. Nodes beyond it hold under exp(-4 r^2) of its sum."""
    return math.sqrt(math.log(2 * d / (CUT * error))) / 2


def regions(rows: Tiling, columns: Tiling, logs: Host, eps: float, error: float) -> list[Region]:
    """The nodes for the sums of exp(logs - |x - y|^2) over the tiled columns, for logs (k, m).

    It starts from one box around all the pairs of tiles, and halves it until each part has few
    enough nodes and narrow enough windows.
    """
    x, y, d = Boxes.of(rows, eps), Boxes.of(columns, eps), rows.centres.shape[1]
    summaries = (_tile_bounds(columns, y, one, eps) for one in logs)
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


def _tile_bounds(tiling: Tiling, y: Boxes, logs: Host, eps: float) -> tuple[Host, Host, Host]:
    """Three numbers for each tile of columns, from which `_pairs` bounds what it adds to any row.

    The first is the place from which the tile's terms look most even, found by fitting a slope to
    them. The second is the log of the sum of exp(logs - |y|^2 + 2 <place, offset>) over the tile.
    The third is the mean offset under those terms.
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
    """The pairs of tiles (i, j) that matter, and the two corners (d, pairs) of the box each needs.

    It yields them for a few tiles of rows at a time.

    Apart from the factor exp(-|x|^2), a tile of columns adds to the row x the term exp(log_sum + 2
    <x, centre>) times the mean of exp(2 <x - place, offset>). The tile's box bounds that mean from
    above, and Jensen's inequality bounds it from below. The log of the sum of all lower bounds is
    convex in x, so its tangent at the centre of a tile of rows is below the true sum of each of
    those rows. A pair's margin is the log of its upper bound over the negligible share of that
    tangent, and the pair matters if the margin is positive.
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
            margins += _largest_product(radii[:, k, None], y.radii[:, k], tilt, apart)
        i, j = np.nonzero(margins > 0)
        box = radii[i].T, y.radii[j].T, (y.centres[j] - targets[i]).T, (centres[i] - places[j]).T
        middles = (centres[i] + y.centres[j]).T / 2
        below, above = _extents(margins[i, j], *box, error)
        yield i + first, j, middles - below, middles + above


def _largest_product(row_radius: Host, radius: Host, tilt: Host, apart: Host) -> Host:
    """The largest 2 (p tilt + q apart + p q) for |p| <= row_radius and |q| <= radius."""
    tilt = row_radius * tilt
    return 2 * np.maximum(  # type: ignore[no-any-return]
        np.abs(apart + row_radius) * radius + tilt, np.abs(apart - row_radius) * radius - tilt
    )


def _extents(
    margins: Host, row_radius: Host, radius: Host, tilt: Host, apart: Host, error: float
) -> Iterator[Host]:
    """How far below, and then above, the midpoint of its centres a pair of tiles needs nodes.

    It is enough to pad the midpoints of all its pairs of points. But a pair of tiles with a small
    margin needs far less. For any rate, exp(-4 z^2) <= exp(rate^2 / 16 - rate z), and that is one
    more linear term in the upper bound of `_pairs`.
    """
    rest = margins + math.log(2 * len(radius)) - _largest_product(row_radius, radius, tilt, apart)
    for sign in -1, 1:
        extent = (row_radius + radius) / 2 + padding_for(error, len(radius))
        for rate in RATES:
            tilted = _largest_product(
                row_radius, radius, tilt + sign * rate / 4, apart + sign * rate / 4
            )
            extent = np.minimum(extent, (rest + tilted) / rate + rate / 16)
        yield extent


def _hulls(tiles: Host, low: Host, high: Host) -> Windows:
    """For each tile, the smallest box around the boxes of all its pairs."""
    order = np.argsort(tiles.astype(np.uint16), kind="stable")
    starts = np.flatnonzero(np.diff(tiles[order], prepend=-1))
    low = np.minimum.reduceat(low.take(order, axis=1), starts, axis=1)
    high = np.maximum.reduceat(high.take(order, axis=1), starts, axis=1)
    return Windows(tiles[order[starts]], low.T, high.T, low.min(axis=1))


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The tiles of both clouds of one problem."""

    rows: Tiling
    columns: Tiling
    # That of the columns for which it was made. Transposing keeps it.
    centre: Host

    @classmethod
    def of(
        cls, x: Host, y: Host, a: Host, b: Host, eps: float, error: float, *, within: float
    ) -> Self | None:
        """The layout, or None if its tiles alone would take more nanoseconds than ``within``."""
        clouds = in_common_frame(x, y, a, b, eps)
        rows, columns = (_tiled(cloud, eps, error, within) for cloud in clouds)
        return cls(rows, columns, clouds[1].centre) if rows and columns else None

    @property
    def transposed(self) -> Self:
        return type(self)(self.columns, self.rows, self.centre)

    @property
    def tiles(self) -> float:
        """The effective number of tiles, 1 / sum(share of points^2), on the side with fewer."""
        counts = (np.diff(side.starts) for side in (self.rows, self.columns))
        return min(float(count.sum() ** 2 / (count @ count)) for count in counts)

    @property
    def stray_share(self) -> float:
        """About the share of the pairs that are streamed, since one of their points is a stray."""
        return sum(len(side.strays) / len(side.order) for side in (self.rows, self.columns))

    @property
    def launches(self) -> int:
        """About how many operations a pass takes on a device."""
        return LAUNCHES_PER_TILE * (len(self.rows.centres) + len(self.columns.centres))

    def expected_time(self, eps: float, error: float) -> float:
        """Nanoseconds for a pass, estimated before any potential, and so any window, is known."""
        sides, d = (self.rows, self.columns), self.rows.centres.shape[1]
        boxes = [Boxes.of(side, eps) for side in sides]
        extent = sum(np.ptp(np.concatenate([c - r, c + r]), axis=0) for c, r in boxes) / 2
        time = PER_PAIR * len(self.rows.centres) * len(self.columns.centres)
        for side, (_, radii) in zip(sides, boxes, strict=True):
            widths = np.minimum(extent, 2 * radii + WINDOW) + 2 * padding_for(error, d)
            time += _time(np.diff(side.starts), widths / spacing_for(error, d))
        return time

    def time(self, found: list[Region]) -> float:
        """Nanoseconds for a pass over these regions."""
        counts = np.diff(self.rows.starts), np.diff(self.columns.starts)
        return sum(
            _time(count[windows.tiles], windows.high - windows.low)
            for region in found
            for count, windows in zip(counts, region, strict=True)
        )


def _tiled(cloud: Framed, eps: float, error: float, streaming: float) -> Tiling | None:
    """The tiling of one cloud, given the nanoseconds that ``streaming`` all pairs would take.

    A leaf with very few points is slower as a tile than as strays. Heavy tails have many of those.
    """
    most = min(MOST_LEAVES, int(streaming / PER_TILE))
    leaves = leaves_of(cloud, eps, ROUNDED * error / ROUNDING, most)
    least_count = (PER_TILE + PER_PAIR * len(leaves)) / (streaming / len(cloud.extra))
    crowded = [leaf for leaf in leaves if len(leaf.members) > least_count]
    leaves = crowded if len(leaves) - len(crowded) > MANY_LONELY else leaves
    return tiling(cloud, leaves) if 0 < len(leaves) <= MOST_TILES else None


def _time(counts: Host, widths: Host) -> float:
    """Nanoseconds for tiles with these ``counts`` of points, and windows of these ``widths``."""
    nodes = np.prod(widths, axis=1, dtype=np.float64)
    return float(np.sum(PER_TILE + PER_POINT * counts + nodes * (PER_NODE + PER_FEATURE * counts)))
