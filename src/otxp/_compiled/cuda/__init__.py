"""Triton versions of single passes for torch's CUDA tensors, and the self-test that guards them.

A file whose name ends in `_programs` holds what runs on the device, and its namesake launches that.
Dispatch imports them, and so Triton, on first need.
"""

from collections.abc import Callable
from typing import TypeAlias

from ..._backend import Array, library, ulp
from ..._errors import warn

VERSIONS = frozenset(
    {"dense.plan", "streamed.minima", "streamed.times", "streamed.matrix_from_factors"}
)

# From an array, to a file's results on made-up input of that device and dtype, and the right ones.
SelfTest: TypeAlias = Callable[[Array], tuple[Array, Array]]

# The share of their digits in which the two must agree. A wrong program gets none right.
DIGITS = 0.5

_passed: dict[tuple[SelfTest, object, object], bool] = {}


def passes_self_test(test: SelfTest, like: Array) -> bool:
    """Whether a file's programs work on this device and dtype. The test runs once for each.

    They may fail to compile there, for want of a C compiler or of shared memory, or be wrong.
    """
    key = test, like.device, like.dtype
    if key not in _passed:
        try:
            _require_agreement(*test(like))
            _passed[key] = True
        except Exception as error:
            _passed[key] = False
            warn(
                f"Some of otxp's fused kernels failed their self-test on {like.device}, so slower "
                f"code takes their place in this process: {error!r}. OTXP_KERNELS=none skips the "
                "test.",
                UserWarning,
            )
    return _passed[key]


def _require_agreement(found: Array, expected: Array) -> None:
    xp = library(found).xp
    if not xp.sum(xp.abs(found - expected)) <= ulp(found) ** DIGITS * xp.sum(xp.abs(expected)):
        raise ArithmeticError("the results differ from torch's own")
