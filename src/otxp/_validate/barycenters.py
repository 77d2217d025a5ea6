"""The arguments of the two barycenters: histograms on a fixed support, and clouds of points."""

import math
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, Shape, arange, library, replace, tree_map, ulp
from .._barycenters.exact import MOST_PAIRS, Exact
from .._barycenters.fixed_support import Barycentric
from .._barycenters.free_support import Free, Stack
from .._barycenters.run import barycenter_eps
from .._compiled import run_detached
from .._core.arithmetic import log_of_positive
from .._core.entries import pair_costs
from .._core.marginal import Relaxed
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
    as_real,
    broadcast_batches,
    flatten_cells,
    unflatten_cells,
    with_batch,
)
from .clouds import check_padding
from .costs import SYMMETRY_ROUNDINGS, Form, Sizes
from .entropic import by_side, with_eps
from .labels import compare_labels
from .options import count, positive
from .points import as_points, check_points, valid_points
from .problem import check_problem, convert_with, form_of
from .sparse import Pairs
from .weights import as_weights, normalised_mixture

# A step of a free barycenter keeps this many arrays at once, each as large as all the clouds with a
# copy of the barycenter for each.
FREE_STEP_COPIES = 8
FOR_EXACT = " For exact plans, pass the plain number 0."


def is_exact(eps: object) -> bool:
    return isinstance(eps, int | float | np.number) and bool(eps == 0)


class _Histograms(NamedTuple):
    form: Form
    sizes: Sizes
    measures: Array  # (..., k, n), each of mass 1.
    weights: Array  # (..., k), of mass 1.
    given: Array  # The measures with the masses that they came with.
    valid: Valid

    def support(self, **numbers: object) -> tuple[Problem, dict[str, Array]]:
        """The cost, checked as that of a problem in which every cell has weight 1."""
        ones = library(self.measures).xp.ones_like(self.measures[..., 0, :])
        ones = unflatten_cells(ones, self.sizes.layout)
        return check_problem(self.form, ones, ones, balanced=True, entropic=False, **numbers)[:2]


def check_exact_measures(
    cost: object, given: object, shares: object, rho: object, iters: object
) -> Exact:
    """The arguments of `otxp.barycenter` with eps=0."""
    if by_side(rho) or iters is not None:
        name = "rho" if iters is None else "iters"
        raise ValueError(f"eps is 0, but {name} needs a positive eps. Leave {name} out.")
    found = _histograms(cost, given, shares)
    lib, (k, n) = library(found.measures), found.measures.shape[-2:]
    used = (found.measures > 0) & (found.weights[..., None] > 0)
    counts = lib.peek(lib.xp.count_nonzero(used, axis=(-2, -1)))
    if n * max(n, rows := k * n if counts is None else int(counts.max(initial=0))) > MOST_PAIRS:
        raise ValueError(
            f"eps is 0, with {n} cells and {rows} entries of measures that may have mass. But the "
            f"exact barycenter takes at most {math.isqrt(MOST_PAIRS)} cells, and the product of "
            f"those two numbers may be at most {MOST_PAIRS:,}. Pass a positive eps, or call "
            "otxp.free_barycenter."
        )
    support = found.support()[0]
    batch, a = tuple(support.a.shape[:-1]), nan_unless(support.a, found.valid)
    require_matrices((*batch, n, n), a)
    measures, weights = found.measures * a[..., None, :], with_batch(found.weights, batch, 1)
    return lib.in_grad_mode(Exact(support.cost, measures, weights))


