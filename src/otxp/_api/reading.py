"""The members of a `Solution`: each admits its arguments, asks the coupling, shapes the result."""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np

from .._backend import Array, Host, library, replace, tree_map, ulp
from .._compiled import run_detached
from .._core.checksum import checksums, is_copied
from .._core.cost import Cost
from .._core.entries import by_parts, whole_rows
from .._core.marginal import Fixed
from .._core.problem import COLUMNS, ROWS, Coupling
from .._core.statistics import entry_error
from .._costs.cloud import SHARE_OF_TOL, cheapest
from .._costs.dense import Dense
from .._costs.grid import layout_of
from .._costs.lattice import Lattice
from .._costs.metrics import some_rows
from .._costs.sharded import Sharded, gathered, held_shape, presented
from .._costs.streamed import Streamed
from .._errors import first_at, nan_unless, require, require_memory, warn
from .._exact.coupling import ExactCoupling
from .._gromov.coupling import GromovCoupling
from .._sinkhorn.coupling import Converged, Scaled, averages_from
from .._sinkhorn.problem import Entropic
from .._validate.arrays import broadcast_batches, unflatten_cells, with_batch
from .._validate.members import Support, check_operand, check_rows, uniform_numbers
from .._validate.options import count
from .._validate.points import CheckedMetric, valid_points

# Refuse to read a solution whose cost the caller has changed since the solve.
#
# A solution copies its input, except for a large matrix and for what a user's metric refers to.

# One for each of `_costs`, or None where that cannot change. It is () if none can.
Checksums = tuple[Array | None, ...]

MATRIX_CHANGED = (
    "A cost matrix was changed in place after the solve. A Solution does not copy a large matrix, "
    "and computes its members from it when they are read. Read them before you reuse the array, "
    "or solve a copy of it."
)
METRIC_CHANGED = (
    "The metric gives other costs than in the solve, so what it refers to was changed. A Solution "
    "calls it for new points and, if it is streamed, for its other members. Read them before the "
    "change, or give the metric its own copy of its parameters."
)
# Up to this share of a cost's rows, it is quicker to gather and check only those.
FEW_ROWS = 1 / 8
# A metric that sums in parallel may differ from call to call by this many roundings.
ROUNDINGS = 16


class Needs(enum.Enum):
    """What a member is computed from."""

    POTENTIALS = enum.auto()
    OBJECTIVE = enum.auto()
    PLAN = enum.auto()
    COST = enum.auto()


def _costs(coupling: Coupling) -> tuple[object, ...]:
    """In an order that transposing reverses."""
    if not isinstance(coupling, GromovCoupling):
        return (coupling.as_solved.problem.cost,)
    problem = coupling.gromov
    cx, cy = (Dense(x.matrix) if x.basis is None else None for x in (problem.cx, problem.cy))
    return cx, problem.cost, cy


def _checksums(cost: object, batch: tuple[int, ...]) -> Array | None:
    if isinstance(cost, Dense):
        return None if is_copied(cost.stored.shape) else checksums(cost.stored)
    if isinstance(cost, Sharded):  # All its processes must agree on whether it is large.
        return None if is_copied((*batch, *cost.shape)) else checksums(cost.local)
    if isinstance(cost, Streamed) and isinstance(cost.metric, CheckedMetric):
        return checksums(run_detached(_sample, cost.transposed if cost.flipped else cost))
    return None


def _sample(cost: Streamed) -> Array:
    """A change to a metric's parameters shows in a few costs. All of them would take a pass."""
    return replace(cost, x=some_rows(cost.x), y=some_rows(cost.y)).as_matrix()


def checksums_of(coupling: Coupling, support: Support | None) -> Checksums:
    """There are none if the library's arrays cannot change, or in a call that checks nothing."""
    a = coupling.as_solved.problem.a
    by_our_metric = support is not None and isinstance(support.metric, str)
    if library(a).traces or not library(a).checks or by_our_metric:
        return ()
    sums = tuple([_checksums(cost, a.shape[:-1]) for cost in _costs(coupling)])
    return sums if any(x is not None for x in sums) else ()


def reads_cost(coupling: Coupling, needs: Needs) -> bool:
    """Exact and Gromov-Wasserstein plans are stored apart from the caller's matrices."""
    solved = coupling.as_solved
    if not isinstance(solved, Scaled):
        return needs in (Needs.OBJECTIVE, Needs.COST)
    if isinstance(solved, Converged) and not library(solved.problem.a).is_tracked(solved):
        return needs in (Needs.PLAN, Needs.COST) or solved.needs_repair()
    return True


