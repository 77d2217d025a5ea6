"""One matrix of costs within a support that both measures share."""

import math
from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from .._backend import Array, Host, Processes, Record, Shape, is_foreign, library, replace, ulp
from .._compiled import run_detached
from .._core.checksum import kept
from .._core.cost import Cost
from .._costs.dense import Dense, forbid_invalid
from .._costs.sharded import Sharded
from .._errors import Valid, first_at, require, require_matrices
from .arrays import Arguments, as_real, compare_matrix_labels, require_costs_survive
from .checks import spread

# What the door asks of a cost in the form in which users give it.


class Outline(NamedTuple):
    n: int
    m: int
    batches: dict[str, Shape]  # The batch axes of each of the cost's arrays.
    layout: Shape | None = None  # The shape in which weights are given, if it is not flat.
    counts: tuple[str, str] = ("the cost has {} rows", "the cost has {} columns")  # For errors.


class Form(Record):
    """A cost in any form. The methods are private, since public classes inherit them."""

    # Whether the weights, and not the cost's own arrays, decide the dtype of a call.
    _weights_decide: ClassVar[bool] = False

    @abstractmethod
    def _parts(self) -> dict[str, object]:
        """The cost's arrays, under the names by which errors call them."""

    def _indices(self) -> dict[str, Array]:
        """Its arrays of integers. They keep their dtype, but have a say in library and device."""
        return {}

    @abstractmethod
    def _outline(self, given: Arguments) -> Outline:
        """Check the shapes of the parts."""

    @abstractmethod
    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        """Check the values, and build the cost with the batch axes of the checked weights."""

    def _compare_labels(self, a: object, b: object) -> None:
        """Warn if pandas labels would pair the weights with other points than their places do."""

    def _tuned(self, cost: Cost, eps: object) -> Cost:
        """The cost, made faster for this eps."""
        return cost

    def _own_costs(self, cost: Cost, a: Array, b: Array) -> list[tuple[Cost, Valid]]:
        """The costs among the sources, and among the targets."""
        raise NotImplementedError(f"A {type(self).__name__} has no costs within each measure.")

    @property
    def _is_standard(self) -> bool:
        """Whether the cost is known to be symmetric, and to make the divergence positive."""
        return False

    @property
    def _is_distance(self) -> bool:
        """Whether the costs within a measure are known to be symmetric, and not negative."""
        return self._is_standard


# A cost that is given as a matrix, and the checks of any cost's entries.


class Entries(Form):
    matrix: object

    def _parts(self) -> dict[str, object]:
        return {"cost": self.matrix}

    def _outline(self, given: Arguments) -> Outline:
        shape = given.arrays["cost"].shape
        if len(shape) < 2 or 0 in shape[-2:]:
            raise ValueError(
                f"cost has shape {tuple(shape)}, but must be (..., n, m) with n and m at least 1. "
                "For points, pass otxp.PointCloud(x, y)."
            )
        return Outline(shape[-2], shape[-1], {"cost": shape[:-2]})

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        require_matrices(shape := (*a.shape, b.shape[-1]), a, held=1)
        survives = require_costs_survive(self.matrix, a, b) if given.rounded("cost") else True
        matrix, lib = spread(kept(given.arrays["cost"], shape), a.shape[:-1], 2), library(a)
        if lib.checks or "a" in given.arrays or "b" in given.arrays:
            cost, valid = check_entries(matrix, a, b)
        else:  # No weight is zero, so no fault can be mended, and none needs explaining.
            cost, valid = Dense(matrix), lib.compiled(_above_minus_infinity, matrix)
        return cost, valid & survives

    def _compare_labels(self, a: object, b: object) -> None:
        compare_matrix_labels(self.matrix, a, b)


