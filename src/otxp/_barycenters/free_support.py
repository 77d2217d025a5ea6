"""The barycenter of clouds, as points of equal weight that are free to move.

A plain step solves for the plan from the points to each cloud, and moves each point to the mean of
where its mass goes (Cuturi and Doucet, 2014). Exact plans are found on the host, and only plain
steps are taken with them. Entropic plans are found on the arrays' device. There the plain step is
one of gradient descent on an objective that is nearly flat along moves shorter than the blur, so
the Sinkhorn solver's L-BFGS proposes the steps.
"""

import functools
from typing import NamedTuple

import numpy as np

from .._backend import Array, Host, arange, library, tree_map, ulp
from .._compiled import run_detached
from .._compiled.threads import map_over_threads
from .._core.entries import drawn
from .._core.problem import ROWS, Problem
from .._costs.cloud import between, is_better_streamed
from .._costs.metrics import sqeuclidean
from .._errors import share_of, warn_or_nan, warn_unconverged, without_derivative
from .._exact.line import monotone_plan
from .._exact.solve import is_searched, solve_one
from .._exact.vertex import Floats, Indices
from .._sinkhorn.acceleration import LBFGS, SHORTEST, History, quasi_newton_step, remember
from .._sinkhorn.coupling import Converged
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.solve import solve
from .fixed_support import flat

# The first points are taken from equal parts of a cloud's mass, at this place within each part. It
# is far from any simple fraction, so that rounding does not choose between points of equal weight.
PLACE_IN_PART = 0.381966
# After a move of up to this share of the radius, the last duals are a better guess than a presolve.
SHORT_MOVE = 0.2
# Up to this many pairs, an exact plan takes no longer than handing it to another thread.
FEW_PAIRS = 2**12
# The simplex reads the cost several times, so up to this many pairs it is stored, in 32 MB.
MANY_PAIRS = 2**22
# Points that start at the same place are moved apart by about this share of the radius.
JITTER = 0.01
# The entropic objective is known to about this many roundings of the costs.
ROUNDINGS = 16
# An entropic plan's error moves the points by a few times as much. So plans are solved to this
# share of tol, unless that is less than so many roundings.
INNER_TOL, FEWEST_ROUNDINGS = 0.1, 200
# Each entropic plan gets as many iterations as `sinkhorn` allows by default.
INNER_ITERATIONS = 10_000

Plans = tuple[Array, Array, Array]  # Rows, columns and masses, each (..., k, size + n - 1).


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

        Shifting a cloud changes no plan for squared distances, but an offset costs digits.
        """
        lib, present = library(self.y), self.a[..., None] > 0
        means = lib.constant(lib.matmul(self.a[..., None, :], self.y))
        return self._replace(y=lib.xp.where(present, self.y - means, 0.0)), self.mean(means)

    @property
    def radius(self) -> Array:
        """The root mean square norm of the centred points, (..., 1). It is 1 if all are 0."""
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
        levels = (arange(size, a, a.dtype) + PLACE_IN_PART) / size
        index = drawn(a, xp.broadcast_to(levels, (*a.shape[:-1], size)))
        return xp.take_along_axis(y, xp.where(index < 0, 0, index)[..., None], axis=-2)


class Free(NamedTuple):
    """A checked problem."""

    stack: Stack
    init: Array | None  # (..., size, d)
    size: int
    eps: Array | None  # None for exact plans.
    rounding: float  # The share of the mass that is put down to rounding.


def run_free(problem: Free, options: Options, iters: int | None) -> Array:
    """The barycenter's points, with their derivative where they have one."""
    lib, eps = library(problem.stack.y), problem.eps
    stack, mean, x = lib.compiled(_start, problem.stack, problem.init, size=problem.size)
    zero = lib.full((*x.shape[:-2], 1), 0.0, x)
    if eps is None:
        tol, steps = (options.tol, options.max_iter) if iters is None else (0.0, iters)
        x, move = _solve_exactly(stack, x, tol=tol, steps=steps, rounding=problem.rounding)
        errors = move if iters is None else 0 * move, zero
    elif iters is None:
        x, move, plan_error = run_detached(_solve_entropic, stack, x, eps, options=options)
        advice = (
            "Pass iters= to differentiate through a fixed number of steps, or pass eps=0, or stop "
            "the gradient."
        )
        x = without_derivative("a converged entropic free barycenter", x, (stack, eps), advice)
        errors = move, plan_error
    else:
        x, plan_error = lib.compiled(
            _unrolled_entropic, stack, x, eps, options=options, steps=iters
        )
        errors = zero, plan_error
    if options.warn:
        failed = ~(lib.xp.maximum(*errors) <= options.tol)
        x = warn_or_nan(x, failed, functools.partial(_warn_if_unconverged, options), *errors)
    return x + mean


