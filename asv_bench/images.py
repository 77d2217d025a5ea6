"""Exact transport between images, and between clouds on which all plans tie."""

import numpy as np

from . import problems, workloads
from .cases import Case, Entry
from .targets import AtMost

OURS = Entry("otxp.exact_images", adjust=False)


class ExactImages:
    """Two photographs on the unit square. The answer is the value, which g must prove."""

    dtype = "float64"

    def __init__(self, side):
        self.axis, (self.a, self.b) = np.linspace(0, 1, side), workloads.images(side)[:2]

    def errors(self, result):
        g, squares = result["g"].reshape(self.b.shape), np.subtract.outer(self.axis, self.axis) ** 2
        f = -g
        for _ in range(2):  # The c-transform over all pairs, one axis at a time.
            f = np.stack([(line + squares).min(1) for line in f], axis=1)
        lower = np.sum(self.a * f) + np.sum(self.b * g)
        return {"duality gap": abs(result["value"] / lower - 1)}


class OrthogonalLines(problems.Exact):
    """The cost is a row's term plus a column's, so all plans tie but for rounding."""

    def __init__(self, n):
        self.x, self.y = np.random.default_rng(0).random((2, n, 1)) * np.eye(2)[:, None]
        self.a, self.b, self.cost = np.full(n, 1 / n), np.full(n, 1 / n), None


def _images(side, targets):
    return Case(
        ExactImages, {"side": side}, 1e-9, [OURS], targets, budget=0, memory=True, limit=300
    )


def exact_images():
    base = _images(256, [AtMost(OURS.label, "seconds", 11 / 3)])  # Version 0.2.0 took 11 s.
    yield base
    targets = [
        AtMost(OURS.label, "seconds", 8, of_case=base.name),
        AtMost(OURS.label, "peak MB", 1000),
    ]
    yield _images(512, targets)
    ours = Entry("otxp.exact", adjust=False)
    below = Case(OrthogonalLines, {"n": 1950}, 1e-9, [ours], budget=0.3, note="orthogonal")
    yield below
    target = AtMost(ours.label, "seconds", 1.5, of_case=below.name)
    yield Case(OrthogonalLines, {"n": 2050}, 1e-9, [ours], [target], budget=0.3, note="orthogonal")
