"""NumPy: there is no device to wait for, so looking at values is free and can save work."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import cast

import numpy as np

from .base import FEWEST_ROWS, Given, Joined, Library, Rows, State, Summed, flat_places
from .tree import T, leaves, tree_map
from .types import Array, DType, Host, Namespace, Shape

# Comparing all pairs of a row takes as long as a call of `np.searchsorted` at about this many.
FEW_COMPARISONS = 2**12
# `min` has a fixed cost for each row, and `argmin` has next to none. With many short rows, finding
# the entries and then taking them is 3 to 6 times as fast. Both find a NaN.
SHORT_ROW, MANY_ROWS = 128, 256
# The same fixed cost falls on each column of a transposed matrix. Up to this length a copy pays.
SHORT_COLUMN = 24

# A loop goes on with the running problems alone once they are this share of its batch. Copying
# them out takes about as long as a step.
COMPACT_AT = 0.6
# In a batch of fewer problems than this, the copy's fixed cost outweighs the saving.
FEWEST_TO_COMPACT = 8

# The tile size and the batch size by which `stream_rows` cuts, where they are not NumPy's own. A
# solve and its results must cut alike, also while NumPy works on views of torch's tensors or on the
# running part of a batch.
_STREAMING: ContextVar[tuple[int, int]] = ContextVar("streaming", default=(0, 0))


@contextlib.contextmanager
def streaming_as(*, tile: int = 0, problems: int = 0) -> Iterator[None]:
    """Cut streamed rows as for this tile size, and for a batch of at least so many problems."""
    outer_tile, outer_problems = _STREAMING.get()
    token = _STREAMING.set((tile or outer_tile, max(problems, outer_problems)))
    try:
        yield
    finally:
        _STREAMING.reset(token)


def _has_many_short_rows(x: Host) -> bool:
    length = x.shape[-1]
    return x.size >= MANY_ROWS * length and 1 < length <= SHORT_ROW and x.flags.c_contiguous


class NumPy(Library):
    def __init__(self, example: Array) -> None:
        self.xp, self.name = cast(Namespace, np), "numpy"  # It follows the standard as it is.

    def floats(self, like: Host) -> tuple[DType, DType]:
        return np.float64, np.float64

    def to_numpy(self, x: Host) -> Host:
        return np.asarray(x)

    def snapshot(self, x: Host) -> Host:
        return np.array(x)

    # On small problems, the wrappers of functions such as `sum` take longer than their work.
    def full(self, shape: Shape, value: float, like: Host) -> Host:
        out = np.zeros(shape, like.dtype)  # Pages that stay 0 are never touched.
        if value:
            out.fill(value)
        return out

    def stack(self, arrays: list[Host], axis: int = 0) -> Host:
        if axis in (0, -1 - arrays[0].ndim):
            return np.array(arrays)
        return np.stack(arrays, axis=axis)

    def total(self, x: Host) -> Host:
        return np.add.reduce(x, axis=-1, keepdims=True)

    def at_least(self, x: Host, bound: Host | float) -> Host:
        if isinstance(bound, float) and getattr(x, "size", 0) > FEW_COMPARISONS:
            return x.clip(bound, math.inf)  # With a number, this is four times as fast.
        return np.maximum(x, bound)

    def clip(self, x: Host, low: Host | float, high: Host | float) -> Host:
        return x.clip(low, high)

    def bounded_exp(self, x: Host, bound: float) -> Host:
        return np.exp(x.clip(-bound, bound, out=x), out=x)

    def dot(self, x: Host, y: Host) -> Host:
        return np.vecdot(x, y)[..., None]

    def largest(self, x: Host) -> Array:
        if x.ndim > 1 and _has_many_short_rows(x):
            return self.take(x, x.argmax(axis=-1, keepdims=True))
        return np.maximum.reduce(x, axis=-1, keepdims=True)

    def least(self, x: Host) -> Array:
        if x.ndim > 1 and _has_many_short_rows(x):
            return self.take(x, x.argmin(axis=-1, keepdims=True))
        if x.ndim > 1 and x.shape[-2] <= SHORT_COLUMN < x.shape[-1] and _has_many_short_rows(x.mT):
            x = np.ascontiguousarray(x)
        return np.minimum.reduce(x, axis=-1, keepdims=True)

    def searchsorted(self, rising: Host, values: Host) -> Array:
        if rising.ndim == 1:
            return rising.searchsorted(values)
        if rising.shape[-1] * values.shape[-1] <= FEW_COMPARISONS:
            return super().searchsorted(rising, values)
        return np.vectorize(np.searchsorted, [np.intp], signature="(n),(k)->(k)")(rising, values)

    def take(self, x: Host, index: Host) -> Array:
        if x.shape[:-1] != index.shape[:-1] or not x.flags.c_contiguous:
            return super().take(x, index)
        # Taking from a flat array is several times as fast.
        return x.take(flat_places(index, x.shape[-1])).reshape(index.shape)

    def smallest(self, x: Host, k: int) -> Host:
        return np.argpartition(x, k - 1, axis=-1)[..., :k]

    def known(self, flags: Host) -> bool:
        return bool(np.count_nonzero(flags) == flags.size)

    def select(self, flags: Host, new: T, old: T) -> T:
        return new if self.known(flags) else super().select(flags, new, old)

    def steps_per_turn(self, potential: Host) -> int:
        return 1

    def streamed_tile(self, like: Host) -> int:
        return _STREAMING.get()[0] or self.tile(like)

    def stream_rows(
        self, fn: Callable[[Rows, Given], tuple[Joined, Summed]], rows: Rows, shared: Given,
        width: int,
    ) -> tuple[Joined, Summed]:  # fmt: skip
        first = np.asarray(next(leaves(rows)))
        per_row = width * max(_STREAMING.get()[1], math.prod(first.shape[:-2]))
        step = max(FEWEST_ROWS, self.streamed_tile(first) // max(per_row, 1))
        return self._by_tiles(fn, rows, shared, step)

    def loop(self, step: Callable[[Given, State], State], given: Given, state: State) -> State:
        size = np.asarray(state.running).size
        while running := np.count_nonzero(np.asarray(state.running)):
            if size >= FEWEST_TO_COMPACT and running <= COMPACT_AT * size:
                with streaming_as(problems=size):
                    return self._loop_on_part(step, given, state)
            state = step(given, state)
        return state

    def _loop_on_part(
        self, step: Callable[[Given, State], State], given: Given, state: State
    ) -> State:
        """Copy out the running problems, finish those, and write them back."""
        chosen = np.nonzero(np.asarray(state.running)[..., 0])

        def take(x: object) -> object:
            return x[chosen] if isinstance(x, np.ndarray) else x

        def put(whole: object, part: Host) -> Host:
            if not isinstance(whole, np.ndarray):
                return part
            whole = whole.copy()
            whole[chosen] = part
            return whole

        return tree_map(put, state, self.loop(step, *tree_map(take, (given, state))))
