"""Guess the duals of an exact problem. A guess only ever saves pivots.

A matrix of moderate size gets an auction. Any other cost gets an entropic solve, to a loose
tolerance in float32, and a tall problem an exact one on a sample of the long side. (Large clouds
start from their cells: `clouds.py`.)
"""

import numpy as np

from .._backend import Host, tree_map
from .._core.cost import Cost
from .._core.problem import Problem
from .._costs.coarse import coarsen
from .._costs.dense import Dense
from .._costs.sparse import Listed
from .._errors import InfeasibleError
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.solve import presolve
from .partial import Bordered
from .vertex import TALL_POINTS, Floats, is_tall

# With fewer points on a side, an auction takes longer than the pivots that it saves.
FEWEST_BIDDERS = 96
# With more, Sinkhorn's passes guess as well in less time.
_MOST_BIDDERS = 700
# With fewer points on a side, those save little on any cost, and double the time on some.
FEWEST_POINTS = 400
# The same for a sparse cost, whose pivots stay cheap while the tree fits the cache.
FEWEST_SPARSE_POINTS = 3000
# eps is the spread of the costs times this, over the number of points. Pivots become expensive
# faster with size than Sinkhorn's passes do, so a larger problem is worth a smaller eps.
_EPS_SCALE = 12.0
# For a sparse cost, eps is this share of the median cost above its row's least.
_SPARSE_EPS_SCALE = 0.07
# Annealing starts at up to this share of a typical cost. From Sinkhorn's usual, lower start, the
# potentials of clusters move so far that a stage needs several kernels.
_FIRST_EPS = 1.0
# A closer solve costs more than it saves.
_STOP = Options(tol=0.01, max_iter=300)
# float32 must resolve eps beside a typical cost, with a few bits to spare.
_FINEST_EPS = 2.0**-20
# Rows, and columns, that are sampled for the spread. It only has to be right within a half.
_SAMPLE = 48
# The least share of the sample's variance along one singular vector. Noise has 4 / _SAMPLE. Near
# that, cheap pairs do not compete for the same points, and the simplex is faster with no guess.
_LEAST_STRUCTURE = 0.15
# A partial plan that moves less than this share of what it could is found faster without a guess.
_LEAST_MOVED = 0.5
# A tall problem starts from the solution for this share of its long side.
_TALL_SAMPLE = 1 / 8


def guess_duals(cost: Cost, a: Floats, b: Floats) -> Floats | None:
    """A guess at g for one problem in NumPy, or None where it would not pay. It may hold NaN."""
    n, m = cost.shape
    if isinstance(cost, Listed):
        return _for_sparse(cost, a, b)
    if is_tall(n, m) and min(n, m) < FEWEST_POINTS:
        if n > m:
            return _for_tall(cost, a, b)
        f = _for_tall(cost.transposed, b, a)
        return f if f is None else np.asarray(cost.transposed.minima(f), np.float64)

    if (
        isinstance(cost, Dense)
        and FEWEST_BIDDERS <= min(n, m) <= _MOST_BIDDERS
        and not is_tall(n, m)
    ):
        return by_auction(np.asarray(cost.matrix), a, b) if _quartiles(cost, a, b) else None

    moved = None
    if isinstance(cost, Bordered) and not is_tall(n, m):  # Solve the partial problem itself.
        cost, a, b, moved = cost.inner, a[:-1], b[:-1], a[:-1].sum() - b[-1]
        if not moved > _LEAST_MOVED * min(a.sum(), b.sum()):
            return None
    points = min(np.count_nonzero(a), np.count_nonzero(b))
    if points < FEWEST_POINTS or not (quartiles := _quartiles(cost, a, b)):
        return None
    low, high = quartiles
    eps: Host = np.array([(high - low) * (_EPS_SCALE / points)], np.float32)
    if not _FINEST_EPS * abs(low) + np.finfo(np.float32).smallest_normal < eps < np.inf:
        return None
    return _by_sinkhorn(cost, a, b, eps, moved)


