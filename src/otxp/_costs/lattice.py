"""The squared Euclidean cost in up to three dimensions, with passes in linear time.

With lengths in units of sqrt(eps), a Gaussian is a sum of products of two narrower Gaussians,
centred on the nodes s of a regular lattice:

    exp(-|x - y|^2) = c sum_s exp(-2 |x - s|^2) exp(-2 |y - s|^2).

That is the trapezoidal rule for a convolution. All its terms are positive, so its relative error is
the same for every pair, however far apart. A pass spreads one cloud onto the nodes and gathers at
the other, as a non-uniform FFT does.

`lattice_layout` finds the nodes that each group of points needs, and `lattice_sums` takes the sums.
This file makes a `Cost` and a `Kernel` of them, with their derivatives.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Self, TypeAlias

import numpy as np

from .._backend import (
    Array,
    Host,
    Local,
    Shape,
    Shortcut,
    library,
    namespace,
    replace,
    tree_map,
    vecmat,
)
from .._compiled import run_detached
from .._core.arithmetic import safe_divide
from .._core.cost import Arrays, Cost, Kernel, soft_minima
from .._core.entries import drawn, drawn_columns, heaviest_columns
from .computed import relative_log_sizes
from .lattice_layout import ROUNDED, ROUNDING, Layout
from .lattice_sums import soft_sums
from .streamed import (
    MatrixFree,
    Quadratic,
    gradient_for_rows,
    gradients_by_differences,
    in_wide_tiles,
)

# The relative error of the sums that only scale the rows of a kernel, and so need not be accurate.
SCALING_ERROR = 0.3
# That of the sums that must resolve costs far below eps. It is the least that float64 allows.
FINEST = 1e-11

# The relative error of the Hessian's diagonal. It only preconditions a step, but that uses its
# distance from 1, which is small.
DIAGONAL_ERROR = 1e-3
# How many vectors share one search for nodes. More would no longer fit in the cache.
AT_ONCE = 5
# `_drawn` reads up to this many pairs one by one, which is as fast as laying out their points. It
# cuts more into so many parts: fewer would take more levels, and more would take more passes.
DRAWN_DIRECTLY, PARTS = 2**22, 8

Product: TypeAlias = tuple["Lattice", Array, Array, Array, Array]  # The cost, F, G, eps and v.


class Lattice(MatrixFree):
    """A cloud whose passes run on a lattice.

    Each entry of K @ v is off by at most ``error`` times the same entry of K @ |v|.
    """

    static = ("metric", "flipped", "error", "tiled")
    error: float
    # It is None in a batch and under JAX, where each pass then lays out the points again.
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
        return LatticeKernel(self, F, G, eps)

    def minima(self, g: Array) -> Array:
        """From the streamed cost. JAX too calls the host, where compiled code searches a tree."""
        return self.precisely(lambda cost, g: cost.streamed.minima(g), None, self.x.shape[:-1], g)

    def row_scales(self, g: Array, eps: Array) -> Array:
        """The soft minimum, which is cheaper here than the hard one."""
        coarse = replace(self, error=SCALING_ERROR)
        return coarse.precisely(_soft_minima, None, self.x.shape[:-1], g, 1 + 0 * eps, eps)

    def _precise_matrix(self, method: Callable[..., Array], *plan: Array) -> Array:
        tiles = functools.partial(in_wide_tiles, method, self.x.dtype == namespace(self.x).float32)
        return self.precisely(tiles, tiles, (*self.batch, *self.shape), *plan)

    def transport_cost(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        return self.precisely(_transport_cost, Quadratic.transport_cost, eps.shape, F, G, eps, u, v)

    def linearised(
        self, F: Array, G: Array, eps: Array, u: Array, v: Array
    ) -> Callable[[Quadratic], Array]:
        def transport_cost(near: Quadratic) -> Array:
            total = 0 * eps
            sides = (near.x, self, (F, G, eps, u, v)), (near.y, self.transposed, (G, F, eps, v, u))
            for points, cost, plan in sides:
                # The gradient with respect to a cloud takes passes of its own, so it is skipped for
                # a constant one.
                if points is not cost.x:
                    gradient = cost.precisely(_gradient, _streamed_gradient, points.shape, *plan)
                    total = total + library(u).xp.sum(points * gradient, axis=(-2, -1))[..., None]
            return total

        return transport_cost

    def precisely(
        self, fn: Callable[..., Array], streamed: Callable[..., Array] | None, shape: Shape,
        *arrays: Array,
    ) -> Array:  # fmt: skip
        """``fn(self, *arrays)`` in float64, as a result of this ``shape`` in the points' dtype.

        JAX cannot compile sums whose nodes depend on values. So it calls the host for the result,
        and differentiates the function ``streamed``, which computes the same thing from the
        streamed cost. If that is None, the result is a constant.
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

    def log_sums(self, logs: Array, eps: Array, sizes: Array | None = None) -> Array:
        """`soft_sums` for each problem, of logs (..., k, m). By default ``sizes`` are the logs."""
        lib, batch = library(logs), np.broadcast_shapes(logs.shape[:-2], self.batch)
        xp, tiled = lib.xp, None if math.prod(self.batch) > 1 else self.tiled
        given = self.streamed, logs, logs if sizes is None else sizes
        given = tree_map(lambda x: xp.broadcast_to(x, (*batch, *x.shape[-2:])), given)
        found = []
        for index, own_eps in np.ndenumerate(np.broadcast_to(lib.to_numpy(eps)[..., 0], batch)):
            cost, some, own_sizes = tree_map(operator.itemgetter((*index, ...)), given)
            found.append(soft_sums(cost, tiled, some, own_sizes, float(own_eps), self.error))
        return xp.reshape(xp.stack(found), (*batch, *found[0].shape))


