"""otxp on large streamed clouds, and the parts of one pass."""

import numpy as np

import otxp
from otxp._core.cost import ProxDiv
from otxp._costs.cloud import between

from ..arrays import bind

# The tile at which the matrix product alone is fastest.
ROWS, COLUMNS = 256, 2048


def streamed(p, library, threshold):
    def solve(x, y):
        cloud = otxp.PointCloud(x, y, stream=True)
        solution = otxp.sinkhorn(cloud, eps=p.eps, rho=p.rho, tol=threshold)
        return {"f": solution.f, "g": solution.g, "passes": solution.n_iter}

    return bind(library, p.dtype, solve, p.x, p.y)


def plan_cost(p, library, threshold, eps):
    def solve(x, y):
        solution = otxp.sinkhorn(
            otxp.PointCloud(x, y, stream=True), eps=eps * p.mean_cost, tol=1e-3
        )
        return {"cost": solution.value_linear, "passes": solution.n_iter}

    return bind(library, p.dtype, solve, p.x, p.y)


def sweep(p, library, threshold):
    x, y, a, b, eps = (np.asarray(x, p.dtype) for x in (p.x, p.y, p.a, p.b, [p.eps]))
    kernel = between(x, y, b, metric="sqeuclidean", stream=True).kernel(0 * a, 0 * b, eps)
    return lambda: {"sum": kernel.sweep(np.ones_like(b), ProxDiv(a))[0][-1]}


def product(p, library, threshold):
    x, y = p.x.astype(p.dtype), p.y.astype(p.dtype)

    def multiply():
        for i in range(0, len(x), ROWS):
            last = [
                (x[i : i + ROWS] @ y[j : j + COLUMNS].T)[-1].max()
                for j in range(0, len(y), COLUMNS)
            ]
        return {"product": max(last)}

    return multiply
