"""A solve for eps = 0, in NumPy: its starts, its caps on sentinels, and the best of its descents.

A batch is flattened and cut into groups, which are shared among threads. The problems of a group
take their steps together, in `frank_wolfe`.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from .._backend import Array, Host, Shape, arange, leaves, library, replace, tree_map, ulp
from .._compiled.threads import map_over_threads
from .._costs.dense import Dense
from .._errors import NO_PARTIAL_PLAN, NO_PLAN, InfeasibleError
from .._exact.vertex import Floats, Indices, failed_vertex
from .._sinkhorn.problem import Options
from .frank_wolfe import ROUNDING, Descent, End, Entries, assembled, linear_term, some
from .isometry import find_isometry, may_be_isometric
from .problem import SMALL_SPACE, Energy, Gromov, Start, Terms, energy_of_entries
from .sentinels import solve_under_caps
from .start import after_blurred_steps
from .units import GROUP_PAIRS, HUGE, Task, group_size

# Huge costs leave too few digits for the others if their rounding exceeds this share of a typical
# cost.
LARGEST_ROUNDING = 0.1
# The eps of the entropic steps that give the start, as a share of a typical cost. At a smaller one
# they stop sooner and in worse minima, and at 1 they never leave the product of the weights.
BLURRED_EPS = 0.25


class Answer(NamedTuple):
    """A plan as a list of entries, and the duals of its last step."""

    rows: Array
    columns: Array
    masses: Array
    f: Array
    g: Array
    gradient: Terms  # The one for which f and g are the duals.
    error: Array
    n_iter: Array
    cap: Array  # The cap on the sentinels in that gradient.
    valid_cap: Array  # The same if it leaves the plan's energy as it is, and else inf.


def blank_answer(shape: Shape, entries: int, core: Shape, like: Array) -> Answer:
    """Arrays with the shapes and dtypes of an answer, which a compiler needs beforehand."""
    lib, (n, m), batch = library(like), shape, like.shape[:-1]
    masses, f, g, error = (lib.full((*batch, size), 0.0, like) for size in (entries, n, m, 1))
    index = lib.xp.zeros_like(masses, dtype=arange(0, like).dtype)
    count, gradient = lib.xp.zeros_like(error, dtype=lib.xp.int32), lib.full(core, 0.0, like)
    return Answer(index, index, masses, f, g, Terms(gradient, f, g), error, count, error, error)


def most_entries(problem: Gromov) -> int:
    """The most nonzero entries that a plan can have."""
    n, m = problem.shape
    return n + m - 1 if problem.concave else n * m


def descend_exactly(
    task: Task, start: Start, *, options: Options, rounding: float, own_start: bool, traced: bool
) -> Answer:
    """Solve each problem of the batch. With ``own_start``, look for a better start first.

    ``rounding`` is the share of the weights' mass that is put down to rounding. Bad input gives
    NaN. So does an infeasible problem, if nothing can be raised.
    """
    unit, (n, m) = task.units.deviation, task.problem.shape
    batch, count, precision = unit.shape[:-1], math.prod(unit.shape), max(ulp(unit), ROUNDING)

    def flat(x: Host) -> Host:
        return x.reshape(count, *x.shape[len(batch) :])

    task, start = tree_map(flat, (task, start))

    def solve(index: Indices) -> tuple[Indices, Answer]:
        group = _Group(
            *_in_float64(*some((task, start), index)), own_start, options, rounding, precision
        )
        try:
            with np.errstate(all="ignore"):  # Each thread has settings of its own.
                return index, group.answer()
        except InfeasibleError:
            if traced:
                return index, _no_answer(group.start)
            place = (
                f" This is problem {[*map(int, np.unravel_index(index[0], batch))]} of the batch."
            )
            message = NO_PARTIAL_PLAN if task.problem.partial else NO_PLAN
            raise InfeasibleError(message + place * bool(batch)) from None

    groups = list(_groups(task, start))
    # Threads would all write to one progress bar. Larger products have the threads of BLAS.
    in_turn = options.progress or max(n, m) > SMALL_SPACE
    parts = list(map(solve, groups)) if in_turn else map_over_threads(solve, groups)
    if sum(map(len, groups)) < count or not count:
        parts.insert(0, (np.arange(count), _no_answer(start)))
    found = assembled(count, parts) if count else parts[0][1]
    # A compiled program needs the size of its results before it has seen them.
    size = most_entries(task.problem) if traced else n + m - 1
    if (more := size - found.masses.shape[1]) > 0:
        rows, columns, masses = (np.pad(np.asarray(x), ((0, 0), (0, more))) for x in found[:3])
        found = found._replace(rows=rows, columns=columns, masses=masses)

    def shaped(x: Host) -> Host:
        x = x.astype(np.asarray(unit).dtype, copy=False) if x.dtype.kind == "f" else x
        return x.reshape(*batch, *x.shape[1:])

    return tree_map(shaped, found._replace(n_iter=np.asarray(found.n_iter, np.int32)))


def _groups(task: Task, start: Start) -> Iterator[Indices]:
    """The valid problems, of which each that `_need_solved_steps` is a group of its own."""
    (problem, units, _), alone = task, _need_solved_steps(task)
    valid = _are_finite(*units, problem.mass, start.plan.core)
    yield from np.flatnonzero(valid & alone)[:, None]
    if len(others := np.flatnonzero(valid & ~alone)):
        yield from np.array_split(others, math.ceil(len(others) / group_size(*problem.shape)))


def _are_finite(*arrays: Array) -> Host:
    """For each problem, whether all its entries in these arrays are."""
    each = [np.isfinite(np.asarray(x)).all(axis=tuple(range(1, x.ndim))) for x in arrays]
    return np.asarray(np.all(each, axis=0))


def _need_solved_steps(task: Task) -> Host:
    """The problems whose start needs Sinkhorn's solver, and not a fixed number of its iterations.

    Plain iterations are too slow for partial problems, sentinels, outliers and forbidden pairs.
    And on a large problem they take more time than the solver does.
    """
    problem, units, sentinels = task
    n, m = (
        np.count_nonzero(np.asarray(side.weights), axis=1)
        for side in (problem.source, problem.target)
    )
    has_outliers = np.asarray(units.deviation > HUGE * units.typical)[:, 0]
    alone: Host = has_outliers | (n * m > GROUP_PAIRS) | problem.partial
    if sentinels is not None:
        alone |= np.asarray(sentinels.least)[:, 0] < np.inf
    if isinstance(problem.cost, Dense):
        alone |= np.isinf(np.asarray(problem.cost.matrix)).any(axis=(1, 2))
    return alone


def _in_float64(task: Task, start: Start) -> tuple[Task, Start]:
    """Also drop sentinels that only other problems had, and make the masses agree again."""
    (problem, units, sentinels), start = tree_map(
        lambda x: np.asarray(x, np.float64), (task, start)
    )
    if task.problem.alpha.dtype != np.float64 and problem.balanced:
        source, b = problem.source.on(problem.source.weights), problem.target.weights
        target = problem.target.on(b * (source.mass / library(b).total(b)))
        problem = replace(problem, source=source, target=target)
    if sentinels is not None and library(units.typical).known(sentinels.least == math.inf):
        sentinels = None
    return Task(problem, units, sentinels), start


def _no_answer(start: Start) -> Answer:
    """NaN in every row and column, after no steps."""
    (count, n), m = start.plan.rows.shape, start.plan.columns.shape[1]
    rows, columns, masses, f, g = (np.tile(x, (count, 1)) for x in failed_vertex(n, m))
    nan, gradient = math.nan * start.known_minimum, tree_map(lambda x: math.nan * x, start.plan)
    no_steps: Indices = np.zeros((count, 1), np.int64)
    return Answer(rows, columns, masses, f, g, gradient, nan, no_steps, nan, nan)


class _Group(NamedTuple):
    """Some problems: their starts, and a descent for each cap on the sentinels."""

    task: Task
    start: Start
    own_start: bool
    options: Options
    rounding: float  # Of the weights, as a share of their mass.
    precision: float  # Of the costs, as a share of each.

    def answer(self) -> Answer:
        problem, units, sentinels = self.task
        eps = 0 * units.typical
        lacks_digits = ROUNDING * units.energy_deviation > LARGEST_ROUNDING * units.typical
        end, caps = solve_under_caps(
            self.descend, _matrix_of, None, problem, sentinels, eps, lacks_digits
        )
        assert end is not None
        entries, error = (end.plan.rows, end.plan.columns, end.plan.masses), end.error
        for k in np.flatnonzero(np.asarray(caps.failed)).tolist():
            # Rounding may have chosen this plan. Only an energy of about 0 proves that it is right.
            allowed = self.options.tol * units.typical[k] * problem.mass[k]
            error[k] = not (problem.cost is None and _energy(problem, entries, k) <= allowed)
        answer = Answer(*entries, end.f, end.g, end.gradient, error, end.n_iter, *caps[:2])
        return self.or_isometry_without_caps(answer) if self.own_start and sentinels else answer

    def descend(self, problem: Gromov, eps: Array, previous: End | None) -> tuple[End, Array]:
        """The best descent for one cap, and whether any steps are left."""
        descent = Descent.of(Energy.of(problem), self.task.units, self.options, self.rounding)
        no_steps = np.zeros(eps.shape, np.int64)
        if previous is not None:
            end = descent.run(_start_at(problem, previous.plan.dense()), previous.n_iter)
        elif self.own_start:
            end = self.from_own_starts(descent, no_steps)
        else:
            end = descent.run(self.start._replace(potentials=None), no_steps)
        return end, cast(Array, end.n_iter < self.options.max_iter)

    def from_own_starts(self, descent: Descent, no_steps: Indices) -> End:
        """From an isometry if one is found; and from an entropic match, unless that is needless."""
        problem, (_, units, sentinels) = descent.energy.problem, self.task
        unit = np.asarray(units.energy_typical)
        if sentinels:  # Those that mark missing edges count as typical, but are now capped.
            others = problem.alpha * problem.mass * sentinels.x.others * sentinels.y.others
            unit = np.minimum(unit, np.asarray(others))
        ends, settled, objective = [], np.zeros(len(unit), bool), np.full(unit.shape, np.inf)
        for index in np.flatnonzero((unit[:, 0] > 0) & may_be_isometric(problem))[:, None]:
            k, one = index[0], some(descent, index)
            if found := find_isometry(_single(problem, k), self.precision, unit[k]):
                end = one.run(_start_at(one.energy.problem, found.plan[None]), no_steps[index])
                ends.append((index, end))
                settled[k], objective[k] = found.is_optimal, end.objective[0]
        if len(index := np.flatnonzero(~settled)):
            part, start, eps = some((descent, self.start, BLURRED_EPS * unit), index)
            end = part.run(
                _blurred(part, eps, start, solved=bool(_need_solved_steps(self.task).any())),
                no_steps[index],
            )
            better = np.flatnonzero(~(objective[index] <= end.objective))
            ends.append((index[better], some(end, better)))
        return assembled(len(unit), ends)

    def or_isometry_without_caps(self, answer: Answer) -> Answer:
        """For one problem, also search the costs as they are, and return the better result.

        In an adjacency matrix with slight noise, the edges look like sentinels. A cap lowers them
        to the size of the noise, where the search cannot recognise them.
        """
        problem, units, _ = self.task
        if not (units.energy_typical > 0 and may_be_isometric(problem)):
            return answer
        if not (found := find_isometry(_single(problem, 0), self.precision, units.energy_typical)):
            return answer
        task, start = Task(problem, units, None), _start_at(problem, found.plan[None])
        other = self._replace(task=task, start=start, own_start=False).answer()
        if other.error > self.options.tol:
            return answer
        return min(answer, other, key=functools.partial(_objective, problem))


def _blurred(descent: Descent, eps: Floats, start: Start, *, solved: bool) -> Start:
    """The start after some entropic steps, for the problems in which those give a result.

    Sinkhorn's iterations begin with one of the two sides. So that exchanging the spaces changes
    nothing, that is the side with the larger `Space.mark`.
    """
    energy, count = descent.energy, len(eps)
    perturbation: Floats = descent.perturbation / descent.size[..., None]
    x, y = (
        energy.problem.cx.mark(energy.problem.source.shares),
        energy.problem.cy.mark(energy.problem.target.shares),
    )
    flipped, parts = np.asarray(x < y)[:, 0], []
    for flip in False, True:
        if len(index := np.flatnonzero((flipped == flip) & (eps[:, 0] > 0))):
            part, noise, first = some((energy, perturbation, start), index)
            if flip:
                part, first, noise = part.transposed, first.transposed, noise.mT
            found = after_blurred_steps(part, eps[index], first, noise, solved=solved)
            found = found.transposed if flip else found
            finite = np.flatnonzero(_are_finite(*leaves((found.plan, found.potentials))))
            parts.append((index[finite], some(found, finite)))
    if sum(len(index) for index, _ in parts) < count:
        zeros = 0 * start.plan.rows, 0 * start.plan.columns
        parts.insert(0, (np.arange(count), start._replace(potentials=zeros)))
    return assembled(count, parts)


def _start_at(problem: Gromov, plans: Floats) -> Start:
    return Start.at(problem.moments_of_matrix(plans), plans)


def _matrix_of(end: End | None) -> Array:
    assert end is not None
    return end.plan.dense()


def _single(problem: Gromov, k: int) -> Gromov:
    return tree_map(lambda x: x[k], problem)


def _energy(problem: Gromov, entries: tuple[Array, ...], k: int) -> float:
    """That of problem k, from the rows, columns and masses of its plan."""
    used = np.flatnonzero(np.asarray(entries[2][k]))
    return energy_of_entries(_single(problem, k), *(x[k][used] for x in entries))


def _objective(problem: Gromov, answer: Answer) -> float:
    rows, columns, masses = map(np.asarray, answer[:3])
    linear = linear_term(problem, Entries(rows, columns, masses, problem.shape))
    return float(np.asarray(problem.alpha * _energy(problem, answer[:3], 0) + linear).item())
