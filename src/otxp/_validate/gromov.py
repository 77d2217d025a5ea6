"""The arguments of Gromov-Wasserstein: two spaces, a cost and a first plan; or lists of spaces."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from .._backend import Array, Host, is_foreign, library, replace, ulp, vecmat
from .._compiled import run_detached
from .._core.arithmetic import safe_divide, smallest_factor
from .._core.checksum import kept
from .._core.cost import Cost
from .._core.marginal import Marginal
from .._core.problem import Problem
from .._costs.cloud import has_room
from .._costs.dense import Dense
from .._costs.metrics import ANGULAR, LOW_DIMENSION, SQUARED
from .._costs.streamed import Quadratic
from .._errors import (
    Valid,
    all_in_stack,
    first_at,
    for_matrices,
    nan_unless,
    require,
    require_memory,
)
from .._exact.vertex import rounding_of
from .._gromov.collections import Barycentric, Sides, Stack
from .._gromov.problem import Gromov, Space, Start, Terms
from .._gromov.secants import DEPTH
from .._gromov.units import Task, relative_unit
from .._sinkhorn.defaults import DEFAULT_EPS
from .arrays import (
    Arguments,
    as_rows,
    broadcast_batches,
    broadcasts_to,
    convert,
    convert_beside,
    peek,
    with_batch,
)
from .casts import require_costs_survive
from .clouds import named_items
from .costs import DenseMatrix, Form, Sizes
from .entropic import by_side, positive_unit, relaxed, require_mass_or_rho, require_statistic
from .labels import compare_labels
from .options import plain_number, positive
from .points import Points, matrix_of
from .precision import wider_points
from .problem import bounded, check_weights, form_of, mass_as_number, with_copies
from .weights import as_weights, is_padding, normalised, normalised_mixture

FOR_A_GRAPH = "For a graph, pass the matrix of the lengths of its shortest paths."

# Between two clouds, a step with up to this many pairs always stores its cost as a matrix, which is
# faster than streaming and takes 64 MB.
STORED_UP_TO = 2**23
# The n x m arrays that such a solve holds at once: its secants, its last steps, and temporaries.
MATRICES = 3 * DEPTH + 14
# Between two clouds, the secants and steps are small. Only costs, kernels and plans remain.
MATRICES_OF_CLOUDS = 8
# The costs of a point of weight zero decide the derivative with respect to that weight. So they are
# kept, up to this many times the largest other cost. Larger ones are taken for padding.
PADDING_FROM = 1e3
# The largest cost must be this many times one whose square underflows, or most others' would.
UNDERFLOW_MARGIN = 1e4


class Checked(NamedTuple):
    task: Task
    eps: Array | None  # None for exact steps.
    rounding: float  # The share of the weights' mass that exact steps put down to rounding.


def _dense_or_points(name: str, cost: object) -> Form:
    if not isinstance(form := form_of(cost), DenseMatrix | Points):
        raise TypeError(
            f"{name} is sparse or a grid, but Gromov-Wasserstein takes a dense matrix or an "
            "otxp.PointCloud. A SciPy matrix has the method toarray."
        )
    return form


def _within_a_space(name: str, cost: object) -> Form:
    form = _dense_or_points(name, cost)
    if isinstance(form, Points) and form._second is not form.x:
        raise ValueError(
            f"{name} has two sets of points, but stands for the costs within one space. "
            "Pass otxp.PointCloud(x), without y."
        )
    return form


class Spaces(Form):
    """The three costs of a call as one `Form`, so that their arrays are converted together."""

    static = ("balanced",)
    cx: Form
    cy: Form
    cost: Form | None
    balanced: bool = True  # Whether the plan's marginals are fixed.

    @classmethod
    def of(cls, cx: object, cy: object, cost: object) -> "Spaces":
        between = None if cost is None else _dense_or_points("cost", cost)
        return cls(_within_a_space("cx", cx), _within_a_space("cy", cy), between)

    @property
    def _forms(self) -> dict[str, Form]:
        return {"cx": self.cx, "cy": self.cy} | ({} if self.cost is None else {"cost": self.cost})

    def _names(self, name: str) -> dict[str, str]:
        """From the names that a form gives its arrays to those that they have here."""
        if isinstance(self._forms[name], DenseMatrix):
            return {"cost": name}
        return {"x": "cost's x", "y": "cost's y"} if name == "cost" else dict.fromkeys("xy", name)

    def _parts(self) -> dict[str, object]:
        return {
            self._names(name)[part]: x
            for name, form in self._forms.items()
            for part, x in form._parts().items()
        }

    def _own(self, name: str, given: Arguments) -> Arguments:
        """The converted arrays of one of the three forms, under the names that it gives them."""
        names = self._names(name).items()
        return Arguments(*({part: x[ours] for part, ours in names} for x in given))  # type: ignore[arg-type]

    def _sizes(self, given: Arguments) -> Sizes:
        sizes, batches = [], {}
        for name in "cx", "cy":
            x, is_cloud = given.arrays[name], isinstance(self._forms[name], Points)
            shape = tuple(as_rows(x).shape if is_cloud else x.shape)
            if len(shape) < 2 or 0 in shape[-2:] or not (is_cloud or shape[-1] == shape[-2]):
                wanted = "(..., n, d)" if is_cloud else "(..., n, n)"
                advice = "" if is_cloud else f" For points, pass otxp.PointCloud(x). {FOR_A_GRAPH}"
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}, but must be {wanted}, not empty.{advice}"
                )
            sizes.append(shape[-2])
            batches[name] = shape[:-2]
        if self.cost is not None:
            n, m, more, *_ = self.cost._sizes(self._own("cost", given))
            if [n, m] != sizes:
                raise ValueError(
                    f"cost is {n} x {m}, but cx has {sizes[0]} points and cy has {sizes[1]}. Give "
                    "it a row for each of the first, and a column for each of the second."
                )
            batches |= {self._names("cost")[part]: shape for part, shape in more.items()}
        return Sizes(sizes[0], sizes[1], batches, None, ("cx has {} points", "cy has {} points"))

    def _compare_labels(self, a: object, b: object) -> None:
        parts = self._parts()
        compare_labels(
            (("a", a, -1), ("cx", parts["cx"], 0)), (("b", b, -1), ("cy", parts["cy"], 0))
        )
        for name, axis in ("cx", 0), ("cy", 1):
            rows = f"{name}'s rows", parts[name], 0
            if isinstance(self._forms[name], DenseMatrix):
                compare_labels((rows, (f"{name}'s columns", parts[name], 1)))
            compare_labels((rows, ("cost", parts.get("cost"), axis)))

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        """The cost between the spaces."""
        assert self.cost is not None
        cost = self.cost
        if isinstance(cost, Points):
            cost = replace(cost, stream=self._streams(given, a, b))
        return cost._cost(self._own("cost", given), a, b)

    def _has_basis(self, name: str, given: Arguments) -> bool:
        """Whether this cost is kept as points. With more dimensions than points that is slower."""
        form = self._forms[name]
        if not (isinstance(form, Points) and form.metric in SQUARED):
            return False
        n, d = as_rows(given.arrays[self._names(name)["x"]]).shape[-2:]
        wished = any(isinstance(other, Points) and other.stream for other in self._forms.values())
        return wished or d <= n or name == "cost"

    def _streams(self, given: Arguments, a: Array, b: Array) -> bool:
        """Whether the steps compute their costs in blocks, and store no n x m array."""
        wishes = [form.stream for form in self._forms.values() if isinstance(form, Points)]
        able = [self._has_basis(name, given) for name in self._forms]
        if all(able):
            return any(wishes) or (False not in wishes and self._is_better_streamed(given, a, b))
        if any(wishes):
            raise ValueError(
                f"stream is True, but {list(self._forms)[able.index(False)]} has to be stored. "
                "gromov_wasserstein streams only if all its costs are clouds with the metric "
                "'sqeuclidean', 'cosine' or 'correlation'. Leave stream out."
            )
        return False

    def _is_better_streamed(self, given: Arguments, a: Array, b: Array) -> bool:
        """For clouds. Only balanced steps in few dimensions are as fast streamed as stored."""
        entries = math.prod(a.shape) * b.shape[-1]
        d = {name: as_rows(given.arrays[self._names(name)["x"]]).shape[-1] for name in self._forms}
        cheap = min(d["cx"], d["cy"]) + 1 + d.get("cost", 0) <= LOW_DIMENSION
        cheap = cheap and self.balanced
        return entries > STORED_UP_TO and (cheap or not has_room(MATRICES_OF_CLOUDS * entries, a))

    def _space(self, name: str, given: Arguments, weights: Array) -> tuple[Space, Cost, Valid]:
        """One space, the same as a `Cost` for its statistics, and whether it is valid."""
        form, own, lib = self._forms[name], self._own(name, given), library(weights)
        valid: Valid = True
        if isinstance(form, Points) and self._has_basis(name, given):
            x, _, valid = form._checked(own, weights, weights)
            x, shares = lib.snapshot(x), lib.constant(weights / lib.total(weights))
            if form.metric not in ANGULAR:
                valid = valid & _require_large_enough(
                    name, run_detached(_extent, x, weights), power=2
                )
            space, cost = lib.compiled(_of_points, x, shares, cosine=form.metric in ANGULAR)
            sizes = space.matrix[..., -1, -1:] * (space.basis[..., -2] + 1)  # type: ignore[index]
            return space, cost, valid & _require_squarable(name, sizes[..., None], sizes, weights)
        if isinstance(form, Points):
            cost, valid = replace(form, stream=False)._cost(own, weights, weights)
            assert isinstance(cost, Dense)
            matrix = cost.matrix
        else:
            matrix = kept(given.arrays[name], (*weights.shape, weights.shape[-1]))
            matrix = with_batch(matrix, weights.shape[:-1], 2)
            if given.rounded(name):
                valid = require_costs_survive(form._parts()["cost"], weights, weights)
        matrix, fine = _checked_matrix(name, matrix, weights)
        return Space(matrix), Dense(matrix), valid & fine


def _checked_matrix(name: str, matrix: Array, weights: Array) -> tuple[Array, Valid]:
    """The costs within a space without what stands at its padding, and whether they are valid."""
    lib = library(weights)
    if not lib.known(weights > 0):
        matrix = lib.compiled(_without_padding, matrix, weights)
    sizes, largest = run_detached(_row_sizes, matrix), run_detached(_largest, matrix)
    valid = _require_large_enough(name, largest, power=1)
    return matrix, valid & _require_squarable(name, matrix, sizes, weights)


def _of_points(x: Array, shares: Array, *, cosine: bool) -> tuple[Space, Cost]:
    """The cosine distance is the squared distance between directions of length sqrt(1 / 2)."""
    lib = library(x)
    xp = lib.xp
    x = x / xp.sqrt(2 * lib.dot(x, x)) if cosine else x
    centre = vecmat(shares, lib.constant(x))[..., None, :]
    squares = lib.constant(lib.dot(x - centre, x - centre))[..., 0]
    near = squares <= PADDING_FROM * lib.largest(xp.where(shares > 0, squares, 0.0))
    x = xp.where((near | (shares > 0))[..., None], x, centre)
    fixed = lib.constant(x)
    return Space.of_points(x, shares), Quadratic.of(fixed, fixed, centre)


def _without_padding(matrix: Array, weights: Array) -> Array:
    """Set NaN and huge costs to 0 at points of weight zero, where they would ruin any sum."""
    xp, sizes = library(matrix).xp, library(matrix).xp.abs(library(matrix).constant(matrix))
    present = (weights > 0)[..., None] & (weights > 0)[..., None, :]
    largest = xp.max(xp.where(present, sizes, 0.0), axis=(-2, -1), keepdims=True)
    return xp.where(present | (sizes <= PADDING_FROM * largest), matrix, 0.0)


def _row_sizes(matrix: Array) -> Array:
    """Each row's norm. A maximum would not do, since XLA's skips NaN in a large array."""
    return library(matrix).xp.sqrt(library(matrix).dot(matrix, matrix))[..., 0]


def _largest(x: Array) -> Array:
    return library(x).xp.max(library(x).xp.abs(x), axis=(-2, -1))[..., None]


def _extent(x: Array, weights: Array) -> Array:
    """How far the points that have weight are from the heaviest one, in any coordinate."""
    xp = library(x).xp
    heaviest = xp.take_along_axis(x, xp.argmax(weights, axis=-1, keepdims=True)[..., None], axis=-2)
    return _largest(xp.where(weights[..., None] > 0, x - heaviest, 0.0))


def _require_large_enough(name: str, size: Array, *, power: int) -> Valid:
    """Refuse costs whose squares would underflow. They are about this power of ``size``."""

    def explain(fine: Host, size: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return (
            f"{name}{place} has costs of only about {float(size[index][0]) ** power:.1g}, whose "
            f"squares would underflow in {size.dtype}. Give them in a smaller unit."
        )

    least = (UNDERFLOW_MARGIN * smallest_factor(size)) ** (1 / power)
    return require(~((size > 0) & (size < least)), explain, size)


def _require_squarable(name: str, matrix: Array, sizes: Array, weights: Array) -> Valid:
    def explain(fine: Host, matrix: Host) -> str:
        index, place = first_at(~fine)
        row = matrix[index]
        return (
            f"{name}{place} has a cost of {row[np.argmax(np.abs(row))]:.3g}, but costs within a "
            f"space must be finite, and small enough to square in {matrix.dtype}. Correct or "
            "scale them, or give that point weight zero."
        )

    return require((sizes < _largest_size(sizes)) | (weights == 0), explain, matrix)


def _largest_size(like: Array) -> float:
    """The norm of a row of costs up to which no sum of their squares overflows."""
    return math.sqrt(library(like).xp.finfo(like.dtype).max) / 64


def check_gromov_in_best_float(
    spaces: Spaces, *arguments: object, warn: bool
) -> tuple[Checked, Array]:
    """`check_gromov`, and an array like the results. Rounded linear costs get a wider float."""
    checked = check_gromov(spaces, *arguments)
    problem = checked.task.problem
    if spaces.cost is not None and problem.cost is not None:
        # The solve's own eps is no guide: it may be 0, or a default that the rounding has inflated.
        linear = Problem(problem.cost, problem.source, problem.target)
        if wider := wider_points(spaces.cost, linear, None, warn=warn):
            checked = check_gromov(replace(spaces, cost=wider), *arguments)
    return checked, problem.alpha


def check_gromov(
    spaces: Spaces,
    a: object,
    b: object,
    eps: object,
    alpha: object,
    rho: object,
    mass: object,
    relative: object,
) -> Checked:
    require_mass_or_rho(mass, rho)
    rhos, exact = by_side(rho), _is_zero(eps)
    if exact and rhos:
        raise ValueError("eps is 0, but rho needs a positive eps. Pass one, or leave rho out.")
    if relative is not None:
        require_statistic(relative)
    numbers = {"eps": eps, "alpha": alpha, "mass": mass_as_number(mass)} | rhos
    balanced = not rhos and mass is None
    given, a, b, scalars, valid, ulps = check_weights(spaces, a, b, balanced, numbers)
    spaces = replace(spaces, balanced=balanced)
    lib, streamed = library(a), spaces._streams(given, a, b)
    if not streamed:
        clouds = all(spaces._has_basis(name, given) for name in spaces._forms)
        count = MATRICES_OF_CLOUDS if clouds else MATRICES
        advice = "Pass PointClouds with the metric 'sqeuclidean', which need no n x m arrays."
        shape = (*a.shape, b.shape[-1])
        require_memory(f"A solve for a plan of shape {shape}", shape, a, count, advice)
    (cx, within_x, valid_x), (cy, within_y, valid_y) = (
        spaces._space(name, given, weights) for name, weights in (("cx", a), ("cy", b))
    )
    cost, fine = (None, True) if spaces.cost is None else spaces._cost(given, a, b)
    assert cost is None or isinstance(cost, Dense | Quadratic)
    share = _check_alpha(scalars.pop("alpha", None), alpha, fused=cost is not None)
    a = nan_unless(a, valid & valid_x & valid_y & fine & (share == share))
    sides: tuple[Marginal, Marginal] = lib.compiled(with_copies, a, b, balanced=balanced)
    if mass is not None:
        moved = positive("mass", scalars.pop("mass"), mass) if "mass" in scalars else None
        sides = bounded(*sides, moved, ulps, entropic=not exact)
    problem = lib.in_grad_mode(Gromov(cx, cy, cost, share, sides[0], sides[1], streamed))

    task = Task.of(problem, within_x, within_y)
    if exact:
        return Checked(task, None, rounding_of([ulp(a), *ulps.values()]))

    unit = task.units.typical
    if relative is not None:
        unit = run_detached(relative_unit, problem, within_x, within_y, name=relative)
        unit = positive_unit(unit, f"The {relative} of cx times that of cy", "energy")
    scalars = {
        k: positive(
            k, x, numbers[k], finite=k == "eps", advice=" For exact steps, pass 0." * (k == "eps")
        )
        for k, x in scalars.items()
    }
    if relative is not None:
        scalars = {name: unit * x for name, x in scalars.items()}
    scaled = DEFAULT_EPS * unit if eps is None else scalars["eps"]
    if rhos:
        sides, valid = relaxed(problem.source, problem.target, rhos, scalars)
        task = task._replace(problem=replace(problem, source=sides[0], target=sides[1]))
        scaled = nan_unless(scaled, valid)
    return Checked(task, scaled, 0.0)


def _is_zero(eps: object) -> bool:
    seen = None if eps is None else peek(eps)
    if seen is None or not np.any(seen == 0):
        return False
    if np.any(seen != 0):
        raise ValueError("eps is 0 for only some problems. Solve those in a call of their own.")
    return True


def _check_alpha(alpha: Array | None, given: object, *, fused: bool) -> Array:
    """The share of the energy in the objective, which is 1 without a linear cost."""

    def explain(fine: Host, alpha: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return f"alpha{place} is {alpha[index][0]}, but must be from 0 to 1."

    if alpha is None:
        raise TypeError(f"alpha is {given}, but must be a number from 0 to 1.")
    valid = require((alpha >= 0) & (alpha <= 1), explain, alpha)
    return nan_unless(alpha if fused else library(alpha).xp.ones_like(alpha), valid)


class Solved(Protocol):
    """A `Solution` that is passed as ``init``. Its fields are read by name."""

    def apply(self, v: Array, /) -> Array: ...

    def apply_transpose(self, u: Array, /) -> Array: ...


def start_at_plan(problem: Gromov, given: object, *, exact: bool) -> Start:
    """The start at a plan that the caller gave as a matrix."""
    plan = _check_plan(problem, given)
    moments = run_detached(Gromov.moments_of_matrix, problem, plan)
    return Start.at(moments, plan if exact and not problem.concave else None)


def start_at_solution(problem: Gromov, given: Solved) -> Start:
    """The start of a streamed solve, from products with the plan of an earlier solution."""
    lib, (n, m), dtype = library(problem.alpha), problem.shape, problem.alpha.dtype
    for name, size in ("marginal_a", n), ("marginal_b", m):  # This only checks their shapes.
        _part_of_init(problem, f"init's {name}", getattr(given, name), (size,))
    # As in `_check_plan`, the mass at zero weights is dropped.
    a, b = (lib.xp.astype(side.weights > 0, dtype) for side in (problem.source, problem.target))
    basis = problem.bases[1] * b[..., None]
    sums = a[..., None] * _part_of_init(problem, "init", given.apply(basis), (n, basis.shape[-1]))
    columns = (
        b * _part_of_init(problem, "init", given.apply_transpose(a[..., None]), (m, 1))[..., 0]
    )
    rows = sums[..., -1]  # A basis ends in a column of ones.
    factor = _mass_factor(problem, lib.total(rows))
    core = problem.cx.to_basis(sums) * factor[..., None]
    return Start.at(Terms(core, factor * rows, factor * columns))


def with_potentials(start: Start, problem: Gromov, eps: Array, given: Solved) -> Start:
    """The start, with the potentials and the value of an earlier Gromov-Wasserstein solution."""
    lib, (n, m) = library(eps), problem.shape
    shapes = {"f": (n,), "g": (m,), "value": (), "eps": (), "converged": ()}
    f, g, value, earlier_eps, converged = (
        _part_of_init(problem, f"init's {name}", getattr(given, name), shape)
        for name, shape in shapes.items()
    )
    is_minimum = (earlier_eps[..., None] == lib.constant(eps)) & (converged[..., None] > 0)
    f, g = (lib.xp.where(lib.xp.isfinite(x), x, 0.0) for x in (f, g))
    known_minimum = lib.xp.where(is_minimum, value[..., None], math.nan)
    return start._replace(potentials=(f, g), known_minimum=known_minimum)


def _mass_factor(problem: Gromov, mass: Array) -> Array:
    """What a first plan of this mass is multiplied by. With rho, the mass is not fixed."""
    is_fixed = problem.balanced or problem.partial
    return safe_divide(problem.mass, mass) if is_fixed else library(mass).xp.ones_like(mass)


def _part_of_init(problem: Gromov, name: str, given: object, shape: tuple[int, ...]) -> Array:
    """Convert a part of ``init``, check that it ends in this shape, and add the batch axes."""
    like = problem.alpha
    x, batch = library(like).constant(convert_beside("cx", like, name, given)), like.shape[:-1]
    own = x.shape[: x.ndim - len(shape)]
    if tuple(x.shape[len(own) :]) != shape or not broadcasts_to(own, batch):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must fit {(*batch, *shape)}. Pass a plan "
            "between the two spaces, or a Solution that has one."
        )
    return with_batch(x, batch, len(shape))


def _check_plan(problem: Gromov, given: object) -> Array:
    """``init`` as a plan that has no mass at zero weights."""
    a, b, lib = problem.source.weights, problem.target.weights, library(problem.alpha)
    xp, plan = lib.xp, _part_of_init(problem, "init", given, (a.shape[-1], b.shape[-1]))
    plan = xp.where((a == 0)[..., None] | (b == 0)[..., None, :], 0.0, plan)
    mass = lib.total(xp.sum(plan, axis=-1))

    def explain(fine: Host) -> str:
        return (
            f"init{first_at(~fine[..., 0])[1]} is not a valid plan: its entries must be finite, "
            "not negative, and not all zero. Leave init out to start from the product of the "
            "weights."
        )

    fine = (lib.least(xp.min(plan, axis=-1)) >= 0) & (mass > 0) & (mass < math.inf)
    return plan * nan_unless(_mass_factor(problem, mass), require(fine, explain))[..., None]


# Lists of spaces.


class _SpaceList(NamedTuple):
    """The spaces of one argument and their weights, under the names that errors give them."""

    name: str
    weights_name: str
    costs: dict[str, object]
    weights: dict[str, object]

    @classmethod
    def of(cls, name: str, spaces: object, weights_name: str, weights: object) -> "_SpaceList":
        """If the spaces come as one array, that is the only entry."""
        if is_foreign(spaces) or (isinstance(spaces, np.ndarray) and spaces.dtype != object):
            return cls(name, weights_name, {name: spaces}, {weights_name: weights})
        named, masses = named_items(name, spaces, weights_name, weights, "space")
        for own, x in named.items():
            if isinstance(form := _within_a_space(own, x), Points):
                named[own] = matrix_of(form)
        return cls(name, weights_name, named, masses)

    def padded(self, given: Arguments, *, batched: bool) -> tuple[Stack, Valid]:
        """Check the shapes, the labels and the casts. If ``batched``, an array may have a batch."""
        stacked, each = self.name in self.costs, []
        valid: Valid = True
        for (name, x), (weights_name, w) in zip(
            self.costs.items(), self.weights.items(), strict=True
        ):
            costs, shape = given.arrays[name], tuple(given.arrays[name].shape)
            fits = len(shape) == 2 + stacked or (stacked and batched and len(shape) > 3)
            if not fits or 0 in shape or shape[-1] != shape[-2]:
                wanted = "a list of matrices, or an array (k, n, n)" if stacked else "(n, n)"
                raise ValueError(
                    f"{name} has shape {shape}, but must be {wanted}, not empty. For points, pass "
                    f"a list of otxp.PointCloud(x). {FOR_A_GRAPH}"
                )
            a = given.arrays.get(weights_name)
            a = library(costs).full(shape[:-1], 1 / shape[-1], costs) if a is None else a
            if (a.shape[-2:] != shape[-3:-1]) if batched and stacked else (a.shape != shape[:-1]):
                raise ValueError(
                    f"{weights_name} has shape {tuple(a.shape)}, but {name} needs {shape[:-1]}: "
                    "one weight for each point."
                )
            rows = f"{name}'s rows", x, 0
            compare_labels(((weights_name, w, -1), rows), (rows, (f"{name}'s columns", x, 1)))
            if given.rounded(name):
                fine = require_costs_survive(x, a, a)
                valid = valid & (all_in_stack(fine) if stacked else fine)
            each.append(Stack(costs, a))
        return each[0] if stacked else _joined(each), valid


def _joined(spaces: list[Stack]) -> Stack:
    """Pad with zeros. The result is gathered from one vector, so that gradients flow everywhere."""
    like, sizes = spaces[0].a, np.array([space.a.shape[0] for space in spaces])
    lib, present = library(like), np.arange(sizes.max()) < sizes[:, None]

    def gathered(parts: Iterable[Array], present: Host) -> Array:
        flat = [lib.full((1,), 0.0, like), *(lib.xp.reshape(x, (-1,)) for x in parts)]
        index = lib.from_numpy(np.cumsum(present) * present.ravel(), like)
        return lib.xp.reshape(lib.xp.take(lib.xp.concat(flat), index, axis=0), present.shape)

    costs, weights = zip(*spaces, strict=True)
    return Stack(gathered(costs, present[..., None] & present[:, None]), gathered(weights, present))


def _convert_lists(lists: list[_SpaceList], **others: object) -> tuple[Arguments, float]:
    """All arrays, and the share of the mass that may be due to the rounding of the weights."""
    weights = {name: w for side in lists for name, w in side.weights.items()}
    costs = {name: x for side in lists for name, x in side.costs.items()}
    given = convert(costs, **weights, **others)
    ulps = [given.ulps[name] for name in weights if name in given.ulps]
    return given, rounding_of([ulp(given.arrays[next(iter(costs))]), *ulps])


def check_eps(eps: object, like: Array) -> float:
    """One number for all the problems of a call."""
    number, info = plain_number("eps", eps), library(like).xp.finfo(like.dtype)
    if number and not float(info.smallest_normal) <= number < float(info.max):
        raise ValueError(f"eps is {eps}, but must be 0, or positive and finite in {like.dtype}.")
    return number


def check_pairwise(spaces: object, others: object, a: object, b: object) -> tuple[Sides, float]:
    """The arguments of `pairwise_gromov_wasserstein`, and the rounding of their weights."""
    if others is None and b is not None:
        raise TypeError(
            "b holds the weights of others, but others is None. Pass the weights of spaces as a."
        )
    lists = [_SpaceList.of("spaces", spaces, "a", a)]
    lists += [] if others is None else [_SpaceList.of("others", others, "b", b)]
    (given, rounding), sides = _convert_lists(lists), []
    for side in lists:
        (costs, weights), survives = side.padded(given, batched=False)
        shares, fine = normalised(side.weights_name, weights)
        costs, valid = _checked_matrix(side.name, library(costs).snapshot(costs), weights)
        sides.append(Stack(costs, nan_unless(shares, survives & fine & valid)))
    return tuple(sides), rounding


def check_barycenter(
    spaces: object, size: int, a: object, weights: object, init: object
) -> tuple[Barycentric, float]:
    """The arguments of `gromov_barycenter`, and the rounding of their weights."""
    listed = _SpaceList.of("spaces", spaces, "a", a)
    given, rounding = _convert_lists([listed], weights=weights, init=init)
    (costs, masses), valid = listed.padded(given, batched=True)
    lib, (k, n), start = library(costs), masses.shape[-2:], given.arrays.get("init")
    shares = as_weights("weights", given.arrays.get("weights"), k, "there are {} spaces", costs)
    if start is not None and tuple(start.shape[-2:]) != (size, size):
        raise ValueError(
            f"init has shape {tuple(start.shape)}, but must hold the costs between the {size} "
            "points of the barycenter."
        )
    batch = broadcast_batches(
        spaces=costs.shape[:-3],
        a=masses.shape[:-2],
        weights=shares.shape[:-1],
        init=() if start is None else start.shape[:-2],
    )
    shape = (k, max(n, size), max(n, size))
    require_memory(f"A barycenter of {size} points", shape, costs, MATRICES, "Lower size.")
    costs, masses = with_batch(costs, batch, 3), with_batch(masses, batch, 2)
    # A space whose share is 0 may be padding, and hold anything.
    shares = with_batch(shares, batch, 1)
    sizes = run_detached(_row_sizes, lib.compiled(_without_padding, lib.constant(costs), masses))
    usable = lib.xp.all((sizes < _largest_size(sizes)) | (masses == 0), axis=-1, keepdims=True)
    padding = is_padding(masses, shares, usable)
    own, shares, fine = normalised_mixture("a", masses, shares, usable)
    costs = lib.xp.where(padding[..., None], 0.0, costs)
    costs, each = _checked_matrix("spaces", costs, own)
    valid = valid & fine & all_in_stack(each)
    if start is not None:
        start = with_batch(lib.constant(start), batch, 2)
        start, fine = _checked_matrix("init", start, lib.xp.ones_like(start[..., 0]))
        valid = valid & fine
    stack = Stack(costs, nan_unless(own, for_matrices(valid)))
    return Barycentric(stack, shares, start), rounding
