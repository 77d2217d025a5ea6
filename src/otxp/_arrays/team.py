"""The contract for processes that each hold some rows of one matrix."""

from abc import ABC, abstractmethod

from .types import Array


class Team(ABC):
    """All processes make the same calls in the same order.

    An array is either common, and then equal in all of them, as its gradient is; or each has its
    own. Derivatives are right if only `taken` leads from the first kind to the second.
    """

    size: int
    rank: int
    n: int  # The rows of the whole matrix.
    rows: slice  # Those of this process.

    @abstractmethod
    def taken(self, common: Array) -> Array:
        """The same values, for work on this process's rows."""

    @abstractmethod
    def sum(self, own: Array) -> Array:
        """The common sum, by one all-reduce."""

    @abstractmethod
    def least(self, own: Array) -> Array:
        """The common minimum, as a constant."""

    @abstractmethod
    def local(self, matrix: Array) -> Array:
        """This process's rows of the user's matrix, as a plain array."""

    @abstractmethod
    def gathered(self, given: object) -> object:
        """Any other argument of the user's, as a common one."""

    @abstractmethod
    def presented(self, x: Array, axis: int | None) -> Array:
        """A result for the user, from a common array or from this process's part of ``axis``."""
