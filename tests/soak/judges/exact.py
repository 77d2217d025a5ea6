"""The exact solvers and the distances, which have no tol but only rounding."""

import functools
from fractions import Fraction

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..references import costs, exact
from ..references.entropic import WIDE_ULP
from .common import FEW_ULPS, Fault, centred, compare, judge_gradient
from .sinkhorn import flattened, junk_points, moved_cells, products


def rounding(case):
    """The relative accuracy of an exact result."""
    return 4 * FEW_ULPS * case.ulp + 1e-12


class Reference:
    def __init__(self, case, problem, p=1):
        self.cost = costs.matrix(case, problem) ** p
        self.a, self.b = costs.weights(problem, self.cost.shape)
        self.pairs = np.ix_(self.a > 0, self.b > 0)
        # The simplex gets the weights as they were given, and scales b without rounding.
        a, b = (w[w > 0] for w in costs.weights(problem, self.cost.shape, balanced=False))
        large = "assignment" in case.how
        vertex = exact.assign(self.cost) if large else exact.solve(self.cost[self.pairs], a, b)
        self.vertex, self.value, self.mass = vertex, vertex.value, a.sum()
        self.work = (vertex.plan * costs.sizes(case, problem, self.cost)[self.pairs]).sum()
        # Rounding the weights moves the value by the duals, but equal weights round alike.
        equal = np.array_equal(np.sort(a), np.sort(b)) or "a" not in problem
        self.sway = (
            0 if equal else a @ centred(vertex.f, a) + self.b[self.b > 0] @ centred(vertex.g, b)
        )


def emd(case, problem, got):
    reference, share = Reference(case, problem), rounding(case)
    cost, a, b, pairs = reference.cost, reference.a, reference.b, reference.pairs
    allowed = share * reference.work + FEW_ULPS * case.ulp * reference.sway + 1e-300
    if case.gradient:
        yield from compare("value", got["value"], reference.value, allowed)
        yield from _gradient(case, problem, got, reference)
        return
    got = flattened(got, cost.shape)
    if not got["converged"]:
        return
    plan, mass = got["plan"], reference.mass
    residual = (np.abs(plan.sum(1) - a).sum() + np.abs(plan.sum(0) - b).sum()) / mass
    if not (residual <= got["error"] + FEW_ULPS * case.ulp and got["error"] <= share):
        yield Fault(
            "error is below the plan's, or above rounding", f"{got['error']} for {residual}"
        )
    if (plan < 0).any() or plan[(np.outer(a, b) == 0) | (cost == np.inf)].any():
        yield Fault("plan is negative, or not 0 at a zero weight or a forbidden pair")
    for name in "value", "value_linear", "value_entropy":
        yield from compare(name, got[name], reference.value, allowed)
    yield from compare("the plan's cost", plan[plan > 0] @ cost[plan > 0], reference.value, allowed)

    def operand(name):
        return problem[name].reshape(len(b if name == "v" else a), -1)

    yield from products(got, operand, share, 0)
    yield from moved_cells(case, problem, got)
    yield from _sparse(got, plan)
    f, g, sizes = got["f"][a > 0], got["g"][b > 0], costs.sizes(case, problem, cost)
    excess = np.maximum(f[:, None] + g - cost[pairs], 0)
    bound = share * (np.abs(f)[:, None] + np.abs(g) + sizes[pairs] + reference.work / mass)
    yield from compare("f + g <= C", excess, 0 * bound, bound + 1e-300)
    allowed += share * (a[a > 0] @ np.abs(f) + b[b > 0] @ np.abs(g))
    yield from compare("the dual value", a[a > 0] @ f + b[b > 0] @ g, reference.value, allowed)
    yield from _project(case, problem, got, reference, operand("v")[b > 0])


def _gradient(case, problem, got, reference):
    def value(moved):
        return Reference(case, moved).value

    unit = reference.work + reference.sway * (case.gradient[1] in ("a", "b"))
    step, cost_rounding = (
        reference.work / reference.mass or 1,
        _has_two_kinks(case, problem, reference),
    )
    yield from judge_gradient(case, problem, got, value, step, unit, cost_rounding)


