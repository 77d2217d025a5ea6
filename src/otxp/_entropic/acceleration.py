"""Better steps than the plain one. The driver's safeguard decides whether each is kept."""

import math
from typing import NamedTuple, Protocol

from .._arrays import Array, library, namespace, ulp
from .._kernels import replaceable
from .driver import Map, Point

# The most that one step may move a potential, in units of eps: exp is far from quadratic beyond.
LONGEST_STEP = 5.0

# Steps that L-BFGS remembers. More make each step dearer and save few passes.
MEMORY = 10
# A rejected step is tried again at this share of its length; the third in a row, as a plain step.
BACKTRACK, SHORTEST = 0.3, 0.05
# Steps between readings of the Hessian's diagonal. One reading costs about two steps.
REFRESH_EVERY = 16
# The diagonal is trusted down to this share of its bound. It vanishes for a nearly hard match.
FLATTEST = 0.003

# Newton's damping is caution x error, so that it fades as the solution nears.
FIRST_CAUTION = 0.3
# What an accepted and a rejected step do to the caution.
RELAX, TIGHTEN = 0.3, 10.0
# The least damping, in ulps. The system is singular where the plan falls into blocks.
LEAST_DAMPING = 100.0


class Curved(Map, Protocol):
    """A map that knows the Jacobian of its plain step."""

    def jacobian(self, point: Point) -> tuple[Array, Array]: ...

    def jacobian_diagonal(self, point: Point) -> Array: ...


def _shortened(step: Array) -> Array:
    lib = library(step)
    longest = lib.largest(lib.xp.abs(step))
    return step / lib.at_least(longest / LONGEST_STEP, 1.0)


def _push(history: Array, newest: Array) -> Array:
    return namespace(newest).concat([newest[..., None, :], history[..., :-1, :]], axis=-2)


class History(NamedTuple):
    """Pairs of a step s and the fall y of the gradient, scaled to <s, y> = 1.

    A new pair takes the slot of the oldest, so that a kernel can write it in place.
    """

    s: Array  # (..., MEMORY, m)
    y: Array
    # With the pairs newest first, the inverse of the upper triangle of y @ s.T, which holds both of
    # L-BFGS's recursions. Its rows and columns are stored by slot.
    inverse: Array
    slot: Array  # (..., MEMORY): true where the next pair goes.
    newest_y: Array
    diagonal: Array  # The Hessian's, over the weights.
    length: Array  # Share of the full step to try.


def _potentials(memory: History, *_: Array) -> int:
    return math.prod(memory.diagonal.shape)


@replaceable(_potentials, least=1)
def quasi_newton_step(memory: History, weight: Array, residual: Array) -> Array:
    """The gradient times the inverse Hessian that the pairs imply, shortened to a safe length."""
    lib = library(residual)
    s, y, inverse = memory.s, memory.y, memory.inverse
    scale = 1 / (weight * memory.diagonal)
    curvature = lib.dot(memory.newest_y**2, scale)
    scale = scale / lib.xp.where(curvature > 0, curvature, 1.0)
    gradient = weight * residual
    alpha = lib.vecmat(lib.matvec(s, gradient), inverse)
    step = (gradient - lib.vecmat(alpha, y)) * scale
    step = step + lib.vecmat(lib.matvec(inverse, alpha - lib.matvec(y, step)), s)
    return lib.xp.where(memory.length < SHORTEST, residual, memory.length * _shortened(step))


@replaceable(_potentials, least=1)
def remember(memory: History, s: Array, y: Array) -> History:
    """The history with one more pair. ``memory`` may be overwritten, and must not be used again."""
    lib = library(s)
    xp, slot = lib.xp, memory.slot
    product = lib.dot(s, y)
    norm = xp.where(product > 0, product, xp.inf) ** -0.5
    s, y = s * norm, y * norm
    # The new pair borders the triangle, and so its inverse.
    row = xp.where(slot, 1.0, -lib.vecmat(lib.matvec(memory.s, y), memory.inverse))
    others = xp.where(slot[..., None, :], 0.0, memory.inverse)
    changes = (s, memory.s), (y, memory.y), (row, others)
    pairs, falls, inverse = (xp.where(slot[..., None], x[..., None, :], old) for x, old in changes)
    return memory._replace(
        s=pairs, y=falls, inverse=inverse, slot=xp.roll(slot, 1, axis=-1), newest_y=y
    )


