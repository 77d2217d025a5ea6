"""The descent for eps = 0, in NumPy: the method of Frank and Wolfe, with corrective steps.

Each step asks the exact solver for the vertex that is best for the gradient, and searches along the
line towards it. Where the energy is concave, the search ends at the vertex. Elsewhere the plan is a
mixture of vertices, called atoms. Their shares are then corrected by moving mass from the worst to
the best, since plain steps would zigzag towards a face of the polytope and never reach it.

The error is the most that a step could gain to first order, which is known as the Frank-Wolfe gap.
It is divided by the objective, or by the mass times the unit of relative="std" if that is less.

All arrays have one batch axis, of length k. The problems take their steps together, so that they
share Python's overhead, but none has any effect on the steps of another.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import numpy as np
from scipy.sparse import coo_array

from .._backend import Array, Host, Record, leaves, replace, tree_map
from .._backend.tree import T
from .._core.entries import pair_costs
from .._costs.dense import Dense
from .._exact.partial import solve_partial
from .._exact.solve import solve_on_host
from .._exact.vertex import Floats, Indices
from .._sinkhorn.problem import Options
from .._sinkhorn.progress import update_bar
from .problem import Energy, Gromov, Start, Terms, product
from .units import Units

# A gain below this share of the objective's terms is put down to rounding.
ROUNDING = 1e-13
# Two perturbations of the gradient, as shares of the costs. The first only decides between vertices
# that are tied. The second finds the vertices that are tied with the final plan, even if the spaces
# were rounded to float32.
TIE_BREAK, TIE_SEARCH = 1e-10, 1e-7
# The descent is restarted from at most so many tied vertices, of which so many in a row may fail.
RESTARTS, FAILED_RESTARTS = 12, 2
# After a step whose curvature is below this share of the costs, the last duals are a better guess
# for the next exact solve than its own presolve would find.
SHORT_STEP = 0.1
# The last duals are subtracted from a stored cost up to this many times the size of a typical one.
# Larger ones, as at a sentinel, would round the other costs away.
LARGEST_SHIFT = 32
# The shares are corrected until this share of the gap is closed, or for so many moves per atom.
CORRECTED, MOVES_PER_ATOM = 0.9, 20
# A plan with more than this share of nonzero entries is multiplied faster as a dense matrix.
DENSE = 0.05


def _dot(x: Array, y: Array) -> Floats:
    """For each problem, (k, 1)."""
    return np.asarray(np.vecdot(np.asarray(x), np.asarray(y)))[:, None]


def some(tree: T, index: Indices) -> T:
    """The problems of a batch at an ``index`` that rises."""
    is_whole = len(index) == next(leaves(tree)).shape[0]
    return tree if is_whole else tree_map(operator.itemgetter(index), tree)


def assembled(count: int, parts: Sequence[tuple[Indices, T]]) -> T:
    """A batch from parts with their indices, of which a later one replaces an earlier one.

    Lists of entries are padded with zeros to one length.
    """

    def whole(*arrays: Host) -> Host:
        joined = np.zeros((count, *max(x.shape[1:] for x in arrays)), arrays[0].dtype)
        for (index, _), x in zip(parts, arrays, strict=True):
            joined[index, : x.shape[1]], joined[index, x.shape[1] :] = x, 0
        return joined

    parts = [part for part in parts if len(part[0])]
    return parts[-1][1] if len(parts[-1][0]) == count else tree_map(whole, *(x for _, x in parts))


class Entries(Record):
    """Sparse plans, as lists (k, entries) that are padded with zero mass."""

    static = ("shape",)
    rows: Indices
    columns: Indices
    masses: Floats
    shape: tuple[int, int]

    @classmethod
    def at(cls, places: Indices, masses: Floats, count: int, shape: tuple[int, int]) -> Self:
        """From ``places`` in the flattened array (k, n, m), in rising order."""
        owners, rows, columns = np.unravel_index(places, (count, *shape))
        slots = np.arange(len(places)) - np.searchsorted(owners, owners)
        lists = [np.zeros((count, slots.max(initial=0) + 1), x.dtype) for x in (rows, rows, masses)]
        for padded, x in zip(lists, (rows, columns, masses), strict=True):
            padded[owners, slots] = x
        return cls(lists[0], lists[1], lists[2], shape)

    @classmethod
    def of(cls, plans: Floats) -> Self:
        places = np.flatnonzero(plans)
        return cls.at(places, plans.ravel()[places], len(plans), plans.shape[1:])

    @classmethod
    def combined(cls, plans: Sequence["Entries"], factors: Floats) -> Self:
        """The sum of the plans times ``factors`` (k, len(plans)), with one entry for each pair."""
        places = np.concatenate([plan.places for plan in plans], axis=1)
        masses = np.concatenate([p.masses * factors[:, [j]] for j, p in enumerate(plans)], axis=1)
        distinct, which = np.unique(places[masses != 0], return_inverse=True)
        sums = np.bincount(which, masses[masses != 0])
        return cls.at(distinct, sums, len(factors), plans[0].shape)

    @property
    def owners(self) -> Indices:
        """The number of each problem, (k, 1)."""
        return np.arange(len(self.masses))[:, None]

    @property
    def places(self) -> Indices:
        """Where each entry is in the flattened array (k, n, m)."""
        return cast(
            Indices, (self.owners * self.shape[0] + self.rows) * self.shape[1] + self.columns
        )

    @property
    def transposed(self) -> "Entries":
        return Entries(self.columns, self.rows, self.masses, self.shape[::-1])

    def dense(self) -> Floats:
        k, (n, m) = len(self.masses), self.shape
        return np.bincount(self.places.ravel(), self.masses.ravel(), k * n * m).reshape(k, n, m)

    def row_sums(self) -> Floats:
        k, n = len(self.masses), self.shape[0]
        rows = self.owners * n + self.rows
        return np.bincount(rows.ravel(), self.masses.ravel(), k * n).reshape(k, n)

    def __matmul__(self, x: Floats) -> Floats:
        """Sparse plans are multiplied as the blocks of one block-diagonal matrix."""
        (k, entries), (n, m) = self.masses.shape, self.shape
        if entries > DENSE * n * m:
            return np.asarray(product(self.dense(), x))
        ends = (self.owners * n + self.rows).ravel(), (self.owners * m + self.columns).ravel()
        blocks = coo_array((self.masses.ravel(), ends), (k * n, k * m))
        return cast(Floats, (blocks @ x.reshape(k * m, -1)).reshape(k, n, -1))


class End(NamedTuple):
    """Where a descent has stopped."""

    plan: Entries
    gradient: Terms  # The energy's, at that plan.
    f: Floats  # The duals of the transport problem on that gradient.
    g: Floats
    objective: Floats  # Without the problem's `constant_terms`.
    error: Floats
    n_iter: Indices


class _Guess(NamedTuple):
    """The duals of the last exact solve, from which the next one starts."""

    f: Floats
    g: Floats
    is_near: Host  # Whether the gradient has changed little since.


class _Mixture(NamedTuple):
    """A plan as a convex combination of atoms. The objective is quadratic in their shares.

    An atom stays in the list as long as any problem of the batch has a share of it.
    """

    atoms: tuple[Entries, ...]
    shares: Floats  # (k, atoms)
    linear: Floats  # Each atom's `linear_term`.
    gram: Floats  # The energy's gradient at each atom, paired with each atom.
    gradient: Terms  # The energy's, at the whole plan.

    def values(self) -> tuple[Floats, Floats]:
        """What the plan costs in the next step's transport problem, and its objective."""
        paired = _dot(self.shares, np.vecdot(self.gram, self.shares[:, None]))
        linear = _dot(self.shares, self.linear)
        return paired + linear, paired / 2 + linear

    def plan(self) -> Entries:
        return self.atoms[0] if len(self.atoms) == 1 else Entries.combined(self.atoms, self.shares)

    def without_unused_atoms(self) -> "_Mixture":
        kept = np.flatnonzero(self.shares.any(axis=0))
        atoms, gram = tuple(self.atoms[j] for j in kept), self.gram[:, kept[:, None], kept]
        return _Mixture(atoms, self.shares[:, kept], self.linear[:, kept], gram, self.gradient)


