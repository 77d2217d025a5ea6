"""The outer loop of an entropic solve.

Each step solves Sinkhorn on a cost, and is kept if its plan has a lower objective. A plain step
takes the gradient at the last plan for its cost, and `secants` propose better ones. The loop ends
when a plain step is seen to move the plan by no more than tol.
"""

import functools
import math
import operator
from typing import NamedTuple

from .._arrays import Array, library, tree_map, ulp
from .._core.kernel import over
from .._entropic.coupling import Converged
from .._entropic.problem import Entropic
from .._entropic.progress import update_bar
from .._entropic.solve import solve
from .._entropic.stopping import Stopping
from .energy import Energy
from .problem import Gromov, Terms, pairing
from .secants import Secant, Secants, combined, divergence, no_secants, propose, remember

# A step is solved to this share of the outer error, and at least to the second number. Looser solves
# blur the secants, and cost more steps than they save iterations.
INEXACT, LOOSEST = 1e-2, 1e-2
# No step is solved to less than this share of tol, or this many roundings.
FINEST, ROUNDINGS = 1e-3, 20
# With no more pairs than this, loose solves save little, and would let the path depend on the batch.
FEW_PAIRS = 2**14
# A step that needs more iterations is continued by the next.
INNER_ITERATIONS = 2000
# Below the first move, the objective's change is taken from its slopes, which rounding spares. Above
# the second, a step says nothing of the curvature. No extrapolation is longer than the third.
SHORT_MOVE, LONG_MOVE, RADIUS = 0.03, 0.5, 0.5
# When the error falls below CALM, the cost is nudged by this share of eps. A minimum draws the plan
# back and a saddle does not. That is done again if the objective has since fallen by GAIN times eps.
CALM, NUDGE, GAIN = 1e-2, 0.05, 1e-2
# The loop gives up after this many steps that neither lower the objective nor halve the error.
PATIENCE = 60


class Descended(NamedTuple):
    cost: Terms
    plan: Terms
    g: Array
    error: Array  # A bound on the share of the mass that one more plain step moves.
    n_iter: Array


class _Point(NamedTuple):
    cost: Terms
    residual: Terms  # The gradient at the plan, less the cost.
    plan: Terms
    g: Array
    objective: Array
    miss: Array  # The error of the plan's marginals.


class _Given(NamedTuple):
    energy: Energy
    eps: Array
    nudge: Terms
    settled: Array


class _State(NamedTuple):
    here: _Point
    calm: _Point  # From before the last nudge.
    secants: Secants
    radius: Array
    damping: Array
    error: Array  # An estimate, until the last step has measured it.
    record: tuple[Array, Array, Array]  # The objective, error and step at the last progress.
    n_iter: Array
    running: Array


def descend(
    problem: Gromov, eps: Array, plan: Terms, g: Array | None, settled: Array, *, stop: Stopping
) -> Descended:
    """From a plan's moments. No nudge is due if the first step has the objective ``settled``."""
    lib, energy = library(eps), Energy.of(problem)
    xp, blank = lib.xp, tree_map(lib.xp.zeros_like, plan)
    one, count = xp.ones_like(eps), xp.zeros_like(eps, dtype=xp.int32)
    g = blank.columns if g is None else g
    here = _Point(blank, energy.gradient(plan), plan, g, math.inf * one, one)
    state = _State(
        here, here, no_secants(blank), RADIUS * one, one, math.inf * one,
        (here.objective, here.objective, count), count, one > 0,
    )  # fmt: skip
    given = _Given(energy, eps, energy.nudge(), settled)
    state = lib.loop_at_least_once(functools.partial(_step, stop), given, state)
    return Descended(state.here.cost, state.here.plan, state.here.g, state.error, state.n_iter)


