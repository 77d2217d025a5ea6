"""``iters=``: a fixed number of plain iterations, whose derivatives are those of the steps.

The iterations take one of two forms. Where it is safe, several of them are products with one kernel
(`_on_one_kernel`). Otherwise each update builds a kernel of its own (`_in_log_domain`).

How many iterations one kernel can serve follows from the lightest shares alone, alpha in a and beta
in b. Let K have the maximum 1 in every row and every column. Then a sum over a column lies between
the largest factor u / a and alpha times the least, and likewise for a row. So the range of the
factors grows by at most 1 / (alpha beta) in an iteration, whatever the costs and eps are. So does
the share of a sum that is lost because the kernel flushes its smallest entries to 0.

A derivative keeps only vectors, and builds each kernel again. Usually it is a first derivative with
respect to a dense cost alone. Then the iterations run untracked and record those vectors on a
`Tape`, which the rules at the end of this file walk backwards. On torch, a forward and backward
pass would take 1.5 to 3 times as long without that.
"""

import functools
import math
import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from .._backend import Array, Local, Record, Shortcut, library, may_differentiate, replace, ulp
from .._compiled import peek_or_view, run_detached
from .._core.arithmetic import capped_exponent, log_of_positive, safe_divide
from .._core.cost import Cost, Kernel, ProxDiv, absorption_threshold
from .._costs.dense import Dense, Matrix, for_log_plan, for_plan, scaled
from .accuracy import pass_rounding
from .coupling import Scaled
from .problem import Entropic, Mass, best_mass, best_potentials, is_finite, mass_at, whole_value
from .repair import exact_transform, has_huge_eps
from .scaling import (
    Scaling,
    c_transform,
    checkpointed,
    finite_at_isolated_rows,
    negligible,
    scaling_of,
    soft_transform,
)
from .solve import Result

# On one kernel, the log of the factors' range may grow to this many absorption thresholds. The
# kernel's exponents end at 4 of them, and the margin keeps what it flushes to 0 below the rounding.
GROWTH = 2.8
# With more iterations on a kernel, its share of the time is small already, and programs get long.
MOST_PER_KERNEL = 5
# A potential that is lowered by this many ulps is surely below the costs that it was computed from.
LOWERING_ULPS = 4
# A potential that was read from a kernel's sums is mere rounding if it is below this many ulps of
# eps.
NOISE_ULPS = 32

T = TypeVar("T")
Sides = tuple[bool, bool]  # A flag for the rows, and one for the columns.
Transform: TypeAlias = Callable[[Entropic, Array], Array]  # From g to its soft minimum.


class Steps(NamedTuple):
    """How many iterations to take, and in which form."""

    count: int  # type: ignore[assignment]
    per_kernel: int = 0  # The iterations on each kernel, or 0 for the log domain.
    padded: bool = False  # Whether some weights are zero.


class Cotangents(NamedTuple):
    """The gradient with respect to the stored cost so far, and the cotangents of the potentials."""

    cost: Array | None
    softmin: Array
    g: Array

    def plus(self, term: Array) -> Array:
        """The gradient with one more term, which is overwritten."""
        if self.cost is not None:
            term += self.cost
        return term


# The first step of a backward pass. From the problem, the last kernel, the cotangent of a result
# and any vectors of its own, it gives the cotangents at the end of the tape.
FirstStep: TypeAlias = Callable[..., Cotangents]


class TapeEntry(Record):
    """The vectors that the backward pass needs from the work on one kernel."""

    @abstractmethod
    def backwards(self, problem: Entropic, after: Cotangents, kernel: Matrix | None) -> Cotangents:
        """The cotangents before this work. Without a ``kernel``, it is built again."""


Tape: TypeAlias = list[TapeEntry] | None  # None where nothing is to be recorded.


class Recorded(Record):
    """A finished tape, with what else its rules need."""

    static = ("stamp",)
    stamp: tuple[int, int] | None  # From `Library.stamp`, to notice later writes to the cost.
    first: Array  # The f from which the iterations started.
    kernel: Matrix  # That of the scaling.
    entries: tuple[TapeEntry, ...]


class Iterated(NamedTuple):
    """The result of all the iterations."""

    scaling: Scaling  # It holds the soft minimum of its g, which makes the last update of f.
    # The rest are constants.
    columns: Array  # The column sums of the plan of mass 1.
    before: Array  # The f from which `_refined_potentials` starts.
    kernel: Kernel | None  # That of the scaling, if a tape was recorded.
    entries: tuple[TapeEntry, ...]


