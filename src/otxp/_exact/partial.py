"""Exact partial transport, as a balanced problem with one more point on each side.

The new column takes what the rows keep, and the new row makes up what the columns lack. Their own
pair is forbidden, so exactly the wanted mass moves between the others.
"""

import math

import numpy as np

from .._backend import Array, Host, library, ulp
from .._core.problem import Problem
from .._errors import NO_PARTIAL_PLAN, NO_PLAN, InfeasibleError, without_derivative
from .bordered import bordered
from .coupling import ADVICE, ExactCoupling
from .host import solve_on_host
from .vertex import Floats, Indices, Vertex

# An entry is a crumb that rounding left if it is within this many ulps of the plan's mass, and
# below this share of both of its weights.
CRUMB_ULPS, CRUMB_SHARE = 4, 2.0**-10


class PartialCoupling(ExactCoupling):
    """f and g are those of the plan's pairs, and max f + max g is the price of a unit of mass."""

    def marginal(self, *, side: int) -> Array:
        return self.sums(self.masses(), side=side)

    def total_mass(self) -> Array:
        lib, moved = library(self.f), self.problem.moved
        return lib.total(self.fixed_masses) + (moved - lib.constant(moved))

    def potential(self, *, side: int) -> Array:
        f, g = (
            without_derivative("exact duals for the cost", x, self.problem.cost, ADVICE)
            for x in (self.f, self.g)
        )
        source, target = library(f).constant(self.problem.bounds)
        shift = (source.ceiling(f) - target.ceiling(g)) / 2
        return g + shift if side else f - shift

    def earnings(self, near: Problem) -> Array:
        total, dot = 0 * near.moved, library(self.f).dot
        for k, side in enumerate(self.problem.bounds):
            potential, weights = self.potential(side=k), (near.a, near.b)[k]
            total = total + dot(weights, side.below_ceiling(potential))
            total = total + near.moved * side.ceiling(potential)
        return total


def solve_partial(problem: Problem, *, lp: bool, rounding: float, traced: bool) -> Vertex:
    """`solve_on_host` for a partial problem."""
    a, b, moved = _weights(problem)
    # Where nothing moves, the two new points only have each other.
    idle = moved == 0
    corner = np.where(idle, 0.0, np.full_like(np.asarray(problem.moved), math.inf))
    kept, lacking = (np.where(idle, 1.0, _spare(x, moved)) for x in (a, b))
    whole = np.concatenate([a, lacking], axis=-1), np.concatenate([b, kept], axis=-1)
    # The solvers' rounding is a share of all that they move, which includes what stays.
    shares = np.where(idle, 1.0, moved / whole[0].sum(axis=-1, keepdims=True))
    rounding *= float(np.fmin.reduce(shares, axis=None, initial=1.0))
    balanced = Problem.between(bordered(problem.cost, corner), *whole)
    try:
        vertex = solve_on_host(balanced, lp=lp, rounding=rounding, traced=traced)
    except InfeasibleError as error:
        raise InfeasibleError(str(error).replace(NO_PLAN, NO_PARTIAL_PLAN)) from None
    crumb = CRUMB_ULPS * ulp(problem.a) * moved
    return Vertex(*_inner_entries(vertex, *whole, crumb), *_inner_duals(problem, vertex, idle))


def _weights(problem: Problem) -> tuple[Floats, Floats, Floats]:
    """a, b and the mass in float64. A side that has no room but for rounding has none at all."""
    a, b, moved = (np.asarray(x, np.float64) for x in (problem.a, problem.b, problem.moved))
    full_a, full_b = (np.asarray(side.capacity) == 1 for side in problem.bounds)
    total_a, total_b = (x.sum(axis=-1, keepdims=True) for x in (a, b))
    b = b * np.where(full_a & full_b, total_a / total_b, 1.0)
    moved = np.where(full_a, total_a, np.where(full_b, total_b, moved))
    moved = np.minimum(moved, np.minimum(total_a, b.sum(axis=-1, keepdims=True)))
    # No point can move more than the mass. Far heavier ones would only round a small mass away.
    return np.minimum(a, 2 * moved), np.minimum(b, 2 * moved), moved


