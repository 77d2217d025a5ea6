"""The arguments of the two barycenters: histograms on a fixed support, and clouds of points."""

import math

import numpy as np

from .._backend import Array, Host, Shape, arange, library, tree_map, ulp
from .._barycenters.fixed_support import Barycentric
from .._barycenters.free_support import Free, Stack
from .._barycenters.run import barycenter_eps
from .._compiled import run_detached
from .._core.entries import pair_costs
from .._core.problem import Problem
from .._costs.dense import Dense
from .._costs.grid import supported_on
from .._errors import (
    Valid,
    all_in_stack,
    first_at,
    for_matrices,
    nan_unless,
    require,
    require_matrices,
    require_memory,
)
from .._exact.vertex import rounding_of
from .arrays import (
    Arguments,
    as_real,
    broadcast_batches,
    flatten_cells,
    unflatten_cells,
    with_batch,
)
from .clouds import check_padding
from .costs import SYMMETRY_ROUNDINGS, Sizes
from .entropic import with_eps
from .labels import compare_labels
from .options import count, positive
from .points import as_points, check_points, valid_points
from .problem import check_problem, convert_with, form_of
from .sparse import Pairs
from .weights import as_weights, normalised_mixture

# A step of a free barycenter keeps this many arrays at once, each as large as all the clouds with a
# copy of the barycenter for each.
FREE_STEP_COPIES = 8


def check_measures(
    cost: object, given: object, shares: object, eps: object, debias: bool
) -> Barycentric:
    """The arguments of `otxp.barycenter`, as a stack of one transport problem for each measure.

    With ``debias`` the stack has one more, from the barycenter to itself.
    """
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
    sizes = form._sizes(arguments)
    measures, weights, valid = _histograms(arguments, sizes)
    lib, (k, n) = library(measures), measures.shape[-2:]
    xp = lib.xp

    # The support is checked as a problem in which every cell has weight 1.
    ones = unflatten_cells(xp.ones_like(measures[..., 0, :]), sizes.layout)
    support, numbers, _ = check_problem(form, ones, ones, eps=eps)
    batch, stacked = tuple(support.a.shape[:-1]), k + bool(debias)
    measures, weights = with_batch(measures, batch, 2), with_batch(weights, batch, 1)
    if isinstance(support.cost, Dense):
        require_matrices((*batch, stacked, n, n), measures)
    if eps is None:
        eps = numbers["eps"] = run_detached(
            barycenter_eps, support, measures, weights, debias=bool(debias)
        )
    entropic, half_diagonal = with_eps(form, support, numbers["eps"], eps), xp.zeros_like(support.a)
    if debias and sizes.layout is None:  # A grid is symmetric, with a diagonal of 0.
        valid = valid & require(run_detached(_is_symmetric, support), _explain_asymmetry)
        cells = xp.broadcast_to(arange(n, support.a), support.a.shape)
        diagonal = pair_costs(support.cost, cells, cells)
        half_diagonal = xp.where(diagonal < math.inf, diagonal / 2, half_diagonal)

    def for_each_measure(x: Array) -> Array:
        shape = (*batch, stacked, *x.shape[len(batch) :])
        return xp.broadcast_to(xp.expand_dims(x, axis=len(batch)), shape)

    stack = tree_map(for_each_measure, entropic)
    one_or_nan = nan_unless(support.a, valid)[..., None, :]
    a = xp.concat([measures, stack.a[..., k:, :]], axis=-2) * one_or_nan
    stack = stack.on(supported_on(stack.cost, a, stack.b), a, stack.b)
    problem = Barycentric(stack, weights, half_diagonal[..., None, :], lib.constant(weights))
    return lib.in_grad_mode(problem)


def _histograms(given: Arguments, sizes: Sizes) -> tuple[Array, Array, Valid]:
    """The measures (..., k, n) and their shares, each with mass 1, and whether they are valid."""
    measures = flatten_cells("measures", given.arrays["measures"], sizes.layout)
    if measures.ndim < 2 or 0 in measures.shape[-2:]:
        raise ValueError(
            f"measures has shape {tuple(given.arrays['measures'].shape)}, but must hold k "
            "histograms, as (..., k, n) or (..., k, *grid)."
        )
    k, n = measures.shape[-2:]
    if (sizes.n, sizes.m) != (n, n):
        raise ValueError(
            f"measures has histograms of {n} entries, but cost is {sizes.n} x {sizes.m}. They must "
            "share one support. The cost comes first, and each histogram is a row: POT's "
            "barycenter(A, M) is otxp.barycenter(M, A.T)."
        )
    weights = given.arrays.get("weights")
    shares = as_weights("weights", weights, k, "there are {} measures", measures)
    broadcast_batches(measures=measures.shape[:-2], weights=shares.shape[:-1])
    return normalised_mixture("measures", measures, shares)


