"""The barycenter on a fixed support, as a map for the Sinkhorn loop.

Each measure k has its own plan, with the potential g_k. Its row sums are the measure, and its
column sums must become the barycenter. The plain step moves all the column sums to their weighted
geometric mean, which keeps the weighted mean of the g_k at 0 (Benamou and others, 2015).

To debias, that mean is eps log d instead, and the barycenter must also equal d K d, the marginal of
a symmetric plan (Janati, Cuturi and Gramfort, 2020). That plan is stacked behind the measures'
plans as one more problem, so that one product with the kernel serves them all.

With rho, plan k's columns must sum to the part exp(-g_k / rho) of the barycenter, and its rows have
their usual relaxed update (Chizat and others, 2018). The parts have the weighted mean 1. So a soft
minimum of the g_k takes the place of their mean, and a power mean that of the geometric one. When
debiasing, it is still the mean of the column sums that must equal d K d.
"""

import math
import operator
from typing import ClassVar, NamedTuple, cast

from .._backend import Array, Record, library, namespace, replace, tree_map, ulp, vecmat
from .._core.arithmetic import (
    capped_exponent,
    log_of_positive,
    safe_divide,
    smallest_factor,
    soft_minimum,
)
from .._core.cost import Kernel, ProxDiv, absorption_threshold
from .._core.marginal import Relaxed
from .._costs.coarse import CoarseGrid, coarsen
from .._costs.grid import layout_of
from .._sinkhorn.acceleration import Anderson
from .._sinkhorn.loop import LONGEST_STEP, Method, Point, begin, drive, plain_iterations
from .._sinkhorn.problem import Entropic, Options
from .._sinkhorn.progress import close_bar
from .._sinkhorn.scaling import c_transform, negligible, soft_transform
from .._sinkhorn.solve import FEWEST_ITERATIONS, coarse_options, coarsened, first_eps

# A step is kept unless it raises the error by this factor. Even plain steps do not always lower it.
TOLERATED_RISE = 2.0
# The log of a ratio of two masses is known to about this many roundings.
MASS_ROUNDINGS = 4


class Barycentric(Record):
    """A checked problem with k measures on m cells."""

    stack: Entropic  # Its last batch axis has the measures, and then the symmetric problem if any.
    weights: Array  # (..., k)
    half_diagonal: Array  # (..., 1, m): C_jj / 2, the part of the mean potential not from d.
    error_weights: Array  # (..., k): how much each measure counts in the error. Usually `weights`.
    scale: Array | None = None  # (..., 1): with rho, the result's factor for the measures' masses.

    @property
    def eps(self) -> Array:
        return self.stack.eps[..., 0, :]

    @property
    def debiased(self) -> bool:
        return bool(self.stack.a.shape[-2] > self.weights.shape[-1])

    @property
    def rho(self) -> Array:
        """Of shape (..., 1, 1), as are the next two. Only a relaxed stack has them."""
        return cast(Relaxed, self.stack.target).rho[..., :1, :]

    @property
    def damping(self) -> Array:
        return self.rho / (self.rho + self.eps[..., None])

    @property
    def power(self) -> Array:
        """1 - damping, without the subtraction."""
        return self.eps[..., None] / (self.rho + self.eps[..., None])

    def mean(self, x: Array) -> Array:
        """The weighted mean over the measures, as (..., 1, m)."""
        terms = self.weights[..., None] * x[..., : self.weights.shape[-1], :]
        return namespace(x).sum(terms, axis=-2, keepdims=True)

    def soft_minimum(self, x: Array, temperature: Array, parts: Array | float = 1.0) -> Array:
        """Over the measures, as (..., 1, m). Their weights are multiplied by ``parts``."""
        return soft_minimum(x.mT, (self.weights[..., None] * parts).mT, temperature).mT

    def centre(self, g: Array) -> Array:
        """What the potentials (..., k, m) have in common: eps log d, or 0 without debiasing."""
        return self.soft_minimum(g, self.rho) if self.stack.relaxed else self.mean(g)

    def log_parts(self, g: Array) -> Array | None:
        """The log of the part of the barycenter that each plan must reach, if there is a rho."""
        return _capped((self.centre(g) - g) / self.rho) if self.stack.relaxed else None

    def stacked(self, g: Array, centre: Array | None = None) -> Array:
        """The measures' potentials (..., k, m), followed by eps log d if there is one.

        Without d, their `centre` is subtracted, since the loop's clipping need not keep it at 0.
        """
        centre = self.centre(g) if centre is None else centre
        return namespace(g).concat([g, centre], axis=-2) if self.debiased else g - centre

    def rows(self, F: Array) -> ProxDiv:
        """The update of the rows of a kernel that has absorbed F."""
        if not self.stack.relaxed:
            return ProxDiv(self.stack.a)
        lib, a, temperature = library(F), self.stack.a, self.rho + self.eps[..., None]
        # The bound keeps the huge F of a row without partners out of the derivatives.
        F = lib.at_most(F, 8 * absorption_threshold(F) * lib.constant(temperature))
        weights = a * lib.xp.exp(capped_exponent(-F / temperature, a))
        return ProxDiv(weights, lib.xp.broadcast_to(self.damping, self.stack.eps.shape))

    def step(self, log_sums: Array, log_parts: Array | None) -> tuple[Array, Array]:
        """The plain step in units of eps, from the logs of the stack's marginals.

        It also returns the log of the mean to which it moves the measures' column sums.
        """
        columns = log_sums[..., : self.weights.shape[-1], :]
        if log_parts is None:
            target = self.mean(columns)
            step = target - columns
        else:
            columns, parts = columns - log_parts, namespace(columns).exp(log_parts)
            target = -self.soft_minimum(-columns, 1 / self.power, parts)
            step = self.damping * (target - columns)
        if self.debiased:
            step = step + (target - log_sums[..., -1:, :]) / 2
        return step, target

    def histogram(self, log_mean: Array, log_d: Array) -> Array:
        """A relaxed, debiased barycenter. The mean column sums are its own plan's marginal."""
        return namespace(log_d).exp(self.damping * log_mean + self.power * log_d)


