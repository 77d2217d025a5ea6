"""A streamed squared Euclidean cost in any dimension, with no tile written to memory.

In more than a few dimensions the points are float32, and each is followed by its row of factors, as
the portable `with_factors` lays them out. ``swapped`` says that x is the metric's second argument.
"""

import math
from typing import NamedTuple, cast

import torch

from ..._backend import Array, Shape, library
from . import blocks_of, power_of_two
from . import streamed_programs as programs
from .triton_ import (
    launch,
    packed,
    processors,
    sample_cloud,
    sample_kernel,
    tensor,
)


class Tiling(NamedTuple):
    rows: int
    columns: int
    run: int  # Tiles whose terms are summed before they join the total.
    warps: int
    stages: int

    @property
    def transposed(self) -> "Tiling":
        run = max(self.run * self.columns // self.rows, 1)
        return self._replace(rows=self.columns, columns=self.rows, run=run)


# Chosen from the compiler's counts of registers and of shared memory, and not timed.
BY_DIFFERENCES, BY_PRODUCTS = Tiling(16, 128, 8, 4, 1), Tiling(128, 64, 16, 8, 2)
FOR_MATRICES = Tiling(64, 32, 32, 4, 2)  # Where the tile is multiplied by several vectors.
# Coordinates in one product of halves, and the most columns of v in one product with a tile.
DEPTH, VECTORS = 64, 64
# Columns are dealt out to several programs until there are this many for each processor.
PROGRAMS = 16


def self_test(like: Array) -> tuple[Array, Array]:
    """Both kinds of tile. One verdict covers the file, since a plan and its passes must agree."""
    found, expected = [], []
    for dimension in [3, 2 * DEPTH] if tensor(like).dtype == torch.float32 else [3]:
        x, y, vector, eps = sample_cloud(like, dimension)
        cost = torch.cdist(tensor(x), tensor(y), compute_mode="donot_use_mm_for_euclid_dist") ** 2
        expected.append(library(like).dot(sample_kernel(cast(Array, cost), vector, eps), vector))
        if dimension > 3:  # The programs do not read the last two factors.
            x = library(like).xp.concat([x, x, x[:, :2]], axis=-1)
            y = library(like).xp.concat([y, -2 * y, y[:, :2]], axis=-1)
        found.append(_pass(x, y, vector, vector, eps, vector[:, None], swapped=False, span=60.0))
    return library(like).xp.stack(found), library(like).xp.stack(expected)


def matrix_from_factors(x: Array, y: Array) -> Array | None:
    """The whole cost, with the very entries that the passes compute."""
    if tensor(x).dtype != torch.float32:
        return None
    batch, n, m, tiling = x.shape[:-2], x.shape[-2], y.shape[-2], BY_PRODUCTS
    points, constants = _points(x, y, batch, swapped=False, with_factors=True)
    out = tensor(x).new_empty((*batch, n, m))
    count = math.prod(batch) * blocks_of(n, tiling.rows) * blocks_of(m, tiling.columns)
    launch(programs.matrix, count, out, *points, n, m, **constants, **_options(tiling))
    return out


def minima(x: Array, y: Array, g: Array, *, swapped: bool) -> Array:
    """min_j (C_ij - g_j)."""
    least = _pass(x, y, None, g, None, None, kind=programs.MINIMA, swapped=swapped)[..., 0]
    # A program's minimum skips NaN, which must reach the result.
    return least + 0 * library(g).at_least(library(g).largest(g), 0.0)


def times(
    x: Array, y: Array, F: Array, G: Array, eps: Array, v: Array, log_sizes: Array, *,
    span: float, swapped: bool, flipped: bool, with_cost: bool,
) -> Array:  # fmt: skip
    """K @ v, or (K * C) @ v. No pair is skipped here, so ``log_sizes`` is not needed."""
    kind = programs.COSTED if with_cost else programs.PRODUCT
    return _pass(x, y, F, G, eps, v, kind=kind, swapped=swapped, flipped=flipped, span=span)


def _pass(
    x: Array, y: Array, F: Array | None, G: Array, eps: Array | None, v: Array | None, *,
    swapped: bool, kind: object = programs.PRODUCT, flipped: bool = False, span: float = 0.0,
) -> Array:  # fmt: skip
    n, m, batch, k = x.shape[-2], y.shape[-2], G.shape[:-1], 1 if v is None else v.shape[-1]
    if v is not None and v.shape[:-2] != batch:
        batch = torch.broadcast_shapes(batch, v.shape[:-2])
    with_factors = x.shape[-1] > programs.LOW_DIMENSION.value
    points, constants = _points(x, y, batch, swapped, with_factors)
    by_tensor_cores = k > 2 and tensor(G).dtype == torch.float32
    vectors = min(max(power_of_two(k), 16), VECTORS) if by_tensor_cores else 1
    tiling = FOR_MATRICES if vectors > 1 else BY_PRODUCTS if with_factors else BY_DIFFERENCES
    swapped = with_factors and swapped
    tiling = tiling.transposed if swapped else tiling
    count = math.prod(batch) * blocks_of(n, tiling.rows) * blocks_of(k, vectors)
    wanted = blocks_of(PROGRAMS * processors(tensor(G).device), max(count, 1))
    runs = blocks_of(m, tiling.run * tiling.columns)
    parts = blocks_of(runs, blocks_of(runs, wanted))
    out = tensor(G).new_empty((*batch, parts, n, k))
    given = (p if p is None else packed(p, batch, 1) for p in (F, G, eps))
    launch(
        programs.row_pass, count * parts, out, *points, *given,
        v if v is None else packed(v.mT, batch, 2), n, m, k, parts, KIND=kind,
        SPAN=span, FLIPPED=flipped, SWAPPED=swapped, RUN=tiling.run, VECTORS=vectors,
        **constants, **_options(tiling),
    )  # fmt: skip
    if parts == 1:
        return cast(Array, out[..., 0, :, :])
    return cast(Array, out.amin(-3) if v is None else out.sum(-3))


def _options(tiling: Tiling) -> dict[str, int]:
    shape = {"ROWS": tiling.rows, "COLUMNS": tiling.columns}
    return shape | {"num_warps": tiling.warps, "num_stages": tiling.stages}


def _points(
    x: Array, y: Array, batch: Shape, swapped: bool, with_factors: bool
) -> tuple[list[torch.Tensor], dict[str, int]]:
    """The arguments from which a program computes costs."""
    stride, sides = x.shape[-1], [packed(x, batch, 2), packed(y, batch, 2)]
    d = stride // 2 - 1 if with_factors else stride
    depth = min(max(power_of_two(d), 16), DEPTH)
    constants = {"D": d, "STRIDE": stride, "PADDED": depth * blocks_of(d, depth), "DEPTH": depth}
    if not with_factors:
        return sides * 3, constants  # Halves and sizes are not read.
    # The factors of the metric's second argument hold -2 times the centred points.
    factors = (-0.5, 1.0) if swapped else (1.0, -0.5)
    halves, sizes = zip(*map(_split, sides, factors, [constants] * 2), strict=True)
    return [*sides, *halves, *sizes], constants


def _split(
    points: torch.Tensor, factor: float, constants: dict[str, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    n, (d, stride, padded, depth) = math.prod(points.shape[:-1]), constants.values()
    halves, sizes = points.new_empty((n, 2 * padded), dtype=torch.float16), points.new_empty((n, 2))
    launch(
        programs.split, blocks_of(n, 32), halves, sizes, points[..., d:], n, stride, FACTOR=factor,
        D=d, PADDED=padded, ROWS=32, DEPTH=depth,
    )  # fmt: skip
    return halves, sizes
