"""Entropic transport in the log domain: plain steps, with Newton's to make small eps quick.

The optimum is unique and the residual is checked in long double, so neither the starting point nor
the steps need to be trusted.
"""

import dataclasses
import functools

import numpy as np

from ..case import WIDE

RESIDUAL = 1e-12
WIDE_ULP = float(np.finfo(WIDE).eps)


class NoReferenceError(Exception):
    """The reference could not certify its own answer."""


def softmin(cost, g, b, eps):
    """-eps log sum_j b_j exp((g_j - C_ij) / eps) for each row, and each term's share of the sum."""
    logits = (g - cost) / eps + np.log(b)
    top = logits.max(1)
    terms = np.exp(logits - top[:, None])
    total = terms.sum(1)
    return -eps * (top + np.log(total)), terms / total[:, None]


def dual_term(a, f, rho):
    return a @ f if rho == np.inf else -rho * (a @ np.expm1(-f / rho))


def divergence_of(p, q):
    """KL(p | q)."""
    return (p * np.log(np.where(p > 0, p / q, 1)) - p + q).sum()


@dataclasses.dataclass
class Transport:
    """A problem without its zero weights, and a pair of potentials. An inf rho holds its side."""

    cost: np.ndarray
    a: np.ndarray
    b: np.ndarray
    eps: float
    rho: tuple = (np.inf, np.inf)
    f: np.ndarray = None
    g: np.ndarray = None

    @property
    def balanced(self):
        return min(self.rho) == np.inf

    def best_f(self, g):
        f, shares = softmin(self.cost, g, self.b, self.eps)
        return f / (1 + self.eps / self.rho[0]), shares

    def best_g(self, f):
        g, shares = softmin(self.cost.T, f, self.a, self.eps)
        return g / (1 + self.eps / self.rho[1]), shares

    def with_g(self, g):
        f = self.best_f(g)[0]
        shift = (self.a @ f - self.b @ g) / (2 * self.a.sum()) if self.balanced else 0
        return dataclasses.replace(self, f=f - shift, g=g + shift)

    @functools.cached_property
    def shares(self):
        """The plan with rows that sum to 1."""
        return softmin(self.cost, self.g, self.b, self.eps)[1]

    @functools.cached_property
    def plan(self):
        return (self.a * np.exp(-self.f / self.rho[0]))[:, None] * self.shares

    @property
    def value_linear(self):
        return (self.plan * np.where(self.plan > 0, self.cost, 0)).sum()

    @property
    def value_entropy(self):
        p = self.plan[self.plan > 0]
        return self.value_linear + self.eps * (p @ (np.log(p) - 1))

    @property
    def bare_value(self):
        """The dual objective, short of its constant eps x (mass of a) x (mass of b)."""
        gains = dual_term(self.a, self.f, self.rho[0]) + dual_term(self.b, self.g, self.rho[1])
        return gains - self.eps * self.plan.sum()

    @property
    def value(self):
        return self.bare_value + self.eps * self.a.sum() * self.b.sum()

    @property
    def primal_value(self):
        """The objective of the plan as it stands, which is the value only at the optimum."""
        value = self.value_linear + self.eps * divergence_of(self.plan, np.outer(self.a, self.b))
        for axis, weights, rho in (1, self.a, self.rho[0]), (0, self.b, self.rho[1]):
            value += 0 if rho == np.inf else rho * divergence_of(self.plan.sum(axis), weights)
        return value


def plain_iterations(problem, f, iters):
    for _ in range(iters):
        g = problem.best_g(f)[0]
        f = problem.best_f(g)[0]
    return problem.with_g(g)


def solve(problem, hint=None):
    """The optimum. ``hint`` is a guess of g, which can save time and cannot change the answer."""
    if hint is not None and np.isfinite(hint).all():
        g, done = _ascend(problem, hint, RESIDUAL, 12)
        # Needlessly large potentials would round the residual away.
        if done and WIDE_ULP * np.abs(g).max() < 100 * RESIDUAL * problem.eps:
            return problem.with_g(g)
    finite = problem.cost[np.isfinite(problem.cost)]
    for dtype, factor in (float, 8), (WIDE, 2):
        arrays = [x.astype(dtype) for x in (problem.cost, problem.a, problem.b)]
        g, eps = np.zeros(len(problem.b), dtype), dtype(np.ptp(finite)) / factor
        while eps > problem.eps:
            stage = Transport(*arrays, eps, tuple(map(dtype, problem.rho)))
            g, eps = _ascend(stage, g, 1e-3 if factor > 2 else 1e-11, 40)[0], eps / factor
        g, done = _ascend(problem, g.astype(WIDE), RESIDUAL, 80)
        if done:
            return problem.with_g(g)
    raise NoReferenceError


def _ascend(problem, g, target, steps):
    """Raise the dual objective until the columns are within ``target`` of their sums, in L1."""
    a, b, eps, (rho_a, rho_b) = problem.a, problem.b, problem.eps, problem.rho
    ulp, longest_step = np.finfo(g.dtype).eps, 4.0
    for _ in range(steps):
        f, shares = problem.best_f(g)
        if not problem.balanced:  # The best constant between f and g has a closed form.
            excess = _log_mass(a, f, rho_a) - _log_mass(b, g, rho_b)
            g = g + -excess / (1 / (rho_a + eps) + 1 / rho_b)
            f = f + excess / (1 / (rho_a + eps) + 1 / rho_b) / (1 + eps / rho_a)
        # Masses are taken relative to the total, which may be far below the smallest float.
        level = _log_mass(a, f, rho_a)
        rows, wanted = np.exp(np.log(a) - f / rho_a - level), np.exp(np.log(b) - g / rho_b - level)
        columns = rows @ shares
        residual = wanted - columns
        noise = 4 * ulp * (rows @ np.abs(f) + wanted @ np.abs(g)) / min(eps, rho_a, rho_b)
        # Where rounding misplaces a tenth of the mass, there is no reference to be had.
        if np.abs(residual).sum() <= target + min(noise, 0.1):
            return g, True

        kept = 1 / (1 + eps / rho_a)
        curvature = -float(kept) * (shares.T * rows).astype(float) @ shares.astype(float)
        np.fill_diagonal(curvature, 0)
        # The diagonal is summed from the rest, since a difference would cancel at small eps.
        diagonal = (1 - kept) * columns + wanted * eps / rho_b - curvature.sum(1)
        # The damping keeps a step within about ``longest_step`` x eps where the curvature vanishes.
        diagonal = (
            diagonal * (1 + 1e-14) + np.abs(residual) / longest_step + 1e-17 * wanted + 1e-200
        )
        np.fill_diagonal(curvature, diagonal)
        root = np.sqrt(diagonal).astype(float)
        try:
            step = np.linalg.solve(curvature / root / root[:, None], residual.astype(float) / root)
        except np.linalg.LinAlgError:
            step = np.zeros_like(root)
        step = eps * (step / root)
        if problem.balanced:
            step = step - wanted @ step
        for attempt in range(8):
            moved = problem.best_f(g + step)[0]
            gain = dual_term(rows, moved - f, rho_a) * (1 + eps / rho_a)
            if gain + dual_term(wanted, step, rho_b) >= -eps * (noise + 8 * ulp):
                f, longest_step = (
                    moved,
                    longest_step * 4 if attempt == 0 else max(longest_step / 4**attempt, 1.0),
                )
                break
            step = step / 4
        g = problem.best_g(f)[0]
    return g, False


def _log_mass(a, f, rho):
    logits = np.log(a) - f / rho
    return logits.max() + np.log(np.exp(logits - logits.max()).sum())
