"""Passes over a cost or a kernel that lies in one piece of host memory, as it is or transposed.

NumPy's float64 exp is a scalar loop on most processors, and each step of a formula is another trip
through memory. Each loop here makes one trip. The portable code defines the results, and gets the
call back, as None, if a matrix has another layout.

A first large solve waits for these loops to compile. So they work on flat addresses, allocate
nothing and call next to nothing. Rows are counted through the whole batch, with n to a problem.
"""

import numpy as np

from .._backend import Host
from .numba_ import exp, lesser, offset, plain, pointers, scalar_jit, vector_helper, vector_jit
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
    out = np.full((len(stored), cost.shape[-2]), np.inf, cost.dtype)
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
    arguments = stored, *vectors, span, flipped, out
    split_over_threads(_plan, out[..., 0].size, EXP_WORK * out.size, *arguments)
    return out.reshape(cost.mT.shape).mT if flipped else out.reshape(cost.shape)


def gram_diagonal(kernel: Host, left: Host, right: Host, *, floor: float) -> Host | None:
    """The column sums of the squares of diag(left) K diag(right), each at least ``floor``."""
    if not _is_contiguous(kernel, left, right):
        return None
    stored, flipped = _stored(kernel)
    out = np.zeros((len(stored), kernel.shape[-1]), kernel.dtype)
    loop = _row_squares if flipped else _column_squares
    loop(stored, _vectors(left), _vectors(right), kernel.dtype.type(floor), out)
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
    kernel = _stored(kernel)[0]
    vectors = _vectors(a), _vectors(b), _vectors(powers[0]), _vectors(powers[1])
    (problems, n, m), real = kernel.shape, kernel.dtype.type
    ys = np.empty((problems, count + 1, m), real)
    ys[:, 0] = _vectors(y)

    def some(lo: int, hi: int) -> None:
        scratch = np.empty(m, real), np.empty(n, real), np.zeros(m + 4, real), np.empty(m)
        _iterate(lo, hi, kernel, *vectors, real(floor), ys, *scratch)

    if problems > 1:
        split_over_threads(some, problems, count * kernel.size)
    else:
        _iterate_one(kernel, *vectors, real(floor), ys)
    return ys.reshape(*y.shape[:-1], *ys.shape[1:])


