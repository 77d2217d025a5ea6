"""Barycenters by plain iterations. Long double's range holds the kernel without logarithms."""

import numpy as np
from scipy.optimize import linprog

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


def relaxed_iterates(cost, measures, weights, eps, debias, rho):
    """The same with rho (Chizat and others, 2018). The error is the size of the last step."""
    kernel, power = np.exp(-cost / eps), eps / (eps + rho)
    measures, weights = measures[weights > 0], weights[weights > 0] / weights.sum()
    rows = measures if debias else measures ** (1 - power)
    v, d = np.ones_like(measures), np.ones_like(measures[0])
    while True:
        arriving = (rows * (v @ kernel.T) ** (power - 1)) @ kernel
        mean = (weights @ arriving**power) ** (1 / power)
        histogram = d * mean ** (1 - power) if debias else mean
        if debias:
            d = d * np.sqrt(mean / (kernel @ d))
        v, old = d * (mean / arriving) ** (1 - power), v
        yield histogram, weights @ np.abs(np.log(v / old)) @ histogram / histogram.sum()


def mean_cost(cost, measures, weights, histogram):
    total, q = 0, histogram[histogram > 0].astype(WIDE)
    for w, a in zip(weights[weights > 0], measures[weights > 0].astype(WIDE), strict=True):
        part = cost[np.ix_(a > 0, histogram > 0)].astype(WIDE)
        total += w * np.sum(part * exact.solve(part, a[a > 0] / a.sum(), q / q.sum()).plan)
    return total / weights.sum()


def least_mean_cost(cost, measures, weights):
    """The exact barycenter's objective, from the dual of its linear program."""
    measures, weights = measures[weights > 0], weights[weights > 0] / weights.sum()
    (k, n), unit, eye = measures.shape, cost.max() or 1, np.eye(len(cost))
    f, g = (
        np.kron(np.eye(k), np.kron(*x)) for x in ((eye, np.ones((n, 1))), (np.ones((n, 1)), eye))
    )
    result = linprog(
        -np.append(measures / measures.sum(1, keepdims=True), np.zeros(k * n)).astype(float),
        A_ub=np.hstack([f, g]),
        b_ub=np.multiply.outer(weights, cost / unit).ravel().astype(float),
        A_eq=np.hstack([np.zeros((n, k * n)), np.tile(eye, k)]),
        b_eq=np.zeros(n),
        bounds=(None, None),
        options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )
    if not result.success:
        raise entropic.NoReferenceError
    return -result.fun * unit


# Gaussians.


def gaussian(factors, weights):
    """The covariance, by the textbook's fixed point. One of the factors must have full rank."""

    def root(x):
        values, vectors = np.linalg.eigh(x)
        return (vectors * np.sqrt(values.clip(0))) @ vectors.T

    def modulus(x):
        _, values, vectors = np.linalg.svd(x)
        return (vectors.mT * values[..., None, :]) @ vectors

    factors, weights = factors[weights > 0].astype(float), weights[weights > 0].astype(float)
    weights = weights / weights.sum()
    covariance = np.tensordot(weights, factors @ factors.mT, 1)
    for _ in range(3000):
        old, covariance = (
            covariance,
            np.tensordot(weights, modulus(factors.mT @ root(covariance)), 1),
        )
        if np.abs(covariance - old).max() <= 1e-13 * np.abs(old).max():
            return covariance
    raise entropic.NoReferenceError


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
