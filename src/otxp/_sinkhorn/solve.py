"""From an entropic problem to its potentials: where to start, and whether one run was enough.

Most problems take one run of the loop. It goes on with another if the caller's start turns out to
be stale, or if the mass that is still misplaced has so far to go that it could change the value.
"""

import functools
import math
from typing import NamedTuple

from .._arrays import Array, library
from .._costs.coarse import Coarse, coarsen, has_cells
from . import accuracy
from .acceleration import LBFGS, Newton, Projected
from .iteration import Found, Sinkhorn, Task
from .loop import Accelerator, Method, State, begin, drive, plain_iterations
from .mass import is_finite
from .options import Focus, Options
from .problem import Entropic
from .progress import close_bar, update_bar
from .repair import unsettled_columns
from .scaling import Scaling, negligible
from .start import Start, cold_start, warm_start

# Newton's steps pay while their arithmetic, counted here over the whole batch, takes no longer than
# their calls. With no more columns than the second number, they pay in any batch.
NEWTON_WORK, FEW_COLUMNS = 2**20, 12
# A start is stale if half of the mass is misplaced. Annealing afresh is then about as quick.
STALE_ERROR = 1.0
# A coarse start is about this close, or within ten times tol, for the price of a few passes.
COARSE_ERROR = 3e-3
# A run for the value's sake gets so many times the iterations before it, and so many more.
EXTRA_FACTOR, EXTRA_ITERATIONS = 3, 200


class Result(NamedTuple):
    scaling: Scaling
    error: Array
    n_iter: Array
    converged: Array
    unsettled: Array | None = None  # The columns whose potentials `repair` has yet to put right.


class _Runs(NamedTuple):
    state: State[Found]
    weights: Array  # What a unit of misplaced mass adds to the loop's error, for each column.
    distances: Array | None  # About the most that it costs to bring mass to each column.
    value: Array
    running: Array


def solve(problem: Entropic, init: Array | None, *, options: Options) -> Result:
    """Solve from the potential ``init``, or by annealing if there is none."""
    if options.progress:  # The first pass of a large problem is a while away.
        update_bar(library(problem.a).xp.full_like(problem.eps, math.inf), problem.eps, options.tol)
    aim = accuracy.with_room_for_rounding(options, problem)
    start = _cold(problem, aim) if init is None else Start(warm_start(problem, init), problem.eps)
    state, weights, _, value, _ = _run(problem, start, aim, warm=init is not None)
    found = state.result
    error = accuracy.reported_error(problem, found, weights, value, aim)
    if options.progress:
        close_bar(error, problem.eps, options.tol)
    converged = (error <= options.tol) & is_finite(problem, value)
    return Result(
        found.scaling,
        error,
        state.n_iter,
        converged,
        unsettled_columns(problem, found, options.tol),
    )


def guess(
    problem: Entropic, options: Options, coarse: Coarse | None = None
) -> tuple[Scaling, Array]:
    """A start for another solver, whose error is never judged, and the iterations that it took."""
    state = _run(problem, cold_start(problem, coarse, guess, options), options, warm=False).state
    return state.result.scaling, state.n_iter


def _cold(problem: Entropic, options: Options) -> Start:
    coarse = coarsen(problem.cost, problem.a, problem.b, problem.eps, options.tol)
    return cold_start(problem, coarse, guess, options)


def _method(problem: Entropic, *, warm: bool) -> Method[Task]:
    cost, b = problem.cost, problem.b
    n, m = cost.shape
    small = m <= FEW_COLUMNS or math.prod(b.shape) * m * (n + m) <= NEWTON_WORK
    accelerator: Accelerator = Newton() if small and cost.has_gram else LBFGS()
    if problem.partial:  # Its iteration sorts both sides, so a plain one saves little.
        return Method(Sinkhorn.absorb, Projected(accelerator, accelerator.refresh_every))
    return Method(Sinkhorn.absorb, accelerator, plain_iterations(cost, b), warm)


