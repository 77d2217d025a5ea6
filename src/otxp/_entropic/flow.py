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

# SciPy's capacities are int32. The heaviest point gets this many units, and a pair has room for all.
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
            infeasible[index], last = 2 * _cut_off(*problem) > tol, problem
            raise_if_infeasible(infeasible)


def _cut_off(rows: Host, columns: Host, allowed: Host, a: Host, b: Host) -> float:
    """A lower bound on the share of the mass that no plan can place."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import maximum_flow

    n, m = len(a), len(b)
    unit = float(max(a.max(), b.max())) / UNITS
    if not unit > 0 or np.isnan(b).any():
        return 0.0
    # Every rounding, that of the shares too, is in favour of a plan.
    grace = 4 * float(np.finfo(a.dtype).eps)
    supply = np.floor(a.astype(np.float64) / unit * (1 - grace))
    room = np.ceil(b.astype(np.float64) / unit * (1 + grace))
    source, sink = n + m, n + m + 1
    tails = [rows[allowed], np.full(n, source), n + np.arange(m)]
    heads = [n + columns[allowed], np.arange(n), np.full(m, sink)]
    capacities = [np.full(len(tails[0]), UNITS), supply, room]
    data, i, j = (np.concatenate(x, dtype=np.int32, casting="unsafe") for x in (capacities, tails, heads))
    flow = maximum_flow(csr_array((data, (i, j)), shape=(sink + 1, sink + 1)), source, sink).flow
    return float(supply.sum() - flow[[source]].data.sum(dtype=np.int64)) * unit