@soft_minima.register(Lattice)
def _(cost: Lattice, g: Array, b: Array, eps: Array) -> Array:
    fine = replace(cost, error=FINEST)
    return fine.precisely(_soft_minima, soft_minima, cost.x.shape[:-1], g, b, eps)


@heaviest_columns.register(Lattice)
def _(cost: Lattice, F: Array, G: Array, bonus: Array, *, k: int, flipped: bool = False) -> Array:
    """In float64, so that the order is that of the plan's own entries."""
    xp, wide = library(F).xp, library(F).floats(F)[1]
    streamed, F, G, bonus = tree_map(lambda x: xp.astype(x, wide), (cost.streamed, F, G, bonus))
    return heaviest_columns(streamed, F, G, bonus, k=k, flipped=flipped)


@drawn_columns.register(Lattice)
def _(
    cost: Lattice, F: Array, G: Array, eps: Array, v: Array, rows: Array, uniforms: Array
) -> Array:
    """On the host, since the draws are split into groups whose sizes depend on the values."""

    def draw(x: Host, y: Host, G: Host, eps: Host, v: Host, rows: Host, uniforms: Host) -> Host:
        x, y, G, eps, v = (np.asarray(part, np.float64) for part in (x, y, G, eps, v))
        return _drawn(x[rows], y, G / eps + np.log(v), uniforms, eps.item(), cost.error)

    each = np.vectorize(draw, [np.int64], signature="(n,d),(m,d),(m),(1),(m),(k),(k)->(k)")
    arrays = cost.x, cost.y, G, eps, v, rows, uniforms
    return library(G).on_host(lambda *arrays, traced: each(*arrays), lambda: rows, *arrays)


def _drawn(x: Host, y: Host, logs: Host, uniforms: Host, eps: float, error: float) -> Host:
    """Draw a column for each point x, or -1 if it has no mass.

    The probabilities are proportional to the masses exp(logs - |x - y|^2 / eps).

    Each point draws one of a few parts of the columns, whose masses are sums on the lattice. What
    is left of its uniform number then draws within that part.
    """
    cost = Quadratic.of(x, y, y[:1])
    if cost.pairs <= DRAWN_DIRECTLY or len(y) <= PARTS**2:
        tiles = cost.map_rows(_drawn_in_tile, (uniforms[:, None],), (logs, np.array(eps)))
        return np.asarray(tiles)[:, 0]
    ends = np.linspace(0, len(y), PARTS + 1).astype(int)
    parts = [slice(*pair) for pair in itertools.pairwise(ends)]
    pieces = ((replace(cost, y=y[part]), logs[None, part]) for part in parts)
    sums = np.concatenate([soft_sums(some, None, own, own, eps, error) for some, own in pieces]).T
    masses = np.exp(sums - sums.max(axis=1, keepdims=True))
    chosen, columns = np.asarray(drawn(masses, uniforms[:, None]))[:, 0], np.full(len(x), -1)
    for k, part in enumerate(parts):
        if len(group := np.flatnonzero(chosen == k)):
            left = uniforms[group] * masses[group].sum(axis=1) - masses[group, :k].sum(axis=1)
            within = (left / masses[group, k]).clip(0, 1)
            columns[group] = part.start + _drawn(x[group], y[part], logs[part], within, eps, error)
    return columns


