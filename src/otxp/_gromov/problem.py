"""The Gromov-Wasserstein problem, its energy, and the transport problem that one step solves.

The energy of a plan P is sum_ijkl (cx_ik - cy_jl)^2 P_ij P_kl. Its gradient is linear in P:

    -2 (cx P cy.T + cx.T P cy) + a term for each row + a term for each column.

Squared distances between points in d dimensions have a rank of at most d + 2. So each space is
stored as basis @ matrix @ basis.T, and a plan enters the gradient only through U.T P V, for the
bases U and V. That product is called the plan's core. A space that is given as a matrix has no
basis, and between two such spaces the core is the plan itself.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from .._backend import (
    Array,
    Host,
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
from .._core.bounded import Bounded
from .._core.cost import Cost
from .._core.marginal import Fixed, Marginal
from .._core.problem import COLUMNS, ROWS, Coupling, Problem
from .._costs.dense import Dense
from .._costs.metrics import centre_of, factors
from .._costs.streamed import Quadratic, Streamed

# The perturbation that breaks symmetries is made from this many random functions on each space.
# A symmetry of the spaces is very unlikely to preserve all of them.
RANDOM_FUNCTIONS = 4
# `energy_of_entries` holds this many terms of its sum in memory at once, which is 8 MB.
TERMS_AT_ONCE = 2**20
# OpenBLAS starts threads for a product of more multiplications than this. They spin while they
# wait, and so slow down our own threads many times over.
SERIAL_PRODUCT = 2**18
# The products of spaces with up to this many points can be cut to that size at little cost.
SMALL_SPACE = 128


class Space(Record):
    """The costs basis @ matrix @ basis.T within one space. A basis ends in a column of ones."""

    matrix: Array
    basis: Array | None = None

    @classmethod
    def of_points(cls, x: Array, shares: Array) -> Self:
        """The squared distances between the points x.

        The points are centred and scaled to z, of unit spread. With h = |z|^2 - 1,
        |z - z'|^2 = h + h' + 2 - 2 <z, z'>, so the basis is (z, h, 1). This holds for any centre
        and scale, so derivatives may treat both as constants.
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

    def from_basis(self, w: Array) -> Array:
        """basis @ w"""
        return w if self.basis is None else library(w).matmul(self.basis, w)

    def to_basis(self, x: Array) -> Array:
        """basis.T @ x"""
        return x if self.basis is None else library(self.basis).matmul(self.basis.mT, x)

    def minus(self, constant: Array) -> Self:
        """The space with a ``constant`` (..., 1) subtracted from all its costs."""
        k = self.matrix.shape[-1]
        if self.basis is None:
            return replace(self, matrix=self.matrix - constant[..., None])
        last = eye(k, constant)[-1, :] * constant
        return replace(self, matrix=self.matrix - last[..., None] * eye(k, constant))

    def entries(self, rows: Array, columns: Array) -> Array:
        """The costs from the points ``rows`` to the points ``columns``, for one space in NumPy."""
        if self.basis is None:
            return self.matrix[np.ix_(np.asarray(rows), np.asarray(columns))]
        return self.basis[rows] @ self.matrix @ self.basis[columns].mT

    def mean(self, shares: Array) -> Array:
        """The mean cost between two points that are drawn with these shares."""
        lib, w = library(shares), self.to_basis(shares[..., None])[..., 0]
        return lib.dot(w, matvec(self.matrix, w))

    def mean_by_point(self, shares: Array) -> Array:
        """For each point, its mean cost to the others plus their mean cost to it."""
        w = self.to_basis(shares[..., None])[..., 0]
        both = matvec(self.matrix, w) + vecmat(w, self.matrix)
        return self.from_basis(both[..., None])[..., 0]

    def mark(self, shares: Array) -> Array:
        """A number that two different spaces seldom share, and that padding does not change."""
        lib = library(shares)
        ranks = lib.xp.cumulative_sum(shares, axis=-1)
        return lib.dot(shares * lib.xp.exp(ranks), self.mean_by_point(shares))

    def squares(self, masses: Array) -> Array:
        """The gradient of sum_ik c_ik^2 masses_i masses_k with respect to the masses."""
        lib = library(masses)
        if self.basis is None:
            squares = self.matrix * self.matrix
            return matvec(squares, masses) + vecmat(masses, squares)
        left = lib.matmul(self.basis, self.matrix)
        moments = self.to_basis(self.basis * masses[..., None])
        return 2 * lib.dot(lib.matmul(left, moments), left)[..., 0]

    def basis_norms(self, shares: Array) -> Array:
        """The mean square of each column of the basis, under these shares."""
        return shares if self.basis is None else vecmat(shares, self.basis**2)

    def random_directions(self, shares: Array) -> Array:
        """The costs applied to a few fixed random functions of mean 0, with a largest entry of 1.

        The random values are handed to the points that have weight, in order, so that padding does
        not change them.
        """
        lib, n = library(shares), shares.shape[-1]
        xp, table = lib.xp, np.random.default_rng(0).normal(size=(n + 1, RANDOM_FUNCTIONS))
        ranks = xp.reshape(xp.cumulative_sum(xp.astype(shares > 0, xp.int32), axis=-1), (-1,))
        values = xp.take(lib.from_numpy(table, shares, shares.dtype), ranks, axis=0)
        values = xp.reshape(values, (*shares.shape, RANDOM_FUNCTIONS))
        values = values - vecmat(shares, values)[..., None, :]
        values = self.to_basis(shares[..., None] * values)
        # An asymmetric matrix may map a function to 0 while its transpose does not, so use both.
        sides = [lib.matmul(matrix, values) for matrix in (self.matrix, self.matrix.mT)]
        both = xp.concat(sides, axis=-1)
        return safe_divide(both, xp.max(xp.abs(both), axis=(-2, -1), keepdims=True))


