"""The options of a solve: when it ends, and what it says meanwhile."""

import enum
from typing import NamedTuple


class Focus(enum.Enum):
    """What has to be right to about tol."""

    MASS = enum.auto()  # The marginals, as a share of the mass.
    VALUE = enum.auto()  # Those, and the values and potentials beside the size of the costs.
    COLUMNS = enum.auto()  # Each column's sum, as a share of its own weight.


class Options(NamedTuple):
    tol: float
    max_iter: int
    warn: bool = False
    progress: bool = False
    focus: Focus = Focus.MASS
