"""The operators, on a checked call. Each chooses targets, and reads its result from the plan."""

import math

from .._backend import Array, Host, library, tree_map, ulp
from .._core.arithmetic import log_of_masses
from .._errors import Valid, first_at, nan_unless, require, require_memory
from .._validate.ranking import Sample, moved, per_row
from . import isotonic, outliers, quadrature
from . import outliers as ends
from .call import Call, core_targets, default_targets, reduced_match_for, targets_for
from .matching import Means, Targets, match, match_for_means, soft_match
from .squash import extent

# Below this eps, ranks are all but hard, so few loops over eps pass it.
FINE_EPS = 1e-4


def _is_padding(sample: Sample) -> Array:
    return (sample.weights == 0) | ~sample.live


def _padded(values: Array, call: Call, padding: float = 0.0) -> Array:
    if not call.padded:
        return values
    return library(values).xp.where(_is_padding(call.row), padding, values)


def _in_range(values: Array, sample: Sample) -> Array:
    return library(values).kept_within(values, *extent(sample.x))


def rank(call: Call, descending: bool) -> Array:
    chosen = None
    if call.isotonic:
        ranks = isotonic.rank(call, descending)
    elif call.has_default_targets and call.how.eps is not None and call.how.iters is None:
        means, size = _mean_targets(call), call.sample.size
        ranks = 1 + (size - 1) * (1 - means if descending else means)
        ranks = library(ranks).kept_within(ranks, 1.0, size)
    else:
        chosen = targets_for(call, descending)
        ranks = _rank(call, chosen)
    if far := call.outliers:
        chosen = chosen or targets_for(call, descending)
        if call.has_default_targets:
            ranks = ranks + (far.above if descending else far.below)
        places = _ranks_of(chosen, call.row)
        ranks = outliers.at_sources(ranks, far, chosen.weights, places, descending=descending)
    ranks = _padded(ranks, call)
    if call.ends:
        ranks = ends.ranks(ranks, _is_padding(call.row), call.ends, descending=descending)
    return moved(ranks, -1, call.axis)


def _ranks_of(targets: Targets, row: Sample) -> Array:
    lib, m = library(row.x), targets.y.shape[-1]
    ranks = (1 + lib.arange(m, row.x, row.x.dtype)) * targets.weights[..., :1]
    return lib.xp.broadcast_to(ranks, (*row.x.shape[:-1], m))


def _rank(call: Call, chosen: Targets) -> Array:
    matching = match(call.sample, core_targets(call, chosen), call.how)
    ranks = matching.at_sources(_ranks_of(chosen, call.row))
    bounds = (1.0, call.sample.size) if call.has_default_targets else (0.0, call.row.size)
    return library(ranks).kept_within(ranks, *bounds)


def _mean_targets(call: Call) -> Array:
    """Where on [0, 1] the converged plan sends each value, on average."""
    if reduced := reduced_match_for(call, quadrature.RANK_FACTOR, match_for_means):
        matching, y = reduced
    else:
        chosen = default_targets(call.sample, descending=False)
        matching, y = match_for_means(call.sample, chosen, call.how), chosen.y
    if isinstance(matching, Means):
        return matching.means
    return matching.at_sources(library(y).xp.broadcast_to(y, matching.b.shape))


def sort(call: Call, descending: bool) -> Array:
    def explain(fine: Host) -> str:
        place = first_at(~fine[..., 0])[1]
        return (
            f"{'Row ' + place + ' of x' if place else 'x'} has an infinite value, which a sort "
            "with targets cannot average. Give it weight zero, or leave targets out."
        )

    valid: Valid = True
    if call.ends and not call.has_default_targets:
        valid = require(call.ends.size == call.ends.finite, explain)
    chosen = None if call.isotonic and not call.outliers else targets_for(call, descending)
    values = isotonic.sort(call, descending) if call.isotonic or not chosen else _sort(call, chosen)
    if chosen:
        options = {"descending": descending, "shifted": call.has_default_targets}
        values = outliers.at_targets(values, call.outliers, chosen.weights, **options)
    values = nan_unless(values, valid)
    if call.ends and call.has_default_targets:
        values = ends.values(values, call.ends, descending=descending)
    return moved(values, -1, call.axis)


def _sort(call: Call, chosen: Targets) -> Array:
    sample, how, lib = call.sample, call.how, library(call.sample.x)
    sharper = max(how.options.tol * _sharpening(call.least_eps, lib.traces), 100 * ulp(sample.x))
    how = how._replace(options=how.options._replace(tol=min(how.options.tol, float(sharper))))
    call = call._replace(how=how)
    xp, descending, chosen = lib.xp, chosen.descending, core_targets(call, chosen)
    if reduced := reduced_match_for(call, quadrature.SORT_FACTOR, soft_match):
        matching, y = reduced
        assert how.eps is not None
        arrays = sample, matching.potential(), how.eps, chosen.y
        values = lib.compiled(quadrature.interpolated_sort, *arrays, points=2 * y.shape[-1])
    else:
        values = match(sample, chosen, how).at_targets()
    if how.iters is None and how.eps is not None:
        values = lib.compiled(_in_order, values, chosen.weights, sample, descending=descending)
    return xp.where(chosen.weights == 0, 0.0, values)


def _sharpening(eps: float | None, compiles: bool) -> float:
    """The factor on tol that keeps the sorted values within it.

    Across a gap, a sorted value moves by about a tenth of the misplaced mass over eps. A library
    that compiles does so for each tol, so there one factor serves every eps down to FINE_EPS, and
    one more every eps below.
    """
    if compiles:
        eps = FINE_EPS if not eps or eps >= FINE_EPS else FINE_EPS**2
    return 30 * (eps or 1.0)


