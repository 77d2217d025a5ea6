"""Entropic transport on a line, for converged ranks and their derivative.

A Sinkhorn step moves mass only to nearby targets, so mass that is misplaced over a long distance
takes many steps. A line allows a better step. The mass that has to cross the cut between two
neighbouring targets is a cumulative sum of the marginal residuals. Changing the potential's slope
at a cut moves mass across it at a known rate, the cut's conductance. So the solver alternates
Sinkhorn steps with the changes of slope that would move all that mass at once, as a two-grid method
does. The same two steps precondition the conjugate gradients of the derivative.

This is the one compiled function that holds a whole iteration and not a single pass. A row takes
microseconds here, which is less than one step of the portable loop spends in Python. If a row does
not converge, the functions return None, and that loop solves the batch.

The plan of a row is diag(a / s) K.T diag(v), where K is stored as (targets, values) and s = v @ K.
Only the first m targets have weight.
"""

import math

import numpy as np

from .._backend import Array, Host, ulp
from .numba_ import exp, plain, scalar_helper, scalar_jit, vectorised
from .threads import split_over_threads

# A solve, or a derivative, takes about as long as reading the shares this many times.
PASSES = 32
# The iterations aim for this share of tol. One more step is cheap, and leaves room for rounding.
AIM = 0.25
# Tight clusters at a tol of 1e-9 take over 80 steps. Giving up costs more than going on.
MOST_STEPS = 200
# A conductance is a difference of sums of size 1, so it means nothing below this many ulps.
LEAST_CONDUCTANCE = 4
# This many terms are summed in the input's precision before they join a total in float64.
RUN = 4096


def mean_targets(
    z: Array, y: Array, a: Array, b: Array, eps: Array, *, tol: float, span: float, tiny: float
) -> tuple[Host, Host, Host] | None:
    """The fields of `MeanTargets`. ``span`` is the absorption threshold.

    Shares below ``tiny`` become 0, since products with them would be slow, subnormal numbers.
    """
    rounding, batch, n, m = ulp(z), z.shape[:-1], z.shape[-1], y.shape[-1]
    if tol < LEAST_CONDUCTANCE * rounding:
        return None
    rows = plain(z, 1)
    problems = rows, plain(y, 1), plain(a, 1), plain(b, 1), plain(eps, 1)
    count, real, order = len(rows), rows.dtype.type, rows.argsort()
    means, f, shares = (np.empty((count, *shape), real) for shape in ([n], [n], [m, n]))

    def solve(lo: int, hi: int) -> bool:
        scratch = np.empty((3, n), real), np.empty((2, m), real), np.empty(n), np.empty((5, m))
        numbers = real(span), real(tiny), rounding, tol
        return _solve_rows(lo, hi, *problems, order, *numbers, *scratch, means, shares, f)

    if not all(split_over_threads(solve, count, PASSES * shares.size)):
        return None
    return means.reshape(z.shape), shares.reshape(*batch, m, n), f.reshape(z.shape)


