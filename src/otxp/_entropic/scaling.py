"""Potentials in the form that a stable kernel is built from, and the soft minimum."""

import math

from .._arrays import Array, Record, library, namespace, ulp
from .._costs.base import Kernel, reach
from .problem import Entropic

# The potential of a point that is let off for having no partner: finite, and beyond any real cost.
UNREACHABLE = 1e30


class Scaling(Record):
    """The potential g = G + eps (w - log_beta), with its soft minimum F - eps log_s.

    The kernel is K = exp((F + G - C) / eps), and s = K v. G has absorbed the weights beta. They are
    b, except that negligible ones are raised to where the kernel still sees their columns: those
    have potentials and derivatives too. The parts are kept apart because their sum, rounded to
    float32, would be off by more than tol at small eps.
    """

    f: Array  # F
    g: Array  # G
    log_beta: Array
    w: Array
    log_s: Array

    def potential(self, eps: Array) -> Array:
        return self.g + eps * (self.w - self.log_beta)

    def softmin(self, eps: Array) -> Array:
        return self.f - eps * self.log_s

    def v(self, b: Array) -> Array:
        return b * namespace(b).exp(self.w - self.log_beta)

    def u(self, rows: Array) -> Array:
        """With this, diag(u) K diag(v) has the row sums ``rows``."""
        return rows * namespace(rows).exp(-self.log_s)

    def kernel(self, problem: Entropic) -> Kernel:
        return problem.cost.kernel(self.f, self.g, problem.eps)

    def with_row_sums(self, problem: Entropic, kernel: Kernel | None = None) -> "Scaling":
        s = (kernel or self.kernel(problem)).rows(self.v(problem.b))
        return self.replace(log_s=log_of_positive(s))


def scaling_of(problem: Entropic, g: Array) -> Scaling:
    """Absorb ``g``. Derivatives flow through G alone, since nothing depends on the choice of F."""
    lib = library(g)
    xp, fixed = lib.xp, lib.constant(problem)
    log_beta = xp.log(lib.at_least(fixed.b, negligible(fixed.b)))
    absorbed = without_noise(fixed, g + problem.eps * log_beta)
    raised = fixed.eps * (log_beta - xp.log(fixed.b))
    f = lib.opaque(c_transform, fixed, absorbed - raised)
    return Scaling(f, absorbed, log_beta, xp.zeros_like(g), f).with_row_sums(problem)


def without_noise(problem: Entropic, absorbed: Array) -> Array:
    """Empty the columns of zero weight whose potential is too large to be known to within eps."""
    lib = library(absorbed)
    rounding = 4 * ulp(absorbed) * lib.xp.abs(lib.constant(absorbed))
    return absorbed - lib.xp.where((problem.b == 0) & (rounding > problem.eps), 1e3 * rounding, 0.0)


def best_response(problem: Entropic, g: Array) -> Array:
    """The optimal f for ``g``: -eps log sum_j b_j exp((g_j - C_ij) / eps), damped if relaxed."""
    f = scaling_of(problem, g).softmin(problem.eps)
    return f if problem.slack is None else problem.damping[0] * f


def c_transform(problem: Entropic, g: Array) -> Array:
    """min_j (C_ij - g_j). A row without an allowed partner gets NaN if its mass has to move."""
    xp = namespace(g)
    f = problem.cost.row_scales(g, problem.eps)
    stranded = xp.full_like(f, xp.nan)
    if problem.slack is not None:
        stranded = xp.where(problem.slack[0] > 0, UNREACHABLE, stranded)
    return xp.where(f == xp.inf, xp.where(problem.a == 0, 0.0, stranded), f)


def negligible(weights: Array) -> Array:
    """The weight below which a kernel, in its limited span, cannot tell a column's sum."""
    lib = library(weights)
    floor = math.exp(-1.5 * reach(weights)) * lib.largest(lib.constant(weights))
    return lib.at_least(floor, float(lib.xp.finfo(weights.dtype).smallest_normal))


def log_of_positive(x: Array) -> Array:
    """log x, or 0 for the sum over an empty row."""
    xp = namespace(x)
    return xp.log(xp.where(x == 0, 1.0, x))
