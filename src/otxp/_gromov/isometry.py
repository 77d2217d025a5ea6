"""A search for a permutation that keeps all costs and weights, in NumPy.

Between copies of a symmetric space, such as a regular graph, a descent has many ties to break, and
seldom breaks them all in ways that agree. Tests of graph isomorphism do: they colour the points by
their costs to the points of each colour, give one pair a colour of its own, refine the colours
again, and go back on a contradiction (McKay and Piperno, 2014). Colours and costs are hashes here.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .._exact.vertex import Floats
from .problem import Gromov

# The costs of larger clouds are not formed for this search.
LARGEST_CLOUD = 2000
# The search gives up after so many refinements for each point, or after reading so many costs.
ROUNDS_PER_POINT, MOST_READS = 50, 2**30
# Costs count as equal if they differ by up to this many roundings of themselves or of a usual one.
ROUNDINGS = 30

Hashes = NDArray[np.uint64]


def isometry(problem: Gromov, rounding: float, usual: float) -> Floats | None:
    """The plan of such a permutation, if one is found. ``rounding`` is a share of a cost."""
    a, b = np.asarray(problem.source.shares), np.asarray(problem.target.shares)
    rows, columns, close = np.flatnonzero(a), np.flatnonzero(b), ROUNDINGS * rounding
    if len(rows) != len(columns) or (problem.concave and len(rows) > LARGEST_CLOUD):
        return None
    # Most spaces that differ are told apart here, before anything is formed or sorted.
    squares = a @ np.asarray(problem.cx.squares(a)), b @ np.asarray(problem.cy.squares(b))
    if abs(squares[0] - squares[1]) > 2 * close * (squares[0] + usual**2):
        return None
    x, y = (
        np.asarray(problem.cx.entries(rows, rows)),
        np.asarray(problem.cy.entries(columns, columns)),
    )
    colours, costs = _hashed(a[rows], b[columns], rounding, 0.0), _hashed(x, y, close, usual)
    if colours is None or costs is None:
        return None
    for order in _Search(costs).matches(colours):
        if np.allclose(x, y[np.ix_(order, order)], close, close * usual):
            plan = np.zeros(problem.shape)
            plan[rows, columns[order]] = np.asarray(problem.source.weights)[rows]
            return plan
    return None


def _hashed(x: Floats, y: Floats, close: float, usual: float) -> Hashes | None:
    """Both, stacked, with one hash for each run of close values; or None if their values differ."""
    both = np.stack([x, y]).reshape(2, -1)
    order = np.argsort(both)
    first, second = np.take_along_axis(both, order, axis=1)
    allowed = close * (np.abs(first) + usual)
    if np.any(np.abs(first - second) > allowed):
        return None
    runs = np.cumsum(np.diff(first, prepend=first[0]) > 2 * allowed, dtype=np.uint64)
    hashes = np.empty(both.shape, np.uint64)
    np.put_along_axis(hashes, order, _mixed(runs), axis=1)
    return hashes.reshape(2, *x.shape)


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
