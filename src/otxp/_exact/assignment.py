"""`assign`: take a batch to the host, share it over threads, and explain what went wrong.

The solver is in `augmenting.py`. Where its float64 sums lose small costs beside a huge one, the
problem is solved again with a smaller sentinel, and if that does not help, by the simplex.
"""

import math

import numpy as np

from .._backend import Array, Host, arange, is_foreign, library
from .._compiled.threads import map_over_threads
from .._errors import InfeasibleError, first_at

# Pairs in one task of a thread: a few milliseconds.
_TASK_PAIRS = 2**18
# Beyond this, float64 no longer tells all integers apart.
_LARGEST_INTEGER = 2.0**53 - 1
_LARGEST_FLOAT = float(np.finfo(np.float64).max)


def run_assignment(cost: Array, rows: Array, columns: Array) -> Array:
    """Each row's column, for arrays with equal batch axes.

    Arguments in NumPy are not moved to another library's device, so they keep their digits.
    """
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
    count, step = math.prod(batch), max(1, _TASK_PAIRS // (n * m))
    limit = _LARGEST_FLOAT if cost.dtype.kind == "f" else _LARGEST_INTEGER

    def solve_task(first: int) -> tuple[Host, Host]:
        # Each task copies its own problems, since flattening the batch would copy a broadcast.
        index = np.unravel_index(np.arange(first, min(first + step, count)), batch)
        return _match(cost[index], rows[index], columns[index], limit)

    if count <= step:
        flat = cost.reshape(count, n, m), rows.reshape(count, n), columns.reshape(count, m)
        chosen, outcomes = _match(*flat, limit)
    else:
        parts = map_over_threads(solve_task, range(0, count, step))
        chosen, outcomes = map(np.concatenate, zip(*parts, strict=True))
    if outcomes.any():
        if not traced:
            raise _failure(cost, rows, columns, limit, outcomes.reshape(batch))
        chosen[outcomes != 0] = -1
    return chosen.reshape(rows.shape)


def _match(costs: Host, rows: Host, columns: Host, limit: float) -> tuple[Host, Host]:
    """`match_by_paths`, and a more careful solve wherever huge costs may have hidden small ones."""
    from .augmenting import COARSE, MATCHED, match_by_paths

    chosen, outcomes = match_by_paths(costs, rows, columns, limit)
    if outcomes.max() == COARSE:
        again = outcomes == COARSE
        masks = rows[again], columns[again]
        lowered = _with_least_sentinel(costs[again].astype(np.float64), *masks)
        chosen[again], outcomes[again] = match_by_paths(lowered, *masks, limit)
        for k in np.flatnonzero(outcomes == COARSE):
            chosen[k], outcomes[k] = _by_simplex(costs[k], rows[k], columns[k]), MATCHED
    return chosen, outcomes


def _with_least_sentinel(cost: Host, rows: Host, columns: Host) -> Host:
    """Lower each problem's largest cost to one that still outweighs any choice among the others.

    That leaves the best matchings as they are. It is enough if all sentinels have the same value.
    """
    allowed = rows[:, :, None] & columns[:, None, :] & (cost < np.inf)
    top = np.where(allowed, cost, -np.inf).max(axis=(1, 2), keepdims=True)
    others = np.where(allowed & (cost < top), np.abs(cost), 0.0).max(axis=(1, 2), keepdims=True)
    # Two matchings of k pairs differ by less than 2 k times the largest of the others.
    with np.errstate(over="ignore"):
        enough = 2 * min(cost.shape[1:]) * others
    return np.where((cost == top) & (enough > 0) & (enough < top), enough, cost)


def _by_simplex(cost: Host, rows: Host, columns: Host) -> Host:
    """Each row's column, by the simplex, which resolves costs of any size."""
    from .simplex import Rows, solve_simplex

    i, j, partners = np.flatnonzero(rows), np.flatnonzero(columns), np.full(len(rows), -1)
    # One more point on the short side takes what is left of the long one, for free.
    sides = (len(i), len(j) - len(i)), (len(j), len(i) - len(j))
    a, b = (np.append(np.ones(size), [lack] * (lack > 0)) for size, lack in sides)
    padded = np.zeros((len(a), len(b)))
    padded[: len(i), : len(j)] = cost[np.ix_(i, j)]
    with np.errstate(all="ignore"):  # Each thread has settings of its own.
        found = solve_simplex(Rows(lambda lo, hi: padded[lo:hi], (len(a), len(b))), a, b)
    real = (found.masses > 0.5) & (found.rows < len(i)) & (found.columns < len(j))
    partners[i[found.rows[real]]] = j[found.columns[real]]
    return partners


def _failure(cost: Host, rows: Host, columns: Host, limit: float, outcomes: Host) -> ValueError:
    """The error for the first problem that has failed."""
    index, place = first_at(outcomes != 0)
    entries = cost[index].astype(np.float64)
    present = rows[index][:, None] & columns[index]
    if (invalid := present & ~(np.abs(entries) <= limit) & (entries != np.inf)).any():
        index, place = first_at(invalid)[0], str([*index, *first_at(invalid)[0]])
        if limit == _LARGEST_INTEGER:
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
