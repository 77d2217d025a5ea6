"""Triton versions of single passes for torch's CUDA tensors, and the guards around them.

A file whose name ends in `_programs` holds what runs on the device, and its namesake launches that.
Dispatch imports them, and so Triton, on first need. It stops using a file whose programs fail their
self-test or a later launch.
"""

from collections.abc import Callable
from typing import TypeAlias

from ..._backend import Array, library, ulp
from ..._errors import warn

# The portable code of these takes many launches at any size, so no call is too small for them.
AT_ANY_SIZE = frozenset({"dense.plan", "dense.iterate"})
VERSIONS = AT_ANY_SIZE | {"streamed.minima", "streamed.times", "streamed.matrix_from_factors"}

# The figures for `dense.iterate` are estimated from the bandwidth of one of a GPU's processors, and
# not timed. A block of threads reads BLOCK_ENTRIES in the time of a portable iteration's four
# launches, so it gains nothing on a larger problem. Its registers hold rows of up to WIDEST_ROW.
BLOCK_ENTRIES, WIDEST_ROW = 2**18, 1024
# It reads STEP_ENTRIES in the time of an accelerated step's launches. BLOCKS run side by side.
STEP_ENTRIES, BLOCKS = 2**24, 128
# More iterations in a launch save hardly any steps, and use up max_iter.
MOST_PER_LAUNCH = 128

# From an array, to a file's results on made-up input of that device and dtype, and the right ones.
SelfTest: TypeAlias = Callable[[Array], tuple[Array, Array]]

# The share of their digits in which the two must agree. A wrong program gets none right.
DIGITS = 0.5

# For each file's self-test, device and dtype that have been tried: whether the file is in use.
_works: dict[tuple[SelfTest, object, object], bool] = {}


class LaunchError(RuntimeError):
    """A program could not be compiled or launched, as for want of a C compiler or shared memory."""


def iterations_per_launch(problems: int, n: int, m: int) -> int:
    """The plain iterations for a launch of `dense.iterate`, or 0 if the problems are too large."""
    entries = n * power_of_two(m)
    if entries > BLOCK_ENTRIES or m > WIDEST_ROW or not problems:
        return 0
    return max(min(STEP_ENTRIES // (entries * blocks_of(problems, BLOCKS)), MOST_PER_LAUNCH), 1)


def blocks_of(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least that is not below ``size``."""
    return 1 << (size - 1).bit_length()


def works(test: SelfTest, like: Array) -> bool:
    """Whether a file's programs work on this device and dtype. The test runs once for each."""
    key = test, like.device, like.dtype
    if key not in _works:
        try:
            _require_agreement(*test(like))
            _works[key] = True
        except Exception as error:
            give_up(test, like, error)
    return _works[key]


def give_up(test: SelfTest, like: Array, error: Exception) -> None:
    """Leave a file's work on this device and dtype to the portable code.

    Only a process's first failure warns, since one cause usually makes every file fail.
    """
    is_first = all(_works.values())
    _works[test, like.device, like.dtype] = False
    if is_first:
        warn(
            f"One of otxp's fused kernels failed on {like.device}: {error!r}. For the rest of "
            "this process, slower code takes the place of any kernel that fails. Set "
            "OTXP_KERNELS=none to use the slower code from the start.",
            UserWarning,
        )


def _require_agreement(found: Array, expected: Array) -> None:
    xp = library(found).xp
    if not xp.sum(xp.abs(found - expected)) <= ulp(found) ** DIGITS * xp.sum(xp.abs(expected)):
        raise ArithmeticError("in its self-test, the results differ from torch's own")
