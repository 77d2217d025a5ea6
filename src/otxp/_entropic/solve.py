"""From an entropic problem to its potentials: which steps to take, and how to finish."""

import math
from typing import NamedTuple

from .._arrays import Array, library
from .acceleration import LBFGS, Newton
from .driver import Accelerator, Run, Stopping, drive, resume
from .iteration import Sinkhorn
from .problem import Entropic
from .rough import rough_run
from .scaling import Scaling, best_response, c_transform, negligible, without_noise
from .start import start

# Newton takes a third of L-BFGS's steps. That pays while a step's arithmetic, counted here over the
# whole batch, takes no longer than its calls.
NEWTON_WORK = 2**20
# With no more columns than this, a Newton step is no dearer than one of L-BFGS in any batch.
FEW_COLUMNS = 12
# Up to this multiple of a negligible mass, the floor in the residual slows a column down.
FAINT = 1e3


class Solved(NamedTuple):
    scaling: Scaling
    error: Array
    n_iter: Array


def solve(problem: Entropic, g: Array | None, *, stop: Stopping) -> Solved:
    """Solve from the potential ``g``, or by annealing if there is none."""
    if g is None:
        g, first_eps = start(problem, lambda small, stop: solve(small, None, stop=stop).scaling)
    else:  # A constant in g would change nothing but the rounding.
        lib, first_eps = library(g), problem.eps
        g = g - lib.xp.take_along_axis(g, lib.xp.argmax(problem.b, axis=-1, keepdims=True), axis=-1)
    if rough := rough_run(_run, problem, g, first_eps, stop):
        run = resume(Sinkhorn.absorb, _accelerator(problem, g), problem, rough, stop)
    else:
        run = _run(problem, g, first_eps, stop)
    return finish(problem, run)


def _run(problem: Entropic, g: Array, first_eps: Array, stop: Stopping) -> Run:
    shapes = Scaling(problem.a, g, g, g, problem.a)
    return drive(Sinkhorn.absorb, _accelerator(problem, g), problem, g, first_eps, shapes, stop)


def _accelerator(problem: Entropic, g: Array) -> Accelerator:
    n, m = problem.cost.shape
    small = m <= FEW_COLUMNS or math.prod(g.shape) * m * (n + m) <= NEWTON_WORK
    if small and problem.cost.has_blocks:
        return Newton()
    return LBFGS()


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