def check_measures(
    cost: object, given: object, shares: object, eps: object, debias: bool, rho: object = None
) -> Barycentric:
    """The arguments of `otxp.barycenter`, as a stack of one transport problem for each measure.

    With ``debias`` the stack has one more, from the barycenter to itself.
    """
    if isinstance(rho, tuple):
        raise TypeError("rho is a tuple, but a barycenter takes one value for both sides.")
    rhos = by_side(rho)
    found = _histograms(cost, given, shares, eps=eps, **rhos)
    (form, sizes, measures, weights, _, valid), lib = found, library(found.measures)
    (support, numbers), xp, (k, n) = found.support(eps=eps, **rhos), lib.xp, measures.shape[-2:]
    batch, stacked = tuple(support.a.shape[:-1]), k + bool(debias)
    measures, weights = with_batch(measures, batch, 2), with_batch(weights, batch, 1)
    if isinstance(support.cost, Dense):
        require_matrices((*batch, stacked, n, n), measures)
    if eps is None:
        eps = numbers["eps"] = run_detached(
            barycenter_eps, support, measures, weights, debias=bool(debias)
        )
    entropic = with_eps(form, support, positive("eps", numbers["eps"], eps, advice=FOR_EXACT), eps)
    half_diagonal, scale = xp.zeros_like(support.a), None
    if rhos:
        rho = positive("rho", numbers["rho"], rho, advice=" For equal masses, leave rho out.")
        side, damping = Relaxed.like(support.source, rho), rho / (rho + entropic.eps)
        entropic = replace(entropic, source=side, target=side)
        measures, weights, scale = _of_mass_one(found.given, measures, weights, damping, debias)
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
    problem = Barycentric(stack, weights, half_diagonal[..., None, :], lib.constant(weights), scale)
    return lib.in_grad_mode(problem)


def _of_mass_one(
    given: Array, measures: Array, weights: Array, damping: Array, debias: bool
) -> tuple[Array, Array, Array]:
    """For a problem with rho: measures of mass 1, their weights, and a factor for the result.

    A measure's mass acts exactly as a factor on its weight. Taking it out keeps terms of the size
    of rho out of the potentials, where they would round the costs away.
    """
    lib = library(given)
    xp, masses = lib.xp, lib.total(lib.xp.where((given >= 0) & (given < math.inf), given, 0.0))
    masses = xp.where((masses > 0) & (masses < math.inf), masses, 1.0)[..., 0]  # Else padding.
    if not debias:
        # The solver's entropic term is KL(P | a x 1). For this power of a, it is the entropy of P.
        measures = xp.where(
            measures == 0, 0.0, xp.exp(damping[..., None] * log_of_positive(measures))
        )
        totals = lib.total(measures)
        measures, masses = measures / totals, masses**damping * totals[..., 0]
    weights = weights * masses ** (1 / (1 + damping))
    return measures, weights / lib.total(weights), lib.total(weights) ** (1 + damping)


def _histograms(cost: object, given: object, shares: object, **numbers: object) -> _Histograms:
    """Check the measures and their shares, and the shape of the cost."""
    form = form_of(cost)
    if isinstance(form, Pairs):
        raise TypeError(
            "cost is sparse, but a barycenter takes a matrix, a PointCloud or a Grid. In a matrix, "
            "+inf forbids a pair."
        )
    histograms: dict[str, object] = {"measures": as_real("measures", given)}
    arguments = convert_with(form, histograms, weights=shares, **numbers)
    compare_labels(
        (("measures", given, -1), ("cost", cost, 0)),
        (("measures", given, 0), ("weights", shares, -1)),
        (("the cost's rows", cost, 0), ("its columns", cost, 1)),
    )
    sizes, arrays = form._sizes(arguments), arguments.arrays
    measures = flatten_cells("measures", arrays["measures"], sizes.layout)
    if measures.ndim < 2 or 0 in measures.shape[-2:]:
        raise ValueError(
            f"measures has shape {tuple(arrays['measures'].shape)}, but must hold k "
            "histograms, as (..., k, n) or (..., k, *grid)."
        )
    k, n = measures.shape[-2:]
    if (sizes.n, sizes.m) != (n, n):
        raise ValueError(
            f"measures has histograms of {n} entries, but cost is {sizes.n} x {sizes.m}. They must "
            "share one support. The cost comes first, and each histogram is a row: POT's "
            "barycenter(A, M) is otxp.barycenter(M, A.T)."
        )
    weights = as_weights("weights", arrays.get("weights"), k, "there are {} measures", measures)
    broadcast_batches(measures=measures.shape[:-2], weights=weights.shape[:-1])
    normalised, weights, valid = normalised_mixture("measures", measures, weights)
    return _Histograms(form, sizes, normalised, weights, measures, valid)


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
    (y, masses), given = check_padding(
        clouds, "a", a, True, weights=weights, init=init, eps=None if is_exact(eps) else eps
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
        regularisation = with_batch(regularisation, batch, 0)[..., None]
        regularisation = positive("eps", regularisation, eps, advice=FOR_EXACT)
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
