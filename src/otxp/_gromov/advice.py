"""Warnings about a solve that has failed, or whose plan is stationary but of no use."""

import functools

import numpy as np

from .._arrays import Array, Host, library
from .._core.coupling import COLUMNS, ROWS, Coupling, Status
from .._errors import share_of, warn, warn_unconverged
from .._kernels import opaque
from .._sinkhorn.failure import LEAST_MASS
from .._sinkhorn.options import Options
from .descent import PATIENCE
from .problem import Gromov
from .units import Units

# The default eps dwarfs rho from this ratio on. A potential is then damped to under a tenth.
DWARFS = 10
# A loss of this share of the mass to the default eps is told. It takes an eps of about rho / 3.
LARGE_LOSS = 0.25
# The energy falls with the square of the mass, so even a tiny rho keeps a few pairs. Hence this
# share of the mass already counts as next to none, if rho is below the second share of the costs.
LITTLE_MASS, LOW_RHO = 0.1, 1e-2
# A plan matches nothing if its KL divergence from the product is below this share of the most.
BLURRED = 0.02


def report_failure(options: Options, status: Status, units: Units) -> None:
    lib = library(status.error)
    if options.warn and not lib.known(status.converged):
        huge = lib.squeeze(units.has_huge_costs)
        lib.report(functools.partial(_warn_if_unconverged, options), *status[:3], huge)


def report_useless_plan(
    problem: Gromov, step: Coupling, status: Status, units: Units, *, default_eps: bool
) -> None:
    """For the last ``step`` of an entropic solve."""
    lib, eps = library(problem.alpha), status.eps[..., None]
    xp, (problem, step, eps) = lib.xp, lib.constant((problem, step, eps))
    if not problem.balanced:
        slacks = 0 * eps + problem.source.slack, 0 * eps + problem.target.slack
        kept = step.total_mass() / problem.mass
        low = LOW_RHO * units.typical * xp.minimum(*slacks) > 1
        empty = (kept < LEAST_MASS) | (low & (kept < LITTLE_MASS))
        ratio = eps * xp.maximum(*slacks) if default_eps else 0 * eps
        lost = 0 * eps
        if default_eps and not lib.known(kept > 1 - LARGE_LOSS):
            lost = opaque(_lost_to_entropy, problem, step, eps)
        lib.report(_warn_about_rho, ratio, xp.where(empty, kept, 1.0), lost)
    elif default_eps:
        telling = status.converged[..., None] & (units.energy_typical > 0)
        lib.report(_warn_if_blurred, telling & opaque(_is_blurred, problem, step, eps))


def _lost_to_entropy(problem: Gromov, step: Coupling, eps: Array) -> Array:
    """About the share of the mass that would move at eps = 0, and does not at this eps.

    The entropy charges a plan of this shape and of full mass a price for each unit of mass. Such a
    price shrinks the mass by the factor exp(-price / (rho_a + rho_b + eps)).
    """
    lib, mass = library(eps), step.total_mass()
    xp, kept, entropy = lib.xp, mass / problem.mass, -step.value_linear()
    for side in ROWS, COLUMNS:
        sums = step.marginal(side=side)
        entropy = entropy + lib.dot(sums, xp.where(sums > 0, step.potential(side=side), 0.0))
    price = entropy / mass - eps * xp.log(kept)
    rhos = 1 / (0 * eps + problem.source.slack) + 1 / (0 * eps + problem.target.slack)
    return 1 - xp.maximum(kept, xp.exp(-price / (rhos + eps)))


def _is_blurred(problem: Gromov, step: Coupling, eps: Array) -> Array:
    lib = library(eps)
    sides = problem.source.shares, problem.target.shares
    entropies = (-lib.dot(p, lib.xp.log(lib.xp.where(p > 0, p, 1.0))) for p in sides)
    most = lib.xp.minimum(*entropies)
    return lib.xp.abs(step.value() - step.value_linear()) < BLURRED * most * eps * problem.mass


def _warn_about_rho(ratio: Host, kept: Host, lost: Host) -> None:
    if (dwarfed := ratio > DWARFS).any():
        found = (
            f"The default eps is {ratio[dwarfed].max():.2g} times rho{share_of(dwarfed)}, so rho "
            "has next to no effect on the plan."
        )
    elif (empty := kept < 1).any():
        found = (
            f"rho is so far below the costs that next to no mass moves{share_of(empty)}: "
            f"{kept.min():.2g} of it."
        )
    elif (large := lost > LARGE_LOSS).any():
        found = (
            f"The default eps is so large beside rho{share_of(large)} that the entropy alone "
            f"takes away about {lost[large].max():.0%} of the mass. A smaller eps keeps more."
        )
    else:
        return
    warn(
        f"{found} rho is in the units of the energy, which are those of cx times those of cy. "
        'Raise rho, or pass relative="std" to give eps and rho as shares of the costs.',
        UserWarning,
    )


def _warn_if_blurred(blurred: Host) -> None:
    if blurred.any():
        warn(
            f"At the default eps the plan is about the product of the weights{share_of(blurred)}, "
            "and matches nothing. That happens for the adjacency matrices of large graphs. Pass "
            "eps=0 or a smaller eps, or compare the lengths of shortest paths.",
            UserWarning,
        )


def _warn_if_unconverged(
    options: Options, error: Host, converged: Host, n_iter: Host, huge: Host
) -> None:
    if converged.all():
        return
    stalled = np.all(n_iter[~converged] < options.max_iter)
    wider = "use float64, " if error.dtype == np.float32 else ""
    if not (worst := np.max(error)) > options.tol:
        advice = "Look for NaN, overflow, bad weights, or forbidden pairs that leave no plan."
    elif np.any(huge & ~converged) and (stalled or options.max_iter >= PATIENCE):
        advice = (
            "Huge costs in cx or cy, such as sentinels between components or those of an outlier, "
            f"leave too few digits for the others: {wider}cap them at twice the rest, or give "
            "outliers weight zero."
        )
    elif stalled:
        advice = f"The steps have stopped gaining: {wider}raise eps or tol, or try another init."
    else:
        advice = f"Raise eps, tol, or max_iter (now {options.max_iter}), or go on with init=."
    warn_unconverged(
        f"Gromov-Wasserstein stopped at error {worst:.2g} with tol={options.tol:g}"
        f"{share_of(~converged)}. {advice}"
    )
