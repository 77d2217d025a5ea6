"""The means and covariances of Gaussians, and the points that are mapped between two."""

import math

import numpy as np

from .._backend import Array, Host, library, ulp
from .._barycenters.gaussian import Mixture
from .._distances.gaussian import COARSEST, SINGLE, Gaussian
from .._errors import (
    Valid,
    all_in_stack,
    first_at,
    for_matrices,
    nan_unless,
    require,
    require_entries,
)
from .arrays import as_real, as_rows, broadcast_batches, convert, convert_beside, with_batch
from .casts import exact_rows, in_parts, may_round, near_origin
from .labels import compare_labels
from .points import as_points
from .weights import as_weights, require_weights

# The computed deviation of a constant feature is not 0, but the rounding error of its mean. That is
# a few ulps of the mean or, after NumPy's plain sums in float64, up to the share MEAN_SHARE of it.
MEAN_ULPS, MEAN_SHARE = 2, 2e-12
# A covariance may have been computed in float32 and then processed in float64, or computed in half
# precision. That leaves it off by up to this many roundings of those formats.
SINGLE_ROUNDINGS, HALF_ROUNDINGS = 16, 4
# If all its entries fit a narrower format, it may have been converted from that. This maps the ulps
# of float32, float16 and bfloat16 to the negative eigenvalue, over the largest, that each explains.
NARROWER = {SINGLE: math.sqrt(SINGLE), 2.0**-10: 2.0**-10, COARSEST: COARSEST / 2}


def check_gaussians(
    mean_a: object, cov_a: object, mean_b: object, cov_b: object
) -> tuple[Gaussian, Gaussian, Array]:
    """Both Gaussians with equal batch axes, and mean_b - mean_a as taken before any cast."""
    means, covs = {"mean_a": mean_a, "mean_b": mean_b}, {"cov_a": cov_a, "cov_b": cov_b}
    given = convert(means | covs)
    arrays, like = given.arrays, given.arrays["cov_a"]
    _require_shapes(arrays)
    first = "cov_a's rows", cov_a, 0
    compare_labels(
        *((first, (name, x, 0)) for name, x in (means | covs).items()),
        *(((f"{name}'s rows", x, 0), ("its columns", x, 1)) for name, x in covs.items()),
    )
    axes = dict.fromkeys(means, 1) | dict.fromkeys(covs, 2)
    batch = broadcast_batches(**{name: x.shape[: -axes[name]] for name, x in arrays.items()})
    lib = library(like)
    arrays = {name: lib.snapshot(with_batch(x, batch, axes[name])) for name, x in arrays.items()}
    valid: Valid = True
    for name in means:
        valid = valid & _require_finite(name, arrays[name])
    for name in covs:
        valid = valid & _require_covariance(name, arrays[name], given.ulps[name])

    ends = [arrays[name][..., None, :] for name in means]
    if any(map(given.rounded, means)):
        exact = [exact_rows(given.originals[name][..., None, :], None, like) for name in means]
        ends = near_origin("the means", exact, like, check=False)
    shift = with_batch((ends[1] - ends[0])[..., 0, :], batch, 1)
    each = for_matrices(valid)
    source, target = (
        Gaussian(arrays[f"mean_{x}"], nan_unless(arrays[f"cov_{x}"], each)) for x in "ab"
    )
    return _without_rounding_noise(source, target), target, shift


def check_mixture(means: object, covariances: object, weights: object) -> Mixture:
    """The arguments of `otxp.gaussian_barycenter`, with equal batch axes."""
    given = convert({"means": means, "covariances": covariances}, weights=weights)
    centres, covs = given.arrays["means"], given.arrays["covariances"]
    if (
        centres.ndim < 2
        or 0 in (k_d := tuple(centres.shape[-2:]))
        or tuple(covs.shape[-3:]) != (*k_d, k_d[1])
    ):
        raise ValueError(
            f"means has shape {tuple(centres.shape)} and covariances {tuple(covs.shape)}, but they "
            "must be (..., k, d) and (..., k, d, d), with k and d at least 1. For variances, pass "
            "diagonal matrices."
        )
    compare_labels((("means", means, 0), ("weights", weights, -1)))
    shares = as_weights("weights", given.arrays.get("weights"), k_d[0], "there are {} means", covs)
    batch = broadcast_batches(
        means=centres.shape[:-2], covariances=covs.shape[:-3], weights=shares.shape[:-1]
    )
    lib, valid = library(covs), require_weights("weights", shares)
    xp, shares = lib.xp, with_batch(shares, batch, 1)
    # A Gaussian of weight 0 may be padding, and hold anything. If it is valid it is kept, because
    # the derivative with respect to its weight depends on it.
    ulp_given, kept = given.ulps["covariances"], shares != 0
    if not lib.known(kept):
        finite = xp.all(xp.isfinite(centres) & xp.all(xp.isfinite(covs), axis=-1), axis=-1)
        covs = xp.where((kept | finite)[..., None, None], covs, 0.0)
        symmetric, positive, _ = _is_covariance(lib.constant(covs), ulp_given)
        kept = kept | (finite & xp.all(symmetric, axis=(-2, -1)) & positive[..., 0])
    centres, covs = (
        xp.where(kept[..., None], centres, 0.0),
        xp.where(kept[..., None, None], covs, 0.0),
    )
    each = _require_finite("means", centres) & _require_covariance("covariances", covs, ulp_given)
    shares = nan_unless(xp.where(kept, shares, 0.0), valid & all_in_stack(each))
    return lib.in_grad_mode(Mixture(centres, covs, shares / lib.total(shares)))


