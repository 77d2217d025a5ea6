"""From a cost in any form and two weights to a checked `Problem`."""

from typing import NamedTuple

from .._arrays import Array, library
from .._core.marginal import Fixed
from .._core.problem import Problem
from .._errors import Sound, spoilt
from .checks import broadcast_batches, flatten_cells, spread
from .convert import Arguments, convert
from .form import Form
from .matrix import Entries
from .pairs import Pairs, is_scipy_sparse
from .weights import as_weights, require_balanced, require_weights


class Admitted(NamedTuple):
    problem: Problem
    numbers: dict[str, Array]  # Each of shape (..., 1).
    ulps: dict[str, float]  # The `ulp` that a, b and mass came with, unless it was left out.


class Weighted(NamedTuple):
    given: Arguments
    a: Array  # With the batch axes of the call, as are b and the numbers.
    b: Array
    numbers: dict[str, Array]
    sound: Sound
    ulps: dict[str, float]


def form_of(cost: object) -> Form:
    if isinstance(cost, Form):
        return cost
    return Pairs.of_scipy(cost) if is_scipy_sparse(cost) else Entries(cost)


def convert_with(form: Form, weights: dict[str, object], /, **others: object) -> Arguments:
    """Convert a cost's parts, the weights on its points, and the rest of the call."""
    given = {name: x for name, x in weights.items() if x is not None}
    others |= {name: x[..., :0] for name, x in form._indices().items() if x.ndim}
    if form._weights_decide and given:
        return convert(given, **form._parts(), **others)
    return convert(form._parts(), **given, **others)


def admit(
    form: Form, a: object, b: object, *, balanced: bool = True, **numbers: object
) -> Admitted:
    """Check a problem, and convert ``numbers``, which are one for each problem or None."""
    given, rows, columns, scalars, sound, ulps = admit_weights(form, a, b, balanced, numbers)
    lib, (cost, fine) = library(rows), form._cost(given, rows, columns)
    weights = lib.compiled(with_copies, spoilt(rows, sound & fine), columns, balanced=balanced)
    return Admitted(lib.in_grad_mode(Problem(cost, *weights)), scalars, ulps)


def admit_weights(
    form: Form, a: object, b: object, balanced: bool, numbers: dict[str, object]
) -> Weighted:
    """`admit`, but for the values of the cost."""
    given = convert_with(form, {"a": a, "b": b}, **numbers)
    form._compare_labels(a, b)
    n, m, batches, layout, counts = form._outline(given)
    arrays, like = given.arrays, next(iter(given.arrays.values()))
    lib, ulps = library(like), {name: given.ulps[name] for name in "ab" if name in arrays}

    flat = {name: flatten_cells(name, arrays[name], layout) for name in ulps}
    rows = as_weights("a", flat.get("a"), n, counts[0], like)
    columns = as_weights("b", flat.get("b"), m, counts[1], like)
    scalars = {name: arrays[name] for name in numbers if name in arrays}
    shapes = {name: x.shape for name, x in scalars.items()}
    batch = broadcast_batches(**batches, **shapes, a=rows.shape[:-1], b=columns.shape[:-1])
    rows, columns = spread(rows, batch, 1), spread(columns, batch, 1)

    if balanced:
        sound = require_balanced(rows, columns, ulps)
    else:
        sound = require_weights("a", rows) & require_weights("b", columns)
    scalars = {
        name: lib.in_grad_mode(lib.snapshot(spread(x, batch, 0))[..., None])
        for name, x in scalars.items()
    }
    ulps |= {"mass": given.ulps["mass"]} if "mass" in arrays else {}
    return Weighted(given, rows, columns, scalars, sound, ulps)


def with_copies(a: Array, b: Array, *, balanced: bool) -> tuple[Fixed, Fixed]:
    """Marginals that later writes to the weights do not reach, with b at exactly the mass of a."""
    lib = library(a)
    source = Fixed.of(lib.snapshot(a))
    return source, Fixed.of(b * (source.mass / lib.total(b)) if balanced else lib.snapshot(b))
