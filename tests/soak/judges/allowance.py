"""How far a correct entropic solver may be from the reference.

It stops with marginals that miss by tol, and it may solve for costs that are each moved by a few
ulps of their own size or of their potentials' size. At tiny eps the latter moves the plan.
"""

import numpy as np

from ..references.entropic import WIDE_ULP
from .common import FEW, MODEST, centred


class Allowance:
    def __init__(self, case, truth, sizes):
        """``truth`` is the reference, and ``sizes`` are those of its costs."""
        self.truth, self.tol, self.ulp = truth, MODEST * case.tol, case.ulp
        self.iters = case.options.get("iters")
        self.mass = (truth.a.sum() + truth.b.sum()) / 2
        self.moved = truth.plan.sum()
        self.tiny = float(np.finfo(case.dtype).tiny) / case.ulp * max(1, self.mass)
        self.shares = truth.plan / self.moved if self.moved > 0 else truth.plan
        if self.iters:  # Plain steps carry the whole potentials, and their roundings add up.
            potentials = self.iters * (np.abs(truth.f)[:, None] + np.abs(truth.g) + sizes)
        else:
            rows, columns = self.shares.sum(1) + 1e-300, self.shares.sum(0) + 1e-300
            potentials = centred(truth.f, rows)[:, None] + centred(truth.g, columns)
        self.blur = FEW * case.ulp * (sizes + potentials)
        self.blur += (
            FEW * WIDE_ULP * (np.abs(truth.f)[:, None] + np.abs(truth.g))
        )  # The reference's.

    @property
    def rounding(self):
        """The share of the plan that the blur moves: to first order, at most its rms over eps."""
        ratio = np.minimum(self.blur / self.truth.eps, 1e3)
        return np.expm1(np.sqrt((self.shares * np.minimum(ratio, 2) ** 2).sum()))

    @property
    def relative(self):
        return self.tol + self.rounding

    @property
    def plan(self):
        """In L1. With rho, the solver promises tol of what is transported, however little."""
        return self.relative * self.moved + self.tiny

    @property
    def work(self):
        """The natural scale of a value: sum P |C| + mass x eps, with eps capped by the spread.

        The largest cost plays no part, so light mass that must go far counts.
        """
        truth, allowed = self.truth, np.isfinite(self.truth.cost)
        spread = np.ptp(truth.cost[allowed]) or truth.eps
        work = truth.plan[allowed] @ np.abs(truth.cost[allowed])
        return work + max(self.mass, self.moved) * min(truth.eps, spread)

    @property
    def _dearness(self):
        return (self.truth.plan * np.abs(np.nan_to_num(self.truth.cost, posinf=0))).ravel()

    @property
    def own_plan(self):
        """What the reference's own miss adds to a value, where even long double rounds too much."""
        truth = self.truth
        sides = zip((truth.a, truth.b), (truth.f, truth.g), truth.rho, (1, 0), strict=True)
        miss = sum(
            np.abs(truth.plan.sum(axis) - w * np.exp(-x / rho)).sum() for w, x, rho, axis in sides
        )
        return 0 if self.iters else miss * np.abs(truth.cost[truth.plan > miss]).max(initial=0)

    def value(self, more=0):
        """For a value whose other terms have the size ``more``."""
        truth = self.truth
        share = self.relative if self.iters else self.tol
        own = 100 * WIDE_ULP * (self.mass + self.mass**2) * truth.eps  # The reference's rounding.
        # A mass within a few roundings of 1 is taken for 1, and eps multiplies the difference.
        own += truth.eps * min(abs(self.mass - 1), FEW * self.ulp) ** 2
        blur = (truth.plan * self.blur).sum()
        if self.iters:  # Nothing brings back the mass that the blur moves, however dear it is.
            blur += self._dearness @ np.expm1(np.minimum(self.blur / truth.eps, 2)).ravel()
        # With rho, a cost that moves by the blur changes the mass that is transported.
        change = (self.shares * self.blur).sum() / (truth.eps + sum(truth.rho))
        return (share + change) * (self.work + more) + 2 * blur + own + self.tiny
