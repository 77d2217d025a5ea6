"""Transport between Gaussians, from factors of their covariances.

With A = L L.T and B = M M.T, the best plan couples L z with M Q z for standard normal z, where Q
is the rotation that brings M closest to L (Bhatia, Jain and Lim, 2019). That needs no inverse and
no difference of traces. The derivatives are given by formulas and not taken through this code,
because that of an eigendecomposition is infinite wherever two eigenvalues agree.
"""

from collections.abc import Callable
from typing import NamedTuple

from .._backend import Array, Host, arange, eye, library, squeeze, ulp
from .._errors import first_at, nan_unless, require, warn, without_derivative

# An eigenvalue within this many roundings of 0 is taken for 0. If it were kept, its square root
# would be an error far larger than a rounding.
ROUNDINGS = 4
# A covariance may have been rounded more coarsely than its dtype shows. That scatters the
# eigenvalues that should be 0 to both sides of it, and the most negative one shows how far.
# Positive ones up to this many times its size are taken for 0 too.
SCATTER = 2
# The spacings of float32 and of bfloat16, the coarsest format that a covariance is held in.
SINGLE, COARSEST = 2.0**-23, 2.0**-7


class Gaussian(NamedTuple):
    mean: Array
    cov: Array


class Factor(NamedTuple):
    """A matrix L (..., d, d) with L L.T = cov, whose columns beyond the rank are 0."""

    matrix: Array
    inverse: Array  # The pseudo-inverse.
    kept: Array  # (..., d): 1 for the columns up to the rank, and 0 after.
    span: Array  # The orthogonal projection on the span of those columns.


class _Solved(NamedTuple):
    distance: Array
    has_map: Array
    matrix: Array
    # The maps from a to b and from b to a, extended from their supports to symmetric matrices.
    there: Array
    back: Array


def bures(A: Array, B: Array, shift: Array) -> tuple[Array, Array, Array]:
    """W_2 between covariances A and B whose means differ by ``shift``, and the optimal map.

    It returns the distance, whether a map exists, and its matrix. Only the distance has a
    derivative; `tracked_map` gives the matrix one.
    """
    lib = library(A)
    solved = lib.detached(_solve, A, B, shift)
    inputs = A, B, shift, solved.there, solved.back
    distance = lib.with_derivative(_distance_rule, solved.distance, inputs)
    return squeeze(distance), squeeze(solved.has_map), solved.matrix


def _solve(A: Array, B: Array, shift: Array) -> _Solved:
    lib, dtype, coarseness = library(A), A.dtype, ulp(A)
    xp, wide = lib.xp, lib.floats(A)[1]
    A, B, shift = (xp.astype(x, wide) for x in (A, B, shift))
    source, target = factor(A, coarseness), factor(B, coarseness)
    L, M, Q = source.matrix, target.matrix, _rotation(source, target)
    image = lib.matmul(M, Q)
    # If B has the higher rank, Q pairs only some columns of M. This is the variance of the others.
    unpaired = _sum_of_squares(M - lib.matmul(image, Q.mT))
    equal = xp.all(A == B, axis=(-2, -1))[..., None]
    squares = xp.where(equal, 0.0, _sum_of_squares(L - image) + unpaired)
    distance = xp.hypot(xp.sqrt(squares), _norm(shift))
    noise = ROUNDINGS * coarseness * _sum_of_squares(M)
    has_map = (lib.total(target.kept) <= lib.total(source.kept)) | (unpaired <= noise)

    # These two maps act on column vectors. The matrix that users get acts on rows.
    forward = lib.matmul(image, source.inverse)
    backward = lib.matmul(lib.matmul(L, Q.mT), target.inverse)
    there, back = (
        _symmetric_extension(forward, source.span),
        _symmetric_extension(backward, target.span),
    )
    # At full rank the map is symmetric. If two features have very different units, only one of
    # their two entries is precise: that which takes the larger feature to the smaller.
    sizes = xp.sqrt(xp.abs(xp.linalg.diagonal(A))) * xp.sqrt(xp.abs(xp.linalg.diagonal(B)))
    smaller, larger = sizes[..., None] < sizes[..., None, :], sizes[..., None] > sizes[..., None, :]
    precise = xp.where(smaller, forward, xp.where(larger, forward.mT, there))
    matrix = xp.where(source.kept[..., -1:, None] > 0, precise, forward.mT)
    there, back = (xp.where(equal[..., None], eye(A.shape[-1], A), x) for x in (there, back))
    distance, matrix, there, back = (xp.astype(x, dtype) for x in (distance, matrix, there, back))
    return _Solved(distance, has_map & xp.isfinite(distance), matrix, there, back)


