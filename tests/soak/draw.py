"""From a number to a case. Nothing else decides it, so any case can be run alone.

Start at `draw`, near the end. Before it stands one function for each of otxp's, which fills in a
case. It takes whatever decides a shape or an option from the generator ``form``, and the values
from ``rng``. JAX's cases share a few seeds of ``form``, so that they share compiled programs.
"""

import functools
import itertools
import math

import numpy as np

from . import ingredients
from .case import Case
from .ingredients import decades, forbid, junk, pick, weights
from .references import costs
from .references.gromov import within

# The functions that take two measures, and the helpers that the other functions share.

# Slow cases would take most of the campaign's time, and stopping early must be honest too.
MAX_ITER = 400
# Two in so many cases get a shift, outliers or sentinels.
DISTORTED_EVERY = 13
METRICS = {"sqeuclidean": 8, "euclidean": 3, "cityblock": 2, "cosine": 2, "uphill": 1}
MEMBERS = ["value", "value_linear", "value_entropy", "plan", "f", "g", "marginal_a", "marginal_b"]
MEMBERS += ["apply", "apply_transpose", "project"]


def sinkhorn(case, form, rng):
    shape = _layout(case, form, {"matrix": 9, "cloud": 8, "grid": 3})
    _entropic_options(case, form, {None: 13, "both": 4, "each": 1, "rows": 1, "columns": 1})
    starts = {None: 16, "noise": 2} | ({} if "iters" in case.options else {"good": 1, "stale": 2})
    case.how["init"] = pick(form, starts)
    case.how["columns"] = pick(form, {(): 1, (2,): 1})
    _gradient(case, form, dict.fromkeys(MEMBERS, 1) | {"value": 4})
    _fill(case, form, rng, shape)


def sinkhorn_divergence(case, form, rng):
    if case.form is None and case.number % 4 == 1:
        _on_one_matrix(case, form, rng)
        return
    shape = _layout(case, form, {"cloud": 3, "grid": 1}, large=0.005)
    _entropic_options(case, form, {None: 2, "both": 1})
    case.how["module"] = case.library == "torch" and case.kind == "cloud" and form.random() < 0.4
    _gradient(case, form, {"value": 1})
    _fill(case, form, rng, shape)


def _on_one_matrix(case, form, rng):
    n = _layout(case, form, {"matrix": 1}, large=0)[0]
    _entropic_options(case, form, {None: 2, "both": 1})
    case.how["module"] = False
    _gradient(case, form, {"value": 1})
    if case.gradient and case.gradient[1] == "cost":  # Its judge knows only the pairs of a x b.
        case.gradient = "value", "eps"
    _fill(case, form, rng, (n, n))
    for problem in case.problems:
        cost = np.triu(ingredients.cost_matrix(rng, *n, *n, True), 1).astype(case.dtype)
        if rng.random() < 0.7:
            cost = np.abs(cost)
        problem["cost"] = cost = cost + cost.T
        for name in {"eps", "rho"} & {*problem} - {*case.shared}:
            problem[name] = np.asarray((cost.std() or 1) * decades(rng, -1.5, 1), case.dtype)
        if "a" in problem:
            cost[(problem["a"] == 0) & (problem["b"] == 0)] = ingredients.junk(rng)


def emd(case, form, rng):
    shape = _layout(case, form, {"matrix": 9, "cloud": 9, "grid": 1}, large=0)
    case.options["method"] = pick(form, {"auto": 6, "simplex": 1, "lp": 1})
    case.how["columns"] = pick(form, {(): 1, (2,): 1})
    if case.kind != "grid" and case.form is None and not case.batch and form.random() < 0.004:
        # From this size on the simplex starts from a Sinkhorn solve.
        shape, case.options["method"], case.how["assignment"] = ((410,), (410,)), "auto", True
        case.how.pop("points", None)
    else:
        _gradient(case, form, {"value": 1})
    _fill(case, form, rng, shape)


def certify(case, form, rng):
    shape = _layout(case, form, {"matrix": 9, "cloud": 9, "grid": 2}, large=0)
    case.how["of"] = pick(form, {"sinkhorn": 3, "emd": 1})
    if case.how["of"] == "sinkhorn":
        _entropic_options(case, form, {None: 1})
        # Bounds hold whether or not the solve converged, so there is nothing to warn of.
        case.options |= {"max_iter": pick(form, {3: 1, 100: 3}), "warn": False}
    _fill(case, form, rng, shape)


def wasserstein_distance(case, form, rng):
    shape = _layout(case, form, {"cloud": 1}, large=0, metrics={"euclidean": 1})
    case.options["p"] = pick(form, {1: 4, 2: 4, 1.5: 1, 3: 1, 20: 1})
    if case.function == "sliced_wasserstein_distance":
        case.options |= {"directions": pick(form, {1: 1, 7: 3}), "seed": int(form.integers(99))}
    _gradient(case, form, {"value": 1})
    _fill(case, form, rng, shape)


def _layout(case, form, kinds, large=0.02, metrics=METRICS):
    """Choose the kind of cost, and return n and m, or the grid's shape twice."""
    case.kind = pick(form, kinds)
    size = pick(form, {"tiny": 0.88, "small": 0.1, "large": large})
    if size == "large" and (case.library == "strict" or math.prod(case.batch) > 2):
        size = "small"
    if case.kind == "grid":
        shapes = {
            "tiny": [(2,), (5,), (9,), (2, 3), (3, 3), (1, 4), (4, 3), (2, 2, 2)],
            "small": [(24,), (5, 4), (3, 2, 4)],
            "large": [(130,), (12, 11), (5, 5, 5)],
        }[size]
        return (shapes[form.integers(len(shapes))],) * 2
    n, m = form.integers(*{"tiny": (1, 9), "small": (2, 28), "large": (101, 150)}[size], 2)
    n, m = int(n), int(n if form.random() < 0.3 else m)
    # JAX would compile anew for each number of pairs.
    listable = case.kind == "matrix" and case.function != "sinkhorn_divergence"
    case.how["sparse"] = listable and case.form is None and case.number % 3 == 0
    if case.kind == "cloud":
        case.how["metric"] = metric = pick(form, metrics)
        case.how["stream"] = pick(form, {None: 3, False: 1, True: 3})
        case.how["d"] = pick(form, {1: 3 * (metric != "cosine"), 2: 3, 3: 1, 5: 2, 12: 1})
        if metric != "cosine" and form.random() < 0.06:
            case.how["points"] = _other_points(case, form)
        if metric == "cosine" and case.how["d"] > 2 and case.form is None and case.number % 2:
            case.how["metric"] = "correlation"
        if case.sampled and size != "large":  # Fewer points or dimensions would get no sample.
            n, m, case.how["d"] = n + 10, m + 10, case.how["d"] + 4
    return (n,), (m,)


