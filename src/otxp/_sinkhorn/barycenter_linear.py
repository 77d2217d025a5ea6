"""The linear system of a barycenter's derivative, and what it can and cannot resolve.

Measure k's potential moves by y_k + u, in units of eps, where the y_k have the weighted mean 0 and
u is the move of log d. That moves its plan's column sums by H_k (y_k + u), and d K d by S u:

    H_k = diag(column sums) - P_k.T diag(1 / a_k) P_k,      S = diag(d K d) + diag(d) K diag(d).

All must move alike. These equations are symmetric, as the Hessian of an objective that is convex in
y and concave in u. Without debiasing there is no u.
"""

import dataclasses
import functools

import numpy as np

from .._arrays import Array, Host, library, namespace, replace
from .._core.kernel import over
from .._errors import warn_unconverged
from .._kernels import opaque
from .acceleration import FLATTEST
from .barycenter import flat
from .linear import LARGEST_BIAS, System, descend, missed_by, warn_if_missed
from .options import Options

# Up to this many unknowns, in all measures together, the preconditioner is the matrix itself.
DIRECT = 256
# The tolerance of the solve that only estimates a bias.
ROUGH = 1e-3
# The share of a debiased derivative that may be damped away. Errors are a few times the estimate.
LARGEST_LOSS = LARGEST_BIAS / 4


