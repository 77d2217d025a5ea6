"""Programs that work on one problem, each on its own rows, and pool what they find.

All members get bit for bit the same totals. So they take the same branches, and each meeting is
attended by all. That needs them to run at once, which a cooperative launch ensures.
"""

import triton
import triton.language as tl

from .triton_ import INF, Block, Pointer, Scalar

# The most members, and the columns that one of them pools at a time.
LARGEST, SLICE = tl.constexpr(128), tl.constexpr(32)


@triton.jit
def _meet(arrivals: Pointer, size: Scalar) -> None:
    """Wait for all members, after which each sees what the others stored before."""
    tl.debug_barrier()
    count = tl.atomic_add(arrivals, 1, sem="acq_rel") + 1
    complete = tl.cdiv(count, size) * size
    while count < complete:
        count = tl.atomic_add(arrivals, 0, sem="acquire")
    tl.debug_barrier()


@triton.jit
def pooled(
    own: Block, board: Pointer, arrivals: Pointer, size: Scalar, length: Scalar,
    LEAST: tl.constexpr = False,
) -> Block:  # fmt: skip
    """The sum, or the minimum, of all members' vectors, in their first ``length`` entries.

    ``board`` has a row for each member and one for the result, or is None for a program alone.
    """
    if board is not None:
        WIDTH: tl.constexpr = own.shape[0]
        member, j, others = tl.program_id(0) % size, tl.arange(0, WIDTH), tl.arange(0, LARGEST)
        blank: tl.constexpr = INF if LEAST else 0.0
        tl.store(board + member * length + j, own, j < length)
        _meet(arrivals, size)
        lo = member * SLICE
        while lo < length:
            some = lo + tl.arange(0, SLICE)
            places = board + others[:, None] * length + some[None, :]
            there = (others < size)[:, None] & (some < length)[None, :]
            terms = tl.load(places, there, blank, cache_modifier=".cg")
            result = tl.min(terms, 0) if LEAST else tl.sum(terms, 0)
            tl.store(board + size * length + some, result, some < length)
            lo += size * SLICE
        _meet(arrivals, size)
        own = tl.load(board + size * length + j, j < length, blank, cache_modifier=".cg")
    return own


@triton.jit
def pooled_number(
    own: Scalar, board: Pointer, arrivals: Pointer, size: Scalar, LEAST: tl.constexpr = False
) -> Scalar:
    if board is not None:
        others = tl.arange(0, LARGEST)
        tl.store(board + tl.program_id(0) % size, own)
        _meet(arrivals, size)
        terms = tl.load(board + others, others < size, INF if LEAST else 0.0, cache_modifier=".cg")
        own = tl.min(terms) if LEAST else tl.sum(terms)
        _meet(arrivals, size)
    return own
