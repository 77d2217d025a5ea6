"""A cost that is given as a matrix, and the checks of any cost's entries."""

import math

from .._arrays import Array, Host, library, replace
from .._core.checksum import kept
from .._core.cost import Cost
from .._costs.dense import Dense, forbid_faults
from .._errors import Sound, first_at, require, require_matrices
from .._kernels import opaque
from .casts import require_costs_survive
from .checks import spread
from .convert import Arguments
from .form import Form, Outline
from .labels import compare_matrix_labels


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

    def _cost(self, given: Arguments, a: Array, b: Array) -> tuple[Cost, Sound]:
        require_matrices(shape := (*a.shape, b.shape[-1]), a, held=1)
        survives = require_costs_survive(self.matrix, a, b) if given.rounded("cost") else True
        matrix, lib = spread(kept(given.arrays["cost"], shape), a.shape[:-1], 2), library(a)
        if lib.checks or "a" in given.arrays or "b" in given.arrays:
            cost, sound = admit_entries(matrix, a, b)
        else:  # No weight is zero, so no fault can be mended, and none needs explaining.
            cost, sound = Dense(matrix), lib.compiled(_above_minus_infinity, matrix)
        return cost, sound & survives

    def _compare_labels(self, a: object, b: object) -> None:
        compare_matrix_labels(self.matrix, a, b)


def admit_entries(matrix: Array, a: Array, b: Array) -> tuple[Cost, Sound]:
    """Refuse NaN and -inf, except at zero weights, where they become forbidden pairs."""
    lib, cost = library(a), Dense(matrix)
    clean = lib.compiled(_above_minus_infinity, matrix)
    sound: Sound = True
    if not lib.known(clean):
        if lib.peek(clean) is None:  # While tracing, search for faults only if there are some.
            sound = lib.either(clean, lambda *_: clean, _are_mendable, *lib.constant((cost, a, b)))
        else:
            sound = require_mendable(cost, a, b)
        if not lib.traces:
            return Dense(forbid_faults(matrix)), sound
    # Alike whether traced or not, so that a loop can carry a solution from outside it.
    return replace(cost, clean=clean) if lib.traces else cost, sound


def _are_mendable(cost: Cost, a: Array, b: Array) -> Array:
    lib = library(a)
    xp = lib.xp

    def count(block: Array, present: Array) -> Array:
        return lib.matmul(xp.astype(~(block > -math.inf), block.dtype), present)

    faults = cost.map_rows(count, shared=(xp.astype(b > 0, b.dtype)[..., None],))[..., 0]
    return xp.all((faults == 0) | (a == 0), axis=-1, keepdims=True)


def require_mendable(cost: Cost, a: Array, b: Array) -> Sound:
    def explain(fine: Host, columns: Host, found: Host) -> str:
        index, _ = first_at(~fine)
        return (
            f"cost{[*index, int(columns[index])]} is {found[index]}, but costs must be finite, or "
            "+inf for a forbidden pair. Mend it, or give its row or column weight zero."
        )

    fine, *faults = opaque(_first_faults, cost, a, b)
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
