"""The checksums of a matrix's rows, at the speed at which memory is read."""

import numpy as np

from .._backend import Array, Host, leaves
from .._core import checksum
from .._core.arithmetic import smallest_factor
from .._core.checksum import HALF, LOW_HALF
from .._core.cost import ProxDiv, absorption_threshold
from .._costs.computed import tile_of_kernel
from .._costs.dense import Dense, Matrix
from .dispatch import replaces
from .numba_ import exp, helper, jit, lesser, plain, vectorised
from .threads import split_over_threads

# Compiled loops over a dense cost that is contiguous in host memory, as it is or transposed.
#
# NumPy's float64 exp is a scalar loop on most processors, and each step of a formula is another
# trip through memory. Each loop here makes one trip. The portable code defines the results.

# An entry's exp takes as long as reading this many entries.
EXP_WORK = 6
# Rows that are summed in the input's precision before they join a float64 total.
RUN = 256
# Row sums are raised to these, as in `Weigh`.
SMALLEST_FLOAT32, SMALLEST_FLOAT64 = (smallest_factor(np.empty(0, kind)) for kind in "fd")


def _contiguous(owner: Dense | Matrix, *vectors: Array) -> bool:
    """Whether the matrix lies in one piece of memory, with the batch axes of all the vectors."""
    if isinstance(owner, Dense) and owner.clean is not None:
        return False
    matrix = np.asarray(owner.matrix)
    return bool(
        matrix.size
        and (matrix.flags.c_contiguous or matrix.mT.flags.c_contiguous)
        and all(x.shape[:-1] == matrix.shape[:-2] for x in vectors)
    )


def _by_rows(kernel: Matrix, *vectors: Array) -> bool:
    return _contiguous(kernel, *vectors) and bool(np.asarray(kernel.matrix).flags.c_contiguous)


@replaces(Dense.minima, where=_contiguous)
def minima(self: Dense, g: Array) -> Array:
    cost = np.asarray(self.matrix)
    stored, flipped = _stored(cost)
    out = np.empty((len(stored), cost.shape[-2]), cost.dtype)
    loop = _column_minima if flipped else _row_minima
    split_over_threads(loop, out.size, cost.size, stored, _vectors(g), out)
    return out.reshape(cost.shape[:-1])


@replaces(Dense.kernel, where=_contiguous)
def kernel(self: Dense, F: Array, G: Array, eps: Array) -> Matrix:
    return Matrix(plan(self, F, G, eps, np.ones_like(F), np.ones_like(G)))


@replaces(tile_of_kernel, where=_contiguous)
def tile(tile: Dense, F: Array, G: Array, eps: Array) -> Matrix:
    return kernel(tile, F, G, eps)


