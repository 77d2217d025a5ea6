"""Checks of points, and the cost that is given as two sets of points and a metric."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias, cast

from .._backend import Array, ArrayLike, CheckMode, Device, DType, Library, library
from .._compiled import run_detached
from .._core.checksum import kept
from .._core.cost import Cost
from .._costs.cloud import Deferred, between, is_better_streamed, may_defer
from .._costs.dense import Dense, forbid_invalid
from .._costs.metrics import ANGULAR, METRICS, less_its_mean
from .._costs.streamed import Streamed
from .._errors import Valid, for_matrices, nan_unless, require_entries, require_matrices
from .._exact.precision import WithPoints
from .._exact.solve import is_searched, is_sorted
from .arrays import Arguments, as_rows, broadcast_batches, convert, with_batch
from .casts import cast_points, in_parts, less_own_means
from .costs import Form, Sizes, check_entries, require_valid_entries
from .labels import compare_point_labels

# A user's metric takes the arrays of the user's library, whose type only the user knows.
UserMetric: TypeAlias = Callable[[Any, Any], ArrayLike]
# The metrics that see only the differences between points, so that both sets may be shifted.
SHIFT_INVARIANT = ("sqeuclidean", "euclidean", "cityblock")


def as_points(
    name: str,
    given: Array,
    beside: tuple[str, Array] | None = None,
    *,
    count: str = "n",
    may_be_empty: bool = False,
) -> Array:
    """Points as (..., n, d), after a check of their shape. Errors write ``count`` for n.

    ``beside`` is the name and the array of other points, whose dimension these must have.
    """
    x = as_rows(given)
    d = "d" if beside is None else beside[1].shape[-1]
    if x.ndim < 2 or x.shape[-1] == 0 or (x.shape[-2] == 0 and not may_be_empty):
        raise ValueError(
            f"{name} has shape {tuple(given.shape)}, but must be (..., {count}, {d}), with at "
            "least one point and one coordinate."
        )
    if beside is not None and x.shape[-1] != d:
        raise ValueError(
            f"{name} has points of dimension {x.shape[-1]} and shape {tuple(given.shape)}, so it "
            f"and {beside[0]} differ in dimension. It must be (..., {count}, {d}). A vector holds "
            "points on a line, and a batch of lines is (..., n, 1)."
        )
    return x


def point_sets(given: Arguments) -> tuple[Array, Array]:
    """`as_points` for the arguments x and y."""
    x = as_points("x", given.arrays["x"])
    return x, as_points("y", given.arrays["y"], ("x", x), count="m")


def check_points(name: str, x: Array, a: Array) -> tuple[Array, Valid]:
    """`valid_points` as a copy, which later writes to the caller's array do not reach."""
    checked, valid = valid_points(name, x, a)
    return library(x).snapshot(x) if checked is x else checked, valid


def valid_points(
    name: str, x: Array, a: Array, *, metric: object = None, remedy: str = "give it weight zero"
) -> tuple[Array, Valid]:
    """Require points whose squares are finite, wherever their weights ``a`` are not 0.

    Other points are replaced by ones. If there are none, this returns ``x`` itself. An angular
    ``metric`` divides by the points' lengths, so it needs them to be nonzero too. For the
    correlation, this checks and returns each point less its mean.
    """
    lib, nonzero = library(x), metric in ANGULAR
    points, kind = x, "nonzero, finite" if nonzero else "finite"
    if metric == "correlation":
        points, kind = lib.compiled(less_its_mean, x), "not constant, finite"
    squarable = run_detached(_can_be_squared, points, nonzero=nonzero)
    if lib.known(squarable):
        return points, True
    replaced, fine = lib.compiled(_replaced, points, a, squarable)
    rule = (
        f"points must be {kind} and small enough to square in {{dtype}}. Correct it, or {remedy}."
    )
    return replaced, require_entries(name, x, fine, rule)


def _can_be_squared(x: Array, *, nonzero: bool) -> Array:
    lib = library(x)
    squares, info = lib.dot(x, x), lib.xp.finfo(x.dtype)
    small = squares < info.max / 8  # A squared distance is up to four times the larger square.
    return small & (squares >= info.smallest_normal) if nonzero else small


def _replaced(x: Array, a: Array, squarable: Array) -> tuple[Array, Array]:
    return library(x).xp.where(squarable, x, 1.0), squarable[..., 0] | (a == 0)


