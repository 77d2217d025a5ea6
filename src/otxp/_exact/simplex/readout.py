"""Read the plan and the duals out of an optimal tree, and judge whether they are precise enough.

The loop calls the four functions in the order in which they stand here.
"""

import math

import numpy as np

from ..._compiled.numba_ import offset, scalar_helper
from ..vertex import Floats
from .state import COARSE, LOOSE, OPTIMAL, SLACK, Batch, State

# A flow within the slack is still real if it is over 2**-20 of the weight at one of its ends.
_REAL_FLOW_BITS = 20
# Duals within this factor of the size that they need lose about two digits of the dual value.
_LOOSE_RATIO = 2.0**7
# A cost this far below the duals has about five digits left on the grid.
_COARSE_RATIO = 2.0**32
# The duals must prove the value to this share of the terms in it: between 12 and 13 digits.
_PROOF_TOLERANCE = 2.0**-42


@scalar_helper
def write_duals(state: State, duals: Floats) -> None:
    """Write f and then g. A point without weight takes the feasible dual nearest to 0."""
    sweep, n = state.sweep, state.progress.n
    for node in range(n + state.progress.m):
        if node < n:
            duals[node] = min(sweep.row_minimum[node], sweep.f[node] if state.supply[node] else 0.0)
        elif state.supply[node]:
            duals[node] = sweep.g[node - n]
        else:
            least = min(sweep.columns.value[node - n], sweep.weightless_minimum[node - n])
            duals[node] = min(least, 0.0)


@scalar_helper
def correct_flows(state: State, weights: Floats) -> None:
    """Mark the nodes whose arc to their parent carries real mass, and find a correction for each.

    The corrected flows meet the weights before they were rounded to units. Whole units leave a
    light flow few digits, and the pivots put the rounding of the masses wherever that saves most.
    Here each connected part of the plan hands all of that rounding to its heaviest point.
    """
    progress, tree, supply, marked = state.progress, state.tree, state.supply, state.marked
    n, root, flow = progress.n, progress.n + progress.m, tree.flow
    spare, unsent, heaviest, degree = state.scratch
    for node in range(root):
        parent = tree.parent[node]
        marked[node] = parent < root and flow[node] > min(
            progress.slack, min(supply[node], supply[parent]) >> _REAL_FLOW_BITS
        )
        weight = math.ldexp(weights[node], -int(progress.unit))
        unsent[node], heaviest[node], degree[node] = np.int64(weight), node, 0
        spare[node] = weight - unsent[node]
    # From the leaves up, find what each subtree has to spare, counted for the side of its top.
    node = tree.before[root]
    while node != root:
        spare[node] += unsent[node] - flow[node] * marked[node]
        if marked[node]:
            parent = tree.parent[node]
            unsent[parent] -= flow[node]
            spare[parent] -= spare[node]
            if supply[heaviest[node]] > supply[heaviest[parent]]:
                heaviest[parent] = heaviest[node]
        node = tree.before[node]
    # Pass what a whole part has to spare down to its heaviest point.
    for top in range(root):
        node = top if marked[top] else heaviest[top]
        while node != top:
            spare[node] -= spare[top] if (node < n) == (top < n) else -spare[top]
            node = tree.parent[node]


