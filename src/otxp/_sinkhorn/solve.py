"""From an entropic problem to its potentials: the runs of the loop, and where the first starts.

Most problems take one run. Another follows if the caller's ``init`` turns out to be far off, or if
the error that users get is still above tol although the loop's is not. `accuracy` says how the two
errors differ.
"""

import functools
import math
from typing import NamedTuple

from .._backend import Array, library, loop_at_least_once, replace, ulp
from .._compiled import fused_iterations
from .._core.cost import Cost
from .._core.entries import at_even_quantiles
from .._costs.coarse import Coarse, Subsample, coarsen, has_cells
from .._costs.dense import Dense
from .._costs.grid import layout_of
from .._costs.sparse import Listed, is_easy_to_factor, is_one_list_on_host
from . import accuracy
from .acceleration import LBFGS, Newton, Projected, SparseNewton
from .iteration import Measured, Sinkhorn, Weighted
from .loop import COOLING, STAGE_TOL, Accelerator, Method, State, begin, drive, plain_iterations
from .problem import Entropic, Focus, Options, is_finite
from .progress import close_bar, update_bar
from .repair import unsettled_columns
from .sampled import method_for
from .scaling import Scaling, best_response, c_transform, negligible

# Newton's steps pay while their arithmetic takes no longer than Python's calls, which is up to this
# many multiplications for the whole batch.
NEWTON_WORK = 2**20
# With this few columns, a Newton step costs about what one of L-BFGS does, in a batch of any size.
FEW_COLUMNS = 12
# On a sparse cost, L-BFGS takes FEWEST_STEPS before Newton's begin, or STEPS_PER_ROOT x sqrt(m) if
# that is more. An easy problem has ended by then, and a hard one has lost the time of a few
# factorisations. With `mass`, few problems are easy, so Newton's steps begin at once.
FEWEST_STEPS, STEPS_PER_ROOT = 12, 0.1
# A warm start is stale above this error, at which half of the mass is misplaced. Annealing from
# scratch is then about as quick.
STALE_ERROR = 1.0
# Where the cost can merge its points into cells, a cold start reaches this error in a few passes.
# So there a warm start is stale unless it does better.
CELLS_ERROR = 3e-3
# A run that only improves the value may take EXTRA_FACTOR times the iterations so far, plus
# EXTRA_ITERATIONS. The estimate that asks for it is pessimistic, and not worth all of max_iter.
EXTRA_FACTOR, EXTRA_ITERATIONS = 3, 200

# Annealing starts at or below this share of a typical cost. A stage above that would save fewer
# passes than it takes to build its kernel.
FIRST_EPS = 0.25
# From a subsample's solution, it starts at or below this share. At a smaller eps, the potential
# depends too much on the points that the subsample leaves out.
SUBSAMPLE_EPS = 0.07
# A sparse cost leaves some points short of partners. With rho, their potentials grow far beyond any
# one cost, so annealing starts up to this many stages earlier.
SPARSE_STAGES = 7
# On a sparse cost, a small error can hide whole regions whose potentials are far off, and the next
# eps moves them more slowly. So there a stage ends at this error.
SPARSE_STAGE_TOL = 3e-4
# The rows that are sampled to find the typical cost. A rough figure is enough.
SAMPLED_ROWS = 3
# A batch takes its stages one after another, so it ends soonest if all its problems start at the
# same stage. A problem takes up to this many stages more for that, but not for the sake of a share
# of the batch that is below FEW_PROBLEMS.
MOST_ADDED_STAGES, FEW_PROBLEMS = 2, 0.1

# A coarse problem gets at least COARSE_ITERATIONS, and more while they read no more than MOST_PAIRS
# in all. A pass counts as at least LEAST_PASS pairs, for the time that it spends in Python.
COARSE_ITERATIONS, MOST_PAIRS, LEAST_PASS = 200, 2**31, 2**20
# A coarse problem of up to this many pairs is solved for its value too, which puts the light mass
# of outliers in its place. That may take a thousand iterations, which the finer problems then save.
SETTLED_PAIRS = 2**23
# With a smaller max_iter, no iteration can be spared for a coarse problem.
FEWEST_ITERATIONS = 4


