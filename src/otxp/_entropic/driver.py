"""Run a fixed-point map on potentials to a tolerance: anneal, accelerate, stop.

Each stage builds a kernel about a potential g, and cheap steps then move a small correction z. Each
problem of a batch has its own eps and its own count, and stands still once it is done.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar, cast

from .._arrays import Array, library, namespace, ulp
from .._core.kernel import reach
from .progress import update_bar
from .stopping import Stopping

# Each stage divides eps by this and ends at this error. Gentler or more exact stages add more
# passes than they save later.
COOLING = 4.0
STAGE_ERROR = 0.01
# The share of the kernel's reach at which it is rebuilt. The rest is room for the step across.
REBUILD_AT = 0.7
# A stage that crosses its kernel's reach and leaves this share of the error has stalled. So many in
# a row show a plateau: fewer are common, where light columns catch up.
STALLED, PATIENCE = 0.9, 2


Extra = TypeVar("Extra")
Memory = TypeVar("Memory")
Posed = TypeVar("Posed")


class Iterate(NamedTuple, Generic[Extra]):
    z: Array
    residual: Array  # The plain step from here is z + residual.
    weight: Array  # Positive: how much each entry of the residual matters.
    error: Array
    extra: Extra  # Whatever the map wants to see again.


# To the driver, what a map and an accelerator keep for themselves is opaque.
Point = Iterate[Any]


class Map(Protocol):
    """The iteration about one g and at one eps, as a record of arrays."""

    # Whether a potential that drifts has somewhere to arrive, which a larger eps brings closer.
    reheats: ClassVar[bool]

    def evaluate(self, z: Array) -> Point: ...

    def improves(self, old: Point, new: Point) -> Array:
        """Whether ``new`` makes enough of the progress that a plain step would."""

    def next_potential(self, point: Point, eps: Array) -> Array:
        """Where a stage at ``eps`` starts if this one ends at ``point``."""

    def result(self, point: Point) -> object:
        """The vectors to hand back if ``point`` is the last."""


Stepped = TypeVar("Stepped", bound=Map, contravariant=True)


class Accelerator(Protocol[Stepped, Memory]):
    refresh_every: int | None

    def begin(self, g: Array) -> Memory:
        """The first memory. It is kept from stage to stage."""

    def propose(self, iteration: Stepped, memory: Memory, point: Point) -> tuple[Array, Array]:
        """A step from ``point``, and whether it is the plain one, which needs no safeguard."""

    def learn(self, memory: Memory, old: Point, new: Point, accepted: Array) -> Memory: ...

    def refresh(self, iteration: Stepped, memory: Memory, point: Point) -> Memory:
        """Spend a pass over the cost on the memory."""


Steps = Accelerator[Any, Any]
Absorb = Callable[[Posed, Array, Array], Map]  # From a problem, g and eps.


class Schedule(NamedTuple):
    """How a run gets to the wanted eps, and when it gives up."""

    eps: Array  # Of the next stage.
    wanted: Array
    stage_error: Array  # Where a stage above the wanted eps ends.
    stalls: Array  # Stages in a row that have stalled.
    patience: Array  # The stalls that it takes to heat.
    limit: Array  # The most iterations. Heating lifts it to max_iter.
    trusted: Array  # A start with a larger error is abandoned at once.


class Run(NamedTuple, Generic[Extra]):
    g: Array  # Where the next stage starts.
    schedule: Schedule
    result: Extra
    error: Array
    memory: object
    clock: int  # Steps taken by the batch. A plain integer, so that reading it waits for nothing.
    n_iter: Array
    running: Array

    @property
    def heated(self) -> Array:
        return self.schedule.patience > PATIENCE


class _Stage(NamedTuple):
    iteration: Map
    eps: Array
    goal: Array
    budget: Array


class _Walk(NamedTuple):
    point: Point
    memory: object
    clock: int
    n_iter: Array
    running: Array


def begin(
    accelerator: Steps, g: Array, first_eps: Array, eps: Array, result: Extra, stop: Stopping
) -> Run[Extra]:
    """A run from ``g`` down to ``eps``. ``result`` shows the shapes of `Map.result`."""
    xp = namespace(g)
    infinite, none = xp.full_like(eps, math.inf), xp.zeros_like(eps, dtype=xp.int32)
    stage_error, limit = xp.full_like(eps, STAGE_ERROR), none + stop.max_iter
    schedule = Schedule(first_eps, eps, stage_error, none, none + PATIENCE, limit, infinite)
    return Run(g, schedule, result, infinite, accelerator.begin(g), 0, none, none == 0)


def drive(
    absorb: Absorb[Posed], accelerator: Steps, problem: Posed, run: Run[Extra], stop: Stopping
) -> Run[Extra]:
    stage = functools.partial(_stage, absorb, accelerator, stop)
    return library(run.g).loop(stage, problem, run)


def _stage(
    absorb: Absorb[Posed], accelerator: Steps, stop: Stopping, problem: Posed, run: Run[Extra]
) -> Run[Extra]:
    lib, schedule = library(run.g), run.schedule
    xp = lib.xp
    # The last pass is kept for the wanted eps, so that the error is that of the result.
    eps = xp.where(run.n_iter >= schedule.limit - 1, schedule.wanted, schedule.eps)
    final = eps <= schedule.wanted
    iteration = absorb(problem, run.g, eps)
    goal = xp.where(final, stop.tol, schedule.stage_error)
    stage = _Stage(iteration, eps, goal, schedule.limit - _counted(~final))

    first = iteration.evaluate(xp.zeros_like(run.g))
    n_iter, hopeful = run.n_iter + _counted(run.running), first.error <= schedule.trusted
    running = run.running & hopeful & _unfinished(stage, first, n_iter)
    _show_progress(stop, stage, first)
    walk = _Walk(first, run.memory, run.clock, n_iter, running)
    point, memory, clock, n_iter, _ = lib.loop(
        functools.partial(_turn, accelerator, stop, lib.steps_per_turn(run.g)), stage, walk
    )

    finished = final & ((point.error <= stop.tol) | (n_iter >= schedule.limit))
    schedule = _rescheduled(schedule, stage, first.error, point.error, n_iter, stop)
    g, result = iteration.next_potential(point, schedule.eps), cast(Extra, iteration.result(point))
    g, schedule, result, error = lib.select(
        run.running, (g, schedule, result, point.error), run[:4]
    )
    running = run.running & hopeful & ~finished & ~xp.isnan(error)
    return Run(g, schedule, result, error, memory, clock, n_iter, running)


def _rescheduled(
    old: Schedule, stage: _Stage, first: Array, last: Array, n_iter: Array, stop: Stopping
) -> Schedule:
    """Cool after a stage that reached its goal, and heat on a plateau.

    A plateau is mass that must cross a gap of many eps, towards which the potential creeps by a few
    eps a step. Heating makes the gap short. Cooling down again, stages must not lose sight of that
    mass, so from then on they end at an error below it.
    """
    lib, eps, reached = library(last), stage.eps, last <= stage.goal
    xp = lib.xp
    cooled = xp.where(reached, lib.at_least(eps / COOLING, old.wanted), eps)
    if not stage.iteration.reheats:
        return old._replace(eps=cooled)
    stalls = xp.where(reached | (last < STALLED * first), 0, old.stalls + 1)
    heats = (stalls >= old.patience) & (n_iter < old.limit)
    tighter = lib.clip(last / COOLING, lib.at_most(old.stage_error, stop.tol), old.stage_error)
    # Patience doubles each time that heating begins, so that no run heats and cools for ever.
    begins = heats & (stalls == old.patience)
    # Potentials of a yet larger size could not be brought back to within the wanted eps.
    limit = xp.where(eps * ulp(eps) > old.wanted, n_iter + 1, stop.max_iter)
    return Schedule(
        xp.where(heats, eps * COOLING, cooled),
        old.wanted,
        xp.where(begins, tighter, old.stage_error),
        xp.where(begins, 2 * stalls, stalls),
        xp.where(begins, 2 * old.patience, old.patience),
        xp.where(heats, limit, old.limit),
        old.trusted + math.inf,
    )


def _turn(accelerator: Steps, stop: Stopping, steps: int, stage: _Stage, walk: _Walk) -> _Walk:
    """A few steps, between which nothing waits for the device."""
    lib = library(stage.eps)

    def refresh(walk: _Walk) -> _Walk:
        memory = accelerator.refresh(stage.iteration, walk.memory, walk.point)
        n_iter = walk.n_iter + _counted(walk.running & (walk.n_iter < stage.budget - 1))
        return walk._replace(memory=memory, n_iter=n_iter)

    if every := accelerator.refresh_every:
        walk = lib.when(walk.clock % every >= every - steps, refresh, walk)
    walk = lib.repeat(steps, functools.partial(_step, accelerator, stage), walk)
    _show_progress(stop, stage, walk.point)
    return walk


def _step(accelerator: Steps, stage: _Stage, walk: _Walk) -> _Walk:
    lib, iteration, limit = library(stage.eps), stage.iteration, reach(stage.eps)
    old, memory, clock, n_iter, running = walk
    move, plain = accelerator.propose(iteration, memory, old)
    new = iteration.evaluate(lib.clip(old.z + move, -limit, limit))
    accepted = plain | (new.error <= stage.goal) | iteration.improves(old, new)
    point = lib.select(accepted & running, new, old)
    memory = accelerator.learn(memory, old, new, accepted)
    n_iter = n_iter + _counted(running)
    return _Walk(point, memory, clock + 1, n_iter, running & _unfinished(stage, point, n_iter))


def _show_progress(stop: Stopping, stage: _Stage, point: Point) -> None:
    if stop.progress:
        update_bar(library(point.z).at_least(point.error, stage.goal), stage.eps, stop.tol)


def _unfinished(stage: _Stage, point: Point, n_iter: Array) -> Array:
    lib = library(point.z)
    near = lib.largest(lib.xp.abs(point.z)) < REBUILD_AT * reach(point.z)
    return near & (point.error > stage.goal) & (n_iter < stage.budget)


def _counted(flags: Array) -> Array:
    xp = namespace(flags)
    return xp.astype(flags, xp.int32)
