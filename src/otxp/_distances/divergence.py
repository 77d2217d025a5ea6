"""The Sinkhorn divergence OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2, from its three solves.

With rho, the three values hold terms of the size of eps and rho that cancel. The formulas here
leave those out, so that a small divergence keeps its digits.
"""

import math
from typing import TypeAlias, cast

from .._backend import Array, kept_within, library, recast, squeeze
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
    even: Sides, within: Solver, like: Array,
) -> list[Outcome]:  # fmt: skip
    """Solve the problems from a to b, from a to a and from b to b.

    The last two take the solver ``within``. ``even`` tells whether a and b are known to be uniform.
    The statuses have the dtype of ``like``.
    """
    sides = even, (even[0], even[0]), (even[1], even[1])
    tasks = zip(problems, starts, (solve, within, within), sides, strict=True)
    return [run(task[0], options, iters, *task[1:], like) for task in tasks]


def value_of(outcomes: list[Outcome], *, positive: bool) -> Array:
    """The divergence. It is ``positive`` for a built-in metric, but need not be for a user's."""
    couplings = [cast(Scaled, coupling.as_solved) for coupling, _ in outcomes]
    lib = library(couplings[0].problem.a)
    value = squeeze(lib.compiled(_debiased, *couplings))
    value = recast(value, value.dtype, outcomes[0][1].error.dtype)
    # OT(a, b) is a dual value, which may be too low by about tol x eps, and the sum negative.
    return kept_within(value, 0.0, math.inf) if positive else value


def _debiased(across: Scaled, own_a: Scaled, own_b: Scaled) -> Array:
    """The divergence, from the values that the three plans have when they are scaled to mass 1."""
    problem, couplings = across.problem, (across.refined(), own_a.refined(), own_b.refined())
    lib, values = library(problem.a), [coupling.unit_value() for coupling in couplings]
    xp, excess = lib.xp, values[0] - (values[1] + values[2]) / 2
    if problem.balanced:
        return problem.source.mass * excess
    if isinstance(across, Unrolled):
        return _of_unrolled(cast(tuple[Unrolled, ...], couplings), values)
    # At the optimum, the divergence is (eps + 2 rho) (m_aa / 2 + m_bb / 2 - m_ab) for the masses m
    # of the three plans. Below, `mean` is the geometric mean of m_aa and m_bb, and `apart` is a
    # quarter of the log of their ratio.
    log_a, log_b = own_a.problem.source.log_mass, own_b.problem.source.log_mass
    scale = problem.eps + 2 / problem.source.slack
    power = 1 + problem.eps / scale
    mean = xp.exp((power * (log_a + log_b) - (values[1] + values[2]) / scale) / 2)
    apart = (power * (log_a - log_b) - (values[1] - values[2]) / scale) / 4
    return mean * scale * (2 * xp.sinh(apart) ** 2 - xp.expm1(-excess / scale))


def _of_unrolled(couplings: tuple[Unrolled, ...], values: list[Array]) -> Array:
    """The divergence with rho after fixed iterations, where the optimum's formula does not hold.

    Each value holds the term eps x mass(a) x mass(b), and those three cancel against the term
    eps (mass(a) - mass(b))^2 / 2. Leaving them out saves digits if the plans are far lighter than
    that product, and otherwise loses some. So both sums are taken, and the smaller terms win.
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
