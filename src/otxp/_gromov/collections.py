"""Many spaces at once: the values between all pairs of them, and their barycenter.

Both cut their work into batches of ordinary problems, which `run` solves on the host.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from .._backend import Array, Host, library, tree_map, ulp
from .._barycenters.free_support import PLACE_IN_PART
from .._compiled.threads import map_over_threads
from .._core.entries import drawn
from .._core.marginal import Fixed
from .._core.problem import COLUMNS, ROWS, Status
from .._costs.dense import Dense
from .._distances.pairwise import (
    MATRICES_NEEDED,
    TILES_AT_ONCE,
    as_matrix,
    counting_pairs,
    pairs_of,
)
from .._errors import (
    nan_unless,
    require,
    require_memory,
    share_of,
    warn_or_nan,
    warn_unconverged,
    without_derivative,
)
from .._exact.vertex import Floats, Indices
from .._sinkhorn.acceleration import LBFGS, SHORTEST, quasi_newton_step, remember
from .._sinkhorn.problem import Options
from .coupling import GromovCoupling
from .problem import SMALL_SPACE, Gromov, Space, Start
from .run import run_entropic, run_exact
from .units import Task, group_size

# A barycenter's exact plans are found afresh, and not from the last ones, as long as that gains
# this share of the objective. Plans that only descend from the first ones end up to 30 % higher.
AFRESH = 0.01
# Its entropic plans are solved to this share of the last move.
INEXACT = 0.1
# For the exact steps that give an entropic barycenter its start.
EXACT_START = Options(tol=1e-2, max_iter=10)


class Stack(NamedTuple):
    """k spaces, filled up to one size with points of weight zero.

    While tracing, an invalid one has NaN for its weights.
    """

    costs: Array  # (..., k, n, n)
    a: Array  # (..., k, n), each of mass 1.


class Method(NamedTuple):
    """How each problem is solved."""

    eps: float  # 0 for exact steps.
    options: Options
    rounding: float  # The share of the weights' mass that exact steps put down to rounding.

    def solve(
        self, x: Stack, y: Stack, start: Start | None = None
    ) -> tuple[GromovCoupling, Status]:
        """From each space of x to the one at the same place in y, without a warning or a bar."""
        one = library(x.a).xp.ones_like(x.a[..., :1])
        sides = Fixed.of(x.a), Fixed.of(y.a)
        problem = Gromov(Space(x.costs), Space(y.costs), None, one, *sides, False)
        task = Task.of(problem, Dense(x.costs), Dense(y.costs))
        options = self.options._replace(warn=False, progress=False)
        if self.eps:
            return run_entropic(task, self.eps * one, start, options)
        return run_exact(task, start, options, self.rounding)


# The values between all pairs.

# The collection of the rows and, if it is another one, that of the columns.
Sides: TypeAlias = tuple[Stack, ...]


def pairwise(sides: Sides, method: Method) -> Array:
    """The matrix of values from the spaces of the first side to those of the last."""
    lib, like, counts = library(sides[0].a), sides[0].a, [side.a.shape[0] for side in sides]
    shape, advice = (counts[0], counts[-1]), "Pass a part of the spaces at a time, with others=."
    require_memory(f"A matrix of {shape} values", shape, like, MATRICES_NEEDED, advice)
    pairs = _pairs(sides, method)
    values = lib.full((len(pairs),), 0.0, like)
    if len(pairs):
        solve = functools.partial(_solve_pairs, method)
        values, errors = lib.on_host(solve, lambda: (values, values), *sides)
        values = lib.with_derivative(functools.partial(_pairwise_rule, method), values, sides)
        if method.options.warn:
            warn = functools.partial(_warn_about_pairs, method.options, pairs)
            values = warn_or_nan(values, ~(errors <= method.options.tol), warn, errors)
    # The diagonal is NaN for an invalid space that could not raise while tracing.
    return as_matrix(values, pairs, counts, 0 * like[:, 0])


def _pairs(sides: Sides, method: Method) -> Indices:
    """With an entropy, the value from a space to itself is not 0, and has to be solved for."""
    return pairs_of([side.a.shape[-2] for side in sides], diagonal=method.eps > 0)


def _solve_pairs(method: Method, *sides: Stack, traced: bool) -> tuple[Floats, Floats]:
    """The values and the errors of the `_pairs`. Under `vmap`, the mapped axes come first."""
    pairs, batch = _pairs(sides, method), sides[0].a.shape[:-2]
    values, errors = np.empty((2, *batch, len(pairs)))

    def solve(x: Stack, y: Stack, index: tuple[int, ...], chosen: Indices) -> None:
        with np.errstate(all="ignore"):  # Each thread has settings of its own.
            coupling, status = method.solve(
                _taken(x, pairs[chosen, 0]), _taken(y, pairs[chosen, 1])
            )
            values[index][chosen] = coupling.value()[:, 0]
            errors[index][chosen] = _error(status, method.options)
        advance(len(chosen))

    with counting_pairs(values.size, method.options.progress, "gromov_wasserstein") as advance:
        for index in np.ndindex(batch):
            x, y = (Stack(side.costs[index], side.a[index]) for side in (sides[0], sides[-1]))
            # The products of larger spaces have the threads of BLAS.
            small, larger = list[Indices](), list[Indices]()
            sizes = np.maximum(_sizes(x.a)[pairs[:, 0]], _sizes(y.a)[pairs[:, 1]])
            for group in _groups(x, y, pairs):
                (small if sizes[group].max() <= SMALL_SPACE else larger).append(group)
            map_over_threads(functools.partial(solve, x, y, index), small)
            for group in larger:
                solve(x, y, index, group)
    return values, errors


def _error(status: Status, options: Options) -> Floats:
    """The error, or NaN if the solve has failed for another reason."""
    error = np.asarray(status.error)
    return np.where(np.asarray(status.converged) | (error > options.tol), error, math.nan)


def _sizes(a: Array) -> Indices:
    """The number of points of each space, up to the last one that has weight."""
    return np.asarray(a.shape[-1] - np.argmax(np.asarray(a)[:, ::-1] != 0, axis=1))


def _taken(stack: Stack, index: Indices) -> Stack:
    """Some of the spaces, with no more padding than they need."""
    a = stack.a[index]
    n = _sizes(a).max()
    return Stack(stack.costs[index, :n, :n], a[:, :n])


def _groups(x: Stack, y: Stack, pairs: Indices) -> Iterator[Indices]:
    """The pairs, in groups that can take all their steps together and need little padding.

    On each side, their sizes are within half an octave. They also agree on which space has the
    larger `Space.mark`, since that decides the order of the first steps.
    """
    n, m = _sizes(x.a)[pairs[:, 0]], _sizes(y.a)[pairs[:, 1]]
    left, right = (np.asarray(Space(side.costs).mark(side.a))[:, 0] for side in (x, y))
    octaves = np.ceil(2 * np.log2([n, m]))
    classes = np.column_stack([*octaves, left[pairs[:, 0]] < right[pairs[:, 1]]])
    kinds = np.unique(classes, axis=0, return_inverse=True)[1].ravel()
    for kind in range(kinds.max(), -1, -1):  # The largest come first, so that no thread ends late.
        alike = np.flatnonzero(kinds == kind)
        size = group_size(int(n[alike].max()), int(m[alike].max()))
        yield from np.array_split(alike, math.ceil(len(alike) / size))


def _pairwise_rule(method: Method, values: Array, sides: Sides) -> Callable[[Sides], Array]:
    """A derivative solves all pairs again, so that a call without one need not keep the plans."""
    lib = library(values)

    def of_some(pairs: Array, sides: Sides) -> tuple[Array, None]:
        x, y = (
            Stack(*(lib.xp.take(part, pairs[:, end], axis=0) for part in sides[-end]))
            for end in (0, 1)
        )
        return method.solve(x, y)[0].value(), None

    def of_all(sides: Sides) -> Array:
        width = 1 + max(side.a.shape[-1] for side in sides) ** 2 // TILES_AT_ONCE
        pairs = lib.from_numpy(_pairs(sides, method), values)
        return lib.map_rows(of_some, pairs, sides, width)[0][:, 0]

    return of_all


def _warn_about_pairs(options: Options, pairs: Indices, errors: Host) -> None:
    if (failed := ~(errors <= options.tol)).any():
        warn_unconverged(
            f"Gromov-Wasserstein stopped at error {errors.max():.2g} with tol={options.tol:g}"
            f"{share_of(failed)}, first for the pair {pairs[np.argwhere(failed)[0, -1]].tolist()}. "
            "Raise tol or max_iter, or call gromov_wasserstein on that pair to learn the cause."
        )


# The barycenter.


class Barycentric(NamedTuple):
    """A checked problem. All its arrays have the same batch axes."""

    stack: Stack
    weights: Array  # (..., k), of mass 1.
    init: Array | None  # (..., size, size)


def barycenter(problem: Barycentric, size: int, method: Method) -> Array:
    """The barycenter's costs, with their derivative where they have one.

    A vertex stays optimal while the spaces change a little, so the last plans give the derivative.
    """
    (stack, weights, _), lib = problem, library(problem.weights)

    def blank() -> tuple[Array, Array, Array]:
        number = lib.full((*weights.shape[:-1], 1), 0.0, weights)
        return lib.full((*weights.shape, size, stack.a.shape[-1]), 0.0, weights), number, number

    solve = functools.partial(_solve_barycenters, size, method)
    plans, error, at_vertices = lib.on_host(solve, blank, problem)
    advice = "Stop the gradient there, and differentiate the values of gromov_wasserstein."
    if method.eps:
        plans = without_derivative("an entropic gromov_barycenter", plans, problem[:2], advice)
    else:
        plans = without_derivative(
            "gromov_barycenter with respect to the weights a", plans, stack.a, advice
        )
        plans = lib.with_derivative(_vertex_rule, plans, (stack.costs, weights, at_vertices))
    costs = _best_costs(stack.costs, weights, plans)
    if method.options.warn:
        warn = functools.partial(_warn_about_barycenter, method.options)
        costs = warn_or_nan(costs, ~(error <= method.options.tol), warn, error)
    return costs


def _vertex_rule(
    plans: Array, inputs: tuple[Array, Array, Array]
) -> Callable[[tuple[Array, Array, Array]], Array]:
    """The derivative of the plans is 0 if all are vertices. That of any other is not offered."""

    def explain(_: Host) -> str:
        return (
            "This gromov_barycenter has no derivative, since one of its plans is not a vertex of "
            "the set of all plans. Stop the gradient there, and differentiate the values of "
            "gromov_wasserstein."
        )

    lib = library(plans)
    zero = nan_unless(0 * lib.constant(inputs[2]), require(inputs[2] > 0, explain))[..., None, None]

    def near(inputs: tuple[Array, Array, Array]) -> Array:
        change = (
            lib.xp.sum(zero * inputs[0], axis=-2, keepdims=True) + zero * inputs[1][..., None, None]
        )
        return lib.xp.broadcast_to(change, plans.shape)

    return near


def _best_costs(costs: Array, weights: Array, plans: Array) -> Array:
    """The costs with the least mean energy for these plans."""
    terms = weights[..., None, None] * _matched(costs, plans)
    return plans.shape[-2] ** 2 * library(costs).xp.sum(terms, axis=-3)


def _matched(costs: Array, plans: Array) -> Array:
    matmul = library(costs).matmul
    return matmul(matmul(plans, costs), plans.mT)


def _solve_barycenters(
    size: int, method: Method, problem: Barycentric, *, traced: bool
) -> tuple[Floats, Floats, Floats]:
    """For each problem of the batch: the last plans, the error, and whether they are vertices."""
    lib, (*batch, k, n) = library(problem.weights), problem.stack.a.shape
    plans = np.full((*batch, k, size, n), math.nan)
    error, at_vertices = np.full((2, *batch, 1), math.nan)
    for index in np.ndindex(*batch):
        one = tree_map(functools.partial(_in_float64, index), problem)
        if all(np.isfinite(np.asarray(x)).all() for x in (one.stack.a, one.weights)):
            stack = Stack(one.stack.costs, one.stack.a / lib.total(one.stack.a))
            weights = np.asarray(one.weights)
            costs = _first_costs(stack, weights, size, method) if one.init is None else one.init
            steps = _entropic_steps if method.eps else _exact_steps
            plans[index], error[index] = steps(stack, weights, np.asarray(costs), method)
            at_vertices[index] = not method.eps and _are_vertices(plans[index])
    return plans, error, at_vertices


def _in_float64(index: tuple[int, ...], x: Host) -> Floats:
    return np.asarray(x[index], np.float64)


def _exact_steps(
    stack: Stack, weights: Floats, costs: Floats, method: Method
) -> tuple[Floats, float]:
    """Solve for the plans and for the costs in turn, neither of which raises the objective.

    The error is the larger of the plans' and of the costs' last move.
    """
    plans, afresh, start, unit = None, True, None, _unit(stack, weights)
    for _ in range(method.options.max_iter):
        coupling, status = method.solve(_for_each(costs, len(weights)), stack, start)
        found = np.asarray(coupling.plan())
        if afresh and plans is not None:
            changes = _matched(stack.costs, found) - _matched(stack.costs, plans)
            gains = np.maximum(2 * np.sum(costs * changes, axis=(1, 2)), 0)
            found = np.where(gains[:, None, None] > 0, found, plans)
            afresh = weights @ gains > AFRESH * weights @ np.asarray(coupling.value())[:, 0]
        plans, best = found, np.asarray(_best_costs(stack.costs, weights, found))
        move, costs = _rms(best - costs) / unit, best
        error = np.max(_error(status, method.options), where=weights > 0, initial=move)
        # An earlier plan that was kept in place of a fresh one need not be stationary.
        if start is not None and not move > method.options.tol:
            break
        start = None if afresh else Start.at(coupling.gromov.moments_of_matrix(plans), plans)
    return found, float(error)


class _Iterate(NamedTuple):
    """A barycenter's costs, and what the entropic plans from them give."""

    costs: Floats
    move: Floats  # The plain step.
    value: float
    plans: Floats
    plan_error: float
    start: Start  # For the plans of the next step.


