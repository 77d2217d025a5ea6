"""Cost matrices, tables, sparse products and the median: the problems and their cases."""

from functools import cached_property

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

from . import workloads
from .cases import Case, Entry
from .targets import AtMost, Faster

GROUPS, GENES, DENSITY = 20, 2000, 0.05


def _relative_error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


class Distances:
    def __init__(self, workload, n, metric):
        (self.x, self.y), self.metric = workloads.points(workload, n), metric

    def errors(self, result):
        return {"matrix": _relative_error(result["matrix"], cdist(self.x, self.y, self.metric))}


class Cells:
    """Two clouds with a label for each point, and sparse counts for the second.

    eps is a share of the median cost.
    """

    def __init__(self, workload, n, eps, read):
        (self.x, self.y), self.eps, self.read = workloads.points(workload, n), eps, read
        rng = np.random.default_rng(0)
        self.labels = [rng.integers(GROUPS, size=len(points)) for points in (self.x, self.y)]
        self.counts = scipy.sparse.csr_array(rng.poisson(DENSITY, (len(self.y), GENES)))

    def of_plan(self, plan):
        """What is to be read, from a plan that is stored."""
        if self.read == "counts":
            return plan @ self.counts
        rows, columns = (np.eye(GROUPS)[labels][:, np.unique(labels)] for labels in self.labels)
        return rows.T @ (plan @ columns)

    @cached_property
    def expected(self):
        from .solvers.pot_members import plan_of

        return self.of_plan(plan_of(self, 1e-12))

    def errors(self, result):
        if "read" not in result:
            return {"none": 0}
        return {self.read: _relative_error(result["read"], self.expected)}


def cost_matrix():
    entries = [Entry(f"{name}_members.matrix", adjust=False) for name in ("pot", "otxp")]
    for workload in "gauss2d", "gauss50d":
        for metric in "sqeuclidean", "euclidean", "cityblock", "correlation":
            inputs = {"workload": workload, "n": 2000, "metric": metric}
            if (workload, metric) != ("gauss2d", "correlation"):
                targets = [Faster("otxp numpy", 1)]
                yield Case(Distances, inputs, 1e-10, entries, targets, budget=0.2, pause=0.1)


def table():
    """Waddington-OT's steps from points to a result; and a table beside one product with P."""
    entries = [Entry(f"{name}_members.time_course", adjust=False) for name in ("pot", "otxp")]
    for read in "table", "counts":
        inputs = {"workload": "gauss30d", "n": 2000, "eps": 0.05, "read": read}
        yield Case(Cells, inputs, 1e-4, entries, [Faster("otxp numpy", 1)])
    entries = [
        Entry("otxp_members.table", adjust=False),
        Entry("otxp_members.one_pass", adjust=False, variant="apply"),
    ]
    target = AtMost("otxp numpy", "seconds", 2, of_label="otxp numpy apply")
    yield Case(Cells, inputs | {"read": "table"}, 1e-4, entries, [target], note="streamed")
