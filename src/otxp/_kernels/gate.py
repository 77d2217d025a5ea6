"""The one place that decides whether a call leaves its arrays' own library.

Positional arguments and results that pass the gate are arrays, None, or tuples and records of
them. Anything else goes by keyword.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

from .._arrays import leaves, library, tree_map, with_leaves

P = ParamSpec("P")
T = TypeVar("T")

# With fewer entries than this, a call to a compiled loop takes longer than NumPy's few operations.
WORTHWHILE = 2**11


class Twin(NamedTuple):
    """A kernel, and the test of whether it takes given arguments. Both see NumPy arrays."""

    kernel: Callable[..., object]
    applies: Callable[..., bool]


# By the portable function, as its callers name it.
TWINS: dict[Callable[..., object], Twin] = {}


def replaceable(
    entries: Callable[..., int], least: int = WORTHWHILE
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let a kernel stand in for a function whenever ``entries(*arguments)`` reaches ``least``."""

    def decorate(portable: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(portable)
        def gated(*args: P.args, **options: P.kwargs) -> T:
            views = _views(args, pays=entries(*args) >= least)
            twin = None if views is None else _twin(gated)
            if views is None or twin is None or not twin.applies(*views, **options):
                return portable(*args, **options)
            return _adopted(twin.kernel(*views, **options), args, views)  # type: ignore[return-value]

        return gated

    return decorate


def replaces(
    portable: Callable[P, T], *, where: Callable[..., bool] = lambda *_, **__: True
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Register the kernel for a `replaceable` function, for the arguments ``where`` accepts."""

    def register(kernel: Callable[P, T]) -> Callable[P, T]:
        TWINS[portable] = Twin(kernel, where)
        return kernel

    return register


def opaque(portable: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
    """`Derivatives.detached`, on NumPy views of the arguments if the gate allows them.

    On the same memory NumPy's calls take a fraction of the time of torch's, and its products too.
    """
    return library(next(leaves(args))).detached(_on_views, *args, portable=portable, **options)


def _on_views(*args: object, portable: Callable[..., T], **options: object) -> T:
    views = _views(args, pays=True)
    if views is None:
        return portable(*args, **options)
    return _adopted(portable(*views, **options), args, views)


def _views(args: tuple[object, ...], *, pays: bool) -> tuple[object, ...] | None:
    """The gate: the arguments as NumPy arrays, or None if the call stays in their own library.

    The environment variable OTXP_KERNELS overrules ``pays``, for tests, benchmarks and bug reports.
    """
    setting = os.environ.get("OTXP_KERNELS")
    if setting and setting not in ("none", "all"):
        raise ValueError(f"OTXP_KERNELS is {setting!r}, but must be 'none' or 'all', or be unset.")
    if not (setting == "all" if setting else pays):
        return None
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        return None  # Interpreted, the loops would be far slower than the portable code.
    lib = library(next(leaves(args)))
    if lib.name == "numpy":
        return args
    views = lib.host_view(*leaves(args))
    return None if views is None else with_leaves(args, views)


def _adopted(result: T, args: tuple[object, ...], views: tuple[object, ...]) -> T:
    if views is args:
        return result
    like = next(leaves(args))
    return tree_map(functools.partial(library(like).from_numpy, like=like), result)


def _twin(portable: Callable[..., object]) -> Twin | None:
    _load_catalogue()
    return TWINS.get(portable)


@functools.cache
def _load_catalogue() -> None:
    importlib.import_module(".catalogue", __package__)
