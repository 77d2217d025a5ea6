"""The squared Euclidean cost on a grid, whose kernel is applied one axis at a time."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Self

from .._arrays import Array, Record, library, namespace, replace, tree_map
from .._core.cost import Arrays
from .._core.entries import kernel_at
from .._core.kernel import Kernel, gibbs, over, reach
from .._core.softmin import soft_minima, soft_minimum
from .._core.statistics import largest_cost
from .axis import (
    ABSENT,
    UNKNOWN,
    Axis,
    Tables,
    average,
    average_afresh,
    by_tiles,
    next_lines,
    tables_for,
)
from .pooling import Pooling, as_cells, as_lines
from .streamed import Quadratic, wide_kernel_at

# A kernel keeps its tables if none has more entries than this, and else makes them tile by tile.
CACHED_ENTRIES = 2**22
# In blocks of more cells than this, eps blurs so many cells that the Hessian's diagonal is flat.
BLURRED = 16
# Float32 sums a dozen whole numbers below this exactly, and multiples of it up to 2^45. Past that,
# float64's own rounding is in `error`.
COARSE = 2.0**21


class Separable(Quadratic):
    static = ("metric", "flipped", "sizes")
    has_blocks = False
    keeps_kernel = True
    axes: tuple[Array, ...]
    sizes: tuple[int, ...]  # Cells in a block of each axis.
    # Where there is weight. Potentials at empty cells must not set the scale of a sum.
    row_support: Array
    column_support: Array
    coarser: Pooling | None = None

    @property
    def transposed(self) -> Self:
        swapped = super().transposed
        return replace(swapped, row_support=self.column_support, column_support=self.row_support)

    @property
    def layout(self) -> tuple[int, ...]:
        return tuple(axis.shape[-1] for axis in self.axes)

    def minima(self, g: Array) -> Array:
        return -self._maxima(g, -1.0)

    def _maxima(self, g: Array, sign: float) -> Array:
        """max_j (g_j + sign C_ij)."""
        lib = library(g)

        def along(lines: Array, axis: Array) -> tuple[Array, None]:
            squares = (axis[..., None, :, None] - axis[..., None, None, :]) ** 2
            return lib.xp.max(lines[..., None, :] + sign * squares, axis=-1), None

        for axis in self.axes:
            n = axis.shape[-1]
            g = as_cells(lib.stream_rows(along, as_lines(g, n), axis, n * n)[0])
        return g

    def row_scales(self, g: Array, eps: Array) -> Array:
        """The soft minimum, which is cheaper here than the hard one."""
        xp, log_sums = namespace(g), self._tables(g, eps, None)[2]
        return xp.astype(-log_sums * xp.astype(eps, log_sums.dtype), g.dtype)

    def passes(self, F: Array, G: Array, eps: Array, support: Array | None) -> "Passes":
        lib, (steps, axes, log_sums) = library(G), self._tables(G, eps, support)
        F, eps = (lib.xp.astype(x, log_sums.dtype, copy=False) for x in (F, eps))
        factor = lib.xp.exp(lib.at_most(F / eps + log_sums, 4 * reach(self.x)))
        return Passes(steps, axes, factor, self.sizes, self.layout)

    def _tables(
        self, G: Array, eps: Array, support: Array | None
    ) -> tuple[tuple[Tables | Array, ...], tuple[Axis, ...], Array]:
        """`Passes.steps`, `Passes.axes`, and the logs of the row sums of exp((G - C) / eps)."""
        lib = library(G)
        xp, wide = lib.xp, lib.floats(G)[1]
        G, eps, *axes = (xp.astype(x, wide, copy=False) for x in (G, eps, *self.axes))
        absent = xp.isinf(G) if support is None else xp.isinf(G) | ~support
        h = xp.where(absent, ABSENT, xp.where(absent, 0.0, G) / eps)
        steps, scaled = [], tuple(Axis(cells, 1 / xp.sqrt(eps)) for cells in axes)
        step: Tables | Array
        for axis, size, n in zip(scaled, self.sizes, self.layout, strict=True):
            step = as_lines(h, n)
            if size != UNKNOWN and math.prod(h.shape) * math.ceil(n / size) <= CACHED_ENTRIES:
                step, h = tables_for(step, axis, size)
            else:
                h = by_tiles(next_lines, size, *lib.constant((step, axis)))
            steps.append(step)
            h = as_cells(h)
        return tuple(steps), scaled, h

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        forward = self.passes(F, G, eps, self.column_support)
        return GridKernel(self, F, G, eps, forward, self.passes(G, F, eps, self.row_support))

    def plan(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        """With the precise exponents of the passes. Rounded ones would make another plan."""
        return self._map_exponents(_plan, F, G, eps, u, v)

    def log_plan(self, F: Array, G: Array, eps: Array, log_u: Array, log_v: Array) -> Array:
        return self._map_exponents(_log_plan, F, G, eps, log_u, log_v)

    def _map_exponents(
        self, fn: Callable[..., Array], F: Array, G: Array, eps: Array, u: Array, v: Array
    ) -> Array:
        """``fn((F + G - C) / eps, u, v)`` by tiles, with u as a column and v as a row."""
        lib = library(u)
        F, G, eps, *axes = (lib.xp.astype(x, lib.floats(u)[1]) for x in (F, G, eps, *self.axes))
        absent = lib.xp.isinf(G)
        columns = lib.xp.where(absent, ABSENT, lib.xp.where(absent, 0.0, G) / eps)
        rows = self.x, (F / eps)[..., None], u[..., None]
        shared = _in_parts(columns[..., None, :], u), v[..., None, :], eps[..., None], tuple(axes)
        return lib.stream_rows(functools.partial(_on_exponents, fn), rows, shared, self.shape[1])[0]

    def transport_cost(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        costs = self.passes(F, G, eps, self.column_support).costs(v)
        return eps * library(u).dot(u, _also_off_support(Passes.costs, costs, (self, F, G, eps, v)))


@largest_cost.register(Separable)
def _(cost: Separable, a: Array, b: Array) -> Array:
    lib, xp = library(a), namespace(a)
    maxima = cost._maxima(xp.where(b > 0, 0 * b, -math.inf), 1.0)
    return lib.largest(xp.where(a > 0, maxima, -math.inf))


@soft_minima.register(Separable)
def _(cost: Separable, g: Array, b: Array, eps: Array) -> Array:
    """Along each axis in turn, under the shares that the cells have within their line."""
    lib, values = library(g), -g

    def along(lines: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[Array, None]:
        (values, shares), (axis, eps) = lines, given
        squares = (axis[..., None, :, None] - axis[..., None, None, :]) ** 2
        terms, shares = values[..., None, :] + squares, shares[..., None, :]
        return soft_minimum(terms, shares, eps[..., None, None])[..., 0], None

    for axis in cost.axes:
        n = axis.shape[-1]
        values, b = as_lines(values, n), as_lines(b, n)
        mass = lib.total(b)
        shares = lib.xp.where(mass == 0, 1 / n, over(b, mass))
        values = as_cells(lib.stream_rows(along, (values, shares), (axis, eps), n * n)[0])
        b = as_cells(lib.xp.broadcast_to(mass, b.shape))
    return values


kernel_at.register(Separable, wide_kernel_at)


def _in_parts(exponent: Array, like: Array) -> Arrays:
    """Three parts in the dtype of ``like``. Sums of the first two are exact; the last is small."""
    lib = library(like)
    whole = lib.xp.round(lib.constant(exponent))
    coarse = lib.xp.round(whole / COARSE) * COARSE
    return tuple(lib.xp.astype(x, like.dtype) for x in (coarse, whole - coarse, exponent - whole))


def _on_exponents(
    fn: Callable[..., Array], rows: Arrays, shared: tuple[Arrays, Array, Array, Arrays]
) -> tuple[Array, None]:
    """Only each row's costs along each axis are taken in the widest float."""
    (x, F, u), (columns, v, eps, axes), lib = rows, shared, library(rows[0])
    xp, parts = lib.xp, _in_parts(F, u)

    def across(cells: Array, terms: Array) -> Array:
        return as_cells(cells[..., :, None] + terms[..., None, :])

    for k, axis in enumerate(axes):
        moves = xp.astype(x[..., k : k + 1], axis.dtype) - axis[..., None, :]
        parts = tree_map(across, parts, _in_parts(-lib.square(moves) / eps, u))
    coarse, whole, rest = (own + other for own, other in zip(parts, columns, strict=True))
    return fn((coarse + whole) + rest, u, v), None


