"""Weighted sets of points, or clouds: two between which a distance is asked for, or whole lists.

The clouds of a list may differ in size. They are padded with points of weight zero into one array.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._backend import Array, Shape, is_foreign, library, ulp
from .._distances.circle import centred
from .._distances.pairwise import Padded
from .._distances.wasserstein import Clouds
from .._errors import Valid, nan_unless, require_entries
from .._exact.vertex import rounding_of
from .arrays import Arguments, as_rows, broadcast_batches, convert, with_batch
from .casts import ExactRows, cast_points, exact_rows, in_parts, near_origin, require_survival
from .labels import compare_labels, compare_point_labels
from .options import count, plain_number
from .points import as_points, check_points, point_sets
from .weights import as_weights, normalised


def check_order(p: object) -> float:
    if not 1 <= (order := plain_number("p", p)) < math.inf:
        raise ValueError(f"p is {p}, but must be finite and at least 1.")
    return order


def check_clouds(x: object, y: object, a: object, b: object) -> tuple[Clouds, float]:
    """The clouds, and the share of their mass that may be due to the rounding of the weights."""
    return _checked_pair(_convert_pair(x, y, a, b))


def check_circle(
    x: object, y: object, a: object, b: object, period: object
) -> tuple[Clouds, float, float]:
    """`check_clouds` for points on a circle. The circle's length comes second in the result."""
    if isinstance(period, bool):
        raise TypeError(f"period is {period}, but must be the circle's length, or None for a line.")
    length, given = plain_number("period", period), _convert_pair(x, y, a, b)
    like = point_sets(given)[0]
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
    if given.rounded("x") or given.rounded("y"):
        # A cast would keep the day of a timestamp and lose its time of day, so reduce it first.
        for name in "xy":
            given.originals[name] = _modulo(given.originals[name], length)
    clouds, rounding = _checked_pair(given)
    return clouds, length, rounding


def _modulo(x: Array, period: float) -> Array:
    high, low = in_parts(x, x)
    return library(x).xp.where(library(x).xp.isfinite(high), centred(high, period), high) + low


def check_slices(
    x: object, y: object, a: object, b: object, directions: object, seed: object
) -> tuple[Clouds, Array, float]:
    """`check_clouds`, with unit vectors (..., k, d): the caller's own, or so many at random."""
    random_seed = count("seed", seed, 0)
    if not isinstance(directions, list | tuple) and not getattr(directions, "ndim", 0):
        number = count("directions", directions)
        clouds, rounding = check_clouds(x, y, a, b)
        drawn = np.random.default_rng(random_seed).standard_normal((number, clouds.x.shape[-1]))
        drawn /= np.linalg.norm(drawn, axis=1, keepdims=True)
        return clouds, library(clouds.x).from_numpy(drawn, clouds.x, clouds.x.dtype), rounding

    given = _convert_pair(x, y, a, b, directions=directions)
    lines, d = given.arrays["directions"], point_sets(given)[0].shape[-1]
    if lines.ndim < 2 or lines.shape[-2] == 0 or lines.shape[-1] != d:
        raise ValueError(
            f"directions has shape {tuple(lines.shape)}, but must be a number, or (..., k, {d}) "
            "with one direction in each row."
        )
    if getattr(x, "ndim", 0) == 2:
        compare_labels((("directions' columns", directions, 1), ("x's", x, 1)))
    clouds, rounding = _checked_pair(given, directions=lines.shape[:-2])
    lines, valid = _unit_vectors(lines)
    return clouds._replace(nan_factor=nan_unless(clouds.nan_factor, valid)), lines, rounding


def _unit_vectors(lines: Array) -> tuple[Array, Valid]:
    lib = library(lines)
    size = lib.largest(lib.xp.abs(lib.constant(lines)))
    fine = (size[..., 0] > 0) & (size[..., 0] < math.inf)
    valid = require_entries("directions", lines, fine, "must be finite and not zero. Leave it out.")
    lines = lines / size  # Their squares then neither overflow nor all underflow.
    return lines / lib.xp.sqrt(lib.dot(lines, lines)), valid


def _convert_pair(x: object, y: object, a: object, b: object, **others: object) -> Arguments:
    compare_point_labels(x, y, a, b)
    return convert({"x": x, "y": y}, a=a, b=b, **others)


