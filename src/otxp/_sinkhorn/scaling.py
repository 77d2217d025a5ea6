"""A `Scaling`, which stands for a plan, and the transforms from one potential to the other.

A potential is absorbed when it is moved into the exponent of the kernel (Schmitzer, 2019). That
keeps the kernel's entries and the factors u and v within the range of the dtype.
"""

import math
from collections.abc import Callable

from .._backend import Array, Record, leaves, library, may_differentiate, namespace, replace, ulp
from .._backend.base import Inputs
from .._backend.tree import T
from .._compiled import run_detached
from .._core.arithmetic import log_of_positive
from .._core.cost import Cost, Kernel, absorption_threshold
from .problem import Entropic

# The potential of a point that has no allowed partner, and may keep its mass. It is above any real
# cost, and finite even in float32.
UNREACHABLE = 1e30
# A kernel resolves a column's sum unless its weight is below the heaviest by a factor of
# exp(NEGLIGIBLE x absorption threshold). Below that, the entries that it flushes to 0 would matter.
NEGLIGIBLE = 1.5
# The most by which the log of an absorbed weight may be raised, in absorption thresholds. The
# kernel's exponents end at 4 of them.
MOST_RAISED = 3.5


class Scaling(Record):
    """A potential g, its soft minimum, and their plan diag(u) K diag(v) of mass 1.

    The kernel is K = exp((F + G - C) / eps), with v = exp(w) b / beta and s = K v. So

        g = G + eps (w - log beta),   softmin = F - eps log s.

    G has absorbed the weights beta. They are the shares b, except that negligible ones are raised
    until the kernel resolves their columns, which have potentials and derivatives too.

    Both g and (G, w) are kept, since float32 cannot recover one from the other. At a small eps the
    rounding of g would move the plan by more than tol, and at a large one that of G would swamp g.
    """

    g: Array
    softmin: Array
    F: Array
    G: Array
    beta: Array
    w: Array
    log_s: Array

    def potentials(self, eps: Array) -> tuple[Array, Array]:
        """``softmin`` and ``g``, with the derivatives that w, log s and eps give them."""
        lib = library(self.g)
        softmin, g = self.F - eps * self.log_s, eps * (self.w - lib.xp.log(self.beta))
        return self.softmin + (softmin - lib.constant(softmin)), self.g + (g - lib.constant(g))

    def holding(self, vectors: Array) -> "Scaling":
        """The scaling with w and log s from ``vectors``, which joins the two for a derivative."""
        m = self.w.shape[-1]
        return replace(self, w=vectors[..., :m], log_s=vectors[..., m:])

    def rows(self, problem: Entropic) -> Array:
        """The row sums that go best with g."""
        if problem.balanced:
            return problem.source.shares
        return problem.source.as_rows(self.F, problem.eps).target_marginal(-self.log_s)

    def v(self, b: Array) -> Array:
        return b / self.beta * namespace(b).exp(self.w)

    def u(self, rows: Array) -> Array:
        """With this, diag(u) K diag(v) has the row sums ``rows``."""
        return rows * namespace(rows).exp(-self.log_s)

    def kernel(self, problem: Entropic) -> Kernel:
        return problem.cost.kernel(self.F, self.G, problem.eps)

    def column_sums(self, problem: Entropic, kernel: Kernel) -> Array:
        """The column sums of the plan whose row sums go best with g."""
        return self.v(problem.target.shares) * kernel.columns(self.u(self.rows(problem)))

    def with_row_sums(self, problem: Entropic, kernel: Kernel) -> "Scaling":
        """The scaling with log s and the soft minimum computed anew, by one pass."""
        log_s = log_of_positive(kernel.rows(self.v(problem.target.shares)))
        return replace(
            self, log_s=log_s, softmin=library(log_s).constant(self.F - problem.eps * log_s)
        )


def scaling_of(problem: Entropic, g: Array) -> tuple[Scaling, Kernel]:
    """Absorb ``g``. F and G are constants, since nothing depends on their choice."""
    return _summed(problem, _absorbed(problem, g), g)


