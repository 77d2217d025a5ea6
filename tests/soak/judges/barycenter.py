"""Barycenters. Where plain steps are slow, a small error leaves them far from their limit."""

import functools
import itertools

import numpy as np

from ..references import barycenter, costs
from ..references.barycenter import iterates, relaxed_iterates
from ..references.entropic import NoReferenceError
from .common import FEW_ULPS, TOL_FACTOR, Fault, compare, judge_gradient
from .exact import rounding

STEPS = 3000
# Twice the steps that reach this error stand for the limit.
SETTLED = 1e-8
# With the default eps, the barycenter of copies of one image is that image, to this in L1.
COPIES_ERROR = 0.02
# The linear program drops entries below 1e-10 of the mass.
LP_TOL = 1e-8


def judge(case, problem, got):
    shape, histogram = problem["measures"].shape[1:], got["value"].ravel()
    if got["value"].shape != shape:
        yield from compare("value", got["value"], np.zeros(shape), 0)
        return
    if "eps" not in problem:
        image = problem["measures"][problem["weights"].argmax()].ravel()
        yield from compare(
            "value at the default eps", histogram, image / image.sum(), COPIES_ERROR, np.sum
        )
        return

    def parts(problem):
        measures = problem["measures"].reshape(len(problem["weights"]), -1)
        cost = costs.matrix(case, problem | ({"y": problem["x"]} if "x" in problem else {}))
        return cost, measures, problem["weights"]

    if case.how["plans"] == "exact":
        yield from _exact(case, *parts(problem), histogram)
        return

    def steps(problem):
        arguments = *parts(problem), problem["eps"], case.options["debias"]
        return (
            relaxed_iterates(*arguments, problem["rho"])
            if "rho" in problem
            else iterates(*arguments)
        )

    def after(count, problem):
        return next(itertools.islice(steps(problem), count - 1, None))[0]

    cost_rounding = FEW_ULPS * case.ulp * case.how["cost_over_eps"]
    if count := case.options.get("iters"):
        expected, allowed, lag = (
            after(count, problem),
            TOL_FACTOR * case.tol + cost_rounding * count,
            0,
        )
    else:
        expected, lag = _limit(steps(problem), case.tol)
        allowed = TOL_FACTOR * (case.tol + lag) + cost_rounding
    mass = expected.sum()
    yield from compare("value", histogram, expected, allowed * mass, np.sum)
    if "gradient" in got:
        # The same number of steps on both sides of a difference, so that their errors cancel.
        evaluate = functools.partial(after, count or _count(steps(problem)))
        yield from judge_gradient(
            case, problem, got, evaluate, problem["eps"], mass, cost_rounding + lag
        )


def _exact(case, cost, measures, weights, histogram):
    """Any histogram of the least mean cost is right."""
    allowed = max(rounding(case), LP_TOL)
    yield from compare("the mass", np.maximum(histogram, 0).sum(), 1, allowed)
    found = barycenter.mean_cost(cost, measures, weights, histogram)
    least = barycenter.least_mean_cost(cost, measures, weights)
    yield from compare("the mean cost", found, least, allowed * cost.max())


def _count(steps):
    """After how many plain steps the derivative has converged too."""
    for count, (_, error) in enumerate(itertools.islice(steps, STEPS), start=1):
        if error <= SETTLED:
            return 2 * count
    raise NoReferenceError


def _limit(steps, tol):
    """The converged histogram, and how far from it plain steps are when their error is tol."""
    early = None
    for histogram, error in itertools.islice(steps, STEPS):
        early = histogram if early is None and error <= tol else early
        if error <= tol / 20:
            return histogram, np.abs(histogram - early).sum() / histogram.sum()
    raise NoReferenceError


def gaussian_barycenter(case, problem, got):
    def covariance(problem):
        return barycenter.gaussian(problem["factors"], problem["weights"])

    weights, expected = problem["weights"], covariance(problem)
    mean = weights[weights > 0] @ problem["means"][weights > 0] / weights.sum()
    yield from compare("mean", got["mean"], mean, rounding(case))
    size = np.abs(expected).max()
    yield from compare("value", got["value"], expected, case.tol / 10 * size)
    if "gradient" in got:
        yield from judge_gradient(case, problem, got, covariance, size**0.5, size)


# Free barycenters.


def free_barycenter(case, problem, got):
    """Any points are right that a further step leaves in place."""
    x, clouds = got["value"], list(barycenter.clouds_of(problem))
    if x.shape != (case.options["size"], clouds[0][1].shape[1]) or not np.isfinite(x).all():
        yield Fault("value has the wrong shape, or is not finite", f"{x}")
        return
    radius = np.sqrt(sum(w * b @ np.sum((y - b @ y) ** 2, 1) for w, y, b in clouds))
    cost_rounding = (
        FEW_ULPS
        * case.ulp
        * (np.abs(x).max() + sum(w * (b @ np.abs(y)).max() for w, y, b in clouds))
    )
    plans = barycenter.plans_from(x, problem)
    moved = barycenter.free_step(plans, problem)
    if "eps" in problem:  # The plans magnify the rounding of the points.
        cost_rounding *= 1 + radius**2 / problem["eps"]
    allowed = TOL_FACTOR * case.tol * radius + cost_rounding + 1e-30
    off = np.sqrt(np.mean(np.sum((moved - x) ** 2, 1)))
    if off > allowed and (
        "eps" in problem or not _is_a_mean_of_best_plans(x, moved, allowed, radius)
    ):
        yield Fault("a further step moves the points", f"by {off:.3g}, not {allowed:.3g}")
    elif (
        "gradient" in got
        and off <= allowed
        and cost_rounding < 1e-3 * radius
        and _are_apart(x, cost_rounding)
    ):
        yield from _free_gradient(case, problem, got, plans)


def _is_a_mean_of_best_plans(x, moved, allowed, radius):
    """Where plans tie, the reference may choose others. Then its step gains the same against x."""
    mean = x.mean(0)
    gain = np.mean(np.sum((moved - x) * (x - mean), 1))
    return abs(gain) <= allowed * radius and np.abs(moved.mean(0) - mean).max() <= allowed


def _are_apart(x, cost_rounding):
    gaps = costs.between(x, x, "euclidean")
    return (gaps[~np.eye(len(x), dtype=bool)] > 1e3 * cost_rounding).all()


def _free_gradient(case, problem, got, plans):
    """With the plans held, the points are linear in the clouds and in the shares."""
    weights, cotangent = problem["weights"], got["cotangent"]
    real, gradient = weights > 0, got["gradient"]
    pairs = list(zip(plans, barycenter.clouds_of(problem), strict=True))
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
    yield from compare("the gradient for clouds", gradient, expected, TOL_FACTOR * case.tol)
