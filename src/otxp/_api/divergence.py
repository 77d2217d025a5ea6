"""The Sinkhorn divergence: its value alone, or with the solutions behind it."""

from typing import ClassVar, Literal, cast

from .._backend import Array, ArrayLike, Result, library, replace
from .._distances.divergence import Start, solves, value_of
from .._sinkhorn.problem import Entropic, Focus
from .._sinkhorn.solve import solve
from .._sinkhorn.symmetric import solve_symmetric, solve_symmetric_plan
from .._validate.costs import Form, SymmetricMatrix
from .._validate.entropic import check_divergence, check_init
from .._validate.members import Support
from .._validate.options import MAX_ITER, check_iters, stopping
from .._validate.points import for_sinkhorn
from .costs import CostLike
from .public import Public, public
from .solution import Solution


@public
def sinkhorn_divergence(
    cost: CostLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    eps: ArrayLike | None = None,
    rho: ArrayLike | None = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    iters: int | None = None,
    warn: bool = True,
    progress: bool = False,
    check: bool = True,
    relative: Literal["mean", "median", "std", "max"] | None = None,
) -> Array:
    """Compute the Sinkhorn divergence, a smooth loss between two distributions.

    It is OT(a, b) - OT(a, a) / 2 - OT(b, b) / 2, where OT is the `Solution.value` of `sinkhorn` at
    one shared eps. Unlike OT itself, it is 0 between equal distributions and positive otherwise
    (Feydy and others, 2019). With ``rho`` (unbalanced transport), the term eps (sum(a) - sum(b))^2
    / 2 is added (Sejourne and others, 2019).

    Parameters
    ----------
    cost : PointCloud, Grid, or array of shape (..., n, n)
        Use a `PointCloud` for two sets of points, and a `Grid` for images, which are then the
        weights a and b. An array holds the costs between the bins of two histograms a and b. It
        must be symmetric with a zero diagonal, and the divergence is sure to be positive only if
        exp(-cost / eps) is positive definite.
    a, b, eps, rho, tol, max_iter, iters, warn, progress, check
        As in `sinkhorn`, except that ``rho`` is the same for both sides. The default eps is that
        of the problem between a and b. It changes with them, so give one when you train.
    relative : {"mean", "median", "std", "max"}, optional
        As in `sinkhorn`. The statistic is that of the costs between a and b, and all three terms
        share it. So costs that are c times as large give c times the divergence. Derivatives treat
        the statistic as a constant.

    Returns
    -------
    array of the batch's shape

    See Also
    --------
    debiased_sinkhorn : The same number, with its three solutions and a warm start.
    wasserstein_distance : The exact distance.

    Examples
    --------
    >>> import otxp
    >>> cloud = otxp.PointCloud([0.0, 1.0], [2.0, 3.0])
    >>> round(float(otxp.sinkhorn_divergence(cloud, eps=1.0)), 6)
    4.0
    """
    form = _form_of(cost, iters)
    standard, steps = form._is_standard, check_iters(iters)
    # No warning is needed if rounding hides the differences between costs: that would change the
    # plan, but not its value.
    problems, like = check_divergence(
        form, a, b, eps, rho, relative=relative, warn=False, staged=False
    )
    options = stopping(like, tol, max_iter, warn, progress, Focus.VALUE)
    within, even = solve_symmetric if form._is_distance else solve, (a is None, b is None)
    outcomes = solves(problems, [None] * 3, options, steps, even=even, within=within, like=like)
    return value_of(outcomes, positive=standard and steps is None)


class Divergence(Public):
    """The result of `debiased_sinkhorn`: the Sinkhorn divergence and the solutions behind it.

    Attributes
    ----------
    value : array of the batch's shape
        The Sinkhorn divergence.
    converged : boolean array of the batch's shape
        Whether all three solves have converged.
    error : array of the batch's shape
        The largest `Solution.error` of the three.
    across, within_a, within_b : Solution
        The solutions from a to b, from a to itself, and from b to itself.
    """

    value: Result
    converged: Result
    error: Result
    across: Solution
    within_a: Solution
    within_b: Solution
    _instead_of_array: ClassVar[str] = "Read its value, or call otxp.sinkhorn_divergence."

    def __repr__(self) -> str:
        return f"Divergence(value={self.value}, converged={self.converged}, error={self.error})"


@public
def debiased_sinkhorn(
    cost: CostLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    eps: ArrayLike | None = None,
    rho: ArrayLike | None = None,
    init: Divergence | None = None,
    tol: float | None = None,
    max_iter: int = MAX_ITER,
    iters: int | None = None,
    warn: bool = True,
    progress: bool = False,
    check: bool = True,
    relative: Literal["mean", "median", "std", "max"] | None = None,
) -> Divergence:
    """Compute the Sinkhorn divergence, and keep its three solutions for reading or a warm start.

    Parameters
    ----------
    cost, a, b, eps, rho, tol, max_iter, iters, warn, progress, check, relative
        As in `sinkhorn_divergence`.
    init : Divergence, optional
        An earlier result to start from, such as that of the last training step. It must have the
        same numbers of points.

    Returns
    -------
    Divergence

    See Also
    --------
    sinkhorn_divergence : The number alone.

    Examples
    --------
    >>> import otxp
    >>> first = otxp.debiased_sinkhorn(otxp.PointCloud([0.0, 1.0], [2.0, 3.0]), eps=1.0)
    >>> moved = otxp.PointCloud([0.1, 1.1], [2.0, 3.0])
    >>> result = otxp.debiased_sinkhorn(moved, eps=1.0, init=first)
    >>> round(float(result.value), 6), bool(result.converged)
    (3.61, True)
    """
    form = _form_of(cost, iters)
    standard, steps = form._is_standard, check_iters(iters)
    problems, like = check_divergence(
        form, a, b, eps, rho, relative=relative, warn=warn, staged=steps is None
    )
    options = stopping(like, tol, max_iter, warn, progress, Focus.VALUE)
    within, even = solve_symmetric_plan if form._is_distance else solve, (a is None, b is None)
    outcomes = solves(
        problems, _starts(init, problems), options, steps, even=even, within=within, like=like
    )
    points = Support.of(form, problems[0])
    sides = [points and replace(points, y=points.x), points and replace(points, x=points.y)]
    pairs = zip(outcomes, [points, *sides], strict=True)
    across, within_a, within_b = (Solution._of(*outcome, support) for outcome, support in pairs)
    maximum = library(across.error).xp.maximum
    return Divergence(
        cast(Result, value_of(outcomes, positive=standard and steps is None)),
        across.converged & within_a.converged & within_b.converged,
        cast(Result, maximum(across.error, maximum(within_a.error, within_b.error))),
        across,
        within_a,
        within_b,
    )


def _form_of(cost: object, iters: object) -> Form:
    return for_sinkhorn(cost if isinstance(cost, Form) else SymmetricMatrix(cost), iters)


def _starts(init: object, problems: list[Entropic]) -> list[Start | None]:
    if init is None:
        return [None] * 3
    if not isinstance(init, Divergence):
        raise TypeError(
            f"init is a {type(init).__name__}, but must be what debiased_sinkhorn returned."
        )
    pairs = zip((init.across, init.within_a, init.within_b), problems, strict=True)
    return [check_init(old._start(), problem) for old, problem in pairs]
