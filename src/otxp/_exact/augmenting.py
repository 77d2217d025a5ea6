"""Assignment by shortest augmenting paths (Jonker and Volgenant, 1987). It imports numba.

Each point of the short side is added in turn, by Dijkstra's search over the reduced costs. So the
time follows the short side, and the points of the long side that stay free cost one pass each.
Below, i counts the points of the short side that take part, and j those of the long side.

The searches are short if few points compete for the same partners, or if the duals are nearly
right. So a square problem whose searches grow long starts again from the duals of `auction.py`. One
that is nearly square is first padded with points whose pairs all cost 0, which changes no choice.
Any other problem with long searches is left to the simplex.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from .._backend import Host
from .._compiled.numba_ import lesser, offset, pointers, scalar_helper, scalar_jit
from .._compiled.threads import stop_if_interrupted
from .auction import auction
from .vertex import (
    COARSE,
    HUGE,
    INFEASIBLE,
    INVALID,
    LARGEST_FLOAT,
    MATCHED,
    SHRINK,
    SLOW,
    SMALL,
    TYPICALLY_FINE,
    Floats,
    Indices,
)

# Why `_match_some` has returned.
_FINISHED, _PAUSED, _NEEDS_AUCTION = range(3)
# The entries at the start of the integers: the current problem, its next point, the steps that its
# searches have taken, the number of its points, whether it has had its auction, and whether it
# has been padded.
_PROBLEM, _POINT, _STEPS, _SIZE, _AUCTIONED, _PADDED, _HEADER = range(7)

# With i of n points matched, an auction is held once the searches have taken more steps than
# each * i / (1 - i / n) + more. These are `each` and `more`. Random costs stay below that, since
# only their last searches are long, and distances between clouds pass it early.
_STEPS_BEFORE_AUCTION = 2, 300
# The same before the simplex takes over.
_STEPS_BEFORE_SIMPLEX = 16, 8000
# A problem is nearly square if its short side is at least this share of the long one. With more
# padding, an auction gains nothing on the simplex.
_NEARLY_SQUARE = 0.75
# Duals above this round whole costs.
_LARGEST_INTEGER = 2.0**53
# A smaller cost underflows if it is multiplied by `SHRINK`.
_LEAST_TO_SHRINK = 2.0**-1022 / SHRINK
# How often the duals of an auction are corrected. Costs with many ties need that many rounds.
_ROUNDS = 6
# A sum of a cost and two duals is right to this share of the duals.
_ROUNDING = 2.0**-50
# A cost below this share of the duals keeps fewer than six digits in a sum with them.
_FINE = 2.0**-32
# The same for ten digits, which the mean cost of the matching has to keep.
_FINE_ON_AVERAGE = 2.0**-16
# Duals up to this many times that mean prove it to 12 digits, as those of the simplex do.
_PROVING_DUALS = 2.0**9
# Pairs visited between two returns to Python, which then acts on Ctrl-C: about 0.1 s.
_BUDGET = 2**27
# The vectors of n + m entries that `_cut` takes from each of the two work arrays.
_INTEGER_VECTORS, _FLOAT_VECTORS = 6, 4

# k, n, m, the largest valid cost, whether there is a limit, the limit or inf, and `prove`.
_Settings: TypeAlias = tuple[int, int, int, float, bool, float, bool]


def match_by_paths(
    costs: Host, masks: Host, limit: float | None = None, largest: float = LARGEST_FLOAT,
    *, prove: bool = False,
) -> tuple[Indices, Floats, Indices]:  # fmt: skip
    """Each row's column or -1, the duals f and g end to end, and the outcome of (k, n, m) costs.

    ``masks`` (k, n + m) says which rows and columns take part, and finite costs may be as large
    as ``largest``. The duals are only written if they have to ``prove`` the total, which takes a
    square problem without masks. It is COARSE if they do not.
    """
    count, n, m = costs.shape
    dtype = np.float32 if costs.dtype == np.float32 else np.float64
    flat = np.ascontiguousarray(costs, dtype).reshape(-1)
    flat = flat if flat.flags.aligned else flat.copy()
    flat.setflags(write=False)  # Numba would compile once more for an array that it may write to.
    chosen, outcomes = np.empty((count, n), np.int64), np.empty(count, np.int64)
    duals = np.zeros((count, n + m if prove else 0))
    integers = np.zeros(_HEADER + _INTEGER_VECTORS * (n + m), np.int64)
    room = min(max(n, m) ** 2, math.ceil(n * m / _NEARLY_SQUARE))  # Padding may need more than n m.
    floats = np.empty(_FLOAT_VECTORS * (n + m) + room)
    # The masks go as bytes, since numba cannot read a boolean through an address.
    arrays = flat, masks.ravel().view(np.uint8), chosen.ravel(), duals.ravel(), outcomes
    settings = count, n, m, largest, limit is not None, math.inf if limit is None else limit, prove
    while (request := _match_some(settings, arrays, integers, floats)) != _FINISHED:
        stop_if_interrupted()
        if request == _NEEDS_AUCTION:
            _start_from_auction(integers, floats, n + m)
    return chosen, duals, outcomes


class _Matching(NamedTuple):
    """One problem while it is solved."""

    cost: Floats  # (short, long)
    f: Floats
    g: Floats
    column_of: Indices  # The j that each i is matched to, or -1.
    row_of: Indices  # The i that each j is matched to, or -1.
    # For the search of one path.
    length: Floats  # Of the shortest path to each j so far.
    previous: Indices  # The i from which that path comes.
    open_g: Floats  # g, or -inf where the length is final.
    settled: Indices  # Those j, in the order in which they were reached.


@scalar_helper
def _cut(integers: Indices, floats: Floats, size: int) -> _Matching:
    """The vectors of a matching. The first two of the integers list the points that take part."""
    return _Matching(
        cost=offset(floats, 4 * size),
        f=floats,
        g=offset(floats, size),
        column_of=offset(integers, _HEADER + 2 * size),
        row_of=offset(integers, _HEADER + 3 * size),
        length=offset(floats, 2 * size),
        previous=offset(integers, _HEADER + 4 * size),
        open_g=offset(floats, 3 * size),
        settled=offset(integers, _HEADER + 5 * size),
    )


@scalar_jit
def _match_some(
    settings: _Settings, arrays: tuple[Host, ...],
    integers: Indices, floats: Floats,
) -> int:  # fmt: skip
    """Go on with the batch for a while, and return why the work has stopped.

    The arguments are plain tuples, which numba takes from Python faster than named ones.
    """
    count, n, m, _, _, limit, prove = settings
    costs, masks, chosen, duals, outcomes = pointers(arrays)
    header, budget = pointers(integers), _BUDGET
    rows, columns = offset(header, _HEADER), offset(header, _HEADER + n + m)
    matching = _cut(header, pointers(floats), n + m)
    for k in range(header[_PROBLEM], count):
        height = width = 0
        for point in range(n + m):
            if point < n:
                rows[height], chosen[k * n + point] = point, -1
                height += masks[k * (n + m) + point] != 0
            else:
                columns[width] = point - n
                width += masks[k * (n + m) + point] != 0
        short, long = (height, width) if height <= width else (width, height)
        size = long if header[_PADDED] else short
        outcome, cost = MATCHED, offset(costs, k * n * m)
        if not header[_SIZE]:
            outcome = _gather(cost, rows, height, columns, width, settings, matching)
            for place in range(short * long, size * long):
                matching.cost[place] = 0.0
            if outcome == MATCHED and size == long:
                outcome = _reduce(matching, long)

        while outcome == MATCHED and header[_POINT] < size:
            i = header[_POINT]
            may_auction = size >= _NEARLY_SQUARE * long and not header[_AUCTIONED]
            each, more = _STEPS_BEFORE_AUCTION if may_auction else _STEPS_BEFORE_SIMPLEX
            done = 3 * size if header[_AUCTIONED] else i * size // (size - i)
            slow = header[_STEPS] > each * done + more
            if slow and may_auction and size < long:  # The next call starts it again.
                header[_PROBLEM], header[_PADDED] = k, True
                header[_POINT] = header[_STEPS] = header[_SIZE] = 0
                return _PAUSED
            if budget <= 0 or (slow and may_auction):
                header[_PROBLEM], header[_SIZE] = k, size
                return _NEEDS_AUCTION if slow and may_auction else _PAUSED
            if slow:
                outcome = SLOW
            elif matching.column_of[i] < 0:
                steps = _augment(matching, i, long)
                outcome, budget = MATCHED if steps else INFEASIBLE, budget - steps * long
                header[_STEPS] += steps
            header[_POINT] += 1

        if outcome == MATCHED:
            for i in range(short):
                j = matching.column_of[i]
                row, column = (rows[i], columns[j]) if height <= width else (rows[j], columns[i])
                if cost[row * m + column] < limit:
                    chosen[k * n + row] = column
                if prove:
                    duals[2 * k * n + i], duals[2 * k * n + n + i] = matching.f[i], matching.g[i]
            outcome = COARSE if _is_coarse(matching, short, long, prove) else MATCHED
        outcomes[k] = outcome
        header[_POINT] = header[_STEPS] = header[_SIZE] = header[_AUCTIONED] = header[_PADDED] = 0
    return _FINISHED


@scalar_helper
def _gather(
    costs: Host, rows: Indices, height: int, columns: Indices, width: int,
    settings: _Settings, matching: _Matching,
) -> int:  # fmt: skip
    """Start an empty matching, with the costs of those who take part. Return its outcome so far.

    With a limit, every pair that costs more is given the limit for its cost. To be matched by such
    a pair is then the same as to stay unmatched.
    """
    _, _, m, largest, limited, limit, prove = settings
    down, across = (width, 1) if height <= width else (1, height)
    invalid, lowest = False, 0.0  # `lowest` is minus the largest magnitude below the limit.
    for row in range(height):
        given, copy = offset(costs, rows[row] * m), offset(matching.cost, row * down)
        for column in range(width):
            cost = np.float64(given[column if width == m else columns[column]])
            copy[column * across] = cost
            invalid |= (cost != np.inf) & (not abs(cost) <= largest)
            lowest = lesser(lowest, -abs(cost) if cost < limit else 0.0)
    if invalid or (prove and lowest < -HUGE):
        return INVALID if invalid else COARSE
    scale = SHRINK if lowest < -HUGE or -np.inf < limit < -HUGE else 1.0
    # No path gains as much as `enough`. A larger limit has the same effect, and would cost digits.
    enough = -2 * (height + width) * (scale * lowest) if lowest else 1.0
    ceiling = lesser(scale * limit, enough) if limited else np.inf
    for place in range(height * width if limited or scale < 1 else 0):
        cost = matching.cost[place]
        if scale < 1 and not limited and 0 < abs(cost) < _LEAST_TO_SHRINK:
            return COARSE
        matching.cost[place] = scale * cost if cost < limit else ceiling
    for point in range(height + width):
        matching.f[point] = matching.g[point] = 0.0
        matching.row_of[point] = matching.column_of[point] = -1
    return MATCHED


@scalar_helper
def _reduce(matching: _Matching, n: int) -> int:
    """Start a square problem from its rows' least costs, and its columns' least above those.

    That halves the steps on noise. A longer side must keep g = 0, since its points may stay free.
    """
    f, g = matching.f, matching.g
    for j in range(n):
        g[j] = np.inf
    for i in range(n):
        costs, least = offset(matching.cost, i * n), np.inf
        for j in range(n):
            least = lesser(least, costs[j])
        if least == np.inf:
            return INFEASIBLE
        f[i] = least
        for j in range(n):
            g[j] = lesser(g[j], costs[j] - least)
    for j in range(n):
        if g[j] == np.inf:
            return INFEASIBLE
    return MATCHED


@scalar_helper
def _augment(matching: _Matching, start: int, long: int) -> int:
    """Match the point ``start`` by a shortest path. Return the search's steps, or 0 for no path."""
    cost, f, g, column_of, row_of, length, previous, open_g, settled = matching
    for j in range(long):
        open_g[j], length[j] = g[j], np.inf

    i, steps, shortest, end, f[start] = start, 0, 0.0, 0, 0.0
    while i >= 0:
        # Shorten the paths through i, and find the nearest j. Among equals a free one ends sooner.
        costs, before, shortest = offset(cost, i * long), shortest - f[i], np.inf
        for j in range(long):
            through, known = (costs[j] - open_g[j]) + before, length[j]
            if through < known:
                previous[j] = i
            length[j] = known = lesser(known, through)
            shortest = lesser(shortest, known)
        if shortest == np.inf:
            return 0
        end = 2 * long
        for j in range(long):
            end = min(end, j + long * (row_of[j] >= 0) if length[j] == shortest else 2 * long)
        end -= long if end >= long else 0
        # This j leaves the search. Its dual is raised by its own path's length now, and lowered by
        # that of the whole path below.
        settled[steps], open_g[end], length[end] = end, -np.inf, np.inf
        i, steps = row_of[end], steps + 1
        g[end] += shortest if i >= 0 else 0.0

    f[start] = shortest
    for step in range(steps - 1):
        j = settled[step]
        g[j] -= shortest
        f[row_of[j]] = cost[row_of[j] * long + j] - g[j]
    while i != start:
        i = row_of[end] = previous[end]
        column_of[i], end = end, column_of[i]
    return steps


