"""An exact plan as its n + m - 1 entries, and all that is read from it.

The value has a derivative: the plan for the cost, and the duals for the weights. The plan is
locally constant in the cost, and the duals are in the weights. The other two derivatives, of the
plan for the weights and of the duals for the cost, are not offered, and asking for them raises.
"""

import math
from collections.abc import Callable

import numpy as np

from .._backend import Array, Host, library
from .._compiled import run_detached
from .._core.arithmetic import safe_divide
from .._core.cost import Cost
from .._core.entries import drawn, heaviest_listed, listed_rows, pair_costs
from .._core.problem import Coupling, Problem
from .._core.statistics import best_columns
from .._errors import first_at, require, without_derivative

_ADVICE = "Stop the gradient there, or use otxp.sinkhorn, whose results are all differentiable."


class ExactCoupling(Coupling):
    """The fields of a `Vertex`, on the device of the problem."""

    library_field = "f"
    problem: Problem
    rows: Array
    columns: Array
    fixed_masses: Array  # As `masses`, whose derivative with respect to the weights raises.
    f: Array
    g: Array

    @property
    def transposed(self) -> "ExactCoupling":
        problem, masses = self.problem.transposed, self.fixed_masses
        return type(self)(problem, self.columns, self.rows, masses, self.g, self.f)

    def masses(self) -> Array:
        weights = self.problem.a, self.problem.b, self.problem.moved
        return without_derivative(
            "an exact plan with respect to the weights", self.fixed_masses, weights, _ADVICE
        )

    def plan(self) -> Array:
        lib, (n, m) = library(self.f), self.problem.cost.shape
        xp = lib.xp
        if n * m > xp.iinfo(self.rows.dtype).max:
            raise ValueError(
                f"A plan of {n} x {m} has more entries than {self.rows.dtype} can count. "
                "Use sparse_plan or apply, which do not form it."
            )
        flat = lib.scatter_add(self.rows * m + self.columns, self.masses()[..., None], n * m)
        solved = ~xp.isnan(self.fixed_masses[..., :1, None])
        if not lib.known(solved):
            flat = xp.where(solved, flat, math.nan)
        return xp.reshape(flat, (*flat.shape[:-2], n, m))

    def sparse_plan(self) -> tuple[Array, Array, Array]:
        """The entries by row and then by column, with the padding last."""
        xp, n = library(self.f).xp, self.problem.cost.shape[0]
        by_column = xp.argsort(self.columns, axis=-1)
        rows = xp.take_along_axis(
            xp.where(self.fixed_masses == 0, n, self.rows), by_column, axis=-1
        )
        order = xp.take_along_axis(by_column, xp.argsort(rows, axis=-1, stable=True), axis=-1)
        rows, columns, masses = (
            xp.take_along_axis(x, order, axis=-1) for x in (self.rows, self.columns, self.masses())
        )
        return rows, columns, masses

    def assignment(self) -> Array:
        """Each row's column, or -1 for a row that sends nothing.

        If the plan is no permutation, this raises. While tracing, all its rows get -1 instead.
        """
        lib, n = library(self.f), self.problem.cost.shape[0]
        partners, columns = lib.compiled(_count_partners, lib.constant(self))

        def explain(fine: Host, partners: Host) -> str:
            (*batch, node), _ = first_at(~fine)
            name = f"row {node}" if node < n else f"column {node - n}"
            return (
                f"The plan{batch or ''} is not a permutation: {name} has "
                f"{partners[(*batch, node)]} partners. Use sparse_plan(), or give both sides "
                "equally many points of equal weight."
            )

        valid = require(partners <= 1, explain, partners)
        return columns if isinstance(valid, bool) else lib.xp.where(valid, columns, -1)

    def heaviest(self, k: int, *, side: int) -> tuple[Array, Array]:
        own, other = (self.columns, self.rows) if side else (self.rows, self.columns)
        return heaviest_listed(own, other, self.masses(), self.problem.cost.shape[side], k)

    def lines(self, index: Array, *, side: int) -> Array:
        own, other = (self.columns, self.rows) if side else (self.rows, self.columns)
        n, m = self.problem.cost.shape[:: -1 if side else 1]
        return listed_rows(own, other, self.masses(), index, n, m)

    def drawn(self, first: Array, second: Array) -> tuple[Array, Array]:
        lib, entry = library(first), drawn(self.fixed_masses, first)
        xp, found = lib.xp, entry >= 0
        rows, columns = (lib.take(x, xp.where(found, entry, 0)) for x in (self.rows, self.columns))
        return xp.where(found, rows, -1), xp.where(found, columns, -1)

    def totals(self, x: Array, *, side: int) -> Array:
        lib = library(x)
        xp, size = lib.xp, self.problem.cost.shape[side]
        batch = np.broadcast_shapes(x.shape[:-2], self.rows.shape[:-1])
        ends = (self.rows, self.columns) if side else (self.columns, self.rows)
        source, target = (xp.broadcast_to(i, (*batch, i.shape[-1])) for i in ends)
        x, masses = xp.broadcast_to(x, (*batch, *x.shape[-2:])), self.masses()[..., None]
        moved = xp.where(masses == 0, 0.0, xp.take_along_axis(x, source[..., None], axis=-2))
        return lib.scatter_add(target, masses * moved, size)

    def averages(self, x: Array, *, side: int) -> Array:
        lib, masses = library(x), self.sums(self.masses(), side=side)[..., None]
        xp, means, weightless = lib.xp, safe_divide(self.totals(x, side=side), masses), masses == 0
        if lib.known(~weightless):
            return means
        partners = run_detached(_best_partners, lib.constant(self), side=side)
        partners = xp.broadcast_to(partners, means.shape[:-1])[..., None]
        x = xp.broadcast_to(x, (*means.shape[:-2], *x.shape[-2:]))
        chosen = xp.take_along_axis(x, xp.where(partners < 0, 0, partners), axis=-2)
        return xp.where(weightless & (partners >= 0), chosen, means)

    def sums(self, masses: Array, *, side: int) -> Array:
        """Add up a number for each entry, by row (side 0) or by column (side 1)."""
        index, size = (self.rows, self.columns)[side], self.problem.cost.shape[side]
        return library(masses).scatter_add(index, masses[..., None], size)[..., 0]

    def marginal(self, *, side: int) -> Array:
        weights = (self.problem.a, self.problem.b)[side]
        sums = self.sums(self.fixed_masses, side=side)
        return sums + (weights - library(sums).constant(weights))

    def _duals(self) -> tuple[Array, Array]:
        f, g = (
            without_derivative(
                "exact dual variables with respect to the cost", x, self.problem.cost, _ADVICE
            )
            for x in (self.f, self.g)
        )
        return f, g

    def potential(self, *, side: int) -> Array:
        """The dual, with the free constant chosen so that <a, f> = <b, g>."""
        lib, a, b = library(self.f), self.problem.a, self.problem.b
        f, g = self._duals()
        shift = (lib.dot(a, f) - lib.dot(b, g)) / (2 * lib.total(a))
        return g + shift if side else f - shift

    def dual_value(self, near: Problem) -> Array:
        """The dual objective at these potentials, for the weights of a nearby problem."""
        dot = library(self.f).dot
        return dot(near.a, self.potential(side=0)) + dot(near.b, self.potential(side=1))

    def _transport_cost(self, masses: Array, cost: Cost) -> Array:
        lib = library(masses)
        entries = lib.xp.where(masses == 0, 0.0, pair_costs(cost, self.rows, self.columns))
        return lib.total(masses * entries)

    def value(self) -> Array:
        lib = library(self.f)
        value = self._transport_cost(self.fixed_masses, lib.constant(self.problem.cost))
        return lib.with_derivative(_value_rule, value, self)


