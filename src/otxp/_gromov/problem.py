"""The gradient of the quadratic energy, which is a linear map from plans to costs."""

from typing import NamedTuple, Self

import numpy as np

from .._backend import (
    Array,
    Record,
    eye,
    library,
    matvec,
    namespace,
    replace,
    tree_map,
    ulp,
    vecmat,
)
from .._core.arithmetic import root_mean_square, safe_divide, smallest_factor
from .._core.cost import Cost
from .._core.marginal import Fixed, Marginal
from .._core.problem import COLUMNS, ROWS, Coupling, Problem
from .._costs.dense import Dense
from .._costs.metrics import centre_of, factors
from .._costs.streamed import Quadratic, Streamed

# The costs within one space: a matrix, or the few factors of squared distances.

# Random functions on a space. Their products make a change of plan that no symmetry preserves.
FUNCTIONS = 4


class Space(Record):
    """The costs basis @ matrix @ basis.T. A basis ends in a column of ones, if there is one."""

    matrix: Array
    basis: Array | None = None

    @classmethod
    def of_points(cls, x: Array, shares: Array) -> Self:
        """|z - z'|^2 = h + h' + 2 - 2 <z, z'> with h = |z|^2 - 1, for points z of unit spread.

        That holds for any centre and unit, so derivatives may take both for constants.
        """
        lib, d = library(x), x.shape[-1]
        xp, shares = lib.xp, lib.constant(shares)
        z = x - vecmat(shares, lib.constant(x))[..., None, :]
        unit = root_mean_square(shares, xp.sqrt(lib.constant(lib.dot(z, z)))[..., 0])[..., None]
        unit = xp.where(unit > 0, unit, smallest_factor(x) ** 0.5)
        z = z / unit
        h = lib.dot(z, z) - 1
        form = -2 * np.eye(d + 2)
        form[d:, d:] = [[0, 1], [1, 2]]
        matrix = unit * unit * lib.from_numpy(form, x, x.dtype)
        return cls(matrix, xp.concat([z, h, xp.ones_like(h)], axis=-1))

    def lifted(self, w: Array) -> Array:
        return w if self.basis is None else library(w).matmul(self.basis, w)

    def lowered(self, x: Array) -> Array:
        return x if self.basis is None else library(self.basis).matmul(self.basis.mT, x)

    def less(self, constant: Array) -> Self:
        """All costs less a ``constant`` (..., 1)."""
        k = self.matrix.shape[-1]
        if self.basis is None:
            return replace(self, matrix=self.matrix - constant[..., None])
        last = eye(k, constant)[-1, :] * constant
        return replace(self, matrix=self.matrix - last[..., None] * eye(k, constant))

    def entries(self, rows: Array, columns: Array) -> Array:
        """The costs between these points and those, for one space in NumPy."""
        if self.basis is None:
            return self.matrix[np.ix_(np.asarray(rows), np.asarray(columns))]
        return self.basis[rows] @ self.matrix @ self.basis[columns].mT

    def mean(self, shares: Array) -> Array:
        lib, w = library(shares), self.lowered(shares[..., None])[..., 0]
        return lib.dot(w, matvec(self.matrix, w))

    def means(self, shares: Array) -> Array:
        """Of each point: its mean cost to the others, plus theirs to it."""
        w = self.lowered(shares[..., None])[..., 0]
        both = matvec(self.matrix, w) + vecmat(w, self.matrix)
        return self.lifted(both[..., None])[..., 0]

    def squares(self, masses: Array) -> Array:
        """The gradient of sum_ik c_ik^2 masses_i masses_k."""
        lib = library(masses)
        if self.basis is None:
            squares = self.matrix * self.matrix
            return matvec(squares, masses) + vecmat(masses, squares)
        left = lib.matmul(self.basis, self.matrix)
        moments = self.lowered(self.basis * masses[..., None])
        return 2 * lib.dot(lib.matmul(left, moments), left)[..., 0]

    def mean_squares(self, shares: Array) -> Array:
        """Of each column of the basis."""
        return shares if self.basis is None else vecmat(shares, self.basis**2)

    def scramble(self, shares: Array) -> Array:
        """The costs times a few random functions of mean 0, which padding does not change."""
        lib = library(shares)
        xp, table = lib.xp, np.random.default_rng(0).normal(size=(shares.shape[-1] + 1, FUNCTIONS))
        ranks = xp.cumulative_sum(xp.astype(shares > 0, xp.int32), axis=-1)
        values = xp.take(
            lib.from_numpy(table, shares, shares.dtype), xp.reshape(ranks, (-1,)), axis=0
        )
        values = xp.reshape(values, (*shares.shape, FUNCTIONS))
        values = self.lowered(shares[..., None] * (values - vecmat(shares, values)[..., None, :]))
        # An asymmetric matrix may see a function from only one of its sides.
        sides = [lib.matmul(matrix, values) for matrix in (self.matrix, self.matrix.mT)]
        products = xp.concat(sides, axis=-1)
        return safe_divide(products, xp.max(xp.abs(products), axis=(-2, -1), keepdims=True))


