"""`Sparse`."""

from .._arrays import ArrayLike, register_records
from .._input.checks import count
from .._input.pairs import Pairs
from .._storage.format import Stored


class Sparse(Pairs, Stored):
    """A cost that allows only the listed pairs, for `sinkhorn` and `emd`.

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
