"""A network simplex that pivots on few arcs and prices all of them. It imports numba.

`tree` pivots, `pricing` chooses the arcs, `rounds` alternates the two on a `state`, and `driver`
runs that from Python. `remainders` judges the mass that is left over.
"""

from .driver import solve_simplex, solve_small

__all__ = ["solve_simplex", "solve_small"]
