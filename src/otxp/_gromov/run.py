"""From a checked problem to a coupling and its status. A failure is reported here."""

import functools
import math
from typing import NamedTuple

from .._arrays import Array, Shape, library, recast, tree_map, ulp
from .._core.cost import Cost
from .._core.coupling import Status
from .._core.problem import Problem
from .._costs.dense import Dense
from .._exact.coupling import ExactCoupling
from .._kernels import opaque
from .._sinkhorn.options import Focus, Options
from .._sinkhorn.problem import Entropic
from .._sinkhorn.progress import close_bar
from .._sinkhorn.run import run
from .advice import report_failure
from .coupling import GromovCoupling
from .descent import descend
from .exact import Answer, Posing, descend_exactly, room_for
from .problem import Gromov, Terms
from .sentinels import Sentinels
from .start import Start, independent
from .units import Units

# The plan that is returned gets as many iterations as one of `sinkhorn`.
LAST_ITERATIONS = 10_000
# Huge costs have drowned the others if their rounding exceeds this share of eps and of theirs,
# or if eps is below this share of that rounding.
DROWNED = 1e-2

Pair = tuple[Array, Array]


class _Posing(NamedTuple):
    """All that an entropic solve is given."""

    problem: Gromov
    eps: Array
    sentinels: Sentinels | None
    drowned: Array  # Whether the costs as they are would leave too few digits.


class _Stage(NamedTuple):
    """A descent with one cap on the sentinels."""

    cost: Terms
    plan: Terms
    g: Array  # With the terms that the steps leave out.
    settled: Array
    error: Array
    n_iter: Array
    caps: Array  # How many have been tried.
    cap: Array
    holds: Array  # Whether the plan is also stationary without the cap.
    following: Array
    running: Array


class _Descended(NamedTuple):
    cost: Cost  # Of the last step.
    offsets: Pair  # What it lacks of the gradient.
    g: Array
    error: Array
    n_iter: Array
    cap: Array  # That of the sentinels if it leaves the plan's energy as it is, and else inf.


def run_entropic(
    problem: Gromov, eps: Array, units: Units, sentinels: Sentinels | None,
    start: Start, options: Options,
) -> tuple[GromovCoupling, Status]:  # fmt: skip
    lib = library(eps)
    if problem.shape[0] < problem.shape[1]:  # As Sinkhorn prefers.
        sentinels = sentinels and Sentinels(sentinels.y, sentinels.x)
        flipped = problem.transposed, eps, units, sentinels, start.transposed
        coupling, status = run_entropic(*flipped, options)
        return coupling.transposed, status
    descended = _descended_wider if _needs_more_digits(problem, units) else _descended
    cost, offsets, g, error, n_iter, cap = opaque(
        descended, problem, eps, units, sentinels, start, options=options
    )
    last = Entropic(cost, problem.source, problem.target, eps)
    # Only the potential of the columns is read.
    step, status = run(
        last, Options(options.tol, LAST_ITERATIONS, focus=Focus.VALUE), None, (start.plan.rows, g)
    )
    error = lib.xp.maximum(error, status.error[..., None])
    converged = (error <= options.tol) & status.converged[..., None]
    status = _reported(options, error, converged, n_iter, lib.snapshot(eps), units)
    return GromovCoupling(_capped(problem, sentinels, cap), step, offsets), status


def _needs_more_digits(problem: Gromov, units: Units) -> bool:
    """And can use them: a narrow last step keeps them only if it is balanced and formed."""
    lib, like = library(problem.alpha), problem.alpha
    able = problem.balanced and not problem.streamed and like.dtype != lib.floats(like)[1]
    seen = lib.peek(units.has_huge_costs) if able else None
    return seen is not None and bool(seen.any())


def _descended_wider(
    problem: Gromov, eps: Array, units: Units, sentinels: Sentinels | None, start: Start,
    *, options: Options,
) -> _Descended:  # fmt: skip
    """In float64. Less its potentials, the last cost is small wherever the plan has mass."""
    lib, wide = library(eps), library(eps).floats(eps)[1]
    given = recast((problem, eps, units, sentinels, start), eps.dtype, wide)
    cost, (rows, columns), g, *rest = _descended(*given, options=options)
    assert isinstance(cost, Dense)
    xp, present = lib.xp, problem.target.weights > 0
    g = xp.where(xp.isfinite(g), g, 0.0)
    matrix = cost.matrix - g[..., None, :]
    f = xp.min(xp.where(present[..., None, :], matrix, math.inf), axis=-1)
    f = xp.where(xp.isfinite(f), f, 0.0)
    reduced = _Descended(Dense(matrix - f[..., None]), (rows + f, columns + g), 0 * g, *rest)
    return recast(reduced, wide, eps.dtype)


