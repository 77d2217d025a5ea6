"""``ot.unbalanced``: entropic transport whose marginals are only penalised."""

from typing import Any, NamedTuple, cast

import otxp

from .._backend import Array, ArrayLike, Result, namespace
from .._validate.options import require_choice
from ._conventions import (
    Log,
    Logged,
    Pair,
    Weights,
    as_columns,
    cost_relative_to,
    last_error,
    linear_cost,
    number,
    promoted,
    public,
    refuse,
    require_only_tuning,
    shape_of,
    stopping,
    weighted_matrix,
)

__all__ = ["sinkhorn_knopp_unbalanced", "sinkhorn_unbalanced", "sinkhorn_unbalanced2"]

METHODS = (
    "sinkhorn",
    "sinkhorn_stabilized",
    "sinkhorn_translation_invariant",
    "sinkhorn_reg_scaling",
)


@public
def sinkhorn_unbalanced(
    a: Weights, b: Weights, M: ArrayLike, reg: ArrayLike, reg_m: ArrayLike,
    method: str = "sinkhorn", reg_type: str = "kl", c: ArrayLike | None = None,
    warmstart: Pair | None = None, numItermax: int = 1000, stopThr: float = 1e-6,
    verbose: bool = False, log: bool = False, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the plan of unbalanced entropic transport, with `otxp.sinkhorn`.

    ``reg_m`` is otxp's ``rho``: one number, or one for each side. The entropy term is relative to
    the reference ``c``: by default a x b, and all ones for ``reg_type="entropy"``. For a matrix b,
    it is always all ones, and the result is <P, M> for each column.

    The log has ``err``, ``logu``, ``logv``, ``cost``, which is <P, M>, and ``total_cost``, which is
    the objective. POT leaves the masses out of its divergences, and so logs a total of about 0.
    """
    require_only_tuning(kwargs)
    require_choice("method", method.lower(), METHODS)
    found = solve_unbalanced(a, b, M, reg, reg_m, reg_type, c, stopThr, numItermax)
    result = found.linear() if found.b.ndim == 2 else found.solution.plan
    return (result, found.log()) if log else result


@public
def sinkhorn_unbalanced2(
    a: Weights, b: Weights, M: ArrayLike, reg: ArrayLike, reg_m: ArrayLike,
    method: str = "sinkhorn", reg_type: str = "kl", c: ArrayLike | None = None,
    warmstart: Pair | None = None, returnCost: str = "linear", numItermax: int = 1000,
    stopThr: float = 1e-6, verbose: bool = False, log: bool = False, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute <P, M> for `sinkhorn_unbalanced`, or its objective if ``returnCost="total"``."""
    require_only_tuning(kwargs)
    require_choice("method", method.lower(), METHODS)
    require_choice("returnCost", returnCost, ("linear", "total"))
    found = solve_unbalanced(a, b, M, reg, reg_m, reg_type, c, stopThr, numItermax)
    result = found.linear() if returnCost == "linear" else found.total()
    return (result, found.log()) if log else result


@public
def sinkhorn_knopp_unbalanced(
    a: Weights, b: Weights, M: ArrayLike, reg: ArrayLike, reg_m: ArrayLike, reg_type: str = "kl",
    c: ArrayLike | None = None, warmstart: Pair | None = None, numItermax: int = 1000,
    stopThr: float = 1e-6, verbose: bool = False, log: bool = False, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the same plan as `sinkhorn_unbalanced`. It has no argument ``method``."""
    return sinkhorn_unbalanced(
        a, b, M, reg, reg_m, "sinkhorn", reg_type, c, warmstart, numItermax, stopThr, verbose, log,
        **kwargs,
    )  # fmt: skip


class Unbalanced(NamedTuple):
    """A solution with the problem as POT poses it. ``c`` is None where it is a x b."""

    solution: otxp.Solution
    M: Array
    a: Array
    b: Array
    c: Array | None

    def linear(self) -> Result:
        if self.c is None:
            return self.solution.value_linear
        return linear_cost(self.solution.plan, self.M)

    def total(self, *, counts_c: bool = True) -> Result:
        """The objective. otxp's value counts the mass of a x b in place of that of c."""
        if self.c is None:
            return self.solution.value
        xp = namespace(self.c)
        surplus = float(counts_c) * xp.sum(self.c) - xp.sum(self.a) * xp.sum(self.b, axis=-1)
        return cast(Result, self.solution.value + self.solution.eps * surplus)

    def log_scalings(self) -> tuple[Result, Result]:
        """The logarithms of u and v, where the plan is diag(u) (c exp(-M / reg)) diag(v)."""
        eps = self.solution.eps[..., None]
        return as_columns(self.solution.f / eps), as_columns(self.solution.g / eps)

    def log(self) -> Log:
        logu, logv = self.log_scalings()
        costs = {"cost": self.linear(), "total_cost": self.total()}
        return {"err": last_error(self.solution.error), "logu": logu, "logv": logv} | costs


def solve_unbalanced(
    a: Weights, b: Weights, M: ArrayLike, reg: ArrayLike, reg_m: ArrayLike, reg_type: str,
    c: ArrayLike | None, threshold: float, limit: int,
) -> Unbalanced:  # fmt: skip
    require_choice("reg_type", reg_type.lower(), ("kl", "entropy"))
    (cost, rows, columns), reg = weighted_matrix(M, a, b), number("reg", reg)
    reference = None if c is None else promoted(M=cost, c=c)[1]
    if reg_type.lower() == "entropy" or columns.ndim == 2:
        if c is not None:
            refuse(
                "c",
                c,
                "The reference c is all ones for reg_type='entropy', and for a matrix b. Leave it "
                "out.",
            )
        reference = namespace(cost).ones_like(cost)
    moved = cost if reference is None else cost_relative_to(reference, cost, rows, columns, reg)
    options = stopping(cost, threshold, limit)
    solution = otxp.sinkhorn(moved, rows, columns, eps=reg, rho=_rho(reg_m), **options)
    return Unbalanced(solution, cost, rows, columns, reference)


def _rho(reg_m: Any) -> ArrayLike | Pair:
    """POT takes any sequence of two for the two sides, where otxp would see a batch."""
    if (shape := shape_of(reg_m)) not in ((), (1,), (2,)):
        raise ValueError(f"reg_m has shape {shape}, but must be a number or a pair.")
    return (reg_m[0], reg_m[shape[0] - 1]) if shape else cast(ArrayLike, reg_m)
