"""A fixed number of plain iterations, through which derivatives flow.

Where it is safe, several iterations are `products` with one kernel. Otherwise each update builds a
kernel of its own, in the log domain. A derivative keeps only the potentials between kernels: for a
dense cost as a `Tape`, and else by building each kernel again.

How many iterations one kernel can serve follows from the lightest shares alone, alpha in a and beta
in b. Let K have the maximum 1 in every row and every column. Then a sum over a column lies between
the largest factor u / a and alpha times the least, and likewise for a row. So the range of the
factors grows by at most 1 / (alpha beta) in an iteration, whatever the costs and eps are. So does
the share of a sum that the entries below the kernel's span should have had.
"""

import functools
import math
import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from .._backend import Array, Local, Record, Shortcut, library, replace, ulp
from .._compiled import peek_or_view, run_detached
from .._core.arithmetic import capped_exponent, log_of_positive, safe_divide
from .._core.cost import Cost, Kernel, ProxDiv, absorption_threshold
from .._core.marginal import penalty
from .._costs.dense import Dense, Matrix, for_log_plan, for_plan, scaled
from .accuracy import pass_rounding
from .coupling import Scaled
from .problem import Entropic, Mass, best_mass, best_potentials, is_finite, mass_at, whole_value
from .repair import exact_transform, is_hot
from .scaling import (
    Scaling,
    c_transform,
    forgetting_kernels,
    let_off,
    negligible,
    scaling_of,
    soft_transform,
)
from .solve import Result


class Pulled(NamedTuple):
    """The gradient for the stored cost so far, and the cotangents of the potentials."""

    cost: Array | None
    softmin: Array
    g: Array

    def plus(self, term: Array) -> Array:
        """The gradient with one more term, which is overwritten."""
        if self.cost is not None:
            term += self.cost
        return term


class Stage(Record):
    """What is kept of the work on one kernel."""

    @abstractmethod
    def backwards(self, problem: Entropic, after: Pulled, kernel: Matrix | None) -> Pulled:
        """The cotangents before it. The ``kernel`` is given if it need not be built again."""


Tape: TypeAlias = list[Stage] | None  # None where nothing is to be recorded.


def pulled_back(
    problem: Entropic, stages: tuple[Stage, ...], last_kernel: Matrix | None, pulled: Pulled
) -> Array:
    for stage in reversed(stages):
        pulled, last_kernel = stage.backwards(problem, pulled, last_kernel), None
    assert pulled.cost is not None
    return pulled.cost


# Roundings by which a potential is surely below the costs that it was made of.
SHADE = 4

Transform: TypeAlias = Callable[[Entropic, Array], Array]


def response(problem: Entropic, softmin: Array) -> Array:
    """The textbook's f, which sums over the weights where the soft minimum has their shares."""
    if problem.balanced:  # The masses would only move a constant between f and g.
        return softmin
    if problem.partial:
        return problem.source.prox(softmin, problem.eps)
    return problem.source.prox(softmin - problem.eps * problem.target.log_mass, problem.eps)


def update(transform: Transform, problem: Entropic, g: Array) -> Array:
    f = response(problem, transform(problem, g))
    if not problem.relaxed:
        return f
    # A point far beyond rho has no mass. If eps / rho rounds away, its f must still say so.
    lib = library(f)
    fixed, side, eps = lib.constant((f, problem.source, problem.eps))
    hidden = (side.slack * fixed > absorption_threshold(f)) & (side.slack * eps < SHADE * ulp(f))
    return f - lib.xp.where(hidden, SHADE * ulp(f) * fixed, 0.0)


def iterated(transform: Transform, problem: Entropic, f: Array, count: int) -> Array:
    transposed = problem.transposed
    return library(f).repeat(
        count, lambda f: update(transform, problem, update(transform, transposed, f)), f
    )


