"""The barycenter on a fixed support, as a map for the Sinkhorn loop.

Each measure k has its own plan, with the potential g_k. Its row sums are the measure, and its
column sums must become the barycenter. The plain step moves all the column sums to their weighted
geometric mean, which keeps the weighted mean of the g_k at 0 (Benamou and others, 2015).

To debias, that mean is eps log d instead, and the barycenter must also equal d K d, the marginal of
a symmetric plan (Janati, Cuturi and Gramfort, 2020). That plan is stacked behind the measures'
plans as one more problem, so that one product with the kernel serves them all.
"""

import math
import operator
from typing import ClassVar, NamedTuple

from .._backend import Array, Record, library, namespace, replace, tree_map
from .._core.arithmetic import log_of_positive
from .._core.cost import Kernel, ProxDiv, absorption_threshold
from .._costs.coarse import CoarseGrid, coarsen
from .._costs.grid import layout_of
from .._sinkhorn.acceleration import Anderson
from .._sinkhorn.loop import Method, Point, begin, drive, plain_iterations
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.progress import close_bar
from .._sinkhorn.scaling import c_transform, negligible, soft_transform
from .._sinkhorn.solve import FEWEST_ITERATIONS, coarse_options, coarsened, first_eps

# A step is kept unless it raises the error by this factor. Even plain steps do not always lower it.
TOLERATED_RISE = 2.0


class Barycentric(Record):
    """A checked problem with k measures on m cells."""

    stack: Entropic  # Its last batch axis has the measures, and then the symmetric problem if any.
    weights: Array  # (..., k)
    half_diagonal: (
        Array  # (..., 1, m): C_jj / 2, the part of the mean potential that is not from d.
    )
    error_weights: Array  # (..., k): how much each measure counts in the error. Usually `weights`.

    @property
    def eps(self) -> Array:
        return self.stack.eps[..., 0, :]

    @property
    def debiased(self) -> bool:
        return bool(self.stack.a.shape[-2] > self.weights.shape[-1])

    def mean(self, x: Array) -> Array:
        """The weighted mean over the measures, as (..., 1, m)."""
        terms = self.weights[..., None] * x[..., : self.weights.shape[-1], :]
        return namespace(x).sum(terms, axis=-2, keepdims=True)

    def stacked(self, g: Array) -> Array:
        """The measures' potentials (..., k, m), followed by eps log d if there is one.

        Without d, their mean is subtracted, since the loop's clipping need not keep it at 0.
        """
        mean = self.mean(g)
        return namespace(g).concat([g, mean], axis=-2) if self.debiased else g - mean

    def step(self, log_sums: Array) -> Array:
        """The plain step in units of eps, from the logs of the stack's marginals."""
        target = self.mean(log_sums)
        if self.debiased:
            target = target + (target - log_sums[..., -1:, :]) / 2
        return target - log_sums[..., : self.weights.shape[-1], :]


class _Map(Record):
    """The iteration about the potentials g. Those of all measures form one vector, (..., k x m)."""

    # Where the barycenter is empty, potentials fall without end. That is no reason to raise eps.
    raises_eps_on_plateau: ClassVar[bool] = False
    problem: Barycentric
    g: Array
    kernel: Kernel
    log_d: Array | None  # Turns the last kernel's row sums into d K d, at z = 0.

    @classmethod
    def absorb(cls, problem: Barycentric, g: Array, eps: Array) -> "_Map":
        xp = namespace(g)
        stack = replace(problem.stack, eps=xp.broadcast_to(eps[..., None], problem.stack.eps.shape))
        G = problem.stacked(by_measure(problem, g)) + stack.eps * xp.log(stack.b)
        F = c_transform(stack, G)
        log_d = (G - F)[..., -1:, :] / eps[..., None] if problem.debiased else None
        without_cost = replace(problem, stack=stack.without_cost)
        return cls(without_cost, g, stack.cost.kernel(F, G, stack.eps), log_d)

    def iterate(self, z: Array, count: int) -> tuple[Array, Array]:
        """Plain iterations, which only a barycenter that is not debiased takes."""
        problem, xp = self.problem, namespace(z)
        vs, rows = [xp.exp(by_measure(problem, z))], ProxDiv(problem.stack.a)
        # With this floor, a cell whose sums all underflow keeps its potentials.
        floor = negligible(problem.mean(problem.stack.a)) * math.exp(-absorption_threshold(z))
        for _ in range(count):
            t = self.kernel.sweep(vs[-1], rows)[1] + floor
            barycenter = xp.exp(problem.mean(xp.log(t)))
            vs.append(barycenter / t)
        iterates = xp.log(flat(library(z).stack(vs, axis=-3)))
        return iterates, flat(problem.error_weights[..., None] * barycenter)

    def evaluate(self, z: Array) -> Point[Array]:
        problem, lib = self.problem, library(z)
        xp, k = lib.xp, problem.weights.shape[-1]
        log_v = problem.stacked(by_measure(problem, z))
        v = xp.exp(log_v)
        s, t = self.kernel.sweep(v, ProxDiv(problem.stack.a))
        sums = v * t
        barycenter = problem.mean(sums)
        # A measure of weight zero need not agree with the others.
        residuals = problem.error_weights * lib.total(xp.abs(sums[..., :k, :] - barycenter))[..., 0]
        error = lib.total(residuals)
        if self.log_d is not None:
            log_own = self.log_d + log_v[..., -1:, :] + log_of_positive(s[..., -1:, :])
            own = xp.exp(lib.at_most(log_own, absorption_threshold(z)))
            sums = xp.concat([sums[..., :k, :], own], axis=-2)
            error = error + lib.total(xp.abs(own - barycenter))[..., 0]
        floor = negligible(barycenter)
        residual = problem.step(xp.log(sums + floor))
        weight = problem.error_weights[..., None] * barycenter
        return Point(
            flat(log_v[..., :k, :]), flat(residual), flat(weight), error, barycenter[..., 0, :]
        )

    def improves(self, old: Point[Array], new: Point[Array]) -> Array:
        return new.error < TOLERATED_RISE * old.error

    def next_potential(self, point: Point[Array], eps: Array) -> Array:
        """Keep d as eps falls. Keeping eps log d would raise d to a power, and leave spikes."""
        problem = self.problem
        g = by_measure(problem, self.g + problem.eps * point.z)
        return flat(
            g + (eps / problem.eps - 1)[..., None] * (problem.mean(g) - problem.half_diagonal)
        )

    def result(self, point: Point[Array]) -> Array:
        return point.sums


