"""The contract for where arrays are: their device, its memory, and the way to the host and back.

As in the other two contracts, the methods here serve a library that neither traces nor
differentiates, and their docstrings say what an override must do.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import array_api_compat
import numpy as np

from . import host
from .team import Team
from .tree import T, tree_map
from .types import Array, Device, DType, Host, Namespace, Shape

# Entries of a tile. On a CPU its temporaries stay in cache; a GPU needs far more to be busy.
CPU_TILE = 2**16
GPU_TILE = 2**26


class Placement:
    xp: Namespace
    checks = True  # False in a call with check=False, where `report` shows nothing.

    def device(self, x: Array) -> Device:
        """The ``device=`` that puts a new array beside ``x``."""
        return x.device

    def place(self, x: Array) -> Device:
        """The one device that ``x`` is bound to, or None if it follows other arrays."""
        return self.device(x)

    def objection(self, x: Array) -> str | None:
        """Why an array of this library cannot be taken, if it cannot."""
        if array_api_compat.is_dask_array(x):
            return "is a dask array, which is lazy. Pass the result of its method compute."
        if array_api_compat.is_pydata_sparse_array(x):
            return "is a sparse array. Pass a dense one, or for a cost its parts in otxp.Sparse."
        return None

    def team(self, matrix: Array) -> Team | None:
        """The processes that hold its rows, if this one holds only some."""
        return None

    def scope(self, like: Array) -> AbstractContextManager[object]:
        """The settings under which our code runs. Infinities are ordinary values there."""
        return np.errstate(all="ignore")

    def memory(self, like: Array) -> float:
        """Bytes of memory on the device, or infinity where the system does not say."""
        return host.total_memory()

    def is_in_host_memory(self, like: Array) -> bool:
        """There the system ends a process that fills too much. A GPU's allocator raises."""
        return True

    def free_memory(self, like: Array, *, wanted: float) -> float:
        """Bytes that can still be had on the device. Counting may stop at ``wanted``."""
        return self.memory(like)

    def tile(self, like: Array) -> int:
        """How many entries an operation should work on at once, if there is room."""
        return CPU_TILE

    def floats(self, like: Array) -> tuple[DType, DType]:
        """The default and the widest floating dtype on the device."""
        info, device = self.xp.__array_namespace_info__(), self.device(like)
        offered = info.dtypes(device=device, kind="real floating")
        default = info.default_dtypes(device=device)["real floating"]
        return default, offered.get("float64", self.xp.float32)

    def bulk_float(self, like: Array) -> DType:
        """The widest float for work on whole matrices. Many GPUs are 64 times slower in float64."""
        return self.floats(like)[1]

    def allows_ragged(self, like: Array) -> bool:
        """Whether work whose shapes follow the values can be done in float64 where ``like`` is."""
        return bool(self.floats(like)[1] == self.xp.float64)

    def full(self, shape: Shape, value: float, like: Array) -> Array:
        return self.xp.full(shape, value, dtype=like.dtype, device=self.device(like))

    def arange(self, n: int, like: Array, dtype: DType = None) -> Array:
        return self.xp.arange(n, dtype=dtype, device=self.device(like))

    def identity(self, n: int, like: Array) -> Array:
        return self.xp.eye(n, dtype=like.dtype, device=self.device(like))

    def snapshot(self, x: Array) -> Array:
        """A copy that later changes to ``x`` do not reach, though gradients do."""
        return self.xp.asarray(x, copy=True)

    def bits(self, x: Array) -> Array:
        """The bits of floats, as signed integers of the same size."""
        floats = self.to_numpy(x)
        return self.from_numpy(floats.view(f"i{floats.itemsize}"), x)

    def from_numpy(self, x: Host, like: Array, dtype: DType = None) -> Array:
        return self.xp.asarray(x, dtype=dtype, device=self.device(like))

    def to_numpy(self, x: Array) -> Host:
        return np.from_dlpack(x, device="cpu")  # type: ignore[arg-type]

    def host_view(self, *arrays: Array) -> list[Host] | None:
        """NumPy views, if the arrays are plain values in host memory. Only the gate asks."""
        return None

    def has_triton(self, like: Array) -> bool:
        """Whether our Triton kernels can run on this array's device. Only the gate asks."""
        return False

    def are_plain(self, *arrays: Array) -> bool:
        """Whether a kernel may read these arrays' memory, with nobody following the operations."""
        return False

    def report(self, fn: Callable[..., None], *arrays: Array, staged: bool = True) -> None:
        """Show NumPy copies of ``arrays`` to ``fn``. A transformation may add batch axes.

        While tracing, the call is put off until the program runs, or dropped if not ``staged``.
        """
        fn(*map(self.to_numpy, arrays))

    def peek(self, x: Array) -> Host | None:
        """The values in NumPy, with any mapped axes in front, or None while tracing."""
        seen: list[Host] = []
        self.report(seen.append, x, staged=False)
        return seen[0] if seen else None

    def on_host(self, fn: Callable[..., object], like: Callable[[], T], *arrays: object) -> T:
        """Run ``fn(*arrays, traced=...)`` in NumPy, for a result of the shapes in ``like()``."""
        out = fn(*tree_map(self.to_numpy, arrays), traced=False)
        return tree_map(lambda like, x: self.from_numpy(x, like, like.dtype), like(), out)
