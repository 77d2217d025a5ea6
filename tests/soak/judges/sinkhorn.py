"""Every member of an entropic `Solution`, and the Sinkhorn divergence."""

import numpy as np

import otxp

from ..case import WIDE
from ..references import costs, entropic
from ..references.entropic import NoReferenceError
from .common import FEW_ULPS, TOL_FACTOR, Allowance, Fault, compare, judge_gradient

# A point whose weight is far below tol does not show in `error`. Its potential must still be the
# soft minimum over the other side, to this many times eps.
LIGHT = 0.1


def rhos(case, problem):
    rho = problem.get("rho", np.inf)
    sides = {"each": (rho, problem.get("rho2")), "rows": (rho, np.inf), "columns": (np.inf, rho)}
    return sides.get(case.how["rho"], (rho, rho))


class Reference:
    """The answer to one problem, with its zero weights put back."""

    def __init__(self, case, problem, eps, hint=None):
        self.problem, self.cost = problem, costs.matrix(case, problem)
        self.a, self.b = costs.weights(problem, self.cost.shape, not case.how["rho"])
        self.rows, self.columns = self.a > 0, self.b > 0
        self.pairs = np.ix_(self.rows, self.columns)
        inputs = self.cost[self.pairs], self.a[self.rows], self.b[self.columns]
        start = entropic.Transport(*inputs, eps, rhos(case, problem))
        self.iters = case.options.get("iters")
        if self.iters:
            f = problem.get("f0", 0 * self.a).ravel()[self.rows]
            self.truth = entropic.plain_iterations(start, f, self.iters)
        else:
            self.truth = entropic.solve(start, None if hint is None else hint[self.columns])
        self.plan = np.zeros_like(self.cost)
        self.plan[self.pairs] = self.truth.plan

    def member(self, name):
        """Flat over a grid's cells, and 0 at zero weights."""
        if name in ("f", "g", "project"):
            present = self.columns if name == "g" else self.rows
            inner = getattr(self.truth, name, None)
            if name == "project":
                inner = self.truth.shares @ self.operand("v")[self.columns]
            result = np.zeros(present.shape + inner.shape[1:], inner.dtype)
            result[present] = inner
            return result
        if name.startswith("value"):
            return getattr(self.truth, "primal_value" if name == "value" and self.iters else name)
        if name.startswith("apply"):
            return (
                self.plan @ self.operand("v")
                if name == "apply"
                else self.plan.T @ self.operand("u")
            )
        return self.plan if name == "plan" else self.plan.sum(int(name == "marginal_a"))

    def operand(self, name):
        return self.problem[name].reshape(len(self.b if name == "v" else self.a), -1)


def judge(case, problem, got):
    cost = costs.matrix(case, problem)
    a, b = costs.weights(problem, cost.shape, not case.how["rho"])
    got = flattened(got, cost.shape)
    iters = case.options.get("iters")
    yield from _of_the_cost(case, problem, got, cost, np.outer(a, b))
    if got["converged"] and not got["error"] <= case.tol * (1 + case.ulp):
        yield Fault("converged with error above tol", f"{got['error']}")
    if not got["converged"] and not iters:
        if np.isfinite(got["plan"]).all():
            yield from honest_error(case, problem, got, a, b)
        return
    yield from _eps(case, problem, got, cost, a, b)
    if not got["eps"] > 0:
        return
    reference = Reference(case, problem, problem.get("eps", got["eps"]), got["g"])
    truth, sizes = reference.truth, costs.sizes(case, problem, cost)
    if not got["converged"] and not truth.plan.sum() < np.finfo(case.dtype).max * 1e-12:
        return  # With rho, negative costs can ask for more mass than the dtype holds.
    allowed = Allowance(case, truth, sizes[reference.pairs])

    yield from honest_error(case, problem, got, a, b)
    scale = max(allowed.mass / allowed.moved, 1) if got["n_iter"] >= case.options["max_iter"] else 1
    yield from compare("plan", got["plan"], reference.plan, allowed.plan * scale, np.sum)
    if got["plan"][(np.outer(a, b) == 0) | (cost == np.inf)].any():
        yield Fault("plan is not 0 at a zero weight or a forbidden pair")
    yield from _log_plan(case, got, reference, sizes, allowed.plan * scale)
    yield from products(got, reference.operand, TOL_FACTOR * case.tol, allowed.tiny)
    yield from moved_cells(case, problem, got)
    bounds = {}
    for name in "value", "value_linear", "value_entropy":
        expected = reference.member(name)
        more = abs(expected - truth.value_linear)
        more += truth.eps * allowed.moved if name == "value_entropy" else 0
        bounds[name] = allowed.value(more), allowed.work + more
        own = 0 if name == "value" else allowed.own_plan
        yield from compare(name, got[name], expected, bounds[name][0] + own)
    yield from _potentials(case, got, reference, sizes, allowed)
    if "gradient" in got:
        yield from _gradient(case, problem, got, reference, allowed, bounds)


