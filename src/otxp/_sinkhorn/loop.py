"""The loop that solves every entropic problem: anneal, accelerate, accept, stop.

A problem is a concave function of one potential g. It gives the loop a `Map`, which is its plain
iteration, and the loop maximises the function with it:

    for eps falling to its target:           annealing, in stages
        build the kernel about g             again whenever g has moved far
        until the error is small:
            z += the accelerator's step      z is the move of g, in units of eps
            z = a few plain iterations       only where they are cheap beside a step
            keep z only if the objective has gained

A stage also begins with plain iterations, and each run of them ends with Anderson's mix.
Each problem of a batch has its own eps and its own count, and stands still once it is done. The
same code runs eagerly and as JAX's `while_loop`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, cast

from .._backend import Array, eye, library, loop_at_least_once, namespace, ulp, vecmat
from .._backend.tree import T
from .._core.arithmetic import smallest_factor
from .._core.cost import Cost, absorption_threshold
from .problem import Options
from .progress import update_bar

# Each stage divides eps by COOLING, and ends at the error STAGE_TOL. Gentler or more exact stages
# add more passes over the cost than they save later.
COOLING, STAGE_TOL = 4.0, 0.01
# The kernel is built again once z has covered this share of the absorption threshold. The rest of
# the threshold leaves room for the step that crosses it.
REBUILD_AT = 0.7
# A stage has stalled if it needs a new kernel while it still has this share of its first error.
STALLED = 0.9
# This many stalls in a row show a plateau. A single one is common, while light columns catch up.
PATIENCE = 2
# With `Method.long_steps`, these replace REBUILD_AT and STALLED. Such a step needs more room, and
# it removes most of the error unless that room holds it back. So a single stall shows a plateau.
LONG_REBUILD_AT, LONG_STALLED = 0.35, 0.6

# What `plain_iterations` weighs, measured on a CPU in the time that it takes to read one entry of
# the kernel. An accelerated step spends as long in Python as a pass over TILES_PER_STEP tiles
# takes, and STEP_PER_COLUMN on arithmetic for each column. A plain iteration reads the kernel, and
# adds MIX_PER_COLUMN for each column to the work of Anderson's mix.
TILES_PER_STEP, STEP_PER_COLUMN, MIX_PER_COLUMN = 8, 2400, 200
# Fewer plain iterations than FEWEST_PLAIN save no steps, and more than MOST_PLAIN waste passes.
FEWEST_PLAIN, MOST_PLAIN = 4, 16
# A step with plain iterations does the work of many without, so the accelerator's memory gets its
# first refresh after this many. An easy problem has ended by then.
FIRST_REFRESH = 4

# The most that one step may move a potential, in units of eps: exp is far from quadratic beyond.
LONGEST_STEP = 5.0
# The Gram matrix of Anderson's mix is nearly singular, so ulp ** RIDGE is added to its diagonal.
RIDGE = 0.6

Sums = TypeVar("Sums")
Problem = TypeVar("Problem")


class Point(NamedTuple, Generic[Sums]):
    """A map, evaluated at one z."""

    z: Array
    residual: Array  # A plain iteration leads from here to z + residual.
    weight: Array  # Positive. The objective's gradient is about weight x residual.
    error: Array
    sums: Sums  # The products with the kernel, for the map's own use.


AnyPoint: TypeAlias = Point[Any]


class Map(Protocol):
    """One Sinkhorn iteration about a potential g and at one eps, as a record of arrays."""

    @property
    def raises_eps_on_plateau(self) -> bool:
        """Whether the loop should. See `_rescheduled` for when that helps."""

    def evaluate(self, z: Array) -> AnyPoint: ...

    def improves(self, old: AnyPoint, new: AnyPoint) -> Array:
        """Whether to accept the step from ``old`` to ``new``, usually by the objective's gain."""

    def next_potential(self, point: AnyPoint, eps: Array) -> Array:
        """The g from which a stage at ``eps`` starts if this one ends at ``point``."""

    def result(self, point: AnyPoint) -> object:
        """The vectors to hand back if ``point`` is the last."""


