"""Exact transport: `emd`, `assign`, and `certify`, which bounds the exact value."""

import operator
from typing import Literal, NamedTuple, cast

from .._backend import Array, ArrayLike, CheckMode, Result, enter, namespace, squeeze, ulp
from .._compiled import run_detached
from .._errors import without_derivative
from .._exact.assignment import run_assignment
from .._exact.certificate import bounds
from .._exact.solve import solve_exact, solve_plain
from .._exact.vertex import rounding_of
from .._gromov.coupling import GromovCoupling
from .._storage.format import FORMAT, State, require_readable
from .._validate.assignment import check_assignment
from .._validate.members import Support
from .._validate.options import require_choice
from .._validate.plain import plain_matrix, plain_problem
from .._validate.points import for_simplex
from .._validate.problem import check_problem, form_of
from .costs import CostLike
from .public import public
from .reading import at_its_cheapest
from .solution import Solution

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
    """Solve optimal transport exactly: the earth mover's distance and its plan.

    It finds a plan P with row sums a and column sums b that minimises the transport cost <P, C>,
    which is the sum of P * C. The work is done on the CPU in float64, and the result is returned on
    the device of the input.

    Parameters
    ----------
    cost : array of shape (..., n, m), PointCloud, Grid, Sparse or scipy.sparse matrix
        Costs may be negative, and +inf forbids a pair. Leading axes are a batch.
    a, b : array, shapes (..., n) and (..., m), optional
        The weights of the sources and the targets. Their totals must agree, unless you pass
        ``mass``. By default they are uniform and sum to 1. Zeros are allowed.
    mass : float, array of the batch's shape, or "max", optional
        Partial transport: move only this much mass, with no point sending or receiving more than
        its weight. The totals of a and b may then differ, and "max" is the smaller one.
    method : {"auto", "simplex", "lp"}
        "simplex", which "auto" picks, is a network simplex; it is compiled on its first use. "lp"
        hands the linear program to SciPy's HiGHS: a slow, independent check for small problems.

    Returns
    -------
    Solution
        Its plan has at most n + m - 1 nonzero entries. Its value is differentiable: the gradient
        with respect to the cost is the plan, and those with respect to the weights and ``mass`` are
        the dual variables.

    Raises
    ------
    InfeasibleError
        If every plan would need a forbidden pair. While JAX traces, that problem gets NaN instead.

    See Also
    --------
    wasserstein_distance : The distance alone, between two sets of points.
    assign : A one-to-one matching, without weights.
    sinkhorn : A smooth plan, for gradients, GPUs, large problems and unbalanced transport.

    Examples
    --------
    >>> import otxp
    >>> otxp.emd([[0, 3], [2, 0]], [0.25, 0.75]).plan
    array([[0.25, 0.  ],
           [0.25, 0.5 ]])
    """
    require_choice("method", method, ("auto", "simplex", "lp"))
    if mass is None and method != "lp" and (plain := plain_problem(cost, a, b)):
        problem, matrix, support = plain
        return Solution._of(*solve_plain(problem, matrix), support, copied=True)
    form = for_simplex(form_of(cost), balanced=mass is None)
    problem, _, ulps = check_problem(form, a, b, mass=mass)
    (n, m), pairs = problem.cost.shape, problem.cost.pairs
    if method == "lp" and pairs > MAX_LP_PAIRS:
        raise ValueError(
            f"cost is {n} x {m} with {pairs:,} pairs, but method='lp' takes at most "
            f"{MAX_LP_PAIRS:,} pairs. Use method='simplex'."
        )
    rounding = rounding_of([ulp(problem.a), *ulps.values()])
    coupling, status = solve_exact(problem, lp=method == "lp", rounding=rounding)
    return Solution._of(coupling, status, Support.of(form, coupling.problem))


