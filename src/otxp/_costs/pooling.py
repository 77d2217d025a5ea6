"""A coarser grid that stands for a fine one, as long as eps blurs the cells in between."""

import math
from collections.abc import Sequence

import numpy as np

from .._arrays import Array, Host, library
from .._core.cost import Coarser

# A coarse axis keeps every this-many-th cell, and both ends.
STRIDE = 4
# A shorter axis stays as it is. On a smaller grid a pass takes little longer than its calls.
SHORTEST_AXIS, FEWEST_CELLS = 24, 2**13
# The coarse grid stands for the fine one down to eps = (this many of its cells)^2.
BLUR = 1.0


def coarse_axis(axis: Host) -> tuple[Host, Host | None]:
    """For a NumPy axis: the coarse one, and the matrix of linear interpolation from it."""
    n, steps = len(axis), np.diff(axis)
    if n < SHORTEST_AXIS or not (np.all(steps > 0) or np.all(steps < 0)):
        return axis, None
    coarse = axis[np.linspace(0, n - 1, math.ceil(n / STRIDE)).round().astype(int)]
    cells, sign = np.arange(len(coarse)), np.sign(steps[0])
    places = np.interp(sign * axis, sign * coarse, cells)
    return coarse, np.maximum(1 - np.abs(places[:, None] - cells), 0)


class Pooling(Coarser):
    shares: tuple[Array | None, ...]  # (..., fine, coarse) for each axis that is pooled.

    def down(self, weights: Array) -> Array:
        """Share each cell's mass between its coarse neighbours, which keeps its mean place."""
        return self._along_axes(weights, self.shares)

    def up(self, potential: Array) -> Array:
        return self._along_axes(potential, [x if x is None else x.mT for x in self.shares])

    def _along_axes(self, cells: Array, matrices: Sequence[Array | None]) -> Array:
        lib = library(cells)
        for matrix, n in zip(matrices, self.cost.layout or (), strict=True):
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
