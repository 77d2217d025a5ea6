"""Keep a cast from losing what tells points or costs apart.

Timestamps, as integers or in float64, differ only in digits that float32 drops. Where only
differences count, a common origin is subtracted before the cast (`near_origin`). Elsewhere such
input is refused (`require_survival`). Both work on the exact values, which `in_parts` splits into
two floats, since a library may have no dtype that holds them.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .._backend import Array, DType, Host, Record, is_foreign, library, namespace, ulp
from .._costs.metrics import less_its_mean
from .._errors import Valid, require, warn
from .arrays import Arguments, as_real, as_rows, peek

# Without these last bits, an int32 is exact in float32 and an int64 in float64.
LOW_BITS = 2**12 - 1
# A cast may move values against each other by this share of their range. It is ten times the
# default tol of float32, so that input is refused only if its offset has taken most of the digits.
MOST_DISTORTION = 1e-3
# Floats that differ by less than this share of their size differ only by float64's own rounding.
FLOAT64_NOISE = 2.0**-40
# A cast that makes this share of the values equal to a neighbour gets a warning. Fewer do so by
# chance. Finding them takes a sort, so only the first SAMPLE_SIZE values are looked at.
MERGED_SHARE, SAMPLE_SIZE = 0.1, 512
# The check of a matrix begins with a corner of this side, which settles it for ordinary costs.
CORNER = 32


def in_parts(x: Array, like: Array) -> tuple[Array, Array]:
    """Two arrays whose sum is exactly ``x``, on the device of ``like`` and in its widest float."""
    lib, xp = library(like), namespace(x)
    wide, own = lib.floats(like)[1], library(x).floats(x)[1]
    if xp.isdtype(x.dtype, "integral") and xp.iinfo(x.dtype).bits > 16:
        rest = x & LOW_BITS
        high, low = xp.astype(x ^ rest, own), xp.astype(rest, own)
    else:
        high = xp.astype(x, own, copy=False)
        low = xp.zeros_like(high)
    if library(x) is lib:
        return high, low
    first, second = np.asarray(high), np.asarray(low)
    if wide == lib.xp.float32:
        rounded = first.astype(np.float32)
        first, second = rounded, np.where(np.isfinite(rounded), (first - rounded) + second, 0.0)
    return lib.from_numpy(first, like, wide), lib.from_numpy(second, like, wide)


def may_round(x: Array, like: Array) -> bool:
    """Whether ``x`` holds integers, or floats with more digits than those of ``like``."""
    return ulp(x) < ulp(like)


class ExactRows(Record):
    """Rows (..., n, d) before the cast, as the sum of ``high`` and ``low``."""

    static = ("rounded",)
    high: Array
    low: Array
    present: Array  # Which entries are finite and have weight. The others are padding.
    rounded: bool  # False if they came in the dtype of the call, so that the cast changes nothing.

    def cast(self, dtype: DType) -> Array:
        return library(self.high).xp.astype(self.high + self.low, dtype)


def exact_rows(
    original: Array, weights: Array | None, like: Array, arrange: Callable[[Array], Array] = as_rows
) -> ExactRows:
    """An argument on the device of ``like``. ``arrange`` brings it to the shape (..., n, d)."""
    high, low = map(arrange, in_parts(original, like))
    finite = library(like).xp.isfinite(high)
    present = finite if weights is None else finite & (weights > 0)[..., None]
    return ExactRows(high, low, present, may_round(original, like))


def cast_points(
    given: Arguments, a: Array | None, b: Array | None, *, may_shift: bool
) -> tuple[Array, Array, Valid]:
    """The points x and y of a call as rows in its dtype, and whether they survived the cast.

    If only their differences count, they ``may_shift`` by a common vector.
    """
    x, y = as_rows(given.arrays["x"]), as_rows(given.arrays["y"])
    if not (given.rounded("x") or given.rounded("y")):
        return x, y, True
    originals, like = (given.originals["x"], given.originals["y"]), x
    if not may_shift and a is not None and b is not None:
        a, b = _weights_beside(originals, a, b)
        like = a
    sets = [exact_rows(p, w, like) for p, w in zip(originals, (a, b), strict=True)]
    if may_shift:
        x, y = near_origin("x and y", sets, like)
        return x, y, True
    advice = "The metric does not let otxp subtract a common offset, so do that first"
    valid = require_survival("x and y", sets, like, advice)
    _warn_if_merged("x and y", sets, [rows.cast(like.dtype) for rows in sets])
    return x, y, valid


def cast_axis(given: Arguments, name: str) -> Array:
    """An axis of a grid less its first coordinate, in the dtype of the call."""
    cast, original = given.arrays[name], given.originals[name]
    lib = library(cast)
    if not given.rounded(name):
        return cast - lib.constant(cast[:1])
    if is_foreign(original):
        return lib.xp.astype(less_first(original), cast.dtype)
    return lib.from_numpy(np.asarray(less_first(original)), cast, cast.dtype)


def less_first(axis: Array) -> Array:
    """``axis - axis[0]`` in the widest float, without rounding the coordinates first."""
    high, low = in_parts(axis, axis)
    return (high - library(high).constant(high[:1])) + (low - low[:1])


def less_own_means(high: Array, low: Array, like: Array) -> Array:
    """Points `in_parts`, each less its mean before it is cast to the dtype of ``like``."""
    centred = less_its_mean(as_rows(high)) + less_its_mean(as_rows(low))
    return library(like).xp.astype(centred, like.dtype)


def require_costs_survive(matrix: object, a: Array, b: Array) -> Valid:
    """`require_survival` for a matrix of costs, as it was given."""
    original = as_real("cost", matrix)
    a, b = _weights_beside([original], a, b)
    lib = library(a)

    def as_column(x: Array) -> Array:
        return lib.xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1], 1))

    def entries(side: int | None) -> ExactRows:
        rows, columns = (slice(0, min(side or n, n)) for n in original.shape[-2:])
        weights = lib.xp.minimum(a[..., rows, None], b[..., None, columns])
        return exact_rows(original[..., rows, columns], as_column(weights)[..., 0], a, as_column)

    # If a part of the matrix has a wide enough range, so has the whole.
    corner = entries(CORNER)
    cast = corner.cast(a.dtype)
    low, high = _range([(cast, corner.present)])
    valid: Valid = True
    if not lib.known(ulp(a) * lib.xp.maximum(-low, high) < MOST_DISTORTION * (high - low)):
        advice = "Subtract the least cost first, which does not change a balanced plan"
        valid = require_survival("cost", [entries(None)], a, advice)
    if not ulp(original):
        _warn_if_merged("cost", [corner], [cast])
    return valid


def _weights_beside(originals: Sequence[Array], a: Array, b: Array) -> tuple[Array, Array]:
    """The weights in NumPy if all ``originals`` are, so that the check can run on the host.

    Weights that are traced or mapped cannot be fetched. They then all count as positive.
    """
    if any(map(is_foreign, originals)):
        return a, b
    dtype = np.float32 if a.dtype == library(a).xp.float32 else np.float64

    def fetched(weights: Array) -> Array:
        ones: Host = np.ones(weights.shape[-1], dtype)
        x = peek(weights)
        return x if x is not None and x.shape == weights.shape else ones

    return fetched(a), fetched(b)


def near_origin(
    names: str, sets: Sequence[ExactRows], like: Array, *, check: bool = True
) -> list[Array]:
    """The sets of rows less a common origin, in the dtype of ``like``.

    With ``check``, this warns if values that differ still become equal.
    """
    moved = library(like).compiled(_less_origin, tuple(sets), dtype=like.dtype)
    if check and any(rows.rounded for rows in sets):
        _warn_if_merged(names, sets, moved)
    return list(moved)


def _less_origin(sets: tuple[ExactRows, ...], *, dtype: DType) -> tuple[Array, ...]:
    lib = library(sets[0].high)
    xp = lib.xp
    low, high = _range([(lib.constant(x.high + x.low), x.present) for x in sets])
    # The origin is the point of the bounding box that is nearest to 0, so no coordinate grows.
    origin = xp.where(low <= high, lib.clip(xp.zeros_like(low), low, high), 0.0)
    # The `where` changes no value. It keeps a compiler from adding high and low first.
    near = (xp.where(xp.isnan(x.high - origin), math.nan, x.high - origin) + x.low for x in sets)
    return tuple(xp.astype(x, dtype) for x in near)


def require_survival(names: str, sets: Sequence[ExactRows], like: Array, advice: str) -> Valid:
    """Refuse values that a cast to the dtype of ``like`` would distort too much."""

    def explain(_: Host) -> str:
        return (
            f"The values of {names} lie so close together, for their size, that {like.dtype} "
            f"cannot tell them apart. {advice}, or pass all arrays as float64."
        )

    return require(library(like).compiled(_survives, tuple(sets), dtype=like.dtype), explain)


def _survives(sets: tuple[ExactRows, ...], *, dtype: DType) -> Array:
    """Whether the rounding errors differ by little. An error that all values share is harmless."""
    lib = library(sets[0].high)
    xp, sets = lib.xp, lib.constant(sets)
    casts = [(xp.astype(x.cast(dtype), x.high.dtype), x.present) for x in sets]
    low, high = _range(casts)
    pairs = zip(sets, casts, strict=True)
    errors = [((x.high - cast) + x.low, present) for x, (cast, present) in pairs if x.rounded]
    least, most = _range(errors)
    # A difference of 1 between large integers is no noise, hence the cap.
    noise = xp.minimum(FLOAT64_NOISE * xp.maximum(-low, high), xp.full_like(low, 0.5))
    return ~(most - least > MOST_DISTORTION * lib.largest(high - low) + noise)[..., 0, :]


def _range(pairs: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The least and the greatest value in each column, over pairs of values and ``present``."""
    xp = library(pairs[0][0]).xp
    lows = (xp.min(xp.where(there, x, math.inf), axis=-2, keepdims=True) for x, there in pairs)
    highs = (xp.max(xp.where(there, x, -math.inf), axis=-2, keepdims=True) for x, there in pairs)
    return functools.reduce(xp.minimum, lows), functools.reduce(xp.maximum, highs)


