"""The two halves of a pass over a lattice: from points to nodes, and from nodes to points.

Each tile of points meets a window of nodes, with one long axis and two short ones. A point's
features, exp(4 p t) for the nodes t of an axis, are a geometric series, so they take two exps for
each axis. Points lie in the vector lanes, `RUN` at a time. The loops work on flat addresses, so
that they compile quickly, and the tiles are shared among threads.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Host
from .numba_ import exp, lesser, offset, pointers, scalar_helper, scalar_jit, vector_helper
from .threads import (
    ENTRIES_PER_CALL,
    ENTRIES_PER_THREAD,
    map_over_threads,
    split_over_threads,
    stop_if_interrupted,
    usable_threads,
)

# Points whose features are held at once, which stay in the first cache.
RUN = 128
# The innermost loops take this many nodes of the long axis, and as many of the short ones. Windows
# are padded to multiples of it, by a mask of bits, so it is a power of two.
BLOCK = 4
# Each thread spreads on a lattice of its own. Adding up more would take longer than they save.
MOST_LATTICES = 8
# As in the portable sums: the log of zero, the log to which the largest term is scaled, and the
# distance in logs below the largest term at which another no longer changes a sum.
NOTHING, HIGHEST, LOST = -1e300, 680.0, 50.0
_LOG_2 = math.log(2)
_BITS_OF_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))


class Tiles(NamedTuple):
    """The points, and a row for each tile. Windows are padded to three dimensions."""

    offsets: Host  # Of the points from the centres of their tiles, (d, n).
    d: int
    n: int
    starts: Host  # The tile's first point.
    counts: Host
    places: Host  # Of its first point in the result of `gather`.
    lows: Host  # The first node of its window.
    sizes: Host  # The window's nodes along each axis.
    aparts: Host  # From the window's middle to the tile's centre.
    ranges: Host  # The most that <offset of a point, offset of a node> can be.
    h: float  # The spacing of the nodes.


def spread(logs: Host, offsets: Host, *, tiles: tuple[Host, ...], shape: Host, h: float) -> Host:
    """log sum_j exp(logs_j - 2 |y_j - s|^2) at the nodes s of a region of this shape."""
    given, work = _arguments(offsets, *tiles, h=h)
    size, logs = (logs.shape[0], *_three(shape[None], 1)[0]), np.ascontiguousarray(logs)

    count, work = len(tiles[0]), work * len(logs)
    lanes = max(1, min(usable_threads(), MOST_LATTICES, count, work // ENTRIES_PER_THREAD))
    ends = np.linspace(0, count, 1 + lanes * (1 + work // (lanes * ENTRIES_PER_CALL))).astype(int)

    def some(lane: int) -> tuple[Host, Host]:
        top, sums = np.full(size, NOTHING), np.zeros(size)
        scratch = _scratch(given, len(logs))
        for lo, hi in zip(ends[lane::lanes], ends[lane + 1 :: lanes], strict=False):
            stop_if_interrupted()
            _spread(lo, hi, given, logs, top, sums, *scratch)
        return top, sums

    parts = map_over_threads(some, range(lanes))
    top = np.max([top for top, _ in parts], axis=0)
    sums = sum(sums * np.exp((own - top).clip(-LOST)) for own, sums in parts)
    return (top + np.log(sums)).reshape(len(logs), *shape)  # type: ignore[no-any-return]


def gather(nodes: Host, offsets: Host, *, tiles: tuple[Host, ...], h: float) -> Host:
    """log sum_s exp(nodes_s - 2 |x_i - s|^2) at the points of the tiles."""
    given, work = _arguments(offsets, *tiles, h=h)
    nodes = np.ascontiguousarray(nodes).reshape(*nodes.shape, *[1] * (4 - nodes.ndim))
    out = np.empty((len(nodes), tiles[1].sum()))

    def some(lo: int, hi: int) -> None:
        _gather(lo, hi, given, nodes, out, *_scratch(given, len(nodes)))

    split_over_threads(some, len(tiles[0]), work * len(nodes))
    return out


def _three(x: Host, filler: float) -> Host:
    padded = np.full((len(x), 3), filler, x.dtype)
    padded[:, : x.shape[1]] = x
    return padded


def _arguments(
    offsets: Host, starts: Host, counts: Host, low: Host, sizes: Host, apart: Host, ranges: Host,
    *, h: float,
) -> tuple[Tiles, int]:  # fmt: skip
    """In three dimensions, with the tiles dealt out so that any half of them is half the work."""
    work = (counts + RUN) * sizes.prod(axis=1) // 4
    rank = np.argsort(work)
    order = rank[np.argsort(np.arange(len(rank)) * (math.sqrt(5) - 1) / 2 % 1)]
    points = starts[order], counts[order], (counts.cumsum() - counts)[order]
    windows = _three(low[order], 0), _three(sizes[order], 1), _three(apart[order], 0.0)
    offsets, (d, n) = np.ascontiguousarray(offsets), offsets.shape
    return Tiles(offsets, d, n, *points, *windows, ranges[order], h), int(work.sum())


def _scratch(tiles: Tiles, vectors: int) -> tuple[Host, ...]:
    """Room for the largest tile's features, windows and weights, and a shift for each vector."""
    long, second, third = tiles.sizes.max(axis=0, initial=1) + BLOCK
    features = np.empty((BLOCK + long + second + third) * RUN)
    by_point = np.empty(vectors * (long * RUN + tiles.counts.max(initial=0)))
    return features, np.empty(vectors * long * second * third), by_point, np.empty(vectors)


