"""The forms in which users give a cost: their interface, and the forms that are matrices."""

import math
from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from .._backend import (
    Array,
    Host,
    Processes,
    Record,
    Shape,
    arange,
    is_foreign,
    library,
    replace,
    ulp,
    vecmat,
)
from .._compiled import run_detached
from .._core.checksum import kept
from .._core.cost import Cost
from .._costs.dense import Dense, forbid_invalid
from .._costs.sharded import Sharded
from .._errors import Valid, first_at, require, require_matrices
from .arrays import (
    Arguments,
    as_real,
    with_batch,
)
from .casts import require_costs_survive
from .labels import compare_matrix_labels

# Two costs that should be equal by symmetry may differ by this many roundings, since whoever
# computed them may have summed in different orders.
SYMMETRY_ROUNDINGS = 100


class Sizes(NamedTuple):
    """What the shapes of a cost's arrays say about the problem."""

    n: int
    m: int
    batches: dict[str, Shape]  # The batch axes of each of the cost's arrays.
    layout: Shape | None = None  # The shape in which weights are given, if it is not flat.
    counts: tuple[str, str] = ("the cost has {} rows", "the cost has {} columns")  # For errors.


class Form(Record):
    """A cost as the user gave it, before any check.

    `check_problem` converts its `_parts`, asks for its `_sizes`, checks the weights, and then asks
    for the `_cost`. The methods are private because public classes inherit them.
    """

    # Whether the weights, and not the cost's own arrays, decide the dtype of a call.
    _weights_decide: ClassVar[bool] = False

    @abstractmethod
    def _parts(self) -> dict[str, object]:
        """The cost's arrays, under the names by which errors call them."""

    def _indices(self) -> dict[str, Array]:
        """Its arrays of integers. They keep their dtype, but count for the library and device."""
        return {}

    @abstractmethod
    def _sizes(self, given: Arguments) -> Sizes:
        """Check the shapes of the parts."""

    @abstractmethod
    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        """Check the values, and build the cost with the batch axes of the checked weights."""

    def _compare_labels(self, a: object, b: object) -> None:
        """Warn if pandas labels pair the weights with other points than their positions do."""

    def _tuned(self, cost: Cost, eps: object) -> Cost:
        """The same cost, made faster for this eps."""
        return cost

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        """The costs among the sources and among the targets, which the divergence needs."""
        raise NotImplementedError(f"A {type(self).__name__} has no costs within each measure.")

    @property
    def _is_standard(self) -> bool:
        """Whether the cost is known to be symmetric, and to make the divergence positive."""
        return False

    @property
    def _is_distance(self) -> bool:
        """Whether the costs within a measure are known to be symmetric, and not negative."""
        return self._is_standard


class DenseMatrix(Form):
    """A cost that is given as an array (..., n, m)."""

    matrix: object

    def _parts(self) -> dict[str, object]:
        return {"cost": self.matrix}

    def _sizes(self, given: Arguments) -> Sizes:
        shape = given.arrays["cost"].shape
        if len(shape) < 2 or 0 in shape[-2:]:
            raise ValueError(
                f"cost has shape {tuple(shape)}, but must be (..., n, m) with n and m at least 1. "
                "For points, pass otxp.PointCloud(x, y)."
            )
        return Sizes(shape[-2], shape[-1], {"cost": shape[:-2]})

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        lib, shape = library(a), (*a.shape, b.shape[-1])
        require_matrices(shape, a, held=1)
        survives: Valid = True
        if given.rounded("cost"):
            survives = require_costs_survive(given.originals["cost"], a, b)
        matrix = with_batch(kept(given.arrays["cost"], shape), a.shape[:-1], 2)
        if lib.checks or "a" in given.arrays or "b" in given.arrays:
            cost, valid = check_entries(matrix, a, b)
        else:  # No weight is zero, so any invalid entry counts, and no message needs its place.
            cost, valid = Dense(matrix), lib.compiled(_all_valid, matrix)
        return cost, valid & survives

    def _compare_labels(self, a: object, b: object) -> None:
        compare_matrix_labels(self.matrix, a, b)


def check_entries(matrix: Array, a: Array, b: Array) -> tuple[Cost, Valid]:
    """Refuse costs of NaN and -inf, except at zero weights, where they become forbidden pairs."""
    lib, cost = library(a), Dense(matrix)
    clean = lib.compiled(_all_valid, matrix)
    valid: Valid = True
    if not lib.known(clean):
        if lib.peek(clean) is None:  # A compiled program searches only if there is such an entry.
            fixed = lib.constant((cost, a, b))
            valid = lib.either(clean, lambda *_: clean, _valid_where_weighted, *fixed)
        else:
            valid = require_valid_entries(cost, a, b)
        if not lib.traces:
            return Dense(forbid_invalid(matrix)), valid
    # In JAX the cost has the flag whether it is traced or not. A solution then has the same
    # structure inside and outside of a compiled loop, which lets the loop carry it.
    return replace(cost, clean=clean) if lib.traces else cost, valid


