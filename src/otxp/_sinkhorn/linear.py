"""The Jacobian J of a Sinkhorn iteration, and how to solve with I - J.

Newton's step, the diagonal that scales L-BFGS and the implicit derivative all use this Jacobian.
The derivative solves by conjugate gradients, and so does that of a barycenter.
"""

import functools
import math
from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from .._backend import Array, Host, Record, eye, library, namespace, ulp
from .._compiled import run_detached
from .._core.arithmetic import safe_divide, safe_sqrt
from .._core.cost import Kernel
from .._core.marginal import Linearized
from .._costs.sparse import Scattered
from .._errors import warn_or_nan, warn_unconverged
from .problem import Options

# Up to this many columns, the preconditioner is the matrix itself. Forming it takes as long as a
# few dozen passes, and bad conditioning then costs no iterations. Beyond, it is the diagonal.
DIRECT = 128
# The diagonal of I - J is raised to this before anything is divided by it. It tends to 0 for a
# column that gets all its mass from one row.
FLATTEST = 0.003
# Sparse factors leave out the entries of W below this. They hardly change a step, but add fill-in.
LEAST_FACTORED = 1e-8
# The share of an eigenvalue that the ridge may make up before a derivative counts as inexact.
LARGEST_BIAS = 0.02


class Jacobian(Record):
    """J, made symmetric as diag(scale) J diag(1 / scale), where scale is sqrt(column sums).

    That is W.T W for W = P / sqrt(row sums x column sums), times the damping of relaxed sides. Its
    leading eigenvector, ``scale``, stands for a constant added to g. That changes no plan, and is
    taken out. The free points of a bounded side are merged into one.
    """

    kernel: Kernel
    weights: Array  # W = diag(sqrt(weights)) K diag(right). A free row has the weight 0.
    right: Array
    scale: Array
    damping: Array | None = None  # The product of both sides' dampings, if either is relaxed.
    free_row: Array | None = None  # The row of diag(sqrt(weights)) K that stands for all free rows.
    free: Array | None = None  # The free columns.
    unit: Array | None = None  # The unit vector along which the free columns move together.

    @classmethod
    def of(
        cls, kernel: Kernel, s: Array, rows: Linearized, free_columns: Array | None,
        *, right: Array, scale: Array, damping: Array | None,
    ) -> "Jacobian":  # fmt: skip
        """The Jacobian at the plan diag(rows / s) K diag(right x scale)."""
        lib, masses, free_row, unit = library(s), rows.marginal, None, None
        if rows.free is not None:
            free = lib.xp.astype(rows.free, masses.dtype) * masses
            free_row = safe_divide(kernel.columns(safe_divide(free, s)), safe_sqrt(lib.total(free)))
            masses = masses - free
        if free_columns is not None:
            unit = lib.xp.where(free_columns, scale, 0.0)
            unit = safe_divide(unit, safe_sqrt(lib.dot(unit, unit)))
        weights = safe_divide(masses if damping is None else damping * masses, s * s)
        return cls(kernel, weights, right, scale, damping, free_row, free_columns, unit)

    @property
    def leading(self) -> Array:
        """``scale`` times its eigenvalue, over its squared norm."""
        leading = self.scale / library(self.scale).dot(self.scale, self.scale)
        return leading if self.damping is None else self.damping * leading

    def through_rows(self, dv: Array, *, empty_columns: bool = False) -> Array:
        """By how much K.T u falls, if v moves by ``dv`` and u is updated.

        With ``empty_columns``, dv may be nonzero at columns of zero weight too.
        """
        if empty_columns:
            fall = self.kernel.columns(self.weights * self.kernel.rows_of_any(dv))
        else:
            fall = self.kernel.through(self.weights, dv)
        if self.free_row is None:
            return fall
        return fall + self.free_row * library(dv).dot(self.free_row, dv)

    def times(self, x: Array) -> Array:
        coupled = self.right * self.through_rows(self.right * _merged(x, self.free, self.unit))
        return _merged(coupled, self.free, self.unit) - self.leading * library(x).dot(self.scale, x)

    def matrix(self) -> Array:
        gram = self.kernel.gram(namespace(self.right).sqrt(self.weights), self.right)
        if self.free_row is not None:
            row = self.right * self.free_row
            gram = gram + row[..., :, None] * row[..., None, :]
        if self.free is not None and self.unit is not None:
            by_rows = self.free[..., None, :], self.unit[..., None, :]
            gram = _merged(_merged(gram, *by_rows).mT, *by_rows)
        return gram - self.leading[..., :, None] * self.scale[..., None, :]

    def solve(self, share: Array, rhs: Array) -> Array:
        """The solution of (I - share J) x = rhs, from the matrix."""
        system = eye(rhs.shape[-1], rhs) - share[..., None] * self.matrix()
        return namespace(rhs).linalg.solve(system, rhs[..., None])[..., 0]

    def solve_by_sparse_factors(self, share: Array, rhs: Array) -> Array:
        """`solve` for one problem on a sparse cost, up to a constant added to g.

        Each column has its own ``share``, and its square root scales J from both sides. The
        constant holds any free columns still, so they leave the system. Free rows add a term of
        rank one, for which the formula of Sherman and Morrison takes a second solve.
        """
        from scipy.sparse import csr_array, eye_array
        from scipy.sparse.linalg import splu

        lib, kernel = library(rhs), self.kernel
        assert isinstance(kernel, Scattered)
        xp, right = lib.xp, self.right * lib.xp.sqrt(share)
        if self.free is not None:
            right, rhs = xp.where(self.free, 0.0, right), xp.where(self.free, 0.0, rhs)
        w = kernel.entries * kernel.to.at_pairs(xp.sqrt(self.weights))
        w = w * kernel.source.at_pairs(right)
        free_row = 0 * right if self.free_row is None else right * self.free_row
        vectors = xp.stack([rhs, free_row], axis=-1)
        entries, i, j, both = map(lib.to_numpy, (w, kernel.to.index, kernel.source.index, vectors))
        kept, shape = entries > LEAST_FACTORED, (kernel.to.size, kernel.source.size)
        root = csr_array((entries[kept].astype(np.float64), (i[kept], j[kept])), shape)
        system = (eye_array(shape[1]) - root.T @ root).tocsc()
        # SuperLU's default blocks of columns are too wide for so sparse a system.
        blocks = {"relax": 1, "panel_size": 4}
        factors = splu(system, "MMD_AT_PLUS_A", 0, **blocks, options={"SymmetricMode": True})
        (x, z), row = factors.solve(both.astype(np.float64)).T, both[:, 1]
        return lib.from_numpy(x + z * (row @ x) / (1 - row @ z), rhs, rhs.dtype)

    def diagonal(self) -> Array:
        """The diagonal of W.T W, and 0 at the free columns."""
        xp = namespace(self.right)
        diagonal = self.kernel.gram_diagonal(xp.sqrt(self.weights), self.right)
        if self.free_row is not None:
            diagonal = diagonal + (self.right * self.free_row) ** 2
        return diagonal if self.free is None else xp.where(self.free, 0.0, diagonal)


