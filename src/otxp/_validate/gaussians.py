"""The means and covariances of two Gaussians."""

import math

import numpy as np

from .._backend import Array, Host, library, ulp
from .._distances.gaussian import COARSEST, SINGLE, Gaussian
from .._errors import Valid, first_at, nan_unless, require
from .arrays import compare_labels, convert, exactly, near_origin
from .checks import broadcast_batches, spread

# A constant feature is left with its mean's rounding for a deviation: a few ulps of the mean, or
# after NumPy's plain sums in float64 up to this share of it.
MEAN_ULPS, MEAN_SHARE = 2, 2e-12
# A covariance may have been computed in float32 and then processed in float64, or computed in half
# precision. That leaves it off by up to this many roundings of those formats.
SINGLE_ROUNDINGS, HALF_ROUNDINGS = 16, 4
# If all its entries fit a narrower format, it may have been widened from that. Here are the
# spacings of float32, float16 and bfloat16, and the negative eigenvalue that each can explain.
NARROWER = {SINGLE: math.sqrt(SINGLE), 2.0**-10: 2.0**-10, COARSEST: COARSEST / 2}


def check_gaussians(
    mean_a: object, cov_a: object, mean_b: object, cov_b: object
) -> tuple[Gaussian, Gaussian, Array]:
    """Both with equal batch axes, and mean_b - mean_a."""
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
    arrays = {name: lib.snapshot(spread(x, batch, axes[name])) for name, x in arrays.items()}
    valid: Valid = True
    for name in means:
        valid = valid & _require_finite(name, arrays[name])
    for name in covs:
        valid = valid & _require_covariance(name, arrays[name], given.ulps[name])

    ends = [arrays[name][..., None, :] for name in means]
    if any(map(given.rounded, means)):
        exact = [
            exactly(name, x, None, like, lambda x: x[..., None, :]) for name, x in means.items()
        ]
        ends = near_origin("the means", exact, like, check=False)
    shift = spread((ends[1] - ends[0])[..., 0, :], batch, 1)
    each = valid if isinstance(valid, bool) else valid[..., None]
    source, target = (
        Gaussian(arrays[f"mean_{x}"], nan_unless(arrays[f"cov_{x}"], each)) for x in "ab"
    )
    return _denoised(source, target), target, shift


def _denoised(source: Gaussian, target: Gaussian) -> Gaussian:
    """The source without the variance that rounding leaves a constant feature.

    A map that stretched it to a real variance would give noise. So it is taken for 0 if it is also
    lost in a sum with the target's variance of that feature, and with the source's largest.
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
    def explain(fine: Host, x: Host) -> str:
        index, place = first_at(~fine)
        return f"{name}{place} is {x[index]}, but must be finite."

    return require(library(x).xp.isfinite(x), explain, x)


def _room_if_widened(cov: Array, room: float) -> Array:
    """The larger ``room`` (..., 1) of a covariance that a narrower format holds exactly."""
    lib = library(cov)
    xp, variances = lib.xp, lib.xp.linalg.diagonal(cov)
    rooms = xp.full_like(variances[..., :1], room)
    for spacing, wider in NARROWER.items():
        if wider > room:
            large = cov * (spacing / ulp(cov) / 2)  # Adding this rounds the other digits away.
            fits = xp.all((large + cov) - large == cov, axis=-1) & (variances >= 0)
            rooms = xp.where(xp.all(fits, axis=-1, keepdims=True), wider, rooms)
    return rooms


def _require_covariance(name: str, cov: Array, given_ulp: float) -> Valid:
    """A covariance that was computed may be off by far more than one rounding."""
    lib, cov = library(cov), library(cov).constant(cov)
    xp = lib.xp
    room = max(math.sqrt(ulp(cov)), SINGLE_ROUNDINGS * SINGLE, HALF_ROUNDINGS * given_ulp)
    finite = _require_finite(name, cov)
    size = xp.max(xp.abs(cov), axis=(-2, -1), keepdims=True)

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

    each = finite & require(xp.abs(cov - cov.mT) <= room * size, asymmetric, cov)
    values = lib.eigh(cov)[0]
    lowest = -_room_if_widened(cov, room) * lib.largest(values)
    valid = require(lib.least(values) >= lowest, indefinite, values)
    return valid if isinstance(each, bool) else valid & xp.all(each, axis=-2)
