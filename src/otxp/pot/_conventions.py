"""What several of POT's functions share: how they read arrays and options, and what they log."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, ParamSpec, TypeAlias, TypedDict, TypeVar, cast

import numpy as np

from .. import _backend
from .._api.costs import CostLike
from .._api.public import short_signature
from .._api.sinkhorn import sinkhorn
from .._api.solution import Solution
from .._backend import Array, ArrayLike, Result, Shape, library, namespace
from .._core.arithmetic import log_of_positive
from .._validate.arrays import convert
from .._validate.options import MAX_ITER
from .._validate.sparse import is_scipy_sparse
from .._validate.weights import SAME_MASS, as_weights

P = ParamSpec("P")
T = TypeVar("T")

Weights: TypeAlias = ArrayLike | None
Pair: TypeAlias = tuple[ArrayLike, ArrayLike]
Log: TypeAlias = dict[str, Any]
# A result, or with ``log=True`` a result and a dictionary.
Logged: TypeAlias = Result | tuple[Result, Log]

# The least tol that otxp is asked for. POT's thresholds are often below the rounding of the dtype.
LEAST_TOL_FLOAT32, LEAST_TOL_FLOAT64 = 1e-4, 1e-12
# POT's default threshold and limit of iterations for Sinkhorn, and otxp's default tol in float64.
DEFAULT_THRESHOLD, DEFAULT_LIMIT, OWN_TOL = 1e-9, 1000, 1e-6
# Keywords that POT hands on to its inner solvers, and that do not change the answer.
TUNING = (
    "verbose", "warn", "print_period", "numItermax", "numItermaxEmd", "numInnerItermax", "stopThr",
    "numThreads", "stabThr", "tau", "epsilon0", "center_dual", "potentials_init",
)  # fmt: skip


def public(fn: Callable[P, T]) -> Callable[P, T]:
    """Run a function in the scope of its arrays' library, and show it with a short signature."""
    scoped = _backend.public(fn)
    scoped.__signature__ = short_signature(fn)  # type: ignore[attr-defined]
    return scoped


# Options.


def refuse(name: str, value: object, advice: str = "Leave it out.") -> NoReturn:
    shown = f"={value!r}" if isinstance(value, str | int | float) else ""
    raise NotImplementedError(f"otxp.pot cannot honour {name}{shown}. {advice}")


def require_only_tuning(kwargs: Mapping[str, object]) -> None:
    for name, value in kwargs.items():
        if name not in TUNING:
            refuse(name, value)


class Stopping(TypedDict):
    tol: float
    max_iter: int


def stopping(
    like: Array, threshold: float, limit: float, name: str = "stopThr", own_limit: int = MAX_ITER
) -> Stopping:
    """otxp's options for POT's threshold, which has this ``name``, and its limit of iterations."""
    if threshold <= 0:
        advice = "It asks for a fixed number of POT's own steps. Pass a positive threshold."
        refuse(name, threshold, advice)
    least = LEAST_TOL_FLOAT32 if like.dtype == namespace(like).float32 else LEAST_TOL_FLOAT64
    return {"tol": max(float(threshold), least), "max_iter": max(int(min(limit, 2**31)), own_limit)}


# Arrays.


def shape_of(x: object) -> Shape:
    """The shape of an array or of a flat list. Anything else has no axes."""
    return (len(x),) if isinstance(x, list | tuple) else tuple(getattr(x, "shape", ()))


def unless_empty(weights: Weights) -> Weights:
    """POT takes an empty list or array for uniform weights, as well as None."""
    return None if 0 in shape_of(weights) else weights


def number(name: str, x: T) -> T:
    """A number, or an array of one entry without its axes, which otxp would take for a batch."""
    shape = shape_of(x)
    if math.prod(shape) != 1:
        raise ValueError(f"{name} has shape {shape}, but must be one number.")
    return cast(T, promoted(**{name: x})[0][(0,) * len(shape)]) if shape else x


def promoted(**given: object) -> list[Any]:
    """The arguments as arrays of one library, in the widest of their dtypes. None stays None.

    otxp would let the cost alone decide the dtype. A list decides it only as the first argument.
    """
    first, *_ = given
    deciding = {
        name: x
        for name, x in given.items()
        if name == first or not (x is None or isinstance(x, list | tuple))
    }
    others = {name: x for name, x in given.items() if name not in deciding}
    return list(map(convert(deciding, **others).arrays.get, given))


