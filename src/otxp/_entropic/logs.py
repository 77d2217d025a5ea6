"""Plain iterations in the log domain, where each update of g or f builds a kernel of its own.

That is safe for any weights. Most of `soft_transform`'s operations serve derivatives for those and
for eps, so the updates of a dense cost that nothing tracks go without them.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias, cast

from .._arrays import Array, library, ulp
from .._core.kernel import log_of_positive, reach
from .._costs.dense import Dense, Matrix
from .problem import Entropic
from .scaling import let_off, soft_transform
from .tape import Pulled, Stage, Tape

# Roundings by which a potential is surely below the costs that it was made of.
SHADE = 4

Transform: TypeAlias = Callable[[Entropic, Array], Array]


def response(problem: Entropic, softmin: Array) -> Array:
    """The textbook's f, which sums over the weights where the soft minimum has their shares."""
    if problem.balanced:  # The masses would only move a constant between f and g.
        return softmin
    if problem.partial:
        return problem.source.damped(softmin, problem.eps)
    return problem.source.damped(softmin - problem.eps * problem.target.log_mass, problem.eps)


def update(transform: Transform, problem: Entropic, g: Array) -> Array:
    f = response(problem, transform(problem, g))
    if not problem.relaxed:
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


def last_iteration(problem: Entropic, f: Array, count: int, tape: Tape) -> tuple[Array, Array]:
    """Of ``count`` iterations from f, the f at which the last one starts, and its g."""
    lib, eps = library(f), problem.eps
    if lib.may_differentiate((problem, f)) or not isinstance(problem.cost, Dense):
        f = iterated(soft_transform, problem, f, count - 1)
        return f, update(soft_transform, problem.transposed, f)

    def transform(logs: Array, stranded: Array, side: Entropic, g: Array) -> Array:
        G = g + logs
        least = side.cost.minima(G)
        F = lib.xp.where(least == lib.xp.inf, stranded, least)
        log_s = log_of_positive(lib.total(cast(Matrix, side.cost.kernel(F, G, eps)).matrix)[..., 0])
        if tape is not None:
            tape.append(Halfway(F, G, log_s, of_g=side is not problem))
        return F - eps * log_s

    # With each side, the weights that its kernel absorbs, and its F where no pair is allowed.
    sides = [
        (side, eps * lib.xp.log(side.target.shares), let_off(side, side.a + lib.xp.inf))
        for side in (problem.transposed, problem)
    ]
    potentials = f, f
    for side, logs, stranded in (sides * count)[:-1]:
        latest = potentials[1]
        potentials = latest, update(functools.partial(transform, logs, stranded), side, latest)
    return potentials


class Halfway(Stage):
    """An update of f or g, whose soft minimum is F - eps log s."""

    static = ("of_g",)
    F: Array
    G: Array
    log_s: Array
    of_g: bool

    def backwards(self, problem: Entropic, after: Pulled, kernel: Matrix | None) -> Pulled:
        """A soft minimum moves by the average, over its row of the plan, of the moves of C - g."""
        side, xp = problem.transposed if self.of_g else problem, library(self.F).xp
        assert isinstance(side.cost, Dense)
        terms = side.cost.kernel(self.F, self.G, problem.eps).matrix
        cotangent = side.source.damped(after.g, problem.eps) if self.of_g else after.softmin
        terms *= (cotangent * xp.exp(-self.log_s))[..., None]
        moved = -xp.sum(terms, axis=-2)
        cost = after.plus(terms.mT if side.cost.flipped else terms)
        if self.of_g:
            return Pulled(cost, problem.source.damped(moved, problem.eps), xp.zeros_like(after.g))
        return Pulled(cost, after.softmin, after.g + moved)
