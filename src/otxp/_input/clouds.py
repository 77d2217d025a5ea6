"""Two weighted sets of points, between which a distance is asked for."""

import math
from typing import NamedTuple

import numpy as np

from .._arrays import Array, Host, Shape, library, ulp
from .._errors import Sound, first_at, require, spoilt
from .._exact.host import rounding_of
from .._losses.circle import centred
from .casts import points_near_origin
from .checks import broadcast_batches, count, plain_number
from .convert import Arguments, as_real, convert, in_parts
from .labels import compare_labels, compare_point_labels
from .points import admit_points, as_points
from .weights import as_weights, require_weights


class Clouds(NamedTuple):
    """Points, and weights of mass 1, with equal batch axes.

    Weights that were left out stay None, which spares a line most of its work.
    """

    x: Array
    y: Array
    a: Array | None
    b: Array | None
    spoiler: Array  # (..., 1): 1, or NaN for the bad problems that tracing has let through.


def admit_order(p: object) -> float:
    if not 1 <= (order := plain_number("p", p)) < math.inf:
        raise ValueError(f"p is {p}, but must be finite and at least 1.")
    return order


def admit_circle(
    x: object, y: object, a: object, b: object, period: object
) -> tuple[Clouds, float, float]:
    """`admit_clouds` for points on a circle, with its length."""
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
    clouds, rounding = _admit(given, parts)
    return clouds, length, rounding


def _less_laps(x: Array, period: float) -> Array:
    """Before a cast, which would keep the days of a timestamp and lose its time of day."""
    high, low = in_parts(x, x)
    return library(x).xp.where(library(x).xp.isfinite(high), centred(high, period), high) + low


def admit_slices(
    x: object, y: object, a: object, b: object, directions: object, seed: object
) -> tuple[Clouds, Array, float]:
    """`admit_clouds`, with unit vectors (..., k, d): the caller's own, or so many at random."""
    first = count("seed", seed, 0)
    if not isinstance(directions, list | tuple) and not getattr(directions, "ndim", 0):
        number = count("directions", directions)
        clouds, rounding = admit_clouds(x, y, a, b)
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
    clouds, rounding = _admit(given, {"x": x, "y": y}, directions=lines.shape[:-2])
    lines, sound = _unit_vectors(lines)
    return clouds._replace(spoiler=spoilt(clouds.spoiler, sound)), lines, rounding


def _unit_vectors(lines: Array) -> tuple[Array, Sound]:
    def explain(fine: Host, lines: Host) -> str:
        index, place = first_at(~fine)
        found = np.array2string(lines[index], threshold=6)
        return f"directions{place} is {found}, but must be finite and not zero. Leave it out."

    lib = library(lines)
    size = lib.largest(lib.xp.abs(lib.constant(lines)))
    sound = require((size[..., 0] > 0) & (size[..., 0] < math.inf), explain, lines)
    lines = lines / size  # Its squares then neither overflow nor all underflow.
    return lines / lib.xp.sqrt(lib.dot(lines, lines)), sound


def admit_clouds(x: object, y: object, a: object, b: object) -> tuple[Clouds, float]:
    """The clouds, and the share of their mass that is put down to rounding."""
    compare_point_labels(x, y, a, b)
    parts = {"x": x, "y": y}
    return _admit(convert(parts, a=a, b=b), parts)


def _admit(given: Arguments, parts: dict[str, object], **batches: Shape) -> tuple[Clouds, float]:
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
    sources, rows, sound_x = _admit_side("x", sources, "a", rows, batch)
    targets, columns, sound_y = _admit_side("y", targets, "b", columns, batch)
    spoiler = spoilt(library(sources).full((*batch, 1), 1.0, sources), sound_x & sound_y)
    rounding = rounding_of([ulp(sources), *(given.ulps[name] for name in weights)])
    return Clouds(sources, targets, rows, columns, spoiler), rounding


def _admit_side(
    name: str, x: Array, weights_name: str, weights: Array | None, batch: Shape
) -> tuple[Array, Array | None, Sound]:
    lib = library(x)
    x = lib.xp.broadcast_to(x, (*batch, *x.shape[-2:]))
    if weights is None:
        x, sound = admit_points(name, x, lib.full((1,), 1.0, x))
        return x, None, sound
    fine = require_weights(weights_name, weights)
    weights = lib.xp.broadcast_to(weights, x.shape[:-1])
    x, sound = admit_points(name, x, weights)
    return x, weights / lib.total(weights), sound & fine
