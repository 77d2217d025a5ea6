"""The Wasserstein distances between all clouds of one collection, or of two.

The pairs are solved on the host and shared among threads. Small pairs are handed to the simplex
many at a time, and each large one is solved as `wasserstein.exact` solves it.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from .._backend import Array, library
from .._compiled.threads import map_over_threads
from .._errors import require_memory
from .._exact.solve import PROBLEM_OVERHEAD, TASK_PAIRS
from .._exact.vertex import Floats, Indices
from .._sinkhorn.progress import require_tqdm
from .wasserstein import Clouds, exact

# On a line, sorting in NumPy is faster than the simplex from this many pairs of points on.
SORT_FROM = 2**12
# In this many dimensions, computing the costs takes about as long as the simplex does on them.
BREAK_EVEN_DIMENSION = 32
# The derivative solves batches with as many pairs of points as this many tiles have. It can afford
# more than one tile, since it keeps only the plans and not the costs.
TILES_AT_ONCE = 32
# The result, with the indices and sizes of its pairs, takes as much memory as this many matrices
# of float32.
MATRICES_NEEDED = 12


class Padded(NamedTuple):
    """k clouds, filled up to one size with points of weight zero."""

    points: Array  # (k, n, d)
    weights: Array  # (k, n)


# The collection of the rows and, if it is another one, that of the columns.
Sides: TypeAlias = tuple[Padded, ...]


class Options(NamedTuple):
    p: float
    rounding: float  # As in `wasserstein.exact`.
    progress: bool


def pairwise(sides: Sides, options: Options) -> Array:
    """The matrix of distances from the clouds of the first side to those of the last."""
    lib, like = library(sides[0].points), sides[0].weights
    shape = like.shape[0], sides[-1].weights.shape[0]
    advice = "Pass a part of the clouds at a time, with others=."
    require_memory(f"A matrix of {shape} distances", shape, like, MATRICES_NEEDED, advice)
    pairs = _pairs(sides)
    blank = functools.partial(lib.full, (len(pairs),), 0.0, like)
    if len(pairs):
        values = lib.on_host(functools.partial(_solve_on_host, options), blank, *sides)
        values = lib.with_derivative(functools.partial(_derivative_rule, options), values, sides)
    else:
        values = blank()
    # The diagonal is NaN for an invalid cloud that could not raise while tracing.
    return as_matrix(values, pairs, [side.weights.shape[0] for side in sides], 0 * like[:, 0])


def pairs_of(counts: list[int], *, diagonal: bool = False) -> Indices:
    """The two ends of each problem, (count, 2). Within one collection, each pair comes once."""
    within = len(counts) == 1
    ends = (
        np.triu_indices(counts[0], int(not diagonal))
        if within
        else np.indices(counts).reshape(2, -1)
    )
    return np.stack(list(ends), axis=-1)


def as_matrix(values: Array, pairs: Indices, counts: list[int], diagonal: Array) -> Array:
    """The ``values`` of `pairs_of` in their places. ``diagonal`` fills those that they leave."""
    lib, shape = library(values), (counts[0], counts[-1])
    if len(counts) == 1:  # Each value fills two entries of the symmetric matrix.
        index = np.diag(len(pairs) + np.arange(counts[0]))
        index[pairs[:, 0], pairs[:, 1]] = index[pairs[:, 1], pairs[:, 0]] = np.arange(len(pairs))
        values = lib.xp.concat([values, diagonal])
        values = lib.xp.take(values, lib.from_numpy(index.ravel(), values), axis=0)
    return lib.xp.reshape(values, shape)


def _pairs(sides: Sides) -> Indices:
    return pairs_of([side.weights.shape[-2] for side in sides])


def _derivative_rule(options: Options, values: Array, sides: Sides) -> Callable[[Sides], Array]:
    """A derivative solves all pairs again, so that a call without one need not keep the plans."""
    lib = library(values)
    xp = lib.xp

    def distances(pairs: Array, sides: Sides) -> tuple[Array, None]:
        x, a = (xp.take(part, pairs[:, 0], axis=0) for part in sides[0])
        y, b = (xp.take(part, pairs[:, 1], axis=0) for part in sides[-1])
        nan_factor = 1 + 0 * lib.constant(a[:, :1] + b[:, :1])
        found = exact(Clouds(x, y, a, b, nan_factor), p=options.p, rounding=options.rounding)
        return found[:, None], None

    def all_distances(sides: Sides) -> Array:
        width = 1 + sides[0].weights.shape[-1] * sides[-1].weights.shape[-1] // TILES_AT_ONCE
        return lib.map_rows(distances, lib.from_numpy(_pairs(sides), values), sides, width)[0][:, 0]

    return all_distances


def _solve_on_host(options: Options, *sides: Padded, traced: bool) -> Floats:
    """The distances of the `_pairs`. Under `vmap`, the mapped axes come first."""
    pairs, batch = _pairs(sides), sides[0].weights.shape[:-2]
    pairs[:, 1] += sides[0].weights.shape[-2] * (len(sides) - 1)  # As `_Collection` counts them.
    distances = np.full((*batch, len(pairs)), np.nan)
    with counting_pairs(distances.size, options.progress, "wasserstein") as advance:
        for index in np.ndindex(batch):
            parts = [[np.asarray(x[index], np.float64) for x in side] for side in sides]
            _Collection(parts, options).solve(pairs, distances[index], advance)
    return distances


@contextlib.contextmanager
def counting_pairs(total: int, shown: bool, title: str) -> Iterator[Callable[[int], None]]:
    """Yield a function by which any thread reports how many more pairs are done."""
    if not shown:
        yield lambda _: None
        return
    lock = threading.Lock()
    with require_tqdm()(total=total, desc=title, unit="pair") as bar:

        def advance(done: int) -> None:
            with lock:
                bar.update(done)

        yield advance


class _Collection:
    """The clouds of all sides, end to end and without their points of weight zero."""

    def __init__(self, sides: list[list[Floats]], options: Options) -> None:
        self.options = options
        self.sizes = np.concatenate([np.sum(w > 0, axis=-1) for _, w in sides])
        self.starts = np.concatenate([[0], np.cumsum(self.sizes)])
        self.points = np.concatenate([x[w > 0] for x, w in sides])
        self.weights = np.concatenate([(w / w.sum(-1, keepdims=True))[w > 0] for _, w in sides])

    def solve(self, pairs: Indices, out: Floats, advance: Callable[[int], None]) -> None:
        """Write the distances to ``out``, except for invalid clouds, whose weights are NaN."""
        from .._exact.simplex.distances import small_distances

        d, (p, rounding, _) = self.points.shape[1], self.options
        entries = self.sizes[pairs[:, 0]] * self.sizes[pairs[:, 1]]
        large = entries > (SORT_FROM if d == 1 else TASK_PAIRS)
        small = np.flatnonzero(~large & (entries > 0))
        work = entries[small] * (1 + d // BREAK_EVEN_DIMENSION) + PROBLEM_OVERHEAD
        cuts = [0, *(np.flatnonzero(np.diff(np.cumsum(work) // TASK_PAIRS)) + 1), len(small)]

        def task(chosen: Indices) -> None:
            out[chosen] = -1.0  # `small_distances` too marks an unsolved pair with -1.
            if not large[chosen[0]]:
                clouds = self.points, self.weights, self.starts
                out[chosen] = small_distances(*clouds, pairs[chosen], p, rounding)
            for k in chosen[out[chosen] < 0]:
                out[k] = self.solve_one(*pairs[k])
            advance(len(chosen))

        groups = [small[lo:hi] for lo, hi in itertools.pairwise(cuts) if lo < hi]
        map_over_threads(task, [*np.flatnonzero(large)[:, None], *groups])

    def solve_one(self, *pair: int) -> Array:
        first, second = (slice(self.starts[k], self.starts[k + 1]) for k in pair)
        x, y, a, b = (z[part] for z in (self.points, self.weights) for part in (first, second))
        p, rounding, _ = self.options
        with np.errstate(all="ignore"):  # A worker thread does not inherit the caller's setting.
            return exact(Clouds(x, y, a, b, np.ones_like(a[:1])), p=p, rounding=rounding)
