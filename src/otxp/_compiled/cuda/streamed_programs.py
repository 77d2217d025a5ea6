"""Passes over the squared Euclidean cost, whose tiles never leave the registers.

In a few dimensions a cost is a sum of squared differences, rounded exactly as the portable one is.
In more it is the expansion of `_costs/metrics.py`, with its product on the tensor cores: each
centred point is scaled by a power of two and split into two halves of float16, which together keep
float32's digits.

A plan must be made of the very entries whose sums were measured, but a matrix product and its
transpose need not be rounded alike. So the metric's first argument is always the left factor, and a
pass over the columns computes the same tiles as one over the rows, and transposes them.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from .triton_ import INF, Block, Pointer, Scalar, gibbs, inverse

# One problem's points, their halves, their sizes, and how many there are.
Side: TypeAlias = tl.tuple

# Up to this dimension the portable code sums squared differences, and so do the programs.
LOW_DIMENSION = tl.constexpr(4)
# A square below this share of both points' squared distances from the centre has cancelled: it
# has lost a quarter of float32's 23 bits, which is as much as the portable code allows.
CANCELLED = tl.constexpr(2.0 ** (-23 / 4))
# What a pass makes of each row: min(C - G), K @ v, or (K x C) @ v.
MINIMA, PRODUCT, COSTED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit(do_not_specialize=["n", "stride"])
def split(
    halves: Pointer, sizes: Pointer, points: Pointer, n: Scalar, stride: Scalar,
    FACTOR: tl.constexpr, D: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write each point's two halves, and its squared length and scale. It is ``FACTOR`` x a row."""
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    there, k = (i < n)[:, None], tl.arange(0, DEPTH)[None, :]
    rows, out = points + i[:, None] * stride + k, halves + i[:, None] * (2 * PADDED) + k
    largest, length = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for lo in range(0, PADDED, DEPTH):
        part = tl.load(rows + lo, there & (lo + k < D), 0.0) * FACTOR
        largest = tl.maximum(largest, tl.max(tl.abs(part), 1))
        # Float64 makes the sum's rounding the same in whatever order a compiler takes it.
        length += tl.sum((part * part).to(tl.float64), 1).to(tl.float32)
    # The power of two that brings the largest coordinate to between 2^13 and 2^14.
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - 13, 1)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    for lo in range(0, PADDED, DEPTH):
        part = tl.load(rows + lo, there & (lo + k < D), 0.0) * FACTOR * inverse(scale)[:, None]
        high = part.to(tl.float16)
        tl.store(out + lo, high, there)
        tl.store(out + PADDED + lo, (part - high.to(tl.float32)).to(tl.float16), there)
    tl.store(sizes + 2 * i, length, i < n)
    tl.store(sizes + 2 * i + 1, scale, i < n)


@triton.jit
def _side(
    points: Pointer, halves: Pointer, sizes: Pointer, problem: Scalar, count: Scalar,
    STRIDE: tl.constexpr, PADDED: tl.constexpr,
) -> Side:  # fmt: skip
    first = problem * count
    return points + first * STRIDE, halves + first * (2 * PADDED), sizes + first * 2, count


@triton.jit
def _coordinates(side: Side, i: Block, k: Scalar, STRIDE: tl.constexpr) -> Block:
    return tl.load(side[0] + k + i.to(tl.int64) * STRIDE, i < side[3], 0.0)


@triton.jit
def _differences(
    x: Side, y: Side, i: Block, j: Block, D: tl.constexpr, STRIDE: tl.constexpr
) -> Block:
    apart = _coordinates(x, i, 0, STRIDE)[:, None] - _coordinates(y, j, 0, STRIDE)[None, :]
    total = apart * apart
    for k in tl.range(1, D, loop_unroll_factor=LOW_DIMENSION if D <= LOW_DIMENSION else 1):
        apart = _coordinates(x, i, k, STRIDE)[:, None] - _coordinates(y, j, k, STRIDE)[None, :]
        total += apart * apart
    return total


@triton.jit
def _sizes(side: Side, i: Block) -> tuple[Block, Block]:
    """Past the last point, the squared length is so large that no cost there looks cancelled."""
    places = side[2] + 2 * i[:, None] + tl.arange(0, 2)[None, :]
    return tl.split(tl.load(places, (i < side[3])[:, None], 1e30))


