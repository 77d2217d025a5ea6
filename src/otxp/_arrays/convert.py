"""The rules that bring a call's arguments to one library, device and dtype."""

import functools
import math
from typing import Any

import numpy as np

from .dispatch import is_foreign, library, namespace
from .tree import Array

# Without these last bits, an int32 is exact in float32 and an int64 in float64.
LOW_BITS = 2**12 - 1


def as_real(name: str, x: Any) -> Array:
    """``x`` as an array of real numbers, in NumPy unless it already has a library."""
    if not is_foreign(x):
        return _on_host(name, x)
    if objection := library(x).objection(x):
        raise TypeError(f"{name} {objection}")
    if namespace(x).isdtype(x.dtype, "complex floating"):
        raise TypeError(f"{name} must be an array of real numbers, but has dtype {x.dtype}.")
    return x


def _on_host(name: str, given: Any) -> Array:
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
                return given.to_numpy(np.result_type(common, np.float32), na_value=np.nan)
            return given.to_numpy(common)
    found += f" of {x.dtype}" if x.ndim else ""
    raise TypeError(f"{name} must be a dense array of real numbers, but is a {found}.")


def peek(x: Any) -> Any:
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
    if wide == lib.xp.float32:
        rounded = high.astype(np.float32)
        high, low = rounded, np.where(np.isfinite(rounded), (high - rounded) + low, 0.0)
    return lib.from_numpy(high, like, wide), lib.from_numpy(low, like, wide)


def ulp(x: Array) -> float:
    """The relative spacing of ``x``'s dtype; 0 for integers, which are exact."""
    return _ulp(namespace(x), x.dtype)


@functools.cache
def _ulp(xp: Any, dtype: Any) -> float:
    return float(xp.finfo(dtype).eps) if xp.isdtype(dtype, "real floating") else 0.0


def as_arrays(leading: dict[str, Any], **others: Any) -> tuple[list[Array], dict[str, float]]:
    """Convert all arguments, in order, and give the `ulp` that each came with. None stays None.

    The floating dtype of the ``leading`` arguments decides that of all.
    """
    given = {name: as_real(name, x) for name, x in (leading | others).items() if x is not None}
    foreign = {name: x for name, x in given.items() if is_foreign(x)}
    like = _common_home(foreign) if foreign else next(iter(given.values()))
    lib = library(like)
    xp = lib.xp
    ulps = {name: ulp(x) for name, x in given.items()}

    natives = foreign or given
    deciders = [name for name in leading if name in natives] or list(natives)
    finest = min((ulps[name] for name in deciders if ulps[name]), default=math.inf)
    if finest == math.inf:
        finest = float(xp.finfo(lib.floats(like)[0]).eps)
    dtype = xp.float64 if finest < 1e-10 else xp.float32

    def convert(name: str) -> Array:
        x = given[name]
        if name not in natives:
            return lib.from_numpy(x.astype(np.float64, copy=False), like, dtype)
        return x if x.dtype == dtype else xp.astype(x, dtype)

    return [convert(name) if name in given else None for name in leading | others], ulps


def as_arrays_beside(owner: str, like: Array, **arguments: Any) -> list[Array]:
    """Convert arguments for ``owner``, which already has the library and dtype of ``like``."""
    (_, *arrays), _ = as_arrays({owner: like}, **arguments)
    for name, x in arguments.items():
        if is_foreign(x) and not is_foreign(like):
            raise TypeError(
                f"{owner} is in NumPy but {name} is a {library(x).name} array. Convert it to "
                f"NumPy, or solve with {library(x).name} arrays."
            )
    return arrays


def _common_home(arrays: dict[str, Array]) -> Array:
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
