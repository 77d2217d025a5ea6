"""Compiled passes over the squared Euclidean cost in up to four dimensions.

Rows are taken in tiles of neighbours, which lie in the vector lanes while the columns go by. Take
the column p that matters most at a tile's centre c. For a row x = c + delta, column j's exponent
exceeds p's by

    (g_j - |c - y_j|^2) - (g_p - |c - y_p|^2) + 2 <delta, y_j - y_p>,

and the tile's box bounds the last term. A column that is far enough below p for the whole box is
skipped: together, the skipped ones are below the rounding of each row's sum. With several vectors,
j is judged by its largest entry and p by its smallest, so that this holds for each of them.

NumPy sorts, pads and allocates, and the loops work on flat addresses, so that they compile quickly.
"""

import functools
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from .._backend import Host
from .numba_ import exp, lesser, offset, pointers, scalar_jit
from .threads import map_over_threads, split_over_threads

# Points are padded with zeros to this dimension, the highest that the portable code sends here.
LOW_DIMENSION = 4
# Rows in a tile. Fewer make its box tighter; more spread the cost of looking at each column.
TILE = 128
# With fewer columns, putting rows in order takes longer than skipping saves.
FEWEST_TO_SKIP = 1024
# From this many points a side, minima are found for groups of `GROUP` rows, each among the columns
# that its own box keeps. Else each tile's look at all the columns would take most of the time.
FEWEST_TO_GROUP, GROUP = 2**15, 64 * TILE
# Points that are looked at to find a box's widest side. A wrong guess costs only time.
PROBES = 32
# Terms that are summed in the input's precision before they join a float64 total.
RUN = 256
# The most columns that are listed at once, for as many tiles as fit. The lists stay in the cache.
LISTED = 2**15
# Tiles are taken in strides of this prime, since neighbours have like amounts of work.
STRIDE = 61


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
        grouped = min(x.shape[-2], y.shape[-2]) >= FEWEST_TO_GROUP
        out[k] = (_grouped_minima if grouped else _tiled_minima)(x[k], y[k], np.array(g[k]))
    return out


def heaviest(x: Host, y: Host, F: Host, G: Host, bonus: Host, *, k: int, flipped: bool) -> Host:
    """For each row, the k columns with the least C_ij - F_i - G_j - bonus_j, in rising order."""
    out = np.empty((*x.shape[:-1], k), np.int64)
    for at in np.ndindex(x.shape[:-2]):
        vectors = np.array(F[at]), np.array(G[at]), np.array(bonus[at])
        out[at] = _tiled_heaviest(x[at], y[at], *vectors, k, flipped)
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
        score = G[k] + eps[k] * sizes.max(axis=0)
        # NaN must reach the result, and the loops are not written to look for it.
        if np.isnan(score).any():
            out[k] = np.nan
            continue
        spans = np.where(np.isfinite(score), np.ptp(sizes, axis=0), 0)
        margins = eps[k][0] * (spans + math.log(len(score) / np.finfo(real).eps)).astype(real)
        rows, columns = Rows.of(x[k], len(score)), Columns(_coordinates(y[k]), score, margins)
        given = np.array(G[k]), np.array(v[k], order="C"), eps[k][0], real(span), flipped, with_cost
        out[k] = _tiled_times(rows, columns, F[k], v.shape[-1], given)
    return out


class Rows(NamedTuple):
    """One problem's rows in tiles. The last tile is filled up with copies of its last row."""

    order: Host  # The row at each place, (tiles, TILE).
    points: Host  # (4, tiles, TILE).
    n: int

    @classmethod
    def of(cls, x: Host, m: int) -> Self:
        """For a pass over m columns."""
        n = len(x)
        order = _leaf_order(x) if m >= FEWEST_TO_SKIP else np.arange(n)
        order = np.concatenate([order, order[-1:].repeat(-n % TILE)])
        points = _coordinates(x.take(order, axis=0))
        return cls(order.reshape(-1, TILE), points.reshape(LOW_DIMENSION, -1, TILE), n)

    def restored(self, values: Host) -> Host:
        """``values`` (tiles, TILE, ...) in the caller's order of the rows."""
        out = np.empty((self.n, *values.shape[2:]), values.dtype)
        out[self.order] = values
        return out


