"""otxp's exact, unbalanced and Gaussian barycenters. It gets the same matrices as POT."""

import otxp


def exact(p, library, threshold):
    return lambda: {"histogram": otxp.barycenter(p.cost, p.measures, eps=0)}


def unbalanced(p, library, threshold):
    options = {"eps": p.eps, "rho": p.rho, "debias": False, "tol": threshold}
    return lambda: {"histogram": otxp.barycenter(p.cost, p.measures, **options)}


def gaussian(p, library, threshold):
    return lambda: {"covariance": otxp.gaussian_barycenter(p.means, p.covariances)[1]}
