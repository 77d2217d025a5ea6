"""The entropic problem, posed for a plan of mass 1."""

import math

from .._arrays import Array, library
from .._core.entries import whole_rows
from .._core.marginal import Fixed, Marginal, damping
from .._core.problem import Problem


class Entropic(Problem):
    """Minimise <P, C> + eps KL(P | a x b), plus what the two marginals charge.

    The problem separates into one for the plan's shape, in which the plan and both weights have
    mass 1, and one for its mass, which `mass.py` solves in closed form. So no iteration has to find
    the constant between f and g, which plain steps do only at the rate eps / rho (Sejourne, Vialard
    and Peyre, 2022), and no term of the size of eps x mass drowns the costs.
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
        """C - g along some rows (..., k), above the least of each. It is 0 where no mass can go."""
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
        # Take out only what cancels between the sides: one far point may dominate either level.
        shift = lib.clip(0 * level_a, xp.minimum(level_a, -level_b), xp.maximum(level_a, -level_b))
        if not self.relaxed:
            return g + shift
        # A target marginal magnifies the rounding of a potential by 1 / rho, so a side with a small
        # rho must be left with a small part of the value.
        slack_a, slack_b = self.rows.slack, self.target.slack
        best = (slack_a * level_a - slack_b * level_b) / (slack_a + slack_b)
        room = 1 / (slack_a + slack_b)
        return g + lib.clip(shift, best - room, best + room)
