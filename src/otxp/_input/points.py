"""A cost that is given as two sets of points, and the checks of any points."""

from typing import ClassVar

import numpy as np

from .._arrays import Array, ArrayLike, Host, library
from .._core.cost import Cost
from .._costs.cloud import between, is_better_streamed
from .._errors import Sound, first_at, require, require_matrices
from .._kernels import opaque
from .casts import as_rows, points_near_origin, require_points_survive
from .checks import spread
from .convert import Arguments, convert
from .form import Form, Outline
from .labels import compare_point_labels
from .metric import UserMetric, by_user_metric

# The metrics that see only the differences between points.
SHIFTABLE = ("sqeuclidean", "euclidean", "cityblock")


class Points(Form):
    static: ClassVar[tuple[str, ...]] = ("metric", "stream")
    x: ArrayLike
    y: ArrayLike | None
    metric: str | UserMetric
    stream: bool | None

    @property
    def _second(self) -> ArrayLike:
        return self.x if self.y is None else self.y

    def _parts(self) -> dict[str, object]:
        return {"x": self.x, "y": self._second}

    def _outline(self, given: Arguments) -> Outline:
        x, y = as_points(given.arrays["x"], given.arrays["y"])
        return Outline(x.shape[-2], y.shape[-2], {"x": x.shape[:-2], "y": y.shape[:-2]})

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Sound]:
        x, y, sound = self._checked(given, a, b)
        cost, fine = cost_between(x, y, a, b, self.metric, self.stream)
        return cost, sound & fine

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Sound]]:
        x, y, _ = self._checked(convert(self._parts(), a=a), a, b)
        how = self.metric, self.stream
        return [cost_between(p, p, w, w, *how, few_passes=True) for p, w in ((x, a), (y, b))]

    def _compare_labels(self, a: object, b: object) -> None:
        compare_point_labels(self.x, self._second, a, b)

    @property
    def _is_standard(self) -> bool:
        return isinstance(self.metric, str)

    def _checked(self, given: Arguments, a: Array, b: Array) -> tuple[Array, Array, Sound]:
        x, y = as_rows(given.arrays["x"]), as_rows(given.arrays["y"])
        sound: Sound = True
        if given.rounded("x") or given.rounded("y"):
            if self.metric in SHIFTABLE:
                x, y = points_near_origin(self._parts(), (a, b), x)
            else:
                sound = require_points_survive(self._parts(), a, b)
        batch, directions = a.shape[:-1], self.metric == "cosine"
        x, sound_x = usable("x", spread(x, batch, 2), a, directions=directions)
        y, sound_y = usable("y", spread(y, batch, 2), b, directions=directions)
        return x, y, sound & sound_x & sound_y


def cost_between(
    x: Array, y: Array, a: Array, b: Array, metric: str | UserMetric, stream: bool | None, *,
    few_passes: bool = False,
) -> tuple[Cost, Sound]:  # fmt: skip
    """For checked points with the batch axes of their weights."""
    lib, asked = library(x), stream
    if stream is None:
        stream = is_better_streamed(x, y, metric, few_passes=few_passes)
    if not stream:
        require_matrices((*a.shape, b.shape[-1]), x)
    if stream or callable(metric) or lib.is_tracked((x, y)):  # The points will be kept.
        x, y = lib.snapshot(x), lib.snapshot(y)
    if isinstance(metric, str):
        return lib.compiled(between, x, y, b, metric=metric, stream=bool(stream)), True
    return by_user_metric(x, y, a, b, metric, asked if stream else False)


def as_points(x: Array, y: Array) -> list[Array]:
    """Points as (..., n, d), after a check of their shapes."""
    points = [as_rows(p) for p in (x, y)]
    for name, given, p in zip("xy", (x, y), points, strict=True):
        if p.ndim < 2 or 0 in p.shape[-2:]:
            raise ValueError(
                f"{name} has shape {tuple(given.shape)}, but must be (..., n, d) or (n,), with n "
                "and d at least 1."
            )
    if points[0].shape[-1] != points[1].shape[-1]:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and y has shape {tuple(y.shape)}, so their points "
            "differ in dimension. Points are (..., n, d); a batch of lines is (..., n, 1)."
        )
    return points


def admit_points(name: str, x: Array, a: Array) -> tuple[Array, Sound]:
    """A copy of the points in which unusable ones at zero weights are replaced; and soundness."""
    mended, sound = usable(name, x, a, directions=False)
    return library(x).snapshot(x) if mended is x else mended, sound


def usable(
    name: str, x: Array, a: Array, *, directions: bool, remedy: str = "give it weight zero"
) -> tuple[Array, Sound]:
    """`admit_points`, but where none needs replacing, the points are the caller's own array."""

    def explain(fine: Host, x: Host) -> str:
        index, place = first_at(~fine)
        kind = "nonzero, finite" if directions else "finite"
        return (
            f"{name}{place} is {np.array2string(x[index], threshold=6)}, but points must be {kind} "
            f"and small enough to square in {x.dtype}. Mend it, or {remedy}."
        )

    lib = library(x)
    squarable = opaque(_can_be_squared, x, directions=directions)
    if lib.known(squarable):
        return x, True
    replaced, fine = lib.compiled(_replaced, x, a, squarable)
    return replaced, require(fine, explain, x)


def _can_be_squared(x: Array, *, directions: bool) -> Array:
    lib = library(x)
    squares, info = lib.dot(x, x), lib.xp.finfo(x.dtype)
    small = squares < info.max / 8
    return small & (squares >= info.smallest_normal) if directions else small


def _replaced(x: Array, a: Array, usable: Array) -> tuple[Array, Array]:
    return library(x).xp.where(usable, x, 1.0), usable[..., 0] | (a == 0)
