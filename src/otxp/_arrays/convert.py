"""The rules that bring a call's arguments to one library, device and dtype."""

import functools
import math
from typing import Any

import numpy as np

from .dispatch import is_foreign, library, namespace
from .tree import Array


def _real(name: str, x: Any) -> Array:
    """``x`` as an array of real numbers, in NumPy unless it already has a library."""
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Fill it, and give masked entries weight zero.")
    if not is_foreign(x):
        found = type(x).__name__
        try:
            x = np.asarray(x)
        except (ValueError, TypeError, RuntimeError) as error:
            raise TypeError(f"{name} must be an array, but this {found} is none: {error}") from None
        if x.dtype.kind not in "biuf":
            found += f" of {x.dtype}" if x.ndim else ""
            raise TypeError(f"{name} must be a dense array of real numbers, but is a {found}.")
    elif objection := library(x).objection(x):
        raise TypeError(f"{name} {objection}")
    elif namespace(x).isdtype(x.dtype, "complex floating"):
        raise TypeError(f"{name} must be an array of real numbers, but has dtype {x.dtype}.")
    return x


def peek(x: Any) -> Any:
    """An argument's values in NumPy, for choosing shapes; None if it is being traced."""
    return library(x).peek(x) if is_foreign(x) else np.asarray(x)


def from_origin(name: str, x: Any) -> Array:
    """A vector less its first entry, taken before a cast to a coarser dtype can lose digits."""
    x = _real(name, x)
    if x.ndim != 1 or x.shape[0] == 0 or (is_foreign(x) and not ulp(x)):
        return x
    x = x if ulp(x) else x.astype(float)
    return x - library(x).constant(x[:1])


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
    given = {name: _real(name, x) for name, x in (leading | others).items() if x is not None}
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
