"""The projections on a permutahedron, from the max-min formula of isotonic regression."""

import numpy as np
from scipy.stats import rankdata

from ..case import WIDE
from . import outliers
from .sorting import squashed


class Isotonic:
    """One row, with the spacings that docs/ranking.md gives."""

    def __init__(self, case, problem):
        self.ranks, eps = case.function == "soft_rank", problem["eps"]
        self.sign = -1 if case.options["descending"] else 1
        present = problem.get("weights", np.ones_like(problem["x"])) > 0
        self.x, self.n = problem["x"][present], np.count_nonzero(present)
        self.padding = ~present if self.ranks else np.arange(len(present)) >= self.n
        squash = case.options["squash"]
        unmoved = problem.get("unmoved", problem["x"])[present]
        self.far = outliers.find(unmoved) if squash else np.zeros(self.n, bool)
        self.core, n = self.x[~self.far], np.count_nonzero(~self.far)
        self.z, unit = squashed(squash, self.core, np.full(n, 1 / WIDE(n)))
        if self.ranks:
            self.spacing = 50 * eps / n if squash else eps
        else:
            self.spacing = 4 * unit / (50 * eps * n) if squash else 1 / eps

    def output(self):
        result, x = np.zeros(len(self.padding), WIDE), self.sign * self.x
        places, start = np.arange(len(self.core), dtype=WIDE), np.sum(x < x[~self.far].min())
        if self.ranks:
            order, ranks = np.argsort(self.sign * self.z), rankdata(x).astype(WIDE)
            inner = _projected(self.sign * self.z[order], self.spacing, start + places + 1)
            ranks[np.flatnonzero(~self.far)[order]] = inner
            result[~self.padding] = ranks
        else:
            ordered, inside = np.sort(x), slice(start, start + len(places))
            ordered[inside] = _projected(places * self.spacing, 1, ordered[inside])
            result[: self.n] = self.sign * ordered
        return result


def _projected(u, unit, v):
    """u / unit less the isotonic regression of u / unit - v, for increasing u and v."""
    found = []
    for i in range(len(u)):
        # Means over each [j, k] around i are summed outwards, so that far values cost no digits.
        y = (u - u[i]) / unit - v
        left, right = np.cumsum(y[i::-1]), np.cumsum(np.append(0, y[i + 1 :]))
        sizes = np.arange(1, i + 2)[:, None] + np.arange(len(right))
        found.append(-((left[:, None] + right) / sizes).min(axis=1).max())
    return np.array(found)