class Start(NamedTuple):
    g: Array
    eps: Array
    n_iter: Array | int = 0  # Iterations that were already spent on all the pairs.


class Result(NamedTuple):
    scaling: Scaling
    error: Array
    n_iter: Array
    converged: Array
    unsettled: Array | None = None  # The columns whose potentials `repair` has yet to put right.


class _Runs(NamedTuple):
    """What one run of the loop hands to the next."""

    state: State[Measured]
    residual_weights: Array  # As in `Weighted`, for the next run.
    distances: Array | None  # From `accuracy.distances`, if the value has to be right.
    value: Array
    running: Array  # Whether a problem needs another run.


def solve(problem: Entropic, init: Array | None, *, options: Options) -> Result:
    """Solve from the potential ``init``, or by annealing if there is none."""
    if options.progress:  # Show the bar now, since a large problem is slow to take its first step.
        update_bar(library(problem.a).xp.full_like(problem.eps, math.inf), problem.eps, options.tol)
    aim = accuracy.tightened_for_rounding(options, problem)
    start = (
        _cold_start(problem, aim)
        if init is None
        else Start(_warm_start(problem, init), problem.eps)
    )
    runs = _run(problem, start, aim, warm=init is not None)
    found, weights = runs.state.result, runs.residual_weights
    error = accuracy.reported_error(problem, found, weights, runs.value, aim)
    return finished(problem, runs.state, error, runs.value, options)


def finished(
    problem: Entropic, state: State[Measured], error: Array, value: Array, options: Options
) -> Result:
    """The result of a solve that has ended in ``state``, with the ``error`` that users get."""
    if options.progress:
        close_bar(error, problem.eps, options.tol)
    converged = (error <= options.tol) & is_finite(problem, value)
    unsettled = unsettled_columns(problem, state.result, options.tol)
    return Result(state.result.scaling, error, state.n_iter, converged, unsettled)


def presolve(
    problem: Entropic, options: Options, coarse: Coarse | None = None, share: float = FIRST_EPS
) -> tuple[Scaling, Array]:
    """A start for another solve, and the iterations that it took. Its error is not checked."""
    start = _start_from(problem, coarse, options, share)
    state = _run(problem, start, options, warm=False).state
    return state.result.scaling, state.n_iter


def _method(problem: Entropic, options: Options, *, warm: bool) -> Method[Weighted]:
    """Choose the accelerator and the number of plain iterations, from the problem's size."""
    cost, b, (n, m) = problem.cost, problem.b, problem.cost.shape
    small = m <= FEW_COLUMNS or math.prod(b.shape) * m * (n + m) <= NEWTON_WORK
    # A solve that aims no closer than a stage does, as the simplex's start, is not worth the
    # factorisations and the exact stages that a sparse cost otherwise gets.
    is_sparse = isinstance(cost, Listed) and (problem.partial or options.tol < STAGE_TOL)
    accelerator: Accelerator = LBFGS()
    if small and cost.has_gram:
        accelerator = Newton()
    elif is_sparse and is_one_list_on_host(cost):
        first_steps = 1 if problem.partial else max(FEWEST_STEPS, int(STEPS_PER_ROOT * m**0.5))
        accelerator = SparseNewton(first_steps, functools.partial(is_easy_to_factor, cost))
    stale = None
    if warm:
        stale = max(CELLS_ERROR if has_cells(cost) else STALE_ERROR, 10 * options.tol)
        stale = stale if options.max_iter > 1 else math.inf  # A restart needs an iteration.
    if problem.partial:  # Its iteration sorts both sides, so a plain one saves little.
        return Method(Sinkhorn.absorb, Projected(accelerator), stale_error=stale)
    # Plain iterations update each row on its own, which a penalised side cannot do.
    plain = 0 if problem.penalised else plain_iterations(cost, b)
    fused = fused_iterations(b, n, m) if isinstance(cost, Dense) else 0
    method = Method(Sinkhorn.absorb, accelerator, plain, stale, fused)
    return method._replace(stage_tol=SPARSE_STAGE_TOL) if is_sparse else method


