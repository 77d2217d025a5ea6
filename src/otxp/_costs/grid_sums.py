"""A product with the Gibbs kernel of a grid, along one axis after the other.

Along one axis, each cell i needs the sum over j of exp(h_j - (x_i - x_j)^2 / eps). A plain matrix
product would underflow at a small eps, and a log-sum-exp would take an exp for every pair. So the
axis is cut into blocks. With x_i = X + s and x_j = Y + t, for the centres X and Y of their blocks,

    -(x_i - x_j)^2 = [2 (X - Y) t] - (s - t)^2 - [(X - Y)^2 + 2 (X - Y) s].

The terms in brackets each belong to one cell, and are stabilised in the log domain for each pair of
blocks. The middle term is small enough to exponentiate as it is, and makes a matrix product. Blocks
of one cell give the textbook log-domain pass, and a single block gives the textbook kernel.

A line is a row of cells along the current axis. I and J count the blocks of i and of j.
"""

import functools
import math
import operator
from typing import NamedTuple, cast

from .._backend import Array, Host, Record, compiled, library, namespace, tree_map
from .._core.cost import absorption_threshold

# Stands for log 0. It is finite so that derivatives through it are 0, and not NaN.
ABSENT = -1e30
# A block size that is chosen only when the program runs, because eps or the axis is traced.
UNKNOWN = 0
# Such an axis gets tables for this many blocks, in case eps turns out to allow them. In float32 it
# does down to 0.002 times the axis's squared length. More blocks would make each pass slower.
LIKELY_BLOCKS = 4

# An axis's tables are kept if none has more entries than this, 32 MB in float64. Otherwise each
# pass computes them again for a few lines at a time, which takes twice as long or more.
CACHED_ENTRIES = 2**22


class Lines(NamedTuple):
    """The exponents along one axis, (..., lines, n), and the vector to average, if any."""

    h: Array
    v: Array | None = None


class Axis(NamedTuple):
    """The coordinates of an axis. Only differences are scaled, so an offset costs no digits."""

    cells: Array  # (..., n)
    scale: Array  # (..., 1): 1 / sqrt(eps)


class Tables(NamedTuple):
    """The exps of the three terms, for one axis and all its lines.

    They are normalised so that a pass takes weighted averages, and so cannot overflow.
    """

    incoming: Array  # (..., I, J, lines, size)
    inner: Array  # (..., I, J, size, size)
    outgoing: Array  # (..., I, J, lines, size). A single block does without the axes I and J.


