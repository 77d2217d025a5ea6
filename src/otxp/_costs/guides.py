"""The sizes by which a kernel that leaves out small terms judges several vectors at once."""

import math

from .._arrays import Array, library
from .._core.kernel import over

# Among several vectors, an entry counts as at least this share of its vector's typical one. Or the
# rows far from all that a label marks would each need the columns there.
FAINTEST = 1e-6


def guides(v: Array) -> tuple[Array, Array]:
    """The logs of |v| (..., k, m) less each vector's typical one, and those (..., k, 1).

    An entry is raised where another of the vectors has a far larger one.
    """
    lib = library(v)
    xp, logs = lib.xp, lib.xp.log(lib.xp.abs(v))
    if v.shape[-2] == 1:
        return logs, xp.zeros_like(logs[..., :1])
    there = xp.isfinite(logs)
    typical = over(lib.total(xp.where(there, logs, 0.0)), lib.total(xp.astype(there, v.dtype)))
    others = lib.at_most(xp.max(logs - typical, axis=-2, keepdims=True), 0.0)
    return xp.maximum(logs - typical, others + math.log(FAINTEST)), typical
