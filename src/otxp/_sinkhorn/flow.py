"""Whether the pairs of a sparse cost leave a plan, by a maximum flow on the host.

Most lists of nearest neighbours leave none, and Sinkhorn would take all of max_iter to show it.
"""

import functools
import math

import numpy as np

from .._arrays import Array, Host, library
from .._core.problem import Problem
from .._costs.sparse import Listed
from .failure import raise_if_infeasible

# A flow in whole numbers ends. The heaviest point gets this many units, so that sums fit int64.
UNITS = 2**30 - 1


def require_plan(problem: Problem, tol: float) -> None:
    """Raise if so much mass is cut off that no error within ``tol`` can be reached."""
    cost = problem.cost
    if not isinstance(cost, Listed) or problem.relaxed:
        return
    shares: list[Array] = [problem.source.shares, problem.target.shares]
    if problem.partial:  # The most that each point takes of a plan of mass 1.
        shares = [side.shares * side.room for side in problem.bounds]
    pairs = cost.rows.index, cost.columns.index, cost.values < math.inf
    check = functools.partial(_require_flows, tol, problem.partial)
    library(problem.a).report(check, *pairs, *shares, staged=False)


def _require_flows(tol: float, partial: bool, *arrays: Host) -> None:
    batch = np.broadcast_shapes(*(x.shape[:-1] for x in arrays))
    arrays = tuple(np.broadcast_to(x, (*batch, x.shape[-1])) for x in arrays)
    infeasible, last = np.zeros((*batch, 1), bool), None
    for index in np.ndindex(batch):
        problem = [x[index] for x in arrays]
        if last is None or not all(map(np.array_equal, problem, last)):
            infeasible[index] = (_falls_short if partial else _cuts_off)(tol, *problem)
            raise_if_infeasible(infeasible, partial=partial)
        last = problem


def _falls_short(tol: float, rows: Host, columns: Host, allowed: Host, a: Host, b: Host) -> bool:
    """Whether points that take at most a and b surely cannot move a mass of 1 - ``tol``."""
    a, b = np.minimum(a, 1), np.minimum(b, 1)
    if not (unit := float(np.append(a, b).max()) / UNITS) > 0:
        return False
    most_a, most_b = _units(a, unit)[1], _units(b, unit)[1]
    return not _can_move((1 - tol) / unit, rows[allowed], columns[allowed], most_a, most_b)


def _units(weights: Host, unit: float) -> tuple[Host, Host]:
    """Bounds in whole units, so that every rounding, that of the weights too, favours a plan."""
    grace, units = 4 * float(np.finfo(weights.dtype).eps), weights.astype(np.float64) / unit
    return np.floor(units * (1 - grace)), np.ceil(units * (1 + grace))


def _cuts_off(tol: float, rows: Host, columns: Host, allowed: Host, a: Host, b: Host) -> bool:
    """Whether so much mass surely has nowhere to go that the error stays above ``tol``."""
    rows, columns, unit = rows[allowed], columns[allowed], float(np.append(a, b).max()) / UNITS
    if not unit > 0:
        return False
    (least_a, most_a), (least_b, most_b) = _units(a, unit), _units(b, unit)
    share = tol / 2  # Mass that is cut off is missed at two places.
    # Points that outweigh all their partners are the usual cause, and need no flow.
    for own, other, supply, room in (
        (rows, columns, least_a, most_b),
        (columns, rows, least_b, most_a),
    ):
        surplus = supply - np.bincount(own, room[other], len(supply))
        if surplus[surplus > 0].sum() * unit > share:
            return True
    return not _can_move(least_a.sum() - share / unit, rows, columns, least_a, most_b)


def _can_move(amount: float, rows: Host, columns: Host, supply: Host, room: Host) -> bool:
    from .._kernels.flow import can_move  # It imports numba, which other costs may not need.

    return can_move(amount, rows, columns, supply, room)