class PlainMap(Map, Protocol):
    """What a map needs besides, if its `Method` takes plain iterations."""

    def iterate(self, z: Array, count: int) -> tuple[Array, Array]:
        """z and the ``count`` iterates after it, (..., count + 1, m); and a `Point.weight`.

        It measures no error, and so takes far fewer operations than `evaluate` would.
        """


class Accelerator(Protocol):
    """Proposes better steps than the plain one, from a memory that outlasts the stages."""

    @property
    def refresh_every(self) -> int | None:
        """The steps between two calls of `refresh`, or None if it is never called."""

    def begin(self, g: Array) -> Any:
        """An empty memory, for potentials like ``g``."""

    def propose(self, iteration: Any, memory: Any, point: AnyPoint) -> tuple[Array, Array]:
        """A step from ``point``, and whether it is the plain one, which is always accepted."""

    def learn(self, memory: Any, old: AnyPoint, new: AnyPoint, accepted: Array) -> Any:
        """The memory after the step from ``old`` to ``new``."""

    def refresh(self, iteration: Any, memory: Any, point: AnyPoint) -> Any:
        """Update the part of the memory that takes a pass over the cost."""


class Method(NamedTuple, Generic[Problem]):
    """How a problem is solved. A compiler takes it for a constant."""

    absorb: Callable[[Problem, Array, Array], Map]  # Builds the map, from g and eps.
    accelerator: Accelerator
    plain_count: int = 0  # The plain iterations after each accelerated step.
    # Set for a warm start. If its first error is above this, the loop returns at once.
    stale_error: float | None = None
    # Where all of a step's plain iterations are one launch, the first steps take this many instead.
    fused_count: int = 0
    # Whether each step all but solves the problem, so that a stage has only two or three.
    long_steps: bool = False
    stage_tol: float = STAGE_TOL
    # Given the map and a point within tol: whether one more step is worth its time.
    wants_another: Callable[[Any, AnyPoint], Array] | None = None


class Schedule(NamedTuple):
    """How eps gets to its target, and when the loop gives up."""

    eps: Array  # Of the next stage.
    target: Array
    stage_tol: Array  # The error at which a stage above the target ends.
    stalls: Array  # Stages in a row that have stalled.
    patience: Array  # The number of stalls at which eps is raised.
    limit: Array  # The most iterations. A plateau sets it back to max_iter.

    @property
    def reheated(self) -> Array:
        """Whether eps was ever raised."""
        return self.patience > PATIENCE


class State(NamedTuple, Generic[T]):
    """What one stage hands to the next."""

    g: Array  # Where the next stage starts.
    schedule: Schedule
    result: T  # Of the last stage, from `Map.result`.
    error: Array
    memory: object  # The accelerator's.
    steps: int  # Taken by the whole batch. Reading a plain integer does not wait for the device.
    n_iter: Array
    running: Array


class _Stage(NamedTuple):
    """What stays the same between the steps on one kernel."""

    iteration: Map
    eps: Array
    tol: Array
    limit: Array
    farthest: float  # The steps end once an entry of z is this large.


class _Steps(NamedTuple):
    """What changes between the steps on one kernel."""

    point: AnyPoint
    memory: object
    steps: int
    n_iter: Array
    running: Array


