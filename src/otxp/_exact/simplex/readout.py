"""Read the vertex out of a run that has ended, and judge whether it is precise enough."""

import math

import numpy as np

from ..._compiled.numba_ import allocating_helper, helper
from ..vertex import Floats, Indices
from .state import COARSE, LOOSE, OPTIMAL, SLACK, SMALLEST_GRID, State
from .tree import GRID_STEPS

# A flow within the slack is still real if it is over 2**-20 of the weight at one of its ends.
_CRUMB_BITS = 20
# Duals within this factor of the size that they need lose about two digits of the dual value.
_LOOSE_RATIO = 2.0**7
# A cost this far below the duals has about five digits left on the grid.
_COARSE_RATIO = 2.0**32
# The duals must prove the value to this share of the terms in it: between 12 and 13 digits.
_PROOF = 2.0**-42


@allocating_helper
def finish(
    state: State, a: Floats, b: Floats, pairs: Indices, masses: Floats, duals: Floats
) -> int:
    """Write the vertex of a run that has ended into zeroed arrays, and return how it ended."""
    progress, sweep, supply = state.progress[0], state.sweep, state.supply
    if progress["phase"] != OPTIMAL:
        return int(progress["phase"])
    n, m = len(a), len(b)
    # A zero weight takes the feasible dual nearest to 0.
    for i in range(n):
        duals[i] = min(sweep.row_value[i], sweep.f[i] if supply[i] else 0.0)
    for j in range(m):
        idle = min(sweep.column_value[j], sweep.idle_value[j])
        duals[n + j] = sweep.g[j] if supply[n + j] else min(idle, 0.0)

    degree = np.empty(n + m, np.int64)
    scale = _needed_scale(state)
    _mark_entries(state)
    count = _list_entries(state, _corrections(state, a, b), degree, pairs, masses)
    # An entry alone in its row or column is that weight, free of any rounding.
    for entry in range(count):
        i, j = pairs[0, entry], pairs[1, entry]
        if degree[i] == 1 and (degree[n + j] > 1 or masses[entry] > 0):
            masses[entry] = a[i]
        elif degree[n + j] == 1:
            masses[entry] = min(a[i], b[j])

    # A box that only had to open at all leaves duals of a few grid steps where 0 is right.
    if scale == 0 and progress["reach"] < SMALLEST_GRID * GRID_STEPS:
        for node in range(n + m):
            duals[node] *= abs(duals[node]) > progress["reach"]

    if progress["bold"] and progress["reach"] > _LOOSE_RATIO * scale:
        return LOOSE
    return OPTIMAL if _proves_value(state, duals) and not _has_fine_tie(state) else COARSE


@helper
def _needed_scale(state: State) -> float:
    """Return a magnitude that, within a small factor, all optimal duals must reach."""
    tree, n, root = state.tree, len(state.sweep.f), len(state.supply)
    dearest, parts, lowest, highest = 0.0, 0, np.inf, -np.inf
    for node in range(root):
        if tree.parent[node] != root and tree.flow[node] > state.progress[0]["slack"]:
            dearest = max(dearest, abs(tree.cost[node]))
        elif state.supply[node]:
            parts += 1
        if node >= n and state.supply[node]:
            lowest, highest = min(lowest, tree.potential[node]), max(highest, tree.potential[node])
    # A connected plan fixes the duals up to a constant.
    return max(dearest, highest - lowest) if parts == 1 else dearest


@helper
def _mark_entries(state: State) -> None:
    """Mark the nodes whose arc to their parent carries real mass."""
    tree, supply = state.tree, state.supply
    for node in range(len(supply)):
        parent = int(tree.parent[node])
        state.marked[node] = parent < len(supply) and tree.flow[node] > min(
            state.progress[0]["slack"], min(supply[node], supply[parent]) >> _CRUMB_BITS
        )


