"""Compiled passes over the squared Euclidean cost in up to four dimensions.

Rows are taken in tiles of neighbours, which lie in the vector lanes while the columns go by. Take
the column p that matters most at a tile's centre c. For a row x = c + delta, column j's exponent
exceeds p's by

    (g_j - |c - y_j|^2) - (g_p - |c - y_p|^2) + 2 <delta, y_j - y_p>,

and the tile's box bounds the last term. A column that is far enough below p for the whole box is
skipped: together, the skipped ones are below the rounding of each row's sum. With several vectors,
j is judged by its largest entry and p by its smallest, so that this holds for each of them.
"""

import math
from collections.abc import Callable

import numpy as np

from .._backend import Array, Host
from .numba_ import allocating_helper, exp, helper, jit, lesser
from .threads import split_over_threads

# Points are padded with zeros to this dimension, the highest that the portable code sends here.
LOW_DIMENSION = 4
# Rows in a tile. Fewer make its box tighter; more spread the cost of looking at each column.
TILE = 128
# With fewer columns, putting rows in order takes longer than skipping saves.
FEWEST_TO_SKIP = 1024
# Points that are looked at to find a box's widest side. A wrong guess costs only time.
PROBES = 32
# Terms that are summed in the input's precision before they join a float64 total.
RUN = 256


def matrix(x: Host, y: Host) -> Host | None:
    """The whole cost."""
    if x.shape[-1] > LOW_DIMENSION or x.shape[:-2] != y.shape[:-2]:
        return None
    out = np.empty((*x.shape[:-1], y.shape[-2]), x.dtype)
    for k in np.ndindex(x.shape[:-2]):
        points = _coordinates(x[k]), _coordinates(y[k])
        split_over_threads(_matrix, x.shape[-2], out[k].size, *points, out[k])
    return out


def minima(x: Host, y: Host, g: Host, *, swapped: bool) -> Host:
    """min_j (C_ij - g_j). Differences are rounded alike either way, so ``swapped`` is not read."""
    out = np.empty(x.shape[:-1], x.dtype)
    for k in np.ndindex(x.shape[:-2]):
        _by_tiles(_minima, x[k], y[k], np.array(g[k]), out[k])
    return out


def heaviest(x: Host, y: Host, F: Host, G: Host, bonus: Host, *, k: int, flipped: bool) -> Host:
    """For each row, the k columns with the least C_ij - F_i - G_j - bonus_j, in rising order."""
    out = np.empty((*x.shape[:-1], k), np.int64)
    for at in np.ndindex(x.shape[:-2]):
        parts = [np.array(p[at]) for p in (F, G, bonus)]
        _by_tiles(_heaviest, x[at], y[at], parts[1] + parts[2], out[at], *parts, flipped)
    out.sort()
    return out


def times(
    x: Host, y: Host, F: Host, G: Host, eps: Host, v: Host, log_sizes: Host, *,
    span: float, swapped: bool, flipped: bool, with_cost: bool,
) -> Host:  # fmt: skip
    """K @ v, or (K * C) @ v. The exponent is (G - C) + F, or (F - C) + G if ``flipped``.

    ``log_sizes`` (..., k, m) says how large each entry of the k vectors counts as.
    """
    batch, real = np.broadcast_shapes(x.shape[:-2], v.shape[:-2]), x.dtype.type
    x, y, v, log_sizes = (np.broadcast_to(p, (*batch, *p.shape[-2:])) for p in (x, y, v, log_sizes))
    F, G, eps = (np.broadcast_to(p, (*batch, p.shape[-1])) for p in (F, G, eps))
    out = np.empty((*x.shape[:-1], v.shape[-1]), real)
    for k in np.ndindex(batch):
        sizes = np.ascontiguousarray(log_sizes[k])
        score = np.asarray(G[k] + eps[k] * sizes.max(axis=0))
        # NaN must reach the result, and the loops are not written to look for it.
        if np.isnan(score).any():
            out[k] = np.nan
            continue
        spans = np.where(np.isfinite(score), np.ptp(sizes, axis=0), 0)
        margins = eps[k][0] * (spans + math.log(len(score) / np.finfo(real).eps)).astype(real)
        scalars = eps[k][0], real(span), flipped, with_cost
        arrays = (np.array(p[k], order="C") for p in (F, G, v))
        _by_tiles(_times, x[k], y[k], score, out[k], *arrays, margins, *scalars)
    return out


