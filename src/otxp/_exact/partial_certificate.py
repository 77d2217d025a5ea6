"""`certificate.py` for partial transport: bounds on the least cost of moving the given mass."""

from .._arrays import Array, library, ulp
from .._core.coupling import Coupling
from .._core.kernel import over
from .._core.marginal import UNIT_ROUNDINGS
from .._core.problem import Problem
from .._entropic.coupling import Scaled
from .certificate import (
    KERNEL_ULPS,
    MOST_ERROR,
    TERM_ULPS,
    exponent_error,
    extremes,
    sum_error,
    widened,
    with_entry_error,
)
from .coupling import ExactCoupling


def partial_bounds(coupling: Coupling) -> tuple[Array, Array]:
    problem = coupling.problem
    xp, dtype = library(problem.a).xp, problem.a.dtype
    lower = xp.astype(_dual_value(problem, coupling.potential(side=1)), dtype)
    if isinstance(coupling, ExactCoupling):
        value = coupling.value()
        lower, upper = xp.minimum(lower, value), xp.astype(_mended_exact_cost(coupling), dtype)
        return with_entry_error(problem, lower, xp.maximum(upper, value))
    assert isinstance(coupling, Scaled)
    return with_entry_error(problem, lower, _mended_entropic_cost(coupling))


def _error(problem: Problem) -> float:
    """Of a sum in the widest float. A side may also have been taken for full."""
    return (TERM_ULPS + UNIT_ROUNDINGS) * ulp(problem.a) + sum_error(problem, widened(problem.a))


def _dual_value(problem: Problem, g: Array) -> Array:
    """The value of feasible duals near g, less all that rounding may have added.

    Any ceiling gives a bound, and the best is the potential of the last point to be filled.
    """
    lib = library(g)
    xp, moved = lib.xp, widened(problem.moved)
    value, size = 0 * moved, 0 * moved
    for side, x in zip(problem.bounds, _feasible_duals(problem, g), strict=True):
        last, weights = widened(side.last(x)), widened(side.weights)
        below = lib.dot(weights, xp.where((weights > 0) & (x < last), widened(x) - last, 0.0))
        value, size = value + (moved * last + below), size + (moved * xp.abs(last) - below)
    value = value - xp.where(value == xp.inf, 0.0, _error(problem) * size)
    return xp.where(moved == 0, 0.0, value)


def _feasible_duals(problem: Problem, g: Array) -> tuple[Array, Array]:
    """Two c-transforms. Each stops at its ceiling, since more would only hold the other down."""
    xp, (source, _) = library(g).xp, problem.bounds
    f = problem.cost.minima(xp.where(problem.b == 0, -xp.inf, xp.where(xp.isfinite(g), g, 0.0)))
    f = xp.minimum(f, source.last(f))
    usable = (problem.a != 0) & (f != xp.inf)
    return f, problem.cost.transposed.minima(xp.where(usable, f, -xp.inf))


def _dearest(problem: Problem) -> tuple[Array, Array]:
    """The largest magnitude of an allowed cost, and 1 if a pair is forbidden."""
    lib = library(problem.a)
    of_rows = problem.cost.map_rows(extremes, shared=(problem.b[..., None, :],))
    largest, forbids = (
        lib.largest(lib.xp.where(problem.a > 0, of_rows[..., k], 0.0)) for k in (0, 1)
    )
    return largest, forbids


def _mended_exact_cost(coupling: ExactCoupling) -> Array:
    """The cost of the plan, plus the most that it can take to put its misplaced mass right."""
    problem, lib = coupling.problem, library(coupling.f)
    xp, error, masses = lib.xp, _error(problem), widened(coupling.fixed_masses)
    costs = xp.where(
        masses > 0, widened(problem.cost.entries(coupling.rows, coupling.columns)), 0.0
    )
    value = lib.dot(masses, costs) + error * lib.dot(masses, xp.abs(costs))
    moved = widened(problem.moved)
    misplaced = xp.abs(lib.total(masses) - moved) + 2 * error * moved
    for side, weights in enumerate((problem.a, problem.b)):
        excess = coupling.sums(masses, side=side) - widened(weights)
        misplaced = misplaced + 2 * lib.total(lib.at_least(excess, 0.0))  # Out, and in elsewhere.
    # Around forbidden pairs, that may need a step for each point.
    largest, forbids = map(widened, _dearest(problem))
    return value + misplaced * largest * (1 + 2 * forbids * min(problem.cost.shape))


def _mended_entropic_cost(coupling: Scaled) -> Array:
    """The cost of the plan with its overfull columns scaled down, plus a price for what it lacks.

    Any row and column with room left can take that, unless their pair is forbidden.
    """
    problem, scaling = coupling.problem, coupling.scaling
    lib, moved, cost = library(problem.a), problem.moved, problem.cost
    xp = lib.xp
    error = KERNEL_ULPS * ulp(moved) + sum_error(problem, moved) + exponent_error(coupling)
    kernel, (u, v) = scaling.kernel(problem), coupling.factors(scaling)
    v = v * lib.at_most(over(problem.b, v * kernel.columns(u)), 1.0)
    rows = u * kernel.rows(v)
    u, rows = u * lib.at_most(over(problem.a, rows), 1.0), xp.minimum(rows, problem.a)
    del kernel
    kept = cost.transport_cost(scaling.F, scaling.G, problem.eps, u, v)
    # Scaled by 1 - 3 x error, the plan surely keeps within the weights.
    lacking = xp.abs(moved - lib.total(rows)) + 8 * error * moved
    largest, forbids = _dearest(problem)
    upper = kept + lacking * largest
    # A plan that has overflowed or is mostly rounding bounds nothing. Unsound problems stay NaN.
    useless = (xp.isnan(upper) | (error > MOST_ERROR) | (forbids > 0)) & ~xp.isnan(
        moved + problem.source.mass
    )
    return xp.where(useless, xp.inf, upper)
