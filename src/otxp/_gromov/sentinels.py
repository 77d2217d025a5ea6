"""Sentinels: huge costs that stand for "no path", as between the components of a graph.

Their squares would leave no digits for the other costs. But if a plan matches sentinels only with
sentinels, its energy does not depend on their size, and if it is stationary for small sentinels it
is also stationary for larger ones. So `solve_under_caps` replaces them by a cap just above the
other costs, and raises the cap until the plan is of that kind. If it never is, the last solve takes
the costs as they are.

A cap has to be applied to exactly the right entries, so this module reads the whole matrix. The
sample from which `sinkhorn` takes its default eps would not do.
"""

import functools
import math
from collections.abc import Callable
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from .._backend import Array, Record, library, loop_at_least_once, matvec, namespace, replace, ulp
from .problem import Gromov, Space, inner

# A sentinel is at least this many times any other cost. A smaller one costs float32 few digits.
GAP = 5
# The first cap, as a multiple of the largest other cost. The lower it is, the more digits remain.
FIRST_CAP = 1.25
# The first cap is also at least this many times sqrt(eps / (alpha x mass)), below which the plan
# cannot tell costs apart. With less, mass leaks between the components at every cap that is tried.
ABOVE_BLUR = 10
# Each solve raises the cap by this factor, and so many caps are tried. Small components need the
# higher ones.
GROWTH, MOST_CAPS = 4, 4
# Large costs that separate no components may be the edges of a graph. They count as sentinels for
# the default eps only if they are under this share of the pairs, and so many times the other costs.
FEW, VAST = 0.2, 1e4

Result = TypeVar("Result")


class Sentinel(Record):
    """The sentinels of one space. They are about equal, or whole multiples of the least."""

    sign: Array
    least: Array  # The least magnitude of a sentinel, or inf if there is none.
    most: Array  # The largest, or 0 if there is none.
    others: Array  # The largest magnitude of any other cost.

    @classmethod
    def of(cls, matrix: Array, weights: Array) -> "Sentinel":
        lib = library(matrix)
        xp = lib.xp

        def largest(x: Array) -> Array:
            return lib.largest(xp.max(x, axis=-1))

        if not lib.known(weights > 0):
            matrix = xp.where((weights > 0)[..., None] & (weights > 0)[..., None, :], matrix, 0.0)
        sizes = xp.abs(matrix)
        most = largest(sizes)
        # Most spaces have a cost within the gap below the largest, and none that is tiny beside it.
        in_gap = (sizes > most[..., None] / GAP) & (sizes <= most[..., None] / 2)
        tiny = (sizes > 0) & (sizes < most[..., None] / VAST)
        if lib.known(xp.any(in_gap, axis=(-2, -1))) and lib.known(~tiny):
            return replace(cls.none(most), others=most)
        sign = xp.where(largest(matrix) == most, 1.0, -xp.ones_like(most))
        signed = sign[..., None] * matrix

        def above(share: float) -> tuple[Sentinel, Array]:
            huge = signed > share * most[..., None]
            least = -largest(xp.where(huge, -sizes, -math.inf))
            return cls(sign, least, most, largest(xp.where(huge, 0.0, sizes))), huge

        one = above(1 / 2)[0]
        about_equal = most - one.least <= FIRST_CAP * one.others
        one = one.only_if((one.least >= GAP * one.others) & about_equal & (most > 0))
        # A sum of several masks has multiples of one sentinel.
        several, huge = above(1 / VAST)
        ratios = sizes / several.least[..., None]
        multiples = ~xp.any(huge & (ratios != xp.round(ratios)), axis=(-2, -1))[..., None]
        return lib.select(multiples & several.is_vast & (most > several.least), several, one)

    @classmethod
    def none(cls, like: Array) -> Self:
        return cls(0 * like + 1, like + math.inf, 0 * like, 0 * like)

    @property
    def is_vast(self) -> Array:
        """Whether they are `VAST` times the other costs, and those are more than rounding errors.

        Otherwise the ones of an adjacency matrix would count, if its zeros were slightly off.
        """
        noise = math.sqrt(ulp(self.least)) * library(self.least).at_most(self.least, 1.0)
        return (self.least > VAST * self.others) & (self.others > noise)

    def only_if(self, flags: Array) -> Self:
        """Where ``flags`` is false, count the sentinels among the other costs."""
        xp = namespace(flags)
        return replace(
            self,
            least=xp.where(flags, self.least, math.inf),
            most=xp.where(flags, self.most, 0.0),
            others=xp.where(flags, self.others, xp.maximum(self.others, self.most)),
        )

    def mask(self, matrix: Array) -> Array:
        """Which entries of the matrix are sentinels."""
        return self.sign[..., None] * matrix >= self.least[..., None]

    def uninformative(self, matrix: Array, shares: Array) -> Array:
        """The `mask`, if the sentinels lie between components or are few and vast; else no entry.

        In any other case they are like the edges of a graph, which are what is to be matched.
        """
        lib, huge = library(matrix), self.mask(matrix)
        xp, present = lib.xp, shares > 0
        joined = ~huge & present[..., None] & present[..., None, :]
        # If the sentinels separate components, a point is joined to all that its neighbours are
        # joined to. Give each point a random mark: no neighbour then has a larger sum of marks.
        drawn = np.random.default_rng(0).integers(1, 256, matrix.shape[-1])
        sums = xp.sum(xp.where(joined, lib.from_numpy(drawn, matrix, matrix.dtype), 0.0), axis=-1)
        larger = joined & (sums[..., None, :] > sums[..., None])
        separates = ~xp.any(larger, axis=(-2, -1), keepdims=True)
        share = lib.dot(shares, matvec(xp.astype(huge, matrix.dtype), shares))
        return huge & (separates | ((share < FEW) & self.is_vast)[..., None])


