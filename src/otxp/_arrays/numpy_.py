"""NumPy: there is no device to wait for, so looking at values is free and can save work."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .eager import Library
from .tree import Array, T, tree_map

# A loop goes on with the running problems alone once they are this share of its batch. Copying
# them out takes about as long as a step.
COMPACT_AT = 0.6
# In a batch of fewer problems than this, the copy's fixed cost outweighs the saving.
FEWEST_TO_COMPACT = 8


class NumPy(Library):
    steps_per_wait = 1

    def __init__(self, example: Array) -> None:
        self.xp, self.name = np, "numpy"  # It follows the standard without a wrapper.

    def floats(self, like: Array) -> tuple[Any, Any]:
        return np.float64, np.float64

    def to_numpy(self, x: Array) -> Any:
        return np.asarray(x)

    # On small problems, the wrappers of `sum` and `max` take longer than their work.
    def total(self, x: Array) -> Array:
        return np.add.reduce(x, axis=-1, keepdims=True)

    def dot(self, x: Array, y: Array) -> Array:
        return np.vecdot(x, y)[..., None]

    def largest(self, x: Array) -> Array:
        return np.maximum.reduce(x, axis=-1, keepdims=True)

    def squeeze(self, x: Array) -> Array:
        return x[..., 0][()]  # A scalar, as NumPy's own reductions give.

    def known(self, flags: Array) -> bool:
        return bool(np.count_nonzero(flags) == flags.size)

    def select(self, flags: Array, new: T, old: T) -> T:
        return new if self.known(flags) else super().select(flags, new, old)

    def loop(
        self, step: Callable[[Any, T], T], given: Any, state: Any, *, costly: bool = False
    ) -> Any:
        size = state.running.size
        while running := np.count_nonzero(state.running):
            if size >= FEWEST_TO_COMPACT and running <= COMPACT_AT * size:
                return self._loop_on_part(step, given, state)
            state = step(given, state)
        return state

    def _loop_on_part(self, step: Callable[[Any, T], T], given: Any, state: Any) -> Any:
        chosen = np.nonzero(state.running[..., 0])

        def take(x: Any) -> Any:
            return x[chosen] if isinstance(x, np.ndarray) else x

        def put(whole: Any, part: Any) -> Any:
            if not isinstance(whole, np.ndarray):
                return part
            whole = whole.copy()
            whole[chosen] = part
            return whole

        return tree_map(put, state, self.loop(step, *tree_map(take, (given, state))))
