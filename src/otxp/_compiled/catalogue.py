"""One line for each file of kernels. Dispatch imports this, and so numba, on first need."""

from . import dense, lattice, line, pooling, quadrature, sparse, streamed
from . import dense as checksum

__all__ = [
    "checksum",
    "dense",
    "lattice",
    "line",
    "pooling",
    "quadrature",
    "sparse",
    "streamed",
]
