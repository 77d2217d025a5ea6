"""Put right the potentials that a solve's error cannot see, when a member needs them.

Those are the potentials of light columns, and all of them when eps is far above the costs.
"""

import math
from typing import ClassVar, Self

from .._backend import Array, Record, library, replace, ulp
from .._core.cost import absorption_threshold, soft_minima
from .acceleration import LBFGS
from .iteration import Found
from .loop import Method, Point, begin, drive
from .problem import Entropic, Options
from .scaling import (
    Scaling,
    best_response,
    c_transform,
    let_off,
    negligible,
    raised,
    soft_transform,
    without_noise,
)

# A heavier column is put right too if it is off by this share, as its potential then is by eps.
FAR_OFF = 0.05
# The most iterations for light points that are each other's partners. Each takes about ten passes.
MOST_ITERATIONS = 1000
# Above this multiple of the potentials, eps rounds away digits that they need.
HOT = 30.0


def unsettled_columns(problem: Entropic, found: Found, tol: float) -> Array:
    """The columns whose potentials may be far off, although the error is within ``tol``."""
    lib, targets, residuals = library(problem.b), found.targets, found.residuals
    # Columns this light could be wholly off and hardly show in the error.
    light = 2 * targets + residuals < math.sqrt(tol) / targets.shape[-1]
    off = residuals > lib.xp.where(light, 10 * tol * targets, FAR_OFF * targets)
    # A solve that has failed stays as it is, so that its error still describes it.
    return (off | found.faint) & (lib.total(residuals) <= tol) | (problem.b == 0)


class LightColumns(Record):
    """The Sinkhorn iteration on some columns alone, in the log domain, where none is too light.

    Its error is the largest share by which the sum of such a column is off.
    """

    reheats: ClassVar[bool] = True
    problem: Entropic
    chosen: Array
    g: Array
    unit: Array  # Of z. It is eps, unless the potentials have much farther to go.

    @classmethod
    def absorb(cls, task: tuple[Entropic, Array], g: Array, eps: Array) -> Self:
        problem, lib = replace(task[0], eps=eps), library(g)
        self = cls(problem, task[1], g, eps)
        if (contraction := problem.contraction) is None:
            return self
        # A far row and a far column close in on their potentials only by this factor each time.
        step = eps * self.evaluate(lib.xp.zeros_like(g)).error
        far = step / lib.at_least(1 - contraction, ulp(g))
        return replace(self, unit=lib.xp.where(step > absorption_threshold(g) * eps, far, eps))

    def evaluate(self, z: Array) -> Point[Array]:
        lib, problem = library(z), self.problem
        xp, g = lib.xp, self.g + self.unit * z
        best = xp.where(self.chosen, _best_potential(problem, g, soft_transform(problem, g)), g)
        step = xp.where(problem.b > 0, best - g, 0.0)
        error = lib.largest(lib.at_least(xp.abs(step) - 4 * ulp(z) * xp.abs(best), 0.0))
        return Point(z, step / self.unit, xp.ones_like(z), error / problem.eps, best)

    def improves(self, old: Point[Array], new: Point[Array]) -> Array:
        return new.error < 2 * old.error

    def next_potential(self, point: Point[Array], eps: Array) -> Array:
        return point.sums

    def result(self, point: Point[Array]) -> Array:
        return point.sums


def with_settled_columns(
    problem: Entropic, scaling: Scaling, unsettled: Array, *, tol: float, fully: bool
) -> tuple[Scaling, Array]:
    """The scaling with these columns put right, and the share by which any is still off."""
    lib, eps = library(unsettled), problem.eps

    def settle(_: object) -> tuple[Scaling, Array]:
        g = lib.xp.where(unsettled, _best_potential(problem, scaling.g, scaling.softmin), scaling.g)
        error = lib.xp.zeros_like(eps)
        if fully:
            method, aim = (
                Method(LightColumns.absorb, LBFGS(None)),
                Options(10 * tol, MOST_ITERATIONS),
            )
            state = drive(method, (problem, unsettled), begin(method, g, eps, eps, g, aim), aim)
            g, error = state.result, state.error
        return _absorbed(problem, scaling, unsettled, g), error

    return lib.when(lib.xp.any(unsettled), settle, (scaling, lib.xp.zeros_like(eps)))


def _best_potential(problem: Entropic, g: Array, softmin: Array) -> Array:
    """The second half of a plain iteration from g, in the log domain."""
    return best_response(problem.transposed, problem.best_f(softmin), problem.target.dual(g))


def _absorbed(problem: Entropic, scaling: Scaling, chosen: Array, g: Array) -> Scaling:
    """Give the chosen columns the potential g, and build a kernel that sees them."""
    lib, eps, b = library(g), problem.eps, problem.target.shares
    xp = lib.xp
    targets, excess = problem.target.target_marginal(g), g - problem.target.dual(g)
    beta = raised(b, xp.log(negligible(targets)) + problem.target.slack * excess)
    beta = xp.where(chosen, beta, scaling.beta)
    F = c_transform(problem, xp.where(chosen, g + eps * xp.log(b), scaling.G))
    G = xp.where(chosen, without_noise(problem, g + eps * xp.log(beta)), scaling.G)
    scaling = replace(scaling, g=g, F=F, G=G, beta=beta, w=xp.where(chosen, 0.0, scaling.w))
    kernel = scaling.kernel(problem)
    scaling = scaling.with_row_sums(problem, kernel)
    if not problem.balanced:
        return scaling
    # A far column's G is rounded by several eps, which w can make up for.
    columns = scaling.column_sums(problem, kernel)
    w = xp.where(
        chosen & (columns > 0),
        lib.clip(xp.log(b / columns), -absorption_threshold(g), absorption_threshold(g)),
        0.0,
    )
    return replace(scaling, g=g + eps * w, w=scaling.w + w).with_row_sums(problem, kernel)


def is_hot(problem: Entropic, scaling: Scaling) -> Array:
    """Whether eps is far above the potentials, apart from a constant that cancels between them."""
    lib, a, b = library(scaling.g), problem.source.shares, problem.target.shares
    level = lib.dot(b, scaling.g)
    size = lib.dot(a, lib.xp.abs(scaling.softmin + level)) + lib.dot(
        b, lib.xp.abs(scaling.g - level)
    )
    return HOT * size < problem.eps


def exact_transform(problem: Entropic, g: Array) -> Array:
    """`soft_transform` without a kernel, whose entries would all round to 1."""
    return let_off(problem, soft_minima(problem.cost, g, problem.target.shares, problem.eps))


def with_all_digits(
    problem: Entropic, scaling: Scaling, unsettled: Array | None, *, tol: float
) -> Scaling:
    """At a huge eps, take one more iteration without a kernel. It divides the error by HOT**2."""
    lib, hot = library(scaling.g), is_hot(problem, scaling)

    def response(problem: Entropic, g: Array) -> Array:
        softmin = exact_transform(problem, g)
        return problem.source.prox(softmin - problem.rows.dual(softmin), problem.eps)

    def iterated(scaling: Scaling) -> Scaling:
        g = response(problem.transposed, response(problem, scaling.g))
        # A light point far away must not move by more, or its potential would not be the plan's.
        old = scaling.g - problem.target.dual(scaling.g)
        close = lib.xp.abs(g - old) <= max(10 * tol, ulp(g) ** 0.75) * problem.eps
        g = lib.xp.where(close if unsettled is None else close | unsettled, g, old)
        return lib.select(hot, replace(scaling, g=g, softmin=exact_transform(problem, g)), scaling)

    return lib.when(lib.xp.any(hot), iterated, scaling)
