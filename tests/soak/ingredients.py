"""Random weights, points and costs, both ordinary and hostile, from which cases are drawn."""

import numpy as np


def pick(rng, odds):
    """A key of ``odds``, as often as its value says."""
    left = rng.random() * sum(odds.values())
    for key, share in odds.items():
        left -= share
        if left < 0:
            return key
    return key


def decades(rng, low, high, size=None):
    return 10.0 ** rng.uniform(low, high, size)


def relative_size(rng, tame=False):
    """An eps or a rho, as a multiple of the costs."""
    if tame:
        return decades(rng, -1.3, 1.5)
    return decades(rng, *pick(rng, {(-4, -2): 2, (-2, 0): 5, (0, 2): 1, (2, 8): 2}))


def weights(rng, size, tame=False):
    """Weights of mass 1."""
    style = pick(rng, {"even": 2, "uneven": 5, "orders": 0 if tame else 2, "light": 1})
    w = np.ones(size) if style == "even" else rng.uniform(0.1, 1, size)
    if style == "orders":
        w = decades(rng, -12, 0, size)
    if style == "light":
        w[-1] = decades(rng, -3 if tame else -9, -2)
    if rng.random() < 0.3:
        w[rng.permutation(size)[: rng.integers(size)]] = 0
    return w / w.sum()


def weight_pair(rng, n, m, balanced, tame=False):
    a, b = weights(rng, n, tame), weights(rng, m, tame)
    if n == m and rng.random() < 0.3:  # Little or nothing has to move.
        b = a * (1 + pick(rng, {0: 1, 1e-3: 1, 1: 1}) * rng.random(n) * (a < a.max()))
        b = b / b.sum() if (a != b).any() else b
    mass = decades(rng, -6, 6) if rng.random() < 0.2 else 1.0
    return a * mass, b * mass * (1 if balanced or rng.random() < 0.4 else decades(rng, -2, 2))


