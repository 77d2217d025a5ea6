"""The entropic problem and the options of a solve.

Solvers find a plan of mass 1. The second half of this file goes from that plan to the one that was
asked for, in closed form. With weights of masses A and B, a plan m P whose shape P has the
objective V has the objective

    m V + eps KL(m | A B) + rho_a KL(m | A) + rho_b KL(m | B).

Each formula is written in differences of logs, so that a huge eps or rho cancels no digits.
"""

import enum
import math
from typing import NamedTuple

from .._backend import Array, library
from .._core.entries import whole_rows
from .._core.marginal import Fixed, Marginal, damping
from .._core.problem import Problem


class Focus(enum.Enum):
    """What has to be right to about tol."""

    MASS = enum.auto()  # The marginals, as a share of the mass.
    VALUE = enum.auto()  # Also the values and potentials, relative to the size of the costs.
    COLUMNS = enum.auto()  # Each column's sum, as a share of its own weight.


class Options(NamedTuple):
    """When a solve ends, and what it tells the user."""

    tol: float
    max_iter: int
    warn: bool = False
    progress: bool = False
    focus: Focus = Focus.MASS


class Entropic(Problem):
    """Minimise <P, C> + eps KL(P | a x b), plus what the two marginals charge.

    The problem separates into one for the plan's shape, in which the plan and both weights have
    mass 1, and one for its mass, which `best_mass` solves in closed form. So no iteration has to
    find the constant between f and g, which plain steps do only at the rate eps / rho (Sejourne,
    Vialard and Peyre, 2022), and no term of the size of eps x mass rounds the costs away.
    """

    eps: Array

    @classmethod
    def of(cls, problem: Problem, eps: Array) -> "Entropic":
        return cls(problem.cost, problem.source, problem.target, eps)

    @property
    def without_cost(self) -> "Entropic":
        """For a loop that has a kernel, and should not carry a second matrix along."""
        return self.assemble(vars(self) | {"cost": None})

    @property
    def rows(self) -> Marginal:
        """The source, as a function of the soft minimum of C - g."""
        return self.source.softened(self.eps)

    @property
    def contraction(self) -> Array | None:
        """The factor by which relaxed marginals, if any, shrink the Jacobian of an iteration."""
        if not self.relaxed:
            return None
        return damping(self.source, self.eps) * damping(self.target, self.eps)

    @property
    def reports_loop_error(self) -> bool:
        """Whether the error that the loop measures is the one that users get."""
        return not self.relaxed and self.cost.has_blocks

    def excess_costs(self, rows: Array, g: Array | float = 0.0) -> Array:
        """C - g in some ``rows`` (..., k), less each row's minimum; 0 where no mass can go."""
        lib = library(self.a)
        costs = lib.xp.where(self.b[..., None, :] > 0, whole_rows(self.cost, rows) - g, math.inf)
        return lib.xp.where(costs < math.inf, costs - lib.least(costs), 0.0)

    def levels(self, softmin: Array, g: Array) -> tuple[Array, Array]:
        """Each side's term of the dual objective."""
        return self.rows.dual(softmin), self.target.dual(g)

    def dual_value(self, softmin: Array, g: Array) -> Array:
        """The dual objective, which at the optimum is the value of the plan of mass 1."""
        level_a, level_b = self.levels(softmin, g)
        return level_a + level_b

    def best_f(self, softmin: Array) -> Array:
        """The f for which a b exp((f + g - C) / eps), in shares, is the best plan of mass 1."""
        if isinstance(self.source, Fixed):
            return softmin
        return self.source.prox(softmin, self.eps, self.rows.dual(softmin))

    def recentred(self, softmin: Array, g: Array) -> Array:
        """g plus a constant, so that the potentials are no larger than they need be.

        The constant changes nothing but the rounding, which is in proportion to their size.
        """
        lib, (level_a, level_b) = library(g), self.levels(softmin, g)
        xp = lib.xp
        # Shift only by what the two terms have in common: one far point may dominate either.
        shift = lib.clip(0 * level_a, xp.minimum(level_a, -level_b), xp.maximum(level_a, -level_b))
        if not self.relaxed:
            return g + shift
        # A target marginal magnifies the rounding of a potential by 1 / rho, so a side with a small
        # rho must be left with a small part of the value.
        slack_a, slack_b = self.rows.slack, self.target.slack
        best = (slack_a * level_a - slack_b * level_b) / (slack_a + slack_b)
        leeway = 1 / (slack_a + slack_b)
        return g + lib.clip(shift, best - leeway, best + leeway)


