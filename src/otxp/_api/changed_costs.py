"""Refuse to read a solution whose cost the caller has changed since the solve.

A solution computes its members from the cost when they are read. It copies its input, except for a
large matrix and for what a user's metric refers to. Of those it keeps checksums instead.
"""

import enum

from .._backend import Array, library, replace, ulp
from .._compiled import run_detached
from .._core.checksum import checksums, is_copied
from .._core.entries import whole_rows
from .._core.problem import Coupling
from .._costs.dense import Dense
from .._costs.metrics import some_rows
from .._costs.sharded import Sharded
from .._costs.streamed import Streamed
from .._gromov.coupling import GromovCoupling
from .._sinkhorn.coupling import Converged, Scaled
from .._validate.members import Support
from .._validate.points import CheckedMetric, valid_points

# One entry for each of `_costs`: None if that cost cannot change. The tuple is empty if none can.
Checksums = tuple[Array | None, ...]

MATRIX_CHANGED = (
    "A cost matrix was changed in place after the solve. A Solution does not copy a large matrix, "
    "and computes its results from it when they are read. Read them before you reuse the array, "
    "or solve a copy of it."
)
METRIC_CHANGED = (
    "The metric gives other costs than in the solve, so something that it depends on was changed. "
    "A Solution calls the metric again for new points, and for all its results if the cost is "
    "streamed. Read them before the change, or give the metric its own copy of its parameters."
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
    """The costs that a coupling refers to, in an order that transposing the coupling reverses."""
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
    """A few of the costs. They show a change to a metric's parameters, at far less than a pass."""
    return replace(cost, x=some_rows(cost.x), y=some_rows(cost.y)).as_matrix()


def checksums_of(coupling: Coupling, support: Support | None) -> Checksums:
    """What a new solution keeps.

    It needs none for JAX's immutable arrays, with ``check=False``, or for points under one of our
    metrics, whose costs otxp has computed itself.
    """
    a = coupling.as_solved.problem.a
    by_our_metric = support is not None and isinstance(support.metric, str)
    if library(a).traces or not library(a).checks or by_our_metric:
        return ()
    sums = tuple([_checksums(cost, a.shape[:-1]) for cost in _costs(coupling)])
    return sums if any(x is not None for x in sums) else ()


def reads_cost(coupling: Coupling, needs: Needs) -> bool:
    """Whether a member with these needs would read the caller's cost.

    Exact and Gromov-Wasserstein plans are stored as they are. An entropic plan is a formula in the
    cost, and so are the derivatives and the repairs of its potentials.
    """
    solved = coupling.as_solved
    if not isinstance(solved, Scaled):
        return needs in (Needs.OBJECTIVE, Needs.COST)
    if isinstance(solved, Converged) and not library(solved.problem.a).is_tracked(solved):
        return needs in (Needs.PLAN, Needs.COST) or solved.needs_repair()
    return True


def require_unchanged(coupling: Coupling, sums: Checksums) -> None:
    """Raise RuntimeError if a cost no longer has its checksums."""
    a = coupling.as_solved.problem.a
    lib = library(a)
    for cost, then in zip(_costs(coupling), sums, strict=True):
        if then is None or (now := _checksums(cost, a.shape[:-1])) is None:
            continue
        same = now == then
        if isinstance(cost, Sharded):  # All processes must raise, or the others would hang.
            same = cost.processes.least(lib.xp.astype(lib.xp.all(same)[None], a.dtype)) > 0
        if not lib.known(same):
            raise RuntimeError(METRIC_CHANGED if isinstance(cost, Streamed) else MATRIX_CHANGED)


def require_same_metric(coupling: Coupling, support: Support) -> None:
    """Before a user's metric is called for new points: require that it still gives the matrix."""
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

    # A few rows are quick to compare. But a metric may round them differently than it rounds the
    # whole matrix, so only the whole can prove a change.
    whole = x, matrix, a[..., None]
    if not (fits(*map(some_rows, whole)) or fits(*whole)):
        raise RuntimeError(METRIC_CHANGED)


def require_rows_unchanged(coupling: Coupling, sums: Checksums, index: Array) -> None:
    """`require_unchanged` for some rows of the plan. If they are few, only they are compared."""
    if not sums or not reads_cost(coupling, Needs.PLAN):
        return
    cost, lib, then = coupling.problem.cost, library(index), sums[0]
    few = index.shape[-1] <= FEW_ROWS * cost.shape[0] and not lib.is_tracked(coupling)
    if then is None or not (few and isinstance(cost, Dense) and not cost.flipped):
        require_unchanged(coupling, sums)
    elif not lib.known(checksums(whole_rows(cost, index))[..., 0] == lib.take(then[..., 0], index)):
        raise RuntimeError(MATRIX_CHANGED)
