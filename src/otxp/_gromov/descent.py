"""Where a solve begins."""

import functools
import math
import operator
from typing import NamedTuple, Self

import numpy as np

from .._backend import (
    Array,
    arange,
    eye,
    library,
    loop_at_least_once,
    matvec,
    namespace,
    recast,
    replace,
    tree_map,
    ulp,
    vecmat,
)
from .._core.arithmetic import safe_divide
from .._core.marginal import Marginal
from .._costs.cloud import cheapest
from .._costs.streamed import Quadratic
from .._sinkhorn.coupling import Converged
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.progress import update_bar
from .._sinkhorn.solve import solve
from .problem import Energy, Gromov, Terms, pairing

# Newton's method within the span of the last few steps.
#
# A cost C has the Sinkhorn plan P, and the gradient of the objective at P is the residual
# R = gradient(P) - C. So two steps give the objective's curvature between them, <dR, dP>, and that
# of its convex part, -<dC, dP>, which serves as a metric. Unlike Anderson's mixing, which is drawn
# to any fixed point, this tells a saddle from a minimum and steps away from it.

# Steps that are remembered. Each holds three matrices, unless the spaces are clouds.
DEPTH = 4
# Inexact solves blur the metric, so it is not trusted below this share of its diagonal.
RESOLUTION = 1e-3
# The least curvature, as a share of the convex part's. It limits a step to so many plain ones.
FLATTEST = 0.01


class Secant(NamedTuple):
    """The difference between two steps."""

    cost: Terms
    residual: Terms
    plan: Terms
    g: Array


class Secants(NamedTuple):
    steps: tuple[Secant, ...]  # The newest first.
    metric: Array  # (..., DEPTH, DEPTH), and 0 on the diagonal for a step that is not to be used.
    curvature: Array


class Proposal(NamedTuple):
    shares: Array  # (..., DEPTH): how much of each remembered step to take.
    for_g: Array  # The shares of the remembered steps that come closest to both together.


def no_secants(blank: Terms) -> Secants:
    zeros = library(blank.rows).full((*blank.rows.shape[:-1], DEPTH, DEPTH), 0.0, blank.rows)
    return Secants((Secant(blank, blank, blank, blank.columns),) * DEPTH, zeros, zeros)


def divergence(one: Secant, other: Secant, held: Array | bool) -> Array:
    """With itself, eps times the symmetric KL divergence of a step's plans; more if relaxed.

    Where the columns are ``held``, their sums differ only by the error of the solves.
    """
    lib = library(one.g)
    return held * lib.dot(one.g, other.plan.columns) - pairing(one.cost, other.plan)


def remember(old: Secants, step: Secant, usable: Array, held: Array | bool) -> Secants:
    xp, steps = namespace(usable), (step, *old.steps[:-1])

    def bordered(matrix: Array, entries: list[Array]) -> Array:
        row = xp.where(usable, xp.concat(entries, axis=-1), 0.0)
        rest = xp.concat([row[..., 1:, None], matrix[..., :-1, :-1]], axis=-1)
        return xp.concat([row[..., None, :], rest], axis=-2)

    metric = bordered(old.metric, [divergence(step, other, held) for other in steps])
    curvature = bordered(old.curvature, [pairing(step.residual, other.plan) for other in steps])
    return Secants(steps, metric, curvature)


