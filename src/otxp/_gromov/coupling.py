"""A stationary plan, and all that is read from it.

The plan is that of a transport problem on the gradient, which serves most members. The objective is
stationary in the plan, so its derivative takes the plan for a constant. No other member's may, and
asking for one raises.
"""

import operator
from collections.abc import Callable

import numpy as np

from .._backend import Array, library, recast, replace, tree_map
from .._backend.tree import T
from .._compiled import run_detached
from .._core.problem import COLUMNS, ROWS, Coupling, Problem, Transposed
from .._costs.dense import Dense
from .._costs.lattice import FINEST, Lattice
from .._costs.metrics import factors
from .._costs.streamed import Quadratic
from .._errors import without_derivative
from .._exact.coupling import ExactCoupling
from .._sinkhorn.coupling import Converged
from .problem import Gromov, Terms, energy_of_entries, inner

ADVICE = "Only its value has one, of the first order. Use that, or stop the gradient here."
# An energy below this share of the squared costs keeps fewer than 8 digits as their difference.
CANCELLED = 1e-8
# A sum over all pairs of a plan's entries is too slow if it has more than so many for each point.
SPARSE = 8


class GromovCoupling(Coupling):
    gromov: Gromov
    step: Coupling  # The last one. Its cost is a constant, and its weights are not.
    offsets: tuple[Array, Array]  # What its cost lacks of the gradient, by row and by column.

    @property
    def problem(self) -> Problem:
        return self.step.problem

    @property
    def transposed(self) -> "GromovCoupling":
        return GromovCoupling(self.gromov.transposed, self.step.transposed, self.offsets[::-1])

    def in_form(self, *, cheapest: bool) -> Coupling:
        return replace(self, step=self.step.in_form(cheapest=cheapest))

    @property
    def is_exact(self) -> bool:
        return isinstance(self.step, ExactCoupling)

    @property
    def fixed(self) -> Coupling:
        return library(self.gromov.alpha).constant(self.step)

    def sealed(self, x: Array, what: str = "a Gromov-Wasserstein plan") -> Array:
        return without_derivative(what, x, self, ADVICE)

    def plan(self) -> Array:
        return self.sealed(self.fixed.plan())

    def log_plan(self) -> Array:
        return self.sealed(self.fixed.log_plan())

    def totals(self, x: Array, *, side: int) -> Array:
        return self.fixed.totals(x, side=side) * self._one[..., None]

    def averages(self, x: Array, *, side: int) -> Array:
        return self.fixed.averages(x, side=side) * self._one[..., None]

    @property
    def _one(self) -> Array:
        """A factor that refuses a derivative for the problem, and leaves others alone."""
        return self.sealed(library(self.gromov.alpha).xp.ones_like(self.offsets[0][..., :1]))

    def marginal(self, *, side: int) -> Array:
        if self.gromov.balanced:
            return self.step.marginal(side=side)
        return self.sealed(self.fixed.marginal(side=side))

    def potential(self, *, side: int) -> Array:
        lib, (rows, columns) = library(self.gromov.alpha), self.offsets
        source, target = lib.constant((self.gromov.source, self.gromov.target))
        shift = (lib.dot(source.shares, rows) - lib.dot(target.shares, columns)) / 2
        offset = columns + shift if side else rows - shift
        return self.sealed(self.fixed.potential(side=side) + offset)

    def heaviest(self, k: int, *, side: int) -> tuple[Array, Array]:
        partners, masses = self.fixed.heaviest(k, side=side)
        return partners, self.sealed(masses)

    def lines(self, index: Array, *, side: int) -> Array:
        return self.sealed(self.fixed.lines(index, side=side))

    def drawn(self, first: Array, second: Array) -> tuple[Array, Array]:
        return self.step.drawn(first, second)

    def sparse_plan(self) -> tuple[Array, Array, Array]:
        step = self.fixed
        assert isinstance(step, ExactCoupling)
        rows, columns, masses = step.sparse_plan()
        return rows, columns, self.sealed(masses)

    def value(self) -> Array:
        lib, step = library(self.gromov.alpha), self.step.value()
        # At eps = 0 the step adds only its derivative, and not the rounding of its larger terms.
        rest = run_detached(_both if self.is_exact else _beyond_the_step, self)
        step = step - lib.constant(step) if self.is_exact else step
        return step + lib.with_derivative(_envelope_rule, rest, self)

    def value_quadratic(self) -> Array:
        if self.is_exact and self.gromov.cost is None:
            return self.value()
        return self.sealed(run_detached(_quadratic, self), "value_quadratic")

    def value_linear(self) -> Array:
        return self.sealed(run_detached(_linear, self), "value_linear")

    def value_entropy(self) -> Array:
        return self.sealed(run_detached(_with_entropy, self), "value_entropy")


