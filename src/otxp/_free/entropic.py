"""Steps with entropic plans, on the arrays' own device.

The plain step is one of gradient descent on the objective, which is nearly flat along moves that
are shorter than the blur. So L-BFGS proposes the steps, and one that raises the objective is
taken back.
"""

import functools
from typing import NamedTuple

import numpy as np

from .._arrays import Array, library, ulp
from .._core.coupling import ROWS
from .._core.problem import Problem
from .._costs.cloud import between, is_better_streamed
from .._input.entropic import MAX_ITER
from .._kernels import opaque
from .._sinkhorn.acceleration import (
    LBFGS,
    SHORTEST,
    History,
    quasi_newton_step,
    remember,
)
from .._sinkhorn.coupling import Converged
from .._sinkhorn.options import Options
from .._sinkhorn.problem import Entropic
from .._sinkhorn.solve import solve
from .problem import Stack, length

# Points that start at one place are drawn apart by about this share of the radius.
NUDGE = 0.01
# The objective is known to about this many roundings of the costs.
ROUNDINGS = 16
# A plan's error moves the points by a few times as much, so plans are solved to this share of tol,
# unless that is less than so many roundings.
SHARPER, FINEST = 0.1, 200


class _Visit(NamedTuple):
    """What the plans from some points tell."""

    x: Array
    move: Array  # The plain step.
    value: Array
    g: Array  # (..., k, n)
    misplaced: Array  # The largest error of a plan that has weight.


class _Descent(NamedTuple):
    best: _Visit
    memory: History
    steps: Array
    running: Array


def settle_softly(stack: Stack, x: Array, eps: Array, *, options: Options) -> tuple[Array, ...]:
    """The points at rest, their last move over the radius, and the error of their plans."""
    lib = library(x)
    first = _visit(stack, _apart(x, stack.radius), eps, None, options)
    steps = lib.xp.ones_like(eps, dtype=lib.xp.int32)
    memory = LBFGS().begin(_flat(x))
    state = _Descent(first, memory, steps, _is_restless(stack, first, steps, options))
    best = lib.loop(functools.partial(_descend, options), (stack, eps), state).best
    return best.x + best.move, length(best.move) / stack.radius, best.misplaced


def step_softly(
    stack: Stack, x: Array, eps: Array, *, options: Options, steps: int
) -> tuple[Array, Array]:
    """The points after so many plain steps, with their derivative, and the plans' worst error."""
    lib = library(x)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, g, misplaced = state
        visit = _visit(stack, x, eps, g, options)
        return x + visit.move, visit.g, lib.xp.maximum(misplaced, visit.misplaced)

    start = _apart(x, lib.constant(stack).radius), *map(lib.xp.zeros_like, (stack.a, eps))
    x, _, misplaced = lib.repeat(steps, step, start)
    return x, misplaced


def _apart(x: Array, radius: Array) -> Array:
    """Equal points have equal rows in every entropic plan, so no step would ever part them."""
    lib, (size, d) = library(x), x.shape[-2:]
    xp, noise = lib.xp, np.random.default_rng(0).standard_normal((size + 1, d)) / d**0.5
    nudges = lib.from_numpy(noise, x, x.dtype)
    keys = lib.dot(x, nudges[-1, :])[..., 0]
    order = xp.argsort(keys, axis=-1)
    ranked = xp.take_along_axis(x, order[..., None], axis=-2)
    repeats = xp.all(ranked == xp.roll(ranked, 1, axis=-2), axis=-1)
    repeats = xp.take_along_axis(repeats, xp.argsort(order, axis=-1), axis=-1)
    return xp.where(repeats[..., None], x + NUDGE * radius[..., None] * nudges[:-1, :], x)


def _visit(stack: Stack, x: Array, eps: Array, g: Array | None, options: Options) -> _Visit:
    lib, (y, b, weights) = library(x), stack
    xp, size, each = lib.xp, x.shape[-2], weights.shape
    sources = xp.broadcast_to(x[..., None, :, :], (*each, *x.shape[-2:]))
    stream = is_better_streamed(sources, y, "sqeuclidean")
    cost = between(sources, y, b, metric="sqeuclidean", stream=stream)
    plain = Problem.between(cost, lib.full((*each, size), 1 / size, x), b)
    problem = Entropic.of(plain, xp.broadcast_to(eps[..., None], (*each, 1)))
    tol = max(SHARPER * options.tol, min(options.tol, FINEST * ulp(x)))
    inner = Options(tol, MAX_ITER, options.warn)
    scaling, errors, *_ = opaque(solve, problem, g, options=inner)
    reached = stack.mean(Converged(problem, scaling, inner).averages(y, side=ROWS))
    value = lib.dot(weights, problem.dual_value(scaling.softmin, scaling.g)[..., 0])
    misplaced = lib.largest(xp.where(weights == 0, 0.0, errors[..., 0]))
    return _Visit(x, reached - x, value, scaling.g, misplaced)


def _descend(options: Options, given: tuple[Stack, Array], state: _Descent) -> _Descent:
    (stack, eps), (old, memory, steps, running) = given, state
    lib, radius = library(eps), stack.radius
    xp, plain = lib.xp, _flat(old.move) / radius
    step = quasi_newton_step(memory, xp.ones_like(plain), plain)
    new = _visit(stack, old.x + xp.reshape(step * radius, old.x.shape), eps, old.g, options)
    noise = ROUNDINGS * ulp(eps) * (radius**2 + xp.abs(old.value))
    accepted = (new.value <= old.value + noise) | (memory.length < SHORTEST)
    memory = remember(memory, step, plain - _flat(new.move) / radius, accepted)
    best = lib.select(accepted & running, new, old)
    return _Descent(
        best, memory, steps + 1, running & _is_restless(stack, best, steps + 1, options)
    )


def _is_restless(stack: Stack, visit: _Visit, steps: Array, options: Options) -> Array:
    """Plans that miss tol would not tell when the points rest, and each takes long to give up."""
    moving = length(visit.move) > options.tol * stack.radius
    return moving & (visit.misplaced <= options.tol) & (steps < options.max_iter)


def _flat(x: Array) -> Array:
    return library(x).xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