def _by_tiles(
    loop: Callable[..., None], x: Array, y: Array, score: Host, out: Host, *rest: object
) -> None:
    order = np.arange(x.shape[0])
    xs, ys = (_coordinates(p) for p in (x, y))
    if len(score) >= FEWEST_TO_SKIP:
        _sort_into_leaves(xs, order)
    tiles = np.arange(0, len(order), TILE)
    # Neighbouring tiles have like amounts of work, so deal them out in turn.
    tiles = tiles[np.argsort(tiles // TILE % 61, kind="stable")]
    pairs = len(tiles) * TILE * len(score)
    split_over_threads(loop, len(tiles), pairs, tiles, order, xs, ys, score, out, *rest)


def _coordinates(given: Array) -> Host:
    points = np.asarray(given)
    padded = np.zeros((LOW_DIMENSION, len(points)), points.dtype)
    padded[: points.shape[-1]] = points.T
    return padded


@jit()
def _sort_into_leaves(x: Host, order: Host) -> None:
    """Permute ``order`` so that each run of `TILE` points is a leaf of a k-d tree."""
    keys, pending = np.empty(len(order), x.dtype), [(0, len(order))]
    while pending:
        lo, hi = pending.pop()
        if hi - lo <= TILE:
            continue
        axis, widest = 0, 0.0
        for d in range(4):
            low = high = x[d, order[lo]]
            for i in range(lo, hi, (hi - lo) // PROBES):
                low, high = min(low, x[d, order[i]]), max(high, x[d, order[i]])
            if high - low > widest:
                axis, widest = d, high - low
        for i in range(lo, hi):
            keys[i] = x[axis, order[i]]
        middle = lo + TILE * math.ceil((hi - lo) / TILE / 2)
        _select(keys, order, lo, hi, middle)
        pending.append((lo, middle))
        pending.append((middle, hi))


@helper
def _select(keys: Host, order: Host, lo: int, hi: int, middle: int) -> None:
    """Quickselect: permute both arrays so that no key before ``middle`` exceeds one after it."""
    while lo < middle < hi:
        a, b, c = keys[lo], keys[middle], keys[hi - 1]
        pivot = max(min(a, b), min(max(a, b), c))
        split = _partition(keys, order, lo, hi, pivot, False)
        if split >= middle:
            hi = split
        elif split > lo:
            lo = split
        else:  # The pivot is the least key, so its copies are set aside.
            lo = max(lo + 1, _partition(keys, order, lo, hi, pivot, True))


@helper
def _partition(keys: Host, order: Host, lo: int, hi: int, pivot: float, inclusive: bool) -> int:
    """Move the keys below the pivot to the front, with no branch to mispredict; give their end."""
    split = np.uint64(lo)
    for i in range(np.uint64(lo), np.uint64(hi)):
        key, point = keys[i], order[i]
        keys[i], order[i] = keys[split], order[split]
        keys[split], order[split] = key, point
        split += np.uint64((key < pivot) | (inclusive & (key == pivot)))
    return int(np.int64(split))


@allocating_helper
def _open_tile(
    rows: Host, x: Host, y: Host, score: Host, margins: Host, tile: Host, lead: Host
) -> Host:
    """Copy the rows' points to ``tile``, and return the columns that may matter to them.

    A column does not if it is more than p's margin below any column p.
    """
    centre, width = np.empty(4, x.dtype), np.empty(4, x.dtype)
    for d in range(4):
        low = high = x[d, rows[0]]
        for i in range(TILE):
            tile[d, i] = value = x[d, rows[min(i, len(rows) - 1)]]
            low, high = min(low, value), max(high, value)
        centre[d], width[d] = (low + high) / 2, high - low
    y0, y1, y2, y3 = y[0], y[1], y[2], y[3]
    c0, c1, c2, c3 = centre
    w0, w1, w2, w3 = width
    for j in range(len(score)):
        lead[j] = score[j] - _squared(c0 - y0[j], c1 - y1[j], c2 - y2[j], c3 - y3[j])
    p, floor = 0, lead[0] - margins[0]
    for j in range(len(score)):
        if lead[j] - margins[j] > floor:
            p, floor = j, lead[j] - margins[j]
    # The bound has rounding of its own, in proportion to its terms.
    rounding = x.dtype.type(16 * np.finfo(x.dtype).eps)
    least = floor - rounding * (abs(score[p]) + abs(lead[p]))
    p0, p1, p2, p3 = y0[p], y1[p], y2[p], y3[p]
    for j in range(len(score)):
        lead[j] += (w0 * abs(y0[j] - p0) + w1 * abs(y1[j] - p1)) + (
            w2 * abs(y2[j] - p2) + w3 * abs(y3[j] - p3)
        )
    kept, count = np.empty(len(score), np.int64), 0
    for j in range(len(score)):
        kept[count] = j
        count += (lead[j] + rounding * abs(score[j]) >= least) & (score[j] > -np.inf)
    return kept[:count]


@helper
def _squared(d0: float, d1: float, d2: float, d3: float) -> float:
    return d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3  # Rounded exactly as the portable sum is.


@jit()
def _matrix(lo: int, hi: int, x: Host, y: Host, out: Host) -> None:
    for i in range(lo, hi):
        x0, x1, x2, x3 = x[0, i], x[1, i], x[2, i], x[3, i]
        for j in range(out.shape[1]):
            out[i, j] = _squared(x0 - y[0, j], x1 - y[1, j], x2 - y[2, j], x3 - y[3, j])


@jit()
def _minima(
    lo: int, hi: int, tiles: Host, order: Host, x: Host, y: Host, g: Host, out: Host
) -> None:
    tile, least, lead = np.empty((4, TILE), x.dtype), np.empty(TILE, x.dtype), np.empty_like(g)
    margins = np.zeros_like(g)
    for start in tiles[lo:hi]:
        rows = order[start : start + TILE]
        least[:] = np.inf
        for j in _open_tile(rows, x, y, g, margins, tile, lead):
            y0, y1, y2, y3, gj = y[0, j], y[1, j], y[2, j], y[3, j], g[j]
            for i in range(TILE):
                cost = _squared(tile[0, i] - y0, tile[1, i] - y1, tile[2, i] - y2, tile[3, i] - y3)
                least[i] = lesser(least[i], cost - gj)
        for i in range(len(rows)):
            out[rows[i]] = least[i]


@jit()
def _heaviest(
    lo: int, hi: int, tiles: Host, order: Host, x: Host, y: Host, g: Host, out: Host,
    F: Host, G: Host, bonus: Host, flipped: bool,
) -> None:  # fmt: skip
    """Two passes for each tile, of which the first sees only columns that may be a row's best.

    The gap from the best to the k-th best among those is the margin within which the second looks.
    """
    k, real = out.shape[1], x.dtype.type
    tile, lead, margins = np.empty((4, TILE), x.dtype), np.empty_like(g), np.empty_like(g)
    best, chosen = np.empty((TILE, k), x.dtype), np.empty((TILE, k), np.int64)
    worst, values, own = np.empty(TILE, x.dtype), np.empty(TILE, x.dtype), np.empty(TILE, x.dtype)
    for start in tiles[lo:hi]:
        rows, margin = order[start : start + TILE], real(0)
        for i in range(TILE):
            own[i] = F[rows[min(i, len(rows) - 1)]]
        for _ in range(2):
            best[:], chosen[:], worst[:], margins[:] = np.inf, -1, np.inf, margin
            for j in _open_tile(rows, x, y, g, margins, tile, lead):
                y0, y1, y2, y3, gj, enters = y[0, j], y[1, j], y[2, j], y[3, j], G[j], False
                extra = bonus[j]
                for i in range(TILE):
                    cost = _squared(
                        tile[0, i] - y0, tile[1, i] - y1, tile[2, i] - y2, tile[3, i] - y3
                    )
                    values[i] = ((cost - own[i]) - gj if flipped else (cost - gj) - own[i]) - extra
                    enters |= values[i] < worst[i]
                for i in range(TILE if enters else 0):
                    if values[i] < worst[i]:
                        place = k - 1
                        while place and best[i, place - 1] > values[i]:
                            best[i, place], chosen[i, place] = (
                                best[i, place - 1],
                                chosen[i, place - 1],
                            )
                            place -= 1
                        best[i, place], chosen[i, place] = values[i], j
                        worst[i] = best[i, k - 1]
            for i in range(TILE):
                margin = max(margin, worst[i] - best[i, 0] if worst[i] < np.inf else real(np.inf))
        for i in range(len(rows)):
            unseen = 0  # With fewer than k columns to choose from, the rest are the first others.
            for place in range(k):
                while chosen[i, place] < 0:
                    taken = False
                    for earlier in range(place):
                        taken |= chosen[i, earlier] == unseen
                    chosen[i, place], unseen = -1 if taken else unseen, unseen + 1
                out[rows[i], place] = chosen[i, place]


@jit()
def _times(
    lo: int, hi: int, tiles: Host, order: Host, x: Host, y: Host, score: Host, out: Host,
    F: Host, G: Host, v: Host, margins: Host, eps: float, span: float, flipped: bool,
    with_cost: bool,
) -> None:  # fmt: skip
    real, count = x.dtype.type, v.shape[1]
    bound, scale = span * eps, real(1) / eps
    tile, lead = np.zeros((5, TILE), x.dtype), np.empty_like(score)
    entries, partial = np.empty(TILE, x.dtype), np.zeros((count, TILE), x.dtype)
    totals, costs = np.zeros((count, TILE)), np.empty(TILE, x.dtype)
    x0, x1, x2, x3, fi = tile[0], tile[1], tile[2], tile[3], tile[4]
    for start in tiles[lo:hi]:
        rows = order[start : start + TILE]
        columns = _open_tile(rows, x, y, score, margins, tile, lead)
        for i in range(len(rows)):
            tile[4, i] = F[rows[i]]
        for first in range(0, len(columns), RUN):
            for j in columns[first : first + RUN]:
                y0, y1, y2, y3, gj = y[0, j], y[1, j], y[2, j], y[3, j], G[j]
                # Short loops: in one long chain of operations the processor would mostly wait.
                for i in range(TILE):
                    costs[i] = _squared(x0[i] - y0, x1[i] - y1, x2[i] - y2, x3[i] - y3)
                for i in range(TILE):
                    excess = (fi[i] - costs[i]) + gj if flipped else (gj - costs[i]) + fi[i]
                    entries[i] = (bound if excess > bound else excess) * scale
                for i in range(TILE):
                    entries[i] = real(0) if entries[i] <= -span else exp(entries[i])
                if with_cost:
                    for i in range(TILE):
                        entries[i] *= costs[i]
                for k in range(count):
                    weight = v[j, k]
                    for i in range(TILE):
                        partial[k, i] += entries[i] * weight
            for k in range(count):
                for i in range(TILE):
                    totals[k, i] += partial[k, i]
                    partial[k, i] = 0
        for k in range(count):
            for i in range(TILE):
                if i < len(rows):
                    out[rows[i], k] = totals[k, i]
                totals[k, i] = 0
