"""torch: eager, on any of its devices, and inside the transformations of `torch.func`."""

import contextlib
import functools
import importlib.util
import math
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from . import torch_autograd as autograd
from .base import (
    FEWEST_ROWS,
    GPU_TILE,
    Given,
    Inputs,
    Joined,
    Library,
    Processes,
    Rows,
    Rule,
    Summed,
)
from .check_mode import CHECK_MODE, CheckMode
from .torch_autograd import (
    follows_no_rules,
    is_distributed,
    is_tracked,
    is_wrapped,
    product,
    tensors,
)
from .tree import T, tree_map, with_leaves
from .types import DType, Host, Shape

# torch gives a thread no fewer than 2**15 entries, and its calls cost more than NumPy's.
CPU_TILE = 2**18
# The share of the host's memory that counts as free on a device that has none of its own.
SHARED_MEMORY = 1 / 16

Tiled = tuple[Any, Any]  # Each is a tensor or None, as `Control.map_rows` says.


@functools.cache
def _has_triton(device: torch.device) -> bool:
    """Triton comes with torch's CUDA build on Linux. The kernels are written for 3.6 and sm_80."""
    if device.type != "cuda" or torch.version.hip or not importlib.util.find_spec("triton"):
        return False
    version = importlib.import_module("triton").__version__
    return TorchVersion(version) >= "3.6" and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def _total_memory(device: torch.device) -> float:
    return float(torch.cuda.get_device_properties(device).total_memory)


def _are_followed(arrays: tuple[Tensor, ...], *, detach: bool = False) -> bool:
    """Whether autograd or `torch.func` would record an operation on these tensors.

    Inside a transformation, even the result of an operation on a plain tensor is wrapped. So only
    `torch.func` follows tensors that the caller is going to ``detach``.
    """
    followed = any(map(is_wrapped, arrays)) if detach else is_tracked(arrays)
    return followed or is_wrapped(arrays[0].detach())


def _is_only_a_shape(x: Tensor) -> bool:
    """Whether it is a meta tensor or a compiler's stand-in. Those classes have no public name."""
    return x.is_meta or type(x).__name__ in ("FakeTensor", "FunctionalTensor")


def _is_recorded(x: Tensor) -> bool:
    """Whether a graph is being made, which would miss what NumPy does."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    by_fx = proxies is not None and proxies.get_proxy_mode() is not None
    by_jit = torch.jit.is_tracing()  # type: ignore[attr-defined]
    return by_fx or by_jit or autograd.IN_NODE.get() or _is_only_a_shape(x)


def _take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """torch's own would tie a compiler's symbolic sizes to those of the first call."""
    sizes = list(torch.broadcast_shapes(*(_without(p.shape, axis) for p in (x, indices))))

    def spread(p: Tensor) -> Tensor:
        sizes[axis] = p.shape[axis]
        return p.expand(sizes)

    return spread(x).gather(
        axis, spread(torch.where(indices < 0, indices + x.shape[axis], indices))
    )


def _without(shape: torch.Size, axis: int) -> list[int]:
    return [1 if k == axis % len(shape) else size for k, size in enumerate(shape)]


def _solve(matrix: Tensor, rhs: Tensor) -> Tensor:
    """`linalg.solve` waits for the device to test for a singular matrix, and this does not."""
    if matrix.is_mps:  # It has no solver in torch 2.6, and these systems are small.
        return torch.linalg.solve_ex(matrix.cpu(), rhs.cpu()).result.to(matrix.device)
    return torch.linalg.solve_ex(matrix, rhs).result


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """On the host, for our small matrices: MPS has none, and CUDA's waits for the device anyway."""
    values, vectors = torch.linalg.eigh(matrix.cpu())
    return values.to(matrix.device), vectors.to(matrix.device)


def _patched(namespace: Any, **changes: object) -> Any:
    """A copy of a module, so that other users of array-api-compat see no change."""
    copy = types.ModuleType(namespace.__name__)
    vars(copy).update(vars(namespace), **changes)
    return copy