def _merged(x: Array, free: Array | None, unit: Array | None) -> Array:
    """The nearest vector to x in which the free columns move together."""
    if free is None or unit is None:
        return x
    lib = library(x)
    return lib.xp.where(free, unit * lib.dot(unit, x), x)


class Limit(NamedTuple):
    """A bound on one of `System.losses`, and the warning to give above it."""

    largest: float
    message: str  # It may hold {dtype} and {tol}.


class System(Record):
    """A symmetric linear system of a derivative, for `conjugate_gradients`.

    A plan that nearly falls into blocks makes it nearly singular, so its diagonal gets a `ridge`.
    Next to no mass moves between the blocks. So a derivative with respect to the cost hardly
    depends on the ridge, but one ``for_weights`` does.
    """

    static: ClassVar[tuple[str, ...]] = ("direct", "options", "for_weights")
    limits: ClassVar[tuple[Limit, ...]]
    least_diagonal: ClassVar[float] = -math.inf  # A diagonal preconditioner is raised to this.
    direct: bool
    options: Options
    for_weights: bool

    @abstractmethod
    def apply(self, x: Array) -> Array: ...

    @abstractmethod
    def preconditioner(self) -> Array:
        """The matrix, if the system is ``direct``, and else about its diagonal."""

    @abstractmethod
    def losses(self, preconditioner: Array, x: Array, rhs: Array) -> tuple[Array, ...]:
        """For each of ``limits``, an estimate of the relative error that it bounds in x."""


def ridge(like: Array) -> float:
    """What is added to a system's diagonal. It is well above the rounding of the eigenvalues."""
    return float(ulp(like) ** 0.75)


class FixedPoint(System):
    """(1 + ridge) I - J."""

    limits = (
        Limit(
            LARGEST_BIAS,
            "The derivative with respect to the weights is inexact. The plan splits the points "
            "into groups that exchange almost no mass, and the linear solve cannot resolve in "
            "{dtype} how mass would move between them. Raise eps, use float64, or differentiate "
            "`value`, which needs no solve.",
        ),
    )
    least_diagonal = FLATTEST**2
    jacobian: Jacobian

    def apply(self, x: Array) -> Array:
        return (1 + ridge(x)) * x - self.jacobian.times(x)

    def solve(self, rhs: Array) -> Array:
        return library(rhs).solve_linear(FixedPoint.apply, solve, self, rhs)

    def preconditioner(self) -> Array:
        scale = self.jacobian.scale
        if self.direct:
            identity = eye(scale.shape[-1], scale)
            return (1 + ridge(scale)) * identity - self.jacobian.matrix()
        return 1 - self.jacobian.diagonal()

    def losses(self, preconditioner: Array, x: Array, rhs: Array) -> tuple[Array, ...]:
        """The bias that the ridge causes, which is the ridge over the least eigenvalue."""
        lib = library(x)
        xp = lib.xp
        if not self.for_weights:
            return (xp.zeros_like(x[..., :1]),)
        if self.direct:
            identity = xp.broadcast_to(eye(x.shape[-1], x), preconditioner.shape)
            diagonal = 1 / xp.linalg.diagonal(lib.xp.linalg.solve(preconditioner, identity))
        else:
            diagonal = preconditioner + self.jacobian.leading * self.jacobian.scale
        # Both 1 / diagonal and |x| / |rhs| are lower bounds on the inverse of that eigenvalue.
        growth = lib.largest(1 / lib.at_least(diagonal, ridge(x)))
        return (ridge(x) * lib.at_least(safe_divide(_norm(x), _norm(rhs)), growth),)


