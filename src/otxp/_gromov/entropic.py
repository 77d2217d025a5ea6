"""The descent for eps > 0 (Peyre, Cuturi and Solomon, 2016), with safeguards and acceleration.

Each step solves Sinkhorn for a cost. A plain step takes the gradient at the last plan for that
cost, and `secants` proposes better ones. A step is kept only if it lowers the objective. The
descent ends when a plain step moves no more than the share tol of the mass.

Symmetric spaces have stationary plans that are saddles. So before a plan is accepted, its cost is
perturbed once. The descent returns to a minimum after that, and leaves a saddle.
"""

import functools
import math
import operator
from typing import NamedTuple

from .._backend import Array, library, loop_at_least_once, recast, ulp
from .._core.arithmetic import safe_divide
from .._costs.cloud import cheapest
from .._sinkhorn.coupling import Converged
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.progress import update_bar
from .._sinkhorn.solve import solve
from .problem import Energy, Gromov, Terms, pairing
from .secants import Secant, Secants, metric, newton_step, no_secants, with_secant

# The objective and the marginals are known to about this many roundings.
ROUNDINGS = 20
# Sinkhorn's tolerance in a step, as a share of tol. It has to be far below the moves that it is
# used to measure.
INNER_TOL = 1e-3
# A step is solved only to a share of the descent's current error. That saves passes, but lets the
# other problems of a batch affect which minimum is found. With more than FEW_PAIRS the share is
# INEXACT, beyond which looser solves cost more steps than they save. Small problems, which often
# come in batches, get the second share. It keeps most of the saving and little of that effect.
FEW_PAIRS, INEXACT, INEXACT_IF_SMALL = 2**14, 1e-2, 1e-4
# The most iterations of Sinkhorn in a step. The next step continues from where it has stopped.
INNER_ITERATIONS = 2000
# If a step moves less than this share of the mass, the change of the objective is computed from its
# slopes. The difference of its two values would be mostly rounding.
SHORT_MOVE = 0.03
# A step must lower the objective by this share of eps times its squared move. Otherwise two equally
# good plans could alternate for ever.
SUFFICIENT_DECREASE = 1e-3
# Over a longer move the objective is far from quadratic. So Newton's steps are no longer, and
# longer steps are not used as secants.
LONG_MOVE = 0.5
# When the error falls below the first number, the cost is perturbed by the second, as a share of
# eps. That is done again once the objective has fallen by the third, as a share of eps x mass.
NEARLY_STATIONARY, PERTURBATION, NEW_MINIMUM = 1e-2, 0.05, 1e-2
# The descent gives up after this many steps that neither lower the objective nor halve the error.
PATIENCE = 60
# From this many pairs on, a float64 solve takes its first steps in float32, down to this error.
# Without that, problems of 600 to 1,000 points take 1.2 to 1.8 times as long.
FLOAT32_PAIRS, FLOAT32_TOL = 2**16, 3e-4
# It does so only if eps and the mass are within this factor of 1, far from float32's limits.
FLOAT32_RANGE = 1e12


class Point(NamedTuple):
    """A cost, and what Sinkhorn gave for it. The first four fields are those of a `Secant`."""

    cost: Array  # Flat, as are the next two.
    residual: Array  # The gradient at the plan, minus the cost.
    plan: Array  # Its moments.
    g: Array
    mass: Array
    objective: Array  # Without the problem's `constant_terms`.
    marginal_error: Array


class _Given(NamedTuple):
    energy: Energy
    eps: Array
    perturbation: Array  # What is added to a cost to test for a saddle.
    known_minimum: Array
    fixed_columns: Array  # 1 where the column sums are constrained, and else 0.


class _Progress(NamedTuple):
    objective: Array
    error: Array
    n_iter: Array


class _State(NamedTuple):
    here: Point
    error: Array  # An estimate, until the last step has measured it.
    n_iter: Array
    unperturbed: Point  # Where the descent was before the last perturbation.
    secants: Secants
    radius: Array  # The longest move that Newton's step may make.
    damping: Array  # The share of the residual that a step takes.
    progress: _Progress  # As of the last step that made any.
    running: Array


class _Purpose(NamedTuple):
    """Flags for the steps that are not ordinary ones. None of them takes Newton's step."""

    perturbs: Array
    checks: Array  # It is a plain step, taken only to measure the error.
    repeats: Array  # It solves for the last cost again, to a smaller tolerance.