def _entropic_steps(
    stack: Stack, weights: Floats, costs: Floats, method: Method
) -> tuple[Floats, float]:
    """The plain step is one of gradient descent, and slow. So L-BFGS proposes the steps."""
    options, unit = method.options, _unit(stack, weights)

    def evaluate(costs: Floats, start: Start | None, tol: float) -> _Iterate:
        inner = options._replace(tol=tol)
        coupling, status = method._replace(options=inner).solve(
            _for_each(costs, len(weights)), stack, start
        )
        plans = np.asarray(coupling.plan())
        f, g = (
            np.nan_to_num(np.asarray(coupling.potential(side=side))) for side in (ROWS, COLUMNS)
        )
        start = Start.at(coupling.gromov.moments_of_matrix(plans))._replace(potentials=(f, g))
        move = np.asarray(_best_costs(stack.costs, weights, plans)) - costs
        value = weights @ np.asarray(coupling.value())[:, 0]
        error = np.max(_error(status, inner), where=weights > 0, initial=0.0)
        return _Iterate(costs, move, value, plans, error, start)

    tol = max(options.tol, INEXACT**2)
    first, memory = evaluate(costs, None, tol), LBFGS().begin(costs.ravel())
    # The steps of L-BFGS are short, so a plain one comes first, in case the start is far off.
    here = evaluate(costs + first.move, first.start, tol) if options.max_iter > 1 else first
    for _ in range(options.max_iter - 2):
        move, plain = _rms(here.move) / unit, cast(Array, here.move.ravel() / unit)
        if max(move, here.plan_error) <= options.tol or not here.plan_error <= tol:
            break
        tol = max(INEXACT * options.tol, min(tol, INEXACT * move))
        step = np.asarray(quasi_newton_step(memory, 1 + 0 * plain, plain))
        new = evaluate(here.costs + unit * step.reshape(costs.shape), here.start, tol)
        # The values are known only as well as the plans.
        noise = (here.plan_error + new.plan_error) * abs(here.value)
        accepted = (memory.length < SHORTEST) | (new.value <= here.value + noise)
        memory = remember(memory, step, plain - cast(Array, new.move.ravel() / unit), accepted)
        here, tol = (new, tol) if accepted else (here, max(tol, here.plan_error))
    move = _rms(here.move) / unit
    return here.plans, float(np.maximum(move, here.plan_error))


