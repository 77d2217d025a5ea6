"""torch's matrix product, kept from the settings that trade its digits for speed."""

from typing import cast

import torch
from torch import Tensor

from . import products
from .types import Array

# Since torch 2.9 each back end has a setting, and asking for the common one may raise.
HAS_ONE_PRECISION = torch.__version__ < "2.9"
BITS_KEPT = dict.fromkeys(["tf32", "high"], products.TF32)
BITS_KEPT |= dict.fromkeys(["bf16", "medium"], products.BFLOAT16)


def product(x: Tensor, y: Tensor, *, mapped: bool) -> Tensor:
    """x @ y at full precision, whatever `torch.set_float32_matmul_precision` says.

    If either may be ``mapped``, `vmap` would turn a product with a vector into one of matrices.
    """
    if x.dtype != torch.float32 or (bits := _bits_kept(x)) == products.FULL:
        # A CPU takes six times as long for a batch of products with columns as for one with rows.
        by_rows = x.ndim > 2 and y.shape[-1] == 1 and x.is_cpu
        return (y.mT @ x.mT).mT if by_rows else x @ y
    # A vector needs no tensor core, and splitting the matrix would take many passes over it.
    if x.shape[-1] == 1:
        return x * y
    if y.shape[-1] == 1:
        unbatched = x.is_cuda and x.ndim == y.ndim == 2 and not mapped
        return torch.mv(x, y[:, 0])[:, None] if unbatched else (x * y.mT).sum(-1, keepdim=True)
    if x.shape[-2] == 1:
        return product(y.mT, x.mT, mapped=mapped).mT
    return cast(Tensor, products.exact_product(cast(Array, x), cast(Array, y), bits))


def _bits_kept(x: Tensor) -> int:
    if HAS_ONE_PRECISION:
        setting = torch.get_float32_matmul_precision()
    else:
        setting = (
            torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
        ).matmul.fp32_precision
    return BITS_KEPT.get(setting, products.FULL)
