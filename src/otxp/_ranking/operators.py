"""Ranks, sorts, permutations, top-k masks and quantiles, for a checked call.

Each operator sets the outliers apart, chooses its targets, matches the core to them, and reads its
result from that plan. Then it puts the outliers, the padding and the infinite values in place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, arange, kept_within, library, squeeze, tree_map, ulp
from .._core.arithmetic import log_of_masses
from . import ends, isotonic, quadrature
from .ends import Infinite, Outliers
from .matching import (
    MeanTargets,
    Settings,
    Targets,
    for_each_row,
    match,
    match_for_means,
    soft_match,
)
from .outliers import warn_if_flattened
from .quadrature import Match
from .sample import Sample, Squash, centred, extent, move_axis

# Across a gap in the data, a sorted value moves by about a tenth of the misplaced mass over eps. So
# a sort is solved to this many times eps x tol, which keeps its values within a few tol.
SORT_TOL_PER_EPS = 30
# A sort is solved to no fewer ulps than this, which rounding would keep it from reaching.
LEAST_SORT_ULPS = 100
# JAX compiles the solver anew for each tol. So there, a sort takes the tol of this eps for every
# larger one, and the tol of its square for every smaller one. Few users go below it.
SMALL_EPS = 1e-4


class Call(NamedTuple):
    """The checked arguments that all operators share."""

    sample: Sample  # The values that are matched softly. The infinite ones are padding here.
    infinite: Infinite | None  # None if all values are known to be finite.
    settings: Settings
    least_eps: float | None  # Of the batch, which decides the quadrature. None if eps is traced.
    targets: int | Array | None  # A count, increasing positions, or None for the n default ones.
    axis: int
    squash: Squash
    isotonic: bool
    padded: bool  # Whether any of the sample's weights may be 0.
    outliers: Outliers | None = None  # Once they are set apart, the sample is the core.

    @property
    def row(self) -> Sample:
        """All the finite values."""
        return self.outliers.row if self.outliers else self.sample


def rank(call: Call, *, descending: bool) -> Array:
    call = _with_outliers_apart(call, call.squash, whole_places=call.targets is None)
    ranks, outliers = _rank_core(call, descending), call.outliers
    if outliers:
        if call.targets is None:
            ranks = ranks + (outliers.above if descending else outliers.below)
        targets = _row_targets(call, descending)
        ranks = ends.source_averages_with_outliers(
            ranks, outliers, targets.weights, _ranks_of(targets, call.row), descending=descending
        )
    ranks = _fill_padding(ranks, call, 0.0)
    if call.infinite:
        padding = call.row.is_padding
        ranks = ends.ranks_with_infinite(ranks, padding, call.infinite, descending=descending)
    return move_axis(ranks, -1, call.axis)


def _rank_core(call: Call, descending: bool) -> Array:
    sample, (eps, _, iters) = call.sample, call.settings
    if call.isotonic and eps is not None:
        padding = sample.weights == 0 if call.padded else None
        return isotonic.rank(sample, eps, padding, squash=call.squash, descending=descending)
    if call.targets is None and eps is not None and iters is None:
        means = _mean_targets(call)
        ranks = 1 + (sample.size - 1) * (1 - means if descending else means)
    else:
        targets = _row_targets(call, descending)
        matching = match(sample, _core_targets(call, targets), call.settings)
        ranks = matching.at_sources(_ranks_of(targets, call.row))
    bounds = (1.0, sample.size) if call.targets is None else (0.0, call.row.size)
    return kept_within(ranks, *bounds)


def _ranks_of(targets: Targets, row: Sample) -> Array:
    """The rank of each target, which is the running sum of their equal weights."""
    steps = 1 + arange(targets.y.shape[-1], row.x, row.x.dtype)
    return for_each_row(steps * targets.weights[..., :1], row)


def _mean_targets(call: Call) -> Array:
    """Where on [0, 1] the converged plan sends each value, on average."""
    if found := _match_to_nodes(match_for_means, call, quadrature.RANK_FACTOR):
        matching, y = found
    else:
        targets = _default_targets(call.sample, descending=False)
        matching, y = match_for_means(call.sample, targets, call.settings), targets.y
    if isinstance(matching, MeanTargets):
        return matching.means
    return matching.at_sources(for_each_row(y, call.sample))


def sort(call: Call, *, descending: bool) -> Array:
    squash = None if call.isotonic else call.squash  # An isotonic sort does not squash its values.
    call = _with_outliers_apart(call, squash, whole_places=call.targets is None)
    values = _sort_core(call, descending)
    if call.outliers:
        b = _row_targets(call, descending).weights
        values = ends.at_targets_with_outliers(
            values, call.outliers, b, descending=descending, shift=call.targets is None
        )
    if call.infinite and call.targets is None:
        values = ends.sort_with_infinite(values, call.infinite, descending=descending)
    return move_axis(values, -1, call.axis)


def _sort_core(call: Call, descending: bool) -> Array:
    lib, sample, (eps, options, iters) = library(call.sample.x), call.sample, call.settings
    if call.isotonic and eps is not None:
        padding = sample.weights == 0 if call.padded else None
        return isotonic.sort(sample, eps, padding, squash=call.squash, descending=descending)
    call = call._replace(settings=Settings(eps, options._replace(tol=_sort_tol(call)), iters))
    targets = _core_targets(call, _row_targets(call, descending))
    if eps is not None and (found := _match_to_nodes(soft_match, call, quadrature.SORT_FACTOR)):
        matching, nodes = found
        arrays = sample, matching.potential(), eps, targets.y
        values = lib.compiled(quadrature.interpolated_sort, *arrays, points=2 * nodes.shape[-1])
    else:
        values = match(sample, targets, call.settings).at_targets()
    if iters is None and eps is not None:
        values = lib.compiled(_monotone, values, targets.weights, sample, descending=descending)
    return lib.xp.where(targets.weights == 0, 0.0, values)


def _sort_tol(call: Call) -> float:
    """The error of the plan at which the sorted values are right to about the caller's tol."""
    x, eps, tol = call.sample.x, call.least_eps, call.settings.options.tol
    if library(x).traces:
        eps = SMALL_EPS if not eps or eps >= SMALL_EPS else SMALL_EPS**2
    return min(tol, max(tol * (SORT_TOL_PER_EPS * (eps or 1.0)), LEAST_SORT_ULPS * ulp(x)))


