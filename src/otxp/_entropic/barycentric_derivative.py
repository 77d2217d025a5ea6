"""How a converged barycenter moves with its problem, from the optimality conditions alone.

The conditions say that all the stack's marginals are equal. They are linearised as masses, and not
as logs. A debiased barycenter may be empty at a cell whose logs never agree, and it stays empty.
"""

import functools
from collections.abc import Callable

import numpy as np

from .._arrays import Array, Host, leaves, library, replace
from .._core.kernel import Kernel, Weigh, over, reach
from .._errors import warn_unconverged, without_derivative
from .._kernels import opaque
from .barycentric import Averaged, Barycentric, by_measure, with_equal_say
from .barycentric_linear import DIRECT, Saddle
from .scaling import c_transform, negligible
from .stopping import Stopping

Inputs = tuple[Barycentric, Averaged]


def implicit_barycenter(problem: Barycentric, found: Averaged, stop: Stopping) -> Array:
    """The solver's constant histogram, as a function of the problem."""
    lib = library(found.g)
    if not lib.may_differentiate(problem):
        return found.barycenter
    rule = functools.partial(_rule, stop._replace(progress=False))
    return lib.with_derivative(rule, found.barycenter, (problem, found))


def _rule(stop: Stopping, value: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    lib, given = library(value), inputs[0]
    problem, found = lib.constant(inputs)
    advice = "Pass iters= to differentiate through that many steps."
    one = without_derivative(
        "a converged barycenter's derivative", lib.xp.ones_like(lib.constant(value)), given, advice
    )

    def moved(inputs: Inputs) -> Array:
        near, settled = inputs[0], found
        if _differ(near.weights, given.weights):
            settled = opaque(with_equal_say, problem, found, stop=stop)
            if stop.warn:
                lib.report(functools.partial(_warn_if_unsettled, stop), found.error, settled.error)
        moving = _differ(near.stack.a, given.stack.a), _differ(near.stack.cost, given.stack.cost)
        return one * lib.compiled(_response, problem, settled.g, near, stop=stop, moving=moving)

    return moved


def _differ(near: object, given: object) -> bool:
    """Whether a derivative follows any of these arrays. Others reach a rule's function as they are."""
    return any(x is not y for x, y in zip(leaves(near), leaves(given), strict=True))


def _response(
    problem: Barycentric, g: Array, near: Barycentric, *, stop: Stopping, moving: tuple[bool, bool]
) -> Array:
    """A function of ``near`` with the barycenter's derivative."""
    lib, k = library(g), problem.weights.shape[-1]
    xp, stack, g = lib.xp, problem.stack, by_measure(problem, g)
    G = problem.stacked(g)
    F = opaque(c_transform, stack, G)
    kernel = near.stack.cost.kernel(F, G, near.stack.eps)
    # Other weights would give the potentials another mean. Taking it out leaves d as it is.
    drift = near.mean(g - problem.mean(g)) / problem.eps[..., None]
    v = xp.broadcast_to(xp.exp(lib.constant(drift) - drift), g.shape)
    if problem.debiased:
        v = xp.concat([v, xp.ones_like(drift)], axis=-2)
    s, t = kernel.sweep(v, Weigh(near.stack.a))
    sums, d = (v * t)[..., :k, :], None
    if problem.debiased:
        d = xp.exp(lib.at_most((G - F) / near.stack.eps, reach(g))[..., k:, :])
        sums = xp.concat([sums, d * s[..., k:, :]], axis=-2)
    system = _linearised(problem, G, *lib.constant((kernel, s, sums, d)), stop)
    return replace(system, for_weights=moving[0], for_cost=moving[1]).response(sums - lib.constant(sums))


def _linearised(
    problem: Barycentric, G: Array, kernel: Kernel, s: Array, sums: Array, d: Array | None,
    stop: Stopping,
) -> Saddle:  # fmt: skip
    lib, k = library(s), problem.weights.shape[-1]
    xp, barycenter = lib.xp, problem.mean(sums)
    floor = negligible(barycenter)
    mass = barycenter + floor
    own_diagonal = None
    if d is not None:
        log_square = 2 * (G[..., k:, :] - problem.level) / problem.eps[..., None]
        own_diagonal = xp.exp(lib.at_most(log_square, reach(s))) / mass
    return Saddle(
        kernel=kernel,
        left=over(xp.sqrt(problem.stack.a), s),
        right=1 / xp.sqrt(mass),
        top=xp.sqrt(mass),
        direct=s.shape[-2] * s.shape[-1] <= DIRECT,
        stop=stop,
        roots=xp.sqrt(problem.weights),
        sums=(sums + floor) / mass,
        d=d,
        own_diagonal=own_diagonal,
    )


def _warn_if_unsettled(stop: Stopping, before: Host, after: Host) -> None:
    # A barycenter that had not converged has had its warning.
    if np.any(unsettled := (before <= stop.tol) & ~(after <= stop.tol)):
        warn_unconverged(
            f"The plan of a measure with little or no weight stopped at error "
            f"{np.max(after[unsettled]):.2g} with tol={stop.tol:g}, so the derivative for the "
            f"weights is inexact. Raise eps, tol, or max_iter (now {stop.max_iter})."
        )
