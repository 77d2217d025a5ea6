"""An assignment: that it is one, and as cheap as SciPy's."""

from fractions import Fraction

import numpy as np
from scipy.optimize import linear_sum_assignment

from .common import FEW, Fault

SENTINEL = 1e9


def judge(case, problem, got):
    cost, found = problem["cost"], got["value"]
    rows, columns = (
        np.flatnonzero(problem.get(name, np.ones(size)))
        for name, size in zip(("rows", "columns"), cost.shape, strict=True)
    )
    matched = np.flatnonzero(found != -1)
    partners = {*found[matched]}
    complete = len(matched) == len(partners) == min(len(rows), len(columns))
    if not (complete and {*matched} <= {*rows} and partners <= {*columns}):
        yield Fault("not a matching of the smaller side", f"{found}")
        return
    part, ours = cost[np.ix_(rows, columns)], cost[matched, found[matched].astype(int)]
    best = part[linear_sum_assignment(_with_small_sentinels(part))]
    # Sentinels that both pay cancel exactly, and then the small costs are what counts.
    excess = sum(map(Fraction, ours.astype(float))) - sum(map(Fraction, best.astype(float)))
    # Beside a sentinel that is paid, a cost keeps at least six digits.
    small = np.abs(best[np.abs(best) < SENTINEL])
    blur = min(np.abs(best).sum(), small.sum() * 2.0**32)
    if excess > float(FEW * 2.0**-52 * blur):
        yield Fault("the total cost is off", f"{ours}, not {best}")


def _with_small_sentinels(cost):
    """The cost with each sentinel just large enough to outweigh all smaller ones, for SciPy."""
    cost, sizes = cost.astype(float), np.abs(cost.astype(float))
    lowered, top = cost.copy(), sizes[sizes < SENTINEL].max(initial=0) or 1
    for size in np.unique(sizes[(sizes >= SENTINEL) & (sizes < np.inf)]):
        top = min(4 * len(cost) * top, size)
        lowered[sizes == size] = top * np.sign(cost[sizes == size])
    return lowered
