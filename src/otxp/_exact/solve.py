"""Solve checked problems exactly: take them to the host, choose a route for each, and come back.

`solve_exact` works on arrays of any library. `solve_on_host` shares a NumPy batch over threads, and
solves matrices many at a time: as assignments if their weights are even, and by the simplex if they
are small. `solve_one` chooses the route of any other problem from the form of its cost. The solvers
are imported on first need, since they import numba or SciPy's optimisers.
"""

import functools
import math
from typing import cast

import numpy as np

from .._backend import Array, Host, arange, library, replace, squeeze, tree_map, ulp
from .._compiled.threads import map_over_threads, usable_threads
from .._core.cost import Arrays, Cost
from .._core.entries import row_range
from .._core.problem import Problem, Status
from .._costs.dense import Dense
from .._costs.metrics import LOW_DIMENSION, Metric, cityblock, power_of
from .._costs.sparse import Ends, Listed
from .._costs.streamed import Streamed
from .._errors import NO_PLAN, InfeasibleError
from .coupling import ExactCoupling, PartialCoupling
from .line import solve_line
from .partial import partial_error, solve_partial, without_border
from .precision import WithPoints, precise_enough, without_points
from .presolve import FEWEST_BIDDERS, FEWEST_SPARSE_POINTS, by_auction, guess_duals
from .vertex import (
    MATCHED,
    Floats,
    Indices,
    Vertex,
    failed_vertex,
    is_tall,
    rounding_of,
    weighted_median,
)

# Pairs that a thread solves without returning to Python: some tens of milliseconds.
TASK_PAIRS = 2**17
# What a problem costs before its first pair, in pairs.
PROBLEM_OVERHEAD = 64
# Fewer pairs than this take no longer than waking a thread.
_FEWEST_TASK_PAIRS = 2**14
# With several tasks for each thread, none waits long for the last.
_TASKS_PER_THREAD = 4
# With fewer pairs, searching a cloud saves a tenth of a second at most, and has to be compiled.
FEWEST_SEARCHED_PAIRS = 2000 * 2000
# With fewer pairs, the compiled simplex takes no longer than the calls that sort a line.
FEWEST_SORTED_PAIRS = 2**15
# A square problem with even weights is solved as an assignment up to this size. Beyond it the
# simplex is about as fast, and needs no copy of the matrix.
_MOST_MATCHED_PAIRS = 2**22
# A point with this many times the mean number of pairs is a neighbour to too many to place them.
_HUB_DEGREE = 30


def solve_exact(problem: Problem, *, lp: bool, rounding: float) -> tuple[ExactCoupling, Status]:
    """Solve by HiGHS if ``lp``, or else by the simplex. ``rounding`` comes from `rounding_of`."""
    lib = library(problem.a)
    if isinstance(problem.a, np.ndarray):  # The arrays are on the host already.
        *vertex, error = _vertex_and_error(problem, lp=lp, rounding=rounding, traced=False)
    else:
        solve = functools.partial(_vertex_and_error, lp=lp, rounding=rounding)
        like = functools.partial(lib.compiled, _blank, *lib.constant((problem.a, problem.b)))
        *vertex, error = lib.on_host(solve, like, problem)
    kind = PartialCoupling if problem.partial else ExactCoupling
    problem = replace(problem, cost=without_points(problem.cost))
    return kind(problem, *vertex), lib.compiled(_status, error)


def solve_plain(problem: Problem, matrix: Host) -> tuple[ExactCoupling, Status]:
    """`solve_exact` with less overhead, for one balanced problem in NumPy.

    ``matrix`` holds its costs, perhaps with more digits.
    """
    a, b = np.asarray(problem.a), np.asarray(problem.b)
    vertex = solve_matrix(matrix, *_in_float64(a, b), rounding_of([ulp(a)]))
    *fields, error = _with_error(problem, vertex)
    status = error[()], np.True_, np.int32(0), a.dtype.type(0)
    return ExactCoupling(problem, *fields), Status(*cast(Arrays, status))


