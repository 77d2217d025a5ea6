"""`LBFGS` in two compiled loops, for NumPy arrays. The portable code defines the steps.

In a batch of small problems, its many short products would take longer than the passes.
"""

from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array
from .._arrays.numba_ import jit
from .acceleration import BACKTRACK, LBFGS, LONGEST_STEP, MEMORY, SHORTEST
from .driver import Iterate


class Rings(NamedTuple):
    """`History` with its pairs written in place, the newest at slot ``newest % MEMORY``."""

    s: Array
    y: Array
    newest: Array
    diagonal: Array
    length: Array


class FusedLBFGS(LBFGS):
    def begin(self, g: Array) -> Any:
        s, y = (np.zeros((*g.shape[:-1], MEMORY, g.shape[-1]), g.dtype) for _ in range(2))
        length = np.zeros_like(g[..., :1])
        return Rings(s, y, np.zeros(length.shape, np.int64), np.ones(g.shape, g.dtype), length)

    def propose(self, iteration: Any, memory: Any, point: Iterate) -> tuple[Array, Array]:
        step = np.empty(point.w.shape, point.w.dtype)
        _propose(*_rings(memory), *_rows(*memory[3:], point.weight, point.residual, step))
        return step, memory.length < SHORTEST

    def learn(self, memory: Any, old: Iterate, new: Iterate, accepted: Array) -> Any:
        _learn(*_rings(memory), *_rows(old.w, new.w, old.weight, old.residual, new.residual))
        return memory._replace(length=np.where(accepted, 1, BACKTRACK * memory.length))


def _rings(memory: Rings) -> tuple[Array, Array, Array]:
    shape = (-1, *memory.s.shape[-2:])
    s, y = memory.s.reshape(shape, copy=False), memory.y.reshape(shape, copy=False)
    return s, y, memory.newest.reshape(-1, copy=False)


def _rows(*vectors: Array) -> list[Array]:
    return [np.ascontiguousarray(x).reshape(-1, x.shape[-1]) for x in vectors]


@jit(fastmath={"contract", "reassoc", "nsz"})
def _propose(
    s: Any, y: Any, newest: Any, diagonal: Any, length: Any, weight: Any, residual: Any, step: Any
) -> None:
    real, m = step.dtype.type, step.shape[1]
    alpha = np.empty(MEMORY, step.dtype)
    for k in range(len(step)):
        if length[k, 0] < SHORTEST:
            for j in range(m):
                step[k, j] = residual[k, j]
            continue
        curvature, known = real(0), min(newest[k], MEMORY)
        for j in range(m):
            step[k, j] = weight[k, j] * residual[k, j]
            curvature += y[k, newest[k] % MEMORY, j] ** 2 / (weight[k, j] * diagonal[k, j])
        for age in range(known):
            i, product = (newest[k] - age) % MEMORY, real(0)
            for j in range(m):
                product += s[k, i, j] * step[k, j]
            alpha[i] = product
            for j in range(m):
                step[k, j] -= product * y[k, i, j]
        factor = real(1) / curvature if curvature > 0 else real(1)
        for j in range(m):
            step[k, j] = step[k, j] / (weight[k, j] * diagonal[k, j]) * factor
        for age in range(known - 1, -1, -1):
            i, product = (newest[k] - age) % MEMORY, real(0)
            for j in range(m):
                product += y[k, i, j] * step[k, j]
            product = alpha[i] - product
            for j in range(m):
                step[k, j] += product * s[k, i, j]
        longest = real(LONGEST_STEP)
        for j in range(m):
            longest = max(longest, abs(step[k, j]))
        factor = length[k, 0] * (real(LONGEST_STEP) / longest)
        for j in range(m):
            step[k, j] *= factor


@jit(fastmath={"contract", "reassoc", "nsz"})
def _learn(
    s: Any, y: Any, newest: Any, w: Any, new_w: Any, weight: Any, r: Any, new_r: Any
) -> None:
    real, m = w.dtype.type, w.shape[1]
    for k in range(len(w)):
        newest[k] += 1
        i, product = newest[k] % MEMORY, real(0)
        for j in range(m):
            s[k, i, j] = new_w[k, j] - w[k, j]
            y[k, i, j] = weight[k, j] * (r[k, j] - new_r[k, j])
            product += s[k, i, j] * y[k, i, j]
        norm = real(1) / np.sqrt(product) if product > 0 else real(0)
        for j in range(m):
            s[k, i, j] *= norm
            y[k, i, j] *= norm
