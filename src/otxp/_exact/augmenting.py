"""Assignment by shortest augmenting paths (Jonker and Volgenant, 1987). It imports numba.

Each point of the short side is added in turn, by Dijkstra's search over the reduced costs. So the
time follows the short side, and the points of the long side that stay free cost one pass each.
"""

import numpy as np

from .._backend import Host
from .._compiled.numba_ import allocating_helper, helper, jit
from .vertex import HUGE, SHRINK, Floats, Indices

MATCHED, INFEASIBLE, FAULTY, COARSE, PAUSED = range(5)

# A cost below this share of the duals keeps under six digits in a sum with them.
_FINE = 2.0**-32
# Pairs visited between returns to Python, which can then act on Ctrl-C: about 0.1 s.
_BUDGET = 2**26


@jit()
def match_many(
    costs: Floats,
    rows: Host,
    columns: Host,
    limit: float,
    partners: Indices,
    duals: Floats,
    outcomes: Indices,
) -> None:
    """Go on with the problems whose outcome is PAUSED, for a while.

    Each problem's rows come before its columns in `partners`, which starts at -1, and in `duals`,
    which starts at 0. Costs are FAULTY unless they are +inf or at most `limit` in magnitude.
    A matching is COARSE if rounding may have decided between its small costs.
    """
    _, n, m = costs.shape
    scratch, budget = np.empty(n * m), _BUDGET
    places = np.empty(n + m, np.int64)
    for k in range(len(costs)):
        if outcomes[k] != PAUSED or budget <= 0:
            continue
        tall = _list(rows[k], 0, places)
        wide = _list(columns[k], n, places[tall:])
        sides = places[:tall], places[tall : tall + wide]
        short, long = sides if tall <= wide else (sides[1], sides[0])
        cost = scratch[: tall * wide].reshape(len(short), len(long))
        if not _gather(costs[k], sides[0], sides[1], limit, scratch):
            outcomes[k] = FAULTY
            continue
        outcomes[k], budget = _match(cost, short, long, partners[k], duals[k], budget)


@helper
def _list(mask: Host, first: int, places: Indices) -> int:
    count = 0
    for i in range(len(mask)):
        if mask[i]:
            places[count] = first + i
            count += 1
    return count


@helper
def _gather(cost: Floats, rows: Indices, columns: Indices, limit: float, out: Floats) -> bool:
    """Copy the costs of those who take part, the short side first. Return if all are allowed."""
    n, tall, wide = len(cost), len(rows), len(columns)
    down, across = (wide, 1) if tall <= wide else (1, tall)
    huge, ordinary = False, min(limit, HUGE)
    for i in range(tall):
        for j in range(wide):
            out[i * down + j * across] = entry = cost[rows[i], columns[j] - n]
            if not abs(entry) <= ordinary and entry != np.inf:
                if not abs(entry) <= limit:
                    return False
                huge = True
    for place in range(tall * wide if huge else 0):
        out[place] *= SHRINK
    return True


@allocating_helper
def _match(
    cost: Floats, short: Indices, long: Indices, partners: Indices, duals: Floats, budget: int
) -> tuple[int, int]:
    """Give partners to the short side. Return the outcome, and what is left of the budget."""
    n, m = cost.shape
    # Here points go by their places in `short` and `long`.
    links, numbers = np.empty((4, m), np.int64), np.empty((3, m))
    owner, before, settled, mate = links[0], links[1], links[2], links[3]
    g, open_g, length = numbers[0], numbers[1], numbers[2]
    for j in range(m):
        owner[j], g[j] = -1, duals[long[j]]
    done = j = 0
    while done < n and partners[short[done]] >= 0:  # What an earlier call has matched.
        j = 0
        while long[j] != partners[short[done]]:
            j += 1
        owner[j], mate[done] = done, j
        done += 1

    while done < n and budget > 0:
        for j in range(m):
            open_g[j], length[j] = g[j], np.inf
        i, count, reach, end = done, 0, 0.0, -1
        while i >= 0:
            end, shortest = _relax(
                cost[i], i, reach - duals[short[i]], open_g, length, before, owner
            )
            if shortest == np.inf:
                return INFEASIBLE, budget
            # Settled columns leave the search, and their duals hold the paths' lengths meanwhile.
            reach, settled[count], i = shortest, end, owner[end]
            g[end] += reach
            open_g[end], length[end] = -np.inf, np.inf
            if i >= 0:
                count += 1
        budget -= m * (count + 1)
        duals[short[done]] += reach
        g[end] = 0.0
        for step in range(count):
            j = settled[step]
            g[j] -= reach
            duals[short[owner[j]]] = cost[owner[j], j] - g[j]
        while i != done:
            i = before[end]
            owner[end] = i
            mate[i], end = end, mate[i]
        done += 1

    for j in range(m):
        duals[long[j]] = g[j]
        if owner[j] >= 0:
            partners[long[j]], partners[short[owner[j]]] = short[owner[j]], long[j]
    if done < n:
        return PAUSED, budget
    return (COARSE if _is_coarse(cost, mate, duals) else MATCHED), budget


@helper
def _is_coarse(cost: Floats, mate: Indices, duals: Floats) -> bool:
    """Whether a matched cost and a different unmatched one are both lost beside the duals.

    Duals grow that large if some point has to take a sentinel, such as 1e18.
    """
    n, m = cost.shape
    fine, least, most = 0.0, np.inf, -np.inf
    for dual in duals:
        fine = max(fine, _FINE * abs(dual))
    for i in range(n):
        if abs(cost[i, mate[i]]) < fine:
            least, most = min(least, cost[i, mate[i]]), max(most, cost[i, mate[i]])
    for i in range(n if least <= most else 0):
        for j in range(m):
            if abs(cost[i, j]) < fine and j != mate[i] and not least == cost[i, j] == most:
                return True
    return False


@helper
def _relax(
    costs: Floats, i: int, start: float, g: Floats, length: Floats, before: Indices, owner: Indices
) -> tuple[int, float]:
    """Shorten the paths through row i. Return the nearest column, a free one among equals."""
    nearest, shortest = 0, np.inf
    for j in range(len(costs)):
        through = (costs[j] - g[j]) + start
        if through < length[j]:
            length[j], before[j] = through, i
        if length[j] <= shortest and (length[j] < shortest or owner[j] < 0):
            nearest, shortest = j, length[j]
    return nearest, shortest
