"""How a converged barycenter moves with its problem, from the optimality conditions alone.

The conditions say that all the stack's marginals are equal. They are linearised as masses, and not
as logs. A debiased barycenter may be empty at a cell whose logs never agree, and it stays empty.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import Array, Host, leaves, library, namespace, ulp
from .._core.kernel import Kernel, Weigh, over, reach
from .._errors import warn_unconverged, without_derivative
from .._kernels import opaque
from .barycentric import Averaged, Barycentric, by_measure, flat, log_marginals, with_equal_say
from .barycentric_linear import DIRECT, Saddle
from .linear import LARGEST_BIAS
from .scaling import c_transform, negligible
from .stopping import Stopping

Inputs = tuple[Barycentric, Averaged]


class _Moving(NamedTuple):
    """Which inputs a derivative follows. Each needs precautions of its own."""

    measures: bool
    cost: bool  # Or eps.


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
        there, here = near.stack, given.stack
        moving = _Moving(
            _differ(there.a, here.a), _differ((there.cost, there.eps), (here.cost, here.eps))
        )
        return one * lib.compiled(_response, problem, settled.g, near, stop=stop, moving=moving)

    return moved


def _differ(near: object, given: object) -> bool:
    """Whether a derivative follows any of these arrays. The others reach `moved` as they are."""
    return any(x is not y for x, y in zip(leaves(near), leaves(given), strict=True))


def _response(
    problem: Barycentric, g: Array, near: Barycentric, *, stop: Stopping, moving: _Moving
) -> Array:
    """A function of ``near`` with the barycenter's derivative."""
    lib, k = library(g), problem.weights.shape[-1]
    xp, g, lift, cut_off = lib.xp, by_measure(problem, g), None, None
    if moving.measures and not problem.debiased:
        g, lift, cut_off = opaque(_settle_faint_cells, problem, g)
    G = problem.stacked(g)
    # Other weights would give the potentials another mean. Taking it out leaves d as it is.
    drift = near.mean(g - problem.mean(g)) / problem.eps[..., None]
    v = xp.broadcast_to(xp.exp(lib.constant(drift) - drift), g.shape)
    if problem.debiased:
        v = xp.concat([v, xp.ones_like(drift)], axis=-2)
    plans = _plans(near, G, v)
    fixed = lib.constant(plans)
    if moving.measures and stop.warn:
        vague = _is_faint(problem.mean(fixed.sums), stop) if cut_off is None else cut_off
        lost = over(fixed.kernel.rows(xp.astype(vague, v.dtype) * lib.constant(v)), fixed.s)
        empty = (problem.stack.a[..., :k, :] == 0) & (problem.weights[..., None] > 0)
        lib.report(_warn_if_undetermined, lib.largest(xp.where(empty, lost[..., :k, :], 0.0)))
    seen = fixed if lift is None else _plans(problem, G + lift, lib.constant(v))
    return _linearised(problem, G, seen, stop, moving).response(plans.sums - fixed.sums)


class _Plans(NamedTuple):
    kernel: Kernel
    s: Array
    sums: Array  # The measures' column sums, then d K d.
    d: Array | None


def _plans(problem: Barycentric, G: Array, v: Array) -> _Plans:
    """The plans with exact rows, whose columns have the potentials G and the factors v."""
    lib, stack, k = library(G), problem.stack, problem.weights.shape[-1]
    F = opaque(c_transform, stack, G)
    kernel = stack.cost.kernel(F, G, stack.eps)
    s, t = kernel.sweep(v, Weigh(stack.a))
    if not problem.debiased:
        return _Plans(kernel, s, v * t, None)
    d = lib.xp.exp(lib.at_most((G - F) / stack.eps, reach(G))[..., k:, :])
    return _Plans(kernel, s, lib.xp.concat([(v * t)[..., :k, :], d * s[..., k:, :]], axis=-2), d)


