"""The compiled loop of the simplex: sweep over the cost, pivot on the best pairs, and repeat.

The costs of the root's arcs confine the duals to a box, f <= f0 and g <= g0 + width, where (f0, g0)
is feasible. The box widens as long as real mass still takes those arcs. So no dual is much larger
than the problem demands, a huge cost enters the tree only if mass must cross it, and the rounding
errors of the masses stay at the root.

A run with a wide start begins with a generous box, which saves most of the sweeps, and narrows it
once all mass is placed. Any other run begins with the width 0, and widens the box only when a sweep
proves that it must.

`advance` is a state machine, whose phases are listed in `state.py`. It returns to the driver when
it needs more of the cost, when it has worked for a while, and for the rarer phases. Their code is
thus compiled only for the inputs that need it.

Numba optimises a function once more for each level of calls above it. To keep the first call short,
`advance` calls each phase directly, and the phases call little else.
"""

import math

import numpy as np

from ..._compiled.numba_ import offset, pointers, scalar_helper, scalar_jit
from ..vertex import Floats
from .pricing import Block, choose_arcs, price_row, typical_excess
from .readout import correct_flows, judge_precision, write_duals, write_plan
from .state import (
    CHOOSING,
    CROSSING,
    GRID_STEPS,
    GUESSING,
    INFEASIBLE,
    JUDGING,
    LARGEST_DUAL,
    OPTIMAL,
    OVERFLOW,
    PIVOTED,
    PIVOTING,
    PRICING,
    RESCUING,
    SETTING_ROOT_COSTS,
    SLACK,
    SMALLEST_GRID,
    STARTING,
    Batch,
    Memory,
    State,
    unpack,
)
from .tree import improve, set_potentials

# Why `advance` has returned.
FINISHED, PAUSED, NEEDS_COSTS, NEEDS_TALL_PIVOTS, NEEDS_JUDGING = range(5)

# Visits to nodes and arcs between two returns to Python, which then acts on Ctrl-C: about 50 ms.
BUDGET = 2**24
# The box widens by this factor, which is also about how far it can overshoot.
GROWTH = 4.0
# The total mass is about 2**61 units: finer than a float64, and two flows add up without overflow.
_MASS_BITS = 61
# A wide box starts at this many typical reduced costs. Narrower ones took up to twice the sweeps.
_WIDE_START = 64.0
# How often a wide box may widen without proof. Clusters that lie far apart need a few such steps.
_WIDENINGS = 3
# A sweep with few lanes keeps only near neighbours, whose reduced costs suggest a far narrower box.
_WIDENINGS_WITH_FEW_LANES = 8
# Arcs up to this many typical reduced costs are kept. The rest seldom enter, and slow the search.
_ARC_LIMIT = 2.0
# The same for a small problem with the duals of an auction. That halves the time of its pivots.
_NEAR_ARC_LIMIT = 0.2
# A violation below this share of the value is a quarter of what the proof of that value may lack.
_TIED = 2.0**-44


