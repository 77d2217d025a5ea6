"""The door: every cost and its weights are checked here, once. Code behind it trusts them."""

import math
from typing import Any

import numpy as np

from ._arrays import Array, Record, as_arrays, library, ulp
from ._casts import (
    axis_from_first,
    points_near_origin,
    require_costs_survive,
    require_points_survive,
    rounds,
)
from ._checks import (
    broadcast_batches,
    first_at,
    require,
    require_matrices,
    require_memory,
    require_weights,
)
from ._costs.base import Cost
from ._costs.cloud import STREAM_ABOVE, Mended, PointCloud, between, by_user_metric
from ._costs.dense import Dense, forbid_faults
from ._costs.grid import Grid, on_grid
from ._costs.streamed import Streamed
from ._labels import compare_labels, compare_matrix_labels, compare_point_labels

# The metrics that see only the differences between points.
SHIFTABLE = ("sqeuclidean", "euclidean", "cityblock")
# Masses this close are equal in any dtype: it is 64 roundings of float32, and far below its tol.
SAME_MASS = 2.0**-17


class Problem(Record):
    """A checked cost and weights, with the same batch axes.

    While tracing nothing can raise, so a bad problem gets NaN for ``a``, which spoils all results.
    """

    cost: Cost
    a: Array
    b: Array


def admit(
    cost: Any, a: Any, b: Any, *, balanced: bool = True, **numbers: Any
) -> tuple[Problem, list[Array]]:
    """Check a problem. ``numbers``, one per problem or None, come back with shape (..., 1)."""
    arrays, ulps = convert(cost, {"a": a, "b": b}, numbers)
    parts = _parts(cost)
    _compare_labels(cost, a, b)
    given = {name: ulps[name] for name in "ab" if name in ulps}
    data, a, b = [arrays[name] for name in parts], arrays["a"], arrays["b"]
    like, lib = data[0], library(data[0])

    if isinstance(cost, Grid):
        layout = grid_layout(arrays)
        data = [axis_from_first(name, x, arrays[name], ulps[name]) for name, x in parts.items()]
        sound = True
        for name, axis in zip(parts, data, strict=True):
            sound = admit_points(name, axis[:, None], lib.xp.ones_like(axis))[1] & sound
        a, b, batches = flatten_cells("a", a, layout), flatten_cells("b", b, layout), {}
        n = m = math.prod(layout)
    else:
        data = as_points(*data) if isinstance(cost, PointCloud) else _as_matrix(*data)
        n, m = cost_shape(arrays)
        sound, batches = True, {name: x.shape[:-2] for name, x in zip(parts, data, strict=True)}
    a, b = _as_weights("a", a, n, "rows", like), _as_weights("b", b, m, "columns", like)
    batches |= {name: arrays[name].shape for name, x in numbers.items() if x is not None}
    batch = broadcast_batches(**batches, a=a.shape[:-1], b=b.shape[:-1])
    stream = _streams(cost, (*batch, n, m), like)

    def spread(x: Array, axes: int) -> Array:
        shape = (*batch, *x.shape[x.ndim - axes :])
        return x if tuple(x.shape) == shape else lib.xp.broadcast_to(x, shape)

    a, b = spread(a, 1), spread(b, 1)
    sound = require_weights("a", a) & require_weights("b", b) & sound
    if balanced:
        sound = sound & _require_equal_masses(a, b, given)
    inner: Cost
    if isinstance(cost, Grid):
        side, advice = max(layout), "For many points on a line, use otxp.PointCloud."
        require_memory(f"A grid axis of {side} cells", (*batch, side, side), like, 8, advice)
        inner = lib.compiled(on_grid, tuple(data), a, b)
    elif isinstance(cost, PointCloud):
        if rounds(ulps["x"], data[0]) or rounds(ulps["y"], data[1]):
            if cost.metric in SHIFTABLE:
                data = points_near_origin(parts, (a, b), like)
            else:
                sound = sound & require_points_survive(parts, a, b)
        x, y = (spread(points, 2) for points in data)
        inner, sound = _admit_cloud(cost, x, y, a, b, stream, sound)
    else:
        if rounds(ulps["cost"], like):
            sound = sound & require_costs_survive(cost, a, b)
        inner, sound = _admit_entries(Dense(spread(like, 2)), a, b, sound)

    problem = Problem(inner, *lib.compiled(_final_weights, a, b, sound, balanced=balanced))
    scalars = [arrays[name] for name in numbers]
    scalars = [x if x is None else lib.snapshot(spread(x, 0))[..., None] for x in scalars]
    return lib.in_grad_mode(problem), list(lib.in_grad_mode(tuple(scalars)))


