"""Take the first steps on a large float64 matrix in float32, where a pass is over twice as fast.

The steps that follow are in float64, and they alone judge the result.
"""

import numpy as np

from .._arrays import library, tree_map
from .._arrays.tree import T
from .._costs.dense import Dense
from .._entropic.driver import COOLING, Run
from .._entropic.iteration import Found, Task
from .._entropic.rough import Drive, first_stages
from .._entropic.stopping import Stopping
from .gate import replaces

# Well above float32's rounding. A run that has not got there in so many passes is dropped.
TOL, MAX_ITER = 2e-5, 600
# Beside the heaviest column, the lightest that float32's steps move as float64's would.
LIGHTEST = 1e-6
# The largest potential, in units of eps, at which float32 still has the costs to a tenth of eps.
LARGEST = 2.0**19


def _pays(task: Task, run: Run[Found], *, stop: Stopping, **_: object) -> bool:
    problem, b = task.problem, np.asarray(task.problem.b)
    return bool(
        isinstance(problem.cost, Dense)
        and b.dtype == np.float64
        and problem.balanced
        and stop.max_iter > MAX_ITER
        and library(b).known(
            run.schedule.eps > COOLING * problem.eps
        )  # Else the passes are too few.
        and np.all((b == 0) | (b > LIGHTEST * b.max(axis=-1, keepdims=True)))
    )


@replaces(first_stages, where=_pays)
def in_float32(task: Task, run: Run[Found], *, drive: Drive, stop: Stopping) -> Run[Found]:
    problem, stop = task.problem, stop._replace(tol=max(stop.tol, TOL), max_iter=MAX_ITER)
    lib = library(problem.a)
    brief = run._replace(
        schedule=run.schedule._replace(limit=lib.xp.full_like(run.n_iter, MAX_ITER))
    )
    rough = _cast(
        drive(*_cast((task, brief), np.float64, np.float32), stop), np.float32, np.float64
    )
    potentials = (rough.result.scaling.F, problem.a), (rough.result.scaling.G, problem.b)
    resolved = all(
        lib.known((lib.xp.abs(x) < LARGEST * problem.eps) | (w == 0)) for x, w in potentials
    )
    if not (resolved and lib.known(rough.error <= stop.tol)):
        return run
    schedule = run.schedule._replace(eps=problem.eps)
    return rough._replace(schedule=schedule, error=run.error, running=run.running)


def _cast(tree: T, old: type[np.floating], new: type[np.floating]) -> T:
    return tree_map(lambda x: x.astype(new) if getattr(x, "dtype", None) == old else x, tree)
