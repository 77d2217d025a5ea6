"""Mean targets on a line, and their derivative, with an accelerator that only a line allows.

A Sinkhorn step moves mass to nearby targets, so what is misplaced over a long distance takes many.
But on a line, the mass that has to cross each cut between two targets is a cumulative sum of the
marginal residuals. Tilting the potential at a cut moves mass across it at a known rate, the cut's
conductance. So each step is followed by the tilts that would move it all: a method of two levels.
The same two levels precondition the derivative's conjugate gradients.

This is the one compiled function that holds a whole iteration and not a single pass: through the
loop of `_sinkhorn`, ranks and their gradient take about three times as long even with these tilts.
A call that does not converge here goes to that loop.
"""

import math

import numpy as np

from .._backend import Array, Host, tree_map, ulp
from .._core.arithmetic import smallest_factor
from .._core.cost import absorption_threshold
from .._costs.dense import LONG_SUM
from .._ranking.matching import Line, Means
from .._sinkhorn.problem import Options
from .numba_ import allocating_helper, exp, jit, plain, vectorised
from .threads import split_over_threads

# A solve, or a derivative, takes about as long as reading the shares this many times.
PASSES = 32
# The iterations aim for this share of tol: a step more is cheap, and leaves room for rounding.
AIM = 0.25
# Tight clusters at a tol of 1e-9 take over 80 steps. Giving up costs more than going on.
MOST_STEPS = 200
# A conductance is a difference of sums of size 1, and so means nothing below this many ulps.
LEAST_CONDUCTANCE = 4


def solve(line: Line, *, options: Options) -> Means | None:
    z, y, a, b, eps = (plain(x, 1) for x in line)
    (count, n), m, real = z.shape, y.shape[-1], z.dtype.type
    found = Means(np.empty((count, n), real), np.empty((count, m, n), real), np.empty_like(z))
    settled: Host = np.empty(count, np.bool_)
    limits = real(absorption_threshold(z)), real(smallest_factor(z)), ulp(z), options.tol
    arguments = z, y, a, b, eps, z.argsort(), *limits, *found, settled
    split_over_threads(_solve_rows, count, PASSES * count * n * m, *arguments)
    if not settled.all():  # All rows again, so that a warning counts and names them rightly.
        return None
    return tree_map(lambda x: x.reshape(*line.z.shape[:-1], *x.shape[1:]), found)


def pull(
    line: Line, shares: Array, means: Array, cotangent: Array, *, options: Options
) -> Array | None:
    y, a, eps, centres, given = (plain(x, 1) for x in (line.y, line.a, line.eps, means, cotangent))
    gradient, matrices = np.empty_like(centres), plain(shares, 2)
    arguments = matrices, y, a, eps, centres, given, ulp(y), options.tol, gradient
    if all(split_over_threads(_pull_rows, len(y), PASSES * matrices.size, *arguments)):
        return gradient.reshape(means.shape)
    return None


