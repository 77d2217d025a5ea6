"""A balanced problem with a stored cost, solved in one launch by a team of programs.

It is the driver's method: stages of falling eps, each with a stored kernel and steps of L-BFGS.
Each member sweeps its own rows, and all of them take the same step on the pooled column sums. A
problem that stalls is left to the driver, which can heat it.
"""

import math

import triton
import triton.language as tl

from ..._entropic import acceleration, doubt, driver, finish, solve, start
from .team import pooled, pooled_number
from .triton_ import INF, Block, Pointer, Scalar, gibbs, inverse

COOLING, STAGE_ERROR = tl.constexpr(driver.COOLING), tl.constexpr(driver.STAGE_ERROR)
REBUILD_AT, STALLED = tl.constexpr(driver.REBUILD_AT), tl.constexpr(driver.STALLED)
PATIENCE, STALE_ERROR = tl.constexpr(driver.PATIENCE), tl.constexpr(solve.STALE_ERROR)
SAMPLE, LOG_FIRST_EPS = tl.constexpr(start.SAMPLE), tl.constexpr(math.log(start.FIRST_EPS))
LOG_COOLING = tl.constexpr(math.log(driver.COOLING))
MEMORY, REFRESH_EVERY = tl.constexpr(acceleration.MEMORY), tl.constexpr(acceleration.REFRESH_EVERY)
BACKTRACK, SHORTEST = tl.constexpr(acceleration.BACKTRACK), tl.constexpr(acceleration.SHORTEST)
LONGEST_STEP, FLATTEST = (
    tl.constexpr(acceleration.LONGEST_STEP),
    tl.constexpr(acceleration.FLATTEST),
)
FAINT, HOT = tl.constexpr(finish.FAINT), tl.constexpr(finish.HOT)
LENIENCE, TOLERATED_DOUBT = tl.constexpr(doubt.LENIENCE), tl.constexpr(doubt.TOLERATED_DOUBT)
# A step is kept unless the objective falls at its end at this share of the slope that it rose with
# at its start. Unlike the objective itself, the slopes need nothing from the other members' rows.
OVERSHOOT = tl.constexpr(0.8)


