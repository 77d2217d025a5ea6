"""Cases of `gromov_wasserstein`: how they are drawn, and how they are called."""

import math

import numpy as np

import otxp

from . import precision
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
    how["default"] = not how["exact"] and form.random() < 0.3
    how["copy"] = kinds[0] == kinds[1] and form.random() < 0.3
    case.kind = kinds[0]
    if case.library in ("torch", "jit") and form.random() < 0.5:
        case.gradient = "value", "cx"
    dimensions = [int(form.integers(1, 7)) for _ in "xy"]
    if how["copy"]:
        m, dimensions[1] = n, dimensions[0]
    for _ in np.ndindex(case.batch):
        problem = _problem(rng, how, (n, m), dimensions)
        case.problems.append({name: np.asarray(x, case.dtype) for name, x in problem.items()})
    precision.halve(case, "cx", "cy")


def _problem(rng, how, sizes, dimensions):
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
    for costs, parts in (cx, left), (cy, right):
        costs[parts[:, None] != parts] = sentinel
    return b * (np.bincount(left, a) / np.bincount(right, b))[right] if rng.random() < 0.8 else b


def call(case, arrays):
    how, rho = case.how, arrays.get("rho")
    spaces = [
        otxp.PointCloud(x, metric=how["metric"], stream=how["stream"]) if kind == "cloud" else x
        for x, kind in zip((arrays["cx"], arrays["cy"]), how["kinds"], strict=True)
    ]
    options = {name: arrays[name] for name in ("cost", "alpha", "init") if name in arrays}
    options |= {
        "eps": None if how["default"] else arrays.get("eps", 0),
        "rho": (rho, math.inf) if how["rho"] == "rows" else rho,
    }
    solution = otxp.gromov_wasserstein(*spaces, arrays["a"], arrays["b"], **options)
    outputs = {name: getattr(solution, name) for name in ("value", "error", "converged", "eps")}
    if case.gradient and case.library == "jit":
        import jax

        solution = jax.lax.stop_gradient(solution)
    return outputs | {name: getattr(solution, name) for name in MEMBERS}
