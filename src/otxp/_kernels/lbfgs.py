"""The two halves of an L-BFGS step as compiled loops.

In a batch of small problems, its many short products would take longer than the passes.
"""

import numpy as np

from .._arrays import Array, Host
from .._entropic import acceleration
from .._entropic.acceleration import LONGEST_STEP, MEMORY, SHORTEST, History
from .gate import replaces
from .numba_ import jit


def _alike(memory: History, *vectors: Array) -> bool:
    like = memory.newest_y
    return all(x.shape == like.shape and x.dtype == like.dtype for x in vectors)


@replaces(acceleration.quasi_newton_step, where=_alike)
def quasi_newton_step(memory: History, weight: Array, residual: Array) -> Array:
    step = np.empty_like(np.asarray(residual), order="C")
    vectors = memory.newest_y, memory.diagonal, memory.length, weight, residual, step
    _step(*_flat(2, memory.s, memory.y, memory.inverse), *_flat(1, *vectors))
    return step


@replaces(acceleration.remember, where=_alike)
def remember(memory: History, s: Array, y: Array) -> History:
    memory = History(*map(np.ascontiguousarray, memory))
    matrices = _flat(2, memory.s, memory.y, memory.inverse)
    _remember(*matrices, *_flat(1, memory.slot, memory.newest_y, s, y))
    return memory


def _flat(axes: int, *arrays: Array) -> list[Host]:
    """With one batch axis before the last ``axes``. A contiguous array is not copied."""
    return [np.ascontiguousarray(x).reshape(-1, *x.shape[-axes:]) for x in arrays]


@jit(fastmath={"contract", "reassoc", "nsz"})
def _step(
    s: Host, y: Host, inverse: Host, newest_y: Host, diagonal: Host, length: Host,
    weight: Host, residual: Host, step: Host,
) -> None:  # fmt: skip
    real, m = step.dtype.type, step.shape[1]
    alpha, beta = np.empty(MEMORY, step.dtype), np.empty(MEMORY, step.dtype)
    for k in range(len(step)):
        if length[k, 0] < SHORTEST:
            for j in range(m):
                step[k, j] = residual[k, j]
            continue
        curvature = real(0)
        for j in range(m):
            step[k, j] = weight[k, j] * residual[k, j]
            curvature += newest_y[k, j] ** 2 / (weight[k, j] * diagonal[k, j])
        alpha[:] = 0
        for i in range(MEMORY):
            product = real(0)
            for j in range(m):
                product += s[k, i, j] * step[k, j]
            for other in range(MEMORY):
                alpha[other] += product * inverse[k, i, other]
        for i in range(MEMORY):
            share = alpha[i]
            for j in range(m):
                step[k, j] -= share * y[k, i, j]
        factor = real(1) / curvature if curvature > 0 else real(1)
        for j in range(m):
            step[k, j] = step[k, j] / (weight[k, j] * diagonal[k, j]) * factor
        for i in range(MEMORY):
            product = real(0)
            for j in range(m):
                product += y[k, i, j] * step[k, j]
            beta[i] = alpha[i] - product
        for i in range(MEMORY):
            share = real(0)
            for other in range(MEMORY):
                share += inverse[k, i, other] * beta[other]
            for j in range(m):
                step[k, j] += share * s[k, i, j]
        longest = real(LONGEST_STEP)
        for j in range(m):
            longest = max(longest, abs(step[k, j]))
        factor = length[k, 0] * (real(LONGEST_STEP) / longest)
        for j in range(m):
            step[k, j] *= factor


@jit(fastmath={"contract", "reassoc", "nsz"})
def _remember(
    s: Host, y: Host, inverse: Host, slot: Host, newest_y: Host, new_s: Host, new_y: Host
) -> None:
    real, m = s.dtype.type, s.shape[2]
    row = np.empty(MEMORY, s.dtype)
    for k in range(len(s)):
        free = 0
        while not slot[k, free]:
            free += 1
        slot[k, free], slot[k, (free + 1) % MEMORY] = False, True
        product = real(0)
        for j in range(m):
            product += new_s[k, j] * new_y[k, j]
        norm = real(1) / np.sqrt(product) if product > 0 else real(0)
        for j in range(m):
            s[k, free, j] = new_s[k, j] * norm
            y[k, free, j] = newest_y[k, j] = new_y[k, j] * norm
        row[:] = 0
        for i in range(MEMORY):
            product = real(0)
            for j in range(m):
                product += s[k, i, j] * newest_y[k, j]
            for other in range(MEMORY):
                row[other] -= product * inverse[k, i, other]
        for i in range(MEMORY):
            inverse[k, free, i], inverse[k, i, free] = row[i], 0
        inverse[k, free, free] = 1
