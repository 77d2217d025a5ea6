"""POT's Gromov-Wasserstein solvers, on matrices that are formed before the clock starts."""

import ot

from ..arrays import bind


def solve(p, library, threshold):
    def call(cx, cy):
        if not p.eps:
            return {"plan": ot.gromov.gromov_wasserstein(cx, cy, symmetric=True)}
        # Several times as fast as its defaults, which solve each step afresh to 1e-9. Its
        # thresholds are on Euclidean norms, which are so much below those in L1.
        options = {"tol": 10 * threshold / len(cx), "stopThr": threshold / len(cx) ** 0.5}
        plan = ot.gromov.entropic_gromov_wasserstein(
            cx, cy, epsilon=p.eps, symmetric=True, warmstart=True, **options
        )
        return {"plan": plan}

    return bind(library, p.dtype, call, *p.matrices())
