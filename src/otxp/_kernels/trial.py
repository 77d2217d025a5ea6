"""Whether a family of kernels works, and pays, on a device that it may never have met.

It may fail to compile there, for want of a C compiler or of shared memory. Or it may be slower than
the library's own operations, as float64 can be on a card that has few units for it.
"""

import math
import threading
from collections.abc import Callable
from time import perf_counter
from typing import TypeAlias

from .._arrays import Array, library, ulp
from .._errors import warn

# From an array to a call through the gate, on made-up input of that array's device and dtype.
Trial: TypeAlias = Callable[[Array], Callable[[], Array]]

# The share of their digits in which the two results must agree.
DIGITS = 0.5
# Calls on each side. The first may compile.
CALLS = 3

_verdicts: dict[tuple[Trial, object, object], bool] = {}
# What the gate is told about a trial while that runs. The lock keeps other threads waiting.
_assumed: dict[Trial, bool] = {}
_lock = threading.RLock()


def has_passed(trial: Trial, like: Array) -> bool:
    """Hold the trial once for each device and dtype."""
    key = trial, like.device, like.dtype
    if key not in _verdicts:
        with _lock:
            if trial in _assumed:
                return _assumed[trial]
            if key not in _verdicts:
                _hold(trial, like, key)
    return _verdicts[key]


def _hold(trial: Trial, like: Array, key: tuple[Trial, object, object]) -> None:
    try:
        _verdicts[key] = _is_faster(trial, like)
    except Exception as error:
        _verdicts[key] = False
        warn(
            f"Some of otxp's fused kernels failed their trial on {like.device}, so slower code "
            f"takes their place in this process: {error!r}. OTXP_KERNELS=none skips the trial.",
            UserWarning,
        )
    finally:
        del _assumed[trial]


def _is_faster(trial: Trial, like: Array) -> bool:
    _assumed[trial] = False
    call, xp = trial(like), library(like).xp
    expected, slow = _timed(call)
    _assumed[trial] = True
    found, fast = _timed(call)
    if not xp.sum(xp.abs(found - expected)) <= ulp(like) ** DIGITS * xp.sum(xp.abs(expected)):
        raise ArithmeticError("the results differ from the portable ones")
    return fast < slow


def _timed(call: Callable[[], Array]) -> tuple[Array, float]:
    best = math.inf
    for _ in range(CALLS):
        start = perf_counter()
        result = call()
        library(result).known(result == result)  # This waits for the device.
        best = min(best, perf_counter() - start)
    return result, best
