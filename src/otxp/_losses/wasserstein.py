"""Wasserstein distances between weighted points: exact, and sliced along random lines."""

import math
from typing import Any

import numpy as np

from .._arrays import Array, as_arrays, library, public, ulp
from .._casts import points_near_origin, rounds
from .._checks import broadcast_batches, count, require_weights
from .._exact.host import rounding_of
from .._exact.line import line_distance, power_mean
from .._exact.power import cloud_distance
from .._labels import compare_point_labels
from .._problem import admit_points, as_points


@public
def wasserstein_distance(x: Any, y: Any, *, a: Any = None, b: Any = None, p: float = 1) -> Array:
    """The exact p-Wasserstein distance: the least (sum_ij P_ij |x_i - y_j|**p)**(1 / p).

    On a line this takes a sort, on the device of the input. In more dimensions the plan comes from
    the network simplex on the host, as in `emd`.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Points, with the Euclidean distance. A one-dimensional array holds points on a line; a
        batch of lines is (..., n, 1).
    a, b : array, shapes (..., n) and (..., m), optional
        Weights, uniform by default. Each is normalised to mass 1.
    p : float
        The order, at least 1. A large one does not overflow.

    Returns
    -------
    array of shape (...)
        It has a derivative for points and weights, which is 0 where the distance is.

    Examples
    --------
    >>> import otxp
    >>> float(otxp.wasserstein_distance([3, 0], [0], a=[1, 3]))
    0.75
    >>> float(otxp.wasserstein_distance([[0, 0], [1, 0]], [[4, 4], [3, 4]], p=2))
    5.0
    """
    p = _order(p)
    x, y, a, b, sound, rounding = _admit(x, y, a, b)
    lib = library(x)
    if x.shape[-1] == 1:
        return lib.compiled(_on_a_line, x, y, a, b, sound, p=p, rounding=rounding)
    a, b = lib.compiled(_explicit_weights, x, y, a, b, sound)
    return lib.squeeze(cloud_distance(x, y, a, b, p=p, rounding=rounding))


@public
def sliced_wasserstein_distance(
    x: Any,
    y: Any,
    *,
    a: Any = None,
    b: Any = None,
    p: float = 2,
    directions: int = 128,
    seed: int = 0,
) -> Array:
    """(The mean of W_p**p between the points' projections on random lines)**(1 / p).

    It needs only sorts, on the device of the input, and never exceeds `wasserstein_distance`.

    Parameters
    ----------
    x, y, a, b, p
        As in `wasserstein_distance`.
    directions : int
        The number of lines. The sampling error falls with its square root.
    seed : int
        The directions are the normalised rows of
        ``numpy.random.default_rng(seed).standard_normal((directions, d))``, for every problem of
        a batch and on every library. In training, pass a new seed at each step.

    Returns
    -------
    array of shape (...)

    Examples
    --------
    A shift by v in d dimensions gives about |v| / sqrt(d):

    >>> import otxp
    >>> round(float(otxp.sliced_wasserstein_distance([[0, 0]], [[1, 1]], directions=4096)), 1)
    1.0
    """
    p, directions, seed = _order(p), count("directions", directions), count("seed", seed, 0)
    x, y, a, b, sound, rounding = _admit(x, y, a, b)
    lib = library(x)
    lines = np.random.default_rng(seed).standard_normal((directions, x.shape[-1]))
    lines = lib.from_numpy(lines / np.linalg.norm(lines, axis=1, keepdims=True), x, x.dtype)
    return lib.compiled(_sliced, x, y, a, b, sound, lines, p=p, rounding=rounding)


def _order(p: Any) -> float:
    if not isinstance(p, int | float | np.floating | np.integer):
        raise TypeError(f"p is {p!r}, but must be a plain number.")
    if not 1 <= p < math.inf:
        raise ValueError(f"p is {p}, but must be finite and at least 1.")
    return float(p)


