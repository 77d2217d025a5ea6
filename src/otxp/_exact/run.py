"""Take a checked problem to an exact solver on the host, and its answer back."""

import functools

from .._arrays import library
from .._core.coupling import Status
from .._core.problem import Problem
from .._kernels import opaque
from .coupling import ExactCoupling
from .host import blank_vertex, solve_on_host


def run(problem: Problem, *, lp: bool, rounding: float) -> tuple[ExactCoupling, Status]:
    lib = library(problem.a)
    solve = functools.partial(solve_on_host, lp=lp, rounding=rounding)
    like = functools.partial(lib.compiled, blank_vertex, *lib.constant((problem.a, problem.b)))
    coupling = ExactCoupling(problem, *lib.on_host(solve, like, problem))
    return coupling, opaque(_status, coupling)


def _status(coupling: ExactCoupling) -> Status:
    error = coupling.error()
    lib = library(error)
    xp = lib.xp
    fields = error, xp.isfinite(error), xp.zeros_like(error, dtype=xp.int32), xp.zeros_like(error)
    return Status(*map(lib.squeeze, fields))
