"""A small balanced problem's thin steps in one compiled call, whose kernel stays in cache."""

import math

import numpy as np

from .._arrays import Array, Host, ulp
from .._core.kernel import reach, smallest_factor
from .._costs.dense import Dense
from .._entropic.acceleration import LONGEST_STEP
from .._entropic.doubt import LENIENCE, TOLERATED_DOUBT
from .._entropic.driver import COOLING, STAGE_ERROR
from .._entropic.finish import FAINT, HOT
from .._entropic.iteration import Found, Task
from .._entropic.rounds import FAR, FIRST_BOUND, LEEWAY, RATE, RIDGE, ROUND
from .._entropic.scaling import NEGLIGIBLE, Scaling
from .._entropic.start import warm_start
from .._entropic.stopping import Focus, Stopping
from .._entropic.thin import AIM, HOTTEST, Tried, budget, thin_solve
from .gate import replaces
from .numba_ import allocating_helper, exp, jit, lesser, plain, vectorised
from .threads import split_over_threads

# A solve takes about as long as reading its cost this many times.
PASSES = 64


def _applies(task: Task, init: Array | None, *, stop: Stopping) -> bool:
    cost = task.problem.cost
    return isinstance(cost, Dense) and cost.clean is None and task.problem.balanced


@replaces(thin_solve, where=_applies)
def solve(task: Task, init: Array | None, *, stop: Stopping) -> Tried:
    problem, cost = task.problem, task.problem.cost
    assert isinstance(cost, Dense)
    a, b = np.asarray(problem.source.shares), problem.target.shares
    batch, n, m = a.shape[:-1], a.shape[-1], b.shape[-1]
    count, real = math.prod(batch), a.dtype.type
    rows, columns = np.empty((3, *batch, n), real), np.empty((4, *batch, m), real)
    error, n_iter = np.empty((*batch, 1), real), np.empty((*batch, 1), np.int32)
    ordinary: Host = np.empty((*batch, 1), np.bool_)
    if init is not None:
        columns[0] = warm_start(problem, init)
    vectors = (plain(x, 1) for x in (a, b, task.stakes, problem.source.mass, problem.eps))
    limits = real(reach(a)), real(smallest_factor(a)), ulp(a)
    options = init is not None, stop.tol, budget(stop), stop.focus is Focus.VALUE
    results = rows.reshape(3, count, n), columns.reshape(4, count, m)
    status = error.reshape(count), n_iter.reshape(count), ordinary.reshape(count)
    arguments = plain(cost.stored, 2), cost.flipped, *vectors, *limits, *options, *results, *status
    split_over_threads(_solve_many, count, PASSES * count * n * m, *arguments)
    scaling = Scaling(columns[0], rows[0], rows[1], columns[1], b, columns[2], rows[2])
    return Tried(Found(scaling, columns[3], b), error, n_iter, ordinary)