@jit()
def _solve_rows(
    lo: int, hi: int, zs: Host, ys: Host, weights: Host, masses: Host, epss: Host, orders: Host,
    span: float, tiny: float, rounding: float, tol: float, means: Host, shares: Host, f: Host,
    settled: Host,
) -> None:  # fmt: skip
    n, width, real = zs.shape[1], ys.shape[1], zs.dtype
    a, s, u, top = np.empty(n, real), np.empty(n, real), np.empty(n, real), np.empty(n)
    b, w, t, drift = np.empty(width), np.empty(width), np.empty(width), np.empty(width)
    v, vy, moves = np.empty(width, real), np.empty(width, real), np.empty(width)
    for k in range(lo, hi):
        z, y, mean, scale, m = zs[k], ys[k], means[k], 2 / np.float64(epss[k, 0]), width
        while m > 1 and masses[k, m - 1] == 0:
            m -= 1
        K = shares[k, :m]
        _normalise(weights[k], a)
        _normalise(masses[k], b)
        _start(z, y, a, b, orders[k], scale, w[:m])
        error, before, longest, near = np.inf, np.inf, 1.0, False
        for step in range(MOST_STEPS):
            if not near:
                _absorb(z, y, w, scale, span, top, K)
                for j in range(m):
                    v[j] = 1
            _combine(K, v, s)
            _divide(a, s, u)
            _dots(K, u, t)
            error = 0.0
            for j in range(m):
                t[j] *= v[j]
                error += abs(t[j] - b[j])
                vy[j] = v[j] * y[j]
            if not error > AIM * tol or step == MOST_STEPS - 1:
                break
            if step % 2 == 0:
                for j in range(m):
                    moves[j] = min(b[j] / t[j], math.exp(span))
            else:
                # The tilts are linearised. Where they overshoot, they are kept shorter.
                longest, before = longest * (0.5 if error > before else 1.0), error
                _combine(K, vy, mean)
                _divide(mean, s, mean)
                _multiply(u, mean)
                _dots(K, u, drift)
                for j in range(m):
                    drift[j], t[j] = y[j] * t[j] - v[j] * drift[j], b[j] - t[j]
                _tilts(t, drift, y, b, rounding, longest, moves[:m])
                for j in range(m):
                    moves[j] = math.exp(min(max(moves[j], -span), span))
            near, limit = True, math.exp(span / 2)
            for j in range(m):
                v[j] *= moves[j]
                near &= 1 / limit < v[j] < limit
            for j in range(0 if near else m):
                w[j] += math.log(v[j])
        settled[k] = error <= AIM * tol and LEAST_CONDUCTANCE * rounding <= tol
        _combine(K, vy, mean)
        _divide(mean, s, mean)
        for i in range(n):
            f[k, i] = z[i] * np.float64(z[i]) - (top[i] + math.log(s[i])) * (2 / scale)
        _share(K, v, s, tiny)
        for j in range(m, width):
            for i in range(n):
                shares[k, j, i] = 0


@allocating_helper
def _normalise(weights: Host, shares: Host) -> None:
    total = 0.0
    for i in range(len(weights)):
        total += weights[i]
    for i in range(len(weights)):
        shares[i] = weights[i] * (1 / total)


@allocating_helper
def _start(z: Host, y: Host, a: Host, b: Host, order: Host, scale: float, w: Host) -> None:
    """The w for which exp(scale z y + w) is about the order-keeping plan.

    Its slope at a cut is -scale times the mean of the values that this plan sends there.
    """
    i, left, level = -1, 0.0, 0.0
    for j in range(len(w)):
        window = wanted = b[j] / 2 + (b[j - 1] / 2 if j else 0.0)
        total = 0.0
        while wanted > left and i < len(z) - 1:
            total, wanted, i = total + left * z[order[i]], wanted - left, i + 1
            left = np.float64(a[order[i]])
        total, left = total + wanted * z[order[i]], left - wanted
        level -= scale * (total / window) * (np.float64(y[j]) - y[j - 1]) if j else 0.0
        w[j] = level + math.log(b[j])


@allocating_helper
def _tilts(
    residuals: Host, drift: Host, y: Host, b: Host, rounding: float, longest: float, moves: Host
) -> None:
    """The potential, of mean 0, that brings the ``residuals`` across the cuts.

    ``drift`` is the rate at which each target gains mass as the whole potential is tilted.
    """
    flux, conductance, level, moves[0] = 0.0, 0.0, 0.0, 0.0
    for j in range(1, len(moves)):
        flux, conductance = flux - residuals[j - 1], conductance - drift[j - 1]
        tilt = flux / (max(conductance, 0.0) + LEAST_CONDUCTANCE * rounding)
        moves[j] = moves[j - 1] + min(max(tilt * (y[j] - y[j - 1]), -longest), longest)
        level += b[j] * moves[j]
    for j in range(len(moves)):
        moves[j] -= level