class Columns(NamedTuple):
    """A row can skip a column whose exponent is below another column p's by over p's margin."""

    points: Host  # (4, m).
    score: Host  # Its exponent for a row x, times eps, is score - |x - y|^2.
    margins: Host

    def near(self, boxes: Host, allowance: Host) -> tuple[Host, Host]:
        """For each box, a list of the columns that may matter in it, and that list's length.

        A box's ``allowance`` is added to all margins.
        """
        m, rounding = len(self.score), 16 * np.finfo(self.score.dtype).eps
        kept, counts = np.empty((len(boxes), m), np.int32), np.empty(len(boxes), np.int64)
        _list_columns(boxes, allowance, *self, rounding, np.empty_like(self.score), kept, counts)
        return kept, counts


def _coordinates(points: Host) -> Host:
    padded = np.zeros((LOW_DIMENSION, len(points)), points.dtype)
    padded[: points.shape[-1]] = points.T
    return padded


def _boxes(points: Host) -> Host:
    """The centre and the widths of each set of points (4, sets, size), as (sets, 8)."""
    low, high = points.min(axis=-1).T, points.max(axis=-1).T
    return np.ascontiguousarray(np.concatenate([(low + high) / 2, high - low], axis=1))


def _leaf_order(x: Host) -> Host:
    """An order in which each aligned run of TILE * 2**k points is a node of a k-d tree.

    Every pass of a solve needs the same order, so it is remembered by the points' checksum. Any
    order gives right results, so two clouds with the same checksum would only be slow.
    """
    remembered = _remembered_order(len(x), zlib.crc32(np.ascontiguousarray(x).data))
    if not remembered:
        remembered.append(_sort_into_leaves(np.ascontiguousarray(x.T)))
    return remembered[0]


@functools.lru_cache(4)  # Both sides of a problem, and of its coarse start.
def _remembered_order(n: int, checksum: int) -> list[Host]:
    return []


