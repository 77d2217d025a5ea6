"""How a public call enters its arrays' library, and what `torch.compile` sees of it."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import cast, overload

import numpy as np

from .base import P
from .dispatch import is_foreign, library
from .sight import CHECK_MODE, CheckMode
from .tree import T, leaves
from .types import Array, Result

_NUMPY_ARRAY: Array = np.zeros((), object)


@overload
def public(fn: Callable[P, Array]) -> Callable[P, Result]: ...
@overload
def public(fn: Callable[P, T]) -> Callable[P, T]: ...
def public(fn: Callable[P, object]) -> Callable[P, object]:
    """Make every call go through `enter`, with the sight that its argument ``check`` asks for."""

    @functools.wraps(fn)
    def entry(*args: P.args, **kwargs: P.kwargs) -> object:
        return enter(_mode_for(kwargs), fn, *args, **kwargs)

    return entry


def _mode_for(options: dict[str, object]) -> CheckMode:
    if options.get("check", True):
        return CheckMode.FULL
    runs_to_tol = options.get("iters") is None and options.get("method") != "isotonic"
    return CheckMode.QUIET if runs_to_tol else CheckMode.UNCHECKED


def enter(sight: CheckMode, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call ``fn`` in the scope of its arrays' library.

    Only a blind call can be part of a graph of `torch.compile`. Any other runs between two.
    """
    if "torch._dynamo" not in sys.modules:
        return _scoped(sight, fn, args, kwargs)
    compiler = sys.modules["torch"].compiler
    if sight == CheckMode.UNCHECKED and compiler.is_dynamo_compiling():
        from . import torch_graph  # The compiler follows an import statement, but not importlib.

        return cast(T, torch_graph.in_graph(_scoped, sight, fn, args, kwargs))
    # After a graph break, `is_compiling` is false though the frames below are still traced.
    uncompiled: Callable[..., T] = compiler.disable(_scoped)
    return uncompiled(sight, fn, args, kwargs)


def _scoped(
    sight: CheckMode, fn: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]
) -> T:
    like = next(filter(is_foreign, _arrays_in((*args, *kwargs.values()))), _NUMPY_ARRAY)
    with library(like, max(sight, CHECK_MODE.get())).scope(like):
        return fn(*args, **kwargs)


def _arrays_in(arguments: tuple[object, ...]) -> Iterator[object]:
    """All that may be an array: the arguments, and then the items of lists such as of clouds."""
    yield from leaves(arguments)
    for x in leaves(arguments):
        if isinstance(x, list) or (isinstance(x, np.ndarray) and x.dtype == object):
            items = x if isinstance(x, list) else x.ravel()
            # One of each type will do, and a list of numbers may be long.
            yield from dict(zip(map(type, items), items, strict=True)).values()
