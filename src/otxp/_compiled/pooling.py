"""The projection on a permutahedron by pooling adjacent violators: one pass after the sort."""

import numpy as np

from .._backend import Array, Host
from .._ranking.isotonic import Pooled
from .numba_ import jit, plain
from .threads import split_over_threads

# An entry takes about as long as reading this many of a matrix, mostly in branches that are missed.
PASSES = 16


def pool_adjacent_violators(x: Array, spacing: Array, *, ranks: bool = True) -> Pooled:
    rows = plain(x, 1)
    values, sizes = np.empty(x.shape, rows.dtype), np.empty(x.shape, rows.dtype)
    inputs = np.empty(x.shape, np.int64)
    outputs = inputs if ranks else np.empty(x.shape, np.int64)
    results = [part.reshape(rows.shape) for part in (values, inputs, outputs, sizes)]

    def pooled_in(order: Host) -> bool:
        """Fill the results, and return whether any values tie."""
        given = rows, order, plain(spacing, 1), ranks
        return any(split_over_threads(_pool_rows, len(rows), PASSES * rows.size, *given, *results))

    # A stable sort takes several times as long. Only the derivative of sorted ties depends on it.
    if pooled_in(rows.argsort()) and not ranks:
        pooled_in(rows.argsort(kind="stable"))
    return Pooled(values, inputs, None if ranks else outputs, sizes)


@jit()
def _pool_rows(
    lo: int, hi: int, x: Host, order: Host, spacings: Host, ranks: bool, values: Host,
    inputs: Host, outputs: Host, sizes: Host,
) -> bool:  # fmt: skip
    """Write the results, and return whether any values tie."""
    n, tied = x.shape[1], False
    # A stack of blocks, each with its first position and the mean of its halved values. The mean
    # is counted from the first of them, so that an offset costs no digits.
    halves, starts, means = np.empty(n), np.empty(n + 1, np.int64), np.empty(n)
    for row in range(lo, hi):
        spacing, count, blocks = np.float64(spacings[row, 0]), 0, 0
        for j in range(n):
            halves[j] = x[row, order[row, j]] * 0.5
            count += halves[j] != np.inf
        j = count
        for i in range(n if count < n else 0):
            if x[row, i] == np.inf:
                at = i if ranks else j
                values[row, at], inputs[row, i], outputs[row, at], sizes[row, at] = 0, j, j, 1
                j += 1
        for j in range(count):
            start, mean = j, 0.0
            tied |= j > 0 and halves[j] == halves[j - 1]
            while blocks:
                before = starts[blocks - 1]
                distance = (halves[start] - halves[before]) + (mean - means[blocks - 1])
                even = 0.25 * (j + 1 - before) * spacing  # The distance, were all evenly spaced.
                if not (distance <= even if ranks else distance >= even):
                    break
                blocks -= 1
                start, mean = (
                    before,
                    means[blocks] + distance * ((j + 1 - start) / (j + 1 - before)),
                )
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
                inputs[row, i] = outputs[row, at] = start
    return tied