def check_offsets(given: object, mean: Array) -> tuple[Array, bool]:
    """The points (..., n, d) less the ``mean`` (..., d); and whether they came as a vector."""
    lib, exact, origin = library(mean), as_real("x", given), mean[..., None, :]
    x = as_points("x", convert_beside("the transport", mean, "x", exact), ("mean_a", mean))
    broadcast_batches(**{"the transport": mean.shape[:-1], "x": x.shape[:-2]})
    valid = _require_finite("x", x)
    if may_round(exact, mean):
        high, low = map(as_rows, in_parts(exact, mean))
        x = lib.xp.astype((high - lib.xp.astype(origin, high.dtype)) + low, mean.dtype)
    else:
        x = x - origin
    return nan_unless(x, valid), exact.ndim == 1


def _without_rounding_noise(source: Gaussian, target: Gaussian) -> Gaussian:
    """The source without the variance that rounding leaves a constant feature.

    A map that stretched such a variance to a real one would give noise. So it is set to 0 if it is
    also negligible beside the target's variance of that feature, and beside the source's largest.
    """
    lib = library(source.cov)
    xp, (mean, fixed) = lib.xp, lib.constant(source)
    own, other = (xp.abs(xp.linalg.diagonal(x)) for x in (fixed, lib.constant(target.cov)))
    noise = xp.sqrt(own) < max(MEAN_ULPS * ulp(mean), MEAN_SHARE) * xp.abs(mean)
    noise = noise & (own < ulp(own) * xp.minimum(other, lib.largest(own)))
    lost = xp.where(noise[..., None] | noise[..., None, :], fixed, 0.0)
    return Gaussian(source.mean, source.cov - lost)


def _require_shapes(arrays: dict[str, Array]) -> None:
    d = arrays["mean_a"].shape[-1:]
    for name, x in arrays.items():
        wanted = d if name.startswith("mean") else d * 2
        if not d or not d[0] or tuple(x.shape[-len(wanted) :]) != tuple(wanted):
            shapes = ", ".join(f"{name} has {tuple(x.shape)}" for name, x in arrays.items())
            raise ValueError(
                f"{name} has the wrong shape: {shapes}. Means must be (..., d) and covariances "
                "(..., d, d), with one d of at least 1. For variances, pass a diagonal matrix."
            )


def _require_finite(name: str, x: Array) -> Valid:
    return require_entries(name, x, library(x).xp.isfinite(x), "must be finite.")


def _tolerance_if_widened(cov: Array, tolerance: float) -> Array:
    """``tolerance`` as (..., 1), raised where a narrower format holds the covariance exactly."""
    lib = library(cov)
    xp, variances = lib.xp, lib.xp.linalg.diagonal(cov)
    tolerances = xp.full_like(variances[..., :1], tolerance)
    for spacing, wider in NARROWER.items():
        if wider > tolerance:
            large = cov * (spacing / ulp(cov) / 2)  # Adding this rounds the other digits away.
            fits = xp.all((large + cov) - large == cov, axis=-1) & (variances >= 0)
            tolerances = xp.where(xp.all(fits, axis=-1, keepdims=True), wider, tolerances)
    return tolerances


def _is_covariance(cov: Array, given_ulp: float) -> tuple[Array, Array, Array]:
    """Which entries are symmetric, whether no eigenvalue is negative, and the eigenvalues.

    It allows for the errors of computing a covariance.
    """
    lib = library(cov)
    xp = lib.xp
    tolerance = max(math.sqrt(ulp(cov)), SINGLE_ROUNDINGS * SINGLE, HALF_ROUNDINGS * given_ulp)
    size, values = xp.max(xp.abs(cov), axis=(-2, -1), keepdims=True), xp.linalg.eigh(cov)[0]
    lowest = -_tolerance_if_widened(cov, tolerance) * lib.largest(values)
    return xp.abs(cov - cov.mT) <= tolerance * size, lib.least(values) >= lowest, values


def _require_covariance(name: str, cov: Array, given_ulp: float) -> Valid:
    cov = library(cov).constant(cov)
    finite = _require_finite(name, cov)
    symmetric, positive, values = _is_covariance(cov, given_ulp)

    def asymmetric(fine: Host, cov: Host) -> str:
        (*problem, i, j), place = first_at(~fine)
        return (
            f"{name}{place} is {cov[(*problem, i, j)]} and its mirror image is "
            f"{cov[(*problem, j, i)]}, but a covariance is symmetric. For a factor L, pass L @ L.T."
        )

    def indefinite(fine: Host, values: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return (
            f"{name}{place} has the eigenvalue {np.min(values[index]):.3g}, but a covariance has "
            "no negative one. Clip its eigenvalues at 0."
        )

    each = finite & require(symmetric, asymmetric, cov)
    return require(positive, indefinite, values) & all_in_stack(each)