def propose(secants: Secants, residual: Terms, radius: Array, damping: Array) -> Proposal:
    """The step downhill, of a length in the metric of at most ``radius``.

    The share ``damping`` of the residual that is expected there will be added to it.
    """
    lib = library(radius)
    xp, diagonal = lib.xp, lib.xp.linalg.diagonal(secants.metric)
    scale = safe_divide(xp.astype(diagonal > 0, radius.dtype), xp.sqrt(xp.abs(diagonal)))

    def decomposed(matrix: Array, frame: Array) -> tuple[Array, Array]:
        matrix = lib.matmul(frame.mT, lib.matmul(matrix, frame))
        values, vectors = lib.xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0.0))
        return values, lib.matmul(frame, vectors)

    lengths, frame = decomposed(secants.metric, scale[..., None] * eye(DEPTH, radius))
    kept = xp.where(lengths > RESOLUTION, lib.at_least(lengths, RESOLUTION) ** -0.5, 0.0)
    curvatures, frame = decomposed(secants.curvature, frame * kept[..., None, :])
    slopes = xp.concat([pairing(residual, step.plan) for step in secants.steps], axis=-1)
    slopes = vecmat(xp.where(diagonal > 0, slopes, 0.0), frame)
    move = -slopes / lib.at_least(xp.abs(curvatures), FLATTEST)
    move = move * safe_divide(radius, xp.maximum(radius, xp.sqrt(lib.dot(move, move))))
    whole = move - damping * (slopes + curvatures * move)
    return Proposal(matvec(frame, move), matvec(frame, whole))


def combined(start: Terms, parts: list[tuple[Array, Terms]]) -> Terms:
    """``start`` plus each share (..., 1) of its terms."""
    lib = library(start.rows)
    total = tree_map(lib.snapshot, start)
    for share, terms in parts:
        if not lib.known(share == 0):
            core, rows, columns = total
            core += share[..., None] * terms.core
            total = Terms(core, rows + share * terms.rows, columns + share * terms.columns)
    return total


# The outer loop of an entropic solve.
#
# Each step solves Sinkhorn on a cost, and is kept if its plan has a lower objective. A plain step
# takes the gradient at the last plan for its cost, and `secants` propose better ones. The loop ends
# when a plain step is seen to move the plan by no more than tol.

# A step is solved to this share of the outer error, or of 1. Looser solves blur the secants, and
# cost more steps than they save iterations.
INEXACT = 1e-2
# No step is solved to less than this share of tol, or this many roundings.
FINEST, ROUNDINGS = 1e-3, 20
# With no more pairs than this, loose solves save little, and would tie a path to its batch.
FEW_PAIRS = 2**14
# A step that needs more iterations is continued by the next.
INNER_ITERATIONS = 2000
# Below this move, the objective's change is taken from its slopes, which rounding spares.
SHORT_MOVE = 0.03
# A step must gain this share of eps times its squared move, or two plans could take turns for ever.
SUFFICIENT = 1e-3
# Beyond this move the objective is far from quadratic, so no secant or extrapolation is longer.
LONG_MOVE = 0.5
# When the error falls below CALM, the cost is nudged by this share of eps. A minimum draws the plan
# back and a saddle does not. That is done again once the objective has fallen by GAIN times eps.
CALM, NUDGE, GAIN = 1e-2, 0.05, 1e-2
# The loop gives up after this many steps that neither lower the objective nor halve the error.
PATIENCE = 60
# From this many pairs on, a float64 solve takes its first steps in float32, which is up to twice as
# fast, down to this error. That needs eps and the mass to be within this factor of 1.
NARROW_PAIRS, NARROW_TOL, NARROW_RANGE = 2**16, 3e-4, 1e12
# The steps that come before exact ones. More or tighter ones gain under 1 % of the objective.
BLURRED_STEPS, BLURRED_STOP = 10, Options(tol=0.02, max_iter=100)
# Their nudge, as a share of eps. A larger one outweighs the faint differences between components.
BLURRED_NUDGE = 1e-4


class Point(NamedTuple):
    """A cost, and what its solve gave. The first four fields are those of a `Secant`."""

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


class _Progress(NamedTuple):
    objective: Array
    error: Array
    n_iter: Array


class _State(NamedTuple):
    here: Point
    error: Array  # An estimate, until the last step has measured it.
    n_iter: Array
    calm: Point  # From before the last nudge.
    secants: Secants
    radius: Array  # The longest extrapolation.
    damping: Array  # The share of the residual that a step takes.
    progress: _Progress  # When there last was some.
    running: Array


