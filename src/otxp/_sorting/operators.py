"""The public operators. Each chooses targets, and reads its result from the plan."""

import math
from typing import Any

from .._arrays import Array, library, public, ulp
from .._checks import first_at, require, require_memory
from . import quadrature
from .call import Squash, admit_call, reduced_match_for, split_targets, targets_for
from .matching import Hard, Soft, Targets, match
from .sample import Sample, extent, per_row

# Below this eps, ranks are all but hard, so few loops over eps pass it.
FINE_EPS = 1e-4


def _on_sources(values: Array, sample: Sample, axis: int) -> Array:
    xp = library(values).xp
    return xp.moveaxis(xp.where(sample.weights == 0, 0.0, values), -1, axis)


def _in_range(values: Array, sample: Sample) -> Array:
    return library(values).kept_within(values, *extent(sample.x))


@public
def soft_rank(
    x: Any,
    *,
    descending: bool = False,
    targets: Any = None,
    eps: Any = 0.01,
    axis: int = -1,
    weights: Any = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
) -> Array:
    """Differentiable ranks, counted from 1.

    The values are transported to increasing targets with weights b, at the squared distance, and
    rank = n (P @ cumsum(b)) / a (Cuturi, Teboul and Vert, 2019, Proposition 2). With the default
    targets, time and memory are linear in n.

    Parameters
    ----------
    x : array
        The values. They must be finite wherever the weight is positive.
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
        weight 0 is padding: it gets rank 0 and changes nothing else.
    squash : {"sigmoid", None}
        "sigmoid" standardises each row and applies the logistic function before the cost is
        formed, so that one eps suits every scale. None uses ``x`` as it is.
    tol, iters, warn
        As in `sinkhorn`.

    Returns
    -------
    array of the shape of ``x``

    Examples
    --------
    >>> import otxp
    >>> otxp.soft_rank([6.5, 0.4, 1.5, 3.8]).round(2)
    array([4.  , 1.04, 1.96, 3.  ])
    """
    number, array = split_targets(targets)
    call = admit_call(x, eps, axis, weights, squash, tol, iters, warn, targets=array)
    sample, lib = call.sample, library(call.sample.x)
    matching: Soft | Hard
    if reduced := reduced_match_for(call, targets, squash, quadrature.RANK_FACTOR):
        matching, y = reduced
        ranks = 1 + (sample.count - 1) * (1 - y if descending else y)
    else:
        chosen = targets_for(call, number, descending)
        matching = match(sample, chosen, call.how)
        m = chosen.y.shape[-1]
        ranks = (1 + lib.arange(m, sample.x, sample.x.dtype)) * chosen.weights[..., :1]
    ranks = matching.at_sources(lib.xp.broadcast_to(ranks, (*sample.x.shape[:-1], ranks.shape[-1])))
    return _on_sources(
        lib.kept_within(ranks, 1.0 if targets is None else 0.0, sample.count), sample, axis
    )


@public
def soft_sort(
    x: Any,
    *,
    descending: bool = False,
    targets: Any = None,
    eps: Any = 0.01,
    axis: int = -1,
    weights: Any = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
) -> Array:
    """Differentiable sorting: sort = (P.T @ x) / b, with the plan and parameters of `soft_rank`.

    Each output is an average of the original values, so it stays within their range, except with
    ``iters``, where the plan has not converged. With padding, zeros follow the sorted values.

    Returns
    -------
    array of the shape of ``x``, with one entry for each target along ``axis``

    Examples
    --------
    >>> import otxp
    >>> otxp.soft_sort([6.5, 0.4, 1.5, 3.8]).round(1)
    array([0.4, 1.5, 3.8, 6.5])
    """
    number, array = split_targets(targets)
    call = admit_call(x, eps, axis, weights, squash, tol, iters, warn, targets=array)
    sample, how, lib = call.sample, call.how, library(call.sample.x)
    sharper = max(how.stop.tol * _sharpening(call.least_eps, lib.traces), 100 * ulp(sample.x))
    how = how._replace(stop=how.stop._replace(tol=min(how.stop.tol, float(sharper))))
    call = call._replace(how=how)
    xp, chosen = lib.xp, targets_for(call, number, descending)
    if reduced := reduced_match_for(call, targets, squash, quadrature.SORT_FACTOR):
        matching, y = reduced
        arrays = sample, matching.solution.f, how.eps, chosen.y
        values = lib.compiled(quadrature.interpolated_sort, *arrays, points=2 * y.shape[-1])
    else:
        values = match(sample, chosen, how).at_targets()
    if how.iters is None and how.eps is not None:
        values = lib.compiled(_in_order, values, chosen.weights, sample, descending=descending)
    return xp.moveaxis(xp.where(chosen.weights == 0, 0.0, values), -1, axis)