def _descended(
    problem: Gromov, eps: Array, units: Units, sentinels: Sentinels | None, start: Start,
    *, options: Options,
) -> _Descended:  # fmt: skip
    lib = library(eps)
    xp, no_cap = lib.xp, lib.xp.full_like(eps, math.inf)
    rounding = ulp(eps) * units.energy_deviation
    drowned = rounding > DROWNED * xp.maximum(eps, units.typical)
    drowned = drowned | (units.has_huge_costs & (DROWNED * rounding > eps))
    cap = no_cap if sentinels is None else sentinels.first_cap(problem, eps)
    # A solve that is bound to fail would take very long to. At this eps it soon gives some plan.
    coarse = math.sqrt(ulp(eps)) * units.energy_deviation
    eps = xp.where(drowned & (cap == math.inf), xp.maximum(eps, coarse), eps)
    g = start.potentials[1] if start.potentials else xp.full_like(start.plan.columns, math.nan)
    count, yes = xp.zeros_like(eps, dtype=xp.int32), xp.ones_like(eps) > 0
    first = _Stage(start.plan, start.plan, g, start.settled, eps, count, count, cap, yes, cap, yes)
    posing, step = _Posing(problem, eps, sentinels, drowned), functools.partial(_stage, options)
    last = step(posing, first) if sentinels is None else lib.loop_at_least_once(step, posing, first)
    capped = _capped(problem, sentinels, last.cap).levelled()
    cost, offsets, (_, columns) = _last_cost(capped, last.cost)
    fails = ~last.holds | (drowned & (last.cap == math.inf))
    error = xp.where(fails, lib.at_least(last.error, 1.0), last.error)
    g = last.g - capped.left_out()[1] - columns
    valid = xp.where(last.holds, last.cap, math.inf)
    return _Descended(cost, offsets, g, error, last.n_iter, valid)


def _stage(options: Options, posing: _Posing, old: _Stage) -> _Stage:
    (problem, eps, sentinels, drowned), cap, lib = posing, old.following, library(posing.eps)
    xp, capped = lib.xp, _capped(problem, sentinels, cap).levelled()
    _, columns, constant = capped.left_out()
    g = xp.where(xp.isnan(old.g) | (old.caps > 0), 0.0, old.g - columns)
    found, error, n_iter = descend(
        capped, eps, old.plan, g, old.settled - constant, options=options
    )
    holds, following, count = old.holds, cap, old.caps + 1
    if sentinels is not None:
        holds, following = sentinels.after(problem, found.plan.core, cap, count)
    n_iter = old.n_iter + n_iter
    running = ~holds & (error <= options.tol) & (n_iter < options.max_iter)
    running = running & ~(drowned & (following == math.inf))
    new = _Stage(
        found.cost, found.plan, found.g + columns, math.nan * eps,
        error, n_iter, count, cap, holds, following, running,
    )  # fmt: skip
    return new if lib.known(old.running) else lib.select(old.running, new, old)


def _levelled(problem: Gromov, sentinels: Sentinels | None) -> Gromov:
    """Sentinels dominate their space's mean, and subtracting that would round the other costs."""
    if sentinels is None:
        return problem.levelled()
    return library(problem.alpha).select(sentinels.least < math.inf, problem, problem.levelled())


def _capped(problem: Gromov, sentinels: Sentinels | None, cap: Array) -> Gromov:
    return problem if sentinels is None else sentinels.capped(problem, cap)


def _last_cost(problem: Gromov, terms: Terms) -> tuple[Cost, Pair, Pair]:
    """With what it lacks of the gradient, and of the terms."""
    (posed, rows, columns), squares = problem.posed(terms), problem.left_out()
    return posed.cost, (rows + squares[0], columns + squares[1]), (rows, columns)


def run_exact(
    problem: Gromov, units: Units, sentinels: Sentinels | None, start: Start | None,
    options: Options, rounding: float,
) -> tuple[GromovCoupling, Status]:  # fmt: skip
    lib, levelled = library(problem.alpha), opaque(_levelled, problem, sentinels)
    first = start or opaque(independent, problem)
    posing = lib.constant(Posing(levelled, units, sentinels, first.plan, first.matrix))
    solve = functools.partial(
        descend_exactly, options=options, rounding=rounding, cold=start is None
    )
    shapes = problem.shape, room_for(problem), first.plan.core.shape
    blank = functools.partial(_blank, *shapes, units.typical)
    found = (
        solve(posing, traced=False) if lib.name == "numpy" else lib.on_host(solve, blank, posing)
    )
    terms = Terms(found.core, *tree_map(lib.xp.zeros_like, (found.f, found.g)))
    cost, offsets, (rows, columns) = opaque(
        _last_cost, _capped(levelled, sentinels, found.cap), terms
    )
    last = Problem(cost, problem.source, problem.target)
    step = ExactCoupling(last, *found[:3], found.f - rows, found.g - columns)
    converged, zero = found.error <= options.tol, lib.xp.zeros_like(found.error)
    status = _reported(options, found.error, converged, found.n_iter, zero, units)
    return GromovCoupling(_capped(problem, sentinels, found.valid_cap), step, offsets), status


def _blank(shape: Shape, room: int, core: Shape, like: Array) -> Answer:
    """The shapes and dtypes of an answer, without a look at any value."""
    lib, (n, m), batch = library(like), shape, like.shape[:-1]
    masses, f, g, error = (lib.full((*batch, size), 0.0, like) for size in (room, n, m, 1))
    index = lib.xp.zeros_like(masses, dtype=lib.arange(0, like).dtype)
    count = lib.xp.zeros_like(error, dtype=lib.xp.int32)
    return Answer(index, index, masses, f, g, lib.full(core, 0.0, like), error, count, error, error)


def _reported(
    options: Options, error: Array, converged: Array, n_iter: Array, eps: Array, units: Units
) -> Status:
    lib = library(error)
    status = Status(*map(lib.squeeze, (error, converged, n_iter, eps)))
    if options.progress:
        close_bar(error, eps, options.tol)
    report_failure(options, status, units)
    return status
