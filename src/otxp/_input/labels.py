"""otxp pairs entries by position. This says so where pandas labels would pair them otherwise."""

import sys
from typing import Any

from .._errors import warn

# The name of an argument, the argument, and one of its axes. A Series has only one to give.
Axis = tuple[str, object, int]


def _is_labelled(x: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(x, (pandas.Series, pandas.DataFrame))


def labels(x: Any, axis: int) -> Any:
    """The pandas index along an axis of ``x``, or None."""
    return x.axes[axis % x.ndim] if _is_labelled(x) else None


def compare_labels(*pairs: tuple[Axis, Axis]) -> None:
    """Warn for each pair of axes that have the same labels in different orders."""
    for (name, x, axis), (other_name, other, other_axis) in pairs:
        here = labels(x, axis)
        there = None if here is None else labels(other, other_axis)
        if there is not None and not here.equals(there) and set(here) == set(there):
            _warn_of_order(name, other_name)


def _warn_of_order(name: str, other_name: str) -> None:
    warn(
        f"pandas labels are ignored, and those of {name} and {other_name} differ in order. "
        "Entries are paired by position: reindex one by the other first.",
        UserWarning,
    )


def column_names(x: Any) -> tuple[object, ...] | None:
    return tuple(x.columns) if _is_labelled(x) and x.ndim == 2 else None


def compare_column_names(name: str, x: object, known: tuple[object, ...] | None) -> None:
    if known and (here := column_names(x)) and here != known and set(here) == set(known):
        _warn_of_order(f"{name}'s columns", "the solution's")


def compare_point_labels(x: object, y: object, a: object, b: object) -> None:
    if not any(map(_is_labelled, (x, y, a, b))):
        return
    compare_labels((("a", a, -1), ("x", x, 0)), (("b", b, -1), ("y", y, 0)))
    if getattr(x, "ndim", 0) == getattr(y, "ndim", 0) == 2:
        compare_labels((("x's columns", x, 1), ("y's columns", y, 1)))


def compare_matrix_labels(cost: object, a: object, b: object) -> None:
    if not any(map(_is_labelled, (cost, a, b))):
        return
    if labels(cost, 0) is None:  # Then a and b can only be held against each other.
        compare_labels((("a", a, -1), ("b", b, -1)))
    else:
        rows, columns = ("the cost's rows", cost, 0), ("the cost's columns", cost, 1)
        compare_labels((("a", a, -1), rows), (("b", b, -1), columns))