def require_unchanged(coupling: Coupling, sums: Checksums) -> None:
    a = coupling.as_solved.problem.a
    lib = library(a)
    for cost, then in zip(_costs(coupling), sums, strict=True):
        if then is None or (now := _checksums(cost, a.shape[:-1])) is None:
            continue
        same = now == then
        if isinstance(cost, Sharded):  # No process may go on alone, and wait for the others.
            same = cost.team.least(lib.xp.astype(lib.xp.all(same)[None], a.dtype)) > 0
        if not lib.known(same):
            raise RuntimeError(METRIC_CHANGED if isinstance(cost, Streamed) else MATRIX_CHANGED)


def require_same_metric(coupling: Coupling, support: Support) -> None:
    """A formed cost calls the user's metric again only for new points. It must still fit it."""
    problem, lib = coupling.problem, library(coupling.problem.a)
    if lib.traces or not lib.checks or not callable(support.metric):
        return
    if not isinstance(problem.cost, Dense) or not isinstance(coupling.as_solved, Scaled):
        return
    xp, matrix, a, b = lib.xp, *lib.constant((problem.cost.matrix, problem.a, problem.b))
    sides = support.x, support.y
    if support.flipped:
        sides, matrix, a, b = sides[::-1], matrix.mT, b, a
    x, y = (
        valid_points("points", lib.constant(side.points(weights)), weights)[0]
        for side, weights in zip(sides, (a, b), strict=True)
    )
    metric = CheckedMetric.for_points(x, support.metric)

    def fits(x: Array, then: Array, a: Array) -> bool:
        now = lib.constant(metric.raw(lib.snapshot(x), lib.snapshot(y)))
        same = (now == then) | (xp.abs(now - then) < ROUNDINGS * ulp(x) * xp.abs(then))
        return lib.known(same | (a == 0) | (b == 0)[..., None, :])

    # A metric may round a few rows otherwise than the whole, so only the whole can prove a change.
    whole = x, matrix, a[..., None]
    if not (fits(*map(some_rows, whole)) or fits(*whole)):
        raise RuntimeError(METRIC_CHANGED)


def require_rows_unchanged(coupling: Coupling, sums: Checksums, index: Array) -> None:
    """For some rows of the plan, in a time that follows their number where that is possible."""
    if not sums or not reads_cost(coupling, Needs.PLAN):
        return
    cost, lib, then = coupling.problem.cost, library(index), sums[0]
    few = index.shape[-1] <= FEW_ROWS * cost.shape[0] and not lib.is_tracked(coupling)
    if then is None or not (few and isinstance(cost, Dense) and not cost.flipped):
        require_unchanged(coupling, sums)
    elif not lib.known(checksums(whole_rows(cost, index))[..., 0] == lib.take(then[..., 0], index)):
        raise RuntimeError(MATRIX_CHANGED)


T = TypeVar("T")


class Peak(NamedTuple):
    """The most memory that reading a member was measured to take, over the size of its result."""

    in_parts: float
    compiled: float
    tracked: float  # A derivative keeps the temporaries.


OF_PLAN, OF_ROWS, OF_TOP_K = Peak(1.25, 2, 2.25), Peak(1.25, 2, 12), Peak(1.5, 4.5, 10)
# Drawing pairs holds about 90 bytes for each.
ARRAYS_PER_DRAW = 24
# The share by which one rounding of its cost may change an entry of the plan without a warning.
MOST_ROUNDING = 3e-3


def read(coupling: Coupling, *arrays: object, fn: Callable[..., T], **static: object) -> T:
    lib = library(coupling.as_solved.problem.a)
    with lib.recording():
        return lib.compiled(fn, at_its_cheapest(coupling), *arrays, **static)


def at_its_cheapest(coupling: Coupling) -> Coupling:
    traces = library(coupling.as_solved.problem.a).traces
    return coupling.in_form(cheapest=True) if traces else coupling


