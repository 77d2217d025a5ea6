"""Transport of a measure to itself under a symmetric cost, where f = g.

The plain step averages g with its own soft minimum. That takes one pass instead of two, and halves
the error at any eps (Feydy and others, 2019), so there is nothing to anneal.
"""

from .._arrays import Array, library
from .acceleration import LBFGS
from .driver import Iterate, Stopping, drive
from .iteration import Sinkhorn, Sums
from .problem import Entropic
from .scaling import Scaling, log_of_positive
from .solve import Solved, finish


class Symmetric(Sinkhorn):
    def evaluate(self, w: Array) -> Iterate:
        problem, lib, eps = self.problem, library(w), self.problem.eps
        xp = lib.xp
        s = self.kernel.rows(xp.exp(w))
        # The log of the row sums of a a exp((g + g - C) / eps), over their target.
        excess = (self.g - self.f) / eps + w + log_of_positive(s)
        target, steepness = problem.a, 2.0
        if problem.slack is not None:
            relaxation = problem.slack[0] * (self.g + eps * w)
            excess, steepness = excess + relaxation, 2 + eps * problem.slack[0]
            target = problem.a * xp.exp(-xp.where(problem.a > 0, relaxation, 0.0))
        excess = xp.where(problem.a == 0, 0.0, excess)
        error = self.share(target * xp.abs(xp.expm1(excess)), target)
        return Iterate(w, -excess / steepness, target + self.floor, error, Sums(s, target, target))

    def improves(self, old: Iterate, new: Iterate) -> Array:
        return new.error < old.error


class _Unscaled(LBFGS):
    refresh_every: int | None = None  # The Hessian's diagonal is within a factor 2 of the weights.


def solve_symmetric(problem: Entropic, g: None, *, stop: Stopping) -> Solved:
    zero = library(problem.a).xp.zeros_like(problem.a)
    shapes = Scaling(zero, zero, zero, zero, zero)
    run = drive(Symmetric.absorb, _Unscaled(), problem, zero, problem.eps, shapes, stop)
    return finish(problem, run)