class Torch(Library):
    def __init__(self, example: Tensor) -> None:
        super().__init__(example)
        linalg = _patched(self.xp.linalg, solve=_solve, eigh=_eigh)
        # `vmap` has a rule for `movedim`, and none for its alias.
        self.xp = _patched(
            self.xp, linalg=linalg, moveaxis=torch.movedim, take_along_axis=_take_along_axis
        )
        self.name = "torch"

    @contextlib.contextmanager
    def scope(self, like: Tensor) -> Iterator[None]:
        kind = like.device.type
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        full_precision = (
            torch.autocast(kind, enabled=False) if casting else contextlib.nullcontext()
        )
        with full_precision, super().scope(like):
            yield

    def why_refused(self, x: Tensor) -> str | None:
        if is_distributed(x):
            return (
                "is a DTensor. Only sinkhorn takes those, and only if the cost is a matrix whose "
                "rows are sharded. Pass the tensor's to_local() or full_tensor()."
            )
        if x.is_nested:
            return "is a nested tensor, which is ragged. Pad it, and give the padding weight zero."
        if x.is_meta and CHECK_MODE.get() < CheckMode.UNCHECKED:
            return (
                "is on the meta device, so it has no values. Pass check=False, and also iters= if "
                "the function takes it."
            )
        if x.layout != torch.strided:
            return "is a sparse tensor. Pass a dense one, or for a cost its parts in otxp.Sparse."
        return None

    def processes(self, matrix: Tensor) -> Processes | None:
        if not is_distributed(matrix):
            return None
        return cast(
            Processes, importlib.import_module(".torch_distributed", __package__).Mesh(matrix)
        )

    def memory(self, like: Tensor) -> float:
        return _total_memory(like.device) if like.is_cuda else super().memory(like)

    def is_in_host_memory(self, like: Tensor) -> bool:
        return like.is_cpu and not _is_only_a_shape(like)

    def _free_memory(self, like: Tensor, *, wanted: float) -> float:
        if not like.is_cuda:
            return self.memory(like) * SHARED_MEMORY
        free = torch.cuda.mem_get_info(like.device)[0]
        if free >= wanted:  # Asking torch what it holds in reserve takes longer than a launch.
            return free
        held, used = (
            torch.cuda.memory_reserved(like.device),
            torch.cuda.memory_allocated(like.device),
        )
        return free + held - used

    def tile(self, like: Tensor) -> int:
        return CPU_TILE if like.is_cpu else GPU_TILE

    def floats(self, like: Tensor) -> tuple[DType, DType]:
        return torch.get_default_dtype(), torch.float32 if like.is_mps else torch.float64

    def bulk_float(self, like: Tensor) -> DType:
        return self.floats(like)[1] if like.is_cpu else like.dtype

    def from_numpy(self, x: Host, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        # torch takes neither read-only memory nor negative strides.
        if not x.flags.writeable or min(x.strides, default=0) < 0:
            x = np.array(x)
        same = torch.from_numpy(np.asarray(x))
        return same if dtype is None and like.is_cpu else same.to(device=like.device, dtype=dtype)

    def to_numpy(self, x: Tensor) -> Host:
        return x.numpy(force=True)

    def host_view(self, *arrays: Tensor, detach: bool = False) -> list[Host] | None:
        if not arrays[0].is_cpu or _is_recorded(arrays[0]) or _are_followed(arrays, detach=detach):
            return None
        return [self.to_numpy(x) for x in arrays]

    def takes_triton(self, *arrays: Tensor) -> bool:
        if not _has_triton(arrays[0].device):
            return False
        # A subclass may have no memory of its own, or want to see each operation.
        plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in arrays)
        return plain and not _are_followed(arrays)

    def snapshot(self, x: Tensor) -> Tensor:
        return x.clone()

    def bits(self, x: Tensor) -> Tensor:
        return x.resolve_neg().view(torch.int32 if x.dtype == torch.float32 else torch.int64)

    def at_least(self, x: Tensor, bound: Tensor | float) -> Tensor:
        return torch.clamp(x, min=bound)

    def at_most(self, x: Tensor, bound: Tensor | float) -> Tensor:
        return torch.clamp(x, max=bound)

    def clip(self, x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
        if isinstance(low, Tensor) != isinstance(high, Tensor):
            return self.at_most(self.at_least(x, low), high)
        return torch.clamp(x, low, high)  # type: ignore[arg-type]

    def bounded_exp(self, x: Tensor, bound: float) -> Tensor:
        return x.clamp_(-bound, bound).exp_()

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        autocastable = x.dtype == torch.float32 and is_tracked((x, y))
        if autocastable and not follows_no_rules():
            return autograd.Product.apply(self, x, y)
        return product(x, y, mapped=autocastable)

    def total(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        if x.ndim == 1 and x.shape == y.shape and x.dtype == y.dtype == torch.float64:
            return torch.dot(x, y)[None]  # One launch. In float32, a sum keeps more digits.
        return self.total(x * y)

    def largest(self, x: Tensor) -> Tensor:
        return x.amax(-1, keepdim=True)

    def least(self, x: Tensor) -> Tensor:
        return x.amin(-1, keepdim=True)

    def searchsorted(self, rising: Tensor, values: Tensor) -> Tensor:
        return torch.searchsorted(rising.contiguous(), values.contiguous())

    def smallest(self, x: Tensor, k: int) -> Tensor:
        return x.topk(k, largest=False, sorted=False).indices

    def uniforms(self, rng: object, shape: Shape, like: Tensor) -> Tensor | None:
        if not isinstance(rng, torch.Generator | None):
            return None
        wide, device = self.floats(like)[1], like.device if rng is None else rng.device
        return torch.rand(shape, generator=rng, dtype=wide, device=device).to(like.device)  # type: ignore[call-overload]

    def scatter_add(self, index: Tensor, values: Tensor, size: int) -> Tensor:
        total = values.new_zeros((*values.shape[:-2], size, values.shape[-1]))
        return total.scatter_add(-2, index[..., None].expand(values.shape), values)

    def scatter_add_in_rows(self, index: Tensor, values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add(-1, index, values)

    def scatter_min(self, index: Tensor, values: Tensor, size: int, initial: float) -> Tensor:
        least = values.new_full((*values.shape[:-1], size), initial)
        return least.scatter_reduce(-1, index, values, "amin")

    def take(self, x: Tensor, index: Tensor) -> Tensor:
        return x.gather(-1, index)

    def known(self, flags: Tensor) -> bool:
        if not is_wrapped(flags):
            return bool(flags.all())
        answers: list[bool] = []  # Under `vmap`, this looks at the whole batch.
        self._unwrapped(lambda flags: answers.append(bool(flags.all())), (flags,))
        return answers[0]

    def map_rows(
        self,
        fn: Callable[[Rows, Given], tuple[Joined, Summed]],
        rows: Rows,
        shared: Given,
        width: int,
    ) -> tuple[Joined, Summed]:
        # A compiler fuses the scratch away, and would take long over each tile.
        if is_tracked((rows, shared)) or _is_only_a_shape(next(tensors(rows))):
            return fn(rows, shared)
        return super().map_rows(fn, rows, shared, width)

    def _rows_per_tile(self, rows: Tensor, width: int) -> int:
        if not _is_only_a_shape(rows):
            return super()._rows_per_tile(rows, width)
        # Each tile is written out in the graph, so there must be few.
        per_row, n = width * math.prod(rows.shape[:-2]), rows.shape[-2]
        return n if per_row * n <= GPU_TILE else max(FEWEST_ROWS, GPU_TILE // per_row)

    def stream_rows(
        self, fn: Callable[[Rows, Given], Tiled], rows: Rows, shared: Given, width: int
    ) -> Tiled:
        untracked = functools.partial(super().map_rows, fn, width=width)
        joined, summed = self._unwrapped(untracked, (rows, shared))
        if not is_tracked((rows, shared)):
            return joined, summed
        step = self._rows_per_tile(next(tensors(rows)), width)
        pieces = zip(*(x.split(step, -2) for x in tensors(rows)), strict=True)
        tiles = [(with_leaves(rows, piece), shared) for piece in pieces]

        def attach(result: int, value: Tensor, tile: object) -> Tensor:
            """Each tile is computed again when its derivative is due."""

            def formula(tile: Any) -> Any:
                return fn(*tile)[result]

            return self.with_derivative(lambda *_: formula, value, tile, formula)

        if joined is not None:
            pairs = zip(joined.split(step, -2), tiles, strict=True)
            joined = torch.cat([attach(0, value, tile) for value, tile in pairs], -2)
        if summed is not None:
            zero = torch.zeros_like(summed)
            summed = sum((attach(1, zero, tile) for tile in tiles), summed)
        return joined, summed

    def report(self, fn: Callable[..., None], *arrays: Tensor, staged: bool = True) -> None:
        self._unwrapped(super().report, arrays, fn)

    def on_host(self, fn: Callable[..., T], like: Callable[[], T], *arrays: object) -> T:
        def call(*arrays: object) -> T:
            return Library.on_host(self, fn, like, *arrays)

        return self._unwrapped(call, arrays)

    def is_tracked(self, tree: object) -> bool:
        return is_tracked(tree)

    def has_hidden_inputs(self, fn: Callable[..., Tensor], *arrays: Tensor) -> bool:
        with torch.enable_grad():
            return bool(fn(*self.constant(arrays)).requires_grad)

    def constant(self, tree: T) -> T:
        return tree_map(torch.Tensor.detach, tree)

    def for_later_derivatives(self, x: Tensor) -> Tensor:
        if not autograd.is_exporting() or not x.is_floating_point():
            return x
        if not torch.is_grad_enabled():
            message = "Gradients are off, so none will flow through otxp in the exported program."
            warnings.warn(message, UserWarning, stacklevel=1)
        zero = torch.zeros((), dtype=x.dtype, device=x.device, requires_grad=True)
        return x if x.requires_grad else x + zero

    def in_grad_mode(self, tree: T) -> T:
        return tree if torch.is_grad_enabled() else self.constant(tree)

    def recording(self) -> AbstractContextManager[object]:
        return torch.set_grad_enabled(not torch.is_inference_mode_enabled())

    def detached(self, fn: Callable[..., T], /, *arrays: object, **static: object) -> T:
        return self._unwrapped(functools.partial(fn, **static), arrays)

    def _unwrapped(self, fn: Callable[..., T], tree: tuple[object, ...], *first: object) -> T:
        """``fn(*first, *tree)`` on plain tensors, outside of autograd and of `torch.func`."""
        tree = self.constant(tree)
        if not any(map(is_wrapped, tensors(tree))):
            return fn(*first, *tree)
        result = None

        def flat(*arrays: Tensor) -> tuple[Tensor, ...]:
            nonlocal result
            result = fn(*first, *with_leaves(tree, arrays))
            return tuple(x.detach() for x in tensors(result))

        arrays = autograd.Unwrapped.apply(flat, *tensors(tree))
        return cast(T, with_leaves(result, arrays))

    def with_derivative(
        self, rule: Rule[Inputs], value: Tensor, inputs: Inputs,
        formula: Callable[[Inputs], Tensor] | None = None, writable: bool = False,
    ) -> Tensor:  # fmt: skip
        if not is_tracked(inputs):
            return value
        if formula is not None and follows_no_rules():
            # A rule of ours would be hidden from outer levels, and a second derivative be zero.
            moving = formula(inputs)
            return torch.where(moving.isfinite(), value + (moving - moving.detach()), value)
        return autograd.WithDerivative.apply(
            self, rule, autograd.Skeleton(inputs), writable, value, *tensors(inputs)
        )

    def takes_shortcuts(self, tree: object) -> bool:
        plain = not follows_no_rules() and not any(map(is_wrapped, tensors(tree)))
        return plain and is_tracked(tree)

    def stamp(self, x: Tensor) -> tuple[int, int] | None:
        """`_version` is the counter that autograd checks, and has no public name."""
        plain = not (is_wrapped(x) or _is_recorded(x) or x.is_inference())
        return (x.data_ptr(), x._version) if plain else None

    def recomputed(
        self, fn: Callable[[Inputs], tuple[Tensor, T]], inputs: Inputs
    ) -> tuple[Tensor, T]:
        if follows_no_rules() or not is_tracked(inputs):
            return fn(inputs)
        value, constants = fn(self.constant(inputs))
        return self.with_derivative(lambda *_: lambda near: fn(near)[0], value, inputs), constants

    def unread_matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return self.matmul(x, y) if follows_no_rules() else autograd.UnreadProduct.apply(self, x, y)

    def solve_linear(
        self,
        apply: Callable[[Inputs, Tensor], Tensor],
        solver: Callable[[Inputs, Tensor], Tensor],
        system: Inputs,
        rhs: Tensor,
        transposed: Callable[[Inputs, Tensor], Tensor] | None = None,
    ) -> Tensor:
        return autograd.Solve.apply(
            self,
            autograd.Solvers(apply, solver, transposed or solver),
            autograd.Skeleton(system),
            rhs,
            *tensors(system),
        )
