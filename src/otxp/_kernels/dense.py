"""Compiled loops over a dense cost that is contiguous in host memory, as it is or transposed.

NumPy's float64 exp is a scalar loop on most processors, and each step of a formula is another
trip through memory. Each loop here makes one trip. The portable code defines the results.
"""

import numpy as np

from .._arrays import Array, Host, leaves
from .._core.kernel import Weigh, reach, smallest_factor
from .._costs.computed import tile_of_kernel
from .._costs.dense import Dense, Matrix
from .gate import replaces
from .numba_ import exp, helper, jit, lesser, plain
from .threads import split_over_threads

# An entry's exp takes as long as reading this many entries.
EXP_WORK = 6
# Rows that are summed in the input's precision before they join a float64 total.
RUN = 256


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
    out, span = np.empty(stored.shape, cost.dtype), cost.dtype.type(4 * reach(cost))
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


@replaces(Matrix.sweep, where=lambda kernel, v, weigh: _by_rows(kernel, v, *leaves(weigh)))
def sweep(self: Matrix, v: Array, weigh: Weigh) -> tuple[Array, Array]:
    power = np.ones_like(v[..., :1]) if weigh.power is None else weigh.power
    return _swept(np.asarray(self.matrix), v, weigh.weights, power)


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


@jit(fastmath={"contract", "reassoc", "nsz"})
def _sweep(
    lo: int, hi: int, kernel: Host, v: Host, weights: Host, power: Host, s: Host, totals: Host
) -> None:
    _, n, m = kernel.shape
    real, first = kernel.dtype.type, lo // n
    run = np.zeros(m, kernel.dtype)
    for k in range(first, first + len(totals)):
        start, stop, vk = max(lo - k * n, 0), min(hi - k * n, n), v[k]
        # Four rows at a time keep the processor busy. Past the end, the last row gets no weight.
        for i in range(start, stop, 4):
            i1, i2, i3 = min(i + 1, stop - 1), min(i + 2, stop - 1), min(i + 3, stop - 1)
            k0, k1, k2, k3 = kernel[k, i], kernel[k, i1], kernel[k, i2], kernel[k, i3]
            s0 = s1 = s2 = s3 = real(0)
            for j in range(m):
                s0, s1 = s0 + k0[j] * vk[j], s1 + k1[j] * vk[j]
                s2, s3 = s2 + k2[j] * vk[j], s3 + k3[j] * vk[j]
            s[k, i3], s[k, i2], s[k, i1], s[k, i] = s3, s2, s1, s0
            u0 = _weigh(weights[k, i], s0, power[k, 0])
            u1 = _weigh(weights[k, i1] * real(i + 1 < stop), s1, power[k, 0])
            u2 = _weigh(weights[k, i2] * real(i + 2 < stop), s2, power[k, 0])
            u3 = _weigh(weights[k, i3] * real(i + 3 < stop), s3, power[k, 0])
            for j in range(m):
                run[j] += (u0 * k0[j] + u1 * k1[j]) + (u2 * k2[j] + u3 * k3[j])
            if (i - start) % RUN == RUN - 4 or i + 4 >= stop:
                for j in range(m):
                    totals[k - first, j] += run[j]
                    run[j] = 0


@helper
def _weigh(weight: float, s: float, power: float) -> float:
    if power == -1:
        return weight * s
    if s == 0:
        return weight
    return weight / (s if power == 1 else s**power)
