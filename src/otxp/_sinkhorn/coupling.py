"""The entropic plan diag(u) K diag(v), and all that is read from it, as differentiable formulas.

`Scaled` has the formulas. Its two subclasses differ in where the derivative comes from: `Converged`
has that of the optimum, and `unrolled.Unrolled` that of a fixed number of iterations.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable

from .._backend import Array, library, may_differentiate, namespace, replace, ulp
from .._compiled import run_detached
from .._core.arithmetic import log_of_masses, log_of_positive, safe_divide
from .._core.cost import Cost, Kernel
from .._core.entries import (
    by_parts,
    drawn,
    drawn_columns,
    every_index,
    heaviest_columns,
    heaviest_first,
    kernel_at,
    pair_costs,
    take_rows,
)
from .._core.problem import COLUMNS, ROWS, Coupling
from .._costs import cloud as forms
from .._errors import warn_or_nan
from .derivative import implicit, optimal_value
from .failure import warn_if_unsettled
from .problem import Entropic, Focus, Mass, Options, best_mass, best_potentials, whole_value
from .repair import has_huge_eps, with_all_digits, with_settled_columns
from .scaling import Scaling, negligible, scaling_of


class Scaled(Coupling):
    """A problem with a scaling, which stands for a plan of mass 1."""

    problem: Entropic
    scaling: Scaling

    @abstractmethod
    def tracked(self) -> Scaling:
        """The scaling, with its derivative."""

    @abstractmethod
    def mass(self, scaling: Scaling) -> Array:
        """The total mass of the plan that users get."""

    @abstractmethod
    def masses(self) -> Mass:
        """That mass, with its ratios to the masses of the weights."""

    @abstractmethod
    def potentials(self, scaling: Scaling) -> tuple[Array, Array]:
        """f and g as users see them."""

    @abstractmethod
    def unit_value(self) -> Array:
        """The objective of the plan of mass 1."""

    def refined(self) -> "Scaled":
        """The same plan, with potentials that have all their digits however large eps is."""
        return self

    def settled(self, *, fully: bool = True) -> "Scaled":
        """The same plan to within its error, in which even the lightest columns are right.

        Unless ``fully``, light points that are each other's partners may stay inexact.
        """
        return self

    def factors(self, scaling: Scaling) -> tuple[Array, Array]:
        """u = row sums / s and v = exp(w) b / beta, in the terms of `Scaling`."""
        rows = self.mass(scaling) * scaling.rows(self.problem)
        return scaling.u(rows), scaling.v(self.problem.target.shares)

    def plan(self) -> Array:
        scaling = self.tracked()
        return self.problem.cost.plan(
            scaling.F, scaling.G, self.problem.eps, *self.factors(scaling)
        )

    def log_plan(self) -> Array:
        """Its values come from the factors of `plan`, and its derivatives from f and g."""
        self = self.settled()
        problem, lib = self.problem, library(self.scaling.g)
        fixed = lib.constant(self)
        scaling, factors = fixed.scaling, fixed._log_factors()
        if may_differentiate(self):
            sides = (problem.a, scaling.F), (problem.b, scaling.G)
            for k, potential in enumerate(self.potentials(self.tracked())):
                weights, absorbed = sides[k]
                rest = lib.xp.where(weights > 0, potential - absorbed, 0.0)
                moving = rest / problem.eps + log_of_positive(weights)
                factors[k] = factors[k] + (moving - lib.constant(moving))
        return problem.cost.log_plan(scaling.F, scaling.G, problem.eps, *factors)

    def _log_factors(self) -> list[Array]:
        """log u and log v, without a derivative."""
        scaling, b = self.scaling, self.problem.target.shares
        return [self._log_rows() - scaling.log_s, log_of_masses(b / scaling.beta) + scaling.w]

    def _at(self, rows: Array, columns: Array, costs: Callable[[Cost], Array]) -> Array:
        """The entries of the plan at indices (..., k, l) that broadcast, given their ``costs``."""
        problem, scaling = self.problem, self.tracked()
        u, v = self.factors(scaling)
        F, G = take_rows(scaling.F, rows), take_rows(scaling.G, columns)
        kernel = kernel_at(problem.cost, costs, F, G, problem.eps[..., None])
        return kernel * take_rows(v, columns) * take_rows(u, rows)

    def heaviest(self, k: int, *, side: int) -> tuple[Array, Array]:
        """The partners are chosen without derivatives, and then their masses are computed with."""
        self = self.settled()
        problem, lib = self.problem.transposed if side else self.problem, library(self.scaling.g)
        fixed = lib.constant(self)
        absorbed, bonus = (fixed.scaling.F, fixed.scaling.G), fixed._log_factors()[1 - side]
        given = absorbed[side], absorbed[1 - side], fixed.problem.eps * bonus
        partners = run_detached(heaviest_columns, problem.cost, *given, k=k, flipped=bool(side))
        xp, index = lib.xp, every_index(partners.shape[-2], problem.a)

        def some(span: slice) -> tuple[Array, Array]:
            chosen = partners[..., span, :]
            *batch, n, _ = chosen.shape
            own = xp.broadcast_to(index[..., span, None], chosen.shape)
            pairs = (chosen, own) if side else (own, chosen)

            def costs(cost: Cost) -> Array:
                entries = pair_costs(cost, *(xp.reshape(x, (*batch, n * k)) for x in pairs))
                return xp.reshape(entries, chosen.shape)

            return heaviest_first(chosen, self._at(*pairs, costs))

        columns, masses = by_parts(some, index, k, self, into=(partners,))
        return columns, masses

    def lines(self, index: Array, *, side: int) -> Array:
        every = every_index(self.problem.cost.shape[1 - side], index)
        rows, columns = (every, index) if side else (index, every)
        block = self._at(
            rows[..., None], columns[..., None, :], lambda cost: cost.submatrix(rows, columns)
        )
        return block.mT if side else block

    def drawn(self, first: Array, second: Array) -> tuple[Array, Array]:
        xp, cost, scaling = namespace(first), self.problem.cost, self.scaling
        rows = drawn(self.marginal(side=ROWS), first)
        scaled = scaling.F, scaling.G, self.problem.eps, scaling.v(self.problem.target.shares)
        columns = run_detached(drawn_columns, cost, *scaled, xp.where(rows < 0, 0, rows), second)
        return rows, xp.where(rows < 0, -1, columns)

    def _log_rows(self) -> Array:
        """The logs of the row sums. On a relaxed or bounded side, the sums may underflow."""
        problem, softmin = self.problem, self.scaling.softmin
        if problem.balanced:
            return log_of_masses(problem.a)
        if problem.penalised:
            return log_of_masses(problem.a) + (problem.best_f(softmin) - softmin) / problem.eps
        if problem.partial:
            lib, source = library(softmin), problem.bounds[0]
            logs = (source.filled(softmin, problem.eps)[1] - softmin) / problem.eps
            return log_of_masses(problem.a) + lib.at_most(logs - lib.xp.log(source.capacity), 0.0)
        excess = softmin - problem.rows.dual(softmin)
        return log_of_masses(problem.a) + (self.masses().over_a - problem.rows.slack * excess)

    def totals(self, x: Array, *, side: int) -> Array:
        scaling = self.tracked()
        kernel, (u, v) = scaling.kernel(self.problem), self.factors(scaling)
        if side == ROWS:
            return u[..., None] * kernel.times(v[..., None] * x)
        return v[..., None] * kernel.transposed_times(u[..., None] * x)

    def averages(self, x: Array, *, side: int) -> Array:
        """These use the kernel, whose sums exist even where the plan's are 0 or underflow."""
        self = self.settled()
        problem, scaling, lib = self.problem, self.tracked(), library(x)
        x = _with_ones(x)
        if side == ROWS:
            sums = scaling.kernel(problem).times(scaling.v(problem.target.shares)[..., None] * x)
        elif self._resolves_all_columns(scaling):
            u = scaling.u(scaling.rows(problem))
            sums = scaling.kernel(problem).transposed_times(u[..., None] * x)
            # A far column without weight may have been left out of the kernel.
            resolved = ~_are_empty(sums)[..., 0]
            sums = lib.either(
                resolved, lambda *given: given[-1], Scaled._filled, self, scaling, x, sums
            )
        else:
            sums = self._sums_from_rows(scaling, x)
        return _ratios(sums)

    def _sums_from_rows(self, scaling: Scaling, x: Array) -> Array:
        """Each column's sums of x, from a kernel in which every column has the maximum 1."""
        other, kernel = self._from_rows(scaling)
        return kernel.times(other.v(self.problem.source.shares)[..., None] * x)

    def _filled(self, scaling: Scaling, x: Array, sums: Array) -> Array:
        """The columns' ``sums``, with the empty ones computed again by `_sums_from_rows`."""
        return namespace(x).where(_are_empty(sums), self._sums_from_rows(scaling, x), sums)

    def _too_light_columns(self, scaling: Scaling) -> Array:
        target, g = library(scaling.g).constant((self.problem.target, scaling.g))
        targets = target.target_marginal(g)
        return targets <= negligible(targets)

    def _resolves_all_columns(self, scaling: Scaling) -> bool:
        """Whether the scaling's kernel resolves the sum of every column.

        It does for given weights. The masses of a relaxed side may span a wider range than it can.
        """
        lib = library(scaling.g)
        if self.problem.partial:  # The mass of a free column does not follow from its potential.
            return False
        return self.problem.balanced or lib.known(~self._too_light_columns(scaling))

    def _from_rows(self, scaling: Scaling) -> tuple[Scaling, Kernel]:
        """The same plan as a scaling of the transposed problem, which resolves every column."""
        softmin = scaling.potentials(self.problem.eps)[0]
        return scaling_of(self.problem.transposed, self.problem.best_f(softmin))

    def _shares(self, scaling: Scaling) -> tuple[Array, Array]:
        """The row and column sums of the plan of mass 1."""
        problem = self.problem
        return scaling.rows(problem), scaling.column_sums(problem, scaling.kernel(problem))

    def marginal(self, *, side: int) -> Array:
        if self.problem.balanced and side == ROWS:  # 0 * w is NaN if the solve has failed.
            return self.problem.a + 0 * library(self.scaling.w).constant(self.scaling.w[..., :1])
        scaling = self.tracked()
        shares = self._shares(scaling)[1] if side == COLUMNS else scaling.rows(self.problem)
        return self.mass(scaling) * shares

    def potential(self, *, side: int) -> Array:
        self = self.settled().refined()
        return self.potentials(self.tracked())[side]

    def shape_potentials(self, scaling: Scaling) -> tuple[Array, Array]:
        """The soft minimum and g of the plan of mass 1."""
        return scaling.potentials(self.problem.eps)

    def shifted_potential(self, *, side: int) -> Array:
        """`potential` without the constant of a large rho, which would swamp its digits."""
        if not self.problem.relaxed:
            return self.potential(side=side)
        self = self.settled().refined()
        softmin, g = self.shape_potentials(self.tracked())
        return g if side else self.problem.best_f(softmin)

    def value_linear(self) -> Array:
        problem, scaling = self.problem, self.settled(fully=self.problem.relaxed).tracked()
        return problem.cost.transport_cost(
            scaling.F, scaling.G, problem.eps, *self.factors(scaling)
        )

    def value_entropy(self) -> Array:
        """This uses the plan of mass 1, since the constants in the users' f and g may cancel."""
        problem, scaling, eps = self.problem, self.settled().refined().tracked(), self.problem.eps
        (softmin, g), mass = scaling.potentials(eps), self.mass(scaling)
        f = problem.best_f(softmin) + eps * log_of_positive(problem.source.shares)
        g = g + eps * log_of_positive(problem.target.shares)
        dot, (rows, columns) = library(g).dot, self._shares(scaling)
        return mass * (dot(rows, f) + dot(columns, g) + eps * (log_of_positive(mass) - 1))


