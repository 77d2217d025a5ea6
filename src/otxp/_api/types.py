"""The types that several public functions take."""

from typing import TypeAlias

from .._arrays import ArrayLike
from .cloud import PointCloud
from .grid import Grid
from .sparse import Sparse

CostLike: TypeAlias = ArrayLike | PointCloud | Grid | Sparse
