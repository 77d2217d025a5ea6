"""From a checked problem to a coupling and its status. A failure is reported here."""

import contextlib
import functools
from typing import Protocol

from .._arrays import Array, library, replace
from .._core.coupling import Coupling, Status, Transposed
from .._costs.cheapest import cheapest
from .._costs.lattice.cost import Lattice
from .._kernels import opaque
from .coupling import Converged
from .failure import (
    proves_infeasible,
    raise_if_infeasible,
    warn_if_no_mass_moves,
    warn_if_unconverged,
)
from .flow import require_plan
from .mass import log_loss
from .problem import Entropic
from .progress import closing_bar
from .scaling import Scaling
from .solve import Solved, solve
from .stopping import Stopping
from .textbook import Sides, levelled, steps_for
from .unrolled import unroll


class Solver(Protocol):
    def __call__(self, problem: Entropic, init: Array | None, *, stop: Stopping) -> Solved: ...


def run(
    problem: Entropic,
    stop: Stopping,
    iters: int | None,
    start: tuple[Array, Array] | None = None,
    solver: Solver = solve,
    even: Sides = (False, False),
) -> tuple[Coupling, Status]:
    """Solve to ``stop``, or take ``iters`` textbook iterations, from the potentials ``start``.

    ``even`` tells whose weights are known to be all equal.
    """
    lib = library(problem.a)
    coupling: Coupling
    if iters is None and problem.cost.is_better_transposed:
        coupling, status = run(problem.transposed, stop, None, start and start[::-1], solver)
        return Transposed(coupling), status
    if iters is None or not lib.traces:  # See `Coupling.in_form`.
        cost = cheapest(problem.cost, problem.a, problem.b, problem.eps, stop.tol)
        problem = problem if cost is problem.cost else replace(problem, cost=cost)
    if iters is None:
        require_plan(problem, stop.tol)
        with closing_bar() if stop.progress else contextlib.nullcontext():
            solved = _solved(solver, problem, start[1] if start else None, stop)
        coupling = Converged(problem, solved.scaling, stop)
    else:
        f = lib.compiled(levelled, problem, start[0]) if start else lib.xp.zeros_like(problem.a)
        coupling, solved = unroll(problem, f, steps_for(problem, iters, even), stop.tol)
    # A copy of eps, since the caller may write to it.
    fields = solved.error, solved.converged, solved.n_iter, lib.snapshot(problem.eps)
    status = lib.compiled(_status, *fields)

    if not lib.known(solved.converged if iters is None else ~lib.xp.isnan(solved.error)):
        if problem.cost.may_forbid and lib.peek(solved.error) is not None:
            refuse = functools.partial(raise_if_infeasible, partial=problem.partial)
            lib.report(refuse, opaque(proves_infeasible, problem, solved.scaling.g))
        if stop.warn and iters is None:
            lib.report(functools.partial(warn_if_unconverged, stop), *status[:3])
    if stop.warn and problem.relaxed:
        loss = opaque(log_loss, problem.without_cost, solved.scaling.softmin, solved.scaling.g)
        lib.report(warn_if_no_mass_moves, loss, staged=iters is None)
    return coupling, status


def _solved(solver: Solver, problem: Entropic, init: Array | None, stop: Stopping) -> Solved:
    lib, (a, b, eps) = library(problem.a), (problem.a, problem.b, problem.eps)
    if not (lib.traces and isinstance(problem.cost, Lattice)):
        return opaque(solver, problem, init, stop=stop)

    # No compiler could follow the cells of its start, and each pass would call the host anyway.
    def on_host(problem: Entropic, init: Array | None, *, traced: bool) -> Solved:
        cost = cheapest(problem.cost, problem.a, problem.b, problem.eps, stop.tol)
        return solver(replace(problem, cost=cost), init, stop=stop)

    count = lib.xp.zeros_like(eps, dtype=lib.xp.int32)
    blank = lib.constant(Solved(Scaling(b, a, a, b, b, b, a), eps, count, count > 0))
    return lib.on_host(on_host, lambda: blank, problem, init)


def _status(*fields: Array) -> Status:
    return Status(*map(library(fields[0]).squeeze, fields))