class _Kind(NamedTuple):
    """What a step is for, if it is not an ordinary one."""

    nudges: Array
    checks: Array  # It is a plain step, which measures the error.
    repeats: Array  # It solves the last cost more tightly.


def descend(
    problem: Gromov, eps: Array, plan: Terms, g: Array | None, settled: Array, *, options: Options
) -> tuple[Point, Array, Array]:
    """From a plan's moments to the last point, its error, and the number of steps.

    No nudge is due if the first step has the objective ``settled``.
    """
    lib, energy = library(eps), Energy.of(problem)
    xp, blank = lib.xp, tree_map(lib.xp.zeros_like, plan)
    one, count = xp.ones_like(eps), xp.zeros_like(eps, dtype=xp.int32)
    unknown, g = math.inf * one, blank.columns if g is None else g
    here = Point(blank, energy.gradient(plan), plan, g, unknown, one)
    state = _State(
        here, unknown, count, here, no_secants(blank), LONG_MOVE * one, one,
        _Progress(unknown, unknown, count), one > 0,
    )  # fmt: skip
    given = _Given(energy, eps, energy.nudge(), settled)
    if _starts_narrow(energy, eps, here.residual):
        state = _in_float32(options, given, state)
    return loop_at_least_once(functools.partial(_step, options), given, state)[:3]


def blurred(problem: Gromov, eps: Array, plan: Terms) -> Terms:
    """The moments after a few plain steps, loosely solved. They are only a start for exact ones."""
    energy, g = Energy.of(problem), 0 * plan.columns
    cost = combined(energy.gradient(plan), [(BLURRED_NUDGE * eps, energy.nudge())])
    own = eps.dtype
    narrow = library(eps).xp.float32 if _starts_narrow(energy, eps, cost) else own
    energy, eps, cost, g = recast((energy, eps, cost, g), own, narrow)
    for _ in range(BLURRED_STEPS):
        point = _solved(energy, eps, cost, g, BLURRED_STOP)
        cost, g = tree_map(operator.add, point.cost, point.residual), point.g
    return recast(point.plan, narrow, own)


def _starts_narrow(energy: Energy, eps: Array, gradient: Terms) -> bool:
    """A compiler would take as long again for a second loop."""
    lib, problem = library(eps), energy.problem
    if lib.traces or eps.dtype == lib.xp.float32 or math.prod(problem.shape) < NARROW_PAIRS:
        return False
    sizes = lib.xp.concat([eps, problem.mass], axis=-1)
    resolved = energy.size(gradient, eps) * lib.xp.finfo(lib.xp.float32).eps < NARROW_TOL
    return lib.known((sizes < NARROW_RANGE) & (sizes > 1 / NARROW_RANGE) & resolved)


def _in_float32(options: Options, given: _Given, state: _State) -> _State:
    """The state after the first steps. Those that follow alone judge the result."""
    lib = library(given.eps)
    xp, rough = lib.xp, options._replace(tol=max(options.tol, NARROW_TOL))

    def step(given: _Given, old: _State) -> _State:
        new = _step(rough, given, old)
        goes_on = (new.error > rough.tol) | _is_due(new.here, new.calm, given.eps)
        return new._replace(running=new.running & goes_on & (new.n_iter < options.max_iter))

    found = lib.loop(step, *recast((given, state), xp.float64, xp.float32))
    if not lib.known(xp.isfinite(found.error + found.here.objective)):
        return state
    found = recast(found, xp.float32, xp.float64)
    found = found._replace(running=state.running)
    inner = _inner_stop(options, given.energy.problem, found)
    here = _solved(given.energy, given.eps, found.here.cost, found.here.g, inner)
    return found._replace(here=here, progress=_Progress(here.objective, found.error, found.n_iter))


