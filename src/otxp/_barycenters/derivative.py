"""The implicit derivative of a converged barycenter.

At the solution, all the stack's marginals are equal. Linearising that condition gives one symmetric
system, `Saddle`, for the moves of all the potentials. The Sinkhorn solver's conjugate gradients
solve it. The marginals are linearised as masses, and not as logs: a debiased barycenter may be
empty at a cell whose logs never agree, and such a cell stays empty.

A solve that is good enough for the histogram need not be for its derivative. So it is continued
first, in ways that depend on the inputs that the derivative follows:

- for the weights, until the plans of measures of little weight have converged too;
- when debiasing, to a much smaller error and in float64;
- otherwise for the measures, until the potentials of nearly empty cells are right.
"""

import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from .._backend import (
    Array,
    Host,
    Record,
    arange,
    eye,
    leaves,
    library,
    may_differentiate,
    namespace,
    recast,
    replace,
    ulp,
    vecmat,
)
from .._backend.tree import T
from .._compiled import run_detached
from .._core.arithmetic import safe_divide, smallest_factor
from .._core.cost import Kernel, absorption_threshold
from .._errors import warn_or_nan, warn_unconverged, without_derivative
from .._sinkhorn.acceleration import Anderson
from .._sinkhorn.linear import (
    FLATTEST,
    LARGEST_BIAS,
    Limit,
    System,
    checked_solve,
    conjugate_gradients,
    ridge,
)
from .._sinkhorn.loop import Method, Point, begin, drive
from .._sinkhorn.problem import Options
from .._sinkhorn.scaling import c_transform, negligible
from .fixed_support import (
    TOLERATED_RISE,
    Averaged,
    Barycentric,
    by_measure,
    flat,
    resume,
    step_in_logs,
)

Inputs = tuple[Barycentric, Averaged]

# The error to which a debiased barycenter is solved for a derivative. At 1e-8, the solve for
# measures as narrow as a cell may still be on a plateau, with derivatives that are percents off.
DEBIASED_TOL = 1e-10
# The potential of a light cell has settled once a step moves it by less than this, in units of eps.
SETTLED = 1e-3
# Up to this many unknowns, in all measures together, the preconditioner is the matrix itself.
DIRECT = 256
# The tolerance of the extra linear solves, which only estimate an error.
ESTIMATE_TOL = 1e-3
# The largest estimated share of a debiased derivative that may be lost. True errors are a few times
# the estimate.
LARGEST_LOSS = LARGEST_BIAS / 4

NO_FLOAT64 = (
    "The derivative of a debiased barycenter with respect to eps or the cost is inexact without "
    "float64, because it is a small difference of large terms. Enable float64 (in JAX, "
    "jax_enable_x64), or pass iters= or debias=False."
)


class _Moving(NamedTuple):
    """Which inputs a derivative follows. Each needs precautions of its own."""

    measures: bool
    cost: bool  # Or eps.


def implicit_barycenter(problem: Barycentric, found: Averaged, options: Options) -> Array:
    """The histogram that was found, with its derivative with respect to the problem."""
    lib = library(found.g)
    if not may_differentiate(problem):
        return found.barycenter
    rule = functools.partial(_rule, options._replace(progress=False))
    return lib.with_derivative(rule, found.barycenter, (problem, found))


