"""What our numba loops share: decorators, the cache on disk, and arithmetic that vectorises.

Importing this module imports numba. All use of numba's private API is in the section on the cache,
except for the option `_nrt`, which `register_jitable` documents.
"""

import contextlib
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
from numba.core import caching
from numba.extending import lower_builtin, register_jitable, type_callable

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

    def decorate(function: Function) -> Function:
        compiled = numba.njit(**_OPTIONS | {"nogil": True} | options)(function)
        compiled._cache = _Caches(function)  # What `cache=True` does with numba's own class.
        return cast(Function, compiled)

    return decorate


def helper(function: Function) -> Function:
    """Let compiled code call a function that allocates nothing.

    Numba then does not count the references to its arrays. Counting makes a batch of small exact
    problems take 1.6 times as long, even if every call is inlined.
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


# A scalar function reads and writes single numbers: it allocates nothing, and has no expression on
# whole arrays. Numba can then skip its passes for those, and a wrapper for callers in C.
_SCALAR = {"_nrt": False, "no_rewrites": True, "no_cfunc_wrapper": True}


def scalar_jit(function: Function) -> Function:
    """`jit` for a scalar function, which compiles faster so."""
    return jit(**_SCALAR)(function)


def vector_jit(*freedoms: str) -> Callable[[Function], Function]:
    """`scalar_jit`, where the compiler may take these of LLVM's liberties with floats."""
    return jit(fastmath=set(freedoms), **_SCALAR)


def vector_helper(*freedoms: str) -> Callable[[Function], Function]:
    """`scalar_helper`, where the compiler may take these of LLVM's liberties with floats."""
    options = _OPTIONS | _SCALAR | {"fastmath": set(freedoms)}
    return cast(Callable[[Function], Function], register_jitable(**options))


def scalar_helper(function: Function) -> Function:
    """`helper` for a scalar function, which compiles faster so."""
    return cast(Function, register_jitable(**_OPTIONS | _SCALAR)(function))


def inlined(function: Function) -> Function:
    """A version of the function whose body is copied into its compiled callers.

    Use it only without branches or loops: with those, inlining takes longer than it saves.
    """
    return cast(Function, numba.njit(inline="always")(function))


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
    if isinstance(kind, types.BaseTuple):
        named = getattr(kind, "instance_class", None)
        return types.BaseTuple.from_types([*map(_pointer_type, kind)], named)
    return types.CPointer(kind.dtype) if isinstance(kind, types.Array) else kind


type_callable(pointers)(lambda _: lambda value: _pointer_type(value))
type_callable(offset)(lambda _: lambda vector, start: vector)


