"""The arguments of the ranking operators: the values, their weights, the targets, k and q."""

import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .._backend import Array, Host, library, ulp
from .._errors import Valid, first_at, nan_unless, require, require_memory
from .._ranking.ends import Infinite, set_infinite_apart
from .._ranking.matching import Settings
from .._ranking.operators import Call
from .._ranking.sample import SQUASHES, Sample, Squash, centred, move_axis
from .._sinkhorn.problem import Focus
from .arrays import Arguments, broadcasts_to, convert, peek
from .casts import exact_rows, near_origin
from .labels import compare_labels
from .options import MAX_ITER, check_iters, count, positive, require_choice, stopping
from .points import valid_points
from .weights import require_weights

Method: TypeAlias = Literal["sinkhorn", "isotonic"]

# A permutation takes this many matrices: the cost, the kernel and the result.
PERMUTATION_MATRICES = 3


class Given(NamedTuple):
    """The arguments that all operators share, as the user passed them."""

    x: object
    eps: object
    axis: int
    weights: object
    squash: Squash
    tol: object
    iters: object
    warn: bool


def check_rank(given: Given, targets: object, method: Method, *, sorts: bool = False) -> Call:
    """Check a call of `soft_rank` or, if it ``sorts``, of `soft_sort`."""
    isotonic = _is_isotonic(method, targets=targets, iters=given.iters)
    if targets is None:
        return _check(given, isotonic=isotonic, squashes=not (isotonic and sorts))[0]
    if np.isscalar(targets):
        number = count("targets", targets)
        call = _check(given)[0]._replace(targets=number)
    else:
        call, arrays = _check(given, targets=targets)
        call = call._replace(targets=_increasing(arrays["targets"]))
    if sorts and call.infinite:
        x = nan_unless(call.sample.x, _require_finite(call.infinite))
        call = call._replace(sample=call.sample._replace(x=x))
    return call


def check_permutation(given: Given) -> Call:
    call, _ = _check(given)
    x, advice = call.sample.x, "Use soft_rank or soft_sort."
    shape = (*x.shape, x.shape[-1])
    require_memory(f"A permutation of shape {shape}", shape, x, PERMUTATION_MATRICES, advice)
    return call