def _capped(log_parts: Array) -> Array:
    """Nothing bounds the part of a measure of weight 0, which must not overflow."""
    return library(log_parts).at_most(log_parts, 2 * absorption_threshold(log_parts))


class _Map(Record):
    """The iteration about the potentials g. Those of all measures form one vector, (..., k x m)."""

    # Where the barycenter is empty, potentials fall without end. That is no reason to raise eps.
    raises_eps_on_plateau: ClassVar[bool] = False
    problem: Barycentric
    g: Array
    kernel: Kernel
    rows: ProxDiv
    # These three hold at z = 0. The first needs a rho, and the others debiasing.
    log_parts: Array | None
    log_d: Array | None
    log_left: Array | None  # Turns the last kernel's row sums into d K d.

    @classmethod
    def absorb(cls, problem: Barycentric, g: Array, eps: Array) -> "_Map":
        xp, eps, each = namespace(g), eps[..., None], by_measure(problem, g)
        stack = replace(problem.stack, eps=xp.broadcast_to(eps, problem.stack.eps.shape))
        problem = replace(problem, stack=stack.without_cost)
        G = problem.stacked(each) + stack.eps * xp.log(stack.b)
        F = c_transform(stack, G)
        own = [x[..., -1:, :] / eps if problem.debiased else None for x in (G, G - F)]
        kernel = stack.cost.kernel(F, G, stack.eps)
        return cls(problem, g, kernel, problem.rows(F), problem.log_parts(each), *own)

    def iterate(self, z: Array, count: int) -> tuple[Array, Array]:
        """Plain iterations, which only a barycenter that is not debiased takes."""
        problem, xp = self.problem, namespace(z)
        vs = [xp.exp(by_measure(problem, z))]
        # With this floor, a cell whose sums all underflow keeps its potentials.
        floor = negligible(problem.mean(problem.stack.a)) * math.exp(-absorption_threshold(z))
        for _ in range(count):
            t = self.kernel.sweep(vs[-1], self.rows)[1] + floor
            if self.log_parts is None:
                wanted = xp.exp(problem.mean(xp.log(t)))
                vs.append(wanted / t)
            else:
                log_parts = _floored(xp.exp(self.log_parts), problem.mean(t), floor)
                vs.append(xp.exp(problem.step(xp.log(t), log_parts)[0]))
                wanted = vs[-1] * t
        iterates = xp.log(flat(library(z).stack(vs, axis=-3)))
        return iterates, flat(problem.error_weights[..., None] * wanted)

    def evaluate(self, z: Array) -> Point[Array]:
        problem, lib = self.problem, library(z)
        xp, k, (log_v, parts) = lib.xp, problem.weights.shape[-1], self._stacked(z)
        v = xp.exp(log_v)
        s, t = self.kernel.sweep(v, self.rows)
        sums = v * t
        columns, barycenter = sums[..., :k, :], problem.mean(sums)
        floor, wanted = negligible(barycenter), barycenter if parts is None else parts * barycenter
        # A measure of weight zero need not agree with the others.
        errors = vecmat(problem.error_weights, xp.abs(columns - wanted))[..., None, :]
        if self.log_left is not None:
            log_own = self.log_left + log_v[..., -1:, :] + log_of_positive(s[..., -1:, :])
            own = xp.exp(lib.at_most(log_own, absorption_threshold(z)))
            sums, errors = xp.concat([columns, own], axis=-2), errors + xp.abs(own - barycenter)
        log_parts = None if parts is None else _floored(parts, barycenter + floor, floor)
        residual, _ = problem.step(xp.log(sums + floor), log_parts)
        if parts is not None:
            residual = residual - _surplus(problem, columns, wanted)
            if self.log_d is not None:
                # Each cell's error counts in proportion to the result there.
                errors = safe_divide(errors, barycenter)
                barycenter = problem.histogram(xp.log(barycenter), self.log_d + log_v[..., -1:, :])
                errors = errors * barycenter
            errors = errors / lib.total(barycenter)
        weight, error = problem.error_weights[..., None] * wanted, lib.total(errors)[..., 0]
        return Point(
            flat(log_v[..., :k, :]), flat(residual), flat(weight), error, barycenter[..., 0, :]
        )

    def _stacked(self, z: Array) -> tuple[Array, Array | None]:
        """`Barycentric.stacked` for the move z; and the parts after that move."""
        problem, xp, z = self.problem, namespace(z), by_measure(self.problem, z)
        if self.log_parts is None:
            return problem.stacked(z), None
        temperature = problem.rho / problem.eps[..., None]
        centre = problem.soft_minimum(z, temperature, xp.exp(self.log_parts))
        parts = xp.exp(_capped(self.log_parts + (centre - z) / temperature))
        return problem.stacked(z, centre), parts

    def improves(self, old: Point[Array], new: Point[Array]) -> Array:
        return new.error < TOLERATED_RISE * old.error

    def next_potential(self, point: Point[Array], eps: Array) -> Array:
        """Keep d as eps falls. Keeping eps log d would raise d to a power, and leave spikes."""
        problem, lib, cooling = self.problem, library(eps), (eps / self.problem.eps - 1)[..., None]
        g = by_measure(problem, self.g + problem.eps * point.z)
        if problem.stack.relaxed:  # A stage may end before it has taken the step for `_surplus`.
            weight, residual = (by_measure(problem, x) for x in (point.weight, point.residual))
            shift = safe_divide(lib.dot(weight, residual), lib.total(weight))
            g = g + lib.xp.where(cooling < 0, problem.eps[..., None] * shift, 0.0)
        return flat(g + cooling * (problem.centre(g) - problem.half_diagonal))

    def result(self, point: Point[Array]) -> Array:
        return point.sums


