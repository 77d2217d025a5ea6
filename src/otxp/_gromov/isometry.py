"""The search for an isometry, a permutation that preserves all costs and weights, in NumPy.

Between copies of a symmetric space, such as a regular graph, a descent has many ties to break, and
seldom breaks them consistently. Tests of graph isomorphism do (McKay and Piperno, 2014). They
refine a colouring of the points by each point's costs to the points of each colour. If points still
share a colour, they give one pair a colour of its own, refine again, and backtrack when the two
spaces get different colours. Colours and costs are represented by hashes here.

The best plan does not depend on the scale or offset of a space, so costs are compared without them.

A partial problem has an energy of 0 if the smaller space is a part of the larger. A descent seldom
finds that part, so it is looked for too, with the costs as they are.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .._backend import Array, Host
from .._exact.vertex import Floats, Indices
from .problem import Gromov, Space

# Larger clouds are not searched, since the search needs their costs as matrices.
LARGEST_CLOUD = 2000
# The search gives up after so many refinements for each point, or after reading so many costs.
ROUNDS_PER_POINT, MOST_READS = 50, 2**30
# The search for a part gives up after placing so many points for each point of the whole.
STEPS_PER_POINT = 4
# Costs count as equal if they differ by up to so many roundings of themselves or of a typical one.
ROUNDINGS = 30

# Noise counts as slight if it spreads equal costs over at most this share of a typical cost. It
# averages out in a point's root mean square cost, which may differ by the second share of the
# costs' standard deviation.
SLIGHT, SLIGHT_ON_AVERAGE = 0.2, 0.02
# Two costs count as different if the gap between them is this many times the noise. The margin is
# wide because the noise is estimated from sorted costs, which hide much of it if both are noisy.
GAP = 8

Hashes = NDArray[np.uint64]


class Isometry(NamedTuple):
    plan: Floats
    # Without noise or a linear cost, no balanced plan is better (Cauchy and Schwarz).
    is_optimal: bool


def may_be_isometric(problem: Gromov) -> Host:
    """A test for a whole batch that tells most spaces apart, before any costs are sorted."""
    a, b = np.asarray(problem.source.shares), np.asarray(problem.target.shares)
    sizes, shared = np.count_nonzero(a, axis=-1), min(problem.shape)
    others = np.count_nonzero(b, axis=-1)
    fits = (np.maximum(sizes, others) <= LARGEST_CLOUD) | (not problem.has_bases)
    possible = fits & (sizes == others)
    if possible.any():
        x, y = (_moments(*side)[2][..., -shared:] for side in ((problem.cx, a), (problem.cy, b)))
        possible &= np.abs(x - y).max(axis=-1) <= SLIGHT_ON_AVERAGE
    return np.asarray(possible | (fits & (sizes != others) & problem.partial))


def find_isometry(problem: Gromov, rounding: float, unit: Array) -> Isometry | None:
    """An isometry between the two spaces of one problem that `may_be_isometric`, or None.

    ``rounding`` is the relative precision of a cost, and ``unit`` the typical size of the gradient.
    """
    typical = np.sqrt(np.asarray(unit / (problem.alpha * problem.mass)).item())
    a, b = np.asarray(problem.source.shares), np.asarray(problem.target.shares)
    rows, columns, close = np.flatnonzero(a), np.flatnonzero(b), ROUNDINGS * rounding
    if len(rows) > len(columns):
        found = find_isometry(problem.transposed, rounding, unit)
        return found and found._replace(plan=found.plan.T)
    x = np.asarray(problem.cx.entries(rows, rows))
    y = np.asarray(problem.cy.entries(columns, columns))

    def plan_of(order: Indices) -> Floats:
        plan = np.zeros(problem.shape)
        masses = problem.mass * a if problem.partial else problem.source.weights
        plan[rows, columns[order]] = np.asarray(masses)[rows]
        return plan

    if len(rows) < len(columns):
        part = _place_of_part(x, y, close * (np.abs(x) + typical))
        return None if part is None else Isometry(plan_of(part), False)
    (mean_x, std_x, _), (mean_y, std_y, _) = _moments(problem.cx, a), _moments(problem.cy, b)
    # Give y the scale and offset of x, unless they differ only by rounding. Beside huge costs, such
    # a needless correction would round the other costs away.
    if abs(std_x - std_y) + abs(mean_x - mean_y) > close * (std_x + abs(mean_x)):
        y, typical = (y - mean_y) * (std_x / std_y) + mean_x, typical * np.sqrt(std_x / std_y)
    weights, costs = _hashed(a[rows], b[columns], rounding, 0.0), _hashed(x, y, close, typical)
    if weights is None or costs is None:
        return None
    colourings = [weights.hashes]
    if problem.cost is not None:  # First look for an isometry that the linear cost favours.
        ties = _colours_of_cheapest_pairs(np.asarray(problem.cost.submatrix(rows, columns)))
        colourings.insert(0, _mixed(weights.hashes + ties))
    allowed = (SLIGHT if costs.noisy else close) * typical
    for colours in colourings:
        for order in _Search(costs.hashes).matches(colours):
            if np.allclose(x, y[np.ix_(order, order)], close, allowed):
                is_optimal = problem.balanced and problem.cost is None and not costs.noisy
                return Isometry(plan_of(order), is_optimal)
    return None


def _place_of_part(x: Floats, y: Floats, allowed: Floats) -> Indices | None:
    """Points of y between which the costs are those of x, each to within what is ``allowed``.

    The first point of x tries each partner. Every later point takes the first one that has the
    right costs from the partners so far. Where many costs are equal, that can miss the part.
    """
    steps = STEPS_PER_POINT * len(y)
    for first in np.flatnonzero((np.abs(y - x[0, -1]) <= allowed[0, -1]).any(axis=1)):
        order, is_free = [first], np.arange(len(y)) != first
        for k in range(1, len(x)):
            if (steps := steps - 1) < 0:
                return None
            partners = np.flatnonzero(is_free & (np.abs(y[first] - x[0, k]) <= allowed[0, k]))
            fit = np.abs(y[np.ix_(order, partners)].T - x[:k, k]) <= allowed[:k, k]
            if not len(partners := partners[fit.all(axis=1)]):
                break
            order.append(partners[0])
            is_free[partners[0]] = False
        else:
            return np.array(order)
    return None


def _moments(space: Space, shares: Floats) -> tuple[Floats, Floats, Floats]:
    """The costs' mean and deviation, and the sorted ratios of each point's deviation to that."""
    mean = space.mean(shares)
    squares = np.abs(np.asarray(space.minus(mean).squares(shares))) / 2
    std = np.sqrt(np.sum(shares * squares, axis=-1, keepdims=True))
    return np.asarray(mean), std, np.sqrt(np.sort(np.where(shares > 0, squares, 0.0))) / std


class _Hashed(NamedTuple):
    hashes: Hashes
    noisy: bool  # Whether the values differ by more than rounding.


def _hashed(x: Floats, y: Floats, close: float, typical: float) -> _Hashed | None:
    """x and y stacked, with one hash for each group of nearly equal values.

    The result is None if the two do not hold the same values, up to slight noise.
    """
    both = np.stack([x, y]).reshape(2, -1)
    values = np.sort(both)
    rounding = close * (np.abs(values[0]) + typical)
    noise = np.max(np.abs(values[0] - values[1]) - rounding, initial=0.0)
    apart = np.diff(values).min(axis=0) > 2 * rounding[1:] + GAP * noise
    starts, ends = values[:, np.append(True, apart)], values[:, np.append(apart, True)]
    if noise and not max(noise, np.max(ends - starts)) <= SLIGHT * typical:
        return None
    runs = np.empty(both.shape, np.uint64)
    np.put_along_axis(runs, np.argsort(both), np.cumsum(np.append(True, apart)), axis=1)
    return _Hashed(_mixed(runs).reshape(2, *x.shape), bool(noise))


def _colours_of_cheapest_pairs(cost: Floats) -> Hashes:
    """One colour for each group that the cheapest pairs connect, such as the points of a label."""
    for axis in 1, 0:
        cost = cost - np.nan_to_num(cost.min(axis, keepdims=True), posinf=0)
    n, cheapest = len(cost), cost <= SLIGHT_ON_AVERAGE * np.mean(cost, where=np.isfinite(cost))
    rows, columns = np.nonzero(cheapest)
    pairs = coo_array((np.ones(len(rows)), (rows, n + columns)), (2 * n, 2 * n))
    return np.asarray(connected_components(pairs, directed=False)[1], np.uint64).reshape(2, n)


def _mixed(x: Hashes) -> Hashes:
    """Scramble the bits, with the golden ratio's multiplier. All arithmetic wraps around."""
    for _ in range(2):
        x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(32)
    return x