def by_auction(cost: Host, a: Floats, b: Floats) -> Floats | None:
    """A finite guess at g, if any. The short side bids, so that each other point holds few bids."""
    from .auction import auction, has_many_ties

    if has_many_ties(cost):  # Bids then creep up by eps, while the simplex needs few pivots.
        return None
    if not min(a.min(), b.min()) > 0:  # This is also where NaN weights end.
        rows, columns, g = np.flatnonzero(a > 0), np.flatnonzero(b > 0), np.zeros(len(b))
        if min(len(rows), len(columns)) < FEWEST_BIDDERS:
            return None
        if (found := by_auction(cost[np.ix_(rows, columns)], a[rows], b[columns])) is None:
            return None
        g[columns] = found
        return g
    if len(a) > len(b):
        f = by_auction(cost.T, b, a)
        found = None if f is None else np.asarray(Dense(cost.T).minima(f), np.float64)
    else:
        found = (auction(cost, a, b) or [None])[0]
    return None if found is None else found - found.max()


def _by_sinkhorn(cost: Cost, a: Floats, b: Floats, eps: Host, moved: float | None = None) -> Floats:
    """The entropic g. If only the mass ``moved`` moves, the dual of the border follows it."""
    total_a, total_b = a.sum(), b.sum() if moved is None else a.sum()
    problem = Entropic.of(Problem.between(cost, a / total_a, b / total_b), eps)
    if moved is not None:
        problem = problem.moving(np.array([moved / total_a]))
    problem = tree_map(lambda x: x.astype(np.float32) if x.dtype == np.float64 else x, problem)
    coarse = coarsen(problem.cost, problem.a, problem.b, problem.eps, _STOP.tol)
    scaling, _ = presolve(problem, _STOP, coarse, _FIRST_EPS)
    g: Floats = np.asarray(scaling.g, np.float64)
    if moved is None:
        return g
    return np.append(g, -np.asarray(problem.bounds[0].ceiling(problem.best_f(scaling.softmin))))


def _quartiles(cost: Cost, a: Floats, b: Floats) -> tuple[float, float] | None:
    """Those of a sample of the costs, which a few huge sentinels do not move. None for noise."""
    # The sample is random, since even steps could all fall in one column of an image.
    rng = np.random.default_rng(0)
    rows, columns = (rng.choice(np.flatnonzero(weights), _SAMPLE) for weights in (a, b))
    sample = np.asarray(cost.submatrix(rows, columns))
    costs = np.sort(sample[np.isfinite(sample)])
    if not len(costs):
        return None
    low, high = costs[len(costs) // 4], costs[3 * len(costs) // 4]
    if not 0 < high - low < np.inf:
        return None
    sample = (np.fmin(sample, high).clip(low) - low) / (high - low)  # fmin also replaces NaN.
    variances = np.linalg.svdvals(sample - sample.mean()) ** 2
    return None if variances[0] < _LEAST_STRUCTURE * variances.sum() else (low, high)


def _for_sparse(cost: Listed, a: Floats, b: Floats) -> Floats | None:
    """Each row's least cost is subtracted first. That leaves g as it is, and suits float32."""
    excess = np.asarray(cost.values - cost.rows.at_pairs(np.asarray(cost.minima(0 * b))))
    above = excess[(excess > 0) & (excess < np.inf)]
    eps: Host = np.array([_SPARSE_EPS_SCALE * np.median(above) if len(above) else 0], np.float32)
    if not np.finfo(np.float32).smallest_normal / _FINEST_EPS < eps < np.inf:
        return None
    reduced = Listed(np.where(np.isnan(excess), np.inf, excess), cost.rows, cost.columns)
    return _by_sinkhorn(reduced, a, b, eps)


def _for_tall(cost: Cost, a: Floats, b: Floats) -> Floats | None:
    """The exact g for a sample of the rows. Columns without weight get -inf."""
    from .simplex import Rows, solve_simplex

    count = int(_TALL_SAMPLE * len(a))
    if count < TALL_POINTS:
        return None
    # One row at random between each two quantiles of a, since even steps could follow a pattern.
    levels = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    rows = np.searchsorted(np.cumsum(a / a.sum())[:-1], levels)
    sample = Dense(np.asarray(cost.submatrix(rows, np.arange(len(b)))))
    a, b = np.full(count, 1 / count), b / b.sum()
    try:
        vertex = solve_simplex(Rows.of(sample), a, b, _for_tall(sample, a, b))
    except InfeasibleError:  # The whole problem may have a plan all the same.
        return None
    return np.where(b > 0, vertex.g, -np.inf)
