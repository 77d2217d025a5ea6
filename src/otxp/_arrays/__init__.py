"""What the array API lacks, in three contracts: `placement`, `control` and `derivatives`.

`base` joins them, and one file for each of NumPy, CuPy, torch and JAX overrides what that library
does differently.
"""

from .base import Library
from .derivatives import Pullback, Slope
from .dispatch import (
    compiled,
    is_foreign,
    library,
    namespace,
    public,
    register_records,
    ulp,
    uncompiled,
)
from .tree import Record, leaves, replace, tree_map, with_leaves
from .types import Array, ArrayLike, Device, DType, Host, Result, Shape

__all__ = [
    "Array",
    "ArrayLike",
    "DType",
    "Device",
    "Host",
    "Library",
    "Pullback",
    "Record",
    "Result",
    "Shape",
    "Slope",
    "compiled",
    "is_foreign",
    "leaves",
    "library",
    "namespace",
    "public",
    "register_records",
    "replace",
    "tree_map",
    "ulp",
    "uncompiled",
    "with_leaves",
]
