"""Which `Library` an array belongs to, and how a public call enters that library's scope."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from typing import TypeGuard, cast, overload

import array_api_compat as compat
import numpy as np

from .base import Library, P
from .check_mode import CHECK_MODE, CheckMode, limited
from .numpy_ import NumPy
from .tree import Record, T
from .types import Array, Namespace, Result

_by_type: dict[type, Library] = {}
_by_name: dict[str, Library] = {}
# What most arguments are. None of them is another library's array, or holds one.
_PLAIN = frozenset({np.ndarray, np.float64, np.float32, float, int, bool, str, type(None)})
_NUMPY_ARRAY: Array = np.zeros((), object)


def library(x: Array, mode: CheckMode | None = None) -> Library:
    """The library of an array, by default in the check mode of the running call."""
    lib = _by_type.get(type(x)) or _first_of_its_type(x)
    mode = CHECK_MODE.get() if mode is None else mode
    return limited(lib, mode) if mode else lib


def _first_of_its_type(x: Array) -> Library:
    """Our module for a library is imported only here, after the user has imported that library."""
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


def is_foreign(x: object) -> TypeGuard[Array]:
    """Whether ``x`` is an array of a library other than NumPy."""
    if type(x) in _PLAIN or isinstance(x, np.ndarray | np.generic):
        return False
    return type(x) in _by_type or bool(compat.is_array_api_obj(x))


def register_records() -> None:
    """Make our records pytrees if JAX is in use, even where they hold no JAX array yet."""
    if "jax" in sys.modules:
        from . import jax_  # noqa: F401 (`torch.compile` follows a statement, but not importlib.)


@overload
def public(fn: Callable[P, Array]) -> Callable[P, Result]: ...
@overload
def public(fn: Callable[P, T]) -> Callable[P, T]: ...
def public(fn: Callable[P, object]) -> Callable[P, object]:
    """Make every call go through `enter`, in the check mode that its ``check`` asks for."""

    @functools.wraps(fn)
    def entry(*args: P.args, **kwargs: P.kwargs) -> object:
        return enter(_mode_for(kwargs), fn, *args, **kwargs)

    return entry


def _mode_for(options: dict[str, object]) -> CheckMode:
    if options.get("check", True):
        return CheckMode.FULL
    runs_to_tol = options.get("iters") is None and options.get("method") != "isotonic"
    return CheckMode.QUIET if runs_to_tol else CheckMode.UNCHECKED


def enter(mode: CheckMode, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call ``fn`` in the scope of its arrays' library.

    Only a call that reads no values can be part of a graph of `torch.compile`. Any other runs
    uncompiled, between two graphs.
    """
    # torch has no public way to ask whether its compiler is loaded, and loading it takes a second.
    if "torch._dynamo" not in sys.modules:
        return _scoped(mode, fn, args, kwargs)
    compiler = sys.modules["torch"].compiler
    if mode == CheckMode.UNCHECKED and compiler.is_dynamo_compiling():
        from . import torch_graph  # The compiler follows an import statement, but not importlib.

        return cast(T, torch_graph.in_graph(_scoped, mode, fn, args, kwargs))
    # After a graph break, `is_compiling` is false though the frames below are still traced.
    uncompiled: Callable[..., T] = compiler.disable(_scoped)
    return uncompiled(mode, fn, args, kwargs)


def _scoped(
    mode: CheckMode, fn: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]
) -> T:
    like = _first_foreign((*args, *kwargs.values()))
    like = _NUMPY_ARRAY if like is None else like
    with library(like, max(mode, CHECK_MODE.get())).scope(like):
        return fn(*args, **kwargs)


def _first_foreign(arguments: Iterable[object]) -> Array | None:
    """The first array that is not NumPy's, in the arguments, their fields or their items."""
    for x in arguments:
        if type(x) in _PLAIN and not (type(x) is np.ndarray and x.dtype.hasobject):
            continue
        if isinstance(x, Record):
            names = (x.library_field,) if x.library_field else x.dynamic
            found = _first_foreign([getattr(x, name) for name in names])
        elif isinstance(x, tuple):
            found = _first_foreign(x)
        elif isinstance(x, list) or (isinstance(x, np.ndarray) and x.dtype == object):
            items = x if isinstance(x, list) else x.ravel()
            # One of each type will do, and a list of numbers may be long.
            kinds = dict(zip(map(type, items), items, strict=True))
            found = next(filter(is_foreign, kinds.values()), None)
        else:
            found = x if is_foreign(x) else None
        if found is not None:
            return found
    return None
