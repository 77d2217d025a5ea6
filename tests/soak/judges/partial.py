"""`sinkhorn`, `emd` and `certify` with ``mass``. Optimality is checked from its conditions."""

import numpy as np

from ..references import costs, partial
from .common import FEW_ULPS, TOL_FACTOR, Fault, compare, judge_gradient
from .sinkhorn import flattened, products


class Posed:
    """The problem between the points that have weight."""

    def __init__(self, case, problem):
        cost = costs.matrix(case, problem)
        a, b = costs.weights(problem, cost.shape, balanced=False)
        self.shape, self.rows, self.columns = cost.shape, a > 0, b > 0
        self.pairs = np.ix_(a > 0, b > 0)
        self.cost, self.a, self.b = cost[self.pairs], a[a > 0], b[b > 0]
        self.sizes = costs.sizes(case, problem, cost)[self.pairs]
        self.mass = min(problem.get("mass", np.inf), a.sum(), b.sum())

    def entropic(self, eps):
        return partial.Partial(self.cost, self.a, self.b, self.mass, eps)


def judge(case, problem, got):
    posed = Posed(case, problem)
    if "iters" not in case.options and not got["converged"]:
        return
    if case.gradient:
        yield from _gradient(case, problem, got, posed)
        return
    got = flattened(got, posed.shape)
    if not all(np.isfinite(got[name]).all() for name in ("plan", "f", "g", "value", "project")):
        yield Fault("a member is not finite")
        return
    plan, mass = got["plan"][posed.pairs], posed.mass
    if (plan < 0).any() or plan.sum() < got["plan"].sum() * (1 - 1e-15):
        yield Fault("plan is negative, or not 0 at a zero weight")
    sides = (plan.sum(1), posed.a), (plan.sum(0), posed.b)
    residual = (sum(np.maximum(x - w, 0).sum() for x, w in sides) + abs(plan.sum() - mass)) / mass
    if residual > got["error"] + 2 * FEW_ULPS * case.ulp * (
        1 + _exponent_sizes(case, got, posed, plan, "iters")
    ):
        yield Fault("error is below the plan's", f"{got['error']} for {residual}")

    def operand(name):
        return problem[name].reshape(posed.shape[name == "v"], -1)

    yield from products(
        got,
        operand,
        TOL_FACTOR * case.tol,
        case.ulp * mass * _exponent_sizes(case, got, posed, plan),
    )
    yield from (_exact if case.how["of"] == "emd" else _sinkhorn)(case, problem, got, posed, plan)
    value, work = partial.least_cost(posed.cost, posed.a, posed.b, mass)
    grace = 1e-16 * mass * posed.sizes.max()  # The reference's weights are rounded too.
    if case.how.get("metric") in costs.ANGULAR:  # The bounds are for the normalised points.
        grace += FEW_ULPS * case.ulp * mass * posed.sizes.max()
    if not got["lower"] - grace <= value <= got["upper"] + grace:
        yield Fault("the bounds miss the value", f"{got['lower']}, {value}, {got['upper']}")
    if case.how["of"] == "emd":
        f, g = got["f"][posed.rows], got["g"][posed.columns]
        sway = posed.a @ (f.max() - f) + posed.b @ (g.max() - g) + mass * abs(f.max() + g.max())
        allowed = (4 * FEW_ULPS * case.ulp + 1e-12) * (
            work + sway + (plan * posed.sizes).sum()
        ) + grace
        # A rounding's worth of the mass may stay behind.
        less = partial.least_cost(posed.cost, posed.a, posed.b, mass * (1 - FEW_ULPS * case.ulp))[0]
        allowed += abs(value - less)
        yield from compare("value", got["value"], value, allowed)
        dual = partial.dual_value(posed.a, posed.b, mass, f, g)
        allowed += FEW_ULPS * case.ulp * (posed.a @ np.abs(f) + posed.b @ np.abs(g))
        yield from compare("the dual value", dual, value, allowed)


def _exponent_sizes(case, got, posed, plan, only=None):
    """The mean size of the terms of the plan's exponents, whose last digits may be wrong."""
    if not got["eps"] or (only and only not in case.options):
        return 0
    f, g = np.abs(got["f"][posed.rows]), np.abs(got["g"][posed.columns])
    return (plan * (f[:, None] + g + posed.sizes)).sum() / (posed.mass * got["eps"])


