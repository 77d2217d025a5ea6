"""The entropic problem, posed for a plan of mass 1."""

from .._arrays import Array, Record, library
from .._core.marginal import Fixed, Marginal
from .._costs.base import Cost


class Entropic(Record):
    """Minimise <P, C> + eps KL(P | a x b), plus what the two marginals charge.

    The problem separates into one for the plan's shape, in which the plan and both weights have
    mass 1, and one for its mass, which `mass.py` solves in closed form. So no iteration has to find
    the constant between f and g, which plain steps do only at the rate eps / rho (Sejourne, Vialard
    and Peyre, 2022), and no term of the size of eps x mass drowns the costs.
    """

    cost: Cost
    source: Marginal
    target: Marginal
    eps: Array

    @classmethod
    def between(cls, cost: Cost, a: Array, b: Array, eps: Array) -> "Entropic":
        """The balanced problem."""
        return cls(cost, Fixed.of(a), Fixed.of(b), eps)

    @property
    def a(self) -> Array:
        return self.source.weights

    @property
    def b(self) -> Array:
        return self.target.weights

    @property
    def balanced(self) -> bool:
        return isinstance(self.source, Fixed) and isinstance(self.target, Fixed)

    @property
    def transposed(self) -> "Entropic":
        return Entropic(self.cost.transposed, self.target, self.source, self.eps)

    def on(self, cost: Cost, a: Array, b: Array) -> "Entropic":
        """The same kind of problem between other points."""
        return Entropic(cost, self.source.on(a), self.target.on(b), self.eps)

    @property
    def rows(self) -> Marginal:
        """The source, as a function of the soft minimum of C - g."""
        return self.source.softened(self.eps)

    @property
    def contraction(self) -> Array:
        """The factor by which relaxed marginals shrink the Jacobian of an iteration."""
        return self.source.damping(self.eps) * self.target.damping(self.eps)

    def levels(self, softmin: Array, g: Array) -> tuple[Array, Array]:
        """What the two sides earn. The sum is the dual objective, and the value at the optimum."""
        return self.rows.earnings(softmin), self.target.earnings(g)

    def best_f(self, softmin: Array) -> Array:
        """The f for which a b exp((f + g - C) / eps), in shares, is the best plan of mass 1."""
        if isinstance(self.source, Fixed):
            return softmin
        level = self.rows.earnings(softmin)
        return level + self.source.damped(softmin - level, self.eps)

    def recentred(self, softmin: Array, g: Array) -> Array:
        """g plus a constant, so that the potentials are no larger than they need be.

        The constant changes nothing but the rounding, which is in proportion to their size.
        """
        lib, (level_a, level_b) = library(g), self.levels(softmin, g)
        xp = lib.xp
        # Take out only what cancels between the sides: one far point may dominate either level.
        shift = lib.clip(0 * level_a, xp.minimum(level_a, -level_b), xp.maximum(level_a, -level_b))
        if self.balanced:
            return g + shift
        # The demand magnifies the rounding of a potential by 1 / rho, so a side with a small rho
        # must be left with a small part of the value.
        slack_a, slack_b = self.rows.slack, self.target.slack
        best = (slack_a * level_a - slack_b * level_b) / (slack_a + slack_b)
        room = 1 / (slack_a + slack_b)
        return g + lib.clip(shift, best - room, best + room)