def _has_two_kinks(case, problem, reference):
    """Whether plans tie, and one of them may use a pair at which the metric has no slope.

    The manual promises the chain rule through one optimal plan, with 0 for such a pair. The two
    kinks can cancel in the value, whose slope is then another.
    """
    metric, vertex = case.how.get("metric"), reference.vertex
    if case.gradient[1] not in "xy" or metric not in ("cityblock", "euclidean") or vertex.f is None:
        return False
    cost, same = reference.cost[reference.pairs], problem["x"][:, None] == problem["y"]
    kinked = (same.any(-1) if metric == "cityblock" else same.all(-1))[reference.pairs]
    tight = cost - vertex.f[:, None] - vertex.g <= FEW_ULPS * WIDE_ULP * cost.max()
    return tight.sum() >= sum(cost.shape) and (tight & kinked).any()


def _sparse(got, plan):
    rebuilt = np.zeros_like(plan)
    np.add.at(rebuilt, (got["rows"], got["columns"]), got["masses"])
    yield from compare("sparse_plan", rebuilt, plan, 0)
    if "assignment" in got:
        yield from compare("assignment", got["assignment"], plan.argmax(1), 0)


def _project(case, problem, got, reference, v):
    """A row goes where its mass does. Without mass, it goes where C - g is least."""
    columns, share = reference.b > 0, rounding(case)
    plan, g = got["plan"][:, columns], got["g"][columns]
    sent, bound = plan.sum(1) > 0, share * np.abs(v).max()
    expected = plan[sent] @ v / plan[sent].sum(1, keepdims=True)
    yield from compare("project", got["project"][sent], expected, bound)
    cost = reference.cost[:, columns]
    sizes = costs.sizes(case, problem, reference.cost)[:, columns]
    judged = ~sent & (cost > -1e29).all(1) & (cost < 1e29).any(1) & ~junk_points(problem, "x")
    for row in np.flatnonzero(judged):
        cost_rounding = share * (sizes[row] + np.abs(g))
        best = v[cost[row] - g - cost_rounding <= (cost[row] - g + cost_rounding).min()]
        nearest = np.clip(got["project"][row], best.min(0), best.max(0))
        yield from compare("project at a row without mass", got["project"][row], nearest, bound)


def certify(case, problem, got):
    """The bounds hold with no tolerance, beyond the rounding of the reference's own costs.

    They are for the cost as it is computed, and a cosine's points are rounded when normalised.
    """
    reference = Reference(case, problem)
    own, lower, upper = FEW_ULPS * WIDE_ULP * reference.work, got["lower"], got["upper"]
    if case.how.get("metric") in costs.ANGULAR:
        own += FEW_ULPS * case.ulp * reference.work
    detail = f"{lower} <= {reference.value} <= {upper}"
    if np.isnan(lower) or np.isnan(upper):
        yield Fault("a bound is NaN", detail)
    elif not lower - own <= reference.value <= upper + own:
        yield Fault(f"the bounds from {case.how['of']} residual the value", detail)
    elif case.how["of"] == "emd" and np.isfinite(reference.cost[reference.pairs]).all():
        largest = costs.sizes(case, problem, reference.cost)[reference.pairs].max()
        if upper - lower > 10 * rounding(case) * reference.mass * largest + 1e-30:
            yield Fault("the bounds from emd are far apart", detail)


def wasserstein_distance(case, problem, got):
    p, sliced = case.options["p"], "directions" in case.options
    a, b = costs.weights(problem, (len(problem["x"]), len(problem["y"])), balanced=False)
    x, y, a, b = problem["x"][a > 0], problem["y"][b > 0], a[a > 0], b[b > 0]

    def distance(problem):
        if not sliced:
            reference = Reference(case, problem, p)
            return (reference.value / reference.mass) ** (1 / p)
        weights = costs.weights(problem, (len(problem["x"]), len(problem["y"])), balanced=False)
        rng, count = np.random.default_rng(case.options["seed"]), case.options["directions"]
        lines = rng.standard_normal((count, x.shape[1]))
        lines /= np.linalg.norm(lines, axis=1, keepdims=True)
        sides = [lines @ (problem[k][w > 0] - x[0]).T for k, w in zip("xy", weights, strict=True)]
        positive = [w[w > 0] for w in weights]
        return np.mean(
            [exact.on_line(*pair, *positive, p) for pair in zip(*sides, strict=True)]
        ) ** (1 / p)

    expected = distance(problem)
    allowed = rounding(case) * expected + 1e-30
    if sliced:  # A projection is rounded at the size of its point's offset from the data's mean.
        offsets = np.abs(np.concatenate([x, y]) - (a @ x / a.sum() + b @ y / b.sum()) / 2).sum(1)
        shares = np.concatenate([a / a.sum(), b / b.sum()])
        allowed += FEW_ULPS * case.ulp * (shares @ offsets**p) ** (1 / p)
    yield from _judge_distance(case, problem, got, distance, expected, allowed, p)


