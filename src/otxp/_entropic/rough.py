"""Where a faster way to take the first stages of a long solve can step in."""

import math
from collections.abc import Callable

from .._kernels import replaceable
from .driver import Run
from .iteration import Found, Task
from .stopping import Stopping

# A smaller matrix stays in the cache, where no shortcut saves more than it costs.
FEWEST_ENTRIES = 2**21


def _entries(task: Task, run: Run[Found]) -> int:
    return math.prod(task.problem.b.shape) * task.problem.cost.shape[0]


@replaceable(_entries, FEWEST_ENTRIES)
def first_stages(
    task: Task,
    run: Run[Found],
    *,
    drive: Callable[[Task, Run[Found], Stopping], Run[Found]],
    stop: Stopping,
) -> Run[Found]:
    """A run that ends as ``run`` would, and may be further along."""
    return run
