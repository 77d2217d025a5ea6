"""Transport of a measure to itself under a symmetric cost, where f = g.

The plain step averages g with its own soft minimum. That takes one pass instead of two, and halves
the error at any eps (Feydy and others, 2019), so there is nothing to anneal.
"""

from typing import ClassVar, Self

from .._arrays import Array, library, replace, ulp
from .._core.kernel import Weigh, log_of_positive
from .._core.softmin import bounded
from .acceleration import LBFGS
from .doubt import REACHABLE, plan_rounding
from .driver import Iterate, begin, drive
from .finish import finish
from .iteration import Found, Sinkhorn, Sums, Task
from .mass import growth, is_finite
from .problem import Entropic
from .progress import close_bar
from .rounds import take_rounds
from .scaling import Scaling
from .solve import Solved, factor_rounding, with_room_for_rounding
from .stopping import Stopping
from .thin import AIM, budget, is_near, thin_steps_pay


class Symmetric(Sinkhorn):
    reheats: ClassVar[bool] = False
    wanted: Array | None = None  # The row sums of the kernel at which z = 0 would be right.

    @classmethod
    def absorb(cls, task: Task, g: Array, eps: Array) -> Self:
        self, side = super().absorb(task, g, eps), task.problem.target
        exponent = bounded((self.F - g) / eps - side.slack * g, side.shares)
        return replace(
            self, wanted=library(g).xp.where(side.shares == 0, 0.0, library(g).xp.exp(exponent))
        )

    def step(self, y: Array) -> Array:
        v = self.columns.scaling(y)
        return Weigh(v * self.wanted)(self.kernel.rows(v)) ** (1 / (1 + self.columns.damped(y**0)))

    def without_drift(self, zs: Array) -> Array:
        return zs  # With f = g, a constant does change the plan.

    def evaluate(self, z: Array) -> Iterate[Sums]:
        lib, eps, columns = library(z), self.problem.eps, self.columns
        xp, w, side = lib.xp, columns.damped(z), self.problem.target
        s = self.kernel.rows(xp.exp(w))
        # The log of the row sums of a a exp((g + g - C) / eps), over those that g asks for.
        excess = (self.g - self.F) / eps + w + log_of_positive(s) + side.slack * (self.g + eps * w)
        excess, demand = xp.where(side.shares == 0, 0.0, excess), columns.demand(z)
        miss = demand * xp.expm1(excess)
        # A move of z by 1 adds 1 to the excess through its own row, and `damping` through others.
        residual = -excess / (1 + columns.damped(xp.ones_like(eps)))
        error = lib.dot(self.stakes, xp.abs(miss))
        return Iterate(z, residual, demand + self.floor, error, Sums(s, demand + miss, demand))

    def improves(self, old: Iterate[Sums], new: Iterate[Sums]) -> Array:
        return new.error < old.error

    def next_potential(self, point: Iterate[Sums], eps: Array) -> Array:
        return self.g + eps * self.columns.damped(point.z)


class _Unscaled(LBFGS):
    refresh_every: int | None = None  # The Hessian's diagonal is within a factor 2 of the weights.


def solve_symmetric(problem: Entropic, init: Array | None, *, stop: Stopping) -> Solved:
    """For the value. The error is that of the symmetric plan of mass 1."""
    return _solve(Task(problem, library(problem.a).xp.ones_like(problem.a)), init, stop)


def solve_symmetric_plan(problem: Entropic, init: Array | None, *, stop: Stopping) -> Solved:
    """For users, whose plan has exact rows, and so up to twice that error in its columns."""
    lib, tol = library(problem.a), stop.tol
    # No cost is negative, so the plan is no heavier than it would be at a value of 0.
    heaviest = lib.at_least(growth(problem, 0 * problem.eps), 1.0)
    stakes = lib.at_most(2 * heaviest, max(tol / (REACHABLE * ulp(heaviest)), 1.0))
    task = Task(problem, stakes * lib.xp.ones_like(problem.a))
    scaling, error, n_iter, _ = _solve(task, init, with_room_for_rounding(stop, problem))
    value = problem.dual_value(scaling.softmin, scaling.g)
    error = 2 * error / stakes + factor_rounding(problem, scaling) + plan_rounding(problem, scaling)
    error = error * lib.at_least(growth(problem, value), 1.0)
    return Solved(scaling, error, n_iter, (error <= tol) & is_finite(problem, value))


def _first_potential(problem: Entropic, init: Array | None) -> Array:
    """A user's g without the constant of its mass, and within the range that a solution has."""
    lib, eps, side = library(problem.a), problem.eps, problem.target
    if init is None:
        return lib.xp.zeros_like(problem.a)
    # A point sends itself no more than its own weight.
    bound = eps * (1 - log_of_positive(side.shares) / 2)
    return lib.clip(init + eps * side.log_mass / (2 + eps * side.slack), -bound, bound)


def _solve(task: Task, init: Array | None, stop: Stopping) -> Solved:
    problem, lib, steps = task.problem, library(task.stakes), _Unscaled()
    eps, g = problem.eps, _first_potential(problem, init)
    run = begin(steps, g, eps, eps, Found(Scaling(*[g] * 7), g, g), stop)
    if thin_steps_pay(problem, stop):
        iteration, goal = Symmetric.absorb(task, g, eps), lib.xp.full_like(eps, AIM * stop.tol)
        weight = iteration.columns.shares * task.stakes
        rounds = take_rounds(iteration, weight, goal, 0, budget(stop))
        point = iteration.evaluate(rounds.z)
        done = (point.error <= stop.tol) & is_near(point.z)
        run = run._replace(result=iteration.result(point), error=point.error, running=~done)
        run = run._replace(n_iter=lib.xp.where(done, rounds.n_iter + 1, run.n_iter))
    run = drive(Symmetric.absorb, steps, task, run, stop)
    if stop.progress:
        close_bar(run.error, eps, stop.tol)
    scaling = finish(problem, run.result, stop)[0]
    value = problem.dual_value(scaling.softmin, scaling.g)
    return Solved(
        scaling, run.error, run.n_iter, (run.error <= stop.tol) & is_finite(problem, value)
    )