class _Search:
    """The backtracking search. All its arrays have a first axis of length 2, for the spaces."""

    def __init__(self, costs: Hashes) -> None:
        self.costs, n = costs, costs.shape[-1]
        self.rounds = min(ROUNDS_PER_POINT * n, MOST_READS // costs.size)

    def matches(self, colours: Hashes) -> Iterator[NDArray[np.intp]]:
        """Candidates to be verified: at each node, a permutation that preserves the colours."""
        stack = [iter([colours])]
        while stack and self.rounds > 0:
            if (chosen := next(stack[-1], None)) is None:
                stack.pop()
            elif (refined := self.refined(chosen)) is not None:
                first, second = np.argsort(refined, stable=True)
                yield second[np.argsort(first)]
                stack.append(_with_one_more_pair(refined))

    def refined(self, colours: Hashes) -> Hashes | None:
        """Split the colours until they are stable. None if the two spaces get different ones."""
        count = 0
        while self.rounds > 0:
            self.rounds -= 1
            outgoing = np.einsum("sik,sk->si", self.costs, colours)
            incoming = np.einsum("ski,sk->si", self.costs, colours)
            colours = _mixed(_mixed(_mixed(colours) + outgoing) + incoming)
            first, second = np.sort(colours)
            if np.any(first != second):
                return None
            if count == (count := len(np.unique(first))):
                return colours
        return None


def _with_one_more_pair(colours: Hashes) -> Iterator[Hashes]:
    """Give a new colour to a point that shares its own, and to each possible partner in turn."""
    _, points, counts = np.unique(colours[0], return_index=True, return_counts=True)
    if counts.max() == 1:
        return
    i = points[np.argmax(counts)]
    for j in np.flatnonzero(colours[1] == colours[0, i]):
        chosen = colours.copy()
        chosen[[0, 1], [i, j]] = _mixed(colours[0, i : i + 1])
        yield chosen
