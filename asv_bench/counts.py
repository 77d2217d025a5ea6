"""Count the operations and the waits of a solve on torch, beside the peers'.

On a GPU, a solve of moderate size costs what these cost. They can be counted on a CPU too.
"""

import contextlib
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

aten = torch.ops.aten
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
    """Operations other than views, and waits: reading a value, and a copy to or from the host."""

    operations = waits = 0

    def __enter__(self):
        # On a CPU these copy nothing, so the dispatcher does not see them.
        self._patches = contextlib.ExitStack()
        for name in "cpu", "numpy", "tolist":
            waiting = self._waiting(getattr(torch.Tensor, name))
            self._patches.enter_context(mock.patch.object(torch.Tensor, name, waiting))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations += not operation.is_view
        self.waits += _waits(operation, args)
        return operation(*args, **kwargs or {})

    def _waiting(self, method):
        def call(*args, **kwargs):
            self.waits += 1
            return method(*args, **kwargs)

        return call

    def launched(self, _):
        self.operations += 1


def with_gpu_settings():
    """A scope in which otxp takes CPU tensors for a GPU's, and chooses tiles and paths as there."""
    return mock.patch.object(torch.Tensor, "is_cpu", False)


def _cases():
    def entries(ours, pot, geomloss, **setting):
        fused = [Entry(f"otxp.{ours}", "torch", adjust=False)] * on_gpu()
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


def _count(case, entry):
    problem = case.problem(**case.inputs)
    *_, row = measure(replace(case, budget=1e-9, pause=0, limit=120), entry, problem)
    call, counts = entry.load()(problem, "torch", row["threshold"], **entry.setting), Counting()
    hooks = entry.label == "otxp torch"  # Triton's launches pass torch's dispatcher by.
    if hooks:
        from triton import knobs

        knobs.runtime.launch_enter_hook.add(counts.launched)
    with counts:
        call()
    if hooks:
        knobs.runtime.launch_enter_hook.remove(counts.launched)
    cells = {"case": case.name, "solver": entry.label, "error": f"{row['errors']['marginals']:.1e}"}
    return cells | {"operations": str(counts.operations), "waits": str(counts.waits)}


def main():
    warnings.simplefilter("ignore")
    lines = [_count(case, entry) for case in _cases() for entry in case.entries if entry.available]
    print(report.table(lines, ["case", "solver", "operations", "waits", "error"]))


if __name__ == "__main__":
    main()
