"""The door: every cost and its weights are checked here, once. Code behind it trusts them."""

import math
from typing import Any

import numpy as np

from ._arrays import Array, Record, as_arrays, library, ulp
from ._checks import broadcast_batches, first_at, require, require_memory, require_weights
from ._costs.base import Cost
from ._costs.cloud import PointCloud, between
from ._costs.dense import Dense

# The cost, a kernel or a plan, and the scratch beside them.
MATRICES_NEEDED = 2.5


class Problem(Record):
    """A checked cost and weights, with the same batch axes.

    While tracing nothing can raise, so a bad problem gets NaN for ``a``, which spoils all results.
    """

    cost: Cost
    a: Array
    b: Array


def admit(
    cost: Any, a: Any, b: Any, *, balanced: bool = True, **numbers: Any
) -> tuple[Problem, list[Array]]:
    """Check a problem. ``numbers``, one per problem or None, come back with shape (..., 1)."""
    is_cloud = isinstance(cost, PointCloud)
    given = {"x": cost.x, "y": cost.y} if is_cloud else {"cost": cost}
    arrays, ulps = as_arrays(given, a=a, b=b, **numbers)
    data, (a, b, *scalars) = arrays[: len(given)], arrays[len(given) :]
    data = _as_points(*data) if is_cloud else _as_matrix(*data)
    like, lib = data[0], library(data[0])
    n, m = (data[0].shape[-2], data[1].shape[-2]) if is_cloud else like.shape[-2:]
    a, b = _as_weights("a", a, n, "rows", like), _as_weights("b", b, m, "columns", like)

    batch = broadcast_batches(
        **{name: x.shape[:-2] for name, x in zip(given, data, strict=True)},
        a=a.shape[:-1],
        b=b.shape[:-1],
        **{name: x.shape for name, x in zip(numbers, scalars, strict=True) if x is not None},
    )
    require_memory(f"A cost of shape {(*batch, n, m)}", (*batch, n, m), like, MATRICES_NEEDED)

    def spread(x: Array, axes: int) -> Array:
        shape = (*batch, *x.shape[x.ndim - axes :])
        return x if tuple(x.shape) == shape else lib.xp.broadcast_to(x, shape)

    a, b, data = spread(a, 1), spread(b, 1), [spread(x, 2) for x in data]
    sound = require_weights("a", a) & require_weights("b", b)
    if balanced:
        coarsest = max(ulp(like), ulps.get("a", 0.0), ulps.get("b", 0.0))
        sound = sound & _require_equal_masses(a, b, coarsest)
    if is_cloud:
        (x, sound_x), (y, sound_y) = (
            admit_points(name, points, weights, directions=cost.metric == "cosine")
            for name, points, weights in zip("xy", data, (a, b), strict=True)
        )
        sound = sound & sound_x & sound_y
        build = lib.compiled if isinstance(cost.metric, str) else _call
        inner = build(between, x, y, b, metric=cost.metric)
    else:
        inner = Dense(data[0])
    if isinstance(inner, Dense) and not (is_cloud and isinstance(cost.metric, str)):
        inner, sound_cost = _admit_entries(inner.matrix, a, b)
        sound = sound & sound_cost

    problem = Problem(inner, *lib.compiled(_final_weights, a, b, sound, balanced=balanced))
    scalars = [x if x is None else lib.snapshot(spread(x, 0))[..., None] for x in scalars]
    return lib.in_grad_mode(problem), list(lib.in_grad_mode(tuple(scalars)))


def _call(fn: Any, *arrays: Array, **static: Any) -> Any:
    """A user's metric may close over tracers, or be new at each call, so it is not compiled."""
    return fn(*arrays, **static)


def _as_matrix(cost: Array) -> list[Array]:
    if cost.ndim < 2 or 0 in cost.shape[-2:]:
        raise ValueError(
            f"cost has shape {tuple(cost.shape)}, but must be (..., n, m) with n and m at least 1. "
            "For points, pass otxp.PointCloud(x, y)."
        )
    return [cost]


def _as_points(x: Array, y: Array) -> list[Array]:
    """Points as (..., n, d), after a check of their shapes."""
    points = [p[:, None] if p.ndim == 1 else p for p in (x, y)]
    for name, given, p in zip("xy", (x, y), points, strict=True):
        if p.ndim < 2 or 0 in p.shape[-2:]:
            raise ValueError(
                f"{name} has shape {tuple(given.shape)}, but must be (..., n, d) or (n,), with n "
                "and d at least 1."
            )
    if points[0].shape[-1] != points[1].shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and y has shape {tuple(y.shape)}, so their points "
            "differ in dimension. Points are (..., n, d); a batch of lines is (..., n, 1)."
        )
    return points


