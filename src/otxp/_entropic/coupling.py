"""The entropic plan diag(u) K diag(v), and all that is read from it, as differentiable formulas."""

from .._arrays import Array, Record, library, namespace
from .._costs.base import over
from .derivative import earnings, implicit, optimal_value
from .driver import Stopping
from .problem import Dual, Entropic
from .scaling import Scaling, log_of_positive


class EntropicCoupling(Record):
    """A problem with its scaling.

    ``stop`` says how the scaling was solved for, and then derivatives are implicit. It is None if
    the scaling came from plain iterations, and carries their derivatives.
    """

    static = ("stop",)
    problem: Entropic
    scaling: Scaling
    stop: Stopping | None

    def _parts(self) -> tuple[Scaling, Dual, Array, Array]:
        problem, scaling, eps = self.problem, self.scaling, self.problem.eps
        if self.stop:
            scaling = implicit(problem, scaling, self.stop)
        dual = problem.relax(scaling.softmin(eps), scaling.potential(eps), shifted=bool(self.stop))
        return scaling, dual, scaling.u(dual.rows), scaling.v(problem.b)

    def plan(self) -> Array:
        scaling, _, u, v = self._parts()
        return self.problem.cost.plan(scaling.f, scaling.g, self.problem.eps, u, v)

    def apply(self, x: Array, *, transpose: bool, normalise: bool) -> Array:
        """P @ x or P.T @ x, for a matrix x."""
        scaling, _, u, v = self._parts()
        xp, kernel = namespace(x), scaling.kernel(self.problem)
        times, inner, outer = (kernel.transposed_times, u, v) if transpose else (kernel.times, v, u)
        if not normalise:
            return outer[..., None] * times(inner[..., None] * x)
        # Sums of the kernel exist where those of the plan vanish with a weight.
        sums = times(inner[..., None] * xp.concat([x, xp.ones_like(x[..., :1])], axis=-1))
        return over(sums[..., :-1], sums[..., -1:])

    def _with_marginals(self) -> tuple[Dual, Array]:
        scaling, dual, u, v = self._parts()
        return dual, v * scaling.kernel(self.problem).columns(u)

    def marginal(self, *, side: int) -> Array:
        if not side:
            return self._parts()[1].rows
        if self.stop is None or self.problem.slack is not None:
            return self._with_marginals()[1]
        # A constraint: it moves with b alone, and no linear solve is needed to see that.
        b, constant = self.problem.b, library(self.problem.b).constant
        return constant(self)._with_marginals()[1] + (b - constant(b))

    def potential(self, *, side: int) -> Array:
        problem, (f, g, *_) = self.problem, self._parts()[1]
        if problem.slack is not None:
            return g if side else f
        dot = library(f).dot
        shift = (dot(problem.a, f) - dot(problem.b, g)) / (2 * problem.mass)
        return g + shift if side else f - shift

    def value_linear(self) -> Array:
        scaling, _, u, v = self._parts()
        return self.problem.cost.transport_cost(scaling.f, scaling.g, self.problem.eps, u, v)

    def value_entropy(self) -> Array:
        problem, (dual, columns) = self.problem, self._with_marginals()
        dot, eps = library(columns).dot, problem.eps
        rows_part = dot(dual.rows, dual.f + eps * (log_of_positive(problem.a) - 1))
        return rows_part + dot(columns, dual.g + eps * log_of_positive(problem.b))

    def value(self) -> Array:
        problem = self.problem
        if self.stop:
            return optimal_value(problem, self.scaling, self.stop)
        # Short of the optimum the dual objective is not the plan's, so this is the primal one.
        dual, columns = self._with_marginals()
        lib, a, b = library(columns), problem.a, problem.b
        value = earnings(a, dual.f, problem.slack and problem.slack[0]) + lib.dot(columns, dual.g)
        if problem.slack is not None:
            # KL(columns | b), in a form whose rounding a large rho does not magnify.
            ratio = over(columns, b)
            penalty = over(
                lib.dot(b, ratio * log_of_positive(ratio) - (ratio - 1)), problem.slack[1]
            )
            value = value + lib.xp.where(problem.slack[1] > 0, penalty, 0.0)
        return value + problem.eps * (problem.product_mass - lib.total(dual.rows))

    def error(self) -> Array:
        """For a scaling that comes without one. The row sums are exact by construction."""
        dual, columns = self._with_marginals()
        lib = library(columns)
        return lib.total(lib.xp.abs(columns - dual.columns)) / self.problem.mass