def _surplus(problem: Barycentric, columns: Array, wanted: Array) -> Array:
    """By how much the constant in each g_k is still too high after a plain step, in units of eps.

    That constant sets the mass of plan k. Plain steps find it only at the rate eps / rho (Sejourne,
    Vialard and Peyre, 2022), so they are completed to Newton's step.
    """
    lib, tiny, noise = library(wanted), smallest_factor(wanted), MASS_ROUNDINGS * ulp(wanted)
    logs = lib.xp.log((lib.total(columns) + tiny) / (lib.total(wanted) + tiny))
    slope = problem.power * (1 + problem.damping) / problem.damping**3
    return lib.clip((logs - lib.clip(logs, -noise, noise)) / slope, -LONGEST_STEP, LONGEST_STEP)


def _floored(parts: Array, mean: Array, floor: Array) -> Array:
    """The logs of the parts, once ``floor`` has been added to all column sums and to their mean."""
    share = floor / mean
    return namespace(parts).log(parts * (1 - share) + share)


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


def step_in_logs(problem: Barycentric, g: Array) -> tuple[Array, Array]:
    """`Barycentric.step` from g (..., k, m), which is right even where the marginals underflow."""
    stack, k, G = problem.stack, problem.weights.shape[-1], problem.stacked(g)
    # The transform takes a mean over the cells, where a sum is wanted.
    f = soft_transform(stack, G) - stack.eps * math.log(g.shape[-1])
    partner = soft_transform(stack.transposed, problem.damping * f if stack.relaxed else f)
    if problem.debiased:
        partner = namespace(g).concat([partner[..., :k, :], f[..., k:, :]], axis=-2)
    return problem.step((G - partner) / stack.eps, problem.log_parts(g))


def unrolled_barycenter(problem: Barycentric, *, iters: int) -> Array:
    """``iters`` plain steps in the log domain, through which derivatives flow."""
    stack, k, eps = problem.stack, problem.weights.shape[-1], problem.eps[..., None]
    lib = library(stack.a)

    def step(g: Array) -> Array:
        return g + eps * step_in_logs(problem, g)[0]

    g = lib.repeat(iters - 1, step, problem.half_diagonal * stack.b[..., :k, :])
    log_mean = step_in_logs(problem, g)[1]
    if not stack.relaxed:
        barycenter = lib.xp.exp(log_mean - lib.largest(lib.constant(log_mean)))
        barycenter = barycenter / lib.total(barycenter)
    elif problem.debiased:
        barycenter = problem.histogram(log_mean, problem.centre(g) / eps)
    else:
        barycenter = lib.xp.exp(log_mean)
    return barycenter[..., 0, :]
