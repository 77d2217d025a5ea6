"""`assign`: take a batch to the host, share it over threads, and explain what went wrong.

A matrix goes to the augmenting paths. Where their float64 sums lose small costs beside a huge one,
it is solved again with a smaller sentinel. The simplex takes the matrices that are then still left,
and all costs that are not stored as one.
"""

import math

import numpy as np

from .._backend import Array, Host, arange, is_foreign, library, tree_map
from .._backend.tree import leaves
from .._compiled.threads import map_over_threads
from .._core.cost import Cost
from .._core.entries import pair_costs, row_range
from .._core.statistics import may_forbid
from .._costs.computed import Computed
from .._costs.dense import Dense
from .._costs.sparse import Listed
from .._errors import InfeasibleError, first_at
from .partial import with_border, without_border
from .precision import WithPoints, precise_enough
from .solve import solve_again, solve_one
from .vertex import (
    COARSE,
    HUGE,
    INFEASIBLE,
    LARGEST_FLOAT,
    MATCHED,
    SHRINK,
    SMALL,
    TYPICALLY_FINE,
    Floats,
    Indices,
    Vertex,
)

# Pairs in one task of a thread: a few milliseconds.
_TASK_PAIRS = 2**18
# Beyond this, float64 no longer tells all integers apart.
_LARGEST_INTEGER = 2.0**53 - 1
# The duals of the simplex grow as large as the limit. If that is this many times the matched costs,
# rounding may have chosen among them, so the same number of pairs is matched again without it.
_LARGE_LIMIT = 2.0**8
# The simplex rounds to 2**-51 of its duals, once for each arc of a cycle. With duals above this,
# that could hide a difference of 1 between whole costs.
_LARGE_DUAL = 2.0**40
# The simplex resolves nothing below the smallest normal float. If all costs that it pays lie below
# this, they are divided by it, which changes no digit.
_TINY = 2.0**-900


def run_assignment(cost: Array | Cost, rows: Array, columns: Array, limit: float | None) -> Array:
    """Each row's column, for a cost and masks with equal batch axes.

    Arguments in NumPy are not moved to another library's device, so they keep their digits.
    """
    given = cost, rows, columns
    like = next(filter(is_foreign, leaves(given)), None)
    if like is None:
        return _on_host(cost, rows, columns, limit, traced=False)  # type: ignore[arg-type]
    lib, fetched = library(like), [k for k, x in enumerate(given) if is_foreign(next(leaves(x)))]

    def solve(*values: Host | Cost, traced: bool) -> Host:
        arrays = dict(enumerate(given)) | dict(zip(fetched, values, strict=True))
        cost, masks = arrays[0], (np.asarray(arrays[1]), np.asarray(arrays[2]))
        own = cost.batch if isinstance(cost, Listed | Computed) else cost.shape[:-2]
        if not own == masks[0].shape[:-1] == masks[1].shape[:-1]:  # `vmap` has mapped only some.
            batch = np.broadcast_shapes(own, *(x.shape[:-1] for x in masks))
            cost = tree_map(lambda x: np.broadcast_to(x, batch + x.shape[len(own) :]), cost)
            masks = tree_map(lambda x: np.broadcast_to(x, (*batch, x.shape[-1])), masks)
        return _on_host(cost, *masks, limit, traced=traced)  # type: ignore[arg-type]

    def blank() -> Array:
        return lib.xp.broadcast_to(arange(rows.shape[-1], like), tuple(rows.shape))

    return lib.on_host(solve, blank, *[given[k] for k in fetched])


