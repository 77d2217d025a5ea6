"""Run by test_cuda.py: compile the Triton programs for a GPU that is not there, and name them."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from otxp._compiled.cuda import dense, streamed
from otxp._costs.cloud import between

# Bytes that a program may have on the cards of sm_86 and sm_89, which have the least.
SHARED_MEMORY = 99 * 1024


def compile_only(program, count, *arguments, **constants):
    kernel = program.warmup(*arguments, grid=(count,), enable_fp_fusion=False, **constants)
    assert kernel.metadata.shared <= SHARED_MEMORY
    print(program.__name__)


def main(capability):
    target = GPUTarget("cuda", int(capability), 32)
    absent = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=id, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(absent)
    for module in dense, streamed:
        module.launch, module.processors = compile_only, lambda _: 100

    ones = torch.ones(256)
    cost, eps = torch.ones(256, 256), ones[:1]
    dense.plan(cost, ones, ones, eps, ones, ones, flipped=False, span=60.0)
    dense.iterate(cost, ones, ones, ones, None, None, count=8, floor=1e-18)
    wide, b = torch.ones(200, 1000).double(), torch.ones(1000).double()
    dense.iterate(wide, b, b[:200], b, b[:1], b[:1], count=8, floor=1e-153)
    dense.iterate(cost[:, :1], eps, ones, eps, eps, eps, count=8, floor=1e-18)
    low, high = (
        between(x, x, ones, metric="sqeuclidean", stream=True)
        for x in (torch.ones(256, 3), torch.ones(256, 100))
    )
    streamed.minima(low.x, low.y, ones, swapped=False)
    streamed.minima(high.y, high.x, ones, swapped=True)
    streamed.matrix_from_factors(high.x, high.y)
    options = {"span": 60.0, "swapped": False, "flipped": False, "with_cost": False}
    streamed.times(high.x, high.y, ones, ones, eps, torch.ones(256, 101), None, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
