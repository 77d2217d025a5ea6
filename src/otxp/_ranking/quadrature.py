"""A few targets that stand in for n evenly spaced ones, so that the time is linear in n.

As a function of the target y, the optimal potential is -eps log sum_i c_i exp(2 y z_i / eps) plus
a quadratic. That is analytic, so sums over the n targets can be taken by the Gauss quadrature of
their uniform measure, and the sorted values can be interpolated from Chebyshev points. Both
converge at a rate set by the nearest singularity. A gap of width d between the values z puts one
at the distance pi eps / (2 d) from the real line.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .._backend import Array, Host, arange, library
from .._compiled import run_detached
from .._core.problem import ROWS
from .._errors import require_memory
from .._sinkhorn.scaling import scaling_of
from .._sinkhorn.unrolled import Unrolled
from .matching import MeanTargets, Settings, SoftMatch, Targets, problem_on_line
from .sample import Sample, extent

# No gap between squashed values is wider. By Cantelli's inequality, a gap from -s to t deviations
# needs s t <= 1.
WIDEST_SQUASHED_GAP = 0.55
# The error that a singularity leaves is about this many times exp(-2 pi eps nodes / gap): in ranks
# over n, and in sorted values over their range. Measured on two tight clusters, the worst case.
RANK_FACTOR, SORT_FACTOR = 0.03, 0.5
# Finding a rule takes this many square matrices: the Jacobi matrix, its eigenvectors, and scratch.
JACOBI_MATRICES = 8
# This many rules are cached, which is enough for every length in a ragged batch of a thousand
# values. They take about a megabyte.
CACHED_RULES = 1024
# A traced program holds the rules for rows that lack fewer values than this. Even a heavy-tailed
# row seldom loses more to outliers.
NEARLY_FULL = 8

Match = TypeVar("Match", bound=SoftMatch | MeanTargets)


def node_counts(eps: float, tol: float, gap: float, factor: float) -> tuple[int, int]:
    """How many nodes will do for data without gaps, and how many are safe up to ``gap``."""
    digits = max(math.log(factor / (3 * tol)), 1.0)
    smooth = 8 + math.sqrt(digits / eps)  # These resolve a Gaussian of variance eps / 2.
    safe = max(smooth, digits * gap / (2 * math.pi * eps))
    # They are rounded up, so that a changing eps or range seldom makes JAX compile again.
    return 8 * math.ceil(smooth / 8), 8 * math.ceil(safe / 8)


def match_to_nodes(
    match: Callable[[Sample, Targets, Settings], Match], sample: Sample, settings: Settings,
    first: int, safe: int,
) -> tuple[Match, Array] | None:  # fmt: skip
    """``match`` the sample to quadrature nodes, and return the nodes too.

    It tries ``first`` nodes, and more until the result shows that they were enough or until they
    are ``safe``. It returns None if that takes as many nodes as there are targets.
    """
    lib, n = library(sample.x), sample.x.shape[-1]
    if first >= n:
        return None
    # A check and a second try take longer than going straight to a size that is not much larger.
    can_check = safe > 2 * first and all(
        lib.peek(x[..., :1]) is not None for x in (sample.size, sample.z)
    )
    nodes = first if can_check else safe
    while nodes < n:
        _require_memory(sample.size, nodes)
        y, b = run_detached(gauss_targets, sample.size, n=n, nodes=nodes)
        matching = match(sample, Targets(y, b), settings)
        if nodes == safe or _is_resolved(sample, matching.potential(), settings, nodes):
            return matching, y
        nodes = 2 * nodes if 3 * nodes < safe else safe
    return None


def _require_memory(size: Array, nodes: int) -> None:
    lib = library(size)
    widening = lib.xp.finfo(lib.floats(size)[1]).bits / lib.xp.finfo(size.dtype).bits
    what, shape = f"At this eps, a quadrature of {nodes:,} nodes", (*size.shape[:-1], nodes, nodes)
    advice = "Raise eps, or pass eps=0 for the exact limit."
    require_memory(what, shape, size, JACOBI_MATRICES * widening, advice)


def gauss_targets(size: Array, *, n: int, nodes: int) -> tuple[Array, Array]:
    """The nodes and weights that stand for ``size`` (..., 1) even steps on [0, 1], at most ``n``.

    Finding a rule takes longer than a small solve, so it comes from the cache where it can.
    """
    lib, compute = library(size), functools.partial(_gauss_rule, nodes=nodes)
    if isinstance(size, np.ndarray):
        rules = np.array([_cached_rule(k, nodes) for k in size.ravel().tolist()], size.dtype)
        rules = rules.reshape(*size.shape[:-1], 2, nodes)
        return rules[..., 0, :], rules[..., 1, :]
    if not lib.traces:  # Reading the sizes would wait for the device.
        return compute(size)
    count = min(NEARLY_FULL, max(math.prod(size.shape), 1))
    table = np.array([_cached_rule(max(n - missing, 1), nodes) for missing in range(count)])

    def look_up(size: Array) -> tuple[Array, Array]:
        missing = lib.xp.astype(n - size[..., 0], lib.xp.int32)
        rules = lib.from_numpy(table, size, size.dtype)[missing]
        return rules[..., 0, :], rules[..., 1, :]

    return lib.either(size > n - count, look_up, compute, size)


@functools.lru_cache(CACHED_RULES)
def _cached_rule(size: float, nodes: int) -> Host:
    return np.array(_gauss_rule(np.array([size], float), nodes=nodes))


def _gauss_rule(size: Array, *, nodes: int) -> tuple[Array, Array]:
    """`gauss_targets`, from the eigenvectors of the Jacobi matrix (Golub and Welsch, 1969).

    With no more steps than nodes, that matrix splits in two blocks. The first gives the steps
    themselves. The second gets a diagonal of 2 and above, by which its nodes are found and dropped.
    """
    lib = library(size)
    xp, wide = lib.xp, lib.floats(size)[1]
    n, k = xp.astype(size, wide), arange(nodes, size, wide)
    squares = k**2 * lib.at_least(n**2 - k**2, 0.0) / xp.abs(16 * k**2 - 4)
    off_diagonal = xp.sqrt(squares) / lib.at_least(n - 1, 1.0)
    below = off_diagonal[..., None] * xp.astype(k[:, None] == k + 1, wide)
    diagonal = xp.where(k < n, xp.where(n > 1, 0.5, xp.zeros_like(n)), 2 + k)
    jacobi = below + below.mT + diagonal[..., None] * xp.astype(k[:, None] == k, wide)
    y, vectors = lib.xp.linalg.eigh(jacobi)
    weights = xp.where(y < 1.5, vectors[..., 0, :] ** 2, 0.0)
    return xp.astype(lib.clip(y, 0.0, 1.0), size.dtype), xp.astype(n * weights, size.dtype)


def interpolated_sort(sample: Sample, f: Array, eps: Array, y: Array, *, points: int) -> Array:
    """The sorted values at the targets ``y`` (..., n), for the potential ``f`` on the sample.

    They are computed at so many Chebyshev ``points``, and interpolated by the barycentric formula.
    """
    lib = library(f)
    xp, angles = lib.xp, _chebyshev_angles(points, f)
    signs = 1 - 2 * (arange(points, f, f.dtype) % 2)

    def interpolate(y: Array, given: tuple[Array, ...]) -> tuple[Array, None]:
        nodes, weights, averages = given
        # A target that falls on a node gets that node's value, whose term dwarfs the others.
        offsets = y - nodes
        terms = weights / xp.where(offsets == 0, 1e-20, offsets)
        return lib.matmul(terms / lib.total(terms), averages), None

    shape, y = (*f.shape[:-1], 1, points), xp.broadcast_to(y, f.shape)
    given = [xp.broadcast_to(x, shape) for x in ((1 - xp.cos(angles)) / 2, signs * xp.sin(angles))]

    def at_targets(x: Array) -> Array:
        averages = _chebyshev_averages(sample, f, eps, x[..., None], points)
        return lib.stream_rows(interpolate, y[..., None], (*given, averages), points)[0][..., 0]

    return sample.averaged(at_targets)


def _chebyshev_angles(points: int, like: Array) -> Array:
    return (arange(points, like, like.dtype) + 0.5) * (math.pi / points)


def _chebyshev_averages(sample: Sample, f: Array, eps: Array, values: Array, points: int) -> Array:
    """The averages of ``values`` (..., n, k) that targets at the Chebyshev points would get."""
    xp = library(f).xp
    y = xp.broadcast_to((1 - xp.cos(_chebyshev_angles(points, f))) / 2, (*f.shape[:-1], points))
    problem = problem_on_line(y, sample.z, xp.ones_like(y), sample.weights, eps)
    coupling = Unrolled(problem, scaling_of(problem, f)[0])
    return coupling.averages(values, side=ROWS)


def _is_resolved(sample: Sample, f: Array, settings: Settings, nodes: int) -> bool:
    """Whether so many nodes were enough, in all rows, for the match whose potential is ``f``."""
    lib = library(f)
    assert settings.eps is not None
    shape = (*f.shape[:-1], 1)  # A detached call needs the batch axes on all its arrays.
    sample = sample._replace(size=lib.xp.broadcast_to(sample.size, shape))
    tail = run_detached(_chebyshev_tail, sample, lib.constant(f), settings.eps, points=2 * nodes)
    return lib.known(tail <= settings.options.tol)


def _chebyshev_tail(sample: Sample, f: Array, eps: Array, *, points: int) -> Array:
    """The size of the last Chebyshev coefficients of the sorted x and z, over their ranges."""
    lib = library(f)
    xp = lib.xp

    def in_unit_range(x: Array) -> Array:
        low, high = extent(x)
        return (x - low) / lib.at_least(high - low, float(xp.finfo(x.dtype).smallest_normal))

    values = xp.stack([in_unit_range(sample.x), in_unit_range(sample.z)], axis=-1)
    averages = _chebyshev_averages(sample, f, eps, values, points)
    # The very last coefficients alias and may cancel, so the last eighth of them is summed. The sum
    # also estimates the coefficients beyond, which decay slowly where the error is large.
    wide = xp.astype(f, lib.floats(f)[1])
    degrees = arange(points // 8, wide, wide.dtype) + (points - points // 8)
    cosines = xp.cos(degrees[:, None] * _chebyshev_angles(points, wide))
    coefficients = lib.matmul(cosines, xp.astype(averages, wide.dtype)) * (2 / points)
    return xp.astype(xp.sum(xp.abs(coefficients), axis=-2), f.dtype)