@scalar_helper
def _features(
    offsets: Host, stride: int, n: int, sizes: Host, padded: int, h: float, out: Host
) -> None:
    """For n points, a row for each node of each axis. The long axis has ``padded`` rows."""
    for axis in range(3):
        size, p = sizes[axis], offset(offsets, axis * stride)
        last = offset(out, (size - 1) * RUN)  # It holds the series' ratio until its own turn.
        if size == 1:
            for j in range(n):
                out[j] = 1.0
        else:
            for j in range(n):
                out[j], last[j] = exp(-2 * h * (size - 1) * p[j]), exp(4 * h * p[j])
        for node in range(1, size - 1):
            row = offset(out, node * RUN)
            for j in range(n):
                row[j] = row[j - RUN] * last[j]
        for j in range(n if size > 1 else 0):
            last[j] *= last[j - RUN]
        rows = size if axis else padded
        for j in range(size * RUN, rows * RUN):
            out[j] = 0.0
        out = offset(out, rows * RUN)


@scalar_helper
def _add_point_terms(offsets: Host, d: int, stride: int, n: int, apart: Host, out: Host) -> None:
    """Add the part of the exponent that depends on the point alone."""
    for axis in range(d):
        p, twice = offset(offsets, axis * stride), 2 * apart[axis]
        for j in range(n):
            out[j] -= 2 * p[j] * (p[j] + twice)


@scalar_helper
def _add_node_terms(
    window: Host, width: int, shift: float, apart: Host, sizes: Host, h: float
) -> None:
    """Add the shift, and the part of the exponent that depends on the node alone."""
    half = (sizes[2] - 1) / 2
    for a in range(sizes[0]):
        along = apart[0] + ((sizes[0] - 1) / 2 - a) * h
        for b in range(sizes[1]):
            across = apart[1] + ((sizes[1] - 1) / 2 - b) * h
            row = offset(window, a * width + b * sizes[2])
            own = shift - 2 * (along * along + across * across)
            for c in range(sizes[2]):
                third = apart[2] + (half - c) * h
                row[c] += own - 2 * third * third


@vector_helper("contract")
def _take_logs(x: Host, n: int) -> None:
    """In place, for normal numbers. It has no branch or call, so the loop is vectorised."""
    for j in range(n):
        # The power of two that leaves a factor between the roots of 1/2 and of 2.
        bits = np.float64(x[j]).view(np.int64)
        power = (bits - _BITS_OF_ROOT_HALF) >> 52
        factor = np.int64(bits - (power << 52)).view(np.float64)
        t, series = (factor - 1) / (factor + 1), 0.0
        for odd in range(17, 0, -2):  # That of artanh, until the next term is below the rounding.
            series = series * (t * t) + 2 / odd
        x[j] = t * series + power * _LOG_2


@scalar_helper
def _exponentiate(logs: Host, n: int, span: float) -> float:
    """Replace logs by their exps, scaled to leave room for ``span``. Return the log of the unit."""
    lowest = -NOTHING
    for j in range(n):
        lowest = lesser(lowest, -logs[j])
    top, highest, floor = -lowest, HIGHEST - 4 * span, -8 * span - LOST
    for j in range(n):
        below = logs[j] - top
        logs[j] = exp((below if below > floor else floor) + highest)
    return top - highest


