"""Steps that solve a sparse sample of a streamed problem, so that few passes visit all pairs.

Each pass also draws a sample of its kernel. The sample's plan has the true row sums, but its column
sums are off by the noise of the draw. So the columns' weights are put off by the same factors. The
sampled problem then asks for the relative change of each column sum that the true one asks for, and
its solution is the loop's next step. The noise spoils only a share of that change, which vanishes
at the true solution.

The loop tests each step by a pass, as it tests those of any accelerator. So a poor sample can cost
time, but never accuracy.
"""

import functools
from typing import NamedTuple, Self

from .._backend import Array, Record, library, namespace, replace, ulp
from .._core.cost import Kernel, ProxDiv
from .._core.marginal import Fixed
from .._core.statistics import may_forbid
from .._costs.sample import SIZE, Mixture, Pass, offers_sample, sweep_and_draw
from .._costs.streamed import Streamed
from .accuracy import REACHABLE
from .iteration import Measured, Sinkhorn, Sums, Weighted, absorbed
from .loop import Accelerator, AnyPoint, Method, Point, climb
from .problem import Entropic, Focus, Options
from .repair import unsettled_columns

# The sampled problem is solved to this share of the true error, which is about what the noise
# leaves anyway. A sample of twice the least size leaves about a quarter of that.
SHARE_OF_ERROR = 0.02
# It usually takes 5 to 20 steps. This many take about a pass on the smallest problem with a sample.
MOST_STEPS = 60
# The damping is at least this share of the error. More would hold back long steps.
LEAST_DAMPING = 1e-4
# A rejected step multiplies the damping by TIGHTEN and raises it to at least FIRST_DAMPING, so the
# plain step follows three rejections. An accepted step multiplies it by RELAX.
FIRST_DAMPING, TIGHTEN, RELAX = 0.02, 8.0, 0.4
# Steps are careful while rejections keep the damping above this. Care slows an easy problem.
CAREFUL_ABOVE = 1e-3


def method_for(
    problem: Entropic, kind: type[Sinkhorn], usual: Method[Weighted], options: Options
) -> Method[Weighted]:
    """The ``usual`` method for the map ``kind``, or one that applies it to samples of the cost."""
    if not offers_sample(problem.cost):
        return usual
    steps = SampledSteps(usual.accelerator, Options(options.tol, MOST_STEPS))
    absorb = functools.partial(Sampled.absorb, kind)
    method = Method(absorb, steps, 0, usual.stale_error, long_steps=True)
    if options.focus is not Focus.VALUE:
        return method
    return method._replace(wants_another=functools.partial(_leaves_heavy_columns_off, options.tol))


def _leaves_heavy_columns_off(tol: float, iteration: "Sampled", point: Point[Sums]) -> Array:
    """Whether `repair` would be needed for columns that one more step is likely to put right.

    A sample leaves its error in few columns. Their repair would take tens of passes.
    """
    problem, found = iteration.exact.problem, iteration.result(point)
    lib, m = library(point.z), point.z.shape[-1]
    off = unsettled_columns(problem, found, tol) & (found.residuals > tol / m)
    return lib.xp.any(off, axis=-1, keepdims=True)


class _Swept(Kernel):
    """Hands the results of `sweep_and_draw` to the map's `evaluate`, to spare it the same pass.

    It ignores the v that it is given, so it must be asked only for the v of that pass.
    """

    kernel: Kernel
    s: Array
    t: Array

    def times(self, v: Array) -> Array:
        return self.s[..., None]

    def transposed_times(self, u: Array) -> Array:
        return self.kernel.transposed_times(u)

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        return self.s, self.t