def _quadratic(coupling: GromovCoupling) -> Array:
    """In the widest float, since a good match is a small difference of large sums."""
    like = coupling.gromov.alpha
    lib, wide = library(like), library(like).floats(like)[1]
    xp = lib.xp
    if coupling.is_exact and lib.name != "numpy":
        return lib.on_host(lambda coupling, traced: _quadratic(coupling), lambda: like, coupling)
    if isinstance(coupling.step, Transposed):
        return _quadratic(coupling.transposed)

    def widened(tree: T) -> T:
        return recast(tree, like.dtype, wide)

    problem, step = widened(coupling.gromov).levelled(), coupling.step
    if not problem.streamed:
        moments = problem.moments_of_matrix(widened(step.plan()))
    elif coupling.is_exact:
        moments = problem.moments(widened(step))
    elif isinstance(step, Converged) and isinstance(cost := step.problem.cost, Lattice):
        finest = replace(step.problem, cost=replace(cost, error=FINEST))
        moments = problem.moments(widened(replace(step, problem=finest)))
    else:  # A wider kernel would be rounded otherwise than the one that was solved for.
        basis, ones = coupling.gromov.bases[1], xp.ones_like(coupling.gromov.bases[0][..., :1])
        sums, columns = widened((step.totals(basis, side=ROWS), step.totals(ones, side=COLUMNS)))
        moments = Terms(problem.cx.lowered(sums), sums[..., -1], columns[..., 0])
    energy = lib.at_least(_energy(problem, *moments), 0.0)
    if isinstance(step, ExactCoupling):
        energy = _without_cancellation(energy, widened(coupling.gromov), widened(step), moments)
    return xp.astype(energy, like.dtype)


def _without_cancellation(
    energy: Array, problem: Gromov, step: ExactCoupling, moments: Terms
) -> Array:
    """In NumPy: sum again, from the definition, the energies that have lost most digits."""
    squares = library(energy).dot(moments.rows, problem.cx.squares(moments.rows))
    result = np.array(energy)
    for index in map(tuple, np.argwhere(np.asarray(energy < CANCELLED * squares)[..., 0])):
        one, *entries = tree_map(operator.itemgetter(index), (problem, *step.sparse_plan()))
        used = np.flatnonzero(np.asarray(entries[2]))
        if len(used) <= SPARSE * sum(problem.shape):
            result[index] = energy_of_entries(one, *(x[used] for x in entries))
    return result


def _energy(problem: Gromov, core: Array, rows: Array, columns: Array) -> Array:
    lib, x, y = library(core), problem.cx, problem.cy
    squares = lib.dot(rows, x.squares(rows)) + lib.dot(columns, y.squares(columns))
    return squares / 2 - 2 * inner(lib.matmul(x.matrix, core), lib.matmul(core, y.matrix))


def _linear(coupling: GromovCoupling) -> Array:
    return _linear_near(coupling.gromov, coupling.step)(coupling.gromov)


def _both(coupling: GromovCoupling) -> Array:
    alpha = coupling.gromov.alpha
    return alpha * _quadratic(coupling) + (1 - alpha) * _linear(coupling)


def _beyond_the_step(coupling: GromovCoupling) -> Array:
    return _both(coupling) - coupling.step.value_linear()


def _with_entropy(coupling: GromovCoupling) -> Array:
    return _beyond_the_step(coupling) + coupling.step.value_entropy()


def _core_near(step: Coupling, u: Array, v: Array) -> Callable[[Array, Array], Array]:
    """u.T P v to first order about these factors, from two passes that no derivative repeats."""
    matmul = library(u).matmul
    at_rows, at_columns = (
        run_detached(type(step).totals, step, x, side=side) for x, side in ((v, ROWS), (u, COLUMNS))
    )
    return lambda near_u, near_v: matmul(near_u.mT, at_rows) + matmul(at_columns.mT, near_v - v)


def _linear_near(here: Gromov, step: Coupling) -> Callable[[Gromov], Array]:
    """<P, cost> for the cost of a nearby problem."""
    lib = library(here.alpha)
    xp = lib.xp
    if isinstance(here.cost, Quadratic):
        centre = here.cost.centre
        core = _core_near(step, *factors(*here.cost.points, centre))

        def streamed(near: Gromov) -> Array:
            assert isinstance(near.cost, Quadratic)
            return lib.total(xp.linalg.diagonal(core(*factors(*near.cost.points, centre))))

        return streamed
    if here.cost is None:
        return lambda near: 0 * step.total_mass()
    plan = run_detached(type(step).plan, step)

    def formed(near: Gromov) -> Array:
        assert isinstance(near.cost, Dense)
        return inner(plan, xp.where(plan == 0, 0.0, near.cost.matrix))

    return formed


def _core_of(here: Gromov, step: Coupling) -> Callable[[Gromov], Array]:
    """The plan's core in the bases of a nearby problem."""
    if here.streamed:
        core = _core_near(step, *here.bases)
        return lambda near: core(*near.bases)
    plan = run_detached(type(step).plan, step)
    return lambda near: near.moments_of_matrix(plan).core


def _envelope_rule(value: Array, coupling: GromovCoupling) -> Callable[[GromovCoupling], Array]:
    """What the step's own value lacks of the derivative."""
    lib = library(value)
    one = coupling.sealed(lib.xp.ones_like(value), "the gradient of a Gromov-Wasserstein value")
    fixed = lib.constant(coupling)
    here, step, (rows, columns) = fixed.gromov, fixed.step, fixed.offsets
    moments, linear = run_detached(Gromov.moments, here, step), _linear_near(here, step)
    core_of = _core_of(here, step)

    def moved(near_coupling: GromovCoupling) -> Array:
        near = near_coupling.gromov
        spaces = replace(here, cx=near.cx, cy=near.cy).levelled()
        energy = _energy(spaces, core_of(near), moments.rows, moments.columns)
        weights = lib.dot(rows, near.source.weights) + lib.dot(columns, near.target.weights)
        return one * (near.alpha * energy + (1 - near.alpha) * linear(near) + weights)

    return moved