class Unrolled(Scaled):
    """The plan after a fixed number of iterations.

    Its scaling carries its own derivative, unless the iterations were recorded on a tape.
    """

    static = ("steps",)
    steps: Steps = Steps(0)
    # The f from which `refined` starts, or None once that is done. The plan does not need it.
    before: Array | None = None
    recorded: Recorded | None = None

    def tracked(self) -> Scaling:
        scaling, lib = self.scaling, library(self.scaling.w)
        if self.recorded is None:
            return scaling
        vectors = lib.xp.concat([scaling.w, scaling.log_s], axis=-1)
        return scaling.holding(_with_tape(self, vectors, _tracked_vectors, _from_vectors))

    def plan(self) -> Array:
        if self.recorded is None or not self.problem.balanced:
            return super().plan()
        u, v = self.factors(self.scaling)
        plan = scaled(self.recorded.kernel.matrix, u, v)
        return _with_tape(self, plan, Scaled.plan, _from_plan, u, v)

    def log_plan(self) -> Array:
        if self.recorded is None or not self.problem.balanced:
            return super().log_plan()
        lib = library(self.scaling.w)
        logs = Unrolled(lib.constant(self.problem), self.scaling).log_plan()
        return _with_tape(self, logs, Scaled.log_plan, _from_log_plan)

    def refined(self) -> "Unrolled":
        if self.before is None:
            return self
        given = self.problem, self.scaling, self.before
        g, softmin = run_detached(_refined_potentials, *given, iters=self.steps.count)
        return Unrolled(self.problem, replace(self.tracked(), g=g, softmin=softmin))

    def masses(self) -> Mass:
        return self._masses(self.tracked())

    def _masses(self, scaling: Scaling) -> Mass:
        """The mass follows from the row sums, which are a exp(-f / rho) after the last update."""
        problem, eps = self.problem, self.problem.eps
        if not problem.relaxed:
            return best_mass(problem, eps)
        level = problem.rows.dual(scaling.potentials(eps)[0])
        return mass_at(problem, (eps * problem.target.log_mass - level) * problem.rows.slack)

    def mass(self, scaling: Scaling) -> Array:
        return self._masses(scaling).total if self.problem.relaxed else self.problem.moved

    def potentials(self, scaling: Scaling) -> tuple[Array, Array]:
        problem, (softmin, g) = self.problem, scaling.potentials(self.problem.eps)
        if problem.relaxed:
            return _response(problem, softmin), g
        return best_potentials(problem, softmin, g)

    def unit_value(self) -> Array:
        """Short of the optimum the dual objective is not the plan's, so this is the primal one."""
        problem, scaling = self.problem, self.tracked()
        lib, b = library(scaling.g), problem.target.shares
        softmin, g = scaling.potentials(problem.eps)
        columns = self._shares(scaling)[1]
        value = problem.rows.dual(softmin) + lib.dot(columns, g)
        if not problem.relaxed:
            return value
        # KL(columns | b), in a form whose rounding a large rho does not magnify.
        ratio = safe_divide(columns, b)
        divergence = lib.dot(b, ratio * log_of_positive(ratio) - (ratio - 1))
        return value + problem.target.kl_penalty(divergence)

    def value(self) -> Array:
        refined = self.refined()
        return whole_value(self.problem, refined.unit_value(), refined.masses())

    def error(self, columns: Array) -> Array:
        """The error, given the column sums of the plan of mass 1. Its row sums are exact."""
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


# Running the iterations.


def steps_for(problem: Entropic, iters: int, even: Sides) -> Steps:
    """Choose the form of the iterations, from the lightest share of each side.

    Weights that are not known to be ``even`` have to be read. Where that is not possible, as while
    tracing, the iterations are in the log domain.
    """
    if not (problem.balanced and problem.cost.has_blocks):
        return Steps(iters)
    lib, spread, padded = library(problem.a), 1.0, False
    for side, is_even in zip((problem.source, problem.target), even, strict=True):
        if is_even:
            spread *= side.shares.shape[-1]
            continue
        least = peek_or_view(lib.compiled(_least_shares, lib.constant(side.shares)))
        if least is None:
            return Steps(iters)
        spread /= float(np.min(least[..., 1], initial=1.0))
        padded = padded or not np.all(least[..., 0] > 0)
    return Steps(iters, min(iters, _safe_count(spread, problem.a)), padded)


