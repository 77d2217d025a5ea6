"""The Sinkhorn iteration.

Given g, the best f is a soft minimum, f_i = -eps log sum_j b_j exp((g_j - C_ij) / eps), and
likewise g given f. With a kernel K = exp((F + G - C) / eps) built on G = g + eps log b, where F
takes out each row's maximum, both are products:

    v = exp(w),   u = a / (K v),   w <- w + log(b / (v K.T u)).

The plan diag(u) K diag(v) has the right row sums, so the error is that of its column sums.
"""

from typing import NamedTuple

from .._arrays import Array, library, namespace, ulp
from .._costs.base import Kernel, Weigh, over
from .driver import Iterate
from .problem import Entropic, tilt
from .scaling import Scaling, best_response, c_transform, log_of_positive, negligible, scaling_of

# A step must gain this share of what a plain step is sure to gain. Any share ensures convergence.
SUFFICIENT = 0.1


class Frame(NamedTuple):
    problem: Entropic  # At the eps of the stage.
    kernel: Kernel
    weigh: Weigh
    f: Array  # F
    absorbed: Array  # G
    g: Array
    floor: Array


class Sums(NamedTuple):
    s: Array  # K v
    rows: Array
    columns: Array
    target: Array  # What the column sums should be.


class Sinkhorn:
    def __init__(self, problem: Entropic) -> None:
        self.problem, self.mass = problem, problem.mass

    def absorb(self, g: Array, eps: Array) -> Frame:
        problem = self.problem.replace(eps=eps)
        absorbed = g + eps * namespace(g).log(problem.b)
        f = c_transform(problem, absorbed)
        weigh = Weigh(problem.a, None)
        if problem.slack is not None:
            damping = problem.damping[0]
            weigh = Weigh(tilt(problem.a, -problem.slack[0] * damping * f)[1], damping)
        kernel = problem.cost.kernel(f, absorbed, eps)
        return Frame(problem, kernel, weigh, f, absorbed, g, negligible(problem.b))

    def result(self, frame: Frame, point: Iterate) -> Scaling:
        log_b = namespace(point.w).log(self.problem.b)
        return Scaling(frame.f, frame.absorbed, log_b, point.w, log_of_positive(point.extra.s))

    def evaluate(self, frame: Frame, w: Array) -> Iterate:
        problem, lib = frame.problem, library(w)
        xp = lib.xp
        v = xp.exp(w)
        s, columns = frame.kernel.sweep(v, frame.weigh)
        columns = v * columns
        rows, target, damping = problem.a, problem.b, 1.0
        if problem.slack is not None:
            softmin = frame.f - problem.eps * log_of_positive(s)
            _, _, rows, target, _ = problem.relax(softmin, frame.g + problem.eps * w)
            columns = over(columns, lib.total(columns)) * lib.total(rows)
            damping = problem.damping[1]
        floor = frame.floor if problem.slack is None else negligible(target)
        residual = damping * xp.log((target + floor) / (columns + floor))
        error = lib.total(xp.abs(columns - target)) / self.mass
        return Iterate(w, residual, target + floor, error, Sums(s, rows, columns, target))

    def improves(self, frame: Frame, old: Iterate, new: Iterate) -> Array:
        """Judge by the dual objective <a, f> + <b, g>, as far as rounding can tell.

        Its change is taken from ratios: a difference of objectives would drown in float32.
        """
        problem, lib = frame.problem, library(new.w)
        dg, df = new.w - old.w, -log_of_positive(over(new.extra.s, old.extra.s))
        if problem.slack is None:
            gain = lib.dot(problem.a, df) + lib.dot(problem.b, dg)
        else:
            rate_a, rate_b = 1 - problem.damping[0], problem.eps * problem.slack[1]
            gain = _soft_sum(old.extra.rows, df, rate_a) + _soft_sum(old.extra.target, dg, rate_b)
        rounding = lib.dot(old.weight, 1 + lib.xp.abs(dg)) * (2 * ulp(gain))
        return gain + rounding >= SUFFICIENT * lib.dot(old.weight, old.residual)

    def jacobian(self, frame: Frame, point: Iterate) -> tuple[Array, Array]:
        left, right, scale = _normalisers(frame, point)
        return column_coupling(frame.problem, frame.kernel, left, right, scale), scale

    def jacobian_diagonal(self, frame: Frame, point: Iterate) -> Array:
        return frame.kernel.gram_diagonal(*_normalisers(frame, point)[:2])


def _normalisers(frame: Frame, point: Iterate) -> tuple[Array, Array, Array]:
    """The arguments of `column_coupling` at an iterate."""
    sums, xp = point.extra, namespace(point.w)
    scale = xp.sqrt(sums.columns + negligible(sums.target))
    left = over(xp.sqrt(sums.rows * frame.problem.contraction), sums.s)
    return left, xp.exp(point.w) / scale, scale


def column_coupling(
    problem: Entropic, kernel: Kernel, left: Array, right: Array, scale: Array
) -> Array:
    """W.T W for W = diag(left) K diag(right), less its top eigenvector ``scale``.

    With W = P / sqrt(row sums x column sums) this is the Jacobian of an iteration, made symmetric.
    That eigenvector is a constant added to g, which changes no plan.
    """
    lib = library(scale)
    unit = scale * lib.xp.sqrt(problem.contraction / lib.dot(scale, scale))
    return kernel.gram(left, right) - unit[..., :, None] * unit[..., None, :]


def _soft_sum(weights: Array, x: Array, rate: Array) -> Array:
    """-mass log(mean of exp(-rate x)) / rate, which tends to <weights, x> as the rate falls."""
    lib = library(x)
    xp = lib.xp
    rate = lib.at_least(rate, 1e-15)
    terms = xp.where(weights > 0, xp.expm1(-rate * x), 0.0)
    mass = lib.total(weights)
    return -mass * xp.log1p(lib.dot(weights, terms) / mass) / rate


def textbook(problem: Entropic, f: Array, *, iters: int) -> Scaling:
    """``iters`` plain iterations from f, each on a fresh kernel, so stable and differentiable.

    A scaling holds the soft minimum of its g, which makes the last update of f.
    """

    def update_g(f: Array) -> Array:
        return best_response(problem.transposed, f)

    f = library(f).repeat(iters - 1, lambda f: best_response(problem, update_g(f)), f)
    return scaling_of(problem, update_g(f))