def _sum_of_squares(matrix: Array) -> Array:
    return library(matrix).xp.sum(matrix * matrix, axis=(-2, -1))[..., None]


def _norm(v: Array) -> Array:
    """The Euclidean length, without overflow in the squares."""
    lib = library(v)
    unit = lib.largest(lib.xp.abs(v))
    v = v / lib.xp.where(unit > 0, unit, 1.0)
    return unit * lib.xp.sqrt(lib.dot(v, v))


def factor(cov: Array, coarseness: float) -> Factor:
    """Factor a covariance that was given with the relative spacing ``coarseness``.

    The rank is decided on the correlation matrix, so it does not depend on the features' units.
    """
    lib = library(cov)
    xp = lib.xp
    # If a variance is nothing but rounding, dividing by it blows up the rounding in its row. That
    # shows as a negative eigenvalue, and only then are the least variances raised.
    plain, raised = (_correlation_eigenpairs(cov, least) for least in (0.0, SINGLE))
    valid = plain[1][..., -1:] >= -ROUNDINGS * SINGLE * plain[1][..., :1]
    valid = valid & xp.all(
        (xp.linalg.diagonal(cov) > 0) | xp.all(cov == 0, axis=-1), axis=-1, keepdims=True
    )
    scales, values, vectors = lib.select(valid, plain, raised)
    # The rounding errors of the entries are independent, so they grow as the root of the largest
    # eigenvalue. The error of the decomposition grows as that eigenvalue itself.
    top = lib.at_least(values[..., :1], 1.0)
    noise = ROUNDINGS * (coarseness * xp.sqrt(top) + ulp(cov) * top)
    nonzero = values > lib.clip(-SCATTER * values[..., -1:], noise, COARSEST * xp.sqrt(top))
    kept, roots = xp.astype(nonzero, cov.dtype), xp.sqrt(xp.where(nonzero, values, 1.0))
    matrix = scales * vectors * (kept * roots)[..., None, :]
    inverse = (vectors / scales * (kept / roots)[..., None, :]).mT
    identity = xp.broadcast_to(eye(cov.shape[-1], cov), cov.shape)
    # Rotate a factor of full rank so that its columns are orthogonal and fall in length. The
    # product of two such factors keeps the digits of its least singular values.
    rotation = xp.where(nonzero[..., -1:, None], xp.linalg.svd(matrix)[2], identity)
    matrix, inverse = lib.matmul(matrix, rotation.mT), lib.matmul(rotation, inverse)
    span = lib.either(nonzero, _unchanged, _projection_on_span, identity, vectors / scales, kept)
    return Factor(matrix, lib.matmul(inverse, span), kept, span)


def _correlation_eigenpairs(cov: Array, least: float) -> tuple[Array, Array, Array]:
    """The deviations, and the falling eigenvalues and eigenvectors of the correlation matrix.

    Variances are first raised to the share ``least`` of the largest.
    """
    lib = library(cov)
    xp, variances = lib.xp, lib.xp.linalg.diagonal(cov)
    scales = xp.sqrt(lib.at_least(variances, least * lib.largest(variances)))
    scales = xp.where(scales > 0, scales, 1.0)[..., None]
    correlations = lib.clip(cov / scales / scales.mT, -2.0, 2.0)
    values, vectors = (
        xp.flip(x, axis=-1) for x in lib.xp.linalg.eigh((correlations + correlations.mT) / 2)
    )
    return scales, values, vectors


def _unchanged(x: Array, *_: object) -> Array:
    return x


def _projection_on_span(identity: Array, vectors: Array, kept: Array) -> Array:
    """The projection on the complement of the null space, which the dropped ``vectors`` span."""
    lib, dropped = library(kept), (1 - kept)[..., None, :]
    normals = lib.xp.linalg.svd(vectors * dropped)[0] * lib.xp.flip(dropped, axis=-1)
    return identity - lib.matmul(normals, normals.mT)


def _rotation(source: Factor, target: Factor) -> Array:
    """The Q that maximises tr(L.T M Q), and pairs as many of their columns as it can."""
    lib = library(source.kept)
    xp, both = lib.xp, source.kept * target.kept
    U, values, Vt = xp.linalg.svd(lib.matmul(target.matrix.mT, source.matrix))
    resolved = (values > ROUNDINGS * ulp(values) * values[..., :1]) | (both[..., -1:] > 0)
    paired = xp.where(resolved, both, 0.0)
    Q = lib.matmul(U * paired[..., None, :], Vt)
    unpaired = lib.total(both - paired)
    return lib.either(
        unpaired == 0, _unchanged, _with_rest_paired, Q, source.kept, target.kept, unpaired
    )


