"""The values to be ranked."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from .._backend import Array, Host, library, ulp
from .._errors import Valid, first_at, nan_unless, require
from .._ranking.squash import SQUASHES, extent
from .arrays import broadcast_batches, broadcasts_to, convert
from .casts import exact_rows, near_origin
from .labels import compare_labels
from .options import count, require_choice
from .points import check_points
from .weights import require_weights


class Sample(NamedTuple):
    """Rows of values, along the last axis. Padding is set to a value of its row."""

    x: Array
    keys: Array  # x less an origin, taken before a cast could make its values tie.
    z: Array  # What the cost sees.
    weights: Array  # Summing to the size, so that a mask stays 0 and 1.
    size: Array  # (..., 1), or (1,) where all rows are full: the number of positive weights.
    # Like size. A row without any weight is solved as a full row of zeros, and this is False there.
    live: Array

    def averaged(self, average: Callable[[Array], Array]) -> Array:
        """``average`` of the values, taken on offsets within [-8, 8] so that no sum overflows.

        They start at the point of the row's range that is nearest to 0, and so lose no digits.
        """
        lib, (low, high) = library(self.x), extent(self.x)
        pivot = lib.clip(0 * low, low, high)
        # XLA divides by multiplying with the inverse, which must not be subnormal.
        unit = lib.at_least(lib.xp.maximum(high - pivot, pivot - low) / 8, 1.0)
        return pivot + unit * lib.kept_within(average((self.x - pivot) / unit), -8.0, 8.0)


class Ends(NamedTuple):
    """The infinite values that have weight. To the `Sample` they are padding."""

    low: Array  # Where -inf stands.
    high: Array
    below: Array  # (..., 1), as the rest: the number of -inf.
    above: Array
    finite: Array

    @property
    def size(self) -> Array:
        return self.below + self.finite + self.above


def centred(x: Array) -> Array:
    """``x`` moved to the middle of [0, 1]. That changes no converged plan, and saves digits."""
    low, high = extent(x)
    return (x - (low / 2 + high / 2)) + 0.5


def moved(x: Array, source: int, destination: int) -> Array:
    """`moveaxis`, without the operation and its derivative if the axis stays where it is."""
    stays = (source - destination) % x.ndim == 0
    return x if stays else library(x).xp.moveaxis(x, source, destination)


def check_sample(
    given: object,
    labelled: object,
    axis: int,
    squash: str | None,
    converges: bool,
    isotonic: bool,
    **others: object,
) -> tuple[Sample, Ends | None, dict[str, Array]]:
    """Check the values, and convert ``others`` along with them. ``squash`` is already checked.

    A plan that ``converges`` is the same for any shift of the values, squashed or not. There are
    no `Ends` if all values are known to be finite.
    """
    arguments = convert({"x": given}, weights=labelled, **others)
    x, weights, ulps = arguments.arrays["x"], arguments.arrays.get("weights"), arguments.ulps
    lib, shape = library(x), tuple(x.shape)
    xp = lib.xp
    if count("axis", axis, -math.inf) not in range(-x.ndim, x.ndim) or shape[axis] == 0:
        raise ValueError(f"x has shape {shape}, so it has no values along axis {axis}.")

    finite = xp.abs(lib.constant(x)) < math.inf  # Half the operations of torch's `isfinite`.
    if weights is not None:
        axes = [axis] if weights.ndim == 1 else range(weights.ndim)
        compare_labels(*((("x", given, k), ("weights", labelled, k)) for k in axes))
        if weights.ndim == 1:
            weights = xp.reshape(weights, (-1,) + (1,) * (x.ndim - 1 - axis % x.ndim))
        if not broadcasts_to(weights.shape, shape):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but must broadcast to that of x, "
                f"{shape}, or be a vector of {shape[axis]}."
            )
        weights = xp.broadcast_to(weights, shape)
        finite = finite | (weights == 0)

    ordinary, valid = lib.known(finite), cast(Valid, True)
    if not ordinary:
        allowed = xp.isinf(x)
        if ulps["x"] and arguments.rounded("x"):  # A value that the cast made infinite is not.
            allowed = lib.from_numpy(np.isinf(np.asarray(arguments.originals["x"])), x)
        valid = _require_numbers(finite | allowed, x, axis)
    if weights is not None:
        weights = xp.moveaxis(weights, axis, -1)
        live = xp.any(weights != 0, axis=-1, keepdims=True)
        valid = valid & require_weights("weights", xp.where(live, weights, 1.0))
        if isotonic:
            weights = lib.constant(weights)
            valid = valid & _require_equal(weights, axis)
    x, keys = moved(x, axis, -1), None
    if arguments.rounded("x"):
        if squash or converges:
            original = arguments.originals["x"]
            rows = exact_rows(original, weights, x, lambda x: xp.moveaxis(x, axis, -1)[..., None])
            keys = near_origin("x", [rows], x, check=bool(ulps["x"]))[0][..., 0]
        if not ulps["x"]:
            valid = valid & _require_exact_integers(x if keys is None else keys, weights, axis)
    keys = None if keys is None else nan_unless(keys, valid)
    x, ends = nan_unless(x, valid), None
    if not ordinary:
        ends, weights = lib.compiled(_set_apart, x, weights)
    sample = lib.compiled(_prepared, x, keys, weights, squash=squash, kept=not isotonic)
    return sample, ends, arguments.arrays


def _require_numbers(fine: Array, x: Array, axis: int) -> Valid:
    def explain(_: Host, fine: Host, x: Host) -> str:
        index, place = first_at(~fine)
        found = "nan, which has no order" if np.isnan(x[index]) else f"too large for {x.dtype}"
        return f"x{place} is {found}. To leave it out, give it weight zero."

    return require(moved(fine, axis, -1), explain, fine, x)


def _set_apart(x: Array, weights: Array | None) -> tuple[Ends, Array]:
    """The ends, and the weights without them."""
    lib = library(x)
    xp, weights = lib.xp, lib.xp.ones_like(x) if weights is None else weights
    low, high = ((x == end) & (weights != 0) for end in (-math.inf, math.inf))
    weights = xp.where(low | high, 0.0, weights)
    groups = low, high, weights != 0
    counts = (xp.astype(xp.count_nonzero(g, axis=-1, keepdims=True), x.dtype) for g in groups)
    return Ends(low, high, *counts), weights


def check_squash(squash: object) -> None:
    require_choice("squash", squash, [*SQUASHES, None])


def squarable(sample: Sample) -> Sample:
    """For values that meet a squared distance as they are."""
    valid = check_points("x", sample.z[..., None], sample.weights)[1]
    return sample._replace(z=nan_unless(sample.z, valid))


def _require_equal(weights: Array, axis: int) -> Valid:
    """Require rows of weights that are a mask, times any factor."""
    lib = library(weights)

    def explain(_: Host, fine: Host, weights: Host) -> str:
        index, place = first_at(~fine)
        return (
            f"weights{place} is {weights[index]}, which is neither 0 nor the largest of its row. "
            'method="isotonic" takes only a mask. For unequal weights, use method="sinkhorn".'
        )

    fine = (weights == 0) | (weights == lib.largest(weights))
    return require(fine, explain, *(lib.xp.moveaxis(x, -1, axis) for x in (fine, weights)))


def _require_exact_integers(keys: Array, weights: Array | None, axis: int) -> Valid:
    xp = library(keys).xp

    def explain(_: Host, fine: Host) -> str:
        return (
            f"x{first_at(~fine)[1]} is an integer too large for {keys.dtype}, in which neighbours "
            "would tie. Pass x as float64, or convert it yourself if such ties do no harm."
        )

    exact = xp.abs(keys) < 2 / ulp(keys)
    exact = exact if weights is None else exact | (weights == 0)
    return require(exact, explain, xp.moveaxis(exact, -1, axis))


def _prepared(
    x: Array, keys: Array | None, weights: Array | None, *, squash: str | None, kept: bool
) -> Sample:
    """Values that are ``kept`` for a derivative are copied, since the caller may write to them."""
    lib, n = library(x), x.shape[-1]
    xp = lib.xp
    if weights is None:
        weights, size, heaviest = xp.ones_like(x), lib.full((1,), n, x), None
        live = size > 0
    else:
        live = xp.any(weights != 0, axis=-1, keepdims=True)
        weights = xp.where(live, weights, 1.0)
        size = xp.astype(xp.count_nonzero(weights > 0, axis=-1, keepdims=True), x.dtype)
        weights = weights / lib.constant(lib.largest(weights))
        weights = weights * (size / lib.total(weights))
        heaviest = xp.argmax(lib.constant(weights), axis=-1, keepdims=True)

    def cleaned(x: Array) -> Array:
        if heaviest is None:
            return lib.snapshot(x) if kept else x
        x = xp.where(live, x, 0.0)
        return xp.where(weights > 0, x, lib.constant(xp.take_along_axis(x, heaviest, axis=-1)))

    x = cleaned(x)
    keys = x if keys is None else cleaned(keys)
    z = SQUASHES[squash](keys, weights, size) if squash else keys
    return Sample(x, keys, z, weights, size, live)


def per_row(name: str, value: Array, sample: Sample) -> Array:
    """A number for each row, as (..., 1)."""
    rows = tuple(sample.x.shape[:-1])
    if value.ndim == 0:
        return library(value).xp.broadcast_to(value, (*rows, 1))
    if broadcast_batches(**{name: value.shape, "x without its axis": rows}) != rows:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must be a number, or one for each of x's "
            f"rows, {rows}."
        )
    return library(value).xp.broadcast_to(value, rows)[..., None]