def _spare(weights: Floats, moved: Floats) -> Floats:
    spare = weights.sum(axis=-1, keepdims=True) - moved
    return np.where(spare <= CRUMB_ULPS * ulp(spare) * moved, 0.0, spare)


def _inner_entries(
    vertex: Vertex, a: Floats, b: Floats, crumb: Floats
) -> tuple[Indices, Indices, Floats]:
    """Each new point that has weight has an entry, so n + m - 1 hold the others."""
    rows, columns, masses = vertex[:3]
    n, m = a.shape[-1] - 1, b.shape[-1] - 1
    lighter = np.minimum(np.take_along_axis(a, rows, -1), np.take_along_axis(b, columns, -1))
    outer = (rows == n) | (columns == m) | (masses <= np.minimum(crumb, CRUMB_SHARE * lighter))
    order = np.argsort(outer, axis=-1, kind="stable")[..., : n + m - 1]
    rows, columns, masses = (
        np.take_along_axis(np.where(outer, 0, x), order, -1) for x in (rows, columns, masses)
    )
    # A problem without an answer has a NaN in every row and column.
    failed, entries = np.isnan(vertex.masses[..., :1]), np.arange(n + m - 1)
    return (
        np.where(failed, entries % n, rows),
        np.where(failed, entries % m, columns),
        np.where(failed, math.nan, masses),
    )


def _inner_duals(problem: Problem, vertex: Vertex, idle: Host) -> tuple[Floats, Floats]:
    """The new points' duals are implied: they are the ceilings of the other side, negated."""
    f, g = vertex.f[..., :-1], vertex.g[..., :-1]
    a, b = np.asarray(problem.a), np.asarray(problem.b)
    if idle.any():  # The first mass to move would take the cheapest pair.
        least = np.asarray(problem.cost.minima(np.where(b > 0, 0 * b, -np.inf)), np.float64)
        least = np.where(a > 0, least, np.inf).min(axis=-1, keepdims=True)
        g = np.where(idle, np.where(least < np.inf, least, 0.0) + 0 * g, g)
        f, g = _at_zero_weights(problem, np.where(idle, 0 * f, f), g)
    # A point without weight has room, and so lies at the ceiling unless a pair holds it lower.
    top_f, top_g = (
        np.asarray(side.ceiling(x)) for side, x in zip(problem.bounds, (f, g), strict=True)
    )
    f, g = (
        np.where(a == 0, top_f, np.minimum(f, top_f)),
        np.where(b == 0, top_g, np.minimum(g, top_g)),
    )
    return (f, g) if a.all() and b.all() else _at_zero_weights(problem, f, g)


def _at_zero_weights(problem: Problem, f: Floats, g: Floats) -> tuple[Floats, Floats]:
    """Lower the duals of points without weight until f + g <= C."""
    a, b = np.asarray(problem.a), np.asarray(problem.b)
    most = np.asarray(problem.cost.minima(np.where(b > 0, g, -np.inf)))
    f = np.where(a == 0, np.fmin(f, most), f)
    return f, np.where(b == 0, np.fmin(g, np.asarray(problem.cost.transposed.minima(f))), g)


def partial_error(problem: Problem, rows: Floats, columns: Floats) -> Floats:
    """By how much a plan with these sums passes the weights or misses its mass, over that."""
    moved = np.asarray(problem.moved, np.float64)[..., 0]
    sides = (rows, np.asarray(problem.a)), (columns, np.asarray(problem.b))
    excess = sum(np.maximum(sums - weights, 0.0).sum(axis=-1) for sums, weights in sides)
    return np.asarray((excess + np.abs(rows.sum(axis=-1) - moved)) / np.where(moved == 0, 1, moved))
