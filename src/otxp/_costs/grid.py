"""Build the cost on a grid, and fit its passes to the axes and to eps."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, cast

import numpy as np

from .._backend import Array, Host, Record, Shape, library, namespace, replace, tree_map
from .._core.arithmetic import safe_divide, soft_minimum
from .._core.cost import Arrays, Cost, Kernel, absorption_threshold, gibbs, soft_minima
from .._core.entries import kernel_at
from .._core.statistics import largest_cost
from .metrics import LOW_DIMENSION, centre_of, sqeuclidean
from .streamed import Quadratic, wide_kernel_at

# A coarser grid that stands for a fine one, as long as eps blurs the cells in between.

# A coarse axis keeps every this-many-th cell, and both ends.
STRIDE = 4
# A shorter axis stays as it is. On a smaller grid a pass takes little longer than its calls.
SHORTEST_AXIS, FEWEST_CELLS = 24, 2**13
# The coarse grid stands for the fine one down to eps = (this many of its cells)^2.
BLUR = 1.0


def coarse_axis(axis: Array) -> Array:
    """Cells at even steps through the sorted ones. Its shape does not depend on the values."""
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


class Pooling(Record):
    static = ("layout",)
    cost: Cost
    least_eps: Array
    shares: tuple[Array | None, ...]  # (..., fine, coarse) for each axis that is pooled.
    layout: Shape  # Of the coarse grid.

    def down(self, weights: Array) -> Array:
        """Share each cell's mass between its coarse neighbours, which keeps its mean place."""
        return self._along_axes(weights, self.shares)

    def up(self, potential: Array) -> Array:
        return self._along_axes(potential, [x if x is None else x.mT for x in self.shares])

    def _along_axes(self, cells: Array, matrices: Sequence[Array | None]) -> Array:
        lib = library(cells)
        for matrix, n in zip(matrices, self.layout, strict=True):
            lines = as_lines(cells, n if matrix is None else matrix.shape[-2])
            cells = as_cells(lines if matrix is None else lib.matmul(lines, matrix))
        return cells


