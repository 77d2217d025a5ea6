"""The transport problem as a linear program for HiGHS: the reference for every other solver."""

from fractions import Fraction

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import csc_array

from .._errors import NO_PLAN, InfeasibleError
from .vertex import Floats, Vertex

# The tightest that HiGHS accepts. It is absolute, so costs and masses are scaled to suit it.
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


def solve_lp(cost: Floats, a: Floats, b: Floats, rounding: float = 0.0) -> Vertex:
    """Minimise <P, cost> over the plans P >= 0 with row sums a and column sums b.

    A column sum may be off by the share `rounding`, if that avoids forbidden or far dearer pairs.
    """
    n, m = cost.shape
    f, g, plan = np.zeros(n), np.zeros(m), np.zeros((n, m))
    support = np.ix_(a > 0, b > 0)
    plan[support], f[a > 0], g[b > 0] = _solve_positive(
        cost[support], a[a > 0] / a.sum(), b[b > 0] / b.sum(), rounding
    )
    # A zero weight takes the feasible dual nearest to 0.
    f[a == 0] = (cost - g)[np.ix_(a == 0, b > 0)].min(axis=1, initial=0.0)
    g[b == 0] = (cost - f[:, None])[:, b == 0].min(axis=0, initial=0.0)

    rows, columns = np.nonzero(plan)
    masses = plan[rows, columns] * a.sum()
    padding = (0, n + m - 1 - len(masses))
    return Vertex(np.pad(rows, padding), np.pad(columns, padding), np.pad(masses, padding), f, g)


def _solve_positive(
    cost: Floats, a: Floats, b: Floats, rounding: float
) -> tuple[Floats, Floats, Floats]:
    """Return the plan and duals for positive weights of mass 1.

    HiGHS is only reliable on costs of similar size. So it sees the pairs within a fixed range of a
    typical cost, and that rises until the duality gap over all pairs closes.
    """
    allowed = np.isfinite(cost)
    if not (allowed.any(axis=0).all() and allowed.any(axis=1).all()):
        raise InfeasibleError(NO_PLAN)
    # Constants per row and per column do not change the plan, but would hide the scale.
    excess = cost - cost.min(axis=1, keepdims=True)
    column_floor = excess.min(axis=0)
    excess -= column_floor
    # A plan uses about n + m pairs, mostly cheap ones.
    cheapest = np.sort(excess[allowed & (excess > 0)])[: len(a) + len(b)]
    typical = float(cheapest[0]) if len(cheapest) else 1.0
    typical = float(cheapest[cheapest / _COST_RANGE <= typical].max(initial=typical))

    while True:
        shown = allowed & (excess / _COST_RANGE <= typical)
        scale = typical / _TYPICAL_COST
        visible, target = np.where(shown, excess, np.inf) / scale, b
        found = _run_highs(visible, a, b, 0.0)
        if found is None and rounding and (found := _run_highs(visible, a, b, rounding)):
            target = found[0].sum(axis=0)
        if found is not None:
            plan, duals = _exact_masses(found[0], a, target), found[1] * scale + column_floor
            # If a light column's large dual was rounded up, the duals of heavy rows give way.
            for g in duals, duals - _DUAL_ROUNDING * np.abs(duals):
                f = (cost - g).min(axis=1)
                terms = np.concatenate([plan[plan > 0] * cost[plan > 0], -a * f, -target * g])
                gap = terms.sum()
                if abs(gap) <= _MAX_GAP * np.abs(terms).sum():
                    return plan, f, g
        if (hidden := allowed & ~shown).any():
            typical = float(excess[hidden].min())
        elif found is None:
            raise InfeasibleError(NO_PLAN)
        else:
            raise RuntimeError(
                f"HiGHS stopped with a duality gap of {gap:.3g}, so its plan is not proved "
                'optimal. Use method="simplex", which copes with badly scaled problems.'
            )


def _exact_masses(plan: Floats, a: Floats, b: Floats) -> Floats:
    """The plan with its masses worked out anew from the weights, in rational arithmetic.

    HiGHS rounds each mass at the size of the total, which leaves light ones few digits. A vertex
    is a forest, so its masses follow from the leaves. The heaviest point of a tree comes last, and
    takes the rounding of the weights.
    """
    n, weights = len(a), np.concatenate([a, b])
    partners: list[list[int]] = [[] for _ in weights]
    for i, j in zip(*np.nonzero(plan), strict=True):
        partners[i].append(n + j)
        partners[n + j].append(i)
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
            exact[min(node, parent), max(node, parent) - n] = max(left[node], 0)
            left[parent] -= left[node]
    return exact


def _run_highs(cost: Floats, a: Floats, b: Floats, rounding: float) -> tuple[Floats, Floats] | None:
    """Return an optimal vertex over the finite costs and the duals g, or None if there is none."""
    n, m = cost.shape
    rows, columns = np.nonzero(np.isfinite(cost))
    pairs = np.arange(len(rows))
    # One more variable for each column, where that is allowed, takes up the rounding.
    loose = np.arange(m if rounding else 0)
    constraints = np.concatenate([rows, n + columns, n + loose])
    variables = np.concatenate([pairs, pairs, len(pairs) + loose])
    shape = n + m, len(pairs) + len(loose)
    marginals = csc_array((np.ones(len(variables)), (constraints, variables)), shape=shape)
    room = np.outer(b[loose] * (rounding * _TOTAL_MASS), [-1, 1])
    result = linprog(
        np.pad(cost[rows, columns], (0, len(loose))),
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
    plan, masses = np.zeros((n, m)), result.x[pairs]
    plan[rows, columns] = np.where(masses > _TOLERANCE, masses / _TOTAL_MASS, 0.0)
    return plan, result.eqlin.marginals[n:]
