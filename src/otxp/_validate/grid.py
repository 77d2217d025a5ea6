"""A cost that is given as the axes of a grid."""

import math
from typing import ClassVar

import numpy as np

from .._backend import Array, ArrayLike, library
from .._core.cost import Cost
from .._costs.grid import Separable, on_grid, supported_on, with_block_sizes, with_pooling
from .._errors import Valid, require_memory
from .arrays import Arguments, peek
from .casts import cast_axis, less_first
from .costs import Form, Sizes
from .labels import compare_labels
from .points import valid_points

# The passes along an axis hold up to this many matrices of its costs at once.
AXIS_MATRICES = 8


class GridAxes(Form):
    """`otxp.Grid` is its public subclass."""

    _weights_decide: ClassVar[bool] = True
    axes: tuple[ArrayLike, ...]

    def _parts(self) -> dict[str, object]:
        return {f"axis {k}": axis for k, axis in enumerate(self.axes)}

    def _sizes(self, given: Arguments) -> Sizes:
        for name in self._parts():
            if len(shape := tuple(given.arrays[name].shape)) != 1 or 0 in shape:
                raise ValueError(
                    f"{name} of the grid has shape {shape}, but must be a vector of coordinates, "
                    "such as numpy.linspace(0, 1, 64). Pass each axis as an argument of its own."
                )
        layout = tuple(given.arrays[name].shape[0] for name in self._parts())
        return Sizes(math.prod(layout), math.prod(layout), {}, layout)

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        lib = library(a)
        axes = {name: cast_axis(given, name) for name in self._parts()}
        side = max(axis.shape[0] for axis in axes.values())
        advice = "For many points on a line, use otxp.PointCloud."
        shape = (*a.shape[:-1], side, side)
        require_memory(f"A grid axis of {side} cells", shape, a, AXIS_MATRICES, advice)
        valid: Valid = True
        for name, axis in axes.items():
            valid = valid & valid_points(name, axis[:, None], lib.xp.ones_like(axis))[1]
        return lib.compiled(on_grid, tuple(axes.values()), a, b), valid

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        return [(supported_on(cost, w, w), True) for w in (a, b)]

    def _compare_labels(self, a: object, b: object) -> None:
        compare_labels(*((("a", a, ~k), ("b", b, ~k)) for k in range(min(2, len(self.axes)))))

    @property
    def _is_standard(self) -> bool:
        return True

    def _tuned(self, cost: Cost, eps: object) -> Cost:
        """Choose block sizes, if eps and the axes are not traced and no batch varies the axes."""
        assert isinstance(cost, Separable)
        cost = with_pooling(cost)
        known, axes = peek(eps), [x for x in map(peek, self.axes) if x is not None and x.ndim == 1]
        if known is None or known.size == 0 or len(axes) < len(self.axes):
            return cost
        return with_block_sizes(cost, [np.asarray(less_first(x)) for x in axes], float(known.min()))
