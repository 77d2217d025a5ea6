"""How a converged barycenter moves with its problem, from the optimality conditions alone.

The conditions say that all the stack's marginals are equal. They are linearised as masses, and not
as logs. A debiased barycenter may be empty at a cell whose logs never agree, and it stays empty.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._arrays import Array, Host, leaves, library, replace, tree_map, ulp
from .._arrays.tree import T
from .._core.kernel import Kernel, Weigh, over, reach
from .._errors import warn_unconverged, without_derivative
from .._kernels import opaque
from .barycenter import Averaged, Barycentric, by_measure, flat, log_marginals, resume
from .barycenter_linear import DIRECT, Saddle
from .linear import LARGEST_BIAS
from .options import Options
from .scaling import c_transform, negligible

Inputs = tuple[Barycentric, Averaged]

# The error to which a debiased barycenter is solved on for a derivative. At 1e-8, one of measures
# that are as narrow as a cell may still rest on a plateau, with slopes that are off by percents.
SHARP = 1e-10
# The move of a faint cell's potential, in units of eps, at which it counts as settled.
SETTLED = 1e-3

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
    if not lib.may_differentiate(problem):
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
            settled = opaque(resume, posed, found, options=options)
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
    lib = library(like)
    wide = lib.floats(like)[1]
    return tree_map(lambda x: lib.xp.astype(x, wide) if x.dtype == like.dtype else x, tree)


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
    further = opaque(resume, wide, found, options=options._replace(tol=tol))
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
        g, lift, vague, unsettled = opaque(_settle_faint_cells, problem, g, options=options)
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
        lost = over(fixed.kernel.rows(xp.astype(vague, v.dtype) * lib.constant(v)), fixed.s)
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
    F = opaque(c_transform, stack, G)
    kernel = stack.cost.kernel(F, G, stack.eps)
    s, t = kernel.sweep(v, Weigh(stack.a))
    if not problem.debiased:
        return _Plans(kernel, s, v * t, None)
    d = lib.xp.exp(lib.at_most((G - F) / stack.eps, reach(G))[..., k:, :])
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
    g, log_mean, unsettled, *_ = lib.loop_at_least_once(step, problem, start)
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
) -> Saddle:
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
        own_diagonal = xp.exp(lib.at_most(log_square, reach(G))) / mass
    elif moving.measures:
        faint = flat(xp.broadcast_to(_is_faint(barycenter, options), G.shape))
    return Saddle(
        kernel=plans.kernel,
        left=over(xp.sqrt(problem.stack.a), plans.s),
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
