"""Passes over a cost or a kernel that lies in one piece of host memory, as it is or transposed.

NumPy's float64 exp is a scalar loop on most processors, and each step of a formula is another trip
through memory. Each loop here makes one trip. The portable code defines the results, and gets the
call back, as None, if a matrix has another layout.
"""

import numpy as np

from .._backend import Host
from .numba_ import exp, helper, jit, lesser, plain, vectorised
from .threads import split_over_threads

# An entry's exp takes as long as reading this many entries.
EXP_WORK = 6
# Rows that are summed in the input's precision before they join a float64 total.
RUN = 256


def minima(stored: Host, g: Host, *, flipped: bool) -> Host | None:
    """min_j (C_ij - g_j), where C is ``stored``, or its transpose if ``flipped``."""
    cost = stored.mT if flipped else stored
    if not _is_contiguous(cost, g):
        return None
    stored, flipped = _stored(cost)
    out = np.empty((len(stored), cost.shape[-2]), cost.dtype)
    loop = _column_minima if flipped else _row_minima
    split_over_threads(loop, out.size, cost.size, stored, _vectors(g), out)
    return out.reshape(cost.shape[:-1])


def plan(
    stored: Host, F: Host, G: Host, eps: Host, u: Host | None, v: Host | None, *,
    flipped: bool, span: float,
) -> Host | None:  # fmt: skip
    """diag(u) K diag(v), or K if u and v are None. It is laid out as the cost is."""
    cost = stored.mT if flipped else stored
    if u is None or v is None:
        u, v = np.ones_like(F), np.ones_like(G)
    if not _is_contiguous(cost, F, G, eps, u, v):
        return None
    stored, flipped = _stored(cost)
    vectors = map(_vectors, (G, F, v, u, eps) if flipped else (F, G, u, v, eps))
    out, span = np.empty(stored.shape, cost.dtype), cost.dtype.type(span)
    split_over_threads(
        _plan, out[..., 0].size, EXP_WORK * out.size, stored, *vectors, span, flipped, out
    )
    return out.reshape(cost.mT.shape).mT if flipped else out.reshape(cost.shape)


def gram_diagonal(kernel: Host, left: Host, right: Host, *, floor: float) -> Host | None:
    """The column sums of the squares of diag(left) K diag(right), each at least ``floor``."""
    if not _is_contiguous(kernel, left, right):
        return None
    stored, flipped = _stored(kernel)
    out = np.zeros((len(stored), kernel.shape[-1]), kernel.dtype)
    _gram_diagonal(stored, _vectors(left), _vectors(right), kernel.dtype.type(floor), flipped, out)
    return out.reshape(right.shape)


def sweep(
    kernel: Host, v: Host, weights: Host, power: Host | None, *, floor: float
) -> tuple[Host, Host] | None:
    """s = K @ v and K.T @ (weights / max(s, floor)**power), from one reading of K."""
    power = np.ones_like(v[..., :1]) if power is None else power
    if not (kernel.flags.c_contiguous and _is_contiguous(kernel, v, weights, power)):
        return None
    stored, _ = _stored(kernel)
    s = np.empty(stored.shape[:2], kernel.dtype)
    arrays = stored, _vectors(v), _vectors(weights), _vectors(power), kernel.dtype.type(floor), s
    parts = split_over_threads(_sweep_part, s.size, kernel.size, *arrays)
    t = np.zeros((len(stored), kernel.shape[-1]), kernel.dtype)
    for first, sums in parts:
        t[first : first + len(sums)] += sums
    return s.reshape(weights.shape), t.reshape(v.shape)


def through(kernel: Host, weights: Host, v: Host) -> Host | None:
    """K.T @ (weights * (K @ v)), from one reading of K."""
    swept = sweep(kernel, v, weights, np.full_like(v[..., :1], -1), floor=0.0)
    return None if swept is None else swept[1]


def iterate(
    kernel: Host, y: Host, a: Host, b: Host, row_power: Host | None, column_power: Host | None, *,
    count: int, floor: float,
) -> Host | None:  # fmt: skip
    """y and ``count`` plain iterations. A problem takes them all while its K is in the cache."""
    powers = [np.ones_like(y[..., :1]) if p is None else p for p in (row_power, column_power)]
    if not (kernel.flags.c_contiguous and _is_contiguous(kernel, y, a, b, *powers)):
        return None
    kernel, vectors = _stored(kernel)[0], map(_vectors, (a, b, *powers))
    ys = np.empty((len(kernel), count + 1, y.shape[-1]), kernel.dtype)
    ys[:, 0] = _vectors(y)
    split_over_threads(
        _iterate, len(kernel), count * kernel.size, kernel, *vectors, kernel.dtype.type(floor), ys
    )
    return ys.reshape(*y.shape[:-1], *ys.shape[1:])


def _is_contiguous(matrix: Host, *vectors: Host) -> bool:
    """Whether the matrix lies in one piece of memory, with the batch axes of all the vectors."""
    return bool(
        matrix.size
        and (matrix.flags.c_contiguous or matrix.mT.flags.c_contiguous)
        and all(x.shape[:-1] == matrix.shape[:-2] for x in vectors)
    )


def _sweep_part(
    lo: int, hi: int, kernel: Host, v: Host, weights: Host, power: Host, floor: float, s: Host
) -> tuple[int, Host]:
    """The first problem that these rows belong to, and their column sums from that one on."""
    _, n, m = kernel.shape
    totals = np.zeros(((hi - 1) // n + 1 - lo // n, m))
    _sweep(lo, hi, kernel, v, weights, power, floor, s, totals)
    return lo // n, totals


def _stored(matrix: Host) -> tuple[Host, bool]:
    """The matrix as it lies in memory, with one batch axis, and whether that is transposed."""
    flipped = not matrix.flags.c_contiguous
    return plain(matrix.mT if flipped else matrix, 2), flipped


def _vectors(x: Host) -> Host:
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
    lo: int,
    hi: int,
    kernel: Host,
    v: Host,
    weights: Host,
    power: Host,
    floor: float,
    s: Host,
    totals: Host,
) -> None:
    _, n, m = kernel.shape
    run, first = np.zeros(m, kernel.dtype), lo // n
    for k in range(first, first + len(totals)):
        start, stop = max(lo - k * n, 0), min(hi - k * n, n)
        _sweep_rows(
            start,
            stop,
            kernel[k],
            v[k],
            weights[k],
            power[k, 0],
            floor,
            s[k],
            run,
            totals[k - first],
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
            _sweep_rows(0, n, kernel[k], v, a[k], row_power[k, 0], floor, s, run, totals)
            for j in range(m):
                ys[k, step, j] = b[k, j] / totals[j]


@vectorised("contract", "reassoc", "nsz")
def _sweep_rows(
    start: int, stop: int, kernel: Host, v: Host, weights: Host, power: float, floor: float,
    s: Host, run: Host, totals: Host,
) -> None:  # fmt: skip
    """Write the rows' sums to s, and add to the columns' totals. ``run`` holds zeros."""
    real, m = kernel.dtype.type, len(v)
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


def weighted_bits(floats: Host, factors: Host) -> Host | None:
    """Each row's checksum: the sum of its entries' bits, times ``factors``."""
    if floats.ndim > 3 and not floats.flags.c_contiguous:  # One batch axis would take a copy.
        return None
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
    return bits ^ ((bits >> 32) & 0xFFFFFFFF) if size == 8 else bits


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
