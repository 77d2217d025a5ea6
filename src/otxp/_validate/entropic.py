"""What makes a checked problem an entropic one: eps, rho, their unit, and a warm start."""

import math

import numpy as np

from .._backend import Array, Host, library, replace, ulp, vecmat
from .._compiled import run_detached
from .._core.marginal import Marginal, Relaxed
from .._core.problem import Problem
from .._costs.cloud import rounds_too_much
from .._costs.grid import layout_of
from .._errors import Valid, advise, first_at, nan_unless, require, warn_or_nan
from .._sinkhorn.defaults import (
    DEFAULT_EPS,
    LARGEST_ROUNDING,
    STATISTICS,
    default_eps,
    statistic,
    warn_if_rounded_away,
)
from .._sinkhorn.problem import Entropic
from .arrays import broadcasts_to, convert_beside, flatten_cells
from .costs import Form
from .members import Side
from .options import positive, require_choice
from .points import Points
from .problem import check_problem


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
    """The problem that the arguments of `otxp.sinkhorn` describe.

    ``warn`` is about the default eps. If it is ``staged``, a compiled program gives it too.
    """
    if mass is not None and rho is not None:
        raise ValueError(
            "mass and rho are both given, but mass fixes how much moves and rho leaves that open. "
            "Leave one out."
        )
    rhos = by_side(rho)
    if relative is not None:
        require_statistic(relative)
        eps = DEFAULT_EPS if eps is None else eps
    problem, numbers, _ = check_problem(
        form, a, b, balanced=not rhos, mass=mass, entropic=True, eps=eps, **rhos
    )
    if relative is not None:
        unit = run_detached(statistic, problem, name=relative)
        unit = positive_unit(unit, f"The {relative} of the finite costs", "cost")
        given = {"eps": eps} | rhos
        numbers = {
            name: unit * positive(name, x, given[name], finite=name == "eps")
            for name, x in numbers.items()
        }
        eps = numbers["eps"]
    elif eps is None:
        eps, rounded = run_detached(default_eps, problem)
        if warn and staged:
            eps = advise(eps, warn_if_rounded_away, rounded)
        elif warn:
            library(eps).report(warn_if_rounded_away, rounded, staged=False)
        numbers["eps"] = eps
    entropic = with_eps(form, problem, numbers["eps"], eps)
    if not rhos:
        return entropic
    (source, target), valid = relaxed(problem.source, problem.target, rhos, numbers)
    return replace(entropic, source=source, target=target, eps=nan_unless(entropic.eps, valid))


def with_eps(form: Form, problem: Problem, eps: Array, given: object) -> Entropic:
    """Check ``eps`` (..., 1), and add it to the problem.

    It was converted from ``given``, whose value may be known even where ``eps`` is traced.
    """
    eps = positive("eps", eps, given, advice=" For eps = 0, use otxp.emd.")
    return Entropic(form._tuned(problem.cost, given), problem.source, problem.target, eps)


def require_statistic(relative: object) -> None:
    require_choice("relative", relative, [*STATISTICS, None])


def positive_unit(unit: Array, what: str, quantity: str) -> Array:
    """Check the statistic (..., 1) of which ``relative=`` takes multiples. ``what`` names it."""

    def explain(fine: Host, unit: Host) -> str:
        index, place = first_at(~fine[..., 0])
        return (
            f"{what}{place} is {unit[index][0]}, but relative= needs it to be positive. Choose "
            f"another statistic, or give eps in the units of the {quantity}."
        )

    return nan_unless(unit, require((unit > 0) & (unit < math.inf), explain, unit))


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


def relaxed(
    source: Marginal, target: Marginal, rhos: dict[str, object], numbers: dict[str, Array]
) -> tuple[tuple[Relaxed, Relaxed], Valid]:
    """Both sides with a KL penalty. ``rhos`` is from `by_side`, and ``numbers`` has its arrays."""

    def explain(_: Host) -> str:
        return "rho is inf on both sides of a problem. For balanced transport, leave rho out."

    values = [positive(name, numbers[name], x, finite=False) for name, x in rhos.items()]
    valid = require((values[0] != math.inf) | (values[-1] != math.inf), explain)
    return (Relaxed.like(source, values[0]), Relaxed.like(target, values[-1])), valid