@triton.jit
def _halves(side: Side, i: Block, k: Block, PADDED: tl.constexpr) -> tuple[Block, Block]:
    places, there = side[1] + i.to(tl.int64)[:, None] * (2 * PADDED) + k[None, :], i < side[3]
    return tl.load(places, there[:, None], 0.0), tl.load(places + PADDED, there[:, None], 0.0)


@triton.jit
def _products(
    x: Side, y: Side, i: Block, j: Block, PADDED: tl.constexpr, DEPTH: tl.constexpr
) -> Block:
    """The inner products of the scaled points i and j."""
    product = tl.zeros([i.shape[0], j.shape[0]], tl.float32)
    # Tensor cores round towards zero, so they are left only short sums.
    for lo in range(0, PADDED, DEPTH):
        high_x, low_x = _halves(x, i, lo + tl.arange(0, DEPTH), PADDED)
        high_y, low_y = _halves(y, j, lo + tl.arange(0, DEPTH), PADDED)
        part = tl.dot(high_x, high_y.T, tl.dot(low_x, high_y.T, tl.dot(high_x, low_y.T)))
        product = part if PADDED == DEPTH else product + part
    return product


@triton.jit
def _costs(
    x: Side, y: Side, i: Block, j: Block, D: tl.constexpr, STRIDE: tl.constexpr,
    PADDED: tl.constexpr, DEPTH: tl.constexpr, SWAPPED: tl.constexpr, MEND: tl.constexpr,
) -> Block:  # fmt: skip
    """Between the points i and j. If ``SWAPPED``, the columns are the metric's first argument."""
    if D <= LOW_DIMENSION:
        cost = _differences(x, y, i, j, D, STRIDE)
    else:
        if SWAPPED:
            product = _products(y, x, j, i, PADDED, DEPTH).T
        else:
            product = _products(x, y, i, j, PADDED, DEPTH)
        xx, scale_x = _sizes(x, i)
        yy, scale_y = _sizes(y, j)
        lengths = xx[:, None] + yy[None, :]
        cost = tl.fma(product * (-2 * scale_x)[:, None], scale_y[None, :], lengths)
        if MEND:
            low = cost < tl.minimum(xx[:, None], yy[None, :]) * CANCELLED
            if tl.max(low.to(tl.int32)) > 0:
                cost = tl.where(low, _differences(x, y, i, j, D, STRIDE), cost)
    return cost


