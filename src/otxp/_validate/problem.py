"""From a cost in any form, two weights and perhaps a mass to move, to a checked `Problem`."""

from typing import NamedTuple

from .._backend import Array, Host, library, ulp
from .._core.bounded import Bounded
from .._core.marginal import Fixed, Marginal
from .._core.problem import Problem
from .._errors import Valid, first_at, nan_unless, require
from .arrays import Arguments, broadcast_batches, convert, flatten_cells, with_batch
from .costs import DenseMatrix, Form
from .sparse import is_scipy_sparse, pairs_of_scipy
from .weights import SAME_MASS, as_weights, require_balanced, require_weights

# sinkhorn divides the weights by the mass that moves. For a smaller share of them than this, the
# quotient would come near the largest float32.
LEAST_MOVED_SHARE = 1e-30


class CheckedProblem(NamedTuple):
    problem: Problem
    numbers: dict[str, Array]  # Such as eps: one for each problem, of shape (..., 1).
    ulps: dict[str, float]  # The `ulp` that a, b and mass came with, unless they were left out.


class CheckedWeights(NamedTuple):
    given: Arguments
    a: Array  # With the batch axes of the call, as are b and the numbers.
    b: Array
    numbers: dict[str, Array]
    valid: Valid
    ulps: dict[str, float]


def form_of(cost: object) -> Form:
    if isinstance(cost, Form):
        return cost
    return pairs_of_scipy(cost) if is_scipy_sparse(cost) else DenseMatrix(cost)


def check_problem(
    form: Form,
    a: object,
    b: object,
    *,
    balanced: bool = True,
    mass: object = None,
    entropic: bool = False,
    **numbers: object,
) -> CheckedProblem:
    """Check a problem, and convert ``numbers``, which are one for each problem or None.

    With a ``mass`` the problem is partial. An ``entropic`` one cannot move a mass of 0.
    """
    numbers["mass"] = mass_as_number(mass)
    balanced = balanced and mass is None
    given, rows, columns, scalars, valid, ulps = check_weights(form, a, b, balanced, numbers)
    lib, (cost, fine) = library(rows), form._cost(given, rows, columns)
    sides = lib.compiled(with_copies, nan_unless(rows, valid & fine), columns, balanced=balanced)
    problem = lib.in_grad_mode(Problem(cost, *sides))
    if mass is not None:
        problem = Problem(
            problem.cost,
            *bounded(
                problem.source, problem.target, scalars.pop("mass", None), ulps, entropic=entropic
            ),
        )
    return CheckedProblem(problem, scalars, ulps)


def check_weights(
    form: Form, a: object, b: object, balanced: bool, numbers: dict[str, object]
) -> CheckedWeights:
    """Convert all arguments, and check their shapes and the weights, but not the cost's values."""
    given = convert_with(form, {"a": a, "b": b}, **numbers)
    form._compare_labels(a, b)
    n, m, batches, layout, counts = form._sizes(given)
    arrays, like = given.arrays, next(iter(given.arrays.values()))
    lib, ulps = library(like), {name: given.ulps[name] for name in "ab" if name in arrays}

    flat = {name: flatten_cells(name, arrays[name], layout) for name in ulps}
    rows = as_weights("a", flat.get("a"), n, counts[0], like)
    columns = as_weights("b", flat.get("b"), m, counts[1], like)
    scalars = {name: arrays[name] for name in numbers if name in arrays}
    shapes = {name: x.shape for name, x in scalars.items()}
    batch = broadcast_batches(**batches, **shapes, a=rows.shape[:-1], b=columns.shape[:-1])
    rows, columns = with_batch(rows, batch, 1), with_batch(columns, batch, 1)

    if balanced:
        valid = require_balanced(rows, columns, ulps)
    else:
        valid = require_weights("a", rows) if "a" in ulps else True
        valid = valid & require_weights("b", columns) if "b" in ulps else valid
    scalars = {
        name: lib.in_grad_mode(lib.snapshot(with_batch(x, batch, 0))[..., None])
        for name, x in scalars.items()
    }
    ulps |= {"mass": given.ulps["mass"]} if "mass" in arrays else {}
    return CheckedWeights(given, rows, columns, scalars, valid, ulps)


def convert_with(form: Form, weights: dict[str, object], /, **others: object) -> Arguments:
    """Convert a cost's parts, the weights on its points, and the rest of the call."""
    given = {name: x for name, x in weights.items() if x is not None}
    # An empty slice of the indices shows their library and device, and costs nothing to cast.
    others |= {name: x[..., :0] for name, x in form._indices().items() if x.ndim}
    if form._weights_decide and given:
        return convert(given, **form._parts(), **others)
    return convert(form._parts(), **given, **others)


def with_copies(a: Array, b: Array, *, balanced: bool) -> tuple[Fixed, Fixed]:
    """Marginals that later writes to the weights do not reach, with b at exactly the mass of a."""
    lib = library(a)
    source = Fixed.of(lib.snapshot(a))
    return source, Fixed.of(b * (source.mass / lib.total(b)) if balanced else lib.snapshot(b))


def mass_as_number(mass: object) -> object:
    """``mass``, or None for "max"."""
    if isinstance(mass, str) and mass != "max":
        raise ValueError(f"mass is {mass!r}, but must be a number, an array or 'max'.")
    return None if isinstance(mass, str) else mass


def bounded(
    source: Marginal,
    target: Marginal,
    mass: Array | None,
    ulps: dict[str, float],
    *,
    entropic: bool,
) -> tuple[Bounded, Bounded]:
    """Both sides if only ``mass`` (..., 1) moves, or as much as the weights allow if it is None."""
    lib = library(source.weights)
    xp = lib.xp
    # At a tie this gives the whole derivative to one side, where `minimum` would split it.
    most = xp.where(source.mass <= target.mass, source.mass, target.mass)
    if mass is None:
        return Bounded.like(source, most), Bounded.like(target, most)
    coarsest = max(ulp(most), 0.0, *ulps.values())
    terms = source.weights.shape[-1] + target.weights.shape[-1]
    rounding = max(2 * coarsest, min(terms * coarsest, SAME_MASS))

    def explain(fine: Host, mass: Host, most: Host) -> str:
        index, place = first_at(~fine[..., 0])
        found, limit = mass[index][0], most[index][0]
        if 0 <= found <= limit:
            return (
                f"mass{place} is {found}, but sinkhorn needs at least {LEAST_MOVED_SHARE:g} of the "
                "weights' totals: an empty plan has no potentials. otxp.emd takes a mass of 0."
            )
        return (
            f"mass{place} is {found}, but must lie between 0 and {limit}, the smaller total "
            "of a and b. It is in the units of the weights; 'max' moves as much as they allow."
        )

    least = xp.maximum(source.mass, target.mass) * LEAST_MOVED_SHARE
    enough = (mass > 0) & (mass >= least) if entropic else mass >= 0
    valid = require(enough & (mass <= most * (1 + rounding)), explain, mass, most)
    # Any excess is rounding. It is taken off as a constant, so that mass keeps its derivative.
    mass = mass - lib.constant(lib.at_least(mass - most, 0.0))
    if not isinstance(valid, bool):
        source = Fixed.of(nan_unless(source.weights, valid))
    mass = nan_unless(mass, valid)
    return Bounded.like(source, mass), Bounded.like(target, mass)
