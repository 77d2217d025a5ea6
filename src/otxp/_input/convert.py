"""The rules that bring a call's arguments to one library, device and dtype."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, Host, is_foreign, library, namespace, ulp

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
