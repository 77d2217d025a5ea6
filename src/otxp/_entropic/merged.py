"""Accelerated steps for partial transport, in which the free columns move as one.

The dual objective has a crease where potentials meet their ceiling, and is smooth along it. So a
step that any accelerator proposes is brought back to the crease.
"""

from .._arrays import Array, library
from .._core.filling import pooled
from .driver import Map, Point, Steps


class Merged:
    def __init__(self, inner: Steps) -> None:
        self.inner, self.refresh_every = inner, inner.refresh_every

    def begin(self, g: Array) -> object:
        return self.inner.begin(g)

    def propose(self, iteration: Map, memory: object, point: Point) -> tuple[Array, Array]:
        xp, (free, rise), point = library(point.z).xp, point.extra.openings, _as_one(point)
        step, plain = self.inner.propose(iteration, memory, point)
        beyond = pooled(step - point.residual, point.weight, free)
        ceiling = rise + library(step).largest(xp.where(free, beyond, -xp.inf))
        return xp.where(free, ceiling, xp.minimum(step, ceiling)), plain

    def learn(self, memory: object, old: Point, new: Point, accepted: Array) -> object:
        return self.inner.learn(memory, _as_one(old), _as_one(new), accepted)

    def refresh(self, iteration: Map, memory: object, point: Point) -> object:
        return self.inner.refresh(iteration, memory, point)


def _as_one(point: Point) -> Point:
    """The free columns weigh alike, and head for the ceiling even if their mass underflows."""
    xp, (free, rise) = library(point.z).xp, point.extra.openings
    weight = pooled(point.weight, xp.ones_like(point.weight), free)
    return point._replace(residual=xp.where(free, rise, point.residual), weight=weight)