def last_iteration(problem: Entropic, f: Array, count: int, tape: Tape) -> tuple[Array, Array]:
    """Of ``count`` iterations from f, the f at which the last one starts, and its g."""
    lib, eps = library(f), problem.eps
    if lib.may_differentiate((problem, f)) or not isinstance(problem.cost, Dense):
        f = iterated(soft_transform, problem, f, count - 1)
        return f, update(soft_transform, problem.transposed, f)

    def transform(logs: Array, stranded: Array, side: Entropic, g: Array) -> Array:
        G = g + logs
        least = side.cost.minima(G)
        F = lib.xp.where(least == lib.xp.inf, stranded, least)
        log_s = log_of_positive(lib.total(cast(Matrix, side.cost.kernel(F, G, eps)).matrix)[..., 0])
        if tape is not None:
            tape.append(Halfway(F, G, log_s, of_g=side is not problem))
        return F - eps * log_s

    # With each side, the weights that its kernel absorbs, and its F where no pair is allowed.
    sides = [
        (side, eps * lib.xp.log(side.target.shares), let_off(side, side.a + lib.xp.inf))
        for side in (problem.transposed, problem)
    ]
    potentials = f, f
    for side, logs, stranded in (sides * count)[:-1]:
        latest = potentials[1]
        potentials = latest, update(functools.partial(transform, logs, stranded), side, latest)
    return potentials


class Halfway(Stage):
    """An update of f or g, whose soft minimum is F - eps log s."""

    static = ("of_g",)
    F: Array
    G: Array
    log_s: Array
    of_g: bool

    def backwards(self, problem: Entropic, after: Pulled, kernel: Matrix | None) -> Pulled:
        """A soft minimum moves by the average, over its row of the plan, of the moves of C - g."""
        side, xp = problem.transposed if self.of_g else problem, library(self.F).xp
        assert isinstance(side.cost, Dense)
        terms = side.cost.kernel(self.F, self.G, problem.eps).matrix
        cotangent = side.source.prox(after.g, problem.eps) if self.of_g else after.softmin
        terms *= (cotangent * xp.exp(-self.log_s))[..., None]
        moved = -xp.sum(terms, axis=-2)
        cost = after.plus(terms.mT if side.cost.flipped else terms)
        if self.of_g:
            return Pulled(cost, problem.source.prox(moved, problem.eps), xp.zeros_like(after.g))
        return Pulled(cost, after.softmin, after.g + moved)


# The log of the range that factors may span, in units of `reach`. A kernel's span is 4, and the
# rest keeps what it drops below the rounding.
GROWTH = 2.8
# With more iterations on a kernel, its share of the time is small already, and programs get long.
MOST_PER_KERNEL = 5


def safe_count(spread: float, like: Array) -> int:
    """The iterations that one kernel can serve, for the ``spread`` 1 / (alpha beta)."""
    # By comparisons, which ask of a compiler's symbolic sizes only that they stay in a range.
    counts = range(MOST_PER_KERNEL, 0, -1)
    return next(
        (k for k in counts if spread <= math.exp(GROWTH * absorption_threshold(like) / k)), 0
    )


class Products(Stage):
    """Iterations on the kernel of F and G."""

    static = ("padded",)
    F: Array
    G: Array
    first: Array  # The u of the first update of g.
    v: Array  # (..., count + 1, m). One more than the plan needs, whose ratio gives its error.
    s: Array  # (..., count, n)
    padded: bool  # Whether some weights are zero.

    def backwards(self, problem: Entropic, after: Pulled, kernel: Matrix | None) -> Pulled:
        """All of the iterations add to the gradient for the cost in one product."""
        cost, xp = problem.cost, library(self.F).xp
        assert isinstance(cost, Dense)
        kernel = kernel or cost.kernel(self.F, self.G, problem.eps)
        divide = safe_divide if self.padded else operator.truediv
        over_s, over_t = divide(1.0, self.s), divide(self.v, problem.target.shares[..., None, :])
        us = problem.source.shares[..., None, :] * over_s
        # From the cotangents of f and g come those of the sums s and t, in units of -eps and eps.
        rows, left, right = after.softmin, list[Array](), list[Array]()
        for k in reversed(range(self.s.shape[-2])):
            u, v = us[..., k - 1, :] if k else self.first, self.v[..., k, :]
            for_s = rows * over_s[..., k, :]
            moved = v * kernel.columns(for_s)
            for_t = (moved if left else moved - after.g) * over_t[..., k, :]
            rows = u * kernel.rows(for_t)
            left, right = [*left, for_s, u], [*right, v, -for_t]
        term = cost.gradient(kernel, xp.stack(left, axis=-2), xp.stack(right, axis=-2))
        return Pulled(after.plus(term), rows, xp.zeros_like(after.g))


