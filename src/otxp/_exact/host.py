"""Solve a batch of checked problems in NumPy: choose the route, and share the work over threads."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from .._backend import Array, Host, arange, library, tree_map
from .._compiled.threads import map_over_threads, usable_threads
from .._core.cost import Arrays
from .._core.entries import row_range
from .._core.problem import Problem
from .._costs.dense import Dense
from .._costs.sparse import Listed
from .._errors import NO_PLAN, InfeasibleError
from .listed import solve_listed
from .spatial import is_spatial, solve_spatial
from .start import guess_duals
from .vertex import Floats, Vertex, is_thin

# Normalising, storing and rescaling float32 weights each move up to about an ulp of their mass.
FLOAT32_ROUNDING = 4 * 2.0**-23
# Pairs that a thread solves without returning to Python: some tens of milliseconds.
TASK_PAIRS = 2**17
# Less than this takes no longer than waking a thread.
MIN_TASK_PAIRS = 2**14
# What a problem costs before its first pair, in pairs.
PROBLEM_OVERHEAD = 64
# With several tasks for each thread, none waits long for the last.
TASKS_PER_THREAD = 4


def rounding_of(ulps: Iterable[float]) -> float:
    """The share of the mass that is put down to rounding, beyond that of float64.

    Half precision is given no more than float32, since its rounding may exceed whole weights.
    """
    return FLOAT32_ROUNDING if max(ulps) > 2.0**-52 else 0.0


def blank_vertex(a: Array, b: Array) -> Arrays:
    """The shapes and dtypes of the fields of a `Vertex` on the device."""
    lib = library(a)
    masses = lib.full((*a.shape[:-1], a.shape[-1] + b.shape[-1] - 1), 0.0, a)
    index = lib.xp.zeros_like(masses, dtype=arange(0, a).dtype)
    return index, index, masses, a, b


def solve_on_host(
    problem: Problem, *, lp: bool, rounding: float, traced: bool, guess: Floats | None = None
) -> Vertex:
    """Solve each problem of the batch in float64. While tracing, one without an answer gets NaN.

    A ``guess`` at the duals g, as those of a nearby problem are, may save making one.
    """
    batch = _Batch(problem, rounding, traced, guess)
    if lp:
        for k in range(len(batch.a)):
            batch.solve(k, batch.by_lp)
    else:
        batch.solve_across_threads()
    return batch.vertices()


class _Batch:
    """Problems by their flat index. The cost keeps its axes: flattening would copy a broadcast."""

    def __init__(
        self, problem: Problem, rounding: float, traced: bool, guess: Floats | None
    ) -> None:
        cost, a, b = problem.cost, np.asarray(problem.a), np.asarray(problem.b)
        if isinstance(cost, Dense) and cost.clean is not None:
            cost = Dense(cost.matrix)  # Faults are mended once, not at every read.
        self.cost, self.rounding, self.traced, self.guess = cost, rounding, traced, guess
        self.shape, n, m = a.shape[:-1], a.shape[-1], b.shape[-1]
        a, b = a.reshape(-1, n), b.reshape(-1, m)
        if a.dtype != np.float64:  # The masses were made equal only to the last digit of the dtype.
            a, b = a.astype(np.float64), b.astype(np.float64)
            b *= (a.sum(axis=1) / b.sum(axis=1))[:, None]
        self.a, self.b, self.size = a, b, cost.pairs
        self.pairs = np.zeros((len(a), 2, n + m - 1), np.int64)
        self.masses, self.duals = np.zeros((len(a), n + m - 1)), np.zeros((len(a), n + m))

    def vertices(self) -> Vertex:
        n, count = self.a.shape[1], self.masses.shape[1]
        pairs = self.pairs.reshape(*self.shape, 2, count)
        masses = self.masses.reshape(*self.shape, count)
        duals = self.duals.reshape(*self.shape, count + 1)
        return Vertex(pairs[..., 0, :], pairs[..., 1, :], masses, duals[..., :n], duals[..., n:])

    def solve_across_threads(self) -> None:
        count, work = len(self.a), self.size + PROBLEM_OVERHEAD
        if count * work <= MIN_TASK_PAIRS:
            self.solve_task(slice(0, count))
            return
        share = count * work // (TASKS_PER_THREAD * usable_threads())
        step = max(1, min(max(share, MIN_TASK_PAIRS), TASK_PAIRS) // work)
        tasks = [slice(first, min(first + step, count)) for first in range(0, count, step)]
        map_over_threads(self.solve_task, tasks)

    def solve_task(self, part: slice) -> None:
        from .simplex import solve_small

        solved = [False] * (part.stop - part.start)
        if (
            isinstance(self.cost, Dense)
            and self.size <= TASK_PAIRS
            and not is_thin(*self.cost.shape)
        ):
            costs = self.matrices(np.asarray(self.cost.matrix), part)
            found = self.pairs[part], self.masses[part], self.duals[part]
            solved = solve_small(costs, self.a[part], self.b[part], self.rounding, *found)
        for k, done in enumerate(solved, part.start):
            if not done:
                self.solve(k, self.by_simplex)

    def matrices(self, matrix: Host, part: slice) -> Host:
        if matrix.flags.c_contiguous:
            return matrix.reshape(-1, *matrix.shape[-2:])[part]
        return matrix[None][np.unravel_index(np.arange(part.start, part.stop), (1, *self.shape))]

    def solve(self, k: int, method: Callable[[Problem], Vertex]) -> None:
        if math.isnan(self.a[k, 0]):
            self.spoil(k)
            return
        index = tuple(map(int, np.unravel_index(k, self.shape)))
        problem = Problem.between(tree_map(lambda x: x[index], self.cost), self.a[k], self.b[k])
        try:
            with np.errstate(all="ignore"):  # Another thread has the default settings.
                vertex = method(problem)
        except InfeasibleError:
            if self.traced:
                self.spoil(k)
                return
            place = f" This is problem {list(index)} of the batch." if index else ""
            raise InfeasibleError(NO_PLAN + place) from None
        self.pairs[k, 0], self.pairs[k, 1], self.masses[k] = vertex[:3]
        np.concatenate(vertex[3:], out=self.duals[k])

    def spoil(self, k: int) -> None:
        """Give a problem a NaN in every row and column."""
        entries = np.arange(self.masses.shape[1])
        self.pairs[k] = entries % self.a.shape[1], entries % self.b.shape[1]
        self.masses[k] = self.duals[k] = math.nan

    def by_simplex(self, problem: Problem) -> Vertex:
        from .simplex import solve_simplex

        def read_rows(lo: int, hi: int) -> Floats:
            return np.asarray(row_range(problem.cost, lo, hi))

        a, b = np.asarray(problem.a), np.asarray(problem.b)
        if isinstance(problem.cost, Listed):
            return solve_listed(problem.cost, a, b, self.rounding, lp=False)
        if is_spatial(problem.cost):
            return solve_spatial(problem.cost, a, b, self.rounding)
        guess = guess_duals(problem) if self.guess is None else self.guess
        return solve_simplex(read_rows, a, b, guess, self.rounding)

    def by_lp(self, problem: Problem) -> Vertex:
        from .lp import solve_lp

        a, b = np.asarray(problem.a), np.asarray(problem.b)
        if isinstance(problem.cost, Listed):
            return solve_listed(problem.cost, a, b, self.rounding, lp=True)
        return solve_lp(
            np.asarray(row_range(problem.cost, 0, len(a)), np.float64), a, b, self.rounding
        )
