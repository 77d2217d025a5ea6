"""POT's Gromov-Wasserstein solvers, on matrices that are formed before the clock starts."""

import itertools

import numpy as np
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


def partial(p, library, threshold):
    def call(*given):
        if not p.eps:
            # The limit also holds for the pivots of each step, which the default is too low for.
            options = {"m": p.mass, "numItermax": 10**7, "tol": threshold}
            return {"plan": ot.gromov.partial_gromov_wasserstein(*given, symmetric=True, **options)}
        options = {"reg": p.eps, "m": p.mass, "tol": 10 * threshold / len(p.b), "symmetric": True}
        return {"plan": ot.gromov.entropic_partial_gromov_wasserstein(*given, **options)}

    return bind(library, "float64", call, p.cx, p.cy, p.a, p.b)


def pairs(p, library, threshold):
    def call(*spaces):
        each = itertools.combinations(spaces, 2)
        return {
            "values": np.array([ot.gromov.gromov_wasserstein2(*x, symmetric=True) for x in each])
        }

    return bind(library, "float64", call, *p.spaces)


def barycenter(p, library, threshold, warm=False):
    """Without warm plans it seldom comes to rest, so it gets 30 steps in place of its 1,000."""

    def call(*spaces):
        tol = threshold * p.size * spaces[0].std()  # Its threshold is on a Euclidean norm.
        options = {"warmstartT": warm, "tol": tol, "max_iter": 30, "random_state": 0}
        return {"costs": ot.gromov.gromov_barycenters(p.size, spaces, **options)}

    return bind(library, "float64", call, *p.spaces)
