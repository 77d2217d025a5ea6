"""The first try at a balanced problem with a stored cost, in one launch and with no wait.

A step in torch takes a dozen launches, each as long as a pass over millions of entries.
"""

import math
from collections.abc import Callable
from typing import cast

import torch

from ..._arrays import Array, library, ulp
from ..._core.kernel import reach, smallest_factor
from ..._core.problem import Problem
from ..._costs.dense import Dense
from ..._entropic.acceleration import MEMORY
from ..._entropic.iteration import Found, Task
from ..._entropic.problem import Entropic
from ..._entropic.scaling import NEGLIGIBLE, Scaling
from ..._entropic.start import warm_start
from ..._entropic.stopping import Focus, Stopping
from ..._entropic.thin import Tried, thin_solve
from ..gate import replaces_on_cuda
from . import solve_programs as programs
from . import team
from .samples import sample_cloud
from .triton_ import blocks_of, launch, packed, power_of_two, processors, tensor

# The bytes of a row of the kernel that a program's registers hold beside two more vectors.
WIDEST = 2**16
# The bytes of a tile for each thread, and the most threads, in warps of 32.
PER_THREAD, MOST_WARPS = 128, 16
# With fewer entries than this for each member, a team's meetings take longer than it saves.
PER_MEMBER = 2**15
# Rows of the scratch are padded to a multiple of this, which Triton then loads in wide pieces.
ALIGNED = 16
# Ctrl-C cannot stop a launch, so a longer solve goes on in the driver.
MOST_STEPS = 2000


def _trial(like: Array) -> Callable[[], Array]:
    x, y, weights, eps = sample_cloud(like, 2000, 3)
    weights = (weights + 1) / library(like).total(weights + 1)
    problem = Entropic.of(Problem.between(Dense(1 - x @ y.mT), weights, weights), eps)

    def plan() -> Array:
        task = Task(problem, 0 * weights + 1)
        scaling = thin_solve(task, None, stop=Stopping(ulp(like) ** 0.75, 1000)).found.scaling
        return problem.cost.plan(scaling.F, scaling.G, eps, scaling.u(weights), scaling.v(weights))

    return plan


def _applies(task: Task, init: Array | None, *, stop: Stopping) -> bool:
    problem, b = task.problem, tensor(task.stakes)
    fits = b.shape[-1] * b.element_size() <= WIDEST
    return fits and isinstance(problem.cost, Dense) and problem.balanced


@replaces_on_cuda(thin_solve, trial=_trial, where=_applies)
def solve(task: Task, init: Array | None, *, stop: Stopping) -> Tried:
    problem, like = task.problem, tensor(task.stakes)
    assert isinstance(problem.cost, Dense)
    a, b, batch, (n, m) = (
        problem.source.shares,
        problem.target.shares,
        like.shape[:-1],
        problem.cost.shape,
    )
    count, length = math.prod(batch), min(ALIGNED * blocks_of(m, ALIGNED), max(power_of_two(m), 4))
    size = min(processors(like.device) // max(count, 1), n * m // PER_MEMBER, team.LARGEST.value)
    size = blocks_of(n, blocks_of(n, max(size, 1)))  # Every member has rows.

    rows, columns = like.new_empty((3, *batch, n)), like.new_empty((4, *batch, m))
    if init is not None:
        columns[0] = tensor(warm_start(problem, init))
    status = [like.new_empty((*batch, 1), dtype=x) for x in (like.dtype, torch.int32, torch.bool)]
    scratch = like.new_empty(count * n * length), like.new_empty(count * 2 * MEMORY * length)
    meeting = (None, None) if size == 1 else _meeting_place(like, count, size, length)
    vectors = (packed(x, batch, 1) for x in (a, b, task.stakes, problem.source.mass, problem.eps))
    most, valued = min(stop.max_iter // 2, MOST_STEPS), stop.focus is Focus.VALUE
    launch(
        programs.solve_many, count * size, packed(problem.cost.matrix, batch, 2), *vectors, rows,
        columns, *status, *scratch, *meeting, n, m, length, count, size, stop.tol, most,
        int(init is not None), int(valued), REACH=reach(a), FLOOR=math.exp(-NEGLIGIBLE * reach(a)),
        TINY=smallest_factor(a), ULP=ulp(a), launch_cooperative_grid=size > 1,
        **_tiling(length, like.element_size(), size > 1),
    )  # fmt: skip
    (softmin, F, log_s), (g, G, z, sums), (error, n_iter, ordinary) = (
        cast(list[Array], x) for x in (rows.unbind(), columns.unbind(), status)
    )
    return Tried(Found(Scaling(g, softmin, F, G, b, z, log_s), sums, b), error, n_iter, ordinary)


def _meeting_place(
    like: torch.Tensor, count: int, size: int, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    return like.new_empty(count * (size + 1) * length), like.new_zeros(count, dtype=torch.int32)


def _tiling(length: int, itemsize: int, in_a_team: bool) -> dict[str, int]:
    """It does not depend on the rows, since each tiling is compiled anew."""
    width = power_of_two(length)
    # A member has a processor to itself. Narrow problems that are alone share one best in one warp.
    fewest = 8 if in_a_team else 4 if width > 32 else 1
    warps = min(max(width // 128, fewest), MOST_WARPS)
    rows = max(32 * warps * PER_THREAD // (width * itemsize), 1)
    return {"ROWS": rows, "WIDTH": width, "num_warps": warps, "maxnreg": min(255, 2048 // warps)}
