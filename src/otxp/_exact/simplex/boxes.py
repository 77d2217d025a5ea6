"""Nested boxes around points, each with a plane that bounds C - g for all the points in it.

The cost is convex, so about the centre c of a box it has a bound from below:

    C(x, y) >= C(x, c) + <gradient, y - c> + curvature |y - c|^2,

where the curvature is 1 for squared distances and 0 for distances. Each box lays a plane under its
points' curvature |y - c|^2 - g(y). The sum of the two is linear in y, so it is least at a corner.
Near the best partners of x the two slopes cancel, and the bound errs only by the square of the
box's size. The largest g in each box would err by the first power, and rule out far fewer.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from ..._compiled.numba_ import helper, jit
from ..halving import halves
from ..vertex import Floats

# Points are padded with zeros to this many coordinates, so that one unrolled loop serves all.
AXES = 4
# A box with up to this many points is not split. Half as many make a search slower.
LEAF = 32
# Ulps of its terms by which a bound is lowered, for its own rounding and that of C - g.
_ULPS = 16.0
MARGIN = _ULPS * 2.0**-52
# Along an axis with less than this share of a box's variance, rounding would decide the slope.
_RIDGE = 1e-9


class Boxes(NamedTuple):
    """A binary tree over points in `spatial_order`. Box k has the children 2k and 2k + 1."""

    points: Floats  # (m, AXES)
    centre: Floats  # (boxes, AXES)
    half: Floats  # (boxes, AXES) How far the points lie from the centre at most.
    slope: Floats  # (boxes, AXES)
    height: Floats  # (boxes,) Of the plane at the centre; inf if all points are hidden.
    squared: bool  # Whether the cost is the squared distance, or else the distance.
    single: bool  # Whether it is computed in float32. As a dtype, that would be compiled apart.
    error: float  # The share of a cost that rounding may take off.
    underflow: float  # What a cost may lose beside that.

    @classmethod
    def around(cls, given: Floats, squared: bool) -> Self:
        points = np.zeros((len(given), AXES))
        points[:, : given.shape[1]] = given
        starts = halves(len(points), ((len(points) - 1) // LEAF).bit_length())[0]
        low, high = np.zeros((2, 2 * len(starts), AXES))
        for ends, extreme in (low, np.minimum), (high, np.maximum):
            ends[len(starts) :] = extreme.reduceat(points, starts)
            for level in reversed(range(len(starts).bit_length() - 1)):
                children = ends[2 << level : 4 << level]
                ends[1 << level : 2 << level] = extreme(children[::2], children[1::2])
        centre, info = (low + high) / 2, np.finfo(given.dtype)
        tiny = float(info.smallest_normal)
        underflow = AXES * (tiny if squared else math.sqrt(tiny))
        slope, height = np.zeros_like(centre), np.zeros(len(centre))
        half = np.maximum(high - centre, centre - low)
        cost = squared, info.bits == 32, _ULPS * float(info.eps), underflow
        return cls(points, centre, half, slope, height, *cost)


@helper
def cost_of(d0: float, d1: float, d2: float, d3: float, squared: bool) -> float:
    """From the differences, in their own precision, and rounded exactly as the metric is."""
    square = d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
    return np.float64(square if squared else np.sqrt(square))


@helper
def coordinates(points: Floats, k: int) -> tuple[float, float, float, float]:
    return points[k, 0], points[k, 1], points[k, 2], points[k, 3]


@helper
def bound(boxes: Boxes, k: int, x: Floats, bounds: Floats) -> None:
    """For each column of x, a number that no C - g in box k falls below, as it is computed."""
    c0, c1, c2, c3 = coordinates(boxes.centre, k)
    h0, h1, h2, h3 = coordinates(boxes.half, k)
    s0, s1, s2, s3 = coordinates(boxes.slope, k)
    squared, error, underflow = boxes.squared, boxes.error, boxes.underflow
    height = boxes.height[k] - (error * cost_of(h0, h1, h2, h3, squared) + 2 * underflow)
    for i in range(len(bounds)):
        d0, d1, d2, d3 = c0 - x[0, i], c1 - x[1, i], c2 - x[2, i], c3 - x[3, i]
        cost = cost_of(d0, d1, d2, d3, squared)
        rate = 2.0 if squared else 1 / max(cost, underflow)
        drop = h0 * abs(rate * d0 + s0) + h1 * abs(rate * d1 + s1)
        drop += h2 * abs(rate * d2 + s2) + h3 * abs(rate * d3 + s3)
        bounds[i] = height + (cost * (1 - error) - drop)


@jit()
def lay_planes(boxes: Boxes, g: Floats) -> None:
    """Any slope gives a true bound, and that of least squares a close one. -inf hides a point."""
    sums, terms = np.empty((AXES + 1, AXES + 2)), np.empty(AXES + 2)
    count = 1  # Of the boxes on the level of box k.
    for k in range(1, len(boxes.height)):
        count *= 2 if k == 2 * count else 1
        lo, hi = (k - count) * len(g) // count, (k - count + 1) * len(g) // count
        for p in range(AXES + 1):
            for q in range(AXES + 2):
                sums[p, q] = 0.0
        for j in range(lo, hi):
            _write_terms(boxes, k, j, g[j], terms)
            for p in range(AXES + 1 if g[j] > -np.inf else 0):
                for q in range(AXES + 2):
                    sums[p, q] += terms[p] * terms[q]
        _solve_for_slope(sums, boxes.slope[k])
        boxes.height[k] = np.inf
        for j in range(lo, hi):
            _write_terms(boxes, k, j, g[j], terms)
            height, size = terms[-1], abs(terms[-1]) + abs(g[j])
            for p in range(AXES):
                height -= boxes.slope[k, p] * terms[1 + p]
                size += abs(boxes.slope[k, p]) * boxes.half[k, p]
            if g[j] > -np.inf:
                lowered = height - MARGIN * size if math.isfinite(size) else -np.inf
                boxes.height[k] = min(boxes.height[k], lowered)


@helper
def _write_terms(boxes: Boxes, k: int, j: int, g: float, terms: Floats) -> None:
    """1, y - c, and curvature |y - c|^2 - g."""
    terms[0], terms[-1] = 1.0, -g
    for p in range(AXES):
        terms[1 + p] = boxes.points[j, p] - boxes.centre[k, p]
        terms[-1] += terms[1 + p] * terms[1 + p] * boxes.squared


@helper
def _solve_for_slope(sums: Floats, slope: Floats) -> None:
    """Gauss-Jordan elimination on the normal equations, whose right side is the last column."""
    spread = 0.0
    for p in range(1, AXES + 1):
        spread += sums[p, p]
    for p in range(AXES + 1):
        sums[p, p] += _RIDGE * spread if p else 0.0
        for row in range(AXES + 1):
            factor = sums[row, p] / sums[p, p] if row != p else 0.0
            for q in range(AXES + 2):
                sums[row, q] -= factor * sums[p, q]
    for p in range(AXES):
        fitted = sums[1 + p, -1] / sums[1 + p, 1 + p]
        slope[p] = fitted if math.isfinite(fitted) else 0.0
