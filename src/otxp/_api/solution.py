"""`Solution`, which every solver returns. `reading` computes its attributes and methods."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Self, TypeAlias, cast

import numpy as np

from .._backend import (
    CHECK_MODE,
    Array,
    ArrayLike,
    CheckMode,
    Host,
    Result,
    enter,
    is_foreign,
    library,
    recast,
    replace,
)
from .._core.problem import COLUMNS, ROWS, Coupling, Status
from .._costs.grid import layout_of
from .._exact.coupling import ExactCoupling
from .._gromov.coupling import GromovCoupling
from .._storage import format1
from .._storage.format import State, refuse_legacy_container
from .._storage.solution import coupling_of, points_state, state_of, support_of
from .._validate.members import Side, Support
from . import reading
from .changed_costs import (
    Checksums,
    Needs,
    checksums_of,
    reads_cost,
    require_same_metric,
    require_unchanged,
)
from .public import Public

Labels: TypeAlias = ArrayLike | Sequence[object]

STATUS = ("converged", "error", "n_iter", "eps")


class Solution(Public):
    """The result of `sinkhorn`, `emd` or `gromov_wasserstein`: a transport plan and its uses.

    The plan P says how much mass goes from each of n sources (its rows) to each of m targets (its
    columns). Below, C is the cost, a and b are the weights, and <P, C> is the sum of P * C. In a
    shape, "..." stands for the batch axes. On a `Grid`, a vector with one entry for each cell has
    the grid's shape.

    Attributes
    ----------
    error : array of shape (...)
        The share of the mass that is misplaced: the L1 distance of the plan's row and column sums
        from their targets, divided by the total mass. For `gromov_wasserstein` it also bounds how
        far the plan is from being stationary.
    converged : boolean array of shape (...)
        Whether ``error <= tol`` and the value is finite.
    n_iter : integer array of shape (...)
        The number of iterations, including those of annealing and rejected steps. Each is two
        passes over the cost. It is 0 for `emd`, and the number of outer steps for
        `gromov_wasserstein`.
    eps : array of shape (...)
        The entropic regularisation that was used. It is 0 for `emd`.

    Notes
    -----
    Only the four attributes above are stored. The others are computed each time you read them, so
    keep what you need twice. They record gradients if the solve did. Only `plan` and `log_plan`
    form an n x m matrix that the solve did not need.

    A solution copies its input, except a cost matrix of more than 2**18 entries. If you change such
    a matrix in place, reading a result that needs it raises RuntimeError.
    """

    static = ("_check_mode", "_flipped")
    _coupling: Coupling
    error: Result
    converged: Result
    n_iter: Result
    eps: Result
    _check_mode: CheckMode = CheckMode.FULL  # That of the solve. It holds for its results too.
    _support: Support | None = None
    _flipped: bool = False  # Whether this is the `T` of what a solver returned.
    _checksums: Checksums = ()
    _instead_of_array: ClassVar[str] = (
        "Read its attributes: plan is the matrix, value the objective, value_linear the transport "
        "cost, and f and g the potentials."
    )

    def __init__(self) -> None:
        """Only the solvers make solutions."""
        raise TypeError("A Solution is not made directly. Call otxp.sinkhorn or otxp.emd.")

    @classmethod
    def _of(
        cls,
        coupling: Coupling,
        status: Status,
        support: Support | None = None,
        *,
        copied: bool = False,
    ) -> Self:
        """A cost that is known to be ``copied`` needs no checksums."""
        if library(status.error).traces:
            coupling = coupling.in_form(cheapest=False)
        fields = {"_coupling": coupling, "_check_mode": CHECK_MODE.get(), "_support": support}
        fields |= {
            "_flipped": False,
            "_checksums": () if copied else checksums_of(coupling, support),
        }
        return cls.assemble(fields | status._asdict())

    @property
    def T(self) -> Self:
        """The solution of the transposed problem, in which sources and targets change places."""
        return cast(Self, enter(self._check_mode, _transposed, self))

    @property
    def plan(self) -> Result:
        """The transport plan (or coupling) P, of shape (..., n, m).

        Entry (i, j) is the mass that goes from source i to target j.
        """
        return self._call(Needs.PLAN, reading.whole_matrix, "plan")

    @property
    def log_plan(self) -> Result:
        """The logarithm of the plan, of shape (..., n, m).

        It and its derivative stay finite even where P underflows to 0. For `sinkhorn` it is -inf
        only at zero weights and forbidden pairs.
        """
        return self._call(Needs.PLAN, reading.whole_matrix, "log_plan")

    def apply(self, v: ArrayLike) -> Result:
        """Compute P @ v without forming the plan P.

        Parameters
        ----------
        v : array of shape (..., m) or (..., m, k), or SciPy sparse matrix of shape (m, k)
            It is read as a vector if ``v.ndim <= g.ndim``, and otherwise as a matrix. A sparse
            matrix is made dense one block of columns at a time, and each block takes one pass over
            the cost.

        Returns
        -------
        dense array of shape (..., n) or (..., n, k)

        See Also
        --------
        project : Averages over each source's targets, rather than sums.
        """
        return self._call(Needs.PLAN, reading.applied, v, "v", "totals", ROWS)

    def apply_transpose(self, u: ArrayLike) -> Result:
        """Compute P.T @ u without forming the plan P.

        ``u`` has the shape (..., n) or (..., n, k), and may be a SciPy sparse matrix, as in
        `apply`. The result has the shape (..., m) or (..., m, k).
        """
        return self._call(Needs.PLAN, reading.applied, u, "u", "totals", COLUMNS)

    def project(self, v: ArrayLike, at: ArrayLike | None = None) -> Result:
        """Transfer values, labels or features from the targets to the sources.

        Each source gets the average of ``v`` over the targets, weighted by where its mass goes.
        This is `apply` with each row of P normalised to sum to 1. With one-hot labels, the result
        is the probability of each label.

        Parameters
        ----------
        v : array of shape (..., m) or (..., m, k), or SciPy sparse matrix of shape (m, k)
            A value, or a row of values, for each target.
        at : array of shape (..., l, d), optional
            New source points to use in place of the original ones. Each goes to target j with a
            probability proportional to b_j exp((g_j - cost) / eps). This needs a solution of
            `sinkhorn` for a `PointCloud`.

        Returns
        -------
        array of shape (..., n) or (..., n, k), with l in place of n if ``at`` is given

        Examples
        --------
        >>> import otxp
        >>> solution = otxp.sinkhorn(otxp.PointCloud([0.0, 1.0], [2.0, 3.0]), eps=0.2)
        >>> solution.project([10, 20], at=[0.0, 0.5, 1.5]).round(1)
        array([10.1, 15. , 20. ])
        """
        if at is None:
            return self._call(Needs.COST, reading.applied, v, "v", "averages", ROWS)
        return self._projected_at(v, at, "at")

    def _projected_at(self, v: ArrayLike, points: ArrayLike, name: str) -> Result:
        if isinstance(self._coupling, GromovCoupling):
            raise TypeError(
                "A Gromov-Wasserstein solution cannot place new points, because there is no cost "
                "between them and the other space. Solve again with them included, at a tiny "
                "weight if they should not change the plan."
            )
        support = self._kept_points(name)
        enter(self._check_mode, require_same_metric, self._coupling, support)
        return self._call(Needs.COST, reading.projected_at, support, v, points, name)

    def transport(self, x: ArrayLike | None = None) -> Result:
        """Move each source point to the mean of its targets: the barycentric projection.

        This needs a solution for a `PointCloud` or a `Grid`.

        Parameters
        ----------
        x : array of shape (..., k, d), optional
            New points to move in place of the source points, for a `PointCloud` only. With
            `sinkhorn` the result is ``project(y, at=x)``. An exact plan has no such formula, so
            there a new point moves by the same vector as the nearest source point of positive
            weight (Ferradans et al., 2014).

        Returns
        -------
        array of shape (..., n, d), or (..., k, d) if ``x`` is given
            On a `Grid` it holds the coordinates to which each cell goes. Its shape is then that of
            the weights, followed by the number of axes d.

        Examples
        --------
        >>> import otxp
        >>> otxp.emd(otxp.PointCloud([0.0, 1.0], [10.0, 20.0])).transport([0.25, 3.0])
        array([10.25, 22.  ])
        >>> otxp.emd(otxp.Grid([5.0, 6.0, 7.0]), [2, 0, 0], [0, 1, 1]).transport()[0]
        array([6.5])
        """
        if x is None and self._support is not None and self._is_on_a_grid:
            return self._call(Needs.COST, reading.moved_cells, self._support)
        support = self._kept_points("transport" if x is None else "transport(x)")
        y = enter(self._check_mode, _points, support.y, self.error)
        if x is not None and isinstance(self._coupling, ExactCoupling):
            moved = self._call(Needs.PLAN, reading.moved_with_nearest, support, self.project(y), x)
        else:
            moved = self.project(y) if x is None else self._projected_at(y, x, "x")
        return moved[..., 0] if support.y.flat else moved

    def table(
        self, row_labels: Labels | None = None, column_labels: Labels | None = None
    ) -> Result:
        """Sum the plan by groups: how much mass each group of sources sends to each of targets.

        For k groups of rows and l groups of columns, the result has the shape (..., k, l). Entry
        (s, t) is the sum of P[i, j] over the rows i in group s and the columns j in group t. It
        takes one pass over the cost, and does not form P.

        If the points are cells from two days and the labels are their types, divide each row by its
        sum to get the transition table of Schiebinger et al. (2019).

        Parameters
        ----------
        row_labels, column_labels : arrays of the weights' shapes, optional
            Integers, strings or a pandas Categorical, paired with the points by position. For a
            Categorical, the groups are its categories in their order, including unused ones.
            Otherwise they are ``numpy.unique(labels)``, over the whole batch. A point of weight
            zero may have None or NaN, which makes no group. Without labels, each point of that side
            is a group.

        Examples
        --------
        >>> import numpy as np, otxp
        >>> solution = otxp.emd(otxp.PointCloud([0.0, 1.0, 2.0, 3.0], [0.5, 2.5]))
        >>> early, late = ["stem", "stem", "stem", "neuron"], ["glia", "neuron"]
        >>> solution.table(early, late)
        array([[0.  , 0.25],
               [0.5 , 0.25]])
        >>> np.unique(early).tolist(), np.unique(late).tolist()  # Its rows and its columns.
        (['neuron', 'stem'], ['glia', 'neuron'])
        """
        return self._eager._call(Needs.PLAN, reading.table, row_labels, column_labels)

    def top_k(self, k: int) -> tuple[Result, Result]:
        """Find the k targets to which each source sends the most mass.

        Returns
        -------
        columns : integer array of shape (..., n, k)
            The targets, with the heaviest first. The cells of a `Grid` are counted in C order, here
            and in `rows` and `sample`.
        masses : array of shape (..., n, k)
            The plan's entries there. A row with fewer than k entries is filled up with columns of
            mass 0.

        Examples
        --------
        >>> import otxp
        >>> otxp.emd([[0, 3], [2, 0]], [0.25, 0.75]).top_k(1)
        (array([[0],
               [1]]), array([[0.25],
               [0.5 ]]))
        """
        columns, masses = self._call(Needs.PLAN, reading.heaviest, k)
        return columns, masses

    def rows(self, index: ArrayLike | slice) -> Result:
        """Compute some rows of the plan, ``plan[..., index, :]``, without forming the rest.

        ``index`` is an integer, a slice, a vector of integers, or one such vector for each problem
        of a batch.
        """
        rows = enter(self._check_mode, reading.plan_rows, self._coupling, self._checksums, index)
        return self._narrowed(rows)

    def sample(self, size: int, rng: object = None) -> tuple[Result, Result]:
        """Draw independent pairs of a source and a target, with probabilities proportional to P.

        Parameters
        ----------
        size : int
            The number of pairs.
        rng : int, NumPy generator, torch generator or JAX key, optional
            An integer gives the same pairs on every library. A torch generator or JAX key needs a
            solution of that library. By default, tensors use torch's default generator, and other
            arrays a fresh random seed.

        Returns
        -------
        rows, columns : integer arrays of shape (..., size)

        Raises
        ------
        ValueError
            If the plan has no mass. While JAX traces, or with ``check=False``, the indices are -1
            instead.
        """
        rows, columns = self._eager._call(Needs.PLAN, reading.sampled, size, rng)
        return rows, columns

    def sparse_plan(self) -> tuple[Result, Result, Result]:
        """List the entries of an exact plan as (rows, columns, masses), each (..., n + m - 1).

        The entries are sorted by row and then by column, and padded at the end with zero masses. A
        plan of `gromov_wasserstein` may have more than n + m - 1 entries. An entropic plan is
        dense: `top_k` gives its heaviest entries.
        """
        self._exact("sparse_plan", "top_k(k) gives the k heaviest entries of each row")
        rows, columns, masses = self._read(Needs.PLAN, reading.sparse_plan)
        return rows, columns, masses

    def assignment(self) -> Result:
        """Return the target of each source, of shape (..., n), for a one-to-one exact plan.

        An exact plan is one to one if both sides have equally many points of equal weight. A row of
        weight zero gets -1. Any other plan raises ValueError or, while JAX traces, gets -1 in every
        row.
        """
        exact = self._exact("assignment", "top_k(1) gives each row's heaviest column")
        return cast(Result, enter(CheckMode.FULL, reading.assignment, exact))

    def _exact(self, method: str, alternative: str) -> ExactCoupling:
        """The exact plan, which ``method`` needs."""
        coupling, solver = self._coupling, "otxp.emd"
        if isinstance(coupling, GromovCoupling):
            coupling, solver = coupling.step, "eps=0"
        if not isinstance(coupling, ExactCoupling):
            raise TypeError(
                f"{method}() needs a solution of {solver}, but this one is entropic, so its plan "
                f"is dense. {alternative}, and the attribute plan has all the entries."
            )
        return coupling

    @property
    def marginal_a(self) -> Result:
        """The mass that each source sends: the row sums of the plan, of shape (..., n)."""
        return self._read(Needs.PLAN, reading.vector, name="marginal", side=ROWS)

    @property
    def marginal_b(self) -> Result:
        """The mass that each target receives: the column sums of the plan, of shape (..., m)."""
        return self._read(Needs.PLAN, reading.vector, name="marginal", side=COLUMNS)

    @property
    def mass(self) -> Result:
        """The total mass that moves: the sum of the plan, of shape (...)."""
        return self._read(Needs.POTENTIALS, reading.number, name="total_mass")

    @property
    def f(self) -> Result:
        """The potentials (dual variables) of the sources, of shape (..., n).

        They are in the units of the cost. For `sinkhorn`, P_ij = a_i b_j exp((f_i + g_j - C_ij) /
        eps). For `emd`, f_i + g_j <= C_ij. For `gromov_wasserstein`, C is the gradient of its
        energy at P.

        Adding a constant to f and subtracting it from g gives the same plan. The constant is chosen
        so that <a, f> = <b, g> in a balanced problem, and max f = max g in a partial one.
        """
        return self._read(Needs.POTENTIALS, reading.vector, name="potential", side=ROWS)

    @property
    def g(self) -> Result:
        """The potentials (dual variables) of the targets, of shape (..., m). See `f`."""
        return self._read(Needs.POTENTIALS, reading.vector, name="potential", side=COLUMNS)

    @property
    def value(self) -> Result:
        """The objective that was minimised, of shape (...).

        It is <P, C> + eps KL(P | a x b), plus the penalties of ``rho``. For the transport cost
        alone, read `value_linear`. For `gromov_wasserstein`, its energy (fused or not) takes the
        place of <P, C>, here and in `value_entropy`.
        """
        return self._read(Needs.OBJECTIVE, reading.number, name="value")

    @property
    def value_linear(self) -> Result:
        """The transport cost <P, C>, without entropy or penalties, of shape (...).

        For `gromov_wasserstein`, C is the argument ``cost``, or 0 if there was none.
        """
        return self._read(Needs.COST, reading.number, name="value_linear")

    @property
    def value_quadratic(self) -> Result:
        """The Gromov-Wasserstein energy, of shape (...). Only `gromov_wasserstein` gives it.

        It is the sum of (cx[i, k] - cy[j, l])^2 P[i, j] P[k, l].
        """
        if not isinstance(self._coupling, GromovCoupling):
            raise AttributeError(
                "value_quadratic needs a solution of otxp.gromov_wasserstein, but this one comes "
                "from sinkhorn or emd. Use value_linear."
            )
        return self._read(Needs.COST, reading.number, name="value_quadratic")

    @property
    def value_entropy(self) -> Result:
        """The textbook entropic objective <P, C> + eps sum P (log P - 1), of shape (...)."""
        return self._read(Needs.COST, reading.number, name="value_entropy")

    def __repr__(self) -> str:
        problem = self._coupling.problem
        # JAX may have put other leaves in place of the arrays, such as their shapes.
        if not (isinstance(problem.a, np.ndarray) or is_foreign(problem.a)):
            return "Solution(...)"
        n, m = problem.cost.shape
        lib = library(problem.a)
        lines = [f"shape={(*self.error.shape, n, m)}, {lib.name}, {self.error.dtype}"]
        shown = {name: getattr(self, name) for name in STATUS}
        if not problem.balanced and lib.peek(self.error) is not None:
            # Without derivatives the mass needs no cost, so that need not be checked for changes.
            shown["mass"] = enter(self._check_mode, reading.mass, lib.constant(self._coupling))

        def describe(*values: Host) -> None:
            for name, x in zip(shown, values, strict=True):
                text = np.array2string(
                    x.squeeze(), threshold=6, edgeitems=2, formatter={"float": "{:.3g}".format}
                )
                lines.append(f"{name}={' '.join(text.split())}")

        lib.report(describe, *shown.values(), staged=False)
        return "Solution(" + ",\n         ".join(lines) + ")"

    def _state(self) -> State:
        refuse_legacy_container(self.error)
        if self._flipped:
            return self.T._state() | {"T": True}
        self._require_unchanged_cost()
        points = points_state(self._support, self._coupling)
        return {name: getattr(self, name) for name in STATUS} | state_of(self._coupling) | points

    @classmethod
    def _fields(cls, state: State, version: int) -> dict[str, object]:
        refuse_legacy_container(state["error"])
        with np.errstate(all="ignore"):
            state = format1.solution_state(state) if version == 1 else state
            status = Status(*(state[name] for name in Status._fields))
            solution = cls._of(coupling_of(state), status, support_of(state))
        return vars(solution.T if state.get("T") else solution)

    def _require_unchanged_cost(self) -> None:
        if self._checksums:
            enter(self._check_mode, require_unchanged, self._coupling, self._checksums)

    def _start(self) -> tuple[Result, Result]:
        """f and g for a warm start. As constants without repairs, they do not read the cost."""
        fixed = library(self.error).constant(self)
        # A solution that was found in a wider float hands on all its digits.
        error = recast(fixed.error, fixed.error.dtype, fixed._coupling.as_solved.problem.a.dtype)
        fixed = replace(fixed, _coupling=fixed._coupling.without_repairs(), error=error)
        return fixed.f, fixed.g

    def _read(self, needs: Needs, fn: Callable[..., object], **static: object) -> Result:
        """`_call` for an attribute without arguments, all of which can be compiled."""
        return self._call(needs, reading.read, fn=fn, **static)

    def _call(
        self, needs: Needs, fn: Callable[..., object], /, *arguments: object, **options: object
    ) -> Result:
        """``fn(coupling, ...)`` in the scope of its library, unless it reads a changed cost."""
        if self._checksums:
            reads: bool = enter(self._check_mode, reads_cost, self._coupling, needs)
            if reads:
                self._require_unchanged_cost()
        return self._narrowed(enter(self._check_mode, fn, self._coupling, *arguments, **options))

    def _narrowed(self, result: object) -> Result:
        """A result in the dtype of the input, where `in_best_float` chose a wider one."""
        solved, dtype = self._coupling.as_solved.problem.a.dtype, self.error.dtype
        if solved != dtype:
            with library(self.error).recording():
                result = enter(self._check_mode, recast, result, solved, dtype)
        return cast(Result, result)

    @property
    def _eager(self) -> Self:
        """For methods that take labels or a generator, which cannot be part of a compiled graph."""
        return replace(self, _check_mode=min(self._check_mode, CheckMode.QUIET))

    @property
    def _is_on_a_grid(self) -> bool:
        return layout_of(self._coupling.as_solved.problem.cost) is not None

    def _kept_points(self, what: str) -> Support:
        if self._support is not None and self._is_on_a_grid:
            raise TypeError(
                f"{what} is for new points, which a Grid does not take. Interpolate what "
                "transport() gives for the cells, or solve with an otxp.PointCloud."
            )
        if self._support is None and isinstance(self._coupling, GromovCoupling):
            raise TypeError(
                f"{what} needs an otxp.PointCloud for both cx and cy. If the targets have "
                "coordinates y, call project(y) instead."
            )
        if self._support is None:
            raise TypeError(
                f"{what} needs a solution of an otxp.PointCloud or Grid. This one was solved with "
                "another kind of cost, or was stored by a version of otxp that kept no points. "
                "For the target points y, project(y) gives where each source goes."
            )
        return self._support


def _points(side: Side, like: Array) -> Array:
    return side.points(like)


def _transposed(solution: Solution) -> Solution:
    coupling, support = solution._coupling, solution._support
    return replace(
        solution,
        _coupling=coupling.transposed,
        _support=support and support.transposed,
        _flipped=not solution._flipped,
        _checksums=solution._checksums[::-1],
    )
