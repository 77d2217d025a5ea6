"""The types that several public functions take."""

from typing import TypeAlias

from .._arrays import ArrayLike
from .cloud import PointCloud
from .grid import Grid

CostLike: TypeAlias = ArrayLike | PointCloud | Grid
