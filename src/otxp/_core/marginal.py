"""What one side of a plan is asked to sum to: its weights exactly, or only for a price.

Solvers find a plan of mass 1, and its mass is settled afterwards. So a marginal speaks of shares,
which sum to 1, and a constant added to a potential changes nothing but its term of the dual.
"""

import math
from abc import abstractmethod
from typing import NamedTuple, Self

from .._arrays import Array, Record, library, replace, ulp
from .kernel import Kernel, Weigh
from .softmin import bounded, soft_minimum

# A mass within this many roundings of 1 is taken for 1. Its log is multiplied by eps and by rho,
# which may be 1e8 times the costs.
UNIT_ROUNDINGS = 8


class Marginal(Record):
    """A kind of side supplies the abstract members. What follows from them is a function below."""

    weights: Array
    shares: Array  # The weights over their mass.
    mass: Array

    def on(self, weights: Array) -> Self:
        """The same constraint for other weights."""
        mass = library(weights).total(weights)
        return replace(self, weights=weights, shares=weights / mass, mass=mass)

    @property
    def log_mass(self) -> Array:
        lib = library(self.mass)
        log = lib.xp.log(self.mass)
        fixed = lib.constant(log)
        return log - lib.xp.where(lib.xp.abs(fixed) <= UNIT_ROUNDINGS * ulp(log), fixed, 0.0)

    @property
    @abstractmethod
    def slack(self) -> Array | float:
        """1 / rho, which is 0 where the weights are held exactly."""

    @abstractmethod
    def softened(self, eps: Array) -> "Marginal":
        """This side as a function of its soft minimum, given that its potential is the best one."""

    @abstractmethod
    def target_marginal(self, potential: Array) -> Array:
        """The shares that this side asks for at a potential."""

    @abstractmethod
    def dual(self, potential: Array) -> Array:
        """This side's term of the dual objective. Its gradient is the target marginal."""

    @abstractmethod
    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        """The best potential for a soft minimum whose `dual` is ``level``, or else 0."""

    @abstractmethod
    def as_rows(self, F: Array, eps: Array) -> "Update":
        """How the iteration updates rows whose soft minimum is close to F."""

    @abstractmethod
    def as_columns(self, g: Array, eps: Array) -> "Update":
        """How the iteration updates columns whose potential is close to g."""


class Linearized(NamedTuple):
    """What the Jacobian of an iteration needs to know of the rows."""

    marginal: Array
    free: Array | None = None  # The rows whose sums are held only in total, if there can be any.


class Ceiling(NamedTuple):
    """Where the columns of a `Bounded` side stand with respect to their highest potential."""

    free: Array  # Those that have room for more mass, and so belong at the ceiling.
    rise: Array  # The step in z that would take each column there.


class Update(Record):
    """One side's part in a step of the iteration, for a side that is held exactly.

    ``z`` is a move of the potential in units of eps x damping, and ``s`` holds the row sums of the
    kernel. A side is asked about ``z`` if it is the columns, and about ``s`` if it is the rows.
    """

    shares: Array  # The target marginal at z = 0.

    def damped(self, z: Array) -> Array:
        """The move in units of eps."""
        return z

    def target_marginal(self, z: Array) -> Array:
        return self.shares

    def column_targets(self, z: Array, sums: Array, floor: Array) -> tuple[Array, Ceiling | None]:
        """The target marginal of columns that have these ``sums``, known down to ``floor``."""
        return self.target_marginal(z), None

    def linearize(self, s: Array) -> Linearized:
        """The rows once they have given their best answer to s."""
        return Linearized(self.shares)

    @property
    def weigh(self) -> Weigh:
        """From s to the factors of the rows that answer it best, up to a common factor."""
        return Weigh(self.shares)

    def sweep(self, kernel: Kernel, v: Array) -> tuple[Array, Array]:
        """s = K v, and K.T u for the factors u of the rows that answer it best."""
        return kernel.sweep(v, self.weigh)

    def normalised(self, sums: Array, targets: Array) -> Array:
        """Column sums of the plan, rid of the factor that `weigh` leaves open."""
        return sums

    def gain_of_rows(self, s: Array, df: Array) -> Array:
        """The rise of the rows' dual, in units of eps, if their soft minimum moves by df."""
        return self._gain(self.linearize(s).marginal, df)

    def gain_of_columns(self, targets: Array, z: Array, dz: Array) -> Array:
        """The rise of the columns' dual, in units of eps, from z to z + dz."""
        return self.damped(self._gain(targets, dz))

    def _gain(self, targets: Array, move: Array) -> Array:
        return library(move).dot(targets, move)


