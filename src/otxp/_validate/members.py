"""The arguments of a solution's members, and the points that a solution keeps for `transport`."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import numpy as np

from .._backend import (
    Array,
    Host,
    Record,
    Shape,
    arange,
    is_foreign,
    library,
    may_differentiate,
    namespace,
    replace,
    tree_map,
)
from .._compiled import run_detached
from .._core.cost import Cost
from .._core.problem import Problem
from .._costs.dense import Dense
from .._costs.streamed import Quadratic
from .._errors import Valid, first_at, require
from .arrays import (
    as_real,
    as_rows,
    broadcast_batches,
    broadcasts_to,
    convert_beside,
    flatten_cells,
    with_batch,
)
from .casts import ExactRows, exact_rows, in_parts, less_own_means, may_round, near_origin
from .costs import Form
from .grid import GridAxes
from .labels import column_names, compare_column_names
from .points import SHIFT_INVARIANT, Points, UserMetric, as_points, cost_between, valid_points


def check_rows(given: object, a: Array) -> tuple[Array, Valid, bool]:
    """The argument of `Solution.rows`, for a problem whose rows have the weights ``a``.

    Returns the indices (..., k), whether they are valid, and whether a single number was given.
    """
    lib, n = library(a), a.shape[-1]
    index = as_real("index", np.arange(n)[given] if isinstance(given, slice) else given)
    if 0 not in index.shape and not namespace(index).isdtype(index.dtype, "integral"):
        raise TypeError(f"index has dtype {index.dtype}, but must be integers or a slice.")
    convert_beside("the solution", a, "index", index)  # For its checks of library and device.
    xp, dtype, single = lib.xp, arange(0, a).dtype, index.ndim == 0
    if not is_foreign(index):  # An index that is too large must not wrap round in the cast.
        index = lib.from_numpy(np.asarray(np.clip(np.asarray(index, float), -n - 1, n)), a)
    index = xp.astype(index[None] if single else index, dtype)
    if not broadcasts_to(index.shape[:-1], a.shape[:-1]):
        raise ValueError(
            f"index has shape {tuple(index.shape)}, but must be a number, a vector, or one vector "
            f"for each problem of the batch {tuple(a.shape[:-1])}."
        )

    def explain(fine: Host) -> str:
        return f"index{'' if single else first_at(~fine)[1]} is out of range for {n} rows."

    fine = (index >= -n) & (index < n)
    index = with_batch(xp.where(fine, index % n, 0), a.shape[:-1], 1)
    return index, require(fine, explain), single


def check_operand(
    name: str, given: object, weights: Array, layout: Shape | None
) -> tuple[Array, bool]:
    """What a plan is applied to, on the side with these weights; and whether it is a vector."""
    x = convert_beside("the solution", weights, name, given)
    if layout:
        if x.ndim < weights.ndim + len(layout):
            x = flatten_cells(name, x, layout)
        else:
            xp = library(x).xp
            x = flatten_cells(f"{name}, its last axis put first,", xp.moveaxis(x, -1, 0), layout)
            x = xp.moveaxis(x, 0, -1)
    size, is_vector = weights.shape[-1], x.ndim <= weights.ndim
    if x.ndim == 0 or x.shape[-1 if is_vector else -2] != size:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must be a vector (..., {size}) with at "
            f"most {weights.ndim} axes, or a matrix (..., {size}, k) with more. apply(v) is P @ v, "
            "and apply_transpose(u) is P.T @ u."
        )
    batch = x.shape[: -1 if is_vector else -2]
    broadcast_batches(**{"the solution": weights.shape[:-1], name: batch})
    return library(x).in_grad_mode(x), is_vector


class Columns(NamedTuple):
    """A matrix (..., m, ``width``) that is made dense only a slice of its columns at a time."""

    dense: Callable[[slice], Array]
    width: int


def check_sparse_operand(name: str, given: Any, weights: Array) -> Columns:
    """`check_operand` for a SciPy matrix. All problems share it, and a grid's cells are flat."""
    lib, size = library(weights), weights.shape[-1]
    if given.ndim != 2 or given.shape[0] != size:
        raise ValueError(
            f"{name} is a sparse array of shape {given.shape}, but must be a matrix ({size}, k) "
            "with one row for each point. apply(v) is P @ v, and apply_transpose(u) is P.T @ u."
        )
    matrix, batch_axes = given.tocsc(), (None,) * (weights.ndim - 1)

    def dense(span: slice) -> Array:
        block = np.asarray(as_real(name, matrix[:, span].toarray(order="C")))
        return lib.from_numpy(block[batch_axes], weights, weights.dtype)

    return Columns(dense, given.shape[1])


def uniform_numbers(size: int, rng: object, a: Array) -> Array:
    """Two uniform random numbers for each draw, (..., 2, size), in the widest float beside a."""
    lib, shape = library(a), (*a.shape[:-1], 2, size)
    if (numbers := lib.uniforms(rng, shape, a)) is not None:
        return numbers
    if not (rng is None or isinstance(rng, int | np.integer | np.random.Generator)):
        raise TypeError(
            f"rng is a {type(rng).__name__}, but must be an int, a numpy.random.default_rng(), or "
            "a generator or key of the solution's own library."
        )
    if lib.is_traced(a) and not isinstance(rng, int | np.integer):
        raise TypeError(
            "While JAX traces, rng must be a JAX key. Otherwise every run of the compiled "
            "function would draw the same pairs."
        )
    return lib.from_numpy(np.random.default_rng(rng).random(shape), a, lib.floats(a)[1])


