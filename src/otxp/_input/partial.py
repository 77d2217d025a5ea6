"""The argument ``mass`` of partial transport."""

from .._arrays import Array, Host, library, replace, ulp
from .._core.marginal import Fixed
from .._core.problem import Problem
from .._errors import first_at, require, spoilt
from .weights import SAME_MASS

# Beyond this many times the mass, the weights' room for it nears the largest float32.
MOST_ROOM = 1e30


def as_number(mass: object) -> object:
    """What `admit` has to convert: nothing for "max"."""
    if isinstance(mass, str) and mass != "max":
        raise ValueError(f"mass is {mass!r}, but must be a number, an array or 'max'.")
    return None if isinstance(mass, str) else mass


def bounded(
    problem: Problem, mass: Array | None, ulps: dict[str, float], *, entropic: bool
) -> Problem:
    """The problem of moving ``mass`` (..., 1), or as much as the weights allow if it is None."""
    source, target, lib = problem.source, problem.target, library(problem.a)
    xp = lib.xp
    most = xp.where(source.mass <= target.mass, source.mass, target.mass)  # One side, at a tie too.
    if mass is None:
        return problem.moving(most)
    coarsest, terms = max(ulp(most), 0.0, *ulps.values()), sum(problem.cost.shape)
    rounding = max(2 * coarsest, min(terms * coarsest, SAME_MASS))

    def explain(fine: Host, mass: Host, most: Host) -> str:
        index, place = first_at(~fine[..., 0])
        found, limit = mass[index][0], most[index][0]
        if 0 <= found <= limit:
            return (
                f"mass{place} is {found}, but sinkhorn needs at least {1 / MOST_ROOM:g} of the "
                "weights' totals: an empty plan has no potentials. otxp.emd takes a mass of 0."
            )
        return (
            f"mass{place} is {found}, but must lie between 0 and {limit}, the smaller total "
            "of a and b. It is in the units of the weights; 'max' moves as much as they allow."
        )

    least = xp.maximum(source.mass, target.mass) / MOST_ROOM
    enough = (mass > 0) & (mass >= least) if entropic else mass >= 0
    sound = require(enough & (mass <= most * (1 + rounding)), explain, mass, most)
    # The excess is rounding, so the derivative stays that for a mass just below the limit.
    mass = mass - lib.constant(lib.at_least(mass - most, 0.0))
    if not isinstance(sound, bool):
        problem = replace(problem, source=Fixed.of(spoilt(problem.a, sound)))
    return problem.moving(spoilt(mass, sound))
