"""An earlier otxp, if it is installed under another name as docs/benchmarks.md describes."""

import otxp_released as otxp

from ..arrays import bind


def streamed(p, library, threshold):
    def solve(x, y):
        solution = otxp.sinkhorn(otxp.PointCloud(x, y), eps=p.eps, tol=threshold)
        return {"f": solution.f, "g": solution.g, "passes": solution.n_iter}

    return bind(library, p.dtype, solve, p.x, p.y)


def exact(p, library, threshold):
    def solve():
        solution = otxp.emd(otxp.PointCloud(p.x, p.y, stream=True), p.a, p.b)
        return {"value": solution.value, "g": lambda: solution.g}

    return solve
