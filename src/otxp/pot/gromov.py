"""``ot.gromov``: Gromov-Wasserstein transport, exact or entropic, fused or not.

The problem is not convex, and otxp takes other steps than POT, so the two may end at different
stationary plans. The loss is always "square_loss", and symmetry is always detected.
"""

from typing import NamedTuple

import otxp

from .._api.gromov import MAX_STEPS
from .._backend import Array, ArrayLike, Result, library
from .._validate.options import require_choice
from .._validate.weights import as_weights
from ._conventions import (
    Log,
    Logged,
    Weights,
    at_mass_of,
    constant,
    exact_log,
    last_error,
    linear_cost,
    number,
    promoted,
    public,
    refuse,
    require_only_tuning,
    stopping,
)

__all__ = [
    "entropic_fused_gromov_wasserstein",
    "entropic_fused_gromov_wasserstein2",
    "entropic_gromov_wasserstein",
    "entropic_gromov_wasserstein2",
    "fused_gromov_wasserstein",
    "fused_gromov_wasserstein2",
    "gromov_wasserstein",
    "gromov_wasserstein2",
]


@public
def gromov_wasserstein(
    C1: ArrayLike, C2: ArrayLike, p: Weights = None, q: Weights = None,
    loss_fun: str = "square_loss", symmetric: bool | None = None, log: bool = False,
    armijo: bool = False, G0: ArrayLike | None = None, max_iter: float = 1e4,
    tol_rel: float = 1e-9, tol_abs: float = 1e-9, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute a Gromov-Wasserstein plan, with `otxp.gromov_wasserstein` at ``eps=0``.

    The plan is not differentiable. The log has the energy as ``gw_dist`` and in ``loss``, and the
    keys that ``emd`` logs for the last step.
    """
    found = _solve(C1, C2, p, q, loss_fun, G0, max_iter, tol_rel or tol_abs, kwargs)
    return found.plan(log)


@public
def gromov_wasserstein2(
    C1: ArrayLike, C2: ArrayLike, p: Weights = None, q: Weights = None,
    loss_fun: str = "square_loss", symmetric: bool | None = None, log: bool = False,
    armijo: bool = False, G0: ArrayLike | None = None, max_iter: float = 1e4,
    tol_rel: float = 1e-9, tol_abs: float = 1e-9, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the energy of the plan of `gromov_wasserstein`. The log has that plan as ``T``."""
    found = _solve(C1, C2, p, q, loss_fun, G0, max_iter, tol_rel or tol_abs, kwargs)
    return found.value(log)


@public
def fused_gromov_wasserstein(
    M: ArrayLike, C1: ArrayLike, C2: ArrayLike, p: Weights = None, q: Weights = None,
    loss_fun: str = "square_loss", symmetric: bool | None = None, alpha: ArrayLike = 0.5,
    armijo: bool = False, G0: ArrayLike | None = None, log: bool = False, max_iter: float = 1e4,
    tol_rel: float = 1e-9, tol_abs: float = 1e-9, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute a fused Gromov-Wasserstein plan, which minimises (1 - alpha) <P, M> + alpha energy.

    The log has that objective as ``fgw_dist``. Otherwise it is like `gromov_wasserstein`.
    """
    found = _solve(C1, C2, p, q, loss_fun, G0, max_iter, tol_rel or tol_abs, kwargs, M, alpha)
    return found.plan(log)


@public
def fused_gromov_wasserstein2(
    M: ArrayLike, C1: ArrayLike, C2: ArrayLike, p: Weights = None, q: Weights = None,
    loss_fun: str = "square_loss", symmetric: bool | None = None, alpha: ArrayLike = 0.5,
    armijo: bool = False, G0: ArrayLike | None = None, log: bool = False, max_iter: float = 1e4,
    tol_rel: float = 1e-9, tol_abs: float = 1e-9, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the objective that `fused_gromov_wasserstein` minimises.

    The log also has the plan as ``T``, and the two terms as ``lin_loss`` and ``quad_loss``.
    """
    found = _solve(C1, C2, p, q, loss_fun, G0, max_iter, tol_rel or tol_abs, kwargs, M, alpha)
    return found.value(log)


@public
def entropic_gromov_wasserstein(
    C1: ArrayLike, C2: ArrayLike, p: Weights = None, q: Weights = None,
    loss_fun: str = "square_loss", epsilon: ArrayLike = 0.1, symmetric: bool | None = None,
    G0: ArrayLike | None = None, max_iter: int = 1000, tol: float = 1e-9, solver: str = "PGD",
    warmstart: bool = False, verbose: bool = False, log: bool = False, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute an entropic Gromov-Wasserstein plan, with `otxp.gromov_wasserstein`.

    ``epsilon`` is otxp's ``eps``. The log has ``err`` and ``gw_dist``. Differentiating the plan or
    its energy raises an error, as it does for the other three entropic functions. Only otxp's own
    ``value``, which includes the entropy, is differentiable.
    """
    found = _solve(C1, C2, p, q, loss_fun, G0, max_iter, tol, kwargs, None, 1, epsilon, solver)
    return found.plan(log)


@public
def entropic_gromov_wasserstein2(
    C1: ArrayLike, C2: ArrayLike, p: Weights = None, q: Weights = None,
    loss_fun: str = "square_loss", epsilon: ArrayLike = 0.1, symmetric: bool | None = None,
    G0: ArrayLike | None = None, max_iter: int = 1000, tol: float = 1e-9, solver: str = "PGD",
    warmstart: bool = False, verbose: bool = False, log: bool = False, **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the energy of the plan of `entropic_gromov_wasserstein`, without the entropy."""
    found = _solve(C1, C2, p, q, loss_fun, G0, max_iter, tol, kwargs, None, 1, epsilon, solver)
    return found.value(log)


@public
def entropic_fused_gromov_wasserstein(
    M: ArrayLike, C1: ArrayLike, C2: ArrayLike, p: Weights = None, q: Weights = None,
    loss_fun: str = "square_loss", epsilon: ArrayLike = 0.1, symmetric: bool | None = None,
    alpha: ArrayLike = 0.5, G0: ArrayLike | None = None, max_iter: int = 1000, tol: float = 1e-9,
    solver: str = "PGD", warmstart: bool = False, verbose: bool = False, log: bool = False,
    **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute a fused Gromov-Wasserstein plan, regularised as in `entropic_gromov_wasserstein`."""
    found = _solve(C1, C2, p, q, loss_fun, G0, max_iter, tol, kwargs, M, alpha, epsilon, solver)
    return found.plan(log)


@public
def entropic_fused_gromov_wasserstein2(
    M: ArrayLike, C1: ArrayLike, C2: ArrayLike, p: Weights = None, q: Weights = None,
    loss_fun: str = "square_loss", epsilon: ArrayLike = 0.1, symmetric: bool | None = None,
    alpha: ArrayLike = 0.5, G0: ArrayLike | None = None, max_iter: int = 1000, tol: float = 1e-9,
    solver: str = "PGD", warmstart: bool = False, verbose: bool = False, log: bool = False,
    **kwargs: object,
) -> Logged:  # fmt: skip
    """Compute the objective of `entropic_fused_gromov_wasserstein`, without the entropy."""
    found = _solve(C1, C2, p, q, loss_fun, G0, max_iter, tol, kwargs, M, alpha, epsilon, solver)
    return found.value(log)


class _Found(NamedTuple):
    """A solution, from which POT's plan, value and log are read."""

    solution: otxp.Solution
    M: Array | None
    alpha: ArrayLike
    is_exact: bool

    def plan(self, log: bool) -> Logged:
        return (self._plan(), self._log(self._value())) if log else self._plan()

    def value(self, log: bool) -> Logged:
        value = self._value()
        if not log:
            return value
        logged = self._log(value) | {"T": self._plan()}
        if self.M is not None:
            linear = linear_cost(logged["T"], self.M)
            logged["lin_loss"] = linear - linear * self.alpha
            logged["quad_loss"] = value - logged["lin_loss"]
        return value, logged

    def _plan(self) -> Result:
        plan = self.solution.plan
        return constant(plan, plan) if self.is_exact else plan

    def _value(self) -> Result:
        if self.is_exact:
            return self.solution.value
        energy, linear = self.solution.value_quadratic, self.solution.value_linear
        return energy if self.M is None else linear + (energy - linear) * self.alpha

    def _log(self, value: Array) -> Log:
        solution, lib = self.solution, library(value)
        logged: Log = {"gw_dist" if self.M is None else "fgw_dist": value}
        if not self.is_exact:
            return logged | {"err": last_error(solution.error)}
        dual = lib.xp.sum(solution.f * solution.marginal_a) + lib.xp.sum(
            solution.g * solution.marginal_b
        )
        return logged | {"loss": [lib.constant(value)]} | exact_log(solution, lib.constant(dual))


def _solve(
    C1: ArrayLike, C2: ArrayLike, p: Weights, q: Weights, loss_fun: str, G0: ArrayLike | None,
    limit: float, threshold: float, kwargs: Log, M: ArrayLike | None = None, alpha: ArrayLike = 1,
    epsilon: ArrayLike | None = None, solver: str = "PGD",
) -> _Found:  # fmt: skip
    require_only_tuning(kwargs)
    require_choice("loss_fun", loss_fun, ("square_loss", "kl_loss"))
    require_choice("solver", solver, ("PGD", "PPA"))
    if loss_fun == "kl_loss":
        refuse("loss_fun", loss_fun, "The loss is always 'square_loss'.")
    if solver == "PPA":
        refuse(
            "solver",
            solver,
            "That solver converges to a plan without entropy, so call gromov_wasserstein instead.",
        )
    cx, cy, cost, a, b = promoted(C1=C1, C2=C2, M=M, p=p, q=q)
    if a is not None or b is not None:
        a = as_weights("p", a, cx.shape[-1], "C1 has {} points", cx)
        b = at_mass_of(a, as_weights("q", b, cy.shape[-1], "C2 has {} points", cy))
    eps, name = (0, "tol_rel") if epsilon is None else (number("epsilon", epsilon), "tol")
    alpha = number("alpha", alpha)
    options = stopping(cx, threshold, limit, name, MAX_STEPS)
    solution = otxp.gromov_wasserstein(
        cx, cy, a, b, eps=eps, cost=cost, alpha=alpha, init=G0, **options
    )
    return _Found(solution, cost, alpha, epsilon is None)