def check_entries(matrix: Array, a: Array, b: Array) -> tuple[Cost, Valid]:
    """Refuse NaN and -inf, except at zero weights, where they become forbidden pairs."""
    lib, cost = library(a), Dense(matrix)
    clean = lib.compiled(_above_minus_infinity, matrix)
    valid: Valid = True
    if not lib.known(clean):
        if lib.peek(clean) is None:  # While tracing, search for faults only if there are some.
            valid = lib.either(clean, lambda *_: clean, _are_mendable, *lib.constant((cost, a, b)))
        else:
            valid = require_mendable(cost, a, b)
        if not lib.traces:
            return Dense(forbid_invalid(matrix)), valid
    # Alike whether traced or not, so that a loop can carry a solution from outside it.
    return replace(cost, clean=clean) if lib.traces else cost, valid


def _are_mendable(cost: Cost, a: Array, b: Array) -> Array:
    lib = library(a)
    xp = lib.xp

    def count(block: Array, present: Array) -> Array:
        return lib.matmul(xp.astype(~(block > -math.inf), block.dtype), present)

    faults = cost.map_rows(count, shared=(xp.astype(b > 0, b.dtype)[..., None],))[..., 0]
    return xp.all((faults == 0) | (a == 0), axis=-1, keepdims=True)


def require_mendable(cost: Cost, a: Array, b: Array) -> Valid:
    def explain(fine: Host, columns: Host, found: Host) -> str:
        index, _ = first_at(~fine)
        return (
            f"cost{[*index, int(columns[index])]} is {found[index]}, but costs must be finite, or "
            "+inf for a forbidden pair. Mend it, or give its row or column weight zero."
        )

    fine, *faults = run_detached(_first_faults, cost, a, b)
    return require(fine, explain, *faults)


def _above_minus_infinity(cost: Array) -> Array:
    """By a sum, since XLA's minimum of a large array skips NaN. An overflow is a false alarm."""
    lib = library(cost)
    return lib.xp.sum(lib.constant(cost), axis=(-2, -1))[..., None] > -math.inf


def _first_faults(cost: Cost, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """For each row: whether it is fine, and else the column and value of a fault."""
    xp = library(a).xp

    def look(block: Array, b: Array, columns: Array) -> Array:
        faulty = ~(block > -math.inf) & (b > 0)
        found = xp.sum(xp.where(faulty, block, 0.0), axis=-1, keepdims=True)
        return xp.concat([library(b).largest(xp.where(faulty, columns, 0.0)), found], axis=-1)

    columns = library(b).arange(b.shape[-1], b, b.dtype)
    faults = cost.map_rows(look, shared=(b[..., None, :], columns))
    return (faults[..., 1] == 0) | (a == 0), faults[..., 0], faults[..., 1]


# A cost that is given as a matrix whose rows are spread over several processes.


class Shards(Form):
    static = ("team",)
    local: Array
    team: Processes

    @classmethod
    def of(cls, cost: object) -> "Shards | None":
        if not is_foreign(cost) or (team := library(cost).team(cost)) is None:
            return None
        if not ulp(cost):
            raise TypeError(f"cost is sharded and has dtype {cost.dtype}. Convert it to a float.")
        return cls(team.local(cost), team)

    def _parts(self) -> dict[str, object]:
        return {"cost": self.local}

    def _outline(self, given: Arguments) -> Outline:
        return Entries(self.local)._outline(given)._replace(n=self.team.n)

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Valid]:
        """Every process sees every fault, so that none goes on alone and waits for the others."""
        lib, local = library(a), kept(given.arrays["cost"], (*a.shape, b.shape[-1]))
        local = spread(local, a.shape[:-1], 2)
        require_matrices(local.shape, a, held=1)
        if lib.checks:
            self._require_agreement(given, a)
        total = self.team.sum(lib.xp.sum(lib.constant(local), axis=(-2, -1))[..., None])
        if lib.known(total > -math.inf):
            return Sharded(local, self.team), True
        valid = require_mendable(Sharded(local, self.team), a, b)
        return Sharded(forbid_invalid(local), self.team), valid

    def _require_agreement(self, given: Arguments, like: Array) -> None:
        """By one all-reduce whose size depends on nothing that could differ."""
        lib, team = library(like), self.team
        xp, shared = lib.xp, [x for name, x in given.arrays.items() if name != "cost"]
        fits = self.local.shape[-2] == team.rows.stop - team.rows.start
        sizes = [lib.full((1,), x, like) for x in (fits, team.n, math.prod(self.local.shape[:-2]))]
        signs = xp.concat([*sizes, sum(map(_fingerprint, shared), 0 * sizes[0])])
        least = lib.to_numpy(team.least(xp.concat([signs, -signs])))
        if not least[0] or np.any(least[:3] != -least[4:7]):
            raise ValueError(
                "cost's rows are not cut as torch.chunk would cut them. If their numbers differ "
                "between processes, pass shape= and stride= to DTensor.from_local."
            )
        if not np.isclose(least[3], -least[7], atol=0, equal_nan=True):
            raise ValueError(
                "a, b, eps or rho differs between the processes. Beside a sharded cost, pass the "
                "same whole arrays everywhere, or DTensors."
            )