@scalar_helper
def _short_features(second: Host, sizes: Host, first: int, n: int, out: Host) -> None:
    """The features of `BLOCK` nodes of the two short axes, from the node ``first`` on."""
    for r in range(BLOCK):
        b, row = (first + r) // sizes[2], offset(out, r * RUN)
        if b < sizes[1]:
            left = offset(second, b * RUN)
            right = offset(second, (sizes[1] + first + r - b * sizes[2]) * RUN)
            for j in range(n):
                row[j] = left[j] * right[j]
        else:
            for j in range(n):
                row[j] = 0.0


@vector_helper("reassoc", "contract", "nsz")
def _add_products(long: Host, rows: int, short: Host, n: int, out: Host, width: int) -> None:
    """out[:, :4] += long @ short.T, where ``out`` has rows of ``width``."""
    for a in range(0, rows, 2):
        p, upper = offset(long, a * RUN), offset(out, a * width)
        p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = 0.0
        for j in range(n):
            s0, s1, s2, s3 = short[j], short[RUN + j], short[2 * RUN + j], short[3 * RUN + j]
            x, y = p[j], p[RUN + j]
            p0, p1, p2, p3 = p0 + x * s0, p1 + x * s1, p2 + x * s2, p3 + x * s3
            q0, q1, q2, q3 = q0 + y * s0, q1 + y * s1, q2 + y * s2, q3 + y * s3
        lower = offset(upper, width)
        upper[0], upper[1] = upper[0] + p0, upper[1] + p1
        upper[2], upper[3] = upper[2] + p2, upper[3] + p3
        lower[0], lower[1] = lower[0] + q0, lower[1] + q1
        lower[2], lower[3] = lower[2] + q2, lower[3] + q3


@vector_helper("reassoc", "contract", "nsz")
def _add_values(
    long: Host, rows: int, short: Host, n: int, values: Host, width: int, out: Host
) -> None:
    """out += the column sums of long * (values[:, :4] @ short), with rows of ``width`` values."""
    for a in range(0, rows, BLOCK):
        x, p = offset(long, a * RUN), offset(values, a * width)
        q, r, t = offset(p, width), offset(p, 2 * width), offset(p, 3 * width)
        p0, p1, p2, p3, q0, q1, q2, q3 = p[0], p[1], p[2], p[3], q[0], q[1], q[2], q[3]
        r0, r1, r2, r3, t0, t1, t2, t3 = r[0], r[1], r[2], r[3], t[0], t[1], t[2], t[3]
        for j in range(n):
            s0, s1, s2, s3 = short[j], short[RUN + j], short[2 * RUN + j], short[3 * RUN + j]
            out[j] += (
                x[j] * (p0 * s0 + p1 * s1 + p2 * s2 + p3 * s3)
                + x[RUN + j] * (q0 * s0 + q1 * s1 + q2 * s2 + q3 * s3)
                + x[2 * RUN + j] * (r0 * s0 + r1 * s1 + r2 * s2 + r3 * s3)
                + x[3 * RUN + j] * (t0 * s0 + t1 * s1 + t2 * s2 + t3 * s3)
            )


