"""Where a solve begins: a first potential, and a first eps."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._arrays import Array, library, replace, ulp
from .._core.cost import Cost
from .._core.entries import at_even_quantiles
from .._costs.coarse import Coarse
from .._costs.grid import layout_of
from .loop import COOLING
from .options import Focus, Options
from .problem import Entropic
from .scaling import Scaling, best_response, c_transform

# Annealing starts at about this share of a typical cost: from there a stage takes a few passes.
FIRST_EPS = 0.5
# Rows that are sampled to find the typical cost. A rough figure is enough.
SAMPLED_ROWS = 3
# A coarse problem may take this many iterations, or as many as read this many pairs in all, where
# no pass counts for fewer pairs than the third number.
COARSE_ITERATIONS, MOST_PAIRS, LEAST_PASS = 200, 2**31, 2**20
# Up to this many pairs, it also settles the light mass that must go far, as outliers must. That may
# take a thousand iterations, which the finer problems are then spared.
SETTLED_PAIRS = 2**23
# With a smaller max_iter, no iteration can be spared for a coarse problem.
FEWEST_ITERATIONS = 4

Presolve: TypeAlias = Callable[[Entropic, Options, Coarse | None], tuple[Scaling, Array]]


class Start(NamedTuple):
    g: Array
    eps: Array
    n_iter: Array | int = 0  # Iterations that were already spent on all the pairs.


def cold_start(
    problem: Entropic, coarse: Coarse | None, presolve: Presolve, options: Options
) -> Start:
    """From the solution of a ``coarse`` problem if there is one, and else from scratch."""
    if coarse is None or options.max_iter < FEWEST_ITERATIONS:
        # From each column's least cost, no column of the first kernel underflows.
        absent = library(problem.a).xp.where(problem.a > 0, 0 * problem.a, -math.inf)
        least = c_transform(problem.transposed, absent)
        eps = first_eps(problem, least)
        return Start(first_potential(replace(problem, eps=eps), least), eps)
    cheaper, same_pairs = coarsened(problem, coarse), coarse.cost.shape == problem.cost.shape
    rough = coarse_options(coarse, options)._replace(progress=options.progress and same_pairs)
    scaling, n_iter = presolve(cheaper, rough, coarse.coarser())

    def response(cost: Cost, b: Array) -> Array:
        across, level = cheaper.on(cost, cheaper.a, b), cheaper.target.dual(scaling.g)
        return best_response(across.transposed, cheaper.best_f(scaling.softmin), level)

    return Start(coarse.extend(scaling.g, response), coarse.eps, n_iter if same_pairs else 0)


def coarsened(problem: Entropic, coarse: Coarse) -> Entropic:
    return replace(problem.on(coarse.cost, coarse.a, coarse.b), eps=coarse.eps)


def coarse_options(coarse: Coarse, options: Options) -> Options:
    pairs, is_grid = coarse.cost.pairs, layout_of(coarse.cost) is not None
    most = max(COARSE_ITERATIONS, MOST_PAIRS // (LEAST_PASS if is_grid else max(pairs, LEAST_PASS)))
    focus = Focus.VALUE if pairs <= SETTLED_PAIRS and not is_grid else Focus.MASS
    return Options(coarse.tol, min(most, options.max_iter // 2), focus=focus)


def first_potential(problem: Entropic, g: Array) -> Array:
    """The columns' least costs ``g``, as a potential that their marginal allows."""
    xp = library(g).xp
    if problem.partial:
        return warm_start(problem, xp.minimum(g, problem.bounds[1].last(g)))
    return g if problem.balanced else warm_start(problem, problem.target.prox(g, problem.eps))


def warm_start(problem: Entropic, g: Array) -> Array:
    """``g`` without a constant that would only cost digits."""
    absorbed = g + problem.eps * library(g).xp.log(problem.target.shares)
    return problem.recentred(c_transform(problem, absorbed), g)


def first_eps(problem: Entropic, g: Array) -> Array:
    """eps times the power of `COOLING` that comes closest below a share of the typical cost."""
    lib, eps = library(g), problem.eps
    xp, rows = lib.xp, at_even_quantiles(problem.a, SAMPLED_ROWS)
    costs = problem.excess_costs(rows, g[..., None, :]) / eps[..., None]
    # A geometric mean for each row, of what the dtype can resolve. The least one counts, since
    # potentials that once grew to the size of an outlier's costs would keep their rounding.
    weights = xp.where((costs > 0) & (costs < 1 / ulp(eps)), problem.b[..., None, :], 0.0)
    total = lib.total(weights)[..., 0]
    means = lib.dot(weights, xp.log1p(costs))[..., 0] / total
    typical = lib.least(xp.where(total > 0, means, math.inf))
    typical = xp.where(typical < math.inf, typical, 0.0)
    if problem.relaxed:  # Above rho, plain iterations converge at once.
        typical = lib.at_most(typical, -xp.log(eps * (problem.source.slack + problem.target.slack)))
    stages = xp.floor((typical + math.log(FIRST_EPS)) / math.log(COOLING))
    return xp.where(stages > 0, eps * COOLING**stages, eps)