def _as_weights(name: str, weights: Array, size: int, axis: str, like: Array) -> Array:
    if weights is None:
        return library(like).full((size,), 1 / size, like)
    if weights.ndim == 0 or weights.shape[-1] != size:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}, but the cost has {size} {axis}. "
            "Give one weight for each, along the last axis."
        )
    return weights


def _require_equal_masses(a: Array, b: Array, coarsest: float) -> Array:
    # Weights are rounded once when stored. Their sum, which is taken in float32 or better, may be
    # rounded once for each term, though long sums are never that unlucky.
    terms = a.shape[-1] + b.shape[-1]
    rounding = max(2 * coarsest, min(terms * min(coarsest, 2.0**-23), 1e-3))

    def explain(equal: Any, a: Any, b: Any) -> str:
        index, place = first_at(~equal[..., 0])
        sums = [
            float(f"{np.sum(x[index], dtype=float):.{1 - int(math.log10(rounding))}g}")
            for x in (a, b)
        ]
        return (
            f"a{place} sums to {sums[0]} but b{place} sums to {sums[1]}. Normalise them, or pass "
            "rho= to sinkhorn for unbalanced transport."
        )

    return require(library(a).compiled(_equal_masses, a, b, rounding=rounding), explain, a, b)


def _equal_masses(a: Array, b: Array, *, rounding: float) -> Array:
    lib = library(a)
    return lib.xp.abs(lib.total(a) - lib.total(b)) <= rounding * lib.total(a)


def _final_weights(a: Array, b: Array, sound: Array, *, balanced: bool) -> tuple[Array, Array]:
    """Copies of the weights, with b at exactly the mass of a."""
    lib = library(a)
    a = a * lib.xp.where(sound, 1.0, lib.xp.full_like(a[..., :1], math.nan))
    return a, b * (lib.total(a) / lib.total(b)) if balanced else lib.snapshot(b)


def admit_points(name: str, x: Array, a: Array, *, directions: bool = False) -> tuple[Array, Array]:
    """A copy of the points in which unusable ones at zero weights are replaced; and soundness."""
    x, original = library(x).compiled(_usable_points, x, a, directions=directions), x

    def explain(fine: Any, x: Any) -> str:
        index, place = first_at(~fine)
        kind = "nonzero, finite" if directions else "finite"
        return (
            f"{name}{place} is {np.array2string(x[index], threshold=6)}, but points must be {kind} "
            f"and small enough to square in {x.dtype}. Mend it, or give it weight zero."
        )

    return x[0], require(x[1], explain, original)


def _usable_points(x: Array, a: Array, *, directions: bool) -> tuple[Array, Array]:
    lib = library(x)
    xp, info = lib.xp, lib.xp.finfo(x.dtype)
    squares = lib.dot(*lib.constant((x, x)))
    usable = squares < info.max / 8
    if directions:
        usable = usable & (squares >= info.smallest_normal)
    return xp.where(usable, x, 1.0), usable[..., 0] | (a == 0)


def _admit_entries(cost: Array, a: Array, b: Array) -> tuple[Dense, Array]:
    """Refuse NaN and -inf, except at zero weights, where they become forbidden pairs."""
    lib = library(cost)
    clean = lib.compiled(_above_minus_infinity, cost)
    if lib.known(clean):
        return Dense(cost), clean

    def explain(_: Any, cost: Any, a: Any, b: Any) -> str:
        index, place = first_at(~(cost > -np.inf) & (a[..., :, None] > 0) & (b[..., None, :] > 0))
        return (
            f"cost{place} is {cost[index]}, but costs must be finite, or +inf for a forbidden "
            "pair. Mend it, or give its row or column weight zero."
        )

    mended, fine = lib.compiled(_mended_entries, cost, a, b)
    return Dense(mended), require(fine, explain, cost, a, b)


def _above_minus_infinity(cost: Array) -> Array:
    lib = library(cost)
    return lib.xp.min(lib.constant(cost), axis=(-2, -1))[..., None] > -math.inf


def _mended_entries(cost: Array, a: Array, b: Array) -> tuple[Array, Array]:
    xp = library(cost).xp
    fine = cost > -math.inf
    rows_fine = xp.all(fine | (b[..., None, :] == 0), axis=-1)
    return xp.where(fine, cost, math.inf), rows_fine | (a == 0)
