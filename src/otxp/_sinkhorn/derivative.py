"""How the solution moves with the problem, from the optimality conditions alone.

Each rule returns a function with the right first derivative. It is written in terms of things
that are differentiable themselves, so higher derivatives follow from the same lines.
"""

import functools
from collections.abc import Callable

from .._arrays import Array, library, replace
from .._core.kernel import Weigh, log_of_positive, over, root
from . import bounded_derivative
from .linear import DIRECT, System
from .options import Options
from .problem import Entropic
from .scaling import Scaling

Inputs = tuple[Entropic, Scaling]


def implicit(problem: Entropic, scaling: Scaling, options: Options) -> Scaling:
    """The solver's constant result, as a function of the problem. F and G stay constant."""
    lib = library(scaling.w)
    if not lib.may_differentiate(problem):
        return scaling
    vectors = lib.xp.concat([scaling.w, scaling.log_s], axis=-1)
    rule = bounded_derivative.implicit_rule if problem.partial else _implicit_rule
    rule = functools.partial(rule, options)
    return scaling.holding(lib.with_derivative(rule, vectors, (problem, scaling)))


def _implicit_rule(options: Options, vectors: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """The iteration's residual r(w, problem) stays 0, and dr/dw = J - I: so (I - J) dw = dr."""
    problem, scaling = inputs
    lib = library(vectors)
    xp = lib.xp
    scaling = scaling.holding(vectors)
    kernel, v = scaling.kernel(problem), scaling.v(problem.target.shares)
    rows = scaling.rows(problem)
    s, t = kernel.sweep(v, Weigh(rows))
    over_s, over_t = over(1.0, s), over(problem.contraction, t)
    scale = root(v * t)
    right = over(v, scale) * xp.astype(scale > 0, v.dtype)
    top = scale * xp.sqrt(problem.contraction / lib.dot(scale, scale))
    direct = v.shape[-1] <= DIRECT and problem.cost.has_gram
    system = System(kernel, root(rows * problem.contraction) * over_s, right, top, direct, options)

    def moved(inputs: Inputs) -> Array:
        near = inputs[0]
        near_kernel = scaling.kernel(near)
        there = scaling.with_row_sums(near, near_kernel)
        residual = -log_of_positive(near_kernel.columns(there.u(there.rows(near))))
        if not problem.balanced:
            g, eps = there.potentials(near.eps)[1], problem.eps
            # Far columns have no demand, and the rounding of their terms would swamp the rest.
            excess = xp.where(t > 0, g - problem.target.dual(scaling.g), 0.0)
            residual = problem.target.prox(residual - near.target.slack * excess, eps)
        change = residual - lib.constant(residual)
        # The solve weighs columns by their mass. One more iteration brings the faint ones along.
        weights_move = any(
            here.shares is not there.shares
            for here, there in ((problem.source, near.source), (problem.target, near.target))
        )
        v_dw = right * replace(system, for_weights=weights_move).solve(scale * change)
        dw = change + over_t * kernel.through(rows * over_s**2, v_dw)
        return xp.concat([dw, there.log_s + over_s * kernel.rows(v * dw)], axis=-1)

    return moved


def optimal_value(problem: Entropic, scaling: Scaling, options: Options) -> Array:
    """The dual objective. It is stationary in g, so its first derivative needs no solve."""
    lib = library(scaling.w)
    value = lib.constant(problem).dual_value(scaling.softmin, scaling.g)
    return lib.with_derivative(
        functools.partial(_envelope_rule, options), value, (problem, scaling)
    )


def _envelope_rule(options: Options, value: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """The objective's derivative at the optimal plan, one input at a time."""
    lib, problem, scaling = library(value), inputs[0], implicit(*inputs, options)
    if problem.partial:
        return bounded_derivative.envelope(problem, scaling, value)
    eps, cost, target = problem.eps, problem.cost, problem.target
    softmin, g = scaling.potentials(eps)
    level_a, level_b = problem.levels(softmin, g)
    excess_a, excess_b, rows = softmin - level_a, g - level_b, scaling.rows(problem)
    plan = scaling.F, scaling.G, eps, scaling.u(rows), scaling.v(target.shares)
    transport_cost = cost.linearised(*plan)
    by_a = problem.rows.dual_gradient(excess_a)
    by_b = target.dual_gradient(excess_b) / target.damping(eps)
    # Each marginal's KL divergence from its shares, times rho + eps for rows and rho for columns.
    spent_a, spent_b = -lib.dot(rows, excess_a), -lib.dot(target.target_marginal(g), excess_b)

    def moved(inputs: Inputs) -> Array:
        near = inputs[0]
        total = lib.dot(near.source.shares, by_a) + lib.dot(near.target.shares, by_b)
        total = total + near.source.penalty(spent_a * problem.rows.slack)
        total = total + near.target.penalty(spent_b * target.slack)
        if near.eps is not eps:
            penalties = problem.source.prox(spent_a, eps) + spent_b
            total = total + near.eps * ((value - penalties - cost.transport_cost(*plan)) / eps)
        return total + transport_cost(near.cost)

    return moved
