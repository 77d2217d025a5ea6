"""The cost matrix and the weights that a problem's inputs stand for."""

import numpy as np

from ..case import WIDE

ANGULAR = "cosine", "correlation"


def axes_of(problem):
    return [x for name, x in problem.items() if name.startswith("axis")]


def cells(problem):
    return np.stack([x.ravel() for x in np.meshgrid(*axes_of(problem), indexing="ij")], -1)


def between(x, y, metric):
    """Costs from differences by coordinate, which cancel nothing."""
    if metric == "correlation":
        x, y = (p - p.mean(-1, keepdims=True) for p in (x, y))
    if metric in ANGULAR:
        x, y = (p / np.sqrt(2 * (p * p).sum(-1, keepdims=True)) for p in (x, y))
    steps = x[:, None] - y
    if metric == "cityblock":
        return np.abs(steps).sum(-1)
    if metric == "uphill":
        return (steps * steps + np.maximum(steps, 0) ** 2).sum(-1)
    squares = (steps * steps).sum(-1)
    return np.sqrt(squares) if metric == "euclidean" else squares


def matrix(case, problem):
    if case.kind == "matrix":
        return problem["cost"]
    if case.kind == "cloud":
        return between(problem["x"], problem["y"], case.how["metric"])
    return between(cells(problem), cells(problem), "sqeuclidean")


def sizes(case, problem, cost):
    """For each cost, the size whose last digits a correct program may get wrong."""
    size = np.where(np.isfinite(cost), np.abs(cost), 0)
    if case.kind == "grid":  # Coordinates are rounded when they are taken from their origin.
        return size + np.sqrt(size) * max(np.ptp(x) for x in axes_of(problem)) / 4
    by_product = case.how.get("metric") in ("sqeuclidean", "euclidean") and case.how["d"] > 4
    if by_product and case.dtype == "float64":  # A matrix product may lose 13 bits, not 4.
        return 2**9 * size
    if case.how.get("metric") in ANGULAR:  # Points are rounded when they are normalised.
        return size + np.sqrt(size) + case.ulp
    return size


def weights(problem, shape, balanced=True):
    a, b = (
        problem[name].ravel() if name in problem else np.full(size, 1 / WIDE(size))
        for name, size in zip("ab", shape, strict=True)
    )
    return a, b * (a.sum() / b.sum()) if balanced else b


def spread(cost, a, b):
    """sqrt(2) times the deviation of the centred matrix, where no point has over half the mass."""
    cost, a, b = cost[np.ix_(a > 0, b > 0)], a[a > 0], b[b > 0]
    a, b = (np.minimum(w, np.sort(w)[:-1].sum() or np.inf) for w in (a, b))
    a, b = a / a.sum(), b / b.sum()
    cost = cost - a @ cost
    return np.sqrt(2 * a @ (cost - (cost @ b)[:, None]) ** 2 @ b)
