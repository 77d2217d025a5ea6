"""The descent for eps = 0, in NumPy: the method of Frank and Wolfe, with corrective steps.

Each step asks the exact solver for the vertex that is best for the gradient, and searches along the
line towards it. Where the energy is concave, the search ends at the vertex. Elsewhere the plan is a
mixture of vertices, called atoms. Their shares are then corrected by moving mass from the worst to
the best, since plain steps would zigzag towards a face of the polytope and never reach it.

The error is the most that a step could gain to first order, which is known as the Frank-Wolfe gap.
It is divided by the objective, or by the mass times the unit of relative="std" if that is less.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
from scipy.sparse import coo_array

from .._backend import Array, Host, Shape, arange, library, namespace, tree_map, ulp
from .._core.entries import pair_costs
from .._core.marginal import Fixed
from .._core.problem import Problem
from .._costs.dense import Dense
from .._errors import InfeasibleError
from .._exact.solve import solve_on_host
from .._exact.vertex import Floats, Vertex
from .._sinkhorn.problem import Options
from .._sinkhorn.progress import update_bar
from .isometry import find_isometry
from .problem import Energy, Gromov, Start, Terms, energy_of_entries
from .sentinels import solve_under_caps
from .start import after_blurred_steps
from .units import Task, Units

# A gain below this share of the objective's terms is put down to rounding.
ROUNDING = 1e-13
# Huge costs leave too few digits for the others if their rounding exceeds this share of a typical
# cost.
LARGEST_ROUNDING = 0.1
# The eps of the entropic steps that give the start, as a share of a typical cost. At a smaller one
# they stop sooner and in worse minima, and at 1 they never leave the product of the weights.
BLURRED_EPS = 0.25
# Two perturbations of the gradient, as shares of the costs. The first only decides between vertices
# that are tied. The second finds the vertices that are tied with the final plan, even if the spaces
# were rounded to float32.
TIE_BREAK, TIE_SEARCH = 1e-10, 1e-7
# The descent is restarted from at most so many tied vertices, of which so many in a row may fail.
RESTARTS, FAILED_RESTARTS = 12, 2
# After a step whose curvature is below this share of the costs, the last duals are a good guess for
# the next exact solve.
SHORT_STEP = 0.1
# The shares are corrected until this share of the gap is closed, or for so many moves per atom.
CORRECTED, MOVES_PER_ATOM = 0.9, 20
# A plan with more than this share of nonzero entries is multiplied faster as a dense matrix.
DENSE = 0.05


class Answer(NamedTuple):
    """A plan as a list of entries, and the duals of its last step."""

    rows: Array
    columns: Array
    masses: Array
    f: Array
    g: Array
    core: Array  # Of the gradient for which f and g are the duals.
    error: Array
    n_iter: Array
    cap: Array  # The cap on the sentinels in that gradient.
    valid_cap: Array  # The same if it leaves the plan's energy as it is, and else inf.


def blank_answer(shape: Shape, entries: int, core: Shape, like: Array) -> Answer:
    """Arrays with the shapes and dtypes of an answer, which a compiler needs beforehand."""
    lib, (n, m), batch = library(like), shape, like.shape[:-1]
    masses, f, g, error = (lib.full((*batch, size), 0.0, like) for size in (entries, n, m, 1))
    index = lib.xp.zeros_like(masses, dtype=arange(0, like).dtype)
    count = lib.xp.zeros_like(error, dtype=lib.xp.int32)
    return Answer(index, index, masses, f, g, lib.full(core, 0.0, like), error, count, error, error)


def most_entries(problem: Gromov) -> int:
    """The most nonzero entries that a plan can have."""
    n, m = problem.shape
    return n + m - 1 if problem.concave else n * m


def descend_exactly(
    task: Task, start: Start, *, options: Options, rounding: float, own_start: bool, traced: bool
) -> Answer:
    """Solve each problem of the batch. With ``own_start``, look for a better start first.

    ``rounding`` is the share of the weights' mass that is put down to rounding.
    """
    unit, problem = task.units.deviation, task.problem
    batch, (n, m), precision = unit.shape[:-1], problem.shape, max(ulp(unit), ROUNDING)
    answers = []
    for index in np.ndindex(batch):
        one = tree_map(functools.partial(_in_float64, index), (task, start))
        solve = _Solve(*one, own_start, options, rounding, precision)
        answers.append(solve.answer(traced=traced))
    # A compiled program needs the size of its results before it has seen them.
    sizes = [n + m - 1, *(x.masses.shape[0] for x in answers)]
    size = most_entries(problem) if traced else max(sizes)
    shapes = (size,), (size,), (size,), (n,), (m,), start.plan.core.shape[-2:], *((1,),) * 4
    dtypes = np.int64, np.int64, *(unit.dtype,) * 5, np.int32, unit.dtype, unit.dtype
    fields = [
        np.zeros((*batch, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    for index, answer in zip(np.ndindex(batch), answers, strict=True):
        for field, x in zip(fields, answer, strict=True):
            field[index][: x.shape[0]] = x
    return Answer(*fields)


def _in_float64(index: tuple[int, ...], x: Host) -> Floats:
    return np.asarray(x[index], np.float64)


class _Solve(NamedTuple):
    """One problem: its starts, and a descent for each cap on its sentinels."""

    task: Task
    start: Start
    own_start: bool
    options: Options
    rounding: float  # Of the weights, as a share of their mass.
    precision: float  # Of the costs, as a share of each.

    def answer(self, *, traced: bool) -> Answer:
        """Bad input gives NaN. So does an infeasible problem, if nothing can be raised."""
        given = *self.task.units, self.start.plan.core, self.task.problem.mass
        try:
            if all(np.isfinite(np.asarray(x)).all() for x in given):
                answer = self.under_caps()
                return self.or_isometry_without_caps(answer) if self.own_start else answer
        except InfeasibleError:
            if not traced:
                raise
        return self.no_answer()

    def no_answer(self) -> Answer:
        """NaN in every row and column, after no steps."""
        n, m = self.task.problem.shape
        entries, nan = np.arange(n + m - 1), np.full(n + m - 1, math.nan)
        core, one = np.broadcast_to(math.nan, self.start.plan.core.shape), nan[:1]
        return Answer(
            entries % n, entries % m, nan, nan[:n], nan[:m], core, one, entries[:1], one, one
        )

    def under_caps(self) -> Answer:
        problem, units, sentinels = self.task
        eps = 0 * units.typical
        lacks_digits = ROUNDING * units.energy_deviation > LARGEST_ROUNDING * units.typical
        answer, caps = solve_under_caps(
            self.descend, self.matrix_of, self.no_answer(), problem, sentinels, eps, lacks_digits
        )
        if caps.failed:
            # Rounding may have chosen this plan. Only an energy of about 0 proves that it is right.
            allowed = self.options.tol * units.typical * problem.mass
            proven = problem.cost is None and energy_of_entries(problem, *answer[:3]) <= allowed
            answer = answer._replace(error=eps + (0.0 if proven else 1.0))
        return answer._replace(cap=caps.last, valid_cap=caps.harmless)

    def descend(self, problem: Gromov, _: Array, previous: Answer) -> tuple[Answer, Array]:
        """The best descent for one cap, and whether any steps are left."""
        if not np.isnan(np.asarray(previous.error)):
            matrix = self.matrix_of(previous)
            starts = [Start.at(problem.moments_of_matrix(matrix), matrix)]
        else:
            starts = list(self.own_starts(problem)) if self.own_start else [self.start]
        steps = int(np.asarray(previous.n_iter).item())
        descents = [
            _Descent(problem, self.task.units, self.options, self.rounding, steps) for _ in starts
        ]
        ends = [descent.run(start) for descent, start in zip(descents, starts, strict=True)]
        best = np.argmin([end.mixture.objective for end in ends])
        (mixture, vertex, error), n_iter = ends[best], np.array([descents[best].n_iter])
        plan = mixture.plan
        found = plan.row, plan.col, plan.data, vertex.f, vertex.g, mixture.gradient
        answer = Answer(*found, np.array([error]), n_iter, previous.cap, previous.valid_cap)
        return answer, answer.n_iter < self.options.max_iter

    def matrix_of(self, answer: Answer) -> Array:
        entries = coo_array((answer.masses, (answer.rows, answer.columns)), self.task.problem.shape)
        return cast(Array, entries.toarray())

    def own_starts(self, problem: Gromov) -> Iterator[Start]:
        """An isometry if one is found; and an entropic match, unless the isometry is optimal."""
        _, units, sentinels = self.task
        unit = units.energy_typical
        if sentinels:  # Those that mark missing edges count as typical, but are now capped.
            others = problem.alpha * problem.mass * sentinels.x.others * sentinels.y.others
            unit = namespace(unit).minimum(unit, others)
        if not unit > 0:
            yield self.start
            return
        if (found := find_isometry(problem, self.precision, unit)) is not None:
            yield Start.at(problem.moments_of_matrix(found.plan), found.plan)
            if found.is_optimal:
                return
        moments = after_blurred_steps(problem, BLURRED_EPS * unit, self.start.plan)
        yield Start.at(moments) if np.isfinite(np.asarray(moments.core)).all() else self.start

    def or_isometry_without_caps(self, answer: Answer) -> Answer:
        """Also search the costs as they are for an isometry, and return the better result.

        In an adjacency matrix with slight noise, the edges look like sentinels. A cap lowers them
        to the size of the noise, where the search cannot recognise them.
        """
        problem, units, sentinels = self.task
        if not sentinels or sentinels.least == math.inf or not units.energy_typical > 0:
            return answer
        if (found := find_isometry(problem, self.precision, units.energy_typical)) is None:
            return answer
        start = Start.at(problem.moments_of_matrix(found.plan), found.plan)
        uncapped = self._replace(task=Task(problem, units, None), start=start, own_start=False)
        other = uncapped.under_caps()
        if other.error > self.options.tol:
            return answer
        return min(answer, other, key=functools.partial(_objective, problem))


def _objective(problem: Gromov, answer: Answer) -> float:
    energy = energy_of_entries(problem, *answer[:3])
    return float(np.asarray(problem.alpha).item()) * energy + _linear_term(problem, *answer[:3])


def _linear_term(problem: Gromov, rows: Array, columns: Array, masses: Array) -> float:
    """(1 - alpha) <P, cost> for a list of entries."""
    if problem.cost is None:
        return 0.0
    value = (1 - problem.alpha) * (masses @ pair_costs(problem.cost, rows, columns))
    return float(np.asarray(value).item())


class _Atom(NamedTuple):
    """One of the plans in a mixture."""

    plan: coo_array
    core: Floats | coo_array
    linear: float  # Its `_linear_term`.


class _Mixture(NamedTuple):
    """A plan as a convex combination of atoms. The objective is quadratic in their shares."""

    atoms: list[_Atom]
    shares: Floats
    gram: Floats  # The energy's gradient at each atom, paired with each atom.
    gradient: Floats  # The core of the energy's gradient at the whole plan.

    @property
    def slopes(self) -> Floats:
        """The objective's derivative for each share."""
        return cast(Floats, self.gram @ self.shares + [atom.linear for atom in self.atoms])

    @property
    def step_value(self) -> float:
        """What the plan costs in the transport problem of the next step."""
        return float(self.shares @ self.slopes)

    @property
    def objective(self) -> float:
        """Without the problem's `constant_terms`."""
        return float(self.shares @ (self.slopes - self.gram @ self.shares / 2))

    @property
    def plan(self) -> coo_array:
        return _mixed(self.atoms, self.shares)


