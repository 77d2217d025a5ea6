"""Partial Gromov-Wasserstein, all pairs of many spaces, and their barycenter.

As in `gromov`, each solver stops by its own rule, and ours must end at an objective at most 1 %
above POT's.
"""

import numpy as np
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from scipy.special import xlogy

from .cases import Case, Entry
from .gromov import NUMPY, UNBOUNDED, Beside, energy_of, spiral
from .targets import Faster


def graph(rng):
    """The shortest paths of a branched chain with two rings, like a molecule of 12 to 24 atoms."""
    n = rng.integers(12, 25)
    edges, nodes = np.zeros((n, n)), np.arange(1, n)
    edges[nodes, rng.integers(np.maximum(nodes - 3, 0), nodes)] = 1
    edges[tuple(rng.choice(n, (2, 2), replace=False))] = 1
    order = rng.permutation(n)
    return shortest_path(edges[order][:, order], directed=False, unweighted=True)


def cell(rng):
    """The distances between 100 points on the outline of a cell with a few lobes."""
    angles, waves = np.linspace(0, 2 * np.pi, 100, endpoint=False), np.arange(2, 7)[:, None]
    lobes = (
        rng.normal(size=(5, 1)) / waves * np.cos(waves * angles + 2 * np.pi * rng.random((5, 1)))
    )
    x = np.exp(0.35 * lobes.sum(0))[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    return cdist(x, x)


class Collection:
    """n spaces of one kind."""

    def __init__(self, workload, n):
        rng = np.random.default_rng(0)
        self.spaces = [{"graphs": graph, "cells": cell}[workload](rng) for _ in range(n)]


class AllPairs(Collection):
    def errors(self, result):
        return {"objective": np.mean(result["values"])}


class Mean(Collection):
    """The objective takes, for each space, the better of the plans that the two libraries find."""

    def __init__(self, workload, n, size):
        super().__init__(workload, n)
        self.size = size

    def errors(self, result):
        import ot

        import otxp

        ours = otxp.pairwise_gromov_wasserstein([result["costs"]], self.spaces)[0]
        theirs = [ot.gromov.gromov_wasserstein2(result["costs"], x) for x in self.spaces]
        return {"objective": np.minimum(ours, theirs).mean()}


class Partial:
    """Two samples of a spiral. Of the first, 60 % are kept as a part, or 20 % become outliers."""

    def __init__(self, workload, n, eps):
        rng = np.random.default_rng(0)
        x, y = (p / 10 for p in spiral(n, rng))
        if workload == "part":
            x, self.mass = x[np.argsort(x[:, 0])[: 6 * n // 10]], 0.55
        else:
            x[: n // 5], self.mass = rng.normal(size=(n // 5, 3)), 0.75
        self.cx, self.cy, self.eps = cdist(x, x), cdist(y, y), eps
        self.a, self.b = np.full(len(x), 1 / n), np.full(n, 1 / n)

    def errors(self, result):
        plan = result["plan"]
        excess = np.append(plan.sum(1) - self.a, plan.sum(0) - self.b)
        entropy = xlogy(plan, plan / np.outer(self.a, self.b) / self.mass).sum()
        return {
            "marginals": np.maximum(excess, 0).sum() + abs(plan.sum() - self.mass),
            "objective": energy_of(self.cx, self.cy, plan) + self.eps * entropy,
        }


def _case(problem, function, inputs, factor, more=(), limit=15, budget=0.1):
    """A call of POT takes seconds, so an entry is repeated only to leave out its loading."""
    entries = [Entry(f"{name}_gromov.{function}", adjust=False) for name in ("otxp", "pot")]
    targets = [Faster(NUMPY, factor), Beside(NUMPY, "objective", 1.01)]
    tols = UNBOUNDED | {"marginals": 5e-3}
    return Case(problem, inputs, 1e-3, [*entries, *more], targets, tols, limit=limit, budget=budget)


def gromov_partial():
    for workload, n, eps in ("part", 1000, 0), ("outliers", 500, 0), ("part", 100, 0.05):
        yield _case(Partial, "partial", {"workload": workload, "n": n, "eps": eps}, 3)


def gromov_pairs():
    """Of the 100 cells in `gromov_pairs_large`, these are the first 40."""
    yield _case(AllPairs, "pairs", {"workload": "graphs", "n": 80}, 2)
    yield _case(AllPairs, "pairs", {"workload": "cells", "n": 40}, 5)


def gromov_pairs_large():
    yield _case(AllPairs, "pairs", {"workload": "cells", "n": 100}, 5, limit=120, budget=0)


def gromov_barycenter():
    """POT runs by its defaults, and also from its last plans, which is faster and ends higher."""
    warm = Entry("pot_gromov.barycenter", adjust=False, variant="warm", setting={"warm": True})
    for workload, n, size in ("graphs", 50, 18), ("cells", 10, 100):
        inputs = {"workload": workload, "n": n, "size": size}
        yield _case(Mean, "barycenter", inputs, 3, [warm])
