"""Assignments, small exact problems and the pairing of minibatches: problems and cases."""

from functools import cached_property
from itertools import product

import numpy as np
from scipy.spatial.distance import cdist

from . import problems, workloads
from .cases import Case, Entry
from .targets import Faster

NUMPY, TORCH = "otxp numpy", "otxp torch"
COSTS = "noise", "gauss2d", "clusters10d", "gauss784d", "integers", "ties", "lattice"


def _cost(workload, n):
    rng = np.random.default_rng(0)
    if workload == "noise":
        return rng.random((n, n))
    if workload in ("integers", "ties"):
        return 1.0 + rng.integers(1000 if workload == "integers" else 10, size=(n, n))
    if workload == "lattice":  # Whole city-block distances, among which very many plans tie.
        return cdist(rng.integers(20, size=(n, 2)), rng.integers(20, size=(n, 2)) + 5, "cityblock")
    if workload == "gauss784d":
        return _squares(rng.normal(size=(n, 784)), rng.random((n, 784)))
    return _squares(*workloads.points(workload, n))


def _squares(x, y):
    return (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T


class Assignment:
    """A square matrix. The answer is each row's column, and POT gives the least total."""

    def __init__(self, workload, n):
        self.cost = _cost(workload, n)

    @cached_property
    def least(self):
        import ot

        ones = np.ones(len(self.cost))
        return ot.emd2(ones, ones, self.cost, numItermax=2**31 - 1)

    def errors(self, result):
        columns = result["columns"].astype(int)
        if sorted(columns) != list(range(len(self.cost))):
            return {"total": np.inf}
        total = self.cost[np.arange(len(columns)), columns].sum()
        return {"total": abs(total - self.least) / max(self.least, 1)}


class Minibatch(Assignment):
    """Noise and data in float32, which are to be paired from their points."""

    def __init__(self, d, n):
        data = workloads.points({2: "gauss2d", 64: "digits64d", 3072: "patches3072d"}[d], n)[1]
        noise = np.random.default_rng(1).normal(size=(n, d))
        self.x, self.y = noise.astype(np.float32), data.astype(np.float32)
        self.cost = _squares(self.x.astype(float), self.y.astype(float))


class Transport(problems.Exact):
    def __init__(self, workload, n, uneven):
        self.cost = _cost(workload, n)
        self.a, self.b = workloads.weights(n, n, uneven=uneven)


def _peers(function, library):
    """`lap` may be the package of that name, or lapx."""
    scipy = Entry(f"scipy.{function}", library, adjust=False)
    return [scipy, Entry(f"lap.{function}", library, adjust=False, needs="lap")]


def assign_square():
    entries = [Entry("otxp.square", adjust=False), *_peers("square", "numpy")]
    for n, workload in product((100, 256, 1000), COSTS):
        target = Faster(NUMPY, 1 if n < 1000 else 15 if workload == "gauss2d" else 2)
        inputs = {"workload": workload, "n": n}
        yield Case(Assignment, inputs, 1e-9, entries, [target], budget=0.1, pause=0)


def emd_sizes():
    entries = [Entry("otxp.exact", adjust=False), Entry("pot.exact", adjust=False)]
    for n, uneven, workload in product((5, 20, 50, 100, 200, 500), (False, True), COSTS):
        inputs = {"workload": workload, "n": n, "uneven": uneven}
        target = Faster(NUMPY, 1.2 if n <= 50 else 2.5)
        yield Case(Transport, inputs, 1e-9, entries, [target], budget=0.05, pause=0)


def minibatch():
    """The error allows for costs in float32."""
    entries = [Entry(f"{x}.minibatch", "torch", adjust=False) for x in ("otxp", "pot")]
    for (n, factor), d in product(((256, 2), (1024, 6)), (2, 64, 3072)):
        everyone = [*entries, *_peers("minibatch", "torch")]
        yield Case(Minibatch, {"d": d, "n": n}, 1e-6, everyone, [Faster(TORCH, factor)], budget=0.2)
