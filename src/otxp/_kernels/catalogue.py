"""One line for each file of kernels. The gate imports this, and so numba, on first need."""

from . import (
    dense,
    lbfgs,
    narrow,
    pooling,
    streamed,
    thin,
)

__all__ = ["dense", "lbfgs", "narrow", "pooling", "streamed", "thin"]