@triton.jit(do_not_specialize=["n", "m", "count", "size", "most", "warm", "valued"])
def solve_many(
    cost: Pointer, a: Pointer, b: Pointer, stakes: Pointer, mass: Pointer, wanted: Pointer,
    rows: Pointer, columns: Pointer, errors: Pointer, counts: Pointer, ordinary: Pointer,
    kernel: Pointer, pairs: Pointer, board: Pointer, arrivals: Pointer, n: Scalar, m: Scalar,
    length: Scalar, count: Scalar, size: Scalar, tol: Scalar, most: Scalar, warm: Scalar,
    valued: Scalar, REACH: tl.constexpr, FLOOR: tl.constexpr, TINY: tl.constexpr, ULP: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """``rows`` gets softmin, F and log s, and ``columns`` g, G, z and the column sums.

    ``kernel`` and ``pairs`` are scratch, in rows of ``length``: m, rounded up for wide loads.
    """
    real: tl.constexpr = b.dtype.element_ty
    problem, j = (tl.program_id(0) // size).to(tl.int64), tl.arange(0, WIDTH)
    share = tl.cdiv(n, size)
    lo = tl.program_id(0) % size * share
    hi = tl.minimum(lo + share, n)
    cost, kernel, a = cost + problem * n * m, kernel + problem * n * length, a + problem * n
    softmin, F, s = (
        rows + problem * n,
        rows + (count + problem) * n,
        rows + (2 * count + problem) * n,
    )
    columns, pairs = columns + problem * m + j, pairs + problem * (2 * MEMORY) * length
    if board is not None:
        board, arrivals = board + problem * (size + 1) * length, arrivals + problem
    b, stakes = tl.load(b + problem * m + j, j < m, 0.0), stakes + problem * m + j
    wanted, floor = tl.load(wanted + problem), tl.max(b) * FLOOR

    g, cheapest, dearest = _extremes(cost, a, lo, hi, m, ROWS, WIDTH)
    span = -pooled_number(-dearest, board, arrivals, size, True)
    span -= pooled_number(cheapest, board, arrivals, size, True)
    if warm:
        g, next_eps = tl.load(columns, j < m, 0.0), wanted
    else:
        g = pooled(g, board, arrivals, size, length, True)
        g = tl.where((g == INF) & (b == 0), 0.0, g)
        next_eps = _first_eps(cost, a, b, g, wanted, n, m, ULP)

    zero = tl.zeros([WIDTH], real)
    G, z, sums, diagonal, eps, error = zero, zero, zero, zero + 1, wanted, wanted
    steps = tl.zeros([], tl.int32)
    learnt, stalls, due, running = steps, steps, steps + REFRESH_EVERY, steps == 0
    trust = tl.zeros([], real)
    while running:
        eps, z = next_eps, zero
        G, goal = g + eps * tl.log(b), tl.where(eps <= wanted, tol, STAGE_ERROR).to(real)
        level_a = _build(kernel, F, cost, a, G, eps, lo, hi, m, length, REACH, ROWS)
        # The first point of a stage is taken as a plain step of length 0.
        move, residual, first, fresh, walking = zero, zero, error, running, running
        while walking:
            new = tl.minimum(tl.maximum(z + move, -REACH), REACH)
            v = tl.exp(new)
            sums = _sweep(kernel, s, a, v, lo, hi, length, TINY, ROWS, False)
            sums = v * pooled(sums, board, arrivals, size, length)
            error = tl.sum(tl.load(stakes, j < m, 0.0) * tl.abs(sums - b))
            after, move, steps = tl.log((b + floor) / (sums + floor)), new - z, steps + 1
            accepted = fresh | (trust < SHORTEST) | (error <= goal)
            if fresh:
                first, fresh = error, ~fresh
            else:
                fall = (b + floor) * (residual - after)
                slope, bend = tl.sum((b + floor) * residual * move), tl.sum(fall * move)
                accepted |= bend <= slope * (1 + OVERSHOOT)
                if bend > 0:
                    norm, slot = 1 / tl.sqrt(bend), pairs + learnt % MEMORY * 2 * length + j
                    tl.store(slot, move * norm, j < length)
                    tl.store(slot + length, fall * norm, j < length)
                    tl.debug_barrier()
                    learnt += 1
                trust = tl.where(accepted, 1.0, trust * BACKTRACK)
            if accepted:
                z, residual = new, after
                hopeful = (steps > 1) | (warm == 0) | (error <= STALE_ERROR)
                near = tl.max(tl.abs(z)) < REBUILD_AT * REACH
                walking = (error > goal) & near & (steps < most) & hopeful
                if walking & (steps >= due):
                    squares = _sweep(kernel, s, a, v, lo, hi, length, TINY, ROWS, True)
                    squares = pooled(squares, board, arrivals, size, length)
                    diagonal = tl.maximum(1 - squares / (sums + floor), FLATTEST)
                    steps, due = steps + 1, steps + REFRESH_EVERY
            move = residual
            if walking & (trust >= SHORTEST):
                move = trust * _quasi_newton(pairs, learnt, length, b + floor, diagonal, residual)

        g, reached = g + eps * z, error <= goal
        stalls = tl.where(reached | (error < first * STALLED), 0, stalls + 1)
        running = ~(reached & (eps <= wanted)) & (stalls < PATIENCE) & (steps < most)
        running &= (error < INF) & ((steps > 1) | (warm == 0))
        if running:
            next_eps = tl.where(reached, tl.maximum(eps / COOLING, wanted), eps)
            level_a, level_b = pooled_number(level_a, board, arrivals, size), -tl.sum(b * g)
            g += tl.minimum(
                tl.maximum(tl.minimum(level_a, level_b), 0.0), tl.maximum(level_a, level_b)
            )

    value, extent = _close(softmin, F, s, a, eps, lo, hi)
    value = tl.abs(pooled_number(value, board, arrivals, size) + tl.sum(b * g))
    extent = pooled_number(extent, board, arrivals, size) + tl.sum(b * tl.abs(g))
    # The rest is `doubt.is_ordinary`.
    error, mass = tl.where(eps <= wanted, error, INF), tl.load(mass + problem)
    unseen = ~(tl.abs(sums - b) + floor * FAINT < tl.sqrt(tol) * b) & (j < m)
    fine = (error <= tol) & (tl.max(unseen.to(tl.int32)) == 0)
    fine &= mass * (mass * eps + extent) * LENIENCE < INF
    allowed = (value + eps) * tol * (TOLERATED_DOUBT * LENIENCE)
    sure = (error * span <= allowed) & (extent * ULP <= allowed) & (value * HOT >= eps)
    if lo == 0:
        for field in tl.static_range(4):
            tl.store(columns + field * count.to(tl.int64) * m, (g, G, z, sums)[field], j < m)
        tl.store(errors + problem, error)
        tl.store(counts + problem, steps)
        tl.store(ordinary + problem, fine & (sure | (valued == 0)))


@triton.jit
def _extremes(
    cost: Pointer, a: Pointer, lo: Scalar, hi: Scalar, m: Scalar, ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[Block, Scalar, Scalar]:  # fmt: skip
    """Each column's least cost from a row with weight; and the least and the greatest of all."""
    real: tl.constexpr = a.dtype.element_ty
    j = tl.arange(0, WIDTH)[None, :]
    least = tl.full([ROWS, WIDTH], INF, real)
    cheapest, dearest = tl.full([], INF, real), tl.full([], -INF, real)
    while lo < hi:
        i = lo + tl.arange(0, ROWS)[:, None]
        inside = (i < hi) & (j < m)
        block = tl.load(cost + i.to(tl.int64) * m + j, inside, INF)
        least = tl.minimum(least, tl.where(tl.load(a + i, i < hi, 0.0) > 0, block, INF))
        cheapest = tl.minimum(cheapest, tl.min(block))
        dearest = tl.maximum(dearest, tl.max(tl.where(inside, block, -INF)))
        lo += ROWS
    return tl.min(least, 0), cheapest, dearest


@triton.jit
def _first_eps(
    cost: Pointer, a: Pointer, b: Block, g: Block, eps: Scalar, n: Scalar, m: Scalar,
    ULP: tl.constexpr,
) -> Scalar:  # fmt: skip
    """`start.first_eps_for`, from evenly spaced rows."""
    j, logs, count = tl.arange(0, b.shape[0]), tl.zeros_like(b), tl.zeros_like(b)
    for k in range(SAMPLE):
        i = (2 * k + 1) * n.to(tl.int64) // (2 * SAMPLE)
        above = tl.load(cost + i * m + j, tl.minimum(b, tl.load(a + i)) > 0, INF) - g
        above = (above - tl.min(above)) / eps
        seen = (above > 0) & (above < 1 / ULP)
        logs, count = logs + tl.log(1 + tl.where(seen, above, 0.0)), count + seen.to(b.dtype)
    stages = (tl.sum(logs) / tl.maximum(tl.sum(count), 1.0) + LOG_FIRST_EPS) / LOG_COOLING
    while stages >= 1:
        eps, stages = eps * COOLING, stages - 1
    return eps


@triton.jit
def _build(
    kernel: Pointer, F: Pointer, cost: Pointer, a: Pointer, G: Block, eps: Scalar, lo: Scalar,
    hi: Scalar, m: Scalar, length: Scalar, REACH: tl.constexpr, ROWS: tl.constexpr,
) -> Scalar:  # fmt: skip
    """Write these rows of the kernel and of F, and return their part of <a, F>."""
    j, G, scale = tl.arange(0, G.shape[0])[None, :], G[None, :], inverse(eps)
    level = tl.zeros([ROWS, 1], eps.dtype)
    tl.debug_barrier()
    while lo < hi:
        i = lo + tl.arange(0, ROWS)[:, None]
        block = tl.load(cost + i.to(tl.int64) * m + j, (i < hi) & (j < m), INF)
        weights, f = tl.load(a + i, i < hi, 0.0), tl.min(block - G, 1, keep_dims=True)
        f = tl.where((f == INF) & (weights == 0), 0.0, f)  # With weight, it leads to NaN.
        entries = gibbs(block, f, G, scale, 4 * REACH, False)
        tl.store(kernel + i.to(tl.int64) * length + j, entries, (i < hi) & (j < length))
        tl.store(F + i, f, i < hi)
        level, lo = level + weights * f, lo + ROWS
    tl.debug_barrier()
    return tl.sum(level)


@triton.jit
def _sweep(
    kernel: Pointer, s: Pointer, a: Pointer, v: Block, lo: Scalar, hi: Scalar, length: Scalar,
    TINY: tl.constexpr, ROWS: tl.constexpr, SQUARED: tl.constexpr,
) -> Block:  # fmt: skip
    """Write s = K v, and return these rows' part of K.T (a / s), or of the sums of P^2 / a."""
    j, v = tl.arange(0, v.shape[0])[None, :], v[None, :]
    total = tl.zeros([ROWS, v.shape[1]], v.dtype)
    while lo < hi:
        i = lo + tl.arange(0, ROWS)[:, None]
        block = tl.load(kernel + i.to(tl.int64) * length + j, (i < hi) & (j < length), 0.0)
        weights, sums = tl.load(a + i, i < hi, 0.0), tl.sum(block * v, 1, keep_dims=True)
        over = 1 / tl.where(sums < TINY, TINY, sums)
        if SQUARED:
            block *= v * over
            total += block * block * weights
        else:
            tl.store(s + i, sums, i < hi)
            total = tl.fma(block, weights * over, total)
        lo += ROWS
    return tl.sum(total, 0)


@triton.jit
def _quasi_newton(
    pairs: Pointer, learnt: Scalar, length: Scalar, weight: Block, diagonal: Block, residual: Block
) -> Block:
    """`acceleration.quasi_newton_step` by the two loops of Nocedal (1980), at full length."""
    j, ages = tl.arange(0, weight.shape[0]), tl.arange(0, 16)
    tl.static_assert(MEMORY <= 16)
    step, alphas, age = weight * residual, tl.zeros([16], weight.dtype), 0 * learnt
    while age < tl.minimum(learnt, MEMORY):
        slot = pairs + (learnt - 1 - age) % MEMORY * 2 * length + j
        s, y = tl.load(slot, j < length, 0.0), tl.load(slot + length, j < length, 0.0)
        alpha = tl.sum(s * step)
        step, alphas, age = step - alpha * y, tl.where(ages == age, alpha, alphas), age + 1
    scale = 1 / (weight * diagonal)
    newest = pairs + ((learnt + MEMORY - 1) % MEMORY * 2 + 1) * length + j
    fall = tl.load(newest, j < length * tl.minimum(learnt, 1), 0.0)
    curvature = tl.sum(fall * fall * scale)
    step *= scale / tl.where(curvature > 0, curvature, 1.0)
    while age > 0:
        age -= 1
        slot = pairs + (learnt - 1 - age) % MEMORY * 2 * length + j
        s, y = tl.load(slot, j < length, 0.0), tl.load(slot + length, j < length, 0.0)
        step += (tl.sum(tl.where(ages == age, alphas, 0.0)) - tl.sum(y * step)) * s
    return step / tl.maximum(tl.max(tl.abs(step)) / LONGEST_STEP, 1.0)


@triton.jit
def _close(
    softmin: Pointer, F: Pointer, s: Pointer, a: Pointer, eps: Scalar, lo: Scalar, hi: Scalar
) -> tuple[Scalar, Scalar]:
    """Write the soft minima, and log s in place of s. Return parts of <a, f> and <a, |f|>."""
    value, extent = tl.zeros([1024], eps.dtype), tl.zeros([1024], eps.dtype)
    tl.debug_barrier()
    while lo < hi:
        i = lo + tl.arange(0, 1024)
        sums, weights = tl.load(s + i, i < hi, 1.0), tl.load(a + i, i < hi, 0.0)
        log_s = tl.log(tl.where(sums == 0, 1.0, sums))
        f = tl.load(F + i, i < hi, 0.0) - eps * log_s
        tl.store(s + i, log_s, i < hi)
        tl.store(softmin + i, f, i < hi)
        value, extent, lo = value + weights * f, extent + weights * tl.abs(f), lo + 1024
    return tl.sum(value), tl.sum(extent)
