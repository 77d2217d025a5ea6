"""Where a solve begins: a first potential, and a first eps."""

import math

from .._arrays import Array, library, replace, ulp
from .._core.cost import Coarser
from .._core.entries import at_quantiles
from .cells import from_cells, starts_from_cells
from .driver import COOLING
from .problem import Entropic
from .scaling import Guess, Start, best_response, c_transform
from .stopping import Stopping

# Annealing starts at about this share of a typical cost: from there a stage takes a few passes.
FIRST_EPS = 0.3
# Rows, and columns, that are sampled to find the typical cost. A rough figure is enough.
SAMPLE = 12
# A sample of the points stands for all of them down to about this share of the first eps.
SAMPLED_EPS = 1 / 16
# A smaller problem is solved no better than it resembles the real one.
SAMPLED_STOP, POOLED_STOP = Stopping(tol=3e-3, max_iter=200), Stopping(tol=1e-3, max_iter=500)


def start(problem: Entropic, solve: Guess, tol: float) -> Start:
    """A first g and a first eps, from the solution of a smaller problem where there is one."""
    if pooling := problem.cost.pooling:
        coarse = pooled(problem, pooling)
        return pooling.up(solve(coarse, POOLED_STOP, None).g), coarse.eps
    if starts_from_cells(problem):
        return from_cells(problem, solve, tol)
    lib, first_eps = library(problem.a), first_eps_for(problem)
    xp, stride = lib.xp, problem.cost.coarse_stride
    if stride is None:
        return first_potential(replace(problem, eps=first_eps)), first_eps

    def with_fewer_rows(problem: Entropic) -> Entropic:
        # The even share keeps a sample usable that happens to miss all the weight.
        a = problem.a[..., ::stride]
        a = a + xp.where(lib.total(a) > 0, 0.0, problem.source.mass)
        return replace(problem, cost=problem.cost.every(stride), source=problem.source.on(a))

    eps = lib.at_least(first_eps * SAMPLED_EPS, problem.eps)
    from_sample = with_fewer_rows(replace(problem, eps=eps)).transposed
    coarse = with_fewer_rows(from_sample)
    scaling = solve(coarse, SAMPLED_STOP, None)
    return best_response(from_sample, scaling.g, coarse.rows.earnings(scaling.softmin)), eps


def first_potential(problem: Entropic) -> Array:
    """Each column's least cost, so that no column of the first kernel underflows."""
    xp = library(problem.a).xp
    g = c_transform(problem.transposed, xp.log(xp.astype(problem.a > 0, problem.a.dtype)))
    if problem.partial:
        return warm_start(problem, xp.minimum(g, problem.bounds[1].last(g)))
    return g if problem.balanced else warm_start(problem, problem.target.damped(g, problem.eps))


def warm_start(problem: Entropic, g: Array) -> Array:
    """``g`` without a constant that would only cost digits."""
    absorbed = g + problem.eps * library(g).xp.log(problem.target.shares)
    return problem.recentred(c_transform(problem, absorbed), g)


def pooled(problem: Entropic, pooling: Coarser) -> Entropic:
    a, b = pooling.down(problem.a), pooling.down(problem.b)
    eps = library(a).at_least(problem.eps, pooling.least_eps)
    return replace(problem.on(pooling.cost.supported_on(a, b), a, b), eps=eps)


def typical_points(weights: Array) -> Array:
    """The indices at a few even quantiles of the weights."""
    lib = library(weights)
    return at_quantiles(weights, (lib.arange(SAMPLE, weights, weights.dtype) + 0.5) / SAMPLE)


def first_eps_for(problem: Entropic) -> Array:
    """eps times the power of `COOLING` that comes closest below a share of the typical cost."""
    lib, eps = library(problem.a), problem.eps
    xp = lib.xp
    points = typical_points(problem.a), typical_points(problem.b)
    costs = problem.cost.excess_sample(*points) / eps[..., None]
    # A geometric mean, of what the dtype can resolve: potentials that once grew to the size of a
    # huge sentinel would keep its rounding.
    seen = (costs > 0) & (costs < 1 / ulp(eps))
    count = xp.sum(xp.astype(seen, eps.dtype), axis=(-2, -1))
    typical = xp.sum(xp.log1p(xp.where(seen, costs, 0.0)), axis=(-2, -1)) / lib.at_least(count, 1.0)
    stages = xp.floor(xp.log(FIRST_EPS * xp.exp(typical)) / xp.log(xp.full_like(typical, COOLING)))
    stages = lib.at_least(stages, 0.0)
    # One stage more costs a problem little, and a batch that keeps in step waits less for its last.
    early = stages * math.prod(stages.shape) < xp.sum(stages)
    return eps * COOLING ** xp.where(early, stages + 1, stages)[..., None]