class Terms(NamedTuple):
    """A cost or a plan, in the bases U and V of the two spaces.

    For a cost, they stand for the matrix U core V.T + rows[:, None] + columns. For a plan P, they
    are its moments U.T P V, P 1 and P.T 1. So `pairing` of the two is <cost, P>.
    """

    core: Array
    rows: Array
    columns: Array

    def flat(self) -> Array:
        """All three in one vector, which `Gromov.terms` splits again."""
        xp, shape = namespace(self.rows), self.core.shape
        core = xp.reshape(self.core, (*shape[:-2], shape[-2] * shape[-1]))
        return xp.concat([core, self.rows, self.columns], axis=-1)


def inner(x: Array, y: Array) -> Array:
    """The inner product of two matrices, (..., 1)."""
    lib = library(x)
    return lib.total(lib.dot(x, y)[..., 0])


def product(x: Array, y: Array) -> Array:
    """x @ y. A NumPy batch of small matrices is multiplied some rows at a time, on one thread."""
    is_batch = isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.ndim == y.ndim == 3
    if not is_batch or max(*x.shape[1:], y.shape[2]) > SMALL_SPACE:
        return library(y).matmul(x, y)
    left, right, rows = np.asarray(x), np.asarray(y), SERIAL_PRODUCT // math.prod(y.shape[1:])
    result: Host = np.empty((*x.shape[:2], y.shape[2]), np.result_type(left, right))
    for first in range(0, x.shape[1], rows):
        np.matmul(left[:, first : first + rows], right, out=result[:, first : first + rows])
    return result


def pairing(cost: Terms, plan: Terms) -> Array:
    dot = library(cost.rows).dot
    return inner(cost.core, plan.core) + dot(cost.rows, plan.rows) + dot(cost.columns, plan.columns)


def products(x: Array, y: Array, centre: Array) -> Array:
    """The metric of a streamed cost that is given by two factors: x @ y.T."""
    return library(x).matmul(x, y.mT)


class Linearized(NamedTuple):
    """The transport problem of one step.

    Its cost may omit a term for each row and one for each column, where those change no plan.
    """

    problem: Problem
    rows: Array
    columns: Array


