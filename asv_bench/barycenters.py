"""Exact, unbalanced and Gaussian barycenters: the problems and their cases."""

from functools import cached_property

import numpy as np

from . import reference, workloads
from .cases import Case, Entry
from .targets import Faster


def _histograms(workload, side):
    """The axes of a grid on the unit line or square, and histograms on it, as rows."""
    axis = np.linspace(0, 1, side)
    if workload == "bumps":
        bumps = np.exp(-(((axis - [[0.2], [0.6]]) / [[0.05], [0.1]]) ** 2) / 2)
        return [axis], bumps / bumps.sum(1, keepdims=True)
    return [axis, axis], getattr(workloads, workload)(side).reshape(-1, side**2)


class Exact:
    def __init__(self, workload, side):
        self.axes, self.measures = _histograms(workload, side)
        cells = np.stack([x.ravel() for x in np.meshgrid(*self.axes, indexing="ij")], -1)
        self.cost = ((cells[:, None] - cells) ** 2).sum(-1)

    def objective(self, histogram):
        from .solvers.pot_barycenters import mean_cost

        return mean_cost(self, histogram)

    @cached_property
    def peer(self):
        from .solvers.pot_barycenters import exact

        return self.objective(exact(self, "numpy", None)()["histogram"])

    def errors(self, result):
        return {"objective over POT's": max(self.objective(result["histogram"]) / self.peer - 1, 0)}


class Unbalanced(Exact):
    """The measures have the masses 1, 2 and so on. eps and rho are in the units of the cost."""

    def __init__(self, workload, side, eps, rho):
        super().__init__(workload, side)
        self.measures = self.measures * np.arange(1, len(self.measures) + 1)[:, None]
        self.eps, self.rho = eps, rho

    @cached_property
    def exact(self):
        kernel = np.exp(-(np.subtract.outer(*[self.axes[0]] * 2) ** 2) / self.eps)
        measures = self.measures.reshape(len(self.measures), -1, len(kernel))
        across = kernel if len(self.axes) == 2 else np.eye(1)
        power = self.eps / (self.eps + self.rho)

        def update(state):
            arriving = across @ (measures / (across @ state[:-1] @ kernel)) ** (1 - power) @ kernel
            mean = np.mean(arriving**power, 0) ** (1 / power)
            return np.stack([*(mean / arriving) ** (1 - power), mean])

        start = np.ones((len(measures) + 1, *measures.shape[1:]))
        return reference.fixed_point(update, start)[-1].ravel()

    def errors(self, result):
        off = np.abs(result["histogram"].ravel() - self.exact).sum()
        return {"histogram": off / self.exact.sum()}


class Gaussians:
    """The covariances of k samples of 2 n points, whose n features have unequal scales."""

    def __init__(self, k, n):
        rng = np.random.default_rng(0)
        factors = rng.normal(size=(k, n, 2 * n)) * rng.uniform(0.3, 2, (k, n, 1))
        self.means, self.covariances = rng.normal(size=(k, n)), factors @ factors.mT / (2 * n)

    def errors(self, result):
        def root(x):
            values, vectors = np.linalg.eigh(x)
            return (vectors * np.sqrt(values)[..., None, :]) @ vectors.mT

        found = result["covariance"]
        image = root(root(found) @ self.covariances @ root(found)).mean(0)
        return {"fixed point": np.linalg.norm(image - found) / np.linalg.norm(found)}


def _case(problem, inputs, tol, name, factor, adjust=False, **more):
    ours, theirs = (Entry(f"{x}_barycenters.{name}", adjust=adjust) for x in ("otxp", "pot"))
    return Case(
        problem, inputs, tol, [ours, theirs], [Faster(ours.label, factor)], pause=0.1, **more
    )


def other_barycenters():
    for workload, side in ("bumps", 100), ("images", 12), ("blobs", 12):
        yield _case(Exact, {"workload": workload, "side": side}, 1e-6, "exact", 1, budget=0.3)
    for workload, side, eps, rho in (
        ("bumps", 100, 0.002, 1),
        ("bumps", 400, 0.002, 0.2),
        ("images", 24, 0.004, 1),
    ):
        inputs = {"workload": workload, "side": side, "eps": eps, "rho": rho}
        yield _case(Unbalanced, inputs, 1e-5, "unbalanced", 3, adjust=True, budget=0.3)
    for k, n in (3, 2), (100, 5), (10, 50):
        yield _case(Gaussians, {"k": k, "n": n}, 1e-6, "gaussian", 1, budget=0.2)
