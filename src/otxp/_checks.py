"""Checks that more than one public function makes. An error says what was found and what to do."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import Array, library

# The cost, a kernel or a plan, and the scratch beside them.
MATRICES_NEEDED = 2.5


def require(fine: Array, explain: Callable[..., str], *arrays: Array) -> Array:
    """Raise ``ValueError(explain(fine, *arrays))``, given in NumPy, unless all is ``fine``.

    While tracing nothing can be raised. So this returns, with shape (..., 1), which problems are
    fine, and the caller must turn the others into NaN.
    """
    lib = library(fine)

    def refuse(*values: Any) -> None:
        raise ValueError(explain(*values))

    if lib.known(fine):
        return fine[..., :1]
    lib.report(refuse, fine, *arrays, staged=False)
    return lib.xp.all(fine, axis=-1, keepdims=True)


def first_at(flags: Any) -> tuple[tuple[int, ...], str]:
    """The first index at which ``flags`` is true, and how it is written after a name."""
    index = tuple(map(int, np.unravel_index(np.argmax(flags), np.shape(flags))))
    return index, str(list(index)) if index else ""


def require_weights(name: str, weights: Array) -> Array:
    def explain(fine: Any, weights: Any) -> str:
        bad = ~(np.isfinite(weights) & (weights >= 0))
        if bad.any():
            index, place = first_at(bad)
            return (
                f"{name}{place} is {weights[index]}, but weights must be finite and not negative."
            )
        index, place = first_at(~fine[..., 0])
        return (
            f"{name}{place} sums to {weights[index].sum()}, but weights need a positive, finite "
            "mass. Leave them out for uniform weights."
        )

    return require(library(weights).compiled(are_weights, weights), explain, weights)


def are_weights(weights: Array) -> Array:
    lib = library(weights)
    mass = lib.total(weights)
    return (lib.largest(-weights) <= 0) & (mass > 0) & (mass < math.inf)


def positive(name: str, x: Array, *, finite: bool = True, advice: str = "") -> Array:
    """``x``, of shape (..., 1), once it is known to be positive; NaN where tracing hides that."""

    def explain(fine: Any, x: Any) -> str:
        index, place = first_at(~fine[..., 0])
        wanted = f"positive and finite in {x.dtype}" if finite else "positive"
        return f"{name}{place} is {x[index][0]}, but must be {wanted}.{advice}"

    xp = library(x).xp
    fine = x >= xp.finfo(x.dtype).smallest_normal
    return xp.where(require(fine & (x < math.inf) if finite else fine, explain, x), x, math.nan)


def count(name: str, value: Any, least: float = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be a plain integer.") from None
    if number < least:
        raise ValueError(f"{name} is {number}, but must be at least {least}.")
    return number


def tolerance(tol: Any, like: Array) -> float:
    if tol is None:
        return 1e-4 if like.dtype == library(like).xp.float32 else 1e-6
    if not isinstance(tol, int | float | np.floating | np.integer):
        raise TypeError(f"tol is {tol!r}, but must be a plain number.")
    if not 0 < tol < math.inf:
        raise ValueError(f"tol is {tol}, but must be positive. For a fixed count, pass iters=.")
    return float(tol)


def broadcast_batches(**shapes: Any) -> tuple[int, ...]:
    if not any(shapes.values()):
        return ()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = ", ".join(f"{name} has {tuple(shape)}" for name, shape in shapes.items() if shape)
        raise ValueError(f"The batch axes do not broadcast: {found}.") from None


def require_memory(
    what: str, shape: tuple[int, ...], like: Array, copies: float, advice: str
) -> None:
    """Refuse, before anything is allocated, what needs ``copies`` arrays of ``shape``."""
    lib = library(like)
    needed = copies * math.prod(shape) * lib.xp.finfo(like.dtype).bits / 8
    if needed > 2**20 and needed > (available := lib.memory(like)):
        raise MemoryError(
            f"{what} needs about {needed / 1e9:,.0f} GB, but the device has {available / 1e9:,.0f} "
            f"GB. {advice}"
        )


def require_matrices(shape: tuple[int, ...], like: Array) -> None:
    advice = "Use a smaller batch, or an otxp.PointCloud that is streamed."
    require_memory(f"A cost of shape {shape}", shape, like, MATRICES_NEEDED, advice)


def without_derivative(what: str, value: Array, inputs: Any, advice: str) -> Array:
    """``value``, which depends on ``inputs`` in a way that nobody may take for constant."""

    def refuse(*_: Any) -> Any:
        raise NotImplementedError(f"The derivative of {what} is not supported. {advice}")

    return library(value).with_derivative(refuse, value, inputs)