class Points(Form):
    """A cost that is given as two sets of points. `otxp.PointCloud` is its public subclass."""

    static: ClassVar[tuple[str, ...]] = ("metric", "stream")
    x: ArrayLike
    y: ArrayLike | None
    metric: str | UserMetric
    stream: bool | None

    @property
    def _second(self) -> ArrayLike:
        return self.x if self.y is None else self.y

    @property
    def _is_standard(self) -> bool:
        return isinstance(self.metric, str)

    def _parts(self) -> dict[str, object]:
        return {"x": self.x, "y": self._second}

    def _sizes(self, given: Arguments) -> Sizes:
        x, y = point_sets(given)
        return Sizes(x.shape[-2], y.shape[-2], {"x": x.shape[:-2], "y": y.shape[:-2]})

    def _compare_labels(self, a: object, b: object) -> None:
        compare_point_labels(self.x, self._second, a, b)

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        x, y, valid = self._checked(given, a, b)
        cost, fine = self._between(x, y, a, b, few_passes=False)
        return cost, valid & fine

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        x, y, _ = self._checked(convert({"a": a}, **self._parts()), a, b)
        return [self._between(p, p, w, w, few_passes=True) for p, w in ((x, a), (y, b))]

    def _checked(
        self, given: Arguments, a: Array, b: Array, remedy: str = "give it weight zero"
    ) -> tuple[Array, Array, Valid]:
        """x and y with the batch axes of their weights, and whether they are valid."""
        valid: Valid = True
        if self.metric == "correlation" and (given.rounded("x") or given.rounded("y")):
            x, y = (less_own_means(*in_parts(given.originals[name], a), a) for name in "xy")
        else:
            x, y, valid = cast_points(given, a, b, may_shift=self.metric in SHIFT_INVARIANT)
        x, y = with_batch(x, a.shape[:-1], 2), with_batch(y, a.shape[:-1], 2)
        x, valid_x = valid_points("x", x, a, metric=self.metric, remedy=remedy)
        y, valid_y = valid_points("y", y, b, metric=self.metric, remedy=remedy)
        return x, y, valid & valid_x & valid_y

    def _between(
        self, x: Array, y: Array, a: Array, b: Array, *, few_passes: bool
    ) -> tuple[Cost, Valid]:
        """The cost between checked points. The subclasses below choose how it is stored."""
        return cost_between(x, y, a, b, self.metric, self.stream, few_passes=few_passes)


def matrix_of(points: Points) -> Array:
    """`PointCloud.matrix`: the cost that a solver would store for uniform weights."""
    given = convert(points._parts())
    points._compare_labels(None, None)
    sizes, like = points._sizes(given), given.arrays["x"]
    lib, batch = library(like), broadcast_batches(**sizes.batches)
    a, b = (lib.full((*batch, size), 1 / size, like) for size in (sizes.n, sizes.m))
    x, y, valid = points._checked(given, a, b, "leave it out")
    cost, fine = cost_between(x, y, a, b, points.metric, stream=False)
    matrix = nan_unless(cast(Dense, cost).matrix, for_matrices(valid & fine))
    # A derivative holds on to the matrix, and the caller may write to the result.
    return lib.snapshot(matrix) if lib.is_tracked(matrix) else matrix


class _PointsForSimplex(Points):
    _sorts = False

    def _between(
        self, x: Array, y: Array, a: Array, b: Array, *, few_passes: bool
    ) -> tuple[Cost, Valid]:
        kind = a.shape[-1], b.shape[-1], x.shape[-1], METRICS[str(self.metric)]
        stream = is_searched(*kind) or (self._sorts and is_sorted(*kind))
        chosen = (stream or None) if self.stream is None else self.stream
        cost, valid = cost_between(x, y, a, b, self.metric, chosen)
        is_narrow = x.dtype == library(x).xp.float32
        return WithPoints(x, y, cost, str(self.metric)) if is_narrow else cost, valid


class _PointsForBalancedSimplex(_PointsForSimplex):
    _sorts = True


def for_simplex(form: Form, *, balanced: bool = False) -> Form:
    """For `emd` and `assign`. Points get no matrix if they will be searched in a tree, or sorted.

    In float32 they stay with their cost, so that the solver can compute it with more digits.
    """
    if isinstance(form, Points) and isinstance(form.metric, str):
        kind = _PointsForBalancedSimplex if balanced else _PointsForSimplex
        return kind(form.x, form.y, form.metric, form.stream)
    return form


