"""Bounds on the exact transport cost that hold for any potentials and any plan, despite rounding.

The lower bound is the dual value of the potentials, after c-transforms have made them feasible. The
upper bound is the cost of the plan, plus the most that it can cost to make the plan feasible.

The cost that is bounded is that of the weights as they were given, with b scaled to exactly the
mass of a. The stored b is a rounding of that, and no stored plan has exactly those marginals. For
a partial problem it is the least cost of moving the given mass.
"""

import math
from typing import NamedTuple

from .._backend import Array, library, namespace, replace, ulp
from .._core.arithmetic import safe_divide
from .._core.bounded import REMAINDER_ULPS
from .._core.cost import Cost
from .._core.entries import pair_costs
from .._core.marginal import UNIT_ROUNDINGS
from .._core.problem import Coupling, Problem
from .._core.statistics import bilinear, entry_error, row_bounds
from .._sinkhorn.coupling import Scaled
from .coupling import ExactCoupling

# Ulps by which one term may be off: half each for the rescaled weight, its cost, a difference, a
# product and the cast of the result, and the rest to spare.
_TERM_ULPS = 4.0
# Ulps of the narrower float by which a weight may change when a problem is widened and rescaled.
_WIDENING_ULPS = _TERM_ULPS + UNIT_ROUNDINGS + REMAINDER_ULPS
# Ulps by which two passes over a kernel may disagree about an entry, beyond the rounding of sums.
_KERNEL_ULPS = 16.0
# Ulps of the largest cost by which a squared distance from a matrix product may be off. The points
# are centred amid the columns' points, so the three terms come to at most nine times that cost.
_PRODUCT_ULPS = 16.0
# Longer sums are taken in runs, and then round no worse than a plain sum of this length.
_LONGEST_RUN = 4096
# The bounds allow for a relative error to first order, which is safe only up to this error.
_LARGEST_ERROR = 1 / 16


def bounds(coupling: Coupling, *, given_ulp: float) -> tuple[Array, Array]:
    """The lower and the upper bound, each (..., 1), for a balanced or a partial problem.

    ``given_ulp`` is that of the caller's float. If an entropic problem was solved in a wider one,
    its weights differ from the caller's by some of those, and the bounds allow for that.
    """
    assert isinstance(coupling, ExactCoupling | Scaled)
    problem, lib = coupling.problem, library(coupling.problem.a)
    xp, dtype = lib.xp, problem.a.dtype
    find = _partial_bounds if problem.partial else _balanced_bounds
    drift = _WIDENING_ULPS * given_ulp if given_ulp > ulp(problem.a) else 0.0
    lower, upper = (xp.astype(x, dtype) for x in find(coupling, drift))
    if isinstance(coupling, ExactCoupling):
        value = coupling.value()
        lower, upper = xp.minimum(lower, value), xp.maximum(upper, value)

    # So far the bounds hold for the costs as they are computed. Those may be off by a share.
    if not (share := entry_error(problem.cost)):
        return lower, upper
    largest, _ = _largest_cost(row_bounds(problem.cost, problem.b), problem.a)
    most = _PRODUCT_ULPS * ulp(lower) * largest * problem.source.mass
    below, above = (xp.minimum(share * xp.abs(x), most) for x in (lower, upper))
    return lower - below, upper + above


# What both kinds of problem share.


def _widened(x: Array) -> Array:
    """x in the widest float of its device."""
    return namespace(x).astype(x, library(x).floats(x)[1])


def _sum_error(problem: Problem, like: Array) -> float:
    """The worst relative error of a sum over one side, in the dtype of ``like``."""
    return min(max(problem.cost.shape), _LONGEST_RUN) * ulp(like) / 2


def _relative_error(problem: Problem) -> float:
    """The worst relative error of a weighted sum in the widest float.

    In a partial problem, a side whose total is the mass up to rounding may also have moved whole.
    """
    ulps = _TERM_ULPS + (UNIT_ROUNDINGS if problem.partial else 0)
    return ulps * ulp(problem.a) + _sum_error(problem, _widened(problem.a))


def _rounded_down(value: Array, size: Array, error: float) -> Array:
    """A dual value less all that rounding may have added. ``size`` is the sum of its |terms|."""
    return value - namespace(value).where(value == math.inf, 0.0, error * size)


