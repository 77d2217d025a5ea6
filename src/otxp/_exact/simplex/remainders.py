"""Tell the mass that rounding leaves at the root from light mass that is real.

Rounding changes each weight in proportion to itself. So only a heavy branch of the tree may keep a
remainder, and only at one of its heavier nodes. Any other mass at the root is stranded, however
small it is beside the total.
"""

import numpy as np

from ..._compiled.numba_ import helper
from .state import State

# A node is light if it has less than this share of the mean weight in its branch.
_LIGHT = 1 / 16


@helper
def mark_stranded_branches(state: State, lacking: bool) -> bool:
    """Mark the branches that lack, or else spare, too much for their mass; tell if there is one."""
    tree, n, root = state.tree, len(state.sweep.f), len(state.supply)
    share = state.progress[0]["share"]
    node, found, stranded = tree.after[root], False, False
    for _ in range(root):
        if tree.parent[node] == root:
            # Counting in units rounds each node's weight by up to one.
            stranded = (node >= n) == lacking and tree.flow[node] > tree.size[node]
            stranded = stranded and tree.flow[node] > share * _weigh(state, node)[0]
        state.marked[node] = stranded
        found |= stranded
        node = tree.after[node]
    return found


@helper
def mark_light_holders(state: State) -> float:
    """Mark the light nodes of each heavy branch whose remainder is held by one of them.

    Return by how much their arcs to the root must get dearer for a heavier node to take it over,
    or -1 if there are none.
    """
    tree, supply, n = state.tree, state.supply, len(state.sweep.f)
    root, needed, limit, lacking = len(supply), -1.0, 0.0, False
    node, share = tree.after[root], state.progress[0]["share"]
    for _ in range(root):
        if tree.parent[node] == root:
            flow, limit, lacking = tree.flow[node], 0.0, node >= n
            if flow > tree.size[node] and flow > share * supply[node]:
                mass, count, heaviest = _weigh(state, node)
                if flow <= share * mass and supply[node] < _LIGHT * mass / count:
                    limit = _LIGHT * mass / count
                    dual = -tree.potential[heaviest] if lacking else tree.potential[heaviest]
                    needed = max(needed, state.arcs.cost[heaviest] - dual, 0.0)
        state.marked[node] = (node >= n) == lacking and supply[node] < limit
        node = tree.after[node]
    return needed


@helper
def _weigh(state: State, top: int) -> tuple[int, int, int]:
    """The mass, the number and the heaviest of a branch's nodes on the same side as its top."""
    supply, n = state.supply, len(state.sweep.f)
    node = heaviest = int(np.int64(top))
    mass = count = 0
    for _ in range(state.tree.size[top]):
        if (node >= n) == (top >= n):
            mass, count = mass + supply[node], count + 1
            heaviest = node if supply[node] > supply[heaviest] else heaviest
        node = int(np.int64(state.tree.after[node]))
    return mass, count, heaviest


@helper
def hide_all_but_ways_out(state: State, lacking: bool) -> None:
    """Show the next sweep only the pairs by which mass enters, or else leaves, marked branches."""
    sweep, n = state.sweep, len(state.sweep.f)
    for node in range(len(state.supply)):
        if node < n and state.marked[node] == lacking:
            sweep.f[node] = -np.inf
        elif node >= n and state.marked[node] != lacking:
            sweep.g[node - n] = -np.inf
