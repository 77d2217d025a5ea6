"""From an entropic problem to its potentials: which steps to take, and whether to take more.

A solve is usually one run of the driver. It takes a second if the caller's start turns out to be
stale, or if the mass that the first has left misplaced would have to go so far that the value is
still in doubt.
"""

import functools
import math
from typing import NamedTuple

from .._arrays import Array, library, ulp
from .acceleration import LBFGS, Newton
from .doubt import rounding_doubt, stakes_of
from .driver import Accelerator, Run, begin, drive
from .finish import finish
from .iteration import Found, Sinkhorn, Task
from .mass import growth
from .problem import Entropic
from .progress import close_bar
from .rough import first_stages
from .scaling import Scaling, negligible
from .start import start, warm_start
from .stopping import Focus, Stopping

# Newton takes a third of L-BFGS's steps. That pays while a step's arithmetic, counted here over the
# whole batch, takes no longer than its calls.
NEWTON_WORK = 2**20
# With no more columns than this, a Newton step is no dearer than one of L-BFGS in any batch.
FEW_COLUMNS = 12
# A start is stale if half of the mass is misplaced. Annealing afresh is then about as quick.
STALE_ERROR = 1.0
# A doubt of up to this many times tol is not worth building the kernel again.
TOLERATED_DOUBT = 3.0
# A run that only settles a doubt gets so many times the iterations before it, and so many more.
EXTRA_FACTOR, EXTRA_STEPS = 3, 200
# The plan that users get is rounded once more than the one whose error was measured.
ERROR_ROUNDINGS = 2


class Solved(NamedTuple):
    scaling: Scaling
    error: Array
    n_iter: Array


class _Attempts(NamedTuple):
    run: Run
    stakes: Array
    best: Found
    error: Array  # Of the best.
    doubt: Array
    running: Array


def solve(problem: Entropic, init: Array | None, *, stop: Stopping) -> Solved:
    """Solve from the potential ``init``, or by annealing if there is none."""
    lib, eps, b = library(problem.a), problem.eps, problem.target.shares
    rounding = ERROR_ROUNDINGS * ulp(b)
    stop = stop._replace(tol=max(stop.tol - rounding, stop.tol / 2))
    g, first_eps = _cold_start(problem) if init is None else (warm_start(problem, init), eps)
    blank = Found(Scaling(b, problem.a, problem.a, b, b, b, problem.a), b, b)
    run = begin(_accelerator(problem), g, first_eps, eps, blank, stop)
    if init is not None and stop.max_iter > 1:
        run = run._replace(
            schedule=run.schedule._replace(trusted=lib.xp.full_like(eps, STALE_ERROR))
        )
    stakes = 1 / (b + negligible(b)) if stop.focus is Focus.COLUMNS else lib.xp.ones_like(b)
    if init is None:
        run = first_stages(Task(problem, stakes), run, drive=_drive, stop=stop)

    attempts = _Attempts(run, stakes, blank, run.error, run.error, run.running)
    attempt = functools.partial(_attempt, stop, init is not None)
    run, _, best, error, doubt, _ = lib.loop(attempt, problem, attempts, costly=True)
    if stop.progress:
        close_bar(error, eps, stop.tol)
    scaling, miss = finish(problem, best, stop)
    if stop.focus is Focus.COLUMNS:
        return Solved(scaling, error, run.n_iter)
    # Users get the error as a share of the mass that they gave. That would hide a failure where
    # next to no mass moves, though the plan's shape still shows in `project`.
    grown = growth(problem, scaling.softmin, scaling.g)
    error = (miss + rounding) * lib.xp.where(miss <= stop.tol, grown, lib.at_least(grown, 1.0))
    if stop.focus is Focus.VALUE:
        doubt = lib.xp.maximum(doubt, rounding_doubt(problem, best)) / TOLERATED_DOUBT
        error = lib.xp.where((doubt > stop.tol) & (miss <= stop.tol), error + doubt, error)
    return Solved(scaling, error, run.n_iter)


def _cold_start(problem: Entropic) -> tuple[Array, Array]:
    return start(problem, lambda small, stop: solve(small, None, stop=stop).scaling)


def _accelerator(problem: Entropic) -> Accelerator:
    n, m = problem.cost.shape
    small = m <= FEW_COLUMNS or math.prod(problem.b.shape) * m * (n + m) <= NEWTON_WORK
    return Newton() if small and problem.cost.has_blocks else LBFGS()


def _drive(task: Task, run: Run, stop: Stopping) -> Run:
    return drive(Sinkhorn.absorb, _accelerator(task.problem), task, run, stop)


def _attempt(stop: Stopping, warm: bool, problem: Entropic, before: _Attempts) -> _Attempts:
    lib = library(problem.a)
    xp = lib.xp
    run = _drive(Task(problem, before.stakes), before.run, stop)
    found, reached = run.result, run.error <= stop.tol
    error, doubt, stakes = run.error, run.error, before.stakes
    if stop.focus is not Focus.COLUMNS:
        # A plan may have more mass than its weights, and then so has its miss.
        grown = lib.at_least(growth(problem, found.scaling.softmin, found.scaling.g), 1.0)
        stakes = stakes_of(problem, found, grown, stop)
        error, doubt = lib.total(found.miss) * grown, lib.dot(stakes, found.miss)

    # After a run that met tol, another only settles a doubt. Its failure spoils nothing, and
    # confirms the doubt only if it met a plateau or was cut short.
    settling = before.error <= stop.tol
    confirmed = run.heated | (run.n_iter >= stop.max_iter)
    earlier = before.best, before.error, xp.where(confirmed, before.doubt, 0.0)
    best = lib.select(settling & ~reached, earlier, (found, error, doubt))
    best = lib.select(before.running, best, before[2:5])

    again = (
        reached & (doubt > stop.tol) & ((error > stop.tol) | (doubt > TOLERATED_DOUBT * stop.tol))
    )
    more = lib.at_most(EXTRA_FACTOR * run.n_iter + EXTRA_STEPS, stop.max_iter - run.n_iter)
    limit = xp.where(error <= stop.tol, run.n_iter + more, stop.max_iter)
    run = run._replace(schedule=run.schedule._replace(limit=limit))
    if warm:
        stale = run.error > before.run.schedule.trusted
        run = lib.when(xp.any(stale), functools.partial(_restarted, problem, stale), run)
        again, stakes = again | stale, xp.where(stale, before.stakes, stakes)
    again = again & before.running & (run.n_iter < stop.max_iter)
    return _Attempts(run._replace(running=again), stakes, *best, again)


def _restarted(problem: Entropic, stale: Array, run: Run) -> Run:
    g, eps = library(stale).select(stale, _cold_start(problem), (run.g, run.schedule.eps))
    return run._replace(g=g, schedule=run.schedule._replace(eps=eps))
