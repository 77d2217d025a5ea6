"""A cost given by two sets of points and a metric."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .._arrays import Array, as_arrays, library, register_records
from .._checks import require_matrices
from .._storage.format import Stored
from .base import Cost
from .dense import Dense, forbid_faults
from .metrics import METRICS, Metric
from .squares import LOW_DIMENSION, centre_of, sqeuclidean
from .streamed import Quadratic, Streamed

UserMetric = Callable[[Array, Array], Array]

# Above this many entries a cloud is streamed: the cost and its kernel would pass 1 GB in float64.
STREAM_ABOVE = 2**26


class PointCloud(Stored):
    """The cost between two sets of points, in place of a matrix.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Source and target points. A one-dimensional array holds points on a line.
    metric : {"sqeuclidean", "euclidean", "cityblock", "cosine"} or callable
        The squared Euclidean cost has no factor 1/2. A callable takes two blocks of points,
        (..., k, d) and (..., l, d), and returns their (..., k, l) costs.
    stream : bool, optional
        Whether to compute the cost tile by tile at every pass, in O(n + m) memory, instead of
        forming it. By default it is streamed above 2**26 entries (8192 x 8192), batch included.

    Examples
    --------
    >>> import otxp
    >>> cloud = otxp.PointCloud([0.0, 1.0], [2.0, 3.0])
    >>> round(float(otxp.sinkhorn(cloud, eps=0.01).value_linear), 3)
    4.0
    """

    static = ("metric", "stream")
    x: Array
    y: Array
    metric: str | UserMetric
    stream: bool | None

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        metric: str | UserMetric = "sqeuclidean",
        stream: bool | None = None,
    ) -> None:
        if stream not in (None, True, False):
            raise TypeError(f"stream is {stream!r}, but must be True, False or None.")
        if not callable(metric) and not (isinstance(metric, str) and metric in METRICS):
            raise ValueError(
                f"metric is {metric!r}. Pass one of {', '.join(map(repr, METRICS))}, or a function "
                "from two blocks of points to their costs."
            )
        register_records()
        vars(self).update(x=x, y=y, metric=metric, stream=stream)

    def __repr__(self) -> str:
        x, y = (tuple(p.shape) if hasattr(p, "shape") else "..." for p in (self.x, self.y))
        return f"PointCloud(x: {x}, y: {y}, metric={self.metric!r})"


def between(x: Array, y: Array, b: Array, *, metric: str, stream: bool) -> Cost:
    """The cost between checked points with equal batch axes; ``b`` weighs ``y``."""
    lib = library(x)
    if metric == "cosine":
        x, y = (p / lib.xp.sqrt(2 * lib.dot(p, p)) for p in (x, y))
    centre = centre_of(y, b)
    fn = METRICS[metric]
    if fn is sqeuclidean and not stream and x.shape[-1] > LOW_DIMENSION:
        # Formed once, it can afford the widest float and so be right to its last digit.
        wide = (lib.xp.astype(p, lib.floats(x)[1]) for p in (x, y, centre))
        return Dense(lib.xp.astype(Quadratic.of(*wide).formed(), x.dtype, copy=False))
    cost = Quadratic.of(x, y, centre) if fn is sqeuclidean else Streamed(x, y, centre, fn, False)
    return cost if stream else Dense(cost.formed())


def by_user_metric(x: Array, y: Array, metric: UserMetric, stream: bool | None) -> Cost:
    """``stream`` is None where streaming is preferred, but was not asked for."""
    lib = library(x)
    wrapped = Wrapped(metric, lib, lib.device(x), x.dtype)
    if stream is not False and lib.has_hidden_inputs(wrapped, x[..., :1, :], y[..., :1, :]):
        if stream:
            raise ValueError(
                "metric closes over an array that is traced or needs gradients, which a streamed "
                "cost cannot follow. Apply it to the points beforehand, or pass stream=False."
            )
        stream = False
    if stream is False:
        require_matrices((*x.shape[:-1], y.shape[-2]), x)
        return Dense(wrapped(x, y))
    return Streamed(x, y, None, wrapped, False)


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """A user's metric, which sees its own library's arrays even when the solver is on the host."""

    fn: UserMetric
    lib: Any
    device: Any
    dtype: Any

    def __call__(self, x: Array, y: Array, centre: Array = None) -> Array:
        lib = self.lib
        if library(x) is not lib:
            block = self(*(lib.from_numpy(p, self, self.dtype) for p in (x, y)))
            return lib.to_numpy(block).astype(x.dtype, copy=False)
        (_, block), _ = as_arrays({"x": x}, **{"the metric's result": self.fn(x, y)})
        expected = (*x.shape[:-1], y.shape[-2])
        if tuple(getattr(block, "shape", ())) != expected:
            raise ValueError(
                f"metric must return shape {expected} for points of shapes {tuple(x.shape)} and "
                f"{tuple(y.shape)}, but returned {tuple(getattr(block, 'shape', ()))}."
            )
        return block


@dataclasses.dataclass(frozen=True)
class Mended:
    """A metric whose NaN and -inf, found to stand at zero weights only, are forbidden pairs."""

    metric: Metric

    def __call__(self, x: Array, y: Array, centre: Array) -> Array:
        return forbid_faults(self.metric(x, y, centre))
