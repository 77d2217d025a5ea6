"""Transport of a measure to itself under a symmetric cost, where f = g.

The plain step averages g with its own soft minimum. That takes one pass instead of two, and halves
the error at any eps (Feydy and others, 2019), so there is nothing to anneal.
"""

from typing import ClassVar

from .._arrays import Array, library
from .acceleration import LBFGS
from .driver import Iterate, begin, drive
from .finish import finish
from .iteration import Found, Sinkhorn, Sums, Task
from .problem import Entropic
from .progress import close_bar
from .scaling import Scaling, log_of_positive
from .solve import Solved
from .stopping import Stopping


class Symmetric(Sinkhorn):
    reheats: ClassVar[bool] = False

    def evaluate(self, z: Array) -> Iterate:
        lib, eps, columns = library(z), self.problem.eps, self.columns
        xp, w, side = lib.xp, columns.damped(z), self.problem.target
        s = self.kernel.rows(xp.exp(w))
        # The log of the row sums of a a exp((g + g - C) / eps), over those that g asks for.
        excess = (self.g - self.F) / eps + w + log_of_positive(s) + side.slack * (self.g + eps * w)
        excess, demand = xp.where(side.shares == 0, 0.0, excess), columns.demand(z)
        miss = demand * xp.expm1(excess)
        # A move of z by 1 adds 1 to the excess through its own row, and `damping` through others.
        residual = -excess / (1 + columns.damped(xp.ones_like(eps)))
        error = lib.total(xp.abs(miss))
        return Iterate(z, residual, demand + self.floor, error, Sums(s, demand + miss, demand))

    def improves(self, old: Iterate, new: Iterate) -> Array:
        return new.error < old.error

    def next_potential(self, point: Iterate, eps: Array) -> Array:
        return self.g + eps * self.columns.damped(point.z)


class _Unscaled(LBFGS):
    refresh_every: int | None = None  # The Hessian's diagonal is within a factor 2 of the weights.


def solve_symmetric(problem: Entropic, init: None, *, stop: Stopping) -> Solved:
    zero, eps, steps = library(problem.a).xp.zeros_like(problem.a), problem.eps, _Unscaled()
    blank = Found(Scaling(zero, zero, zero, zero, zero, zero, zero), zero, zero)
    run = begin(steps, zero, eps, eps, blank, stop)
    run = drive(Symmetric.absorb, steps, Task(problem, zero), run, stop)
    if stop.progress:
        close_bar(run.error, eps, stop.tol)
    return Solved(finish(problem, run.result, stop)[0], run.error, run.n_iter)
