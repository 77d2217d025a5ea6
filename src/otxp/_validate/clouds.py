"""Lists of clouds of different sizes, and the padded arrays that stand for them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, Shape, is_foreign, library, ulp
from .._distances.circle import centred
from .._distances.pairwise import Padded
from .._distances.wasserstein import Clouds
from .._errors import Valid, first_at, nan_unless, require
from .._exact.host import rounding_of
from .arrays import (
    Arguments,
    Exact,
    as_real,
    as_rows,
    compare_labels,
    compare_point_labels,
    convert,
    exactly,
    in_parts,
    near_origin,
    points_near_origin,
    require_sets_survive,
)
from .checks import broadcast_batches, count, plain_number, spread
from .points import as_points, check_points
from .weights import as_weights, require_weights

# Two weighted sets of points, between which a distance is asked for.


def check_order(p: object) -> float:
    if not 1 <= (order := plain_number("p", p)) < math.inf:
        raise ValueError(f"p is {p}, but must be finite and at least 1.")
    return order


def check_circle(
    x: object, y: object, a: object, b: object, period: object
) -> tuple[Clouds, float, float]:
    """`check_clouds` for points on a circle, with its length."""
    compare_point_labels(x, y, a, b)
    if isinstance(period, bool):
        raise TypeError(f"period is {period}, but must be the circle's length, or None for a line.")
    parts, length = {"x": x, "y": y}, plain_number("period", period)
    given = convert(parts, a=a, b=b)
    like = as_points(given.arrays["x"], given.arrays["y"])[0]
    info = library(like).xp.finfo(like.dtype)
    if not float(info.smallest_normal) <= length < float(info.max) / 8:
        raise ValueError(
            f"period is {period}, but must be positive and finite in {like.dtype}. For points on a "
            "line, leave it out."
        )
    if like.shape[-1] != 1:
        raise ValueError(
            f"period is for points on a circle, but these have dimension {like.shape[-1]}. Pass "
            "angles as (n,), or a batch of them as (..., n, 1)."
        )
    if any(map(given.rounded, parts)):
        parts = {name: _less_laps(as_real(name, z), length) for name, z in parts.items()}
    clouds, rounding = _check(given, parts)
    return clouds, length, rounding


def _less_laps(x: Array, period: float) -> Array:
    """Before a cast, which would keep the days of a timestamp and lose its time of day."""
    high, low = in_parts(x, x)
    return library(x).xp.where(library(x).xp.isfinite(high), centred(high, period), high) + low


def check_slices(
    x: object, y: object, a: object, b: object, directions: object, seed: object
) -> tuple[Clouds, Array, float]:
    """`check_clouds`, with unit vectors (..., k, d): the caller's own, or so many at random."""
    first = count("seed", seed, 0)
    if not isinstance(directions, list | tuple) and not getattr(directions, "ndim", 0):
        number = count("directions", directions)
        clouds, rounding = check_clouds(x, y, a, b)
        drawn = np.random.default_rng(first).standard_normal((number, clouds.x.shape[-1]))
        drawn /= np.linalg.norm(drawn, axis=1, keepdims=True)
        return clouds, library(clouds.x).from_numpy(drawn, clouds.x, clouds.x.dtype), rounding

    given = convert({"x": x, "y": y}, a=a, b=b, directions=directions)
    lines, d = (
        given.arrays["directions"],
        as_points(given.arrays["x"], given.arrays["y"])[0].shape[-1],
    )
    if lines.ndim < 2 or lines.shape[-2] == 0 or lines.shape[-1] != d:
        raise ValueError(
            f"directions has shape {tuple(lines.shape)}, but must be a number, or (..., k, {d}) "
            "with one direction in each row."
        )
    if getattr(x, "ndim", 0) == 2:
        compare_labels((("directions' columns", directions, 1), ("x's", x, 1)))
    compare_point_labels(x, y, a, b)
    clouds, rounding = _check(given, {"x": x, "y": y}, directions=lines.shape[:-2])
    lines, valid = _unit_vectors(lines)
    return clouds._replace(nan_factor=nan_unless(clouds.nan_factor, valid)), lines, rounding


