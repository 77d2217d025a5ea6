"""A network simplex that pivots on a few candidate arcs and prices all the others.

Importing this package imports numba, so other modules import it inside their functions.

- `driver.py` is the way in. It runs the compiled loop of `rounds.py` on the memory of `state.py`.
- The loop alternates between `pricing.py`, which finds the arcs, and the pivots of `tree.py`.
- `remainders.py` judges the mass that is left over, and `readout.py` writes the answer.
- `search.py` prices large clouds, and `dissection.py` takes their first pivots.
- `distances.py` prepares many pairs of small clouds.
"""

from .driver import refine, sharpen, solve_simplex, solve_small
from .pricing import Costs, PairList, Rows

__all__ = ["Costs", "PairList", "Rows", "refine", "sharpen", "solve_simplex", "solve_small"]