class Sentinels(Record):
    """The sentinels of both spaces."""

    x: Sentinel
    y: Sentinel

    @classmethod
    def of(cls, problem: Gromov) -> Self:
        """Only a space that is a matrix is searched."""
        sides = (problem.cx, problem.source.shares), (problem.cy, problem.target.shares)
        x, y = (
            Sentinel.of(space.matrix, p) if space.basis is None else Sentinel.none(problem.alpha)
            for space, p in sides
        )
        # A matrix of zeros and one other number is an adjacency matrix, unless the other space has
        # sentinels beside costs that are not zero.
        has_sentinels = ((x.most > 0) & (x.others > 0)) | ((y.most > 0) & (y.others > 0))
        return cls(x.only_if(has_sentinels), y.only_if(has_sentinels))

    @property
    def least(self) -> Array:
        return namespace(self.x.least).minimum(self.x.least, self.y.least)

    @property
    def most(self) -> Array:
        return namespace(self.x.most).maximum(self.x.most, self.y.most)

    @property
    def others(self) -> Array:
        return namespace(self.x.others).maximum(self.x.others, self.y.others)

    def are_matched(self, problem: Gromov, plan: Array) -> Array:
        """Whether the plan matches sentinels with sentinels, to within the others' rounding."""
        lib = library(plan)
        x, y = (
            lib.xp.astype(sentinel.mask(space.matrix), plan.dtype)
            for sentinel, space in ((self.x, problem.cx), (self.y, problem.cy))
        )
        # The sum of P_ij P_kl over the terms of the energy that have a sentinel in only one space.
        unmatched = inner(lib.matmul(x, plan), lib.matmul(plan, 1 - y))
        unmatched = unmatched + inner(lib.matmul(1 - x, plan), lib.matmul(plan, y))
        return lib.xp.sqrt(unmatched / ulp(plan)) * self.most <= problem.mass * self.others


def first_cap(problem: Gromov, sentinels: Sentinels | None, eps: Array) -> Array:
    """The lowest cap to try, or inf if a cap would not lower the sentinels."""
    xp = namespace(eps)
    if sentinels is None:
        return xp.full_like(eps, math.inf)
    blurred = xp.sqrt(eps / (problem.alpha * problem.mass))
    cap = xp.maximum(FIRST_CAP * sentinels.others, ABOVE_BLUR * blurred)
    return xp.where((2 * cap < sentinels.least) & (sentinels.least < math.inf), cap, math.inf)


