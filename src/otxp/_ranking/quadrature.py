"""A few targets that stand in for n evenly spaced ones.

As a function of the target y, the optimal potential is -eps log sum_i c_i exp(2 y z_i / eps) plus
a quadratic. That is analytic, so sums over the n targets can be taken by the Gauss quadrature of
their uniform measure, and the sorted values can be interpolated from Chebyshev points. Both
converge at a rate set by the nearest singularity. A gap of width d between the values z puts one
at the distance pi eps / (2 d) from the real line.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from .._backend import Array, library
from .._compiled import replaceable, run_detached
from .._core.problem import ROWS
from .._errors import require_memory
from .._sinkhorn.scaling import scaling_of
from .._sinkhorn.unrolled import Unrolled
from .._validate.arrays import peek
from .._validate.ranking import Sample
from .matching import Means, Settings, Soft, Targets, on_line

# No gap between squashed values is wider: one from -s to t deviations needs s t <= 1.
WIDEST_SQUASHED_GAP = 0.55
# The error that a singularity leaves is about this many times exp(-2 pi eps nodes / gap): in ranks
# over n, and in sorted values over their range. Measured on two tight clusters, the worst case.
RANK_FACTOR, SORT_FACTOR = 0.03, 0.5
# The Jacobi matrix, its eigenvectors, and the scratch beside them.
JACOBI_MATRICES = 8
# A heavy-tailed row seldom has this many outliers, so a batch of them has no more sizes.
NEARLY_FULL = 8

Matched = TypeVar("Matched", bound=Soft | Means)
Matcher: TypeAlias = Callable[[Sample, Targets, Settings], Matched]


def node_counts(eps: float, tol: float, gap: float, factor: float) -> tuple[int, int]:
    """How many nodes will do for data without gaps, and how many are safe up to ``gap``."""
    digits = max(math.log(factor / (3 * tol)), 1.0)
    smooth = 8 + math.sqrt(digits / eps)  # To resolve a Gaussian of variance eps / 2.
    safe = max(smooth, digits * gap / (2 * math.pi * eps))
    # Rounded up, so that a changing eps or range seldom changes the shapes.
    return 8 * math.ceil(smooth / 8), 8 * math.ceil(safe / 8)


@replaceable("quadrature.remembered_targets", lambda *_: 1, least=1)
def gauss_targets(count: Array, *, nodes: int) -> tuple[Array, Array]:
    """Nodes and weights for ``count`` (..., 1) even steps on [0, 1] (Golub and Welsch, 1969).

    With no more steps than nodes, the Jacobi matrix splits: the steps themselves come out, and the
    other nodes get no weight.
    """
    lib = library(count)
    xp, wide = lib.xp, lib.floats(count)[1]
    n, k = xp.astype(count, wide), lib.arange(nodes, count, wide)
    squares = k**2 * lib.at_least(n**2 - k**2, 0.0) / xp.abs(16 * k**2 - 4)
    beside = xp.sqrt(squares) / lib.at_least(n - 1, 1.0)
    below = beside[..., None] * xp.astype(k[:, None] == k + 1, wide)
    diagonal = xp.where(k < n, xp.where(n > 1, 0.5, xp.zeros_like(n)), 2 + k)
    jacobi = below + below.mT + diagonal[..., None] * xp.astype(k[:, None] == k, wide)
    y, vectors = lib.eigh(jacobi)
    weights = xp.where(y < 1.5, vectors[..., 0, :] ** 2, 0.0)
    return xp.astype(lib.clip(y, 0.0, 1.0), count.dtype), xp.astype(n * weights, count.dtype)


def _targets(size: Array, *, n: int, nodes: int) -> tuple[Array, Array]:
    """`gauss_targets`. Traced rows are mostly full or nearly so, and then a few rules will do."""
    lib, each = library(size), functools.partial(gauss_targets, nodes=nodes)

    def shared(size: Array) -> tuple[Array, Array]:
        y, b = (
            lib.xp.reshape(x, (1,) * (size.ndim - 1) + (-1,)) for x in each(lib.full((1,), n, size))
        )
        return y + 0 * size, b + 0 * size

    def looked_up(size: Array) -> tuple[Array, Array]:
        sizes = n - lib.arange(NEARLY_FULL, size, size.dtype)[:, None]
        y, b = (
            lib.xp.sum(lib.xp.where(size[..., None] == sizes, x, 0.0), axis=-2)
            for x in each(lib.at_least(sizes, 1.0))
        )
        return y, b

    def ragged(size: Array) -> tuple[Array, Array]:
        if math.prod(size.shape) <= NEARLY_FULL:
            return each(size)
        return lib.either(size > n - NEARLY_FULL, looked_up, each, size)

    if not lib.traces or size.ndim == 1:
        return each(size)
    return lib.either(size == n, shared, ragged, size)


def reduced_match(
    match: Matcher[Matched], sample: Sample, how: Settings, first: int, safe: int
) -> tuple[Matched, Array] | None:
    """Match with as few nodes as the result shows to be enough, and return them too.

    Return None if it takes as many as there are targets.
    """
    lib = library(sample.x)
    if min(first, safe) >= sample.x.shape[-1]:
        return None
    # A check and a second try take longer than going straight to a size that is not much larger.
    check = safe > 2 * first and all(peek(x[..., :1]) is not None for x in (sample.size, sample.z))
    nodes = first if check else safe
    while nodes < sample.x.shape[-1]:
        _require_room(sample.size, nodes)
        y, b = lib.compiled(_targets, sample.size, n=sample.x.shape[-1], nodes=nodes)
        matching = match(sample, Targets(y, b), how)
        if nodes == safe or how.eps is None:
            return matching, y
        f = lib.constant(matching.potential())
        batched = sample._replace(size=lib.xp.broadcast_to(sample.size, (*f.shape[:-1], 1)))
        tail = run_detached(_unresolved, batched, f, how.eps, points=2 * nodes)
        if lib.known(tail <= how.options.tol):
            return matching, y
        nodes = 2 * nodes if 3 * nodes < safe else safe
    return None


def _require_room(count: Array, nodes: int) -> None:
    lib = library(count)
    copies = (
        JACOBI_MATRICES * lib.xp.finfo(lib.floats(count)[1]).bits / lib.xp.finfo(count.dtype).bits
    )
    what, shape = f"At this eps, a quadrature of {nodes:,} nodes", (*count.shape[:-1], nodes, nodes)
    require_memory(what, shape, count, copies, "Raise eps, or pass eps=0 for the exact limit.")


def _angles(points: int, like: Array) -> Array:
    return (library(like).arange(points, like, like.dtype) + 0.5) * (math.pi / points)


def _averages(sample: Sample, f: Array, eps: Array, values: Array, points: int) -> Array:
    """The averages of ``values`` (..., n, k) that targets at the Chebyshev points would get."""
    xp = library(f).xp
    y = xp.broadcast_to((1 - xp.cos(_angles(points, f))) / 2, (*f.shape[:-1], points))
    problem = on_line(y, sample.z, xp.ones_like(y), sample.weights, eps)
    coupling = Unrolled(problem, scaling_of(problem, f)[0])
    return coupling.averages(values, side=ROWS)


def _unresolved(sample: Sample, f: Array, eps: Array, *, points: int) -> Array:
    """The size of the last Chebyshev coefficients of the sorted x and z, over their ranges."""
    lib = library(f)
    xp = lib.xp

    def in_unit_range(x: Array) -> Array:
        low = -lib.largest(-x)
        return (x - low) / lib.at_least(
            lib.largest(x) - low, float(xp.finfo(x.dtype).smallest_normal)
        )

    values = xp.stack([in_unit_range(sample.x), in_unit_range(sample.z)], axis=-1)
    averages = _averages(sample, f, eps, values, points)
    # Near the last degree the coefficients alias and cancel, so look a little below it. The sum
    # also stands for the neglected ones, which decay slowly where it matters.
    wide = xp.astype(f, lib.floats(f)[1])
    degrees = lib.arange(points // 8, wide, wide.dtype) + (points - points // 8)
    cosines = xp.cos(degrees[:, None] * _angles(points, wide))
    coefficients = lib.matmul(cosines, xp.astype(averages, wide.dtype)) * (2 / points)
    return xp.astype(xp.sum(xp.abs(coefficients), axis=-2), f.dtype)


def interpolated_sort(sample: Sample, f: Array, eps: Array, y: Array, *, points: int) -> Array:
    """The sorted values at the targets ``y`` (..., n), by the barycentric formula."""
    lib = library(f)
    xp, angles = lib.xp, _angles(points, f)
    signs = 1 - 2 * (lib.arange(points, f, f.dtype) % 2)

    def interpolate(y: Array, given: tuple[Array, ...]) -> tuple[Array, None]:
        nodes, weights, averages = given
        apart = y - nodes
        terms = weights / xp.where(apart == 0, 1e-20, apart)
        return lib.matmul(terms / lib.total(terms), averages), None

    shape, y = (*f.shape[:-1], 1, points), xp.broadcast_to(y, f.shape)
    given = [xp.broadcast_to(x, shape) for x in ((1 - xp.cos(angles)) / 2, signs * xp.sin(angles))]

    def at_targets(x: Array) -> Array:
        averages = _averages(sample, f, eps, x[..., None], points)
        return lib.stream_rows(interpolate, y[..., None], (*given, averages), points)[0][..., 0]

    return sample.averaged(at_targets)
