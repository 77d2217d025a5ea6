"""The cost between two sets of points under one of our metrics, formed or streamed."""

from .._arrays import Array, library
from .._core.cost import Cost
from .._core.extremes import entry_error
from .._errors import MATRICES_NEEDED
from .._kernels import whole_problem
from .dense import Dense
from .metrics import METRICS
from .squares import LOW_DIMENSION, centre_of, pairs, sqeuclidean
from .streamed import Quadratic, Streamed

# Up to this many entries a cloud is formed: the cost and its kernel take 1 GB in float64.
STREAM_ABOVE = 2**26
# A larger one may take this share of the device's memory, and no more bytes than this, since a
# container may be allowed far less than its host has.
MEMORY_SHARE, MOST_BYTES = 1 / 8, 2**32
FEW_TILES = 4


def is_better_streamed(x: Array, y: Array, metric: object, *, few_passes: bool = False) -> bool:
    """For points with equal batch axes, where the caller has left the choice open.

    A streamed cost is computed anew at each pass. Only squares in a few dimensions are so cheap
    that this is no slower than reading a large matrix, once that is far larger than a tile.
    """
    lib, entries = library(x), pairs(x, y)
    if entries <= STREAM_ABOVE:
        return False
    # Derivatives of a formed cost keep up to a matrix for each coordinate. Whether one will be
    # taken cannot be seen while tracing, nor for what a user's metric closes over.
    if few_passes or lib.traces or lib.is_tracked((x, y)) or not isinstance(metric, str):
        return True
    cheap = metric in ("sqeuclidean", "cosine") and x.shape[-1] <= LOW_DIMENSION
    cheap = cheap and entries > FEW_TILES * lib.tile(x)
    needed = MATRICES_NEEDED * entries * lib.xp.finfo(x.dtype).bits / 8
    return cheap or needed > min(MEMORY_SHARE * lib.memory(x), MOST_BYTES)


def between(x: Array, y: Array, b: Array, *, metric: str, stream: bool) -> Cost:
    """The cost between checked points with equal batch axes; ``b`` weighs ``y``."""
    lib = library(x)
    if metric == "cosine":
        x, y = (p / lib.xp.sqrt(2 * lib.dot(p, p)) for p in (x, y))
    centre, fn = centre_of(y, b), METRICS[metric]
    if stream and fn is sqeuclidean:
        return Quadratic.of(x, y, centre)
    cost = Streamed(x, y, centre, fn, False)
    if stream:
        return cost
    with whole_problem(pairs(x, y)):
        return Dense(cost.formed(), inexact=entry_error(cost))