def _largest_cost(of_rows: Array, a: Array) -> tuple[Array, Array]:
    """From `row_bounds`: the largest allowed |cost| in rows with weight, and 1 if any is +inf."""
    lib = library(a)
    largest, forbids = (lib.largest(lib.xp.where(a > 0, of_rows[..., k], 0.0)) for k in (0, 1))
    return largest, forbids


def _least_cost(cost: Cost, a: Array, b: Array) -> Array:
    """The least cost between points that have weight."""
    lib = library(a)
    xp = lib.xp
    of_rows = cost.minima(xp.where(b == 0, -xp.inf, xp.zeros_like(b)))
    return -lib.largest(xp.where(a == 0, -xp.inf, -of_rows))


def _vertex_cost(coupling: ExactCoupling) -> tuple[Array, Array, Array]:
    """The masses and the costs of the entries in the widest float, and their sum rounded up."""
    problem, lib, masses = coupling.problem, library(coupling.f), _widened(coupling.fixed_masses)
    costs = _widened(pair_costs(problem.cost, coupling.rows, coupling.columns))
    costs = lib.xp.where(masses > 0, costs, 0.0)
    margin = _relative_error(problem) * lib.dot(masses, lib.xp.abs(costs))
    return masses, costs, lib.dot(masses, costs) + margin


class _Trimmed(NamedTuple):
    """An entropic plan after its columns, and then its rows, are scaled down to their weights."""

    rows: Array  # Its row sums.
    columns: Array
    cost: Array
    error: Array  # The relative error of those three.

    def unless_useless(self, upper: Array, problem: Problem) -> Array:
        """A plan that has overflowed or is mostly rounding bounds nothing, so it gives +inf.

        The NaN of a problem with invalid input stays.
        """
        xp, mass = namespace(upper), problem.source.mass
        invalid = xp.isnan(mass + problem.moved if problem.partial else mass)
        useless = xp.isnan(upper) | (self.error > _LARGEST_ERROR)
        return xp.where(useless & ~invalid, xp.inf, upper)


def _trimmed(coupling: Scaled, drift: float) -> _Trimmed:
    """The first two steps of the rounding of Altschuler, Weed and Rigollet (2017)."""
    problem, scaling = coupling.problem, coupling.scaling
    lib, a, b = library(problem.a), problem.a, problem.b
    kernel, (u, v) = scaling.kernel(problem), coupling.factors(scaling)
    v = v * lib.at_most(safe_divide(b, v * kernel.columns(u)), 1.0)
    rows = u * kernel.rows(v)
    u, rows = u * lib.at_most(safe_divide(a, rows), 1.0), lib.xp.minimum(rows, a)
    columns = v * kernel.columns(u)
    del kernel  # The next pass needs its memory.
    cost = problem.cost.transport_cost(scaling.F, scaling.G, problem.eps, u, v)
    error = _KERNEL_ULPS * ulp(a) + _sum_error(problem, a) + _exponent_error(coupling)
    return _Trimmed(rows, columns, cost, error + drift)


def _exponent_error(coupling: Scaled) -> Array:
    """The relative error of a kernel's entries, if each pass rounds their exponents its own way.

    A grid does so, since it sums along one axis at a time and never computes a whole entry.
    """
    problem, scaling = coupling.problem, coupling.scaling
    lib, zero = library(problem.a), library(problem.a).xp.zeros_like(problem.eps)
    if problem.cost.has_blocks:
        return zero
    sides = (problem.a, scaling.F), (problem.b, scaling.G)
    size = sum((lib.largest(lib.xp.where(w > 0, lib.xp.abs(x), 0.0)) for w, x in sides), zero)
    share = _TERM_ULPS * lib.ulp(lib.floats(size)[1])
    return share * (size / problem.eps) + problem.cost.pass_error


# Balanced problems.


def _balanced_bounds(coupling: ExactCoupling | Scaled, drift: float) -> tuple[Array, Array]:
    problem, lib = coupling.problem, library(coupling.problem.a)
    xp, a, b = lib.xp, _widened(problem.a), _widened(problem.b)
    b = b * (lib.total(a) / lib.total(b))
    f, g = map(_widened, problem.feasible_duals(coupling.potential(side=1)))
    value, size = lib.dot(a, f) + lib.dot(b, g), lib.dot(a, xp.abs(f)) + lib.dot(b, xp.abs(g))
    lower = _rounded_down(value, size, _relative_error(problem) + drift)
    if isinstance(coupling, ExactCoupling):
        return lower, _upper_from_vertex(coupling)
    return lower, _upper_from_entropic(coupling, drift)


