"""A fixed number of plain iterations, through which derivatives flow.

Where it is safe, several iterations are `products` with one kernel. Otherwise each update of g or f
builds a kernel of its own, which is the log domain. A derivative keeps the potentials between
kernels, and builds each kernel again.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import Array, library, ulp
from .._core.kernel import Kernel, reach
from .._costs.dense import Dense
from .finish import exact_transform, is_hot
from .problem import Entropic
from .products import products, safe_count
from .scaling import Scaling, scaling_of, soft_transform

# Roundings of eps within which a potential that was read from a kernel's sums is only noise.
NOISE = 32
# Roundings by which a potential is surely below the costs that it was made of.
SHADE = 4

Sides = tuple[bool, bool]


class Steps(NamedTuple):
    count: int  # type: ignore[assignment]
    per_kernel: int = 0  # Iterations; or 0 for the log domain.
    padded: bool = False  # Whether some weights are zero.


class Iterated(NamedTuple):
    scaling: Scaling  # It holds the soft minimum of its g, which makes the last update of f.
    columns: Array  # The column sums of its plan of mass 1, as constants.
    before: Array  # The f from which `sharpened` starts, as a constant.
    kernel: Kernel | None  # That of the scaling, as a constant, if it is worth keeping.


def steps_for(problem: Entropic, iters: int, even: Sides) -> Steps:
    """Weights that are not known to be ``even`` are looked at, if that is allowed."""
    if not (problem.balanced and problem.cost.has_blocks):
        return Steps(iters)
    lib, spread, padded = library(problem.a), 1.0, False
    for side, is_even in zip((problem.source, problem.target), even, strict=True):
        if is_even:
            spread *= side.shares.shape[-1]
        elif (least := lib.peek(lib.compiled(_least_shares, side.shares))) is None:
            return Steps(iters)
        else:
            spread /= float(np.min(least[..., 1], initial=1.0))
            padded = padded or not np.all(least[..., 0] > 0)
    return Steps(iters, min(iters, safe_count(spread, problem.a)), padded)


def _least_shares(shares: Array) -> Array:
    """The least, and the least that is not 0."""
    lib = library(shares)
    positive = lib.xp.where(shares > 0, shares, 1.0)
    return lib.xp.concat([lib.least(shares), lib.least(positive)], axis=-1)


def textbook(problem: Entropic, f: Array, *, steps: Steps) -> Iterated:
    """``steps.count`` iterations from f."""
    lib, first, (count, per_kernel, padded) = library(f), f, steps

    def on_one_kernel(count: int, f: Array) -> Array:
        found = products(problem, f, count, padded=padded, keep=False)
        return found.F - problem.eps * found.log_s

    # Products give the rows their potential at a weight of zero too, but not the columns.
    last = (count - 1) % per_kernel + 1 if per_kernel and not padded else 1
    if per_kernel:
        kernels, rest = divmod(count - last, per_kernel)
        f = lib.repeat(kernels, functools.partial(on_one_kernel, per_kernel), f)
        f = on_one_kernel(rest, f) if rest else f
    else:
        f = _iterated(soft_transform, problem, f, count - 1)
    if per_kernel and not padded:
        return _ending_in_products(problem, f, last)
    scaling, kernel = scaling_of(problem, _update(soft_transform, problem.transposed, f))
    fixed, unit, kernel = lib.constant((scaling, problem.without_cost, kernel))
    before = lib.constant(f if problem.balanced else first)
    return Iterated(
        scaling, fixed.column_sums(unit, kernel), before, kernel if _keeps(problem) else None
    )


def _ending_in_products(problem: Entropic, f: Array, count: int) -> Iterated:
    lib, keep = library(f), _keeps(problem)
    F, G, w, log_s, trail = products(problem, f, count, padded=False, keep=keep)
    xp, (eps, b, f, *logs) = lib.xp, lib.constant((problem.eps, problem.target.shares, f, w, log_s))
    scaling = Scaling(G + eps * logs[0], F - eps * logs[1], F, G, xp.ones_like(G), w, log_s)
    columns = b * (trail.v[..., -2, :] / trail.v[..., -1, :])
    before = F - eps * xp.log(trail.s[..., -2, :]) if count > 1 else f
    return Iterated(scaling, columns, before, trail.kernel)


def _keeps(problem: Entropic) -> bool:
    """The last kernel spares a tape from building it twice more. A compiler sees that itself."""
    return isinstance(problem.cost, Dense) and library(problem.a).is_tracked(problem.cost)


def levelled(problem: Entropic, f: Array) -> Array:
    """A first f without a constant that would change nothing, and cost digits at every step."""
    lib = library(f)
    if not problem.balanced:
        return f
    top = lib.largest(lib.xp.where(problem.a > 0, lib.constant(f), -lib.xp.inf))
    return lib.xp.where(problem.a > 0, f - top, 0.0)


def response(problem: Entropic, softmin: Array) -> Array:
    """The textbook's f, which sums over the weights where the soft minimum has their shares."""
    if problem.balanced:  # The masses would only move a constant between f and g.
        return softmin
    return problem.source.damped(softmin - problem.eps * problem.target.log_mass, problem.eps)


Transform = Callable[[Entropic, Array], Array]


def _update(transform: Transform, problem: Entropic, g: Array) -> Array:
    f = response(problem, transform(problem, g))
    if problem.balanced:
        return f
    # A point far beyond rho has no mass. If eps / rho rounds away, its f must still say so.
    lib = library(f)
    fixed, side, eps = lib.constant((f, problem.source, problem.eps))
    hidden = (side.slack * fixed > reach(f)) & (side.slack * eps < SHADE * ulp(f))
    return f - lib.xp.where(hidden, SHADE * ulp(f) * fixed, 0.0)


def _iterated(transform: Transform, problem: Entropic, f: Array, count: int) -> Array:
    def iteration(f: Array) -> Array:
        return _update(transform, problem, _update(transform, problem.transposed, f))

    return library(f).repeat(count, iteration, f)


def sharpened(
    problem: Entropic, scaling: Scaling, before: Array, *, iters: int
) -> tuple[Array, Array]:
    """g and its soft minimum again, if eps is so large that kernels lose their digits.

    At such an eps a balanced iteration forgets the noise in its f, so the last one is enough.
    """
    lib, hot = library(before), is_hot(problem, scaling)
    xp = lib.xp

    def again(rough: tuple[Array, Array]) -> tuple[Array, Array]:
        if problem.balanced:
            f = levelled(problem, before)
            f = xp.where(xp.abs(f) < NOISE * ulp(f) * problem.eps, 0.0, f)
        else:
            f = _iterated(exact_transform, problem, before, iters - 1)
        g = _update(exact_transform, problem.transposed, f)
        return lib.select(hot, (g, exact_transform(problem, g)), rough)

    return lib.when(xp.any(hot), again, (scaling.g, scaling.softmin))
