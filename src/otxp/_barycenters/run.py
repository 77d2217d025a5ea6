"""From checked histograms to their barycenter: its default eps, the solve, and the warnings.

Debiasing undoes the blur of the kernel. If that blur is wider than a cell, the error hardly sees
the finest detail, and the minimiser may even be a few spikes. So the default eps stays small, and
the result at a larger one is checked.
"""

import contextlib
import functools
import math

import numpy as np

from .._backend import Array, Host, library, ulp, vecmat
from .._compiled import run_detached
from .._core.arithmetic import log_of_positive
from .._core.entries import at_even_quantiles, whole_rows
from .._core.problem import Problem
from .._core.statistics import may_forbid
from .._errors import warn_or_nan, warn_unconverged
from .._sinkhorn.defaults import default_eps
from .._sinkhorn.failure import raise_if_infeasible, warn_if_unconverged
from .._sinkhorn.problem import Options
from .._sinkhorn.progress import closing_bar
from .derivative import implicit_barycenter
from .fixed_support import Averaged, Barycentric, resume, solve_barycenter, unrolled_barycenter

# A debiased barycenter's default eps lets the kernel's blur move this share of a measure's mass.
# The barycenter is then determined to within three times that share.
LARGEST_BLUR = 0.002
# Cells that are sampled for the cost between neighbours. A rough figure is enough.
CELLS = 12
# A debiased barycenter is too spiky if its entropy is this far below that of its measures. It then
# covers a quarter fewer cells than they do.
SPIKY = 0.3
# Further steps may move a debiased barycenter by this much in L1, as another eps would too.
UNSETTLED = 0.01
# Up to this many times the cost between neighbouring cells, eps leaves all detail determined.
WIDE_BLUR = 1.1
# Above that, the solve goes on for three times its iterations and this many more, or to a hundredth
# of tol, to see whether the histogram has settled.
FURTHER_STEPS = 100


def run_barycenter(problem: Barycentric, options: Options, iters: int | None) -> Array:
    """The histogram, with its derivative."""
    if iters is None:
        histogram = _converged(problem, options)
    else:
        histogram = library(problem.weights).compiled(unrolled_barycenter, problem, iters=iters)
    return histogram if problem.scale is None else problem.scale * histogram


def _converged(problem: Barycentric, options: Options) -> Array:
    lib, stack = library(problem.weights), problem.stack
    with closing_bar() if options.progress else contextlib.nullcontext():
        found = run_detached(solve_barycenter, problem, options=options)
    error, n_iter = found.error, found.n_iter
    if not lib.known(converged := error <= options.tol):
        if stack.balanced and may_forbid(stack.cost):
            lib.report(raise_if_infeasible, run_detached(_is_stranded, stack), staged=False)
        if options.warn:
            warn = functools.partial(warn_if_unconverged, options)
            found = warn_or_nan(found, ~converged, warn, error, converged, n_iter)
    if options.warn and problem.debiased:
        signs = run_detached(_signs_of_too_much_blur, problem, found, options=options)
        warn = functools.partial(_warn_if_too_blurred, options)
        found = warn_or_nan(found, _is_too_blurred(options, *signs), warn, *signs)
    return implicit_barycenter(problem, found, options)


def _is_stranded(stack: Problem) -> Array:
    """For the measures of a barycenter: whether some mass has no allowed pair at all."""
    xp = library(stack.a).xp
    stranded = (stack.cost.minima(xp.zeros_like(stack.b)) == math.inf) & (stack.a > 0)
    return xp.any(stranded, axis=(-2, -1))[..., None]