def _drawn_in_tile(costs: Array, uniforms: Array, logs: Array, eps: Array) -> Array:
    lib, exponents = library(costs), logs - costs / eps
    return drawn(lib.xp.exp(exponents - lib.largest(exponents)), uniforms)


def _in_float64(fn: Callable[..., Array], cost: Lattice, *arrays: Array) -> Array:
    """``fn(cost, *arrays)`` in float64, narrowed to the dtype of the points."""
    lib, dtype = library(cost.x), cost.x.dtype
    xp, largest = lib.xp, float(lib.xp.finfo(dtype).max)
    result = fn(*tree_map(lambda x: xp.astype(x, xp.float64, copy=False), (cost, *arrays)))
    if result.dtype == dtype:
        return result
    # A sum at a point without weight may be too large for float32. It must stay finite, since it is
    # about to be multiplied by 0.
    return xp.astype(xp.where(xp.isinf(result), result, lib.clip(result, -largest, largest)), dtype)


def _soft_minima(cost: Lattice, g: Array, b: Array, eps: Array) -> Array:
    lib, inputs = library(g), (cost, g, b, eps)

    def formula(near: tuple[Lattice, Array, Array, Array]) -> Array:
        return soft_minima(near[0].streamed, *near[1:])

    logs = lib.xp.where(b > 0, g / eps + lib.xp.log(b), -math.inf)
    log_sums = run_detached(Lattice.log_sums, cost, logs[..., None, :], eps)[..., 0, :]
    value = log_sums * -lib.constant(eps)
    return lib.with_derivative(lambda *_: formula, value, inputs, formula)


