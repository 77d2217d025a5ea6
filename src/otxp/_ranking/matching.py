"""The plan from a sample to its targets, and the averages that the operators read from it.

`SoftMatch` holds the entropic plan, and `HardMatch` its limit at eps = 0. `MeanTargets` is a faster
way to converged ranks, whose derivative has a closed form.

Masses are in units of ranks: the weights of the sample and of the targets both sum to its size. The
shares of a value are its row of the plan, scaled to sum to 1.
"""

import functools
import math
from typing import NamedTuple, cast

from .._backend import (
    Array,
    Local,
    Record,
    Shortcut,
    compiled,
    kept_within,
    library,
    matvec,
    may_differentiate,
    vecmat,
)
from .._compiled import run_detached
from .._core.arithmetic import log_of_masses, log_of_positive, safe_divide, smallest_factor
from .._core.cost import absorption_threshold
from .._core.problem import COLUMNS, ROWS, Coupling, Problem
from .._costs.cloud import between
from .._costs.dense import Matrix
from .._exact.line import monotone_plan
from .._sinkhorn.linear import DIRECT, FixedPoint, Jacobian
from .._sinkhorn.problem import Entropic, Focus, Options
from .._sinkhorn.run import run
from .sample import Sample, run_if_many

# A cost of more bytes than this is streamed, since a derivative holds several such matrices.
STREAM_ABOVE = 2e8


class Targets(NamedTuple):
    y: Array
    weights: Array
    descending: bool = False  # Whether y falls, so that the largest values go to the first targets.


class Settings(NamedTuple):
    eps: Array | None  # (..., 1), or None for the exact limit.
    options: Options
    iters: int | None

    @property
    def for_each_target(self) -> "Settings":
        """Ask for each target's mass to tol of its own size, however small that is."""
        return self._replace(options=self.options._replace(focus=Focus.COLUMNS))


def match(sample: Sample, targets: Targets, settings: Settings) -> "SoftMatch | HardMatch":
    if settings.eps is not None:
        return soft_match(sample, targets, settings)
    b = for_each_row(targets.weights, sample)
    return library(b).compiled(HardMatch.of, sample, b, descending=targets.descending)


def soft_match(sample: Sample, targets: Targets, settings: Settings) -> "SoftMatch":
    assert settings.eps is not None
    y, b = for_each_row(targets.y, sample), for_each_row(targets.weights, sample)
    problem = library(y).compiled(problem_on_line, sample.z, y, sample.weights, b, settings.eps)
    coupling, _ = run(problem, settings.options, settings.iters)
    return SoftMatch(coupling, sample, b, settings.iters is None)


def for_each_row(vector: Array, sample: Sample) -> Array:
    return library(vector).xp.broadcast_to(vector, (*sample.x.shape[:-1], vector.shape[-1]))


def problem_on_line(x: Array, y: Array, a: Array, b: Array, eps: Array) -> Entropic:
    """The problem with the cost (x - y)^2, and with the weights scaled to mass 1."""
    lib = library(x)
    a, b = a / lib.total(a), b / lib.total(b)
    stream = _is_streamed(x, y.shape[-1])
    cost = between(x[..., None], y[..., None], b, metric="sqeuclidean", stream=stream)
    # While tracing, an invalid row is NaN in x or y. The solver looks for that in the weights.
    a = a + 0 * lib.constant(x[..., :1] + y[..., :1])
    return Entropic.of(Problem.between(cost, a, b), eps)


def _is_streamed(x: Array, targets: int) -> bool:
    return bool(math.prod(x.shape) * targets * library(x).xp.finfo(x.dtype).bits / 8 > STREAM_ABOVE)


class SoftMatch(Record):
    """The entropic plan from a sample to targets with the weights ``b``."""

    static = ("converged",)
    coupling: Coupling
    sample: Sample
    b: Array
    converged: bool  # False after a fixed number of iterations.

    @compiled
    def at_sources(self, values: Array) -> Array:
        """For each value of the sample, the average of ``values`` over the targets it goes to."""
        return self.coupling.averages(values[..., None], side=ROWS)[..., 0]

    @compiled
    def at_targets(self) -> Array:
        """For each target, the average of the values that it gets."""
        if not self.converged:  # The paper's formula divides by b, and not by the column sums.
            totals = self.coupling.totals(self.sample.x[..., None], side=COLUMNS)[..., 0]
            return safe_divide(totals * self.sample.size, self.b)
        averages = self.coupling.averages
        return self.sample.averaged(lambda x: averages(x[..., None], side=COLUMNS)[..., 0])

    @compiled
    def shares(self) -> Array:
        row_sums = self.sample.weights / self.sample.size
        return safe_divide(self.coupling.plan(), row_sums[..., None])

    @compiled
    def log_shares(self) -> Array:
        rows = log_of_positive(self.sample.weights / self.sample.size)
        logs, lib = self.coupling.log_plan() - rows[..., None], library(rows)
        return logs - lib.at_least(lib.constant(logs), 0.0)  # Rounding may take one above 0.

    @compiled
    def potential(self) -> Array:
        """The potential f on the sample."""
        return self.coupling.potential(side=ROWS)


