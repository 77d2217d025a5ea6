"""The marginal of partial transport: at most the weights, and of a given mass in all.

Its potential has a ceiling. Points below the ceiling are full, and those at it are free: they take
whatever mass the full ones leave. So a side behaves like a `Fixed` one whose free points are merged
into one, and each update finds out anew which those are.
"""

import math
from abc import abstractmethod
from typing import NamedTuple, Self

from .._backend import Array, Record, library, replace, ulp
from .arithmetic import capped_exponent, log_of_positive, safe_divide, soft_minimum
from .cost import Kernel, ProxDiv, absorption_threshold

# Pour a mass of 1 into points that each hold at most ``room`` times their share.
#
# Points with a larger ``logs`` fill first. A point that is not full is called free.

# Mass that full points leave over is put down to rounding up to this many ulps. Otherwise k of n
# equal weights would leave a remainder for the next point, which may be an outlier.
REMAINDER_ULPS = 4
# What a running sum in float64 may add to that remainder, at any length.
RUNNING_ERROR = 1e-11
# The largest exponent in a running sum. A point so far above the last to fill is full.
SPAN = 60.0


class Filled(NamedTuple):
    logs: Array  # Of each point's mass over its share.
    level: Array  # What is added to the given logs at a free point.
    free: Array  # Some point that has a share is free, if only just.


class _Queue(NamedTuple):
    """The points from the last to fill to the first, in the widest float."""

    logs: Array
    shares: Array
    left: Array  # The mass that remains once all later entries are full.
    reached: Array  # Whether that is more than a rounding remainder, and the point has a share.


def _queue(logs: Array, shares: Array, capacity: Array) -> _Queue:
    lib = library(logs)
    xp, wide, remainder = lib.xp, lib.floats(logs)[1], REMAINDER_ULPS * ulp(logs)
    remainder += min(logs.shape[-1] * lib.ulp(wide), RUNNING_ERROR)
    logs, shares, capacity = lib.constant((logs, shares, capacity))
    order = xp.argsort(logs, axis=-1, stable=False)
    logs, shares, capacity = (
        xp.astype(x, wide) for x in (lib.take(logs, order), lib.take(shares, order), capacity)
    )
    up_to = xp.cumulative_sum(shares, axis=-1)
    after = xp.flip(xp.cumulative_sum(xp.flip(shares, axis=-1), axis=-1), axis=-1)
    after = xp.concat([after[..., 1:], xp.zeros_like(after[..., :1])], axis=-1)
    left = _left(capacity, up_to, after)
    # A side without room to spare is filled to its lightest point.
    return _Queue(logs, shares, left, (shares > 0) & ((left > remainder) | (capacity == 1)))


def _left(capacity: Array, free: Array, full: Array) -> Array:
    """The mass for the free points, from the shares of each kind, by whichever cancels less."""
    return library(capacity).xp.where(
        capacity < 2, capacity * free - (capacity - 1), 1 - capacity * full
    )


def mass_left_for(free: Array, shares: Array, capacity: Array) -> Array:
    lib = library(shares)
    parts = (lib.total(lib.xp.where(kind, shares, 0.0)) for kind in (free, ~free))
    return _left(capacity, *parts)


def _last(queue: _Queue) -> Array:
    lib = library(queue.logs)
    return lib.least(lib.xp.where(queue.reached, queue.logs, math.inf))


def last_filled(logs: Array, shares: Array, capacity: Array) -> Array:
    """The ``logs`` of the last point to get mass if each is filled in turn. It is a constant."""
    return library(logs).xp.astype(_last(_queue(logs, shares, capacity)), logs.dtype)


def fill_in_turn(logs: Array, shares: Array, capacity: Array) -> tuple[Array, Array]:
    """The masses if each point is filled in turn and ties share alike; and `last_filled`."""
    lib, last = library(logs), last_filled(logs, shares, capacity)
    xp = lib.xp
    full, tied = logs > last, xp.where(logs == last, shares, 0.0)
    rest = mass_left_for(~full, shares, capacity) * (tied / lib.total(tied))
    return xp.where(full, capacity * shares, rest), last


