"""The means and covariances of two Gaussians."""

import math

import numpy as np

from .._arrays import Array, Host, library, ulp
from .._errors import Sound, first_at, require, spoilt
from .._losses.gaussian import Gaussian
from .casts import exactly, near_origin
from .checks import broadcast_batches, spread
from .convert import convert
from .labels import compare_labels

# The share of its digits that a mean of many numbers is trusted to have.
MEAN_DIGITS = 0.75


def admit_gaussians(
    mean_a: object, cov_a: object, mean_b: object, cov_b: object
) -> tuple[Gaussian, Gaussian, Array, tuple[float, float]]:
    """Both with equal batch axes; mean_b - mean_a; and the `ulp` that each covariance has had."""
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
    coarse = {name: max(ulp(like), given.ulps[name]) for name in covs}
    sound: Sound = True
    for name in means:
        sound = sound & _require_finite(name, arrays[name])
    for name in covs:
        sound = sound & _require_covariance(name, arrays[name], coarse[name])

    ends = [arrays[name][..., None, :] for name in means]
    if any(map(given.rounded, means)):
        exact = [
            exactly(name, x, None, like, lambda x: x[..., None, :]) for name, x in means.items()
        ]
        ends = near_origin("the means", exact, like, check=False)
    shift = spread((ends[1] - ends[0])[..., 0, :], batch, 1)
    each = sound if isinstance(sound, bool) else sound[..., None]
    source, target = (
        _denoised(
            arrays[f"mean_{side}"], spoilt(arrays[f"cov_{side}"], each), coarse[f"cov_{side}"]
        )
        for side in "ab"
    )
    return source, target, shift, (coarse["cov_a"], coarse["cov_b"])


def _denoised(mean: Array, cov: Array, coarseness: float) -> Gaussian:
    """A constant feature is left with the square of its mean's rounding for a variance.

    The map would blow that up. It is taken for 0 if it is also lost beside the largest variance.
    """
    lib, fixed = library(cov), library(cov).constant(cov)
    xp, variances = lib.xp, lib.xp.abs(lib.xp.linalg.diagonal(fixed))
    noise = xp.sqrt(variances) < coarseness**MEAN_DIGITS * xp.abs(lib.constant(mean))
    noise = noise & (variances < coarseness * lib.largest(variances))
    return Gaussian(mean, cov - xp.where(noise[..., None] | noise[..., None, :], fixed, 0.0))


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


def _require_finite(name: str, x: Array) -> Sound:
    def explain(fine: Host, x: Host) -> str:
        index, place = first_at(~fine)
        return f"{name}{place} is {x[index]}, but must be finite."

    return require(library(x).xp.isfinite(x), explain, x)


def _require_covariance(name: str, cov: Array, coarseness: float) -> Sound:
    """A covariance that was computed may be off by far more than one rounding."""
    lib, cov = library(cov), library(cov).constant(cov)
    xp, room = lib.xp, math.sqrt(coarseness)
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
    sound = require(lib.least(values) >= -room * lib.largest(values), indefinite, values)
    return sound if isinstance(each, bool) else sound & xp.all(each, axis=-2)
