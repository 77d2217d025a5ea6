"""Inside `shard_map`, an array's type says along which axes of the mesh it varies.

A loop's state must keep its type, and two branches must agree on theirs. So whatever passes through
them is declared to vary wherever anything that they were given does.
"""

from collections.abc import Callable
from typing import ParamSpec, cast

import jax
from jax import lax

from .tree import T

P = ParamSpec("P")
Axes = frozenset[str]


def axes_of(*trees: object) -> Axes:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    return frozenset().union(*map(_own_axes, jax.tree.leaves(trees)))


def _own_axes(x: jax.Array) -> Axes:
    kind = jax.typeof(x)
    return cast(Axes, kind.mat.varying if hasattr(kind, "mat") else kind.vma)  # The name in 0.8.


def varying(axes: Axes, tree: T) -> T:
    if not axes:
        return tree
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _own_axes(x)), to="varying"), tree)


def with_varying_result(axes: Axes, fn: Callable[P, T]) -> Callable[P, T]:
    if not axes:
        return fn
    return lambda *args, **kwargs: varying(axes, fn(*args, **kwargs))
