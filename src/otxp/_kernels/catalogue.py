"""One line for each file of kernels. Dispatch imports this, and so numba, on first need."""

from . import (
    checksum,
    dense,
    lattice,
    line,
    pooling,
    quadrature,
    sparse,
    streamed,
)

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
