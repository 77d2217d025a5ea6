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
    """Compute differentiable (soft) ranks, counted from 1.

    The values are transported to increasing targets with weights b, at the squared distance, and
    rank = n (P @ cumsum(b)) / a (Cuturi, Teboul and Vert, 2019, Proposition 2). With the default
    targets, time and memory are linear in n.

    Parameters
    ----------
    x : array
        The values to rank. -inf and +inf take the first and last places and have no gradient, and
        the other values are ranked among themselves. NaN is allowed only where the weight is 0.
    descending : bool
        Whether the largest value comes first.
    targets : int or increasing vector, optional
        The positions to which the values are transported. By default they are n evenly spaced
        numbers from 0 to 1. An integer asks for that many.
    eps : float, or array with one entry for each row
        The softness: a larger eps gives smoother ranks. 0 gives exact ranks, in which ties get
        their average rank.
    axis : int
        The axis along which to rank. The others are a batch.
    weights : array, optional
        The weights of the values, normalised in each row. They broadcast to the shape of ``x``, or
        are a vector along ``axis``. An entry of weight 0 is padding: it gets rank 0 and changes
        nothing else. A row may be all padding.
    squash : {"sigmoid", "robust", None}
        How to rescale each row first, so that one eps suits every scale. "sigmoid" standardises the
        row and applies the logistic function. "robust" does the same with the median and the
        interquartile range in place of the mean and the standard deviation. With either, outliers
        such as logits masked by -1e9 get their exact ranks, and the other values are ranked among
        themselves. None uses ``x`` as it is. A row of two values needs ``squash=None``, because it
        has no gradient once it is standardised.
    tol, iters, warn, check
        As in `sinkhorn`. ``warn`` also covers an outlier that makes the other values of its row
        look equal.
    method : {"sinkhorn", "isotonic"}
        "isotonic" is the method of Blondel, Teboul, Berthet and Djolonga (2020): a Euclidean
        projection onto the permutahedron of 1..n. It projects x / eps if ``squash=None``, and
        otherwise n z / (50 eps), where z are the squashed values. It is exact, far faster, and
        piecewise linear: a value with no close neighbour has a whole rank and no gradient. It takes
        neither ``targets`` nor ``iters``, and ``weights`` must be a mask.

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
    """Sort values differentiably.

    The result is (P.T @ x) / b, where P is the plan of `soft_rank` and b holds the targets'
    weights. So each output is an average of the original values, and stays within their range. That
    can fail with ``iters``, where the plan has not converged.

    With padding, zeros follow the sorted values. Outliers and infinite values appear unchanged at
    the ends. With ``targets``, infinite values raise an error.

    With ``method="isotonic"`` it is the projection of (1..n) / eps on the permutahedron of ``x``,
    which narrows the gaps that are wider than 1 / eps. With a squash that width is
    4 s / (50 eps n), where s is the row's standard deviation, or its interquartile range for
    "robust".

    Parameters
    ----------
    x, descending, targets, eps, axis, weights, squash, tol, iters, warn, check, method
        As in `soft_rank`.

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
    """Compute a differentiable (soft) permutation matrix that sorts ``x``.

    Parameters
    ----------
    x : array
        The values to sort. The options not listed here are those of `soft_rank`.
    log : bool
        Whether to return the logarithm, which stays finite where an entry underflows to 0.

    Returns
    -------
    array of shape (..., n, n)
        Entry [i, j] is the probability that x_i takes position j. The other axes of ``x`` come
        first, in their order. With padding, its rows and as many of the last columns are 0.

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
    """Select the k largest values differentiably, by a mask that lies in [0, 1] and sums to k.

    The values are transported to two targets, 0 and 1, and the mask is the share that reaches 1.
    With unequal weights, scaled to average 1, it is the weighted sum that is k.

    Parameters
    ----------
    x : array
        The values to select from. The options not listed here are those of `soft_rank`.
    k : number, or array with one entry for each row
        How many values to select, from 0 to the number of values in the row.
    log : bool
        Whether to return the logarithm, which stays finite where the mask underflows to 0.

    Returns
    -------
    array of the shape of ``x``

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
    """Compute differentiable quantiles, which tend to those of `numpy.quantile` as eps falls.

    For each q, the n values are transported to three targets. The lowest has the weight of q (n -
    1) values, and the middle one has the weight of one value. The result is the average of the
    values that the middle target receives.

    Parameters
    ----------
    x : array
        The values. The options not listed here are those of `soft_rank`.
    q : number or array
        The levels of the quantiles, from 0 to 1 and in any order. 0.5 gives the median.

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
