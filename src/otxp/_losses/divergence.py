"""The Sinkhorn divergence, from three solves."""

import math
from typing import cast

from .._arrays import Array, library
from .._entropic.coupling import Scaled, Unrolled
from .._entropic.mass import penalties
from .._entropic.problem import Entropic
from .._entropic.run import run
from .._entropic.solve import solve
from .._entropic.stopping import Stopping
from .._entropic.symmetric import solve_symmetric


def divergence(
    across: Entropic, within: list[Entropic], stop: Stopping, iters: int | None, *, standard: bool
) -> Array:
    """A cost that is not ``standard`` may be asymmetric, and give a negative divergence."""
    lib, solver = library(across.a), solve_symmetric if standard else solve
    own = [run(problem, stop, iters, None, solver)[0] for problem in within]
    couplings = [coupling.as_solved for coupling in (run(across, stop, iters)[0], *own)]
    value = lib.squeeze(lib.compiled(debiased, *cast(list[Scaled], couplings)))
    # The term across is a dual value, which falls short by up to about tol x eps.
    return lib.kept_within(value, 0.0, math.inf) if standard and iters is None else value


def debiased(across: Scaled, own_a: Scaled, own_b: Scaled) -> Array:
    """The divergence, with the terms of the size of eps and rho cancelled by hand."""
    problem, couplings = across.problem, (across, own_a, own_b)
    lib, values = library(problem.a), [coupling.unit_value() for coupling in couplings]
    xp, excess = lib.xp, values[0] - (values[1] + values[2]) / 2
    if problem.balanced:
        return problem.source.mass * excess
    if isinstance(across, Unrolled):
        terms = [
            _without_product(cast(Unrolled, c), v) for c, v in zip(couplings, values, strict=True)
        ]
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
