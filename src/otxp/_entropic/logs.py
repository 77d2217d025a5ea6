"""Plain iterations in the log domain, where each update of g or f builds a kernel of its own.

That is safe for any weights. Most of `soft_transform`'s operations serve derivatives for those and
for eps, so values and gradients for a dense cost go without them.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

from .._arrays import Array, Shortcut, library, ulp
from .._core.kernel import reach
from .._costs.dense import Dense
from .._kernels import opaque
from .problem import Entropic
from .scaling import let_off, log_of_positive, soft_transform

# Roundings by which a potential is surely below the costs that it was made of.
SHADE = 4

Transform: TypeAlias = Callable[[Entropic, Array], Array]
Trail: TypeAlias = tuple[tuple[Array, Array, Array], ...]  # F, G and log s of each update.


def response(problem: Entropic, softmin: Array) -> Array:
    """The textbook's f, which sums over the weights where the soft minimum has their shares."""
    if problem.balanced:  # The masses would only move a constant between f and g.
        return softmin
    return problem.source.damped(softmin - problem.eps * problem.target.log_mass, problem.eps)


def update(transform: Transform, problem: Entropic, g: Array) -> Array:
    f = response(problem, transform(problem, g))
    if problem.balanced:
        return f
    # A point far beyond rho has no mass. If eps / rho rounds away, its f must still say so.
    lib = library(f)
    fixed, side, eps = lib.constant((f, problem.source, problem.eps))
    hidden = (side.slack * fixed > reach(f)) & (side.slack * eps < SHADE * ulp(f))
    return f - lib.xp.where(hidden, SHADE * ulp(f) * fixed, 0.0)


def iterated(transform: Transform, problem: Entropic, f: Array, count: int) -> Array:
    transposed = problem.transposed
    return library(f).repeat(
        count, lambda f: update(transform, problem, update(transform, transposed, f)), f
    )


def in_log_domain(problem: Entropic, f: Array, count: int) -> Array:
    """f after ``count`` iterations."""
    lib = library(f)
    if lib.traces or not count or not isinstance(problem.cost, Dense):
        return iterated(soft_transform, problem, f, count)
    plain = functools.partial(_plain, count=count, keep=lib.is_tracked((problem, f)))

    def forwards(inputs: tuple[Entropic, Array]) -> tuple[Array, Trail]:
        if lib.is_tracked(inputs):
            return iterated(soft_transform, *inputs, count), ()
        return opaque(plain, *inputs)

    return lib.recomputed(forwards, (problem, f), _shortcut)[0]


def _plain(problem: Entropic, f: Array, *, count: int, keep: bool) -> tuple[Array, Trail]:
    lib, eps, trail = library(f), problem.eps, []
    # What each side adds to the other's potential, and its F where it has no allowed pair.
    sides = [
        (side, eps * lib.xp.log(side.target.shares), let_off(side, side.a + lib.xp.inf))
        for side in (problem.transposed, problem)
    ]

    def transform(logs: Array, stranded: Array, side: Entropic, g: Array) -> Array:
        G = g + logs
        F = side.cost.minima(G)
        F = lib.xp.where(lib.xp.inf == F, stranded, F)
        log_s = log_of_positive(lib.total(side.cost.kernel(F, G, eps).matrix)[..., 0])
        trail.extend([(F, G, log_s)] * keep)
        return F - eps * log_s

    for side, *constants in sides * count:
        f = update(functools.partial(transform, *constants), side, f)
    return f, tuple(trail)


def _shortcut(inputs: tuple[Entropic, Array], trail: Trail) -> Shortcut:
    """A soft minimum moves by the average, over its row of the plan, of the moves of C - g."""
    problem, f = inputs
    cost, xp = problem.cost, library(f).xp
    assert isinstance(cost, Dense)
    sides = (cost, problem.source), (cost.transposed, problem.target)

    def backwards(cotangent: Array) -> tuple[Array, Array]:
        gradient = xp.zeros_like(cost.stored)
        for k, (F, G, log_s) in enumerate(reversed(trail)):
            own, side = sides[k % 2]
            terms = opaque(Dense.kernel, own, F, G, problem.eps).matrix
            terms *= (side.damped(cotangent, problem.eps) * xp.exp(-log_s))[..., None]
            gradient += terms.mT if own.flipped else terms
            cotangent = -xp.sum(terms, axis=-2)
        return gradient, cotangent

    return Shortcut((cost.stored, f), backwards)
