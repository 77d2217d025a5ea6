"""``ot.solvers``: one entry to exact, entropic and unbalanced transport, and its result."""

from abc import ABC, abstractmethod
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
    Pair,
    Weights,
    at_mass_of,
    balanced_problem,
    constant,
    log_scalings,
    promoted,
    public,
    refuse,
    scipy_plan,
    stopping,
)
from .unbalanced import Unbalanced, solve_unbalanced
from .utils import dist

__all__ = ["OTResult", "solve", "solve_sample"]

# These of POT's methods only choose its way to the plan.
METHODS = None, "sinkhorn", "sinkhorn_log", "mm", "lbfgsb"
# What POT takes for a ``tol`` of None.
DEFAULT_TOL = 1e-9


@public
def solve(
    M: ArrayLike, a: Weights = None, b: Weights = None, reg: ArrayLike | None = None,
    c: ArrayLike | None = None, reg_type: str = "KL", unbalanced: ArrayLike | None = None,
    unbalanced_type: str = "KL", method: str | None = None, n_threads: int = 1,
    max_iter: int | None = None, plan_init: ArrayLike | None = None,
    potentials_init: Pair | None = None, tol: float | None = None, verbose: bool = False,
    grad: str = "autodiff",
) -> "OTResult":  # fmt: skip
    """`otxp.emd`; or with ``reg``, `otxp.sinkhorn`, whose ``rho`` is ``unbalanced``.

    ``reg_type`` is "KL" or "entropy", and ``unbalanced_type`` is "KL". ``unbalanced`` needs
    ``reg``, and ``c`` needs both. With ``grad="envelope"`` only the value has a derivative.
    """
    require_choice("method", method, METHODS)
    options = _Options(reg, c, reg_type, unbalanced, unbalanced_type, max_iter, tol, grad)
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
) -> "OTResult":  # fmt: skip
    """`solve` for the costs between two sets of points, which ``lazy=True`` never stores.

    POT's approximations, such as ``method="lowrank"``, are not offered.
    """
    if method not in METHODS:
        refuse("method", method, "Leave it out, to solve the problem itself.")
    if debias:
        refuse("debias", debias, "Call otxp.sinkhorn_divergence.")
    if scaler is not None:
        refuse("scaler", scaler, "Scale the points first.")
    options = _Options(reg, c, reg_type, unbalanced, unbalanced_type, max_iter, tol, grad)
    x, y, rows, columns = promoted(X_a=X_a, X_b=X_b, a=a, b=b)
    if metric not in METRICS or unbalanced is not None:
        if lazy:
            refuse("lazy", lazy, "This metric, or unbalanced transport, needs the matrix.")
        return _solve(dist(x, y, metric), rows, columns, options)
    rows = as_weights("a", rows, x.shape[0], "X_a has {} points", x)
    columns = as_weights("b", columns, y.shape[0], "X_b has {} points", y)
    cloud = otxp.PointCloud(x, y, metric=metric, stream=True if lazy else None)
    return _solve_balanced(cloud, rows, at_mass_of(rows, columns), options)


class _Options(NamedTuple):
    reg: Any
    c: ArrayLike | None
    reg_type: str
    unbalanced: ArrayLike | None
    unbalanced_type: str
    max_iter: int | None
    tol: float | None
    grad: str

    @property
    def is_exact(self) -> bool:
        return self.reg is None or (not is_foreign(self.reg) and self.reg == 0)

    @property
    def is_entropy(self) -> bool:
        """Whether the penalty is the plan's own entropy, and not its divergence from a x b."""
        if not isinstance(self.reg_type, str) or self.reg_type.lower() not in ("kl", "entropy"):
            refuse("reg_type", self.reg_type, "Pass 'KL' or 'entropy'.")
        return self.reg_type.lower() == "entropy"

    @property
    def stopping(self) -> tuple[float, int]:
        if self.tol == 0:
            refuse("tol", self.tol, "Pass a positive one.")
        return self.tol or DEFAULT_TOL, self.max_iter or 0


def _solve(M: ArrayLike, a: Weights, b: Weights, options: _Options) -> "OTResult":
    if options.unbalanced is None:
        return _solve_balanced(*balanced_problem(a, b, M), options)
    if options.is_exact:
        refuse("unbalanced", options.unbalanced, "Unbalanced transport needs a positive reg.")
    if options.unbalanced_type.lower() != "kl":
        refuse("unbalanced_type", options.unbalanced_type, "Pass 'KL'.")
    reg_type = "entropy" if options.is_entropy else "kl"
    found = solve_unbalanced(
        a, b, M, options.reg, options.unbalanced, reg_type, options.c, *options.stopping
    )
    return _UnbalancedResult(found, options.is_entropy)


