"""Exact transport by a network simplex that pivots on few arcs and prices all of them.

This file drives the compiled loop of `simplex_rounds`: it feeds it the cost, tries again more
carefully when a run lost precision, and spreads batches over threads.
"""

import os
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from threading import Event

import numpy as np
from numpy.typing import NDArray

from otxp._errors import InfeasibleError
from otxp._exact.jit import jit
from otxp._exact.simplex_rounds import MAX_REACH, advance
from otxp._exact.simplex_state import COARSE, INFEASIBLE, OPTIMAL, begin, finish
from otxp._exact.vertex import NO_PLAN, Floats, Indices, Vertex

RowReader = Callable[[int, int], Floats]

# Pairs read at once: 4 MB stays in cache between being computed and being priced.
_BLOCK_PAIRS = 2**19
# Pairs that a thread solves without returning to Python: some tens of milliseconds.
_TASK_PAIRS = 2**17
# Less than this takes no longer than starting a thread.
_MIN_TASK_PAIRS = 2**14
# What a problem costs before its first pair, in pairs.
_PROBLEM_OVERHEAD = 64
# Brings the largest float far enough below MAX_REACH for sums along any path.
_SHRINK = 2.0**-100
# Each refinement resolves about 40 more bits, unless ties of large costs leave nothing to gain.
_MIN_GAIN = 2.0**16
# One refinement resolves costs this far below the duals to ten digits.
_REFINED_RATIO = 2.0**64


def solve_simplex(
    read_rows: RowReader,
    a: Floats,
    b: Floats,
    start: tuple[Floats, Floats] | None = None,
) -> Vertex:
    """Minimise <P, C> over the plans P >= 0 with row sums a and column sums b.

    `read_rows(lo, hi)` returns C[lo:hi], the same each time. `start` is a guess at the duals
    (f, g). It changes the time taken, and never the value.
    """
    guess = None
    if start is not None and (np.abs(start[1][b > 0]) < MAX_REACH).all():
        guess = start[1] - np.mean(start[1][b > 0], dtype=np.float64)
    return _solve(read_rows, a, b, guess, Event())


