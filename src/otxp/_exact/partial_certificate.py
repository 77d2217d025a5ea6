"""`certificate.py` for partial transport: bounds on the least cost of moving the given mass."""

from typing import NamedTuple

from .._backend import Array, library, replace, ulp
from .._core.arithmetic import safe_divide
from .._core.cost import Cost
from .._core.entries import pair_costs
from .._core.marginal import UNIT_ROUNDINGS
from .._core.problem import Coupling, Problem
from .._core.statistics import row_bounds
from .._sinkhorn.coupling import Scaled
from .certificate import (
    KERNEL_ULPS,
    MOST_ERROR,
    TERM_ULPS,
    exponent_error,
    sum_error,
    widened,
    with_entry_error,
)
from .coupling import ExactCoupling


class _Prices(NamedTuple):
    """The most that a unit of mass can add to the cost of a plan."""

    adding: Array
    removing: Array


def partial_bounds(coupling: Coupling) -> tuple[Array, Array]:
    problem = coupling.problem
    xp, dtype = library(problem.a).xp, problem.a.dtype
    f, g = _c_transforms(problem, coupling.potential(side=1))
    lower, prices = xp.astype(_dual_value(problem, f, g), dtype), _prices(problem, f, g)
    if isinstance(coupling, ExactCoupling):
        value = coupling.value()
        lower, upper = (
            xp.minimum(lower, value),
            xp.astype(_mended_exact_cost(coupling, prices), dtype),
        )
        return with_entry_error(problem, lower, xp.maximum(upper, value))
    assert isinstance(coupling, Scaled)
    return with_entry_error(problem, lower, _mended_entropic_cost(coupling, prices))


def _error(problem: Problem) -> float:
    """Of a sum in the widest float. A side may also have been taken for full."""
    return (TERM_ULPS + UNIT_ROUNDINGS) * ulp(problem.a) + sum_error(problem, widened(problem.a))


def _dual_value(problem: Problem, f: Array, g: Array) -> Array:
    """The value of the duals, less all that rounding may have added.

    Any ceiling gives a bound, and the best is the potential of the last point to be filled.
    """
    lib = library(g)
    xp, moved = lib.xp, widened(problem.moved)
    value, size = 0 * moved, 0 * moved
    for side, x in zip(problem.bounds, (f, g), strict=True):
        last, weights = widened(side.last(x)), widened(side.weights)
        below = lib.dot(weights, xp.where((weights > 0) & (x < last), widened(x) - last, 0.0))
        value, size = value + (moved * last + below), size + (moved * xp.abs(last) - below)
    value = value - xp.where(value == xp.inf, 0.0, _error(problem) * size)
    return xp.where(moved == 0, 0.0, value)


def _c_transforms(problem: Problem, g: Array) -> tuple[Array, Array]:
    """Duals that are feasible once f is cut off at its ceiling. More would only hold g down."""
    xp, (source, _) = library(g).xp, problem.bounds
    f = problem.cost.minima(xp.where(problem.b == 0, -xp.inf, xp.where(xp.isfinite(g), g, 0.0)))
    cut = xp.minimum(f, source.last(f))
    usable = (problem.a != 0) & (cut != xp.inf)
    return f, problem.cost.transposed.minima(xp.where(usable, cut, -xp.inf))


def _prices(problem: Problem, f: Array, g: Array) -> _Prices:
    """Any points whose weights add up to the mass have room for what a plan lacks.

    Those of the least duals leave out the outliers.
    """
    lib, enough = library(f), problem.moved * (1 + 2 * _error(problem))
    xp = lib.xp
    a, b = (
        xp.where(x > replace(side, moved=enough).last(x), 0.0, side.weights)
        for side, x in zip(problem.bounds, (f, g), strict=True)
    )
    largest, forbids = _dearest(problem.cost, a, b)
    floor = problem.cost.minima(xp.where(problem.b == 0, -xp.inf, xp.zeros_like(g)))
    removing = lib.at_least(lib.largest(xp.where(problem.a == 0, 0.0, -floor)), 0.0)
    return _Prices(xp.where(forbids > 0, xp.inf, largest), removing)


def _dearest(cost: Cost, a: Array, b: Array) -> tuple[Array, Array]:
    """The largest magnitude of an allowed cost, and 1 if a pair is forbidden."""
    lib = library(a)
    of_rows = row_bounds(cost, b)
    largest, forbids = (lib.largest(lib.xp.where(a > 0, of_rows[..., k], 0.0)) for k in (0, 1))
    return largest, forbids


def _mended_exact_cost(coupling: ExactCoupling, prices: _Prices) -> Array:
    """The cost of the plan, plus the most that it can take to put its misplaced mass right."""
    problem, lib = coupling.problem, library(coupling.f)
    xp, error, masses = lib.xp, _error(problem), widened(coupling.fixed_masses)
    costs = xp.where(
        masses > 0, widened(pair_costs(problem.cost, coupling.rows, coupling.columns)), 0.0
    )
    value = lib.dot(masses, costs) + error * lib.dot(masses, xp.abs(costs))
    moved = widened(problem.moved)
    misplaced = xp.abs(lib.total(masses) - moved) + 2 * error * moved
    for side, weights in enumerate((problem.a, problem.b)):
        excess = coupling.sums(masses, side=side) - widened(weights)
        misplaced = misplaced + 2 * lib.total(lib.at_least(excess, 0.0))  # Out, and in elsewhere.
    # Around forbidden pairs, that may need a step for each point.
    around = _dearest(problem.cost, problem.a, problem.b)[0] * (2 * min(problem.cost.shape))
    return value + misplaced * widened(xp.minimum(prices.adding, around) + prices.removing)


def _mended_entropic_cost(coupling: Scaled, prices: _Prices) -> Array:
    """The cost of the plan with its overfull columns cut, plus the price of what it lacks."""
    problem, scaling = coupling.problem, coupling.scaling
    lib, moved, cost = library(problem.a), problem.moved, problem.cost
    xp = lib.xp
    error = KERNEL_ULPS * ulp(moved) + sum_error(problem, moved) + exponent_error(coupling)
    kernel, (u, v) = scaling.kernel(problem), coupling.factors(scaling)
    v = v * lib.at_most(safe_divide(problem.b, v * kernel.columns(u)), 1.0)
    rows = u * kernel.rows(v)
    u, rows = u * lib.at_most(safe_divide(problem.a, rows), 1.0), xp.minimum(rows, problem.a)
    del kernel
    kept = cost.transport_cost(scaling.F, scaling.G, problem.eps, u, v)
    # Scaled by 1 - 3 x error, the plan surely keeps within the weights.
    lacking = xp.abs(moved - lib.total(rows)) + 5 * error * moved
    size = xp.abs(kept) + 2 * moved * prices.removing
    upper = kept + 4 * error * size + lacking * (prices.adding + prices.removing)
    # A plan that has overflowed or is mostly rounding bounds nothing. Invalid problems stay NaN.
    useless = (xp.isnan(upper) | (error > MOST_ERROR)) & ~xp.isnan(moved + problem.source.mass)
    return xp.where(useless, xp.inf, upper)