def _run(problem: Entropic, start: Start, options: Options, *, warm: bool) -> _Runs:
    """Run the loop from ``start``, as often as it takes."""
    lib, b, eps = library(problem.a), problem.target.shares, problem.eps
    method = method_for(problem, Sinkhorn, _method(problem, options, warm=warm), options)
    state = begin(method, start.g, start.eps, eps, Measured.blank(problem), options)
    state = state._replace(n_iter=state.n_iter + start.n_iter)
    weights = 1 / (b + negligible(b)) if options.focus is Focus.COLUMNS else lib.xp.ones_like(b)
    distances = accuracy.distances(problem) if options.focus is Focus.VALUE else None
    runs = _Runs(state, weights, distances, eps, state.running)
    return loop_at_least_once(functools.partial(_next_run, method, options), problem, runs)


def _next_run(method: Method[Weighted], options: Options, problem: Entropic, old: _Runs) -> _Runs:
    """Run the loop once, and find the problems that need another run."""
    lib, focus = library(problem.a), options.focus
    state = drive(method, Weighted(problem, old.residual_weights), old.state, options)
    value = problem.dual_value(state.result.scaling.softmin, state.result.scaling.g)
    new = _Runs(state, old.residual_weights, old.distances, value, state.running)
    if focus is Focus.VALUE or (focus is Focus.MASS and not problem.reports_loop_error):
        new = _reweighted(problem, new, options)
    if method.stale_error is not None:
        stale = old.running & (state.n_iter == 1) & (state.error > method.stale_error)
        restart = functools.partial(_restarted, problem, options, stale, old)
        new = lib.when(lib.xp.any(stale), restart, new)
    return new._replace(state=new.state._replace(running=new.running))


def _reweighted(problem: Entropic, runs: _Runs, options: Options) -> _Runs:
    """Weigh each column's residual by what it adds to the reported error, and go on if need be."""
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
    if not lib.known_without_wait(~again):
        extra = EXTRA_FACTOR * state.n_iter + EXTRA_ITERATIONS
        limit = state.n_iter + lib.at_most(extra, options.max_iter - state.n_iter)
        limit = xp.where(marginals_are_off, options.max_iter, limit)
        state = state._replace(schedule=schedule._replace(limit=limit))
    return _Runs(state, weights, distances, runs.value, again)


def _restarted(problem: Entropic, options: Options, stale: Array, old: _Runs, new: _Runs) -> _Runs:
    """Give the ``stale`` problems a cold start. The iteration that found them stale counts."""
    lib, cold, state = library(stale), _cold_start(problem, options), old.state
    schedule = state.schedule._replace(eps=cold.eps)
    g, schedule, n_iter, weights, distances = lib.select(
        stale,
        (cold.g, schedule, new.state.n_iter + cold.n_iter, old.residual_weights, old.distances),
        (new.state.g, new.state.schedule, new.state.n_iter, new.residual_weights, new.distances),
    )
    state = new.state._replace(g=g, schedule=schedule, n_iter=n_iter)
    return _Runs(state, weights, distances, new.value, new.running | stale)


# Where a solve starts: a first potential, and a first eps.


def _cold_start(problem: Entropic, options: Options) -> Start:
    coarse = coarsen(problem.cost, problem.a, problem.b, problem.eps, options.tol)
    return _start_from(problem, coarse, options)


def _start_from(
    problem: Entropic, coarse: Coarse | None, options: Options, share: float = FIRST_EPS
) -> Start:
    """From the solution of a ``coarse`` problem if there is one, and else from scratch."""
    if coarse is None or options.max_iter < FEWEST_ITERATIONS:
        least = _least_costs(problem)
        eps = first_eps(problem, least, share)
        return Start(_first_potential(replace(problem, eps=eps), least), eps)
    cheaper, same_pairs = coarsened(problem, coarse), coarse.cost.shape == problem.cost.shape
    if isinstance(coarse, Subsample):
        cheaper = replace(cheaper, eps=first_eps(cheaper, _least_costs(cheaper), SUBSAMPLE_EPS))
    loose = coarse_options(coarse, options)._replace(progress=options.progress and same_pairs)
    scaling, n_iter = presolve(cheaper, loose, coarse.coarser())

    def response(cost: Cost, b: Array) -> Array:
        """The best potential of the columns of ``cost``, against the coarse rows' potential."""
        across, level = cheaper.on(cost, cheaper.a, b), cheaper.target.dual(scaling.g)
        return best_response(across.transposed, cheaper.best_f(scaling.softmin), level)

    return Start(coarse.extend(scaling.g, response), cheaper.eps, n_iter if same_pairs else 0)


