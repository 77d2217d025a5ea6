"""Several plain iterations as products with one kernel, and how many of them are safe.

That follows from the lightest shares alone, alpha in a and beta in b. Let K have the maximum 1 in
every row and every column. Then a sum over a column lies between the largest factor u / a and alpha
times the least, and likewise for a row. So the range of the factors grows by at most
1 / (alpha beta) in an iteration, whatever the costs and eps are, and so does the share of a sum
that the entries below the kernel's span should have had.
"""

import functools
import math
import operator
from typing import NamedTuple

from .._arrays import Array, library
from .._core.cost import Cost
from .._core.kernel import Kernel, Weigh, log_of_positive, over, reach
from .._core.marginal import Update
from .._core.softmin import bounded
from .._costs.dense import Dense, Matrix
from .._kernels import opaque
from .iteration import plain_step
from .problem import Entropic
from .scaling import c_transform
from .tape import Pulled, Stage

# The log of the range that factors may span, in units of `reach`. A kernel's span is 4, and the
# rest keeps what it drops below the rounding.
GROWTH = 2.8
# With more iterations on a kernel, its share of the time is small already, and programs get long.
MOST_PER_KERNEL = 5


def safe_count(spread: float, like: Array) -> int:
    """The iterations that one kernel can serve, for the ``spread`` 1 / (alpha beta)."""
    # By comparisons, which ask of a compiler's symbolic sizes only that they stay in a range.
    counts = range(MOST_PER_KERNEL, 0, -1)
    return next((k for k in counts if spread <= math.exp(GROWTH * reach(like) / k)), 0)


class Products(Stage):
    """Iterations on the kernel of F and G."""

    static = ("padded",)
    F: Array
    G: Array
    first: Array  # The u of the first update of g.
    v: Array  # (..., count + 1, m). One more than the plan needs, whose ratio gives its error.
    s: Array  # (..., count, n)
    padded: bool  # Whether some weights are zero.

    def backwards(self, problem: Entropic, after: Pulled, kernel: Matrix | None) -> Pulled:
        """All of the iterations add to the gradient for the cost in one product."""
        cost, xp = problem.cost, library(self.F).xp
        assert isinstance(cost, Dense)
        kernel = kernel or cost.kernel(self.F, self.G, problem.eps)
        divide = over if self.padded else operator.truediv
        over_s, over_t = divide(1.0, self.s), divide(self.v, problem.target.shares[..., None, :])
        us = problem.source.shares[..., None, :] * over_s
        # From the cotangents of f and g come those of the sums s and t, in units of -eps and eps.
        rows, left, right = after.softmin, list[Array](), list[Array]()
        for k in reversed(range(self.s.shape[-2])):
            u, v = us[..., k - 1, :] if k else self.first, self.v[..., k, :]
            for_s = rows * over_s[..., k, :]
            moved = v * kernel.columns(for_s)
            for_t = (moved if left else moved - after.g) * over_t[..., k, :]
            rows = u * kernel.rows(for_t)
            left, right = [*left, for_s, u], [*right, v, -for_t]
        term = cost.gradient(kernel, xp.stack(left, axis=-2), xp.stack(right, axis=-2))
        return Pulled(after.plus(term), rows, xp.zeros_like(after.g))


class Reached(NamedTuple):
    w: Array  # g = G + eps w, where there is weight.
    log_s: Array  # f = F - eps log s.
    stage: Products
    kernel: Kernel | None  # As a constant, if it was to be kept.


def products(problem: Entropic, f: Array, count: int, *, padded: bool, keep: bool) -> Reached:
    """``count`` iterations from f."""
    cost, m = problem.cost, problem.cost.shape[1]
    F, G = opaque(_absorbed_with_zeros, problem, f) if padded else opaque(_absorbed, cost, f)
    iterate = functools.partial(_iterate, count=count, padded=padded, keep=keep)
    logs, constants = cost.forgetting_kernels(iterate, (problem, f, F, G))
    return Reached(logs[..., :m], logs[..., m:], *constants)


def _absorbed(cost: Cost, f: Array) -> tuple[Array, Array]:
    """F and G for a kernel with the maximum 1 in each row and column, where F is f or more."""
    G = cost.transposed.minima(f)
    return cost.minima(G), G


def _absorbed_with_zeros(problem: Entropic, f: Array) -> tuple[Array, Array]:
    """Maxima are over the partners with weight, so the columns without any need another pass."""

    def transform(problem: Entropic, g: Array) -> Array:
        return c_transform(problem, library(g).xp.where(problem.b > 0, g, -math.inf))

    F = transform(problem, transform(problem.transposed, f))
    return F, transform(problem.transposed, F)


def _iterate(
    inputs: tuple[Entropic, Array, Array, Array], *, count: int, padded: bool, keep: bool
) -> tuple[Array, tuple[Products, Kernel | None]]:
    (problem, f, F, G), lib = inputs, library(inputs[1])
    xp, a, b = lib.xp, problem.source.shares, problem.target.shares
    kernel, exponent = problem.cost.kernel(F, G, problem.eps), (f - F) / problem.eps
    # Only rounding takes the exponent above 0, except at a weight of zero.
    first = a * xp.exp(bounded(exponent, a) if padded else lib.at_most(exponent, reach(f)))
    vs, sums, sides = [Weigh(b)(kernel.columns(first))], [], (Update(a), Update(b))
    for _ in range(count):
        v, s = plain_step(kernel, *sides, vs[-1])
        vs.append(v)
        sums.append(s)
    divide, log = (over, log_of_positive) if padded else (operator.truediv, xp.log)
    stage = Products(F, G, first, xp.stack(vs, axis=-2), xp.stack(sums, axis=-2), padded)
    logs = log(xp.concat([divide(vs[-2], b), sums[-1]], axis=-1))
    return logs, lib.constant((stage, kernel if keep else None))
