"""A pass of the Gibbs kernel along one axis of a grid.

The pass is a soft maximum of h_j - (x_i - x_j)^2 / eps, which no plain product can
take without underflow. So the axis is cut into blocks. With x_i = X + s and x_j = Y + t for block
centres X and Y,

    -(x_i - x_j)^2 = [2 (X - Y) t] - (s - t)^2 - [(X - Y)^2 + 2 (X - Y) s].

The outer terms are stabilised in the log domain for each pair of blocks. The middle one is small
enough to exponentiate as it is, and makes a matrix product. Blocks of one cell are the textbook
log-domain pass, and a single block is the textbook kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import Array, Host, library, namespace
from .._core.kernel import reach

# The log of nothing. It is finite so that derivatives through it are 0, not NaN.
ABSENT = -1e30
# The size of blocks that are chosen when the program runs, because eps or the axis is traced.
UNKNOWN = 0


def span(like: Array) -> float:
    """The largest (s - t)^2 / eps within a block, for tables in the widest float."""
    lib = library(like)
    return 2 * reach(lib.xp.astype(like[..., :1], lib.floats(like)[1]))


def block_size(axis: Host, longest: float) -> int:
    """The most cells in a block of the NumPy ``axis`` such that none is longer than that."""
    n = size = len(axis)
    while size > 1:
        starts = np.arange(0, n, size)
        if (np.maximum.reduceat(axis, starts) - np.minimum.reduceat(axis, starts)).max() <= longest:
            break
        size = math.ceil(n / math.ceil(n / (size - 1)))  # The next that gives more blocks.
    return size


Lines = Array | tuple[Array, Array]


class Axis(NamedTuple):
    """Only differences of the coordinates are scaled, so that a large offset costs no digits."""

    cells: Array  # (..., n)
    scale: Array  # (..., 1): 1 / sqrt(eps)


class Tables(NamedTuple):
    """One axis's pass for each line of cells. It takes weighted averages, so it cannot overflow."""

    incoming: Array  # (..., I, J, lines, size)
    inner: Array  # (..., I, J, size, size)
    outgoing: Array  # (..., I, J, lines, size). A single block does without the axes I and J.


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
    """The floor keeps products normal numbers, and is far below any term that counts."""
    lib = library(x)
    return lib.xp.exp(lib.at_least(x, -4 * reach(x)))


def _spread(x: Array, inner: Array) -> Array:
    """x @ inner. Every library is slow at many products of 1 x 1 matrices."""
    return x * inner if inner.shape[-1] == 1 else library(x).matmul(x, inner)


def _moves(axis: Axis, size: int) -> Array:
    """The scaled differences between all cells, in the layout of `Tables.inner`."""
    cells, scale = axis
    if size == cells.shape[-1]:
        return (cells[..., :, None] - cells[..., None, :]) * scale[..., None]
    blocks = _in_blocks(cells, size, cells[..., -1:])
    return (blocks[..., :, None, None, :] - blocks[..., None, :, :, None]) * scale[
        ..., None, None, None
    ]


def tables_for(h: Array, axis: Axis, size: int) -> tuple[Tables, Array]:
    """The tables for lines h (..., lines, n), and the next h."""
    lib = library(h)
    xp = lib.xp
    if size == h.shape[-1]:  # The outer terms vanish.
        top = lib.largest(lib.constant(h))
        incoming, inner = _exp(h - top), xp.exp(-(_moves(axis, size) ** 2))
        sums = lib.constant(_spread(incoming, inner))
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
    outgoing = xp.where(outgoing < -4 * reach(h), 0.0, _exp(outgoing))
    # The log of each cell's sum goes on to the next axis, in place of its size.
    sums = xp.sum(lib.constant(outgoing * _spread(incoming, inner)), axis=-3, keepdims=True)
    log_sums = (peak + xp.log(sums))[..., 0, :, :]
    return Tables(incoming, inner, outgoing / sums), _blocks_in_lines(log_sums, h.shape[-1])


def average(tables: Tables, v: Array, axis: Axis, *, costed: bool) -> Array:
    """Apply the tables to lines v (..., lines, n); if ``costed``, times the squared moves."""
    lib, size = library(v), tables.inner.shape[-1]
    inner = tables.inner * _moves(axis, size) ** 2 if costed else tables.inner
    if size == v.shape[-1]:
        return tables.outgoing * _spread(tables.incoming * v, inner)
    spread = _spread(tables.incoming * _lines_in_blocks(v, size, 0.0), inner)
    return _blocks_in_lines(lib.xp.sum(tables.outgoing * spread, axis=-3), v.shape[-1])


def next_lines(size: int, h: Array, axis: Axis) -> tuple[Array, None]:
    return tables_for(h, axis, size)[1], None


def average_afresh(
    costed: bool, size: int, rows: tuple[Array, Array], axis: Axis
) -> tuple[Array, None]:
    v, h = rows
    return average(tables_for(h, axis, size)[0], v, axis, costed=costed), None


def by_tiles(fn: Callable[..., tuple[Array, None]], size: int, rows: Lines, axis: Axis) -> Array:
    """``fn(size, rows, axis)`` for a few lines at a time."""
    cells = axis.cells
    lib, n = library(cells), cells.shape[-1]

    def run(size: int, rows: Lines, axis: Axis) -> Array:
        return lib.stream_rows(functools.partial(fn, size), rows, axis, n * math.ceil(n / size))[0]

    if size != UNKNOWN:
        return run(size, rows, axis)
    # Blocks of the root of n cells are far faster than single cells, and safe at most eps.
    blocks = _in_blocks(cells, math.isqrt(n), cells[..., -1:])
    lengths = (lib.largest(blocks) + lib.largest(-blocks))[..., 0] * axis.scale
    fast, slow = functools.partial(run, math.isqrt(n)), functools.partial(run, 1)
    return lib.either(lengths**2 <= span(cells), fast, slow, rows, axis)