def capped(problem: Gromov, sentinels: Sentinels | None, cap: Array) -> Gromov:
    """The problem with its sentinels lowered to between the cap and twice the cap.

    Within that range they keep their differences. A cap of inf leaves them as they are.
    """
    if sentinels is None:
        return problem
    xp, level, least = namespace(cap), cap[..., None], sentinels.least[..., None]

    def lowered(space: Space, sentinel: Sentinel) -> Space:
        sign, matrix = sentinel.sign[..., None], space.matrix
        chosen = sentinel.mask(matrix) & (level < math.inf)
        excess = sign * matrix - least
        excess = xp.where(excess <= level, excess, level)
        return Space(xp.where(chosen, sign * (level + excess), matrix))

    return replace(
        problem, cx=lowered(problem.cx, sentinels.x), cy=lowered(problem.cy, sentinels.y)
    )


class Caps(NamedTuple):
    """How a solve has ended."""

    last: Array  # The cap of the last solve.
    harmless: Array  # The same if it leaves the plan's energy as it is, and else inf.
    failed: Array  # Whether the plan is not known to be stationary for the costs as given.


class _Given(NamedTuple):
    problem: Gromov
    sentinels: Sentinels | None
    eps: Array
    lacks_digits: Array


class _State(NamedTuple, Generic[Result]):
    result: Result
    cap: Array
    holds: Array  # Whether the result is also stationary without the cap.
    next_cap: Array
    tried: Array  # The number of caps so far.
    running: Array


def solve_under_caps(
    solve: Callable[[Gromov, Array, Result], tuple[Result, Array]],
    plan_of: Callable[[Result], Array],
    start: Result,
    problem: Gromov,
    sentinels: Sentinels | None,
    eps: Array,
    lacks_digits: Array,
) -> tuple[Result, Caps]:
    """Solve with ever higher caps, until the result holds for the sentinels as they are.

    ``solve(problem, eps, previous)`` returns a result, and whether another solve may follow.
    ``lacks_digits`` says that the costs as given would leave too few digits for a solve.
    """
    lib, cap = library(eps), first_cap(problem, sentinels, eps)
    xp, count = lib.xp, lib.xp.zeros_like(eps, dtype=lib.xp.int32)
    step = functools.partial(_solve_with_next_cap, solve, plan_of)
    given = _Given(problem, sentinels, eps, lacks_digits)
    state = _State(start, cap, count == 0, cap, count, count == 0)
    state = step(given, state) if sentinels is None else loop_at_least_once(step, given, state)
    failed = ~state.holds | (lacks_digits & (state.cap == math.inf))
    return state.result, Caps(state.cap, xp.where(state.holds, state.cap, math.inf), failed)


def _solve_with_next_cap(
    solve: Callable[[Gromov, Array, Result], tuple[Result, Array]],
    plan_of: Callable[[Result], Array],
    given: _Given,
    old: _State[Result],
) -> _State[Result]:
    problem, sentinels, eps, lacks_digits = given
    lib, cap, count = library(eps), old.next_cap, old.tried + 1
    result, may_go_on = solve(capped(problem, sentinels, cap), eps, old.result)
    holds, next_cap = cap == math.inf, cap
    if sentinels is not None and not lib.known(holds):
        matched = sentinels.are_matched(problem, plan_of(result))
        # A cap changes the energy between sentinels that differ by more than it keeps.
        alike = (sentinels.most - sentinels.least <= cap) & (sentinels.x.sign == sentinels.y.sign)
        rises = ~matched & (count < MOST_CAPS) & (2 * GROWTH * cap < sentinels.least)
        holds, next_cap = holds | (matched & alike), lib.xp.where(rises, GROWTH * cap, math.inf)
    running = ~holds & may_go_on & ~(lacks_digits & (next_cap == math.inf))
    new = _State(result, cap, holds, next_cap, count, running)
    return new if lib.known(old.running) else lib.select(old.running, new, old)