def _fingerprint(x: Array) -> Array:
    lib = library(x)
    flat = lib.xp.reshape(lib.constant(x), (-1,))
    flat = lib.xp.where(lib.xp.isfinite(flat), flat, 0.0)
    return lib.dot(flat, 2 + lib.xp.cos(lib.arange(flat.shape[0], x, x.dtype)))


# Roundings by which two costs that should be equal may differ, at their size plus the mean's.
ROUNDINGS = 100


class Shared(Entries):
    """The three problems of a divergence all read this one matrix."""

    def _outline(self, given: Arguments) -> Outline:
        outline = super()._outline(given)
        if outline.n != outline.m:
            raise ValueError(
                f"cost is {outline.n} x {outline.m}, but the divergence needs the square matrix "
                "within one support that a and b share. For two supports, pass a PointCloud."
            )
        return outline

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
    """Among the points that a or b weighs. The matrix is judged once, whatever the batch."""
    lib = library(a)
    xp, matrix, n = lib.xp, lib.constant(matrix), matrix.shape[-1]
    flaws = run_detached(_flaws, matrix)
    if lib.known(~flaws):
        return True
    present = (a > 0) | (b > 0)
    counts = lib.vecmat(xp.astype(present, a.dtype), xp.astype(flaws, a.dtype))

    def explain(fine: Host, present: Host, flaws: Host, matrix: Host) -> str:
        (*batch, i), _ = first_at(~fine)
        flaws, matrix = (
            np.broadcast_to(x, (*fine.shape, n))[tuple(batch)] for x in (flaws, matrix)
        )
        j = int(np.argmax(flaws[i] & present[tuple(batch)]))
        found = f"cost{[*batch, i, j]} is {matrix[i, j]}"
        if i == j:
            return f"{found}, but the divergence on one matrix needs a diagonal of 0. Set it to 0."
        return (
            f"{found} and cost{[*batch, j, i]} is {matrix[j, i]}, but the divergence on one matrix "
            "needs symmetric costs. Mend it or, for two supports, pass a PointCloud."
        )

    return require((counts == 0) | ~present, explain, present, flaws, matrix)


def _flaws(matrix: Array) -> Array:
    """Where the matrix is not symmetric, or not 0 on its diagonal."""
    lib, n = library(matrix), matrix.shape[-1]
    xp, finite = lib.xp, lib.xp.isfinite(matrix)
    size = xp.where(finite, xp.abs(matrix), 0.0)
    size = size + xp.sum(size / n**2, axis=(-2, -1), keepdims=True)
    places = lib.arange(n, matrix)
    mirrored = xp.where(places[:, None] == places, 0.0, matrix.mT)
    close = xp.abs(matrix - mirrored) <= ROUNDINGS * ulp(matrix) * size
    return ~((close & finite) | ((matrix == math.inf) & (mirrored == math.inf)))
