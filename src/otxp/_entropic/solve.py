"""From an entropic problem to its potentials: which steps to take, and whether to take more.

A small problem first gets thin steps, which usually settle it. Anything else is one run of the
driver. It takes a second run if the caller's start turns out to be stale, or if the mass that the
first has left misplaced would have to go so far that the value is still in doubt.
"""

import functools
import math
from typing import NamedTuple

from .._arrays import Array, library, ulp
from .._core.filling import CRUMB
from .._core.kernel import reach
from .acceleration import LBFGS, Newton
from .cells import starts_from_cells
from .doubt import TOLERATED_DOUBT, plan_rounding, rounding_doubt, stakes_of
from .driver import STAGE_ERROR, Run, Steps, begin, drive
from .finish import finish, is_faint, settled
from .iteration import Found, Sinkhorn, Task
from .mass import growth, is_finite
from .merged import Merged
from .problem import Entropic
from .progress import close_bar, update_bar
from .rough import first_stages
from .scaling import Scaling, Start, negligible
from .start import start, warm_start
from .stopping import Focus, Stopping
from .thin import Tried, thin_solve, thin_steps_pay

# Newton takes a third of L-BFGS's steps. That pays while a step's arithmetic, counted here over the
# whole batch, takes no longer than its calls.
NEWTON_WORK = 2**20
# With no more columns than this, a Newton step is no dearer than one of L-BFGS in any batch.
FEW_COLUMNS = 12
# A start is stale if half of the mass is misplaced. Annealing afresh is then about as quick.
STALE_ERROR = 1.0
# A start from cells is about this close, or within ten times tol, for the price of a few passes.
CELLS_ERROR = 3e-3
# A run that only settles a doubt gets so many times the iterations before it, and so many more.
EXTRA_FACTOR, EXTRA_STEPS = 3, 200
# The plan that users get is rounded once more than the one whose error was measured.
ERROR_ROUNDINGS = 2


class Solved(NamedTuple):
    scaling: Scaling
    error: Array
    n_iter: Array
    converged: Array


class _Attempts(NamedTuple):
    run: Run[Found]
    stakes: Array
    best: Found
    error: Array  # Of the best.
    doubt: Array
    running: Array


def solve(problem: Entropic, init: Array | None, *, stop: Stopping) -> Solved:
    """Solve from the potential ``init``, or by annealing if there is none."""
    lib, b = library(problem.a), problem.target.shares
    tol, stop = stop.tol, with_room_for_rounding(stop, problem)
    stakes = 1 / (b + negligible(b)) if stop.focus is Focus.COLUMNS else lib.full(b.shape, 1.0, b)
    task = Task(problem, stakes)
    if stop.progress:  # The first pass of a large problem is a while away.
        update_bar(lib.xp.full_like(problem.eps, math.inf), problem.eps, tol)
    tried = thin_solve(task, init, stop=stop) if thin_steps_pay(problem, stop) else None
    if tried is not None and stop.tol > tol / 2 and lib.known(tried.ordinary):
        error = tried.error + factor_rounding(problem, tried.found.scaling)
        solved = Solved(tried.found.scaling, error, tried.n_iter, tried.ordinary)
    else:
        solved = _with_safeguards(task, init, tried, stop)
        solved = solved._replace(converged=solved.converged & (solved.error <= tol))
    if stop.progress:
        close_bar(solved.error, problem.eps, tol)
    return solved


def with_room_for_rounding(stop: Stopping, problem: Entropic) -> Stopping:
    """Aim lower by the most that `factor_rounding` and the passes can be off, or by half."""
    rounding = (ERROR_ROUNDINGS + 2 * reach(problem.a)) * ulp(problem.a) + problem.cost.pass_error
    return stop._replace(tol=max(stop.tol - rounding, stop.tol / 2))


def factor_rounding(problem: Entropic, scaling: Scaling) -> Array:
    """Factors far from 1 meet entries of the kernel whose large exponents were rounded."""
    lib = library(scaling.w)
    size = lib.dot(problem.source.shares, lib.xp.abs(scaling.log_s))
    size = size + lib.dot(problem.target.shares, lib.xp.abs(scaling.w))
    if problem.partial:  # Its rows may leave a crumb, and have a rounded level.
        size = size + 2 * CRUMB + lib.xp.log(problem.bounds[0].room)
    return (lib.at_most(size, 2 * reach(size)) + ERROR_ROUNDINGS) * ulp(size)


def guess(problem: Entropic, stop: Stopping, first: Start | None = None) -> Scaling:
    """A start for another solver, whose error is never judged."""
    task = Task(problem, library(problem.b).xp.ones_like(problem.b))
    run = _first_run(task, None, None, stop, first)
    if stop.focus is Focus.VALUE:
        found = _attempts(task, run, stop, warm=False).best
    else:
        found = _drive(task, run, stop).result
    return settled(problem, found, is_faint(found.demand), stop.tol).scaling


