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
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, Record, library, namespace, tree_map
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

Lines = Array | tuple[Array, Array]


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


class Guess(NamedTuple):
    """For an `UNKNOWN` size: the tables of `LIKELY_BLOCKS`, and what serves if they are unsafe."""

    tables: Tables
    exponents: Array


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
    """The most cells in a block of ``axis`` for which no block is longer than ``longest``."""
    n = size = len(axis)
    while size > 1:
        starts = np.arange(0, n, size)
        if (np.maximum.reduceat(axis, starts) - np.minimum.reduceat(axis, starts)).max() <= longest:
            break
        # The next smaller size that gives more blocks.
        size = math.ceil(n / math.ceil(n / (size - 1)))
    return size


def _in_blocks(x: Array, size: int, filler: Array) -> Array:
    """(..., n) as (..., blocks, size), filled up with copies of ``filler`` (..., 1)."""
    xp = namespace(x)
    if missing := -x.shape[-1] % size:
        x = xp.concat([x, xp.broadcast_to(filler, (*x.shape[:-1], missing))], axis=-1)
    return xp.reshape(x, (*x.shape[:-1], x.shape[-1] // size, size))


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
    blocks, scale = _in_blocks(axis.cells, size, axis.cells[..., -1:]), axis.scale[..., None]
    centres = lib.constant(lib.largest(blocks) - lib.largest(-blocks)) / 2
    apart, offsets = ((centres - centres.mT) * scale)[..., None, None], (blocks - centres) * scale
    s, t = offsets[..., :, None, None, :], offsets[..., None, :, None, :]
    incoming = _lines_in_blocks(h, size, ABSENT) + 2 * apart * t
    top = lib.largest(lib.constant(incoming))
    outgoing = top - apart * (apart + 2 * s)
    incoming, inner = _exp(incoming - top), xp.exp(-((s - t.mT) ** 2))
    outgoing = outgoing - (peak := xp.max(lib.constant(outgoing), axis=-3, keepdims=True))
    # Far blocks get exactly nothing, since `Passes.costs` multiplies them by huge costs.
    outgoing = xp.where(outgoing < -4 * absorption_threshold(h), 0.0, _exp(outgoing))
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


def _next_logs(size: int, h: Array, axis: Axis) -> tuple[Array, None]:
    return _tables_for(h, axis, size)[1], None


def _average_uncached(
    times_cost: bool, size: int, rows: tuple[Array, Array], axis: Axis
) -> tuple[Array, None]:
    v, h = rows
    return _average(_tables_for(h, axis, size)[0], v, axis, times_cost=times_cost), None


def _by_tiles(fn: Callable[..., tuple[Array, None]], size: int, rows: Lines, axis: Axis) -> Array:
    """``fn(size, rows, axis)`` for a few lines at a time. It settles a size that is `UNKNOWN`."""
    cells = axis.cells
    lib, n = library(cells), cells.shape[-1]

    def run(size: int, rows: Lines, axis: Axis) -> Array:
        return lib.stream_rows(functools.partial(fn, size), rows, axis, n * math.ceil(n / size))[0]

    if size != UNKNOWN:
        return run(size, rows, axis)
    # Blocks of sqrt(n) cells are far faster than single cells, and safe unless eps is tiny.
    fast, slow = functools.partial(run, math.isqrt(n)), functools.partial(run, 1)
    return lib.either(_is_safe(axis, math.isqrt(n)), fast, slow, rows, axis)


def _is_safe(axis: Axis, size: int) -> Array:
    """Whether blocks of this size are short enough, (..., 1)."""
    lib, blocks = library(axis.cells), _in_blocks(axis.cells, size, axis.cells[..., -1:])
    longest = lib.largest((lib.largest(blocks) + lib.largest(-blocks))[..., 0])
    return (longest * axis.scale) ** 2 <= largest_block_exponent(axis.cells)


def _step_for(h: Array, axis: Axis, size: int) -> tuple[Tables | Guess | Array, Array]:
    """An entry of `Passes.steps` for the exponents h (..., lines, n), and the next axis's h."""
    lib, n = library(h), h.shape[-1]
    likely = size or math.ceil(n / LIKELY_BLOCKS)

    def uncached(h: Array, axis: Axis, _: object = None) -> Array:
        return _by_tiles(_next_logs, size, *lib.constant((h, axis)))

    if math.prod(h.shape) * math.ceil(n / likely) > CACHED_ENTRIES:
        return h, uncached(h, axis)
    if size != UNKNOWN:
        return _tables_for(h, axis, size)
    # Unsafe tables are never used, but their derivatives must be finite. So they get the scale 0.
    safe = _is_safe(axis, likely)
    tables, logs = _tables_for(h, Axis(axis.cells, lib.xp.where(safe, axis.scale, 0.0)), likely)
    return Guess(tables, h), lib.either(safe, lambda *given: given[-1], uncached, h, axis, logs)


def _apply(
    step: Tables | Guess | Array, v: Array, axis: Axis, size: int, times_cost: bool
) -> Array:
    """`_average` for any entry of `Passes.steps`."""
    if isinstance(step, Tables):
        return _average(step, v, axis, times_cost=times_cost)
    if not isinstance(step, Guess):
        return _by_tiles(functools.partial(_average_uncached, times_cost), size, (v, step), axis)
    return library(v).either(
        _is_safe(axis, step.tables.inner.shape[-1]),
        lambda guess, v, axis: _apply(guess.tables, v, axis, size, times_cost),
        lambda guess, v, axis: _apply(guess.exponents, v, axis, size, times_cost),
        step,
        v,
        axis,
    )


class Steps(NamedTuple):
    steps: tuple[Tables | Guess | Array, ...]  # As in `Passes`.
    axes: tuple[Axis, ...]
    log_sums: Array  # The logs of the row sums of exp((G - C) / eps).


def steps_for(
    G: Array, absent: Array, eps: Array, coordinates: tuple[Array, ...], sizes: tuple[int, ...]
) -> Steps:
    """Prepare the products with exp((G - C) / eps), leaving out the ``absent`` columns."""
    lib = library(G)
    h = lib.xp.where(absent, ABSENT, lib.xp.where(absent, 0.0, G) / eps)
    axes = tuple(Axis(cells, 1 / lib.xp.sqrt(eps)) for cells in coordinates)
    steps = []
    for axis, size in zip(axes, sizes, strict=True):
        step, h = _step_for(as_lines(h, axis.cells.shape[-1]), axis, size)
        steps.append(step)
        h = as_cells(h)
    return Steps(tuple(steps), axes, h)


class Passes(Record):
    """The product K @ v: an average along each axis, times a ``factor`` for each row."""

    static = ("sizes", "shape")
    # For each axis, its `Tables`, the exponents from which each pass computes them again, or both.
    steps: tuple[Tables | Guess | Array, ...]
    axes: tuple[Axis, ...]
    factor: Array
    sizes: tuple[int, ...]
    shape: tuple[int, ...]

    def times(self, v: Array) -> Array:
        xp = namespace(v)
        cells = xp.astype(v, self.factor.dtype, copy=False)
        if v.shape[-1] == 1:  # An axis of length 1 in the tables makes XLA several times slower.
            return xp.astype(self._along_axes(cells[..., 0])[..., None], v.dtype)
        # The columns of v become the last batch axis.
        widened = tree_map(lambda x: xp.expand_dims(x, axis=self.factor.ndim - 1), self)
        return xp.astype(widened._along_axes(cells.mT).mT, v.dtype)

    def costs(self, v: Array) -> Array:
        """(K x C / eps) @ v for a vector v. Each axis's part of the cost takes a pass."""
        xp = namespace(v)
        cells = xp.astype(v, self.factor.dtype)
        shares = (self._along_axes(cells, k) for k in range(len(self.axes)))
        return xp.astype(functools.reduce(operator.add, shares), v.dtype)

    def _along_axes(self, cells: Array, cost_axis: int | None = None) -> Array:
        for k, (step, axis) in enumerate(zip(self.steps, self.axes, strict=True)):
            lines = as_lines(cells, self.shape[k])
            cells = as_cells(_apply(step, lines, axis, self.sizes[k], k == cost_axis))
        return self.factor * cells
