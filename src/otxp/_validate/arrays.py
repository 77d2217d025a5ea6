"""Keep a cast from losing what tells points or costs apart.

Timestamps, as integers or in float64, differ only in digits that float32 drops. Where only
differences count, a common origin is subtracted first. Elsewhere such input is refused.
"""

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, DType, Host, Record, is_foreign, library, namespace, ulp
from .._errors import Valid, require, warn

# otxp pairs entries by position. This says so where pandas labels would pair them otherwise.

# The name of an argument, the argument, and one of its axes. A Series has only one to give.
Axis = tuple[str, object, int]


def _is_labelled(x: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(x, (pandas.Series, pandas.DataFrame))


def labels(x: Any, axis: int) -> Any:
    """The pandas index along an axis of ``x``, or None."""
    return x.axes[axis % x.ndim] if _is_labelled(x) else None


def compare_labels(*pairs: tuple[Axis, Axis]) -> None:
    """Warn for each pair of axes that have the same labels in different orders."""
    for (name, x, axis), (other_name, other, other_axis) in pairs:
        here = labels(x, axis)
        there = None if here is None else labels(other, other_axis)
        if there is not None and not here.equals(there) and set(here) == set(there):
            _warn_of_order(name, other_name)


def _warn_of_order(name: str, other_name: str) -> None:
    warn(
        f"pandas labels are ignored, and those of {name} and {other_name} differ in order. "
        "Entries are paired by position: reindex one by the other first.",
        UserWarning,
    )


def column_names(x: Any) -> tuple[object, ...] | None:
    return tuple(x.columns) if _is_labelled(x) and x.ndim == 2 else None


def compare_column_names(name: str, x: object, known: tuple[object, ...] | None) -> None:
    if known and (here := column_names(x)) and here != known and set(here) == set(known):
        _warn_of_order(f"{name}'s columns", "the solution's")


def compare_point_labels(x: object, y: object, a: object, b: object) -> None:
    if not any(map(_is_labelled, (x, y, a, b))):
        return
    compare_labels((("a", a, -1), ("x", x, 0)), (("b", b, -1), ("y", y, 0)))
    if getattr(x, "ndim", 0) == getattr(y, "ndim", 0) == 2:
        compare_labels((("x's columns", x, 1), ("y's columns", y, 1)))


def compare_matrix_labels(cost: object, a: object, b: object) -> None:
    if not any(map(_is_labelled, (cost, a, b))):
        return
    if labels(cost, 0) is None:  # Then a and b can only be held against each other.
        compare_labels((("a", a, -1), ("b", b, -1)))
    else:
        rows, columns = ("the cost's rows", cost, 0), ("the cost's columns", cost, 1)
        compare_labels((("a", a, -1), rows), (("b", b, -1), columns))


# The rules that bring a call's arguments to one library, device and dtype.

# Without these last bits, an int32 is exact in float32 and an int64 in float64.
LOW_BITS = 2**12 - 1


class Arguments(NamedTuple):
    """Arrays by the names of their arguments. Those that were None are left out."""

    arrays: dict[str, Array]
    ulps: dict[str, float]  # The `ulp` that each came with.

    def rounded(self, name: str) -> bool:
        """Whether the cast may have changed this argument's values."""
        cast, given = self.arrays[name], self.ulps[name]
        if given:
            return given < ulp(cast)
        lib = library(cast)
        return not lib.known(lib.xp.abs(cast) < 2 / ulp(cast))


def convert(leading: Mapping[str, object], **others: object) -> Arguments:
    """Convert all arguments. The ``leading`` ones are required, and decide the floating dtype."""
    arrays = {name: as_real(name, x) for name, x in leading.items()}
    arrays |= {name: as_real(name, x) for name, x in others.items() if x is not None}
    ulps = {name: ulp(x) for name, x in arrays.items()}
    foreign = {name: x for name, x in arrays.items() if not isinstance(x, np.ndarray)}
    like = common_home(foreign) if foreign else next(iter(arrays.values()))
    lib, natives = library(like), foreign or arrays

    deciders = [name for name in leading if name in natives] or natives
    floats = [ulps[name] for name in deciders if ulps[name]] or [lib.ulp(lib.floats(like)[0])]
    dtype = lib.xp.float64 if min(floats) < 1e-10 else lib.xp.float32
    for name, x in arrays.items():
        if name not in natives:
            arrays[name] = lib.from_numpy(np.asarray(x, np.float64), like, dtype)
        elif x.dtype != dtype:
            arrays[name] = lib.xp.astype(x, dtype)
    return Arguments(arrays, ulps)


def convert_beside(owner: str, like: Array, name: str, x: object) -> Array:
    """Convert an argument for ``owner``, which already has the library and dtype of ``like``."""
    if is_foreign(x) and not is_foreign(like):
        raise TypeError(
            f"{owner} is in NumPy but {name} is a {library(x).name} array. Convert it to "
            f"NumPy, or solve with {library(x).name} arrays."
        )
    return convert({owner: like}, **{name: as_real(name, x)}).arrays[name]


def as_real(name: str, x: object) -> Array:
    """``x`` as an array of real numbers, in NumPy unless it already has a library."""
    if type(x) is np.ndarray and x.dtype.kind in "biuf":
        return x
    if not is_foreign(x):
        return _on_host(name, x)
    if objection := library(x).objection(x):
        raise TypeError(f"{name} {objection}")
    if not ulp(x) and namespace(x).isdtype(x.dtype, "complex floating"):
        raise TypeError(f"{name} must be an array of real numbers, but has dtype {x.dtype}.")
    return library(x).for_later_derivatives(x)


def _on_host(name: str, given: Any) -> Host:
    if given is None:
        raise TypeError(f"{name} is None, but must be an array.")
    # NumPy would drop the masks, also from a list of such arrays.
    if isinstance(given[0] if type(given) is list and given else given, np.ma.MaskedArray):
        filler = "+inf, which forbids those pairs" if name == "cost" else "0, at weight zero"
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored. Use its method filled to make "
            f"the masked entries {filler}."
        )
    found = type(given).__name__
    try:
        x = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array, but this {found} is none: {error}") from None
    if x.dtype.kind in "biuf":
        return x
    if x.dtype.kind == "V" and np.can_cast(x.dtype, np.float32):  # bfloat16 and its kin.
        return x.astype(np.float32)
    if type(given).__module__.startswith("pandas"):  # Nullable or mixed columns come as objects.
        dtypes = list(given.dtypes) if x.ndim == 2 else [given.dtype]
        if all(dtype.kind in "biuf" for dtype in dtypes):
            common = np.result_type(*(getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes))
            if np.any(given.isna()):
                return np.asarray(
                    given.to_numpy(np.result_type(common, np.float32), na_value=np.nan)
                )
            return np.asarray(given.to_numpy(common))
    found += f" of {x.dtype}" if x.ndim else ""
    raise TypeError(f"{name} must be a dense array of real numbers, but is a {found}.")


