"""The processes over which the rows of a `DTensor` are sharded."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from .base import Processes
from .torch_autograd import is_tracked


class Mesh(Processes):
    def __init__(self, matrix: DTensor) -> None:
        self.mesh, by_rows = matrix.device_mesh, (Shard(-2), Shard(matrix.ndim - 2))
        split = [k for k, placement in enumerate(matrix.placements) if placement != Replicate()]
        if matrix.ndim < 2 or len(split) != 1 or matrix.placements[split[0]] not in by_rows:
            raise ValueError(
                f"cost is a DTensor of shape {tuple(matrix.shape)} with the placements "
                f"{matrix.placements}, but only its rows may be sharded, over one axis of the "
                "mesh. Transpose or redistribute it, or pass the result of its method to_local."
            )
        self.axis, self.n = split[0], matrix.shape[-2]
        self.group = self.mesh.get_group(self.axis)
        self.size, self.rank = self.mesh.size(self.axis), self.mesh.get_local_rank(self.axis)
        each = -(-self.n // self.size)  # As `torch.chunk` cuts.
        if each * (self.size - 1) >= self.n:
            raise ValueError(
                f"cost has {self.n} rows, so some of its {self.size} processes hold no row. Pass "
                "the result of its method full_tensor."
            )
        self.rows = slice(each * self.rank, min(each * (self.rank + 1), self.n))

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    def taken(self, common: Tensor) -> Tensor:
        return _Taken.apply(self, common) if _is_on_tape(common) else common

    def sum(self, own: Tensor) -> Tensor:
        return _Sum.apply(self, own) if _is_on_tape(own) else self.reduced(own, dist.ReduceOp.SUM)

    def least(self, own: Tensor) -> Tensor:
        return self.reduced(own, dist.ReduceOp.MIN)

    def reduced(self, own: Tensor, operation: Any) -> Tensor:
        """A solve on the CPU passes NumPy views."""
        if isinstance(own, np.ndarray):
            return self.reduced(torch.tensor(np.ascontiguousarray(own)), operation).numpy()
        total = own.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, operation, self.group)
        return total

    def local(self, matrix: DTensor) -> Tensor:
        return matrix.to_local()

    def gathered(self, given: object) -> object:
        if isinstance(given, tuple | list):
            return type(given)(map(self.gathered, given))
        return given.full_tensor() if isinstance(given, DTensor) else given

    def presented(self, x: Tensor, axis: int | None) -> Tensor:
        placements: list[Replicate | Shard] = [Replicate()] * self.mesh.ndim
        shape = list(x.shape)
        if axis is not None:
            placements[self.axis], shape[axis] = Shard(x.ndim + axis), self.n
        whole = torch.empty(shape, device="meta")
        return DTensor.from_local(
            x.contiguous(), self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )


def _is_on_tape(x: object) -> bool:
    return isinstance(x, Tensor) and is_tracked(x)


class _Taken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processes: Mesh, common: Tensor) -> Tensor:
        ctx.processes = processes
        return common.view_as(common)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, ctx.processes.sum(cotangent)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, processes: Mesh, own: Tensor) -> Tensor:
        ctx.processes = processes
        return processes.reduced(own, dist.ReduceOp.SUM)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, ctx.processes.taken(cotangent)