class PartialCoupling(ExactCoupling):
    """A partial plan. Its duals have f + g <= C, and max f + max g is the price of more mass."""

    def marginal(self, *, side: int) -> Array:
        return self.sums(self.masses(), side=side)

    def total_mass(self) -> Array:
        lib, moved = library(self.f), self.problem.moved
        return lib.total(self.fixed_masses) + (moved - lib.constant(moved))

    def potential(self, *, side: int) -> Array:
        f, g = self._duals()
        source, target = library(f).constant(self.problem.bounds)
        shift = (source.ceiling(f) - target.ceiling(g)) / 2
        return g + shift if side else f - shift

    def dual_value(self, near: Problem) -> Array:
        total, dot = 0 * near.moved, library(self.f).dot
        for k, side in enumerate(self.problem.bounds):
            potential, weights = self.potential(side=k), (near.a, near.b)[k]
            total = total + dot(weights, side.below_ceiling(potential))
            total = total + near.moved * side.ceiling(potential)
        return total


def _best_partners(coupling: ExactCoupling, *, side: int) -> Array:
    """Where a point without weight would go: its least C - g among the points that have some.

    It is -1 where all those pairs are forbidden. The cost is read only if there is such a point.
    """
    problem, lib = coupling.problem.transposed if side else coupling.problem, library(coupling.f)
    xp, index = lib.xp, coupling.rows.dtype
    cost, a, b, g = problem.cost, problem.a, problem.b, coupling.f if side else coupling.g

    def search(cost: Cost, g: Array) -> Array:
        return xp.astype(best_columns(cost, g), index)

    def skip(cost: Cost, g: Array) -> Array:
        return xp.full_like(a, -1, dtype=index)

    sent = coupling.sums(coupling.fixed_masses, side=side) if problem.partial else a
    return lib.either(sent != 0, skip, search, cost, xp.where(b > 0, g, -math.inf))


def _count_partners(coupling: ExactCoupling) -> tuple[Array, Array]:
    """How many entries each row and then each column has, and the column of a row that has one."""
    xp = library(coupling.f).xp
    used = xp.astype(coupling.fixed_masses > 0, xp.int32)  # Every device can scatter these.
    partners = xp.concat([coupling.sums(used, side=side) for side in (0, 1)], axis=-1)
    numbers = coupling.sums(used * xp.astype(coupling.columns + 1, xp.int32), side=0)
    return partners, xp.astype(numbers - 1, coupling.columns.dtype)


def _value_rule(value: Array, here: ExactCoupling) -> Callable[[ExactCoupling], Array]:
    """A function of a nearby coupling that has the value's derivative (the envelope theorem)."""

    def near_value(near: ExactCoupling) -> Array:
        problem = near.problem
        total = here._transport_cost(here.masses(), problem.cost)
        # The term for the weights is left out if they are constant. Otherwise a Hessian for the
        # cost would need the derivative of the duals, which is not offered.
        if any(getattr(problem, x) is not getattr(here.problem, x) for x in ("a", "b", "moved")):
            total = total + here.dual_value(problem)
        return total

    return near_value
