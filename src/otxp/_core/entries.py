"""Reading some entries of a cost or a plan: rows, pairs, the heaviest, or a random sample.

Nothing here stores an n x m matrix. The functions of a `Cost` come first, and a class may register
a cheaper version of each. The second part reads plans that are lists of entries, and the third
chooses indices by weight.
"""

import functools
import itertools
import math
from collections.abc import Callable

from .._backend import (
    Array,
    arange,
    leaves,
    library,
    may_differentiate,
    namespace,
)
from .cost import Arrays, Cost, gibbs, reduced_cost

# `by_parts` makes a large result in this many parts. The temporaries of a part take up to 20 times
# its size, so fewer parts would add much memory. More would repeat the work on vectors.
PARTS = 64
WHOLE = slice(None)


@functools.singledispatch
def row_range(cost: Cost, lo: int, hi: int) -> Array:
    """The rows from ``lo`` up to ``hi`` of a single problem, as a matrix."""
    like = next(leaves(cost))
    return cost.submatrix(arange(hi - lo, like) + lo, arange(cost.shape[1], like))


@functools.singledispatch
def whole_rows(cost: Cost, rows: Array) -> Array:
    """`Cost.submatrix` with all the columns."""
    lib, m = library(rows), cost.shape[1]
    columns = lib.xp.broadcast_to(arange(m, rows, rows.dtype), (*rows.shape[:-1], m))
    return cost.submatrix(rows, columns)


@functools.singledispatch
def pair_costs(cost: Cost, rows: Array, columns: Array) -> Array:
    """The (..., k) costs of the pairs (rows[i], columns[i]).

    A general cost offers only blocks, so this takes the diagonals of small square ones.
    """
    lib, pairs = library(rows), (rows[..., None], columns[..., None])
    return lib.stream_rows(_diagonal, pairs, cost, int(lib.tile(rows) ** 0.5))[0][..., 0]


def _diagonal(pairs: tuple[Array, Array], cost: Cost) -> tuple[Array, None]:
    block = cost.submatrix(pairs[0][..., 0], pairs[1][..., 0])
    return namespace(block).linalg.diagonal(block)[..., None], None


@functools.singledispatch
def kernel_at(cost: Cost, costs: Callable[[Cost], Array], F: Array, G: Array, eps: Array) -> Array:
    """Some entries of `Cost.kernel`, rounded as its passes round them.

    ``costs`` reads the wanted entries from a cost, and F, G and eps broadcast with those.
    """
    return gibbs(costs(cost), F, G, eps)


@functools.singledispatch
def heaviest_columns(
    cost: Cost, F: Array, G: Array, bonus: Array, *, k: int, flipped: bool = False
) -> Array:
    """For each row, the indices of the k columns with the least `reduced_cost`, sorted by index."""

    def some(block: Array, F: Array, G: Array, bonus: Array) -> Array:
        lib = library(G)
        return lib.xp.sort(lib.smallest(reduced_cost(block, F, G, bonus, flipped), k), axis=-1)

    return cost.map_rows(some, (F[..., None],), (G[..., None, :], bonus[..., None, :]))


@functools.singledispatch
def drawn_columns(
    cost: Cost, F: Array, G: Array, eps: Array, v: Array, rows: Array, uniforms: Array
) -> Array:
    """For each of ``rows``, a column drawn in proportion to K diag(v), or -1 if the row is empty.

    Each draw uses one of the ``uniforms``, which lie in [0, 1).
    """
    lib = library(F)
    some = rows[..., None], lib.take(F, rows)[..., None], uniforms[..., None]
    shared = cost, G[..., None, :], eps[..., None], v[..., None, :]
    return lib.stream_rows(_drawn, some, shared, cost.shape[1])[0][..., 0]