def _rule(options: Options, value: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """The rule for `Library.with_derivative`. The factor ``one`` refuses a second derivative."""
    lib, given = library(value), inputs[0]
    problem, found = lib.constant(inputs)
    advice = "Pass iters= to differentiate through that many steps."
    one = without_derivative(
        "a converged barycenter's derivative", lib.xp.ones_like(lib.constant(value)), given, advice
    )

    def moved(inputs: Inputs) -> Array:
        near, posed, settled = inputs[0], problem, found
        there, here = near.stack, given.stack
        moving = _Moving(
            _differ(there.a, here.a), _differ((there.cost, there.eps), (here.cost, here.eps))
        )
        if _differ(near.weights, given.weights):
            equal = lib.xp.full_like(posed.weights, 1 / posed.weights.shape[-1])
            posed = replace(posed, error_weights=equal)
            settled = run_detached(resume, posed, found, options=options)
            if options.warn:
                warn = functools.partial(_warn_if_unsettled, options)
                failed = ~(settled.error <= options.tol)
                settled = warn_or_nan(settled, failed, warn, found.error, settled.error)
        if moving.measures or problem.debiased or here.relaxed:
            posed, near, settled = _widened(posed), _widened(near), _in_widest(settled, settled.g)
        g, fine = settled.g, options
        if problem.debiased:
            g, fine = _refined(posed, settled, options)
            if moving.cost and options.warn and g.dtype == lib.xp.float32:
                warn_unconverged(NO_FLOAT64)
        response = lib.compiled(_response, posed, g, near, options=fine, moving=moving)
        return one * lib.xp.astype(response, value.dtype)

    return moved


def _in_widest(tree: T, like: Array) -> T:
    return recast(tree, like.dtype, library(like).floats(like)[1])


def _widened(problem: Barycentric) -> Barycentric:
    """The problem in the widest float, with masses that are 1 to its last digit."""
    lib, problem = library(problem.weights), _in_widest(problem, problem.weights)
    stack, weights = problem.stack, problem.weights
    k, a = weights.shape[-1], stack.a
    a = lib.xp.concat([a[..., :k, :] / lib.total(a[..., :k, :]), a[..., k:, :]], axis=-2)
    stack = stack.on(stack.cost, a, stack.b)
    return replace(problem, stack=stack, weights=weights / lib.total(weights))


def _refined(wide: Barycentric, found: Averaged, options: Options) -> tuple[Array, Options]:
    """Potentials that are good enough for a debiased derivative, and the linear solve's options.

    Undoing the blur magnifies the solver's error, and the derivative magnifies it again.
    """
    rounding = ulp(wide.weights)
    tol = min(options.tol, max(DEBIASED_TOL, 8 * rounding))
    further = run_detached(resume, wide, found, options=options._replace(tol=tol))
    g = library(found.g).select(further.error < found.error, further.g, found.g)
    if options.warn:
        needed = math.sqrt(tol * options.tol)
        warn = functools.partial(_warn_if_unrefined, options, needed)
        g = warn_or_nan(g, ~(further.error <= needed), warn, found.error, further.error)
    return g, options._replace(tol=min(options.tol, max(options.tol / 100, 1e3 * rounding)))


def _differ(near: object, given: object) -> bool:
    """Whether a derivative follows any of these arrays. The others reach `moved` as they are."""
    return any(x is not y for x, y in zip(leaves(near), leaves(given), strict=True))


def _response(
    problem: Barycentric, g: Array, near: Barycentric, *, options: Options, moving: _Moving
) -> Array:
    """A function of ``near`` with the barycenter's derivative."""
    lib, k = library(g), problem.weights.shape[-1]
    xp, g, lift, empty = lib.xp, by_measure(problem, g), None, None
    if moving.measures and not problem.debiased:
        g, lift, empty, error = run_detached(_settle_light_cells, problem, g, options=options)
        if options.warn:
            warn = functools.partial(_warn_if_light_cells_move, options)
            g = warn_or_nan(g, error > SETTLED, warn, error)
    G = problem.stacked(g)
    # With other weights or rho, the potentials would have another centre, which would change d. The
    # factors v are 1, and their derivative cancels that.
    drift = near.centre(g - problem.centre(g)) / problem.eps[..., None]
    v = xp.broadcast_to(xp.exp(lib.constant(drift) - drift), g.shape)
    if problem.debiased:
        v = xp.concat([v, xp.ones_like(drift)], axis=-2)
    plans = _plans(near, G, v)
    fixed = lib.constant(plans)
    change, mean = plans.sums - fixed.sums, problem.mean(fixed.sums)
    if (log_parts := near.log_parts(g)) is not None:
        parts = xp.concat([xp.exp(log_parts), v[..., k:, :]], axis=-2)
        change = change - mean * (parts - lib.constant(parts))
    if moving.measures and options.warn:
        # The share of each light entry's mass that goes to cells where the barycenter is empty.
        empty = _is_light(_wanted(problem, fixed), options) if empty is None else empty
        lost = safe_divide(fixed.kernel.rows(xp.astype(empty, v.dtype) * lib.constant(v)), fixed.s)
        asked = _is_light(problem.stack.a[..., :k, :], options) & (problem.weights[..., None] > 0)
        lost = lib.largest(xp.where(asked, lost[..., :k, :], 0.0))
        biased = xp.any(lost > LARGEST_BIAS, axis=-2)
        change = warn_or_nan(change, biased, _warn_if_undetermined, lost)
    visible = fixed if lift is None else _plans(problem, G + lift, lib.constant(v))
    system = _linearised(problem, G, visible, options, moving)
    d_mean, d_log_d = system.response(change)
    if not (problem.debiased and problem.stack.relaxed):
        return d_mean[..., 0, :]
    log_mean = xp.log(lib.at_least(mean, smallest_factor(mean) ** 2))
    histogram = near.histogram(log_mean, G[..., k:, :] / near.eps[..., None])
    d_log = problem.damping * d_mean / system.top**2 + problem.power * d_log_d
    return (histogram + lib.constant(histogram) * d_log)[..., 0, :]


class _Plans(NamedTuple):
    kernel: Kernel
    s: Array  # K v
    u: Array  # The rows' factors.
    sums: Array  # The measures' column sums, then d K d.
    d: Array | None


def _plans(problem: Barycentric, G: Array, v: Array) -> _Plans:
    """The plans with the best rows, whose columns have the potentials G and the factors v."""
    lib, stack, k = library(G), problem.stack, problem.weights.shape[-1]
    F = run_detached(c_transform, stack, G)
    kernel = stack.cost.kernel(F, G, stack.eps)
    rows = problem.rows(F)
    s, t = kernel.sweep(v, rows)
    sums, d = v * t, None
    if problem.debiased:
        d = lib.xp.exp(lib.at_most((G - F) / stack.eps, absorption_threshold(G))[..., k:, :])
        sums = lib.xp.concat([sums[..., :k, :], d * s[..., k:, :]], axis=-2)
    return _Plans(kernel, s, rows(s), sums, d)


def _wanted(problem: Barycentric, plans: _Plans) -> Array:
    """What the stack's marginals are at the solution. Without rho, that is one row for all."""
    mean, k = problem.mean(plans.sums), problem.weights.shape[-1]
    if not problem.stack.relaxed:
        return mean
    columns = plans.sums[..., :k, :]
    return namespace(mean).concat([columns, mean], axis=-2) if problem.debiased else columns


def _floor(barycenter: Array) -> Array:
    """A mass that a kernel can resolve, but that is only rounding if every cell gains it."""
    return negligible(barycenter) + ulp(barycenter) / barycenter.shape[-1]


def _is_light(barycenter: Array, options: Options) -> Array:
    """The cells that are so light that a mistake there would not show in any error."""
    return barycenter < options.tol * library(barycenter).largest(barycenter)


class _InLogs(Record):
    """The barycenter's iteration in the log domain, where no cell is too light to be seen.

    Its error is the largest move of a potential, in units of eps, beyond what rounding explains.
    """

    raises_eps_on_plateau: ClassVar[bool] = False
    problem: Barycentric
    g: Array

    @classmethod
    def absorb(cls, problem: Barycentric, g: Array, eps: Array) -> "_InLogs":
        return cls(problem, g)

    def evaluate(self, z: Array) -> Point[tuple[Array, Array]]:
        lib, problem = library(z), self.problem
        xp, g = lib.xp, self.g + problem.eps * z
        move, log_mean = step_in_logs(problem, by_measure(problem, g))
        move = xp.where(xp.isfinite(log_mean), move, 0.0)
        sizes = xp.abs(by_measure(problem, g / problem.eps)) + xp.abs(move)
        excess = lib.at_least(xp.abs(move) - 8 * ulp(z) * lib.largest(sizes), 0.0)
        error = lib.largest(flat(xp.where(problem.weights[..., None] > 0, excess, 0.0)))
        return Point(
            z, flat(move), xp.ones_like(z), error, (g + problem.eps * flat(move), log_mean)
        )

    def improves(self, old: Point[tuple[Array, Array]], new: Point[tuple[Array, Array]]) -> Array:
        return new.error < TOLERATED_RISE * old.error

    def next_potential(self, point: Point[tuple[Array, Array]], eps: Array) -> Array:
        return point.sums[0]

    def result(self, point: Point[tuple[Array, Array]]) -> Array:
        return point.sums[1]


def _settle_light_cells(
    problem: Barycentric, g: Array, *, options: Options
) -> tuple[Array, Array, Array, Array]:
    """Correct the potentials of nearly empty cells, where mass that is added to a measure may go.

    Also return what must be added to the potentials for a kernel to resolve those cells, which
    cells are below the `_floor`, and the error that remains.
    """
    xp, eps = namespace(g), problem.eps
    method, aim = Method(_InLogs.absorb, Anderson()), Options(SETTLED, options.max_iter)
    state = drive(method, problem, begin(method, flat(g), eps, eps, problem.mean(g), aim), aim)
    g, reached = by_measure(problem, state.g), xp.isfinite(state.result)
    log_mass, log_parts = xp.where(reached, state.result, -xp.inf), problem.log_parts(g)
    log_mass = log_mass if log_parts is None else log_mass + log_parts
    lack = xp.log(_floor(xp.exp(log_mass))) - log_mass
    lift = xp.where(reached & (lack > 0), eps[..., None] * lack, 0.0)
    return g, lift, lack > 0, state.error


def _linearised(
    problem: Barycentric, G: Array, plans: _Plans, options: Options, moving: _Moving
) -> "Saddle":
    """The system at these plans."""
    lib, k = library(G), problem.weights.shape[-1]
    xp, wanted, floor = lib.xp, _wanted(problem, plans), _floor(problem.mean(plans.sums))
    mass = mean = lib.at_least(wanted, floor)
    shares, left = problem.weights[..., None], xp.sqrt(safe_divide(plans.u, plans.s))
    stiffness = own_diagonal = light = None
    if problem.stack.relaxed:
        mean, stiffness = problem.mean(mass), problem.eps[..., None] / problem.rho
        shares, left = shares * mass[..., :k, :] / mean, left * xp.sqrt(problem.damping)
    sums = (plans.sums + (mass - wanted)) / mass
    slack = xp.zeros_like(sums)
    if problem.debiased:
        # The difference between d K d and the barycenter is added to the diagonal. At an empty
        # cell it is large, and keeps the cell empty. Elsewhere it is the solver's error, below
        # which no eigenvalue is known anyway. Cells near the floor are damped too, since their
        # many tiny eigenvalues would stall the solve.
        held = xp.abs(sums[..., k:, :] - 1) + floor / mean
        slack = xp.concat([slack[..., :k, :], held], axis=-2)
        log_square = 2 * (G[..., k:, :] - problem.half_diagonal) / problem.eps[..., None]
        own_diagonal = xp.exp(lib.at_most(log_square, absorption_threshold(G))) / mean
    elif moving.measures:
        light = xp.astype(xp.broadcast_to(_is_light(wanted, options), G.shape), G.dtype)
        light = flat(light if stiffness is None else light / (1 + stiffness))
    return Saddle(
        kernel=plans.kernel,
        left=left,
        right=1 / xp.sqrt(mass),
        top=xp.sqrt(mean),
        direct=G.shape[-2] * G.shape[-1] <= DIRECT,
        options=options,
        for_weights=moving.measures,
        for_cost=moving.cost,
        weights=problem.weights,
        roots=xp.sqrt(shares),
        stiffness=stiffness,
        sums=sums,
        slack=slack,
        light=light,
        d=plans.d,
        own_diagonal=own_diagonal,
    )


class Saddle(System):
    """The linear system for the moves of all the potentials.

    Measure k's potential moves by y_k + u, in units of eps, where the y_k have the weighted mean 0
    and u is the move of log d. Its plan's column sums move by H_k (y_k + u), and d K d by S u:

        H_k = diag(column sums) - P_k.T diag(1 / a_k) P_k,    S = diag(d K d) + diag(d) K diag(d).

    All must move alike. These equations are symmetric, as the Hessian of an objective that is
    convex in y and concave in u. Without debiasing there is no u.

    The unknowns are sqrt(weight x mass) y_k and, stacked behind them, sqrt(mass) u.
    The mass is the barycenter's, raised to the `_floor`; ``top`` is its root and
    ``right`` the inverse of that. ``for_weights`` says that the measures themselves move, and
    ``for_cost`` that the cost or eps does.

    With rho, each measure's mass is that of its own column sums, and ``top`` is the root of their
    mean. The second term of H_k is damped, and measure k's part falls by y_k eps / rho.

    Private methods take stacks of matrices (..., k or k + 1, m, columns).
    """

    static = (*System.static, "for_cost")
    limits = (
        Limit(
            LARGEST_BIAS,
            "The barycenter's derivative is inexact. The plans split the points into groups that "
            "exchange almost no mass, and the linear solve cannot resolve in {dtype} how mass "
            "would move between them. Raise eps, or use float64.",
        ),
        Limit(
            LARGEST_LOSS,
            "The derivative of the debiased barycenter is inexact: it depends on detail finer than "
            "the blur of eps, which is not determined at tol={tol} in {dtype}. "
            "Lower eps or tol, use float64, or pass debias=False.",
        ),
    )
    for_cost: bool
    kernel: Kernel
    left: Array  # P_k.T diag(1 / a_k) P_k is K.T diag(left^2) K.
    right: Array
    top: Array
    weights: Array
    roots: Array  # (..., k, 1 or m): of each measure's share in the mean of the masses.
    stiffness: Array | None  # eps / rho
    sums: Array  # The stack's marginals over the mass, which are 1 at the solution.
    light: Array | None  # The inverse diagonal, at unknowns too light to count in a residual.
    d: Array | None  # (..., 1, m): the factor of the rows that makes its kernel diag(d) K diag(d).
    own_diagonal: Array | None  # The diagonal of that matrix, over the mass.
    slack: Array  # What is added to the diagonal, besides the ridge. It damps the solution.
    forward: Array | None = None  # Whether the right-hand side is a tangent, not a cotangent.

    def response(self, change: Array) -> tuple[Array, Array]:
        """The moves of the mean column sums and of u, if the marginals move by ``change``."""
        lib, k = library(change), self.weights.shape[-1]
        xp, scaled = lib.xp, (self.right * change)[..., None]
        direct = xp.sqrt(self.weights)[..., None, None] * scaled[..., :k, :, :]
        rhs = flat(self._disagreement(direct, scaled[..., k:, :, :])[..., 0])
        pair = xp.stack([rhs, xp.zeros_like(rhs)], axis=-2)
        x = lib.solve_linear(_apply_crosswise, _solve_crosswise, self, pair)[..., 1, :]
        mean = vecmat(self.weights, change[..., :k, :]) - self.induced(x)
        return mean[..., None, :], -self.stacked(x)[..., k:, :, 0] / self.top

    def induced(self, x: Array) -> Array:
        """The move of the mean column sums, if the potentials move by ``x``."""
        columns, _ = self._moves(self.stacked(x))
        return (self.top * self._mean(columns)[..., 0])[..., 0, :]

    def mass_of(self, rhs: Array) -> Array:
        """The size of a right-hand side, as the mass by which the marginals disagree."""
        lib, k = library(rhs), self.weights.shape[-1]
        masses = self.top * lib.xp.abs(self.stacked(rhs)[..., 0])
        return lib.total(flat(self.roots * masses[..., :k, :])) + lib.total(
            flat(masses[..., k:, :])
        )

    def apply(self, x: Array) -> Array:
        return flat(self._times(self.stacked(x))[..., 0])

    def preconditioner(self) -> Array:
        """The matrix or its diagonal. Keeping the negative sign for u saves most iterations."""
        lib, k, (rows, m) = library(self.sums), self.weights.shape[-1], self.sums.shape[-2:]
        xp, batch = lib.xp, self.weights.shape[:-1]
        if self.direct:
            units = xp.reshape(eye(rows * m, self.sums), (rows, m, rows * m))
            matrix = self._times(xp.broadcast_to(units, (*batch, *units.shape)))
            return xp.reshape(matrix, (*batch, rows * m, rows * m))
        coupled = self.kernel.gram_diagonal(self.left, xp.broadcast_to(self.right, self.sums.shape))
        coupled = xp.sum(self.roots**2 * coupled[..., :k, :], axis=-2, keepdims=True)
        diagonal = xp.broadcast_to(lib.at_least(1 - coupled, FLATTEST**2), (*batch, k, m))
        diagonal = diagonal if self.stiffness is None else diagonal + self.stiffness
        if self.own_diagonal is not None:
            own = coupled + self.own_diagonal + self.slack[..., k:, :]
            diagonal = xp.concat([diagonal, -lib.at_least(own, FLATTEST)], axis=-2)
        return flat(diagonal)

    def losses(self, preconditioner: Array, x: Array, rhs: Array) -> tuple[Array, ...]:
        assert self.forward is not None
        solved = self, preconditioner, x, rhs, self.forward
        blocks = _ridge_share(*solved)
        return blocks, namespace(x).zeros_like(blocks) if self.d is None else _lost_detail(*solved)

    def stacked(self, x: Array) -> Array:
        return namespace(x).reshape(x, (*x.shape[:-1], *self.sums.shape[-2:], 1))

    def _mean(self, x: Array) -> Array:
        """The weighted mean of terms that already include the square root of their weight."""
        return namespace(x).sum(self.roots[..., None] * x, axis=-3, keepdims=True)

    def _centred(self, x: Array) -> Array:
        return x - self.roots[..., None] * self._mean(x)

    def _disagreement(self, columns: Array, own: Array) -> Array:
        """How far the measures' column sums are from their mean, and that from d K d."""
        if self.d is None:
            return self._centred(columns)
        return namespace(own).concat([self._centred(columns), self._mean(columns) - own], axis=-3)

    def _moves(self, x: Array) -> tuple[Array, Array]:
        """H_k (y_k + u), and S u without its slack."""
        xp, k, right = namespace(x), self.weights.shape[-1], self.right[..., None]
        y, u = self._centred(x[..., :k, :, :]), x[..., k:, :, :]
        x = y if self.d is None else xp.concat([y + self.roots[..., None] * u, u], axis=-3)
        rows = self.kernel.times(right * x)
        coupled = right * self.kernel.transposed_times(self.left[..., None] ** 2 * rows)
        own = u if self.d is None else u + (self.d / self.top)[..., None] * rows[..., k:, :, :]
        return (self.sums[..., None] * x - coupled)[..., :k, :, :], own

    def _times(self, x: Array) -> Array:
        lib, k = library(x), self.weights.shape[-1]
        xp, y, top = lib.xp, x[..., :k, :, :], self.top[..., None]
        # The mean of the y_k is free, and without rho so is a constant in each. They are held at 0.
        centred = self._centred(y)
        if self.stiffness is None:
            held = (y - centred) + top * xp.sum(top * centred, axis=-2, keepdims=True)
        else:
            held = (y - centred) + self.stiffness[..., None] * y
        slack = (ridge(x) + self.slack[..., None]) * x
        extra = xp.concat([held + slack[..., :k, :, :], -slack[..., k:, :, :]], axis=-3)
        return self._disagreement(*self._moves(x)) + extra


def _apply_crosswise(system: Saddle, pair: Array) -> Array:
    """The system A as [[0, A], [A, 0]]. A tangent enters its first half, a cotangent the second.

    That lets the solver tell them apart, which the estimates of the error need. The estimate for a
    tangent would exceed a gradient's true error by many orders of magnitude.
    """
    return namespace(pair).stack([system.apply(pair[..., i, :]) for i in (1, 0)], axis=-2)


def _solve_crosswise(system: Saddle, pair: Array) -> Array:
    return run_detached(_solve, system, pair)


def _solve(system: Saddle, pair: Array) -> Array:
    """The inverse of `_apply_crosswise`, for a pair of which one half is 0."""
    xp, rhs = namespace(pair), pair[..., 0, :] + pair[..., 1, :]
    forward = xp.any(pair[..., 0, :] != 0, axis=-1, keepdims=True)
    system = replace(system, forward=forward)
    if system.light is None:
        x = checked_solve(system, rhs)
    else:
        # Light cells depend on the others but hardly affect them, so one plain step solves for
        # them. A tangent needs it first, since they would dominate the norm of its residual. A
        # cotangent needs it last, since they would not show in that norm.
        x = system.light * rhs
        x = x + checked_solve(system, rhs - system.apply(x))
        x = x + system.light * (rhs - system.apply(x))
    return xp.stack([xp.where(forward, 0.0, x), xp.where(forward, x, 0.0)], axis=-2)


def _lost_detail(system: Saddle, matrix: Array, x: Array, rhs: Array, forward: Array) -> Array:
    """The share of a debiased derivative that the slack has damped away.

    Detail that is finer than the kernel has tiny eigenvalues. For a gradient, x is multiplied by
    the kernel afterwards, which cancels them, so the loss is just the slack's term in the equation.
    A tangent is not blurred again, nor is the gradient with respect to a cost. For those it takes a
    second solve to see what x has lost.
    """
    lib, k = library(x), system.weights.shape[-1]
    xp, by_slack = lib.xp, (ridge(x) + system.slack) * system.stacked(x)[..., 0]
    absorbed = flat(xp.concat([0 * by_slack[..., :k, :], by_slack[..., k:, :]], axis=-2))
    unblurred = xp.ones_like(forward) if system.for_cost else forward
    lost = conjugate_gradients(_for_estimate(system), matrix, xp.where(unblurred, absorbed, 0.0))
    missing, found = (lib.total(xp.abs(system.induced(part))) for part in (lost, x))
    whole = system.mass_of(rhs)
    return xp.where(
        unblurred, safe_divide(missing, found + whole), safe_divide(system.mass_of(absorbed), whole)
    )


def _ridge_share(system: Saddle, matrix: Array, x: Array, rhs: Array, forward: Array) -> Array:
    """The ridge's share of the least eigenvalue for y. It is 1 if the plans fall into blocks.

    That eigenvalue shows in the solution for a tangent that moves mass between the blocks. It need
    not show for a cotangent, so there a pseudo-random right-hand side is solved for.
    """
    lib, k = library(x), system.weights.shape[-1]
    xp, y = lib.xp, (..., slice(k * system.top.shape[-1]))
    if system.for_weights:
        noise = xp.sin(arange(x.shape[-1], x, x.dtype) ** 2)
        noise = system.top * system.stacked(noise)[..., :k, :, 0]
        probe = xp.concat([flat(noise), xp.zeros_like(x[..., y[1].stop :])], axis=-1)
        found = conjugate_gradients(_for_estimate(system), matrix, xp.where(forward, 0.0, probe))
        x, rhs = lib.select(forward, (x, rhs), (found, probe))
    absorbed = ridge(x) * x[y]
    energy = xp.abs(lib.dot(absorbed, rhs[y])) + ESTIMATE_TOL**2 * lib.dot(rhs, rhs)
    return safe_divide(lib.dot(absorbed, absorbed), energy)


def _for_estimate(system: Saddle) -> Saddle:
    return replace(
        system, options=system.options._replace(tol=max(ESTIMATE_TOL, system.options.tol))
    )


def _warn_if_undetermined(lost: Host) -> None:
    if np.any(lost > LARGEST_BIAS):
        warn_unconverged(
            "The derivative with respect to the entries of a measure that are 0, or below tol, is "
            "inexact, because mass added there would go where the barycenter is almost empty. Add "
            "some mass to every entry, such as 1e-3 of the mean. If the measures come from a "
            "softmax, those entries do not affect its gradient, and warn=False silences this."
        )


def _warn_if_unsettled(options: Options, before: Host, after: Host) -> None:
    # A barycenter that had not converged has had its warning.
    if np.any(unsettled := (before <= options.tol) & ~(after <= options.tol)):
        warn_unconverged(
            "The plan of a measure with little or no weight stopped at error "
            f"{np.max(after[unsettled]):.2g} with tol={options.tol:g}, so the derivative with "
            "respect to the weights is inexact. Raise eps, tol, or max_iter (now "
            f"{options.max_iter})."
        )


def _warn_if_unrefined(options: Options, needed: float, before: Host, after: Host) -> None:
    if np.any(short := (before <= options.tol) & ~(after <= needed)):
        warn_unconverged(
            f"The derivative of a debiased barycenter needs an error below {needed:.0e}, but the "
            f"solve stopped at {np.max(after[short]):.2g}, so it is inexact. Lower eps, raise "
            f"max_iter (now {options.max_iter}), or pass debias=False."
        )


def _warn_if_light_cells_move(options: Options, error: Host) -> None:
    if np.any(error > SETTLED):
        warn_unconverged(
            "The potentials of nearly empty cells have not converged, so the derivative with "
            "respect to a measure's small entries is inexact. Raise eps, or max_iter (now "
            f"{options.max_iter})."
        )
