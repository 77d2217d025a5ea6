"""A stored cost's kernel and plan in one launch each, where torch takes seven to nine passes."""

import math
from collections.abc import Callable

import torch

from ..._backend import Array
from ..._core.cost import absorption_threshold
from ..._costs.dense import Dense, Matrix
from ..dispatch import replaces_on_cuda
from . import dense_programs as programs
from .samples import sample_cloud
from .triton_ import blocks_of, launch, packed, power_of_two

# The entries of a program's tile, and the most columns of one.
TILE, WIDEST = 2048, 256


def _self_test(like: Array) -> Callable[[], Array]:
    x, y, vector, eps = sample_cloud(like, 3)
    cost = Dense(1 - x @ y.mT)
    return lambda: cost.plan(vector, vector, eps, vector, vector)


@replaces_on_cuda(Dense.kernel, self_test=_self_test)
def kernel(self: Dense, F: Array, G: Array, eps: Array) -> Matrix:
    return Matrix(_entries(self, F, G, eps, None, None))


@replaces_on_cuda(Dense.plan, self_test=_self_test)
def plan(self: Dense, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
    return _entries(self, F, G, eps, u, v)


def _entries(
    cost: Dense, F: Array, G: Array, eps: Array, u: Array | None, v: Array | None
) -> Array:
    batch, (n, m) = F.shape[:-1], cost.stored.shape[-2:]
    vectors = (G, F, eps, v, u) if cost.flipped else (F, G, eps, u, v)
    stored, columns = packed(cost.stored, batch, 2), min(max(power_of_two(m), 32), WIDEST)
    out, rows = torch.empty_like(stored), TILE // columns
    launch(
        programs.entries, math.prod(batch) * blocks_of(n, rows) * blocks_of(m, columns), out,
        stored, *(x if x is None else packed(x, batch, 1) for x in vectors), n, m,
        SPAN=4 * absorption_threshold(F), FLIPPED=cost.flipped, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out.mT if cost.flipped else out
