"""A guess at the exact duals, from an easier problem. It saves pivots, and decides nothing."""

import numpy as np

from .._backend import Host, tree_map
from .._core.problem import Problem
from .._costs.coarse import coarsen
from .._costs.dense import Dense
from .._errors import InfeasibleError
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.scaling import Scaling
from .._sinkhorn.solve import presolve
from .bordered import Bordered
from .vertex import THIN_POINTS, Floats, is_thin

# With fewer points on a side, the guess saves little on any cost, and doubles the time on some.
FEWEST_POINTS = 400
# eps is the spread of the costs times this over the number of points. Pivots grow dearer with size
# than passes do, so a larger problem is worth a sharper guess.
BLUR = 12.0
# A closer solve costs more than it saves.
STOP = Options(tol=0.01, max_iter=300)
# Rows, and columns, that are sampled for the spread. It only has to be right within a half.
SAMPLE = 48
# The share of the sample's variance along one singular vector. Noise has 4 / SAMPLE. Near that,
# cheap pairs do not compete for the same points, and the simplex is quicker with no guess.
LEAST_STRUCTURE = 0.15
# float32 must resolve eps beside a typical cost, with a few bits to spare.
FINEST_EPS = 2.0**-20
# A partial plan that moves less than this share of what it could is quicker without a guess.
LEAST_MOVED = 0.5
# A thin problem starts from the solution for this share of its long side.
THIN_SAMPLE = 1 / 8


def guess_duals(problem: Problem) -> Floats | None:
    """A guess at g for one problem in NumPy, or None where it would not pay. It may hold NaN."""
    n, m = problem.cost.shape
    if isinstance(problem.cost, Bordered) and not is_thin(n, m):
        return _within_border(problem.cost, np.asarray(problem.a), np.asarray(problem.b))
    if not is_thin(n, m) or min(n, m) >= FEWEST_POINTS:
        return _by_sinkhorn(problem)
    if n > m:
        return _by_sample(problem)
    f = _by_sample(problem.transposed)
    return f if f is None else np.asarray(problem.cost.transposed.minima(f), np.float64)


def _within_border(cost: Bordered, a: Floats, b: Floats) -> Floats | None:
    """From the partial problem that a bordered one stands for."""
    inner = Problem.between(cost.inner, a[:-1], b[:-1])
    total, moved = a[:-1].sum(), a[:-1].sum() - b[-1]
    pays = moved > LEAST_MOVED * min(total, b[:-1].sum())
    if not pays or (found := _rough(inner, moved / total)) is None:
        return None
    rough, scaling = found
    ceiling = rough.bounds[0].ceiling(rough.best_f(scaling.softmin))
    return np.asarray(np.concatenate([scaling.g, -np.asarray(ceiling)]), np.float64)


def _by_sample(problem: Problem) -> Floats | None:
    """Solve for the rows at even quantiles of their weights. Columns without weight get -inf."""
    from .simplex import solve_simplex

    a, b = np.asarray(problem.source.shares), np.asarray(problem.target.shares)
    count = int(THIN_SAMPLE * len(a))
    if count < THIN_POINTS:
        return None
    # One at random between each two quantiles, since even steps could follow a pattern.
    levels = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    rows = np.searchsorted(np.cumsum(a)[:-1], levels)
    cost = np.asarray(problem.cost.submatrix(rows, np.arange(len(b))))
    small = Problem.between(Dense(cost), np.full(count, 1 / count), b)
    try:
        vertex = solve_simplex(
            lambda lo, hi: cost[lo:hi], np.asarray(small.a), b, _by_sample(small)
        )
    except InfeasibleError:  # That says nothing of the whole.
        return None
    return np.where(b > 0, vertex.g, -np.inf)


def _by_sinkhorn(problem: Problem) -> Floats | None:
    found = _rough(problem)
    return None if found is None else np.asarray(found[1].g, np.float64)


def _rough(problem: Problem, share: float | None = None) -> tuple[Entropic, Scaling] | None:
    """A blurred solve in float32, in which only this ``share`` of a moves, if one is given."""
    a, b = np.asarray(problem.a), np.asarray(problem.b)
    rows, columns = np.flatnonzero(a), np.flatnonzero(b)
    points = min(len(rows), len(columns))
    if points < FEWEST_POINTS:
        return None
    # At random, since even steps could all fall in one column of an image.
    rng = np.random.default_rng(0)
    rows, columns = rng.choice(rows, SAMPLE), rng.choice(columns, SAMPLE)
    sample = np.asarray(problem.cost.submatrix(rows, columns))
    costs = np.sort(sample[np.isfinite(sample)])
    if not len(costs):
        return None
    # Quartiles, which a few huge sentinels do not move.
    low, high = costs[len(costs) // 4], costs[3 * len(costs) // 4]
    eps: Host = np.array([(high - low) * (BLUR / points)], np.float32)
    if not FINEST_EPS * abs(low) + np.finfo(np.float32).smallest_normal < eps < np.inf:
        return None
    sample = (np.fmin(sample, high).clip(low) - low) / (high - low)  # fmin also replaces NaN.
    variances = np.linalg.svdvals(sample - sample.mean()) ** 2
    if variances[0] < LEAST_STRUCTURE * variances.sum():
        return None
    rough = Entropic.of(Problem.between(problem.cost, a / a.sum(), b / b.sum()), eps)
    if share is not None:
        rough = Entropic.of(Problem.between(problem.cost, a / a.sum(), b / a.sum()), eps)
        rough = rough.moving(np.array([share]))
    rough = tree_map(lambda x: x.astype(np.float32) if x.dtype == np.float64 else x, rough)
    return rough, presolve(rough, STOP, coarsen(rough.cost, rough.a, rough.b, rough.eps, STOP.tol))[
        0
    ]
