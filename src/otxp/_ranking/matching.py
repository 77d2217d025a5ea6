"""The mean target of each value under the converged plan, and its derivative in closed form.

Ranks are such means. With the shares p_ij of value i, D_ij = p_ij (y_j - mean_i), and the Hessian
H = diag(b) - p.T diag(a) p of the dual objective, their Jacobian for the values z is

    (2 / eps) (diag(D y) - D H^-1 D.T diag(a)).

So a backward pass needs only the shares, and no tape through the cost and the kernel.
"""

import functools
import math
from typing import NamedTuple

from .._backend import Array, Local, Record, Shortcut, compiled, library, namespace
from .._compiled import replaceable, run_detached
from .._core.arithmetic import log_of_masses, log_of_positive, safe_divide
from .._core.problem import COLUMNS, ROWS, Coupling, Problem
from .._costs.cloud import between
from .._costs.dense import Matrix
from .._exact.line import monotone_plan
from .._sinkhorn.linear import DIRECT, FixedPoint, Jacobian
from .._sinkhorn.problem import Entropic, Focus, Options
from .._sinkhorn.run import run
from .._validate.ranking import Sample

# A sample transported to targets, and the averages that are read from the plan.
#
# Masses are in units of ranks: the sample's weights and the targets' both sum to its count.

# A cost of more bytes than this is streamed: a derivative holds several matrices at once.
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


def match(sample: Sample, targets: Targets, how: Settings) -> "Soft | Hard":
    lib = library(sample.x)
    shape = (*sample.x.shape[:-1], targets.y.shape[-1])
    y, b = (lib.xp.broadcast_to(x, shape) for x in targets[:2])
    if how.eps is None:
        return lib.compiled(Hard.of, sample, b, descending=targets.descending)
    problem = lib.compiled(on_line, sample.z, y, sample.weights, b, how.eps)
    return Soft(run(problem, how.options, how.iters)[0], sample, b, how.iters is None)


def soft_match(sample: Sample, targets: Targets, how: Settings) -> "Soft":
    matching = match(sample, targets, how)
    assert isinstance(matching, Soft)
    return matching


def is_streamed(x: Array, targets: int) -> bool:
    return bool(math.prod(x.shape) * targets * library(x).xp.finfo(x.dtype).bits / 8 > STREAM_ABOVE)


def on_line(x: Array, y: Array, a: Array, b: Array, eps: Array) -> Entropic:
    """The problem with cost (x - y)^2 and weights of mass 1, whose a is NaN if x or y is."""
    lib = library(x)
    a, b = a / lib.total(a), b / lib.total(b)
    stream = is_streamed(x, y.shape[-1])
    cost = between(x[..., None], y[..., None], b, metric="sqeuclidean", stream=stream)
    return Entropic.of(Problem.between(cost, a + 0 * lib.constant(x[..., :1] + y[..., :1]), b), eps)


class Soft(Record):
    static = ("converged",)
    coupling: Coupling
    sample: Sample
    b: Array
    converged: bool

    @compiled
    def at_sources(self, values: Array) -> Array:
        """For each value of the sample, the average of ``values`` over the targets it goes to."""
        return self.coupling.averages(values[..., None], side=ROWS)[..., 0]

    @compiled
    def at_targets(self) -> Array:
        """For each target, the average of the values that it gets."""
        x = self.sample.x
        if not self.converged:
            totals = self.coupling.totals(x[..., None], side=COLUMNS)[..., 0]
            return safe_divide(totals * self.sample.size, self.b)
        averages = self.coupling.averages
        return self.sample.averaged(lambda x: averages(x[..., None], side=COLUMNS)[..., 0])

    @compiled
    def shares(self) -> Array:
        """The plan, with rows that sum to 1."""
        return safe_divide(
            self.coupling.plan(), (self.sample.weights / self.sample.size)[..., None]
        )

    @compiled
    def log_shares(self) -> Array:
        rows = log_of_positive(self.sample.weights / self.sample.size)
        logs, lib = self.coupling.log_plan() - rows[..., None], library(rows)
        return logs - lib.at_least(lib.constant(logs), 0.0)  # Rounding may take one above 0.

    @compiled
    def potential(self) -> Array:
        """The potential on the sample."""
        return self.coupling.potential(side=ROWS)


