"""The made-up input of the kernels' self-tests."""

import numpy as np

from ..._backend import Array, library

# Enough for several runs of tiles in each row, the last of them cut short.
POINTS = 2512


def sample_cloud(like: Array, dimension: int) -> tuple[Array, Array, Array, Array]:
    """Two clouds within the unit ball, a vector of small numbers for either, and an eps."""
    rng = np.random.default_rng(0)
    x, y = rng.random((2, POINTS, dimension)) / dimension**0.5
    drawn = x, y, rng.random(POINTS) / 20, np.full(1, 0.02)
    x, y, vector, eps = (library(like).from_numpy(part, like, like.dtype) for part in drawn)
    return x, y, vector, eps
