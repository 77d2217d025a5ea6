"""What our compiled CPU loops share. Importing this module imports numba."""

import functools
import itertools
import math
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")

# Waking a thread takes about as long as the cheapest loop takes over this many entries.
ENTRIES_PER_THREAD = 2**20


def jit(**options: Any) -> Callable[[Function], Function]:
    """Compile on first call, release the GIL, and cache the code if there is a place for it."""
    # Without flags of its own, a function inherits those of whichever caller is compiled first.
    options.setdefault("fastmath", False)
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

    def decorate(function: Function) -> Function:
        # Numba misses an edit to a callee in another file, so cached code is named after them all.
        function.__qualname__ += _fingerprint(Path(function.__code__.co_filename).parent)
        try:
            return cast(Function, numba.njit(cache=True, **options)(function))
        except RuntimeError:  # No cache directory is writable.
            return cast(Function, numba.njit(**options)(function))

    return decorate


@functools.cache
def _fingerprint(folder: Path) -> str:
    """A checksum of the sources that may inline each other: this and its users in ``folder``."""
    here = Path(__file__)
    sources = (path.read_bytes() for path in (here, *sorted(folder.glob("*.py"))) if path.is_file())
    return f"_{zlib.crc32(b''.join(text for text in sources if b'numba' in text)):08x}"


def helper(function: Function) -> Function:
    """Compile a function that only compiled code calls, and that allocates nothing.

    Counting references to each array of its arguments can take longer than its work.
    """
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(_nrt=False, fastmath=False, **options)(function))


def usable_threads() -> int:
    """The cores that this process may use, unless NUMBA_NUM_THREADS asks for another number."""
    return int(numba.config.NUMBA_NUM_THREADS)


def split_over_threads(loop: Callable[..., T], count: int, entries: int, *args: Any) -> list[T]:
    """Run ``loop(lo, hi, *args)`` on consecutive parts of range(count), one part a thread.

    ``entries`` measures the work, in matrix entries that are read once.

    Unlike numba's own thread pools, this is safe after a fork and from several threads at once.
    Unlike those of BLAS, its idle threads do not spin, which would slow the caller's next step.
    """
    threads = max(1, min(usable_threads(), count, entries // ENTRIES_PER_THREAD))
    first, *rest = itertools.pairwise(count * part // threads for part in range(threads + 1))
    if not rest:
        return [loop(*first, *args)]
    tasks = [(part, _pool(os.getpid()).submit(loop, *part, *args)) for part in rest]
    results = [loop(*first, *args)]
    # A part whose thread has not woken by now is sooner done here.
    return results + [
        loop(*part, *args) if task.cancel() else task.result() for part, task in tasks
    ]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork keeps the pool and loses its threads."""
    return ThreadPoolExecutor(usable_threads(), "otxp")


@intrinsic  # type: ignore[untyped-decorator]
def _power_of_two(_: Any, shifted: Any) -> Any:
    """2**k, from a float whose lowest bits hold k plus the exponent's bias."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integer = context.get_value_type(getattr(numba, f"int{shifted.bitwidth}"))
        mantissa = np.finfo(shifted.name).nmant
        bits = builder.shl(builder.bitcast(args[0], integer), integer(mantissa))
        return builder.bitcast(bits, args[0].type)

    return shifted(shifted), generate


@intrinsic  # type: ignore[untyped-decorator]
def lesser(_: Any, x: Any, y: Any) -> Any:
    """min(x, y) of numbers, in compiled code. Unlike `min`, a reduction by it is vectorised."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        function = builder.module.declare_intrinsic(
            "llvm.minnum", [kind], ir.FunctionType(kind, [kind, kind])
        )
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return x(x, x), generate


def exp(z: Any) -> Any:
    """exp(z) to an ulp or two, in compiled code, if the result is a normal number.

    It has no branch or call, so a loop over it is vectorised.
    """
    raise NotImplementedError("Only compiled code can call this.")


@overload(exp, jit_options={"fastmath": {"contract"}, "forceinline": True})  # type: ignore[untyped-decorator]
def _exp(z: Any) -> Any:
    info = np.finfo(z.name)
    real = info.dtype.type
    # Adding `rounder` leaves the nearest integer, plus the bias, in the lowest bits.
    rounder = real(1.5 * 2.0**info.nmant + info.maxexp - 1)
    log2_e = real(1 / math.log(2))
    # log 2 in two parts, the first so short that its multiples are exact.
    high, low = real(355 / 512), real(-2.1219444005469058e-4)
    # Taylor's series on |r| <= log(2) / 2, cut where the next term is below the rounding.
    c = tuple(real(1 / math.factorial(k)) for k in range(13))
    double = real is np.float64

    def implementation(z: Any) -> Any:
        shifted = z * log2_e + rounder
        k = shifted - rounder
        r = (z - k * high) - k * low
        # Estrin's scheme: Horner's is one long chain, on which the processor would wait.
        r2 = r * r
        r4 = r2 * r2
        tail = (c[4] + c[5] * r) + r2 * (c[6] + c[7] * r)
        if double:
            tail += r4 * ((c[8] + c[9] * r) + r2 * (c[10] + c[11] * r) + r4 * c[12])
        series = c[0] + (r + r2 * (c[2] + c[3] * r) + r4 * tail)
        return series * _power_of_two(shifted)

    return implementation
