"""The barycenter of Gaussians, as a factor L of its covariance L L.T.

A step rotates the factor of each covariance so that it is closest to L, and takes their mean. That
is the iteration of Alvarez-Esteban and others (2016), in a form that needs no inverse, and so
serves singular covariances too.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, library, may_differentiate, recast, ulp, vecmat
from .._compiled import run_detached
from .._core.arithmetic import safe_divide
from .._distances.gaussian import factor
from .._errors import (
    first_at,
    for_matrices,
    nan_unless,
    require,
    share_of,
    warn_or_nan,
    warn_unconverged,
    without_derivative,
)
from .._sinkhorn.linear import System, solve
from .._sinkhorn.problem import Options
from .fixed_support import flat

# The iteration ends once a step moves each row of L by at most this share of its length. The first
# is for float64, and the second for float32. Rounding alone moves a row by up to ROUNDINGS ulps.
DOUBLE_TOL, SINGLE_TOL, ROUNDINGS = 1e-9, 1e-7, 64
# Covariances of full rank take about ten steps, and singular ones may take hundreds.
MAX_ITER = 10_000


class Mixture(NamedTuple):
    """Checked Gaussians with equal batch axes. While tracing, a bad problem has NaN weights."""

    means: Array  # (..., k, d)
    covariances: Array  # (..., k, d, d)
    weights: Array  # (..., k), of mass 1.


class _State(NamedTuple):
    root: Array  # L
    error: Array
    n_iter: Array
    running: Array


class _Solved(NamedTuple):
    covariance: Array
    error: Array
    # These three are in the widest float.
    root: Array
    factors: Array  # (..., k, d, d)
    kept: Array  # (..., k, d): 1 for the columns of each factor up to its rank.


def run_gaussian(mixture: Mixture) -> tuple[Array, Array]:
    """The mean and the covariance, with their derivatives."""
    (means, covariances, weights), lib = mixture, library(mixture.weights)
    wanted = SINGLE_TOL if means.dtype == lib.xp.float32 else DOUBLE_TOL
    tol = max(wanted, ROUNDINGS * lib.ulp(lib.floats(means)[1]))
    solved = run_detached(_solve, covariances, weights, tol=tol)
    covariance = warn_or_nan(
        solved.covariance, solved.error > tol, functools.partial(_warn, tol), solved.error
    )
    if may_differentiate((covariances, weights)):
        rule = functools.partial(_rule, Options(tol, MAX_ITER, warn=True))
        covariance = lib.with_derivative(rule, covariance, (covariances, weights, solved))
    return vecmat(weights, means), covariance


def _mean(weights: Array, matrices: Array) -> Array:
    return library(weights).xp.sum(weights[..., None, None] * matrices, axis=-3)


def _solve(covariances: Array, weights: Array, *, tol: float) -> _Solved:
    """Start from the mean covariance. If all commute, one step then gives the answer."""
    lib, dtype, coarseness = library(weights), weights.dtype, ulp(weights)
    xp, (covariances, weights) = (
        lib.xp,
        recast((covariances, weights), dtype, lib.floats(weights)[1]),
    )
    weights = weights / lib.total(weights)
    mean = _mean(weights, covariances)[..., None, :, :]
    found = factor(xp.concat([mean, covariances], axis=-3), coarseness)
    factors, zero = found.matrix[..., 1:, :, :], xp.zeros_like(weights[..., :1])
    start = _State(found.matrix[..., 0, :, :], zero, zero, zero == 0)
    root, error, *_ = lib.loop(functools.partial(_step, tol), (factors, weights), start)
    covariance = lib.matmul(root, root.mT)
    covariance = xp.astype(covariance / 2 + covariance.mT / 2, dtype)
    return _Solved(covariance, error, root, factors, found.kept[..., 1:, :])


def _step(tol: float, given: tuple[Array, Array], old: _State) -> _State:
    (factors, weights), lib = given, library(old.root)
    xp = lib.xp
    U, _, Vt = xp.linalg.svd(lib.matmul(factors.mT, old.root[..., None, :, :]))
    root = _mean(weights, lib.matmul(factors, lib.matmul(U, Vt)))
    moves, lengths = (lib.total(xp.abs(x))[..., 0] for x in (root - old.root, root))
    error, n_iter = lib.largest(safe_divide(moves, lengths)), old.n_iter + 1
    new = _State(root, error, n_iter, (error > tol) & (n_iter < MAX_ITER))
    return lib.select(old.running, new, old)


def _warn(tol: float, error: Host) -> None:
    if np.any(failed := error > tol):
        warn_unconverged(
            f"After {MAX_ITER} steps, the Gaussian barycenter{share_of(failed)} still moves by "
            f"{error[failed].max():.2g} standard deviations in each step. Add a small multiple of "
            "the identity to the covariances."
        )


# The derivative. At the solution, L.T L is the weighted mean of the N_k = (L.T C_k L)^1/2. Let L
# move by L X, for a symmetric X. In the eigenvectors of N_k, with the eigenvalues s, that condition
# then says that the means over k of these two matrices agree:
#
#     X_ij 2 s_i s_j / (s_i + s_j),        (L.T dC_k L)_ij / (s_i + s_j) + N_k dw_k / w_k.

Inputs = tuple[Array, Array, _Solved]


class _Curvature(System):
    """The first of those means as a function of X, scaled on both sides to be near the identity."""

    limits = ()
    root: Array  # L, rotated so that L.T L is diagonal.
    weights: Array
    vectors: Array  # (..., k, d, d): the eigenvectors of N_k, as rows.
    values: Array  # (..., k, d)
    scale: Array  # (..., d, d)

    def into_bases(self, x: Array) -> Array:
        return _congruent(self.vectors, x)

    def mean_from_bases(self, x: Array) -> Array:
        """Divide by s_i + s_j, and return the scaled mean as a vector."""
        sums = self.values[..., None] + self.values[..., None, :]
        x = x * library(x).xp.where(sums > 0, safe_divide(1.0, sums), 0.0)
        return flat(self.scale * _mean(self.weights, _congruent(self.vectors.mT, x)))

    def unscaled(self, x: Array) -> Array:
        return self.scale * library(x).xp.reshape(x, self.scale.shape)

    def apply(self, x: Array) -> Array:
        products = 2 * self.values[..., None] * self.values[..., None, :]
        return self.mean_from_bases(products * self.into_bases(self.unscaled(x)[..., None, :, :]))

    def preconditioner(self) -> Array:
        return library(self.scale).xp.ones_like(flat(self.scale))

    def losses(self, preconditioner: Array, x: Array, rhs: Array) -> tuple[Array, ...]:
        return ()


def _congruent(outer: Array, x: Array) -> Array:
    return library(x).matmul(library(x).matmul(outer, x), outer.mT)


def _curvature(weights: Array, solved: _Solved, *, options: Options) -> _Curvature:
    lib = library(weights)
    xp = lib.xp
    _, lengths, rotation = xp.linalg.svd(solved.root)
    root = lib.matmul(solved.root, rotation.mT)
    _, values, vectors = xp.linalg.svd(lib.matmul(solved.factors.mT, root[..., None, :, :]))
    scale = xp.hypot(1 / lengths[..., None], 1 / lengths[..., None, :])
    return _Curvature(False, options, False, root, weights, vectors, values * solved.kept, scale)


def _rule(options: Options, value: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """The rule for `Library.with_derivative`. The factor ``one`` refuses a second derivative."""
    lib = library(value)
    xp, (_, weights, solved) = lib.xp, lib.constant(inputs)
    regular = xp.any((solved.kept[..., -1] > 0) & (weights > 0), axis=-1, keepdims=True)
    one = nan_unless(
        xp.ones_like(lib.constant(value)), for_matrices(require(regular, _explain_singular))
    )
    one = without_derivative(
        "that order", one, inputs[:2], "A Gaussian barycenter has only a first derivative."
    )
    wide = solved.root.dtype
    system = run_detached(_curvature, xp.astype(weights, wide), solved, options=options)
    root, vectors = system.root, system.vectors
    halves = lib.matmul(vectors.mT * system.values[..., None, :], vectors)

    def linearised(inputs: Inputs) -> Array:
        covariances, weights = (xp.astype(x - lib.constant(x), wide) for x in inputs[:2])
        change = _congruent(root.mT[..., None, :, :], (covariances + covariances.mT) / 2)
        rhs = system.mean_from_bases(system.into_bases(change))
        rhs = rhs + flat(system.scale * _mean(weights, halves))
        x = system.unscaled(lib.solve_linear(_Curvature.apply, solve, system, rhs))
        return one * xp.astype(_congruent(root, x + x.mT), value.dtype)

    return linearised


def _explain_singular(fine: Host) -> str:
    return (
        f"All covariances{first_at(~fine[..., 0])[1]} of positive weight are singular, so the "
        "barycenter's covariance may have no derivative. Add a small multiple of the identity."
    )