def _monotone(values: Array, b: Array, sample: Sample, *, descending: bool) -> Array:
    """Undo the rounding that breaks the order on a plateau, and leave the derivative alone."""
    lib, sign = library(values), -1 if descending else 1
    fixed, infinity = lib.constant(values), lib.full((1,), math.inf, b)
    # A target without weight must stay where it is, which is before all the others or after them.
    unused = lib.xp.where(lib.xp.cumulative_sum(b, axis=-1) > 0, infinity, -math.inf)
    ordered = sign * lib.xp.sort(lib.xp.where(b == 0, unused, sign * fixed), axis=-1)
    return kept_within(ordered, *extent(sample.x)) + (values - fixed)


def permutation(call: Call, *, descending: bool, log: bool) -> Array:
    call = _with_outliers_apart(call, call.squash, whole_places=True)
    targets, eps = _row_targets(call, descending), call.settings.eps
    matching, b = match(call.sample, _core_targets(call, targets), call.settings), targets.weights
    shares = matching.log_shares() if log else matching.shares()
    shares = ends.shares_with_outliers(shares, call.outliers, b, descending=descending, log=log)
    if log and call.outliers and eps is not None:
        shares = ends.finite_logs(shares, b[..., None, :], eps[..., None])
    padding = call.row.is_padding[..., None]
    shares = library(shares).xp.where(padding, -math.inf if log else 0.0, shares)
    if call.infinite:
        shares = ends.shares_with_infinite(shares, call.infinite, descending=descending, log=log)
    return shares


def topk_mask(call: Call, k: Array, *, log: bool) -> Array:
    """The share of each value that goes to the higher of two targets, whose weight is ``k``."""
    call = _with_outliers_apart(call, call.squash, whole_places=False)
    lib, outliers, infinite, eps = library(k), call.outliers, call.infinite, call.settings.eps
    xp, finite_k = lib.xp, ends.k_among_finite(k, infinite) if infinite else k
    y = xp.concat([xp.zeros_like(finite_k), xp.ones_like(finite_k)], axis=-1)
    b = xp.concat([call.row.size - finite_k, finite_k], axis=-1)
    targets = ends.targets_left(Targets(y, b), outliers)
    matching = match(call.sample, targets, call.settings.for_each_target)
    if log:
        mask = matching.log_shares()[..., 1]
        if outliers and eps is not None:
            exact = ends.source_averages_with_outliers(xp.zeros_like(mask), outliers, b, y)
            mask = xp.where(outliers.is_outlier, log_of_masses(exact), mask)
            mask = ends.finite_logs(mask, finite_k, eps)
    else:
        mask = kept_within(matching.at_sources(y), 0.0, 1.0)
        mask = ends.source_averages_with_outliers(mask, outliers, b, y)
    mask = _fill_padding(mask, call, -math.inf if log else 0.0)
    if infinite:
        mask = ends.mask_with_infinite(mask, k, infinite, log=log)
    return move_axis(mask, -1, call.axis)