def _sharpening(eps: float | None, compiles: bool) -> float:
    """The factor on tol that keeps the sorted values within it.

    Across a gap, a sorted value moves by about a tenth of the misplaced mass over eps. A library
    that compiles does so for each tol, so there one factor serves every eps down to FINE_EPS, and
    one more every eps below.
    """
    if compiles:
        eps = FINE_EPS if not eps or eps >= FINE_EPS else FINE_EPS**2
    return 30 * (eps or 1.0)


def _in_order(values: Array, b: Array, sample: Sample, *, descending: bool) -> Array:
    """Undo the rounding that breaks the order on a plateau, and leave the derivative alone."""
    lib, sign = library(values), -1 if descending else 1
    fixed = lib.constant(values)
    ordered = sign * lib.xp.sort(lib.xp.where(b == 0, math.inf, sign * fixed), axis=-1)
    return _in_range(ordered, sample) + (values - fixed)


@public
def soft_permutation(
    x: Any,
    *,
    descending: bool = False,
    eps: Any = 0.01,
    axis: int = -1,
    weights: Any = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
) -> Array:
    """The soft permutation that sorts ``x``, with the parameters of `soft_rank`.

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
    call = admit_call(x, eps, axis, weights, squash, tol, iters, warn)
    sample = call.sample
    shape = (*sample.x.shape, sample.x.shape[-1])
    require_memory(
        f"A permutation of shape {shape}", shape, sample.x, 3, "Use soft_rank or soft_sort."
    )
    shares = match(sample, targets_for(call, None, descending), call.how).shares()
    return library(shares).xp.where(sample.weights[..., None] == 0, 0.0, shares)


@public
def soft_topk_mask(
    x: Any,
    k: Any,
    *,
    eps: Any = 0.01,
    axis: int = -1,
    weights: Any = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
) -> Array:
    """A differentiable indicator of the k largest values: in [0, 1], and summing to k.

    The values are transported to two targets, 0 and 1, and the mask is the share that reaches 1.
    With unequal weights, scaled to average 1, it is the weighted sum that is k.

    Parameters
    ----------
    k : number, or array with one entry for each row
        From 0 to the number of values in the row. The other parameters are those of `soft_rank`.

    Examples
    --------
    >>> import otxp
    >>> otxp.soft_topk_mask([6.5, 0.4, 1.5, 3.8], 2).round(2)
    array([1., 0., 0., 1.])
    """
    sample, how, k, _ = admit_call(
        x, eps, axis, weights, squash, tol, iters, warn, k=_given("k", k)
    )
    lib, k = library(sample.x), per_row("k", k, sample)
    xp = lib.xp

    def explain(fine: Any, k: Any, size: Any) -> str:
        index, place = first_at(~fine[..., 0])
        return (
            f"k is {k[index][0]:g}, but must be from 0 to the {size[index][0]:g} values in "
            f"{'row ' + place if place else 'x'}. For ragged rows, k may have one entry for each."
        )

    size = xp.broadcast_to(sample.count, k.shape)
    k = xp.where(require((k >= 0) & (k <= size), explain, k, size), k, math.nan)
    y = xp.concat([xp.zeros_like(k), xp.ones_like(k)], axis=-1)
    matching = match(sample, Targets(y, xp.concat([size - k, k], axis=-1)), how, relative=True)
    return _on_sources(lib.kept_within(matching.at_sources(y), 0.0, 1.0), sample, axis)


@public
def soft_quantile(
    x: Any,
    q: Any,
    *,
    eps: Any = 0.01,
    axis: int = -1,
    weights: Any = None,
    squash: Squash = "sigmoid",
    tol: float | None = None,
    iters: int | None = None,
    warn: bool = True,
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
    sample, how, q, _ = admit_call(
        x, eps, axis, weights, squash, tol, iters, warn, q=_given("q", q)
    )
    lib = library(sample.x)
    xp = lib.xp

    def explain(fine: Any, q: Any) -> str:
        index, place = first_at(~fine[..., 0])
        return f"q{place} is {q[index][0]}, but must be in [0, 1]."

    q = q[..., None]
    q = xp.where(require((q >= 0) & (q <= 1), explain, q), q, math.nan)
    # Each q is a problem of its own, so that they may be close and do not affect each other.
    rows = (*q.shape[:-1], *sample.x.shape[:-1])
    q = xp.reshape(q, (*q.shape[:-1], *(1,) * sample.x.ndim))
    sample = Sample(*(xp.broadcast_to(x, (*rows, x.shape[-1])) for x in sample))
    how = how._replace(eps=None if how.eps is None else xp.broadcast_to(how.eps, (*rows, 1)))
    others = sample.count - 1
    b = xp.concat([q * others, xp.ones_like(others), (1 - q) * others], axis=-1)
    y = lib.arange(3, b, b.dtype) / 2
    middle = match(sample, Targets(y, b), how, relative=True).at_targets()[..., 1:2]
    return lib.squeeze(middle if how.iters else _in_range(middle, sample))


def _given(name: str, value: Any) -> Any:
    if value is None:
        raise TypeError(f"{name} is None, but must be a number or an array.")
    return value
