"""A cost that is stored as a list of pairs. All other pairs are forbidden.

The work follows the number of pairs, however unevenly they are spread over the points, and no shape
depends on their values, so JAX can trace them. Only `plan`, `log_plan` and the inherited `map_rows`
take time or memory of the order of n x m.

The file first moves numbers between pairs and their points, with `Ends`. Then come the cost
`Listed`, its versions of the functions in `_core`, and its kernel.
"""

import math
from collections.abc import Callable
from typing import TypeGuard

import numpy as np

from .._backend import Array, Record, Shape, arange, library, namespace, replace, tree_map
from .._compiled import run_compiled
from .._core.arithmetic import capped_exponent, corrected_bound, smallest_factor
from .._core.cost import Cost, Kernel, gibbs, reduced_cost, soft_minima
from .._core.entries import (
    WHOLE,
    by_parts,
    drawn_columns,
    every_index,
    first_places,
    heaviest_columns,
    heaviest_listed,
    pair_costs,
    whole_rows,
)
from .._core.median import median_cost
from .._core.statistics import best_columns, bilinear, deviation, mean_cost, row_bounds, row_maxima
from .computed import Computed
from .dense import Dense

# A scatter adds its terms one by one. In float32 they are added in runs of this many, and then the
# runs are added up. Otherwise the rounding at a point with very many pairs would exceed tol.
RUN = 256

# `Kernel.gram` needs the whole matrix. That counts as cheap if it has at most this many entries for
# each pair and point, or no more than the second number in all.
GRAM_FILL, SMALL_MATRIX = 16, 2**20

# The factors of a system on the graph of the pairs are cheap if its squared bandwidth is at most
# this many times the number of points. That holds for near neighbours in the plane. With more pairs
# for each point than the second number, it is not worth finding out.
BAND, MOST_NEIGHBOURS = 100, 20


def take(x: Array, index: Array) -> Array:
    """`Library.take` for batch axes that broadcast."""
    return library(x).take(*_aligned(x, index))


def _aligned(x: Array, y: Array) -> tuple[Array, Array]:
    """Two vectors, broadcast to the same batch axes."""
    xp = namespace(x)
    if x.shape[:-1] == y.shape[:-1]:
        return x, y
    batch = xp.broadcast_arrays(x[..., :1], y[..., :1])[0].shape[:-1]
    return xp.broadcast_to(x, (*batch, x.shape[-1])), xp.broadcast_to(y, (*batch, y.shape[-1]))


def sums_at(index: Array, values: Array, size: int) -> Array:
    """Add ``values`` (..., k) into ``size`` places."""
    index, values = _aligned(index, values)
    return library(values).scatter_add(index, values[..., None], size)[..., 0]