@scalar_jit
def advance(memory: Memory, given_batch: Batch, block: Block) -> int:
    """Work on the problems of the batch, one after the other, and return why the work stopped."""
    state, batch, costs = unpack(memory), pointers(given_batch), pointers(block.costs)
    progress, tree, budget = state.progress, state.tree, BUDGET
    while progress.problem < len(given_batch.outcomes):
        phase, n, m, row = progress.phase, progress.n, progress.m, progress.row
        weights = offset(batch.weights, progress.first_node)
        duals = offset(batch.duals, progress.first_node)
        if budget <= 0:
            return PAUSED
        if phase == STARTING:
            shape = offset(batch.shapes, 3 * progress.problem)
            progress.n, progress.m, progress.lanes = shape[0], shape[1], shape[2]
            progress.phase = _start(state, weights, duals)
            budget = BUDGET  # A pause changes the pivots, so it must not depend on other problems.
        elif phase <= RESCUING and row < n:
            place = progress.first_cost + row * m - block.first
            if place < 0 or place >= len(block.costs):
                return NEEDS_COSTS
            price_row(state, row, offset(costs, place))
            progress.row, budget = row + 1, budget - m
        elif RESCUING <= phase <= JUDGING:
            return NEEDS_JUDGING
        elif phase == GUESSING:
            progress.phase = _after_guess(state)
        elif phase == CHOOSING:
            typical, limit = typical_excess(state), LARGEST_DUAL
            if state.settings.wide_start and not progress.arc_count:
                progress.width = _WIDE_START * typical
            if state.settings.near and progress.guessed:
                limit = min(limit, _NEAR_ARC_LIMIT * typical)
            elif progress.lanes < m and not state.settings.few_lanes:
                limit = min(limit, _ARC_LIMIT * typical)
            choose_arcs(state, limit)
            progress.phase = SETTING_ROOT_COSTS
        elif phase == SETTING_ROOT_COSTS:
            progress.phase = _set_box(state)
        elif phase == PIVOTING and state.settings.tall:
            return NEEDS_TALL_PIVOTS
        elif PIVOTING <= phase <= PIVOTED:
            set_potentials(tree, n, n + m, progress.grid)
            if phase == PIVOTED:
                progress.phase = _after_pivots(state)
            else:
                budget = improve(tree, progress, state.arcs, progress.arc_count, budget)
                progress.phase = PIVOTED if budget else PIVOTING
        elif phase < OPTIMAL:
            progress.phase = _after_sweep(state)
        else:
            if phase == OPTIMAL:
                write_duals(state, duals)
                correct_flows(state, weights)
                write_plan(state, weights, batch)
                phase = judge_precision(state, duals)
            batch.outcomes[progress.problem] = phase
            progress.problem += 1
            progress.first_node += n + m
            progress.first_cost += n * m
            progress.phase = STARTING
    return FINISHED


@scalar_helper
def _start(state: State, weights: Floats, guess: Floats) -> int:
    """Count the weights in whole units, and hang each node from the root with all its mass."""
    progress, supply, tree, sweep = state.progress, state.supply, state.tree, state.sweep
    n, root = progress.n, progress.n + progress.m
    total, heaviest = 0.0, 0
    for i in range(n):
        total += weights[i]
        heaviest = i if weights[i] > weights[heaviest] else heaviest
    if math.isnan(total):
        return INFEASIBLE

    # The unit is a power of two, so that sums of weights that agree exactly still do.
    _, exponent = math.frexp(total)
    unit, surplus, progress.guessed = exponent - _MASS_BITS, 0, 0
    for node in range(root):
        units = round(math.ldexp(weights[node], -unit))
        supply[node] = tree.flow[node] = units = 1 if not units and weights[node] > 0 else units
        surplus += units if node < n else -units
        tree.parent[node], tree.last[node], tree.size[node] = root, node, 1
        tree.after[node], tree.before[node + 1] = node + 1, node
        if node < n:
            sweep.f[node] = np.nan
        else:
            sweep.g[node - n] = guess[node] if units else -np.inf
            progress.guessed |= guess[node] != 0
            sweep.columns.value[node - n] = sweep.weightless_minimum[node - n] = np.inf
    tree.parent[root], tree.last[root], tree.size[root] = root, root - 1, root + 1
    tree.after[root], tree.before[0], tree.flow[root] = 0, root, 0
    # If a column were left short of mass, its dual would stay at the far edge of the box, and the
    # run would often end as LOOSE.
    if surplus < 0:
        supply[heaviest] = tree.flow[heaviest] = supply[heaviest] - surplus

    rounded = math.floor(state.settings.rounding * math.ldexp(total, -unit))
    progress.unit, progress.slack = unit, SLACK + rounded + root + abs(surplus)
    progress.row = progress.arc_count = progress.side = progress.penalties = 0
    progress.width = progress.penalty = 0.0
    return GUESSING


@scalar_helper
def _after_guess(state: State) -> int:
    """Anchor the box at the c-transforms that the first sweep has found."""
    progress, sweep, n = state.progress, state.sweep, state.progress.n
    for node in range(n + progress.m):
        dual = sweep.row_minimum[node] if node < n else sweep.columns.value[node - n]
        state.anchor[node] = dual = dual if state.supply[node] else 0.0
        if not abs(dual) < LARGEST_DUAL:
            return INFEASIBLE if dual == np.inf else OVERFLOW
        if node < n:
            sweep.f[node] = dual
    widenings = _WIDENINGS_WITH_FEW_LANES if state.settings.few_lanes else _WIDENINGS
    progress.widenings = widenings if state.settings.wide_start else -1
    return CHOOSING