def _drawn(some: Arrays, shared: tuple[Cost, Array, Array, Array]) -> tuple[Array, None]:
    """For one draw from each row, a running sum is as fast as `drawn`, and compiles sooner."""
    (rows, F, uniforms), (cost, G, eps, v) = some, shared
    lib = library(F)
    xp, odds = lib.xp, kernel_at(cost, lambda cost: whole_rows(cost, rows[..., 0]), F, G, eps) * v
    running = xp.cumulative_sum(xp.astype(odds, uniforms.dtype, copy=False), axis=-1)
    running = xp.where(odds > 0, running, 0.0)  # Rounding must not lead to an entry without mass.
    total = lib.largest(running)
    reached = (running > uniforms * total) | (running == total)
    first = xp.argmax(xp.astype(reached, xp.int32), axis=-1, keepdims=True)
    return xp.where(total > 0, first, -1), None


def by_parts(
    fn: Callable[[slice], tuple[Array, ...]], like: Array, width: int, inputs: object,
    into: tuple[Array, ...] = (),
) -> tuple[Array, ...]:  # fmt: skip
    """The same as ``fn(WHOLE)``, but computed for a slice of the rows at a time, to save memory.

    ``like`` is a vector (..., n), and each result has shape (..., n, width). The first results are
    written into the arrays ``into``, if any are given.

    Slices save nothing where a derivative with respect to ``inputs`` keeps all their temporaries,
    or where a compiler fuses those away. There ``fn`` gets all rows at once.
    """
    lib, (*batch, n) = library(like), like.shape
    if may_differentiate(inputs) or not lib.branches:
        return fn(WHOLE)
    step = max(math.ceil(n / PARTS), lib.tile(like) // max(1, width * math.prod(batch)))
    if step >= n:
        return fn(WHOLE)
    results = list(into)
    for lo in range(0, n, step):
        parts = fn(span := slice(lo, min(lo + step, n)))
        for part in parts[len(results) :]:
            results.append(lib.xp.empty((*batch, n, width), dtype=part.dtype, device=part.device))
        for result, part in zip(results, parts, strict=True):
            result[..., span, :] = part
    return tuple(results)


def every_index(size: int, like: Array) -> Array:
    """0 to size - 1, for each problem of the batch of the vector ``like``."""
    lib = library(like)
    return lib.xp.broadcast_to(arange(size, like), (*like.shape[:-1], size))


def take_rows(x: Array, index: Array) -> Array:
    """The entries of a vector (..., n) at an index (..., k, l)."""
    lib = library(x)
    flat = lib.xp.reshape(index, (*index.shape[:-2], index.shape[-2] * index.shape[-1]))
    return lib.xp.reshape(lib.take(x, flat), index.shape)


def first_places(index: Array, size: int) -> Array:
    """Where in ``index`` (..., k) each number below ``size`` first occurs, or k if nowhere."""
    lib, k = library(index), index.shape[-1]
    places = lib.xp.broadcast_to(arange(k, index, lib.xp.int32), index.shape)
    return lib.xp.astype(lib.scatter_min(index, places, size, k), index.dtype)


def heaviest_first(columns: Array, masses: Array) -> tuple[Array, Array]:
    """Both arrays, with each row in falling order of its masses."""
    lib = library(masses)
    order = lib.xp.argsort(-lib.constant(masses), axis=-1, stable=True)
    return lib.take(columns, order), lib.take(masses, order)


def heaviest_listed(
    rows: Array, columns: Array, masses: Array, n: int, k: int
) -> tuple[Array, Array]:
    """`Coupling.heaviest` for a plan with n rows that is a list of entries.

    A row with fewer than k entries is filled up with the lowest other columns, at a mass of 0.
    """
    lib = library(masses)
    xp, has_mass = lib.xp, lib.xp.astype(masses != 0, rows.dtype)
    # Sort the entries by row, and within a row by falling mass. Those without mass go last.
    order, _ = heaviest_first(every_index(masses.shape[-1], masses), masses)
    by_row = xp.argsort(lib.take(xp.where(has_mass == 1, rows, n), order), axis=-1, stable=True)
    order = lib.take(order, by_row)
    counts = lib.scatter_add(rows, has_mass[..., None], n)
    starts, slots = xp.cumulative_sum(counts, axis=-2) - counts, arange(k, rows, rows.dtype)

    def some(span: slice) -> tuple[Array, Array]:
        listed = slots < counts[..., span, :]
        chosen = take_rows(order, xp.where(listed, starts[..., span, :] + slots, 0))
        found = take_rows(columns, chosen)
        # The fillers are the columns below k that the row has not listed.
        is_low = xp.astype(listed & (found < k), rows.dtype)
        unused = xp.argsort(
            library(is_low).scatter_add_in_rows(is_low * found, is_low), axis=-1, stable=True
        )
        places = xp.where(listed, 0, slots - counts[..., span, :])
        fillers = lib.take(xp.astype(unused, rows.dtype), places)
        return xp.where(listed, found, fillers), xp.where(listed, take_rows(masses, chosen), 0.0)

    partners, heaviest = by_parts(some, counts[..., 0], k, (rows, columns, masses))
    return partners, heaviest


def listed_rows(rows: Array, columns: Array, masses: Array, index: Array, n: int, m: int) -> Array:
    """The rows at ``index`` (..., k) of an n x m matrix that is a list of entries."""
    lib, k = library(masses), index.shape[-1]
    # Each entry goes to the first place at which its row is asked for, or else to a spare row.
    xp, places = lib.xp, first_places(index, n)
    flat = lib.scatter_add(lib.take(places, rows) * m + columns, masses[..., None], (k + 1) * m)
    block = xp.reshape(flat, (*flat.shape[:-2], k + 1, m))
    chosen = xp.take_along_axis(block, lib.take(places, index)[..., None], axis=-2)
    # A failed solve has NaN for its masses, and that must show in every entry.
    return chosen + 0 * lib.constant(masses[..., :1, None])


def at_quantiles(masses: Array, levels: Array) -> Array:
    """The index at which the running sum of ``masses`` reaches each share ``levels`` (..., k)."""
    lib = library(masses)
    running = lib.xp.cumulative_sum(lib.xp.astype(masses, levels.dtype, copy=False), axis=-1)
    index = lib.searchsorted(running, levels * running[..., -1:])
    return lib.xp.where(index < masses.shape[-1], index, 0)  # Masses of NaN give no index.


def at_even_quantiles(masses: Array, count: int) -> Array:
    """The indices in the middle of ``count`` equal parts of the mass."""
    return at_quantiles(masses, (arange(count, masses, masses.dtype) + 0.5) / count)


def drawn(masses: Array, uniforms: Array) -> Array:
    """For each uniform number (..., k), an index drawn in proportion to ``masses`` (..., m).

    The index is -1 if all masses are 0. The draw descends a binary tree of sums. Unlike one long
    cumulative sum, that keeps the probabilities of light entries in float32, and no rounding can
    lead it to an entry without mass.
    """
    lib = library(masses)
    xp, levels = lib.xp, []
    while masses.shape[-1] > 1:
        if masses.shape[-1] % 2:
            masses = xp.concat([masses, xp.zeros_like(masses[..., :1])], axis=-1)
        levels.append(masses)
        masses = masses[..., 0::2] + masses[..., 1::2]
    wide, index = uniforms.dtype, xp.zeros_like(uniforms, dtype=arange(0, masses).dtype)
    # The levels lie end to end, from the root down, so that a compiler sees one step of a loop.
    tree = xp.concat([masses, *reversed(levels)], axis=-1)
    starts = itertools.accumulate((level.shape[-1] for level in reversed(levels)), initial=1)

    def descend(state: tuple[Array, Array], start: Array) -> tuple[Array, Array]:
        index, left_over = state
        left, right = (xp.astype(lib.take(tree, start + 2 * index + k), wide) for k in (0, 1))
        goes_right = (left_over >= left) & (right > 0)
        index = 2 * index + xp.astype(goes_right, index.dtype)
        return index, xp.where(goes_right, left_over - left, left_over)

    if levels:
        steps = tuple(lib.full((1,), start, index) for start in starts)[:-1]
        left_over = uniforms * xp.astype(masses, wide)
        at_root = xp.broadcast_to(index, left_over.shape), left_over
        index, _ = lib.scan(descend, at_root, steps)[-1]
    return xp.where(masses > 0, index, -1)