def _least_shares(shares: Array) -> Array:
    """The least share, and the least that is not 0, side by side."""
    lib = library(shares)
    positive = lib.xp.where(shares > 0, shares, 1.0)
    return lib.xp.concat([lib.least(shares), lib.least(positive)], axis=-1)


def _safe_count(spread: float, like: Array) -> int:
    """The iterations that one kernel can serve, for the ``spread`` 1 / (alpha beta)."""
    # Under torch.compile, ``spread`` may be symbolic. Comparisons tie the compiled program only to
    # a range of sizes, where a logarithm would tie it to one.
    counts, most = range(MOST_PER_KERNEL, 0, -1), GROWTH * absorption_threshold(like)
    return next((k for k in counts if spread <= math.exp(most / k)), 0)


def without_constant(problem: Entropic, f: Array) -> Array:
    """A first f with the maximum 0. A large constant would change no plan, but cost digits."""
    lib = library(f)
    if problem.relaxed:
        return f
    top = lib.largest(lib.xp.where(problem.a > 0, lib.constant(f), -lib.xp.inf))
    return lib.xp.where(problem.a > 0, f - top, 0.0)


def unroll(problem: Entropic, f: Array, steps: Steps, tol: float) -> tuple[Unrolled, Result]:
    """Take the ``steps`` from f, on a tape if nothing but a dense cost is differentiated."""
    lib, rest = library(f), (problem.source, problem.target, problem.eps, f)
    dense = isinstance(problem.cost, Dense) and not problem.partial
    record = dense and lib.takes_shortcuts(problem.cost) and not lib.is_tracked(rest)
    if record or not may_differentiate(problem):
        found, measured = _untracked(
            _iterate_and_measure, problem, f, steps=steps, tol=tol, record=record
        )
    else:
        found = lib.compiled(_iterate, problem, f, steps=steps)
        measured = run_detached(_measured, problem, found, count=steps.count, tol=tol)
    coupling = Unrolled(problem, found.scaling, steps, found.before)
    if record:
        stamp, kernel = lib.stamp(cast(Dense, problem.cost).stored), cast(Matrix, found.kernel)
        coupling = replace(coupling, recorded=Recorded(stamp, f, kernel, found.entries))
    # Under a compiler, refine now. It drops the work if nobody reads it, and `steps` is then no
    # longer static data in which the solutions of a traced loop could differ.
    return coupling.refined() if lib.traces else coupling, Result(found.scaling, *measured)


def _untracked(fn: Callable[..., T], problem: Entropic, *arrays: object, **options: object) -> T:
    """``fn`` hidden from derivatives; on NumPy views, whose calls are cheapest, if it is small.

    On a large problem NumPy would start its own threads, which slow down those of torch.
    """
    lib, entries = library(problem.a), math.prod(problem.a.shape) * problem.cost.shape[1]
    if isinstance(entries, int) and entries <= lib.tile(problem.a):
        return run_detached(fn, problem, *arrays, **options)
    return fn(lib.constant(problem), *arrays, **options)


def _iterate_and_measure(
    problem: Entropic, f: Array, *, steps: Steps, tol: float, record: bool
) -> tuple[Iterated, tuple[Array, Array, Array]]:
    found = _iterate(problem, f, steps=steps, record=record)
    return found, _measured(problem, found, count=steps.count, tol=tol)


def _measured(
    problem: Entropic, found: Iterated, *, count: int, tol: float
) -> tuple[Array, Array, Array]:
    """The error, the number of iterations, and whether they have converged."""
    scaling, xp = found.scaling, library(problem.a).xp
    error = Unrolled(problem, scaling).error(found.columns)
    finite = is_finite(problem, problem.dual_value(scaling.softmin, scaling.g))
    return error, xp.full_like(error, count, dtype=xp.int32), (error <= tol) & finite