@scalar_helper
def _set_box(state: State) -> int:
    """Set the costs of the root's arcs, and fit the grid to the duals that they allow."""
    progress, arcs, tree = state.progress, state.arcs, state.tree
    n, root, width, largest = progress.n, progress.n + progress.m, progress.width, 0.0
    for node in range(root):
        largest = max(largest, abs(state.anchor[node]) + width)
        arcs.tail[node] = node if node < n else root
        arcs.head[node] = root if node < n else node
        arcs.cost[node] = state.anchor[node] + (0.0 if node < n else width)
        if tree.parent[node] == root:
            tree.cost[node] = arcs.cost[node]
    _, exponent = math.frexp(largest)
    grid = math.ldexp(1 / GRID_STEPS, exponent)
    progress.grid = grid if largest > 0 and grid > 0 else SMALLEST_GRID
    progress.largest_dual = largest
    return PIVOTING if largest < LARGEST_DUAL else OVERFLOW


@scalar_helper
def _after_pivots(state: State) -> int:
    """Hand the tree's duals to the next sweep, or else narrow a box that has proved too wide."""
    progress, sweep, potential = state.progress, state.sweep, state.tree.potential
    n, used = progress.n, 0.0
    for node in range(n + progress.m):
        if node < n:
            sweep.f[node] = potential[node]
        else:
            sweep.g[node - n] = g = -potential[node] if state.supply[node] else -np.inf
            sweep.columns.value[node - n] = sweep.weightless_minimum[node - n] = np.inf
            used = max(used, g - state.anchor[node])
    # A narrower box has a finer grid, which spares many runs from ending as LOOSE. The box narrows
    # only once, so the run cannot cycle. A new grid breaks all ties anew, so it must gain a bit.
    is_wide = max(GROWTH * used, progress.largest_dual / 2) < progress.width
    if progress.widenings >= 0 and is_wide:
        progress.widenings, progress.width = -1, 2 * used
        return SETTING_ROOT_COSTS
    progress.row = 0
    return PRICING


@scalar_helper
def _after_sweep(state: State) -> int:
    """Decide from a sweep whether to pivot again, to widen the box, or to stop."""
    progress, sweep, tree, supply = state.progress, state.sweep, state.tree, state.supply
    n, root = progress.n, progress.n + progress.m
    least, unsent, needs_judging = np.inf, 0, False
    for node in range(root):
        if node < n and supply[node] and sweep.row_minimum[node] - sweep.f[node] < least:
            least = sweep.row_minimum[node] - sweep.f[node]
        if tree.parent[node] == root:
            flow = tree.flow[node]
            unsent += flow if node < n else 0
            needs_judging |= (flow > tree.size[node]) & (
                flow > state.settings.real_share * supply[node]
            )
    placed = unsent <= progress.slack

    if progress.phase == CROSSING:
        progress.width = GROWTH * (progress.width + max(least, progress.grid))
        return SETTING_ROOT_COSTS if least < np.inf else INFEASIBLE
    # The margin over the pivots' own threshold ensures that the violated pair does enter the tree.
    tolerance = 1.5 * progress.grid
    if state.settings.few_lanes and placed:
        # Each arc round a cycle adds a rounding, so pairs that tie seem to be violated. If most
        # pairs tie, a few lanes at a time would take hundreds of sweeps to go through them.
        value = squares = 0.0
        for node in range(root):
            steps = tree.cost[node] / progress.grid if tree.parent[node] != root else 0.0
            value += tree.flow[node] * 2.0**-_MASS_BITS * abs(steps)
            squares += (steps - np.rint(steps)) * (steps - np.rint(steps))
        tolerance = max(1.5, min(2 * math.sqrt(squares), _TIED * value)) * progress.grid
    if least < -tolerance:
        if progress.widenings > 0 and not placed:
            progress.widenings -= 1
            progress.width *= GROWTH
        return CHOOSING
    if placed:
        return JUDGING if needs_judging else OPTIMAL

    # The box is too narrow. Show the next sweep only the pairs from branches with mass to spare to
    # branches that lack some. The cheapest of them tells how far the box must widen, and if all
    # are forbidden there is no plan.
    node, lacking = tree.after[root], False
    while node != root:
        if tree.parent[node] == root:
            lacking = node >= n
        if node < n and lacking:
            sweep.f[node] = -np.inf
        elif node >= n and not lacking:
            sweep.g[node - n] = -np.inf
        node = tree.after[node]
    progress.row = 0
    return CROSSING