def points(rng, n, m, d, tame=False):
    x, y = rng.normal(size=(n, d)), rng.normal(size=(m, d))
    style = pick(rng, {"normal": 6, "apart": 2, "close": 1, "clusters": 1, "lattice": 1})
    if style == "apart":
        y += rng.normal(size=d) * decades(rng, 0, 1)
    if style == "close":
        k = min(n, m)
        y[:k] = x[:k] + y[:k] * pick(rng, {0: 1, 1e-3: 1, 0.1: 1})
    if style == "clusters":
        gap = rng.normal(size=d) * decades(rng, 0.5, 1 if tame else 2)
        x[: n // 2] += gap
        y[: m // 2] += gap
    if style == "lattice":
        x, y = np.round(2 * x) + 0.5, np.round(2 * y) + 0.5
    if not tame and rng.random() < 0.15:
        far, sides = (
            rng.normal(size=d) * decades(rng, 1, 9 if rng.random() < 0.3 else 5),
            rng.random(),
        )
        x[-1] = far if sides < 0.75 else x[-1]
        y[-1] = far if sides > 0.25 else y[-1]
    offset = rng.normal(size=d) * decades(rng, 1, 5) if rng.random() < 0.15 else 0
    scale = decades(rng, -3, 3) if rng.random() < 0.3 else 1
    return (x + offset) * scale, (y + offset) * scale


def cost_matrix(rng, n, m, tame=False):
    style = pick(rng, {"uniform": 3, "signed": 2, "ties": 1, "distances": 3, "diagonal": 1})
    cost = rng.random((n, m))
    if style == "signed":
        cost = rng.normal(size=(n, m))
    if style == "ties":
        cost = np.floor(4 * cost)
    if style == "distances":
        cost = ((rng.normal(size=(n, 1, 2)) - rng.normal(size=(m, 2))) ** 2).sum(-1)
    if style == "diagonal":
        cost = (1 + cost) * (1 - np.eye(n, m))
    if not tame and rng.random() < 0.15:
        far, where = decades(rng, 2, 8), pick(rng, {"row": 1, "pair": 1, "entries": 1})
        if where == "entries":
            cost[rng.random((n, m)) < 0.15] = far
        else:
            cost[-1, : m - (where == "pair")] += far
            cost[:-1, -1] += far * (where == "pair")
    if rng.random() < 0.15:
        cost += decades(rng, 1, 2 if tame else 5) * pick(rng, {1: 4, -1: 1})
    return cost * (decades(rng, -6, 6) if rng.random() < 0.3 else 1)


def distort_points(rng, x, y):
    """Shift one cloud, or put a few points far away, or at a number that stands for none."""
    size, style = x.std() or 1.0, pick(rng, {"shift": 2, "outliers": 2, "sentinel": 1})
    points = y if rng.random() < 0.5 else x
    few = rng.permutation(len(points))[: rng.integers(1, 4)]
    if style == "shift":
        points += size * decades(rng, 1, 3) * rng.normal(size=x.shape[1])
    elif style == "outliers":
        points[few] += size * decades(rng, 1, 4) * rng.normal(size=points[few].shape)
    else:
        points[few] = pick(rng, {9999: 1, -9999: 1})


def distort_costs(rng, cost):
    """Add a constant to each row and column, or write a huge cost for some unwanted pairs."""
    (n, m), size = cost.shape, cost.std() or 1.0
    if rng.random() < 0.4:
        cost += size * decades(rng, 1, 3) * (rng.normal(size=(n, 1)) + rng.normal(size=m))
    else:
        cost[rng.random((n, m)) < rng.uniform(0.05, 0.6)] = pick(rng, {1e6: 1, 1e9: 2, 1e18: 1})


def forbid(rng, cost, a, b):
    """Forbid pairs at random, but spare a band about one plan, so that rounding leaves a plan."""
    spans = []
    for w in a, b:
        order, ends = rng.permutation(len(w)), np.empty(len(w))
        ends[order] = np.cumsum(w[order]) / w.sum()
        spans.append((ends - w / w.sum(), ends))
    (low_a, high_a), (low_b, high_b) = spans
    spared = (low_a[:, None] < high_b + 1e-3) & (low_b < high_a[:, None] + 1e-3)
    cost[~spared & (rng.random(cost.shape) < rng.uniform(0.2, 0.9))] = np.inf


def junk(rng):
    return pick(rng, {np.nan: 3, np.inf: 1, -np.inf: 1, 1e30: 1, -1e30: 1})


def axis(rng, size, scale, tame=False):
    steps = np.ones(size) if rng.random() < 0.6 else rng.uniform(0.3, 1.7, size)
    offset = decades(rng, 1, 4) if not tame and rng.random() < 0.15 else 0
    return (np.cumsum(steps) + offset) * scale


def spread(cost, a, b):
    """A size of the differences between costs that outliers do not move."""
    costs = cost[a > 0][:, b > 0]
    costs = np.sort(costs[np.isfinite(costs)]).astype(float)
    gaps = costs[costs > costs[0]] - costs[0] if costs.size else costs
    return gaps[len(gaps) // 3] if gaps.size else np.abs(costs).max(initial=0) or 1.0


# Input in float16, which otxp computes with and returns as float32.

# One in so many of the cases that can take half precision does.
HALVED_EVERY = 3


def halve(case, *names):
    """Round these inputs to float16, if the library has it and no gradient would get that dtype."""
    fits = case.library in ("numpy", "torch") and case.dtype == "float32" and not case.gradient
    if (
        not fits
        or case.how.get("points")
        or np.random.default_rng([case.number, 16]).integers(HALVED_EVERY)
    ):
        return
    largest = np.finfo(np.float16).max
    for problem in case.problems:
        for name in names:
            x = problem[name]
            problem[name] = np.where(np.isinf(x), x, x.clip(-largest, largest)).astype(np.float16)


# What callers do with any function: they reuse their buffers, and hold half precision. These go by
# the case's number and take no random draw, which leaves all other cases as they are.

REUSE_EVERY, HALF_EVERY = 7, 11
# The arrays that decide a call's dtype.
DATA = "cost", "x", "y", "cx", "cy", "clouds"


def choose_habits(case):
    # JAX's arrays cannot be written to, and a new dtype would be a new program. A gradient has
    # the dtype of its input, and torch refuses one if an input has changed.
    if case.form is not None or case.gradient:
        return
    case.how["reuse"] = case.number % REUSE_EVERY == 3
    plain = case.dtype == "float32" and case.library != "strict" and not case.how.get("points")
    # A stale start is computed from multiples of the costs, which might overflow.
    if plain and case.number % HALF_EVERY in (2, 3) and case.how.get("init") != "stale":
        _round_to_half(
            case, "bfloat16" if case.library == "torch" and case.number % 2 else "float16"
        )


def _round_to_half(case, half):
    """Unless a value would overflow or vanish, which could leave the problem without an answer."""
    given = [(p, name) for p in case.problems for name in DATA if name in p]
    if not given or any(p[name].dtype != np.float32 for p, name in given):
        return
    rounded = [_rounded(p[name], half) for p, name in given]
    for (p, name), new in zip(given, rounded, strict=True):
        if (np.isinf(new) != np.isinf(p[name])).any() or ((new == 0) != (p[name] == 0)).any():
            return
    for (p, name), new in zip(given, rounded, strict=True):
        p[name] = new
    case.how["half"] = half


def _rounded(x, half):
    if half == "float16":
        return x.astype(half).astype(np.float32)
    return (x.view(np.uint32) & 0xFFFF0000).view(np.float32)
