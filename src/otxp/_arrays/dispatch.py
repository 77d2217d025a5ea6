"""Which library an array belongs to, and how a public call enters that library."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

import array_api_compat as compat
import numpy as np

from .eager import Library
from .numpy_ import NumPy
from .tree import Array, T, leaves

P = ParamSpec("P")

_by_type: dict[type, Library] = {}
_by_name: dict[str, Library] = {}


def library(x: Array) -> Library:
    """The library of an array. Its module is imported only now, once the user has imported it."""
    try:
        return _by_type[type(x)]
    except KeyError:
        pass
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


def namespace(x: Array) -> Any:
    return library(x).xp


def is_foreign(x: Any) -> bool:
    """Whether ``x`` is an array of a library other than NumPy."""
    return not isinstance(x, np.ndarray | np.generic | float | int) and compat.is_array_api_obj(x)


def register_records() -> None:
    """Make our records pytrees if JAX is in use, even where they hold no JAX array yet."""
    if "jax" in sys.modules:
        importlib.import_module(".jax_", __package__)


def public(fn: Callable[P, T]) -> Callable[P, T]:
    """Run a public function in the scope of its arrays' library, and outside `torch.compile`."""

    def scoped(*args: P.args, **kwargs: P.kwargs) -> T:
        like = next(filter(is_foreign, leaves((*args, *kwargs.values()))), np.float64())
        with library(like).scope(like):
            return fn(*args, **kwargs)

    @functools.wraps(fn)
    def entry(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch._dynamo" in sys.modules:
            # The number of steps depends on the data, so a graph would be rebuilt at every call.
            return sys.modules["torch"].compiler.disable(scoped)(*args, **kwargs)  # type: ignore[no-any-return]
        return scoped(*args, **kwargs)

    return entry
