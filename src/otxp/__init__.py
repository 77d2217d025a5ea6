"""Optimal transport on NumPy, CuPy, torch and JAX arrays."""

from ._api.barycenters import barycenter, free_barycenter
from ._api.costs import Grid, PointCloud, Sparse
from ._api.distances import (
    GaussianTransport,
    gaussian_transport,
    pad,
    pairwise_wasserstein_distance,
    sliced_wasserstein_distance,
    wasserstein_distance,
)
from ._api.divergence import Divergence, debiased_sinkhorn, sinkhorn_divergence
from ._api.exact import Certificate, assign, certify, emd
from ._api.gromov import gromov_wasserstein
from ._api.ranking import soft_permutation, soft_quantile, soft_rank, soft_sort, soft_topk_mask
from ._api.sinkhorn import sinkhorn
from ._api.solution import Solution
from ._errors import ConvergenceWarning, InfeasibleError
from ._storage.format1 import supply_old_names as _supply_old_names

__all__ = [
    "Certificate",
    "ConvergenceWarning",
    "Divergence",
    "GaussianTransport",
    "Grid",
    "InfeasibleError",
    "PointCloud",
    "Solution",
    "Sparse",
    "assign",
    "barycenter",
    "certify",
    "debiased_sinkhorn",
    "emd",
    "free_barycenter",
    "gaussian_transport",
    "gromov_wasserstein",
    "pad",
    "pairwise_wasserstein_distance",
    "sinkhorn",
    "sinkhorn_divergence",
    "sliced_wasserstein_distance",
    "soft_permutation",
    "soft_quantile",
    "soft_rank",
    "soft_sort",
    "soft_topk_mask",
    "wasserstein_distance",
]

# pickle refers to a class or function by its module, and only this one is sure to stay.
for _name in __all__:
    globals()[_name].__module__ = __name__
_supply_old_names({name: globals()[name] for name in __all__})
