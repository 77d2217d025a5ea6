"""Guess the duals of a stored cost by an auction with eps-scaling. Importing this imports numba.

Each row bids for the column that is cheapest for it, price included. It offers as much as would
make its second choice equally good, and eps more (Bertsekas, 1988). A column keeps the highest bids
that fill it, and its price is the lowest of those (Bertsekas and Castanon, 1989). Each phase starts
from the prices of the last, with a smaller eps.

The auction runs in float32, and ends each phase before the last few rows have found a place, since
those would take most of the bids. Its prices are only a start, for the simplex and for the
augmenting paths alike.
"""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Host
from .._compiled.numba_ import inlined, offset, pointers, scalar_jit
from .._compiled.threads import stop_if_interrupted
from .vertex import Floats, Indices

# eps starts at this share of a typical cost, and each phase divides it by the second number.
_FIRST_EPS, _COOLING = 1 / 3, 6.0
# The last eps is at least this share of a typical cost, over the number of rows. That is below the
# usual difference between a row's two best columns.
_LAST_EPS = 1 / 32
# A phase ends once the unsent mass is below both this share and the mass of so many rows.
_UNSENT, _UNSENT_ROWS = 1 / 40, 8
# A phase takes about five bids for each point. It is cut off after this many, which it reaches if
# forbidden or very expensive pairs leave some rows no place.
_MOST_BIDS = 24
# Each column holds a few bids. A phase is also cut off if they are more than this for each point.
_HELD_BIDS = 3
# Masses are counted in whole units, this many in all, so that a column can be exactly full.
_UNITS = 2.0**40
# The places of the costs that are sampled, as shares of the matrix. Even steps could all fall in
# one column, which multiples of the golden ratio do not.
_SAMPLE = np.arange(1, 64) * 0.6180339887498949 % 1
# A cost of this many times the lowest sixteenth is taken for a sentinel, and is not typical.
_SENTINEL = 1e5
# Pairs that are read between two returns to Python, which then acts on Ctrl-C: about 50 ms.
_BUDGET = 2**28
# A number above every `_key`, and the sign bit of a float32.
_NO_KEY, _SIGN = np.uint32(2**32 - 1), np.uint32(2**31)


