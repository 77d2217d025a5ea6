"""The door for the values to be ranked."""

import math
from typing import Any, NamedTuple

from .._arrays import Array, as_arrays, library, ulp
from .._checks import broadcast_batches, count, first_at, require, require_weights
from .._problem import admit_points


class Sample(NamedTuple):
    """Rows of values, along the last axis. Padding is set to a value of its row."""

    x: Array
    z: Array  # What the cost sees.
    weights: Array  # Summing to the count, so that a mask stays 0 and 1.
    count: Array  # (..., 1), or (1,) where all rows are full: the number of positive weights.

    @property
    def pivot(self) -> Array:
        """The point of each row's range nearest to 0: offsets from it lose no digits."""
        low, high = extent(self.x)
        return library(low).clip(0 * low, low, high)


def extent(x: Array) -> tuple[Array, Array]:
    """The least and the greatest entry of each row, as constants."""
    lib = library(x)
    return -lib.largest(-lib.constant(x)), lib.largest(lib.constant(x))


def centred(x: Array) -> Array:
    """``x`` moved to the middle of [0, 1]. That changes no converged plan, and saves digits."""
    low, high = extent(x)
    return (x - (low / 2 + high / 2)) + 0.5


def admit_sample(
    x: Any, weights: Any, axis: int, squash: str | None, **others: Any
) -> tuple[Sample, list[Array]]:
    """Check the values, and convert ``others`` along with them."""
    if squash is not None and not (isinstance(squash, str) and squash == "sigmoid"):
        raise ValueError(f"squash is {squash!r}, but must be 'sigmoid' or None.")
    if x is None:
        raise TypeError("x is None, but must be an array.")
    (x, weights, *rest), ulps = as_arrays({"x": x}, weights=weights, **others)
    lib, shape = library(x), tuple(x.shape)
    xp = lib.xp
    if count("axis", axis, -math.inf) not in range(-x.ndim, x.ndim) or shape[axis] == 0:
        raise ValueError(f"x has shape {shape}, so it has no values along axis {axis}.")

    fine = xp.isfinite(x)
    if weights is not None:
        if weights.ndim == 1:
            weights = xp.reshape(weights, (-1,) + (1,) * (x.ndim - 1 - axis % x.ndim))
        fits = zip(weights.shape[::-1], shape[::-1], strict=False)
        if weights.ndim > x.ndim or any(i not in (1, j) for i, j in fits):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but must broadcast to that of x, "
                f"{shape}, or be a vector of {shape[axis]}."
            )
        weights = xp.broadcast_to(weights, shape)
        fine = fine | (weights == 0)

    def explain(_: Any, fine: Any, x: Any) -> str:
        index, place = first_at(~fine)
        return f"x{place} is {x[index]}, but must be finite. To leave it out, give it weight zero."

    def explain_integers(_: Any, fine: Any, x: Any) -> str:
        return (
            f"x{first_at(~fine)[1]} is an integer too large for {x.dtype}, in which neighbours "
            "would tie. Subtract an offset first, or convert x to floats yourself."
        )

    sound = require(xp.moveaxis(fine, axis, -1), explain, fine, x)
    if not ulps["x"]:
        exact = xp.abs(x) < 2 / ulp(x)
        exact = exact if weights is None else exact | (weights == 0)
        sound = sound & require(xp.moveaxis(exact, axis, -1), explain_integers, exact, x)
    if weights is not None:
        weights = xp.moveaxis(weights, axis, -1)
        sound = sound & require_weights("weights", weights)
    sample = lib.compiled(_prepared, xp.moveaxis(x, axis, -1), weights, sound, squash=squash)
    if squash is None:
        sound = admit_points("x", sample.z[..., None], sample.weights)[1]
        sample = sample._replace(z=xp.where(sound, sample.z, math.nan))
    return sample, rest


def _prepared(x: Array, weights: Array | None, sound: Array, *, squash: str | None) -> Sample:
    lib, n = library(x), x.shape[-1]
    xp = lib.xp
    if weights is None:
        weights, size = xp.ones_like(x), lib.full((1,), n, x)
    else:
        size = xp.astype(xp.count_nonzero(weights > 0, axis=-1, keepdims=True), x.dtype)
        weights = weights / lib.constant(lib.largest(weights))
        weights = weights * (size / lib.total(weights))
        heaviest = xp.argmax(lib.constant(weights), axis=-1, keepdims=True)
        x = xp.where(weights > 0, x, lib.constant(xp.take_along_axis(x, heaviest, axis=-1)))
    x = x * xp.where(sound, 1.0, xp.full_like(x[..., :1], math.nan))
    return Sample(x, _squashed(x, weights / size) if squash else x, weights, size)


def _squashed(x: Array, shares: Array) -> Array:
    """The logistic function of the standardised values."""
    lib = library(x)
    xp = lib.xp
    # First brought to [-1, 1] by constants, so that neither an offset nor a scale costs digits.
    low, high = extent(x)
    radius = high / 2 - low / 2
    x = (x - (low + radius)) / xp.where(radius > 0, radius, 1.0)
    x = x - lib.dot(shares, x)
    variance = lib.dot(shares, x * x)
    return (1 + xp.tanh(x / xp.sqrt(xp.where(variance > 0, variance, 1.0)) / 2)) / 2


def per_row(name: str, value: Array, sample: Sample) -> Array:
    """A number for each row, as (..., 1)."""
    rows = tuple(sample.x.shape[:-1])
    if broadcast_batches(**{name: value.shape, "x without its axis": rows}) != rows:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must be a number, or one for each of x's "
            f"rows, {rows}."
        )
    return library(value).xp.broadcast_to(value, rows)[..., None]