class Sampled(Record):
    """The loop's `Map`: another one, whose points also hold a sample of the kernel."""

    exact: Sinkhorn
    cost: Streamed
    first: Pass | None  # The pass at z = 0, if it was taken while the kernel was built.

    @classmethod
    def absorb(cls, kind: type[Sinkhorn], task: Weighted, g: Array, eps: Array) -> Self:
        """Build the kernel about g. If the rows are fixed, the pass for F is also the first sweep.

        That works because their update divides by each row's own sum, whatever its F is. A compiled
        loop could not tell when to use that sweep.
        """
        cost, source = task.problem.cost, task.problem.source
        assert isinstance(cost, Streamed)
        if not isinstance(source, Fixed) or may_forbid(cost) or library(g).traces:
            return cls(kind.absorb(task, g, eps), cost, None)
        G, v = absorbed(task.problem, g, eps), namespace(g).ones_like(g)
        first = sweep_and_draw(cost, None, G, eps, v, ProxDiv(source.shares))
        return cls(kind.absorb(task, g, eps, first.F), cost, first)

    @property
    def raises_eps_on_plateau(self) -> bool:
        return self.exact.raises_eps_on_plateau

    def evaluate(self, z: Array) -> Point[Sums]:
        lib, exact, found = library(z), self.exact, self.first
        if found is None or not lib.known(z == 0):
            v, eps = lib.xp.exp(exact.columns.damped(z)), exact.problem.eps
            found = sweep_and_draw(self.cost, exact.F, exact.G, eps, v, exact.rows.proxdiv)
        point = replace(exact, kernel=_Swept(exact.kernel, found.s, found.t)).evaluate(z)
        return point._replace(sums=point.sums._replace(sample=found.sample))

    def improves(self, old: Point[Sums], new: Point[Sums]) -> Array:
        return self.exact.improves(old, new)

    def next_potential(self, point: Point[Sums], eps: Array) -> Array:
        return self.exact.next_potential(point, eps)

    def result(self, point: Point[Sums]) -> Measured:
        return self.exact.result(point)

    def sparse(self, point: Point[Sums], damping: Array, careful: Array) -> Sinkhorn:
        """The map of the sampled problem. Its z is the step from ``point``.

        Each row spreads the share ``damping`` of its mass over all columns. So the problem has a
        plan, and a column that no row has drawn takes the plain step, as all do at a damping of 1.

        If ``careful``, the rows also spread whatever mass a column lacks in the sample. A light
        column may get much of its mass from a heavy row that has not drawn it, and would overshoot.
        """
        lib, exact, (s, columns, _, _, sample) = library(damping), self.exact, point.sums
        assert sample is not None
        g = exact.g + exact.problem.eps * exact.columns.damped(point.z)
        moved = replace(exact, columns=exact.columns.moved(point.z), g=g)

        def spreading(masses: Array, share: Array) -> tuple[Sinkhorn, Array]:
            sparse = replace(moved, kernel=Mixture.of(sample, s, masses, share))
            return sparse, sparse.evaluate(lib.xp.zeros_like(g)).sums.columns

        sparse, drawn = spreading(columns, damping)
        if not lib.known(~careful):
            lacking = lib.xp.where(careful, lib.at_least(columns - drawn, 0.0), 0.0)
            share = lib.at_most(damping + lib.total(lacking), 1.0)
            sparse, drawn = spreading(damping * columns + lacking, share)
        noise = (drawn + exact.floor) / (columns + exact.floor)
        return replace(sparse, columns=sparse.columns.reweighted(noise))


class SampledSteps(NamedTuple):
    """The loop's `Accelerator` for a `Sampled` map. Its memory is the damping."""

    inner: Accelerator  # It solves the sampled problem.
    options: Options
    refresh_every: int | None = None

    def begin(self, g: Array) -> Array:
        return namespace(g).zeros_like(g[..., :1])

    def propose(self, iteration: Sampled, memory: Array, point: AnyPoint) -> tuple[Array, Array]:
        lib, eps = library(memory), iteration.exact.problem.eps
        damping = lib.clip(LEAST_DAMPING * point.error, memory, 1.0)
        share = SHARE_OF_ERROR * (SIZE / point.sums.sample.shares.shape[-1]) ** 2
        tol = lib.at_least(share * point.error, REACHABLE * ulp(eps))
        sparse = iteration.sparse(point, damping, careful=memory > CAREFUL_ABOVE)
        step = climb(self.inner, sparse, lib.xp.zeros_like(point.z), eps, tol, self.options).z
        return lib.xp.where(damping >= 1, point.residual, step), damping >= 1

    def learn(self, memory: Array, old: AnyPoint, new: AnyPoint, accepted: Array) -> Array:
        """A short step that leaves the error as high counts as rejected.

        The objective's rounding can hide its loss. And the step is 0 if all the error lies in
        columns that no row has drawn.
        """
        lib = library(memory)
        is_long = lib.largest(lib.xp.abs(new.z - old.z)) > 1
        helped = accepted & (is_long | (new.error < old.error))
        return lib.xp.where(helped, RELAX * memory, lib.clip(TIGHTEN * memory, FIRST_DAMPING, 1.0))

    def refresh(self, iteration: Sampled, memory: Array, point: AnyPoint) -> Array:
        return memory
