"""The circle, the caller's own directions, Gaussians and free barycenters."""

import functools

import numpy as np

from ..references import costs, exact, forms
from . import gradients
from .common import FEW, MODEST, Fault, compare
from .exact import _sway, rounding


def _sides(problem):
    a, b = costs.weights(problem, (len(problem["x"]), len(problem["y"])), balanced=False)
    return problem["x"][a > 0], problem["y"][b > 0], a[a > 0], b[b > 0]


def _distance(case, problem, got, distance, sizes):
    """``sizes`` holds, for each point of x and then of y, the length at which it is rounded."""
    p, (*_, a, b), expected = case.options["p"], _sides(problem), distance(problem)
    shares = np.concatenate([a / a.sum(), b / b.sum()])
    allowed = rounding(case) * expected + FEW * case.ulp * (shares @ sizes**p) ** (1 / p) + 1e-30
    if abs(got["value"] - expected) > allowed and "a" in problem:
        allowed += _sway(case, problem, distance, expected)
    yield from compare("value", got["value"], expected, allowed)
    if "gradient" in got and expected > 1e3 * allowed:  # At 0 there is a kink.
        blur = allowed / expected * p
        yield from gradients.judge(case, problem, got, distance, expected, expected, blur)


def circle(case, problem, got):
    def distance(problem):
        x, y, a, b = _sides(problem)
        return forms.on_circle(x[:, 0], y[:, 0], a, b, **case.options)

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
        return np.sqrt(forms.bures(L, M) ** 2 + np.sum((mean_b - mean_a) ** 2))
    matrix = forms.gaussian_map(L, M)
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
    reached, blur = T.T @ L, share * size + rounding(case) * np.abs(T.T) @ np.abs(L)
    blur = blur.max()
    if not spreads:
        yield from compare("the image's covariance", reached @ reached.T, M @ M.T, blur * size)
    # What the map leaves of the target's variance is spread about it, and is paid for in full.
    paid = np.sum((L - reached) ** 2) + np.sum(M**2) - np.sum(reached**2)
    yield from compare("the map's cost", paid, forms.bures(L, M) ** 2, FEW * blur * size)
    reach = np.abs(problem["mean_a"]) @ np.abs(T) + np.abs(problem["mean_b"])
    image = problem["mean_a"] @ T + got["offset"]
    yield from compare("the image's mean", image, problem["mean_b"], rounding(case) * reach)
    if "gradient" in got and expected > 1e3 * share * size:
        name = case.gradient[0]
        unit = reach.max() if name == "offset" else np.abs(_gaussian(name, problem)).max()
        evaluate = functools.partial(_gaussian, name)
        yield from gradients.judge(case, problem, got, evaluate, size, unit, share)


def free_barycenter(case, problem, got):
    """Any points are right that a further step leaves in place."""
    x, clouds = got["value"], list(forms.clouds_of(problem))
    if x.shape != (case.options["size"], clouds[0][1].shape[1]) or not np.isfinite(x).all():
        yield Fault("value has the wrong shape, or is not finite", f"{x}")
        return
    radius = np.sqrt(sum(w * b @ np.sum((y - b @ y) ** 2, 1) for w, y, b in clouds))
    blur = FEW * case.ulp * (np.abs(x).max() + sum(w * (b @ np.abs(y)).max() for w, y, b in clouds))
    plans = forms.plans_from(x, problem)
    moved = forms.step(plans, problem)
    if "eps" in problem:  # The plans magnify the rounding of the points.
        blur *= 1 + radius**2 / problem["eps"]
    allowed = MODEST * case.tol * radius + blur + 1e-30
    off = np.sqrt(np.mean(np.sum((moved - x) ** 2, 1)))
    if off > allowed and (
        "eps" in problem or not _is_a_mean_of_best_plans(x, moved, allowed, radius)
    ):
        yield Fault("a further step moves the points", f"by {off:.3g}, not {allowed:.3g}")
    elif "gradient" in got and off <= allowed and blur < 1e-3 * radius and _are_apart(x, blur):
        yield from _free_gradient(case, problem, got, plans)


def _is_a_mean_of_best_plans(x, moved, allowed, radius):
    """Where plans tie, the reference may choose others. Then its step gains the same against x."""
    mean = x.mean(0)
    gain = np.mean(np.sum((moved - x) * (x - mean), 1))
    return abs(gain) <= allowed * radius and np.abs(moved.mean(0) - mean).max() <= allowed


def _are_apart(x, blur):
    gaps = costs.between(x, x, "euclidean")
    return (gaps[~np.eye(len(x), dtype=bool)] > 1e3 * blur).all()


def _free_gradient(case, problem, got, plans):
    """With the plans held, the points are linear in the clouds and in the shares."""
    weights, cotangent = problem["weights"], got["cotangent"]
    real, gradient = weights > 0, got["gradient"]
    pairs = list(zip(plans, forms.clouds_of(problem), strict=True))
    if case.gradient[1] == "weights":
        slopes = np.array([np.sum(cotangent * (plan @ y)) for plan, (_, y, _) in pairs])
        expected = (slopes - weights[real] @ slopes / weights.sum()) / weights.sum()
        size = np.abs(cotangent).sum() * max(np.abs(y).max() for _, (_, y, _) in pairs)
        yield from compare(
            "the gradient for weights", gradient[real], expected, rounding(case) * size
        )
        return
    present = (problem.get("a", np.ones(gradient.shape[:2])) > 0) & real[:, None]
    expected = np.zeros_like(gradient)
    expected[present] = np.concatenate([w * plan.T @ cotangent for plan, (w, _, _) in pairs])
    yield from compare("the gradient for clouds", gradient, expected, MODEST * case.tol)


JUDGES = {
    judge.__name__: judge for judge in (circle, own_directions, gaussian_transport, free_barycenter)
}
