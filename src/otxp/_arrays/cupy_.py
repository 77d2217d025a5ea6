"""CuPy: eager like NumPy, on a GPU."""

import contextlib
from collections.abc import Iterator

import cupy

from .base import Library
from .placement import GPU_TILE
from .types import DType, Host


class CuPy(Library):
    @contextlib.contextmanager
    def scope(self, like: cupy.ndarray) -> Iterator[None]:
        # CuPy launches its kernels on the current device, which need not be the input's.
        with like.device, super().scope(like):
            yield

    def memory(self, like: cupy.ndarray) -> float:
        return float(like.device.mem_info[1])

    def tile(self, like: cupy.ndarray) -> int:
        return GPU_TILE

    def floats(self, like: cupy.ndarray) -> tuple[DType, DType]:
        return cupy.float64, cupy.float64

    def to_numpy(self, x: cupy.ndarray) -> Host:
        return cupy.asnumpy(x)

    def snapshot(self, x: cupy.ndarray) -> cupy.ndarray:
        return x.copy()

    def scatter_add(self, index: cupy.ndarray, values: cupy.ndarray, size: int) -> cupy.ndarray:
        # CuPy's atomic addition lacks int64. The integers summed here are never negative.
        dtype = values.dtype if values.dtype.kind == "f" else cupy.uint64
        total = cupy.zeros((*values.shape[:-2], size, values.shape[-1]), dtype)
        batch = cupy.ix_(*map(cupy.arange, index.shape))[:-1]
        cupy.add.at(total, (*batch, index), values.astype(dtype, copy=False))
        return total.astype(values.dtype, copy=False)
