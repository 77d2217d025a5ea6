"""The points behind a solution, and new points beside them."""

from typing import Self

from .._arrays import Array, Record, library, replace, tree_map, ulp
from .._core.cost import Cost
from .._core.problem import Problem
from .._errors import Sound
from .casts import Exact, as_rows, exactly, near_origin
from .checks import broadcast_batches, spread
from .convert import as_real, convert_beside, in_parts
from .form import Form
from .metric import UserMetric
from .points import SHIFTABLE, Points, usable


class Side(Record):
    """Points (..., n, d) in the solution's dtype, and `in_parts` if that may have rounded them."""

    static = ("flat",)
    points: Array
    parts: tuple[Array, Array] | None
    flat: bool  # Whether they came as a vector.

    @classmethod
    def of(cls, given: object, weights: Array) -> Self:
        lib, batch, exact = library(weights), weights.shape[:-1], as_real("points", given)

        def kept(x: Array) -> Array:
            return lib.in_grad_mode(spread(lib.snapshot(as_rows(x)), batch, 2))

        cast = exact if _is_like(exact, weights) else convert_beside("cost", weights, "x", exact)
        whole = _rounds(exact, weights) or lib.traces  # So that a loop's solutions are all alike.
        parts = tree_map(kept, in_parts(exact, weights)) if whole else None
        return cls(kept(cast), parts, exact.ndim == 1)


def _is_like(x: Array, like: Array) -> bool:
    return type(x) is type(like) and x.dtype == like.dtype


def _rounds(x: Array, like: Array) -> bool:
    return ulp(x) < ulp(like)


class Support(Record):
    static = ("metric", "stream", "flipped")
    x: Side
    y: Side
    metric: str | UserMetric
    stream: bool | None
    flipped: bool = False  # Whether x is the metric's second argument.

    @classmethod
    def of(cls, form: Form, problem: Problem) -> Self | None:
        if not isinstance(form, Points):
            return None
        a, b = problem.a, problem.b
        # A function is part of a pytree's structure, and a loop may make a new one at each turn.
        if callable(form.metric) and library(a).traces and not form.stream:
            return None
        return cls(Side.of(form.x, a), Side.of(form.y, b), form.metric, form.stream)

    @property
    def transposed(self) -> Self:
        return replace(self, x=self.y, y=self.x, flipped=not self.flipped)

    def cost_from(self, given: object, b: Array) -> tuple[Cost, Array, Sound]:
        """The cost from new points to y, their weights, and whether they are sound."""
        lib, y = library(b), self.y.points
        exact = as_real("at", given)
        x = lib.in_grad_mode(as_rows(convert_beside("the solution", b, "at", exact)))
        if x.ndim < 2 or x.shape[-1] != y.shape[-1] or x.shape[-2] == 0:
            raise ValueError(
                f"at has shape {tuple(exact.shape)}, but must be (..., k, {y.shape[-1]}): at least "
                "one point, of the dimension of the solution's."
            )
        batch = broadcast_batches(**{"the solution": b.shape[:-1], "at": x.shape[:-2]})
        a, b = lib.full((*batch, x.shape[-2]), 1 / x.shape[-2], b), spread(b, batch, 1)
        if self.metric in SHIFTABLE and (self.y.parts or _rounds(exact, b)):
            high, low = self.y.parts or in_parts(y, b)
            targets = Exact(
                high, low, lib.xp.isfinite(high) & (b > 0)[..., None], bool(self.y.parts)
            )
            x, y = near_origin("at and y", [exactly("at", exact, None, b, as_rows), targets], b)
        directions = self.metric == "cosine"
        x, sound = usable("at", spread(x, batch, 2), a, directions=directions)
        y = usable("y", spread(y, batch, 2), b, directions=directions)[0]
        form = Points(x, y, self.metric, self.stream)
        cost, fine = form._between(
            *((y, x, b, a) if self.flipped else (x, y, a, b)), few_passes=True
        )
        return cost.transposed if self.flipped else cost, a, sound & fine
