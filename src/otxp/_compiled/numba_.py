"""What our compiled CPU loops share. Importing this module imports numba."""

import functools
import math
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, overload, register_jitable, type_callable

from .._backend import Array, Host

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")

# Without flags of its own, a function inherits those of whichever caller is compiled first.
_OPTIONS = {"error_model": "numpy", "fastmath": False}


def jit(**options: object) -> Callable[[Function], Function]:
    """Compile a function that Python calls. It releases the GIL, and its code is cached on disk.

    It must return numbers or nothing, and write arrays into its arguments. To hand an array back,
    numba runs Python code, in which a pending Ctrl-C would turn into a SystemError.
    """
    options = _OPTIONS | {"nogil": True} | options

    def decorate(function: Function) -> Function:
        # Numba misses an edit to a callee in another file, so cached code is named after them all.
        function.__qualname__ += _fingerprint(Path(function.__code__.co_filename).parent)
        try:
            compiled = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # No cache directory is writable.
            compiled = numba.njit(**options)(function)

        def through_cache(*args: object) -> object:
            try:
                return compiled(*args)
            except (EOFError, pickle.UnpicklingError):
                # A file of the cache is damaged. This empties the cache, so it is written anew.
                compiled.recompile()
                return compiled(*args)

        @functools.wraps(function)
        def call(*args: object) -> object:
            nonlocal compiled
            try:
                return through_cache(*args)
            except OSError:  # The cache cannot be read or written, as on a full disk.
                compiled = numba.njit(**options)(function)
                return compiled(*args)

        return cast(Function, call)

    return decorate


@functools.cache
def _fingerprint(folder: Path) -> str:
    """A checksum of the sources that may inline each other: this and its users in ``folder``."""
    here = Path(__file__)
    sources = (path.read_bytes() for path in (here, *sorted(folder.glob("*.py"))) if path.is_file())
    return f"_{zlib.crc32(b''.join(text for text in sources if b'numba' in text)):08x}"


def helper(function: Function) -> Function:
    """Let compiled code call a function that allocates nothing.

    That spares counting the references to its arrays, which makes a batch of small exact problems
    take 1.6 times as long even if every call is inlined. `register_jitable` documents the option.
    """
    return cast(Function, register_jitable(_nrt=False, **_OPTIONS)(function))


def vectorised(*freedoms: str) -> Callable[[Function], Function]:
    """Let compiled code call a loop in which the compiler may take these liberties with floats."""
    return cast(
        Callable[[Function], Function], register_jitable(**_OPTIONS | {"fastmath": set(freedoms)})
    )


def plain(x: Array, axes: int) -> Host:
    """``x`` with one batch axis before its last ``axes``, contiguous and read-only.

    Numba compiles a loop anew for each layout, so this is the one that all inputs are given in.
    """
    view = np.ascontiguousarray(x).reshape(-1, *x.shape[-axes:])
    view.setflags(write=False)
    return view


def allocating_helper(function: Function) -> Function:
    """Let compiled code call a function that makes arrays."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


# A scalar function reads and writes single numbers: it allocates nothing, and has no expression on
# whole arrays. Numba can then skip its passes for those, and a wrapper for callers in C.
_SCALAR = {"_nrt": False, "no_rewrites": True, "no_cfunc_wrapper": True}


def scalar_jit(function: Function) -> Function:
    """`jit` for a scalar function, which compiles faster so."""
    return jit(**_SCALAR)(function)


def scalar_helper(function: Function) -> Function:
    """`helper` for a scalar function, which compiles faster so."""
    return cast(Function, register_jitable(**_OPTIONS | _SCALAR)(function))


def pointers(value: Value) -> Value:
    """In compiled code, replace each contiguous vector in a nest of tuples by its address.

    An address is indexed like the vector, but has no length, slices or negative indices. Numba
    emits a fraction of the code for it, so a function on many arrays compiles far faster.
    """
    return value


def offset(vector: Host, start: int) -> Host:
    """``vector[start:]``, for an address that `pointers` has made."""
    return vector[start:]


def _pointer_type(kind: types.Type) -> types.Type:
    if isinstance(kind, types.BaseNamedTuple):
        return types.BaseTuple.from_types([*map(_pointer_type, kind)], kind.instance_class)
    return types.CPointer(kind.dtype) if isinstance(kind, types.Array) else kind


type_callable(pointers)(lambda _: lambda value: _pointer_type(value))
type_callable(offset)(lambda _: lambda vector, start: vector)


@lower_builtin(pointers, types.Any)  # type: ignore[untyped-decorator]
def _pointers(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def convert(kind: types.Type, value: ir.Value) -> ir.Value:
        if isinstance(kind, types.BaseNamedTuple):
            fields = [convert(part, builder.extract_value(value, k)) for k, part in enumerate(kind)]
            return context.make_tuple(builder, _pointer_type(kind), fields)
        if isinstance(kind, types.Array):
            return context.make_array(kind)(context, builder, value).data
        return value

    return convert(signature.args[0], args[0])


@lower_builtin(offset, types.CPointer, types.Integer)  # type: ignore[untyped-decorator]
def _offset(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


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
def _minnum(_: Any, x: Any, y: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        function = builder.module.declare_intrinsic(
            "llvm.minnum", [kind], ir.FunctionType(kind, [kind, kind])
        )
        return builder.call(function, args, fastmath=("nnan", "nsz"))

    return x(x, x), generate


def lesser(x: float, y: float) -> float:
    """min(x, y) of numbers, for compiled code. Unlike `min`, a reduction by it is vectorised."""
    return min(x, y)


@overload(lesser, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _lesser(x: Any, y: Any) -> Any:
    def implementation(x: Any, y: Any) -> Any:
        return _minnum(x, y)

    return implementation


def exp(z: float) -> float:
    """exp(z) to an ulp or two, for compiled code, if the result is a normal number.

    It has no branch or call, so a loop over it is vectorised.
    """
    return math.exp(z)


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
