"""From a checked problem to a coupling and its status. A failure is reported here."""

import functools
import math
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    Host,
    Shape,
    arange,
    library,
    loop_at_least_once,
    recast,
    squeeze,
    tree_map,
    ulp,
)
from .._compiled import run_detached
from .._core.cost import Cost
from .._core.problem import COLUMNS, ROWS, Coupling, Problem, Status
from .._costs.dense import Dense
from .._errors import share_of, warn, warn_unconverged
from .._exact.coupling import ExactCoupling
from .._sinkhorn.failure import LEAST_MASS
from .._sinkhorn.problem import Entropic, Focus, Options
from .._sinkhorn.progress import close_bar
from .._sinkhorn.run import run
from .coupling import GromovCoupling
from .descent import PATIENCE, Start, descend, independent
from .exact import Answer, Posing, descend_exactly, room_for
from .problem import Gromov, Terms
from .sentinels import Sentinels
from .units import Units

# Warnings about a solve that has failed, or whose plan is stationary but of no use.

# The default eps dwarfs rho from this ratio on. A potential is then damped to under a tenth.
DWARFS = 10
# A loss of this share of the mass to the default eps is told. It takes an eps of about rho / 3.
LARGE_LOSS = 0.25
# The energy falls with the square of the mass, so even a tiny rho keeps a few pairs. Hence this
# share of the mass already counts as next to none, if rho is below the second share of the costs.
LITTLE_MASS, LOW_RHO = 0.1, 1e-2
# A plan matches nothing if its KL divergence from the product is below this share of the most.
BLURRED = 0.02


def report_failure(options: Options, status: Status, units: Units) -> None:
    lib = library(status.error)
    if options.warn and not lib.known(status.converged):
        huge = squeeze(units.has_huge_costs)
        lib.report(functools.partial(_warn_if_unconverged, options), *status[:3], huge)


def report_useless_plan(
    problem: Gromov, step: Coupling, status: Status, units: Units, *, default_eps: bool
) -> None:
    """For the last ``step`` of an entropic solve."""
    lib, eps = library(problem.alpha), status.eps[..., None]
    xp, (problem, step, eps) = lib.xp, lib.constant((problem, step, eps))
    if not problem.balanced:
        slacks = 0 * eps + problem.source.slack, 0 * eps + problem.target.slack
        kept = step.total_mass() / problem.mass
        low = LOW_RHO * units.typical * xp.minimum(*slacks) > 1
        empty = (kept < LEAST_MASS) | (low & (kept < LITTLE_MASS))
        ratio = eps * xp.maximum(*slacks) if default_eps else 0 * eps
        lost = 0 * eps
        if default_eps and not lib.known(kept > 1 - LARGE_LOSS):
            lost = run_detached(_lost_to_entropy, problem, step, eps)
        lib.report(_warn_about_rho, ratio, xp.where(empty, kept, 1.0), lost)
    elif default_eps:
        telling = status.converged[..., None] & (units.energy_typical > 0)
        lib.report(_warn_if_blurred, telling & run_detached(_is_blurred, problem, step, eps))


def _lost_to_entropy(problem: Gromov, step: Coupling, eps: Array) -> Array:
    """About the share of the mass that would move at eps = 0, and does not at this eps.

    The entropy charges a plan of this shape and of full mass a price for each unit of mass. Such a
    price shrinks the mass by the factor exp(-price / (rho_a + rho_b + eps)).
    """
    lib, mass = library(eps), step.total_mass()
    xp, kept, entropy = lib.xp, mass / problem.mass, -step.value_linear()
    for side in ROWS, COLUMNS:
        sums = step.marginal(side=side)
        entropy = entropy + lib.dot(sums, xp.where(sums > 0, step.potential(side=side), 0.0))
    price = entropy / mass - eps * xp.log(kept)
    rhos = 1 / (0 * eps + problem.source.slack) + 1 / (0 * eps + problem.target.slack)
    return 1 - xp.maximum(kept, xp.exp(-price / (rhos + eps)))


