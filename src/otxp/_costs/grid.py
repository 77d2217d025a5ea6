"""The squared Euclidean cost on a grid, whose kernel is applied one axis at a time.

The cost is a sum over the axes, so the kernel is a Kronecker product (Solomon et al., 2015). A pass
over N cells on axes of length n then takes N n operations for each axis, in place of N^2.
`grid_sums` has that pass. This file has the cost, its kernel, and the coarser grids from which a
large solve starts.

Vectors are flat, (..., N), with the cells in C order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Self, cast

import numpy as np

from .._backend import Array, Host, Record, Shape, arange, library, namespace, replace
from .._core.arithmetic import safe_divide, soft_minimum
from .._core.cost import Cost, Kernel, absorption_threshold, soft_minima
from .._core.entries import kernel_at
from .._core.statistics import largest_cost
from .grid_sums import (
    CACHED_ENTRIES,
    UNKNOWN,
    Passes,
    Steps,
    as_cells,
    as_lines,
    block_size,
    largest_block_exponent,
    steps_for,
)
from .metrics import LOW_DIMENSION, centre_of, sqeuclidean
from .streamed import MatrixFree, Quadratic, widened

# A coarse axis keeps about one cell in this many, and both ends.
STRIDE = 4
# An axis with fewer cells than the first number is not coarsened. Nor is a grid with fewer than the
# second, since a pass over it takes little longer than its Python calls.
SHORTEST_AXIS, FEWEST_CELLS = 24, 2**13
# A coarse grid resembles the fine one only while sqrt(eps) is at least this many of its cells.
COARSE_BLUR = 1.0

# If the blocks of `grid_sums` have more cells than this, eps blurs so many cells that the Hessian's
# diagonal is nearly constant. Computing it would then cost passes and save no steps.
WIDE_BLOCK = 16


class Separable(MatrixFree):
    """The cost on a grid. Its points ``x`` and ``y`` are the coordinates of the cells."""

    static = ("metric", "flipped", "sizes")
    keeps_kernel = True
    has_soft_scales = True
    axes: tuple[Array, ...]
    # For each axis, the cells in a block of `grid_sums`, or `UNKNOWN`.
    sizes: tuple[int, ...]
    # The cells that have weight. A pass leaves the others out, since their potentials are arbitrary
    # and could otherwise make the terms that matter underflow.
    row_support: Array
    column_support: Array
    coarser: "Pooling | None" = None

    @property
    def transposed(self) -> Self:
        swapped = super().transposed
        return replace(swapped, row_support=self.column_support, column_support=self.row_support)

    @property
    def layout(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(axis.shape[-1] for axis in self.axes)

    def minima(self, g: Array) -> Array:
        return -self._maxima(g, -1.0)

    def _maxima(self, g: Array, sign: float) -> Array:
        """max_j (g_j + sign C_ij), along one axis after the other."""
        lib = library(g)

        def along(lines: Array, axis: Array) -> tuple[Array, None]:
            return lib.xp.max(lines[..., None, :] + sign * _squares(axis), axis=-1), None

        for axis in self.axes:
            n = axis.shape[-1]
            g = as_cells(lib.stream_rows(along, as_lines(g, n), axis, n * n)[0])
        return g

    def row_scales(self, g: Array, eps: Array) -> Array:
        """The soft minimum, which is cheaper here than the hard one.

        These are the steps of the kernel that is built on g, so a compiler takes them only once.
        """
        log_sums = self._steps(g, eps, self.column_support)[1]
        return namespace(g).astype(-log_sums * widened((eps,))[0], g.dtype)

    def passes(self, F: Array, G: Array, eps: Array, support: Array) -> Passes:
        """The product with the kernel's columns in ``support``, as if the others were 0."""
        lib, (steps, log_sums) = library(G), self._steps(G, eps, support)
        F, eps = widened((F, eps))
        factor = lib.xp.exp(lib.at_most(F / eps + log_sums, 4 * absorption_threshold(self.x)))
        return Passes(steps, factor)

    def _steps(self, G: Array, eps: Array, support: Array) -> tuple[Steps, Array]:
        G, eps, *axes = widened((G, eps, *self.axes))
        return steps_for(G, support, eps, tuple(axes), sizes=self.sizes)

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        forward = self.passes(F, G, eps, self.column_support)
        return GridKernel(self, F, G, eps, forward, self.passes(G, F, eps, self.row_support))

    def transport_cost(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        costs = self.passes(F, G, eps, self.column_support).costs(v)
        return eps * library(u).dot(u, _also_off_support(Passes.costs, costs, (self, F, G, eps, v)))


def _squares(axis: Array) -> Array:
    """The costs along one axis (..., n), as (..., 1, n, n) to broadcast against lines of cells."""
    return (axis[..., None, :, None] - axis[..., None, None, :]) ** 2


@largest_cost.register(Separable)
def _(cost: Separable, a: Array, b: Array) -> Array:
    lib, xp = library(a), namespace(a)
    maxima = cost._maxima(xp.where(b > 0, 0 * b, -math.inf), 1.0)
    return lib.largest(xp.where(a > 0, maxima, -math.inf))


@soft_minima.register(Separable)
def _(cost: Separable, g: Array, b: Array, eps: Array) -> Array:
    """A soft minimum along each axis in turn, under the shares of the cells within their line."""
    lib, values = library(g), -g

    def along(lines: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[Array, None]:
        (values, shares), (axis, eps) = lines, given
        terms, shares = values[..., None, :] + _squares(axis), shares[..., None, :]
        return soft_minimum(terms, shares, eps[..., None, None])[..., 0], None

    for axis in cost.axes:
        n = axis.shape[-1]
        values, b = as_lines(values, n), as_lines(b, n)
        mass = lib.total(b)
        shares = lib.xp.where(mass == 0, 1 / n, safe_divide(b, mass))
        values = as_cells(lib.stream_rows(along, (values, shares), (axis, eps), n * n)[0])
        b = as_cells(lib.xp.broadcast_to(mass, b.shape))
    return values


class Line(Separable):
    """A grid with all its cells on one long axis, for which a pass would store the whole matrix.

    It has a grid's layout, but is streamed as any cloud of points is.
    """

    has_soft_scales = False
    minima, row_scales, kernel = Quadratic.minima, Quadratic.row_scales, Quadratic.kernel
    plan, log_plan, transport_cost = Quadratic.plan, Quadratic.log_plan, Quadratic.transport_cost


largest_cost.register(Line, largest_cost.dispatch(Quadratic))
soft_minima.register(Line, soft_minima.dispatch(Quadratic))
kernel_at.register(Line, kernel_at.dispatch(Quadratic))


class GridKernel(Kernel):
    """The kernel on a grid. Each direction has its own `Passes`, stabilised for its own sums."""

    cost: Separable
    F: Array
    G: Array
    eps: Array
    forward: Passes
    backward: Passes

    def times(self, v: Array) -> Array:
        return _also_off_support(
            Passes.times, self.forward.times(v), (self.cost, self.F, self.G, self.eps, v)
        )

    def rows_of_any(self, v: Array) -> Array:
        if library(v).known(self.cost.column_support):
            return self.rows(v)
        empty = self.cost.passes(self.F, self.G, self.eps, ~self.cost.column_support)
        return self.rows(v) + empty.times(v[..., None])[..., 0]

    def transposed_times(self, u: Array) -> Array:
        cost = self.cost.transposed
        return _also_off_support(
            Passes.times, self.backward.times(u), (cost, self.G, self.F, self.eps, u)
        )

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        if min(self.cost.sizes) > WIDE_BLOCK:
            return namespace(right).zeros_like(right)
        # Halving eps squares the kernel.
        squared = self.cost.passes(self.G, self.F, self.eps / 2, self.cost.row_support)
        return right**2 * squared.times(left[..., None] ** 2)[..., 0]


Product = tuple[Separable, Array, Array, Array, Array]  # The cost, F, G, eps and v.


def _also_off_support(
    apply: Callable[[Passes, Array], Array], product: Array, inputs: Product
) -> Array:
    """``product``, whose derivative now also covers the entries of v at empty cells.

    Those entries are 0, so the passes leave them out of the value. But the derivative with respect
    to the weight of an empty cell goes through them.
    """
    lib = library(product)

    def off_support(near: Product) -> Array:
        cost, F, G, eps, v = near
        return apply(cost.passes(F, G, eps, ~cost.column_support), v)

    # The 0 is made from the product because, under `vmap`, JAX needs a value to have the mapped
    # axes of its tangent.
    return product + lib.with_derivative(lambda *_: off_support, 0 * lib.constant(product), inputs)


def on_grid(axes: tuple[Array, ...], a: Array, b: Array) -> Separable:
    """The cost for validated axes (..., n_k) and flat weights (..., N)."""
    lib = library(a)
    xp, batch = lib.xp, a.shape[:-1]
    cells = xp.meshgrid(*(arange(x.shape[-1], a) for x in axes), indexing="ij")
    columns = (xp.take(x, xp.reshape(i, (-1,)), axis=-1) for x, i in zip(axes, cells, strict=True))
    points = xp.stack(xp.broadcast_arrays(*columns), axis=-1)
    points = xp.broadcast_to(points, (*batch, *points.shape[-2:]))
    centre = centre_of(points, b)
    axes = tuple(xp.broadcast_to(lib.snapshot(x), (*batch, x.shape[-1])) for x in axes)
    # That is right for any eps. `with_block_sizes` finds faster sizes if eps is known.
    sizes = (UNKNOWN,) * len(axes)
    count = points.shape[-2]
    long_line = count**2 > CACHED_ENTRIES and any(x.shape[-1] == count for x in axes)
    kind = Line if long_line and len(axes) <= LOW_DIMENSION else Separable
    return kind(points, points, centre, sqeuclidean, False, axes, sizes, a > 0, b > 0)


def layout_of(cost: Cost) -> Shape | None:
    """The shape in which users give and get vectors on a grid, or None for any other cost."""
    return cost.layout if isinstance(cost, Separable) else None


def supported_on(cost: Cost, a: Array, b: Array) -> Cost:
    """The same cost for use with other weights. Only a grid records where they are positive."""
    if not isinstance(cost, Separable):
        return cost
    return replace(cost, row_support=a > 0, column_support=b > 0)


class Pooling(Record):
    """A coarser grid, and the linear interpolation between it and the fine one."""

    static = ("layout",)
    cost: Cost
    # Below this eps, the coarse grid no longer resembles the fine one.
    least_eps: Array
    # For each axis, the (..., fine, coarse) `interpolation`, or None if the axis is kept as it is.
    shares: tuple[Array | None, ...]
    layout: Shape  # The length of each axis of the coarse grid.

    def down(self, weights: Array) -> Array:
        """Share each cell's mass between its coarse neighbours, which keeps the centre of mass."""
        return self._along_axes(weights, self.shares)

    def up(self, potential: Array) -> Array:
        """Interpolate a potential from the coarse grid to the fine one."""
        return self._along_axes(potential, [x if x is None else x.mT for x in self.shares])

    def _along_axes(self, cells: Array, matrices: Sequence[Array | None]) -> Array:
        lib = library(cells)
        for matrix, n in zip(matrices, self.layout, strict=True):
            lines = as_lines(cells, n if matrix is None else matrix.shape[-2])
            cells = as_cells(lines if matrix is None else lib.matmul(lines, matrix))
        return cells


def coarse_axis(axis: Array) -> Array:
    """Every few of the sorted coordinates. The number does not depend on their values."""
    lib, n = library(axis), axis.shape[-1]
    if n < SHORTEST_AXIS:
        return axis
    kept = np.linspace(0, n - 1, math.ceil(n / STRIDE)).round().astype(np.int32)
    return lib.xp.take(lib.xp.sort(axis, axis=-1), lib.from_numpy(kept, axis), axis=-1)


def interpolation(axis: Array, coarse: Array) -> Array:
    """The (..., fine, coarse) matrix of linear interpolation from a sorted coarse axis."""
    lib = library(axis)
    xp, cells = lib.xp, axis[..., None]
    starts, ends = coarse[..., None, :-1], coarse[..., None, 1:]
    # The share of each coarse interval that lies below each cell. An interval may have no length.
    passed = xp.where(
        cells >= ends, 1.0, safe_divide(lib.clip(cells, starts, ends) - starts, ends - starts)
    )
    padded = xp.concat([xp.ones_like(cells), passed, xp.zeros_like(cells)], axis=-1)
    return padded[..., :-1] - padded[..., 1:]


def pooling_for(axes: tuple[Array, ...]) -> Pooling:
    """A chain of coarser grids. Their shapes follow from those of the axes, which may be traced."""
    lib, batch = library(axes[0]), axes[0].shape[:-1]
    xp, axes = lib.xp, lib.constant(axes)
    coarse = tuple(map(coarse_axis, axes))
    pairs = list(zip(axes, coarse, strict=True))
    shares = tuple(None if x is few else interpolation(x, few) for x, few in pairs)
    gaps = [lib.largest(few[..., 1:] - few[..., :-1]) for x, few in pairs if x is not few]
    least_eps = (COARSE_BLUR * functools.reduce(xp.maximum, gaps)) ** 2
    everywhere = lib.full((*batch, math.prod(x.shape[-1] for x in coarse)), 1.0, axes[0])
    small = on_grid(coarse, everywhere, everywhere)
    return Pooling(with_pooling(small), least_eps, shares, small.layout)


def with_pooling(cost: Separable) -> Separable:
    """``cost`` with its chain of coarser grids, if it is large enough to gain by them."""
    if cost.shape[0] < FEWEST_CELLS or max(cost.layout) < SHORTEST_AXIS or isinstance(cost, Line):
        return cost
    return replace(cost, coarser=library(cost.x).compiled(pooling_for, cost.axes))


def with_block_sizes(cost: Separable, axes: Sequence[Host], eps: float) -> Separable:
    """``cost`` with the largest blocks that are safe on these axes, at this eps or above."""
    if isinstance(cost, Line):
        return cost
    longest = math.sqrt(largest_block_exponent(cost.centre) * eps)
    cost = replace(cost, sizes=tuple(block_size(axis, longest) for axis in axes))
    if cost.coarser is None:
        return cost
    small = with_block_sizes(
        cast(Separable, cost.coarser.cost), [np.asarray(coarse_axis(x)) for x in axes], eps
    )
    return replace(cost, coarser=replace(cost.coarser, cost=small))
