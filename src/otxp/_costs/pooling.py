"""A coarser grid that stands for a fine one, as long as eps blurs the cells in between."""

import math
from collections.abc import Sequence

import numpy as np

from .._arrays import Array, Record, Shape, library
from .._core.cost import Cost
from .._core.kernel import over

# A coarse axis keeps every this-many-th cell, and both ends.
STRIDE = 4
# A shorter axis stays as it is. On a smaller grid a pass takes little longer than its calls.
SHORTEST_AXIS, FEWEST_CELLS = 24, 2**13
# The coarse grid stands for the fine one down to eps = (this many of its cells)^2.
BLUR = 1.0


def coarse_axis(axis: Array) -> Array:
    """Cells at even steps through the sorted ones. Its shape does not depend on the values."""
    lib, n = library(axis), axis.shape[-1]
    if n < SHORTEST_AXIS:
        return axis
    kept = np.linspace(0, n - 1, math.ceil(n / STRIDE)).round().astype(np.int32)
    return lib.xp.take(lib.xp.sort(axis, axis=-1), lib.from_numpy(kept, axis), axis=-1)


def interpolation(axis: Array, coarse: Array) -> Array:
    """The (..., fine, coarse) matrix of linear interpolation from a sorted coarse axis."""
    lib = library(axis)
    xp, cells = lib.xp, axis[..., None]
    starts, ends = coarse[..., None, :-1], coarse[..., None, 1:]
    # The share of each coarse interval that lies below each cell. An interval may have no length.
    passed = xp.where(
        cells >= ends, 1.0, over(lib.clip(cells, starts, ends) - starts, ends - starts)
    )
    padded = xp.concat([xp.ones_like(cells), passed, xp.zeros_like(cells)], axis=-1)
    return padded[..., :-1] - padded[..., 1:]


class Pooling(Record):
    static = ("layout",)
    cost: Cost
    least_eps: Array
    shares: tuple[Array | None, ...]  # (..., fine, coarse) for each axis that is pooled.
    layout: Shape  # Of the coarse grid.

    def down(self, weights: Array) -> Array:
        """Share each cell's mass between its coarse neighbours, which keeps its mean place."""
        return self._along_axes(weights, self.shares)

    def up(self, potential: Array) -> Array:
        return self._along_axes(potential, [x if x is None else x.mT for x in self.shares])

    def _along_axes(self, cells: Array, matrices: Sequence[Array | None]) -> Array:
        lib = library(cells)
        for matrix, n in zip(matrices, self.layout, strict=True):
            lines = as_lines(cells, n if matrix is None else matrix.shape[-2])
            cells = as_cells(lines if matrix is None else lib.matmul(lines, matrix))
        return cells


def as_lines(x: Array, n: int) -> Array:
    """Cells (..., N) in C order as lines (..., N / n, n) along the grid's first axis.

    Flattened again, they have that axis last: after all axes the order is the first one.
    """
    return library(x).xp.reshape(x, (*x.shape[:-1], n, x.shape[-1] // n)).mT


def as_cells(x: Array) -> Array:
    return library(x).xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