def _compare_labels(cost: Any, a: Any, b: Any) -> None:
    if isinstance(cost, PointCloud):
        compare_point_labels(cost.x, cost.y, a, b)
    elif isinstance(cost, Grid):
        compare_labels(*((("a", a, ~k), ("b", b, ~k)) for k in range(min(2, len(cost.axes)))))
    else:
        compare_matrix_labels(cost, a, b)


def admitted_points(cloud: PointCloud, a: Array, b: Array) -> list[Array]:
    """The points of a cloud that `admit` has passed, beside the weights that it returned."""
    (x, y, _), ulps = as_arrays({"x": cloud.x, "y": cloud.y, "a": a})
    if cloud.metric in SHIFTABLE and (rounds(ulps["x"], x) or rounds(ulps["y"], y)):
        return points_near_origin(_parts(cloud), (a, b), a)
    return [x, y]


def _streams(cost: Any, shape: tuple[int, ...], like: Array) -> bool:
    """Whether the cost does without its matrix. If not, the matrix must fit."""
    stream = isinstance(cost, Grid)
    if isinstance(cost, PointCloud):
        stream = math.prod(shape) > STREAM_ABOVE if cost.stream is None else bool(cost.stream)
    if not stream:
        require_matrices(shape, like)
    return stream


def _admit_cloud(
    cloud: PointCloud, x: Array, y: Array, a: Array, b: Array, stream: bool, sound: Array
) -> tuple[Cost, Array]:
    x, sound_x = admit_points("x", x, a, directions=cloud.metric == "cosine")
    y, sound_y = admit_points("y", y, b, directions=cloud.metric == "cosine")
    sound = sound & sound_x & sound_y
    if isinstance(cloud.metric, str):
        return library(x).compiled(between, x, y, b, metric=cloud.metric, stream=stream), sound
    return _admit_entries(by_user_metric(x, y, cloud.metric, stream and cloud.stream), a, b, sound)


def _parts(cost: Any) -> dict[str, Any]:
    if isinstance(cost, Grid):
        return {f"axis {k}": axis for k, axis in enumerate(cost.axes)}
    return {"x": cost.x, "y": cost.y} if isinstance(cost, PointCloud) else {"cost": cost}


def convert(
    cost: Any, weights: dict[str, Any], others: dict[str, Any]
) -> tuple[dict[str, Array], dict[str, float]]:
    """`as_arrays` by name. The cost's arrays decide the dtype, but on a grid the weights do."""
    parts = _parts(cost)
    for name, x in parts.items():
        if x is None:
            raise TypeError(f"{name} is None, but must be an array.")
    by_weights = isinstance(cost, Grid) and any(x is not None for x in weights.values())
    leading, rest = (weights, parts | others) if by_weights else (parts, weights | others)
    converted, ulps = as_arrays(leading, **rest)
    return dict(zip(leading | rest, converted, strict=True)), ulps


def cost_shape(arrays: dict[str, Array]) -> tuple[int, int]:
    """n and m, from the arrays that `convert` made of a matrix or a cloud."""
    if "cost" in arrays:
        n, m = _as_matrix(arrays["cost"])[0].shape[-2:]
    else:
        n, m = (points.shape[-2] for points in as_points(arrays["x"], arrays["y"]))
    return n, m


def grid_layout(arrays: dict[str, Array]) -> tuple[int, ...]:
    axes = {name: x for name, x in arrays.items() if name.startswith("axis ")}
    for name, axis in axes.items():
        if axis.ndim != 1 or axis.shape[0] == 0:
            raise ValueError(
                f"{name} of the grid has shape {tuple(axis.shape)}, but must be a vector of "
                "coordinates, such as numpy.linspace(0, 1, 64)."
            )
    return tuple(axis.shape[0] for axis in axes.values())


