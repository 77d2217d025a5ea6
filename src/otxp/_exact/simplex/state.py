"""The memory of a run of the simplex, and the problems that it works through.

Nodes 0 .. n-1 are the rows, nodes n .. n+m-1 are the columns, and node n+m is the root of the tree.
Every array is a flat vector, allocated in NumPy. Compiled code sees only its address, and takes all
sizes from `Progress`. One `State` can therefore serve problems of different shapes.
"""

from typing import NamedTuple, Protocol, Self, cast

import numpy as np
from numpy.typing import NDArray

from ..._compiled.numba_ import inlined, offset, pointers, scalar_helper
from ..vertex import Floats, Indices

Nodes = NDArray[np.uint32]

# The phases of a run. Those from GUESSING to RESCUING are sweeps, which differ in their purpose.
STARTING = 0  # Set up the next problem.
GUESSING = 1  # Find feasible duals near the caller's guess.
PRICING = 2  # Find pairs whose reduced cost is negative.
CROSSING = 3  # Find the cheapest pair that could carry the mass which is still unsent.
RESCUING = 4  # Find the cheapest pair that could carry a light branch's remainder.
JUDGING = 5  # Decide whether the remainders at the root are only rounding.
CHOOSING = 6  # Choose the arcs to pivot on.
SETTING_ROOT_COSTS = 7  # Set the costs of the root's arcs, and the grid.
PIVOTING = 8
PIVOTED = 9  # Hand the tree's duals to the next sweep.
# The ways in which a run ends.
OPTIMAL = 10
INFEASIBLE = 11
OVERFLOW = 12  # The duals come too near the largest float.
LOOSE = 13  # The duals are far larger than they need be, which loses digits of the value.
COARSE = 14  # The grid is too coarse to break a tie of small costs, or to prove the value.

# The smallest normal float. Some threads flush smaller numbers to 0.
SMALLEST_GRID = 2.0**-1022
# A float64 holds up to 2**53 multiples of the grid exactly. Duals use a quarter of that range, so
# that their sums and differences are exact too.
GRID_STEPS = 2.0**51
# Adding a dual below this size to the largest float cannot overflow.
LARGEST_DUAL = 2.0**960
# Units of mass that are put down to rounding even in float64 weights: about 1e-14 of the total.
SLACK = 2**14
# Reduced costs that are sampled for their median, which has to be right only within a small factor.
SAMPLES = 31


class Settings(NamedTuple):
    """What the driver decides for a run."""

    rounding: float  # The share of the mass that may stay unsent, beyond float64's rounding.
    real_share: float  # A remainder above this share of its branch's mass is not rounding.
    wide_start: bool  # Whether the box starts wide, which is faster but may end as LOOSE.
    few_lanes: bool  # Whether a sweep finds so few pairs that all are worth pivoting on.
    tall: bool  # Whether the driver does the pivots, by `improve_tall`.
    near: bool  # Whether a guess, unless it is 0, is so near that only tight pairs are needed.


class Progress(Protocol):
    """The scalars of a run. They live in a NumPy record, which compiled code changes in place."""

    # The current problem, and where its nodes and its costs begin in the batch.
    problem: int
    first_node: int
    first_cost: int
    n: int
    m: int
    lanes: int
    unit: int  # The unit of mass is 2 to this power.
    guessed: int  # Whether its guess is not 0.
    slack: int  # The units of mass that may stay unsent.

    phase: int
    row: int  # The next row that the sweep needs.
    arc_count: int
    next_arc: int  # Where pivots go on after a pause, and otherwise 0.
    width: float  # Of the box that holds the duals.
    widenings: int  # How often the box may still widen without proof. At -1 it may not narrow.
    largest_dual: float  # The largest magnitude of a dual in the box.
    grid: float

    # The state of `judge_remainders`.
    side: int  # Where to look for stranded mass: 0 at rows, 1 at columns, 2 nowhere.
    penalties: int  # How often stranded mass has been penalised.
    penalty: float  # What the last penalty added to the cost of leaving mass unsent.


_PROGRESS = np.dtype((np.record, np.dtype([*Progress.__annotations__.items()], align=True)))


class Tree(NamedTuple):
    """A spanning tree, with one entry for each node in each array."""

    parent: Nodes
    after: Nodes  # The next node in preorder. These links form a ring through the root.
    before: Nodes  # The previous node in that ring.
    last: Nodes  # A node's subtree is the stretch of the ring from the node to this one.
    size: Nodes  # The number of nodes in the subtree.
    flow: Indices  # On the arc to the parent, in units of mass.
    cost: Floats  # Of the arc to the parent, not rounded to the grid.
    potential: Floats  # f at a row and -g at a column, plus the potential of the root.


class Arcs(NamedTuple):
    """The arcs that may enter the tree."""

    tail: Nodes
    head: Nodes
    cost: Floats


