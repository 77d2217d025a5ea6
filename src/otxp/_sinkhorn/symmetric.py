"""Transport of a measure to itself under a symmetric cost, where f = g.

The plain step averages g with its own soft minimum. That takes one pass instead of two, and halves
the error at any eps (Feydy and others, 2019), so there is nothing to anneal.
"""

import math
from typing import ClassVar

from .._backend import Array, library, ulp
from .._core.arithmetic import log_of_positive
from .._core.cost import absorption_threshold
from .._core.marginal import damping
from . import accuracy
from .acceleration import LBFGS
from .iteration import Measured, Sinkhorn, Sums, Weighted
from .loop import Method, Point, State, begin, drive, plain_iterations
from .problem import Entropic, Options, growth
from .sampled import method_for
from .solve import Result, finished


class Symmetric(Sinkhorn):
    """The loop's `Map` for the symmetric problem."""

    raises_eps_on_plateau: ClassVar[bool] = False

    def _excess(self, z: Array) -> tuple[Array, Array]:
        """The log of the row sums of a a exp((g + g - C) / eps) over their targets; and K v."""
        xp, eps, side = library(z).xp, self.problem.eps, self.problem.target
        w = self.columns.damped(z)
        s = self.kernel.rows(xp.exp(w))
        excess = (self.g - self.F) / eps + w + log_of_positive(s)
        if self.problem.relaxed:
            excess = excess + side.slack * (self.g + eps * w)
        return xp.where(side.shares == 0, 0.0, excess), s

    def _residual(self, excess: Array) -> Array:
        """The step that would cancel the excess if all points took it.

        Raising z by 1 adds 1 to a point's excess through its own potential, and adds the damping
        through those of its partners.
        """
        return excess / (-1 - damping(self.problem.target, self.problem.eps))

    def iterate(self, z: Array, count: int) -> tuple[Array, Array]:
        lib, zs, limit = library(z), [z], absorption_threshold(z)
        for _ in range(count):
            z = lib.clip(z + self._residual(self._excess(z)[0]), -limit, limit)
            zs.append(z)
        return lib.stack(zs, axis=-2), self.columns.shares

    def evaluate(self, z: Array) -> Point[Sums]:
        lib, (excess, s), targets = library(z), self._excess(z), self.columns.target_marginal(z)
        residuals = targets * lib.xp.expm1(excess)
        error = lib.dot(self.residual_weights, lib.xp.abs(residuals))
        sums = Sums(s, targets + residuals, targets)
        return Point(z, self._residual(excess), targets + self.floor, error, sums)

    def improves(self, old: Point[Sums], new: Point[Sums]) -> Array:
        return new.error < old.error

    def next_potential(self, point: Point[Sums], eps: Array) -> Array:
        return self.g + eps * self.columns.damped(point.z)


def solve_symmetric(problem: Entropic, init: Array | None, *, options: Options) -> Result:
    """Solve for the value alone. The error is that of the symmetric plan of mass 1."""
    state, value = _run(
        Weighted(problem, library(problem.a).xp.ones_like(problem.a)), init, options
    )
    return finished(problem, state, state.error, value, options)


def solve_symmetric_plan(problem: Entropic, init: Array | None, *, options: Options) -> Result:
    """Solve for a plan that users read.

    That plan has exact row sums, so its columns may have twice the error of the symmetric plan.
    """
    lib = library(problem.a)
    # No cost is negative, so the plan is no heavier than it would be at a value of 0.
    heaviest = lib.at_least(growth(problem, 0 * problem.eps), 1.0)
    weight = lib.at_most(2 * heaviest, max(options.tol / (accuracy.REACHABLE * ulp(heaviest)), 1.0))
    task = Weighted(problem, weight * lib.xp.ones_like(problem.a))
    state, value = _run(task, init, accuracy.tightened_for_rounding(options, problem))
    error = 2 * state.error / weight + accuracy.rounding(problem, state.result.scaling)
    error = error * lib.at_least(growth(problem, value), 1.0)
    return finished(problem, state, error, value, options)


def _first_potential(problem: Entropic, init: Array | None) -> Array:
    """The user's g for a plan of mass 1, clipped to the range in which a solution lies."""
    lib, eps, side = library(problem.a), problem.eps, problem.target
    if init is None:
        return lib.xp.zeros_like(problem.a)
    # A point sends itself no more than its own weight.
    bound = eps * (1 - log_of_positive(side.shares) / 2)
    return lib.clip(init + eps * side.log_mass / (2 + eps * side.slack), -bound, bound)


def _run(task: Weighted, init: Array | None, options: Options) -> tuple[State[Measured], Array]:
    """Run the loop, and return its last state and the value there."""
    problem, eps, g = task.problem, task.problem.eps, _first_potential(task.problem, init)
    plain, stale = plain_iterations(problem.cost, g), None if init is None else math.inf
    # The Hessian's diagonal is within a factor of 2 of the weights, so L-BFGS needs no refresh.
    usual = Method(Symmetric.absorb, LBFGS(None), plain, stale)
    method = method_for(problem, Symmetric, usual, options)
    state = drive(
        method, task, begin(method, g, eps, eps, Measured.blank(problem), options), options
    )
    return state, problem.dual_value(state.result.scaling.softmin, state.result.scaling.g)
