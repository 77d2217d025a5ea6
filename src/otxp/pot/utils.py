"""``ot.utils``: costs between points, and uniform weights."""

from collections.abc import Callable
from typing import cast

import numpy as np

from .._api.costs import PointCloud
from .._backend import Array, ArrayLike, Host, Result, is_foreign, library
from .._costs.metrics import METRICS
from .._validate.options import count
from ._conventions import promoted, public, refuse

__all__ = ["dist", "unif"]

MINKOWSKI = {1.0: "cityblock", 2.0: "euclidean"}


@public
def unif(n: int, type_as: Array | None = None) -> Result:
    """Return n uniform weights, in NumPy's float64 or with the dtype and device of ``type_as``."""
    like = promoted(type_as=np.zeros(0) if type_as is None else type_as)[0]
    return cast(Result, library(like).full((count("n", n, 0),), 1 / max(n, 1), like))


@public
def dist(
    x1: ArrayLike, x2: ArrayLike | None = None,
    metric: str | Callable[[Host, Host], float] = "sqeuclidean", p: float = 2,
    w: ArrayLike | None = None, backend: str = "auto", nx: object = None, use_tensor: bool = False,
) -> Result:  # fmt: skip
    """Compute the cost matrix between the rows of x1 and those of x2, which is x1 by default.

    The metrics of `otxp.PointCloud` work on every library, as does "minkowski" with a ``p`` of 1 or
    2. Other metrics, weights ``w`` and ``backend="scipy"`` go to SciPy's ``cdist``, and need NumPy.
    """
    if w is not None and metric != "minkowski" and backend != "scipy":
        refuse("w", w, "POT ignores it for this metric. To apply it, pass backend='scipy'.")
    x, y = promoted(x1=x1, x2=x2)
    name = MINKOWSKI.get(p) if metric == "minkowski" else metric
    if isinstance(name, str) and name in METRICS and w is None and backend != "scipy":
        return PointCloud(x, y, metric=name).matrix()
    if is_foreign(x):
        advice = "That needs SciPy's cdist, which takes only NumPy arrays."
        if w is not None:
            refuse("w", w, advice)
        if backend == "scipy":
            refuse("backend", backend, advice)
        refuse("metric", metric, advice)

    from scipy.spatial.distance import cdist

    options = ({"p": p} if metric == "minkowski" else {}) | ({} if w is None else {"w": w})
    return cast(Result, cdist(x, x if y is None else y, metric, **options))
