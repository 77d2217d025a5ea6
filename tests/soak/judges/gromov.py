"""A Gromov-Wasserstein plan: that it is stationary, and that its values are its own.

Which stationary plan is found is open, so the reference takes one step from the one at hand.
"""

import itertools

import numpy as np

import otxp

from ..case import WIDE
from ..references import entropic, exact, gromov, partial
from .common import FEW_ULPS, TOL_FACTOR, Fault, compare


def judge(case, problem, got):
    if not got["converged"]:
        return
    rows, columns = problem["a"] > 0, problem["b"] > 0
    pairs = np.ix_(rows, columns)
    a, b, plan = problem["a"][rows], problem["b"][columns], got["plan"][pairs]
    if got["plan"][~rows].any() or got["plan"][:, ~columns].any() or not plan.min() >= 0:
        yield Fault("the plan is negative, or has mass at a zero weight")
        return
    cx, cy = (
        gromov.within(x[there], case.how["metric"]) if kind == "cloud" else x[np.ix_(there, there)]
        for x, there, kind in zip(
            (problem["cx"], problem["cy"]), (rows, columns), case.how["kinds"], strict=True
        )
    )
    alpha, eps = problem.get("alpha", 1), got["eps"]
    if not case.how["default"]:
        yield from compare("eps", eps, problem.get("eps", 0), 0)
    cost = problem["cost"][pairs] if "cost" in problem else 0 * plan
    rhos = {None: (np.inf, np.inf), "rows": (problem.get("rho"), np.inf)}
    rhos = rhos.get(case.how["rho"], (problem.get("rho"),) * 2)
    b = b if case.how["rho"] or "mass" in problem else b * a.sum() / b.sum()
    step = alpha * gromov.gradient(cx, cy, plan) + (1 - alpha) * cost
    mass = max(plan.sum(), problem.get("mass", np.sqrt(a.sum() * b.sum())))
    x, y, paired = _for_rounding(cx, cy, plan, problem["sentinel"])
    shared = np.clip(0, *sorted((x.mean(), y.mean())))
    squares = mass**2 * (np.abs(x - shared).max() + np.abs(y - shared).max()) ** 2
    rounding = FEW_ULPS * case.ulp * (squares + mass**2 * abs(shared) * np.sqrt(squares / mass**2))
    rounding += np.finfo(case.dtype).tiny + (mass * case.ulp * shared) ** 2
    rounding += 1e-10 * squares * case.on_lattice  # The finest lattice is right to 1e-11.

    quadratic, linear = gromov.energy(cx, cy, plan), (plan * np.where(plan > 0, cost, 0)).sum()
    yield from compare("value_quadratic", got["value_quadratic"], quadratic, rounding)
    yield from compare("value_linear", got["value_linear"], linear, FEW_ULPS * case.ulp * linear)
    yield from compare("marginal_a", got["marginal_a"][rows], plan.sum(1), case.tol * mass)
    yield from compare("marginal_b", got["marginal_b"][columns], plan.sum(0), case.tol * mass)
    value = alpha * quadratic + (1 - alpha) * linear
    counted = plan > 1e-20 * mass if paired else np.isfinite(step)
    size = mass * np.abs(step[counted]).max(initial=0)
    if paired:  # The reference would pay for sentinels with the rounding of the weights.
        step = np.where(step < np.inf, np.minimum(step, (size + squares) / mass + 1e3 * eps), step)
    if case.how["copy"] and not (eps or case.how["fused"] or case.how["init"] or "mass" in problem):
        yield from compare("the energy of a copy", quadratic, WIDE(0), case.ulp * rounding)
    if eps:
        value += eps * entropic.divergence_of(plan, np.outer(a, b))
    if "mass" in problem:
        potentials, allowed = (
            (got["f"][rows], got["g"][columns]),
            case.tol * size + rounding + 1e-30,
        )
        yield from _partial_step(case, got, step, a, b, plan, potentials, problem["mass"], allowed)
    elif eps:
        for rho, sums, weights in zip(rhos, (plan.sum(1), plan.sum(0)), (a, b), strict=True):
            value += 0 if rho == np.inf else rho * entropic.divergence_of(sums, weights)
        following = entropic.solve(entropic.Transport(step, a, b, eps, rhos)).plan
        # The costs of a step are rounded, and eps magnifies that.
        allowed = mass * 3 * case.tol + rounding / eps
        yield from compare("the next plan", plan, following, allowed, np.sum)
        odds = (got["f"][rows, None] + got["g"][columns] - step) / eps
        allowed = TOL_FACTOR * (allowed + case.tol * size / eps)
        if allowed < mass:  # Otherwise the potentials may be rounded by many eps.
            rebuilt = np.outer(a, b) * np.exp(odds)
            yield from compare("the plan of f and g", rebuilt, plan, allowed, np.sum)
    else:
        gain = (plan * np.where(plan > 0, step, 0)).sum() - exact.solve(step, a, b).value
        allowed = case.tol * size + rounding + 1e-30
        yield from compare("what a step gains", gain, WIDE(0), allowed)
        duals = got["f"][rows] @ a + got["g"][columns] @ b
        yield from compare("the dual value", duals, exact.solve(step, a, b).value, allowed)
        yield from compare("the row sums", plan.sum(1), a, case.tol * mass)
        yield from compare("the column sums", plan.sum(0), b, case.tol * mass)
    allowed = 3 * case.tol * (size + abs(value)) * bool(eps) + rounding
    allowed += FEW_ULPS * case.ulp * (size + eps * mass)
    yield from compare("value", got["value"], value, allowed)
    if "gradient" in got:
        yield from _gradient(case, problem, got, alpha * gromov.by_cx(cx, cy, plan), rounding)


