"""Labels: those of pandas objects, and those that sort points into groups.

otxp pairs the entries of its arguments by position. Someone who passes pandas objects may expect
them to be paired by label, so they are warned where the two would differ. The second part of the
file numbers the groups of `Solution.table`.
"""

import numbers
import sys
from typing import Any, NamedTuple

import numpy as np

from .._backend import Array, Host, Shape, is_foreign, library
from .._errors import Valid, first_at, require, warn
from .arrays import broadcasts_to, convert_beside, flatten_cells, peek, with_batch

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


# Groups of points.


class Groups(NamedTuple):
    codes: Host  # (..., n): the number of each point's group, or -1 if its label is missing.
    size: int  # How many groups there are.


def check_groups(
    name: str, given: object, weights: Array, layout: Shape | None
) -> tuple[Groups, Valid]:
    """Number the labels of the points with these weights. Only padding may have none."""
    lib, (codes, size) = library(weights), _numbered(name, _on_host(name, given, weights))
    codes = np.asarray(flatten_cells(name, codes, layout))
    *batch, n = weights.shape
    if codes.shape[-1:] != (n,) or not broadcasts_to(codes.shape[:-1], tuple(batch)):
        each = f", or one such vector for each problem of the batch {tuple(batch)}" * bool(batch)
        raise ValueError(
            f"{name} has shape {codes.shape}, but must be one label for each of {n} points{each}."
        )
    groups = Groups(codes[(None,) * (weights.ndim - codes.ndim)], size)
    if np.all(codes >= 0):
        return groups, True

    def explain(fine: Host) -> str:
        return (
            f"{name}{first_at(~fine)[1]} is missing, but that point has weight. Give it a label, "
            "such as 'unknown'."
        )

    known = with_batch(lib.from_numpy(groups.codes >= 0, weights), tuple(batch), 1)
    return groups, require(known | ~(weights > 0), explain)


def _on_host(name: str, given: Any, weights: Array) -> Any:
    """The labels as a NumPy array, or else as a pandas Categorical."""
    if is_foreign(given):
        convert_beside("the solution", weights, name, given)  # It checks library and device.
        seen = peek(given)
        if seen is None or seen.shape != tuple(given.shape):
            raise TypeError(
                f"{name} is traced by jit or vmap, but its values decide the shape of the table. "
                "Pass NumPy labels, or use apply with one-hot columns."
            )
        return seen
    if type(given).__module__.startswith("pandas"):
        if str(getattr(given, "dtype", None)) == "category":
            return sys.modules["pandas"].Categorical(given)
        if np.any(given.isna()):
            return given.to_numpy(object, na_value=None)
    if isinstance(given, np.ma.MaskedArray):
        return np.where(given.mask, np.array(None), given.data.astype(object))
    # Beside strings in a list, NumPy would make strings of numbers and of NaN too.
    return np.asarray(given, object if isinstance(given, list | tuple) else None)


def _numbered(name: str, labels: Any) -> Groups:
    """Categories keep their order, even unused ones. Other labels are sorted."""
    if not isinstance(labels, np.ndarray):
        return Groups(np.asarray(labels.codes, np.intp), len(labels.categories))
    flat = labels.ravel().tolist()
    try:
        found = [x for x in set(flat) if x is not None and x == x]
    except TypeError:
        found = [x for x in flat if x is not None]
    if not all(isinstance(x, str | bytes) for x in found) and not all(map(_is_whole, found)):
        odd = next((x for x in found if not isinstance(x, str) and not _is_whole(x)), None)
        raise TypeError(
            f"{name} holds {'both numbers and strings' if odd is None else repr(odd)}, but labels "
            "must be integers, strings or a pandas Categorical."
        )
    codes = {label: k for k, label in enumerate(sorted(found))}
    return Groups(
        np.array([codes.get(x, -1) for x in flat], np.intp).reshape(labels.shape), len(codes)
    )


def _is_whole(x: object) -> bool:
    """pandas and NumPy turn integers into floats if one of them is missing."""
    return isinstance(x, numbers.Real | np.bool_) and float(x).is_integer()
