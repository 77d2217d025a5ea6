"""Triton kernels for torch's CUDA tensors. Dispatch imports this, and so Triton, on first need.

A file whose name ends in `_programs` holds what runs on the device. Its namesake launches that, and
registers it for a portable function.
"""

from . import dense, streamed

__all__ = ["dense", "streamed"]
