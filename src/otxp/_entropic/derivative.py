"""How the solution moves with the problem, from the optimality conditions alone.

Each rule returns a function with the right first derivative. It is written in terms of things
that are differentiable themselves, so higher derivatives follow from the same lines.
"""

import functools
from collections.abc import Callable

from .._arrays import Array, library, namespace
from .._costs.base import Weigh, over
from .driver import Stopping
from .linear import DIRECT, System
from .problem import Dual, Entropic, bounded
from .scaling import Scaling, log_of_positive

Inputs = tuple[Entropic, Scaling]


def implicit(problem: Entropic, scaling: Scaling, stop: Stopping) -> Scaling:
    """The solver's constant result, as a function of the problem. F and G stay constant."""
    lib = library(scaling.w)
    vectors = lib.xp.concat([scaling.w, scaling.log_s], axis=-1)
    rule = functools.partial(_implicit_rule, stop)
    return _holding(scaling, lib.with_derivative(rule, vectors, (problem, scaling)))


def _holding(scaling: Scaling, vectors: Array) -> Scaling:
    m = scaling.w.shape[-1]
    return scaling.replace(w=vectors[..., :m], log_s=vectors[..., m:])


def _implicit_rule(stop: Stopping, vectors: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """The iteration's residual r(w, problem) stays 0, and dr/dw = J - I: so (I - J) dw = dr."""
    problem, scaling = inputs
    lib = library(vectors)
    xp = lib.xp
    scaling = _holding(scaling, vectors)
    kernel, v = scaling.kernel(problem), scaling.v(problem.b)
    rows = problem.relax(scaling.softmin(problem.eps), scaling.potential(problem.eps)).rows
    s, t = kernel.sweep(v, Weigh(rows, None))
    over_s, over_t = over(1.0, s), over(problem.contraction, t)
    scale = _root(v * t)
    right = over(v, scale) * xp.astype(scale > 0, v.dtype)
    top = scale * xp.sqrt(problem.contraction / lib.dot(scale, scale))
    direct = v.shape[-1] <= DIRECT and problem.cost.has_blocks
    system = System(kernel, _root(rows * problem.contraction) * over_s, right, top, direct, stop)

    def moved(inputs: Inputs) -> Array:
        near = inputs[0]
        near_kernel = scaling.kernel(near)
        there = scaling.with_row_sums(near, near_kernel)
        dual = near.relax(there.softmin(near.eps), there.potential(near.eps))
        residual = -log_of_positive(near_kernel.columns(there.u(dual.rows)))
        if near.slack is not None:
            residual = problem.damping[1] * (residual - near.slack[1] * dual.g)
        change = residual - lib.constant(residual)
        # The solve weighs columns by their mass. One more iteration brings the faint ones along.
        weights_move = near.a is not problem.a or near.b is not problem.b
        v_dw = right * system.replace(for_weights=weights_move).solve(scale * change)
        dw = change + over_t * kernel.through(rows * over_s**2, v_dw)
        return xp.concat([dw, there.log_s + over_s * kernel.rows(v * dw)], axis=-1)

    return moved


def _root(x: Array) -> Array:
    xp = namespace(x)
    return xp.where(x == 0, 0.0, xp.sqrt(xp.where(x == 0, 1.0, x)))


def optimal_value(problem: Entropic, scaling: Scaling, stop: Stopping) -> Array:
    """The dual objective. It is stationary in f and g, so its first derivative needs no solve."""
    lib = library(scaling.w)
    fixed = lib.constant(problem)
    dual = fixed.relax(scaling.softmin(fixed.eps), scaling.potential(fixed.eps))
    value = _earnings(fixed, dual) + fixed.eps * (fixed.product_mass - lib.total(dual.rows))
    return lib.with_derivative(functools.partial(_envelope_rule, stop), value, (problem, scaling))


def _envelope_rule(stop: Stopping, value: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """The dual objective's derivative at fixed f and g, one input at a time."""
    lib, problem, scaling = library(value), inputs[0], implicit(*inputs, stop)
    eps, cost = problem.eps, problem.cost
    dual = problem.relax(scaling.softmin(eps), scaling.potential(eps))
    plan = scaling.f, scaling.g, eps, scaling.u(dual.rows), scaling.v(problem.b)
    transport_cost = cost.linearised(*plan)
    per_unit = [1.0, 1.0]  # The plan's mass for each unit of weight.
    if problem.slack is not None:
        weights = problem.a, problem.b
        per_unit = [
            lib.xp.exp(-bounded(x, k * f))
            for x, k, f in zip(weights, problem.slack, dual, strict=False)
        ]

    def moved(inputs: Inputs) -> Array:
        near = inputs[0]
        mass = lib.total(near.a * per_unit[0]) + lib.total(near.b * per_unit[1])
        total = _earnings(near, dual) + eps * (near.product_mass - mass)
        if near.eps is not eps:
            potentials = lib.dot(dual.rows, dual.f) + lib.dot(dual.columns, dual.g)
            divergence = (potentials - cost.transport_cost(*plan)) / eps - lib.total(dual.rows)
            total = total + near.eps * (divergence + problem.product_mass)
        return total + transport_cost(near.cost)

    return moved


def _earnings(problem: Entropic, dual: Dual) -> Array:
    slack_a, slack_b = problem.slack or (None, None)
    return earnings(problem.a, dual.f, slack_a) + earnings(problem.b, dual.g, slack_b)


def earnings(weights: Array, f: Array, slack: Array | None) -> Array:
    """<weights, rho (1 - exp(-f / rho))>, which is <weights, f> for an exact marginal."""
    lib = library(f)
    xp = lib.xp
    if slack is not None:
        f = xp.where(slack > 0, over(-xp.expm1(-bounded(weights, slack * f)), slack), f)
    return lib.dot(weights, f)