def _start(stack: Stack, init: Array | None, *, size: int) -> tuple[Stack, Array, Array]:
    """The centred clouds, their mean, and the first points, which are centred and constant."""
    lib, (stack, mean) = library(stack.y), stack.centred()
    x = lib.constant(stack).sample(size) if init is None else lib.constant(init)
    return stack, mean, x - lib.xp.mean(x, axis=-2, keepdims=True)


def _rms(move: Array) -> Array:
    """The root mean square of the points' moves (..., size, d), as (..., 1)."""
    lib = library(move)
    return lib.xp.sqrt(lib.total(lib.dot(move, move)[..., 0]) / move.shape[-2])


def _warn_if_unconverged(options: Options, move: Host, plan_error: Host) -> None:
    """``move`` is the _rms of the last step, as a share of the clouds' radius."""
    failed = ~((move <= options.tol) & (plan_error <= options.tol))
    if not failed.any():
        return
    if np.isnan(move + plan_error).any():
        found = "gave NaN. Look for NaN, overflow or bad weights"
    elif np.max(plan_error) > options.tol:
        found = (
            f"found plans only to the error {np.max(plan_error):.2g}. Raise eps or tol, or pass "
            "eps=0"
        )
    else:
        found = (
            f"stopped while its points still moved by {np.max(move):.2g} of the clouds' radius. "
            f"Raise tol, or max_iter (now {options.max_iter})"
        )
    warn_unconverged(f"With tol={options.tol:g}, the free barycenter{share_of(failed)} {found}.")


