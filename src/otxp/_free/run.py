"""From checked clouds to the points of their barycenter. A failure is reported here."""

import functools
from typing import NamedTuple

from .._arrays import Array, library
from .._errors import without_derivative
from .._kernels import opaque
from .._sinkhorn.options import Options
from .entropic import settle_softly, step_softly
from .exact import settle_exactly
from .problem import Stack, warn_if_restless


class Free(NamedTuple):
    stack: Stack
    init: Array | None  # (..., size, d)
    size: int
    eps: Array | None  # None for exact plans.
    rounding: float  # The share of the mass that is put down to rounding.


def run_free(problem: Free, options: Options, iters: int | None) -> Array:
    lib, eps = library(problem.stack.y), problem.eps
    stack, mean, x = lib.compiled(_start, problem.stack, problem.init, size=problem.size)
    zero = lib.full((*x.shape[:-2], 1), 0.0, x)
    if eps is None:
        tol, steps = (options.tol, options.max_iter) if iters is None else (0.0, iters)
        x, move = settle_exactly(stack, x, tol=tol, steps=steps, rounding=problem.rounding)
        errors = move if iters is None else 0 * move, zero
    elif iters is None:
        x, move, misplaced = opaque(settle_softly, stack, x, eps, options=options)
        advice = "Pass iters= to differentiate through plain steps, or eps=0, or stop the gradient."
        x = without_derivative("a converged entropic free barycenter", x, (stack, eps), advice)
        errors = move, misplaced
    else:
        x, misplaced = lib.compiled(step_softly, stack, x, eps, options=options, steps=iters)
        errors = zero, misplaced
    if options.warn:
        lib.report(functools.partial(warn_if_restless, options), *errors)
    return x + mean


def _start(stack: Stack, init: Array | None, *, size: int) -> tuple[Stack, Array, Array]:
    """The centred clouds, their mean, and the first points, which are centred and constant."""
    lib, (stack, mean) = library(stack.y), stack.centred()
    x = lib.constant(stack).sample(size) if init is None else lib.constant(init)
    return stack, mean, x - lib.xp.mean(x, axis=-2, keepdims=True)
