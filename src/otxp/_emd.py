"""`emd`: check the arguments, and take the problem to an exact solver on the host and back."""

import functools
import math
from typing import Any, Literal

import numpy as np

from ._arrays import Array, library, public
from ._costs.dense import Dense
from ._errors import InfeasibleError
from ._exact.coupling import ExactCoupling
from ._exact.vertex import Vertex
from ._problem import Problem, admit
from ._solution import Solution


@public
def emd(
    cost: Any, a: Any = None, b: Any = None, *, method: Literal["auto", "lp"] = "auto"
) -> Solution:
    """Solve optimal transport exactly: the earth mover's distance.

    Finds a plan P with marginals a and b that minimises <P, C>. The work is done on the host in
    float64, and the result returns to the device of the input.

    Parameters
    ----------
    cost : array of shape (..., n, m), or PointCloud
        Costs may be negative, and +inf forbids a pair. Leading axes are a batch.
    a, b : array, shapes (..., n) and (..., m), optional
        Weights of equal mass; uniform with mass 1 by default. Zeros are allowed.
    method : {"auto", "lp"}
        "lp" hands the linear program to SciPy's HiGHS.

    Returns
    -------
    Solution

    Raises
    ------
    InfeasibleError
        If the forbidden pairs leave no plan.

    Examples
    --------
    >>> import otxp
    >>> otxp.emd([[0, 3], [2, 0]], [0.25, 0.75]).plan
    array([[0.25, 0.  ],
           [0.25, 0.5 ]])
    """
    if method not in ("auto", "lp"):
        raise ValueError(f"method is {method!r}, but must be 'auto' or 'lp'.")
    problem, _ = admit(cost, a, b)
    lib, (n, m) = library(problem.a), problem.cost.shape
    from ._exact.lp import MAX_PAIRS

    if n * m > MAX_PAIRS:
        raise ValueError(
            f"cost is {n} x {m}, but method='lp' takes at most {MAX_PAIRS:,} pairs. "
            "Use otxp.sinkhorn, and otxp.certify for bounds on the exact value."
        )
    like = lib.compiled(_blank_vertex, *lib.constant((problem.a, problem.b)))
    coupling = ExactCoupling(problem, *lib.on_host(_solve_on_host, like, problem))
    return Solution(coupling, False, *map(lib.squeeze, lib.opaque(_status, coupling)))


def _blank_vertex(a: Array, b: Array) -> Vertex:
    lib = library(a)
    masses = lib.full((*a.shape[:-1], a.shape[-1] + b.shape[-1] - 1), 0.0, a)
    index = lib.xp.zeros_like(masses, dtype=lib.arange(0, a).dtype)
    return Vertex(index, index, masses, a, b)


def _status(coupling: ExactCoupling) -> tuple[Array, Array, Array, Array]:
    error = coupling.error()
    xp = library(error).xp
    return error, xp.isfinite(error), xp.zeros_like(error, dtype=xp.int32), xp.zeros_like(error)


def _solve_on_host(problem: Problem, *, traced: bool) -> Vertex:
    """Solve each problem of the batch. While tracing, one that has no answer gets NaN."""
    from ._exact.lp import solve_lp

    assert isinstance(problem.cost, Dense)
    batch, (n, m) = problem.a.shape[:-1], problem.cost.shape
    nothing = functools.partial(np.full, fill_value=math.nan)
    rows, columns = np.zeros((2, *batch, n + m - 1), np.int64)
    found = Vertex(rows, columns, *(nothing((*batch, size)) for size in (n + m - 1, n, m)))
    for k in np.ndindex(batch):
        cost, a, b = (x[k].astype(float) for x in (problem.cost.matrix, problem.a, problem.b))
        if np.isnan(a).any():
            continue
        try:
            vertex = solve_lp(cost, a, b * (a.sum() / b.sum()))
        except InfeasibleError:
            if traced:
                continue
            raise
        for field, value in zip(found, vertex, strict=True):
            field[k] = value
    return found