def _solve_exactly(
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
    masses = without_derivative(
        "an exact free barycenter with respect to the weights a", masses, stack.a, advice
    )
    return lib.compiled(_destinations, stack, (rows, columns, masses), size=size), move


def _blank(a: Array, *, size: int) -> tuple[Plans, Array]:
    """Arrays with the shapes and dtypes of the results of `_on_host`."""
    lib, (*batch, k, n) = library(a), a.shape
    masses = lib.full((*batch, k, size + n - 1), 0.0, a)
    index = lib.xp.zeros_like(masses, dtype=arange(0, a).dtype)
    return (index, index, masses), masses[..., 0, :1]


def _destinations(stack: Stack, plans: Plans, *, size: int) -> Array:
    """The points after a plain step with these plans."""
    lib, (rows, columns, masses) = library(stack.y), plans
    reached = lib.xp.take_along_axis(stack.y, columns[..., None], axis=-2)
    return size * stack.mean(lib.scatter_add(rows, masses[..., None] * reached, size))


def _on_host(
    stack: Stack, starts: Floats, *, tol: float, steps: int, rounding: float, traced: bool
) -> tuple[Plans, Floats]:
    """The last plans and the last move of each problem of the batch."""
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
        moves[index] = _exact_steps(clouds, weights, starts[index] / radius[index], tol, steps)
        for j, cloud in enumerate(clouds):
            for whole, part in zip((rows, columns, masses), cloud.plan, strict=True):
                whole[index][j, : len(part)] = part
    return (rows, columns, masses), moves


def _exact_steps(
    clouds: list["_Cloud"], weights: Floats, x: Floats, tol: float, steps: int
) -> float:
    """Take steps, in units of the radius, until one moves by at most tol. Return its _rms."""
    move, last = np.inf, x
    weighted = [cloud for cloud, weight in zip(clouds, weights, strict=True) if weight > 0]
    for _ in range(steps):
        reached = _all_targets(weighted, x, move <= SHORT_MOVE)
        last, x = x, np.tensordot(weights[weights > 0], reached, 1)
        if (move := np.asarray(_rms(x - last)).item()) <= tol:
            break
    # The derivative with respect to a weight of zero needs that cloud's plan too.
    _all_targets([cloud for cloud in clouds if cloud not in weighted], last, False)
    return float(move)


def _all_targets(clouds: list["_Cloud"], x: Floats, near: bool) -> list[Floats]:
    if all(len(x) * len(cloud.y) <= FEW_PAIRS for cloud in clouds):
        return [cloud.targets(x, near) for cloud in clouds]
    return map_over_threads(lambda cloud: cloud.targets(x, near), clouds)


class _Cloud:
    """One cloud without its points of weight zero, and the last plan to it."""

    plan: tuple[Indices, Indices, Floats]
    g: Floats

    def __init__(self, y: Floats, b: Floats, rounding: float) -> None:
        self.kept, self.rounding = np.flatnonzero(b), rounding
        if y.shape[1] == 1:
            self.kept = self.kept[np.argsort(y[self.kept, 0], kind="stable")]
        self.y, self.b = y[self.kept], b[self.kept] / b.sum()

    def targets(self, x: Floats, near: bool) -> Floats:
        """The mean of where each point's mass goes. ``near`` says that ``x`` has moved little."""
        with np.errstate(all="ignore"):  # A worker thread has NumPy's default settings.
            rows, columns, masses = self._sort(x) if x.shape[1] == 1 else self._pivot(x, near)
            self.plan, terms = (rows, self.kept[columns], masses), masses[:, None] * self.y[columns]
            return np.asarray(len(x) * library(x).scatter_add(rows, terms, len(x)))

    def _sort(self, x: Floats) -> tuple[Indices, Indices, Floats]:
        levels: Floats = np.arange(1, len(x) + 1) / len(x)
        rows, columns, masses = map(np.asarray, monotone_plan(levels, np.cumsum(self.b)))
        return np.argsort(x[:, 0], kind="stable")[rows], columns, masses

    def _pivot(self, x: Floats, near: bool) -> tuple[Indices, Indices, Floats]:
        (n, d), m = x.shape, len(self.y)
        stream = n * m > MANY_PAIRS or is_searched(n, m, d, sqeuclidean)
        cost, a = between(x, self.y, self.b, metric="sqeuclidean", stream=stream), np.full(n, 1 / n)
        vertex = solve_one(cost, a, self.b, self.rounding, self.g if near else None)
        self.g = vertex.g
        return vertex[:3]


class _Iterate(NamedTuple):
    """Points, and what the entropic plans from them give."""

    x: Array
    move: Array  # The plain step.
    value: Array
    g: Array  # (..., k, n)
    plan_error: Array  # The largest error of a plan that has weight.


class _Descent(NamedTuple):
    best: _Iterate
    memory: History
    steps: Array
    running: Array


def _solve_entropic(stack: Stack, x: Array, eps: Array, *, options: Options) -> tuple[Array, ...]:
    """The converged points, their last move over the radius, and the error of their plans."""
    lib, radius = library(x), stack.radius
    first = _evaluate(stack, _apart(x, radius), eps, None, options)
    steps = lib.xp.ones_like(eps, dtype=lib.xp.int32)
    memory = LBFGS().begin(flat(x))
    state = _Descent(first, memory, steps, _goes_on(radius, first, steps, options))
    best = lib.loop(functools.partial(_lbfgs_step, options), (stack, radius, eps), state).best
    return best.x + best.move, _rms(best.move) / radius, best.plan_error


def _unrolled_entropic(
    stack: Stack, x: Array, eps: Array, *, options: Options, steps: int
) -> tuple[Array, Array]:
    """The points after so many plain steps, with their derivative, and the plans' worst error."""
    lib = library(x)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, g, plan_error = state
        iterate = _evaluate(stack, x, eps, g, options)
        return x + iterate.move, iterate.g, lib.xp.maximum(plan_error, iterate.plan_error)

    start = _apart(x, lib.constant(stack).radius), *map(lib.xp.zeros_like, (stack.a, eps))
    x, _, plan_error = lib.repeat(steps, step, start)
    return x, plan_error


def _apart(x: Array, radius: Array) -> Array:
    """Move equal points apart. They have equal rows in every entropic plan, so no step would."""
    lib, (size, d) = library(x), x.shape[-2:]
    xp, noise = lib.xp, np.random.default_rng(0).standard_normal((size + 1, d)) / d**0.5
    directions = lib.from_numpy(noise, x, x.dtype)
    # Sorting by a random projection brings equal points next to each other.
    keys = lib.dot(x, directions[-1, :])[..., 0]
    order = xp.argsort(keys, axis=-1)
    ranked = xp.take_along_axis(x, order[..., None], axis=-2)
    repeats = xp.all(ranked == xp.roll(ranked, 1, axis=-2), axis=-1)
    repeats = xp.take_along_axis(repeats, xp.argsort(order, axis=-1), axis=-1)
    return xp.where(repeats[..., None], x + JITTER * radius[..., None] * directions[:-1, :], x)


def _evaluate(stack: Stack, x: Array, eps: Array, g: Array | None, options: Options) -> _Iterate:
    lib, (y, b, weights) = library(x), stack
    xp, size, each = lib.xp, x.shape[-2], weights.shape
    sources = xp.broadcast_to(x[..., None, :, :], (*each, *x.shape[-2:]))
    stream = is_better_streamed(sources, y, "sqeuclidean")
    cost = between(sources, y, b, metric="sqeuclidean", stream=stream)
    plain = Problem.between(cost, lib.full((*each, size), 1 / size, x), b)
    problem = Entropic.of(plain, xp.broadcast_to(eps[..., None], (*each, 1)))
    tol = max(INNER_TOL * options.tol, min(options.tol, FEWEST_ROUNDINGS * ulp(x)))
    inner = Options(tol, INNER_ITERATIONS, options.warn)
    scaling, errors, *_ = run_detached(solve, problem, g, options=inner)
    reached = stack.mean(Converged(problem, scaling, inner).averages(y, side=ROWS))
    value = lib.dot(weights, problem.dual_value(scaling.softmin, scaling.g)[..., 0])
    plan_error = lib.largest(xp.where(weights == 0, 0.0, errors[..., 0]))
    return _Iterate(x, reached - x, value, scaling.g, plan_error)


def _lbfgs_step(options: Options, given: tuple[Stack, Array, Array], state: _Descent) -> _Descent:
    """One step of L-BFGS. If it raises the objective, it is rejected and the next is shorter."""
    (stack, radius, eps), (old, memory, steps, running) = given, state
    lib = library(eps)
    xp, plain = lib.xp, flat(old.move) / radius
    step = quasi_newton_step(memory, xp.ones_like(plain), plain)
    new = _evaluate(stack, old.x + xp.reshape(step * radius, old.x.shape), eps, old.g, options)
    noise = ROUNDINGS * ulp(eps) * (radius**2 + xp.abs(old.value))
    accepted = (new.value <= old.value + noise) | (memory.length < SHORTEST)
    memory = remember(memory, step, plain - flat(new.move) / radius, accepted)
    best = lib.select(accepted & running, new, old)
    return _Descent(best, memory, steps + 1, running & _goes_on(radius, best, steps + 1, options))


def _goes_on(radius: Array, iterate: _Iterate, steps: Array, options: Options) -> Array:
    """Stop if a plan has not reached tol: its step means little, and the next would fail too."""
    moving = _rms(iterate.move) > options.tol * radius
    return moving & (iterate.plan_error <= options.tol) & (steps < options.max_iter)