class _End(NamedTuple):
    """Where a descent has stopped."""

    mixture: _Mixture
    vertex: Vertex  # The best vertex for the mixture's gradient.
    error: float


class _Descent:
    """The steps for one problem. It counts them, and keeps the last duals as a guess."""

    def __init__(
        self, problem: Gromov, units: Units, options: Options, rounding: float, n_iter: int
    ) -> None:
        a, b = np.asarray(problem.source.weights), np.asarray(problem.target.weights)
        self.a, self.b = a, b * (a.sum() / b.sum())
        self.marginals = Fixed.of(self.a), Fixed.of(self.b)
        self.problem, self.energy = problem, Energy.of(problem)
        self.options, self.rounding, self.n_iter = options, rounding, n_iter
        self.constant = float(np.asarray(problem.constant_terms()[2]).item())
        self.scale, typical = (np.asarray(x).item() * a.sum() for x in units[:2])
        # A sentinel in the linear cost inflates `scale`, but not the energy's constant term.
        self.energy_scale = min(self.scale, self.constant)
        size = min(self.energy_scale, typical) / a.sum()
        self.perturbation = size * np.asarray(self.energy.perturbation().core)
        self.guess: Floats | None = None

    def run(self, start: Start) -> _End:
        """A feasible start becomes the first atom. Of any other, only the gradient is used."""
        if start.matrix is not None and self.is_feasible(np.asarray(start.matrix)):
            first = self.atom(coo_array(start.matrix), np.asarray(start.plan.core))
        else:
            first = self.atom_at(self.best_vertex(self.gradient(start.plan.core), TIE_BREAK))
            self.n_iter += 1
        return self.restart_at_ties(self.descend(first))

    def is_feasible(self, plan: Floats) -> bool:
        off = np.abs(plan.sum(axis=1) - self.a).sum() + np.abs(plan.sum(axis=0) - self.b).sum()
        cost = self.problem.cost
        if isinstance(cost, Dense) and np.isinf(np.asarray(cost.matrix)[plan > 0]).any():
            return False
        return bool(off <= max(self.rounding, ROUNDING) * self.a.sum())

    def descend(self, first: _Atom) -> _End:
        """Take steps until none gains.

        The perturbation decides ties, which the simplex would otherwise decide by padding and
        transposition. The last solve is repeated without it, to get the true gap and duals.
        """
        gradient, self.guess = self.gradient(first.core), None
        mixture = _Mixture([first], np.ones(1), np.array([[_paired(gradient, first)]]), gradient)
        perturbed = True
        while True:
            vertex = self.best_vertex(mixture.gradient, perturbed * TIE_BREAK)
            atom = self.atom_at(vertex)
            gap = max(mixture.step_value - _paired(mixture.gradient, atom) - atom.linear, 0.0)
            error = gap / max(self.unit_of_error(mixture), gap) if gap else 0.0
            if self.options.progress:
                shown: Floats = np.array([error])
                update_bar(shown, 0 * shown, self.options.tol)
            # Steps from vertex to vertex come to an end by themselves, so they need no tolerance.
            tol = self.options.tol if len(mixture.atoms) > 1 else 0.0
            stops = error <= tol or gap <= self.rounding_of(mixture) or self.is_out_of_steps
            if stops and not perturbed:
                return _End(mixture, vertex, error)
            if perturbed := not stops:
                mixture = self.step_towards(mixture, atom, gap)
                self.n_iter += 1

    def restart_at_ties(self, best: _End) -> _End:
        """Where another vertex is as good for the gradient, a descent from it may end lower."""
        unmoved, failures = best if self.n_iter == 0 else None, 0
        for k in range(RESTARTS):
            if failures >= FAILED_RESTARTS or self.is_out_of_steps:
                break
            other = self.atom_at(self.best_vertex(best.mixture.gradient, -((-1) ** k) * TIE_SEARCH))
            if abs(other.plan - best.mixture.plan).sum() <= self.options.tol * self.a.sum():
                break
            self.n_iter += 1
            end = self.descend(other)
            gain = best.mixture.objective - end.mixture.objective
            is_better = gain > self.options.tol * self.unit_of_error(end.mixture)
            best, failures = (end, 0) if is_better else (best, failures + 1)
        # If the steps run out while the start is still tied with other plans, it may be a saddle.
        return best._replace(error=1.0) if best is unmoved and self.is_out_of_steps else best

    def rounding_of(self, mixture: _Mixture) -> float:
        return ROUNDING * (abs(mixture.step_value) + self.energy_scale)

    def unit_of_error(self, mixture: _Mixture) -> float:
        """The objective counts, so that huge costs which the plan avoids do not loosen tol."""
        objective = abs(self.constant + mixture.objective)
        return min(self.scale, max(objective, 2 * self.rounding_of(mixture) / self.options.tol))

    @property
    def is_out_of_steps(self) -> bool:
        return self.n_iter >= self.options.max_iter

    def step_towards(self, old: _Mixture, atom: _Atom, gap: float) -> _Mixture:
        """Search the line towards a new atom, and then correct the shares of all."""
        gradient, atoms = self.gradient(atom.core), [*old.atoms, atom]
        gram = np.pad(old.gram, (0, 1))
        gram[-1, :] = gram[:, -1] = [_paired(gradient, other) for other in atoms]
        line = np.append(-old.shares, 1.0)
        curvature = line @ gram @ line
        step = _line_search(gap, curvature, 1.0)
        if abs(curvature) * step**2 > SHORT_STEP * self.energy_scale:
            self.guess = None
        shares = np.append((1 - step) * old.shares, step)
        if step < 1:
            _correct(shares, gram, np.array([other.linear for other in atoms]), gap)
        kept = np.flatnonzero(shares)
        atoms, shares = [atoms[k] for k in kept], shares[kept] / shares.sum()
        if len(atoms) > 1 or atoms[0] is not atom:
            gradient = self.gradient(self.core_of(_mixed(atoms, shares)))
        return _Mixture(atoms, shares, gram[np.ix_(kept, kept)], gradient)

    def gradient(self, core: object) -> Floats:
        return np.asarray(self.energy.gradient(Terms(cast(Array, core), self.a, self.b)).core)

    def best_vertex(self, gradient: Floats, perturbation: float) -> Vertex:
        core = gradient + perturbation * self.perturbation
        linear, rows, columns = self.problem.linearized(Terms(core, 0 * self.a, 0 * self.b))
        step = Problem(linear.cost, *self.marginals)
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
        return _Atom(plan, core, _linear_term(self.problem, plan.row, plan.col, plan.data))