def _sort_into_leaves(x: Host) -> Host:
    order = np.arange(x.shape[1])
    pending = [order]
    while pending:
        node = pending.pop()
        if len(node) > TILE:
            probes = x[:, node[:: max(1, len(node) // PROBES)]]
            widest = (probes.max(axis=1) - probes.min(axis=1)).argmax()
            middle = TILE << (((len(node) - 1) // TILE).bit_length() - 1)
            node[:] = node.take(x[widest].take(node).argpartition(middle))
            pending += [node[:middle], node[middle:]]
    return order


def _visit_tiles(
    rows: Rows, columns: Columns, visit: Callable[[Host, Host, Host], None],
    allowance: Host | None = None,
) -> None:  # fmt: skip
    """Call ``visit(tiles, kept, counts)`` on a few tiles at a time, with `Columns.near` them."""
    count, m, boxes = len(rows.order), len(columns.score), _boxes(rows.points)
    extra = np.zeros(count, boxes.dtype) if allowance is None else allowance
    tiles, step = np.argsort(np.arange(count) % STRIDE, kind="stable"), max(1, LISTED // m)

    def some(lo: int, hi: int) -> None:
        for first in range(lo, hi, step):
            chosen = tiles[first : min(first + step, hi)]
            visit(chosen, *columns.near(boxes[chosen], extra[chosen]))

    split_over_threads(some, count, count * TILE * m)


def _tiled_minima(x: Host, y: Host, g: Host) -> Host:
    rows = Rows.of(x, len(g))
    return rows.restored(_minima_of(rows, Columns(_coordinates(y), g, np.zeros_like(g))))


def _minima_of(rows: Rows, columns: Columns) -> Host:
    out = np.full(rows.order.shape, np.inf, columns.score.dtype)

    def visit(tiles: Host, kept: Host, counts: Host) -> None:
        _minima(tiles, kept, counts, rows.points, columns.points, columns.score, out)

    _visit_tiles(rows, columns, visit)
    return out


def _grouped_minima(x: Host, y: Host, g: Host) -> Host:
    rows, columns = Rows.of(x, len(g)), Columns(_coordinates(y), g, np.zeros_like(g))

    def of_group(first: int) -> Host:
        tiles = slice(first, first + GROUP // TILE)
        group = Rows(rows.order[tiles], np.ascontiguousarray(rows.points[:, tiles]), rows.n)
        box = _boxes(group.points.reshape(LOW_DIMENSION, 1, -1))
        (kept,), (count,) = columns.near(box, np.zeros(1, g.dtype))
        # With no column at all, the first stands in. Its score is -inf, so no tile keeps it.
        chosen = kept[:count] if count else [0]
        return _minima_of(group, Columns(*(p.take(chosen, axis=-1) for p in columns)))

    found = map_over_threads(of_group, range(0, len(rows.order), GROUP // TILE))
    return rows.restored(np.concatenate(found))


def _tiled_heaviest(x: Host, y: Host, F: Host, G: Host, bonus: Host, k: int, flipped: bool) -> Host:
    """Two passes, of which the first sees only the columns that may be some row's best.

    The gap from the best to the k-th best among those is the margin within which the second looks.
    """
    rows, columns = Rows.of(x, len(G)), Columns(_coordinates(y), G + bonus, np.zeros_like(G))
    given = rows.points, columns.points, F[rows.order], G, bonus, flipped
    chosen, gaps = np.empty((*rows.order.shape, k), np.int64), np.zeros(len(rows.order), G.dtype)

    def visit(tiles: Host, kept: Host, counts: Host) -> None:
        scratch = np.empty((TILE, k), G.dtype), np.empty((2, TILE), G.dtype)
        _heaviest(tiles, kept, counts, *given, *scratch, chosen, gaps)

    for _ in range(2):
        _visit_tiles(rows, columns, visit, gaps.copy())
    out = rows.restored(chosen)
    # A row with fewer than k columns to choose from gets the first of the others.
    for row in np.flatnonzero(out[:, -1] < 0):
        found = out[row, out[row] >= 0]
        out[row, len(found) :] = np.setdiff1d(np.arange(k), found)[: k - len(found)]
    out.sort()
    return out


def _tiled_times(
    rows: Rows,
    columns: Columns,
    F: Host,
    k: int,
    given: tuple[Host, Host, float, float, bool, bool],
) -> Host:
    """``given`` are the arguments of `_times` from G to ``with_cost``."""
    F, totals = F[rows.order], np.zeros((len(rows.order), k, TILE))

    def visit(tiles: Host, kept: Host, counts: Host) -> None:
        scratch = np.zeros((k + 2, TILE), F.dtype)
        _times(tiles, kept, counts, rows.points, columns.points, F, *given, scratch, totals)

    _visit_tiles(rows, columns, visit)
    return rows.restored(totals.mT)


# In the loops below, squares are summed from the first coordinate on, as the portable code does.


@scalar_jit
def _matrix(lo: int, hi: int, x: Host, y: Host, out: Host) -> None:
    n, m = out.shape
    x, y = pointers(x), pointers(y)
    for i in range(lo, hi):
        x0, x1, x2, x3 = x[i], x[n + i], x[2 * n + i], x[3 * n + i]
        row = offset(pointers(out), i * m)
        for j in range(m):
            d0, d1, d2, d3 = x0 - y[j], x1 - y[m + j], x2 - y[2 * m + j], x3 - y[3 * m + j]
            row[j] = d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3


@scalar_jit
def _list_columns(
    boxes: Host, allowance: Host, y: Host, score: Host, margins: Host, rounding: float,
    lead: Host, kept: Host, counts: Host,
) -> None:  # fmt: skip
    """See the module's docstring. ``lead`` is scratch for the columns' exponents."""
    tiles, m = kept.shape
    y0, score, margins, lead = pointers((y, score, margins, lead))
    y1, y2, y3 = offset(y0, m), offset(y0, 2 * m), offset(y0, 3 * m)
    for t in range(tiles):
        box, listed = offset(pointers(boxes), 8 * t), offset(pointers(kept), t * m)
        c0, c1, c2, c3 = box[0], box[1], box[2], box[3]
        for j in range(m):
            d0, d1, d2, d3 = c0 - y0[j], c1 - y1[j], c2 - y2[j], c3 - y3[j]
            lead[j] = score[j] - (d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3)
        p, floor = 0, lead[0] - margins[0]
        for j in range(m):
            if lead[j] - margins[j] > floor:
                p, floor = j, lead[j] - margins[j]
        # The bound has rounding of its own, in proportion to its terms.
        least = floor - pointers(allowance)[t] - rounding * (abs(score[p]) + abs(lead[p]))
        w0, w1, w2, w3, p0, p1, p2, p3 = box[4], box[5], box[6], box[7], y0[p], y1[p], y2[p], y3[p]
        for j in range(m):
            first = w0 * abs(y0[j] - p0) + w1 * abs(y1[j] - p1)
            lead[j] += first + (w2 * abs(y2[j] - p2) + w3 * abs(y3[j] - p3))
        count = 0
        for j in range(m):
            listed[count] = j
            count += (lead[j] + rounding * abs(score[j]) >= least) & (score[j] > -math.inf)
        pointers(counts)[t] = count


@scalar_jit
def _minima(tiles: Host, kept: Host, counts: Host, x: Host, y: Host, g: Host, out: Host) -> None:
    (count, m), n, y = kept.shape, out.size, pointers(y)
    for t in range(count):
        start = TILE * pointers(tiles)[t]
        tile, least = offset(pointers(x), start), offset(pointers(out), start)
        for place in range(pointers(counts)[t]):
            j = pointers(kept)[t * m + place]
            y0, y1, y2, y3, gj = y[j], y[m + j], y[2 * m + j], y[3 * m + j], pointers(g)[j]
            for i in range(TILE):
                d0, d1 = tile[i] - y0, tile[n + i] - y1
                d2, d3 = tile[2 * n + i] - y2, tile[3 * n + i] - y3
                least[i] = lesser(least[i], d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3 - gj)


@scalar_jit
def _heaviest(
    tiles: Host, kept: Host, counts: Host, x: Host, y: Host, F: Host, G: Host, bonus: Host,
    flipped: bool, best: Host, scratch: Host, out: Host, gaps: Host,
) -> None:  # fmt: skip
    """Keep each row's k least values in order, by insertion. A place that stays empty gets -1."""
    (count, m), n, k = kept.shape, F.size, best.shape[1]
    y, best, values = pointers((y, best, scratch))
    worst = offset(values, TILE)
    for t in range(count):
        start = TILE * pointers(tiles)[t]
        tile, f = offset(pointers(x), start), offset(pointers(F), start)
        chosen = offset(pointers(out), start * k)
        for i in range(TILE * k):
            best[i], chosen[i], worst[i % TILE] = math.inf, -1, math.inf
        for listed in range(pointers(counts)[t]):
            j, enters = pointers(kept)[t * m + listed], False
            y0, y1, y2, y3 = y[j], y[m + j], y[2 * m + j], y[3 * m + j]
            gj, extra = pointers(G)[j], pointers(bonus)[j]
            for i in range(TILE):
                d0, d1 = tile[i] - y0, tile[n + i] - y1
                d2, d3 = tile[2 * n + i] - y2, tile[3 * n + i] - y3
                cost = d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
                values[i] = ((cost - f[i]) - gj if flipped else (cost - gj) - f[i]) - extra
                enters |= values[i] < worst[i]
            for i in range(TILE if enters else 0):
                if values[i] < worst[i]:
                    place = last = i * k + k - 1
                    while place > i * k and best[place - 1] > values[i]:
                        best[place], chosen[place] = best[place - 1], chosen[place - 1]
                        place -= 1
                    best[place], chosen[place] = values[i], j
                    worst[i] = best[last]
        gap = 0.0
        for i in range(TILE):
            gap = -lesser(-gap, best[i * k] - worst[i] if worst[i] < math.inf else -math.inf)
        pointers(gaps)[start // TILE] = gap


@scalar_jit
def _times(
    tiles: Host, kept: Host, counts: Host, x: Host, y: Host, F: Host, G: Host, v: Host, eps: float,
    span: float, flipped: bool, with_cost: bool, scratch: Host, out: Host,
) -> None:  # fmt: skip
    """Add each tile's products with the vectors v to ``out``. ``scratch`` holds zeros."""
    (count, m), n, vectors = kept.shape, F.size, v.shape[1]
    zero, bound, scale = span - span, span * eps, (span / span) / eps
    y, costs = pointers(y), pointers(scratch)
    entries, partial = offset(costs, TILE), offset(costs, 2 * TILE)
    for t in range(count):
        start, length = TILE * pointers(tiles)[t], pointers(counts)[t]
        tile, f = offset(pointers(x), start), offset(pointers(F), start)
        totals = offset(pointers(out), start * vectors)
        for place in range(length):
            j = pointers(kept)[t * m + place]
            y0, y1, y2, y3, gj = y[j], y[m + j], y[2 * m + j], y[3 * m + j], pointers(G)[j]
            # Short loops: in one long chain of operations the processor would mostly wait.
            for i in range(TILE):
                d0, d1 = tile[i] - y0, tile[n + i] - y1
                d2, d3 = tile[2 * n + i] - y2, tile[3 * n + i] - y3
                costs[i] = d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
            for i in range(TILE):
                excess = ((f[i] if flipped else gj) - costs[i]) + (gj if flipped else f[i])
                entries[i] = (bound if excess > bound else excess) * scale
            for i in range(TILE):
                entries[i] = zero if entries[i] <= -span else exp(entries[i])
            if with_cost:
                for i in range(TILE):
                    entries[i] *= costs[i]
            for k in range(vectors):
                sums, weight = offset(partial, k * TILE), pointers(v)[j * vectors + k]
                for i in range(TILE):
                    sums[i] += entries[i] * weight
            if place % RUN == RUN - 1 or place == length - 1:
                for i in range(vectors * TILE):
                    totals[i], partial[i] = totals[i] + partial[i], zero
