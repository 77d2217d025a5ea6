"""`Library`: what array libraries do differently, in four parts.

`Placement` says where arrays are, `Control` has the loops and branches that a compiler can follow,
`Derivatives` hides values from derivatives or gives them a rule, and `Library` adds arithmetic that
the standard's way would make slow, inexact or blocking on some library.

The methods here serve a library that neither traces nor differentiates, such as array-api-strict.
Their docstrings say what an override must do. An argument ``like`` is any array on the device.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, ParamSpec, Protocol, Self, TypeAlias, TypeVar

import array_api_compat
import numpy as np

from . import memory
from .tree import T, leaves, tree_map
from .types import Array, Device, DType, Host, Namespace, Shape

# Entries of a tile. On a CPU its temporaries stay in cache; a GPU needs far more to be busy.
CPU_TILE = 2**16
GPU_TILE = 2**26


class Processes(ABC):
    """Processes that each hold some rows of one matrix, and make the same calls in the same order.

    An array is either replicated, and then equal in all processes, as its gradient is; or it is
    local to each. Derivatives are right only if `taken` is the one way from replicated to local.
    """

    size: int
    rank: int
    n: int  # The rows of the whole matrix.
    rows: slice  # Those of this process.

    @abstractmethod
    def taken(self, common: Array) -> Array:
        """A replicated array, for local work. Its gradient is summed over the processes."""

    @abstractmethod
    def sum(self, own: Array) -> Array:
        """The replicated sum of a local array over the processes, by one all-reduce."""

    @abstractmethod
    def least(self, own: Array) -> Array:
        """The replicated minimum, without a derivative."""

    @abstractmethod
    def local(self, matrix: Array) -> Array:
        """This process's rows of the user's matrix, as a plain array."""

    @abstractmethod
    def gathered(self, given: object) -> object:
        """Any other argument of the user's, with its distributed arrays replicated."""

    @abstractmethod
    def presented(self, x: Array, axis: int | None) -> Array:
        """A distributed array for the user. ``x`` is replicated, or the local part of ``axis``."""