@allocating_helper
def _corrections(state: State, a: Floats, b: Floats) -> Floats:
    """The units to add to each marked node's flow, for the plan to meet the unrounded weights.

    Whole units leave a light flow few digits, and the solver leaves the rounding of the masses
    where that saves most. Here each part of the plan hands all of that to its heaviest point.
    """
    tree, supply, marked = state.tree, state.supply, state.marked
    n, root, unit = len(a), len(supply), int(state.progress[0]["unit"])
    spare, unsent, heaviest = np.empty(root), np.empty(root, np.int64), np.empty(root, np.int64)
    for node in range(root):
        weight = math.ldexp(a[node] if node < n else b[node - n], -unit)
        unsent[node], heaviest[node] = int(weight), node
        spare[node] = weight - int(weight)
    # From the leaves up, find what each subtree has to spare, counted for the side of its top.
    node = int(np.int64(tree.before[root]))
    while node != root:
        spare[node] += unsent[node] - tree.flow[node] * marked[node]
        if marked[node]:
            parent = tree.parent[node]
            unsent[parent] -= tree.flow[node]
            spare[parent] -= spare[node]
            if supply[heaviest[node]] > supply[heaviest[parent]]:
                heaviest[parent] = heaviest[node]
        node = int(np.int64(tree.before[node]))
    for top in range(root):
        node = heaviest[top]
        while node != top and not marked[top]:
            spare[node] -= spare[top] if (node < n) == (top < n) else -spare[top]
            node = int(np.int64(tree.parent[node]))
    # More than this is a remainder that must stay where it is, or would all but empty the entry.
    for node in range(root):
        spare[node] *= abs(spare[node]) < min(SLACK + root, tree.flow[node] / 2)
    return spare


@helper
def _proves_value(state: State, duals: Floats) -> bool:
    """Whether the duals match the cost of the plan closely, beside the sizes that both must have.

    Light mass that goes far makes the grid coarse, though it adds little to the value.
    """
    tree, n = state.tree, len(state.sweep.f)
    mass = middle = doubt = size = 0.0
    for node in range(n, len(duals)):
        mass += state.supply[node]
    for node in range(n, len(duals)):
        middle += state.supply[node] / mass * duals[node]
    for node in range(len(duals)):
        if state.marked[node]:
            share, cost = tree.flow[node] / mass, tree.cost[node]
            near, far = duals[node], duals[tree.parent[node]]
            doubt += share * (abs(cost - near - far) + 2.0**-52 * (abs(near) + abs(far)))
            size += share * (abs(cost) + abs((far if node < n else near) - middle))
    return doubt <= _PROOF * size


@helper
def _list_entries(
    state: State, corrections: Floats, degree: Indices, pairs: Indices, masses: Floats
) -> int:
    """List the pairs that carry mass, count them at each node, and return their number."""
    progress, sweep, tree, supply = state.progress[0], state.sweep, state.tree, state.supply
    n, root = len(sweep.f), len(supply)
    for node in range(root):
        degree[node] = 0
    count = 0
    for node in range(root):
        if state.marked[node]:
            parent, flow = int(tree.parent[node]), tree.flow[node] + corrections[node]
            masses[count] = math.ldexp(flow, int(progress["unit"]))
            count = _add_entry(pairs, count, degree, min(node, parent), max(node, parent), n)
    # A weight as small as the slack may have stayed at the root. It goes to its best partner.
    for i in range(n):
        for lane in range(sweep.lane_value.shape[1] if supply[i] and not degree[i] else 0):
            if sweep.lane_value[i, lane] == sweep.row_value[i] and not degree[i]:
                count = _add_entry(pairs, count, degree, i, n + sweep.lane_column[i, lane], n)
    for node in range(n, root):
        if supply[node] and not degree[node]:
            count = _add_entry(pairs, count, degree, sweep.column_row[node - n], node, n)
    return count


@helper
def _add_entry(pairs: Indices, count: int, degree: Indices, tail: int, head: int, n: int) -> int:
    pairs[0, count], pairs[1, count] = tail, head - n
    degree[tail] += 1
    degree[head] += 1
    return count + 1


@helper
def _has_fine_tie(state: State) -> bool:
    """Whether a pair outside the tree ties on the grid, though costs finer than that may decide.

    Such a cost is the pair's own, or one in the tree.
    """
    sweep, parent, fine = state.sweep, state.tree.parent, state.progress[0]["reach"] / _COARSE_RATIO
    (n, lanes), root, in_tree = sweep.lane_value.shape, len(state.supply), False
    for node in range(root):
        in_tree |= parent[node] < root and 0 < abs(state.tree.cost[node]) < fine
    # Each arc round the pair's cycle adds its own rounding.
    margin = state.progress[0]["grid"] * np.sqrt(len(parent))
    for i in range(n):
        for lane in range(lanes if state.supply[i] else 0):
            if sweep.lane_value[i, lane] - sweep.f[i] <= margin:
                node = n + sweep.lane_column[i, lane]
                outside = parent[i] != node and parent[node] != i
                if outside and (in_tree or 0 < abs(sweep.lane_cost[i, lane]) < fine):
                    return True
    return False
