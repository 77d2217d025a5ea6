"""POT's exact, unbalanced and Gaussian barycenters, and its own measure of any histogram."""

import numpy as np
import ot


def exact(p, library, threshold):
    return lambda: {"histogram": ot.lp.barycenter(p.measures.T, p.cost)}


def mean_cost(p, histogram):
    histogram = histogram.clip(0) / histogram.clip(0).sum()
    return np.mean([ot.emd2(a, histogram, p.cost) for a in p.measures])


def unbalanced(p, library, threshold):
    # It stops by the largest entry of a step, which is about this share of the error in L1.
    options = {"stopThr": threshold * p.eps / p.rho / len(p.cost), "numItermax": 10**6}
    solve = ot.unbalanced.barycenter_unbalanced
    return lambda: {"histogram": solve(p.measures.T, p.cost, p.eps, p.rho, **options)}


def gaussian(p, library, threshold):
    solve = ot.gaussian.bures_wasserstein_barycenter
    return lambda: {"covariance": solve(p.means, p.covariances)[1]}