class Side(Record):
    """The points (..., n, d) of one side, with all the digits that they came with."""

    static = ("flat", "names")
    high: Array
    low: Array | None  # To be added to high. None if the solution's dtype holds the points exactly.
    flat: bool  # Whether they came as a vector.
    names: tuple[object, ...] | None = None  # Of the columns of a pandas frame.

    @classmethod
    def of(cls, given: object, weights: Array) -> Self:
        lib, batch, exact = library(weights), weights.shape[:-1], as_real("points", given)

        def copied(x: Array) -> Array:
            return lib.in_grad_mode(with_batch(_snapshot(as_rows(x)), batch, 2))

        # The solutions that a traced loop carries need one structure, whatever their input's type.
        if lib.traces:
            return cls(*tree_map(copied, in_parts(exact, weights)), exact.ndim == 1)
        parts: tuple[Array, Array | None] = exact, None
        if may_round(exact, weights):
            parts = in_parts(exact, weights)
        elif type(exact) is not type(weights) or exact.dtype != weights.dtype:
            parts = convert_beside("cost", weights, "points", exact), None
        return cls(*tree_map(copied, parts), exact.ndim == 1, column_names(given))

    def points(self, like: Array) -> Array:
        """The points in the dtype of ``like``."""
        if self.low is None:
            return self.high
        with library(like).recording():
            return library(like).xp.astype(self.high + self.low, like.dtype)


def _first_cell(grid: GridAxes, a: Array) -> Side:
    """A constant, since derivatives with respect to the axes go through the cost's own cells."""
    lib, axes = library(a), grid._parts().items()
    starts = [convert_beside("cost", a, name, as_real(name, axis)[:1]) for name, axis in axes]
    cell = lib.constant(lib.xp.concat(starts))[None, :]
    return Side(with_batch(cell, a.shape[:-1], 2), None, False)


def _snapshot(x: Array) -> Array:
    """`Library.snapshot`, by NumPy where it can. torch's threads would compete with its product."""

    def copy(x: Array) -> Array:
        return library(x).snapshot(x)

    return copy(x) if may_differentiate(x) else run_detached(copy, x)


class Support(Record):
    """The points and the metric of the `PointCloud` that a solution was solved for.

    Of a `Grid` it has only the first cell, from which the cost measures the others.
    """

    static = ("metric", "flipped")
    x: Side
    y: Side
    metric: str | UserMetric | None  # None for a function that could not be kept.
    flipped: bool = False  # Whether x is the metric's second argument.

    @classmethod
    def of(cls, form: Form, problem: Problem) -> Self | None:
        if isinstance(form, GridAxes):
            first = _first_cell(form, problem.a)
            return cls(first, first, "sqeuclidean")
        if not isinstance(form, Points):
            return None
        support = cls(Side.of(form.x, problem.a), Side.of(form._second, problem.b), form.metric)
        # A function is part of a pytree's structure, and a loop may make a new one at each turn.
        return support.without_function(problem.cost) if library(problem.a).traces else support

    def without_function(self, cost: Cost) -> Self:
        """Drop a user's metric, unless the cost is streamed and so holds it anyway."""
        needless = callable(self.metric) and isinstance(cost, Dense)
        return replace(self, metric=None) if needless else self

    @property
    def transposed(self) -> Self:
        return replace(self, x=self.y, y=self.x, flipped=not self.flipped)

    def squares_to_sources(self, given: object, a: Array) -> tuple[Quadratic, Array, Valid]:
        """`cost_from` for the streamed squared distances from new points to x."""
        towards_x = replace(self.transposed, metric="sqeuclidean", flipped=False)
        cost, weights, valid = towards_x.cost_from("x", given, a, None)
        return cast(Quadratic, cost), weights, valid

    def cost_from(
        self, name: str, given: object, b: Array, solved: Cost | None
    ) -> tuple[Cost, Array, Valid]:
        """The cost from new points to y, their uniform weights, and whether they are valid."""
        if self.metric is None:
            raise TypeError(
                "New points need your metric, but this solution does not have it. A solution of "
                "JAX arrays, or one that has been pickled, keeps a custom metric only if its "
                "PointCloud had stream=True."
            )
        lib, y, exact = library(b), self.y.points(b), as_real(name, given)
        compare_column_names(name, given, self.x.names or self.y.names)
        x = convert_beside("the solution", b, name, exact)
        x = lib.in_grad_mode(as_points(name, x, ("the solution's points", y), count="k"))
        batch = broadcast_batches(**{"the solution": b.shape[:-1], name: x.shape[:-2]})
        a, b = lib.full((*batch, x.shape[-2]), 1 / x.shape[-2], b), with_batch(b, batch, 1)
        if self.y.low is not None or may_round(exact, b):
            high, low = in_parts(y, b) if self.y.low is None else (self.y.high, self.y.low)
            if self.metric in SHIFT_INVARIANT:
                present = lib.xp.isfinite(high) & (b > 0)[..., None]
                sets = exact_rows(exact, None, b), ExactRows(high, low, present, True)
                x, y = near_origin(f"{name} and y", sets, b)
            elif self.metric == "correlation":
                x = lib.in_grad_mode(less_own_means(*in_parts(exact, b), b))
                y = less_own_means(high, low, b)
        x, y = with_batch(x, batch, 2), with_batch(y, batch, 2)
        x, valid = valid_points(name, x, a, metric=self.metric, remedy="leave it out")
        y, _ = valid_points("y", y, b, metric=self.metric)
        # A user's metric is streamed only where it was before, and so is known to allow that.
        stream = not isinstance(solved, Dense) or (None if isinstance(self.metric, str) else False)
        sides = (y, x, b, a) if self.flipped else (x, y, a, b)
        cost, fine = cost_between(*sides, self.metric, stream, few_passes=True)
        return cost.transposed if self.flipped else cost, a, valid & fine