def _unit_vectors(lines: Array) -> tuple[Array, Valid]:
    def explain(fine: Host, lines: Host) -> str:
        index, place = first_at(~fine)
        found = np.array2string(lines[index], threshold=6)
        return f"directions{place} is {found}, but must be finite and not zero. Leave it out."

    lib = library(lines)
    size = lib.largest(lib.xp.abs(lib.constant(lines)))
    valid = require((size[..., 0] > 0) & (size[..., 0] < math.inf), explain, lines)
    lines = lines / size  # Its squares then neither overflow nor all underflow.
    return lines / lib.xp.sqrt(lib.dot(lines, lines)), valid


def check_clouds(x: object, y: object, a: object, b: object) -> tuple[Clouds, float]:
    """The clouds, and the share of their mass that is put down to rounding."""
    compare_point_labels(x, y, a, b)
    parts = {"x": x, "y": y}
    return _check(convert(parts, a=a, b=b), parts)


def _check(given: Arguments, parts: dict[str, object], **batches: Shape) -> tuple[Clouds, float]:
    """``parts`` holds x and y before they were cast, and ``batches`` the other arguments' axes."""
    sources, targets = as_points(given.arrays["x"], given.arrays["y"])
    weights = {
        name: as_weights(name, given.arrays[name], p.shape[-2], owner + " has {} points", p)
        for name, owner, p in (("a", "x", sources), ("b", "y", targets))
        if name in given.arrays
    }
    shapes = {name: w.shape[:-1] for name, w in weights.items()}
    batch = broadcast_batches(x=sources.shape[:-2], y=targets.shape[:-2], **shapes, **batches)
    rows, columns = weights.get("a"), weights.get("b")
    if given.rounded("x") or given.rounded("y"):
        sources, targets = points_near_origin(parts, (rows, columns), sources)
    sources, rows, valid_x = _check_side("x", sources, "a", rows, batch)
    targets, columns, valid_y = _check_side("y", targets, "b", columns, batch)
    nan_factor = nan_unless(library(sources).full((*batch, 1), 1.0, sources), valid_x & valid_y)
    rounding = rounding_of([ulp(sources), *(given.ulps[name] for name in weights)])
    return Clouds(sources, targets, rows, columns, nan_factor), rounding


def _check_side(
    name: str, x: Array, weights_name: str, weights: Array | None, batch: Shape
) -> tuple[Array, Array | None, Valid]:
    lib = library(x)
    x = lib.xp.broadcast_to(x, (*batch, *x.shape[-2:]))
    if weights is None:
        x, valid = check_points(name, x, lib.full((1,), 1.0, x))
        return x, None, valid
    fine = require_weights(weights_name, weights)
    weights = lib.xp.broadcast_to(weights, x.shape[:-1])
    x, valid = check_points(name, x, weights)
    return x, weights / lib.total(weights), valid & fine


class _Listed(NamedTuple):
    """The clouds of one argument and their weights, by the names that errors give them."""

    points: dict[str, object]
    weights: dict[str, object]
    stacked: bool  # Whether the one entry of each holds all clouds.
    batched: bool = False  # Whether that entry may have batch axes.


def check_ragged(clouds: object, weights: object) -> Padded:
    return _in_place(_listed("clouds", clouds, "weights", weights))[0]


def check_stack(clouds: object, a: object, **others: object) -> tuple[Padded, Arguments]:
    """`check_ragged` where an array may have batch axes, with the call's other arguments."""
    return _in_place(_listed("clouds", clouds, "a", a, batched=True), **others)


