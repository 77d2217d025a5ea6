"""From a checked Gromov-Wasserstein problem to a coupling and its status.

The descent runs hidden from derivatives. Its last step, an ordinary transport problem, becomes the
coupling from which the solution's members are read. The warnings are at the end of the file.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, library, recast, squeeze, ulp
from .._compiled import run_detached
from .._core.arithmetic import log_of_positive
from .._core.cost import Cost
from .._core.problem import COLUMNS, ROWS, Coupling, Problem, Status
from .._costs.dense import Dense
from .._errors import share_of, warn, warn_unconverged
from .._exact.coupling import ExactCoupling, PartialCoupling
from .._sinkhorn.failure import LEAST_MASS
from .._sinkhorn.problem import Entropic, Focus, Options
from .._sinkhorn.progress import close_bar
from .._sinkhorn.run import run
from .coupling import GromovCoupling
from .entropic import PATIENCE, descend
from .problem import Gromov, Start, Terms
from .sentinels import Sentinels, capped, first_cap, solve_under_caps
from .start import from_samples, independent
from .units import Task, Units

# The plan that is returned gets as many iterations as `sinkhorn` allows by default.
LAST_ITERATIONS = 10_000
# Huge costs leave too few digits for an entropic solve if their rounding exceeds this share of both
# eps and a typical cost, or if eps is below this share of their rounding.
LARGEST_ROUNDING = 1e-2
# From this ratio of the default eps to rho on, rho has next to no effect: it damps a potential to
# under a tenth.
LARGEST_EPS_OVER_RHO = 10
# The caller is told if the default eps takes away this share of the mass, as one of rho / 3 does.
LARGE_LOSS = 0.25
# The energy falls with the square of the mass, so even a tiny rho keeps a few pairs. Therefore this
# share of the mass already counts as next to none, if rho is below the second share of the costs.
LITTLE_MASS, LOW_RHO = 0.1, 1e-2
# A plan matches nothing if its KL divergence from the product of the weights is below this share of
# the largest that any plan could have.
LEAST_INFORMATION = 0.02

Pair = tuple[Array, Array]


def run_entropic(
    task: Task, eps: Array, start: Start | None, options: Options
) -> tuple[GromovCoupling, Status]:
    """Solve at a positive eps. Without a ``start`` it chooses one."""
    lib, (n, m) = library(eps), task.problem.shape
    start = start or run_detached(from_samples, task.problem, eps)
    if n < m:  # Sinkhorn is faster with fewer columns than rows.
        coupling, status = run_entropic(task.transposed, eps, start.transposed, options)
        return coupling.transposed, status
    problem, units, sentinels = task
    descent = _descent_in_float64 if _needs_float64(task) else _descent
    found = run_detached(descent, task, eps, start, options=options)
    last = Entropic(found.cost, problem.source, problem.target, eps)
    potentials = start.plan.rows, found.g  # Only g is read. The first has the shape of an f.
    step, status = run(
        last, Options(options.tol, LAST_ITERATIONS, focus=Focus.VALUE), None, potentials
    )
    error = lib.xp.maximum(found.error, status.error[..., None])
    converged = (error <= options.tol) & status.converged[..., None]
    status = _report(options, error, converged, found.n_iter, lib.snapshot(eps), units)
    return GromovCoupling(capped(problem, sentinels, found.valid_cap), step, found.offsets), status


class _Descent(NamedTuple):
    """The end of an entropic descent."""

    cost: Cost  # Of the last step.
    offsets: Pair  # The gradient's terms for rows and columns, which that cost omits.
    g: Array
    error: Array
    n_iter: Array
    valid_cap: Array


class _Stage(NamedTuple):
    """The end of the descent for one cap on the sentinels, which is the start of the next."""

    cost: Terms
    plan: Terms
    g: Array  # Without the gradient's constant terms, which may be large enough to round it away.
    error: Array
    n_iter: Array
    guess: Array  # The g to start from, with those terms; or NaN. That of a lower cap is no use.
    known_minimum: Array


def _descent(task: Task, eps: Array, start: Start, *, options: Options) -> _Descent:
    lib, (problem, units, sentinels) = library(eps), task
    xp, rounding = lib.xp, ulp(eps) * units.energy_deviation
    lacks_digits = rounding > LARGEST_ROUNDING * xp.maximum(eps, units.typical)
    lacks_digits = lacks_digits | (units.has_huge_costs & (LARGEST_ROUNDING * rounding > eps))
    # If no cap helps, such a solve is bound to fail, and would take a hundred times as long as
    # usual to do so. At this larger eps it soon gives some plan, which is reported as a failure.
    hopeless = lacks_digits & (first_cap(problem, sentinels, eps) == math.inf)
    eps = xp.where(hopeless, xp.maximum(eps, math.sqrt(ulp(eps)) * units.energy_deviation), eps)

    guess = start.potentials[1] if start.potentials else xp.full_like(start.plan.columns, math.nan)
    count = xp.zeros_like(eps, dtype=xp.int32)
    first = _Stage(start.plan, start.plan, guess, eps, count, guess, start.known_minimum)
    solve = functools.partial(_stage, options)
    last, caps = solve_under_caps(
        solve, lambda stage: stage.plan.core, first, problem, sentinels, eps, lacks_digits
    )
    solved = capped(problem, sentinels, caps.last).without_offset()
    cost, offsets, (_, columns) = _last_step(solved, last.cost)
    error = xp.where(caps.failed, lib.at_least(last.error, 1.0), last.error)
    return _Descent(cost, offsets, last.g - columns, error, last.n_iter, caps.harmless)


def _stage(options: Options, problem: Gromov, eps: Array, old: _Stage) -> tuple[_Stage, Array]:
    xp, problem = library(eps).xp, problem.without_offset()
    _, columns, constant = problem.constant_terms()
    g = xp.where(xp.isnan(old.guess), 0.0, old.guess - columns)
    found, error, n_iter = descend(
        problem, eps, old.plan, g, old.known_minimum - constant, options=options
    )
    cost, plan, n_iter = problem.terms(found.cost), problem.terms(found.plan), old.n_iter + n_iter
    new = _Stage(cost, plan, found.g, error, n_iter, math.nan * g, math.nan * eps)
    return new, (error <= options.tol) & (n_iter < options.max_iter)


def _needs_float64(task: Task) -> bool:
    """Whether a float32 problem has huge costs, and its last step could keep the extra digits."""
    problem, like = task.problem, task.problem.alpha
    lib = library(like)
    able = problem.balanced and not problem.streamed and like.dtype != lib.floats(like)[1]
    seen = lib.peek(task.units.has_huge_costs) if able else None
    return seen is not None and bool(seen.any())


def _descent_in_float64(task: Task, eps: Array, start: Start, *, options: Options) -> _Descent:
    """`_descent` with more digits, and a last cost that can be rounded to the dtype of ``eps``.

    The potentials are subtracted from that cost, which makes it small wherever the plan has mass.
    """
    lib, wide = library(eps), library(eps).floats(eps)[1]
    found = _descent(*recast((task, eps, start), eps.dtype, wide), options=options)
    assert isinstance(found.cost, Dense)
    xp, present, (rows, columns) = lib.xp, task.problem.target.weights > 0, found.offsets
    g = xp.where(xp.isfinite(found.g), found.g, 0.0)
    matrix = found.cost.matrix - g[..., None, :]
    f = xp.min(xp.where(present[..., None, :], matrix, math.inf), axis=-1)
    f = xp.where(xp.isfinite(f), f, 0.0)
    found = found._replace(
        cost=Dense(matrix - f[..., None]), offsets=(rows + f, columns + g), g=0 * g
    )
    return recast(found, wide, eps.dtype)


def _last_step(problem: Gromov, gradient: Terms) -> tuple[Cost, Pair, Pair]:
    """A step's cost, what it omits of the whole gradient, and what it omits of ``gradient``."""
    (linear, rows, columns), constant = problem.linearized(gradient), problem.constant_terms()
    return linear.cost, (rows + constant[0], columns + constant[1]), (rows, columns)


