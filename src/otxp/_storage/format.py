"""The version number of a stored object, and the hooks through which pickle sees it."""

import copy
import inspect
import traceback
from typing import Any, Self

from .._backend import Array, Record, library, register_records

FORMAT = 2

# Plain values under public names: arrays, numbers, strings, None, and tuples and dicts of those.
State = dict[str, Any]


def require_readable(what: object, version: int) -> None:
    """Refuse an object that was stored in a later format than this version knows."""
    if version > FORMAT:
        raise ValueError(
            f"This {type(what).__name__} was stored in format {version}, by a later version of "
            f"otxp, but this version reads formats up to {FORMAT}. Upgrade otxp."
        )


def refuse_legacy_container(like: Array) -> None:
    """Raise within torch's legacy save or load, if ``like`` is a tensor.

    That container fills its tensors only after all objects are rebuilt, so a solution would be
    computed from garbage. Nothing tells `__setstate__` of this, except the call stack.
    """
    if library(like).name != "torch":
        return
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        in_torch = frame.f_globals.get("__name__") == "torch.serialization"
        if in_torch and frame.f_code.co_name in ("_legacy_save", "_legacy_load"):
            raise ValueError(
                "A Solution cannot be stored in torch's legacy container, because torch.load "
                "could not restore it from there. Save it without "
                "_use_new_zipfile_serialization=False."
            )


class Stored(Record):
    """A public record. Unless a subclass says otherwise, its fields are its stored state."""

    def _state(self) -> State:
        """What is stored, but for the format's number."""
        return vars(self)

    @classmethod
    def _fields(cls, state: State, version: int) -> dict[str, Any]:
        """The inverse of `_state`, for a state in the format ``version``."""
        return state

    def __getstate__(self) -> State:
        return {"format": FORMAT} | self._state()

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        version = state.pop("format", 1)  # Format 1 had no number.
        require_readable(self, version)
        register_records()
        vars(self).update(self._fields(state, version))

    # A copy skips the stored form, so that it also works on traced arrays and keeps their graph.
    def __copy__(self) -> Self:
        return self.assemble(vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.assemble(copy.deepcopy(vars(self), memo))
