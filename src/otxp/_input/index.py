"""An index of the rows of a plan."""

import numpy as np

from .._arrays import Array, Host, is_foreign, library, namespace
from .._errors import Sound, first_at, require
from .convert import as_real, convert_beside


def admit_rows(given: object, a: Array) -> tuple[Array, Sound, bool]:
    """Rows (..., k) of the problem with weights ``a``; their soundness; and whether it was one."""
    lib, n = library(a), a.shape[-1]
    index = as_real("index", np.arange(n)[given] if isinstance(given, slice) else given)
    if 0 not in index.shape and not namespace(index).isdtype(index.dtype, "integral"):
        raise TypeError(f"index has dtype {index.dtype}, but must be integers or a slice.")
    convert_beside("the solution", a, "index", index)  # For its checks of library and device.
    xp, dtype, single = lib.xp, lib.arange(0, a).dtype, index.ndim == 0
    if not is_foreign(index):  # An index that is too large must not wrap round in the cast.
        index = lib.from_numpy(np.asarray(np.clip(np.asarray(index, float), -n - 1, n)), a)
    index = xp.astype(index[None] if single else index, dtype)
    trailing = zip(index.shape[-2::-1], a.shape[-2::-1], strict=False)
    if index.ndim > a.ndim or any(i not in (1, j) for i, j in trailing):
        raise ValueError(
            f"index has shape {tuple(index.shape)}, but must be a number, a vector, or one vector "
            f"for each problem of the batch {tuple(a.shape[:-1])}."
        )

    def explain(fine: Host) -> str:
        return f"index{'' if single else first_at(~fine)[1]} is out of range for {n} rows."

    fine = (index >= -n) & (index < n)
    index = xp.broadcast_to(xp.where(fine, index % n, 0), (*a.shape[:-1], index.shape[-1]))
    return index, require(fine, explain), single
