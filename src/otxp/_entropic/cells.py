"""A start for a large cloud: solve between its cells, from the largest to the smallest."""

import itertools
import math
from typing import cast

from .._arrays import library, replace
from .._costs.cells import merged
from .._costs.cheapest import Undecided, cheapest, has_few_dimensions
from .._costs.streamed import Quadratic
from .problem import Entropic
from .scaling import Guess, Start, best_response
from .stopping import Focus, Stopping

# The largest cells have no more pairs than this, so that a pass takes no longer than its calls.
FEWEST_PAIRS = 2**20
# Up to this many pairs, a level also settles the light mass that must go far, as outliers must.
# That may take a thousand steps, which the finer levels are then spared.
SETTLED_PAIRS = 2**23
# Up to this many, batch included, a level's cost is formed if that is the cheapest: in 64 MB.
FORMED_PAIRS = 2**22
# A level may take this many steps, or as many as read this many pairs in all.
MOST_STEPS, MOST_PAIRS = 200, 2**31
# A level is solved to half of tol, since what it leaves is smooth, which finer levels are slowest
# to mend. But it cannot pass on less than this error.
CLOSEST = 3e-5


def starts_from_cells(problem: Entropic) -> bool:
    """Their number depends on the values, which no compiler could follow."""
    cost = problem.cost
    return bool(cost.coarse_stride) and has_few_dimensions(cost) and not library(problem.a).traces


def from_cells(problem: Entropic, solve: Guess, tol: float) -> Start:
    levels = [problem]
    while (finer := levels[-1]).cost.pairs > FEWEST_PAIRS:
        cells, a, b, eps = merged(cast(Quadratic, finer.cost), finer.a, finer.b, finer.eps, tol)
        levels.append(replace(finer.on(cells, a, b), eps=eps))
    first: Start | None = None
    for coarse, finer in itertools.pairwise(reversed(levels)):
        first = _passed_on(coarse, finer, first, solve, max(tol / 2, CLOSEST))
    assert first is not None
    return first


def _passed_on(
    coarse: Entropic, finer: Entropic, first: Start | None, solve: Guess, tol: float
) -> Start:
    """Solve one level, and extend its potential to the columns of the next."""
    cells, a, eps = cast(Quadratic, coarse.cost), coarse.a, coarse.eps
    focus = Focus.VALUE if cells.pairs <= SETTLED_PAIRS else Focus.MASS
    stop = Stopping(tol, max(MOST_STEPS, MOST_PAIRS // max(cells.pairs, FEWEST_PAIRS)), focus=focus)
    may_form = math.prod(cells.batch) * cells.pairs <= FORMED_PAIRS
    cost = cheapest(Undecided(*cells.parts) if may_form else cells, a, coarse.b, eps, tol)
    found = solve(replace(coarse, cost=cost), stop, first)
    across = cheapest(replace(cells, y=cast(Quadratic, finer.cost).y), a, finer.b, eps, tol)
    f, level = coarse.best_f(found.softmin), coarse.target.earnings(found.g)
    return best_response(coarse.on(across, a, finer.b).transposed, f, level), eps