def peek(x: object) -> Host | None:
    """An argument's values in NumPy, for choosing shapes; None if it is being traced."""
    if not is_foreign(x):
        return _on_host("an argument", x)
    lib = library(x)
    # NumPy has no bfloat16.
    return lib.peek(lib.xp.astype(x, lib.xp.float32) if ulp(x) > 2.0**-23 else x)


def in_parts(x: Array, like: Array) -> tuple[Array, Array]:
    """Two arrays beside ``like``, in its widest float, whose sum keeps the digits of ``x``."""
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


def common_home(arrays: dict[str, Array]) -> Array:
    """One of ``arrays``, after checking that all share its library and device."""
    (first, like), *rest = arrays.items()
    lib = library(like)
    for name, x in rest:
        if library(x) is not lib:
            raise TypeError(
                f"{first} is a {lib.name} array but {name} is a {library(x).name} array. "
                "Convert one to the other's library."
            )
        here, there = lib.place(like), lib.place(x)
        if here is None:
            first, like = name, x
        elif there is not None and here != there:
            raise ValueError(
                f"{first} is on {here} but {name} is on {there}. Move one to the other's device."
            )
    return like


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


def require_points_survive(given: dict[str, object], a: Array, b: Array) -> Valid:
    """For a metric that depends on the origin: whether the cast keeps x and y, (..., 1)."""
    a, b = _beside(given, a, b)
    sets = _point_sets(given, (a, b), a)
    advice = "The metric does not let otxp subtract a common offset, so do that first"
    fine = _require_survival("x and y", sets, a, advice)
    _warn_if_merged("x and y", sets, [_cast(x, a.dtype) for x in sets])
    return fine


def require_costs_survive(matrix: object, a: Array, b: Array) -> Valid:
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
    fine: Valid = True
    if not lib.known(ulp(a) * lib.xp.maximum(-low, high) < BLUR * (high - low)):
        advice = "Subtract the least cost first, which changes no balanced plan"
        fine = _require_survival("cost", [entries(None)], a, advice)
    if not ulp(given):
        _warn_if_merged("cost", [corner], [cast])
    return fine


def require_values_survive(values: object, weights: Array) -> Valid:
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


def _require_survival(names: str, sets: Sequence[Exact], like: Array, advice: str) -> Valid:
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


def require_sets_survive(names: str, sets: Sequence[Exact], like: Array) -> Valid:
    """For points that are handed back, and so cannot be moved: whether the cast keeps them."""
    return _require_survival(names, sets, like, "Subtract a common offset first")
