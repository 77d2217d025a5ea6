"""How a solution makes sure that its cost matrix has not changed since the solve.

A solution computes its members from the cost when they are read, so a caller who overwrote the
matrix would get wrong results. A small matrix is therefore copied. A copy of a large one would add
to the peak of memory, so the solution shares it with the caller, and keeps a checksum of each row.
"""

import math

from .._backend import Array, Shape, arange, library, namespace
from .._compiled import replaceable, run_detached

# Up to this many entries, 2 MB in float64, a copy is as quick as the checksums.
COPIED_UP_TO = 2**18
# The number of bits in half of an int64, and the mask of the lower half.
HALF, LOW_HALF = 32, 2**32 - 1
# The hash that gives the columns their factors multiplies by this odd number, 2**31 over the golden
# ratio. After this many rounds, each bit of a factor depends on every bit of its column's number.
MULTIPLIER, ROUNDS = 1_327_217_885, 3


def is_copied(shape: Shape) -> bool:
    """Whether a solution copies a matrix of this shape, batch axes included.

    While a compiler traces, a size may be a symbol. Such a matrix counts as large.
    """
    entries = math.prod(shape)
    return isinstance(entries, int) and entries <= COPIED_UP_TO


def kept(matrix: Array, shape: Shape) -> Array:
    """A copy of the caller's matrix if it is small once broadcast to ``shape``, or else itself."""
    return library(matrix).snapshot(matrix) if is_copied(shape) else matrix


def checksums(matrix: Array) -> Array:
    """An integer (..., n, 1) for each row, which misses an edit with a probability of 2**-30.

    It is a randomly weighted sum of the entries' bits. Unlike a sum of floats, that notices a
    change in a last digit beside a huge cost, treats NaN and inf like any number, and is the same
    in any order of summation.
    """
    return run_detached(_checksums, matrix)


def _checksums(matrix: Array) -> Array:
    """The factors are hashed on the device, since copying random ones there would wait for it."""
    xp = namespace(matrix)
    factors = arange(matrix.shape[-1], matrix, xp.int64) + 1
    for _ in range(ROUNDS):  # A round permutes the numbers from 1 to 2**31 - 1.
        factors = (factors * MULTIPLIER) & (2**31 - 1)
        factors ^= factors >> 15
    return weighted_bits(matrix, xp.astype(factors, xp.int32))


@replaceable("dense.weighted_bits", lambda matrix, factors: math.prod(matrix.shape))
def weighted_bits(matrix: Array, factors: Array) -> Array:
    """For each row, the sum of ``factors`` times the entries' bits, modulo 2**64."""
    lib = library(matrix)
    xp = lib.xp

    def tile(block: Array, factors: Array) -> tuple[Array, None]:
        bits = lib.bits(block)
        # The products overflow and lose their highest bits. So the high half of each entry, with
        # its sign and exponent, is mixed into the low half.
        if block.dtype == xp.float64:
            high = bits >> HALF
            high &= LOW_HALF
            high ^= bits
            bits = high
        return lib.dot(bits, factors), None

    return lib.map_rows(tile, matrix, xp.astype(factors, xp.int64), matrix.shape[-1])[0]