def _other_points(case, form):
    """Points that are not of the result's dtype, which for integers is the library's default."""
    if case.library in ("numpy", "strict"):
        return "int64" if case.dtype == "float64" else None
    if case.dtype == "float64":
        return None
    return pick(form, {"int32": 1, "host": case.library != "jit"})


def _entropic_options(case, form, rhos):
    case.options["max_iter"] = MAX_ITER
    case.how["eps"] = pick(form, {"default": 1, "number": 4, "array": 3})
    case.how["rho"] = pick(form, rhos)
    if form.random() < 0.2:
        case.options["iters"] = pick(form, {1: 1, 3: 1, 6: 1, 10: 1})
        may_refuse = case.function == "certify" or case.how.get("points")
        case.options["check"] = bool(may_refuse) or form.random() < 0.5
    elif form.random() < 0.1:
        case.options["tol"] = 1e-3 if case.dtype == "float32" else 1e-9
    if form.random() < 0.03 and case.options.get("check", True):
        case.options["progress"] = True


def _gradient(case, form, outputs):
    if case.library in ("numpy", "strict") or case.how.get("points") or form.random() < 0.5:
        return
    inputs = {"matrix": {"cost": 4}, "cloud": {"x": 2, "y": 2}, "grid": {}}[case.kind]
    inputs = inputs | {"a": 1, "b": 1}
    if "eps" in case.how:  # The default is a constant to otxp, but not to a finite difference.
        case.how["eps"] = "array"
        inputs |= {"eps": 1, "rho": case.how["rho"] is not None}
    case.gradient = pick(form, outputs), pick(form, inputs)


def _fill(case, form, rng, shape):
    how = case.how
    needed = case.kind == "grid" or how.get("points") == "host"
    needed = needed or (case.gradient and case.gradient[1] in "ab")
    weighted = needed or (form.random() < 0.75 and "assignment" not in how)
    shared = ["eps", "rho", "rho2"] if how.get("eps") != "array" else []
    if case.batch and case.kind != "grid" and not case.gradient and form.random() < 0.2:
        shared += ["a", "b"]
    first = None
    for _ in range(math.prod(case.batch)):
        given = {k: x for k, x in (first or {}).items() if k in shared or k.startswith("axis")}
        case.problems.append(_problem(case, rng, shape, weighted, given))
        first = case.problems[0]
    case.shared = tuple(k for k in first if k in shared or k.startswith("axis"))
    if weighted and not case.batch and case.function in ("sinkhorn", "emd") and not case.gradient:
        _add_flaw(case, rng, first)
    how["overwrite_outputs"] = case.library in ("numpy", "torch") and form.random() < 0.1


def _problem(case, rng, shape, weighted, given):
    how, (n, m) = case.how, map(math.prod, shape)
    tame = "assignment" in how or (case.gradient is not None and rng.random() < 0.8)
    problem = {}
    if weighted:
        balanced = not how.get("rho") and "wasserstein" not in case.function
        a, b = ingredients.weight_pair(rng, n, m, balanced, tame)
        problem = {"a": a.reshape(shape[0]), "b": b.reshape(shape[1])}
    if case.kind == "matrix":
        problem["cost"] = ingredients.cost_matrix(rng, n, m, tame)
    elif case.kind == "cloud":
        problem["x"], problem["y"] = ingredients.points(rng, n, m, how["d"], tame)
    else:
        scale = decades(rng, -2, 2)
        for k, size in enumerate(shape[0]):
            problem[f"axis{k}"] = ingredients.axis(rng, size, scale, tame)
    if case.number % DISTORTED_EVERY in (1, 2) and case.kind != "grid" and not tame:
        # A generator of its own leaves the rest of the case as it would have been.
        own = np.random.default_rng([case.number, len(case.problems)])
        if case.kind == "matrix":
            ingredients.distort_costs(own, problem["cost"])
        else:
            ingredients.distort_points(own, problem["x"], problem["y"])
    problem = {name: x.astype(case.dtype) for name, x in problem.items()} | given
    if how.get("metric") == "correlation":  # It is not defined for a constant point.
        for points in problem["x"], problem["y"]:
            points[np.ptp(points, axis=1) == 0, 0] *= 2
    if other := how.get("points"):  # Like timestamps, which float32 cannot tell apart.
        for name in "xy":
            stamps = 1_700_000_000 + rng.integers(-40, 40, problem[name].shape)
            problem[name] = stamps.astype(float if other == "host" else other)

    plain = {name: x.astype(float) for name, x in problem.items()}
    a, b = (w.astype(float) for w in costs.weights(plain, (n, m)))
    unit = ingredients.spread(costs.matrix(case, plain), a, b)
    extra = _numbers(case, rng, unit, tame)
    if "columns" in how:
        extra["u"], extra["v"] = (rng.normal(size=s + how["columns"]) for s in shape)
    if how.get("init") == "noise":
        size = unit * decades(rng, -1, 3)
        extra["f0"], extra["g0"] = (rng.normal(size=s) * size for s in shape)
    problem |= {name: np.asarray(x, case.dtype) for name, x in extra.items()} | given

    if case.kind == "matrix" and rng.random() < (0.8 if how["sparse"] else 0.2):
        ingredients.forbid(rng, problem["cost"], a, b)
    if case.kind != "grid" and not how.get("points") and rng.random() < 0.5:
        rows, columns = (problem["x"], problem["y"]) if "x" in problem else (problem["cost"], None)
        rows[a == 0] = ingredients.junk(rng)
        (rows.T if columns is None else columns)[b == 0] = ingredients.junk(rng)
    return problem


