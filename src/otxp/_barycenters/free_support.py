"""From checked clouds to the points of their barycenter. A failure is reported here."""

import functools
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, arange, library, tree_map, ulp
from .._compiled import run_detached
from .._compiled.threads import map_over_threads
from .._core.entries import drawn
from .._core.problem import ROWS, Problem
from .._costs.cloud import between, is_better_streamed
from .._errors import share_of, warn_or_nan, warn_unconverged, without_derivative
from .._exact.line import monotone_plan
from .._exact.solve import solve_by_rows
from .._exact.vertex import Floats, Indices
from .._sinkhorn.acceleration import LBFGS, SHORTEST, History, quasi_newton_step, remember
from .._sinkhorn.coupling import Converged
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.solve import solve
from .._validate.options import MAX_ITER

# The clouds of a free barycenter, where its points start, and when they have come to rest.

# Where in its share of the mass each starting point is taken. No simple fraction is near it, so
# that rounding does not choose between two points of equal weight.
PLACE_IN_SHARE = 0.381966


class Stack(NamedTuple):
    """Checked clouds with equal batch axes. While tracing, a bad problem has NaN for ``a``."""

    y: Array  # (..., k, n, d)
    a: Array  # (..., k, n), each of mass 1.
    weights: Array  # (..., k), of mass 1.

    def mean(self, x: Array) -> Array:
        """The weighted mean over the clouds of ``x`` (..., k, l, d)."""
        return library(x).xp.sum(self.weights[..., None, None] * x, axis=-3)

    def centred(self) -> tuple["Stack", Array]:
        """Each cloud about its own mean, and the barycenter's mean (..., 1, d).

        A shift changes no plan of a squared distance, but would cost digits and iterations.
        """
        lib, present = library(self.y), self.a[..., None] > 0
        means = lib.constant(lib.matmul(self.a[..., None, :], self.y))
        return self._replace(y=lib.xp.where(present, self.y - means, 0.0)), self.mean(means)

    @property
    def radius(self) -> Array:
        """The root mean square of centred points, (..., 1), or 1 in place of 0."""
        lib = library(self.y)
        xp, y = lib.xp, lib.xp.where(self.weights[..., None, None] > 0, self.y, 0.0)
        unit = xp.max(xp.abs(y), axis=(-3, -2, -1))[..., None]
        y = y / unit[..., None, None]  # Its squares then neither overflow nor all underflow.
        squares = lib.dot(self.weights, lib.dot(self.a, lib.dot(y, y)[..., 0])[..., 0])
        return xp.where(unit == 0, 1.0, unit * xp.sqrt(squares))

    def sample(self, size: int) -> Array:
        """The points at even quantiles of the cloud that has the most weight."""
        lib = library(self.y)
        xp, heaviest = lib.xp, lib.xp.argmax(self.weights, axis=-1, keepdims=True)[..., None]
        a = xp.take_along_axis(self.a, heaviest, axis=-2)[..., 0, :]
        y = xp.take_along_axis(self.y, heaviest[..., None], axis=-3)[..., 0, :, :]
        levels = (arange(size, a, a.dtype) + PLACE_IN_SHARE) / size
        index = drawn(a, xp.broadcast_to(levels, (*a.shape[:-1], size)))
        return xp.take_along_axis(y, xp.where(index < 0, 0, index)[..., None], axis=-2)


def length(move: Array) -> Array:
    """The root mean square of the points' moves (..., size, d), as (..., 1)."""
    lib = library(move)
    return lib.xp.sqrt(lib.total(lib.dot(move, move)[..., 0]) / move.shape[-2])


def warn_if_restless(options: Options, move: Host, misplaced: Host) -> None:
    """``move`` is the last step over the radius, and ``misplaced`` the error of its plans."""
    failed = ~((move <= options.tol) & (misplaced <= options.tol))
    if not failed.any():
        return
    if np.isnan(move + misplaced).any():
        found = "gave NaN. Look for NaN, overflow or bad weights"
    elif np.max(misplaced) > options.tol:
        found = (
            f"found plans only to the error {np.max(misplaced):.2g}. Raise eps or tol, or pass "
            "eps=0"
        )
    else:
        found = (
            f"stopped while its points still moved by {np.max(move):.2g} of the clouds' radius. "
            f"Raise tol, or max_iter (now {options.max_iter})"
        )
    warn_unconverged(f"With tol={options.tol:g}, the free barycenter{share_of(failed)} {found}.")


