"""Thin steps: plain iterations at the wanted eps, which are all that most small problems need.

On a small problem an operation costs what its call costs. An accelerated step with its safeguards
takes a hundred operations, and a plain one six. So a solve first tries rounds of plain steps, and
looks at the error only between them. Each round starts from the mix of the last two rounds' steps
whose residuals cancel best (Anderson, 1965). Once the error falls too slowly, the driver takes
over.
"""

import functools
from typing import NamedTuple

from .._arrays import Array, library, ulp
from .._core.kernel import reach, smallest_factor
from .._kernels import replaceable
from .acceleration import LONGEST_STEP
from .doubt import is_ordinary
from .iteration import Found, Sinkhorn, Task
from .problem import Entropic
from .start import first_potential, warm_start
from .stopping import Stopping

# Thin steps take about twice the passes of accelerated ones. That pays up to this many tiles.
TILES = 4
# Steps in a round. Fewer save passes, but each round adds thirty operations and a wait.
ROUND = 6
# Rounds go on while the error stays below a bound that starts at the largest possible error, falls
# by the factor RATE in each round, and is never more than LEEWAY times an error that was seen.
FIRST_BOUND, RATE, LEEWAY = 2.0, 0.7, 10.0
# The rounds aim for this share of tol, since they only estimate the error.
AIM = 0.5
# The mix's Gram matrix gets this power of the ulp added to its diagonal, as it is nearly singular.
RIDGE = 0.6


class Tried(NamedTuple):
    found: Found
    error: Array  # Infinite where the steps went further than their kernel is good for.
    n_iter: Array
    ordinary: Array  # Whether it has converged, and leaves no doubt and nothing to finish.


class _Fixed(NamedTuple):
    iteration: Sinkhorn
    weight: Array
    absent: Array  # 1 at the columns without weight, and 0 elsewhere.
    ridge: Array


class _Rounds(NamedTuple):
    older: Array  # (..., ROUND + 1, m): z before and after each step of a round.
    newer: Array
    z: Array  # The last, as it was when the problem stopped running.
    bound: Array
    clock: int  # Steps taken by the batch.
    n_iter: Array
    running: Array


def thin_steps_pay(problem: Entropic, stop: Stopping) -> bool:
    """A compiler fuses the operations of a step, so there they cost nothing."""
    lib, (n, m) = library(problem.a), problem.cost.shape
    return not lib.traces and n * m <= TILES * lib.tile(problem.a) and stop.max_iter > 4 * ROUND


@replaceable(lambda *_: 1, least=1)
def thin_solve(task: Task, init: Array | None, *, stop: Stopping) -> Tried:
    """Try thin steps from the potential ``init``, or from scratch."""
    problem = task.problem
    g = first_potential(problem) if init is None else warm_start(problem, init)
    iteration = Sinkhorn.absorb(task, g, problem.eps)
    if init is not None:
        tried = _measured(problem, iteration, library(g).xp.zeros_like(g), None, stop)
        if library(g).known(tried.error <= stop.tol):
            return tried
    return thin_steps(problem, iteration, stop)


def thin_steps(problem: Entropic, iteration: Sinkhorn, stop: Stopping) -> Tried:
    lib, demand = library(iteration.g), iteration.columns.shares
    xp, identity = lib.xp, lib.identity(2 * ROUND, demand)
    ridge = xp.broadcast_to(identity * ulp(demand) ** RIDGE, (*demand.shape[:-1], *identity.shape))
    fixed = _Fixed(
        iteration, demand * iteration.stakes, xp.astype(demand == 0, demand.dtype), ridge
    )
    logs, eps = _walk(fixed, xp.ones_like(demand)), problem.eps
    running, bound = _goes_on(fixed, logs, xp.full_like(eps, FIRST_BOUND / RATE), ROUND, stop)
    n_iter = xp.full_like(eps, ROUND, dtype=xp.int32)
    rounds = _Rounds(logs, logs, logs[..., -1, :], bound, ROUND, n_iter, running)
    rounds = lib.loop(functools.partial(_round, stop), fixed, rounds, costly=True)
    return _measured(problem, iteration, rounds.z, rounds.n_iter, stop)


def _round(stop: Stopping, fixed: _Fixed, old: _Rounds) -> _Rounds:
    xp, clock = library(old.z).xp, old.clock + ROUND
    logs = _walk(fixed, xp.exp(_mixed(fixed, old.older, old.newer)))
    goes_on, bound = _goes_on(fixed, logs, old.bound, clock, stop)
    z, n_iter = logs[..., -1, :], old.n_iter + ROUND
    if any(size != 1 for size in z.shape[:-1]):  # A problem of a batch may have stopped already.
        z, n_iter = library(z).select(old.running, (z, n_iter), (old.z, old.n_iter))
        goes_on = goes_on & old.running
    return _Rounds(old.newer, logs, z, bound, clock, n_iter, goes_on)


def _walk(fixed: _Fixed, y: Array) -> Array:
    """z before and after each plain step of a round from y = exp(z)."""
    xp, ys = library(y).xp, [y]
    for _ in range(ROUND):
        ys.append(fixed.iteration.step(ys[-1]))
    return xp.log(xp.stack(ys, axis=-2) + fixed.absent[..., None, :])


def _goes_on(
    fixed: _Fixed, logs: Array, bound: Array, clock: int, stop: Stopping
) -> tuple[Array, Array]:
    """Whether another round is due, and the new bound. Half of max_iter is left to the driver."""
    lib = library(logs)
    error = lib.dot(fixed.weight, lib.xp.abs(logs[..., -1, :] - logs[..., -2, :]))
    bound = bound * (RATE if 2 * (clock + ROUND) < stop.max_iter else 0.0)
    return (error > AIM * stop.tol) & (error < bound), lib.xp.minimum(bound, LEEWAY * error)


def _mixed(fixed: _Fixed, older: Array, newer: Array) -> Array:
    """Where the mix of the steps leads whose residual has the least weighted norm."""
    lib, last = library(newer), newer[..., -1, :]
    xp = lib.xp
    after = xp.concat([older[..., 1:, :], newer[..., 1:, :]], axis=-2)
    residuals = after - xp.concat([older[..., :-1, :], newer[..., :-1, :]], axis=-2)
    gram = lib.matmul(residuals * fixed.weight[..., None, :], residuals.mT)
    gram = gram + (gram + smallest_factor(gram)) * fixed.ridge
    shares = lib.solve(gram, xp.ones_like(gram[..., :1]))[..., 0]
    move = lib.vecmat(shares / lib.total(shares), after - last[..., None, :])
    return last + lib.clip(move, -LONGEST_STEP, LONGEST_STEP)


def _measured(
    problem: Entropic, iteration: Sinkhorn, z: Array, steps: Array | None, stop: Stopping
) -> Tried:
    lib, point = library(z), iteration.evaluate(z)
    xp, found = lib.xp, iteration.result(point)
    # Potentials that nearly cancel lose digits. The driver takes their common part out.
    cancelling = lib.dot(iteration.rows.shares, xp.abs(iteration.F)) * (ulp(z) / stop.tol)
    good = (lib.largest(xp.abs(z)) < reach(z)) & (cancelling < problem.eps)
    error = xp.where(good, point.error, xp.inf)
    n_iter = xp.ones_like(error, dtype=xp.int32) if steps is None else steps + 1
    return Tried(found, error, n_iter, is_ordinary(problem, found, error, stop))
