"""The implicit derivative: how a solution moves with its problem, by the optimality conditions.

`implicit` gives the derivative of the potentials, by a linear solve. `optimal_value` gives that of
the value, by the envelope theorem. Both state a rule: given the solved ``problem``, it returns a
function of a ``near`` problem that has the right first derivative there. A rule is made of
differentiable operations itself, so higher derivatives follow from the same lines.

A small change of a partial problem neither fills nor frees a point. So its solution moves as that
of a balanced problem does, in which each side's free points are merged into one.
"""

import functools
from collections.abc import Callable

from .._backend import Array, Record, library, may_differentiate, replace
from .._core.arithmetic import log_of_positive, safe_divide, safe_sqrt
from .._core.bounded import DEPTH_LIMIT, mass_left_for
from .._core.cost import Kernel, ProxDiv, absorption_threshold
from .._core.marginal import Penalised, damping
from .linear import DIRECT, FixedPoint, Jacobian, solve
from .problem import Entropic, Options
from .scaling import Scaling

Inputs = tuple[Entropic, Scaling]
# The marginals' part of the value, as a function of a nearby problem.
Terms = Callable[[Entropic], Array]


def implicit(problem: Entropic, scaling: Scaling, options: Options) -> Scaling:
    """The solver's constant result, as a function of the problem. F and G stay constant."""
    lib = library(scaling.w)
    if not may_differentiate(problem):
        return scaling
    vectors = lib.xp.concat([scaling.w, scaling.log_s], axis=-1)
    rule = functools.partial(_implicit_rule, options)
    return scaling.holding(lib.with_derivative(rule, vectors, (problem, scaling)))


