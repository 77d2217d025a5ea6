"""The Gromov-Wasserstein problem, and the transport problem that each of its steps poses."""

from typing import NamedTuple, Self

from .._arrays import Array, Record, library, namespace, replace
from .._core.cost import Cost
from .._core.coupling import COLUMNS, ROWS, Coupling
from .._core.kernel import over
from .._core.marginal import Fixed, Marginal
from .._core.problem import Problem
from .._costs.dense import Dense
from .._costs.squares import centre_of, factors
from .._costs.streamed import Quadratic, Streamed
from .space import Space


class Terms(NamedTuple):
    """A cost U core V.T + rows + columns, or a plan's moments U.T P V, P 1 and P.T 1.

    U and V are the bases of the two spaces. `pairing` gives the inner product of cost and plan.
    """

    core: Array
    rows: Array
    columns: Array


def inner(x: Array, y: Array) -> Array:
    """The inner product of two matrices, (..., 1)."""
    lib = library(x)
    return lib.total(lib.dot(x, y)[..., 0])


def pairing(cost: Terms, plan: Terms) -> Array:
    dot = library(cost.rows).dot
    return inner(cost.core, plan.core) + dot(cost.rows, plan.rows) + dot(cost.columns, plan.columns)


def products(x: Array, y: Array, centre: Array) -> Array:
    """The metric of a streamed cost that is given by two factors."""
    return library(x).matmul(x, y.mT)


class Posed(NamedTuple):
    """A problem whose cost lacks a term for each row and one for each column."""

    problem: Problem
    rows: Array
    columns: Array


class Gromov(Record):
    """Minimise alpha sum (cx_ik - cy_jl)^2 P_ij P_kl + (1 - alpha) <P, cost>, and penalties.

    If it is ``streamed``, both spaces have a basis, and no n x m array is formed.
    """

    static = ("streamed",)
    cx: Space
    cy: Space
    cost: Dense | Quadratic | None
    alpha: Array
    source: Marginal
    target: Marginal
    streamed: bool

    @property
    def balanced(self) -> bool:
        return isinstance(self.source, Fixed)

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shares.shape[-1], self.target.shares.shape[-1]

    @property
    def concave(self) -> bool:
        """Whether the energy is known to be, among plans with the same marginals."""
        return self.cx.basis is not None and self.cy.basis is not None

    @property
    def bases(self) -> tuple[Array, Array]:
        """Those of a problem that is streamed."""
        assert self.cx.basis is not None
        assert self.cy.basis is not None
        return self.cx.basis, self.cy.basis

    @property
    def mass(self) -> Array:
        """That of the first plan."""
        xp = namespace(self.alpha)
        return xp.sqrt(self.source.mass) * xp.sqrt(self.target.mass)

    @property
    def transposed(self) -> Self:
        cost = self.cost and self.cost.transposed
        return replace(
            self, cx=self.cy, cy=self.cx, cost=cost, source=self.target, target=self.source
        )

    def levelled(self) -> Self:
        """The same energy, without an offset that both spaces share and that would cost digits."""
        lib = library(self.alpha)
        xp = lib.xp
        x, y = lib.constant((self.cx.mean(self.source.shares), self.cy.mean(self.target.shares)))
        shared = lib.clip(0 * x, xp.minimum(x, y), xp.maximum(x, y))
        return replace(self, cx=self.cx.less(shared), cy=self.cy.less(shared))

    def moments_of_matrix(self, plan: Array) -> Terms:
        xp, core = namespace(plan), self.cy.lowered(self.cx.lowered(plan).mT).mT
        return Terms(core, xp.sum(plan, axis=-1), xp.sum(plan, axis=-2))

    def moments(self, coupling: Coupling) -> Terms:
        if not self.streamed:
            return self.moments_of_matrix(coupling.plan())
        sums = coupling.totals(self.bases[1], side=ROWS)
        return Terms(self.cx.lowered(sums), sums[..., -1], coupling.marginal(side=COLUMNS))

    def squares(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """The terms of the gradient that depend on a plan's marginals alone."""
        return self.alpha * self.cx.squares(rows), self.alpha * self.cy.squares(columns)

    def left_out(self) -> tuple[Array, Array, Array]:
        """What the steps leave out: of the gradient by row and by column, and of the objective."""
        a, b, dot = self.source.weights, self.target.weights, library(self.alpha).dot
        rows, columns = self.squares(a, b) if self.balanced else (0 * a, 0 * b)
        return rows, columns, (dot(rows, a) + dot(columns, b)) / 2

    def posed(self, terms: Terms) -> Posed:
        """The transport problem on these terms plus the linear cost."""
        cost, rows, columns = self._streamed(terms) if self.streamed else self._formed(terms)
        return Posed(Problem(cost, self.source, self.target), rows, columns)

    def _formed(self, terms: Terms) -> tuple[Cost, Array, Array]:
        xp, (core, rows, columns) = namespace(terms.core), terms
        matrix = self.cx.lifted(self.cy.lifted(core.mT).mT)
        if isinstance(self.cost, Dense):
            # A pair stays forbidden at alpha = 1.
            given = self.cost.matrix
            matrix = matrix + xp.where(given == xp.inf, given, (1 - self.alpha[..., None]) * given)
        if self.balanced:
            return Dense(matrix), rows, columns
        return Dense(matrix + rows[..., None] + columns[..., None, :]), 0 * rows, 0 * columns

    def _streamed(self, terms: Terms) -> tuple[Cost, Array, Array]:
        """An inner product is a squared distance but for the lengths, and that has fast kernels."""
        lib, (core, rows, columns) = library(terms.core), terms
        xp, (u, v) = lib.xp, self.bases
        rows = rows + lib.matvec(u, core[..., :, -1])
        u, v, last, core = u[..., :-1], v[..., :-1], core[..., -1, :-1], core[..., :-1, :-1]
        columns = columns + lib.matvec(v, last)
        if u.shape[-1] < v.shape[-1]:
            v = lib.matmul(v, core.mT)
        else:
            u = lib.matmul(u, core)
        # Coordinates of one size on both sides lose the fewest digits.
        pairs = (u, self.source.shares), (v, self.target.shares)
        left, right = (xp.sqrt(lib.vecmat(w, xp.abs(p)))[..., None, :] for p, w in pairs)
        x, y = u * over(-right / 2**0.5, left), v * over(left / 2**0.5, right)
        rows, columns = rows - lib.dot(x, x)[..., 0], columns - lib.dot(y, y)[..., 0]
        if isinstance(self.cost, Quadratic):
            share, centre = xp.sqrt(1 - self.alpha)[..., None], self.cost.centre
            more_x, more_y = (share * (p - centre) for p in self.cost.points)
            x, y = xp.concat([x, more_x], axis=-1), xp.concat([y, more_y], axis=-1)
        centre = centre_of(y, self.target.shares)
        if self.balanced:
            return Quadratic.of(x, y, centre), rows, columns
        x, y = factors(x, y, centre)
        x = xp.concat([x[..., :-2], x[..., -2:-1] + rows[..., None], x[..., -1:]], axis=-1)
        y = xp.concat([y[..., :-1], y[..., -1:] + columns[..., None]], axis=-1)
        return Streamed(x, y, centre, products, False), 0 * rows, 0 * columns
