"""Matrix products with all of float32's digits, from a library that was told to drop some.

With TF32 allowed, a GPU rounds a product's inputs to 11 bits. That setting is the user's, and other
threads rely on it. So the inputs are split into parts that such a rounding leaves as they are.
"""

import functools
import math
import operator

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
