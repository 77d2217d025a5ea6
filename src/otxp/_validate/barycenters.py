"""The clouds of a free barycenter, their shares in it, and its first points."""

import math

import numpy as np

from .._backend import Array, Host, Shape, library, tree_map, ulp
from .._barycenters.fixed_support import Barycentric
from .._barycenters.free_support import Free, Stack
from .._compiled import run_detached
from .._core.entries import pair_costs
from .._core.problem import Problem
from .._costs.dense import Dense
from .._costs.grid import supported_on
from .._errors import Valid, first_at, nan_unless, require, require_matrices, require_memory
from .._exact.host import rounding_of
from .._sinkhorn.defaults import barycenter_eps
from .arrays import as_real, as_rows, compare_labels
from .checks import broadcast_batches, count, flatten_cells, positive, spread, unflatten_cells
from .clouds import check_stack
from .entropic import with_eps
from .points import check_points, usable
from .problem import check_problem, convert_with, form_of
from .sparse import Pairs
from .weights import are_weights, as_weights, require_weights

# Histograms on a shared support, and their shares in a barycenter.


def check_measures(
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
    measures, weights, valid = _normalised(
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
    support, numbers, _ = check_problem(form, ones, ones, eps=eps)
    batch, stacked = tuple(support.a.shape[:-1]), k + bool(debias)
    measures, weights = (
        xp.broadcast_to(measures, (*batch, k, n)),
        xp.broadcast_to(weights, (*batch, k)),
    )
    if isinstance(support.cost, Dense):
        require_matrices((*batch, stacked, n, n), measures)
    if eps is None:
        eps = numbers["eps"] = run_detached(
            barycenter_eps, support, measures, weights, debias=bool(debias)
        )
    overall, level = with_eps(form, support, numbers["eps"], eps), xp.zeros_like(support.a)
    if debias and outline.layout is None:
        valid = valid & require(run_detached(_is_symmetric, support), _explain_asymmetry)
        cells = xp.broadcast_to(lib.arange(n, level), level.shape)
        diagonal = pair_costs(support.cost, cells, cells)
        level = xp.where(diagonal < math.inf, diagonal / 2, level)

    def for_each_measure(x: Array) -> Array:
        shape = (*batch, stacked, *x.shape[len(batch) :])
        return xp.broadcast_to(xp.expand_dims(x, axis=len(batch)), shape)

    stack = tree_map(for_each_measure, overall)
    a = (
        xp.concat([measures, stack.a[..., k:, :]], axis=-2)
        * nan_unless(support.a, valid)[..., None, :]
    )
    stack = stack.on(supported_on(stack.cost, a, stack.b), a, stack.b)
    return lib.in_grad_mode(Barycentric(stack, weights, level[..., None, :], lib.constant(weights)))


def _normalised(
    given: Array, weights: Array | None, layout: Shape | None
) -> tuple[Array, Array, Valid]:
    """The measures (..., k, n) and their weights, each with mass 1, and whether they are valid."""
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
    valid = (each if isinstance(each, bool) else lib.xp.all(each, axis=-2)) & require_weights(
        "weights", weights
    )
    if lib.may_differentiate(weights):  # The slope towards what stands in for junk means nothing.
        weights = lib.xp.where(real[..., 0], weights, 0.0)
    return measures / lib.total(measures), weights / lib.total(weights), valid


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


# Arrays of the size of all clouds and of the barycenter beside each, that a step keeps at once.
COPIES = 8


def check_free(
    clouds: object, a: object, weights: object, init: object, size: object, eps: object
) -> Free:
    if eps is None:
        raise TypeError("eps is None, but must be 0 for exact plans, or positive.")
    exact = isinstance(eps, int | float | np.number) and eps == 0
    (y, masses), given = check_stack(
        clouds, a, weights=weights, init=init, eps=None if exact else eps
    )
    if 0 in y.shape[-3:]:
        raise ValueError(f"clouds has shape {tuple(y.shape)}, so it holds no points.")
    lib, arrays, (k, n, d) = library(y), given.arrays, y.shape[-3:]
    shares = as_weights("weights", arrays.get("weights"), k, "there are {} clouds", y)
    if isinstance(clouds, list | tuple):
        for i in range(k):
            if 0 in arrays[f"clouds[{i}]"].shape and (
                weights is None or lib.known(shares[..., i] > 0)
            ):
                raise ValueError(f"clouds[{i}] has no points. Leave it out.")
        compare_labels((("init's columns", init, 1), ("clouds[0]'s", clouds[0], 1)))
    start, blur = _as_start(arrays.get("init"), size, d), arrays.get("eps")
    number = start.shape[-2] if start is not None else n if size is None else count("size", size)
    batch = broadcast_batches(
        clouds=y.shape[:-3],
        a=masses.shape[:-2],
        weights=shares.shape[:-1],
        init=() if start is None else start.shape[:-2],
        eps=() if blur is None else blur.shape,
    )
    shape = (*batch, k, n + number, d)
    require_memory(f"A barycenter of {number} points", shape, y, COPIES, "Lower size.")
    stack, valid = _checked(spread(y, batch, 3), spread(masses, batch, 2), spread(shares, batch, 1))
    if start is not None:
        each = lib.full((1,), 1.0, y)
        start, fine = usable(
            "init", spread(start, batch, 2), each, directions=False, remedy="leave init out"
        )
        valid = valid & fine
    if blur is not None:
        advice = " For exact plans, pass the plain number 0."
        blur = positive("eps", spread(blur, batch, 0)[..., None], eps, advice=advice)
    stack = stack._replace(
        a=nan_unless(stack.a, valid if isinstance(valid, bool) else valid[..., None])
    )
    ulps = [coarse for name, coarse in given.ulps.items() if name.partition("[")[0] == "a"]
    return Free(stack, start, number, blur, rounding_of([ulp(y), *ulps]))


def _as_start(init: Array | None, size: object, d: int) -> Array | None:
    if init is None:
        return None
    x = as_rows(init)
    if x.ndim < 2 or x.shape[-2] == 0 or x.shape[-1] != d:
        raise ValueError(
            f"init has shape {tuple(init.shape)}, but must be (..., size, {d}): at least one "
            "point, of the clouds' dimension."
        )
    if size is not None and count("size", size) != x.shape[-2]:
        raise ValueError(f"size is {size}, but init has {x.shape[-2]} points. Leave size out.")
    return x


def _checked(y: Array, a: Array, weights: Array) -> tuple[Stack, Valid]:
    """A cloud without weight may be padding. If it is a real one, its derivative needs it."""
    lib, valid = library(y), require_weights("weights", weights)
    xp, idle = lib.xp, weights[..., None] == 0
    finite = xp.all(xp.all(xp.isfinite(y), axis=-1) | (a == 0), axis=-1, keepdims=True)
    junk = idle & ~(are_weights(lib.constant(a)) & finite)
    a, weights = xp.where(junk, 1.0, a), xp.where(junk[..., 0], 0.0, weights)
    fine = require_weights("a", a)
    y, placed = check_points("clouds", y, xp.where(idle, 0.0, a))
    if not isinstance(each := fine & placed, bool):
        valid = valid & xp.all(each, axis=-2)
    return Stack(y, a / lib.total(a), weights / lib.total(weights)), valid
