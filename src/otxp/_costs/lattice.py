"""Passes over the squared Euclidean cost in up to three dimensions, in linear time.

With lengths in units of sqrt(eps), the Gaussian kernel has positive features on a lattice:

    exp(-|x - y|^2) = c sum over nodes s of exp(-2 |x - s|^2) exp(-2 |y - s|^2),

to a relative error that is the same for all pairs. So a pass spreads one cloud on the lattice and
gathers at the other. `tiles` groups the points in a `frame`, `windows` finds the nodes that each
group needs, and `sums` takes the products. `layout` puts those together where that pays, and
`cost` and `kernel` offer it to the solver.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Self, TypeAlias

import numpy as np

from .._backend import Array, Local, Shape, Shortcut, library, replace, tree_map
from .._compiled import run_detached
from .._core.cost import Arrays, Cost, Kernel, soft_minima
from .._core.entries import heaviest_columns, kernel_at
from .computed import relative_log_sizes
from .lattice_sums import ROUNDED, ROUNDING, Layout, soft_sums
from .streamed import Quadratic, pulls, slopes_by_differences, wide_kernel_at

# The kernel of a `Lattice`: products with signed vectors, and their derivative.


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
    rule, value = functools.partial(_rule, x_moves, y_moves), run_detached(_product, *inputs)
    return lib.with_derivative(rule, value, inputs, _formula)


def _product(cost: "Lattice", F: Array, G: Array, eps: Array, v: Array) -> Array:
    xp, k, scales = library(v).xp, v.shape[-1], (F[..., None, :], G[..., None, :])
    groups = (v[..., lo : min(lo + AT_ONCE, k)].mT for lo in range(0, k, AT_ONCE))
    none = F[..., None] * v[..., :1, :0]
    return xp.concat([none, *(_sums(cost, *scales, eps, some).mT for some in groups)], axis=-1)


def _sums(cost: "Lattice", F: Array, G: Array, eps: Array, v: Array) -> Array:
    """For vectors (..., k, m). The lattice sums logs, so negative entries are summed apart."""
    lib, k, (F, G) = library(v), v.shape[-2], (x / eps[..., None] for x in (F, G))
    xp, valid = lib.xp, lib.xp.all(lib.xp.isfinite(v), axis=-1, keepdims=True)
    v = xp.where(valid, v, 0.0)
    signed = [row for row in range(k) if not lib.known(v[..., row, :] >= 0)]
    parts = xp.concat([v, *(-v[..., row, None, :] for row in signed)], axis=-2)
    sizes, typical = relative_log_sizes(v)
    logs = cost.log_sums(xp.log(lib.at_least(parts, 0.0)) + G, eps, sizes + typical + G) + F
    sums = xp.exp(lib.at_most(logs, math.log(xp.finfo(v.dtype).max) - 1))
    for place, row in enumerate(signed, k):
        sums[..., row, :] -= sums[..., place, :]
    return xp.where(valid, sums[..., :k, :], math.nan)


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


# The errors of sums that only set a scale, and of those that must show costs far below eps.
ROUGH, FINEST = 0.3, 1e-11


class Lattice(Quadratic):
    """Each product with its kernel is right to the share ``error`` of that with the magnitudes."""

    static = ("metric", "flipped", "error", "tiled")
    has_blocks = False
    error: float
    # Without it, as in a batch or a pytree, each pass lays the points out again.
    tiled: Layout | None = None

    @property
    def transposed(self) -> Self:
        return replace(super().transposed, tiled=self.tiled and self.tiled.transposed)

    @property
    def pass_error(self) -> float:
        return 2 * self.error

    @property
    def streamed(self) -> Quadratic:
        return Quadratic(*self.parts)

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        return Features(self, F, G, eps)

    def minima(self, g: Array) -> Array:
        """On the host even for a compiler, since a kernel can search a tree there."""
        return self.precisely(lambda cost, g: cost.streamed.minima(g), None, self.x.shape[:-1], g)

    def row_scales(self, g: Array, eps: Array) -> Array:
        """The soft minimum, which is cheaper here than the hard one."""
        rough = replace(self, error=ROUGH)
        return rough.precisely(_soft_minima, None, self.x.shape[:-1], g, 1 + 0 * eps, eps)

    def plan(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        """With the precise exponents of the passes. Rounded ones would make another plan."""
        return self._formed(Quadratic.plan, F, G, eps, u, v)

    def log_plan(self, F: Array, G: Array, eps: Array, log_u: Array, log_v: Array) -> Array:
        return self._formed(Quadratic.log_plan, F, G, eps, log_u, log_v)

    def _formed(self, method: Callable[..., Array], *plan: Array) -> Array:
        by_rows = functools.partial(_by_rows, method, self.x.dtype == library(self.x).xp.float32)
        return self.precisely(by_rows, method, (*self.batch, *self.shape), *plan)

    def transport_cost(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        return self.precisely(_transport_cost, Quadratic.transport_cost, eps.shape, F, G, eps, u, v)

    def linearised(
        self, F: Array, G: Array, eps: Array, u: Array, v: Array
    ) -> Callable[[Quadratic], Array]:
        def transport_cost(near: Quadratic) -> Array:
            total = 0 * eps
            sides = (near.x, self, (F, G, eps, u, v)), (near.y, self.transposed, (G, F, eps, v, u))
            for points, cost, plan in sides:
                if points is not cost.x:  # Each side takes passes of its own, so only if it moves.
                    slopes = cost.precisely(_slopes, _streamed_slopes, points.shape, *plan)
                    total = total + library(u).xp.sum(points * slopes, axis=(-2, -1))[..., None]
            return total

        return transport_cost

    def precisely(
        self, fn: Callable[..., Array], streamed: Callable[..., Array] | None, shape: Shape,
        *arrays: Array,
    ) -> Array:  # fmt: skip
        """``fn(self, *arrays)`` in float64, as a result of this shape in the points' dtype.

        A compiler cannot follow windows that depend on values. So it calls the host for the
        result, and takes the derivative of the same thing when it is ``streamed``.
        """
        lib, inputs = library(self.x), (self, arrays)
        if not lib.traces:
            return _in_float64(fn, self, *arrays)

        def on_host(cost: Lattice, arrays: Arrays, *, traced: bool) -> Array:
            return _in_float64(fn, cost, *arrays)

        def formula(near: tuple[Lattice, Arrays]) -> Array:
            assert streamed is not None
            return streamed(near[0].streamed, *near[1])

        value = lib.on_host(on_host, lambda: lib.full(shape, 0.0, self.x), *inputs)
        return lib.with_derivative(lambda *_: formula, value, inputs) if streamed else value

    def log_sums(self, logs: Array, eps: Array, relative_log_sizes: Array | None = None) -> Array:
        """`soft_sums` for each problem, of logs (..., k, m). By default they guide themselves."""
        lib, batch = library(logs), np.broadcast_shapes(logs.shape[:-2], self.batch)
        xp, tiled = lib.xp, None if math.prod(self.batch) > 1 else self.tiled
        given = self.streamed, logs, logs if relative_log_sizes is None else relative_log_sizes
        given = tree_map(lambda x: xp.broadcast_to(x, (*batch, *x.shape[-2:])), given)
        found = []
        for index, one in np.ndenumerate(np.broadcast_to(lib.to_numpy(eps)[..., 0], batch)):
            cost, some, guiding = tree_map(operator.itemgetter((*index, ...)), given)
            found.append(soft_sums(cost, tiled, some, guiding, float(one), self.error))
        return xp.reshape(xp.stack(found), (*batch, *found[0].shape))


@soft_minima.register(Lattice)
def _(cost: Lattice, g: Array, b: Array, eps: Array) -> Array:
    fine = replace(cost, error=FINEST)
    return fine.precisely(_soft_minima, soft_minima, cost.x.shape[:-1], g, b, eps)


@heaviest_columns.register(Lattice)
def _(cost: Lattice, F: Array, G: Array, bonus: Array, *, k: int, flipped: bool = False) -> Array:
    xp, wide = library(F).xp, library(F).floats(F)[1]
    streamed, F, G, bonus = tree_map(lambda x: xp.astype(x, wide), (cost.streamed, F, G, bonus))
    return heaviest_columns(streamed, F, G, bonus, k=k, flipped=flipped)


kernel_at.register(Lattice, wide_kernel_at)


def _in_float64(fn: Callable[..., Array], cost: Lattice, *arrays: Array) -> Array:
    lib, dtype = library(cost.x), cost.x.dtype
    xp, largest = lib.xp, float(lib.xp.finfo(dtype).max)
    result = fn(*tree_map(lambda x: xp.astype(x, xp.float64, copy=False), (cost, *arrays)))
    if result.dtype == dtype:
        return result
    # The sum for a point without weight may be huge, and is about to be multiplied by 0.
    return xp.astype(xp.where(xp.isinf(result), result, lib.clip(result, -largest, largest)), dtype)


def _soft_minima(cost: Lattice, g: Array, b: Array, eps: Array) -> Array:
    lib, inputs = library(g), (cost, g, b, eps)

    def formula(near: tuple[Lattice, Array, Array, Array]) -> Array:
        return soft_minima(near[0].streamed, *near[1:])

    logs = lib.xp.where(b > 0, g / eps + lib.xp.log(b), -math.inf)
    value = run_detached(Lattice.log_sums, cost, logs[..., None, :], eps)[
        ..., 0, :
    ] * -lib.constant(eps)
    return lib.with_derivative(lambda *_: formula, value, inputs, formula)


def _by_rows(method: Callable[..., Array], single: bool, cost: Lattice, *plan: Array) -> Array:
    """A matrix of the streamed cost's, each tile of which is narrowed as soon as it is made."""
    lib, (F, G, eps, u, v) = library(cost.x), plan

    def tile(rows: Arrays, shared: tuple[Quadratic, Array, Array, Array]) -> tuple[Array, None]:
        (x, F, u), (cost, G, eps, v) = rows, shared
        block = method(replace(cost, x=x), F[..., 0], G, eps, u[..., 0], v)
        return lib.xp.astype(block, lib.xp.float32) if single else block, None

    rows, columns = (cost.x, F[..., None], u[..., None]), replace(cost.streamed, x=cost.centre)
    return lib.stream_rows(tile, rows, (columns, G, eps, v), cost.shape[1])[0]


