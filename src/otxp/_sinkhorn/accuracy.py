"""The error that a solve reports, and how it differs from the one that the loop measures.

The loop measures the column sums of a plan of mass 1. The reported error adds three things:

- rounding, by which the plan that users get differs from the one that was measured;
- the mass of a relaxed plan, which may be above that of its weights;
- with `Focus.VALUE`, an estimate of the value's error. Mass below tol may have to cross a gap whose
  cost is far above the value, and then makes up most of the value. So each column's residual is
  weighed by how far its mass may have to go.
"""

from .._backend import Array, library, ulp
from .._core.bounded import REMAINDER_ULPS
from .._core.cost import absorption_threshold
from .iteration import Measured
from .problem import Entropic, Focus, Options, growth
from .scaling import Scaling

# The value may be off by this many times tol, as a share of its size plus eps. The estimate is
# pessimistic, so at 1 most ordinary problems would take more steps for nothing.
LENIENCE = 10.0
# The estimate of the value's error may be this many times tol before it is worth another run.
VALUE_TOLERANCE = 2.0
# No run is asked for an error below this many ulps, which rounding could keep it from reaching.
REACHABLE = 32
# Ulps for forming the plan that users get, which is rounded twice: by u and by v.
ERROR_ROUNDINGS = 2
# On a grid or a lattice, a pass computes its exponents in another way than the plan does. The two
# differ on average by up to this many ulps of the potentials. Small random grids in float32 showed
# at most 3.4.
PASS_ROUNDINGS = 4
# What such a pass may lose in its float64 tables, however small the potentials are.
TABLE_ROUNDING = 1e-14


def reported_error(
    problem: Entropic, found: Measured, weights: Array, value: Array, options: Options
) -> Array:
    """The error of the marginals, plus that of the value if it is above ``options.tol``."""
    lib, scaling = library(value), found.scaling
    xp, residual = lib.xp, lib.total(found.residuals)
    if options.focus is Focus.COLUMNS:
        return residual
    error, reached = residual + rounding(problem, scaling), residual <= options.tol
    if problem.relaxed:
        # Users get the error as a share of the mass that they gave. If the solve has failed, the
        # error is not scaled down: even where next to no mass moves, `project` reads the plan.
        grown = growth(problem, value)
        error = error * xp.where(reached, grown, lib.at_least(grown, 1.0))
    if options.focus is not Focus.VALUE:
        return error
    # The value also loses digits if it is a small difference of large potentials.
    size = lib.dot(scaling.rows(problem), xp.abs(scaling.softmin))
    size = size + lib.dot(found.targets, xp.abs(scaling.g))
    weighted = lib.dot(weights, found.residuals)
    of_value = xp.maximum(weighted, ulp(size) * size / _allowed(problem, value)) / VALUE_TOLERANCE
    return xp.where((of_value > options.tol) & reached, error + of_value, error)


def tightened_for_rounding(options: Options, problem: Entropic) -> Options:
    """Lower tol by the most that `rounding` usually adds to the error, but by no more than half."""
    ulps = ERROR_ROUNDINGS + 2 * absorption_threshold(problem.a)
    most = ulps * ulp(problem.a) + problem.cost.pass_error
    return options._replace(tol=max(options.tol - most, options.tol / 2))


def rounding(problem: Entropic, scaling: Scaling) -> Array:
    """By how much the marginals of the plan may differ from those that the loop has measured."""
    lib = library(scaling.w)
    # A factor far from 1 multiplies entries of the kernel whose exponents are large, and rounded.
    size = lib.dot(problem.source.shares, lib.xp.abs(scaling.log_s))
    size = size + lib.dot(problem.target.shares, lib.xp.abs(scaling.w))
    if problem.partial:  # Filling its rows leaves a remainder, and rounds their common factor.
        size = size + 2 * REMAINDER_ULPS + lib.xp.log(problem.bounds[0].capacity)
    own = (lib.at_most(size, 2 * absorption_threshold(size)) + ERROR_ROUNDINGS) * ulp(size)
    return own + pass_rounding(problem, scaling)


