"""The first plan of a solve whose caller gave none.

It is the product of the weights, unless something better is cheap: for large clouds the solution
for a sample of their points, and for exact steps the result of a few entropic ones.
"""

import math

import numpy as np

from .._backend import Array, library, recast, replace
from .._core.cost import ProxDiv
from .._core.entries import at_quantiles
from .._core.marginal import Marginal
from .._costs.dense import Dense, Matrix, scaled
from .._costs.streamed import Quadratic
from .._sinkhorn.problem import Options
from .entropic import descend, solve_step, starts_in_float32
from .problem import Energy, Gromov, Start, Terms

# Large clouds start from a sample of one point in so many, if that leaves the second number.
SAMPLE_ONE_IN, SMALLEST_SAMPLE = 8, 500
# A sample differs from the whole by about this much, so a closer solve would gain nothing.
SAMPLE_OPTIONS = Options(tol=5e-3, max_iter=200)
# The entropic steps that come before exact ones. More or closer ones gain under 1 % of the energy.
BLURRED_STEPS, BLURRED_OPTIONS = 8, Options(tol=0.02, max_iter=100)
# For most problems each is a fixed number of Sinkhorn's iterations. That takes a fraction of the
# time of a solve, and the problems of a batch cannot affect each other.
BLURRED_ITERATIONS = 8
# From this many pairs on, the steps are faster in float32.
BLURRED_FLOAT32_PAIRS = 2**12
# The perturbation of their first cost, as a share of eps. It only has to break symmetries. A larger
# one would outweigh the small differences that tell similar components apart.
BLURRED_PERTURBATION = 1e-4


def independent(problem: Gromov) -> Start:
    """The product of the weights."""
    p, q = problem.source.shares, problem.mass * problem.target.shares
    core = problem.cx.to_basis(p[..., None]) * problem.cy.to_basis(q[..., None]).mT
    return Start.at(Terms(core, problem.mass * p, q))


def from_samples(problem: Gromov, eps: Array) -> Start:
    """For two large clouds, the solution for a sample of each; for other spaces, `independent`.

    The size of a core depends only on the dimensions, so that of the sample serves for the whole.
    """
    lib, start = library(eps), independent(problem)
    # A matrix of costs may forbid pairs, and so leave a sample without a plan.
    clouds = problem.has_bases and not isinstance(problem.cost, Dense)
    if not clouds or min(problem.shape) < SAMPLE_ONE_IN * SMALLEST_SAMPLE:
        return start
    rows, columns = _sample(problem.source.shares), _sample(problem.target.shares)

    def some(points: Array, index: Array) -> Array:
        return lib.xp.take_along_axis(points, index[..., None], axis=-2)

    def uniform(side: Marginal, index: Array) -> Marginal:
        return side.on(side.mass * lib.full(index.shape, 1 / index.shape[-1], eps))

    cost = problem.cost
    if isinstance(cost, Quadratic):
        cost = replace(cost, x=some(cost.x, rows), y=some(cost.y, columns))
    small = replace(
        problem,
        cx=replace(problem.cx, basis=some(problem.bases[0], rows)),
        cy=replace(problem.cy, basis=some(problem.bases[1], columns)),
        cost=cost,
        source=uniform(problem.source, rows),
        target=uniform(problem.target, columns),
    )
    first = from_samples(small, eps)
    no_potential = lib.xp.zeros_like(first.plan.columns)
    found, *_ = descend(
        small, eps, first.plan, no_potential, first.known_minimum, options=SAMPLE_OPTIONS
    )
    core, share = small.terms(found.plan).core, found.mass / problem.mass
    return Start.at(Terms(core, share * start.plan.rows, share * start.plan.columns))


def _sample(shares: Array) -> Array:
    """A random point from each of some equal parts of the mass. Even steps could hit a pattern."""
    count = shares.shape[-1] // SAMPLE_ONE_IN
    levels = (np.arange(count) + np.random.default_rng(0).uniform(0.01, 0.99, count)) / count
    return at_quantiles(shares, library(shares).from_numpy(levels, shares, shares.dtype))


def after_blurred_steps(
    energy: Energy, eps: Array, start: Start, perturbation: Array, *, solved: bool
) -> Start:
    """The start after a few plain entropic steps. ``perturbation`` is a core of the size 1.

    Each step is either ``solved`` loosely, or a fixed number of Sinkhorn's iterations.
    """
    dtype, cost = eps.dtype, energy.gradient(start.plan)
    cost = cost._replace(core=cost.core + BLURRED_PERTURBATION * eps[..., None] * perturbation)
    is_narrow = starts_in_float32(energy, eps, cost, BLURRED_FLOAT32_PAIRS)
    working = library(eps).xp.float32 if is_narrow else dtype
    energy, eps, cost = recast((energy, eps, cost), dtype, working)
    problem, f, g = recast(
        (energy.problem, 0 * start.plan.rows, 0 * start.plan.columns), dtype, working
    )
    for k in range(BLURRED_STEPS):
        if solved:
            step = solve_step(problem, eps, cost, g, BLURRED_OPTIONS)
            plan, g = problem.moments(step.coupling), step.g
        else:
            plan, f, g = _iterated(problem, eps, cost, f)
        if k + 1 < BLURRED_STEPS:
            cost = energy.gradient(plan)
    return recast(Start.at(plan)._replace(potentials=(f, g)), working, dtype)


def _iterated(problem: Gromov, eps: Array, gradient: Terms, f: Array) -> tuple[Terms, Array, Array]:
    """The moments and the potentials after some iterations from f, all on one kernel."""
    lib, (linear, row_terms, column_terms) = library(f), problem.linearized(gradient)
    xp, a, b, f = lib.xp, linear.a, linear.b, f - row_terms
    cost = linear.cost
    G = cost.transposed.minima(xp.where(a > 0, f, -math.inf))
    G = xp.where(b > 0, G, -math.inf)
    F = xp.where(a > 0, cost.minima(G), 0.0)
    kernel, rows, columns = cost.kernel(F, G, eps), ProxDiv(a), ProxDiv(b)
    v = columns(kernel.columns(a * xp.exp(lib.at_most((f - F) / eps, 0.0))))
    v = kernel.iterate(v, rows, columns, count=BLURRED_ITERATIONS)[..., -1, :]
    u = rows(kernel.rows(v))
    if isinstance(kernel, Matrix):
        core = problem.core_of_matrix(scaled(kernel.matrix, u, v))
    else:
        core = problem.cx.to_basis(u[..., None] * kernel.times(v[..., None] * problem.bases[1]))
    f, g = (xp.where(w > 0, X + eps * xp.log(x / w), 0.0) for X, x, w in ((F, u, a), (G, v, b)))
    return Terms(core, a, b), f + row_terms, g + column_terms