class Reached(NamedTuple):
    w: Array  # g = G + eps w, where there is weight.
    log_s: Array  # f = F - eps log s.
    stage: Products
    kernel: Kernel | None  # As a constant, if it was to be kept.


def products(problem: Entropic, f: Array, count: int, *, padded: bool, keep: bool) -> Reached:
    """``count`` iterations from f."""
    cost, m = problem.cost, problem.cost.shape[1]
    F, G = (
        run_detached(_absorbed_with_zeros, problem, f)
        if padded
        else run_detached(_absorbed, cost, f)
    )
    iterate = functools.partial(_iterate, count=count, padded=padded, keep=keep)
    logs, constants = forgetting_kernels(cost, iterate, (problem, f, F, G))
    return Reached(logs[..., :m], logs[..., m:], *constants)


def _absorbed(cost: Cost, f: Array) -> tuple[Array, Array]:
    """F and G for a kernel with the maximum 1 in each row and column, where F is f or more."""
    G = cost.transposed.minima(f)
    return cost.minima(G), G


def _absorbed_with_zeros(problem: Entropic, f: Array) -> tuple[Array, Array]:
    """Maxima are over the partners with weight, so the columns without any need another pass."""

    def transform(problem: Entropic, g: Array) -> Array:
        return c_transform(problem, library(g).xp.where(problem.b > 0, g, -math.inf))

    F = transform(problem, transform(problem.transposed, f))
    return F, transform(problem.transposed, F)


def _iterate(
    inputs: tuple[Entropic, Array, Array, Array], *, count: int, padded: bool, keep: bool
) -> tuple[Array, tuple[Products, Kernel | None]]:
    (problem, f, F, G), lib = inputs, library(inputs[1])
    xp, a, b = lib.xp, problem.source.shares, problem.target.shares
    kernel, exponent = problem.cost.kernel(F, G, problem.eps), (f - F) / problem.eps
    # Only rounding takes the exponent above 0, except at a weight of zero.
    first = a * xp.exp(
        capped_exponent(exponent, a) if padded else lib.at_most(exponent, absorption_threshold(f))
    )
    vs, sums = [ProxDiv(b)(kernel.columns(first))], []
    for _ in range(count):
        s, t = kernel.sweep(vs[-1], ProxDiv(a))
        vs.append(ProxDiv(b)(t))
        sums.append(s)
    divide, log = (safe_divide, log_of_positive) if padded else (operator.truediv, xp.log)
    stage = Products(F, G, first, xp.stack(vs, axis=-2), xp.stack(sums, axis=-2), padded)
    logs = log(xp.concat([divide(vs[-2], b), sums[-1]], axis=-1))
    return logs, lib.constant((stage, kernel if keep else None))


# Roundings of eps within which a potential that was read from a kernel's sums is only noise.
NOISE = 32

Sides = tuple[bool, bool]


class Steps(NamedTuple):
    count: int  # type: ignore[assignment]
    per_kernel: int = 0  # Iterations; or 0 for the log domain.
    padded: bool = False  # Whether some weights are zero.


class Iterated(NamedTuple):
    scaling: Scaling  # It holds the soft minimum of its g, which makes the last update of f.
    # The rest are constants.
    columns: Array  # The column sums of the plan of mass 1.
    before: Array  # The f from which `sharpened` starts.
    kernel: Kernel | None  # That of the scaling, if there are stages.
    stages: tuple[Stage, ...]


def steps_for(problem: Entropic, iters: int, even: Sides) -> Steps:
    """Weights that are not known to be ``even`` are looked at, if that is allowed."""
    if not (problem.balanced and problem.cost.has_blocks):
        return Steps(iters)
    lib, spread, padded = library(problem.a), 1.0, False
    for side, is_even in zip((problem.source, problem.target), even, strict=True):
        if is_even:
            spread *= side.shares.shape[-1]
        elif (
            least := peek_or_view(lib.compiled(_least_shares, lib.constant(side.shares)))
        ) is None:
            return Steps(iters)
        else:
            spread /= float(np.min(least[..., 1], initial=1.0))
            padded = padded or not np.all(least[..., 0] > 0)
    return Steps(iters, min(iters, safe_count(spread, problem.a)), padded)