def solve_matrix(matrix: Host, a: Floats, b: Floats, rounding: float) -> Vertex:
    """`solve_on_host` with less overhead, for one matrix."""
    vertices, unsolved = _solve_matrices(matrix[None], a[None], b[None], rounding)
    if unsolved:
        return solve_one(Dense(matrix), a, b, rounding, None)
    return Vertex(*[x[0] for x in vertices])


def _in_float64(a: Host, b: Host) -> tuple[Floats, Floats]:
    """Weights of equal mass. In a narrower dtype they were equal only to its last digit."""
    if a.dtype == np.float64:
        return a, b
    a, b = a.astype(np.float64), b.astype(np.float64)
    return a, b * (np.add.reduce(a, -1) / np.add.reduce(b, -1))[..., None]


def blank_vertex(a: Array, b: Array) -> Arrays:
    """The shapes and dtypes of the fields of a `Vertex` on the device."""
    lib = library(a)
    masses = lib.full((*a.shape[:-1], a.shape[-1] + b.shape[-1] - 1), 0.0, a)
    index = lib.xp.zeros_like(masses, dtype=arange(0, a).dtype)
    return index, index, masses, a, b


def _blank(a: Array, b: Array) -> Arrays:
    return *blank_vertex(a, b), a[..., :1]


def _status(error: Array) -> Status:
    lib = library(error)
    xp, zeros = lib.xp, lib.full(error.shape, 0.0, error)
    fields = error, xp.isfinite(error), xp.astype(zeros, xp.int32), zeros
    return Status(*map(squeeze, fields))


def _vertex_and_error(problem: Problem, *, lp: bool, rounding: float, traced: bool) -> Arrays:
    if isinstance(problem.cost, WithPoints):
        cost = precise_enough(problem.cost, np.asarray(problem.a), np.asarray(problem.b))
        problem = replace(problem, cost=cost)
    solve = functools.partial(solve_on_host, lp=lp, rounding=rounding, traced=traced)
    vertex = solve_partial(problem, rounding, solve) if problem.partial else solve(problem)
    *fields, error = _with_error(problem, vertex)
    return *fields, error[..., None]


def _with_error(problem: Problem, vertex: Vertex) -> Arrays:
    """The fields of the vertex in the problem's dtype, and the error of the plan that they hold."""
    b, (rows, columns, masses, f, g) = np.asarray(problem.b), vertex
    if b.dtype != np.float64:
        # A free constant far from 0 would use up the few digits of the duals.
        centre = weighted_median(g, b)
        masses, f, g = (x.astype(b.dtype) for x in (masses, f + centre, g - centre))
    return rows, columns, masses, f, g, np.asarray(_error(problem, rows, columns, masses), b.dtype)


def _error(problem: Problem, rows: Indices, columns: Indices, masses: Host) -> Floats:
    a, b = np.asarray(problem.a), np.asarray(problem.b)
    of_rows, of_columns = _marginal(rows, masses, a), _marginal(columns, masses, b)
    if problem.partial:
        return partial_error(problem, of_rows, of_columns)
    missed = np.abs(np.concatenate([of_rows - a, of_columns - b], axis=-1))
    total = np.add.reduce  # It has less overhead than `sum`, which tiny problems notice.
    return cast(Floats, total(missed, -1) / total(a, -1))


def _marginal(index: Indices, masses: Host, weights: Host) -> Host:
    """The masses summed by this index, in float64 and in the shape of the weights."""
    shape = weights.shape
    if len(shape) > 1:  # Each problem gets bins of its own.
        index = index + shape[-1] * np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
    return np.bincount(index.ravel(), masses.ravel(), weights.size).reshape(shape)


