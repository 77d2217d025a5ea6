"""Fill numba's cache, by public calls on made-up input that is large enough to use numba."""

import functools
import sys
from collections.abc import Callable, Iterator

import numpy as np

from .._api.costs import PointCloud, Sparse
from .._api.distances import pairwise_wasserstein_distance
from .._api.exact import assign, certify, emd
from .._api.ranking import soft_rank
from .._api.sinkhorn import sinkhorn
from .._backend import Host

BAR_WIDTH = 30


def precompile(*, progress: bool = True) -> None:
    """Compile all of otxp's numba code now and cache it on disk, so that first calls are quick.

    Run it once after installing, or when you build a container image. Later processes on the same
    kind of processor compile nothing, even if the cache has become read-only.
    ``python -m otxp.precompile`` does the same. JAX and Triton have compilers of their own, which
    this does not run.

    Parameters
    ----------
    progress : bool, default True
        Show a bar on standard error.

    Raises
    ------
    OSError
        If there is no folder in which the code can be saved.

    Examples
    --------
    >>> import otxp
    >>> otxp.precompile()  # doctest: +SKIP
    """
    from .._compiled.numba_ import failures_to_save

    steps = list(_steps())
    for done, (name, step) in enumerate(steps):
        if progress:
            _show(done / len(steps), name, end="")
        step()
        if failures_to_save:
            raise OSError(
                f"The compiled code could not be saved: {failures_to_save[-1]}. Set the "
                "environment variable NUMBA_CACHE_DIR to a folder that can be written to."
            )
    if progress:
        _show(1.0, "done", end="\n")


def _show(share: float, name: str, end: str) -> None:
    """tqdm is optional, and an image should not need it for this."""
    bar = "#" * round(share * BAR_WIDTH)
    line = f"\rprecompile: {share:4.0%} |{bar:{BAR_WIDTH}}| {name:28}"
    print(line, end=end, file=sys.stderr, flush=True)


def _steps() -> Iterator[tuple[str, Callable[[], None]]]:
    parts = _matrices, _clouds, _lattice, _sparse, _ranks, _exact
    for part in parts:
        for dtype in "float64", "float32":
            yield f"{part.__name__[1:]}, {dtype}", functools.partial(part, dtype)


def _random(dtype: str, *shape: int) -> Host:
    return np.random.default_rng(shape).random(shape).astype(dtype)


def _matrices(dtype: str) -> None:
    """A matrix by rows and by columns, whole and as a strided view; and a batch of small ones."""
    cost = _random(dtype, 700, 600)
    for matrix in cost, cost.T, np.asfortranarray(cost), cost[:, 1:], cost[:, 1:].T:
        certify(sinkhorn(matrix, eps=0.002, warn=False))
    sinkhorn(_random(dtype, 256, 32, 32), eps=0.1, warn=False)


def _clouds(dtype: str) -> None:
    x, y = _random(dtype, 500, 2), _random(dtype, 400, 2)
    for stream in False, True:
        sinkhorn(PointCloud(x, y, stream=stream), eps=0.1, warn=False).top_k(2)
    sinkhorn(PointCloud(*_random(dtype, 2, 1000, 8), stream=True), eps=1.0, warn=False)


def _lattice(dtype: str) -> None:
    x, y = _random(dtype, 2, 10_000, 2)
    sinkhorn(PointCloud(x, y), eps=0.05, tol=1e-3, warn=False)


def _sparse(dtype: str) -> None:
    """Each row has pairs with the next few columns. Uneven weights need the test for a plan."""
    n, rows = 600, np.arange(600).repeat(8)
    columns, a = (rows + np.tile(np.arange(8), n)) % n, 1 + _random(dtype, n)
    for index in np.int32, np.int64:
        cost = Sparse(rows.astype(index), columns.astype(index), _random(dtype, len(rows)), (n, n))
        sinkhorn(cost, eps=0.1, max_iter=5, warn=False)
        sinkhorn(cost, a / a.sum(), eps=0.1, mass=0.99, max_iter=5, warn=False)
        emd(cost)


def _ranks(dtype: str) -> None:
    x = _random(dtype, 64, 50)
    soft_rank(x)
    soft_rank(x, method="isotonic")
    # Only a gradient reaches the last loop, and torch need not be installed yet. So this one is
    # called directly, on a single value and a single target.
    from .._compiled.line import mean_targets_vjp

    one = np.ones(1, dtype)
    mean_targets_vjp(one, one, one, one[None], one, one, tol=1e-3)


def _exact(dtype: str) -> None:
    """A square and a tall matrix, a batch, large clouds, and many small ones."""
    for shape in (30, 40), (5000, 4), (20, 8, 8):
        emd(_random(dtype, *shape))
    # Weights that are lighter than the rounding of the others take a path of their own.
    light = np.array([1, 1e-8, 2e-8], np.float32)
    emd(1 - np.eye(3), light, light[[0, 2, 1]])
    emd(PointCloud(*_random(dtype, 2, 3000, 2)))
    # Products of numbers take long searches, and so an auction.
    assign(np.outer(*_random(dtype, 2, 100)))
    pairwise_wasserstein_distance(_random(dtype, 6, 10, 2))