# Steps with exact plans. They run on the host, and only the last plans come back.

# The last duals are a better guess than a fresh one after a move of up to this share of the radius.
NEAR = 0.2
# Up to this many pairs, a plan takes no longer than handing it to another thread.
FEW_PAIRS = 2**12
# The simplex reads the cost several times, so each thread forms one of up to this many pairs.
MANY_PAIRS = 2**22

Plans = tuple[Array, Array, Array]  # Rows, columns and masses, each (..., k, size + n - 1).


def settle_exactly(
    stack: Stack, x: Array, *, tol: float, steps: int, rounding: float
) -> tuple[Array, Array]:
    """The points after up to so many ``steps`` from ``x``, and their last move over the radius.

    A vertex stays optimal while the clouds move a little, so the last plans give the derivative.
    """
    lib, size = library(x), x.shape[-2]
    like = functools.partial(lib.compiled, _blank, lib.constant(stack.a), size=size)
    solve = functools.partial(_on_host, tol=tol, steps=steps, rounding=rounding)
    (rows, columns, masses), move = lib.on_host(solve, like, stack, x)
    advice = "Stop the gradient of a, or pass a positive eps and iters."
    masses = without_derivative("an exact free barycenter for a", masses, stack.a, advice)
    return lib.compiled(_destinations, stack, (rows, columns, masses), size=size), move


def _blank(a: Array, *, size: int) -> tuple[Plans, Array]:
    lib, (*batch, k, n) = library(a), a.shape
    masses = lib.full((*batch, k, size + n - 1), 0.0, a)
    index = lib.xp.zeros_like(masses, dtype=arange(0, a).dtype)
    return (index, index, masses), masses[..., 0, :1]


def _destinations(stack: Stack, plans: Plans, *, size: int) -> Array:
    lib, (rows, columns, masses) = library(stack.y), plans
    reached = lib.xp.take_along_axis(stack.y, columns[..., None], axis=-2)
    return size * stack.mean(lib.scatter_add(rows, masses[..., None] * reached, size))


def _on_host(
    stack: Stack, starts: Floats, *, tol: float, steps: int, rounding: float, traced: bool
) -> tuple[Plans, Floats]:
    stack, starts = tree_map(lambda x: np.asarray(x, np.float64), (stack, starts))
    (*batch, k, n), size = stack.a.shape, starts.shape[-2]
    rows, columns = np.zeros((2, *batch, k, size + n - 1), np.int64)
    masses, moves = np.zeros(rows.shape), np.full((*batch, 1), np.nan)
    radius = np.asarray(stack.radius)
    for index in np.ndindex(*batch):
        y, a, weights = (np.asarray(part[index]) for part in stack)
        if np.isnan(a).any():
            masses[index] = np.nan
            continue
        clouds = [_Cloud(*cloud, rounding) for cloud in zip(y / radius[index], a, strict=True)]
        moves[index] = _settle(clouds, weights, starts[index] / radius[index], tol, steps)
        for j, cloud in enumerate(clouds):
            for whole, part in zip((rows, columns, masses), cloud.plan, strict=True):
                whole[index][j, : len(part)] = part
    return (rows, columns, masses), moves


def _settle(clouds: list["_Cloud"], weights: Floats, x: Floats, tol: float, steps: int) -> float:
    """Step until the points rest, in units of the radius, and return their last move."""
    move, last = np.inf, x
    weighty = [cloud for cloud, weight in zip(clouds, weights, strict=True) if weight > 0]
    for _ in range(steps):
        reached = _reach_all(weighty, x, move <= NEAR)
        last, x = x, np.tensordot(weights[weights > 0], reached, 1)
        if (move := np.asarray(length(x - last)).item()) <= tol:
            break
    # The derivative for a weight of zero needs that cloud's plan too.
    _reach_all([cloud for cloud in clouds if cloud not in weighty], last, False)
    return float(move)


def _reach_all(clouds: list["_Cloud"], x: Floats, near: bool) -> list[Floats]:
    if all(len(x) * len(cloud.y) <= FEW_PAIRS for cloud in clouds):
        return [cloud.reach(x, near) for cloud in clouds]
    return map_over_threads(lambda cloud: cloud.reach(x, near), clouds)


