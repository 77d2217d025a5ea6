"""The Sinkhorn divergence, from three solves."""

import math
from typing import TypeAlias, cast

from .._backend import Array, library
from .._core.problem import Coupling, Status
from .._sinkhorn.coupling import Scaled
from .._sinkhorn.problem import Entropic, Options, penalties, whole_value
from .._sinkhorn.run import Solver, run
from .._sinkhorn.solve import solve
from .._sinkhorn.unrolled import Sides, Unrolled

Start: TypeAlias = tuple[Array, Array]
Outcome: TypeAlias = tuple[Coupling, Status]


def solves(
    problems: list[Entropic], starts: list[Start | None], options: Options, iters: int | None, *,
    even: Sides, within: Solver,
) -> list[Outcome]:  # fmt: skip
    """The solves across, within a and within b. ``even`` is about a and b, as in `run`."""
    sides = even, (even[0], even[0]), (even[1], even[1])
    tasks = zip(problems, starts, (solve, within, within), sides, strict=True)
    return [run(task[0], options, iters, *task[1:]) for task in tasks]


def value_of(outcomes: list[Outcome], *, positive: bool) -> Array:
    """A user's metric may be asymmetric, and then the divergence need not be ``positive``."""
    couplings = [cast(Scaled, coupling.as_solved) for coupling, _ in outcomes]
    lib = library(couplings[0].problem.a)
    value = lib.squeeze(lib.compiled(debiased, *couplings))
    # The term across is a dual value, which falls short by up to about tol x eps.
    return lib.kept_within(value, 0.0, math.inf) if positive else value


def debiased(across: Scaled, own_a: Scaled, own_b: Scaled) -> Array:
    """The divergence, with the terms of the size of eps and rho cancelled by hand."""
    problem, couplings = across.problem, (across.refined(), own_a.refined(), own_b.refined())
    lib, values = library(problem.a), [coupling.unit_value() for coupling in couplings]
    xp, excess = lib.xp, values[0] - (values[1] + values[2]) / 2
    if problem.balanced:
        return problem.source.mass * excess
    if isinstance(across, Unrolled):
        return _of_unrolled(cast(tuple[Unrolled, ...], couplings), values)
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


def _of_unrolled(couplings: tuple[Unrolled, ...], values: list[Array]) -> Array:
    """Each value holds eps x the mass of a x b, and those three cancel against the mass term.

    Leaving them out saves digits where the plans are far lighter than that, and else loses some.
    """
    kept, left_out = [], []
    for coupling, value in zip(couplings, values, strict=True):
        problem, mass = coupling.problem, coupling.masses()
        rest = mass.total * (value + problem.eps * (mass.over_product - 1))
        left_out.append(rest + penalties(problem, mass))
        kept.append(whole_value(problem, value, mass))
    problem, xp = couplings[0].problem, library(values[0]).xp
    gap = xp.exp(problem.source.log_mass) - xp.exp(problem.target.log_mass)
    by_kept, by_rest = (across - (own_a + own_b) / 2 for across, own_a, own_b in (kept, left_out))
    smaller = sum(map(xp.abs, kept), 0 * gap) < sum(map(xp.abs, left_out), 0 * gap)
    return xp.where(smaller, by_kept + problem.eps / 2 * gap**2, by_rest)
