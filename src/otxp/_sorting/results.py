"""The operators, on a checked call. Each chooses targets, and reads its result from the plan."""

import math

from .._arrays import Array, Host, library, ulp
from .._errors import Sound, first_at, require, require_memory, spoilt
from .._input.sample import Ends, Sample, moved, per_row
from .._input.squash import extent
from . import ends, isotonic, quadrature
from .call import Call, reduced_match_for, targets_for
from .matching import Targets, match, soft_match
from .means import Means, match_for_means

# Below this eps, ranks are all but hard, so few loops over eps pass it.
FINE_EPS = 1e-4


def _is_padding(sample: Sample) -> Array:
    return (sample.weights == 0) | ~sample.live


def _padded(values: Array, call: Call, padding: float = 0.0) -> Array:
    if not call.padded:
        return values
    return library(values).xp.where(_is_padding(call.sample), padding, values)


def _in_range(values: Array, sample: Sample) -> Array:
    return library(values).kept_within(values, *extent(sample.x))


def rank(call: Call, descending: bool) -> Array:
    ranks = _padded((isotonic.rank if call.isotonic else _rank)(call, descending), call)
    if call.ends:
        ranks = ends.ranks(ranks, _is_padding(call.sample), call.ends, descending=descending)
    return moved(ranks, -1, call.axis)


def _rank(call: Call, descending: bool) -> Array:
    sample, lib = call.sample, library(call.sample.x)
    if call.has_default_targets and call.how.eps is not None and call.how.iters is None:
        means = _mean_targets(call)
        ranks = 1 + (sample.size - 1) * (1 - means if descending else means)
    else:
        chosen = targets_for(call, descending)
        m = chosen.y.shape[-1]
        ranks = (1 + lib.arange(m, sample.x, sample.x.dtype)) * chosen.weights[..., :1]
        ranks = lib.xp.broadcast_to(ranks, (*sample.x.shape[:-1], m))
        ranks = match(sample, chosen, call.how).at_sources(ranks)
    return lib.kept_within(ranks, 1.0 if call.has_default_targets else 0.0, sample.size)


def _mean_targets(call: Call) -> Array:
    """Where on [0, 1] the converged plan sends each value, on average."""
    if reduced := reduced_match_for(call, quadrature.RANK_FACTOR, match_for_means):
        matching, y = reduced
    else:
        chosen = targets_for(call, descending=False)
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

    sound: Sound = True
    if call.ends and not call.has_default_targets:
        sound = require(call.ends.size == call.ends.finite, explain)
    values = spoilt((isotonic.sort if call.isotonic else _sort)(call, descending), sound)
    if call.ends and call.has_default_targets:
        values = ends.values(values, call.ends, descending=descending)
    return moved(values, -1, call.axis)


def _sort(call: Call, descending: bool) -> Array:
    sample, how, lib = call.sample, call.how, library(call.sample.x)
    sharper = max(how.stop.tol * _sharpening(call.least_eps, lib.traces), 100 * ulp(sample.x))
    how = how._replace(stop=how.stop._replace(tol=min(how.stop.tol, float(sharper))))
    call = call._replace(how=how)
    xp, chosen = lib.xp, targets_for(call, descending)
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
    ordered = sign * lib.xp.sort(lib.xp.where(b == 0, math.inf, sign * fixed), axis=-1)
    return _in_range(ordered, sample) + (values - fixed)


def permutation(call: Call, descending: bool, log: bool) -> Array:
    sample = call.sample
    shape = (*sample.x.shape, sample.x.shape[-1])
    require_memory(
        f"A permutation of shape {shape}", shape, sample.x, 3, "Use soft_rank or soft_sort."
    )
    matching = match(sample, targets_for(call, descending), call.how)
    shares, padding = (matching.log_shares(), -math.inf) if log else (matching.shares(), 0.0)
    shares = library(shares).xp.where(_is_padding(sample)[..., None], padding, shares)
    return ends.shares(shares, call.ends, descending=descending, log=log) if call.ends else shares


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

    size = xp.broadcast_to(sample.size, k.shape)
    total = xp.where(call.ends.size > 0, call.ends.size, size) if call.ends else size
    wanted = spoilt(k, require((k >= 0) & (k <= total), explain, k, total))
    k = ends.inner_k(wanted, call.ends) if call.ends else wanted
    y = xp.concat([xp.zeros_like(k), xp.ones_like(k)], axis=-1)
    matching = match(sample, Targets(y, xp.concat([size - k, k], axis=-1)), how.for_each_target)
    if log:
        mask = _padded(matching.log_shares()[..., 1], call, -math.inf)
    else:
        mask = _padded(lib.kept_within(matching.at_sources(y), 0.0, 1.0), call)
    return moved(ends.mask(mask, wanted, call.ends, log=log) if call.ends else mask, -1, call.axis)


def quantile(call: Call) -> Array:
    sample, how, q = call.sample, call.how, call.arrays["q"]
    lib = library(sample.x)
    xp = lib.xp

    def explain(fine: Host, q: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return f"q{place} is {q[index][0]}, but must be in [0, 1]."

    q = q[..., None]
    q = spoilt(q, require((q >= 0) & (q <= 1), explain, q))
    # Each q is a problem of its own, so that they may be close and do not affect each other.
    rows = (*q.shape[:-1], *sample.x.shape[:-1])
    q = wanted = xp.reshape(q, (*q.shape[:-1], *(1,) * sample.x.ndim))
    limits = call.ends and Ends(*(xp.broadcast_to(x, (*rows, x.shape[-1])) for x in call.ends))
    q = ends.inner_q(q, limits) if limits else q
    sample = Sample(*(xp.broadcast_to(x, (*rows, x.shape[-1])) for x in sample))
    how = how._replace(eps=None if how.eps is None else xp.broadcast_to(how.eps, (*rows, 1)))
    others = sample.size - 1
    b = xp.concat([q * others, xp.ones_like(others), (1 - q) * others], axis=-1)
    y = lib.arange(3, b, b.dtype) / 2
    middle = match(sample, Targets(y, b), how.for_each_target).at_targets()[..., 1:2]
    middle = middle if how.iters else _in_range(middle, sample)
    return lib.squeeze(ends.quantiles(middle, wanted, limits) if limits else middle)
