"""Whether a family of Triton kernels works on a device that it may never have run on.

It may fail to compile there, for want of a C compiler or of shared memory, or give wrong results.
"""

import threading
from collections.abc import Callable
from typing import TypeAlias

from .._arrays import Array, library, ulp
from .._errors import warn

# From an array to a dispatched call, on made-up input of that array's device and dtype.
SelfTest: TypeAlias = Callable[[Array], Callable[[], Array]]

# The share of their digits in which the two results must agree.
DIGITS = 0.5

_verdicts: dict[tuple[SelfTest, object, object], bool] = {}
# A running self-test makes its call once on each path, and sets here what dispatch is told
# meanwhile. The lock keeps other threads waiting.
_assumed: dict[SelfTest, bool] = {}
_lock = threading.RLock()


def passes(test: SelfTest, like: Array) -> bool:
    """Run the test once for each device and dtype."""
    key = test, like.device, like.dtype
    if key not in _verdicts:
        with _lock:
            if test in _assumed:
                return _assumed[test]
            if key not in _verdicts:
                _run(test, like, key)
    return _verdicts[key]


def _run(test: SelfTest, like: Array, key: tuple[SelfTest, object, object]) -> None:
    try:
        _compare(test, like)
        _verdicts[key] = True
    except Exception as error:
        _verdicts[key] = False
        warn(
            f"Some of otxp's fused kernels failed their self-test on {like.device}, so slower code "
            f"takes their place in this process: {error!r}. OTXP_KERNELS=none skips the test.",
            UserWarning,
        )
    finally:
        del _assumed[test]


def _compare(test: SelfTest, like: Array) -> None:
    _assumed[test] = False
    call, xp = test(like), library(like).xp
    expected = call()
    _assumed[test] = True
    found = call()
    if not xp.sum(xp.abs(found - expected)) <= ulp(like) ** DIGITS * xp.sum(xp.abs(expected)):
        raise ArithmeticError("the results differ from the portable ones")
