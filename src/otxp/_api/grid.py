"""`Grid`."""

from .._arrays import ArrayLike, register_records
from .._input.cells import Cells
from .._storage.format import Stored


class Grid(Cells, Stored):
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

    def __init__(self, *axes: ArrayLike) -> None:
        if not axes:
            raise ValueError("Grid has no axes. Pass one vector of coordinates for each dimension.")
        register_records()
        vars(self).update(axes=axes)

    def __repr__(self) -> str:
        return f"Grid({len(self.axes)} axes)"
