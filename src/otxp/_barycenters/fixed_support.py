"""The barycenter's fixed point (Benamou and others, 2015; Janati, Cuturi and Gramfort, 2020).

Each measure has its own plan, whose rows are exact and whose column sums c_k must all become the
barycenter. The plain step moves each to their weighted geometric mean. That keeps the weighted sum
of the potentials g_k at 0. To debias, that sum is eps log d instead, and the barycenter must also
be the marginal d K d of a symmetric plan. It is stacked behind the measures as one more problem.
"""

import math
import operator
from typing import ClassVar, NamedTuple

from .._backend import Array, Record, library, namespace, replace, tree_map, ulp
from .._core.arithmetic import log_of_positive
from .._core.cost import Kernel, ProxDiv, absorption_threshold
from .._costs.coarse import CoarseGrid, coarsen
from .._costs.grid import layout_of
from .._sinkhorn.acceleration import Anderson
from .._sinkhorn.defaults import cost_to_a_neighbour
from .._sinkhorn.loop import Method, Point, begin, drive, plain_iterations
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.progress import close_bar
from .._sinkhorn.scaling import c_transform, negligible, soft_transform
from .._sinkhorn.solve import FEWEST_ITERATIONS, coarse_options, coarsened, first_eps

# A step may raise the error by this factor. The way down is not monotone even for plain steps.
TOLERATED = 2.0
# Up to this many times the cost between neighbouring cells, eps leaves all detail determined.
WIDE_BLUR = 1.1
# To see whether a histogram has settled, a solve goes on for three times its steps and these.
FURTHER_STEPS = 100


class Barycentric(Record):
    stack: Entropic  # Batch axes, then one axis for the measures. Its b is the size of each cell.
    weights: Array  # (..., k)
    level: Array  # (..., 1, m): the part of the mean potential that is cost, C_jj / 2, and not d
    say: Array  # (..., k): how much each measure counts in the error. At first, its weight.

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

        Without d their mean is taken out, since the driver's clipping need not keep it at 0.
        """
        return (
            namespace(g).concat([g, self.mean(g)], axis=-2) if self.debiased else g - self.mean(g)
        )

    def step(self, log_sums: Array) -> Array:
        """The plain step in units of eps, from the logs of the stack's marginals."""
        target = self.mean(log_sums)
        if self.debiased:
            target = target + (target - log_sums[..., -1:, :]) / 2
        return target - log_sums[..., : self.weights.shape[-1], :]


class _Map(Record):
    reheats: ClassVar[bool] = False  # Potentials fall without end where the barycenter is empty.
    problem: Barycentric
    g: Array
    kernel: Kernel
    log_d: Array | None  # Of d K d over the kernel's row sums, at z = 0.

    @classmethod
    def absorb(cls, problem: Barycentric, g: Array, eps: Array) -> "_Map":
        xp = namespace(g)
        stack = replace(problem.stack, eps=xp.broadcast_to(eps[..., None], problem.stack.eps.shape))
        G = problem.stacked(by_measure(problem, g)) + stack.eps * xp.log(stack.b)
        F = c_transform(stack, G)
        log_d = (G - F)[..., -1:, :] / eps[..., None] if problem.debiased else None
        light = replace(problem, stack=stack.without_cost)
        return cls(light, g, stack.cost.kernel(F, G, stack.eps), log_d)

    def iterate(self, z: Array, count: int) -> tuple[Array, Array]:
        """Only without d."""
        problem, xp = self.problem, namespace(z)
        vs, rows = [xp.exp(by_measure(problem, z))], ProxDiv(problem.stack.a)
        # With this floor, a cell that no kernel sees stays where it is.
        floor = negligible(problem.mean(problem.stack.a)) * math.exp(-absorption_threshold(z))
        for _ in range(count):
            t = self.kernel.sweep(vs[-1], rows)[1] + floor
            barycenter = xp.exp(problem.mean(xp.log(t)))
            vs.append(barycenter / t)
        return xp.log(flat(xp.stack(vs, axis=-3))), flat(problem.say[..., None] * barycenter)

    def evaluate(self, z: Array) -> Point[Array]:
        problem, lib = self.problem, library(z)
        xp, k = lib.xp, problem.weights.shape[-1]
        log_v = problem.stacked(by_measure(problem, z))
        v = xp.exp(log_v)
        s, t = self.kernel.sweep(v, ProxDiv(problem.stack.a))
        sums = v * t
        barycenter = problem.mean(sums)
        # A measure without weight has no say, and no need to agree.
        residuals = problem.say * lib.total(xp.abs(sums[..., :k, :] - barycenter))[..., 0]
        error = lib.total(residuals)
        if self.log_d is not None:
            log_own = self.log_d + log_v[..., -1:, :] + log_of_positive(s[..., -1:, :])
            own = xp.exp(lib.at_most(log_own, absorption_threshold(z)))
            sums = xp.concat([sums[..., :k, :], own], axis=-2)
            error = error + lib.total(xp.abs(own - barycenter))[..., 0]
        floor = negligible(barycenter)
        residual = problem.step(xp.log(sums + floor))
        weight = problem.say[..., None] * barycenter
        return Point(
            flat(log_v[..., :k, :]), flat(residual), flat(weight), error, barycenter[..., 0, :]
        )

    def improves(self, old: Point[Array], new: Point[Array]) -> Array:
        return new.error < TOLERATED * old.error

    def next_potential(self, point: Point[Array], eps: Array) -> Array:
        """Keep d as it is. The iteration would be slow to smooth out the spikes of its powers."""
        problem = self.problem
        g = by_measure(problem, self.g + problem.eps * point.z)
        return flat(g + (eps / problem.eps - 1)[..., None] * (problem.mean(g) - problem.level))

    def result(self, point: Point[Array]) -> Array:
        return point.sums