def weighted_bits(floats: Host, factors: Host) -> Host | None:
    """Each row's checksum: the sum of its entries' bits, times ``factors``."""
    if floats.ndim > 3 and not floats.flags.c_contiguous:  # One batch axis would take a copy.
        return None
    bits: Host = floats.view(f"i{floats.itemsize}").reshape(-1, *floats.shape[-2:])
    bits.setflags(write=False)
    out: Host = np.zeros(bits.shape[:2], np.int64)
    # The high half of a float64 is folded onto its low half, as in the portable function.
    low_half = 2**32 - 1 if floats.itemsize == 8 else 0
    if bits.strides[1] < bits.strides[2]:
        arguments = bits.mT, factors, low_half, out
        split_over_threads(_column_checksums, floats.shape[-2], bits.size, *arguments)
    else:
        split_over_threads(_row_checksums, out.size, bits.size, bits, factors, low_half, out)
    return out.reshape(*floats.shape[:-1], 1)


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
    totals, run = np.zeros(((hi - 1) // n + 1 - lo // n, m)), np.zeros(m + 4, kernel.dtype)
    _sweep(lo, hi, n, m, kernel, v, weights, power, floor, s, run, totals)
    return lo // n, totals


def _iterate_one(
    kernel: Host, a: Host, b: Host, row_power: Host, column_power: Host, floor: float, ys: Host
) -> None:
    """`_iterate` for one problem. Beside its large sweeps, Python's loop is not worth compiling."""
    s = np.empty_like(a)
    for step in range(1, ys.shape[1]):
        v = _vectors(ys[:, step - 1] ** column_power[0, 0])
        ys[:, step] = b / (_sweep_part(0, s.size, kernel, v, a, row_power, floor, s)[1] + floor)


def _stored(matrix: Host) -> tuple[Host, bool]:
    """The matrix as it lies in memory, with one batch axis, and whether that is transposed."""
    flipped = not matrix.flags.c_contiguous
    return plain(matrix.mT if flipped else matrix, 2), flipped


def _vectors(x: Host) -> Host:
    return plain(x, 1)


@scalar_jit
def _row_minima(lo: int, hi: int, cost: Host, g: Host, out: Host) -> None:
    _, n, m = cost.shape
    for i in range(lo, hi):
        row, shifts = offset(pointers(cost), i * m), offset(pointers(g), i // n * m)
        least = row[0] - shifts[0]
        for j in range(m):
            least = lesser(least, row[j] - shifts[j])
        pointers(out)[i] = least


@scalar_jit
def _column_minima(lo: int, hi: int, cost: Host, f: Host, out: Host) -> None:
    """Here it is the columns that are counted through the batch. ``out`` holds infinities."""
    _, n, m = cost.shape
    while lo < hi:
        k, least = lo // m, offset(pointers(out), lo)
        width = (hi if hi < (k + 1) * m else (k + 1) * m) - lo
        for i in range(k * n, (k + 1) * n):
            row, shift = offset(pointers(cost), (i - k) * m + lo), pointers(f)[i]
            for j in range(width):
                least[j] = lesser(least[j], row[j] - shift)
        lo += width


@vector_jit("contract")
def _plan(
    lo: int, hi: int, cost: Host, F: Host, G: Host, u: Host, v: Host, eps: Host, span: float,
    flipped: bool, out: Host,
) -> None:  # fmt: skip
    _, n, m = cost.shape
    zero, one = span - span, span / span  # In the input's precision.
    for i in range(lo, hi):
        k, fi, ui = i // n, pointers(F)[i], pointers(u)[i]
        bound, scale = span * pointers(eps)[k], one / pointers(eps)[k]
        row, entries = offset(pointers(cost), i * m), offset(pointers(out), i * m)
        gs, vs = offset(pointers(G), k * m), offset(pointers(v), k * m)
        for j in range(m):
            excess = ((fi if flipped else gs[j]) - row[j]) + (gs[j] if flipped else fi)
            entry = exp((bound if excess > bound else excess) * scale)
            entries[j] = (zero if excess <= -bound else entry) * vs[j] * ui


@vector_jit("contract", "nnan", "nsz")
def _column_squares(kernel: Host, left: Host, right: Host, floor: float, out: Host) -> None:
    problems, n, m = kernel.shape
    for i in range(problems * n):
        row, factor = offset(pointers(kernel), i * m), pointers(left)[i]
        factors, sums = offset(pointers(right), i // n * m), offset(pointers(out), i // n * m)
        for j in range(m):
            entry = -lesser(-(row[j] * factors[j] * factor), -floor)
            sums[j] += entry * entry


@vector_jit("contract", "reassoc", "nnan", "nsz")
def _row_squares(kernel: Host, left: Host, right: Host, floor: float, out: Host) -> None:
    """`_column_squares` of a kernel that is stored transposed."""
    problems, n, m = kernel.shape
    for i in range(problems * n):
        row, factors = offset(pointers(kernel), i * m), offset(pointers(left), i // n * m)
        factor, total = pointers(right)[i], floor - floor
        for j in range(m):
            entry = -lesser(-(row[j] * factor * factors[j]), -floor)
            total += entry * entry
        pointers(out)[i] = total


def _sweep_rows(
    lo: int, hi: int, n: int, m: int, kernel: Host, v: Host, weights: Host, powers: Host,
    floor: float, s: Host, run: Host, totals: Host,
) -> None:  # fmt: skip
    """Write the rows' sums to s, and add to the columns' totals, from the first row's problem on.

    ``run`` holds m zeros, and room for four numbers more. A power of -1 stands for `through`.
    """
    weights, s, run, zero = pointers(weights), pointers(s), pointers(run), floor - floor
    u, i, in_run = offset(run, m), lo, 0
    while i < hi:
        k = i // n
        stop, power = hi if hi < (k + 1) * n else (k + 1) * n, pointers(powers)[k]
        # Four rows at a time keep the processor busy. One past the end reads the first again.
        count, r0 = 4 if i + 4 < stop else stop - i, offset(pointers(kernel), i * m)
        r1, r2 = offset(r0, m * (count > 1)), offset(r0, 2 * m * (count > 2))
        r3, vs = offset(r0, 3 * m * (count > 3)), offset(pointers(v), k * m)
        s0 = s1 = s2 = s3 = zero
        for j in range(m):
            s0, s1 = s0 + r0[j] * vs[j], s1 + r1[j] * vs[j]
            s2, s3 = s2 + r2[j] * vs[j], s3 + r3[j] * vs[j]
        u[0], u[1], u[2], u[3] = s0, s1, s2, s3
        for r in range(4):
            total, u[r] = u[r], zero
            if r < count:
                s[i + r], divisor = total, floor if total < floor else total
                if power == -1:
                    u[r] = weights[i + r] * total
                else:
                    u[r] = weights[i + r] / (divisor if power == 1 else divisor**power)
        u0, u1, u2, u3 = u[0], u[1], u[2], u[3]
        for j in range(m):
            run[j] += (u0 * r0[j] + u1 * r1[j]) + (u2 * r2[j] + u3 * r3[j])
        i, in_run = i + count, in_run + count
        if in_run == RUN or i == stop:
            sums, in_run = offset(pointers(totals), (k - lo // n) * m), 0
            for j in range(m):
                sums[j], run[j] = sums[j] + run[j], zero


# Python calls the first, and `_iterate` the second. A wrapper around that would be compiled too.
_sweep = vector_jit("contract", "reassoc", "nsz")(_sweep_rows)
vector_helper("contract", "reassoc", "nsz")(_sweep_rows)


@scalar_jit
def _iterate(
    lo: int, hi: int, kernel: Host, a: Host, b: Host, row_powers: Host, column_powers: Host,
    floor: float, ys: Host, v: Host, s: Host, run: Host, totals: Host,
) -> None:  # fmt: skip
    """Here ``lo`` and ``hi`` count problems. The last four arguments are scratch."""
    (_, n, m), steps = kernel.shape, ys.shape[1]
    v, s, run, totals = pointers((v, s, run, totals))
    for k in range(lo, hi):
        K, weights = offset(pointers(kernel), k * n * m), offset(pointers(a), k * n)
        row_power, power = offset(pointers(row_powers), k), pointers(column_powers)[k]
        y, targets = offset(pointers(ys), k * steps * m), offset(pointers(b), k * m)
        for _ in range(1, steps):
            for j in range(m):
                v[j], totals[j] = y[j], floor
            for j in range(0 if power == 1 else m):
                v[j] **= power
            _sweep_rows(0, n, n, m, K, v, weights, row_power, floor, s, run, totals)
            y = offset(y, m)
            for j in range(m):
                y[j] = targets[j] / totals[j]


@scalar_jit
def _row_checksums(lo: int, hi: int, bits: Host, factors: Host, low_half: int, out: Host) -> None:
    _, n, m = bits.shape
    for row in range(lo, hi):
        k, total = row // n, 0
        for j in range(m):
            entry = bits[k, row - k * n, j]
            total += (entry ^ ((entry >> 32) & low_half)) * pointers(factors)[j]
        pointers(out)[row] = total


@scalar_jit
def _column_checksums(
    lo: int, hi: int, columns: Host, factors: Host, low_half: int, out: Host
) -> None:
    """`_row_checksums` of a matrix that is stored transposed, for the same rows of each problem."""
    for k in range(len(columns)):
        sums = out[k, lo:hi]
        for j in range(len(factors)):
            column, factor = columns[k, j, lo:hi], factors[j]
            for i in range(hi - lo):
                sums[i] += (column[i] ^ ((column[i] >> 32) & low_half)) * factor