def _warn_if_merged(names: str, sets: Sequence[ExactRows], results: Sequence[Array]) -> None:
    """Warn if many values that differ in ``sets`` are equal in ``results``.

    No origin prevents that if, for example, values near 0 stand beside a tight cluster far away.
    """

    def compare(*arrays: Host) -> None:
        dtype, batch = arrays[-1].dtype, np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
        arrays = tuple(np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in arrays)
        high, low, present, result = (np.concatenate(arrays[k::4], axis=-2) for k in range(4))
        result = np.where(present, result, np.nan)
        order = np.argsort(result, axis=-2)
        high, low, result = (np.take_along_axis(x, order, axis=-2) for x in (high, low, result))
        gaps = np.abs(np.diff(high.astype(float), axis=-2) + np.diff(low, axis=-2))
        noise = np.minimum(FLOAT64_NOISE * np.abs(high[..., 1:, :]), 0.5)
        merged = np.sum((np.diff(result, axis=-2) == 0) & (gaps > noise), axis=-2)
        if np.any(merged > MERGED_SHARE * np.sum(present, axis=-2)):
            warn(
                f"This call computes in {dtype}, in which different values of {names} become "
                "equal. Pass all arrays as float64, or convert them yourself if that is no loss.",
                UserWarning,
            )

    samples = [
        x[..., : min(SAMPLE_SIZE, x.shape[-2]), :]
        for rows, result in zip(sets, results, strict=True)
        if rows.rounded
        for x in (rows.high, rows.low, rows.present, result)
    ]
    library(results[0]).report(compare, *samples, staged=False)