def _of_the_cost(case, problem, got, cost, weights):
    """No more than half of the weight lies on either side of the median."""
    rounding = FEW_ULPS * case.ulp * costs.sizes(case, problem, cost)
    if "matrix" in got:
        pairs = weights > 0
        yield from compare("matrix", got["matrix"][pairs], cost[pairs], 4 * rounding[pairs])
    if "median" in got:
        weights = np.where(np.isfinite(cost), weights, 0)
        sides = cost + 4 * rounding < got["median"], cost - 4 * rounding > got["median"]
        shares = [weights[side].sum() / weights.sum() for side in sides]
        if not (got["median"] > 0 and max(shares) <= 0.5 + FEW_ULPS * case.ulp):
            yield Fault("the median is off", f"{got['median']} has {shares} on its sides")


def moved_cells(case, problem, got):
    """On a grid, `transport` is the mean of the cells under each row of the plan."""
    if "transport" not in got or not np.isfinite(plan := got["plan"]).all():
        return
    cells, masses = costs.cells(problem), plan.sum(1, keepdims=True)
    moved = got["transport"].reshape(cells.shape)
    share = TOL_FACTOR * case.tol * np.ptp(cells) + FEW_ULPS * case.ulp * np.abs(cells).max()
    allowed = share * plan.sum() + np.finfo(case.dtype).tiny / case.ulp * np.abs(cells).max()
    yield from compare("transport", masses * moved, plan @ cells, allowed, np.sum)


def flattened(got, shape):
    """The outputs with a grid's cells in a row."""
    vectors = {name: got[name].ravel() for name in ("f", "g", "marginal_a", "marginal_b")}
    sides = {"apply": 0, "project": 0, "apply_transpose": 1}
    return got | vectors | {name: got[name].reshape(shape[k], -1) for name, k in sides.items()}


def products(got, operand, share, tiny):
    """Sums and products must be those of the plan that is returned, which is judged itself."""
    plan, u, v = got["plan"], operand("u"), operand("v")
    if not np.isfinite(plan).all():
        return
    allowed = share / TOL_FACTOR * plan.sum() + tiny
    yield from compare("marginal_a", got["marginal_a"], plan.sum(1), allowed, np.sum)
    yield from compare("marginal_b", got["marginal_b"], plan.sum(0), allowed, np.sum)
    yield from compare("apply", got["apply"], plan @ v, allowed * np.abs(v).max() * 2, np.sum)
    allowed = allowed * np.abs(u).max() * 2
    yield from compare("apply_transpose", got["apply_transpose"], plan.T @ u, allowed, np.sum)
    if "mass" in got:
        yield from _selections(got, plan, share * plan.sum() + tiny)


