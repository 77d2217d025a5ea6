"""Transport on a line. For any convex cost, the optimal plan keeps the points in order."""

from .._arrays import Array, library


def monotone_plan(upto_a: Array, upto_b: Array) -> tuple[Array, Array, Array]:
    """The (rows, columns, masses) of the order-keeping plan, each of length n + m - 1.

    ``upto_a`` (..., n) and ``upto_b`` (..., m) are the running sums of the weights of sorted
    points, and end at the same mass. Every level in either starts a new entry.
    """
    lib = library(upto_a)
    xp, n = lib.xp, upto_a.shape[-1]
    levels = xp.concat([upto_a[..., :-1], upto_b[..., :-1]], axis=-1)
    order = xp.argsort(lib.constant(levels), axis=-1, stable=True)
    mass = upto_a[..., -1:]
    levels = lib.at_most(xp.take_along_axis(levels, order, axis=-1), mass)
    edges = xp.concat([xp.zeros_like(mass), levels, mass], axis=-1)
    rows = xp.cumulative_sum(xp.astype(order < n - 1, order.dtype), axis=-1, include_initial=True)
    columns = lib.arange(rows.shape[-1], rows, rows.dtype) - rows
    return rows, columns, edges[..., 1:] - edges[..., :-1]
