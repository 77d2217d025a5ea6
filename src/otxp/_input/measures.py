"""Histograms on a shared support, and their shares in a barycenter."""

import math

from .._arrays import Array, Host, Shape, library, tree_map, ulp
from .._core.entries import pair_costs
from .._core.problem import Problem
from .._costs.dense import Dense
from .._costs.grid import supported_on
from .._errors import Sound, first_at, require, require_matrices, spoilt
from .._kernels import opaque
from .._sinkhorn.barycenter import Barycentric
from .._sinkhorn.defaults import barycenter_eps
from .checks import broadcast_batches, flatten_cells, unflatten_cells
from .convert import as_real
from .entropic import with_eps
from .labels import compare_labels
from .pairs import Pairs
from .problem import admit, convert_with, form_of
from .weights import are_weights, require_weights


def admit_measures(
    cost: object, given: object, shares: object, eps: object, debias: bool
) -> Barycentric:
    form = form_of(cost)
    if isinstance(form, Pairs):
        raise TypeError(
            "cost is sparse, but a barycenter takes a matrix, a PointCloud or a Grid. In a matrix, "
            "+inf forbids a pair."
        )
    histograms: dict[str, object] = {"measures": as_real("measures", given)}
    arguments = convert_with(form, histograms, weights=shares, eps=eps)
    compare_labels(
        (("measures", given, -1), ("cost", cost, 0)),
        (("measures", given, 0), ("weights", shares, -1)),
        (("the cost's rows", cost, 0), ("its columns", cost, 1)),
    )
    outline, arrays = form._outline(arguments), arguments.arrays
    measures, weights, sound = _normalised(
        arrays["measures"], arrays.get("weights"), outline.layout
    )
    lib, (k, n) = library(measures), measures.shape[-2:]
    xp = lib.xp
    if outline[:2] != (n, n):
        raise ValueError(
            f"measures has histograms of {n} entries, but cost is {outline.n} x {outline.m}. "
            "They must share one support."
        )

    # The support is checked as a problem in which every cell has weight 1.
    ones = unflatten_cells(xp.ones_like(lib.vecmat(weights, measures)), outline.layout)
    support, numbers, _ = admit(form, ones, ones, eps=eps)
    batch, stacked = tuple(support.a.shape[:-1]), k + bool(debias)
    measures, weights = (
        xp.broadcast_to(measures, (*batch, k, n)),
        xp.broadcast_to(weights, (*batch, k)),
    )
    if isinstance(support.cost, Dense):
        require_matrices((*batch, stacked, n, n), measures)
    if eps is None:
        eps = numbers["eps"] = opaque(
            barycenter_eps, support, measures, weights, debias=bool(debias)
        )
    overall, level = with_eps(form, support, numbers["eps"], eps), xp.zeros_like(support.a)
    if debias and outline.layout is None:
        sound = sound & require(opaque(_is_symmetric, support), _explain_asymmetry)
        cells = xp.broadcast_to(lib.arange(n, level), level.shape)
        diagonal = pair_costs(support.cost, cells, cells)
        level = xp.where(diagonal < math.inf, diagonal / 2, level)

    def for_each_measure(x: Array) -> Array:
        shape = (*batch, stacked, *x.shape[len(batch) :])
        return xp.broadcast_to(xp.expand_dims(x, axis=len(batch)), shape)

    stack = tree_map(for_each_measure, overall)
    a = xp.concat([measures, stack.a[..., k:, :]], axis=-2) * spoilt(support.a, sound)[..., None, :]
    stack = stack.on(supported_on(stack.cost, a, stack.b), a, stack.b)
    return lib.in_grad_mode(Barycentric(stack, weights, level[..., None, :], lib.constant(weights)))


def _normalised(
    given: Array, weights: Array | None, layout: Shape | None
) -> tuple[Array, Array, Sound]:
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
    real = usable | (weights[..., None] != 0)
    measures = lib.xp.where(real, measures, 1.0)
    each = require_weights("measures", measures)
    sound = (each if isinstance(each, bool) else lib.xp.all(each, axis=-2)) & require_weights(
        "weights", weights
    )
    if lib.may_differentiate(weights):  # The slope towards what stands in for junk means nothing.
        weights = lib.xp.where(real[..., 0], weights, 0.0)
    return measures / lib.total(measures), weights / lib.total(weights), sound


def _is_symmetric(problem: Problem) -> Array:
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


def _explain_asymmetry(fine: Host) -> str:
    return (
        f"cost differs from its transpose in row {first_at(~fine)[0][-1]}, but debiasing needs a "
        "symmetric cost. Pass debias=False."
    )
