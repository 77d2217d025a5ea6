"""Optimal transport on NumPy, CuPy, torch and JAX arrays."""

from ._certify import Certificate, certify
from ._costs.cloud import PointCloud
from ._emd import emd
from ._errors import ConvergenceWarning, InfeasibleError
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
]
