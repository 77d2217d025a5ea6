"""Cases for the circle, the caller's own directions, Gaussians and free barycenters."""

import math

import numpy as np

from . import ingredients, precision
from .draw_transport import _fill, _gradient, _layout
from .ingredients import decades, pick

# These share the numbers that leave this remainder, whatever their function would have been.
EVERY, REMAINDER = 16, 14


def function_of(number):
    return (
        list(FUNCTIONS)[number // EVERY % len(FUNCTIONS)] if number % EVERY == REMAINDER else None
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
    precision.halve(case, "x", "y")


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
        precision.halve(case, "factor_a", "factor_b", "mean_a", "mean_b")


def _factor(rng, d, full):
    style = pick(rng, {"dense": 4, "diagonal": 1, "identity": 1})
    factor = np.round(4 * rng.normal(size=(d, d))) / 4
    factor = {"dense": factor, "diagonal": factor * np.eye(d), "identity": np.eye(d)}[style]
    if full:
        return factor + np.eye(d) * np.abs(factor).sum(1)[:, None] * 2 + np.eye(d)
    return factor * (rng.random(d) < pick(rng, {1: 1, 0.6: 1}))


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
    precision.halve(case, "clouds")


FUNCTIONS = {
    draw.__name__: (0, draw)
    for draw in (circle, own_directions, gaussian_transport, free_barycenter)
}
