"""Newton's method within the span of the last few steps, to accelerate the entropic descent.

The descent's variable is a cost C, which stands for its Sinkhorn plan P. The gradient of the
objective with respect to P is the residual R = gradient(P) - C. So the difference between two steps
gives the objective's curvature along it, <dR, dP>, and that of its convex part, -<dC, dP>, which
serves as a metric. A negative curvature shows a saddle, and the step then leads away from it.

The Sinkhorn solver's accelerators do not fit. Anderson's mixing is drawn to saddles as much as to
minima. L-BFGS needs the gradient with respect to C, and with the residual in its place it takes
about 1.7 times the steps, and 20 arrays of n x m where this method has 12.

Costs and plans are flat vectors here (see `Terms.flat`), so that <C, P> is a dot product.
"""

from typing import NamedTuple

from .._backend import Array, eye, library, matvec, vecmat
from .._core.arithmetic import safe_divide

# The number of steps that are remembered. Each holds three matrices, unless the spaces are clouds.
DEPTH = 4
# Inexact solves put noise into the metric, so its eigenvalues are trusted only above this share of
# its diagonal.
RESOLUTION = 1e-3
# The least curvature, as a share of the convex part's. It limits a step to 100 plain ones.
LEAST_CURVATURE = 0.01


class Secant(NamedTuple):
    """The difference between two steps."""

    cost: Array
    residual: Array
    plan: Array
    g: Array


class Secants(NamedTuple):
    """The last `DEPTH` secants, newest first, and their inner products (..., DEPTH, DEPTH)."""

    steps: tuple[Secant, ...]
    metric: Array  # A step that is not to be used has 0 on the diagonal.
    curvature: Array


def no_secants(cost: Array, g: Array) -> Secants:
    """An empty memory, for costs and potentials of these shapes."""
    lib = library(g)
    zeros, products = lib.xp.zeros_like(cost), lib.full((*g.shape[:-1], DEPTH, DEPTH), 0.0, g)
    return Secants((Secant(zeros, zeros, zeros, lib.xp.zeros_like(g)),) * DEPTH, products, products)


def metric(one: Secant, other: Secant, fixed_columns: Array) -> Array:
    """For a secant with itself, this is eps times the symmetric KL divergence of its two plans.

    With relaxed marginals it is more. ``fixed_columns`` is 1 where the column sums are constrained.
    They then differ only by the solver's error, and the first term cancels the effect of that.
    """
    dot, column_sums = library(one.g).dot, other.plan[..., -one.g.shape[-1] :]
    return fixed_columns * dot(one.g, column_sums) - dot(one.cost, other.plan)


def with_secant(old: Secants, step: Secant, usable: Array, fixed_columns: Array) -> Secants:
    """The memory with this step in place of the oldest."""
    lib, steps = library(usable), (step, *old.steps[:-1])
    xp = lib.xp

    def bordered(matrix: Array, entries: list[Array]) -> Array:
        row = xp.where(usable, xp.concat(entries, axis=-1), 0.0)
        rest = xp.concat([row[..., 1:, None], matrix[..., :-1, :-1]], axis=-1)
        return xp.concat([row[..., None, :], rest], axis=-2)

    return Secants(
        steps,
        bordered(old.metric, [metric(step, other, fixed_columns) for other in steps]),
        bordered(old.curvature, [lib.dot(step.residual, other.plan) for other in steps]),
    )


def newton_step(
    secants: Secants, residual: Array, radius: Array, damping: Array
) -> tuple[Array, Array]:
    """The change of the cost for the next step, and a guess at the change of its potential g.

    It is Newton's step within the span of the secants, shortened to ``radius`` in the metric, plus
    ``damping`` times the residual that is expected there. With a radius of 0 it is a plain step.
    """
    lib, steps = library(radius), secants.steps
    xp, change = lib.xp, damping * residual
    dg = xp.zeros_like(steps[0].g)
    if lib.known(radius == 0):
        return change, dg
    shares = _shares(secants, residual, radius)
    for k, step in enumerate(steps):
        share = shares[..., k : k + 1]
        if not lib.known(share == 0):
            change += share * step.cost
            change += (share * damping) * step.residual
            dg = dg + share * step.g
    return change, dg


def _shares(secants: Secants, residual: Array, radius: Array) -> Array:
    """Newton's step, as a multiple of each secant."""
    lib = library(radius)
    xp, diagonal = lib.xp, lib.xp.linalg.diagonal(secants.metric)
    usable = diagonal > 0
    scale = safe_divide(xp.astype(usable, radius.dtype), xp.sqrt(xp.abs(diagonal)))

    def diagonalised(matrix: Array, basis: Array) -> tuple[Array, Array]:
        matrix = lib.matmul(basis.mT, lib.matmul(matrix, basis))
        values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0.0))
        return values, lib.matmul(basis, vectors)

    # Find a basis of the span that is orthonormal in the metric, and diagonalises the curvature.
    lengths, basis = diagonalised(secants.metric, scale[..., None] * eye(DEPTH, radius))
    kept = xp.where(lengths > RESOLUTION, lib.at_least(lengths, RESOLUTION) ** -0.5, 0.0)
    curvatures, basis = diagonalised(secants.curvature, basis * kept[..., None, :])
    slopes = xp.concat([lib.dot(residual, step.plan) for step in secants.steps], axis=-1)
    slopes = vecmat(xp.where(usable, slopes, 0.0), basis)
    # With the absolute curvature, the step goes downhill near a saddle too.
    move = -slopes / lib.at_least(xp.abs(curvatures), LEAST_CURVATURE)
    move = move * safe_divide(radius, xp.maximum(radius, xp.sqrt(lib.dot(move, move))))
    return matvec(basis, move)
