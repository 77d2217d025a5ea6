"""Newton's method within the span of the last few steps.

A cost C has the Sinkhorn plan P, and the gradient of the objective at P is the residual
R = gradient(P) - C. So two steps give the objective's curvature between them, <dR, dP>, and that of
its convex part, -<dC, dP>, which serves as a metric. Unlike Anderson's mixing, which is drawn to
any fixed point, this tells a saddle from a minimum and steps away from it.
"""

from typing import NamedTuple

from .._arrays import Array, library, namespace, tree_map
from .._core.kernel import over
from .problem import Terms, pairing

# Steps that are remembered. Each holds three matrices, unless the spaces are clouds.
DEPTH = 4
# Inexact solves blur the metric, so it is not trusted below this share of its diagonal.
RESOLUTION = 1e-3
# The least curvature, as a share of the convex part's. It limits a step to so many plain ones.
FLATTEST = 0.01


class Secant(NamedTuple):
    """The difference between two steps."""

    cost: Terms
    residual: Terms
    plan: Terms
    g: Array


class Secants(NamedTuple):
    steps: tuple[Secant, ...]  # The newest first.
    metric: Array  # (..., DEPTH, DEPTH), and 0 on the diagonal for a step that is not to be used.
    curvature: Array


class Proposal(NamedTuple):
    shares: Array  # (..., DEPTH): how much of each remembered step to take.
    for_g: Array  # The shares of the remembered steps that come closest to both together.


def no_secants(blank: Terms) -> Secants:
    zeros = library(blank.rows).full((*blank.rows.shape[:-1], DEPTH, DEPTH), 0.0, blank.rows)
    return Secants((Secant(blank, blank, blank, blank.columns),) * DEPTH, zeros, zeros)


def divergence(one: Secant, other: Secant, held: Array | bool) -> Array:
    """With itself, eps times the symmetric KL divergence of a step's plans; more if relaxed.

    Where the columns are ``held``, their sums differ only by the error of the solves.
    """
    lib = library(one.g)
    return held * lib.dot(one.g, other.plan.columns) - pairing(one.cost, other.plan)


def remember(old: Secants, step: Secant, usable: Array, held: Array | bool) -> Secants:
    xp, steps = namespace(usable), (step, *old.steps[:-1])

    def bordered(matrix: Array, entries: list[Array]) -> Array:
        row = xp.where(usable, xp.concat(entries, axis=-1), 0.0)
        rest = xp.concat([row[..., 1:, None], matrix[..., :-1, :-1]], axis=-1)
        return xp.concat([row[..., None, :], rest], axis=-2)

    metric = bordered(old.metric, [divergence(step, other, held) for other in steps])
    curvature = bordered(old.curvature, [pairing(step.residual, other.plan) for other in steps])
    return Secants(steps, metric, curvature)


def propose(secants: Secants, residual: Terms, radius: Array, damping: Array) -> Proposal:
    """The step downhill, of a length in the metric of at most ``radius``.

    The share ``damping`` of the residual that is expected there will be added to it.
    """
    lib = library(radius)
    xp, diagonal = lib.xp, lib.xp.linalg.diagonal(secants.metric)
    scale = over(xp.astype(diagonal > 0, radius.dtype), xp.sqrt(xp.abs(diagonal)))

    def decomposed(matrix: Array, frame: Array) -> tuple[Array, Array]:
        matrix = lib.matmul(frame.mT, lib.matmul(matrix, frame))
        values, vectors = lib.eigh(xp.where(xp.isfinite(matrix), matrix, 0.0))
        return values, lib.matmul(frame, vectors)

    lengths, frame = decomposed(secants.metric, scale[..., None] * lib.identity(DEPTH, radius))
    kept = xp.where(lengths > RESOLUTION, lib.at_least(lengths, RESOLUTION) ** -0.5, 0.0)
    curvatures, frame = decomposed(secants.curvature, frame * kept[..., None, :])
    slopes = xp.concat([pairing(residual, step.plan) for step in secants.steps], axis=-1)
    slopes = lib.vecmat(xp.where(diagonal > 0, slopes, 0.0), frame)
    move = -slopes / lib.at_least(xp.abs(curvatures), FLATTEST)
    move = move * over(radius, xp.maximum(radius, xp.sqrt(lib.dot(move, move))))
    whole = move - damping * (slopes + curvatures * move)
    return Proposal(lib.matvec(frame, move), lib.matvec(frame, whole))


def combined(start: Terms, parts: list[tuple[Array, Terms]]) -> Terms:
    """``start`` plus each share (..., 1) of its terms."""
    lib = library(start.rows)
    total = tree_map(lib.snapshot, start)
    for share, terms in parts:
        if not lib.known(share == 0):
            core, rows, columns = total
            core += share[..., None] * terms.core
            total = Terms(core, rows + share * terms.rows, columns + share * terms.columns)
    return total
