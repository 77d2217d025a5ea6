"""The first call of a new process, imports and compiling included: the problem and its cases."""

import os
import subprocess
import sys
import tempfile
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from . import reference
from .cases import Case, Entry
from .targets import Faster, Later

# Every program begins so, and ends by printing one number.
INPUTS = """
import numpy as np
rng = np.random.default_rng(0)
x, y = rng.random(({n}, 2)), rng.random(({n}, 2)) + 0.1
C = ((x[:, None] - y) ** 2).sum(-1) if {dense} else None
w, eps, tol = np.full({n}, 1 / {n}), {eps}, {tol}
"""
EPS = 0.02


class Process:
    """A program that is timed from the interpreter's start to its end.

    With ``cache="empty"``, each run gets a new folder for numba's cache.
    """

    def __init__(self, task, n, cache):
        self.task, self.n, self.cache = task, n, cache

    def run(self, program, tol):
        dense = self.task != "cloud"
        program = INPUTS.format(n=self.n, dense=dense, eps=EPS, tol=tol) + program
        with tempfile.TemporaryDirectory() as folder:
            cache = {"NUMBA_CACHE_DIR": folder} if self.cache == "empty" else {}
            command = [sys.executable, "-c", program]
            printed = subprocess.check_output(command, env=os.environ | cache, text=True)
        return {"value": float(printed.split()[-1])}

    @cached_property
    def value(self):
        rng = np.random.default_rng(0)
        cost = cdist(rng.random((self.n, 2)), rng.random((self.n, 2)) + 0.1, "sqeuclidean")
        if self.task in ("emd", "assign"):
            return cost[linear_sum_assignment(cost)].mean()
        return np.sum(cost * reference.plan(cost, EPS)[0])

    def errors(self, result):
        if self.task == "README":  # It checks itself, and prints whether its solve converged.
            return {"unconverged": 1 - result["value"]}
        return {"value": abs(result["value"] / self.value - 1)}


def cold():
    def case(task, n, cache, *peers, targets=()):
        entries = [Entry(f"programs.{name}", adjust=False) for name in ("otxp", *peers)]
        inputs = {"task": task, "n": n, "cache": cache}
        return Case(Process, inputs, 1e-4, entries, list(targets), limit=60, budget=2, pause=0)

    ours = "otxp numpy"
    yield case("sinkhorn", 300, "empty", "pot", "ott", targets=[Faster(ours, 1)])
    for task, peers in ("sinkhorn", ("pot", "ott")), ("cloud", ()):
        yield (warm := case(task, 3000, "warm", *peers))
        yield case(task, 3000, "empty", targets=[Later(ours, 1.5, warm.name)])
    yield case("emd", 300, "warm", "pot", targets=[Faster(ours, 1)])
    yield case("emd", 300, "empty")
    yield case("assign", 300, "warm", "scipy")
    yield case("assign", 300, "empty")
    yield case("README", 1, "warm")
    yield case("README", 1, "empty")
