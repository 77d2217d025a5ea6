"""Bring a call's arguments to one library, device and dtype, and to the same batch axes.

Lists, pandas objects and NumPy arrays may stand beside the arrays of one other library, which is
called foreign here. They then move to its device and take its floating dtype.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, DType, Host, Shape, is_foreign, library, namespace, ulp

# The `ulp` of float32. Half precision has a larger one, and float64 a smaller one.
FLOAT32_ULP = 2.0**-23
# Up to this many numbers of an argument, such as eps or a list of quantiles, are written on the
# device by a launch each. A copy from the host would wait for the device.
FEW_NUMBERS = 16


class Arguments(NamedTuple):
    """A call's arrays by the names of their arguments. Those that were None are left out."""

    arrays: dict[str, Array]  # In the library, device and dtype of the call.
    ulps: dict[str, float]  # The relative spacing of the dtype that each came in; 0 for integers.
    originals: dict[str, Array]  # As they came, before any cast.

    def rounded(self, name: str) -> bool:
        """Whether the cast may have changed this argument's values."""
        cast, given = self.arrays[name], self.ulps[name]
        if given:
            return given < ulp(cast)
        lib = library(cast)
        return not lib.known(lib.xp.abs(cast) < 2 / ulp(cast))


def convert(leading: Mapping[str, object], **others: object) -> Arguments:
    """Convert all arguments. The ``leading`` ones are required, and decide the floating dtype."""
    originals = {name: as_real(name, x) for name, x in leading.items()}
    originals |= {name: as_real(name, x) for name, x in others.items() if x is not None}
    ulps = {name: ulp(x) for name, x in originals.items()}
    foreign = {name: x for name, x in originals.items() if not isinstance(x, np.ndarray)}
    like = require_one_device(foreign) if foreign else next(iter(originals.values()))
    lib, in_library = library(like), foreign or originals

    deciding = [name for name in leading if name in in_library] or in_library
    floats = [ulps[name] for name in deciding if ulps[name]] or [lib.ulp(lib.floats(like)[0])]
    dtype = lib.xp.float64 if min(floats) < FLOAT32_ULP else lib.xp.float32
    arrays = dict(originals)
    for name, x in originals.items():
        if name not in in_library:
            arrays[name] = _on_device(np.asarray(x, np.float64), like, dtype)
        elif x.dtype != dtype:
            arrays[name] = lib.xp.astype(x, dtype)
    return Arguments(arrays, ulps, originals)


def _on_device(x: Host, like: Array, dtype: DType) -> Array:
    """``x`` beside ``like``, in this floating dtype."""
    lib = library(like)
    if lib.traces or not 0 < x.size <= FEW_NUMBERS:
        return lib.from_numpy(x, like, dtype)
    xp, device = lib.xp, lib.device(like)
    # NumPy rounds first, since torch refuses to fill an array with a number that overflows it.
    rounded = x.astype(np.float32) if dtype == xp.float32 else x
    numbers = [xp.full((), v, dtype=dtype, device=device) for v in rounded.ravel().tolist()]
    return xp.reshape(lib.stack(numbers), x.shape) if x.ndim else numbers[0]


def convert_beside(owner: str, like: Array, name: str, x: object) -> Array:
    """Convert one more argument for ``owner``, which has the library and dtype of ``like``."""
    if is_foreign(x) and not is_foreign(like):
        raise TypeError(
            f"{owner} is in NumPy but {name} is a {library(x).name} array. Convert it to "
            f"NumPy, or solve with {library(x).name} arrays."
        )
    return convert({owner: like}, **{name: as_real(name, x)}).arrays[name]


def require_one_device(arrays: dict[str, Array]) -> Array:
    """Check that all ``arrays`` share a library and a device, and return one that is there."""
    (first, like), *rest = arrays.items()
    lib = library(like)
    for name, x in rest:
        if library(x) is not lib:
            raise TypeError(
                f"{first} is a {lib.name} array but {name} is a {library(x).name} array. "
                "Convert one to the other's library."
            )
        here, there = lib.place(like), lib.place(x)
        if here is None:
            first, like = name, x
        elif there is not None and here != there:
            raise ValueError(
                f"{first} is on {here} but {name} is on {there}. Move one to the other's device."
            )
    return like