class Placement:
    """Where arrays are: their device, its memory, and the way to the host and back."""

    xp: Namespace
    checks = True  # False in a call with check=False, where `report` shows nothing.

    def device(self, x: Array) -> Device:
        """The ``device=`` that puts a new array beside ``x``."""
        return x.device

    def place(self, x: Array) -> Device:
        """The one device that ``x`` is bound to, or None if it follows other arrays."""
        return self.device(x)

    def why_refused(self, x: Array) -> str | None:
        """Why otxp cannot take this array, in words that follow its name; or None if it can."""
        if array_api_compat.is_dask_array(x):
            return "is a dask array, which is lazy. Pass the result of its method compute."
        if array_api_compat.is_pydata_sparse_array(x):
            return "is a sparse array. Pass a dense one, or for a cost its parts in otxp.Sparse."
        return None

    def processes(self, matrix: Array) -> Processes | None:
        """The processes over which the matrix's rows are sharded, or None if it is all here."""
        return None

    def scope(self, like: Array) -> AbstractContextManager[object]:
        """The settings under which our code runs. Infinities are ordinary values there."""
        return np.errstate(all="ignore")

    def memory(self, like: Array) -> float:
        """Bytes of memory on the device, or infinity where the system does not say."""
        return memory.total_memory()

    def is_in_host_memory(self, like: Array) -> bool:
        """Whether the array is in RAM. There, running out kills the process rather than raising."""
        return True

    def _free_memory(self, like: Array, *, wanted: float) -> float:
        """Bytes that can still be had on the device. Counting may stop at ``wanted``."""
        return self.memory(like)

    def tile(self, like: Array) -> int:
        """How many entries an operation should work on at once, if there is room."""
        return CPU_TILE

    def floats(self, like: Array) -> tuple[DType, DType]:
        """The default and the widest floating dtype on the device."""
        info, device = self.xp.__array_namespace_info__(), self.device(like)
        offered = info.dtypes(device=device, kind="real floating")
        default = info.default_dtypes(device=device)["real floating"]
        return default, offered.get("float64", self.xp.float32)

    def bulk_float(self, like: Array) -> DType:
        """The widest float for work on whole matrices. Many GPUs are 64 times slower in float64."""
        return self.floats(like)[1]

    def allows_ragged(self, like: Array) -> bool:
        """Whether float64 work with shapes that depend on values can run on this device."""
        return bool(self.floats(like)[1] == self.xp.float64)

    def full(self, shape: Shape, value: float, like: Array) -> Array:
        return self.xp.full(shape, value, dtype=like.dtype, device=self.device(like))

    def snapshot(self, x: Array) -> Array:
        """A copy that later changes to ``x`` do not reach, though gradients do."""
        return self.xp.asarray(x, copy=True)

    def bits(self, x: Array) -> Array:
        """The bits of floats, as signed integers of the same size."""
        floats = self.to_numpy(x)
        return self.from_numpy(floats.view(f"i{floats.itemsize}"), x)

    def from_numpy(self, x: Host, like: Array, dtype: DType = None) -> Array:
        return self.xp.asarray(x, dtype=dtype, device=self.device(like))

    def to_numpy(self, x: Array) -> Host:
        return np.from_dlpack(x, device="cpu")  # type: ignore[arg-type]

    def host_view(self, *arrays: Array, detach: bool = False) -> list[Host] | None:
        """NumPy views, if the arrays are plain values in host memory, or are once detached."""
        return None

    def takes_triton(self, *arrays: Array) -> bool:
        """Whether the arrays are plain values on a device that runs our Triton programs."""
        return False

    def report(self, fn: Callable[..., None], *arrays: Array, staged: bool = True) -> None:
        """Call ``fn`` on the ``arrays`` in NumPy. Under `vmap` they get the mapped axes in front.

        While tracing, the call is made when the program runs, or never if not ``staged``.
        """
        fn(*map(self.to_numpy, arrays))

    def try_to_warn(self, warn: Callable[..., None], *arrays: Array) -> Array | bool:
        """`report`, unless the program must do without the host. Return whether it is called.

        A traced program learns that only when it is compiled, so there the answer is an array.
        """
        self.report(warn, *arrays)
        return True

    def peek(self, x: Array) -> Host | None:
        """The values in NumPy, with any mapped axes in front, or None while tracing."""
        seen: list[Host] = []
        self.report(seen.append, x, staged=False)
        return seen[0] if seen else None

    def on_host(self, fn: Callable[..., object], like: Callable[[], T], *arrays: object) -> T:
        """Run ``fn(*arrays, traced=...)`` in NumPy. ``like()`` gives the shapes of the result."""
        out = fn(*tree_map(self.to_numpy, arrays), traced=False)
        return tree_map(lambda like, x: self.from_numpy(x, like, like.dtype), like(), out)


