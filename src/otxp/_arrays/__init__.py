"""The array layer: the only place, beside `otxp.nn`, that knows torch, JAX and CuPy by name."""

from .convert import as_arrays, as_arrays_beside, as_real, in_parts, peek, ulp
from .dispatch import is_foreign, library, namespace, public, register_records
from .eager import Slope
from .tree import Array, Record, leaves, tree_map

__all__ = [
    "Array",
    "Record",
    "Slope",
    "as_arrays",
    "as_arrays_beside",
    "as_real",
    "in_parts",
    "is_foreign",
    "leaves",
    "library",
    "namespace",
    "peek",
    "public",
    "register_records",
    "tree_map",
    "ulp",
]