def _upper_from_vertex(coupling: ExactCoupling) -> Array:
    """The cost of the plan, plus the most that it can cost to move its misplaced mass."""
    problem, lib = coupling.problem, library(coupling.f)
    xp, a, b = lib.xp, _widened(problem.a), _widened(problem.b)
    masses, costs, value = _vertex_cost(coupling)

    def count(flags: Array) -> Array:
        return lib.total(xp.astype(flags, xp.int32))

    rows, columns = (coupling.sums(masses, side=side) for side in (0, 1))
    residual, entries = (
        lib.total(xp.abs(rows - a)) + lib.total(xp.abs(columns - b)),
        count(masses > 0),
    )
    # The marginals of a one-to-one plan are not rounded sums, so a residual of 0 is then exact.
    exact = (entries == count(a > 0)) & (entries == count(b > 0)) & (residual == 0)
    misplaced = xp.where(exact, 0.0, residual + 2 * _relative_error(problem) * lib.total(a))

    # If the plan links all points by entries that can spare that mass, it needs no other pair, and
    # the duals are the price of moving it.
    linked = count(masses > misplaced) == count(a > 0) + count(b > 0) - 1
    f, g = (xp.where(w > 0, xp.abs(x), 0.0) for w, x in ((a, coupling.f), (b, coupling.g)))
    by_duals = _widened(lib.largest(f)) + _widened(lib.largest(g))

    # Otherwise it may take any pair. Around forbidden ones it may need a step for each point.
    of_rows, of_columns = (
        _widened(row_bounds(side.cost, side.b)) for side in (problem, problem.transposed)
    )
    largest, forbids = _largest_cost(of_rows, a)
    by_any_pair = 2 * (1 + forbids * min(problem.cost.shape)) * largest

    # Or it goes along the row and the column of one entry that can spare it. Those may well be
    # free of sentinels. Removing a surplus adds to the cost only where costs are negative.
    def largest_along(extremes: Array, index: Array) -> Array:
        largest = xp.where(extremes[..., 1] > 0, xp.inf, extremes[..., 0])
        return xp.take_along_axis(largest, index, axis=-1)

    detours = largest_along(of_rows, coupling.rows) + largest_along(of_columns, coupling.columns)
    detours = xp.where(masses > 2 * misplaced, detours + xp.abs(costs), xp.inf)
    by_one_entry = lib.least(detours) + lib.at_least(lib.largest(-costs), 0.0)
    return value + misplaced * xp.where(linked, by_duals, xp.minimum(by_any_pair, by_one_entry))


def _upper_from_entropic(coupling: Scaled, drift: float) -> Array:
    """The cost of the trimmed plan, plus that of a product plan for what its points lack.

    The product uses all pairs, so the bound is infinite if one is forbidden.
    """
    problem, plan = coupling.problem, _trimmed(coupling, drift)
    lib, a, b, error = library(problem.a), problem.a, problem.b, plan.error
    xp, mass = lib.xp, lib.total(a)

    # Scaled by 1 - 3 x error, the plan surely keeps within the weights. Its points then lack at
    # most these masses, and at least `lacking` in all.
    lack_a = a - plan.rows + 4 * error * a
    lack_b = lib.at_least(b - plan.columns, 0.0) + 5 * error * b
    lacking = (1 - error) * lib.total(a - plan.rows) + error * mass
    added = lib.total(lack_a) * (lib.total(lack_b) / lacking)
    mean = bilinear(problem.cost, lack_a / lib.total(lack_a), lack_b / lib.total(lack_b))

    # Adding too much mass overestimates the cost only if costs are positive. So the added mass is
    # priced by its cost above the least one.
    least = _least_cost(problem.cost, a, b)
    upper = plan.cost + least * lib.total(a - plan.rows) + added * (mean - least)
    size = xp.abs(plan.cost) + xp.abs(least) * (2 * mass + added) + added * xp.abs(mean)
    return plan.unless_useless(upper + 2 * error * size, problem)


# Partial problems.


