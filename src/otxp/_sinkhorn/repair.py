"""Repairs of the potentials, which are made when an attribute of the `Solution` needs them.

A small error in the marginals leaves two kinds of potentials inexact:

- that of a very light column, which may be wholly wrong and hardly add to the error. Such a column
  is unsettled, and `with_settled_columns` iterates on it until it is right;
- all of them, if eps is so far above the costs that the kernel's entries round to 1.
  `with_all_digits` computes them again without a kernel.
"""

import math
from typing import ClassVar, Self

from .._backend import Array, Record, library, replace, ulp
from .._core.arithmetic import LARGEST_AT_ZERO
from .._core.cost import Kernel, absorption_threshold, soft_minima
from .acceleration import LBFGS
from .iteration import Measured
from .loop import Method, Point, begin, drive
from .problem import Entropic, Options
from .scaling import (
    Scaling,
    best_response,
    c_transform,
    finite_at_isolated_rows,
    negligible,
    soft_transform,
    weights_to_absorb,
    without_rounded_columns,
)

# A column that is not light is unsettled too if its sum is off by this share, since its potential
# is then off by the same share of eps.
FAR_OFF = 0.05
# The most iterations of a repair. Light points that are each other's partners may need hundreds,
# and each takes about ten passes.
MOST_ITERATIONS = 1000
# eps is huge above this multiple of the potentials. A kernel gives them to within a rounding of
# eps, which from there on costs them more than a digit.
HUGE_EPS = 30.0


def unsettled_columns(problem: Entropic, found: Measured, tol: float) -> Array:
    """The columns whose potentials may be far off, although the error is within ``tol``."""
    lib, targets, residuals = library(problem.b), found.targets, found.residuals
    # Columns this light could be wholly off and hardly show in the error.
    light = 2 * targets + residuals < math.sqrt(tol) / targets.shape[-1]
    off = residuals > lib.xp.where(light, 10 * tol * targets, FAR_OFF * targets)
    # A light column that is right now may be off once another, which shares its rows, has moved.
    off = off | found.too_light
    off = off | (light & lib.xp.any(off & (problem.b > 0), axis=-1, keepdims=True))
    # A solve that has failed stays as it is, so that its error still describes it.
    converged = lib.total(residuals) <= tol
    # The loop never computes the potential of a column of weight 0.
    return (off & converged) | (problem.b == 0)


class LightColumns(Record):
    """The Sinkhorn iteration on some columns alone, in the log domain, where none is too light.

    Its error is the largest share by which the sum of such a column is off. It has no kernel, so
    where other maps keep sums, in `Point.sums`, it keeps the next potential.
    """

    raises_eps_on_plateau: ClassVar[bool] = True
    problem: Entropic
    scaling: Scaling  # It holds the other columns, with digits that their g may have lost.
    chosen: Array
    g: Array
    unit: Array  # The unit of z. It is eps, unless the potentials have much farther to go.

    @classmethod
    def absorb(cls, task: tuple[Entropic, Scaling, Array], g: Array, eps: Array) -> Self:
        problem, lib = replace(task[0], eps=eps), library(g)
        self = cls(problem, task[1], task[2], g, eps)
        if (contraction := problem.contraction) is None:
            return self
        # With relaxed sides, a far row and a far column approach their potentials as a geometric
        # series in the contraction. Its sum is the distance that they have to go.
        step = eps * self.evaluate(lib.xp.zeros_like(g)).error
        far = step / lib.at_least(1 - contraction, ulp(g))
        return replace(self, unit=lib.xp.where(step > absorption_threshold(g) * eps, far, eps))

    def evaluate(self, z: Array) -> Point[Array]:
        lib, problem = library(z), self.problem
        xp, g = lib.xp, self.g + self.unit * z
        if problem.cost.has_soft_scales:
            softmin = soft_transform(problem, g)
        else:
            softmin = _absorbed(problem, self.scaling, self.chosen, g)[0].softmin
        best = xp.where(self.chosen, _best_potential(problem, g, softmin), g)
        step = xp.where(problem.b > 0, best - g, 0.0)
        error = lib.largest(lib.at_least(xp.abs(step) - 4 * ulp(z) * xp.abs(best), 0.0))
        return Point(z, step / self.unit, xp.ones_like(z), error / problem.eps, best)

    def improves(self, old: Point[Array], new: Point[Array]) -> Array:
        """A largest error may rise on the way, so only a step that doubles it is rejected."""
        return new.error < 2 * old.error

    def next_potential(self, point: Point[Array], eps: Array) -> Array:
        return point.sums

    def result(self, point: Point[Array]) -> Array:
        return point.sums