class _Cloud:
    """One cloud without its points of weight zero, and the last plan to it."""

    plan: tuple[Indices, Indices, Floats]
    g: Floats

    def __init__(self, y: Floats, b: Floats, rounding: float) -> None:
        self.kept, self.rounding = np.flatnonzero(b), rounding
        if y.shape[1] == 1:
            self.kept = self.kept[np.argsort(y[self.kept, 0], kind="stable")]
        self.y, self.b = y[self.kept], b[self.kept] / b.sum()

    def reach(self, x: Floats, near: bool) -> Floats:
        """The mean place to which each point's mass goes. ``x`` may be ``near`` the last."""
        with np.errstate(all="ignore"):  # Another thread has the default settings.
            rows, columns, masses = self._sort(x) if x.shape[1] == 1 else self._pivot(x, near)
            self.plan, terms = (rows, self.kept[columns], masses), masses[:, None] * self.y[columns]
            return np.asarray(len(x) * library(x).scatter_add(rows, terms, len(x)))

    def _sort(self, x: Floats) -> tuple[Indices, Indices, Floats]:
        levels: Floats = np.arange(1, len(x) + 1) / len(x)
        rows, columns, masses = map(np.asarray, monotone_plan(levels, np.cumsum(self.b)))
        return np.argsort(x[:, 0], kind="stable")[rows], columns, masses

    def _pivot(self, x: Floats, near: bool) -> tuple[Indices, Indices, Floats]:
        a = np.full(len(x), 1 / len(x))
        cost = between(
            x, self.y, self.b, metric="sqeuclidean", stream=len(x) * len(self.y) > MANY_PAIRS
        )
        vertex = solve_by_rows(cost, a, self.b, self.rounding, self.g if near else None)
        self.g = vertex.g
        return vertex[:3]


# Steps with entropic plans, on the arrays' own device.
#
# The plain step is one of gradient descent on the objective, which is nearly flat along moves that
# are shorter than the blur. So L-BFGS proposes the steps, and one that raises the objective is
# taken back.

# Points that start at one place are drawn apart by about this share of the radius.
NUDGE = 0.01
# The objective is known to about this many roundings of the costs.
ROUNDINGS = 16
# A plan's error moves the points by a few times as much, so plans are solved to this share of tol,
# unless that is less than so many roundings.
SHARPER, FINEST = 0.1, 200


class _Visit(NamedTuple):
    """What the plans from some points tell."""

    x: Array
    move: Array  # The plain step.
    value: Array
    g: Array  # (..., k, n)
    misplaced: Array  # The largest error of a plan that has weight.


class _Descent(NamedTuple):
    best: _Visit
    memory: History
    steps: Array
    running: Array


def settle_softly(stack: Stack, x: Array, eps: Array, *, options: Options) -> tuple[Array, ...]:
    """The points at rest, their last move over the radius, and the error of their plans."""
    lib = library(x)
    first = _visit(stack, _apart(x, stack.radius), eps, None, options)
    steps = lib.xp.ones_like(eps, dtype=lib.xp.int32)
    memory = LBFGS().begin(_flat(x))
    state = _Descent(first, memory, steps, _is_restless(stack, first, steps, options))
    best = lib.loop(functools.partial(_descend, options), (stack, eps), state).best
    return best.x + best.move, length(best.move) / stack.radius, best.misplaced


def step_softly(
    stack: Stack, x: Array, eps: Array, *, options: Options, steps: int
) -> tuple[Array, Array]:
    """The points after so many plain steps, with their derivative, and the plans' worst error."""
    lib = library(x)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, g, misplaced = state
        visit = _visit(stack, x, eps, g, options)
        return x + visit.move, visit.g, lib.xp.maximum(misplaced, visit.misplaced)

    start = _apart(x, lib.constant(stack).radius), *map(lib.xp.zeros_like, (stack.a, eps))
    x, _, misplaced = lib.repeat(steps, step, start)
    return x, misplaced


def _apart(x: Array, radius: Array) -> Array:
    """Equal points have equal rows in every entropic plan, so no step would ever part them."""
    lib, (size, d) = library(x), x.shape[-2:]
    xp, noise = lib.xp, np.random.default_rng(0).standard_normal((size + 1, d)) / d**0.5
    nudges = lib.from_numpy(noise, x, x.dtype)
    keys = lib.dot(x, nudges[-1, :])[..., 0]
    order = xp.argsort(keys, axis=-1)
    ranked = xp.take_along_axis(x, order[..., None], axis=-2)
    repeats = xp.all(ranked == xp.roll(ranked, 1, axis=-2), axis=-1)
    repeats = xp.take_along_axis(repeats, xp.argsort(order, axis=-1), axis=-1)
    return xp.where(repeats[..., None], x + NUDGE * radius[..., None] * nudges[:-1, :], x)


