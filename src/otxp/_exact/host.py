"""Solve a batch of checked problems in NumPy: choose the route, and share the work over threads."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from .._arrays import Array, library, replace, tree_map
from .._core.cost import Arrays
from .._core.problem import Problem
from .._costs.dense import Dense
from .._errors import NO_PLAN, InfeasibleError
from .._kernels.threads import map_over_threads, usable_threads
from .start import guess_duals
from .vertex import Floats, Indices, Vertex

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
    return FLOAT32_ROUNDING if max(ulps) > np.finfo(np.float64).eps else 0.0


def blank_vertex(a: Array, b: Array) -> Arrays:
    """The shapes and dtypes of the fields of a `Vertex` on the device."""
    lib = library(a)
    masses = lib.full((*a.shape[:-1], a.shape[-1] + b.shape[-1] - 1), 0.0, a)
    index = lib.xp.zeros_like(masses, dtype=lib.arange(0, a).dtype)
    return index, index, masses, a, b


def solve_on_host(problem: Problem, *, lp: bool, rounding: float, traced: bool) -> Arrays:
    """The fields of each problem's `Vertex`. While tracing, one that has no answer gets NaN."""
    if isinstance(problem.cost, Dense):  # Faults are mended once, not at every read.
        problem = replace(problem, cost=Dense(problem.cost.matrix))
    batch = _Batch(problem, rounding, traced)
    sound = np.flatnonzero(~np.isnan(batch.a[:, 0]))
    if lp:
        for k in sound.tolist():
            batch.solve(k, batch.by_lp)
    else:
        batch.solve_across_threads(sound)
    return tuple(x.reshape(*batch.shape, x.shape[-1]) for x in batch.found)


class _Batch:
    """Problems by their flat index. The cost keeps its axes: flattening would copy a broadcast."""

    def __init__(self, problem: Problem, rounding: float, traced: bool) -> None:
        self.cost, self.rounding, self.traced = problem.cost, rounding, traced
        self.shape, (n, m) = problem.a.shape[:-1], problem.cost.shape
        a, b = (np.asarray(x, np.float64).reshape(-1, x.shape[-1]) for x in (problem.a, problem.b))
        self.a, self.b = a, b * (a.sum(axis=1) / b.sum(axis=1))[:, None]
        # Until it is solved, a problem has a NaN in every row and column.
        entries = np.tile(np.arange(n + m - 1, dtype=np.int64), (len(a), 1))
        masses, f, g = (np.full(x.shape, math.nan) for x in (entries, a, b))
        self.found = Vertex(entries % n, entries % m, masses, f, g)

    def solve_across_threads(self, problems: Indices) -> None:
        threads, work = usable_threads(), math.prod(self.cost.shape) + PROBLEM_OVERHEAD
        share = len(problems) * work // (TASKS_PER_THREAD * threads)
        step = max(1, min(max(share, MIN_TASK_PAIRS), TASK_PAIRS) // work)
        tasks = [problems[first : first + step] for first in range(0, len(problems), step)]
        map_over_threads(self.solve_task, tasks)

    def solve_task(self, problems: Indices) -> None:
        from .simplex import solve_small

        if isinstance(self.cost, Dense) and math.prod(self.cost.shape) <= TASK_PAIRS:
            costs = np.asarray(self.cost.matrix)[None][np.unravel_index(problems, (1, *self.shape))]
            vertices, solved = solve_small(costs, self.a[problems], self.b[problems], self.rounding)
            for field, values in zip(self.found, vertices, strict=True):
                field[problems[solved]] = values[solved]
            problems = problems[~solved]
        for k in problems.tolist():
            self.solve(k, self.by_simplex)

    def solve(self, k: int, method: Callable[[Problem], Vertex]) -> None:
        index = tuple(map(int, np.unravel_index(k, self.shape)))
        problem = Problem.between(tree_map(lambda x: x[index], self.cost), self.a[k], self.b[k])
        try:
            with np.errstate(all="ignore"):  # Another thread has the default settings.
                vertex = method(problem)
        except InfeasibleError:
            if self.traced:
                return
            place = f" This is problem {list(index)} of the batch." if index else ""
            raise InfeasibleError(NO_PLAN + place) from None
        for field, values in zip(self.found, vertex, strict=True):
            field[k] = values

    def by_simplex(self, problem: Problem) -> Vertex:
        from .simplex import solve_simplex

        def read_rows(lo: int, hi: int) -> Floats:
            return np.asarray(problem.cost.block(lo, hi))

        a, b = np.asarray(problem.a), np.asarray(problem.b)
        return solve_simplex(read_rows, a, b, guess_duals(problem), self.rounding)

    def by_lp(self, problem: Problem) -> Vertex:
        from .lp import solve_lp

        a, b = np.asarray(problem.a), np.asarray(problem.b)
        return solve_lp(np.asarray(problem.cost.block(0, len(a)), np.float64), a, b, self.rounding)