def _with_rest_paired(Q: Array, kept_a: Array, kept_b: Array, unpaired: Array) -> Array:
    """Q, extended by so many more pairs of columns.

    These columns are orthogonal to all of the other factor, so they cost the same in any pairing.
    """
    lib, d = library(Q), Q.shape[-1]
    free_a, free_b = (
        lib.xp.linalg.eigh(lib.matmul(x.mT, x) - kept[..., None] * eye(d, Q))[1]
        for x, kept in ((Q, kept_a), (Q.mT, kept_b))
    )
    wanted = arange(d, Q, Q.dtype) < unpaired
    return Q + lib.matmul(lib.xp.where(wanted[..., None, :], free_b, 0.0), free_a.mT)


def _symmetric_extension(T: Array, span: Array) -> Array:
    """The symmetric matrix that acts as T on the ``span``, and whose block outside it is I."""
    lib = library(T)
    within = lib.matmul(span, T)
    return T + T.mT - (within + within.mT) / 2 + (eye(T.shape[-1], T) - span)


def _distance_rule(
    distance: Array, inputs: tuple[Array, ...]
) -> Callable[[tuple[Array, ...]], Array]:
    """With the map T, d(distance^2) = <I - T, dA> + <I - T^-1, dB> + 2 <shift, d shift>."""
    A, B, shift, there, back = inputs
    lib = library(A)
    xp, identity = lib.xp, eye(A.shape[-1], A)
    slopes = identity - tracked_map(there, A, B), identity - tracked_map(back, B, A)

    def linearised(inputs: tuple[Array, ...]) -> Array:
        change = xp.sum(slopes[0] * inputs[0] + slopes[1] * inputs[1], axis=(-2, -1))[..., None]
        change = change / 2 + lib.dot(shift, inputs[2])
        return xp.where(distance == 0, 0.0, change / xp.where(distance == 0, 1.0, distance))

    return linearised


def tracked_map(T: Array, A: Array, B: Array) -> Array:
    """Make ``T``, the constant matrix of the map, differentiable with respect to A and B."""
    return library(T).with_derivative(_map_rule, T, (A, B))


def _map_rule(T: Array, covs: tuple[Array, Array]) -> Callable[[tuple[Array, Array]], Array]:
    """T A T = B, so dT solves the Lyapunov equation dT A T + T A dT = dB - T dA T.

    In the `_common_basis`, that equation is a division entry by entry.
    """
    lib = library(T)
    *parts, full = lib.detached(_common_basis, *covs)
    valid = require(full, _explain_singular)
    advice = (
        "With respect to the covariances, the map has only a first derivative, and the distance "
        "only a first and a second."
    )
    basis, dual, sums = (without_derivative("that order", x, covs, advice) for x in parts)
    sums = nan_unless(sums, valid if isinstance(valid, bool) else valid[..., None])

    def congruent(outer: Array, x: Array) -> Array:
        return lib.matmul(lib.matmul(outer.mT, x), outer)

    def linearised(covs: tuple[Array, Array]) -> Array:
        change = covs[1] - congruent(T, covs[0])
        return congruent(dual, congruent(basis, (change + change.mT) / 2) / sums)

    return linearised


def _common_basis(A: Array, B: Array) -> tuple[Array, Array, Array, Array]:
    """The basis that makes A T diagonal, and its inverse.

    It also returns the sums of all pairs of the eigenvalues, and whether A and B have full rank.
    """
    lib, dtype = library(A), A.dtype
    xp, wide = lib.xp, lib.floats(A)[1]
    source, target = (factor(xp.astype(x, wide), ulp(x)) for x in (A, B))
    _, values, Vt = xp.linalg.svd(lib.matmul(target.matrix.mT, source.matrix))
    basis, dual = lib.matmul(source.matrix, Vt.mT), lib.matmul(Vt, source.inverse)
    sums = values[..., None] + values[..., None, :]
    basis, dual, sums = (xp.astype(x, dtype) for x in (basis, dual, sums))
    return basis, dual, sums, (source.kept * target.kept)[..., -1:] > 0


def _explain_singular(fine: Host) -> str:
    place = first_at(~fine[..., 0])[1]
    return (
        f"cov_a{place} or cov_b{place} is singular, so the map has no derivative with respect to "
        "the covariances, and the distance has no second derivative. Add a small multiple of the "
        "identity to both."
    )


def warn_if_no_map(has_map: Host) -> None:
    if not has_map.all():
        place = first_at(~has_map)[1]
        warn(
            f"No map carries the first Gaussian onto the second, since cov_b{place} has a higher "
            f"rank than cov_a{place}. The map that is returned gives the mean of where each "
            "point's mass goes. For a true map, add a small multiple of the identity to cov_a.",
            UserWarning,
        )