@scalar_jit
def _solve_rows(
    lo: int, hi: int, zs: Host, ys: Host, all_a: Host, all_b: Host, epss: Host, orders: Host,
    span: float, tiny: float, rounding: float, tol: float,
    by_value: Host, by_target: Host, top: Host, wide: Host, means: Host, shares: Host, f: Host,
) -> bool:  # fmt: skip
    """Write the results of the rows from lo to hi, and return whether they have all converged."""
    a, s, u, v, vy = by_value[0], by_value[1], by_value[2], by_target[0], by_target[1]
    b, w, sums, drift, moves = wide[0], wide[1], wide[2], wide[3], wide[4]
    n, largest_v = len(a), math.exp(span / 2)
    for k in range(lo, hi):
        z, y, mean, K, scale = zs[k], ys[k], means[k], shares[k], 2 / np.float64(epss[k, 0])
        m, to_a, to_b = len(b), 1 / _sum(all_a[k]), 1 / _sum(all_b[k])
        while m > 1 and all_b[k, m - 1] == 0:
            m -= 1
        for i in range(n):
            a[i] = all_a[k, i] * to_a
        for j in range(m):
            b[j] = all_b[k, j] * to_b
        _start(z, y, a, b, m, orders[k], scale, w)

        last_error, longest, is_stale = np.inf, 1.0, True
        for step in range(MOST_STEPS):
            if is_stale:
                _build_kernel(z, y, w, m, scale, span, top, K, v)
            _weighted_rows(K, v, m, s)
            for i in range(n):
                u[i] = a[i] / s[i]
            _row_dots(K, u, m, sums)
            error = 0.0
            for j in range(m):
                sums[j] *= v[j]
                error += abs(sums[j] - b[j])
                vy[j] = v[j] * y[j]
            if error <= AIM * tol:
                break
            if step == MOST_STEPS - 1 or not error < np.inf:
                return False

            if step % 2 == 0:  # A Sinkhorn step. Here the moves are factors on v.
                for j in range(m):
                    moves[j] = _clip(b[j] / sums[j], 0.0, largest_v * largest_v)
            else:  # New slopes. They come from a linear model, so they shorten if it overshoots.
                longest, last_error = longest / 2 if error > last_error else longest, error
                _weighted_rows(K, vy, m, mean)
                for i in range(n):
                    u[i] *= mean[i] / s[i]
                _row_dots(K, u, m, drift)
                for j in range(m):
                    drift[j], sums[j] = y[j] * sums[j] - v[j] * drift[j], b[j] - sums[j]
                _slope_step(sums, drift, y, b, m, rounding, longest, moves)
                for j in range(m):
                    moves[j] = math.exp(_clip(moves[j], -np.float64(span), np.float64(span)))

            is_stale = False
            for j in range(m):
                v[j] *= moves[j]
                is_stale |= not 1 / largest_v < v[j] < largest_v
            if is_stale:  # Absorb v into the potential w.
                for j in range(m):
                    w[j] += math.log(v[j])

        _weighted_rows(K, vy, m, mean)
        for i in range(n):
            mean[i] /= s[i]
        for i in range(n):
            f[k, i] = z[i] * np.float64(z[i]) - (top[i] + math.log(s[i])) * (2 / scale)
        _scale_to_shares(K, v, s, m, tiny)
    return True


@scalar_helper
def _start(z: Host, y: Host, a: Host, b: Host, m: int, order: Host, scale: float, w: Host) -> None:
    """Write the w for which exp(scale z y + w) is about the plan that keeps the values in order.

    Its slope between two targets is -scale times the mean of the values that this plan sends to
    their adjacent halves.
    """
    i, left, level = -1, 0.0, 0.0  # The sorted value that is being used up, and its mass left.
    for j in range(m):
        window = wanted = b[j] / 2 + (b[j - 1] / 2 if j else 0.0)
        total = 0.0
        while wanted > left and i < len(z) - 1:
            total, wanted, i = total + left * z[order[i]], wanted - left, i + 1
            left = np.float64(a[order[i]])
        total, left = total + wanted * z[order[i]], left - wanted
        if j:
            level -= scale * (total / window) * (np.float64(y[j]) - y[j - 1])
        w[j] = level + math.log(b[j])


@scalar_helper
def _slope_step(
    residuals: Host, drift: Host, y: Host, b: Host, m: int, rounding: float, longest: float,
    moves: Host,
) -> None:  # fmt: skip
    """Write the change of the potential, of mean 0, that carries the ``residuals`` over the cuts.

    ``drift`` is the rate at which each target gains mass as the slope grows everywhere. Its
    cumulative sums are the conductances. No cut changes the potential by more than ``longest``.
    """
    flux, conductance, mean, moves[0] = 0.0, 0.0, 0.0, 0.0
    for j in range(1, m):
        flux, conductance = flux - residuals[j - 1], conductance - drift[j - 1]
        slope = flux / (_clip(conductance, 0.0, np.inf) + LEAST_CONDUCTANCE * rounding)
        moves[j] = moves[j - 1] + _clip(slope * (y[j] - y[j - 1]), -longest, longest)
        mean += b[j] * moves[j]
    for j in range(m):
        moves[j] -= mean


@vectorised("contract")
def _build_kernel(
    z: Host, y: Host, w: Host, m: int, scale: float, span: float, top: Host, K: Host, v: Host
) -> None:
    """Write K = exp(scale y z + w - top), where top makes each value's largest entry 1; and v = 1.

    The terms of the exponent cancel, so they are added in float64.
    """
    n, real = len(z), K.dtype.type
    zero, low = real(0), real(-4) * span
    for i in range(n):
        top[i] = -np.inf
    for j in range(m):
        slope, level, v[j] = scale * y[j], w[j], 1
        for i in range(n):
            exponent = slope * z[i] + level
            top[i] = exponent if exponent > top[i] else top[i]
    for j in range(m):
        slope, level = scale * y[j], w[j]
        for i in range(n):
            K[j, i] = (slope * z[i] + level) - top[i]
    entries = K.reshape(K.size)  # One long loop is vectorised even if the rows are short.
    for i in range(m * n):
        entry = entries[i]
        value = exp(low if entry < low else entry)
        entries[i] = zero if entry < low else value