class Gromov(Record):
    """Minimise alpha energy(P) + (1 - alpha) <P, cost>, plus the penalties of the two marginals.

    If it is ``streamed``, both spaces have a basis, and no n x m array is ever stored.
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
    def partial(self) -> bool:
        return isinstance(self.source, Bounded)

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shares.shape[-1], self.target.shares.shape[-1]

    @property
    def has_bases(self) -> bool:
        """Whether both spaces are clouds that are kept as points."""
        return self.cx.basis is not None and self.cy.basis is not None

    @property
    def concave(self) -> bool:
        """Whether the energy is known to be concave, so that every local minimum is at a vertex.

        It is for squared distances, among plans with the same marginals.
        """
        return self.has_bases and self.balanced

    @property
    def bases(self) -> tuple[Array, Array]:
        """The bases of both spaces, for a problem between two clouds."""
        assert self.cx.basis is not None
        assert self.cy.basis is not None
        return self.cx.basis, self.cy.basis

    @property
    def mass(self) -> Array:
        """That of the first plan: the mass that moves, or the geometric mean of the two masses."""
        if isinstance(self.source, Bounded):
            return self.source.moved
        xp = namespace(self.alpha)
        return xp.sqrt(self.source.mass) * xp.sqrt(self.target.mass)

    @property
    def transposed(self) -> Self:
        cost = self.cost and self.cost.transposed
        return replace(
            self, cx=self.cy, cy=self.cx, cost=cost, source=self.target, target=self.source
        )

    def without_offset(self) -> Self:
        """Subtract a constant that both spaces share. It changes no energy, but costs digits."""
        lib = library(self.alpha)
        xp = lib.xp
        x, y = lib.constant((self.cx.mean(self.source.shares), self.cy.mean(self.target.shares)))
        shared = lib.clip(0 * x, xp.minimum(x, y), xp.maximum(x, y))
        return replace(self, cx=self.cx.minus(shared), cy=self.cy.minus(shared))

    def terms(self, flat: Array) -> Terms:
        """The inverse of `Terms.flat`."""
        (n, m), shape = self.shape, (self.cx.matrix.shape[-1], self.cy.matrix.shape[-1])
        core = namespace(flat).reshape(flat[..., : -n - m], (*flat.shape[:-1], *shape))
        return Terms(core, flat[..., -n - m : -m], flat[..., -m:])

    def core_of_matrix(self, plan: Array) -> Array:
        return self.cy.to_basis(self.cx.to_basis(plan).mT).mT

    def moments_of_matrix(self, plan: Array) -> Terms:
        xp = namespace(plan)
        return Terms(self.core_of_matrix(plan), xp.sum(plan, axis=-1), xp.sum(plan, axis=-2))

    def moments(self, coupling: Coupling) -> Terms:
        if not self.streamed:
            return self.moments_of_matrix(coupling.plan())
        sums = coupling.totals(self.bases[1], side=ROWS)
        return Terms(self.cx.to_basis(sums), sums[..., -1], coupling.marginal(side=COLUMNS))

    def squares(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """The gradient's terms for each row and column. They depend only on these marginals."""
        return self.alpha * self.cx.squares(rows), self.alpha * self.cy.squares(columns)

    def constant_terms(self) -> tuple[Array, Array, Array]:
        """The `squares` of a balanced problem, and their part of the objective; else zeros.

        With fixed marginals they are the same for every plan, so the steps leave them out.
        """
        a, b, dot = self.source.weights, self.target.weights, library(self.alpha).dot
        rows, columns = self.squares(a, b) if self.balanced else (0 * a, 0 * b)
        return rows, columns, (dot(rows, a) + dot(columns, b)) / 2

    def linearized(self, gradient: Terms) -> Linearized:
        """The transport problem whose cost is this gradient of the energy, plus the linear cost."""
        cost, rows, columns = (self._as_cloud if self.streamed else self._as_matrix)(gradient)
        return Linearized(Problem(cost, self.source, self.target), rows, columns)

    def _as_matrix(self, gradient: Terms) -> tuple[Cost, Array, Array]:
        xp, (core, rows, columns) = namespace(gradient.core), gradient
        matrix = self.cx.from_basis(self.cy.from_basis(core.mT).mT)
        if isinstance(self.cost, Dense):
            # A forbidden pair stays forbidden at alpha = 1, where 0 x inf would be NaN.
            given = self.cost.matrix
            matrix = matrix + xp.where(given == xp.inf, given, (1 - self.alpha[..., None]) * given)
        if self.balanced:
            return Dense(matrix), rows, columns
        return Dense(matrix + rows[..., None] + columns[..., None, :]), 0 * rows, 0 * columns

    def _as_cloud(self, gradient: Terms) -> tuple[Cost, Array, Array]:
        """Write the gradient as squared distances, for which the solvers have fast passes.

        The gradient is a matrix of inner products, and -2 <x, y> = |x - y|^2 - |x|^2 - |y|^2.
        """
        lib, (core, rows, columns) = library(gradient.core), gradient
        xp, (u, v) = lib.xp, self.bases
        # The bases' columns of ones contribute only terms for rows and for columns.
        rows = rows + matvec(u, core[..., :, -1])
        u, v, last, core = u[..., :-1], v[..., :-1], core[..., -1, :-1], core[..., :-1, :-1]
        columns = columns + matvec(v, last)
        if u.shape[-1] < v.shape[-1]:
            v = lib.matmul(v, core.mT)
        else:
            u = lib.matmul(u, core)
        # Scale each coordinate to the same size on both sides, which loses the fewest digits.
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
        # The terms for rows and columns do change any other plan, so they join the factors.
        x, y = factors(x, y, centre)
        x = xp.concat([x[..., :-2], x[..., -2:-1] + rows[..., None], x[..., -1:]], axis=-1)
        y = xp.concat([y[..., :-1], y[..., -1:] + columns[..., None]], axis=-1)
        return Streamed(x, y, centre, products, False), 0 * rows, 0 * columns


