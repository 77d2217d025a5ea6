"""Count the operations and the waits of a solve on torch, beside the peers'.

On a GPU, a solve of moderate size costs what these cost. They can be counted on a CPU too.
"""

import warnings
from dataclasses import replace

from torch.utils._python_dispatch import TorchDispatchMode

from . import problems, report
from .arrays import on_gpu
from .cases import Case, Entry
from .measure import measure
from .settings import GEOMLOSS_DIVERGENCE


class Counting(TorchDispatchMode):
    """Operations other than views, and waits: those that give Python a number."""

    operations = waits = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operations += not operation.is_view
        self.waits += isinstance(result, bool | int | float) or ".nonzero" in str(operation)
        return result

    def launched(self, _):
        self.operations += 1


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