def _transport_cost(cost: Lattice, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
    """<plan, cost> from the kernel's products with the moments 1, y and |y|^2.

    The three cancel each other. But all are sums over the same approximate kernel, so the lattice's
    error is not magnified by that, and only the rounding is. The rounding grows with a column's
    squared distance from the centre, so far columns are streamed instead.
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
        total = outer.transport_cost(F, G_far, eps, u, v_far)
        v = v * lib.from_numpy(~far, v, v.dtype)
    moments = xp.concat([y, lengths, xp.ones_like(lengths)], axis=-1)
    sums = cost.kernel(F, G, eps).times(v[..., None] * moments)
    rows = lib.dot(x, x * sums[..., -1:] - 2 * sums[..., :-2]) + sums[..., -2:-1]
    return total + eps * lib.dot(u, xp.where(u == 0, 0.0, rows[..., 0]))


def _gradient(cost: Lattice, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
    """The gradient of <plan, cost> for the points x."""
    x, y = (p - cost.centre for p in cost.points)
    return u[..., None] * gradient_for_rows(x, y, cost.kernel(F, G, eps).times, v)


def _streamed_gradient(cost: Quadratic, *plan: Array) -> Array:
    return gradients_by_differences(cost, *plan)[0]


class LatticeKernel(Kernel):
    """The kernel of a `Lattice`. It keeps only its arguments: each product finds its own nodes."""

    cost: "Lattice"
    F: Array
    G: Array
    eps: Array

    @property
    def transposed(self) -> "LatticeKernel":
        return LatticeKernel(self.cost.transposed, self.G, self.F, self.eps)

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
    """K @ v with its derivative."""
    lib, inputs = library(v), (cost, F, G, eps, v)
    x_moves, y_moves, eps_moves = map(lib.is_tracked, (cost.x, cost.y, eps))
    rule = functools.partial(_product_rule, x_moves, y_moves, eps_moves)
    return lib.with_derivative(rule, run_detached(_product, *inputs), inputs, _streamed_formula)


def _product(cost: "Lattice", F: Array, G: Array, eps: Array, v: Array) -> Array:
    """K @ v without a derivative, for `AT_ONCE` columns of v at a time."""
    xp, k, scales = library(v).xp, v.shape[-1], (F[..., None, :], G[..., None, :])
    groups = (v[..., lo : min(lo + AT_ONCE, k)].mT for lo in range(0, k, AT_ONCE))
    # This has no columns, and gives the result its shape if v has none either.
    none = F[..., None] * v[..., :1, :0]
    return xp.concat([none, *(_sums(cost, *scales, eps, some).mT for some in groups)], axis=-1)


def _sums(cost: "Lattice", F: Array, G: Array, eps: Array, v: Array) -> Array:
    """K times each of the vectors v (..., k, m). One that is not finite gives NaN.

    The lattice sums logs, so the negative entries of a vector are summed apart and then subtracted.
    """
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


def _streamed_formula(near: Product) -> Array:
    return _streamed_times(near[0].streamed, *near[1:])


def _product_rule(
    x_moves: bool, y_moves: bool, eps_moves: bool, Kv: Array, here: Product
) -> Local[Product]:
    """The gradients of K @ v are more products on the lattice, so they take linear time too.

    Forward and higher derivatives are those of the streamed kernel.
    """
    cost, F, G, eps, v = here
    lib, kernel = library(v), LatticeKernel(cost, F, G, eps)
    x, y = (p - cost.centre for p in cost.points)

    def for_points(kernel: LatticeKernel, x: Array, y: Array, left: Array, right: Array) -> Array:
        vectors = range(left.shape[-1])
        moves = (
            left[..., k, None] * gradient_for_rows(x, y, kernel.times, right[..., k])
            for k in vectors
        )
        return sum(moves, 0 * x) / -eps[..., None]

    def backwards(u: Array) -> Arrays:
        for_v = kernel.transposed_times(u)
        for_F, for_G = lib.dot(u, Kv)[..., 0] / eps, lib.dot(v, for_v)[..., 0] / eps
        for_x = for_points(kernel, x, y, u, v) if x_moves else 0 * x
        for_y = for_points(kernel.transposed, y, x, v, u) if y_moves else 0 * y
        vectors = range(v.shape[-1] if eps_moves else 0)
        terms = (_sum_of_exponents(kernel, u[..., k], v[..., k]) for k in vectors)
        return for_x, for_y, for_F, for_G, sum(terms, 0 * eps) / -eps / eps, for_v

    return Local(_streamed_formula, Shortcut((cost.x, cost.y, F, G, eps, v), backwards))


def _sum_of_exponents(kernel: LatticeKernel, u: Array, v: Array) -> Array:
    """sum_ij u_i K_ij v_j (F_i + G_j - C_ij), from one product with moments of the columns.

    F, G and C are huge between distant clouds, and would magnify the rounding of that product. So
    C is expanded about the mean of x, and the large terms cancel before the product is taken.
    """
    lib, (x, y) = library(u), (p - kernel.cost.centre for p in kernel.cost.points)
    xp = lib.xp

    def mean(weights: Array, values: Array) -> Array:
        sizes = xp.abs(weights)
        return vecmat(safe_divide(sizes, lib.total(sizes)), values)[..., None, :]

    origin, G = mean(u, x), kernel.G[..., None]
    x, of_y = x - origin, xp.where(xp.isfinite(G), G, 0.0) - lib.dot(y - origin, y - origin)
    level = mean(xp.where(xp.isfinite(kernel.G), v, 0.0), of_y)
    of_x, v = kernel.F[..., None] + level - lib.dot(x, x + 2 * origin), v[..., None]
    sums = kernel.times(xp.concat([v * y, v * (of_y - level), v], axis=-1))
    rows = 2 * lib.dot(x, sums[..., :-2]) + sums[..., -2:-1] + of_x * sums[..., -1:]
    return lib.dot(u, xp.where(u == 0, 0.0, rows[..., 0]))