@lower_builtin(pointers, types.Any)  # type: ignore[untyped-decorator]
def _pointers(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def convert(kind: types.Type, value: ir.Value) -> ir.Value:
        if isinstance(kind, types.BaseTuple):
            fields = [convert(part, builder.extract_value(value, k)) for k, part in enumerate(kind)]
            return context.make_tuple(builder, _pointer_type(kind), fields)
        if isinstance(kind, types.Array):
            return context.make_array(kind)(context, builder, value).data
        return value

    return convert(signature.args[0], args[0])


@lower_builtin(offset, types.CPointer, types.Integer)  # type: ignore[untyped-decorator]
def _offset(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


# The next two functions are written as LLVM instructions, since numba's `overload` would compile
# each as a function of its own, once for each set of options, at 0.1 s a time.


def lesser(x: float, y: float) -> float:
    """min(x, y) of numbers, for compiled code. Unlike `min`, a reduction by it is vectorised."""
    return min(x, y)


type_callable(lesser)(lambda _: lambda x, y: x)


@lower_builtin(lesser, types.Float, types.Float)  # type: ignore[untyped-decorator]
def _lesser(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    x, y = args[0], context.cast(builder, args[1], signature.args[1], signature.args[0])
    kind = ir.FunctionType(x.type, [x.type, x.type])
    minimum = builder.module.declare_intrinsic("llvm.minnum", [x.type], kind)
    return builder.call(minimum, [x, y], fastmath=("nnan", "nsz"))


def exp(z: float) -> float:
    """exp(z) to an ulp or two, for compiled code, if the result is a normal number.

    It has no branch or call, so a loop over it is vectorised.
    """
    return math.exp(z)


type_callable(exp)(lambda _: lambda z: z)


@lower_builtin(exp, types.Float)  # type: ignore[untyped-decorator]
def _exp(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """exp(z) = 2**k exp(r), where k is the integer nearest to z / log 2."""
    z, info = args[0], np.finfo(signature.return_type.name)
    real, integer = z.type, ir.IntType(info.bits)
    multiply_add = builder.module.declare_intrinsic(
        "llvm.fmuladd", [real], ir.FunctionType(real, [real] * 3)
    )

    def madd(x: ir.Value, y: ir.Value, term: ir.Value) -> ir.Value:
        return builder.call(multiply_add, [x, y, term])

    # Adding `rounder` leaves k, plus the exponent's bias, in the lowest bits.
    rounder = real(1.5 * 2.0**info.nmant + info.maxexp - 1)
    shifted = madd(z, real(1 / math.log(2)), rounder)
    k = builder.fsub(shifted, rounder)
    power_of_two = builder.shl(builder.bitcast(shifted, integer), integer(info.nmant))
    # log 2 is taken in two parts, the first so short that its multiples are exact.
    r = madd(k, real(2.1219444005469058e-4), madd(k, real(-355 / 512), z))
    # Taylor's series on |r| <= log(2) / 2, cut where the next term is below the rounding, by
    # Estrin's scheme. Horner's is one long chain, on which the processor would wait.
    c = [real(1 / math.factorial(degree)) for degree in range(13)]
    r2 = builder.fmul(r, r)
    r4 = builder.fmul(r2, r2)

    def cubic(first: int) -> ir.Value:
        return madd(r2, madd(r, c[first + 3], c[first + 2]), madd(r, c[first + 1], c[first]))

    tail = cubic(4) if info.bits == 32 else madd(r4, madd(r4, c[12], cubic(8)), cubic(4))
    series = builder.fadd(c[0], madd(r4, tail, madd(r2, madd(r, c[3], c[2]), r)))
    return builder.fmul(series, builder.bitcast(power_of_two, real))


# The cache on disk. Numba's own ignores a folder that it cannot write to, however full it is; fails
# the call if a file is damaged or the disk is full; and misses an edit to a callee in another file.
# It has no public hook for any of these, so we subclass what `cache=True` uses.


# Why compiled code could not be saved in this process, if it could not. `precompile` reads this.
failures_to_save: list[Exception] = []


class _Stamped:
    """Mixed into numba's locators, each of which proposes one folder for a function's cache."""

    _py_file: str

    def get_source_stamp(self) -> int:
        return _checksum_of_sources(Path(self._py_file).parent)


class _Precompiled(_Stamped):
    """A locator that accepts a read-only folder too, if the function has been cached there."""

    get_cache_path: Callable[[], str]
    get_disambiguator: Callable[[], str]

    def ensure_cache_path(self) -> None:
        try:
            super().ensure_cache_path()  # type: ignore[misc]
        except OSError:
            index = f"{Path(self._py_file).stem}.*-{self.get_disambiguator()}.py*.nbi"
            if not any(Path(self.get_cache_path()).glob(index)):
                raise


@functools.cache
def _checksum_of_sources(folder: Path) -> int:
    """Of this file and all in ``folder``, whose functions and constants may be compiled in."""
    paths = Path(__file__), *sorted(folder.glob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths if path.is_file()))


def _cache_class(mixin: type) -> Any:
    """numba's cache, with ``mixin`` in each of its locators."""
    files = caching.CompileResultCacheImpl
    locators = tuple(type(x.__name__, (mixin, x), {}) for x in files._locator_classes)
    implementation = type(files.__name__, (files,), {"_locator_classes": locators})
    return type("Cache", (caching.FunctionCache,), {"_impl_class": implementation})


_WritableCache, _PrecompiledCache = _cache_class(_Stamped), _cache_class(_Precompiled)
# What a damaged file, a full disk and the lack of any folder raise.
_CACHE_ERRORS = EOFError, pickle.UnpicklingError, OSError, RuntimeError


class _Caches(caching.NullCache):  # type: ignore[misc]
    """Load from a precompiled folder or else a writable one. A failure costs only a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Take the checksum now, since the files may be edited before the function is compiled.
        _checksum_of_sources(Path(function.__code__.co_filename).parent)

    def load_overload(self, *args: object) -> object:
        for kind in _PrecompiledCache, _WritableCache:
            with contextlib.suppress(*_CACHE_ERRORS):
                if (found := kind(self._function).load_overload(*args)) is not None:
                    return found
        return None

    def save_overload(self, *args: object) -> None:
        try:
            cache = _WritableCache(self._function)
            try:
                cache.save_overload(*args)
            except (EOFError, pickle.UnpicklingError):
                cache.flush()  # The index is damaged, so begin a new one.
                cache.save_overload(*args)
        except _CACHE_ERRORS as error:
            failures_to_save.append(error)