def weighted_matrix(M: object, a: Weights, b: Weights) -> tuple[Array, Array, Array]:
    """The cost and both weights. Several histograms b, which POT has as columns, become rows."""
    cost, rows, columns = promoted(M=M, a=unless_empty(a), b=unless_empty(b))
    if cost.ndim != 2:
        raise ValueError(f"M has shape {tuple(cost.shape)}, but must be a matrix.")
    if columns is not None and columns.ndim == 2:
        columns = columns.mT
    rows = as_weights("a", rows, cost.shape[0], "M has {} rows", cost)
    return cost, rows, as_weights("b", columns, cost.shape[1], "M has {} columns", cost)


def at_mass_of(a: Array, b: Array, *, always: bool = False) -> Array:
    """b with the mass of a, if it nearly has that. POT allows a larger difference than otxp does.

    Any other b is returned as it is, for otxp to refuse.
    """
    lib = library(a)
    ratio = lib.total(a) / lib.total(b)
    return b * (ratio if always else lib.xp.where(lib.xp.abs(ratio - 1) < SAME_MASS, ratio, 1.0))


def balanced_problem(
    a: Weights, b: Weights, M: Any, *, always: bool = False
) -> tuple[Array, Array, Array]:
    """`weighted_matrix` with `at_mass_of`. A sparse matrix of SciPy stays as it is."""
    if is_scipy_sparse(M):  # The weights need only a matrix of its shape.
        cost, (_, rows, columns) = M, weighted_matrix(np.broadcast_to(0.0, M.shape), a, b)
    else:
        cost, rows, columns = weighted_matrix(M, a, b)
    return cost, rows, at_mass_of(rows, columns, always=always)


def as_columns(x: Array) -> Result:
    """A vector as it is, and a vector for each of several histograms as POT's columns."""
    return cast(Result, x.mT if x.ndim == 2 else x)


def constant(x: T, like: Array) -> T:
    """``x``, hidden from derivatives, as all that POT computes on the CPU is."""
    return library(like).constant(x)


# Entropic problems.


def solve_entropic(
    cost: CostLike, a: Array, b: Array, threshold: float, limit: float, *, warn: bool = True,
    **problem: Any,
) -> Solution:  # fmt: skip
    """`otxp.sinkhorn`, with POT's threshold and limit of iterations.

    At a small reg, POT's default threshold takes many times its limit, and POT stops far from it.
    So that threshold is pursued only within the limit. After that, otxp's default tol is enough.
    """
    options = stopping(a, threshold, limit)
    if options["tol"] == DEFAULT_THRESHOLD:
        passes = max(int(min(limit, options["max_iter"])), 1)
        found = sinkhorn(cost, a, b, tol=threshold, max_iter=passes, warn=False, **problem)
        if library(a).known(cast(Array, found.error) <= OWN_TOL):
            return found
        options["tol"] = OWN_TOL
    return sinkhorn(cost, a, b, warn=warn, **options, **problem)


def cost_relative_to(c: Array | None, M: Array, a: Array, b: Array, reg: ArrayLike) -> Array:
    """The cost with which otxp's KL(P | a x b) acts as KL(P | c). None stands for all ones."""
    logs = log_of_positive(a)[..., :, None] + log_of_positive(b)[..., None, :]
    if c is not None:
        logs = namespace(c).where(c == 0, float("inf"), logs - log_of_positive(c))
    return M + logs * reg


def linear_cost(plan: Array, M: Array) -> Result:
    """<plan, M>, in which a forbidden pair counts for nothing."""
    xp = namespace(M)
    return cast(Result, xp.sum(plan * xp.where(xp.isfinite(M), M, 0.0), axis=(-2, -1)))


def log_scalings(solution: Solution, a: Array, b: Array) -> tuple[Result, Result]:
    """The logarithms of u and v, where the plan is diag(u) exp(-M / reg) diag(v)."""
    xp, eps = namespace(a), solution.eps[..., None]
    f, g = (
        xp.where(w > 0, potential / eps + log_of_positive(w), -xp.inf)
        for potential, w in ((solution.f, a), (solution.g, b))
    )
    return as_columns(f), as_columns(g)


def last_error(error: Array) -> list[Array]:
    """What stands for POT's history of errors."""
    return [namespace(error).max(error)]


# Exact problems.


def exact_log(solution: Solution, cost: Array) -> Log:
    """The log of POT's network simplex after a solve that has succeeded."""
    u, v = constant((solution.f, solution.g), solution.error)
    return {"cost": cost, "u": u, "v": v, "warning": None, "result_code": 1}


def scipy_plan(rows: Array, columns: Array, masses: Array, shape: Shape) -> Result:
    """The entries of a plan in NumPy, as a sparse array."""
    from scipy.sparse import coo_array

    used = masses > 0
    return cast(Result, coo_array((masses[used], (rows[used], columns[used])), shape=shape))
