"""Take assignment problems to the host, share them over threads, and say what went wrong."""

import functools
import math

import numpy as np

from .._backend import Array, Host, arange, is_foreign, library
from .._compiled.threads import map_over_threads, stop_if_interrupted
from .._errors import InfeasibleError, first_at

# Pairs in one task of a thread: a few milliseconds.
ASSIGNED_PER_TASK = 2**18
# Beyond this, float64 no longer tells all integers apart.
LARGEST_INTEGER = 2.0**53 - 1
LARGEST_FLOAT = float(np.finfo(np.float64).max)


def run_assignment(cost: Array, rows: Array, columns: Array) -> Array:
    """For arrays with equal batch axes. Those in NumPy stay there, and so keep their digits."""
    arrays = {"cost": cost, "rows": rows, "columns": columns}
    foreign = {name: x for name, x in arrays.items() if is_foreign(x)}
    if not foreign:
        return _on_host(**arrays, traced=False)  # type: ignore[arg-type]
    like = next(iter(foreign.values()))
    lib = library(like)

    def solve(*values: Host, traced: bool) -> Host:
        fetched = arrays | dict(zip(foreign, values, strict=True))
        cost, rows, columns = map(np.asarray, fetched.values())
        batch = np.broadcast_shapes(cost.shape[:-2], rows.shape[:-1], columns.shape[:-1])
        masks = (np.broadcast_to(x, (*batch, x.shape[-1])) for x in (rows, columns))
        return _on_host(np.broadcast_to(cost, (*batch, *cost.shape[-2:])), *masks, traced=traced)

    def blank() -> Array:
        return lib.xp.broadcast_to(arange(rows.shape[-1], like), tuple(rows.shape))

    return lib.on_host(solve, blank, *foreign.values())


def _on_host(cost: Host, rows: Host, columns: Host, *, traced: bool) -> Host:
    """Each row's column. While tracing, a problem without an answer gets -1 throughout."""
    batch, (n, m) = cost.shape[:-2], cost.shape[-2:]
    if cost.size == 0:
        return np.full(rows.shape, -1)
    count, step = math.prod(batch), max(1, ASSIGNED_PER_TASK // (n * m))
    partners, outcomes = np.empty((count, n + m), np.int64), np.empty(count, np.int64)
    limit = LARGEST_FLOAT if cost.dtype.kind == "f" else LARGEST_INTEGER
    task = functools.partial(_solve, (cost, rows, columns), limit, partners, outcomes)
    map_over_threads(task, [slice(lo, min(lo + step, count)) for lo in range(0, count, step)])
    if outcomes.any():
        if not traced:
            raise _failure(cost, rows, columns, limit, outcomes.reshape(batch))
        partners[outcomes != 0] = -1
    chosen: Host = np.maximum(partners[:, :n] - n, -1)
    return chosen.reshape(rows.shape)


def _solve(
    arrays: tuple[Host, Host, Host], limit: float, partners: Host, outcomes: Host, part: slice
) -> None:
    from .._compiled.numba_ import plain
    from .augmenting import COARSE, MATCHED

    if part.stop - part.start < len(outcomes):  # Flattening all would copy a broadcast.
        index = np.unravel_index(np.arange(part.start, part.stop), arrays[0].shape[:-2])
        arrays = arrays[0][index], arrays[1][index], arrays[2][index]
    cost = plain(np.require(arrays[0], np.float64, ["C", "A"]), 2)
    rows, columns = plain(arrays[1], 1), plain(arrays[2], 1)
    found, ended = _by_paths(cost, rows, columns, limit)
    if ended.max() == COARSE:
        again = ended == COARSE
        masks = plain(rows[again], 1), plain(columns[again], 1)
        lowered = plain(_with_least_sentinel(cost[again], *masks), 2)
        found[again], ended[again] = _by_paths(lowered, *masks, limit)
        for k in np.flatnonzero(ended == COARSE):
            found[k, : rows.shape[1]], ended[k] = _by_simplex(cost[k], rows[k], columns[k]), MATCHED
    partners[part], outcomes[part] = found, ended


def _by_paths(cost: Host, rows: Host, columns: Host, limit: float) -> tuple[Host, Host]:
    """The partners and the outcomes of `match_many`."""
    from .augmenting import PAUSED, match_many

    shape = len(cost), sum(cost.shape[1:])
    partners, duals, outcomes = np.full(shape, -1), np.zeros(shape), np.full(len(cost), PAUSED)
    while True:
        match_many(cost, rows, columns, limit, partners, duals, outcomes)
        if outcomes.max() < PAUSED:
            return partners, outcomes
        stop_if_interrupted()


def _with_least_sentinel(cost: Host, rows: Host, columns: Host) -> Host:
    """Lower each problem's largest cost to one that still outweighs any choice among the others.

    That leaves the best matchings as they are, and is all that one sentinel value needs.
    """
    allowed = rows[:, :, None] & columns[:, None, :] & (cost < np.inf)
    top = np.where(allowed, cost, -np.inf).max(axis=(1, 2), keepdims=True)
    others = np.where(allowed & (cost < top), np.abs(cost), 0.0).max(axis=(1, 2), keepdims=True)
    # Two matchings of k pairs differ by less than 2 k times the largest of the others.
    with np.errstate(over="ignore"):
        enough = 2 * min(cost.shape[1:]) * others
    return np.where((cost == top) & (enough > 0) & (enough < top), enough, cost)


def _by_simplex(cost: Host, rows: Host, columns: Host) -> Host:
    """The rows' partners, numbered as in `match_many`. The simplex resolves costs of any size."""
    from .simplex import solve_simplex

    i, j, partners = np.flatnonzero(rows), np.flatnonzero(columns), np.full(len(rows), -1)
    # One more point on the short side takes what is left of the long one, for free.
    sides = (len(i), len(j) - len(i)), (len(j), len(i) - len(j))
    a, b = (np.append(np.ones(size), [lack] * (lack > 0)) for size, lack in sides)
    padded = np.zeros((len(a), len(b)))
    padded[: len(i), : len(j)] = cost[np.ix_(i, j)]
    with np.errstate(all="ignore"):  # Another thread has the default settings.
        found = solve_simplex(lambda lo, hi: padded[lo:hi], a, b)
    real = (found.masses > 0.5) & (found.rows < len(i)) & (found.columns < len(j))
    partners[i[found.rows[real]]] = len(rows) + j[found.columns[real]]
    return partners


def _failure(cost: Host, rows: Host, columns: Host, limit: float, outcomes: Host) -> ValueError:
    index, place = first_at(outcomes != 0)
    entries = cost[index].astype(np.float64)
    present = rows[index][:, None] & columns[index]
    if (faults := present & ~(np.abs(entries) <= limit) & (entries != np.inf)).any():
        index, place = first_at(faults)[0], str([*index, *first_at(faults)[0]])
        if limit == LARGEST_INTEGER:
            return ValueError(
                f"cost{place} is about {entries[index]:.3g}, but integers must be below 2**53, or "
                "float64 cannot tell them apart. Subtract a common offset, or pass floats."
            )
        return ValueError(
            f"cost{place} is {entries[index]}, but costs must be finite, or +inf for a forbidden "
            "pair. Mend it, or mask its row or column."
        )
    return InfeasibleError(
        f"The forbidden pairs (infinite costs) of cost{place} leave no partner for some point of "
        "its smaller side. Mask that point, or give such pairs a large finite cost."
    )
