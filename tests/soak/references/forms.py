"""The circle by the simplex, Gaussians by their factors, and a step of a free barycenter."""

import numpy as np

from ..case import WIDE
from . import costs, entropic, exact


def on_circle(x, y, a, b, period, p):
    gaps = np.abs(np.fmod(x, period)[:, None] - np.fmod(y, period)) % period
    return (exact.solve(np.minimum(gaps, period - gaps) ** p, a, b).value / a.sum()) ** (1 / p)


def bures(L, M):
    """The distance between centred Gaussians, which is that between their best aligned factors."""
    U, _, Vt = np.linalg.svd((M.T @ L).astype(float))
    return np.sqrt(np.sum((L - M @ (U @ Vt)) ** 2))


def gaussian_map(L, M):
    """For factors of full rank."""
    U, _, Vt = np.linalg.svd((M.T @ L).astype(float))
    return M @ (U @ Vt) @ np.linalg.inv(L.astype(float))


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


def step(plans, problem):
    pairs = zip(plans, clouds_of(problem), strict=True)
    return sum(share * plan @ y for plan, (share, y, _) in pairs)
