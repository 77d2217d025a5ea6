"""The arguments that all operators share, and the targets that follow from them."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from .._arrays import Array, library, peek
from .._checks import count, first_at, positive, require
from .._sinkhorn import MAX_ITER, stopping
from . import quadrature
from .matching import Settings, Soft, Targets
from .sample import Sample, admit_sample, centred, per_row

Squash = Literal["sigmoid"] | None


class Call(NamedTuple):
    sample: Sample
    how: Settings
    extra: Array | None  # The operator's own array argument.
    least_eps: float | None  # None while it is traced.


def admit_call(
    x: Any, eps: Any, axis: int, weights: Any, squash: Squash, tol: Any, iters: Any, warn: bool,
    **extra: Any,
) -> Call:  # fmt: skip
    if eps is None:
        raise TypeError("eps is None, but must be a number: 0.01 is soft, and 0 is exact.")
    sample, (array, *rest) = admit_sample(x, weights, axis, squash, iters is None, eps=eps, **extra)
    lib, known = library(sample.x), peek(eps)
    if squash is None and iters is None:
        sample = sample._replace(z=centred(sample.z))
    array = per_row("eps", array, sample)
    exact = known is not None and not known.any()
    array = None if exact else positive("eps", array, advice=" Only all of eps may be 0.")
    stop = stopping(sample.x, tol, MAX_ITER, warn, False)
    how = Settings(lib.in_grad_mode(array), stop, None if iters is None else count("iters", iters))
    return Call(
        sample, how, rest[0] if rest else None, None if known is None else known.min(initial=1)
    )


def _even_targets(size: Array, m: int, count: Array, descending: bool) -> Targets:
    """``size`` even steps on [0, 1] that share the mass ``count``, padded to m."""
    lib = library(size)
    j = lib.arange(m, size, size.dtype)
    y = lib.at_most(j / lib.at_least(size - 1, 1.0), 1.0)
    return Targets(
        1 - y if descending else y, lib.xp.where(j < size, count / size, 0.0), descending
    )


def split_targets(targets: Any) -> tuple[int | None, Any]:
    """A count, or else an array."""
    is_count = targets is not None and np.isscalar(targets)
    return (count("targets", targets), None) if is_count else (None, targets)


def targets_for(call: Call, number: int | None, descending: bool) -> Targets:
    sample, y = call.sample, call.extra
    lib = library(sample.x)
    if y is None and number is None:
        return _even_targets(sample.count, sample.x.shape[-1], sample.count, descending)
    if y is not None:
        if y.ndim != 1 or y.shape[0] == 0:
            raise ValueError(
                f"targets has shape {tuple(y.shape)}, but must be a count or a vector."
            )
        number = y.shape[0]
    assert number is not None
    even = _even_targets(lib.full((1,), number, sample.x), number, sample.count, descending)
    if y is None:
        return even

    def explain(fine: Any, y: Any) -> str:
        (j,), place = first_at(~fine)
        return (
            f"targets{place} is {y[j]}, but targets must be finite and increase. For the reverse "
            "order, pass descending=True."
        )

    rising = y > lib.xp.concat([lib.full((1,), -math.inf, y), y[:-1]])
    y = lib.xp.where(require(rising & lib.xp.isfinite(y), explain, y), y, math.nan)
    y = centred(y) if call.how.iters is None else y
    return even._replace(y=lib.xp.flip(y) if descending else y)


def reduced_match_for(
    call: Call, targets: Any, squash: Squash, factor: float
) -> tuple[Soft, Array] | None:
    """A match to quadrature nodes, if they can stand for the targets."""
    sample, how, _, eps = call
    if targets is not None or how.iters is not None or not eps:
        return None
    lib, gap = library(sample.z), quadrature.WIDEST_SQUASHED_GAP
    if squash is None:
        spans = peek(lib.largest(sample.z) + lib.largest(-sample.z))
        if spans is None:
            return None
        gap = float(spans.max(initial=0))
    return quadrature.reduced_match(
        sample, how, *quadrature.node_counts(eps, how.stop.tol, gap, factor)
    )
