"""``ot.solvers``: one entry to exact, entropic and unbalanced transport, and its result."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

import otxp

from .._api.costs import CostLike
from .._backend import Array, ArrayLike, Result, is_foreign, namespace
from .._costs.metrics import METRICS
from .._validate.options import require_choice
from .._validate.weights import as_weights
from ._conventions import (
    DEFAULT_LIMIT,
    DEFAULT_THRESHOLD,
    Pair,
    Weights,
    at_mass_of,
    balanced_problem,
    constant,
    log_scalings,
    number,
    promoted,
    public,
    refuse,
    scipy_plan,
    solve_entropic,
)
from .unbalanced import solve_unbalanced
from .utils import dist

__all__ = ["OTResult", "solve", "solve_sample"]

# These of POT's methods only choose its way to the plan.
METHODS = None, "sinkhorn", "sinkhorn_log", "mm", "lbfgsb"


@dataclass(eq=False)
class OTResult:
    """What `solve` and `solve_sample` return. The plan is formed when it is first read.

    ``value`` is the objective, and ``value_linear`` is <P, M>. ``potentials`` are the dual
    variables. With ``reg``, they are instead the logarithms of the plan's scalings.
    """

    value: Result
    value_linear: Result
    potentials: tuple[Result, Result] = field(repr=False)
    _solution: otxp.Solution = field(repr=False)
    status: str | None = None
    log = value_quad = None

    @property
    def potential_a(self) -> Result:
        return self.potentials[0]

    @property
    def potential_b(self) -> Result:
        return self.potentials[1]

    @cached_property
    def plan(self) -> Result:
        return self._solution.plan

    @property
    def sparse_plan(self) -> Result:
        """The plan as a sparse matrix of SciPy."""
        from scipy.sparse import csr_matrix

        if is_foreign(self.value):
            refuse(
                "sparse_plan",
                None,
                "It is a SciPy matrix, so it needs NumPy arrays. Read plan instead.",
            )
        if self._solution.eps > 0:
            return cast(Result, csr_matrix(self.plan))
        entries = self._solution.sparse_plan()
        return cast(Result, csr_matrix(scipy_plan(*entries, self.lazy_plan.shape)))

    @property
    def lazy_plan(self) -> "LazyPlan":
        return LazyPlan(self._solution, (self.potential_a.shape[0], self.potential_b.shape[0]))

    @property
    def marginal_a(self) -> Result:
        return self._solution.marginal_a

    @property
    def marginal_b(self) -> Result:
        return self._solution.marginal_b

    @property
    def marginals(self) -> tuple[Result, Result]:
        return self.marginal_a, self.marginal_b


@dataclass(eq=False)
class LazyPlan:
    """A plan that is not stored. Indexing it computes only the rows that are needed."""

    _solution: otxp.Solution = field(repr=False)
    shape: tuple[int, int]

    def __getitem__(self, index: Any) -> Result:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if not all(isinstance(i, int | np.integer | slice) for i in (rows, columns)):
            refuse("this index of lazy_plan", None, "Pass integers or slices.")
        return cast(Result, self._solution.rows(rows)[..., columns])


@public
def solve(
    M: ArrayLike, a: Weights = None, b: Weights = None, reg: ArrayLike | None = None,
    c: ArrayLike | None = None, reg_type: str = "KL", unbalanced: ArrayLike | None = None,
    unbalanced_type: str = "KL", method: str | None = None, n_threads: int = 1,
    max_iter: int | None = None, plan_init: ArrayLike | None = None,
    potentials_init: Pair | None = None, tol: float | None = None, verbose: bool = False,
    grad: str = "autodiff",
) -> OTResult:  # fmt: skip
    """Solve exact, entropic or unbalanced transport for a cost matrix.

    It calls `otxp.emd`, or `otxp.sinkhorn` if ``reg`` is given. ``unbalanced`` is otxp's ``rho``,
    and needs ``reg``. ``c`` needs both. ``reg_type`` must be "KL" or "entropy", and
    ``unbalanced_type`` must be "KL". With ``grad="envelope"`` only the value is differentiable.
    """
    require_choice("method", method, METHODS)
    options = _checked(reg, c, reg_type, unbalanced, unbalanced_type, max_iter, tol, grad)
    return _solve(M, a, b, options)


@public
def solve_sample(
    X_a: ArrayLike, X_b: ArrayLike, a: Weights = None, b: Weights = None,
    metric: str = "sqeuclidean", reg: ArrayLike | None = None, c: ArrayLike | None = None,
    reg_type: str = "KL", unbalanced: ArrayLike | None = None, unbalanced_type: str = "KL",
    lazy: bool = False, batch_size: int | None = None, method: str | None = None,
    n_threads: int = 1, max_iter: int | None = None, plan_init: ArrayLike | None = None,
    rank: int = 100, scaling: float = 0.95, potentials_init: Pair | None = None,
    X_init: ArrayLike | None = None, tol: float | None = None, verbose: bool = False,
    grad: str = "autodiff", random_state: object = None, debias: bool | str = False,
    n_projections: int = 50, projections: ArrayLike | None = None, scaler: object = None,
) -> OTResult:  # fmt: skip
    """Solve transport between two sets of points, with the options of `solve`.

    With ``lazy=True`` the cost matrix is never stored. POT's approximations, such as
    ``method="lowrank"``, are not offered.
    """
    if method not in METHODS:
        refuse("method", method, "Leave it out, to solve the problem without approximation.")
    if debias:
        refuse("debias", debias, "Call otxp.sinkhorn_divergence.")
    if scaler is not None:
        refuse("scaler", scaler, "Scale the points first.")
    options = _checked(reg, c, reg_type, unbalanced, unbalanced_type, max_iter, tol, grad)
    x, y, rows, columns = promoted(X_a=X_a, X_b=X_b, a=a, b=b)
    if metric not in METRICS or unbalanced is not None:
        if lazy:
            refuse(
                "lazy",
                lazy,
                "This metric, or unbalanced transport, needs a stored cost matrix. Leave it out.",
            )
        return _solve(dist(x, y, metric), rows, columns, options)
    rows = as_weights("a", rows, x.shape[0], "X_a has {} points", x)
    columns = as_weights("b", columns, y.shape[0], "X_b has {} points", y)
    cloud = otxp.PointCloud(x, y, metric=metric, stream=True if lazy else None)
    return _solve_balanced(cloud, rows, at_mass_of(rows, columns), options)


class _Options(NamedTuple):
    reg: ArrayLike | None  # None for the exact problem.
    c: ArrayLike | None
    is_entropy: bool  # Whether the penalty is the plan's own entropy, or else KL(P | c).
    unbalanced: ArrayLike | None
    max_iter: int
    tol: float
    grad: str


def _checked(
    reg: ArrayLike | None, c: ArrayLike | None, reg_type: object, unbalanced: ArrayLike | None,
    unbalanced_type: str, max_iter: int | None, tol: float | None, grad: str,
) -> _Options:  # fmt: skip
    """The options, unless one of them would change this problem in a way that otxp cannot."""
    kind = reg_type.lower() if isinstance(reg_type, str) else None
    if reg is None or (not is_foreign(reg) and reg == 0):
        if unbalanced is not None:
            refuse("unbalanced", unbalanced, "Unbalanced transport needs a positive reg.")
        return _Options(None, None, False, None, 0, DEFAULT_THRESHOLD, grad)
    if kind not in ("kl", "entropy"):
        refuse("reg_type", reg_type, "Pass 'KL' or 'entropy'.")
    if unbalanced is not None and unbalanced_type.lower() != "kl":
        refuse("unbalanced_type", unbalanced_type, "Pass 'KL'.")
    if unbalanced is None and c is not None:
        refuse("c", c, "POT ignores it unless the problem is unbalanced. Leave it out.")
    if tol == 0:
        refuse("tol", tol, "Pass a positive tolerance.")
    require_choice("grad", grad, ("autodiff", "envelope", "detach", "last_step"))
    if grad == "last_step":
        refuse("grad", grad, "The default gradient is exact, and stores no iterations either.")
    limit, threshold = max_iter or DEFAULT_LIMIT, tol or DEFAULT_THRESHOLD
    return _Options(number("reg", reg), c, kind == "entropy", unbalanced, limit, threshold, grad)


def _solve(M: ArrayLike, a: Weights, b: Weights, options: _Options) -> OTResult:
    reg, c, is_entropy, unbalanced, max_iter, tol, _ = options
    if reg is None or unbalanced is None:
        return _solve_balanced(*balanced_problem(a, b, M), options)
    reg_type = "entropy" if is_entropy else "kl"
    found = solve_unbalanced(a, b, M, reg, unbalanced, reg_type, c, tol, max_iter)
    value = found.total(counts_c=not is_entropy)  # The entropy is KL(P | 1) less the mass of the 1.
    return OTResult(value, found.linear(), found.log_scalings(), found.solution)


def _solve_balanced(cost: CostLike, a: Array, b: Array, options: _Options) -> OTResult:
    if options.reg is None:
        solution = otxp.emd(cost, a, b)
        value, fixed = solution.value, constant(solution, a)
        return OTResult(value, solution.value, (fixed.f, fixed.g), fixed, "Converged")
    solution = solve_entropic(cost, a, b, options.tol, options.max_iter, eps=options.reg)
    mass = namespace(a).sum(a)
    # POT leaves the masses out of both penalties, where otxp counts them.
    if options.is_entropy:
        value = cast(Result, solution.value_entropy + solution.eps * mass)
    else:
        value = cast(Result, solution.value + solution.eps * (mass - mass * mass))
    if options.grad != "autodiff":
        solution, a, b = constant((solution, a, b), a)
    value = constant(value, a) if options.grad == "detach" else value
    return OTResult(value, solution.value_linear, log_scalings(solution, a, b), solution)
