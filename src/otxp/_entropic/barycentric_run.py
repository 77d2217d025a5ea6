"""From a checked barycenter problem to its histogram. A failure is reported here."""

import functools

from .._arrays import Array, library
from .._errors import without_derivative
from .._kernels import opaque
from .barycentric import Barycentric, solve_barycenter, textbook_barycenter
from .failure import is_stranded, raise_if_infeasible, warn_if_unconverged
from .stopping import Stopping


def run_barycenter(problem: Barycentric, stop: Stopping, iters: int | None) -> Array:
    lib, stack = library(problem.weights), problem.stack
    if iters is not None:
        return lib.compiled(textbook_barycenter, problem, iters=iters)
    result, error, n_iter = opaque(solve_barycenter, problem, stop=stop)
    if not lib.known(converged := error <= stop.tol):
        if stack.cost.may_forbid:
            lib.report(raise_if_infeasible, opaque(is_stranded, stack), staged=False)
        if stop.warn:
            lib.report(functools.partial(warn_if_unconverged, stop), error, converged, n_iter)
    advice = "Pass iters= to differentiate through that many steps."
    return without_derivative("a converged barycenter", result, problem, advice)
