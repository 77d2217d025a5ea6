"""What `check=False` changes: how far a call may read the values of its arrays.

The limit is a subclass of the arrays' `Library`, so that no solver needs a branch for it.
"""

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
    FULL = 0  # Bad values raise, and failures warn.
    QUIET = 1  # Loops and shortcuts may read values, but they cause no error or warning.
    UNCHECKED = 2  # No value is read, so the operations follow from the shapes alone.


CHECK_MODE: ContextVar[CheckMode] = ContextVar("check_mode", default=CheckMode.FULL)


class Quiet(Library):
    """A library that reports nothing. Bad values become NaN, as they do while tracing."""

    mode: ClassVar[CheckMode] = CheckMode.QUIET
    checks = False
    checked: Library

    @contextlib.contextmanager
    def scope(self, like: Array) -> Iterator[None]:
        """A backward pass enters the scope of its forward pass, and so has the same mode."""
        token = CHECK_MODE.set(self.mode)
        try:
            with super().scope(like):
                yield
        finally:
            CHECK_MODE.reset(token)

    def report(self, fn: Callable[..., None], *arrays: Array, staged: bool = True) -> None:
        pass

    def try_to_warn(self, warn: Callable[..., None], *arrays: Array) -> Array | bool:
        return True

    def peek(self, x: Array) -> Host | None:
        return self.checked.peek(x)


class Unchecked(Quiet):
    """Where the values would choose a branch, it takes the one that is right for any values.

    Dispatch may still take NumPy views of plain CPU tensors, since that waits for no device.
    """

    mode: ClassVar[CheckMode] = CheckMode.UNCHECKED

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
def limited(lib: Library, mode: CheckMode) -> Library:
    """``lib`` in this mode. NumPy has no device to wait for, so it may always read values."""
    limit = Unchecked if mode is CheckMode.UNCHECKED and lib.name != "numpy" else Quiet
    copy: Library = object.__new__(type(type(lib).__name__, (limit, type(lib)), {}))
    vars(copy).update(vars(lib), checked=lib)
    return copy