def coarsened(problem: Entropic, coarse: Coarse) -> Entropic:
    """The same kind of problem, on the coarse cost, weights and eps."""
    return replace(problem.on(coarse.cost, coarse.a, coarse.b), eps=coarse.eps)


def coarse_options(coarse: Coarse, options: Options) -> Options:
    """When to stop on a coarse problem. It gets at most half of max_iter."""
    pairs, is_grid = coarse.cost.pairs, layout_of(coarse.cost) is not None
    most = max(COARSE_ITERATIONS, MOST_PAIRS // (LEAST_PASS if is_grid else max(pairs, LEAST_PASS)))
    focus = Focus.VALUE if pairs <= SETTLED_PAIRS and not is_grid else Focus.MASS
    return Options(coarse.tol, min(most, options.max_iter // 2), focus=focus)


def _least_costs(problem: Entropic) -> Array:
    """Each column's least cost. With that for g, no column of the first kernel underflows."""
    absent = library(problem.a).xp.where(problem.a > 0, 0 * problem.a, -math.inf)
    return c_transform(problem.transposed, absent)


def _first_potential(problem: Entropic, g: Array) -> Array:
    """The columns' least costs ``g``, as a potential that their marginal allows."""
    xp = library(g).xp
    if problem.partial:
        return _warm_start(problem, xp.minimum(g, problem.bounds[1].last(g)))
    return g if problem.balanced else _warm_start(problem, problem.target.prox(g, problem.eps))


def _warm_start(problem: Entropic, g: Array) -> Array:
    """``g`` without any large constant, which would change nothing but the rounding."""
    absorbed = g + problem.eps * library(g).xp.log(problem.target.shares)
    return problem.recentred(c_transform(problem, absorbed), g)


def first_eps(problem: Entropic, g: Array, share: float = FIRST_EPS) -> Array:
    """eps times the power of `COOLING` that comes closest below this share of a typical cost."""
    lib, eps = library(g), problem.eps
    xp, rows = lib.xp, at_even_quantiles(problem.a, SAMPLED_ROWS)
    costs = problem.excess_costs(rows, g[..., None, :]) / eps[..., None]
    # Take a geometric mean of each row, over the costs that the dtype can resolve. Use the least of
    # them: potentials that once grew to the size of an outlier's costs would keep their rounding.
    weights = xp.where((costs > 0) & (costs < 1 / ulp(eps)), problem.b[..., None, :], 0.0)
    total = lib.total(weights)[..., 0]
    means = lib.dot(weights, xp.log1p(costs))[..., 0] / total
    typical = lib.least(xp.where(total > 0, means, math.inf))
    typical = xp.where(typical < math.inf, typical, 0.0)
    if isinstance(problem.cost, Listed) and problem.relaxed:
        typical = typical + SPARSE_STAGES * math.log(COOLING)
    if problem.relaxed:  # Above rho, plain iterations converge at once.
        typical = lib.at_most(typical, -xp.log(eps * (problem.source.slack + problem.target.slack)))
    stages = xp.floor((typical + math.log(share)) / math.log(COOLING))
    stages = xp.where(stages > 0, stages, 0.0)
    if eps.ndim > 1:
        usual = xp.floor(xp.sum(stages) / xp.sum(xp.ones_like(stages)) + (1 - FEW_PROBLEMS))
        stages = lib.clip(usual, stages, stages + MOST_ADDED_STAGES)
    return eps * COOLING**stages
