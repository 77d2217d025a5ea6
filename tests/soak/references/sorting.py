"""The sorting operators, from the formulas in docs/ranking.md and all n targets."""

import numpy as np

from ..case import WIDE
from . import entropic, exact, outliers

FEW_TARGETS = "soft_topk_mask", "soft_quantile"


class Sorting:
    """One row's plan, without its padding. ``q`` is one quantile."""

    def __init__(self, case, problem, q=None):
        self.function, options = case.function, case.options
        weights = problem.get("weights", np.ones_like(problem["x"]))
        self.present = weights > 0
        self.x, self.a = problem["x"][self.present], weights[self.present] / weights.sum()
        self.n, self.iters = len(self.x), options.get("iters")
        y, b = self._targets(options, problem, q)
        self.y, self.b, self.eps = (
            1 - y if options.get("descending") else y,
            b / b.sum(),
            problem["eps"],
        )
        self.default_targets = "targets" not in options and "targets" not in problem
        self.far, descending = np.zeros(self.n, bool), options.get("descending")
        if self.eps and options["squash"]:
            self.far = outliers.find(problem.get("unmoved", problem["x"])[self.present])
        self.core, self.plan = self.x[~self.far], None
        if self.eps == 0 or self.far.any():
            self.plan = self.exact = self._in_order(descending, weights[self.present], b)
        if self.eps == 0:
            self.iters = None
            return
        if "targets" in problem:
            self.y = y[::-1] if descending else y
        self._solve(options["squash"], descending)

    def _solve(self, squash, descending):
        """Match the core to what the outliers leave of the targets."""
        core, low = ~self.far, self.x < self.core.min()
        z, a, y, b = np.asarray(~low, WIDE), self.a * core, self.y, self.b
        z[core] = squashed(squash, self.core, a[core] / a.sum())[0]
        if self.far.any():
            taken, placed = self.exact[self.far].sum(0), self.function not in FEW_TARGETS
            b = np.where(self.exact[core].sum(0) > 1e-15 * a.sum(), self.exact[core].sum(0), 0)
            if placed and self.default_targets:  # The core's first and last places are whole.
                for side in low, self.far & ~low:
                    shared = self.exact[side][:, b > 0].sum()
                    a = a + self.a * side * (shared / self.a[side].sum() if shared > 1e-15 else 0)
                b = np.where(b > 0, b + taken, 0)
            if placed:
                y = y.min() + (y - y[b > 0].min()) * np.ptp(y) / (np.ptp(y[b > 0]) or 1)
        self.soft_z, self.soft_y, self.soft_a, self.soft_b = z[a > 0], y[b > 0], a, b
        cost = (self.soft_z[:, None] - self.soft_y) ** 2
        start = entropic.Transport(cost, a[a > 0] / a.sum(), b[b > 0] / b.sum(), self.eps)
        self.truth = (
            entropic.textbook(start, 0, self.iters) if self.iters else entropic.solve(start)
        )
        self.soft = np.zeros((self.n, len(b)), WIDE)
        self.soft[np.ix_(a > 0, b > 0)] = self.truth.plan * a.sum()
        self.plan = (
            np.where(self.far[:, None], self.exact, self.soft) if self.far.any() else self.soft
        )

    def _targets(self, options, problem, q):
        n = self.n
        if self.function == "soft_topk_mask":
            return np.array([0, 1], WIDE), np.array([n - problem["k"], problem["k"]])
        if self.function == "soft_quantile":
            return np.array([0, 0.5, 1], WIDE), np.array([q * (n - 1), 1, (1 - q) * (n - 1)])
        m = options.get("targets", n)
        y = problem.get("targets", np.arange(m, dtype=WIDE) / max(m - 1, 1))
        return y, np.ones_like(y)

    def _in_order(self, descending, a, b):
        """The limit as eps falls, in which tied values share their targets."""
        values, group = np.unique(-self.x if descending else self.x, return_inverse=True)
        masses = np.array([a[group == k].sum() for k in range(len(values))])
        return exact.monotone_plan(masses, b)[group] * (a / masses[group])[:, None]

    def _averages(self):
        if not self.far.any():
            return self.x @ self.plan / (self.b if self.iters else self.plan.sum(0))
        # An outlier counts as the nearest value of the core, plus an excess that is sorted exactly.
        near, inside = np.clip(self.x, self.core.min(), self.core.max()), self.soft_b > 0
        sums = self.soft_b if self.iters else self.soft.sum(0)
        soft = np.where(inside, near @ self.soft / np.where(inside, sums, 1), 0)
        exact = np.where(self.exact > 1e-15 * self.b, self.exact, 0)[self.far]
        whole = self.function != "soft_quantile" and self.default_targets
        moved = (self.x - near)[self.far] @ exact + near[self.far] @ exact * ~(inside & whole)
        return (soft * self.soft_b + moved) / self.b

    def output(self):
        shares, size = self.plan / self.a[:, None], len(self.present)
        if self.function in ("soft_sort", "soft_quantile"):
            averages = self._averages()
            if self.function == "soft_quantile":
                return averages[1]
            return np.pad(averages, (0, (size - self.n) * self.default_targets))
        if self.function == "soft_permutation":
            inner = np.pad(shares, ((0, 0), (0, size - self.n)))
        else:
            inner = shares @ (
                self.n * np.cumsum(self.b) if self.function == "soft_rank" else self.y
            )
        result = np.zeros((size, *inner.shape[1:]), WIDE)
        result[self.present] = inner
        return result


def squashed(name, x, a):
    """The values that the cost sees, and the unit in which they were measured."""
    if name is None:
        return x, 1
    x, unit = (_about_median if name == "robust" else _about_mean)(x, a)
    return 1 / (1 + np.exp(-x / (unit or 1))), unit


def _about_mean(x, a):
    x = x - x[0]
    x = x - a @ x
    return x, np.sqrt(a @ x**2)


def _about_median(x, a):
    order, n = np.argsort(x), len(x)
    x = x - x[order[np.searchsorted(np.cumsum(a[order]), 0.5)]]
    windows = (np.array([q * (n - 1), 1, (1 - q) * (n - 1)], WIDE) for q in (0.25, 0.5, 0.75))
    shares = (exact.monotone_plan(a[order], b)[:, 1] for b in windows)
    low, median, high = (x[order] @ w / w.sum() for w in shares)
    return (x - median, high - low) if high > low else _about_mean(x, a)