def check_divergence(
    form: Form, a: object, b: object, eps: object, rho: object, *, warn: bool, staged: bool
) -> list[Entropic]:
    """The three problems of a divergence: from a to b, from a to itself, and from b to itself."""
    if isinstance(rho, tuple):
        raise TypeError("rho is a tuple, but the divergence is symmetric and takes one value.")
    across = check_entropic(form, a, b, eps, rho, warn=warn, staged=staged)
    lib, sides = library(across.a), (across.source, across.target)
    costs = form._own_costs(across.cost, across.a, across.b)
    within = [
        Entropic(lib.in_grad_mode(cost), side, side, nan_unless(across.eps, valid))
        for (cost, valid), side in zip(costs, sides, strict=True)
    ]
    return [across, *within]


def check_init(init: object, problem: Entropic) -> tuple[Array, Array]:
    """The potentials (f, g) of a warm start, as constants that are 0 at zero weights."""
    if not isinstance(init, tuple | list) or len(init) != 2 or any(x is None for x in init):
        raise TypeError(
            f"init is a {type(init).__name__}, but must be a Solution or a pair (f, g)."
        )
    lib = library(problem.a)

    def potential(name: str, given: object, weights: Array) -> Array:
        x = convert_beside("cost", weights, name, given)
        x, shape = flatten_cells(name, x, layout_of(problem.cost)), tuple(weights.shape)
        if x.shape[-1:] != shape[-1:] or not broadcasts_to(x.shape, shape):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must fit {shape}.")
        x = lib.xp.where(weights == 0, 0.0, lib.constant(x))

        def explain(fine: Host) -> str:
            return f"{name}{first_at(~fine)[1]} is not finite. Leave init out."

        return nan_unless(x, require(lib.xp.isfinite(x), explain))

    return potential("init's f", init[0], problem.a), potential("init's g", init[1], problem.b)


def warned_if_far_apart(form: Form, problem: Entropic) -> Entropic:
    """Warn if two clouds are so far apart that float32 rounds their costs by a good part of eps."""
    lib, (a, b, eps) = library(problem.a), (problem.a, problem.b, problem.eps)
    if a.dtype != lib.xp.float32 or not problem.balanced or not lib.checks:
        return problem
    if not isinstance(form, Points) or form.metric != "sqeuclidean":
        return problem
    size = run_detached(_rounded_shift, Side.of(form.x, a), Side.of(form._second, b), a, b, eps)
    # A large cloud that float32 would round too much is solved in float64, and needs no warning.
    if lib.known(size == 0) or rounds_too_much(problem.cost, eps):
        return problem
    return replace(problem, eps=warn_or_nan(eps, size > 0, warn_if_rounded_away, size))


def _rounded_shift(x: Side, y: Side, a: Array, b: Array, eps: Array) -> Array:
    """The squared distance between the clouds' means if its rounding hides the plan, or else 0.

    Every balanced plan pays that much on top of the costs that decide it.
    """
    lib = library(a)

    def mean(points: Array, weights: Array) -> Array:
        present = lib.xp.where(weights[..., None] > 0, points, 0.0)
        return vecmat(lib.xp.astype(weights / lib.total(weights), points.dtype), present)

    origin = mean(y.high, b)[..., None, :]  # An offset that both clouds share must cancel first.
    ends = [
        mean(side.high - origin + (0.0 if side.low is None else side.low), weights)
        for side, weights in ((x, a), (y, b))
    ]
    shift = lib.xp.astype(lib.total((ends[0] - ends[1]) ** 2), eps.dtype)
    return lib.xp.where(ulp(eps) * shift > LARGEST_ROUNDING * eps, shift, 0.0)