class LBFGS:
    """Quasi-Newton steps on the dual objective, whose gradient is about weight x residual.

    At small eps the Hessian's diagonal varies by orders of magnitude from column to column.
    Scaling by it saves most of the passes.
    """

    refresh_every: int | None = REFRESH_EVERY

    def begin(self, g: Array) -> History:
        lib, batch = library(g), g.shape[:-1]
        s, y = (lib.full((*batch, MEMORY, g.shape[-1]), 0.0, g) for _ in range(2))
        inverse = lib.full((*batch, MEMORY, MEMORY), 0.0, g)
        slot = inverse[..., 0] == lib.arange(MEMORY, g, g.dtype)
        zeros = lib.xp.zeros_like(g)
        return History(s, y, inverse, slot, zeros, zeros + 1, lib.full((*batch, 1), 0.0, g))

    def propose(self, iteration: Curved, memory: History, point: Point) -> tuple[Array, Array]:
        return quasi_newton_step(memory, point.weight, point.residual), memory.length < SHORTEST

    def learn(self, memory: History, old: Point, new: Point, accepted: Array) -> History:
        # A rejected step tells of the curvature as much as an accepted one.
        memory = remember(memory, new.z - old.z, old.weight * (old.residual - new.residual))
        length = namespace(accepted).where(accepted, 1.0, BACKTRACK * memory.length)
        return memory._replace(length=length)

    def refresh(self, iteration: Curved, memory: History, point: Point) -> History:
        diagonal = 1 - iteration.jacobian_diagonal(point)
        return memory._replace(diagonal=library(diagonal).at_least(diagonal, FLATTEST))


class Newton:
    """Solve the linearised fixed point (I - (1 - damping) J) step = residual.

    Damping 1 gives the plain step and damping 0 gives Newton's. The system is as large as the
    potential, so this is for problems with a small side. Its memory is the caution.
    """

    refresh_every: int | None = None

    def begin(self, g: Array) -> Array:
        return namespace(g).full_like(g[..., :1], FIRST_CAUTION)

    def propose(self, iteration: Curved, memory: Array, point: Point) -> tuple[Array, Array]:
        lib = library(point.z)
        xp = lib.xp
        damping = self._damping(memory, point)
        jacobian, scale = iteration.jacobian(point)
        identity = lib.identity(scale.shape[-1], scale)
        system = identity - (1 - damping[..., None]) * jacobian
        step = lib.solve(system, (scale * point.residual)[..., None])[..., 0] / scale
        plain = damping >= 1
        return xp.where(plain, point.residual, _shortened(step)), plain

    def learn(self, memory: Array, old: Point, new: Point, accepted: Array) -> Array:
        caution = self._damping(memory, old) / old.error
        lib = library(memory)
        return lib.xp.where(
            accepted, RELAX * caution, lib.at_least(TIGHTEN * caution, FIRST_CAUTION)
        )

    def refresh(self, iteration: Curved, memory: Array, point: Point) -> Array:
        return memory

    @staticmethod
    def _damping(caution: Array, point: Point) -> Array:
        return library(caution).clip(caution * point.error, LEAST_DAMPING * ulp(caution), 1.0)


class Secants(NamedTuple):
    residuals: Array  # (..., MEMORY, m): changes of the residual, newest first
    targets: Array  # (..., MEMORY, m): changes of where the plain step leads
    trusted: Array


class Anderson:
    """Step to the mix of recent plain steps whose residuals cancel best (Anderson, 1965).

    It is slower than L-BFGS, but needs no objective to climb.
    """

    refresh_every: int | None = None

    def begin(self, g: Array) -> Secants:
        zeros = library(g).full((*g.shape[:-1], MEMORY, g.shape[-1]), 0.0, g)
        return Secants(zeros, zeros, zeros[..., 0, :1] > 0)

    def propose(self, iteration: Map, memory: Secants, point: Point) -> tuple[Array, Array]:
        lib = library(point.z)
        xp = lib.xp
        weighted = memory.residuals * point.weight[..., None, :]
        gram = lib.matmul(weighted, memory.residuals.mT)
        # Unused slots get a 1 on the diagonal, and so a share of 0.
        ridge = xp.where(gram > 0, ulp(gram) ** 0.6 * gram, 1.0)
        gram = gram + ridge * lib.identity(MEMORY, gram)
        shares = lib.solve(gram, lib.matmul(weighted, point.residual[..., None]))[..., 0]
        mixing = lib.vecmat(shares, memory.targets)
        step = point.residual - xp.where(memory.trusted, _shortened(mixing), 0.0)
        return step, ~memory.trusted

    def learn(self, memory: Secants, old: Point, new: Point, accepted: Array) -> Secants:
        change = new.residual - old.residual
        targets = _push(memory.targets, change + (new.z - old.z))
        return Secants(_push(memory.residuals, change), targets, accepted)

    def refresh(self, iteration: Map, memory: Secants, point: Point) -> Secants:
        return memory
