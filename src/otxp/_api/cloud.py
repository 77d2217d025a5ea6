"""`PointCloud`."""

from .._arrays import ArrayLike, register_records
from .._costs.metrics import METRICS
from .._input.metric import UserMetric
from .._input.points import Points
from .._storage.format import Stored


class PointCloud(Points, Stored):
    """The cost between two sets of points, in place of a matrix.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Source and target points. A one-dimensional array holds points on a line. Without ``y``
        the cost is that among the points ``x``, and the attribute ``y`` is None.
    metric : {"sqeuclidean", "euclidean", "cityblock", "cosine"} or callable
        The squared Euclidean cost has no factor 1/2. A callable takes two blocks of points,
        (..., k, d) and (..., l, d), and returns their (..., k, l) costs.
    stream : bool, optional
        Whether to compute the cost tile by tile at every pass, in O(n + m) memory, instead of
        forming it. By default it is formed up to 2**26 entries (8192 x 8192), batch included, and
        beyond that only where this is faster, no derivative can be asked for, and it takes at most
        4 GiB and an eighth of the memory.

    Examples
    --------
    >>> import otxp
    >>> cloud = otxp.PointCloud([0.0, 1.0], [2.0, 3.0])
    >>> round(float(otxp.sinkhorn(cloud, eps=0.01).value_linear), 3)
    4.0
    """

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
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
        x, y = (getattr(p, "shape", None) for p in (self.x, self.y))
        x, y = ("..." if shape is None else tuple(shape) for shape in (x, y))
        points = f"x: {x}" if self.y is None else f"x: {x}, y: {y}"
        return f"PointCloud({points}, metric={self.metric!r})"
