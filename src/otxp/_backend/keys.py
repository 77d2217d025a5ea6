"""Integers that have the order of floats, for operations that are exact or fast only on those."""

from typing import Any

import numpy as np


def _flipped(bits: Any) -> Any:
    """The bits of a negative float grow with its magnitude, so all but the sign are flipped."""
    kind = np.iinfo(bits.dtype)
    return bits ^ ((bits >> (kind.bits - 1)) & kind.max)


def as_keys(x: Any) -> Any:
    """For an array of NumPy, CuPy or JAX. A NaN comes first or last, as its sign says."""
    return _flipped(x.view(f"int{8 * x.itemsize}"))


def from_keys(keys: Any) -> Any:
    return _flipped(keys).view(f"float{8 * keys.itemsize}")
