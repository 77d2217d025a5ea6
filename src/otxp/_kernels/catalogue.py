"""One line for each file of kernels. The gate imports this, and so numba, on first need."""

from . import (
    dense,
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
    "lbfgs",
    "line",
    "narrow",
    "pooling",
    "quadrature",
    "sparse",
    "streamed",
    "thin",
]
