"""A cost that is given as a list of pairs, or as one of SciPy's sparse matrices."""

import math
import sys
from typing import Any, ClassVar

import numpy as np

from .._backend import Array, ArrayLike, Host, arange, is_foreign, library, namespace, tree_map
from .._core.cost import Cost
from .._costs.dense import forbid_invalid
from .._costs.sparse import Ends, Listed, ends_of, has_short_sums, in_order, take
from .._errors import Valid, first_at, require, require_entries
from .arrays import Arguments, as_real, broadcast_batches, with_batch
from .casts import require_costs_survive
from .costs import Form, Sizes, invalid_cost_message


class Pairs(Form):
    """`otxp.Sparse` is its public subclass."""

    static: ClassVar[tuple[str, ...]] = ("shape",)
    rows: ArrayLike
    columns: ArrayLike
    values: ArrayLike
    shape: tuple[int, int]

    def _parts(self) -> dict[str, object]:
        return {"values": self.values}

    def _indices(self) -> dict[str, Array]:
        return {"rows": as_real("rows", self.rows), "columns": as_real("columns", self.columns)}

    def _sizes(self, given: Arguments) -> Sizes:
        arrays = self._indices()
        for name, x in arrays.items():
            if 0 not in x.shape and not namespace(x).isdtype(x.dtype, "integral"):
                raise TypeError(f"{name} has dtype {x.dtype}, but must hold integers.")
        shapes = {name: tuple(x.shape) for name, x in arrays.items()}
        shapes["values"] = tuple(given.arrays["values"].shape)
        if any(not shape or shape[-1] != shapes["rows"][-1] for shape in shapes.values()):
            raise ValueError(
                "rows, columns and values have the shapes {}, {} and {}, but must all end in the "
                "number of pairs.".format(*shapes.values())
            )
        return Sizes(*self.shape, {name: shape[:-1] for name, shape in shapes.items()})

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        lib, values, indices = library(a), given.arrays["values"], self._indices()
        if values.shape[-1] == 0:  # One forbidden pair means the same, without an empty axis.
            first: Host = np.zeros(1, np.int64)
            return listed(first, first, lib.full((1,), math.inf, a), self.shape, a)
        rows, columns = indices.values()
        cost, valid = listed(rows, columns, values, self.shape, a)
        if given.rounded("values"):
            i, j = (
                _as_indices(x, a) % size
                for x, size in zip((rows, columns), self.shape, strict=True)
            )
            weights = lib.xp.minimum(take(a, i), take(b, j))
            # The values are checked as a matrix of one row.
            row, one = given.originals["values"][..., None, :], lib.xp.ones_like(weights[..., :1])
            valid = valid & require_costs_survive(row, one, weights)
        return _check_values(cost, a, b, valid)

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        raise TypeError(
            "cost is sparse, but the divergence also needs the costs among the sources and among "
            "the targets. Pass a PointCloud or a Grid."
        )


def is_scipy_sparse(x: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(x))


def pairs_of_scipy(matrix: Any) -> Pairs:
    """The stored entries of a SciPy matrix, including stored zeros and duplicates."""
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(
            f"cost is a sparse array of shape {matrix.shape}, but must be (n, m) with n and m "
            "at least 1. For a batch, pass otxp.Sparse."
        )
    n, m = map(int, matrix.shape)
    listed = matrix.tocoo()
    # These formats store whole diagonals or blocks, and fill them up with zeros.
    fills = matrix.format == "dia" or (matrix.format == "bsr" and matrix.blocksize != (1, 1))
    if fills and matrix.nnz > np.count_nonzero(listed.data):
        raise ValueError(
            f"cost is a {matrix.format} matrix with stored zeros, which could be pairs of cost 0 "
            "or just padding of that format. To forbid them, convert it by tocsr() and call "
            "eliminate_zeros() on that. To allow them, list them in otxp.Sparse."
        )
    return Pairs(listed.row, listed.col, listed.data, (n, m))


