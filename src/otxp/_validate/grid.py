"""A cost that is given as the axes of a grid."""

import math
from typing import ClassVar

from .._backend import Array, ArrayLike, Host, library
from .._core.cost import Cost
from .._costs.grid import Separable, on_grid, supported_on, with_block_sizes, with_pooling
from .._errors import Valid, require_memory
from .arrays import Arguments, axis_from_first, compare_labels, in_parts, peek
from .costs import Form, Outline
from .points import check_points


class Cells(Form):
    _weights_decide: ClassVar[bool] = True
    axes: tuple[ArrayLike, ...]

    def _parts(self) -> dict[str, object]:
        return {f"axis {k}": axis for k, axis in enumerate(self.axes)}

    def _outline(self, given: Arguments) -> Outline:
        for name in self._parts():
            if len(shape := tuple(given.arrays[name].shape)) != 1 or 0 in shape:
                raise ValueError(
                    f"{name} of the grid has shape {shape}, but must be a vector of coordinates, "
                    "such as numpy.linspace(0, 1, 64)."
                )
        layout = tuple(given.arrays[name].shape[0] for name in self._parts())
        return Outline(math.prod(layout), math.prod(layout), {}, layout)

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        lib = library(a)
        axes = {name: axis_from_first(name, x, given) for name, x in self._parts().items()}
        side = max(axis.shape[0] for axis in axes.values())
        advice = "For many points on a line, use otxp.PointCloud."
        require_memory(f"A grid axis of {side} cells", (*a.shape[:-1], side, side), a, 8, advice)
        valid: Valid = True
        for name, axis in axes.items():
            valid = valid & check_points(name, axis[:, None], lib.xp.ones_like(axis))[1]
        return lib.compiled(on_grid, tuple(axes.values()), a, b), valid

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        return [(supported_on(cost, w, w), True) for w in (a, b)]

    def _compare_labels(self, a: object, b: object) -> None:
        compare_labels(*((("a", a, ~k), ("b", b, ~k)) for k in range(min(2, len(self.axes)))))

    @property
    def _is_standard(self) -> bool:
        return True

    def _tuned(self, cost: Cost, eps: object) -> Cost:
        """Blocks cannot be fitted to values that are traced, or to axes that differ in a batch."""
        assert isinstance(cost, Separable)
        cost = with_pooling(cost)
        known, axes = peek(eps), [x for x in map(peek, self.axes) if x is not None and x.ndim == 1]
        if known is None or known.size == 0 or len(axes) < len(self.axes):
            return cost
        return with_block_sizes(cost, [_from_first(x) for x in axes], float(known.min()))


def _from_first(axis: Host) -> Host:
    high, low = in_parts(axis, axis)
    return library(axis).to_numpy((high - high[0]) + (low - low[0]))