def _is_blurred(problem: Gromov, step: Coupling, eps: Array) -> Array:
    lib = library(eps)
    sides = problem.source.shares, problem.target.shares
    entropies = (-lib.dot(p, lib.xp.log(lib.xp.where(p > 0, p, 1.0))) for p in sides)
    most = lib.xp.minimum(*entropies)
    return lib.xp.abs(step.value() - step.value_linear()) < BLURRED * most * eps * problem.mass


def _warn_about_rho(ratio: Host, kept: Host, lost: Host) -> None:
    if (dwarfed := ratio > DWARFS).any():
        found = (
            f"The default eps is {ratio[dwarfed].max():.2g} times rho{share_of(dwarfed)}, so rho "
            "has next to no effect on the plan."
        )
    elif (empty := kept < 1).any():
        found = (
            f"rho is so far below the costs that next to no mass moves{share_of(empty)}: "
            f"{kept.min():.2g} of it."
        )
    elif (large := lost > LARGE_LOSS).any():
        found = (
            f"The default eps is so large beside rho{share_of(large)} that the entropy alone "
            f"takes away about {lost[large].max():.0%} of the mass. A smaller eps keeps more."
        )
    else:
        return
    warn(
        f"{found} rho is in the units of the energy, which are those of cx times those of cy. "
        'Raise rho, or pass relative="std" to give eps and rho as shares of the costs.',
        UserWarning,
    )


def _warn_if_blurred(blurred: Host) -> None:
    if blurred.any():
        warn(
            f"At the default eps the plan is about the product of the weights{share_of(blurred)}, "
            "and matches nothing. That happens for the adjacency matrices of large graphs. Pass "
            "eps=0 or a smaller eps, or compare the lengths of shortest paths.",
            UserWarning,
        )


def _warn_if_unconverged(
    options: Options, error: Host, converged: Host, n_iter: Host, huge: Host
) -> None:
    if converged.all():
        return
    stalled = np.all(n_iter[~converged] < options.max_iter)
    wider = "use float64, " if error.dtype == np.float32 else ""
    if not (worst := np.max(error)) > options.tol:
        advice = "Look for NaN, overflow, bad weights, or forbidden pairs that leave no plan."
    elif np.any(huge & ~converged) and (stalled or options.max_iter >= PATIENCE):
        advice = (
            "Huge costs in cx or cy, such as sentinels between components or those of an outlier, "
            f"leave too few digits for the others: {wider}cap them at twice the rest, or give "
            "outliers weight zero."
        )
    elif stalled:
        advice = f"The steps have stopped gaining: {wider}raise eps or tol, or try another init."
    else:
        advice = f"Raise eps, tol, or max_iter (now {options.max_iter}), or go on with init=."
    warn_unconverged(
        f"Gromov-Wasserstein stopped at error {worst:.2g} with tol={options.tol:g}"
        f"{share_of(~converged)}. {advice}"
    )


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
    cost, offsets, g, error, n_iter, cap = run_detached(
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
    last = step(posing, first) if sentinels is None else loop_at_least_once(step, posing, first)
    capped = _capped(problem, sentinels, last.cap).levelled()
    cost, offsets, (_, columns) = _last_cost(capped, last.cost)
    fails = ~last.holds | (drowned & (last.cap == math.inf))
    error = xp.where(fails, lib.at_least(last.error, 1.0), last.error)
    g = last.g - capped.left_out()[1] - columns
    valid_cap = xp.where(last.holds, last.cap, math.inf)
    return _Descended(cost, offsets, g, error, last.n_iter, valid_cap)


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
    lib, levelled = library(problem.alpha), run_detached(_levelled, problem, sentinels)
    first = start or run_detached(independent, problem)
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
    cost, offsets, (rows, columns) = run_detached(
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
    index = lib.xp.zeros_like(masses, dtype=arange(0, like).dtype)
    count = lib.xp.zeros_like(error, dtype=lib.xp.int32)
    return Answer(index, index, masses, f, g, lib.full(core, 0.0, like), error, count, error, error)


def _reported(
    options: Options, error: Array, converged: Array, n_iter: Array, eps: Array, units: Units
) -> Status:
    status = Status(*map(squeeze, (error, converged, n_iter, eps)))
    if options.progress:
        close_bar(error, eps, options.tol)
    report_failure(options, status, units)
    return status
