"""Make the lattice the cheapest form of any cloud that can have one, however small."""

import contextlib
from unittest import mock

from otxp._api.reading import at_its_cheapest
from otxp._costs.lattice import Lattice
from otxp._costs.streamed import Quadratic


@contextlib.contextmanager
def preferred():
    """Within this block, streaming and matrices are expected to take for ever."""
    with mock.patch.object(Quadratic, "time_at", return_value=1e15):
        yield


def used(solution):
    """Whether the solution's members are read from a lattice."""
    return isinstance(at_its_cheapest(solution._coupling).problem.cost, Lattice)
