"""The transport problem as a linear program for HiGHS: the reference for every other solver.

HiGHS works to absolute tolerances. Most of this module scales the problem to suit them, and then
checks the answer by its duality gap and restores the digits of light masses.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import csc_array

from .._errors import NO_PLAN, InfeasibleError
from .vertex import HUGE, SHRINK, Floats, Indices, Vertex

# The tightest tolerance that HiGHS accepts. It is absolute, so costs and masses are scaled.
_TOLERANCE = 1e-10
# With this total, rounding in the masses (1e-12) is safely below the tolerance.
_TOTAL_MASS = 4096.0
# A typical cost is scaled to lie far above the tolerance, and costs up to this multiple of it
# still have rounding errors below the tolerance.
_TYPICAL_COST = 256.0
_COST_RANGE = 512.0
# Rounding leaves a relative duality gap near 1e-15; a wrong vertex leaves far more.
_MAX_GAP = 1e-12
# A dual has been through a few roundings on its way to HiGHS and back.
_DUAL_ROUNDING = 2.0**-49
# Costs below this share of the duals, as beside a sentinel that is paid, need a second solve.
_FINE = 2.0**-24


class _Pairs(NamedTuple):
    rows: Indices
    columns: Indices
    costs: Floats

    def among(self, chosen: Floats) -> "_Pairs":
        return _Pairs(*(x[chosen] for x in self))


def solve_lp(cost: Floats, a: Floats, b: Floats, rounding: float = 0.0) -> Vertex:
    """Minimise <P, cost> over the plans P >= 0 with row sums a and column sums b.

    A column sum may be off by the share `rounding`, if that avoids forbidden or far costlier pairs.
    """
    rows, columns = np.indices(cost.shape).reshape(2, -1)
    return solve_lp_on_pairs(rows, columns, cost.ravel(), a, b, rounding)


def solve_lp_on_pairs(
    rows: Indices, columns: Indices, costs: Floats, a: Floats, b: Floats, rounding: float
) -> Vertex:
    """`solve_lp` for a list of pairs, in the order of their rows. All others are forbidden."""
    every = _Pairs(rows, columns, costs).among(np.isfinite(costs))
    if (sizes := np.abs(every.costs)).max(initial=0) > HUGE:
        vertex = solve_lp_on_pairs(rows, columns, costs * SHRINK, a, b, rounding)
        return vertex.unshrunk()
    vertex = _solve(every, a, b, rounding)
    largest = max(np.abs(vertex.f[a > 0]).max(), np.abs(vertex.g[b > 0]).max())
    if not ((sizes > 0) & (sizes < largest * _FINE)).any():
        return vertex
    from .simplex import Costs, PairList, refine

    def again(rest: Costs) -> Vertex:
        return _solve(every._replace(costs=rest.at(every.rows, every.columns)), a, b, rounding)

    return refine(PairList(*every, (len(a), len(b))), a, b, vertex, again)


def _solve(every: _Pairs, a: Floats, b: Floats, rounding: float) -> Vertex:
    """Solve for the points that have weight, and give the others feasible duals."""
    (rows, columns, costs), n, m = every, len(a), len(b)
    support = every.among((a[rows] > 0) & (b[columns] > 0))
    i, j = np.cumsum(a > 0)[support.rows] - 1, np.cumsum(b > 0)[support.columns] - 1
    f, g = np.zeros(n), np.zeros(m)
    plan, f[a > 0], g[b > 0] = _solve_positive(
        _Pairs(i, j, support.costs), a[a > 0] / a.sum(), b[b > 0] / b.sum(), rounding
    )
    # A zero weight takes the feasible dual nearest to 0.
    weightless = np.minimum(_least(rows, np.where(b[columns] > 0, costs - g[columns], 0.0), n), 0.0)
    f = np.where(a > 0, f, weightless)
    g = np.where(b > 0, g, np.minimum(_least(columns, costs - f[rows], m), 0.0))

    (rows, columns, _), masses = support.among(plan > 0), plan[plan > 0] * a.sum()
    padding = (0, n + m - 1 - len(masses))
    return Vertex(np.pad(rows, padding), np.pad(columns, padding), np.pad(masses, padding), f, g)


def _least(index: Indices, values: Floats, size: int) -> Floats:
    least = np.full(size, np.inf)
    np.minimum.at(least, index, values)
    return least


def _solve_positive(
    pairs: _Pairs, a: Floats, b: Floats, rounding: float
) -> tuple[Floats, Floats, Floats]:
    """Return the masses of the pairs, and the duals, for positive weights of mass 1.

    HiGHS is only reliable on costs of similar size. So it sees the pairs within a fixed range of a
    typical cost, which is raised until the duality gap over all pairs closes.
    """
    (rows, columns, cost), n, m = pairs, len(a), len(b)
    if len(np.unique(rows)) < n or len(np.unique(columns)) < m:
        raise InfeasibleError(NO_PLAN)
    # Constants per row and per column do not change the plan, but would hide the scale.
    excess = cost - _least(rows, cost, n)[rows]
    column_floor = _least(columns, excess, m)
    excess -= column_floor[columns]
    # A plan uses about n + m pairs, mostly cheap ones.
    cheapest = np.sort(excess[excess > 0])[: n + m]
    typical = float(cheapest[0]) if len(cheapest) else 1.0
    typical = float(cheapest[cheapest / _COST_RANGE <= typical].max(initial=typical))

    while True:
        shown = excess / _COST_RANGE <= typical
        scale = typical / _TYPICAL_COST
        visible, target = pairs._replace(costs=np.where(shown, excess, np.inf) / scale), b
        found = _run_highs(visible, a, b, 0.0)
        if found is None and rounding and (found := _run_highs(visible, a, b, rounding)):
            target = np.bincount(columns, found[0], m)
        if found is not None:
            plan, duals = _exact_masses(pairs, found[0], a, target), found[1] * scale + column_floor
            # If a light column's large dual was rounded up, the c-transform lowers the duals of
            # heavy rows and opens a gap. So g is also tried with that rounding taken off.
            for g in duals, duals - _DUAL_ROUNDING * np.abs(duals):
                f = _least(rows, cost - g[columns], n)
                terms = np.concatenate([plan[plan > 0] * cost[plan > 0], -a * f, -target * g])
                gap = terms.sum()
                if abs(gap) <= _MAX_GAP * np.abs(terms).sum():
                    return plan, f, g
        if not shown.all():
            typical = float(excess[~shown].min())
        elif found is None:
            raise InfeasibleError(NO_PLAN)
        else:
            raise RuntimeError(
                f"HiGHS stopped with a duality gap of {gap:.3g}, so its plan is not proved "
                'optimal. Use method="simplex", which copes with badly scaled problems.'
            )


def _exact_masses(pairs: _Pairs, plan: Floats, a: Floats, b: Floats) -> Floats:
    """The plan with its masses worked out anew from the weights, in rational arithmetic.

    HiGHS rounds each mass at the size of the total, which leaves light ones few digits. A vertex
    is a forest, so its masses follow from the leaves. The heaviest point of a tree comes last, and
    takes the rounding of the weights.
    """
    n, weights = len(a), np.concatenate([a, b])
    partners: list[dict[int, int]] = [{} for _ in weights]  # With the pair that leads to each.
    for pair in np.flatnonzero(plan).tolist():
        i, j = int(pairs.rows[pair]), n + int(pairs.columns[pair])
        partners[i][j] = partners[j][i] = pair
    left, exact = [Fraction(w) for w in weights], plan.copy()
    parents: dict[int, int] = {}
    for top in np.argsort(-weights).tolist():
        if top in parents:
            continue
        parents[top], tree = top, [top]
        for node in tree:
            children = [other for other in partners[node] if other not in parents]
            parents |= dict.fromkeys(children, node)
            tree += children
        for node in reversed(tree[1:]):
            parent = parents[node]
            exact[partners[node][parent]] = max(left[node], 0)
            left[parent] -= left[node]
    return exact


def _run_highs(
    every: _Pairs, a: Floats, b: Floats, rounding: float
) -> tuple[Floats, Floats] | None:
    """Return an optimal vertex over the finite costs and the duals g, or None if there is none."""
    n, m, shown = len(a), len(b), np.isfinite(every.costs)
    rows, columns, cost = every.among(shown)
    pairs = np.arange(len(rows))
    # If `rounding` is positive, one more variable for each column lets its sum be off by that.
    loose = np.arange(m if rounding else 0)
    constraints = np.concatenate([rows, n + columns, n + loose])
    variables = np.concatenate([pairs, pairs, len(pairs) + loose])
    shape = n + m, len(pairs) + len(loose)
    marginals = csc_array((np.ones(len(variables)), (constraints, variables)), shape=shape)
    room = np.outer(b[loose] * (rounding * _TOTAL_MASS), [-1, 1])
    result = linprog(
        np.pad(cost, (0, len(loose))),
        bounds=np.concatenate([np.tile([0, np.inf], (len(pairs), 1)), room]),
        A_eq=marginals,
        b_eq=np.concatenate([a, b]) * _TOTAL_MASS,
        method="highs-ds",
        options={
            "presolve": False,  # It gains nothing here, and can mistake tiny weights for no plan.
            "primal_feasibility_tolerance": _TOLERANCE,
            "dual_feasibility_tolerance": _TOLERANCE,
        },
    )
    if result.status == 2:
        return None
    if not result.success:
        raise RuntimeError(f'HiGHS failed: {result.message} Use method="simplex".')
    plan, masses = np.zeros(len(shown)), result.x[pairs]
    plan[shown] = np.where(masses > _TOLERANCE, masses / _TOTAL_MASS, 0.0)
    return plan, result.eqlin.marginals[n:]