def _correct(shares: Floats, gram: Floats, linear: Floats, gap: float) -> None:
    """Move shares from the worst atom to the best, in place, until their slopes nearly agree."""
    for _ in range(MOVES_PER_ATOM * len(shares)):
        slopes = gram @ shares + linear
        i, j = np.argmax(np.where(shares > 0, slopes, -np.inf)), np.argmin(slopes)
        if slopes[i] - slopes[j] <= (1 - CORRECTED) * gap:
            return
        curvature = gram[i, i] + gram[j, j] - 2 * gram[i, j]
        moved = _line_search(slopes[i] - slopes[j], curvature, shares[i])
        shares[i], shares[j] = shares[i] - moved, shares[j] + moved


def _line_search(slope: float, curvature: float, longest: float) -> float:
    """The t in [0, longest] with the least curvature t^2 / 2 - slope t, for a positive slope."""
    return longest if curvature * longest <= slope else slope / curvature


def _mixed(atoms: list[_Atom], shares: Floats) -> coo_array:
    masses = np.concatenate([w * atom.plan.data for w, atom in zip(shares, atoms, strict=True)])
    places = np.concatenate([atom.plan.coords for atom in atoms], axis=1)
    return coo_array((masses, tuple(places)), atoms[0].plan.shape).tocsr().tocoo()


def _paired(gradient: Floats, atom: _Atom) -> float:
    """The inner product of a gradient's core and an atom's."""
    if isinstance(atom.core, np.ndarray):
        return float(np.vdot(gradient, atom.core))
    return float(gradient[atom.core.coords] @ atom.core.data)