def plain_iterations(cost: Cost, g: Array) -> int:
    """How many plain iterations take about as long as one accelerated step, or else 0.

    Under a compiler a step takes no time in Python, so plain iterations would gain nothing.
    """
    lib, (*batch, m) = library(g), g.shape
    if lib.traces or not math.prod(batch):
        return 0
    step = TILES_PER_STEP * lib.tile(g) // math.prod(batch) + STEP_PER_COLUMN * m
    count = min(step // max(cost.pairs + MIX_PER_COLUMN * m, 1), MOST_PLAIN)
    return count if count >= FEWEST_PLAIN else 0


def begin(
    method: Method[Problem], g: Array, first_eps: Array, eps: Array, result: T, options: Options
) -> State[T]:
    """The state from which to anneal down to ``eps``. ``result`` has the shapes of a map's."""
    xp = namespace(g)
    infinite, zero = xp.full_like(eps, math.inf), xp.zeros_like(eps, dtype=xp.int32)
    stage_tol = xp.full_like(eps, method.stage_tol)
    limit = zero + options.max_iter
    schedule = Schedule(first_eps, eps, stage_tol, zero, zero + PATIENCE, limit)
    return State(g, schedule, result, infinite, method.accelerator.begin(g), 0, zero, zero == 0)


def drive(method: Method[Problem], problem: Problem, state: State[T], options: Options) -> State[T]:
    """Take stages until each problem is within ``options.tol`` at its eps, or has to give up."""
    stage = functools.partial(_stage, method, options)
    return loop_at_least_once(stage, problem, state)


def _stage(method: Method[Problem], options: Options, problem: Problem, old: State[T]) -> State[T]:
    """Build one kernel, take steps on it, and decide the eps of the next."""
    lib, schedule = library(old.g), old.schedule
    xp = lib.xp
    # The last iteration is kept for the target eps, so that the error is that of the result.
    eps = xp.where(old.n_iter >= schedule.limit - 1, schedule.target, schedule.eps)
    final = eps <= schedule.target
    iteration = method.absorb(problem, old.g, eps)
    tol = xp.where(final, options.tol, schedule.stage_tol)
    farthest = (LONG_REBUILD_AT if method.long_steps else REBUILD_AT) * absorption_threshold(eps)
    stage = _Stage(iteration, eps, tol, schedule.limit - _counted(~final), farthest)

    plain = _plain(method, options, old.steps)
    first = _iterated(iteration, xp.zeros_like(old.g), plain)
    n_iter, running = old.n_iter + _counted(old.running, plain + 1), old.running
    if method.stale_error is not None:
        running = running & ((old.n_iter > 0) | (first.error <= method.stale_error))
    _show_progress(options, stage, first)
    goes_on = running & _goes_on(stage, first, n_iter)
    count = 1 if method.plain_count or method.long_steps else lib.steps_per_turn(old.g)
    turn = functools.partial(_turn, method, options, count)
    last = lib.loop(turn, stage, _Steps(first, old.memory, old.steps + 1, n_iter, goes_on))
    if method.wants_another is not None:
        # That step may raise the error again, so it is taken only with many iterations to spare.
        has_converged = (
            running & final & (last.point.error <= tol) & (2 * last.n_iter < stage.limit)
        )
        another = has_converged & method.wants_another(iteration, last.point)
        last = lib.when(
            xp.any(another), functools.partial(turn, stage), last._replace(running=another)
        )

    point, n_iter = last.point, last.n_iter
    finished = final & ((point.error <= options.tol) | (n_iter >= schedule.limit))
    running = running & ~finished & ~xp.isnan(point.error)
    if not lib.known_without_wait(~running):
        schedule = _rescheduled(method, schedule, stage, first, last, options)
        eps = schedule.eps
    end, error = point, point.error
    if method.long_steps:
        end = _ahead(method, stage, last, running, old.error)
        error = xp.where(running & (eps != stage.eps), xp.inf, error)  # It held for the old eps.
    g = iteration.next_potential(end, eps)
    result = cast(T, iteration.result(point))
    if old.running.ndim > 1:  # Some problems of a batch may have finished earlier.
        kept = old.g, old.schedule, old.result, old.error
        g, schedule, result, error = lib.select(old.running, (g, schedule, result, error), kept)
    return State(g, schedule, result, error, last.memory, last.steps, n_iter, running)


def _ahead(
    method: Method[Problem], stage: _Stage, last: _Steps, running: Array, earlier_error: Array
) -> AnyPoint:
    """The last point with z one step further, so that the next kernel's first pass measures a
    new point, and not the last one again.

    Nothing can reject that step. So it is taken only if eps is about to fall, or at a clearly
    smaller error than the stage before had at this eps. Such steps then cannot go in a circle.
    """
    lib, point = library(running), last.point
    goes = running & ((point.error <= stage.tol) | (point.error < STALLED * earlier_error))
    if lib.known(~goes):
        return point
    move, _ = method.accelerator.propose(stage.iteration, last.memory, point)
    return point._replace(z=point.z + lib.xp.where(goes, move, 0.0))


def climb(
    accelerator: Accelerator, iteration: Map, z: Array, eps: Array, tol: Array, options: Options
) -> AnyPoint:
    """Take steps from z on one kernel, until the error is ``tol`` or the kernel has no room."""
    lib, first = library(z), iteration.evaluate(z)
    n_iter = lib.xp.zeros_like(eps, dtype=lib.xp.int32)
    stage = _Stage(iteration, eps, tol, n_iter + options.max_iter, absorption_threshold(z))
    method: Method[None] = Method(lambda *_: iteration, accelerator)
    turn = functools.partial(_turn, method, options, lib.steps_per_turn(z))
    steps = _Steps(first, accelerator.begin(z), 1, n_iter, _goes_on(stage, first, n_iter))
    return lib.loop(turn, stage, steps).point


def _turn(
    method: Method[Problem], options: Options, count: int, stage: _Stage, old: _Steps
) -> _Steps:
    """One turn of the inner loop: ``count`` steps, between which nothing waits for the device."""
    lib, accelerator = library(stage.eps), method.accelerator

    def refresh(old: _Steps) -> _Steps:
        memory = accelerator.refresh(stage.iteration, old.memory, old.point)
        n_iter = old.n_iter + _counted(old.running & (old.n_iter < stage.limit - 1))
        return old._replace(memory=memory, n_iter=n_iter)

    if every := accelerator.refresh_every:
        first = FIRST_REFRESH if method.plain_count else every
        is_due = (old.steps + count - 1 - first) % every < count  # At a step of this turn.
        old = lib.when(is_due, refresh, old)
    new = lib.repeat(count, functools.partial(_step, method, options, stage), old)
    _show_progress(options, stage, new.point)
    return new


def _step(method: Method[Problem], options: Options, stage: _Stage, old: _Steps) -> _Steps:
    """Try the accelerator's step, and keep it if it gains."""
    lib, iteration, accelerator = library(stage.eps), stage.iteration, method.accelerator
    plain = _plain(method, options, old.steps)
    move, is_plain = accelerator.propose(iteration, old.memory, old.point)
    # The plain step is accepted without a test, so Anderson's mix, which may fail, is left out.
    new = _iterated(iteration, old.point.z + move, plain, unmixed=is_plain)
    accepted = is_plain | iteration.improves(old.point, new)
    memory = accelerator.learn(old.memory, old.point, new, accepted)
    point = lib.select(accepted & old.running, new, old.point)
    n_iter = old.n_iter + _counted(old.running, plain + 1)
    return _Steps(
        point, memory, old.steps + 1, n_iter, old.running & _goes_on(stage, point, n_iter)
    )


def _iterated(iteration: Map, z: Array, count: int, unmixed: Array | None = None) -> AnyPoint:
    """Take ``count`` plain iterations from z, and evaluate the map at Anderson's mix of them.

    The problems that are flagged as ``unmixed`` get the last iterate instead.
    """
    lib, limit = library(z), absorption_threshold(z)
    if count:
        zs, weight = cast(PlainMap, iteration).iterate(z, count)
        stride = math.ceil(count / MOST_PLAIN)  # Of a long run, every few iterates are mixed.
        zs = lib.clip(zs[..., count % stride :: stride, :], -limit, limit)
        steps = zs[..., 1:, :] - zs[..., :-1, :]
        changes = steps[..., 1:, :] - steps[..., :-1, :]
        mix = shortened(mixing(changes, steps[..., 1:, :], steps[..., -1, :], weight))
        z = zs[..., -1, :] - (mix if unmixed is None else lib.xp.where(unmixed, 0.0, mix))
    return iteration.evaluate(lib.clip(z, -limit, limit))


def mixing(residuals: Array, iterates: Array, residual: Array, weight: Array) -> Array:
    """Anderson's (1965) correction, which is to be subtracted from the plain step.

    The rows of ``residuals`` are earlier changes of the residual, and those of ``iterates`` are the
    changes of z + residual that went with them. Least squares finds the mix of ``residuals`` that
    is closest to this ``residual``, and the result is the same mix of ``iterates``.
    """
    lib, weighted = library(residual), residuals * weight[..., None, :]
    xp, gram = lib.xp, lib.matmul(weighted, residuals.mT)
    # The rows' lengths differ by many orders, so each is scaled to 1, or to 0 if it has none.
    squares = xp.linalg.diagonal(gram)[..., None]
    scale = xp.where(squares > smallest_factor(gram), squares, xp.inf) ** -0.5
    gram = gram * scale * scale.mT + ulp(gram) ** RIDGE * eye(gram.shape[-1], gram)
    shares = scale * lib.xp.linalg.solve(gram, scale * lib.matmul(weighted, residual[..., None]))
    return vecmat(shares[..., 0], iterates)


def shortened(step: Array) -> Array:
    """The step, scaled down so that no entry is above `LONGEST_STEP`."""
    lib = library(step)
    return step / lib.at_least(lib.largest(lib.xp.abs(step)) / LONGEST_STEP, 1.0)


def _plain(method: Method[Problem], options: Options, steps: int) -> int:
    """The number of plain iterations in the step that follows ``steps`` others.

    They gain less than accelerated ones, so they may use up only a third of max_iter. The longer
    runs of `Method.fused_count` may take a quarter besides.
    """
    count = method.plain_count
    if not count or 3 * (steps + 2) * (count + 1) > options.max_iter:
        return 0
    if 4 * (steps + 2) * (method.fused_count + 1) <= options.max_iter:
        count = max(count, method.fused_count)
    if steps == 0:  # A warm start may be the answer already, and an easy problem needs few.
        return 0 if method.stale_error is not None else max(count // 2, FEWEST_PLAIN)
    return count


def _goes_on(stage: _Stage, point: AnyPoint, n_iter: Array) -> Array:
    """Whether a problem needs another step, and can take it on this kernel."""
    lib = library(point.z)
    near = lib.largest(lib.xp.abs(point.z)) < stage.farthest
    return near & (point.error > stage.tol) & (n_iter < stage.limit)


def _rescheduled(
    method: Method[Problem], old: Schedule, stage: _Stage, first: AnyPoint, steps: _Steps,
    options: Options,
) -> Schedule:  # fmt: skip
    """Lower eps after a stage that reached its error, and raise it on a plateau.

    A plateau arises when some mass must cross a gap in the costs that is many eps wide. The
    potential moves by only a few eps a step, and the error stays the same until the gap is closed.
    At a larger eps that takes few steps. The stages on the way down again must keep that mass in
    its place, so from then on they end at an error that is smaller than it.
    """
    lib, eps, last, n_iter = library(stage.eps), stage.eps, steps.point, steps.n_iter
    xp, reached = lib.xp, last.error <= stage.tol
    lower = xp.where(reached, lib.at_least(eps / COOLING, old.target), eps)
    if not stage.iteration.raises_eps_on_plateau:
        return old._replace(eps=lower)
    share, count = (LONG_STALLED, PATIENCE) if method.long_steps else (STALLED, 1)
    stalls = xp.where(reached | (last.error < share * first.error), 0, old.stalls + count)
    raises_eps = (stalls >= old.patience) & (n_iter < old.limit)
    if lib.known_without_wait(~raises_eps):
        return old._replace(eps=lower, stalls=stalls)
    tighter = lib.clip(last.error / COOLING, lib.at_most(old.stage_tol, options.tol), old.stage_tol)
    # Patience doubles with each plateau, so that eps cannot rise and fall for ever.
    is_new_plateau = raises_eps & (stalls == old.patience)
    # Give up where a larger eps would round the potentials by more than the target eps.
    limit = xp.where(eps * ulp(eps) > old.target, n_iter + 1, options.max_iter)
    return Schedule(
        xp.where(raises_eps, eps * COOLING, lower),
        old.target,
        xp.where(is_new_plateau, tighter, old.stage_tol),
        xp.where(is_new_plateau, 2 * stalls, stalls),
        xp.where(is_new_plateau, 2 * old.patience, old.patience),
        xp.where(raises_eps, limit, old.limit),
    )


def _show_progress(options: Options, stage: _Stage, point: AnyPoint) -> None:
    if options.progress:
        update_bar(library(point.z).at_least(point.error, stage.tol), stage.eps, options.tol)


def _counted(flags: Array, times: int = 1) -> Array:
    """``times`` where a flag is set and 0 elsewhere, in the dtype of ``n_iter``."""
    xp = namespace(flags)
    return xp.astype(flags, xp.int32) if times == 1 else times * xp.astype(flags, xp.int32)
