"""Bounds on the exact transport cost that hold for any potentials and any plan."""

from .._arrays import Array, library, namespace, ulp
from .._costs.base import over
from .._entropic.coupling import EntropicCoupling
from .coupling import ExactCoupling

# Bounds from an entropic solution are moved outwards by this many ulps of their terms' size.
ROUNDING = 8.0


def _feasible_duals(coupling: EntropicCoupling | ExactCoupling, g: Array) -> tuple[Array, Array]:
    """Two c-transforms of g, so that f + g <= C; both are 0 at zero weights."""
    xp, problem = namespace(g), coupling.problem
    f = problem.cost.minima(xp.where(problem.b == 0, -xp.inf, g))
    usable = (problem.a != 0) & (f != xp.inf)
    g = problem.cost.transposed.minima(xp.where(usable, f, -xp.inf))
    return xp.where(problem.a == 0, 0.0, f), xp.where(problem.b == 0, 0.0, g)


def bounds(coupling: EntropicCoupling | ExactCoupling) -> tuple[Array, Array]:
    a, b = coupling.problem.a, coupling.problem.b
    lib = library(a)
    f, g = _feasible_duals(coupling, coupling.potential(side=1))
    lower = lib.dot(a, f) + lib.dot(b, g)
    if isinstance(coupling, ExactCoupling):
        value = coupling.value()
        return lib.xp.minimum(lower, value), value
    upper = _rounded_cost(coupling)
    size = lib.dot(a, lib.xp.abs(f)) + lib.dot(b, lib.xp.abs(g))
    return lower - ROUNDING * ulp(a) * size, upper + ROUNDING * ulp(a) * (size + lib.xp.abs(upper))


def _rounded_cost(coupling: EntropicCoupling) -> Array:
    """The cost of a plan with exactly the marginals (Altschuler, Weed and Rigollet, 2017).

    Columns with too much mass are scaled down. What rows and columns then lack is spread as a
    product, which makes the bound infinite if it falls on a forbidden pair.
    """
    problem, scaling = coupling.problem, coupling.scaling
    lib, a, b = library(problem.a), problem.a, problem.b
    kernel, u, v = scaling.kernel(problem), scaling.u(a), scaling.v(problem.target.shares)
    columns = v * kernel.columns(u)
    cut = v * over(lib.at_least(columns - b, 0.0), columns)
    lack_a, lack_b = u * kernel.rows(cut), lib.at_least(b - columns, 0.0)
    del kernel
    # If all that columns lack is below the rounding, it is so everywhere.
    lack_b = lib.xp.where(lib.total(lack_b) == 0, b, lack_b)
    kept = problem.cost.transport_cost(scaling.F, scaling.G, problem.eps, u, v - cut)
    return kept + problem.cost.bilinear(lack_a, lack_b / lib.total(lack_b))


def proves_infeasible(coupling: EntropicCoupling) -> Array:
    """Whether a lower bound exceeds what any plan on allowed pairs could cost."""
    problem = coupling.problem
    lib, a, b = library(problem.a), problem.a, problem.b
    xp = lib.xp
    g = coupling.scaling.g
    f, g = _feasible_duals(coupling, xp.where(xp.isfinite(g), g, 0.0))
    if not problem.balanced:
        stranded = [lib.largest(x) == xp.inf for x in (f, g)]
        return (stranded[0] & (problem.source.slack == 0)) | (
            stranded[1] & (problem.target.slack == 0)
        )
    dearest = problem.cost.map_rows(_dearest, shared=(b[..., None, :],))[..., 0]
    limit = lib.dot(a, xp.where((a == 0) | (dearest == -xp.inf), 0.0, dearest))
    lower, size = lib.dot(a, f) + lib.dot(b, g), lib.dot(a, xp.abs(f)) + lib.dot(b, xp.abs(g))
    return (lower == xp.inf) | (lower > limit + ulp(a) ** 0.5 * size)


def _dearest(block: Array, b: Array) -> Array:
    lib = library(block)
    return lib.largest(lib.xp.where(lib.xp.isfinite(block) & (b > 0), block, -lib.xp.inf))