def _solve_balanced(cost: CostLike, a: Array, b: Array, options: _Options) -> "OTResult":
    if options.is_exact:
        return _ExactResult(otxp.emd(cost, a, b))
    require_choice("grad", options.grad, ("autodiff", "envelope", "detach", "last_step"))
    if options.grad == "last_step":
        refuse("grad", options.grad, "The default is exact, and keeps no iterations either.")
    if options.c is not None:
        refuse("c", options.c, "POT ignores it unless the problem is unbalanced. Leave it out.")
    is_entropy = options.is_entropy
    solution = otxp.sinkhorn(cost, a, b, eps=options.reg, **stopping(a, *options.stopping))
    return _EntropicResult(solution, a, b, is_entropy, options.grad)


class OTResult(ABC):
    """What `solve` and `solve_sample` return. Each member is computed when it is first read."""

    status: str | None = None
    log = value_quad = None
    _solution: otxp.Solution  # It is hidden from derivatives where POT's plan is.

    @property
    @abstractmethod
    def value(self) -> Result:
        """The objective."""

    @property
    @abstractmethod
    def value_linear(self) -> Result:
        """<P, M>."""

    @property
    @abstractmethod
    def potentials(self) -> tuple[Result, Result]:
        """The duals; or with ``reg``, the logarithms of the plan's scalings."""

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

        if is_foreign(self._solution.error):
            refuse("sparse_plan", None, "It is SciPy's, and needs NumPy arrays. Read plan.")
        return cast(Result, csr_matrix(self._entries()))

    def _entries(self) -> Result:
        return self.plan

    @property
    def lazy_plan(self) -> "LazyPlan":
        return LazyPlan(self._solution)

    @property
    def marginal_a(self) -> Result:
        return self._solution.marginal_a

    @property
    def marginal_b(self) -> Result:
        return self._solution.marginal_b

    @property
    def marginals(self) -> tuple[Result, Result]:
        return self.marginal_a, self.marginal_b

    def __repr__(self) -> str:
        return f"OTResult(value={self.value}, value_linear={self.value_linear})"


class LazyPlan:
    """A plan of which indexing computes only the rows that it needs."""

    def __init__(self, solution: otxp.Solution) -> None:
        self._solution = solution
        self.shape = solution.marginal_a.shape[0], solution.marginal_b.shape[0]

    def __getitem__(self, index: Any) -> Result:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if not all(isinstance(i, int | np.integer | slice) for i in (rows, columns)):
            refuse("this index of lazy_plan", None, "Pass integers or slices.")
        return cast(Result, self._solution.rows(rows)[..., columns])


class _ExactResult(OTResult):
    status = "Converged"

    def __init__(self, solution: otxp.Solution) -> None:
        self._tracked, self._solution = solution, constant(solution, solution.error)

    @cached_property
    def value(self) -> Result:
        return self._tracked.value

    @property
    def value_linear(self) -> Result:
        return self.value

    @cached_property
    def potentials(self) -> tuple[Result, Result]:
        return self._solution.f, self._solution.g

    def _entries(self) -> Result:
        return scipy_plan(*self._solution.sparse_plan(), self.lazy_plan.shape)


class _EntropicResult(OTResult):
    def __init__(
        self, solution: otxp.Solution, a: Array, b: Array, is_entropy: bool, grad: str
    ) -> None:
        given = solution, a, b
        self._solution, self._a, self._b = given if grad == "autodiff" else constant(given, a)
        self._tracked = (self._solution, self._a) if grad == "detach" else (solution, a)
        self._is_entropy = is_entropy

    @cached_property
    def value(self) -> Result:
        """POT leaves the masses out of both penalties, where otxp counts them."""
        solution, a = self._tracked
        mass = namespace(a).sum(a)
        if self._is_entropy:
            return cast(Result, solution.value_entropy + solution.eps * mass)
        return cast(Result, solution.value + solution.eps * (mass - mass * mass))

    @cached_property
    def value_linear(self) -> Result:
        return self._solution.value_linear

    @cached_property
    def potentials(self) -> tuple[Result, Result]:
        return log_scalings(self._solution, self._a, self._b)


class _UnbalancedResult(OTResult):
    def __init__(self, found: Unbalanced, is_entropy: bool) -> None:
        self._solution, self._found, self._is_entropy = found.solution, found, is_entropy

    @cached_property
    def value(self) -> Result:
        """The entropy is KL(P | 1) without the mass of the ones."""
        return self._found.total(counts_c=not self._is_entropy)

    @cached_property
    def value_linear(self) -> Result:
        return self._found.linear()

    @cached_property
    def potentials(self) -> tuple[Result, Result]:
        return self._found.log_scalings()
