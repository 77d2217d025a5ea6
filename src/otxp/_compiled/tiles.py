"""Both products of a Sinkhorn iteration on one tile of a streamed cost, and a sample of its kernel.

The portable code builds the tile's kernel and then reads it several times. Here one row of the
kernel exists at a time, and stays in the cache.
"""

import math

import numpy as np

from .._backend import Host
from .dense import EXP_WORK, RUN
from .numba_ import exp, lesser, offset, plain, pointers, vector_helper, vector_jit
from .threads import split_over_threads


def sweep(
    block: Host, F: Host | None, weights: Host, G: Host, eps: Host, v: Host, power: Host | None,
    seeds: Host | None = None, places: Host | None = None, *,
    span: float, floor: float, groups: int = 0, size: int = 0,
) -> tuple[Host, Host] | None:  # fmt: skip
    """The portable `sweep_tile`; or, with the optional arguments, `sweep_and_draw_tile`."""
    (*batch, n, m), real = block.shape, block.dtype.type
    weights, finds_F = weights[..., 0], F is None
    # The loop gets a stand-in for each vector that it will not read.
    F, seeds = (weights if x is None else x[..., 0] for x in (F, seeds))
    vectors = F, weights, seeds, G, eps, v, np.ones_like(eps) if power is None else power
    if not block.size or any(x.shape[:-1] != block.shape[:-2] for x in vectors):
        return None
    places = eps if places is None else places
    cost, shape = plain(block, 2), v.shape
    F, weights, seeds, G, eps, v, power = (plain(x, 1) for x in vectors)
    out = np.zeros((block.size // m, 2 + 2 * size), real)

    def some(lo: int, hi: int) -> tuple[int, Host]:
        totals = np.zeros(((hi - 1) // n + 1 - lo // n, m))
        scratch = np.zeros(2 * m + 2 * places.size, real), np.empty(2 * size + 2, np.int64)
        _sweep(
            lo, hi, cost, F, weights, seeds, G, eps, v, power, plain(places, 1), real(span),
            real(floor), finds_F, groups, out, totals, *scratch,
        )  # fmt: skip
        return lo // n, totals

    t = np.zeros((len(out) // n, m), real)
    for first, sums in split_over_threads(some, len(out), EXP_WORK * block.size):
        t[first : first + len(sums)] += sums
    found = out.reshape(*batch, n, -1)
    return found if size else found[..., :1], t.reshape(shape)


@vector_jit("contract")
def _sweep(
    lo: int, hi: int, cost: Host, F: Host, weights: Host, seeds: Host, G: Host, eps: Host, v: Host,
    powers: Host, places: Host, span: float, floor: float, finds_F: bool, groups: int, out: Host,
    totals: Host, scratch: Host, kept: Host,
) -> None:  # fmt: skip
    """Rows are counted through the whole batch. ``out``, ``totals`` and ``scratch`` hold zeros."""
    (_, n, m), size = cost.shape, out.shape[1] // 2 - 1
    zero, one = span - span, span / span  # The literals would make float32 arithmetic float64.
    entries, run = pointers(scratch), offset(pointers(scratch), m)
    for i in range(lo, hi):
        k, fi, row = i // n, pointers(F)[i], offset(pointers(cost), i * m)
        gs, vs = offset(pointers(G), k * m), offset(pointers(v), k * m)
        if finds_F:
            fi = row[0] - gs[0]
            for j in range(m):
                fi = lesser(fi, row[j] - gs[j])
        bound, scale = span * pointers(eps)[k], one / pointers(eps)[k]
        for j in range(m):  # The exponent is rounded as in `gibbs`.
            excess = (gs[j] - row[j]) + fi
            entry = exp((bound if excess > bound else excess) * scale)
            entries[j] = zero if excess <= -bound else entry

        total, found = _dot(m, entries, vs, zero), offset(pointers(out), i * (2 + 2 * size))
        found[0], found[1] = total, fi
        divisor, power = floor if total < floor else total, pointers(powers)[k]
        u = pointers(weights)[i] / (divisor if power == 1 else divisor**power)
        for j in range(m):
            run[j] += u * entries[j]
        if (i + 1 - lo) % RUN == 0 or (i + 1) % n == 0 or i + 1 == hi:
            sums = offset(pointers(totals), (k - lo // n) * m)
            for j in range(m):
                sums[j], run[j] = sums[j] + run[j], zero
        if size:
            _draw(
                m, groups, size, entries, vs, pointers(seeds)[i], pointers(places), floor,
                offset(run, m), pointers(kept), offset(found, 2),
            )  # fmt: skip


@vector_helper("contract", "reassoc", "nsz")
def _dot(m: int, x: Host, y: Host, total: float) -> float:
    for j in range(m):
        total += x[j] * y[j]
    return total


@vector_helper()
def _draw(
    m: int, groups: int, size: int, entries: Host, v: Host, seed: float, places: Host, floor: float,
    sums: Host, kept: Host, out: Host,
) -> None:  # fmt: skip
    """Write the masses that one row keeps to ``out``, and then their columns."""
    zero, members = floor - floor, (m + groups - 1) // groups
    masses, scores = offset(sums, groups), offset(sums, groups + members * size)
    for j in range(groups):
        sums[j] = zero
    for member in range(members):
        start = member * groups
        some, factors = offset(entries, start), offset(v, start)
        for j in range(groups if start + groups < m else m - start):
            sums[j] += some[j] * factors[j]

    count, threshold = _by_priority(groups, size, sums, seed, places, floor, scores, kept)
    for k in range(size):
        group = kept[k] if k < count else m
        factor = threshold / sums[group] if k < count and sums[group] < threshold else floor / floor
        for member in range(members):
            j = group + member * groups
            masses[member * size + k] = entries[j] * v[j] * factor if j < m else zero

    chosen, places = offset(kept, size + 1), offset(places, groups)
    count, threshold = _by_priority(
        members * size, size, masses, seed, places, floor, scores, chosen
    )
    for k in range(count):
        place = chosen[k]
        out[k] = threshold if masses[place] < threshold else masses[place]
        out[size + k] = kept[place % size] + place // size * groups


@vector_helper()
def _by_priority(
    length: int, size: int, masses: Host, seed: float, places: Host, floor: float, scores: Host,
    kept: Host,
) -> tuple[int, float]:  # fmt: skip
    """Write the places of at most ``size`` highest priorities. Return their count and the next one.

    Bisection finds a level between the two, since counting is vectorised and sorting is not.
    """
    zero, one = floor - floor, floor / floor  # 0 and 1, in the dtype of the input.
    for j in range(length):
        product = seed * places[j]
        scores[j] = masses[j] / (one - (product - np.floor(product)))
    low, high, count = floor * floor, one / floor, 0
    while count != size:
        middle, count = math.sqrt(low) * math.sqrt(high), 0
        if middle <= low or middle >= high:  # There are fewer masses, or priorities tie.
            break
        for j in range(length):
            count += scores[j] > middle
        low, high = (middle, high) if count > size else (low, middle)
    count, negated = 0, zero
    for j in range(length):
        kept[count] = j
        count += (scores[j] > high) & (count < size)
    for j in range(length):
        negated = lesser(negated, zero if scores[j] > high else -scores[j])
    return count, -negated
