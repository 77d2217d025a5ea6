"""The barycenter of histograms on a shared support."""

import functools
import math
from typing import Any

from .._arrays import Array, library, public, tree_map, ulp
from .._checks import (
    are_weights,
    broadcast_batches,
    count,
    first_at,
    require,
    require_matrices,
    require_weights,
    without_derivative,
)
from .._costs.dense import Dense
from .._costs.grid import Grid
from .._entropic.barycentric import Barycentric, solve_barycenter, textbook_barycenter
from .._entropic.problem import Entropic
from .._labels import compare_labels
from .._problem import convert, cost_shape, flatten_cells, grid_layout, unflatten_cells
from .._sinkhorn import MAX_ITER, admit_entropic, raise_if_infeasible, stopping, warn_if_unconverged


@public
def barycenter(
    cost: Any,
    measures: Any,
    *,
    weights: Any = None,
    eps: Any = None,
    debias: bool = True,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    iters: int | None = None,
    warn: bool = True,
    progress: bool = False,
) -> Array:
    """The histogram that is closest, on weighted average, to the given ones.

    By default it minimises the mean `sinkhorn_divergence`, which does not blur (Janati, Cuturi and
    Gramfort, 2020). With ``debias=False`` it minimises the mean `Solution.value_entropy`.

    Parameters
    ----------
    cost : array of shape (..., n, n), PointCloud or Grid
        The cost within the support. Debiasing needs a symmetric one.
    measures : array of shape (..., k, n), or (..., k, *grid)
        Each is normalised to mass 1.
    weights : array of shape (..., k), optional
        The measures' shares; normalised, and equal by default.
    eps : float or array of the batch's shape, optional
        By default 0.05 times the standard deviation of the costs under the measures' mean.
    debias : bool
    tol, max_iter, warn, progress
        As in `sinkhorn`. The error is the weighted mean L1 distance of the plans' marginals from
        the barycenter, plus that of its plan to itself when debiasing.
    iters : int, optional
        Run exactly this many plain iterations instead. Only this mode has derivatives.

    Returns
    -------
    array of the shape of one measure, after the batch axes

    Examples
    --------
    >>> import numpy as np, otxp
    >>> ends = np.eye(5)[[0, 4]]
    >>> otxp.barycenter(otxp.Grid(np.arange(5.0)), ends, eps=0.1).round(2)
    array([0., 0., 1., 0., 0.])
    """
    problem, layout = _admit(cost, measures, weights, eps, debias)
    stack, lib = problem.stack, library(problem.weights)
    stop = stopping(stack.a, tol, max_iter, warn, progress)
    if iters is not None:
        result = lib.compiled(textbook_barycenter, problem, iters=count("iters", iters))
        return unflatten_cells(result, layout)
    result, error, n_iter = lib.opaque(solve_barycenter, problem, stop=stop)
    if stack.cost.may_forbid and not lib.known(error <= stop.tol):
        lib.report(raise_if_infeasible, lib.opaque(_is_stranded, stack), staged=False)
    if warn and not lib.known(error <= stop.tol):
        lib.report(functools.partial(warn_if_unconverged, stop), error, error <= stop.tol, n_iter)
    advice = "Pass iters= to differentiate through that many steps."
    return unflatten_cells(
        without_derivative("a converged barycenter", result, problem, advice), layout
    )


