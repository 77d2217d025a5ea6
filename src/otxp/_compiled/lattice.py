"""Compiled passes over a lattice, with the tiles shared among threads.

Points lie in the vector lanes. Features along an axis are a geometric series, so a point takes two
exps for each axis, and those of the two short axes are multiplied only as they are used.
"""

import math
from typing import TypeAlias

import numpy as np

from .._backend import Host
from .numba_ import allocating_helper, exp, helper, jit, lesser, vectorised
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
# The innermost loops take this many nodes of the long axis, and as many of the short ones.
BLOCK = 4
# Each thread spreads on a lattice of its own. Adding up more would take longer than they save.
MOST_LATTICES = 8
# As in the portable sums: the log of zero, the log to which the largest term is scaled, and the
# distance in logs below the largest term at which another no longer changes a sum.
NOTHING, HIGHEST, LOST = -1e300, 680.0, 50.0
_BITS_OF_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))

# The offsets; for each tile its first point, count, place in the result, first node, sizes,
# distance from its window and range; and the spacing.
Tiles: TypeAlias = tuple[Host, Host, Host, Host, Host, Host, Host, Host, float]


def spread(logs: Host, offsets: Host, *, tiles: tuple[Host, ...], shape: Host, h: float) -> Host:
    """log sum_j exp(logs_j - 2 |y_j - s|^2) at the nodes s of a region of this shape."""
    given, work = _arguments(offsets, *tiles, h=h)
    size, logs = (logs.shape[0], *_three(shape[None], 1)[0]), np.ascontiguousarray(logs)

    count, work = len(tiles[0]), work * len(logs)
    lanes = max(1, min(usable_threads(), MOST_LATTICES, count, work // ENTRIES_PER_THREAD))
    ends = np.linspace(0, count, 1 + lanes * (1 + work // (lanes * ENTRIES_PER_CALL))).astype(int)

    def some(lane: int) -> tuple[Host, Host]:
        top, sums = np.full(size, NOTHING), np.zeros(size)
        for lo, hi in zip(ends[lane::lanes], ends[lane + 1 :: lanes], strict=False):
            stop_if_interrupted()
            _spread(lo, hi, given, logs, top, sums)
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
    split_over_threads(_gather, len(tiles[0]), work * len(nodes), given, nodes, out)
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
    return (np.ascontiguousarray(offsets), *points, *windows, ranges[order], h), int(work.sum())


@allocating_helper
def _scratch(sizes: Host, vectors: int) -> tuple[Host, Host, Host, Host, Host]:
    """Each axis's features, one block of their products, and the window; padded with zeros."""
    long, short = -(-sizes[0] // BLOCK) * BLOCK, -(-sizes[1] * sizes[2] // BLOCK) * BLOCK
    second, third = np.empty((sizes[1], RUN)), np.empty((sizes[2], RUN))
    return (
        np.zeros((long, RUN)),
        second,
        third,
        np.zeros((BLOCK, RUN)),
        np.zeros((vectors, long, short)),
    )


@helper
def _series(offsets: Host, axis: int, lo: int, n: int, size: int, h: float, out: Host) -> None:
    """exp(4 p t) for the nodes t of one axis, and n points p from ``lo`` on."""
    first = out[0]
    if size == 1:
        first[:n] = 1.0
        return
    p, last = offsets[axis, lo : lo + n], out[size - 1]
    for j in range(n):
        first[j], last[j] = exp(-2 * h * (size - 1) * p[j]), exp(4 * h * p[j])
    for node in range(1, size):
        row, before = out[node], out[node - 1]
        if node < size - 1:
            for j in range(n):
                row[j] = before[j] * last[j]
        else:
            for j in range(n):
                row[j] *= before[j]


@helper
def _of_points(offsets: Host, lo: int, apart: Host, out: Host) -> None:
    out[:] = 0.0
    for axis in range(len(offsets)):
        p, twice = offsets[axis, lo : lo + len(out)], 2 * apart[axis]
        for j in range(len(out)):
            out[j] -= 2 * p[j] * (p[j] + twice)


@allocating_helper
def _add_nodes(window: Host, shift: float, apart: Host, sizes: Host, h: float) -> None:
    """Add the shift and each node's own term."""
    nearest, across = apart + (sizes - 1) * (h / 2), np.empty(sizes[1] * sizes[2])
    for b, c in np.ndindex(sizes[1], sizes[2]):
        across[b * sizes[2] + c] = -2 * ((nearest[1] - b * h) ** 2 + (nearest[2] - c * h) ** 2)
    for a in range(sizes[0]):
        row, own = window[a], shift - 2 * (nearest[0] - a * h) ** 2
        for k in range(len(across)):
            row[k] += own + across[k]


@vectorised("contract")
def _take_logs(x: Host) -> None:
    """In place, for normal numbers. It has no branch or call, so the loop is vectorised."""
    bits = x.view(np.int64)
    for j in range(len(x)):
        # The power of two that leaves a factor between the roots of 1/2 and of 2.
        power = (bits[j] - _BITS_OF_ROOT_HALF) >> 52
        factor = np.int64(bits[j] - (power << 52)).view(np.float64)
        t, series = (factor - 1) / (factor + 1), 0.0
        for odd in range(17, 0, -2):  # That of artanh, until the next term is below the rounding.
            series = series * (t * t) + 2 / odd
        bits[j] = np.float64(t * series + power * math.log(2)).view(np.int64)


@helper
def _scale(logs: Host, span: float) -> float:
    """`sums._scaled`, in place."""
    lowest = -NOTHING
    for j in range(len(logs)):
        lowest = lesser(lowest, -logs[j])
    top = -lowest
    highest, floor = HIGHEST - 4 * span, -8 * span - LOST
    for j in range(len(logs)):
        below = logs[j] - top
        logs[j] = exp((below if below > floor else floor) + highest)
    return top - highest


@helper
def _crossed(second: Host, third: Host, first: int, n: int, out: Host) -> None:
    """The features of `BLOCK` nodes of the two short axes, from the node ``first`` on."""
    for r in range(BLOCK):
        b, c = divmod(first + r, len(third))
        row = out[r]
        if b >= len(second):
            row[:] = 0.0
            continue
        left, right = second[b], third[c]
        for j in range(n):
            row[j] = left[j] * right[j]


@vectorised("reassoc", "contract", "nsz")
def _add_products(long: Host, short: Host, n: int, first: int, out: Host) -> None:
    """out[:, first : first + 4] += long @ short.T"""
    s0, s1, s2, s3 = short[0], short[1], short[2], short[3]
    for a in range(0, len(long), 2):
        p, q = long[a], long[a + 1]
        p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = 0.0
        for j in range(n):
            p0, p1, p2, p3 = (
                p0 + p[j] * s0[j],
                p1 + p[j] * s1[j],
                p2 + p[j] * s2[j],
                p3 + p[j] * s3[j],
            )
            q0, q1, q2, q3 = (
                q0 + q[j] * s0[j],
                q1 + q[j] * s1[j],
                q2 + q[j] * s2[j],
                q3 + q[j] * s3[j],
            )
        for r, (for_p, for_q) in enumerate(((p0, q0), (p1, q1), (p2, q2), (p3, q3))):
            out[a, first + r] += for_p
            out[a + 1, first + r] += for_q


@vectorised("reassoc", "contract", "nsz")
def _add_values(long: Host, short: Host, n: int, first: int, values: Host, out: Host) -> None:
    """out += the column sums of long * (values[:, first : first + 4] @ short)"""
    s0, s1, s2, s3 = short[0], short[1], short[2], short[3]
    for a in range(0, len(long), BLOCK):
        p, q, r, s = long[a], long[a + 1], long[a + 2], long[a + 3]
        p0, p1, p2, p3 = _four(values, a, first)
        q0, q1, q2, q3 = _four(values, a + 1, first)
        r0, r1, r2, r3 = _four(values, a + 2, first)
        t0, t1, t2, t3 = _four(values, a + 3, first)
        for j in range(n):
            out[j] += (
                p[j] * (p0 * s0[j] + p1 * s1[j] + p2 * s2[j] + p3 * s3[j])
                + q[j] * (q0 * s0[j] + q1 * s1[j] + q2 * s2[j] + q3 * s3[j])
                + r[j] * (r0 * s0[j] + r1 * s1[j] + r2 * s2[j] + r3 * s3[j])
                + s[j] * (t0 * s0[j] + t1 * s1[j] + t2 * s2[j] + t3 * s3[j])
            )


@helper
def _four(x: Host, row: int, k: int) -> tuple[float, float, float, float]:
    return x[row, k], x[row, k + 1], x[row, k + 2], x[row, k + 3]


@jit()
def _spread(lo: int, hi: int, tiles: Tiles, logs: Host, top: Host, sums: Host) -> None:
    offsets, starts, counts, _, lows, all_sizes, aparts, ranges, h = tiles
    vectors = len(logs)
    for tile in range(lo, hi):
        start, count, sizes, apart = starts[tile], counts[tile], all_sizes[tile], aparts[tile]
        long, second, third, short, window = _scratch(sizes, vectors)
        weights, shifts, weighted = (
            np.empty((vectors, count)),
            np.empty(vectors),
            np.zeros((vectors, len(long), RUN)),
        )
        for k in range(vectors):
            _of_points(offsets, start, apart, weights[k])
            for j in range(count):
                weights[k, j] += logs[k, start + j]
            shifts[k] = _scale(weights[k], ranges[tile])
        for run in range(0, count, RUN):
            n = min(RUN, count - run)
            for axis, features in enumerate((long, second, third)):
                _series(offsets, axis, start + run, n, sizes[axis], h, features)
            for k in range(vectors):
                some = weights[k, run:]
                for a in range(sizes[0]):
                    row, plain = weighted[k, a], long[a]
                    for j in range(n):
                        row[j] = plain[j] * some[j]
            for first in range(0, window.shape[2], BLOCK):
                _crossed(second, third, first, n, short)
                for k in range(vectors):
                    _add_products(weighted[k], short, n, first, window[k])
        i0, i1, i2 = lows[tile]
        for k in range(vectors):
            _take_logs(window[k].reshape(-1))
            _add_nodes(window[k], shifts[k], apart, sizes, h)
            for a, b in np.ndindex(sizes[0], sizes[1]):
                highest, total = top[k, i0 + a, i1 + b, i2:], sums[k, i0 + a, i1 + b, i2:]
                row = window[k, a, b * sizes[2] :]
                for c in range(sizes[2]):
                    gap = abs(row[c] - highest[c])
                    factor, rises = exp(-(gap if gap < LOST else LOST)), row[c] > highest[c]
                    total[c] = total[c] * (factor if rises else 1.0) + (1.0 if rises else factor)
                    highest[c] = row[c] if rises else highest[c]


@jit()
def _gather(lo: int, hi: int, tiles: Tiles, nodes: Host, out: Host) -> None:
    offsets, starts, counts, places, lows, all_sizes, aparts, ranges, h = tiles
    vectors = len(nodes)
    for tile in range(lo, hi):
        start, count, sizes, apart = starts[tile], counts[tile], all_sizes[tile], aparts[tile]
        long, second, third, short, window = _scratch(sizes, vectors)
        shifts, sums, (i0, i1, i2) = np.empty(vectors), np.empty((vectors, RUN)), lows[tile]
        for k in range(vectors):
            window[k] = NOTHING
            for a, b in np.ndindex(sizes[0], sizes[1]):
                row, held = window[k, a, b * sizes[2] :], nodes[k, i0 + a, i1 + b, i2:]
                for c in range(sizes[2]):
                    row[c] = held[c]
            _add_nodes(window[k], 0.0, apart, sizes, h)
            shifts[k] = _scale(window[k].reshape(-1), ranges[tile])
        for run in range(0, count, RUN):
            n = min(RUN, count - run)
            for axis, features in enumerate((long, second, third)):
                _series(offsets, axis, start + run, n, sizes[axis], h, features)
            sums[:] = 0.0
            for first in range(0, window.shape[2], BLOCK):
                _crossed(second, third, first, n, short)
                for k in range(vectors):
                    _add_values(long, short, n, first, window[k], sums[k])
            for k in range(vectors):
                found = out[k, places[tile] + run : places[tile] + run + n]
                _of_points(offsets, start + run, apart, found)
                _take_logs(sums[k])
                for j in range(n):
                    found[j] += sums[k, j] + shifts[k]
