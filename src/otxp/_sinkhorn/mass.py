"""From the plan of mass 1 to the one that was asked for: its mass, value and potentials.

With weights of masses A and B, a plan m P whose shape P has the objective V has the objective

    m V + eps KL(m | A B) + rho_a KL(m | A) + rho_b KL(m | B).

Every formula here is written in differences of logs, so that a huge eps or rho cancels nothing.
"""

from typing import NamedTuple

from .._arrays import Array, library
from .._core.marginal import damping, penalty
from .problem import Entropic


class Mass(NamedTuple):
    """A plan's mass m, and the logs of its ratios to A B, A and B."""

    total: Array
    over_product: Array
    over_a: Array
    over_b: Array


def mass_at(problem: Entropic, over_a: Array) -> Mass:
    """The mass A exp(over_a)."""
    log_a, log_b = problem.source.log_mass, problem.target.log_mass
    total = problem.source.mass * library(over_a).xp.exp(over_a)
    return Mass(total, over_a - log_b, over_a, over_a + (log_a - log_b))


def best_mass(problem: Entropic, value: Array) -> Mass:
    """The best mass for a shape of this value."""
    log_a, log_b = problem.source.log_mass, problem.target.log_mass
    if problem.balanced:
        return Mass(problem.source.mass, -log_b, 0 * log_a, 0 * log_a)
    xp, eps = library(value).xp, problem.eps
    if problem.partial:
        over_a, over_b = (-xp.log(side.room) for side in problem.bounds)
        return Mass(problem.moved, over_a - log_b, over_a, over_b)
    # log m is a mean of log A, log B and log A B - V / eps, in the proportions rho_a : rho_b : eps.
    (damping_a, give_a), (damping_b, give_b), span = _dampings(problem)
    by_a, by_b, by_eps = (
        damping_a * give_b / span,
        damping_b * give_a / span,
        give_a * give_b / span,
    )
    saving = by_eps / eps * value
    over_a = by_eps * log_b - saving + by_b * (log_b - log_a)
    over_b = by_eps * log_a - saving + by_a * (log_a - log_b)
    total = problem.source.mass * xp.exp(over_a)
    return Mass(total, -by_a * log_b - by_b * log_a - saving, over_a, over_b)


def growth(problem: Entropic, value: Array) -> Array:
    """The best mass over that of which the error is a share: the mean of those of the weights."""
    if not problem.relaxed:
        return library(value).xp.ones_like(value)
    mass = best_mass(problem, value).total
    return mass / ((problem.source.mass + problem.target.mass) / 2)


def log_loss(problem: Entropic, softmin: Array, g: Array) -> Array:
    """The log of the factor by which the costs shrink a relaxed plan's mass."""
    value = problem.dual_value(softmin, g)
    return best_mass(problem, 0 * value).over_a - best_mass(problem, value).over_a


def best_potentials(problem: Entropic, softmin: Array, g: Array) -> tuple[Array, Array]:
    """f and g such that a b exp((f + g - C) / eps) has the best mass."""
    if problem.partial:
        return _under_one_ceiling(problem, problem.best_f(softmin), g)
    level_a, level_b = problem.levels(softmin, g)
    eps = problem.eps
    log_a, log_b = problem.source.log_mass, problem.target.log_mass
    if problem.balanced:  # The constant is free, and is fixed by <a, f> = <b, g>.
        shift = (level_a - level_b) / 2
        return softmin - (shift + eps * log_a / 2), g + (shift - eps * log_a / 2)
    (damping_a, give_a), (damping_b, give_b), span = _dampings(problem)
    # Each level has its own coefficient, since their sum would round the smaller one away.
    by_a, by_b = damping_b * give_a / span, give_b / span
    shift, surplus = by_a * level_a - by_b * level_b, eps * damping_b / span * (log_a - log_b)
    f = damping_a * (softmin - shift + (surplus - by_b * eps * log_b))
    return f, g + shift - (damping_a * surplus + by_a * eps * log_a)


def _under_one_ceiling(problem: Entropic, f: Array, g: Array) -> tuple[Array, Array]:
    """The constant between f and g is free, and is fixed by max f = max g."""
    source, target = problem.bounds
    shift = (source.ceiling(f) - target.ceiling(g)) / 2
    for_mass = problem.eps * best_mass(problem, shift).over_product / 2
    return f + (for_mass - shift), g + (for_mass + shift)


def _dampings(problem: Entropic) -> tuple[tuple[Array, Array], tuple[Array, Array], Array]:
    """Each side's damping and 1 - damping; and 1 - their product."""
    a, b = (damping(side, problem.eps) for side in (problem.source, problem.target))
    give_a, give_b = problem.eps * problem.source.slack * a, problem.eps * problem.target.slack * b
    return (a, give_a), (b, give_b), give_a + a * give_b


def whole_value(problem: Entropic, value: Array, mass: Mass) -> Array:
    """The objective, given that of the shape."""
    product = library(value).xp.exp(problem.source.log_mass + problem.target.log_mass)
    entropy = problem.eps * _divergence(mass.total, product, mass.over_product)
    return mass.total * value + entropy + penalties(problem, mass)


def is_finite(problem: Entropic, value: Array) -> Array:
    """Whether the objective is, given that of the shape."""
    xp, mass = library(value).xp, problem.source.mass
    if problem.balanced:  # `whole_value`, without the care for its digits.
        return xp.isfinite(mass * (value + problem.eps * (mass - 1 - xp.log(mass))) + mass * mass)
    return xp.isfinite(whole_value(problem, value, best_mass(problem, value)))


def penalties(problem: Entropic, mass: Mass) -> Array | float:
    """What the marginals charge for the mass."""
    if not problem.relaxed:
        return 0.0
    sides = (problem.source, mass.over_a), (problem.target, mass.over_b)
    return sum(penalty(side, _divergence(mass.total, side.mass, log)) for side, log in sides)


def _divergence(mass: Array, other: Array, log_ratio: Array) -> Array:
    """KL(mass | other), which stays accurate where the two nearly agree."""
    lib = library(log_ratio)
    xp, small = lib.xp, lib.at_most(log_ratio, 1.0)
    close = other * (small * xp.exp(small) - xp.expm1(small))
    return xp.where(log_ratio < 1, close, mass * (log_ratio - 1) + other)
