"""The points behind a solution, and new points beside them."""

from typing import Self

from .._arrays import Array, Record, library, replace, tree_map, ulp
from .._core.cost import Cost
from .._core.problem import Problem
from .._costs.dense import Dense
from .._errors import Sound
from .casts import Exact, as_rows, exactly, near_origin
from .checks import broadcast_batches, spread
from .convert import as_real, convert_beside, in_parts
from .form import Form
from .labels import column_names, compare_column_names
from .metric import UserMetric
from .points import SHIFTABLE, Points, cost_between, usable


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

    def cost_from(self, given: object, b: Array, solved: Cost) -> tuple[Cost, Array, Sound]:
        """The cost from new points to y, their weights, and whether they are sound."""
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
        x, sound = usable(
            "at", spread(x, batch, 2), a, directions=directions, remedy="leave it out"
        )
        y = usable("y", spread(y, batch, 2), b, directions=directions)[0]
        # A user's metric is streamed only where it was before, and so is known to allow that.
        stream = not isinstance(solved, Dense) or (None if isinstance(self.metric, str) else False)
        sides = (y, x, b, a) if self.flipped else (x, y, a, b)
        cost, fine = cost_between(*sides, self.metric, stream, few_passes=True)
        return cost.transposed if self.flipped else cost, a, sound & fine
