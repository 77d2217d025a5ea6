"""A stationary plan of a Gromov-Wasserstein problem, and all that is read from it.

The plan solves the transport problem whose cost is the gradient at that plan, so most members come
from the coupling of that last step. The objective is stationary in the plan, so its derivative may
treat the plan as a constant (the envelope theorem). That is not true of any other member, and
asking for their derivatives raises an error.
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
from .problem import Gromov, Terms, energy_of_entries, inner, product

ADVICE = (
    "Only the attribute value is differentiable, and only once. Use that, or stop the gradient "
    "here."
)
# The energy is computed as a difference of sums of squared costs. Below this share of those sums,
# it has fewer than 8 digits left.
CANCELLED = 1e-8
# It is then summed again over all pairs of the plan's entries, unless the plan has more than so
# many entries for each point, which would be too slow.
SPARSE = 8


class GromovCoupling(Coupling):
    gromov: Gromov
    step: Coupling  # The last step. Derivatives reach its weights, but not its cost.
    offsets: tuple[Array, Array]  # The gradient's terms for rows and columns, which it omits.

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
    def _constant_step(self) -> Coupling:
        return library(self.gromov.alpha).constant(self.step)

    def no_derivative(self, x: Array, what: str = "a Gromov-Wasserstein plan") -> Array:
        """``x``, made to raise an error if it is differentiated with respect to the problem."""
        return without_derivative(what, x, self, ADVICE)

    def plan(self) -> Array:
        return self.no_derivative(self._constant_step.plan())

    def log_plan(self) -> Array:
        return self.no_derivative(self._constant_step.log_plan())

    def totals(self, x: Array, *, side: int) -> Array:
        return self._constant_step.totals(x, side=side) * self._one[..., None]

    def averages(self, x: Array, *, side: int) -> Array:
        return self._constant_step.averages(x, side=side) * self._one[..., None]

    @property
    def _one(self) -> Array:
        """A factor of 1 that refuses a derivative with respect to the problem, not an operand."""
        return self.no_derivative(library(self.gromov.alpha).xp.ones_like(self.offsets[0][..., :1]))

    def marginal(self, *, side: int) -> Array:
        if self.gromov.balanced:
            return self.step.marginal(side=side)
        return self.no_derivative(self._constant_step.marginal(side=side))

    def potential(self, *, side: int) -> Array:
        """The step's, plus the terms that its cost omits. Their mean is split between f and g."""
        lib, (rows, columns) = library(self.gromov.alpha), self.offsets
        source, target = lib.constant((self.gromov.source, self.gromov.target))
        shift = (lib.dot(source.shares, rows) - lib.dot(target.shares, columns)) / 2
        offset = columns + shift if side else rows - shift
        return self.no_derivative(self._constant_step.potential(side=side) + offset)

    def heaviest(self, k: int, *, side: int) -> tuple[Array, Array]:
        partners, masses = self._constant_step.heaviest(k, side=side)
        return partners, self.no_derivative(masses)

    def lines(self, index: Array, *, side: int) -> Array:
        return self.no_derivative(self._constant_step.lines(index, side=side))

    def drawn(self, first: Array, second: Array) -> tuple[Array, Array]:
        return self.step.drawn(first, second)

    def sparse_plan(self) -> tuple[Array, Array, Array]:
        step = self._constant_step
        assert isinstance(step, ExactCoupling)
        rows, columns, masses = step.sparse_plan()
        return rows, columns, self.no_derivative(masses)

    def value(self) -> Array:
        lib, step = library(self.gromov.alpha), self.step.value()
        # The step's value supplies the entropy, the penalties and their derivatives. At eps = 0
        # there are none, so only its derivative is kept, and not the rounding of its large terms.
        rest = run_detached(_fused_value if self.is_exact else _beyond_the_step, self)
        step = step - lib.constant(step) if self.is_exact else step
        return step + lib.with_derivative(_envelope_rule, rest, self)

    def value_quadratic(self) -> Array:
        if self.is_exact and self.gromov.cost is None:
            return self.value()
        return self.no_derivative(run_detached(_quadratic, self), "value_quadratic")

    def value_linear(self) -> Array:
        return self.no_derivative(run_detached(_linear, self), "value_linear")

    def value_entropy(self) -> Array:
        return self.no_derivative(run_detached(_with_entropy, self), "value_entropy")


