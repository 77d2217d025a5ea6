"""A stored cost's kernel, its plan, and a run of plain iterations, in one launch each.

torch takes seven to nine passes for the first two, and four launches for every iteration.
"""

import math
from typing import cast

import torch

from ..._backend import Array, library
from . import blocks_of, iterations_per_launch, power_of_two
from . import dense_programs as programs
from .triton_ import launch, packed, sample_cloud, sample_kernel, tensor

# The entries of a program's tile, and the most columns of one.
TILE, WIDEST = 2048, 256
# A tile of `iterate` has at most ITERATED_TILE entries, and a warp for each PER_WARP of them. By
# the compiler's count, a thread's share then just fills its registers in float64.
ITERATED_TILE, PER_WARP = 2**13, 2**10
# The side of the self-test's matrix: several tiles, of which the last is cut short.
SAMPLE_SIDE = 592


def self_test(like: Array) -> tuple[Array, Array]:
    x, y, vector, eps = sample_cloud(like, 3)
    x, y, vector = x[:SAMPLE_SIDE], y[:SAMPLE_SIDE], vector[:SAMPLE_SIDE]
    cost = 1 - x @ y.mT
    lib, kernel = library(like), sample_kernel(cost, vector, eps)
    found = plan(cost, vector, vector, eps, vector, vector, flipped=False, span=60.0)
    expected = vector[:, None] * kernel * vector

    # Two iterations with a relaxed side, likewise on several tiles.
    K, a, b, power = kernel[:300, :100], vector[:300], vector[:100], 1 - eps
    last = b
    for _ in range(2):
        last = b / lib.dot(K.mT, a / lib.dot(K, last)[..., 0] ** power)[..., 0]
    iterated = cast(Array, iterate(K, b, a, b, power, None, count=2, floor=0.0))[-1]

    def joined(matrix: Array, y: Array) -> Array:
        """Both results, scaled so that they weigh the same in the comparison."""
        parts = lib.xp.reshape(matrix / lib.xp.sum(expected), (-1,)), y / lib.total(last)
        return lib.xp.concat(parts)

    return joined(found, iterated), joined(expected, last)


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


def iterate(
    kernel: Array, y: Array, a: Array, b: Array, row_power: Array | None,
    column_power: Array | None, *, count: int, floor: float,
) -> Array | None:  # fmt: skip
    """y and ``count`` plain iterations. Each problem has one block, which waits for no other."""
    batch, (n, m) = y.shape[:-1], kernel.shape[-2:]
    if not iterations_per_launch(math.prod(batch), n, m):
        return None
    columns = power_of_two(m)
    # A tile is never smaller than one warp's share, so that tiny problems need few compiles.
    tile = min(max(power_of_two(n) * columns, PER_WARP), ITERATED_TILE)
    ys = tensor(y).new_empty((*batch, count + 1, m))
    vectors = (x if x is None else packed(x, batch, 1) for x in (y, a, b, row_power, column_power))
    launch(
        programs.iterations, math.prod(batch), ys, packed(kernel, batch, 2), *vectors, n, m, count,
        FLOOR=floor, ROWS=tile // columns, COLUMNS=columns, num_warps=tile // PER_WARP,
    )  # fmt: skip
    return cast(Array, ys)