@triton.jit(do_not_specialize=["n", "m"])
def matrix(
    out: Pointer, x: Pointer, y: Pointer, halves_x: Pointer, halves_y: Pointer, sizes_x: Pointer,
    sizes_y: Pointer, n: Scalar, m: Scalar, D: tl.constexpr, STRIDE: tl.constexpr,
    PADDED: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of the cost."""
    tile, down, across = tl.program_id(0), tl.cdiv(n, ROWS), tl.cdiv(m, COLUMNS)
    problem = (tile // (down * across)).to(tl.int64)
    i = tile // across % down * ROWS + tl.arange(0, ROWS)
    j = tile % across * COLUMNS + tl.arange(0, COLUMNS)
    rows = _side(x, halves_x, sizes_x, problem, n, STRIDE, PADDED)
    columns = _side(y, halves_y, sizes_y, problem, m, STRIDE, PADDED)
    cost = _costs(rows, columns, i, j, D, STRIDE, PADDED, DEPTH, False, True)
    places = out + (problem * n + i[:, None]) * m + j[None, :]
    tl.store(places, cost, (i < n)[:, None] & (j < m)[None, :])


@triton.jit(do_not_specialize=["n", "k", "parts"])
def row_pass(
    out: Pointer, x: Pointer, y: Pointer, halves_x: Pointer, halves_y: Pointer, sizes_x: Pointer,
    sizes_y: Pointer, F: Pointer, G: Pointer, eps: Pointer, v: Pointer, n: Scalar, m: Scalar,
    k: Scalar, parts: Scalar, KIND: tl.constexpr, SPAN: tl.constexpr, FLIPPED: tl.constexpr,
    D: tl.constexpr, STRIDE: tl.constexpr, PADDED: tl.constexpr, DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    """For some rows and ``VECTORS`` of the k vectors v, visit every ``parts``-th run of tiles.

    ``v`` is (..., k, m), and ``out`` is (..., parts, n, k).
    """
    real: tl.constexpr = out.dtype.element_ty
    task, down, groups = tl.program_id(0), tl.cdiv(n, ROWS), tl.cdiv(k, VECTORS)
    part, problem = task // (down * groups) % parts, (task // (down * groups * parts)).to(tl.int64)
    i, group = task % down * ROWS + tl.arange(0, ROWS), task // down % groups * VECTORS
    rows = _side(x, halves_x, sizes_x, problem, n, STRIDE, PADDED)
    columns = _side(y, halves_y, sizes_y, problem, m, STRIDE, PADDED)
    f, scale, G = tl.zeros([ROWS, 1], real), tl.zeros([], real), G + problem * m
    if KIND != MINIMA:
        f, scale = (
            tl.load(F + problem * n + i, i < n, 0.0)[:, None],
            inverse(tl.load(eps + problem)),
        )
        v += (problem * k + group) * m
    total = tl.full([ROWS, VECTORS], INF if KIND == MINIMA else 0, real)
    first = part * (RUN * COLUMNS)
    while first < m:
        found, least = _run(
            rows, columns, i, first, f, G, scale, v, k - group, KIND, SPAN, FLIPPED, D, STRIDE,
            PADDED, DEPTH, SWAPPED, COLUMNS, RUN, VECTORS, False,
        )  # fmt: skip
        # Looking for cancelled entries in each tile would stall the loads, and few runs have any.
        if D > LOW_DIMENSION:  # noqa: SIM102 (This test is the compiler's.)
            if tl.min(least - _sizes(rows, i)[0] * CANCELLED) < 0:
                found, least = _run(
                    rows, columns, i, first, f, G, scale, v, k - group, KIND, SPAN, FLIPPED, D,
                    STRIDE, PADDED, DEPTH, SWAPPED, COLUMNS, RUN, VECTORS, True,
                )  # fmt: skip
        total = tl.minimum(total, found) if KIND == MINIMA else total + found
        first += parts * (RUN * COLUMNS)
    vectors = group + tl.arange(0, VECTORS)[None, :]
    places = out + ((problem * parts + part) * n + i[:, None]) * k + vectors
    tl.store(places, total, (i < n)[:, None] & (vectors < k))


@triton.jit
def _run(
    x: Side, y: Side, i: Block, first: Scalar, f: Block, G: Pointer, scale: Scalar, v: Pointer,
    k: Scalar, KIND: tl.constexpr, SPAN: tl.constexpr, FLIPPED: tl.constexpr, D: tl.constexpr,
    STRIDE: tl.constexpr, PADDED: tl.constexpr, DEPTH: tl.constexpr, SWAPPED: tl.constexpr,
    COLUMNS: tl.constexpr, RUN: tl.constexpr, VECTORS: tl.constexpr, MEND: tl.constexpr,
) -> tuple[Block, Block]:  # fmt: skip
    """What ``RUN`` tiles give each row, (rows, VECTORS), and each row's least cost in them."""
    # Without a product, a row is spread over many threads, so it is reduced only once.
    LATE: tl.constexpr = D <= LOW_DIMENSION and VECTORS == 1
    ROWS: tl.constexpr = i.shape[0]
    found = tl.full([ROWS, COLUMNS if LATE else VECTORS], INF if KIND == MINIMA else 0, f.dtype)
    least, m = tl.full([ROWS], INF, f.dtype), y[3]
    for tile in tl.range(RUN, num_stages=1 if MEND else None, disable_licm=MEND):
        j = first + tile * COLUMNS + tl.arange(0, COLUMNS)
        cost = _costs(x, y, i, j, D, STRIDE, PADDED, DEPTH, SWAPPED, MEND)
        g = tl.load(G + j, j < m, -INF)[None, :]
        if D > LOW_DIMENSION:
            least = tl.minimum(least, tl.min(cost, 1))
        if KIND == MINIMA:
            found = tl.minimum(found, cost - g if LATE else tl.min(cost - g, 1, keep_dims=True))
        else:
            terms = gibbs(cost, f, g, scale, SPAN, FLIPPED)
            if KIND == COSTED:
                terms *= cost
            if VECTORS > 1:
                vectors = tl.arange(0, VECTORS)[None, :]
                places, there = v + vectors.to(tl.int64) * m + j[:, None], (j < m)[:, None]
                weights = tl.load(places, there & (vectors < k), 0.0)
                found += tl.dot(terms, weights, input_precision="tf32x3")
            elif LATE:
                found = tl.fma(terms, tl.load(v + j, j < m, 0.0)[None, :], found)
            else:
                found += tl.sum(terms * tl.load(v + j, j < m, 0.0)[None, :], 1, keep_dims=True)
    if LATE:
        found = (tl.min(found, 1) if KIND == MINIMA else tl.sum(found, 1))[:, None]
    return found, least
