"""Random numbers, from a seed, a generator or a key."""

import numpy as np

from .._arrays import Array, Host, Shape, library
from .checks import count


def admit_uniforms(size: object, rng: object, a: Array) -> Array:
    """Two uniform numbers for each draw, (..., 2, size), in the widest float beside ``a``."""
    lib, shape = library(a), (*a.shape[:-1], 2, count("size", size, 0))
    numbers = lib.uniforms(rng, shape, a)
    if numbers is None:
        numbers = lib.from_numpy(_on_host(rng, shape, lib.is_traced(a)), a, lib.floats(a)[1])
    return numbers


def _on_host(rng: object, shape: Shape, traced: bool) -> Host:
    if not (rng is None or isinstance(rng, int | np.integer | np.random.Generator)):
        raise TypeError(
            f"rng is a {type(rng).__name__}, but must be an int, a NumPy generator, or a generator "
            "or key of the solution's own library."
        )
    if traced and not isinstance(rng, int | np.integer):
        raise TypeError(
            "While JAX traces, fresh draws need a JAX key for rng: every run would repeat these."
        )
    return np.random.default_rng(rng).random(shape)
