"""Steps with exact plans. They run on the host, and only the last plans come back."""

import functools

import numpy as np

from .._arrays import Array, library, tree_map
from .._core.entries import row_range
from .._core.problem import Problem
from .._costs.cloud import between
from .._errors import without_derivative
from .._exact.line import monotone_plan
from .._exact.start import guess_duals
from .._exact.vertex import Floats, Indices
from .._kernels.threads import map_over_threads
from .problem import Stack, length

# The last duals are a better guess than a fresh one after a move of up to this share of the radius.
NEAR = 0.2
# Up to this many pairs, a plan takes no longer than handing it to another thread.
FEW_PAIRS = 2**12
# The simplex reads the cost several times, so each thread forms one of up to this many pairs.
MANY_PAIRS = 2**22

Plans = tuple[Array, Array, Array]  # Rows, columns and masses, each (..., k, size + n - 1).


def settle_exactly(
    stack: Stack, x: Array, *, tol: float, steps: int, rounding: float
) -> tuple[Array, Array]:
    """The points after up to so many ``steps`` from ``x``, and their last move over the radius.

    A vertex stays optimal while the clouds move a little, so the last plans give the derivative.
    """
    lib, size = library(x), x.shape[-2]
    like = functools.partial(lib.compiled, _blank, lib.constant(stack.a), size=size)
    solve = functools.partial(_on_host, tol=tol, steps=steps, rounding=rounding)
    (rows, columns, masses), move = lib.on_host(solve, like, stack, x)
    advice = "Stop the gradient of a, or pass a positive eps and iters."
    masses = without_derivative("an exact free barycenter for a", masses, stack.a, advice)
    return lib.compiled(_destinations, stack, (rows, columns, masses), size=size), move


def _blank(a: Array, *, size: int) -> tuple[Plans, Array]:
    lib, (*batch, k, n) = library(a), a.shape
    masses = lib.full((*batch, k, size + n - 1), 0.0, a)
    index = lib.xp.zeros_like(masses, dtype=lib.arange(0, a).dtype)
    return (index, index, masses), masses[..., 0, :1]


def _destinations(stack: Stack, plans: Plans, *, size: int) -> Array:
    lib, (rows, columns, masses) = library(stack.y), plans
    reached = lib.xp.take_along_axis(stack.y, columns[..., None], axis=-2)
    return size * stack.mean(lib.scatter_add(rows, masses[..., None] * reached, size))


def _on_host(
    stack: Stack, starts: Floats, *, tol: float, steps: int, rounding: float, traced: bool
) -> tuple[Plans, Floats]:
    stack, starts = tree_map(lambda x: np.asarray(x, np.float64), (stack, starts))
    (*batch, k, n), size = stack.a.shape, starts.shape[-2]
    rows, columns = np.zeros((2, *batch, k, size + n - 1), np.int64)
    masses, moves = np.zeros(rows.shape), np.full((*batch, 1), np.nan)
    radius = np.asarray(stack.radius)
    for index in np.ndindex(*batch):
        y, a, weights = (np.asarray(part[index]) for part in stack)
        if np.isnan(a).any():
            masses[index] = np.nan
            continue
        clouds = [_Cloud(*cloud, rounding) for cloud in zip(y / radius[index], a, strict=True)]
        moves[index] = _settle(clouds, weights, starts[index] / radius[index], tol, steps)
        for j, cloud in enumerate(clouds):
            for whole, part in zip((rows, columns, masses), cloud.plan, strict=True):
                whole[index][j, : len(part)] = part
    return (rows, columns, masses), moves


def _settle(clouds: list["_Cloud"], weights: Floats, x: Floats, tol: float, steps: int) -> float:
    """Step until the points rest, in units of the radius, and return their last move."""
    move, last = np.inf, x
    weighty = [cloud for cloud, weight in zip(clouds, weights, strict=True) if weight > 0]
    for _ in range(steps):
        reached = _reach_all(weighty, x, move <= NEAR)
        last, x = x, np.tensordot(weights[weights > 0], reached, 1)
        if (move := np.asarray(length(x - last)).item()) <= tol:
            break
    # The derivative for a weight of zero needs that cloud's plan too.
    _reach_all([cloud for cloud in clouds if cloud not in weighty], last, False)
    return float(move)


def _reach_all(clouds: list["_Cloud"], x: Floats, near: bool) -> list[Floats]:
    if all(len(x) * len(cloud.y) <= FEW_PAIRS for cloud in clouds):
        return [cloud.reach(x, near) for cloud in clouds]
    return map_over_threads(lambda cloud: cloud.reach(x, near), clouds)


class _Cloud:
    """One cloud without its points of weight zero, and the last plan to it."""

    plan: tuple[Indices, Indices, Floats]
    g: Floats

    def __init__(self, y: Floats, b: Floats, rounding: float) -> None:
        self.kept, self.rounding = np.flatnonzero(b), rounding
        if y.shape[1] == 1:
            self.kept = self.kept[np.argsort(y[self.kept, 0], kind="stable")]
        self.y, self.b = y[self.kept], b[self.kept] / b.sum()

    def reach(self, x: Floats, near: bool) -> Floats:
        """The mean place to which each point's mass goes. ``x`` may be ``near`` the last."""
        with np.errstate(all="ignore"):  # Another thread has the default settings.
            rows, columns, masses = self._sort(x) if x.shape[1] == 1 else self._pivot(x, near)
            self.plan, terms = (rows, self.kept[columns], masses), masses[:, None] * self.y[columns]
            return np.asarray(len(x) * library(x).scatter_add(rows, terms, len(x)))

    def _sort(self, x: Floats) -> tuple[Indices, Indices, Floats]:
        levels: Floats = np.arange(1, len(x) + 1) / len(x)
        rows, columns, masses = map(np.asarray, monotone_plan(levels, np.cumsum(self.b)))
        return np.argsort(x[:, 0], kind="stable")[rows], columns, masses

    def _pivot(self, x: Floats, near: bool) -> tuple[Indices, Indices, Floats]:
        from .._exact.simplex import solve_simplex

        a = np.full(len(x), 1 / len(x))
        cost = between(
            x, self.y, self.b, metric="sqeuclidean", stream=len(x) * len(self.y) > MANY_PAIRS
        )
        guess = self.g if near else guess_duals(Problem.between(cost, a, self.b))
        vertex = solve_simplex(
            lambda lo, hi: np.asarray(row_range(cost, lo, hi)), a, self.b, guess, self.rounding
        )
        self.g = vertex.g
        return vertex[:3]