def _numbers(case, rng, unit, tame):
    names = ["eps"] if case.how.get("eps", "default") != "default" else []
    names += {None: [], "each": ["rho", "rho2"]}.get(case.how.get("rho"), ["rho"])
    return {name: unit * ingredients.relative_size(rng, tame) for name in names}


def _add_flaw(case, rng, problem):
    """Now and then, leave the problem without an answer."""
    a, b = problem["a"], problem["b"]
    if case.kind != "matrix" or case.how.get("rho") or rng.random() > 0.04:
        return
    if not case.options.get("check", True):
        return
    flaws = {"a NaN cost": 1, "no plan": "iters" not in case.options, "unequal masses": 1}
    case.flaw = pick(rng, flaws | {"unequal counts": case.form is None})
    if case.flaw == "a NaN cost":
        problem["cost"][a.argmax(), b.argmax()] = np.nan
    elif case.flaw == "no plan":  # The heaviest row may only go to columns that are too light.
        order = np.argsort(b)
        problem["cost"][a.argmax(), order[np.cumsum(b[order]) > 0.8 * a.max()]] = np.inf
    elif case.flaw == "unequal masses":
        b *= 1 + decades(rng, -2.5, 0)
    else:  # Integers are exact, so a difference of one is no rounding.
        for name, w in ("a", a), ("b", b):
            counts = np.floor(w / w.sum() * 999_000).astype(np.int64)
            counts[w.argmax()] += 1_000_000 + (name == "b") - counts.sum()
            problem[name] = counts


# Partial transport. Its cases are those of unbalanced transport, with a mass in place of rho.

PARTIAL_MEMBERS = [
    "value",
    "value_linear",
    "value_entropy",
    "plan",
    "f",
    "g",
    "marginal_a",
    "marginal_b",
]


def partial(case, form, rng):
    how = case.how
    shape = _layout(case, form, {"matrix": 9, "cloud": 8, "grid": 2}, large=0)
    how.pop("points", None)
    how["of"], how["columns"] = pick(form, {"sinkhorn": 2, "emd": 1}), pick(form, {(): 1, (2,): 1})
    if how["of"] == "emd":
        case.options["method"] = pick(form, {"auto": 4, "lp": 1})
        _gradient(case, form, {"value": 1})
    else:
        _entropic_options(case, form, {None: 1})
        how["init"] = pick(form, {None: 8} | ({} if "iters" in case.options else {"noise": 1}))
        _gradient(case, form, dict.fromkeys(PARTIAL_MEMBERS, 1))
    how["mass"] = pick(form, {"max": 1, "number": 5})
    if case.gradient and how["mass"] != "max" and form.random() < 0.25:
        case.gradient = case.gradient[0], "mass"
    how["rho"] = "both"  # So that the totals differ.
    _fill(case, form, rng, shape)
    for problem in case.problems:
        del problem["rho"]
        _add_mass(case, rng, problem)
    case.shared = tuple(name for name in case.shared if name != "rho")


def _add_mass(case, rng, problem):
    plain = {name: x.astype(float) for name, x in problem.items()}
    cost = costs.matrix(case, plain)
    a, b = (w.astype(float) for w in costs.weights(plain, cost.shape, balanced=False))
    most = min(a.sum(), b.sum())
    if case.gradient and case.how["mass"] == "max" and "b" in problem and "b" not in case.shared:
        problem["b"] *= 1.3  # Where the totals are equal, the smaller one has no derivative.
    if case.how["mass"] == "max":
        return
    shares = {rng.uniform(0.05, 0.95): 5}
    if not case.gradient:  # Whole points, nearly all, all, and next to nothing.
        whole = min(a[: rng.integers(len(a)) + 1].sum() / most, 1.0) or 0.5
        shares = {whole: 2, 1 - decades(rng, -9, -2): 1, 1.0: 1, decades(rng, -9, -2): 1} | shares
    problem["mass"] = np.asarray(most * pick(rng, shares), case.dtype)


# `assign` and `pairwise_wasserstein_distance`.


def assign(case, form, rng):
    n, m = (int(size) for size in form.integers(1, pick(form, {9: 4, 60: 1}), 2))
    masked = [name for name in ("rows", "columns") if form.random() < 0.6]
    if form.random() < 0.4:
        case.options["limit"] = pick(form, {math.inf: 1, decades(form, -2, 2): 2})
    case.how["sparse"] = form.random() < 0.2
    for _ in range(math.prod(case.batch)):
        cost = ingredients.cost_matrix(rng, n, m, False).astype(case.dtype)
        rows, columns = (
            rng.random(size) < (rng.random() + 0.3 if name in masked else 1)
            for name, size in (("rows", n), ("columns", m))
        )
        if rng.random() < 0.3:  # Sentinels, mostly so many that some must be paid.
            sizes = rng.choice([1e9, 1e18, 1e30, np.finfo(case.dtype).max], pick(rng, {1: 2, 2: 1}))
            chosen = rng.random((n, m)) < 1 - rng.random() ** 3
            cost[chosen] = rng.choice(sizes, chosen.sum()) * pick(rng, {1: 5, -1: 1})
        if rng.random() < 0.3:  # Without a limit, one matching stays allowed.
            forbidden = rng.random((n, m)) < rng.random()
            ends, count = map(np.flatnonzero, (rows, columns)), min(rows.sum(), columns.sum())
            if "limit" not in case.options:
                forbidden[tuple(rng.permutation(end)[:count] for end in ends)] = False
            cost[forbidden] = np.inf
        cost[~rows], cost[:, ~columns] = ingredients.junk(rng), ingredients.junk(rng)
        masks = {"rows": rows, "columns": columns}
        case.problems.append({"cost": cost} | {name: masks[name] for name in masked})
    ingredients.halve(case, "cost")


