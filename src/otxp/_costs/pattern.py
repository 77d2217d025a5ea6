"""Which pairs a sparse cost stores, and how numbers go between those pairs and their points.

The pairs are a plain list, so work follows their number however they are spread over the points,
and no shape depends on their values: a compiler may trace them.
"""

import math

from .._arrays import Array, Record, library, namespace, replace

# A scatter adds its terms one by one. In float32 it takes runs of this many, and then adds up the
# runs, or the rounding at a point with very many pairs would exceed tol.
RUN = 256


def take(x: Array, index: Array) -> Array:
    """`Library.take` for batch axes that broadcast."""
    return library(x).take(*_aligned(x, index))


def _aligned(x: Array, y: Array) -> tuple[Array, Array]:
    xp = namespace(x)
    if x.shape[:-1] == y.shape[:-1]:
        return x, y
    batch = xp.broadcast_arrays(x[..., :1], y[..., :1])[0].shape[:-1]
    return xp.broadcast_to(x, (*batch, x.shape[-1])), xp.broadcast_to(y, (*batch, y.shape[-1]))


def sums_at(index: Array, values: Array, size: int) -> Array:
    """Add ``values`` (..., k) into ``size`` places."""
    index, values = _aligned(index, values)
    return library(values).scatter_add(index, values[..., None], size)[..., 0]


def first_places(index: Array, size: int) -> Array:
    """Where in ``index`` (..., k) each number below ``size`` first stands, or k if nowhere."""
    lib, k = library(index), index.shape[-1]
    places = lib.xp.broadcast_to(lib.arange(k, index, lib.xp.int32), index.shape)
    return lib.xp.astype(lib.scatter_min(index, places, size, k), index.dtype)


class Ends(Record):
    """The rows, or else the columns, of k pairs."""

    static = ("size",)
    index: Array  # (..., k), each below ``size``
    size: int
    runs: Array | None = None  # (..., k) The run to which each pair belongs.
    owners: Array | None = None  # The point of each run.

    def in_runs(self, ranks: Array) -> "Ends":
        """With runs, from the place that each pair has in the order of its point."""
        lib, k = library(ranks), ranks.shape[-1]
        runs = self.index + ranks // RUN
        members = lib.at_most(first_places(runs, self.size + k // RUN), lib.full((), k - 1, ranks))
        return replace(self, runs=runs, owners=take(self.index, members))

    def spread(self, x: Array) -> Array:
        """For each pair, the number (..., size) of its point."""
        return take(x, self.index)

    def sums(self, values: Array) -> Array:
        """For each point, the sum of the numbers (..., k) of its pairs."""
        if self.runs is None or self.owners is None:
            return sums_at(self.index, values, self.size)
        return sums_at(self.owners, sums_at(self.runs, values, self.owners.shape[-1]), self.size)

    def counts(self, flags: Array) -> Array:
        xp = namespace(flags)
        return sums_at(self.index, xp.astype(flags, xp.int32), self.size)

    def least(self, values: Array, initial: float = math.inf) -> Array:
        return library(values).scatter_min(*_aligned(self.index, values), self.size, initial)


def in_order(rows: Array, columns: Array, shape: tuple[int, int]) -> Array | None:
    """The order that sorts pairs by row and then by column, or None if they are known to be so."""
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
    """The two ends of sorted pairs. For ``narrow`` floats they get runs, if any may be needed."""
    lib, k = library(rows), rows.shape[-1]
    ends = Ends(rows, shape[0]), Ends(columns, shape[1])
    if not narrow or min(k, max(shape)) <= RUN:
        return ends
    by_row = lib.xp.broadcast_to(lib.arange(k, rows, rows.dtype), rows.shape)
    by_column = first_places(lib.xp.argsort(columns, axis=-1, stable=False), k)
    return ends[0].in_runs(by_row), ends[1].in_runs(by_column)


def has_short_sums(rows: Array, columns: Array, shape: tuple[int, int]) -> bool:
    """Whether it is known that no point has more pairs than a run."""
    lib = library(rows)
    ends = Ends(rows, shape[0]), Ends(columns, shape[1])
    return all(lib.known(end.counts(rows >= 0) <= RUN) for end in ends)


def find(rows: Array, columns: Array, i: Array, j: Array) -> tuple[Array, Array]:
    """For each (i, j), the last sorted pair that is not after it, and whether the two are equal."""
    xp, k = namespace(rows), rows.shape[-1]
    place = xp.zeros_like(i)
    for bit in reversed(range((k - 1).bit_length())):
        further = xp.where(place + 2**bit < k, place + 2**bit, place)
        place = xp.where(_before(i, j, take(rows, further), take(columns, further)), place, further)
    return place, (take(rows, place) == i) & (take(columns, place) == j)


def running_sums(index: Array, values: Array, longest: int) -> Array:
    """Cumulative sums that start anew where the sorted ``index`` changes, by doubling the stride.

    Differences of one long cumulative sum would leave a point's own sums few digits.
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
