"""How the exact solver's loops are compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Numba misses an edit to a callee in another file, so cached code is named after all the sources.
_SOURCES = sorted(Path(__file__).parent.glob("simplex_*.py"))
_FINGERPRINT = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def jit(function: Function) -> Function:
    """Compile on first call, release the GIL, and cache the code if there is a place for it."""
    function.__qualname__ += f"_{_FINGERPRINT:08x}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # No cache directory is writable.
        return cast(Function, numba.njit(**options)(function))


def helper(function: Function) -> Function:
    """Compile a function that only compiled code calls, and that allocates nothing.

    Counting references to each array of its arguments would take longer than a typical pivot.
    """
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(_nrt=False, **options)(function))
