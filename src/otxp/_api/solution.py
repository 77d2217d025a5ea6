"""`Solution`."""

from collections.abc import Callable
from typing import Self, cast

import numpy as np

from .._arrays import (
    SIGHT,
    Array,
    ArrayLike,
    Host,
    Result,
    Sight,
    enter,
    is_foreign,
    library,
    public,
    tree_map,
)
from .._core.coupling import COLUMNS, ROWS, Coupling, Status
from .._errors import require_memory
from .._exact.coupling import ExactCoupling
from .._input.checks import unflatten_cells
from .._input.operand import admit_operand
from .._storage import format1
from .._storage.format import State, Stored
from .._storage.solution import coupling_of, state_of

STATUS = ("converged", "error", "n_iter", "eps")


class Solution(Stored):
    """A transport plan P, and what can be read from it. `sinkhorn` and `emd` return one.

    Batch axes lead every field. Only the four status fields are stored. The others are computed
    each time they are read, in the grad mode of the solve, so keep what you need twice. Points and
    weights were copied, but a dense cost is only referenced: do not change it while you use this.

    Attributes
    ----------
    error : array
        The L1 distance of the marginals of `plan` from their targets, over the total mass.
    converged : array of bool
        Whether ``error <= tol`` and the value is finite.
    n_iter : array of int
        Pairs of passes over the cost, annealing and rejected steps included; 0 for `emd`.
    eps : array
        The regularisation that was used; 0 for `emd`.
    """

    static = ("_sight",)
    _coupling: Coupling
    error: Result
    converged: Result
    n_iter: Result
    eps: Result
    _sight: Sight = Sight.FULL  # That of the solve, which holds for what is read from it too.

    @classmethod
    def _of(cls, coupling: Coupling, status: Status) -> Self:
        return cls.assemble({"_coupling": coupling, "_sight": SIGHT.get()} | status._asdict())

    @property
    def plan(self) -> Result:
        """P, of shape (..., n, m)."""
        return cast(Result, enter(self._sight, _formed, self._coupling, "plan"))

    @property
    def log_plan(self) -> Result:
        """log P, with a finite value and derivative far below where P underflows.

        For `sinkhorn` it is -inf only at zero weights and forbidden pairs.
        """
        return cast(Result, enter(self._sight, _formed, self._coupling, "log_plan"))

    def apply(self, v: ArrayLike) -> Result:
        """P @ v without forming P. ``v`` is a vector if ``v.ndim <= g.ndim``, else (..., m, k)."""
        return self._apply("v", v, method="totals", side=ROWS)

    def apply_transpose(self, u: ArrayLike) -> Result:
        """P.T @ u without forming P, for a vector (..., n) or a matrix (..., n, k)."""
        return self._apply("u", u, method="totals", side=COLUMNS)

    def project(self, v: ArrayLike) -> Result:
        """`apply` with the rows of P normalised: each source's average of ``v`` over its targets.

        With the target points as ``v``, this is where each source point goes.
        """
        return self._apply("v", v, method="averages", side=ROWS)

    def sparse_plan(self) -> tuple[Result, Result, Result]:
        """An exact plan as (rows, columns, masses), each (..., n + m - 1).

        The entries are in order of row and column, and padded at the end with zero masses.
        """
        self._exact("sparse_plan")
        rows, columns, masses = self._read(ExactCoupling.sparse_plan)
        return rows, columns, masses

    @public
    def assignment(self) -> Array:
        """Each row's column, (..., n), if an exact plan pairs the points one to one.

        It does so for equally many points of equal weight. A row of weight zero gets -1. Any other
        plan raises ValueError or, while JAX traces, gets -1 in every row.
        """
        return self._exact("assignment").assignment()

    def _exact(self, method: str) -> ExactCoupling:
        if not isinstance(self._coupling, ExactCoupling):
            raise TypeError(
                f"{method}() needs a solution of otxp.emd, but this one is entropic, so its plan "
                "is dense. Use plan or project, or solve with otxp.emd."
            )
        return self._coupling

    @property
    def marginal_a(self) -> Result:
        """The row sums of P."""
        return self._read(_field, name="marginal", side=ROWS)

    @property
    def marginal_b(self) -> Result:
        """The column sums of P."""
        return self._read(_field, name="marginal", side=COLUMNS)

    @property
    def f(self) -> Result:
        """The potential on rows: P = a b exp((f + g - C) / eps), or f + g <= C for `emd`.

        In a balanced problem the free constant is fixed by <a, f> = <b, g>.
        """
        return self._read(_field, name="potential", side=ROWS)

    @property
    def g(self) -> Result:
        """The potential on columns."""
        return self._read(_field, name="potential", side=COLUMNS)

    @property
    def value(self) -> Result:
        """What was minimised: <P, C> + eps KL(P | a x b), plus the terms of ``rho``."""
        return self._read(_number, name="value")

    @property
    def value_linear(self) -> Result:
        """<P, C>."""
        return self._read(_number, name="value_linear")

    @property
    def value_entropy(self) -> Result:
        """<P, C> + eps sum P (log P - 1)."""
        return self._read(_number, name="value_entropy")

    def __repr__(self) -> str:
        problem = self._coupling.problem
        if not isinstance(problem.a, np.ndarray) and not is_foreign(
            problem.a
        ):  # A tree of something other than arrays.
            return "Solution(...)"
        n, m = problem.cost.shape
        lib = library(problem.a)
        lines = [f"shape={(*self.error.shape, n, m)}, {lib.name}, {problem.a.dtype}"]

        def describe(*status: Host) -> None:
            for name, x in zip(STATUS, status, strict=True):
                text = np.array2string(x.squeeze(), precision=3, threshold=6, edgeitems=2)
                lines.append(f"{name}={' '.join(text.split())}")

        lib.report(describe, *(getattr(self, name) for name in STATUS), staged=False)
        return "Solution(" + ",\n         ".join(lines) + ")"

    def _state(self) -> State:
        return {name: getattr(self, name) for name in STATUS} | state_of(self._coupling)

    @classmethod
    def _fields(cls, state: State, version: int) -> dict[str, object]:
        with np.errstate(all="ignore"):
            state = format1.solution_state(state) if version == 1 else state
            return {name: state[name] for name in STATUS} | {"_coupling": coupling_of(state)}

    def _read(self, fn: Callable[..., object], **static: object) -> Result:
        return cast(Result, enter(self._sight, _read, self._coupling, fn=fn, **static))

    def _apply(self, name: str, given: ArrayLike, *, method: str, side: int) -> Result:
        arguments = self._coupling, given, name, method, side
        return cast(Result, enter(self._sight, _admit_and_apply, *arguments))


