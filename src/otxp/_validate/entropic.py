"""The arguments of an entropic solve: eps, rho, when to stop, and where to start."""

import math

import numpy as np

from .._backend import Array, Host, library, replace
from .._compiled import run_detached
from .._core.marginal import Marginal, Relaxed
from .._core.problem import Problem
from .._costs.grid import layout_of
from .._errors import Valid, first_at, nan_unless, require
from .._sinkhorn.defaults import (
    DEFAULT_EPS,
    STATISTICS,
    default_eps,
    statistic,
    warn_if_rounded_away,
)
from .._sinkhorn.problem import Entropic, Focus, Options
from .._sinkhorn.progress import require_tqdm
from .arrays import convert_beside
from .checks import count, flatten_cells, positive, tolerance
from .costs import Form
from .problem import as_number, bounded, check_problem

MAX_ITER = 10_000


def check_entropic(
    form: Form,
    a: object,
    b: object,
    eps: object,
    rho: object,
    *,
    mass: object = None,
    relative: object = None,
    warn: bool,
    staged: bool,
) -> Entropic:
    """A warning is ``staged`` if a compiled program should give it too."""
    if mass is not None and rho is not None:
        raise ValueError(
            "mass and rho are both given, but mass fixes how much moves and rho leaves that open. "
            "Leave one out."
        )
    rhos = by_side(rho)
    if relative is not None:
        require_statistic(relative)
        eps = DEFAULT_EPS if eps is None else eps
    problem, numbers, ulps = check_problem(
        form, a, b, balanced=not rhos and mass is None, eps=eps, mass=as_number(mass), **rhos
    )
    if mass is not None:
        problem = bounded(problem, numbers.pop("mass", None), ulps, entropic=True)
    if relative is not None:
        unit = _unit(problem, relative)
        given = {"eps": eps} | rhos
        numbers = {
            k: unit * positive(k, x, given[k], finite=k == "eps") for k, x in numbers.items()
        }
        eps = numbers["eps"]
    elif eps is None:
        eps, rounded = run_detached(default_eps, problem)
        numbers["eps"] = eps
        if warn:
            library(eps).report(warn_if_rounded_away, rounded, staged=staged)
    entropic = with_eps(form, problem, numbers["eps"], eps)
    if not rhos:
        return entropic
    (source, target), valid = relaxed(problem.source, problem.target, rhos, numbers)
    return replace(entropic, source=source, target=target, eps=nan_unless(entropic.eps, valid))


def relaxed(
    source: Marginal, target: Marginal, rhos: dict[str, object], numbers: dict[str, Array]
) -> tuple[tuple[Relaxed, Relaxed], Valid]:
    """Both sides with their prices: the ``numbers`` that were made of ``rhos``."""

    def explain(_: Host) -> str:
        return "rho is inf on both sides of a problem. For balanced transport, leave rho out."

    prices = [positive(name, numbers[name], x, finite=False) for name, x in rhos.items()]
    valid = require((prices[0] != math.inf) | (prices[-1] != math.inf), explain)
    return (Relaxed.like(source, prices[0]), Relaxed.like(target, prices[-1])), valid


def require_statistic(relative: object) -> None:
    if not (isinstance(relative, str) and relative in STATISTICS):
        raise ValueError(f"relative is {relative!r}, but must be 'mean', 'std', 'max' or None.")


def _unit(problem: Problem, name: object) -> Array:
    def explain(fine: Host, unit: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return (
            f"The {name} of the finite costs{place} is {unit[index][0]}, but relative= needs it to "
            "be positive. Choose another statistic, or give eps in the units of the cost."
        )

    unit = run_detached(statistic, problem, name=name)
    return nan_unless(unit, require((unit > 0) & (unit < math.inf), explain, unit))


def with_eps(form: Form, problem: Problem, eps: Array, given: object) -> Entropic:
    """``eps`` (..., 1) was made of ``given``, whose value may be known where its own is traced."""
    eps = positive("eps", eps, given, advice=" For eps = 0, use otxp.emd.")
    return Entropic(form._tuned(problem.cost, given), problem.source, problem.target, eps)


def by_side(rho: object) -> dict[str, object]:
    """The values of rho under their names: one for both sides, one for each, or none."""
    if rho is None:
        return {}
    if isinstance(rho, tuple) and len(rho) != 2:
        raise ValueError(
            f"rho is a tuple of {len(rho)}, but takes one value for each of two sides."
        )
    rhos = {"rho[0]": rho[0], "rho[1]": rho[1]} if isinstance(rho, tuple) else {"rho": rho}
    if any(x is None for x in rhos.values()):
        raise TypeError(f"rho is {rho}. Use float('inf') for a side that is to be held exactly.")
    return {} if all(np.isscalar(x) and x == math.inf for x in rhos.values()) else rhos


def within_each_side(form: Form, across: Entropic) -> list[Entropic]:
    """The problems from a to itself and from b to itself."""
    lib, sides = library(across.a), (across.source, across.target)
    costs = form._own_costs(across.cost, across.a, across.b)
    return [
        Entropic(lib.in_grad_mode(cost), side, side, nan_unless(across.eps, valid))
        for (cost, valid), side in zip(costs, sides, strict=True)
    ]


def stopping(
    like: Array, tol: object, max_iter: object, warn: bool, progress: bool, focus: Focus
) -> Options:
    checks = library(like).checks
    if progress and not checks:
        raise ValueError("progress=True shows values that check=False hides. Leave one out.")
    if progress:
        require_tqdm()
    limit = min(count("max_iter", max_iter), 2**31 - 1)  # The count is an int32.
    return Options(tolerance(tol, like), limit, bool(warn) and checks, bool(progress), focus)


def check_iters(iters: object) -> int | None:
    return None if iters is None else count("iters", iters)


def check_init(init: object, problem: Entropic) -> tuple[Array, Array]:
    if not isinstance(init, tuple | list) or len(init) != 2 or any(x is None for x in init):
        raise TypeError(
            f"init is a {type(init).__name__}, but must be a Solution or a pair (f, g)."
        )
    lib = library(problem.a)

    def potential(name: str, given: object, weights: Array) -> Array:
        x = convert_beside("cost", weights, f"init's {name}", given)
        x, shape = flatten_cells(f"init's {name}", x, layout_of(problem.cost)), tuple(weights.shape)
        trailing = zip(x.shape[-2::-1], shape[-2::-1], strict=False)
        if (
            x.shape[-1:] != shape[-1:]
            or x.ndim > len(shape)
            or any(i not in (1, j) for i, j in trailing)
        ):
            raise ValueError(f"init's {name} has shape {tuple(x.shape)}, but must fit {shape}.")
        x = lib.xp.where(weights == 0, 0.0, lib.constant(x))

        def explain(fine: Host) -> str:
            return f"init's {name}{first_at(~fine)[1]} is not finite. Leave init out."

        return nan_unless(x, require(lib.xp.isfinite(x), explain))

    return potential("f", init[0], problem.a), potential("g", init[1], problem.b)