def _absorbed(problem: Entropic, g: Array) -> Scaling:
    """The scaling of ``g`` as a constant. Its log s and soft minimum are only placeholders."""
    lib = library(g)
    xp, (problem, g) = lib.xp, lib.constant((problem, g))
    b = problem.target.shares
    # The derivative with respect to a weight of zero is K / beta, which could overflow if beta were
    # small.
    beta = weights_to_absorb(b, xp.where(b > 0, xp.log(negligible(b)), 0.0))
    G = without_rounded_columns(problem, g + problem.eps * xp.log(beta))
    F = run_detached(c_transform, problem, G + problem.eps * xp.log(b / beta))
    return Scaling(g, F, F, G, beta, xp.zeros_like(g), F)


def _summed(problem: Entropic, scaling: Scaling, g: Array) -> tuple[Scaling, Kernel]:
    """Complete `_absorbed`. The derivative of g goes into w, so the kernel does not depend on g."""
    lib, eps = library(g), problem.eps
    if may_differentiate((g, eps)):
        w = ((g - scaling.g) - lib.constant(eps) * lib.xp.log(scaling.beta)) / eps
        scaling = replace(scaling, w=w - lib.constant(w))
    kernel = scaling.kernel(problem)
    return scaling.with_row_sums(problem, kernel), kernel


def weights_to_absorb(b: Array, log_wanted: Array) -> Array:
    """The shares b, raised towards exp(log_wanted) as far as the range of a kernel allows."""
    lib, span = library(b), MOST_RAISED * absorption_threshold(b)
    wanted = lib.xp.exp(lib.clip(log_wanted, -span, span))
    return lib.xp.where(b > 0, lib.clip(wanted, b, b * math.exp(span)), wanted)


def without_rounded_columns(problem: Entropic, G: Array) -> Array:
    """Lower G at the columns of zero weight where it is rounded by more than eps.

    Their entries of the kernel could be too large by any factor, and so they are made 0.
    """
    lib = library(G)
    rounding = 4 * ulp(G) * lib.xp.abs(lib.constant(G))
    return G - lib.xp.where((problem.b == 0) & (rounding > problem.eps), 1e3 * rounding, 0.0)


def checkpointed(
    cost: Cost, fn: Callable[[Inputs], tuple[Array, T]], inputs: Inputs
) -> tuple[Array, T]:
    """``fn(inputs)``. If its kernel is large, a derivative builds it again and does not keep it."""
    lib = library(next(leaves(cost)))
    return lib.recomputed(fn, inputs) if cost.keeps_kernel else fn(inputs)


def soft_transform(problem: Entropic, g: Array) -> Array:
    """The soft minimum -eps log sum_j b_j exp((g_j - C_ij) / eps), for the shares b."""

    def by_kernel(inputs: tuple[Entropic, Scaling, Array]) -> Array:
        return checkpointed(inputs[0].cost, _soft_minima, inputs)[0]

    inputs = problem, (scaling := _absorbed(problem, g)), g
    if not problem.cost.has_soft_scales:
        return by_kernel(inputs)
    return library(g).with_derivative(lambda *_: by_kernel, scaling.F, inputs, by_kernel)


def _soft_minima(inputs: tuple[Entropic, Scaling, Array]) -> tuple[Array, None]:
    scaling = _summed(*inputs)[0]
    return scaling.F - inputs[0].eps * scaling.log_s, None


def best_response(problem: Entropic, g: Array, level: Array) -> Array:
    """The best f for ``g``. On a relaxed side, its term of the dual is about ``level``."""
    return problem.source.prox(soft_transform(problem, g), problem.eps, level)


def c_transform(problem: Entropic, g: Array) -> Array:
    """min_j (C_ij - g_j), or a number within a few eps of it that is cheaper for this cost."""
    return finite_at_isolated_rows(problem, problem.cost.row_scales(g, problem.eps))


def finite_at_isolated_rows(problem: Entropic, f: Array) -> Array:
    """Make f finite at rows without an allowed partner, or NaN if their mass has to move."""
    xp, stranded = namespace(f), problem.eps * math.nan
    if not problem.balanced:
        may_stay = problem.eps > 0 if problem.partial else 0 * problem.eps < problem.source.slack
        stranded = xp.where(may_stay, UNREACHABLE, stranded)
    return xp.where(f == xp.inf, xp.where(problem.a == 0, 0.0, stranded), f)


def negligible(weights: Array) -> Array:
    """The weight below which a kernel cannot resolve a column's sum."""
    lib, share = library(weights), math.exp(-NEGLIGIBLE * absorption_threshold(weights))
    floor = share * lib.largest(lib.constant(weights))
    return lib.at_least(floor, float(lib.xp.finfo(weights.dtype).smallest_normal))