def pairwise(case, form, rng):
    wasserstein_distance(case, form, rng)
    ingredients.halve(case, "x", "y")


# `barycenter`. Debiasing is slow at large eps, so eps stays near a squared cell.


def barycenter(case, form, rng):
    options, how = case.options, case.how
    default = form.random() < 0.1
    case.kind = "grid" if default else pick(form, {"grid": 2, "cloud": 1, "matrix": 1})
    shape = pick(
        form, {(8, 8): 2, (16, 16): 1} if default else {(2,): 1, (5,): 2, (2, 3): 2, (3, 3): 1}
    )
    options |= {"debias": bool(default or form.random() < 0.5), "max_iter": MAX_ITER}
    if not default and form.random() < 0.3:
        options["iters"] = pick(form, {1: 1, 4: 1, 12: 1})
    if not default and case.library not in ("numpy", "strict") and form.random() < 0.7:
        case.gradient = "value", pick(form, {"measures": 2, "weights": 1, "eps": 1})
    if case.kind == "cloud":
        how |= {"metric": "sqeuclidean", "stream": pick(form, {None: 1, True: 1})}
    how["plans"] = "entropic"
    if not default and "iters" not in options:
        how["plans"] = pick(form, {"entropic": 3, "rho": 3, "exact": 0 if case.gradient else 2})
    if how["plans"] == "rho" and case.gradient and form.random() < 0.3:
        case.gradient = "value", "rho"
    k, scale = int(form.integers(1, 4)), decades(rng, -2, 2)
    axes = [
        np.arange(size) * scale if default else ingredients.axis(rng, size, scale) for size in shape
    ]
    cells = np.stack([x.ravel() for x in np.meshgrid(*axes, indexing="ij")], -1)
    cost = costs.between(cells, cells, "sqeuclidean")
    support = {
        "grid": {f"axis{i}": x for i, x in enumerate(axes)},
        "cloud": {"x": cells},
        "matrix": {"cost": cost},
    }[case.kind]
    case.shared, how["cost_over_eps"] = tuple(support), 0
    for _ in range(math.prod(case.batch)):
        weights = ingredients.weights(rng, k, tame=True)
        if default:
            image = (np.indices(shape) // rng.integers(1, 5)).sum(0) % 2 + pick(rng, {0: 1, 0.1: 1})
            problem = {"measures": np.stack([image] * k)}
        else:
            measures = np.stack([ingredients.weights(rng, len(cells)) for _ in range(k)])
            measures *= decades(rng, -3, 3, (k, 1))
            measures[weights == 0] = np.nan if not case.gradient else 1
            eps = scale**2 * decades(rng, -0.8, 0 if options["debias"] else 3)
            problem = {"measures": measures.reshape(k, *shape) if case.kind == "grid" else measures}
            problem["eps"], how["cost_over_eps"] = eps, max(how["cost_over_eps"], cost.max() / eps)
            if how["plans"] == "rho":
                problem["rho"] = eps * decades(rng, -1, 1.5)
        problem |= support | {"weights": weights}
        case.problems.append({name: np.asarray(x, case.dtype) for name, x in problem.items()})


# The circle, the caller's own directions, Gaussians and free barycenters.

# These share the numbers that leave this remainder, whatever their function would have been.
SHARED_EVERY, SHARED_REMAINDER = 16, 14


def _sharing_function(number):
    return (
        list(SHARING)[number // SHARED_EVERY % len(SHARING)]
        if number % SHARED_EVERY == SHARED_REMAINDER
        else None
    )


def _distance(case, form, rng, d=None):
    shape = _layout(case, form, {"cloud": 1}, large=0, metrics={"euclidean": 1})
    case.how["d"] = d or case.how["d"]
    if case.function != "circle" or case.form is not None:
        case.how["points"] = None
    case.options["p"] = pick(form, {1: 4, 2: 4, 1.5: 1, 3: 1, 20: 1})
    _gradient(case, form, {"value": 1})
    _fill(case, form, rng, shape)


def circle(case, form, rng):
    periods = {1.0: 2, 4.0: 2, 2 * math.pi: 3, 24.0: 1, 0.01: 1, 1e4: 1}
    case.options["period"] = float(np.asarray(pick(form, periods), case.dtype))
    _distance(case, form, rng, d=1)
    ingredients.halve(case, "x", "y")


def own_directions(case, form, rng):
    count, learnt = pick(form, {1: 1, 5: 3}), form.random() < 0.4
    _distance(case, form, rng)
    if case.gradient and learnt:
        case.gradient = "value", "directions"
    for problem in case.problems:
        d = case.how["d"]
        lines = rng.normal(size=(count, d)) if rng.random() < 0.8 else rng.choice(np.eye(d), count)
        lengths = decades(rng, -9, 9, (count, 1))
        problem["directions"] = (lines * lengths).astype(case.dtype)


def gaussian_transport(case, form, rng):
    """Covariances come from factors with few digits, so that their ranks are exact."""
    d, case.kind = pick(form, {1: 1, 2: 3, 3: 3, 6: 2}), "values"
    if case.library not in ("numpy", "strict") and form.random() < 0.6:
        inputs = {"mean_a": 1, "mean_b": 1, "factor_a": 2, "factor_b": 2}
        case.gradient = pick(form, {"value": 2, "matrix": 1, "offset": 1}), pick(form, inputs)
    for _ in range(math.prod(case.batch)):
        unit = 2.0 ** rng.integers(-20, 20) if rng.random() < 0.3 else 1
        units = unit * 2.0 ** (rng.integers(-4, 4, (d, 1)) * (rng.random() < 0.3))
        factors = [_factor(rng, d, full=bool(case.gradient)) * units for _ in "ab"]
        factors[1] = factors[0] if rng.random() < 0.1 else factors[1]
        means = rng.normal(size=(2, d)) * pick(rng, {0: 1, 1: 3, 100: 1}) + pick(
            rng, {0: 5, 1e4: 1, 1e7: 0.5}
        )
        arrays = zip(
            ("factor_a", "factor_b", "mean_a", "mean_b"), (*factors, *means * unit), strict=True
        )
        case.problems.append({name: x.astype(case.dtype) for name, x in arrays})
    covs = [x @ x.T for p in case.problems for x in (p["factor_a"], p["factor_b"])]
    if all((x.astype(np.float16) == x).all() for x in covs):
        ingredients.halve(case, "factor_a", "factor_b", "mean_a", "mean_b")


def _factor(rng, d, full):
    style = pick(rng, {"dense": 4, "diagonal": 1, "identity": 1})
    factor = np.round(4 * rng.normal(size=(d, d))) / 4
    factor = {"dense": factor, "diagonal": factor * np.eye(d), "identity": np.eye(d)}[style]
    if full:
        return factor + np.eye(d) * np.abs(factor).sum(1)[:, None] * 2 + np.eye(d)
    return factor * (rng.random(d) < pick(rng, {1: 1, 0.6: 1}))


def gaussian_barycenter(case, form, rng):
    """The heaviest Gaussian has full rank, so that there is only one barycenter."""
    k, d, case.kind = int(form.integers(1, 5)), pick(form, {1: 1, 2: 3, 3: 3, 6: 2}), "values"
    if case.library not in ("numpy", "strict") and form.random() < 0.6:
        case.gradient = "value", pick(form, {"factors": 2, "weights": 1})
    for _ in range(math.prod(case.batch)):
        shares, unit = ingredients.weights(rng, k, tame=True), 2.0 ** rng.integers(-20, 20)
        full = (np.arange(k) == shares.argmax()) | bool(case.gradient)
        problem = {
            "factors": unit * np.stack([_factor(rng, d, x) for x in full]),
            "weights": shares,
        }
        problem["means"] = np.where(shares[:, None] > 0, rng.normal(size=(k, d)), junk(rng))
        case.problems.append({name: x.astype(case.dtype) for name, x in problem.items()})


def free_barycenter(case, form, rng):
    k, n, size = (int(x) for x in form.integers(1, (5, 9, 9)))
    d, case.kind = pick(form, {1: 2, 2: 4, 5: 1}), "values"
    case.how["plans"] = pick(form, {"exact": 3, "entropic": 2})
    case.how["listed"] = not case.batch and form.random() < 0.5
    weighted, started = form.random() < 0.7, form.random() < 0.5
    if (
        case.how["plans"] == "exact"
        and case.library not in ("numpy", "strict")
        and form.random() < 0.5
    ):
        case.gradient = "value", pick(form, {"clouds": 2, "weights": 1})
    case.options["size"] = size
    for _ in range(math.prod(case.batch)):
        tame = case.how["plans"] == "entropic" or bool(case.gradient)
        x, y = ingredients.points(rng, size + n * (k // 2), n * (k - k // 2), d, tame)
        if case.gradient:  # Ties between plans would make kinks.
            x, y = (p + np.std(y) * rng.normal(size=p.shape) / 10 for p in (x, y))
        clouds = np.concatenate([x[size:], y]).reshape(k, n, d)
        problem = {"clouds": clouds, "weights": ingredients.weights(rng, k, tame)}
        if case.how["plans"] == "entropic":
            problem["eps"] = (clouds.var(1).sum(1).mean() or 1) * decades(rng, -2, 0.7)
        if started:
            problem["init"] = x[:size] * pick(rng, {1: 5, 0: 1})
        if weighted:
            a = np.stack([ingredients.weights(rng, n, tame) for _ in range(k)])
            problem["a"] = a * decades(rng, -3, 3, (k, 1))
            clouds[a == 0] = ingredients.junk(rng)
        if rng.random() < 0.5:
            clouds[problem["weights"] == 0] = ingredients.junk(rng)
        case.problems.append({name: np.asarray(x, case.dtype) for name, x in problem.items()})
    ingredients.halve(case, "clouds")


SHARING = {
    draw.__name__: (0, draw)
    for draw in (circle, own_directions, gaussian_transport, gaussian_barycenter, free_barycenter)
}


# The sorting operators.


def sorting_operator(case, form, rng):
    function, options, how = case.function, case.options, case.how
    case.kind = "values"
    n = int(
        form.integers(*pick(form, {(1, 10): 85, (10, 40): 13, (110, 160): 2 * (not case.batch)}))
    )
    options["squash"] = pick(form, {"sigmoid": 4, None: 1})
    if options["squash"] and case.form is None and case.number % 3 == 0:
        options["squash"] = "robust"
    how["eps"] = pick(form, {"zero": 1, "number": 6, "array": 2})
    if how["eps"] != "zero" and form.random() < 0.1:
        options["iters"] = pick(form, {1: 1, 5: 1})
    if function in ("soft_rank", "soft_sort", "soft_permutation"):
        options["descending"] = bool(form.random() < 0.3)
    if function in ("soft_rank", "soft_sort"):
        how["targets"] = pick(form, {None: 8, "count": 1, "array": 1})
        if how["targets"] == "count":
            options["targets"] = int(form.integers(2, 7))
    how["weights"] = pick(form, {None: 2, "mask": 1, "any": 1})
    if function in ("soft_rank", "soft_sort") and not (how["targets"] or "iters" in options):
        # Cases of one form share a compiled program, so there the number must not decide.
        how["isotonic"] = case.number % 5 < 2 if case.form is None else form.random() < 0.4
    if how.get("isotonic"):
        options["method"], how["weights"] = "isotonic", how["weights"] and "mask"
    if "iters" in options or how.get("isotonic"):
        options["check"] = case.number % 2 == 0 if case.form is None else form.random() < 0.5
    how["infinite"] = case.number % 7 < 2 and not (function == "soft_sort" and how["targets"])
    how["q"] = pick(form, {(): 1, (2,): 1}) if function == "soft_quantile" else None
    how["axis"] = pick(form, {-1: 3, 0: 1})
    how["module"] = case.library == "torch" and form.random() < 0.4
    if case.library not in ("numpy", "strict") and how["eps"] != "zero" and form.random() < 0.5:
        case.gradient = "value", pick(form, {"x": 5, "eps": 1, "weights": how["weights"] == "any"})
        how["eps"] = "array" if case.gradient[1] == "eps" else how["eps"]
    shared = ["targets", "q"] + ["eps"] * (how["eps"] != "array")
    for _ in range(math.prod(case.batch)):
        given = {k: x for first in case.problems[:1] for k, x in first.items() if k in shared}
        case.problems.append(_row(case, rng, n) | given)
    case.shared = tuple(name for name in shared if name in case.problems[0])
    if case.form is not None and how["eps"] == "number":  # So that jit sees its value.
        how["fixed eps"] = float(pick(form, {2**-7: 1, 2**-4: 1}))
        for row in case.problems:
            row["eps"] = np.asarray(how["fixed eps"], case.dtype)
    ingredients.halve(case, "x")


def _masked(case, rng, x, tame):
    """Add one to three mask values, to a few of the values or to most."""
    masks = [100, 1e3] if tame else [100, 1e3, 1e4, 1e9, 2e9, 1e30, np.finfo(case.dtype).max]
    if "iters" in case.options:  # An unconverged sort may exceed its values, and so overflow.
        masks = masks[:6]
    masks = rng.choice(masks, 3) * rng.choice([-1, -1, 1], 3)
    chosen = rng.random(len(x)) < pick(rng, {0.2: 2, 0.8: 1})
    # Where masked values tie, their exact ranks jump, and differences mean nothing.
    if tame and np.diff(np.sort(x)).min(initial=1) < 1e-3:
        return x
    return x + chosen * rng.choice(masks[: rng.integers(1, 4)], len(x))


def _row(case, rng, n):
    how, tame = case.how, case.gradient is not None
    x = rng.normal(size=n) ** pick(rng, {1: 4, 3: 1})
    # A quartile has a kink at a tie, and so has an isotonic sort.
    smooth = not (tame and (case.options["squash"] == "robust" or "method" in case.options))
    x = np.round(2 * x) if rng.random() < 0.2 and smooth else x
    if case.options["squash"]:
        x[-1] *= decades(rng, 1, 6) if not tame and rng.random() < 0.1 else 1
        x = x + (decades(rng, 1, 5) if rng.random() < 0.15 else 0)
        x = x * (decades(rng, -10, 10) if rng.random() < 0.3 else 1)
        x = _masked(case, rng, x, tame) if rng.random() < 0.3 else x
    else:
        x = x * decades(rng, -1, 0.5) + (decades(rng, 0, 3) if rng.random() < 0.2 else 0)
    span = (-2, 0) if tame else pick(rng, {(-3, -1): 6, (-4, -3): 1, (-1, 1): 2, (1, 8): 1})
    row = {"x": x, "eps": 0 if how["eps"] == "zero" else decades(rng, *span)}
    if how["infinite"]:
        ends = rng.random(n) < pick(rng, {0: 1, 0.3: 4, 0.8: 1})
        x[ends] = rng.choice([-np.inf, -np.inf, np.inf], ends.sum())
    count = n
    if how["weights"]:
        w = ingredients.weights(rng, n, tame) * decades(rng, -3, 3)
        if tame and case.options["squash"] == "robust":  # Equal weights put a quartile on a kink.
            w = w * rng.uniform(0.9, 1.1, n)
        row["weights"], count = w > 0 if how["weights"] == "mask" else w, np.count_nonzero(w)
        x[w == 0] = ingredients.junk(rng)
    if how.get("targets") == "array":
        row["targets"] = np.cumsum(rng.uniform(0.1, 0.5, 4))
    if case.function == "soft_topk_mask":
        row["k"] = rng.integers(count + 1) if rng.random() < 0.8 else rng.uniform(0, count)
    if how["q"] is not None:
        row["q"] = np.clip(rng.uniform(-0.1, 1.1, how["q"]), 0, 1)
    return {name: np.asarray(value, case.dtype) for name, value in row.items()}


# Gromov-Wasserstein.


def gromov_wasserstein(case, form, rng):
    n, m = (int(form.integers(1, 11)) for _ in "nm")
    kinds = {("matrix", "matrix"): 5, ("cloud", "cloud"): 4, ("matrix", "cloud"): 1}
    kinds = pick(form, kinds | {("cloud", "matrix"): 1})
    how = case.how = {"kinds": kinds, "exact": form.random() < 0.3, "fused": form.random() < 0.3}
    how["metric"] = pick(form, {"sqeuclidean": 5, "cityblock": 1})
    streams = kinds == ("cloud", "cloud") and how["metric"] == "sqeuclidean" and not how["fused"]
    how["stream"] = True if streams and form.random() < 0.5 else None
    how["rho"] = None if how["exact"] else pick(form, {None: 5, "both": 1, "rows": 1})
    how["init"] = form.random() < 0.2
    how["default"] = not how["exact"] and form.random() < 0.3
    how["copy"] = kinds[0] == kinds[1] and form.random() < 0.3
    case.kind = kinds[0]
    if case.library in ("torch", "jit") and form.random() < 0.5:
        case.gradient = "value", "cx"
    dimensions = [int(form.integers(1, 7)) for _ in "xy"]
    if how["copy"]:
        m, dimensions[1] = n, dimensions[0]
    for _ in np.ndindex(case.batch):
        problem = _two_spaces(rng, how, (n, m), dimensions)
        if case.form is None and not how["rho"] and case.number // GROMOV_EVERY % 4 == 0:
            problem["mass"] = problem["a"].sum() * rng.uniform(0.05, 0.99)
            problem["b"] = problem["b"] * pick(rng, {1: 1, 1.5: 1})
        case.problems.append({name: np.asarray(x, case.dtype) for name, x in problem.items()})
    ingredients.halve(case, "cx", "cy")


def many_spaces(case, form, rng):
    """For all pairs, which takes no batch, or for a barycenter."""
    k, n, size = (int(x) for x in form.integers(1, (5, 9, 9)))
    case.kind, case.options["eps"] = "values", pick(form, {0: 3, 0.5: 1})
    if case.function == "gromov_barycenter":
        case.options["size"] = size
    else:
        case.batch = ()
    for _ in np.ndindex(case.batch):
        traits = [pick(rng, {None: 3, "symmetric": 1}) for _ in range(k)]
        spaces = np.stack([_space(rng, {}, "matrix", n, 2, 0, trait, None) for trait in traits])
        a = np.stack([weights(rng, n, tame=True) for _ in range(k)]) * decades(rng, -3, 3, (k, 1))
        spaces[a == 0] = junk(rng)
        problem = {"spaces": spaces, "a": a}
        if case.function == "gromov_barycenter":
            problem["weights"] = weights(rng, k, tame=True)
            spaces[problem["weights"] == 0] = junk(rng)
        case.problems.append({name: np.asarray(x, case.dtype) for name, x in problem.items()})


def _two_spaces(rng, how, sizes, dimensions):
    scale, mass = (decades(rng, -2, 2) if rng.random() < 0.3 else 1.0 for _ in range(2))
    a, b = (weights(rng, size, tame=True) for size in sizes)
    offset = decades(rng, 0, 2) if rng.random() < 0.2 else 0
    matrices = how["kinds"] == ("matrix", "matrix")
    trait = pick(
        rng, {None: 4, "outlier": 1, "symmetric": 1 + 3 * how["copy"], "parts": 4 * matrices}
    )
    far = decades(rng, 1, 2 if rng.random() < 0.7 else 5) if trait == "outlier" else None
    a = np.full(sizes[0], 1 / sizes[0]) if trait == "symmetric" else a
    cx, cy = (
        _space(rng, how, kind, len(w), d, offset * (matrices or kind == "cloud"), trait, far)
        for kind, w, d in zip(how["kinds"], (a, b), dimensions, strict=True)
    )
    cx, cy = (
        x * (math.sqrt(scale) if kind == "cloud" else scale)
        for x, kind in zip((cx, cy), how["kinds"], strict=True)
    )
    spread, sentinel = mass, 0.0
    for x, kind in zip((cx, cy), how["kinds"], strict=True):
        costs = within(x, how["metric"]) if kind == "cloud" else x
        spread *= (costs[1:, 1:] if far and len(x) > 1 else costs).std() or scale
    if trait == "parts":
        sentinel = (1 + offset) * scale * decades(rng, 3, 10) * pick(rng, {1: 5, -1: 1})
        b = _separate(rng, cx, cy, a, b, sentinel)
    if how["copy"]:
        order = rng.permutation(len(a))
        cy, b = cx[np.ix_(order, order)] if matrices else cx[order], a[order]
    a, b = mass * a, mass * b * (decades(rng, -0.5, 0.5) if how["rho"] else 1)
    for x, w in (cx, a), (cy, b):
        if rng.random() < 0.5:
            x[w == 0] = junk(rng)
    problem = {"cx": cx, "cy": cy, "a": a, "b": b, "sentinel": sentinel}
    if how["fused"]:
        problem["cost"], problem["alpha"] = spread * rng.random(sizes), rng.random()
        if rng.random() < 0.2 and not how["rho"]:  # Constants of rows, which change no plan.
            problem["cost"] += spread * decades(rng, 0, 2) * rng.random((sizes[0], 1))
        if rng.random() < 0.2:
            forbid(rng, problem["cost"], a, b)
    if not (how["exact"] or how["default"]):
        problem["eps"] = spread * decades(rng, -1.5, 1)
    if how["rho"]:
        problem["rho"] = spread * decades(rng, 0, 2)
    if how["init"]:
        problem["init"] = rng.random(sizes) * np.outer(a, b) / mass
    return problem


def _space(rng, how, kind, n, d, offset, trait, far):
    """Points or costs. A symmetric space is a regular polygon or a circulant graph."""
    x = rng.normal(size=(n, d))
    x = np.round(2 * x) if rng.random() < 0.2 else x
    noise = rng.random((n, n))
    if trait == "symmetric":
        x = np.cos(2 * np.pi * np.arange(n)[:, None] / n + np.pi / 2 * np.arange(d))
        noise = noise[0, (np.arange(n)[:, None] - np.arange(n)) % n]
    if trait == "outlier":
        x[0] = far
    if kind == "cloud":
        return x + offset
    styles = within(x), np.sqrt(within(x)), noise, 1.0 * (noise + noise.T > 1)
    return styles[rng.integers(2 if far else 4)] + offset


def _separate(rng, cx, cy, a, b, sentinel):
    """Cut both spaces into components. Mostly, return a b that gives like ones the same mass."""
    count = min(int(rng.integers(2, 4)), np.count_nonzero(a), np.count_nonzero(b))
    left, right = (np.cumsum(w > 0) % count for w in (a, b))
    for space, parts in (cx, left), (cy, right):
        space[parts[:, None] != parts] = sentinel
    return b * (np.bincount(left, a) / np.bincount(right, b))[right] if rng.random() < 0.8 else b


# From a number to a function and a library.

# Each function's share of the cases, and what draws them.
FUNCTIONS = {
    "sinkhorn": (42, sinkhorn),
    "emd": (14, emd),
    "certify": (8, certify),
    "wasserstein_distance": (9, wasserstein_distance),
    "sliced_wasserstein_distance": (4, wasserstein_distance),
    "sinkhorn_divergence": (7, sinkhorn_divergence),
    "barycenter": (2, barycenter),
    "soft_rank": (4, sorting_operator),
    "soft_sort": (4, sorting_operator),
    "soft_permutation": (2, sorting_operator),
    "soft_topk_mask": (2, sorting_operator),
    "soft_quantile": (2, sorting_operator),
    "assign": (0, assign),
    "pairwise_wasserstein_distance": (0, pairwise),
    "partial": (0, partial),
    "gromov_wasserstein": (0, gromov_wasserstein),
    "pairwise_gromov_wasserstein": (0, many_spaces),
    "gromov_barycenter": (0, many_spaces),
} | SHARING
# These take over every fourth number of another function, which leaves all other cases as they are.
SIBLINGS = {"emd": "assign", "wasserstein_distance": "pairwise_wasserstein_distance"}
# Partial transport takes one number in so many, whatever its function would have been.
PARTIAL_EVERY = 16
# Likewise Gromov-Wasserstein.
GROMOV_EVERY = 32
# The functions of many spaces each take one number in so many, with these remainders.
MANY_SPACES_EVERY, MANY_SPACES = 128, {22: "pairwise_gromov_wasserstein", 86: "gromov_barycenter"}
# "jax" is eager, and "jit" is JAX under jax.jit.
LIBRARIES = {"numpy": 82, "torch": 11, "strict": 1, "jax": 2, "jit": 4}
# JAX compiles for seconds for each shape and option, so its cases are of these few forms. Each is a
# function and the traits that it must have; its other options are drawn once.
FORMS = {
    "jax": [
        "sinkhorn float32 matrix weights rho",
        "sinkhorn float64 cloud weights gradient",
        "emd float32 cloud weights",
        "wasserstein_distance float32 int32",
        "sinkhorn_divergence float32 cloud weights",
        "soft_sort float32",
    ],
    "jit": [
        "sinkhorn float32 matrix weights",
        "sinkhorn float64 matrix weights rho batch",
        "sinkhorn float32 matrix weights large",
        "sinkhorn float32 matrix weights gradient",
        "sinkhorn float32 matrix weights rho iters",
        "sinkhorn float32 cloud weights stream default",
        "sinkhorn float32 cloud weights rho stale",
        "sinkhorn float64 cloud weights stream gradient",
        "sinkhorn float64 cloud weights noise progress",
        "sinkhorn float32 grid",
        "sinkhorn float64 grid rho",
        "emd float64 matrix weights batch",
        "emd float32 cloud stream gradient",
        "certify float32 matrix weights sinkhorn",
        "certify float32 cloud weights emd",
        "wasserstein_distance float32 weights line",
        "wasserstein_distance float64 weights gradient",
        "sliced_wasserstein_distance float32 weights",
        "sinkhorn_divergence float32 cloud weights gradient",
        "sinkhorn_divergence float32 grid rho",
        "barycenter float32 grid entropic",
        "soft_rank float32 weights gradient",
        "soft_rank float32 weights zero",
        "soft_sort float32 weights batch",
        "soft_rank float32 weights gradient isotonic",
        "soft_sort float64 batch isotonic",
        "soft_permutation float64",
        "soft_topk_mask float32 weights",
        "soft_quantile float32 weights",
        "circle float32 weights",
        "circle float64 weights gradient",
        "own_directions float32 weights",
        "gaussian_transport float32",
        "gaussian_transport float64 gradient",
        "free_barycenter float32 weights exact",
        "free_barycenter float32 weights entropic",
        "gromov_wasserstein float32 matrix",
        "gromov_wasserstein float64 cloud stream gradient",
        "gromov_wasserstein float32 matrix exact",
        "barycenter float64 matrix rho gradient",
        "barycenter float32 cloud exact",
        "gaussian_barycenter float32 gradient",
    ],
}


def heading(number):
    """A case's function, library and form, which are enough to select it; and its generator."""
    rng = np.random.default_rng(number)
    library, index = pick(rng, LIBRARIES), None
    if library in FORMS:
        index = int(rng.integers(len(FORMS[library])))
        function = FORMS[library][index].split()[0]
    else:
        function = pick(rng, {name: share for name, (share, _) in FUNCTIONS.items()})
        function = SIBLINGS.get(function, function) if number % 4 == 1 else function
        function = "partial" if number % PARTIAL_EVERY == 8 else function
        function = _sharing_function(number) or function
        function = "gromov_wasserstein" if number % GROMOV_EVERY == 6 else function
        function = MANY_SPACES.get(number % MANY_SPACES_EVERY, function)
    return Case(number, function, library, form=index), rng


def draw(number):
    case, rng = heading(number)
    if case.form is None:
        return _filled(case, rng, rng)
    return _filled(case, np.random.default_rng([_seed(case.library, case.form), case.form]), rng)


def _filled(case, form, rng):
    if case.library in ("numpy", "torch"):
        case.kernels = pick(form, {None: 2, "none": 1, "all": 2})
    case.dtype = pick(form, {"float32": 1, "float64": 1})
    case.batch = pick(form, {(): 40, (1,): 1, (2,): 4, (3,): 2, (2, 2): 1})
    with np.errstate(all="ignore"):
        FUNCTIONS[case.function][1](case, form, rng)
        ingredients.choose_habits(case)
    return case


@functools.cache
def _seed(library, index):
    """The first seed that gives a form its traits, and none of the costly ones unasked."""
    function, *wanted = FORMS[library][index].split()
    unwanted = {"gradient", "large", "iters", "zero", "good", "stale", "int32", "host", "isotonic"}
    unwanted -= {*wanted}

    def fits(seed):
        case, form = Case(0, function, library, form=index), np.random.default_rng([seed, index])
        traits = _traits(_filled(case, form, np.random.default_rng(0)))
        return traits.issuperset(wanted) and not traits & unwanted

    return next(filter(fits, itertools.count()))


def _traits(case):
    sizes = [max(x.shape, default=0) for x in case.problems[0].values()]
    flags = case.options | case.how | {"gradient": case.gradient, "batch": case.batch}
    flags |= {"large": max(sizes) > 100, "line": case.how.get("d") == 1}
    flags["weights"] = {"a", "weights"} & {*case.problems[0]}
    words = {word for word in case.how.values() if isinstance(word, str)}
    return {case.dtype, case.kind} | words | {name for name, value in flags.items() if value}
