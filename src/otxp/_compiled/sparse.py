"""The product with a sparse kernel in one pass over its pairs, with no array of their length."""

import numpy as np

from .._backend import Array, Host
from .numba_ import plain, scalar_jit


def product(entries: Array, to: Array, source: Array, x: Array, *, size: int) -> Array:
    """Add each entry times x[source] to the place ``to`` of ``size`` sums, in float64."""
    parts = [np.asarray(part) for part in (entries, to, source, x)]
    batch = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    # What the problems of a batch share is not copied for each.
    parts = [p[tuple(slice(None if step else 1) for step in p.strides[:-1])] for p in parts]
    places = np.empty((len(parts), *batch), np.int64)
    for k, part in enumerate(parts):
        places[k] = np.arange(np.prod(part.shape[:-1], dtype=int)).reshape(part.shape[:-1])
    sums = np.zeros((*batch, size))
    terms, ends, starts, vectors = (plain(part, 1) for part in parts)
    _products(terms, ends, starts, vectors, places.reshape(4, -1), sums.reshape(-1, size))
    return sums.astype(np.result_type(parts[0], parts[3]), copy=False)


@scalar_jit
def _products(entries: Host, to: Host, source: Host, x: Host, places: Host, sums: Host) -> None:
    for p in range(len(sums)):
        terms, ends, starts = entries[places[0, p]], to[places[1, p]], source[places[2, p]]
        vector, out = x[places[3, p]], sums[p]
        for k in range(len(terms)):
            out[np.uint64(ends[k])] += np.float64(terms[k]) * vector[np.uint64(starts[k])]
