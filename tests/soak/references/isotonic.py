"""The projections on a permutahedron, from the max-min formula of isotonic regression."""

import numpy as np

from ..case import WIDE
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
        self.z, unit = squashed(squash, self.x, np.full(self.n, 1 / WIDE(self.n)))
        if self.ranks:
            self.spacing = 50 * eps / self.n if squash else eps
        else:
            self.spacing = 4 * unit / (50 * eps * self.n) if squash else 1 / eps

    def output(self):
        result, places = np.zeros(len(self.padding), WIDE), np.arange(self.n, dtype=WIDE)
        if self.ranks:
            order = np.argsort(self.sign * self.z)
            inner = _projected(self.sign * self.z[order], self.spacing, places + 1)
            result[np.flatnonzero(~self.padding)[order]] = inner
        else:
            ordered = np.sort(self.sign * self.x)
            result[: self.n] = self.sign * _projected(places * self.spacing, 1, ordered)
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