def barycenter_eps(support: Problem, measures: Array, weights: Array, *, debias: bool) -> Array:
    """The default eps for ``measures`` (..., k, n), on a ``support`` whose cells all have weight.

    Debiasing needs an eps that hardly blurs the measures, but none below the cost to a neighbour.
    """
    lib, cost = library(measures), support.cost
    xp, mean = lib.xp, vecmat(weights, measures)
    # Measures that all lie on one cell have no spread, so there that of the whole support counts.
    one_cell = xp.count_nonzero(mean, axis=-1, keepdims=True) == 1
    shares = xp.where(one_cell, support.a, mean)
    eps = default_eps(support.on(cost, shares, shares))
    if not debias:
        return eps
    # Among irregular cells, a plain mean would be that of the few isolated ones.
    gaps = _costs_to_neighbours(support, mean)
    cell = xp.minimum(xp.exp(xp.mean(xp.log(gaps), axis=-1, keepdims=True)), eps)
    zero = xp.zeros_like(mean)
    rows = cost.row_scales(zero, cell)
    kernel = cost.kernel(xp.where(rows < math.inf, rows, 0.0), zero, cell)
    blurred = kernel.times(measures.mT).mT / lib.at_least(kernel.rows(zero + 1), 1.0)[..., None, :]
    moved = lib.dot(weights, lib.total(xp.abs(blurred - measures))[..., 0])
    # The mass that a blur moves grows at most in proportion to its eps.
    return lib.clip(cell * LARGEST_BLUR / moved, cell, eps)


def _costs_to_neighbours(support: Problem, weights: Array) -> Array:
    """For a sample of cells, how far the second cheapest cost is above the least."""
    lib = library(weights)
    costs = whole_rows(support.cost, at_even_quantiles(weights, CELLS))
    costs = costs - lib.least(costs)
    return lib.least(lib.xp.where(costs > 0, costs, math.inf))[..., 0]


def _signs_of_too_much_blur(
    problem: Barycentric, found: Averaged, *, options: Options
) -> tuple[Array, Array]:
    """How far the histogram moves if the solve goes on, in L1; and how much entropy it lacks.

    An exact barycenter has at least the mean entropy of its measures (Agueh and Carlier, 2011).
    With rho it may keep little but the narrowest of them.
    """
    lib, stack, k = library(found.g), problem.stack, problem.weights.shape[-1]
    xp, measures = lib.xp, stack.a[..., :k, :]
    mean = xp.broadcast_to(problem.mean(measures), stack.a.shape)
    blurs = (stack.eps > WIDE_BLUR * lib.least(_costs_to_neighbours(stack, mean)))[..., 0, :]
    blurs = blurs & (found.error <= options.tol)

    def measured(_: object) -> tuple[Array, Array]:
        reachable = min(options.tol / 3, 16 * ulp(mean))
        finer = options._replace(tol=max(options.tol / 100, reachable), progress=False)
        limit = xp.where(blurs, 3 * found.n_iter + FURTHER_STEPS, 1)
        further = resume(problem, found, limit, options=finer)
        mass, entropies = lib.total(found.barycenter), _entropy(measures)[..., 0]
        moved = lib.total(xp.abs(further.barycenter - found.barycenter)) / mass
        least = lib.least(xp.where(problem.weights > 0, entropies, math.inf))
        expected = least if stack.relaxed else lib.dot(problem.weights, entropies)
        lack = expected - _entropy(found.barycenter / mass)
        return xp.where(blurs, moved, 0.0), xp.where(blurs, lack, 0.0)

    return lib.when(xp.any(blurs), measured, (xp.zeros_like(found.error),) * 2)


def _entropy(histogram: Array) -> Array:
    return -library(histogram).dot(histogram, log_of_positive(histogram))


def _is_too_blurred(options: Options, moved: Array, lost_entropy: Array) -> Array:
    return (lost_entropy > SPIKY) | (moved > max(UNSETTLED, math.sqrt(options.tol)))


def _warn_if_too_blurred(options: Options, moved: Host, lost_entropy: Host) -> None:
    if np.any(lost_entropy > SPIKY):
        found = "The result is far spikier than the measures."
    elif np.any(np.asarray(_is_too_blurred(options, moved, lost_entropy))):
        found = f"The error is within tol, but more steps move the histogram by {moved.max():.2g}."
    else:
        return
    warn_unconverged(
        f"eps is too large to debias this barycenter: it blurs the measures' detail. {found} "
        "Lower eps towards the cost between neighbouring cells, or pass debias=False."
    )