def _is_symmetric(problem: Problem) -> Array:
    """For each row, whether C and C.T have the same product with a vector without a pattern.

    Unlike a comparison of the entries, this needs no matrix, and so serves a streamed cost too.
    """
    lib, cost = library(problem.a), problem.cost
    xp = lib.xp
    probe = 2 + xp.sin(arange(cost.shape[1], problem.a, problem.a.dtype) ** 2)

    def products(block: Array, probe: Array) -> Array:
        finite = xp.where(block < math.inf, block, 0.0)
        terms = finite, xp.abs(finite), xp.astype(block == math.inf, block.dtype)
        return xp.concat([lib.dot(x, probe) for x in terms], axis=-1)

    here, there = (c.map_rows(products, shared=(probe,)) for c in (cost, cost.transposed))
    size = xp.stack([here[..., 1], here[..., 1], here[..., 2]], axis=-1)
    return xp.all(xp.abs(here - there) <= SYMMETRY_ROUNDINGS * ulp(size) * size, axis=-1)


def _explain_asymmetry(fine: Host) -> str:
    return (
        f"cost differs from its transpose in row {first_at(~fine)[0][-1]}, but debiasing needs a "
        "symmetric cost. Pass debias=False."
    )


def check_free(
    clouds: object, a: object, weights: object, init: object, size: object, eps: object
) -> Free:
    """The arguments of `otxp.free_barycenter`."""
    if eps is None:
        raise TypeError("eps is None, but must be 0 for exact plans, or positive.")
    exact = isinstance(eps, int | float | np.number) and eps == 0
    (y, masses), given = check_padding(
        clouds, "a", a, True, weights=weights, init=init, eps=None if exact else eps
    )
    if 0 in y.shape[-3:]:
        raise ValueError(f"clouds has shape {tuple(y.shape)}, so it holds no points.")
    lib, arrays, (k, n, d) = library(y), given.arrays, y.shape[-3:]
    shares = as_weights("weights", arrays.get("weights"), k, "there are {} clouds", y)
    if isinstance(clouds, list | tuple):
        for i in range(k):
            empty = 0 in arrays[f"clouds[{i}]"].shape
            if empty and (weights is None or lib.known(shares[..., i] > 0)):
                raise ValueError(f"clouds[{i}] has no points. Leave it out.")
        compare_labels((("init's columns", init, 1), ("clouds[0]'s", clouds[0], 1)))

    start, regularisation = arrays.get("init"), arrays.get("eps")
    number = n if size is None else count("size", size)
    if start is not None:
        start = as_points("init", start, ("clouds", y), count="size")
        if size is not None and number != start.shape[-2]:
            raise ValueError(
                f"size is {size}, but init has {start.shape[-2]} points. Leave size out."
            )
        number = start.shape[-2]
    batch = broadcast_batches(
        clouds=y.shape[:-3],
        a=masses.shape[:-2],
        weights=shares.shape[:-1],
        init=() if start is None else start.shape[:-2],
        eps=() if regularisation is None else regularisation.shape,
    )
    shape = (*batch, k, n + number, d)
    require_memory(f"A barycenter of {number} points", shape, y, FREE_STEP_COPIES, "Lower size.")

    stack, valid = _checked_stack(y, masses, shares, batch)
    if start is not None:
        start, one = with_batch(start, batch, 2), lib.full((1,), 1.0, y)
        start, fine = valid_points("init", start, one, remedy="leave init out")
        valid = valid & fine
    if regularisation is not None:
        advice = " For exact plans, pass the plain number 0."
        regularisation = with_batch(regularisation, batch, 0)[..., None]
        regularisation = positive("eps", regularisation, eps, advice=advice)
    stack = stack._replace(a=nan_unless(stack.a, for_matrices(valid)))
    ulps = [spacing for name, spacing in given.ulps.items() if name.partition("[")[0] == "a"]
    return Free(stack, start, number, regularisation, rounding_of([ulp(y), *ulps]))


def _checked_stack(y: Array, a: Array, shares: Array, batch: Shape) -> tuple[Stack, Valid]:
    """Check the values of the clouds (..., k, n, d), of their weights and of their shares."""
    xp = library(y).xp
    y, a, shares = with_batch(y, batch, 3), with_batch(a, batch, 2), with_batch(shares, batch, 1)
    finite = xp.all(xp.all(xp.isfinite(y), axis=-1) | (a == 0), axis=-1, keepdims=True)
    masses, normalised_shares, valid = normalised_mixture("a", a, shares, finite)
    y, each = check_points("clouds", y, xp.where(shares[..., None] == 0, 0.0, a))
    return Stack(y, masses, normalised_shares), valid & all_in_stack(each)