def by_measure(problem: Barycentric, x: Array) -> Array:
    return namespace(x).reshape(x, (*problem.weights.shape, problem.stack.b.shape[-1]))


def flat(x: Array) -> Array:
    return namespace(x).reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


class Averaged(NamedTuple):
    barycenter: Array
    error: Array
    n_iter: Array
    g: Array  # (..., k x m)


def solve_barycenter(problem: Barycentric, *, options: Options) -> Averaged:
    stack, (*batch, k) = problem.stack, problem.weights.shape
    # Without d: the iteration would never smooth out the kinks of its interpolation.
    plain = tree_map(operator.itemgetter((*(slice(None) for _ in batch), slice(k), ...)), stack)
    coarse = layout_of(plain.cost) and coarsen(plain.cost, plain.a, plain.b, plain.eps, options.tol)
    if isinstance(coarse, CoarseGrid) and options.max_iter >= FEWEST_ITERATIONS:
        small = replace(problem, stack=coarsened(plain, coarse), level=0 * coarse.b[..., :1, :])
        g = solve_barycenter(small, options=coarse_options(coarse, options)).g
        g, eps = coarse.pooling.up(by_measure(small, g)), small.eps
    else:
        g = problem.level * plain.b
        eps = namespace(g).max(first_eps(plain, g), axis=-2)
    found = _run(problem, flat(g), eps, None, options)
    if options.progress:
        close_bar(found.error, problem.eps, options.tol)
    return found


def resume(
    problem: Barycentric, found: Averaged, limit: Array | None = None, *, options: Options
) -> Averaged:
    """Go on from ``found``, to a smaller tol or with another say for the measures."""
    return _run(problem, found.g, problem.eps, limit, options)


def _run(
    problem: Barycentric, g: Array, eps: Array, limit: Array | None, options: Options
) -> Averaged:
    stack = problem.stack
    # With d, plain iterations gain too little to be worth taking.
    plain = 0 if problem.debiased else plain_iterations(stack.cost, stack.b)
    method = Method(_Map.absorb, Anderson(), plain)
    state = begin(method, g, eps, problem.eps, stack.b[..., 0, :], options)
    if limit is not None:
        state = state._replace(schedule=state.schedule._replace(limit=limit))
    state = drive(method, problem, state, options)
    return Averaged(state.result, state.error, state.n_iter, state.g)


def debiasing_faults(
    problem: Barycentric, found: Averaged, *, options: Options
) -> tuple[Array, Array]:
    """How far the histogram moves if the solve goes on, in L1; and how much entropy it lacks.

    Debiasing undoes a blur. If that is wider than a cell, the error hardly sees the finest detail,
    and the minimiser itself may be a few spikes. An exact barycenter has at least the mean entropy
    of its measures (Agueh and Carlier, 2011).
    """
    lib, stack, k = library(found.g), problem.stack, problem.weights.shape[-1]
    xp, measures = lib.xp, stack.a[..., :k, :]
    mean = xp.broadcast_to(problem.mean(measures), stack.a.shape)
    blurs = (stack.eps > WIDE_BLUR * cost_to_a_neighbour(stack, mean))[..., 0, :]
    blurs = blurs & (found.error <= options.tol)

    def measured(_: object) -> tuple[Array, Array]:
        finer = options._replace(
            tol=max(options.tol / 100, min(options.tol / 3, 16 * ulp(mean))), progress=False
        )
        limit = xp.where(blurs, 3 * found.n_iter + FURTHER_STEPS, 1)
        moved = lib.total(
            xp.abs(resume(problem, found, limit, options=finer).barycenter - found.barycenter)
        )
        lack = lib.dot(problem.weights, _entropy(measures)[..., 0]) - _entropy(found.barycenter)
        return xp.where(blurs, moved, 0.0), xp.where(blurs, lack, 0.0)

    return lib.when(xp.any(blurs), measured, (xp.zeros_like(found.error),) * 2)


def _entropy(histogram: Array) -> Array:
    return -library(histogram).dot(histogram, log_of_positive(histogram))


def log_marginals(problem: Barycentric, g: Array) -> Array:
    """The logs of the stack's marginals over the cells' shares, however faint they are."""
    stack, k, g = problem.stack, problem.weights.shape[-1], problem.stacked(g)
    f = soft_transform(stack, g)
    partner = soft_transform(stack.transposed, f)
    if problem.debiased:
        partner = namespace(g).concat([partner[..., :k, :], f[..., k:, :]], axis=-2)
    return (g - partner) / stack.eps


def textbook_barycenter(problem: Barycentric, *, iters: int) -> Array:
    """``iters`` plain steps in the log domain, through which derivatives flow."""
    stack, k = problem.stack, problem.weights.shape[-1]
    lib = library(stack.a)

    def step(g: Array) -> Array:
        return g + problem.eps[..., None] * problem.step(log_marginals(problem, g))

    g = lib.repeat(iters - 1, step, problem.level * stack.b[..., :k, :])
    log_mean = problem.mean(log_marginals(problem, g))[..., 0, :]
    barycenter = lib.xp.exp(log_mean - lib.largest(lib.constant(log_mean)))
    return barycenter / lib.total(barycenter)