@jit()
def _solve_many(
    lo: int, hi: int, costs: Host, flipped: bool, a: Host, b: Host, stakes: Host, mass: Host,
    eps: Host, span: float, tiny: float, rounding: float, warm: bool, tol: float, most: int,
    valued: bool, rows: Host, columns: Host, error: Host, n_iter: Host, ordinary: Host,
) -> None:  # fmt: skip
    n, m, real = a.shape[1], b.shape[1], a.dtype
    kernel, logs = np.empty((n, m), real), np.empty((2, ROUND + 1, m), real)
    v, t, s, weight = np.empty(m, real), np.empty(m, real), np.empty(n, real), np.empty(m, real)
    for k in range(lo, hi):
        softmin, F, log_s = rows[0, k], rows[1, k], rows[2, k]
        g, G, z, sums = columns[0, k], columns[1, k], columns[2, k], columns[3, k]
        ak, bk, wanted = a[k], b[k], eps[k, 0]
        heat, steps, given, running = wanted, 0, warm, True
        for j in range(m):
            weight[j] = bk[j] * stakes[k, j]
        while running:
            width = _absorb(costs[k], flipped, ak, bk, heat, span, given, g, F, G, kernel)
            for j in range(m):
                z[j] = 0
            final, miss = heat <= wanted, np.inf
            goal = AIM * tol if final else STAGE_ERROR
            if warm and steps == 0:
                miss = _evaluate(kernel, ak, bk, stakes[k], z, tiny, v, s, t, sums)
            if not miss <= tol:
                left = most - steps
                steps += _rounds(
                    kernel, ak, bk, weight, tiny, rounding, goal, left, logs, v, s, t, z
                )
                miss = _evaluate(kernel, ak, bk, stakes[k], z, tiny, v, s, t, sums)
            near, level_a, level_b = True, 0.0, 0.0
            for j in range(m):
                g[j] += heat * z[j]
                near &= abs(z[j]) < span
                level_b += bk[j] * g[j]
            far, close = miss >= FAR, not final and miss <= goal / AIM
            factor = COOLING if far else 1 / COOLING if close else 1.0
            steps, given = steps + 1, True
            running = (far or close or not near) and heat * factor <= HOTTEST * wanted
            running = running and miss < np.inf and steps + ROUND < most
            if running:
                heat = real.type(heat * factor)
                for i in range(n):
                    level_a += ak[i] * F[i]
                for j in range(m):
                    g[j] += min(max(0.0, min(level_a, -level_b)), max(level_a, -level_b))

        value, size, cancelling, heaviest = level_b, 0.0, 0.0, 0.0
        for i in range(n):
            log_s[i] = np.log(s[i]) if s[i] != 0 else 0
            softmin[i] = F[i] - heat * log_s[i]
            value, size = value + ak[i] * softmin[i], size + ak[i] * abs(softmin[i])
            cancelling += ak[i] * abs(F[i])
        for j in range(m):
            heaviest, size = max(heaviest, bk[j]), size + bk[j] * abs(g[j])
        good, seen = final and near and cancelling * (rounding / tol) < heat, True
        floor = FAINT * math.exp(-NEGLIGIBLE * span) * heaviest
        for j in range(m):
            seen &= abs(sums[j] - bk[j]) + floor < math.sqrt(tol) * bk[j]
        error[k], n_iter[k] = miss if good else np.inf, steps
        finite = mass[k, 0] * (mass[k, 0] * heat + size) * LENIENCE < np.finfo(real).max
        allowed = TOLERATED_DOUBT * tol * LENIENCE * (abs(value) + heat)
        sure = miss * width <= allowed and rounding * size <= allowed and HOT * abs(value) >= heat
        ordinary[k] = error[k] <= tol and seen and finite and (sure or not valued)


@allocating_helper
def _absorb(
    cost: Host, flipped: bool, a: Host, b: Host, eps: float, span: float, warm: bool, g: Host,
    F: Host, G: Host, kernel: Host,
) -> float:  # fmt: skip
    """Write the kernel, its potentials and, unless it is given, g. Return the span of the cost."""
    (n, m), real = kernel.shape, kernel.dtype.type
    for i in range(n):
        if flipped:
            for j in range(m):
                kernel[i, j] = cost[j, i]
        else:
            for j in range(m):
                kernel[i, j] = cost[i, j]
    if not warm:
        for j in range(m):
            g[j] = np.inf
        for i in range(n):
            for j in range(m if a[i] > 0 else 0):
                g[j] = lesser(g[j], kernel[i, j])
    for j in range(m):
        g[j] = 0 if g[j] == np.inf and b[j] == 0 else g[j]
        G[j] = g[j] + eps * np.log(b[j])
    low = high = real(np.inf)
    bound, scale = real(4) * span * eps, real(1) / eps
    for i in range(n):
        row, least = kernel[i], real(np.inf)
        for j in range(m):
            least = lesser(least, row[j] - G[j])
            low, high = lesser(low, row[j]), lesser(high, -row[j])
        F[i] = least = least if least < np.inf else real(0 if a[i] == 0 else np.nan)
        _exponentiate(row, G, least, bound, scale)
    return float(-high - low)


@vectorised("contract")
def _exponentiate(row: Host, G: Host, f: float, bound: float, scale: float) -> None:
    zero = row.dtype.type(0)
    for j in range(len(row)):
        excess = (G[j] - row[j]) + f
        entry = exp((bound if excess > bound else excess) * scale)
        row[j] = zero if excess <= -bound else entry


@vectorised("contract", "reassoc", "nsz")
def _sweep(kernel: Host, a: Host, v: Host, tiny: float, s: Host, t: Host) -> None:
    """s = K v and t = K.T (a / s), four rows at a time. Past the end, the last gets no weight."""
    (n, m), real = kernel.shape, kernel.dtype.type
    for j in range(m):
        t[j] = 0
    for i in range(0, n, 4):
        i1, i2, i3 = min(i + 1, n - 1), min(i + 2, n - 1), min(i + 3, n - 1)
        k0, k1, k2, k3 = kernel[i], kernel[i1], kernel[i2], kernel[i3]
        s0 = s1 = s2 = s3 = real(0)
        for j in range(m):
            s0, s1 = s0 + k0[j] * v[j], s1 + k1[j] * v[j]
            s2, s3 = s2 + k2[j] * v[j], s3 + k3[j] * v[j]
        s[i3], s[i2], s[i1], s[i] = s3, s2, s1, s0
        u0 = a[i] / (tiny if s0 < tiny else s0)
        u1 = a[i1] * real(i + 1 < n) / (tiny if s1 < tiny else s1)
        u2 = a[i2] * real(i + 2 < n) / (tiny if s2 < tiny else s2)
        u3 = a[i3] * real(i + 3 < n) / (tiny if s3 < tiny else s3)
        _add_rows(t, k0, k1, k2, k3, u0, u1, u2, u3)


