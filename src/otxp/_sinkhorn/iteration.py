"""The Sinkhorn iteration.

Given g, the best f is a soft minimum, f_i = -eps log sum_j b_j exp((g_j - C_ij) / eps), and
likewise g given f. With a kernel K = exp((F + G - C) / eps) built on G = g + eps log b, where F
holds the row minima of C - G, so that each row of K has the maximum 1, both are products:

    u = a / (K v),   v = b / (K.T u).

That is `Kernel.iterate`. The plan diag(u) K diag(v) has the right row sums before the second
division, so its error is that of its column sums, which `Sinkhorn.evaluate` measures at v = exp(z).
Through its `Update`, a relaxed side raises its factor to a power below 1; a bounded one caps it.
"""

from typing import ClassVar, NamedTuple, Self

from .._backend import Array, Record, library, namespace, replace, ulp
from .._core.arithmetic import log_of_positive
from .._core.cost import Kernel
from .._core.marginal import Ceiling, Update
from .._costs.sample import Sample
from .linear import Jacobian
from .loop import Point
from .problem import Entropic
from .scaling import Scaling, c_transform, negligible

# A step must gain this share of what a plain step is sure to gain, as in Armijo's rule. Any
# positive share ensures convergence.
SUFFICIENT = 0.1
# `Sinkhorn.floor` is added to both masses in a residual, which shortens the steps of any column
# whose target is within this factor of it. Such a column counts as too light for the kernel.
TOO_LIGHT = 1e3


class Weighted(NamedTuple):
    """A problem, with the weights of the norm in which the loop measures its error."""

    problem: Entropic
    residual_weights: Array  # What a unit of misplaced mass adds to the error, for each column.


class Sums(NamedTuple):
    """What `Sinkhorn.evaluate` has computed from the kernel."""

    s: Array  # K v
    columns: Array  # The column sums of the plan.
    targets: Array  # What the column sums should be.
    ceiling: Ceiling | None = None  # Only in partial transport.
    sample: Sample | None = None  # Only for the steps of `sampled`.


class Measured(NamedTuple):
    """A scaling, and how well the column sums of its plan meet their targets."""

    scaling: Scaling
    targets: Array
    residuals: Array  # The distance of each column's sum from its target.
    too_light: Array  # The columns whose sums the kernel cannot resolve.

    @classmethod
    def blank(cls, problem: Entropic) -> "Measured":
        """Arrays of the right shapes, which a compiled loop needs before its first step."""
        a, b = problem.a, problem.b
        return cls(Scaling(b, a, a, b, b, b, a), b, b, b > 0)


def absorbed(problem: Entropic, g: Array, eps: Array) -> Array:
    """The G on which the kernel about g is built."""
    return g + eps * namespace(g).log(problem.target.shares)