def auction(cost: Host, a: Floats, b: Floats) -> tuple[Floats, Indices] | None:
    """A guess at g, and the row with the lowest bid that each column holds, or -1.

    The weights are positive and have equal sums. There is no guess if float32 cannot tell the
    costs apart, or if a point has only forbidden pairs.
    """
    n, m = cost.shape
    excess = np.empty((n, m), np.float32)
    with np.errstate(all="ignore"):  # Each thread has settings of its own.
        np.subtract(cost, cost.min(axis=1, keepdims=True), out=excess, casting="same_kind")
        prices, places = -excess.min(axis=0), (_SAMPLE * (n * m)).astype(np.int64)
        sample = excess.take(places) + prices.take(places % m)
    costs = sorted([x for x in sample.tolist() if 0 < x < math.inf])
    if not costs or not prices.min() > -math.inf:
        return None
    costs = [x for x in costs if x < _SENTINEL * costs[len(costs) // 16]]
    typical, held = costs[len(costs) // 2], m + _HELD_BIDS * (n + m)
    units = (np.concatenate([a, b]) / np.add.reduce(a) * _UNITS).astype(np.int64) + 1
    integers = np.zeros(3 * held + 2 * n + m, np.int64)
    mask, offers = (1 << (m - 1).bit_length()) - 1, np.zeros(held + n, np.float32)
    market = _Market(n, m, mask, excess.ravel(), units, prices, offers, integers)
    eps, last = _FIRST_EPS * typical, _LAST_EPS * typical / n
    unsent = min(_UNSENT, _UNSENT_ROWS / n)
    while (eps := _bid(market, eps, last, typical, unsent)) >= last:
        stop_if_interrupted()
    if not math.isfinite(np.add.reduce(prices, dtype=np.float64)):
        return None
    lowest, bidder = integers[:m], integers[held : 2 * held]
    return -prices.astype(np.float64), bidder.take(lowest) - 1


def has_many_ties(cost: Host) -> bool:
    """Whether most sampled costs repeat another. The largest, a possible sentinel, is left out."""
    sample = np.sort(cost.flat[(_SAMPLE * cost.size).astype(np.int64)]).tolist()
    below = [x for x in sample if x < sample[-1]]
    return 2 * len(set(below)) < len(below)


class _Market(NamedTuple):
    n: int
    m: int
    mask: int  # The low bits that hold the number of a column.
    costs: Host  # In float32, as are the prices and the offers.
    units: Indices  # The mass of each row, and then of each column.
    prices: Host
    offers: Host  # The price that each held bid has offered, and then what each row last paid.
    integers: Indices  # The vectors that `_bid` cuts from it.


@scalar_jit
def _bid(given: _Market, eps: float, last: float, typical: float, share: float) -> float:
    """Run phases from this eps down to ``last``, or for a while. Return the next eps.

    No bid raises a price by more than ``typical`` and eps. A phase leaves a ``share`` unsent.
    The bids that a column holds form a linked list, from the lowest offer up. Entry j is the head
    of column j's list, 0 ends a list, and the bids are the entries from m on.
    """
    n, m, _, costs, units, prices, offers, following = pointers(given)
    held, budget = len(given.offers) - n, _BUDGET
    bidder, amount = offset(following, held), offset(following, 2 * held)  # Bidders count from 1.
    left, queue = offset(following, 3 * held), offset(following, 3 * held + n + m)
    paid, mask = offset(offers, held), np.uint32(given.mask)
    while eps >= last and budget > 0:
        # `left` is the mass that a row has not placed, or the room that a column still has.
        for point in range(n + m):
            left[point] = units[point]
            if point < n:
                queue[point] = point
            else:
                following[point - n] = 0
        unsent, head, tail, unused, spare = np.int64(_UNITS), 0, 0, m, 0
        for _ in range(_MOST_BIDS * (n + m)):
            if unsent <= share * _UNITS or unused == held:
                break
            i = queue[head]
            head = head + 1 if head + 1 < n else 0
            row, base, least, after = offset(costs, i * m), paid[i], _NO_KEY, _NO_KEY
            for k in range(m):
                least = min(least, _key(row[k] + prices[k] - base, k, mask))
            for k in range(m):  # The least key wraps round to the largest here.
                after = min(after, np.uint32(_key(row[k] + prices[k] - base, k, mask) + ~least))
            j, second = np.int64(least & mask), np.uint32(after - ~least) & mask
            paid[i] = row[j] + prices[j]
            offer = prices[j] + min(row[second] + prices[second] - paid[i], typical) + eps
            mass, left[i], budget = left[i], 0, budget - m
            unsent, room = unsent - mass, left[n + j] - mass

            # The bid joins the column's list, where it replaces any earlier one of its row.
            before = place = j
            while following[before]:
                entry = following[before]
                if bidder[entry] == i + 1:
                    mass += amount[entry]
                    following[before], following[entry], spare = following[entry], spare, entry
                else:
                    before = entry
                    place = entry if offers[entry] <= offer else place
            if spare:
                entry, spare = spare, following[spare]
            else:
                entry, unused = unused, unused + 1
            bidder[entry], amount[entry], offers[entry] = i + 1, mass, offer
            following[entry], following[place] = following[place], entry

            # What the column cannot hold goes back to the lowest bidders.
            while room < 0:
                entry = following[j]
                i, mass = bidder[entry] - 1, min(amount[entry], -room)
                if not left[i]:
                    queue[tail] = i
                    tail = tail + 1 if tail + 1 < n else 0
                left[i] += mass
                amount[entry] -= mass
                unsent, room = unsent + mass, room + mass
                if not amount[entry]:
                    following[j], following[entry], spare = following[entry], spare, entry
            left[n + j] = room
            if not room:
                prices[j] = offers[following[j]]
        eps /= _COOLING
    return eps


@inlined
def _key(rise: np.float32, column: int, mask: np.uint32) -> np.uint32:
    """The bits of a float, with a column's number in place of the last ones.

    One vectorised minimum of such keys finds both the least float and its column. The float is how
    much more the row would pay than it last did. That is a few eps, so its last bits do not matter.
    """
    bits = np.float32(rise).view(np.uint32)
    return np.uint32(bits & ~(mask | _SIGN) | np.uint32(column))
