"""`derivative.py` for partial transport.

A small change of the problem fills and frees no point. So the solution moves as that of a balanced
problem does, in which each side's free points are merged into one.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

from .._arrays import Array, library, replace
from .._core.bounded import FAR
from .._core.filling import left_for, pooled
from .._core.kernel import Kernel, log_of_positive, over, reach, root
from .linear import DIRECT, System
from .options import Options
from .problem import Entropic
from .scaling import Scaling

Inputs = tuple[Entropic, Scaling]


class MergedSystem(System):
    """``left`` is 0 at the free rows. They make up ``last_row``, a further row of W."""

    last_row: Array = cast(Array, None)
    free: Array = cast(Array, None)
    unit: Array = cast(Array, None)  # The direction in which the free columns move, of length 1.

    def merged(self, x: Array) -> Array:
        lib = library(x)
        return lib.xp.where(self.free, self.unit * lib.dot(self.unit, x), x)

    def coupled(self, x: Array) -> Array:
        x = self.merged(x)
        return self.merged(super().coupled(x) + self.last_row * library(x).dot(self.last_row, x))

    def gram(self) -> Array:
        gram = super().gram() + self.last_row[..., :, None] * self.last_row[..., None, :]
        by_rows = replace(self, free=self.free[..., None, :], unit=self.unit[..., None, :])
        return by_rows.merged(by_rows.merged(gram).mT)

    def gram_diagonal(self) -> Array:
        return library(self.top).xp.where(
            self.free, 0.0, super().gram_diagonal() + self.last_row**2
        )


class _Sums(NamedTuple):
    rows: Array
    free_rows: Array
    t: Array  # K.T u
    ratios: Array  # The column sums over their shares, which exist at a weight of zero too.


def _sums(problem: Entropic, scaling: Scaling, kernel: Kernel) -> _Sums:
    update = problem.bounds[0].as_rows(scaling.F, problem.eps)
    filled = update.filled(scaling.log_s)
    rows = update.masses(filled)
    t = kernel.columns(scaling.u(rows))
    return _Sums(rows, filled.free, t, t / scaling.beta * library(t).xp.exp(scaling.w))


def _free_columns(problem: Entropic, scaling: Scaling, ratios: Array) -> Array:
    lib = library(ratios)
    xp, (problem, g, ratios) = lib.xp, lib.constant((problem.without_cost, scaling.g, ratios))
    logs = xp.where(ratios > 0, log_of_positive(ratios), -2 * FAR * reach(g))
    return problem.bounds[1].as_columns(g, problem.eps).filled(xp.zeros_like(g), logs).free


def implicit_rule(options: Options, vectors: Array, inputs: Inputs) -> Callable[[Inputs], Array]:
    """The residual r(g, problem) stays 0, so (I - J) dg = eps dr, as for a balanced problem."""
    (problem, scaling), lib = inputs, library(vectors)
    xp, scaling = lib.xp, scaling.holding(vectors)
    kernel, v = scaling.kernel(problem), scaling.v(problem.target.shares)
    rows, free_rows, t, ratios = _sums(problem, scaling, kernel)
    free, columns, over_s = _free_columns(problem, scaling, ratios), v * t, xp.exp(-scaling.log_s)
    scale, of_free_rows = root(columns), xp.where(free_rows, rows, 0.0)
    right = over(v, scale) * xp.astype(scale > 0, v.dtype)
    free_mass = lib.total(xp.where(free, columns, 0.0))
    system = MergedSystem(
        kernel,
        root(xp.where(free_rows, 0.0, rows)) * over_s,
        right,
        scale / xp.sqrt(lib.dot(scale, scale)),
        v.shape[-1] <= DIRECT and problem.cost.has_gram,
        options,
        last_row=over(right * kernel.columns(of_free_rows * over_s), root(lib.total(of_free_rows))),
        free=free,
        unit=over(xp.where(free, scale, 0.0), root(free_mass)),
    )

    def moved(inputs: Inputs) -> Array:
        near, target = inputs[0], inputs[0].bounds[1]
        # It is g that the free columns have in common, so w makes up for a move of eps.
        held = (problem.eps / near.eps - 1) * (scaling.w - xp.log(scaling.beta))
        near_kernel = scaling.kernel(near)
        there = replace(scaling, w=scaling.w + held).with_row_sums(near, near_kernel)
        ratios = _sums(near, there, near_kernel).ratios
        lacking = left_for(free, target.shares, target.room)
        lacking = lacking - lib.dot(target.shares, xp.where(free, ratios, 0.0))
        of_full = xp.log(target.room) - log_of_positive(xp.where(free, 1.0, ratios))
        residual = xp.where(free, over(lacking, free_mass), of_full)
        change = residual - lib.constant(residual)
        weights_move = any(
            here.shares is not there.shares or here.moved is not there.moved
            for here, there in zip(problem.bounds, near.bounds, strict=True)
        )
        v_dw = right * replace(system, for_weights=weights_move).solve(scale * change)
        # The solve weighs columns by their mass. One more iteration brings the faint ones along.
        of_rows = pooled(over_s * kernel.rows(v_dw), rows, free_rows)
        dw = change + pooled(over(kernel.columns(rows * over_s * of_rows), t), columns, free)
        return xp.concat([held + dw, there.log_s + over_s * kernel.rows(v * dw)], axis=-1)

    return moved


def envelope(problem: Entropic, scaling: Scaling, value: Array) -> Callable[[Inputs], Array]:
    """The objective's derivative at the optimal plan, for a ``scaling`` that has its own."""
    lib, eps, cost, (source, target) = library(value), problem.eps, problem.cost, problem.bounds
    xp, (softmin, g) = lib.xp, scaling.potentials(eps)
    filled = source.as_rows(scaling.F, eps).filled(scaling.log_s)
    rows, _, _, ratios = _sums(problem, scaling, scaling.kernel(problem))
    plan = scaling.F, scaling.G, eps, scaling.u(rows), scaling.v(target.shares)
    transport_cost = cost.linearised(*plan)
    # A share is worth something as a bound, if its point is full, and as part of the reference.
    bounds = (
        xp.where(filled.free, 0.0, source.below_ceiling(problem.best_f(softmin))),
        xp.where(_free_columns(problem, scaling, ratios), 0.0, target.below_ceiling(g)),
    )
    references = -eps * xp.expm1(filled.logs), eps * (1 - ratios)

    def moved(inputs: Inputs) -> Array:
        near = inputs[0]
        total = transport_cost(near.cost)
        for side, bound, reference in zip(near.bounds, bounds, references, strict=True):
            total = total + side.room * lib.dot(side.shares, bound)
            total = total + lib.dot(side.shares, reference)
        if near.eps is not eps:
            total = total + near.eps * ((value - cost.transport_cost(*plan)) / eps)
        return total

    return moved
