"""What the array API lacks, in three contracts: `placement`, `control` and `derivatives`.

`base` joins them, and one file for each of NumPy, CuPy, torch and JAX overrides what that library
does differently. A public call comes in by `entry`, which may limit its `sight` of the values.
"""

from .base import Library, Local, Processes, Shortcut
from .dispatch import compiled, is_foreign, library, namespace, recast, register_records, ulp
from .entry import enter, public
from .numpy_ import streaming_as
from .sight import CHECK_MODE, CheckMode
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
    "compiled",
    "enter",
    "is_foreign",
    "leaves",
    "library",
    "namespace",
    "public",
    "recast",
    "register_records",
    "replace",
    "streaming_as",
    "tree_map",
    "ulp",
    "with_leaves",
]
