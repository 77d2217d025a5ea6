"""POT's cost matrices, and tables and sparse products from its plan."""

import numpy as np
import ot


def matrix(p, library, threshold):
    return lambda: {"matrix": ot.dist(p.x, p.y, p.metric)}


def plan_of(p, threshold):
    cost = ot.dist(p.x, p.y)
    return ot.sinkhorn([], [], cost, p.eps * np.median(cost), stopThr=threshold)


def time_course(p, library, threshold):
    # POT's error is in L2. This is otxp's default tol, were the error spread evenly.
    return lambda: {"read": p.of_plan(plan_of(p, 1e-6 / len(p.y) ** 0.5))}