def _all_valid(matrix: Array) -> Array:
    """True, (..., 1), only if no entry is NaN or -inf. It may be false through an overflow too.

    It takes a sum, because XLA's minimum of a large array skips NaN.
    """
    lib = library(matrix)
    return lib.xp.sum(lib.constant(matrix), axis=(-2, -1))[..., None] > -math.inf


def _valid_where_weighted(cost: Cost, a: Array, b: Array) -> Array:
    """Whether every NaN and -inf is in a row or a column of weight zero."""
    lib = library(a)
    xp = lib.xp

    def count(block: Array, present: Array) -> Array:
        return lib.matmul(xp.astype(~(block > -math.inf), block.dtype), present)

    invalid = cost.map_rows(count, shared=(xp.astype(b > 0, b.dtype)[..., None],))[..., 0]
    return xp.all((invalid == 0) | (a == 0), axis=-1, keepdims=True)


def require_valid_entries(cost: Cost, a: Array, b: Array) -> Valid:
    """`_valid_where_weighted` with a message, for a cost in any form."""

    def explain(fine: Host, columns: Host, found: Host) -> str:
        index, _ = first_at(~fine)
        return invalid_cost_message([*index, int(columns[index])], found[index])

    fine, *entries = run_detached(_invalid_entry_by_row, cost, a, b)
    return require(fine, explain, *entries)


def invalid_cost_message(index: list[int], value: float) -> str:
    return (
        f"cost{index} is {value}, but costs must be finite, or +inf for a forbidden pair. Correct "
        "it, or give its row or column weight zero."
    )


