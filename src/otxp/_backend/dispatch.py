"""Which library an array belongs to."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import TypeGuard

import array_api_compat as compat
import numpy as np

from .base import Library, P
from .numpy_ import NumPy
from .sight import CHECK_MODE, CheckMode, limited
from .tree import T, leaves, tree_map
from .types import Array, DType, Namespace

_by_type: dict[type, Library] = {}
_by_name: dict[str, Library] = {}
# What most arguments are. None of them is another library's array, or holds one.
_PLAIN = frozenset({np.ndarray, np.float64, np.float32, float, int, bool, str, type(None)})


def library(x: Array, sight: CheckMode | None = None) -> Library:
    """The library of an array, by default with the sight of the running call."""
    lib = _by_type.get(type(x)) or _first_of_its_type(x)
    sight = CHECK_MODE.get() if sight is None else sight
    return limited(lib, sight) if sight else lib


def _first_of_its_type(x: Array) -> Library:
    """A library's module is imported only now, once the user has imported the library."""
    kind: type[Library]
    if compat.is_torch_array(x):
        kind = importlib.import_module(".torch_", __package__).Torch
    elif compat.is_jax_array(x):
        kind = importlib.import_module(".jax_", __package__).Jax
    elif compat.is_cupy_array(x):
        kind = importlib.import_module(".cupy_", __package__).CuPy
    else:
        kind = NumPy if isinstance(x, np.ndarray | np.generic) else Library
    lib = kind(x)
    lib = _by_type[type(x)] = _by_name.setdefault(lib.xp.__name__, lib)
    return lib


def namespace(x: Array) -> Namespace:
    return library(x).xp


def recast(tree: T, old: DType, new: DType) -> T:
    """The tree with its arrays of the dtype ``old`` in the dtype ``new``."""
    return tree_map(
        lambda x: namespace(x).astype(x, new, copy=False) if x.dtype == old else x, tree
    )


def ulp(x: Array) -> float:
    """The relative spacing of ``x``'s dtype; 0 for integers, which are exact."""
    return library(x).ulp(x.dtype)


def compiled(fn: Callable[P, T]) -> Callable[P, T]:
    """Make every call go through `Library.compiled`. A compiler then also traces it only once."""

    @functools.wraps(fn)
    def call(*arrays: P.args, **static: P.kwargs) -> T:
        return library(next(leaves(arrays))).compiled(fn, *arrays, **static)

    return call


def is_foreign(x: object) -> TypeGuard[Array]:
    """Whether ``x`` is an array of a library other than NumPy."""
    if type(x) in _PLAIN or isinstance(x, np.ndarray | np.generic):
        return False
    return type(x) in _by_type or bool(compat.is_array_api_obj(x))


def register_records() -> None:
    """Make our records pytrees if JAX is in use, even where they hold no JAX array yet."""
    if "jax" in sys.modules:
        from . import jax_  # noqa: F401 (`torch.compile` follows a statement, but not importlib.)
