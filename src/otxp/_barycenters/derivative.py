"""How a converged barycenter moves with its problem, from the optimality conditions alone.

The conditions say that all the stack's marginals are equal. They are linearised as masses, and not
as logs. A debiased barycenter may be empty at a cell whose logs never agree, and it stays empty.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend import (
    Array,
    Host,
    arange,
    eye,
    leaves,
    library,
    loop_at_least_once,
    may_differentiate,
    namespace,
    recast,
    replace,
    ulp,
    vecmat,
)
from .._backend.tree import T
from .._compiled import run_detached
from .._core.arithmetic import safe_divide
from .._core.cost import Kernel, ProxDiv, absorption_threshold
from .._errors import warn_unconverged, without_derivative
from .._sinkhorn.linear import (
    FLATTEST,
    LARGEST_BIAS,
    Limit,
    System,
    checked_solve,
    conjugate_gradients,
    ridge,
)
from .._sinkhorn.problem import Options
from .._sinkhorn.scaling import c_transform, negligible
from .fixed_support import Averaged, Barycentric, by_measure, flat, log_marginals, resume

Inputs = tuple[Barycentric, Averaged]

# The error to which a debiased barycenter is solved on for a derivative. At 1e-8, one of measures
# that are as narrow as a cell may still rest on a plateau, with slopes that are off by percents.
SHARP = 1e-10
# The move of a faint cell's potential, in units of eps, at which it counts as settled.
SETTLED = 1e-3
# Up to this many unknowns, in all measures together, the preconditioner is the matrix itself.
DIRECT = 256
# The tolerance of the solve that only estimates a bias.
ROUGH = 1e-3
# The share of a debiased derivative that may be damped away. Errors are a few times the estimate.
LARGEST_LOSS = LARGEST_BIAS / 4

NO_FLOAT64 = (
    "The derivative of a debiased barycenter for eps or the cost is inexact without float64: it is "
    "a small difference of large terms. Enable float64 (in JAX, jax_enable_x64), or pass iters= or "
    "debias=False."
)


class _Moving(NamedTuple):
    """Which inputs a derivative follows. Each needs precautions of its own."""

    measures: bool
    cost: bool  # Or eps.


def implicit_barycenter(problem: Barycentric, found: Averaged, options: Options) -> Array:
    """The solver's constant histogram, as a function of the problem."""
    lib = library(found.g)
    if not may_differentiate(problem):
        return found.barycenter
    rule = functools.partial(_rule, options._replace(progress=False))
    return lib.with_derivative(rule, found.barycenter, (problem, found))


