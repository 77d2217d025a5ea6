"""Assignment by shortest augmenting paths (Jonker and Volgenant, 1987). It imports numba.

Each point of the short side is added in turn, by Dijkstra's search over the reduced costs. So the
time follows the short side, and the points of the long side that stay free cost one pass each.
Below, i counts the points of the short side that take part, and j those of the long side.
"""

from typing import NamedTuple

import numpy as np

from .._backend import Host
from .._compiled.numba_ import offset, plain, pointers, scalar_helper, scalar_jit
from .._compiled.threads import stop_if_interrupted
from .vertex import HUGE, SHRINK, Floats, Indices

# How a problem ends. It is INVALID if a cost is neither +inf nor within the limit, and COARSE if
# rounding may have decided between its small costs.
MATCHED, INFEASIBLE, INVALID, COARSE = range(4)

# A cost below this share of the duals keeps fewer than six digits in a sum with them.
_FINE = 2.0**-32
# Pairs visited between two returns to Python, which then acts on Ctrl-C: about 0.1 s.
_BUDGET = 2**26
# The vectors of n + m entries that `_match_some` cuts from each of its two work arrays.
_INTEGER_VECTORS, _FLOAT_VECTORS = 6, 4


def match_by_paths(costs: Host, rows: Host, columns: Host, limit: float) -> tuple[Host, Host]:
    """Each row's column or -1, and each problem's outcome, for (k, n, m) costs and their masks."""
    count, n, m = costs.shape
    # The masks go as bytes, since numba cannot read a boolean through an address.
    arrays = np.require(costs, np.float64, "A"), rows.view(np.uint8), columns.view(np.uint8)
    costs, rows, columns = (plain(x, 1).reshape(-1) for x in arrays)
    chosen, outcomes = np.full((count, n), -1), np.empty(count, np.int64)
    problems = _Problems(n, m, limit, costs, rows, columns, chosen.reshape(-1), outcomes)
    integers = np.zeros(2 + _INTEGER_VECTORS * (n + m), np.int64)
    floats = np.empty(_FLOAT_VECTORS * (n + m) + n * m)
    while not _match_some(problems, integers, floats):
        stop_if_interrupted()
    return chosen, outcomes


class _Problems(NamedTuple):
    """A batch and its answers, in flat vectors."""

    n: int
    m: int
    limit: float  # The largest magnitude that a finite cost may have.
    costs: Floats
    rows: Host
    columns: Host
    chosen: Indices
    outcomes: Indices


class _Matching(NamedTuple):
    """One problem while it is solved."""

    cost: Floats  # (short, long)
    f: Floats
    g: Floats
    column_of: Indices  # The j that each i is matched to.
    row_of: Indices  # The i that each j is matched to, or -1.
    # For the search of one path.
    length: Floats  # Of the shortest path to each j so far.
    previous: Indices  # The i from which that path comes.
    open_g: Floats  # g, or -inf where the length is final.
    settled: Indices  # Those j, in the order in which they were reached.


@scalar_jit
def _match_some(given: _Problems, integers: Indices, floats: Floats) -> bool:
    """Go on with the batch for a while, and return whether it is finished.

    ``integers`` begins with the problem to go on with, and the number of its matched points.
    """
    problems, n, m, budget = pointers(given), given.n, given.m, _BUDGET
    cursor, numbers, size = pointers(integers), pointers(floats), n + m
    rows, columns = offset(cursor, 2), offset(cursor, 2 + size)
    matching = _Matching(
        cost=offset(numbers, 4 * size),
        f=numbers,
        g=offset(numbers, size),
        column_of=offset(rows, 2 * size),
        row_of=offset(rows, 3 * size),
        length=offset(numbers, 2 * size),
        previous=offset(rows, 4 * size),
        open_g=offset(numbers, 3 * size),
        settled=offset(rows, 5 * size),
    )
    for k in range(cursor[0], len(given.outcomes)):
        height = _list_present(offset(problems.rows, k * n), n, rows)
        width = _list_present(offset(problems.columns, k * m), m, columns)
        short, long = (height, width) if height <= width else (width, height)
        outcome, matched, cursor[1] = MATCHED, cursor[1], 0
        if not matched and not _gather(problems, k, rows, height, columns, width, matching):
            outcome = INVALID
        while outcome == MATCHED and matched < short:
            if budget <= 0:
                cursor[0], cursor[1] = k, matched
                return False
            steps = _augment(matching, matched, long)
            outcome = MATCHED if steps else INFEASIBLE
            matched, budget = matched + 1, budget - steps * long
        if outcome == MATCHED:
            for i in range(short):
                j = matching.column_of[i]
                row, column = (i, j) if height <= width else (j, i)
                problems.chosen[k * n + rows[row]] = columns[column]
            outcome = COARSE if _is_coarse(matching, short, long) else MATCHED
        problems.outcomes[k] = outcome
    return True


