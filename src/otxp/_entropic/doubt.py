"""Whether a small error in the marginals also means a small error in the value.

It need not. Mass below tol may have to cross a gap whose cost is far above the value, and then
makes up most of it. So each column's miss is weighed by how far that mass may have to go.
"""

import math

from .._arrays import Array, library, ulp
from .finish import FAINT, HOT
from .iteration import Found
from .problem import Entropic
from .scaling import Scaling, negligible
from .stopping import Focus, Stopping

# The value may be off by this many times tol, as a share of its size plus eps. The estimate is
# pessimistic, so at 1 most ordinary problems would take more steps for nothing.
LENIENCE = 10.0
# No run is asked for marginals that are right to fewer roundings than this.
REACHABLE = 32
# A doubt of up to this many times tol is not worth building the kernel again.
TOLERATED_DOUBT = 2.0
# Ulps of the potentials by which two ways to compute an exponent may differ, on average. The most
# that was seen on small random grids in float32 is 3.4.
PASS_ROUNDINGS = 4


def is_ordinary(problem: Entropic, found: Found, error: Array, stop: Stopping) -> Array:
    """Whether a result has converged, and needs nothing that this file or `finish` could add.

    These are their conditions in a stricter form, which takes a fraction of their operations.
    """
    lib, scaling, demand = library(error), found.scaling, found.demand
    xp, eps, mass = lib.xp, problem.eps, problem.source.mass
    if not (problem.balanced and problem.cost.has_blocks):
        return error < 0
    seen = found.miss + FAINT * negligible(demand) < math.sqrt(stop.tol) * demand
    size = lib.dot(problem.source.shares, xp.abs(scaling.softmin)) + lib.dot(
        demand, xp.abs(scaling.g)
    )
    finite = mass * (mass * eps + size) * LENIENCE < math.inf
    ordinary = (error <= stop.tol) & xp.all(seen, axis=-1, keepdims=True) & finite
    if stop.focus is not Focus.VALUE:
        return ordinary
    value = xp.abs(problem.dual_value(scaling.softmin, scaling.g))
    doubt = xp.maximum(error * problem.cost.span(), ulp(size) * size)
    allowed = (value + eps) * (TOLERATED_DOUBT * stop.tol * LENIENCE)
    return ordinary & (doubt <= allowed) & (HOT * value >= eps)


def plan_rounding(problem: Entropic, scaling: Scaling) -> Array | float:
    """By how much the plan may differ from the kernel whose sums were measured.

    It is 0 unless the cost has a way to take those sums that never forms the plan's entries.
    """
    if problem.cost.has_blocks:
        return 0.0
    lib, shares = library(scaling.g), problem.target.demand(scaling.g)
    G = lib.xp.where(shares > 0, scaling.G, 0.0)
    size = lib.dot(scaling.rows(problem), lib.xp.abs(scaling.F)) + lib.dot(shares, lib.xp.abs(G))
    rounding = PASS_ROUNDINGS * lib.ulp(lib.floats(size)[1]) * size / problem.eps
    return rounding + problem.cost.pass_error


def stakes_of(problem: Entropic, found: Found, value: Array, least: Array, stop: Stopping) -> Array:
    """What a unit of misplaced mass adds to the error, for each column.

    That is ``least`` or more, except where rounding would put tol out of reach. It is at least 1.
    """
    lib, demand = library(found.demand), found.demand
    stakes = least * lib.xp.ones_like(demand)
    if stop.focus is Focus.VALUE:
        distances, value = _distances_between(problem), lib.xp.abs(value)
        if problem.relaxed:
            # Mass is dropped rather than moved much farther than rho beyond what all of it pays.
            rho = 1 / problem.rows.slack + 1 / problem.target.slack
            distances, scaling = lib.at_most(distances, value + rho), found.scaling
            # Penalties may dwarf the cost of transport, which is read too.
            moving = lib.dot(scaling.rows(problem), problem.best_f(scaling.softmin))
            value = lib.at_most(value, lib.xp.abs(moving + lib.dot(demand, scaling.g)))
        stakes = lib.at_least(distances / _scale(problem, value), 1.0) * least
    stakes = lib.at_most(stakes, ulp(demand) ** -2)
    excess = REACHABLE * ulp(demand) / stop.tol * lib.dot(stakes, demand)
    return lib.at_least(stakes / lib.at_least(excess, 1.0), 1.0)


def _distances_between(problem: Entropic) -> Array:
    """For each column, about the most that it costs to bring mass there."""
    lib = library(problem.a)
    to_columns, to_rows = _distances(problem), lib.largest(_distances(problem.transposed))
    # Where rows are much farther from a column than columns from a row, the cost is asymmetric,
    # and says nothing of which columns are cut off.
    return to_columns + lib.at_least(to_rows - LENIENCE * lib.largest(to_columns), 0.0)


def rounding_doubt(problem: Entropic, found: Found, value: Array) -> Array:
    """What the value loses where it is a small difference of large potentials."""
    lib, scaling = library(found.demand), found.scaling
    size = lib.dot(scaling.rows(problem), lib.xp.abs(scaling.softmin))
    size = size + lib.dot(found.demand, lib.xp.abs(scaling.g))
    return ulp(size) * size / _scale(problem, value)


def _scale(problem: Entropic, value: Array) -> Array:
    return LENIENCE * (library(value).xp.abs(value) + problem.eps)


def _distances(problem: Entropic) -> Array:
    """The allowed costs from the heaviest row, above their least.

    For a cost like a metric, no move between two columns costs much more than their sum.
    """
    lib, b = library(problem.a), problem.b
    xp = lib.xp
    heaviest = xp.argmax(problem.a, axis=-1, keepdims=True)
    costs = xp.where(b > 0, problem.cost.whole_rows(heaviest)[..., 0, :], math.inf)
    return xp.where(costs < math.inf, costs - lib.least(costs), 0.0)
