"""OTT-JAX's Gromov-Wasserstein solver, under `jit`."""

from ott.problems.quadratic.quadratic_problem import QuadraticProblem
from ott.solvers.linear.sinkhorn import Sinkhorn
from ott.solvers.quadratic.gromov_wasserstein import GromovWasserstein

from ..arrays import bind
from .ott import Geometry, PointCloud


def solve(p, library, threshold):
    def call(x, y):
        spaces = map(PointCloud if p.clouds else Geometry, (x, y))
        # Its steps are on half of the gradient.
        inner = Sinkhorn(threshold=threshold, lse_mode=False)
        solver = GromovWasserstein(inner, epsilon=p.eps / 2, warm_start=True)
        return {"plan": solver(QuadraticProblem(*spaces)).matrix}

    return bind(library, p.dtype, call, *((p.x, p.y) if p.clouds else p.matrices()))