def _floor(barycenter: Array) -> Array:
    """A mass that a kernel can tell, and that is only rounding if every cell gains it."""
    return negligible(barycenter) + ulp(barycenter) / barycenter.shape[-1]


def _is_faint(barycenter: Array, stop: Stopping) -> Array:
    """Where the barycenter is so light that no error, in L1 or in energy, would show a mistake."""
    return barycenter < stop.tol * library(barycenter).largest(barycenter)


def _settle_faint_cells(problem: Barycentric, g: Array) -> tuple[Array, Array, Array]:
    """Prepare the cells without mass, to which a measure's empty cells would send theirs.

    One step in logs puts their potentials right. Also return what must be added to those for a
    kernel to see the cells, and which cells some measure cannot reach at all.
    """
    xp, eps = namespace(g), problem.eps[..., None]
    logs = log_marginals(problem, g)
    log_mean = problem.mean(logs)
    reached = xp.isfinite(log_mean)
    log_mass = xp.where(reached, log_mean, -xp.inf) + xp.log(
        problem.stack.target.shares[..., :1, :]
    )
    lack = xp.log(_floor(xp.exp(log_mass))) - log_mass
    lift = xp.where(reached & (lack > 0), eps * lack, 0.0)
    return xp.where(reached, g + eps * (log_mean - logs), g), lift, ~reached


def _linearised(
    problem: Barycentric, G: Array, plans: _Plans, stop: Stopping, moving: _Moving
) -> Saddle:
    lib, k = library(G), problem.weights.shape[-1]
    xp, barycenter = lib.xp, problem.mean(plans.sums)
    lack = lib.at_least(_floor(barycenter) - barycenter, 0.0)
    mass, own_diagonal, faint = barycenter + lack, None, None
    sums = (plans.sums + lack) / mass
    slack = xp.zeros_like(sums)
    if problem.debiased:
        # At an empty cell d K d stays above the barycenter, and the excess keeps the cell empty.
        # Elsewhere it is the solver's error, below which no eigenvalue is known. Cells near the
        # floor are held still too: their many tiny eigenvalues would stall the solve for nothing.
        held = xp.abs(sums[..., k:, :] - 1) + _floor(barycenter) / mass
        slack = xp.concat([slack[..., :k, :], held], axis=-2)
        log_square = 2 * (G[..., k:, :] - problem.level) / problem.eps[..., None]
        own_diagonal = xp.exp(lib.at_most(log_square, reach(G))) / mass
    elif moving.measures:
        faint = flat(xp.broadcast_to(_is_faint(barycenter, stop), G.shape))
    return Saddle(
        kernel=plans.kernel,
        left=over(xp.sqrt(problem.stack.a), plans.s),
        right=1 / xp.sqrt(mass),
        top=xp.sqrt(mass),
        direct=G.shape[-2] * G.shape[-1] <= DIRECT,
        stop=stop,
        for_weights=moving.measures,
        for_cost=moving.cost,
        roots=xp.sqrt(problem.weights),
        sums=sums,
        slack=slack,
        faint=None if faint is None else xp.astype(faint, G.dtype),
        d=plans.d,
        own_diagonal=own_diagonal,
    )


def _warn_if_undetermined(lost: Host) -> None:
    if np.any(lost > LARGEST_BIAS):
        warn_unconverged(
            "Mass added where a measure is 0 would go where the barycenter is empty, which "
            "debiasing or forbidden pairs leave undetermined: the derivative for such entries is "
            "inexact. Give every entry some mass, or pass debias=False."
        )


def _warn_if_unsettled(stop: Stopping, before: Host, after: Host) -> None:
    # A barycenter that had not converged has had its warning.
    if np.any(unsettled := (before <= stop.tol) & ~(after <= stop.tol)):
        warn_unconverged(
            f"The plan of a measure with little or no weight stopped at error "
            f"{np.max(after[unsettled]):.2g} with tol={stop.tol:g}, so the derivative for the "
            f"weights is inexact. Raise eps, tol, or max_iter (now {stop.max_iter})."
        )