class HardMatch(Record):
    """The plan that keeps the values in order, and in which tied values share their targets.

    Its methods mean what those of `SoftMatch` do.
    """

    x: Array  # The sorted values.
    sorted_groups: Array  # For each of them, the number of its group of equal values.
    groups: Array  # The same for each value of the sample.
    upto_a: Array  # The running sums of the weights of the sorted values,
    upto_b: Array  # and of the targets.

    @classmethod
    def of(cls, sample: Sample, b: Array, *, descending: bool) -> "HardMatch":
        lib, n = library(b), sample.x.shape[-1]
        xp, wide = lib.xp, lib.floats(b)[1]
        order = xp.argsort(lib.constant(-sample.keys if descending else sample.keys), axis=-1)
        x, keys, a = (lib.take(x, order) for x in (sample.x, sample.keys, sample.weights))
        upto_a, upto_b = (xp.cumulative_sum(xp.astype(w, wide), axis=-1) for w in (a, b))
        changes = xp.astype(keys[..., 1:] != keys[..., :-1], order.dtype)
        sorted_groups = xp.cumulative_sum(changes, axis=-1, include_initial=True)
        # A scatter undoes the order faster than a second sort would.
        groups = lib.scatter_add(order, sorted_groups[..., None], n)[..., 0]
        return cls(x, sorted_groups, groups, upto_a, upto_b * (upto_a[..., -1:] / upto_b[..., -1:]))

    def _average(self, values: Array, index: Array, masses: Array, size: int) -> Array:
        """For each of ``size`` places, the weighted mean of the values whose ``index`` it is."""
        lib, dtype = library(values), self.x.dtype
        masses = masses / 2 ** self.x.shape[-1].bit_length()  # Exact, and then no sum overflows.
        terms = lib.xp.stack([masses * lib.xp.astype(values, masses.dtype), masses], axis=-1)
        sums = lib.scatter_add(index, terms, size)
        # Rounding could take an average of the largest floats to infinity, so it is clipped first.
        half = safe_divide(sums[..., 0], 2 * sums[..., 1])
        bound = float(lib.xp.finfo(dtype).max) / 2
        return lib.xp.astype(2 * kept_within(half, -bound, bound), dtype)

    @compiled
    def at_sources(self, values: Array) -> Array:
        take, n = library(values).take, self.x.shape[-1]
        rows, columns, masses = monotone_plan(self.upto_a, self.upto_b)
        averages = self._average(take(values, columns), take(self.sorted_groups, rows), masses, n)
        # The term 0 * x gives the result a derivative of 0. Without it, torch would have none.
        return take(averages + 0 * self.x, self.groups)

    @compiled
    def at_targets(self) -> Array:
        rows, columns, masses = monotone_plan(self.upto_a, self.upto_b)
        values = library(rows).take(self.x, rows)
        return self._average(values, columns, masses, self.upto_b.shape[-1])

    @compiled
    def shares(self) -> Array:
        lib, n, m = library(self.x), self.x.shape[-1], self.upto_b.shape[-1]
        xp = lib.xp
        rows, columns, masses = monotone_plan(self.upto_a, self.upto_b)
        flat = lib.take(self.sorted_groups, rows) * m + columns
        plan = xp.reshape(lib.scatter_add(flat, masses[..., None], n * m), (*flat.shape[:-1], n, m))
        shares = xp.astype(safe_divide(plan, lib.total(plan)), self.x.dtype) + 0 * self.x[..., None]
        return xp.take_along_axis(shares, self.groups[..., None], axis=-2)

    def log_shares(self) -> Array:
        return log_of_masses(self.shares())


