"""The sides of partial transport: each point moves at most its weight, and a given mass in all.

The potential of such a side has an upper limit, its ceiling. A point whose potential is below the
ceiling is full: it moves all its weight. The points at the ceiling are free: they share the mass
that the full ones leave. So the side behaves like a `Fixed` one whose free points are merged into
one, and each update finds out anew which those are, by water-filling.

In a plan of mass 1, a point holds at most ``capacity`` times its share. The water-filling functions
come first. They take ``logs``, and points with larger logs fill first.
"""

import math
from typing import NamedTuple, Self

from .._backend import Array, library, may_differentiate, replace, ulp
from .arithmetic import log_of_positive, safe_divide
from .cost import absorption_threshold
from .marginal import UNIT_ROUNDINGS, Ceiling, CoupledRows, Marginal, Response, Update

# If the full points leave no more mass than this many ulps, it counts as a rounding remainder and
# goes nowhere. Otherwise, moving k of n equal weights would give a little mass to the next point,
# which may be an outlier with a huge cost.
REMAINDER_ULPS = 4
# The most that a cumulative sum in float64 may add to that remainder, at any length.
RUNNING_ERROR = 1e-11
# The largest exponent in a cumulative sum, which is then finite in float32. A point whose log is
# that far above that of the last point to fill is certainly full.
SPAN = 60.0
# A potential's distance from the ceiling is clipped at this many absorption thresholds. From that
# far, no move on one kernel can fill or free a point, and huge costs stay finite over eps.
DEPTH_LIMIT = 10


class Filled(NamedTuple):
    """The result of water-filling."""

    logs: Array  # For each point, log(its mass / its share).
    # The constant that is added to the given logs at the free points.
    level: Array
    # At least one point with a positive share is free, even if it is all but full.
    free: Array


class _Queue(NamedTuple):
    """The points in order from the last to fill to the first, in the widest float."""

    logs: Array
    shares: Array
    # The mass that remains for a point and those before it, once all after it are full.
    left: Array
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
    # If all of a side's mass moves, even its lightest point must get its share.
    return _Queue(logs, shares, left, (shares > 0) & ((left > remainder) | (capacity == 1)))


def _left(capacity: Array, free: Array, full: Array) -> Array:
    """The mass that remains for the free points, from the total shares of the free and the full.

    The two formulas are equal. The first cancels less if nearly all the mass moves.
    """
    return library(capacity).xp.where(
        capacity < 2, capacity * free - (capacity - 1), 1 - capacity * full
    )


def mass_left_for(free: Array, shares: Array, capacity: Array) -> Array:
    """The mass that remains for the points ``free`` once all others are full."""
    lib = library(shares)
    parts = (lib.total(lib.xp.where(kind, shares, 0.0)) for kind in (free, ~free))
    return _left(capacity, *parts)


def _last(queue: _Queue) -> Array:
    lib = library(queue.logs)
    return lib.least(lib.xp.where(queue.reached, queue.logs, math.inf))


def last_filled(logs: Array, shares: Array, capacity: Array) -> Array:
    """The log of the last point to get mass, if each is filled in turn. It has no derivative."""
    return library(logs).xp.astype(_last(_queue(logs, shares, capacity)), logs.dtype)


def fill_in_turn(logs: Array, shares: Array, capacity: Array) -> tuple[Array, Array]:
    """The masses if each point is filled in turn, as they are at eps = 0; and `last_filled`.

    Points that tie for the last place share what remains in proportion to their shares.
    """
    lib, last = library(logs), last_filled(logs, shares, capacity)
    xp = lib.xp
    full, tied = logs > last, xp.where(logs == last, shares, 0.0)
    rest = mass_left_for(~full, shares, capacity) * (tied / lib.total(tied))
    return xp.where(full, capacity * shares, rest), last


def fill(logs: Array, shares: Array, capacity: Array) -> Filled:
    """The masses shares x min(capacity, exp(logs + level)), at the level where they sum to 1.

    Counting the first k points as full and the others as free overstates the sum at any level. So
    each k gives a lower bound on the level. The right k attains it, so the level is the largest of
    those bounds.
    """
    lib, queue = library(logs), _queue(logs, shares, capacity)
    xp, last, top = lib.xp, _last(queue), lib.xp.log(capacity)
    terms = queue.shares * xp.exp(lib.clip(queue.logs - last, -8 * SPAN, SPAN))
    factors = xp.where(queue.reached, queue.left / xp.cumulative_sum(terms, axis=-1), 0.0)
    level, last = (xp.astype(x, logs.dtype) for x in (xp.log(lib.largest(factors)), last))
    level, logs = xp.minimum(level, lib.constant(top)), logs - last
    free = lib.constant(logs) + level <= lib.constant(top)
    if may_differentiate((logs, shares, capacity)):
        # The level was found from constants. This adds 0 to it, but with the right derivative.
        mass = lib.dot(shares, xp.where(free, xp.exp(xp.where(free, logs + level, 0.0)), 0.0))
        left = mass_left_for(free, shares, capacity)
        level = level + xp.log((lib.constant(mass) + (left - lib.constant(left))) / mass)
    return Filled(xp.where(free, logs + level, top), level - last, free)


def mean_over_free(values: Array, masses: Array, free: Array) -> Array:
    """``values``, with those at the free points replaced by their mean under ``masses``."""
    lib = library(values)
    masses = lib.xp.where(free, masses, 0.0)
    total = lib.total(masses)
    mean = lib.dot(masses, lib.xp.where(masses > 0, values, 0.0))
    return lib.xp.where(free, safe_divide(mean, total), values)


