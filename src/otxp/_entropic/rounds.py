"""Rounds of plain steps on one kernel, each of which starts from a mix of the steps before it.

The mix is that of the last two rounds' steps whose residuals cancel best (Anderson, 1965). The
error is looked at only between rounds, and they end as soon as it falls too slowly.
"""

import functools
from typing import NamedTuple, Protocol

from .._arrays import Array, library, ulp
from .._core.kernel import smallest_factor
from .acceleration import LONGEST_STEP

# Steps in a round. Fewer save passes, but each round adds thirty operations and a wait.
ROUND = 6
# Rounds go on while the error stays below a bound, which is FIRST_BOUND after the first and FAR
# after the second. Then it falls by the factor RATE, and is never above LEEWAY times an error that
# was seen.
FIRST_BOUND, FAR, RATE, LEEWAY = 1.0, 0.4, 0.8, 5.0
# The mix's Gram matrix gets this power of the ulp added to its diagonal, as it is nearly singular.
RIDGE = 0.6


class Stepping(Protocol):
    def step(self, y: Array) -> Array:
        """One plain iteration on y = exp(z)."""

    def without_drift(self, zs: Array) -> Array:
        """Several z (..., k, m) without the part that steps move and no result feels."""


class _Given(NamedTuple):
    iteration: Stepping
    weight: Array
    absent: Array  # 1 where there is no weight, and 0 elsewhere.
    ridge: Array
    goal: Array


class Rounds(NamedTuple):
    older: Array  # (..., ROUND + 1, m): z before and after each step of a round.
    newer: Array
    z: Array  # The last, as it was when the problem stopped running.
    bound: Array
    n_iter: Array
    clock: int  # Steps taken by the batch. A plain integer, so that reading it waits for nothing.
    running: Array


def take_rounds(iteration: Stepping, weight: Array, goal: Array, clock: int, budget: int) -> Rounds:
    """Step from z = 0 until the error is about ``goal``, or the clock would pass ``budget``.

    ``weight`` is what a move of each entry of z adds to the error.
    """
    lib = library(goal)
    xp, ridge = lib.xp, lib.identity(2 * ROUND, weight) * ulp(weight) ** RIDGE
    ridge = xp.broadcast_to(ridge, (*weight.shape[:-1], *ridge.shape))
    given = _Given(iteration, weight, xp.astype(weight == 0, weight.dtype), ridge, goal)
    logs, n_iter = _walk(given, xp.ones_like(weight)), xp.full_like(goal, ROUND, dtype=xp.int32)
    error = _error(given, logs)
    running = (error > goal) & (error < (FIRST_BOUND if clock + 2 * ROUND <= budget else 0.0))
    bound = lib.at_most(RATE * LEEWAY * error, FAR)
    rounds = Rounds(logs, logs, logs[..., -1, :], bound, n_iter, clock + ROUND, running)
    return lib.loop(functools.partial(_round, budget), given, rounds)


def _round(budget: int, given: _Given, old: Rounds) -> Rounds:
    lib, clock = library(old.z), old.clock + ROUND
    logs = _walk(given, lib.xp.exp(_mixed(given, old.older, old.newer)))
    error = _error(given, logs)
    running = (error > given.goal) & (error < (old.bound if clock + ROUND <= budget else 0.0))
    bound = RATE * lib.xp.minimum(old.bound, LEEWAY * error)
    z, n_iter = logs[..., -1, :], old.n_iter + ROUND
    if z.ndim > 1:  # A problem of a batch may have stopped already.
        z, n_iter = lib.select(old.running, (z, n_iter), (old.z, old.n_iter))
        running = running & old.running
    return Rounds(old.newer, logs, z, bound, n_iter, clock, running)


def _walk(given: _Given, y: Array) -> Array:
    """z before and after each plain step of a round from y = exp(z)."""
    xp, ys = library(y).xp, [y]
    for _ in range(ROUND):
        ys.append(given.iteration.step(ys[-1]))
    return given.iteration.without_drift(xp.log(xp.stack(ys, axis=-2) + given.absent[..., None, :]))


def _error(given: _Given, logs: Array) -> Array:
    """To first order, the error is the size of the last step."""
    return library(logs).dot(
        given.weight, library(logs).xp.abs(logs[..., -1, :] - logs[..., -2, :])
    )


def _mixed(given: _Given, older: Array, newer: Array) -> Array:
    """Where the mix of the steps leads whose residual has the least weighted norm."""
    lib, last = library(newer), newer[..., -1, :]
    xp = lib.xp
    after = xp.concat([older[..., 1:, :], newer[..., 1:, :]], axis=-2)
    residuals = after - xp.concat([older[..., :-1, :], newer[..., :-1, :]], axis=-2)
    gram = lib.matmul(residuals * given.weight[..., None, :], residuals.mT)
    gram = gram + (gram + smallest_factor(gram)) * given.ridge
    shares = lib.solve(gram, xp.ones_like(gram[..., :1]))[..., 0]
    move = lib.vecmat(shares / lib.total(shares), after - last[..., None, :])
    return last + lib.clip(move, -LONGEST_STEP, LONGEST_STEP)
