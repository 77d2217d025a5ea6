"""Wasserstein distances between checked clouds: exact, on a circle, and sliced along lines."""

import math

from .._arrays import Array, library
from .._exact.line import line_distance, power_mean
from .._input.clouds import Clouds
from .circle import circle_distance
from .power import cloud_distance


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
