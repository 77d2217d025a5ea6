"""A fixed number of plain iterations, through which derivatives flow."""

import functools
from collections.abc import Callable

from .._arrays import Array, library, replace
from .._kernels import opaque
from .finish import exact_transform, is_hot
from .problem import Entropic
from .scaling import Scaling, scaling_of, soft_transform


def textbook(problem: Entropic, f: Array, *, iters: int) -> Scaling:
    """``iters`` iterations from f, each on a fresh kernel, so stable and differentiable.

    A scaling holds the soft minimum of its g, which makes the last update of f.
    """
    scaling = scaling_of(problem, _last_g(soft_transform, problem, f, iters))[0]
    g, softmin = opaque(_precise, problem, f, scaling, iters=iters)
    return replace(scaling, g=g, softmin=softmin)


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


def _last_g(
    transform: Callable[[Entropic, Array], Array], problem: Entropic, f: Array, iters: int
) -> Array:
    def update(problem: Entropic, other: Array) -> Array:
        return response(problem, transform(problem, other))

    update_g = functools.partial(update, problem.transposed)
    return update_g(library(f).repeat(iters - 1, lambda f: update(problem, update_g(f)), f))


def _precise(problem: Entropic, f: Array, scaling: Scaling, *, iters: int) -> tuple[Array, Array]:
    """g and its soft minimum, computed again if eps is so large that kernels lose their digits."""
    lib, hot = library(f), is_hot(problem, scaling)

    def again(rough: tuple[Array, Array]) -> tuple[Array, Array]:
        g = _last_g(exact_transform, problem, f, iters)
        return lib.select(hot, (g, exact_transform(problem, g)), rough)

    return lib.when(lib.xp.any(hot), again, (scaling.g, scaling.softmin))
