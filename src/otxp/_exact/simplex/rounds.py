"""The exact solver's loop: sweep all pairs, pivot on the best, and again until none is violated.

The arcs to the root confine the duals to a box, f <= f0 and g <= g0 + width, around a feasible
guess (f0, g0). The box widens while real mass still takes those arcs. So no dual is much larger
than the problem demands, a huge cost enters the tree only if mass must cross it, and rounding
errors in the masses stay at the root. Light mass that is real would stay there too, so its own
arcs to the root are made dearer until it moves.

A careful run starts with a box of width 0 and widens it only on proof. A bold run starts wide,
which saves most of the sweeps, and narrows the box once all mass is placed.

The loop is a state machine that returns whenever it needs other rows of the cost or has worked
for a while. Its caller can thus stream the cost, and Python can act on Ctrl-C.
"""

import math

import numpy as np

from ..._compiled.numba_ import helper
from ..vertex import Floats
from .pricing import choose_arcs, price_row, typical_excess
from .remainders import hide_all_but_ways_out, mark_light_holders, mark_stranded_branches
from .state import (
    CROSSING,
    GUESSING,
    INFEASIBLE,
    OPTIMAL,
    OVERFLOW,
    PIVOTING,
    PRICING,
    RESCUING,
    SMALLEST_GRID,
    State,
)
from .tree import GRID_STEPS, improve, set_potentials

# Below this, adding a dual to the largest float cannot overflow.
MAX_REACH = 2.0**960

# Visits to nodes and arcs between returns to Python: about 50 ms.
BUDGET = 2**24
# A bold box is this many typical reduced costs wide. Narrower ones took up to twice the sweeps.
_BOLD_WIDTH = 64.0
# The box widens by this factor, which is also about how far it can overshoot.
_GROWTH = 4.0
# Clusters that lie far apart need a few such steps beyond what their nearest neighbours suggest.
_HUNCHES = 3
# A frugal sweep keeps only near neighbours, whose reduced costs suggest a far narrower box.
_FRUGAL_HUNCHES = 8
# Arcs up to this many typical reduced costs are kept. The rest seldom enter, and slow the search.
_ARC_LIMIT = 2.0
# Each press is `_GROWTH` times the last, so this many pass costs that span 75 orders of magnitude.
_MOST_PRESSES = 128


@helper
def advance(state: State, block: Floats, first_row: int, pause: bool) -> tuple[int, int]:
    """Work with the given rows of the cost; return the phase reached and the next row needed.

    With ``pause`` it returns before it pivots, so that the caller may do so in a faster way.
    """
    progress, sweep = state.progress[0], state.sweep
    n, m = len(sweep.f), len(sweep.g)
    budget = BUDGET
    while progress["phase"] < OPTIMAL and (budget > 0 or progress["row"] == n):
        i = progress["row"]
        if progress["phase"] == PIVOTING:
            set_potentials(state.tree, n, progress["grid"])
            count = progress["arc_count"]
            budget = improve(state.tree, n, state.arcs, count, progress["grid"], budget)
            if budget:
                progress["phase"] = _after_pivots(state)
        elif i == n:
            progress["row"], guessing = 0, progress["phase"] == GUESSING
            progress["phase"] = _after_guess(state) if guessing else _after_sweep(state)
        elif first_row <= i < first_row + len(block):
            price_row(sweep, i, block[i - first_row], state.supply[i] > 0)
            budget -= m
            progress["row"] = i + 1
        else:
            break
        if pause and progress["phase"] == PIVOTING:
            break
    return progress["phase"], progress["row"]


@helper
def _after_guess(state: State) -> int:
    """Lay the box around the c-transforms that the first sweep found; return the next phase."""
    progress, sweep, supply = state.progress[0], state.sweep, state.supply
    n = len(sweep.f)
    for node in range(len(supply)):
        dual = sweep.row_value[node] if node < n else sweep.column_value[node - n]
        state.guess[node] = dual if supply[node] else 0.0
        if not abs(state.guess[node]) < MAX_REACH:
            return INFEASIBLE if dual == np.inf else OVERFLOW
        if node < n:
            sweep.f[node] = state.guess[node]
    typical = _renew_arcs(state)
    hunches = _FRUGAL_HUNCHES if progress["frugal"] else _HUNCHES
    progress["hunches"] = hunches if progress["bold"] else -1
    return _set_box(state, _BOLD_WIDTH * typical if progress["bold"] else 0.0)


@helper
def _after_pivots(state: State) -> int:
    """Hand the tree's duals to the next sweep, or narrow a bold box; return the next phase."""
    progress, sweep, tree = state.progress[0], state.sweep, state.tree
    n = len(sweep.f)
    set_potentials(tree, n, progress["grid"])
    for i in range(n):
        sweep.f[i] = tree.potential[i]
    used = 0.0
    for j in range(len(sweep.g)):
        sweep.g[j] = -tree.potential[n + j] if state.supply[n + j] else -np.inf
        used = max(used, sweep.g[j] - state.guess[n + j])
    # The grid is as coarse as the box is wide. Narrowing happens once, so it cannot cycle.
    if progress["hunches"] >= 0 and _GROWTH * used < progress["width"]:
        progress["hunches"] = -1
        return _set_box(state, 2 * used)
    return PRICING


