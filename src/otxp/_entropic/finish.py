"""Put right the potentials that the error cannot see.

Those are the potentials of light columns, and all of them when eps is far above the costs.
"""

import functools
import math
from typing import NamedTuple

from .._arrays import Array, library, replace, ulp
from .._core.kernel import reach
from .iteration import Found
from .problem import Entropic
from .scaling import Scaling, best_response, c_transform, let_off, negligible, raised, without_noise
from .stopping import Focus, Stopping

# Up to this multiple of a negligible mass, the floor in the residual slows a column down.
FAINT = 1e3
# A heavier column is put right too if it is off by this share, as its potential then is by eps.
FAR_OFF = 0.05
# The most rounds for light points that are each other's partners. Each takes about ten passes.
ROUNDS = 40
# Above this multiple of the potentials, eps rounds away digits that they need.
HOT = 30.0


class _Rounds(NamedTuple):
    found: Found
    step: Array
    gain: Array
    number: Array
    running: Array


def finish(problem: Entropic, found: Found, stop: Stopping) -> tuple[Scaling, Array]:
    """The final scaling, and the miss of each of its column sums."""
    lib, demand = library(found.demand), found.demand
    xp, blind = lib.xp, math.sqrt(stop.tol)
    # Columns this light can be this far off and all together add less than tol to the error.
    light = demand + found.columns < blind / demand.shape[-1]
    wild = light & (found.miss > blind * demand) | is_faint(demand)
    wild = wild | (found.miss > FAR_OFF * demand) & (lib.total(found.miss) <= stop.tol)
    found = settled(problem, found, wild, stop.tol)
    scaling, miss = found.scaling, lib.total(found.miss)
    if stop.focus is Focus.VALUE:
        hot = is_hot(problem, scaling)
        scaling = lib.when(
            xp.any(hot), functools.partial(_sharpened, problem, hot, stop.tol), scaling
        )
    # A failure anywhere in a problem must show in every one of its results.
    return replace(scaling, w=scaling.w + 0 * miss), found.miss


def is_faint(demand: Array) -> Array:
    return demand <= FAINT * negligible(demand)


def settled(problem: Entropic, found: Found, wild: Array, tol: float) -> Found:
    """``found`` with the potentials of the ``wild`` columns put right, if there are any."""
    lib = library(wild)
    return lib.when(lib.xp.any(wild), functools.partial(_settled, problem, wild, tol), found)


def _settled(problem: Entropic, wild: Array, tol: float, found: Found) -> Found:
    lib = library(wild)
    xp, running = lib.xp, lib.xp.any(wild, axis=-1, keepdims=True)
    if problem.balanced:  # Light points that only have each other hold no definite potentials.
        return _moved(problem, found.scaling, wild, _best_potential(problem, found.scaling))
    zeros = xp.zeros_like(found.demand)
    if problem.partial:
        # The other columns keep their demand, which came from more digits than their g holds.
        new = _moved(problem, found.scaling, wild, _best_potential(problem, found.scaling))
        update = problem.target.as_columns(new.scaling.g, problem.eps)
        demand = update.wanted(zeros, new.columns, negligible(update.shares))[0]
        return new._replace(demand=xp.where(wild, demand, found.demand))
    rounds = _Rounds(found, zeros, zeros + 1, zeros[..., :1], xp.ones_like(running))
    return lib.loop_at_least_once(functools.partial(_round, tol), (problem, wild), rounds).found