@jit()
def _pull_rows(
    lo: int, hi: int, shares: Host, ys: Host, weights: Host, epss: Host, means: Host,
    cotangents: Host, rounding: float, tol: float, gradients: Host,
) -> bool:  # fmt: skip
    """Write the gradients, and return whether all solves have converged."""
    (_, width, n), real, ridge = shares.shape, shares.dtype, rounding**0.75
    a, c, s, narrow = np.empty(n, real), np.empty(n, real), np.empty(n, real), np.empty(width, real)
    t, drift, r, x = np.empty(width), np.empty(width), np.empty(width), np.empty(width)
    scaled, direction, image = np.empty(width), np.empty(width), np.empty(width)
    for k in range(lo, hi):
        y, mean, gradient, size, m = ys[k], means[k], gradients[k], 0.0, width
        for i in range(n):
            size = max(size, abs(cotangents[k, i]))
        size = size if size > 0 else 1.0
        for i in range(n):
            c[i] = cotangents[k, i] / size
        _normalise(weights[k], a)
        _moments(shares[k], y, mean, a, c, t, drift, r, gradient)
        while m > 1 and t[m - 1] == 0:
            m -= 1
        p, excess, goal, energy = shares[k, :m], 0.0, 0.0, 1.0
        for j in range(m):
            excess += r[j]
        for j in range(m):
            r[j], x[j], direction[j] = r[j] - excess * t[j], 0, 0
            goal += r[j] ** 2 / t[j]
        for step in range(MOST_STEPS + 1):
            residual, length = 0.0, 0.0
            for j in range(m):
                residual, length = residual + r[j] ** 2 / t[j], length + t[j] * x[j] ** 2
            if math.sqrt(residual) <= AIM * tol * math.sqrt(goal) + rounding * math.sqrt(length):
                break
            if step == MOST_STEPS or not residual < np.inf:
                return False
            _tilts(r, drift, y, t, rounding, np.inf, scaled[:m])
            before, energy, curvature, level = energy, 0.0, 0.0, 0.0
            for j in range(m):
                scaled[j] += r[j] / t[j]
                energy += r[j] * scaled[j]
            for j in range(m):
                narrow[j] = direction[j] = scaled[j] + energy / before * direction[j]
            _combine(p, narrow, s)
            _multiply(s, a)
            _dots(p, s, image)
            for j in range(m):
                image[j] = (1 + ridge) * t[j] * direction[j] - image[j]
                level += image[j]
            for j in range(m):
                image[j] -= level * t[j]  # The sum is 0 but for rounding, which no tilt could undo.
                curvature += direction[j] * image[j]
            for j in range(m):
                x[j] += energy / curvature * direction[j]
                r[j] -= energy / curvature * image[j]
        for j in range(m):
            narrow[j] = x[j]
        _covariances(p, y, mean, narrow, s)
        for i in range(n):
            gradient[i] = (gradient[i] * c[i] - a[i] * s[i]) * (2 * size / epss[k, 0])
    return True


@vectorised("contract")
def _absorb(z: Host, y: Host, w: Host, scale: float, span: float, top: Host, K: Host) -> None:
    """K = exp(scale y z + w - top), at most 1. The exponent cancels, so it is taken in float64."""
    (m, n), real = K.shape, K.dtype.type
    zero, low = real(0), real(-4) * span
    for i in range(n):
        top[i] = -np.inf
    for j in range(m):
        slope, level = scale * y[j], w[j]
        for i in range(n):
            exponent = slope * z[i] + level
            top[i] = exponent if exponent > top[i] else top[i]
    for j in range(m):
        slope, level = scale * y[j], w[j]
        for i in range(n):
            K[j, i] = (slope * z[i] + level) - top[i]
    entries = K.reshape(m * n)
    for i in range(m * n):
        entry = entries[i]
        value = exp(low if entry < low else entry)
        entries[i] = zero if entry < low else value