class Sinkhorn(Record):
    """The loop's `Map` for a problem with two marginals."""

    raises_eps_on_plateau: ClassVar[bool] = True
    problem: Entropic  # At the eps of this kernel, and without the cost.
    kernel: Kernel
    rows: Update
    columns: Update
    F: Array
    G: Array
    g: Array
    floor: Array  # Added to masses, so that an empty column has a residual of 0.
    too_light: Array  # The columns whose target is not far above the floor.
    residual_weights: Array

    @classmethod
    def absorb(cls, task: Weighted, g: Array, eps: Array, F: Array | None = None) -> Self:
        """A caller who has the row minima ``F`` of C - G saves a pass."""
        problem, G = replace(task.problem, eps=eps), absorbed(task.problem, g, eps)
        F = c_transform(problem, G) if F is None else F
        rows, columns = problem.source.as_rows(F, eps), problem.target.as_columns(g, eps)
        kernel, floor = problem.cost.kernel(F, G, eps), negligible(columns.shares)
        too_light = columns.shares <= TOO_LIGHT * floor
        problem, weights = problem.without_cost, task.residual_weights
        return cls(problem, kernel, rows, columns, F, G, g, floor, too_light, weights)

    def iterate(self, z: Array, count: int) -> tuple[Array, Array]:
        """The columns that are too light stay at z, since these iterations have no floor."""
        lib, rows, columns = library(z), self.rows, self.columns
        xp, stays = lib.xp, self.too_light[..., None, :]
        zs = xp.log(self.kernel.iterate(xp.exp(z), rows.proxdiv, columns.proxdiv, count=count))
        if self.problem.relaxed:  # Its iterations also add a constant to z, which changes no plan.
            zs = zs - lib.matmul(xp.where(stays, 0.0, zs), columns.shares[..., None])
        return xp.where(stays, z[..., None, :], zs), columns.shares

    def evaluate(self, z: Array) -> Point[Sums]:
        """In a balanced problem, `damped` and `normalised` do nothing, and the targets are b."""
        lib = library(z)
        xp = lib.xp
        v = xp.exp(self.columns.damped(z))
        s, t = self.rows.sweep(self.kernel, v)  # s = K v, and t = K.T (a / s).
        targets, ceiling = self.columns.column_targets(z, columns := v * t, self.floor)
        columns = self.rows.normalised(columns, targets)
        weight = targets + self.floor
        residual = xp.log(weight / (columns + self.floor))
        error = lib.dot(self.residual_weights, xp.abs(columns - targets))
        return Point(z, residual, weight, error, Sums(s, columns, targets, ceiling))

    def improves(self, old: Point[Sums], new: Point[Sums]) -> Array:
        """Whether the dual objective <a, f> + <b, g> has gained enough, allowing for rounding.

        The gain is computed from ratios of row sums. In float32, rounding would swamp a difference
        of two objectives.
        """
        lib, rows, columns = library(new.z), self.rows, self.columns
        xp = lib.xp
        # This floor only keeps an empty row from giving 0 / 0. Other sums are far above it.
        floor = xp.finfo(new.z.dtype).smallest_normal
        dz, df = new.z - old.z, xp.log((old.sums.s + floor) / (new.sums.s + floor))
        gain = rows.gain_of_rows(old.sums.s, df)
        gain = gain + columns.gain_of_columns(old.sums.targets, old.z, dz)
        wanted = SUFFICIENT * columns.damped(old.residual) - 2 * ulp(dz) * xp.abs(dz)
        return gain + 2 * ulp(dz) >= lib.dot(old.weight, wanted)

    def result(self, point: Point[Sums]) -> Measured:
        eps, w = self.problem.eps, self.columns.damped(point.z)
        log_s = log_of_positive(point.sums.s)
        # A column without weight has G = -inf, and any beta will do for it.
        b = self.problem.target.shares
        beta = namespace(b).where(b > 0, b, 1.0)
        # If the error is NaN, this makes every result of that problem NaN too.
        w = w + 0 * point.error
        scaling = Scaling(self.g + eps * w, self.F - eps * log_s, self.F, self.G, beta, w, log_s)
        columns, targets = point.sums.columns, point.sums.targets
        too_light = self.too_light if self.problem.balanced else targets <= TOO_LIGHT * self.floor
        return Measured(scaling, targets, namespace(b).abs(columns - targets), too_light)

    def next_potential(self, point: Point[Sums], eps: Array) -> Array:
        problem = self.problem
        g = problem.recentred(self.F, self.g + problem.eps * self.columns.damped(point.z))
        xp, moved = namespace(g), problem.target.at_new_eps(g, problem.eps, eps)
        # A column that is too light may be above its best potential already. Raised further, it
        # could draw whole rows.
        return xp.where(self.too_light, xp.minimum(moved, g), moved) if problem.relaxed else moved

    def jacobian(self, point: Point[Sums]) -> Jacobian:
        xp, (s, columns, _, ceiling, _) = namespace(point.z), point.sums
        scale = xp.sqrt(columns + self.floor)
        return Jacobian.of(
            self.kernel,
            s,
            self.rows.linearize(s),
            None if ceiling is None else ceiling.free,
            right=xp.exp(self.columns.damped(point.z)) / scale,
            scale=scale,
            damping=self.problem.contraction,
        )