class Hard(Record):
    """The limit as eps falls: the order-keeping plan, in which tied values share their targets."""

    x: Array  # In order.
    places: Array  # For each value of the sample, the number of its group of ties.
    upto_a: Array
    upto_b: Array
    ties: Array  # The same, for each value in order.

    @classmethod
    def of(cls, sample: Sample, b: Array, *, descending: bool) -> "Hard":
        lib, n = library(b), sample.x.shape[-1]
        xp, wide = lib.xp, lib.floats(b)[1]
        order = xp.argsort(lib.constant(-sample.keys if descending else sample.keys), axis=-1)
        rows = sample.x, sample.keys, sample.weights
        x, keys, a = (xp.take_along_axis(x, order, axis=-1) for x in rows)
        upto_a, upto_b = (xp.cumulative_sum(xp.astype(w, wide), axis=-1) for w in (a, b))
        changes = xp.astype(keys[..., 1:] != keys[..., :-1], order.dtype)
        ties = xp.cumulative_sum(changes, axis=-1, include_initial=True)
        # Sorting a permutation inverts it, but so does one scatter.
        places = lib.scatter_add(order, ties[..., None], n)[..., 0]
        return cls(x, places, upto_a, upto_b * (upto_a[..., -1:] / upto_b[..., -1:]), ties)

    def _average(self, values: Array, index: Array, masses: Array, size: int) -> Array:
        lib = library(values)
        masses = masses / 2 ** self.x.shape[-1].bit_length()  # Exact, and then no sum overflows.
        terms = lib.xp.stack([masses * lib.xp.astype(values, masses.dtype), masses], axis=-1)
        sums = lib.scatter_add(index, terms, size)
        # Rounding could take an average of the largest floats past them.
        half, bound = (
            safe_divide(sums[..., 0], 2 * sums[..., 1]),
            lib.xp.finfo(self.x.dtype).max / 2,
        )
        return lib.xp.astype(2 * lib.kept_within(half, -float(bound), float(bound)), self.x.dtype)

    @compiled
    def at_sources(self, values: Array) -> Array:
        take = namespace(values).take_along_axis
        rows, columns, masses = monotone_plan(self.upto_a, self.upto_b)
        groups, n = take(self.ties, rows, axis=-1), self.x.shape[-1]
        averages = self._average(take(values, columns, axis=-1), groups, masses, n)
        # The derivative for x is 0, which is not the same as having none.
        return take(averages + 0 * self.x, self.places, axis=-1)

    @compiled
    def at_targets(self) -> Array:
        rows, columns, masses = monotone_plan(self.upto_a, self.upto_b)
        values = namespace(rows).take_along_axis(self.x, rows, axis=-1)
        return self._average(values, columns, masses, self.upto_b.shape[-1])

    @compiled
    def shares(self) -> Array:
        lib, n, m = library(self.x), self.x.shape[-1], self.upto_b.shape[-1]
        xp = lib.xp
        rows, columns, masses = monotone_plan(self.upto_a, self.upto_b)
        flat = xp.take_along_axis(self.ties, rows, axis=-1) * m + columns
        plan = xp.reshape(lib.scatter_add(flat, masses[..., None], n * m), (*flat.shape[:-1], n, m))
        shares = xp.astype(safe_divide(plan, lib.total(plan)), self.x.dtype) + 0 * self.x[..., None]
        return xp.take_along_axis(shares, self.places[..., None], axis=-2)

    def log_shares(self) -> Array:
        return log_of_masses(self.shares())


class Line(NamedTuple):
    """Values and increasing targets with weights of any mass. Targets of weight 0 come last."""

    z: Array
    y: Array
    a: Array
    b: Array
    eps: Array


class Means(NamedTuple):
    means: Array
    shares: Array  # (..., m, n). Those of a value sum to 1, unless it has no weight.
    f: Array

    def potential(self) -> Array:
        return self.f


def match_for_means(sample: Sample, targets: Targets, how: Settings) -> Means | Soft:
    """A converged match, which is the general one unless the closed form saves something.

    It does not under a compiler, for other derivatives, or if the plan is too large to keep.
    """
    lib, m = library(sample.z), targets.y.shape[-1]
    assert how.eps is not None
    others = sample.weights, targets.y, targets.weights, how.eps
    if lib.may_differentiate(others) or is_streamed(sample.z, m):
        return soft_match(sample, targets, how)
    y, b = (lib.xp.broadcast_to(x, (*sample.z.shape[:-1], m)) for x in targets[:2])
    line = Line(sample.z, y, sample.weights, b, lib.snapshot(how.eps))
    found = run_detached(solve_line, line, options=how.options)
    rule = functools.partial(_rule, how.options)
    return found._replace(means=lib.with_derivative(rule, found.means, (line, found.shares)))


def _rule(options: Options, means: Array, inputs: tuple[Line, Array]) -> Local[tuple[Line, Array]]:
    def general(inputs: tuple[Line, Array]) -> Array:
        line = inputs[0]
        return _coupling(line, options).averages(line.y[..., None], side=ROWS)[..., 0]

    def short(cotangent: Array) -> tuple[Array]:
        return (run_detached(pull_back, *inputs, means, cotangent, options=options),)

    return Local(general, Shortcut((inputs[0].z,), short))


def _coupling(line: Line, options: Options) -> Coupling:
    return run(on_line(*line), options, None)[0]


@replaceable("line.solve", lambda *_: 1, least=1)
def solve_line(line: Line, *, options: Options) -> Means:
    """The shares come from logarithms, since the plan of a very light value underflows."""
    lib, coupling = library(line.z), _coupling(line, options)
    logs = coupling.log_plan()
    top = lib.xp.where(line.a[..., None] == 0, 0.0, lib.largest(logs))
    shares = lib.xp.exp(logs - top)
    shares = safe_divide(shares, lib.total(shares))
    return Means(lib.matvec(shares, line.y), shares.mT, coupling.potential(side=ROWS))


@replaceable("line.pull", lambda *_: 1, least=1)
def pull_back(
    line: Line, shares: Array, means: Array, cotangent: Array, *, options: Options
) -> Array:
    """The gradient of <means, cotangent> for z."""
    lib, shares = library(means), shares.mT
    a, offsets = line.a / lib.total(line.a), line.y[..., None, :] - means[..., None]
    D, root = shares * offsets, lib.xp.sqrt(lib.vecmat(a, shares))
    right = safe_divide(lib.xp.astype(root > 0, root.dtype), root)
    jacobian = Jacobian(Matrix(shares), a, right, root)
    system = FixedPoint(root.shape[-1] <= DIRECT, options, for_weights=False, jacobian=jacobian)
    moves = right * system.solve(right * lib.vecmat(cotangent, D))
    return (lib.dot(D, offsets)[..., 0] * cotangent - a * lib.matvec(D, moves)) * (2 / line.eps)
