"""`emd`."""

from typing import Literal

from .._arrays import ArrayLike, public, ulp
from .._exact.host import rounding_of
from .._exact.run import run
from .._input.partial import as_number, bounded
from .._input.problem import admit, form_of
from .._input.searched import for_simplex
from .._input.support import Support
from .solution import Solution
from .types import CostLike

# HiGHS needs seconds and hundreds of megabytes at this size, and both grow faster than the size.
MAX_LP_PAIRS = 500 * 500


@public
def emd(
    cost: CostLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    mass: ArrayLike | Literal["max"] | None = None,
    method: Literal["auto", "simplex", "lp"] = "auto",
) -> Solution:
    """Solve optimal transport exactly: the earth mover's distance.

    Finds a plan P with marginals a and b that minimises <P, C>. The work is done on the host in
    float64, and the result returns to the device of the input.

    Parameters
    ----------
    cost : array of shape (..., n, m), PointCloud, Sparse or scipy.sparse matrix
        Costs may be negative, and +inf forbids a pair. Leading axes are a batch.
    a, b : array, shapes (..., n) and (..., m), optional
        Weights of equal mass; uniform with mass 1 by default. Zeros are allowed.
    mass : float, array of the batch's shape, or "max", optional
        Partial transport: move only this much, with P 1 <= a and P.T 1 <= b. The totals of a and b
        may then differ, and "max" is the smaller one.
    method : {"auto", "simplex", "lp"}
        "simplex", which "auto" picks, is a network simplex; it is compiled on its first use. "lp"
        hands the linear program to SciPy's HiGHS: a slow, independent check for small problems.

    Returns
    -------
    Solution
        Its plan has at most n + m - 1 entries. Its value has a derivative: the plan for the cost,
        and the duals for the weights and ``mass``.

    Raises
    ------
    InfeasibleError
        If the forbidden pairs leave no plan. While JAX traces, that problem gets NaN instead.

    Examples
    --------
    >>> import otxp
    >>> otxp.emd([[0, 3], [2, 0]], [0.25, 0.75]).plan
    array([[0.25, 0.  ],
           [0.25, 0.5 ]])
    """
    if method not in ("auto", "simplex", "lp"):
        raise ValueError(f"method is {method!r}, but must be 'auto', 'simplex' or 'lp'.")
    form = for_simplex(form_of(cost))
    problem, numbers, ulps = admit(form, a, b, balanced=mass is None, mass=as_number(mass))
    if mass is not None:
        problem = bounded(problem, numbers.get("mass"), ulps, entropic=False)
    (n, m), pairs = problem.cost.shape, problem.cost.pairs
    if method == "lp" and pairs > MAX_LP_PAIRS:
        raise ValueError(
            f"cost is {n} x {m} with {pairs:,} pairs, but method='lp' takes at most "
            f"{MAX_LP_PAIRS:,} pairs. Use method='simplex'."
        )
    rounding = rounding_of([ulp(problem.a), *ulps.values()])
    return Solution._of(
        *run(problem, lp=method == "lp", rounding=rounding), Support.of(form, problem)
    )
