"""The sizes of the costs of a step: the units of eps, and what rounding is measured against."""

import math
from typing import NamedTuple

from .._backend import Array, library, ulp
from .._core.cost import Cost
from .._core.entries import at_quantiles
from .._core.statistics import deviation
from .._costs.dense import Dense
from .._costs.scale import cost_scale
from .._sinkhorn.defaults import STATISTICS
from .problem import Gromov, Space
from .sentinels import Sentinel, Sentinels

# A point is an outlier if its mean cost is FENCE times as far from the median as this share of the
# mass is. A cluster of a fifth of the mass is none, nor is much of an exponential tail.
# The levels are off round fractions, at which the rounding of equal weights would decide.
HALF, BULK, FENCE = 0.5003, 0.8503, 15
# Costs count as huge if they raise the deviation of a step's costs by this factor.
HUGE = 20


class Units(NamedTuple):
    """Each has the shape (..., 1)."""

    deviation: Array  # The unit of relative="std".
    typical: Array  # The same without outliers and sentinels.
    energy_deviation: Array  # The energy's share of each.
    energy_typical: Array

    @property
    def has_huge_costs(self) -> Array:
        return self.energy_deviation > HUGE * self.typical


def relative_unit(problem: Gromov, cx: Cost, cy: Cost, *, name: object) -> Array:
    p, q, statistic = problem.source.shares, problem.target.shares, STATISTICS[str(name)]
    x, y, cost = statistic(cx, p, p), statistic(cy, q, q), problem.cost
    return _unit(problem, x, y, None if cost is None else statistic(cost, p, q))


def units_of(problem: Gromov, cx: Cost, cy: Cost, sentinels: Sentinels | None) -> Units:
    """``cx`` and ``cy`` are the costs of the spaces in the form that has their statistics."""
    x, y = (sentinels.x, sentinels.y) if sentinels else (None, None)
    xp, p, q = library(problem.alpha).xp, problem.source.shares, problem.target.shares
    whole, cost = (deviation(cx, p, p), deviation(cy, q, q)), problem.cost
    usual = _usual(problem.cx, cx, x, p, whole[0]), _usual(problem.cy, cy, y, q, whole[1])
    std = _unit(problem, *whole, None if cost is None else deviation(cost, p, q))
    typical = _unit(problem, *usual, None if cost is None else cost_scale(cost, p, q).value)
    std, typical = (xp.where(unit == 0, 1.0, unit) for unit in (std, typical))
    return Units(std, typical, _unit(problem, *whole, None), _unit(problem, *usual, None))


def _unit(problem: Gromov, x: Array, y: Array, between: Array | None) -> Array:
    """The energy's gradient grows with each space's costs, and with the mass."""
    unit = problem.alpha * problem.mass * x * y
    return unit if between is None else unit + (1 - problem.alpha) * between


def _usual(
    space: Space, cost: Cost, sentinel: Sentinel | None, shares: Array, whole: Array
) -> Array:
    """The deviation of a space's costs without sentinels and outliers. ``whole`` is with them.

    Outliers are points here. `typical_spread` would also leave out the large entries of a kernel or
    of an adjacency matrix, and the costs between clusters, which are what there is to match.
    """
    lib = library(shares)
    xp = lib.xp
    if sentinel is not None and space.basis is None:
        absent = sentinel.uninformative(space.matrix, shares)
        space = Space(xp.where(absent, 0.0, space.matrix))
        cost = Dense(xp.where(absent, math.inf, space.matrix))
        whole = deviation(cost, shares, shares)
    means = space.means(shares)
    median = _quantile(means, shares, HALF)
    away = xp.abs(means - median)
    fence = FENCE * _quantile(away, shares, BULK) + math.sqrt(ulp(shares)) * xp.abs(median)
    kept = xp.where(away <= fence, shares, 0.0)
    if lib.known(kept == shares):
        return whole
    kept = kept / lib.total(kept)
    usual = deviation(cost, kept, kept)
    return xp.where(usual > 0, usual, whole)


def _quantile(values: Array, shares: Array, level: float) -> Array:
    lib, order = library(values), library(values).xp.argsort(values, axis=-1)
    place = at_quantiles(lib.take(shares, order), lib.xp.full_like(shares[..., :1], level))
    return lib.take(values, lib.take(order, place))
