"""Huge costs that stand for "no path", as between the components of a graph.

The squares of such sentinels would leave no digits for the other costs. But if a plan pairs
sentinels only with sentinels, its energy does not depend on their size, and if it is stationary for
small ones then it is for larger ones too. So a solve puts a cap in their place, and raises the cap
until its plan is of that kind. If it never is, the last solve takes the costs as they are.
"""

import math
from typing import Self

import numpy as np

from .._backend import Array, Record, library, matvec, replace, ulp
from .problem import Gromov, Space, inner

# A sentinel is this many times any other cost. A smaller one costs float32 few digits.
GAP = 5
# The first cap, as a multiple of the other costs. The lower it is, the more digits those keep.
FIRST_CAP = 1.25
# It is also this many times the cost that eps blurs, so that no mass leaks between components.
ABOVE_BLUR = 10
# Each solve raises the cap by this factor, up to so many caps. Small components need the high ones.
GROWTH, CAPS = 4, 4
# Sentinels in no pattern are told from edges by being under this share, and so many times the rest.
FEW, VAST = 0.2, 1e4


class Sentinel(Record):
    """The costs of a space that are far above the rest, and about equal or multiples of one."""

    sign: Array
    least: Array  # Of their sizes, or inf if there is no sentinel.
    most: Array  # Likewise, or 0.
    others: Array  # The largest size of any other cost.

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
        sign = xp.where(largest(matrix) == most, 1.0, -xp.ones_like(most))
        signed = sign[..., None] * matrix

        def above(share: float) -> tuple[Sentinel, Array]:
            huge = signed > share * most[..., None]
            least = -largest(xp.where(huge, -sizes, -math.inf))
            return cls(sign, least, most, largest(xp.where(huge, 0.0, sizes))), huge

        one = above(1 / 2)[0]
        width = FIRST_CAP * one.others
        one = one.only_if(
            (one.least >= GAP * one.others) & (most - one.least <= width) & (most > 0)
        )
        # Masks that are added, or that have different sentinels, make several values.
        several, huge = above(1 / VAST)
        steps = sizes / several.least[..., None]
        whole = ~xp.any(huge & (steps != xp.round(steps)), axis=(-2, -1))[..., None]
        return lib.select(whole & several.is_vast & (most > several.least), several, one)

    @property
    def is_vast(self) -> Array:
        """What rounding leaves of the zeros of an adjacency matrix is no ordinary cost."""
        noise = math.sqrt(ulp(self.least)) * library(self.least).at_most(self.least, 1.0)
        return (self.least > VAST * self.others) & (self.others > noise)

    @classmethod
    def none(cls, like: Array) -> Self:
        return cls(0 * like + 1, like + math.inf, 0 * like, 0 * like)

    def only_if(self, flags: Array) -> Self:
        xp = library(flags).xp
        return replace(
            self,
            least=xp.where(flags, self.least, math.inf),
            most=xp.where(flags, self.most, 0.0),
            others=xp.where(flags, self.others, xp.maximum(self.others, self.most)),
        )

    def places(self, matrix: Array) -> Array:
        return self.sign[..., None] * matrix >= self.least[..., None]

    def uninformative(self, matrix: Array, shares: Array) -> Array:
        """The `places`, if they lie between components or are few and vast; and else none.

        Otherwise they are like the entries of an adjacency matrix, and are what there is to match.
        """
        lib, huge = library(matrix), self.places(matrix)
        xp, present = lib.xp, shares > 0
        joined = ~huge & present[..., None] & present[..., None, :]
        # A point reaches all that its neighbours reach, so its sum of random marks is no smaller.
        drawn = np.random.default_rng(0).integers(1, 256, matrix.shape[-1])
        marks = lib.from_numpy(drawn, matrix, matrix.dtype)
        sums = xp.sum(xp.where(joined, marks, 0.0), axis=-1)
        beyond = joined & (sums[..., None, :] > sums[..., None])
        share = lib.dot(shares, matvec(xp.astype(huge, matrix.dtype), shares))
        scattered = (share < FEW) & self.is_vast
        return huge & (scattered[..., None] | ~xp.any(beyond, axis=(-2, -1), keepdims=True))


class Sentinels(Record):
    """Those of both spaces. A cap of inf leaves them as they are."""

    x: Sentinel
    y: Sentinel

    @classmethod
    def of(cls, problem: Gromov) -> Self:
        """Those of a cloud are never looked for."""
        sides = (problem.cx, problem.source.shares), (problem.cy, problem.target.shares)
        x, y = (
            Sentinel.of(space.matrix, p) if space.basis is None else Sentinel.none(problem.alpha)
            for space, p in sides
        )
        # A matrix of zeros and one other number has sentinels only if the other space has some too.
        real = ((x.most > 0) & (x.others > 0)) | ((y.most > 0) & (y.others > 0))
        return cls(x.only_if(real), y.only_if(real))

    @property
    def least(self) -> Array:
        return library(self.x.least).xp.minimum(self.x.least, self.y.least)

    def first_cap(self, problem: Gromov, eps: Array) -> Array:
        xp = library(eps).xp
        blurred = xp.sqrt(eps / (problem.alpha * problem.mass))
        cap = xp.maximum(FIRST_CAP * xp.maximum(self.x.others, self.y.others), ABOVE_BLUR * blurred)
        return xp.where((2 * cap < self.least) & (self.least < math.inf), cap, math.inf)

    def capped(self, problem: Gromov, cap: Array) -> Gromov:
        """With sentinels from cap to twice that. They keep what fits of their differences."""
        xp, level = library(cap).xp, cap[..., None]

        def lowered(space: Space, sentinel: Sentinel) -> Space:
            sign, matrix = sentinel.sign[..., None], space.matrix
            chosen = sentinel.places(matrix) & (level < math.inf)
            above = sign * matrix - self.least[..., None]
            above = xp.where(above <= level, above, level)
            return Space(xp.where(chosen, sign * (level + above), matrix))

        return replace(problem, cx=lowered(problem.cx, self.x), cy=lowered(problem.cy, self.y))

    def after(self, problem: Gromov, plan: Array, cap: Array, count: Array) -> tuple[Array, Array]:
        """Whether the ``plan`` for the count-th cap holds without it too, and the next cap."""
        lib, most = library(cap), library(cap).xp.maximum(self.x.most, self.y.most)
        xp = lib.xp
        x, y = (
            xp.astype(sentinel.places(space.matrix), cap.dtype)
            for sentinel, space in ((self.x, problem.cx), (self.y, problem.cy))
        )
        # The mass of the pairs of pairs that have a sentinel in only one space. Nothing cancels.
        unpaired = inner(lib.matmul(x, plan), lib.matmul(plan, 1 - y))
        unpaired = unpaired + inner(lib.matmul(1 - x, plan), lib.matmul(plan, y))
        others = xp.maximum(self.x.others, self.y.others)
        paired = xp.sqrt(unpaired / ulp(cap)) * most <= problem.mass * others
        alike = (most - self.least <= cap) & (self.x.sign == self.y.sign)
        goes_on = ~paired & (count < CAPS) & (2 * GROWTH * cap < self.least)
        return (cap == math.inf) | (paired & alike), xp.where(goes_on, GROWTH * cap, math.inf)
