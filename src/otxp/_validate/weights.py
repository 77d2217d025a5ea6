"""Checks of weights: their shape, their signs, and that two total masses agree."""

import math

import numpy as np

from .._backend import Array, Host, library, ulp
from .._errors import Valid, all_in_stack, first_at, require
from .arrays import FLOAT32_ULP

# Masses this close count as equal in any dtype: it is 64 roundings of float32, far below its tol.
SAME_MASS = 2.0**-17
# In a float32 call, the sums of float64 fractions may differ by this much, as they do when read
# from a file with few decimals. It is just below the default tol of float32.
NEARLY_SAME_MASS = 9e-5
# Each term may round a sum once, but these errors mostly cancel, and stay below this share of it.
MOST_SUM_ERROR = 1e-3


def as_weights(name: str, weights: Array | None, size: int, what: str, like: Array) -> Array:
    """One weight for each of ``size`` points. ``what`` names them, as in "x has {} points"."""
    if weights is None:
        return library(like).full((size,), 1 / size, like)
    if weights.ndim == 0 or weights.shape[-1] != size:
        like_points = "cost" in what and weights.ndim == 2 and weights.shape[-1] == like.shape[-1]
        hint = " For two sets of points, pass otxp.PointCloud(x, y)." if like_points else ""
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}, but {what.format(size)}. "
            f"Give one weight for each, along the last axis, or None for uniform weights.{hint}"
        )
    return weights


def require_weights(name: str, weights: Array) -> Valid:
    """Require weights that are finite and not negative, with a positive sum."""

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

    return require(library(weights).compiled(_are_weights, weights), explain, weights)


def _are_weights(weights: Array) -> Array:
    lib = library(weights)
    mass = lib.total(weights)
    return (lib.least(weights) >= 0) & (mass > 0) & (mass < math.inf)


def normalised(name: str, weights: Array) -> tuple[Array, Valid]:
    """Check the weights, and scale them to mass 1."""
    valid = require_weights(name, weights)
    return weights / library(weights).total(weights), valid


def normalised_mixture(
    name: str, measures: Array, shares: Array, finite: Array | bool = True
) -> tuple[Array, Array, Valid]:
    """`normalised` for a barycenter's k ``measures`` (..., k, n) and their ``shares`` (..., k).

    A measure whose share is 0 may be padding, and hold anything. It is replaced by a uniform one,
    and its share gets no derivative. But if its weights are valid, and its points are ``finite``
    (..., k, 1), it is kept, because the derivative with respect to its share depends on it.
    """
    lib, valid = library(measures), require_weights("weights", shares)
    padding = is_padding(measures, shares, finite)
    measures, each = normalised(name, lib.xp.where(padding, 1.0, measures))
    shares = lib.xp.where(padding[..., 0], 0.0, shares)
    return measures, shares / lib.total(shares), valid & all_in_stack(each)


def is_padding(measures: Array, shares: Array, finite: Array | bool) -> Array:
    """Which measures `normalised_mixture` replaces, (..., k, 1)."""
    return (shares[..., None] == 0) & ~(_are_weights(library(shares).constant(measures)) & finite)


def require_balanced(a: Array, b: Array, given: dict[str, float]) -> Valid:
    """Require weights of equal mass, but for rounding.

    ``given`` has the `ulp` that "a" and "b" came with, and lacks those that the caller left out.
    """
    # Each weight was rounded once, when it was stored. Whoever normalised the weights took their
    # sum in float32 or better, and each term may have rounded that.
    lib, terms, coarsest = library(a), a.shape[-1] + b.shape[-1], max(ulp(a), 0.0, *given.values())
    rounding = max(2 * coarsest, min(terms * min(coarsest, FLOAT32_ULP), MOST_SUM_ERROR))
    strict = min(rounding, SAME_MASS)

    def explain(equal: Host, a: Host, b: Host) -> str:
        index, place = first_at(~equal[..., 0])
        digits = 2 - int(math.log10(strict))
        sums = [float(f"{np.sum(x[index], dtype=float):.{digits}g}") for x in (a, b)]
        return (
            f"a{place} sums to {sums[0]} but b{place} sums to {sums[1]}. Normalise them, or pass "
            "rho= to sinkhorn for unbalanced transport, or mass= for partial transport."
        )

    if not given:
        return True
    integers = len(given) == 2 and not any(given.values())
    if not integers and lib.known(lib.compiled(_are_balanced, a, b, rounding=strict)):
        return True
    valid = require_weights("a", a) & require_weights("b", b)
    equal = lib.compiled(_equal_masses, a, b, rounding=strict)
    if integers:  # While their sums are exact, a difference of one is no rounding.
        equal = equal & ((lib.total(a) == lib.total(b)) | (lib.total(a) >= 2 / ulp(a)))
    # Only fractions may differ by more than `strict`: whole numbers were not rounded when stored.
    for name, weights in ("a", a), ("b", b):
        if own := given.get(name, 0.0):
            allowed = rounding if own >= FLOAT32_ULP else min(rounding, NEARLY_SAME_MASS)
            close = lib.compiled(_equal_masses, a, b, rounding=allowed)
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
