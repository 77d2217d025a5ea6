"""The Sinkhorn iteration.

Given g, the best f is a soft minimum, f_i = -eps log sum_j b_j exp((g_j - C_ij) / eps), and
likewise g given f. With a kernel K = exp((F + G - C) / eps) built on G = g + eps log b, where F
takes out each row's maximum, both are products:

    u = a / (K v),   v = b / (K.T u).

That is `plain_step`. The plan diag(u) K diag(v) has the right row sums before the second
division, so its error is that of its column sums, which `Sinkhorn.evaluate` measures at v = exp(z).
Through its `Update`, a relaxed side raises its factor to a power below 1; a bounded one caps it.
"""

from typing import ClassVar, NamedTuple, Self, cast

from .._arrays import Array, Record, library, namespace, replace, ulp
from .._core.filling import pooled
from .._core.kernel import Kernel, Weigh, log_of_positive, over
from .._core.marginal import Openings, Update
from .driver import Iterate
from .problem import Entropic
from .scaling import Scaling, c_transform, negligible

# A step must gain this share of what a plain step is sure to gain. Any share ensures convergence.
SUFFICIENT = 0.1


class Task(NamedTuple):
    problem: Entropic
    stakes: Array  # What a unit of misplaced mass adds to the error, for each column.


class Sums(NamedTuple):
    s: Array  # K v
    columns: Array
    demand: Array  # What the column sums should be.
    openings: Openings | None = None


class Found(NamedTuple):
    scaling: Scaling
    columns: Array
    demand: Array

    @property
    def miss(self) -> Array:
        return namespace(self.demand).abs(self.columns - self.demand)


def plain_step(kernel: Kernel, rows: Update, columns: Update, y: Array) -> tuple[Array, Array]:
    """The next y, which is v unless the columns are relaxed; and the row sums K v of this one."""
    s, t = rows.sweep(kernel, columns.scaling(y))
    return Weigh(columns.shares)(t), s


class Sinkhorn(Record):
    reheats: ClassVar[bool] = True
    problem: Entropic  # At the eps of this kernel, and without the cost.
    kernel: Kernel
    rows: Update
    columns: Update
    F: Array
    G: Array
    g: Array
    floor: Array  # Added to masses, so that a column of none has a residual of none.
    stakes: Array

    @classmethod
    def absorb(cls, task: Task, g: Array, eps: Array) -> Self:
        problem = replace(task.problem, eps=eps)
        G = g + eps * namespace(g).log(problem.target.shares)
        F = c_transform(problem, G)
        rows, columns = problem.source.as_rows(F, eps), problem.target.as_columns(g, eps)
        kernel, floor = problem.cost.kernel(F, G, eps), negligible(columns.shares)
        return cls(problem.without_cost, kernel, rows, columns, F, G, g, floor, task.stakes)

    def step(self, y: Array) -> Array:
        """One plain iteration on y = exp(z)."""
        return plain_step(self.kernel, self.rows, self.columns, y)[0]

    def without_drift(self, zs: Array) -> Array:
        """Several z (..., k, m) less their means, which relaxed steps move and no plan feels."""
        if self.problem.balanced:
            return zs
        return zs - library(zs).matmul(zs, self.columns.shares[..., None])

    def evaluate(self, z: Array) -> Iterate[Sums]:
        lib = library(z)
        xp = lib.xp
        v = xp.exp(self.columns.damped(z))
        s, t = self.rows.sweep(self.kernel, v)
        demand, openings = self.columns.wanted(z, columns := v * t, self.floor)
        columns = self.rows.normalised(columns, demand)
        weight = demand + self.floor
        residual = xp.log(weight / (columns + self.floor))
        error = lib.dot(self.stakes, xp.abs(columns - demand))
        return Iterate(z, residual, weight, error, Sums(s, columns, demand, openings))

    def improves(self, old: Iterate[Sums], new: Iterate[Sums]) -> Array:
        """Judge by the dual objective <a, f> + <b, g>, as far as rounding can tell.

        Its change is taken from ratios: a difference of objectives would drown in float32.
        """
        lib, rows, columns = library(new.z), self.rows, self.columns
        xp = lib.xp
        # A row's sum is 0, if it is empty, or else far above the floor.
        floor = xp.finfo(new.z.dtype).smallest_normal
        dz, df = new.z - old.z, xp.log((old.extra.s + floor) / (new.extra.s + floor))
        gain = rows.gain_of_rows(old.extra.s, df)
        gain = gain + columns.gain_of_columns(old.extra.demand, old.z, dz)
        rounding = 2 * ulp(gain) * (1 + xp.abs(dz))
        return gain >= lib.dot(old.weight, SUFFICIENT * columns.damped(old.residual) - rounding)

    def result(self, point: Iterate[Sums]) -> Found:
        eps, w = self.problem.eps, self.columns.damped(point.z)
        log_s = log_of_positive(point.extra.s)
        g, softmin, b = self.g + eps * w, self.F - eps * log_s, self.problem.target.shares
        return Found(Scaling(g, softmin, self.F, self.G, b, w, log_s), *point.extra[1:3])

    def next_potential(self, point: Iterate[Sums], eps: Array) -> Array:
        problem = self.problem
        g = problem.recentred(self.F, self.g + problem.eps * self.columns.damped(point.z))
        return problem.target.cooled(g, problem.eps, eps)

    def jacobian(self, point: Iterate[Sums]) -> tuple[Array, Array]:
        """The plain step's Jacobian J, made symmetric as diag(d) J diag(1 / d); and d.

        That is W.T W with W = P / sqrt(row sums x column sums). Its top eigenvector d stands for
        a constant added to g, which changes no plan, and is taken out.
        """
        lib = library(point.z)
        left, right, d = self._normalisers(point)
        top = self.rows.damped(self.columns.damped(d / lib.dot(d, d)))
        gram = self.kernel.gram(left, right)
        if (openings := point.extra.openings) is not None:  # Each side's free points act as one.
            row, scale = self._free_row(point, right), d[..., None, :]
            gram = (gram + row[..., :, None] * row[..., None, :]) / scale
            gram = (pooled(gram, scale**2, openings.free[..., None, :]) * scale).mT
        return gram - top[..., :, None] * d[..., None, :], d

    def jacobian_diagonal(self, point: Iterate[Sums]) -> Array:
        left, right, _ = self._normalisers(point)
        diagonal = self.kernel.gram_diagonal(left, right)
        if (openings := point.extra.openings) is None:
            return diagonal
        diagonal = diagonal + self._free_row(point, right) ** 2
        return namespace(right).where(openings.free, 0.0, diagonal)

    def _free_row(self, point: Iterate[Sums], right: Array) -> Array:
        """The row of W that stands for all the free ones."""
        lib, s = library(right), point.extra.s
        rows = lib.xp.where(cast(Array, self.rows.free(s)), self.rows.row_sums(s), 0.0)
        return over(right * self.kernel.columns(over(rows, s)), lib.xp.sqrt(lib.total(rows)))

    def _normalisers(self, point: Iterate[Sums]) -> tuple[Array, Array, Array]:
        sums, xp = point.extra, namespace(point.z)
        d = xp.sqrt(sums.columns + self.floor)
        rows = self.rows.damped(self.columns.damped(self.rows.row_sums(sums.s)))
        if (free := self.rows.free(sums.s)) is not None:
            rows = xp.where(free, 0.0, rows)
        return over(xp.sqrt(rows), sums.s), xp.exp(self.columns.damped(point.z)) / d, d
