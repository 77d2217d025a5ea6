"""otxp's `gromov_wasserstein`."""

import numpy as np

import otxp

from ..arrays import bind


def solve(p, library, threshold, default=False):
    def call(x, y):
        spaces = map(otxp.PointCloud, (x, y)) if p.clouds else (x, y)
        solution = otxp.gromov_wasserstein(*spaces, eps=p.eps, tol=None if default else threshold)
        return {"plan": solution.plan, "passes": solution.n_iter}

    given = (p.x, p.y) if p.clouds else p.matrices()
    return bind(library, p.dtype, call, *given)


def streamed(p, library, threshold):
    def call(x, y, features):
        clouds = otxp.PointCloud(x), otxp.PointCloud(y)
        solution = otxp.gromov_wasserstein(*clouds, eps=p.eps, tol=threshold)
        read = {"moved": solution.apply(features), "columns": solution.marginal_b}
        return read | {"value": solution.value_quadratic, "passes": solution.n_iter}

    features = np.column_stack([p.y, np.sum(p.y**2, 1), np.ones(len(p.y))])
    return bind(library, p.dtype, call, p.x, p.y, features)


def partial(p, library, threshold):
    def call(*given):
        solution = otxp.gromov_wasserstein(*given, mass=p.mass, eps=p.eps, tol=threshold)
        return {"plan": solution.plan, "passes": solution.n_iter}

    return bind(library, "float64", call, p.cx, p.cy, p.a, p.b)


def pairs(p, library, threshold):
    def call(*spaces):
        return {"values": otxp.pairwise_gromov_wasserstein(spaces)[np.triu_indices(len(spaces), 1)]}

    return bind(library, "float64", call, *p.spaces)


def barycenter(p, library, threshold):
    def call(*spaces):
        return {"costs": otxp.gromov_barycenter(spaces, size=p.size, tol=threshold)}

    return bind(library, "float64", call, *p.spaces)
