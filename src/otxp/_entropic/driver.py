"""Run a fixed-point map on potentials to a tolerance: anneal, accelerate, stop.

The potential is ``g + eps * w``. A kernel is built on ``g`` now and then (the outer loop), and
cheap steps move the small correction ``w`` (the inner loop). Each problem of a batch has its own
eps and its own count, and stands still once it is done.
"""

from typing import Any, NamedTuple, Protocol

from .._arrays import Array, Record, library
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


class FixedPoint(Protocol):
    def absorb(self, g: Array, eps: Array) -> Any:
        """Build the frame, a kernel and what goes with it, for steps about ``g``."""

    def result(self, frame: Any, point: Iterate) -> Any:
        """The vectors to hand back if ``point`` is the last."""

    def evaluate(self, frame: Any, w: Array) -> Iterate: ...

    def improves(self, frame: Any, old: Iterate, new: Iterate) -> Array:
        """Whether ``new`` makes enough of the progress that a plain step would."""

    def jacobian(self, frame: Any, point: Iterate) -> tuple[Array, Array]:
        """The plain step's Jacobian J as the symmetric diag(d) J diag(1 / d), and d."""

    def jacobian_diagonal(self, frame: Any, point: Iterate) -> Array: ...


class Accelerator(Protocol):
    refresh_every: int | None

    def begin(self, g: Array) -> Any:
        """The first memory. It is kept from stage to stage."""

    def propose(self, frame: Any, memory: Any, point: Iterate) -> tuple[Array, Array]:
        """A step from ``point``, and whether it is the plain one, which needs no safeguard."""

    def learn(self, memory: Any, old: Iterate, new: Iterate, accepted: Array) -> Any: ...

    def refresh(self, frame: Any, memory: Any, point: Iterate) -> Any:
        """Spend a pass over the cost on the memory."""


class Stopping(NamedTuple):
    tol: float
    max_iter: int
    warn: bool = False
    progress: bool = False


class Run(Record):
    g: Array
    w: Array
    eps: Array
    result: Any
    memory: Any
    clock: Any  # Steps taken by the batch. A plain integer, so that reading it waits for nothing.
    error: Array
    n_iter: Array
    done: Array


class _Steps(NamedTuple):
    point: Iterate
    memory: Any
    clock: Any
    n_iter: Array
    running: Array


def drive(
    fixed_point: FixedPoint,
    accelerator: Accelerator,
    g: Array,
    result: Any,
    first_eps: Array,
    last_eps: Array,
    stop: Stopping,
) -> Run:
    """Iterate from ``g``. ``result`` only shows the shapes of what is handed back."""
    lib = library(g)
    xp = lib.xp
    limit = reach(g)

    def counted(flags: Array) -> Array:
        return xp.astype(flags, xp.int32)

    def stage(run: Run) -> Run:
        # The last pass is kept for the wanted eps, so that the error is that of the result.
        out_of_time = run.n_iter >= stop.max_iter - 1
        eps = xp.where(run.error <= STAGE_ERROR, lib.at_least(run.eps / COOLING, last_eps), run.eps)
        eps = xp.where(out_of_time, last_eps, eps)
        g = xp.where(run.done, run.g, run.g + run.eps * run.w)
        final = eps <= last_eps
        goal = xp.where(final, stop.tol, xp.full_like(eps, STAGE_ERROR))
        budget = stop.max_iter - counted(~final)
        frame = fixed_point.absorb(g, eps)

        def unfinished(point: Iterate, n_iter: Array) -> Array:
            drift = lib.largest(xp.abs(point.w))
            return (point.error > goal) & (n_iter < budget) & (drift < REBUILD_AT * limit)

        def refresh(steps: _Steps) -> _Steps:
            memory = accelerator.refresh(frame, steps.memory, steps.point)
            n_iter = steps.n_iter + counted(steps.running & (steps.n_iter < budget - 1))
            return steps._replace(memory=memory, n_iter=n_iter)

        def step(steps: _Steps) -> _Steps:
            if every := accelerator.refresh_every:
                steps = lib.when(steps.clock % every == every - 1, refresh, steps)
            old, memory, clock, n_iter, running = steps
            move, plain = accelerator.propose(frame, memory, old)
            new = fixed_point.evaluate(frame, lib.clip(old.w + move, -limit, limit))
            accepted = plain | (new.error <= goal) | fixed_point.improves(frame, old, new)
            point = lib.select(accepted & running, new, old)
            memory = lib.select(running, accelerator.learn(memory, old, new, accepted), memory)
            n_iter = n_iter + counted(running)
            if stop.progress:
                update_bar(xp.where(final, point.error, lib.at_least(point.error, goal)), eps, stop)
            return _Steps(point, memory, clock + 1, n_iter, running & unfinished(point, n_iter))

        point = fixed_point.evaluate(frame, xp.where(run.done, run.w, 0.0))
        n_iter = run.n_iter + counted(~run.done)
        steps = _Steps(point, run.memory, run.clock, n_iter, ~run.done & unfinished(point, n_iter))
        point, memory, clock, n_iter, _ = lib.loop(lambda steps: steps.running, step, steps)

        finished = final & ((point.error <= stop.tol) | (n_iter >= stop.max_iter))
        done = run.done | finished | xp.isnan(point.error)
        result = fixed_point.result(frame, point)
        return Run(g, point.w, eps, result, memory, clock, point.error, n_iter, done)

    error = xp.full_like(last_eps, xp.inf)
    memory, no = accelerator.begin(g), error < 0
    run = Run(g, xp.zeros_like(g), first_eps, result, memory, 0, error, counted(no), no)
    run = lib.loop(lambda run: ~run.done, stage, run, costly=True)
    if stop.progress:
        close_bar(run.error, run.eps, stop)
    return run