def _admit(x: Any, y: Any, a: Any, b: Any) -> tuple[Array, Array, Array, Array, Array, float]:
    """Points and weights with equal batch axes, their soundness, and the weights' rounding.

    Weights that were left out stay None, which spares a line most of its work.
    """
    compare_point_labels(x, y, a, b)
    arguments = {"x": x, "y": y}
    (x, y, a, b), ulps = as_arrays(arguments, a=a, b=b)
    x, y = as_points(x, y)
    for name, weights, owner, points in ("a", a, "x", x), ("b", b, "y", y):
        if weights is not None and weights.shape[-1:] != points.shape[-2:-1]:
            raise ValueError(
                f"{name} has shape {tuple(weights.shape)}, but {owner} has {points.shape[-2]} "
                "points. Give one weight for each, along the last axis."
            )
    given = {name: w.shape[:-1] for name, w in {"a": a, "b": b}.items() if w is not None}
    batch = broadcast_batches(x=x.shape[:-2], y=y.shape[:-2], **given)
    if rounds(ulps["x"], x) or rounds(ulps["y"], y):
        x, y = points_near_origin(arguments, (a, b), x)
    x, a, sound_x = _admit_side("x", x, "a", a, batch)
    y, b, sound_y = _admit_side("y", y, "b", b, batch)
    rounding = rounding_of([ulp(x), *(ulps[name] for name in given)])
    return x, y, a, b, sound_x & sound_y, rounding


def _admit_side(
    name: str, x: Array, weights_name: str, weights: Array, batch: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    lib = library(x)
    x = lib.xp.broadcast_to(x, (*batch, *x.shape[-2:]))
    if weights is None:
        x, sound = admit_points(name, x, lib.full((1,), 1.0, x))
        return x, None, sound
    fine = require_weights(weights_name, weights)
    weights = lib.xp.broadcast_to(weights, x.shape[:-1])
    x, sound = admit_points(name, x, weights)
    return x, weights / lib.total(weights), sound & fine


def _or_nan(x: Array, sound: Array) -> Array:
    """``x``, or NaN in value and derivative for the problems that tracing let through."""
    xp = library(x).xp
    return x * xp.where(sound, 1.0, xp.full_like(x[..., :1], math.nan))


def _or_uniform(weights: Array, x: Array) -> Array:
    return library(x).full(x.shape[:-1], 1 / x.shape[-2], x) if weights is None else weights


def _explicit_weights(x: Array, y: Array, a: Array, b: Array, sound: Array) -> tuple[Array, Array]:
    return _or_nan(_or_uniform(a, x), sound), _or_uniform(b, y)


def _on_a_line(x: Array, y: Array, a: Array, b: Array, sound: Array, **how: float) -> Array:
    x, y = _confined(x, y, a, b)
    return library(x).squeeze(_or_nan(line_distance(x[..., 0], y[..., 0], a, b, **how), sound))


def _sliced(
    x: Array, y: Array, a: Array, b: Array, sound: Array, lines: Array, **how: Any
) -> Array:
    lib = library(x)
    xp, size = lib.xp, lines.shape[0]
    x, y = _confined(x, y, a, b)
    # Far from the origin, projections would round the differences away.
    centre = lib.constant(lib.vecmat(_or_uniform(b, y), y))[..., None, :]
    weights = tuple(w if w is None else w[..., None, :] for w in (a, b))

    def along(lines: Array, shared: Any) -> tuple[Array, None]:
        x, y, a, b = shared
        return line_distance(lib.matmul(lines, x.mT), lib.matmul(lines, y.mT), a, b, **how), None

    lines = xp.broadcast_to(lines, (*x.shape[:-2], *lines.shape))
    shared, width = (x - centre, y - centre, *weights), x.shape[-2] + y.shape[-2]
    distances = lib.map_rows(along, lines, shared, width)[0][..., 0]
    return lib.squeeze(_or_nan(power_mean(distances, lib.full((1,), 1 / size, x), how["p"]), sound))


def _confined(x: Array, y: Array, a: Array, b: Array) -> tuple[Array, Array]:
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
