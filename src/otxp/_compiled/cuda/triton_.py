"""What all Triton kernels share: their launch, and the entries of the Gibbs kernel.

In programs, a constant stands to the right of a value: the interpreter of Triton 3.7 needs that.
"""

import functools
import math
from typing import TypeAlias, cast

import numpy as np
import torch
import triton
import triton.language as tl

from ..._backend import Array, Shape, library
from . import LaunchError

# Inside a program, all three are values of Triton's one type.
Block: TypeAlias = tl.tensor
Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor

INF, LOG2_E = tl.constexpr(math.inf), tl.constexpr(math.log2(math.e))

# The points of a self-test: enough for several runs of tiles in each row, the last one cut short.
SAMPLE_POINTS = 2512


def sample_cloud(like: Array, dimension: int) -> tuple[Array, Array, Array, Array]:
    """For a self-test: two clouds in the unit ball, a vector of small numbers, and an eps."""
    rng = np.random.default_rng(0)
    x, y = rng.random((2, SAMPLE_POINTS, dimension)) / dimension**0.5
    drawn = x, y, rng.random(SAMPLE_POINTS) / 20, np.full(1, 0.02)
    x, y, vector, eps = (library(like).from_numpy(part, like, like.dtype) for part in drawn)
    return x, y, vector, eps


def sample_kernel(cost: Array, potential: Array, eps: Array) -> Array:
    """For a self-test: the kernel by torch's own operations, with one potential on both sides."""
    return library(cost).xp.exp((potential[:, None] + potential - cost) / eps)


def tensor(x: Array) -> torch.Tensor:
    return cast(torch.Tensor, x)


def packed(x: Array, batch: Shape, axes: int) -> torch.Tensor:
    """``x`` in C order, with these batch axes before its last ``axes``."""
    own, split = tensor(x), x.ndim - axes
    return (
        own if own.shape[:split] == batch else own.expand(*batch, *own.shape[split:])
    ).contiguous()


def launch(
    program: triton.JITFunction, count: int, *arguments: object, **constants: object
) -> None:
    """Run ``count`` copies of the program on the device of its first argument.

    No product is fused into a sum unasked. That would round a square otherwise than the portable
    code does, and give the threads of a warp different totals, on which they then branch.
    """
    first = cast(torch.Tensor, arguments[0])
    if not count:
        return
    try:
        with torch.cuda.device(first.get_device()):
            program[(count,)](*arguments, enable_fp_fusion=False, **constants)
    except Exception as error:  # Triton, its compilers and the driver each have their own kinds.
        raise LaunchError(f"{type(error).__name__}: {error}") from error


@functools.cache
def processors(device: torch.device) -> int:
    """Triton's interpreter, which takes CPU tensors, runs one program at a time."""
    return (
        1
        if device.type == "cpu"
        else torch.cuda.get_device_properties(device).multi_processor_count
    )


@triton.jit
def inverse(x: Scalar) -> Scalar:
    """Rounded correctly, as torch's is. Triton's own division in float32 is not."""
    return (1 / x.to(tl.float64)).to(x.dtype)


@triton.jit
def gibbs(
    cost: Block, F: Block, G: Block, scale: Scalar, SPAN: tl.constexpr, FLIPPED: tl.constexpr
) -> Block:
    """The portable `gibbs` for scale = 1 / eps. If ``FLIPPED``, F and G have changed places."""
    exponent = ((F - cost) + G if FLIPPED else (G - cost) + F) * scale
    bounded = tl.where(exponent > SPAN, SPAN, exponent)  # A minimum would drop NaN.
    # In float32 `exp` is this product too, but takes three more steps for subnormal results.
    entries = tl.exp2(bounded * LOG2_E) if cost.dtype == tl.float32 else tl.exp(bounded)
    return tl.where(exponent <= -SPAN, 0.0, entries)
