"""`sinkhorn`: check the arguments, run the solver, and say so if it failed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import Array, as_arrays_beside, library, public
from ._checks import count, first_at, positive, require, tolerance
from ._core.marginal import Relaxed
from ._costs.base import Cost
from ._costs.grid import tuned
from ._costs.separable import Separable
from ._entropic.coupling import Converged, EntropicCoupling, Unrolled
from ._entropic.mass import best_mass, whole_value
from ._entropic.problem import Entropic
from ._entropic.progress import require_tqdm
from ._entropic.solve import Solved, solve
from ._entropic.stopping import Focus, Stopping
from ._entropic.textbook import textbook
from ._errors import InfeasibleError, warn_unconverged
from ._exact.certificate import proves_infeasible
from ._exact.vertex import NO_PLAN
from ._problem import admit, flatten_cells
from ._solution import Solution

# The default eps, as a share of the standard deviation of the costs.
DEFAULT_EPS = 0.05
MAX_ITER = 10_000


@public
def sinkhorn(
    cost: Any,
    a: Any = None,
    b: Any = None,
    *,
    eps: Any = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    iters: int | None = None,
    rho: Any = None,
    init: Solution | tuple[Any, Any] | None = None,
    warn: bool = True,
    progress: bool = False,
) -> Solution:
    """Solve entropic optimal transport, on the device of the input.

    Finds the plan P with marginals a and b that minimises <P, C> + eps KL(P | a x b)
    (Cuturi, 2013). Annealing and acceleration are automatic.

    Parameters
    ----------
    cost : array of shape (..., n, m), PointCloud or Grid
        Costs may be negative, and +inf forbids a pair. Leading axes are a batch.
    a, b : array, shapes (..., n) and (..., m), optional
        Weights of equal mass; uniform with mass 1 by default. Zeros are allowed.
    eps : float or array of the batch's shape, optional
        Regularisation, in the units of the cost. By default 0.05 times the standard deviation of
        the finite costs under a x b, which derivatives treat as a constant.
    tol : float, optional
        The `Solution.error` to reach: by default 1e-6 in float64 and 1e-4 in float32.
    max_iter : int
        The most pairs of passes over the cost.
    iters : int, optional
        Run exactly this many textbook iterations (g, then f) from f = 0 or ``init`` instead, with
        no warning. Derivatives then flow through the steps.
    rho : float, array of the batch's shape, or a tuple of two, optional
        Replace the marginal constraints by rho KL(P 1 | a) + rho KL(P.T 1 | b), so that the
        masses may differ. A tuple gives each side its own, and inf holds that side exactly.
    init : Solution or (f, g), optional
        Potentials to start from, in place of annealing. Derivatives treat them as constants.
    warn : bool
        Whether to warn if ``tol`` is not reached, here or in a derivative.
    progress : bool
        Whether to show the error's way to ``tol`` in a tqdm bar.

    Returns
    -------
    Solution

    Raises
    ------
    InfeasibleError
        If the forbidden pairs are shown to leave no plan.

    Examples
    --------
    >>> import otxp
    >>> solution = otxp.sinkhorn([[0.0, 1.0], [1.0, 0.0]], eps=1.0)
    >>> solution.plan.round(4)
    array([[0.3655, 0.1345],
           [0.1345, 0.3655]])
    """
    problem = admit_entropic(cost, a, b, eps, rho)
    stop = stopping(problem.a, tol, max_iter, warn, progress)._replace(focus=Focus.VALUE)
    start = None if init is None else _admit_init(init, problem)
    return solve_entropic(problem, stop, None if iters is None else count("iters", iters), start)


def stopping(like: Array, tol: Any, max_iter: Any, warn: bool, progress: bool) -> Stopping:
    if progress:
        require_tqdm()
    max_iter = min(count("max_iter", max_iter), 2**31 - 1)  # The count is an int32.
    return Stopping(tolerance(tol, like), max_iter, bool(warn), bool(progress))


def admit_entropic(
    cost: Any, a: Any, b: Any, given: Any, rho: Any, typical: Array = None
) -> Entropic:
    """``given`` is eps. Its default is taken under ``typical``, if the cost varies there."""
    if isinstance(rho, tuple) and len(rho) != 2:
        raise ValueError(
            f"rho is a tuple of {len(rho)}, but takes one value for each of two sides."
        )
    rhos = (
        dict(zip(("rho[0]", "rho[1]"), rho, strict=True))
        if isinstance(rho, tuple)
        else {"rho": rho}
    )
    if rho is None or all(np.isscalar(r) and r == math.inf for r in rhos.values()):
        rhos = {}
    elif any(r is None for r in rhos.values()):
        raise TypeError(f"rho is {rho}. Use float('inf') for a side that is to be held exactly.")
    problem, (eps, *rho) = admit(cost, a, b, balanced=not rhos, eps=given, **rhos)
    lib = library(problem.a)
    if given is None:
        given = eps = lib.opaque(default_eps, problem.cost, problem.a, problem.b, None)
        if typical is not None:
            typical = lib.xp.broadcast_to(typical, problem.a.shape)
            given = eps = lib.opaque(default_eps, problem.cost, typical, typical, eps)
    else:
        eps = positive("eps", eps, advice=" For eps = 0, use otxp.emd.")
    if isinstance(problem.cost, Separable):
        problem = problem.replace(cost=tuned(problem.cost, cost, given))
    if not rhos:
        return lib.compiled(Entropic.between, problem.cost, problem.a, problem.b, eps)

    def explain(*_: Any) -> str:
        return "rho is inf on both sides of a problem. For balanced transport, leave rho out."

    rho = [positive(name, r, finite=False) for name, r in zip(rhos, rho, strict=True)]
    eps = lib.xp.where(
        require((rho[0] != math.inf) | (rho[-1] != math.inf), explain), eps, math.nan
    )
    sides = Relaxed.of(problem.a, rho[0]), Relaxed.of(problem.b, rho[-1])
    return Entropic(problem.cost, *sides, eps)


def default_eps(cost: Cost, a: Array, b: Array, fallback: Array | None) -> Array:
    lib = library(a)
    deviation = cost.deviation(a / lib.total(a), b / lib.total(b))
    return lib.xp.where(
        deviation > 0, DEFAULT_EPS * deviation, 1.0 if fallback is None else fallback
    )


def _admit_init(init: Any, problem: Entropic) -> tuple[Array, Array]:
    if isinstance(init, Solution):
        init = init.f, init.g
    if not isinstance(init, tuple | list) or len(init) != 2 or any(x is None for x in init):
        raise TypeError(
            f"init is a {type(init).__name__}, but must be a Solution or a pair (f, g)."
        )
    lib = library(problem.a)
    pair = as_arrays_beside("cost", problem.a, **{"init's f": init[0], "init's g": init[1]})

    def potential(name: str, x: Array, weights: Array) -> Array:
        x, shape = flatten_cells(f"init's {name}", x, problem.cost.layout), tuple(weights.shape)
        trailing = zip(x.shape[-2::-1], shape[-2::-1], strict=False)
        if (
            x.shape[-1:] != shape[-1:]
            or x.ndim > len(shape)
            or any(i not in (1, j) for i, j in trailing)
        ):
            raise ValueError(f"init's {name} has shape {tuple(x.shape)}, but must fit {shape}.")
        x = lib.xp.where(weights == 0, 0.0, lib.constant(x))

        def explain(fine: Any) -> str:
            return f"init's {name}{first_at(~fine)[1]} is not finite. Leave init out."

        return lib.xp.where(require(lib.xp.isfinite(x), explain), x, math.nan)

    return potential("f", pair[0], problem.a), potential("g", pair[1], problem.b)


def solve_entropic(
    problem: Entropic,
    stop: Stopping,
    iters: int | None,
    start: tuple[Array, Array] | None = None,
    solver: Callable[..., Solved] = solve,
) -> Solution:
    lib = library(problem.a)
    n, m = problem.cost.shape
    # Steps and derivatives work on the potential of the columns, so that is the smaller side.
    flipped = iters is None and n < m
    if flipped:
        problem = problem.transposed
    coupling: EntropicCoupling
    if iters is None:
        g = start and start[0 if flipped else 1]
        scaling, error, n_iter = lib.opaque(solver, problem, g, stop=stop)
        coupling = Converged(problem, scaling, stop)
    else:
        f = start[0] if start else lib.xp.zeros_like(problem.a)
        coupling = Unrolled(problem, lib.compiled(textbook, problem, f, iters=iters))
        error = lib.opaque(Unrolled.error, coupling)
        n_iter = lib.xp.full_like(error, iters, dtype=lib.xp.int32)
    error, converged, n_iter = lib.opaque(_status, coupling, error, n_iter, tol=stop.tol)
    eps = lib.squeeze(lib.snapshot(problem.eps))  # A copy, since the caller may write to it.
    solution = Solution(coupling, flipped, error, converged, n_iter, eps)

    if not lib.known(converged if iters is None else ~lib.xp.isnan(error)):
        if problem.cost.may_forbid:
            lib.report(raise_if_infeasible, lib.opaque(proves_infeasible, coupling), staged=False)
        if stop.warn and iters is None:
            lib.report(functools.partial(warn_if_unconverged, stop), error, converged, n_iter)
    return solution


def _status(coupling: EntropicCoupling, error: Array, n_iter: Array, *, tol: float) -> Any:
    lib, (problem, scaling) = library(error), (coupling.problem, coupling.scaling)
    value = sum(problem.levels(scaling.softmin, scaling.g))
    value = whole_value(problem, value, best_mass(problem, value))
    return tuple(map(lib.squeeze, (error, (error <= tol) & lib.xp.isfinite(value), n_iter)))


def raise_if_infeasible(infeasible: Any) -> None:
    if infeasible.any():
        place = first_at(infeasible[..., 0])[1]
        raise InfeasibleError(
            NO_PLAN + (f" This is problem {place} of the batch." if place else "")
        )


def warn_if_unconverged(stop: Stopping, error: Any, converged: Any, n_iter: Any) -> None:
    if converged.all():
        return
    share = f" in {np.sum(~converged)} of {converged.size} problems" if converged.size > 1 else ""
    worst = np.max(error)
    if not worst > stop.tol:
        advice = "Look for NaN, overflow, bad weights, or forbidden pairs that leave no plan."
    elif stop.tol < 10 * np.finfo(error.dtype).eps:
        advice = f"That is near the rounding of {error.dtype}: raise tol."
    elif np.all(n_iter[~converged] < stop.max_iter):
        advice = (
            f"More iterations would not help: {error.dtype} cannot resolve mass that crosses costs "
            "so far above eps, or a plan so much heavier than its weights. Use float64, raise eps, "
            "or normalise the weights."
        )
    else:
        advice = f"Raise eps, tol, or max_iter (now {stop.max_iter})."
    warn_unconverged(
        f"Sinkhorn stopped at error {worst:.2g} with tol={stop.tol:g}{share}. {advice}"
    )
