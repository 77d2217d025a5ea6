"""The linear system of the implicit derivative, and its solution by conjugate gradients."""

import functools
from typing import ClassVar, NamedTuple

import numpy as np

from .._arrays import Array, Host, Record, library, ulp
from .._core.kernel import Kernel, over
from .._errors import warn_unconverged
from .._kernels import opaque
from .acceleration import FLATTEST
from .options import Options

# Up to this size the preconditioner is the matrix itself, which takes as long as a few dozen
# passes and makes the solve indifferent to conditioning. Beyond it, it is the diagonal.
DIRECT = 128
# The share of an eigenvalue that the ridge may make up before a derivative is in doubt.
LARGEST_BIAS = 0.02


class System(Record):
    """(1 + ridge) I - W.T W + top top.T, where W = diag(left) K diag(right).

    W.T W is the Jacobian of a Sinkhorn iteration, made symmetric. Its leading eigenvector stands
    for a constant added to g, and ``top`` takes it out. More eigenvalues near 1 appear when the
    plan nearly falls into blocks. The ridge keeps them finite. They carry next to no mass, so a
    derivative for the cost hardly depends on them, but one ``for_weights`` does.
    """

    static: ClassVar[tuple[str, ...]] = ("direct", "options", "for_weights")
    kernel: Kernel
    left: Array
    right: Array
    top: Array
    direct: bool
    options: Options
    for_weights: bool = False

    @property
    def ridge(self) -> float:
        return float(ulp(self.top) ** 0.75)  # Well above the rounding of the eigenvalues.

    def coupled(self, x: Array) -> Array:
        """W.T W x."""
        return self.right * self.kernel.through(self.left**2, self.right * x)

    def gram(self) -> Array:
        return self.kernel.gram(self.left, self.right)

    def gram_diagonal(self) -> Array:
        return self.kernel.gram_diagonal(self.left, self.right)

    def apply(self, x: Array) -> Array:
        return (1 + self.ridge) * x - self.coupled(x) + self.top * library(x).dot(self.top, x)

    def solve(self, rhs: Array) -> Array:
        return library(rhs).solve_symmetric(System.apply, _solve, self, rhs)


class _State(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    energy: Array
    n_iter: Array
    running: Array


def _solve(system: System, rhs: Array) -> Array:
    return opaque(_conjugate_gradients, system, rhs)


def _conjugate_gradients(system: System, rhs: Array) -> Array:
    lib, options = library(rhs), system.options
    xp = lib.xp
    if lib.known(rhs == 0):
        return xp.zeros_like(rhs)
    size = lib.largest(xp.abs(rhs))
    rhs = rhs / xp.where(size == 0, 1.0, size)

    if system.direct:
        identity = lib.identity(rhs.shape[-1], rhs)
        matrix = system.top[..., :, None] * system.top[..., None, :] + (1 + system.ridge) * identity
        matrix = matrix - system.gram()
    else:
        diagonal = 1 - system.gram_diagonal()
        matrix = lib.at_least(diagonal, FLATTEST**2)

    x = descend(system, matrix, rhs)
    if options.warn:
        missed = missed_by(system, x, rhs)
        bias = xp.zeros_like(missed)
        if system.for_weights:
            if system.direct:
                inverse = lib.solve(matrix, xp.broadcast_to(identity, matrix.shape))
                diagonal = 1 / xp.linalg.diagonal(inverse) - system.top**2
            # Both bound the inverse of the least eigenvalue from below.
            growth = lib.largest(1 / lib.at_least(diagonal + system.top**2, system.ridge))
            bias = system.ridge * lib.at_least(over(_norm(x), _norm(rhs)), growth)
        lib.report(functools.partial(_warn_if_inexact, options), missed, bias)
    return x * size


def descend(system: System, matrix: Array, rhs: Array) -> Array:
    """The iteration, for a ``rhs`` of about unit size, with the preconditioner ``matrix``."""
    lib, size = library(rhs), _norm(rhs)
    xp = lib.xp
    zero, goal = xp.zeros_like(rhs), system.options.tol * size
    start = _State(zero, rhs, zero, xp.ones_like(size), xp.zeros_like(size), size != 0)
    turn = functools.partial(_turn, lib.steps_per_turn(rhs))
    return lib.loop(turn, (system, matrix, goal), start).x


def missed_by(system: System, x: Array, rhs: Array) -> Array:
    """The relative residual if it is too large, and else 0."""
    # The recurrence drifts from the true residual, so that is computed afresh, with some grace.
    residual, goal = _norm(rhs - system.apply(x)), system.options.tol * _norm(rhs)
    return library(x).xp.where(residual > 10 * _allowed(goal, x), residual / _norm(rhs), 0.0)


def _turn(steps: int, given: tuple[System, Array, Array], state: _State) -> _State:
    return library(state.x).repeat(steps, functools.partial(_step, given), state)


def _step(given: tuple[System, Array, Array], state: _State) -> _State:
    system, matrix, goal = given
    lib = library(goal)
    if system.direct:
        scaled = lib.solve(matrix, state.residual[..., None])[..., 0]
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
    """No residual can be told from the rounding in applying the system to x."""
    return goal + 4 * ulp(x) * _norm(x)


def _warn_if_inexact(options: Options, missed: Host, bias: Host) -> None:
    if np.any(bias > LARGEST_BIAS):
        warn_unconverged(
            "The plan nearly falls into blocks, so the linear solve cannot resolve in "
            f"{bias.dtype} how mass would move between them: the derivative for the weights is "
            "inexact. Raise eps, use float64, or differentiate `value`, which needs no solve."
        )
    warn_if_missed(options, missed)


def warn_if_missed(options: Options, missed: Host) -> None:
    if np.any(missed):
        warn_unconverged(
            f"The linear solve for the derivative stopped at a relative residual of "
            f"{np.max(missed):.2g}, above tol={options.tol:g}, so the derivative is inexact. "
            f"Raise eps, or max_iter (now {options.max_iter})."
        )
