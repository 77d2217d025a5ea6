"""The barycenter's fixed point (Benamou and others, 2015; Janati, Cuturi and Gramfort, 2020).

Each measure has its own plan, whose rows are exact and whose column sums c_k must all become the
barycenter. The plain step moves each to their weighted geometric mean. That keeps the weighted sum
of the potentials g_k at 0. To debias, that sum is eps log d instead, and the barycenter must also
be the marginal d K d of a symmetric plan. It is stacked behind the measures as one more problem.
"""

import operator
from typing import ClassVar, NamedTuple, cast

from .._arrays import Array, Record, library, namespace, replace, tree_map, ulp
from .._core.cost import Coarser
from .._core.kernel import Kernel, Weigh, log_of_positive, reach
from .acceleration import Anderson
from .defaults import cost_to_a_neighbour
from .driver import Iterate, Run, begin, drive
from .problem import Entropic
from .progress import close_bar
from .rounds import take_rounds
from .scaling import c_transform, negligible, soft_transform
from .start import POOLED_STOP, first_eps_for, pooled
from .stopping import Stopping
from .thin import AIM, budget, is_near, thin_steps_pay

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

    def step(self, y: Array) -> Array:
        """One plain iteration without d, on y = exp(z)."""
        t, mean = self.reached(y)
        return flat(mean / t)

    def reached(self, y: Array) -> tuple[Array, Array]:
        """K.T u for each measure, and their geometric mean, which is the next barycenter."""
        problem, xp = self.problem, namespace(y)
        _, t = self.kernel.sweep(by_measure(problem, y), Weigh(problem.stack.a))
        return t, xp.exp(problem.mean(xp.log(t)))

    def without_drift(self, zs: Array) -> Array:
        return zs

    def evaluate(self, z: Array) -> Iterate[Array]:
        problem, lib = self.problem, library(z)
        xp, k = lib.xp, problem.weights.shape[-1]
        log_v = problem.stacked(by_measure(problem, z))
        v = xp.exp(log_v)
        s, t = self.kernel.sweep(v, Weigh(problem.stack.a))
        sums = v * t
        barycenter = problem.mean(sums)
        # A measure without weight has no say, and no need to agree.
        misses = problem.say * lib.total(xp.abs(sums[..., :k, :] - barycenter))[..., 0]
        error = lib.total(misses)
        if self.log_d is not None:
            log_own = self.log_d + log_v[..., -1:, :] + log_of_positive(s[..., -1:, :])
            own = xp.exp(lib.at_most(log_own, reach(z)))
            sums = xp.concat([sums[..., :k, :], own], axis=-2)
            error = error + lib.total(xp.abs(own - barycenter))[..., 0]
        floor = negligible(barycenter)
        residual = problem.step(xp.log(sums + floor))
        weight = problem.say[..., None] * barycenter
        return Iterate(
            flat(log_v[..., :k, :]), flat(residual), flat(weight), error, barycenter[..., 0, :]
        )

    def improves(self, old: Iterate[Array], new: Iterate[Array]) -> Array:
        return new.error < TOLERATED * old.error

    def next_potential(self, point: Iterate[Array], eps: Array) -> Array:
        """Keep d as it is. The iteration would be slow to smooth out the spikes of its powers."""
        problem = self.problem
        g = by_measure(problem, self.g + problem.eps * point.z)
        return flat(g + (eps / problem.eps - 1)[..., None] * (problem.mean(g) - problem.level))

    def result(self, point: Iterate[Array]) -> Array:
        return point.extra


def by_measure(problem: Barycentric, x: Array) -> Array:
    return namespace(x).reshape(x, (*problem.weights.shape, problem.stack.b.shape[-1]))


def flat(x: Array) -> Array:
    return namespace(x).reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


class Averaged(NamedTuple):
    barycenter: Array
    error: Array
    n_iter: Array
    g: Array  # (..., k x m)


def solve_barycenter(problem: Barycentric, *, stop: Stopping) -> Averaged:
    # With d, plain steps are slow and seldom get there. Such a try costs more than it saves.
    thin = thin_steps_pay(problem.stack, stop) and not problem.debiased
    found = _by_thin_steps(problem, stop) if thin else None
    if found is None or not library(found.error).known(found.error <= stop.tol):
        run = _run(problem, stop)
        found = Averaged(run.result, run.error, run.n_iter, run.g)
    if stop.progress:
        close_bar(found.error, problem.eps, stop.tol)
    return found


def _by_thin_steps(problem: Barycentric, stop: Stopping) -> Averaged:
    lib, eps = library(problem.weights), problem.eps
    iteration = _Map.absorb(problem, flat(problem.level * problem.stack.b), eps)
    _, rough = iteration.reached(lib.xp.ones_like(iteration.g))
    weight = flat(problem.weights[..., None] * (rough / lib.total(rough)))
    rounds = take_rounds(iteration, weight, lib.xp.full_like(eps, AIM * stop.tol), 0, budget(stop))
    point = iteration.evaluate(rounds.z)
    error = lib.xp.where(is_near(point.z), point.error, lib.xp.inf)
    return Averaged(point.extra, error, rounds.n_iter + 2, iteration.g + eps * point.z)


def _run(problem: Barycentric, stop: Stopping) -> Run[Array]:
    stack, (*batch, k) = problem.stack, problem.weights.shape
    if stack.cost.pooling:
        # Without d: the iteration would never smooth out the kinks of its interpolation.
        plain = tree_map(operator.itemgetter((*(slice(None) for _ in batch), slice(k), ...)), stack)
        pooling = cast(Coarser, plain.cost.pooling)
        coarse = pooled(plain, pooling)
        small = Barycentric(coarse, problem.weights, 0 * coarse.b[..., :1, :], problem.say)
        run = _run(small, POOLED_STOP)
        g, first_eps = pooling.up(by_measure(small, run.g)), small.eps
    else:
        g = problem.level * stack.b[..., :k, :]
        first_eps = namespace(g).max(first_eps_for(stack), axis=-2)
    run = begin(Anderson(), flat(g), first_eps, problem.eps, stack.b[..., 0, :], stop)
    return drive(_Map.absorb, Anderson(), problem, run, stop)


def resume(
    problem: Barycentric, found: Averaged, limit: Array | None = None, *, stop: Stopping
) -> Averaged:
    """Go on from ``found``, to a smaller tol or with another say for the measures."""
    run = begin(Anderson(), found.g, problem.eps, problem.eps, found.barycenter, stop)
    if limit is not None:
        run = run._replace(schedule=run.schedule._replace(limit=limit))
    run = drive(_Map.absorb, Anderson(), problem, run, stop)
    return Averaged(run.result, run.error, run.n_iter, run.g)


def debiasing_faults(
    problem: Barycentric, found: Averaged, *, stop: Stopping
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
    blurs = blurs & (found.error <= stop.tol)

    def measured(_: object) -> tuple[Array, Array]:
        finer = stop._replace(
            tol=max(stop.tol / 100, min(stop.tol / 3, 16 * ulp(mean))), progress=False
        )
        limit = xp.where(blurs, 3 * found.n_iter + FURTHER_STEPS, 1)
        moved = lib.total(
            xp.abs(resume(problem, found, limit, stop=finer).barycenter - found.barycenter)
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
