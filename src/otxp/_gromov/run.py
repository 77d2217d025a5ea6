"""From a checked problem to a coupling and its status. A failure is reported here."""

import functools

import numpy as np

from .._arrays import Array, Host, Shape, library, tree_map
from .._core.cost import Cost
from .._core.coupling import Status
from .._core.problem import Problem
from .._entropic.problem import Entropic
from .._entropic.progress import close_bar
from .._entropic.run import run
from .._entropic.stopping import Stopping
from .._errors import warn_unconverged
from .._exact.coupling import ExactCoupling
from .._kernels import opaque
from .coupling import GromovCoupling
from .descent import descend
from .exact import Answer, descend_exactly, room_for
from .problem import Gromov, Terms
from .start import Start

# The plan that is returned gets as many iterations as one of `sinkhorn`.
LAST_ITERATIONS = 10_000

Pair = tuple[Array, Array]


def run_entropic(
    problem: Gromov, eps: Array, start: Start, stop: Stopping
) -> tuple[GromovCoupling, Status]:
    lib = library(eps)
    if problem.shape[0] < problem.shape[1]:  # As Sinkhorn prefers.
        coupling, status = run_entropic(problem.transposed, eps, start.transposed, stop)
        return coupling.transposed, status
    cost, offsets, g, error, n_iter = opaque(_descended, problem, eps, start, stop=stop)
    last = Entropic(cost, problem.source, problem.target, eps)
    # Only the potential of the columns is read.
    step, status = run(last, Stopping(stop.tol, LAST_ITERATIONS), None, (start.plan.rows, g))
    error = lib.xp.maximum(error, status.error[..., None])
    converged = (error <= stop.tol) & status.converged[..., None]
    status = _reported(stop, error, converged, n_iter, lib.snapshot(eps))
    return GromovCoupling(problem, step, offsets), status


def _descended(
    problem: Gromov, eps: Array, start: Start, *, stop: Stopping
) -> tuple[Cost, Pair, Array, Array, Array]:
    problem = problem.levelled()
    _, columns, constant = problem.left_out()
    g = start.potentials and start.potentials[1] - columns
    found, error, n_iter = descend(problem, eps, start.plan, g, start.settled - constant, stop=stop)
    cost, offsets, (_, columns) = _last_cost(problem, found.cost)
    return cost, offsets, found.g - columns, error, n_iter


def _last_cost(problem: Gromov, terms: Terms) -> tuple[Cost, Pair, Pair]:
    """With what it lacks of the gradient, and of the terms."""
    (posed, rows, columns), squares = problem.posed(terms), problem.left_out()
    return posed.cost, (rows + squares[0], columns + squares[1]), (rows, columns)


def run_exact(
    problem: Gromov, start: Start, unit: Array, stop: Stopping, rounding: float
) -> tuple[GromovCoupling, Status]:
    lib = library(unit)
    levelled = opaque(Gromov.levelled, problem)
    given = lib.constant((levelled, start.plan, start.matrix, unit))
    solve = functools.partial(descend_exactly, stop=stop, rounding=rounding)

    blank = functools.partial(_blank, problem.shape, room_for(problem), start.plan.core.shape, unit)
    found = (
        solve(*given, traced=False) if lib.name == "numpy" else lib.on_host(solve, blank, *given)
    )
    terms = Terms(found.core, *tree_map(lib.xp.zeros_like, (found.f, found.g)))
    cost, offsets, (rows, columns) = opaque(_last_cost, levelled, terms)
    last = Problem(cost, problem.source, problem.target)
    step = ExactCoupling(last, *found[:3], found.f - rows, found.g - columns)
    converged, zero = found.error <= stop.tol, lib.xp.zeros_like(found.error)
    status = _reported(stop, found.error, converged, found.n_iter, zero)
    return GromovCoupling(problem, step, offsets), status


def _blank(shape: Shape, room: int, core: Shape, like: Array) -> Answer:
    """The shapes and dtypes of an answer, without a look at any value."""
    lib, (n, m), batch = library(like), shape, like.shape[:-1]
    masses, f, g, error = (lib.full((*batch, size), 0.0, like) for size in (room, n, m, 1))
    index = lib.xp.zeros_like(masses, dtype=lib.arange(0, like).dtype)
    count = lib.xp.zeros_like(error, dtype=lib.xp.int32)
    return Answer(index, index, masses, f, g, lib.full(core, 0.0, like), error, count)


def _reported(stop: Stopping, error: Array, converged: Array, n_iter: Array, eps: Array) -> Status:
    lib = library(error)
    status = Status(*map(lib.squeeze, (error, converged, n_iter, eps)))
    if stop.progress:
        close_bar(error, eps, stop.tol)
    if stop.warn and not lib.known(converged):
        lib.report(functools.partial(_warn_if_unconverged, stop), *status[:3])
    return status


def _warn_if_unconverged(stop: Stopping, error: Host, converged: Host, n_iter: Host) -> None:
    if converged.all():
        return
    share = f" in {np.sum(~converged)} of {converged.size} problems" if converged.size > 1 else ""
    if not (worst := np.max(error)) > stop.tol:
        advice = "Look for NaN, overflow, bad weights, or forbidden pairs that leave no plan."
    elif np.all(n_iter[~converged] < stop.max_iter):
        wider = "use float64, " if error.dtype == np.float32 else ""
        advice = f"The steps have stopped gaining: {wider}raise eps or tol, or try another init."
    else:
        advice = f"Raise eps, tol, or max_iter (now {stop.max_iter}), or go on with init=."
    warn_unconverged(
        f"Gromov-Wasserstein stopped at error {worst:.2g} with tol={stop.tol:g}{share}. {advice}"
    )
