"""From checked histograms to their barycenter. A failure is reported here."""

import contextlib
import functools

from .._backend import Array, library
from .._compiled import run_detached
from .._core.statistics import may_forbid
from .._errors import warn_or_nan
from .._sinkhorn.failure import (
    is_stranded,
    is_too_blurred,
    raise_if_infeasible,
    warn_if_too_blurred,
    warn_if_unconverged,
)
from .._sinkhorn.problem import Options
from .._sinkhorn.progress import closing_bar
from .derivative import implicit_barycenter
from .fixed_support import Barycentric, debiasing_faults, solve_barycenter, textbook_barycenter


def run_barycenter(problem: Barycentric, options: Options, iters: int | None) -> Array:
    lib, stack = library(problem.weights), problem.stack
    if iters is not None:
        return lib.compiled(textbook_barycenter, problem, iters=iters)
    with closing_bar() if options.progress else contextlib.nullcontext():
        found = run_detached(solve_barycenter, problem, options=options)
    error, n_iter = found.error, found.n_iter
    if not lib.known(converged := error <= options.tol):
        if may_forbid(stack.cost):
            lib.report(raise_if_infeasible, run_detached(is_stranded, stack), staged=False)
        if options.warn:
            warn = functools.partial(warn_if_unconverged, options)
            found = warn_or_nan(found, ~converged, warn, error, converged, n_iter)
    if options.warn and problem.debiased:
        faults = run_detached(debiasing_faults, problem, found, options=options)
        warn = functools.partial(warn_if_too_blurred, options)
        found = warn_or_nan(found, is_too_blurred(options, *faults), warn, *faults)
    return implicit_barycenter(problem, found, options)
