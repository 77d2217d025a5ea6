"""Drive the compiled loop: feed it the cost, and try again more carefully if it lost precision."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..._compiled.numba_ import jit
from ..._compiled.threads import stop_if_interrupted
from ..._errors import NO_PLAN, InfeasibleError
from ..vertex import SHRINK, Floats, Indices, Vertex, is_thin
from .readout import finish
from .refine import refine
from .rounds import BUDGET, MAX_REACH, advance
from .rows import Costs, RowReader, Rows, plain
from .state import COARSE, INFEASIBLE, OPTIMAL, PIVOTING, allocate, allocate_lanes, begin
from .thin import hubs_for, improve_thin

_begin, _advance, _finish = jit()(begin), jit()(advance), jit()(finish)


def solve_simplex(
    cost: RowReader | Costs,
    a: Floats,
    b: Floats,
    guess: Floats | None = None,
    rounding: float = 0.0,
) -> Vertex:
    """Minimise <P, C> over the plans P >= 0 with row sums a and column sums b.

    A function `cost(lo, hi)` returns C[lo:hi], the same each time. A `guess` at the duals g changes
    the time taken, and never the value. The share `rounding` of the mass may stay where it is, if
    only forbidden or far dearer pairs could move it.
    """
    centred = None
    if guess is not None and (np.abs(guess[b > 0]) < MAX_REACH).all():
        centred = guess - np.mean(guess[b > 0])
    run = partial(_run, a=plain(a), b=plain(b), rounding=rounding)
    costs = cost if isinstance(cost, Costs) else Rows(cost, (len(a), len(b)))
    return _solve(run, costs, a, b, centred)


def solve_small(
    costs: Floats,
    a: Floats,
    b: Floats,
    rounding: float,
    pairs: Indices,
    masses: Floats,
    duals: Floats,
) -> list[bool]:
    """Try the problems (costs[k], a[k], b[k]) once each, without returning to Python in between.

    Their vertices go into zeroed arrays: rows above columns in `pairs[k]`, and f before g in
    `duals[k]`. Return which are solved. The few others need `solve_simplex`, or have NaN weights.
    """
    solved = np.zeros(len(costs), np.bool_)
    _run_many(plain(costs), plain(a), plain(b), rounding, pairs, masses, duals, solved)
    return solved.tolist()


def _solve(
    run: Callable[..., tuple[int, Vertex]],
    costs: Costs,
    a: Floats,
    b: Floats,
    guess: Floats | None,
) -> Vertex:
    """Try ever safer runs until one ends well."""
    zeros = np.zeros(len(b))
    attempts = [(zeros, True), (zeros, False)]
    for g, bold in attempts if guess is None else [(guess, True), *attempts]:
        outcome, vertex = run(costs, g=g, bold=bold)
        if outcome == INFEASIBLE:
            raise InfeasibleError(NO_PLAN)
        if outcome == OPTIMAL:
            return vertex
        if outcome == COARSE:
            return refine(costs, a, b, vertex, lambda rest: run(rest, g=zeros, bold=False)[1])

    return _solve(run, costs.changed(lambda cost, *_: cost * SHRINK), a, b, None).unshrunk()


def _run(
    costs: Costs,
    a: Floats,
    b: Floats,
    g: Floats,
    bold: bool,
    rounding: float,
) -> tuple[int, Vertex]:
    """Run the simplex to its end, reading the rows that it asks for."""
    n, m = len(a), len(b)
    state = allocate_lanes(n, m, costs.lanes)
    _begin(state, a, b, np.array(g, np.float64), bold, rounding)
    state.progress["frugal"] = costs.frugal
    hubs = hubs_for(n, m, len(state.arcs.cost)) if is_thin(n, m) else None
    phase = 0
    while phase < OPTIMAL:
        stop_if_interrupted()
        phase, _ = _advance(state, *costs.feed(state), hubs is not None)
        if hubs is not None and phase == PIVOTING:
            count, grid = state.progress[["arc_count", "grid"]].item()
            while not improve_thin(state.tree, hubs, n, state.arcs, count, grid, BUDGET):
                stop_if_interrupted()
    pairs, masses, duals = np.zeros((2, n + m - 1), np.int64), np.zeros(n + m - 1), np.zeros(n + m)
    outcome = _finish(state, a, b, pairs, masses, duals)
    return outcome, Vertex(pairs[0], pairs[1], masses, duals[:n], duals[n:])


@jit()
def _run_many(
    costs: Floats,
    a: Floats,
    b: Floats,
    rounding: float,
    pairs: Indices,
    masses: Floats,
    duals: Floats,
    solved: NDArray[np.bool_],
) -> None:
    """Give each problem one bold run, and mark those that need no more."""
    state, zeros = allocate(a.shape[1], b.shape[1]), np.zeros(b.shape[1])
    # Numba would compile the callees anew for literal arguments.
    bold, first_row = bool(np.bool_(True)), int(np.int64(0))
    for k in range(len(costs)):
        if np.isnan(a[k, 0]):
            continue
        begin(state, a[k], b[k], zeros, bold, rounding)
        while advance(state, costs[k], first_row, not bold)[0] < OPTIMAL:
            pass
        solved[k] = finish(state, a[k], b[k], pairs[k], masses[k], duals[k]) == OPTIMAL