def solve_simplex_batch(costs: Floats, a: Floats, b: Floats) -> Vertex:
    """Solve the problems (costs[k], a[k], b[k]) across threads; every field has a leading k."""
    count, n, m = costs.shape
    pairs = np.zeros((count, 2, n + m - 1), np.int64)
    masses, duals = np.zeros((count, n + m - 1)), np.zeros((count, n + m))
    vertices = _as_vertex(pairs, masses, duals, n)
    threads = _usable_cores()
    work = n * m + _PROBLEM_OVERHEAD
    step = max(1, min(_TASK_PAIRS, max(count * work // (4 * threads), _MIN_TASK_PAIRS)) // work)
    cancelled = Event()

    def solve_from(first: int) -> None:
        part = slice(first, first + step)
        solved = np.zeros(len(costs[part]), np.bool_)
        if n * m <= _TASK_PAIRS:
            inputs = _plain(costs[part]), _plain(a[part]), _plain(b[part])
            _run_many(*inputs, pairs[part], masses[part], duals[part], solved)
        for k in first + np.flatnonzero(~solved):
            vertex = _solve(partial(_slice_rows, costs[k]), a[k], b[k], None, cancelled)
            for field, value in zip(vertices, vertex, strict=True):
                field[k] = value

    if count <= step:
        solve_from(0)
        return vertices
    # A pool for each call leaves no threads behind, which keeps fork safe.
    with ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(solve_from, range(0, count, step)))
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
    return vertices


def _solve(
    read_rows: RowReader, a: Floats, b: Floats, guess: Floats | None, cancelled: Event
) -> Vertex:
    """Try ever safer runs until one ends well."""
    run = partial(_run, a=_plain(a), b=_plain(b), cancelled=cancelled)
    zeros = np.zeros(len(b))
    attempts = [(zeros, True), (zeros, False)]
    for g, bold in attempts if guess is None else [(guess, True), *attempts]:
        outcome, vertex = run(read_rows, g=g, bold=bold)
        if outcome == INFEASIBLE:
            raise InfeasibleError(NO_PLAN)
        if outcome == OPTIMAL:
            return vertex
        if outcome == COARSE:
            return _refine(read_rows, a, b, vertex, lambda rows: run(rows, g=zeros, bold=False)[1])

    vertex = _solve(lambda lo, hi: read_rows(lo, hi) * _SHRINK, a, b, None, cancelled)
    largest = np.finfo(np.float64).max * _SHRINK
    f, g = (np.clip(dual, -largest, largest) / _SHRINK for dual in (vertex.f, vertex.g))
    return vertex._replace(f=f, g=g)


def _run(
    read_rows: RowReader, a: Floats, b: Floats, g: Floats, bold: bool, cancelled: Event
) -> tuple[int, Vertex]:
    """Run the simplex to its end, reading the rows that it asks for."""
    n, m = len(a), len(b)
    step = max(1, _BLOCK_PAIRS // m)
    state = begin(a, b, np.array(g, np.float64), bold)
    phase = row = lo = hi = 0
    while phase < OPTIMAL:
        if cancelled.is_set():
            raise CancelledError
        if not lo <= row < hi:
            lo, hi = row, min(row + step, n)
            block = _plain(read_rows(lo, hi))
        phase, row = advance(state, block, lo)
    pairs, masses, duals = np.zeros((2, n + m - 1), np.int64), np.zeros(n + m - 1), np.zeros(n + m)
    return finish(state, a, b, pairs, masses, duals), _as_vertex(pairs, masses, duals, n)


@jit
def _run_many(
    costs: Floats,
    a: Floats,
    b: Floats,
    pairs: Indices,
    masses: Floats,
    duals: Floats,
    solved: NDArray[np.bool_],
) -> None:
    """Give each problem one bold run, and mark those that need no more."""
    zeros = np.zeros(b.shape[1])
    # Numba would compile the callees anew for literal arguments.
    bold, first_row = bool(np.bool_(True)), int(np.int64(0))
    for k in range(len(costs)):
        state = begin(a[k], b[k], zeros, bold)
        while advance(state, costs[k], first_row)[0] < OPTIMAL:
            pass
        solved[k] = finish(state, a[k], b[k], pairs[k], masses[k], duals[k]) == OPTIMAL


def _refine(
    read_rows: RowReader, a: Floats, b: Floats, vertex: Vertex, solve: Callable[[RowReader], Vertex]
) -> Vertex:
    """Make the plan optimal also in costs far below the rounding of its duals.

    Subtracting duals from the cost leaves the optimal plans as they are and cancels the large
    scale, so a solve of what remains sees the next. The duals of `vertex` stay right to rounding.
    """
    levels: list[tuple[Floats, Floats]] = []
    finer, previous = vertex, np.inf
    while True:
        f, g = np.where(a > 0, finer.f, 0.0), np.where(b > 0, finer.g, 0.0)
        reach = max(np.abs(f).max(), np.abs(g).max())
        if not 0 < reach < previous / _MIN_GAIN:
            break
        # On a common grid, f + g is exact.
        grid = 4 * np.spacing(reach)
        levels.append((np.rint(f / grid) * grid, np.rint(g / grid) * grid))
        finer, previous = solve(partial(_reduced_rows, read_rows, levels)), reach
        if reach < _finest_cost(read_rows, finer) * _REFINED_RATIO:
            break
    return finer._replace(f=vertex.f, g=vertex.g)


def _finest_cost(read_rows: RowReader, vertex: Vertex) -> float:
    """Return the smallest magnitude of a nonzero cost that carries mass."""
    n, step = len(vertex.f), max(1, _BLOCK_PAIRS // len(vertex.g))
    finest = np.inf
    for lo in range(0, n, step):
        here = (vertex.masses > 0) & (lo <= vertex.rows) & (vertex.rows < lo + step)
        costs = read_rows(lo, min(lo + step, n))[vertex.rows[here] - lo, vertex.columns[here]]
        finest = np.abs(costs[costs != 0]).min(initial=finest)
    return finest


def _reduced_rows(
    read_rows: RowReader, levels: list[tuple[Floats, Floats]], lo: int, hi: int
) -> Floats:
    """Return rows of C minus f + g for every level, with Knuth's two-sum keeping the low bits."""
    cost = read_rows(lo, hi)
    forbidden = np.isinf(cost)
    total, error = np.where(forbidden, 0.0, cost), np.zeros(cost.shape)
    for f, g in levels:
        term = -(f[lo:hi, None] + g)
        rounded = total + term
        absorbed = rounded - total
        error += (total - (rounded - absorbed)) + (term - absorbed)
        total = rounded
    return np.where(forbidden, np.inf, total + error)


def _plain(array: Floats) -> Floats:
    """Return a contiguous read-only float64 array, the one type that the loops compile for."""
    view = np.require(array, np.float64, ("C", "A", "E")).view()
    view.flags.writeable = False
    return view


def _slice_rows(cost: Floats, lo: int, hi: int) -> Floats:
    return cost[lo:hi]


def _as_vertex(pairs: Indices, masses: Floats, duals: Floats, n: int) -> Vertex:
    return Vertex(pairs[..., 0, :], pairs[..., 1, :], masses, duals[..., :n], duals[..., n:])


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