class _Trial(NamedTuple):
    """A step that has been solved, and has yet to be accepted."""

    point: Point
    secant: Secant
    move: Array  # A bound on the share of the mass that it has moved.
    cost_change: Array  # The size of the change of the cost, in units of eps.
    residual_size: Array  # That of the residual which remains.


def descend(
    problem: Gromov,
    eps: Array,
    plan: Terms,
    g: Array,
    known_minimum: Array,
    *,
    options: Options,
) -> tuple[Point, Array, Array]:
    """The last point, its error and the number of steps, from a plan and its potential g.

    A g of 0 stands for none. If the first step has the objective ``known_minimum``, the plan is
    not perturbed again.
    """
    lib, energy = library(eps), Energy.of(problem)
    xp, gradient = lib.xp, energy.gradient(plan)
    one, count = xp.ones_like(eps), xp.zeros_like(eps, dtype=xp.int32)
    residual, unknown = gradient.flat(), math.inf * one
    secants = no_secants(residual, g)
    here = Point(
        secants.steps[0].cost, residual, plan.flat(), g, lib.total(plan.rows), unknown, one
    )
    progress = _Progress(unknown, unknown, count)
    state = _State(here, unknown, count, here, secants, LONG_MOVE * one, one, progress, one > 0)
    perturbation = (PERTURBATION * eps) * energy.perturbation().flat()
    fixed_columns = xp.astype(0 * eps + problem.target.slack == 0, eps.dtype)
    given = _Given(energy, eps, perturbation, known_minimum, fixed_columns)
    if starts_in_float32(energy, eps, gradient, FLOAT32_PAIRS):
        state = _after_float32_steps(options, given, state)
    return loop_at_least_once(functools.partial(_step, options), given, state)[:3]


def _step(options: Options, given: _Given, old: _State) -> _State:
    energy, eps, lib = given.energy, given.eps, library(given.eps)
    xp, first, inner = lib.xp, old.n_iter == 0, _inner_options(options, energy.problem, old)

    # Choose the step. If the steps run out before a perturbation has paid, undo the perturbation.
    last = (old.n_iter >= options.max_iter) | (old.n_iter >= old.progress.n_iter + PATIENCE)
    undoes = last & (old.unperturbed.objective < old.here.objective)
    here = _seldom(undoes, old.unperturbed, old.here)
    untested = _may_be_saddle(here, old.unperturbed, eps)
    perturbs = untested & (old.error <= max(NEARLY_STATIONARY, options.tol)) & ~last
    checks = ((old.error <= options.tol) & ~perturbs) | last
    # A plan whose marginals are far off may have an objective below that of any true plan, and
    # then every step is rejected. So after a rejection, such a plan is solved again.
    repeats = (old.damping < 1) & (here.marginal_error > 2 * inner.tol) & ~perturbs & ~checks
    trial = _try_step(given, old, here, _Purpose(perturbs, checks, repeats), inner)
    new, move = trial.point, trial.move

    # Decide whether the descent ends, and if not, whether the step is kept.
    measured = old.error
    if not lib.known(~checks):
        measured = _measured_error(given, here, trial)
        measured = xp.where(
            last & (untested | undoes), lib.at_least(measured, PERTURBATION), measured
        )
    done = last | (checks & (measured <= options.tol) & (here.marginal_error <= options.tol))
    accepted = first | perturbs | repeats | _lowers_objective(here, trial, eps)
    kept = _seldom(done | ~accepted, here, new)
    # The next plain step is expected to move the plan, per change of cost, as much as this one.
    response = lib.at_most(safe_divide(move, trial.cost_change), 1.0)
    expected = trial.residual_size * xp.where(first, 1.0, response)
    error = xp.where(accepted & ~done & ~repeats, expected, xp.where(checks, measured, old.error))
    failed = ~xp.isfinite(new.objective + new.marginal_error) & (first | last)
    error, n_iter = xp.where(failed, math.nan, error), old.n_iter + xp.astype(~done, xp.int32)
    result = lib.select(old.running, (kept, error, n_iter), old[:3])
    if options.progress:
        update_bar(result[1], eps, options.tol)

    # Prepare the next step.
    unit = eps * here.mass
    is_known = first & (xp.abs(new.objective - given.known_minimum) <= options.tol * unit)
    is_lower = kept.objective < old.progress.objective - math.sqrt(ulp(eps)) * unit
    has_progressed = is_lower | (error < old.progress.error / 2)
    # A perturbation must not become a secant, or the next step could undo it exactly.
    is_secant = (move < LONG_MOVE) & ~(first | repeats | perturbs)
    longer = lib.at_most(2 * xp.maximum(old.radius, move), LONG_MOVE)
    less_damped = xp.where(repeats, old.damping, lib.at_most(2 * old.damping, 1.0))
    return _State(
        *result,
        unperturbed=_seldom(perturbs, here, _seldom(is_known, new, old.unperturbed)),
        secants=with_secant(old.secants, trial.secant, is_secant, given.fixed_columns),
        radius=xp.where(accepted, longer, xp.where(move < old.radius, move, old.radius) / 4),
        damping=xp.where(accepted, less_damped, old.damping / 2),
        progress=lib.select(has_progressed, _Progress(kept.objective, error, n_iter), old.progress),
        running=old.running & ~done & ~failed,
    )


