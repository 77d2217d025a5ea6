"""Thin steps: the first try at a small problem, and all that most of them need.

On a small problem an operation costs what its call costs. One of the driver's steps takes a hundred
operations with its safeguards, and a plain step six. So a solve first tries `rounds` of plain steps
at the wanted eps, or from a little above it. What they leave unfinished, the driver takes over.
"""

import functools
from typing import NamedTuple

from .._arrays import Array, library, replace, ulp
from .._core.kernel import reach
from .._kernels import replaceable
from .doubt import is_ordinary
from .driver import COOLING, STAGE_ERROR, Point
from .iteration import Found, Sinkhorn, Task
from .problem import Entropic
from .rounds import FAR, ROUND, take_rounds
from .start import first_potential, warm_start
from .stopping import Stopping

# Thin steps take about twice the passes of accelerated ones. That pays up to this many tiles.
TILES = 4
# The rounds aim for this share of tol, since they only estimate the error.
AIM = 0.5
# A problem that needs more heat or more steps than this is the driver's.
HOTTEST, MOST_STEPS = COOLING**2, 300


class Tried(NamedTuple):
    found: Found
    error: Array  # Infinite unless ``found`` is at the wanted eps, and within its kernel's reach.
    n_iter: Array
    ordinary: Array  # Whether it has converged, and leaves no doubt and nothing to finish.


class _Stages(NamedTuple):
    found: Found
    error: Array
    n_iter: Array
    eps: Array  # Of the next stage.
    clock: int
    running: Array


def thin_steps_pay(problem: Entropic, stop: Stopping) -> bool:
    """A compiler fuses the operations of a step, so there they cost nothing."""
    lib, (n, m) = library(problem.a), problem.cost.shape
    if problem.partial:  # Its plain step sorts both sides, which is not thin.
        return False
    return not lib.traces and n * m <= TILES * lib.tile(problem.a) and stop.max_iter > 4 * ROUND


def budget(stop: Stopping) -> int:
    """The most thin steps. Half of max_iter is kept for the driver to finish their work."""
    return min(MOST_STEPS, stop.max_iter // 2)


@replaceable(lambda *_: 1, least=1)
def thin_solve(task: Task, init: Array | None, *, stop: Stopping) -> Tried:
    """Try thin steps from the potential ``init``, or from scratch."""
    problem, lib = task.problem, library(task.stakes)
    g = first_potential(problem) if init is None else warm_start(problem, init)
    iteration = Sinkhorn.absorb(task, g, problem.eps)
    if init is not None:
        point = iteration.evaluate(lib.xp.zeros_like(g))
        found, error = iteration.result(point), _trusted_error(iteration, point, stop)
        if lib.known(error <= stop.tol):
            n_iter = lib.xp.ones_like(error, dtype=lib.xp.int32)
            return Tried(found, error, n_iter, is_ordinary(problem, found, error, stop))
    stages = _stage(stop, problem, iteration, 0)
    stages = lib.loop(functools.partial(_next_stage, stop), task, stages)
    return Tried(*stages[:3], is_ordinary(problem, stages.found, stages.error, stop))


def _stage(stop: Stopping, problem: Entropic, iteration: Sinkhorn, clock: int) -> _Stages:
    """Take rounds on one kernel. Then heat if they were far off, and cool if they came close."""
    lib, eps = library(problem.eps), iteration.problem.eps
    xp, final = lib.xp, eps <= problem.eps
    goal = xp.where(final, AIM * stop.tol, xp.full_like(eps, STAGE_ERROR))
    rounds = take_rounds(
        iteration, iteration.columns.shares * iteration.stakes, goal, clock, budget(stop)
    )
    point, clock = iteration.evaluate(rounds.z), rounds.clock + 1
    found, error = iteration.result(point), _trusted_error(iteration, point, stop)
    n_iter = rounds.n_iter + 1
    if lib.known(final & (error <= stop.tol)):
        return _Stages(found, error, n_iter, eps, clock, ~final)
    far, close = point.error >= FAR, ~final & (point.error <= goal / AIM)
    heat = xp.where(far, eps * COOLING, xp.where(close, eps / COOLING, eps))
    running = (far | close | ~is_near(point.z)) & (heat <= HOTTEST * problem.eps)
    running = running & (point.error < xp.inf) & (clock + ROUND < budget(stop))
    return _Stages(found, xp.where(final, error, xp.inf), n_iter, heat, clock, running)


def _next_stage(stop: Stopping, task: Task, old: _Stages) -> _Stages:
    problem, scaling, lib = task.problem, old.found.scaling, library(old.eps)
    g = replace(problem, eps=old.eps).recentred(scaling.F, scaling.g)
    new = _stage(stop, problem, Sinkhorn.absorb(task, g, old.eps), old.clock)
    kept = lib.select(
        old.running, (new.found, new.error, new.n_iter + old.n_iter, new.eps), old[:4]
    )
    return _Stages(*kept, new.clock, new.running & old.running)


def is_near(z: Array) -> Array:
    """Whether the kernel that z started from still holds."""
    return library(z).largest(library(z).xp.abs(z)) < reach(z)


def _trusted_error(iteration: Sinkhorn, point: Point, stop: Stopping) -> Array:
    """Infinite if z has left the kernel's reach, or if F and G cancel too many digits."""
    lib, z = library(point.z), point.z
    xp = lib.xp
    cancelling = lib.dot(iteration.rows.shares, xp.abs(iteration.F)) * (ulp(z) / stop.tol)
    good = is_near(z) & (cancelling < iteration.problem.eps)
    return xp.where(good, point.error, xp.inf)