def _is_due(here: Point, calm: Point, eps: Array) -> Array:
    """Whether the plan has to be nudged before it is taken for an answer."""
    # Rounding is no gain. It has been added to the calm objective once, and may have moved either.
    rounding = 2 * ROUNDINGS * ulp(eps) * library(eps).xp.abs(here.objective)
    gain = GAIN * eps * library(eps).total(here.plan.rows)
    return here.objective < calm.objective - gain - rounding


def _step(options: Options, given: _Given, old: _State) -> _State:
    energy, eps, lib = given.energy, given.eps, library(given.eps)
    xp, problem, first = lib.xp, energy.problem, old.n_iter == 0

    # Choose the step. A solve that is cut short goes back behind a nudge that has not paid yet.
    last = (old.n_iter >= options.max_iter) | (old.n_iter >= old.progress.n_iter + PATIENCE)
    back = last & (old.calm.objective < old.here.objective)
    here, inner = _chosen(back, old.calm, old.here), _inner_stop(options, problem, old)
    mass = lib.total(here.plan.rows)
    due = _is_due(here, old.calm, eps)
    nudges = due & (old.error <= max(CALM, options.tol)) & ~last
    checks = ((old.error <= options.tol) & ~nudges) | last
    # A loose solve can flatter its plan, which no step could then beat.
    repeats = (old.damping < 1) & (here.miss > 2 * inner.tol) & ~nudges & ~checks
    cost, g = _proposed(given, old, here, _Kind(nudges, checks, repeats))
    new = _solved(energy, eps, cost, g, inner)

    # Measure it. By Pinsker's inequality, no larger share of the mass has moved.
    step = Secant(*tree_map(operator.sub, new[:4], here[:4]))
    held = xp.astype(0 * eps + problem.target.slack == 0, eps.dtype)
    move = xp.sqrt(safe_divide(xp.abs(divergence(step, step, held)) / eps, mass))
    stride, left = energy.size(step.cost, eps), energy.size(new.residual, eps)
    measured = move * lib.at_least(mass / problem.mass, 1.0) + new.miss
    if not lib.known(~checks):  # A sharp plan hides a change of cost that f and g would show.
        measured = xp.maximum(measured, stride / (1 + energy.size(cost, eps)))
    measured = xp.where(last & (due | back), lib.at_least(measured, NUDGE), measured)
    done = last | (checks & (measured <= options.tol) & (here.miss <= options.tol))

    # Judge it.
    by_slopes = pairing(here.residual, step.plan) + pairing(step.residual, step.plan) / 2
    by_values = new.objective - here.objective - ROUNDINGS * ulp(eps) * xp.abs(here.objective)
    rise = xp.where(move < SHORT_MOVE, by_slopes, by_values)
    misses = lib.at_least(here.miss + new.miss, ROUNDINGS * ulp(eps))
    # A tighter solve moves the plan even where the cost stays, and that need not gain anything.
    allowed = misses * (left + stride + misses) - SUFFICIENT * xp.minimum(move, stride) ** 2
    good = (rise <= eps * mass * allowed) | first | nudges | repeats
    kept = _chosen(done | ~good, here, new)
    estimate = left * xp.where(first, 1.0, lib.at_most(safe_divide(move, stride), 1.0))
    error = xp.where(good & ~done & ~repeats, estimate, xp.where(checks, measured, old.error))
    failed = ~xp.isfinite(new.objective + new.miss) & (first | last)
    error, n_iter = xp.where(failed, math.nan, error), old.n_iter + xp.astype(~done, xp.int32)
    result = lib.select(old.running, (kept, error, n_iter), old[:3])
    if options.progress:
        update_bar(result[1], eps, options.tol)

    # Learn from it.
    known = first & (xp.abs(new.objective - given.settled) <= options.tol * eps * mass)
    lower = kept.objective < old.progress.objective - math.sqrt(ulp(eps)) * eps * mass
    gained = lower | (error < old.progress.error / 2)
    # The move of a plan that is too sharp to follow its cost is only noise.
    telling = (move < LONG_MOVE) & (move > misses) & (move**2 > ROUNDINGS * ulp(eps) * stride**2)
    # With the nudge for a secant, the next step could undo it exactly.
    telling = telling & ~first & ~repeats & ~nudges
    longer = lib.at_most(2 * xp.maximum(old.radius, move), LONG_MOVE)
    bolder = xp.where(repeats, old.damping, lib.at_most(2 * old.damping, 1.0))
    # Only a real loss is a reason to go back behind a nudge, not the blur of that objective.
    blur = eps * mass * here.miss + ROUNDINGS * ulp(eps) * xp.abs(here.objective)
    calm = here._replace(objective=here.objective + blur)
    return _State(
        *result,
        calm=_chosen(nudges, calm, _chosen(known, new, old.calm)),
        secants=remember(old.secants, step, telling, held),
        radius=xp.where(good, longer, xp.where(move < old.radius, move, old.radius) / 4),
        damping=xp.where(good, bolder, old.damping / 2),
        progress=lib.select(gained, _Progress(kept.objective, error, n_iter), old.progress),
        running=old.running & ~done & ~failed,
    )


