"""A Gromov-Wasserstein plan: that it is stationary, and that its values are its own.

Which stationary plan is found is open, so the reference takes one step from the one at hand.
"""

import numpy as np

from ..case import WIDE
from ..references import entropic, exact, gromov
from .common import FEW, MODEST, Fault, compare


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
    alpha, eps = problem.get("alpha", 1), problem.get("eps", 0)
    cost = problem["cost"][pairs] if "cost" in problem else 0 * plan
    rhos = {None: (np.inf, np.inf), "rows": (problem.get("rho"), np.inf)}
    rhos = rhos.get(case.how["rho"], (problem.get("rho"),) * 2)
    b = b if case.how["rho"] else b * a.sum() / b.sum()
    step = alpha * gromov.gradient(cx, cy, plan) + (1 - alpha) * cost
    mass = max(plan.sum(), np.sqrt(a.sum() * b.sum()))
    shared = np.clip(0, *sorted((cx.mean(), cy.mean())))
    squares = mass**2 * (np.abs(cx - shared).max() + np.abs(cy - shared).max()) ** 2
    rounding = FEW * case.ulp * (squares + mass**2 * abs(shared) * np.sqrt(squares / mass**2))
    rounding += 1e-10 * squares * case.on_lattice  # The finest lattice is right to 1e-11.

    quadratic, linear = gromov.energy(cx, cy, plan), (plan * np.where(plan > 0, cost, 0)).sum()
    yield from compare("value_quadratic", got["value_quadratic"], quadratic, rounding)
    yield from compare("value_linear", got["value_linear"], linear, FEW * case.ulp * linear)
    yield from compare("marginal_a", got["marginal_a"][rows], plan.sum(1), case.tol * mass)
    yield from compare("marginal_b", got["marginal_b"][columns], plan.sum(0), case.tol * mass)
    value = alpha * quadratic + (1 - alpha) * linear
    size = mass * np.abs(step[np.isfinite(step)]).max()
    if eps:
        value += eps * entropic.divergence_of(plan, np.outer(a, b))
        for rho, sums, weights in zip(rhos, (plan.sum(1), plan.sum(0)), (a, b), strict=True):
            value += 0 if rho == np.inf else rho * entropic.divergence_of(sums, weights)
        following = entropic.solve(entropic.Transport(step, a, b, eps, rhos)).plan
        # The costs of a step are rounded, and eps magnifies that.
        allowed = mass * 3 * case.tol + rounding / eps
        yield from compare("the next plan", plan, following, allowed, np.sum)
        odds = (got["f"][rows, None] + got["g"][columns] - step) / eps
        allowed = MODEST * (allowed + case.tol * size / eps)
        yield from compare(
            "the plan of f and g", np.outer(a, b) * np.exp(odds), plan, allowed, np.sum
        )
    else:
        gain = (plan * np.where(plan > 0, step, 0)).sum() - exact.solve(step, a, b).value
        allowed = case.tol * size + rounding + 1e-30
        yield from compare("what a step gains", gain, WIDE(0), allowed)
        duals = got["f"][rows] @ a + got["g"][columns] @ b
        yield from compare("the dual value", duals, exact.solve(step, a, b).value, allowed)
        yield from compare("the row sums", plan.sum(1), a, case.tol * mass)
        yield from compare("the column sums", plan.sum(0), b, case.tol * mass)
    allowed = 3 * case.tol * (size + abs(value)) * bool(eps) + rounding + FEW * case.ulp * size
    yield from compare("value", got["value"], value, allowed)
    if "gradient" in got:
        yield from _gradient(case, problem, got, alpha * gromov.by_cx(cx, cy, plan), rounding)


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
    yield from compare("the gradient", found, expected, case.tol * size / MODEST + 1e-30)