def _checked_pair(given: Arguments, **batches: Shape) -> tuple[Clouds, float]:
    """`check_clouds` after conversion. ``batches`` has the batch axes of any other arguments."""
    x, y = point_sets(given)
    weights = {
        name: as_weights(name, given.arrays[name], p.shape[-2], owner + " has {} points", p)
        for name, owner, p in (("a", "x", x), ("b", "y", y))
        if name in given.arrays
    }
    shapes = {name: w.shape[:-1] for name, w in weights.items()}
    batch = broadcast_batches(x=x.shape[:-2], y=y.shape[:-2], **shapes, **batches)
    x, y, _ = cast_points(given, weights.get("a"), weights.get("b"), may_shift=True)
    x, a, valid_x = _checked_cloud("x", with_batch(x, batch, 2), "a", weights.get("a"))
    y, b, valid_y = _checked_cloud("y", with_batch(y, batch, 2), "b", weights.get("b"))
    nan_factor = nan_unless(library(x).full((*batch, 1), 1.0, x), valid_x & valid_y)
    rounding = rounding_of([ulp(x), *(given.ulps[name] for name in weights)])
    return Clouds(x, y, a, b, nan_factor), rounding


def _checked_cloud(
    name: str, x: Array, weights_name: str, weights: Array | None
) -> tuple[Array, Array | None, Valid]:
    """A copy of the points, their weights with mass 1 and the same batch axes, and validity."""
    if weights is None:
        x, valid = check_points(name, x, library(x).full((1,), 1.0, x))
        return x, None, valid
    shares, fine = normalised(weights_name, weights)
    x, valid = check_points(name, x, weights)
    return x, with_batch(shares, x.shape[:-2], 1), valid & fine


# Lists of clouds.


class _CloudList(NamedTuple):
    """The clouds of one argument and their weights, under the names that errors give them."""

    points: dict[str, object]
    weights: dict[str, object]
    stacked: bool  # Whether they came as one array, which is then the only entry.
    batched: bool = False  # Whether that array may have batch axes.


def check_padding(
    clouds: object, weights_name: str, weights: object, batched: bool, /, **others: object
) -> tuple[Padded, Arguments]:
    """Pad the clouds without moving them, and convert ``others`` along with them.

    Their shapes and their cast are checked, but not their values. If they are ``batched``, an array
    of clouds may have batch axes.
    """
    listed = _as_list("clouds", clouds, weights_name, weights, batched)
    given = _convert_lists([listed], **others)
    valid: Valid = True
    if sets := _exact_if_rounded([listed], given):
        like = given.arrays[next(iter(listed.points))]
        valid = require_survival("clouds", sets, like, "Subtract a common offset first")
    points, masses = _padded(listed, given.arrays)
    return Padded(nan_unless(points, valid), masses), given


def check_collections(
    clouds: object, others: object, a: object, b: object
) -> tuple[list[Padded], float]:
    """`check_clouds` for one list of clouds, or for two if ``others`` is given."""
    if others is None and b is not None:
        raise TypeError(
            "b holds the weights of others, but others is None. Pass the weights of clouds as a."
        )
    arguments = [("clouds", clouds, "a", a), ("others", others, "b", b)][: 1 + (others is not None)]
    sides = [_as_list(*side) for side in arguments]
    given = _convert_lists(sides)
    arrays, names = given.arrays, [name for side in sides for name in side.points]
    for name in names:
        if 0 in arrays[name].shape:
            raise ValueError(f"{name} has no points, so it has no distance. Leave it out.")
    if sets := _exact_if_rounded(sides, given):
        moved = near_origin("the clouds", sets, arrays[names[0]])
        for name, x in zip(names, moved, strict=True):
            arrays[name] = library(x).xp.reshape(x, arrays[name].shape)

    checked = []
    for side, (name, _, weights_name, _) in zip(sides, arguments, strict=True):
        points, weights = _padded(side, arrays)
        shares, fine = normalised(weights_name, weights)
        points, valid = check_points(name, points, weights)
        checked.append(Padded(points, nan_unless(shares, valid & fine)))
    ulps = [given.ulps[name] for side in sides for name in side.weights if name in arrays]
    return checked, rounding_of([ulp(checked[0].points), *ulps])


