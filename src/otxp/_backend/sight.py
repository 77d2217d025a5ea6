"""How much of its arrays' values a call may look at, and the libraries that hold it to that."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ClassVar

from .base import Library
from .tree import T, tree_map
from .types import Array, Host


class CheckMode(enum.IntEnum):
    FULL = 0
    QUIET = 1  # Loops and shortcuts may read values, but nothing is raised or told about them.
    UNCHECKED = 2  # No value is read, so the operations follow from the shapes alone.


CHECK_MODE: ContextVar[CheckMode] = ContextVar("sight", default=CheckMode.FULL)


class Quiet(Library):
    """Bad values become NaN, as they do while tracing."""

    sight: ClassVar[CheckMode] = CheckMode.QUIET
    checks = False
    checked: Library

    @contextlib.contextmanager
    def scope(self, like: Array) -> Iterator[None]:
        """A backward pass enters the scope of its forward pass, and so has the same sight."""
        token = CHECK_MODE.set(self.sight)
        try:
            with super().scope(like):
                yield
        finally:
            CHECK_MODE.reset(token)

    def report(self, fn: Callable[..., None], *arrays: Array, staged: bool = True) -> None:
        pass

    def peek(self, x: Array) -> Host | None:
        return self.checked.peek(x)


class Unchecked(Quiet):
    """Where the values would choose a branch, it takes the one that is right for all of them.

    Plain arrays in host memory have no device or graph, so the gate may still take views of those.
    """

    sight: ClassVar[CheckMode] = CheckMode.UNCHECKED

    @property
    def branches(self) -> bool:  # type: ignore[override]
        return self.traces

    def known(self, flags: Array) -> bool:
        return False

    def peek(self, x: Array) -> Host | None:
        return None

    def takes_triton(self, *arrays: Array) -> bool:
        return False

    def when(self, flag: Array | bool, step: Callable[[T], T], state: T) -> T:
        if self.traces or isinstance(flag, bool):
            return super().when(flag, step, state)
        return tree_map(functools.partial(self.xp.where, flag), step(state), state)

    def recompute_below(
        self, matrix: Array, least: Array, fn: Callable[[Array, Array], Array], x: Array, y: Array
    ) -> Array:
        if self.traces:
            return super().recompute_below(matrix, least, fn, x, y)
        return self.between_all(fn, x, y)


@functools.cache
def limited(lib: Library, sight: CheckMode) -> Library:
    """``lib`` with less sight. NumPy has no device or graph, so it loses nothing by looking."""
    limit = Unchecked if sight is CheckMode.UNCHECKED and lib.name != "numpy" else Quiet
    copy: Library = object.__new__(type(type(lib).__name__, (limit, type(lib)), {}))
    vars(copy).update(vars(lib), checked=lib)
    return copy
