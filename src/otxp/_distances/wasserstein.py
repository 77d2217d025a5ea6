"""Wasserstein distances between checked clouds: exact, on a circle, and sliced along lines."""

import functools
import math

import numpy as np

from .._backend import Array, library, replace
from .._core.cost import Arrays
from .._core.entries import pair_costs
from .._core.problem import Problem
from .._costs.computed import Computed
from .._costs.metrics import euclidean
from .._exact.coupling import ExactCoupling
from .._exact.host import blank_vertex, solve_on_host
from .._exact.line import line_distance, power_mean, root
from .._exact.vertex import Floats
from .._validate.clouds import Clouds
from .._validate.points import Points, for_simplex
from .._validate.problem import check_problem
from .circle import circle_distance

# Exact transport for the cost |x - y|**p, in units in which a large p does not overflow.

# The longest move of a plan must cost between this and its inverse. Dearer pairs are capped, and
# what underflows is then far too small to count.
CEILING = 1e100
# Halving has by then pinned the unit down to its last bit.
MAX_SOLVES = 64
# Up to this p, a power of two is a fine enough unit, and dividing by it rounds no coordinate.
COARSE_UP_TO = 100.0
# The powers that a metric has a name, and so a faster loop, for.
NAMED = {1.0: "euclidean", 2.0: "sqeuclidean"}


def cloud_distance(x: Array, y: Array, a: Array, b: Array, *, p: float, rounding: float) -> Array:
    """W_p, (..., 1), for checked points and weights of mass 1 with equal batch axes."""
    lib = library(x)

    def like() -> tuple[Arrays, Array]:
        vertex = lib.compiled(blank_vertex, *lib.constant((a, b)))
        return vertex, lib.constant(a)[..., :1]

    solve = functools.partial(_solve_in_range, p=p, rounding=rounding)
    vertex, unit = lib.on_host(solve, like, x, y, a, b)
    return lib.compiled(_distance, _Power(x, y, unit, p), a, b, vertex)