def _chosen(flags: Array, rare: Point, usual: Point) -> Point:
    lib = library(flags)
    return usual if lib.known(~flags) else lib.select(flags, rare, usual)


def _proposed(given: _Given, old: _State, here: Point, kind: _Kind) -> tuple[Terms, Array]:
    """The next cost, and a guess at its potential."""
    lib, eps = library(given.eps), given.eps
    xp, radius = lib.xp, old.radius * lib.xp.sqrt(eps * lib.total(here.plan.rows))
    radius = xp.where(kind.nudges | kind.checks | kind.repeats, 0.0, radius)
    damping = xp.where(kind.checks, 1.0, xp.where(kind.repeats, 0.0, old.damping))
    shares, for_g = propose(old.secants, here.residual, radius, damping)
    parts = [(damping, here.residual), (xp.where(kind.nudges, NUDGE * eps, 0.0), given.nudge)]
    g = here.g
    for k, step in enumerate(old.secants.steps):
        share = shares[..., k : k + 1]
        parts += [(share, step.cost), (share * damping, step.residual)]
        g = g + for_g[..., k : k + 1] * step.g
    return combined(here.cost, parts), g


def _inner_stop(options: Options, problem: Gromov, state: _State) -> Options:
    """As tight as the problem that is furthest along needs. A compiled loop has only one tol."""
    lib, expected = library(state.error), state.error * state.damping
    tol = min(max(FINEST * options.tol, ROUNDINGS * ulp(expected)), options.tol / 2)
    if math.prod(problem.shape) > FEW_PAIRS and not lib.traces:
        least = lib.xp.min(lib.xp.where(state.running & (expected < 1), expected, 1.0))
        tol = max(tol, INEXACT * lib.to_numpy(least).item())
    return Options(tol, INNER_ITERATIONS)


def _solved(energy: Energy, eps: Array, cost: Terms, g: Array, options: Options) -> Point:
    """The step on this cost, from the potential g. If that is 0, nothing is known of it."""
    lib, (plain, rows, columns) = library(eps), energy.problem.posed(cost)
    steps = cheapest(plain.cost, plain.a, plain.b, eps, options.tol)
    problem = Entropic(steps, plain.source, plain.target, eps)
    solved = solve(problem, None if lib.known(g == 0) else g - columns, options=options)
    coupling = Converged(problem, solved.scaling, options)
    plan = energy.problem.moments(coupling)
    gradient = energy.gradient(plan)
    # From the dual value, so that the error of the solve enters only in the second order.
    value = coupling.value() + lib.dot(rows, problem.a) + lib.dot(columns, problem.b)
    objective = value - pairing(cost, plan) + pairing(gradient, plan) / 2
    g = solved.scaling.g + columns
    if not problem.relaxed:  # Its constant is free, and would only blur the secants.
        g = g - lib.dot(problem.target.shares, g)
    return Point(cost, tree_map(operator.sub, gradient, cost), plan, g, objective, solved.error)


