"""Take the first pivots of a large cloud within compact parts of it: nested dissection.

A pivot takes time in proportion to the tree that it changes, so most pivots should be taken while
the trees are small. A plan from a coarser level makes that possible. The rows are cut into parts,
and each column joins the part that sends it the most. The flows between parts are frozen: they are
taken off the weights, so that each part is a balanced problem. The parts are solved, and then
merged a few at a time, which releases the flows between them. Only the errors of those flows are
left for the larger trees to mend.

All this only leaves a tree for the loop in `rounds.py` to start from. That loop proves the result.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._compiled.numba_ import pointers, scalar_jit
from ..._compiled.threads import stop_if_interrupted
from ..vertex import Floats, Indices
from .pricing import NO_BLOCK
from .rounds import BUDGET, FINISHED, NEEDS_COSTS, NEEDS_TALL_PIVOTS, advance
from .search import Searched, equal_parts
from .state import PIVOTED, SETTING_ROOT_COSTS, Arcs, Batch, Memory, State, unpack, views
from .tree import absorb, improve, set_potentials

# A part has at least this many rows. Pivots in smaller parts save less than their sweep costs.
FEWEST_ROWS = 256
# 2**this parts are merged at a time. Fewer take more sweeps, and more take more pivots.
_MERGED_LEVELS = 3
# If all pairs tie, the first sweep suggests a box of width 0, and no arc could enter the tree. A
# width of this share of the duals costs no digit.
_LEAST_WIDTH = 2.0**-10


class Plan(NamedTuple):
    """The entries of a plan that has nearly the right marginals."""

    rows: Indices
    columns: Indices
    masses: Floats


def pivot_by_parts(costs: Searched, plan: Plan, memory: Memory, batch: Batch) -> None:
    """Take the first steps of a run whose rows stand in `spatial_order`."""
    if not _advance_to_pivots(costs, memory, batch):
        return
    state, progress, (n, m) = views(memory), memory.progress, costs.shape
    progress.width = max(progress.width, _LEAST_WIDTH * progress.largest_dual)
    progress.phase = SETTING_ROOT_COSTS
    if not _advance_to_pivots(costs, memory, batch):
        return

    planned = _arcs(plan.rows, n + plan.columns, costs.at(plan.rows, plan.columns))
    merges = (max(n // FEWEST_ROWS, 1).bit_length() - 1) // _MERGED_LEVELS
    part = _parts(plan, planned, n, m, merges * _MERGED_LEVELS)
    frozen = np.ldexp(plan.masses, -int(progress.unit)).astype(np.int64)
    frozen[part[planned.tail] == part[planned.head]] = 0
    _freeze(memory, planned, frozen)
    _solve_parts(memory, part, [planned, *_candidates(state, n, m)])
    for _ in range(merges):
        _sweep_across_parts(costs, memory)
        part >>= _MERGED_LEVELS
        released = (frozen > 0) & (part[planned.tail] == part[planned.head])
        arcs = Arcs(*(x[released] for x in planned))
        _release(memory, arcs, frozen[released])
        frozen[released] = 0
        _solve_parts(memory, part, [arcs, *_candidates(state, n, m)])
    progress.arc_count, progress.phase = n + m, PIVOTED  # The first sweep's arcs are out of date.


def _advance_to_pivots(costs: Searched, memory: Memory, batch: Batch) -> bool:
    """Run the loop until it would pivot. Return False if the run has ended instead."""
    memory = memory._replace(settings=memory.settings._replace(tall=True))
    while (request := advance(memory, batch, NO_BLOCK)) not in (NEEDS_TALL_PIVOTS, FINISHED):
        if request == NEEDS_COSTS:
            costs.continue_sweep(memory)
    return request != FINISHED


def _arcs(tails: Indices, heads: Indices, costs: Floats) -> Arcs:
    return Arcs(tails.astype(np.uint32), heads.astype(np.uint32), costs)


def _parts(plan: Plan, planned: Arcs, n: int, m: int, level: int) -> Indices:
    """The part of each node, among 2**level parts. NumPy sorts small integers in linear time."""
    part, most = np.zeros(n + m, np.min_scalar_type(2**level)), np.zeros(m)
    part[:n] = equal_parts(n, level)[1]
    np.maximum.at(most, plan.columns, plan.masses)
    heaviest = plan.masses == most[plan.columns]
    np.maximum.at(part, planned.head[heaviest], part[planned.tail[heaviest]])
    return part


def _sweep_across_parts(costs: Searched, memory: Memory) -> None:
    """Sweep with the duals of the tree, after shifting each branch's to the mean of the guess.

    Each branch has a free constant, so duals of different branches cannot be compared as they are.
    """
    state, (n, m) = views(memory), costs.shape
    parent, columns = state.tree.parent[: n + m], slice(n, n + m)
    top = np.where(parent == n + m, np.arange(n + m), parent)
    while ((higher := top[top]) != top).any():
        top = higher
    branch, weights = top[columns], state.supply[columns].astype(np.float64)
    g = -state.tree.potential[columns]
    shifts = np.bincount(branch, weights * (g - state.anchor[columns]))
    g -= (shifts / np.bincount(branch, weights))[branch]
    state.sweep.f[:n], state.sweep.g[:m] = np.nan, np.where(weights > 0, g, -np.inf)
    costs.continue_sweep(memory)


def _candidates(state: State, n: int, m: int) -> tuple[Arcs, Arcs]:
    """The best pairs of each row and of each column that has weight, from the last sweep."""
    sweep, lanes = state.sweep, int(state.progress.lanes)
    partner, value, cost = (x[: n * lanes].reshape(n, lanes).T for x in sweep.rows)
    kept = (state.supply[:n] > 0) & (value < np.inf)
    j = np.flatnonzero((state.supply[n : n + m] > 0) & (sweep.columns.value[:m] < np.inf))
    of_rows = _arcs(np.nonzero(kept)[1], n + partner[kept], cost[kept])
    return of_rows, _arcs(sweep.columns.partner[j], n + j, sweep.columns.cost[j])


def _solve_parts(memory: Memory, part: Indices, offered: list[Arcs]) -> None:
    """Pivot in one part after the other, on its root arcs and the offered arcs that lie in it."""
    of_root, count = Arcs(*(x[: len(part)] for x in views(memory).arcs)), part.max() + 1
    keys = [np.where(part[x.tail] == part[x.head], part[x.tail], count) for x in offered]
    key = np.concatenate([part, *keys])
    order = np.argsort(key, stable=True)
    arcs = [np.concatenate(fields)[order] for fields in zip(of_root, *offered, strict=True)]
    for lo, hi in pairwise(np.searchsorted(key[order], np.arange(count + 1, dtype=key.dtype))):
        while not _improve(memory, Arcs(*(x[lo:hi] for x in arcs))):
            stop_if_interrupted()


@scalar_jit
def _freeze(memory: Memory, arcs: Arcs, flows: Indices) -> None:
    """Take flows off the root arcs of a tree that has no others, as far as those hold them."""
    state, (tails, heads, _) = unpack(memory), pointers(arcs)
    progress, unsent = state.progress, state.tree.flow
    for arc in range(len(flows)):
        # A column keeps a unit, since an arc that points down the tree must not be empty.
        flows[arc] = max(0, min(flows[arc], min(unsent[tails[arc]], unsent[heads[arc]] - 1)))
        unsent[tails[arc]] -= flows[arc]
        unsent[heads[arc]] -= flows[arc]
    set_potentials(state.tree, progress.n, progress.n + progress.m, progress.grid)


@scalar_jit
def _release(memory: Memory, arcs: Arcs, flows: Indices) -> None:
    state, (tails, heads, costs) = unpack(memory), pointers(arcs)
    n, root, grid = state.progress.n, state.progress.n + state.progress.m, state.progress.grid
    for arc in range(len(flows)):
        absorb(state.tree, n, root, tails[arc], heads[arc], costs[arc], flows[arc], grid)


@scalar_jit
def _improve(memory: Memory, arcs: Arcs) -> int:
    state = unpack(memory)
    return improve(state.tree, state.progress, pointers(arcs), len(arcs.cost), BUDGET)