# Testing for convergence makes the host wait for a GPU, while each step past convergence is wasted.
# Four steps between tests balance the two, unless the cost is so large that a step dwarfs a wait.
STEPS_PER_WAIT = 4
# With fewer rows in a tile, the work on vectors of columns would outweigh that on the tile.
FEWEST_ROWS = 16
# An entry of a tile takes up to eight temporaries in float64. A tile of up to ALWAYS_FITS entries
# is used without asking how much memory is free.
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
    """Branches, loops and tiles, in forms that a compiler can follow too."""

    traces = False  # Whether a call may be traced and compiled, so that its values are not known.
    branches = True  # Whether values can choose a branch. If not, `either` always takes the second.

    def is_traced(self, x: Array) -> bool:
        """Whether a program is being traced, so that work on ``x`` gives no values now."""
        return False

    def known(self, flags: Array) -> bool:
        """Whether all ``flags`` are true. It is False while tracing, as that is unknown."""
        return bool(self.xp.all(flags))

    def known_without_wait(self, flags: Array) -> bool:
        """`known`, but False on a device. It is for shortcuts that save only a few operations."""
        return not self.traces and self.is_in_host_memory(flags) and self.known(flags)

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

    def scan(
        self, step: Callable[[T, Given], T], state: T, items: tuple[Given, ...]
    ) -> tuple[T, ...]:
        """The state after each of ``items``. If they have one shape, a compiler sees one step."""
        return tuple(itertools.accumulate(items, step, initial=state))[1:]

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
        return self._by_tiles(fn, rows, shared, self._rows_per_tile(next(leaves(rows)), width))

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
        place in the tile, and at a small eps the plan would differ from the one that converged.
        """
        return self.map_rows(fn, rows, shared, width)

    def streamed_tile(self, like: Array) -> int:
        """The entries of a tile of `stream_rows`."""
        return self.tile(like)

    def _rows_per_tile(self, rows: Array, width: int) -> int:
        """How many rows of ``width`` entries each fit in a tile, and in the free memory."""
        entries, per_row = self.tile(rows), max(1, width * math.prod(rows.shape[:-2]))
        if min(entries, per_row * rows.shape[-2]) > ALWAYS_FITS:
            # The size is halved rather than fitted, so that a few free bytes more or less do not
            # change the tiles, and with them the rounding of products.
            free = self._free_memory(rows, wanted=entries * BYTES_PER_ENTRY)
            while entries > ALWAYS_FITS and entries * BYTES_PER_ENTRY > free:
                entries //= 2
        return max(FEWEST_ROWS, entries // per_row)


Inputs = TypeVar("Inputs")
Rule: TypeAlias = Callable[[Array, Inputs], Callable[[Inputs], Array]]


class Shortcut(NamedTuple):
    """A hand-written backward pass: from a cotangent to the gradients of some of a rule's inputs.

    It is used only for a first derivative that asks for no other inputs, so it may work in place.
    """

    inputs: tuple[Array, ...]
    gradients: Callable[[Array], tuple[Array, ...]]


@dataclasses.dataclass
class Local(Generic[Inputs]):
    """What a rule returns if it has a `Shortcut` beside its function."""

    fn: Callable[[Inputs], Array]
    shortcut: Shortcut | None

    def __call__(self, inputs: Inputs) -> Array:
        return self.fn(inputs)


class Derivatives:
    """Hiding values from derivatives, and giving a value a rule for its derivative."""

    def is_tracked(self, tree: object) -> bool:
        """Whether autograd is recording these arrays. On JAX, which has no tape, it is False."""
        return False

    def has_hidden_inputs(self, fn: Callable[..., Array], *arrays: Array) -> bool:
        """Whether ``fn`` closes over something that is traced or differentiated."""
        return False

    def constant(self, tree: T) -> T:
        """The same values, hidden from derivatives."""
        return tree

    def for_later_derivatives(self, x: Array) -> Array:
        """``x``, made to require a gradient if it goes into an exported program."""
        return x

    def in_grad_mode(self, tree: T) -> T:
        """The same values, hidden from derivatives if the caller has switched those off."""
        return tree

    def recording(self) -> AbstractContextManager[object]:
        """A scope in which derivatives are on, whatever the caller's mode."""
        return contextlib.nullcontext()

    def detached(self, fn: Callable[P, T], /, *arrays: P.args, **static: P.kwargs) -> T:
        """Call ``fn`` compiled and hidden from derivatives, so that it may `loop`.

        All arrays, in and out, must start with the same batch axes, and ``fn`` must accept more.
        """
        return fn(*arrays, **static)

    def with_derivative(
        self, rule: Rule[Inputs], value: Array, inputs: Inputs,
        formula: Callable[[Inputs], Array] | None = None, writable: bool = False,
    ) -> Array:  # fmt: skip
        """Declare the constant ``value`` to be a function of ``inputs``.

        ``rule(value, inputs)`` returns a function whose first derivative at ``inputs`` is the
        wanted one; what it evaluates to does not matter. The rule's own arguments can be
        differentiated, and that yields the higher orders. It must not close over arrays.

        torch's forward mode and exported programs follow no rule, and need the value's ``formula``.
        A result that is ``writable`` is not kept, so its rule gets a stand-in for it.
        """
        return value

    def if_differentiated(
        self, fn: Callable[[Inputs], T], arrays: object, inputs: Inputs, otherwise: T
    ) -> T:
        """The constant ``fn(inputs)`` if ``arrays`` are differentiated, and else ``otherwise``."""
        return fn(self.constant(inputs)) if self.is_tracked(arrays) else otherwise

    def takes_shortcuts(self, tree: object) -> bool:
        """Whether a plain tape is recording these arrays, whose gradients a `Shortcut` can give."""
        return False

    def stamp(self, x: Array) -> tuple[int, int] | None:
        """The address of ``x`` and its count of in-place changes, if the library keeps one."""
        return None

    def recomputed(
        self, fn: Callable[[Inputs], tuple[Array, T]], inputs: Inputs
    ) -> tuple[Array, T]:
        """``fn(inputs)``, a value and constants, checkpointed: a derivative computes it again."""
        return fn(inputs)

    def solve_linear(
        self,
        apply: Callable[[Inputs, Array], Array],
        solver: Callable[[Inputs, Array], Array],
        system: Inputs,
        rhs: Array,
        transposed: Callable[[Inputs, Array], Array] | None = None,
    ) -> Array:
        """``solver(system, rhs)``, differentiable as the inverse of ``apply(system, .)``.

        That map must be symmetric, unless there is a solver for the ``transposed`` one.
        """
        return solver(system, rhs)