def flatten_cells(name: str, x: Array | None, layout: tuple[int, ...] | None) -> Array:
    """An array that ends in the shape of a grid, with its cells in C order."""
    if x is None or layout is None:
        return x
    if tuple(x.shape[-len(layout) :]) != layout:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must end in the grid's shape {layout}: "
            "the lengths of its vectors of coordinates."
        )
    return library(x).xp.reshape(x, (*x.shape[: -len(layout)], math.prod(layout)))


def unflatten_cells(x: Array, layout: tuple[int, ...] | None) -> Array:
    return x if layout is None else library(x).xp.reshape(x, (*x.shape[:-1], *layout))


def _as_matrix(cost: Array) -> list[Array]:
    if cost.ndim < 2 or 0 in cost.shape[-2:]:
        raise ValueError(
            f"cost has shape {tuple(cost.shape)}, but must be (..., n, m) with n and m at least 1. "
            "For points, pass otxp.PointCloud(x, y)."
        )
    return [cost]


def as_points(x: Array, y: Array) -> list[Array]:
    """Points as (..., n, d), after a check of their shapes."""
    if x is None or y is None:
        raise TypeError(f"{'x' if x is None else 'y'} is None, but must be an array of points.")
    points = [p[:, None] if p.ndim == 1 else p for p in (x, y)]
    for name, given, p in zip("xy", (x, y), points, strict=True):
        if p.ndim < 2 or 0 in p.shape[-2:]:
            raise ValueError(
                f"{name} has shape {tuple(given.shape)}, but must be (..., n, d) or (n,), with n "
                "and d at least 1."
            )
    if points[0].shape[-1] != points[1].shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and y has shape {tuple(y.shape)}, so their points "
            "differ in dimension. Points are (..., n, d); a batch of lines is (..., n, 1)."
        )
    return points


def _as_weights(name: str, weights: Array, size: int, axis: str, like: Array) -> Array:
    if weights is None:
        return library(like).full((size,), 1 / size, like)
    if weights.ndim == 0 or weights.shape[-1] != size:
        like_points = weights.ndim == 2 and weights.shape[-1] == like.shape[-1]
        hint = " For two sets of points, pass otxp.PointCloud(x, y)." if like_points else ""
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}, but the cost has {size} {axis}. "
            f"Give one weight for each, along the last axis.{hint}"
        )
    return weights


def _require_equal_masses(a: Array, b: Array, given: dict[str, float]) -> Array:
    """``given`` has the `ulp` that each of a and b came with, unless it was left out."""
    # Weights are rounded once when stored. Their sum, which is taken in float32 or better, may be
    # rounded once for each term, though long sums are never that unlucky.
    lib, terms, coarsest = library(a), a.shape[-1] + b.shape[-1], max(ulp(a), 0.0, *given.values())
    rounding = max(2 * coarsest, min(terms * min(coarsest, 2.0**-23), 1e-3))
    strict = min(rounding, SAME_MASS)

    def explain(equal: Any, a: Any, b: Any) -> str:
        index, place = first_at(~equal[..., 0])
        sums = [
            float(f"{np.sum(x[index], dtype=float):.{1 - int(math.log10(strict))}g}")
            for x in (a, b)
        ]
        return (
            f"a{place} sums to {sums[0]} but b{place} sums to {sums[1]}. Normalise them, or pass "
            "rho= to sinkhorn for unbalanced transport."
        )

    equal = lib.compiled(_equal_masses, a, b, rounding=strict)
    if lib.known(equal):
        return equal
    # Only weights that came in a coarse dtype can have been rounded by more.
    for name, weights in ("a", a), ("b", b):
        if given.get(name, 0.0) >= 2.0**-23:
            close = lib.compiled(_equal_masses, a, b, rounding=rounding)
            equal = equal | (close & ~lib.compiled(_are_counts, weights, limit=2 / given[name]))
    return require(equal, explain, a, b)


def _are_counts(weights: Array, *, limit: float) -> Array:
    """Whether all weights are whole numbers that their dtype holds exactly."""
    xp = library(weights).xp
    return xp.all((weights == xp.round(weights)) & (weights < limit), axis=-1, keepdims=True)