class Lanes(NamedTuple):
    """The best partners of each point of one side, as (points, lanes) entries.

    Partner j belongs to lane j mod k, and a point keeps its best partner in each of the k lanes.
    That includes most of its k best partners, and unlike a selection it needs no branches.
    """

    partner: Indices  # Counted within the other side.
    value: Floats  # The cost less the partner's dual, or inf if the lane has no allowed pair.
    cost: Floats


class Sweep(NamedTuple):
    """The duals that one pass over the cost prices against, and the best pairs that it finds."""

    f: Floats  # NaN asks for the c-transform of g, and -inf hides a row.
    g: Floats  # -inf hides a column.
    rows: Lanes
    row_minimum: Floats  # The least C - g of each row.
    columns: Lanes  # One lane for each column, among the rows that have weight.
    weightless_minimum: Floats  # The least C - f of each column, among the rows without weight.


class Scratch(NamedTuple):
    """Work space for reading out a plan, with one entry for each node."""

    correction: Floats
    unsent: Indices
    heaviest: Indices
    degree: Indices


class State(NamedTuple):
    """A run in progress, in O(n + m) memory."""

    settings: Settings
    progress: Progress
    supply: Indices  # Each node's weight in units of mass.
    anchor: Floats  # The feasible duals (f0, g0) at which the box is anchored.
    marked: Indices  # A flag for each node.
    tree: Tree
    arcs: Arcs  # The first n + m are the root's.
    sweep: Sweep
    samples: Floats
    scratch: Scratch


class Batch(NamedTuple):
    """Problems of any shapes, end to end, with room for their answers."""

    shapes: Indices  # n, m and the number of lanes, for each problem.
    weights: Floats  # a and then b, for each problem. A problem that begins with NaN is skipped.
    duals: Floats  # f and then g. Until a problem is solved, g holds the guess.
    rows: Indices  # This and the next two hold n + m - 1 entries for each problem, and start at 0.
    columns: Indices
    masses: Floats
    outcomes: Indices  # OPTIMAL, or one of the other ways in which a run ends.


class Memory(NamedTuple):
    """The arrays from which `views` cuts a `State`.

    Allocating three arrays and passing them to compiled code takes far less time than thirty.
    """

    settings: Settings
    progress: Progress
    nodes: int  # The most nodes of any problem.
    candidates: int  # The most lanes of all rows of any problem.
    links: Nodes
    integers: Indices
    floats: Floats

    @classmethod
    def allocate(cls, settings: Settings, nodes: int, candidates: int) -> Self:
        arcs = arc_capacity(nodes, candidates)
        progress = cast(Progress, np.zeros(1, _PROGRESS)[0])
        links = np.empty(5 * nodes + 2 * arcs, np.uint32)
        integers = np.empty(7 * nodes + candidates, np.int64)
        floats = np.empty(10 * nodes + 2 * candidates + arcs + SAMPLES)
        return cls(settings, progress, nodes, candidates, links, integers, floats)


@scalar_helper
def arc_capacity(nodes: int, candidates: int) -> int:
    """Room for the arcs of the root and of one sweep, and for as many from earlier sweeps."""
    return 2 * (nodes + candidates)


def views(memory: Memory) -> State:
    """Cut the memory into the vectors of a state. Each runs on to the end of its whole array."""
    settings, progress, nodes, candidates, links, integers, floats = pointers(memory)
    arcs, longer = arc_capacity(nodes, candidates), offset(floats, 10 * nodes)
    tree = Tree(
        parent=links,
        after=offset(links, nodes),
        before=offset(links, 2 * nodes),
        last=offset(links, 3 * nodes),
        size=offset(links, 4 * nodes),
        flow=integers,
        cost=floats,
        potential=offset(floats, nodes),
    )
    sweep = Sweep(
        f=offset(floats, 2 * nodes),
        g=offset(floats, 3 * nodes),
        rows=Lanes(offset(integers, 7 * nodes), longer, offset(longer, candidates)),
        row_minimum=offset(floats, 4 * nodes),
        columns=Lanes(
            offset(integers, nodes), offset(floats, 5 * nodes), offset(floats, 6 * nodes)
        ),
        weightless_minimum=offset(floats, 7 * nodes),
    )
    scratch = Scratch(
        correction=offset(floats, 8 * nodes),
        unsent=offset(integers, 2 * nodes),
        heaviest=offset(integers, 3 * nodes),
        degree=offset(integers, 4 * nodes),
    )
    tails, heads = offset(links, 5 * nodes), offset(links, 5 * nodes + arcs)
    return State(
        settings=settings,
        progress=progress,
        supply=offset(integers, 5 * nodes),
        anchor=offset(floats, 9 * nodes),
        marked=offset(integers, 6 * nodes),
        tree=tree,
        arcs=Arcs(tails, heads, offset(longer, 2 * candidates)),
        sweep=sweep,
        samples=offset(longer, 2 * candidates + arcs),
        scratch=scratch,
    )


# `views` for compiled code. It is inlined because numba cannot return a record within a tuple.
unpack = inlined(views)
