"""Accelerators, which propose better steps than the plain one. The loop accepts or rejects each.

- `LBFGS` serves transport problems.
- `Newton` needs a third of its steps, and is cheap where one side and the batch are small.
- `SparseNewton` takes over from L-BFGS on a hard problem whose few pairs are local.
- `Anderson` serves barycenters. A debiased one is a saddle point, with no objective to maximise,
  and L-BFGS is slow on the light tails of a plain one.
- `Projected` adapts any of the first three to partial transport.

An outer loop, such as that of free barycenters, calls `quasi_newton_step` and `remember` itself.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from .._backend import Array, library, matvec, namespace, ulp, vecmat
from .._core.arithmetic import safe_divide
from .._core.bounded import mean_over_free
from .._core.cost import absorption_threshold
from .linear import FLATTEST, Jacobian
from .loop import Accelerator, AnyPoint, Map, mixing, shortened

# The steps that L-BFGS and Anderson remember. More make each step slower and save few passes.
MEMORY = 10
# L-BFGS tries a rejected step again at BACKTRACK times its length. Once it is below SHORTEST times
# the full length, which is after three rejections, it takes the plain step.
BACKTRACK, SHORTEST = 0.3, 0.05
# L-BFGS computes the Hessian's diagonal once in this many steps, which costs about two passes.
REFRESH_EVERY = 16

# Below the error SETTLED, Anderson's correction is at most LONGEST_MIX times the plain step, as a
# weighted root mean square. It fades out at entries that it would move by more than FADES_AT.
SETTLED, LONGEST_MIX, FADES_AT = 1e-3, 100.0, 3.0

# Newton's damping is a factor times the error, so that it vanishes at the solution. The factor
# starts here, where the first steps are still close to plain ones.
FIRST_FACTOR = 0.3
# As in Levenberg-Marquardt, an accepted step multiplies the factor by RELAX, and a rejected one by
# TIGHTEN.
RELAX, TIGHTEN = 0.3, 10.0
# The least damping, in ulps. The system is singular where the plan falls into blocks.
LEAST_DAMPING = 100.0

# A step of `SparseNewton` moves no potential by much more than this share of a kernel's room.
LONGEST_SHARE = 0.3


class Differentiable(Map, Protocol):
    """A map that knows the Jacobian of its plain iteration."""

    def jacobian(self, point: AnyPoint) -> Jacobian: ...


def _pushed(newest: Array, older: Array) -> Array:
    """The rows ``older``, with ``newest`` in front and without any beyond `MEMORY`."""
    kept = older[..., : min(MEMORY - 1, older.shape[-2]), :]
    return namespace(newest).concat([newest[..., None, :], kept], axis=-2)


class History(NamedTuple):
    """L-BFGS in compact form (Byrd, Nocedal and Schnabel, 1994).

    It holds pairs of a step s and the gradient's decrease y, newest first, scaled to <s, y> = 1.
    """

    s: Array  # (..., MEMORY, m)
    y: Array
    inverse: Array  # Of the triangular part of y @ s.T. It replaces the two-loop recursion.
    diagonal: Array  # The Hessian's diagonal, divided by `Point.weight`.
    length: Array  # The share of the full step to try.


def quasi_newton_step(history: History, weight: Array, residual: Array) -> Array:
    """The gradient times the inverse Hessian that the pairs imply, shortened to a safe length.

    The gradient is ``weight * residual``, and ``residual`` is the plain step.
    """
    lib, (s, y, inverse, diagonal, length) = library(residual), history
    diagonal, newest = weight * diagonal, y[..., 0, :]
    curvature = lib.dot(newest, newest / diagonal)
    gradient = weight * residual
    alpha = vecmat(matvec(s, gradient), inverse)
    step = (gradient - vecmat(alpha, y)) / (diagonal * lib.xp.where(curvature > 0, curvature, 1.0))
    step = step + vecmat(matvec(inverse, alpha - matvec(y, step)), s)
    return lib.xp.where(length < SHORTEST, residual, length * shortened(step))


def remember(history: History, s: Array, y: Array, accepted: Array) -> History:
    """The history with one more pair. A rejected step shows the curvature too, and is kept."""
    lib = library(s)
    xp, product = lib.xp, lib.dot(s, y)
    # A pair without positive curvature is stored as zeros.
    norm = xp.where(product > 0, product, xp.inf) ** -0.5
    s, y = s * norm, y * norm

    # The new pair adds a row and a column to the triangular matrix, and so to its inverse.
    row = -vecmat(matvec(history.s, y), history.inverse)
    row = xp.concat([xp.ones_like(norm), row[..., :-1]], axis=-1)
    others = xp.concat([xp.zeros_like(row[..., None]), history.inverse[..., :-1]], axis=-1)
    length = xp.where(accepted, 1.0, BACKTRACK * history.length)
    return History(
        _pushed(s, history.s), _pushed(y, history.y), _pushed(row, others), history.diagonal, length
    )


class LBFGS(NamedTuple):
    """Quasi-Newton steps on the dual objective.

    At small eps the Hessian's diagonal varies by orders of magnitude from column to column.
    Scaling by it saves most of the passes, if the map can compute it.
    """

    refresh_every: int | None = REFRESH_EVERY

    def begin(self, g: Array) -> History:
        lib, batch = library(g), g.shape[:-1]
        pairs = lib.full((*batch, MEMORY, g.shape[-1]), 0.0, g)
        inverse = lib.full((*batch, MEMORY, MEMORY), 0.0, g)
        return History(pairs, pairs, inverse, lib.xp.ones_like(g), inverse[..., 0, :1] + 1)

    def propose(self, iteration: Map, memory: History, point: AnyPoint) -> tuple[Array, Array]:
        return quasi_newton_step(memory, point.weight, point.residual), memory.length < SHORTEST

    def learn(self, memory: History, old: AnyPoint, new: AnyPoint, accepted: Array) -> History:
        return remember(memory, new.z - old.z, old.weight * (old.residual - new.residual), accepted)

    def refresh(self, iteration: Differentiable, memory: History, point: AnyPoint) -> History:
        diagonal = 1 - iteration.jacobian(point).diagonal()
        return memory._replace(diagonal=library(diagonal).at_least(diagonal, FLATTEST))


class Newton(NamedTuple):
    """Solve the linearised fixed point (I - (1 - damping) J) step = residual.

    Damping 1 gives the plain step and damping 0 gives Newton's. The memory is damping / error.
    """

    refresh_every: int | None = None

    def begin(self, g: Array) -> Array:
        return namespace(g).full_like(g[..., :1], FIRST_FACTOR)

    def propose(
        self, iteration: Differentiable, memory: Array, point: AnyPoint
    ) -> tuple[Array, Array]:
        lib = library(point.z)
        damping = self._damping(memory, point)
        jacobian = iteration.jacobian(point)
        step = jacobian.solve(1 - damping, jacobian.scale * point.residual) / jacobian.scale
        plain = damping >= 1
        return lib.xp.where(plain, point.residual, shortened(step)), plain

    def learn(self, memory: Array, old: AnyPoint, new: AnyPoint, accepted: Array) -> Array:
        lib = library(memory)
        # A problem that waits for the rest of its batch may have an error of 0.
        factor = self._damping(memory, old) / lib.at_least(old.error, ulp(memory))
        return lib.xp.where(accepted, RELAX * factor, lib.at_least(TIGHTEN * factor, FIRST_FACTOR))

    def refresh(self, iteration: Map, memory: Array, point: AnyPoint) -> Array:
        return memory

    @staticmethod
    def _damping(factor: Array, point: AnyPoint) -> Array:
        return library(factor).clip(factor * point.error, LEAST_DAMPING * ulp(factor), 1.0)


class Progress(NamedTuple):
    """The memory of `SparseNewton`."""

    steps: int
    history: History
    factor: Array | None = None  # As in `Newton`. It is None while L-BFGS takes the steps.


class SparseNewton(NamedTuple):
    """L-BFGS at first, and then Newton's steps by sparse factors, if those are cheap.

    On local pairs a change spreads by one neighbour a pass, and whole regions may have to move by
    thousands of eps. So the step is not shortened as a whole. Each column's damping adds its own
    residual to the error, which keeps that column's step below about 1 / factor.
    """

    first_steps: int  # Those of L-BFGS, at least one.
    is_cheap: Callable[[], bool]  # It is asked only after those, since it takes many passes.
    refresh_every: int | None = REFRESH_EVERY

    def begin(self, g: Array) -> Progress:
        return Progress(0, LBFGS().begin(g))

    def propose(
        self, iteration: Differentiable, memory: Progress, point: AnyPoint
    ) -> tuple[Array, Array]:
        if memory.factor is None:
            return LBFGS().propose(iteration, memory.history, point)
        lib, jacobian, residual = library(point.z), iteration.jacobian(point), point.residual
        xp, scale, plain = lib.xp, jacobian.scale, memory.factor * point.error >= 1
        damping = memory.factor * (xp.abs(residual) + point.error)
        share = 1 / (1 + lib.at_least(damping, LEAST_DAMPING * ulp(damping)))
        step = jacobian.solve_by_sparse_factors(share, share * scale * residual) / scale
        # A constant changes no plan, but would use up the kernel's room.
        return xp.where(plain, residual, step - lib.dot(scale * scale, step)), plain

    def learn(self, memory: Progress, old: AnyPoint, new: AnyPoint, accepted: Array) -> Progress:
        steps, history, factor = memory
        if factor is None:
            if steps + 1 == self.first_steps and self.is_cheap():
                factor = Newton().begin(old.z)
            return Progress(steps + 1, LBFGS().learn(history, old, new, accepted), factor)
        least = 1 / (LONGEST_SHARE * absorption_threshold(factor))
        factor = library(factor).at_least(Newton().learn(factor, old, new, accepted), least)
        return Progress(steps + 1, history, factor)

    def refresh(self, iteration: Differentiable, memory: Progress, point: AnyPoint) -> Progress:
        if memory.factor is not None:
            return memory
        return memory._replace(history=LBFGS().refresh(iteration, memory.history, point))


class Secants(NamedTuple):
    """The memory of Anderson's method."""

    residuals: Array  # (..., MEMORY, m): changes of the residual, newest first.
    iterates: Array  # The changes of z + residual.
    trusted: Array  # Whether the last step was accepted. If not, the next is a plain one.


