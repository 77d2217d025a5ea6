"""The projection on a permutahedron by pooling adjacent violators, in one pass after the sort."""

import numpy as np

from .._backend import Array, Host
from .numba_ import plain, scalar_jit
from .threads import split_over_threads

# A value takes about as long as reading this many entries of a matrix, mostly because the processor
# cannot predict the branches.
PASSES = 16


def pool(x: Array, spacing: Array, *, ranks: bool) -> tuple[Host, Host, Host | None, Host]:
    """The fields of `Pooled`, as the portable `pool` defines them."""
    rows, spacings, n = plain(x, 1), plain(spacing, 1), x.shape[-1]
    values, sizes = np.empty(x.shape, rows.dtype), np.empty(x.shape, rows.dtype)
    input_blocks = np.empty(x.shape, np.int64)
    output_blocks = input_blocks if ranks else np.empty(x.shape, np.int64)
    results = [part.reshape(rows.shape) for part in (values, input_blocks, output_blocks, sizes)]

    def pool_part(lo: int, hi: int, order: Host) -> bool:
        scratch = np.empty(n), np.empty(n), np.empty(n + 1, np.int64)
        return _pool_rows(lo, hi, rows, order, spacings, ranks, *scratch, *results)

    ties = any(split_over_threads(pool_part, len(rows), PASSES * rows.size, rows.argsort()))
    # A stable sort takes several times as long, and only the derivative of sorted ties needs it.
    if ties and not ranks:
        split_over_threads(pool_part, len(rows), PASSES * rows.size, rows.argsort(kind="stable"))
    return values, input_blocks, None if ranks else output_blocks, sizes


@scalar_jit
def _pool_rows(
    lo: int, hi: int, x: Host, order: Host, spacings: Host, ranks: bool, halves: Host, means: Host,
    starts: Host, values: Host, input_blocks: Host, output_blocks: Host, sizes: Host,
) -> bool:  # fmt: skip
    """Write the results of the rows from lo to hi, and return whether any values tie.

    The sorted values are halved, so that no difference overflows. ``starts`` and ``means`` are a
    stack of blocks. A mean is counted from its block's first value, so an offset costs no digits.
    """
    n, ties = len(halves), False
    for row in range(lo, hi):
        spacing, count, blocks = np.float64(spacings[row, 0]), 0, 0
        for j in range(n):
            halves[j] = x[row, order[row, j]] * 0.5
            count += halves[j] != np.inf

        if count < n:  # Each padded entry is a block of its own, after all the others.
            j = count
            for i in range(n):
                if x[row, i] == np.inf:
                    at = i if ranks else j
                    values[row, at], sizes[row, at] = 0, 1
                    input_blocks[row, i] = output_blocks[row, at] = j
                    j += 1

        for j in range(count):  # Push each value, and merge it with the blocks that it violates.
            start, mean = j, 0.0
            ties |= j > 0 and halves[j] == halves[j - 1]
            while blocks:
                before = starts[blocks - 1]
                distance = (halves[start] - halves[before]) + (mean - means[blocks - 1])
                even = 0.25 * (j + 1 - before) * spacing  # The distance, were all evenly spaced.
                if not (distance <= even if ranks else distance >= even):
                    break
                blocks -= 1
                mean = means[blocks] + distance * ((j + 1 - start) / (j + 1 - before))
                start = before
            starts[blocks], means[blocks] = start, mean
            blocks += 1
        starts[blocks] = count

        for block in range(blocks):
            start, end, mean = starts[block], starts[block + 1], means[block]
            middle = 0.5 * (start + end - 1)
            for j in range(start, end):
                i = order[row, j]
                if ranks:
                    at, value = i, middle + 1 + 2 * (((halves[j] - halves[start]) - mean) / spacing)
                else:
                    at, value = j, 2 * (halves[start] + (mean + (j - middle) * (0.5 * spacing)))
                values[row, at], sizes[row, at] = value, end - start
                input_blocks[row, i] = output_blocks[row, at] = start
    return ties
