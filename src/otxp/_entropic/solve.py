"""From an entropic problem to its potentials: where to start, which steps, and how to finish."""

import math
from typing import NamedTuple

from .._arrays import Array, library, ulp
from .acceleration import LBFGS, Newton
from .driver import COOLING, Run, Stopping, drive
from .iteration import Sinkhorn
from .problem import Entropic
from .scaling import Scaling, best_response, c_transform, negligible, without_noise

# Newton takes a third of L-BFGS's steps. That pays while a step's arithmetic, counted here over the
# whole batch, takes no longer than its calls.
NEWTON_WORK = 2**20
# With no more columns than this, a Newton step is no dearer than one of L-BFGS in any batch.
FEW_COLUMNS = 12
# A sample of the points stands for all of them down to about this share of the first eps. It is
# solved no better than it resembles them.
COARSE_EPS, COARSE_STOP = 1 / 16, Stopping(tol=3e-3, max_iter=200)
# Annealing starts at about this share of a typical cost: from there a stage takes a few passes.
FIRST_EPS = 0.3
# Rows, and columns, that are sampled to find the typical cost. A rough figure is enough.
SAMPLE = 12
# Up to this multiple of a negligible mass, the floor in the residual slows a column down.
FAINT = 1e3


class Solved(NamedTuple):
    scaling: Scaling
    error: Array
    n_iter: Array


def solve(problem: Entropic, g: Array | None, *, stop: Stopping) -> Solved:
    """Solve from the potential ``g``, or by annealing if there is none."""
    if g is None:
        g, first_eps = _start(problem)
    else:  # A constant in g would change nothing but the rounding.
        lib, first_eps = library(g), problem.eps
        g = g - lib.xp.take_along_axis(g, lib.xp.argmax(problem.b, axis=-1, keepdims=True), axis=-1)
    n, m = problem.cost.shape
    small = m <= FEW_COLUMNS or math.prod(g.shape) * m * (n + m) <= NEWTON_WORK
    accelerator = Newton() if small and problem.cost.has_blocks else LBFGS()
    shapes = Scaling(problem.a, g, g, g, problem.a)
    run = drive(Sinkhorn.absorb, accelerator, problem, g, first_eps, shapes, stop)
    return finish(problem, run)


def _start(problem: Entropic) -> tuple[Array, Array]:
    """A first g and a first eps."""
    lib, first_eps = library(problem.a), first_eps_for(problem)
    xp, stride = lib.xp, problem.cost.coarse_stride
    if stride is None:
        # Each column's least cost, so that no column of the first kernel underflows.
        absent = xp.where(problem.a > 0, xp.zeros_like(problem.a), -xp.inf)
        return c_transform(problem.transposed, absent), first_eps

    def with_fewer_rows(problem: Entropic) -> Entropic:
        # The even share keeps a sample usable that happens to miss all the weight.
        a, mass = problem.a[..., ::stride], lib.total(problem.a)
        a = a + xp.where(lib.total(a) > 0, 0.0, mass)
        return problem.replace(cost=problem.cost.every(stride), a=a * (mass / lib.total(a)))

    eps = lib.at_least(first_eps * COARSE_EPS, problem.eps)
    from_sample = with_fewer_rows(problem.replace(eps=eps)).transposed
    coarse = with_fewer_rows(from_sample)
    scaling = solve(coarse, None, stop=COARSE_STOP).scaling
    f = coarse.relax(scaling.softmin(eps), scaling.potential(eps)).g
    return best_response(from_sample, f), eps


def first_eps_for(problem: Entropic) -> Array:
    """eps times the power of `COOLING` that comes closest below a share of the typical cost."""
    lib, eps = library(problem.a), problem.eps
    xp = lib.xp
    levels = (lib.arange(SAMPLE, eps, eps.dtype) + 0.5) / SAMPLE

    def quantiles(weights: Array) -> Array:
        running = xp.cumulative_sum(weights, axis=-1)
        below = running[..., None, :] < levels[:, None] * running[..., None, -1:]
        return xp.count_nonzero(below, axis=-1)

    costs = problem.cost.submatrix(quantiles(problem.a), quantiles(problem.b))
    costs = costs - xp.min(costs, axis=-1, keepdims=True)
    costs = (costs - xp.min(costs, axis=-2, keepdims=True)) / eps[..., None]
    # A geometric mean, of what the dtype can resolve: potentials that once grew to the size of a
    # huge sentinel would keep its rounding.
    seen = (costs > 0) & (costs < 1 / ulp(eps))
    count = xp.sum(xp.astype(seen, eps.dtype), axis=(-2, -1))
    typical = xp.sum(xp.log1p(xp.where(seen, costs, 0.0)), axis=(-2, -1)) / lib.at_least(count, 1.0)
    stages = xp.floor(xp.log(FIRST_EPS * xp.exp(typical)) / xp.log(xp.full_like(typical, COOLING)))
    return eps * COOLING ** lib.at_least(stages, 0.0)[..., None]


def finish(problem: Entropic, run: Run) -> Solved:
    """Give columns of negligible mass, which the iteration cannot see, their optimal potential."""
    # A failure anywhere in a problem must show in every one of its results.
    scaling = run.result.replace(w=run.result.w + 0 * run.error)
    lib, eps, log_b = library(scaling.w), problem.eps, scaling.log_beta
    xp = lib.xp
    g = xp.where(problem.b > 0, scaling.potential(eps), 0.0)
    dual = problem.relax(scaling.softmin(eps), g)
    faint = dual.columns <= FAINT * negligible(dual.columns)

    def complete(scaling: Scaling) -> Scaling:
        best = best_response(problem.transposed, dual.f)
        log_beta = xp.log(negligible(dual.columns))
        if problem.slack is not None:
            log_beta = log_beta + problem.slack[1] * best
        log_beta = lib.at_least(log_beta, log_b)
        best = best - dual.shift
        return scaling.replace(
            f=c_transform(problem, xp.where(faint, best + eps * log_b, scaling.g)),
            g=xp.where(faint, without_noise(problem, best + eps * log_beta), scaling.g),
            log_beta=xp.where(faint, log_beta, log_b),
            w=xp.where(faint, 0.0, scaling.w),
        ).with_row_sums(problem)

    error = run.error
    if problem.slack is not None:  # Users get it as a share of the mass that they gave.
        error = error * lib.at_most(lib.total(dual.columns) / problem.mass, 1.0)
    return Solved(lib.when(xp.any(faint), complete, scaling), error, run.n_iter)