def _round(tol: float, given: tuple[Entropic, Array], old: _Rounds) -> _Rounds:
    """An iteration in the log domain, on the wild columns alone.

    A far row and a far column that are each other's partners close in on their potentials only by
    the factor `Entropic.contraction`. So a column's steps double while they keep their direction.
    """
    (problem, wild), scaling = given, old.found.scaling
    lib = library(wild)
    xp, gap = lib.xp, 1 - problem.contraction
    best = _best_potential(problem, scaling)
    step = xp.where(wild & (problem.b > 0), best - scaling.g, 0.0)
    gain = lib.clip(xp.where(step * old.step > 0, 2 * old.gain, old.gain / 4), 1.0, 1 / gap)
    found = _moved(problem, scaling, wild, best + (gain - 1) * step)
    # A long step may give a light point real mass.
    allowed = lib.at_least(lib.total(old.found.miss), tol)
    kept = (lib.total(found.miss) <= allowed) | (old.number == 0)
    moving = xp.abs(step) > math.sqrt(tol) * problem.eps * gap + 2 * ulp(step) * xp.abs(best)
    running = xp.any(moving, axis=-1, keepdims=True) & (kept | (lib.largest(gain) > 1))
    found = lib.select(old.running & kept, found, old.found)
    step, gain = xp.where(kept, step, 0.0), xp.where(kept, gain, 1.0)
    return _Rounds(found, step, gain, old.number + 1, old.running & running & (old.number < ROUNDS))


def _best_potential(problem: Entropic, scaling: Scaling) -> Array:
    """One plain iteration in the log domain, where no column is too light to be seen."""
    level = problem.target.earnings(scaling.g)
    return best_response(problem.transposed, problem.best_f(scaling.softmin), level)


def _moved(problem: Entropic, scaling: Scaling, wild: Array, g: Array) -> Found:
    """Give the wild columns the potential g, and build a kernel that sees them."""
    lib, eps, b = library(g), problem.eps, problem.target.shares
    xp = lib.xp
    g = xp.where(wild, g, scaling.g)
    demand, excess = problem.target.demand(g), g - problem.target.earnings(g)
    beta = xp.where(wild, raised(b, xp.log(negligible(demand)) + problem.target.slack * excess), b)
    F = c_transform(problem, xp.where(wild, g + eps * xp.log(b), scaling.G))
    G = xp.where(wild, without_noise(problem, g + eps * xp.log(beta)), scaling.G)
    scaling = replace(scaling, g=g, F=F, G=G, beta=beta, w=xp.where(wild, 0.0, scaling.w))
    kernel = scaling.kernel(problem)

    def swept(scaling: Scaling) -> tuple[Scaling, Array]:
        scaling = scaling.with_row_sums(problem, kernel)
        return scaling, scaling.column_sums(problem, kernel)

    scaling, columns = swept(scaling)
    if problem.balanced:  # A far column's G is rounded by several eps, which w can make up for.
        w = xp.where(wild & (columns > 0), lib.clip(xp.log(b / columns), -reach(g), reach(g)), 0.0)
        scaling, columns = swept(replace(scaling, g=g + eps * w, w=scaling.w + w))
    return Found(scaling, problem.source.update(b, eps).normalised(columns, demand), demand)


def is_hot(problem: Entropic, scaling: Scaling) -> Array:
    """Whether eps is far above the potentials, apart from a constant that cancels between them."""
    lib, a, b = library(scaling.g), problem.source.shares, problem.target.shares
    level = lib.dot(b, scaling.g)
    size = lib.dot(a, lib.xp.abs(scaling.softmin + level)) + lib.dot(
        b, lib.xp.abs(scaling.g - level)
    )
    return HOT * size < problem.eps


def exact_transform(problem: Entropic, g: Array) -> Array:
    """`soft_transform` without a kernel, whose entries would all round to 1."""
    return let_off(problem, problem.cost.soft_minima(g, problem.target.shares, problem.eps))


def _sharpened(problem: Entropic, hot: Array, tol: float, scaling: Scaling) -> Scaling:
    """Take one more iteration, which at such an eps divides the error by HOT squared."""

    def response(problem: Entropic, g: Array) -> Array:
        softmin = exact_transform(problem, g)
        return problem.source.damped(softmin - problem.rows.earnings(softmin), problem.eps)

    g = response(problem.transposed, response(problem, scaling.g))
    # A light point far away is not hot. If it moved by more, its potential would not be the plan's.
    old = scaling.g - problem.target.earnings(scaling.g)
    close = library(g).xp.abs(g - old) <= max(10 * tol, ulp(g) ** 0.75) * problem.eps
    g = library(g).xp.where(close, g, old)
    exact = replace(scaling, g=g, softmin=exact_transform(problem, g))
    return library(g).select(hot, exact, scaling)
