"""A network simplex that pivots on few arcs and prices all of them. It imports numba.

`tree` pivots, `pricing` chooses the arcs, `rounds` alternates the two on a `state`, and `driver`
runs that from Python on the cost's `rows`, on its list of `pairs`, or on points that are
`searched` by a `descent` through `boxes`. `remainders` judges the mass that is left over, `readout`
turns the tree into a vertex, and `refine` solves again for what rounding has hidden. `thin` takes
the pivots over where one side is short.
"""

from .driver import solve_simplex, solve_small
from .pairs import PairList

__all__ = ["PairList", "solve_simplex", "solve_small"]
