"""Random numbers, from a seed, a generator or a key."""

import itertools
import math
import operator

import numpy as np

from .._backend import Array, Host, Shape, library, namespace
from .._errors import first_at, nan_unless, require

# Checks of plain numbers and of shapes. An error says what was found and what to do.

# A Python number between this and its inverse is positive and finite in every dtype.
ORDINARY = 1e-30


def positive(name: str, x: Array, given: object, *, finite: bool = True, advice: str = "") -> Array:
    """``x`` (..., 1), which was made of ``given``, once it is known to be positive."""

    def explain(fine: Host, x: Host) -> str:
        index, place = first_at(~fine[..., 0])
        wanted = f"positive and finite in {x.dtype}" if finite else "positive"
        return f"{name}{place} is {x[index][0]}, but must be {wanted}.{advice}"

    if isinstance(given, float | int) and ORDINARY < given < 1 / ORDINARY:
        return x
    fine = x >= namespace(x).finfo(x.dtype).smallest_normal
    return nan_unless(x, require(fine & (x < math.inf) if finite else fine, explain, x))


def count(name: str, value: object, least: float = 1) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be a plain integer.") from None
    if number < least:
        raise ValueError(f"{name} is {number}, but must be at least {least}.")
    return number


def tolerance(tol: object, like: Array) -> float:
    if tol is None:
        return 1e-4 if like.dtype == library(like).xp.float32 else 1e-6
    if not 0 < (number := plain_number("tol", tol)) < math.inf:
        raise ValueError(f"tol is {tol}, but must be positive. For a fixed count, pass iters=.")
    return number


def plain_number(name: str, value: object) -> float:
    if not isinstance(value, int | float | np.floating | np.integer):
        raise TypeError(f"{name} is {value!r}, but must be a plain number.")
    return float(value)


def broadcast_batches(**shapes: Shape) -> Shape:
    """In plain Python, which leaves a compiler's symbolic sizes symbolic."""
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


def spread(x: Array, batch: Shape, axes: int) -> Array:
    """``x`` with these batch axes before its last ``axes``."""
    if not batch:
        return x
    shape = (*batch, *x.shape[x.ndim - axes :])
    fits = x.ndim == len(shape) and tuple(x.shape) == shape
    return x if fits else namespace(x).broadcast_to(x, shape)


def flatten_cells(name: str, x: Array, layout: Shape | None) -> Array:
    """An array that ends in the shape of a grid, with its cells in C order."""
    if layout is None:
        return x
    if tuple(x.shape[-len(layout) :]) != layout:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must end in the grid's shape {layout}: "
            "the lengths of its vectors of coordinates."
        )
    return library(x).xp.reshape(x, (*x.shape[: -len(layout)], math.prod(layout)))


def unflatten_cells(x: Array, layout: Shape | None) -> Array:
    return x if layout is None else library(x).xp.reshape(x, (*x.shape[:-1], *layout))


def check_uniforms(size: object, rng: object, a: Array) -> Array:
    """Two uniform numbers for each draw, (..., 2, size), in the widest float beside ``a``."""
    lib, shape = library(a), (*a.shape[:-1], 2, count("size", size, 0))
    numbers = lib.uniforms(rng, shape, a)
    if numbers is None:
        numbers = lib.from_numpy(_on_host(rng, shape, lib.is_traced(a)), a, lib.floats(a)[1])
    return numbers


def _on_host(rng: object, shape: Shape, traced: bool) -> Host:
    if not (rng is None or isinstance(rng, int | np.integer | np.random.Generator)):
        raise TypeError(
            f"rng is a {type(rng).__name__}, but must be an int, a NumPy generator, or a generator "
            "or key of the solution's own library."
        )
    if traced and not isinstance(rng, int | np.integer):
        raise TypeError(
            "While JAX traces, fresh draws need a JAX key for rng: every run would repeat these."
        )
    return np.random.default_rng(rng).random(shape)
