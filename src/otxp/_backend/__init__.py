"""What the array API and array-api-compat lack: devices, control flow and derivatives.

`base.Library` has a member for each thing that libraries do differently, and one file for each of
NumPy, CuPy, torch and JAX overrides some. `dispatch` finds an array's library, and `functions`
holds what is the same for all.
"""

from .base import Library, Local, Processes, Shortcut
from .check_mode import CHECK_MODE, CheckMode
from .dispatch import enter, is_foreign, library, namespace, public, register_records
from .functions import (
    arange,
    compiled,
    entries_at,
    eye,
    kept_within,
    loop_at_least_once,
    matvec,
    may_differentiate,
    recast,
    rows_at,
    squeeze,
    ulp,
    vecmat,
)
from .numpy_ import streaming_as
from .tree import Record, leaves, replace, tree_map, with_leaves
from .types import Array, ArrayLike, Device, DType, Host, Result, Shape

__all__ = [
    "CHECK_MODE",
    "Array",
    "ArrayLike",
    "CheckMode",
    "DType",
    "Device",
    "Host",
    "Library",
    "Local",
    "Processes",
    "Record",
    "Result",
    "Shape",
    "Shortcut",
    "arange",
    "compiled",
    "enter",
    "entries_at",
    "eye",
    "is_foreign",
    "kept_within",
    "leaves",
    "library",
    "loop_at_least_once",
    "matvec",
    "may_differentiate",
    "namespace",
    "public",
    "recast",
    "register_records",
    "replace",
    "rows_at",
    "squeeze",
    "streaming_as",
    "tree_map",
    "ulp",
    "vecmat",
    "with_leaves",
]