# A large problem starts from a sample of one point in so many, if that leaves the second number.
STRIDE, FEWEST_COARSE = 8, 500
# A sample is solved no better than it resembles the whole.
SAMPLED_STOP = Options(tol=5e-3, max_iter=200)


class Start(NamedTuple):
    plan: Terms  # Its moments.
    matrix: Array | None  # The plan itself, if an exact solve may have to keep a share of it.
    potentials: tuple[Array, Array] | None
    settled: Array  # The value of an earlier solve at this eps, whose ties are broken; or NaN.

    @classmethod
    def at(cls, plan: Terms, matrix: Array | None = None) -> Self:
        xp = namespace(plan.rows)
        unknown = xp.full_like(plan.rows[..., :1], math.nan)
        return cls(plan, matrix, None, unknown)

    @property
    def transposed(self) -> "Start":
        core, rows, columns = self.plan
        matrix = None if self.matrix is None else self.matrix.mT
        potentials = self.potentials and self.potentials[::-1]
        return Start(Terms(core.mT, columns, rows), matrix, potentials, self.settled)


def independent(problem: Gromov) -> Start:
    """At the product of the weights."""
    p, q = problem.source.shares, problem.mass * problem.target.shares
    core = problem.cx.lowered(p[..., None]) * problem.cy.lowered(q[..., None]).mT
    return Start.at(Terms(core, problem.mass * p, q))


def from_samples(problem: Gromov, eps: Array) -> Start:
    """Where the solve for a sample of two large clouds ends. A core is of one size for both."""
    lib, start = library(eps), independent(problem)
    if not problem.streamed or min(problem.shape) < STRIDE * FEWEST_COARSE:
        return start
    rows, columns = _sample(problem.source.shares), _sample(problem.target.shares)

    def some(points: Array, index: Array) -> Array:
        return lib.xp.take_along_axis(points, index[..., None], axis=-2)

    def even(side: Marginal, index: Array) -> Marginal:
        return side.on(side.mass * lib.full(index.shape, 1 / index.shape[-1], eps))

    cost = problem.cost
    if isinstance(cost, Quadratic):
        cost = replace(cost, x=some(cost.x, rows), y=some(cost.y, columns))
    small = Gromov(
        replace(problem.cx, basis=some(problem.bases[0], rows)),
        replace(problem.cy, basis=some(problem.bases[1], columns)),
        cost, problem.alpha, even(problem.source, rows), even(problem.target, columns), True,
    )  # fmt: skip
    first = from_samples(small, eps)
    plan = descend(small, eps, first.plan, None, first.settled, options=SAMPLED_STOP)[0].plan
    share = lib.total(plan.rows) / problem.mass
    return Start.at(Terms(plan.core, share * start.plan.rows, share * start.plan.columns))


def _sample(shares: Array) -> Array:
    """One index at random between each two quantiles, since even steps could follow a pattern."""
    lib, count = library(shares), shares.shape[-1] // STRIDE
    xp, n = lib.xp, shares.shape[-1]
    drawn = (np.arange(count) + np.random.default_rng(0).uniform(0.01, 0.99, count)) / count
    running = xp.cumulative_sum(shares, axis=-1)
    levels = lib.from_numpy(drawn, shares, shares.dtype) * running[..., -1:]
    order = xp.argsort(xp.concat([levels, running], axis=-1), axis=-1, stable=True)
    places = xp.argsort(order, axis=-1)[..., :count] - arange(count, order)
    return xp.where(places < n, places, n - 1)