@scalar_helper
def _list_present(mask: Host, size: int, present: Indices) -> int:
    count = 0
    for point in range(size):
        if mask[point]:
            present[count] = point
            count += 1
    return count


@scalar_helper
def _gather(
    problems: _Problems, k: int, rows: Indices, height: int, columns: Indices, width: int,
    matching: _Matching,
) -> bool:  # fmt: skip
    """Start an empty matching, with the costs of those who take part.

    Return False if a cost is NaN or out of range.
    """
    down, across = (width, 1) if height <= width else (1, height)
    huge, ordinary = False, min(problems.limit, HUGE)
    for row in range(height):
        costs = offset(problems.costs, (k * problems.n + rows[row]) * problems.m)
        for column in range(width):
            matching.cost[row * down + column * across] = cost = costs[columns[column]]
            if not abs(cost) <= ordinary and cost != np.inf:
                if not abs(cost) <= problems.limit:
                    return False
                huge = True
    for place in range(height * width if huge else 0):
        matching.cost[place] *= SHRINK
    for point in range(height + width):
        matching.f[point], matching.g[point], matching.row_of[point] = 0.0, 0.0, -1
    return True


@scalar_helper
def _augment(matching: _Matching, start: int, long: int) -> int:
    """Match the point ``start`` by a shortest path. Return the search's steps, or 0 for no path."""
    cost, f, g, column_of, row_of, length, previous, open_g, settled = matching
    for j in range(long):
        open_g[j], length[j] = g[j], np.inf

    i, steps, shortest, end = start, 0, 0.0, 0
    while i >= 0:
        # Shorten the paths through i, and find the nearest j. Among equals a free one ends sooner.
        costs, before, shortest = offset(cost, i * long), shortest - f[i], np.inf
        for j in range(long):
            through = (costs[j] - open_g[j]) + before
            if through < length[j]:
                length[j], previous[j] = through, i
            if length[j] <= shortest and (length[j] < shortest or row_of[j] < 0):
                end, shortest = j, length[j]
        if shortest == np.inf:
            return 0
        # This j leaves the search. Its dual is raised by its own path's length now, and lowered by
        # that of the whole path below.
        settled[steps], open_g[end], length[end] = end, -np.inf, np.inf
        g[end] += shortest
        i, steps = row_of[end], steps + 1

    f[start], g[end] = shortest, 0.0
    for step in range(steps - 1):
        j = settled[step]
        g[j] -= shortest
        f[row_of[j]] = cost[row_of[j] * long + j] - g[j]
    while i != start:
        i = row_of[end] = previous[end]
        column_of[i], end = end, column_of[i]
    return steps


@scalar_helper
def _is_coarse(matching: _Matching, short: int, long: int) -> bool:
    """Whether a matched cost and a different unmatched one are both lost beside the duals.

    Duals grow that large if some point has to take a sentinel, such as 1e18.
    """
    cost, column_of = matching.cost, matching.column_of
    fine, least, most = 0.0, np.inf, -np.inf
    for point in range(long):
        fine = max(fine, _FINE * max(abs(matching.f[point]), abs(matching.g[point])))
    for i in range(short):
        paid = cost[i * long + column_of[i]]
        if abs(paid) < fine:
            least, most = min(least, paid), max(most, paid)
    for i in range(short if least <= most else 0):
        for j in range(long):
            other = cost[i * long + j]
            if abs(other) < fine and j != column_of[i] and not least == other == most:
                return True
    return False
