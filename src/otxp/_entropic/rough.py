"""Take the first steps on a large float64 matrix in float32, where a pass is over twice as fast.

The steps that follow are in float64, and they alone judge the result.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import Array, tree_map
from .._arrays.tree import T
from .._costs.dense import Dense
from .._kernels.gate import _views
from .driver import COOLING, Run, Stopping
from .problem import Entropic

# A smaller matrix stays in the cache, and copying it takes as long as is saved.
FEWEST_ENTRIES = 2**21
# Well above float32's rounding. A run that has not got there in so many passes is dropped.
ROUGH = Stopping(tol=2e-5, max_iter=600)
# Beside the heaviest column, the lightest that float32's steps move as float64's would.
LIGHTEST = 1e-6
# The largest potential, in units of eps, at which float32 still has the costs to a tenth of eps.
LARGEST = 2.0**19


def rough_run(
    run: Callable[[Entropic, Array, Array, Stopping], Run],
    problem: Entropic,
    g: Array,
    first_eps: Array,
    stop: Stopping,
) -> Run | None:
    """``run`` in float32, as a run to resume; or None where that would not help."""
    # A progress bar would stand still meanwhile.
    if stop.progress or stop.max_iter <= ROUGH.max_iter or not _pays(problem, first_eps):
        return None
    narrow = _cast((problem, g, first_eps), np.float64, np.float32)
    rough = run(*narrow, ROUGH._replace(tol=max(stop.tol, ROUGH.tol)))
    rough = _cast(rough, np.float32, np.float64)
    potentials = (rough.result.f, problem.a), (rough.result.g, problem.b)
    resolved = all(np.all((abs(x) < LARGEST * problem.eps) | (w == 0)) for x, w in potentials)
    if not (resolved and np.all(rough.error <= max(stop.tol, ROUGH.tol))):
        return None
    return rough._replace(eps=problem.eps, running=np.ones_like(rough.running))


def _pays(problem: Entropic, first_eps: Array) -> bool:
    b, cost = problem.b, problem.cost
    return bool(
        isinstance(cost, Dense)
        and isinstance(b, np.ndarray)
        and b.dtype == np.float64
        and problem.slack is None
        and _views((b,), pays=math.prod(b.shape) * cost.shape[0] >= FEWEST_ENTRIES)
        and np.all(first_eps > COOLING * problem.eps)  # With fewer stages, passes are too few.
        and np.all((b == 0) | (b > LIGHTEST * b.max(axis=-1, keepdims=True)))
    )


def _cast(tree: T, old: Any, new: Any) -> T:
    return tree_map(lambda x: x.astype(new) if getattr(x, "dtype", None) == old else x, tree)