def _plan(exponent: Array, u: Array, v: Array) -> Array:
    one = namespace(u).ones_like(u[..., :1, :])
    return gibbs(0 * one, 0 * one, exponent, one) * v * u


def _log_plan(exponent: Array, log_u: Array, log_v: Array) -> Array:
    logs = exponent + log_v + log_u
    return namespace(logs).where(logs == -math.inf, -math.inf, logs)  # With no derivative.


class Line(Separable):
    """A grid with all its cells on one long axis, whose table would be the whole matrix.

    It is streamed as a cloud of points is.
    """

    minima, row_scales, plan = Quadratic.minima, Quadratic.row_scales, Quadratic.plan
    kernel, transport_cost, log_plan = (
        Quadratic.kernel,
        Quadratic.transport_cost,
        Quadratic.log_plan,
    )


largest_cost.register(Line, largest_cost.dispatch(Quadratic))
kernel_at.register(Line, kernel_at.dispatch(Quadratic))


class Passes(Record):
    """K @ v alone. Each step is an axis's `Tables`, or the lines to make them from."""

    static = ("sizes", "shape")
    steps: tuple[Tables | Array, ...]
    axes: tuple[Axis, ...]
    factor: Array
    sizes: tuple[int, ...]
    shape: tuple[int, ...]

    def times(self, v: Array) -> Array:
        xp = namespace(v)
        cells = xp.astype(v, self.factor.dtype, copy=False)
        if v.shape[-1] == 1:  # An axis of length 1 in the tables makes XLA several times slower.
            return xp.astype(self._along_axes(cells[..., 0])[..., None], v.dtype)
        # The columns of v become the last batch axis.
        widened = tree_map(lambda x: xp.expand_dims(x, axis=self.factor.ndim - 1), self)
        return xp.astype(widened._along_axes(cells.mT).mT, v.dtype)

    def costs(self, v: Array) -> Array:
        """(K x C / eps) @ v for a vector, as one pass for each axis's share of the cost."""
        xp = namespace(v)
        cells = xp.astype(v, self.factor.dtype)
        shares = (self._along_axes(cells, k) for k in range(len(self.axes)))
        return xp.astype(functools.reduce(operator.add, shares), v.dtype)

    def _along_axes(self, cells: Array, costed: int | None = None) -> Array:
        for k, (step, axis) in enumerate(zip(self.steps, self.axes, strict=True)):
            lines = as_lines(cells, self.shape[k])
            if isinstance(step, Tables):
                lines = average(step, lines, axis, costed=k == costed)
            else:
                afresh = functools.partial(average_afresh, k == costed)
                lines = by_tiles(afresh, self.sizes[k], (lines, step), axis)
            cells = as_cells(lines)
        return self.factor * cells


class GridKernel(Kernel):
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
        if min(self.cost.sizes) > BLURRED:
            return namespace(right).zeros_like(right)
        squared = self.cost.passes(self.G, self.F, self.eps / 2, self.cost.row_support)
        return right**2 * squared.times(left[..., None] ** 2)[..., 0]


Product = tuple[Separable, Array, Array, Array, Array]  # The cost, F, G, eps and v.


def _also_off_support(
    apply: Callable[[Passes, Array], Array], product: Array, inputs: Product
) -> Array:
    """Add the derivative for entries of v at empty cells, where v itself is 0."""
    lib = library(product)

    def off_support(near: Product) -> Array:
        cost, F, G, eps, v = near
        return apply(cost.passes(F, G, eps, ~cost.column_support), v)

    # Not fresh zeros: under `vmap`, JAX needs the value to be mapped where its tangent is.
    return product + lib.with_derivative(lambda *_: off_support, 0 * lib.constant(product), inputs)
