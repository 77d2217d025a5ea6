"""From a checked barycenter problem to its histogram. A failure is reported here."""

import functools

from .._arrays import Array, library
from .._kernels import opaque
from .barycentric import Barycentric, debiasing_faults, solve_barycenter, textbook_barycenter
from .barycentric_derivative import implicit_barycenter
from .failure import is_stranded, raise_if_infeasible, warn_if_too_blurred, warn_if_unconverged
from .stopping import Stopping


def run_barycenter(problem: Barycentric, stop: Stopping, iters: int | None) -> Array:
    lib, stack = library(problem.weights), problem.stack
    if iters is not None:
        return lib.compiled(textbook_barycenter, problem, iters=iters)
    found = opaque(solve_barycenter, problem, stop=stop)
    error, n_iter = found.error, found.n_iter
    if not lib.known(converged := error <= stop.tol):
        if stack.cost.may_forbid:
            lib.report(raise_if_infeasible, opaque(is_stranded, stack), staged=False)
        if stop.warn:
            lib.report(functools.partial(warn_if_unconverged, stop), error, converged, n_iter)
    if stop.warn and problem.debiased:
        faults = opaque(debiasing_faults, problem, found, stop=stop)
        lib.report(functools.partial(warn_if_too_blurred, stop), *faults)
    return implicit_barycenter(problem, found, stop)
