"""What is done if rounding the costs would spoil an entropic plan.

The plan is exp((f + g - C) / eps), so an error in a cost counts in units of eps. Between two clouds
that are far apart, the rounding of float32 may be as large as eps, although the distance changes no
balanced plan. Such a problem is posed again in float64, from the caller's points. `Solution` then
rounds each member as it is read. Where that cannot be done, the caller gets a warning.
"""

import math

import numpy as np

from .._backend import Array, Host, library, recast, replace, ulp
from .._compiled import run_detached
from .._core.bounded import REMAINDER_ULPS, Bounded
from .._core.cost import Cost
from .._core.entries import at_even_quantiles, every_index, whole_rows
from .._core.marginal import Marginal
from .._core.problem import Problem
from .._costs.cloud import POTENTIAL_ROUNDING
from .._errors import warn, warn_or_nan
from .._sinkhorn.defaults import default_eps
from .._sinkhorn.problem import Entropic
from .arrays import convert
from .costs import Form
from .points import Points

# If costs are rounded by some share of eps, the plan is off by about a quarter of that share. Above
# the first share a wider float is taken. Above the second, a problem that cannot have one warns.
WORTH_WIDENING, WORTH_A_WARNING = 3e-3, 3e-2
# The size of the costs is judged from this many rows, and as many columns.
LINES = 4


def in_best_float(form: Form, problem: Entropic, *, warn: bool, staged: bool) -> Entropic:
    """The problem in float64 if it needs that and can have it, and else as it is.

    If the warning is ``staged``, a compiled program gives it too.
    """
    lib, eps = library(problem.a), problem.eps
    may_widen, warn = _may_widen(form, eps), warn and lib.checks
    if not (may_widen or (warn and (staged or not lib.is_traced(eps)))):
        return problem
    if not lib.traces and lib.known(run_detached(_is_surely_fine, problem.cost, eps)):
        return problem
    coarse, paid = run_detached(_judge_rounding, problem)
    if may_widen and not lib.is_traced(coarse) and not lib.known(~coarse):
        return _widened(form, problem)
    if warn and staged:
        return replace(problem, eps=warn_or_nan(eps, paid > 0, _warn_if_rounded_away, paid))
    if warn:
        lib.report(_warn_if_rounded_away, paid, staged=False)
    return problem


def wider_points(form: Form, problem: Problem, eps: Array | None, *, warn: bool) -> Points | None:
    """`in_best_float` for a solver of which ``problem`` is only a part, and which must start over.

    Return the points in float64 if they need that and can have it, and else None. The rounding is
    judged at ``eps``, or else at the default eps.
    """
    lib, a = library(problem.a), problem.a
    may_widen, warn = _may_widen(form, a), warn and lib.checks
    if not isinstance(form, Points) or not (may_widen or warn) or lib.is_traced(a):
        return None
    eps = run_detached(default_eps, problem) if eps is None else eps
    coarse, paid = run_detached(_judge_rounding, Entropic.of(problem, eps))
    if may_widen and not lib.is_traced(coarse) and not lib.known(~coarse):
        wide = convert({"a": lib.xp.astype(a, lib.bulk_float(a))}, **form._parts()).arrays
        return replace(form, x=wide["x"], y=None if form.y is None else wide["y"])
    if warn:
        lib.report(_warn_if_rounded_away, paid, staged=False)
    return None


def _may_widen(form: Form, like: Array) -> bool:
    """A user's metric may hold parameters in float32, and a matrix has been rounded already."""
    lib, standard = library(like), isinstance(form, Points) and form._is_standard
    return standard and lib.bulk_float(like) != like.dtype and lib.peek(like) is not None


def _is_surely_fine(cost: Cost, eps: Array) -> Array:
    """A quick test that nearly all problems pass.

    By the triangle inequality, one row and one column show the size of all costs between points.
    """
    lib = library(eps)
    first = every_index(1, eps)
    lines = lib.xp.concat([whole_rows(cost, first), whole_rows(cost.transposed, first)], axis=-1)
    return lib.largest(lib.xp.abs(lines[..., 0, :])) < WORTH_WIDENING / ulp(eps) * eps


