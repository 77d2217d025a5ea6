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
    """The cost between two sets of points. Pass it to a solver in place of a matrix.

    Parameters
    ----------
    x, y : array, shapes (..., n, d) and (..., m, d)
        The source and target points, one in each row. A one-dimensional array holds points on a
        line. Without ``y`` the cost is that among the points ``x``, and the attribute ``y`` is
        None.
    metric : {"sqeuclidean", "euclidean", "cityblock", "cosine", "correlation"} or callable
        The names are those of SciPy's ``cdist``. The squared Euclidean cost has no factor 1/2, and
        "correlation" is 1 minus Pearson's correlation between the coordinates of two points. A
        callable takes two blocks of points, (..., k, d) and (..., l, d), and returns their
        (..., k, l) costs.
    stream : bool, optional
        Whether to compute the costs again in blocks whenever they are needed, instead of storing a
        matrix. Such a streamed cost takes O(n + m) memory. By default a matrix is stored if it has
        at most 2**26 entries (8192 x 8192), batch included. A larger one is stored only if that is
        faster, no derivative can be asked for, and it takes at most 4 GiB and an eighth of the
        memory.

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
        """Compute the cost matrix, of shape (..., n, m). It is differentiable.

        Entry (i, j) is the cost between the points x_i and y_j. The whole matrix is formed, even
        with ``stream=True``. A point that is not finite raises ValueError, even if it is meant as
        padding. While JAX traces, it makes its whole matrix NaN instead.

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

    To compare two images, pass them as the weights ``a`` and ``b``. Weights, potentials and the
    vectors of `Solution.apply` all have the grid's shape.

    For N cells, an iteration of `sinkhorn` takes time in proportion to N times the sum of the axes'
    lengths. It forms no N x N matrix unless you read `Solution.plan`, whose rows and columns count
    the cells in C order, as ``ravel`` does.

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

    All other pairs are forbidden, as if their cost were +inf. A stored zero is an allowed pair of
    cost 0. Time and memory grow with the number of pairs, unless you read `Solution.plan` or
    `Solution.log_plan`, which are dense. You can also pass a ``scipy.sparse`` matrix directly to a
    solver, and it is read in the same way.

    Parameters
    ----------
    rows, columns : integer arrays of shape (..., k)
        The pairs, in any order. No pair may appear twice, and no index may be negative.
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