def solve(system: System, rhs: Array) -> Array:
    """The solution as a constant, with a warning if it is inexact."""
    return run_detached(checked_solve, system, rhs)


def checked_solve(system: System, rhs: Array) -> Array:
    """`solve`, for a caller that is hidden from derivatives already."""
    lib, options = library(rhs), system.options
    xp = lib.xp
    if lib.known(rhs == 0):
        return xp.zeros_like(rhs)
    size = lib.largest(xp.abs(rhs))
    rhs, preconditioner = safe_divide(rhs, size), system.preconditioner()
    x = conjugate_gradients(system, preconditioner, rhs)
    if options.warn:
        # The residual of the recurrence drifts from the true one, so compute that, and allow it to
        # be ten times the goal.
        residual, goal = _norm(rhs - system.apply(x)), options.tol * _norm(rhs)
        residual = xp.where(residual > 10 * _allowed(goal, x), residual / _norm(rhs), 0.0)
        warn = functools.partial(_warn_if_inexact, options, system.limits)
        inexact, losses = residual > 0, system.losses(preconditioner, x, rhs)
        for limit, loss in zip(system.limits, losses, strict=True):
            inexact = inexact | (lib.largest(loss) > limit.largest)
        x = warn_or_nan(x, inexact, warn, residual, *losses)
    return x * size


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    energy: Array  # The residual's squared norm, under the preconditioner.
    n_iter: Array
    running: Array


def conjugate_gradients(system: System, preconditioner: Array, rhs: Array) -> Array:
    """Preconditioned conjugate gradients, for a ``rhs`` of about unit size."""
    lib, size = library(rhs), _norm(rhs)
    xp = lib.xp
    if not system.direct:
        preconditioner = lib.at_least(preconditioner, system.least_diagonal)
    zero, goal = xp.zeros_like(rhs), system.options.tol * size
    start = _State(zero, rhs, zero, xp.ones_like(size), xp.zeros_like(size), size != 0)
    turn = functools.partial(_turn, lib.steps_per_turn(rhs))
    return lib.loop(turn, (system, preconditioner, goal), start).x


def _turn(steps: int, given: tuple[System, Array, Array], state: _State) -> _State:
    return library(state.x).repeat(steps, functools.partial(_step, given), state)


def _step(given: tuple[System, Array, Array], state: _State) -> _State:
    system, matrix, goal = given
    lib = library(goal)
    if system.direct:
        scaled = lib.xp.linalg.solve(matrix, state.residual[..., None])[..., 0]
    else:
        scaled = state.residual / matrix
    energy = lib.dot(state.residual, scaled)
    direction = scaled + energy / state.energy * state.direction
    image = system.apply(direction)
    length = energy / lib.dot(direction, image)
    x, residual = state.x + length * direction, state.residual - length * image
    n_iter = state.n_iter + 1
    running = (_norm(residual) > _allowed(goal, x)) & (n_iter < system.options.max_iter)
    return lib.select(state.running, _State(x, residual, direction, energy, n_iter, running), state)


def _norm(x: Array) -> Array:
    lib = library(x)
    return lib.xp.sqrt(lib.dot(x, x))


def _allowed(goal: Array, x: Array) -> Array:
    """The residual at which to stop: the goal, plus the rounding in applying the system to x."""
    return goal + 4 * ulp(x) * _norm(x)


def _warn_if_inexact(
    options: Options, limits: tuple[Limit, ...], residual: Host, *losses: Host
) -> None:
    for limit, loss in zip(limits, losses, strict=True):
        if np.any(loss > limit.largest):
            warn_unconverged(limit.message.format(dtype=loss.dtype, tol=f"{options.tol:g}"))
    if np.any(residual):
        warn_unconverged(
            f"The linear solve for the derivative stopped at a relative residual of "
            f"{np.max(residual):.2g}, above tol={options.tol:g}, so the derivative is inexact. "
            f"Raise eps, or max_iter (now {options.max_iter})."
        )
