"""What the door asks of a cost in the form in which users give it."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from .._arrays import Array, Record, Shape
from .._core.cost import Cost
from .._errors import Sound
from .convert import Arguments


class Outline(NamedTuple):
    n: int
    m: int
    batches: dict[str, Shape]  # The batch axes of each of the cost's arrays.
    layout: Shape | None = None  # The shape in which weights are given, if it is not flat.
    counts: tuple[str, str] = ("the cost has {} rows", "the cost has {} columns")  # For errors.


class Form(Record):
    """A cost in any form. The methods are private, since public classes inherit them."""

    # Whether the weights, and not the cost's own arrays, decide the dtype of a call.
    _weights_decide: ClassVar[bool] = False

    @abstractmethod
    def _parts(self) -> dict[str, object]:
        """The cost's arrays, under the names by which errors call them."""

    def _indices(self) -> dict[str, Array]:
        """Its arrays of integers. They keep their dtype, but have a say in library and device."""
        return {}

    @abstractmethod
    def _outline(self, given: Arguments) -> Outline:
        """Check the shapes of the parts."""

    @abstractmethod
    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Sound]:
        """Check the values, and build the cost with the batch axes of the checked weights."""

    def _compare_labels(self, a: object, b: object) -> None:
        """Warn if pandas labels would pair the weights with other points than their places do."""

    def _tuned(self, cost: Cost, eps: object) -> Cost:
        """The cost, made faster for this eps."""
        return cost

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Sound]]:
        """The costs among the sources, and among the targets."""
        raise NotImplementedError(f"A {type(self).__name__} has no costs within each measure.")

    @property
    def _is_standard(self) -> bool:
        """Whether the cost is known to be symmetric, and to make the divergence positive."""
        return False

    @property
    def _is_distance(self) -> bool:
        """Whether the costs within a measure are known to be symmetric, and not negative."""
        return self._is_standard
