"""The Wasserstein distances between all clouds of one collection, or of two."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .._backend import Array, library
from .._compiled.threads import map_over_threads
from .._errors import require_memory
from .._exact.host import PROBLEM_OVERHEAD, TASK_PAIRS
from .._exact.vertex import Floats, Indices
from .._sinkhorn.progress import require_tqdm
from .._validate.clouds import Clouds, Padded
from .wasserstein import exact

# On a line, sorting from Python is faster than the simplex from this many pairs of points on.
SORT_FROM = 2**12
# A derivative's batches have as many pairs of points as this many tiles: no cost is kept for long.
TILES_AT_ONCE = 32
# The result, and the indices and sizes of its pairs, in matrices of float32.
MATRICES_NEEDED = 12

Sides = tuple[Padded, ...]


class Options(NamedTuple):
    p: float
    rounding: float
    progress: bool


def pairwise(sides: Sides, options: Options) -> Array:
    """The matrix of distances between the first side and the last, which may be the same."""
    lib, like = library(sides[0].points), sides[0].weights
    xp, shape = lib.xp, (like.shape[0], sides[-1].weights.shape[0])
    advice = "Pass a part of the clouds at a time, with others=."
    require_memory(f"A matrix of {shape} distances", shape, like, MATRICES_NEEDED, advice)
    pairs = _pairs(sides)
    values = lib.full((len(pairs),), 0.0, like)
    if len(pairs):
        blank = functools.partial(lib.full, (len(pairs),), 0.0, like)
        values = lib.on_host(functools.partial(_on_host, options), blank, *sides)
        values = lib.with_derivative(functools.partial(_rule, options), values, sides)
    if len(sides) == 2:
        return xp.reshape(values, shape)
    index = np.diag(len(pairs) + np.arange(shape[0]))
    index[pairs[:, 0], pairs[:, 1]] = index[pairs[:, 1], pairs[:, 0]] = np.arange(len(pairs))
    diagonal = 0 * like[:, 0]  # NaN for the bad clouds that tracing has let through.
    flat = xp.take(xp.concat([values, diagonal]), lib.from_numpy(index.ravel(), like), axis=0)
    return xp.reshape(flat, shape)


def _pairs(sides: Sides) -> Indices:
    """The two clouds of each problem, (count, 2). Within one side, each pair comes once."""
    counts = [side.weights.shape[-2] for side in sides]
    ends = np.triu_indices(counts[0], 1) if len(sides) == 1 else np.indices(counts).reshape(2, -1)
    return np.stack(list(ends), axis=-1)


def _rule(options: Options, values: Array, sides: Sides) -> Callable[[Sides], Array]:
    """A derivative solves again, so that the distances alone need keep no plan."""
    lib = library(values)
    xp = lib.xp

    def distances(pairs: Array, sides: Sides) -> tuple[Array, None]:
        (x, a), (y, b) = (
            [xp.take(part, pairs[:, k], axis=0) for part in sides[-k]] for k in (0, 1)
        )
        spoiler = 1 + 0 * lib.constant(a[:, :1] + b[:, :1])
        found = exact(Clouds(x, y, a, b, spoiler), p=options.p, rounding=options.rounding)
        return found[:, None], None

    def moved(sides: Sides) -> Array:
        width = 1 + sides[0].weights.shape[-1] * sides[-1].weights.shape[-1] // TILES_AT_ONCE
        return lib.map_rows(distances, lib.from_numpy(_pairs(sides), values), sides, width)[0][:, 0]

    return moved


def _on_host(options: Options, *sides: Padded, traced: bool) -> Floats:
    """The distances of the `_pairs`, behind any axes that are mapped."""
    pairs, batch = _pairs(sides), sides[0].weights.shape[:-2]
    pairs[:, 1] += sides[0].weights.shape[-2] * (len(sides) - 1)
    distances = np.full((*batch, len(pairs)), np.nan)
    with _counter(distances.size, options.progress) as count:
        for index in np.ndindex(batch):
            parts = [[np.asarray(x[index], np.float64) for x in side] for side in sides]
            _Collection(parts, options).solve(pairs, distances[index], count)
    return distances


@contextlib.contextmanager
def _counter(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """A function by which any thread reports how many more pairs are done."""
    if not shown:
        yield lambda _: None
        return
    lock = threading.Lock()
    with require_tqdm()(total=total, desc="wasserstein", unit="pair") as bar:

        def count(done: int) -> None:
            with lock:
                bar.update(done)

        yield count


class _Collection:
    """The clouds of all sides end to end, without their points of weight zero."""

    def __init__(self, sides: list[list[Floats]], options: Options) -> None:
        self.options = options
        self.sizes = np.concatenate([np.sum(w > 0, axis=-1) for _, w in sides])
        self.starts = np.concatenate([[0], np.cumsum(self.sizes)])
        self.points = np.concatenate([x[w > 0] for x, w in sides])
        self.weights = np.concatenate([(w / w.sum(-1, keepdims=True))[w > 0] for _, w in sides])

    def solve(self, pairs: Indices, out: Floats, count: Callable[[int], None]) -> None:
        """Write the distances. A bad cloud has NaN weights, so no points, and is left out."""
        from .._exact.simplex.clouds import small_distances

        d, (p, rounding, _) = self.points.shape[1], self.options
        entries = self.sizes[pairs[:, 0]] * self.sizes[pairs[:, 1]]
        large = entries > (SORT_FROM if d == 1 else TASK_PAIRS)
        small = np.flatnonzero(~large & (entries > 0))
        # The cost of a pair of points takes about as long as their share of the simplex at d = 32.
        work = np.cumsum(entries[small] * (1 + d // 32) + PROBLEM_OVERHEAD) // TASK_PAIRS
        cuts = [0, *(np.flatnonzero(np.diff(work)) + 1), len(small)]

        def task(chosen: Indices) -> None:
            out[chosen] = -1.0
            if not large[chosen[0]]:
                clouds = self.points, self.weights, self.starts
                out[chosen] = small_distances(*clouds, pairs[chosen], p, rounding)
            for k in chosen[out[chosen] < 0]:
                out[k] = self.carefully(*pairs[k])
            count(len(chosen))

        parts = [small[lo:hi] for lo, hi in itertools.pairwise(cuts) if lo < hi]
        map_over_threads(task, [*np.flatnonzero(large)[:, None], *parts])

    def carefully(self, *clouds: int) -> Array:
        first, second = (slice(self.starts[k], self.starts[k + 1]) for k in clouds)
        x, y, a, b = (z[part] for z in (self.points, self.weights) for part in (first, second))
        with np.errstate(all="ignore"):  # Another thread has the default settings.
            p, rounding, _ = self.options
            return exact(Clouds(x, y, a, b, np.ones_like(a[:1])), p=p, rounding=rounding)