def _require_room(
    what: str,
    coupling: Coupling,
    shape: tuple[int, ...],
    peak: Peak,
    advice: str,
    *,
    indices: int = 0,
) -> None:
    """For a result of this shape, with so many arrays of indices beside it."""
    a = coupling.as_solved.problem.a
    lib, shape = library(a), (*a.shape[:-1], *shape)
    arrays = 1 + indices * (2 if a.dtype == lib.xp.float32 else 1)
    tracked = lib.is_tracked(coupling)
    copies = arrays * (peak.compiled if lib.traces else peak.tracked if tracked else peak.in_parts)
    require_memory(f"{what} of shape {shape}", shape, a, copies, advice)


def _warn_if_rounded_otherwise(coupling: Coupling) -> None:
    """For members that compute some costs again, and not by the matrix products of the solve."""
    solved = (coupling.step if isinstance(coupling, GromovCoupling) else coupling).as_solved
    cost, lib = solved.problem.cost, library(solved.problem.a)
    if not (isinstance(solved, Scaled) and isinstance(cost, Streamed) and entry_error(cost)):
        return

    def look(F: Host, G: Host, a: Host, b: Host, eps: Host) -> None:
        sizes = (
            np.where((w > 0) & np.isfinite(x), np.abs(x), 0) / eps for x, w in ((F, a), (G, b))
        )
        ratio = max(float(size.max(initial=0)) for size in sizes)
        if ratio * np.finfo(F.dtype).eps > MOST_ROUNDING:
            warn(
                f"Some mass moves at a cost of {ratio:.1g} times eps, whose rounding in {F.dtype} "
                "changes it. top_k, rows and sample compute streamed costs again, so they may "
                "differ from the plan there. Pass stream=False or float64, or remove far points.",
                UserWarning,
            )

    problem, scaling = solved.problem, solved.scaling
    lib.report(look, scaling.F, scaling.G, problem.a, problem.b, problem.eps, staged=False)


def formed(coupling: Coupling, name: str) -> Array:
    advice = "Use apply, project, top_k or rows, which do not form it."
    _require_room("A plan", coupling, held_shape(coupling.problem.cost), OF_PLAN, advice)
    return read(coupling, fn=_matrix, name=name)


def _matrix(coupling: Coupling, *, name: str) -> Array:
    return presented(coupling.problem.cost, getattr(coupling, name)(), is_plan=True)


def field(coupling: Coupling, *, name: str, side: int) -> Array:
    # A copy, since a marginal may be the very weights that the other fields are computed from.
    problem = coupling.problem
    vector = library(problem.a).snapshot(getattr(coupling, name)(side=side))
    return presented(problem.cost, unflatten_cells(vector, layout_of(problem.cost)))


def number(coupling: Coupling, *, name: str) -> Array:
    lib = library(coupling.problem.a)
    # A copy, since a derivative holds on to the value and `loss += ...` would change it.
    return presented(coupling.problem.cost, lib.squeeze(lib.snapshot(getattr(coupling, name)())))


def applied(coupling: Coupling, given: object, name: str, method: str, side: int) -> Array:
    problem = coupling.problem
    weights = problem.b if side == ROWS else problem.a
    x, is_vector = check_operand(
        name, gathered(problem.cost, given), weights, layout_of(problem.cost)
    )
    return read(coupling, x, fn=_applied, is_vector=is_vector, method=method, side=side)


def _as_matrix(x: Array, weights: Array, is_vector: bool) -> Array:
    """Without what stands at zero weights, where that would spoil a sum."""
    xp, x = library(x).xp, x[..., None] if is_vector else x
    return xp.where((weights[..., None] == 0) & ~xp.isfinite(x), 0.0, x)


def _applied(coupling: Coupling, x: Array, *, is_vector: bool, method: str, side: int) -> Array:
    problem = coupling.problem
    weights = problem.b if side == ROWS else problem.a
    x = _as_matrix(x, weights, is_vector)
    # An axis that `vmap` puts in front lines up only between arrays with as many batch axes.
    if extra := x.ndim - 1 - weights.ndim:
        coupling = tree_map(lambda part: part[(None,) * extra + (...,)], coupling)
        x = x[(None,) * -extra + (...,)]
    result: Array = getattr(coupling, method)(x, side=side)
    if layout := layout_of(problem.cost):
        result = library(x).xp.reshape(result, (*result.shape[:-2], *layout, result.shape[-1]))
    return presented(problem.cost, result[..., 0] if is_vector else result)


