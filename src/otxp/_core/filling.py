"""Pour a mass of 1 into points that each hold at most ``room`` times their share.

Points with a larger ``logs`` fill first. A point that is not full is called free.
"""

import math
from typing import NamedTuple

from .._arrays import Array, library, ulp
from .kernel import over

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


def _queue(logs: Array, shares: Array, room: Array) -> _Queue:
    lib = library(logs)
    xp, wide, remainder = lib.xp, lib.floats(logs)[1], REMAINDER_ULPS * ulp(logs)
    remainder += min(logs.shape[-1] * lib.ulp(wide), RUNNING_ERROR)
    logs, shares, room = lib.constant((logs, shares, room))
    order = xp.argsort(logs, axis=-1, stable=False)
    logs, shares, room = (
        xp.astype(x, wide) for x in (lib.take(logs, order), lib.take(shares, order), room)
    )
    up_to = xp.cumulative_sum(shares, axis=-1)
    after = xp.flip(xp.cumulative_sum(xp.flip(shares, axis=-1), axis=-1), axis=-1)
    after = xp.concat([after[..., 1:], xp.zeros_like(after[..., :1])], axis=-1)
    left = _left(room, up_to, after)
    # A side without room to spare is filled to its lightest point.
    return _Queue(logs, shares, left, (shares > 0) & ((left > remainder) | (room == 1)))


def _left(room: Array, free: Array, full: Array) -> Array:
    """The mass for the free points, from the shares of each kind, by whichever cancels less."""
    return library(room).xp.where(room < 2, room * free - (room - 1), 1 - room * full)


def left_for(free: Array, shares: Array, room: Array) -> Array:
    lib = library(shares)
    parts = (lib.total(lib.xp.where(kind, shares, 0.0)) for kind in (free, ~free))
    return _left(room, *parts)


def _last(queue: _Queue) -> Array:
    lib = library(queue.logs)
    return lib.least(lib.xp.where(queue.reached, queue.logs, math.inf))


def last_filled(logs: Array, shares: Array, room: Array) -> Array:
    """The ``logs`` of the last point to get mass if each is filled in turn. It is a constant."""
    return library(logs).xp.astype(_last(_queue(logs, shares, room)), logs.dtype)


def fill_in_turn(logs: Array, shares: Array, room: Array) -> tuple[Array, Array]:
    """The masses if each point is filled in turn and ties share alike; and `last_filled`."""
    lib, last = library(logs), last_filled(logs, shares, room)
    xp = lib.xp
    full, tied = logs > last, xp.where(logs == last, shares, 0.0)
    rest = left_for(~full, shares, room) * (tied / lib.total(tied))
    return xp.where(full, room * shares, rest), last


def fill(logs: Array, shares: Array, room: Array) -> Filled:
    """The masses shares x min(room, exp(logs + level)), for the level at which they sum to 1.

    Taking the first k points for full and the others for free overstates the sum at any level. So
    each k gives a lower bound on the level, and the right k attains it.
    """
    lib, queue = library(logs), _queue(logs, shares, room)
    xp, last, top = lib.xp, _last(queue), lib.xp.log(room)
    terms = queue.shares * xp.exp(lib.clip(queue.logs - last, -8 * SPAN, SPAN))
    factors = xp.where(queue.reached, queue.left / xp.cumulative_sum(terms, axis=-1), 0.0)
    level, last = (xp.astype(x, logs.dtype) for x in (xp.log(lib.largest(factors)), last))
    level, logs = xp.minimum(level, lib.constant(top)), logs - last
    free = lib.constant(logs) + level <= lib.constant(top)
    if lib.may_differentiate((logs, shares, room)):
        mass = lib.dot(shares, xp.where(free, xp.exp(xp.where(free, logs + level, 0.0)), 0.0))
        left = left_for(free, shares, room)
        level = level + xp.log((lib.constant(mass) + (left - lib.constant(left))) / mass)
    return Filled(xp.where(free, logs + level, top), level - last, free)


def pooled(values: Array, masses: Array, free: Array) -> Array:
    """``values``, with their mean in place of those at the free points, which move as one."""
    lib = library(values)
    masses = lib.xp.where(free, masses, 0.0)
    total = lib.total(masses)
    mean = lib.dot(masses, lib.xp.where(masses > 0, values, 0.0))
    return lib.xp.where(free, over(mean, total), values)
