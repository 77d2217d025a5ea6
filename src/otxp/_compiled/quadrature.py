"""The quadrature's nodes, found once for each count of targets rather than at every call."""

import functools
import inspect

import numpy as np

from .._backend import Array, Host
from .._ranking.quadrature import gauss_targets

# Enough for every length of a ragged batch of a thousand values, in about a megabyte.
REMEMBERED = 1024


def remembered_targets(count: Array, *, nodes: int) -> tuple[Array, Array] | None:
    counts = np.asarray(count)
    if not counts.size:
        return None
    rules = np.array([_rule(number, nodes) for number in counts.ravel().tolist()], counts.dtype)
    shape = (*counts.shape[:-1], nodes)
    return rules[:, 0].reshape(shape), rules[:, 1].reshape(shape)


@functools.lru_cache(REMEMBERED)
def _rule(count: float, nodes: int) -> Host:
    return np.array(inspect.unwrap(gauss_targets)(np.array([count]), nodes=nodes))
