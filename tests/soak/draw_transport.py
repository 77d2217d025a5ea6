"""Cases for the functions that take two measures."""

import math

import numpy as np

from . import ingredients
from .ingredients import decades, pick
from .references import costs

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
        _spoil(case, rng, first)
    how["scribble"] = case.library in ("numpy", "torch") and form.random() < 0.1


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


def _spoil(case, rng, problem):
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