def _selections(got, plan, allowed):
    n, m = plan.shape
    table = [[plan[i::3, j::2].sum() for j in range(min(m, 2))] for i in range(min(n, 3))]
    yield from compare("table", got["table"], np.array(table), allowed, np.sum)
    product = got["sparse apply"].reshape(n, 2)
    yield from compare("sparse apply", product, plan @ np.eye(m, 2), allowed, np.sum)
    for name, expected in (
        ("mass", plan.sum()),
        ("last row", plan[-1]),
        ("first column", plan[:, 0]),
    ):
        yield from compare(name, got[name], expected, allowed, np.sum)
    for name, matrix in ("top", plan), ("top of T", plan.T):
        partners, masses = got[f"{name}, partners"].astype(int), got[f"{name}, masses"]
        for expected in np.take_along_axis(matrix, partners, 1), -np.sort(-matrix)[:, :3]:
            yield from compare(name, masses, expected, allowed, np.sum)
        if not np.diff(np.sort(partners)).all():
            yield Fault(f"{name} repeats a partner", f"{partners}")
    if "drawn rows" not in got:
        return
    drawn = plan[got["drawn rows"].astype(int), got["drawn columns"].astype(int)]
    if plan.sum() > 1e3 * allowed / TOL_FACTOR and not drawn.all():
        yield Fault("sample draws a pair without mass", f"{drawn}")


def _log_plan(case, got, reference, sizes, allowed):
    """It is the plan's where that has mass, and everywhere that of the potentials."""
    logs, a, b, eps = got["log_plan"], reference.a, reference.b, reference.truth.eps
    empty = (np.outer(a, b) == 0) | (reference.cost == np.inf)
    if (logs[empty] != -np.inf).any():
        yield Fault("log_plan is not -inf at a zero weight or a forbidden pair")
    yield from compare("exp of log_plan", np.exp(logs), reference.plan, allowed, np.sum)
    f, g, weights = got["f"][:, None], got["g"], np.log(np.outer(a, b))
    expected = weights + (f + g - reference.cost) / eps
    size = np.abs(weights) + (np.abs(f) + np.abs(g) + sizes) / eps
    # The constant between f and g comes from their means, and is rounded as those are.
    means = np.average(np.abs(f[a > 0, 0]), weights=a[a > 0]) + np.average(
        np.abs(g[b > 0]), weights=b[b > 0]
    )
    bound = TOL_FACTOR * case.tol + case.ulp * (
        FEW_ULPS * size * (reference.iters or 1) + means / eps
    )
    judged = ~empty & (np.abs(expected) < np.finfo(case.dtype).max / 4)
    yield from compare("log_plan", logs[judged], expected[judged], bound[judged])


def _eps(case, problem, got, cost, a, b):
    if "eps" in problem:
        yield from compare("eps", got["eps"], problem["eps"], case.ulp * problem["eps"])
        return
    if not got["eps"] > 0:
        yield Fault("the default eps is not positive", f"{got['eps']}")
    # Outliers may only lower it, and every form of a cost has the default of its matrix.
    most, (expected, noise) = costs.spread(cost, a, b) / 20, default_eps(case, problem, cost, a, b)
    if most > 100 * noise and got["eps"] > 1.2 * most:
        yield Fault("the default eps is too large", f"{got['eps']} for {most}")
    if expected is not None:
        yield from compare("the default eps", got["eps"], expected, 0.01 * expected + noise)


def default_eps(case, problem, cost, a, b):
    """That of the plain matrix on NumPy, or None if rounding may decide it; and that rounding."""
    sizes = costs.sizes(case, problem, cost)[np.ix_(a > 0, b > 0)]
    noise = FEW_ULPS * case.ulp * (a[a > 0] @ sizes @ b[b > 0]) / a.sum() / b.sum()
    plain = (x.astype(case.dtype) for x in (cost, a / a.sum(), b / b.sum()))
    eps = WIDE(otxp.sinkhorn(*plain, iters=1, check=False).eps)
    return eps if min(eps, costs.spread(cost, a, b)) > 100 * noise else None, noise