def _least_shares(shares: Array) -> Array:
    """The least, and the least that is not 0."""
    lib = library(shares)
    positive = lib.xp.where(shares > 0, shares, 1.0)
    return lib.xp.concat([lib.least(shares), lib.least(positive)], axis=-1)


def textbook(problem: Entropic, f: Array, *, steps: Steps, record: bool = False) -> Iterated:
    """``steps.count`` iterations from f. Only those that nothing tracks can be recorded."""
    lib, first, (count, per_kernel, padded) = library(f), f, steps
    xp, tape = lib.xp, list[Stage]() if record else None

    def on_one_kernel(count: int, f: Array, keep: bool = False) -> Reached:
        reached = products(problem, f, count, padded=padded, keep=keep)
        if tape is not None:
            tape.append(reached.stage)
        return reached

    def next_f(count: int, f: Array) -> Array:
        reached = on_one_kernel(count, f)
        return reached.stage.F - problem.eps * reached.log_s

    # Products give the rows their potential at a weight of zero too, but not the columns.
    last = count if not per_kernel else 1 if padded else (count - 1) % per_kernel + 1
    if per_kernel:
        kernels, rest = divmod(count - last, per_kernel)
        f = lib.repeat(kernels, functools.partial(next_f, per_kernel), f)
        f = next_f(rest, f) if rest else f
    if per_kernel and not padded:
        w, log_s, stage, kernel = on_one_kernel(last, f, keep=record)
        eps, b, f, *logs = lib.constant((problem.eps, problem.target.shares, f, w, log_s))
        F, G = stage.F, stage.G
        scaling = Scaling(G + eps * logs[0], F - eps * logs[1], F, G, xp.ones_like(G), w, log_s)
        columns = b * (stage.v[..., -2, :] / stage.v[..., -1, :])
        before = F - eps * xp.log(stage.s[..., -2, :]) if last > 1 else f
        return Iterated(scaling, columns, before, kernel, tuple(tape or ()))

    f, g = last_iteration(problem, f, last, tape)
    scaling, kernel = scaling_of(problem, g)
    fixed, unit, kernel, f = lib.constant((scaling, problem.without_cost, kernel, f))
    if tape is not None:
        G = fixed.G + unit.eps * xp.log(unit.target.shares / fixed.beta)
        tape.append(Halfway(fixed.F, G, fixed.log_s, of_g=False))
    columns, before = (
        fixed.column_sums(unit, kernel),
        f if problem.balanced else lib.constant(first),
    )
    return Iterated(scaling, columns, before, kernel if record else None, tuple(tape or ()))


def levelled(problem: Entropic, f: Array) -> Array:
    """A first f without a constant that would change nothing, and cost digits at every step."""
    lib = library(f)
    if problem.relaxed:
        return f
    top = lib.largest(lib.xp.where(problem.a > 0, lib.constant(f), -lib.xp.inf))
    return lib.xp.where(problem.a > 0, f - top, 0.0)


def sharpened(
    problem: Entropic, scaling: Scaling, before: Array, *, iters: int
) -> tuple[Array, Array]:
    """g and its soft minimum again, if eps is so large that kernels lose their digits.

    At such an eps a balanced iteration forgets the noise in its f, so the last one is enough.
    """
    lib, hot = library(before), is_hot(problem, scaling)
    xp = lib.xp

    def again(rough: tuple[Array, Array]) -> tuple[Array, Array]:
        if problem.balanced:
            f = levelled(problem, before)
            f = xp.where(xp.abs(f) < NOISE * ulp(f) * problem.eps, 0.0, f)
        else:
            f = iterated(exact_transform, problem, before, iters - 1)
        g = update(exact_transform, problem.transposed, f)
        return lib.select(hot, (g, exact_transform(problem, g)), rough)

    return lib.when(xp.any(hot), again, (scaling.g, scaling.softmin))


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

    def refined(self) -> "Unrolled":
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
        sharp = self.refined()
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
    return coupling.refined() if lib.traces else coupling, Result(found.scaling, *judged)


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