def averages_from(problem: Entropic, g: Array, x: Array) -> Array:
    """Each row's average of x, with weights in proportion to b exp((g - C) / eps)."""
    scaling, kernel = scaling_of(problem, g)
    return _ratios(kernel.times(scaling.v(problem.target.shares)[..., None] * _with_ones(x)))


def _with_ones(x: Array) -> Array:
    """x with a last column of ones, so that one product gives the sums of x and their divisor."""
    return namespace(x).concat([x, namespace(x).ones_like(x[..., :1])], axis=-1)


def _are_empty(sums: Array) -> Array:
    """Whether the divisor from `_with_ones` is too close to underflow to divide by."""
    return sums[..., -1:] < namespace(sums).finfo(sums.dtype).smallest_normal / ulp(sums)


def _ratios(sums: Array) -> Array:
    return safe_divide(sums[..., :-1], sums[..., -1:])


class Converged(Scaled):
    """The scaling was solved for, as ``options`` says. Derivatives are those of the optimum."""

    static = ("options",)
    options: Options
    unsettled: Array | None = None  # From `repair.unsettled_columns`.

    def settled(self, *, fully: bool = True) -> "Converged":
        lib, options = library(self.scaling.g), self.options
        if self.unsettled is None or lib.known(~self.unsettled):
            return self
        fully = fully and options.focus is Focus.VALUE
        given = self.problem, self.scaling, self.unsettled
        scaling, error = run_detached(with_settled_columns, *given, tol=options.tol, fully=fully)
        if fully and options.warn:
            warn = functools.partial(warn_if_unsettled, options)
            scaling = warn_or_nan(scaling, error > math.sqrt(options.tol), warn, error)
        return Converged(self.problem, scaling, options)

    def refined(self) -> "Converged":
        if self.options.focus is not Focus.VALUE:
            return self
        given = self.problem, self._differentiable(), self.unsettled
        scaling = run_detached(with_all_digits, *given, tol=self.options.tol)
        return Converged(self.problem, scaling, self.options)

    def without_repairs(self) -> "Converged":
        return Converged(self.problem, self.scaling, self.options._replace(focus=Focus.MASS))

    def needs_repair(self) -> bool:
        """Whether `settled` or `refined` would read the cost."""
        lib = library(self.scaling.g)
        settled = self.unsettled is None or lib.known(~self.unsettled)
        may_refine = self.options.focus is Focus.VALUE
        refined = not may_refine or lib.known(~has_huge_eps(self.problem, self.scaling))
        return not (settled and refined)

    def _differentiable(self) -> Scaling:
        """The scaling, settled if a derivative needs that.

        The derivative with respect to a point's weight is that point's potential, however light it
        is.
        """
        if self.unsettled is None:
            return self.scaling
        lib, problem = library(self.scaling.g), self.problem
        # In a partial problem, the potentials also say which points are full.
        arrays = problem if problem.partial else (problem.a, problem.b)
        return lib.if_differentiated(_settled_scaling, arrays, self, self.scaling)

    def in_form(self, *, cheapest: bool) -> Coupling:
        problem, cost = self.problem, forms.without_lattice(self.problem.cost)
        if cheapest:
            cost = forms.cheapest(cost, problem.a, problem.b, problem.eps, self.options.tol)
        return replace(self, problem=replace(problem, cost=cost))

    def tracked(self) -> Scaling:
        return implicit(self.problem, self._differentiable(), self.options)

    def mass(self, scaling: Scaling) -> Array:
        problem = self.problem
        if not problem.relaxed:
            return problem.moved
        return best_mass(problem, problem.dual_value(*scaling.potentials(problem.eps))).total

    def masses(self) -> Mass:
        return best_mass(self.problem, self.unit_value())

    def potentials(self, scaling: Scaling) -> tuple[Array, Array]:
        return best_potentials(self.problem, *self.shape_potentials(scaling))

    def shape_potentials(self, scaling: Scaling) -> tuple[Array, Array]:
        problem, lib = self.problem, library(scaling.g)
        softmin, g = scaling.potentials(problem.eps)
        tracked = problem.relaxed and may_differentiate(scaling)
        if tracked and not self._resolves_all_columns(scaling):
            # The implicit derivative goes through the kernel, which leaves the lightest columns
            # out. They get the derivative of their best response to the rows.
            level_b = problem.target.dual(g)
            other = self._from_rows(scaling)[0].potentials(problem.eps)[0]
            best = problem.target.prox(other, problem.eps, level_b)
            too_light = self._too_light_columns(scaling)
            g = lib.xp.where(too_light, lib.constant(g) + (best - lib.constant(best)), g)
        return softmin, g

    def marginal(self, *, side: int) -> Array:
        if side == ROWS or not self.problem.balanced:
            return super().marginal(side=side)
        # The column sums are constrained to b, so their derivative needs no linear solve.
        b, constant = self.problem.b, library(self.problem.b).constant
        fixed = constant(replace(self, unsettled=None))
        return fixed.mass(fixed.scaling) * fixed._shares(fixed.scaling)[1] + (b - constant(b))

    def unit_value(self) -> Array:
        return optimal_value(self.problem, self._differentiable(), self.options)

    def value(self) -> Array:
        # In a partial problem, a wrong potential changes the dual even at a very light point.
        value = (self.settled() if self.problem.partial else self).refined().unit_value()
        return whole_value(self.problem, value, best_mass(self.problem, value))


def _settled_scaling(coupling: Converged) -> Scaling:
    return coupling.settled().scaling
