"""Which form the cost between two point clouds takes: a matrix, streamed, or a lattice.

There are two choices. Validation makes the first, between a matrix and streaming, from the sizes
alone. Whether a lattice is faster than either depends on eps and tol too, so `cheapest` makes that
choice at the start of a solve, from estimates of the time of a pass. On a device those count
launches too: a lattice takes thousands, and a fused pass one.
"""

from typing import TypeGuard, cast

import numpy as np

from .._backend import Array, Host, library, ulp
from .._compiled import whole_problem
from .._core.cost import Cost
from .._core.statistics import bilinear, entry_error
from .._errors import MATRICES_NEEDED
from .dense import Dense
from .lattice import FINEST, Lattice
from .lattice_layout import PER_POINT, Layout, squares
from .metrics import (
    ANGULAR,
    LOW_DIMENSION,
    METRICS,
    SQUARED,
    centre_of,
    outweigh_costs,
    pairs,
    sqeuclidean,
)
from .streamed import PORTABLE, Quadratic, Streamed

# Up to this many entries, a cloud's cost is stored. With its kernel it then takes 1 GB in float64.
STREAM_ABOVE = 2**26
# A larger matrix may take this share of the device's memory. It may never take more bytes than the
# second number, since a container may be allowed far less memory than its host has.
MEMORY_SHARE, MOST_BYTES = 1 / 8, 2**32
# A matrix of no more tiles than this, as on a GPU, gains nothing by being streamed.
FEW_TILES = 4

# In more dimensions, each point would need too many nodes of a lattice.
LATTICE_DIMENSION = 3
# The share of tol that the lattice's error may take, for the rows and again for the columns. A
# small share is cheap, since the time grows only with a power of its log. The error is never above
# the second number, so that a loose tol does not make products with the plan inaccurate.
SHARE_OF_TOL, COARSEST = 0.1, 1e-3
# Nanoseconds for a pair in a pass over a matrix, with its share of computing that and its kernels.
PER_ENTRY = 0.7
# The least nanoseconds for a pass on a lattice, with its share of laying out the points.
LEAST_TIME = 4e6
# No lattice is used at an eps above this many times the mean cost. Its error is a share of eps, and
# would swamp the costs.
LARGEST_EPS = 1e4
# Nor is one used if the dtype rounds the potentials by more than this many eps. Such potentials fit
# only costs that are rounded in the same way, which those of a lattice are not.
POTENTIAL_ROUNDING = 8.0
# JAX streams the cost of a solution that is passed to a compiled function. So under JAX, the
# rounding of the streamed exponents may be at most this many times the lattice's error. About a
# quarter of that rounding shows in the marginals.
STREAMED_ROUNDING = 2.0


def is_better_streamed(x: Array, y: Array, metric: object, *, few_passes: bool = False) -> bool:
    """Whether to stream the cost between points with equal batch axes, if the caller has not said.

    A streamed cost is computed again in each pass. Only squared distances in a few dimensions are
    so cheap that this is no slower than reading a large matrix. Other costs are streamed to save
    memory, or if there will be only ``few_passes``.
    """
    lib, entries = library(x), pairs(x, y)
    if entries <= STREAM_ABOVE:
        return False
    # The derivative of a stored cost keeps up to one matrix for each coordinate. While tracing, or
    # for the arrays that a user's metric closes over, nobody can tell whether one will be taken.
    if few_passes or lib.traces or lib.is_tracked((x, y)) or not isinstance(metric, str):
        return True
    cheap = metric in SQUARED and x.shape[-1] <= LOW_DIMENSION
    cheap = cheap and entries > FEW_TILES * lib.tile(x)
    return cheap or not has_room(MATRICES_NEEDED * entries, x)


def has_room(entries: float, like: Array) -> bool:
    """Whether a solve may store so many numbers for the sake of speed, without being asked to."""
    lib = library(like)
    needed = entries * lib.xp.finfo(like.dtype).bits / 8
    return needed <= min(MEMORY_SHARE * lib.memory(like), MOST_BYTES)


def between(x: Array, y: Array, b: Array, *, metric: str, stream: bool) -> Cost:
    """The cost between validated points with equal batch axes, where b is the weight of y."""
    lib = library(x)
    if metric in ANGULAR:
        x, y = (p / lib.xp.sqrt(2 * lib.dot(p, p)) for p in (x, y))
    centre = centre_of(y, b, prefer_origin=not stream and outweigh_costs(x, y))
    fn = METRICS[metric]
    if stream and fn is sqeuclidean:
        return Quadratic.of(x, y, centre)
    cost = Streamed(x, y, centre, fn, False)
    if stream:
        return cost
    with whole_problem(pairs(x, y)):
        return Dense(cost.as_matrix(), inexact=entry_error(cost))


