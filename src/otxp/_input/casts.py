"""Keep a cast from losing what tells points or costs apart.

Timestamps, as integers or in float64, differ only in digits that float32 drops. Where only
differences count, a common origin is subtracted first. Elsewhere such input is refused.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .._arrays import Array, DType, Host, Record, is_foreign, library, ulp
from .._errors import Sound, require, warn
from .convert import Arguments, as_real, in_parts, peek

# A cast may blur values by this share of their range. It is ten times float32's default tol, so
# that only input whose offset has taken most of the digits is refused.
BLUR = 1e-3
# Floats that differ by less than this share of their size differ by float64's own rounding.
NOISE = 2.0**-40
# It is no chance if this share of the values falls on a neighbour, in a sample of up to this many.
MERGED_SHARE, SAMPLE = 0.1, 512
# The side of the corner of a matrix that is looked at first.
CORNER = 32


class Exact(Record):
    """Rows (..., n, d) as the sum of two arrays, and which rows (..., n, 1) have weight."""

    static = ("rounded",)
    high: Array
    low: Array
    present: Array
    rounded: bool  # If not, it came in the call's dtype, and what it lacks is no fault of the cast.


def as_rows(x: Array) -> Array:
    return x[:, None] if x.ndim == 1 else x


def exactly(
    name: str, given: object, weights: Array | None, like: Array, shape: Callable[[Array], Array]
) -> Exact:
    """The argument ``given`` beside ``like``. ``shape`` arranges it as rows."""
    exact = as_real(name, given)
    high, low = map(shape, in_parts(exact, like))
    finite = library(like).xp.isfinite(high)
    present = finite if weights is None else finite & (weights > 0)[..., None]
    return Exact(high, low, present, ulp(exact) < ulp(like))


def near_origin(
    names: str, sets: Sequence[Exact], like: Array, *, check: bool = True
) -> list[Array]:
    """The sets of rows less a common origin, in the dtype of ``like``."""
    moved = library(like).compiled(_moved, tuple(sets), dtype=like.dtype)
    if check and any(x.rounded for x in sets):
        _warn_if_merged(names, sets, moved)
    return list(moved)


def _moved(sets: tuple[Exact, ...], *, dtype: DType) -> tuple[Array, ...]:
    lib = library(sets[0].high)
    xp = lib.xp
    low, high = _range([(lib.constant(x.high + x.low), x.present) for x in sets])
    # This is the point of their box that is nearest to 0, so no coordinate grows.
    origin = xp.where(low <= high, lib.clip(xp.zeros_like(low), low, high), 0.0)
    # The selection keeps a compiler from adding the two parts first.
    near = (xp.where(xp.isnan(x.high - origin), math.nan, x.high - origin) + x.low for x in sets)
    return tuple(xp.astype(x, dtype) for x in near)


def _range(pairs: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    """The least and the greatest of the values that are present, along axis -2 of all pairs."""
    xp = library(pairs[0][0]).xp
    lows = (xp.min(xp.where(there, x, math.inf), axis=-2, keepdims=True) for x, there in pairs)
    highs = (xp.max(xp.where(there, x, -math.inf), axis=-2, keepdims=True) for x, there in pairs)
    return functools.reduce(xp.minimum, lows), functools.reduce(xp.maximum, highs)


def points_near_origin(
    given: dict[str, object], weights: Sequence[Array | None], like: Array
) -> list[Array]:
    """`near_origin` for the arguments x and y."""
    return near_origin("x and y", _point_sets(given, weights, like), like)


def _point_sets(
    given: dict[str, object], weights: Sequence[Array | None], like: Array
) -> list[Exact]:
    pairs = zip(given.items(), weights, strict=True)
    return [exactly(name, x, w, like, as_rows) for (name, x), w in pairs]


def axis_from_first(name: str, given: object, arguments: Arguments) -> Array:
    """An axis of a grid, less its first coordinate."""
    cast = arguments.arrays[name]
    lib = library(cast)
    if not arguments.rounded(name):
        return cast - lib.constant(cast[:1])
    exact = as_real(name, given)
    high, low = in_parts(exact, cast if is_foreign(given) else exact)
    axis = (high - library(high).constant(high[:1])) + (low - low[:1])
    if is_foreign(given):
        return lib.xp.astype(axis, cast.dtype)
    return lib.from_numpy(np.asarray(axis), cast, cast.dtype)


def require_points_survive(given: dict[str, object], a: Array, b: Array) -> Sound:
    """For a metric that depends on the origin: whether the cast keeps x and y, (..., 1)."""
    a, b = _beside(given, a, b)
    sets = _point_sets(given, (a, b), a)
    advice = "The metric does not let otxp subtract a common offset, so do that first"
    fine = _require_survival("x and y", sets, a, advice)
    _warn_if_merged("x and y", sets, [_cast(x, a.dtype) for x in sets])
    return fine


def require_costs_survive(matrix: object, a: Array, b: Array) -> Sound:
    """Whether the cast keeps a matrix of costs, (..., 1)."""
    given = as_real("cost", matrix)
    a, b = _beside({"cost": given}, a, b)
    lib = library(a)

    def entries(side: int | None) -> Exact:
        rows, columns = (slice(0, min(side or n, n)) for n in given.shape[-2:])
        weights = lib.xp.minimum(a[..., rows, None], b[..., None, columns])

        def column(x: Array) -> Array:
            return lib.xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1], 1))

        return exactly("cost", given[..., rows, columns], column(weights)[..., 0], a, column)

    # If a part of the matrix has a wide enough range, so has the whole.
    corner = entries(CORNER)
    cast = _cast(corner, a.dtype)
    low, high = _range([(cast, corner.present)])
    fine: Sound = True
    if not lib.known(ulp(a) * lib.xp.maximum(-low, high) < BLUR * (high - low)):
        advice = "Subtract the least cost first, which changes no balanced plan"
        fine = _require_survival("cost", [entries(None)], a, advice)
    if not ulp(given):
        _warn_if_merged("cost", [corner], [cast])
    return fine


def require_values_survive(values: object, weights: Array) -> Sound:
    """`require_costs_survive` for the costs of a list of pairs, and their weights (..., k)."""
    row = as_real("values", values)[..., None, :]
    one = library(weights).xp.ones_like(weights[..., :1])
    return require_costs_survive(row, one, weights)


def _beside(given: dict[str, object], a: Array, b: Array) -> tuple[Array, Array]:
    """The weights where the arguments are, so that NumPy's are checked on the host.

    There, weights that are traced or mapped count as positive.
    """
    if any(map(is_foreign, given.values())):
        return a, b
    dtype = np.float32 if a.dtype == library(a).xp.float32 else np.float64

    def seen(weights: Array) -> Array:
        ones: Host = np.ones(weights.shape[-1], dtype)
        x = peek(weights)
        return x if x is not None and x.shape == weights.shape else ones

    return seen(a), seen(b)


def _cast(x: Exact, dtype: DType) -> Array:
    return library(x.high).xp.astype(x.high + x.low, dtype)


def _require_survival(names: str, sets: Sequence[Exact], like: Array, advice: str) -> Sound:
    def explain(_: Host) -> str:
        return (
            f"The values of {names} lie so close together, for their size, that {like.dtype} "
            f"cannot tell them apart. {advice}, or pass all arrays as float64."
        )

    return require(library(like).compiled(_survives, tuple(sets), dtype=like.dtype), explain)


def _survives(sets: tuple[Exact, ...], *, dtype: DType) -> Array:
    """Whether the roundings differ by little. One that all values share is only an offset."""
    lib = library(sets[0].high)
    xp, sets = lib.xp, lib.constant(sets)
    casts = [(xp.astype(_cast(x, dtype), x.high.dtype), x.present) for x in sets]
    low, high = _range(casts)
    pairs = zip(sets, casts, strict=True)
    errors = [((x.high - cast) + x.low, there) for x, (cast, there) in pairs if x.rounded]
    least, most = _range(errors)
    allowed = BLUR * lib.largest(high - low) + xp.minimum(
        NOISE * xp.maximum(-low, high),
        xp.full_like(low, 0.5),  # Integers have no noise.
    )
    return ~(most - least > allowed)[..., 0, :]


def _warn_if_merged(names: str, sets: Sequence[Exact], results: Sequence[Array]) -> None:
    """Warn where no origin helps, as for values near 0 beside a tight cluster far away."""

    def look(*arrays: Host) -> None:
        dtype, batch = arrays[-1].dtype, np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
        arrays = tuple(np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in arrays)
        high, low, present, result = (np.concatenate(arrays[k::4], axis=-2) for k in range(4))
        result = np.where(present, result, np.nan)
        order = np.argsort(result, axis=-2)
        high, low, result = (np.take_along_axis(x, order, axis=-2) for x in (high, low, result))
        gaps = np.abs(np.diff(high.astype(float), axis=-2) + np.diff(low, axis=-2))
        noise = np.minimum(NOISE * np.abs(high[..., 1:, :]), 0.5)
        merged = np.sum((np.diff(result, axis=-2) == 0) & (gaps > noise), axis=-2)
        if np.any(merged > MERGED_SHARE * np.sum(present, axis=-2)):
            warn(
                f"Values of {names} that differ are equal in {dtype}, in which this call computes. "
                "Pass all arrays as float64, or convert them yourself if that is no loss.",
                UserWarning,
            )

    samples = [
        x[..., : min(SAMPLE, x.shape[-2]), :]
        for exact, result in zip(sets, results, strict=True)
        if exact.rounded
        for x in (exact.high, exact.low, exact.present, result)
    ]
    library(results[0]).report(look, *samples, staged=False)


def require_sets_survive(names: str, sets: Sequence[Exact], like: Array) -> Sound:
    """For points that are handed back, and so cannot be moved: whether the cast keeps them."""
    return _require_survival(names, sets, like, "Subtract a common offset first")