class Line(NamedTuple):
    """Values z and increasing targets y, with weights of any mass. Targets of weight 0 are last."""

    z: Array
    y: Array
    a: Array
    b: Array
    eps: Array


class MeanTargets(NamedTuple):
    """Where the converged plan sends each value on average. Ranks are affine in these means.

    With the shares p, D_ij = p_ij (y_j - mean_i), and the Hessian H = diag(b) - p.T diag(a) p of
    the dual objective, the Jacobian of the means for the values z is

        (2 / eps) (diag(D y) - D H^-1 D.T diag(a)).

    So a backward pass needs only the shares, and no tape through the cost and the kernel.
    """

    means: Array
    shares: Array  # Transposed, (..., m, n).
    f: Array

    def potential(self) -> Array:
        return self.f


def match_for_means(
    sample: Sample, targets: Targets, settings: Settings
) -> MeanTargets | SoftMatch:
    """A converged match, as `MeanTargets` wherever their closed-form derivative serves.

    It does not serve while tracing, for a derivative with respect to anything but the values, or if
    the shares are too large to keep.
    """
    lib, eps = library(sample.z), settings.eps
    assert eps is not None
    others = sample.weights, targets.y, targets.weights, eps
    if may_differentiate(others) or _is_streamed(sample.z, targets.y.shape[-1]):
        return soft_match(sample, targets, settings)
    y, b = for_each_row(targets.y, sample), for_each_row(targets.weights, sample)
    line = Line(sample.z, y, sample.weights, b, lib.snapshot(eps))
    found = run_detached(mean_targets, line, options=settings.options)
    rule = functools.partial(_derivative_rule, settings.options)
    return found._replace(means=lib.with_derivative(rule, found.means, (line, found.shares)))


def _derivative_rule(
    options: Options, means: Array, inputs: tuple[Line, Array]
) -> Local[tuple[Line, Array]]:
    """A first derivative takes the closed form, and a higher one the solver's implicit rule."""

    def implicit(inputs: tuple[Line, Array]) -> Array:
        line = inputs[0]
        return _solved(line, options).averages(line.y[..., None], side=ROWS)[..., 0]

    def closed_form(cotangent: Array) -> tuple[Array]:
        return (run_detached(mean_targets_vjp, *inputs, means, cotangent, options=options),)

    return Local(implicit, Shortcut((inputs[0].z,), closed_form))


def _solved(line: Line, options: Options) -> Coupling:
    return run(problem_on_line(*line), options, None)[0]


def mean_targets(line: Line, *, options: Options) -> MeanTargets:
    limits = {"span": absorption_threshold(line.z), "tiny": smallest_factor(line.z)}
    if found := run_if_many("line.mean_targets", *line, values=line.z, tol=options.tol, **limits):
        return MeanTargets(*found)
    lib, coupling = library(line.z), _solved(line, options)
    logs = coupling.log_plan()  # The plan itself underflows in the row of a very light value.
    top = lib.xp.where(line.a[..., None] == 0, 0.0, lib.largest(logs))
    shares = lib.xp.exp(logs - top)
    shares = safe_divide(shares, lib.total(shares))
    return MeanTargets(matvec(shares, line.y), shares.mT, coupling.potential(side=ROWS))


def mean_targets_vjp(
    line: Line, shares: Array, means: Array, cotangent: Array, *, options: Options
) -> Array:
    """The gradient of <means, cotangent> for z, by the formula in `MeanTargets`."""
    arrays = line.y, line.a, line.eps, shares, means, cotangent
    found = run_if_many("line.mean_targets_vjp", *arrays, values=means, tol=options.tol)
    if found is not None:
        return cast(Array, found)
    lib, shares = library(means), shares.mT
    a, offsets = line.a / lib.total(line.a), line.y[..., None, :] - means[..., None]
    D, root = shares * offsets, lib.xp.sqrt(vecmat(a, shares))
    # The solver's linear system is H, divided on both sides by the roots of the column sums.
    inverse_root = safe_divide(lib.xp.astype(root > 0, root.dtype), root)
    jacobian = Jacobian(Matrix(shares), a, inverse_root, root)
    system = FixedPoint(root.shape[-1] <= DIRECT, options, for_weights=False, jacobian=jacobian)
    moves = inverse_root * system.solve(inverse_root * vecmat(cotangent, D))
    return (lib.dot(D, offsets)[..., 0] * cotangent - a * matvec(D, moves)) * (2 / line.eps)
