"""The loop that people paste into a model."""

import math

from ..arrays import bind


def layer(p, library, threshold):
    if library == "torch":
        from torch import exp, logsumexp
    else:
        from jax.numpy import exp
        from jax.scipy.special import logsumexp

    def solve(cost, cotangent):
        scores, (log_a, log_b) = cost * (-1 / p.eps), (-math.log(n) for n in cost.shape[-2:])
        u = log_a
        for _ in range(p.iters):
            v = log_b - logsumexp(scores + u, -2)[..., None, :]
            u = log_a - logsumexp(scores + v, -1)[..., None]
        plan = exp(scores + u + v)
        return {"value": (plan * cotangent).sum(), "plan": plan}

    return bind(library, p.dtype, solve, p.cost, p.cotangent, grad=True)
