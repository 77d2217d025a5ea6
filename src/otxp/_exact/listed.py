"""One exact problem with a sparse cost: number its points well, guess its duals, and solve it."""

import numpy as np

from .._backend import Host, tree_map
from .._core.problem import Problem
from .._costs.sparse import Ends, Listed
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.solve import presolve
from .start import FINEST_EPS
from .vertex import Floats, Indices, Vertex

# With fewer points on a side the tree stays in the cache, and pivots cost less than a guess.
FEWEST_POINTS = 3000
# A point with this many times the usual number of pairs is a neighbour to too many to place them.
HUB = 30
# eps, as a share of the median cost above its row's least.
BLUR = 0.07
# A closer solve costs more than it saves.
STOP = Options(tol=0.003, max_iter=150)


def solve_listed(cost: Listed, a: Floats, b: Floats, rounding: float, *, lp: bool) -> Vertex:
    rows, columns = np.asarray(cost.rows.index), np.asarray(cost.columns.index)
    values: Floats = np.asarray(cost.values, np.float64)
    n, m = cost.shape
    if lp:
        from .lp import solve_lp_on_pairs

        return solve_lp_on_pairs(rows, columns, values, a, b, rounding)
    from .simplex import PairList, solve_simplex

    if min(n, m) < FEWEST_POINTS:
        return solve_simplex(PairList(rows, columns, values, (n, m)), a, b, None, rounding)
    old_rows, old_columns = _neighbours_together(rows, columns, n, m)
    new_rows, new_columns = np.argsort(old_rows), np.argsort(old_columns)
    rows, columns, a, b = new_rows[rows], new_columns[columns], a[old_rows], b[old_columns]
    g = _guess(Listed(values, Ends(rows, n), Ends(columns, m)), a, b)
    vertex = solve_simplex(PairList(rows, columns, values, (n, m)), a, b, g, rounding)
    used = vertex.masses > 0
    pairs = old_rows[vertex.rows] * used, old_columns[vertex.columns] * used
    return Vertex(*pairs, vertex.masses, vertex.f[new_rows], vertex.g[new_columns])


def _neighbours_together(rows: Indices, columns: Indices, n: int, m: int) -> tuple[Host, Host]:
    """The rows and the columns in breadth-first order, so that a pivot stays within the cache."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    def graph(tails: Indices, heads: Indices) -> csr_array:
        ends = tails.astype(np.int32), heads.astype(np.int32)
        return csr_array((np.ones(len(tails)), ends), shape=(n + m + 1, n + m + 1))

    counts = np.bincount(rows, minlength=n), np.bincount(columns, minlength=m)
    local = (counts[0][rows] <= HUB * len(rows) / n) & (counts[1][columns] <= HUB * len(rows) / m)
    rows, columns = rows[local], columns[local]
    parts = connected_components(graph(rows, n + columns), directed=False)[1][:-1]
    firsts = np.unique(parts, return_index=True)[1]
    joined = graph(np.append(rows, np.full(len(firsts), n + m)), np.append(n + columns, firsts))
    order = breadth_first_order(joined, n + m, directed=False, return_predecessors=False)[1:]
    order = order[np.argsort(parts[order], kind="stable")].astype(np.int64)
    return order[order < n], order[order >= n] - n


def _guess(cost: Listed, a: Floats, b: Floats) -> Floats | None:
    """The duals g of a rough Sinkhorn solve in float32. They may hold NaN."""
    least = np.asarray(cost.minima(0 * b))
    excess = np.asarray(cost.values - cost.rows.at_pairs(least))
    above = excess[(excess > 0) & (excess < np.inf)]
    eps: Host = np.array([BLUR * np.median(above) if len(above) else 0.0], np.float32)
    if not np.finfo(np.float32).smallest_normal / FINEST_EPS < eps < np.inf:
        return None
    reduced = Listed(np.where(np.isnan(excess), np.inf, excess), cost.rows, cost.columns)
    rough = Entropic.of(Problem.between(reduced, a / a.sum(), b / b.sum()), eps)
    rough = tree_map(lambda x: x.astype(np.float32) if x.dtype == np.float64 else x, rough)
    return np.asarray(presolve(rough, STOP)[0].g, np.float64)
