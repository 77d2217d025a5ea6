"""The spanning tree of the primal network simplex, and the pivots on it.

Arcs run from a row to a column, from a row to the root (mass left unsent) and from the root to a
column (demand left unmet). So a row's arc to its parent points up the tree, and a column's down.

The arithmetic is exact, and with it the proof that pivoting ends. Masses are integers. Potentials
are multiples of a power of two, the `grid`, to which costs are rounded as they enter the tree.
The tree is strongly feasible: only arcs that point up may be empty.

`improve` does the ordinary pivots, and `improve_tall` those of a problem with one short side.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._compiled.numba_ import pointers, scalar_helper, scalar_jit
from ..vertex import Floats, Indices
from .state import GRID_STEPS, Arcs, Memory, Nodes, Progress, Tree, unpack

# The arcs that are priced for one pivot, over the square root of their number. Fewer give worse
# pivots, and more take longer than the pivots that they save.
_PRICING_BLOCK = 0.7
# A subtree is large if it has the first number of nodes, and the second as its share of all nodes.
# Putting off the shifts of smaller ones takes more checks than it saves.
_LARGE_SUBTREE, _LARGE_SHARE = 8192, 1 / 8
# Stale potentials are renewed after this many visits for each node, which take about as long.
_STALE_VISITS = 0.5
_NO_LIMIT = np.iinfo(np.int64).max


@scalar_helper
def set_potentials(tree: Tree, n: int, root: int, grid: float) -> None:
    """Give the root the potential 0, and every arc of the tree the reduced cost 0."""
    tree.potential[root] = 0.0
    node = tree.after[root]
    while node != root:
        step = np.rint(tree.cost[node] / grid) * grid
        tree.potential[node] = tree.potential[tree.parent[node]] + (step if node < n else -step)
        node = tree.after[node]


@scalar_helper
def improve(tree: Tree, progress: Progress, arcs: Arcs, count: int, budget: int) -> int:
    """Pivot until none of the first ``count`` arcs has a reduced cost below -grid.

    Return what is left of ``budget``, counted in visits to nodes and arcs: 0 if it ran out first.
    The next call then goes on from the same arc, or only the first arcs would ever be priced.

    The potentials of a large subtree are not shifted, but left stale for a while. They still find
    good arcs, each of which is then checked against the costs round its cycle.
    """
    n, root, grid = progress.n, progress.n + progress.m, progress.grid
    potential, tails, heads, costs = tree.potential, arcs.tail, arcs.head, arcs.cost
    block = math.floor(_PRICING_BLOCK * math.sqrt(count)) + 1
    position, priced, progress.next_arc = progress.next_arc, 0, 0
    stale, large = 0, max(_LARGE_SUBTREE, _LARGE_SHARE * root)  # Visits since they became stale.
    while priced < count or stale:
        if stale and (stale > _STALE_VISITS * root or priced >= count or budget <= 0):
            set_potentials(tree, n, root, grid)
            stale, priced, budget = 0, 0, budget - root
        if budget <= 0:
            progress.next_arc = position
            return 0
        stop = min(position + block, count)
        least, entering = -grid, -1
        for arc in range(position, stop):
            reduced = costs[arc] - (potential[tails[arc]] - potential[heads[arc]])
            if reduced < least:
                least, entering = reduced, arc
        priced += stop - position
        stale += (stop - position) >> 3 if stale else 0  # Pricing an arc is that much quicker.
        position = stop if stop < count else 0
        if entering < 0:
            continue
        tail, head, cost = tails[entering], heads[entering], costs[entering]
        if stale:
            difference, climbed = _sum_along_path(tree, n, tail, head, grid)
            stale, budget = stale + climbed, budget - climbed
            if cost - difference >= -grid:
                continue
        shift = np.rint(cost / grid) * grid - (potential[tail] - potential[head])
        top, inner, outer, mass, climbed = _push_round_cycle(tree, n, tail, head, _NO_LIMIT)
        _rehang(tree, top, inner, outer, mass, cost)
        if large < tree.size[inner] < root - large:
            stale += 1
        else:
            budget -= _shift_potentials(tree, root, inner, shift if inner == tail else -shift, grid)
        budget, priced = budget - priced - climbed, 0
    return budget if budget > 0 else 1


@scalar_helper
def _sum_along_path(tree: Tree, n: int, tail: int, head: int, grid: float) -> tuple[float, int]:
    """The true potential of ``tail`` less that of ``head``, and the length of the path between."""
    difference, length = 0.0, 0
    while tail != head:
        if tree.size[tail] < tree.size[head]:
            difference, tail = difference + _step(tree, n, tail, grid), tree.parent[tail]
        else:
            difference, head = difference - _step(tree, n, head, grid), tree.parent[head]
        length += 1
    return difference, length


@scalar_helper
def absorb(
    tree: Tree, n: int, root: int, tail: int, head: int, cost: float, flow: int, grid: float
) -> None:
    """Take in an arc that has flow but is outside the tree, by a pivot that adds no cost."""
    shift = np.rint(cost / grid) * grid - (tree.potential[tail] - tree.potential[head])
    start, end, limit = (tail, head, _NO_LIMIT) if shift < 0 else (head, tail, flow)
    top, inner, outer, mass, _ = _push_round_cycle(tree, n, start, end, limit)
    if top >= 0:
        _rehang(tree, top, inner, outer, flow + mass if shift < 0 else flow - mass, cost)
        _shift_potentials(tree, root, inner, shift if inner == tail else -shift, grid)


@scalar_helper
def _push_round_cycle(
    tree: Tree, n: int, tail: int, head: int, limit: int
) -> tuple[int, int, int, int, int]:
    """Send as much mass as possible, up to ``limit``, round the cycle that a new arc closes.

    Return the node whose arc to its parent leaves the tree, or -1 if the limit blocks first; the
    new arc's end below that node; its other end; the mass sent; and the length of the cycle.
    """
    parent, size, flow = tree.parent, tree.size, tree.flow

    # Climb from both ends to the apex of the cycle. The arc that leaves is the last one to block,
    # going round from the apex along the new arc. That keeps the tree strongly feasible.
    tail_room, head_room, tail_top, apex = limit, _NO_LIMIT, -1, tail
    head_top = other = head
    length = 0
    while apex != other:
        length += 1
        if size[apex] < size[other]:
            if apex < n and flow[apex] < tail_room:
                tail_room, tail_top = flow[apex], apex
            apex = parent[apex]
        else:
            if other >= n and flow[other] <= head_room:
                head_room, head_top = flow[other], other
            other = parent[other]
    if head_room <= tail_room:
        top, inner, outer, mass, inward = head_top, head, tail, head_room, -head_room
    else:
        top, inner, outer, mass, inward = tail_top, tail, head, tail_room, tail_room

    # The subtree under `top` leaves one side of the cycle and joins the other.
    moved, node, above_top = size[top] if top >= 0 else 0, inner, False
    while node != apex:
        flow[node] += -inward if node < n else inward
        if above_top:
            size[node] -= moved
        above_top |= node == top
        node = parent[node]
    node = outer
    while node != apex:
        flow[node] += inward if node < n else -inward
        size[node] += moved
        node = parent[node]
    return top, inner, outer, mass, length


@scalar_helper
def _rehang(tree: Tree, top: int, inner: int, outer: int, flow: int, cost: float) -> None:
    """Cut off the subtree of ``top``, and hang it from ``outer`` by its node ``inner``.

    The new arc has this flow and cost.
    """
    parent, after, before, last = tree.parent, tree.after, tree.before, tree.last

    # Take the subtree out of the ring.
    left, right = before[top], after[last[top]]
    after[left], before[right] = right, left
    _replace_last(tree, parent[top], last[top], left)

    # Reverse the path from `inner` up to `top`. The new preorder is the subtree of `inner`, and
    # then for each node of the path the two stretches of its old subtree that lie before and after
    # the child from which we came.
    node, new_parent, total = inner, outer, tree.size[top]
    size, end = total, last[inner]
    old_last, left, right = end, before[inner], after[end]
    while True:
        old_parent, parent[node] = parent[node], new_parent
        tree.flow[node], flow = flow, tree.flow[node]
        tree.cost[node], cost = cost, tree.cost[node]
        tree.size[node], size = size, total - tree.size[node]
        if node == top:
            break
        new_parent, node = node, old_parent
        next_left = before[node]
        after[end], before[node] = node, end
        end, left = left, next_left
        if last[node] != old_last:
            after[end], before[right] = right, end
            end = old_last = last[node]
            right = after[end]
    while node != outer:
        last[node] = end
        node = parent[node]
    _attach(tree, inner, outer)


@scalar_helper
def _attach(tree: Tree, top: int, parent: int) -> None:
    """Put the subtree of ``top`` into the ring, as the first child of ``parent``."""
    end, following = tree.last[top], tree.after[parent]
    tree.after[end], tree.before[following] = following, end
    tree.after[parent], tree.before[top] = top, parent
    _replace_last(tree, parent, parent, end)


@scalar_helper
def _replace_last(tree: Tree, node: int, old: int, new: int) -> None:
    """Make the subtrees that end at ``old``, from ``node`` upward, end at ``new``."""
    while tree.last[node] == old and old != new:  # The root is its own parent, so this stops there.
        tree.last[node] = new
        node = tree.parent[node]


@scalar_helper
def _shift_potentials(tree: Tree, root: int, top: int, shift: float, grid: float) -> int:
    """Add ``shift`` to the potentials of a subtree, and return the number of nodes written."""
    potential = tree.potential
    first, final, count = top, tree.last[top], int(tree.size[top])
    # Only differences matter. So if the rest of the tree is smaller, it moves the other way
    # instead, as long as the root's potential stays small enough for sums to be exact.
    if 2 * count > root + 1 and abs(potential[root] - shift) < grid * GRID_STEPS:
        first, final = tree.after[final], tree.before[first]
        count, shift = root + 1 - count, -shift
    # Each step waits for a load from the ring, so walking from both ends takes half the time.
    for _ in range(count >> 1):
        potential[first] += shift
        potential[final] += shift
        first, final = tree.after[first], tree.before[final]
    if count & 1:
        potential[first] += shift
    return count


# Pivots for a tall problem, or a wide one, in time that follows its short side.
#
# Call the nodes of the short side hubs, and the others spokes. Nearly all spokes are leaves, so an
# ordinary pivot that moves a hub shifts thousands of potentials. Here a spoke stores only its
# potential less that of its parent, which is a hub or the root, and a pivot updates the hubs alone.
# The ring is not kept up, and is rebuilt at the end. `Tree.size` meanwhile holds a number that
# falls with depth, which is all that the search for a cycle needs of it.
#
# Pricing must be as cheap. The violations shrink by about the same factor in each pass over the
# arcs, so each pass drops the arcs that the duals can no longer reach from a shortlist. All arcs
# are priced again before the end.

# The arcs that are priced for one pivot. They lie side by side, and so share lines of the cache.
_TALL_BLOCK = 32
# An arc stays on the shortlist while its reduced cost is below this share of the worst violation.
# The duals may move farther, but making a new list then costs less than keeping long ones.
_SHORTLIST_SHARE = 0.5


class Hubs(NamedTuple):
    """What the pivots of a tall problem need beside the tree."""

    first: int  # The hubs are the nodes from `first` up to `end`.
    end: int
    order: Nodes  # The hubs, each after all that lie above it.
    shortlist: Arcs  # Arcs outside the tree.
    # A pass goes on from these two after a return to Python.
    cursor: Indices  # The length of the shortlist, the next arc to price, and the number kept.
    bounds: Floats  # The largest reduced cost that the pass keeps, and its worst violation so far.

    @staticmethod
    def allocate(n: int, m: int, capacity: int) -> "Hubs":
        first, end = (n, n + m) if m < n else (0, n)
        order, tails, heads = (np.empty(k, np.uint32) for k in (end - first, capacity, capacity))
        shortlist = Arcs(tails, heads, np.empty(capacity))
        return Hubs(first, end, order, shortlist, np.zeros(3, np.int64), np.zeros(2))


_LENGTH, _NEXT, _KEPT = range(3)
_LIMIT, _WORST = range(2)


@scalar_jit
def improve_tall(memory: Memory, given_hubs: Hubs, budget: int) -> bool:
    """`improve` for a tall problem. Return whether it has ended within the budget.

    Afterwards the tree is whole, but for its potentials.
    """
    state, hubs = unpack(memory), pointers(given_hubs)
    progress, tree, cursor, bounds = state.progress, state.tree, hubs.cursor, hubs.bounds
    n, root, grid = progress.n, progress.n + progress.m, progress.grid
    for node in range(root):
        tree.potential[node] = _step(tree, n, node, grid)
    tree.potential[root] = 0.0
    _place_hubs(tree, hubs, n, root, grid)
    while budget > 0:
        if cursor[_NEXT] < cursor[_LENGTH]:
            budget -= _pivot_on_block(tree, hubs, n, root, grid)
            continue
        length, worst = cursor[_KEPT], bounds[_WORST]
        if worst == 0:
            length, worst = _make_shortlist(tree, hubs, state.arcs, progress.arc_count, grid)
            if worst <= grid:
                break
            budget -= progress.arc_count
        cursor[_LENGTH], cursor[_NEXT], cursor[_KEPT] = length, 0, 0
        bounds[_LIMIT], bounds[_WORST] = worst * _SHORTLIST_SHARE, 0.0
    _rebuild_ring(tree, hubs, root)
    return budget > 0


@scalar_helper
def _step(tree: Tree, n: int, node: int, grid: float) -> float:
    """The potential of a node less that of its parent."""
    step: float = np.rint(tree.cost[node] / grid) * grid
    return step if node < n else -step


@scalar_helper
def _reduced_cost(tree: Tree, hubs: Hubs, arcs: Arcs, arc: int) -> float:
    potential, tail, head = tree.potential, arcs.tail[arc], arcs.head[arc]
    at_tail, at_head = potential[tail], potential[head]
    # The root is its own parent and has the potential 0, so it can be treated as a spoke.
    if not hubs.first <= tail < hubs.end:
        at_tail += potential[tree.parent[tail]]
    if not hubs.first <= head < hubs.end:
        at_head += potential[tree.parent[head]]
    reduced: float = arcs.cost[arc] - (at_tail - at_head)
    return reduced


@scalar_helper
def _place_hubs(tree: Tree, hubs: Hubs, n: int, root: int, grid: float) -> None:
    """Work out the order and the potentials of the hubs, and `size` for them and their parents."""
    parent, potential, size, order = tree.parent, tree.potential, tree.size, hubs.order
    count, placed = hubs.end - hubs.first, 0
    size[root] = root + 1
    for hub in range(hubs.first, hubs.end):
        size[hub] = 0
    for hub in range(hubs.first, hubs.end):
        # The hubs that wait for one above them are stacked in the unused end of `order`.
        node, top = hub, count
        while not size[node]:
            top -= 1
            order[top], node = node, parent[parent[node]]
        for waiting in range(top, count):
            node = order[placed] = order[waiting]
            spoke = parent[node]
            above = potential[spoke] + potential[parent[spoke]]
            potential[node] = above + _step(tree, n, node, grid)
            size[spoke] = size[parent[spoke]] - (spoke != root)
            size[node] = size[spoke] - 1
            placed += 1


@scalar_helper
def _make_shortlist(
    tree: Tree, hubs: Hubs, arcs: Arcs, count: int, grid: float
) -> tuple[int, float]:
    """List the arcs that may soon enter the tree. Return their number and the worst violation."""
    worst, listed = 0.0, 0
    for arc in range(count):
        worst = max(worst, -_reduced_cost(tree, hubs, arcs, arc))
    # If the points are sorted, a pass in their order would move the duals by one point only. So
    # the blocks are listed in the scattered order of the multiples of the golden ratio.
    _, bits = math.frexp(count // _TALL_BLOCK)
    blocks = 1 << bits if worst > grid else 0
    stride = math.floor(0.618 * blocks) | 1
    for turn in range(blocks):
        first = turn * stride % blocks * _TALL_BLOCK
        for arc in range(first, min(first + _TALL_BLOCK, count)):
            tail, head = arcs.tail[arc], arcs.head[arc]
            outside = tree.parent[tail] != head and tree.parent[head] != tail
            if outside and _reduced_cost(tree, hubs, arcs, arc) <= worst * _SHORTLIST_SHARE:
                _copy_arc(arcs, arc, hubs.shortlist, listed)
                listed += 1
    return listed, worst


@scalar_helper
def _copy_arc(source: Arcs, arc: int, target: Arcs, place: int) -> None:
    target.tail[place], target.head[place] = source.tail[arc], source.head[arc]
    target.cost[place] = source.cost[arc]


@scalar_helper
def _pivot_on_block(tree: Tree, hubs: Hubs, n: int, root: int, grid: float) -> int:
    """Price the next few arcs of the shortlist, pivot on the best, and return the visits made."""
    cursor, shortlist, parent = hubs.cursor, hubs.shortlist, tree.parent
    start, kept, limit, worst = (
        cursor[_NEXT],
        cursor[_KEPT],
        hubs.bounds[_LIMIT],
        hubs.bounds[_WORST],
    )
    stop = min(start + _TALL_BLOCK, cursor[_LENGTH])
    least, entering = -grid, -1
    for arc in range(start, stop):
        reduced = _reduced_cost(tree, hubs, shortlist, arc)
        _copy_arc(shortlist, arc, shortlist, kept)
        if reduced < least:
            least, entering = reduced, kept
        kept += reduced <= limit
        # An arc that ties with the worst so far is taken at once. After a good guess, the best arcs
        # of all spokes are violated alike, and looking further would gain nothing.
        if entering >= 0 and least <= 2 * grid - worst < 0:
            stop = arc + 1
            break
    cursor[_NEXT], cursor[_KEPT] = stop, kept
    visits: int = stop - start
    if entering < 0:
        return visits
    hubs.bounds[_WORST] = max(worst, -least)

    tail, head, cost = shortlist.tail[entering], shortlist.head[entering], shortlist.cost[entering]
    for end in tail, head:
        if end != root:
            tree.size[end] = tree.size[parent[end]] - 1
    top, node, new_parent, mass, _ = _push_round_cycle(tree, n, tail, head, _NO_LIMIT)
    # The arc that leaves the tree takes the entering one's place in the shortlist.
    shortlist.tail[entering] = top if top < n else parent[top]
    shortlist.head[entering] = parent[top] if top < n else top
    shortlist.cost[entering] = tree.cost[top]
    while new_parent != top:
        old_parent, parent[node] = parent[node], new_parent
        tree.flow[node], mass = mass, tree.flow[node]
        tree.cost[node], cost = cost, tree.cost[node]
        tree.potential[node] = _step(tree, n, node, grid)
        new_parent, node = node, old_parent
    _place_hubs(tree, hubs, n, root, grid)
    return visits + hubs.end - hubs.first


@scalar_helper
def _rebuild_ring(tree: Tree, hubs: Hubs, root: int) -> None:
    """Make the ring, and the ends and sizes of subtrees, agree with the parents."""
    for node in range(root + 1):
        tree.last[node], tree.size[node] = node, node == root
    tree.after[root] = tree.before[root] = root
    for k in range(hubs.end - hubs.first):
        _add_to_ring(tree, tree.parent[hubs.order[k]])
        _add_to_ring(tree, hubs.order[k])
    for node in range(root):
        _add_to_ring(tree, node)
    node = tree.before[root]
    while node != root:
        tree.size[tree.parent[node]] += tree.size[node]
        node = tree.before[node]


@scalar_helper
def _add_to_ring(tree: Tree, node: int) -> None:
    """Put a node into the ring behind its parent, unless it is there already."""
    if not tree.size[node]:
        tree.size[node] = 1
        _attach(tree, node, tree.parent[node])