class Saddle(System):
    """The equations for sqrt(weight x mass) y_k and, stacked behind them, sqrt(mass) u.

    The mass is the barycenter's, raised to what a kernel can tell; ``top`` is its root and
    ``right`` the inverse of that. ``for_weights`` says that the measures themselves move, and
    ``for_cost`` that the cost or eps does.

    Private methods take stacks of matrices (..., k or k + 1, m, columns).
    """

    static = (*System.static, "for_cost")
    _: dataclasses.KW_ONLY
    for_cost: bool = False
    roots: Array  # (..., k): of the measures' weights.
    sums: Array  # The stack's marginals over the mass, which are 1 at the solution.
    faint: Array | None  # 1 for the unknowns that are too light to count in a residual's norm.
    d: Array | None  # (..., 1, m): the factor of the rows that makes its kernel diag(d) K diag(d).
    own_diagonal: Array | None  # The diagonal of that matrix, over the mass.
    slack: Array  # What the diagonal has, besides the ridge, beyond that of an exact solution.

    def response(self, change: Array) -> Array:
        """The barycenter's move, if the marginals move by ``change`` at fixed potentials."""
        lib, k = library(change), self.roots.shape[-1]
        xp, scaled = lib.xp, (self.right * change)[..., None]
        direct = self.roots[..., None, None] * scaled[..., :k, :, :]
        rhs = flat(self._disagreement(direct, scaled[..., k:, :, :])[..., 0])
        pair = xp.stack([rhs, xp.zeros_like(rhs)], axis=-2)
        x = lib.solve_symmetric(_apply_crosswise, _solve_crosswise, self, pair)[..., 1, :]
        return lib.vecmat(self.roots**2, change[..., :k, :]) - self.induced(x)

    def induced(self, x: Array) -> Array:
        """The barycenter's move, if the potentials move by ``x``."""
        columns, _ = self._moves(self.stacked(x))
        return (self.top * self._mean(columns)[..., 0])[..., 0, :]

    def mass_of(self, rhs: Array) -> Array:
        """The size of a right-hand side, as the mass by which the marginals disagree."""
        lib, k = library(rhs), self.roots.shape[-1]
        masses = lib.total(self.top * lib.xp.abs(self.stacked(rhs)[..., 0]))[..., 0]
        return lib.dot(self.roots, masses[..., :k]) + lib.total(masses[..., k:])

    def apply(self, x: Array) -> Array:
        return flat(self._times(self.stacked(x))[..., 0])

    def preconditioner(self) -> Array:
        """The matrix or its diagonal. That is negative for u, which spares most of the steps."""
        lib, k, (rows, m) = library(self.sums), self.roots.shape[-1], self.sums.shape[-2:]
        xp, batch = lib.xp, self.roots.shape[:-1]
        if self.direct:
            units = xp.reshape(lib.identity(rows * m, self.sums), (rows, m, rows * m))
            matrix = self._times(xp.broadcast_to(units, (*batch, *units.shape)))
            return xp.reshape(matrix, (*batch, rows * m, rows * m))
        coupled = self.kernel.gram_diagonal(self.left, xp.broadcast_to(self.right, self.sums.shape))
        coupled = lib.vecmat(self.roots**2, coupled[..., :k, :])[..., None, :]
        diagonal = xp.broadcast_to(lib.at_least(1 - coupled, FLATTEST**2), (*batch, k, m))
        if self.own_diagonal is not None:
            own = coupled + self.own_diagonal + self.slack[..., k:, :]
            diagonal = xp.concat([diagonal, -lib.at_least(own, FLATTEST)], axis=-2)
        return flat(diagonal)

    def stacked(self, x: Array) -> Array:
        return namespace(x).reshape(x, (*x.shape[:-1], *self.sums.shape[-2:], 1))

    def _mean(self, x: Array) -> Array:
        """The weighted mean of terms that hold one root of their weight already."""
        return namespace(x).sum(self.roots[..., None, None] * x, axis=-3, keepdims=True)

    def _centred(self, x: Array) -> Array:
        return x - self.roots[..., None, None] * self._mean(x)

    def _disagreement(self, columns: Array, own: Array) -> Array:
        """How far the measures' column sums are from their mean, and that from d K d."""
        if self.d is None:
            return self._centred(columns)
        return namespace(own).concat([self._centred(columns), self._mean(columns) - own], axis=-3)

    def _moves(self, x: Array) -> tuple[Array, Array]:
        """H_k (y_k + u), and S u without its slack."""
        xp, k, right = namespace(x), self.roots.shape[-1], self.right[..., None]
        y, u = self._centred(x[..., :k, :, :]), x[..., k:, :, :]
        x = y if self.d is None else xp.concat([y + self.roots[..., None, None] * u, u], axis=-3)
        rows = self.kernel.times(right * x)
        coupled = right * self.kernel.transposed_times(self.left[..., None] ** 2 * rows)
        own = u if self.d is None else u + right * self.d[..., None] * rows[..., k:, :, :]
        return (self.sums[..., None] * x - coupled)[..., :k, :, :], own

    def _times(self, x: Array) -> Array:
        lib, k = library(x), self.roots.shape[-1]
        xp, y, top = lib.xp, x[..., :k, :, :], self.top[..., None]
        # Nothing depends on the mean of the y_k, nor on a constant in each. This holds them at 0.
        centred = self._centred(y)
        held = (y - centred) + top * xp.sum(top * centred, axis=-2, keepdims=True)
        slack = (self.ridge + self.slack[..., None]) * x
        extra = xp.concat([held + slack[..., :k, :, :], -slack[..., k:, :, :]], axis=-3)
        return self._disagreement(*self._moves(x)) + extra


def _apply_crosswise(system: Saddle, pair: Array) -> Array:
    """[[0, A], [A, 0]], in which a tangent enters the first half and a cotangent the second.

    That tells the solver which it has: the slack spoils them in different ways.
    """
    return namespace(pair).stack([system.apply(pair[..., i, :]) for i in (1, 0)], axis=-2)


def _solve_crosswise(system: Saddle, pair: Array) -> Array:
    return opaque(_solve, system, pair)


def _solve(system: Saddle, pair: Array) -> Array:
    """The inverse of `_apply_crosswise`, for a pair of which one half is 0."""
    xp, rhs = namespace(pair), pair[..., 0, :] + pair[..., 1, :]
    forward = xp.any(pair[..., 0, :] != 0, axis=-1, keepdims=True)
    if system.faint is None:
        x = _checked_solve(system, rhs, forward)
    else:
        # Faint cells follow the others and hardly act on them, so a plain step solves for them.
        # A tangent needs it first, since they would swamp its norm, and a cotangent needs it last.
        x = system.faint * rhs
        x = x + _checked_solve(system, rhs - system.apply(x), forward)
        x = x + system.faint * (rhs - system.apply(x))
    return xp.stack([xp.where(forward, 0.0, x), xp.where(forward, x, 0.0)], axis=-2)