def flat_places(index: Host, size: int) -> Host:
    """``index`` (..., k) as places in a flattened array (..., size)."""
    count = math.prod(index.shape[:-1])
    if count != 1:
        index = index + size * np.arange(count).reshape(*index.shape[:-1], 1)
    return index.reshape(-1)


class Library(Control, Derivatives):
    """One array library. `xp` is its array API namespace."""

    def __init__(self, example: Array) -> None:
        self.xp = array_api_compat.array_namespace(example)
        self.name = type(example).__module__.partition(".")[0]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @functools.cache  # noqa: B019 (A library lives as long as the process.)
    def ulp(self, dtype: DType) -> float:
        """The relative spacing of a dtype; 0 for integers, which are exact."""
        return float(self.xp.finfo(dtype).eps) if self.xp.isdtype(dtype, "real floating") else 0.0

    def at_least(self, x: Array, bound: Array | float) -> Array:
        return self.xp.maximum(x, bound)  # type: ignore[arg-type]

    def at_most(self, x: Array, bound: Array | float) -> Array:
        return self.xp.minimum(x, bound)  # type: ignore[arg-type]

    def clip(self, x: Array, low: Array | float, high: Array | float) -> Array:
        return self.at_most(self.at_least(x, low), high)  # CuPy's `clip` waits for the device.

    def bounded_exp(self, x: Array, bound: float) -> Array:
        """exp of x clipped to +-bound. It may overwrite x, and has no derivative."""
        return self.xp.exp(self.clip(x, -bound, bound))

    def stack(self, arrays: list[Array], axis: int = 0) -> Array:
        """`xp.stack` for many arrays of one shape and dtype, with no copy from the host."""
        return self.xp.stack(arrays, axis=axis)

    def square(self, x: Array) -> Array:
        """x * x, rounded before it is used, so that every program sums squares alike."""
        return x * x

    def matmul(self, x: Array, y: Array) -> Array:
        """The product at the full precision of the dtype."""
        return x @ y

    def unread_matmul(self, x: Array, y: Array) -> Array:
        """`matmul` for a rule's function, of which only the derivative is used, not the value."""
        return self.matmul(x, y)

    def total(self, x: Array) -> Array:
        """The sum over the last axis, which is kept."""
        return self.xp.sum(x, axis=-1, keepdims=True)

    def largest(self, x: Array) -> Array:
        """The maximum over the last axis, which is kept."""
        return self.xp.max(x, axis=-1, keepdims=True)

    def least(self, x: Array) -> Array:
        """The minimum over the last axis, which is kept."""
        return self.xp.min(x, axis=-1, keepdims=True)

    def dot(self, x: Array, y: Array) -> Array:
        return self.total(x * y)

    def scatter_add(self, index: Array, values: Array, size: int) -> Array:
        """Sum ``values`` (..., k, d) into ``size`` rows, named by ``index`` (..., k)."""
        places, terms = self.to_numpy(index), self.to_numpy(values)
        total = np.zeros((*terms.shape[:-2], size, terms.shape[-1]), terms.dtype)
        if terms.shape[-1] == 1 and places.shape == terms.shape[:-1]:  # Ten times as fast.
            np.add.at(total.reshape(-1), flat_places(places, size), terms.reshape(-1))
        else:
            np.add.at(total, (*np.indices(index.shape, sparse=True)[:-1], places), terms)
        return self.from_numpy(total, values)

    def scatter_add_in_rows(self, index: Array, values: Array) -> Array:
        """Add each value to the place ``index`` of its row. Both have the shape of the result."""
        return self.scatter_add(index, values[..., None], values.shape[-1])[..., 0]

    def scatter_min(self, index: Array, values: Array, size: int, initial: float) -> Array:
        """The least of ``initial`` and the ``values`` (..., k) at each of ``size`` places.

        ``index`` has the shape of ``values``, which are floats or int32.
        """
        places, terms = self.to_numpy(index), self.to_numpy(values)
        least = np.full((*terms.shape[:-1], size), initial, terms.dtype)
        np.minimum.at(least.reshape(-1), flat_places(places, size), terms.reshape(-1))
        return self.from_numpy(least, values)

    def take(self, x: Array, index: Array) -> Array:
        """The entries of each row of ``x`` at ``index``, which has its batch and is >= 0."""
        return self.xp.take_along_axis(x, index, axis=-1)

    def searchsorted(self, rising: Array, values: Array) -> Array:
        """For each of ``values`` (..., k), how many entries of its row of ``rising`` are less."""

        def count(values: Array, rising: Array) -> tuple[Array, None]:
            return self.xp.count_nonzero(rising < values, axis=-1, keepdims=True), None

        width = rising.shape[-1]
        return self.map_rows(count, values[..., None], rising[..., None, :], width)[0][..., 0]

    def ordered(self, x: Array) -> Array:
        """Each row of floats sorted, without a derivative. NaN may stand at either end."""
        return self.xp.sort(x, axis=-1, stable=False)

    def smallest(self, x: Array, k: int) -> Array:
        """The places of the k least entries of each row, in any order."""
        return self.xp.argsort(x, axis=-1)[..., :k]

    def uniforms(self, rng: object, shape: Shape, like: Array) -> Array | None:
        """Numbers from [0, 1) in the widest float, if ``rng`` is a generator of this library.

        ``rng=None`` counts as that for torch, which has a default generator. For any other ``rng``
        the result is None.
        """
        return None

    def between_all(self, fn: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
        """The matrix fn(x_i, y_j), for a ``fn`` of points (..., d) that broadcast."""

        def tile(x: Array, y: Array) -> tuple[Array, None]:
            return fn(x[..., :, None, :], y[..., None, :, :]), None

        return self.stream_rows(tile, x, y, y.shape[-2] * y.shape[-1])[0]

    def recompute_below(
        self, matrix: Array, least: Array, fn: Callable[[Array, Array], Array], x: Array, y: Array
    ) -> Array:
        """``matrix`` (..., n, m) with fn(x_i, y_j) for its entries below ``least`` (..., n, 1).

        ``fn`` takes points (..., d) that broadcast. The matrix may be overwritten, and the time
        taken follows the number of such entries. It has no derivative.
        """
        xp, (n, m), d = self.xp, matrix.shape[-2:], x.shape[-1]
        if not xp.any(xp.min(matrix, axis=-1, keepdims=True) < least):
            return matrix
        low = matrix < least
        places = xp.nonzero(xp.reshape(low, (-1,)))[0]
        x, y = (xp.reshape(p, (-1, d)) for p in (x, y))
        values, count, step = [], places.shape[0], 1 + self.tile(x) // d
        for lo in range(0, count, step):
            some = places[lo : min(lo + step, count)]
            rows, columns = some // m, some // (n * m) * m + some % m
            values.append(fn(xp.take(x, rows, axis=0), xp.take(y, columns, axis=0)))
        matrix[low] = xp.concat(values)
        return matrix