def _transport_cost(cost: Lattice, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
    """From moments. All are sums over one matrix, so that only their rounding cancels.

    That is in proportion to a column's squared distance from the centre, so far ones are streamed.
    """
    lib = library(u)
    xp, (x, y) = lib.xp, ((p - cost.centre) / lib.xp.sqrt(eps[..., None]) for p in cost.points)
    lengths, total = lib.dot(y, y), 0 * eps
    is_far = lib.peek((lengths[..., 0] * ROUNDING > ROUNDED * cost.error) & (v != 0))
    assert is_far is not None
    if (far := np.asarray(is_far.reshape(-1, v.shape[-1]).any(axis=0))).any():
        index = lib.from_numpy(np.flatnonzero(far), v)
        outer = replace(cost.streamed, y=xp.take(cost.y, index, axis=-2))
        G_far, v_far = (xp.take(vector, index, axis=-1) for vector in (G, v))
        total, v = (
            outer.transport_cost(F, G_far, eps, u, v_far),
            v * lib.from_numpy(~far, v, v.dtype),
        )
    moments = xp.concat([y, lengths, xp.ones_like(lengths)], axis=-1)
    sums = cost.kernel(F, G, eps).times(v[..., None] * moments)
    rows = lib.dot(x, x * sums[..., -1:] - 2 * sums[..., :-2]) + sums[..., -2:-1]
    return total + eps * lib.dot(u, xp.where(u == 0, 0.0, rows[..., 0]))


def _slopes(cost: Lattice, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
    x, y = (p - cost.centre for p in cost.points)
    return u[..., None] * pulls(x, y, cost.kernel(F, G, eps).times, v)


def _streamed_slopes(cost: Quadratic, *plan: Array) -> Array:
    return slopes_by_differences(cost, *plan)[0]
