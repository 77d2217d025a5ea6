"""The members of a `Solution`: each admits its arguments, asks the coupling, shapes the result."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np

from .._arrays import Array, Host, library, tree_map
from .._core.cost import Cost
from .._core.coupling import COLUMNS, ROWS, Coupling
from .._core.entries import by_parts
from .._core.extremes import entry_error
from .._core.marginal import Fixed
from .._costs.cheapest import SHARE_OF_TOL, cheapest
from .._costs.grid import layout_of
from .._costs.lattice.cost import Lattice
from .._costs.sharded import gathered, held_shape, presented
from .._costs.streamed import Streamed
from .._errors import first_at, require, require_memory, spoilt, warn
from .._exact.coupling import ExactCoupling
from .._gromov.coupling import GromovCoupling
from .._input.chance import admit_uniforms
from .._input.checks import broadcast_batches, count, spread, unflatten_cells
from .._input.index import admit_rows
from .._input.operand import admit_operand
from .._input.support import Support
from .._sinkhorn.coupling import Scaled, averages_from
from .._sinkhorn.problem import Entropic
from .borrowed import Checksums, require_rows_unchanged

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
    x, is_vector = admit_operand(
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
    x, is_vector = admit_operand("v", given, problem.b, None)
    with library(x).recording():
        cost, a, sound = support.cost_from(at, problem.b, problem.cost)
        if isinstance(problem.cost, Lattice):
            b, eps = (spread(vector, a.shape[:-1], 1) for vector in (problem.b, problem.eps))
            cost = cheapest(cost, a, b, eps, problem.cost.error / SHARE_OF_TOL)
        broadcast_batches(v=x.shape[: -1 if is_vector else -2], at=a.shape[:-1])
        return read(coupling, cost, spoilt(a, sound), x, fn=_projected_at, is_vector=is_vector)


def _projected_at(coupling: Coupling, cost: Cost, a: Array, x: Array, *, is_vector: bool) -> Array:
    problem, solved = cast(Entropic, coupling.problem), cast(Scaled, coupling.as_solved)
    g = solved.shifted_potential(side=COLUMNS if solved is coupling else ROWS)
    b, eps, g = (spread(vector, a.shape[:-1], 1) for vector in (problem.b, problem.eps, g))
    # Like a row without weight, a point whose pairs are all forbidden gets zeros.
    beside = Entropic(cost, Fixed(0 * a, a, a[..., :1]), Fixed.of(b), eps)
    result = averages_from(beside, g, _as_matrix(x, b, is_vector))
    result = result + 0 * a[..., None]  # NaN, where the new points are not sound.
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


def some_rows(coupling: Coupling, sums: Checksums, given: object) -> Array:
    problem = coupling.problem
    index, sound, single = admit_rows(gathered(problem.cost, given), problem.a)
    shape = index.shape[-1], problem.cost.shape[1]
    _require_room("Rows", coupling, shape, OF_ROWS, "Ask for fewer.")
    require_rows_unchanged(coupling, sums, index)
    _warn_if_rounded_otherwise(coupling)
    rows = read(coupling, index, fn=_lines)
    rows = rows if isinstance(sound, bool) else spoilt(rows, sound[..., None])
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
    rows, columns = read(library(a).constant(coupling), admit_uniforms(size, rng, a), fn=_drawn)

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
