"""From a checked problem to a coupling and its status. A failure is reported here."""

import contextlib
import functools
from typing import Protocol

from .._backend import Array, library, replace, squeeze, ulp
from .._compiled import run_detached
from .._core.bounded import REMAINDER_ULPS
from .._core.marginal import Fixed, Penalised
from .._core.problem import Coupling, Status, Transposed
from .._core.statistics import may_forbid
from .._costs.cloud import cheapest
from .._costs.lattice import Lattice
from .._costs.sharded import is_better_transposed
from .._errors import advise, warn_or_nan
from .coupling import Converged
from .failure import (
    proves_infeasible,
    raise_if_infeasible,
    require_plan,
    warn_if_no_mass_moves,
    warn_if_unconverged,
)
from .iteration import Measured
from .problem import Entropic, Options, log_loss
from .progress import closing_bar
from .scaling import Scaling
from .solve import Result, solve
from .unrolled import Sides, steps_for, unroll, without_constant

# A solve in a wider float rescales the weights a little, and its results are rounded. Together that
# moves the marginals by less than this many ulps of the results' dtype. Partial ones move further.
WIDENING_ULPS = 4


class Solver(Protocol):
    """`solve`, or one of the solvers for a symmetric problem."""

    def __call__(self, problem: Entropic, init: Array | None, *, options: Options) -> Result: ...


def run(
    problem: Entropic,
    options: Options,
    iters: int | None,
    start: tuple[Array, Array] | None = None,
    solver: Solver = solve,
    even: Sides = (False, False),
    like: Array | None = None,
) -> tuple[Coupling, Status]:
    """Solve to ``options``, or take ``iters`` plain iterations, from the potentials ``start``.

    ``even`` says for each side whether its weights are known to be all equal. The status has the
    dtype of ``like``, which is narrower than the problem's if `in_best_float` has widened that.
    """
    lib, like = library(problem.a), problem.a if like is None else like
    coupling: Coupling
    if iters is None and _must_transpose(problem):
        start = start and start[::-1]
        coupling, status = run(problem.transposed, options, None, start, solver, like=like)
        return Transposed(coupling), status
    aim, rounding = options, 0.0
    if like.dtype != problem.a.dtype:
        rounding = (WIDENING_ULPS + 3 * REMAINDER_ULPS * problem.partial) * ulp(like)
        aim = options._replace(tol=max(options.tol - rounding, options.tol / 8))

    def as_reported(solved: Result) -> Result:
        if not rounding:
            return solved
        error = lib.xp.astype(solved.error + rounding, like.dtype)
        return solved._replace(error=error, converged=solved.converged & (error <= options.tol))

    # Traced iterations keep the form of their cost. See `Coupling.in_form`.
    if iters is None or not lib.traces:
        cost = cheapest(problem.cost, problem.a, problem.b, problem.eps, aim.tol)
        problem = problem if cost is problem.cost else replace(problem, cost=cost)
    if iters is None:
        require_plan(problem, options.tol)
        with closing_bar() if options.progress else contextlib.nullcontext():
            solved = as_reported(_solved(solver, problem, start[1] if start else None, aim))
        scaling = _report_failures(problem, solved, options, fixed=False)
        coupling = Converged(problem, scaling, aim, solved.unsettled)
    else:
        f = (
            lib.compiled(without_constant, problem, start[0])
            if start
            else lib.xp.zeros_like(problem.a)
        )
        coupling, solved = unroll(problem, f, steps_for(problem, iters, even), aim.tol)
        solved = as_reported(solved)
        _report_failures(problem, solved, options, fixed=True)
    # A copy of eps, since the caller may write to it.
    eps = lib.xp.astype(problem.eps, like.dtype) if rounding else lib.snapshot(problem.eps)
    return coupling, lib.compiled(_status, solved.error, solved.converged, solved.n_iter, eps)


def _must_transpose(problem: Entropic) -> bool:
    """A `Penalised` side has to be the rows. Otherwise the faster way round is taken."""
    if problem.penalised:
        return isinstance(problem.target, Penalised)
    return is_better_transposed(problem.cost)


def _report_failures(
    problem: Entropic, solved: Result, options: Options, *, fixed: bool
) -> Scaling:
    """Raise if there is no plan, and warn of a bad one. ``fixed`` iterations need not converge.

    Return the scaling, which is NaN where a warning was due and cannot be given.
    """
    lib, scaling = library(problem.a), solved.scaling
    if not lib.known(~lib.xp.isnan(solved.error) if fixed else solved.converged):
        if may_forbid(problem.cost) and lib.peek(solved.error) is not None:
            refuse = functools.partial(raise_if_infeasible, partial=problem.partial)
            lib.report(refuse, run_detached(proves_infeasible, problem, scaling.g))
        if options.warn and not fixed:
            warn = functools.partial(warn_if_unconverged, options)
            status = map(squeeze, (solved.error, solved.converged, solved.n_iter))
            scaling = warn_or_nan(scaling, ~solved.converged, warn, *status)
    if options.warn and problem.relaxed:
        loss = run_detached(log_loss, problem.without_cost, scaling.softmin, scaling.g)
        if fixed:
            lib.report(warn_if_no_mass_moves, loss, staged=False)
        else:
            scaling = advise(scaling, warn_if_no_mass_moves, loss)
    return scaling


def _solved(solver: Solver, problem: Entropic, init: Array | None, options: Options) -> Result:
    """The solver's result, hidden from derivatives."""
    lib, eps = library(problem.a), problem.eps
    if problem.partial and all(lib.known(side.capacity == 1) for side in problem.bounds):
        # All the mass moves, so the plan is the balanced one, whose iterations need not sort.
        source, target = (Fixed(side.weights, side.shares, side.mass) for side in problem.bounds)
        problem = replace(problem, source=source, target=target)
    if not (lib.traces and isinstance(problem.cost, Lattice)):
        return run_detached(solver, problem, init, options=options)

    # A traced solve on a lattice runs in NumPy. The shapes of its coarse start depend on the data,
    # which a compiler cannot trace, and each of its passes would call the host anyway.
    def on_host(problem: Entropic, init: Array | None, *, traced: bool) -> Result:
        cost = cheapest(problem.cost, problem.a, problem.b, problem.eps, options.tol)
        return solver(replace(problem, cost=cost), init, options=options)

    count = lib.xp.zeros_like(eps, dtype=lib.xp.int32)
    found = Measured.blank(problem)
    blank = lib.constant(Result(found.scaling, eps, count, count > 0, found.too_light))
    return lib.on_host(on_host, lambda: blank, problem, init)


def _status(*fields: Array) -> Status:
    return Status(*map(squeeze, fields))
