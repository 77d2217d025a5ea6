"""The cost between two sets of points under one of our metrics, formed or streamed."""

import numpy as np

from .._backend import Array, Host, library, ulp
from .._compiled import whole_problem
from .._core.cost import Cost
from .._core.statistics import bilinear, entry_error
from .._errors import MATRICES_NEEDED
from .dense import Dense
from .lattice import FINEST, Lattice
from .lattice_sums import PER_POINT, Layout, squares
from .metrics import LOW_DIMENSION, METRICS, centre_of, pairs, sqeuclidean
from .streamed import PORTABLE, Quadratic, Streamed

# The form of a squared Euclidean cost whose passes are expected to take the least time.

# In more dimensions a window has too many nodes.
LATTICE_DIMENSION = 3
# The lattice's share of tol, for the rows and again for the columns. Its time grows only with a
# power of the log of that. It is never coarser than the second number, for the members' sake.
SHARE_OF_TOL, COARSEST = 0.1, 1e-3
# Nanoseconds for a pair of a matrix, with its share of forming it and its kernels.
PER_ENTRY = 0.7
# No pass on a lattice takes fewer nanoseconds, with its share of laying the points out.
LEAST_TIME = 4e6
# Where eps is this many times the mean cost, the lattice's rounding would swamp the costs.
HOTTEST = 1e4
# Potentials may be rounded by this many eps. Beyond it they suit only costs that are rounded alike.
RESOLVED = 8.0
# A compiler that is handed a solution streams its cost. The exponents' rounding there, of which
# about a quarter shows in the marginals, may be this many times the lattice's error.
STREAMABLE = 2.0


class Deferred(Quadratic):
    """A cost that is small enough to be formed, and will be unless a lattice is faster."""


def may_defer(x: Array, y: Array, metric: object) -> bool:
    """Whether the cost between these points should be `Undecided`.

    Not for a compiler, whose solutions need one structure whether they are traced or not.
    """
    lib, (n, d), m = library(x), x.shape[-2:], y.shape[-2]
    if metric not in ("sqeuclidean", "cosine") or d > LATTICE_DIMENSION or lib.traces:
        return False
    large = PER_ENTRY * n * m > LEAST_TIME + PER_POINT * (n + m)
    return large and pairs(x, y) <= STREAM_ABOVE and lib.branches and lib.allows_ragged(x)


def has_few_dimensions(cost: Cost) -> bool:
    """Whether it is the squared distance between points that cells and lattices can hold."""
    return type(cost) in (Quadratic, Deferred, Lattice) and cost.x.shape[-1] <= LATTICE_DIMENSION  # type: ignore[attr-defined]


def cheapest(cost: Cost, a: Array, b: Array, eps: Array, tol: float) -> Cost:
    """The same cost, for a solve to ``tol``. Only one that is streamed may change its form."""
    if not (isinstance(cost, Quadratic) and has_few_dimensions(cost)):
        return cost
    lib, error = library(a), min(SHARE_OF_TOL * tol, COARSEST)
    streamed, may_form = Quadratic(*cost.parts), isinstance(cost, Deferred)
    layouts = _layouts(streamed, a, b, eps, error, may_form)
    if layouts:
        kept = None if lib.traces or len(layouts) > 1 else layouts[0]
        # No outlier draws this centre away, about which moments are taken.
        centres = np.reshape([layout.centre for layout in layouts], cost.centre.shape)
        centre = lib.from_numpy(centres, a, a.dtype)
        return Lattice(cost.x, cost.y, centre, cost.metric, cost.flipped, error, kept)
    return lib.compiled(_formed, streamed) if may_form else streamed


def without_lattice(cost: Cost) -> Cost:
    return cost.streamed if isinstance(cost, Lattice) else cost


def _formed(cost: Quadratic) -> Dense:
    return Dense(cost.as_matrix())


