"""What one run of the simplex remembers: its memory, and its start from the weights."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._compiled.numba_ import allocating_helper, helper
from ..vertex import REAL_SHARE_32, REAL_SHARE_64, Floats, Indices
from .pricing import Sweep
from .tree import Arcs, Tree, plant

# The phases of a run, and then the ways in which it ends.
GUESSING, PRICING, CROSSING, RESCUING, PIVOTING, OPTIMAL, INFEASIBLE = range(7)
OVERFLOW = 7  # The duals come too near the largest float.
LOOSE = 8  # A bold run's duals are far larger than they need be, which loses precision.
COARSE = 9  # The grid is too coarse to break a tie of small costs, or to prove the value.

SMALLEST_GRID = 2.0**-1022  # The smallest normal float: some threads flush the rest to 0.

# The total mass is about 2**61 units: finer than a float64, and two flows add up without overflow.
_MASS_BITS = 61
# Units of mass that are put down to rounding even in float64 weights: about 1e-14 of the total.
SLACK = 2**14
# Candidate arcs per node. Half as many take more sweeps, and twice as many slow the pivots.
_ARCS_PER_NODE = 23
# Up to this many pairs, pivoting on all of them is faster than sweeping again.
_FEW_PAIRS = 128 * 128
# Enough for a median that is right within a small factor.
_SAMPLES = 31

_PROGRESS = np.dtype(
    [
        ("phase", np.int64),
        ("row", np.int64),  # The next that the sweep needs.
        ("arc_count", np.int64),
        ("slack", np.int64),  # The units of mass that may stay unsent.
        ("share", np.float64),  # The share of its own mass that a branch may leave unsent.
        ("hunches", np.int64),  # How often the box may still widen without proof that it must.
        ("presses", np.int64),  # How often stranded mass has been pressed to move.
        ("pressure", np.float64),  # What the last press added to the price of staying.
        ("side", np.int64),  # Where to look for stranded mass: 0 at rows, 1 at columns, 2 nowhere.
        ("bold", np.bool_),
        ("frugal", np.bool_),  # Whether a sweep finds so few arcs that all are worth keeping.
        ("unit", np.int64),  # The unit of mass is 2 to this power.
        ("width", np.float64),  # Of the box that holds the duals.
        ("reach", np.float64),  # The largest magnitude of a dual in the box.
        ("grid", np.float64),
    ],
    align=True,
)


class State(NamedTuple):
    """A run in progress, in O(n + m) memory."""

    progress: NDArray[Any]  # One record of scalars.
    supply: Indices  # Each node's weight in units.
    guess: Floats  # Feasible duals (f0, g0), around which the box lies.
    marked: NDArray[np.bool_]  # The nodes that hold stranded mass.
    tree: Tree
    arcs: Arcs  # The first n + m are the root's.
    sweep: Sweep
    samples: Floats


@allocating_helper
def allocate(n: int, m: int) -> State:
    """Memory for runs on n x m problems."""
    return allocate_lanes(n, m, lanes_for(n, m))


@helper
def lanes_for(n: int, m: int) -> int:
    # An odd count, so that lanes do not follow the lines of an image whose width is a power of two.
    return m if n * m <= _FEW_PAIRS else min(m, (_ARCS_PER_NODE * (n + m + 1) // n) | 1)


@allocating_helper
def allocate_lanes(n: int, m: int, lanes: int) -> State:
    nodes = n + m + 1
    capacity = 2 * (nodes + n * lanes)
    links, ends = np.empty((5, nodes), np.uint32), np.empty((2, capacity), np.uint32)
    tree = Tree(
        parent=links[0],
        after=links[1],
        before=links[2],
        last=links[3],
        size=links[4],
        flow=np.empty(nodes, np.int64),
        cost=np.empty(nodes),
        potential=np.empty(nodes),
    )
    sweep = Sweep(
        f=np.empty(n),
        g=np.empty(m),
        lane_column=np.empty((n, lanes), np.int64),
        lane_value=np.empty((n, lanes)),
        lane_cost=np.empty((n, lanes)),
        row_value=np.empty(n),
        column_row=np.empty(m, np.int64),
        column_value=np.empty(m),
        column_cost=np.empty(m),
        idle_value=np.empty(m),
    )
    return State(
        progress=np.empty(1, _PROGRESS),
        supply=np.empty(n + m, np.int64),
        guess=np.empty(n + m),
        marked=np.empty(n + m, np.bool_),
        tree=tree,
        arcs=Arcs(ends[0], ends[1], np.empty(capacity)),
        sweep=sweep,
        samples=np.empty(_SAMPLES),
    )


@helper
def begin(state: State, a: Floats, b: Floats, g: Floats, bold: bool, rounding: float) -> None:
    """Prepare a run from the guess g. A bold run is faster, but may end as LOOSE."""
    progress, sweep = state.progress[0], state.sweep
    progress["phase"], progress["row"], progress["arc_count"] = GUESSING, 0, 0
    progress["frugal"] = False
    progress["presses"], progress["pressure"], progress["side"] = 0, 0.0, 0
    progress["bold"], progress["share"] = bold, REAL_SHARE_32 if rounding else REAL_SHARE_64
    progress["unit"], progress["slack"] = _count_units(a, b, rounding, state.supply)
    plant(state.tree, state.supply)
    for i in range(len(a)):
        sweep.f[i] = np.nan
    for j in range(len(b)):
        sweep.g[j] = g[j] if b[j] > 0 else -np.inf


@helper
def _count_units(a: Floats, b: Floats, rounding: float, supply: Indices) -> tuple[int, int]:
    """Round the weights to whole units, none positive to 0; return the unit and the slack."""
    n, total, heaviest = len(a), 0.0, 0
    for i in range(n):
        total += a[i]
        heaviest = i if a[i] > a[heaviest] else heaviest
    # A power of two, so that sums of weights that agree exactly still do.
    unit = math.frexp(total)[1] - _MASS_BITS
    surplus = 0
    for node in range(len(supply)):
        weight = a[node] if node < n else b[node - n]
        supply[node] = max(int(np.rint(math.ldexp(weight, -unit))), int(weight > 0))
        surplus += supply[node] if node < n else -supply[node]
    # A column left short would hold its dual at the far edge of the box.
    supply[heaviest] += max(-surplus, 0)
    slack = SLACK + int(rounding * math.ldexp(total, -unit))
    return unit, slack + len(supply) + abs(surplus)
