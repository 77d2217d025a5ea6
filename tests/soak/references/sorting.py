"""The sorting operators, from the formulas in docs/ranking.md and all n targets."""

import numpy as np

from ..case import WIDE
from . import entropic, exact


class Sorting:
    """One row's plan, without its padding. ``q`` is one quantile."""

    def __init__(self, case, problem, q=None):
        self.function, options = case.function, case.options
        weights = problem.get("weights", np.ones_like(problem["x"]))
        self.present = weights > 0
        self.x, self.a = problem["x"][self.present], weights[self.present] / weights.sum()
        self.n, self.iters = len(self.x), options.get("iters")
        self.z = squashed(options["squash"], self.x, self.a)[0]
        y, b = self._targets(options, problem, q)
        self.y, self.b, self.eps = (
            1 - y if options.get("descending") else y,
            b / b.sum(),
            problem["eps"],
        )
        self.default_targets = "targets" not in options and "targets" not in problem
        self.plan = np.zeros((self.n, len(b)), WIDE)
        if self.eps == 0:
            self.iters = None
            self._order(options.get("descending"), weights[self.present], b)
            return
        if "targets" in problem:
            self.y = y[::-1] if options.get("descending") else y
        cost = (self.z[:, None] - self.y[b > 0]) ** 2
        start = entropic.Transport(cost, self.a, self.b[b > 0], self.eps)
        self.truth = (
            entropic.textbook(start, 0, self.iters) if self.iters else entropic.solve(start)
        )
        self.plan[:, b > 0] = self.truth.plan

    def _targets(self, options, problem, q):
        n = self.n
        if self.function == "soft_topk_mask":
            return np.array([0, 1], WIDE), np.array([n - problem["k"], problem["k"]])
        if self.function == "soft_quantile":
            return np.array([0, 0.5, 1], WIDE), np.array([q * (n - 1), 1, (1 - q) * (n - 1)])
        m = options.get("targets", n)
        y = problem.get("targets", np.arange(m, dtype=WIDE) / max(m - 1, 1))
        return y, np.ones_like(y)

    def _order(self, descending, a, b):
        """The limit as eps falls, in which tied values share their targets."""
        values, group = np.unique(-self.x if descending else self.x, return_inverse=True)
        masses = np.array([a[group == k].sum() for k in range(len(values))])
        self.plan = exact.monotone_plan(masses, b)[group] * (a / masses[group])[:, None]

    def output(self):
        shares, size = self.plan / self.a[:, None], len(self.present)
        if self.function in ("soft_sort", "soft_quantile"):
            averages = self.x @ self.plan / (self.b if self.iters else self.plan.sum(0))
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