def _quadratic(coupling: GromovCoupling) -> Array:
    """The energy, in the widest float: for a good match it is a small difference of large sums."""
    like = coupling.gromov.alpha
    lib, wide = library(like), library(like).floats(like)[1]
    xp = lib.xp
    if coupling.is_exact and lib.name != "numpy":
        return lib.on_host(lambda coupling, traced: _quadratic(coupling), lambda: like, coupling)
    if isinstance(coupling.step, Transposed):
        return _quadratic(coupling.transposed)

    def widened(tree: T) -> T:
        return recast(tree, like.dtype, wide)

    problem, step = widened(coupling.gromov).without_offset(), coupling.step
    if not problem.streamed:
        moments = problem.moments_of_matrix(widened(step.plan()))
    elif coupling.is_exact:
        moments = problem.moments(widened(step))
    elif isinstance(step, Converged) and isinstance(cost := step.problem.cost, Lattice):
        finest = replace(step.problem, cost=replace(cost, error=FINEST))
        moments = problem.moments(widened(replace(step, problem=finest)))
    else:
        # A kernel in float64 would round the costs differently, and so give another plan.
        basis, ones = coupling.gromov.bases[1], xp.ones_like(coupling.gromov.bases[0][..., :1])
        sums, columns = widened((step.totals(basis, side=ROWS), step.totals(ones, side=COLUMNS)))
        moments = Terms(problem.cx.to_basis(sums), sums[..., -1], columns[..., 0])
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
    return squares / 2 - 2 * inner(product(x.matrix, core), product(core, y.matrix))


def _linear(coupling: GromovCoupling) -> Array:
    return _linear_near(coupling.gromov, coupling.step)(coupling.gromov)


def _fused_value(coupling: GromovCoupling) -> Array:
    """alpha energy + (1 - alpha) <P, cost>"""
    alpha = coupling.gromov.alpha
    return alpha * _quadratic(coupling) + (1 - alpha) * _linear(coupling)


def _beyond_the_step(coupling: GromovCoupling) -> Array:
    """What has to be added to a value of the last step, to get that of the whole problem."""
    return _fused_value(coupling) - coupling.step.value_linear()


def _with_entropy(coupling: GromovCoupling) -> Array:
    return _beyond_the_step(coupling) + coupling.step.value_entropy()


def _core_near(step: Coupling, u: Array, v: Array) -> Callable[[Array, Array], Array]:
    """U.T P V as a function of U and V, to first order about u and v.

    It takes two passes over the plan here, and its derivative takes none.
    """
    matmul = library(u).matmul
    at_rows, at_columns = (
        run_detached(type(step).totals, step, x, side=side) for x, side in ((v, ROWS), (u, COLUMNS))
    )
    return lambda near_u, near_v: matmul(near_u.mT, at_rows) + matmul(at_columns.mT, near_v - v)


def _linear_near(here: Gromov, step: Coupling) -> Callable[[Gromov], Array]:
    """<P, cost> at a constant plan, as a function of a problem near ``here``."""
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

    def dense(near: Gromov) -> Array:
        assert isinstance(near.cost, Dense)
        return inner(plan, xp.where(plan == 0, 0.0, near.cost.matrix))

    return dense


def _plan_core_near(here: Gromov, step: Coupling) -> Callable[[Gromov], Array]:
    """The core of a constant plan, as a function of a problem near ``here``."""
    if here.streamed:
        core = _core_near(step, *here.bases)
        return lambda near: core(*near.bases)
    plan = run_detached(type(step).plan, step)
    return lambda near: near.core_of_matrix(plan)


def _envelope_rule(value: Array, coupling: GromovCoupling) -> Callable[[GromovCoupling], Array]:
    """The part of the value's derivative that the last step does not supply, at a fixed plan."""
    lib = library(value)
    one = coupling.no_derivative(
        lib.xp.ones_like(value), "the gradient of a Gromov-Wasserstein value"
    )
    fixed = lib.constant(coupling)
    here, step, (rows, columns) = fixed.gromov, fixed.step, fixed.offsets
    moments, linear = run_detached(Gromov.moments, here, step), _linear_near(here, step)
    core_of = _plan_core_near(here, step)

    def moved(near_coupling: GromovCoupling) -> Array:
        near = near_coupling.gromov
        spaces = replace(here, cx=near.cx, cy=near.cy).without_offset()
        energy = _energy(spaces, core_of(near), moments.rows, moments.columns)
        weights = lib.dot(rows, near.source.weights) + lib.dot(columns, near.target.weights)
        return one * (near.alpha * energy + (1 - near.alpha) * linear(near) + weights)

    return moved
