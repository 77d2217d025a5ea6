"""What the array API lacks, as a library without tracing or derivatives provides it.

The other libraries override what they do differently. The docstrings here are the contract.
"""

import itertools
import math
import operator
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat
import numpy as np

from .tree import Array, T, leaves, tree_map

# A wait stalls a GPU's queue, while each step past convergence is wasted: four balances the two.
STEPS_PER_WAIT = 4
# Entries of a tile. On a CPU its temporaries stay in cache; a GPU needs far more to be busy.
CPU_TILE = 2**16
GPU_TILE = 2**25
# With fewer rows in a tile, the work on vectors of columns would outweigh that on the tile.
FEWEST_ROWS = 16

Rule = Callable[[Array, Any], Callable[[Any], Array]]
Tilewise = Callable[[Any, Any], tuple[Array, Array]]


class Slope:
    """What a rule returns for an entrywise function of its first input: slope x factor.

    The derivative then takes no array of the input's size other than itself.
    """

    def __init__(self, slope: Array, factor: Array) -> None:
        self.slope, self.factor = slope, factor

    def __call__(self, inputs: Any) -> Array:
        return self.slope * self.factor * inputs[0]


class Library:
    traces = False  # Whether a call may be traced, so that its values are not known.
    steps_per_wait = STEPS_PER_WAIT
    glances = itertools.count()

    def __init__(self, example: Array) -> None:
        self.xp: Any = array_api_compat.array_namespace(example)
        self.name: str = type(example).__module__.partition(".")[0]

    def __reduce__(self) -> Any:
        from .dispatch import library

        return library, (self.xp.zeros(1),)

    # Placement

    def device(self, x: Array) -> Any:
        """The ``device=`` that puts a new array beside ``x``."""
        return x.device

    def place(self, x: Array) -> Any:
        """The one device that ``x`` is bound to, or None if it follows other arrays."""
        return self.device(x)

    def objection(self, x: Array) -> str | None:
        """Why an array of this library cannot be taken, if it cannot."""
        if array_api_compat.is_dask_array(x):
            return "is a dask array, which is lazy. Pass the result of its method compute."
        if array_api_compat.is_pydata_sparse_array(x):
            return "is a sparse array. Pass a dense one."
        return None

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        """The settings under which our code runs. Infinities are ordinary values there."""
        return np.errstate(all="ignore")

    def memory(self, like: Array) -> float:
        """Bytes of memory on the device, or infinity where the system does not say."""
        if not hasattr(os, "sysconf"):
            return math.inf
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def tile(self, like: Array) -> int:
        return CPU_TILE

    def floats(self, like: Array) -> tuple[Any, Any]:
        """The default and the widest floating dtype on the device."""
        info, device = self.xp.__array_namespace_info__(), self.device(like)
        offered = info.dtypes(device=device, kind="real floating")
        default = info.default_dtypes(device=device)["real floating"]
        return default, offered.get("float64", self.xp.float32)

    def from_numpy(self, x: Any, like: Array, dtype: Any = None) -> Array:
        return self.xp.asarray(x, dtype=dtype, device=self.device(like))

    def to_numpy(self, x: Array) -> Any:
        return np.from_dlpack(x, device="cpu")

    def host_view(self, *arrays: Array) -> list[Any] | None:
        """NumPy views, if the arrays are plain values in host memory. Only the gate asks."""
        return None

    def adopt(self, x: Any) -> Array:
        """The inverse of `host_view`."""
        return x

    def full(self, shape: tuple[int, ...], value: float, like: Array) -> Array:
        return self.xp.full(shape, value, dtype=like.dtype, device=self.device(like))

    def arange(self, n: int, like: Array, dtype: Any = None) -> Array:
        return self.xp.arange(n, dtype=dtype, device=self.device(like))

    def snapshot(self, x: Array) -> Array:
        """A copy that later changes to ``x`` do not reach, though gradients do."""
        return self.xp.asarray(x, copy=True)

    # Arithmetic

    def at_least(self, x: Array, bound: Any) -> Array:
        return self.xp.maximum(x, bound)

    def at_most(self, x: Array, bound: Any) -> Array:
        return self.xp.minimum(x, bound)

    def clip(self, x: Array, low: Any, high: Any) -> Array:
        return self.at_most(self.at_least(x, low), high)  # CuPy's `clip` waits for the device.

    def select(self, flags: Array, new: T, old: T) -> T:
        """Problem by problem, ``new`` where ``flags`` (..., 1) is true and ``old`` elsewhere."""

        def pick(x: Array, y: Array) -> Array:
            return self.xp.where(flags if x.ndim == flags.ndim else flags[..., None], x, y)

        return tree_map(pick, new, old)

    def square(self, x: Array) -> Array:
        """x * x, rounded before it is used, so that every program sums squares alike."""
        return x * x

    def matmul(self, x: Array, y: Array) -> Array:
        """The product at the full precision of the dtype."""
        return x @ y

    def matvec(self, matrix: Array, v: Array) -> Array:
        return self.matmul(matrix, v[..., None])[..., 0]

    def vecmat(self, u: Array, matrix: Array) -> Array:
        return self.matmul(u[..., None, :], matrix)[..., 0, :]

    def total(self, x: Array) -> Array:
        """The sum over the last axis, which is kept."""
        return self.xp.sum(x, axis=-1, keepdims=True)

    def largest(self, x: Array) -> Array:
        """The maximum over the last axis, which is kept."""
        return self.xp.max(x, axis=-1, keepdims=True)

    def squeeze(self, x: Array) -> Array:
        """A number per problem, from (..., 1) to the shape that users see."""
        return x[..., 0]

    def dot(self, x: Array, y: Array) -> Array:
        return self.total(x * y)

    def solve(self, matrix: Array, rhs: Array) -> Array:
        """Solve for a matrix of right-hand sides, without waiting for the device."""
        return self.xp.linalg.solve(matrix, rhs)

    def gather(self, matrix: Array, rows: Array, columns: Array) -> Array:
        """The entries of ``matrix`` (..., n, m) at ``rows`` and ``columns`` (..., k)."""
        xp, rank = self.xp, rows.ndim
        batch = [
            xp.reshape(self.arange(size, rows), (-1,) + (1,) * (rank - axis - 1))
            for axis, size in enumerate(rows.shape[:-1])
        ]
        return matrix[(*batch, rows, columns)]

    def scatter_add(self, index: Array, values: Array, size: int) -> Array:
        """Sum ``values`` (..., k, d) into ``size`` rows, named by ``index`` (..., k)."""
        index, terms = self.to_numpy(index), self.to_numpy(values)
        total = np.zeros((*terms.shape[:-2], size, terms.shape[-1]), terms.dtype)
        np.add.at(total, (*np.indices(index.shape, sparse=True)[:-1], index), terms)
        return self.from_numpy(total, values)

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

    # Control flow

    def known(self, flags: Array) -> bool:
        """Whether all ``flags`` are true. False while tracing, when nobody can tell."""
        return bool(self.xp.all(flags))

    def compiled(self, fn: Callable[..., T], *arrays: Any, **static: Any) -> T:
        """Call ``fn``, compiled once for these shapes and keywords if the library compiles."""
        return fn(*arrays, **static)

    def loop(self, step: Callable[[Any, T], T], given: Any, state: T, *, costly: bool = False) -> T:
        """Apply ``step(given, state)`` while any problem's ``state.running`` (..., 1) is true.

        A step must leave the results of finished problems as they are. All arrays start with the
        batch axes, and ``step`` closes over none, so that finished problems can be dropped.
        Only a ``costly`` step is worth a wait for the device each time.
        """
        while not self.known(~state.running):  # type: ignore[attr-defined]
            for _ in range(1 if costly else self.steps_per_wait):
                state = step(given, state)
        return state

    def when(self, flag: Any, step: Callable[[T], T], state: T) -> T:
        """``step(state)`` if the scalar ``flag`` is true, without computing it otherwise."""
        return step(state) if flag else state

    def either(self, flags: Array, yes: Callable[..., T], no: Callable[..., T], *arrays: Any) -> T:
        """``yes(*arrays)`` if all ``flags`` hold, along mapped axes too; else ``no(*arrays)``."""
        return (yes if self.known(flags) else no)(*arrays)

    def repeat(self, times: int, step: Callable[[T], T], state: T) -> T:
        """A loop of fixed length, which can be differentiated."""
        for _ in range(times):
            state = step(state)
        return state

    def map_rows(self, fn: Tilewise, rows: Any, shared: Any, width: int) -> tuple[Array, Array]:
        """``fn(rows, shared)`` by tiles of axis -2, for a ``fn`` that treats each row alone.

        Of its two results, either of which may be None, the first is joined along axis -2 and
        the second is summed. A row takes ``width`` entries of scratch, which a derivative may keep.
        """
        first = next(leaves(rows))
        n, step = first.shape[-2], self.rows_per_tile(first, width)
        if step >= n:
            return fn(rows, shared)
        joined = summed = None
        for lo in range(0, n, step):
            span = (..., slice(lo, min(lo + step, n)), slice(None))
            tile, term = fn(tree_map(operator.itemgetter(span), rows), shared)
            summed = term if summed is None else summed + term
            if tile is not None:
                if joined is None:
                    shape = (*tile.shape[:-2], n, tile.shape[-1])
                    joined = self.xp.empty(shape, dtype=tile.dtype, device=self.device(tile))
                joined[span] = tile
        return joined, summed

    def stream_rows(self, fn: Tilewise, rows: Any, shared: Any, width: int) -> tuple[Array, Array]:
        """`map_rows` that never holds more than a tile of scratch, in derivatives too."""
        return self.map_rows(fn, rows, shared, width)

    def rows_per_tile(self, rows: Array, width: int) -> int:
        return max(FEWEST_ROWS, self.tile(rows) // max(1, width * math.prod(rows.shape[:-2])))

    # The host

    def report(self, fn: Callable[..., None], *arrays: Array, staged: bool = True) -> None:
        """Show NumPy copies of ``arrays`` to ``fn``. A transformation may add batch axes.

        While tracing, the call is put off until the program runs, or dropped if not ``staged``.
        """
        fn(*map(self.to_numpy, arrays))

    def peek(self, x: Array) -> Any:
        """The values in NumPy, with any mapped axes in front, or None while tracing."""
        seen: list[Any] = []
        self.report(seen.append, x, staged=False)
        return seen[0] if seen else None

    def glance(self, fn: Callable[..., None], *arrays: Array) -> None:
        """`report` from inside a loop, left out at steps where it would add a wait."""
        if next(self.glances) % self.steps_per_wait == 0:
            self.report(fn, *arrays)

    def on_host(self, fn: Callable[..., T], like: T, *arrays: Any) -> T:
        """Run ``fn(*arrays, traced=...)`` in NumPy, for a result of the shapes in ``like``."""
        out = fn(*tree_map(self.to_numpy, arrays), traced=False)
        return tree_map(lambda x, like: self.from_numpy(x, like, like.dtype), out, like)

    # Derivatives

    def is_tracked(self, tree: Any) -> bool:
        """Whether a tape is recording these arrays. A compiler that fuses derivatives says no."""
        return False

    def has_hidden_inputs(self, fn: Callable[..., Array], *arrays: Array) -> bool:
        """Whether ``fn`` closes over something that is traced or differentiated."""
        return False

    def constant(self, tree: T) -> T:
        """The same values, hidden from derivatives."""
        return tree

    def kept_within(self, x: Array, low: Any, high: Any) -> Array:
        """Undo the error that took ``x`` past known bounds, and leave its derivative alone."""
        return self.clip(self.constant(x), low, high) + (x - self.constant(x))

    def in_grad_mode(self, tree: T) -> T:
        """The same values, hidden from derivatives if the caller has switched those off."""
        return tree

    def recording(self) -> AbstractContextManager[Any]:
        """A scope in which derivatives are on, whatever the caller's mode."""
        return np.errstate()

    def opaque(self, fn: Callable[..., T], *arrays: Any, **static: Any) -> T:
        """Call ``fn`` compiled and hidden from derivatives, so that it may `loop`.

        All arrays, in and out, must start with the same batch axes, and ``fn`` must accept more.
        """
        return fn(*arrays, **static)

    def with_derivative(self, rule: Rule, value: Array, inputs: Any) -> Array:
        """Declare the constant ``value`` to be a function of ``inputs``.

        ``rule(value, inputs)`` returns a function whose first derivative at ``inputs`` is the
        wanted one; what it evaluates to does not matter. The rule's own arguments can be
        differentiated, and that yields the higher orders. It must not close over arrays.
        """
        return value

    def unread_matmul(self, x: Array, y: Array) -> Array:
        """`matmul` as the result of a rule's function, which is only differentiated."""
        return self.matmul(x, y)

    def solve_symmetric(
        self,
        apply: Callable[[Any, Array], Array],
        solver: Callable[[Any, Array], Array],
        system: Any,
        rhs: Array,
    ) -> Array:
        """``solver(system, rhs)``, differentiable as the inverse of ``apply(system, .)``."""
        return solver(system, rhs)
