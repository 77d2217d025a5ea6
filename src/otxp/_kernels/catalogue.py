"""One line for each file of kernels. The gate imports this, and so numba, on first need."""

from . import (
    dense,
    lbfgs,
    narrow,
    streamed,
    thin,
)

__all__ = ["dense", "lbfgs", "narrow", "streamed", "thin"]