def _rule(options: Options, value: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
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
            posed = replace(posed, say=lib.xp.full_like(posed.say, 1 / posed.say.shape[-1]))
            settled = run_detached(resume, posed, found, options=options)
            if options.warn:
                lib.report(
                    functools.partial(_warn_if_unsettled, options), found.error, settled.error
                )
        g, fine = settled.g, options
        if moving.measures or problem.debiased:
            posed, near, settled = _widened(posed), _widened(near), _in_widest(settled, g)
            g, fine = (
                _sharpened(posed, settled, options) if problem.debiased else (settled.g, options)
            )
            if moving.cost and problem.debiased and options.warn and g.dtype == lib.xp.float32:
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


def _sharpened(wide: Barycentric, found: Averaged, options: Options) -> tuple[Array, Options]:
    """Potentials that are good enough for a debiased derivative, and how to solve for that.

    Undoing the blur magnifies the solver's error, and the derivative magnifies it again.
    """
    rounding = ulp(wide.weights)
    tol = min(options.tol, max(SHARP, 8 * rounding))
    further = run_detached(resume, wide, found, options=options._replace(tol=tol))
    if options.warn:
        report = functools.partial(_warn_if_blunt, options, math.sqrt(tol * options.tol))
        library(found.g).report(report, found.error, further.error)
    g = library(found.g).select(further.error < found.error, further.g, found.g)
    return g, options._replace(tol=min(options.tol, max(options.tol / 100, 1e3 * rounding)))


def _differ(near: object, given: object) -> bool:
    """Whether a derivative follows any of these arrays. The others reach `moved` as they are."""
    return any(x is not y for x, y in zip(leaves(near), leaves(given), strict=True))


def _response(
    problem: Barycentric, g: Array, near: Barycentric, *, options: Options, moving: _Moving
) -> Array:
    """A function of ``near`` with the barycenter's derivative."""
    lib, k = library(g), problem.weights.shape[-1]
    xp, g, lift, vague = lib.xp, by_measure(problem, g), None, None
    if moving.measures and not problem.debiased:
        g, lift, vague, unsettled = run_detached(_settle_faint_cells, problem, g, options=options)
        if options.warn:
            lib.report(functools.partial(_warn_if_faint_cells_move, options), unsettled)
    G = problem.stacked(g)
    # Other weights would give the potentials another mean. Taking it out leaves d as it is.
    drift = near.mean(g - problem.mean(g)) / problem.eps[..., None]
    v = xp.broadcast_to(xp.exp(lib.constant(drift) - drift), g.shape)
    if problem.debiased:
        v = xp.concat([v, xp.ones_like(drift)], axis=-2)
    plans = _plans(near, G, v)
    fixed = lib.constant(plans)
    if moving.measures and options.warn:
        vague = _is_faint(problem.mean(fixed.sums), options) if vague is None else vague
        lost = safe_divide(fixed.kernel.rows(xp.astype(vague, v.dtype) * lib.constant(v)), fixed.s)
        light = _is_faint(problem.stack.a[..., :k, :], options) & (problem.weights[..., None] > 0)
        lib.report(_warn_if_undetermined, lib.largest(xp.where(light, lost[..., :k, :], 0.0)))
    seen = fixed if lift is None else _plans(problem, G + lift, lib.constant(v))
    return _linearised(problem, G, seen, options, moving).response(plans.sums - fixed.sums)


class _Plans(NamedTuple):
    kernel: Kernel
    s: Array
    sums: Array  # The measures' column sums, then d K d.
    d: Array | None


def _plans(problem: Barycentric, G: Array, v: Array) -> _Plans:
    """The plans with exact rows, whose columns have the potentials G and the factors v."""
    lib, stack, k = library(G), problem.stack, problem.weights.shape[-1]
    F = run_detached(c_transform, stack, G)
    kernel = stack.cost.kernel(F, G, stack.eps)
    s, t = kernel.sweep(v, ProxDiv(stack.a))
    if not problem.debiased:
        return _Plans(kernel, s, v * t, None)
    d = lib.xp.exp(lib.at_most((G - F) / stack.eps, absorption_threshold(G))[..., k:, :])
    return _Plans(kernel, s, lib.xp.concat([(v * t)[..., :k, :], d * s[..., k:, :]], axis=-2), d)


def _floor(barycenter: Array) -> Array:
    """A mass that a kernel can tell, and that is only rounding if every cell gains it."""
    return negligible(barycenter) + ulp(barycenter) / barycenter.shape[-1]


def _is_faint(barycenter: Array, options: Options) -> Array:
    """Where the barycenter is so light that no error, in L1 or in energy, would show a mistake."""
    return barycenter < options.tol * library(barycenter).largest(barycenter)


class _Settling(NamedTuple):
    g: Array
    log_mean: Array
    unsettled: Array
    n_iter: Array
    running: Array


def _settle_faint_cells(
    problem: Barycentric, g: Array, *, options: Options
) -> tuple[Array, Array, Array, Array]:
    """Prepare the cells without mass, to which a measure's light cells would send theirs.

    Steps in logs put their potentials right. Also return what must be added to those for a kernel
    to see the cells, which cells are below the floor, and whether the steps fell short.
    """
    lib, eps = library(g), problem.eps[..., None]
    xp, none = lib.xp, lib.xp.zeros_like(problem.eps, dtype=lib.xp.int32)
    start = _Settling(g, problem.mean(g), none == 0, none, none == 0)
    step = functools.partial(_step_in_logs, options.max_iter)
    g, log_mean, unsettled, *_ = loop_at_least_once(step, problem, start)
    reached = xp.isfinite(log_mean)
    log_mass = xp.where(reached, log_mean, -xp.inf) + xp.log(
        problem.stack.target.shares[..., :1, :]
    )
    lack = xp.log(_floor(xp.exp(log_mass))) - log_mass
    return g, xp.where(reached & (lack > 0), eps * lack, 0.0), lack > 0, unsettled


def _step_in_logs(limit: int, problem: Barycentric, old: _Settling) -> _Settling:
    lib, eps = library(old.g), problem.eps[..., None]
    xp, logs = lib.xp, log_marginals(problem, old.g)
    log_mean = problem.mean(logs)
    move = xp.where(xp.isfinite(log_mean), log_mean - logs, 0.0)
    allowed = SETTLED + 8 * ulp(move) * lib.largest(xp.abs(old.g / eps) + xp.abs(move))
    counts = problem.weights[..., None] > 0
    unsettled = xp.any(flat(counts & (xp.abs(move) > allowed)), axis=-1, keepdims=True)
    n_iter = old.n_iter + 1
    new = _Settling(old.g + eps * move, log_mean, unsettled, n_iter, unsettled & (n_iter < limit))
    return lib.select(old.running, new, old)


def _linearised(
    problem: Barycentric, G: Array, plans: _Plans, options: Options, moving: _Moving
) -> "Saddle":
    lib, k = library(G), problem.weights.shape[-1]
    xp, barycenter = lib.xp, problem.mean(plans.sums)
    lack = lib.at_least(_floor(barycenter) - barycenter, 0.0)
    mass, own_diagonal, faint = barycenter + lack, None, None
    sums = (plans.sums + lack) / mass
    slack = xp.zeros_like(sums)
    if problem.debiased:
        # At an empty cell d K d stays above the barycenter, and the excess keeps the cell empty.
        # Elsewhere it is the solver's error, below which no eigenvalue is known. Cells near the
        # floor are held still too: their many tiny eigenvalues would stall the solve for nothing.
        held = xp.abs(sums[..., k:, :] - 1) + _floor(barycenter) / mass
        slack = xp.concat([slack[..., :k, :], held], axis=-2)
        log_square = 2 * (G[..., k:, :] - problem.level) / problem.eps[..., None]
        own_diagonal = xp.exp(lib.at_most(log_square, absorption_threshold(G))) / mass
    elif moving.measures:
        faint = flat(xp.broadcast_to(_is_faint(barycenter, options), G.shape))
    return Saddle(
        kernel=plans.kernel,
        left=safe_divide(xp.sqrt(problem.stack.a), plans.s),
        right=1 / xp.sqrt(mass),
        top=xp.sqrt(mass),
        direct=G.shape[-2] * G.shape[-1] <= DIRECT,
        options=options,
        for_weights=moving.measures,
        for_cost=moving.cost,
        roots=xp.sqrt(problem.weights),
        sums=sums,
        slack=slack,
        faint=None if faint is None else xp.astype(faint, G.dtype),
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
    The mass is the barycenter's, raised to what a kernel can tell; ``top`` is its root and
    ``right`` the inverse of that. ``for_weights`` says that the measures themselves move, and
    ``for_cost`` that the cost or eps does.

    Private methods take stacks of matrices (..., k or k + 1, m, columns).
    """

    static = (*System.static, "for_cost")
    limits = (
        Limit(
            LARGEST_BIAS,
            "The plans nearly fall into the same blocks, so the linear solve cannot resolve in "
            "{dtype} how mass would move between them: the barycenter's derivative is inexact. "
            "Raise eps, or use float64.",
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
    left: Array  # Plan k is diag(sqrt(a_k) left) K, where the columns' factors are 1.
    right: Array
    top: Array
    roots: Array  # (..., k): of the measures' weights.
    sums: Array  # The stack's marginals over the mass, which are 1 at the solution.
    faint: Array | None  # 1 for the unknowns that are too light to count in a residual's norm.
    d: Array | None  # (..., 1, m): the factor of the rows that makes its kernel diag(d) K diag(d).
    own_diagonal: Array | None  # The diagonal of that matrix, over the mass.
    slack: Array  # What the diagonal has, besides the ridge, beyond that of an exact solution.
    forward: Array | None = None  # Whether the right-hand side is a tangent, or else a cotangent.

    def response(self, change: Array) -> Array:
        """The barycenter's move, if the marginals move by ``change`` at fixed potentials."""
        lib, k = library(change), self.roots.shape[-1]
        xp, scaled = lib.xp, (self.right * change)[..., None]
        direct = self.roots[..., None, None] * scaled[..., :k, :, :]
        rhs = flat(self._disagreement(direct, scaled[..., k:, :, :])[..., 0])
        pair = xp.stack([rhs, xp.zeros_like(rhs)], axis=-2)
        x = lib.solve_linear(_apply_crosswise, _solve_crosswise, self, pair)[..., 1, :]
        return vecmat(self.roots**2, change[..., :k, :]) - self.induced(x)

    def induced(self, x: Array) -> Array:
        """The barycenter's move, if the potentials move by ``x``."""
        columns, _ = self._moves(self.stacked(x))
        return (self.top * self._mean(columns)[..., 0])[..., 0, :]

    def mass_of(self, rhs: Array) -> Array:
        """The size of a right-hand side, as the mass by which the marginals disagree."""
        lib, k = library(rhs), self.roots.shape[-1]
        masses = lib.total(self.top * lib.xp.abs(self.stacked(rhs)[..., 0]))[..., 0]
        return lib.dot(self.roots, masses[..., :k]) + lib.total(masses[..., k:])

    def apply(self, x: Array) -> Array:
        return flat(self._times(self.stacked(x))[..., 0])

    def preconditioner(self) -> Array:
        """The matrix or its diagonal. That is negative for u, which spares most of the steps."""
        lib, k, (rows, m) = library(self.sums), self.roots.shape[-1], self.sums.shape[-2:]
        xp, batch = lib.xp, self.roots.shape[:-1]
        if self.direct:
            units = xp.reshape(eye(rows * m, self.sums), (rows, m, rows * m))
            matrix = self._times(xp.broadcast_to(units, (*batch, *units.shape)))
            return xp.reshape(matrix, (*batch, rows * m, rows * m))
        coupled = self.kernel.gram_diagonal(self.left, xp.broadcast_to(self.right, self.sums.shape))
        coupled = vecmat(self.roots**2, coupled[..., :k, :])[..., None, :]
        diagonal = xp.broadcast_to(lib.at_least(1 - coupled, FLATTEST**2), (*batch, k, m))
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
        """The weighted mean of terms that hold one root of their weight already."""
        return namespace(x).sum(self.roots[..., None, None] * x, axis=-3, keepdims=True)

    def _centred(self, x: Array) -> Array:
        return x - self.roots[..., None, None] * self._mean(x)

    def _disagreement(self, columns: Array, own: Array) -> Array:
        """How far the measures' column sums are from their mean, and that from d K d."""
        if self.d is None:
            return self._centred(columns)
        return namespace(own).concat([self._centred(columns), self._mean(columns) - own], axis=-3)

    def _moves(self, x: Array) -> tuple[Array, Array]:
        """H_k (y_k + u), and S u without its slack."""
        xp, k, right = namespace(x), self.roots.shape[-1], self.right[..., None]
        y, u = self._centred(x[..., :k, :, :]), x[..., k:, :, :]
        x = y if self.d is None else xp.concat([y + self.roots[..., None, None] * u, u], axis=-3)
        rows = self.kernel.times(right * x)
        coupled = right * self.kernel.transposed_times(self.left[..., None] ** 2 * rows)
        own = u if self.d is None else u + right * self.d[..., None] * rows[..., k:, :, :]
        return (self.sums[..., None] * x - coupled)[..., :k, :, :], own

    def _times(self, x: Array) -> Array:
        lib, k = library(x), self.roots.shape[-1]
        xp, y, top = lib.xp, x[..., :k, :, :], self.top[..., None]
        # Nothing depends on the mean of the y_k, nor on a constant in each. This holds them at 0.
        centred = self._centred(y)
        held = (y - centred) + top * xp.sum(top * centred, axis=-2, keepdims=True)
        slack = (ridge(x) + self.slack[..., None]) * x
        extra = xp.concat([held + slack[..., :k, :, :], -slack[..., k:, :, :]], axis=-3)
        return self._disagreement(*self._moves(x)) + extra


def _apply_crosswise(system: Saddle, pair: Array) -> Array:
    """[[0, A], [A, 0]], in which a tangent enters the first half and a cotangent the second.

    That tells the solver which it has: the slack distorts them in different ways.
    """
    return namespace(pair).stack([system.apply(pair[..., i, :]) for i in (1, 0)], axis=-2)


def _solve_crosswise(system: Saddle, pair: Array) -> Array:
    return run_detached(_solve, system, pair)


def _solve(system: Saddle, pair: Array) -> Array:
    """The inverse of `_apply_crosswise`, for a pair of which one half is 0."""
    xp, rhs = namespace(pair), pair[..., 0, :] + pair[..., 1, :]
    forward = xp.any(pair[..., 0, :] != 0, axis=-1, keepdims=True)
    system = replace(system, forward=forward)
    if system.faint is None:
        x = checked_solve(system, rhs)
    else:
        # Faint cells follow the others and hardly act on them, so a plain step solves for them.
        # A tangent needs it first, since they would swamp its norm, and a cotangent needs it last.
        x = system.faint * rhs
        x = x + checked_solve(system, rhs - system.apply(x))
        x = x + system.faint * (rhs - system.apply(x))
    return xp.stack([xp.where(forward, 0.0, x), xp.where(forward, x, 0.0)], axis=-2)


def _lost_detail(system: Saddle, matrix: Array, x: Array, rhs: Array, forward: Array) -> Array:
    """The share of a debiased derivative that the slack has damped away.

    Detail finer than the kernel has tiny eigenvalues. On the way to a gradient the kernel blurs x,
    which cancels them, so what is lost is what the slack absorbs. A tangent is not blurred again,
    nor is the gradient for a cost. There it takes a second solve to see what x has lost.
    """
    lib, k = library(x), system.roots.shape[-1]
    xp, by_slack = lib.xp, (ridge(x) + system.slack) * system.stacked(x)[..., 0]
    absorbed = flat(xp.concat([0 * by_slack[..., :k, :], by_slack[..., k:, :]], axis=-2))
    sharp = xp.ones_like(forward) if system.for_cost else forward
    lost = conjugate_gradients(_roughly(system), matrix, xp.where(sharp, absorbed, 0.0))
    missing, found = (lib.total(xp.abs(system.induced(part))) for part in (lost, x))
    whole = system.mass_of(rhs)
    return xp.where(
        sharp, safe_divide(missing, found + whole), safe_divide(system.mass_of(absorbed), whole)
    )


def _ridge_share(system: Saddle, matrix: Array, x: Array, rhs: Array, forward: Array) -> Array:
    """The share that the ridge has in the least eigenvalue for y, which is 1 if plans fall apart.

    A tangent that moves mass between blocks shows that eigenvalue. A cotangent hides it, so there
    a right-hand side that follows no pattern is tried.
    """
    lib, k = library(x), system.roots.shape[-1]
    xp, y = lib.xp, (..., slice(k * system.top.shape[-1]))
    if system.for_weights:
        noise = xp.sin(arange(x.shape[-1], x, x.dtype) ** 2)
        noise = system.top * system.stacked(noise)[..., :k, :, 0]
        probe = xp.concat([flat(noise), xp.zeros_like(x[..., y[1].stop :])], axis=-1)
        found = conjugate_gradients(_roughly(system), matrix, xp.where(forward, 0.0, probe))
        x, rhs = lib.select(forward, (x, rhs), (found, probe))
    absorbed = ridge(x) * x[y]
    energy = xp.abs(lib.dot(absorbed, rhs[y])) + ROUGH**2 * lib.dot(rhs, rhs)
    return safe_divide(lib.dot(absorbed, absorbed), energy)


def _roughly(system: Saddle) -> Saddle:
    return replace(system, options=system.options._replace(tol=max(ROUGH, system.options.tol)))


def _warn_if_undetermined(lost: Host) -> None:
    if np.any(lost > LARGEST_BIAS):
        warn_unconverged(
            "Mass added where a measure is 0, or lighter than tol, would go where the barycenter "
            "is all but empty, so the derivative for such entries is inexact. Add some mass to "
            "every entry, such as 1e-3 of the mean. If the measures come from a softmax, those "
            "entries do not count, and warn=False silences this."
        )


def _warn_if_unsettled(options: Options, before: Host, after: Host) -> None:
    # A barycenter that had not converged has had its warning.
    if np.any(unsettled := (before <= options.tol) & ~(after <= options.tol)):
        warn_unconverged(
            f"The plan of a measure with little or no weight stopped at error "
            f"{np.max(after[unsettled]):.2g} with tol={options.tol:g}, so the derivative for the "
            f"weights is inexact. Raise eps, tol, or max_iter (now {options.max_iter})."
        )


def _warn_if_blunt(options: Options, needed: float, before: Host, after: Host) -> None:
    if np.any(blunt := (before <= options.tol) & ~(after <= needed)):
        warn_unconverged(
            f"The derivative of a debiased barycenter needs an error below {needed:.0e}, but the "
            f"solve stopped at {np.max(after[blunt]):.2g}, so it is inexact. Lower eps, raise "
            f"max_iter (now {options.max_iter}), or pass debias=False."
        )


def _warn_if_faint_cells_move(options: Options, unsettled: Host) -> None:
    if np.any(unsettled):
        warn_unconverged(
            "The potentials of nearly empty cells have not settled, so the derivative for a "
            f"measure's light entries is inexact. Raise eps, or max_iter (now {options.max_iter})."
        )
