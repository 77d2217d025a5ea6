"""How large the costs of a step are: the unit of eps, and what rounding is measured against.

The gradient of the energy grows with the costs of each space and with the mass. So each unit is
alpha x mass x a statistic of cx x the same of cy, plus 1 - alpha times that of the linear cost.
"""

import math
from typing import NamedTuple

from .._backend import Array, library, ulp
from .._compiled import run_detached
from .._core.cost import Cost
from .._core.entries import at_quantiles
from .._core.statistics import deviation
from .._costs.dense import Dense
from .._costs.scale import cost_scale
from .._sinkhorn.defaults import STATISTICS
from .problem import Gromov, Space
from .sentinels import Sentinel, Sentinels

# A point is an outlier if its mean cost is FENCE times as far from the median as that of the share
# BULK of the mass. So a cluster with a fifth of the mass is kept, as is most of an exponential
# tail. The levels avoid round fractions, at which the rounding of equal weights would decide.
MEDIAN, BULK, FENCE = 0.5003, 0.8503, 15
# Sentinels and outliers count as huge if they raise the deviation of a step's costs by this factor.
HUGE = 20
# Small problems are solved in groups that have about this many pairs in all. Smaller groups spend
# their time in Python, and larger ones in waiting for memory.
GROUP_PAIRS = 2**18


class Units(NamedTuple):
    """Each has the shape (..., 1)."""

    deviation: Array  # From standard deviations. It is the unit of relative="std".
    typical: Array  # The same without outliers and sentinels. The default eps is a share of it.
    energy_deviation: Array  # `deviation` without the linear cost.
    energy_typical: Array  # `typical` without the linear cost.

    @property
    def has_huge_costs(self) -> Array:
        return self.energy_deviation > HUGE * self.typical


class Task(NamedTuple):
    """A problem, with all that the solvers need to know about the sizes of its costs."""

    problem: Gromov
    units: Units
    sentinels: Sentinels | None  # None if there is known to be none that a cap could help with.

    @classmethod
    def of(cls, problem: Gromov, cx: Cost, cy: Cost) -> "Task":
        """``cx`` and ``cy`` are the two spaces as a `Cost`, from which statistics are taken."""
        lib, sentinels = library(problem.alpha), None
        if not problem.has_bases:
            found = run_detached(Sentinels.of, problem)
            sentinels = None if lib.known(found.least == math.inf) else found
        units = run_detached(_units, problem, cx, cy, sentinels)
        # A cloud has no sentinels with which a plan could match those of a matrix.
        both_are_matrices = problem.cx.basis is None and problem.cy.basis is None
        return cls(problem, units, sentinels if both_are_matrices else None)

    @property
    def transposed(self) -> "Task":
        sentinels = self.sentinels and Sentinels(self.sentinels.y, self.sentinels.x)
        return Task(self.problem.transposed, self.units, sentinels)


def group_size(n: int, m: int) -> int:
    """How many problems of this shape are best solved together."""
    return max(1, GROUP_PAIRS // max(n, m) ** 2)


def relative_unit(problem: Gromov, cx: Cost, cy: Cost, *, name: object) -> Array:
    """The unit of ``relative=name``."""
    p, q, statistic = problem.source.shares, problem.target.shares, STATISTICS[str(name)]
    x, y, cost = statistic(cx, p, p), statistic(cy, q, q), problem.cost
    return _unit(problem, x, y, None if cost is None else statistic(cost, p, q))


def _unit(problem: Gromov, x: Array, y: Array, linear: Array | None) -> Array:
    unit = problem.alpha * problem.mass * x * y
    return unit if linear is None else unit + (1 - problem.alpha) * linear


def _units(problem: Gromov, cx: Cost, cy: Cost, sentinels: Sentinels | None) -> Units:
    x, y = (sentinels.x, sentinels.y) if sentinels else (None, None)
    xp, p, q = library(problem.alpha).xp, problem.source.shares, problem.target.shares
    whole, cost = (deviation(cx, p, p), deviation(cy, q, q)), problem.cost
    trimmed = _trimmed(problem.cx, cx, x, p, whole[0]), _trimmed(problem.cy, cy, y, q, whole[1])
    std = _unit(problem, *whole, None if cost is None else deviation(cost, p, q))
    typical = _unit(problem, *trimmed, None if cost is None else cost_scale(cost, p, q).value)
    std, typical = (xp.where(unit == 0, 1.0, unit) for unit in (std, typical))
    return Units(std, typical, _unit(problem, *whole, None), _unit(problem, *trimmed, None))


def _trimmed(
    space: Space, cost: Cost, sentinel: Sentinel | None, shares: Array, whole: Array
) -> Array:
    """The deviation of a space's costs without sentinels and outliers. ``whole`` is with them.

    This leaves out whole points, whereas `cost_scale` leaves out large entries. Within a space,
    those may be what is to be matched: the edges of a graph, or the costs between clusters.
    """
    lib = library(shares)
    xp = lib.xp
    if sentinel is not None and space.basis is None:
        absent = sentinel.uninformative(space.matrix, shares)
        space = Space(xp.where(absent, 0.0, space.matrix))
        cost = Dense(xp.where(absent, math.inf, space.matrix))
        whole = deviation(cost, shares, shares)
    means = space.mean_by_point(shares)
    median = _quantile(means, shares, MEDIAN)
    away = xp.abs(means - median)
    fence = FENCE * _quantile(away, shares, BULK) + math.sqrt(ulp(shares)) * xp.abs(median)
    kept = xp.where(away <= fence, shares, 0.0)
    if lib.known(kept == shares):
        return whole
    kept = kept / lib.total(kept)
    trimmed = deviation(cost, kept, kept)
    return xp.where(trimmed > 0, trimmed, whole)


def _quantile(values: Array, shares: Array, level: float) -> Array:
    lib = library(values)
    order = lib.xp.argsort(values, axis=-1)
    place = at_quantiles(lib.take(shares, order), lib.xp.full_like(shares[..., :1], level))
    return lib.take(values, lib.take(order, place))