def _in_place(listed: _Listed, **others: object) -> tuple[Padded, Arguments]:
    """Padded clouds that keep their origin. Their values are not checked."""
    given = _converted([listed], **others)
    like = given.arrays[next(iter(listed.points))]
    valid: Valid = True
    if sets := _if_rounded([listed], given):
        valid = require_sets_survive("clouds", sets, like)
    points, masses = _padded(listed, given.arrays)
    return Padded(nan_unless(points, valid), masses), given


def check_collections(
    clouds: object, others: object, a: object, b: object
) -> tuple[list[Padded], float]:
    """One or two checked collections with weights of mass 1, and the share that is rounding."""
    if others is None and b is not None:
        raise TypeError("b holds the weights of others, which is None. For clouds, pass a.")
    names = [("clouds", clouds, "a", a), ("others", others, "b", b)][: 1 + (others is not None)]
    sides = [_listed(*side) for side in names]
    given = _converted(sides)
    arrays, labels = given.arrays, [name for side in sides for name in side.points]
    for name in labels:
        if 0 in arrays[name].shape:
            raise ValueError(f"{name} has no points, so it has no distance. Leave it out.")
    if sets := _if_rounded(sides, given):
        moved = near_origin("the clouds", sets, arrays[labels[0]])
        for name, x in zip(labels, moved, strict=True):
            arrays[name] = library(x).xp.reshape(x, arrays[name].shape)

    checked = []
    for side, (name, _, weights_name, _) in zip(sides, names, strict=True):
        points, weights = _padded(side, arrays)
        fine = require_weights(weights_name, weights)
        points, valid = check_points(name, points, weights)
        weights = nan_unless(weights / library(weights).total(weights), valid & fine)
        checked.append(Padded(points, weights))
    ulps = [given.ulps[name] for side in sides for name in side.weights if name in arrays]
    return checked, rounding_of([ulp(checked[0].points), *ulps])


def _listed(
    name: str, clouds: object, weights_name: str, weights: object, batched: bool = False
) -> _Listed:
    if is_foreign(clouds) or (isinstance(clouds, np.ndarray) and clouds.dtype != object):
        if clouds.ndim < 3 or (clouds.ndim > 3 and not batched):
            raise ValueError(
                f"{name} is an array of shape {tuple(clouds.shape)}, but must be a list of clouds "
                "or an array (k, n, d). For one cloud, pass a list of one."
            )
        return _Listed({name: clouds}, {weights_name: weights}, True, batched)
    points = _items(name, clouds)
    if not points:
        raise ValueError(f"{name} is empty, but must hold at least one cloud.")
    masses = [None] * len(points) if weights is None else _items(weights_name, weights)
    if len(masses) != len(points):
        raise ValueError(
            f"{weights_name} has {len(masses)} entries, but {name} has {len(points)} clouds. "
            "Give one vector of weights for each."
        )
    return _Listed(
        {f"{name}[{k}]": x for k, x in enumerate(points)},
        {f"{weights_name}[{k}]": w for k, w in enumerate(masses)},
        False,
    )


def _items(name: str, given: object) -> list[object]:
    if is_foreign(given) and given.ndim:
        return [given[k, ...] for k in range(given.shape[0])]
    if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim):
        return list(given)
    raise TypeError(f"{name} is a {type(given).__name__}, but must be a list of arrays.")


def _converted(sides: Sequence[_Listed], **others: object) -> Arguments:
    """All arrays in one library and dtype, with their shapes checked, and points as rows."""
    points = {name: x for side in sides for name, x in side.points.items()}
    others |= {name: w for side in sides for name, w in side.weights.items()}
    given = convert(points, **others)
    arrays, first = given.arrays, next(iter(points))
    for side in sides:
        for name, (weights_name, weights) in zip(side.points, side.weights.items(), strict=True):
            x = arrays[name] = as_rows(arrays[name])
            if (x.ndim != 2 and not side.stacked) or x.shape[-1] == 0:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}, but a cloud must be (n, d) or (n,)."
                )
            if x.shape[-1] != arrays[first].shape[-1]:
                raise ValueError(
                    f"{name} has points of dimension {x.shape[-1]}, but {first} has points of "
                    f"dimension {arrays[first].shape[-1]}."
                )
            if weights is not None and not _fits(arrays[weights_name], x, side.batched):
                raise ValueError(
                    f"{weights_name} has shape {tuple(arrays[weights_name].shape)}, but {name} "
                    f"needs {tuple(x.shape[:-1])}: one weight for each point."
                )
            compare_labels(
                ((weights_name, weights, -1), (name, points[name], 0)),
                ((f"{name}'s columns", points[name], 1), (f"{first}'s", points[first], 1)),
            )
    return given


