"""The outer loop at eps = 0, in NumPy: the method of Frank and Wolfe, with corrections.

Each step finds the vertex that is best for the gradient, and searches the line towards it. Where
the energy is concave, that ends at the vertex. Elsewhere the plan is a mixture of vertices, whose
shares are then corrected, since plain steps would zigzag towards a face and never reach it.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
from scipy.sparse import coo_array

from .._backend import Array, Host, namespace, tree_map, ulp
from .._core.entries import pair_costs
from .._core.marginal import Fixed
from .._core.problem import Problem
from .._costs.dense import Dense
from .._errors import InfeasibleError
from .._exact.solve import solve_on_host
from .._exact.vertex import Floats, Vertex
from .._sinkhorn.problem import Options
from .._sinkhorn.progress import update_bar
from .descent import blurred
from .isometry import isometry
from .problem import Energy, Gromov, Terms, energy_of_entries
from .sentinels import Sentinels
from .units import Units

# A gain below this share of the objective's terms is rounding.
NOISE = 1e-13
# Huge costs have drowned the others if that rounding exceeds this share of a typical cost.
DROWNED = 0.1
# The eps of the steps that give the start, as a share of a typical cost. At a smaller one they come
# to rest sooner and in worse minima, and at 1 they never leave the product of the weights.
FIRST_EPS = 0.25
# Nudges, as shares of the costs. One decides between the vertices of a descent only where they are
# tied. The other finds those that are tied with its end, even if float32 has rounded the spaces.
FAINT, NUDGE = 1e-10, 1e-7
# After a step whose curvature is below this share of the costs, the last duals are a good guess.
NEAR = 0.1
# The most descents from tied vertices, and how many in a row may bring nothing.
RESTARTS, VAIN_RESTARTS = 12, 2
# Corrections go on until they have closed this share of the gap, or for so many moves per vertex.
CORRECTED, MOVES = 0.9, 20
# A plan with more than this share of its entries is multiplied faster as a dense matrix.
DENSE = 0.05


class Answer(NamedTuple):
    rows: Array
    columns: Array
    masses: Array
    f: Array
    g: Array
    core: Array  # Of the gradient, for which f and g are the duals.
    error: Array
    n_iter: Array
    cap: Array  # That of the sentinels in this gradient.
    valid_cap: Array  # The same if it leaves the plan's energy as it is, and else inf.


class _Atom(NamedTuple):
    """A plan, its core, and its share of the linear cost."""

    plan: coo_array
    core: Floats | coo_array
    linear: float


class _Mixture(NamedTuple):
    atoms: list[_Atom]
    shares: Floats
    gram: Floats  # Each atom's gradient, paired with each atom.
    gradient: Floats

    @property
    def slopes(self) -> Floats:
        return cast(Floats, self.gram @ self.shares + [atom.linear for atom in self.atoms])

    @property
    def level(self) -> float:
        """The gradient, paired with the plan."""
        return float(self.shares @ self.slopes)

    @property
    def objective(self) -> float:
        return float(self.shares @ (self.slopes - self.gram @ self.shares / 2))

    @property
    def plan(self) -> coo_array:
        return _mixed(self.atoms, self.shares)


class _Rest(NamedTuple):
    mixture: _Mixture
    vertex: Vertex  # The best for its gradient.
    error: float


def room_for(problem: Gromov) -> int:
    """The most entries of a plan."""
    n, m = problem.shape
    return n + m - 1 if problem.concave else n * m


class Posing(NamedTuple):
    """All that an exact solve is given."""

    problem: Gromov
    units: Units
    sentinels: Sentinels | None
    start: Terms  # The moments of the first plan.
    plan: Array | None  # That plan, if the caller gave it and the energy may not be concave.


def descend_exactly(
    posing: Posing, *, options: Options, rounding: float, cold: bool, traced: bool
) -> Answer:
    """Solve each problem of the batch. If ``cold``, the caller gave no start.

    The error is the most that a step could gain to first order, over the mass times the unit of
    relative="std", or over the objective where that is less.
    """
    unit, start, problem = posing.units.deviation, posing.start, posing.problem
    batch, (n, m), precision = unit.shape[:-1], problem.shape, ulp(unit)
    answers = []
    for index in np.ndindex(batch):
        one = tree_map(functools.partial(_one_of, index), posing)
        solve = _Solve(one, options, rounding, max(precision, NOISE))
        answers.append(solve.answer(cold=cold, traced=traced))
    size = room_for(problem) if traced else max([n + m - 1, *(x.masses.shape[0] for x in answers)])
    shapes = (size,), (size,), (size,), (n,), (m,), start.core.shape[-2:], *((1,),) * 4
    dtypes = np.int64, np.int64, *(unit.dtype,) * 5, np.int32, unit.dtype, unit.dtype
    fields = [
        np.zeros((*batch, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    for index, answer in zip(np.ndindex(batch), answers, strict=True):
        for field, x in zip(fields, answer, strict=True):
            field[index][: x.shape[0]] = x
    return Answer(*fields)


def _objective(problem: Gromov, answer: Answer) -> float:
    rows, columns, masses = answer[:3]
    alpha, cost = float(np.asarray(problem.alpha).item()), problem.cost
    linear = 0.0 if cost is None else float(np.asarray(masses @ pair_costs(cost, rows, columns)))
    return alpha * energy_of_entries(problem, rows, columns, masses) + (1 - alpha) * linear


def _one_of(index: tuple[int, ...], x: Host) -> Floats:
    return np.asarray(x[index], np.float64)


class _Solve(NamedTuple):
    """One problem, from its start and through the caps of its sentinels."""

    posing: Posing
    options: Options
    rounding: float  # Of the weights, as a share of their mass.
    precision: float  # Of the costs, as a share of each.

    def answer(self, *, cold: bool, traced: bool) -> Answer:
        problem, units, _, start, _ = self.posing
        try:
            if all(np.isfinite(np.asarray(x)).all() for x in (*units, start.core, problem.mass)):
                answer = self.through_caps(cold=cold)
                return self.or_without_caps(answer) if cold else answer
        except InfeasibleError:
            if not traced:
                raise
        n, m = problem.shape
        entries, nan = np.arange(n + m - 1), np.full(n + m - 1, math.nan)
        core, one = np.full(start.core.shape, math.nan), nan[:1]
        return Answer(
            entries % n, entries % m, nan, nan[:n], nan[:m], core, one, entries[:1], one, one
        )

    def through_caps(self, *, cold: bool) -> Answer:
        problem, units, sentinels, start, plan = self.posing
        no_cap, n_iter = units.typical + math.inf, 0
        cap = sentinels.first_cap(problem, 0 * units.typical) if sentinels else no_cap
        drowned = NOISE * units.energy_deviation > DROWNED * units.typical
        for count in itertools.count(1):
            capped = sentinels.capped(problem, cap) if sentinels else problem
            tries = []
            for first in self.first_plans(capped) if cold and count == 1 else [(start, plan)]:
                descent = _Descent(capped, units, self.options, self.rounding, n_iter)
                tries.append((descent.rest(*first), descent))
            rest, descent = min(tries, key=lambda tried: tried[0].mixture.objective)
            n_iter = descent.n_iter
            found, holds, following = rest.mixture.plan, cap == no_cap, no_cap
            if sentinels and not holds:
                plan = cast(Array, found.toarray())
                start = problem.moments_of_matrix(plan)
                holds, following = sentinels.after(problem, plan, cap, 0 * cap + count)
            if holds or descent.is_spent or (following == no_cap and drowned):
                break
            cap = following
        error, valid_cap = rest.error, cap if holds else no_cap
        if not holds or (drowned and cap == no_cap):
            # Only an energy of about 0 proves a plan that rounding may have chosen.
            energy = energy_of_entries(problem, found.row, found.col, found.data)
            proven = (
                problem.cost is None and energy <= self.options.tol * units.typical * problem.mass
            )
            error = 0.0 if proven else 1.0
        *_, f, g = rest.vertex
        counts = np.array([error]), np.array([n_iter]), cap, valid_cap
        return Answer(found.row, found.col, found.data, f, g, rest.mixture.gradient, *counts)

    def or_without_caps(self, answer: Answer) -> Answer:
        """The edges of a noisy graph look like sentinels, and a cap sinks them into the noise."""
        problem, units, sentinels, _, _ = self.posing
        if not sentinels or sentinels.least == math.inf or not units.energy_typical > 0:
            return answer
        if (found := isometry(problem, self.precision, units.energy_typical)) is None:
            return answer
        plan = cast(Array, found.plan)
        posing = Posing(problem, units, None, problem.moments_of_matrix(plan), plan)
        other = self._replace(posing=posing).through_caps(cold=False)
        if other.error > self.options.tol:
            return answer
        return min(answer, other, key=functools.partial(_objective, problem))

    def first_plans(self, problem: Gromov) -> Iterator[tuple[Terms, Array | None]]:
        """An isometry if one is found; and a blurred match, unless no plan can beat the first."""
        _, units, sentinels, start, _ = self.posing
        weight, unit = problem.alpha * problem.mass, units.energy_typical
        if sentinels:  # Those that mark missing edges count as typical, but have been capped.
            unit = namespace(unit).minimum(unit, weight * sentinels.x.others * sentinels.y.others)
        if not unit > 0:
            yield start, None
            return
        if (found := isometry(problem, self.precision, unit)) is not None:
            yield problem.moments_of_matrix(found.plan), found.plan
            if found.is_best:
                return
        moments = blurred(problem, FIRST_EPS * unit, start)
        yield moments if np.isfinite(np.asarray(moments.core)).all() else start, None


class _Descent:
    def __init__(
        self, problem: Gromov, units: Units, options: Options, rounding: float, n_iter: int
    ) -> None:
        a, b = np.asarray(problem.source.weights), np.asarray(problem.target.weights)
        self.a, self.b = a, b * (a.sum() / b.sum())
        self.problem, self.energy = problem, Energy.of(problem)
        self.options, self.rounding, self.n_iter = options, rounding, n_iter
        self.scale, typical = (np.asarray(x).item() * a.sum() for x in units[:2])
        self.constant = float(np.asarray(problem.left_out()[2]).item())
        # The energy's own scale, which a sentinel in the linear cost does not inflate.
        self.spread = min(self.scale, self.constant)
        self.nudge = np.asarray(self.energy.nudge().core) * (min(self.spread, typical) / a.sum())
        self.guess: Floats | None = None

    def rest(self, start: Terms, plan: Array | None) -> _Rest:
        if plan is not None and self.is_feasible(np.asarray(plan)):
            mixture = self.alone(self.atom(coo_array(plan), np.asarray(start.core)))
        else:
            mixture = self.alone(self.atom_at(self.best_for(self.gradient(start.core), FAINT)))
            self.n_iter += 1
        return self.untied(self.descend(mixture))

    def is_feasible(self, plan: Floats) -> bool:
        missed = np.abs(plan.sum(axis=1) - self.a).sum() + np.abs(plan.sum(axis=0) - self.b).sum()
        cost = self.problem.cost
        if isinstance(cost, Dense) and np.isinf(np.asarray(cost.matrix)[plan > 0]).any():
            return False
        return bool(missed <= max(self.rounding, NOISE) * self.a.sum())

    def descend(self, mixture: _Mixture) -> _Rest:
        """The nudge decides ties, which the simplex would decide by padding and orientation."""
        nudged = True
        while True:
            vertex = self.best_for(mixture.gradient, nudged * FAINT)
            atom = self.atom_at(vertex)
            gap = max(mixture.level - _paired(mixture.gradient, atom) - atom.linear, 0.0)
            error = gap / max(self.size(mixture), gap) if gap else 0.0
            if self.options.progress:
                shown: Floats = np.array([error])
                update_bar(shown, 0 * shown, self.options.tol)
            # From vertex to vertex the steps come to an end, so they need no tolerance.
            enough = self.options.tol if len(mixture.atoms) > 1 else 0.0
            rests = error <= enough or gap <= self.noise(mixture) or self.is_spent
            if rests and not nudged:
                return _Rest(mixture, vertex, error)
            if nudged := not rests:
                mixture = self.towards(mixture, atom, gap)
                self.n_iter += 1

    def untied(self, best: _Rest) -> _Rest:
        """Where another vertex is as good for the gradient, a descent from it may end lower."""
        stuck, vain = best if self.n_iter == 0 else None, 0
        for k in range(RESTARTS):
            if vain >= VAIN_RESTARTS or self.is_spent:
                break
            other = self.atom_at(self.best_for(best.mixture.gradient, -((-1) ** k) * NUDGE))
            if abs(other.plan - best.mixture.plan).sum() <= self.options.tol * self.a.sum():
                break
            self.n_iter += 1
            rest = self.descend(self.alone(other))
            gain = best.mixture.objective - rest.mixture.objective
            better = gain > self.options.tol * self.size(rest.mixture)
            best, vain = (rest, 0) if better else (best, vain + 1)
        # A start that is still tied when the steps run out has not been shown to be an answer.
        return best._replace(error=1.0) if best is stuck and self.is_spent else best

    def noise(self, mixture: _Mixture) -> float:
        return NOISE * (abs(mixture.level) + self.spread)

    def size(self, mixture: _Mixture) -> float:
        """What gains are measured against. Huge costs that a plan avoids or matches add nothing."""
        objective = abs(self.constant + mixture.objective)
        return min(self.scale, max(objective, 2 * self.noise(mixture) / self.options.tol))

    @property
    def is_spent(self) -> bool:
        return self.n_iter >= self.options.max_iter

    def towards(self, old: _Mixture, atom: _Atom, gap: float) -> _Mixture:
        gradient, atoms = self.gradient(atom.core), [*old.atoms, atom]
        gram = np.pad(old.gram, (0, 1))
        gram[-1, :] = gram[:, -1] = [_paired(gradient, other) for other in atoms]
        line = np.append(-old.shares, 1.0)
        bend = line @ gram @ line
        step = _line_search(gap, bend, 1.0)
        if abs(bend) * step**2 > NEAR * self.spread:
            self.guess = None
        shares = np.append((1 - step) * old.shares, step)
        linear = np.array([other.linear for other in atoms])
        for _ in range(MOVES * len(atoms) if step < 1 else 0):
            slopes = gram @ shares + linear
            i, j = np.argmax(np.where(shares > 0, slopes, -np.inf)), np.argmin(slopes)
            if slopes[i] - slopes[j] <= (1 - CORRECTED) * gap:
                break
            curvature = gram[i, i] + gram[j, j] - 2 * gram[i, j]
            moved = _line_search(slopes[i] - slopes[j], curvature, shares[i])
            shares[i], shares[j] = shares[i] - moved, shares[j] + moved
        kept = np.flatnonzero(shares)
        atoms, shares = [atoms[k] for k in kept], shares[kept] / shares.sum()
        if len(atoms) > 1 or atoms[0] is not atom:
            gradient = self.gradient(self.core_of(_mixed(atoms, shares)))
        return _Mixture(atoms, shares, gram[np.ix_(kept, kept)], gradient)

    def alone(self, atom: _Atom) -> _Mixture:
        gradient, self.guess = self.gradient(atom.core), None
        return _Mixture([atom], np.ones(1), np.array([[_paired(gradient, atom)]]), gradient)

    def gradient(self, core: object) -> Floats:
        return np.asarray(self.energy.gradient(Terms(cast(Array, core), self.a, self.b)).core)

    def best_for(self, core: Floats, nudge: float) -> Vertex:
        core = core + nudge * self.nudge
        posed, rows, columns = self.problem.posed(Terms(core, 0 * self.a, 0 * self.b))
        step = Problem(posed.cost, Fixed.of(self.a), Fixed.of(self.b))
        vertex = solve_on_host(
            step, lp=False, rounding=self.rounding, traced=False, guess=self.guess
        )
        self.guess = vertex.g
        return vertex._replace(f=vertex.f + np.asarray(rows), g=vertex.g + np.asarray(columns))

    def atom_at(self, vertex: Vertex) -> _Atom:
        used = vertex.masses > 0
        places = vertex.rows[used], vertex.columns[used]
        plan = coo_array((vertex.masses[used], places), (len(self.a), len(self.b)))
        return self.atom(plan, self.core_of(plan))

    def core_of(self, plan: coo_array) -> Floats | coo_array:
        u, v = self.problem.cx.basis, self.problem.cy.basis
        core = plan.toarray() if plan.nnz > DENSE * math.prod(plan.shape) else plan
        core = core if v is None else core @ v
        return core if u is None else u.mT @ core

    def atom(self, plan: coo_array, core: Floats | coo_array) -> _Atom:
        if (cost := self.problem.cost) is None:
            return _Atom(plan, core, 0.0)
        linear = plan.data @ np.asarray(pair_costs(cost, *plan.coords))
        return _Atom(plan, core, float(linear * (1 - np.asarray(self.problem.alpha).item())))


def _mixed(atoms: list[_Atom], shares: Floats) -> coo_array:
    masses = np.concatenate([w * atom.plan.data for w, atom in zip(shares, atoms, strict=True)])
    places = np.concatenate([atom.plan.coords for atom in atoms], axis=1)
    return coo_array((masses, tuple(places)), atoms[0].plan.shape).tocsr().tocoo()


def _paired(gradient: Floats, atom: _Atom) -> float:
    if isinstance(atom.core, np.ndarray):
        return float(np.vdot(gradient, atom.core))
    return float(gradient[atom.core.coords] @ atom.core.data)


def _line_search(slope: float, curvature: float, longest: float) -> float:
    """The t in [0, longest] with the least curvature t^2 / 2 - slope t, for a positive slope."""
    return longest if curvature * longest <= slope else slope / curvature
