"""A streamed squared Euclidean cost in any dimension, with no tile written to memory."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import torch

from ..._backend import Array, Shape, library
from ..._core.cost import Kernel, ProxDiv, absorption_threshold
from ..._costs.cloud import between
from ..._costs.computed import Tiles
from ..._costs.metrics import LOW_DIMENSION, by_factors, from_factors, sqeuclidean
from ..._costs.streamed import Quadratic, Streamed
from ..dispatch import replaces_on_cuda
from . import streamed_programs as programs
from .samples import sample_cloud
from .triton_ import blocks_of, launch, packed, power_of_two, processors, tensor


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


def _self_test(like: Array) -> Callable[[], Array]:
    """Each kind of tile, since the plan and the passes must be taken from here together."""
    dimensions = [3, 2 * DEPTH] if like.dtype == library(like).xp.float32 else [3]
    samples = [sample_cloud(like, dimension) for dimension in dimensions]
    costs = [between(x, y, w, metric="sqeuclidean", stream=True) for x, y, w, _ in samples]
    _, _, vector, eps = samples[0]
    kernels = [cost.kernel(vector, vector, eps) for cost in costs]
    return lambda: library(like).xp.stack([kernel.rows(vector) for kernel in kernels])


def _is_single(x: Array, *_: Array) -> bool:
    return tensor(x).dtype == torch.float32


def _applies(owner: Streamed | Tiles, *_: object) -> bool:
    cost = owner.cost if isinstance(owner, Tiles) else owner
    if not isinstance(cost, Streamed):
        return False
    if cost.metric is from_factors:
        return _is_single(cost.x)
    return cost.metric is sqeuclidean and cost.x.shape[-1] <= LOW_DIMENSION


@replaces_on_cuda(by_factors, self_test=_self_test, where=_is_single)
def matrix(x: Array, y: Array) -> Array:
    batch, n, m, tiling = x.shape[:-2], x.shape[-2], y.shape[-2], BY_PRODUCTS
    points, constants = _points(x, y, batch, swapped=False, with_factors=True)
    out = tensor(x).new_empty((*batch, n, m))
    count = math.prod(batch) * blocks_of(n, tiling.rows) * blocks_of(m, tiling.columns)
    launch(programs.matrix, count, out, *points, n, m, **constants, **_options(tiling))
    return out


@replaces_on_cuda(Quadratic.is_worth_factoring, self_test=_self_test, where=_applies)
def is_worth_factoring(self: Quadratic, eps: Array) -> Array:
    return eps < 0


@replaces_on_cuda(Quadratic.minima, self_test=_self_test, where=_applies)
def minima(self: Quadratic, g: Array) -> Array:
    least = _pass(self, None, g, None, None, kind=programs.MINIMA)[..., 0]
    # A program's minimum skips NaN, which must reach the result.
    return least + 0 * library(g).at_least(library(g).largest(g), 0.0)


@replaces_on_cuda(Quadratic.transport_cost, self_test=_self_test, where=_applies)
def transport_cost(self: Quadratic, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
    return library(u).dot(u, _pass(self, F, G, eps, v[..., None], kind=programs.COSTED)[..., 0])


@replaces_on_cuda(Tiles.times, self_test=_self_test, where=_applies)
def times(self: Tiles, v: Array) -> Array:
    assert isinstance(self.cost, Streamed)
    return _pass(self.cost, self.F, self.G, self.eps, v)


@replaces_on_cuda(Tiles.transposed_times, self_test=_self_test, where=_applies)
def transposed_times(self: Tiles, u: Array) -> Array:
    assert isinstance(self.cost, Streamed)
    return _pass(self.cost.transposed, self.G, self.F, self.eps, u, flipped=True)


# A fused pass is so much cheaper than a tile that these two make one for each product.
@replaces_on_cuda(Tiles.sweep, self_test=_self_test, where=_applies)
def sweep(self: Tiles, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
    return Kernel.sweep(self, v, proxdiv)


@replaces_on_cuda(Tiles.through, self_test=_self_test, where=_applies)
def through(self: Tiles, weights: Array, v: Array) -> Array:
    return Kernel.through(self, weights, v)


def _pass(
    cost: Streamed, F: Array | None, G: Array, eps: Array | None, v: Array | None, *,
    kind: object = programs.PRODUCT, flipped: bool = False,
) -> Array:  # fmt: skip
    (n, m), batch, k = cost.shape, G.shape[:-1], 1 if v is None else v.shape[-1]
    if v is not None and v.shape[:-2] != batch:
        batch = torch.broadcast_shapes(batch, v.shape[:-2])
    with_factors = cost.metric is from_factors
    points, constants = _points(cost.x, cost.y, batch, cost.flipped, with_factors)
    vectors = min(max(power_of_two(k), 16), VECTORS) if k > 2 and _is_single(G) else 1
    tiling = FOR_MATRICES if vectors > 1 else BY_PRODUCTS if with_factors else BY_DIFFERENCES
    swapped = with_factors and cost.flipped
    tiling = tiling.transposed if swapped else tiling
    count = math.prod(batch) * blocks_of(n, tiling.rows) * blocks_of(k, vectors)
    wanted = blocks_of(PROGRAMS * processors(tensor(G).device), max(count, 1))
    runs = blocks_of(m, tiling.run * tiling.columns)
    parts = blocks_of(runs, blocks_of(runs, wanted))
    out = tensor(G).new_empty((*batch, parts, n, k))
    given = (x if x is None else packed(x, batch, 1) for x in (F, G, eps))
    launch(
        programs.row_pass, count * parts, out, *points, *given,
        v if v is None else packed(v.mT, batch, 2), n, m, k, parts, KIND=kind,
        SPAN=4 * absorption_threshold(G),
        FLIPPED=flipped, SWAPPED=swapped, RUN=tiling.run, VECTORS=vectors,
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
