"""``ot.sliced``: the sliced Wasserstein distance."""

from typing import cast

import numpy as np

from .._backend import ArrayLike, Result, library
from .._exact.line import root
from .._validate.options import count
from ._conventions import Logged, Weights, promoted, public, refuse
from .lp import wasserstein_1d

__all__ = ["sliced_wasserstein_distance"]


@public
def sliced_wasserstein_distance(
    X_s: ArrayLike, X_t: ArrayLike, a: Weights = None, b: Weights = None, n_projections: int = 50,
    p: float = 2, projections: ArrayLike | None = None,
    seed: int | np.random.RandomState | None = None, log: bool = False, scaler: object = None,
) -> Logged:  # fmt: skip
    """Compute the sliced Wasserstein distance between two sets of points.

    It is the p-th root of the mean `wasserstein_1d` along the columns of ``projections``, of shape
    (d, k). On every library, a seed gives the directions that POT draws for NumPy arrays. The log
    has ``projections``, and the costs along them as ``projected_emds``.
    """
    if scaler is not None:
        refuse("scaler", scaler, "Scale the points first.")
    x, y, rows, columns, lines = promoted(X_s=X_s, X_t=X_t, a=a, b=b, projections=projections)
    if x.ndim != 2 or y.shape[1:] != x.shape[1:]:
        raise ValueError(
            f"X_s and X_t have shapes {tuple(x.shape)} and {tuple(y.shape)}, but must be (n, d) "
            "and (m, d)."
        )
    lib = library(x)
    if lines is None:
        drawn = _generator(seed).standard_normal(
            (x.shape[1], count("n_projections", n_projections))
        )
        lines = lib.from_numpy(drawn / np.linalg.norm(drawn, axis=0), x, x.dtype)
    costs = wasserstein_1d(lib.matmul(x, lines), lib.matmul(y, lines), rows, columns, p)
    distance = cast(Result, root(lib.xp.mean(costs), p)[()])
    return (distance, {"projections": lines, "projected_emds": costs}) if log else distance


def _generator(seed: object) -> np.random.RandomState | np.random.Generator:
    if seed is None:
        return np.random.default_rng()
    if isinstance(seed, int | np.integer):
        return np.random.RandomState(seed)
    if not isinstance(seed, np.random.RandomState):
        refuse("seed", seed, "Pass an integer or a numpy.random.RandomState.")
    return seed