def quantile(call: Call, q: Array) -> Array:
    """The average that the middle one of three targets gets. Its weight is that of one value."""
    call = _with_outliers_apart(call, call.squash, whole_places=False)
    lib, settings, x = library(q), call.settings, call.sample.x
    # Each q is a problem of its own, so that they may be close and do not affect each other.
    batch, q = (*q.shape, *x.shape[:-1]), lib.xp.reshape(q, (*q.shape, *(1,) * x.ndim))
    sample, row, infinite, outliers, eps = tree_map(
        lambda x: lib.xp.broadcast_to(x, (*batch, x.shape[-1])),
        (call.sample, call.row, call.infinite, call.outliers, settings.eps),
    )
    finite_q = ends.q_among_finite(q, infinite) if infinite else q
    b = lib.compiled(_quantile_weights, finite_q, row.size - 1)
    targets = ends.targets_left(Targets(arange(3, b, b.dtype) / 2, b), outliers)
    values = match(sample, targets, settings._replace(eps=eps).for_each_target).at_targets()
    middle = ends.at_targets_with_outliers(values, outliers, b)[..., 1:2]
    if settings.iters is None:
        middle = kept_within(middle, *extent(row.x))
    return squeeze(ends.quantiles_with_infinite(middle, q, infinite) if infinite else middle)


def _quantile_weights(q: Array, others: Array) -> Array:
    """The weights of the three targets: the share q of the ``others`` values, one, and the rest.

    If q falls on a value to within its rounding, it takes nothing of the next, which may be huge.
    """
    lib, below, above = library(q), q * others, (1 - q) * others
    xp, whole = lib.xp, lib.xp.round(lib.constant(below))
    on_value = xp.abs(below - whole) <= 2 * ulp(q) * whole
    below = xp.where(on_value, kept_within(below, whole, whole), below)
    above = xp.where(on_value, kept_within(above, others - whole, others - whole), above)
    return xp.concat([below, xp.ones_like(others), above], axis=-1)


def _with_outliers_apart(call: Call, squash: Squash, *, whole_places: bool) -> Call:
    """The call for the core, which gets this ``squash``. See `ends.set_outliers_apart`."""
    if call.squash is None or call.settings.eps is None:
        return call
    core, outliers = ends.set_outliers_apart(call.sample, squash, whole_places=whole_places)
    if squash and call.settings.options.warn and library(core.x).checks:
        present = call.sample.weights > 0
        in_core = present & ~outliers.is_outlier if outliers else present
        warn_if_flattened(core.keys, core.z, in_core)
    return call._replace(sample=core, outliers=outliers, padded=True) if outliers else call


def _fill_padding(values: Array, call: Call, fill: float) -> Array:
    return library(values).xp.where(call.row.is_padding, fill, values) if call.padded else values


def _even_targets(count: Array, length: int, mass: Array, descending: bool) -> Targets:
    """``count`` even steps on [0, 1] that share the ``mass``, padded to the ``length``."""
    lib = library(count)
    j = arange(length, count, count.dtype)
    y = lib.at_most(j / lib.at_least(count - 1, 1.0), 1.0)
    weights = lib.xp.where(j < count, mass / count, 0.0)
    return Targets(1 - y if descending else y, weights, descending)


def _default_targets(sample: Sample, descending: bool) -> Targets:
    return _even_targets(sample.size, sample.x.shape[-1], sample.size, descending)


def _row_targets(call: Call, descending: bool) -> Targets:
    """The targets of all finite values, outliers included."""
    lib, row, given = library(call.row.x), call.row, call.targets
    if given is None:
        return _default_targets(row, descending)
    count = given if isinstance(given, int) else given.shape[0]
    even = _even_targets(lib.full((1,), count, row.x), count, row.size, descending)
    if isinstance(given, int):
        return even
    y = centred(given) if call.settings.iters is None else given
    return even._replace(y=lib.xp.flip(y) if descending else y)


def _core_targets(call: Call, targets: Targets) -> Targets:
    """Those of the row's ``targets`` that the outliers leave. Default ones start at position 0."""
    if call.outliers and call.targets is None:
        return _default_targets(call.sample, targets.descending)
    return ends.targets_left(targets, call.outliers, stretch=True)


def _match_to_nodes(
    match: Callable[[Sample, Targets, Settings], Match], call: Call, factor: float
) -> tuple[Match, Array] | None:
    """A match to quadrature nodes and those nodes, or None if they cannot replace the targets."""
    sample, settings, eps = call.sample, call.settings, call.least_eps
    if call.targets is not None or settings.iters is not None or not eps:
        return None
    gap = quadrature.WIDEST_SQUASHED_GAP
    if call.squash is None:
        low, high = extent(sample.z)
        if (ranges := library(low).peek(high - low)) is None:
            return None
        gap = float(ranges.max(initial=0))
    counts = quadrature.node_counts(eps, settings.options.tol, gap, factor)
    return quadrature.match_to_nodes(match, sample, settings, *counts)