def _seldom(flags: Array, rare: Point, usual: Point) -> Point:
    """`Library.select`, which copies no matrix in the usual case that no flag is set."""
    lib = library(flags)
    return usual if lib.known(~flags) else lib.select(flags, rare, usual)


def _may_be_saddle(here: Point, unperturbed: Point, eps: Array) -> Array:
    """Whether the objective has fallen so far that the last perturbation tested another plan."""
    rounding = 2 * ROUNDINGS * ulp(eps) * library(eps).xp.abs(here.objective)
    return here.objective < unperturbed.objective - NEW_MINIMUM * eps * here.mass - rounding


def _inner_options(options: Options, problem: Gromov, state: _State) -> Options:
    """Sinkhorn takes one tolerance for a batch, so the problem that is furthest along sets it."""
    lib = library(state.error)
    tol = min(max(INNER_TOL * options.tol, ROUNDINGS * ulp(state.error)), options.tol / 2)
    if not lib.traces:  # A traced tol must be constant.
        share = INEXACT if math.prod(problem.shape) > FEW_PAIRS else INEXACT_IF_SMALL
        expected = state.error * state.damping
        least = lib.xp.min(lib.xp.where(state.running & (expected < 1), expected, 1.0))
        tol = max(tol, share * lib.to_numpy(least).item())
    return Options(tol, INNER_ITERATIONS)


def _try_step(given: _Given, old: _State, here: Point, purpose: _Purpose, inner: Options) -> _Trial:
    energy, eps, lib = given.energy, given.eps, library(given.eps)
    xp, (perturbs, checks, repeats), terms = lib.xp, purpose, energy.problem.terms
    radius = xp.where(perturbs | checks | repeats, 0.0, old.radius * xp.sqrt(eps * here.mass))
    damping = xp.where(checks, 1.0, xp.where(repeats, 0.0, old.damping))
    cost, dg = newton_step(old.secants, here.residual, radius, damping)
    if not lib.known(~perturbs):
        cost += xp.astype(perturbs, eps.dtype) * given.perturbation
    cost += here.cost
    new = _point_at(energy, eps, cost, here.g + dg, inner)
    secant = Secant(*map(operator.sub, new[:4], here[:4]))
    # By Pinsker's inequality, the root of a KL divergence bounds the L1 distance.
    divergence = xp.abs(metric(secant, secant, given.fixed_columns)) / eps
    move = xp.sqrt(safe_divide(divergence, here.mass))
    cost_change, residual_size = (energy.size(terms(x), eps) for x in (secant.cost, new.residual))
    return _Trial(new, secant, move, cost_change, residual_size)


def _measured_error(given: _Given, here: Point, trial: _Trial) -> Array:
    """How far the plan ``here`` is from being stationary, if the trial was a plain step."""
    lib, energy, problem = library(given.eps), given.energy, given.energy.problem
    moved = trial.move * lib.at_least(here.mass / problem.mass, 1.0) + trial.point.marginal_error
    # A nearly sparse plan hardly follows a change of its cost, but the potentials f and g do.
    cost_size = energy.size(problem.terms(trial.point.cost), given.eps)
    return lib.xp.maximum(moved, trial.cost_change / (1 + cost_size))


