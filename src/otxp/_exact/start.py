"""A guess at the exact duals from a loose Sinkhorn solve. It saves pivots, and decides nothing."""

import numpy as np

from .._arrays import tree_map
from .._entropic.driver import Stopping
from .._entropic.problem import Entropic
from .._entropic.solve import solve
from .._problem import Problem
from .vertex import Floats

# With fewer points on a side, the guess takes longer than the pivots that it saves.
FEWEST_POINTS = 300
# eps over the spread of the costs, and when to stop. A sharper guess costs more than it saves.
SHARPNESS = 0.01
STOP = Stopping(tol=0.01, max_iter=100)
# Rows, and columns, that are sampled for the spread. It only has to be right within a half.
SAMPLE = 48
# float32 must resolve eps beside a typical cost, with a few bits to spare.
FINEST_EPS = 2.0**-20


def guess_duals(problem: Problem) -> Floats | None:
    """A guess at g for one problem in NumPy, or None where it would not pay. It may hold NaN."""
    a, b = problem.a, problem.b
    rows, columns = np.flatnonzero(a), np.flatnonzero(b)
    if min(len(rows), len(columns)) < FEWEST_POINTS:
        return None
    # At random, since even steps could all fall in one column of an image.
    rng = np.random.default_rng(0)
    costs = problem.cost.submatrix(rng.choice(rows, SAMPLE), rng.choice(columns, SAMPLE))
    costs = np.sort(costs[np.isfinite(costs)])
    if not len(costs):
        return None
    # Quartiles, which a few huge sentinels do not move.
    low, high = costs[len(costs) // 4], costs[3 * len(costs) // 4]
    eps = np.array([SHARPNESS * (high - low)], np.float32)
    if not FINEST_EPS * abs(low) + np.finfo(np.float32).smallest_normal < eps < np.inf:
        return None
    rough = Entropic(problem.cost, a / a.sum(), b / b.sum(), eps)
    rough = tree_map(lambda x: x.astype(np.float32, copy=False), rough)
    g = solve(rough, None, stop=STOP).scaling.potential(eps)
    return np.asarray(g, np.float64)