class Bounded(Marginal):
    """The plan's marginal is at most the weights, and has the mass ``moved``."""

    moved: Array  # The mass of the plan.

    @classmethod
    def like(cls, side: Marginal, moved: Array) -> "Bounded":
        return cls(side.weights, side.shares, side.mass, moved)

    def on(self, weights: Array) -> Self:
        """The same constraint for other weights, of which the same fraction moves."""
        side = super().on(weights)
        return replace(side, moved=side.mass / self.capacity)

    @property
    def capacity(self) -> Array:
        """The side's mass over the plan's. It is exactly 1 if the two differ only by rounding."""
        lib, capacity = library(self.mass), self.mass / self.moved
        spare = lib.constant(capacity) - 1
        return capacity - lib.xp.where(spare <= UNIT_ROUNDINGS * ulp(capacity), spare, 0.0)

    def ceiling(self, potential: Array) -> Array:
        """The highest potential of a point that has weight."""
        lib = library(potential)
        return lib.largest(lib.xp.where(self.weights == 0, -math.inf, potential))

    def below_ceiling(self, potential: Array) -> Array:
        """The potential less its ceiling, which is the derivative of the value for each bound."""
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
        """How far each potential is below the `last` one, in units of eps; and that last one."""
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
    """`Bounded.softened`: water-filling at this eps takes the place of filling in turn."""

    eps: Array

    def target_marginal(self, potential: Array) -> Array:
        return self.shares * library(potential).xp.exp(self.filled(potential, self.eps)[0].logs)

    def dual(self, potential: Array) -> Array:
        lib, (filled, ceiling) = library(potential), self.filled(potential, self.eps)
        xp = lib.xp
        below = (potential - ceiling) + self.eps * xp.log(self.capacity)
        below = xp.where(filled.free | (self.shares == 0), 0.0, below)
        return ceiling + self.capacity * lib.dot(self.shares, below)


def _change(masses: tuple[Array, Array], below: tuple[Array, Array], move: Array) -> Array:
    """The change of <masses, min(below, 0)> from the first of each pair to the second.

    ``move`` is the change of ``below``. At a point that stays full it is used in place of a
    difference, which would cancel.
    """
    lib = library(move)
    old, new = (m * lib.at_most(x, 0.0) for m, x in zip(masses, below, strict=True))
    return lib.total(lib.xp.where((below[0] < 0) & (below[1] < 0), masses[0] * move, new - old))


class BoundedRows(CoupledRows):
    capacity: Array
    depth: Array  # How far the absorbed potential is below that of the last point to fill, in eps.

    def filled(self, log_s: Array) -> Filled:
        """The best masses, if the kernel's rows sum to exp(log_s)."""
        return fill(self.depth + log_s, self.shares, self.capacity)

    def response(self, log_s: Array) -> Response:
        logs, _, free = self.filled(log_s)
        return Response(logs, free)

    def gain_of_rows(self, s: Array, df: Array) -> Array:
        xp, log_s = library(s).xp, log_of_positive(s)
        old, new, top = self.filled(log_s), self.filled(log_s - df), xp.log(self.capacity)
        below = (
            top - (self.depth + log_s + old.level),
            top - (self.depth + (log_s - df) + new.level),
        )
        rise = new.level - old.level
        gain = rise + _change((self.masses(old.logs), self.masses(new.logs)), below, df - rise)
        # The solver must not reject a step for what is only the rounding of the levels.
        return gain + REMAINDER_ULPS * ulp(s) * (1 + xp.abs(old.level))


class BoundedColumns(Update):
    capacity: Array
    depth: Array  # As in `BoundedRows`.

    def filled(self, z: Array, logs: Array) -> Filled:
        """The best masses after the move z, where ``logs`` is log(column sums / shares)."""
        return fill(logs + (self.depth - z), self.shares, self.capacity)

    def moved(self, z: Array) -> Self:
        return replace(self, depth=self.depth - z)

    def reweighted(self, factors: Array) -> Self:
        """The plan keeps its mass. If all of this side's mass moved, it still does."""
        lib = library(factors)
        capacity = lib.at_least(self.capacity * lib.dot(self.shares, factors), 1.0)
        capacity = lib.xp.where(self.capacity == 1, 1.0, capacity)
        return replace(super().reweighted(factors), capacity=capacity)

    def column_targets(self, z: Array, sums: Array, floor: Array) -> tuple[Array, Ceiling]:
        xp = library(z).xp
        filled = self.filled(z, xp.log((sums + floor) / (self.shares + floor)))
        free = filled.free & (self.shares > 0)
        # If all of a side's mass moves, the potentials of its full points have no upper limit.
        limited = free | (self.shares > 0) & (self.capacity > 1)
        rise = xp.where(limited, filled.level + (self.depth - z), math.inf)
        return self.shares * xp.exp(filled.logs), Ceiling(free, rise)

    def gain_of_columns(self, targets: Array, z: Array, dz: Array) -> Array:
        logs = self.depth - z, self.depth - (z + dz)
        (old, first), (new, last) = (fill_in_turn(x, self.shares, self.capacity) for x in logs)
        rise, below = first - last, (first - logs[0], last - logs[1])
        return rise + _change((old, new), below, dz - rise)
