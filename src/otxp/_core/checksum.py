"""A solution computes its members from the cost when they are read, so the cost must not change.

A small matrix is copied. A copy of a large one would add to the peak of memory, so it stays the
caller's, and the solution keeps a checksum of each row.
"""

import math

import numpy as np

from .._backend import Array, Host, Shape, library
from .._compiled import replaceable, run_detached

# Up to this many entries, 2 MB in float64, a copy is as quick as the checksums.
COPIED_UP_TO = 2**18
HALF, LOW_HALF = 32, 2**32 - 1


def is_copied(shape: Shape) -> bool:
    """For a matrix with the batch axes of its call. A compiler's sizes may be symbols."""
    entries = math.prod(shape)
    return isinstance(entries, int) and entries <= COPIED_UP_TO


def kept(matrix: Array, shape: Shape) -> Array:
    """What a solution keeps of the caller's matrix, which will be broadcast to ``shape``."""
    return library(matrix).snapshot(matrix) if is_copied(shape) else matrix


def checksums(matrix: Array) -> Array:
    """An integer (..., n, 1) for each row. An edit or a swap goes unseen with odds of 2**-30.

    It is a weighted sum of the entries' bits. Unlike a sum of floats, that sees a last digit beside
    a huge cost, takes NaN and inf like any number, and is the same in any order of summation.
    """
    return run_detached(_checksums, matrix)


def _checksums(matrix: Array) -> Array:
    factors: Host = np.random.default_rng(0).integers(1, 2**31, matrix.shape[-1], np.int32)
    return weighted_bits(matrix, library(matrix).from_numpy(factors, matrix))


@replaceable("dense.weighted_bits", lambda matrix, factors: math.prod(matrix.shape))
def weighted_bits(matrix: Array, factors: Array) -> Array:
    lib = library(matrix)
    xp = lib.xp

    def tile(block: Array, factors: Array) -> tuple[Array, None]:
        bits = lib.bits(block)
        if block.dtype == xp.float64:  # The products overflow, which would lose the highest bits.
            high = bits >> HALF
            high &= LOW_HALF
            high ^= bits
            bits = high
        return lib.dot(bits, factors), None

    return lib.map_rows(tile, matrix, xp.astype(factors, xp.int64), matrix.shape[-1])[0]