def _checked_solve(system: Saddle, rhs: Array, forward: Array) -> Array:
    lib, options = library(rhs), system.options
    size = lib.largest(lib.xp.abs(rhs))
    rhs, matrix = over(rhs, size), system.preconditioner()
    x = descend(system, matrix, rhs)
    if options.warn:
        solved = system, matrix, x, rhs, forward
        missed, blocks = missed_by(system, x, rhs), _ridge_share(*solved)
        detail = lib.xp.zeros_like(blocks) if system.d is None else _lost_detail(*solved)
        lib.report(functools.partial(_warn_if_inexact, options), missed, blocks, detail)
    return x * size


def _lost_detail(system: Saddle, matrix: Array, x: Array, rhs: Array, forward: Array) -> Array:
    """The share of a debiased derivative that the slack has damped away.

    Detail finer than the kernel has tiny eigenvalues. On the way to a gradient the kernel blurs x,
    which cancels them, so what is lost is what the slack absorbs. A tangent is not blurred again,
    nor is the gradient for a cost. There it takes a second solve to see what x has lost.
    """
    lib, k = library(x), system.roots.shape[-1]
    xp, by_slack = lib.xp, (system.ridge + system.slack) * system.stacked(x)[..., 0]
    absorbed = flat(xp.concat([0 * by_slack[..., :k, :], by_slack[..., k:, :]], axis=-2))
    sharp = xp.ones_like(forward) if system.for_cost else forward
    lost = descend(_roughly(system), matrix, xp.where(sharp, absorbed, 0.0))
    missing, found = (lib.total(xp.abs(system.induced(part))) for part in (lost, x))
    whole = system.mass_of(rhs)
    return xp.where(sharp, over(missing, found + whole), over(system.mass_of(absorbed), whole))


def _ridge_share(system: Saddle, matrix: Array, x: Array, rhs: Array, forward: Array) -> Array:
    """The share that the ridge has in the least eigenvalue for y, which is 1 if plans fall apart.

    A tangent that moves mass between blocks shows that eigenvalue. A cotangent hides it, so there
    a right-hand side that follows no pattern is tried.
    """
    lib, k = library(x), system.roots.shape[-1]
    xp, y = lib.xp, (..., slice(k * system.top.shape[-1]))
    if system.for_weights:
        noise = xp.sin(lib.arange(x.shape[-1], x, x.dtype) ** 2)
        noise = system.top * system.stacked(noise)[..., :k, :, 0]
        probe = xp.concat([flat(noise), xp.zeros_like(x[..., y[1].stop :])], axis=-1)
        found = descend(_roughly(system), matrix, xp.where(forward, 0.0, probe))
        x, rhs = lib.select(forward, (x, rhs), (found, probe))
    absorbed = system.ridge * x[y]
    energy = xp.abs(lib.dot(absorbed, rhs[y])) + ROUGH**2 * lib.dot(rhs, rhs)
    return over(lib.dot(absorbed, absorbed), energy)


def _roughly(system: Saddle) -> Saddle:
    return replace(system, options=system.options._replace(tol=max(ROUGH, system.options.tol)))


def _warn_if_inexact(options: Options, missed: Host, blocks: Host, detail: Host) -> None:
    if np.any(blocks > LARGEST_BIAS):
        warn_unconverged(
            "The plans nearly fall into the same blocks, so the linear solve cannot resolve in "
            f"{blocks.dtype} how mass would move between them: the barycenter's derivative is "
            "inexact. Raise eps, or use float64."
        )
    if np.any(detail > LARGEST_LOSS):
        warn_unconverged(
            "The derivative of the debiased barycenter is inexact: it depends on detail finer than "
            f"the blur of eps, which is not determined at tol={options.tol:g} in {detail.dtype}. "
            "Lower eps or tol, use float64, or pass debias=False."
        )
    warn_if_missed(options, missed)
