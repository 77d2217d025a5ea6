"""Resolve what lies below the rounding of a run's duals, by solving again for what they leave.

Subtracting duals from the cost leaves the optimal plans as they are and cancels the large scale,
so a solve of what remains sees the next. The duals of all these levels add up to those of the cost.
"""

from collections.abc import Callable

import numpy as np

from ..vertex import Floats, Vertex, weighted_median
from .rows import Costs

# Each refinement resolves about 40 more bits, unless ties of large costs leave nothing to gain.
_MIN_GAIN = 2.0**16
# One refinement resolves costs this far below the duals to ten digits.
_REFINED_RATIO = 2.0**64


def refine(
    costs: Costs, a: Floats, b: Floats, vertex: Vertex, solve: Callable[[Costs], Vertex]
) -> Vertex:
    """Make the plan optimal in the smallest costs too, and each dual right to its own size."""
    levels: list[tuple[Floats, Floats]] = []
    previous = np.inf
    while True:
        f, g = np.where(a > 0, vertex.f, 0.0), np.where(b > 0, vertex.g, 0.0)
        reach = max(np.abs(f).max(), np.abs(g).max())
        if not 0 < reach < previous / _MIN_GAIN:
            break
        # On a common grid, f + g is exact, and so is a shift that brings the heavy duals near 0.
        grid = 4 * np.spacing(reach)
        f, g = np.rint(f / grid) * grid, np.rint(g / grid) * grid
        centre = weighted_median(g, b)
        levels.append((f + centre, g - centre))
        vertex, previous = solve(costs.less(tuple(levels))), reach
        if reach < _finest_cost(costs, vertex) * _REFINED_RATIO:
            break
    g = vertex.g - weighted_median(vertex.g, b)
    for _, coarse in reversed(levels):
        g = _sum_rounded_down(coarse, g)
    return Vertex(*vertex[:3], *_completed(costs, a, b, g))


def _sum_rounded_down(coarse: Floats, fine: Floats) -> Floats:
    """If a light column's large dual were rounded up, the duals of heavy rows would give way."""
    total = coarse + fine
    return np.where(total - coarse > fine, np.nextafter(total, -np.inf), total)


def _completed(costs: Costs, a: Floats, b: Floats, g: Floats) -> tuple[Floats, Floats]:
    """The c-transform of g, and g. A zero weight takes the feasible dual nearest to 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        least = costs.row_minima(np.where(b > 0, g, -np.inf))
        f = np.where(a > 0, least, np.fmin(least, 0.0))
        return f, g if b.all() else np.where(b > 0, g, np.fmin(costs.column_minima(f), 0.0))


def _finest_cost(costs: Costs, vertex: Vertex) -> float:
    """Return the smallest magnitude of a nonzero cost that carries mass.

    A cost of 0 that carries mass could lose to any negative one, however small. Then return 0.
    """
    used = costs.at(vertex.rows[vertex.masses > 0], vertex.columns[vertex.masses > 0])
    if (used == 0).any() and (costs.row_minima(np.zeros(costs.shape[1])) < 0).any():
        return 0.0
    return float(np.abs(used[used != 0]).min(initial=np.inf))