def _run(problem: Entropic, start: Start, options: Options, *, warm: bool) -> _Runs:
    lib, a, b, eps = library(problem.a), problem.a, problem.target.shares, problem.eps
    xp, method = lib.xp, _method(problem, warm=warm)
    state = begin(
        method, start.g, start.eps, eps, Found(Scaling(b, a, a, b, b, b, a), b, b, b > 0), options
    )
    state = state._replace(n_iter=state.n_iter + start.n_iter)
    if warm and options.max_iter > 1:
        stale = max(COARSE_ERROR, 10 * options.tol) if has_cells(problem.cost) else STALE_ERROR
        state = state._replace(
            schedule=state.schedule._replace(stale_error=xp.full_like(eps, stale))
        )
    weights = 1 / (b + negligible(b)) if options.focus is Focus.COLUMNS else xp.ones_like(b)
    distances = accuracy.distances(problem) if options.focus is Focus.VALUE else None
    runs = _Runs(state, weights, distances, eps, state.running)
    again = functools.partial(_next_run, method, options, warm)
    return lib.loop_at_least_once(again, problem, runs)


def _next_run(
    method: Method[Task], options: Options, warm: bool, problem: Entropic, old: _Runs
) -> _Runs:
    lib = library(problem.a)
    state = drive(method, Task(problem, old.weights), old.state, options)
    value = problem.dual_value(state.result.scaling.softmin, state.result.scaling.g)
    new = _Runs(state, old.weights, old.distances, value, state.running)
    if options.focus is Focus.VALUE or (options.focus is Focus.MASS and not problem.exact_error):
        new = _reweighted(problem, new, options)
    if warm:
        stale = old.running & (state.error > old.state.schedule.stale_error)
        afresh = functools.partial(_afresh, problem, options, stale, old)
        new = lib.when(lib.xp.any(stale), afresh, new)
    return new._replace(state=new.state._replace(running=new.running))


def _reweighted(problem: Entropic, runs: _Runs, options: Options) -> _Runs:
    """Weigh each column's error by what it could do to the value, and go on if that is too much."""
    lib, state, distances = library(problem.a), runs.state, runs.distances
    xp, found, schedule = lib.xp, state.result, state.schedule
    left, missed = state.n_iter < options.max_iter, state.error > options.tol
    if distances is not None:
        # The estimate is pessimistic. If a run for its sake fails without meeting a plateau, it is
        # dropped, except at columns whose sum is off by half. That happens in float32, where
        # rounding a potential may change it by several eps.
        dropped = missed & left & ~schedule.reheated & (2 * found.residuals < found.targets)
        distances = xp.where(dropped, 0.0, distances)
    grown = accuracy.magnification(problem, found, runs.value, options)
    weights = accuracy.error_weights(problem, found, distances, runs.value, grown, options)
    error, weighted = grown * lib.total(found.residuals), lib.dot(weights, found.residuals)
    again = left & (
        weighted
        > xp.where(
            error > options.tol, options.tol, xp.full_like(error, accuracy.TOLERATED * options.tol)
        )
    )
    again = again & ~(missed & (schedule.reheated | (error <= options.tol)))
    if not lib.known(~again):
        more = EXTRA_FACTOR * state.n_iter + EXTRA_ITERATIONS
        limit = state.n_iter + lib.at_most(more, options.max_iter - state.n_iter)
        limit = xp.where(error > options.tol, options.max_iter, limit)
        state = state._replace(
            schedule=schedule._replace(limit=limit, stale_error=schedule.stale_error + math.inf)
        )
    return _Runs(state, weights, distances, runs.value, again)


def _afresh(problem: Entropic, options: Options, stale: Array, old: _Runs, new: _Runs) -> _Runs:
    """The ``stale`` problems get a cold start."""
    lib, cold, state = library(stale), _cold(problem, options), new.state
    g, eps = lib.select(stale, cold[:2], (state.g, state.schedule.eps))
    limit = lib.xp.where(stale, options.max_iter, state.schedule.limit)
    schedule = state.schedule._replace(eps=eps, limit=limit, stale_error=eps + math.inf)
    weights, distances = lib.select(stale, old[1:3], new[1:3])
    return _Runs(
        state._replace(g=g, schedule=schedule), weights, distances, new.value, new.running | stale
    )
