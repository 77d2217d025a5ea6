"""One matrix of costs within a support that both measures share."""

import math

import numpy as np

from .._arrays import Array, Host, library, ulp
from .._core.cost import Cost
from .._errors import Sound, first_at, require
from .._kernels import opaque
from .convert import Arguments, as_real
from .form import Outline
from .matrix import Entries

# Roundings by which two costs that should be equal may differ, at their size plus the mean's.
ROUNDINGS = 100


class Shared(Entries):
    """The three problems of a divergence all read this one matrix."""

    def _outline(self, given: Arguments) -> Outline:
        outline = super()._outline(given)
        if outline.n != outline.m:
            raise ValueError(
                f"cost is {outline.n} x {outline.m}, but the divergence needs the square matrix "
                "within one support that a and b share. For two supports, pass a PointCloud."
            )
        return outline

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Sound]:
        cost, sound = super()._cost(given, a, b)
        return cost, sound & _require_symmetry(given.arrays["cost"], a, b)

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Sound]]:
        # Unsound input is marked by NaN in a, which the problem within b would not see.
        sound = ~library(a).xp.isnan(a[..., :1])
        return [(cost, True), (cost, library(a).known(sound) or sound)]

    @property
    def _is_distance(self) -> bool:
        matrix = as_real("cost", self.matrix)
        lib = library(matrix)
        return lib.known(~(lib.constant(matrix) < 0))


def _require_symmetry(matrix: Array, a: Array, b: Array) -> Sound:
    """Among the points that a or b weighs. The matrix is judged once, whatever the batch."""
    lib = library(a)
    xp, matrix, n = lib.xp, lib.constant(matrix), matrix.shape[-1]
    flaws = opaque(_flaws, matrix)
    if lib.known(~flaws):
        return True
    present = (a > 0) | (b > 0)
    counts = lib.vecmat(xp.astype(present, a.dtype), xp.astype(flaws, a.dtype))

    def explain(fine: Host, present: Host, flaws: Host, matrix: Host) -> str:
        (*batch, i), _ = first_at(~fine)
        flaws, matrix = (
            np.broadcast_to(x, (*fine.shape, n))[tuple(batch)] for x in (flaws, matrix)
        )
        j = int(np.argmax(flaws[i] & present[tuple(batch)]))
        found = f"cost{[*batch, i, j]} is {matrix[i, j]}"
        if i == j:
            return f"{found}, but the divergence on one matrix needs a diagonal of 0. Set it to 0."
        return (
            f"{found} and cost{[*batch, j, i]} is {matrix[j, i]}, but the divergence on one matrix "
            "needs symmetric costs. Mend it or, for two supports, pass a PointCloud."
        )

    return require((counts == 0) | ~present, explain, present, flaws, matrix)


def _flaws(matrix: Array) -> Array:
    """Where the matrix is not symmetric, or not 0 on its diagonal."""
    lib, n = library(matrix), matrix.shape[-1]
    xp, finite = lib.xp, lib.xp.isfinite(matrix)
    size = xp.where(finite, xp.abs(matrix), 0.0)
    size = size + xp.sum(size / n**2, axis=(-2, -1), keepdims=True)
    places = lib.arange(n, matrix)
    mirrored = xp.where(places[:, None] == places, 0.0, matrix.mT)
    close = xp.abs(matrix - mirrored) <= ROUNDINGS * ulp(matrix) * size
    return ~((close & finite) | ((matrix == math.inf) & (mirrored == math.inf)))
