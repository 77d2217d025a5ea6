"""Where a solve begins."""

import math
from typing import NamedTuple, Self

import numpy as np

from .._arrays import Array, library, namespace, replace
from .._core.marginal import Marginal
from .._costs.streamed import Quadratic
from .._sinkhorn.options import Options
from .descent import descend
from .problem import Gromov, Terms

# A large problem starts from a sample of one point in so many, if that leaves the second number.
STRIDE, FEWEST_COARSE = 8, 500
# A sample is solved no better than it resembles the whole.
SAMPLED_STOP = Options(tol=5e-3, max_iter=200)


class Start(NamedTuple):
    plan: Terms  # Its moments.
    matrix: Array | None  # The plan itself, if an exact solve may have to keep a share of it.
    potentials: tuple[Array, Array] | None
    settled: Array  # The value of an earlier solve at this eps, whose ties are broken; or NaN.

    @classmethod
    def at(cls, plan: Terms, matrix: Array | None = None) -> Self:
        xp = namespace(plan.rows)
        unknown = xp.full_like(plan.rows[..., :1], math.nan)
        return cls(plan, matrix, None, unknown)

    @property
    def transposed(self) -> "Start":
        core, rows, columns = self.plan
        matrix = None if self.matrix is None else self.matrix.mT
        potentials = self.potentials and self.potentials[::-1]
        return Start(Terms(core.mT, columns, rows), matrix, potentials, self.settled)


def independent(problem: Gromov) -> Start:
    """At the product of the weights."""
    p, q = problem.source.shares, problem.mass * problem.target.shares
    core = problem.cx.lowered(p[..., None]) * problem.cy.lowered(q[..., None]).mT
    return Start.at(Terms(core, problem.mass * p, q))


def from_samples(problem: Gromov, eps: Array) -> Start:
    """Where the solve for a sample of two large clouds ends. A core is of one size for both."""
    lib, start = library(eps), independent(problem)
    if not problem.streamed or min(problem.shape) < STRIDE * FEWEST_COARSE:
        return start
    rows, columns = _sample(problem.source.shares), _sample(problem.target.shares)

    def some(points: Array, index: Array) -> Array:
        return lib.xp.take_along_axis(points, index[..., None], axis=-2)

    def even(side: Marginal, index: Array) -> Marginal:
        return side.on(side.mass * lib.full(index.shape, 1 / index.shape[-1], eps))

    cost = problem.cost
    if isinstance(cost, Quadratic):
        cost = replace(cost, x=some(cost.x, rows), y=some(cost.y, columns))
    small = Gromov(
        replace(problem.cx, basis=some(problem.bases[0], rows)),
        replace(problem.cy, basis=some(problem.bases[1], columns)),
        cost, problem.alpha, even(problem.source, rows), even(problem.target, columns), True,
    )  # fmt: skip
    first = from_samples(small, eps)
    plan = descend(small, eps, first.plan, None, first.settled, options=SAMPLED_STOP)[0].plan
    share = lib.total(plan.rows) / problem.mass
    return Start.at(Terms(plan.core, share * start.plan.rows, share * start.plan.columns))


def _sample(shares: Array) -> Array:
    """One index at random between each two quantiles, since even steps could follow a pattern."""
    lib, count = library(shares), shares.shape[-1] // STRIDE
    xp, n = lib.xp, shares.shape[-1]
    drawn = (np.arange(count) + np.random.default_rng(0).uniform(0.01, 0.99, count)) / count
    running = xp.cumulative_sum(shares, axis=-1)
    levels = lib.from_numpy(drawn, shares, shares.dtype) * running[..., -1:]
    order = xp.argsort(xp.concat([levels, running], axis=-1), axis=-1, stable=True)
    places = xp.argsort(order, axis=-1)[..., :count] - lib.arange(count, order)
    return xp.where(places < n, places, n - 1)
