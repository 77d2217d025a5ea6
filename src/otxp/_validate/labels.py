"""Warnings about pandas labels.

otxp pairs the entries of its arguments by position. Someone who passes pandas objects may expect
them to be paired by label, so they are warned where the two would differ.
"""

import sys
from typing import Any

from .._errors import warn

# The name of an argument, the argument, and one of its axes. For a Series any axis is its only one.
Axis = tuple[str, object, int]


def compare_labels(*pairs: tuple[Axis, Axis]) -> None:
    """Warn for each pair of axes that have the same labels in different orders."""
    for (name, x, axis), (other_name, other, other_axis) in pairs:
        here = _labels(x, axis)
        there = None if here is None else _labels(other, other_axis)
        if there is not None and not here.equals(there) and set(here) == set(there):
            _warn_of_order(name, other_name)


def compare_point_labels(x: object, y: object, a: object, b: object) -> None:
    """Compare each set of points with its weights, and the columns of the two sets."""
    if not any(map(_is_labelled, (x, y, a, b))):
        return
    compare_labels((("a", a, -1), ("x", x, 0)), (("b", b, -1), ("y", y, 0)))
    if getattr(x, "ndim", 0) == getattr(y, "ndim", 0) == 2:
        compare_labels((("x's columns", x, 1), ("y's columns", y, 1)))


def compare_matrix_labels(cost: object, a: object, b: object) -> None:
    """Compare the weights with the cost's rows and columns or, if it has no labels, each other."""
    if _is_labelled(cost):
        rows, columns = ("the cost's rows", cost, 0), ("the cost's columns", cost, 1)
        compare_labels((("a", a, -1), rows), (("b", b, -1), columns))
    elif _is_labelled(a):
        compare_labels((("a", a, -1), ("b", b, -1)))


def column_names(x: Any) -> tuple[object, ...] | None:
    """The labels of a DataFrame's columns, as a solution keeps them."""
    return tuple(x.columns) if _is_labelled(x) and x.ndim == 2 else None


def compare_column_names(name: str, x: object, known: tuple[object, ...] | None) -> None:
    """Compare the columns of new points with the `column_names` of a solution's own."""
    if known and (here := column_names(x)) and here != known and set(here) == set(known):
        _warn_of_order(f"{name}'s columns", "the solution's")


def _is_labelled(x: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(x, (pandas.Series, pandas.DataFrame))


def _labels(x: Any, axis: int) -> Any:
    """The pandas index along an axis of ``x``, or None."""
    return x.axes[axis % x.ndim] if _is_labelled(x) else None


def _warn_of_order(name: str, other_name: str) -> None:
    warn(
        f"pandas labels are ignored, and those of {name} and {other_name} differ in order. "
        "Entries are paired by position: reindex one by the other first.",
        UserWarning,
    )