def _step(stop: Stopping, given: _Given, old: _State) -> _State:
    energy, eps, lib = given.energy, given.eps, library(given.eps)
    xp, problem, first = lib.xp, energy.problem, old.n_iter == 0
    last = (old.n_iter >= stop.max_iter) | (old.n_iter >= old.record[2] + PATIENCE)
    here = old.here
    if not lib.known(~last):
        here = lib.select(last & (old.calm.objective < here.objective), old.calm, here)
    mass = lib.total(here.plan.rows)
    due = here.objective < old.calm.objective - GAIN * eps * mass
    nudging = due & (old.error <= max(CALM, stop.tol)) & ~last
    checking = ((old.error <= stop.tol) & ~nudging) | last

    inner = _inner_stop(stop, problem, old)
    # A loose solve can flatter its plan, which no step could then beat.
    again = (old.damping < 1) & (here.miss > 2 * inner.tol) & ~nudging & ~checking

    cost, g = _proposed(given, old, here, nudging, checking, again)
    new = _solved(energy, eps, cost, g, inner)
    step = Secant(*tree_map(operator.sub, new[:4], here[:4]))
    held = xp.astype(0 * eps + problem.target.slack == 0, eps.dtype)
    # By Pinsker's inequality, the share of the mass that moved is at most this.
    move = xp.sqrt(over(xp.abs(divergence(step, step, held)) / eps, mass))
    measured = move * lib.at_least(mass / problem.mass, 1.0) + new.miss
    stride = energy.size(step.cost, eps)
    if not lib.known(~checking):  # A sharp plan hides a change of cost that f and g would show.
        measured = xp.maximum(measured, stride / (1 + energy.size(cost, eps)))
    done = last | (checking & (measured <= stop.tol) & (here.miss <= stop.tol))

    by_slopes = pairing(here.residual, step.plan) + pairing(step.residual, step.plan) / 2
    rise = xp.where(move < SHORT_MOVE, by_slopes, new.objective - here.objective)
    size = energy.size(new.residual, eps)
    noise = eps * mass * (here.miss + new.miss) * (size + here.miss + new.miss)
    good = (rise <= noise) | first | nudging | again
    sensitivity = lib.at_most(over(move, stride), 1.0)
    estimate = xp.where(first, 1.0, sensitivity) * size
    error = xp.where(good & ~done & ~again, estimate, xp.where(checking, measured, old.error))
    failed = ~xp.isfinite(new.objective + new.miss) & (first | last)
    error = xp.where(failed, math.nan, error)
    here_now = lib.select(good & ~done, new, here)

    known = first & (xp.abs(new.objective - given.settled) <= stop.tol * eps * mass)
    calm = old.calm
    if not lib.known(~(nudging | known)):
        calm = lib.select(nudging, here, lib.select(known, new, calm))
    n_iter = old.n_iter + xp.astype(~done, xp.int32)
    lower = here_now.objective < old.record[0] - math.sqrt(ulp(eps)) * eps * mass
    record = lib.select(
        lower | (error < old.record[1] / 2), (here_now.objective, error, n_iter), old.record
    )
    if stop.progress:
        update_bar(xp.where(old.running, error, old.error), eps, stop.tol)
    state = _State(
        here_now,
        calm,
        remember(old.secants, step, ~first & ~again & (move < LONG_MOVE), held),
        xp.where(good, lib.at_most(2 * xp.maximum(old.radius, move), RADIUS), lib.at_most(old.radius, move) / 4),
        xp.where(good, lib.at_most(xp.where(again, old.damping, 2 * old.damping), 1.0), old.damping / 2),
        error, record, n_iter, old.running & ~done & ~failed,
    )  # fmt: skip
    kept = lib.select(old.running, (here_now, error, n_iter), (old.here, old.error, old.n_iter))
    return state._replace(here=kept[0], error=kept[1], n_iter=kept[2])


def _proposed(
    given: _Given, old: _State, here: _Point, nudging: Array, checking: Array, again: Array
) -> tuple[Terms, Array]:
    """The next cost, and a guess at its potential."""
    lib, eps = library(nudging), given.eps
    xp, radius = lib.xp, old.radius * lib.xp.sqrt(eps * lib.total(here.plan.rows))
    radius = xp.where(nudging | checking | again, 0.0, radius)
    damping = xp.where(checking, 1.0, xp.where(again, 0.0, old.damping))
    shares, for_g = propose(old.secants, here.residual, radius, damping)
    parts, g = (
        [(damping, here.residual), (xp.where(nudging, NUDGE * eps, 0.0), given.nudge)],
        here.g,
    )
    for k, step in enumerate(old.secants.steps):
        share = shares[..., k : k + 1]
        parts += [(share, step.cost), (share * damping, step.residual)]
        g = g + for_g[..., k : k + 1] * step.g
    return combined(here.cost, parts), g


def _inner_stop(stop: Stopping, problem: Gromov, state: _State) -> Stopping:
    """As tight as the problem that is furthest along needs. A compiled loop has only one tol."""
    lib, error = library(state.error), state.error
    tol = min(max(FINEST * stop.tol, ROUNDINGS * ulp(error)), stop.tol / 2)
    if math.prod(problem.shape) > FEW_PAIRS and not lib.traces:
        least = float(lib.xp.min(lib.xp.where(state.running, error * state.damping, math.inf)))
        tol = max(tol, min(INEXACT * least, LOOSEST))
    return Stopping(tol, INNER_ITERATIONS)


def _solved(energy: Energy, eps: Array, cost: Terms, g: Array, stop: Stopping) -> _Point:
    """The step on this cost, from the potential g. If that is 0, nothing is known of it."""
    lib, (plain, rows, columns) = library(eps), energy.problem.posed(cost)
    dot = lib.dot
    problem = Entropic.of(plain, eps)
    solved = solve(problem, None if lib.known(g == 0) else g - columns, stop=stop)
    coupling = Converged(problem, solved.scaling, stop)
    plan = energy.problem.moments(coupling)
    gradient = energy.gradient(plan)
    # From the dual value, so that the error of the solve enters only in the second order.
    value = coupling.value() + dot(rows, problem.a) + dot(columns, problem.b)
    objective = value - pairing(cost, plan) + pairing(gradient, plan) / 2
    residual = tree_map(operator.sub, gradient, cost)
    g = solved.scaling.g + columns
    if not problem.relaxed:  # Its constant is free, and would only blur the secants.
        g = g - dot(problem.target.shares, g)
    return _Point(cost, residual, plan, g, objective, solved.error)
