"""POT, with its iteration caps lifted."""

import itertools
import math

import numpy as np
import ot

from ..arrays import bind, bind_pairing

NO_CAP = 2**31 - 1


def _l2(threshold, p):
    """POT stops on the L2 norm of one marginal's error: this bound on it implies the L1 bound."""
    return threshold / len(p.b) ** 0.5


def _solve(p, threshold, cost, a, b, method="sinkhorn"):
    stop = {"stopThr": _l2(threshold, p), "numItermax": NO_CAP}
    plan, log = ot.sinkhorn(a, b, cost, p.eps, method, log=True, **stop)
    return plan, log


def sinkhorn(p, library, threshold, **setting):
    def solve(cost, a, b):
        plan, log = _solve(p, threshold, cost, a, b, **setting)
        return {"plan": plan, "passes": log["niter"] + 1}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b)


def from_points(p, library, threshold):
    def solve(x, y, a, b):
        plan, log = _solve(p, threshold, ot.dist(x, y, metric=p.metric), a, b)
        return {"plan": plan, "passes": log["niter"] + 1}

    return bind(library, p.dtype, solve, p.x, p.y, p.a, p.b)


def defaults(p, library, threshold):
    def solve(cost, a, b):
        return {"plan": ot.sinkhorn(a, b, cost, p.eps)}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b)


def loop(p, library, threshold):
    def solve(costs, a, b):
        return {"plan": [_solve(p, threshold, cost, a, b)[0] for cost in costs]}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b)


def solve_batch(p, library, threshold, method):
    def solve(costs):
        stop = {"tol": _l2(threshold, p), "max_iter": NO_CAP}
        result = ot.solve_batch(costs, p.eps, method=method, grad="detach", **stop)
        return {"plan": result.plan, "passes": result.log["n_iter"] + 1}

    return bind(library, p.dtype, solve, p.cost)


def _envelope(p, threshold, cost, a, b):
    """The regularised value with the plan as its gradient, from the kernel solver.

    `ot.solve(grad="envelope")` gives the same, but always iterates in the slow log domain.
    """
    plan, log = _solve(p, threshold, cost.detach(), a, b)
    linear = (plan * cost).sum()
    return linear - linear.detach() + p.eps * (a @ (log["u"] / a).log() + b @ (log["v"] / b).log())


def value_gradient(p, library, threshold):
    def solve(cost, a, b):
        return {"value": _envelope(p, threshold, cost, a, b)}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b, grad=True)


def plan_gradient(p, library, threshold):
    def solve(cost, a, b, cotangent):
        plan = _solve(p, threshold, cost, a, b)[0]
        return {"value": (plan * cotangent).sum(), "plan": plan}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b, p.cotangent, grad=True)


def divergence(p, library, threshold):
    # `empirical_sinkhorn_divergence` leaves out the entropy, so it is another quantity.
    def solve(x, y, a, b):
        terms = (x, y, a, b), (x, x, a, a), (y, y, b, b)
        xy, xx, yy = (_envelope(p, threshold, ot.dist(s, t), *w) for s, t, *w in terms)
        return {"value": xy - (xx + yy) / 2}

    return bind(library, p.dtype, solve, p.x, p.y, p.a, p.b, grad=True)


def unbalanced(p, library, threshold, method):
    def solve(cost, a, b):
        stop = {"stopThr": threshold, "numItermax": NO_CAP}
        return {"plan": ot.sinkhorn_unbalanced(a, b, cost, p.eps, p.rho, method=method, **stop)}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b)


def stored_cloud(p, library, threshold):
    def solve(x, y, a, b):
        log = _solve(p, threshold, ot.dist(x, y), a, b)[1]
        return {"f": p.eps * np.log(log["u"] / a), "g": p.eps * np.log(log["v"] / b)}

    # In float32, POT's kernel underflows.
    return bind(library, "float64", solve, p.x, p.y, p.a, p.b)


def streamed(p, library, threshold, batch_size):
    # What `solve_sample(lazy=True)` calls. It stops on the L1 error.
    def solve(x, y):
        options = {"stopThr": threshold, "numIterMax": NO_CAP, "batchSize": batch_size}
        u, v = ot.bregman.empirical_sinkhorn(x, y, p.eps, isLazy=True, **options)
        return {"f": p.eps * (u + math.log(len(x))), "g": p.eps * (v + math.log(len(y)))}

    return bind(library, p.dtype, solve, p.x, p.y)


def barycenter(p, library, threshold):
    plain = ot.bregman.convolutional_barycenter2d
    method = ot.bregman.convolutional_barycenter2d_debiased if p.debias else plain

    def solve(measures):
        # The default floor under the logarithm is above the tails of a smooth histogram.
        options = {"stopThr": threshold, "numItermax": NO_CAP, "stabThr": 1e-300}
        return {"histogram": method(measures, p.eps, **options)}

    return bind(library, p.dtype, solve, p.measures)


def sparse_exact(p, library, threshold):
    def solve():
        log = ot.emd(p.a, p.b, p.matrix, numItermax=NO_CAP, log=True)[1]
        return {"value": log["cost"], "g": log["v"]}

    return solve


def exact(p, library, threshold):
    def duals():  # For the check alone, and not timed.
        return ot.emd2(p.a, p.b, p.cost, numItermax=NO_CAP, log=True)[1]["v"]

    return lambda: {"value": ot.emd2(p.a, p.b, p.cost, numItermax=NO_CAP), "g": duals}


def partial(p, library, threshold):
    def solve(cost, a, b):
        stop = {"stopThr": threshold, "numItermax": NO_CAP}
        return {"plan": ot.partial.entropic_partial_wasserstein(a, b, cost, p.eps, p.mass, **stop)}

    return bind(library, p.dtype, solve, p.cost, p.a, p.b)


def exact_partial(p, library, threshold):
    def solve():
        options = {"numItermax": NO_CAP, "log": True}
        plan, log = ot.partial.partial_wasserstein(p.a, p.b, p.cost, p.mass, **options)
        return {"plan": plan, "g": log["v"][: len(p.b)]}

    return solve


def pairwise(p, library, threshold):
    def solve():
        weights, distances = [ot.unif(len(x)) for x in p.clouds], np.zeros((len(p.clouds),) * 2)
        for i, j in itertools.combinations(range(len(p.clouds)), 2):
            cost = ot.dist(p.clouds[i], p.clouds[j], metric="euclidean")
            distances[i, j] = distances[j, i] = ot.emd2(weights[i], weights[j], cost)
        return {"distances": distances}

    return solve


def sized(p, library, threshold):
    metric = "sqeuclidean" if p.call.startswith("emd") else "euclidean"
    pairs = [(p.x, p.y), (p.x, p.x + p.y), (p.y, p.x + p.y)][: 3 if p.call == "pairwise" else 1]

    def solve():
        costs = (ot.dist(x, y, metric) for x, y in pairs)
        return {"value": [ot.emd2([], [], cost, numItermax=10**9) for cost in costs]}

    return solve


def minibatch(p, library, threshold):
    weights = ot.unif(len(p.x))
    return bind_pairing(p, lambda cost: ot.emd(weights, weights, cost, NO_CAP).argmax(1))
