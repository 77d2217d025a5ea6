"""Two exact devices on floats: products that keep float32's digits, and integer sort keys.

With TF32 allowed, a GPU rounds a product's inputs to 11 bits. That setting is the user's, and other
threads rely on it, so we leave it alone and split the inputs into parts that survive the rounding.

The keys serve operations that a library does exactly, or quickly, only on integers.
"""

import functools
import math
import operator
from typing import Any

import numpy as np

from .types import Array

# The bits of float32's significand, and those that TF32 and bfloat16 keep.
FULL, TF32, BFLOAT16 = 24, 11, 8
# Tensor cores round their sums towards zero, so the error grows with the number of terms.
LONGEST_SUM = 2048


def exact_product(x: Array, y: Array, bits: int) -> Array:
    """x @ y, where `@` keeps only ``bits`` of its inputs."""
    starts = range(0, max(x.shape[-1], 1), LONGEST_SUM)
    runs = (slice(lo, lo + LONGEST_SUM) for lo in starts)
    return functools.reduce(operator.add, (_by_parts(x[..., k], y[..., k, :], bits) for k in runs))


def _by_parts(x: Array, y: Array, bits: int) -> Array:
    count = math.ceil(FULL / (bits + 1))  # The sign of the next part is one more bit.
    left, right = _parts(x, bits, count), _parts(y, bits, count)
    # The smallest terms go first, and those below float32's rounding are left out.
    terms = (left[i] @ right[rank - i] for rank in range(count)[::-1] for i in range(rank + 1))
    return functools.reduce(operator.iadd, terms)


def _parts(x: Array, bits: int, count: int) -> list[Array]:
    """Veltkamp's splitting, on a scale at which it cannot overflow."""
    shift, parts = 2.0 ** (FULL - bits + 1), []
    for _ in range(count - 1):
        small = x * (1 / shift)
        large = small * (shift / 2 + 1)
        parts.append((large - (large - small)) * shift)
        x = x - parts[-1]
    return [*parts, x]


def as_keys(x: Any) -> Any:
    """Integers in the order of the floats, for NumPy, CuPy or JAX. A NaN is first or last."""
    return _flipped(x.view(f"int{8 * x.itemsize}"))


def from_keys(keys: Any) -> Any:
    return _flipped(keys).view(f"float{8 * keys.itemsize}")


def _flipped(bits: Any) -> Any:
    """The bits of a negative float grow with its magnitude, so all but the sign are flipped."""
    kind = np.iinfo(bits.dtype)
    return bits ^ ((bits >> (kind.bits - 1)) & kind.max)
