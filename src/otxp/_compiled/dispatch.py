"""The one place that decides whether a call leaves its arrays' own library.

A call can leave for a compiled version (numba for host memory, Triton for CUDA tensors), or for
NumPy views of CPU tensors. The choice follows from the library, the device and the size alone, so a
call gives the same bits whether it is the first in a process or not.

The positional arguments and the results of such a call are arrays, None, or tuples and records of
them. Anything else goes by keyword.
"""

import contextlib
import functools
import importlib
import math
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from .._backend import Array, Host, leaves, library, streaming_as, tree_map, with_leaves
from . import cuda

P = ParamSpec("P")
T = TypeVar("T")

# With fewer entries than this, a call to a compiled loop takes longer than NumPy's few operations.
WORTHWHILE = 2**11
# On a problem with fewer pairs, compiled passes save too little to be worth loading numba for.
FEWEST_TO_COMPILE = 2**17

_IN_SMALL_PROBLEM = ContextVar("in_small_problem", default=False)


def run_compiled(
    name: str, /, *args: object, entries: int, least: int = WORTHWHILE, host: bool = True,
    **options: object,
) -> Any:  # fmt: skip
    """Call the compiled function ``name``, or return None if the portable code must do the work.

    ``name`` is "file.function" in this folder, and in `cuda` if it is listed there. It is called if
    the call's size, ``entries``, reaches ``least``, which some CUDA versions do not ask for.
    With ``host=False`` only CUDA has a version.

    The compiled function may itself return None, for a layout or a problem that it does not take.
    One for CUDA may also fail to compile or launch, whatever `has_compiled` has said.
    """
    is_large, function = _is_large_enough(entries, least), name.rpartition(".")[2]
    if is_large and host and (views := _views(args)) is not None:
        return _from_views(getattr(_file_of(name), function)(*views, **options), args, views)
    if not (file := _cuda_file_of(name, args, is_large=is_large)):
        return None
    try:
        return getattr(file, function)(*args, **options)
    except cuda.LaunchError as error:
        if _is_enabled(by_default=False):  # Whoever asks for all kernels wants to see them fail.
            raise
        cuda.give_up(file.self_test, next(leaves(args)), error)
        return None


def has_compiled(
    name: str, /, *args: object, entries: int, least: int = WORTHWHILE, host: bool = True
) -> bool:
    """Whether `run_compiled` would call ``name`` on these arrays."""
    is_large = _is_large_enough(entries, least)
    on_host = is_large and host and _views(args) is not None
    return on_host or _cuda_file_of(name, args, is_large=is_large) is not None


def fused_iterations(like: Array, n: int, m: int) -> int:
    """How many plain iterations on stored kernels to take at a time if that is one launch, or 0.

    ``like`` is a vector of the problems, with their batch axes.
    """
    if not library(like).takes_triton(like):
        return 0
    count = cuda.iterations_per_launch(math.prod(like.shape[:-1]), n, m)
    return count if count and has_compiled("dense.iterate", like, entries=0, host=False) else 0


def replaceable(
    name: str, entries: Callable[..., int], least: int = WORTHWHILE, *, host: bool = True
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Try `run_compiled` first, for a function with the same signature as its compiled version.

    ``entries(*args)`` gives the size of a call.
    """

    def decorate(portable: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(portable)
        def dispatched(*args: P.args, **options: P.kwargs) -> T:
            size = entries(*args)
            found = run_compiled(name, *args, entries=size, least=least, host=host, **options)
            return portable(*args, **options) if found is None else cast(T, found)

        return dispatched

    return decorate


@contextlib.contextmanager
def whole_problem(pairs: int) -> Iterator[None]:
    """Use no compiled version within this block if the whole problem has few pairs.

    A pass with a low threshold, meant for the tiles of a large cost, would otherwise load numba for
    a small cost too.
    """
    token = _IN_SMALL_PROBLEM.set(isinstance(pairs, int) and pairs < FEWEST_TO_COMPILE)
    try:
        yield
    finally:
        _IN_SMALL_PROBLEM.reset(token)


def run_detached(portable: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
    """`Library.detached`, on NumPy views of the arguments if they are in host memory.

    On the same memory NumPy's calls take a fraction of the time of torch's, and its products too.
    """
    lib = library(next(leaves(args)))
    if lib.name == "numpy":
        return portable(*args, **options)
    # Plain tensors go straight to their views. Any others are unwrapped first.
    if _is_enabled(by_default=True) and (views := _views(args, detach=True)) is not None:
        return _call_on(views, args, functools.partial(portable, **options))
    return lib.detached(_on_views, *args, portable=portable, **options)


def peek_or_view(x: Array) -> Host | None:
    """`Library.peek`, except that a CPU tensor is also read in a call with check=False."""
    seen = library(x).peek(x)
    if seen is None and _is_enabled(by_default=True) and (views := _views((x,))):
        return cast(Host, views[0])
    return seen


def _on_views(*args: object, portable: Callable[..., T], **options: object) -> T:
    views = _views(args) if _is_enabled(by_default=True) else None
    if views is None:
        return portable(*args, **options)
    return _call_on(views, args, functools.partial(portable, **options))


def _call_on(views: tuple[object, ...], args: tuple[object, ...], fn: Callable[..., T]) -> T:
    like = next(leaves(args))
    with streaming_as(tile=library(like).tile(like)):
        return _from_views(fn(*views), args, views)


def _is_large_enough(entries: int, least: int) -> bool:
    # Under `torch.compile` a size may be a symbol, and comparing it would specialise the graph.
    large = isinstance(entries, int) and entries >= least
    return _is_enabled(by_default=large and not _IN_SMALL_PROBLEM.get())


def _is_enabled(*, by_default: bool) -> bool:
    """The environment variable OTXP_KERNELS overrules the default, for tests and bug reports."""
    setting = os.environ.get("OTXP_KERNELS")
    if setting and setting not in ("none", "all"):
        raise ValueError(f"OTXP_KERNELS is {setting!r}, but must be 'none' or 'all', or be unset.")
    return setting == "all" if setting else by_default


def _views(args: tuple[object, ...], *, detach: bool = False) -> tuple[object, ...] | None:
    """The arguments as NumPy arrays, if they are plain values in host memory."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        return None  # Interpreted, the loops would be far slower than the portable code.
    lib = library(next(leaves(args)))
    if lib.name == "numpy":
        return args
    views = lib.host_view(*leaves(args), detach=detach)
    return None if views is None else with_leaves(args, views)


def _from_views(result: T, args: tuple[object, ...], views: tuple[object, ...]) -> T:
    """A result that was computed on ``views``, in the library of ``args``."""
    if views is args:
        return result
    like = next(leaves(args))
    return tree_map(functools.partial(library(like).from_numpy, like=like), result)


@functools.cache
def _file_of(name: str) -> ModuleType:
    return importlib.import_module("." + name.rpartition(".")[0], __package__)


def _cuda_file_of(name: str, args: tuple[object, ...], *, is_large: bool) -> ModuleType | None:
    versions = cuda.VERSIONS if is_large else cuda.AT_ANY_SIZE
    if name not in versions or isinstance(args[0], np.ndarray):  # Small solves feel each call.
        return None
    like = next(leaves(args))
    if not (library(like).takes_triton(*leaves(args)) and _is_enabled(by_default=True)):
        return None
    file = _file_of("cuda." + name)
    return file if _is_enabled(by_default=False) or cuda.works(file.self_test, like) else None
