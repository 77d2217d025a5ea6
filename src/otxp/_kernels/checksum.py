"""The checksums of a matrix's rows, at the speed at which memory is read."""

import numpy as np

from .._arrays import Array, Host
from .._core import checksum
from .._core.checksum import HALF, LOW_HALF
from .dispatch import replaces
from .numba_ import helper, jit
from .threads import split_over_threads


def _has_one_batch_axis(matrix: Array, _: Array) -> bool:
    """Whether it can be given one without a copy."""
    return matrix.ndim <= 3 or np.asarray(matrix).flags.c_contiguous


@replaces(checksum.weighted_bits, where=_has_one_batch_axis)
def weighted_bits(matrix: Array, factors: Array) -> Array:
    floats = np.asarray(matrix)
    bits: Host = floats.view(f"i{floats.itemsize}").reshape(-1, *floats.shape[-2:])
    bits.setflags(write=False)
    out: Host = np.zeros(bits.shape[:2], np.int64)
    if bits.strides[1] < bits.strides[2]:
        split_over_threads(_by_columns, floats.shape[-2], bits.size, bits.mT, factors, out)
    else:
        split_over_threads(_by_rows, out.size, bits.size, bits, factors, out.reshape(-1))
    return out.reshape(*floats.shape[:-1], 1)


@helper
def _folded(bits: int, size: int) -> int:
    return bits ^ ((bits >> HALF) & LOW_HALF) if size == 8 else bits


@jit()
def _by_rows(lo: int, hi: int, bits: Host, factors: Host, out: Host) -> None:
    n, m = bits.shape[1:]
    for k in range(lo, hi):
        row, total = bits[k // n, k % n], 0
        for j in range(m):
            total += _folded(row[j], bits.itemsize) * factors[j]
        out[k] = total


@jit()
def _by_columns(lo: int, hi: int, columns: Host, factors: Host, out: Host) -> None:
    for k in range(len(columns)):
        sums = out[k, lo:hi]
        for j in range(len(factors)):
            column, factor = columns[k, j, lo:hi], factors[j]
            for i in range(hi - lo):
                sums[i] += _folded(column[i], columns.itemsize) * factor