def _as_list(
    name: str, clouds: object, weights_name: str, weights: object, batched: bool = False
) -> _CloudList:
    if is_foreign(clouds) or (isinstance(clouds, np.ndarray) and clouds.dtype != object):
        if clouds.ndim < 3 or (clouds.ndim > 3 and not batched):
            raise ValueError(
                f"{name} is an array of shape {tuple(clouds.shape)}, but must be a list of clouds "
                "or an array (k, n, d). For one cloud, pass a list of one. If each row is a sample "
                f"of numbers, pass list({name})."
            )
        return _CloudList({name: clouds}, {weights_name: weights}, True, batched)
    return _CloudList(*named_items(name, clouds, weights_name, weights, "cloud"), False)


def named_items(
    name: str, given: object, weights_name: str, weights: object, noun: str
) -> tuple[dict[str, object], dict[str, object]]:
    """The items of a list and the weights of each, under the names that errors give them."""
    if not (items := items_of(name, given)):
        raise ValueError(f"{name} is empty, but must hold at least one {noun}.")
    masses = [None] * len(items) if weights is None else items_of(weights_name, weights)
    if len(masses) != len(items):
        raise ValueError(
            f"{weights_name} has {len(masses)} entries, but {name} has {len(items)} {noun}s. "
            "Give one vector of weights for each."
        )
    return (
        {f"{name}[{k}]": x for k, x in enumerate(items)},
        {f"{weights_name}[{k}]": w for k, w in enumerate(masses)},
    )


def items_of(name: str, given: object) -> list[object]:
    if is_foreign(given) and given.ndim:
        return [given[k, ...] for k in range(given.shape[0])]
    if isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim):
        return list(given)
    raise TypeError(f"{name} is a {type(given).__name__}, but must be a list of arrays.")


def _convert_lists(sides: Sequence[_CloudList], **others: object) -> Arguments:
    """Convert all arrays, check their shapes and labels, and arrange the points as rows."""
    points = {name: x for side in sides for name, x in side.points.items()}
    others |= {name: w for side in sides for name, w in side.weights.items()}
    given = convert(points, **others)
    arrays, first = given.arrays, next(iter(points))
    for side in sides:
        for name, (weights_name, weights) in zip(side.points, side.weights.items(), strict=True):
            x = arrays[name] = as_rows(arrays[name])
            if x.ndim != 2 and not side.stacked:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}, but a cloud must be (n, d) or (n,)."
                )
            as_points(name, x, (first, arrays[first]), may_be_empty=True)
            if weights is not None and not _weights_fit(arrays[weights_name], x, side.batched):
                raise ValueError(
                    f"{weights_name} has shape {tuple(arrays[weights_name].shape)}, but {name} "
                    f"needs {tuple(x.shape[:-1])}: one weight for each point."
                )
            compare_labels(
                ((weights_name, weights, -1), (name, points[name], 0)),
                ((f"{name}'s columns", points[name], 1), (f"{first}'s", points[first], 1)),
            )
    return given


def _weights_fit(weights: Array, x: Array, batched: bool) -> bool:
    if batched:  # The batch axes only have to broadcast, which is checked later.
        return weights.shape[-2:] == x.shape[-3:-1]
    return weights.shape == x.shape[:-1]


def _exact_if_rounded(sides: Sequence[_CloudList], given: Arguments) -> list[ExactRows]:
    """Each argument's points before the cast, as one set of rows; none if it changed nothing."""
    if not any(given.rounded(name) for side in sides for name in side.points):
        return []
    sets = []
    for side in sides:
        for name, weights_name in zip(side.points, side.weights, strict=True):
            like, weights = given.arrays[name], given.arrays.get(weights_name)
            if not (size := math.prod(like.shape[:-1])):
                continue
            if weights is not None:
                weights = library(like).xp.reshape(_largest_weights(weights, like), (size,))
            original = given.originals[name]
            rows = library(original).xp.reshape(original, (size, like.shape[-1]))
            sets.append(exact_rows(rows, weights, like))
    return sets


def _largest_weights(weights: Array, x: Array) -> Array:
    """The largest weight that each point of ``x`` has in the problems of a batch that share it."""
    xp, shape = library(weights).xp, x.shape[:-1]
    if weights.shape == shape:
        return weights
    weights = with_batch(weights, broadcast_batches(clouds=shape[:-2], a=weights.shape[:-2]), 2)
    sizes = (1,) * (weights.ndim - len(shape)) + tuple(shape)
    shared = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return xp.max(weights, axis=shared, keepdims=True) if shared else weights


def _padded(side: _CloudList, arrays: dict[str, Array]) -> Padded:
    """Each cloud's points and weights, followed by zeros.

    They are gathered from one joined array, so that gradients flow on every library.
    """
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
