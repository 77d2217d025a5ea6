"""CuPy: eager like NumPy, on a GPU."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator

import cupy

from .base import GPU_TILE, Library
from .floats import TF32, as_keys, exact_product, from_keys
from .types import DType, Host

# CuPy too reads this once, when it is imported.
ALLOWS_TF32 = int(os.environ.get("CUPY_TF32", "0")) > 0
# With this sign NaN has the least key, and so wins a minimum as it does in the other libraries.
LEAST_NAN = math.copysign(math.nan, -1)
# The arguments of a kernel must fit in 4 KB, and each array takes about 100 bytes of that.
COPIES_PER_LAUNCH = 12


@functools.cache
def _copy_kernel(count: int) -> cupy.ElementwiseKernel:
    """A kernel that copies ``count`` arrays to as many others."""
    sources, targets = (", ".join(f"T {name}{k}" for k in range(count)) for name in "xy")
    copies = " ".join(f"y{k} = x{k};" for k in range(count))
    return cupy.ElementwiseKernel(sources, targets, copies, "otxp_copy")


class CuPy(Library):
    @contextlib.contextmanager
    def scope(self, like: cupy.ndarray) -> Iterator[None]:
        # CuPy launches its kernels on the current device, which need not be the input's.
        with like.device, super().scope(like):
            yield

    def memory(self, like: cupy.ndarray) -> float:
        return float(like.device.mem_info[1])

    def is_in_host_memory(self, like: cupy.ndarray) -> bool:
        return False

    def _free_memory(self, like: cupy.ndarray, *, wanted: float) -> float:
        return float(like.device.mem_info[0] + cupy.get_default_memory_pool().free_bytes())

    def tile(self, like: cupy.ndarray) -> int:
        return GPU_TILE

    def floats(self, like: cupy.ndarray) -> tuple[DType, DType]:
        return cupy.float64, cupy.float64

    def bulk_float(self, like: cupy.ndarray) -> DType:
        return like.dtype

    def to_numpy(self, x: cupy.ndarray) -> Host:
        return cupy.asnumpy(x)

    def snapshot(self, x: cupy.ndarray) -> cupy.ndarray:
        return x.copy()

    def bits(self, x: cupy.ndarray) -> cupy.ndarray:
        return x.view(f"i{x.itemsize}")

    def ulp(self, dtype: DType) -> float:
        """bfloat16 comes from ml_dtypes, and the standard's functions do not know it."""
        return 2.0**-7 if cupy.dtype(dtype).name == "bfloat16" else super().ulp(dtype)

    def bounded_exp(self, x: cupy.ndarray, bound: float) -> cupy.ndarray:
        return cupy.exp(x.clip(-bound, bound, out=x), out=x)

    def stack(self, arrays: list[cupy.ndarray], axis: int = 0) -> cupy.ndarray:
        # CuPy's own launches a copy for each array or, beyond eight, uploads their addresses.
        shape = list(arrays[0].shape)
        shape.insert(axis % (len(shape) + 1), len(arrays))
        stacked = cupy.empty(shape, arrays[0].dtype)
        targets = cupy.moveaxis(stacked, axis, 0)
        for start in range(0, len(arrays), COPIES_PER_LAUNCH):
            part = slice(start, start + COPIES_PER_LAUNCH)
            _copy_kernel(len(arrays[part]))(*arrays[part], *targets[part])
        return stacked

    def matmul(self, x: cupy.ndarray, y: cupy.ndarray) -> cupy.ndarray:
        if not (ALLOWS_TF32 and x.dtype == cupy.float32):
            return x @ y
        return exact_product(x, y, TF32)

    def scatter_add(self, index: cupy.ndarray, values: cupy.ndarray, size: int) -> cupy.ndarray:
        # CuPy's atomic addition lacks int64. The integers summed here are never negative.
        dtype = values.dtype if values.dtype.kind == "f" else cupy.uint64
        total = cupy.zeros((*values.shape[:-2], size, values.shape[-1]), dtype)
        batch = cupy.ix_(*map(cupy.arange, index.shape))[:-1]
        cupy.add.at(total, (*batch, index), values.astype(dtype, copy=False))
        return total.astype(values.dtype, copy=False)

    def scatter_min(
        self, index: cupy.ndarray, values: cupy.ndarray, size: int, initial: float
    ) -> cupy.ndarray:
        least = cupy.full((*values.shape[:-1], size), initial, values.dtype)
        places = (*cupy.ix_(*map(cupy.arange, index.shape))[:-1], index)
        if values.dtype.kind != "f":
            cupy.minimum.at(least, places, values)
            return least
        # CuPy's atomic minimum of floats skips NaN, and rounds float64 to float32.
        keys = as_keys(least)
        cupy.minimum.at(keys, places, as_keys(cupy.where(cupy.isnan(values), LEAST_NAN, values)))
        return from_keys(keys)
