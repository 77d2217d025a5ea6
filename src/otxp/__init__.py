"""Optimal transport on NumPy, CuPy, torch and JAX arrays."""

from ._certify import Certificate, certify
from ._costs.cloud import PointCloud
from ._emd import emd
from ._errors import ConvergenceWarning, InfeasibleError
from ._losses.wasserstein import sliced_wasserstein_distance, wasserstein_distance
from ._sinkhorn import sinkhorn
from ._solution import Solution

__all__ = [
    "Certificate",
    "ConvergenceWarning",
    "InfeasibleError",
    "PointCloud",
    "Solution",
    "certify",
    "emd",
    "sinkhorn",
    "sliced_wasserstein_distance",
    "wasserstein_distance",
]
