"""One line for each file of kernels. The gate imports this, and so numba, on first need."""

from . import (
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