def honest_error(case, problem, got, a, b):
    """`error` is never below the true residual of the plan that is returned."""
    residual = slack = 0
    for w, potential, rho, axis in zip(
        (a, b), (got["f"], got["g"]), rhos(case, problem), (1, 0), strict=True
    ):
        exponent = np.where(w > 0, -potential / rho, 0) if rho < np.inf else 0
        target = w * np.exp(exponent)
        residual += np.abs(got["plan"].sum(axis) - target).sum()
        slack += FEW_ULPS * case.ulp * (target * (1 + np.abs(exponent))).sum() / 2
    mass = (a.sum() + b.sum()) / 2
    # With rho the targets are rebuilt from the potentials, which are themselves only good to tol.
    slack += case.tol * max(mass, got["plan"].sum()) if case.how["rho"] else 0
    if residual > got["error"] * mass * 1.01 + slack:
        symptom = "error is below the plan's" + ", with rho" * bool(case.how["rho"])
        yield Fault(symptom, f"{got['error']:.3g} for {residual / mass:.3g}")


def _potentials(case, got, reference, sizes, allowed):
    """Each potential is the soft minimum of the other, at light and zero weights too.

    Where the plan nearly falls into blocks, tol does not pin the potentials down, so they are held
    to these equations and not to the reference's values. The same goes for `project`.
    """
    truth, eps = reference.truth, reference.truth.eps
    sides = [(reference.cost, sizes, "f", "g", reference.a, reference.b, truth.rho[0])]
    sides += [(reference.cost.T, sizes.T, "g", "f", reference.b, reference.a, truth.rho[1])]
    if not all(np.isfinite(got[name][w > 0]).all() for _, _, name, _, w, _, _ in sides):
        yield Fault("a potential is not finite", f"{got['f']}, {got['g']}")
        return
    for cost, size, name, other, w, against, rho in sides:
        cost, size, g = cost[:, against > 0], size[:, against > 0], got[other][against > 0]
        # A row of junk, or with no pair allowed, has no soft minimum.
        judged = (w > 0) | ((cost > -1e29).all(1) & (cost < 1e29).any(1))
        judged &= (w > 0) | ~junk_points(reference.problem, "x" if name == "f" else "y")
        cost, size, w, f = cost[judged], size[judged], w[judged], got[name][judged]
        minimum, shares = entropic.softmin(cost, g, against[against > 0], eps)
        cost_rounding = FEW_ULPS * case.ulp * (size + np.abs(g))
        # A pair counts if rounding could give it a share of its row.
        near = (g - cost + cost_rounding + minimum[:, None]) / eps + np.log(
            against[against > 0]
        ) > -30
        cost_rounding = np.where(near, cost_rounding, 0).max(1) + FEW_ULPS * case.ulp * np.abs(
            minimum
        )
        cost_rounding = cost_rounding * (reference.iters or 1)
        if name == "f" or not reference.iters:
            mass = w * np.exp(-f / rho)
            share = np.minimum(TOL_FACTOR * case.tol * allowed.moved / mass, LIGHT)
            light = ~(share < LIGHT)
            share = np.where(light, LIGHT, share)
            expected = minimum / (1 + eps / rho)
            bound = (share * eps + cost_rounding) / (1 + eps / rho) + allowed.tiny
            parts = {"": ~light, " at a light point": light & (w > 0), " at a zero weight": w == 0}
            for label, part in parts.items():
                yield from compare(name + label, f[part], expected[part], bound[part])
        if name == "f":
            v = reference.operand("v")[against > 0]
            share = np.minimum(TOL_FACTOR * case.tol + np.expm1(2 * cost_rounding / eps), 1)
            # A lattice rounds the logs of its sums, which may be as large as the exponents.
            logs = 2.0**-52 * (1e3 + np.abs(g).max() / eps) if case.on_lattice else 0.0
            bound = share[:, None] * np.ptp(v, axis=0) + FEW_ULPS * (case.ulp + logs) * np.abs(
                v
            ).max(0)
            yield from compare("project", got["project"][judged], shares @ v, bound)
    if truth.balanced:
        f, g = got["f"][reference.rows], got["g"][reference.columns]
        bound = (
            TOL_FACTOR * case.tol * (truth.a @ np.abs(f) + truth.b @ np.abs(g) + eps * allowed.mass)
        )
        yield from compare("the potentials' constant", truth.a @ f, truth.b @ g, bound)


