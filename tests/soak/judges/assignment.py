"""An assignment: that it is one, and as cheap as SciPy's."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from .common import FEW, Fault, compare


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
    part = cost[np.ix_(rows, columns)]
    best = part[linear_sum_assignment(part.astype(float))]
    ours = cost[matched, found[matched].astype(int)]
    allowed = FEW * 2.0**-52 * np.abs(best).sum()
    yield from compare("the total cost", max(ours.sum(), best.sum()), best.sum(), allowed)
