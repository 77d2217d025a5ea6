"""The Sinkhorn iteration.

Given g, the best f is a soft minimum, f_i = -eps log sum_j b_j exp((g_j - C_ij) / eps), and
likewise g given f. With a kernel K = exp((F + G - C) / eps) built on G = g + eps log b, where F
takes out each row's maximum, both are products:

    v = exp(w),   u = a / (K v),   w <- w + log(b / (v K.T u)).

The plan diag(u) K diag(v) has the right row sums, so the error is that of its column sums.
"""

from typing import NamedTuple

from .._arrays import Array, Record, library, namespace, ulp
from .._costs.base import Kernel, Weigh, over
from .driver import Iterate
from .problem import Entropic, tilt
from .scaling import Scaling, best_response, c_transform, log_of_positive, negligible, scaling_of

# A step must gain this share of what a plain step is sure to gain. Any share ensures convergence.
SUFFICIENT = 0.1


class Sums(NamedTuple):
    s: Array  # K v
    rows: Array
    columns: Array


class Sinkhorn(Record):
    problem: Entropic  # At the eps of this kernel, and without the cost.
    kernel: Kernel
    weigh: Weigh  # From K v to u, up to a factor in an unbalanced problem.
    f: Array  # F
    absorbed: Array  # G
    g: Array
    floor: Array  # Added to masses, so that a column of none has a residual of none.
    mass: Array

    @classmethod
    def absorb(cls, problem: Entropic, g: Array, eps: Array) -> "Sinkhorn":
        problem = problem.replace(eps=eps)
        absorbed = g + eps * namespace(g).log(problem.b)
        f = c_transform(problem, absorbed)
        weigh = Weigh(problem.a, None)
        if problem.slack is not None:
            damping = problem.damping[0]
            weigh = Weigh(tilt(problem.a, -problem.slack[0] * damping * f)[1], damping)
        kernel, floor = problem.cost.kernel(f, absorbed, eps), negligible(problem.b)
        return cls(problem.replace(cost=None), kernel, weigh, f, absorbed, g, floor, problem.mass)

    def evaluate(self, w: Array) -> Iterate:
        problem, lib = self.problem, library(w)
        xp = lib.xp
        v = xp.exp(w)
        s, t = self.kernel.sweep(v, self.weigh)
        rows, columns, target, floor = problem.a, v * t, problem.b, self.floor
        if problem.slack is not None:
            softmin = self.f - problem.eps * log_of_positive(s)
            _, _, rows, target, _ = problem.relax(softmin, self.g + problem.eps * w)
            columns, floor = over(columns, lib.total(columns)) * lib.total(rows), negligible(target)
        weight = target + floor
        residual = xp.log(weight / (columns + floor))
        if problem.slack is not None:
            residual = problem.damping[1] * residual
        miss = xp.abs(columns - target)
        error = lib.total(miss / weight) if problem.relative else self.share(miss, target)
        return Iterate(w, residual, weight, error, Sums(s, rows, columns))

    def share(self, miss: Array, target: Array) -> Array:
        """Of the mass that moves. That may be little, and then its plan must still be right."""
        lib = library(miss)
        if self.problem.slack is None:
            return lib.total(miss) / self.mass
        return over(lib.total(miss), lib.at_most(lib.total(target), self.mass))

    def improves(self, old: Iterate, new: Iterate) -> Array:
        """Judge by the dual objective <a, f> + <b, g>, as far as rounding can tell.

        Its change is taken from ratios: a difference of objectives would drown in float32.
        """
        problem, lib = self.problem, library(new.w)
        xp = lib.xp
        # A row's sum is 0, if it is empty, or else far above the floor.
        floor = xp.finfo(new.w.dtype).smallest_normal
        dg, df = new.w - old.w, xp.log((old.extra.s + floor) / (new.extra.s + floor))
        if problem.slack is None:
            gain = lib.dot(problem.a, df) + lib.dot(problem.b, dg)
        else:
            rate_a, rate_b = 1 - problem.damping[0], problem.eps * problem.slack[1]
            gain = _soft_sum(old.extra.rows, df, rate_a) + _soft_sum(old.weight, dg, rate_b)
        rounding = 2 * ulp(gain) * (1 + xp.abs(dg))
        return gain >= lib.dot(old.weight, SUFFICIENT * old.residual - rounding)

    def result(self, point: Iterate) -> Scaling:
        log_b = namespace(point.w).log(self.problem.b)
        return Scaling(self.f, self.absorbed, log_b, point.w, log_of_positive(point.extra.s))

    def jacobian(self, point: Iterate) -> tuple[Array, Array]:
        """The plain step's Jacobian J, made symmetric as diag(d) J diag(1 / d); and d.

        That is W.T W with W = P / sqrt(row sums x column sums). Its top eigenvector d stands for
        a constant added to g, which changes no plan, and is taken out.
        """
        lib = library(point.w)
        left, right, d = self._normalisers(point)
        top = d * (self.problem.contraction / lib.dot(d, d))
        return self.kernel.gram(left, right) - top[..., :, None] * d[..., None, :], d

    def jacobian_diagonal(self, point: Iterate) -> Array:
        return self.kernel.gram_diagonal(*self._normalisers(point)[:2])

    def _normalisers(self, point: Iterate) -> tuple[Array, Array, Array]:
        sums, xp = point.extra, namespace(point.w)
        d = xp.sqrt(sums.columns + self.floor)
        return over(xp.sqrt(sums.rows * self.problem.contraction), sums.s), xp.exp(point.w) / d, d


def _soft_sum(weights: Array, x: Array, rate: Array) -> Array:
    """-mass log(mean of exp(-rate x)) / rate, which tends to <weights, x> as the rate falls."""
    lib = library(x)
    xp = lib.xp
    rate, mass = lib.at_least(rate, 1e-15), lib.total(weights)
    terms = xp.where(weights > 0, xp.expm1(-rate * x), 0.0)
    return -mass * xp.log1p(lib.dot(weights, terms) / mass) / rate


def textbook(problem: Entropic, f: Array, *, iters: int) -> Scaling:
    """``iters`` plain iterations from f, each on a fresh kernel, so stable and differentiable.

    A scaling holds the soft minimum of its g, which makes the last update of f.
    """

    def update_g(f: Array) -> Array:
        return best_response(problem.transposed, f)

    f = library(f).repeat(iters - 1, lambda f: best_response(problem, update_g(f)), f)
    return scaling_of(problem, update_g(f))
