"""``ot.bregman``: balanced entropic transport, and entropic barycenters."""

from typing import cast

import numpy as np

import otxp

from .._backend import Array, ArrayLike, Result, library, namespace, squeeze
from .._barycenters.fixed_support import solve_barycenter
from .._compiled import run_detached
from .._core.arithmetic import log_of_positive
from .._errors import warn_unconverged
from .._sinkhorn.problem import Focus, Options
from .._validate.barycenters import check_measures
from .._validate.options import require_choice
from .._validate.weights import as_weights
from ._conventions import (
    Log,
    Logged,
    Pair,
    Weights,
    as_columns,
    balanced_problem,
    last_error,
    log_scalings,
    number,
    promoted,
    public,
    require_only_tuning,
    solve_entropic,
    stopping,
)

__all__ = ["barycenter", "convolutional_barycenter2d", "sinkhorn", "sinkhorn2"]

# POT's methods all solve one problem, but each logs its own keys.
LOG_KEYS = {
    "sinkhorn": "err niter u v",
    "sinkhorn_log": "err niter u v log_u log_v",
    "greenkhorn": "n_iter u v",
    "sinkhorn_stabilized": "err n_iter logu logv alpha beta warmstart",
    "sinkhorn_epsilon_scaling": "err niter alpha beta warmstart",
}


