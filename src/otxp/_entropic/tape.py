"""A record of fixed iterations in vectors, from which the gradient for a dense cost follows."""

from abc import abstractmethod
from typing import NamedTuple, TypeAlias

from .._arrays import Array, Record
from .._costs.dense import Matrix
from .problem import Entropic


class Pulled(NamedTuple):
    """The gradient for the stored cost so far, and the cotangents of the potentials."""

    cost: Array | None
    softmin: Array
    g: Array

    def plus(self, term: Array) -> Array:
        """The gradient with one more term, which is overwritten."""
        if self.cost is not None:
            term += self.cost
        return term


class Stage(Record):
    """What is kept of the work on one kernel."""

    @abstractmethod
    def backwards(self, problem: Entropic, after: Pulled, kernel: Matrix | None) -> Pulled:
        """The cotangents before it. The ``kernel`` is given if it need not be built again."""


Tape: TypeAlias = list[Stage] | None  # None where nothing is to be recorded.


def pulled_back(
    problem: Entropic, stages: tuple[Stage, ...], last_kernel: Matrix | None, pulled: Pulled
) -> Array:
    for stage in reversed(stages):
        pulled, last_kernel = stage.backwards(problem, pulled, last_kernel), None
    assert pulled.cost is not None
    return pulled.cost
