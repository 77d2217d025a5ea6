"""Checks of a call's options: plain numbers, choices among strings, and when to stop."""

import math
import operator
from collections.abc import Collection

import numpy as np

from .._backend import Array, Host, library, namespace
from .._errors import first_at, nan_unless, require
from .._sinkhorn.problem import Focus, Options
from .._sinkhorn.progress import require_tqdm

MAX_ITER = 10_000
# A Python number between this and its inverse is positive and finite in every dtype. So it can be
# accepted without a look at its array, which would wait for the device.
SURELY_POSITIVE = 1e-30


def plain_number(name: str, value: object) -> float:
    if not isinstance(value, int | float | np.floating | np.integer):
        raise TypeError(f"{name} is {value!r}, but must be a plain number.")
    try:
        return float(value)
    except OverflowError:  # An integer beyond all floats.
        return math.inf if value > 0 else -math.inf


def count(name: str, value: object, least: float = 1) -> int:
    """``value`` as an integer of at least ``least``."""
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be a plain integer.") from None
    if number < least:
        raise ValueError(f"{name} is {number}, but must be at least {least}.")
    return number


def positive(name: str, x: Array, given: object, *, finite: bool = True, advice: str = "") -> Array:
    """Check that ``x`` (..., 1), which was converted from ``given``, is positive, and return it."""

    def explain(fine: Host, x: Host) -> str:
        index, place = first_at(~fine[..., 0])
        wanted = f"positive and finite in {x.dtype}" if finite else "positive"
        return f"{name}{place} is {x[index][0]}, but must be {wanted}.{advice}"

    if isinstance(given, float | int) and SURELY_POSITIVE < given < 1 / SURELY_POSITIVE:
        return x
    fine = x >= namespace(x).finfo(x.dtype).smallest_normal
    return nan_unless(x, require(fine & (x < math.inf) if finite else fine, explain, x))


def require_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not (isinstance(value, str | None) and value in choices):
        *others, last = map(repr, choices)
        raise ValueError(f"{name} is {value!r}, but must be {', '.join(others)} or {last}.")


def stopping(
    like: Array, tol: object, max_iter: object, warn: bool, progress: bool, focus: Focus
) -> Options:
    """The options of a solve in the dtype of ``like``."""
    checks = library(like).checks
    if progress and not checks:
        raise ValueError(
            "progress=True cannot be combined with check=False, because the bar has to read the "
            "error. Leave one out."
        )
    if progress:
        require_tqdm()
    limit = min(count("max_iter", max_iter), 2**31 - 1)  # The solver counts in an int32.
    return Options(_tolerance(tol, like), limit, bool(warn) and checks, bool(progress), focus)


def _tolerance(tol: object, like: Array) -> float:
    if tol is None:
        return 1e-4 if like.dtype == library(like).xp.float32 else 1e-6
    if not 0 < (number := plain_number("tol", tol)) < math.inf:
        raise ValueError(
            f"tol is {tol}, but must be positive. For a fixed number of iterations, pass iters=."
        )
    return number


def check_iters(iters: object) -> int | None:
    return None if iters is None else count("iters", iters)
