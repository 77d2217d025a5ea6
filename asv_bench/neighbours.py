"""Problems on a sparse cost, and the errors of an answer to them."""

import numpy as np
from scipy.sparse import coo_matrix
from scipy.spatial import KDTree

NEIGHBOURS = 20


class _Neighbours:
    """Uniform points, each moved by about their spacing, and the nearest targets of each source.

    A source's own target is always among them, so that there is a balanced plan.
    """

    dtype = "float64"

    def __init__(self, d, n):
        rng, k = np.random.default_rng(0), min(NEIGHBOURS, n)
        x, own = rng.random((n, d)) * n ** (1 / d), rng.permutation(n)
        y = (x + rng.normal(size=(n, d)))[np.argsort(own)]
        nearest = KDTree(y).query(x, k, eps=4.0 * (d > 3))[1]  # An exact search takes minutes.
        nearest[:, -1] = np.where((nearest == own[:, None]).any(1), nearest[:, -1], own)
        self.rows, self.columns, self.shape = np.repeat(np.arange(n), k), nearest.ravel(), (n, n)
        self.values = sum((x[self.rows, c] - y[self.columns, c]) ** 2 for c in range(d))
        self.a = self.b = np.full(n, 1 / n)


class Relaxed(_Neighbours):
    """The answer is f and g. Their plan has the marginals a / exp(f / rho), b / exp(g / rho)."""

    def __init__(self, d, n):
        super().__init__(d, n)
        self.eps, self.rho = 0.05 * float(self.values.mean()), float(self.values.mean())

    def errors(self, result):
        f, g, i, j = result["f"], result["g"], self.rows, self.columns
        plan = self.a[i] * self.b[j] * np.exp((f[i] + g[j] - self.values) / self.eps)
        sides = (i, self.a * np.exp(-f / self.rho)), (j, self.b * np.exp(-g / self.rho))
        return {"marginals": sum(np.abs(np.bincount(k, plan, len(w)) - w).sum() for k, w in sides)}


class Exact(_Neighbours):
    """The answer is the value, which the potential g must prove."""

    def __init__(self, d, n):
        super().__init__(d, n)
        self.matrix = coo_matrix((self.values, (self.rows, self.columns)), self.shape)

    def errors(self, result):
        g = result["g"]
        f = (self.values - g[self.columns]).reshape(len(self.a), -1).min(1)
        return {"duality gap": abs(result["value"] / (self.a @ f + self.b @ g) - 1)}