def _judge_distance(case, problem, got, distance, expected, allowed, p):
    """The value of a Wasserstein distance of order p, and its gradient if one was taken."""
    if abs(got["value"] - expected) > allowed and "a" in problem:
        allowed += _effect_of_rounded_weights(case, problem, distance, expected)
    yield from compare("value", got["value"], expected, allowed)
    if "gradient" in got and expected > 1e3 * allowed:  # At 0 there is a kink.
        cost_rounding = allowed / expected * p
        yield from judge_gradient(case, problem, got, distance, expected, expected, cost_rounding)


def _effect_of_rounded_weights(case, problem, distance, expected):
    """How far the distance moves if the weights are rounded anew. Equal ones round alike."""
    if np.array_equal(*(np.sort(problem[name][problem[name] > 0]) for name in "ab")):
        return 0
    noise = np.random.default_rng(0).uniform(-1, 1, (4, len(problem["a"]))) * FEW_ULPS * case.ulp
    moved = [problem | {"a": problem["a"] * (1 + change)} for change in (*noise, *-noise)]
    return max(abs(distance(other) - expected) for other in (*moved, _evened(case, problem)))


def _evened(case, problem):
    """The problem with equal shares wherever those of a and b differ by rounding alone.

    The root has a cusp there, which random roundings never meet.
    """
    a, b = (problem[name] / problem[name].sum() for name in "ab")
    if a.shape != b.shape:
        return problem
    close = np.abs(a - b) <= FEW_ULPS * case.ulp * a
    return problem | {"a": a, "b": np.where(close, a, b)}


# An assignment: that it is one, and as cheap as SciPy's.

SENTINEL = 1e9


def assign(case, problem, got):
    cost, found = problem["cost"], got["value"]
    rows, columns = (
        np.flatnonzero(problem.get(name, np.ones(size)))
        for name, size in zip(("rows", "columns"), cost.shape, strict=True)
    )
    matched = np.flatnonzero(found != -1)
    partners = {*found[matched]}
    limit, most = case.options.get("limit"), min(len(rows), len(columns))
    complete = len(matched) == len(partners) and (limit is not None or len(matched) == most)
    if not (complete and {*matched} <= {*rows} and partners <= {*columns}):
        yield Fault("not a matching of the smaller side", f"{found}")
        return
    part, ours = cost[np.ix_(rows, columns)], cost[matched, found[matched].astype(int)]
    small_part = _with_small_sentinels(part)
    if limit is not None:
        if not (ours.astype(float) < limit).all():
            yield Fault("a pair is not below the limit", f"{ours}")
        # A point that stays unmatched pays the limit, as if it had a partner at that cost.
        part, ours = (
            np.minimum(part.astype(float), limit),
            np.append(ours, [limit] * (most - len(ours))),
        )
        small_part = _with_small_sentinels(part)
        outweighing = 4 * most * np.abs(small_part[small_part < np.inf]).max(initial=0) or 1
        small_part[small_part == np.inf] = outweighing
    best = part[linear_sum_assignment(small_part)]
    if (ours == np.inf).sum() != (best == np.inf).sum():
        yield Fault("not as many pairs as possible", f"{found}")
        return
    ours, best = ours[ours < np.inf], best[best < np.inf]
    # Sentinels that both pay cancel exactly, and then the small costs are what counts.
    excess = sum(map(Fraction, ours.astype(float))) - sum(map(Fraction, best.astype(float)))
    # Beside a sentinel that is paid, a cost keeps at least six digits.
    small = np.abs(best[np.abs(best) < SENTINEL])
    cost_rounding = min(np.abs(best).sum(), small.sum() * 2.0**32)
    if excess > float(FEW_ULPS * 2.0**-52 * cost_rounding):
        yield Fault("the total cost is off", f"{ours}, not {best}")


def _with_small_sentinels(cost):
    """The cost with each sentinel just large enough to outweigh all smaller ones, for SciPy."""
    cost, sizes = cost.astype(float), np.abs(cost.astype(float))
    lowered, top = cost.copy(), sizes[sizes < SENTINEL].max(initial=0) or 1
    for size in np.unique(sizes[(sizes >= SENTINEL) & (sizes < np.inf)]):
        top = min(4 * len(cost) * top, size)
        lowered[sizes == size] = top * np.sign(cost[sizes == size])
    return lowered


