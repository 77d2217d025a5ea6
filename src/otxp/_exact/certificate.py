"""Bounds on the exact transport cost that hold for any potentials and any plan, despite rounding.

The cost to be bounded is that of the weights as they were given, with b scaled to exactly the mass
of a. The stored b is a rounding of that, and no stored plan has exactly those marginals.
"""

from .._backend import Array, library, namespace, ulp
from .._core.arithmetic import safe_divide
from .._core.entries import pair_costs
from .._core.problem import Coupling, Problem
from .._core.statistics import bilinear, entry_error, row_bounds
from .._sinkhorn.coupling import Scaled
from .coupling import ExactCoupling

# Ulps by which one term may be off: half each for the rescaled weight, its cost, a difference, a
# product and the cast of the result, and the rest to spare.
TERM_ULPS = 4.0
# Ulps by which two passes over a kernel may disagree about an entry, beyond the rounding of sums.
KERNEL_ULPS = 16.0
# Ulps of the largest cost by which a matrix product may miss a square. Its centre lies amid the
# columns' points, so its three terms come to at most nine times that cost.
PRODUCT_ULPS = 16.0
# Longer sums are taken in runs, and then round no worse than a plain one of this length.
LONGEST_RUN = 4096
# The bounds allow for a relative error to first order, with room to spare only up to this.
MOST_ERROR = 1 / 16


def bounds(coupling: Coupling) -> tuple[Array, Array]:
    return with_entry_error(coupling.problem, *_of_computed_cost(coupling))


def with_entry_error(problem: Problem, lower: Array, upper: Array) -> tuple[Array, Array]:
    if not (share := entry_error(problem.cost)):
        return lower, upper
    lib = library(lower)
    extremes = row_bounds(problem.cost, problem.b)
    largest = lib.largest(lib.xp.where(problem.a > 0, extremes[..., 0], 0.0))
    most = PRODUCT_ULPS * ulp(lower) * largest * problem.source.mass
    below, above = (lib.xp.minimum(share * lib.xp.abs(x), most) for x in (lower, upper))
    return lower - below, upper + above


def _of_computed_cost(coupling: Coupling) -> tuple[Array, Array]:
    problem = coupling.problem
    xp, dtype = namespace(problem.a), problem.a.dtype
    lower = _dual_value(problem, coupling.potential(side=1))
    if isinstance(coupling, ExactCoupling):
        value = coupling.value()
        lower = xp.minimum(xp.astype(lower, dtype), value)
        return lower, xp.maximum(xp.astype(_mended_exact_cost(coupling), dtype), value)
    assert isinstance(coupling, Scaled)
    return xp.astype(lower, dtype), _mended_entropic_cost(coupling)


def widened(x: Array) -> Array:
    return namespace(x).astype(x, library(x).floats(x)[1])


def _wide_weights(problem: Problem) -> tuple[Array, Array, float]:
    """a and b of equal mass in the widest float, and the relative error of a sum weighed so."""
    a, b, total = widened(problem.a), widened(problem.b), library(problem.a).total
    return a, b * (total(a) / total(b)), TERM_ULPS * ulp(problem.a) + sum_error(problem, a)


def sum_error(problem: Problem, like: Array) -> float:
    """The worst relative error of a sum over one side, in the dtype of ``like``."""
    return min(max(problem.cost.shape), LONGEST_RUN) * ulp(like) / 2


def _dual_value(problem: Problem, g: Array) -> Array:
    """The value of feasible duals near g, less all that rounding may have added."""
    lib, (a, b, error) = library(g), _wide_weights(problem)
    xp = lib.xp
    f, g = map(widened, problem.feasible_duals(g))
    value, size = lib.dot(a, f) + lib.dot(b, g), lib.dot(a, xp.abs(f)) + lib.dot(b, xp.abs(g))
    return value - xp.where(value == xp.inf, 0.0, error * size)