def run_exact(
    task: Task, start: Start | None, options: Options, rounding: float
) -> tuple[GromovCoupling, Status]:
    """Solve at eps = 0, on the host. ``rounding`` is that of the weights, over their mass."""
    # This loads scipy.sparse, which would double the time of `import otxp`.
    from .exact import blank_answer, descend_exactly, most_entries

    lib, (problem, units, sentinels) = library(task.problem.alpha), task
    shifted = run_detached(_without_offset, problem, sentinels)
    first = start or run_detached(independent, problem)
    given = lib.constant((task._replace(problem=shifted), first))
    solve = functools.partial(
        descend_exactly, options=options, rounding=rounding, own_start=start is None
    )
    shapes = problem.shape, most_entries(problem), first.plan.core.shape
    blank = functools.partial(blank_answer, *shapes, units.typical)
    found = (
        solve(*given, traced=False) if lib.name == "numpy" else lib.on_host(solve, blank, *given)
    )
    cost, offsets, (rows, columns) = run_detached(
        _last_step, capped(shifted, sentinels, found.cap), found.gradient
    )
    last = Problem(cost, problem.source, problem.target)
    kind = PartialCoupling if problem.partial else ExactCoupling
    step = kind(last, *found[:3], found.f - rows, found.g - columns)
    converged, zero = found.error <= options.tol, lib.xp.zeros_like(found.error)
    status = _report(options, found.error, converged, found.n_iter, zero, units)
    return GromovCoupling(capped(problem, sentinels, found.valid_cap), step, offsets), status