def _judge_rounding(problem: Entropic) -> tuple[Array, Array]:
    """Whether the rounding may spoil the plan; and the costs that it pays if it surely does, or 0.

    An optimal plan pays less than the mean cost, and each point at least its cheapest. A needless
    float64 costs only time, so that goes by the mean. A warning goes by the cheapest costs.
    """
    lib, eps = library(problem.a), problem.eps
    xp, means, largest, cheapest, varies = lib.xp, [], [], [], eps < 0
    for side in problem, problem.transposed:
        shares = side.target.shares[..., None, :]
        lines = whole_rows(side.cost, at_even_quantiles(side.source.shares, LINES))
        allowed = (shares > 0) & (lines < math.inf)
        sizes = xp.where(allowed, xp.abs(lines), 0.0)
        means.append(lib.dot(sizes, shares)[..., 0])
        largest.append(lib.largest(sizes)[..., 0])
        cheapest.append(lib.least(xp.where(allowed, lines, math.inf))[..., 0])
        above = allowed & (lines > cheapest[-1][..., None])
        varies = varies | xp.any(above, axis=(-2, -1))[..., None]
    unit = eps / ulp(eps)
    coarse = xp.mean(xp.concat(means, axis=-1), axis=-1, keepdims=True) > WORTH_WIDENING * unit
    # One far point hardly moves the mean of a large cloud, but would deny it a lattice.
    coarse = coarse | (lib.largest(xp.concat(largest, axis=-1)) > POTENTIAL_ROUNDING * unit)
    # One of the lines may be that of an outlier. Unless all mass moves, any far one may stay out.
    rising = xp.sort(xp.abs(xp.concat(cheapest, axis=-1)), axis=-1)
    paid = rising[..., -2:-1] if problem.balanced else rising[..., :1]
    # Equal costs, as between two single points, have no differences to lose.
    spoiled = varies & (paid > WORTH_A_WARNING * unit) & (paid < math.inf)
    return coarse, xp.where(spoiled, paid, 0.0)


def _widened(form: Form, problem: Entropic) -> Entropic:
    lib, sides = library(problem.a), (problem.source, problem.target)
    wide = recast(problem.without_cost, problem.a.dtype, lib.bulk_float(problem.a))
    source, target = map(_with_same_mass, sides, (wide.source, wide.target))
    given = convert({"a": source.weights}, **form._parts())
    cost, _ = form._cost(given, source.weights, target.weights)  # It was valid in the narrow float.
    return lib.in_grad_mode(Entropic(cost, source, target, wide.eps))


def _with_same_mass(narrow: Marginal, wide: Marginal) -> Marginal:
    """The ``wide`` copy of a side, rescaled so that it overlooks the same rounding of its mass."""
    lib = library(wide.mass)
    xp, mass = lib.xp, lib.xp.where(narrow.log_mass == 0, 1.0, wide.mass)
    if isinstance(narrow, Bounded) and isinstance(wide, Bounded):
        # Without this room, the rounding of the weights could send some mass to an outlier.
        room = 1 + REMAINDER_ULPS * ulp(narrow.mass)
        mass = xp.where(narrow.capacity == 1, wide.moved, room * wide.mass)
    return Marginal.on(wide, wide.weights * lib.constant(mass / lib.total(wide.weights)))


def _warn_if_rounded_away(size: Host) -> None:
    if np.any(size > 0):
        warn(
            f"The costs are about {size.max():.2g}, and {size.dtype} rounds away much of the "
            "differences between them that decide the plan. Centre each cloud, or subtract the "
            "smallest cost from each row and column, which does not change a balanced plan"
            + ("; or use float64." if size.dtype == np.float32 else "."),
            UserWarning,
        )