@scalar_helper
def _is_coarse(matching: _Matching, short: int, long: int, prove: bool) -> bool:
    """Whether a matched cost and a different unmatched one are both lost beside the duals.

    Duals grow that large if some point has to take a sentinel, such as 1e18.
    """
    cost, column_of = matching.cost, matching.column_of
    dual, mean, least, most = 0.0, 0.0, np.inf, -np.inf
    for j in range(long):
        dual = max(dual, max(abs(matching.f[j]), abs(matching.g[j])))
        mean += abs(cost[j * long + column_of[j]]) / short if j < short else 0.0
    if prove and dual > _PROVING_DUALS * mean:
        return True
    fine = dual * (_FINE_ON_AVERAGE if mean < _FINE_ON_AVERAGE * dual else _FINE)
    margin = 0.0  # The small costs are typically fine if this sum over them is negative.
    for i in range(0 if prove else short):
        size = abs(cost[i * long + column_of[i]])
        margin += size - TYPICALLY_FINE * dual if size < SMALL * dual else 0.0
    fine = max(fine, TYPICALLY_FINE * dual if margin < 0 else 0.0)
    fine = max(fine, _LARGEST_INTEGER if dual > _LARGEST_INTEGER and not prove else 0.0)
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


def _start_from_auction(integers: Indices, floats: Floats, size: int) -> None:
    """Replace the current matching by that of an auction, or as much of it as is optimal."""
    n, matching = int(integers[_SIZE]), _cut(integers, floats, size)
    cost, ones = matching.cost[: n * n].reshape(n, n), np.ones(n)
    integers[_AUCTIONED] = True
    if (found := auction(cost, ones, ones)) is None:
        return
    g, matching.row_of[:n] = found
    g -= g.max()
    # On a grid of a power of two, sums of the duals and of whole costs stay exact. The tolerance is
    # below both the grid and 1, so it then hides nothing.
    sizes = -g.min(), max(-g.min(), np.abs(matching.f[:n]).max())
    rounding, grid = (math.ldexp(_ROUNDING, math.frexp(x)[1]) for x in sizes)
    matching.g[:n] = np.rint(g / grid) * grid
    _tighten(integers, floats, size, min(rounding, 1.0) / 2 if g.any() else 0.0)
    integers[_POINT] = integers[_STEPS] = 0


@scalar_jit
def _tighten(integers: Indices, floats: Floats, size: int, tolerance: float) -> None:
    """Lower g until each matched pair is its row's best, and give up the pairs where that fails.

    These are a few rounds of Bellman and Ford's method. They restore the ties between costs that
    the auction's eps has broken. Without them, each search would visit all the points of a tie.
    """
    matching, n = _cut(pointers(integers), pointers(floats), size), integers[_SIZE]
    cost, f, g, column_of, row_of, _, _, _, lowered = matching
    for j in range(n):
        column_of[j], lowered[j] = -1, 1
    for _ in range(_ROUNDS):
        for j in range(n):
            i = row_of[j]
            if lowered[j] and i >= 0:
                costs = offset(cost, i * n)
                f[i] = dual = costs[j] - g[j]
                for k in range(n if dual < np.inf else 0):
                    better = costs[k] - dual < g[k] - tolerance
                    g[k], lowered[k] = costs[k] - dual if better else g[k], lowered[k] | better
                lowered[j] = dual == np.inf
    for j in range(n):
        if lowered[j] or row_of[j] < 0:
            row_of[j] = -1
        else:
            column_of[row_of[j]] = j
