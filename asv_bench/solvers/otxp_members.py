"""otxp's cost matrices, tables and sparse products."""

import otxp


def matrix(p, library, threshold):
    return lambda: {"matrix": otxp.PointCloud(p.x, p.y, metric=p.metric).matrix()}


def _solve(p, stream=None):
    return otxp.sinkhorn(otxp.PointCloud(p.x, p.y, stream=stream), eps=p.eps, relative="median")


def time_course(p, library, threshold):
    if p.read == "counts":
        return lambda: {"read": _solve(p).apply(p.counts)}
    return lambda: {"read": _solve(p).table(*p.labels)}


def table(p, library, threshold):
    solution = _solve(p, stream=True)
    return lambda: {"read": solution.table(*p.labels)}


def one_pass(p, library, threshold):
    solution = _solve(p, stream=True)
    return lambda: {"product": solution.apply(p.y[:, 0])}
