"""An array library: its three contracts, and shorthands for arithmetic.

A shorthand means the same everywhere. A library overrides one only where the standard's way is
slow there, waits for the device, or loses digits.
"""

import functools
import math
from collections.abc import Callable
from typing import Self

import array_api_compat
import numpy as np

from .control import Control
from .derivatives import Derivatives
from .types import Array, DType, Host, Shape


def flat_places(index: Host, size: int) -> Host:
    """``index`` (..., k) as places in a flattened array (..., size)."""
    count = math.prod(index.shape[:-1])
    if count != 1:
        index = index + size * np.arange(count).reshape(*index.shape[:-1], 1)
    return index.reshape(-1)


class Library(Control, Derivatives):
    def __init__(self, example: Array) -> None:
        self.xp = array_api_compat.array_namespace(example)
        self.name = type(example).__module__.partition(".")[0]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @functools.cache  # noqa: B019 (A library lives as long as the process.)
    def ulp(self, dtype: DType) -> float:
        """The relative spacing of a dtype; 0 for integers, which are exact."""
        return float(self.xp.finfo(dtype).eps) if self.xp.isdtype(dtype, "real floating") else 0.0

    def may_differentiate(self, tree: object) -> bool:
        """Whether anybody can ask for a derivative for these arrays."""
        return self.traces or self.is_tracked(tree)

    def kept_within(self, x: Array, low: Array | float, high: Array | float) -> Array:
        """Undo the error that took ``x`` past known bounds, and leave its derivative alone."""
        return self.clip(self.constant(x), low, high) + (x - self.constant(x))

    def at_least(self, x: Array, bound: Array | float) -> Array:
        return self.xp.maximum(x, bound)  # type: ignore[arg-type]

    def at_most(self, x: Array, bound: Array | float) -> Array:
        return self.xp.minimum(x, bound)  # type: ignore[arg-type]

    def clip(self, x: Array, low: Array | float, high: Array | float) -> Array:
        return self.at_most(self.at_least(x, low), high)  # CuPy's `clip` waits for the device.

    def bounded_exp(self, x: Array, bound: float) -> Array:
        """exp of x clipped to +-bound. It may overwrite x, and has no derivative."""
        return self.xp.exp(self.clip(x, -bound, bound))

    def square(self, x: Array) -> Array:
        """x * x, rounded before it is used, so that every program sums squares alike."""
        return x * x

    def matmul(self, x: Array, y: Array) -> Array:
        """The product at the full precision of the dtype."""
        return x @ y

    def unread_matmul(self, x: Array, y: Array) -> Array:
        """`matmul` as the result of a rule's function, which is only differentiated."""
        return self.matmul(x, y)

    def matvec(self, matrix: Array, v: Array) -> Array:
        return self.matmul(matrix, v[..., None])[..., 0]

    def vecmat(self, u: Array, matrix: Array) -> Array:
        return self.matmul(u[..., None, :], matrix)[..., 0, :]

    def total(self, x: Array) -> Array:
        """The sum over the last axis, which is kept."""
        return self.xp.sum(x, axis=-1, keepdims=True)

    def largest(self, x: Array) -> Array:
        """The maximum over the last axis, which is kept."""
        return self.xp.max(x, axis=-1, keepdims=True)

    def least(self, x: Array) -> Array:
        """The minimum over the last axis, which is kept."""
        return self.xp.min(x, axis=-1, keepdims=True)

    def squeeze(self, x: Array) -> Array:
        """A number per problem, from (..., 1) to the shape that users see."""
        return x[..., 0]

    def dot(self, x: Array, y: Array) -> Array:
        return self.total(x * y)

    def solve(self, matrix: Array, rhs: Array) -> Array:
        """Solve for a matrix of right-hand sides, without waiting for the device."""
        return self.xp.linalg.solve(matrix, rhs)

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """The eigenvalues and eigenvectors of small symmetric matrices."""
        return self.xp.linalg.eigh(matrix)

    def gather(self, matrix: Array, rows: Array, columns: Array) -> Array:
        """The entries of ``matrix`` (..., n, m) at ``rows`` and ``columns`` (..., k)."""
        xp, rank = self.xp, rows.ndim
        batch = [
            xp.reshape(self.arange(size, rows), (-1,) + (1,) * (rank - axis - 1))
            for axis, size in enumerate(rows.shape[:-1])
        ]
        return matrix[(*batch, rows, columns)]

    def scatter_add(self, index: Array, values: Array, size: int) -> Array:
        """Sum ``values`` (..., k, d) into ``size`` rows, named by ``index`` (..., k)."""
        places, terms = self.to_numpy(index), self.to_numpy(values)
        total = np.zeros((*terms.shape[:-2], size, terms.shape[-1]), terms.dtype)
        if terms.shape[-1] == 1 and places.shape == terms.shape[:-1]:  # Ten times as fast.
            np.add.at(total.reshape(-1), flat_places(places, size), terms.reshape(-1))
        else:
            np.add.at(total, (*np.indices(index.shape, sparse=True)[:-1], places), terms)
        return self.from_numpy(total, values)

    def scatter_min(self, index: Array, values: Array, size: int, initial: float) -> Array:
        """The least of ``initial`` and the ``values`` (..., k) at each of ``size`` places.

        ``index`` has the shape of ``values``, which are floats or int32.
        """
        places, terms = self.to_numpy(index), self.to_numpy(values)
        least = np.full((*terms.shape[:-1], size), initial, terms.dtype)
        np.minimum.at(least.reshape(-1), flat_places(places, size), terms.reshape(-1))
        return self.from_numpy(least, values)

    def take(self, x: Array, index: Array) -> Array:
        """The entries of each row of ``x`` at ``index``, which has its batch and no sign."""
        return self.xp.take_along_axis(x, index, axis=-1)

    def searchsorted(self, rising: Array, values: Array) -> Array:
        """For each of ``values`` (..., k), how many entries of its row of ``rising`` are less."""

        def count(values: Array, rising: Array) -> tuple[Array, None]:
            return self.xp.count_nonzero(rising < values, axis=-1, keepdims=True), None

        width = rising.shape[-1]
        return self.map_rows(count, values[..., None], rising[..., None, :], width)[0][..., 0]

    def ordered(self, x: Array) -> Array:
        """Each row of floats sorted, without a derivative. NaN may stand at either end."""
        return self.xp.sort(x, axis=-1, stable=False)

    def smallest(self, x: Array, k: int) -> Array:
        """The places of the k least entries of each row, in any order."""
        return self.xp.argsort(x, axis=-1)[..., :k]

    def uniforms(self, rng: object, shape: Shape, like: Array) -> Array | None:
        """Numbers from [0, 1) in the widest float, if ``rng`` is this library's own kind.

        None is that where the library's convention is a default generator, which a seed governs.
        """
        return None

    def sums_at(self, index: Array, values: Array) -> Array:
        """`scatter_add` within each row: ``index``, ``values`` and the result have one shape."""
        return self.scatter_add(index, values[..., None], values.shape[-1])[..., 0]

    def between_all(self, fn: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
        """The matrix fn(x_i, y_j), for a ``fn`` of points (..., d) that broadcast."""

        def tile(x: Array, y: Array) -> tuple[Array, None]:
            return fn(x[..., :, None, :], y[..., None, :, :]), None

        return self.stream_rows(tile, x, y, y.shape[-2] * y.shape[-1])[0]

    def recompute_below(
        self, matrix: Array, least: Array, fn: Callable[[Array, Array], Array], x: Array, y: Array
    ) -> Array:
        """``matrix`` (..., n, m) with fn(x_i, y_j) for its entries below ``least`` (..., n, 1).

        ``fn`` takes points (..., d) that broadcast. The matrix may be overwritten, and the time
        taken follows the number of such entries. It has no derivative.
        """
        xp, (n, m), d = self.xp, matrix.shape[-2:], x.shape[-1]
        if not xp.any(xp.min(matrix, axis=-1, keepdims=True) < least):
            return matrix
        low = matrix < least
        places = xp.nonzero(xp.reshape(low, (-1,)))[0]
        x, y = (xp.reshape(p, (-1, d)) for p in (x, y))
        values, count, step = [], places.shape[0], 1 + self.tile(x) // d
        for lo in range(0, count, step):
            some = places[lo : min(lo + step, count)]
            rows, columns = some // m, some // (n * m) * m + some % m
            values.append(fn(xp.take(x, rows, axis=0), xp.take(y, columns, axis=0)))
        matrix[low] = xp.concat(values)
        return matrix
