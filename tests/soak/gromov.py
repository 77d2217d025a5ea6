"""Cases of `gromov_wasserstein`: how they are drawn, and how they are called."""

import math

import numpy as np

import otxp

from .ingredients import decades, forbid, junk, pick, weights
from .references.gromov import within

MEMBERS = ["plan", "f", "g", "value_linear", "value_quadratic", "marginal_a", "marginal_b"]


def draw(case, form, rng):
    n, m = (int(form.integers(1, 11)) for _ in "nm")
    kinds = {("matrix", "matrix"): 5, ("cloud", "cloud"): 4, ("matrix", "cloud"): 1}
    kinds = pick(form, kinds | {("cloud", "matrix"): 1})
    how = case.how = {"kinds": kinds, "exact": form.random() < 0.3, "fused": form.random() < 0.3}
    how["metric"] = pick(form, {"sqeuclidean": 5, "cityblock": 1})
    streams = kinds == ("cloud", "cloud") and how["metric"] == "sqeuclidean" and not how["fused"]
    how["stream"] = True if streams and form.random() < 0.5 else None
    how["rho"] = None if how["exact"] else pick(form, {None: 5, "both": 1, "rows": 1})
    how["init"] = form.random() < 0.2
    case.kind = kinds[0]
    if case.library in ("torch", "jit") and form.random() < 0.5:
        case.gradient = "value", "cx"
    dimensions = [int(form.integers(1, 7)) for _ in "xy"]
    for _ in np.ndindex(case.batch):
        problem = _problem(rng, how, (n, m), dimensions)
        case.problems.append({name: np.asarray(x, case.dtype) for name, x in problem.items()})


def _problem(rng, how, sizes, dimensions):
    scale, mass = (decades(rng, -2, 2) if rng.random() < 0.3 else 1.0 for _ in range(2))
    a, b = (mass * weights(rng, size, tame=True) for size in sizes)
    problem, spread = {"a": a, "b": b * (decades(rng, -0.5, 0.5) if how["rho"] else 1)}, mass
    offset = decades(rng, 0, 2) if rng.random() < 0.2 else 0
    for name, kind, w, d in zip(("cx", "cy"), how["kinds"], (a, b), dimensions, strict=True):
        x = rng.normal(size=(len(w), d))
        x = np.round(2 * x) if rng.random() < 0.2 else x
        if kind == "cloud":
            given = (x + offset) * math.sqrt(scale)
            costs = within(given, how["metric"])
        else:
            noise = rng.random((len(w), len(w)))
            styles = within(x), np.sqrt(within(x)), noise, 1.0 * (noise + noise.T > 1)
            shared = offset * (how["kinds"] == ("matrix", "matrix"))
            given = costs = (styles[rng.integers(4)] + shared) * scale
        spread *= costs.std() or scale
        given = given.copy()
        if rng.random() < 0.5:
            given[w == 0] = junk(rng)
        problem[name] = given
    if how["fused"]:
        problem["cost"], problem["alpha"] = spread * rng.random(sizes), rng.random()
        if rng.random() < 0.2:
            forbid(rng, problem["cost"], a, b)
    if not how["exact"]:
        problem["eps"] = spread * decades(rng, -1.5, 1)
    if how["rho"]:
        problem["rho"] = spread * decades(rng, 0, 2)
    if how["init"]:
        problem["init"] = rng.random(sizes) * np.outer(a, b) / mass
    return problem


def call(case, arrays):
    how, rho = case.how, arrays.get("rho")
    spaces = [
        otxp.PointCloud(x, metric=how["metric"], stream=how["stream"]) if kind == "cloud" else x
        for x, kind in zip((arrays["cx"], arrays["cy"]), how["kinds"], strict=True)
    ]
    options = {name: arrays[name] for name in ("cost", "alpha", "init") if name in arrays}
    options |= {
        "eps": arrays.get("eps", 0),
        "rho": (rho, math.inf) if how["rho"] == "rows" else rho,
    }
    solution = otxp.gromov_wasserstein(*spaces, arrays["a"], arrays["b"], **options)
    outputs = {name: getattr(solution, name) for name in ("value", "error", "converged")}
    if case.gradient and case.library == "jit":
        import jax

        solution = jax.lax.stop_gradient(solution)
    return outputs | {name: getattr(solution, name) for name in MEMBERS}
