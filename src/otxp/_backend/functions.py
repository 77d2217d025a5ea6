"""Helpers that are written once for every library, on the array API and on `Library`."""

import functools
from collections.abc import Callable
from typing import cast

import numpy as np

from .base import Given, P, State
from .dispatch import is_foreign, library, namespace
from .tree import T, leaves, tree_map
from .types import Array, DType


def ulp(x: Array) -> float:
    """The relative spacing of ``x``'s dtype; 0 for integers, which are exact."""
    return library(x).ulp(x.dtype)


def recast(tree: T, old: DType, new: DType) -> T:
    """The tree with its arrays of the dtype ``old`` in the dtype ``new``."""
    return tree_map(
        lambda x: namespace(x).astype(x, new, copy=False) if x.dtype == old else x, tree
    )


def arange(n: int, like: Array, dtype: DType = None) -> Array:
    """0 to n - 1 on the device of ``like``, as integers unless ``dtype`` says otherwise."""
    lib = library(like)
    return lib.xp.arange(n, dtype=dtype, device=lib.device(like))


def eye(n: int, like: Array) -> Array:
    """The identity matrix with the dtype and the device of ``like``."""
    lib = library(like)
    return lib.xp.eye(n, dtype=like.dtype, device=lib.device(like))


def squeeze(x: Array) -> Array:
    """A number per problem, from (..., 1) to the shape that users see.

    For a single problem NumPy gives a scalar, as its own reductions do.
    """
    return x[..., 0][()] if isinstance(x, np.ndarray) else x[..., 0]


def matvec(matrix: Array, v: Array) -> Array:
    """``matrix`` (..., n, m) times the vector ``v`` (..., m)."""
    if isinstance(v, np.ndarray) and v.ndim == 1:  # Spares a small problem two views.
        return matrix @ v
    return library(v).matmul(matrix, v[..., None])[..., 0]


def vecmat(u: Array, matrix: Array) -> Array:
    """The vector ``u`` (..., n) times ``matrix`` (..., n, m)."""
    if isinstance(u, np.ndarray) and u.ndim == 1:
        return cast(Array, u @ matrix)
    return library(u).matmul(u[..., None, :], matrix)[..., 0, :]


def rows_at(matrix: Array, rows: Array) -> Array:
    """The ``rows`` (..., k) of ``matrix`` (..., n, m)."""
    if isinstance(rows, np.ndarray) and rows.ndim == 1:  # Copies whole rows, not single entries.
        return matrix[rows]
    return namespace(rows).take_along_axis(matrix, rows[..., None], axis=-2)


def entries_at(matrix: Array, rows: Array, columns: Array) -> Array:
    """The entries of ``matrix`` (..., n, m) at ``rows`` and ``columns`` (..., k)."""
    batch = [
        namespace(rows).reshape(arange(size, rows), (-1,) + (1,) * (rows.ndim - axis - 1))
        for axis, size in enumerate(rows.shape[:-1])
    ]
    return matrix[(*batch, rows, columns)]


def kept_within(x: Array, low: Array | float, high: Array | float) -> Array:
    """Clip away the rounding that took ``x`` past known bounds, and leave its derivative alone."""
    lib = library(x)
    return lib.clip(lib.constant(x), low, high) + (x - lib.constant(x))


def may_differentiate(tree: object) -> bool:
    """Whether anybody can ask for a derivative with respect to these arrays."""
    like = next(filter(is_foreign, leaves(tree)), None)
    return like is not None and (library(like).traces or library(like).is_tracked(tree))


def loop_at_least_once(step: Callable[[Given, State], State], given: Given, state: State) -> State:
    """`Library.loop` for a state in which all problems run. That spares a wait for the device."""
    lib = library(next(leaves((given, state))))
    return lib.loop(step, given, state if lib.traces else step(given, state))


def compiled(fn: Callable[P, T]) -> Callable[P, T]:
    """Make every call go through `Library.compiled`. A compiler then also traces it only once."""

    @functools.wraps(fn)
    def call(*arrays: P.args, **static: P.kwargs) -> T:
        return library(next(leaves(arrays))).compiled(fn, *arrays, **static)

    return call
