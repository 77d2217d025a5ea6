"""The pivots of `tree` for a problem with few points on one side, in time that follows those few.

Call the nodes of the short side hubs, and the others spokes. Nearly all spokes are leaves, so a
pivot that moves a hub moves thousands of potentials with it. Here a spoke holds only its step from
its parent, which is a hub or the root, and a pivot renews the hubs alone. The ring is not kept up,
and is threaded anew at the end. The pivots follow the same rule on the same grid, so the tree stays
strongly feasible and exact.

Pricing must be as cheap. The duals settle by about the same factor in each pass over the arcs, and
so a shortlist drops the arcs that they can no longer reach. All arcs are priced before the end.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._compiled.numba_ import helper, jit
from ..vertex import Indices
from .tree import Arcs, Nodes, Tree, attach, link

# Arcs that are priced for one pivot. They lie side by side, and so share their lines of the cache.
_BLOCK = 32
# An arc stays listed while its reduced cost is below this share of the worst violation. The duals
# may move farther, but then another list is drawn, which costs less than long ones do.
_KEPT = 0.5

_CURSOR = np.dtype(
    [
        ("count", np.int64),  # The length of the shortlist.
        ("read", np.int64),  # The next arc to price.
        ("kept", np.int64),  # How many arcs this pass has kept for the next.
        ("limit", np.float64),  # The largest reduced cost that this pass keeps.
        ("worst", np.float64),  # The largest violation that this pass has met.
    ],
    align=True,
)


class Hubs(NamedTuple):
    """What thin pivots need beside the tree."""

    first: int  # The hubs are the nodes from this one on.
    order: Nodes  # The hubs, each after all that lie above it.
    depth: Indices  # Of each hub and of the root, by node.
    shortlist: Arcs  # Arcs outside the tree.
    cursor: NDArray[Any]  # One record, from which a pass goes on after a return to Python.


def hubs_for(n: int, m: int, capacity: int) -> Hubs:
    ends = np.empty((2, capacity), np.uint32)
    return Hubs(
        first=n if m < n else 0,
        order=np.empty(min(n, m), np.uint32),
        depth=np.empty(n + m + 1, np.int64),
        shortlist=Arcs(ends[0], ends[1], np.empty(capacity)),
        cursor=np.zeros(1, _CURSOR),
    )


@jit()
def improve_thin(
    tree: Tree, hubs: Hubs, n: int, arcs: Arcs, count: int, grid: float, budget: int
) -> int:
    """`improve`, after which the potentials must be set anew."""
    root, cursor = len(tree.parent) - 1, hubs.cursor[0]
    for node in range(root):
        tree.potential[node] = _step(tree, n, node, grid)
    tree.potential[root], hubs.depth[root] = 0.0, 0
    _place_hubs(tree, hubs, n, grid)
    while budget > 0:
        if cursor["read"] < cursor["count"]:
            budget -= _pivot_on_block(tree, hubs, n, grid)
        elif cursor["worst"] > 0:
            _begin_pass(hubs, cursor["kept"], cursor["worst"] * _KEPT)
        elif _draw_shortlist(tree, hubs, arcs, count, grid):
            budget -= count
        else:
            break
    _thread(tree, hubs)
    return max(budget, 0)


@helper
def _is_hub(hubs: Hubs, node: int) -> bool:
    return hubs.first <= node < hubs.first + len(hubs.order)


@helper
def _step(tree: Tree, n: int, node: int, grid: float) -> float:
    """The potential of a node less that of its parent."""
    step: float = np.rint(tree.cost[node] / grid) * grid
    return step if node < n else -step


@helper
def _reduced(tree: Tree, hubs: Hubs, arcs: Arcs, arc: int) -> float:
    potential, tail, head = tree.potential, arcs.tail[arc], arcs.head[arc]
    at_tail, at_head = potential[tail], potential[head]
    # The root is its own parent and has potential 0, so it passes for a spoke.
    if not _is_hub(hubs, tail):
        at_tail += potential[tree.parent[tail]]
    if not _is_hub(hubs, head):
        at_head += potential[tree.parent[head]]
    return float(arcs.cost[arc] - (at_tail - at_head))


@helper
def _place_hubs(tree: Tree, hubs: Hubs, n: int, grid: float) -> None:
    """Work out the order, the depths and the potentials of the hubs."""
    parent, potential, order, depth = tree.parent, tree.potential, hubs.order, hubs.depth
    root, placed = len(parent) - 1, 0
    for hub in range(hubs.first, hubs.first + len(order)):
        depth[hub] = -1
    for hub in range(hubs.first, hubs.first + len(order)):
        # The hubs that wait for one above them are stacked in the unused end of `order`.
        node, top = np.uint32(hub), len(order)
        while depth[node] < 0:
            top -= 1
            order[top], node = node, parent[parent[node]]
        for waiting in range(top, len(order)):
            node = order[placed] = order[waiting]
            spoke = parent[node]
            above = potential[spoke] + potential[parent[spoke]]
            potential[node] = above + _step(tree, n, int(node), grid)
            depth[node] = depth[parent[spoke]] + (1 if spoke == root else 2)
            placed += 1


@helper
def _draw_shortlist(tree: Tree, hubs: Hubs, arcs: Arcs, count: int, grid: float) -> bool:
    """List the arcs that may soon enter the tree, or return False if none is violated."""
    worst = 0.0
    for arc in range(count):
        worst = max(worst, -_reduced(tree, hubs, arcs, arc))
    if worst <= grid:
        return False
    # Along sorted points each pass would move the duals by one point. So blocks are listed in the
    # scattered order of the multiples of the golden ratio.
    blocks, listed = 2 ** math.frexp(count // _BLOCK)[1], 0
    stride = int(0.618 * blocks) | 1
    for turn in range(blocks):
        first = turn * stride % blocks * _BLOCK
        for arc in range(first, min(first + _BLOCK, count)):
            tail, head = arcs.tail[arc], arcs.head[arc]
            outside = tree.parent[tail] != head and tree.parent[head] != tail
            if outside and _reduced(tree, hubs, arcs, arc) <= worst * _KEPT:
                _copy(arcs, arc, hubs.shortlist, listed)
                listed += 1
    _begin_pass(hubs, listed, worst * _KEPT)
    return True


@helper
def _copy(source: Arcs, arc: int, target: Arcs, place: int) -> None:
    target.tail[place], target.head[place] = source.tail[arc], source.head[arc]
    target.cost[place] = source.cost[arc]


@helper
def _begin_pass(hubs: Hubs, count: int, limit: float) -> None:
    cursor = hubs.cursor[0]
    cursor["count"], cursor["limit"] = count, limit
    cursor["read"], cursor["kept"], cursor["worst"] = 0, 0, 0.0


@helper
def _pivot_on_block(tree: Tree, hubs: Hubs, n: int, grid: float) -> int:
    """Price the next few arcs of the shortlist, pivot on the best, and return the visits made."""
    cursor, shortlist = hubs.cursor[0], hubs.shortlist
    start, kept = cursor["read"], cursor["kept"]
    stop = min(start + _BLOCK, cursor["count"])
    least, entering = -grid, -1
    for arc in range(start, stop):
        reduced = _reduced(tree, hubs, shortlist, arc)
        _copy(shortlist, arc, shortlist, kept)
        if reduced < least:
            least, entering = reduced, kept
        kept += reduced <= cursor["limit"]
        # From a good guess all spokes' best arcs are violated alike, so none is worth a search.
        if entering >= 0 and least <= 2 * grid - cursor["worst"] < 0:
            stop = arc + 1
            break
    cursor["read"], cursor["kept"] = stop, kept
    if entering < 0:
        return int(stop - start)
    cursor["worst"] = max(cursor["worst"], -least)
    _pivot(tree, hubs, n, entering, grid)
    return int(stop - start) + len(hubs.order)


@helper
def _depth(tree: Tree, hubs: Hubs, node: int) -> int:
    if _is_hub(hubs, node) or node == len(tree.parent) - 1:
        return int(hubs.depth[node])
    return int(hubs.depth[tree.parent[node]]) + 1


@helper
def _pivot(tree: Tree, hubs: Hubs, n: int, arc: int, grid: float) -> None:
    """Bring an arc of the shortlist into the tree. The arc that leaves takes its place there."""
    parent, flow, shortlist = tree.parent, tree.flow, hubs.shortlist
    tail, head, cost = shortlist.tail[arc], shortlist.head[arc], shortlist.cost[arc]

    tail_room = head_room = np.iinfo(np.int64).max
    tail_top = apex = tail
    head_top = other = head
    lead = _depth(tree, hubs, tail) - _depth(tree, hubs, head)
    while apex != other:
        if lead > 0:
            if apex < n and flow[apex] < tail_room:
                tail_room, tail_top = flow[apex], apex
            apex, lead = parent[apex], lead - 1
        else:
            if other >= n and flow[other] <= head_room:
                head_room, head_top = flow[other], other
            other, lead = parent[other], lead + 1
    mass = min(head_room, tail_room)
    for node, upward in (tail, -mass), (head, mass):
        while node != apex:
            flow[node] += upward if node < n else -upward
            node = parent[node]

    top, node, upper = (head_top, head, tail) if head_room <= tail_room else (tail_top, tail, head)
    shortlist.tail[arc], shortlist.head[arc] = (top, parent[top]) if top < n else (parent[top], top)
    shortlist.cost[arc] = tree.cost[top]
    while upper != top:
        lower = parent[node]
        parent[node] = upper
        flow[node], mass = mass, flow[node]
        tree.cost[node], cost = cost, tree.cost[node]
        tree.potential[node] = _step(tree, n, node, grid)
        upper, node = node, lower
    _place_hubs(tree, hubs, n, grid)


@helper
def _thread(tree: Tree, hubs: Hubs) -> None:
    """Make the ring, and the ends and sizes of subtrees, agree with the parents."""
    root = len(tree.parent) - 1
    for node in range(root + 1):
        tree.last[node], tree.size[node] = node, node == root
    link(tree, root, root)
    for hub in hubs.order:
        _hang(tree, tree.parent[hub])
        _hang(tree, hub)
    for node in range(root):
        _hang(tree, np.uint32(node))  # type: ignore[arg-type]
    node = tree.before[root]
    while node != root:
        tree.size[tree.parent[node]] += tree.size[node]
        node = tree.before[node]


@helper
def _hang(tree: Tree, node: int) -> None:
    """Put a node into the ring behind its parent, unless it is there."""
    if not tree.size[node]:
        tree.size[node] = 1
        attach(tree, node, tree.parent[node])
