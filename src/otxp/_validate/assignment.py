"""The arguments of `otxp.assign`: a cost in any form, the masks of who takes part, and a limit."""

import math
import re
from typing import TypeAlias

import numpy as np

from .._backend import Array, Host, is_foreign, library, namespace, ulp
from .._core.cost import Cost
from .._costs.dense import Dense
from .arrays import (
    FLOAT32_ULP,
    as_real,
    broadcast_batches,
    require_one_device,
    with_batch,
    without_half_precision,
)
from .costs import DenseMatrix, Form
from .labels import compare_labels
from .options import plain_number
from .points import Points, as_points, for_simplex
from .problem import convert_with, form_of
from .sparse import Pairs

# What errors call the masks, since a `Sparse` has rows and columns of its own.
_ROWS, _COLUMNS = "the mask of rows", "the mask of columns"
_BEYOND_FLOAT32 = 2.0**128
_ZERO_WEIGHT = re.compile("give ([a-z ]+) weight zero")

# A cost, its masks of rows and of columns, and the limit.
_Checked: TypeAlias = tuple[Array | Cost, Array, Array, float | None]


def _check_limit(limit: object, stored: Array | None) -> float | None:
    """The limit, rounded to the digits of the ``stored`` costs, as ``cost < limit`` would round it.

    Otherwise a cost that was set to the limit could lie just below it, as 0.7 does in float32.
    """
    if limit is None:
        return None
    if isinstance(limit, bool) or not (number := plain_number("limit", limit)) > -math.inf:
        raise ValueError(
            f"limit is {limit}, but must be a number: only pairs that cost less are matched. Pass "
            "inf for as many pairs as possible."
        )
    if stored is None or ulp(stored) < FLOAT32_ULP or not abs(number) < _BEYOND_FLOAT32:
        return number
    (fraction, exponent), step = math.frexp(number), ulp(stored) / 2
    return math.ldexp(round(fraction / step) * step, exponent)


def check_assignment(given: object, rows: object, columns: object, limit: object) -> _Checked:
    """The cost and its two masks, with equal batch axes, and the limit.

    A matrix keeps its dtype. The solver checks its entries, since it reads only some of them.
    """
    if type(given) is not np.ndarray and not isinstance(form := form_of(given), DenseMatrix):
        return _check_form(form, rows, columns, limit)
    stored = as_real("cost", given)
    cost = without_half_precision(stored)
    if cost.ndim < 2:
        raise ValueError(f"cost has shape {tuple(cost.shape)}, but must be (..., n, m).")
    if type(given) is not np.ndarray:
        compare_labels(
            (("rows", rows, -1), ("the cost's rows", given, 0)),
            (("columns", columns, -1), ("the cost's columns", given, 1)),
        )
    n, m = cost.shape[-2:]
    first, second = _masks(rows, columns, n, m, cost, {"cost": cost.shape[:-2]})
    return with_batch(cost, first.shape[:-1], 2), first, second, _check_limit(limit, stored)


def _check_form(form: Form, rows: object, columns: object, limit: object) -> _Checked:
    """Points and pairs are checked as they are for `emd`, with the masks for weights."""
    if not isinstance(form, Points | Pairs):
        raise TypeError(
            f"cost is a {type(form).__name__}, but assign takes an array, a PointCloud or a "
            "Sparse. To move mass between its cells, call otxp.emd."
        )
    form = for_simplex(form)
    masks = {_ROWS: rows, _COLUMNS: columns}
    given = convert_with(form, {}, **masks)
    form._compare_labels(rows, columns)
    like = next(iter(given.arrays.values()))
    lib, number = library(like), _check_limit(limit, given.originals.get("values"))
    if isinstance(form, Points):
        x = as_points("x", given.arrays["x"], may_be_empty=True)
        y = as_points("y", given.arrays["y"], ("x", x), count="m", may_be_empty=True)
        n, m, batches = x.shape[-2], y.shape[-2], {"x": x.shape[:-2], "y": y.shape[:-2]}
    else:
        n, m, batches, *_ = form._sizes(given)
    first, second = _masks(rows, columns, n, m, like, batches)
    if not n * m:
        return lib.full((*first.shape, m), 0.0, like), first, second, number
    a, b = (
        with_batch(given.arrays.get(name, lib.full((size,), 1.0, like)), first.shape[:-1], 1)
        for name, size in zip(masks, (n, m), strict=True)
    )
    try:
        cost, valid = form._cost(given, a, b)
    except ValueError as error:  # Its advice is for solvers that take weights, and not masks.
        error.args = tuple(_ZERO_WEIGHT.sub(r"mask \1", str(text)) for text in error.args)
        raise
    if not isinstance(valid, bool):  # While tracing, nobody takes part in a bad problem.
        first = (a > 0) & valid
    return cost.matrix if isinstance(cost, Dense) else cost, first, second, number


def _masks(
    rows: object, columns: object, n: int, m: int, like: Array, batches: dict[str, tuple[int, ...]]
) -> tuple[Array, Array]:
    """The masks, with the batch axes that they and the cost's arrays broadcast to."""
    given: dict[str, Array] = {}
    if rows is not None:
        given[_ROWS] = _as_mask("rows", rows, n)
    if columns is not None:
        given[_COLUMNS] = _as_mask("columns", columns, m)
    if foreign := {name: x for name, x in given.items() if is_foreign(x)}:
        require_one_device({"cost": like} | foreign if is_foreign(like) else foreign)
    batch = broadcast_batches(**batches, **{name: x.shape[:-1] for name, x in given.items()})

    def whole(name: str, size: int) -> Array:
        if name in given:
            return with_batch(given[name], batch, 1)
        everyone: Host = np.ones((*batch, size), np.bool_)
        return everyone

    return whole(_ROWS, n), whole(_COLUMNS, m)


def _as_mask(name: str, given: object, size: int) -> Array:
    mask = as_real(name, given)
    if mask.ndim == 0 or mask.shape[-1] != size:
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}, but the cost has {size} {name}. Give one "
            "boolean for each, along the last axis."
        )
    if size and not namespace(mask).isdtype(mask.dtype, "bool"):
        raise TypeError(
            f"{name} has dtype {mask.dtype}, but must be a boolean mask, such as weights > 0."
        )
    return mask