def as_lines(x: Array, n: int) -> Array:
    """Flat cells (..., N) as lines (..., N / n, n) along the grid's first axis, of length n.

    `as_cells` flattens them with that axis last. So doing both for each axis in turn restores the
    original order.
    """
    return library(x).xp.reshape(x, (*x.shape[:-1], n, x.shape[-1] // n)).mT


def as_cells(x: Array) -> Array:
    return library(x).xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def largest_block_exponent(like: Array) -> float:
    """The largest (s - t)^2 / eps that a block may have, for tables in the widest float."""
    lib = library(like)
    return 2 * absorption_threshold(lib.xp.astype(like[..., :1], lib.floats(like)[1]))


def block_size(axis: Host, longest: float) -> int:
    """The most cells in a block of ``axis`` for which no s - t is above ``longest``."""
    n = size = len(axis)
    while size > 1 and not _span(axis, size)[0] <= longest:
        # The next smaller size that gives more blocks.
        size = math.ceil(n / math.ceil(n / (size - 1)))
    return size


def _in_blocks(x: Array, size: int, filler: Array) -> Array:
    """(..., n) as (..., blocks, size), filled up with copies of ``filler`` (..., 1)."""
    xp = namespace(x)
    if missing := -x.shape[-1] % size:
        x = xp.concat([x, xp.broadcast_to(filler, (*x.shape[:-1], missing))], axis=-1)
    return xp.reshape(x, (*x.shape[:-1], x.shape[-1] // size, size))


def _centred(cells: Array, size: int) -> tuple[Array, Array]:
    """The centres of the blocks (..., blocks, 1), which are their middle cells, and the offsets."""
    blocks = _in_blocks(cells, size, cells[..., -1:])
    centres = library(cells).constant(blocks[..., size // 2 : size // 2 + 1])
    return centres, blocks - centres


def _span(cells: Array, size: int) -> Array:
    """The largest s - t with blocks of this size, (..., 1)."""
    lib, offsets = library(cells), as_cells(_centred(cells, size)[1])
    return lib.largest(offsets) - lib.least(offsets)


def _lines_in_blocks(x: Array, size: int, filler: float) -> Array:
    """(..., lines, n) as (..., 1, J, lines, size)."""
    xp = namespace(x)
    blocks = _in_blocks(x, size, xp.full_like(x[..., :1], filler))
    return xp.moveaxis(blocks, -2, -3)[..., None, :, :, :]


def _blocks_in_lines(x: Array, n: int) -> Array:
    """(..., I, lines, size) as (..., lines, n)."""
    xp = namespace(x)
    x = xp.moveaxis(x, -3, -2)
    return xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))[..., :n]


def _exp(x: Array) -> Array:
    """exp with a floor, which keeps products from being subnormal but is too low to matter."""
    lib = library(x)
    return lib.xp.exp(lib.at_least(x, -4 * absorption_threshold(x)))


def _exp_or_zero(x: Array) -> Array:
    """Far cells must get exactly nothing, since `Passes.costs` multiplies them by huge costs."""
    return namespace(x).where(x < -4 * absorption_threshold(x), 0.0, _exp(x))


def _product(x: Array, inner: Array) -> Array:
    """x @ inner, avoiding products of 1 x 1 matrices, at which every library is slow."""
    return x * inner if inner.shape[-1] == 1 else library(x).matmul(x, inner)


def _differences(axis: Axis, size: int) -> Array:
    """The scaled differences between all cells, in the layout of `Tables.inner`."""
    cells, scale = axis
    if size == cells.shape[-1]:
        return (cells[..., :, None] - cells[..., None, :]) * scale[..., None]
    blocks = _in_blocks(cells, size, cells[..., -1:])
    return (blocks[..., :, None, None, :] - blocks[..., None, :, :, None]) * scale[
        ..., None, None, None
    ]


def _tables_for(h: Array, axis: Axis, size: int) -> tuple[Tables, Array]:
    """The tables for the exponents h (..., lines, n), and the log of each cell's sum.

    That log is the h of the next axis.
    """
    lib = library(h)
    xp = lib.xp
    # With a single block, the terms in brackets vanish.
    if size == h.shape[-1]:
        top = lib.largest(lib.constant(h))
        incoming, inner = _exp(h - top), xp.exp(-(_differences(axis, size) ** 2))
        sums = lib.constant(_product(incoming, inner))
        return Tables(incoming, inner, 1 / sums), top + xp.log(sums)
    (centres, offsets), scale = _centred(axis.cells, size), axis.scale[..., None]
    apart, offsets = ((centres - centres.mT) * scale)[..., None, None], offsets * scale
    s, t = offsets[..., :, None, None, :], offsets[..., None, :, None, :]
    incoming = _lines_in_blocks(h, size, ABSENT) + 2 * apart * t
    top = lib.largest(lib.constant(incoming))
    outgoing = top - apart * (apart + 2 * s)
    incoming, inner = _exp(incoming - top), xp.exp(-((s - t.mT) ** 2))
    outgoing = outgoing - (peak := xp.max(lib.constant(outgoing), axis=-3, keepdims=True))
    outgoing = _exp_or_zero(outgoing)
    # Dividing by each cell's sum makes the pass an average. The next axis gets the sum's log.
    sums = xp.sum(lib.constant(outgoing * _product(incoming, inner)), axis=-3, keepdims=True)
    log_sums = (peak + xp.log(sums))[..., 0, :, :]
    return Tables(incoming, inner, outgoing / sums), _blocks_in_lines(log_sums, h.shape[-1])


def _average(tables: Tables, v: Array, axis: Axis, *, times_cost: bool) -> Array:
    """Apply the tables to lines v (..., lines, n), with each term times its cost if asked."""
    lib, size = library(v), tables.inner.shape[-1]
    inner = tables.inner * _differences(axis, size) ** 2 if times_cost else tables.inner
    if size == v.shape[-1]:
        return tables.outgoing * _product(tables.incoming * v, inner)
    spread = _product(tables.incoming * _lines_in_blocks(v, size, 0.0), inner)
    return _blocks_in_lines(lib.xp.sum(tables.outgoing * spread, axis=-3), v.shape[-1])


def _by_blocks(size: int, times_cost: bool, lines: Lines, axis: Axis) -> tuple[Array, None]:
    tables, logs = _tables_for(lines.h, axis, size)
    return logs if lines.v is None else _average(tables, lines.v, axis, times_cost=times_cost), None


def _by_cells(times_cost: bool, lines: Lines, squares: Array) -> tuple[Array, None]:
    """`_by_blocks` for blocks of one cell, in far fewer operations."""
    lib, (h, v) = library(squares), lines
    exponents = h[..., None, :] - squares
    top = lib.largest(lib.constant(exponents))
    terms = _exp_or_zero(exponents - top)
    sums = lib.total(lib.constant(terms))
    if v is None:
        return (top + lib.xp.log(sums))[..., 0], None
    return (lib.dot(terms * squares if times_cost else terms, v[..., None, :]) / sums)[..., 0], None


def _uncached(lines: Lines, axis: Axis, size: int, *, times_cost: bool = False) -> Array:
    """The average of v, or else the next axis's h, from tables for a few lines at a time."""
    lib, n = library(axis.cells), axis.cells.shape[-1]

    def run(size: int, lines: Lines, axis: Axis) -> Array:
        width = n * math.ceil(n / size)
        if size > 1:
            tile = functools.partial(_by_blocks, size, times_cost)
            return lib.stream_rows(tile, lines, axis, width)[0]
        squares = _differences(axis, n)[..., None, :, :] ** 2
        return lib.stream_rows(functools.partial(_by_cells, times_cost), lines, squares, width)[0]

    if size != UNKNOWN:
        return run(size, lines, axis)
    # Blocks of sqrt(n) cells are far faster than single cells, and safe unless eps is tiny.
    fast, slow = functools.partial(run, math.isqrt(n)), functools.partial(run, 1)
    return lib.either(_is_safe(axis, math.isqrt(n)), fast, slow, lines, axis)


def _is_safe(axis: Axis, size: int) -> Array:
    """Whether blocks of this size are short enough, (..., 1)."""
    return (_span(axis.cells, size) * axis.scale) ** 2 <= largest_block_exponent(axis.cells)


def _step_for(h: Array, axis: Axis, size: int) -> tuple[Tables | Array, Array]:
    """An entry of `Steps.steps` for the exponents h (..., lines, n), and the next axis's h."""
    if math.prod(h.shape) * math.ceil(h.shape[-1] / size) <= CACHED_ENTRIES:
        return _tables_for(h, axis, size)
    return h, _uncached(*library(h).constant((Lines(h), axis)), size)


def _along(
    cells: Array, given: tuple[Tables | Array, Axis], size: int = UNKNOWN, times_cost: bool = False
) -> Array:
    """The average of flat ``cells`` along one axis, by its tables or from its exponents."""
    step, axis = given
    v = as_lines(cells, axis.cells.shape[-1])
    if isinstance(step, Tables):
        return as_cells(_average(step, v, axis, times_cost=times_cost))
    return as_cells(_uncached(Lines(step, v), axis, size, times_cost=times_cost))


class Fallback(NamedTuple):
    """What serves if the sizes were `UNKNOWN`, and `LIKELY_BLOCKS` turn out to be too few."""

    safe: Array  # (..., 1): whether they are enough for every axis.
    exponents: tuple[Array, ...]  # For each axis, as lines. They are right only if not safe.


class Steps(Record):
    """The product with exp((G - C) / eps) over its row sums: an average along each axis."""

    static = ("sizes",)
    # For each axis, its `Tables`, or the exponents from which each pass computes them again.
    steps: tuple[Tables | Array, ...]
    axes: tuple[Axis, ...]
    sizes: tuple[int, ...]
    fallback: Fallback | None

    @compiled
    def average(self, cells: Array, *, cost_axis: int | None = None) -> Array:
        """Each term is multiplied by its cost along ``cost_axis``, over eps."""
        lib = library(cells)

        def as_planned(self: Steps, cells: Array) -> Array:
            for k, given in enumerate(zip(self.steps, self.axes, strict=True)):
                cells = _along(cells, given, self.sizes[k], k == cost_axis)
            return cells

        def by_fallback(self: Steps, cells: Array) -> Array:
            exponents = cast(Fallback, self.fallback).exponents
            if cost_axis is None:
                return lib.scan(_along, cells, tuple(zip(exponents, self.axes, strict=True)))[-1]
            return as_planned(Steps(exponents, self.axes, (UNKNOWN,) * len(exponents), None), cells)

        if self.fallback is None:
            return as_planned(self, cells)
        return lib.either(self.fallback.safe, as_planned, by_fallback, self, cells)


@compiled
def steps_for(
    G: Array, support: Array, eps: Array, coordinates: tuple[Array, ...], *, sizes: tuple[int, ...]
) -> tuple[Steps, Array]:
    """The steps over the columns in ``support``, and the logs of the row sums."""
    lib = library(G)
    xp, absent = lib.xp, lib.xp.isinf(G) | ~support
    h = xp.where(absent, ABSENT, xp.where(absent, 0.0, G) / eps)
    axes = tuple(Axis(cells, 1 / xp.sqrt(eps)) for cells in coordinates)
    if UNKNOWN not in sizes:
        return _with_sizes(h, axes, sizes)
    sizes = tuple(math.ceil(cells.shape[-1] / LIKELY_BLOCKS) for cells in coordinates)
    safe = functools.reduce(operator.and_, map(_is_safe, axes, sizes))
    # Unsafe tables are never used, but their derivatives must be finite. So they get the scale 0.
    harmless = tuple(Axis(cells, xp.where(safe, scale, 0.0)) for cells, scale in axes)
    likely, logs = _with_sizes(h, harmless, sizes)

    def next_logs(h: Array, axis: Axis) -> Array:
        return as_cells(_uncached(Lines(as_lines(h, axis.cells.shape[-1])), axis, UNKNOWN))

    *later, logs = lib.either(
        safe,
        lambda h, axes, logs: (logs,) * len(axes),
        lambda h, axes, logs: lib.scan(next_logs, h, axes),
        *lib.constant((h, axes, logs)),
    )
    exponents = tuple(
        as_lines(x, c.shape[-1]) for x, c in zip((h, *later), coordinates, strict=True)
    )
    return Steps(likely.steps, axes, sizes, Fallback(safe, exponents)), logs


def _with_sizes(h: Array, axes: tuple[Axis, ...], sizes: tuple[int, ...]) -> tuple[Steps, Array]:
    steps = []
    for axis, size in zip(axes, sizes, strict=True):
        step, h = _step_for(as_lines(h, axis.cells.shape[-1]), axis, size)
        steps.append(step)
        h = as_cells(h)
    return Steps(tuple(steps), axes, sizes, None), h


class Passes(Record):
    """The product K @ v: an average along each axis, times a ``factor`` for each row."""

    steps: Steps
    factor: Array

    def times(self, v: Array) -> Array:
        xp = namespace(v)
        cells = xp.astype(v, self.factor.dtype, copy=False)
        if v.shape[-1] == 1:  # An axis of length 1 in the tables makes XLA several times slower.
            return xp.astype((self.factor * self.steps.average(cells[..., 0]))[..., None], v.dtype)
        # The columns of v become the last batch axis.
        each = tree_map(lambda x: xp.expand_dims(x, axis=self.factor.ndim - 1), self)
        return xp.astype((each.factor * each.steps.average(cells.mT)).mT, v.dtype)

    def costs(self, v: Array) -> Array:
        """(K x C / eps) @ v for a vector v. Each axis's part of the cost takes a pass."""
        xp = namespace(v)
        cells = xp.astype(v, self.factor.dtype)
        shares = (self.steps.average(cells, cost_axis=k) for k in range(len(self.steps.axes)))
        return xp.astype(self.factor * functools.reduce(operator.add, shares), v.dtype)
