"""POT's free barycenters, and its own measure of any points."""

import copy

import ot
from scipy.special import rel_entr

# POT's answer is also the reference, and takes too long to find twice. One problem's is kept.
_answers = {}


def _solve(p):
    weights, init = [ot.unif(len(y)) for y in p.clouds], p.clouds[0]
    options = {} if p.rest is None else {"stopThr": len(init) * p.variance * p.rest**2}
    if p.eps:
        x = ot.bregman.free_support_sinkhorn_barycenter(p.clouds, weights, init, p.eps, **options)
    else:
        x = ot.lp.free_support_barycenter(p.clouds, weights, init, **options)
    _answers.clear()
    return _answers.setdefault(p, x)


def points(p):
    return _answers[p] if p in _answers else _solve(p)


def barycenter(p, library, threshold):
    small = copy.copy(p)
    small.clouds = [y[:50] for y in p.clouds[:2]]
    _solve(small)  # A warm-up, as otxp gets.
    return lambda: {"points": _solve(p)}


def transport_cost(x, y, eps):
    cost = ot.dist(x, y)
    if not eps:
        return ot.emd2([], [], cost, numItermax=10**7)
    plan = ot.sinkhorn([], [], cost, eps, stopThr=1e-6, numItermax=10**4)
    return (plan * cost).sum() + eps * rel_entr(plan, 1 / cost.size).sum()