def _invalid_entry_by_row(cost: Cost, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """For each row: whether it is fine, and if not the column and value of an invalid entry."""
    xp = library(a).xp

    def search(block: Array, b: Array, columns: Array) -> Array:
        invalid = ~(block > -math.inf) & (b > 0)
        value = xp.sum(xp.where(invalid, block, 0.0), axis=-1, keepdims=True)
        return xp.concat([library(b).largest(xp.where(invalid, columns, 0.0)), value], axis=-1)

    columns = arange(b.shape[-1], b, b.dtype)
    found = cost.map_rows(search, shared=(b[..., None, :], columns))
    return (found[..., 1] == 0) | (a == 0), found[..., 0], found[..., 1]


class SymmetricMatrix(DenseMatrix):
    """The costs within one support that a and b share. All three terms of a divergence use it."""

    def _sizes(self, given: Arguments) -> Sizes:
        sizes = super()._sizes(given)
        if sizes.n != sizes.m:
            raise ValueError(
                f"cost is {sizes.n} x {sizes.m}, but the divergence needs a square matrix, of the "
                "costs between the points that a and b share. If a and b have different points, "
                "pass otxp.PointCloud(x, y)."
            )
        return sizes

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        cost, valid = super()._cost(given, a, b)
        return cost, valid & _require_symmetry(given.arrays["cost"], a, b)

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        # Invalid input is marked by NaN in a, which the problem within b would not see.
        valid = ~library(a).xp.isnan(a[..., :1])
        return [(cost, True), (cost, library(a).known(valid) or valid)]

    @property
    def _is_distance(self) -> bool:
        matrix = as_real("cost", self.matrix)
        lib = library(matrix)
        return lib.known(~(lib.constant(matrix) < 0))


def _require_symmetry(matrix: Array, a: Array, b: Array) -> Valid:
    """Require symmetry and a zero diagonal among the points that have weight in a or b."""
    lib = library(a)
    xp, matrix, n = lib.xp, lib.constant(matrix), matrix.shape[-1]
    wrong = run_detached(_asymmetric_entries, matrix)  # Once, however many weights share it.
    if lib.known(~wrong):
        return True
    present = (a > 0) | (b > 0)
    counts = vecmat(xp.astype(present, a.dtype), xp.astype(wrong, a.dtype))

    def explain(fine: Host, present: Host, wrong: Host, matrix: Host) -> str:
        (*batch, i), _ = first_at(~fine)
        wrong, matrix = (
            np.broadcast_to(x, (*fine.shape, n))[tuple(batch)] for x in (wrong, matrix)
        )
        j = int(np.argmax(wrong[i] & present[tuple(batch)]))
        found = f"cost{[*batch, i, j]} is {matrix[i, j]}"
        if i == j:
            return (
                f"{found}, but the divergence on one matrix needs a diagonal of 0. Set it to 0 "
                "or, if a and b have different points, pass otxp.PointCloud(x, y)."
            )
        return (
            f"{found} and cost{[*batch, j, i]} is {matrix[j, i]}, but the divergence on one "
            "matrix needs symmetric costs. Make it symmetric or, if a and b have different "
            "points, pass otxp.PointCloud(x, y)."
        )

    return require((counts == 0) | ~present, explain, present, wrong, matrix)


def _asymmetric_entries(matrix: Array) -> Array:
    """Where the matrix differs from its transpose, or from 0 on its diagonal."""
    lib, n = library(matrix), matrix.shape[-1]
    xp, finite = lib.xp, lib.xp.isfinite(matrix)
    size = xp.where(finite, xp.abs(matrix), 0.0)
    # A small cost may be the difference of large terms, so the mean cost counts for its rounding.
    size = size + xp.sum(size / n**2, axis=(-2, -1), keepdims=True)
    places = arange(n, matrix)
    mirrored = xp.where(places[:, None] == places, 0.0, matrix.mT)
    close = xp.abs(matrix - mirrored) <= SYMMETRY_ROUNDINGS * ulp(matrix) * size
    return ~((close & finite) | ((matrix == math.inf) & (mirrored == math.inf)))


class ShardedMatrix(Form):
    """A matrix whose rows are spread over several processes.

    Every process must see every error. If only one raised, the others would wait for it forever.
    """

    static = ("processes",)
    local: Array
    processes: Processes

    @classmethod
    def of(cls, cost: object) -> "ShardedMatrix | None":
        if not is_foreign(cost) or (processes := library(cost).processes(cost)) is None:
            return None
        if not ulp(cost):
            raise TypeError(f"cost is sharded and has dtype {cost.dtype}. Convert it to a float.")
        return cls(processes.local(cost), processes)

    def _parts(self) -> dict[str, object]:
        return {"cost": self.local}

    def _sizes(self, given: Arguments) -> Sizes:
        return DenseMatrix(self.local)._sizes(given)._replace(n=self.processes.n)

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        lib, local = library(a), kept(given.arrays["cost"], (*a.shape, b.shape[-1]))
        local = with_batch(local, a.shape[:-1], 2)
        require_matrices(local.shape, a, held=1)
        if lib.checks:
            self._require_agreement(given, a)
        total = self.processes.sum(lib.xp.sum(lib.constant(local), axis=(-2, -1))[..., None])
        if lib.known(total > -math.inf):
            return Sharded(local, self.processes), True
        valid = require_valid_entries(Sharded(local, self.processes), a, b)
        return Sharded(forbid_invalid(local), self.processes), valid

    def _require_agreement(self, given: Arguments, like: Array) -> None:
        """Require that all processes were given the same problem.

        They compare four numbers, in one all-reduce whose size cannot differ between them.
        """
        lib, processes = library(like), self.processes
        xp, shared = lib.xp, [x for name, x in given.arrays.items() if name != "cost"]
        fits = self.local.shape[-2] == processes.rows.stop - processes.rows.start
        sizes = [
            lib.full((1,), x, like) for x in (fits, processes.n, math.prod(self.local.shape[:-2]))
        ]
        own = xp.concat([*sizes, sum(map(_fingerprint, shared), 0 * sizes[0])])
        minima = lib.to_numpy(processes.least(xp.concat([own, -own])))
        least, most = minima[:4], -minima[4:]
        if not least[0] or np.any(least[:3] != most[:3]):
            raise ValueError(
                "cost's rows are not cut as torch.chunk would cut them. If their numbers differ "
                "between processes, pass shape= and stride= to DTensor.from_local."
            )
        if not np.isclose(least[3], most[3], atol=0, equal_nan=True):
            raise ValueError(
                "a, b, eps or rho differs between the processes. With a sharded cost, pass the "
                "same whole arrays in every process, or pass DTensors."
            )


def _fingerprint(x: Array) -> Array:
    """A weighted sum of the entries, which changes with their values and with their order."""
    lib = library(x)
    flat = lib.xp.reshape(lib.constant(x), (-1,))
    flat = lib.xp.where(lib.xp.isfinite(flat), flat, 0.0)
    return lib.dot(flat, 2 + lib.xp.cos(arange(flat.shape[0], x, x.dtype)))