# The Gromov-Wasserstein problem, and the transport problem that each of its steps poses.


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
        rows = rows + matvec(u, core[..., :, -1])
        u, v, last, core = u[..., :-1], v[..., :-1], core[..., -1, :-1], core[..., :-1, :-1]
        columns = columns + matvec(v, last)
        if u.shape[-1] < v.shape[-1]:
            v = lib.matmul(v, core.mT)
        else:
            u = lib.matmul(u, core)
        # Coordinates of one size on both sides lose the fewest digits.
        pairs = (u, self.source.shares), (v, self.target.shares)
        left, right = (xp.sqrt(vecmat(w, xp.abs(p)))[..., None, :] for p, w in pairs)
        x, y = u * safe_divide(-right / 2**0.5, left), v * safe_divide(left / 2**0.5, right)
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


# The terms of an energy that are held at once, when it is summed from its definition.
BLOCK = 2**20


class Energy(Record):
    """The gradient is -4 alpha (Sx P Sy + Ax P Ay.T), plus the problem's `squares`.

    S and A are the symmetric and the antisymmetric part of a space's matrix. The squares change no
    balanced plan, and are left out there.
    """

    problem: Gromov
    symmetric: tuple[Array, Array]  # The first holds the factor -4 alpha.
    skew: tuple[Array, Array] | None  # None if it is known to be lost in the rounding.
    plain: Array  # Whether it is.
    spreads: tuple[Array, Array]

    @classmethod
    def of(cls, problem: Gromov) -> Self:
        lib, x, y = library(problem.alpha), problem.cx.matrix, problem.cy.matrix
        x, y = -2 * problem.alpha[..., None] * x, y / 2
        symmetric, skew = (x + x.mT, y + y.mT), (x - x.mT, y.mT - y)
        spreads = (
            problem.cx.mean_squares(problem.source.shares),
            problem.cy.mean_squares(problem.target.shares),
        )

        def size(matrix: Array, weights: Array) -> Array:
            return lib.dot(weights, matvec(lib.xp.abs(matrix), weights))

        sizes = tree_map(size, skew, spreads), tree_map(size, symmetric, spreads)
        plain = sizes[0][0] * sizes[0][1] <= ulp(x) * sizes[1][0] * sizes[1][1]
        return cls(problem, symmetric, None if lib.known(plain) else skew, plain, spreads)

    def gradient(self, plan: Terms) -> Terms:
        if self.skew is None:
            core = _between(self.symmetric, None, plan.core)
        else:
            core = library(self.plain).either(
                self.plain,
                lambda symmetric, _, core: _between(symmetric, None, core),
                _between,
                self.symmetric,
                self.skew,
                plan.core,
            )
        if self.problem.balanced:
            return Terms(core, 0 * plan.rows, 0 * plan.columns)
        return Terms(core, *self.problem.squares(plan.rows, plan.columns))

    def size(self, cost: Terms, unit: Array) -> Array:
        """About the root mean square of a cost under the product of the weights, over ``unit``."""
        lib, problem = library(unit), self.problem
        core = cost.core * (1 / unit[..., None])
        core *= core
        total = lib.dot(self.spreads[0], matvec(core, self.spreads[1]))
        total = total + lib.dot(problem.source.shares, (cost.rows / unit) ** 2)
        return lib.xp.sqrt(total + lib.dot(problem.target.shares, (cost.columns / unit) ** 2))

    def nudge(self) -> Terms:
        """A change of the gradient, of `size` 1, that shares no symmetry of the spaces."""
        problem, lib = self.problem, library(self.plain)
        p, q = problem.source.shares, problem.target.shares
        core = lib.matmul(problem.cx.scramble(p), problem.cy.scramble(q).mT)
        size = self.size(Terms(core, 0 * p, 0 * q), namespace(p).ones_like(problem.alpha))
        return Terms(core * safe_divide(-1.0, size[..., None]), 0 * p, 0 * q)


def energy_of_entries(problem: Gromov, rows: Array, columns: Array, masses: Array) -> float:
    """Of one sparse plan in NumPy, from the definition. No term is negative, so nothing cancels."""
    total, step = 0.0, max(1, BLOCK // masses.shape[0])
    for first in range(0, masses.shape[0], step):
        part = slice(first, first + step)
        apart = problem.cx.entries(rows[part], rows) - problem.cy.entries(columns[part], columns)
        total += float(np.asarray(masses[part] @ (apart * apart) @ masses))
    return total


def _between(
    symmetric: tuple[Array, Array], skew: tuple[Array, Array] | None, core: Array
) -> Array:
    """In this order, the first product is a cheap one for a sparse plan."""
    matmul = library(symmetric[0]).matmul
    result = matmul(symmetric[0], matmul(core, symmetric[1]))
    return result if skew is None else result + matmul(skew[0], matmul(core, skew[1]))
