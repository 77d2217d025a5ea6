"""Exact and sliced Wasserstein distances between two checked clouds.

On a line or a circle the optimal plan comes from sorts, and a sliced distance averages over lines.
In more dimensions the network simplex finds the plan on the host, for the cost (|x - y| / unit)**p.
The unit is chosen so that the costs of the plan neither overflow nor underflow, however large p is.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, library, replace, squeeze, ulp, vecmat
from .._core.cost import Arrays, Cost
from .._core.entries import pair_costs
from .._core.problem import Problem
from .._costs.cloud import between, is_better_streamed
from .._costs.computed import Computed
from .._costs.dense import Dense
from .._costs.metrics import METRICS, Metric, Power, centre_of, euclidean
from .._costs.streamed import Streamed
from .._errors import require_matrices
from .._exact.coupling import ExactCoupling
from .._exact.line import line_distance, power_mean, root
from .._exact.solve import blank_vertex, is_searched, solve_matrix, solve_on_host
from .._exact.vertex import Floats, rounding_of
from .circle import circle_distance

# Costs are capped at this number. A unit suits a plan if its longest move costs between this and
# its inverse: then the plan uses no capped pair, and the costs that underflow are negligible.
LARGEST_COST = 1e100
# After this many bisections, the unit is fixed to its last bit.
MAX_SOLVES = 64
# Up to this p, the unit is rounded to a power of two, so that dividing by it rounds no coordinate.
# That changes a cost by at most 2**(p / 2), which is far less than LARGEST_COST.
POWER_OF_TWO_UP_TO = 100.0
# For these orders the cost is a built-in metric, which has faster code.
METRIC_OF_ORDER = {1.0: "euclidean", 2.0: "sqeuclidean"}
# Levels of mass that are summed from one end of a line are rounded, and that error moves as far as
# the line is long. So such a sum is only trusted if the line is at most this many times W_1 long.
LONGEST_LINE = 2.0**8


class Clouds(NamedTuple):
    """Two sets of points with equal batch axes, and their weights of mass 1.

    Uniform weights may be None, which saves most of the work on a line.
    """

    x: Array
    y: Array
    a: Array | None
    b: Array | None
    nan_factor: Array  # (..., 1): 1, or NaN for invalid input that could not raise while tracing.


def exact(clouds: Clouds, *, p: float, rounding: float) -> Array:
    """W_p. Up to the share ``rounding`` of the mass may be an error of rounding the weights."""
    lib, x, y = library(clouds.x), clouds.x, clouds.y
    if x.shape[-1] == 1:
        return lib.compiled(_on_a_line, clouds, p=p, rounding=rounding)
    a, b = lib.compiled(_explicit_weights, clouds)

    def like() -> tuple[Arrays, Array]:
        vertex = lib.compiled(blank_vertex, *lib.constant((a, b)))
        return vertex, lib.constant(a)[..., :1]

    solve = functools.partial(_solve_in_range, p=p, rounding=rounding)
    vertex, unit = lib.on_host(solve, like, x, y, a, b)
    return squeeze(lib.compiled(_distance, _Power(x, y, unit, p), a, b, vertex))


def of_small_clouds(x: Host, y: Host, a: Floats | None, b: Floats | None, p: float) -> Array | None:
    """`exact` by the plain formulas, for one small problem in NumPy, which has little overhead.

    It is None where those could lose digits, as when the costs come near overflow or underflow.
    """
    (n, d), m, dtype = x.shape, len(y), x.dtype
    rounding, x, y = rounding_of([ulp(x)]), x.astype(np.float64), y.astype(np.float64)
    if d == 1 and a is None and b is None and n == m:
        x.sort(axis=0)
        y.sort(axis=0)
        moves = np.abs(x - y)
        total = np.add.reduce(moves if p == 1 else moves**p, None) / n
    else:
        a, b = np.full(n, 1 / n) if a is None else a, np.full(m, 1 / m) if b is None else b
        if d == 1:
            total = _between_distributions(x[:, 0], y[:, 0], a, b) if p == 1 else math.nan
        elif (costs := small_squares(x, y) ** (p / 2)).max() < LARGEST_COST:
            rows, columns, masses, *_ = solve_matrix(costs, a, b, rounding)
            total = masses @ costs[rows, columns]
        else:
            return None
    return dtype.type(total ** (1 / p)) if 1 / LARGEST_COST < total < LARGEST_COST else None


def small_squares(x: Host, y: Host) -> Host:
    """The squared distances in three calls of NumPy, by way of an array of n x m x d entries."""
    squares: Host = np.subtract(x.T[:, :, None], y.T[:, None], order="C")
    squares *= squares
    return np.asarray(np.add.reduce(squares))


def _between_distributions(x: Floats, y: Floats, a: Floats, b: Floats) -> float:
    """W_1 on a line as the area between the distribution functions, or NaN if it may be inexact."""
    points = np.concatenate([x, y])
    order = points.argsort()
    points, surplus = points[order], np.concatenate([a, -b])[order].cumsum()
    area = float(np.abs(surplus[:-1]) @ (points[1:] - points[:-1]))
    return area if points[-1] - points[0] < LONGEST_LINE * area else math.nan


def _on_a_line(clouds: Clouds, *, p: float, rounding: float) -> Array:
    x, y = _with_padding_nearby(clouds)
    distance = line_distance(x[..., 0], y[..., 0], clouds.a, clouds.b, p=p, rounding=rounding)
    return squeeze(distance * clouds.nan_factor)


def on_a_circle(clouds: Clouds, *, period: float, p: float, rounding: float) -> Array:
    x, y, a, b, nan_factor = clouds
    distance = circle_distance(x[..., 0], y[..., 0], a, b, period=period, p=p, rounding=rounding)
    return squeeze(distance * nan_factor)


def sliced(clouds: Clouds, directions: Array, *, p: float, rounding: float) -> Array:
    """The p-mean of W_p between the projections on the unit vectors ``directions`` (..., k, d)."""
    lib, (x, y) = library(directions), _with_padding_nearby(clouds)
    # The points are centred first. Far from the origin, projecting would round differences away.
    centre = lib.constant(vecmat(_or_uniform(clouds.b, y), y))[..., None, :]
    a, b = (w if w is None else w[..., None, :] for w in (clouds.a, clouds.b))

    def along(
        directions: Array, shared: tuple[Array, Array, Array | None, Array | None]
    ) -> tuple[Array, None]:
        x, y, a, b = shared
        projections = lib.matmul(directions, x.mT), lib.matmul(directions, y.mT)
        return line_distance(*projections, a, b, p=p, rounding=rounding), None

    directions = lib.xp.broadcast_to(directions, (*x.shape[:-2], *directions.shape[-2:]))
    shared, width = (x - centre, y - centre, a, b), x.shape[-2] + y.shape[-2]
    distances = lib.map_rows(along, directions, shared, width)[0][..., 0]
    mean = power_mean(distances, lib.full((1,), 1 / directions.shape[-2], x), p)
    return squeeze(mean * clouds.nan_factor)


def _or_uniform(weights: Array | None, x: Array) -> Array:
    return library(x).full(x.shape[:-1], 1 / x.shape[-2], x) if weights is None else weights


def _explicit_weights(clouds: Clouds) -> tuple[Array, Array]:
    return _or_uniform(clouds.a, clouds.x) * clouds.nan_factor, _or_uniform(clouds.b, clouds.y)


def _with_padding_nearby(clouds: Clouds) -> tuple[Array, Array]:
    """x and y, with the points of weight zero moved into the box that holds the others.

    The gradient with respect to such a weight is then no larger than the others, wherever its point
    stands.
    """
    x, y, a, b, _ = clouds
    if a is None and b is None:
        return x, y
    lib = library(x)
    xp = lib.xp
    padding = xp.concat([_or_uniform(a, x), _or_uniform(b, y)], axis=-1)[..., None] == 0
    if lib.known(~padding):
        return x, y
    points = lib.constant(xp.concat([x, y], axis=-2))
    low = xp.min(xp.where(padding, math.inf, points), axis=-2, keepdims=True)
    high = xp.max(xp.where(padding, -math.inf, points), axis=-2, keepdims=True)
    return lib.clip(x, low, high), lib.clip(y, low, high)


class _Power(Computed):
    """The cost (|x - y| / unit)**p, by which the plan's value and its derivative are computed.

    It subtracts the points before it divides by the unit, so that close points keep their digits.
    """

    static = ("p",)
    x: Array
    y: Array
    unit: Array
    p: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[-2], self.y.shape[-2]

    @property
    def transposed(self) -> "_Power":
        return replace(self, x=self.y, y=self.x)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        xp = library(rows).xp
        i, j = xp.broadcast_arrays(rows[..., :, None], columns[..., None, :])
        flat = (*rows.shape[:-1], -1)
        return xp.reshape(pair_costs(self, xp.reshape(i, flat), xp.reshape(j, flat)), i.shape)


@pair_costs.register(_Power)
def _(cost: _Power, rows: Array, columns: Array) -> Array:
    xp = library(rows).xp
    moves = _moves(cost.x, cost.y, rows, columns) / cost.unit[..., None]
    return root(xp.sum(moves * moves, axis=-1), 2 / cost.p)


def _distance(cost: _Power, a: Array, b: Array, vertex: Arrays) -> Array:
    return cost.unit * root(ExactCoupling(Problem.between(cost, a, b), *vertex).value(), cost.p)


def _moves(x: Array, y: Array, rows: Array, columns: Array) -> Array:
    take = library(x).xp.take_along_axis
    return take(x, rows[..., None], axis=-2) - take(y, columns[..., None], axis=-2)


def _solve_in_range(
    x: Floats, y: Floats, a: Floats, b: Floats, *, p: float, rounding: float, traced: bool
) -> tuple[Arrays, Floats]:
    """An optimal vertex, and the length of its longest move, which is the unit of its duals.

    The unit of the solve is found by bisection. Unless p is in the hundreds, the first one suits.
    """
    valid = ~np.isnan(a[..., :1])
    a, b = (np.where(valid, w, 1.0).astype(np.float64) for w in (a, b))
    a, b = (w / w.sum(axis=-1, keepdims=True) for w in (a, b))
    x, y = x.astype(np.float64), y.astype(np.float64)
    heaviest = np.take_along_axis(y, np.argmax(b, axis=-1)[..., None, None], axis=-2)
    high = _longest(x - heaviest, a) + _longest(y - heaviest, b)
    low, unit = np.zeros_like(high), np.where(high > 0, high, 1.0)
    # A coordinate that all points share adds no cost, but could overflow in a small unit.
    varies = np.any((x != heaviest) & (a[..., None] > 0), axis=-2, keepdims=True)
    varies |= np.any((y != heaviest) & (b[..., None] > 0), axis=-2, keepdims=True)
    x, y = np.where(varies, x, 0.0), np.where(varies, y, 0.0)
    for _ in range(MAX_SOLVES):
        if p <= POWER_OF_TWO_UP_TO:
            unit = np.exp2(np.round(np.log2(unit)))
        cost = _cost(_in_units_of(unit, x, a), _in_units_of(unit, y, b), b, p)
        problem = Problem.between(cost, a, b)
        vertex = solve_on_host(problem, lp=False, rounding=rounding, traced=traced)
        longest = _longest(np.asarray(_moves(x, y, vertex.rows, vertex.columns)), vertex.masses)
        largest_cost = (longest / unit) ** p
        too_small = largest_cost > LARGEST_COST / 2
        too_large = (largest_cost < 1 / LARGEST_COST) & (longest > 0)
        if not (too_small | too_large).any():
            break
        low, high = np.where(too_small, unit, low), np.where(too_large, longest, high)
        unit = np.where(too_small | too_large, (low + high) / 2, unit)

    # Entries without mass repeat the first entry, so that none is longer than the new unit.
    rows, columns = (np.where(vertex.masses > 0, i, i[..., :1]) for i in vertex[:2])
    bound = float(np.finfo(np.float32).max) ** 0.5  # The duals may return to float32.
    f, g = (
        np.where(largest_cost > 0, np.clip(dual / largest_cost, -bound, bound), 0.0)
        for dual in vertex[3:]
    )
    found = rows, columns, np.where(valid, vertex.masses, np.nan), f, g
    return found, np.where(valid, np.where(longest > 0, longest, 1.0), np.nan)


def _longest(vectors: Floats, weights: Floats) -> Floats:
    """The greatest length, (..., 1), among the vectors that have weight."""
    lengths = np.where(weights > 0, np.hypot.reduce(vectors, axis=-1), 0.0)
    return np.asarray(np.max(lengths, axis=-1, keepdims=True))


def _in_units_of(unit: Floats, x: Floats, weights: Floats) -> Floats:
    """x / unit. Points without weight are replaced if their squares would overflow."""
    x = x / unit[..., None]
    overflows = ~(np.sum(x * x, axis=-1) < np.finfo(x.dtype).max / 8)
    if np.any(overflows & (weights > 0)):
        raise ValueError(
            "The points lie about 1e150 times as far apart as the optimal plan moves any of them, "
            "so float64 cannot hold their costs. Take the distance for each cluster on its own."
        )
    return np.where(overflows[..., None], 1.0, x)


def _cost(x: Floats, y: Floats, b: Floats, p: float) -> Cost:
    """|x - y|**p, in the form in which the simplex solves it fastest."""
    (n, d), m, name = x.shape[-2:], y.shape[-2], METRIC_OF_ORDER.get(p)
    metric = METRICS[name] if name else _power_metric(x, y, p)
    stream = is_searched(n, m, d, metric) or is_better_streamed(x, y, name)
    if not stream:
        require_matrices((*x.shape[:-1], m), x)
    if name:
        return between(x, y, b, metric=name, stream=stream)
    centre = centre_of(y, b)
    return Streamed(x, y, centre, metric, False) if stream else Dense(metric(x, y, centre))


def _power_metric(x: Floats, y: Floats, p: float) -> Metric:
    """A cap is only set where a cost could reach it, since a capped cost cannot be searched."""
    span = np.hypot.reduce(np.ptp(np.concatenate([x, y], axis=-2), axis=-2), axis=-1).max(initial=0)
    return Power(p) if span < LARGEST_COST ** (1 / p) else functools.partial(_capped_power, p=p)


def _capped_power(x: Array, y: Array, centre: Array, *, p: float) -> Array:
    return library(x).at_most(euclidean(x, y, centre) ** p, LARGEST_COST)