def _fits(weights: Array, x: Array, batched: bool) -> bool:
    if batched:  # The batch axes only have to broadcast.
        return weights.shape[-2:] == x.shape[-3:-1]
    return weights.shape == x.shape[:-1]


def _if_rounded(sides: Sequence[_Listed], given: Arguments) -> list[Exact]:
    """Each argument's exact points as rows, if the cast may have changed any."""
    if not any(given.rounded(name) for side in sides for name in side.points):
        return []
    sets = []
    for side in sides:
        for (name, x), weights_name in zip(side.points.items(), side.weights, strict=True):
            like, weights = given.arrays[name], given.arrays.get(weights_name)
            xp, size = library(like).xp, math.prod(like.shape[:-1])

            def rows(x: Array, shape: tuple[int, int] = (size, like.shape[-1])) -> Array:
                return library(x).xp.reshape(x, shape)

            if weights is not None and weights.shape != like.shape[:-1]:
                weights = _in_any_problem(weights, like.shape[:-1])
            if size:
                flat = None if weights is None else xp.reshape(weights, (size,))
                sets.append(exactly(name, x, flat, like, rows))
    return sets


def _in_any_problem(weights: Array, shape: Shape) -> Array:
    """The largest weight that each point of ``shape`` has in the problems that share it."""
    xp = library(weights).xp
    batch = broadcast_batches(clouds=shape[:-2], a=weights.shape[:-2])
    weights = spread(weights, batch, 2)
    sizes = (1,) * (weights.ndim - len(shape)) + tuple(shape)
    shared = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return xp.max(weights, axis=shared, keepdims=True) if shared else weights


def _padded(side: _Listed, arrays: dict[str, Array]) -> Padded:
    """Zeros follow each cloud's points and weights. A gather makes them, so gradients flow."""
    clouds = [arrays[name] for name in side.points]
    lib, like = library(clouds[0]), clouds[0]
    xp, sizes = lib.xp, np.array([x.shape[-2] for x in clouds])
    if side.stacked:
        (weights,) = (arrays.get(name) for name in side.weights)
        uniform = lib.full(like.shape[:-1], 1 / max(like.shape[-2], 1), like)
        return Padded(lib.snapshot(like), uniform if weights is None else lib.snapshot(weights))
    places = np.arange(sizes.max())
    present, ends = places < sizes[:, None], np.cumsum(sizes)
    index = np.where(present, (ends - sizes)[:, None] + places, ends[-1])
    flat = lib.from_numpy(index.ravel(), like)

    def gathered(parts: list[Array]) -> Array:
        rest = tuple(parts[0].shape[1:])
        joined = xp.concat([*parts, lib.full((1, *rest), 0.0, like)], axis=0)
        return xp.reshape(xp.take(joined, flat, axis=0), (*index.shape, *rest))

    if not any(name in arrays for name in side.weights):
        uniform = present / np.maximum(sizes, 1)[:, None]
        return Padded(gathered(clouds), lib.from_numpy(uniform, like, like.dtype))
    masses = [
        arrays[name] if name in arrays else lib.full((size,), 1 / max(size, 1), like)
        for name, size in zip(side.weights, sizes.tolist(), strict=True)
    ]
    return Padded(gathered(clouds), gathered(masses))
