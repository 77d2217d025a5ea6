"""A metric of the user's own, whose results are input like any other."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from .._arrays import Array, ArrayLike, Device, DType, Library, Sight, library
from .._core.checksum import kept
from .._core.cost import Cost
from .._costs.dense import forbid_faults
from .._costs.streamed import Streamed
from .._errors import Sound, require_matrices
from .convert import convert
from .matrix import admit_entries, require_mendable

# It takes the arrays of the user's library, whose type only the user knows.
UserMetric: TypeAlias = Callable[[Any, Any], ArrayLike]


def by_user_metric(
    x: Array, y: Array, a: Array, b: Array, metric: UserMetric, stream: bool | None
) -> tuple[Cost, Sound]:
    """``stream`` is None where streaming is preferred, but was not asked for."""
    wrapped = Wrapped.beside(x, metric)
    first = x[..., :1, :], y[..., :1, :]
    if stream is not False and library(x).has_hidden_inputs(wrapped.unmended, *first):
        if stream:
            raise ValueError(
                "metric closes over an array that is traced or needs gradients, which a streamed "
                "cost cannot follow. Apply it to the points beforehand, or pass stream=False."
            )
        stream = False
    if stream is False:
        require_matrices(shape := (*x.shape[:-1], y.shape[-2]), x)
        # The metric may have written into a buffer that it uses again.
        return admit_entries(kept(wrapped.unmended(x, y), shape), a, b)
    sound = require_mendable(Streamed(x, y, first[1], wrapped.unmended, False), a, b)
    return Streamed(x, y, first[1], wrapped, False), sound


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """A user's metric, which sees its own library's arrays even when the solver is on the host."""

    fn: UserMetric
    lib: Library
    device: Device
    dtype: DType

    @classmethod
    def beside(cls, x: Array, fn: UserMetric) -> "Wrapped":
        return cls(fn, library(x, Sight.FULL), library(x).device(x), x.dtype)

    def __call__(self, x: Array, y: Array, centre: Array) -> Array:
        """NaN and -inf, which the door found at zero weights only, are forbidden pairs."""
        return forbid_faults(self.unmended(x, y))

    def unmended(self, x: Array, y: Array, centre: Array | None = None) -> Array:
        lib, host = self.lib, library(x)
        if host.name != lib.name:
            like = lib.xp.empty((0,), dtype=self.dtype, device=self.device)
            points = (lib.from_numpy(host.to_numpy(p), like, self.dtype) for p in (x, y))
            return host.from_numpy(lib.to_numpy(self.unmended(*points)), x, x.dtype)
        name, expected = "the metric's result", (*x.shape[:-1], y.shape[-2])
        block = convert({"x": x}, **{name: self.fn(x, y)}).arrays.get(name)
        found = () if block is None else tuple(block.shape)
        if block is None or found != expected:
            raise ValueError(
                f"metric must return shape {expected} for points of shapes {tuple(x.shape)} and "
                f"{tuple(y.shape)}, but returned {found}."
            )
        return block
