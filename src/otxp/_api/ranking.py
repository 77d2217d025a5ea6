"""The differentiable ranking and sorting operators."""

from .._backend import Array, ArrayLike
from .._ranking import operators
from .._ranking.sample import Squash
from .._validate.ranking import (
    Given,
    Method,
    check_permutation,
    check_quantile,
    check_rank,
    check_topk,
)
from .public import public


@public
def soft_rank(
    x: ArrayLike,
    *,
    descending: bool = False,
    targets: ArrayLike | None = None,
    eps: ArrayLike = 0.01,
    axis: int = -1,
    weights: ArrayLike | None = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
    method: Method = "sinkhorn",
    check: bool = True,
) -> Array:
    """Differentiable ranks, counted from 1.

    The values are transported to increasing targets with weights b, at the squared distance, and
    rank = n (P @ cumsum(b)) / a (Cuturi, Teboul and Vert, 2019, Proposition 2). With the default
    targets, time and memory are linear in n.

    Parameters
    ----------
    x : array
        The values. -inf and +inf take the places at the ends and have no gradient; the others are
        ranked among themselves. NaN is allowed only at weight 0.
    descending : bool
        Whether the largest value comes first.
    targets : int or increasing vector, optional
        By default n even steps on [0, 1]; an integer asks for that many.
    eps : float, or array with one entry for each row
        The softness. 0 is the exact limit, with average ranks for ties.
    axis : int
        The axis along which to rank. The others are a batch.
    weights : array, optional
        Broadcasts to ``x``, or is a vector along ``axis``; normalised in each row. An entry of
        weight 0 is padding: it gets rank 0 and changes nothing else. A row may be all padding.
    squash : {"sigmoid", "robust", None}
        "sigmoid" standardises each row and applies the logistic function before the cost is
        formed, so that one eps suits every scale. "robust" takes the median and the interquartile
        range for the mean and the deviation. With either, outliers such as logits masked by -1e9
        take their exact places, and the others are ranked among themselves. None uses ``x`` as it
        is. A row of two needs ``squash=None``: standardised, it has no gradient.
    tol, iters, warn, check
        As in `sinkhorn`. ``warn`` also covers an outlier that still flattens its row.
    method : {"sinkhorn", "isotonic"}
        "isotonic" is the Euclidean projection on the permutahedron of 1..n (Blondel, Teboul,
        Berthet and Djolonga, 2020): of x / eps with ``squash=None``, and otherwise of
        n z / (50 eps) for the squashed values z. It is exact, far faster, and piecewise linear: a
        value with no close neighbour has a whole rank and no gradient. It takes neither
        ``targets`` nor ``iters``, and ``weights`` must be a mask.

    Returns
    -------
    array of the shape of ``x``

    Examples
    --------
    >>> import otxp
    >>> otxp.soft_rank([6.5, 0.4, 1.5, 3.8]).round(2)
    array([4.  , 1.04, 1.96, 3.  ])
    >>> otxp.soft_rank([6.5, 0.4, 1.5, 3.8], method="isotonic", squash=None, eps=2).round(3)
    array([4.  , 1.25, 1.8 , 2.95])
    """
    given = Given(x, eps, axis, weights, squash, tol, iters, warn)
    return operators.rank(check_rank(given, targets, method), descending=descending)


