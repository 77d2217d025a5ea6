"""From an entropic problem to its potentials: where to start, and whether one run was enough.

Most problems take one run of the loop. Another follows if the caller's start turns out to be stale,
or if the error that users get is still above tol although the loop's is not. `accuracy` says how
the two differ.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .._backend import Array, library, replace, ulp
from .._core.cost import Cost
from .._core.entries import at_even_quantiles
from .._costs.coarse import Coarse, coarsen, has_cells
from .._costs.grid import layout_of
from . import accuracy
from .acceleration import LBFGS, Newton, Projected
from .iteration import Found, Sinkhorn, Task
from .loop import COOLING, Accelerator, Method, State, begin, drive, plain_iterations
from .problem import Entropic, Focus, Options, is_finite
from .progress import close_bar, update_bar
from .repair import unsettled_columns
from .scaling import Scaling, best_response, c_transform, negligible

# Where a solve begins: a first potential, and a first eps.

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


# Newton's steps pay while their arithmetic, counted here over the whole batch, takes no longer than
# their calls. With no more columns than the second number, they pay in any batch.
NEWTON_WORK, FEW_COLUMNS = 2**20, 12
# A start is stale if half of the mass is misplaced. Annealing afresh is then about as quick.
STALE_ERROR = 1.0
# A start from merged cells is about this close, for the price of a few passes.
CELLS_ERROR = 3e-3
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
    residual_weights: Array  # As in `Task`, for the next run.
    distances: Array | None  # About the most that it costs to bring mass to each column.
    value: Array
    running: Array


def solve(problem: Entropic, init: Array | None, *, options: Options) -> Result:
    """Solve from the potential ``init``, or by annealing if there is none."""
    if options.progress:  # The first pass of a large problem is a while away.
        update_bar(library(problem.a).xp.full_like(problem.eps, math.inf), problem.eps, options.tol)
    aim = accuracy.with_room_for_rounding(options, problem)
    start = _cold(problem, aim) if init is None else Start(warm_start(problem, init), problem.eps)
    runs = _run(problem, start, aim, warm=init is not None)
    found, weights = runs.state.result, runs.residual_weights
    error = accuracy.reported_error(problem, found, weights, runs.value, aim)
    return finished(problem, runs.state, error, runs.value, options)


def finished(
    problem: Entropic, state: State[Found], error: Array, value: Array, options: Options
) -> Result:
    if options.progress:
        close_bar(error, problem.eps, options.tol)
    converged = (error <= options.tol) & is_finite(problem, value)
    unsettled = unsettled_columns(problem, state.result, options.tol)
    return Result(state.result.scaling, error, state.n_iter, converged, unsettled)


def presolve(
    problem: Entropic, options: Options, coarse: Coarse | None = None
) -> tuple[Scaling, Array]:
    """A start for another solve, whose error is never judged, and the iterations that it took."""
    state = _run(problem, cold_start(problem, coarse, presolve, options), options, warm=False).state
    return state.result.scaling, state.n_iter


def _cold(problem: Entropic, options: Options) -> Start:
    coarse = coarsen(problem.cost, problem.a, problem.b, problem.eps, options.tol)
    return cold_start(problem, coarse, presolve, options)


def _method(problem: Entropic, options: Options, *, warm: bool) -> Method[Task]:
    cost, b, (n, m) = problem.cost, problem.b, problem.cost.shape
    small = m <= FEW_COLUMNS or math.prod(b.shape) * m * (n + m) <= NEWTON_WORK
    accelerator: Accelerator = Newton() if small and cost.has_gram else LBFGS()
    stale = None
    if warm:
        stale = max(CELLS_ERROR if has_cells(cost) else STALE_ERROR, 10 * options.tol)
        stale = stale if options.max_iter > 1 else math.inf
    if problem.partial:  # Its iteration sorts both sides, so a plain one saves little.
        return Method(Sinkhorn.absorb, Projected(accelerator), stale_error=stale)
    return Method(Sinkhorn.absorb, accelerator, plain_iterations(cost, b), stale)


def _run(problem: Entropic, start: Start, options: Options, *, warm: bool) -> _Runs:
    lib, b, eps = library(problem.a), problem.target.shares, problem.eps
    method = _method(problem, options, warm=warm)
    state = begin(method, start.g, start.eps, eps, Found.blank(problem), options)
    state = state._replace(n_iter=state.n_iter + start.n_iter)
    weights = 1 / (b + negligible(b)) if options.focus is Focus.COLUMNS else lib.xp.ones_like(b)
    distances = accuracy.distances(problem) if options.focus is Focus.VALUE else None
    runs = _Runs(state, weights, distances, eps, state.running)
    return lib.loop_at_least_once(functools.partial(_next_run, method, options), problem, runs)


def _next_run(method: Method[Task], options: Options, problem: Entropic, old: _Runs) -> _Runs:
    lib, focus = library(problem.a), options.focus
    state = drive(method, Task(problem, old.residual_weights), old.state, options)
    value = problem.dual_value(state.result.scaling.softmin, state.result.scaling.g)
    new = _Runs(state, old.residual_weights, old.distances, value, state.running)
    if focus is Focus.VALUE or (focus is Focus.MASS and not problem.reports_loop_error):
        new = _reweighted(problem, new, options)
    if method.stale_error is not None:
        stale = old.running & (state.n_iter == 1) & (state.error > method.stale_error)
        afresh = functools.partial(_afresh, problem, options, stale, old)
        new = lib.when(lib.xp.any(stale), afresh, new)
    return new._replace(state=new.state._replace(running=new.running))


def _reweighted(problem: Entropic, runs: _Runs, options: Options) -> _Runs:
    """Weigh each column's residual by what it could do to the value, and go on if need be."""
    lib, state, distances, tol = library(problem.a), runs.state, runs.distances, options.tol
    xp, found, schedule = lib.xp, state.result, state.schedule
    has_iterations_left, failed = state.n_iter < options.max_iter, state.error > tol
    if distances is not None:
        # The estimate of the value's error is pessimistic. So if a run for its sake fails without
        # meeting a plateau, the estimate is dropped, except at columns whose sum is off by half.
        # That happens in float32, where rounding a potential may change it by several eps.
        dropped = failed & has_iterations_left & ~schedule.reheated
        distances = xp.where(dropped & (2 * found.residuals < found.targets), 0.0, distances)
    factor = accuracy.error_factor(problem, found, runs.value, options)
    weights = accuracy.residual_weights(problem, found, distances, runs.value, factor, options)

    weighted_error = lib.dot(weights, found.residuals)
    marginals_are_off = (factor * lib.total(found.residuals) > tol) & (weighted_error > tol)
    value_is_off = ~failed & (weighted_error > accuracy.VALUE_TOLERANCE * tol)
    again = has_iterations_left & ~(failed & schedule.reheated) & (marginals_are_off | value_is_off)
    if not lib.known(~again):
        extra = EXTRA_FACTOR * state.n_iter + EXTRA_ITERATIONS
        limit = state.n_iter + lib.at_most(extra, options.max_iter - state.n_iter)
        limit = xp.where(marginals_are_off, options.max_iter, limit)
        state = state._replace(schedule=schedule._replace(limit=limit))
    return _Runs(state, weights, distances, runs.value, again)


def _afresh(problem: Entropic, options: Options, stale: Array, old: _Runs, new: _Runs) -> _Runs:
    """The ``stale`` problems start again, cold, and with the one iteration that found that out."""
    lib, cold, state = library(stale), _cold(problem, options), old.state
    schedule = state.schedule._replace(eps=cold.eps)
    g, schedule, n_iter, weights, distances = lib.select(
        stale,
        (cold.g, schedule, new.state.n_iter + cold.n_iter, old.residual_weights, old.distances),
        (new.state.g, new.state.schedule, new.state.n_iter, new.residual_weights, new.distances),
    )
    state = new.state._replace(g=g, schedule=schedule, n_iter=n_iter)
    return _Runs(state, weights, distances, new.value, new.running | stale)
