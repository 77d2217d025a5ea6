"""How a failure reaches the caller: as an exception, as a warning or as NaN.

A check cannot raise while JAX traces, or with ``check=False``, because the values are not known.
So each check returns which problems of the batch passed it, and `nan_unless` makes the results of
the others NaN.
"""

import inspect
import math
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, TypeAlias

import numpy as np

from ._backend import Array, Host, Shape, library
from ._backend.memory import unused_memory
from ._backend.tree import T, tree_map

# Which problems of a batch (..., 1) have passed a check. It is True where all are known to.
Valid: TypeAlias = Array | bool

# A dense solve holds the cost, a kernel or a plan, and temporary arrays of half that size.
MATRICES_NEEDED = 2.5
# Up to this many bytes, the free memory is not looked up: that would take a good part of the solve.
SURELY_FREE = 2**25

NO_PLAN = (
    "No plan has the marginals a and b: the forbidden pairs (infinite costs) cut some mass off "
    "from every target that could still receive it. Allow more pairs, or change the weights."
)
NO_PARTIAL_PLAN = (
    "No plan moves that much mass: the forbidden pairs (infinite costs) block part of it. Allow "
    "more pairs, or lower mass."
)


class InfeasibleError(ValueError):
    """Raised if the required mass cannot be moved without a forbidden pair (an infinite cost)."""


class ConvergenceWarning(UserWarning):
    """Warns that a solver stopped before it reached its tolerance, or that a result is inexact."""


def warn_unconverged(message: str) -> None:
    warn(message, ConvergenceWarning)


def warn(message: str, category: type[Warning]) -> None:
    """Warn, naming the first caller outside this package."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), start=2)
    level = max(k for k, (frame, _) in frames if _is_ours(frame))
    warnings.warn(message, category, stacklevel=level)


def _is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").partition(".")[0] == __package__)


def require(fine: Array, explain: Callable[..., str], *arrays: Array) -> Valid:
    """Raise ``ValueError(explain(fine, *arrays))`` unless every entry of ``fine`` is true.

    ``explain`` gets NumPy arrays. While tracing nothing can be raised, so the caller must pass the
    result on to `nan_unless`.
    """
    lib = library(fine)

    def refuse(*values: Host) -> None:
        raise ValueError(explain(*values))

    if lib.known(fine):
        return True
    lib.report(refuse, fine, *arrays, staged=False)
    return lib.xp.all(fine, axis=-1, keepdims=True)


def require_entries(name: str, x: Array, fine: Array, rule: str) -> Valid:
    """`require`, with the message "x[2] is -1, but <rule>". The rule may mention ``{dtype}``.

    ``fine`` has a flag for each entry of ``x``, or for each of its rows.
    """

    def explain(fine: Host, x: Host) -> str:
        index, place = first_at(~fine)
        found = np.array2string(x[index], threshold=6) if x.ndim > fine.ndim else x[index]
        return f"{name}{place} is {found}, but {rule.format(dtype=x.dtype)}"

    return require(fine, explain, x)


def for_matrices(valid: Valid) -> Valid:
    """``valid`` with one more axis, so that it broadcasts with a matrix for each problem."""
    return valid if isinstance(valid, bool) else valid[..., None]


def all_in_stack(valid: Valid) -> Valid:
    """Whether all k parts of each problem are valid: from shape (..., k, 1) to (..., 1)."""
    return valid if isinstance(valid, bool) else library(valid).xp.all(valid, axis=-2)


def nan_unless(x: Array, valid: Valid) -> Array:
    """``x``, with NaN for its value and its derivative in the problems that are not valid."""
    if isinstance(valid, bool):
        return x
    xp = library(x).xp
    return x * xp.where(valid, 1.0, xp.full_like(valid, math.nan, dtype=x.dtype))


def warn_or_nan(results: T, suspect: Array, warn: Callable[..., None], *arrays: Array) -> T:
    """Call ``warn(*arrays)`` in NumPy, which warns about the ``suspect`` (..., 1) problems.

    A JAX program that is exported or cached cannot call the host. There the ``results`` of those
    problems become NaN instead. The caller must use what is returned, or JAX drops the warning.
    """
    lib = library(suspect)
    if (warned := lib.try_to_warn(warn, *arrays)) is True:
        return results
    valid = ~suspect | warned

    def filled(x: Array) -> Array:
        if not lib.xp.isdtype(x.dtype, "real floating"):
            return x
        return nan_unless(x, valid[(..., *[None] * (x.ndim - valid.ndim))])

    return tree_map(filled, results)


def advise(results: T, warn: Callable[..., None], *arrays: Array) -> T:
    """`warn_or_nan` for results that are right, although their problem may be badly posed.

    A program that cannot call the host drops this warning, and keeps the results.
    """
    never = arrays[0] > math.inf  # False for every problem, so that none is filled with NaN.
    return warn_or_nan(results, never, warn, *arrays)


def share_of(flags: Host) -> str:
    """The words for how many problems of a batch a message is about. A single one needs none."""
    return f" in {flags.sum()} of {flags.size} problems" if flags.size > 1 else ""


def first_at(flags: Host) -> tuple[tuple[int, ...], str]:
    """The first index at which ``flags`` is true, and how it is written after a name."""
    index = tuple(map(int, np.unravel_index(np.argmax(flags), np.shape(flags))))
    return index, str(list(index)) if index else ""


def require_memory(
    what: str, shape: Shape, like: Array, copies: float, advice: str, *, held: int = 0
) -> None:
    """Raise MemoryError if ``copies`` arrays of ``shape`` would not fit on the device of ``like``.

    Call this before allocating them. ``held`` of them exist already.
    """
    lib = library(like)
    size = math.prod(shape) * (4 if like.dtype == lib.xp.float32 else 8)
    # Under a compiler the size may be symbolic. A megabyte fits on any device.
    if not isinstance(size, int) or (needed := copies * size) <= 2**20:
        return
    if needed > (memory := lib.memory(like)):
        lack = f"the device has {memory / 1e9:,.1f} GB"
    elif (
        needed > SURELY_FREE
        and lib.is_in_host_memory(like)
        and needed > (memory := unused_memory() + held * size)
    ):
        lack = f"only {memory / 1e9:,.1f} GB are free"
    else:
        return
    raise MemoryError(f"{what} needs about {needed / 1e9:,.1f} GB, but {lack}. {advice}")


def require_matrices(shape: Shape, like: Array, *, held: int = 0) -> None:
    """`require_memory` for a solve with a dense cost of this shape."""
    advice = "Use a smaller batch, or a streamed cost: otxp.PointCloud(x, y, stream=True)."
    require_memory(f"A cost of shape {shape}", shape, like, MATRICES_NEEDED, advice, held=held)


def without_derivative(what: str, value: Array, inputs: object, advice: str) -> Array:
    """``value``, whose derivative with respect to ``inputs`` raises rather than give zeros."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"The derivative of {what} is not supported. {advice}")

    return library(value).with_derivative(refuse, value, inputs)