def _for_each(costs: Floats, k: int) -> Stack:
    """The barycenter, once for each of k spaces."""
    size = len(costs)
    return Stack(np.broadcast_to(costs, (k, size, size)), np.full((k, size), 1 / size))


def _rms(x: Floats) -> float:
    return float(np.sqrt(np.mean(x * x)))


def _unit(stack: Stack, weights: Floats) -> float:
    """The standard deviation of the costs within the spaces, unless that is next to nothing."""
    costs, a = map(np.asarray, stack)
    pairs = a[:, :, None] * a[:, None]
    means = np.sum(pairs * costs, axis=(1, 2))
    variances = np.sum(pairs * (costs - means[:, None, None]) ** 2, axis=(1, 2))
    return math.sqrt(weights @ (variances + ulp(costs) * means**2)) or 1.0


def _first_costs(stack: Stack, weights: Floats, size: int, method: Method) -> Floats:
    """The costs between the points at even quantiles of the space that has the most weight.

    A point may be taken twice. No entropic step would part its copies, so exact ones come first.
    """
    heaviest = np.argmax(weights)
    levels: Floats = (np.arange(size) + PLACE_IN_PART) / size
    index: Indices = np.asarray(drawn(stack.a[heaviest], levels))
    costs: Floats = np.asarray(stack.costs)[heaviest][np.ix_(index, index)]
    if not method.eps:
        return costs
    plans = _exact_steps(stack, weights, costs, method._replace(eps=0, options=EXACT_START))[0]
    return np.asarray(_best_costs(stack.costs, weights, plans))


def _are_vertices(plans: Floats) -> bool:
    """A plan is a vertex if the graph of the pairs that it uses has no cycle."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    (k, n, m), (owners, rows, columns) = plans.shape, np.nonzero(plans)
    nodes, ends = k * (n + m), (owners * n + rows, k * n + owners * m + columns)
    graph = coo_array((np.ones(len(rows)), ends), (nodes, nodes))
    return bool(len(rows) == nodes - connected_components(graph, directed=False)[0])


def _warn_about_barycenter(options: Options, error: Host) -> None:
    if (failed := ~(error <= options.tol)).any():
        warn_unconverged(
            f"The Gromov-Wasserstein barycenter stopped at error {error.max():.2g} with "
            f"tol={options.tol:g}{share_of(failed)}. Raise tol or max_iter (now "
            f"{options.max_iter}), continue by passing the result as init=, or look for NaN and "
            "huge costs."
        )