def _lowers_objective(here: Point, trial: _Trial, eps: Array) -> Array:
    """Whether the trial gains enough, as far as rounding and the errors of the solves can tell."""
    lib, (new, secant, move, cost_change, residual_size) = library(eps), trial
    xp, rounding = lib.xp, ROUNDINGS * ulp(eps)
    by_slopes = lib.dot(here.residual, secant.plan) + lib.dot(secant.residual, secant.plan) / 2
    by_values = new.objective - here.objective - rounding * xp.abs(here.objective)
    errors = lib.at_least(here.marginal_error + new.marginal_error, rounding)
    uncertainty = errors * (residual_size + cost_change + errors)
    # A more exact solve moves the plan even if the cost stays, and that move need gain nothing.
    required = SUFFICIENT_DECREASE * xp.minimum(move, cost_change) ** 2
    rise = xp.where(move < SHORT_MOVE, by_slopes, by_values)
    return rise <= eps * here.mass * (uncertainty - required)


class Solved(NamedTuple):
    """What Sinkhorn gave for the cost of one step."""

    coupling: Converged
    error: Array
    g: Array  # For the whole cost, with the two terms below.
    rows: Array  # The terms that the coupling's cost omits, as in `Linearized`.
    columns: Array


def solve_step(problem: Gromov, eps: Array, cost: Terms, g: Array, options: Options) -> Solved:
    """Solve Sinkhorn for this cost, from the potential g. A g of 0 stands for none."""
    lib, (linear, rows, columns) = library(eps), problem.linearized(cost)
    form = cheapest(linear.cost, linear.a, linear.b, eps, options.tol)
    step = Entropic(form, linear.source, linear.target, eps)
    result = solve(step, None if lib.known(g == 0) else g - columns, options=options)
    g = result.scaling.g + columns
    if not step.relaxed:  # A constant in g changes nothing, and would add noise to the secants.
        g = g - lib.dot(step.target.shares, g)
    return Solved(Converged(step, result.scaling, options), result.error, g, rows, columns)


def _point_at(energy: Energy, eps: Array, cost: Array, g: Array, options: Options) -> Point:
    lib, problem = library(eps), energy.problem
    terms = problem.terms(cost)
    coupling, error, g, rows, columns = solve_step(problem, eps, terms, g, options)
    plan = problem.moments(coupling)
    gradient = energy.gradient(plan)
    # The entropy is taken from the dual value, whose error is of the second order in the solve's.
    step = coupling.problem
    value = coupling.value() + lib.dot(rows, step.a) + lib.dot(columns, step.b)
    objective = value - pairing(terms, plan) + pairing(gradient, plan) / 2
    residual = gradient.flat()
    residual -= cost
    return Point(cost, residual, plan.flat(), g, lib.total(plan.rows), objective, error)


def starts_in_float32(energy: Energy, eps: Array, gradient: Terms, fewest_pairs: int) -> bool:
    """Whether the first steps are worth taking in float32, and it has the digits for them.

    Never under a compiler, which would take twice as long to compile two loops.
    """
    lib, problem = library(eps), energy.problem
    xp = lib.xp
    if lib.traces or eps.dtype == xp.float32 or math.prod(problem.shape) < fewest_pairs:
        return False
    sizes = xp.concat([eps, problem.mass], axis=-1)
    resolved = energy.size(gradient, eps) * xp.finfo(xp.float32).eps < FLOAT32_TOL
    return lib.known((sizes < FLOAT32_RANGE) & (sizes > 1 / FLOAT32_RANGE) & resolved)


def _after_float32_steps(options: Options, given: _Given, state: _State) -> _State:
    """The state after the first steps. Only the float64 steps that follow judge the result."""
    lib = library(given.eps)
    xp, loose = lib.xp, options._replace(tol=max(options.tol, FLOAT32_TOL))

    def step(given: _Given, old: _State) -> _State:
        new = _step(loose, given, old)
        goes_on = (new.error > loose.tol) | _may_be_saddle(new.here, new.unperturbed, given.eps)
        return new._replace(running=new.running & goes_on & (new.n_iter < options.max_iter))

    found = lib.loop(step, *recast((given, state), xp.float64, xp.float32))
    if not lib.known(xp.isfinite(found.error + found.here.objective)):
        return state
    found = recast(found, xp.float32, xp.float64)._replace(running=state.running)
    inner = _inner_options(options, given.energy.problem, found)
    here = _point_at(given.energy, given.eps, found.here.cost, found.here.g, inner)
    return found._replace(here=here, progress=_Progress(here.objective, found.error, found.n_iter))
