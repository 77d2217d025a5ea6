"""Float64 answers to check against, by textbook methods that share no code with a contestant."""

import numpy as np
from scipy.special import expit

TOL = 1e-11  # Far below every error that is compared, and above rounding.


def fixed_point(update, x, settled=lambda x, old: np.abs(x / old - 1).max() < TOL):
    for _ in range(200_000):
        x, old = update(x), x
        if settled(x, old):
            return x
    raise RuntimeError("A reference did not converge.")


def plan(cost, eps, rho=np.inf, symmetric=False):
    """The entropic plan between uniform weights, and its potentials."""
    kernel, power = np.exp(-cost / eps), 1 / (1 + eps / rho)

    def scaling(kernel, v):
        return (kernel @ v[..., None] / v.shape[-1])[..., 0] ** -power

    def update(v):
        u = scaling(kernel, v)
        return np.sqrt(u * v) if symmetric else scaling(kernel.mT, u)

    v = fixed_point(update, np.ones_like(cost[..., 0, :]))
    u = scaling(kernel, v)
    coupling = u[..., None] * kernel * v[..., None, :] / (u.shape[-1] * v.shape[-1])
    return coupling, eps * np.log(u), eps * np.log(v)


def partial_plan(cost, eps, mass):
    """The entropic plan that moves ``mass`` between uniform weights, by Dykstra's projections."""
    kernel, (n, m) = np.exp(-cost / eps), cost.shape

    def rows(v):
        return np.minimum(1 / (n * (kernel @ v)), 1)

    def update(state):  # The columns' factors, and last their upper bound.
        sums = rows(state[:-1]) @ kernel
        v = np.minimum(1 / (m * sums), state[-1])
        return np.append(v, state[-1]) * (mass / (sums @ v))

    v = fixed_point(update, np.full(m + 1, mass / kernel.sum()))[:-1]
    return rows(v)[:, None] * kernel * v


def cheapest(prices, amounts, total):
    """What it costs to buy ``total``, with at most ``amounts`` at each price."""
    order = np.argsort(prices)
    return prices[order] @ np.diff(np.minimum(np.cumsum(amounts[order]), total), prepend=0)


def plan_gradient(coupling, cotangent, eps):
    """The gradient of <P, cotangent> in the cost, by a dense solve of the optimality conditions."""
    a, b, weighted = coupling.sum(-1, keepdims=True), coupling.sum(-2), coupling * cotangent
    rows, columns = weighted.sum(-1, keepdims=True), weighted.sum(-2)[..., None]
    m = b.shape[-1]
    # The constant removes the null space, which the right-hand side is orthogonal to.
    hessian = b[..., None] * np.eye(m) - coupling.mT @ (coupling / a) + 1 / m**2
    v = np.linalg.solve(hessian, columns - coupling.mT @ (rows / a))
    u = (rows - coupling @ v) / a
    return coupling * (u + v.mT - cotangent) / eps


def ranks(x, cotangent, eps):
    """Soft ranks along the last axis, and the gradient of <ranks, cotangent>."""
    n, deviation = x.shape[-1], x.std(-1, keepdims=True)
    z = (x - x.mean(-1, keepdims=True)) / deviation
    s, positions = expit(z), n * np.arange(1.0, n + 1)
    offsets = s[..., None] - np.linspace(0, 1, n)
    coupling = plan(offsets**2, eps)[0]
    d_cost = plan_gradient(coupling, cotangent[..., None] * positions, eps)
    d_z = (2 * offsets * d_cost).sum(-1) * s * (1 - s)
    d_x = d_z - d_z.mean(-1, keepdims=True) - z * (d_z * z).mean(-1, keepdims=True)
    return coupling @ positions, d_x / deviation


def isotonic_ranks(x, cotangent, eps):
    """The projection of each row of x / eps on the permutahedron, and the same gradient."""
    from scipy.optimize import isotonic_regression  # Large, and others have their peak read.

    ranks, gradient = np.empty((2, *x.shape))
    for k, order in enumerate(np.argsort(x)):
        u, c = x[k, order] / eps, cotangent[k, order]
        fit = isotonic_regression(u - np.arange(1, len(u) + 1))
        sizes = np.diff(fit.blocks)
        means = np.repeat(np.add.reduceat(c, fit.blocks[:-1]) / sizes, sizes)
        ranks[k, order], gradient[k, order] = u - fit.x, (c - means) / eps
    return ranks, gradient


def barycenter(measures, kernel, debias):
    """Iterative Bregman projections on square images, with the debiasing scaling or without."""

    def blur(x):
        return kernel @ x @ kernel

    def update(state):
        v, d = state[:-2], state[-2]
        arriving = blur(measures / blur(v))
        mean = d * np.exp(np.log(arriving).mean(0))
        return np.stack([*(mean / arriving), np.sqrt(d * mean / blur(d)) if debias else d, mean])

    def settled(state, old):
        # Debiased, the steps never get much smaller: the histogram drifts by some 3e-4 from here.
        return np.abs(state[-1] - old[-1]).sum() < (1e-6 if debias else 1e-9)

    return fixed_point(update, np.ones((len(measures) + 2, *kernel.shape)), settled)[-1]


def iterated(cost, cotangent, eps, iters):
    """The plan after so many normalisations of columns and rows, and the gradient of its loss."""
    plans = [np.exp(-cost / eps)]
    for axis in (-2, -1) * iters:
        sums = plans[-1].sum(axis, keepdims=True)
        plans.append(plans[-1] / (sums * sums.shape[-3 - axis]))
    for_logs = cotangent * plans[-1]
    for axis, plan in zip((-1, -2) * iters, plans[:0:-1], strict=True):
        for_logs -= plan / plan.sum(axis, keepdims=True) * for_logs.sum(axis, keepdims=True)
    return {"plan": plans[-1], "gradient": -for_logs / eps}
