"""Run a fixed-point map on potentials to a tolerance: anneal, accelerate, stop.

The potential is ``g + eps * w``. Each stage builds a kernel on ``g``, and cheap steps then move the
small correction ``w``. Each problem of a batch has its own eps and its own count, and stands still
once it is done.
"""

import functools
from typing import Any, NamedTuple, Protocol

from .._arrays import Array, library, namespace
from .._costs.base import reach
from .progress import close_bar, update_bar

# Each stage divides eps by this and ends at this error. Gentler or more exact stages add more
# passes than they save later.
COOLING = 4.0
STAGE_ERROR = 0.01
# The share of the kernel's reach at which it is rebuilt. The rest is room for the step across.
REBUILD_AT = 0.7


class Iterate(NamedTuple):
    w: Array
    residual: Array  # The plain step from here is w + residual.
    weight: Array  # Positive: how much each entry of the residual matters.
    error: Array
    extra: Any  # Whatever the map wants to see again.


class Map(Protocol):
    """The iteration about one g and at one eps, as a record of arrays."""

    def evaluate(self, w: Array) -> Iterate: ...

    def improves(self, old: Iterate, new: Iterate) -> Array:
        """Whether ``new`` makes enough of the progress that a plain step would."""

    def result(self, point: Iterate) -> Any:
        """The vectors to hand back if ``point`` is the last."""


class Absorb(Protocol):
    def __call__(self, problem: Any, g: Array, eps: Array) -> Map: ...


class Accelerator(Protocol):
    refresh_every: int | None

    def begin(self, g: Array) -> Any:
        """The first memory. It is kept from stage to stage."""

    def propose(self, iteration: Any, memory: Any, point: Iterate) -> tuple[Array, Array]:
        """A step from ``point``, and whether it is the plain one, which needs no safeguard."""

    def learn(self, memory: Any, old: Iterate, new: Iterate, accepted: Array) -> Any: ...

    def refresh(self, iteration: Any, memory: Any, point: Iterate) -> Any:
        """Spend a pass over the cost on the memory."""


class Stopping(NamedTuple):
    tol: float
    max_iter: int
    warn: bool = False
    progress: bool = False


class Run(NamedTuple):
    g: Array
    w: Array
    eps: Array
    result: Any
    error: Array
    memory: Any
    clock: Any  # Steps taken by the batch. A plain integer, so that reading it waits for nothing.
    n_iter: Array
    running: Array


class _Stage(NamedTuple):
    iteration: Map
    eps: Array
    goal: Array
    budget: Array


class _Steps(NamedTuple):
    point: Iterate
    memory: Any
    clock: Any
    n_iter: Array
    running: Array


def drive(
    absorb: Absorb,
    accelerator: Accelerator,
    problem: Any,
    g: Array,
    first_eps: Array,
    result: Any,
    stop: Stopping,
) -> Run:
    """Iterate from ``g``, down to ``problem.eps``. ``result`` shows the shapes of `Map.result`.

    If part of g scales with eps, the problem says how in ``cooled(g, old_eps, new_eps)``.
    """
    xp = namespace(g)
    error = xp.full_like(first_eps, xp.inf)
    memory, n_iter = accelerator.begin(g), _counted(error < 0)
    run = Run(g, xp.zeros_like(g), first_eps, result, error, memory, 0, n_iter, error > 0)
    return resume(absorb, accelerator, problem, run, stop)


def resume(absorb: Absorb, accelerator: Accelerator, problem: Any, run: Run, stop: Stopping) -> Run:
    stage = functools.partial(_stage, absorb, accelerator, stop)
    run = library(run.g).loop(stage, problem, run, costly=True)
    if stop.progress:
        close_bar(run.error, run.eps, stop.tol)
    return run


def _stage(absorb: Absorb, accelerator: Accelerator, stop: Stopping, problem: Any, run: Run) -> Run:
    lib = library(run.g)
    xp = lib.xp
    eps = xp.where(run.error <= STAGE_ERROR, lib.at_least(run.eps / COOLING, problem.eps), run.eps)
    # The last pass is kept for the wanted eps, so that the error is that of the result.
    eps = xp.where(run.n_iter >= stop.max_iter - 1, problem.eps, eps)
    final = eps <= problem.eps
    goal = xp.where(final, stop.tol, xp.full_like(eps, STAGE_ERROR))
    g = xp.where(run.running, run.g + run.eps * run.w, run.g)
    if hasattr(problem, "cooled"):
        g = problem.cooled(g, run.eps, eps)
    stage = _Stage(absorb(problem, g, eps), eps, goal, stop.max_iter - _counted(~final))

    point = stage.iteration.evaluate(xp.where(run.running, 0.0, run.w))
    n_iter = run.n_iter + _counted(run.running)
    running = run.running & _unfinished(stage, point, n_iter)
    _show_progress(stop, stage, point)
    steps = _Steps(point, run.memory, run.clock, n_iter, running)
    point, memory, clock, n_iter, _ = lib.loop(
        functools.partial(_step, accelerator, stop), stage, steps
    )

    finished = final & ((point.error <= stop.tol) | (n_iter >= stop.max_iter))
    running = run.running & ~finished & ~xp.isnan(point.error)
    result = stage.iteration.result(point)
    return Run(g, point.w, eps, result, point.error, memory, clock, n_iter, running)


def _step(accelerator: Accelerator, stop: Stopping, stage: _Stage, steps: _Steps) -> _Steps:
    lib, iteration, limit = library(stage.eps), stage.iteration, reach(stage.eps)

    def refresh(steps: _Steps) -> _Steps:
        memory = accelerator.refresh(iteration, steps.memory, steps.point)
        n_iter = steps.n_iter + _counted(steps.running & (steps.n_iter < stage.budget - 1))
        return steps._replace(memory=memory, n_iter=n_iter)

    if every := accelerator.refresh_every:
        steps = lib.when(steps.clock % every == every - 1, refresh, steps)
    old, memory, clock, n_iter, running = steps
    move, plain = accelerator.propose(iteration, memory, old)
    new = iteration.evaluate(lib.clip(old.w + move, -limit, limit))
    accepted = plain | (new.error <= stage.goal) | iteration.improves(old, new)
    point = lib.select(accepted & running, new, old)
    memory = accelerator.learn(memory, old, new, accepted)
    n_iter = n_iter + _counted(running)
    _show_progress(stop, stage, point)
    return _Steps(point, memory, clock + 1, n_iter, running & _unfinished(stage, point, n_iter))


def _show_progress(stop: Stopping, stage: _Stage, point: Iterate) -> None:
    if stop.progress:
        update_bar(library(point.w).at_least(point.error, stage.goal), stage.eps, stop.tol)


def _unfinished(stage: _Stage, point: Iterate, n_iter: Array) -> Array:
    lib = library(point.w)
    near = lib.largest(lib.xp.abs(point.w)) < REBUILD_AT * reach(point.w)
    return near & (point.error > stage.goal) & (n_iter < stage.budget)


def _counted(flags: Array) -> Array:
    xp = namespace(flags)
    return xp.astype(flags, xp.int32)