class Anderson(NamedTuple):
    """Each step is the plain one, corrected by the `mixing` of the last few."""

    refresh_every: int | None = None

    def begin(self, g: Array) -> Secants:
        # Rows of zeros take a quarter of a short solve's time. But shapes may change from step to
        # step only where no compiler, device or batch relies on them.
        lib = library(g)
        grows = g.ndim == 1 and not lib.traces and lib.is_in_host_memory(g)
        zeros = lib.full((*g.shape[:-1], 1 if grows else MEMORY, g.shape[-1]), 0.0, g)
        return Secants(zeros, zeros, zeros[..., 0, :1] == 0)

    def propose(self, iteration: Map, memory: Secants, point: AnyPoint) -> tuple[Array, Array]:
        mix = mixing(memory.residuals, memory.iterates, point.residual, point.weight)
        mix = namespace(mix).where(memory.trusted, _bounded(mix, point), 0.0)
        return point.residual - mix, ~memory.trusted

    def learn(self, memory: Secants, old: AnyPoint, new: AnyPoint, accepted: Array) -> Secants:
        change = new.residual - old.residual
        iterates = _pushed(change + (new.z - old.z), memory.iterates)
        return Secants(_pushed(change, memory.residuals), iterates, accepted)

    def refresh(self, iteration: Map, memory: Secants, point: AnyPoint) -> Secants:
        return memory


