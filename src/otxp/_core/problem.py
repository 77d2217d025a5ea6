"""What a solver is given, a `Problem`, and what it returns, a `Coupling` and a `Status`."""

from abc import abstractmethod
from typing import TYPE_CHECKING, NamedTuple, Self

from .._backend import Array, Record, library, namespace, replace
from .arithmetic import log_of_masses
from .bounded import Bounded
from .cost import Cost
from .entries import WHOLE, by_parts, every_index
from .marginal import Fixed, Marginal, Penalised, Relaxed

# The values of the argument ``side``.
ROWS, COLUMNS = 0, 1


class Problem(Record):
    """A validated cost, and what a plan's rows and columns must sum to.

    All arrays have the same batch axes. While a compiler traces, bad values cannot raise an error.
    An invalid problem then has NaN for ``a``, which makes all its results NaN.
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
        """Whether both marginals are held exactly."""
        return isinstance(self.source, Fixed) and isinstance(self.target, Fixed)

    @property
    def relaxed(self) -> bool:
        """Whether the sides have KL penalties, so that the plan's mass is an unknown too."""
        return isinstance(self.source, Relaxed) or isinstance(self.target, Relaxed)

    @property
    def partial(self) -> bool:
        """Whether only a given part of the mass moves."""
        return isinstance(self.source, Bounded)

    @property
    def penalised(self) -> bool:
        """Whether one side has a penalty of its own, while the other one fixes the plan's mass."""
        return isinstance(self.source, Penalised) or isinstance(self.target, Penalised)

    @property
    def bounds(self) -> tuple[Bounded, Bounded]:
        """The two sides of a partial problem."""
        assert isinstance(self.source, Bounded)
        assert isinstance(self.target, Bounded)
        return self.source, self.target

    @property
    def moved(self) -> Array:
        """The mass of the plan. It has no meaning for a relaxed problem."""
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
        """Potentials with f + g <= C, from two c-transforms of g. Both are 0 at zero weights."""
        xp = namespace(g)
        f = self.cost.minima(xp.where(self.b == 0, -xp.inf, xp.where(xp.isfinite(g), g, 0.0)))
        usable = (self.a != 0) & (f != xp.inf)
        g = self.cost.transposed.minima(xp.where(usable, f, -xp.inf))
        return xp.where(self.a == 0, 0.0, f), xp.where(self.b == 0, 0.0, g)


class Status(NamedTuple):
    """How a solve ended, in the shapes that users see."""

    error: Array
    converged: Array
    n_iter: Array
    eps: Array


class Coupling(Record):
    """A plan P for a problem, from which `Solution` reads all its members.

    Entropic, exact and Gromov-Wasserstein solvers each have a subclass. Every method is a
    differentiable formula, which is evaluated when it is called.
    """

    if TYPE_CHECKING:  # A subclass has it as a field or as a property.

        @property
        def problem(self) -> Problem: ...

    @abstractmethod
    def plan(self) -> Array:
        """P as a matrix."""

    def log_plan(self) -> Array:
        """log P, which is -inf where no mass moves."""
        n, m = self.problem.cost.shape
        index = every_index(n, self.problem.a)

        def some(span: slice) -> tuple[Array]:
            rows = self.plan() if span == WHOLE else self.lines(index[..., span], side=ROWS)
            return (log_of_masses(rows),)

        return by_parts(some, index, m, self)[0]

    @abstractmethod
    def totals(self, x: Array, *, side: int) -> Array:
        """P @ x at the rows, or P.T @ x at the columns, for a matrix x on the other side."""

    @abstractmethod
    def averages(self, x: Array, *, side: int) -> Array:
        """`totals` divided by the marginal. A point without mass gets the limit of that ratio."""

    @abstractmethod
    def marginal(self, *, side: int) -> Array:
        """The row sums or the column sums of P."""

    @abstractmethod
    def potential(self, *, side: int) -> Array:
        """The dual potential f or g."""

    @abstractmethod
    def value(self) -> Array:
        """The objective, (..., 1)."""

    def value_linear(self) -> Array:
        """<P, C>, which is the objective unless there is an entropy."""
        return self.value()

    def value_entropy(self) -> Array:
        """The objective with the plan's entropy in place of its KL divergence from a x b."""
        return self.value()

    def total_mass(self) -> Array:
        rows = self.marginal(side=ROWS)
        return library(rows).total(rows)

    @abstractmethod
    def heaviest(self, k: int, *, side: int) -> tuple[Array, Array]:
        """For each point of a side, its k heaviest partners and their masses, heaviest first."""

    @abstractmethod
    def lines(self, index: Array, *, side: int) -> Array:
        """The rows of P, or of P.T, at an ``index`` (..., k)."""

    @abstractmethod
    def drawn(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Rows and columns drawn in proportion to P, from two uniform numbers for each pair."""

    def in_form(self, *, cheapest: bool) -> "Coupling":
        """The same plan, with its cost in the cheapest form, or else in the one used while tracing.

        Whether a lattice is cheapest depends on the values, but the structure of a JAX pytree must
        not. So a JAX solution holds the streamed cost, and changes to the cheapest form each time
        that a member is read.
        """
        return self

    def without_repairs(self) -> "Coupling":
        """The same plan with the potentials as the solver left them, for a warm start."""
        return self

    @property
    def transposed(self) -> "Coupling":
        return Transposed(self)

    @property
    def as_solved(self) -> "Coupling":
        """The coupling that the solver returned, which may be that of the transposed problem."""
        return self


class Transposed(Coupling):
    """The plan of a problem, from a solve of the transposed one."""

    inner: Coupling

    @property
    def problem(self) -> Problem:
        return self.inner.problem.transposed

    @property
    def as_solved(self) -> Coupling:
        return self.inner

    @property
    def transposed(self) -> Coupling:
        return self.inner

    def in_form(self, *, cheapest: bool) -> Coupling:
        return Transposed(self.inner.in_form(cheapest=cheapest))

    def without_repairs(self) -> Coupling:
        return Transposed(self.inner.without_repairs())

    def total_mass(self) -> Array:
        return self.inner.total_mass()

    def heaviest(self, k: int, *, side: int) -> tuple[Array, Array]:
        return self.inner.heaviest(k, side=1 - side)

    def lines(self, index: Array, *, side: int) -> Array:
        return self.inner.lines(index, side=1 - side)

    def drawn(self, first: Array, second: Array) -> tuple[Array, Array]:
        return self.inner.drawn(first, second)[::-1]

    def plan(self) -> Array:
        return self.inner.plan().mT

    def log_plan(self) -> Array:
        return self.inner.log_plan().mT

    def totals(self, x: Array, *, side: int) -> Array:
        return self.inner.totals(x, side=1 - side)

    def averages(self, x: Array, *, side: int) -> Array:
        return self.inner.averages(x, side=1 - side)

    def marginal(self, *, side: int) -> Array:
        return self.inner.marginal(side=1 - side)

    def potential(self, *, side: int) -> Array:
        return self.inner.potential(side=1 - side)

    def value(self) -> Array:
        return self.inner.value()

    def value_linear(self) -> Array:
        return self.inner.value_linear()

    def value_entropy(self) -> Array:
        return self.inner.value_entropy()
