"""Drive the compiled loop from Python, and solve again where a run has lost precision.

`run` is the one driver. It takes a `Batch` through the loop and serves whatever the loop asks for.
`solve_small` gives it many matrices at once. `solve_simplex` gives it one problem with any kind of
`Costs`, and repeats that more carefully, or with `refine`, until the answer is precise.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ..._compiled.threads import stop_if_interrupted
from ..._errors import NO_PLAN, InfeasibleError
from ..vertex import SHRINK, Floats, Indices, Vertex, is_tall, real_share, weighted_median
from .pricing import NO_BLOCK, Block, Costs, lanes_for, plain
from .remainders import judge_remainders
from .rounds import BUDGET, FINISHED, NEEDS_COSTS, NEEDS_JUDGING, NEEDS_TALL_PIVOTS, advance
from .state import (
    COARSE,
    INFEASIBLE,
    LARGEST_DUAL,
    OPTIMAL,
    OVERFLOW,
    PIVOTED,
    Batch,
    Memory,
    Settings,
    arc_capacity,
)
from .tree import Hubs, improve_tall

# A refinement resolves about 40 more bits. If it gains fewer than 16, ties of large costs have
# left nothing to gain.
_LEAST_GAIN = 2.0**16
# One refinement resolves costs this far below the duals to ten digits.
_REFINED_RATIO = 2.0**64

# A function that takes the first steps of a run, and leaves a valid tree for the loop to finish.
FirstSteps: TypeAlias = Callable[[Memory, Batch], None]


def blank_batch(shapes: Indices, weights: Floats) -> Batch:
    """A batch with a guess of 0. ``shapes`` holds n, m and the number of lanes for each problem."""
    count = len(shapes) // 3
    entries = len(weights) - count
    return Batch(
        shapes=shapes,
        weights=weights,
        duals=np.zeros(len(weights)),
        rows=np.zeros(entries, np.int64),
        columns=np.zeros(entries, np.int64),
        masses=np.zeros(entries),
        outcomes=np.empty(count, np.int64),
    )


def run(
    batch: Batch, costs: Costs | Floats, sizes: tuple[int, int], rounding: float,
    wide_start: bool = True, first_steps: FirstSteps | None = None, near: bool = False,
) -> None:  # fmt: skip
    """Give each problem of the batch one run of the simplex, and write its answer into the batch.

    ``costs`` is the `Costs` of a single problem, or else all the matrices end to end. ``sizes``
    are the largest n + m + 1 and n x lanes in the batch.
    """
    if isinstance(costs, Costs):
        block, few_lanes, tall = NO_BLOCK, costs.few_lanes, is_tall(*costs.shape)
    else:
        block, few_lanes, tall = Block(plain(costs).reshape(-1), 0), False, False
    settings = Settings(float(rounding), real_share(rounding), wide_start, few_lanes, tall, near)
    memory, hubs = Memory.allocate(settings, *sizes), None
    if first_steps is not None and wide_start:
        first_steps(memory, batch)
    while (request := advance(memory, batch, block)) != FINISHED:
        stop_if_interrupted()
        if request == NEEDS_COSTS:
            assert isinstance(costs, Costs)
            block = costs.continue_sweep(memory)
        elif request == NEEDS_TALL_PIVOTS:
            assert isinstance(costs, Costs)
            hubs = hubs or Hubs.allocate(*costs.shape, arc_capacity(*sizes))
            if improve_tall(memory, hubs, BUDGET):
                memory.progress.phase = PIVOTED
        elif request == NEEDS_JUDGING:
            memory.progress.phase = judge_remainders(memory)


def solve_small(
    costs: Floats, a: Floats, b: Floats, guesses: list[Floats | None], rounding: float
) -> tuple[Vertex, list[int]]:
    """Try each of the problems (costs[k], a[k], b[k]) once, without Python's overhead in between.

    The ``guesses`` at g, if any, come from auctions. Return the vertices, and the few k that need
    `solve_simplex` or have NaN weights.
    """
    count, n, m = costs.shape
    lanes = lanes_for(n, m)
    shapes = np.array([n, m, lanes] * count, np.int64)
    batch = blank_batch(shapes, np.concatenate([a, b], axis=1).reshape(-1))
    entries, duals = (count, n + m - 1), batch.duals.reshape(count, n + m)
    for k, guess in enumerate(guesses):
        if guess is not None:
            duals[k, n:] = guess
    run(batch, costs, (n + m + 1, n * lanes), rounding, near=bool(guesses))
    rows, columns = batch.rows.reshape(entries), batch.columns.reshape(entries)
    vertices = Vertex(rows, columns, batch.masses.reshape(entries), duals[:, :n], duals[:, n:])
    return vertices, [k for k, outcome in enumerate(batch.outcomes.tolist()) if outcome != OPTIMAL]


def solve_simplex(
    costs: Costs, a: Floats, b: Floats, guess: Floats | None = None, rounding: float = 0.0,
    *, first_steps: FirstSteps | None = None, precise: bool = True,
) -> Vertex:  # fmt: skip
    """Minimise <P, C> over the plans P >= 0 with row sums a and column sums b.

    A ``guess`` at the duals g changes the time taken, and never the value. The share ``rounding``
    of the mass may stay where it is, if only forbidden or far more expensive pairs could move it.
    A vertex that only serves as a guess need not be ``precise`` in its last digits.
    """
    # From the fastest start to the safest.
    starts: list[tuple[Floats | float, bool]] = [(0.0, True), (0.0, False)]
    if guess is not None and (np.abs(guess[b > 0]) < LARGEST_DUAL).all():
        starts.insert(0, (guess - np.mean(guess[b > 0]), True))
    for g, wide_start in starts:
        outcome, vertex = _attempt(costs, a, b, g, rounding, wide_start, first_steps)
        if outcome == INFEASIBLE:
            raise InfeasibleError(NO_PLAN)
        if outcome == OPTIMAL or (outcome != OVERFLOW and not precise):
            return vertex
        if outcome == COARSE:
            return sharpen(costs, a, b, vertex, rounding)
    # Even the safest run has overflowed.
    shrunk = costs.changed(lambda values, *_: values * SHRINK)
    return solve_simplex(shrunk, a, b, None, rounding).unshrunk()


def _attempt(
    costs: Costs, a: Floats, b: Floats, g: Floats | float, rounding: float, wide_start: bool,
    first_steps: FirstSteps | None = None,
) -> tuple[int, Vertex]:  # fmt: skip
    """The outcome and the vertex of one run, from the guess ``g``."""
    (n, m), lanes = costs.shape, costs.lanes
    batch = blank_batch(np.array([n, m, lanes]), np.concatenate([a, b], dtype=np.float64))
    batch.duals[n:] = g
    run(batch, costs, (n + m + 1, n * lanes), rounding, wide_start, first_steps)
    vertex = Vertex(batch.rows, batch.columns, batch.masses, batch.duals[:n], batch.duals[n:])
    return batch.outcomes[0], vertex


def sharpen(costs: Costs, a: Floats, b: Floats, vertex: Vertex, rounding: float = 0.0) -> Vertex:
    """`refine` by the safest kind of run."""
    return refine(costs, a, b, vertex, lambda rest: _attempt(rest, a, b, 0.0, rounding, False)[1])


def refine(
    costs: Costs, a: Floats, b: Floats, vertex: Vertex, solve: Callable[[Costs], Vertex]
) -> Vertex:
    """Make a vertex optimal in the smallest costs too, and each dual right to its own size.

    This is iterative refinement. Subtracting duals from the cost leaves the optimal plans as they
    are and cancels the largest scale, so a ``solve`` of the reduced costs sees the next one. The
    duals of all these levels add up to those of the cost.
    """
    levels: list[tuple[Floats, Floats]] = []
    previous = np.inf
    while True:
        f, g = np.where(a > 0, vertex.f, 0.0), np.where(b > 0, vertex.g, 0.0)
        largest = max(np.abs(f).max(), np.abs(g).max())
        if not 0 < largest < previous / _LEAST_GAIN:
            break
        # On a common grid f + g is exact, and so is a shift that brings the heavy duals near 0.
        grid = 4 * np.spacing(largest)
        f, g = np.rint(f / grid) * grid, np.rint(g / grid) * grid
        centre = weighted_median(g, b)
        levels.append((f + centre, g - centre))
        vertex, previous = solve(costs.minus(tuple(levels))), largest
        if largest < _smallest_cost_used(costs, vertex) * _REFINED_RATIO:
            break

    g = vertex.g - weighted_median(vertex.g, b)
    for _, coarse in reversed(levels):
        # Round down. If a light column's large dual were rounded up, the c-transform below would
        # lower the duals of heavy rows, and with them the dual value.
        total = coarse + g
        g = np.where(total - coarse > g, np.nextafter(total, -np.inf), total)

    # A point without weight takes the feasible dual nearest to 0.
    with np.errstate(over="ignore", invalid="ignore"):
        f = costs.minima(np.where(b > 0, g, -np.inf), side=0)
        f = np.where(a > 0, f, np.fmin(f, 0.0))
        if not b.all():
            g = np.where(b > 0, g, np.fmin(costs.minima(f, side=1), 0.0))
    return vertex._replace(f=f, g=g)


def _smallest_cost_used(costs: Costs, vertex: Vertex) -> float:
    """The smallest magnitude of a nonzero cost that carries mass.

    It is 0 if a cost of 0 carries mass and some cost is negative, since that could be better
    however small it is.
    """
    used = costs.at(vertex.rows[vertex.masses > 0], vertex.columns[vertex.masses > 0])
    if (used == 0).any() and (costs.minima(np.zeros(costs.shape[1]), side=0) < 0).any():
        return 0.0
    return float(np.abs(used[used != 0]).min(initial=np.inf))