def _equal_masses(a: Array, b: Array, *, rounding: float) -> Array:
    lib = library(a)
    return lib.xp.abs(lib.total(a) - lib.total(b)) <= rounding * lib.total(a)


def _final_weights(a: Array, b: Array, sound: Array, *, balanced: bool) -> tuple[Array, Array]:
    """Copies of the weights, with b at exactly the mass of a."""
    lib = library(a)
    a = a * lib.xp.where(sound, 1.0, lib.xp.full_like(a[..., :1], math.nan))
    return a, b * (lib.total(a) / lib.total(b) if balanced else 1.0)


def admit_points(name: str, x: Array, a: Array, *, directions: bool = False) -> tuple[Array, Array]:
    """A copy of the points in which unusable ones at zero weights are replaced; and soundness."""
    x, original = library(x).compiled(_usable_points, x, a, directions=directions), x

    def explain(fine: Any, x: Any) -> str:
        index, place = first_at(~fine)
        kind = "nonzero, finite" if directions else "finite"
        return (
            f"{name}{place} is {np.array2string(x[index], threshold=6)}, but points must be {kind} "
            f"and small enough to square in {x.dtype}. Mend it, or give it weight zero."
        )

    return x[0], require(x[1], explain, original)


def _usable_points(x: Array, a: Array, *, directions: bool) -> tuple[Array, Array]:
    lib = library(x)
    xp, info = lib.xp, lib.xp.finfo(x.dtype)
    squares = lib.dot(*lib.constant((x, x)))
    usable = squares < info.max / 8
    if directions:
        usable = usable & (squares >= info.smallest_normal)
    return xp.where(usable, x, 1.0), usable[..., 0] | (a == 0)


def _admit_entries(cost: Cost, a: Array, b: Array, sound: Array) -> tuple[Cost, Array]:
    """Refuse NaN and -inf, except at zero weights, where they become forbidden pairs."""
    if isinstance(cost, Streamed):
        return cost.replace(metric=Mended(cost.metric)), sound & _require_mendable(cost, a, b)
    assert isinstance(cost, Dense)
    lib = library(a)
    clean = lib.compiled(_above_minus_infinity, cost.matrix)
    if not lib.known(clean):
        if lib.peek(clean) is None:  # While tracing, search for faults only if there are some.
            arrays = lib.constant((cost, a, b))
            sound = sound & lib.either(clean, lambda *_: clean, _require_mendable, *arrays)
        else:
            sound = sound & _require_mendable(cost, a, b)
        if not lib.traces:
            return Dense(forbid_faults(cost.matrix)), sound
    # Alike whether traced or not, so that a loop can carry a solution from outside it.
    return cost.replace(clean=clean if lib.traces else None), sound


def _require_mendable(cost: Cost, a: Array, b: Array) -> Array:
    def explain(fine: Any, columns: Any, found: Any) -> str:
        index, _ = first_at(~fine)
        return (
            f"cost{[*index, int(columns[index])]} is {found[index]}, but costs must be finite, or "
            "+inf for a forbidden pair. Mend it, or give its row or column weight zero."
        )

    fine, *faults = library(a).opaque(_first_faults, cost, a, b)
    return require(fine, explain, *faults)


def _above_minus_infinity(cost: Array) -> Array:
    lib = library(cost)
    return lib.xp.min(lib.constant(cost), axis=(-2, -1))[..., None] > -math.inf


def _first_faults(cost: Cost, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """For each row: whether it is fine, and else the column and value of a fault."""
    xp = library(a).xp

    def look(block: Array, b: Array, columns: Array) -> Array:
        faulty = ~(block > -math.inf) & (b > 0)
        found = xp.sum(xp.where(faulty, block, 0.0), axis=-1, keepdims=True)
        return xp.concat([library(b).largest(xp.where(faulty, columns, 0.0)), found], axis=-1)

    columns = library(b).arange(b.shape[-1], b, b.dtype)
    faults = cost.map_rows(look, shared=(b[..., None, :], columns))
    return (faults[..., 1] == 0) | (a == 0), faults[..., 0], faults[..., 1]
