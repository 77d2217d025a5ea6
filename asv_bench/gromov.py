"""Gromov-Wasserstein: its workloads, problems, targets and groups.

The problem is not convex, so solvers cannot be held to one answer. Each stops by its own rule, and
ours must end at an objective at most 1 % above the best of the peers'.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist
from scipy.special import xlogy

from . import workloads
from .cases import Case, Entry
from .targets import AtMost, Faster

NUMPY = "otxp numpy"
# These columns are reported, and have no tolerance.
UNBOUNDED = dict.fromkeys(("objective", "energy", "wrong class"), math.inf)


def spiral(n, rng):
    """Easy: two samples of a rolled-up sheet, one of them turned."""

    def sample():
        t = 3 * np.pi * np.sqrt(rng.random(n))
        sheet = np.column_stack([t * np.cos(t), t * np.sin(t), 6 * rng.random(n)])
        return sheet + 0.3 * rng.normal(size=(n, 3))

    return sample(), sample() @ np.linalg.qr(rng.normal(size=(3, 3)))[0]


def blob(n, rng):
    """Hard: two samples of a nearly round Gaussian, so that many matches are nearly tied."""
    return rng.normal(size=(2, n, 3)) * (1, 0.8, 0.6)


def two_views(n, rng):
    """Some digits as pixels, and others as the activations of a random layer; and their classes."""
    table = rng.permutation(np.loadtxt(workloads._shipped("data/digits.csv.gz"), delimiter=","))
    first, second = table[:n], table[n : 2 * n]
    layer = np.maximum((second[:, :-1] - 5) @ rng.normal(size=(64, 256)), 0)
    return first[:, :-1], layer, first[:, -1], second[:, -1]


def along_neighbours(x):
    """The lengths of shortest paths, each step of which goes to one of ten nearest neighbours."""
    steps = cdist(x, x)
    paths = shortest_path(steps * (steps <= np.sort(steps)[:, 10:11]), directed=False)
    paths = np.minimum(paths, paths[np.isfinite(paths)].max())
    return paths / np.sqrt(np.mean(paths**2))


def energy_of(cx, cy, plan):
    p, q = plan.sum(1), plan.sum(0)
    return p @ cx**2 @ p + q @ cy**2 @ q - 2 * np.sum(cx @ plan @ cy * plan)


class Spaces:
    """Two clouds with a mean squared distance of 1, as such or as matrices of distances."""

    def __init__(self, workload, form, n, eps, dtype="float64"):
        draw = {"spiral": spiral, "blob": blob, "digits": two_views}[workload]
        x, y, *self.classes = draw(n, np.random.default_rng(0))
        self.x, self.y = ((p - p.mean(0)) / np.sqrt(2 * p.var(0).sum()) for p in (x, y))
        self.clouds, self.eps, self.dtype = form == "clouds", eps, dtype

    def matrices(self):
        if self.classes:
            return [along_neighbours(p) for p in (self.x, self.y)]
        metric = "sqeuclidean" if self.clouds else "euclidean"
        return [cdist(p, p, metric) for p in (self.x, self.y)]

    def errors(self, result):
        plan, (cx, cy) = result["plan"], self.matrices()
        p, q = plan.sum(1), plan.sum(0)
        errors = {
            "marginals": sum(np.abs(sums - 1 / len(sums)).sum() for sums in (p, q)),
            "objective": energy_of(cx, cy, plan) + self.eps * xlogy(plan, plan * plan.size).sum(),
        }
        if self.classes:
            errors["wrong class"] = np.mean(self.classes[1][plan.argmax(1)] != self.classes[0])
        return errors


class LargeClouds(Spaces):
    """No plan is formed. Its product with the features of y gives the energy."""

    def errors(self, result):
        x, y = (np.column_stack([p, np.sum(p**2, 1), np.ones(len(p))]) for p in (self.x, self.y))
        form = np.diag([-2.0, -2, -2, 0, 0]) + np.eye(5)[[4, 3]].T @ np.eye(5)[3:]
        cores = [p.T @ p / len(p) for p in (x, y)] + [x.T @ result["moved"]]
        xx, yy, xy = (np.sum(form @ core @ form * core) for core in cores)
        sums = result["moved"][:, -1], result["columns"]
        marginals = sum(np.abs(s - 1 / len(s)).sum() for s in sums)
        return {"marginals": marginals, "energy": xx + yy - 2 * xy}


@dataclass(frozen=True)
class Beside:
    """An error of ``label`` is at most ``factor`` times the least of the peers'."""

    label: str
    error: str
    factor: float

    def __str__(self):
        return f"{self.label}: {self.error} at most {self.factor:g} x the best peer's"

    def judge(self, case, rows):
        peers = [
            (row["errors"][self.error], label)
            for (name, label), row in rows.items()
            if name == case and row["status"] == "ok" and not label.startswith("otxp")
        ]
        if not peers:
            return "no peer finished", "open"
        ours, (best, label) = rows[case, self.label]["errors"][self.error], min(peers)
        verdict = "met" if ours <= self.factor * best else "**missed**"
        return f"{ours:.4g}, beside {best:.4g} of {label}", verdict


def _entry(function, library="numpy", **more):
    return Entry(f"{function}_gromov.solve", library, adjust=False, **more)


def _case(workload, form, eps, entries, targets, n=1000):
    inputs = {"workload": workload, "form": form, "n": n, "eps": eps}
    targets = [*targets, Beside(NUMPY, "objective", 1.01)]
    # Each solver aims at 1e-3 by its own measure, of which the L1 error may be a few times.
    tols = UNBOUNDED | {"marginals": 5e-3}
    return Case(Spaces, inputs, 1e-3, entries, targets, tols, limit=45)


def gromov():
    ours, pot = _entry("otxp"), _entry("pot")
    tight = _entry("otxp", variant="default tol", setting={"default": True})
    portable = _entry("otxp", variant="portable", kernels="none")
    for workload in "spiral", "blob":
        entries = [ours, tight, portable, pot, _entry("ott", "jax", limit=15)]
        yield _case(workload, "clouds", 0.05, entries, [Faster(NUMPY, 10)])
        yield _case(workload, "matrices", 0.01, entries, [Faster(NUMPY, 3)])
        for form in "clouds", "matrices":
            yield _case(workload, form, 0, [ours, pot], [Faster(NUMPY, 2)])
    for eps in 0.003, 0:
        targets = [Beside(NUMPY, "wrong class", 1.1)]
        yield _case("digits", "matrices", eps, [ours, pot], targets, n=600)


def gromov_large():
    inputs = {"workload": "spiral", "form": "clouds", "n": 50_000, "eps": 0.1, "dtype": "float32"}
    entries, small = [Entry("otxp_gromov.streamed", adjust=False)], AtMost(NUMPY, "peak MB", 1000)
    yield Case(
        LargeClouds, inputs, 1e-2, entries, [small], UNBOUNDED, limit=1800, budget=0, memory=True
    )