class Ends(Record):
    """The rows of k pairs, or their columns."""

    static = ("size",)
    index: Array  # (..., k), each below ``size``
    size: int
    # If long sums are split into runs: the run of each pair, (..., k), and the point of each run.
    runs: Array | None = None
    owners: Array | None = None

    def in_runs(self, ranks: Array) -> "Ends":
        """The same ends with runs, given each pair's rank when the pairs are sorted by this end."""
        lib, k = library(ranks), ranks.shape[-1]
        runs = self.index + ranks // RUN
        members = lib.at_most(first_places(runs, self.size + k // RUN), lib.full((), k - 1, ranks))
        return replace(self, runs=runs, owners=take(self.index, members))

    def at_pairs(self, x: Array) -> Array:
        """For each pair, the entry of x (..., size) at its point."""
        return take(x, self.index)

    def sums(self, values: Array) -> Array:
        """For each point, the sum of the numbers (..., k) of its pairs."""
        if self.runs is None or self.owners is None:
            return sums_at(self.index, values, self.size)
        return sums_at(self.owners, sums_at(self.runs, values, self.owners.shape[-1]), self.size)

    def counts(self, flags: Array) -> Array:
        """For each point, how many of its pairs are flagged."""
        xp = namespace(flags)
        return sums_at(self.index, xp.astype(flags, xp.int32), self.size)

    def least(self, values: Array, initial: float = math.inf) -> Array:
        """For each point, the least of ``initial`` and the numbers (..., k) of its pairs."""
        return library(values).scatter_min(*_aligned(self.index, values), self.size, initial)


def in_order(rows: Array, columns: Array, shape: tuple[int, int]) -> Array | None:
    """The permutation that sorts pairs by row and then by column, or None if they are sorted."""
    lib, (n, m) = library(rows), shape
    xp, k = lib.xp, rows.shape[-1]
    later, earlier = (..., slice(1, k)), (..., slice(0, k - 1))
    if lib.known(_before(rows[earlier], columns[earlier], rows[later], columns[later])):
        return None
    if n * m <= xp.iinfo(rows.dtype).max:
        return xp.argsort(rows * m + columns, axis=-1, stable=False)
    by_column = xp.argsort(columns, axis=-1, stable=False)
    return take(by_column, xp.argsort(take(rows, by_column), axis=-1, stable=True))


def ends_of(rows: Array, columns: Array, shape: tuple[int, int], narrow: bool) -> tuple[Ends, Ends]:
    """The rows and columns of sorted pairs. They get runs if ``narrow``, as for float32 values."""
    lib, k = library(rows), rows.shape[-1]
    ends = Ends(rows, shape[0]), Ends(columns, shape[1])
    if not narrow or min(k, max(shape)) <= RUN:
        return ends
    by_row = lib.xp.broadcast_to(arange(k, rows, rows.dtype), rows.shape)
    by_column = first_places(lib.xp.argsort(columns, axis=-1, stable=False), k)
    return ends[0].in_runs(by_row), ends[1].in_runs(by_column)


def has_short_sums(rows: Array, columns: Array, shape: tuple[int, int]) -> bool:
    """Whether it is known that no point has more pairs than a run."""
    lib = library(rows)
    ends = Ends(rows, shape[0]), Ends(columns, shape[1])
    return all(lib.known(end.counts(rows >= 0) <= RUN) for end in ends)


def find(rows: Array, columns: Array, i: Array, j: Array) -> tuple[Array, Array]:
    """For each (i, j), the place of the last sorted pair not after it, and whether that is (i, j).

    It is a binary search with a fixed number of steps.
    """
    xp, k = namespace(rows), rows.shape[-1]
    place = xp.zeros_like(i)
    for bit in reversed(range((k - 1).bit_length())):
        further = xp.where(place + 2**bit < k, place + 2**bit, place)
        place = xp.where(_before(i, j, take(rows, further), take(columns, further)), place, further)
    return place, (take(rows, place) == i) & (take(columns, place) == j)


def running_sums(index: Array, values: Array, longest: int) -> Array:
    """Cumulative sums that start again wherever the sorted ``index`` changes.

    No segment is longer than ``longest``. Each step doubles the number of terms in a sum.
    Differences of one long cumulative sum would be simpler, but would leave a light segment few
    digits.
    """
    lib, k = library(values), values.shape[-1]
    xp = lib.xp
    for bit in range((min(longest, k) - 1).bit_length()):
        earlier, later = (..., slice(0, k - 2**bit)), (..., slice(2**bit, k))
        if lib.known(apart := index[earlier] != index[later]):
            break
        sums = values[later] + xp.where(apart, 0.0, values[earlier])
        values = xp.concat([values[..., : 2**bit], sums], axis=-1)
    return values


def _before(i: Array, j: Array, other_i: Array, other_j: Array) -> Array:
    return (i < other_i) | ((i == other_i) & (j < other_j))


class Listed(Computed):
    """The costs ``values`` of k distinct pairs."""

    static = ("flipped",)
    keeps_kernel = True
    # (..., k), sorted by row and then by column; or by column first, if the cost is ``flipped``.
    values: Array
    rows: Ends
    columns: Ends
    flipped: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def batch(self) -> Shape:
        return tuple(self.values.shape[:-1])

    @property
    def transposed(self) -> "Listed":
        return Listed(self.values, self.columns, self.rows, not self.flipped)

    @property
    def pairs(self) -> int:
        return self.values.shape[-1]

    @property
    def has_gram(self) -> bool:
        (n, m), k = self.shape, self.values.shape[-1]
        return n * m <= max(SMALL_MATRIX, GRAM_FILL * (k + n + m))

    @property
    def matrix(self) -> Array:
        return _matrix(self.values, self.rows.index, self.columns.index, self.shape, math.inf)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        """A point that is asked for twice is filled in at its first place, and then copied."""
        xp, (n, m) = namespace(rows), self.shape
        k, width = rows.shape[-1], columns.shape[-1]
        i, j = first_places(rows, n), first_places(columns, m)
        ends = self.rows.at_pairs(i), self.columns.at_pairs(j)
        block = _matrix(self.values, *ends, (k + 1, width + 1), math.inf)
        block = xp.take_along_axis(block, take(i, rows)[..., None], axis=-2)
        return xp.take_along_axis(block, take(j, columns)[..., None, :], axis=-1)

    def minima(self, g: Array) -> Array:
        return self.rows.least(self.values - self.columns.at_pairs(g))

    def kernel(self, F: Array, G: Array, eps: Array) -> "Scattered":
        entries = gibbs(self.values, self.rows.at_pairs(F), self.columns.at_pairs(G), eps)
        return Scattered(entries, self.rows, self.columns)

    def plan(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        return self._dense_plan(Dense.plan, F, G, eps, u, v)

    def log_plan(self, F: Array, G: Array, eps: Array, log_u: Array, log_v: Array) -> Array:
        return self._dense_plan(Dense.log_plan, F, G, eps, log_u, log_v)

    def _dense_plan(
        self, method: Callable[..., Array], F: Array, G: Array, eps: Array, u: Array, v: Array
    ) -> Array:
        """``method`` of `Dense` on the whole matrix, of which only some rows exist at a time."""
        index = every_index(self.shape[0], F)

        def some(span: slice) -> tuple[Array]:
            block = self.matrix if span == WHOLE else whole_rows(self, index[..., span])
            return (method(Dense(block), F[..., span], G, eps, u[..., span], v),)

        return by_parts(some, F, self.shape[1], (self, F, G, eps, u, v))[0]

    def transport_cost(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        lib, entries = library(u), self.kernel(F, G, eps).entries
        masses = entries * self.columns.at_pairs(v) * self.rows.at_pairs(u)
        return lib.total(masses * lib.xp.where(entries == 0, 0.0, self.values))

    def _as_one_row(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Weights under which ``values``, as a matrix of one row, have this cost's statistics."""
        lib, weights = library(a), self.rows.at_pairs(a) * self.columns.at_pairs(b)
        return lib.xp.ones_like(a[..., :1]), weights / lib.total(weights)

    def _allowed(self, b: Array) -> Array:
        """The pairs of finite cost whose column has weight."""
        return (self.values < math.inf) & (self.columns.at_pairs(b) > 0)

    def _has_forbidden(self, allowed: Array, b: Array) -> Array:
        """The rows for which some column with weight is forbidden."""
        xp = namespace(b)
        return self.rows.counts(allowed) < library(b).total(xp.astype(b > 0, xp.int32))


@pair_costs.register(Listed)
def _(cost: Listed, rows: Array, columns: Array) -> Array:
    if cost.flipped:
        return pair_costs(cost.transposed, columns, rows)
    places, stored = find(cost.rows.index, cost.columns.index, rows, columns)
    return namespace(rows).where(stored, take(cost.values, places), math.inf)


@best_columns.register(Listed)
def _(cost: Listed, g: Array) -> Array:
    xp, m = namespace(g), cost.shape[1]
    reduced = cost.values - cost.columns.at_pairs(g)
    best = (reduced == cost.rows.at_pairs(cost.rows.least(reduced))) & (reduced < math.inf)
    found = cost.rows.least(xp.astype(xp.where(best, cost.columns.index, m), xp.int32), m)
    return xp.astype(xp.where(found < m, found, -1), cost.columns.index.dtype)


@heaviest_columns.register(Listed)
def _(cost: Listed, F: Array, G: Array, bonus: Array, *, k: int, flipped: bool = False) -> Array:
    """A row with fewer than k pairs is filled up with forbidden ones."""
    xp, G, bonus = namespace(G), cost.columns.at_pairs(G), cost.columns.at_pairs(bonus)
    reduced = reduced_cost(cost.values, cost.rows.at_pairs(F), G, bonus, flipped)
    # `heaviest_listed` puts the highest scores first, and takes a score of 0 for a missing pair.
    scores = xp.where(reduced == 0, float(xp.finfo(G.dtype).smallest_normal), -reduced)
    scores = xp.where(reduced < math.inf, scores, 0.0)
    columns = heaviest_listed(cost.rows.index, cost.columns.index, scores, cost.rows.size, k)[0]
    return by_parts(
        lambda span: (xp.sort(columns[..., span, :], axis=-1),), F, k, F, into=(columns,)
    )[0]


@drawn_columns.register(Listed)
def _(
    cost: Listed, F: Array, G: Array, eps: Array, v: Array, rows: Array, uniforms: Array
) -> Array:
    """By binary search in each row's cumulative masses, among the pairs that have any."""
    xp, (n, m) = namespace(G), cost.shape
    masses = xp.astype(cost.kernel(F, G, eps).entries * cost.columns.at_pairs(v), uniforms.dtype)
    owners = xp.where(masses > 0, cost.rows.index, n)
    order = xp.argsort(owners, axis=-1, stable=True)
    owners, masses = take(owners, order), take(masses, order)
    sums = running_sums(owners, masses, m)
    totals = -take(Ends(owners, n + 1).least(-sums), rows)
    places, _ = find(owners, sums - masses, rows, uniforms * totals)
    return xp.where(totals > 0, take(cost.columns.index, take(order, places)), -1)


@row_maxima.register(Listed)
def _(cost: Listed, b: Array) -> Array:
    return -cost.rows.least(namespace(b).where(cost._allowed(b), -cost.values, math.inf))


@row_bounds.register(Listed)
def _(cost: Listed, b: Array) -> Array:
    xp, allowed = namespace(b), cost._allowed(b)
    largest = -cost.rows.least(xp.where(allowed, -xp.abs(cost.values), 0.0), 0.0)
    return xp.stack([largest, xp.astype(cost._has_forbidden(allowed, b), b.dtype)], axis=-1)


@soft_minima.register(Listed)
def _(cost: Listed, g: Array, b: Array, eps: Array) -> Array:
    """`soft_minimum`, with sums over the pairs of each row."""
    lib, allowed = library(g), cost._allowed(b)
    xp, has_forbidden = lib.xp, cost._has_forbidden(allowed, b)
    reduced = xp.where(allowed, cost.values - cost.columns.at_pairs(g), 0.0)
    weights = xp.where(allowed, cost.columns.at_pairs(b), 0.0)
    fixed, shares, fixed_eps = lib.constant((reduced, weights, eps))
    means = xp.where(has_forbidden, math.inf, cost.rows.sums(shares * fixed))
    above = xp.minimum(means, cost.rows.least(fixed - fixed_eps * xp.log(shares)))
    exponents = xp.where(allowed, cost.rows.at_pairs(above), 0.0) - reduced
    sums = cost.rows.sums(weights * xp.expm1(capped_exponent(exponents / eps, weights)))
    # A forbidden pair has the term exp(-inf) - 1, so its weight is subtracted.
    missing = xp.where(has_forbidden, lib.total(b) - cost.rows.sums(weights), 0.0)
    return corrected_bound(above, sums - missing, eps)


@bilinear.register(Listed)
def _(cost: Listed, a: Array, b: Array) -> Array:
    lib, allowed = library(a), cost._allowed(b)
    means = cost.rows.sums(lib.xp.where(allowed, cost.values, 0.0) * cost.columns.at_pairs(b))
    means = lib.xp.where(cost._has_forbidden(allowed, b), math.inf, means)
    return lib.dot(a, lib.xp.where(a == 0, 0.0, means))


@deviation.register(Listed)
def _(cost: Listed, a: Array, b: Array) -> Array:
    return deviation(Dense(cost.values[..., None, :]), *cost._as_one_row(a, b))


@mean_cost.register(Listed)
def _(cost: Listed, a: Array, b: Array) -> Array:
    return mean_cost(Dense(cost.values[..., None, :]), *cost._as_one_row(a, b))


@median_cost.register(Listed)
def _(cost: Listed, a: Array, b: Array) -> Array:
    return median_cost(Dense(cost.values[..., None, :]), *cost._as_one_row(a, b))


def is_one_list_on_host(cost: Cost) -> TypeGuard[Listed]:
    """Whether it is a sparse cost without batch axes, whose values SciPy can read."""
    if not isinstance(cost, Listed) or cost.batch:
        return False
    lib = library(cost.values)
    return not lib.traces and lib.is_in_host_memory(cost.values)


def is_easy_to_factor(cost: Listed) -> bool:
    """Whether SciPy can quickly factor a system on the graph of the pairs."""
    lib, (n, m) = library(cost.values), cost.shape
    if not 0 < cost.pairs <= MOST_NEIGHBOURS * (n + m):
        return False
    from scipy.sparse import csgraph, csr_array

    i, j = lib.to_numpy(cost.rows.index), n + lib.to_numpy(cost.columns.index).astype(np.int64)
    graph = csr_array((np.ones(len(i), np.int8), (i, j)), (n + m, n + m))
    places = np.argsort(csgraph.reverse_cuthill_mckee(graph))
    return int(np.abs(places[i] - places[j]).max()) ** 2 <= BAND * (n + m)


def _matrix(values: Array, i: Array, j: Array, shape: tuple[int, int], fill: float) -> Array:
    """``values`` at the places (i, j), and ``fill`` elsewhere."""
    xp, (n, m) = namespace(values), shape
    if n * m > xp.iinfo(i.dtype).max:
        raise ValueError(
            f"A matrix of {n} x {m} has more entries than {i.dtype} can count. Use top_k or "
            "apply, which do not form it."
        )
    flat = sums_at(i * m + j, values, n * m)
    if fill:
        flat = xp.where(sums_at(i * m + j, xp.ones_like(values), n * m) > 0, flat, fill)
    return xp.reshape(flat, (*flat.shape[:-1], n, m))


def product(entries: Array, to: Ends, source: Ends, x: Array) -> Array:
    """For each point of ``to``, the sum over its pairs of the entry times x at the other end."""
    found: Array | None = run_compiled(
        "sparse.product",
        entries,
        to.index,
        source.index,
        x,
        entries=math.prod(entries.shape),
        size=to.size,
    )
    return to.sums(entries * source.at_pairs(x)) if found is None else found


def _products(x: Array, kernel: "Scattered") -> tuple[Array, None]:
    """K times each of the vectors x (..., d, m)."""
    entries, rows, columns = tree_map(
        lambda part: part[..., None, :], (kernel.entries, kernel.to, kernel.source)
    )
    return product(entries, rows, columns, x), None


class Scattered(Kernel):
    """The kernel of a `Listed` cost, with one entry for each pair."""

    entries: Array
    # The rows, to which a product sends its terms, and the columns, from which it takes them.
    to: Ends
    source: Ends

    def rows(self, v: Array) -> Array:
        return product(self.entries, self.to, self.source, v)

    def columns(self, u: Array) -> Array:
        return product(self.entries, self.source, self.to, u)

    def times(self, v: Array) -> Array:
        """A few of the vectors at a time, since each takes a number for every pair."""
        return library(v).stream_rows(_products, v.mT, self, self.entries.shape[-1])[0].mT

    def transposed_times(self, u: Array) -> Array:
        return Scattered(self.entries, self.source, self.to).times(u)

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        w = self.entries * self.source.at_pairs(right) * self.to.at_pairs(left)
        w = library(w).at_least(w, smallest_factor(w))
        return self.source.sums(w * w)

    def _matrix(self, like: Array) -> Array:
        shape = self.to.size, self.source.size
        return _matrix(self.entries, self.to.index, self.source.index, shape, 0.0)
