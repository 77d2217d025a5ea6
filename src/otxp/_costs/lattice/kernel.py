"""The kernel of a `Lattice`: products with signed vectors, and their derivative."""

import functools
import math
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ..._arrays import Array, Local, Shortcut, library, replace
from ..._core.cost import Arrays, Cost
from ..._core.kernel import Kernel
from ..._kernels import opaque
from ..guides import guides
from ..streamed import pulls

if TYPE_CHECKING:
    from .cost import Lattice

# The error of the sums that precondition a step, which depends on how far they are below 1.
DIAGONAL_ERROR = 1e-3
# Vectors that share their windows. More would only leave the cache.
AT_ONCE = 5

Product: TypeAlias = tuple["Lattice", Array, Array, Array, Array]  # With F, G, eps and v.


class Features(Kernel):
    cost: "Lattice"
    F: Array
    G: Array
    eps: Array

    @property
    def transposed(self) -> "Features":
        return Features(self.cost.transposed, self.G, self.F, self.eps)

    def times(self, v: Array) -> Array:
        batch, n = np.broadcast_shapes(v.shape[:-2], self.cost.batch), self.cost.shape[0]
        shape, arrays = (*batch, n, v.shape[-1]), (self.F, self.G, self.eps, v)
        return self.cost.precisely(_times, _streamed_times, shape, *arrays)

    def transposed_times(self, u: Array) -> Array:
        return self.transposed.times(u)

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        # Halving eps squares the kernel.
        cost = replace(self.cost, error=max(self.cost.error, DIAGONAL_ERROR))
        return right**2 * replace(self, cost=cost, eps=self.eps / 2).columns(left**2)


def _streamed_times(cost: Cost, F: Array, G: Array, eps: Array, v: Array) -> Array:
    return cost.kernel(F, G, eps).times(v)


def _times(cost: "Lattice", F: Array, G: Array, eps: Array, v: Array) -> Array:
    lib, inputs = library(v), (cost, F, G, eps, v)
    x_moves, y_moves = lib.is_tracked((cost.x, eps)), lib.is_tracked((cost.y, eps))
    rule, value = functools.partial(_rule, x_moves, y_moves), opaque(_product, *inputs)
    return lib.with_derivative(rule, value, inputs, _formula)


def _product(cost: "Lattice", F: Array, G: Array, eps: Array, v: Array) -> Array:
    xp, k, scales = library(v).xp, v.shape[-1], (F[..., None, :], G[..., None, :])
    groups = (v[..., lo : min(lo + AT_ONCE, k)].mT for lo in range(0, k, AT_ONCE))
    none = F[..., None] * v[..., :1, :0]
    return xp.concat([none, *(_sums(cost, *scales, eps, some).mT for some in groups)], axis=-1)


def _sums(cost: "Lattice", F: Array, G: Array, eps: Array, v: Array) -> Array:
    """For vectors (..., k, m). The lattice sums logs, so negative entries are summed apart."""
    lib, k, (F, G) = library(v), v.shape[-2], (x / eps[..., None] for x in (F, G))
    xp, sound = lib.xp, lib.xp.all(lib.xp.isfinite(v), axis=-1, keepdims=True)
    v = xp.where(sound, v, 0.0)
    signed = [row for row in range(k) if not lib.known(v[..., row, :] >= 0)]
    parts = xp.concat([v, *(-v[..., row, None, :] for row in signed)], axis=-2)
    sizes, typical = guides(v)
    logs = cost.log_sums(xp.log(lib.at_least(parts, 0.0)) + G, eps, sizes + typical + G) + F
    sums = xp.exp(lib.at_most(logs, math.log(xp.finfo(v.dtype).max) - 1))
    for place, row in enumerate(signed, k):
        sums[..., row, :] -= sums[..., place, :]
    return xp.where(sound, sums[..., :k, :], math.nan)


def _formula(near: Product) -> Array:
    return _streamed_times(near[0].streamed, *near[1:])


def _rule(x_moves: bool, y_moves: bool, Kv: Array, here: Product) -> Local[Product]:
    """A first derivative is more products. Higher ones are those of the streamed kernel."""
    cost, F, G, eps, v = here
    lib, kernel = library(v), Features(cost, F, G, eps)
    xp, (x, y) = lib.xp, (p - cost.centre for p in cost.points)

    def for_points(kernel: Features, x: Array, y: Array, left: Array, right: Array) -> Array:
        vectors = range(left.shape[-1])
        moves = (left[..., k, None] * pulls(x, y, kernel.times, right[..., k]) for k in vectors)
        return sum(moves, 0 * x) / -eps[..., None]

    def backwards(u: Array) -> Arrays:
        for_v = kernel.transposed_times(u)
        for_F, for_G = lib.dot(u, Kv)[..., 0] / eps, lib.dot(v, for_v)[..., 0] / eps
        for_x = for_points(kernel, x, y, u, v) if x_moves else 0 * x
        for_y = for_points(kernel.transposed, y, x, v, u) if y_moves else 0 * y
        # The kernel stays the same if F, G, eps and the squared lengths all grow by one factor.
        for_eps = lib.dot(F, for_F) + lib.dot(xp.where(for_G == 0, 0.0, G), for_G)
        for points, gradient in (x, for_x), (y, for_y):
            for_eps = for_eps + lib.total(lib.dot(points, gradient)[..., 0]) / 2
        return for_x, for_y, for_F, for_G, for_eps / -eps, for_v

    return Local(_formula, Shortcut((cost.x, cost.y, F, G, eps, v), backwards))