@vectorised("contract")
def _add_rows(
    t: Host, k0: Host, k1: Host, k2: Host, k3: Host, u0: float, u1: float, u2: float, u3: float
) -> None:
    """Written out in `_sweep`, this loop is not vectorised, and a sweep takes 3 times as long."""
    for j in range(len(t)):
        t[j] += (u0 * k0[j] + u1 * k1[j]) + (u2 * k2[j] + u3 * k3[j])


@allocating_helper
def _evaluate(
    kernel: Host, a: Host, b: Host, stakes: Host, z: Host, tiny: float, v: Host, s: Host, t: Host,
    sums: Host,
) -> float:  # fmt: skip
    for j in range(len(z)):
        v[j] = np.exp(z[j])
    _sweep(kernel, a, v, tiny, s, t)
    error = 0.0
    for j in range(len(z)):
        sums[j] = v[j] * t[j]
        error += stakes[j] * abs(sums[j] - b[j])
    return error


@allocating_helper
def _rounds(
    kernel: Host, a: Host, b: Host, weight: Host, tiny: float, rounding: float, goal: float,
    most: int, logs: Host, v: Host, s: Host, t: Host, z: Host,
) -> int:  # fmt: skip
    """Move z from 0 to where the rounds end, and return the number of steps."""
    m, steps, bound = len(z), 0, FIRST_BOUND
    while True:
        newer = logs[steps // ROUND % 2]
        for j in range(m):
            newer[0, j], v[j] = z[j], np.exp(z[j])
        for step in range(1, ROUND + 1):
            _sweep(kernel, a, v, tiny, s, t)
            for j in range(m):
                v[j] = b[j] / (tiny if t[j] < tiny else t[j])
            for j in range(m):
                newer[step, j] = np.log(v[j]) if b[j] > 0 else 0
        error, steps = 0.0, steps + ROUND
        for j in range(m):
            z[j] = newer[ROUND, j]
            error += weight[j] * abs(z[j] - newer[ROUND - 1, j])
        if not goal < error < bound or steps + ROUND > most:
            return steps
        bound = min(FAR, RATE * min(bound, LEEWAY * error))
        _mix(logs[: min(steps // ROUND, 2)], weight, tiny, rounding**RIDGE, z)


@allocating_helper
def _mix(logs: Host, weight: Host, tiny: float, ridge: float, z: Host) -> None:
    count, m = len(logs) * ROUND, len(z)
    residuals, gram, shares = (
        np.empty((count, m), z.dtype),
        np.empty((count, count)),
        np.empty(count),
    )
    for p in range(count):
        walk, step = logs[p // ROUND], p % ROUND
        for j in range(m):
            residuals[p, j] = walk[step + 1, j] - walk[step, j]
        for q in range(p + 1):
            gram[p, q] = gram[q, p] = _weighted_product(residuals[p], residuals[q], weight)
        gram[p, p] += (gram[p, p] + tiny) * ridge
        shares[p] = 1
    # Gaussian elimination, which needs no pivoting since the matrix is positive definite.
    for p in range(count):
        for q in range(p + 1, count):
            factor = gram[q, p] / gram[p, p]
            shares[q] -= factor * shares[p]
            for r in range(p, count):
                gram[q, r] -= factor * gram[p, r]
    total = 0.0
    for p in range(count - 1, -1, -1):
        for q in range(p + 1, count):
            shares[p] -= gram[p, q] * shares[q]
        shares[p] /= gram[p, p]
        total += shares[p]
    for j in range(m):
        move = 0.0
        for p in range(count):
            move += shares[p] * (logs[p // ROUND, p % ROUND + 1, j] - z[j])
        z[j] += min(max(move / total, -LONGEST_STEP), LONGEST_STEP)


@vectorised("contract", "reassoc", "nsz")
def _weighted_product(x: Host, y: Host, weight: Host) -> float:
    total: float = x.dtype.type(0)
    for j in range(len(x)):
        total += x[j] * weight[j] * y[j]
    return total
