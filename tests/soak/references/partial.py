"""Partial transport: block ascent on the dual in long double, and the exact simplex on a border."""

import dataclasses

import numpy as np

from . import exact
from .entropic import NoReferenceError, divergence_of, softmin

RESIDUAL, MOST_STEPS = 1e-15, 3000


def ceiling(soft, weights, mass, eps):
    """The least t at which weights x min(1, exp((t - soft) / eps)) sums to ``mass``."""
    order = np.argsort(soft)
    for k, i in enumerate(order):  # Try each point as the first that is not full.
        rest = order[k:]
        left = mass - weights[order[:k]].sum()
        level = soft[i] + eps * np.log(
            left / (weights[rest] @ np.exp((soft[i] - soft[rest]) / eps))
        )
        if level <= soft[i] or left <= weights[i] * (1 + 1e-17):
            return min(level, soft[i])
    return soft[order[-1]]


@dataclasses.dataclass
class Partial:
    """A problem without its zero weights, and a pair of potentials."""

    cost: np.ndarray
    a: np.ndarray
    b: np.ndarray
    mass: float
    eps: float
    f: np.ndarray = None
    g: np.ndarray = None

    def _best(self, cost, other, own_weights, other_weights):
        soft = np.nan_to_num(softmin(cost, other, other_weights, self.eps)[0], nan=np.inf)
        seen = np.isfinite(soft)
        return np.minimum(soft, ceiling(soft[seen], own_weights[seen], self.mass, self.eps))

    def iterated(self, f):
        g = self._best(self.cost.T, f, self.b, self.a)
        f = self._best(self.cost, g, self.a, self.b)
        shift = (f.max() - g.max()) / 2
        return dataclasses.replace(self, f=f - shift, g=g + shift)

    def solved(self, f):
        """The optimum is unique, so the start need not be trusted."""
        for _ in range(MOST_STEPS):
            found = self.iterated(f)
            if np.abs(found.f - f).max() <= RESIDUAL * (self.eps + np.abs(f).max() / 1e3):
                return found
            f = found.f
        raise NoReferenceError

    @property
    def plan(self):
        return np.outer(self.a, self.b) * np.exp((self.f[:, None] + self.g - self.cost) / self.eps)

    def values(self, plan):
        used = plan > 0
        linear = plan[used] @ self.cost[used]
        return {
            "value": linear + self.eps * divergence_of(plan, np.outer(self.a, self.b)),
            "value_linear": linear,
            "value_entropy": linear + self.eps * (plan[used] @ (np.log(plan[used]) - 1)),
        }


def dual_value(a, b, mass, f, g):
    return a @ (f - f.max()) + b @ (g - g.max()) + mass * (f.max() + g.max())


def least_cost(cost, a, b, mass):
    """The exact value, and the size of its terms."""
    whole = np.pad(cost, (0, 1))
    a, b = np.minimum(a, mass), np.minimum(b, mass)
    a, b = np.append(a, max(b.sum() - mass, 0)), np.append(b, max(a.sum() - mass, 0))
    # A price on the corner, in place of a ban, leaves the rounding of these sums somewhere to go.
    whole[-1, -1] = 4 * sum(cost.shape) * np.abs(cost[np.isfinite(cost)]).max()
    kept = np.ix_(a > 0, b > 0)
    plan = np.zeros_like(whole)
    plan[kept] = exact.solve(whole[kept], a[a > 0], b[b > 0]).plan
    masses, costs = (x[:-1, :-1][plan[:-1, :-1] > 0] for x in (plan, whole))
    return masses @ costs, masses @ np.abs(costs)
