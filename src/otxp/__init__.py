"""Optimal transport on NumPy, CuPy, torch and JAX arrays."""

from ._certify import Certificate, certify
from ._costs.cloud import PointCloud
from ._costs.grid import Grid
from ._emd import emd
from ._errors import ConvergenceWarning, InfeasibleError
from ._losses.barycenter import barycenter
from ._losses.divergence import sinkhorn_divergence
from ._losses.wasserstein import sliced_wasserstein_distance, wasserstein_distance
from ._sinkhorn import sinkhorn
from ._solution import Solution
from ._sorting.operators import (
    soft_permutation,
    soft_quantile,
    soft_rank,
    soft_sort,
    soft_topk_mask,
)

__all__ = [
    "Certificate",
    "ConvergenceWarning",
    "Grid",
    "InfeasibleError",
    "PointCloud",
    "Solution",
    "barycenter",
    "certify",
    "emd",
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
