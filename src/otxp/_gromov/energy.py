"""The gradient of the quadratic energy, which is a linear map from plans to costs."""

from typing import Self

import numpy as np

from .._arrays import Array, Record, library, namespace, tree_map, ulp
from .._core.kernel import over
from .problem import Gromov, Terms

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
            return lib.dot(weights, lib.matvec(lib.xp.abs(matrix), weights))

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
        total = lib.dot(self.spreads[0], lib.matvec(core, self.spreads[1]))
        total = total + lib.dot(problem.source.shares, (cost.rows / unit) ** 2)
        return lib.xp.sqrt(total + lib.dot(problem.target.shares, (cost.columns / unit) ** 2))

    def nudge(self) -> Terms:
        """A change of the gradient, of `size` 1, that shares no symmetry of the spaces."""
        problem, lib = self.problem, library(self.plain)
        p, q = problem.source.shares, problem.target.shares
        core = lib.matmul(problem.cx.scramble(p), problem.cy.scramble(q).mT)
        size = self.size(Terms(core, 0 * p, 0 * q), namespace(p).ones_like(problem.alpha))
        return Terms(core * over(-1.0, size[..., None]), 0 * p, 0 * q)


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