def _partial_bounds(coupling: ExactCoupling | Scaled, drift: float) -> tuple[Array, Array]:
    problem, lib = coupling.problem, library(coupling.problem.a)
    xp, cost = lib.xp, problem.cost
    f, g = _partial_duals(problem, coupling.potential(side=1))
    lower = _partial_dual_value(problem, f, g, drift)

    # The most that a unit of mass can cost if it is added to a plan, or removed from it. Any points
    # whose weights add up to the mass have room for it. Those with the least duals are taken,
    # which leaves out the outliers.
    enough = problem.moved * (1 + 2 * _relative_error(problem))
    a, b = (
        xp.where(x > replace(side, moved=enough).last(x), 0.0, side.weights)
        for side, x in zip(problem.bounds, (f, g), strict=True)
    )
    largest, forbids = _largest_cost(row_bounds(cost, b), a)
    adding = xp.where(forbids > 0, xp.inf, largest)
    removing = lib.at_least(-_least_cost(cost, problem.a, problem.b), 0.0)
    if isinstance(coupling, ExactCoupling):
        return lower, _partial_upper_from_vertex(coupling, adding, removing)
    return lower, _partial_upper_from_entropic(coupling, adding, removing, drift)


def _partial_duals(problem: Problem, g: Array) -> tuple[Array, Array]:
    """Two c-transforms of g, which are feasible once f is cut off at its ceiling.

    The second is taken of the f that is cut off, since a larger f would only lower g.
    """
    xp, (source, _) = library(g).xp, problem.bounds
    f = problem.cost.minima(xp.where(problem.b == 0, -xp.inf, xp.where(xp.isfinite(g), g, 0.0)))
    cut = xp.minimum(f, source.last(f))
    usable = (problem.a != 0) & (cut != xp.inf)
    return f, problem.cost.transposed.minima(xp.where(usable, cut, -xp.inf))


def _partial_dual_value(problem: Problem, f: Array, g: Array, drift: float) -> Array:
    """The sum over both sides of mass x ceiling + <weights, min(dual - ceiling, 0)>, rounded down.

    Any ceiling gives a bound. The best is the dual of the last point that the mass fills, if the
    points are filled in the order of their duals.
    """
    lib = library(g)
    xp, moved = lib.xp, _widened(problem.moved)
    value, size = 0 * moved, 0 * moved
    for side, x in zip(problem.bounds, (f, g), strict=True):
        last, weights = _widened(side.last(x)), _widened(side.weights)
        below = lib.dot(weights, xp.where((weights > 0) & (x < last), _widened(x) - last, 0.0))
        value, size = value + (moved * last + below), size + (moved * xp.abs(last) - below)
    return xp.where(moved == 0, 0.0, _rounded_down(value, size, _relative_error(problem) + drift))


def _partial_upper_from_vertex(coupling: ExactCoupling, adding: Array, removing: Array) -> Array:
    """The cost of the plan, plus the price of its misplaced mass."""
    problem, lib = coupling.problem, library(coupling.f)
    xp, moved, (masses, _, value) = lib.xp, _widened(problem.moved), _vertex_cost(coupling)
    misplaced = xp.abs(lib.total(masses) - moved) + 2 * _relative_error(problem) * moved
    for side, weights in enumerate((problem.a, problem.b)):
        # Mass beyond a weight counts twice: it is removed there, and added elsewhere.
        excess = coupling.sums(masses, side=side) - _widened(weights)
        misplaced = misplaced + 2 * lib.total(lib.at_least(excess, 0.0))
    # Around forbidden pairs, added mass may need a step for each point.
    largest, _ = _largest_cost(row_bounds(problem.cost, problem.b), problem.a)
    around = largest * (2 * min(problem.cost.shape))
    return value + misplaced * _widened(xp.minimum(adding, around) + removing)


def _partial_upper_from_entropic(
    coupling: Scaled, adding: Array, removing: Array, drift: float
) -> Array:
    """The cost of the trimmed plan, plus the price of the mass that it lacks."""
    problem, plan = coupling.problem, _trimmed(coupling, drift)
    lib, moved = library(problem.a), problem.moved
    # Scaled by 1 - 3 x error, the plan surely keeps within the weights.
    lacking = lib.xp.abs(moved - lib.total(plan.rows)) + 5 * plan.error * moved
    size = lib.xp.abs(plan.cost) + 2 * moved * removing
    upper = plan.cost + 4 * plan.error * size + lacking * (adding + removing)
    return plan.unless_useless(upper, problem)