def as_real(name: str, x: object) -> Array:
    """``x`` as an array of real numbers, in NumPy unless it already has a library."""
    if type(x) is np.ndarray and x.dtype.kind in "biuf":
        return x
    if not is_foreign(x):
        return _as_numpy(name, x)
    if objection := library(x).why_refused(x):
        raise TypeError(f"{name} {objection}")
    if not ulp(x) and namespace(x).isdtype(x.dtype, "complex floating"):
        raise TypeError(f"{name} must be an array of real numbers, but has dtype {x.dtype}.")
    return library(x).for_later_derivatives(x)


def _as_numpy(name: str, given: Any) -> Host:
    if given is None:
        raise TypeError(f"{name} is None, but must be an array.")
    # NumPy would drop the mask of a masked array, and also those of a list of them.
    if isinstance(given[0] if type(given) is list and given else given, np.ma.MaskedArray):
        filler = "+inf, which forbids those pairs" if name == "cost" else "0, at weight zero"
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored. Use its method filled to make "
            f"the masked entries {filler}."
        )
    found = type(given).__name__
    try:
        x = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be an array, but this {found} cannot be converted to one: {error}"
        ) from None
    if x.dtype.kind in "biuf":
        return x
    if x.dtype.kind == "V" and np.can_cast(x.dtype, np.float32):  # Such as JAX's bfloat16.
        return x.astype(np.float32)
    if type(given).__module__.startswith("pandas"):  # Nullable or mixed columns come as objects.
        dtypes = list(given.dtypes) if x.ndim == 2 else [given.dtype]
        if all(dtype.kind in "biuf" for dtype in dtypes):
            common = np.result_type(*(getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes))
            if np.any(given.isna()):
                floating = np.result_type(common, np.float32)
                return np.asarray(given.to_numpy(floating, na_value=np.nan))
            return np.asarray(given.to_numpy(common))
    found += f" of {x.dtype}" if x.ndim else ""
    raise TypeError(f"{name} must be a dense array of real numbers, but is a {found}.")


def without_half_precision(x: Array) -> Array:
    """``x``, in float32 if it has fewer digits. NumPy could not take bfloat16 from it."""
    return namespace(x).astype(x, namespace(x).float32) if ulp(x) > FLOAT32_ULP else x


def peek(x: object) -> Host | None:
    """An argument's values in NumPy, for choosing shapes; None if it is being traced."""
    if not is_foreign(x):
        return _as_numpy("an argument", x)
    return library(x).peek(without_half_precision(x))


# Batch axes.


def broadcast_batches(**shapes: Shape) -> Shape:
    """The shape to which these batch axes broadcast. The keywords name them in the error.

    `numpy.broadcast_shapes` would force a compiler's symbolic sizes to fixed values.
    """
    if not any(shapes.values()):
        return ()
    batch: list[int] = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes.values()), fillvalue=1):
        first, *rest = [size for size in sizes if size != 1] or [1]
        if any(size != first for size in rest):
            found = ", ".join(f"{name} has {tuple(x)}" for name, x in shapes.items() if x)
            raise ValueError(f"The batch axes do not broadcast: {found}.")
        batch.insert(0, first)
    return tuple(batch)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether an array of ``shape`` can be broadcast to ``target``."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def with_batch(x: Array, batch: Shape, axes: int) -> Array:
    """``x``, broadcast so that it has the axes ``batch`` before its last ``axes`` axes."""
    if not batch:
        return x
    shape = (*batch, *x.shape[x.ndim - axes :])
    fits = x.ndim == len(shape) and tuple(x.shape) == shape
    return x if fits else namespace(x).broadcast_to(x, shape)


def as_rows(x: Array) -> Array:
    """Points with one in each row. A vector holds points on a line, and becomes (n, 1)."""
    return x[:, None] if x.ndim == 1 else x


def flatten_cells(name: str, x: Array, layout: Shape | None) -> Array:
    """An array that ends in the shape ``layout`` of a grid, with its cells along one axis."""
    if layout is None:
        return x
    if tuple(x.shape[-len(layout) :]) != layout:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must end in the grid's shape {layout}: "
            "the lengths of its vectors of coordinates. For an image of h x w cells, the grid is "
            "otxp.Grid(np.arange(h), np.arange(w))."
        )
    return library(x).xp.reshape(x, (*x.shape[: -len(layout)], math.prod(layout)))


def unflatten_cells(x: Array, layout: Shape | None) -> Array:
    """The inverse of `flatten_cells`."""
    return x if layout is None else library(x).xp.reshape(x, (*x.shape[:-1], *layout))
