"""Slow, plain answers in NumPy float64 that share no code with otxp."""

import numpy as np
from scipy.optimize import linprog
from scipy.special import logsumexp, rel_entr

S = np.array([[0.0, 1.0], [1.0, 0.0]])
# The plan for S at eps 1 is 1 / (2 + 2 / e) on the diagonal.
P_STAR = np.array([[np.e, 1], [1, np.e]]) / (2 + 2 * np.e)


def histogram(rng, *shape):
    weights = rng.uniform(0.5, 1.5, shape)
    return weights / weights.sum(axis=-1, keepdims=True)


def problem(seed, n=7, m=5):
    rng = np.random.default_rng(seed)
    return rng.random((n, m)), histogram(rng, n), histogram(rng, m)


def entropic(cost, a, b, eps, rho=(np.inf, np.inf), iters=None):
    """The plan, f and g from log-domain iterations (g first), by default until nothing moves."""
    f, (tau_a, tau_b) = np.zeros(len(a)), (1 / (1 + eps / r) for r in rho)
    for _ in range(iters or 100_000):
        g = -tau_b * eps * logsumexp((f[:, None] - cost) / eps, b=a[:, None], axis=0)
        f, before = -tau_a * eps * logsumexp((g - cost) / eps, b=b, axis=1), f
        if iters is None and np.abs(f - before).max() < 1e-13:
            break
    return np.outer(a, b) * np.exp((f[:, None] + g - cost) / eps), f, g


def kl(p, q):
    return np.sum(rel_entr(p, q) - p + q)


def objective(plan, cost, a, b, eps, rho=(np.inf, np.inf)):
    sides = zip(rho, (plan.sum(1), plan.sum(0)), (a, b), strict=True)
    relaxed = sum(r * kl(p, q) for r, p, q in sides if r < np.inf)
    return np.sum(plan * cost) + eps * kl(plan, np.outer(a, b)) + relaxed


def entropic_value(cost, a, b, eps, rho=(np.inf, np.inf), iters=None):
    return objective(entropic(cost, a, b, eps, rho, iters)[0], cost, a, b, eps, rho)


def divergence(cost, a, b, eps, rho=np.inf):
    """The Sinkhorn divergence between two measures on one support."""
    across, of_a, of_b = (
        entropic_value(cost, p, q, eps, (rho, rho)) for p, q in ((a, b), (a, a), (b, b))
    )
    return across - (of_a + of_b) / 2 + eps * (a.sum() - b.sum()) ** 2 / 2


def exact_value(cost, a, b):
    n, m = cost.shape
    sums = np.vstack([np.repeat(np.eye(n), m, axis=1), np.tile(np.eye(m), n)])
    return linprog(cost.ravel(), A_eq=sums[:-1], b_eq=np.append(a, b)[:-1]).fun


def debiased_barycenter(cost, measures, eps, iters):
    """Plain scaling steps for equal weights and a symmetric cost with a zero diagonal."""
    kernel, measures = np.exp(-cost / eps), measures / measures.sum(axis=1, keepdims=True)
    v = np.ones_like(measures)
    for _ in range(iters):
        columns = v * ((measures / (v @ kernel)) @ kernel)
        mean, d = (np.exp(np.log(x).mean(axis=0)) for x in (columns, v))
        v = v * mean * np.sqrt(mean / (d * (kernel @ d))) / columns
    return mean / mean.sum()


def marginal_error(plan, a, b):
    plan = np.asarray(plan, float)
    return (np.abs(plan.sum(-1) - a).sum(-1) + np.abs(plan.sum(-2) - b).sum(-1)) / np.sum(a, -1)


def slope(fn, x, direction, step=1e-5):
    return (fn(x + step * direction) - fn(x - step * direction)) / (2 * step)
