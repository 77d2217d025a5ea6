"""One line for each file of kernels. The gate imports this, and so numba, on first need."""

from . import (
    checksum,
    dense,
    lattice,
    lbfgs,
    line,
    narrow,
    pooling,
    quadrature,
    sparse,
    streamed,
    thin,
)

__all__ = [
    "checksum",
    "dense",
    "lattice",
    "lbfgs",
    "line",
    "narrow",
    "pooling",
    "quadrature",
    "sparse",
    "streamed",
    "thin",
]