def fill(logs: Array, shares: Array, capacity: Array) -> Filled:
    """The masses shares x min(room, exp(logs + level)), for the level at which they sum to 1.

    Taking the first k points for full and the others for free overstates the sum at any level. So
    each k gives a lower bound on the level, and the right k attains it.
    """
    lib, queue = library(logs), _queue(logs, shares, capacity)
    xp, last, top = lib.xp, _last(queue), lib.xp.log(capacity)
    terms = queue.shares * xp.exp(lib.clip(queue.logs - last, -8 * SPAN, SPAN))
    factors = xp.where(queue.reached, queue.left / xp.cumulative_sum(terms, axis=-1), 0.0)
    level, last = (xp.astype(x, logs.dtype) for x in (xp.log(lib.largest(factors)), last))
    level, logs = xp.minimum(level, lib.constant(top)), logs - last
    free = lib.constant(logs) + level <= lib.constant(top)
    if lib.may_differentiate((logs, shares, capacity)):
        mass = lib.dot(shares, xp.where(free, xp.exp(xp.where(free, logs + level, 0.0)), 0.0))
        left = mass_left_for(free, shares, capacity)
        level = level + xp.log((lib.constant(mass) + (left - lib.constant(left))) / mass)
    return Filled(xp.where(free, logs + level, top), level - last, free)


def mean_over_free(values: Array, masses: Array, free: Array) -> Array:
    """``values``, with their mean in place of those at the free points, which move as one."""
    lib = library(values)
    masses = lib.xp.where(free, masses, 0.0)
    total = lib.total(masses)
    mean = lib.dot(masses, lib.xp.where(masses > 0, values, 0.0))
    return lib.xp.where(free, safe_divide(mean, total), values)


# What one side of a plan is asked to sum to: its weights exactly, or only for a price.
#
# Solvers find a plan of mass 1, and its mass is settled afterwards. So a marginal speaks of shares,
# which sum to 1, and a constant added to a potential changes nothing but its term of the dual.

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
    def proxdiv(self) -> ProxDiv:
        """From s to the factors of the rows that answer it best, up to a common factor."""
        return ProxDiv(self.shares)

    def sweep(self, kernel: Kernel, v: Array) -> tuple[Array, Array]:
        """s = K v, and K.T u for the factors u of the rows that answer it best."""
        return kernel.sweep(v, self.proxdiv)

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
        exponent = capped_exponent((least - potential) * self.slack, self.shares)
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
    def proxdiv(self) -> ProxDiv:
        return ProxDiv(self.shares, self.damping)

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
    return xp.where(finite, -rho * xp.expm1(capped_exponent(-excess / rho, side.shares)), excess)


def at_new_eps(side: Marginal, potential: Array, old: Array, new: Array) -> Array:
    """The potential at another eps, for the same soft minimum."""
    if not isinstance(side, Relaxed):
        return potential
    change = damping(side, new) / damping(side, old) - 1
    return potential + change * (potential - side.dual(potential))


# No move within a kernel's reach fills or frees a point that is this many reaches from the ceiling.
DEPTH_LIMIT = 10
# A row this many reaches below its share is left out of a step, or its products would be subnormal.
IDLE = 1.5


class Bounded(Marginal):
    moved: Array  # The mass of the plan.

    @classmethod
    def like(cls, side: Marginal, moved: Array) -> "Bounded":
        return cls(side.weights, side.shares, side.mass, moved)

    def on(self, weights: Array) -> Self:
        """The same share of other weights is moved."""
        side = super().on(weights)
        return replace(side, moved=side.mass / self.capacity)

    @property
    def capacity(self) -> Array:
        """The most that a point takes of a plan of mass 1, over its share. It is at least 1."""
        lib, capacity = library(self.mass), self.mass / self.moved
        spare = lib.constant(capacity) - 1
        return capacity - lib.xp.where(spare <= UNIT_ROUNDINGS * ulp(capacity), spare, 0.0)

    @property
    def slack(self) -> float:
        return 0.0

    def ceiling(self, potential: Array) -> Array:
        lib = library(potential)
        return lib.largest(lib.xp.where(self.weights == 0, -math.inf, potential))

    def below_ceiling(self, potential: Array) -> Array:
        """The potential less its ceiling: what a unit more of each weight is worth."""
        return library(potential).at_most(potential - self.ceiling(potential), 0.0)

    def softened(self, eps: Array) -> Marginal:
        return _Softened(self.weights, self.shares, self.mass, self.moved, eps)

    def target_marginal(self, potential: Array) -> Array:
        return fill_in_turn(-potential, self.shares, self.capacity)[0]

    def dual(self, potential: Array) -> Array:
        lib, last = library(potential), self.last(potential)
        below = lib.xp.where((potential < last) & (self.shares > 0), potential - last, 0.0)
        return last + self.capacity * lib.dot(self.shares, below)

    def last(self, potential: Array) -> Array:
        """The highest potential that gets mass if the lowest are filled first."""
        return -last_filled(-potential, self.shares, self.capacity)

    def filled(self, softmin: Array, eps: Array) -> tuple[Filled, Array]:
        """The best masses for a soft minimum, and the ceiling of the potential that gives them."""
        logs, last = self._logs(softmin, eps)
        filled = fill(logs, self.shares, self.capacity)
        return filled, last + eps * filled.level

    def _logs(self, potential: Array, eps: Array) -> tuple[Array, Array]:
        """How far each point is below the `last` one, in units of eps; and that potential."""
        lib, last = library(potential), self.last(potential)
        far = DEPTH_LIMIT * absorption_threshold(potential) * lib.constant(eps)
        return lib.clip(last - potential, -far, far) / eps, last

    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        xp, (filled, ceiling) = library(softmin).xp, self.filled(softmin, eps)
        return xp.where(filled.free, ceiling, softmin + eps * xp.log(self.capacity))

    def as_rows(self, F: Array, eps: Array) -> "BoundedRows":
        return BoundedRows(self.shares, self.capacity, self._logs(F, eps)[0])

    def as_columns(self, g: Array, eps: Array) -> "BoundedColumns":
        return BoundedColumns(self.shares, self.capacity, self._logs(g, eps)[0])