def junk_points(problem, name):
    return ~(np.abs(problem[name]) < 1e29).all(1) if name in problem else np.False_


def _gradient(case, problem, got, reference, allowed, bounds):
    output, name = case.gradient
    truth, hint = reference.truth, reference.member("g")
    spread = np.ptp(truth.cost[np.isfinite(truth.cost)])
    if output in ("f", "g", "project") and not case.options.get("iters"):
        # These hang on flows far below tol if the plan nearly falls into blocks.
        links = truth.plan.min() / allowed.moved
        if not links > case.tol / 100:
            return
    step = min(truth.eps, *truth.rho, spread or np.inf)
    if output.startswith("value"):
        unit = bounds[output][1] if name in ("a", "b", "eps", "rho") else allowed.moved * step
        if output != "value" and not truth.balanced:
            unit = bounds[output][1]
    elif output in ("f", "g"):
        unit = step if name in ("cost", "x", "y") else truth.eps + np.abs(got[output]).min()
    else:
        unit = 1 if output == "project" else allowed.moved

    def evaluate(moved):
        return Reference(case, moved, moved["eps"], hint).member(output)

    yield from judge_gradient(case, problem, got, evaluate, step, unit, allowed.rounding)


# The Sinkhorn divergence, whose natural scale does not grow with eps.


def _three_problems(case, problem, eps, hints=(None,) * 3):
    """The problems across, within a and within b."""
    across = Reference(case, problem, eps, hints[0])
    references = [across]
    for points, w, hint in ("x", across.a, hints[1]), ("y", across.b, hints[2]):
        own = {"x": problem[points], "y": problem[points]} if case.kind == "cloud" else {}
        hint = np.zeros_like(w) if hint is None else hint
        references.append(Reference(case, problem | own | {"a": w, "b": w}, eps, hint))
    return references


def _divergence(references):
    # The constants of the three values cancel against the term of the masses.
    across, *within = (r.member("value") - r.truth.eps * r.a.sum() * r.b.sum() for r in references)
    return across - sum(within) / 2


def judge_divergence(case, problem, got):
    eps = problem.get("eps")
    if eps is None:
        cost = costs.matrix(case, problem)
        eps = default_eps(case, problem, cost, *costs.weights(problem, cost.shape))[0]
    if eps is None:
        yield from compare("value", got["value"], got["value"], 0)
        return
    references = _three_problems(case, problem, eps)
    expected = _divergence(references)
    if not all(r.plan.sum() < np.finfo(case.dtype).max for r in references):
        raise NoReferenceError  # With negative costs and a tiny rho, the mass itself overflows.
    sizes = [costs.sizes(case, r.problem, r.cost)[r.pairs] for r in references]
    allowances = [Allowance(case, r.truth, s) for r, s in zip(references, sizes, strict=True)]
    allowed = sum(allowance.value(abs(expected) / 3) for allowance in allowances)
    yield from compare("value", got["value"], expected, allowed)
    if "plan" in got:  # That of `debiased_sinkhorn` within a.
        own, flat = references[1], {name: got[name].ravel() for name in "fg"}
        yield from compare("plan", got["plan"], own.plan, allowances[1].plan, np.sum)
        yield from honest_error(case, problem, got | flat, own.a, own.a)
    if "gradient" in got:
        truth, hints = references[0].truth, [r.member("g") for r in references]
        step = min(eps, *truth.rho, np.ptp(truth.cost) or np.inf)
        unit = abs(expected) + sum(allowance.work for allowance in allowances)
        if case.gradient[1] in "xy":
            unit = step * max(allowance.moved for allowance in allowances)

        def evaluate(moved):
            return _divergence(_three_problems(case, moved, moved["eps"], hints))

        cost_rounding = sum(allowance.rounding for allowance in allowances)
        yield from judge_gradient(case, problem, got, evaluate, step, unit, cost_rounding)
