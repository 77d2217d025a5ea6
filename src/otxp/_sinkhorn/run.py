"""From a checked problem to a coupling and its status. A failure is reported here."""

import contextlib
import functools
from typing import Protocol

from .._backend import Array, library, recast, replace, squeeze, ulp
from .._compiled import run_detached
from .._core.bounded import REMAINDER_ULPS, Bounded
from .._core.marginal import Marginal, Penalised
from .._core.problem import Coupling, Status, Transposed
from .._core.statistics import may_forbid
from .._costs.cloud import cheapest, rounds_too_much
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
# moves the marginals by less than this many ulps of the problem's own dtype.
WIDENING_ULPS = 16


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
) -> tuple[Coupling, Status]:
    """Solve to ``options``, or take ``iters`` plain iterations, from the potentials ``start``.

    ``even`` says for each side whether its weights are known to be all equal.
    """
    lib = library(problem.a)
    coupling: Coupling
    if iters is None and _must_transpose(problem):
        coupling, status = run(problem.transposed, options, None, start and start[::-1], solver)
        return Transposed(coupling), status
    # Traced iterations keep the form of their cost. See `Coupling.in_form`.
    if iters is None or not lib.traces:
        cost = cheapest(problem.cost, problem.a, problem.b, problem.eps, options.tol)
        problem = problem if cost is problem.cost else replace(problem, cost=cost)
    if iters is None:
        require_plan(problem, options.tol)
        with closing_bar() if options.progress else contextlib.nullcontext():
            solved = _solved(solver, problem, start[1] if start else None, options)
        scaling = _report_failures(problem, solved, options, fixed=False)
        coupling = Converged(problem, scaling, options, solved.unsettled)
    else:
        f = (
            lib.compiled(without_constant, problem, start[0])
            if start
            else lib.xp.zeros_like(problem.a)
        )
        coupling, solved = unroll(problem, f, steps_for(problem, iters, even), options.tol)
        _report_failures(problem, solved, options, fixed=True)
    # A copy of eps, since the caller may write to it.
    fields = solved.error, solved.converged, solved.n_iter, lib.snapshot(problem.eps)
    return coupling, lib.compiled(_status, *fields)


def run_in_best_float(
    problem: Entropic, options: Options, start: tuple[Array, Array] | None
) -> tuple[Coupling, Status]:
    """`run` to tol, in float64 if the problem's own dtype would round a large cloud's potentials.

    A far point or a long way between the clouds does that. The solve could then have no lattice,
    and would take many times as long. The status has the problem's dtype in either case.
    """
    rounding = WIDENING_ULPS * ulp(problem.a)
    if options.tol < 2 * rounding or not rounds_too_much(problem.cost, problem.eps):
        return run(problem, options, None, start)
    dtypes = problem.a.dtype, library(problem.a).bulk_float(problem.a)
    wide, start = recast((problem, start), *dtypes)
    source, target = _widened(problem.source, wide.source), _widened(problem.target, wide.target)
    aim = options._replace(tol=options.tol - rounding)
    coupling, status = run(replace(wide, source=source, target=target), aim, None, start)
    return coupling, recast(status._replace(error=status.error + rounding), *dtypes[::-1])


def _widened(narrow: Marginal, wide: Marginal) -> Marginal:
    """The ``wide`` copy of a side, rescaled so that it overlooks the same rounding of its mass."""
    lib = library(wide.mass)
    xp, mass = lib.xp, lib.xp.where(narrow.log_mass == 0, 1.0, wide.mass)
    if isinstance(narrow, Bounded) and isinstance(wide, Bounded):
        # Without this room, the rounding of the weights could send some mass to an outlier.
        room = 1 + REMAINDER_ULPS * ulp(narrow.mass)
        mass = xp.where(narrow.capacity == 1, wide.moved, room * wide.mass)
    return Marginal.on(wide, wide.weights * lib.constant(mass / lib.total(wide.weights)))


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
