"""Leave a cloud unformed until eps and tol tell whether a lattice would be faster."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np

from .._backend import Array, ArrayLike, CheckMode, Device, DType, Host, Library, library, replace
from .._compiled import run_detached
from .._core.checksum import kept
from .._core.cost import Cost
from .._costs.cloud import Deferred, between, is_better_streamed, may_defer
from .._costs.dense import forbid_invalid
from .._costs.metrics import METRICS
from .._costs.streamed import Streamed
from .._errors import Valid, first_at, require, require_matrices
from .._exact.spatial import is_searched
from .arrays import (
    Arguments,
    as_rows,
    compare_point_labels,
    convert,
    points_near_origin,
    require_points_survive,
)
from .checks import spread
from .costs import Form, Outline, check_entries, require_mendable

# A metric of the user's own, whose results are input like any other.

# It takes the arrays of the user's library, whose type only the user knows.
UserMetric: TypeAlias = Callable[[Any, Any], ArrayLike]


def by_user_metric(
    x: Array, y: Array, a: Array, b: Array, metric: UserMetric, stream: bool | None
) -> tuple[Cost, Valid]:
    """``stream`` is None where streaming is preferred, but was not asked for."""
    wrapped = Wrapped.beside(x, metric)
    first = x[..., :1, :], y[..., :1, :]
    if stream is not False and library(x).has_hidden_inputs(wrapped.unmended, *first):
        if stream:
            raise ValueError(
                "metric closes over an array that is traced or needs gradients, which a streamed "
                "cost cannot follow. Apply it to the points beforehand, or pass stream=False."
            )
        stream = False
    if stream is False:
        require_matrices(shape := (*x.shape[:-1], y.shape[-2]), x)
        # The metric may have written into a buffer that it uses again.
        return check_entries(kept(wrapped.unmended(x, y), shape), a, b)
    valid = require_mendable(Streamed(x, y, first[1], wrapped.unmended, False), a, b)
    return Streamed(x, y, first[1], wrapped, False), valid


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """A user's metric, which sees its own library's arrays even when the solver is on the host."""

    fn: UserMetric
    lib: Library
    device: Device
    dtype: DType

    @classmethod
    def beside(cls, x: Array, fn: UserMetric) -> "Wrapped":
        return cls(fn, library(x, CheckMode.FULL), library(x).device(x), x.dtype)

    def __call__(self, x: Array, y: Array, centre: Array) -> Array:
        """NaN and -inf, which the door found at zero weights only, are forbidden pairs."""
        return forbid_invalid(self.unmended(x, y))

    def unmended(self, x: Array, y: Array, centre: Array | None = None) -> Array:
        lib, host = self.lib, library(x)
        if host.name != lib.name:
            like = lib.xp.empty((0,), dtype=self.dtype, device=self.device)
            points = (lib.from_numpy(host.to_numpy(p), like, self.dtype) for p in (x, y))
            return host.from_numpy(lib.to_numpy(self.unmended(*points)), x, x.dtype)
        name, expected = "the metric's result", (*x.shape[:-1], y.shape[-2])
        block = convert({"x": x}, **{name: self.fn(x, y)}).arrays.get(name)
        found = () if block is None else tuple(block.shape)
        if block is None or found != expected:
            raise ValueError(
                f"metric must return shape {expected} for points of shapes {tuple(x.shape)} and "
                f"{tuple(y.shape)}, but returned {found}."
            )
        return block


# A cost that is given as two sets of points, and the checks of any points.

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

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        x, y, valid = self._checked(given, a, b)
        cost, fine = cost_between(x, y, a, b, self.metric, self.stream)
        return cost, valid & fine

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        x, y, _ = self._checked(convert(self._parts(), a=a), a, b)
        how = self.metric, self.stream
        return [cost_between(p, p, w, w, *how, few_passes=True) for p, w in ((x, a), (y, b))]

    def _compare_labels(self, a: object, b: object) -> None:
        compare_point_labels(self.x, self._second, a, b)

    @property
    def _is_standard(self) -> bool:
        return isinstance(self.metric, str)

    def _checked(self, given: Arguments, a: Array, b: Array) -> tuple[Array, Array, Valid]:
        x, y = as_rows(given.arrays["x"]), as_rows(given.arrays["y"])
        valid: Valid = True
        if given.rounded("x") or given.rounded("y"):
            if self.metric in SHIFTABLE:
                x, y = points_near_origin(self._parts(), (a, b), x)
            else:
                valid = require_points_survive(self._parts(), a, b)
        batch, directions = a.shape[:-1], self.metric == "cosine"
        x, valid_x = usable("x", spread(x, batch, 2), a, directions=directions)
        y, valid_y = usable("y", spread(y, batch, 2), b, directions=directions)
        return x, y, valid & valid_x & valid_y


def cost_between(
    x: Array, y: Array, a: Array, b: Array, metric: str | UserMetric, stream: bool | None, *,
    few_passes: bool = False,
) -> tuple[Cost, Valid]:  # fmt: skip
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


def check_points(name: str, x: Array, a: Array) -> tuple[Array, Valid]:
    """A copy of the points in which unusable ones at zero weights are replaced; and validity."""
    mended, valid = usable(name, x, a, directions=False)
    return library(x).snapshot(x) if mended is x else mended, valid


def usable(
    name: str, x: Array, a: Array, *, directions: bool, remedy: str = "give it weight zero"
) -> tuple[Array, Valid]:
    """`check_points`, but where none needs replacing, the points are the caller's own array."""

    def explain(fine: Host, x: Host) -> str:
        index, place = first_at(~fine)
        kind = "nonzero, finite" if directions else "finite"
        return (
            f"{name}{place} is {np.array2string(x[index], threshold=6)}, but points must be {kind} "
            f"and small enough to square in {x.dtype}. Mend it, or {remedy}."
        )

    lib = library(x)
    squarable = run_detached(_can_be_squared, x, directions=directions)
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


# Leave a cloud unformed if the exact solver would rather search its points.


class _PointsForSimplex(Points):
    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        x = given.arrays["x"]
        dimension = x.shape[-1] if x.ndim > 1 else 1
        searched = is_searched(a.shape[-1], b.shape[-1], dimension, METRICS[str(self.metric)])
        return Points._cost(replace(self, stream=searched or None), given, a, b)


def for_simplex(form: Form) -> Form:
    if isinstance(form, Points) and form.stream is None and isinstance(form.metric, str):
        return _PointsForSimplex(form.x, form.y, form.metric, None)
    return form


class _OpenPoints(Points):
    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        x, y, valid = self._checked(given, a, b)
        cost, fine = self._between(x, y, a, b, few_passes=False)
        return cost, valid & fine

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        x, y, _ = self._checked(convert(self._parts(), a=a), a, b)
        return [self._between(p, p, w, w, few_passes=True) for p, w in ((x, a), (y, b))]

    def _between(
        self, x: Array, y: Array, a: Array, b: Array, *, few_passes: bool
    ) -> tuple[Cost, Valid]:
        waits = may_defer(x, y, self.metric)
        cost, valid = cost_between(x, y, a, b, self.metric, waits or None, few_passes=few_passes)
        return Deferred.assemble(vars(cost)) if waits else cost, valid


def left_open(form: Form) -> Form:
    """For a call that solves to a tolerance."""
    if isinstance(form, Points) and form.stream is None:
        return _OpenPoints(form.x, form.y, form.metric, None)
    return form
