"""Inputs, and the errors of an answer to them, recomputed in float64 from what was returned.

``eps`` is given as a fraction of the mean cost and stored in cost units.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from . import reference, workloads

TILE = 250_000  # Entries of a tile of costs: it stays in cache.
CHECKED = 20_000  # Past this many points a side, a full check would outlast the solve.
SAMPLED_PAIRS = 5 * 10**8  # Nor are more pairs than this checked for either side.


def _cost(x, y):
    return cdist(x, y, "sqeuclidean")


def _map_tiles(fn, x, y):
    """The results of ``fn(rows, cost)`` for each tile of rows, on all cores."""
    step = max(1, TILE // len(y))
    left = np.column_stack([x, (x**2).sum(1), np.ones(len(x))])
    right = np.vstack([-2 * y.T, np.ones(len(y)), (y**2).sum(1)])
    tiles = (slice(start, start + step) for start in range(0, len(x), step))
    with threadpool_limits(1), ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(lambda rows: fn(rows, left[rows] @ right), tiles)


def _l1(rows, columns, a, b):
    """The distance of both marginals from their targets, for the worst problem of a batch."""
    return np.max(np.abs(rows - a).sum(-1) + np.abs(columns - b).sum(-1))


def _relative(x, exact):
    return np.linalg.norm(x - exact) / np.linalg.norm(exact)


def _against(result, exact):
    return {name: _relative(result[name], x) for name, x in exact.items() if name in result}


class Dense:
    """An n x m cost matrix, or a batch of them. ``x`` and ``y`` are its points."""

    rho = None

    def __init__(
        self, workload, n, eps, dtype="float64", batch=None, seed=0, m=None,
        metric="sqeuclidean", uneven=False,
    ):  # fmt: skip
        drawn = (workloads.points(workload, max(n, m or n), seed + i) for i in range(batch or 1))
        clouds = [(x[:n], y[: m or n]) for x, y in drawn]
        costs = [cdist(x, y, metric) for x, y in clouds]
        self.x, self.y = map(np.stack, zip(*clouds, strict=True)) if batch else clouds[0]
        self.metric = metric
        self.cost, self.dtype = np.stack(costs) if batch else costs[0], dtype
        weights = workloads.skewed_weights if uneven else workloads.weights
        self.a, self.b = weights(*self.cost.shape[-2:])
        self.eps = eps * float(self.cost.mean())

    @property
    def marginals(self):
        return self.a, self.b

    def errors(self, result):
        return {"marginals": _l1(result["plan"].sum(-1), result["plan"].sum(-2), *self.marginals)}


class Unbalanced(Dense):
    """The marginals are free, so they are compared with those of the optimal plan."""

    @cached_property
    def rho(self):
        return float(self.cost.mean())

    @cached_property
    def marginals(self):
        plan = reference.plan(self.cost, self.eps, self.rho)[0]
        return plan.sum(1), plan.sum(0)


class ValueGradient(Dense):
    """The regularised value and its gradient in the cost, which is the plan."""

    @cached_property
    def exact(self):
        plan, f, g = reference.plan(self.cost, self.eps)
        return {"value": f.mean() + g.mean(), "gradient": plan}

    def errors(self, result):
        errors = super().errors({"plan": result["gradient"]}) if "gradient" in result else {}
        return errors | _against(result, self.exact)


class PlanGradient(Dense):
    """The gradient of <P, cotangent> in the cost."""

    @cached_property
    def cotangent(self):
        # Smooth, as losses are: noise averages out of the linear solve and would leave it untested.
        return np.sqrt(self.cost)

    @cached_property
    def exact(self):
        plan = reference.plan(self.cost, self.eps)[0]
        return {"gradient": reference.plan_gradient(plan, self.cotangent, self.eps)}

    def errors(self, result):
        return super().errors(result) | _against(result, self.exact)


class Layer:
    """A few iterations on cosine costs between features, and the gradient of <P, cotangent>."""

    dtype, eps = "float32", 0.05  # As in SwAV.

    def __init__(self, n, m, iters, batch=None):
        rng, leading = np.random.default_rng(0), (batch,) if batch else ()
        x, y = (rng.normal(size=(*leading, k, 32)) for k in (n, m))
        x, y = (p / np.linalg.norm(p, axis=-1, keepdims=True) for p in (x, y))
        self.cost, self.iters = -x @ y.mT, iters
        self.cotangent = rng.normal(size=self.cost.shape)

    @cached_property
    def exact(self):
        return reference.iterated(self.cost, self.cotangent, self.eps, self.iters)

    def errors(self, result):
        return _against(result, self.exact)


class Cloud:
    """Two sets of points. The answer is f and g, with P = a b exp((f + g - C) / eps)."""

    def __init__(self, workload, n, eps, dtype="float32"):
        self.x, self.y = x, y = workloads.points(workload, n)
        self.a, self.b = workloads.weights(len(x), len(y))
        mean_cost = x.var(0).sum() + y.var(0).sum() + ((x.mean(0) - y.mean(0)) ** 2).sum()
        self.eps, self.dtype = eps * float(mean_cost), dtype

    def _sums(self, x, y, f, g):
        """The marginals of the plan over their targets."""
        rows = np.empty(len(x))

        def column_sums(block, cost):
            density = np.exp((f[block, None] + g - cost) / self.eps)
            rows[block] = density.mean(1)
            return density.sum(0) / len(x)

        return rows, sum(_map_tiles(column_sums, x, y))

    def errors(self, result):
        x, y, f, g = self.x, self.y, result["f"], result["g"]
        if len(x) <= CHECKED:
            sums = self._sums(x, y, f, g)
        else:  # The points are in random order, so the first are a fair sample.
            k = min(CHECKED // 10, SAMPLED_PAIRS // len(x))
            sums = self._sums(x[:k], y, f[:k], g)[0], self._sums(y[:k], x, g[:k], f)[0]
        finite = np.isfinite(result.get("gradient", 0)).all()
        return {"marginals": sum(np.abs(s - 1).mean() for s in sums) if finite else np.nan}


class Divergence(Cloud):
    """The Sinkhorn divergence and its gradient in the source points."""

    @cached_property
    def exact(self):
        def term(x, y):
            plan, f, g = reference.plan(_cost(x, y), self.eps, symmetric=x is y)
            return f.mean() + g.mean(), plan @ y

        x, y = self.x, self.y
        (xy, to_y), (xx, to_x), (yy, _) = term(x, y), term(x, x), term(y, y)
        return {"value": xy - (xx + yy) / 2, "gradient": 2 * (to_x - to_y)}

    def errors(self, result):
        return _against(result, self.exact)


class Exact:
    """The unregularised problem. The answer is its value, which the potential g must prove."""

    dtype = "float64"

    def __init__(self, workload, n, uneven=True, dense=True, m=None):
        if workload == "random":
            self.cost = np.random.default_rng(0).random((n, n))
        elif workload == "images":
            side = round(n**0.5)
            pixels = np.indices((side, side)).reshape(2, -1).T
            self.cost = _cost(pixels, pixels)
            self.a, self.b = workloads.images(side)[:2].reshape(2, -1)
            return
        else:
            x, y = workloads.points(workload, max(n, m or n))
            self.x, self.y = x[:n], y[: m or n]
            self.cost = _cost(self.x, self.y) if dense else None
        self.a, self.b = workloads.weights(*self.cost.shape if dense else (n, n), uneven=uneven)

    def errors(self, result):
        g = result["g"]

        def earned(block, cost):
            return self.a[block] @ (cost - g).min(1)

        if self.cost is None:
            lower = self.b @ g + sum(_map_tiles(earned, self.x, self.y))
        else:
            lower = self.b @ g + earned(slice(None), self.cost)
        return {"duality gap": _relative(result["value"], lower)}


class Partial(Dense):
    """Only ``mass`` moves. The marginals are compared with those of the optimal plan."""

    def __init__(self, mass, **dense):
        super().__init__(**dense)
        self.mass = mass

    @cached_property
    def marginals(self):
        plan = reference.partial_plan(self.cost, self.eps, self.mass)
        return plan.sum(1), plan.sum(0)


class ExactPartial(Exact):
    """Only ``mass`` moves. The answer is the plan, which the potential g must prove."""

    def __init__(self, mass, **exact):
        super().__init__(**exact)
        self.mass = mass

    def errors(self, result):
        plan, g = result["plan"], result["g"]
        f = (self.cost - g).min(1)
        lower = sum(reference.cheapest(*side, self.mass) for side in ((f, self.a), (g, self.b)))
        sides = (plan.sum(1), self.a), (plan.sum(0), self.b)
        excess = sum(np.maximum(x - w, 0).sum() for x, w in sides) + abs(plan.sum() - self.mass)
        return {"duality gap": _relative((plan * self.cost).sum(), lower), "marginals": excess}


class Line:
    """The 1-Wasserstein distance between two samples of numbers."""

    def __init__(self, n, uneven):
        self.x, self.y = (p[:, 0].copy() for p in workloads.points("gauss2d", n))
        self.a, self.b = workloads.weights(n, n, uneven=True) if uneven else (None, None)

    def errors(self, result):
        from scipy.stats import wasserstein_distance  # Large, and others have their peak read.

        return _against(result, {"value": wasserstein_distance(self.x, self.y, self.a, self.b)})


class Matchings:
    """n predictions against 0 to m targets in each problem, as in training a detector."""

    def __init__(self, batch, n, m):
        rng = np.random.default_rng(0)
        self.cost = np.stack([cdist(rng.random((n, 4)), rng.random((m, 4))) for _ in range(batch)])
        self.sizes = rng.permutation(np.linspace(0, m, batch).round().astype(int))

    def errors(self, result):
        from scipy.optimize import linear_sum_assignment

        found = best = 0.0
        for cost, size, columns in zip(self.cost, self.sizes, result["columns"], strict=True):
            rows = np.flatnonzero(columns >= 0)
            if sorted(columns[rows]) != list(range(size)):
                return {"value": np.inf}
            found += cost[rows, columns[rows].astype(int)].sum()
            best += cost[linear_sum_assignment(cost[:, :size])].sum()
        return {"value": _relative(found, best)}


class Collection:
    """The 1-Wasserstein distances between n clouds of 5 to 40 points in the plane."""

    def __init__(self, n):
        rng = np.random.default_rng(0)
        self.clouds = [rng.normal(rng.normal(size=2), 1, (k, 2)) for k in rng.integers(5, 41, n)]

    @cached_property
    def exact(self):
        from .solvers import pot

        return pot.pairwise(self, "numpy", None)()["distances"]

    def errors(self, result):
        return {"distances": np.abs(result["distances"] - self.exact).max() / self.exact.max()}


class Ranks:
    """Soft ranks of normal scores, and the gradient of <ranks, cotangent>. ``eps`` is absolute."""

    dtype, eps = "float32", 0.01

    def __init__(self, batch, n):
        self.x, self.cotangent = np.random.default_rng(0).normal(size=(2, batch, n))

    @cached_property
    def exact(self):
        return reference.ranks(self.x, self.cotangent, self.eps)

    def errors(self, result):
        ranks, gradient, n = result["ranks"], result["gradient"], self.x.shape[-1]
        if n > CHECKED:
            error = _relative(ranks.mean(), (n + 1) / 2)
            return {"sum of ranks": error if np.isfinite(gradient).all() else np.nan}
        exact, exact_gradient = self.exact
        return {
            "ranks / n": np.abs(ranks - exact).max() / n,
            "gradient": _relative(gradient, exact_gradient),
        }


class Isotonic(Ranks):
    """The same for the projection of n x on the permutahedron, with x rounded to float32."""

    @cached_property
    def exact(self):
        x = self.x.astype(self.dtype).astype(float)
        return reference.isotonic_ranks(x, self.cotangent, 1 / x.shape[-1])


class Images:
    """Histograms on a grid over the unit square. The answer is f and g between the first two."""

    def __init__(self, workload, side, eps, dtype):
        self.axis, self.measures = np.linspace(0, 1, side), getattr(workloads, workload)(side)
        self.a, self.b = self.measures[:2]
        squares = np.subtract.outer(self.axis, self.axis) ** 2
        self.eps, self.dtype = eps * 2 * float(squares.mean()), dtype
        self.kernel = np.exp(-squares / self.eps)

    def errors(self, result):
        a, b, kernel = self.a, self.b, self.kernel
        f, g = (result[name].reshape(a.shape) for name in "fg")
        u, v = a * np.exp((f - f.mean()) / self.eps), b * np.exp((g + f.mean()) / self.eps)
        sums = u * (kernel @ v @ kernel), v * (kernel @ u @ kernel)
        return {"marginals": _l1(*(x.ravel() for x in (*sums, a, b)))}


class Barycenter(Images):
    """The mean of all four images."""

    def __init__(self, debias, **images):
        super().__init__(**images)
        self.debias = debias

    @cached_property
    def exact(self):
        return reference.barycenter(self.measures, self.kernel, self.debias)

    def errors(self, result):
        return {"histogram": np.abs(result["histogram"].ravel() - self.exact.ravel()).sum()}