@vectorised("contract")
def _scale_to_shares(K: Host, v: Host, s: Host, m: int, tiny: float) -> None:
    """Overwrite K with diag(v) K diag(1 / s), and with 0 for the targets without weight."""
    n, real = len(s), K.dtype.type
    for i in range(n):
        s[i] = real(1) / s[i]
    for j in range(len(K)):
        factor = v[j]
        for i in range(n):
            share = K[j, i] * (factor * s[i])
            K[j, i] = real(0) if (share < tiny) | (j >= m) else share


def mean_targets_vjp(
    y: Array, a: Array, eps: Array, shares: Array, means: Array, cotangent: Array, *, tol: float
) -> Host | None:
    """The gradient of <means, cotangent> for the values, by the formula in `MeanTargets`."""
    m, n = shares.shape[-2:]
    vectors = plain(y, 1), plain(a, 1), plain(eps, 1), plain(means, 1), plain(cotangent, 1)
    # The shares stay writable, as in the solve, so that both use the same compiled helpers.
    matrices = np.require(shares, requirements=["C", "W"]).reshape(-1, m, n)
    gradients = np.empty((len(matrices), n), matrices.dtype)

    def solve(lo: int, hi: int) -> bool:
        scratch = np.empty((3, n), matrices.dtype), np.empty(m, matrices.dtype), np.empty((7, m))
        return _vjp_rows(lo, hi, matrices, *vectors, ulp(y), tol, *scratch, gradients)

    converged = all(split_over_threads(solve, len(matrices), PASSES * matrices.size))
    return gradients.reshape(means.shape) if converged else None


@scalar_jit
def _vjp_rows(
    lo: int, hi: int, shares: Host, ys: Host, all_a: Host, epss: Host, means: Host,
    cotangents: Host, rounding: float, tol: float, by_value: Host, narrow: Host, wide: Host,
    gradients: Host,
) -> bool:  # fmt: skip
    """Write the gradients of the rows from lo to hi, and return whether all solves have converged.

    Each solves H x = D.T c for the cotangent c by conjugate gradients. ``narrow`` holds vectors of
    the targets in the precision of the shares, for products with those.
    """
    a, c, s = by_value[0], by_value[1], by_value[2]
    sums, drift, residual, x = wide[0], wide[1], wide[2], wide[3]
    scaled, direction, image = wide[4], wide[5], wide[6]
    n, ridge = len(a), rounding**0.75  # As in the portable linear solve.
    for k in range(lo, hi):
        p, y, mean, gradient = shares[k], ys[k], means[k], gradients[k]
        size, to_a, m = 0.0, 1 / _sum(all_a[k]), len(y)
        for i in range(n):
            size = _clip(np.float64(abs(cotangents[k, i])), size, np.inf)
        size = size if size > 0 else 1.0
        for i in range(n):
            a[i], c[i] = all_a[k, i] * to_a, cotangents[k, i] / size
        _moments(p, y, mean, a, c, sums, drift, residual, gradient)
        while m > 1 and sums[m - 1] == 0:
            m -= 1

        # H is singular, so the right-hand side must sum to 0. It does, except for rounding.
        excess, goal, energy = 0.0, 0.0, 1.0
        for j in range(m):
            excess += residual[j]
        for j in range(m):
            residual[j], x[j], direction[j] = residual[j] - excess * sums[j], 0, 0
            goal += residual[j] * residual[j] / sums[j]
        for step in range(MOST_STEPS + 1):
            error, length = 0.0, 0.0
            for j in range(m):
                error += residual[j] * residual[j] / sums[j]
                length += sums[j] * x[j] * x[j]
            if math.sqrt(error) <= AIM * tol * math.sqrt(goal) + rounding * math.sqrt(length):
                break
            if step == MOST_STEPS or not error < np.inf:
                return False

            # The preconditioner is the sum of the solver's two steps.
            _slope_step(residual, drift, y, sums, m, rounding, np.inf, scaled)
            last_energy, energy, curvature, excess = energy, 0.0, 0.0, 0.0
            for j in range(m):
                scaled[j] += residual[j] / sums[j]
                energy += residual[j] * scaled[j]
            for j in range(m):
                narrow[j] = direction[j] = scaled[j] + energy / last_energy * direction[j]

            # image = H direction, again without the sum that rounding leaves.
            _weighted_rows(p, narrow, m, s)
            for i in range(n):
                s[i] *= a[i]
            _row_dots(p, s, m, image)
            for j in range(m):
                image[j] = (1 + ridge) * sums[j] * direction[j] - image[j]
                excess += image[j]
            for j in range(m):
                image[j] -= excess * sums[j]
                curvature += direction[j] * image[j]
            for j in range(m):
                x[j] += energy / curvature * direction[j]
                residual[j] -= energy / curvature * image[j]

        _covariances(p, y, mean, x, m, s)
        for i in range(n):  # So far, the gradient holds each value's variance.
            gradient[i] = (gradient[i] * c[i] - a[i] * s[i]) * (2 * size / epss[k, 0])
    return True


