"""The arguments that all operators share, and the targets that follow from them."""

import math
from typing import Literal, NamedTuple

import numpy as np

from .._backend import Array, Host, library
from .._errors import first_at, nan_unless, require
from .._sinkhorn.problem import Focus
from .._validate.arrays import peek
from .._validate.options import MAX_ITER, check_iters, count, positive, stopping
from .._validate.outliers import warn_if_flattened
from .._validate.ranking import (
    Ends,
    Sample,
    centred,
    check_sample,
    check_squash,
    per_row,
    squarable,
)
from . import quadrature
from .matching import Settings, Targets
from .outliers import Outliers, set_apart, targets_left
from .quadrature import Matched, Matcher

Squash = Literal["sigmoid", "robust"] | None
Method = Literal["sinkhorn", "isotonic"]


class Call(NamedTuple):
    sample: Sample  # The values that are matched softly. To it, ends and outliers are padding.
    ends: Ends | None
    outliers: Outliers | None
    how: Settings
    arrays: dict[str, Array]  # The operator's own arguments.
    least_eps: float | None  # For the quadrature. None while it is traced.
    number: int | None  # Of the targets, if they were given as a count.
    axis: int
    squash: Squash
    isotonic: bool
    padded: bool  # Whether any of the sample's weights may be 0.

    @property
    def row(self) -> Sample:
        """All the finite values."""
        return self.outliers.row if self.outliers else self.sample

    @property
    def has_default_targets(self) -> bool:
        return self.number is None and "targets" not in self.arrays


def check_call(
    x: object, eps: object, axis: int, weights: object, squash: Squash, tol: object,
    iters: object, warn: bool, targets: object = None, method: Method = "sinkhorn",
    sorts: bool = False, **extra: object,
) -> Call:  # fmt: skip
    """Check a call. One that ``sorts`` returns values in the units of x."""
    isotonic = _is_isotonic(method, targets=targets, iters=iters)
    check_squash(squash)
    if eps is None:
        raise TypeError("eps is None, but must be a number: 0.01 is soft, and 0 is exact.")
    for name, value in extra.items():
        if value is None:
            raise TypeError(f"{name} is None, but must be a number or an array.")
    number = count("targets", targets) if np.isscalar(targets) else None
    extra["targets"] = None if number else targets
    # An isotonic sort takes only its unit from the squash.
    applied = None if isotonic and sorts else squash
    sample, ends, arrays = check_sample(
        x, weights, axis, applied, iters is None, isotonic, eps=eps, **extra
    )
    lib, known = library(sample.x), peek(eps)
    if squash is None and not isotonic:
        sample = squarable(sample)
        sample = sample._replace(z=centred(sample.z)) if iters is None else sample
    by_row = per_row("eps", arrays["eps"], sample)
    exact = known is not None and not known.any()
    outliers = None
    if squash and not exact:
        to_places = number is None and all(value is None for value in extra.values())
        sample, outliers = set_apart(sample, applied, whole_places=to_places)
        if applied and warn and lib.checks:
            core = (outliers.row.weights > 0) & ~outliers.far if outliers else sample.weights > 0
            warn_if_flattened(sample.keys, sample.z, core)
    checked = None if exact else positive("eps", by_row, eps, advice=" Only all of eps may be 0.")
    options = stopping(sample.x, tol, MAX_ITER, warn, False, Focus.MASS)
    how = Settings(lib.in_grad_mode(checked), options, check_iters(iters))
    least = None if known is None or isotonic else known.min(initial=1)
    padded = weights is not None or ends is not None or outliers is not None
    isotonic = isotonic and not exact
    return Call(sample, ends, outliers, how, arrays, least, number, axis, squash, isotonic, padded)


def _is_isotonic(method: object, **only_for_sinkhorn: object) -> bool:
    if not isinstance(method, str) or method not in ("sinkhorn", "isotonic"):
        raise ValueError(f"method is {method!r}, but must be 'sinkhorn' or 'isotonic'.")
    for name, value in only_for_sinkhorn.items():
        if value is not None and method == "isotonic":
            raise ValueError(
                f'{name} was given, but method="isotonic" has none: it is an exact projection on '
                f'the n ranks. Leave {name} out, or use method="sinkhorn".'
            )
    return method == "isotonic"


def _even_targets(size: Array, m: int, count: Array, descending: bool) -> Targets:
    """``size`` even steps on [0, 1] that share the mass ``count``, padded to m."""
    lib = library(size)
    j = lib.arange(m, size, size.dtype)
    y = lib.at_most(j / lib.at_least(size - 1, 1.0), 1.0)
    return Targets(
        1 - y if descending else y, lib.xp.where(j < size, count / size, 0.0), descending
    )


def default_targets(sample: Sample, descending: bool) -> Targets:
    return _even_targets(sample.size, sample.x.shape[-1], sample.size, descending)


def targets_for(call: Call, descending: bool) -> Targets:
    """The targets of the whole row."""
    sample, y, number = call.row, call.arrays.get("targets"), call.number
    lib = library(sample.x)
    if y is None and number is None:
        return default_targets(sample, descending)
    if y is not None:
        if y.ndim != 1 or y.shape[0] == 0:
            raise ValueError(
                f"targets has shape {tuple(y.shape)}, but must be a count or a vector."
            )
        number = y.shape[0]
    assert number is not None
    even = _even_targets(lib.full((1,), number, sample.x), number, sample.size, descending)
    if y is None:
        return even

    def explain(fine: Host, y: Host) -> str:
        (j,), place = first_at(~fine)
        return (
            f"targets{place} is {y[j]}, but targets must be finite and increase. For the reverse "
            "order, pass descending=True."
        )

    rising = y > lib.xp.concat([lib.full((1,), -math.inf, y), y[:-1]])
    y = nan_unless(y, require(rising & lib.xp.isfinite(y), explain, y))
    y = centred(y) if call.how.iters is None else y
    return even._replace(y=lib.xp.flip(y) if descending else y)


def core_targets(call: Call, targets: Targets) -> Targets:
    """Those of the row's ``targets`` that the outliers leave. Default ones start at place 1."""
    if call.outliers and call.has_default_targets:
        return default_targets(call.sample, targets.descending)
    return targets_left(targets, call.outliers, stretch=True)


def reduced_match_for(
    call: Call, factor: float, match: Matcher[Matched]
) -> tuple[Matched, Array] | None:
    """A match to quadrature nodes, if they can stand for the targets."""
    sample, how, eps = call.sample, call.how, call.least_eps
    if not call.has_default_targets or how.iters is not None or not eps:
        return None
    lib, gap = library(sample.z), quadrature.WIDEST_SQUASHED_GAP
    if call.squash is None:
        spans = peek(lib.largest(sample.z) - lib.least(sample.z))
        if spans is None:
            return None
        gap = float(spans.max(initial=0))
    return quadrature.reduced_match(
        match, sample, how, *quadrature.node_counts(eps, how.options.tol, gap, factor)
    )