@public
def sinkhorn(
    a: Weights, b: Weights, M: ArrayLike, reg: ArrayLike, method: str = "sinkhorn",
    numItermax: int = 1000, stopThr: float = 1e-9, verbose: bool = False, log: bool = False,
    warn: bool = True, warmstart: Pair | None = None, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the entropic transport plan, with `otxp.sinkhorn`.

    If b is a matrix, the result is that of `sinkhorn2`, as in POT. With ``stopThr=0`` it takes
    exactly ``numItermax`` of the textbook's iterations, and warns. The log has the keys that POT
    gives for that ``method``. Its ``u`` and ``v`` overflow at a small ``reg``, while ``log_u`` and
    ``log_v``, of "sinkhorn_log", do not.
    """
    require_only_tuning(kwargs)
    solution, logged = _solve(a, b, M, reg, method, numItermax, stopThr, log, warn, warmstart)
    result = solution.value_linear if solution.error.ndim else solution.plan
    return (result, logged) if log else result


@public
def sinkhorn2(
    a: Weights, b: Weights, M: ArrayLike, reg: ArrayLike, method: str = "sinkhorn",
    numItermax: int = 1000, stopThr: float = 1e-9, verbose: bool = False, log: bool = False,
    warn: bool = False, warmstart: Pair | None = None, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the transport cost <P, M> of the entropic plan P that `sinkhorn` returns.

    If b is a matrix, the result is a vector with one cost for each of its columns. A solve that
    fails warns even with ``warn=False``, which is POT's default here. Only with ``stopThr=0``,
    which asks for a fixed number of iterations, does ``warn`` decide.
    """
    require_only_tuning(kwargs)
    warn = warn or stopThr != 0
    solution, logged = _solve(a, b, M, reg, method, numItermax, stopThr, log, warn, warmstart)
    return (solution.value_linear, logged) if log else solution.value_linear


def _solve(
    a: Weights, b: Weights, M: ArrayLike, reg: ArrayLike, method: str, limit: int,
    threshold: float, log: bool, warn: bool, warmstart: Pair | None,
) -> tuple[otxp.Solution, Log]:  # fmt: skip
    require_choice("method", method := method.lower(), LOG_KEYS)
    cost, rows, columns = balanced_problem(a, b, M)
    xp, reg = namespace(rows), number("reg", reg)
    fixed = threshold == 0 and method in ("sinkhorn", "sinkhorn_log")
    if fixed and warmstart is None:
        warmstart = xp.zeros_like(rows), as_columns(xp.zeros_like(columns))
    init = None
    if warmstart is not None:
        unit = 1.0 if "warmstart" in LOG_KEYS[method] else reg  # Those methods take potentials.
        init = _start(warmstart[0], unit, rows, reg), _start(warmstart[1], unit, columns, reg)
    if fixed:
        solution = otxp.sinkhorn(cost, rows, columns, eps=reg, init=init, iters=int(limit))
        if warn:
            warn_unconverged(
                f"With stopThr=0, Sinkhorn takes numItermax={limit} iterations, whether or not "
                "they converge. If that is intended, pass warn=False."
            )
    else:
        solution = solve_entropic(
            cost, rows, columns, threshold, limit, warn=warn, eps=reg, init=init
        )
    return solution, _log(solution, rows, columns, reg, method) if log else {}


def _start(given: ArrayLike, unit: ArrayLike, weights: Array, reg: ArrayLike) -> Array:
    """otxp's potential for one half of a warm start."""
    xp, start = namespace(weights), as_columns(promoted(weights=weights, warmstart=given)[1])
    potential = start * unit - log_of_positive(weights) * reg
    return xp.where(xp.isfinite(potential), potential, 0.0)


def _log(solution: otxp.Solution, a: Array, b: Array, reg: ArrayLike, method: str) -> Log:
    xp, (log_u, log_v) = namespace(a), log_scalings(solution, a, b)
    alpha, beta, count = log_u * reg, log_v * reg, xp.max(solution.n_iter)
    known = {
        "err": last_error(solution.error), "niter": count, "n_iter": count,
        "u": xp.exp(log_u), "log_u": log_u, "logu": log_u, "alpha": alpha,
        "v": xp.exp(log_v), "log_v": log_v, "logv": log_v, "beta": beta,
        "warmstart": (alpha, beta),
    }  # fmt: skip
    return {key: known[key] for key in LOG_KEYS[method].split()}


@public
def barycenter(
    A: ArrayLike, M: ArrayLike, reg: ArrayLike, weights: Weights = None, method: str = "sinkhorn",
    numItermax: int = 10000, stopThr: float = 1e-4, verbose: bool = False, log: bool = False,
    warn: bool = True, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the entropic barycenter of the columns of A, with `otxp.barycenter`.

    It is not debiased, and has the same mass as the columns. The log has ``err`` and ``niter``.
    """
    require_only_tuning(kwargs)
    require_choice("method", method.lower(), ("sinkhorn", "sinkhorn_stabilized", "sinkhorn_log"))
    histograms, cost, shares = promoted(A=A, M=M, weights=weights)
    if histograms.ndim != 2:
        raise ValueError(f"A has shape {tuple(histograms.shape)}, but must be (n, k).")
    reg = number("reg", reg)
    return _barycenter(cost, histograms.mT, shares, reg, stopThr, numItermax, log, warn)


@public
def convolutional_barycenter2d(
    A: ArrayLike, reg: ArrayLike, weights: Weights = None, method: str = "sinkhorn",
    numItermax: int = 10000, stopThr: float = 1e-4, verbose: bool = False, log: bool = False,
    warn: bool = True, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the entropic barycenter of the images A (k, h, w), which span the unit square.

    The log also has the scalings ``U`` and ``V`` of the plans from the images to the barycenter.
    """
    require_only_tuning(kwargs)
    require_choice("method", method.lower(), ("sinkhorn", "sinkhorn_log"))
    images, shares = promoted(A=A, weights=weights)
    if images.ndim != 3:
        raise ValueError(f"A has shape {tuple(images.shape)}, but must be (k, h, w).")
    grid = otxp.Grid(*(np.linspace(0, 1, size) for size in images.shape[1:]))
    reg = number("reg", reg)
    found = _barycenter(grid, images, shares, reg, stopThr, numItermax, log, warn)
    if log:
        found[1].update(_image_scalings(grid, images, found[0], reg))
    return found


def _image_scalings(grid: otxp.Grid, images: Array, mean: Array, reg: ArrayLike) -> Log:
    """The scalings of the plans from the images to their barycenter."""
    xp = namespace(images)
    mean = mean * (xp.sum(images, axis=(1, 2), keepdims=True) / xp.sum(mean))
    solution = otxp.sinkhorn(grid, images, mean, eps=reg)
    U, V = (xp.exp(solution.f / reg) * images, xp.exp(solution.g / reg) * mean)
    return {"U": U, "V": V}


def _barycenter(
    cost: Array | otxp.Grid, measures: Array, weights: Array | None, reg: ArrayLike,
    threshold: float, limit: int, log: bool, warn: bool,
) -> Logged:  # fmt: skip
    options, lib = stopping(measures, threshold, limit), library(measures)
    found = otxp.barycenter(
        cost, measures, weights=weights, eps=reg, debias=False, warn=warn, **options
    )
    # otxp normalises the measures. POT's result has the geometric mean of their masses.
    xp, count = lib.xp, measures.shape[0]
    shares = as_weights("weights", weights, count, "there are {} histograms", measures)
    masses = xp.sum(xp.reshape(measures, (count, -1)), axis=-1)
    result = cast(Result, found * xp.exp(lib.dot(shares, log_of_positive(masses)) / xp.sum(shares)))
    if not log:
        return result
    # otxp.barycenter returns no status, so the log takes a second solve.
    problem = lib.constant(check_measures(cost, measures, weights, reg, False))
    quiet = Options(options["tol"], options["max_iter"], False, False, Focus.MASS)
    status = run_detached(solve_barycenter, problem, options=quiet)
    return result, {"err": last_error(status.error), "niter": squeeze(status.n_iter)}