@helper
def _after_sweep(state: State) -> int:
    """Draw the conclusions of a sweep, and return the next phase."""
    progress, sweep, tree = state.progress[0], state.sweep, state.tree
    least, unsent = np.inf, 0
    for i in range(len(sweep.f)):
        if state.supply[i] and sweep.row_value[i] - sweep.f[i] < least:
            least = sweep.row_value[i] - sweep.f[i]
        if tree.parent[i] == len(state.supply):
            unsent += tree.flow[i]
    width, placed = progress["width"], unsent <= progress["slack"]

    if progress["phase"] == CROSSING:
        if least == np.inf:
            return INFEASIBLE
        return _set_box(state, _GROWTH * (width + max(least, progress["grid"])))
    if progress["phase"] == RESCUING:
        n = len(sweep.f)
        if least < np.inf:
            return _press(state, least, n * progress["side"], n + len(sweep.g) * progress["side"])
        progress["side"] += 1  # Only forbidden pairs lead out, so this mass stays.
        return _set_box(state, width)
    # The margin over the pivots' threshold ensures that the violated pair does enter the tree.
    if least < -1.5 * progress["grid"]:
        _renew_arcs(state)
        if progress["hunches"] > 0 and not placed:
            progress["hunches"] -= 1
            width *= _GROWTH
        return _set_box(state, width)
    if placed:
        return _after_placing(state)
    _hide_all_but_crossing_pairs(state)
    return CROSSING


@helper
def _after_placing(state: State) -> int:
    """End the run, unless some of the little mass that is left at the root is real."""
    progress = state.progress[0]
    if progress["presses"] == _MOST_PRESSES:
        return OPTIMAL
    while progress["side"] < 2:
        if mark_stranded_branches(state, progress["side"] == 1):
            hide_all_but_ways_out(state, progress["side"] == 1)
            return RESCUING
        progress["side"] += 1
    needed = mark_light_holders(state)
    return OPTIMAL if needed < 0 else _press(state, needed, np.int64(0), len(state.supply))  # type: ignore[arg-type]


@helper
def _press(state: State, needed: float, lo: int, hi: int) -> int:
    """Make the root dearer for the marked nodes from lo up to hi, and return the next phase."""
    progress = state.progress[0]
    progress["pressure"] = _GROWTH * max(progress["pressure"], needed, progress["grid"])
    for node in range(lo, hi):
        state.guess[node] += progress["pressure"] * state.marked[node]
    progress["presses"] += 1
    progress["side"], progress["hunches"] = 0, -1
    return _set_box(state, progress["width"])


@helper
def _renew_arcs(state: State) -> float:
    """Choose the arcs to pivot on from the last sweep, and return a typical reduced cost."""
    progress, sweep = state.progress[0], state.sweep
    typical = typical_excess(sweep, state.supply, state.samples)
    limit = MAX_REACH
    if sweep.lane_value.shape[1] < len(sweep.g) and not progress["frugal"]:
        limit = min(limit, _ARC_LIMIT * typical)
    count = progress["arc_count"]
    progress["arc_count"] = choose_arcs(sweep, state.supply, state.arcs, count, limit)
    return typical


@helper
def _hide_all_but_crossing_pairs(state: State) -> None:
    """Show the next sweep only the pairs from branches with mass to spare to those that lack it.

    The cheapest says how far the box must widen. If all are forbidden, there is no plan.
    """
    sweep, tree = state.sweep, state.tree
    n, root = len(sweep.f), len(state.supply)
    node, lacking = tree.after[root], False
    while node != root:
        if tree.parent[node] == root:
            lacking = node >= n
        if node < n and lacking:
            sweep.f[node] = -np.inf
        elif node >= n and not lacking:
            sweep.g[node - n] = -np.inf
        node = tree.after[node]


@helper
def _set_box(state: State, width: float) -> int:
    """Price the root's arcs, fit the grid to the duals they allow, and return the next phase."""
    progress, arcs = state.progress[0], state.arcs
    n, root = len(state.sweep.f), len(state.supply)
    reach = 0.0
    for node in range(root):
        reach = max(reach, abs(state.guess[node]) + width)
        arcs.tail[node] = node if node < n else root
        arcs.head[node] = root if node < n else node
        arcs.cost[node] = state.guess[node] + (0.0 if node < n else width)
        if state.tree.parent[node] == root:
            state.tree.cost[node] = arcs.cost[node]
    grid = math.ldexp(1 / GRID_STEPS, math.frexp(reach)[1])
    progress["grid"] = grid if reach > 0 and grid > 0 else SMALLEST_GRID
    progress["width"], progress["reach"] = width, reach
    return PIVOTING if reach < MAX_REACH else OVERFLOW
