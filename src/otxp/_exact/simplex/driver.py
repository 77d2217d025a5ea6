"""Drive the compiled loop: feed it the cost, and try again more carefully if it lost precision."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..._errors import NO_PLAN, InfeasibleError
from ..._kernels.numba_ import jit
from ..._kernels.threads import stop_if_interrupted
from ..vertex import Floats, Indices, Vertex
from .rounds import MAX_REACH, advance
from .state import COARSE, INFEASIBLE, OPTIMAL, allocate, begin, finish

RowReader = Callable[[int, int], Floats]

# Pairs read at once: a metric's temporaries stay in cache, and the allocator reuses their pages.
_BLOCK_PAIRS = 2**17
# With fewer rows, a streamed cost spends its time on reading the other side's points.
_FEWEST_ROWS = 8
# Brings the largest float far enough below MAX_REACH for sums along any path.
_SHRINK = 2.0**-100
# Each refinement resolves about 40 more bits, unless ties of large costs leave nothing to gain.
_MIN_GAIN = 2.0**16
# One refinement resolves costs this far below the duals to ten digits.
_REFINED_RATIO = 2.0**64

_begin, _advance, _finish = jit()(begin), jit()(advance), jit()(finish)


def solve_simplex(
    read_rows: RowReader,
    a: Floats,
    b: Floats,
    guess: Floats | None = None,
    rounding: float = 0.0,
) -> Vertex:
    """Minimise <P, C> over the plans P >= 0 with row sums a and column sums b.

    `read_rows(lo, hi)` returns C[lo:hi], the same each time. A `guess` at the duals g changes the
    time taken, and never the value. The share `rounding` of the mass may stay where it is, if only
    forbidden or far dearer pairs could move it.
    """
    centred = None
    if guess is not None and (np.abs(guess[b > 0]) < MAX_REACH).all():
        centred = guess - np.mean(guess[b > 0])
    run = partial(_run, a=_plain(a), b=_plain(b), rounding=rounding)
    return _solve(run, read_rows, a, b, centred)


def solve_small(
    costs: Floats, a: Floats, b: Floats, rounding: float
) -> tuple[Vertex, NDArray[np.bool_]]:
    """Try the problems (costs[k], a[k], b[k]) once each, without returning to Python in between.

    Also return which are solved. The few others need `solve_simplex`.
    """
    count, n, m = costs.shape
    pairs, solved = np.zeros((count, 2, n + m - 1), np.int64), np.zeros(count, np.bool_)
    masses, duals = np.zeros((count, n + m - 1)), np.zeros((count, n + m))
    _run_many(_plain(costs), _plain(a), _plain(b), rounding, pairs, masses, duals, solved)
    return _as_vertex(pairs, masses, duals, n), solved


def _solve(
    run: Callable[..., tuple[int, Vertex]],
    read_rows: RowReader,
    a: Floats,
    b: Floats,
    guess: Floats | None,
) -> Vertex:
    """Try ever safer runs until one ends well."""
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

    vertex = _solve(run, lambda lo, hi: _plain(read_rows(lo, hi)) * _SHRINK, a, b, None)
    largest = np.finfo(np.float64).max * _SHRINK
    f, g = (np.clip(dual, -largest, largest) / _SHRINK for dual in (vertex.f, vertex.g))
    return vertex._replace(f=f, g=g)


def _run(
    read_rows: RowReader,
    a: Floats,
    b: Floats,
    g: Floats,
    bold: bool,
    rounding: float,
) -> tuple[int, Vertex]:
    """Run the simplex to its end, reading the rows that it asks for."""
    n, m = len(a), len(b)
    step = max(_FEWEST_ROWS, _BLOCK_PAIRS // m)
    state = allocate(n, m)
    _begin(state, a, b, np.array(g, np.float64), bold, rounding)
    phase = row = lo = hi = 0
    while phase < OPTIMAL:
        stop_if_interrupted()
        if not lo <= row < hi:
            lo, hi = row, min(row + step, n)
            block = _plain(read_rows(lo, hi))
        phase, row = _advance(state, block, lo)
    pairs, masses, duals = np.zeros((2, n + m - 1), np.int64), np.zeros(n + m - 1), np.zeros(n + m)
    return _finish(state, a, b, pairs, masses, duals), _as_vertex(pairs, masses, duals, n)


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
        begin(state, a[k], b[k], zeros, bold, rounding)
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
    n, step = len(vertex.f), max(_FEWEST_ROWS, _BLOCK_PAIRS // len(vertex.g))
    finest = np.inf
    for lo in range(0, n, step):
        here = (vertex.masses > 0) & (lo <= vertex.rows) & (vertex.rows < lo + step)
        block = _plain(read_rows(lo, min(lo + step, n)))
        costs = block[vertex.rows[here] - lo, vertex.columns[here]]
        finest = float(np.abs(costs[costs != 0]).min(initial=finest))
    return finest


def _reduced_rows(
    read_rows: RowReader, levels: list[tuple[Floats, Floats]], lo: int, hi: int
) -> Floats:
    """Return rows of C minus f + g for every level, with Knuth's two-sum keeping the low bits."""
    cost = _plain(read_rows(lo, hi))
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


def _as_vertex(pairs: Indices, masses: Floats, duals: Floats, n: int) -> Vertex:
    return Vertex(pairs[..., 0, :], pairs[..., 1, :], masses, duals[..., :n], duals[..., n:])