def _implicit_rule(options: Options, vectors: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """The iteration's residual r(w, problem) stays 0, and dr/dw = J - I: so (I - J) dw = dr."""
    (problem, scaling), lib = inputs, library(vectors)
    xp, scaling = lib.xp, scaling.holding(vectors)
    kernel, v = scaling.kernel(problem), scaling.v(problem.target.shares)
    rows = problem.source.as_rows(scaling.F, problem.eps).linearize(xp.exp(scaling.log_s))
    s, t = kernel.sweep(v, ProxDiv(rows.marginal))
    free, scale = _free_columns(problem, scaling, t) if problem.partial else None, safe_sqrt(v * t)
    right = safe_divide(v, scale) * xp.astype(scale > 0, v.dtype)
    jacobian = Jacobian.of(
        kernel, s, rows, free, right=right, scale=scale, damping=problem.contraction
    )
    direct = v.shape[-1] <= DIRECT and problem.cost.has_gram

    def moved(inputs: Inputs) -> Array:
        near, there = inputs[0], scaling
        if free is not None:
            # The free columns share one g, and not one w. So if eps moves, w moves to hold g.
            held = (problem.eps / near.eps - 1) * (scaling.w - xp.log(scaling.beta))
            there = replace(scaling, w=scaling.w + held)
        near_kernel = scaling.kernel(near)
        there = there.with_row_sums(near, near_kernel)
        system = FixedPoint(direct, options, _weights_move(problem, near), jacobian)
        equations = _Unscaled(system, v, t)
        residual = _residual(problem, near, there, near_kernel, equations)
        dw = equations.solve(residual - lib.constant(residual))
        return xp.concat([there.w + dw, there.log_s + safe_divide(kernel.rows(v * dw), s)], axis=-1)

    return moved


def _weights_move(problem: Entropic, near: Entropic) -> bool:
    """Whether the derivative is for a weight. Other arrays are the same objects in both."""

    def masses(problem: Entropic) -> list[Array]:
        moved = [problem.moved] if problem.partial else []
        return [problem.source.shares, problem.target.shares, *moved]

    return any(x is not y for x, y in zip(masses(problem), masses(near), strict=True))


def _residual(
    problem: Entropic, near: Entropic, there: Scaling, kernel: Kernel, equations: "_Unscaled"
) -> Array:
    """The move of w in one iteration on ``near``, up to terms that do not depend on ``near``."""
    lib, free = library(there.w), equations.system.jacobian.free
    xp, t = lib.xp, kernel.columns(there.u(there.rows(near)))
    if free is not None:
        # A full column must sum to its bound, and the free ones together to the rest of the mass.
        target = near.bounds[1]
        lacking = mass_left_for(free, target.shares, target.capacity)
        lacking = lacking - lib.dot(target.shares, xp.where(free, _ratios(there, t), 0.0))
        of_full = xp.log(target.capacity) - there.w - log_of_positive(xp.where(free, 1.0, t))
        return xp.where(free, safe_divide(lacking, equations.mass(free)), of_full)
    if problem.balanced:
        return -log_of_positive(t)
    # Far columns get no mass, and the rounding of their terms would swamp the rest.
    excess = there.potentials(near.eps)[1] - problem.target.dual(there.g)
    excess = xp.where(equations.t > 0, excess, 0.0)
    return problem.target.prox(-log_of_positive(t) - near.target.slack * excess, problem.eps)


def _ratios(scaling: Scaling, t: Array) -> Array:
    """The column sums over their shares, for t = K.T u. They exist at a weight of zero too."""
    return t / scaling.beta * library(t).xp.exp(scaling.w)


def _free_columns(problem: Entropic, scaling: Scaling, t: Array) -> Array:
    """The columns of a partial problem that can take more mass, for t = K.T u."""
    lib = library(t)
    xp, (problem, scaling, t) = lib.xp, lib.constant((problem.without_cost, scaling, t))
    g, ratios = scaling.g, _ratios(scaling, t)
    logs = xp.where(ratios > 0, log_of_positive(ratios), -2 * DEPTH_LIMIT * absorption_threshold(g))
    return problem.bounds[1].as_columns(g, problem.eps).filled(xp.zeros_like(g), logs).free


class _Unscaled(Record):
    """I - J as it acts on w itself, at the plan whose column sums are v t.

    The symmetric ``system`` weighs each column by the root of its mass. So it leaves the potential
    of an empty column undetermined, and has no derivative with respect to that column's weight.
    This form has both. It solves the symmetric system, and then takes one linearised iteration,
    which gives each light column its response to the heavy ones.
    """

    system: FixedPoint
    v: Array
    t: Array

    def mass(self, columns: Array) -> Array:
        """The total mass of the flagged ``columns``."""
        lib = library(columns)
        return lib.total(lib.xp.where(columns, self.v * self.t, 0.0))

    def solve(self, rhs: Array) -> Array:
        return library(rhs).solve_linear(
            _Unscaled._apply, _Unscaled._inverse, self, rhs, _Unscaled._transposed_inverse
        )

    def _relative(self, dt: Array, before: Array | float, after: Array | float) -> Array:
        """dt / t, and for the free columns ``after`` x <``before``, dt> over their mass.

        With ``before`` = v the free columns get their mean. With ``after`` = v it is the transpose.
        """
        lib, free = library(dt), self.system.jacobian.free
        if free is None:
            return safe_divide(dt, self.t)
        pooled = safe_divide(lib.total(lib.xp.where(free, before * dt, 0.0)), self.mass(free))
        return lib.xp.where(
            free, after * pooled, dt / lib.xp.where(free | (self.t == 0), 1.0, self.t)
        )

    def _iterated(self, dv: Array, scaled: Array) -> Array:
        """J dw, from v dw and scale x dw."""
        jacobian = self.system.jacobian
        constant = library(dv).dot(jacobian.leading, scaled)
        return self._relative(jacobian.through_rows(dv), self.v, 1.0) - constant

    def _apply(self, dw: Array) -> Array:
        return dw - self._iterated(self.v * dw, self.system.jacobian.scale * dw)

    def _inverse(self, rhs: Array) -> Array:
        jacobian = self.system.jacobian
        if library(rhs).known(rhs == 0):
            return 0 * rhs
        x = solve(self.system, jacobian.scale * rhs)
        return rhs + self._iterated(jacobian.right * x, x)

    def _transposed_inverse(self, rhs: Array) -> Array:
        jacobian = self.system.jacobian
        dv = self._relative(rhs, 1.0, self.v)
        pulled = jacobian.right * jacobian.through_rows(dv, empty_columns=True)
        x = solve(self.system, pulled - jacobian.leading * library(rhs).total(rhs))
        return rhs + jacobian.scale * x


def optimal_value(problem: Entropic, scaling: Scaling, options: Options) -> Array:
    """The dual objective. It is stationary in g, so its first derivative needs no solve."""
    lib = library(scaling.w)
    value = lib.constant(problem).dual_value(scaling.softmin, scaling.g)
    return lib.with_derivative(
        functools.partial(_envelope_rule, options), value, (problem, scaling)
    )


def _envelope_rule(options: Options, value: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """By the envelope theorem, differentiate the objective with the optimal plan held fixed."""
    problem, scaling = inputs[0], implicit(*inputs, options)
    eps, cost, rows = problem.eps, problem.cost, scaling.rows(problem)
    plan = scaling.F, scaling.G, eps, scaling.u(rows), scaling.v(problem.target.shares)
    transport_cost = cost.linearised(*plan)
    terms = _terms_of_bounds if problem.partial else _terms_of_penalties
    terms = _terms_of_any_penalty if problem.penalised else terms
    of_marginals = terms(problem, scaling, rows)

    def relative_entropy() -> Array:
        """KL(P | a x b) = (<P, f + g> - <P, C>) / eps, from the plan's own column sums.

        The weights differ from those by the solve's error, and g may span millions of eps.
        """
        lib, (softmin, g) = library(eps), scaling.potentials(eps)
        columns = scaling.column_sums(problem, scaling.kernel(problem))
        mean_f, mean_g = lib.dot(rows, problem.best_f(softmin)), lib.dot(columns, g)
        return (mean_f + mean_g / lib.total(columns) - cost.transport_cost(*plan)) / eps

    def moved(inputs: Inputs) -> Array:
        near = inputs[0]
        total = of_marginals(near)
        if near.eps is not eps:
            total = total + near.eps * relative_entropy()
        return total + transport_cost(near.cost)

    return moved


def _terms_of_penalties(problem: Entropic, scaling: Scaling, rows: Array) -> Terms:
    """For fixed and relaxed sides: the terms of the value in the weights and in rho."""
    lib, eps, target = library(rows), problem.eps, problem.target
    softmin, g = scaling.potentials(eps)
    level_a, level_b = problem.levels(softmin, g)
    excess_a, excess_b = softmin - level_a, g - level_b
    by_a = problem.rows.dual_gradient(excess_a)
    by_b = target.dual_gradient(excess_b) / damping(target, eps)
    # Each marginal's KL divergence from its shares, times rho + eps for rows and rho for columns.
    kl_a, kl_b = -lib.dot(rows, excess_a), -lib.dot(target.target_marginal(g), excess_b)

    def terms(near: Entropic) -> Array:
        total = lib.dot(near.source.shares, by_a) + lib.dot(near.target.shares, by_b)
        total = total + near.source.kl_penalty(kl_a * problem.rows.slack)
        return total + near.target.kl_penalty(kl_b * target.slack)

    return terms


def _terms_of_any_penalty(problem: Entropic, scaling: Scaling, rows: Array) -> Terms:
    """For `Penalised` rows: both terms of the dual, with the potentials held fixed."""
    assert isinstance(problem.source, Penalised)
    softmin, g = scaling.potentials(problem.eps)

    def terms(near: Entropic) -> Array:
        return near.source.softened(problem.eps).dual(softmin) + near.target.dual(g)

    return terms


def _terms_of_bounds(problem: Entropic, scaling: Scaling, rows: Array) -> Terms:
    """For partial transport: the terms of the value in the weights and in the mass."""
    lib, eps, (source, target) = library(rows), problem.eps, problem.bounds
    xp, (softmin, g) = lib.xp, scaling.potentials(eps)
    filled = source.as_rows(scaling.F, eps).filled(scaling.log_s)
    t = scaling.kernel(problem).columns(scaling.u(rows))
    # A weight enters the value twice: as a bound, if its point is full, and in KL(P | a x b).
    bounds = (
        xp.where(filled.free, 0.0, source.below_ceiling(problem.best_f(softmin))),
        xp.where(_free_columns(problem, scaling, t), 0.0, target.below_ceiling(g)),
    )
    references = -eps * xp.expm1(filled.logs), eps * (1 - _ratios(scaling, t))

    def terms(near: Entropic) -> Array:
        a, b = (
            side.capacity * lib.dot(side.shares, bound) + lib.dot(side.shares, reference)
            for side, bound, reference in zip(near.bounds, bounds, references, strict=True)
        )
        return a + b

    return terms