def projected_at(coupling: Coupling, support: Support, given: object, at: object) -> Array:
    if not isinstance(coupling.as_solved, Scaled):
        raise TypeError(
            "New points need a solution of otxp.sinkhorn, whose potential extends smoothly, but "
            "this one is exact."
        )
    problem = cast(Entropic, at_its_cheapest(coupling).problem)
    x, is_vector = check_operand("v", given, problem.b, None)
    with library(x).recording():
        cost, a, valid = support.cost_from(at, problem.b, problem.cost)
        if isinstance(problem.cost, Lattice):
            b, eps = (with_batch(vector, a.shape[:-1], 1) for vector in (problem.b, problem.eps))
            cost = cheapest(cost, a, b, eps, problem.cost.error / SHARE_OF_TOL)
        broadcast_batches(v=x.shape[: -1 if is_vector else -2], at=a.shape[:-1])
        return read(coupling, cost, nan_unless(a, valid), x, fn=_projected_at, is_vector=is_vector)


def _projected_at(coupling: Coupling, cost: Cost, a: Array, x: Array, *, is_vector: bool) -> Array:
    problem, solved = cast(Entropic, coupling.problem), cast(Scaled, coupling.as_solved)
    g = solved.shifted_potential(side=COLUMNS if solved is coupling else ROWS)
    b, eps, g = (with_batch(vector, a.shape[:-1], 1) for vector in (problem.b, problem.eps, g))
    # Like a row without weight, a point whose pairs are all forbidden gets zeros.
    beside = Entropic(cost, Fixed(0 * a, a, a[..., :1]), Fixed.of(b), eps)
    result = averages_from(beside, g, _as_matrix(x, b, is_vector))
    result = result + 0 * a[..., None]  # NaN, where the new points are not valid.
    return result[..., 0] if is_vector else result


def listed(coupling: ExactCoupling | GromovCoupling) -> tuple[Array, Array, Array]:
    return coupling.sparse_plan()


def heaviest(coupling: Coupling, k: object) -> tuple[Array, Array]:
    (n, m), k = coupling.problem.cost.shape, count("k", k)
    if k > m:
        raise ValueError(f"k is {k}, but a row of the plan has only {m} entries.")
    _require_room("A result", coupling, (n, k), OF_TOP_K, "Lower k.", indices=1)
    _warn_if_rounded_otherwise(coupling)
    return read(coupling, fn=_heaviest, k=k)


def _heaviest(coupling: Coupling, *, k: int) -> tuple[Array, Array]:
    return tree_map(lambda x: presented(coupling.problem.cost, x), coupling.heaviest(k, side=ROWS))


def plan_rows(coupling: Coupling, sums: Checksums, given: object) -> Array:
    problem = coupling.problem
    index, valid, single = check_rows(gathered(problem.cost, given), problem.a)
    shape = index.shape[-1], problem.cost.shape[1]
    _require_room("Rows", coupling, shape, OF_ROWS, "Ask for fewer.")
    require_rows_unchanged(coupling, sums, index)
    _warn_if_rounded_otherwise(coupling)
    rows = read(coupling, index, fn=_lines)
    rows = rows if isinstance(valid, bool) else nan_unless(rows, valid[..., None])
    return presented(problem.cost, rows[..., 0, :] if single else rows)


def _lines(coupling: Coupling, index: Array) -> Array:
    def some(span: slice) -> tuple[Array]:
        return (coupling.lines(index[..., span], side=ROWS),)

    return by_parts(some, index, coupling.problem.cost.shape[1], (coupling, index))[0]


def sampled(coupling: Coupling, size: object, rng: object) -> tuple[Array, Array]:
    a, size = coupling.as_solved.problem.a, count("size", size, 0)
    shape = (*a.shape[:-1], size)
    require_memory(f"A sample of shape {shape}", shape, a, ARRAYS_PER_DRAW, "Lower size.")
    _warn_if_rounded_otherwise(coupling)
    rows, columns = read(library(a).constant(coupling), uniform_numbers(size, rng, a), fn=_drawn)

    def explain(fine: Host) -> str:
        problem = list(first_at(~fine)[0][:-1])
        return (
            f"The plan{problem or ''} has no mass, or its solve has failed, so no pair can be "
            "drawn from it. If rho is far below the costs, raise it, or pass relative=."
        )

    require((rows >= 0) & (columns >= 0), explain)
    return rows, columns


def _drawn(coupling: Coupling, uniforms: Array) -> tuple[Array, Array]:
    return coupling.drawn(uniforms[..., 0, :], uniforms[..., 1, :])
