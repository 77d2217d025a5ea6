"""Large streamed clouds in many dimensions: the problems and their cases."""

from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from .cases import Case, Entry
from .problems import Cloud
from .targets import AtMost, Converges, Faster

ONCE = {"budget": 0, "limit": 1800}
RELEASED = Entry("released.streamed", adjust=False, needs="otxp_released")


class Embeddings(Cloud):
    """``rho`` is a share of the mean cost, as eps is."""

    def __init__(self, workload, n, eps, rho=None):
        super().__init__(workload, n, eps)
        self.rho = rho and rho / eps * self.eps

    def _sums(self, x, y, f, g):
        """With rho, a potential f asks for exp(-f / rho) times a point's weight."""
        sums = super()._sums(x, y, f, g)
        if self.rho is None:
            return sums
        return [s - np.expm1(-p / self.rho) for s, p in zip(sums, (f, g), strict=True)]


class OnePass(Cloud):
    """An iteration's pass, or the clouds' matrix product alone. The last row is checked."""

    def errors(self, result):
        if "product" in result:
            return {"row": np.abs(result["product"] / (self.y @ self.x[-1]).max() - 1)}
        costs = ((self.y - self.x[-1]) ** 2).sum(1)
        return {"row": np.abs(result["sum"] / np.exp(-costs / self.eps).sum() - 1)}


class Approximation(Cloud):
    """The error is the plan's cost above the optimum, over that of the independent plan."""

    def __init__(self, workload, n):
        super().__init__(workload, n, 1.0)
        self.mean_cost = self.eps

    @cached_property
    def optimum(self):
        import otxp

        return float(otxp.emd(otxp.PointCloud(self.x, self.y)).value)

    def errors(self, result):
        return {"excess cost": abs(result["cost"] - self.optimum) / (self.mean_cost - self.optimum)}


def _ours(library="numpy", **more):
    return Entry("otxp_embeddings.streamed", library, adjust=False, **more)


def _one_pass(workload, n):
    entries = [Entry(f"otxp_embeddings.{x}", variant=x, adjust=False) for x in ("sweep", "product")]
    target = AtMost(entries[0].label, "seconds", 2, of_label=entries[1].label)
    inputs = {"workload": workload, "n": n, "eps": 0.05}
    return Case(OnePass, inputs, 1e-3, entries, [target], note="one pass", **ONCE)


def _beside_released(workload, eps, entries, factor):
    targets = [Converges(x.label) for x in entries]
    targets += [Faster(x.label, factor, RELEASED.package) for x in entries]
    inputs = {"workload": workload, "n": 20_000, "eps": eps}
    return Case(Embeddings, inputs, 1e-3, [*entries, RELEASED], targets, **ONCE)


def embeddings():
    libraries = "numpy", "torch"
    ours = [
        *map(_ours, libraries),
        *(_ours(x, variant="portable", kernels="none") for x in libraries),
    ]
    yield _one_pass("gauss64d", 20_000)
    for workload in "gauss64d", "digits64d":
        yield _beside_released(workload, 0.01, ours, 4)


def embeddings_large():
    for workload, eps in product(("gauss64d", "digits64d", "patches48d"), (0.003, 0.001)):
        yield _beside_released(workload, eps, [_ours()], 1)
    for workload in "gauss50d", "patches48d":
        yield (one := _one_pass(workload, 100_000))
        targets = [
            AtMost(_ours().label, "seconds", 5, of_label=one.entries[0].label, of_case=one.name),
            AtMost(_ours().label, "peak MB", 1000),
        ]
        case = Case(Embeddings, one.inputs, 1e-3, [_ours()], targets, memory=True, **ONCE)
        yield case
        yield replace(case, inputs=one.inputs | {"rho": 1.0})


def low_rank():
    """Each entry stands at the error that it reaches."""
    entries = [
        Entry("otxp_embeddings.plan_cost", setting={"eps": eps}, variant=f"eps {eps}", adjust=False)
        for eps in (0.05, 0.01, 0.003)
    ]
    entries += [
        Entry("ott.low_rank", "jax", {"rank": rank}, variant=f"rank {rank}", adjust=False)
        for rank in (10, 100)
    ]
    for workload, n in product(("digits64d", "patches48d"), (4000, 20_000)):
        yield Case(Approximation, {"workload": workload, "n": n}, 1.0, entries, **ONCE)