def with_settled_columns(
    problem: Entropic, scaling: Scaling, unsettled: Array, *, tol: float, fully: bool
) -> tuple[Scaling, Array]:
    """The scaling with these columns put right, and the share by which any is still off.

    Unless ``fully``, each gets one update. That is enough if its partners are heavier points.
    """
    lib, eps = library(unsettled), problem.eps

    def settle(_: object) -> tuple[Scaling, Array]:
        g = lib.xp.where(unsettled, _best_potential(problem, scaling.g, scaling.softmin), scaling.g)
        error = lib.xp.zeros_like(eps)
        if fully:
            method = Method(LightColumns.absorb, LBFGS(None))
            aim = Options(10 * tol, MOST_ITERATIONS)
            task = problem, scaling, unsettled
            state = drive(method, task, begin(method, g, eps, eps, g, aim), aim)
            g, error = state.result, state.error
        return _with_potentials(problem, scaling, unsettled, g), error

    return lib.when(lib.xp.any(unsettled), settle, (scaling, lib.xp.zeros_like(eps)))


def _best_potential(problem: Entropic, g: Array, softmin: Array) -> Array:
    """The second half of a plain iteration from g, in the log domain."""
    return best_response(problem.transposed, problem.best_f(softmin), problem.target.dual(g))


def _absorbed(
    problem: Entropic, scaling: Scaling, chosen: Array, g: Array
) -> tuple[Scaling, Kernel]:
    """Give the chosen columns the potential g, and build a kernel that resolves their sums."""
    lib, eps, b = library(g), problem.eps, problem.target.shares
    xp = lib.xp
    targets, excess = problem.target.target_marginal(g), g - problem.target.dual(g)
    # The derivative with respect to a weight of zero grows as exp(-excess / rho). If that
    # overflowed, all the weights would get NaN through their sum. So such a column's entries of the
    # kernel are capped.
    log_ratios = -problem.target.slack * excess
    surplus = xp.where(b == 0, lib.at_least(log_ratios - LARGEST_AT_ZERO, 0.0), 0.0)
    beta = weights_to_absorb(b, xp.log(negligible(targets)) - (log_ratios - surplus))
    beta = xp.where(chosen, beta, scaling.beta)
    F = c_transform(problem, xp.where(chosen, g + eps * xp.log(b), scaling.G))
    G = without_rounded_columns(problem, g + eps * (xp.log(beta) - surplus))
    G = xp.where(chosen, G, scaling.G)
    scaling = replace(scaling, g=g, F=F, G=G, beta=beta, w=xp.where(chosen, 0.0, scaling.w))
    kernel = scaling.kernel(problem)
    return scaling.with_row_sums(problem, kernel), kernel


def _with_potentials(problem: Entropic, scaling: Scaling, chosen: Array, g: Array) -> Scaling:
    """The scaling in which the chosen columns have the potential g."""
    lib, eps, b = library(g), problem.eps, problem.target.shares
    xp, (scaling, kernel) = lib.xp, _absorbed(problem, scaling, chosen, g)
    if not problem.balanced:
        return scaling
    # A far column's G is rounded by several eps, which w can make up for.
    columns = scaling.column_sums(problem, kernel)
    limit = absorption_threshold(g)
    w = xp.where(chosen & (columns > 0), lib.clip(xp.log(b / columns), -limit, limit), 0.0)
    return replace(scaling, g=g + eps * w, w=scaling.w + w).with_row_sums(problem, kernel)


def has_huge_eps(problem: Entropic, scaling: Scaling) -> Array:
    """Whether eps is far above the potentials, apart from a constant that cancels between them."""
    lib, a, b = library(scaling.g), problem.source.shares, problem.target.shares
    level = lib.dot(b, scaling.g)
    size = lib.dot(a, lib.xp.abs(scaling.softmin + level))
    size = size + lib.dot(b, lib.xp.abs(scaling.g - level))
    return HUGE_EPS * size < problem.eps


def exact_transform(problem: Entropic, g: Array) -> Array:
    """`soft_transform` without a kernel, whose entries would all round to 1."""
    return finite_at_isolated_rows(
        problem, soft_minima(problem.cost, g, problem.target.shares, problem.eps)
    )


def with_all_digits(
    problem: Entropic, scaling: Scaling, unsettled: Array | None, *, tol: float
) -> Scaling:
    """Where eps is huge, take one more iteration without a kernel.

    At such an eps, one iteration divides the error of the potentials by about HUGE_EPS ** 2.
    """
    lib, huge = library(scaling.g), has_huge_eps(problem, scaling)

    def response(problem: Entropic, g: Array) -> Array:
        softmin = exact_transform(problem, g)
        return problem.source.prox(softmin - problem.rows.dual(softmin), problem.eps)

    def iterated(scaling: Scaling) -> Scaling:
        g = response(problem.transposed, response(problem, scaling.g))
        # Keep the old potential where the new one differs by more than the error allows. That
        # happens at a light point far away, whose potential must stay that of the plan.
        old = scaling.g - problem.target.dual(scaling.g)
        close = lib.xp.abs(g - old) <= max(10 * tol, ulp(g) ** 0.75) * problem.eps
        g = lib.xp.where(close if unsettled is None else close | unsettled, g, old)
        return lib.select(huge, replace(scaling, g=g, softmin=exact_transform(problem, g)), scaling)

    return lib.when(lib.xp.any(huge), iterated, scaling)