def _without_offset(problem: Gromov, sentinels: Sentinels | None) -> Gromov:
    """Sentinels dominate the mean cost, and subtracting that would round the other costs away."""
    if sentinels is None:
        return problem.without_offset()
    has_sentinels = sentinels.least < math.inf
    return library(problem.alpha).select(has_sentinels, problem, problem.without_offset())


def _report(
    options: Options, error: Array, converged: Array, n_iter: Array, eps: Array, units: Units
) -> Status:
    """Close the progress bar, warn of a failure, and return the status in the users' shapes."""
    lib = library(error)
    status = Status(*map(squeeze, (error, converged, n_iter, eps)))
    if options.progress:
        close_bar(error, eps, options.tol)
    if options.warn and not lib.known(status.converged):
        huge = squeeze(units.has_huge_costs)
        lib.report(functools.partial(_warn_if_unconverged, options), *status[:3], huge)
    return status


def report_useless_plan(task: Task, step: Coupling, status: Status, *, default_eps: bool) -> None:
    """Warn if the last ``step`` of an entropic solve has lost its mass, or matches nothing."""
    lib, units = library(task.problem.alpha), task.units
    xp, (problem, step, eps) = lib.xp, lib.constant((task.problem, step, status.eps[..., None]))
    if step.problem.relaxed:
        slacks = 0 * eps + problem.source.slack, 0 * eps + problem.target.slack  # Each is 1 / rho.
        kept = step.total_mass() / problem.mass
        rho_is_low = LOW_RHO * units.typical * xp.minimum(*slacks) > 1
        empty = (kept < LEAST_MASS) | (rho_is_low & (kept < LITTLE_MASS))
        eps_over_rho = eps * xp.maximum(*slacks) if default_eps else 0 * eps
        lost = 0 * eps
        if default_eps and not lib.known(kept > 1 - LARGE_LOSS):
            lost = run_detached(_lost_to_entropy, problem, step, eps)
        lib.report(_warn_about_rho, eps_over_rho, xp.where(empty, kept, 1.0), lost)
    elif default_eps:
        could_match = status.converged[..., None] & (units.energy_typical > 0)
        lib.report(_warn_if_blurred, could_match & run_detached(_is_blurred, problem, step, eps))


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
    """No plan has a KL divergence from the product above the smaller of the weights' entropies."""
    lib = library(eps)
    sides = problem.source.shares, problem.target.shares
    entropies = (-lib.dot(p, log_of_positive(p)) for p in sides)
    most = lib.xp.minimum(*entropies)
    # The part of the divergence that is due to the masses alone says nothing of the match.
    mass, product = problem.mass, problem.source.mass * problem.target.mass
    of_masses = mass * lib.xp.log(mass / product) - mass + product
    information = (step.value() - step.value_linear()) / eps - of_masses
    return lib.xp.abs(information) < LEAST_INFORMATION * most * mass


def _warn_about_rho(eps_over_rho: Host, kept: Host, lost: Host) -> None:
    if (dwarfed := eps_over_rho > LARGEST_EPS_OVER_RHO).any():
        found = (
            f"The default eps is {eps_over_rho[dwarfed].max():.2g} times rho{share_of(dwarfed)}, "
            "so rho has almost no effect on the plan."
        )
    elif (empty := kept < 1).any():
        found = (
            f"rho is so far below the costs that almost no mass moves{share_of(empty)}: a share "
            f"of {kept.min():.2g}."
        )
    elif (large := lost > LARGE_LOSS).any():
        found = (
            f"The default eps is so large compared with rho{share_of(large)} that the entropy "
            f"alone takes away about {lost[large].max():.0%} of the mass. A smaller eps keeps "
            "more."
        )
    else:
        return
    warn(
        f"{found} rho is in the units of the energy, which are those of cx times those of cy. "
        'Raise rho, or pass relative="std" to give eps and rho relative to the costs.',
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
            "Huge costs in cx or cy, such as those that stand for 'no path' or those of an "
            f"outlier, leave too few digits for the others: {wider}cap them at twice the largest "
            "other cost, or give outliers weight zero."
        )
    elif stalled:
        advice = (
            f"The steps no longer lower the objective: {wider}raise eps or tol, or try another "
            "init."
        )
    else:
        advice = (
            f"Raise eps, tol, or max_iter (now {options.max_iter}), or continue by passing this "
            "solution as init=."
        )
    warn_unconverged(
        f"Gromov-Wasserstein stopped at error {worst:.2g} with tol={options.tol:g}"
        f"{share_of(~converged)}. {advice}"
    )