def _layouts(
    cost: Quadratic, a: Array, b: Array, eps: Array, error: float, may_form: bool
) -> list[Layout]:
    """One for each problem, if the lattice pays for all of them."""
    lib, (n, m) = library(a), cost.shape

    def other_time(tiles: float) -> float:
        return cost.time_at(PER_ENTRY) if may_form else lib.constant(cost).pass_time(tiles)

    least = LEAST_TIME + PER_POINT * (n + m)
    if error < FINEST or cost.time_at(PORTABLE) < least:
        return []
    if not lib.allows_ragged(cost.x) or other_time(1) < least:
        return []
    arrays = cost.x, cost.y, a, b, eps, bilinear(lib.constant(cost), a, b)
    seen = [x for x in map(lib.peek, lib.constant(arrays)) if x is not None]
    if [x.shape for x in seen] != [x.shape for x in arrays]:  # Some are traced, or mapped.
        return []
    found = []
    for index in np.ndindex(*cost.batch):
        x, y, rows, columns, (one,), (total,) = (x[index] for x in seen)
        mean = total / (rows.sum() * columns.sum())
        if not 0 < one < HOTTEST * mean or (
            lib.traces and ulp(a) * mean > STREAMABLE * error * one
        ):
            return []
        layout = Layout.of(x, y, rows, columns, float(one), error, within=other_time(1))
        if layout is None or ulp(a) * _farthest(x, y, layout.centre) > RESOLVED * one:
            return []
        time = LEAST_TIME + layout.expected_time(float(one), error)
        time += layout.stray_share * other_time(layout.tiles)
        if time > other_time(layout.tiles):
            return []
        found.append(layout)
    return found


def _farthest(x: Host, y: Host, centre: Host) -> float:
    return max(float(np.max(squares((points - centre).T))) for points in (x, y))


# Up to this many entries a cloud is formed: the cost and its kernel take 1 GB in float64.
STREAM_ABOVE = 2**26
# A larger one may take this share of the device's memory, and no more bytes than this, since a
# container may be allowed far less than its host has.
MEMORY_SHARE, MOST_BYTES = 1 / 8, 2**32
FEW_TILES = 4


def is_better_streamed(x: Array, y: Array, metric: object, *, few_passes: bool = False) -> bool:
    """For points with equal batch axes, where the caller has left the choice open.

    A streamed cost is computed anew at each pass. Only squares in a few dimensions are so cheap
    that this is no slower than reading a large matrix, once that is far larger than a tile.
    """
    lib, entries = library(x), pairs(x, y)
    if entries <= STREAM_ABOVE:
        return False
    # Derivatives of a formed cost keep up to a matrix for each coordinate. Whether one will be
    # taken cannot be seen while tracing, nor for what a user's metric closes over.
    if few_passes or lib.traces or lib.is_tracked((x, y)) or not isinstance(metric, str):
        return True
    cheap = metric in ("sqeuclidean", "cosine") and x.shape[-1] <= LOW_DIMENSION
    cheap = cheap and entries > FEW_TILES * lib.tile(x)
    needed = MATRICES_NEEDED * entries * lib.xp.finfo(x.dtype).bits / 8
    return cheap or needed > min(MEMORY_SHARE * lib.memory(x), MOST_BYTES)


def between(x: Array, y: Array, b: Array, *, metric: str, stream: bool) -> Cost:
    """The cost between checked points with equal batch axes; ``b`` weighs ``y``."""
    lib = library(x)
    if metric == "cosine":
        x, y = (p / lib.xp.sqrt(2 * lib.dot(p, p)) for p in (x, y))
    centre, fn = centre_of(y, b), METRICS[metric]
    if stream and fn is sqeuclidean:
        return Quadratic.of(x, y, centre)
    cost = Streamed(x, y, centre, fn, False)
    if stream:
        return cost
    with whole_problem(pairs(x, y)):
        return Dense(cost.as_matrix(), inexact=entry_error(cost))
