"""Whether the pairs of a sparse cost leave a plan, by a maximum flow on the host.

Most lists of nearest neighbours leave none, and Sinkhorn would take all of max_iter to show it.
"""

import functools
import math

import numpy as np

from .._arrays import Host, library
from .._core.problem import Problem
from .._costs.sparse import Listed
from .failure import raise_if_infeasible

# SciPy's capacities are int32. The heaviest point gets this many units, and so does every pair.
UNITS = 2**30 - 1


def require_plan(problem: Problem, tol: float) -> None:
    """Raise if so much mass is cut off that no error within ``tol`` can be reached."""
    cost = problem.cost
    if isinstance(cost, Listed) and problem.balanced:
        pairs = cost.rows.index, cost.columns.index, cost.values < math.inf
        arrays = (*pairs, problem.source.shares, problem.target.shares)
        library(problem.a).report(functools.partial(_require_flows, tol), *arrays, staged=False)


def _require_flows(tol: float, *arrays: Host) -> None:
    batch = np.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    arrays = tuple(np.broadcast_to(x, (*batch, x.shape[-1])) for x in arrays)
    infeasible, last = np.zeros((*batch, 1), bool), None
    for index in np.ndindex(batch):
        problem = [x[index] for x in arrays]
        if last is None or not all(map(np.array_equal, problem, last)):
            # Mass that is cut off is missed at two places.
            infeasible[index], last = _cuts_off(tol / 2, *problem), problem
            raise_if_infeasible(infeasible)


def _cuts_off(share: float, rows: Host, columns: Host, allowed: Host, a: Host, b: Host) -> bool:
    """Whether more than this share of the mass surely has nowhere to go."""
    rows, columns, unit = rows[allowed], columns[allowed], float(np.append(a, b).max()) / UNITS
    if not unit > 0:
        return False
    # Every rounding, that of the shares too, is in favour of a plan.
    grace = 4 * float(np.finfo(a.dtype).eps)
    least_a, least_b = (np.floor(w.astype(np.float64) / unit * (1 - grace)) for w in (a, b))
    most_a, most_b = (np.ceil(w.astype(np.float64) / unit * (1 + grace)) for w in (a, b))
    # Points that outweigh all their partners are the usual cause, and need no flow.
    for own, other, supply, room in (
        (rows, columns, least_a, most_b),
        (columns, rows, least_b, most_a),
    ):
        surplus = supply - np.bincount(own, room[other], len(supply))
        if surplus[surplus > 0].sum() * unit > share:
            return True
    return bool((least_a.sum() - _largest_flow(rows, columns, least_a, most_b)) * unit > share)


def _largest_flow(rows: Host, columns: Host, supply: Host, room: Host) -> int:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow

    n, m = len(supply), len(room)
    source, sink = n + m, n + m + 1
    tails = rows, np.full(n, source), n + np.arange(m)
    heads = n + columns, np.arange(n), np.full(m, sink)
    capacities = np.full(len(rows), UNITS), supply, room
    data, i, j = (np.concatenate(x).astype(np.int32) for x in (capacities, tails, heads))
    flow = maximum_flow(csr_array((data, (i, j)), shape=(sink + 1, sink + 1)), source, sink).flow
    return int(flow[[source]].data.sum(dtype=np.int64))  # Its own total would overflow.
