"""Immutable records of arrays, which every library's transformations can see into."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

Array = Any  # The array API has no static type that all four libraries satisfy.
T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False)
class Record:
    """A frozen dataclass whose fields hold arrays, except for those named in ``static``."""

    static: ClassVar[tuple[str, ...]] = ()
    kinds: ClassVar[list[type["Record"]]] = []
    on_new_kind: ClassVar[list[Callable[[type["Record"]], None]]] = []
    dynamic: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init=not own_init)(cls)
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        cls.dynamic = tuple(name for name in names if name not in cls.static)
        Record.kinds.append(cls)
        for register in Record.on_new_kind:
            register(cls)

    @classmethod
    def assemble(cls, fields: dict[str, Any]) -> Self:
        """Build a record without running its checks, which placeholders would not pass."""
        record = object.__new__(cls)
        vars(record).update(fields)
        return record

    def replace(self, **changes: Any) -> Self:
        return self.assemble(vars(self) | changes)


def tree_map(fn: Callable[..., Any], tree: T, *others: Any) -> T:
    """Apply ``fn`` to the arrays in nested tuples and records, which keep their structure."""
    mapped: Any
    if isinstance(tree, Record):
        mapped = tree.replace(
            **{
                name: tree_map(fn, getattr(tree, name), *(getattr(o, name) for o in others))
                for name in tree.dynamic
            }
        )
    elif isinstance(tree, tuple):
        items = [tree_map(fn, *group) for group in zip(tree, *others, strict=True)]
        mapped = type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    else:
        mapped = None if tree is None else fn(tree, *others)
    return mapped  # type: ignore[no-any-return]


def leaves(tree: Any) -> Iterator[Array]:
    if isinstance(tree, Record):
        tree = tuple(getattr(tree, name) for name in tree.dynamic)
    if isinstance(tree, tuple):
        for item in tree:
            yield from leaves(item)
    elif tree is not None:
        yield tree


def with_leaves(tree: T, arrays: Any) -> T:
    """Return ``tree`` with its arrays replaced, in the order of `leaves`."""
    remaining = iter(arrays)
    return tree_map(lambda _: next(remaining), tree)
