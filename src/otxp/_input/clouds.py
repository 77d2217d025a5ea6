"""Two weighted sets of points, between which a distance is asked for."""

import math
from typing import NamedTuple

from .._arrays import Array, Shape, library, ulp
from .._errors import Sound, spoilt
from .._exact.host import rounding_of
from .casts import points_near_origin
from .checks import broadcast_batches, plain_number
from .convert import convert
from .labels import compare_point_labels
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


def admit_clouds(x: object, y: object, a: object, b: object) -> tuple[Clouds, float]:
    """The clouds, and the share of their mass that is put down to rounding."""
    compare_point_labels(x, y, a, b)
    parts = {"x": x, "y": y}
    given = convert(parts, a=a, b=b)
    sources, targets = as_points(given.arrays["x"], given.arrays["y"])
    weights = {
        name: as_weights(name, given.arrays[name], p.shape[-2], owner + " has {} points", p)
        for name, owner, p in (("a", "x", sources), ("b", "y", targets))
        if name in given.arrays
    }
    shapes = {name: w.shape[:-1] for name, w in weights.items()}
    batch = broadcast_batches(x=sources.shape[:-2], y=targets.shape[:-2], **shapes)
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
