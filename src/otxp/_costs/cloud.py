"""A cost given by two sets of points and a metric."""

from typing import Any

from .._arrays import Array, Record, library, register_records
from .base import Cost
from .dense import Dense
from .metrics import METRICS, Metric


class PointCloud(Record):
    """The cost between two sets of points, in place of a matrix.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Source and target points. A one-dimensional array holds points on a line.
    metric : {"sqeuclidean", "euclidean", "cityblock", "cosine"} or callable
        The squared Euclidean cost has no factor 1/2. A callable takes two blocks of points,
        (..., k, d) and (..., l, d), and returns their (..., k, l) costs.

    Examples
    --------
    >>> import otxp
    >>> cloud = otxp.PointCloud([0.0, 1.0], [2.0, 3.0])
    >>> round(float(otxp.sinkhorn(cloud, eps=0.01).value_linear), 3)
    4.0
    """

    static = ("metric",)
    x: Array
    y: Array
    metric: str | Metric

    def __init__(self, x: Any, y: Any, *, metric: str | Metric = "sqeuclidean") -> None:
        if not callable(metric) and not (isinstance(metric, str) and metric in METRICS):
            raise ValueError(
                f"metric is {metric!r}. Pass one of {', '.join(map(repr, METRICS))}, or a function "
                "from two blocks of points to their costs."
            )
        register_records()
        vars(self).update(x=x, y=y, metric=metric)

    def __repr__(self) -> str:
        x, y = (tuple(p.shape) if hasattr(p, "shape") else "..." for p in (self.x, self.y))
        return f"PointCloud(x: {x}, y: {y}, metric={self.metric!r})"


def between(x: Array, y: Array, b: Array, *, metric: str | Metric) -> Cost:
    """The cost between checked points with equal batch axes; ``b`` weighs ``y``."""
    lib = library(x)
    if not isinstance(metric, str):
        return Dense(_checked(metric(x, y), x, y))
    if metric == "cosine":
        x, y = (p / lib.xp.sqrt(2 * lib.dot(p, p)) for p in (x, y))
    centre = lib.constant(lib.vecmat(b / lib.total(b), y))[..., None, :]
    fn = METRICS[metric]
    return Dense(lib.map_rows(lambda x, y: (fn(x, *y), None), x, (y, centre), y.shape[-2])[0])


def _checked(block: Any, x: Array, y: Array) -> Array:
    expected = (*x.shape[:-1], y.shape[-2])
    if tuple(getattr(block, "shape", ())) != expected or library(block) is not library(x):
        raise ValueError(
            f"metric must return a {library(x).name} array of shape {expected} for points of "
            f"shapes {tuple(x.shape)} and {tuple(y.shape)}, but returned a "
            f"{type(block).__name__} of shape {tuple(getattr(block, 'shape', ()))}."
        )
    return library(x).xp.astype(block, x.dtype, copy=False)
