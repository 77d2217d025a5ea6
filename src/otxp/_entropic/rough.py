"""Take the first stages of a long solve on a cheaper likeness of the problem.

The steps that follow are on the problem itself, and they alone judge the result.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from .._arrays import library, replace
from .._kernels import replaceable
from .driver import Run
from .iteration import Found, Task
from .stopping import Stopping

Drive: TypeAlias = Callable[[Task, Run[Found], Stopping], Run[Found]]

# A smaller matrix stays in the cache, where no shortcut saves more than it costs.
FEWEST_ENTRIES = 2**21
# Rough steps aim for this share of tol, so that one pass over the true cost usually confirms them.
AIM = 0.8
# That pass counts as an iteration, which a small max_iter cannot spare.
FEWEST_ITERATIONS = 100


def _entries(task: Task, run: Run[Found]) -> int:
    return math.prod(task.problem.b.shape) * task.problem.cost.shape[0]


@replaceable(_entries, FEWEST_ENTRIES)
def first_stages(task: Task, run: Run[Found], *, drive: Drive, stop: Stopping) -> Run[Found]:
    """A run that ends as ``run`` would, and may be further along."""
    problem, lib = task.problem, library(task.stakes)
    pays = _entries(task, run) >= FEWEST_ENTRIES and stop.max_iter >= FEWEST_ITERATIONS
    if not pays or (cost := problem.cost.roughly(problem.eps)) is None:
        return run
    stop = stop._replace(tol=AIM * stop.tol, max_iter=stop.max_iter - 1)
    brief = run.schedule._replace(limit=lib.xp.full_like(run.n_iter, stop.max_iter))
    rough = drive(
        Task(replace(problem, cost=cost), task.stakes), run._replace(schedule=brief), stop
    )
    if not lib.known(lib.xp.isfinite(rough.error)):
        return run
    schedule = rough.schedule._replace(eps=problem.eps, limit=run.schedule.limit)
    return rough._replace(schedule=schedule, error=run.error, running=run.running)
