"""Checks of weights: their shape, their signs, and that two masses agree."""

import math

import numpy as np

from .._backend import Array, Host, library, ulp
from .._errors import Valid, first_at, require

# Masses this close are equal in any dtype: it is 64 roundings of float32, and far below its tol.
SAME_MASS = 2.0**-17
# In a float32 call, fractions may differ by this much, as when read from a file with few decimals.
NEARLY_SAME_MASS = 9e-5  # Just below its tol.


def as_weights(name: str, weights: Array | None, size: int, what: str, like: Array) -> Array:
    """One weight for each of ``size`` points. ``what`` names them, as in "x has {} points"."""
    if weights is None:
        return library(like).full((size,), 1 / size, like)
    if weights.ndim == 0 or weights.shape[-1] != size:
        like_points = "cost" in what and weights.ndim == 2 and weights.shape[-1] == like.shape[-1]
        hint = " For two sets of points, pass otxp.PointCloud(x, y)." if like_points else ""
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}, but {what.format(size)}. "
            f"Give one weight for each, along the last axis.{hint}"
        )
    return weights


def require_weights(name: str, weights: Array) -> Valid:
    def explain(fine: Host, weights: Host) -> str:
        bad = ~(np.isfinite(weights) & (weights >= 0))
        if bad.any():
            index, place = first_at(bad)
            return (
                f"{name}{place} is {weights[index]}, but weights must be finite and not negative."
            )
        index, place = first_at(~fine[..., 0])
        return (
            f"{name}{place} sums to {weights[index].sum()}, but weights need a positive, finite "
            "mass. Leave them out for uniform weights."
        )

    return require(library(weights).compiled(are_weights, weights), explain, weights)


def are_weights(weights: Array) -> Array:
    lib = library(weights)
    mass = lib.total(weights)
    return (lib.least(weights) >= 0) & (mass > 0) & (mass < math.inf)


def require_balanced(a: Array, b: Array, given: dict[str, float]) -> Valid:
    """Require weights of equal mass. ``given`` has the `ulp` of those that were not left out."""
    # Weights are rounded once when stored. Their sum, which is taken in float32 or better, may be
    # rounded once for each term, though long sums are never that unlucky.
    lib, terms, coarsest = library(a), a.shape[-1] + b.shape[-1], max(ulp(a), 0.0, *given.values())
    rounding = max(2 * coarsest, min(terms * min(coarsest, 2.0**-23), 1e-3))
    strict = min(rounding, SAME_MASS)

    def explain(equal: Host, a: Host, b: Host) -> str:
        index, place = first_at(~equal[..., 0])
        sums = [
            float(f"{np.sum(x[index], dtype=float):.{2 - int(math.log10(strict))}g}")
            for x in (a, b)
        ]
        return (
            f"a{place} sums to {sums[0]} but b{place} sums to {sums[1]}. Normalise them, or pass "
            "rho= to sinkhorn for unbalanced transport, or mass= for partial transport."
        )

    counts = len(given) == 2 and not any(given.values())
    if not given or (not counts and lib.known(lib.compiled(_are_balanced, a, b, rounding=strict))):
        return True
    valid = require_weights("a", a) & require_weights("b", b)
    equal = lib.compiled(_equal_masses, a, b, rounding=strict)
    if counts:  # While their sums are exact, a difference of one is no rounding.
        equal = equal & ((lib.total(a) == lib.total(b)) | (lib.total(a) >= 2 / ulp(a)))
    # Whole numbers were not rounded. Only fractions that came in a coarse dtype get all the room.
    for name, weights in ("a", a), ("b", b):
        if own := given.get(name, 0.0):
            room = rounding if own >= 2.0**-23 else min(rounding, NEARLY_SAME_MASS)
            close = lib.compiled(_equal_masses, a, b, rounding=room)
            whole = lib.compiled(_are_counts, weights, limit=2 / max(own, ulp(a)))
            equal = equal | (close & ~whole)
    return valid & require(equal, explain, a, b)


def _are_balanced(a: Array, b: Array, *, rounding: float) -> Array:
    """All the checks in one, so that good input waits for its device only once."""
    lib, mass = library(a), library(a).total(a)
    signs = lib.xp.minimum(lib.least(a), lib.least(b)) >= 0
    return signs & (lib.xp.abs(mass - lib.total(b)) < rounding * mass)


def _are_counts(weights: Array, *, limit: float) -> Array:
    """Whether all weights are whole numbers that their dtype holds exactly."""
    xp = library(weights).xp
    return xp.all((weights == xp.round(weights)) & (weights < limit), axis=-1, keepdims=True)


def _equal_masses(a: Array, b: Array, *, rounding: float) -> Array:
    lib = library(a)
    return lib.xp.abs(lib.total(a) - lib.total(b)) <= rounding * lib.total(a)
