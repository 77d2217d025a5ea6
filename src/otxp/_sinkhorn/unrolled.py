"""The plan after a fixed number of iterations, whose derivatives are those of the steps.

Usually only a dense cost is differentiated, and only once. Then the iterations run untracked and
leave a `tape`, and each result that is read gets its derivative from that.
"""

import math
from collections.abc import Callable
from typing import TypeVar, cast

from .._backend import Array, Local, Record, Shortcut, library, replace
from .._compiled import run_detached
from .._core.arithmetic import log_of_positive, safe_divide
from .._core.marginal import penalty
from .._costs.dense import Dense, Matrix, for_log_plan, for_plan, scaled
from .accuracy import pass_rounding
from .coupling import Scaled
from .fixed import Iterated, Pulled, Stage, Steps, pulled_back, response, sharpened, textbook
from .problem import Entropic, Mass, best_mass, best_potentials, is_finite, mass_at, whole_value
from .scaling import Scaling, negligible
from .solve import Result

T = TypeVar("T")


class Recorded(Record):
    static = ("stamp",)
    stamp: tuple[int, int] | None  # Of the cost, when it was solved for.
    first: Array  # The f from which the iterations started.
    kernel: Matrix  # That of the scaling.
    stages: tuple[Stage, ...]


class Unrolled(Scaled):
    """The scaling carries its derivative, unless the iterations were recorded."""

    static = ("steps",)
    steps: Steps = Steps(0)
    # What `sharpened` needs, unless that is done. The plan does without it, so it waits for a need.
    before: Array | None = None
    recorded: Recorded | None = None

    def tracked(self) -> Scaling:
        scaling, lib = self.scaling, library(self.scaling.w)
        if self.recorded is None:
            return scaling
        vectors = lib.xp.concat([scaling.w, scaling.log_s], axis=-1)
        return scaling.holding(lib.with_derivative(_rule, vectors, self, _again))

    def plan(self) -> Array:
        if self.recorded is None or not self.problem.balanced:
            return super().plan()
        lib, (u, v) = library(self.scaling.w), self.factors(self.scaling)
        plan = scaled(self.recorded.kernel.matrix, u, v)
        return lib.with_derivative(_plan_rule, plan, self, Scaled.plan, writable=True)

    def log_plan(self) -> Array:
        if self.recorded is None or not self.problem.balanced:
            return super().log_plan()
        lib = library(self.scaling.w)
        logs = Unrolled(lib.constant(self.problem), self.scaling).log_plan()
        return lib.with_derivative(_log_plan_rule, logs, self, Scaled.log_plan, writable=True)

    def sharp(self) -> "Unrolled":
        if self.before is None:
            return self
        given = self.problem, self.scaling, self.before
        g, softmin = run_detached(sharpened, *given, iters=self.steps.count)
        return Unrolled(self.problem, replace(self.tracked(), g=g, softmin=softmin))

    def masses(self) -> Mass:
        return self._masses(self.tracked())

    def _masses(self, scaling: Scaling) -> Mass:
        """The rows are a exp(-f / rho), for the f of the last update."""
        problem, eps = self.problem, self.problem.eps
        if not problem.relaxed:
            return best_mass(problem, eps)
        level = problem.rows.dual(scaling.potentials(eps)[0])
        return mass_at(problem, (eps * problem.target.log_mass - level) * problem.rows.slack)

    def mass(self, scaling: Scaling) -> Array:
        return self._masses(scaling).total if self.problem.relaxed else self.problem.moved

    def potentials(self, scaling: Scaling) -> tuple[Array, Array]:
        problem, (softmin, g) = self.problem, scaling.potentials(self.problem.eps)
        return (
            best_potentials(problem, softmin, g)
            if not problem.relaxed
            else (response(problem, softmin), g)
        )

    def unit_value(self) -> Array:
        """Short of the optimum the dual objective is not the plan's, so this is the primal one."""
        problem, scaling = self.problem, self.tracked()
        lib, b, (softmin, g) = (
            library(scaling.g),
            problem.target.shares,
            scaling.potentials(problem.eps),
        )
        columns = self._shares(scaling)[1]
        value = problem.rows.dual(softmin) + lib.dot(columns, g)
        if not problem.relaxed:
            return value
        # KL(columns | b), in a form whose rounding a large rho does not magnify.
        ratio = safe_divide(columns, b)
        return value + penalty(
            problem.target, lib.dot(b, ratio * log_of_positive(ratio) - (ratio - 1))
        )

    def value(self) -> Array:
        sharp = self.sharp()
        return whole_value(self.problem, sharp.unit_value(), sharp.masses())

    def error(self, columns: Array) -> Array:
        """From the column sums of the plan of mass 1. The row sums are exact by construction."""
        problem, lib, g = self.problem, library(columns), self.scaling.g
        xp, rounding = lib.xp, pass_rounding(problem, self.scaling)
        if problem.balanced:
            return lib.total(xp.abs(columns - problem.target.shares)) + rounding
        if problem.partial:
            update = problem.target.as_columns(g, problem.eps)
            targets = update.column_targets(xp.zeros_like(g), columns, negligible(update.shares))[0]
            return lib.total(xp.abs(columns - targets)) + rounding
        targets = problem.b * xp.exp(xp.where(problem.b > 0, -problem.target.slack * g, 0.0))
        mass = self.mass(self.scaling)
        residuals = lib.total(xp.abs(mass * columns - targets)) + rounding * mass
        return residuals / ((problem.source.mass + problem.target.mass) / 2)


