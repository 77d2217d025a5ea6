"""Transport of a measure to itself under a symmetric cost, where f = g.

The plain step averages g with its own soft minimum. That takes one pass instead of two, and halves
the error at any eps (Feydy and others, 2019), so there is nothing to anneal.
"""

from typing import ClassVar

from .._arrays import Array, library, ulp
from .._core.kernel import log_of_positive, reach
from .._core.marginal import damping
from . import accuracy
from .acceleration import LBFGS
from .iteration import Found, Sinkhorn, Sums, Task
from .loop import Method, Point, begin, drive, plain_iterations
from .mass import growth, is_finite
from .options import Options
from .problem import Entropic
from .progress import close_bar
from .repair import unsettled_columns
from .scaling import Scaling
from .solve import Result


class Symmetric(Sinkhorn):
    reheats: ClassVar[bool] = False

    def _excess(self, z: Array) -> tuple[Array, Array]:
        """The log of the row sums of a a exp((g + g - C) / eps) over their targets; and K v."""
        xp, eps, side, w = (
            library(z).xp,
            self.problem.eps,
            self.problem.target,
            self.columns.damped(z),
        )
        s = self.kernel.rows(xp.exp(w))
        excess = (self.g - self.F) / eps + w + log_of_positive(s)
        if self.problem.relaxed:
            excess = excess + side.slack * (self.g + eps * w)
        return xp.where(side.shares == 0, 0.0, excess), s

    def _residual(self, excess: Array) -> Array:
        """A move of z by 1 adds 1 to the excess through its own row, and damping through others."""
        return excess / (-1 - damping(self.problem.target, self.problem.eps))

    def iterate(self, z: Array, count: int) -> tuple[Array, Array]:
        lib, zs = library(z), [z]
        for _ in range(count):
            z = lib.clip(z + self._residual(self._excess(z)[0]), -reach(z), reach(z))
            zs.append(z)
        return lib.xp.stack(zs, axis=-2), self.columns.shares

    def evaluate(self, z: Array) -> Point[Sums]:
        lib, (excess, s), demand = library(z), self._excess(z), self.columns.target_marginal(z)
        miss = demand * lib.xp.expm1(excess)
        error, sums = lib.dot(self.weights, lib.xp.abs(miss)), Sums(s, demand + miss, demand)
        return Point(z, self._residual(excess), demand + self.floor, error, sums)

    def improves(self, old: Point[Sums], new: Point[Sums]) -> Array:
        return new.error < old.error

    def next_potential(self, point: Point[Sums], eps: Array) -> Array:
        return self.g + eps * self.columns.damped(point.z)


def solve_symmetric(problem: Entropic, init: Array | None, *, options: Options) -> Result:
    """For the value. The error is that of the symmetric plan of mass 1."""
    return _solve(Task(problem, library(problem.a).xp.ones_like(problem.a)), init, options)


def solve_symmetric_plan(problem: Entropic, init: Array | None, *, options: Options) -> Result:
    """For users, whose plan has exact rows, and so up to twice that error in its columns."""
    lib, tol = library(problem.a), options.tol
    # No cost is negative, so the plan is no heavier than it would be at a value of 0.
    heaviest = lib.at_least(growth(problem, 0 * problem.eps), 1.0)
    weight = lib.at_most(2 * heaviest, max(tol / (accuracy.REACHABLE * ulp(heaviest)), 1.0))
    task = Task(problem, weight * lib.xp.ones_like(problem.a))
    solved = _solve(task, init, accuracy.with_room_for_rounding(options, problem))
    value = problem.dual_value(solved.scaling.softmin, solved.scaling.g)
    error = 2 * solved.error / weight + accuracy.rounding(problem, solved.scaling)
    error = error * lib.at_least(growth(problem, value), 1.0)
    return solved._replace(error=error, converged=(error <= tol) & is_finite(problem, value))


def _first_potential(problem: Entropic, init: Array | None) -> Array:
    """A user's g without the constant of its mass, and within the range that a solution has."""
    lib, eps, side = library(problem.a), problem.eps, problem.target
    if init is None:
        return lib.xp.zeros_like(problem.a)
    # A point sends itself no more than its own weight.
    bound = eps * (1 - log_of_positive(side.shares) / 2)
    return lib.clip(init + eps * side.log_mass / (2 + eps * side.slack), -bound, bound)


def _solve(task: Task, init: Array | None, options: Options) -> Result:
    problem, eps, g = task.problem, task.problem.eps, _first_potential(task.problem, init)
    # The Hessian's diagonal is within a factor of 2 of the weights, so it is never read.
    method = Method(
        Symmetric.absorb, LBFGS(None), plain_iterations(problem.cost, g), init is not None
    )
    state = drive(
        method,
        task,
        begin(method, g, eps, eps, Found(Scaling(*[g] * 7), g, g, g > 0), options),
        options,
    )
    if options.progress:
        close_bar(state.error, eps, options.tol)
    found = state.result
    finite = is_finite(problem, problem.dual_value(found.scaling.softmin, found.scaling.g))
    converged, unsettled = (
        (state.error <= options.tol) & finite,
        unsettled_columns(problem, found, options.tol),
    )
    return Result(found.scaling, state.error, state.n_iter, converged, unsettled)
