"""POT's most used functions, solved by otxp: ``import otxp.pot as ot``.

They have the names, arguments, defaults, results and ``log`` keys of POT 0.9.7, and take the arrays
of every library that otxp does. These things differ:

- A solve does not stop early. ``numItermax`` and ``max_iter`` can only raise otxp's own limit, and
  a solve that reaches it warns. A threshold such as ``stopThr`` applies to
  `otxp.Solution.error`, but is raised if the dtype cannot reach it. Sinkhorn pursues the default
  of 1e-9 for ``numItermax`` passes, and after that is content with otxp's default of 1e-6.
- Arguments that only choose how POT computes the answer, such as ``method``, ``numThreads`` and
  ``armijo``, have no effect. Nor has ``verbose``. Where POT logs a history, the list has one entry.
- An argument that would change the answer, and that otxp cannot honour, raises NotImplementedError.
- Input is checked as everywhere in otxp, and bad input raises ValueError or TypeError.

Examples
--------
>>> import otxp.pot as ot
>>> M = ot.dist([[0.0], [1.0]], [[2.0], [3.0]])
>>> float(ot.emd2(ot.unif(2), ot.unif(2), M))
4.0
>>> ot.sinkhorn([], [], M, reg=1e-3).round(6)  # exp(-M / reg) underflows, which does no harm.
array([[0.5, 0. ],
       [0. , 0.5]])
"""

import functools as _functools
import sys as _sys
import types as _types
import typing as _typing

from .._api import advice as _advice
from .._api.public import no_attribute as _no_attribute
from . import bregman, gromov, lp, partial, sliced, solvers, unbalanced, utils
from .bregman import barycenter, sinkhorn, sinkhorn2
from .gromov import (
    fused_gromov_wasserstein,
    fused_gromov_wasserstein2,
    gromov_wasserstein,
    gromov_wasserstein2,
)
from .lp import emd, emd2, emd2_1d, emd_1d, wasserstein_1d
from .sliced import sliced_wasserstein_distance
from .solvers import solve, solve_sample
from .unbalanced import sinkhorn_unbalanced, sinkhorn_unbalanced2
from .utils import dist, unif

__all__ = [
    "barycenter",
    "bregman",
    "dist",
    "emd",
    "emd2",
    "emd2_1d",
    "emd_1d",
    "fused_gromov_wasserstein",
    "fused_gromov_wasserstein2",
    "gromov",
    "gromov_wasserstein",
    "gromov_wasserstein2",
    "lp",
    "partial",
    "sinkhorn",
    "sinkhorn2",
    "sinkhorn_unbalanced",
    "sinkhorn_unbalanced2",
    "sliced",
    "sliced_wasserstein_distance",
    "solve",
    "solve_sample",
    "solvers",
    "unbalanced",
    "unif",
    "utils",
    "wasserstein_1d",
]


def _advise(module: _types.ModuleType, name: str) -> _typing.NoReturn:
    text = _advice.for_name(name, _advice.FUNCTIONS)
    raise _no_attribute(module, f"module {module.__name__!r}", name, text)


# A function of POT that is missing here gets advice, whichever module it is looked up in.
for _module in _sys.modules[__name__], bregman, gromov, lp, partial, sliced, unbalanced, utils:
    vars(_module)["__getattr__"] = _functools.partial(_advise, _module)