# From the plan of mass 1 to the one that was asked for: its mass, potentials and value.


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
    """The best mass, given the ``value`` of the plan of mass 1."""
    log_a, log_b = problem.source.log_mass, problem.target.log_mass
    if problem.balanced or problem.penalised:
        return Mass(problem.source.mass, -log_b, 0 * log_a, 0 * log_a)
    xp, eps = library(value).xp, problem.eps
    if problem.partial:
        over_a, over_b = (-xp.log(side.capacity) for side in problem.bounds)
        return Mass(problem.moved, over_a - log_b, over_a, over_b)
    # log m is a mean of log A, log B and log A B - V / eps, in the proportions rho_a : rho_b : eps.
    (damping_a, rest_a), (damping_b, rest_b), rest_ab = _dampings(problem)
    by_a, by_b = damping_a * rest_b / rest_ab, damping_b * rest_a / rest_ab
    by_eps = rest_a * rest_b / rest_ab
    saving = by_eps / eps * value
    over_a = by_eps * log_b - saving + by_b * (log_b - log_a)
    over_b = by_eps * log_a - saving + by_a * (log_a - log_b)
    total = problem.source.mass * xp.exp(over_a)
    return Mass(total, -by_a * log_b - by_b * log_a - saving, over_a, over_b)


def growth(problem: Entropic, value: Array) -> Array:
    """The best mass over the mean of A and B, of which the reported error is a share."""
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
    # The constant is free. It is fixed by equal terms of the dual: <a, f> = <b, g> if balanced.
    if problem.balanced or problem.penalised:
        shift = (level_a - level_b) / 2
        return problem.best_f(softmin) - (shift + eps * log_a / 2), g + (shift - eps * log_a / 2)
    (damping_a, rest_a), (damping_b, rest_b), rest_ab = _dampings(problem)
    # Each level has its own coefficient, since their sum would round the smaller one away.
    by_a, by_b = damping_b * rest_a / rest_ab, rest_b / rest_ab
    shift, surplus = by_a * level_a - by_b * level_b, eps * damping_b / rest_ab * (log_a - log_b)
    f = damping_a * (softmin - shift + (surplus - by_b * eps * log_b))
    return f, g + shift - (damping_a * surplus + by_a * eps * log_a)


def _under_one_ceiling(problem: Entropic, f: Array, g: Array) -> tuple[Array, Array]:
    """In partial transport the constant between f and g is free. Fix it by max f = max g."""
    source, target = problem.bounds
    shift = (source.ceiling(f) - target.ceiling(g)) / 2
    for_mass = problem.eps * best_mass(problem, shift).over_product / 2
    return f + (for_mass - shift), g + (for_mass + shift)


def _dampings(problem: Entropic) -> tuple[tuple[Array, Array], tuple[Array, Array], Array]:
    """Each side's damping and 1 - damping; and 1 - their product, all without a subtraction."""
    a, b = (damping(side, problem.eps) for side in (problem.source, problem.target))
    rest_a, rest_b = problem.eps * problem.source.slack * a, problem.eps * problem.target.slack * b
    return (a, rest_a), (b, rest_b), rest_a + a * rest_b


def whole_value(problem: Entropic, value: Array, mass: Mass) -> Array:
    """The objective, given the ``value`` of the plan of mass 1."""
    product = library(value).xp.exp(problem.source.log_mass + problem.target.log_mass)
    entropy = problem.eps * _divergence(mass.total, product, mass.over_product)
    return mass.total * value + entropy + penalties(problem, mass)


def is_finite(problem: Entropic, value: Array) -> Array:
    """Whether `whole_value` is finite, given the ``value`` of the plan of mass 1."""
    xp, mass = library(value).xp, problem.source.mass
    if problem.balanced:  # A formula with fewer operations, whose digits do not matter here.
        return xp.isfinite(mass * (value + problem.eps * (mass - 1 - xp.log(mass))) + mass * mass)
    return xp.isfinite(whole_value(problem, value, best_mass(problem, value)))


def penalties(problem: Entropic, mass: Mass) -> Array | float:
    """What the marginals charge for the mass."""
    if not problem.relaxed:
        return 0.0
    sides = (problem.source, mass.over_a), (problem.target, mass.over_b)
    return sum(side.kl_penalty(_divergence(mass.total, side.mass, log)) for side, log in sides)


def _divergence(mass: Array, other: Array, log_ratio: Array) -> Array:
    """KL(mass | other), which stays accurate where the two nearly agree."""
    lib = library(log_ratio)
    xp, small = lib.xp, lib.at_most(log_ratio, 1.0)
    close = other * (small * xp.exp(small) - xp.expm1(small))
    return xp.where(log_ratio < 1, close, mass * (log_ratio - 1) + other)
