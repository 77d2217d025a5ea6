"""A transport problem, as it leaves the door."""

from typing import Self

from .._arrays import Array, Record, namespace, replace
from .bounded import Bounded
from .cost import Cost
from .marginal import Fixed, Marginal, Relaxed


class Problem(Record):
    """A checked cost, and what a plan's rows and columns must sum to, with the same batch axes.

    While tracing nothing can raise, so a bad problem gets NaN for ``a``, which spoils all results.
    """

    cost: Cost
    source: Marginal
    target: Marginal

    @staticmethod
    def between(cost: Cost, a: Array, b: Array) -> "Problem":
        """The balanced problem."""
        return Problem(cost, Fixed.of(a), Fixed.of(b))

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
    def relaxed(self) -> bool:
        """Whether the plan's mass is an unknown."""
        return isinstance(self.source, Relaxed) or isinstance(self.target, Relaxed)

    @property
    def partial(self) -> bool:
        return isinstance(self.source, Bounded)

    @property
    def bounds(self) -> tuple[Bounded, Bounded]:
        """The two sides of a partial problem."""
        assert isinstance(self.source, Bounded)
        assert isinstance(self.target, Bounded)
        return self.source, self.target

    @property
    def moved(self) -> Array:
        """The plan's mass, unless the problem is relaxed."""
        return self.source.moved if isinstance(self.source, Bounded) else self.source.mass

    @property
    def transposed(self) -> Self:
        return replace(self, cost=self.cost.transposed, source=self.target, target=self.source)

    def moving(self, mass: Array) -> Self:
        """The partial problem in which only ``mass`` (..., 1) moves."""
        source, target = (Bounded.like(side, mass) for side in (self.source, self.target))
        return replace(self, source=source, target=target)

    def on(self, cost: Cost, a: Array, b: Array) -> Self:
        """The same kind of problem between other points."""
        return replace(self, cost=cost, source=self.source.on(a), target=self.target.on(b))

    def feasible_duals(self, g: Array) -> tuple[Array, Array]:
        """Two c-transforms of g, so that f + g <= C; both are 0 at zero weights."""
        xp = namespace(g)
        f = self.cost.minima(xp.where(self.b == 0, -xp.inf, xp.where(xp.isfinite(g), g, 0.0)))
        usable = (self.a != 0) & (f != xp.inf)
        g = self.cost.transposed.minima(xp.where(usable, f, -xp.inf))
        return xp.where(self.a == 0, 0.0, f), xp.where(self.b == 0, 0.0, g)