def _visit(stack: Stack, x: Array, eps: Array, g: Array | None, options: Options) -> _Visit:
    lib, (y, b, weights) = library(x), stack
    xp, size, each = lib.xp, x.shape[-2], weights.shape
    sources = xp.broadcast_to(x[..., None, :, :], (*each, *x.shape[-2:]))
    stream = is_better_streamed(sources, y, "sqeuclidean")
    cost = between(sources, y, b, metric="sqeuclidean", stream=stream)
    plain = Problem.between(cost, lib.full((*each, size), 1 / size, x), b)
    problem = Entropic.of(plain, xp.broadcast_to(eps[..., None], (*each, 1)))
    tol = max(SHARPER * options.tol, min(options.tol, FINEST * ulp(x)))
    inner = Options(tol, MAX_ITER, options.warn)
    scaling, errors, *_ = run_detached(solve, problem, g, options=inner)
    reached = stack.mean(Converged(problem, scaling, inner).averages(y, side=ROWS))
    value = lib.dot(weights, problem.dual_value(scaling.softmin, scaling.g)[..., 0])
    misplaced = lib.largest(xp.where(weights == 0, 0.0, errors[..., 0]))
    return _Visit(x, reached - x, value, scaling.g, misplaced)


def _descend(options: Options, given: tuple[Stack, Array], state: _Descent) -> _Descent:
    (stack, eps), (old, memory, steps, running) = given, state
    lib, radius = library(eps), stack.radius
    xp, plain = lib.xp, _flat(old.move) / radius
    step = quasi_newton_step(memory, xp.ones_like(plain), plain)
    new = _visit(stack, old.x + xp.reshape(step * radius, old.x.shape), eps, old.g, options)
    noise = ROUNDINGS * ulp(eps) * (radius**2 + xp.abs(old.value))
    accepted = (new.value <= old.value + noise) | (memory.length < SHORTEST)
    memory = remember(memory, step, plain - _flat(new.move) / radius, accepted)
    best = lib.select(accepted & running, new, old)
    return _Descent(
        best, memory, steps + 1, running & _is_restless(stack, best, steps + 1, options)
    )


def _is_restless(stack: Stack, visit: _Visit, steps: Array, options: Options) -> Array:
    """Plans that miss tol would not tell when the points rest, and each takes long to give up."""
    moving = length(visit.move) > options.tol * stack.radius
    return moving & (visit.misplaced <= options.tol) & (steps < options.max_iter)


def _flat(x: Array) -> Array:
    return library(x).xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


class Free(NamedTuple):
    stack: Stack
    init: Array | None  # (..., size, d)
    size: int
    eps: Array | None  # None for exact plans.
    rounding: float  # The share of the mass that is put down to rounding.


def run_free(problem: Free, options: Options, iters: int | None) -> Array:
    lib, eps = library(problem.stack.y), problem.eps
    stack, mean, x = lib.compiled(_start, problem.stack, problem.init, size=problem.size)
    zero = lib.full((*x.shape[:-2], 1), 0.0, x)
    if eps is None:
        tol, steps = (options.tol, options.max_iter) if iters is None else (0.0, iters)
        x, move = settle_exactly(stack, x, tol=tol, steps=steps, rounding=problem.rounding)
        errors = move if iters is None else 0 * move, zero
    elif iters is None:
        x, move, misplaced = run_detached(settle_softly, stack, x, eps, options=options)
        advice = "Pass iters= to differentiate through plain steps, or eps=0, or stop the gradient."
        x = without_derivative("a converged entropic free barycenter", x, (stack, eps), advice)
        errors = move, misplaced
    else:
        x, misplaced = lib.compiled(step_softly, stack, x, eps, options=options, steps=iters)
        errors = zero, misplaced
    if options.warn:
        failed = ~(lib.xp.maximum(*errors) <= options.tol)
        x = warn_or_nan(x, failed, functools.partial(warn_if_restless, options), *errors)
    return x + mean


def _start(stack: Stack, init: Array | None, *, size: int) -> tuple[Stack, Array, Array]:
    """The centred clouds, their mean, and the first points, which are centred and constant."""
    lib, (stack, mean) = library(stack.y), stack.centred()
    x = lib.constant(stack).sample(size) if init is None else lib.constant(init)
    return stack, mean, x - lib.xp.mean(x, axis=-2, keepdims=True)