@public
def assign(
    cost: CostLike,
    *,
    rows: ArrayLike | None = None,
    columns: ArrayLike | None = None,
    limit: float | None = None,
) -> Array:
    """Solve the linear assignment problem: match rows to columns one to one, at the least cost.

    This is the problem that the Hungarian algorithm solves. The work is done on the CPU, in
    float64.

    Parameters
    ----------
    cost : array of shape (..., n, m), PointCloud, Sparse or scipy.sparse matrix
        ``+inf`` forbids a pair. Either side of an array or a cloud may be empty.
    rows, columns : boolean arrays, shapes (..., n) and (..., m), optional
        Masks of the rows and columns to match. By default all take part. The costs of the others
        are ignored, and may be NaN.
    limit : float, optional
        Without it, every point of the smaller side gets a partner. With it, points may stay
        unmatched: the result minimises the sum of ``cost - limit`` over its pairs, all of which
        cost less than ``limit``. With ``inf`` it has as many pairs as the finite costs allow, and
        is the cheapest such matching.

    Returns
    -------
    integer array of shape (..., n)
        The column that is matched to each row, or -1 if there is none. SciPy's
        ``linear_sum_assignment`` returns the rows as well.

    Raises
    ------
    InfeasibleError
        If there is no ``limit``, and forbidden pairs leave a point of the smaller side without a
        partner. While JAX traces, such a problem gets -1 throughout, as does one with a cost of NaN
        or ``-inf``.

    See Also
    --------
    emd : For points with weights, whose mass may be split between partners.

    Examples
    --------
    >>> import otxp
    >>> cost = [[4, 1], [2, 0], [5, 5]]
    >>> otxp.assign(cost)
    array([ 1,  0, -1])
    >>> otxp.assign(cost, columns=[False, True])
    array([-1,  1, -1])
    >>> otxp.assign(cost, limit=2.5)
    array([-1,  1, -1])
    """
    if (matrix := plain_matrix(cost)) is not None:
        cost = matrix
    return run_assignment(*check_assignment(cost, rows, columns, limit))


class Certificate(NamedTuple):
    """The result of `certify`: an interval that contains the exact transport cost.

    Attributes
    ----------
    lower, upper : arrays of the batch's shape
        The bounds: ``lower <= emd(cost, a, b).value <= upper`` for each problem.
    """

    lower: Result
    upper: Result

    @property
    def gap(self) -> Result:
        """The width of the interval, ``upper - lower``, of the batch's shape."""
        return cast(Result, enter(CheckMode.FULL, operator.sub, self.upper, self.lower))

    def __reduce__(self) -> tuple[type, tuple[Array, Array], State]:
        return type(self), (self.lower, self.upper), {"format": FORMAT}

    def __setstate__(self, state: State) -> None:
        require_readable(self, state["format"])


@public
def certify(solution: Solution) -> Certificate:
    """Compute a lower and an upper bound on the exact transport cost from a solution.

    Use it to see how far a solution of `sinkhorn` is from the exact optimum. No linear program is
    solved, and the work stays on the device of the input.

    Parameters
    ----------
    solution : Solution
        A balanced or partial solution of `sinkhorn` or `emd`. It need not have converged.

    Returns
    -------
    Certificate
        The bounds ``lower`` and ``upper``. They are not differentiable.

    Notes
    -----
    The lower bound is the dual objective of the potentials, after two c-transforms have made them
    feasible. The upper bound is the cost of the plan, after it has been corrected to have the exact
    marginals. For `sinkhorn`, the upper bound is inf if any pair is forbidden.

    Both bounds allow for rounding errors, and they usually agree closely for a solution of `emd`.
    But if the masses of two groups of points differ by rounding, `emd` ignores the difference and
    the upper bound does not. It is then loose if the cost between the groups is huge.

    Examples
    --------
    >>> import otxp
    >>> cost = [[0.0, 3.0], [2.0, 0.0]]
    >>> bounds = otxp.certify(otxp.sinkhorn(cost, [0.25, 0.75], eps=0.1))
    >>> bool(bounds.lower <= 0.5 <= bounds.upper < 0.501)
    True
    """
    if not isinstance(solution, Solution):
        raise TypeError(
            f"solution is a {type(solution).__name__}, but must be what sinkhorn or emd returned, "
            "not its plan."
        )
    solution._require_unchanged_cost()
    coupling = at_its_cheapest(solution._coupling).as_solved
    if isinstance(coupling, GromovCoupling):
        raise TypeError(
            "solution comes from gromov_wasserstein, whose problem is not convex, so certify "
            "cannot bound its optimum. Solve from several values of init, and compare the results."
        )
    if coupling.problem.relaxed:
        raise ValueError(
            "solution is unbalanced, so there is no exact plan to bound. Solve without rho."
        )
    xp, dtype = namespace(solution.error), solution.error.dtype  # The solve's may be wider.
    found = run_detached(bounds, coupling, given_ulp=ulp(solution.error))
    pair = tuple(xp.astype(x, dtype) for x in found)
    advice = "Stop the gradient of the solution, or differentiate its value."
    pair = tuple(without_derivative("a certificate", x, coupling.problem, advice) for x in pair)
    return Certificate._make(map(squeeze, pair))
