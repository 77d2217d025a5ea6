"""Tell the mass that rounding leaves at the root from light mass that is real and must move.

A branch is a subtree that hangs from the root, and its remainder is the flow on that arc. Rounding
changes each weight in proportion to itself. So only a heavy branch may keep a remainder, and only
at one of its heavier nodes. Any other remainder is stranded mass, however small it is beside the
total. It is made to move by a penalty: a higher cost for its nodes' arcs to the root.

Few problems get here, so this is compiled apart from the loop in `rounds.py`.
"""

import numpy as np

from ..._compiled.numba_ import scalar_helper, scalar_jit
from .rounds import GROWTH
from .state import OPTIMAL, RESCUING, SETTING_ROOT_COSTS, Memory, State, unpack

# A node is light if it has less than this share of the mean weight in its branch.
_LIGHT = 1 / 16
# Each penalty is `GROWTH` times the last, so 128 of them cover 75 orders of magnitude.
_MOST_PENALTIES = 128


@scalar_jit
def judge_remainders(memory: Memory) -> int:
    """Find stranded branches or, once a sweep has priced the ways out of them, penalise them.

    The run's phase says which: JUDGING or RESCUING. This returns the next phase.
    """
    state = unpack(memory)
    progress, sweep, marked = state.progress, state.sweep, state.marked
    n, root = progress.n, progress.n + progress.m

    if progress.phase == RESCUING:
        needed = np.inf  # The reduced cost of the cheapest way out of the stranded branches.
        for i in range(n):
            if state.supply[i] and sweep.row_minimum[i] - sweep.f[i] < needed:
                needed = sweep.row_minimum[i] - sweep.f[i]
        if needed == np.inf:  # Only forbidden pairs lead out, so this mass stays.
            progress.side += 1
            return SETTING_ROOT_COSTS
        first, end = (n, root) if progress.side else (0, n)
    else:
        if progress.penalties == _MOST_PENALTIES:  # Only costs beyond that span would move more.
            return OPTIMAL
        while progress.side < 2:
            lacking = progress.side == 1
            if _mark_stranded_branches(state, lacking):
                # Show the next sweep only the pairs by which mass leaves, or else enters, them.
                for node in range(root):
                    if node < n and marked[node] == lacking:
                        sweep.f[node] = -np.inf
                    elif node >= n and marked[node] != lacking:
                        sweep.g[node - n] = -np.inf
                progress.row = 0
                return RESCUING
            progress.side += 1
        needed, first, end = _mark_light_holders(state), 0, root
        if needed < 0:
            return OPTIMAL

    progress.penalty = GROWTH * max(max(progress.penalty, needed), progress.grid)
    for node in range(first, end):
        state.anchor[node] += progress.penalty * marked[node]
    progress.penalties += 1
    progress.side = 0
    progress.widenings = -1  # The box around the duals may no longer narrow.
    return SETTING_ROOT_COSTS


@scalar_helper
def _mark_stranded_branches(state: State, lacking: bool) -> bool:
    """Mark the branches that lack, or else spare, too much for their mass. Say if any does."""
    progress, tree = state.progress, state.tree
    root = progress.n + progress.m
    node, found, stranded = tree.after[root], False, False
    while node != root:
        if tree.parent[node] == root:
            # Counting in units rounds each node's weight by up to one unit.
            stranded = (node >= progress.n) == lacking and tree.flow[node] > tree.size[node]
            if stranded:
                mass, _, _ = _weigh(state, node)
                stranded = tree.flow[node] > state.settings.real_share * mass
        state.marked[node] = stranded
        found |= stranded
        node = tree.after[node]
    return found


@scalar_helper
def _mark_light_holders(state: State) -> float:
    """Mark the light nodes of each heavy branch whose remainder is held by one of them.

    Return the penalty at which a heavier node takes the remainder over, or -1 if there are none.
    """
    progress, tree, supply = state.progress, state.tree, state.supply
    n, root, share = progress.n, progress.n + progress.m, state.settings.real_share
    node, needed, limit, lacking = tree.after[root], -1.0, 0.0, False
    while node != root:
        if tree.parent[node] == root:
            flow, limit, lacking = tree.flow[node], 0.0, node >= n
            if flow > tree.size[node] and flow > share * supply[node]:
                mass, count, heaviest = _weigh(state, node)
                if flow <= share * mass and supply[node] < _LIGHT * mass / count:
                    limit = _LIGHT * mass / count
                    dual = -tree.potential[heaviest] if lacking else tree.potential[heaviest]
                    needed = max(needed, max(state.arcs.cost[heaviest] - dual, 0.0))
        state.marked[node] = (node >= n) == lacking and supply[node] < limit
        node = tree.after[node]
    return needed


@scalar_helper
def _weigh(state: State, top: int) -> tuple[int, int, int]:
    """The mass, the number and the heaviest of a branch's nodes on the same side as its top."""
    supply, n = state.supply, state.progress.n
    node = heaviest = top
    mass = count = 0
    for _ in range(state.tree.size[top]):
        if (node >= n) == (top >= n):
            mass, count = mass + supply[node], count + 1
            heaviest = node if supply[node] > supply[heaviest] else heaviest
        node = state.tree.after[node]
    return mass, count, heaviest