def check_topk(given: Given, k: object) -> tuple[Call, Array]:
    """The call, and k for each row as (..., 1)."""

    def explain(fine: Host, k: Host, size: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return (
            f"k is {k[index][0]:g}, but must be from 0 to the {size[index][0]:g} values in "
            f"{'row ' + place if place else 'x'}. For ragged rows, k may have one entry for each."
        )

    call, arrays = _check(given, k=k)
    wanted = _for_each_row("k", arrays["k"], call.sample)
    xp = library(wanted).xp
    size = xp.broadcast_to(call.sample.size, wanted.shape)
    if call.infinite:  # A row that is all padding keeps the size of a full one.
        size = xp.where(call.infinite.size > 0, call.infinite.size, size)
    valid = require((wanted >= 0) & (wanted <= size), explain, wanted, size)
    return call, nan_unless(wanted, valid)


def check_quantile(given: Given, q: object) -> tuple[Call, Array]:
    def explain(fine: Host, q: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return f"q{place} is {q[index][0]}, but must be in [0, 1]."

    call, arrays = _check(given, q=q)
    levels = arrays["q"][..., None]
    return call, nan_unless(levels, require((levels >= 0) & (levels <= 1), explain, levels))[..., 0]


def _is_isotonic(method: object, **only_for_sinkhorn: object) -> bool:
    require_choice("method", method, ["sinkhorn", "isotonic"])
    for name, value in only_for_sinkhorn.items():
        if value is not None and method == "isotonic":
            raise ValueError(
                f'{name} was given, but method="isotonic" does not take it, because it is an '
                f'exact projection on the n ranks. Leave {name} out, or use method="sinkhorn".'
            )
    return method == "isotonic"


def _check(
    given: Given, *, isotonic: bool = False, squashes: bool = True, **own: object
) -> tuple[Call, dict[str, Array]]:
    """The call with default targets, and the operator's ``own`` arguments as arrays.

    An operator that ``squashes`` needs the squashed values. An isotonic sort needs only their unit.
    """
    squash = given.squash
    require_choice("squash", squash, [*SQUASHES, None])
    if given.eps is None:
        raise TypeError("eps is None, but must be a number: 0.01 is soft, and 0 is exact.")
    for name, value in own.items():
        if value is None:
            raise TypeError(f"{name} is None, but must be a number or an array.")
    converted = convert({"x": given.x}, weights=given.weights, eps=given.eps, **own)
    sample, infinite = _check_sample(given, converted, squash if squashes else None, isotonic)
    if squash is None and not isotonic:  # The values themselves are squared in the cost.
        z = nan_unless(sample.z, valid_points("x", sample.z[..., None], sample.weights)[1])
        sample = sample._replace(z=centred(z) if given.iters is None else z)

    by_row, seen = _for_each_row("eps", converted.arrays["eps"], sample), peek(given.eps)
    is_exact = seen is not None and not seen.any()
    advice = " For the exact result, pass eps=0 for all rows."
    eps = None if is_exact else positive("eps", by_row, given.eps, advice=advice)
    options = stopping(sample.x, given.tol, MAX_ITER, given.warn, False, Focus.MASS)
    call = Call(
        sample,
        infinite,
        Settings(library(sample.x).in_grad_mode(eps), options, check_iters(given.iters)),
        least_eps=None if seen is None or isotonic else float(seen.min(initial=1)),
        targets=None,
        axis=given.axis,
        squash=squash,
        isotonic=isotonic,
        padded=given.weights is not None or infinite is not None,
    )
    return call, converted.arrays


def _check_sample(
    given: Given, converted: Arguments, squash: Squash, isotonic: bool
) -> tuple[Sample, Infinite | None]:
    """The finite values with their axis last, and the infinite ones if there may be any."""
    x, weights, axis = converted.arrays["x"], converted.arrays.get("weights"), given.axis
    lib, original, is_float = library(x), converted.originals["x"], bool(converted.ulps["x"])
    xp = lib.xp
    if count("axis", axis, -math.inf) not in range(-x.ndim, x.ndim) or x.shape[axis] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}, so it has no values along axis {axis}.")

    finite = xp.abs(lib.constant(x)) < math.inf  # Half the operations of torch's `isfinite`.
    if weights is not None:
        weights = _broadcast_weights(given, weights, x)
        finite = finite | (weights == 0)
    valid: Valid = True
    if not (all_finite := lib.known(finite)):
        is_infinite = xp.isinf(x)
        if is_float and converted.rounded("x"):  # Refuse a value that only the cast made infinite.
            is_infinite = lib.from_numpy(np.isinf(np.asarray(original)), x)
        valid = _require_numbers(finite | is_infinite, x, axis)

    if weights is not None:
        weights = xp.moveaxis(weights, axis, -1)
        has_weight = xp.any(weights != 0, axis=-1, keepdims=True)  # A row may be all padding.
        valid = valid & require_weights("weights", xp.where(has_weight, weights, 1.0))
        if isotonic:
            weights = lib.constant(weights)
            valid = valid & _require_mask(weights, axis)

    x, keys = move_axis(x, axis, -1), None
    if converted.rounded("x"):
        # Subtracting an offset before the cast keeps close values apart. It changes no result,
        # unless the values enter the cost as they are and the plan does not converge.
        if squash or given.iters is None:
            rows = exact_rows(original, weights, x, lambda x: xp.moveaxis(x, axis, -1)[..., None])
            keys = near_origin("x", [rows], x, check=is_float)[0][..., 0]
        if not is_float:
            valid = valid & _require_exact_integers(x if keys is None else keys, weights, axis)
    keys = None if keys is None else nan_unless(keys, valid)
    x, infinite = nan_unless(x, valid), None
    if not all_finite:
        infinite, weights = lib.compiled(set_infinite_apart, x, weights)
    return lib.compiled(Sample.of, x, keys, weights, squash=squash, copy=not isotonic), infinite


def _broadcast_weights(given: Given, weights: Array, x: Array) -> Array:
    """The weights in the shape of ``x``. A vector of them runs along the axis."""
    xp, shape, axis = library(x).xp, tuple(x.shape), given.axis
    axes = [axis] if weights.ndim == 1 else range(weights.ndim)
    compare_labels(*((("x", given.x, k), ("weights", given.weights, k)) for k in axes))
    if weights.ndim == 1:
        weights = xp.reshape(weights, (-1,) + (1,) * (x.ndim - 1 - axis % x.ndim))
    if not broadcasts_to(weights.shape, shape):
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but must broadcast to that of x, "
            f"{shape}, or be a vector of {shape[axis]}."
        )
    return xp.broadcast_to(weights, shape)


def _for_each_row(name: str, value: Array, sample: Sample) -> Array:
    """A number for each row, as (..., 1)."""
    rows = tuple(sample.x.shape[:-1])
    if not broadcasts_to(value.shape, rows):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}, but must be a number, or one for each of x's "
            f"rows, {rows}."
        )
    return library(value).xp.broadcast_to(value[..., None] if value.ndim else value, (*rows, 1))


def _increasing(targets: Array) -> Array:
    def explain(fine: Host, targets: Host) -> str:
        (j,), place = first_at(~fine)
        return (
            f"targets{place} is {targets[j]}, but targets must be finite and increase. For the "
            "reverse order, pass descending=True."
        )

    if targets.ndim != 1 or targets.shape[0] == 0:
        raise ValueError(
            f"targets has shape {tuple(targets.shape)}, but must be a count or a vector."
        )
    lib = library(targets)
    rising = targets > lib.xp.concat([lib.full((1,), -math.inf, targets), targets[:-1]])
    return nan_unless(targets, require(rising & lib.xp.isfinite(targets), explain, targets))


def _require_numbers(fine: Array, x: Array, axis: int) -> Valid:
    def explain(_: Host, fine: Host, x: Host) -> str:
        index, place = first_at(~fine)
        found = "nan, which has no order" if np.isnan(x[index]) else f"too large for {x.dtype}"
        return f"x{place} is {found}. To leave it out, give it weight zero."

    return require(move_axis(fine, axis, -1), explain, fine, x)


def _require_finite(infinite: Infinite) -> Valid:
    def explain(fine: Host) -> str:
        place = first_at(~fine[..., 0])[1]
        return (
            f"{'Row ' + place + ' of x' if place else 'x'} has an infinite value, which a sort "
            "with targets cannot average. Give it weight zero, or leave targets out."
        )

    return require(infinite.size == infinite.finite, explain)


def _require_mask(weights: Array, axis: int) -> Valid:
    """Require that the positive weights of each row are equal."""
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
