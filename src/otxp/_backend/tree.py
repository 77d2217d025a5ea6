"""Immutable records of arrays, which every library's transformations can see into."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast, dataclass_transform

from .types import Array

# A tree is an array, None, or a tuple or a record of trees.
T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False)
class Record:
    """A frozen dataclass whose fields hold arrays, except for those named in ``static``."""

    static: ClassVar[tuple[str, ...]] = ()
    # If all the arrays are known to share a library, a call looks only at this field to find it.
    library_field: ClassVar[str] = ""
    kinds: ClassVar[list[type["Record"]]] = []
    on_new_kind: ClassVar[list[Callable[[type["Record"]], None]]] = []
    dynamic: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init=not own_init)(cls)
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        cls.dynamic = tuple(name for name in names if name not in cls.static)
        # What ABCMeta would do, without its slow `isinstance`.
        cls.__abstractmethods__ = frozenset(  # type: ignore[attr-defined]
            name
            for name in dir(cls)
            if getattr(getattr(cls, name, None), "__isabstractmethod__", False)
        )
        Record.kinds.append(cls)
        for register in Record.on_new_kind:
            register(cls)

    @classmethod
    def assemble(cls, fields: dict[str, object]) -> Self:
        """Build a record without running its checks, which placeholders would not pass."""
        record = object.__new__(cls)
        vars(record).update(fields)
        return record


_NESTED = (Record, tuple)


def _replace(record: Record, /, **changes: object) -> Record:
    return record.assemble(vars(record) | changes)


# mypy checks the names and types that are passed to the standard function. Ours is the faster one.
if TYPE_CHECKING:
    from dataclasses import replace as replace
else:
    replace = _replace


def tree_map(fn: Callable[..., object], tree: T, *others: object) -> T:
    """Apply ``fn`` to the arrays in nested tuples and records, which keep their structure."""
    mapped: object
    if not others:  # Most calls, which take a third of the time this way.
        mapped = _map_one(fn, tree)
    elif isinstance(tree, Record):
        changes = {
            name: tree_map(fn, getattr(tree, name), *(getattr(o, name) for o in others))
            for name in tree.dynamic
        }
        mapped = _replace(tree, **changes)
    elif isinstance(tree, tuple):
        items = [tree_map(fn, *group) for group in zip(tree, *others, strict=True)]
        mapped = tuple(items) if type(tree) is tuple else type(tree)(*items)
    else:
        mapped = None if tree is None else fn(tree, *others)
    return cast(T, mapped)


def _map_one(fn: Callable[..., object], tree: object) -> object:
    if isinstance(tree, Record):
        fields = vars(tree).copy()
        for name in tree.dynamic:
            if (x := getattr(tree, name)) is not None:
                fields[name] = _map_one(fn, x) if isinstance(x, _NESTED) else fn(x)
        return tree.assemble(fields)
    if isinstance(tree, tuple):
        items: list[Any] = [_map_one(fn, x) for x in tree]
        return tuple(items) if type(tree) is tuple else type(tree)(*items)
    return None if tree is None else fn(tree)


def leaves(tree: object) -> Iterator[Array]:
    if isinstance(tree, Record):
        tree = tuple([getattr(tree, name) for name in tree.dynamic])
    for x in tree if isinstance(tree, tuple) else (tree,):
        if isinstance(x, _NESTED):
            yield from leaves(x)
        elif x is not None:
            yield x


def with_leaves(tree: T, arrays: Iterable[object]) -> T:
    """Return ``tree`` with its arrays replaced, in the order of `leaves`."""
    remaining = iter(arrays)
    return tree_map(lambda _: next(remaining), tree)