class Energy(Record):
    """alpha times the energy, prepared for many evaluations of its gradient.

    The gradient's core is -4 alpha (Sx P Sy + Ax P Ay.T), where S and A are the symmetric and the
    antisymmetric part of a space's matrix. If either space is symmetric, the second product
    vanishes, which halves the work.
    """

    problem: Gromov
    symmetric: tuple[Array, Array]  # -4 alpha Sx, and Sy
    skew: tuple[Array, Array] | None  # -4 alpha Ax, and Ay.T; or None if known to be negligible.
    is_symmetric: Array  # Whether the second product is below the rounding of the first.
    norms: tuple[Array, Array]  # Each space's `basis_norms`.

    @classmethod
    def of(cls, problem: Gromov) -> Self:
        lib, x, y = library(problem.alpha), problem.cx.matrix, problem.cy.matrix
        norms = (
            problem.cx.basis_norms(problem.source.shares),
            problem.cy.basis_norms(problem.target.shares),
        )
        if not lib.traces and lib.known(x == x.mT) and lib.known(y == y.mT):
            return cls(
                problem,
                (-4 * problem.alpha[..., None] * x, y),
                None,
                lib.xp.ones_like(problem.alpha) > 0,
                norms,
            )
        x, y = -2 * problem.alpha[..., None] * x, y / 2
        symmetric, skew = (x + x.mT, y + y.mT), (x - x.mT, y.mT - y)

        def size(matrix: Array, weights: Array) -> Array:
            return lib.dot(weights, matvec(lib.xp.abs(matrix), weights))

        (ax, ay), (sx, sy) = tree_map(size, skew, norms), tree_map(size, symmetric, norms)
        is_symmetric = ax * ay <= ulp(x) * sx * sy
        return cls(
            problem, symmetric, None if lib.known(is_symmetric) else skew, is_symmetric, norms
        )

    @property
    def transposed(self) -> "Energy":
        skew = self.skew and self.skew[::-1]
        parts = self.symmetric[::-1], skew, self.is_symmetric, self.norms[::-1]
        return Energy(self.problem.transposed, *parts)

    def gradient(self, plan: Terms) -> Terms:
        """The gradient at a plan with these moments, without the problem's `constant_terms`."""
        if self.skew is None:
            core = _gradient_core(self.symmetric, None, plan.core)
        else:
            core = library(self.is_symmetric).either(
                self.is_symmetric,
                lambda symmetric, _, core: _gradient_core(symmetric, None, core),
                _gradient_core,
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
        total = lib.dot(self.norms[0], matvec(core, self.norms[1]))
        if not problem.balanced:  # A balanced gradient has no terms for rows and columns.
            total = total + lib.dot(problem.source.shares, (cost.rows / unit) ** 2)
            total = total + lib.dot(problem.target.shares, (cost.columns / unit) ** 2)
        return lib.xp.sqrt(total)

    def perturbation(self) -> Terms:
        """A fixed change of the gradient, of `size` 1, that has none of the spaces' symmetries."""
        problem, lib = self.problem, library(self.is_symmetric)
        p, q = problem.source.shares, problem.target.shares
        core = lib.matmul(problem.cx.random_directions(p), problem.cy.random_directions(q).mT)
        size = self.size(Terms(core, 0 * p, 0 * q), lib.xp.ones_like(problem.alpha))
        return Terms(core * safe_divide(-1.0, size[..., None]), 0 * p, 0 * q)


def _gradient_core(
    symmetric: tuple[Array, Array], skew: tuple[Array, Array] | None, core: Array
) -> Array:
    """The plan is multiplied first, since that product is cheap if the plan is sparse."""
    result = product(symmetric[0], product(core, symmetric[1]))
    return result if skew is None else result + product(skew[0], product(core, skew[1]))


def energy_of_entries(problem: Gromov, rows: Array, columns: Array, masses: Array) -> float:
    """The energy of one sparse plan in NumPy, by its definition, in which nothing cancels."""
    total, step = 0.0, max(1, TERMS_AT_ONCE // masses.shape[0])
    for first in range(0, masses.shape[0], step):
        part = slice(first, first + step)
        apart = problem.cx.entries(rows[part], rows) - problem.cy.entries(columns[part], columns)
        total += float(np.asarray(masses[part] @ (apart * apart) @ masses))
    return total


class Start(NamedTuple):
    """The plan from which a solve begins, and what else is known of it."""

    plan: Terms
    matrix: Array | None  # The plan itself, if an exact solve may have to keep a share of it.
    potentials: tuple[Array, Array] | None  # f and g of an earlier solution.
    # The value of that solution if it had converged at the same eps, and else NaN. Such a plan has
    # already been shown not to be a saddle.
    known_minimum: Array

    @classmethod
    def at(cls, plan: Terms, matrix: Array | None = None) -> Self:
        return cls(plan, matrix, None, namespace(plan.rows).full_like(plan.rows[..., :1], math.nan))

    @property
    def transposed(self) -> "Start":
        core, rows, columns = self.plan
        matrix = None if self.matrix is None else self.matrix.mT
        potentials = self.potentials and self.potentials[::-1]
        return Start(Terms(core.mT, columns, rows), matrix, potentials, self.known_minimum)