@vectorised("contract")
def _share(K: Host, v: Host, s: Host, tiny: float) -> None:
    """Scale K to the shares, without those whose products would be slow, subnormal numbers."""
    (m, n), real = K.shape, K.dtype.type
    for i in range(n):
        s[i] = real(1) / s[i]
    for j in range(m):
        factor = v[j]
        for i in range(n):
            share = K[j, i] * (factor * s[i])
            K[j, i] = real(0) if share < tiny else share


@vectorised("contract")
def _combine(K: Host, v: Host, out: Host) -> None:
    """out = v @ K, four rows at a time. Past the end, the last row gets no weight."""
    (m, n), real = K.shape, K.dtype.type
    for i in range(n):
        out[i] = 0
    for j in range(0, m, 4):
        j1, j2, j3 = min(j + 1, m - 1), min(j + 2, m - 1), min(j + 3, m - 1)
        v0, v1 = v[j], v[j1] * real(j + 1 < m)
        v2, v3 = v[j2] * real(j + 2 < m), v[j3] * real(j + 3 < m)
        for i in range(n):
            out[i] += (v0 * K[j, i] + v1 * K[j1, i]) + (v2 * K[j2, i] + v3 * K[j3, i])


@vectorised("contract", "reassoc", "nsz")
def _dots(K: Host, u: Host, out: Host) -> None:
    """out = K @ u, four rows at a time, and in runs that are added up in float64."""
    (m, n), real = K.shape, K.dtype.type
    for j in range(0, m, 4):
        j1, j2, j3 = min(j + 1, m - 1), min(j + 2, m - 1), min(j + 3, m - 1)
        t0 = t1 = t2 = t3 = 0.0
        for lo in range(0, n, LONG_SUM):
            s0 = s1 = s2 = s3 = real(0)
            for i in range(np.uint64(lo), np.uint64(min(lo + LONG_SUM, n))):
                s0, s1 = s0 + K[j, i] * u[i], s1 + K[j1, i] * u[i]
                s2, s3 = s2 + K[j2, i] * u[i], s3 + K[j3, i] * u[i]
            t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
        out[j3], out[j2], out[j1], out[j] = t3, t2, t1, t0


@vectorised("contract", "reassoc", "nsz")
def _moments(
    p: Host, y: Host, mean: Host, a: Host, c: Host, t: Host, drift: Host, rhs: Host, variance: Host
) -> None:
    """With D = p (y - mean): t = p @ a, drift = D @ a, rhs = D @ c, and each value's variance."""
    (m, n), real = p.shape, p.dtype.type
    for i in range(n):
        variance[i] = 0
    for j in range(m):
        t[j], drift[j], rhs[j], target = 0, 0, 0, y[j]
        for lo in range(0, n, LONG_SUM):
            s0 = s1 = s2 = real(0)
            for i in range(np.uint64(lo), np.uint64(min(lo + LONG_SUM, n))):
                offset = target - mean[i]
                entry = p[j, i] * offset
                s0, s1, s2 = s0 + p[j, i] * a[i], s1 + entry * a[i], s2 + entry * c[i]
                variance[i] += entry * offset
            t[j], drift[j], rhs[j] = t[j] + s0, drift[j] + s1, rhs[j] + s2


@vectorised("contract")
def _covariances(p: Host, y: Host, mean: Host, x: Host, out: Host) -> None:
    """out = x @ D."""
    m, n = p.shape
    for i in range(n):
        out[i] = 0
    for j in range(m):
        target, factor = y[j], x[j]
        for i in range(n):
            out[i] += p[j, i] * (target - mean[i]) * factor


@vectorised()
def _divide(x: Host, divisor: Host, out: Host) -> None:
    for i in range(len(x)):
        out[i] = x[i] / divisor[i]


@vectorised()
def _multiply(x: Host, factor: Host) -> None:
    for i in range(len(x)):
        x[i] *= factor[i]