class Descent(Record):
    """The steps for a batch of problems."""

    static = ("options", "rounding")
    energy: Energy
    perturbation: Floats  # Of the gradient's core, and as large as a typical cost.
    size: Floats  # That of a typical cost.
    constant: Floats  # The part of the objective that the steps leave out.
    scale: Floats  # The mass times the unit of relative="std".
    energy_scale: Floats  # The same, but a sentinel in the linear cost does not inflate it.
    options: Options
    rounding: float  # Of the weights, as a share of their mass.

    @classmethod
    def of(cls, energy: Energy, units: Units, options: Options, rounding: float) -> Self:
        problem = energy.problem
        mass, constant = np.asarray(problem.mass), np.asarray(problem.constant_terms()[2])
        scale, typical = (np.asarray(x) * mass for x in units[:2])
        squares = constant
        if problem.partial:
            p, q = mass * problem.source.shares, mass * problem.target.shares
            rows, columns = problem.squares(p, q)
            squares = (_dot(rows, p) + _dot(columns, q)) / 2
        energy_scale = np.minimum(scale, squares)
        size = np.minimum(energy_scale, typical) / mass
        perturbation = size[..., None] * np.asarray(energy.perturbation().core)
        return cls(energy, perturbation, size, constant, scale, energy_scale, options, rounding)

    def run(self, start: Start, n_iter: Indices) -> End:
        """A feasible start becomes the first atom. Of any other, only the gradient is used."""
        count, problem = len(n_iter), self.energy.problem
        f, g = start.potentials or (0 * problem.source.shares, 0 * problem.target.shares)
        guess = _Guess(np.asarray(f), np.asarray(g), np.zeros((count, 1), bool))
        feasible, firsts = self.are_feasible(start.matrix), []
        if len(index := np.flatnonzero(feasible)):
            given = Entries.of(np.asarray(start.matrix)[index])
            firsts.append((index, (given, some(guess, index))))
        if len(index := np.flatnonzero(~feasible)):
            part, plan, guess = some((self, start.plan, guess), index)
            vertex, duals = part.best_vertex(part.energy.gradient(plan), TIE_BREAK, guess)
            firsts.append((index, (vertex, duals._replace(is_near=guess.is_near))))
        return self.restart_at_ties(self.descend(*assembled(count, firsts), n_iter + ~feasible))

    def are_feasible(self, matrix: Array | None) -> Host:
        if matrix is None:
            return np.zeros(self.size.shape, bool)
        plan, problem = np.asarray(matrix), self.energy.problem
        a, b, mass = map(np.asarray, (problem.source.weights, problem.target.weights, problem.mass))
        excess = np.concatenate([plan.sum(axis=2) - a, plan.sum(axis=1) - b], axis=1)
        if problem.partial:
            excess = np.column_stack([np.maximum(excess, 0), plan.sum(axis=(1, 2)) - mass[:, 0]])
        off = np.abs(excess).sum(axis=1)
        if isinstance(problem.cost, Dense):
            off[(np.isinf(np.asarray(problem.cost.matrix)) & (plan > 0)).any(axis=(1, 2))] = np.inf
        return cast(Host, off[:, None] <= max(self.rounding, ROUNDING) * mass)

    def descend(self, first: Entries, guess: _Guess, n_iter: Indices) -> End:
        """Take steps until none gains. A problem leaves the batch when it has ended.

        The perturbation decides ties, which the simplex would otherwise decide by padding and
        transposition. The last solve is repeated without it, to get the true gap and duals.
        """
        count, options, gradient = len(n_iter), self.options, self.gradient(first)
        gram, shares = self.paired(gradient, first)[..., None], np.ones((count, 1))
        mixture = _Mixture(
            (first,), shares, linear_term(self.energy.problem, first), gram, gradient
        )
        index, perturbed, ends = np.arange(count), np.ones((count, 1), bool), []
        while True:
            vertex, guess = self.best_vertex(mixture.gradient, perturbed * TIE_BREAK, guess)
            (value, objective), linear = mixture.values(), linear_term(self.energy.problem, vertex)
            gap = np.maximum(value - self.paired(mixture.gradient, vertex) - linear, 0.0)
            rounding = ROUNDING * (np.abs(value) + self.energy_scale)
            unit = self.unit_of_error(objective, rounding)
            error = np.where(gap == 0, 0.0, gap / np.maximum(unit, gap))
            if options.progress:
                update_bar(error, 0 * error, options.tol)
            # Steps from vertex to vertex come to an end by themselves, so they need no tolerance.
            tol = options.tol * (mixture.shares.max(axis=1, keepdims=True) < 1)
            moves = (error > tol) & (gap > rounding) & (n_iter < options.max_iter)
            if len(done := np.flatnonzero(~(moves | perturbed))):
                last, *rest = some((mixture, guess.f, guess.g, objective, error, n_iter), done)
                end = End(last.without_unused_atoms().plan(), last.gradient, *rest)
                ends.append((index[done], end))
                if len(done) == len(index):
                    return assembled(count, ends)
                state = self, mixture, vertex, linear, gap, guess, moves, n_iter, index
                state = some(state, np.flatnonzero(moves | perturbed))
                self, mixture, vertex, linear, gap, guess, moves, n_iter, index = state
            if (perturbed := moves).any():
                mixture, is_short = self.step_towards(mixture, vertex, linear, moves * gap)
                guess, n_iter = guess._replace(is_near=is_short), n_iter + moves

    def restart_at_ties(self, best: End) -> End:
        """Where another vertex is as good for the gradient, a descent from it may end lower."""
        count, (tol, max_iter) = len(best.error), self.options[:2]
        unmoved, failures = best.n_iter == 0, np.zeros(count, int)
        index = np.flatnonzero(best.n_iter < max_iter)
        for k in range(RESTARTS):
            if not len(index):
                break
            part, old = some((self, best), index)
            guess = _Guess(old.f, old.g, np.ones_like(old.error, bool))
            other, guess = part.best_vertex(old.gradient, -((-1) ** k) * TIE_SEARCH, guess)
            change = Entries.combined([other, old.plan], np.tile([1.0, -1.0], (len(index), 1)))
            moved = np.abs(change.masses).sum(axis=1, keepdims=True)
            if not len(tied := np.flatnonzero(moved > tol * np.asarray(part.energy.problem.mass))):
                break
            part, old, other, guess, index = some((part, old, other, guess, index), tied)
            new = part.descend(other, guess, old.n_iter + 1)
            rounding = ROUNDING * (np.abs(2 * new.objective) + part.energy_scale)
            gains = old.objective - new.objective > tol * part.unit_of_error(
                new.objective, rounding
            )
            better = np.flatnonzero(gains)
            best = assembled(count, [(np.arange(count), best), (index[better], some(new, better))])
            best.n_iter[index], unmoved[index[better]] = new.n_iter, False
            failures[index] = np.where(gains[:, 0], 0, failures[index] + 1)
            index = index[(failures[index] < FAILED_RESTARTS) & (new.n_iter[:, 0] < max_iter)]
        # If the steps run out while the start is still tied with other plans, it may be a saddle.
        return best._replace(error=np.where(unmoved & (best.n_iter >= max_iter), 1.0, best.error))

    def unit_of_error(self, objective: Floats, rounding: Floats) -> Floats:
        """The objective counts, so that huge costs which the plan avoids do not loosen tol."""
        least = 2 * rounding / self.options.tol
        size = np.maximum(np.abs(self.constant + objective), least)
        return np.asarray(np.minimum(self.scale, size))

    def step_towards(
        self, old: _Mixture, atom: Entries, linear: Floats, gap: Floats
    ) -> tuple[_Mixture, Host]:
        """Search the line towards a new atom, and then correct the shares of all.

        A problem with a gap of 0 stays where it is. The second result says which steps were short.
        """
        gradient, atoms = self.gradient(atom), (*old.atoms, atom)
        gram = np.empty((len(gap), len(atoms), len(atoms)))
        gram[:, :-1, :-1] = old.gram
        gram[:, -1] = gram[:, :, -1] = np.hstack([self.paired(gradient, other) for other in atoms])
        line = np.concatenate([-old.shares, np.ones_like(gap)], axis=1)
        curvature = _dot(line, np.vecdot(gram, line[:, None]))
        step = np.where(gap > 0, np.where(curvature <= gap, 1.0, gap / curvature), 0.0)
        shares = np.concatenate([(1 - step) * old.shares, step], axis=1)
        linear, mixing = np.hstack([old.linear, linear]), np.flatnonzero((step > 0) & (step < 1))
        for k in mixing:
            used = np.flatnonzero(shares[k])
            given = shares[k, used], gram[k][np.ix_(used, used)], linear[k, used]
            shares[k, used] = _corrected(*given, gap[k, 0])
        staying = np.flatnonzero(gap == 0)
        for new, kept in zip(gradient, old.gradient, strict=True):
            new[staying] = kept[staying]
        mixture = _Mixture(atoms, shares, linear, gram, gradient).without_unused_atoms()
        if len(mixing):
            part, mixed = some((self, mixture), mixing)
            for new, whole in zip(gradient, part.gradient(mixed.plan()), strict=True):
                new[mixing] = whole
        return mixture, np.abs(curvature) * step**2 <= SHORT_STEP * self.energy_scale

    def gradient(self, plan: Entries) -> Terms:
        """Between two matrices, the sparse plan itself stands for the core."""
        problem = self.energy.problem
        if problem.cy.basis is not None:
            core = problem.cx.to_basis(plan @ np.asarray(problem.cy.basis))
        elif problem.cx.basis is not None:
            core = (plan.transposed @ np.asarray(problem.cx.basis)).mT
        else:
            core = cast(Array, plan)
        if problem.partial:
            return self.energy.gradient(Terms(core, plan.row_sums(), plan.transposed.row_sums()))
        return self.energy.gradient(Terms(core, problem.source.weights, problem.target.weights))

    def paired(self, gradient: Terms, plan: Entries) -> Floats:
        """The inner product of the energy's gradient and a plan."""
        problem, owners = self.energy.problem, plan.owners
        left = np.asarray(problem.cx.from_basis(gradient.core))
        if problem.cy.basis is None:
            costs = left.take(plan.places)
        else:
            right = np.asarray(problem.cy.basis)
            costs = np.vecdot(left[owners, plan.rows], right[owners, plan.columns])
        if problem.partial:
            costs += gradient.rows[owners, plan.rows] + gradient.columns[owners, plan.columns]
        return _dot(costs, plan.masses)

    def best_vertex(
        self, gradient: Terms, perturbation: Floats | float, guess: _Guess
    ) -> tuple[Entries, _Guess]:
        problem, core = (
            self.energy.problem,
            np.reshape(perturbation, (-1, 1, 1)) * self.perturbation,
        )
        core += np.asarray(gradient.core)
        step, rows, columns = problem.linearized(gradient._replace(core=core))
        if problem.balanced and isinstance(step.cost, Dense):
            # A term for each column changes no plan. With the last duals for that term, the solver
            # starts near its solution, whichever route it takes.
            limit = LARGEST_SHIFT * self.size
            shift = np.clip(guess.g - _dot(problem.target.shares, guess.g), -limit, limit)
            matrix, columns = np.asarray(step.cost.matrix), columns + shift
            matrix -= shift[:, None]
            step = replace(step, cost=Dense(matrix))
        g = guess.g - np.asarray(columns)
        if problem.partial:  # The dual of the column that takes what the rows keep.
            g = np.hstack([g, -guess.f.max(axis=1, keepdims=True)])
        is_near = len(g) == 1 and guess.is_near.all()
        solve = functools.partial(
            solve_on_host, lp=False, traced=False, guess=g[0] if is_near else None
        )
        if problem.partial:
            vertex = solve_partial(step, self.rounding, solve)
        else:
            vertex = solve(step, rounding=self.rounding)
        duals = vertex.f + np.asarray(rows), vertex.g + np.asarray(columns)
        return Entries(*vertex[:3], problem.shape), _Guess(*duals, np.ones_like(guess.is_near))


def linear_term(problem: Gromov, plan: Entries) -> Floats:
    """(1 - alpha) <P, cost>"""
    if problem.cost is None:
        return np.zeros((len(plan.masses), 1))
    costs = np.asarray(pair_costs(problem.cost, plan.rows, plan.columns))
    costs = np.where(plan.masses == 0, 0.0, costs)
    return cast(Floats, (1 - problem.alpha) * _dot(costs, plan.masses))


def _corrected(shares: Floats, gram: Floats, linear: Floats, gap: float) -> Floats:
    """For one problem, move shares from the worst atom to the best until their slopes agree."""
    for _ in range(MOVES_PER_ATOM * len(shares)):
        slopes = gram @ shares + linear
        i, j = np.where(shares > 0, slopes, -np.inf).argmax(), slopes.argmin()
        slope, curvature = slopes[i] - slopes[j], gram[i, i] + gram[j, j] - 2 * gram[i, j]
        if slope <= (1 - CORRECTED) * gap:
            break
        moved = shares[i] if curvature * shares[i] <= slope else slope / curvature
        shares[i], shares[j] = shares[i] - moved, shares[j] + moved
    return cast(Floats, shares / shares.sum())