def _admit(
    cost: Any, measures: Any, weights: Any, eps: Any, debias: bool
) -> tuple[Barycentric, tuple[int, ...] | None]:
    if measures is None:
        raise TypeError("measures is None, but must be an array.")
    arrays, _ = convert(cost, {"measures": measures}, {"weights": weights})
    compare_labels(
        (("measures", measures, -1), ("cost", cost, 0)),
        (("measures", measures, 0), ("weights", weights, -1)),
        (("the cost's rows", cost, 0), ("its columns", cost, 1)),
    )
    layout = grid_layout(arrays) if isinstance(cost, Grid) else None
    measures, weights, sound = _normalised(arrays["measures"], arrays["weights"], layout)
    lib, (k, n) = library(measures), measures.shape[-2:]
    xp = lib.xp
    if layout is None and (shape := cost_shape(arrays)) != (n, n):
        raise ValueError(
            f"measures has histograms of {n} entries, but cost is {shape[0]} x {shape[1]}. "
            "They must share one support."
        )

    # The mean measure settles the batch and the default eps.
    mean = lib.vecmat(weights, measures)
    ones = unflatten_cells(xp.ones_like(mean), layout)
    overall = admit_entropic(cost, ones, ones, eps, None, typical=mean)
    batch, stacked = tuple(overall.a.shape[:-1]), k + bool(debias)
    if isinstance(overall.cost, Dense):
        require_matrices((*batch, stacked, n, n), measures)
    level = xp.zeros_like(overall.a)
    if debias and layout is None:
        sound = sound & require(lib.opaque(_is_symmetric, overall), _explain_asymmetry)
        cells = xp.broadcast_to(lib.arange(n, level), level.shape)
        diagonal = overall.cost.entries(cells, cells)
        level = xp.where(diagonal < math.inf, diagonal / 2, level)

    def for_each_measure(x: Array) -> Array:
        shape = (*batch, stacked, *x.shape[len(batch) :])
        return xp.broadcast_to(xp.expand_dims(x, axis=len(batch)), shape)

    stack = tree_map(for_each_measure, overall)
    a = xp.concat([xp.broadcast_to(measures, (*batch, k, n)), stack.a[..., k:, :]], axis=-2)
    a = a * xp.where(sound[..., None], stack.a, math.nan)
    stack = stack.on(stack.cost.supported_on(a, stack.b), a, stack.b)
    problem = Barycentric(stack, xp.broadcast_to(weights, (*batch, k)), level[..., None, :])
    return lib.in_grad_mode(problem), layout


def _normalised(
    given: Array, weights: Array | None, layout: tuple[int, ...] | None
) -> tuple[Array, Array, Array]:
    """The measures (..., k, n) and their weights, each with mass 1, and whether they are sound."""
    measures, lib = flatten_cells("measures", given, layout), library(given)
    if measures.ndim < 2 or 0 in measures.shape[-2:]:
        raise ValueError(
            f"measures has shape {tuple(given.shape)}, but must hold k histograms, as "
            "(..., k, n) or (..., k, *grid)."
        )
    k = measures.shape[-2]
    weights = lib.full((k,), 1.0, measures) if weights is None else weights
    if weights.shape[-1:] != (k,):
        raise ValueError(f"weights has shape {tuple(weights.shape)}, but there are {k} measures.")
    broadcast_batches(measures=measures.shape[:-2], weights=weights.shape[:-1])
    # A measure without weight may be padding. If it is a real one, its derivative needs it.
    usable = are_weights(lib.constant(measures))
    measures = lib.xp.where(usable | (weights[..., None] != 0), measures, 1.0)
    sound = require_weights("measures", measures)[..., 0] & require_weights("weights", weights)
    sound = lib.xp.all(sound, axis=-1, keepdims=True)
    return measures / lib.total(measures), weights / lib.total(weights), sound


def _is_stranded(stack: Entropic) -> Array:
    """Whether some mass has no allowed pair at all."""
    xp = library(stack.a).xp
    stranded = (stack.cost.minima(xp.zeros_like(stack.b)) == math.inf) & (stack.a > 0)
    return xp.any(stranded, axis=(-2, -1))[..., None]


def _is_symmetric(problem: Entropic) -> Array:
    """Whether C and C.T have the same product with a vector that follows no pattern."""
    lib, cost = library(problem.a), problem.cost
    xp = lib.xp
    probe = 2 + xp.sin(lib.arange(cost.shape[1], problem.a, problem.a.dtype) ** 2)

    def products(block: Array, probe: Array) -> Array:
        finite = xp.where(block < math.inf, block, 0.0)
        terms = finite, xp.abs(finite), xp.astype(block == math.inf, block.dtype)
        return xp.concat([lib.dot(x, probe) for x in terms], axis=-1)

    here, there = (c.map_rows(products, shared=(probe,)) for c in (cost, cost.transposed))
    size = xp.stack([here[..., 1], here[..., 1], here[..., 2]], axis=-1)
    return xp.all(xp.abs(here - there) <= 100 * ulp(size) * size, axis=-1)


def _explain_asymmetry(fine: Any) -> str:
    return (
        f"cost differs from its transpose in row {first_at(~fine)[0][-1]}, but debiasing needs a "
        "symmetric cost. Pass debias=False."
    )