def _iterate(problem: Entropic, f: Array, *, steps: Steps, record: bool = False) -> Iterated:
    """``steps.count`` iterations from f. Only those that nothing tracks can be recorded."""
    lib, first, (count, per_kernel, padded) = library(f), f, steps
    xp, tape = lib.xp, list[TapeEntry]() if record else None

    def recorded(count: int, f: Array, keep: bool = False) -> KernelResult:
        result = _on_one_kernel(problem, f, count, padded=padded, keep=keep)
        if tape is not None:
            tape.append(result.entry)
        return result

    def next_f(count: int, f: Array) -> Array:
        result = recorded(count, f)
        return result.entry.F - problem.eps * result.log_s

    # The last iterations come separately, since they give the result. With zero weights the last is
    # in the log domain, because products with a kernel give no potential to a column without mass.
    last = count if not per_kernel else 1 if padded else (count - 1) % per_kernel + 1
    if per_kernel:
        kernels, rest = divmod(count - last, per_kernel)
        f = lib.repeat(kernels, functools.partial(next_f, per_kernel), f)
        f = next_f(rest, f) if rest else f
    if per_kernel and not padded:
        w, log_s, entry, kernel = recorded(last, f, keep=record)
        eps, b, f, *logs = lib.constant((problem.eps, problem.target.shares, f, w, log_s))
        F, G = entry.F, entry.G
        scaling = Scaling(G + eps * logs[0], F - eps * logs[1], F, G, xp.ones_like(G), w, log_s)
        columns = b * (entry.v[..., -2, :] / entry.v[..., -1, :])
        before = F - eps * xp.log(entry.s[..., -2, :]) if last > 1 else f
        return Iterated(scaling, columns, before, kernel, tuple(tape or ()))

    f, g = _in_log_domain(problem, f, last, tape)
    scaling, kernel = scaling_of(problem, g)
    fixed, unit, kernel, f = lib.constant((scaling, problem.without_cost, kernel, f))
    if tape is not None:
        G = fixed.G + unit.eps * xp.log(unit.target.shares / fixed.beta)
        tape.append(LogUpdate(fixed.F, G, fixed.log_s, of_g=False))
    columns = fixed.column_sums(unit, kernel)
    before = f if problem.balanced else lib.constant(first)
    return Iterated(scaling, columns, before, kernel if record else None, tuple(tape or ()))


def _refined_potentials(
    problem: Entropic, scaling: Scaling, before: Array, *, iters: int
) -> tuple[Array, Array]:
    """g and its soft minimum, computed again without a kernel where eps is huge.

    At such an eps, the result of a balanced iteration hardly depends on the f that it starts from.
    So only the last one is repeated. Other problems repeat them all.
    """
    lib, huge = library(before), has_huge_eps(problem, scaling)
    xp = lib.xp

    def again(inexact: tuple[Array, Array]) -> tuple[Array, Array]:
        if problem.balanced:
            f = without_constant(problem, before)
            f = xp.where(xp.abs(f) < NOISE_ULPS * ulp(f) * problem.eps, 0.0, f)
        else:
            f = _repeated(exact_transform, problem, before, iters - 1)
        g = _update(exact_transform, problem.transposed, f)
        return lib.select(huge, (g, exact_transform(problem, g)), inexact)

    return lib.when(xp.any(huge), again, (scaling.g, scaling.softmin))


# Iterations in the log domain.


def _response(problem: Entropic, softmin: Array) -> Array:
    """The update of f. It sums over the weights b, and the soft minimum over their shares."""
    if problem.balanced:  # The masses would only move a constant between f and g.
        return softmin
    if problem.partial:
        return problem.source.prox(softmin, problem.eps)
    return problem.source.prox(softmin - problem.eps * problem.target.log_mass, problem.eps)


def _update(transform: Transform, problem: Entropic, g: Array) -> Array:
    """Half an iteration: the f that answers g."""
    f = _response(problem, transform(problem, g))
    if not problem.relaxed:
        return f
    # A point whose costs are far above rho gets no mass, because the damping keeps its f below its
    # soft minimum. If eps / rho is so small that the damping rounds to 1, f is lowered by hand.
    lib = library(f)
    fixed, side, eps = lib.constant((f, problem.source, problem.eps))
    hidden = (side.slack * fixed > absorption_threshold(f)) & (
        side.slack * eps < LOWERING_ULPS * ulp(f)
    )
    return f - lib.xp.where(hidden, LOWERING_ULPS * ulp(f) * fixed, 0.0)


def _repeated(transform: Transform, problem: Entropic, f: Array, count: int) -> Array:
    transposed = problem.transposed
    return library(f).repeat(
        count, lambda f: _update(transform, problem, _update(transform, transposed, f)), f
    )


