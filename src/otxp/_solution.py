"""What the solvers return."""

from typing import Any

import numpy as np

from ._arrays import Array, as_arrays_beside, library, public, tree_map
from ._checks import broadcast_batches, require_memory
from ._exact.coupling import ExactCoupling
from ._problem import flatten_cells, unflatten_cells
from ._storage import format1
from ._storage.format import State, Stored
from ._storage.solution import Coupling, coupling_of, state_of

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

    static = ("_flipped",)
    _coupling: Coupling
    _flipped: bool  # Whether the coupling is that of the transposed problem.
    error: Array
    converged: Array
    n_iter: Array
    eps: Array

    @property
    def plan(self) -> Array:
        """P, of shape (..., n, m)."""
        problem = self._coupling.problem
        shape = (*self.error.shape, *problem.cost.shape[:: -1 if self._flipped else 1])
        advice = "Use apply, apply_transpose or project, which do not form it."
        require_memory(f"A plan of shape {shape}", shape, problem.a, 1.0, advice)
        return self._read(_plan, flipped=self._flipped)

    def apply(self, v: Any) -> Array:
        """P @ v without forming P. ``v`` is a vector if ``v.ndim <= g.ndim``, else (..., m, k)."""
        return self._apply("v", v, side=1, normalise=False)

    def apply_transpose(self, u: Any) -> Array:
        """P.T @ u without forming P, for a vector (..., n) or a matrix (..., n, k)."""
        return self._apply("u", u, side=0, normalise=False)

    def project(self, v: Any) -> Array:
        """`apply` with the rows of P normalised: each source's average of ``v`` over its targets.

        With the target points as ``v``, this is where each source point goes.
        """
        return self._apply("v", v, side=1, normalise=True)

    @public
    def sparse_plan(self) -> tuple[Array, Array, Array]:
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
    def marginal_a(self) -> Array:
        """The row sums of P."""
        return self._read(_field, name="marginal", side=self._flipped)

    @property
    def marginal_b(self) -> Array:
        """The column sums of P."""
        return self._read(_field, name="marginal", side=not self._flipped)

    @property
    def f(self) -> Array:
        """The potential on rows: P = a b exp((f + g - C) / eps), or f + g <= C for `emd`.

        In a balanced problem the free constant is fixed by <a, f> = <b, g>.
        """
        return self._read(_field, name="potential", side=self._flipped)

    @property
    def g(self) -> Array:
        """The potential on columns."""
        return self._read(_field, name="potential", side=not self._flipped)

    @property
    def value(self) -> Array:
        """What was minimised: <P, C> + eps KL(P | a x b), plus the terms of ``rho``."""
        return self._read(_number, name="value")

    @property
    def value_linear(self) -> Array:
        """<P, C>."""
        return self._read(_number, name="value_linear")

    @property
    def value_entropy(self) -> Array:
        """<P, C> + eps sum P (log P - 1)."""
        return self._read(_number, name="value_entropy")

    def __repr__(self) -> str:
        problem = self._coupling.problem
        if not hasattr(problem.a, "dtype"):  # A tree of something other than arrays.
            return "Solution(...)"
        n, m = problem.cost.shape[:: -1 if self._flipped else 1]
        lib = library(problem.a)
        lines = [f"shape={(*self.error.shape, n, m)}, {lib.name}, {problem.a.dtype}"]

        def describe(*status: Any) -> None:
            for name, x in zip(STATUS, status, strict=True):
                text = np.array2string(x.squeeze(), precision=3, threshold=6, edgeitems=2)
                lines.append(f"{name}={' '.join(text.split())}")

        lib.report(describe, *(getattr(self, name) for name in STATUS), staged=False)
        return "Solution(" + ",\n         ".join(lines) + ")"

    def _state(self) -> State:
        state = state_of(self._coupling, self._flipped)
        return {name: getattr(self, name) for name in STATUS} | state

    @classmethod
    def _fields(cls, state: State, version: int) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            state = format1.solution_state(state) if version == 1 else state
            coupling, flipped = coupling_of(state)
        status = {name: state[name] for name in STATUS}
        return status | {"_coupling": coupling, "_flipped": flipped}

    @public
    def _read(self, fn: Any, *arrays: Array, **static: Any) -> Array:
        lib = library(self._coupling.problem.a)
        with lib.recording():
            return lib.compiled(fn, self._coupling, *arrays, **static)

    @public
    def _apply(self, name: str, x: Any, *, side: int, normalise: bool) -> Array:
        problem, transpose = self._coupling.problem, side == self._flipped
        weights = problem.a if transpose else problem.b
        if x is None:
            raise TypeError(f"{name} is None, but must be an array.")
        (x,) = as_arrays_beside("the solution", weights, **{name: x})
        if layout := problem.cost.layout:
            if x.ndim < weights.ndim + len(layout):
                x = flatten_cells(name, x, layout)
            else:
                xp = library(x).xp
                x = flatten_cells(
                    f"{name}, its last axis put first,", xp.moveaxis(x, -1, 0), layout
                )
                x = xp.moveaxis(x, 0, -1)
        size, is_vector = weights.shape[-1], x.ndim <= weights.ndim
        if x.ndim == 0 or x.shape[-1 if is_vector else -2] != size:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, but must be a vector (..., {size}) with at "
                f"most {weights.ndim} axes, or a matrix (..., {size}, k) with more."
            )
        batch = x.shape[: -1 if is_vector else -2]
        broadcast_batches(**{"the solution": weights.shape[:-1], name: batch})
        x = library(x).in_grad_mode(x)
        return self._read(_apply, x, is_vector=is_vector, transpose=transpose, normalise=normalise)


def _plan(coupling: Coupling, *, flipped: bool) -> Array:
    return coupling.plan().mT if flipped else coupling.plan()


def _field(coupling: Coupling, *, name: str, side: bool) -> Array:
    # A copy, since a marginal may be the very weights that the other fields are computed from.
    vector = library(coupling.problem.a).snapshot(getattr(coupling, name)(side=side))
    return unflatten_cells(vector, coupling.problem.cost.layout)


def _number(coupling: Coupling, *, name: str) -> Array:
    lib = library(coupling.problem.a)
    # A copy, since a derivative holds on to the value and `loss += ...` would change it.
    return lib.squeeze(lib.snapshot(getattr(coupling, name)()))


def _apply(coupling: Coupling, x: Array, *, is_vector: bool, **how: bool) -> Array:
    xp = library(x).xp
    weights = coupling.problem.a if how["transpose"] else coupling.problem.b
    x = x[..., None] if is_vector else x
    x = xp.where((weights[..., None] == 0) & ~xp.isfinite(x), 0.0, x)
    # An axis that `vmap` puts in front lines up only between arrays with as many batch axes.
    if extra := x.ndim - 1 - weights.ndim:
        coupling = tree_map(lambda part: part[(None,) * extra + (...,)], coupling)
        x = x[(None,) * -extra + (...,)]
    result = coupling.apply(x, **how)
    layout = coupling.problem.cost.layout
    if layout:
        result = xp.reshape(result, (*result.shape[:-2], *layout, result.shape[-1]))
    return result[..., 0] if is_vector else result