def listed(
    rows: Array, columns: Array, values: Array, shape: tuple[int, int], a: Array
) -> tuple[Listed, Valid]:
    """Check the indices of the pairs, sort them, and build the cost.

    In JAX, indices that are not traced are fetched first, so that errors can be raised for them.
    """
    lib = library(a)
    if lib.traces:
        seen = [lib.peek(x) if is_foreign(x) else x for x in (rows, columns)]
        rows, columns = (rows, columns) if any(x is None for x in seen) else seen  # type: ignore[assignment]
    like = next(filter(is_foreign, (rows, columns)), rows)
    rows, fine_rows = _in_range("rows", rows, shape, 0, like)
    columns, fine_columns = _in_range("columns", columns, shape, 1, like)
    batch = broadcast_batches(rows=rows.shape[:-1], columns=columns.shape[:-1])
    rows, columns = with_batch(rows, batch, 1), with_batch(columns, batch, 1)
    valid: Valid = True
    if (order := in_order(rows, columns, shape)) is not None:
        rows, columns = take(rows, order), take(columns, order)
        values, valid = take(values, _as_indices(order, a)), _require_distinct(rows, columns)
    # Long sums in float32 need a more careful form. JAX always gets it, since a compiled loop can
    # carry a solution only if its structure does not depend on the values.
    narrow = a.dtype == lib.xp.float32 and (lib.traces or not has_short_sums(rows, columns, shape))
    ends: tuple[Ends, Ends] = ends_of(rows, columns, shape, narrow)
    cost = Listed(values, *tree_map(lambda x: _as_indices(x, a), ends))
    for fine in (fine_rows, fine_columns):
        valid = valid & fine
    if not isinstance(valid, bool) and not is_foreign(valid):
        valid = lib.from_numpy(np.asarray(valid), a)
    return tree_map(lambda x: with_batch(x, a.shape[:-1], 1), cost), valid


def _as_indices(index: Array, like: Array) -> Array:
    """Indices in the library of ``like``, and in the dtype that it uses for them."""
    lib = library(like)
    dtype = arange(0, like).dtype
    if is_foreign(index) or not is_foreign(like):
        return lib.xp.astype(index, dtype, copy=False)
    return lib.from_numpy(np.asarray(index, np.int64), like, dtype)


def _in_range(
    name: str, given: Array, shape: tuple[int, int], axis: int, like: Array
) -> tuple[Array, Valid]:
    """Check the indices, and copy them to the device of ``like``.

    While tracing, an index that is out of range cannot raise. It becomes 0.
    """
    index = _as_indices(given, given)
    fine = (index >= 0) & (index < shape[axis])
    rule = f"must be from 0 to {shape[axis] - 1} for a cost of shape {shape}."
    valid = require_entries(name, given, fine, rule)
    if not isinstance(valid, bool) and is_foreign(like) and not is_foreign(valid):
        valid = library(like).from_numpy(np.asarray(valid), like)
    return _as_indices(namespace(index).where(fine, index, 0), like), valid


def _require_distinct(rows: Array, columns: Array) -> Valid:
    def explain(fine: Host, rows: Host, columns: Host) -> str:
        index, _ = first_at(~fine)
        return (
            f"The pair ({rows[index]}, {columns[index]}) is stored twice, so it has two costs. "
            "Keep one of them."
        )

    k = rows.shape[-1]
    i, j = rows[..., 1:k], columns[..., 1:k]
    return require((i != rows[..., : k - 1]) | (j != columns[..., : k - 1]), explain, i, j)


def _check_values(cost: Listed, a: Array, b: Array, valid: Valid) -> tuple[Cost, Valid]:
    """Refuse NaN and -inf, except at zero weights, where they become forbidden pairs."""

    def explain(fine: Host, rows: Host, columns: Host, values: Host) -> str:
        index, _ = first_at(~fine)
        place = [*index[:-1], int(rows[index]), int(columns[index])]
        return invalid_cost_message(place, values[index])

    rows, columns, fine = cost.rows, cost.columns, cost.values > -math.inf
    if not library(a).known(fine):
        fine = fine | rows.at_pairs(a == 0) | columns.at_pairs(b == 0)
        valid = valid & require(fine, explain, rows.index, columns.index, cost.values)
    return Listed(forbid_invalid(cost.values), rows, columns), valid