class _Softened(Bounded):
    eps: Array

    def target_marginal(self, potential: Array) -> Array:
        return self.shares * library(potential).xp.exp(self.filled(potential, self.eps)[0].logs)

    def dual(self, potential: Array) -> Array:
        lib, (filled, ceiling) = library(potential), self.filled(potential, self.eps)
        xp = lib.xp
        below = (potential - ceiling) + self.eps * xp.log(self.capacity)
        below = xp.where(filled.free | (self.shares == 0), 0.0, below)
        return ceiling + self.capacity * lib.dot(self.shares, below)


class _BoundedUpdate(Update):
    capacity: Array
    depth: Array  # Of the kernel's potential below its ceiling, in units of eps.

    def masses(self, filled: Filled) -> Array:
        return self.shares * library(self.capacity).xp.exp(filled.logs)

    def _gained(
        self, masses: tuple[Array, Array], below: tuple[Array, Array], move: Array
    ) -> Array:
        """The change of <masses, below>, where ``below`` changes by ``move``."""
        lib = library(move)
        old, new = (m * lib.at_most(x, 0.0) for m, x in zip(masses, below, strict=True))
        return lib.total(lib.xp.where((below[0] < 0) & (below[1] < 0), masses[0] * move, new - old))


class BoundedRows(_BoundedUpdate):
    def filled(self, log_s: Array) -> Filled:
        return fill(self.depth + log_s, self.shares, self.capacity)

    def _at(self, s: Array) -> Filled:
        return self.filled(log_of_positive(s))

    def target_marginal(self, z: Array) -> Array:
        return self.masses(self.filled(-z))

    def linearize(self, s: Array) -> Linearized:
        filled = self._at(s)
        return Linearized(self.masses(filled), filled.free)

    def sweep(self, kernel: Kernel, v: Array) -> tuple[Array, Array]:
        """In two passes, since no row's factor is known before all the row sums are."""
        filled = self._at(s := kernel.rows(v))
        rows = library(s).xp.where(
            filled.logs < -IDLE * absorption_threshold(s), 0.0, self.masses(filled)
        )
        return s, kernel.columns(ProxDiv(rows)(s))

    def gain_of_rows(self, s: Array, df: Array) -> Array:
        lib = library(s)
        xp = lib.xp
        log_s = log_of_positive(s)
        old, new, top = self.filled(log_s), self.filled(log_s - df), xp.log(self.capacity)
        below = (
            top - (self.depth + log_s + old.level),
            top - (self.depth + (log_s - df) + new.level),
        )
        rise = new.level - old.level
        gain = rise + self._gained((self.masses(old), self.masses(new)), below, df - rise)
        # What the rounding of the levels may hide must not count against a step.
        return gain + REMAINDER_ULPS * ulp(s) * (1 + xp.abs(old.level))


class BoundedColumns(_BoundedUpdate):
    def filled(self, z: Array, logs: Array) -> Filled:
        """The best masses, if the columns have ``logs`` of their sums over their shares at z."""
        return fill(logs + (self.depth - z), self.shares, self.capacity)

    def column_targets(self, z: Array, sums: Array, floor: Array) -> tuple[Array, Ceiling]:
        xp = library(z).xp
        filled = self.filled(z, xp.log((sums + floor) / (self.shares + floor)))
        free = filled.free & (self.shares > 0)
        # A side without room to spare has no ceiling but its highest potential.
        held = free | (self.shares > 0) & (self.capacity > 1)
        rise = xp.where(held, filled.level + (self.depth - z), math.inf)
        return self.masses(filled), Ceiling(free, rise)

    def gain_of_columns(self, targets: Array, z: Array, dz: Array) -> Array:
        logs = self.depth - z, self.depth - (z + dz)
        (old, first), (new, last) = (fill_in_turn(x, self.shares, self.capacity) for x in logs)
        rise, below = first - last, (first - logs[0], last - logs[1])
        return rise + self._gained((old, new), below, dz - rise)
