"""Barycenters by plain iterations. Long double's range holds the kernel without logarithms."""

import numpy as np

from ..case import WIDE
from . import costs, entropic, exact


def iterates(cost, measures, weights, eps, debias):
    """Yield the histogram and its error, before each step (Janati, Cuturi and Gramfort, 2020)."""
    kernel, weights = np.exp(-cost / eps), weights / weights.sum()
    measures = measures[weights > 0] / measures[weights > 0].sum(1, keepdims=True)
    weights = weights[weights > 0]
    log_v = np.zeros_like(measures)
    while True:
        log_d = weights @ log_v
        v = np.exp(log_v if debias else log_v - log_d)
        sums = v * ((measures / (v @ kernel.T)) @ kernel)
        log_sums = np.log(sums)
        target = weights @ log_sums
        histogram = np.exp(target)
        error = weights @ np.abs(sums - histogram).sum(1)
        if debias:
            d = np.exp(log_d)
            own = d * (kernel @ d)
            error += np.abs(own - histogram).sum()
            target = target + (target - np.log(own)) / 2
        yield histogram / histogram.sum(), error
        log_v = log_v + target - log_sums


# One step of a free barycenter.


def clouds_of(problem):
    """The share, the points and their weights, for each cloud that has a share."""
    masses = problem.get("a", np.ones_like(problem["clouds"][..., 0]))
    for k in np.flatnonzero(problem["weights"]):
        kept = masses[k] > 0
        share = problem["weights"][k] / problem["weights"].sum()
        yield share, problem["clouds"][k, kept], masses[k, kept] / masses[k].sum()


def plans_from(x, problem):
    """The plan from the points to each of those clouds, with a mass of 1 in each row."""
    a, plans = np.full(len(x), 1 / WIDE(len(x))), []
    for _, y, b in clouds_of(problem):
        cost = costs.between(x - x.mean(0), y - b @ y, "sqeuclidean")
        if "eps" in problem:
            plans.append(entropic.solve(entropic.Transport(cost, a, b, problem["eps"])).plan)
        else:
            plans.append(exact.solve(cost, a, b).plan)
    return [len(x) * plan for plan in plans]


def free_step(plans, problem):
    pairs = zip(plans, clouds_of(problem), strict=True)
    return sum(share * plan @ y for plan, (share, y, _) in pairs)
