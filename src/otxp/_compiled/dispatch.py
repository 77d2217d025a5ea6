"""The one place that decides whether a call leaves its arrays' own library.

The positional arguments and results of a dispatched call are arrays, None, or tuples and records of
them. Anything else goes by keyword.
"""

import contextlib
import functools
import importlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeAlias, TypeVar, cast

from .._backend import Array, Host, leaves, library, streaming_as, tree_map, ulp, with_leaves
from .._errors import warn

# Whether a family of Triton kernels works on a device that it may never have run on.
#
# It may fail to compile there, for want of a C compiler or of shared memory, or give wrong results.

# From an array to a dispatched call, on made-up input of that array's device and dtype.
SelfTest: TypeAlias = Callable[[Array], Callable[[], Array]]

# The share of their digits in which the two results must agree.
DIGITS = 0.5

_verdicts: dict[tuple[SelfTest, object, object], bool] = {}
# A running self-test makes its call once on each path, and sets here what dispatch is told
# meanwhile. The lock keeps other threads waiting.
_assumed: dict[SelfTest, bool] = {}
_lock = threading.RLock()


def passes(test: SelfTest, like: Array) -> bool:
    """Run the test once for each device and dtype."""
    key = test, like.device, like.dtype
    if key not in _verdicts:
        with _lock:
            if test in _assumed:
                return _assumed[test]
            if key not in _verdicts:
                _run(test, like, key)
    return _verdicts[key]


def _run(test: SelfTest, like: Array, key: tuple[SelfTest, object, object]) -> None:
    try:
        _compare(test, like)
        _verdicts[key] = True
    except Exception as error:
        _verdicts[key] = False
        warn(
            f"Some of otxp's fused kernels failed their self-test on {like.device}, so slower code "
            f"takes their place in this process: {error!r}. OTXP_KERNELS=none skips the test.",
            UserWarning,
        )
    finally:
        del _assumed[test]


def _compare(test: SelfTest, like: Array) -> None:
    _assumed[test] = False
    call, xp = test(like), library(like).xp
    expected = call()
    _assumed[test] = True
    found = call()
    if not xp.sum(xp.abs(found - expected)) <= ulp(like) ** DIGITS * xp.sum(xp.abs(expected)):
        raise ArithmeticError("the results differ from the portable ones")


P = ParamSpec("P")
T = TypeVar("T")

# With fewer entries than this, a call to a compiled loop takes longer than NumPy's few operations.
WORTHWHILE = 2**11
# On a problem with fewer pairs, compiled passes save too little to be worth loading numba for.
FEWEST_TO_COMPILE = 2**17

_SMALL = ContextVar("small", default=False)


class Compiled(NamedTuple):
    """A kernel, and the test of whether it takes given arguments."""

    kernel: Callable[..., object]
    applies: Callable[..., bool]
    self_test: SelfTest | None = None


# By the portable function, as its callers name it. The first see NumPy arrays, and the second
# torch's CUDA tensors.
ON_HOST: dict[Callable[..., object], Compiled] = {}
ON_CUDA: dict[Callable[..., object], Compiled] = {}


def replaceable(
    entries: Callable[..., int], least: int = WORTHWHILE
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let a kernel stand in for a function whenever ``entries(*arguments)`` reaches ``least``."""

    def decorate(portable: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(portable)
        def dispatched(*args: P.args, **options: P.kwargs) -> T:
            size = entries(*args)  # Comparing a compiler's symbol would tie it to one side.
            if not _is_enabled(pays=isinstance(size, int) and size >= least and not _SMALL.get()):
                return portable(*args, **options)
            if (views := _views(args)) is not None:
                _load(".catalogue")
                compiled = ON_HOST.get(dispatched)
                if compiled is not None and compiled.applies(*views, **options):
                    return _adopted(cast(T, compiled.kernel(*views, **options)), args, views)
            elif compiled := _for_cuda(dispatched, args, options):
                return cast(T, compiled.kernel(*args, **options))
            return portable(*args, **options)

        return dispatched

    return decorate


@contextlib.contextmanager
def whole_problem(pairs: int) -> Iterator[None]:
    """Judge the calls within by this size too. By its own, a small cost would pass for a tile."""
    token = _SMALL.set(isinstance(pairs, int) and pairs < FEWEST_TO_COMPILE)
    try:
        yield
    finally:
        _SMALL.reset(token)


def replaces(
    portable: Callable[P, T], *, where: Callable[..., bool] = lambda *_, **__: True
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Register the kernel for a `replaceable` function, for the arguments ``where`` accepts."""

    def register(kernel: Callable[P, T]) -> Callable[P, T]:
        ON_HOST[portable] = Compiled(kernel, where)
        return kernel

    return register


def undispatched(portable: Callable[P, T]) -> Callable[P, T]:
    """A `replaceable` function as it was written, for a kernel that hands work back to it."""
    return cast(Callable[P, T], inspect.unwrap(portable))


def replaces_on_cuda(
    portable: Callable[P, T],
    *,
    self_test: SelfTest,
    where: Callable[..., bool] = lambda *_, **__: True,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`replaces` for CUDA tensors. Kernels that share a ``self_test`` are used or left together."""

    def register(kernel: Callable[P, T]) -> Callable[P, T]:
        ON_CUDA[portable] = Compiled(kernel, where, self_test)
        return kernel

    return register


def run_detached(portable: Callable[P, T], /, *args: P.args, **options: P.kwargs) -> T:
    """`Derivatives.detached`, on NumPy views of the arguments if they are in host memory.

    On the same memory NumPy's calls take a fraction of the time of torch's, and its products too.
    """
    return library(next(leaves(args))).detached(_on_views, *args, portable=portable, **options)


def peek_or_view(x: Array) -> Host | None:
    """`Placement.peek`, or else a view, for which not even a blind call has to wait."""
    seen = library(x).peek(x)
    if seen is None and _is_enabled(pays=True) and (views := _views((x,))):
        return cast(Host, views[0])
    return seen


def _on_views(*args: object, portable: Callable[..., T], **options: object) -> T:
    views = _views(args) if _is_enabled(pays=True) else None
    if views is None or views is args:
        return portable(*args, **options)
    like = next(leaves(args))
    with streaming_as(tile=library(like).tile(like)):
        return _adopted(portable(*views, **options), args, views)


def _is_enabled(*, pays: bool) -> bool:
    """The environment variable OTXP_KERNELS overrules ``pays``, for tests and bug reports."""
    setting = os.environ.get("OTXP_KERNELS")
    if setting and setting not in ("none", "all"):
        raise ValueError(f"OTXP_KERNELS is {setting!r}, but must be 'none' or 'all', or be unset.")
    return setting == "all" if setting else pays


def _views(args: tuple[object, ...]) -> tuple[object, ...] | None:
    """The arguments as NumPy arrays, if they are plain values in host memory."""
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


def _for_cuda(
    portable: Callable[..., object], args: tuple[object, ...], options: dict[str, object]
) -> Compiled | None:
    like = next(leaves(args))
    if not library(like).has_triton(like):
        return None
    _load(".cuda")
    compiled = ON_CUDA.get(portable)
    if compiled is None or not compiled.applies(*args, **options):
        return None
    if not library(like).are_plain(*leaves(args)):
        return None
    if compiled.self_test is None or os.environ.get("OTXP_KERNELS") == "all":
        return compiled
    return compiled if passes(compiled.self_test, like) else None


@functools.cache
def _load(catalogue: str) -> None:
    importlib.import_module(catalogue, __package__)