def _exact(case, problem, got, posed, plan):
    f, g = got["f"][posed.rows, None], got["g"][posed.columns]
    bound = 4 * FEW_ULPS * case.ulp * (np.abs(f).max() + np.abs(g).max() + posed.sizes) + 1e-300
    yield from compare("f + g <= C", np.maximum(f + g - posed.cost, 0), 0 * bound, bound)


def _sinkhorn(case, problem, got, posed, plan):
    eps, mass, f, g = got["eps"], posed.mass, got["f"][posed.rows], got["g"][posed.columns]
    claimed = partial.Partial(posed.cost, posed.a, posed.b, mass, eps, f, g)
    rounding = FEW_ULPS * case.ulp * (1 + _exponent_sizes(case, got, posed, plan))
    if rounding > 0.1:  # The potentials have too few digits to say anything of the plan.
        return
    share = TOL_FACTOR * case.tol + rounding
    yield from compare("plan", plan, claimed.plan, share * mass, np.sum)
    logs = got["log_plan"][posed.pairs]
    yield from compare("exp of log_plan", np.exp(logs), plan, share * mass, np.sum)
    if (np.isinf(logs) != np.isinf(posed.cost)).any():
        yield Fault("log_plan is not -inf at just the forbidden pairs")
    yield from compare(
        "max f", f.max(), g.max(), share * eps + FEW_ULPS * case.ulp * np.abs(f).max()
    )

    # Each side's sums must be those of its best response to the other.
    columns = claimed._best(posed.cost.T, f, posed.b, posed.a)
    wanted = partial.Partial(posed.cost, posed.a, posed.b, mass, eps, f, columns).plan.sum(0)
    if (residual := np.abs(wanted - plan.sum(0)).sum() / mass) > got["error"] + 4 * rounding:
        yield Fault(
            "error is below the plan's distance from its targets", f"{got['error']} {residual}"
        )
    if "iters" in case.options:
        found = claimed.iterated(0 * f)
        for _ in range(case.options["iters"] - 1):
            found = found.iterated(found.f)
        far = (
            FEW_ULPS * case.ulp * posed.sizes.max() / eps
        )  # Early steps may pass through any cost.
        yield from compare("the iterated plan", plan, found.plan, (share + far) * mass, np.sum)
    else:
        yield from compare("the next plan", plan, claimed.iterated(f).plan, share * mass, np.sum)
    size = (plan * posed.sizes).sum() + eps * mass * (1 + np.abs(np.log(plan[plan > 0])).max())
    size += mass * (abs(f.max()) + abs(g.max())) + posed.a @ (f.max() - f) + posed.b @ (g.max() - g)
    for name, value in claimed.values(plan).items():
        yield from compare(name, got[name], value, TOL_FACTOR * case.tol * (size + abs(value)))
    plan = plan if "iters" in case.options else claimed.plan  # Right at light rows too.
    heavy = plan.sum(1) > 1e-6 * mass
    v = problem["v"].reshape(posed.shape[1], -1)[posed.columns]
    means = plan[heavy] @ v / plan[heavy].sum(1, keepdims=True)
    yield from compare("project", got["project"][posed.rows][heavy], means, share * np.abs(v).max())


def _gradient(case, problem, got, posed):
    name = case.gradient[0]

    def evaluate(near):
        there = Posed(case, near)
        if case.how["of"] == "emd":
            return partial.least_cost(there.cost, there.a, there.b, there.mass)[0]
        found = there.entropic(near["eps"])
        if "iters" in case.options:
            found.f = 0 * there.a
            for _ in range(case.options["iters"]):
                found = found.iterated(found.f)
        else:
            found = found.solved(got["f"].ravel()[there.rows])
        plan, f, g = np.zeros(there.shape, found.f.dtype), *(0 * got[x].ravel() for x in "fg")
        plan[there.pairs], f[there.rows], g[there.columns] = found.plan, found.f, found.g
        fields = {
            "plan": plan,
            "f": f,
            "g": g,
            "marginal_a": plan.sum(1),
            "marginal_b": plan.sum(0),
        }
        return (fields | found.values(found.plan))[name]

    spread = np.ptp(posed.cost[np.isfinite(posed.cost)]) or 1
    step = problem.get("eps", spread)
    unit = {"v": posed.mass * (step + spread), "f": step + spread, "g": step + spread}
    rounding = case.ulp * posed.sizes.max() / step
    yield from judge_gradient(
        case, problem, got, evaluate, step, unit.get(name[0], posed.mass), rounding
    )