def _on_host(
    cost: Host | Cost, rows: Host, columns: Host, limit: float | None, *, traced: bool
) -> Host:
    """Each row's column. While tracing, a problem without an answer gets -1 throughout."""
    if not (rows.size and columns.size):
        return np.full(rows.shape, -1)
    if isinstance(cost, WithPoints):
        cost = precise_enough(cost, rows, columns)
        cost = np.asarray(cost.matrix) if isinstance(cost, Dense) else cost
    batch, n, m = rows.shape[:-1], rows.shape[-1], columns.shape[-1]
    masks = np.concatenate([rows, columns], axis=-1).reshape(-1, n + m)
    step = 1 if isinstance(cost, Cost) else max(1, _TASK_PAIRS // (n * m))

    def solve_task(first: int) -> tuple[Indices, Indices]:
        if step > 1:
            # Each task copies its own problems, since flattening the batch would copy a broadcast.
            index = np.unravel_index(np.arange(first, min(first + step, len(masks))), batch)
            return _match(np.asarray(cost)[index], masks[first : first + step], limit)
        one = tree_map(lambda x: x[np.unravel_index(first, batch)], cost)
        if not isinstance(one, Cost):
            return _match(one[None], masks[first : first + 1], limit)
        chosen, outcome = _by_simplex(one, masks[first], limit)
        return chosen[None], np.array([outcome])

    if len(masks) <= step and not isinstance(cost, Cost):
        chosen, outcomes = _match(cost.reshape(-1, n, m), masks, limit)
    else:
        parts = map_over_threads(solve_task, range(0, len(masks), step))
        chosen, outcomes = map(np.concatenate, zip(*parts, strict=True))
    if np.count_nonzero(outcomes):
        if not traced:
            raise _failure(cost, rows, columns, outcomes.reshape(batch))
        chosen[outcomes != MATCHED] = -1
    return chosen.reshape(rows.shape)


def _largest_valid(cost: Host) -> float:
    return LARGEST_FLOAT if cost.dtype.kind == "f" else _LARGEST_INTEGER


def _match(costs: Host, masks: Host, limit: float | None) -> tuple[Indices, Indices]:
    """`match_by_paths`, and another solve of each problem that it has left unsettled."""
    from .augmenting import match_by_paths

    chosen, _, outcomes = match_by_paths(costs, masks, limit, _largest_valid(costs))
    if not np.count_nonzero(outcomes):
        return chosen, outcomes
    if limit is None and (again := outcomes == COARSE).any():
        lowered = _with_least_sentinel(costs[again].astype(np.float64), masks[again])
        chosen[again], _, outcomes[again] = match_by_paths(lowered, masks[again])
    for k in np.flatnonzero(outcomes >= COARSE):
        cost = Dense(np.where(_present(masks[k], costs.shape[1]), costs[k], np.float64(np.inf)))
        chosen[k], outcomes[k] = _by_simplex(cost, masks[k], limit)
    return chosen, outcomes


def _present(masks: Host, n: int) -> Host:
    """Whether the row and the column of each pair take part."""
    return masks[..., :n, None] & masks[..., None, n:]


def _with_least_sentinel(cost: Host, masks: Host) -> Host:
    """Lower each problem's largest cost to one that still outweighs any choice among the others.

    That leaves the best matchings as they are. It is enough if all sentinels have the same value.
    """
    allowed = _present(masks, cost.shape[1]) & (cost < np.inf)
    top = np.where(allowed, cost, -np.inf).max(axis=(1, 2), keepdims=True)
    others = np.where(allowed & (cost < top), np.abs(cost), 0.0).max(axis=(1, 2), keepdims=True)
    # Two matchings of k pairs differ by less than 2 k times the largest of the others.
    with np.errstate(over="ignore"):
        enough = 2 * min(cost.shape[1:]) * others
    return np.where((cost == top) & (enough > 0) & (enough < top), enough, cost)


def _by_simplex(cost: Cost, mask: Host, limit: float | None) -> tuple[Indices, int]:
    """Each row's column, and the outcome. The simplex takes any cost, with entries of any size.

    Each point has the mass 1. One more row and column, the border of `partial.py`, take the points
    that stay unmatched. The pair of these two is the corner.
    """
    (n, m), weights = cost.shape, mask.astype(np.float64)
    a, b = weights[:n], weights[n:]

    def match(pairs: float, corner: float) -> tuple[Indices, Indices]:
        """Match so many pairs. Each further one sends a unit of mass across the ``corner``."""
        sides = np.append(a, b.sum() - pairs), np.append(b, a.sum() - pairs)
        if sides[0][n] or sides[1][m]:
            found = _solve_precisely(with_border(cost, np.array([corner])), *sides)
        else:
            found = _solve_precisely(cost, a, b)
        used = (found.masses > 0.5) & (found.rows < n) & (found.columns < m)
        return found.rows[used], found.columns[used]

    def match_below(limit: float) -> tuple[Indices, Indices]:
        """The corner pays back the limit for each pair, so the simplex chooses their number."""
        i, j = match(0, -limit)
        if len(i) and limit > _LARGE_LIMIT * np.abs(paid(i, j)).max():
            i, j = match(len(i), math.inf)
        gains = paid(i, j) < limit if len(i) else slice(0)
        return i[gains], j[gains]

    def paid(i: Indices, j: Indices) -> Floats:
        return np.asarray(pair_costs(cost, i, j), np.float64)

    chosen = np.full(n, -1)
    if not (most := min(a.sum(), b.sum())):
        return chosen, MATCHED
    with np.errstate(all="ignore"):  # Each thread has settings of its own.
        try:
            if limit is None or limit == math.inf:
                i, j = match(most, math.inf)
            else:
                i, j = match_below(limit)
        except InfeasibleError:
            if limit is None:
                return chosen, INFEASIBLE
            i, j = match(_most_pairs(cost, mask), math.inf)
    chosen[i] = j
    return chosen, MATCHED


def _solve_precisely(cost: Cost, a: Floats, b: Floats) -> Vertex:
    """`solve_one`, which gets the total right to twelve digits; and more where costs need them."""
    vertex = solve_one(cost, a, b, 0.0, None)
    if not may_forbid(without_border(cost)):  # Our own metrics' costs are rounded as it is.
        return vertex
    used = vertex.masses > 0
    paid = np.abs(np.asarray(pair_costs(cost, vertex.rows[used], vertex.columns[used]), float))
    dual = max(paid.max(), np.abs(vertex.f[a > 0]).max(), np.abs(vertex.g[b > 0]).max())
    small = paid[(paid > 0) & (paid < SMALL * dual)]
    is_blurred = small.sum() < len(small) * TYPICALLY_FINE * dual
    if not (is_blurred or dual > _LARGE_DUAL or 0 < dual < _TINY):
        return vertex
    factor = SHRINK if dual > HUGE else 1 / _TINY if dual < _TINY else 1.0
    return solve_again(cost, a, b, vertex, factor)


def _most_pairs(cost: Cost, mask: Host) -> int:
    """How many pairs a matching can have, if it takes none that is forbidden."""
    from scipy.sparse import csr_array, vstack
    from scipy.sparse.csgraph import maximum_bipartite_matching

    n, m = cost.shape
    if isinstance(cost, Listed):
        allowed = np.asarray(cost.values) < np.inf
        i, j = (np.asarray(x.index, np.int32)[allowed] for x in (cost.rows, cost.columns))
        graph = csr_array((np.ones(len(i), np.bool_), (i, j)), shape=(n, m))
    else:
        step = max(1, _TASK_PAIRS // m)
        blocks = (row_range(cost, lo, min(lo + step, n)) for lo in range(0, n, step))
        graph = vstack([csr_array(np.asarray(x) < np.inf) for x in blocks], "csr")
    return int(np.count_nonzero(maximum_bipartite_matching(graph[mask[:n]][:, mask[n:]]) >= 0))


def _failure(cost: Host | Cost, rows: Host, columns: Host, outcomes: Host) -> ValueError:
    """The error for the first problem that has failed."""
    index, place = first_at(outcomes != MATCHED)
    if isinstance(cost, Cost) or outcomes[index] == INFEASIBLE:
        return InfeasibleError(
            f"The forbidden pairs (infinite costs) of cost{place} leave no partner for some point "
            "of its smaller side. To match as many points as possible, pass limit=np.inf. A "
            "finite limit also leaves out the pairs that cost more than it."
        )
    entries, largest = cost[index].astype(np.float64), _largest_valid(cost)
    present = rows[index][:, None] & columns[index]
    pair, _ = first_at(present & ~(np.abs(entries) <= largest) & (entries != np.inf))
    if largest == _LARGEST_INTEGER:
        return ValueError(
            f"cost{[*index, *pair]} is about {entries[pair]:.3g}, but integers must be below "
            "2**53, or float64 cannot tell them apart. Subtract a common offset, or pass floats."
        )
    return ValueError(
        f"cost{[*index, *pair]} is {entries[pair]}, but costs must be finite, or +inf for a "
        "forbidden pair. Correct it, or mask its row or column."
    )
