"""`assign`."""

from .._arrays import Array, ArrayLike, public
from .._exact.assignment import run_assignment
from .._input.masks import admit_masked


@public
def assign(
    cost: ArrayLike, *, rows: ArrayLike | None = None, columns: ArrayLike | None = None
) -> Array:
    """Match rows to columns one to one, at the least total cost.

    Every point of the smaller side gets a partner. The solver runs on the host, in float64.

    Parameters
    ----------
    cost : array of shape (..., n, m)
        ``+inf`` forbids a pair. Either side may be empty.
    rows, columns : boolean arrays, shapes (..., n) and (..., m), optional
        Who takes part; by default, all. The costs of the others are never read.

    Returns
    -------
    integer array of shape (..., n)
        Each row's column, or -1.

    Raises
    ------
    InfeasibleError
        If forbidden pairs leave a point of the smaller side without a partner. While JAX traces,
        such a problem gets -1 throughout, as does one with a cost of NaN or ``-inf``.

    Examples
    --------
    >>> import otxp
    >>> cost = [[4, 1], [2, 0], [5, 5]]
    >>> otxp.assign(cost)
    array([ 1,  0, -1])
    >>> otxp.assign(cost, columns=[False, True])
    array([-1,  1, -1])
    """
    return run_assignment(*admit_masked(cost, rows, columns))