class _Power(Computed):
    """(|x - y| / unit)**p for the pairs of a plan, from differences, so that nothing cancels."""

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

    The unit is found by bisection. Unless p is in the hundreds, the first try is usually the last.
    """
    valid = ~np.isnan(a[..., :1])
    a, b = (np.where(valid, w, 1.0).astype(np.float64) for w in (a, b))
    a, b = (w / w.sum(axis=-1, keepdims=True) for w in (a, b))
    x, y = x.astype(np.float64), y.astype(np.float64)
    heaviest = np.take_along_axis(y, np.argmax(b, axis=-1)[..., None, None], axis=-2)
    high = _longest(x - heaviest, a) + _longest(y - heaviest, b)
    low, unit = np.zeros_like(high), np.where(high > 0, high, 1.0)
    # A coordinate that never varies could overflow in a small unit, and adds nothing.
    varies = np.any((x != heaviest) & (a[..., None] > 0), axis=-2, keepdims=True)
    varies |= np.any((y != heaviest) & (b[..., None] > 0), axis=-2, keepdims=True)
    x, y = np.where(varies, x, 0.0), np.where(varies, y, 0.0)
    metric = NAMED.get(p) or functools.partial(_capped_power, p=p)
    for _ in range(MAX_SOLVES):
        if p <= COARSE_UP_TO:
            unit = np.exp2(np.round(np.log2(unit)))
        cloud = for_simplex(Points(x / unit[..., None], y / unit[..., None], metric, None))
        vertex = solve_on_host(
            check_problem(cloud, a, b)[0], lp=False, rounding=rounding, traced=traced
        )
        longest = _longest(np.asarray(_moves(x, y, vertex.rows, vertex.columns)), vertex.masses)
        dearest = (longest / unit) ** p
        capped, faint = dearest > CEILING / 2, (dearest < 1 / CEILING) & (longest > 0)
        if not (capped | faint).any():
            break
        low, high = np.where(capped, unit, low), np.where(faint, longest, high)
        unit = np.where(capped | faint, (low + high) / 2, unit)

    # The padding repeats the first entry, so that no entry is longer than the unit.
    rows, columns = (np.where(vertex.masses > 0, i, i[..., :1]) for i in vertex[:2])
    largest = float(np.finfo(np.float32).max) ** 0.5
    f, g = (np.where(dearest > 0, np.clip(d / dearest, -largest, largest), 0.0) for d in vertex[3:])
    found = rows, columns, np.where(valid, vertex.masses, np.nan), f, g
    return found, np.where(valid, np.where(longest > 0, longest, 1.0), np.nan)


def _longest(vectors: Floats, weights: Floats) -> Floats:
    lengths = np.where(weights > 0, np.hypot.reduce(vectors, axis=-1), 0.0)
    return np.max(lengths, axis=-1, keepdims=True)  # type: ignore[no-any-return]


def _capped_power(x: Floats, y: Floats, *, p: float) -> Array:
    lengths = euclidean(x, y, np.median(y, axis=-2, keepdims=True))
    return library(x).at_most(lengths**p, CEILING)


def exact(clouds: Clouds, *, p: float, rounding: float) -> Array:
    lib, (x, y, *_) = library(clouds.x), clouds
    if x.shape[-1] == 1:
        return lib.compiled(_on_a_line, clouds, p=p, rounding=rounding)
    a, b = lib.compiled(_explicit_weights, clouds)
    return lib.squeeze(cloud_distance(x, y, a, b, p=p, rounding=rounding))


def _or_uniform(weights: Array | None, x: Array) -> Array:
    return library(x).full(x.shape[:-1], 1 / x.shape[-2], x) if weights is None else weights


def _explicit_weights(clouds: Clouds) -> tuple[Array, Array]:
    return _or_uniform(clouds.a, clouds.x) * clouds.spoiler, _or_uniform(clouds.b, clouds.y)


def _on_a_line(clouds: Clouds, *, p: float, rounding: float) -> Array:
    x, y = _confined(*clouds[:4])
    distance = line_distance(x[..., 0], y[..., 0], clouds.a, clouds.b, p=p, rounding=rounding)
    return library(x).squeeze(distance * clouds.spoiler)


def on_a_circle(clouds: Clouds, *, period: float, p: float, rounding: float) -> Array:
    x, y, a, b, spoiler = clouds
    distance = circle_distance(x[..., 0], y[..., 0], a, b, period=period, p=p, rounding=rounding)
    return library(x).squeeze(distance * spoiler)


def sliced(clouds: Clouds, lines: Array, *, p: float, rounding: float) -> Array:
    lib, (x, y, a, b, spoiler) = library(lines), clouds
    xp, size = lib.xp, lines.shape[-2]
    x, y = _confined(x, y, a, b)
    # Far from the origin, projections would round the differences away.
    centre = lib.constant(lib.vecmat(_or_uniform(b, y), y))[..., None, :]
    a, b = (w if w is None else w[..., None, :] for w in (a, b))

    def along(
        lines: Array, shared: tuple[Array, Array, Array | None, Array | None]
    ) -> tuple[Array, None]:
        x, y, a, b = shared
        return line_distance(
            lib.matmul(lines, x.mT), lib.matmul(lines, y.mT), a, b, p=p, rounding=rounding
        ), None

    lines = xp.broadcast_to(lines, (*x.shape[:-2], *lines.shape[-2:]))
    shared, width = (x - centre, y - centre, a, b), x.shape[-2] + y.shape[-2]
    distances = lib.map_rows(along, lines, shared, width)[0][..., 0]
    return lib.squeeze(power_mean(distances, lib.full((1,), 1 / size, x), p) * spoiler)


def _confined(x: Array, y: Array, a: Array | None, b: Array | None) -> tuple[Array, Array]:
    """Move points of weight zero into the box that holds the others.

    The derivative for the weights sums costs along the line, which a huge one would swamp.
    """
    if a is None and b is None:
        return x, y
    lib = library(x)
    xp = lib.xp
    points = lib.constant(xp.concat([x, y], axis=-2))
    absent = xp.concat([_or_uniform(a, x), _or_uniform(b, y)], axis=-1)[..., None] == 0
    if lib.known(~absent):
        return x, y
    low = xp.min(xp.where(absent, math.inf, points), axis=-2, keepdims=True)
    high = xp.max(xp.where(absent, -math.inf, points), axis=-2, keepdims=True)
    return lib.clip(x, low, high), lib.clip(y, low, high)
