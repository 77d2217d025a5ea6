"""Inputs that are no larger than their neighbours, and so should take little longer."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from . import problems
from .cases import Case, Entry
from .targets import AtMost

NUMPY = "otxp numpy"


class _Reported:
    """These cases compare otxp with itself, so it is taken at its word for the error."""

    def errors(self, result):
        finite = all(np.isfinite(x).all() for x in result.values())
        return {"reported": result["error"] if finite else np.nan}


class Plane(_Reported):
    """Two float32 Gaussians in the plane. ``far`` moves one source point, and ``apart`` all.

    For the call "transport", the far point is among the new ones only.
    """

    def __init__(self, call, n, eps, far=False, apart=False):
        self.x, self.y = np.random.default_rng(0).normal(size=(2, n, 2)).astype("float32")
        self.new, self.eps, self.mass = self.x + np.float32(0.01), eps, None
        self.x[:, 0] += 1000 * apart
        if far:
            (self.new if call == "transport" else self.x)[0] = -9999
        if call == "mass":
            self.mass = 0.9


class Unlike(_Reported):
    """Float32 Gaussians in 40 and in 30 dimensions, of which the first n points are taken."""

    def __init__(self, n):
        x, y = (np.random.default_rng(d).normal(size=(n, d)) for d in (40, 30))
        self.x, self.y = (p * 0.8 ** np.arange(p.shape[1]) for p in (x, y))


class Nearest(_Reported):
    """The pairs from points in the plane to their ten nearest targets, with no balanced plan."""

    def __init__(self, workload, kind, n):
        x, y = getattr(np.random.default_rng(0), workload)(size=(2, n, 2))
        distances, columns = KDTree(y).query(x, 10)
        self.pairs = np.repeat(np.arange(n), 10), columns.ravel(), distances.ravel() ** 2, (n, n)
        self.options = {"rho": 1.0} if kind == "rho" else {"mass": 0.5}


class Debiased(problems.Images):
    """Only the time matters here. The tests hold the gradient against finite differences."""

    def errors(self, result):
        return {"not finite": np.mean([not np.isfinite(x).all() for x in result.values()])}


def _entry(function, library="numpy", **more):
    return Entry(f"otxp_cliffs.{function}", library, adjust=False, **more)


def _pair(base, **changes):
    yield base
    target = AtMost(NUMPY, "seconds", 2, of_case=base.name)
    yield replace(base, inputs=base.inputs | changes, targets=[target])


def cliffs():
    def plane(call, n, eps, function="solve"):
        return Case(Plane, {"call": call, "n": n, "eps": eps}, 1e-4, [_entry(function)], budget=0.3)

    yield from _pair(plane("transport", 100_000, 0.1, "transport"), far=True)
    yield from _pair(plane("mass", 30_000, 0.1), far=True)
    yield from _pair(plane("solve", 20_000, 0.01), apart=True)
    solved, target = plane("sample", 100_000, 0.1), AtMost(f"{NUMPY} sample", "seconds", 2, NUMPY)
    entries = [*solved.entries, _entry("sample", variant="sample")]
    yield replace(solved, entries=entries, targets=[target])
    for n in 1400, 2850:  # Each is just below a power of two in the number of pairs.
        yield from _pair(Case(Unlike, {"n": n}, 1e-4, [_entry("gromov")], budget=0.3), n=n + 100)


def nearest():
    entries = [_entry("sparse"), _entry("sparse_exact", variant="emd")]
    few, quick = AtMost(NUMPY, "passes", 800), AtMost(NUMPY, "seconds", 10, f"{NUMPY} emd")
    for workload in "normal", "random":
        for kind in "rho", "mass":
            inputs = {"workload": workload, "kind": kind}
            yield Case(Nearest, inputs | {"n": 8000}, 1e-6, entries[:1], [few], budget=0)
            yield Case(Nearest, inputs | {"n": 20_000}, 1e-6, entries, [quick], budget=0)


def debiased_gradient():
    """At about the default eps. The target is for the forward and the backward pass together."""
    forward = _entry("debiased", "torch", setting={"grad": False}, variant="forward")
    target = AtMost("otxp torch", "seconds", 6, forward.label)
    inputs = {"workload": "blobs", "side": 64, "eps": 0.001, "dtype": "float32"}
    yield Case(Debiased, inputs, 1e-4, [_entry("debiased", "torch"), forward], [target], budget=0.3)