# The circle, the caller's own directions, and Gaussians.


def _sides(problem):
    a, b = costs.weights(problem, (len(problem["x"]), len(problem["y"])), balanced=False)
    return problem["x"][a > 0], problem["y"][b > 0], a[a > 0], b[b > 0]


def _distance(case, problem, got, distance, sizes):
    """``sizes`` holds, for each point of x and then of y, the length at which it is rounded."""
    p, (*_, a, b), expected = case.options["p"], _sides(problem), distance(problem)
    shares = np.concatenate([a / a.sum(), b / b.sum()])
    allowed = (
        rounding(case) * expected + FEW_ULPS * case.ulp * (shares @ sizes**p) ** (1 / p) + 1e-30
    )
    yield from _judge_distance(case, problem, got, distance, expected, allowed, p)


def circle(case, problem, got):
    def distance(problem):
        x, y, a, b = _sides(problem)
        return exact.on_circle(x[:, 0], y[:, 0], a, b, **case.options)

    sizes = np.minimum(np.abs(np.concatenate(_sides(problem)[:2])[:, 0]), case.options["period"])
    yield from _distance(case, problem, got, distance, sizes)


def own_directions(case, problem, got):
    p, (x, y, a, b) = case.options["p"], _sides(problem)

    def distance(problem):
        (x, y, a, b), lines = _sides(problem), problem["directions"]
        lines = lines / np.sqrt((lines**2).sum(1, keepdims=True))
        values = [exact.on_line((x - x[0]) @ u, (y - x[0]) @ u, a, b, p) for u in lines]
        return np.mean(values) ** (1 / p)

    sizes = np.abs(np.concatenate([x, y]) - (a @ x / a.sum() + b @ y / b.sum()) / 2).sum(1)
    yield from _distance(case, problem, got, distance, sizes)


def _gaussian(name, problem):
    L, M, mean_a, mean_b = (problem[k] for k in ("factor_a", "factor_b", "mean_a", "mean_b"))
    if name == "value":
        return np.sqrt(exact.bures(L, M) ** 2 + np.sum((mean_b - mean_a) ** 2))
    matrix = exact.gaussian_map(L, M)
    return matrix if name == "matrix" else mean_b - mean_a @ matrix


def gaussian_transport(case, problem, got):
    """A map is right if it reaches the second Gaussian, at the cost of the distance."""
    L, M, T = problem["factor_a"], problem["factor_b"], got["matrix"]
    size, expected = np.sqrt(np.sum(L**2) + np.sum(M**2)), _gaussian("value", problem)
    values = [np.linalg.svd(x.astype(float), compute_uv=False) for x in (L, M)]
    values = [x[x > 1e-12 * x[0]] for x in values]
    # The least variance is rounded at the size of the largest, and its root magnifies that.
    condition = max((x[0] / x[-1] for x in values if len(x)), default=1)
    share = rounding(case) * condition
    yield from compare("value", got["value"], expected, share * size + rounding(case) * expected)
    if (spreads := len(values[1]) > len(values[0])) == got["has_map"] and share * condition < 1:
        yield Fault("has_map is wrong", f"for the ranks {len(values[0])} and {len(values[1])}")
    reached, cost_rounding = T.T @ L, share * size + rounding(case) * np.abs(T.T) @ np.abs(L)
    cost_rounding = cost_rounding.max()
    if not spreads:
        yield from compare(
            "the image's covariance", reached @ reached.T, M @ M.T, cost_rounding * size
        )
    # What the map leaves of the target's variance is spread about it, and is paid for in full.
    paid = np.sum((L - reached) ** 2) + np.sum(M**2) - np.sum(reached**2)
    yield from compare(
        "the map's cost", paid, exact.bures(L, M) ** 2, FEW_ULPS * cost_rounding * size
    )
    reach = np.abs(problem["mean_a"]) @ np.abs(T) + np.abs(problem["mean_b"])
    image = problem["mean_a"] @ T + got["offset"]
    yield from compare("the image's mean", image, problem["mean_b"], rounding(case) * reach)
    if "gradient" in got and expected > 1e3 * share * size:
        name = case.gradient[0]
        unit = reach.max() if name == "offset" else np.abs(_gaussian(name, problem)).max()
        evaluate = functools.partial(_gaussian, name)
        yield from judge_gradient(case, problem, got, evaluate, size, unit, share)
