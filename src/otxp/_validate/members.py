"""The points behind a solution, and new points beside them."""

from typing import Self

import numpy as np

from .._backend import (
    Array,
    Host,
    Record,
    Shape,
    is_foreign,
    library,
    namespace,
    replace,
    tree_map,
    ulp,
)
from .._core.cost import Cost
from .._core.problem import Problem
from .._costs.dense import Dense
from .._errors import Valid, first_at, require
from .arrays import (
    Exact,
    as_real,
    as_rows,
    column_names,
    compare_column_names,
    convert_beside,
    exactly,
    in_parts,
    near_origin,
)
from .checks import broadcast_batches, flatten_cells, spread
from .costs import Form
from .points import SHIFTABLE, Points, UserMetric, cost_between, usable

# An index of the rows of a plan.


def check_rows(given: object, a: Array) -> tuple[Array, Valid, bool]:
    """Rows (..., k) of the problem with weights ``a``; their validity; and whether it was one."""
    lib, n = library(a), a.shape[-1]
    index = as_real("index", np.arange(n)[given] if isinstance(given, slice) else given)
    if 0 not in index.shape and not namespace(index).isdtype(index.dtype, "integral"):
        raise TypeError(f"index has dtype {index.dtype}, but must be integers or a slice.")
    convert_beside("the solution", a, "index", index)  # For its checks of library and device.
    xp, dtype, single = lib.xp, lib.arange(0, a).dtype, index.ndim == 0
    if not is_foreign(index):  # An index that is too large must not wrap round in the cast.
        index = lib.from_numpy(np.asarray(np.clip(np.asarray(index, float), -n - 1, n)), a)
    index = xp.astype(index[None] if single else index, dtype)
    trailing = zip(index.shape[-2::-1], a.shape[-2::-1], strict=False)
    if index.ndim > a.ndim or any(i not in (1, j) for i, j in trailing):
        raise ValueError(
            f"index has shape {tuple(index.shape)}, but must be a number, a vector, or one vector "
            f"for each problem of the batch {tuple(a.shape[:-1])}."
        )

    def explain(fine: Host) -> str:
        return f"index{'' if single else first_at(~fine)[1]} is out of range for {n} rows."

    fine = (index >= -n) & (index < n)
    index = xp.broadcast_to(xp.where(fine, index % n, 0), (*a.shape[:-1], index.shape[-1]))
    return index, require(fine, explain), single


# The vector or matrix that a plan is applied to.


def check_operand(
    name: str, given: object, weights: Array, layout: Shape | None
) -> tuple[Array, bool]:
    """The operand on the points that have these weights, and whether it is a vector."""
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
            f"most {weights.ndim} axes, or a matrix (..., {size}, k) with more."
        )
    batch = x.shape[: -1 if is_vector else -2]
    broadcast_batches(**{"the solution": weights.shape[:-1], name: batch})
    return library(x).in_grad_mode(x), is_vector


class Side(Record):
    """Points (..., n, d), which are `in_parts` if the solution's dtype might round them."""

    static = ("flat", "names")
    high: Array
    low: Array | None
    flat: bool  # Whether they came as a vector.
    names: tuple[object, ...] | None = None  # Of the columns of a pandas frame.

    @classmethod
    def of(cls, given: object, weights: Array) -> Self:
        lib, batch, exact = library(weights), weights.shape[:-1], as_real("points", given)

        def kept(x: Array) -> Array:
            return lib.in_grad_mode(spread(lib.snapshot(as_rows(x)), batch, 2))

        # The solutions that a traced loop carries need one structure, whatever their input's type.
        if lib.traces:
            return cls(*tree_map(kept, in_parts(exact, weights)), exact.ndim == 1)
        parts: tuple[Array, Array | None] = exact, None
        if _rounds(exact, weights):
            parts = in_parts(exact, weights)
        elif type(exact) is not type(weights) or exact.dtype != weights.dtype:
            parts = convert_beside("cost", weights, "points", exact), None
        return cls(*tree_map(kept, parts), exact.ndim == 1, column_names(given))

    def points(self, like: Array) -> Array:
        if self.low is None:
            return self.high
        with library(like).recording():
            return library(like).xp.astype(self.high + self.low, like.dtype)


def _rounds(x: Array, like: Array) -> bool:
    return ulp(x) < ulp(like)


class Support(Record):
    static = ("metric", "flipped")
    x: Side
    y: Side
    metric: str | UserMetric | None  # None for a function that could not be kept.
    flipped: bool = False  # Whether x is the metric's second argument.

    @classmethod
    def of(cls, form: Form, problem: Problem) -> Self | None:
        if not isinstance(form, Points):
            return None
        support = cls(Side.of(form.x, problem.a), Side.of(form._second, problem.b), form.metric)
        # A function is part of a pytree's structure, and a loop may make a new one at each turn.
        return support.without_function(problem.cost) if library(problem.a).traces else support

    def without_function(self, cost: Cost) -> Self:
        """Without a metric of the user's, unless the cost holds it anyway."""
        needless = callable(self.metric) and isinstance(cost, Dense)
        return replace(self, metric=None) if needless else self

    @property
    def transposed(self) -> Self:
        return replace(self, x=self.y, y=self.x, flipped=not self.flipped)

    def cost_from(self, given: object, b: Array, solved: Cost) -> tuple[Cost, Array, Valid]:
        """The cost from new points to y, their weights, and whether they are valid."""
        if self.metric is None:
            raise TypeError(
                "New points need your metric. A solution that is JAX's, or has been stored, keeps "
                "it only if its PointCloud had stream=True."
            )
        lib, y, exact = library(b), self.y.points(b), as_real("at", given)
        compare_column_names("at", given, self.x.names or self.y.names)
        x = lib.in_grad_mode(as_rows(convert_beside("the solution", b, "at", exact)))
        if x.ndim < 2 or x.shape[-1] != y.shape[-1] or x.shape[-2] == 0:
            raise ValueError(
                f"at has shape {tuple(exact.shape)}, but must be (..., k, {y.shape[-1]}): at least "
                "one point, of the dimension of the solution's."
            )
        batch = broadcast_batches(**{"the solution": b.shape[:-1], "at": x.shape[:-2]})
        a, b = lib.full((*batch, x.shape[-2]), 1 / x.shape[-2], b), spread(b, batch, 1)
        if self.metric in SHIFTABLE and (self.y.low is not None or _rounds(exact, b)):
            high, low = in_parts(y, b) if self.y.low is None else (self.y.high, self.y.low)
            present = lib.xp.isfinite(high) & (b > 0)[..., None]
            sets = exactly("at", exact, None, b, as_rows), Exact(high, low, present, True)
            x, y = near_origin("at and y", sets, b)
        directions = self.metric == "cosine"
        x, valid = usable(
            "at", spread(x, batch, 2), a, directions=directions, remedy="leave it out"
        )
        y = usable("y", spread(y, batch, 2), b, directions=directions)[0]
        # A user's metric is streamed only where it was before, and so is known to allow that.
        stream = not isinstance(solved, Dense) or (None if isinstance(self.metric, str) else False)
        sides = (y, x, b, a) if self.flipped else (x, y, a, b)
        cost, fine = cost_between(*sides, self.metric, stream, few_passes=True)
        return cost.transposed if self.flipped else cost, a, valid & fine