class Deferred(Quadratic):
    """A cost that is small enough to store, as `cheapest` will unless a lattice is faster."""


def may_defer(x: Array, y: Array, metric: object) -> bool:
    """Whether the cost between these points should be `Deferred`, since a lattice could be faster.

    It never is under JAX, where a solution must have the same structure whether it is traced or
    not.
    """
    lib, (n, d), m = library(x), x.shape[-2:], y.shape[-2]
    if metric not in SQUARED or d > LATTICE_DIMENSION or lib.traces:
        return False
    large = PER_ENTRY * n * m > LEAST_TIME + PER_POINT * (n + m)
    return large and pairs(x, y) <= STREAM_ABOVE and lib.branches and lib.allows_ragged(x)


def has_few_dimensions(cost: Cost) -> TypeGuard[Quadratic]:
    """Whether it is the squared distance between clouds that a lattice or merged cells can hold."""
    is_a_cloud = type(cost) in (Quadratic, Deferred, Lattice)  # A grid is a `Quadratic` too.
    return is_a_cloud and cast(Quadratic, cost).x.shape[-1] <= LATTICE_DIMENSION


def cheapest(cost: Cost, a: Array, b: Array, eps: Array, tol: float) -> Cost:
    """The same cost in the fastest form for a solve to ``tol``. Only clouds have a choice."""
    if not has_few_dimensions(cost):
        return cost
    lib, error = library(a), min(SHARE_OF_TOL * tol, COARSEST)
    streamed, may_store = Quadratic(*cost.parts), isinstance(cost, Deferred)
    layouts = _layouts(streamed, a, b, eps, error, may_store)
    if layouts:
        kept = None if lib.traces or len(layouts) > 1 else layouts[0]
        # The lattice takes moments about this centre, so it must be one that ignores outliers.
        centres = np.reshape([layout.centre for layout in layouts], cost.centre.shape)
        centre = lib.from_numpy(centres, a, a.dtype)
        return Lattice(cost.x, cost.y, centre, cost.metric, cost.flipped, error, kept)
    return lib.compiled(_stored, streamed) if may_store else streamed


def without_lattice(cost: Cost) -> Cost:
    """The streamed form of a lattice. Any other cost is returned as it is."""
    return cost.streamed if isinstance(cost, Lattice) else cost


def _stored(cost: Quadratic) -> Dense:
    return Dense(cost.as_matrix())


def _layouts(
    cost: Quadratic, a: Array, b: Array, eps: Array, error: float, may_store: bool
) -> list[Layout]:
    """A layout for each problem if a lattice is accurate and faster for all, and else none."""
    lib, (n, m) = library(a), cost.shape

    def other_time(tiles: float) -> float:
        return cost.time_at(PER_ENTRY) if may_store else lib.constant(cost).pass_time(tiles)

    least = LEAST_TIME + PER_POINT * (n + m)
    if error < FINEST or cost.time_at(PORTABLE) < least:
        return []
    if not lib.allows_ragged(cost.x) or other_time(1) < least:
        return []
    arrays = cost.x, cost.y, a, b, eps, bilinear(lib.constant(cost), a, b)
    seen = [x for x in map(lib.peek, lib.constant(arrays)) if x is not None]
    # Some values are traced, or have the extra axes of `vmap`.
    if [x.shape for x in seen] != [x.shape for x in arrays]:
        return []
    found = []
    for index in np.ndindex(*cost.batch):
        x, y, rows, columns, (own_eps,), (total,) = (x[index] for x in seen)
        mean = total / (rows.sum() * columns.sum())
        if not 0 < own_eps < LARGEST_EPS * mean:
            return []
        if lib.traces and ulp(a) * mean > STREAMED_ROUNDING * error * own_eps:
            return []
        layout = Layout.of(x, y, rows, columns, float(own_eps), error, within=other_time(1))
        if layout is None or ulp(a) * _farthest(x, y, layout.centre) > POTENTIAL_ROUNDING * own_eps:
            return []
        time = LEAST_TIME + layout.expected_time(float(own_eps), error)
        time += cost.launch_time(layout.launches)
        time += layout.stray_share * other_time(layout.tiles)
        if time > other_time(layout.tiles):
            return []
        found.append(layout)
    return found


def _farthest(x: Host, y: Host, centre: Host) -> float:
    """The largest squared distance of a point from the centre."""
    return max(float(np.max(squares((points - centre).T))) for points in (x, y))
