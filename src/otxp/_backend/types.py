"""The static types of arrays: the part of the array API standard that otxp uses."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = object
Device: TypeAlias = object
Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | tuple[int, ...] | None
# Values on the host, for messages, exact solvers and compiled loops.
Host: TypeAlias = NDArray[Any]
# Each library declares its own operands and indices, and only `Any` fits them all.
Operand: TypeAlias = Any


class Array(Protocol):
    """An array of any library."""

    @property
    def shape(self) -> Shape: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def device(self) -> Device: ...
    @property
    def mT(self) -> "Array": ...
    def __getitem__(self, index: Operand, /) -> "Array": ...
    def __setitem__(self, index: Operand, value: Operand, /) -> None: ...
    def __bool__(self) -> bool: ...
    def __neg__(self) -> "Array": ...
    def __invert__(self) -> "Array": ...
    def __add__(self, other: Operand, /) -> "Array": ...
    def __radd__(self, other: Operand, /) -> "Array": ...
    def __sub__(self, other: Operand, /) -> "Array": ...
    def __rsub__(self, other: Operand, /) -> "Array": ...
    def __mul__(self, other: Operand, /) -> "Array": ...
    def __rmul__(self, other: Operand, /) -> "Array": ...
    def __truediv__(self, other: Operand, /) -> "Array": ...
    def __rtruediv__(self, other: Operand, /) -> "Array": ...
    def __floordiv__(self, other: Operand, /) -> "Array": ...
    def __mod__(self, other: Operand, /) -> "Array": ...
    def __pow__(self, other: Operand, /) -> "Array": ...
    def __rpow__(self, other: Operand, /) -> "Array": ...
    def __matmul__(self, other: Operand, /) -> "Array": ...
    def __and__(self, other: Operand, /) -> "Array": ...
    def __rand__(self, other: Operand, /) -> "Array": ...
    def __or__(self, other: Operand, /) -> "Array": ...
    def __xor__(self, other: Operand, /) -> "Array": ...
    def __rshift__(self, other: Operand, /) -> "Array": ...
    def __lt__(self, other: Operand, /) -> "Flags": ...
    def __le__(self, other: Operand, /) -> "Flags": ...
    def __gt__(self, other: Operand, /) -> "Flags": ...
    def __ge__(self, other: Operand, /) -> "Flags": ...
    def __eq__(self, other: Operand, /) -> "Flags": ...  # type: ignore[override]
    def __ne__(self, other: Operand, /) -> "Flags": ...  # type: ignore[override]


# NumPy types its arrays of booleans as lacking some of the operators above, so this allows more.
Flags: TypeAlias = Array | Any


class Convertible(Protocol):
    """What NumPy can make an array of, such as its own scalars and pandas objects."""

    def __array__(self) -> Host: ...


_Row: TypeAlias = float | Array | Convertible | Sequence[float | Array | Convertible]
# What a public function takes for an array.
ArrayLike: TypeAlias = _Row | Sequence[_Row] | Sequence[Sequence[_Row]]

if TYPE_CHECKING:

    class Result(Any):  # type: ignore[misc]
        """What a public function returns: an array of the caller's library, with its methods."""

        shape: Shape
        ndim: int
else:
    Result = Array


class FloatInfo(Protocol):
    bits: int
    eps: float
    max: float
    smallest_normal: float


class _Reduction(Protocol):
    def __call__(self, x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array: ...


class _Like(Protocol):
    def __call__(self, x: Array, /, *, dtype: DType = None) -> Array: ...


class _Joining(Protocol):
    def __call__(self, arrays: Sequence[Array], /, *, axis: int = 0) -> Array: ...


class _Sorting(Protocol):
    def __call__(self, x: Array, /, *, axis: int = -1, stable: bool = True) -> Array: ...


class _Taking(Protocol):
    def __call__(self, x: Array, indices: Array, /, *, axis: int) -> Array: ...


class _Creation(Protocol):
    def __call__(self, size: int | Shape, /, *, dtype: DType, device: Device) -> Array: ...


_Unary: TypeAlias = Callable[[Array], Array]
_Binary: TypeAlias = Callable[[Array, Array], Array]


class _LinearAlgebra(Protocol):
    diagonal: _Unary
    eigh: Callable[[Array], tuple[Array, Array]]
    solve: _Binary
    svd: Callable[[Array], tuple[Array, Array, Array]]


class Namespace(Protocol):
    """The functions of an array library, which code calls ``xp``."""

    __name__: str
    __array_namespace_info__: Callable[[], Any]
    float32: DType
    float64: DType
    int32: DType
    int64: DType
    inf: float
    linalg: _LinearAlgebra
    finfo: Callable[[DType], FloatInfo]
    iinfo: Callable[[DType], "np.iinfo[Any]"]
    isdtype: Callable[[DType, str], bool]
    abs: _Unary
    ceil: _Unary
    cos: _Unary
    exp: _Unary
    expm1: _Unary
    floor: _Unary
    isfinite: _Unary
    isinf: _Unary
    isnan: _Unary
    log: _Unary
    log1p: _Unary
    round: _Unary
    signbit: _Unary
    sin: _Unary
    sinh: _Unary
    sqrt: _Unary
    tanh: _Unary
    hypot: _Binary
    logaddexp: _Binary
    maximum: _Binary
    minimum: _Binary
    all: _Reduction
    any: _Reduction
    argmax: _Reduction
    argmin: _Reduction
    count_nonzero: _Reduction
    max: _Reduction
    mean: _Reduction
    min: _Reduction
    sum: _Reduction
    ones_like: _Like
    zeros_like: _Like
    arange: _Creation
    empty: _Creation
    eye: _Creation
    concat: _Joining
    stack: _Joining
    argsort: _Sorting
    sort: _Sorting
    take: _Taking
    take_along_axis: _Taking
    broadcast_to: Callable[[Array, Shape], Array]
    reshape: Callable[[Array, Shape], Array]
    moveaxis: Callable[[Array, int, int], Array]
    nonzero: Callable[[Array], tuple[Array, ...]]

    def asarray(
        self, x: Array, /, *, dtype: DType = None, device: Device = None, copy: bool | None = None
    ) -> Array: ...
    def astype(self, x: Array, dtype: DType, /, *, copy: bool = True) -> Array: ...
    def broadcast_arrays(self, *arrays: Array) -> Sequence[Array]: ...
    def cumulative_sum(self, x: Array, /, *, axis: int, include_initial: bool = False) -> Array: ...
    def expand_dims(self, x: Array, /, *, axis: int) -> Array: ...
    def flip(self, x: Array, /, *, axis: Axes = None) -> Array: ...
    def full(self, shape: Shape, value: float, /, *, dtype: DType, device: Device) -> Array: ...
    def full_like(self, x: Array, value: float, /, *, dtype: DType = None) -> Array: ...
    def meshgrid(self, *axes: Array, indexing: str) -> Sequence[Array]: ...
    def roll(self, x: Array, shift: int, /, *, axis: int) -> Array: ...
    def where(self, flags: Array, x: Array | float, y: Array | float, /) -> Array: ...