class Fixed(Marginal):
    """The plan's marginal is the weights."""

    @classmethod
    def of(cls, weights: Array) -> "Fixed":
        mass = library(weights).total(weights)
        return cls(weights, weights / mass, mass)

    @property
    def slack(self) -> float:
        return 0.0

    def softened(self, eps: Array) -> Marginal:
        return self

    def target_marginal(self, potential: Array) -> Array:
        return self.shares

    def dual(self, potential: Array) -> Array:
        return library(potential).dot(self.shares, potential)

    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        return softmin

    def as_rows(self, F: Array, eps: Array) -> Update:
        return Update(self.shares)

    def as_columns(self, g: Array, eps: Array) -> Update:
        return Update(self.shares)


class Relaxed(Marginal):
    """The marginal p is free, at the price rho KL(p | weights). An infinite rho holds it."""

    rho: Array

    @classmethod
    def like(cls, side: Marginal, rho: Array) -> "Relaxed":
        return cls(side.weights, side.shares, side.mass, rho)

    @property
    def slack(self) -> Array:
        return 1 / self.rho

    @property
    def finite_rho(self) -> tuple[Array, Array]:
        """Where rho is finite, and rho with 1 in place of infinity."""
        finite = self.rho != math.inf
        return finite, library(finite).xp.where(finite, self.rho, 1.0)

    def softened(self, eps: Array) -> Marginal:
        return replace(self, rho=self.rho + eps)

    def target_marginal(self, potential: Array) -> Array:
        lib = library(potential)
        least = -lib.largest(lib.xp.where(self.shares > 0, -lib.constant(potential), -math.inf))
        exponent = bounded((least - potential) * self.slack, self.shares)
        return _of_mass_one(self.shares * lib.xp.exp(exponent))

    def dual(self, potential: Array) -> Array:
        lib, (finite, rho) = library(potential), self.finite_rho
        soft = soft_minimum(potential, self.shares, rho)
        return lib.xp.where(finite, soft, lib.dot(self.shares, potential))

    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        factor = damping(self, eps)
        if level is None:
            return factor * softmin
        # As a mean, since a difference from a huge level would round the soft minimum away.
        return factor * softmin + (eps * self.slack * factor) * level

    def as_rows(self, F: Array, eps: Array) -> Update:
        return self._update(self.softened(eps).target_marginal(F), eps)

    def as_columns(self, g: Array, eps: Array) -> Update:
        return self._update(self.target_marginal(g), eps)

    def _update(self, targets: Array, eps: Array) -> Update:
        return _RelaxedUpdate(targets, damping(self, eps), eps / (self.rho + eps))


class _RelaxedUpdate(Update):
    damping: Array
    give: Array  # 1 - damping, without the rounding of that difference.

    def damped(self, z: Array) -> Array:
        return self.damping * z

    def target_marginal(self, z: Array) -> Array:
        return _of_mass_one(self.shares * library(z).xp.exp(-self.give * z))

    @property
    def weigh(self) -> Weigh:
        return Weigh(self.shares, self.damping)

    def normalised(self, sums: Array, targets: Array) -> Array:
        # Where all pairs are forbidden no mass moves, and so none is misplaced.
        lib = library(sums)
        mass = lib.total(sums)
        return lib.xp.where(mass == 0, targets, sums / mass)

    def linearize(self, s: Array) -> Linearized:
        s = library(s).xp.where(s == 0, 1.0, s)
        return Linearized(_of_mass_one(self.shares * s**self.give))

    def _gain(self, targets: Array, move: Array) -> Array:
        lib = library(move)
        give = lib.at_least(self.give, ulp(move) ** 2)  # At 0 the formula tends to <targets, move>.
        return -lib.xp.log1p(lib.dot(targets, lib.xp.expm1(-give * move))) / give


def _of_mass_one(weights: Array) -> Array:
    return weights / library(weights).total(weights)


def damping(side: Marginal, eps: Array) -> Array:
    """rho / (rho + eps): the best potential over the soft minimum."""
    return 1 / (1 + eps * side.slack)


def penalty(side: Marginal, divergence: Array) -> Array | float:
    """The price of a marginal at this KL divergence from the weights."""
    if not isinstance(side, Relaxed):
        return 0.0
    finite, rho = side.finite_rho
    return library(rho).xp.where(finite, rho * divergence, 0.0)


def dual_gradient(side: Marginal, excess: Array) -> Array:
    """The gradient of a fixed or relaxed side's dual for the shares, where that dual is 0."""
    if not isinstance(side, Relaxed):
        return excess
    xp, (finite, rho) = library(excess).xp, side.finite_rho
    return xp.where(finite, -rho * xp.expm1(bounded(-excess / rho, side.shares)), excess)


def cooled(side: Marginal, potential: Array, old: Array, new: Array) -> Array:
    """The potential at another eps, for the same soft minimum."""
    if not isinstance(side, Relaxed):
        return potential
    change = damping(side, new) / damping(side, old) - 1
    return potential + change * (potential - side.dual(potential))
