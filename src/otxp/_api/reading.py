"""How the members of a `Solution` are read.

Each function here checks a member's arguments, asks the `Coupling` for the result, and gives that
the shape that users see. Where one calls `read`, JAX compiles the private function below it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np

from .._backend import Array, Host, Shape, library, may_differentiate, recast, squeeze, tree_map
from .._compiled import run_detached
from .._core.cost import Cost
from .._core.entries import by_parts
from .._core.marginal import Fixed
from .._core.problem import COLUMNS, ROWS, Coupling
from .._core.statistics import best_columns, entry_error
from .._costs.cloud import SHARE_OF_TOL, cheapest
from .._costs.grid import Separable, layout_of
from .._costs.lattice import Lattice
from .._costs.sharded import gathered, held_shape, presented
from .._costs.sparse import Ends
from .._costs.streamed import Quadratic, Streamed
from .._errors import Valid, first_at, for_matrices, nan_unless, require, require_memory, warn
from .._exact.coupling import ExactCoupling
from .._gromov.coupling import GromovCoupling
from .._sinkhorn.coupling import Scaled, averages_from
from .._sinkhorn.problem import Entropic
from .._validate.arrays import broadcast_batches, unflatten_cells, with_batch
from .._validate.labels import Groups, check_groups
from .._validate.members import (
    Columns,
    Support,
    check_operand,
    check_rows,
    check_sparse_operand,
    uniform_numbers,
)
from .._validate.options import count
from .._validate.sparse import is_scipy_sparse
from .changed_costs import Checksums, require_rows_unchanged

T = TypeVar("T")


class Peak(NamedTuple):
    """The most memory that reading a member was measured to take, over the size of its result."""

    in_parts: float  # Eager code computes it a block of rows at a time.
    compiled: float
    tracked: float  # A derivative keeps the temporaries.


OF_PLAN, OF_ROWS, OF_TOP_K = Peak(1.25, 2, 2.25), Peak(1.25, 2, 12), Peak(1.5, 4.5, 10)
# A sparse operand is made dense in blocks of this many entries, or of the second number of columns.
# Each block takes a pass over the cost, so narrower ones would be slow.
DENSE_ENTRIES, FEWEST_COLUMNS = 2**22, 32
# Drawing pairs holds about 90 bytes for each.
ARRAYS_PER_DRAW = 24
# A member warns if rounding a cost once could change its entry of the plan by more than this share.
MOST_ROUNDING = 3e-3


def read(coupling: Coupling, *arrays: object, fn: Callable[..., T], **static: object) -> T:
    """``fn(coupling, *arrays, **static)``, compiled, and with derivatives if the solve had them."""
    lib = library(coupling.as_solved.problem.a)
    with lib.recording():
        return lib.compiled(fn, at_its_cheapest(coupling), *arrays, **static)


def at_its_cheapest(coupling: Coupling) -> Coupling:
    """A JAX solution keeps its cost in a form of fixed structure. This gives it the fastest one."""
    traces = library(coupling.as_solved.problem.a).traces
    return coupling.in_form(cheapest=True) if traces else coupling


def _require_memory(
    what: str,
    coupling: Coupling,
    shape: tuple[int, ...],
    peak: Peak,
    advice: str,
    *,
    indices: int = 0,
) -> None:
    """Require memory for a result of this shape, and for so many arrays of int64 ``indices``."""
    a = coupling.as_solved.problem.a
    lib, shape = library(a), (*a.shape[:-1], *shape)
    arrays = 1 + indices * (2 if a.dtype == lib.xp.float32 else 1)
    tracked = lib.is_tracked(coupling)
    copies = arrays * (peak.compiled if lib.traces else peak.tracked if tracked else peak.in_parts)
    require_memory(f"{what} of shape {shape}", shape, a, copies, advice)


def _warn_if_costs_round_differently(coupling: Coupling) -> None:
    """For members that compute single streamed costs again, which may round unlike the solve's.

    That matters only where mass moves at a cost of very many times eps.
    """
    solved = (coupling.step if isinstance(coupling, GromovCoupling) else coupling).as_solved
    cost, lib = solved.problem.cost, library(solved.problem.a)
    if not (isinstance(solved, Scaled) and isinstance(cost, Streamed) and entry_error(cost)):
        return

    def compare(F: Host, G: Host, a: Host, b: Host, eps: Host) -> None:
        sizes = (
            np.where((w > 0) & np.isfinite(x), np.abs(x), 0) / eps for x, w in ((F, a), (G, b))
        )
        ratio = max(float(size.max(initial=0)) for size in sizes)
        if ratio * np.finfo(F.dtype).eps > MOST_ROUNDING:
            warn(
                f"Some mass moves at a cost of {ratio:.1g} times eps, where rounding the cost in "
                f"{F.dtype} changes the plan. top_k, rows and sample compute streamed costs "
                "again, so their results may differ from the plan there. Pass stream=False, use "
                "float64, or remove the far points.",
                UserWarning,
            )

    problem, scaling = solved.problem, solved.scaling
    lib.report(compare, scaling.F, scaling.G, problem.a, problem.b, problem.eps, staged=False)


def whole_matrix(coupling: Coupling, name: str) -> Array:
    """`Solution.plan` or `Solution.log_plan`."""
    advice = "Use apply, project, top_k or rows, which do not form it."
    _require_memory("A plan", coupling, held_shape(coupling.problem.cost), OF_PLAN, advice)
    return read(coupling, fn=_matrix, name=name)


def _matrix(coupling: Coupling, *, name: str) -> Array:
    return presented(coupling.problem.cost, getattr(coupling, name)(), is_plan=True)


def vector(coupling: Coupling, *, name: str, side: int) -> Array:
    """A marginal or a potential."""
    # A copy, since a marginal may be the very weights that the other fields are computed from.
    problem = coupling.problem
    copy = library(problem.a).snapshot(getattr(coupling, name)(side=side))
    return presented(problem.cost, unflatten_cells(copy, layout_of(problem.cost)))


def number(coupling: Coupling, *, name: str) -> Array:
    """A value, or the mass."""
    lib = library(coupling.problem.a)
    # A copy, since a derivative holds on to the value and `loss += ...` would change it.
    return presented(coupling.problem.cost, squeeze(lib.snapshot(getattr(coupling, name)())))


def mass(coupling: Coupling) -> Array:
    """The mass for the repr. Unlike `number`, it is no DTensor, so one process may ask alone."""
    return read(coupling, fn=_mass)


def _mass(coupling: Coupling) -> Array:
    return coupling.total_mass()


def applied(coupling: Coupling, given: object, name: str, method: str, side: int) -> Array:
    """`Solution.apply`, `Solution.apply_transpose` or `Solution.project`."""
    problem, layout = coupling.problem, layout_of(coupling.problem.cost)
    weights, size = problem.b if side == ROWS else problem.a, problem.cost.shape[side]

    def product(x: Array, is_vector: bool = False) -> Array:
        return read(
            coupling, x, fn=_applied, is_vector=is_vector, method=method, side=side, layout=layout
        )

    if is_scipy_sparse(given):
        result = _by_columns(product, check_sparse_operand(name, given, weights), weights, size)
    else:
        result = product(*check_operand(name, gathered(problem.cost, given), weights, layout))
    with library(weights).recording():
        return presented(problem.cost, result)


def _by_columns(fn: Callable[[Array], Array], x: Columns, like: Array, rows: int) -> Array:
    """``fn(x)`` for a ``fn`` that treats each column alone, and returns so many ``rows``.

    ``like`` is a vector with the result's batch axes, as long as the columns that ``fn`` works on.
    """
    lib, shape = library(like), (*like.shape[:-1], rows, x.width)
    copies = OF_PLAN.compiled if lib.traces else OF_PLAN.in_parts
    require_memory(f"A result of shape {shape}", shape, like, copies, "Ask for fewer columns.")
    step = max(FEWEST_COLUMNS, DENSE_ENTRIES // max(1, math.prod(like.shape)))
    spans = [slice(lo, min(lo + step, x.width)) for lo in range(0, max(x.width, 1), step)]
    with lib.recording():
        first = fn(x.dense(spans[0]))
        if len(spans) == 1:
            return first
        if may_differentiate(first):
            return lib.xp.concat([first, *(fn(x.dense(span)) for span in spans[1:])], axis=-1)
        result = lib.full((*first.shape[:-1], x.width), 0.0, first)
        result[..., spans[0]] = first
        for span in spans[1:]:
            result[..., span] = fn(x.dense(span))
        return result


def _as_matrix(x: Array, weights: Array, is_vector: bool) -> Array:
    """The operand as a matrix, with 0 for any NaN or inf at a zero weight."""
    xp, x = library(x).xp, x[..., None] if is_vector else x
    return xp.where((weights[..., None] == 0) & ~xp.isfinite(x), 0.0, x)


def _applied(
    coupling: Coupling, x: Array, *, is_vector: bool, method: str, side: int, layout: Shape | None
) -> Array:
    problem = coupling.problem
    weights = problem.b if side == ROWS else problem.a
    x = _as_matrix(x, weights, is_vector)
    # An axis that `vmap` puts in front lines up only between arrays with as many batch axes.
    if extra := x.ndim - 1 - weights.ndim:
        coupling = tree_map(lambda part: part[(None,) * extra + (...,)], coupling)
        x = x[(None,) * -extra + (...,)]
    result: Array = getattr(coupling, method)(x, side=side)
    if layout:
        result = library(x).xp.reshape(result, (*result.shape[:-2], *layout, result.shape[-1]))
    return result[..., 0] if is_vector else result


def table(coupling: Coupling, row_labels: object, column_labels: object) -> Array:
    """`Solution.table`: a product with one side's indicators, summed by the other side's groups."""
    problem, layout = coupling.problem, layout_of(coupling.problem.cost)
    a, b, groups = problem.a, problem.b, dict[int, Groups]()
    sides = ("row_labels", row_labels, a), ("column_labels", column_labels, b)
    valid: Valid = True
    for side, (name, given, weights) in enumerate(sides):
        if given is not None:
            groups[side], fine = check_groups(name, gathered(problem.cost, given), weights, layout)
            valid = valid & fine
    if not groups:
        return whole_matrix(coupling, "plan")
    inner = min(groups, key=lambda side: groups[side].size)  # More columns make a slower product.
    outer, (codes, width) = 1 - inner, groups[inner]
    ends = _as_ends(groups[outer], a) if outer in groups else None

    def indicators(span: slice) -> Array:
        belongs = codes[..., None] == np.arange(span.start, span.stop)
        return library(a).from_numpy(belongs, a, a.dtype)

    def summed(x: Array) -> Array:
        return read(coupling, x, ends, fn=_summed_by_group, side=outer)

    rows = problem.cost.shape[outer] if ends is None else ends.size
    longer = a if a.shape[-1] > b.shape[-1] else b
    result = _by_columns(summed, Columns(indicators, width), longer, rows)
    with library(a).recording():
        result = nan_unless(result.mT if outer == COLUMNS else result, for_matrices(valid))
        return presented(problem.cost, result)


def _as_ends(groups: Groups, like: Array) -> Ends:
    """Groups in the form that adds up their members without much rounding, beside ``like``."""
    codes = np.maximum(groups.codes, 0)[..., None, :]  # A point without a label has no mass to add.
    ends = Ends(codes, groups.size).in_runs(codes.argsort(kind="stable").argsort())
    return tree_map(lambda x: library(like).from_numpy(x, like), ends)


def _summed_by_group(coupling: Coupling, x: Array, ends: Ends | None, *, side: int) -> Array:
    totals = coupling.totals(x, side=side)
    return totals if ends is None else ends.sums(totals.mT).mT


def moved_cells(coupling: Coupling, support: Support) -> Array:
    """`Solution.transport` for a grid."""
    return read(coupling, support.y.high, fn=_moved_cells)


def _moved_cells(coupling: Coupling, first: Array) -> Array:
    """The cost has the cells less the ``first``, so that a large offset takes no digits."""
    grid = cast(Separable, coupling.problem.cost)
    moved = coupling.averages(grid.points[1], side=ROWS) + first
    return library(moved).xp.reshape(moved, (*moved.shape[:-2], *grid.layout, moved.shape[-1]))


def projected_at(
    coupling: Coupling, support: Support, given: object, at: object, name: str
) -> Array:
    """`Solution.project` at new points, which errors call by ``name``."""
    if not isinstance(coupling.as_solved, Scaled):
        raise TypeError(
            "New points need a solution of otxp.sinkhorn, but this one is exact, and has no "
            "formula for them. Solve with sinkhorn, or call transport(x), which moves each new "
            "point as its nearest source point moves."
        )
    problem = cast(Entropic, at_its_cheapest(coupling).problem)
    operand = None if is_scipy_sparse(given) else check_operand("v", given, problem.b, None)
    with library(problem.b).recording():
        cost, a, valid = support.cost_from(name, at, problem.b, problem.cost)
        if isinstance(problem.cost, Lattice):
            b, eps = (with_batch(v, a.shape[:-1], 1) for v in (problem.b, problem.eps))
            # float32 would round the potential of a far point too much for a lattice.
            cost, a, b, eps = recast((cost, a, b, eps), a.dtype, library(a).floats(a)[1])
            cost = cheapest(cost, a, b, eps, problem.cost.error / SHARE_OF_TOL)
        a = nan_unless(a, valid)

    def product(x: Array, is_vector: bool = False) -> Array:
        broadcast_batches(**{"v": x.shape[: -1 if is_vector else -2], name: a.shape[:-1]})
        return read(coupling, cost, a, x, fn=_projected_at, is_vector=is_vector)

    if operand:
        return product(*operand)
    weights = with_batch(problem.b, a.shape[:-1], 1)
    return _by_columns(product, check_sparse_operand("v", given, weights), weights, a.shape[-1])


def _projected_at(coupling: Coupling, cost: Cost, a: Array, x: Array, *, is_vector: bool) -> Array:
    problem, solved = cast(Entropic, coupling.problem), cast(Scaled, coupling.as_solved)
    g = solved.shifted_potential(side=COLUMNS if solved is coupling else ROWS)
    b, eps, g = (with_batch(v, a.shape[:-1], 1) for v in (problem.b, problem.eps, g))
    dtype, (b, eps, g, x) = x.dtype, recast((b, eps, g, x), x.dtype, a.dtype)
    # Like a row without weight, a point whose pairs are all forbidden gets zeros.
    extended = Entropic(cost, Fixed(0 * a, a, a[..., :1]), Fixed.of(b), eps)
    result = averages_from(extended, g, _as_matrix(x, b, is_vector))
    result = result + 0 * a[..., None]  # NaN, where the new points are not valid.
    result = recast(result, a.dtype, dtype)
    return result[..., 0] if is_vector else result


def moved_with_nearest(coupling: Coupling, support: Support, moved: Array, given: object) -> Array:
    """`Solution.transport` of new points for an exact plan, which has ``moved`` its own points."""
    a, lib = coupling.problem.a, library(moved)
    with lib.recording():
        squares, weights, valid = support.squares_to_sources(given, a)
        return lib.compiled(_moved_with_nearest, squares, a, moved, nan_unless(weights, valid))


def _moved_with_nearest(squares: Quadratic, a: Array, moved: Array, weights: Array) -> Array:
    lib, batch, (new, sources) = library(a), weights.shape[:-1], squares.points
    xp, a, moved = lib.xp, with_batch(a, batch, 1), with_batch(moved, batch, 2)
    hidden = xp.where(a > 0, 0 * a, -math.inf)
    nearest = run_detached(best_columns, *lib.constant((squares, hidden)))[..., None]
    nearest = xp.where(nearest < 0, 0, nearest)  # A failed problem has no point with weight.
    moved, sources = (xp.take_along_axis(p, nearest, axis=-2) for p in (moved, sources))
    return moved + (new - sources) + 0 * weights[..., None]  # NaN, for points that are not valid.


def sparse_plan(coupling: ExactCoupling | GromovCoupling) -> tuple[Array, Array, Array]:
    return coupling.sparse_plan()


def assignment(coupling: ExactCoupling) -> Array:
    return coupling.assignment()


def heaviest(coupling: Coupling, k: object) -> tuple[Array, Array]:
    """`Solution.top_k`."""
    (n, m), k = coupling.problem.cost.shape, count("k", k)
    if k > m:
        raise ValueError(f"k is {k}, but a row of the plan has only {m} entries.")
    _require_memory("A result", coupling, (n, k), OF_TOP_K, "Lower k.", indices=1)
    _warn_if_costs_round_differently(coupling)
    return read(coupling, fn=_heaviest, k=k)


def _heaviest(coupling: Coupling, *, k: int) -> tuple[Array, Array]:
    return tree_map(lambda x: presented(coupling.problem.cost, x), coupling.heaviest(k, side=ROWS))


def plan_rows(coupling: Coupling, sums: Checksums, given: object) -> Array:
    """`Solution.rows`."""
    problem = coupling.problem
    index, valid, single = check_rows(gathered(problem.cost, given), problem.a)
    shape = index.shape[-1], problem.cost.shape[1]
    _require_memory("Rows", coupling, shape, OF_ROWS, "Ask for fewer.")
    require_rows_unchanged(coupling, sums, index)
    _warn_if_costs_round_differently(coupling)
    rows = read(coupling, index, fn=_plan_rows)
    rows = nan_unless(rows, for_matrices(valid))
    return presented(problem.cost, rows[..., 0, :] if single else rows)


def _plan_rows(coupling: Coupling, index: Array) -> Array:
    def some(span: slice) -> tuple[Array]:
        return (coupling.lines(index[..., span], side=ROWS),)

    return by_parts(some, index, coupling.problem.cost.shape[1], (coupling, index))[0]


def sampled(coupling: Coupling, size: object, rng: object) -> tuple[Array, Array]:
    """`Solution.sample`."""
    a, size = coupling.as_solved.problem.a, count("size", size, 0)
    shape = (*a.shape[:-1], size)
    require_memory(f"A sample of shape {shape}", shape, a, ARRAYS_PER_DRAW, "Lower size.")
    _warn_if_costs_round_differently(coupling)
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