def pass_rounding(problem: Entropic, scaling: Scaling) -> Array | float:
    """The part of `rounding` that is due to passes which never form the plan's entries."""
    if problem.cost.has_blocks:
        return 0.0
    lib, shares = library(scaling.g), problem.target.target_marginal(scaling.g)
    G = lib.xp.where(shares > 0, scaling.G, 0.0)
    size = lib.dot(scaling.rows(problem), lib.xp.abs(scaling.F)) + lib.dot(shares, lib.xp.abs(G))
    exponents = PASS_ROUNDINGS * lib.ulp(lib.floats(size)[1]) * size / problem.eps
    return exponents + (problem.cost.pass_error + TABLE_ROUNDING)


def error_factor(
    problem: Entropic, found: Measured, value: Array, options: Options
) -> Array | float:
    """The factor by which the loop's error must stay below tol, for the reported one to do so."""
    lib = library(value)
    # A plan may have more mass than its weights, and then so has its error.
    grown = lib.at_least(growth(problem, value), 1.0) if problem.relaxed else 1.0
    if problem.cost.has_blocks:
        return grown
    off = pass_rounding(problem, found.scaling) + 0 * value
    unforeseen = grown * off - problem.cost.pass_error
    return grown / lib.at_least(1 - unforeseen / options.tol, 0.5)


def residual_weights(
    problem: Entropic, found: Measured, distances: Array | None, value: Array, least: Array | float,
    options: Options,
) -> Array:  # fmt: skip
    """What a unit of misplaced mass adds to the error, for each column.

    The weights are ``least`` or more, unless rounding would then keep the error above tol. They are
    never below 1.
    """
    lib, targets, scaling = library(value), found.targets, found.scaling
    xp = lib.xp
    if distances is None:
        weights = least * xp.ones_like(targets)
    else:
        if problem.relaxed:
            # Mass is dropped if moving it would cost much more than the value plus rho.
            rho = 1 / problem.rows.slack + 1 / problem.target.slack
            distances = lib.at_most(distances, xp.abs(value) + rho)
            # `value_linear` must be right too, and may be far smaller than the penalties.
            moving = lib.dot(scaling.rows(problem), problem.best_f(scaling.softmin))
            value = lib.at_most(xp.abs(value), xp.abs(moving + lib.dot(targets, scaling.g)))
        weights = least * lib.clip(distances / _allowed(problem, value), 1.0, ulp(targets) ** -2)
    excess = REACHABLE * ulp(targets) / options.tol * lib.dot(weights, targets)
    return lib.at_least(weights / lib.at_least(excess, 1.0), 1.0)


def distances(problem: Entropic) -> Array:
    """For each column, about the most that it costs to bring mass there.

    For a cost like a metric, the triangle inequality bounds a move between two columns by their
    costs from any one row. So the heaviest row is enough to read.
    """
    lib = library(problem.a)
    xp = lib.xp

    def from_first(side: Entropic, scores: Array) -> Array:
        return side.excess_costs(xp.argmax(scores, axis=-1, keepdims=True))[..., 0, :]

    to_rows = from_first(problem.transposed, problem.b)
    if problem.partial:  # The farthest rows keep their mass, so they do not count.
        to_columns = from_first(problem, xp.where(problem.a > 0, -to_rows, -xp.inf))
        farthest = problem.bounds[0].last(to_rows)
    else:
        to_columns, farthest = from_first(problem, problem.a), lib.largest(to_rows)
    # If the rows are much farther from one column than the columns are from one row, the cost is
    # not like a metric. Any column may then be far from the mass that it needs.
    return to_columns + lib.at_least(farthest - LENIENCE * lib.largest(to_columns), 0.0)


def _allowed(problem: Entropic, value: Array) -> Array:
    """The error that the value may have, in units of tol."""
    return LENIENCE * (library(value).xp.abs(value) + problem.eps)
