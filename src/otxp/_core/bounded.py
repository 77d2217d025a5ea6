"""The marginal of partial transport: at most the weights, and of a given mass in all.

Its potential has a ceiling. Points below the ceiling are full, and those at it are free: they take
whatever mass the full ones leave. So a side behaves like a `Fixed` one whose free points are merged
into one, and each update finds out anew which those are.
"""

import math
from typing import Self

from .._arrays import Array, library, replace, ulp
from .filling import REMAINDER_ULPS, Filled, fill, fill_in_turn, last_filled
from .kernel import Kernel, Weigh, log_of_positive, reach
from .marginal import UNIT_ROUNDINGS, Ceiling, Linearized, Marginal, Update

# No move within a kernel's reach fills or frees a point that is this many reaches from the ceiling.
FAR = 10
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
        return replace(side, moved=side.mass / self.room)

    @property
    def room(self) -> Array:
        """The most that a point takes of a plan of mass 1, over its share. It is at least 1."""
        lib, room = library(self.mass), self.mass / self.moved
        spare = lib.constant(room) - 1
        return room - lib.xp.where(spare <= UNIT_ROUNDINGS * ulp(room), spare, 0.0)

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
        return fill_in_turn(-potential, self.shares, self.room)[0]

    def dual(self, potential: Array) -> Array:
        lib, last = library(potential), self.last(potential)
        below = lib.xp.where((potential < last) & (self.shares > 0), potential - last, 0.0)
        return last + self.room * lib.dot(self.shares, below)

    def last(self, potential: Array) -> Array:
        """The highest potential that gets mass if the lowest are filled first."""
        return -last_filled(-potential, self.shares, self.room)

    def filled(self, softmin: Array, eps: Array) -> tuple[Filled, Array]:
        """The best masses for a soft minimum, and the ceiling of the potential that gives them."""
        logs, last = self._logs(softmin, eps)
        filled = fill(logs, self.shares, self.room)
        return filled, last + eps * filled.level

    def _logs(self, potential: Array, eps: Array) -> tuple[Array, Array]:
        """How far each point is below the `last` one, in units of eps; and that potential."""
        lib, last = library(potential), self.last(potential)
        far = FAR * reach(potential) * lib.constant(eps)
        return lib.clip(last - potential, -far, far) / eps, last

    def prox(self, softmin: Array, eps: Array, level: Array | None = None) -> Array:
        xp, (filled, ceiling) = library(softmin).xp, self.filled(softmin, eps)
        return xp.where(filled.free, ceiling, softmin + eps * xp.log(self.room))

    def as_rows(self, F: Array, eps: Array) -> "BoundedRows":
        return BoundedRows(self.shares, self.room, self._logs(F, eps)[0])

    def as_columns(self, g: Array, eps: Array) -> "BoundedColumns":
        return BoundedColumns(self.shares, self.room, self._logs(g, eps)[0])


class _Softened(Bounded):
    eps: Array

    def target_marginal(self, potential: Array) -> Array:
        return self.shares * library(potential).xp.exp(self.filled(potential, self.eps)[0].logs)

    def dual(self, potential: Array) -> Array:
        lib, (filled, ceiling) = library(potential), self.filled(potential, self.eps)
        xp = lib.xp
        below = (potential - ceiling) + self.eps * xp.log(self.room)
        below = xp.where(filled.free | (self.shares == 0), 0.0, below)
        return ceiling + self.room * lib.dot(self.shares, below)


class _BoundedUpdate(Update):
    room: Array
    depth: Array  # Of the kernel's potential below its ceiling, in units of eps.

    def masses(self, filled: Filled) -> Array:
        return self.shares * library(self.room).xp.exp(filled.logs)

    def _gained(
        self, masses: tuple[Array, Array], below: tuple[Array, Array], move: Array
    ) -> Array:
        """The change of <masses, below>, where ``below`` changes by ``move``."""
        lib = library(move)
        old, new = (m * lib.at_most(x, 0.0) for m, x in zip(masses, below, strict=True))
        return lib.total(lib.xp.where((below[0] < 0) & (below[1] < 0), masses[0] * move, new - old))


class BoundedRows(_BoundedUpdate):
    def filled(self, log_s: Array) -> Filled:
        return fill(self.depth + log_s, self.shares, self.room)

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
        rows = library(s).xp.where(filled.logs < -IDLE * reach(s), 0.0, self.masses(filled))
        return s, kernel.columns(Weigh(rows)(s))

    def gain_of_rows(self, s: Array, df: Array) -> Array:
        lib = library(s)
        xp = lib.xp
        log_s = log_of_positive(s)
        old, new, top = self.filled(log_s), self.filled(log_s - df), xp.log(self.room)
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
        return fill(logs + (self.depth - z), self.shares, self.room)

    def column_targets(self, z: Array, sums: Array, floor: Array) -> tuple[Array, Ceiling]:
        xp = library(z).xp
        filled = self.filled(z, xp.log((sums + floor) / (self.shares + floor)))
        free = filled.free & (self.shares > 0)
        # A side without room to spare has no ceiling but its highest potential.
        held = free | (self.shares > 0) & (self.room > 1)
        rise = xp.where(held, filled.level + (self.depth - z), math.inf)
        return self.masses(filled), Ceiling(free, rise)

    def gain_of_columns(self, targets: Array, z: Array, dz: Array) -> Array:
        logs = self.depth - z, self.depth - (z + dz)
        (old, first), (new, last) = (fill_in_turn(x, self.shares, self.room) for x in logs)
        rise, below = first - last, (first - logs[0], last - logs[1])
        return rise + self._gained((old, new), below, dz - rise)