def as_lines(x: Array, n: int) -> Array:
    """Cells (..., N) in C order as lines (..., N / n, n) along the grid's first axis.

    Flattened again, they have that axis last: after all axes the order is the first one.
    """
    return library(x).xp.reshape(x, (*x.shape[:-1], n, x.shape[-1] // n)).mT


def as_cells(x: Array) -> Array:
    return library(x).xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


# A pass of the Gibbs kernel along one axis of a grid.
#
# The pass is a soft maximum of h_j - (x_i - x_j)^2 / eps, which no plain product can
# take without underflow. So the axis is cut into blocks. With x_i = X + s and x_j = Y + t for block
# centres X and Y,
#
#     -(x_i - x_j)^2 = [2 (X - Y) t] - (s - t)^2 - [(X - Y)^2 + 2 (X - Y) s].
#
# The outer terms are stabilised in the log domain for each pair of blocks. The middle one is small
# enough to exponentiate as it is, and makes a matrix product. Blocks of one cell are the textbook
# log-domain pass, and a single block is the textbook kernel.

# The log of nothing. It is finite so that derivatives through it are 0, not NaN.
ABSENT = -1e30
# The size of blocks that are chosen when the program runs, because eps or the axis is traced.
UNKNOWN = 0


def span(like: Array) -> float:
    """The largest (s - t)^2 / eps within a block, for tables in the widest float."""
    lib = library(like)
    return 2 * absorption_threshold(lib.xp.astype(like[..., :1], lib.floats(like)[1]))


def block_size(axis: Host, longest: float) -> int:
    """The most cells in a block of the NumPy ``axis`` such that none is longer than that."""
    n = size = len(axis)
    while size > 1:
        starts = np.arange(0, n, size)
        if (np.maximum.reduceat(axis, starts) - np.minimum.reduceat(axis, starts)).max() <= longest:
            break
        size = math.ceil(n / math.ceil(n / (size - 1)))  # The next that gives more blocks.
    return size


Lines = Array | tuple[Array, Array]


class Axis(NamedTuple):
    """Only differences of the coordinates are scaled, so that a large offset costs no digits."""

    cells: Array  # (..., n)
    scale: Array  # (..., 1): 1 / sqrt(eps)


class Tables(NamedTuple):
    """One axis's pass for each line of cells. It takes weighted averages, so it cannot overflow."""

    incoming: Array  # (..., I, J, lines, size)
    inner: Array  # (..., I, J, size, size)
    outgoing: Array  # (..., I, J, lines, size). A single block does without the axes I and J.


def _in_blocks(x: Array, size: int, filler: Array) -> Array:
    """(..., n) as (..., blocks, size), filled up with copies of ``filler`` (..., 1)."""
    xp = namespace(x)
    if missing := -x.shape[-1] % size:
        x = xp.concat([x, xp.broadcast_to(filler, (*x.shape[:-1], missing))], axis=-1)
    return xp.reshape(x, (*x.shape[:-1], x.shape[-1] // size, size))


def _lines_in_blocks(x: Array, size: int, filler: float) -> Array:
    """(..., lines, n) as (..., 1, J, lines, size)."""
    xp = namespace(x)
    blocks = _in_blocks(x, size, xp.full_like(x[..., :1], filler))
    return xp.moveaxis(blocks, -2, -3)[..., None, :, :, :]


def _blocks_in_lines(x: Array, n: int) -> Array:
    """(..., I, lines, size) as (..., lines, n)."""
    xp = namespace(x)
    x = xp.moveaxis(x, -3, -2)
    return xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))[..., :n]


def _exp(x: Array) -> Array:
    """The floor keeps products normal numbers, and is far below any term that counts."""
    lib = library(x)
    return lib.xp.exp(lib.at_least(x, -4 * absorption_threshold(x)))


def _spread(x: Array, inner: Array) -> Array:
    """x @ inner. Every library is slow at many products of 1 x 1 matrices."""
    return x * inner if inner.shape[-1] == 1 else library(x).matmul(x, inner)


def _moves(axis: Axis, size: int) -> Array:
    """The scaled differences between all cells, in the layout of `Tables.inner`."""
    cells, scale = axis
    if size == cells.shape[-1]:
        return (cells[..., :, None] - cells[..., None, :]) * scale[..., None]
    blocks = _in_blocks(cells, size, cells[..., -1:])
    return (blocks[..., :, None, None, :] - blocks[..., None, :, :, None]) * scale[
        ..., None, None, None
    ]


def tables_for(h: Array, axis: Axis, size: int) -> tuple[Tables, Array]:
    """The tables for lines h (..., lines, n), and the next h."""
    lib = library(h)
    xp = lib.xp
    if size == h.shape[-1]:  # The outer terms vanish.
        top = lib.largest(lib.constant(h))
        incoming, inner = _exp(h - top), xp.exp(-(_moves(axis, size) ** 2))
        sums = lib.constant(_spread(incoming, inner))
        return Tables(incoming, inner, 1 / sums), top + xp.log(sums)
    blocks, scale = _in_blocks(axis.cells, size, axis.cells[..., -1:]), axis.scale[..., None]
    centres = lib.constant(lib.largest(blocks) - lib.largest(-blocks)) / 2
    apart, offsets = ((centres - centres.mT) * scale)[..., None, None], (blocks - centres) * scale
    s, t = offsets[..., :, None, None, :], offsets[..., None, :, None, :]
    incoming = _lines_in_blocks(h, size, ABSENT) + 2 * apart * t
    top = lib.largest(lib.constant(incoming))
    outgoing = top - apart * (apart + 2 * s)
    incoming, inner = _exp(incoming - top), xp.exp(-((s - t.mT) ** 2))
    outgoing = outgoing - (peak := xp.max(lib.constant(outgoing), axis=-3, keepdims=True))
    # Far blocks get exactly nothing, since `Passes.costs` multiplies them by huge costs.
    outgoing = xp.where(outgoing < -4 * absorption_threshold(h), 0.0, _exp(outgoing))
    # The log of each cell's sum goes on to the next axis, in place of its size.
    sums = xp.sum(lib.constant(outgoing * _spread(incoming, inner)), axis=-3, keepdims=True)
    log_sums = (peak + xp.log(sums))[..., 0, :, :]
    return Tables(incoming, inner, outgoing / sums), _blocks_in_lines(log_sums, h.shape[-1])


def average(tables: Tables, v: Array, axis: Axis, *, costed: bool) -> Array:
    """Apply the tables to lines v (..., lines, n); if ``costed``, times the squared moves."""
    lib, size = library(v), tables.inner.shape[-1]
    inner = tables.inner * _moves(axis, size) ** 2 if costed else tables.inner
    if size == v.shape[-1]:
        return tables.outgoing * _spread(tables.incoming * v, inner)
    spread = _spread(tables.incoming * _lines_in_blocks(v, size, 0.0), inner)
    return _blocks_in_lines(lib.xp.sum(tables.outgoing * spread, axis=-3), v.shape[-1])


def next_lines(size: int, h: Array, axis: Axis) -> tuple[Array, None]:
    return tables_for(h, axis, size)[1], None


def average_afresh(
    costed: bool, size: int, rows: tuple[Array, Array], axis: Axis
) -> tuple[Array, None]:
    v, h = rows
    return average(tables_for(h, axis, size)[0], v, axis, costed=costed), None


def by_tiles(fn: Callable[..., tuple[Array, None]], size: int, rows: Lines, axis: Axis) -> Array:
    """``fn(size, rows, axis)`` for a few lines at a time."""
    cells = axis.cells
    lib, n = library(cells), cells.shape[-1]

    def run(size: int, rows: Lines, axis: Axis) -> Array:
        return lib.stream_rows(functools.partial(fn, size), rows, axis, n * math.ceil(n / size))[0]

    if size != UNKNOWN:
        return run(size, rows, axis)
    # Blocks of the root of n cells are far faster than single cells, and safe at most eps.
    blocks = _in_blocks(cells, math.isqrt(n), cells[..., -1:])
    lengths = (lib.largest(blocks) + lib.largest(-blocks))[..., 0] * axis.scale
    fast, slow = functools.partial(run, math.isqrt(n)), functools.partial(run, 1)
    return lib.either(lengths**2 <= span(cells), fast, slow, rows, axis)


# The squared Euclidean cost on a grid, whose kernel is applied one axis at a time.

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
        factor = lib.xp.exp(lib.at_most(F / eps + log_sums, 4 * absorption_threshold(self.x)))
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
        shares = lib.xp.where(mass == 0, 1 / n, safe_divide(b, mass))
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


def on_grid(axes: tuple[Array, ...], a: Array, b: Array) -> Separable:
    """The cost for checked axes (..., n_k) and flat weights (..., N)."""
    lib = library(a)
    xp, batch = lib.xp, a.shape[:-1]
    cells = xp.meshgrid(*(lib.arange(x.shape[-1], a) for x in axes), indexing="ij")
    columns = (xp.take(x, xp.reshape(i, (-1,)), axis=-1) for x, i in zip(axes, cells, strict=True))
    points = xp.stack(xp.broadcast_arrays(*columns), axis=-1)
    points = xp.broadcast_to(points, (*batch, *points.shape[-2:]))
    centre = centre_of(points, b)
    axes = tuple(xp.broadcast_to(lib.snapshot(x), (*batch, x.shape[-1])) for x in axes)
    sizes = (UNKNOWN,) * len(axes)  # Right for any eps; `tuned` finds faster ones.
    count = points.shape[-2]
    long_line = count**2 > CACHED_ENTRIES and any(x.shape[-1] == count for x in axes)
    kind = Line if long_line and len(axes) <= LOW_DIMENSION else Separable
    return kind(points, points, centre, sqeuclidean, False, axes, sizes, a > 0, b > 0)


def layout_of(cost: Cost) -> Shape | None:
    """The shape in which users give and get vectors, if it is not flat."""
    return cost.layout if isinstance(cost, Separable) else None


def supported_on(cost: Cost, a: Array, b: Array) -> Cost:
    """The same cost for use with other weights. Only a grid records where they are positive."""
    if not isinstance(cost, Separable):
        return cost
    return replace(cost, row_support=a > 0, column_support=b > 0)


def pooling_for(axes: tuple[Array, ...]) -> Pooling:
    """A chain of coarser grids. Their shapes follow from those of the axes, which may be traced."""
    lib, batch = library(axes[0]), axes[0].shape[:-1]
    xp, axes = lib.xp, lib.constant(axes)
    coarse = tuple(map(coarse_axis, axes))
    pairs = list(zip(axes, coarse, strict=True))
    shares = tuple(None if x is few else interpolation(x, few) for x, few in pairs)
    gaps = [lib.largest(few[..., 1:] - few[..., :-1]) for x, few in pairs if x is not few]
    least_eps = (BLUR * functools.reduce(xp.maximum, gaps)) ** 2
    everywhere = lib.full((*batch, math.prod(x.shape[-1] for x in coarse)), 1.0, axes[0])
    small = on_grid(coarse, everywhere, everywhere)
    return Pooling(with_pooling(small), least_eps, shares, small.layout)


def with_pooling(cost: Separable) -> Separable:
    if cost.shape[0] < FEWEST_CELLS or max(cost.layout) < SHORTEST_AXIS or isinstance(cost, Line):
        return cost
    return replace(cost, coarser=library(cost.x).compiled(pooling_for, cost.axes))


def with_block_sizes(cost: Separable, axes: Sequence[Host], eps: float) -> Separable:
    """``cost`` with the largest blocks that suit these axes, at this eps or a larger one."""
    if isinstance(cost, Line):
        return cost
    longest = math.sqrt(span(cost.centre) * eps)
    cost = replace(cost, sizes=tuple(block_size(axis, longest) for axis in axes))
    if cost.coarser is None:
        return cost
    small = with_block_sizes(
        cast(Separable, cost.coarser.cost), [np.asarray(coarse_axis(x)) for x in axes], eps
    )
    return replace(cost, coarser=replace(cost.coarser, cost=small))
