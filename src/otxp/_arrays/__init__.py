"""The array layer: the only place, beside `otxp.nn`, that knows torch, JAX and CuPy by name."""

from .convert import as_arrays, from_origin, peek, ulp
from .dispatch import library, namespace, public, register_records
from .eager import Slope
from .tree import Array, Record, leaves, tree_map

__all__ = [
    "Array",
    "Record",
    "Slope",
    "as_arrays",
    "from_origin",
    "leaves",
    "library",
    "namespace",
    "peek",
    "public",
    "register_records",
    "tree_map",
    "ulp",
]
