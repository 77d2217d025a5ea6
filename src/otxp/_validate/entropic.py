"""What makes a checked problem an entropic one: eps, rho, their unit, and a warm start."""

import math

import numpy as np

from .._backend import Array, Host, library, replace
from .._compiled import run_detached
from .._core.marginal import Marginal, Relaxed
from .._core.problem import Problem
from .._costs.grid import layout_of
from .._errors import Valid, first_at, nan_unless, require
from .._sinkhorn.defaults import DEFAULT_EPS, STATISTICS, default_eps, statistic
from .._sinkhorn.problem import Entropic
from .arrays import broadcasts_to, convert_beside, flatten_cells
from .costs import Form
from .options import positive, require_choice
from .points import Points
from .precision import in_best_float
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
) -> tuple[Entropic, Array]:
    """The problem that the arguments of `otxp.sinkhorn` describe, and an array like its results.

    The problem may have a wider float than those. ``warn`` and ``staged`` are for `in_best_float`.
    """
    require_mass_or_rho(mass, rho)
    rhos = by_side(rho)
    if relative is not None:
        require_statistic(relative)
        eps = DEFAULT_EPS if eps is None else eps
    problem, numbers, _ = check_problem(
        form, a, b, balanced=not rhos, mass=mass, entropic=True, eps=eps, **rhos
    )
    if relative == "median" and not library(problem.a).branches:
        raise ValueError(
            "relative is 'median', which has to read the costs, but check=False with iters "
            "forbids reading any value. Choose another statistic, or leave check out."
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
    if is_default := eps is None:
        eps = numbers["eps"] = run_detached(default_eps, problem)
    entropic = with_eps(form, problem, numbers["eps"], eps)
    if rhos:
        (source, target), valid = relaxed(problem.source, problem.target, rhos, numbers)
        entropic = Entropic(entropic.cost, source, target, nan_unless(entropic.eps, valid))
    # Other costs are solved as they were given, unless their rounding has set the default eps.
    if is_default or isinstance(form, Points):
        entropic = in_best_float(form, entropic, warn=warn, staged=staged)
    if is_default and entropic.a.dtype != problem.a.dtype:
        entropic = replace(entropic, eps=run_detached(default_eps, entropic))
    return entropic, problem.a


def with_eps(form: Form, problem: Problem, eps: Array, given: object) -> Entropic:
    """Check ``eps`` (..., 1), and add it to the problem.

    It was converted from ``given``, whose value may be known even where ``eps`` is traced.
    """
    eps = positive("eps", eps, given, advice=" For eps = 0, use otxp.emd.")
    return Entropic(form._tuned(problem.cost, given), problem.source, problem.target, eps)


def require_mass_or_rho(mass: object, rho: object) -> None:
    if mass is not None and rho is not None:
        raise ValueError(
            "mass and rho are both given, but they cannot be combined. Pass mass for partial "
            "transport, or rho for unbalanced transport."
        )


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
        raise TypeError(
            f"rho is {rho}. Use float('inf') for a side whose marginal must equal its weights "
            "exactly."
        )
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
    form: Form,
    a: object,
    b: object,
    eps: object,
    rho: object,
    *,
    relative: object,
    warn: bool,
    staged: bool,
) -> tuple[list[Entropic], Array]:
    """`check_entropic` for a divergence: from a to b, from a to itself, and from b to itself.

    All three have the eps and the rho of the first.
    """
    if isinstance(rho, tuple):
        raise TypeError("rho is a tuple, but the divergence is symmetric and takes one value.")
    across, like = check_entropic(form, a, b, eps, rho, relative=relative, warn=warn, staged=staged)
    lib, sides = library(across.a), (across.source, across.target)
    costs = form._own_costs(across.cost, across.a, across.b)
    within = [
        Entropic(lib.in_grad_mode(cost), side, side, nan_unless(across.eps, valid))
        for (cost, valid), side in zip(costs, sides, strict=True)
    ]
    return [across, *within], like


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
