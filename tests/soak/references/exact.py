"""Exact transport: a simplex in Python's integers, which round nothing, and a sort on a line."""

import dataclasses
from fractions import Fraction

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..case import WIDE
from .entropic import NoReferenceError


@dataclasses.dataclass
class Vertex:
    plan: np.ndarray
    f: np.ndarray
    g: np.ndarray
    value: float


def _integers(x):
    """Integers and the power of two that divides them to give ``x``."""
    ratios = [entry.as_integer_ratio() for entry in x.ravel()]
    scale = max(below for _, below in ratios)
    return [above * (scale // below) for above, below in ratios], scale


def _wide(above, below):
    shift = 63 - above.bit_length() + below.bit_length()
    return np.ldexp(WIDE(round(Fraction(above, below) * Fraction(2) ** shift)), -shift)


def solve(cost, a, b):
    """The optimum for positive weights, with b at exactly the mass of a."""
    (n, m), allowed = cost.shape, np.isfinite(cost)
    prices, scale = _integers(np.where(allowed, cost, 0))
    prices = np.array(prices, object).reshape(n, m)
    prices[~allowed] = 4 * (n + m) * (np.abs(prices).max() + 1)
    (supply, unit), demand = _integers(a), _integers(b)[0]
    # Each row gets a tiny mass more, so that no flow in the tree is 0 and the pivots cannot cycle.
    grain, totals = 2 * n + 1, (sum(supply), sum(demand))
    left = [x * totals[1] * grain + 1 for x in supply] + [x * totals[0] * grain for x in demand]
    left[-1] += n
    flows = {}
    for flat in np.argsort(cost, axis=None).tolist():
        i, j = divmod(flat, m)
        if amount := min(left[i], left[n + j]):
            flows[i, n + j] = amount
            left[i], left[n + j] = left[i] - amount, left[n + j] - amount
    while True:
        duals, paths = _duals(flows, prices)
        reduced = prices - duals[:n, None] - duals[n:]
        i, j = divmod(int(reduced.argmin()), m)
        if reduced[i, j] >= 0:
            break
        _pivot(flows, paths, i, n + j)

    flows = {(i, j - n): (x + n) // grain for (i, j), x in flows.items()}
    plan, unit = np.zeros((n, m), WIDE), unit * totals[1]
    for pair, x in flows.items():
        plan[pair] = _wide(x, unit)
    if plan[~allowed].any():
        raise NoReferenceError
    duals = np.array([_wide(x, scale) for x in duals])
    value = _wide(sum(x * prices[pair] for pair, x in flows.items()), unit * scale)
    return Vertex(plan, duals[:n], duals[n:], value)


def assign(cost):
    """The optimum for uniform weights on a square cost, at sizes where integers are too slow."""
    n, plan = len(cost), np.zeros_like(cost)
    pairs = linear_sum_assignment((cost - cost.min()).astype(float))
    plan[pairs] = 1 / WIDE(n)
    return Vertex(plan, None, None, cost[pairs].sum() / n)


def _duals(flows, prices):
    """The potentials that the tree's pairs meet exactly, and each node's pairs from the root."""
    n = len(prices)
    links = [[] for _ in range(sum(prices.shape))]
    for pair in flows:
        links[pair[0]].append(pair)
        links[pair[1]].append(pair)
    duals, paths, queue = np.zeros(len(links), object), {0: ()}, [0]
    for node in queue:
        for pair in links[node]:
            if (other := sum(pair) - node) not in paths:
                duals[other] = prices[pair[0], pair[1] - n] - duals[node]
                paths[other] = (*paths[node], pair)
                queue.append(other)
    return duals, paths


def _pivot(flows, paths, row, column):
    common = len(set(paths[row]) & set(paths[column]))
    cycle = paths[row][common:][::-1] + paths[column][common:]
    leaving = min(cycle[::2], key=flows.get)
    amount = flows[row, column] = flows[leaving]
    for k, pair in enumerate(cycle):
        flows[pair] += amount if k % 2 else -amount
    del flows[leaving]


def monotone_plan(a, b):
    """The plan that keeps the order of the rows and the columns, with mass 1."""
    supply, demand = _integers(a)[0], _integers(b)[0]
    totals = sum(supply), sum(demand)
    ends_a = np.cumsum(np.array([0, *supply], object)) * totals[1]
    ends_b = np.cumsum(np.array([0, *demand], object)) * totals[0]
    overlap = np.minimum(ends_a[1:, None], ends_b[1:]) - np.maximum(ends_a[:-1, None], ends_b[:-1])
    plan = np.zeros(overlap.shape, WIDE)
    for pair in zip(*np.nonzero(overlap > 0), strict=True):
        plan[pair] = overlap[pair] / (totals[0] * totals[1])
    return plan


def on_line(x, y, a, b, p):
    """The least sum of P |x - y|**p, for weights that are scaled to mass 1."""
    rows, columns = np.argsort(x), np.argsort(y)
    return (monotone_plan(a[rows], b[columns]) * np.abs(x[rows, None] - y[columns]) ** p).sum()


# The circle by the simplex, and Gaussians by their factors.


def on_circle(x, y, a, b, period, p):
    gaps = np.abs(np.fmod(x, period)[:, None] - np.fmod(y, period)) % period
    return (solve(np.minimum(gaps, period - gaps) ** p, a, b).value / a.sum()) ** (1 / p)


def bures(L, M):
    """The distance between centred Gaussians, which is that between their best aligned factors."""
    U, _, Vt = np.linalg.svd((M.T @ L).astype(float))
    return np.sqrt(np.sum((L - M @ (U @ Vt)) ** 2))


def gaussian_map(L, M):
    """For factors of full rank."""
    U, _, Vt = np.linalg.svd((M.T @ L).astype(float))
    return M @ (U @ Vt) @ np.linalg.inv(L.astype(float))