def _in_order(values: Array, b: Array, sample: Sample, *, descending: bool) -> Array:
    """Undo the rounding that breaks the order on a plateau, and leave the derivative alone."""
    lib, sign = library(values), -1 if descending else 1
    fixed = lib.constant(values)
    # A target without weight stays where it is: before the others, or after them.
    unused = lib.xp.where(
        lib.xp.cumulative_sum(b, axis=-1) > 0, lib.full((1,), math.inf, b), -math.inf
    )
    ordered = sign * lib.xp.sort(lib.xp.where(b == 0, unused, sign * fixed), axis=-1)
    return _in_range(ordered, sample) + (values - fixed)


def permutation(call: Call, descending: bool, log: bool) -> Array:
    sample = call.sample
    shape = (*sample.x.shape, sample.x.shape[-1])
    require_memory(
        f"A permutation of shape {shape}", shape, sample.x, 3, "Use soft_rank or soft_sort."
    )
    chosen, eps = targets_for(call, descending), call.how.eps
    matching = match(sample, core_targets(call, chosen), call.how)
    shares, padding = (matching.log_shares(), -math.inf) if log else (matching.shares(), 0.0)
    shares = outliers.shares(shares, call.outliers, chosen.weights, descending=descending, log=log)
    if log and call.outliers and eps is not None:
        shares = outliers.finite_logs(shares, chosen.weights[..., None, :], eps[..., None])
    shares = library(shares).xp.where(_is_padding(call.row)[..., None], padding, shares)
    return (
        ends.end_shares(shares, call.ends, descending=descending, log=log) if call.ends else shares
    )


def topk_mask(call: Call, log: bool) -> Array:
    sample, how, k = call.sample, call.how, call.arrays["k"]
    lib, k = library(sample.x), per_row("k", k, sample)
    xp = lib.xp

    def explain(fine: Host, k: Host, size: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return (
            f"k is {k[index][0]:g}, but must be from 0 to the {size[index][0]:g} values in "
            f"{'row ' + place if place else 'x'}. For ragged rows, k may have one entry for each."
        )

    size = xp.broadcast_to(call.row.size, k.shape)
    total = xp.where(call.ends.size > 0, call.ends.size, size) if call.ends else size
    wanted = nan_unless(k, require((k >= 0) & (k <= total), explain, k, total))
    k = ends.inner_k(wanted, call.ends) if call.ends else wanted
    y = xp.concat([xp.zeros_like(k), xp.ones_like(k)], axis=-1)
    b, far = xp.concat([size - k, k], axis=-1), call.outliers
    matching = match(sample, outliers.targets_left(Targets(y, b), far), how.for_each_target)
    if log:
        mask = matching.log_shares()[..., 1]
        if far and how.eps is not None:
            exact = log_of_masses(outliers.at_sources(xp.zeros_like(mask), far, b, y))
            mask = outliers.finite_logs(xp.where(far.far, exact, mask), k, how.eps)
    else:
        mask = outliers.at_sources(lib.kept_within(matching.at_sources(y), 0.0, 1.0), far, b, y)
    mask = _padded(mask, call, -math.inf if log else 0.0)
    return moved(ends.mask(mask, wanted, call.ends, log=log) if call.ends else mask, -1, call.axis)


def _about_quantile(q: Array, others: Array) -> Array:
    """The masses below a quantile's place, in it, and above it.

    A q that falls on a value to within its rounding takes nothing of the next, which may be huge.
    """
    lib, below, above = library(q), q * others, (1 - q) * others
    xp, whole = lib.xp, lib.xp.round(lib.constant(below))
    on_value = xp.abs(below - whole) <= 2 * ulp(q) * whole
    below = xp.where(on_value, lib.kept_within(below, whole, whole), below)
    above = xp.where(on_value, lib.kept_within(above, others - whole, others - whole), above)
    return xp.concat([below, xp.ones_like(others), above], axis=-1)


def quantile(call: Call) -> Array:
    sample, how, q = call.sample, call.how, call.arrays["q"]
    lib = library(sample.x)
    xp = lib.xp

    def explain(fine: Host, q: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return f"q{place} is {q[index][0]}, but must be in [0, 1]."

    q = q[..., None]
    q = nan_unless(q, require((q >= 0) & (q <= 1), explain, q))
    # Each q is a problem of its own, so that they may be close and do not affect each other.
    rows = (*q.shape[:-1], *sample.x.shape[:-1])
    q = wanted = xp.reshape(q, (*q.shape[:-1], *(1,) * sample.x.ndim))
    given = sample, call.row, call.ends, call.outliers, how.eps
    sample, row, limits, far, eps = tree_map(
        lambda x: xp.broadcast_to(x, (*rows, x.shape[-1])), given
    )
    q = ends.inner_q(q, limits) if limits else q
    b = lib.compiled(_about_quantile, q, row.size - 1)
    chosen = outliers.targets_left(Targets(lib.arange(3, b, b.dtype) / 2, b), far)
    values = match(sample, chosen, how._replace(eps=eps).for_each_target).at_targets()
    middle = outliers.at_targets(values, far, b)[..., 1:2]
    middle = middle if how.iters else _in_range(middle, row)
    return lib.squeeze(ends.quantiles(middle, wanted, limits) if limits else middle)
