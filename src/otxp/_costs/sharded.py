"""A matrix whose rows are spread over several processes.

Each process holds its own rows of the cost and the kernel, and a full copy of every vector. So all
take the same steps, and an iteration needs a single all-reduce, of its row and column sums
together. The functions after `Sharded` let the rest of the code treat any cost alike.
"""

from collections.abc import Callable

from .._backend import Array, Processes, library, namespace, replace
from .._core.arithmetic import safe_divide, soft_minimum
from .._core.cost import Arrays, Cost, Kernel, ProxDiv, soft_minima
from .._core.entries import drawn_columns
from .computed import Computed
from .dense import Dense, Matrix


def _own(team: Processes, common: Array, axis: int = -1) -> Array:
    """This process's rows of an array that all have, along ``axis``, which is -1 or -2."""
    return team.taken(common)[(..., team.rows) + (slice(None),) * (-1 - axis)]


def _padded(own: Array, before: int, after: int) -> Array:
    """``own`` with so many rows of zeros before and after it."""
    lib = library(own)
    first, last = (lib.full((*own.shape[:-2], k, own.shape[-1]), 0.0, own) for k in (before, after))
    return lib.xp.concat([first, own, last], axis=-2)


def _in_place(team: Processes, own: Array) -> Array:
    """This process's rows among zeros for the others, so that a sum over processes joins them."""
    return _padded(own, team.rows.start, team.n - team.rows.stop)


class Sharded(Computed):
    """The whole cost, of which this process holds the rows ``local``.

    Once it is ``flipped``, each process holds some columns. What has no special method here then
    reads it through `submatrix`, a tile at a time.
    """

    static = ("team", "flipped")
    keeps_kernel = True
    local: Array
    team: Processes
    flipped: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        n, m = self.team.n, self.local.shape[-1]
        return (m, n) if self.flipped else (n, m)

    @property
    def transposed(self) -> "Sharded":
        return replace(self, flipped=not self.flipped)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        if self.flipped:
            return self.transposed.submatrix(columns, rows).mT
        xp, span = namespace(rows), self.team.rows
        here = (rows >= span.start) & (rows < span.stop)
        block = Dense(self.local).submatrix(xp.where(here, rows - span.start, 0), columns)
        return self.team.sum(xp.where(here[..., None], block, 0.0))

    def map_rows(self, fn: Callable[..., Array], rows: Arrays = (), shared: Arrays = ()) -> Array:
        if self.flipped:
            return super().map_rows(fn, rows, shared)
        team = self.team
        own = tuple(_own(team, x, -2) for x in rows), tuple(map(team.taken, shared))
        return team.sum(_in_place(team, Dense(self.local).map_rows(fn, *own)))

    def minima(self, g: Array) -> Array:
        if not self.flipped:
            return super().minima(g)
        return self.team.least(Dense(self.local, True).minima(_own(self.team, g)))

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        team = self.team
        if self.flipped:
            local = Dense(self.local, True).kernel(team.taken(F), _own(team, G), team.taken(eps))
            return _ByColumns(_ByRows(Matrix(local.matrix.mT), team))
        local = Dense(self.local).kernel(_own(team, F), team.taken(G), team.taken(eps))
        return _ByRows(local, team)

    def plan(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        """Only this process's rows of the plan."""
        return Dense(self.local).plan(*self._on_own_rows(F, G, eps, u, v))

    def log_plan(self, F: Array, G: Array, eps: Array, log_u: Array, log_v: Array) -> Array:
        return Dense(self.local).log_plan(*self._on_own_rows(F, G, eps, log_u, log_v))

    def _on_own_rows(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Arrays:
        team = self.team
        return _own(team, F), team.taken(G), team.taken(eps), _own(team, u), team.taken(v)


class _ByRows(Kernel):
    """A kernel of which each process holds some rows."""

    static = ("team",)
    local: Matrix
    team: Processes

    def times(self, v: Array) -> Array:
        return self.team.sum(_in_place(self.team, self.local.times(self.team.taken(v))))

    def transposed_times(self, u: Array) -> Array:
        return self.team.sum(self.local.transposed_times(_own(self.team, u, -2)))

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        team, power = self.team, proxdiv.power
        proxdiv = ProxDiv(_own(team, proxdiv.weights), None if power is None else team.taken(power))
        s, t = self.local.sweep(team.taken(v), proxdiv)
        both = team.sum(namespace(s).concat([_in_place(team, s[..., None])[..., 0], t], axis=-1))
        return both[..., : team.n], both[..., team.n :]

    def through(self, weights: Array, v: Array) -> Array:
        return self._summed(self.local.through, weights, v)

    def gram(self, left: Array, right: Array) -> Array:
        return self._summed(self.local.gram, left, right)

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        return self._summed(self.local.gram_diagonal, left, right)

    def _summed(self, fn: Callable[[Array, Array], Array], rows: Array, columns: Array) -> Array:
        return self.team.sum(fn(_own(self.team, rows), self.team.taken(columns)))


class _ByColumns(Kernel):
    """The transpose of such a kernel."""

    transposed: _ByRows

    def times(self, v: Array) -> Array:
        return self.transposed.transposed_times(v)

    def transposed_times(self, u: Array) -> Array:
        return self.transposed.times(u)


@soft_minima.register(Sharded)
def _(cost: Sharded, g: Array, b: Array, eps: Array) -> Array:
    """A soft minimum across processes is the soft minimum of each process's own."""
    if not cost.flipped:
        return soft_minima.dispatch(Cost)(cost, g, b, eps)
    lib, team, b = library(g), cost.team, _own(cost.team, b)
    mass = lib.total(b)
    own = soft_minima(Dense(cost.local, True), _own(team, g), safe_divide(b, mass), team.taken(eps))
    own = lib.xp.concat([lib.xp.where(mass > 0, own, 0.0), mass], axis=-1)[..., None, :]
    each = team.sum(_padded(own, team.rank, team.size - team.rank - 1)).mT
    return soft_minimum(each[..., :-1, :], each[..., -1:, :], eps[..., None])[..., 0]


@drawn_columns.register(Sharded)
def _(
    cost: Sharded, F: Array, G: Array, eps: Array, v: Array, rows: Array, uniforms: Array
) -> Array:
    raise NotImplementedError(
        "sample is not supported for a sharded cost, whose processes would draw differently. "
        "Draw from the local part of plan."
    )


def is_better_transposed(cost: Cost) -> bool:
    """Whether to solve the transposed problem.

    Steps and derivatives work on the potential of the columns, so that should be the shorter one.
    But a sharded cost is solved with the rows that its processes hold, whatever its shape.
    """
    return cost.flipped if isinstance(cost, Sharded) else cost.shape[0] < cost.shape[1]


def held_shape(cost: Cost) -> tuple[int, int]:
    """The shape of the part of the plan that this process computes."""
    return Dense(cost.local, cost.flipped).shape if isinstance(cost, Sharded) else cost.shape


def gathered(cost: Cost, given: object) -> object:
    """A user's argument, collected from all processes if the cost is sharded."""
    return cost.team.gathered(given) if isinstance(cost, Sharded) else given


def presented(cost: Cost, x: Array, *, is_plan: bool = False) -> Array:
    """A result as a distributed array if the cost is sharded, and else as it is."""
    if not isinstance(cost, Sharded):
        return x
    return cost.team.presented(x, (-1 if cost.flipped else -2) if is_plan else None)