def solve_on_host(
    problem: Problem, *, lp: bool, rounding: float, traced: bool, guess: Floats | None = None
) -> Vertex:
    """Solve each balanced problem in float64. While tracing, one without an answer gets NaN.

    A ``guess`` at the duals g, such as those of a nearby problem, takes the place of the presolve.
    """
    batch = _Problems(problem, lp, rounding, traced, guess)
    if len(tasks := batch.tasks()) == 1:
        vertices = batch.solve_task(tasks[0])
    else:
        parts = map_over_threads(batch.solve_task, tasks)
        vertices = Vertex(*map(np.concatenate, zip(*parts, strict=True)))
    return Vertex(*[x.reshape(batch.shape + x.shape[1:]) for x in vertices])


class _Problems:
    """A batch, by flat index. The cost keeps its axes, since flattening would copy a broadcast."""

    def __init__(
        self, problem: Problem, lp: bool, rounding: float, traced: bool, guess: Floats | None
    ) -> None:
        cost, a, b = problem.cost, np.asarray(problem.a), np.asarray(problem.b)
        if isinstance(cost, Dense) and cost.clean is not None:
            cost = Dense(cost.matrix)  # This replaces invalid entries once, and not at every read.
        self.cost, self.shape = cost, a.shape[:-1]
        self.lp, self.rounding, self.traced, self.guess = lp, rounding, traced, guess
        self.a, self.b = _in_float64(a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1]))

    def tasks(self) -> list[slice]:
        """The parts of the batch that threads take one at a time."""
        count = len(self.a)
        if self.lp or count <= 1:
            return [slice(0, count)]
        work = self.cost.pairs + PROBLEM_OVERHEAD
        share = count * work // (_TASKS_PER_THREAD * usable_threads())
        step = max(1, min(max(share, _FEWEST_TASK_PAIRS), TASK_PAIRS) // work)
        return [slice(first, min(first + step, count)) for first in range(0, count, step)]

    def solve_task(self, part: slice) -> Vertex:
        """The vertices of these problems, along one batch axis."""
        cost, count, (n, m) = self.cost, part.stop - part.start, self.cost.shape
        if isinstance(cost, Dense) and not self.lp:
            matrices = self._matrices(np.asarray(cost.matrix), part)
            vertices, unsolved = _solve_matrices(
                matrices, self.a[part], self.b[part], self.rounding
            )
        else:
            vertices, unsolved = _empty_vertices(count, n, m), list(range(count))
        for k in unsolved:
            for field, value in zip(vertices, self._solve(part.start + k), strict=True):
                field[k] = value
        return vertices

    def _matrices(self, matrix: Host, part: slice) -> Host:
        """The matrices of these problems. A single one, which may be large, is not copied."""
        if matrix.flags.c_contiguous:
            return matrix.reshape(-1, *matrix.shape[-2:])[part]
        if part.stop - part.start == 1:
            return matrix[np.unravel_index(part.start, self.shape)][None]
        return matrix[None][np.unravel_index(np.arange(part.start, part.stop), (1, *self.shape))]

    def _solve(self, k: int) -> Vertex:
        if math.isnan(self.a[k, 0]):  # Validation marks bad input so while it is traced.
            return failed_vertex(*self.cost.shape)
        index = tuple(map(int, np.unravel_index(k, self.shape)))
        cost, a, b = tree_map(lambda x: x[index], self.cost), self.a[k], self.b[k]
        try:
            with np.errstate(all="ignore"):  # Each thread has settings of its own.
                if self.lp:
                    return _solve_by_lp(cost, a, b, self.rounding)
                return solve_one(cost, a, b, self.rounding, self.guess)
        except InfeasibleError:
            if self.traced:
                return failed_vertex(*self.cost.shape)
            place = f" This is problem {list(index)} of the batch." if index else ""
            raise InfeasibleError(NO_PLAN + place) from None


def _empty_vertices(count: int, n: int, m: int) -> Vertex:
    return Vertex(*(np.empty((count, len(x)), x.dtype) for x in failed_vertex(n, m)))


def _solve_matrices(costs: Host, a: Floats, b: Floats, rounding: float) -> tuple[Vertex, list[int]]:
    """Solve (k, n, m) costs many at a time, and list those that are left to `solve_one`."""
    n, m = costs.shape[1:]
    if not (n == m and n * m <= _MOST_MATCHED_PAIRS and (even := _even(a, b))):
        return _by_simplex(costs, a, b, rounding)
    vertices, left = _by_matching(costs, a, even)
    if not left or n * m > TASK_PAIRS:
        return vertices, left
    others, unsolved = _by_simplex(costs[left], a[left], b[left], rounding)
    for field, values in zip(vertices, others, strict=True):
        field[left] = values
    return vertices, [left[k] for k in unsolved]


def _even(a: Floats, b: Floats) -> list[int]:
    """The problems in which all points of a side weigh the same."""
    if len(a) == 1:  # Lists have less overhead.
        rows, columns = a[0].tolist(), b[0].tolist()
        same = rows.count(rows[0]) == len(rows) == columns.count(columns[0])
        return [0] if same and rows[0] > 0 else []
    return np.flatnonzero(((a == a[:, :1]) & (b == b[:, :1])).all(1)).tolist()


def _by_matching(costs: Host, a: Floats, even: list[int]) -> tuple[Vertex, list[int]]:
    """Solve the ``even`` problems as assignments. List all others, and those without a proof."""
    from .augmenting import match_by_paths

    count, n = a.shape
    masks = np.zeros((count, 2 * n), np.bool_)
    masks[even if len(even) < count else ...] = True
    chosen, duals, outcomes = match_by_paths(costs, masks, prove=True)
    entries = count, 2 * n - 1
    rows, columns, masses = (
        np.zeros(entries, np.int64),
        np.zeros(entries, np.int64),
        np.zeros(entries),
    )
    rows[:, :n], columns[:, :n], masses[:, :n] = np.arange(n), chosen, a
    left = {*range(count)} - {k for k in even if outcomes[k] == MATCHED}
    return Vertex(rows, columns, masses, duals[:, :n], duals[:, n:]), sorted(left)


def _by_simplex(costs: Host, a: Floats, b: Floats, rounding: float) -> tuple[Vertex, list[int]]:
    """Give each problem one run if they are small, and list those that are still unsolved."""
    from .simplex import solve_small

    count, n, m = costs.shape
    if n * m > TASK_PAIRS or is_tall(n, m):
        return _empty_vertices(count, n, m), list(range(count))
    guesses = [*map(by_auction, costs, a, b)] if min(n, m) >= FEWEST_BIDDERS else []
    return solve_small(costs, a, b, guesses, rounding)


def _solve_by_lp(cost: Cost, a: Floats, b: Floats, rounding: float) -> Vertex:
    from .lp import solve_lp, solve_lp_on_pairs

    if isinstance(cost, Listed):
        return solve_lp_on_pairs(*_pairs_of(cost), a, b, rounding)
    return solve_lp(np.asarray(row_range(cost, 0, len(a)), np.float64), a, b, rounding)


def solve_one(cost: Cost, a: Floats, b: Floats, rounding: float, guess: Floats | None) -> Vertex:
    """Solve one problem. If all its pairs are priced, a ``guess`` at g replaces the presolve."""
    if isinstance(cost, Listed):
        return _solve_sparse(cost, a, b, rounding)
    if isinstance(cost, Streamed) and is_sorted(*cost.shape, cost.x.shape[-1], cost.metric):
        x, y = (np.asarray(points, np.float64)[:, 0] for points in (cost.x, cost.y))
        return solve_line(x, y, a, b, power_of(cost.metric) or 1.0, rounding)
    cloud = without_border(cost)
    if isinstance(cloud, Streamed) and is_searched(*cost.shape, cloud.x.shape[-1], cloud.metric):
        from .clouds import solve_cloud

        return solve_cloud(cost, a, b, rounding)
    from .simplex import Rows, solve_simplex

    guess = guess_duals(cost, a, b) if guess is None else guess
    return solve_simplex(Rows.of(cost), a, b, guess, rounding)


def solve_again(cost: Cost, a: Floats, b: Floats, vertex: Vertex, factor: float) -> Vertex:
    """Make a vertex optimal for all digits of the costs, and not only for the first twelve.

    The result is that for the costs times ``factor``, which brings them into the simplex's range.
    """
    from .simplex import PairList, Rows, sharpen, solve_simplex

    costs = PairList(*_pairs_of(cost), cost.shape) if isinstance(cost, Listed) else Rows.of(cost)
    if factor != 1:
        costs = costs.changed(lambda values, *_: values * factor)
        vertex = solve_simplex(costs, a, b)
    return sharpen(costs, a, b, vertex)


def is_sorted(n: int, m: int, dimension: int, metric: Metric | None) -> bool:
    """Whether a balanced problem on a streamed cost of this kind is solved by `line.py`."""
    convex = metric is cityblock or (power_of(metric) or 0) >= 1
    return convex and dimension == 1 and n * m >= FEWEST_SORTED_PAIRS


def is_searched(n: int, m: int, dimension: int, metric: Metric | None) -> bool:
    """Whether a streamed cost of this kind is solved by `clouds.py`, without reading all pairs."""
    known = power_of(metric) is not None and 1 < dimension <= LOW_DIMENSION
    return known and n * m >= FEWEST_SEARCHED_PAIRS and not is_tall(n, m)


def _pairs_of(cost: Listed) -> tuple[Indices, Indices, Floats]:
    rows, columns = np.asarray(cost.rows.index), np.asarray(cost.columns.index)
    return rows, columns, np.asarray(cost.values, np.float64)


def _solve_sparse(cost: Listed, a: Floats, b: Floats, rounding: float) -> Vertex:
    """A large problem is renumbered first, so that a pivot's nodes lie close in memory."""
    from .simplex import PairList, solve_simplex

    (rows, columns, values), (n, m) = _pairs_of(cost), cost.shape
    if min(n, m) < FEWEST_SPARSE_POINTS:
        return solve_simplex(PairList(rows, columns, values, (n, m)), a, b, None, rounding)
    row_order, column_order = _breadth_first_order(rows, columns, n, m)
    rows, columns = np.argsort(row_order)[rows], np.argsort(column_order)[columns]
    a, b = a[row_order], b[column_order]
    guess = guess_duals(Listed(values, Ends(rows, n), Ends(columns, m)), a, b)
    vertex = solve_simplex(PairList(rows, columns, values, (n, m)), a, b, guess, rounding)
    return vertex.renumbered(row_order, column_order)


def _breadth_first_order(rows: Indices, columns: Indices, n: int, m: int) -> tuple[Host, Host]:
    """The rows and the columns in an order that keeps neighbours in the graph together."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    def graph(tails: Indices, heads: Indices) -> csr_array:
        ends = tails.astype(np.int32), heads.astype(np.int32)
        return csr_array((np.ones(len(tails)), ends), shape=(n + m + 1, n + m + 1))

    most = _HUB_DEGREE * len(rows)
    local = (np.bincount(rows)[rows] <= most / n) & (np.bincount(columns)[columns] <= most / m)
    rows, columns = rows[local], columns[local]
    # One more node is joined to each connected component, so that one search reaches them all.
    parts = connected_components(graph(rows, n + columns), directed=False)[1][:-1]
    firsts = np.unique(parts, return_index=True)[1]
    joined = graph(np.append(rows, np.full(len(firsts), n + m)), np.append(n + columns, firsts))
    order = breadth_first_order(joined, n + m, directed=False, return_predecessors=False)[1:]
    order = order[np.argsort(parts[order], kind="stable")].astype(np.int64)
    return order[order < n], order[order >= n] - n