def _mended_exact_cost(coupling: ExactCoupling) -> Array:
    """The cost of the plan, plus the most that it can take to put its misplaced mass right."""
    problem, lib = coupling.problem, library(coupling.f)
    xp, (a, b, error) = lib.xp, _wide_weights(problem)
    masses = widened(coupling.fixed_masses)
    used = masses > 0
    costs = xp.where(used, widened(pair_costs(problem.cost, coupling.rows, coupling.columns)), 0.0)
    value = lib.dot(masses, costs) + error * lib.dot(masses, xp.abs(costs))

    def count(flags: Array) -> Array:
        return lib.total(xp.astype(flags, xp.int32))

    rows, columns = (coupling.sums(masses, side=side) for side in (0, 1))
    missed = lib.total(xp.abs(rows - a)) + lib.total(xp.abs(columns - widened(problem.b)))
    # In a pairing no sum is rounded, so one that meets the weights leaves nothing to put right.
    pairing = (count(used) == count(a > 0)) & (count(used) == count(b > 0)) & (missed == 0)
    misplaced = xp.where(pairing, 0.0, missed + 2 * error * lib.total(a))

    # If the plan links all points by entries that can spare that mass, it need take no other pair.
    # The duals are then its price.
    linked = count(masses > misplaced) == count(a > 0) + count(b > 0) - 1
    f, g = (xp.where(w > 0, xp.abs(x), 0.0) for w, x in ((a, coupling.f), (b, coupling.g)))
    by_duals = widened(lib.largest(f)) + widened(lib.largest(g))

    # Otherwise it may take any pair. Around forbidden ones it may need a step for each point.
    of_rows, of_columns = (
        widened(row_bounds(side.cost, side.b)) for side in (problem, problem.transposed)
    )
    largest, forbids = (lib.largest(xp.where(a > 0, of_rows[..., k], 0.0)) for k in (0, 1))
    by_any_pair = 2 * (1 + forbids * min(problem.cost.shape)) * largest

    # Or it goes along the row and the column of one entry that can spare it. Those may well be
    # free of sentinels. Taking away a surplus adds to the cost only where that is negative.
    def dearest(extremes: Array, index: Array) -> Array:
        largest = xp.where(extremes[..., 1] > 0, xp.inf, extremes[..., 0])
        return xp.take_along_axis(largest, index, axis=-1)

    detours = dearest(of_rows, coupling.rows) + dearest(of_columns, coupling.columns)
    detours = xp.where(masses > 2 * misplaced, detours + xp.abs(costs), xp.inf)
    by_one_entry = lib.least(detours) + lib.at_least(lib.largest(-costs), 0.0)
    return value + misplaced * xp.where(linked, by_duals, xp.minimum(by_any_pair, by_one_entry))


def _mended_entropic_cost(coupling: Scaled) -> Array:
    """The cost of a plan with exactly the marginals (Altschuler, Weed and Rigollet, 2017).

    Columns and then rows with too much mass are scaled down, and then the whole plan by its
    rounding, so that every point surely lacks some. That is spread as a product, which makes the
    bound infinite if a pair is forbidden.
    """
    problem, scaling = coupling.problem, coupling.scaling
    lib, a, b, cost = library(problem.a), problem.a, problem.b, problem.cost
    xp, error = lib.xp, KERNEL_ULPS * ulp(a) + sum_error(problem, a) + exponent_error(coupling)
    kernel, u, v = scaling.kernel(problem), scaling.u(a), scaling.v(problem.target.shares)
    v = v * lib.at_most(safe_divide(b, v * kernel.columns(u)), 1.0)
    rows = u * kernel.rows(v)
    u, rows = u * lib.at_most(safe_divide(a, rows), 1.0), xp.minimum(rows, a)
    columns = v * kernel.columns(u)
    del kernel
    kept, mass = cost.transport_cost(scaling.F, scaling.G, problem.eps, u, v), lib.total(a)

    # Scaled by 1 - 3 x error, the plan lacks at most these masses, and at least `lacking` in all.
    lack_a, lack_b = a - rows + 4 * error * a, lib.at_least(b - columns, 0.0) + 5 * error * b
    lacking = (1 - error) * lib.total(a - rows) + error * mass
    excess = lib.total(lack_a) * (lib.total(lack_b) / lacking)
    mean = bilinear(cost, lack_a / lib.total(lack_a), lack_b / lib.total(lack_b))

    # Too much mass gives too high a cost only where costs are positive. Above their floor they are.
    floor = cost.minima(xp.where(b == 0, -xp.inf, xp.zeros_like(b)))
    floor = -lib.largest(xp.where(a == 0, -xp.inf, -floor))
    upper = kept + floor * lib.total(a - rows) + excess * (mean - floor)
    size = xp.abs(kept) + xp.abs(floor) * (2 * mass + excess) + excess * xp.abs(mean)
    # A plan that has overflowed or is mostly rounding bounds nothing. Invalid problems stay NaN.
    useless = (xp.isnan(upper) | (error > MOST_ERROR)) & ~xp.isnan(mass)
    return xp.where(useless, xp.inf, upper + 2 * error * size)


def exponent_error(coupling: Scaled) -> Array:
    """The relative error of a kernel's entries, where each pass rounds their exponents its own way.

    A grid does so, since it sums along one axis at a time and never forms an entry.
    """
    problem, scaling = coupling.problem, coupling.scaling
    lib, zero = library(problem.a), library(problem.a).xp.zeros_like(problem.eps)
    if problem.cost.has_blocks:
        return zero
    sides = (problem.a, scaling.F), (problem.b, scaling.G)
    size = sum((lib.largest(lib.xp.where(w > 0, lib.xp.abs(x), 0.0)) for w, x in sides), zero)
    return TERM_ULPS * lib.ulp(lib.floats(size)[1]) * (size / problem.eps) + problem.cost.pass_error
