"""The costs within one space: a matrix, or the few factors of squared distances."""

from typing import Self

import numpy as np

from .._arrays import Array, Record, library, replace
from .._core.kernel import over, smallest_factor
from .._core.statistics import root_mean_square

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
        z = x - lib.vecmat(shares, lib.constant(x))[..., None, :]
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
        lib, k = library(constant), self.matrix.shape[-1]
        if self.basis is None:
            return replace(self, matrix=self.matrix - constant[..., None])
        last = lib.identity(k, constant)[-1, :] * constant
        return replace(self, matrix=self.matrix - last[..., None] * lib.identity(k, constant))

    def entries(self, rows: Array, columns: Array) -> Array:
        """The costs between these points and those, for one space in NumPy."""
        if self.basis is None:
            return self.matrix[np.ix_(np.asarray(rows), np.asarray(columns))]
        return self.basis[rows] @ self.matrix @ self.basis[columns].mT

    def mean(self, shares: Array) -> Array:
        lib, w = library(shares), self.lowered(shares[..., None])[..., 0]
        return lib.dot(w, lib.matvec(self.matrix, w))

    def means(self, shares: Array) -> Array:
        """Of each point: its mean cost to the others, plus theirs to it."""
        lib, w = library(shares), self.lowered(shares[..., None])[..., 0]
        both = lib.matvec(self.matrix, w) + lib.vecmat(w, self.matrix)
        return self.lifted(both[..., None])[..., 0]

    def squares(self, masses: Array) -> Array:
        """The gradient of sum_ik c_ik^2 masses_i masses_k."""
        lib = library(masses)
        if self.basis is None:
            squares = self.matrix * self.matrix
            return lib.matvec(squares, masses) + lib.vecmat(masses, squares)
        left = lib.matmul(self.basis, self.matrix)
        moments = self.lowered(self.basis * masses[..., None])
        return 2 * lib.dot(lib.matmul(left, moments), left)[..., 0]

    def mean_squares(self, shares: Array) -> Array:
        """Of each column of the basis."""
        return shares if self.basis is None else library(shares).vecmat(shares, self.basis**2)

    def scramble(self, shares: Array) -> Array:
        """The costs times a few random functions of mean 0, which padding does not change."""
        lib = library(shares)
        xp, table = lib.xp, np.random.default_rng(0).normal(size=(shares.shape[-1] + 1, FUNCTIONS))
        ranks = xp.cumulative_sum(xp.astype(shares > 0, xp.int32), axis=-1)
        values = xp.take(
            lib.from_numpy(table, shares, shares.dtype), xp.reshape(ranks, (-1,)), axis=0
        )
        values = xp.reshape(values, (*shares.shape, FUNCTIONS))
        values = self.lowered(
            shares[..., None] * (values - lib.vecmat(shares, values)[..., None, :])
        )
        # An asymmetric matrix may see a function from only one of its sides.
        sides = [lib.matmul(matrix, values) for matrix in (self.matrix, self.matrix.mT)]
        products = xp.concat(sides, axis=-1)
        return over(products, xp.max(xp.abs(products), axis=(-2, -1), keepdims=True))
