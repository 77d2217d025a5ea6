"""The cost as the simplex reads it: in blocks of rows, in the one layout that it compiles for."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from ..vertex import Floats

RowReader: TypeAlias = Callable[[int, int], Floats]

# Pairs read at once: a metric's temporaries stay in cache, and the allocator reuses their pages.
_BLOCK_PAIRS = 2**17
# With fewer rows, a streamed cost spends its time on reading the other side's points.
_FEWEST_ROWS = 8


def rows_at_once(m: int) -> int:
    return max(_FEWEST_ROWS, _BLOCK_PAIRS // m)


def blocks(read_rows: RowReader, n: int, m: int) -> Iterator[tuple[slice, Floats]]:
    """Each block of the cost, after the rows that it holds."""
    step = rows_at_once(m)
    for lo in range(0, n, step):
        hi = min(lo + step, n)
        yield slice(lo, hi), plain(read_rows(lo, hi))


def plain(array: Floats) -> Floats:
    """Return a contiguous, aligned and read-only float64 array."""
    array = np.ascontiguousarray(array, np.float64)
    view = array.view() if array.flags.aligned else array.copy()
    view.setflags(write=False)
    return view