def _in_log_domain(problem: Entropic, f: Array, count: int, tape: Tape) -> tuple[Array, Array]:
    """Take ``count`` iterations from f. Return the f at which the last one starts, and its g."""
    lib, eps = library(f), problem.eps
    if may_differentiate((problem, f)) or not isinstance(problem.cost, Dense):
        f = _repeated(soft_transform, problem, f, count - 1)
        return f, _update(soft_transform, problem.transposed, f)

    def transform(logs: Array, stranded: Array, side: Entropic, g: Array) -> Array:
        """`soft_transform` in fewer operations, for a dense cost that nothing tracks."""
        G = g + logs
        least = side.cost.minima(G)
        F = lib.xp.where(least == lib.xp.inf, stranded, least)
        log_s = log_of_positive(lib.total(cast(Matrix, side.cost.kernel(F, G, eps)).matrix)[..., 0])
        if tape is not None:
            tape.append(LogUpdate(F, G, log_s, of_g=side is not problem))
        return F - eps * log_s

    # With each side, the weights that its kernel absorbs, and its F where no pair is allowed.
    sides = [
        (
            side,
            eps * lib.xp.log(side.target.shares),
            finite_at_isolated_rows(side, side.a + lib.xp.inf),
        )
        for side in (problem.transposed, problem)
    ]
    potentials = f, f
    for side, logs, stranded in (sides * count)[:-1]:
        latest = potentials[1]
        potentials = latest, _update(functools.partial(transform, logs, stranded), side, latest)
    return potentials


class LogUpdate(TapeEntry):
    """An update of f or g, whose soft minimum is F - eps log s."""

    static = ("of_g",)
    F: Array
    G: Array
    log_s: Array
    of_g: bool

    def backwards(self, problem: Entropic, after: Cotangents, kernel: Matrix | None) -> Cotangents:
        """A soft minimum moves by the average, over its row of the plan, of the moves of C - g."""
        side, xp = problem.transposed if self.of_g else problem, library(self.F).xp
        assert isinstance(side.cost, Dense)
        terms = side.cost.kernel(self.F, self.G, problem.eps).matrix
        cotangent = side.source.prox(after.g, problem.eps) if self.of_g else after.softmin
        terms *= (cotangent * xp.exp(-self.log_s))[..., None]
        moved = -xp.sum(terms, axis=-2)
        cost = after.plus(terms.mT if side.cost.flipped else terms)
        if self.of_g:
            return Cotangents(cost, problem.source.prox(moved, problem.eps), xp.zeros_like(after.g))
        return Cotangents(cost, after.softmin, after.g + moved)


# Iterations on one kernel.


class KernelIterations(TapeEntry):
    """Iterations on the kernel of F and G."""

    static = ("padded",)
    F: Array
    G: Array
    first: Array  # The u of the first update of g.
    v: Array  # (..., count + 1, m). One more than the plan needs, whose ratio gives its error.
    s: Array  # (..., count, n)
    padded: bool  # Whether some weights are zero.

    def backwards(self, problem: Entropic, after: Cotangents, kernel: Matrix | None) -> Cotangents:
        """All of the iterations add to the gradient with respect to the cost in one product."""
        cost, lib = problem.cost, library(self.F)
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
        term = cost.gradient(kernel, lib.stack(left, axis=-2), lib.stack(right, axis=-2))
        return Cotangents(after.plus(term), rows, lib.xp.zeros_like(after.g))


class KernelResult(NamedTuple):
    """Where the iterations on one kernel have led."""

    w: Array  # g = G + eps w, where there is weight.
    log_s: Array  # f = F - eps log s.
    entry: KernelIterations
    kernel: Kernel | None  # As a constant, if it was to be kept.


def _on_one_kernel(
    problem: Entropic, f: Array, count: int, *, padded: bool, keep: bool
) -> KernelResult:
    """Absorb f into a kernel, and take ``count`` iterations with it. ``keep`` returns it too."""
    cost, m = problem.cost, problem.cost.shape[1]
    if padded:
        F, G = run_detached(_absorbed_with_zeros, problem, f)
    else:
        F, G = run_detached(_absorbed, cost, f)
    iterate = functools.partial(_products, count=count, padded=padded, keep=keep)
    logs, constants = checkpointed(cost, iterate, (problem, f, F, G))
    return KernelResult(logs[..., :m], logs[..., m:], *constants)


def _absorbed(cost: Cost, f: Array) -> tuple[Array, Array]:
    """F and G for a kernel with the maximum 1 in each row and column, where F is f or more."""
    G = cost.transposed.minima(f)
    return cost.minima(G), G


