"""The cost between two sets of points under one of our metrics, formed or streamed."""

from .._arrays import Array, library
from .._core.cost import Cost
from .dense import Dense
from .metrics import METRICS
from .squares import centre_of, pairs, sqeuclidean
from .streamed import Quadratic, Streamed

# Above this many entries a cloud is streamed: the cost and its kernel would pass 1 GB in float64.
STREAM_ABOVE = 2**26


def is_better_streamed(x: Array, y: Array, metric: object) -> bool:
    """For points with equal batch axes, where the caller has left the choice open."""
    return pairs(x, y) > STREAM_ABOVE


def between(x: Array, y: Array, b: Array, *, metric: str, stream: bool) -> Cost:
    """The cost between checked points with equal batch axes; ``b`` weighs ``y``."""
    lib = library(x)
    if metric == "cosine":
        x, y = (p / lib.xp.sqrt(2 * lib.dot(p, p)) for p in (x, y))
    centre, fn = centre_of(y, b), METRICS[metric]
    if stream and fn is sqeuclidean:
        return Quadratic.of(x, y, centre)
    cost = Streamed(x, y, centre, fn, False)
    return cost if stream else Dense(cost.formed())