@public
def soft_sort(
    x: ArrayLike,
    *,
    descending: bool = False,
    targets: ArrayLike | None = None,
    eps: ArrayLike = 0.01,
    axis: int = -1,
    weights: ArrayLike | None = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
    method: Method = "sinkhorn",
    check: bool = True,
) -> Array:
    """Differentiable sorting: sort = (P.T @ x) / b, with the plan and parameters of `soft_rank`.

    Each output is an average of the original values, so it stays within their range, except with
    ``iters``, where the plan has not converged. With padding, zeros follow the sorted values.
    Outliers and infinite values stand at the ends as they are; with ``targets`` the infinite ones
    are refused.

    With ``method="isotonic"`` it is the projection of (1..n) / eps on the permutahedron of ``x``,
    which narrows the gaps that are wider than 1 / eps. With a squash that width is
    4 s / (50 eps n), where s is the row's deviation, or its interquartile range if "robust".

    Returns
    -------
    array of the shape of ``x``, with one entry for each target along ``axis``

    Examples
    --------
    >>> import otxp
    >>> otxp.soft_sort([6.5, 0.4, 1.5, 3.8]).round(1)
    array([0.4, 1.5, 3.8, 6.5])
    """
    given = Given(x, eps, axis, weights, squash, tol, iters, warn)
    return operators.sort(check_rank(given, targets, method, sorts=True), descending=descending)


@public
def soft_permutation(
    x: ArrayLike,
    *,
    descending: bool = False,
    eps: ArrayLike = 0.01,
    axis: int = -1,
    weights: ArrayLike | None = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
    log: bool = False,
    check: bool = True,
) -> Array:
    """The soft permutation that sorts ``x``, with the parameters of `soft_rank`.

    With ``log``, it is the logarithm, which stays finite where a share underflows.

    Returns
    -------
    array of shape (..., n, n)
        Entry [i, j] is the share of x_i at position j. The other axes of ``x`` lead, in order.
        Rows of padding, and the last columns, are 0.

    Examples
    --------
    >>> import otxp
    >>> otxp.soft_permutation([3.0, 1.0, 2.0]).round(2)
    array([[0., 0., 1.],
           [1., 0., 0.],
           [0., 1., 0.]])
    """
    given = Given(x, eps, axis, weights, squash, tol, iters, warn)
    return operators.permutation(check_permutation(given), descending=descending, log=log)


@public
def soft_topk_mask(
    x: ArrayLike,
    k: ArrayLike,
    *,
    eps: ArrayLike = 0.01,
    axis: int = -1,
    weights: ArrayLike | None = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
    log: bool = False,
    check: bool = True,
) -> Array:
    """A differentiable indicator of the k largest values: in [0, 1], and summing to k.

    The values are transported to two targets, 0 and 1, and the mask is the share that reaches 1.
    With unequal weights, scaled to average 1, it is the weighted sum that is k.

    Parameters
    ----------
    k : number, or array with one entry for each row
        From 0 to the number of values in the row.
    log : bool
        Whether to return the logarithm, which stays finite where the mask underflows. The other
        parameters are those of `soft_rank`.

    Examples
    --------
    >>> import otxp
    >>> otxp.soft_topk_mask([6.5, 0.4, 1.5, 3.8], 2).round(2)
    array([1., 0., 0., 1.])
    """
    given = Given(x, eps, axis, weights, squash, tol, iters, warn)
    return operators.topk_mask(*check_topk(given, k), log=log)


@public
def soft_quantile(
    x: ArrayLike,
    q: ArrayLike,
    *,
    eps: ArrayLike = 0.01,
    axis: int = -1,
    weights: ArrayLike | None = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
    check: bool = True,
) -> Array:
    """Differentiable quantiles, which tend to those of `numpy.quantile` as eps falls.

    For each q the values are transported to three targets. The middle one has the weight of one
    value and starts q (n - 1) values from the bottom; the result is the average of what it gets.

    Parameters
    ----------
    q : number or array, in [0, 1] and in any order
        The other parameters are those of `soft_rank`.

    Returns
    -------
    array
        The axes of ``q`` first, and then those of ``x`` without ``axis``.

    Examples
    --------
    >>> import otxp
    >>> otxp.soft_quantile([6.5, 0.4, 1.5, 3.8, 9.0], [0.5, 0.0], eps=0.003).round(2)
    array([3.8, 0.4])
    """
    given = Given(x, eps, axis, weights, squash, tol, iters, warn)
    return operators.quantile(*check_quantile(given, q))