def _with_safeguards(task: Task, init: Array | None, tried: Tried | None, stop: Stopping) -> Solved:
    """The driver's part. Its result has converged if the error is also within the caller's tol."""
    problem, lib, run = task.problem, library(task.stakes), _first_run(task, init, tried, stop)
    run, stakes, best, error, doubt, _ = _attempts(task, run, stop, warm=init is not None)
    scaling, misses = finish(problem, best, stop)
    miss = lib.total(misses)
    value = problem.dual_value(scaling.softmin, scaling.g)
    if stop.focus is not Focus.COLUMNS:
        # Users get the error as a share of the mass that they gave. That would hide a failure where
        # next to no mass moves, though the plan's shape still shows in `project`.
        grown, reached = growth(problem, value), miss <= stop.tol
        error = miss + (factor_rounding(problem, scaling) + plan_rounding(problem, scaling))
        error = error * lib.xp.where(reached, grown, lib.at_least(grown, 1.0))
    if stop.focus is Focus.VALUE:
        # A column that is still far off, as where its potential is rounded by many eps, is no mere
        # suspicion that a failed run could dismiss.
        gross = lib.dot(stakes, lib.xp.where(misses > best.demand / 2, misses, 0.0))
        doubt = lib.xp.maximum(doubt, gross)
        doubt = lib.xp.maximum(doubt, rounding_doubt(problem, best, value)) / TOLERATED_DOUBT
        error = lib.xp.where((doubt > stop.tol) & reached, error + doubt, error)
    return Solved(scaling, error, run.n_iter, is_finite(problem, value))


def _first_run(
    task: Task, init: Array | None, tried: Tried | None, stop: Stopping, first: Start | None = None
) -> Run[Found]:
    """A run from where thin steps ended if they came close; else from ``init``, or from scratch."""
    problem, lib = task.problem, library(task.stakes)
    xp, eps, a, b = lib.xp, problem.eps, problem.a, problem.target.shares
    if tried is not None and lib.known(tried.error < STAGE_ERROR):
        g, first_eps = b, eps  # Both are replaced below.
    elif first is not None:
        g, first_eps = first
    else:
        g, first_eps = (
            start(problem, guess, stop.tol) if init is None else (warm_start(problem, init), eps)
        )
    blank = Found(Scaling(b, a, a, b, b, b, a), b, b)
    run = begin(_accelerator(problem), g, first_eps, eps, blank, stop)
    if init is not None and stop.max_iter > 1:
        stale = max(CELLS_ERROR, 10 * stop.tol) if starts_from_cells(problem) else STALE_ERROR
        run = run._replace(schedule=run.schedule._replace(trusted=xp.full_like(eps, stale)))
    if tried is None:
        return first_stages(task, run, drive=_drive, stop=stop) if init is None else run
    close, scaling = tried.error < STAGE_ERROR, tried.found.scaling
    # Steps that are thrown away must not use up iterations that the driver would have needed.
    kept = scaling.g, eps, tried.n_iter
    g, first_eps, n_iter = lib.select(close, kept, (g, first_eps, run.n_iter))
    run = run._replace(g=g, schedule=run.schedule._replace(eps=first_eps), result=tried.found)
    return run._replace(error=tried.error, n_iter=n_iter, running=~(tried.error <= stop.tol))


def _accelerator(problem: Entropic) -> Steps:
    n, m = problem.cost.shape
    small = m <= FEW_COLUMNS or math.prod(problem.b.shape) * m * (n + m) <= NEWTON_WORK
    steps: Steps = Newton() if small and problem.cost.has_gram else LBFGS()
    return Merged(steps) if problem.partial else steps


def _drive(task: Task, run: Run[Found], stop: Stopping) -> Run[Found]:
    return drive(Sinkhorn.absorb, _accelerator(task.problem), task, run, stop)


def _attempts(task: Task, run: Run[Found], stop: Stopping, *, warm: bool) -> _Attempts:
    lib = library(task.stakes)
    unknown = lib.xp.full_like(task.problem.eps, math.inf)
    attempts = _Attempts(run, task.stakes, run.result, unknown, unknown, unknown > 0)
    return lib.loop_at_least_once(functools.partial(_attempt, stop, warm), task.problem, attempts)


def _attempt(stop: Stopping, warm: bool, problem: Entropic, before: _Attempts) -> _Attempts:
    lib = library(problem.a)
    xp = lib.xp
    run = _drive(Task(problem, before.stakes), before.run, stop)
    found, reached = run.result, run.error <= stop.tol
    error, doubt, stakes = run.error, run.error, before.stakes
    if stop.focus is not Focus.COLUMNS:
        # A plan may have more mass than its weights, and then so has its miss.
        value = problem.dual_value(found.scaling.softmin, found.scaling.g)
        grown = lib.at_least(growth(problem, value), 1.0)
        if not problem.cost.has_blocks:  # The miss must leave room for the rounding.
            rounding = plan_rounding(problem, found.scaling) - problem.cost.pass_error / grown
            grown = grown / lib.at_least(1 - grown * rounding / stop.tol, 0.5)
        stakes = stakes_of(problem, found, value, grown, stop)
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
        run = lib.when(xp.any(stale), functools.partial(_restarted, problem, stop, stale), run)
        again, stakes = again | stale, xp.where(stale, before.stakes, stakes)
    again = again & before.running & (run.n_iter < stop.max_iter)
    return _Attempts(run._replace(running=again), stakes, *best, again)


def _restarted(problem: Entropic, stop: Stopping, stale: Array, run: Run[Found]) -> Run[Found]:
    cold = start(problem, guess, stop.tol)
    g, eps = library(stale).select(stale, cold, (run.g, run.schedule.eps))
    return run._replace(g=g, schedule=run.schedule._replace(eps=eps))
