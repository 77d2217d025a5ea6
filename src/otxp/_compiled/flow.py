"""A maximum flow from rows to columns, by the push-relabel method.

SciPy's cannot be interrupted, and does not stop once the answer is known. A pair can carry any
amount, so mass moves from a row to a column along any pair, and back along one that has some.
"""

from typing import NamedTuple

import numpy as np

from .._backend import Host
from .numba_ import scalar_jit

# Heights are measured anew once the pushes have looked at this many times the number of arcs.
# Less often, mass wanders by stale heights; more often, measuring takes most of the time.
LOOKS = 2
# Python acts on Ctrl-C only between compiled calls. This many arcs take under 0.1 s, even if each
# misses the cache.
ARCS_PER_CALL = 2**19


class Network(NamedTuple):
    """The first nodes are the rows, and the rest the columns. A pair is an arc at both its ends."""

    rows: int
    starts: Host  # Where each node's arcs begin.
    ends: Host  # The node to which an arc leads.
    pairs: Host  # The pair of an arc.
    flow: Host  # On each pair.
    excess: Host  # At each node. Below 0, it is the room that a column has left.


def can_move(amount: float, rows: Host, columns: Host, supply: Host, room: Host) -> bool:
    """Whether the pairs can take so much of the rows' ``supply`` to the columns' ``room``.

    Both hold whole numbers.
    """
    network = _network(rows, columns, supply, room)
    excess, total = network.excess, int(network.excess[: network.rows].sum())
    while total - excess[excess > 0].sum() < amount:
        heights, order = _heights(network)
        if total - excess[heights == len(excess)].sum() < amount:  # That much can reach no room.
            return False
        # The highest nodes go first, so that one wave takes along all that lies on its way.
        active = order[excess[order] > 0][::-1]
        queue, first, waiting, looks = _padded(active, len(excess)), 0, len(active), 0
        while waiting and looks <= LOOKS * len(network.ends):
            first, waiting = _push(network, heights, queue, first, waiting)
            looks += min(ARCS_PER_CALL, len(network.ends))
    return True


def _padded(nodes: Host, size: int) -> Host:
    return np.pad(nodes, (0, size - len(nodes)))


def _network(rows: Host, columns: Host, supply: Host, room: Host) -> Network:
    n, k, excess = len(supply), len(rows), np.concatenate([supply, -room]).astype(np.int64)
    tails = np.concatenate([rows, columns], dtype=np.int64)
    tails[k:] += n
    starts = np.cumulative_sum(np.bincount(tails, minlength=len(excess)), include_initial=True)
    ends, pairs, free = np.empty_like(tails), np.empty_like(tails), starts.copy()
    for lo in range(0, 2 * k, ARCS_PER_CALL):
        _place_arcs(lo, min(lo + ARCS_PER_CALL, 2 * k), tails, free, ends, pairs)
    return Network(n, starts, ends, pairs, np.zeros(k, np.int64), excess)


@scalar_jit
def _place_arcs(lo: int, hi: int, tails: Host, free: Host, ends: Host, pairs: Host) -> None:
    """A step of a counting sort by node. ``free`` holds each node's next place."""
    k = len(tails) // 2
    for arc in range(lo, hi):
        place = free[tails[arc]]
        ends[place], pairs[place] = (tails[arc + k], arc) if arc < k else (tails[arc - k], arc - k)
        free[tails[arc]] += 1


def _heights(network: Network) -> tuple[Host, Host]:
    """Each node's number of steps from any room, and the nodes that reach some, nearest first.

    The height of any other is the number of nodes.
    """
    nodes, with_room = len(network.excess), np.flatnonzero(network.excess < 0)
    heights, order = np.where(network.excess < 0, 0, nodes), _padded(with_room, nodes)
    done, count = 0, len(with_room)
    while done < count:
        done, count = _search(network, heights, order, done, count)
    return heights, order[:count]


@scalar_jit
def _search(network: Network, heights: Host, order: Host, done: int, count: int) -> tuple[int, int]:
    """Go on with a breadth-first search, against the direction in which mass can move."""
    rows, starts, ends, pairs, flow, _ = network
    looks = 0
    while done < count and looks < ARCS_PER_CALL:
        node = order[done]
        for arc in range(starts[node], starts[node + 1]):
            end = ends[arc]
            if heights[end] == len(heights) and (node >= rows or flow[pairs[arc]] > 0):
                heights[end], order[count] = heights[node] + 1, end
                count += 1
        done, looks = done + 1, looks + starts[node + 1] - starts[node]
    return done, count


@scalar_jit
def _push(
    network: Network, heights: Host, queue: Host, first: int, waiting: int
) -> tuple[int, int]:
    """Push excess downhill from the nodes in a circular queue, and raise those that keep some."""
    rows, starts, ends, pairs, flow, excess = network
    nodes, looks = len(excess), 0
    while waiting and looks < min(ARCS_PER_CALL, len(ends)):
        node, lowest = queue[first], nodes
        first, waiting = (first + 1) % nodes, waiting - 1
        # A row first fills what room it sees. Else a hub would offer all to one column at a time.
        for arc in range(starts[node], starts[node + 1] if node < rows else 0):
            moved = max(min(excess[node], -excess[ends[arc]]), 0)
            flow[pairs[arc]] += moved
            excess[node] -= moved
            excess[ends[arc]] += moved
        for arc in range(starts[node], starts[node + 1]):
            end, pair = ends[arc], pairs[arc]
            moved = excess[node] if node < rows else min(excess[node], flow[pair])
            looks += 1
            if moved > 0 and heights[end] >= heights[node]:
                lowest = min(lowest, heights[end])
            elif moved > 0:
                if excess[end] <= 0 < excess[end] + moved:
                    queue[(first + waiting) % nodes] = end
                    waiting += 1
                flow[pair] += moved if node < rows else -moved
                excess[node] -= moved
                excess[end] += moved
                if excess[node] == 0:
                    break
        if excess[node] > 0:
            heights[node] = min(lowest + 1, nodes)
            if heights[node] < nodes:
                queue[(first + waiting) % nodes] = node
                waiting += 1
    return first, waiting
