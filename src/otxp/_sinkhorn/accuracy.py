"""The error that a solve reports: its marginals', their rounding, and what they do to the value.

A small error in the marginals need not mean a small error in the value. Mass below tol may have to
cross a gap whose cost is far above the value, and then makes up most of it. So each column's error
is weighed by how far that mass may have to go.
"""

from .._backend import Array, library, ulp
from .._core.bounded import REMAINDER_ULPS
from .._core.cost import absorption_threshold
from .iteration import Found
from .problem import Entropic, Focus, Options, growth
from .scaling import Scaling

# The value may be off by this many times tol, as a share of its size plus eps. The estimate is
# pessimistic, so at 1 most ordinary problems would take more steps for nothing.
LENIENCE = 10.0
# A weighted error of up to this many times tol is not worth building the kernel again.
VALUE_TOLERANCE = 2.0
# No run is asked for marginals that are right to fewer roundings than this.
REACHABLE = 32
# The plan that users get is rounded once more than the one whose error was measured.
ERROR_ROUNDINGS = 2
# Ulps of the potentials by which two ways to compute an exponent may differ, on average. The most
# that was seen on small random grids in float32 is 3.4.
PASS_ROUNDINGS = 4
# What the tables of such passes may lose in float64, however small the potentials are.
TABLE_ROUNDING = 1e-14


def reported_error(
    problem: Entropic, found: Found, weights: Array, value: Array, options: Options
) -> Array:
    """The error of the marginals, plus that of the value if it is above ``options.tol``."""
    lib, scaling = library(value), found.scaling
    xp, residual = lib.xp, lib.total(found.residuals)
    if options.focus is Focus.COLUMNS:
        return residual
    error, reached = residual + rounding(problem, scaling), residual <= options.tol
    if problem.relaxed:
        # Users get the error as a share of the mass that they gave. That would hide a failure where
        # next to no mass moves, though the plan's shape still shows in `project`.
        grown = growth(problem, value)
        error = error * xp.where(reached, grown, lib.at_least(grown, 1.0))
    if options.focus is not Focus.VALUE:
        return error
    # The value may also be a small difference of large potentials.
    size = lib.dot(scaling.rows(problem), xp.abs(scaling.softmin))
    size = size + lib.dot(found.targets, xp.abs(scaling.g))
    weighted = lib.dot(weights, found.residuals)
    of_value = xp.maximum(weighted, ulp(size) * size / _allowed(problem, value)) / VALUE_TOLERANCE
    return xp.where((of_value > options.tol) & reached, error + of_value, error)


def with_room_for_rounding(options: Options, problem: Entropic) -> Options:
    """Aim lower by the most that the factors and the passes can be off, or by half."""
    most = (ERROR_ROUNDINGS + 2 * absorption_threshold(problem.a)) * ulp(
        problem.a
    ) + problem.cost.pass_error
    return options._replace(tol=max(options.tol - most, options.tol / 2))


def rounding(problem: Entropic, scaling: Scaling) -> Array:
    """By how much the marginals of the plan may differ from those that the loop has measured."""
    lib = library(scaling.w)
    # Factors far from 1 meet entries of the kernel whose large exponents were rounded.
    size = lib.dot(problem.source.shares, lib.xp.abs(scaling.log_s))
    size = size + lib.dot(problem.target.shares, lib.xp.abs(scaling.w))
    if problem.partial:  # Its rows may leave a rounding remainder, and have a rounded level.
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


def error_factor(problem: Entropic, found: Found, value: Array, options: Options) -> Array | float:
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
    problem: Entropic, found: Found, distances: Array | None, value: Array, least: Array | float,
    options: Options,
) -> Array:  # fmt: skip
    """What a unit of misplaced mass adds to the error, for each column.

    That is ``least`` or more, except where rounding would put tol out of reach. It is at least 1.
    """
    lib, targets, scaling = library(value), found.targets, found.scaling
    xp = lib.xp
    if distances is None:
        weights = least * xp.ones_like(targets)
    else:
        if problem.relaxed:
            # Mass is dropped rather than moved much farther than rho beyond what all of it pays.
            rho = 1 / problem.rows.slack + 1 / problem.target.slack
            distances = lib.at_most(distances, xp.abs(value) + rho)
            # Penalties may dwarf the cost of transport, which is read too.
            moving = lib.dot(scaling.rows(problem), problem.best_f(scaling.softmin))
            value = lib.at_most(xp.abs(value), xp.abs(moving + lib.dot(targets, scaling.g)))
        weights = least * lib.clip(distances / _allowed(problem, value), 1.0, ulp(targets) ** -2)
    excess = REACHABLE * ulp(targets) / options.tol * lib.dot(weights, targets)
    return lib.at_least(weights / lib.at_least(excess, 1.0), 1.0)


def distances(problem: Entropic) -> Array:
    """For each column, about the most that it costs to bring mass there.

    For a cost like a metric, no move between two columns costs much more than their two costs from
    one row.
    """
    lib = library(problem.a)
    to_columns, to_rows = (
        side.excess_costs(lib.xp.argmax(side.a, axis=-1, keepdims=True))[..., 0, :]
        for side in (problem, problem.transposed)
    )
    # Where rows are much farther from a column than columns from a row, the cost is asymmetric,
    # and says nothing of which columns are cut off.
    return to_columns + lib.at_least(lib.largest(to_rows) - LENIENCE * lib.largest(to_columns), 0.0)


def _allowed(problem: Entropic, value: Array) -> Array:
    """The error that the value may have, in units of tol."""
    return LENIENCE * (library(value).xp.abs(value) + problem.eps)