def unroll(problem: Entropic, f: Array, steps: Steps, tol: float) -> tuple[Unrolled, Result]:
    lib, rest = library(f), (problem.source, problem.target, problem.eps, f)
    dense = isinstance(problem.cost, Dense) and not problem.partial
    record = dense and lib.takes_shortcuts(problem.cost) and not lib.is_tracked(rest)
    if record or not lib.may_differentiate(problem):
        found, judged = _untracked(_judged_steps, problem, f, steps=steps, tol=tol, record=record)
    else:
        found = lib.compiled(textbook, problem, f, steps=steps)
        judged = run_detached(_judged, problem, found, count=steps.count, tol=tol)
    coupling = Unrolled(problem, found.scaling, steps, found.before)
    if record:
        stamp, kernel = lib.stamp(cast(Dense, problem.cost).stored), cast(Matrix, found.kernel)
        coupling = replace(coupling, recorded=Recorded(stamp, f, kernel, found.stages))
    # A compiler drops what is not read, and a loop's solutions must not differ in their steps.
    return coupling.sharp() if lib.traces else coupling, Result(found.scaling, *judged)


def _untracked(fn: Callable[..., T], problem: Entropic, *arrays: object, **options: object) -> T:
    """On views if the problem is small, since NumPy's calls are the cheapest.

    For a large one it would start threads of its own, which slow down those of the arrays' library.
    """
    lib, entries = library(problem.a), math.prod(problem.a.shape) * problem.cost.shape[1]
    if isinstance(entries, int) and entries <= lib.tile(problem.a):
        return run_detached(fn, problem, *arrays, **options)
    return fn(lib.constant(problem), *arrays, **options)


def _judged_steps(
    problem: Entropic, f: Array, *, steps: Steps, tol: float, record: bool
) -> tuple[Iterated, tuple[Array, Array, Array]]:
    found = textbook(problem, f, steps=steps, record=record)
    return found, _judged(problem, found, count=steps.count, tol=tol)


def _judged(
    problem: Entropic, found: Iterated, *, count: int, tol: float
) -> tuple[Array, Array, Array]:
    """The error, the number of iterations, and whether they have converged."""
    scaling, xp = found.scaling, library(problem.a).xp
    error = Unrolled(problem, scaling).error(found.columns)
    finite = is_finite(problem, problem.dual_value(scaling.softmin, scaling.g))
    return error, xp.full_like(error, count, dtype=xp.int32), (error <= tol) & finite


def _again(near: Unrolled) -> Array:
    """w and log s, by iterations that are tracked."""
    assert near.recorded is not None
    scaling = textbook(near.problem, near.recorded.first, steps=near.steps).scaling
    return library(scaling.w).xp.concat([scaling.w, scaling.log_s], axis=-1)


def _shortcut(here: Unrolled, first: Callable[[Array], Pulled]) -> Shortcut:
    problem, recorded = here.problem, here.recorded
    assert recorded is not None
    assert isinstance(problem.cost, Dense)
    then, now = recorded.stamp, library(problem.a).stamp(problem.cost.stored)
    if then and now and then[0] == now[0] and then != now:
        raise RuntimeError("The cost was changed in place after the solve. Solve a copy of it.")
    kept = recorded.stages, recorded.kernel
    return Shortcut(
        (problem.cost.stored,), lambda x: (_untracked(pulled_back, problem, *kept, first(x)),)
    )


def _rule(vectors: Array, here: Unrolled) -> Local[Unrolled]:
    m, eps = here.scaling.w.shape[-1], here.problem.eps
    return Local(
        _again, _shortcut(here, lambda x: Pulled(None, x[..., m:] / -eps, x[..., :m] / eps))
    )


def _plan_rule(_: Array, here: Unrolled) -> Local[Unrolled]:
    """The log of a balanced plan moves by (df + dg - dC) / eps."""
    cost, eps, (u, v) = cast(Dense, here.problem.cost), here.problem.eps, here.factors(here.scaling)

    def first(x: Array) -> Pulled:
        kernel = cast(Recorded, here.recorded).kernel.matrix
        for_cost, for_u, for_v = for_plan(cost, kernel, eps, u, v, x)
        return Pulled(for_cost, for_u * (u / eps), for_v * (v / eps))

    return Local(Scaled.plan, _shortcut(here, first))


def _log_plan_rule(_: Array, here: Unrolled) -> Local[Unrolled]:
    problem, eps = here.problem, here.problem.eps

    def first(x: Array) -> Pulled:
        cost = cast(Dense, problem.cost)
        for_cost, for_u, for_v = for_log_plan(cost, eps, problem.a == 0, problem.b == 0, x)
        return Pulled(for_cost, for_u / eps, for_v / eps)

    return Local(Scaled.log_plan, _shortcut(here, first))
