"""``ot.lp``: exact transport, on a matrix and on a line, and the free-support barycenter."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

import otxp

from .._backend import Array, ArrayLike, Host, Result, is_foreign, library, namespace, squeeze
from .._errors import nan_unless, require
from .._exact.line import monotone_plan
from .._validate.arrays import peek
from .._validate.options import require_choice
from .._validate.sparse import is_scipy_sparse
from .._validate.weights import SAME_MASS, as_weights
from ._conventions import (
    Log,
    Logged,
    Pair,
    Weights,
    at_mass_of,
    balanced_problem,
    constant,
    exact_log,
    promoted,
    public,
    refuse,
    scipy_plan,
    unless_empty,
)

__all__ = ["emd", "emd2", "emd2_1d", "emd_1d", "free_support_barycenter", "wasserstein_1d"]

# The least limit of steps for a barycenter. It is that of `otxp.free_barycenter`.
MAX_STEPS = 1000


@public
def emd(
    a: Weights, b: Weights, M: ArrayLike, numItermax: int = 100000, log: bool = False,
    center_dual: bool = True, numThreads: int | str = 1, check_marginals: bool = True,
    potentials_init: Pair | None = None,
) -> Logged:  # fmt: skip
    """Compute the exact transport plan, with `otxp.emd`.

    The plan is not differentiable. It is sparse if M is a SciPy sparse matrix. The log has
    ``cost``, the dual variables ``u`` and ``v``, which are always centred, ``warning`` and
    ``result_code``. With ``check_marginals=False``, b is scaled to the mass of a.
    """
    cost, rows, columns = balanced_problem(a, b, M, always=not check_marginals)
    solution = otxp.emd(*constant((cost, rows, columns), rows))
    plan = _plan(solution, cost)
    return (plan, exact_log(solution, solution.value)) if log else plan


@public
def emd2(
    a: Weights, b: Weights, M: ArrayLike, processes: int = 1, numItermax: int = 100000,
    log: bool = False, return_matrix: bool = False, center_dual: bool = True,
    numThreads: int | str = 1, check_marginals: bool = True, potentials_init: Pair | None = None,
) -> Result | list[Any]:  # fmt: skip
    """Compute the exact transport cost (the earth mover's distance), with `otxp.emd`.

    If b is a matrix, the result is a list with one cost for each of its columns. The log is that of
    `emd`. ``return_matrix=True`` returns the log too, with the plan as ``G``.
    """
    cost, rows, columns = balanced_problem(a, b, M, always=not check_marginals)

    def solved(histogram: Array) -> Result | list[Any]:
        solution = otxp.emd(cost, rows, histogram)
        value = solution.value
        if not (log or return_matrix):
            return value
        plan = {"G": constant(_plan(solution, cost), rows)} if return_matrix else {}
        return [value, exact_log(solution, constant(value, rows)) | plan]

    if columns.ndim == 1:
        return solved(columns)
    return [solved(columns[k, :]) for k in range(columns.shape[0])]


def _plan(solution: otxp.Solution, cost: Array) -> Result:
    if is_scipy_sparse(cost):
        return scipy_plan(*solution.sparse_plan(), cost.shape)
    return solution.plan


@public
def emd_1d(
    x_a: ArrayLike, x_b: ArrayLike, a: Weights = None, b: Weights = None,
    metric: str = "sqeuclidean", p: float = 1.0, dense: bool = True, log: bool = False,
    check_marginals: bool = True,
) -> Logged:  # fmt: skip
    """Compute the exact plan between points on a line, which matches them in sorted order.

    The plan is not differentiable. ``p`` is the power of the metric "minkowski". ``dense=False``
    needs NumPy. The log has ``cost``, and in ``perms_x_a`` and ``perms_x_b`` the plan's n + m - 1
    pairs, from left to right.
    """
    x, y, a, b = _on_a_line(x_a, x_b, a, b, check_marginals)
    x, y, a, b = constant((x, y, a, b), x)
    if not dense and is_foreign(x):
        refuse("dense", dense, "A sparse plan is a SciPy matrix, so it needs NumPy arrays.")
    cost = wasserstein_1d(x, y, a, b, _order(metric, p))  # This also checks the input.
    lib, (n,), (m,) = library(x), x.shape, y.shape
    rows, columns, masses = _matched_in_order(x, y, a, b)
    masses = nan_unless(masses, ~lib.xp.isnan(cost))
    if dense:
        flat = lib.scatter_add(rows * m + columns, masses[:, None], n * m)
        plan = cast(Result, lib.xp.reshape(flat, (n, m)))
    else:
        plan = scipy_plan(rows, columns, masses, (n, m))
    return (plan, {"cost": cost, "perms_x_a": rows, "perms_x_b": columns}) if log else plan


def _matched_in_order(
    x: Array, y: Array, a: Array | None, b: Array | None
) -> tuple[Array, Array, Array]:
    """`monotone_plan` for points that are not sorted."""
    lib = library(x)
    xp, wide = lib.xp, lib.floats(x)[1]

    def levels(weights: Array | None, order: Array) -> Array:
        weights = xp.ones_like(order) if weights is None else lib.take(weights, order)
        sums = xp.cumulative_sum(xp.astype(weights, wide), axis=0)
        return sums / sums[-1]

    by_x, by_y = xp.argsort(x), xp.argsort(y)
    rows, columns, shares = monotone_plan(levels(a, by_x), levels(b, by_y))
    masses = xp.astype(shares, x.dtype) * (1.0 if a is None else lib.total(a))
    return lib.take(by_x, rows), lib.take(by_y, columns), masses


@public
def emd2_1d(
    x_a: ArrayLike, x_b: ArrayLike, a: Weights = None, b: Weights = None,
    metric: str = "sqeuclidean", p: float = 1.0, dense: bool = True, log: bool = False,
) -> Logged:  # fmt: skip
    """Compute the transport cost of the plan of `emd_1d`. The log has that plan as ``G``."""
    x, y, rows, columns = _on_a_line(x_a, x_b, a, b, True)
    cost = wasserstein_1d(x, y, rows, columns, _order(metric, p))
    return (cost, {"G": emd_1d(x, y, rows, columns, metric, p, dense)}) if log else cost


def _order(metric: str, p: float) -> float:
    """The power of the distance that a metric stands for on a line."""
    orders = {"sqeuclidean": 2, "minkowski": p, "cityblock": 1, "euclidean": 1}
    require_choice("metric", metric, orders)
    if orders[metric] < 1:
        refuse(
            "p",
            p,
            "For p below 1, matching in sorted order is not optimal. Call emd on the cost matrix.",
        )
    return orders[metric]


def _on_a_line(
    x_a: ArrayLike, x_b: ArrayLike, a: Weights, b: Weights, check: bool
) -> tuple[Array, Array, Array | None, Array | None]:
    x, y, rows, columns = promoted(x_a=x_a, x_b=x_b, a=unless_empty(a), b=unless_empty(b))
    for name, points in ("x_a", x), ("x_b", y):
        if points.ndim == 0 or tuple(points.shape[1:]) not in ((), (1,)):
            raise ValueError(f"{name} has shape {tuple(points.shape)}, but must be (n,) or (n, 1).")
    x, y = (namespace(x).reshape(points, (-1,)) for points in (x, y))
    return x, y, *_balanced(x, y, rows, columns, always=not check)


def _balanced(
    x: Array, y: Array, a: Array | None, b: Array | None, *, always: bool = False
) -> tuple[Array | None, Array | None]:
    """Weights for the values along the last axes of x and y. Two uniform ones stay None."""
    if a is None and b is None:
        return None, None
    a = as_weights("a", a, x.shape[-1], "there are {} values", x)
    b = as_weights("b", b, y.shape[-1], "there are {} values", y)
    return a, at_mass_of(a, b, always=always)


@public
def wasserstein_1d(
    u_values: ArrayLike, v_values: ArrayLike, u_weights: Weights = None, v_weights: Weights = None,
    p: float = 1, require_sort: bool = True, return_plans: bool | str = False,
) -> Result:  # fmt: skip
    """Compute the transport cost between points on a line, which lie along the first axis.

    It is `otxp.wasserstein_distance` to the power p, times the total mass.
    """
    if return_plans:
        refuse("return_plans", return_plans, "Call emd_1d for each plan.")
    given = promoted(u_values=u_values, v_values=v_values, u_weights=u_weights, v_weights=v_weights)
    lib = library(given[0])
    x, y, a, b = (v if v is None or v.ndim < 2 else lib.xp.moveaxis(v, 0, -1) for v in given)
    a, b = _balanced(x, y, a, b)
    cost = otxp.wasserstein_distance(x[..., None], y[..., None], a=a, b=b, p=p) ** p
    if a is None or b is None:
        return cast(Result, cost)
    # The distance normalises the weights, and so has not compared their masses.
    mass, other = lib.xp.broadcast_arrays(lib.total(a), lib.total(b))
    valid = require(lib.xp.abs(mass - other) <= SAME_MASS * mass, _unequal_masses, mass, other)
    return cast(Result, cost * squeeze(nan_unless(mass, valid)))


def _unequal_masses(equal: Host, mass: Host, other: Host) -> str:
    return f"The weights sum to {mass[~equal][0]} and to {other[~equal][0]}. Normalise them."


@public
def free_support_barycenter(
    measures_locations: Sequence[ArrayLike], measures_weights: Sequence[ArrayLike],
    X_init: ArrayLike, b: Weights = None, weights: Weights = None, numItermax: int = 100,
    stopThr: float = 1e-7, verbose: bool = False, log: bool | None = None,
    numThreads: int | str = 1,
) -> Logged:  # fmt: skip
    """Compute the points of a free-support barycenter, with `otxp.free_barycenter`.

    Their weights ``b`` must be uniform. It runs until the points stay where they are, whatever
    ``stopThr`` is. The log's ``displacement_square_norms`` has the squared length of one further
    step.
    """
    if b is not None:
        shares = peek(b)
        if shares is None or np.ptp(shares) > SAME_MASS * np.max(shares):
            refuse("b", b, "The barycenter's points have equal weights. Leave it out.")
    problem: Log = {"clouds": measures_locations, "a": measures_weights, "weights": weights}
    X = otxp.free_barycenter(**problem, init=X_init, max_iter=max(int(numItermax), MAX_STEPS))
    if not log:
        return X
    step = otxp.free_barycenter(**problem, init=X, iters=1) - X
    return X, {"displacement_square_norms": [namespace(X).sum(step * step)]}
