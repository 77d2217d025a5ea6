"""otxp's calls for `cliffs`."""

import numpy as np

import otxp

from ..arrays import bind


def _status(solution):
    return {"error": solution.error, "passes": solution.n_iter}


def _solution(p, threshold):
    return otxp.sinkhorn(otxp.PointCloud(p.x, p.y), eps=p.eps, mass=p.mass, tol=threshold)


def solve(p, library, threshold):
    return lambda: _status(_solution(p, threshold))


def transport(p, library, threshold):
    solution = _solution(p, threshold)
    return lambda: _status(solution) | {"moved": solution.transport(p.new)}


def sample(p, library, threshold):
    solution = _solution(p, threshold)
    return lambda: _status(solution) | {"columns": solution.sample(3000, rng=0)[1]}


def gromov(p, library, threshold):
    def call(x, y):
        clouds = otxp.PointCloud(x), otxp.PointCloud(y)
        return _status(otxp.gromov_wasserstein(*clouds, tol=threshold))

    return bind(library, "float32", call, p.x, p.y)


def sparse(p, library, threshold):
    return lambda: _status(otxp.sinkhorn(otxp.Sparse(*p.pairs), tol=threshold, **p.options))


def sparse_exact(p, library, threshold):
    """There is no exact solver for rho, so both kinds are held against this one."""
    return lambda: _status(otxp.emd(otxp.Sparse(*p.pairs), mass=0.5))


def debiased(p, library, threshold, grad=True):
    def call(measures, cotangent):
        mean = otxp.barycenter(otxp.Grid(p.axis, p.axis), measures, eps=p.eps, tol=threshold)
        return {"value": (mean * cotangent).sum()}

    cotangent = np.add.outer(p.axis**2, np.sin(3 * p.axis))
    return bind(library, p.dtype, call, p.measures, cotangent, grad=grad)
