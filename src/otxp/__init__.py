"""Optimal transport on NumPy, CuPy, torch and JAX arrays.

Begin with ``otxp.sinkhorn(cost, a, b, eps=...)`` or ``otxp.emd(cost, a, b)``, and read the ``plan``
or the ``value`` of the result. The cost is a matrix, or ``otxp.PointCloud(x, y)`` for points.
"""

import sys as _sys
import typing as _typing

from ._api import advice as _advice
from ._api.barycenters import barycenter, free_barycenter, gaussian_barycenter
from ._api.costs import Grid, PointCloud, Sparse
from ._api.distances import (
    GaussianTransport,
    gaussian_transport,
    pad,
    pairwise_wasserstein_distance,
    sliced_wasserstein_distance,
    wasserstein_distance,
)
from ._api.divergence import Divergence, debiased_sinkhorn, sinkhorn_divergence
from ._api.exact import Certificate, assign, certify, emd
from ._api.gromov import gromov_barycenter, gromov_wasserstein, pairwise_gromov_wasserstein
from ._api.public import no_attribute as _no_attribute
from ._api.ranking import soft_permutation, soft_quantile, soft_rank, soft_sort, soft_topk_mask
from ._api.sinkhorn import sinkhorn
from ._api.solution import Solution
from ._errors import ConvergenceWarning, InfeasibleError
from ._storage.format1 import supply_old_names as _supply_old_names
from .precompile import precompile

__version__ = "0.3.0.dev0"

__all__ = [
    "Certificate",
    "ConvergenceWarning",
    "Divergence",
    "GaussianTransport",
    "Grid",
    "InfeasibleError",
    "PointCloud",
    "Solution",
    "Sparse",
    "assign",
    "barycenter",
    "certify",
    "debiased_sinkhorn",
    "emd",
    "free_barycenter",
    "gaussian_barycenter",
    "gaussian_transport",
    "gromov_barycenter",
    "gromov_wasserstein",
    "pad",
    "pairwise_gromov_wasserstein",
    "pairwise_wasserstein_distance",
    "precompile",
    "sinkhorn",
    "sinkhorn_divergence",
    "sliced_wasserstein_distance",
    "soft_permutation",
    "soft_quantile",
    "soft_rank",
    "soft_sort",
    "soft_topk_mask",
    "wasserstein_distance",
]

# pickle refers to a class or function by its module, and only this one is sure to stay.
for _name in __all__:
    globals()[_name].__module__ = __name__
_supply_old_names({name: globals()[name] for name in __all__})


def __dir__() -> list[str]:
    imported = [name for name in ("nn", "plot", "pot") if name in globals()]
    return [*__all__, *imported, *(name for name in globals() if name.endswith("__"))]


if not _typing.TYPE_CHECKING:  # Type checkers should still reject a name that does not exist.

    def __getattr__(name: str) -> _typing.NoReturn:
        text = _advice.for_name(name, _advice.FUNCTIONS)
        raise _no_attribute(_sys.modules[__name__], f"module {__name__!r}", name, text)
