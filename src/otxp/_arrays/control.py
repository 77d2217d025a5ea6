"""The contract for control flow: branches, loops and tiles that a compiler can follow too."""

import math
import operator
from collections.abc import Callable
from typing import ParamSpec, Protocol, TypeVar

from .placement import GPU_TILE, Placement
from .tree import T, leaves, tree_map
from .types import Array

# A wait stalls a GPU's queue, while each step past convergence is wasted: four balances the two,
# until a step on a large cost takes far longer than a wait.
STEPS_PER_WAIT = 4
# With fewer rows in a tile, the work on vectors of columns would outweigh that on the tile.
FEWEST_ROWS = 16
# An entry of a tile takes up to eight temporaries in float64. For a small tile, nobody asks.
BYTES_PER_ENTRY, ALWAYS_FITS = 64, 2**20


class Looping(Protocol):
    @property
    def running(self) -> Array: ...


P = ParamSpec("P")
State = TypeVar("State", bound=Looping)
Given = TypeVar("Given")
Rows = TypeVar("Rows")
Joined = TypeVar("Joined", bound=Array | None)
Summed = TypeVar("Summed", bound=Array | None)


class Control(Placement):
    traces = False  # Whether a call may be traced and compiled, so that its values are not known.
    branches = True  # Whether values can choose a branch. If not, `either` always takes the second.

    def is_traced(self, x: Array) -> bool:
        """Whether it stands for the values of many runs of one program."""
        return False

    def known(self, flags: Array) -> bool:
        """Whether all ``flags`` are true. False while tracing, when nobody can tell."""
        return bool(self.xp.all(flags))

    def compiled(self, fn: Callable[P, T], /, *arrays: P.args, **static: P.kwargs) -> T:
        """Call ``fn``, compiled once for these shapes and keywords if the library compiles."""
        return fn(*arrays, **static)

    def loop(self, step: Callable[[Given, State], State], given: Given, state: State) -> State:
        """Apply ``step(given, state)`` while any problem's ``state.running`` (..., 1) is true.

        A step must leave the results of finished problems as they are. All arrays start with the
        batch axes, and ``step`` closes over none, so that finished problems can be dropped.
        Each turn waits for the device, so a cheap step should `repeat` itself.
        """
        while self.xp.any(state.running):
            state = step(given, state)
        return state

    def loop_at_least_once(
        self, step: Callable[[Given, State], State], given: Given, state: State
    ) -> State:
        """`loop` for a state in which all problems run, which spares the first wait."""
        return self.loop(step, given, state if self.traces else step(given, state))

    def steps_per_turn(self, potential: Array) -> int:
        """How many steps on a ``potential`` (..., m) a turn of a `loop` should take."""
        entries = math.prod(potential.shape) * potential.shape[-1]  # The cost has no fewer.
        return STEPS_PER_WAIT if entries <= GPU_TILE else 1

    def when(self, flag: Array | bool, step: Callable[[T], T], state: T) -> T:
        """``step(state)`` if the scalar ``flag`` is true, without computing it otherwise."""
        return step(state) if flag else state

    def either(
        self, flags: Array, yes: Callable[..., T], no: Callable[..., T], *arrays: object
    ) -> T:
        """``yes(*arrays)`` if all ``flags`` hold, along mapped axes too; else ``no(*arrays)``."""
        return (yes if self.known(flags) else no)(*arrays)

    def repeat(self, times: int, step: Callable[[T], T], state: T) -> T:
        """A loop of fixed length, which can be differentiated."""
        for _ in range(times):
            state = step(state)
        return state

    def select(self, flags: Array, new: T, old: T) -> T:
        """Problem by problem, ``new`` where ``flags`` (..., 1) is true and ``old`` elsewhere."""

        def pick(x: Array, y: Array) -> Array:
            if x is y:
                return x
            return self.xp.where(flags if x.ndim == flags.ndim else flags[..., None], x, y)

        return tree_map(pick, new, old)

    def map_rows(
        self, fn: Callable[[Rows, Given], tuple[Joined, Summed]], rows: Rows, shared: Given,
        width: int,
    ) -> tuple[Joined, Summed]:  # fmt: skip
        """``fn(rows, shared)`` by tiles of axis -2, for a ``fn`` that treats each row alone.

        Of its two results, either of which may be None, the first is joined along axis -2 and
        the second is summed. A row takes ``width`` entries of scratch, which a derivative may keep.
        """
        return self._by_tiles(fn, rows, shared, self.rows_per_tile(next(leaves(rows)), width))

    def _by_tiles(
        self, fn: Callable[[Rows, Given], tuple[Joined, Summed]], rows: Rows, shared: Given,
        step: int,
    ) -> tuple[Joined, Summed]:  # fmt: skip
        n = next(leaves(rows)).shape[-2]
        if step >= n:
            return fn(rows, shared)
        joined: Array | None = None
        summed: Array | None = None
        for lo in range(0, n, step):
            span = (..., slice(lo, min(lo + step, n)), slice(None))
            tile, term = fn(tree_map(operator.itemgetter(span), rows), shared)
            summed = term if summed is None else summed + term
            if tile is not None:
                if joined is None:
                    shape = (*tile.shape[:-2], n, tile.shape[-1])
                    joined = self.xp.empty(shape, dtype=tile.dtype, device=self.device(tile))
                joined[span] = tile
        return joined, summed  # type: ignore[return-value]

    def stream_rows(
        self, fn: Callable[[Rows, Given], tuple[Joined, Summed]], rows: Rows, shared: Given,
        width: int,
    ) -> tuple[Joined, Summed]:  # fmt: skip
        """`map_rows` that never holds more than a tile of scratch, in derivatives too.

        A solve and its results must get the same tiles. A matrix product rounds an entry by its
        place in the tile, and at a small eps that would make the plan another than was measured.
        """
        return self.map_rows(fn, rows, shared, width)

    def streamed_tile(self, like: Array) -> int:
        """The entries of a tile of `stream_rows`."""
        return self.tile(like)

    def rows_per_tile(self, rows: Array, width: int) -> int:
        entries, per_row = self.tile(rows), max(1, width * math.prod(rows.shape[:-2]))
        if min(entries, per_row * rows.shape[-2]) > ALWAYS_FITS:
            # By halves, so that a few bytes more or less do not change how products are rounded.
            free = self.free_memory(rows, wanted=entries * BYTES_PER_ENTRY)
            while entries > ALWAYS_FITS and entries * BYTES_PER_ENTRY > free:
                entries //= 2
        return max(FEWEST_ROWS, entries // per_row)