def by_measure(problem: Barycentric, x: Array) -> Array:
    """From (..., k x m) to (..., k, m). `flat` is the inverse."""
    return namespace(x).reshape(x, (*problem.weights.shape, problem.stack.b.shape[-1]))


def flat(x: Array) -> Array:
    return namespace(x).reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


class Averaged(NamedTuple):
    """The result of a solve."""

    barycenter: Array
    error: Array
    n_iter: Array
    g: Array  # (..., k x m)


def solve_barycenter(problem: Barycentric, *, options: Options) -> Averaged:
    """Solve by annealing or, on a large grid, from the solution on a coarser one."""
    stack, (*batch, k) = problem.stack, problem.weights.shape
    # The coarse problem is not debiased. An interpolated d would have kinks, which the iteration
    # never smooths out.
    plain = tree_map(operator.itemgetter((*(slice(None) for _ in batch), slice(k), ...)), stack)
    coarse = layout_of(plain.cost) and coarsen(plain.cost, plain.a, plain.b, plain.eps, options.tol)
    if isinstance(coarse, CoarseGrid) and options.max_iter >= FEWEST_ITERATIONS:
        small = replace(
            problem, stack=coarsened(plain, coarse), half_diagonal=0 * coarse.b[..., :1, :]
        )
        g = solve_barycenter(small, options=coarse_options(coarse, options)).g
        g, eps = coarse.pooling.up(by_measure(small, g)), small.eps
    else:
        g = problem.half_diagonal * plain.b
        eps = namespace(g).max(first_eps(plain, g), axis=-2)
    found = _run(problem, flat(g), eps, None, options)
    if options.progress:
        close_bar(found.error, problem.eps, options.tol)
    return found


def resume(
    problem: Barycentric, found: Averaged, limit: Array | None = None, *, options: Options
) -> Averaged:
    """Go on from ``found`` for up to ``limit`` iterations, to another tol or `error_weights`."""
    return _run(problem, found.g, problem.eps, limit, options)


def _run(
    problem: Barycentric, g: Array, eps: Array, limit: Array | None, options: Options
) -> Averaged:
    stack = problem.stack
    # When debiasing, plain iterations between the accelerated steps gain too little to pay.
    plain = 0 if problem.debiased else plain_iterations(stack.cost, stack.b)
    method = Method(_Map.absorb, Anderson(), plain)
    state = begin(method, g, eps, problem.eps, stack.b[..., 0, :], options)
    if limit is not None:
        state = state._replace(schedule=state.schedule._replace(limit=limit))
    state = drive(method, problem, state, options)
    return Averaged(state.result, state.error, state.n_iter, state.g)


def log_marginals(problem: Barycentric, g: Array) -> Array:
    """The logs of the stack's marginals over the cells' shares, right even where they underflow."""
    stack, k, g = problem.stack, problem.weights.shape[-1], problem.stacked(g)
    f = soft_transform(stack, g)
    partner = soft_transform(stack.transposed, f)
    if problem.debiased:
        partner = namespace(g).concat([partner[..., :k, :], f[..., k:, :]], axis=-2)
    return (g - partner) / stack.eps


def unrolled_barycenter(problem: Barycentric, *, iters: int) -> Array:
    """``iters`` plain steps in the log domain, through which derivatives flow."""
    stack, k = problem.stack, problem.weights.shape[-1]
    lib = library(stack.a)

    def step(g: Array) -> Array:
        return g + problem.eps[..., None] * problem.step(log_marginals(problem, g))

    g = lib.repeat(iters - 1, step, problem.half_diagonal * stack.b[..., :k, :])
    log_mean = problem.mean(log_marginals(problem, g))[..., 0, :]
    barycenter = lib.xp.exp(log_mean - lib.largest(lib.constant(log_mean)))
    return barycenter / lib.total(barycenter)