@replaces(Dense.plan, where=_contiguous)
def plan(self: Dense, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
    """It is laid out as the cost is."""
    cost = np.asarray(self.matrix)
    stored, flipped = _stored(cost)
    vectors = map(_vectors, (G, F, v, u, eps) if flipped else (F, G, u, v, eps))
    out, span = np.empty(stored.shape, cost.dtype), cost.dtype.type(4 * absorption_threshold(cost))
    split_over_threads(
        _plan, out[..., 0].size, EXP_WORK * out.size, stored, *vectors, span, flipped, out
    )
    return out.reshape(cost.mT.shape).mT if flipped else out.reshape(cost.shape)


@replaces(Matrix.gram_diagonal, where=_contiguous)
def gram_diagonal(self: Matrix, left: Array, right: Array) -> Array:
    kernel = np.asarray(self.matrix)
    stored, flipped = _stored(kernel)
    out = np.zeros((len(stored), kernel.shape[-1]), kernel.dtype)
    floor = kernel.dtype.type(smallest_factor(kernel))
    _gram_diagonal(stored, _vectors(left), _vectors(right), floor, flipped, out)
    return out.reshape(right.shape)


@replaces(Matrix.sweep, where=lambda kernel, v, proxdiv: _by_rows(kernel, v, *leaves(proxdiv)))
def sweep(self: Matrix, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
    power = np.ones_like(v[..., :1]) if proxdiv.power is None else proxdiv.power
    return _swept(np.asarray(self.matrix), v, proxdiv.weights, power)


@replaces(Matrix.iterate, where=lambda kernel, y, *rest, count: _by_rows(kernel, y, *leaves(rest)))
def iterate(self: Matrix, y: Array, rows: ProxDiv, columns: ProxDiv, *, count: int) -> Array:
    """Each problem of a batch takes all its iterations while its kernel is in the cache."""
    kernel, one = _stored(np.asarray(self.matrix))[0], np.ones_like(y[..., :1])
    powers = (one if side.power is None else side.power for side in (rows, columns))
    vectors = map(_vectors, (rows.weights, columns.weights, *powers))
    ys = np.empty((len(kernel), count + 1, y.shape[-1]), kernel.dtype)
    ys[:, 0] = _vectors(y)
    split_over_threads(
        _iterate, len(kernel), count * kernel.size, kernel, *vectors, smallest_factor(y), ys
    )
    return ys.reshape(*y.shape[:-1], *ys.shape[1:])


@replaces(Matrix.through, where=_by_rows)
def through(self: Matrix, weights: Array, v: Array) -> Array:
    return _swept(np.asarray(self.matrix), v, weights, np.full_like(v[..., :1], -1))[1]


def _swept(kernel: Host, v: Array, weights: Array, power: Array) -> tuple[Array, Array]:
    """Return s = K @ v and K.T @ (weights / float(s**power)), reading K from memory once."""
    stored, _ = _stored(kernel)
    s = np.empty(stored.shape[:2], kernel.dtype)
    arrays = stored, _vectors(v), _vectors(weights), _vectors(power), s
    parts = split_over_threads(_sweep_part, s.size, kernel.size, *arrays)
    t = np.zeros((len(stored), kernel.shape[-1]), kernel.dtype)
    for first, sums in parts:
        t[first : first + len(sums)] += sums
    return s.reshape(weights.shape), t.reshape(v.shape)


def _sweep_part(
    lo: int, hi: int, kernel: Host, v: Host, weights: Host, power: Host, s: Host
) -> tuple[int, Host]:
    """The first problem that these rows belong to, and their column sums from that one on."""
    _, n, m = kernel.shape
    totals = np.zeros(((hi - 1) // n + 1 - lo // n, m))
    _sweep(lo, hi, kernel, v, weights, power, s, totals)
    return lo // n, totals


def _stored(matrix: Host) -> tuple[Host, bool]:
    """The matrix as it lies in memory, with one batch axis, and whether that is transposed."""
    flipped = not matrix.flags.c_contiguous
    return plain(matrix.mT if flipped else matrix, 2), flipped


def _vectors(x: Array) -> Host:
    return plain(x, 1)


@jit()
def _row_minima(lo: int, hi: int, cost: Host, g: Host, out: Host) -> None:
    _, n, m = cost.shape
    for row in range(lo, hi):
        k, i = divmod(row, n)
        least = cost[k, i, 0] - g[k, 0]
        for j in range(m):
            least = lesser(least, cost[k, i, j] - g[k, j])
        out[k, i] = least


@jit()
def _column_minima(lo: int, hi: int, cost: Host, f: Host, out: Host) -> None:
    _, n, m = cost.shape
    for k in range(lo // m, (hi - 1) // m + 1):
        first, last = max(lo - k * m, 0), min(hi - k * m, m)
        least = out[k, first:last]
        least[:] = np.inf
        for i in range(n):
            row, shift = cost[k, i, first:last], f[k, i]
            for j in range(len(row)):
                least[j] = lesser(least[j], row[j] - shift)


@jit(fastmath={"contract"})
def _plan(
    lo: int, hi: int, cost: Host, F: Host, G: Host, u: Host, v: Host, eps: Host, span: float,
    flipped: bool, out: Host,
) -> None:  # fmt: skip
    _, n, m = cost.shape
    zero = span - span
    for row in range(lo, hi):
        k, i = divmod(row, n)
        fi, ui, bound, scale = F[k, i], u[k, i], span * eps[k, 0], (span / span) / eps[k, 0]
        for j in range(m):
            first, second = (fi, G[k, j]) if flipped else (G[k, j], fi)
            excess = (first - cost[k, i, j]) + second
            entry = exp((bound if excess > bound else excess) * scale)
            out[k, i, j] = (zero if excess <= -bound else entry) * v[k, j] * ui


@jit(fastmath={"contract", "reassoc", "nnan", "nsz"})
def _gram_diagonal(
    kernel: Host, left: Host, right: Host, floor: float, flipped: bool, out: Host
) -> None:
    for k in range(len(kernel)):
        for i in range(kernel.shape[1]):
            row = kernel[k, i]
            if flipped:
                total, factor = out[k, i], right[k, i]
                for j in range(len(row)):
                    total += max(row[j] * factor * left[k, j], floor) ** 2
                out[k, i] = total
            else:
                factor = left[k, i]
                for j in range(len(row)):
                    out[k, j] += max(row[j] * right[k, j] * factor, floor) ** 2


@jit()
def _sweep(
    lo: int, hi: int, kernel: Host, v: Host, weights: Host, power: Host, s: Host, totals: Host
) -> None:
    _, n, m = kernel.shape
    run, first = np.zeros(m, kernel.dtype), lo // n
    for k in range(first, first + len(totals)):
        start, stop = max(lo - k * n, 0), min(hi - k * n, n)
        _sweep_rows(
            start, stop, kernel[k], v[k], weights[k], power[k, 0], s[k], run, totals[k - first]
        )


@jit()
def _iterate(
    lo: int, hi: int, kernel: Host, a: Host, b: Host, row_power: Host, column_power: Host,
    floor: float, ys: Host,
) -> None:  # fmt: skip
    (_, n, m), real = kernel.shape, kernel.dtype
    v, s, run, totals = np.empty(m, real), np.empty(n, real), np.zeros(m, real), np.empty(m)
    for k in range(lo, hi):
        power = column_power[k, 0]
        for step in range(1, ys.shape[1]):
            for j in range(m):
                v[j], totals[j] = ys[k, step - 1, j], floor
            for j in range(0 if power == 1 else m):
                v[j] **= power
            _sweep_rows(0, n, kernel[k], v, a[k], row_power[k, 0], s, run, totals)
            for j in range(m):
                ys[k, step, j] = b[k, j] / totals[j]


@vectorised("contract", "reassoc", "nsz")
def _sweep_rows(
    start: int, stop: int, kernel: Host, v: Host, weights: Host, power: float, s: Host, run: Host,
    totals: Host,
) -> None:  # fmt: skip
    """Write the rows' sums to s, and add to the columns' totals. ``run`` holds zeros."""
    real, m = kernel.dtype.type, len(v)
    floor = real(SMALLEST_FLOAT32 if kernel.itemsize == 4 else SMALLEST_FLOAT64)
    # Four rows at a time keep the processor busy. Past the end, the last row gets no weight.
    for i in range(start, stop, 4):
        i1, i2, i3 = min(i + 1, stop - 1), min(i + 2, stop - 1), min(i + 3, stop - 1)
        s0 = s1 = s2 = s3 = real(0)
        for j in range(m):
            s0, s1 = s0 + kernel[i, j] * v[j], s1 + kernel[i1, j] * v[j]
            s2, s3 = s2 + kernel[i2, j] * v[j], s3 + kernel[i3, j] * v[j]
        s[i3], s[i2], s[i1], s[i] = s3, s2, s1, s0
        u0 = _weigh(weights[i], s0, power, floor)
        u1 = _weigh(weights[i1] * real(i + 1 < stop), s1, power, floor)
        u2 = _weigh(weights[i2] * real(i + 2 < stop), s2, power, floor)
        u3 = _weigh(weights[i3] * real(i + 3 < stop), s3, power, floor)
        for j in range(m):
            run[j] += (u0 * kernel[i, j] + u1 * kernel[i1, j]) + (
                u2 * kernel[i2, j] + u3 * kernel[i3, j]
            )
        if (i - start) % RUN == RUN - 4 or i + 4 >= stop:
            for j in range(m):
                totals[j] += run[j]
                run[j] = 0


@helper
def _weigh(weight: float, s: float, power: float, floor: float) -> float:
    if power == -1:
        return weight * s
    s = floor if s < floor else s
    return weight / (s if power == 1 else s**power)


def _has_one_batch_axis(matrix: Array, _: Array) -> bool:
    """Whether it can be given one without a copy."""
    return matrix.ndim <= 3 or np.asarray(matrix).flags.c_contiguous


@replaces(checksum.weighted_bits, where=_has_one_batch_axis)
def weighted_bits(matrix: Array, factors: Array) -> Array:
    floats = np.asarray(matrix)
    bits: Host = floats.view(f"i{floats.itemsize}").reshape(-1, *floats.shape[-2:])
    bits.setflags(write=False)
    out: Host = np.zeros(bits.shape[:2], np.int64)
    if bits.strides[1] < bits.strides[2]:
        split_over_threads(_by_columns, floats.shape[-2], bits.size, bits.mT, factors, out)
    else:
        split_over_threads(_row_checksums, out.size, bits.size, bits, factors, out.reshape(-1))
    return out.reshape(*floats.shape[:-1], 1)


@helper
def _folded(bits: int, size: int) -> int:
    return bits ^ ((bits >> HALF) & LOW_HALF) if size == 8 else bits


@jit()
def _row_checksums(lo: int, hi: int, bits: Host, factors: Host, out: Host) -> None:
    n, m = bits.shape[1:]
    for k in range(lo, hi):
        row, total = bits[k // n, k % n], 0
        for j in range(m):
            total += _folded(row[j], bits.itemsize) * factors[j]
        out[k] = total


@jit()
def _by_columns(lo: int, hi: int, columns: Host, factors: Host, out: Host) -> None:
    for k in range(len(columns)):
        sums = out[k, lo:hi]
        for j in range(len(factors)):
            column, factor = columns[k, j, lo:hi], factors[j]
            for i in range(hi - lo):
                sums[i] += _folded(column[i], columns.itemsize) * factor