def _bounded(mix: Array, point: AnyPoint) -> Array:
    """Anderson's correction, cut to a safe length.

    Least squares hardly sees light entries, so their correction may be thousands of times too long.
    Shortening the whole step to suit them leaves a plain one. So near the solution their correction
    fades out instead. Earlier, they may yet get mass, and would keep the pattern that this leaves.
    """
    lib, settled = library(mix), point.error < SETTLED
    if lib.known_without_wait(~settled):
        return shortened(mix)
    squares = (lib.dot(point.weight, x * x) for x in (mix, point.residual))
    scaled = mix / lib.at_least(safe_divide(*squares) ** 0.5 / LONGEST_MIX, 1.0)
    return lib.select(settled, scaled / (1 + (scaled / FADES_AT) ** 2), shortened(mix))


class Projected(NamedTuple):
    """Another accelerator's steps for partial transport, in which potentials have a ceiling.

    The free columns, which can take more mass, have their potential at the ceiling and move
    together. The objective has a kink there and is smooth along it, so each step is projected back
    onto the kink.
    """

    inner: Accelerator

    @property
    def refresh_every(self) -> int | None:
        return self.inner.refresh_every

    def begin(self, g: Array) -> object:
        return self.inner.begin(g)

    def propose(self, iteration: Map, memory: object, point: AnyPoint) -> tuple[Array, Array]:
        xp, (free, rise), point = (
            library(point.z).xp,
            point.sums.ceiling,
            _with_free_columns_tied(point),
        )
        step, plain = self.inner.propose(iteration, memory, point)
        beyond = mean_over_free(step - point.residual, point.weight, free)
        ceiling = rise + library(step).largest(xp.where(free, beyond, -xp.inf))
        return xp.where(free, ceiling, xp.minimum(step, ceiling)), plain

    def learn(self, memory: object, old: AnyPoint, new: AnyPoint, accepted: Array) -> object:
        return self.inner.learn(
            memory, _with_free_columns_tied(old), _with_free_columns_tied(new), accepted
        )

    def refresh(self, iteration: Map, memory: object, point: AnyPoint) -> object:
        return self.inner.refresh(iteration, memory, point)


def _with_free_columns_tied(point: AnyPoint) -> AnyPoint:
    """Give all free columns one weight, and a residual that leads to the ceiling.

    Their own residuals would be lost where their mass underflows.
    """
    xp, (free, rise) = library(point.z).xp, point.sums.ceiling
    weight = mean_over_free(point.weight, xp.ones_like(point.weight), free)
    return point._replace(residual=xp.where(free, rise, point.residual), weight=weight)