class _PointsForSinkhorn(Points):
    def _between(
        self, x: Array, y: Array, a: Array, b: Array, *, few_passes: bool
    ) -> tuple[Cost, Valid]:
        defer = may_defer(x, y, self.metric)
        cost, valid = cost_between(x, y, a, b, self.metric, defer or None, few_passes=few_passes)
        return Deferred.assemble(vars(cost)) if defer else cost, valid


def for_sinkhorn(form: Form, iters: object) -> Form:
    """For `sinkhorn`. Points get no matrix until eps and tol tell whether a lattice is faster."""
    if iters is None and isinstance(form, Points) and form.stream is None:
        return _PointsForSinkhorn(form.x, form.y, form.metric, None)
    return form


def cost_between(
    x: Array,
    y: Array,
    a: Array,
    b: Array,
    metric: str | UserMetric,
    stream: bool | None,
    *,
    few_passes: bool = False,
) -> tuple[Cost, Valid]:
    """The cost between checked points, which have the batch axes of their weights.

    If ``stream`` is None, this chooses whether to store a matrix. A large one does not pay for a
    caller that will make only a ``few_passes`` over it.
    """
    lib, streams = library(x), stream
    if streams is None:
        streams = is_better_streamed(x, y, metric, few_passes=few_passes)
    if not streams:
        require_matrices((*a.shape, b.shape[-1]), x)
    if streams or callable(metric) or lib.is_tracked((x, y)):
        x, y = lib.snapshot(x), lib.snapshot(y)  # They outlive the call, and must not change.
    if isinstance(metric, str):
        return lib.compiled(between, x, y, b, metric=metric, stream=bool(streams)), True

    checked, first = CheckedMetric.for_points(x, metric), (x[..., :1, :], y[..., :1, :])
    if streams and lib.has_hidden_inputs(checked.raw, *first):
        if stream:
            raise ValueError(
                "metric closes over an array that is traced or needs gradients, and a streamed "
                "cost cannot track such an array. Apply it to the points beforehand, or pass "
                "stream=False."
            )
        streams = False
        require_matrices((*a.shape, b.shape[-1]), x)
    if not streams:  # The metric may have written into a buffer that it uses again, hence `kept`.
        return check_entries(kept(checked.raw(x, y), (*a.shape, b.shape[-1])), a, b)
    valid = require_valid_entries(Streamed(x, y, first[1], checked.raw, False), a, b)
    return Streamed(x, y, first[1], checked, False), valid


@dataclasses.dataclass(frozen=True)
class CheckedMetric:
    """A user's metric, whose results are converted and checked like any other input.

    It gets arrays of the library and device that the user passed, even from a solver on the host.
    """

    fn: UserMetric
    lib: Library
    device: Device
    dtype: DType

    @classmethod
    def for_points(cls, x: Array, fn: UserMetric) -> "CheckedMetric":
        return cls(fn, library(x, CheckMode.FULL), library(x).device(x), x.dtype)

    def __call__(self, x: Array, y: Array, centre: Array) -> Array:
        """The costs, with +inf for NaN and -inf. Validation allowed those at zero weights only."""
        return forbid_invalid(self.raw(x, y))

    def raw(self, x: Array, y: Array, centre: Array | None = None) -> Array:
        """The costs as the metric gives them, in the library and dtype of ``x``."""
        lib, solver = self.lib, library(x)
        if solver.name != lib.name:
            like = lib.xp.empty((0,), dtype=self.dtype, device=self.device)
            points = (lib.from_numpy(solver.to_numpy(p), like, self.dtype) for p in (x, y))
            return solver.from_numpy(lib.to_numpy(self.raw(*points)), x, x.dtype)
        name, expected = "the metric's result", (*x.shape[:-1], y.shape[-2])
        block = convert({"x": x}, **{name: self.fn(x, y)}).arrays.get(name)
        found = () if block is None else tuple(block.shape)
        if block is None or found != expected:
            raise ValueError(
                f"metric must return shape {expected} for points of shapes {tuple(x.shape)} and "
                f"{tuple(y.shape)}, but returned {found}. Like SciPy's cdist, it must take two "
                "blocks of points, and give the cost of every pair."
            )
        return block
