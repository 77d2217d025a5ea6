"""Count the operations and the waits of a solve on torch, beside the peers'.

On a GPU, a solve of moderate size costs what these cost. They can be counted on a CPU too. There
the error is that of a run with the CPU's own settings.
"""

import contextlib
import importlib
import os
import sys
import warnings
from dataclasses import replace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import problems, report
from .arrays import on_gpu
from .cases import Case, Entry
from .measure import measure
from .settings import GEOMLOSS_DIVERGENCE

FUSED = ("otxp._compiled.cuda.dense", "otxp._compiled.cuda.streamed")

aten = torch.ops.aten
# These launch nothing.
ALLOCATING = (aten.empty, aten.empty_like, aten.new_empty, aten._unsafe_view)
# Each of these takes its mask to the host, to learn how many entries it selects.
INDEXING = (aten.index, aten.index_put, aten.index_put_)
# These give Python a number, or an array whose shape depends on values.
READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _waits(operation, args):
    """Whether the operation would make the host wait for a GPU."""
    if operation.overloadpacket in INDEXING:
        return any(x is not None and x.dtype == torch.bool for x in args[1])
    # The first makes a tensor of a list or a NumPy array, which then has to go to the device.
    copies_or_checks = operation.overloadpacket in (aten.lift_fresh, aten._linalg_check_errors)
    return copies_or_checks or not READING.isdisjoint(operation.tags)


class Counting(TorchDispatchMode):
    """Operations that launch a kernel; and waits, for a value or a copy to or from the host."""

    operations = waits = 0

    def __enter__(self):
        # On a CPU these copy nothing, so the dispatcher does not see them.
        self._patches = contextlib.ExitStack()
        for name in "cpu", "numpy", "tolist":
            waiting = self._waiting(getattr(torch.Tensor, name))
            self._patches.enter_context(mock.patch.object(torch.Tensor, name, waiting))
        # Nor does it see Triton's launches. A run before this one must have imported their files.
        for file in filter(None, map(sys.modules.get, FUSED)):
            launching = self._launching(file.launch)
            self._patches.enter_context(mock.patch.object(file, "launch", launching))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations += not (operation.is_view or operation.overloadpacket in ALLOCATING)
        self.waits += _waits(operation, args)
        return operation(*args, **kwargs or {})

    def _waiting(self, method):
        def call(*args, **kwargs):
            self.waits += 1
            return method(*args, **kwargs)

        return call

    def _launching(self, launch):
        def call(*args, **constants):
            before = self.operations, self.waits  # Triton's interpreter copies its arguments.
            launch(*args, **constants)
            self.operations, self.waits = before[0] + 1, before[1]

        return call


def with_gpu_settings():
    """A scope in which otxp takes CPU tensors for a GPU's, and chooses tiles and paths as there."""
    return mock.patch.object(torch.Tensor, "is_cpu", False)


@contextlib.contextmanager
def with_fused_stand_ins():
    """`with_gpu_settings`, and a dense solve takes its Triton kernels' path.

    Triton's interpreter would take minutes, so torch computes what each launch would.
    """
    dense = importlib.import_module(FUSED[0])

    def launch(program, _, out, *arguments, **constants):
        stand_in = {"entries": _entries, "iterations": _iterations}[program.__name__]
        out.copy_(stand_in(*arguments, **constants))

    with (
        with_gpu_settings(),
        mock.patch.dict(os.environ, OTXP_KERNELS="all"),
        mock.patch("otxp._backend.torch_._has_triton", return_value=True),
        mock.patch.object(dense, "launch", launch),
    ):
        yield


def _entries(cost, F, G, eps, u, v, *_, SPAN, **constants):
    exponent = ((G[..., None, :] - cost) + F[..., None]) / eps[..., None]
    kernel = exponent.clamp(max=SPAN).exp() * (exponent > -SPAN)
    return kernel if u is None else kernel * v[..., None, :] * u[..., None]


def _iterations(kernel, y, a, b, row_power, column_power, n, m, count, *, FLOOR, **constants):
    p, q = (1 if power is None else power for power in (row_power, column_power))
    K, ys = kernel + FLOOR, [y]
    for _ in range(count):
        u = a / (K @ (ys[-1] ** q)[..., None])[..., 0] ** p
        ys.append(b / (u[..., None, :] @ K)[..., 0, :])
    return torch.stack(ys, -2)


def _cases():
    def entries(ours, pot, geomloss, **setting):
        can_fuse = on_gpu() or ours == "sinkhorn"  # Only dense kernels have stand-ins.
        fused = [Entry(f"otxp.{ours}", "torch", adjust=False, needs="triton")] * can_fuse
        portable = Entry(f"otxp.{ours}", "torch", {}, "portable", adjust=False, kernels="none")
        peer = Entry(f"geomloss.{geomloss}", "torch", GEOMLOSS_DIVERGENCE, needs="geomloss")
        other = Entry(f"pot.{pot}", "torch", setting, needs="ot")
        return [*fused, portable, other, replace(peer, adjust=False)]

    inputs = {"workload": "colors", "n": 300, "eps": 0.01, "dtype": "float64"}
    yield Case(problems.Dense, inputs, 1e-6, entries("sinkhorn", "sinkhorn", "plan"), note="dense")
    batch = entries("sinkhorn", "solve_batch", "plan", method="sinkhorn")
    yield Case(problems.Dense, inputs | {"batch": 16, "n": 128}, 1e-6, batch)
    streamed = entries("streamed", "streamed", "streamed", batch_size=512)
    yield Case(
        problems.Cloud, inputs | {"n": 2048, "dtype": "float32"}, 1e-3, streamed, note="streamed"
    )


def _settings(entry):
    """On a CPU, the scope in which otxp takes the path that this entry would take on a GPU."""
    if on_gpu() or not entry.solver.startswith("otxp."):
        return contextlib.nullcontext()
    return with_gpu_settings() if entry.kernels == "none" else with_fused_stand_ins()


def _count(case, entry):
    problem = case.problem(**case.inputs)
    *_, row = measure(replace(case, budget=1e-9, pause=0, limit=120), entry, problem)
    call, counts = entry.load()(problem, "torch", row["threshold"], **entry.setting), Counting()
    with _settings(entry), counts:
        call()
    cells = {"case": case.name, "solver": entry.label, "error": f"{row['errors']['marginals']:.1e}"}
    return cells | {"operations": str(counts.operations), "waits": str(counts.waits)}


def main():
    warnings.simplefilter("ignore")
    lines = [_count(case, entry) for case in _cases() for entry in case.entries if entry.available]
    print(report.table(lines, ["case", "solver", "operations", "waits", "error"]))


if __name__ == "__main__":
    main()