@scalar_jit
def _spread(
    lo: int, hi: int, given: Tiles, logs: Host, top: Host, sums: Host,
    features: Host, windows: Host, by_point: Host, shifts: Host,
) -> None:  # fmt: skip
    """A node's result is exp(top) * sums, where ``top`` is the largest log of a tile's term."""
    vectors, size0, size1, size2 = top.shape
    tiles, short, windows, weighted, shifts = pointers((given, features, windows, by_point, shifts))
    long = offset(short, BLOCK * RUN)
    for tile in range(lo, hi):
        start, count, low = tiles.starts[tile], tiles.counts[tile], offset(tiles.lows, 3 * tile)
        sizes, apart = offset(tiles.sizes, 3 * tile), offset(tiles.aparts, 3 * tile)
        rows, width = (sizes[0] + BLOCK - 1) & -BLOCK, (sizes[1] * sizes[2] + BLOCK - 1) & -BLOCK
        points, weights = offset(tiles.offsets, start), offset(weighted, vectors * rows * RUN)
        for j in range(vectors * rows * width):
            windows[j] = 0.0
        for k in range(vectors):
            own, theirs = offset(weights, k * count), offset(pointers(logs), k * tiles.n + start)
            for j in range(count):
                own[j] = theirs[j]
            _add_point_terms(points, tiles.d, tiles.n, count, apart, own)
            shifts[k] = _exponentiate(own, count, tiles.ranges[tile])
        for run in range(0, count, RUN):
            n = RUN if run + RUN < count else count - run
            _features(offset(points, run), tiles.n, n, sizes, rows, tiles.h, long)
            for a in range(vectors * rows):
                row, plain = offset(weighted, a * RUN), offset(long, a % rows * RUN)
                own = offset(weights, a // rows * count + run)
                for j in range(n):
                    row[j] = plain[j] * own[j]
            for first in range(0, width, BLOCK):
                _short_features(offset(long, rows * RUN), sizes, first, n, short)
                for k in range(vectors):
                    window = offset(windows, k * rows * width + first)
                    _add_products(offset(weighted, k * rows * RUN), rows, short, n, window, width)
        for k in range(vectors):
            window = offset(windows, k * rows * width)
            _take_logs(window, rows * width)
            _add_node_terms(window, width, shifts[k], apart, sizes, tiles.h)
            for a in range(sizes[0]):
                for b in range(sizes[1]):
                    node = ((k * size0 + low[0] + a) * size1 + low[1] + b) * size2 + low[2]
                    highest, total = offset(pointers(top), node), offset(pointers(sums), node)
                    row = offset(window, a * width + b * sizes[2])
                    for c in range(sizes[2]):
                        factor = exp(-lesser(abs(row[c] - highest[c]), LOST))
                        rises = row[c] > highest[c]
                        total[c] = total[c] * factor + 1.0 if rises else total[c] + factor
                        highest[c] = row[c] if rises else highest[c]


@scalar_jit
def _gather(
    lo: int, hi: int, given: Tiles, nodes: Host, out: Host,
    features: Host, windows: Host, by_point: Host, shifts: Host,
) -> None:  # fmt: skip
    (vectors, size0, size1, size2), total = nodes.shape, out.shape[1]
    tiles, short, windows, sums, shifts = pointers((given, features, windows, by_point, shifts))
    long = offset(short, BLOCK * RUN)
    for tile in range(lo, hi):
        count, low = tiles.counts[tile], offset(tiles.lows, 3 * tile)
        sizes, apart = offset(tiles.sizes, 3 * tile), offset(tiles.aparts, 3 * tile)
        rows, width = (sizes[0] + BLOCK - 1) & -BLOCK, (sizes[1] * sizes[2] + BLOCK - 1) & -BLOCK
        for j in range(vectors * rows * width):
            windows[j] = NOTHING
        for k in range(vectors):
            window = offset(windows, k * rows * width)
            for a in range(sizes[0]):
                for b in range(sizes[1]):
                    node = ((k * size0 + low[0] + a) * size1 + low[1] + b) * size2 + low[2]
                    row = offset(window, a * width + b * sizes[2])
                    for c in range(sizes[2]):
                        row[c] = pointers(nodes)[node + c]
            _add_node_terms(window, width, 0.0, apart, sizes, tiles.h)
            shifts[k] = _exponentiate(window, rows * width, tiles.ranges[tile])
        for run in range(0, count, RUN):
            n = RUN if run + RUN < count else count - run
            points = offset(tiles.offsets, tiles.starts[tile] + run)
            _features(points, tiles.n, n, sizes, rows, tiles.h, long)
            for j in range(vectors * RUN):
                sums[j] = 0.0
            for first in range(0, width, BLOCK):
                _short_features(offset(long, rows * RUN), sizes, first, n, short)
                for k in range(vectors):
                    window = offset(windows, k * rows * width + first)
                    _add_values(long, rows, short, n, window, width, offset(sums, k * RUN))
            for k in range(vectors):
                own = offset(sums, k * RUN)
                found = offset(pointers(out), k * total + tiles.places[tile] + run)
                _take_logs(own, n)
                for j in range(n):
                    found[j] = own[j] + shifts[k]
                _add_point_terms(points, tiles.d, tiles.n, n, apart, found)