def _read(
    coupling: Coupling, *arrays: Array, fn: Callable[..., object], **static: object
) -> object:
    lib = library(coupling.as_solved.problem.a)
    with lib.recording():
        return lib.compiled(fn, coupling, *arrays, **static)


def _admit_and_apply(
    coupling: Coupling, given: ArrayLike, name: str, method: str, side: int
) -> object:
    problem = coupling.problem
    weights = problem.b if side == ROWS else problem.a
    x, is_vector = admit_operand(name, problem.cost.gathered(given), weights, problem.cost.layout)
    return _read(coupling, x, fn=_apply, is_vector=is_vector, method=method, side=side)


def _formed(coupling: Coupling, name: str) -> object:
    problem = coupling.problem
    shape = (*problem.a.shape[:-1], *problem.cost.held_shape)
    advice = "Use apply, apply_transpose or project, which do not form it."
    require_memory(f"A plan of shape {shape}", shape, problem.a, 1.0, advice)
    return _read(coupling, fn=_matrix, name=name)


def _matrix(coupling: Coupling, *, name: str) -> Array:
    return coupling.problem.cost.presented(getattr(coupling, name)(), is_plan=True)


def _field(coupling: Coupling, *, name: str, side: int) -> Array:
    # A copy, since a marginal may be the very weights that the other fields are computed from.
    vector = library(coupling.problem.a).snapshot(getattr(coupling, name)(side=side))
    cost = coupling.problem.cost
    return cost.presented(unflatten_cells(vector, cost.layout))


def _number(coupling: Coupling, *, name: str) -> Array:
    lib = library(coupling.problem.a)
    # A copy, since a derivative holds on to the value and `loss += ...` would change it.
    return coupling.problem.cost.presented(lib.squeeze(lib.snapshot(getattr(coupling, name)())))


def _apply(coupling: Coupling, x: Array, *, is_vector: bool, method: str, side: int) -> Array:
    xp = library(x).xp
    weights = coupling.problem.b if side == ROWS else coupling.problem.a
    x = x[..., None] if is_vector else x
    x = xp.where((weights[..., None] == 0) & ~xp.isfinite(x), 0.0, x)
    # An axis that `vmap` puts in front lines up only between arrays with as many batch axes.
    if extra := x.ndim - 1 - weights.ndim:
        coupling = tree_map(lambda part: part[(None,) * extra + (...,)], coupling)
        x = x[(None,) * -extra + (...,)]
    result: Array = getattr(coupling, method)(x, side=side)
    layout = coupling.problem.cost.layout
    if layout:
        result = xp.reshape(result, (*result.shape[:-2], *layout, result.shape[-1]))
    return coupling.problem.cost.presented(result[..., 0] if is_vector else result)