@scalar_helper
def write_plan(state: State, weights: Floats, batch: Batch) -> None:
    """Write the pairs that carry mass, and their masses."""
    progress, tree, sweep, degree = state.progress, state.tree, state.sweep, state.scratch.degree
    n, root, lanes = progress.n, progress.n + progress.m, progress.lanes
    first = progress.first_node - progress.problem  # A problem has one entry fewer than nodes.
    rows, columns = offset(batch.rows, first), offset(batch.columns, first)
    masses, count = offset(batch.masses, first), 0

    for node in range(root):
        if state.marked[node]:
            flow, correction = tree.flow[node], state.scratch.correction[node]
            # A larger correction is a remainder that must stay, or would all but empty the entry.
            if not (abs(correction) < SLACK + root and abs(correction) < flow / 2):
                correction = 0.0
            parent = tree.parent[node]
            rows[count], columns[count] = (node, parent - n) if node < n else (parent, node - n)
            masses[count] = math.ldexp(flow + correction, int(progress.unit))
            degree[node] += 1
            degree[parent] += 1
            count += 1

    # A weight as small as the slack may have stayed at the root. It goes to its best partner.
    for node in range(root):
        if state.supply[node] and not degree[node]:
            if node < n:
                place = node * lanes
                while sweep.rows.value[place] > sweep.row_minimum[node]:
                    place += 1
                i, j = node, sweep.rows.partner[place]
            else:
                i, j = sweep.columns.partner[node - n], node - n
            rows[count], columns[count] = i, j
            degree[i] += 1
            degree[n + j] += 1
            count += 1

    # An entry that is alone in its row or its column is that point's weight, free of any rounding.
    for entry in range(count):
        row, column = rows[entry], n + columns[entry]
        if degree[row] == 1 and (degree[column] > 1 or masses[entry] > 0):
            masses[entry] = weights[row]
        elif degree[column] == 1:
            masses[entry] = min(weights[row], weights[column])


@scalar_helper
def judge_precision(state: State, duals: Floats) -> int:
    """Return OPTIMAL, LOOSE or COARSE."""
    progress, tree, sweep, supply = state.progress, state.tree, state.sweep, state.supply
    n, root, lanes, parent = progress.n, progress.n + progress.m, progress.lanes, tree.parent
    largest, fine = progress.largest_dual, progress.largest_dual / _COARSE_RATIO

    # All optimal duals must reach about the size of the most expensive pair that is used. If the
    # plan is connected, it fixes them up to a constant, and so they must also span their range.
    needed, parts, lowest, highest, mass, fine_in_tree = 0.0, 0, np.inf, -np.inf, 0.0, False
    for node in range(root):
        cost = abs(tree.cost[node]) if parent[node] != root else 0.0
        fine_in_tree |= (cost > 0) & (cost < fine)
        if parent[node] != root and tree.flow[node] > progress.slack:
            needed = max(needed, cost)
        elif supply[node]:
            parts += 1
        if node >= n and supply[node]:
            lowest, highest = min(lowest, duals[node]), max(highest, duals[node])
            mass += supply[node]
    if parts == 1:
        needed = max(needed, highest - lowest)

    if state.settings.wide_start and largest > _LOOSE_RATIO * needed:
        return LOOSE

    # The duals must match the cost of the plan closely, compared with the sizes that both must
    # have. Light mass that goes far makes the grid coarse, though it adds little to the value.
    error = size = mean_g = 0.0
    for node in range(n, root):
        mean_g += supply[node] / mass * duals[node]
    for node in range(root):
        if state.marked[node]:
            share, cost = tree.flow[node] / mass, tree.cost[node]
            own, other = duals[node], duals[parent[node]]
            error += share * (abs(cost - own - other) + 2.0**-52 * (abs(own) + abs(other)))
            size += share * (abs(cost) + abs((other if node < n else own) - mean_g))
    if not error <= _PROOF_TOLERANCE * size:
        return COARSE

    # A pair outside the tree that ties on the grid may be better after all, if its own cost or one
    # in the tree is finer than the grid resolves. Each arc round its cycle adds a rounding.
    margin = progress.grid * math.sqrt(root + 1)
    for i in range(n):
        for place in range(i * lanes, (i + 1) * lanes):
            if sweep.rows.value[place] - sweep.f[i] <= margin and supply[i]:
                node = n + sweep.rows.partner[place]
                outside = parent[i] != node and parent[node] != i
                if outside and (fine_in_tree or 0 < abs(sweep.rows.cost[place]) < fine):
                    return COARSE
    return OPTIMAL