@vectorised("contract", "reassoc", "nsz")
def _moments(
    p: Host, y: Host, mean: Host, a: Host, c: Host, sums: Host, drift: Host, rhs: Host,
    variance: Host,
) -> None:  # fmt: skip
    """With D = p (y - mean), write sums = p @ a, drift = D @ a, rhs = D @ c, and the variances."""
    n, real = len(a), p.dtype.type
    for i in range(n):
        variance[i] = 0
    for j in range(len(y)):
        sums[j], drift[j], rhs[j], target = 0, 0, 0, y[j]
        for lo in range(0, n, RUN):
            s0 = s1 = s2 = real(0)
            # An unsigned index spares the test for a negative one, which prevents vectorising.
            for i in range(np.uint64(lo), np.uint64(lo + RUN if lo + RUN < n else n)):
                offset = target - mean[i]
                entry = p[j, i] * offset
                s0, s1, s2 = s0 + p[j, i] * a[i], s1 + entry * a[i], s2 + entry * c[i]
                variance[i] += entry * offset
            sums[j], drift[j], rhs[j] = sums[j] + s0, drift[j] + s1, rhs[j] + s2


@vectorised("contract")
def _covariances(p: Host, y: Host, mean: Host, x: Host, m: int, out: Host) -> None:
    """Write out = x @ D."""
    for i in range(len(out)):
        out[i] = 0
    for j in range(m):
        target, factor = y[j], p.dtype.type(x[j])
        for i in range(len(out)):
            out[i] += p[j, i] * (target - mean[i]) * factor


@vectorised("contract")
def _weighted_rows(K: Host, v: Host, m: int, out: Host) -> None:
    """Write out = v[:m] @ K[:m], four rows at a time. Rows past the end get no weight."""
    real = K.dtype.type
    for i in range(len(out)):
        out[i] = 0
    for j in range(0, m, 4):
        j1, j2, j3 = _next_three(j, m)
        v0, v1 = v[j], v[j1] * real(j + 1 < m)
        v2, v3 = v[j2] * real(j + 2 < m), v[j3] * real(j + 3 < m)
        for i in range(len(out)):
            out[i] += (v0 * K[j, i] + v1 * K[j1, i]) + (v2 * K[j2, i] + v3 * K[j3, i])


@vectorised("contract", "reassoc", "nsz")
def _row_dots(K: Host, u: Host, m: int, out: Host) -> None:
    """Write out[:m] = K[:m] @ u, four rows at a time."""
    n, real = len(u), K.dtype.type
    for j in range(0, m, 4):
        j1, j2, j3 = _next_three(j, m)
        t0 = t1 = t2 = t3 = 0.0
        for lo in range(0, n, RUN):
            s0 = s1 = s2 = s3 = real(0)
            for i in range(np.uint64(lo), np.uint64(lo + RUN if lo + RUN < n else n)):
                s0, s1 = s0 + K[j, i] * u[i], s1 + K[j1, i] * u[i]
                s2, s3 = s2 + K[j2, i] * u[i], s3 + K[j3, i] * u[i]
            t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
        out[j3], out[j2], out[j1], out[j] = t3, t2, t1, t0


@scalar_helper
def _next_three(j: int, m: int) -> tuple[int, int, int]:
    """The rows after j, with the last row in place of those past the end."""
    j1 = j + (j + 1 < m)
    j2 = j1 + (j + 2 < m)
    return j1, j2, j2 + (j + 3 < m)


@scalar_helper
def _sum(x: Host) -> float:
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    return total


@scalar_helper
def _clip(x: float, low: float, high: float) -> float:
    return low if x < low else high if x > high else x
