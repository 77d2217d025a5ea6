"""The primal network simplex on a list of arcs: a spanning tree, and pivots on it.

Nodes 0 .. n-1 are the rows, n .. n+m-1 the columns, and n+m is a root. Arcs run from a row to a
column, from a row to the root (mass left unsent) and from the root to a column (mass left
unmet). So a row's arc to its parent points up the tree, and a column's points down.

Two things make the arithmetic exact, and with it the proof that pivoting ends. Masses are
integers. Potentials are multiples of a power of two, the `grid`, to which costs are rounded as
they enter the tree. The tree is strongly feasible: only arcs that point up may be empty.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._compiled.numba_ import helper
from ..vertex import Floats, Indices

# Unsigned, so that compiled indexing need not test for negative indices.
Nodes = NDArray[np.uint32]

# A float64 holds multiples of the grid exactly up to 2**53 of them: four times this.
GRID_STEPS = 2.0**51

# Arcs priced per pivot, over the square root of their number. Fewer give worse pivots, and more
# take longer than the pivots they save.
_PRICING_BLOCK = 0.7


class Tree(NamedTuple):
    """A spanning tree, with one entry for each node in each array."""

    parent: Nodes
    after: Nodes  # The next node in preorder, which is a ring through the root.
    before: Nodes
    last: Nodes  # The subtree of a node is the stretch of the ring from it to this node.
    size: Nodes  # The number of nodes in the subtree.
    flow: Indices  # On the arc to the parent.
    cost: Floats  # Of the arc to the parent, unrounded.
    potential: Floats  # f at a row and -g at a column, plus the potential of the root.


class Arcs(NamedTuple):
    """The arcs that may enter the tree."""

    tail: Nodes
    head: Nodes
    cost: Floats


@helper
def plant(tree: Tree, supply: Indices) -> None:
    """Hang every node from the root, by an arc that carries all its mass."""
    root = len(tree.parent) - 1
    for node in range(root + 1):
        tree.parent[node] = root
        tree.last[node] = node
        tree.size[node] = 1
        tree.flow[node] = supply[node] if node < root else 0
        link(tree, node, node + 1 if node < root else 0)
    tree.last[root] = root - 1
    tree.size[root] = root + 1


@helper
def set_potentials(tree: Tree, n: int, grid: float) -> None:
    """Give the root potential 0, and every arc of the tree reduced cost 0."""
    root = len(tree.parent) - 1
    tree.potential[root] = 0.0
    node = tree.after[root]
    while node != root:
        step = np.rint(tree.cost[node] / grid) * grid
        tree.potential[node] = tree.potential[tree.parent[node]] + (step if node < n else -step)
        node = tree.after[node]


@helper
def improve(tree: Tree, n: int, arcs: Arcs, count: int, grid: float, budget: int) -> int:
    """Pivot until none of the first `count` arcs has a reduced cost below -grid.

    Return what is left of `budget`, counted in visits to nodes and arcs: 0 if it ran out first.
    """
    potential = tree.potential
    block = int(_PRICING_BLOCK * np.sqrt(count)) + 1
    position = priced = 0
    while priced < count:
        if budget <= 0:
            return 0
        stop = min(position + block, count)
        least, entering = -grid, -1
        for arc in range(np.uint64(position), np.uint64(stop)):
            reduced = arcs.cost[arc] - (potential[arcs.tail[arc]] - potential[arcs.head[arc]])
            if reduced < least:
                least, entering = reduced, np.int64(arc)  # type: ignore[assignment]
        priced += stop - position
        position = stop if stop < count else 0
        if entering >= 0:
            tail, head = arcs.tail[entering], arcs.head[entering]
            budget -= priced + _pivot(tree, n, tail, head, arcs.cost[entering], grid)
            priced = 0
    return max(budget, 1)


@helper
def _pivot(tree: Tree, n: int, tail: int, head: int, cost: float, grid: float) -> int:
    """Bring an arc into the tree, and return roughly how many nodes that visited."""
    parent, size, flow = tree.parent, tree.size, tree.flow

    # Climb from both ends to the apex of the cycle. The arc to leave is the last that blocks, going
    # round from the apex along the new arc: that keeps the tree strongly feasible.
    tail_room = head_room = np.iinfo(np.int64).max
    tail_top = apex = tail
    head_top = other = head
    visited = 0
    while apex != other:
        visited += 1
        if size[apex] < size[other]:
            if apex < n and flow[apex] < tail_room:
                tail_room, tail_top = flow[apex], apex
            apex = parent[apex]
        else:
            if other >= n and flow[other] <= head_room:
                head_room, head_top = flow[other], other
            other = parent[other]

    shift = np.rint(cost / grid) * grid - (tree.potential[tail] - tree.potential[head])
    if head_room <= tail_room:
        mass, top, inner, outer, shift = head_room, head_top, head, tail, -shift
    else:
        mass, top, inner, outer = tail_room, tail_top, tail, head

    # The subtree under `top` leaves one side of the cycle, and joins the other.
    moved = size[top]
    toward_inner = mass if inner == tail else -mass
    node, above_top = inner, False
    while node != apex:
        flow[node] += -toward_inner if node < n else toward_inner
        if above_top:
            size[node] -= moved
        above_top |= node == top
        node = parent[node]
    node = outer
    while node != apex:
        flow[node] += toward_inner if node < n else -toward_inner
        size[node] += moved
        node = parent[node]

    _detach(tree, top)
    _turn_over(tree, inner, top, outer, mass, cost)
    attach(tree, inner, outer)
    return visited + _shift_potentials(tree, inner, shift, grid)


@helper
def link(tree: Tree, first: int, second: int) -> None:
    tree.after[first] = second
    tree.before[second] = first


@helper
def _replace_last(tree: Tree, node: int, old: int, new: int) -> None:
    """Make the subtrees that end at `old`, from `node` upward, end at `new`."""
    while tree.last[node] == old and old != new:  # The root is its own parent, so this stops there.
        tree.last[node] = new
        node = tree.parent[node]


@helper
def _detach(tree: Tree, top: int) -> None:
    """Take the subtree of `top` out of the ring."""
    link(tree, tree.before[top], tree.after[tree.last[top]])
    _replace_last(tree, tree.parent[top], tree.last[top], tree.before[top])


@helper
def attach(tree: Tree, top: int, parent: int) -> None:
    """Put the subtree of `top` into the ring as the first child of `parent`."""
    link(tree, tree.last[top], tree.after[parent])
    link(tree, parent, top)
    _replace_last(tree, parent, parent, tree.last[top])


@helper
def _turn_over(tree: Tree, bottom: int, top: int, parent: int, flow: int, cost: float) -> None:
    """Make `bottom` the head of the detached subtree of `top`, hanging by the given arc.

    The new preorder is the subtree of `bottom`, then for each node on the way up to `top` the two
    stretches of its old subtree that lie before and after the child we came from.
    """
    total = tree.size[top]
    node, size = bottom, total
    end = old_last = tree.last[bottom]
    left, right = tree.before[bottom], tree.after[end]
    while True:
        upper = tree.parent[node]
        tree.parent[node] = parent
        tree.flow[node], flow = flow, tree.flow[node]
        tree.cost[node], cost = cost, tree.cost[node]
        tree.size[node], size = size, total - tree.size[node]
        if node == top:
            break
        parent, node = node, upper
        next_left = tree.before[node]
        link(tree, end, node)
        end, left = left, next_left
        if tree.last[node] != old_last:
            link(tree, end, right)
            end = old_last = tree.last[node]
            right = tree.after[end]
    tree.last[node] = end
    while node != bottom:
        node = tree.parent[node]
        tree.last[node] = end


@helper
def _shift_potentials(tree: Tree, top: int, shift: float, grid: float) -> int:
    """Add `shift` to the potentials of a subtree, and return the number of nodes written."""
    potential = tree.potential
    first, final, count = top, tree.last[top], int(tree.size[top])
    # Only differences matter, so the rest of the tree may move instead, while that stays exact.
    if 2 * count > len(potential) and abs(potential[-1] - shift) < grid * GRID_STEPS:
        first, final = tree.after[final], tree.before[first]
        count, shift = len(potential) - count, -shift
    # Each step waits for a load from the ring, so walking from both ends takes half the time.
    for _ in range(count // 2):
        potential[first] += shift
        potential[final] += shift
        first, final = tree.after[first], tree.before[final]
    if count % 2:
        potential[first] += shift
    return count
