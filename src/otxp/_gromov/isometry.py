"""A search for a permutation that keeps all costs and weights, in NumPy.

Between copies of a symmetric space, such as a regular graph, a descent has many ties to break, and
seldom breaks them all in ways that agree. Tests of graph isomorphism do: they colour the points by
their costs to the points of each colour, give one pair a colour of its own, refine the colours
again, and go back on a contradiction (McKay and Piperno, 2014). Colours and costs are hashes here.

The best plan does not depend on the scale or offset of a space, so costs are compared without them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .._backend import Array
from .._exact.vertex import Floats
from .problem import Gromov, Space

# The costs of larger clouds are not formed for this search.
LARGEST_CLOUD = 2000
# The search gives up after so many refinements for each point, or after reading so many costs.
ROUNDS_PER_POINT, MOST_READS = 50, 2**30
# Costs count as equal if they differ by up to this many roundings of themselves or of a usual one.
ROUNDINGS = 30

# Noise is slight if it spreads equal costs over at most this share of a usual one. It averages out
# in a point's root mean square cost, which may differ by the second share of the deviation.
SLIGHT, SLIGHT_ON_AVERAGE = 0.2, 0.02
# Costs are told apart by gaps of this many times the noise. Sorting hides much of it, if both
# spaces have some.
GAP = 8

Hashes = NDArray[np.uint64]


class Isometry(NamedTuple):
    plan: Floats
    is_best: bool  # Without noise or a linear cost, by the inequality of Cauchy and Schwarz.


def isometry(problem: Gromov, rounding: float, unit: Array) -> Isometry | None:
    """Such a permutation, if one is found.

    ``rounding`` is a share of a cost, and ``unit`` the usual size of the energy's gradient.
    """
    usual = np.sqrt(np.asarray(unit / (problem.alpha * problem.mass)).item())
    a, b = np.asarray(problem.source.shares), np.asarray(problem.target.shares)
    rows, columns, close = np.flatnonzero(a), np.flatnonzero(b), ROUNDINGS * rounding
    if len(rows) != len(columns) or (problem.concave and len(rows) > LARGEST_CLOUD):
        return None
    # Most spaces that differ are told apart here, before any costs are gathered or sorted.
    mean_x, std_x, points_x = _moments(problem.cx, a)
    mean_y, std_y, points_y = _moments(problem.cy, b)
    if not np.allclose(points_x, points_y, 0, SLIGHT_ON_AVERAGE):
        return None
    x = np.asarray(problem.cx.entries(rows, rows))
    y = np.asarray(problem.cy.entries(columns, columns))
    # Beside huge costs, a correction by mere rounding would blur the others.
    if abs(std_x - std_y) + abs(mean_x - mean_y) > close * (std_x + abs(mean_x)):
        y, usual = (y - mean_y) * (std_x / std_y) + mean_x, usual * np.sqrt(std_x / std_y)
    weights, costs = _hashed(a[rows], b[columns], rounding, 0.0), _hashed(x, y, close, usual)
    if weights is None or costs is None:
        return None
    colourings = [weights.hashes]
    if problem.cost is not None:
        ties = _ties(np.asarray(problem.cost.submatrix(rows, columns)))
        colourings.insert(0, _mixed(weights.hashes + ties))
    allowed = (SLIGHT if costs.noisy else close) * usual
    for colours in colourings:
        for order in _Search(costs.hashes).matches(colours):
            if np.allclose(x, y[np.ix_(order, order)], close, allowed):
                plan = np.zeros(problem.shape)
                plan[rows, columns[order]] = np.asarray(problem.source.weights)[rows]
                return Isometry(plan, problem.cost is None and not costs.noisy)
    return None


def _moments(space: Space, shares: Floats) -> tuple[float, float, Floats]:
    """The mean and deviation of the costs; and sorted, each point's deviation over that of all."""
    mean = space.mean(shares)
    squares = np.abs(np.asarray(space.less(mean).squares(shares))) / 2
    std = np.sqrt(shares @ squares)
    return np.asarray(mean).item(), std, np.sqrt(np.sort(squares[shares > 0])) / std


class _Hashed(NamedTuple):
    hashes: Hashes
    noisy: bool  # Whether the values differ by more than rounding.


def _hashed(x: Floats, y: Floats, close: float, usual: float) -> _Hashed | None:
    """Both, stacked, with one hash for each run of close values; or None if their values differ."""
    both = np.stack([x, y]).reshape(2, -1)
    values = np.sort(both)
    rounding = close * (np.abs(values[0]) + usual)
    noise = np.max(np.abs(values[0] - values[1]) - rounding, initial=0.0)
    apart = np.diff(values).min(axis=0) > 2 * rounding[1:] + GAP * noise
    starts, ends = values[:, np.append(True, apart)], values[:, np.append(apart, True)]
    if noise and not max(noise, np.max(ends - starts)) <= SLIGHT * usual:
        return None
    runs = np.empty(both.shape, np.uint64)
    np.put_along_axis(runs, np.argsort(both), np.cumsum(np.append(True, apart)), axis=1)
    return _Hashed(_mixed(runs).reshape(2, *x.shape), bool(noise))


def _ties(cost: Floats) -> Hashes:
    """One colour for the points that the cheapest pairs connect, such as those of one label."""
    for axis in 1, 0:
        cost = cost - cost.min(axis, keepdims=True)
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
    """Arrays have a first axis of length 2, for the spaces."""

    def __init__(self, costs: Hashes) -> None:
        self.costs, n = costs, costs.shape[-1]
        self.rounds = min(ROUNDS_PER_POINT * n, MOST_READS // costs.size)

    def matches(self, colours: Hashes) -> Iterator[NDArray[np.intp]]:
        """Permutations that keep the colours of each node of the search, depth first."""
        stack = [iter([colours])]
        while stack and self.rounds > 0:
            if (chosen := next(stack[-1], None)) is None:
                stack.pop()
            elif (refined := self.refined(chosen)) is not None:
                first, second = np.argsort(refined, stable=True)
                yield second[np.argsort(first)]
                stack.append(_with_one_more_pair(refined))

    def refined(self, colours: Hashes) -> Hashes | None:
        """Split colours until none splits; or None once the spaces have different ones."""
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
    """A point that shares its colour gets a new one, with each of its possible partners in turn."""
    _, points, counts = np.unique(colours[0], return_index=True, return_counts=True)
    if counts.max() == 1:
        return
    i = points[np.argmax(counts)]
    for j in np.flatnonzero(colours[1] == colours[0, i]):
        chosen = colours.copy()
        chosen[[0, 1], [i, j]] = _mixed(colours[0, i : i + 1])
        yield chosen
