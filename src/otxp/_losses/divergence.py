"""The Sinkhorn divergence."""

import math
from typing import Any

from .._arrays import Array, library, public
from .._checks import count
from .._costs.cloud import PointCloud
from .._costs.grid import Grid
from .._entropic.coupling import EntropicCoupling, Unrolled
from .._entropic.mass import penalties
from .._entropic.solve import solve
from .._entropic.stopping import Focus
from .._entropic.symmetric import solve_symmetric
from .._problem import admitted_points
from .._sinkhorn import MAX_ITER, admit_entropic, solve_entropic, stopping


@public
def sinkhorn_divergence(
    cost: PointCloud | Grid,
    a: Any = None,
    b: Any = None,
    *,
    eps: Any = None,
    rho: Any = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    iters: int | None = None,
    warn: bool = True,
    progress: bool = False,
) -> Array:
    """OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2, where OT is `Solution.value` at one shared eps.

    Unlike the entropic cost itself, it is 0 between equal measures and positive otherwise, so it
    can serve as a loss (Feydy and others, 2019). With ``rho`` it also has the term
    eps (mass of a - mass of b)^2 / 2 (Sejourne and others, 2019).

    Parameters
    ----------
    cost : PointCloud or Grid
    a, b, eps, rho, tol, max_iter, iters, warn, progress
        As in `sinkhorn`, except that ``rho`` is the same for both sides. The default eps is that
        of the problem between a and b. It changes with them, so give one when you train.

    Returns
    -------
    array of the batch's shape

    Examples
    --------
    >>> import otxp
    >>> cloud = otxp.PointCloud([0.0, 1.0], [2.0, 3.0])
    >>> round(float(otxp.sinkhorn_divergence(cloud, eps=1.0)), 6)
    4.0
    """
    if not isinstance(cost, PointCloud | Grid):
        raise TypeError(
            f"cost is a {type(cost).__name__}, but must be a PointCloud or a Grid: the divergence "
            "also needs the costs within each measure."
        )
    if isinstance(rho, tuple):
        raise TypeError("rho is a tuple, but the divergence is symmetric and takes one value.")
    across = admit_entropic(cost, a, b, eps, rho)
    lib = library(across.a)
    stop = stopping(across.a, tol, max_iter, warn, progress)._replace(focus=Focus.VALUE)
    iters = None if iters is None else count("iters", iters)

    if isinstance(cost, Grid):
        problems = [across.on(across.cost.supported_on(w, w), w, w) for w in (across.a, across.b)]
    else:
        x, y = admitted_points(cost, across.a, across.b)
        problems = [
            admit_entropic(cost.replace(x=p, y=p), w, w, across.eps[..., 0], rho)
            for p, w in ((x, across.a), (y, across.b))
        ]
    # A user's metric need be neither symmetric nor of the kind that makes the divergence positive.
    standard = not callable(getattr(cost, "metric", None))
    solver = solve_symmetric if standard else solve
    within = [solve_entropic(p, stop, iters, None, solver)._coupling for p in problems]
    value = lib.squeeze(
        lib.compiled(debiased, solve_entropic(across, stop, iters)._coupling, *within)
    )
    # The term across is a dual value, which falls short by up to about tol x eps.
    return lib.kept_within(value, 0.0, math.inf) if standard and iters is None else value


def debiased(across: EntropicCoupling, own_a: EntropicCoupling, own_b: EntropicCoupling) -> Array:
    """The divergence, with the terms of the size of eps and rho cancelled by hand."""
    problem, couplings = across.problem, (across, own_a, own_b)
    lib, values = library(problem.a), [coupling.unit_value() for coupling in couplings]
    xp, excess = lib.xp, values[0] - (values[1] + values[2]) / 2
    if problem.balanced:
        return problem.source.mass * excess
    if isinstance(across, Unrolled):
        terms = [_without_product(*pair) for pair in zip(couplings, values, strict=True)]
        return terms[0] - (terms[1] + terms[2]) / 2
    # For the three plans' masses it is T (m_aa / 2 + m_bb / 2 - m_ab), with T = eps + 2 rho.
    slack, log_a, log_b = (
        problem.source.slack,
        own_a.problem.source.log_mass,
        own_b.problem.source.log_mass,
    )
    heat = problem.eps + 2 / slack
    power = 1 + problem.eps / heat
    mean = xp.exp((power * (log_a + log_b) - (values[1] + values[2]) / heat) / 2)
    apart = (power * (log_a - log_b) - (values[1] - values[2]) / heat) / 4
    return mean * heat * (2 * xp.sinh(apart) ** 2 - xp.expm1(-excess / heat))


def _without_product(coupling: Unrolled, value: Array) -> Array:
    """The whole value, less eps x the mass of a x b. Those three cancel against the mass term."""
    problem, mass = coupling.problem, coupling.masses()
    return mass.total * (value + problem.eps * (mass.over_product - 1)) + penalties(problem, mass)