def _absorbed_with_zeros(problem: Entropic, f: Array) -> tuple[Array, Array]:
    """`_absorbed` over the partners that have weight. Columns without any take one more pass."""

    def transform(problem: Entropic, g: Array) -> Array:
        return c_transform(problem, library(g).xp.where(problem.b > 0, g, -math.inf))

    F = transform(problem, transform(problem.transposed, f))
    return F, transform(problem.transposed, F)


def _products(
    inputs: tuple[Entropic, Array, Array, Array], *, count: int, padded: bool, keep: bool
) -> tuple[Array, tuple[KernelIterations, Kernel | None]]:
    """w and log s in one array, which carries the derivative; and the constants that are kept."""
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
    entry = KernelIterations(F, G, first, lib.stack(vs, axis=-2), lib.stack(sums, axis=-2), padded)
    logs = log(xp.concat([divide(vs[-2], b), sums[-1]], axis=-1))
    return logs, lib.constant((entry, kernel if keep else None))


# The rules that give a recorded result its derivative.


def _with_tape(
    here: Unrolled, value: Array, formula: Callable[[Unrolled], Array], first: FirstStep,
    *vectors: Array,
) -> Array:  # fmt: skip
    """``value``, which is ``formula(here)``, with a backward pass that walks the tape.

    Autograd is given only the cost and the kernel, so that it frees them after that pass. The rest
    are constant vectors, each of which would take it longer to keep than we take to use it.
    """
    assert here.recorded is not None
    matrices = cast(Dense, here.problem.cost), here.recorded.kernel
    unit, scaling, steps, before = here.problem.without_cost, here.scaling, here.steps, here.before
    stamp, f, entries = here.recorded.stamp, here.recorded.first, here.recorded.entries

    def near(matrices: tuple[Dense, Matrix]) -> Array:
        problem, recorded = (
            replace(unit, cost=matrices[0]),
            Recorded(stamp, f, matrices[1], entries),
        )
        return formula(Unrolled(problem, scaling, steps, before, recorded))

    def rule(_: Array, matrices: tuple[Dense, Matrix]) -> Local[tuple[Dense, Matrix]]:
        cost, kernel = matrices
        now = library(f).stamp(cost.stored)
        if stamp and now and stamp[0] == now[0] and stamp != now:
            raise RuntimeError("The cost was changed in place after the solve. Solve a copy of it.")

        def backwards(x: Array) -> tuple[Array]:
            given = replace(unit, cost=cost), entries, kernel, (x, *vectors)
            return (_untracked(_gradient_for_cost, *given, first=first),)

        return Local(near, Shortcut((cost.stored,), backwards))

    return library(value).with_derivative(rule, value, matrices, near, writable=True)


def _gradient_for_cost(
    problem: Entropic, entries: tuple[TapeEntry, ...], kernel: Matrix, arrays: tuple[Array, ...],
    *, first: FirstStep,
) -> Array:  # fmt: skip
    """Walk the tape backwards, from the cotangent of a result and the vectors of ``first``."""
    cotangents = first(problem, kernel, *arrays)
    for k, entry in enumerate(reversed(entries)):
        cotangents = entry.backwards(problem, cotangents, None if k else kernel)
    assert cotangents.cost is not None
    return cotangents.cost


def _tracked_vectors(near: Unrolled) -> Array:
    """w and log s by tracked iterations, for the derivatives that the tape cannot give."""
    assert near.recorded is not None
    scaling = _iterate(near.problem, near.recorded.first, steps=near.steps).scaling
    return library(scaling.w).xp.concat([scaling.w, scaling.log_s], axis=-1)


def _from_vectors(problem: Entropic, _: Matrix, x: Array) -> Cotangents:
    m, eps = problem.cost.shape[1], problem.eps
    return Cotangents(None, x[..., m:] / -eps, x[..., :m] / eps)


def _from_plan(problem: Entropic, kernel: Matrix, x: Array, u: Array, v: Array) -> Cotangents:
    """The log of a balanced plan moves by (df + dg - dC) / eps."""
    cost, eps = cast(Dense, problem.cost), problem.eps
    for_cost, for_u, for_v = for_plan(cost, kernel.matrix, eps, u, v, x)
    return Cotangents(for_cost, for_u * (u / eps), for_v * (v / eps))


def _from_log_plan(problem: Entropic, _: Matrix, x: Array) -> Cotangents:
    cost, eps = cast(Dense, problem.cost), problem.eps
    for_cost, for_u, for_v = for_log_plan(cost, eps, problem.a == 0, problem.b == 0, x)
    return Cotangents(for_cost, for_u / eps, for_v / eps)
