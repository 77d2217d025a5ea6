"""A stored cost's kernel and plan in one launch each, where torch takes seven to nine passes."""

import math

import torch

from ..._backend import Array
from . import dense_programs as programs
from .triton_ import blocks_of, launch, packed, power_of_two, sample_cloud, sample_kernel

# The entries of a program's tile, and the most columns of one.
TILE, WIDEST = 2048, 256


def self_test(like: Array) -> tuple[Array, Array]:
    x, y, vector, eps = sample_cloud(like, 3)
    cost = 1 - x @ y.mT
    found = plan(cost, vector, vector, eps, vector, vector, flipped=False, span=60.0)
    return found, vector[:, None] * sample_kernel(cost, vector, eps) * vector


def plan(
    cost: Array, F: Array, G: Array, eps: Array, u: Array | None, v: Array | None, *,
    flipped: bool, span: float,
) -> Array:  # fmt: skip
    """diag(u) K diag(v), or K if u and v are None. If ``flipped``, ``cost`` is transposed."""
    batch, (n, m) = F.shape[:-1], cost.shape[-2:]
    vectors = (G, F, eps, v, u) if flipped else (F, G, eps, u, v)
    stored, columns = packed(cost, batch, 2), min(max(power_of_two(m), 32), WIDEST)
    out, rows = torch.empty_like(stored), TILE // columns
    launch(
        programs.entries, math.prod(batch) * blocks_of(n, rows) * blocks_of(m, columns), out,
        stored, *(x if x is None else packed(x, batch, 1) for x in vectors), n, m,
        SPAN=span, FLIPPED=flipped, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out.mT if flipped else out
