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


def _own(processes: Processes, common: Array, axis: int = -1) -> Array:
    """This process's rows of an array that all have, along ``axis``, which is -1 or -2."""
    return processes.taken(common)[(..., processes.rows) + (slice(None),) * (-1 - axis)]


def _padded(own: Array, before: int, after: int) -> Array:
    """``own`` with so many rows of zeros before and after it."""
    lib = library(own)
    first, last = (lib.full((*own.shape[:-2], k, own.shape[-1]), 0.0, own) for k in (before, after))
    return lib.xp.concat([first, own, last], axis=-2)


def _in_place(processes: Processes, own: Array) -> Array:
    """This process's rows among zeros for the others, so that a sum over processes joins them."""
    return _padded(own, processes.rows.start, processes.n - processes.rows.stop)


class Sharded(Computed):
    """The whole cost, of which this process holds the rows ``local``.

    Once it is ``flipped``, each process holds some columns. What has no special method here then
    reads it through `submatrix`, a tile at a time.
    """

    static = ("processes", "flipped")
    keeps_kernel = True
    local: Array
    processes: Processes
    flipped: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        n, m = self.processes.n, self.local.shape[-1]
        return (m, n) if self.flipped else (n, m)

    @property
    def transposed(self) -> "Sharded":
        return replace(self, flipped=not self.flipped)

    def submatrix(self, rows: Array, columns: Array) -> Array:
        if self.flipped:
            return self.transposed.submatrix(columns, rows).mT
        xp, span = namespace(rows), self.processes.rows
        here = (rows >= span.start) & (rows < span.stop)
        block = Dense(self.local).submatrix(xp.where(here, rows - span.start, 0), columns)
        return self.processes.sum(xp.where(here[..., None], block, 0.0))

    def map_rows(self, fn: Callable[..., Array], rows: Arrays = (), shared: Arrays = ()) -> Array:
        if self.flipped:
            return super().map_rows(fn, rows, shared)
        processes = self.processes
        own = tuple(_own(processes, x, -2) for x in rows), tuple(map(processes.taken, shared))
        return processes.sum(_in_place(processes, Dense(self.local).map_rows(fn, *own)))

    def minima(self, g: Array) -> Array:
        if not self.flipped:
            return super().minima(g)
        return self.processes.least(Dense(self.local, True).minima(_own(self.processes, g)))

    def kernel(self, F: Array, G: Array, eps: Array) -> Kernel:
        processes = self.processes
        if self.flipped:
            local = Dense(self.local, True).kernel(
                processes.taken(F), _own(processes, G), processes.taken(eps)
            )
            return _ByColumns(_ByRows(Matrix(local.matrix.mT), processes))
        local = Dense(self.local).kernel(
            _own(processes, F), processes.taken(G), processes.taken(eps)
        )
        return _ByRows(local, processes)

    def plan(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Array:
        """Only this process's rows of the plan."""
        return Dense(self.local).plan(*self._on_own_rows(F, G, eps, u, v))

    def log_plan(self, F: Array, G: Array, eps: Array, log_u: Array, log_v: Array) -> Array:
        return Dense(self.local).log_plan(*self._on_own_rows(F, G, eps, log_u, log_v))

    def _on_own_rows(self, F: Array, G: Array, eps: Array, u: Array, v: Array) -> Arrays:
        processes = self.processes
        return (
            _own(processes, F),
            processes.taken(G),
            processes.taken(eps),
            _own(processes, u),
            processes.taken(v),
        )


class _ByRows(Kernel):
    """A kernel of which each process holds some rows."""

    static = ("processes",)
    local: Matrix
    processes: Processes

    def times(self, v: Array) -> Array:
        return self.processes.sum(
            _in_place(self.processes, self.local.times(self.processes.taken(v)))
        )

    def transposed_times(self, u: Array) -> Array:
        return self.processes.sum(self.local.transposed_times(_own(self.processes, u, -2)))

    def sweep(self, v: Array, proxdiv: ProxDiv) -> tuple[Array, Array]:
        processes, power = self.processes, proxdiv.power
        proxdiv = ProxDiv(
            _own(processes, proxdiv.weights), None if power is None else processes.taken(power)
        )
        s, t = self.local.sweep(processes.taken(v), proxdiv)
        both = processes.sum(
            namespace(s).concat([_in_place(processes, s[..., None])[..., 0], t], axis=-1)
        )
        return both[..., : processes.n], both[..., processes.n :]

    def through(self, weights: Array, v: Array) -> Array:
        return self._summed(self.local.through, weights, v)

    def gram(self, left: Array, right: Array) -> Array:
        return self._summed(self.local.gram, left, right)

    def gram_diagonal(self, left: Array, right: Array) -> Array:
        return self._summed(self.local.gram_diagonal, left, right)

    def _summed(self, fn: Callable[[Array, Array], Array], rows: Array, columns: Array) -> Array:
        return self.processes.sum(fn(_own(self.processes, rows), self.processes.taken(columns)))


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
    lib, processes, b = library(g), cost.processes, _own(cost.processes, b)
    mass = lib.total(b)
    own = soft_minima(
        Dense(cost.local, True), _own(processes, g), safe_divide(b, mass), processes.taken(eps)
    )
    own = lib.xp.concat([lib.xp.where(mass > 0, own, 0.0), mass], axis=-1)[..., None, :]
    each = processes.sum(_padded(own, processes.rank, processes.size - processes.rank - 1)).mT
    return soft_minimum(each[..., :-1, :], each[..., -1:, :], eps[..., None])[..., 0]


@drawn_columns.register(Sharded)
def _(
    cost: Sharded, F: Array, G: Array, eps: Array, v: Array, rows: Array, uniforms: Array
) -> Array:
    raise NotImplementedError(
        "sample is not supported for a sharded cost, because each process would draw different "
        "pairs. Draw from the local part of plan."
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
    return cost.processes.gathered(given) if isinstance(cost, Sharded) else given


def presented(cost: Cost, x: Array, *, is_plan: bool = False) -> Array:
    """A result as a distributed array if the cost is sharded, and else as it is."""
    if not isinstance(cost, Sharded):
        return x
    return cost.processes.presented(x, (-1 if cost.flipped else -2) if is_plan else None)