def _for_rounding(cx, cy, plan, sentinel):
    """The costs whose rounding is excused, and whether the plan pairs sentinels with each other.

    If it does, they count as ten times the other costs, and no more.
    """
    x, y = (np.abs(costs) > abs(sentinel) / 2 for costs in (cx, cy))
    cap = 10 * max(np.abs(cx[~x]).max(initial=0), np.abs(cy[~y]).max(initial=0))
    unpaired = gromov.energy(1.0 * x, 1.0 * y, plan) * sentinel**2
    if not (sentinel and cap and x.any()) or unpaired > 1e-20:
        return cx, cy, False
    return np.where(x, cap, cx), np.where(y, cap, cy), True


def _gradient(case, problem, got, by_costs, rounding):
    rows = problem["a"] > 0
    expected, found = np.zeros_like(problem["cx"]), got["gradient"] / got["cotangent"]
    if case.kind == "matrix":
        expected[np.ix_(rows, rows)] = by_costs
    else:
        steps = problem["cx"][rows, None] - problem["cx"][rows]
        slopes = np.sign(steps) if case.how["metric"] == "cityblock" else 2 * steps
        expected[rows] = np.einsum("ik,ikd->id", by_costs + by_costs.T, slopes)
    size = np.sqrt(rounding / case.ulp) * problem["a"].sum()
    if case.kind == "cloud":
        size = size * np.abs(slopes).max()
    yield from compare("the gradient", found, expected, case.tol * size / TOL_FACTOR + 1e-30)


def _partial_step(case, got, step, a, b, plan, potentials, mass, allowed):
    """The plan is optimal for its own gradient. ``allowed`` is in the units of the value."""
    sides = (plan.sum(1), a), (plan.sum(0), b)
    off = sum(np.maximum(sums - w, 0).sum() for sums, w in sides) + abs(plan.sum() - mass)
    yield from compare("the mass beyond the bounds", off, WIDE(0), 2 * case.tol * mass)
    (f, g), eps = potentials, got["eps"]
    if not eps:
        # A rounding's worth of the mass may stay behind.
        least = partial.least_cost(step, a, b, mass * (1 - FEW_ULPS * case.ulp))[0]
        gain = (plan * np.where(plan > 0, step, 0)).sum() - least
        yield from compare("what a step gains", gain, WIDE(0), allowed)
    elif TOL_FACTOR * allowed / eps < mass:  # Otherwise the potentials may be rounded by many eps.
        rebuilt = np.outer(a, b) * np.exp((f[:, None] + g - step) / eps)
        most = TOL_FACTOR * (allowed / eps + 3 * case.tol * mass)
        yield from compare("the plan of f and g", rebuilt, plan, most, np.sum)
        slack = sum((w - sums) @ (x.max() - x) for (sums, w), x in zip(sides, (f, g), strict=True))
        yield from compare("the price of the room that is left", slack, WIDE(0), most * eps)


def _spaces(problem):
    """Each space without its points of weight zero, and its weights with mass 1."""
    for costs, a in zip(problem["spaces"], problem["a"], strict=True):
        yield costs[np.ix_(a > 0, a > 0)], a[a > 0] / a.sum()


def pairwise(case, problem, got):
    """Each value is at least a lower bound, and that of its pair alone, which `judge` covers."""
    spaces, eps = list(_spaces(problem)), case.options["eps"]
    for (i, (x, a)), (j, (y, b)) in itertools.product(enumerate(spaces), repeat=2):
        rounding = FEW_ULPS * case.ulp * (np.abs(x).max() + np.abs(y).max() + eps) ** 2
        roots = np.sqrt(a @ x**2 @ a), np.sqrt(b @ y**2 @ b)
        if not got["value"][i, j] >= (roots[0] - roots[1]) ** 2 - rounding:
            yield Fault("a value is below its lower bound", f"{i}, {j}")
        if case.dtype == "float64":  # In float32, rounding often chooses the minimum.
            values = _values_alone(x, y, a, b, eps)
            alone = next(values)
            bound = 10 * case.tol * alone + rounding
            faults = list(compare("a value", got["value"][i, j], alone, bound))
            # Rounding may also choose among tied minima. The order of the points then matters.
            if faults and all(abs(other - alone) <= bound for other in values):
                yield from faults


def _values_alone(x, y, a, b, eps):
    """The value of one pair, and then its values with the points in eight other orders."""
    x, y, a, b = map(np.float64, (x, y, a, b))
    rng, i, j = np.random.default_rng(0), np.arange(len(a)), np.arange(len(b))
    for _ in range(9):
        spaces = x[i][:, i], y[j][:, j]
        yield otxp.gromov_wasserstein(*spaces, a[i], b[j], eps=eps, warn=False).value
        i, j = rng.permutation(i), rng.permutation(j)


def barycenter(case, problem, got):
    """Any plans keep the mean cost, and the best costs for them have at most the mean square."""
    costs, shares = got["value"], problem["weights"] / problem["weights"].sum()
    used = [(w, x, a) for w, (x, a) in zip(shares, _spaces(problem), strict=True) if w]
    size = max(np.abs(x).max() for _, x, _ in used)
    allowed, mean = TOL_FACTOR * case.tol * size, sum(w * a @ x @ a for w, x, a in used)
    yield from compare("the mean cost", costs.mean(), mean, allowed)
    if not np.mean(costs**2) <= sum(w * a @ x**2 @ a for w, x, a in used) + allowed * size:
        yield Fault("the costs are too spread")
    if all((x == x.T).all() for _, x, _ in used):
        yield from compare("the transposed costs", costs.T, costs, allowed)
