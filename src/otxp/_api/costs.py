"""The costs that stand in for a matrix: `PointCloud`, `Grid` and `Sparse`."""

from typing import ClassVar, TypeAlias, cast

from .._backend import ArrayLike, CheckMode, Result, enter, register_records
from .._costs.metrics import METRICS
from .._validate.grid import GridAxes
from .._validate.options import count
from .._validate.points import Points, UserMetric, matrix_of
from .._validate.sparse import Pairs
from .public import Public


class PointCloud(Points, Public):
    """The cost between two sets of points, in place of a matrix.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        Source and target points. A one-dimensional array holds points on a line. Without ``y``
        the cost is that among the points ``x``, and the attribute ``y`` is None.
    metric : {"sqeuclidean", "euclidean", "cityblock", "cosine", "correlation"} or callable
        The names are those of SciPy's ``cdist``. The squared Euclidean cost has no factor 1/2, and
        the last is 1 minus Pearson's correlation between the coordinates of two points. A callable
        takes two blocks of points, (..., k, d) and (..., l, d), and returns their (..., k, l)
        costs.
    stream : bool, optional
        Whether to compute the cost tile by tile at every pass, in O(n + m) memory, instead of
        storing a matrix. By default a matrix is stored up to 2**26 entries (8192 x 8192), batch
        included. A larger one is stored only if that is faster, no derivative can be asked for,
        and it takes at most 4 GiB and an eighth of the memory.

    Examples
    --------
    >>> import otxp
    >>> cloud = otxp.PointCloud([0.0, 1.0], [2.0, 3.0])
    >>> round(float(otxp.sinkhorn(cloud, eps=0.01).value_linear), 3)
    4.0
    """

    _instead_of_array: ClassVar[str] = (
        "Pass it to otxp.sinkhorn or otxp.emd as the cost. For an array, call its method matrix()."
    )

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

    def matrix(self) -> Result:
        """The costs C[..., i, j] = metric(x[..., i, :], y[..., j, :]), with gradients.

        They are stored whatever ``stream`` says. There are no weights here to excuse a point that
        is not finite, so that raises ValueError or, while JAX traces, makes its whole matrix NaN.

        Examples
        --------
        >>> import otxp
        >>> otxp.PointCloud([0.0, 1.0], [2.0, 4.0]).matrix()
        array([[ 4., 16.],
               [ 1.,  9.]])
        """
        return cast(Result, enter(CheckMode.FULL, matrix_of, self))

    def __repr__(self) -> str:
        x, y = (getattr(p, "shape", None) for p in (self.x, self.y))
        x, y = ("..." if shape is None else tuple(shape) for shape in (x, y))
        points = f"x: {x}" if self.y is None else f"x: {x}, y: {y}"
        return f"PointCloud({points}, metric={self.metric!r})"


class Grid(GridAxes, Public):
    """The squared Euclidean cost between the cells of a grid, for images and volumes.

    Weights, potentials and `Solution.apply` use the grid's own shape. A pass over N cells takes
    N times the sum of the axes' lengths, and no N x N matrix is formed unless `Solution.plan` is
    asked for, which is in C order.

    Parameters
    ----------
    *axes : one-dimensional arrays
        The coordinates of the cells along each dimension. They need not be evenly spaced.

    Examples
    --------
    >>> import numpy as np, otxp
    >>> a, b = np.zeros((2, 4, 5))
    >>> a[0, 0] = b[3, 4] = 1
    >>> grid = otxp.Grid(np.arange(4.0), np.arange(5.0))
    >>> round(float(otxp.sinkhorn(grid, a, b, eps=0.1).value_linear), 6)
    25.0
    """

    _instead_of_array: ClassVar[str] = "Pass it to otxp.sinkhorn or otxp.barycenter as the cost."

    def __init__(self, *axes: ArrayLike) -> None:
        if not axes:
            raise ValueError("Grid has no axes. Pass one vector of coordinates for each dimension.")
        register_records()
        vars(self).update(axes=axes)

    def __repr__(self) -> str:
        return f"Grid({len(self.axes)} axes)"


class Sparse(Pairs, Public):
    """A cost that allows only the listed pairs, for `sinkhorn`, `emd` and `assign`.

    It stands for the matrix that is +inf at all other pairs, so a stored zero is a free pair.
    Time and memory follow the number of pairs, unless `Solution.plan` or `Solution.log_plan` is
    asked for: those are dense. A ``scipy.sparse`` matrix is read in the same way, and needs no
    wrapping.

    Parameters
    ----------
    rows, columns : integer arrays of shape (..., k)
        The pairs, in any order. None may appear twice, and no index may be negative.
    values : array of shape (..., k)
        Their costs. Leading axes broadcast, so a batch of values can share one pattern.
    shape : (n, m)
        The numbers of rows and of columns.

    Examples
    --------
    >>> import otxp
    >>> cost = otxp.Sparse([0, 1, 1], [0, 0, 1], [0.0, 2.0, 0.0], (2, 2))
    >>> otxp.emd(cost, [0.25, 0.75]).plan
    array([[0.25, 0.  ],
           [0.25, 0.5 ]])
    """

    _instead_of_array: ClassVar[str] = "Pass it to otxp.sinkhorn or otxp.emd as the cost."

    def __init__(
        self, rows: ArrayLike, columns: ArrayLike, values: ArrayLike, shape: tuple[int, int]
    ) -> None:
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise TypeError(f"shape is {shape!r}, but must be a pair (n, m), without batch axes.")
        sizes = count("shape[0]", shape[0]), count("shape[1]", shape[1])
        register_records()
        vars(self).update(rows=rows, columns=columns, values=values, shape=sizes)

    def __repr__(self) -> str:
        values = getattr(self.values, "shape", None)
        return f"Sparse(values: {'...' if values is None else tuple(values)}, shape={self.shape})"


CostLike: TypeAlias = ArrayLike | PointCloud | Grid | Sparse
