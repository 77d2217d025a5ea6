"""Free barycenters of ten clouds: the problem and its cases."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from . import workloads
from .cases import Case, Entry
from .targets import Faster

CLOUDS = 10


def _clouds(workload, n):
    if workload != "gauss2d":
        return [x for seed in range(CLOUDS // 2) for x in workloads.points(workload, n, seed)]
    rng = np.random.default_rng(0)
    maps = np.eye(2) + 0.3 * rng.normal(size=(CLOUDS, 2, 2))
    return list(rng.normal(size=(CLOUDS, n, 2)) @ maps + rng.normal(size=(CLOUDS, 1, 2)))


class Free:
    """Everyone starts from the first cloud. eps is a share of the clouds' mean variance.

    ``rest`` is the move at which everyone stops, over the clouds' radius; without it, each stops
    by its own default. The objective leaves out the clouds' shifts, which no solver can change.
    """

    def __init__(self, workload, n, eps=0, rest=None):
        self.clouds, self.rest = _clouds(workload, n), rest
        self.variance = np.mean([y.var(0).sum() for y in self.clouds])
        self.eps = eps * self.variance

    def objective(self, x):
        from .solvers.pot_free import transport_cost

        mean = np.mean(self.clouds, axis=(0, 1))
        return np.mean([transport_cost(x - mean, y - y.mean(0), self.eps) for y in self.clouds])

    @cached_property
    def peer(self):
        from .solvers.pot_free import points

        return self.objective(points(self))

    def errors(self, result):
        return {"objective over POT's": max(self.objective(result["points"]) / self.peer - 1, 0)}


def free_barycenter():
    """A call takes seconds, so each is timed once."""
    ours = Entry("otxp_free.barycenter", adjust=False)
    entries, target = [Entry("pot_free.barycenter", adjust=False), ours], Faster(ours.label, 3)
    cases = [{"workload": name, "n": 1000} for name in ("gauss2d", "colors", "clusters10d")]
    # POT's plain entropic steps never come to rest by its default, so both stop early.
    # With 1,000 points a cloud, it would take minutes even so.
    cases += [{"workload": "colors", "n": 300, "eps": eps, "rest": 3e-3} for eps in (0.1, 0.02)]
    portable = replace(ours, variant="portable", kernels="none")  # Exact steps always use numba.
    for inputs in cases:
        chosen = [*entries, portable] if "eps" in inputs else entries
        yield Case(Free, inputs, 0.01, chosen, [target], budget=0, limit=120)
