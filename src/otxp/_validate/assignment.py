"""A matrix of costs, and the masks that say which of its rows and columns take part."""

import numpy as np

from .._backend import Array, Host, is_foreign, namespace, ulp
from .arrays import as_real, common_home, compare_labels
from .checks import broadcast_batches, spread


def check_masked(given: object, rows: object, columns: object) -> tuple[Array, Array, Array]:
    """All three with equal batch axes. The costs are checked where they are read."""
    cost = as_real("cost", given)
    if cost.ndim < 2:
        raise ValueError(f"cost has shape {tuple(cost.shape)}, but must be (..., n, m).")
    compare_labels(
        (("rows", rows, -1), ("the cost's rows", given, 0)),
        (("columns", columns, -1), ("the cost's columns", given, 1)),
    )
    if ulp(cost) > 2.0**-23:  # NumPy has no bfloat16.
        cost = namespace(cost).astype(cost, namespace(cost).float32)
    arrays = {
        "rows": _mask("rows", rows, cost.shape[-2]),
        "columns": _mask("columns", columns, cost.shape[-1]),
    }
    if foreign := {name: x for name, x in ({"cost": cost} | arrays).items() if is_foreign(x)}:
        common_home(foreign)
    shapes = {name: x.shape[:-1] for name, x in arrays.items()}
    batch = broadcast_batches(cost=cost.shape[:-2], **shapes)
    first, second = (spread(x, batch, 1) for x in arrays.values())
    return spread(cost, batch, 2), first, second


def _mask(name: str, given: object, size: int) -> Array:
    if given is None:
        everyone: Host = np.ones(size, np.bool_)
        return everyone
    mask = as_real(name, given)
    if mask.ndim == 0 or mask.shape[-1] != size:
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}, but the cost has {size} {name}. Give one "
            "boolean for each, along the last axis."
        )
    if size and not namespace(mask).isdtype(mask.dtype, "bool"):
        raise TypeError(
            f"{name} has dtype {mask.dtype}, but must be a boolean mask, such as weights > 0."
        )
    return mask
